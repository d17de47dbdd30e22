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
_OTHER_KINDS = {*JSON_LINES, *PAGE, ".zip", ".xlsx", ".pdf", ".png", ".svg", ".yaml", ".safetensors"}.union(
    *FORMATS.values()
)
# A file that marks a folder as a run, a checkpoint, a model, a tokenizer or prepared data.
_MARKS = (
    "resolved-recipe.yaml",
    "checkpoint.json",
    "manifest.json",
    "tokenizer.json",
    "model.safetensors",
    "model.safetensors.index.json",
)
_RUNS_OWN = ("checkpoints", "evaluations", "slurm", "metrics.jsonl", "facts.json", "train.log", "resolved-recipe.yaml")


def check_output(path: Path, flag: str, suffixes: tuple[str, ...], inputs: Iterable[Path] = ()) -> None:
    """Refuses a file that cannot be written, that would replace something else, or whose name says another format."""
    if (path.exists() and not path.is_file()) or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"{flag} {path} must be a file in a folder that exists and can be written")
    if any(
        path.resolve() == one.resolve() or (path.exists() and one.exists() and path.samefile(one)) for one in inputs
    ):
        raise InputError(f"{flag} {path} would replace the input, or another output")
    if owner := _owner_of(path.resolve()):
        raise InputError(f"{flag} {path} would replace a file of the run, model or data in {owner}")
    suffix = (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS.keys() - {".tgz"} else path).suffix.lower()
    if suffix in _OTHER_KINDS and suffix not in suffixes:
        raise InputError(f"{flag} {path} has the ending {suffix}, and what is written is {suffixes[0]}")


def write_output(path: Path, text: str) -> None:
    content = text.encode()
    if compression := COMPRESSIONS.get(path.suffix.lower()):
        from did_megatron.data_pipeline.readers import zstd

        module = zstd if compression == "zstd" else importlib.import_module(compression.replace("xz", "lzma"))
        content = module.compress(content)
    replace_bytes(path.resolve(), content)


def run_owning(path: Path) -> Path | None:
    """The run among whose own files and folders a resolved path lies, if any."""
    for folder in path.parents:
        if (folder / _MARKS[0]).is_file() and path.relative_to(folder).parts[0] in _RUNS_OWN:
            return folder
    return None


def _owner_of(path: Path) -> Path | None:
    """The folder whose own file this is. Samples and pages that were saved there before are not its own."""
    if run := run_owning(path):
        return run
    is_result = not {".jsonl", ".ndjson", *PAGE}.isdisjoint(path.suffixes)
    is_marked = any((path.parent / mark).is_file() for mark in _MARKS)
    return path.parent if path.exists() and is_marked and not is_result else None
