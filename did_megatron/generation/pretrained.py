"""The public model: inference in one process, with no launcher."""

import math
import os
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from did_megatron.checkpoints.weights import find_weights
from did_megatron.errors import InputError
from did_megatron.generation.inference import AnySampler, InferenceModel, Sample, check_sample_count, resolve_device
from did_megatron.generation.templates import BLANK, Template, checked_text

Texts = str | Sequence[str]


@dataclass(frozen=True)
class Score:
    """A text's ELBO."""

    log_prob: float  # an estimate of a lower bound, in nats
    stderr: float
    tokens: int


@dataclass(eq=False, repr=False)
class Model:
    """A trained model, as `load` returns it."""

    _inference: InferenceModel

    def generate(self, n: int = 1, *, prompt: Texts = "", **options: Any) -> list[Sample]:
        """Writes `n` texts after each prompt. The same arguments and seed give the same texts on one device.

        The options are seed, steps, grid, temperature, top_k, top_p, natural_repeats, max_tokens, lengths, ban,
        logit_bias, logits_processor and sampler. A model in blocks also takes confidence and left_to_right.
        """
        templates = [Template.of_prompt(text, self._inference.tokenizer) for text in _as_list(prompt, "prompt")]
        return self._fill(templates, "prompt", n, options)

    def infill(self, template: Texts, n: int = 1, *, blank: str = BLANK, **options: Any) -> list[Sample]:
        """Fills each template's blanks `n` times, with the options of `generate`.

        The model chooses how many tokens a blank gets, within `lengths` such as `[3, (2, 8), None]`.
        """
        templates = [Template.parse(text, blank, self._inference.tokenizer) for text in _as_list(template, "template")]
        return self._fill(templates, "template", n, options)

    def score(self, text: Texts, *, prompt: Texts = "", draws: int = 128, seed: int = 0) -> Score | list[Score]:
        """How likely it is that `text`, and nothing more, follows `prompt`.

        If either is a list, so is the result, and each score is what it would be alone. Two lists are paired in order.
        """
        texts = _as_list(text, "text")
        prompts = _as_list(prompt, "prompt")
        if isinstance(prompt, str):
            prompts *= len(texts)
        elif isinstance(text, str):
            texts *= len(prompts)
        elif len(texts) != len(prompts):
            raise InputError(f"give one prompt for all texts or one for each, not {len(prompts):,} for {len(texts):,}")
        pairs = list(map(self._inference.encode_pair, prompts, texts))
        for number, (given, tokens) in enumerate(pairs, 1):
            what = f"text {number}" if len(pairs) > 1 else "the text"
            self._inference.check_fits(len(given) + len(tokens), f"{what} with its prompt" if given else what)
        bounds = (self._inference.conditional_elbo(given, tokens, draws, seed) for given, tokens in pairs)
        scores = [Score(-bound.nats, math.sqrt(bound.variance), bound.tokens) for bound in bounds]
        return scores[0] if isinstance(text, str) and isinstance(prompt, str) else scores

    def _fill(self, templates: list[Template], what: str, n: int, options: dict[str, Any]) -> list[Sample]:
        model = self._inference.with_sampler(options.pop("sampler", None))
        seed = options.pop("seed", None)
        lengths = options.pop("lengths", None)
        settings = model.sampler_settings(**options)
        check_sample_count(n * len(templates))
        repeated = []
        for number, template in enumerate(templates, 1):
            name = f"{what} {number}" if len(templates) > 1 else f"the {what}"
            repeated += [model.checked(template, name, settings, lengths)] * n
        return model.fill(repeated, settings, secrets.randbits(63) if seed is None else seed)


def _as_list(given: Texts, what: str) -> list[str]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | dict) else [given]
    if not texts:
        raise InputError(f"there is no {what}")
    return [checked_text(text, what) for text in texts]


def load(
    path: str | os.PathLike[str],
    device: str | torch.device = "auto",
    *,
    weights: str = "auto",
    compile: bool = False,
    trust: bool = False,
    sampler: AnySampler | None = None,
) -> Model:
    """Opens a run folder's newest checkpoint, a checkpoint, an export, or `OWNER/NAME[@REVISION]` on the Hub.

    `weights` is `ema`, `raw`, or `auto` for the averaged ones where there are any. `compile` runs the layers through
    `torch.compile`, which pays off on long jobs. `trust` imports an outside objective that the model names.
    `sampler` is a subclass of `Sampler`, an instance of one, or `module:Class`. It replaces the default sampler.
    """
    target = resolve_device(str(device))
    return Model(InferenceModel.of(find_weights(path, weights, trust=trust), target, compile).with_sampler(sampler))
