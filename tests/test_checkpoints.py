"""Saving, resuming, and what a resume refuses."""

import os
import random
import resource
import shutil
import signal
import threading
import time

import pytest
import torch
from mlflow import MlflowClient

from did_megatron.checkpoints import saver
from did_megatron.core.model import Transformer
from did_megatron.data_pipeline.dataset import Dataset
from did_megatron.ops.kernels import Kernels
from did_megatron.recipes.loading import load_recipe
from did_megatron.tensor_shards import shards_of
from did_megatron.training import loop
from did_megatron.training.run_folder import sole_writer
from did_megatron.training.trackers import mlflow as mlflow_tracker
from helpers import (
    assert_identical_runs,
    assert_near,
    curve,
    metrics,
    objective_of,
    prepared,
    saved,
    saved_steps,
    slow,
    train,
    wait_until,
)

KILLS = int(os.environ.get("DID_TEST_KILLS", 2))
LAYOUTS = [
    (2, {"parallel.zero": 3}),
    (2, {"parallel.pp": 2}),
    (3, {}),
    (2, {"parallel.tp": 2, "parallel.sequence": True}),
    (1, {}),
]


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({}, 1),
        slow({"train.precision": "bf16", "parallel.zero": 3}, 2),
        slow({"objective.name": "masked", "train.precision": "bf16", "data.mode": "fixed"}, 2),
        slow({"objective.name": "ilm", "train.precision": "bf16", "data.mode": "fixed"}, 2),
        slow({"train.precision": "bf16", "parallel.tp": 2, "parallel.pp": 2, "parallel.sequence": True}, 4),
    ],
)
def test_a_resumed_run_is_bit_identical(settings, ranks, data, tmp_path):
    settings |= {"model.dropout": 0.2, "train.steps": 9, "checkpoint.every": 4, "train.micro_batch_tokens": 30}
    whole = tmp_path / "whole"
    broken = tmp_path / "broken"
    train(whole, data, settings, ranks)
    # As if killed in the middle of a save and of a line.
    shutil.copytree(whole, broken)
    shutil.rmtree(broken / "checkpoints/step-00000009")
    (broken / "checkpoints/step-00000008").rename(broken / "checkpoints/.step-00000008.0a.partial")
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')

    assert "resuming from step 4" in train(broken, data, settings, ranks).stderr
    assert_identical_runs(broken, whole)
    assert saved_steps(broken) == [4, 8, 9]


def _slow_the_disk():
    flush = os.fsync

    def slow_flush(descriptor):
        time.sleep(0.005)
        flush(descriptor)

    os.fsync = slow_flush


def _slow_the_disk_and_hurry_mlflow():
    """So that a kill finds MLflow ahead of the last checkpoint."""
    log_metrics = mlflow_tracker.Mlflow.on_log

    def log_once_connected(mirror, step, metrics):
        wait_until(lambda: mirror._client)
        log_metrics(mirror, step, metrics)

    mlflow_tracker.Mlflow.on_log = log_once_connected
    mlflow_tracker.SEND_EVERY_SECONDS = 0.01
    _slow_the_disk()


