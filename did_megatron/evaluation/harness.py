"""The model `did` of lm-evaluation-harness. Importing this registers it, and running it starts the harness."""

import dataclasses
import itertools
from collections import defaultdict
from typing import Any

import lm_eval.models  # noqa: F401 (the harness registers its own models only while it knows of none)
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from did_megatron.checkpoints.weights import find_weights
from did_megatron.evaluation.parallel_map import with_progress
from did_megatron.generation.inference import InferenceModel, Sample, resolve_device
from did_megatron.generation.templates import Template
from did_megatron.objectives.decoding import SamplerSettings
from did_megatron.objectives.elbo import ParallelMap

_REQUESTS_TOGETHER = 8
_SAMPLER_KEYS = [field.name for field in dataclasses.fields(SamplerSettings)]


@register_model("did")
class HarnessModel(LM):
    """A model as lm-evaluation-harness sees it, whose log-likelihoods are exact or estimate a lower bound.

    A context that does not fit loses its start.
    """

    def __init__(
        self,
        pretrained: str | InferenceModel,
        device: str = "auto",
        weights: str = "auto",
        draws: int = 128,
        seed: int = 0,
        batch_size: object = None,  # the harness passes these two; batches here are sized by their tokens
        max_batch_size: object = None,
        parallel_map: ParallelMap = with_progress,
        trust: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, InferenceModel):
            pretrained = InferenceModel.of(
                find_weights(str(pretrained), weights, trust=trust is True), resolve_device(device)
            )
        self._model = dataclasses.replace(pretrained, objective=pretrained.objective.for_prefixes())
        self._draws, self._seed, self._parallel_map = draws, seed, parallel_map
        self.shortened = 0  # requests that did not fit in one sequence

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        def score(batch: list[list[tuple[list[int], list[int]]]]) -> list[tuple[float, bool]]:
            greedy = iter(self._model.are_greedy(list(itertools.chain(*batch))))
            return [(self._log_prob(windows), all([next(greedy) for _ in windows])) for windows in batch]  # noqa: C419

        cut = [self._windows(*request.args) for request in requests]
        batches = [cut[first : first + _REQUESTS_TOGETHER] for first in range(0, len(cut), _REQUESTS_TOGETHER)]
        return list(itertools.chain(*self._parallel_map(score, batches)))

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        """Each text's ELBO, summed over windows that do not see one another."""
        return self._parallel_map(self._log_prob, [self._windows("", request.args[0]) for request in requests])

    def generate_until(self, requests: list[Any]) -> list[str]:
        groups, texts = defaultdict(list), [""] * len(requests)
        for index, request in enumerate(requests):
            options = normalize_gen_kwargs(request.args[1], self._model.room)
            settings = self._model.sampler_settings(**{key: options[key] for key in _SAMPLER_KEYS if key in options})
            if self._model.objective.is_autoregressive:  # whose later tokens change nothing before them
                most = options["max_gen_toks"]
                settings = dataclasses.replace(settings, max_tokens=min(most, settings.max_tokens or most))
            groups[settings, tuple(options["until"]), options["max_gen_toks"]].append(index)
        for (settings, stops, most), members in groups.items():
            prompts = [self._prompt(requests[index].args[0], most) for index in members]
            templates = [Template.of_tokens(prompt, self._model.tokenizer) for prompt in prompts]
            samples = self._model.fill(templates, settings, self._seed, self._parallel_map)
            for index, prompt, sample in zip(members, prompts, samples, strict=True):
                texts[index] = self._answer(prompt, sample, stops, most)
        return texts

    def _windows(self, context: str, continuation: str) -> list[tuple[list[int], list[int]]]:
        """Cuts a request into (prompt, text) windows that each fit the model. Only the first has a prompt."""
        kept, room = context.rstrip(" "), self._model.room  # a space belongs to the word after it
        prompt, text = self._model.encode_pair(kept, context[len(kept) :] + continuation)
        self.shortened += bool(prompt) and len(prompt) + len(text) > room
        first = _last(prompt, room - len(text)), text[:room]
        return [first, *(([], text[start : start + room]) for start in range(room, len(text), room))]

    def _log_prob(self, windows: list[tuple[list[int], list[int]]]) -> float:
        # A seed for each window, so that their errors cancel in the sum.
        bounds = (self._model.conditional_elbo(*pair, self._draws, self._seed + n) for n, pair in enumerate(windows))
        return -sum(bound.nats for bound in bounds)

    def _prompt(self, context: str, most: int) -> list[int]:
        prompt, room = self._model.encode_pair(context, "")[0], self._model.room
        kept = _last(prompt, room - min(most, max(1, room // 4)))
        self.shortened += len(kept) < len(prompt)
        return kept

    def _answer(self, prompt: list[int], sample: Sample, stops: tuple[str, ...], most: int) -> str:
        """A sample's text after its prompt, up to a separator, a stop or `most` tokens.

        It is cut afterwards, since a sample that met a cap while it grew would have holes all through it.
        """
        tokenizer = self._model.tokenizer
        tokens = itertools.takewhile(tokenizer.info.separator.__ne__, sample.tokens[len(prompt) :][:most])
        text = tokenizer.decode_after(prompt, list(tokens))
        return text[: min((text.index(stop) for stop in stops if stop and stop in text), default=len(text))]


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[-count:] if count > 0 else []


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
