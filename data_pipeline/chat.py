"""Conversations as token ids, through a Jinja chat template as in transformers."""

import functools
import json
import re
import secrets
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from did_megatron.data_pipeline import readers
from did_megatron.data_pipeline.readers import BadRecord, checked_string, over_the_limit
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError, first_line

MAX_MESSAGES = 1000
# The separator is the one special id that every tokenizer has, so no message can forge the end of a turn.
DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] + '\\n' + message['content'] + eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"
)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
}
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class Message(NamedTuple):
    """One turn of a conversation."""

    role: str  # system, user or assistant
    content: str
    is_learned: bool = True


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
    if not isinstance(role, str) or role.lower() not in _ROLES:
        raise BadRecord(f"{what} has the role {str(role)[:40]!r}, which is not one of {', '.join(_ROLES)}")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(checked_string(part.get("text"), f"a part of {what}") for part in content)
    return Message(_ROLES[role.lower()], checked_string(content, f"the content of {what}"), item.get("weight") != 0)


class ChatFormat:
    """A tokenizer's chat template, or the default. Only the template can write a special token, and no message can."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, backend = tokenizer, tokenizer.standalone_backend()
        ends = {"bos_token": tokenizer.info.bos, "eos_token": tokenizer.info.separator}
        self._names = {name: backend.id_to_token(index) for name, index in ends.items()}
        self._template = _compiled(tokenizer.info.chat_template or DEFAULT_TEMPLATE)
        self._special = {index: token for index, token in backend.get_added_tokens_decoder().items() if token.special}
        self._ids = {token.content: index for index, token in self._special.items()}
        self._marker = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))))
        # A special token gets an alias that no text holds. The backend splits at it just as it would at the token.
        self._secret = f"@{secrets.token_hex(12)}"
        self._aliased = re.compile(rf"{self._secret}\[(\d+)\]")
        self._hidden = re.compile(rf"{self._secret}\((\d+)\)")  # a message's, while the template runs
        self._encoder, self._real_ids = tokenizer.with_aliases({self._alias(index): index for index in self._special})

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids that an answer follows, without a leading BOS."""
        return self._encode([self._render(messages, True)])[0]

    def turns(self, messages: Sequence[Message]) -> list[tuple[str, str]]:
        """For each assistant turn, all that comes before it and the turn itself, as text for `encode_turns`."""
        learned = [
            index for index, message in enumerate(messages) if message.role == "assistant" and message.is_learned
        ]
        if not learned:
            raise BadRecord("the conversation has no assistant turn to learn")
        turns, room = [], readers.MAX_DOCUMENT_CHARACTERS
        for index in learned:
            prompt, whole = self._render(messages[:index], True), self._render(messages[: index + 1], False)
            if (room := room - len(whole)) < 0:
                raise over_the_limit(", where each assistant turn counts with all before it")
            if not whole.startswith(prompt):
                raise BadRecord(f"the chat template's prompt for message {index + 1} is not how it starts that turn")
            turns.append((prompt, whole[len(prompt) :]))
        return turns

    def encode_turns(self, turns: Sequence[tuple[str, ...]]) -> list[tuple[list[int], int]]:
        """Each turn's ids, and how many are its prompt's. A token that spans the boundary is learned."""
        prompts, wholes = self._encode([prompt for prompt, _ in turns]), self._encode(list(map("".join, turns)))
        return [(whole, _common_start(prompt, whole)) for prompt, whole in zip(prompts, wholes, strict=True)]

    def plain(self, text: str) -> str:
        """Rendered text as transformers would show it."""
        return self._aliased.sub(self._spelling, text)

    def answer_in(self, tokens: list[int]) -> tuple[str, bool]:
        """The message in the tokens that follow a prompt, and whether they reach the token that ends a turn."""
        before, after, end = self._frame
        text = self._tokenizer.decode(tokens[: tokens.index(end)] if end in tokens else tokens)
        return "" if before.startswith(text) else text.removeprefix(before).removesuffix(after), end in tokens

    @property
    def ending(self) -> str:
        """The text that the template puts after an answer, before any special token."""
        return self._frame[1]

    @functools.cached_property
    def _frame(self) -> tuple[str, str, int | None]:
        """The text that the template puts before and after an answer, and the special token that follows, if any."""
        mark = f"answer{self._secret[1:]}"
        ((_, turn),) = self.turns([Message("user", "?"), Message("assistant", mark)])
        before, _, after = turn.partition(mark)
        after, *rest = self._aliased.split(after)
        return self._aliased.sub("", before), after, int(rest[0]) if rest else None

    def _alias(self, index: int) -> str:
        return f"{self._secret}[{index}]"

    def _spelling(self, match: re.Match[str]) -> str:
        return self._special[int(match[1])].content

    def _render(self, messages: Sequence[Message], asks_for_answer: bool) -> str:
        def hide(match: re.Match[str]) -> str:
            return f"{self._secret}({self._ids[match[0]]})"

        turns = [{"role": role, "content": self._marker.sub(hide, content)} for role, content, _ in messages]
        pieces, room = [], 8 * readers.MAX_DOCUMENT_CHARACTERS
        try:
            for piece in self._template.generate(messages=turns, add_generation_prompt=asks_for_answer, **self._names):
                pieces.append(piece)
                if (room := room - len(piece)) < 0:
                    raise over_the_limit()
        except Exception as error:  # a template can raise anything
            raise BadRecord(f"the chat template refuses the conversation: {first_line(error)}") from None
        text = self._marker.sub(lambda match: self._alias(self._ids[match[0]]), "".join(pieces))
        return self._hidden.sub(self._spelling, text)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        encoded = self._encoder.encode(texts)
        rows = (self._real_ids[encoded[index]].tolist() for index in range(len(texts)))
        return [row[row[:1] == [self._tokenizer.info.bos] :] for row in rows]


def _common_start(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


def _compiled(source: str) -> Any:
    """A template in Jinja's sandbox, with the settings and helpers that transformers gives one."""
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> None:
        raise TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    helpers = {"raise_exception": raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
    # transformers' tag marks the turns to learn, and renders what it holds.
    source = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
    try:
        return sandbox.from_string(source, helpers | {"tools": None, "documents": None})
    except (TemplateError, RecursionError, SyntaxError) as error:
        raise InputError(f"the tokenizer's chat template is not valid Jinja: {first_line(error)}") from None
