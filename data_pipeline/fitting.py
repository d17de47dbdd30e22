"""Reads the text to which `did tokenizer` fits a vocabulary."""

from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from did_megatron.data_pipeline.contents import messages_of
from did_megatron.data_pipeline.documents import Document, Documents, skipped_warning
from did_megatron.data_pipeline.parts import Settings
from did_megatron.data_pipeline.sources import Source, listed
from did_megatron.errors import InputError, Say


class Corpus:
    """An iterable over documents, which shows its progress and counts what it has read."""

    def __init__(self, sources: Sequence[Source], settings: Settings, say: Say) -> None:
        if settings.content in ("ids", "labelled ids"):
            raise InputError(f"field {settings.read.fields[0]!r} holds token ids, and a tokenizer is fitted to text")
        self._sources = sources
        self._settings = settings
        self._say = say
        self.is_chat = settings.content == "chat"
        self.documents = 0
        self.characters = 0

    def __iter__(self) -> Iterator[Document]:
        parse = self._messages_in if self.is_chat else None
        documents = Documents(self._sources, self._settings.read, self._settings.skips_bad_records, parse)
        size = sum(source.size for source in self._sources)
        with tqdm(total=size, unit="B", unit_scale=True, disable=None, leave=False) as bar:
            for document in documents:
                self.documents += 1
                self.characters += sum(map(len, document))
                bar.update(documents.bytes_read - bar.n)
                yield document
        if documents.skipped:
            self._say(skipped_warning(documents.skipped, documents.first_skips))
        if not self.characters:
            raise InputError(f"no text in {listed([source.name for source in self._sources])}")

    def __str__(self) -> str:
        return f"{self.documents:,} documents of {self.characters:,} characters"

    def _messages_in(self, record: dict[str, Any]) -> list[Document]:
        return [tuple(message.content for message in messages_of(record, self._settings.read))]
