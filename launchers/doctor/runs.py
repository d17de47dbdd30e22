"""The parts of the acceptance test that use the `did` command as a user does, on the English that ships with Python."""

import json
import shutil
import subprocess
import time
from pathlib import Path

from did_megatron.checkpoints.store import checkpoint_folders, step_of
from did_megatron.devices import choose_device, precision_for
from did_megatron.evaluation.unigram import unigram_nats
from did_megatron.launchers.demo_text import write_demo_text
from did_megatron.launchers.doctor.findings import OUTPUT_FILE, Findings, finding
from did_megatron.launchers.local import start
from did_megatron.recipes.loading import load_recipe
from did_megatron.training.inputs import Inputs
from did_megatron.training.run_folder import RECIPE_FILE, read_metrics

_RUN = Path("run")


def _did(command: str, *overrides: str) -> subprocess.Popen[bytes]:
    return start(
        ["did_megatron.launchers.cli", *command.split(), *overrides], {"TORCH_LOGS": "recompiles,graph_breaks"}
    )


def _finish(process: subprocess.Popen[bytes], status: int = 0) -> str:
    """Waits for a command, checks its exit status, and returns all that the commands have printed so far."""
    process.wait()
    printed = Path(OUTPUT_FILE).read_text(errors="replace").strip()
    if process.returncode != status:
        raise ChildProcessError(f"`did` ended with status {process.returncode}: " + printed.rpartition("\n")[2])
    return printed


def _prepare_training(overrides: list[str]) -> str:
    """Prepares the text, and returns the command that trains on it."""
    write_demo_text(Path())
    for name in ("train", "valid"):
        _finish(_did(f"prepare {name}.jsonl --out {name} --workers 1"))
    command = f"train tiny run.dir={_RUN} data.train=train optimizer.warmup_steps=20 log.every=1 log.mlflow=false"
    if "run.device=cuda" in overrides:
        command += " model.width=256 model.dropout=0.1 data.seq_len=256 optimizer.lr=1e-3"
        command += f" train.precision={precision_for(choose_device('cuda'))}"
    return f"{command} eval.samples=0"


def pretrain_and_sample(overrides: list[str]) -> Findings:
    printed = _finish(_did(f"{_prepare_training(overrides)} train.steps=300 data.valid=valid", *overrides))
    inputs = Inputs.open(load_recipe(str(_RUN / RECIPE_FILE)))
    assert inputs.valid is not None
    unigram = unigram_nats(inputs.train, inputs.valid)
    last = read_metrics(_RUN)[-1]
    text = "after {step} steps, {skipped_steps} of them skipped, the bound is {valid_bound:.2f} ± {valid_stderr:.2f}"
    passed = last["valid_bound"] + 2 * last["valid_stderr"] < unigram and not last["skipped_steps"]
    yield finding(passed, f"{text.format(**last)} nats a byte; byte frequencies give {unigram:.2f}")
    if "torch.compile on" in printed:
        again = printed.count("Recompiling function")
        breaks = printed.count("Graph break in user code")
        yield finding(not again and not breaks, f"compiled again {again} times, with {breaks} graph breaks")

    printed = _finish(_did(f"sample {_RUN} -n 8 --seed 0 --device {inputs.recipe.run.device} --json"))
    texts = [json.loads(line)["text"] for line in printed.splitlines() if line.startswith('{"text"')]
    written = "".join(texts)
    # A model that had learned nothing would draw from all 256 bytes.
    share = sum(letter.isascii() and letter.isprintable() for letter in written) / max(1, len(written))
    text = f"{len(texts)} samples, {share:.0%} printable ASCII, such as {max(texts, key=len, default='')[:80]!r}"
    yield finding(len(texts) == 8 and share > 0.8, text)


def kill_and_resume(overrides: list[str]) -> Findings:
    train = f"{_prepare_training(overrides)} checkpoint.every=20 checkpoint.keep=100"
    process = _did(f"{train} train.steps=1000000", *overrides)
    while process.poll() is None and not (checkpoint_folders(_RUN) and len(read_metrics(_RUN)) >= 30):
        time.sleep(0.02)
    process.kill()
    _finish(process, status=-9)
    before = [line["loss"] for line in read_metrics(_RUN)]
    if step_of(newest := checkpoint_folders(_RUN)[-1]) == len(before):  # no step would be run twice
        shutil.rmtree(newest)
    saved = step_of(checkpoint_folders(_RUN)[-1])
    end = min(len(before), saved + 10)
    printed = _finish(_did(f"{train} train.steps={end}", *overrides))
    error = max(abs(line["loss"] / old - 1) for line, old in zip(read_metrics(_RUN), before[:end], strict=True))
    limit = 0.01 if "run.device=cuda" in overrides else 0  # a GPU's atomic additions round differently each time
    yield finding(
        error <= limit and f"resuming from step {saved}\n" in printed,
        f"killed at step {len(before)} and resumed from {saved}: the next {end - saved} losses are within {error:.1g} "
        f"of the first time's (limit {limit:g})",
    )
