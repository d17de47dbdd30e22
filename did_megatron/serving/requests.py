"""The bodies of requests. A field takes effect or is refused by name, unless its value asks for nothing."""

import json
import secrets
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from did_megatron.data_pipeline.chat import ChatFormat, parse_messages
from did_megatron.data_pipeline.readers import BadRecord
from did_megatron.errors import InputError
from did_megatron.generation.answers import chat_prompt
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.templates import BLANK, Template, checked_text
from did_megatron.objectives.decoding import SamplerSettings

MAX_SAMPLES, MOST_BLANKS, MOST_STEPS = 1024, 1024, 4096
_LABELS = ("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
_NEUTRAL = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "best_of": 1,
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
}
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class ApiError(Exception):
    """A refusal, in OpenAI's shape."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
        error = {"message": message, "type": kinds.get(status, "invalid_request_error"), "param": param, "code": code}
        self.status, self.body = status, {"error": error}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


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
        asked = {
            key: value
            for key, value in fields.items()
            if key not in _LABELS and value != _NEUTRAL.get(key) and value is not None
            if not (key == "logprobs" and value is False)
        }
        try:
            return cls.model_validate(asked)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])[:100] if problem["loc"] else None
            fault = "this server does not support it" if problem["type"] == "extra_forbidden" else problem["msg"]
            raise ApiError(400, f"{name or 'the request'}: {fault}", name) from None

    def settings(self, model: InferenceModel) -> SamplerSettings:
        if (self.steps or 0) > (limit := max(MOST_STEPS, model.room + 1)):
            raise ApiError(400, f"steps must be at most {limit:,}", "steps")
        names = SamplingRequest.model_fields.keys() - {"seed"}
        return model.sampler_settings(**self.model_dump(include=names, exclude_none=True))


class OpenAiRequest(SamplingRequest):
    """What OpenAI's two routes share."""

    n: int = Field(default=1, ge=1, le=MAX_SAMPLES)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = Field(default_factory=list)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)


class CompletionRequest(OpenAiRequest):
    prompt: str | list[str] | list[int] | list[list[int]] = ""
    suffix: str = ""
    echo: bool = False

    def templates(self, model: InferenceModel) -> list[Template]:
        if self.prompt == []:
            raise ApiError(400, "there is no prompt in the list", "prompt")
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        prompts: list[Any] = [self.prompt] if is_one else list(self.prompt)
        if len(prompts) * self.n > MAX_SAMPLES:
            raise ApiError(400, f"this asks for more than {MAX_SAMPLES:,} samples", "prompt")
        return [self._template(prompt, model) for prompt in prompts]

    def _template(self, prompt: str | list[int], model: InferenceModel) -> Template:
        tokenizer = model.tokenizer
        if isinstance(prompt, str):
            if self.suffix:
                return Template.of_pieces(
                    [checked_text(prompt, "prompt"), checked_text(self.suffix, "suffix")], tokenizer
                )
            return Template.of_prompt(prompt, tokenizer)
        if self.suffix or not all(0 <= token < tokenizer.info.vocab_size for token in prompt):
            raise ApiError(400, f"ids must be from 0 to {tokenizer.info.vocab_size - 1}, and have no suffix", "prompt")
        return Template.of_tokens(prompt[prompt[:1] == [tokenizer.info.bos] :], tokenizer)


class ChatRequest(OpenAiRequest):
    messages: list[Any]
    max_completion_tokens: int | None = None

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        return self

    def template(self, model: InferenceModel, chat: ChatFormat) -> Template:
        try:
            return chat_prompt(model, chat, parse_messages(self.messages))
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
        return Template.parse(self.template, self.blank, model.tokenizer)
