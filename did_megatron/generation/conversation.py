"""A conversation with a model, one answer at a time."""

from collections.abc import Iterator

from did_megatron.core.config import SamplerSettings
from did_megatron.data_pipeline.chat import ChatFormat, Message
from did_megatron.errors import Say
from did_megatron.generation.answers import Answer, AnswerReader, chat_prompt
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.templates import Template, checked_text


class Conversation:
    """Keeps the turns so far, and forgets the oldest when they leave no room for an answer."""

    def __init__(
        self, model: InferenceModel, settings: SamplerSettings, seed: int, system: str | None, say: Say
    ) -> None:
        self._model, self._settings, self._seed, self._say = model, settings, seed, say
        self._chat, self._answers, self._turns = ChatFormat(model.tokenizer), 0, list[Message]()
        self._system = [] if system is None else [Message("system", checked_text(system, "system message"))]

    def clear(self) -> None:
        self._turns = []

    def answer(self, message: str) -> Iterator[Answer]:
        """Yields the answer as it stands after each step."""
        model, asked = self._model, Message("user", checked_text(message, "message"))
        prompt, sampler = self._prompt_for(asked), model.new_batch()
        (id,) = model.start(sampler, [prompt], self._settings, self._seed, self._answers)
        while sampler:
            texts = sampler.step([id])
            answer = AnswerReader(self._chat).read(model, prompt, texts[id], self._settings)
            yield answer
            if answer.has_ended and model.objective.is_autoregressive:
                break
        self._turns += [asked, Message("assistant", answer.text)]
        self._answers += 1

    def _prompt_for(self, asked: Message) -> Template:
        model = self._model
        wanted = min(self._settings.max_tokens or model.room // 4, model.room // 2)
        for forgotten in range(0, len(self._turns) + 1, 2):
            prompt = chat_prompt(model, self._chat, [*self._system, *self._turns[forgotten:], asked])
            if len(prompt) + wanted <= model.room:
                break
        model.check_fits(len(prompt) + 1, "the message, with its chat template and the shortest answer,")
        if forgotten:
            self._say(f"warning: the oldest {forgotten:,} messages are forgotten, to leave room for an answer")
            del self._turns[:forgotten]
        return prompt
