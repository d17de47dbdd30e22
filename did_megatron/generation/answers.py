"""Answers to prompts and in conversations: a sample's text up to a stop string or the end of a turn."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from did_megatron.console import say
from did_megatron.core.config import SamplerSettings
from did_megatron.core.samplers import Generated
from did_megatron.data_pipeline.chat import ChatFormat, Message
from did_megatron.data_pipeline.readers import BadRecord
from did_megatron.errors import InputError
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.templates import Template, checked_text


class Answer(NamedTuple):
    """The text written so far."""

    text: str
    has_ended: bool  # at a stop string, or at the token that ends a turn
    tokens: int  # all that were written
    is_cut: bool = False  # by its cap


class AnswerReader(NamedTuple):
    """Reads the first blank of a sample."""

    chat: ChatFormat | None = None
    stops: tuple[str, ...] = ()

    def read(self, model: InferenceModel, prompt: Template, written: Generated, settings: SamplerSettings) -> Answer:
        blanks, met_cap = model.blanks_of(prompt, written, settings)
        if self.chat:
            text, ends_turn = self.chat.answer_in(blanks[0])
        else:
            text = prompt.fills(blanks, model.tokenizer)[0]
            ends_turn = False
        cuts = [text.index(stop) for stop in self.stops if stop in text]
        has_ended = ends_turn or bool(cuts)
        # A text that grows in any order can have its end while it still lacks earlier tokens.
        is_whole = has_ended and (model.objective.writes_in_order or model.objective.fixed_length)
        tokens = sum(step > 0 for step in written.steps)
        return Answer(text[: min(cuts, default=None)], has_ended, tokens, met_cap and not is_whole)

    def final_prefix(self, answer: Answer) -> str:
        """The start of a left-to-right answer that no later token can change."""
        text = answer.text.rstrip("\ufffd")  # the first bytes of a character
        ends = (*self.stops, self.chat.ending) if self.chat else self.stops
        partial_ends = (size for end in ends for size in range(1, len(end) + 1) if text.endswith(end[:size]))
        return text[: len(text) - max(partial_ends, default=0)]


def chat_prompt(model: InferenceModel, chat: ChatFormat, messages: Sequence[Message]) -> Template:
    try:
        chat.answer_in([])  # refuses a template whose answers cannot be read, before any is written
        return Template.of_tokens(chat.prompt(messages), model.tokenizer)
    except BadRecord as fault:
        raise InputError(str(fault)) from None


def room_for_answer(model: InferenceModel, max_tokens: int | None) -> int:
    """The tokens for which a conversation forgets its oldest turns."""
    return min(max_tokens or model.room // 4, model.room // 2)


class Conversation:
    """Keeps the turns so far, and forgets the oldest when they leave no room for an answer."""

    def __init__(self, model: InferenceModel, settings: SamplerSettings, seed: int, system: str | None) -> None:
        self.turns: list[Message] = []
        self._model = model
        self._settings = settings
        self._seed = seed
        self._system = [] if system is None else [Message("system", checked_text(system, "system message"))]
        self._chat = ChatFormat(model.tokenizer)
        self._answers = 0  # each answer is the seed's next sample

    def answer(self, message: str) -> Iterator[Answer]:
        """Yields the answer as it stands after each step."""
        model = self._model
        asked = Message("user", checked_text(message, "message"))
        wanted = room_for_answer(model, self._settings.max_tokens)
        for forgotten in range(0, len(self.turns) + 1, 2):
            prompt = chat_prompt(model, self._chat, [*self._system, *self.turns[forgotten:], asked])
            if len(prompt) + wanted <= model.room:
                break
        model.check_fits(len(prompt) + 1, "the message, with its chat template and the shortest answer,")
        if forgotten:
            say(f"warning: the oldest {forgotten:,} messages are forgotten, to leave room for an answer")
        batch = model.new_batch()
        (id,) = model.start(batch, [prompt], self._settings, self._seed, self._answers)
        while batch:
            answer = AnswerReader(self._chat).read(model, prompt, batch.step([id])[id], self._settings)
            yield answer
            if answer.has_ended and model.objective.writes_in_order:
                break
        self.turns = [*self.turns[forgotten:], asked, Message("assistant", answer.text)]
        self._answers += 1
