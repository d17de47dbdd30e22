"""Resolves what a user names (files, folders, globs, Hugging Face datasets) to the list of files to read."""

import glob
import os
import re
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import NamedTuple

from did_megatron.errors import InputError, Say

HUB_PREFIX = "hf:"
TEXT_UNITS = ("file", "line", "paragraph")
FORMATS = {
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "csv": (".csv",),
    "tsv": (".tsv",),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather"),
    "text": (".txt", ".text", ".md"),
    "webdataset": (".tar", ".tgz"),
    "smiles": (".smi", ".smiles", ".ism", ".cxsmiles"),
    "fasta": (".fasta", ".fa", ".faa", ".fna", ".fas", ".ffn", ".frn", ".fsa"),
}
# A record of these formats has one text, which takes the name of the field that is asked for.
FORMATS_WITHOUT_FIELDS = ("text", "webdataset", "smiles", "fasta")
COMPRESSIONS = {".gz": "gzip", ".tgz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bz2"}

_FORMAT_OF = {suffix: name for name, suffixes in FORMATS.items() for suffix in suffixes}
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|state|tokenizer)\.json|cache-\w+\.arrow", re.IGNORECASE
)
_SPLIT_NAME = re.compile(r"(?<![a-z])(?:(train(?:ing)?)|test|valid(?:ation)?)(?![a-z])")


class FileShare(NamedTuple):
    """A range of a divided file: row groups of Parquet, or else the records that begin in these decompressed bytes."""

    start: int
    stop: int | None  # None for the last share
    size: int  # about how many of the file's stored bytes it covers


@dataclass(frozen=True)
class Source:
    """The location and format of an input file, or of a share of one."""

    name: str  # as the user would write it
    location: str  # an absolute path, or a URL on the Hub
    format: str
    compression: str | None
    text_unit: str
    size: int
    modified: int
    share: FileShare | None = None

    @property
    def size_to_read(self) -> int:
        return self.share.size if self.share else self.size


@dataclass(frozen=True)
class FindOptions:
    """The user's choices of format and text unit, and of a Hugging Face dataset's config and split."""

    format: str | None = None
    text_unit: str | None = None
    config: str | None = None
    split: str | None = None


def find_sources(inputs: Sequence[str], options: FindOptions, say: Say) -> list[Source]:
    """Lists the files that the inputs name, and refuses the mistakes that show before any file is read."""
    if (options.config or options.split) and not any(name.startswith(HUB_PREFIX) for name in inputs):
        raise InputError(f"--config and --split choose from a Hugging Face dataset: write its name as {HUB_PREFIX}NAME")
    sources = []
    for name in inputs:
        if name.startswith(HUB_PREFIX):
            from did_megatron.data_pipeline.hub import every_request_answered

            with every_request_answered():
                sources += _in_dataset(name, options)
        else:
            sources += [_local(path, options) for path in _files_named(name, options, say)]
    if not sources:
        raise InputError(f"no documents in {listed(inputs)}: no file there is of a known format; see --format")
    times = Counter(os.path.realpath(source.location) for source in sources)
    if repeated := {source.name: None for source in sources if times[os.path.realpath(source.location)] > 1}:
        say(f"warning: named more than once, and read each time: {listed(list(repeated))}")
    return sources


def listed(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:3])) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _files_named(name: str, options: FindOptions, say: Say) -> Iterator[Path]:
    path = Path(name).expanduser()
    # An existing file wins over a pattern with the same spelling.
    matches = [path] if name and path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not name or not matches:
        looks_like_dataset = re.fullmatch(r"[\w.-]+/[\w-]+", name)
        hint = f"; for a Hugging Face dataset, write {HUB_PREFIX}{name}" if looks_like_dataset else ""
        raise InputError(f"{name}: no such file{hint}")
    folders: set[Path] = set()
    for match in matches:
        if not folders.isdisjoint(match.parents):  # `**` matches a folder and also what is in it
            continue
        if match.is_dir():
            folders.add(match)
            yield from _in_folder(match, options, say)
        else:
            yield match


