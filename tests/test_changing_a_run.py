"""A run's length, schedule and kept checkpoints, through changes of its recipe."""

import math
import re
import shutil

import pytest

from did_megatron.checkpoints.progress import Progress
from did_megatron.errors import InputError
from did_megatron.optim.lr_schedule import learning_rate
from did_megatron.recipes.loading import load_recipe
from did_megatron.training import peak_speed
from did_megatron.training.schedule import Schedule, amount_per_step
from helpers import CPU, as_version_1, metrics, objective_of, saved_steps, slow, start_of, train, train_each

JUMP = r"the learning rate jumps from (\S+) to (\S+) at step (\d+)\..*run\.branch_from"


def go_back_to(folder, step):
    for path in folder.glob("checkpoints/step-*"):
        if int(path.name[5:]) > step:
            shutil.rmtree(path)


@pytest.mark.slow
@pytest.mark.parametrize("released", [False, True])
def test_once_kept_always_kept(released, data, tmp_path):
    one = {"checkpoint.keep": 1, "checkpoint.every": 1, "eval.samples": 0}
    train(tmp_path, data, one | {"train.steps": 8, "checkpoint.keep_every": 2})
    if released:
        as_version_1(tmp_path)
    train(tmp_path, data, one | {"train.steps": 11, "checkpoint.keep_every": 5, "checkpoint.keep": 3})
    assert saved_steps(tmp_path) == [2, 4, 6, 8, 9, 10, 11]
    # Step 9 is kept by a recipe that came after it, and whose own checkpoints go.
    later = [{"train.steps": 13, "checkpoint.keep_every": 9}, {"train.steps": 15}, {"train.steps": 16}]
    train_each((tmp_path, data, one | keys) for keys in later)
    assert saved_steps(tmp_path) == [2, 4, 6, 8, 9, 10, 16]


def test_a_checkpoint_that_cannot_say_whether_it_is_kept_stays(run_copy, data):
    (run_copy / "checkpoints/step-00000002/checkpoint.json").write_text("{")
    train(run_copy, data, {"train.steps": 7, "checkpoint.keep": 1})
    assert saved_steps(run_copy) == [2, 7]


def test_the_1b_run_keeps_its_length_and_its_rate_under_eight_times_the_batch():
    def opened(*keys):
        recipe = load_recipe("1.1b", ["data.train=unused", *keys])
        return recipe, amount_per_step(recipe, objective_of(recipe, 32_000), 2048, None)

    before = Schedule.starting(*opened())
    progress = Progress(step=50_000, sequences=50_000 * 256, clean_tokens=50_000 * 524_288)
    after = before.going_on(*opened("train.batch_tokens=4194304"), progress)
    tokens = progress.clean_tokens + (after.steps - 50_000) * 4_194_304
    assert round(tokens / 1e9) == 324
    assert 0 <= tokens - 1e21 / (before.per_step.flops / 524_288) < 4_194_304
    assert after.lr(50_001) == pytest.approx(1.98e-4, rel=0.002)
    assert [after.lr(50_000 + n) for n in (1, 9999, 70_000)] == [before.lr(50_000 + 8 * n) for n in (1, 9999, 70_000)]
    assert after.lr(after.steps) == pytest.approx(2e-5)


