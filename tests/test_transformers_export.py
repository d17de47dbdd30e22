"""Exports, opened by transformers in a process that cannot import did-megatron, against our own outputs."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import did_megatron
from did_megatron.checkpoints.weights import find_weights
from did_megatron.core.batch import CLOSED, ModelInput, Packing, PinnedSequences, Sight
from did_megatron.data_pipeline.chat import ChatFormat, parse_messages
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.generation.inference import InferenceModel
from did_megatron.launchers.cli import main
from helpers import CPU, GPT2, QWEN, ROOT, train_each

UNIFORM = "examples.uniform_diffusion:UniformDiffusion"
# Each has settings, whether its tokens are words, and options of the export.
CASES = {
    "did": ({}, False, []),
    "told": ({"objective.length_fraction": 0.5}, True, []),
    "did-fixed": ({"data.mode": "fixed", **QWEN}, True, ["--shard-gb", "3e-5"]),
    "masked": ({"objective.name": "masked", **GPT2}, True, ["--precision", "bf16"]),
    "ilm": ({"objective.name": "ilm", "model.dropout": 0.1}, False, []),
    "causal": ({"objective.name": "causal"}, True, []),
    "blocks": ({"objective.block": 3, "objective.lean": 0.3, **QWEN}, True, []),
    "outside": ({"objective.name": UNIFORM}, False, ["--trust"]),
}
NAMES = [*CASES, "released"]
ASKED = {
    "prompts": ["The é", "", "A"],
    "noise": [0.2, 0.9, 0.5],
    "templates": ["The ___ is___", "___ a"],
    "options": {"seed": 3, "steps": 5, "top_p": 0.9, "natural_repeats": True},
    "steered": ["A___ is ___", {"lengths": [3, (2, 8)], "ban": ["e", 3], "logit_bias": {5: 2.0}, "seed": 1}],
    "messages": [{"role": "user", "content": "Hi é"}],
}


@pytest.fixture(scope="module")
def opened(tmp_path_factory, data, words):
    """DID_TEST_BARE_PYTHON may name the Python of an environment that really has nothing else."""
    work, runs = tmp_path_factory.mktemp("exports"), []
    for name, (settings, has_words, _) in CASES.items():
        runs.append((work / name, words if has_words else data, settings | {"optimizer.lr": 0.03, "eval.samples": 0}))
    train_each(runs)
    sources = {name: [work / name, *options] for name, (*_, options) in CASES.items()}
    folders = {name: str(work / f"{name}-export") for name in NAMES}
    for name, arguments in (sources | {"released": [ROOT / "tests/released/v1/export"]}).items():
        assert main(["export", *map(str, arguments), "--out", folders[name]]) == 0
    torch.save(ASKED | {"folders": folders, "saved_again": [folders["did"], folders["masked"]]}, work / "in.pt")
    python = os.environ.get("DID_TEST_BARE_PYTHON", sys.executable)
    command = [python, "-I", ROOT / "tests/with_only_transformers.py", "in.pt", "out.pt"]
    subprocess.run(command, cwd=work, env=os.environ | {"HF_MODULES_CACHE": str(work / "modules")}, check=True)
    return SimpleNamespace(folders=folders, results=torch.load(work / "out.pt"))


@pytest.mark.parametrize("name", NAMES)
def test_a_padded_batch_has_our_outputs(opened, name):
    model = InferenceModel.of(find_weights(opened.folders[name], trust=True), CPU)
    tokenizer, theirs = model.tokenizer, opened.results[name]
    rows = [[tokenizer.info.bos, *tokenizer.encode([text]).tokens] for text in ASKED["prompts"]]
    given, noise = PinnedSequences.after_prompts(Sequences.of(rows)), torch.tensor(ASKED["noise"])
    tokens, roles, packing = (
        *map(torch.tensor, (given.tokens, given.roles)),
        Packing.of(torch.tensor(given.lengths), CPU),
    )
    inputs = ModelInput(tokens, roles, packing, noise)
    if name == "blocks":
        sight = Sight.of(given.offsets, roles.fill_(CLOSED).numpy(), packing.position.numpy())
        inputs = ModelInput(tokens, roles, packing, noise, attention=sight)
    with torch.no_grad():
        hidden, extra = model.network(inputs)
        ours = {"ids": tokens, "last_hidden_state": hidden[:, :32], "logits": model.network.token_logits(hidden)}
    if name == "did-fixed":
        parts = extra[:, 0].split(given.lengths.tolist())
        ours["rates"] = torch.cat([part.softmax(0) * (24 - len(part)) for part in parts])
    elif name in ("did", "released"):
        ours["rates"] = extra[:, 0].exp() * noise[packing.sequence]
    elif name == "told":
        extra = extra[:, :1]
        ours["rates"] = extra[:, 0].exp() * noise[packing.sequence]
    for side in ("left", "right"):
        torch.testing.assert_close(theirs[side], ours | {"extra_logits": extra}, rtol=1e-5, atol=1e-5)
    assert theirs["ends"] == (tokenizer.info.bos, tokenizer.info.separator)
    assert theirs["chat"] == ChatFormat(tokenizer).prompt(parse_messages(ASKED["messages"]))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "outside"])
def test_it_writes_our_samples(opened, name):
    model, theirs = did_megatron.load(opened.folders[name], "cpu"), opened.results[name]
    bos, pad = theirs["ends"]

    def padded(rows):
        return [row + [pad] * (max(map(len, rows)) - len(row)) for row in rows]

    samples = model.generate(prompt=ASKED["prompts"], **ASKED["options"])
    written = [np.compress(one.steps, one.tokens).tolist() for one in samples]
    assert any(written) and theirs["generated"] == padded(written)
    if name in ("masked", "causal"):
        assert "cannot choose how long a blank is" in theirs["infilled"]
    elif name == "blocks":
        assert "writes only after a prompt" in theirs["infilled"]
    else:
        samples = model.infill(ASKED["templates"], **ASKED["options"])
        assert theirs["infilled"] == padded([[bos, *one.tokens] for one in samples])
    if model._inference.objective.takes_lengths == "ranges":
        template, options = ASKED["steered"]
        assert theirs["steered"] == [[bos, *model.infill(template, **options)[0].tokens]]


def test_an_outside_objective_says_what_sampling_needs(opened):
    assert opened.results["outside"]["generated"] == f"sampling needs did-megatron and the objective {UNIFORM}"


def test_transformers_can_save_it_again(opened):
    assert opened.results["did"]["is_same_when_saved_again"] and opened.results["masked"]["is_same_when_saved_again"]


def test_an_exports_code_is_our_files_as_they_are(opened):
    ours = [*(ROOT / "did_megatron/core").glob("[a-z]*.py"), ROOT / "did_megatron/exporting/modeling_did.py"]
    copies = {path.name: path.read_bytes() for path in Path(opened.folders["did"]).glob("*.py")}
    assert copies == {path.name: path.read_bytes() for path in ours}
    assert len(copies) <= 12
