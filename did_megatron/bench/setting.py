"""What a benchmark runs on: a size for the device, and text."""

import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch

from did_megatron.data_pipeline.parts import Settings
from did_megatron.data_pipeline.prepare import Preparation
from did_megatron.data_pipeline.sources import FindOptions, find_sources
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.devices import choose_device, memory_of, supports_bf16
from did_megatron.errors import InputError
from did_megatron.recipes.keys import split_override
from did_megatron.recipes.loading import load_recipe
from did_megatron.recipes.schema import Recipe

GPT2_VOCAB_SIZE = 50_257
MAX_VOCAB_SIZE = 2**20
_NEVER = 10**9
# One rank trains DID on whole sequences, and nothing comes between its steps.
_FIXED = {
    "objective.name": "did",
    "objective.pinned_fraction": 0,
    "optimizer.name": "adamw",
    "train.callbacks": "null",
    "train.steps": _NEVER,
    **dict.fromkeys(("train.tokens", "train.epochs", "train.flops"), "null"),
    "parallel.processes": 1,
    "parallel.tp": 1,
    "parallel.pp": 1,
    "data.valid": "null",
    "checkpoint.every": _NEVER,
    "checkpoint.keep_every": "null",
    "eval.every": _NEVER,
    "log.mlflow": "false",
    "log.profile_steps": "null",
    "run.init_from": "null",
    "run.branch_from": "null",
}


def bench_recipe(what: str, name: str | None, overrides: Sequence[str], folder: Path) -> tuple[Recipe, torch.device]:
    """A benchmark's recipe and device. Text is prepared in `folder`, unless `data.train` names some."""
    # An untrained model's samples have their true length only at fixed length.
    fixed = _FIXED | {"run.dir": folder / "run"} | ({"data.mode": "fixed"} if what == "sample" else {})
    for key, _ in map(split_override, overrides):
        if key in fixed:
            raise InputError(f"`did bench {what}` sets {key} itself")
    text = folder / "text"
    defaults = {"data.train": str(text)}
    after = [f"{key}={value}" for key, value in fixed.items()]
    wanted = [override for override in overrides if override.startswith("run.device=")]
    device = choose_device(load_recipe(name or "tiny", [*wanted, *after], defaults).run.device)
    on_gpu = device.type == "cuda"
    size: dict[str, object] = {"train.batch_size": _batch_size(what, device)}
    if not supports_bf16(device):
        size["train.precision"] = "fp32"
    if name is None:
        length = 1024 if on_gpu or what == "n-ratio" else 256
        size |= {"data.mode": "fixed", "data.seq_len": length, "data.assumed_vocab_size": GPT2_VOCAB_SIZE}
    before = [f"{key}={value}" for key, value in size.items()]
    name = name or ("small-fixed" if on_gpu else "tiny")
    recipe = load_recipe(name, [*before, *overrides, *after], defaults)
    if recipe.train.batch_size is None:
        raise InputError("`did bench` takes its batch as train.batch_size")
    if recipe.data.train == str(text):
        _prepare_text(text, recipe.data.assumed_vocab_size, recipe.data.seq_len)
    return recipe, device


def _batch_size(what: str, device: torch.device) -> int:
    if what == "n-ratio":
        return 64
    if device.type == "cpu":
        return {"train": 16, "sample": 4}[what]
    # The baseline decides. It fills most of an H100 at the paper's sizes.
    share = min(1, (memory_of(device) / 2**30 - 7) / 70)
    return max(1, int({"train": 64, "sample": 32}[what] * share))


def _prepare_text(out: Path, vocab_size: int, seq_len: int) -> None:
    """Prepares Python's language reference as data, with a token for each word and documents that fill a sequence."""
    from tokenizers import Tokenizer as Backend
    from tokenizers import models, pre_tokenizers

    if not 2 <= vocab_size <= MAX_VOCAB_SIZE:
        raise InputError(f"data.assumed_vocab_size must be from 2 to {MAX_VOCAB_SIZE:,} for a benchmark")
    ids: dict[str, int] = {}
    words = re.findall(r"\w+|[^\w\s]+", " ".join(topics.values()))
    tokens = [str(ids.setdefault(word, len(ids)) % (vocab_size - 1)) for word in words]  # the last id is the separator
    backend = Backend(models.WordLevel({str(token): token for token in range(vocab_size - 1)}, "0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    definition, source, endless = out.with_suffix(".json"), out.with_suffix(".jsonl"), itertools.cycle(tokens)
    backend.save(str(definition))
    documents = (" ".join(itertools.islice(endless, seq_len - 1)) for _ in range(0, len(tokens), seq_len - 1))
    source.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
    sources = find_sources([str(source)], FindOptions(), _quietly)
    Preparation(sources, Settings(), Tokenizer.named(str(definition)), out).run(1, _quietly)


def _quietly(_: str) -> None: ...
