"""Files that a command writes for the user. Each is checked before any work, and written as its name says."""

import importlib
import os
from collections.abc import Iterable
from pathlib import Path

from did_megatron.data_pipeline.files import replace_bytes
from did_megatron.data_pipeline.sources import COMPRESSIONS, FORMATS
from did_megatron.errors import InputError

JSON_LINES = (".jsonl", ".ndjson", ".json", ".txt")
PAGE = (".html", ".htm")
_KNOWN_SUFFIXES = {*PAGE, ".zip", ".xlsx", ".pdf", ".png", ".svg", ".yaml", ".safetensors"}.union(*FORMATS.values())
_RECIPE = "resolved-recipe.yaml"
_RUN_FILES = (_RECIPE, "checkpoints", "evaluations", "slurm", "metrics.jsonl", "facts.json", "train.log")
# Files that mark a folder as a run, a checkpoint, prepared data, a tokenizer or a model.
_MARKS = (_RECIPE, "checkpoint.json", "manifest.json", "tokenizer.json", "model*.safetensors")


def check_output(path: Path, flag: str, suffixes: tuple[str, ...], inputs: Iterable[Path] = ()) -> None:
    """Refuses a file that cannot be written, that would replace something else, or whose name says another format."""
    if (path.exists() and not path.is_file()) or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"{flag} {path} must be a file in a folder that exists and can be written")
    real = path.resolve()
    if any(real == one.resolve() or (path.exists() and one.exists() and path.samefile(one)) for one in inputs):
        raise InputError(f"{flag} {path} would replace the input, or another output")
    may_replace = not path.exists() or {".jsonl", ".ndjson", *PAGE} & set(real.suffixes)  # earlier samples or pages
    is_marked = not may_replace and any(any(real.parent.glob(mark)) for mark in _MARKS)
    if (run := run_owning(real)) or is_marked:
        raise InputError(f"{flag} {path} would replace a file of the run, model or data in {run or real.parent}")
    suffix = (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS.keys() - {".tgz"} else path).suffix.lower()
    if suffix in _KNOWN_SUFFIXES and suffix not in suffixes:
        raise InputError(f"{flag} {path} has the ending {suffix}, and what is written is {suffixes[0]}")


def write_output(path: Path, text: str) -> None:
    content = text.encode()
    if compression := COMPRESSIONS.get(path.suffix.lower()):
        from did_megatron.data_pipeline.readers import zstd

        module = zstd if compression == "zstd" else importlib.import_module(compression.replace("xz", "lzma"))
        content = module.compress(content)
    replace_bytes(path.resolve(), content)


def run_owning(path: Path) -> Path | None:
    """The run that itself writes a resolved path, if there is one."""
    runs = (folder for folder in path.parents if (folder / _RECIPE).is_file())
    return next((run for run in runs if path.relative_to(run).parts[0] in _RUN_FILES), None)
