"""The model `did` of lm-evaluation-harness. Importing this registers it, and running it starts the harness."""

import dataclasses
import itertools
import logging
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import lm_eval.models  # noqa: F401 (the harness registers its own models only while it knows of none)
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from did_megatron.checkpoints.weights import find_weights
from did_megatron.core.config import SamplerSettings
from did_megatron.evaluation import ANSWER_DRAWS
from did_megatron.evaluation.left_to_right import ExactReader
from did_megatron.evaluation.parallel_map import with_progress
from did_megatron.generation.inference import InferenceModel, resolve_device
from did_megatron.generation.templates import Template
from did_megatron.objectives.built_in import Causal
from did_megatron.objectives.elbo import ParallelMap

_SAMPLER_KEYS = [field.name for field in dataclasses.fields(SamplerSettings)]
_log = logging.getLogger("lm_eval")

Window = tuple[list[int], list[int]]  # the ids that are given, and those that are scored


@register_model("did")
class HarnessModel(LM):
    """A model as lm-evaluation-harness sees it, whose log-likelihoods are exact or estimate a lower bound.

    It divides, cuts and decodes requests as the harness's own `hf` model does.
    """

    def __init__(
        self,
        pretrained: str | InferenceModel,
        device: str = "auto",
        weights: str = "auto",
        draws: int = ANSWER_DRAWS,
        seed: int = 0,
        batch_size: object = None,  # the harness passes these two; batches here are sized by their tokens
        max_batch_size: object = None,
        parallel_map: ParallelMap = with_progress,
        trust: bool = False,
        sampler: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, InferenceModel):
            pretrained = InferenceModel.of(
                find_weights(str(pretrained), weights, trust=trust is True), resolve_device(device)
            )
        self._model = dataclasses.replace(
            pretrained.with_sampler(sampler), objective=pretrained.objective.for_prefixes()
        )
        self._exact = ExactReader.of_model(self._model) if isinstance(self._model.objective, Causal) else None
        self._draws, self._seed, self._parallel_map = draws, seed, parallel_map
        # transformers' own models start with a BOS only if their tokenizer adds it, and lose it like any other token.
        # Ours always read one, besides the ids of a request.
        self._is_source = self._model.source_adds_bos is not None
        self._start = [self._model.tokenizer.info.bos] if self._model.source_adds_bos else []
        self._longest = self._model.room + self._is_source
        self.shortened = 0  # requests that did not fit in one sequence
        self.tasks_without_greedy: Collection[str] = ()  # those that never look at whether an answer is greedy

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        pairs = [self._divided(*request.args) for request in requests]
        cut = [self._windows(*pair) for pair in pairs]
        if self._exact:
            return self._parallel_map(self._exact.judge, cut)
        # One greedy text serves all the answers to a context. It is written with no knowledge of them.
        contexts = [
            None if getattr(request, "task_name", None) in self.tasks_without_greedy else tuple(context)
            for request, (context, _) in zip(requests, pairs, strict=True)
        ]
        distinct = [context for context in dict.fromkeys(contexts) if context is not None]
        prompts = [_last(list(context), self._context_room(self._longest)) for context in distinct]
        settings = self._model.sampler_settings(temperature=0)
        written = dict(zip(distinct, self._continued(prompts, settings), strict=True))
        greedy = [
            context is not None and written[context][: len(answer)] == answer
            for context, (_, answer) in zip(contexts, pairs, strict=True)
        ]
        return list(zip(self._parallel_map(self._log_prob, cut), greedy, strict=True))

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        """Each text's log-likelihood, summed over windows. The last is filled up with the text before it."""
        texts = (self._start + self._encode(request.args[0]) for request in requests)
        return self._parallel_map(self._log_prob, list(map(self._rolling_windows, texts)))

    def generate_until(self, requests: list[Any]) -> list[str]:
        groups, texts = defaultdict(list), [""] * len(requests)
        for index, request in enumerate(requests):
            options: dict[str, Any] = dict(normalize_gen_kwargs(request.args[1]))
            if not options["do_sample"]:
                options["temperature"] = 0
            most = options["max_gen_toks"]
            # A diffusion sample is cut afterwards. One that met a cap while it grew would have holes all through it.
            options["max_tokens"] = most if self._model.objective.is_autoregressive else None
            settings = self._model.sampler_settings(**{key: options[key] for key in _SAMPLER_KEYS if key in options})
            groups[settings, tuple(options["until"]), most].append(index)
        for (settings, stops, most), members in groups.items():
            contexts = (self._start + self._encode(requests[index].args[0]) for index in members)
            prompts = [self._shortened(context, self._context_room(most)) for context in contexts]
            for index, tokens in zip(members, self._continued(prompts, settings), strict=True):
                own = itertools.takewhile(self._model.tokenizer.info.separator.__ne__, tokens[:most])
                texts[index] = postprocess_generated_text(self._model.tokenizer.decode(list(own)), list(stops), None)
        return texts

    def _encode(self, text: str) -> list[int]:
        return self._model.tokenizer.encode([text]).tokens.tolist()

    def _divided(self, context: str, continuation: str) -> Window:
        """The ids of a request. White space at the context's end belongs to the answer."""
        kept = context.rstrip()
        given, whole = self._encode(kept), self._encode(context + continuation)
        answer = whole[len(given) :]
        if continuation and not answer:  # it all merged into the context's last token, where `hf` fails
            given, answer = self._model.encode_pair(kept, context[len(kept) :] + continuation)
        return self._start + given, answer

    def _windows(self, context: list[int], answer: list[int]) -> list[Window]:
        """Cuts a request into windows that each fit the model."""
        # transformers never reads the last token, which leaves room for one more.
        first, *others = self._rolling_windows(answer) or [([], [])]
        return [(self._shortened(context, self._longest + self._is_source - len(first[1])), first[1]), *others]

    def _rolling_windows(self, tokens: list[int]) -> list[Window]:
        size, objective, windows = self._longest, self._model.objective, []
        for start in range(0, len(tokens), size):
            scored = tokens[start : start + size]
            # A variable-length diffusion model learned the pieces of a long text each by itself.
            sees_back = objective.is_autoregressive or objective.fixed_length
            windows.append((_last(tokens[:start], sees_back * (size + self._is_source - len(scored))), scored))
        return windows

    def _log_prob(self, windows: list[Window]) -> float:
        if self._exact:
            return self._exact.judge(windows)[0]
        # A seed for each window, so that their errors cancel in the sum.
        bounds = (self._model.conditional_elbo(*pair, self._draws, self._seed + n) for n, pair in enumerate(windows))
        return -sum(bound.nats for bound in bounds)

    def _context_room(self, most: int) -> int:
        """How long a context may be if so many tokens may follow. A limit that leaves none gets a quarter."""
        if self._model.objective.is_autoregressive and most < self._longest:
            return self._longest - most
        return self._longest - min(most, max(1, self._longest // 4))

    def _shortened(self, context: list[int], room: int) -> list[int]:
        if len(context) > room:
            if not self.shortened:
                _log.warning(f"a context that does not fit in {self._longest:,} tokens with its answer loses its start")
            self.shortened += 1
        return _last(context, room)

    def _continued(self, prompts: list[list[int]], settings: SamplerSettings) -> list[list[int]]:
        """The ids that the model writes after each prompt."""
        model = self._exact or self._model
        templates = [Template.of_tokens(prompt, model.tokenizer) for prompt in prompts]
        samples = model.fill(templates, settings, self._seed, self._parallel_map)
        return [sample.tokens[len(template) :] for template, sample in zip(templates, samples, strict=True)]


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[-count:] if count > 0 else []


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
