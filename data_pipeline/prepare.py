"""`did prepare`: divides the input into parts, and gathers their shards into a folder that appears atomically."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import TypeAdapter

from did_megatron.data_pipeline.dividing import HUGE, divide
from did_megatron.data_pipeline.documents import skipped_warning
from did_megatron.data_pipeline.files import exclusive, flush, publish, refuse_occupied, replace_text
from did_megatron.data_pipeline.parts import TRAIN, VALID, Part, PartRecord, Settings, Written
from did_megatron.data_pipeline.shards import Manifest
from did_megatron.data_pipeline.sources import Source, listed
from did_megatron.data_pipeline.tokenizer import Tokenizer, TokenizerInfo
from did_megatron.data_pipeline.workers import run_parts
from did_megatron.errors import InputError, Say

# Bytes of input in a part, for each token of a shard. Every part ends in one short shard, so parts must be large.
_PART_SIZE = 16
_SAVED_FILE = "preparation.json"
_SAVED = TypeAdapter(tuple[list[Source], Settings, TokenizerInfo, str])


@dataclass(frozen=True)
class Preparation:
    """One `did prepare` job. Its output depends only on these fields, and not on which worker runs which part."""

    sources: list[Source]
    settings: Settings
    tokenizer: Tokenizer
    out: Path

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
        return [share for source in self.sources for share in divide(source, self._part_size, self.settings.read)]

    def huge_whole_files(self) -> list[str]:
        return [source.name for source in self._divided if not source.share and source.size >= HUGE * self._part_size]

    def parts(self) -> list[Part]:
        groups: list[list[Source]] = []
        room = 0
        for source in self._divided:
            if room <= 0 or source.share:
                groups.append([])
                room = self._part_size
            groups[-1].append(source)
            room -= source.size  # for a share this is the whole file's size, so a share is always alone in its part
        return [Part(number, group, self.settings, self.tokenizer, self.work) for number, group in enumerate(groups)]

    def run(self, workers: int, say: Say) -> dict[Path, Manifest]:
        with self.locked(say):
            parts = self.parts()
            if kept := sum(len(written.shards) for part in parts for written in part.record().splits.values()):
                say(f"resuming: {kept:,} shards are already written")
            run_parts(parts, workers, say)
            return self.assemble(say)

    @contextlib.contextmanager
    def locked(self, say: Say) -> Iterator[None]:
        """Checks `out`, and locks the work folder. Cleans up if the block fails."""
        if self.is_done:
            shutil.rmtree(self.work, ignore_errors=True)  # a kill at the very end may have left it
            raise InputError(f"{self.out} already holds prepared data: remove it or choose another --out")
        refuse_occupied(self.out)
        if os.path.ismount(self.out.resolve()) or self.out.resolve() == Path.cwd():
            raise InputError(f"{self.out} cannot be replaced in one step: give --out a new folder inside it")
        self.work.mkdir(parents=True, exist_ok=True)
        with exclusive(self.work, f"another `did prepare` is writing {self.out}"):
            try:
                yield
            except BaseException:
                self.clean_up(say)
                raise

    def clean_up(self, say: Say) -> None:
        """Removes the work folder after a failure, unless it holds shards to resume from."""
        if any(self.work.rglob("*.tar")):
            say(f"the finished shards are kept in {self.work}, and `did prepare` goes on from them")
        else:
            shutil.rmtree(self.work, ignore_errors=True)

    def assemble(self, say: Say) -> dict[Path, Manifest]:
        """Writes the manifests and publishes the folder. Every part must be finished."""
        total = PartRecord(key="")
        for part in self.parts():
            if not (record := part.record()).finished:
                raise InputError(f"{self.work} was changed while it was being written: run the command again")
            total.add(record)
        if total.skipped:
            say(skipped_warning(total.skipped, total.first_skips))
        fraction = self.settings.valid_fraction
        splits = [TRAIN, VALID] if fraction else [TRAIN]
        documents = [total.splits[split].lengths.total() for split in splits]
        if not any(documents):
            raise InputError(f"no documents in {listed(list({source.name: None for source in self.sources}))}")
        if not all(documents):
            shutil.rmtree(self.work / "data")
            side = "none" if documents[0] else "all"
            raise InputError(f"--valid-fraction {fraction:g} takes {side} of {sum(documents):,} documents")
        manifests = [self._manifest(total.splits[split], total.skipped) for split in splits]
        self._check_unknown(manifests, say)

        for split, manifest in zip(splits, manifests, strict=True):
            folder = self.work / "data" / split
            wanted = {*splits, *(shard.name for shard in manifest.shards)}
            for path in folder.iterdir():  # an attempt with other input may have left more
                if path.name not in wanted:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
            self.tokenizer.store_in(folder)
            manifest.write(folder)
            for path in folder.glob("*.json"):
                flush(path)
        publish(self.work / "data", self.out.resolve())
        shutil.rmtree(self.work, ignore_errors=True)
        return {self.out / split: manifest for split, manifest in zip(splits, manifests, strict=True)}

    def _manifest(self, written: Written, skipped: int) -> Manifest:
        return Manifest(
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

    def _check_unknown(self, manifests: list[Manifest], say: Say) -> None:
        unknown = sum(manifest.unknown_tokens for manifest in manifests)
        tokens = sum(manifest.tokens for manifest in manifests)
        found = f"{unknown:,} of {tokens:,} tokens are unknown to the tokenizer {self.tokenizer.info.name}"
        if unknown > min(tokens / 2, 10 + tokens / 100) and not self.settings.allows_unknown:
            if len(manifests[0].shards) == 1:  # too little work to be worth keeping
                shutil.rmtree(self.work / "data")
            raise InputError(f"{found}: choose another, fit one with `did tokenizer`, or add --allow-unknown")
        if unknown:
            say(f"warning: {found}, so their text is lost")

    def save(self, folder: Path) -> None:
        """Saves the preparation and its tokenizer, for Slurm tasks that run later and may have no network."""
        self.tokenizer.store_in(folder)
        content = (self._divided, self.settings, self.tokenizer.info, str(self.out.absolute()))
        replace_text(folder / _SAVED_FILE, json.dumps(_SAVED.dump_python(content)))

    @classmethod
    def load(cls, folder: Path) -> "Preparation":
        sources, settings, info, out = _SAVED.validate_python(json.loads((folder / _SAVED_FILE).read_bytes()))
        return cls(sources, settings, Tokenizer.stored_in(folder, info), Path(out))
