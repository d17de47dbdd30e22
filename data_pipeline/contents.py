"""Checks and encodes each kind of record: text, conversations and token ids."""

import itertools
import json
from collections import Counter
from typing import Any, Literal, NamedTuple

import numpy as np

from did_megatron.data_pipeline import readers
from did_megatron.data_pipeline.chat import ChatFormat, Message, parse_messages
from did_megatron.data_pipeline.documents import Document, texts_of
from did_megatron.data_pipeline.readers import BadRecord, ReadOptions, checked_string, over_the_limit, value_of
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.data_pipeline.shards import Block
from did_megatron.data_pipeline.tokenizer import Tokenizer

Content = Literal["text", "chat", "ids", "labelled ids"]
_TEMPLATE_FIELDS = ("tools", "documents", "chat_template_kwargs")
CHAT_FIELDS = ("system", "system_prompt", *_TEMPLATE_FIELDS)  # read beside a conversation
MASK_FIELDS = ("attention_mask", "labels", "completion_mask", "assistant_masks", "loss_mask")  # read beside ids
IGNORED_LABEL = -100


class Encoded(NamedTuple):
    """A batch of documents as ids."""

    block: Block
    counts: Counter[str]  # of `bytes` of text, and of `unknown` tokens


class TextContent:
    """A text, or a prompt and its response."""

    def __init__(self, options: ReadOptions, tokenizer: Tokenizer) -> None:
        self._options = options
        self._tokenizer = tokenizer

    def documents(self, record: dict[str, Any]) -> list[Document]:
        return texts_of(record, self._options)

    def encode(self, batch: list[Document]) -> Encoded:
        if len(self._options.fields) == 1:
            block = Block(self._tokenizer.encode([text for (text,) in batch], allows_unknown=True), None)
        else:
            block = Block(*self._tokenizer.encode_pairs(batch, allows_unknown=True))
        text = "".join(itertools.chain(*batch))
        return self._counted(block, text, len(text.encode()))

    def split_key(self, documents: list[Document]) -> bytes:
        """The bytes whose hash decides whether a record is held out."""
        return documents[0][0].encode()

    def _counted(self, block: Block, text: str, size: int) -> Encoded:
        ids = Sequences(block.documents.tokens.astype(self._tokenizer.dtype), block.documents.offsets)
        unknown = self._tokenizer.count_unknown(ids.tokens, text)
        return Encoded(Block(ids, block.prompt_lengths), Counter(bytes=size, unknown=unknown))


class ChatContent(TextContent):
    """A conversation. Each assistant turn is a response, and everything before it is its prompt."""

    def __init__(self, options: ReadOptions, tokenizer: Tokenizer) -> None:
        super().__init__(options, tokenizer)
        self._format = ChatFormat(tokenizer)

    def documents(self, record: dict[str, Any]) -> list[Document]:
        try:  # a table holds these fields as strings of JSON
            given = {key: record[key] for key in _TEMPLATE_FIELDS if record.get(key)}
            variables = {key: json.loads(one) if isinstance(one, str) else one for key, one in given.items()}
            variables |= variables.pop("chat_template_kwargs", {})
        except (ValueError, TypeError, RecursionError):
            raise BadRecord(f"one of the fields {', '.join(given)} is not the JSON that a template reads") from None
        return list(self._format.turns(messages_of(record, self._options), variables))

    def encode(self, batch: list[Document]) -> Encoded:
        text = "".join(itertools.chain(*batch))
        size = len(self._format.plain(text).encode())
        return self._counted(Block(*self._format.encode_turns(batch)), self._format.without_markers(text), size)

    def split_key(self, documents: list[Document]) -> bytes:
        return self._format.plain("".join(documents[-1])).encode()


