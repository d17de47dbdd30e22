"""The public model: inference in one process, with no launcher."""

import math
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict, Unpack

import torch

from data_pipeline.errors import InputError
from did_megatron.checkpoints.weights import find_weights
from did_megatron.generation.loaded import Loaded, Sample, resolve_device
from did_megatron.generation.sampler import SamplerSettings, check_sample_count
from did_megatron.generation.templates import BLANK, Template, checked_text


class SamplerOptions(TypedDict, total=False):
    steps: int
    grid: str
    temperature: float
    top_k: int | None
    top_p: float
    max_tokens: int | None


@dataclass(frozen=True)
class Score:
    log_prob: float  # an estimate of a lower bound, in nats
    stderr: float
    tokens: int


class Model:
    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded

    def generate(
        self,
        n: int = 1,
        *,
        prompt: str | Sequence[str] = "",
        seed: int | None = None,
        **options: Unpack[SamplerOptions],
    ) -> list[Sample]:
        """`n` texts that begin with each prompt. The same arguments and seed give the same texts on one device."""
        prompts = [prompt] if isinstance(prompt, str) else prompt
        templates = [Template.of_prompt(one, self._loaded.tokenizer) for one in prompts]
        return self._fill(templates, "prompt", n, seed, SamplerSettings(**options))

    def infill(
        self,
        template: str | Sequence[str],
        n: int = 1,
        *,
        blank: str = BLANK,
        seed: int | None = None,
        **options: Unpack[SamplerOptions],
    ) -> list[Sample]:
        """`n` texts for each template, with its blanks filled. The model chooses how long each is."""
        texts = [template] if isinstance(template, str) else template
        templates = [Template.parse(text, blank, self._loaded.tokenizer) for text in texts]
        return self._fill(templates, "template", n, seed, SamplerSettings(**options))

    def score(self, text: str, *, prompt: str = "", draws: int = 128, seed: int = 0) -> Score:
        """How likely it is that `text`, and nothing more, follows `prompt`."""
        given, tokens = self._loaded.encode_pair(checked_text(prompt, "prompt"), checked_text(text, "text"))
        self._loaded.check_fits(len(given) + len(tokens), "the text with its prompt" if prompt else "the text")
        bound = self._loaded.conditional_bound(given, tokens, draws, seed)
        return Score(-bound.nats, math.sqrt(bound.variance), bound.tokens)

    def _fill(
        self, templates: list[Template], what: str, n: int, seed: int | None, settings: SamplerSettings
    ) -> list[Sample]:
        if not templates:
            raise InputError(f"there is no {what}")
        check_sample_count(n * len(templates))
        for number, template in enumerate(templates, 1):
            self._loaded.check_fits(len(template), f"{what} {number}" if len(templates) > 1 else f"the {what}")
        repeated = [template for template in templates for _ in range(n)]
        return self._loaded.fill(repeated, settings, secrets.randbits(63) if seed is None else seed)


def load(
    path: str | os.PathLike[str], device: str | torch.device = "auto", *, weights: str = "auto", compile: bool = False
) -> Model:
    """Opens a run folder's newest checkpoint, a checkpoint, an export, or `OWNER/NAME[@REVISION]` on the Hub.

    `weights` is `ema`, `raw`, or `auto` for the averaged ones where there are any. `compile` runs the layers through
    `torch.compile`, which takes a while and pays on long jobs.
    """
    target = resolve_device(str(device))
    return Model(Loaded.of(find_weights(path, weights), target, compile))
