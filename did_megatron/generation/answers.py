"""What a sample says as an answer: its text up to a stop string or the end of a chat turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from did_megatron.core.batch import FREE
from did_megatron.core.config import SamplerSettings
from did_megatron.core.samplers import Generated
from did_megatron.data_pipeline.chat import ChatFormat, Message
from did_megatron.data_pipeline.readers import BadRecord
from did_megatron.errors import InputError
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.templates import Template


class Answer(NamedTuple):
    """The text written so far."""

    text: str
    has_ended: bool  # at a stop string, or at the token that ends a turn
    tokens: int  # all that were written
    is_cut: bool = False  # by its cap


@dataclass(frozen=True)
class AnswerReader:
    """Reads the first blank of a sample."""

    chat: ChatFormat | None = None
    stops: tuple[str, ...] = ()

    def read(self, model: InferenceModel, prompt: Template, written: Generated, settings: SamplerSettings) -> Answer:
        met_cap = model.met_cap(prompt, written, settings)
        if self.chat:
            tokens, roles = model.without_cut_characters(written) if met_cap else (written.tokens, written.roles)
            new = [token for token, role in zip(tokens, roles, strict=True) if role == FREE]
            text, has_ended = self.chat.answer_in(new)
        else:
            text, has_ended = model.sample_of(prompt, written, settings).fills[0], False
        cuts = [place for stop in self.stops if (place := text.find(stop)) >= 0]
        has_ended = has_ended or bool(cuts)
        # A text that grows in any order can have its end while it still lacks tokens before that.
        is_whole = has_ended and (model.objective.is_autoregressive or model.objective.fixed_length)
        return Answer(text[: min(cuts, default=None)], has_ended, written.roles.count(FREE), met_cap and not is_whole)

    def settled(self, answer: Answer) -> str:
        """The start of a left-to-right answer that no later token can change."""
        text = answer.text.rstrip("\ufffd")  # the first bytes of a character
        ends = (*self.stops, self.chat.ending) if self.chat else self.stops
        held = (size for end in ends for size in range(1, len(end) + 1) if text.endswith(end[:size]))
        return text[: len(text) - max(held, default=0)]


def chat_prompt(model: InferenceModel, chat: ChatFormat, messages: Sequence[Message]) -> Template:
    try:
        chat.answer_in([])  # a template whose answers cannot be read is refused before any is written
        return Template.of_tokens(chat.prompt(messages), model.tokenizer)
    except BadRecord as fault:
        raise InputError(str(fault)) from None