@pytest.mark.slow
@pytest.mark.parametrize("layouts", [[(2, {})], LAYOUTS], ids=["same-layout", "changing-layout"])
def test_sigkill_at_random_moments_loses_nothing(layouts, data, tmp_path):
    """Every second kill falls inside a save. DID_TEST_KILLS sets their number."""
    same = len(layouts) == 1
    rng = random.Random(0)
    settings = {"train.steps": 20 + 8 * KILLS, "checkpoint.every": 3, "checkpoint.keep": 1, "optimizer.eps": 1e-4}
    settings |= {"model.dropout": 0.1 * same, "optimizer.lr": 3e-4}
    whole = tmp_path / "whole"
    broken = tmp_path / "broken"
    train(whole, data, settings, ranks=2)
    settings["log.mlflow"] = True

    def lines_logged():
        return (broken / "train.log").read_text().count(" loss ") if (broken / "train.log").exists() else 0

    for kill in range(KILLS):
        wanted = lines_logged() + rng.randint(1, 7)

        def kill_all(ranks, wanted=wanted, in_a_save=kill % 2):
            wait_until(lambda: lines_logged() >= wanted, pause=0.005)
            if in_a_save:
                wait_until(lambda: any(broken.glob("checkpoints/.*.partial")), pause=0.001)
            time.sleep(rng.uniform(0, 0.03))
            for rank in ranks:  # held first, so that none has time to see another die
                os.kill(rank.pid, signal.SIGSTOP)
            for rank in ranks:
                rank.kill()

        ranks, keys = layouts[kill % len(layouts)]
        train(
            broken, data, settings | keys, ranks, -signal.SIGKILL, _slow_the_disk_and_hurry_mlflow, meanwhile=kill_all
        )
    ranks, keys = layouts[KILLS % len(layouts)]
    train(broken, data, settings | keys, ranks)

    if same:
        assert_identical_runs(broken, whole)
    assert curve(broken) == pytest.approx(curve(whole), rel=1e-4)
    assert metrics(broken)[-1]["clean_tokens"] > 3 * Dataset(data).manifest.tokens  # several epochs
    assert saved_steps(broken) == [settings["train.steps"]]
    client = MlflowClient(f"sqlite:///{broken}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("did-megatron").experiment_id])
    points = sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, "loss"))
    assert [step for step, _ in points] == list(range(1, settings["train.steps"] + 1))
    assert [value for _, value in points] == pytest.approx([line["loss"] for line in metrics(whole)], rel=1e-4)


def _hold_the_first_save_until_step_4():
    write = saver.write_shards
    take_step = loop.take_step
    released = threading.Event()

    def held_write(path, pieces):
        assert released.wait(60)
        return write(path, pieces)

    def releasing_step(run, plan):
        result = take_step(run, plan)
        if plan.step == 4:
            released.set()
        return result

    saver.write_shards = held_write
    loop.take_step = releasing_step


def test_training_goes_on_during_a_save_and_does_not_change_it(run_copy, data, tmp_path):
    train(tmp_path / "run", data, {"checkpoint.every": 2}, prelude=_hold_the_first_save_until_step_4)
    for folder in (run_copy, tmp_path / "run"):
        for step in (4, 6):
            shutil.rmtree(folder / f"checkpoints/step-{step:08d}")
    assert_identical_runs(tmp_path / "run", run_copy)


def test_the_last_few_and_every_nth_are_kept(data, tmp_path):
    train(tmp_path, data, {"train.steps": 13, "checkpoint.every": 2, "checkpoint.keep": 2, "checkpoint.keep_every": 5})
    assert saved_steps(tmp_path) == [5, 10, 12, 13]


def test_a_finished_run_is_left_as_it_is(run_copy, finished_run, data):
    assert "already complete" in train(run_copy, data, {"optimizer.lr": 0.5}).stderr
    assert (run_copy / "resolved-recipe.yaml").read_text() == (finished_run / "resolved-recipe.yaml").read_text()
    assert metrics(run_copy) == metrics(finished_run)


def test_resuming_a_different_run_is_refused_by_name(run_copy, finished_run, tmp_path):
    prepared(tmp_path / "other", ["other text"])
    settings = {"model.width": 16, "run.seed": 1, "train.steps": 2}
    message = train(run_copy, tmp_path / "other", settings, ranks=2, status=2).stderr
    assert message.count("error:") == 1
    for cause in ("model.width was 32", "run.seed was 0", "data.train holds other data", "train.steps is 2"):
        assert cause in message
    assert metrics(run_copy) == metrics(finished_run)


