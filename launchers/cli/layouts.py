"""Infers from its first records what a corpus holds, and which fields to read if no flag names them."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from did_megatron.console import say
from did_megatron.data_pipeline.chat import REASONING_FIELDS
from did_megatron.data_pipeline.contents import CHAT_FIELDS, MASK_FIELDS, Content, learned_spans, starts_with_prompt
from did_megatron.data_pipeline.documents import open_source, read_records
from did_megatron.data_pipeline.readers import BadRecord, ReadOptions, path_to, value_of
from did_megatron.data_pipeline.sources import FORMATS_WITHOUT_FIELDS, Source
from did_megatron.errors import InputError, OutageError

_PEEKED = 100  # records
# In order of preference.
_LAYOUTS = (
    *((field,) for field in ("text", "messages", "conversations", "conversation", "input_ids", "tokens")),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
)
# These optional fields become part of a pair's prompt.
_BEFORE_PROMPT = ("system", "system_prompt")
_AFTER_PROMPT = ("input", "context")


class FirstRecords:
    """The first records of a corpus, with every field that a known layout uses. Errors wait for the real read."""

    def __init__(self, sources: Sequence[Source], options: ReadOptions) -> None:
        known = (*itertools.chain(*_LAYOUTS), *_AFTER_PROMPT, *CHAT_FIELDS, *MASK_FIELDS, "history")
        fields = tuple(dict.fromkeys((*options.fields, *known)))
        self._options = options
        peeking = replace(options, fields=fields, optional=fields, is_peek=True)
        self._records = list(itertools.islice(_records(sources, peeking), _PEEKED))

    def content(self, may_choose: bool) -> tuple[Content, ReadOptions]:
        """The kind of content, and how to read it. `may_choose` allows any known layout to set the fields."""
        for fields in _LAYOUTS if may_choose else [self._options.fields]:
            options = replace(self._options, fields=fields)
            if not (values := self._values(fields[0])) or not self._values(fields[-1]):
                continue
            item = next((value[0] for value in values if value and isinstance(value, list)), None)
            if any(isinstance(value, str) for value in values) and (fields == ("text",) or len(fields) > 1):
                return "text", self._for_text(options, may_choose)
            if isinstance(item, dict):
                return "chat", replace(options, optional=CHAT_FIELDS)
            if isinstance(item, int) and len(fields) > 1:
                return "ids", options
            if isinstance(item, int) or (item is not None and fields == ("input_ids",)):
                is_labelled = any(_has_a_prompt(record, options) for record in self._records)
                return "labelled ids" if is_labelled else "ids", replace(options, optional=MASK_FIELDS)
        return "text", self._options

    def unprinted_by(self, template: str, options: ReadOptions) -> list[str]:
        """The fields of these conversations that a chat template never reads."""
        turns = (turn for value in self._values(options.fields[-1]) if isinstance(value, list) for turn in value)
        has_reasoning = any(turn.get(key) for turn in turns if isinstance(turn, dict) for key in REASONING_FIELDS)
        unread = [key for key in ("tools", "documents") if key not in template and any(self._values(key))]
        if has_reasoning and "reasoning" not in template and "thinking" not in template:
            unread.append("the answers' reasoning")
        return unread

    def _for_text(self, options: ReadOptions, may_choose: bool) -> ReadOptions:
        first, *others = options.fields
        if others and may_choose:
            if any(self._values("history")):
                raise InputError("these pairs have a `history` of earlier turns: save them as conversations")
            fields = (*_BEFORE_PROMPT, first, *_AFTER_PROMPT, *others)
            say(f"reading pairs: {' + '.join(filter(self._values, fields[:-1]))} as the prompt, then {others[0]}")
            return replace(options, fields=fields, optional=_BEFORE_PROMPT + _AFTER_PROMPT)
        prompt_parts = (*_BEFORE_PROMPT, *_AFTER_PROMPT, "history") if others else ()
        if unread := [field for field in prompt_parts if field not in options.fields and any(self._values(field))]:
            say(f"warning: {', '.join(unread)} will not be read; --prompt-field may be given for each part of a prompt")
        if may_choose and any(isinstance(labels, list) and -100 in labels for labels in self._values("labels")):
            raise InputError("these records have a text, and ids with labels: give --text-field text or input_ids")
        return replace(options, optional=tuple(filter(self._values, others[:-1])))

    def _values(self, field: str) -> list[Any]:
        return [value_of(record, field, self._options) for record in self._records if path_to(field, record)]


def _has_a_prompt(record: dict[str, Any], options: ReadOptions) -> bool:
    with contextlib.suppress(BadRecord, TypeError, ValueError):
        return starts_with_prompt(learned_spans(record, np.array(value_of(record, options.fields[0], options)))[1])
    return False


def _records(sources: Sequence[Source], options: ReadOptions) -> Iterator[dict[str, Any]]:
    try:
        for source in itertools.takewhile(lambda source: source.format not in FORMATS_WITHOUT_FIELDS, sources):
            with open_source(source) as file:
                # A bad record counts as one, so that a file of only bad records is not read to its end.
                yield from (one if isinstance(one, dict) else {} for _, one in read_records(file, source, options))
    except OutageError:
        raise
    except InputError:
        return