class IdContent(TextContent):
    """Token ids. Shards hold no padding, no BOS at a document's start and no separator at its end."""

    def documents(self, record: dict[str, Any]) -> list[Document]:
        parts = [self._ids(record, field) for field in self._options.fields]
        if len(parts) > 1:
            return [self._trimmed(np.concatenate(parts[:-1]), parts[-1])]
        ids, spans = learned_spans(record, parts[0])
        if starts_with_prompt(spans):
            raise BadRecord("its labels leave out a prompt, and those of the first records did not: put it first")
        return [self._trimmed(ids[: spans[0][1]])]

    def encode(self, batch: list[Document]) -> Encoded:
        prompt_lengths = np.array([len(document[0]) for document in batch]) if len(batch[0]) > 1 else None
        return self._counted(Block(Sequences.of(map(np.concatenate, batch)), prompt_lengths), "", 0)

    def split_key(self, documents: list[Document]) -> bytes:
        return documents[0][0].tobytes()

    def _ids(self, record: dict[str, Any], field: str) -> np.ndarray:
        ids = value_of(record, field, self._options)
        info = self._tokenizer.info
        if not isinstance(ids, list) or not set(map(type, ids)) <= {int}:
            raise BadRecord(f"field {field!r} must be a list of token ids, as in the first records")
        if ids and not 0 <= min(ids) <= max(ids) < info.vocab_size:
            raise BadRecord(
                f"field {field!r} has ids from {min(ids)} to {max(ids)}, and the tokenizer {info.name} has 0 to "
                f"{info.vocab_size - 1}: name the one that made them with --tokenizer"
            )
        return np.array(ids, self._tokenizer.dtype)

    def _trimmed(self, *given: np.ndarray) -> Document:
        info = self._tokenizer.info
        # A padding id that is also the separator is kept between a prompt and its response.
        inner = {info.pad} - {info.bos, info.separator}
        parts = [_stripped(part, inner, inner) for part in given]
        parts[0] = _stripped(parts[0], {info.pad, info.bos}, set())
        parts[-1] = _stripped(parts[-1], set(), {info.pad, info.separator})
        return tuple(parts)


class LabelledIdContent(IdContent):
    """Token ids with labels. Each learned span is a response, and everything before it is its prompt."""

    def documents(self, record: dict[str, Any]) -> list[Document]:
        ids, spans = learned_spans(record, self._ids(record, self._options.fields[0]))
        if sum(stop for _, stop in spans) > readers.MAX_DOCUMENT_CHARACTERS:
            raise over_the_limit(", where each span of labels counts with everything before it")
        return [self._trimmed(ids[:start], ids[start:stop]) for start, stop in spans]

    def split_key(self, documents: list[Document]) -> bytes:
        return np.concatenate(documents[-1]).tobytes()


CONTENTS = {"text": TextContent, "chat": ChatContent, "ids": IdContent, "labelled ids": LabelledIdContent}


def messages_of(record: dict[str, Any], options: ReadOptions) -> list[Message]:
    """A record's conversation, with its system message. If it has several fields, only the last is learned."""
    *given, last = (parse_messages(value_of(record, field, options)) for field in options.fields)
    messages = [message._replace(is_learned=False) for message in itertools.chain(*given)] + last
    # As in LLaMA-Factory, a system message among the turns wins over the field.
    if (system := record.get("system") or record.get("system_prompt")) and messages[0].role != "system":
        messages.insert(0, Message("system", checked_string(system, "the system message")))
    return messages


def learned_spans(record: dict[str, Any], ids: np.ndarray) -> tuple[np.ndarray, list[list[int]]]:
    """A row's ids without those that its attention mask hides, and the start and stop of each span to learn."""
    masks = {}
    for field in (field for field in MASK_FIELDS if isinstance(record.get(field), list)):
        if len(values := record[field]) != len(ids) or not set(map(type, values)) <= {int, bool, float}:
            raise BadRecord(f"field {field!r} must have a number for each of the {len(ids):,} token ids")
        masks[field] = np.array(values) != (IGNORED_LABEL if field == "labels" else 0)
    is_real = masks.pop("attention_mask", np.ones(len(ids), bool))
    if "labels" in masks and (is_real & masks["labels"] & (np.array(record["labels"]) != ids)).any():
        raise BadRecord(f"each of its labels must be the token id at that place, not shifted, or {IGNORED_LABEL}")
    is_learned = np.logical_and.reduce([is_real, *masks.values()])[is_real]
    if masks and not is_learned.any():
        raise BadRecord(f"its {' and '.join(masks)} leave no token to learn")
    spans = np.flatnonzero(np.diff(is_learned, prepend=False, append=False)).reshape(-1, 2).tolist()
    return ids[is_real], spans or [[0, 0]]


def starts_with_prompt(spans: list[list[int]]) -> bool:
    return spans[-1][0] > 1  # transformers never learns a row's first token, whatever its label


def _stripped(ids: np.ndarray, at_start: set[Any], at_end: set[Any]) -> np.ndarray:
    start = next((place for place, token in enumerate(ids) if token not in at_start), len(ids))
    stop = next((len(ids) - place for place, token in enumerate(ids[::-1]) if token not in at_end), 0)
    return ids[start:stop]
