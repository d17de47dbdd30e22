"""The bodies of requests. A field takes effect or is refused by name, unless its value asks for nothing."""

import json
import re
import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from did_megatron.core.config import SamplerSettings
from did_megatron.data_pipeline.chat import ChatFormat, parse_messages
from did_megatron.data_pipeline.readers import BadRecord
from did_megatron.errors import InputError
from did_megatron.generation.answers import chat_prompt
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.templates import BLANK, Template, checked_text

MOST_BLANKS, MOST_STEPS = 1024, 4096
# Whatever their values, these change no text: they name a request, or say how to make it cheaper.
_LABELS = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
}
# The values with which a field asks for nothing. Tools are refused, so a choice among them is a choice of none.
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
# Without it, each item of a long list gets an error of its own, which takes seconds in which no other thread runs.
_FAIL_FAST = Field(fail_fast=True)
_Ids = Annotated[list[int], _FAIL_FAST]


class ApiError(Exception):
    """A refusal, in OpenAI's shape."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kinds |= {500: "server_error", 503: "server_error"}
        error = {"message": message, "type": kinds.get(status, "invalid_request_error"), "param": param, "code": code}
        self.status, self.body = status, {"error": error}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _only_what_asks(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        asked = {key: value for key, value in fields.items() if not _asks_for_nothing(key, value, fields)}
        for key in asked:
            if key not in cls.model_fields:  # pydantic would describe them all, and a body can hold 100,000
                raise ApiError(400, f"{key[:100]}: this server does not support it", key[:100])
        return asked


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool = False


class SamplingRequest(_Strict):
    """What every route takes. `steps`, `grid`, `top_k` and `natural_repeats` are not OpenAI's."""

    steps: int | None = None
    grid: str | None = None
    temperature: float | None = None
    top_k: int | None = Field(default=None, le=2**31)
    top_p: float | None = None
    natural_repeats: bool | None = None
    max_tokens: int | None = None
    seed: int = Field(default_factory=lambda: secrets.randbits(63))

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "the body must be a JSON object")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])[:100] if problem["loc"] else None
            raise ApiError(400, f"{name or 'the request'}: {problem['msg']}", name) from None

    def settings(self, model: InferenceModel) -> SamplerSettings:
        if (self.steps or 0) > (limit := max(MOST_STEPS, model.room + 1)):
            raise ApiError(400, f"steps must be at most {limit:,}", "steps")
        names = SamplingRequest.model_fields.keys() - {"seed"}
        return model.sampler_settings(**self.model_dump(include=names, exclude_none=True))


class OpenAiRequest(SamplingRequest):
    """What OpenAI's two routes share."""

    n: int = Field(default=1, ge=1, le=2**31)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = Field(default_factory=list)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    def check_count(self, prompts: int, places: int) -> None:
        if (count := prompts * self.n) > places:
            raise ApiError(400, f"this asks for {count:,} samples, and the server's limit is {places:,}")


class CompletionRequest(OpenAiRequest):
    prompt: str | Annotated[list[str], _FAIL_FAST] | _Ids | Annotated[list[_Ids], _FAIL_FAST] = ""
    suffix: str = ""
    echo: bool = False

    def templates(self, model: InferenceModel, places: int) -> list[Template]:
        if self.prompt == []:
            raise ApiError(400, "there is no prompt in the list", "prompt")
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        prompts: list[Any] = [self.prompt] if is_one else list(self.prompt)
        self.check_count(len(prompts), places)
        return [_checked(self._template(prompt, model), model) for prompt in prompts]

    def _template(self, prompt: str | list[int], model: InferenceModel) -> Template:
        tokenizer = model.tokenizer
        if isinstance(prompt, str):
            if self.suffix:
                return Template.of_pieces(
                    [checked_text(prompt, "prompt"), checked_text(self.suffix, "suffix")], tokenizer
                )
            return Template.of_prompt(prompt, tokenizer)
        _check_fits(len(prompt) - (prompt[:1] == [tokenizer.info.bos]), model)  # before they are decoded
        if self.suffix or not all(0 <= token < tokenizer.info.vocab_size for token in prompt):
            raise ApiError(400, f"ids must be from 0 to {tokenizer.info.vocab_size - 1}, and have no suffix", "prompt")
        return Template.of_tokens(prompt, tokenizer)


class ChatRequest(OpenAiRequest):
    messages: list[Any]
    max_completion_tokens: int | None = None
    reasoning_effort: Literal["none"] | None = None

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        return self

    def template(self, model: InferenceModel, chat: ChatFormat) -> Template:
        if self.reasoning_effort and re.search("think|reasoning", model.tokenizer.info.chat_template or ""):
            raise ApiError(400, "reasoning_effort: this server cannot turn a model's reasoning off", "reasoning_effort")
        try:
            return _checked(chat_prompt(model, chat, parse_messages(self.messages)), model)
        except (BadRecord, InputError) as fault:
            raise ApiError(400, str(fault), "messages") from None


class InsertionsRequest(SamplingRequest):
    template: str = BLANK
    blank: str = Field(default=BLANK, max_length=256)

    def parsed(self, model: InferenceModel) -> Template:
        if self.blank not in self.template:
            raise ApiError(400, f"the template has no blank: write {self.blank} where text should go", "template")
        if self.blank and self.template.count(self.blank) > MOST_BLANKS:
            raise ApiError(400, f"the template has more than the limit of {MOST_BLANKS:,} blanks", "template")
        return _checked(Template.parse(self.template, self.blank, model.tokenizer), model)


def _asks_for_nothing(key: str, value: Any, fields: dict[str, Any]) -> bool:
    if value is None or key in _LABELS:
        return True
    match key:
        case "logprobs":  # 0 asks for those of the chosen tokens
            return value is False
        case "best_of":
            return value in (1, fields.get("n"))
        case "logit_bias":
            return isinstance(value, dict) and all(bias == 0 for bias in value.values())
    return value in _NEUTRAL.get(key, ())


def _checked(template: Template, model: InferenceModel) -> Template:
    _check_fits(len(template), model)
    model.check_can_fill(template)
    return template


def _check_fits(tokens: int, model: InferenceModel) -> None:
    try:
        model.check_fits(tokens, "the input")
    except InputError as error:
        raise ApiError(400, str(error), code="context_length_exceeded") from None
