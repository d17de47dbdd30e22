"""What records hold: text, conversations or token ids. Each kind is checked and encoded in its own way."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from did_megatron.data_pipeline.chat import ChatFormat, parse_messages
from did_megatron.data_pipeline.documents import Document, first_values, texts_of, value_of
from did_megatron.data_pipeline.readers import BadRecord, ReadOptions
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.data_pipeline.shards import Block
from did_megatron.data_pipeline.sources import Source
from did_megatron.data_pipeline.tokenizer import Tokenizer

Content = Literal["text", "chat", "ids"]
_USUAL_FIELDS = ("text", "messages", "conversations", "input_ids", "tokens")


def find_content(sources: Sequence[Source], options: ReadOptions, may_choose: bool) -> tuple[Content, ReadOptions]:
    """Tells from the first records what all hold and, with `may_choose`, which of the usual fields holds it."""
    for fields in [(field,) for field in _USUAL_FIELDS] if may_choose else [options.fields]:
        chosen, found = dataclasses.replace(options, fields=fields), None
        for value in first_values(sources, chosen):
            if isinstance(value, str) and fields == options.fields:
                return "text", options
            if isinstance(value, list) and value:
                found = found or value
        if found and isinstance(found[0], dict) and len(fields) == 1:
            return "chat", chosen
        if found and isinstance(found[0], int):
            return "ids", chosen
    return "text", options


class TextContent:
    """A text, or a prompt and its response."""

    def __init__(self, options: ReadOptions, tokenizer: Tokenizer) -> None:
        self._options, self._tokenizer = options, tokenizer

    def documents(self, record: dict[str, Any]) -> list[Document]:
        return texts_of(record, self._options)

    def encode(self, batch: list[Document]) -> tuple[Block, int]:
        """The documents' ids, and their bytes as text."""
        texts = [text for document in batch for text in document]
        return self._block(self._tokenizer.encode(texts)), sum(len(text.encode()) for text in texts)

    def identity(self, document: Document) -> bytes:
        """What decides whether a record is held out, given its first document."""
        return document[0].encode()

    def _block(self, parts: Sequences) -> Block:
        if len(self._options.fields) == 1:
            return Block(parts, None)
        return Block(Sequences(parts.tokens, parts.offsets[::2]), parts.lengths[::2])

    def _as_stored(self, rows: list[Any]) -> Sequences:
        joined = Sequences.of(rows)
        return Sequences(joined.tokens.astype(self._tokenizer.dtype), joined.offsets)


class ChatContent(TextContent):
    """A conversation, of which each assistant turn is a response to all that came before it."""

    def __init__(self, options: ReadOptions, tokenizer: Tokenizer) -> None:
        super().__init__(options, tokenizer)
        self._format = ChatFormat(tokenizer)

    def documents(self, record: dict[str, Any]) -> list[Document]:
        return list(self._format.turns(parse_messages(value_of(record, self._options.fields[0], self._options))))

    def encode(self, batch: list[Document]) -> tuple[Block, int]:
        rows, prompt_lengths = zip(*self._format.encode_turns(batch), strict=True)
        size = sum(len(self._format.plain(text).encode()) for text in itertools.chain(*batch))
        return Block(self._as_stored(list(rows)), np.array(prompt_lengths)), size

    def identity(self, document: Document) -> bytes:
        return self._format.plain(document[0]).encode()


class IdContent(TextContent):
    """Token ids. Shards hold no BOS at a document's start and no separator at its end, so those are dropped."""

    def documents(self, record: dict[str, Any]) -> list[Document]:
        info, parts = self._tokenizer.info, [self._ids(record, field) for field in self._options.fields]
        parts[0] = parts[0][parts[0][:1] == [info.bos] :]
        parts[-1] = parts[-1][: -1 if parts[-1][-1:] == [info.separator] else None]
        return [tuple(np.array(part, self._tokenizer.dtype) for part in parts)]

    def encode(self, batch: list[Document]) -> tuple[Block, int]:
        return self._block(self._as_stored(list(itertools.chain(*batch)))), 0

    def identity(self, document: Document) -> bytes:
        return document[0].tobytes()

    def _ids(self, record: dict[str, Any], field: str) -> list[int]:
        ids, info = value_of(record, field, self._options), self._tokenizer.info
        if not isinstance(ids, list) or not set(map(type, ids)) <= {int}:
            raise BadRecord(f"field {field!r} must be a list of token ids, as in the first records")
        if ids and not 0 <= min(ids) <= max(ids) < info.vocab_size:
            raise BadRecord(
                f"field {field!r} has ids from {min(ids)} to {max(ids)}, and the tokenizer {info.name} has 0 to "
                f"{info.vocab_size - 1}: name the one that made them with --tokenizer"
            )
        return ids


CONTENTS = {"text": TextContent, "chat": ChatContent, "ids": IdContent}