# In fixed mode a sequence has 24 tokens, and a token costs 3 x 2 layers x (4 x 32^2 + 2 x 32 x 128) FLOPs.
@pytest.mark.parametrize(
    ("unit", "released"), [slow("tokens", False), slow("flops", False), slow("epochs", False), ("tokens", True)]
)
def test_the_rate_is_one_curve_over_the_tokens_whatever_the_batch(unit, released, data, tmp_path):
    keys = {"data.mode": "fixed", "optimizer.schedule": "cosine", "checkpoint.every": 1, "checkpoint.keep": 99}
    windows = start_of(tmp_path, data, keys).inputs.train.sources[0].examples.size
    keys[f"train.{unit}"] = {"tokens": 48 * 24, "flops": 48 * 24 * 73_728, "epochs": 48 / windows}[unit]
    train(tmp_path, data, keys | {"train.batch_size": 4})
    if released:
        as_version_1(tmp_path)
    for step, batch in ((4, {"train.batch_tokens": 8 * 24}), (6, {"train.batch_size": 2})):
        go_back_to(tmp_path, step)
        log = train(tmp_path, data, keys | batch).stderr
        assert "jumps" not in log
    assert "is now reached at step 14, and not 8" in log
    lines = metrics(tmp_path)
    assert [line["clean_tokens"] // 24 for line in lines] == [4, 8, 12, 16, 24, 32, *range(34, 49, 2)]
    for line in lines[2:]:  # two batches of four sequences warm up
        height = (1 + math.cos(math.pi * (line["clean_tokens"] / 24 - 8) / 40)) / 2
        assert line["lr"] == pytest.approx(2e-3 * (0.1 + 0.9 * height))

    assert start_of(tmp_path, data, keys | {"train.batch_size": 1}).is_complete
    with pytest.raises(InputError, match=f"train.{unit} is .* and the run is at"):
        start_of(tmp_path, data, keys | {f"train.{unit}": keys[f"train.{unit}"] / 2})


@pytest.mark.slow
def test_a_released_run_whose_batch_had_changed_is_put_right_and_told(data, tmp_path):
    keys = {"data.mode": "fixed", "optimizer.schedule": "cosine"}
    train_each((tmp_path, data, keys | {"train.steps": n, "train.batch_size": size}) for n, size in ((6, 1), (8, 8)))
    as_version_1(tmp_path)
    start = start_of(tmp_path, data, keys | {"train.tokens": 102 * 24, "train.batch_size": 8})
    assert start.inputs.steps == 8 + (102 - 22) // 8
    assert re.search(JUMP, start.notes[-1])


def test_so_is_one_whose_length_is_in_tokens(data, tmp_path):
    """Version 1 took every earlier step for one of its last batch."""
    keys = {"data.mode": "fixed", "optimizer.schedule": "cosine"}
    runs = [{"train.steps": 6, "train.batch_size": 1}, {"train.tokens": 22 * 24, "train.batch_size": 8}]
    train_each((tmp_path, data, keys | run) for run in runs)
    as_version_1(tmp_path)
    start = start_of(tmp_path, data, keys | {"train.tokens": 102 * 24, "train.batch_size": 8})
    assert start.inputs.steps == 8 + (102 - 22) // 8
    assert "its length and learning rate now follow the tokens it has seen" in start.notes[1]


def test_extending_a_finished_wsd_run_says_how_the_rate_jumps(did, data, tmp_path):
    keys = {"optimizer.schedule": "wsd", "optimizer.decay_fraction": 0.5, "checkpoint.keep_every": 3}
    train(tmp_path / "run", data, keys)
    log = train(tmp_path / "run", data, keys | {"train.steps": 14}).stderr
    before, after = (f"{line['lr']:.2e}" for line in metrics(tmp_path / "run")[5:7])
    assert re.search(JUMP, log).groups() == (before, after, "7") == ("2.00e-04", "2.00e-03", "7")

    branch = keys | {"train.steps": 20, "run.branch_from": tmp_path / "run/checkpoints/step-00000003"}
    assert "jumps" not in str(start_of(tmp_path / "longer", data, branch).notes)
    assert re.search(JUMP, start_of(tmp_path / "lower", data, branch | {"optimizer.lr": 1e-3}).notes[-1])


@pytest.mark.parametrize("shape", ["constant", "cosine", "wsd"])
@pytest.mark.parametrize("length", ["train.steps=77", "train.tokens=123457", "train.epochs=3.3", "train.flops=1e11"])
def test_an_unchanged_run_has_the_rate_of_each_step_exactly(shape, length):
    keys = ["data.train=unused", length, f"optimizer.schedule={shape}", "optimizer.warmup_fraction=0.1"]
    recipe = load_recipe("tiny", keys)
    schedule = Schedule.starting(recipe, amount_per_step(recipe, objective_of(recipe, 257), 37.3, 1234))
    steps = range(1, schedule.steps + 1)
    assert len(steps) > 40
    assert list(map(schedule.lr, steps)) == [learning_rate(recipe.optimizer, step, len(steps)) for step in steps]


def test_a_peak_that_was_timed_at_a_slow_moment_is_raised_and_a_rating_is_not(monkeypatch):
    monkeypatch.setattr(peak_speed, "timed_flops", lambda *_: 200)
    peak = peak_speed.PeakSpeed.of(CPU, "fp32", "fused", timed_before=100)
    assert [peak.share_of(speed) for speed in (50, 114, 50, 250)] == [0.5, 0.57, 0.25, 1]
    assert peak_speed.PeakSpeed(100, "a rating").share_of(95) == 0.95


def test_mfu_has_one_peak_through_a_resume_and_a_branch(run_copy, data, tmp_path):
    branch = {"train.steps": 8, "run.branch_from": run_copy}
    train_each([(run_copy, data, {"train.steps": 7}), (tmp_path / "branch", data, branch)])
    first, *lines = metrics(tmp_path / "branch")
    flops = [line["flops"] - before["flops"] for before, line in zip([first, *lines], lines, strict=False)]
    peaks = [work * line["steps_per_second"] / line["mfu"] for work, line in zip(flops, lines, strict=True)]
    assert peaks == pytest.approx([peaks[0]] * 7)
