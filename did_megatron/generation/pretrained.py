"""The public model: inference in one process, with no launcher."""

import math
import os
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypedDict, Unpack, overload

import torch

from did_megatron.checkpoints.weights import find_weights
from did_megatron.core.samplers import Sampler
from did_megatron.errors import InputError
from did_megatron.generation.inference import InferenceModel, Sample, check_sample_count, resolve_device
from did_megatron.generation.templates import BLANK, Template, checked_text


class SamplerOptions(TypedDict, total=False):
    steps: int
    grid: str
    temperature: float
    top_k: int | None
    top_p: float
    max_tokens: int | None
    natural_repeats: bool
    sampler: str | type[Sampler] | None


@dataclass(frozen=True)
class Score:
    """A text's ELBO."""

    log_prob: float  # an estimate of a lower bound, in nats
    stderr: float
    tokens: int


class Model:
    """A trained model, as `load` returns it."""

    def __init__(self, inference: InferenceModel) -> None:
        self._inference = inference

    def generate(
        self,
        n: int = 1,
        *,
        prompt: str | Sequence[str] = "",
        seed: int | None = None,
        **options: Unpack[SamplerOptions],
    ) -> list[Sample]:
        """Writes `n` texts after each prompt. The same arguments and seed give the same texts on one device.

        At temperature 0 the seed does not matter.
        """
        templates = [Template.of_prompt(one, self._inference.tokenizer) for one in _texts(prompt, "prompt")]
        return self._fill(templates, "prompt", n, seed, options)

    def infill(
        self,
        template: str | Sequence[str],
        n: int = 1,
        *,
        blank: str = BLANK,
        seed: int | None = None,
        **options: Unpack[SamplerOptions],
    ) -> list[Sample]:
        """Fills each template's blanks `n` times. The model chooses how long each is."""
        templates = [Template.parse(text, blank, self._inference.tokenizer) for text in _texts(template, "template")]
        return self._fill(templates, "template", n, seed, options)

    @overload
    def score(self, text: str, *, prompt: str = "", draws: int = 128, seed: int = 0) -> Score: ...  # type: ignore[overload-overlap]

    @overload
    def score(
        self, text: str | Sequence[str], *, prompt: str | Sequence[str] = "", draws: int = 128, seed: int = 0
    ) -> list[Score]: ...

    def score(
        self, text: str | Sequence[str], *, prompt: str | Sequence[str] = "", draws: int = 128, seed: int = 0
    ) -> Score | list[Score]:
        """How likely it is that `text`, and nothing more, follows `prompt`.

        If either is a list, so is the result, and each score is what it would be alone. Two lists are paired in order.
        """
        texts, prompts = _texts(text, "text"), _texts(prompt, "prompt")
        if isinstance(prompt, str):
            prompts *= len(texts)
        elif isinstance(text, str):
            texts *= len(prompts)
        elif len(texts) != len(prompts):
            raise InputError(f"give one prompt for all texts or one for each, not {len(prompts):,} for {len(texts):,}")
        pairs = list(map(self._inference.encode_pair, prompts, texts))
        for number, (given, tokens) in enumerate(pairs, 1):
            what = f"text {number}" if len(pairs) > 1 else "the text"
            self._inference.check_fits(len(given) + len(tokens), what + " with its prompt" * bool(given))
        bounds = (self._inference.conditional_elbo(given, tokens, draws, seed) for given, tokens in pairs)
        scores = [Score(-bound.nats, math.sqrt(bound.variance), bound.tokens) for bound in bounds]
        return scores[0] if isinstance(text, str) and isinstance(prompt, str) else scores

    def _fill(
        self, templates: list[Template], what: str, n: int, seed: int | None, options: SamplerOptions
    ) -> list[Sample]:
        model = self._inference.with_sampler(options.pop("sampler", None))
        settings = model.sampler_settings(**options)
        check_sample_count(n * len(templates))
        for number, template in enumerate(templates, 1):
            self._inference.check_fits(len(template), f"{what} {number}" if len(templates) > 1 else f"the {what}")
        repeated = [template for template in templates for _ in range(n)]
        return model.fill(repeated, settings, secrets.randbits(63) if seed is None else seed)


def _texts(given: str | Sequence[str], what: str) -> list[str]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | dict) else [given]
    if not texts:
        raise InputError(f"there is no {what}")
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"a {what} must be a string, not {type(text).__name__}")
    return [checked_text(text, what) for text in texts]


def load(
    path: str | os.PathLike[str],
    device: str | torch.device = "auto",
    *,
    weights: str = "auto",
    compile: bool = False,
    trust: bool = False,
    sampler: str | type[Sampler] | None = None,
) -> Model:
    """Opens a run folder's newest checkpoint, a checkpoint, an export, or `OWNER/NAME[@REVISION]` on the Hub.

    `weights` is `ema`, `raw`, or `auto` for the averaged ones where there are any. `compile` runs the layers through
    `torch.compile`, which takes a while and pays on long jobs. `trust` imports an outside objective that it names.
    `sampler` is a subclass of `Sampler`, or `module:Class`. It replaces the objective's default sampler.
    """
    target = resolve_device(str(device))
    return Model(InferenceModel.of(find_weights(path, weights, trust=trust), target, compile).with_sampler(sampler))
