"""The recipe and the text that a benchmark runs on."""

import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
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

MAX_VOCAB_SIZE = 2**20
# One rank trains DID on whole sequences, and nothing comes between its steps.
_FIXED = {
    "objective.name": "did",
    "objective.pinned_fraction": 0,
    "optimizer.name": "adamw",
    "log.mlflow": "false",
    **dict.fromkeys(["parallel.processes", "parallel.tp", "parallel.pp"], 1),
    **dict.fromkeys(["train.steps", "checkpoint.every", "eval.every"], 10**9),
    **dict.fromkeys(["train.tokens", "train.epochs", "train.flops", "train.callbacks", "data.valid"], "null"),
    **dict.fromkeys(["checkpoint.keep_every", "log.profile_steps", "run.init_from", "run.branch_from"], "null"),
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
    size = [f"train.batch_size={_batch_size(what, device)}"]
    if not supports_bf16(device):
        size.append("train.precision=fp32")
    if name is None:
        name = "small-fixed" if device.type == "cuda" else "tiny"
        length = 1024 if device.type == "cuda" or what == "n-ratio" else 256
        size += ["data.mode=fixed", f"data.seq_len={length}", "data.assumed_vocab_size=50257"]
    recipe = load_recipe(name, [*size, *overrides, *after], defaults)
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
    # The baseline must fit. At the paper's sizes it fills most of an H100.
    share = min(1, (memory_of(device) / 2**30 - 7) / 70)
    return max(1, int({"train": 64, "sample": 32}[what] * share))


def _prepare_text(out: Path, vocab_size: int, seq_len: int) -> None:
    """Prepares Python's language reference as data, with a token for each word and documents that fill a sequence."""
    if not 2 <= vocab_size <= MAX_VOCAB_SIZE:
        raise InputError(f"data.assumed_vocab_size must be from 2 to {MAX_VOCAB_SIZE:,} for a benchmark")
    ids: dict[str, int] = {}
    words = re.findall(r"\w+|[^\w\s]+", " ".join(topics.values()))
    tokens = [str(ids.setdefault(word, len(ids)) % (vocab_size - 1)) for word in words]  # the last id is the separator
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(id): id for id in range(vocab_size - 1)}, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(f"{out}.json")
    endless = itertools.cycle(tokens)
    documents = (" ".join(itertools.islice(endless, seq_len - 1)) for _ in range(0, len(tokens), seq_len - 1))
    Path(f"{out}.jsonl").write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
    sources = find_sources([f"{out}.jsonl"], FindOptions(), lambda _: None)
    Preparation(sources, Settings(), Tokenizer.named(f"{out}.json"), out).run(1, lambda _: None)
