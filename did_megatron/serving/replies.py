"""Turns a request's samples into OpenAI's objects, whole or in chunks, or into our stream of insertions."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from did_megatron.core.config import SamplerSettings
from did_megatron.core.samplers import Generated
from did_megatron.generation.answers import Answer, AnswerReader
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.templates import Template
from did_megatron.generation.trace import spans_of
from did_megatron.serving.requests import OpenAiRequest

Texts = dict[int, Generated]
Json = dict[str, Any]


def _usage(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _reason(is_cut: bool) -> str:
    return "length" if is_cut else "stop"


class Completion:
    """The reply of /v1/completions or, with a reader of chat, of /v1/chat/completions."""

    def __init__(
        self, model: InferenceModel, name: str, request: OpenAiRequest, prompts: list[Template], reader: AnswerReader
    ) -> None:
        self.templates = [prompt for prompt in prompts for _ in range(request.n)]
        self.settings: SamplerSettings = request.settings(model)
        self._model, self._request, self._reader, self._prompt_tokens = model, request, reader, sum(map(len, prompts))
        prefix = "chatcmpl" if reader.chat else "cmpl"
        self._header = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        self._sent: dict[int, int] = {}  # characters of each choice

    def has_ended(self, index: int, text: Generated) -> bool:
        return self._answer(index, text).has_ended

    def whole(self, texts: Texts) -> Json:
        answers = {index: self._answer(index, text) for index, text in sorted(texts.items())}
        choices = [self._choice(index, one.text, _reason(one.is_cut), "message") for index, one in answers.items()]
        return self._object(choices, "") | {"usage": self._usage(answers)}

    def chunks(self, texts: Texts, is_last: bool) -> Iterator[Json]:
        """What is new since the last call. Only a left-to-right model is asked before its end."""
        answers = {index: self._answer(index, text) for index, text in sorted(texts.items())}
        for index, answer in answers.items():
            text = answer.text if is_last else self._reader.settled(answer)
            if (new := text[self._sent.get(index, 0) :]) or is_last:
                choice = self._choice(index, new, _reason(answer.is_cut) if is_last else None, "delta")
                self._sent[index] = len(text)
                yield self._object([choice], ".chunk")
        if is_last and self._request.stream_options.include_usage:
            yield self._object([], ".chunk") | {"usage": self._usage(answers)}

    def _answer(self, index: int, text: Generated) -> Answer:
        return self._reader.read(self._model, self.templates[index], text, self.settings)

    def _choice(self, index: int, text: str, reason: str | None, part: str) -> Json:
        is_first, choice = index not in self._sent, {"index": index, "logprobs": None, "finish_reason": reason}
        if self._reader.chat:
            return choice | {part: {"role": "assistant", "content": text} if is_first else {"content": text}}
        echoes = is_first and getattr(self._request, "echo", False)
        return choice | {"text": self.templates[index].pieces[0] * echoes + text}

    def _object(self, choices: list[Json], ending: str) -> Json:
        kind = f"chat.completion{ending}" if self._reader.chat else "text_completion"
        return self._header | {"object": kind, "choices": choices}

    def _usage(self, answers: dict[int, Answer]) -> Json:
        return _usage(self._prompt_tokens, sum(answer.tokens for answer in answers.values()))


class Insertions:
    """The events of one growing sample. A client that reads slowly gets several steps in one."""

    def __init__(self, model: InferenceModel, name: str, template: Template, settings: SamplerSettings) -> None:
        self.templates, self.settings, self._model, self._name, self._step = [template], settings, model, name, -1

    def chunks(self, texts: Texts, is_last: bool) -> Iterator[Json]:
        sample = self._model.sample_of(self.templates[0], texts[0], self.settings)
        if (step := max(sample.steps, default=0)) == self._step and not is_last:
            return
        tokens = enumerate(zip(sample.tokens, sample.steps, strict=True))
        event = {
            "model": self._name,
            "step": step,
            "insertions": [{"index": index, "token": token} for index, (token, born) in tokens if born > self._step],
            "spans": [span._asdict() for span in spans_of(sample, self.templates[0], self._model.tokenizer)],
        }
        self._step, given = step, len(self.templates[0])
        ending = {"text": sample.text, "fills": sample.fills, "usage": _usage(given, len(sample.tokens) - given)}
        ending["finish_reason"] = _reason(sample.met_cap)
        yield event | ending if is_last else event
