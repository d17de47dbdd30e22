"""`data.skip_steps` passes over the very examples that a run was seen to take in those steps."""

import functools
import itertools
import json
import shutil

import pytest

from did_megatron.errors import InputError
from did_megatron.launchers.cli import main
from did_megatron.training import loop
from helpers import forked, overrides, prepared, slow, start_of

KEYS = {"eval.samples": 0, "checkpoint.keep_every": 2, "log.every": 99, "model.layers": 1}
STEP_2 = "checkpoints/step-00000002"


def size(count):
    return {"train.batch_size": count}


def tokens(count):
    return {"train.batch_tokens": count}


RAMP = {"train.batch_ramp": 8}
# The source's batch up to step 4 and after it, and the branch's up to step 4 and after it.
CASES = {
    "ramp": [size(9) | RAMP] * 4,
    "ramp of tokens": [tokens(90) | RAMP] * 4,
    "larger": [size(3), size(3), size(7), size(7)],
    "smaller under a ramp": [size(9) | RAMP, size(9) | RAMP, size(7) | RAMP, size(7) | RAMP],
    "from tokens, and changed again": [tokens(50), tokens(50), size(2), tokens(90)],
    "the source changed": [size(2), tokens(70), tokens(70), tokens(70)],
}


def _train_and_record(name, root, data):
    take_step = loop.take_step
    seen = {}

    def train(folder, keys):
        def recording(run, plan):
            clean = plan.corrupted.clean
            batch = [bytes(clean[index][1:].tolist()).decode() for index in range(len(clean))]
            seen.setdefault(folder, {})[plan.step] = batch
            return take_step(run, plan)

        loop.take_step = recording
        assert main(["train", "tiny", *overrides(KEYS | {"run.dir": root / folder, "data.train": data} | keys)]) == 0

    first, then, branch_first, branch_then = CASES[name]
    if first != then:
        train("source", first | {"train.steps": 4})
    train("source", then | {"train.steps": 13})
    branch = {"run.branch_from": root / "source" / STEP_2, "data.skip_steps": "5-7"}
    if branch_first != branch_then:
        train("branch", branch | branch_first | {"train.steps": 4})
    train("branch", branch | branch_then | {"train.steps": 9})
    (root / "seen.json").write_text(json.dumps(seen))


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("texts") / "shards", [f"{n:03d}" + "x" * (n % 13) for n in range(200)])


@pytest.fixture(scope="module")
def runs(texts, tmp_path_factory):
    """Returns the folder with a case's source and branch, which are trained when first asked for."""

    @functools.cache
    def trained(name):
        root = tmp_path_factory.mktemp("skips")
        result = forked(_train_and_record, name, root, texts)
        assert result.statuses == [0], result.stderr
        return root

    return trained


@pytest.mark.parametrize("name", [name if name in ("larger", "the source changed") else slow(name) for name in CASES])
def test_a_branch_takes_every_example_but_those_of_the_skipped_steps(name, runs):
    seen = json.loads((runs(name) / "seen.json").read_text())
    left = [text for step, batch in seen["source"].items() if int(step) not in (1, 2, 5, 6, 7) for text in batch]
    batches = seen["branch"]
    taken = list(itertools.chain(*batches.values()))
    common = min(len(left), len(taken))
    assert common > len(seen["source"]["3"] + seen["source"]["4"]) + 5
    assert taken[:common] == left[:common]

    # The gap changes no batch's size. Each text has a BOS.
    for step, batch in batches.items():
        keys = CASES[name][2 if int(step) <= 4 else 3]
        share = min(1, 1 / 8 + 7 / 8 * (int(step) - 1) / 8) if "train.batch_ramp" in keys else 1
        if "train.batch_size" in keys:
            assert len(batch) == round(keys["train.batch_size"] * share)
        else:
            assert abs(sum(len(text) + 1 for text in batch) - keys["train.batch_tokens"] * share) <= 8.5


def test_the_batch_of_an_attempt_that_never_saved_counts(runs, texts, tmp_path):
    """Steps 5 to 7 took tokens, of which the newest checkpoint knows nothing."""
    keep = shutil.ignore_patterns("step-0000001*", "step-*[68]")
    folder = shutil.copytree(runs("the source changed") / "source", tmp_path / "run", ignore=keep)
    seen = json.loads((runs("the source changed") / "seen.json").read_text())["source"]
    start = start_of(folder, texts, KEYS | size(2) | {"train.steps": 14, "data.skip_steps": "6-7"})
    first = 4 * 2 + len(seen["5"])
    assert f"examples, {first} to {first + len(seen['6'] + seen['7']) - 1} of the stream" in str(start.notes)


def test_a_range_that_a_larger_batch_has_reached_early_cannot_be_dropped(runs, texts, tmp_path):
    keep = shutil.ignore_patterns("step-*[689]")
    folder = shutil.copytree(runs("larger") / "branch", tmp_path / "run", ignore=keep)
    with pytest.raises(InputError, match=r"data\.skip_steps was 5-7 and is now null, and the run is at step 4"):
        start_of(folder, texts, KEYS | size(7))


def test_a_new_mix_cannot_come_before_the_skipped_steps(runs, texts, data, tmp_path):
    keys = KEYS | size(3) | {"run.branch_from": runs("larger") / "source" / STEP_2, "data.new_mix": True}
    with pytest.raises(InputError, match=r"data\.skip_steps names steps whose examples came from another mix"):
        start_of(tmp_path, f"1:{texts},1:{data}", keys | {"data.skip_steps": "5-7"})
