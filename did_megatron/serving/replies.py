"""Turns a request's samples into OpenAI's objects, whole or in chunks, or into our stream of insertions."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from did_megatron.core.samplers import Generated
from did_megatron.generation.answers import Answer, AnswerReader
from did_megatron.generation.trace import spans_of
from did_megatron.serving.requests import ChatRequest, CompletionRequest, InsertionsRequest, SamplingRequest, Service

Texts = dict[int, Generated]  # the latest text of each sample, by its index
Json = dict[str, Any]


class Reply(ABC):
    """The samples that a request asks for, and what its client is sent."""

    is_streamed = True
    reads_each_step = True
    _reader: AnswerReader

    def __init__(self, service: Service, request: SamplingRequest, copies: int = 1) -> None:
        model = service.model
        self.settings = request.settings(model)
        prompts = [
            model.checked(one, "the input", self.settings, request.lengths) for one in request.templates(service)
        ]
        self.templates = [prompt for prompt in prompts for _ in range(copies)]
        self.seed = request.seed
        self._service = service
        self._prompt_tokens = sum(map(len, prompts))

    def can_stop(self, index: int, text: Generated) -> bool:
        """Whether an unfinished sample already holds the whole answer."""
        return False

    @abstractmethod
    def chunks(self, texts: Texts, is_last: bool) -> Iterator[Json]:
        """What is new since the last call. A reply that is not streamed is one chunk."""

    def _answer(self, index: int, text: Generated) -> Answer:
        return self._reader.read(self._service.model, self.templates[index], text, self.settings)

    def _usage(self, written: int) -> Json:
        given = self._prompt_tokens
        return {"usage": {"prompt_tokens": given, "completion_tokens": written, "total_tokens": given + written}}


class Completion(Reply):
    """The reply of /v1/completions or /v1/chat/completions."""

    def __init__(self, service: Service, request: CompletionRequest | ChatRequest) -> None:
        super().__init__(service, request, request.n)
        is_chat = isinstance(request, ChatRequest)
        stops = (request.stop,) if isinstance(request.stop, str) else tuple(request.stop)
        self.is_streamed = request.stream
        self.reads_each_step = service.model.objective.writes_in_order and (request.stream or is_chat or bool(stops))
        self._request = request
        self._reader = AnswerReader(service.chat if is_chat else None, stops)
        self._sent: dict[int, int] = {}  # the number of characters of each choice
        self._header = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" + ".chunk" * request.stream if is_chat else "text_completion",
            "created": int(time.time()),
            "model": service.name,
        }

    def can_stop(self, index: int, text: Generated) -> bool:
        return bool(self._reader.chat or self._reader.stops) and self._answer(index, text).has_ended

    def chunks(self, texts: Texts, is_last: bool) -> Iterator[Json]:
        answers = {index: self._answer(index, text) for index, text in sorted(texts.items())}
        choices = [choice for index, answer in answers.items() if (choice := self._choice(index, answer, is_last))]
        usage = self._usage(sum(answer.tokens for answer in answers.values()))
        if not self.is_streamed:
            yield self._header | {"choices": choices} | usage
            return
        yield from (self._header | {"choices": [choice]} for choice in choices)
        if is_last and self._request.stream_options.include_usage:
            yield self._header | {"choices": []} | usage

    def _choice(self, index: int, answer: Answer, is_last: bool) -> Json | None:
        """The part of an answer that is final and has not been sent, if there is any."""
        text = answer.text if is_last else self._reader.final_prefix(answer)
        new = text[self._sent.get(index, 0) :]
        if not (new or is_last):
            return None
        is_first = index not in self._sent
        self._sent[index] = len(text)
        choice = {"index": index, "logprobs": None, "finish_reason": _reason(answer.is_cut) if is_last else None}
        if isinstance(self._request, CompletionRequest):
            return choice | {"text": self.templates[index].pieces[0] + new if is_first and self._request.echo else new}
        message = {"role": "assistant", "content": new} if is_first else {"content": new}
        return choice | {"delta" if self.is_streamed else "message": message}


class Insertions(Reply):
    """The events of one growing sample. A client that reads slowly gets several steps in one."""

    def __init__(self, service: Service, request: InsertionsRequest) -> None:
        super().__init__(service, request)
        self._step = -1  # the last that was sent
        self._reader = AnswerReader(None if request.messages is None else service.chat)

    def can_stop(self, index: int, text: Generated) -> bool:
        is_in_order = self._service.model.objective.writes_in_order
        return bool(self._reader.chat) and is_in_order and self._answer(index, text).has_ended

    def chunks(self, texts: Texts, is_last: bool) -> Iterator[Json]:
        model = self._service.model
        sample = model.sample_of(self.templates[0], texts[0], self.settings)
        if (latest := max(sample.steps, default=0)) == self._step and not is_last:
            return
        tokens = enumerate(zip(sample.tokens, sample.steps, strict=True))
        event = {
            "model": self._service.name,
            "step": latest,
            "insertions": [{"index": index, "token": token} for index, (token, step) in tokens if step > self._step],
            "spans": [span._asdict() for span in spans_of(sample, self.templates[0], model.tokenizer)],
        }
        self._step = latest
        if is_last:
            event |= {"text": sample.text, "fills": sample.fills, "finish_reason": _reason(sample.met_cap)}
            if self._reader.chat:
                answer = self._answer(0, texts[0])
                event |= {"answer": answer.text, "finish_reason": _reason(answer.is_cut)}
            event |= self._usage(len(sample.tokens) - self._prompt_tokens)
        yield event


def _reason(is_cut: bool) -> str:
    return "length" if is_cut else "stop"
