"""Random months in the life of a run: stops, changes, branches, copies and moves. DID_TEST_HISTORIES for more."""

import os
import random
import shutil
import signal
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from did_megatron.launchers.cli import main
from did_megatron.training import loop
from helpers import contents, forked, metrics, overrides, prepared, saved_steps, slow

TOKENS = 24  # in each sequence
FIRST = {
    "data.mode": "fixed",
    "data.new_mix": True,
    "train.tokens": 60 * TOKENS,
    "train.batch_size": 3,
    "optimizer.schedule": "cosine",
    "checkpoint.every": 1,
    "checkpoint.keep": 1,
    "checkpoint.keep_every": 2,
    "eval.every": 3,
    "eval.sample_steps": 1,
}


@dataclass
class Folder:
    """What is expected of one, worked out without the product."""

    path: Path
    keys: dict
    tokens: tuple = ()  # after each step
    kept: frozenset = frozenset()
    on_disk: frozenset = frozenset()

    @property
    def is_complete(self):
        return bool(self.tokens) and self.tokens[-1] >= self.keys["train.tokens"]


def _train(folder, steps):
    """Stops after so many steps, or at the end."""
    take_step = loop.take_step
    last = len(folder.tokens) + steps

    def stopping(run, plan):
        if plan.step == last:
            os.kill(os.getpid(), signal.SIGTERM)
        return take_step(run, plan)

    loop.take_step = stopping
    status = main(["train", "tiny", *overrides(folder.keys | {"run.dir": folder.path})])
    loop.take_step = take_step

    on_disk = saved_steps(folder.path)
    was_complete = folder.is_complete
    before = {len(folder.tokens)} | folder.on_disk
    while len(folder.tokens) < last and not folder.is_complete:
        folder.tokens += ((0, *folder.tokens)[-1] + folder.keys["train.batch_size"] * TOKENS,)
    assert status == (0 if folder.is_complete else 128 + signal.SIGTERM)
    assert [line["clean_tokens"] for line in metrics(folder.path)] == list(folder.tokens)
    assert on_disk[-1] == len(folder.tokens)
    if not was_complete and (every := folder.keys["checkpoint.keep_every"]) != "null":
        written = range(max(before) + 1, len(folder.tokens) + 1)
        folder.kept |= {step for step in [*before, *written] if step and step % every == 0}
    assert folder.kept <= set(on_disk)
    assert len(set(on_disk) - folder.kept) <= 2  # the largest checkpoint.keep
    folder.on_disk = frozenset(on_disk)


def _change(folder, rng, mixes):
    choices = {
        "train.batch_size": [1, 2, 5, 8],
        "train.tokens": [folder.keys["train.tokens"] + 15 * TOKENS],
        "checkpoint.keep": [1, 2],
        "checkpoint.keep_every": ["null", 2, 3, 5],
        "optimizer.schedule": ["cosine", "wsd"],
        "data.train": mixes,
    }
    folder.keys = folder.keys | {key: rng.choice(choices[key]) for key in rng.sample(sorted(choices), 3)}


def _live(seed, actions, root, mixes):
    rng = random.Random(seed)
    folders = [Folder(root / "0", FIRST | {"data.train": mixes[0], "log.mlflow": "copy" in actions})]

    def alone(folder, steps):
        def rest():
            return {path: contents(path) for path in root.iterdir() if path != folder.path}

        before = rest()
        _train(folder, steps)
        assert rest() == before

    alone(folders[0], 3)
    for number, action in enumerate(rng.sample(actions, len(actions)), 1):
        folder = rng.choice(folders)
        new = root / str(number)
        print(action, folder.path.name, flush=True)
        if action == "branch":
            step = rng.choice(saved_steps(folder.path))
            keys = folder.keys | {"run.branch_from": folder.path / f"checkpoints/step-{step:08d}"}
            folders.append(folder := Folder(new, keys, folder.tokens[:step]))
        elif action == "copy":
            folders.append(folder := replace(folder, path=shutil.copytree(folder.path, new)))
        elif action == "move":
            folder.path = folder.path.rename(new)
        if action == "change" or rng.random() < 0.5:
            _change(folder, rng, mixes)
        alone(folder, rng.randint(1, 4))
    for folder in folders:
        alone(folder, 1000)
        assert folder.is_complete
        assert metrics(folder.path)[-1]["lr"] == pytest.approx(2e-4)


ACTIONS = ["resume", "change", "change", "change", "branch", "branch", "copy", "move"]
HISTORIES = [slow(seed, ACTIONS) for seed in range(int(os.environ.get("DID_TEST_HISTORIES", 4)))]


@pytest.mark.parametrize(("seed", "actions"), [(0, ["change", "branch"]), *HISTORIES])
def test_nothing_kept_is_lost_no_other_folder_changes_and_each_run_ends_at_its_length(seed, actions, data, tmp_path):
    other = prepared(tmp_path / "other", [f"text number {number}" for number in range(20)])
    (tmp_path / "runs").mkdir()
    result = forked(_live, seed, actions, tmp_path / "runs", [data, other, f"1:{other},2:{data}"])
    assert result.statuses == [0], result.stdout + result.stderr[-4000:]
