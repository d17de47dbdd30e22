"""`did prepare`: divides the input into parts, and gathers their shards into a folder that appears whole."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from did_megatron.data_pipeline.dividing import HUGE, divide
from did_megatron.data_pipeline.documents import SHOWN_SKIPS, describe_skip, skipped_warning
from did_megatron.data_pipeline.files import exclusive, flush, publish, refuse_occupied, replace_text
from did_megatron.data_pipeline.parts import TRAIN, VALID, Part, Settings, Written
from did_megatron.data_pipeline.shards import Manifest
from did_megatron.data_pipeline.sources import Source, listed
from did_megatron.data_pipeline.tokenizer import Tokenizer, TokenizerInfo
from did_megatron.data_pipeline.workers import run_parts
from did_megatron.errors import InputError, Say

# Bytes of input in a part, for each token of a shard. Every part ends in one short shard.
_PART_SIZE = 16
_FROZEN_FILE = "preparation.json"


class _Frozen(NamedTuple):
    sources: list[Source]
    settings: Settings
    tokenizer: TokenizerInfo
    out: str


@dataclass(frozen=True)
class Preparation:
    """One `did prepare` job. Its output depends on these fields alone, and not on who does which part."""

    sources: list[Source]
    settings: Settings
    tokenizer: Tokenizer
    out: Path
    divides: bool = True  # a frozen one does not: its tasks keep to the parts that it was submitted with

    @property
    def work(self) -> Path:
        out = self.out.resolve()
        return out.with_name(f".{out.name}.partial")

    @property
    def is_done(self) -> bool:
        return (self.out / Manifest.FILE).exists()

    @property
    def _part_size(self) -> int:
        return _PART_SIZE * self.settings.shard_tokens

    @cached_property
    def _divided(self) -> list[Source]:
        if not self.divides:
            return self.sources
        return [piece for source in self.sources for piece in divide(source, self._part_size, self.settings.read)]

    def huge_whole_files(self) -> list[str]:
        return [source.name for source in self._divided if not source.share and source.size >= HUGE * self._part_size]

    def parts(self) -> list[Part]:
        runs: list[list[Source]] = []
        room, work = 0, self.work
        for source in self._divided:
            if room <= 0 or source.share:
                runs.append([])
                room = self._part_size
            runs[-1].append(source)
            room -= source.size  # of the whole file, so nothing joins a share
        return [Part(number, run, self.settings, self.tokenizer, work) for number, run in enumerate(runs)]

    def run(self, workers: int, say: Say) -> dict[Path, Manifest]:
        with self.claimed():
            try:
                parts = self.parts()
                if kept := sum(len(written.shards) for part in parts for written in part.record().splits.values()):
                    say(f"resuming: {kept:,} shards are already written")
                run_parts(parts, workers, say)
                return self.assemble(say)
            except BaseException:
                if any(self.work.rglob("*.tar")):
                    say(f"the finished shards are kept in {self.work}, and `did prepare` goes on from them")
                else:
                    shutil.rmtree(self.work, ignore_errors=True)
                raise

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        if self.is_done:
            shutil.rmtree(self.work, ignore_errors=True)  # left by a kill at the very end
            raise InputError(f"{self.out} already holds prepared data: remove it or choose another --out")
        refuse_occupied(self.out)
        if os.path.ismount(self.out.resolve()) or self.out.resolve() == Path.cwd():
            raise InputError(f"{self.out} cannot be replaced in one step: give --out a new folder inside it")
        self.work.mkdir(parents=True, exist_ok=True)
        with exclusive(self.work, f"another `did prepare` is writing {self.out}"):
            yield

    def assemble(self, say: Say) -> dict[Path, Manifest]:
        """Gathers the parts' shards, writes the manifests and publishes the folder. Every part must be finished."""
        splits = {TRAIN: Written()} | ({VALID: Written()} if self.settings.valid_fraction else {})
        skipped, first_skips, lines = 0, list[str](), 0
        for part in self.parts():
            if not (record := part.record()).finished:
                raise InputError(f"{self.work} was changed while it was being written: run the command again")
            source = part.sources[0]
            before = lines if source.share and source.share.start else 0
            first_skips += [describe_skip(skip, source, before) for skip in record.first_skips]
            skipped, first_skips, lines = skipped + record.skipped, first_skips[:SHOWN_SKIPS], before + record.lines
            for split, written in splits.items():
                written.add(record.splits[split])
        if skipped:
            say(skipped_warning(skipped, first_skips))
        if not (documents := sum(written.lengths.total() for written in splits.values())):
            raise InputError(f"no documents in {listed(list({source.name: None for source in self.sources}))}")
        if not all(written.shards for written in splits.values()):
            shutil.rmtree(self.work / "data")
            side = "none" if splits[TRAIN].shards else "all"
            raise InputError(
                f"--valid-fraction {self.settings.valid_fraction:g} takes {side} of {documents:,} documents"
            )
        self._check_unknown(list(splits.values()), say)

        manifests = {self.out / split: self._describe(split, splits, skipped) for split in splits}
        publish(self.work / "data", self.out.resolve())
        shutil.rmtree(self.work, ignore_errors=True)
        return manifests

    def _check_unknown(self, splits: list[Written], say: Say) -> None:
        unknown = sum(written.counts["unknown"] for written in splits)
        tokens = sum(shard.tokens for written in splits for shard in written.shards)
        found = f"{unknown:,} of {tokens:,} tokens are unknown to the tokenizer {self.tokenizer.info.name}"
        if unknown > min(tokens / 2, 10 + tokens / 100) and not self.settings.allows_unknown:
            if len(splits[0].shards) == 1:  # too little work to keep
                shutil.rmtree(self.work / "data")
            raise InputError(f"{found}: choose another, fit one with `did tokenizer`, or add --allow-unknown")
        if unknown:
            say(f"warning: {found}, so their text is lost")

    def _describe(self, split: str, splits: dict[str, Written], skipped: int) -> Manifest:
        folder, written = self.work / "data" / split, splits[split]
        wanted = {shard.name for shard in written.shards} | set(splits)
        for path in folder.iterdir():  # an attempt with other input may have left more
            if path.name not in wanted:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        manifest = Manifest(
            tokenizer=self.tokenizer.info,
            has_prompts=self.settings.has_prompts,
            is_chat=self.settings.content == "chat",
            documents=written.lengths.total(),
            tokens=sum(shard.tokens for shard in written.shards),
            text_bytes=written.counts["bytes"],
            unknown_tokens=written.counts["unknown"],
            skipped_records=skipped,
            lengths=dict(sorted(written.lengths.items())),
            shards=written.shards,
        )
        self.tokenizer.store_in(folder)
        manifest.write(folder)
        for path in folder.glob("*.json"):
            flush(path)
        return manifest

    def freeze_in(self, folder: Path) -> None:
        """Saves the preparation and its tokenizer in `folder`, for jobs that run later and with no network."""
        self.tokenizer.store_in(folder)
        frozen = _Frozen(self._divided, self.settings, self.tokenizer.info, str(self.out.absolute()))
        replace_text(folder / _FROZEN_FILE, json.dumps(TypeAdapter(_Frozen).dump_python(frozen)))

    @classmethod
    def frozen_in(cls, folder: Path) -> "Preparation":
        content = json.loads((folder / _FROZEN_FILE).read_bytes())
        sources, settings, info, out = TypeAdapter(_Frozen).validate_python(content)
        return cls(sources, settings, Tokenizer.stored_in(folder, info), Path(out), divides=False)
