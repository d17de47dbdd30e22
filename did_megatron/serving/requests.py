"""The bodies of requests. Unsupported fields get a 400 that names them, unless they cannot change the result."""

import json
import re
import secrets
from abc import abstractmethod
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from did_megatron.core.config import SamplerSettings
from did_megatron.data_pipeline.chat import ChatFormat, parse_messages
from did_megatron.data_pipeline.readers import BadRecord
from did_megatron.errors import InputError
from did_megatron.generation.answers import chat_prompt, room_for_answer
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.templates import BLANK, Template, checked_text

MAX_BLANKS = 1024
MAX_STEPS = 4096
# These fields label a request or make it cheaper, and no value of theirs changes the text.
_IGNORED = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
}
# The values with which a field has no effect. Tools are refused, so `tool_choice: auto` has none.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), (0,)),
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("stop", "suffix"), ("", [], [""])),
    "parallel_tool_calls": (False, True),
    "modalities": (["text"], []),
    "response_format": ({"type": "text"},),
    "verbosity": ("medium",),
    "echo": (False,),
    "n": (1,),
    # What clients of vLLM and llama.cpp send.
    **dict.fromkeys(("repetition_penalty", "repeat_penalty", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("min_p", "min_tokens", "ignore_eos", "use_beam_search", "continuous_usage_stats"), (0,)),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "chat_template_kwargs": ({},),
    "top_k": (0, -1),
    "max_tokens": (-1,),
}
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
# Otherwise pydantic describes each bad item of a long list, and holds the GIL for seconds.
_FAIL_FAST = Field(fail_fast=True)
_Ids = Annotated[list[int], _FAIL_FAST]


class ApiError(Exception):
    """An error response, in OpenAI's shape."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = kinds.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Service(NamedTuple):
    """What a server offers."""

    model: InferenceModel
    chat: ChatFormat
    name: str
    places: int  # the most samples that run at once, and so in one request

    def check_count(self, samples: int) -> None:
        if samples > self.places:
            raise ApiError(400, f"this asks for {samples:,} samples, and the server's limit is {self.places:,}")


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        asked = {key: value for key, value in fields.items() if not _is_neutral(key, value, fields)}
        for key in asked:
            if key not in cls.model_fields:  # pydantic would describe them all, and a body can hold 100,000
                raise ApiError(400, f"{key[:100]}: this server does not support it", key[:100])
        return asked


def _is_neutral(key: str, value: Any, fields: dict[str, Any]) -> bool:
    if key == "logprobs" and value is False:  # 0 would ask for those of the chosen tokens
        return True
    neutral = (1, fields.get("n")) if key == "best_of" else _NEUTRAL.get(key, ())
    return value is None or key in _IGNORED or value in neutral


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool = False


class SamplingRequest(_Strict):
    """What every route takes. Only `temperature`, `top_p`, `max_tokens`, `logit_bias` and `seed` are OpenAI's."""

    steps: int | None = None
    grid: str | None = None
    temperature: float | None = None
    top_k: int | None = Field(default=None, le=2**31)
    top_p: float | None = None
    natural_repeats: bool | None = None
    confidence: float | None = None
    left_to_right: bool | None = None
    max_tokens: int | None = None
    lengths: Any = None
    ban: Any = None
    logit_bias: Any = None
    seed: int = Field(default_factory=lambda: secrets.randbits(63))

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(json.loads(body))
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0]) if problem["loc"] else None
            message = f"{name}: {problem['msg']}" if name else "the body must be a JSON object"
            raise ApiError(400, message, name) from None
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None

    def settings(self, model: InferenceModel) -> SamplerSettings:
        if (self.steps or 0) > (limit := max(MAX_STEPS, model.room + 1)):
            raise ApiError(400, f"steps must be at most {limit:,}", "steps")
        names = SamplingRequest.model_fields.keys() - {"seed", "lengths"}
        return model.sampler_settings(**{name: value for name, value in self if name in names and value is not None})

    @abstractmethod
    def templates(self, service: Service) -> list[Template]:
        """The request's prompts, encoded."""


class _OpenAiRequest(SamplingRequest):
    n: int = Field(default=1, ge=1, le=2**31)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = Field(default_factory=list)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class CompletionRequest(_OpenAiRequest):
    prompt: str | Annotated[list[str], _FAIL_FAST] | _Ids | Annotated[list[_Ids], _FAIL_FAST] = ""
    suffix: str = ""
    echo: bool = False

    def templates(self, service: Service) -> list[Template]:
        if self.prompt == []:
            raise ApiError(400, "there is no prompt in the list", "prompt")
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        prompts: list[Any] = [self.prompt] if is_one else list(self.prompt)
        service.check_count(len(prompts) * self.n)
        templates = []
        for prompt in prompts:
            templates.append(self._template(prompt, service.model))
            service.model.check_fits(len(templates[-1]), "the input")  # before any more are encoded
        return templates

    def _template(self, prompt: str | list[int], model: InferenceModel) -> Template:
        tokenizer = model.tokenizer
        if isinstance(prompt, str) and self.suffix:
            return Template.of_pieces([checked_text(prompt, "prompt"), checked_text(self.suffix, "suffix")], tokenizer)
        if isinstance(prompt, str):
            return Template.of_prompt(prompt, tokenizer)
        model.check_fits(len(prompt) - (prompt[:1] == [tokenizer.info.bos]), "the input")  # before it is decoded
        if self.suffix or not all(0 <= token < tokenizer.info.vocab_size for token in prompt):
            raise ApiError(400, f"ids must be from 0 to {tokenizer.info.vocab_size - 1}, and have no suffix", "prompt")
        return Template.of_tokens(prompt, tokenizer)


class ChatRequest(_OpenAiRequest):
    messages: list[Any]
    max_completion_tokens: int | None = None
    reasoning_effort: Literal["none"] | None = None

    def model_post_init(self, _: Any) -> None:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens

    def templates(self, service: Service) -> list[Template]:
        service.check_count(self.n)
        if self.reasoning_effort and re.search("think|reasoning", service.model.tokenizer.info.chat_template or ""):
            raise ApiError(400, "reasoning_effort: this server cannot turn a model's reasoning off", "reasoning_effort")
        return [_chat_prompt(service, self.messages)]


def _chat_prompt(service: Service, messages: list[Any]) -> Template:
    try:
        return chat_prompt(service.model, service.chat, parse_messages(messages))
    except (BadRecord, InputError) as error:
        raise ApiError(400, str(error), "messages") from None


class InsertionsRequest(SamplingRequest):
    template: str = BLANK
    blank: str = Field(default=BLANK, max_length=256)
    messages: list[Any] | None = None  # in place of a template
    needs_room: bool = False  # refuses messages that leave little room for an answer, so that a client drops some

    def templates(self, service: Service) -> list[Template]:
        if self.messages is not None:
            if {"template", "blank"} & self.model_fields_set:
                raise ApiError(400, "give messages or a template, and not both", "messages")
            prompt = _chat_prompt(service, self.messages)
            wanted = room_for_answer(service.model, self.max_tokens) if self.needs_room else 1
            service.model.check_fits(len(prompt) + wanted, "the conversation, with room for an answer,")
            return [prompt]
        if self.blank not in self.template:
            raise ApiError(400, f"the template has no blank: write {self.blank} where text should go", "template")
        if self.blank and self.template.count(self.blank) > MAX_BLANKS:
            raise ApiError(400, f"the template has more than the limit of {MAX_BLANKS:,} blanks", "template")
        return [Template.parse(self.template, self.blank, service.model.tokenizer)]