def test_a_new_run_starts_from_anothers_averaged_weights(finished_run, data, tmp_path):
    settings = {"run.init_from": finished_run, "run.seed": 1, "train.steps": 1, "optimizer.lr": 1e-9, "parallel.tp": 2}
    assert "starting from the weights of" in train(tmp_path / "new", data, settings, ranks=2).stderr
    assert_near(saved(tmp_path / "new", "weights"), saved(finished_run, "ema"), 1e-5)
    assert [line["step"] for line in metrics(tmp_path / "new")] == [1]

    refused = train(tmp_path / "other", data, {"run.init_from": finished_run, "model.heads": 4}, status=2)
    assert "do not fit: model.heads was 2 and is now 4" in refused.stderr


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("exp_avg-0000.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-4] + b"oops")),
        slow("weights-0000.safetensors", lambda path: path.unlink()),
        (
            "checkpoint.json",
            lambda path: path.write_text(path.read_text().replace('"sequences": 42', '"sequences": 43')),
        ),
    ],
)
def test_a_damaged_checkpoint_falls_back_loudly(name, harm, run_copy, finished_run, data):
    harm(path := run_copy / "checkpoints/step-00000006" / name)
    log = train(run_copy, data, ranks=2).stderr
    assert log.count(f"warning: {path} is ") == log.count("resuming from step 4") == 1
    assert curve(run_copy) == pytest.approx(curve(finished_run), rel=1e-5)
    assert (run_copy / "checkpoints/damaged-1-step-00000006/ema-0000.safetensors").exists()


def test_a_run_with_no_whole_checkpoint_does_not_start_over(run_copy, finished_run, data):
    for path in run_copy.glob("checkpoints/*/weights-*"):
        path.write_bytes(b"")
    assert train(run_copy, data, ranks=2, status=2).stderr.count("no checkpoint of") == 1
    assert saved_steps(run_copy) == [2, 4, 6]
    assert metrics(run_copy) == metrics(finished_run)


def test_two_jobs_cannot_share_a_folder(data, tmp_path):
    with sole_writer(tmp_path):
        assert train(tmp_path, data, ranks=2, status=2).stderr.count("another job is training") == 1


def _fill_the_second_ranks_disk():
    if os.environ["RANK"] == "1":
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


@pytest.mark.parametrize("steps", [7, slow(1000)], ids=["at-the-end", "midway"])
def test_a_full_disk_stops_all_ranks_and_keeps_the_older_checkpoints(steps, run_copy, data):
    settings = {"train.steps": steps, "checkpoint.every": 7, "checkpoint.keep": 1}
    result = train(run_copy, data, settings, ranks=2, status=2, prelude=_fill_the_second_ranks_disk)
    assert result.stderr.count("could not save step 7") == 1
    assert saved_steps(run_copy) == [2, 4, 6]
    assert metrics(run_copy)[-1]["step"] <= 14


def _pinned_over_needed(buffers):
    """PyTorch's allocator of pinned memory rounds each request up to a power of two."""
    storages = {id(storage): storage for storage in map(torch.Tensor.untyped_storage, buffers)}
    return sum(1 << (held.nbytes() - 1).bit_length() for held in storages.values()) / sum(b.nbytes for b in buffers)


def _report_the_savers_memory():
    allocate = saver.host_buffers

    def reporting(shapes, pinned):
        buffers = allocate(shapes, pinned)
        os.write(2, f"pinned: {_pinned_over_needed(buffers)}\n".encode())
        return buffers

    saver.host_buffers = reporting


def test_saving_pins_little_more_memory_than_it_needs(data, tmp_path):
    log = train(tmp_path, data, {"train.steps": 1}, prelude=_report_the_savers_memory).stderr
    assert 1 <= float(log.partition("pinned: ")[2].split()[0]) < 1.02


def test_so_does_the_1b_model():
    with torch.device("meta"):
        network = Transformer(objective_of(load_recipe("1.1b", ["data.train=unused"]), 32_000).architecture, Kernels())
        shapes = 3 * [shard.values.shape for shard in shards_of(network)]
        buffers = saver.host_buffers(shapes, pinned=False)
    assert [buffer.shape for buffer in buffers] == shapes
    assert 1 <= _pinned_over_needed(buffers) < 1.001
