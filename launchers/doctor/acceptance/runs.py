"""The parts that use the `did` command as a user does, on the English that ships with Python."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

from did_megatron.checkpoints.store import checkpoint_folders, step_of
from did_megatron.devices import choose_device, precision_for
from did_megatron.evaluation.unigram import unigram_nats
from did_megatron.launchers.demo_text import write_demo_text
from did_megatron.launchers.doctor.acceptance.findings import Assignment
from did_megatron.launchers.local import start
from did_megatron.recipes.loading import load_recipe
from did_megatron.training.inputs import Inputs
from did_megatron.training.run_folder import RECIPE_FILE, read_metrics

_EVERYWHERE = "train.steps=300 optimizer.warmup_steps=20 log.every=1 log.mlflow=false eval.samples=0"
_ON_A_GPU = "model.width=256 model.dropout=0.1 data.seq_len=256 optimizer.lr=1e-3"
_SAMPLES, _REPEATED_STEPS = 8, 10
_GPU_TOLERANCE = 0.01  # its atomic additions round differently each time


class _Commands:
    def __init__(self, assignment: Assignment) -> None:
        os.chdir(assignment.work)
        self.run, self._assignment = assignment.work / "run", assignment
        self._logs: list[Path] = []
        write_demo_text(assignment.work)
        for name in ("train", "valid"):
            self.finish(self.start("prepare", f"{name}.jsonl", "--out", name, "--workers", "1"))

    def start(self, *arguments: str) -> subprocess.Popen[bytes]:
        self._logs.append(self._assignment.work / f"{len(self._logs)}-{arguments[0]}.log")
        with self._logs[-1].open("wb") as log:
            return start(["did_megatron.launchers.cli", *arguments], {"TORCH_LOGS": "recompiles,graph_breaks"}, log)

    def start_training(self, *keys: str) -> subprocess.Popen[bytes]:
        on_gpu = self._assignment.on_gpu
        precision = precision_for(choose_device("cuda" if on_gpu else "cpu"))
        fixed = f"run.dir=run data.train=train train.precision={precision} {_EVERYWHERE} {_ON_A_GPU * on_gpu}"
        return self.start("train", "tiny", *fixed.split(), *keys, *self._assignment.overrides)

    def finish(self, process: subprocess.Popen[bytes], status: int = 0) -> str:
        """Waits for a command, checks its exit status, and returns all that it printed."""
        process.wait()
        printed = self._logs[-1].read_text(errors="replace")
        if process.returncode != status:
            last = printed.strip().rpartition("\n")[2]
            raise ChildProcessError(f"`did` ended with status {process.returncode}: {last}")
        return printed


def pretrain_and_sample(assignment: Assignment) -> None:
    did = _Commands(assignment)
    printed = did.finish(did.start_training("data.valid=valid"))
    inputs, last = Inputs.open(load_recipe(str(did.run / RECIPE_FILE))), read_metrics(did.run)[-1]
    assert inputs.valid is not None
    bound, error, unigram = last["valid_bound"], last["valid_stderr"], unigram_nats(inputs.train, inputs.valid)
    assignment.report(
        bound is not None and bound + 2 * error < unigram and not last["skipped_steps"],
        f"after {last['step']} steps, {last['skipped_steps']} of them skipped, the bound is {bound:.2f} ± {error:.2f} "
        f"nats a byte; byte frequencies give {unigram:.2f}",
    )
    if "torch.compile on" in printed:
        again, breaks = printed.count("Recompiling function"), printed.count("Graph break in user code")
        assignment.report(not again and not breaks, f"compiled again {again} times, with {breaks} graph breaks")

    device = inputs.recipe.run.device
    printed = did.finish(did.start("sample", "run", "-n", str(_SAMPLES), "--seed", "0", "--device", device, "--json"))
    texts = [json.loads(line)["text"] for line in printed.splitlines() if line.startswith('{"text"')]
    written = "".join(texts)
    # A model that had learned nothing would draw from all 256 bytes.
    share = sum(letter.isascii() and letter.isprintable() for letter in written) / max(1, len(written))
    assignment.report(
        len(texts) == _SAMPLES and share > 0.8,
        f"{len(texts)} samples, {share:.0%} printable ASCII, such as {max(texts, key=len, default='')[:80]!r}",
    )


def kill_and_resume(assignment: Assignment) -> None:
    did, keys = _Commands(assignment), ["checkpoint.every=20", "checkpoint.keep=100"]
    process = did.start_training(*keys, "train.steps=1000000")
    while process.poll() is None and not (checkpoint_folders(did.run) and len(read_metrics(did.run)) >= 30):
        time.sleep(0.02)
    process.kill()
    did.finish(process, status=-9)
    before = [line["loss"] for line in read_metrics(did.run)]
    if step_of(newest := checkpoint_folders(did.run)[-1]) == len(before):  # no step would be run twice
        shutil.rmtree(newest)
    saved = step_of(checkpoint_folders(did.run)[-1])
    end = min(len(before), saved + _REPEATED_STEPS)
    printed = did.finish(did.start_training(*keys, f"train.steps={end}"))
    after = [line["loss"] for line in read_metrics(did.run)]
    error = max(abs(new / old - 1) for new, old in zip(after, before[:end], strict=True))
    limit = _GPU_TOLERANCE * assignment.on_gpu
    assignment.report(
        error <= limit and f"resuming from step {saved}\n" in printed,
        f"killed at step {len(before)} and resumed from {saved}: the next {end - saved} losses are within {error:.1g} "
        f"of the first time's (limit {limit:g})",
    )
