"""Runs a chat template as transformers does, in Jinja's sandbox, with limits on its time and its output."""

import json
import re
import time
from collections.abc import Sized
from datetime import datetime
from typing import Any

from jinja2 import TemplateError, nodes, pass_context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from did_megatron.errors import InputError, first_line

MAX_SECONDS = 2  # of one core, for one conversation
MAX_CHARACTERS = 2**25
# transformers' `generation` tag only marks the turns to learn, so it is replaced by `if true`.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """Checks the size of a repeat or a power before computing it."""
        for value, times in ((left, right), (right, left)):
            if isinstance(times, int) and (operator == "**" or isinstance(value, Sized)):
                _limited(context, range(times * (len(value) if isinstance(value, Sized) else 2**10)))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        _limited(context, max((*arguments, *options.values()), key=_size, default=None))
        return super().call(context, function, *arguments, **options)


class ChatTemplate:
    """A compiled template. Exceeding a limit raises InputError. The template itself may raise any other error."""

    def __init__(self, source: str) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        sandbox.filters |= {"tojson": _to_json, "limited": _limited}
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        source = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
        try:
            tree = sandbox.parse(source)
            # Only loops, assignments and calls can make a template run long or grow a value.
            for node in list(tree.find_all((nodes.For, nodes.Assign))):
                part = "iter" if isinstance(node, nodes.For) else "node"
                setattr(node, part, nodes.Filter(getattr(node, part), "limited", [], [], None, None, lineno=1))
            tree.set_environment(sandbox)
            self._template = sandbox.from_string(tree, {"tools": None, "documents": None})
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise InputError(f"the tokenizer's chat template is not valid Jinja: {first_line(error)}") from None

    def render(self, variables: dict[str, Any]) -> str:
        variables = variables | {"_deadline": time.thread_time() + MAX_SECONDS}
        pieces = []
        size = 0
        for piece in self._template.generate(variables):
            pieces.append(piece)
            if (size := size + len(piece)) > MAX_CHARACTERS:
                _limited(variables, range(size))
        return "".join(pieces)


@pass_context
def _limited(context: Any, value: Any) -> Any:
    if time.thread_time() > context["_deadline"]:
        raise InputError(f"the chat template ran past its limit of {MAX_SECONDS} s for a conversation")
    if _size(value) > MAX_CHARACTERS:
        raise InputError(f"the chat template wrote past its limit of {MAX_CHARACTERS:,} characters")
    return value


def _size(value: Any) -> int:
    return value.bit_length() * 2**8 if isinstance(value, int) else len(value) if isinstance(value, Sized) else 0


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> None:
    raise TemplateError(message)