def _in_folder(folder: Path, options: FindOptions, say: Say) -> list[Path]:
    files: list[Path] = []
    left_out: list[Path] = []
    seen = set()  # a link may lead back to a folder above it

    def visit(path: Path) -> None:
        if not path.is_dir():
            wanted = (options.format or _format_of(path)) and not _NOT_DATA.fullmatch(path.name)
            (files if wanted else left_out).append(path)
        elif (path / "dataset_dict.json").exists():
            splits = [child for child in sorted(path.iterdir()) if child.is_dir()]
            raise InputError(f"{path} holds a dataset's splits: name the one to read, from {listed(splits)}")
        elif path.resolve() in seen or _is_our_output(path):
            left_out.append(path)
        else:
            seen.add(path.resolve())
            for child in sorted(path.iterdir()):
                if not child.name.startswith((".", "__MACOSX", "~$")):
                    visit(child)

    visit(folder)
    if left_out:
        say(f"left out of {folder}: {listed([path.relative_to(folder) for path in left_out])}")
    splits = (_SPLIT_NAME.search(str(path.relative_to(folder)).lower()) for path in files)
    if len({bool(split[1]) for split in splits if split}) > 1:
        say(f"warning: by their names, {folder} holds both training and held-out files, and all are read")
    return files


def _is_our_output(folder: Path) -> bool:
    return folder.suffix == ".slurm" or ((folder / "manifest.json").exists() and any(folder.glob("shard-*.tar")))


def _in_dataset(name: str, options: FindOptions) -> list[Source]:
    """The files of a Hugging Face dataset's split, as `datasets` resolves them. They are read like any others."""
    import datasets
    import fsspec

    datasets.disable_progress_bars()
    try:
        builder = datasets.load_dataset_builder(str(Path(name.removeprefix(HUB_PREFIX)).expanduser()), options.config)
    except Exception as error:  # the library's errors share no base class
        reason = " ".join(str(error).splitlines()[:2])
        raise InputError(f"{name}: {reason}{' (see --config)' * ('config' in reason.lower())}") from None
    splits = builder.config.data_files or {}
    split = options.split or "train"
    if split not in splits:
        raise InputError(f"{name} has no split {split!r}: choose one of {list(map(str, splits))} with --split")
    unit = options.text_unit or "line"
    sources = []
    for location in splits[split]:
        if "://" in location:  # the URL names a commit, so the file cannot change
            system, path = fsspec.url_to_fs(location)
            sources.append(_source(location, location, options.format, unit, system.size(path), 0))
        else:
            sources.append(_local(Path(location), FindOptions(options.format, unit)))
    return sources


def _local(path: Path, options: FindOptions) -> Source:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not an ordinary file, so it could not be read again to resume: save it first")
    if not os.access(path, os.R_OK):
        raise InputError(f"{path}: Permission denied")
    unit = options.text_unit or "file"
    return _source(str(path), str(path.absolute()), options.format, unit, status.st_size, status.st_mtime_ns)


def _source(name: str, location: str, chosen: str | None, unit: str, size: int, modified: int) -> Source:
    if not (kind := chosen or _format_of(PurePath(name))):
        raise InputError(
            f"{name}: its name does not say what it holds, so give --format. Known endings are "
            f"{', '.join(_FORMAT_OF)}, and any of those followed by .gz, .zst, .xz or .bz2"
        )
    compression = COMPRESSIONS.get(PurePath(name).suffix.lower())
    if size == 0 and (compression or kind in ("parquet", "arrow", "webdataset")):
        raise InputError(f"no documents in {name}: it has no bytes at all, as after a failed download")
    return Source(name, location, kind, compression, unit, size, modified)


def _format_of(path: PurePath) -> str | None:
    suffix = path.suffix.lower()
    if suffix in COMPRESSIONS and suffix not in _FORMAT_OF:
        suffix = PurePath(path.stem).suffix.lower()
    return _FORMAT_OF.get(suffix)
