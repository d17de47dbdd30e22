"""Turns conversations into token ids through a chat template, as transformers does."""

import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from did_megatron.data_pipeline import readers
from did_megatron.data_pipeline.chat_templates import ChatTemplate
from did_megatron.data_pipeline.readers import BadRecord, checked_string, over_the_limit
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.data_pipeline.tokenizer import Tokenizer, common_start
from did_megatron.errors import InputError, first_line

MAX_MESSAGES = 1000
# The separator is the one special id that every tokenizer has, so no message can forge the end of a turn.
DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] + '\\n' + message['content'] + eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"
)
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
}
_IN_SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}
_WEIGHTS = {None: True, 0: False, 1: True, "0": False, "1": True, "0.0": False, "1.0": True}


class Message(NamedTuple):
    """One turn of a conversation."""

    role: str  # system, user or assistant
    content: str
    is_learned: bool = True
    fields: Mapping[str, Any] = {}  # every field of the original message, for the template to read


def parse_messages(value: Any) -> list[Message]:
    """Reads a list of `role` and `content`, or of ShareGPT's `from` and `value`."""
    if not isinstance(value, list) or not value:
        raise BadRecord("a conversation must be a list of one or more messages")
    if len(value) > MAX_MESSAGES:
        raise BadRecord(f"the conversation is over the limit of {MAX_MESSAGES:,} messages")
    return [_message(item, f"message {number}") for number, item in enumerate(value, 1)]


def _message(item: Any, what: str) -> Message:
    if not isinstance(item, dict):
        raise BadRecord(f"{what} must be an object with a role and a content")
    role, content = (item.get(key) for key in (("role", "content") if item.get("role") else ("from", "value")))
    if item.get("tool_calls") or item.get("function_call"):
        raise BadRecord(f"{what} calls a tool, and only text is supported")
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise BadRecord(f"{what} has the role {str(role)[:40]!r}, which is not one of {', '.join(_ROLES)}")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(checked_string(part.get("text"), f"a part of {what}") for part in content)
    role = _ROLES[role.strip().lower()]
    weight = item.get("weight")
    if role == "assistant" and (isinstance(weight, list | dict) or weight not in _WEIGHTS):
        raise BadRecord(f"{what} has the weight {str(weight)[:40]!r}, and a turn's weight must be 0 or 1")
    fields = {key: value for key, value in item.items() if value is not None}
    if reasons := [fields[key] for key in REASONING_FIELDS if key in fields]:  # under both names, as in transformers
        fields = {"thinking": reasons[0]} | fields | {"reasoning_content": reasons[0]}
    is_learned = role == "assistant" and _WEIGHTS[weight]
    return Message(role, checked_string(content, f"the content of {what}"), is_learned, fields)


class ChatFormat:
    """A tokenizer's chat template, or the default one.

    Only the template can write a special token. While it runs, a special token that a message spells out is hidden
    behind a placeholder. Afterwards the template's special tokens become secret aliases, which alone encode as special.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        backend = tokenizer.standalone_backend()
        ends = {"bos_token": tokenizer.info.bos, "eos_token": tokenizer.info.separator}
        self._names = {name: backend.id_to_token(index) for name, index in ends.items()}
        source = tokenizer.info.chat_template or DEFAULT_TEMPLATE
        self._template = ChatTemplate(source)
        self._reads_sharegpt = "content" not in source
        self._special = {index: token for index, token in backend.get_added_tokens_decoder().items() if token.special}
        self._ids = {token.content: index for index, token in self._special.items()}
        self._marker = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))))
        self._secret = f"@{secrets.token_hex(12)}"
        self._aliased = re.compile(rf"{self._secret}\[(\d+)\]")
        self._hidden = re.compile(rf"{self._secret}\((\d+)\)")
        self._mark = f"answer{self._secret[1:]}"  # stands for an answer, to find where the template puts it
        self._encoder, self._real_ids = tokenizer.with_aliases({self._alias(index): index for index in self._special})

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids that an answer follows. They start with a BOS only if the template writes one."""
        return self._real_ids[self._encoder.encode([self._render(messages, True, {})]).tokens].tolist()

    def turns(self, messages: Sequence[Message], variables: dict[str, Any]) -> list[tuple[str, str]]:
        """The generation prompt and the rendered text of each turn to learn, for `encode_turns`."""
        turns = []
        room = readers.MAX_DOCUMENT_CHARACTERS
        for index in (index for index, one in enumerate(messages) if one.role == "assistant" and one.is_learned):
            prompt = self._render(messages[:index], True, variables)
            whole = self._render(messages[: index + 1], False, variables)
            if (room := room - len(whole)) < 0:
                raise over_the_limit(", where each assistant turn counts with all before it")
            if whole.startswith(prompt):
                turns.append((prompt, whole[len(prompt) :]))
                continue
            # The generation prompt opens a thinking tag, or the template moves a message once it is answered.
            head = self._render([*messages[:index], Message("assistant", self._mark)], False, variables)
            head = head.partition(self._mark)[0].removesuffix(self._frame[0])
            turn = whole[common_start(list(head), list(whole)) :]
            written = (turn[:size] for size in range(64, 1, -1) if prompt.endswith(turn[:size]))
            turns.append((prompt, turn.removeprefix(next(written, ""))))
        if not turns:
            raise BadRecord("the conversation has no assistant turn to learn")
        return turns

    def encode_turns(self, turns: Sequence[Sequence[str]]) -> tuple[Sequences, np.ndarray]:
        """Each turn's ids without a leading BOS, and how many are its prompt's."""
        wholes, given = self._encoder.encode_pairs(turns, allows_unknown=True)
        rows = [self._real_ids[wholes[index]] for index in range(len(turns))]
        has_bos = [row[:1].tolist() == [self._tokenizer.info.bos] for row in rows]
        return Sequences.of(row[bos:] for row, bos in zip(rows, has_bos, strict=True)), (given - has_bos).clip(0)

    def plain(self, text: str) -> str:
        """Rendered text as transformers would show it."""
        return self._aliased.sub(self._spelling, text)

    def without_markers(self, text: str) -> str:
        return self._aliased.sub("", text)

    def answer_in(self, tokens: list[int]) -> tuple[str, bool]:
        """The message in the tokens that follow a prompt, and whether they reach a token that ends a turn."""
        before, after, _ = self._frame
        cuts = [tokens.index(token) for token in self.end_tokens if token in tokens]
        text = self._tokenizer.decode(tokens[: min(cuts, default=None)])
        before = self.without_markers(before)
        return "" if before.startswith(text) else text.removeprefix(before).removesuffix(after), bool(cuts)

    @property
    def end_tokens(self) -> list[int]:
        """The ids that end a turn."""
        return [token for token in (self._frame[2], *self._tokenizer.info.stops) if token is not None]

    @property
    def ending(self) -> str:
        """The text that the template puts after an answer, before any special token."""
        return self._frame[1]

    @functools.cached_property
    def _frame(self) -> tuple[str, str, int | None]:
        """The text that the template puts before and after an answer, and the special token that follows, if any."""
        asked = Message("user", f"question{self._secret[1:]}")
        prompt = self._render([asked], True, {})
        head, mark, after = self._render([asked, Message("assistant", self._mark)], False, {}).partition(self._mark)
        if not mark or asked.content not in prompt:
            raise InputError("the chat template does not print the text of a message, from `content` or from `value`")
        after, *rest = self._aliased.split(after)
        return head[len(prompt) :] if head.startswith(prompt) else "", after, int(rest[0]) if rest else None

    def _alias(self, index: int) -> str:
        return f"{self._secret}[{index}]"

    def _spelling(self, match: re.Match[str]) -> str:
        return self._special[int(match[1])].content

    def _hide(self, value: Any) -> Any:
        """Replaces every special token that is spelled out in a user's value with a placeholder."""
        if isinstance(value, dict):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        if isinstance(value, str):
            return self._marker.sub(lambda match: f"{self._secret}({self._ids[match[0]]})", value)
        return list(map(self._hide, value)) if isinstance(value, list) else value

    def _for_template(self, message: Message) -> dict[str, Any]:
        fields = {**message.fields, "role": message.role, "content": message.content}
        if self._reads_sharegpt:
            fields |= {"from": _IN_SHAREGPT[message.role], "value": message.content}
        return fields

    def _render(self, messages: Sequence[Message], asks_for_answer: bool, variables: dict[str, Any]) -> str:
        try:
            given = self._hide(variables | {"messages": list(map(self._for_template, messages))})
            text = self._template.render(given | self._names | {"add_generation_prompt": asks_for_answer})
            text.encode()  # a field may hold half of a character
        except InputError:
            raise
        except Exception as error:  # a template can raise anything
            raise BadRecord(f"the chat template refuses the conversation: {first_line(error)}") from None
        text = self._marker.sub(lambda match: self._alias(self._ids[match[0]]), text)
        return self._hidden.sub(self._spelling, text)
