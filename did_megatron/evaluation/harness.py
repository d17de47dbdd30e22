"""The model `did` of lm-evaluation-harness. Importing this module registers it, and running it starts the harness."""

import dataclasses
import itertools
import logging
from collections import defaultdict
from typing import Any

import lm_eval.models  # noqa: F401 (the harness registers its own models only while it knows of none)
import numpy as np
import torch
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from did_megatron.checkpoints.weights import find_weights
from did_megatron.core.batch import ModelInput, Packing, PinnedSequences
from did_megatron.core.config import SamplerSettings
from did_megatron.core.model import chunk_rows
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.errors import InputError
from did_megatron.evaluation import ANSWER_DRAWS
from did_megatron.evaluation.workers import Worker
from did_megatron.generation.inference import InferenceModel, resolve_device
from did_megatron.generation.templates import Template
from did_megatron.objectives.built_in import Causal

_SAMPLER_KEYS = [field.name for field in dataclasses.fields(SamplerSettings)]

Window = tuple[list[int], list[int]]  # the ids that are given, and those that are scored


@register_model("did")
class HarnessModel(LM):
    """Answers the harness's requests. It splits, truncates and decodes them as the harness's own `hf` model does."""

    def __init__(
        self,
        pretrained: str | Worker,
        device: str = "auto",
        weights: str = "auto",
        draws: int = ANSWER_DRAWS,
        seed: int = 0,
        batch_size: object = None,  # the harness passes these two, but batches here are sized by their tokens
        max_batch_size: object = None,
        trust: bool = False,
        sampler: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, Worker):
            found = find_weights(str(pretrained), weights, trust=trust is True)
            pretrained = Worker(found, InferenceModel.of(found, resolve_device(device)).with_sampler(sampler))
        model = pretrained.model
        self._model = dataclasses.replace(model, objective=model.objective.for_prefixes())
        self._map = pretrained.map
        self._draws = draws
        self._seed = seed
        # A transformers model's BOS is an ordinary token of the request. Our models read theirs besides the request.
        self._is_source = model.source_adds_bos is not None
        self._start = [model.tokenizer.info.bos] if model.source_adds_bos else []
        self._longest = model.room + self._is_source
        self.shortened = 0  # requests that did not fit in one sequence
        self.tasks_without_greedy: set[str] = set()  # those that never ask whether an answer is greedy

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        pairs = [self._encode_pair(*request.args) for request in requests]
        scores = self._map(self._score, [self._windows(*pair) for pair in pairs])
        if isinstance(self._model.objective, Causal):
            return scores
        # One greedy text serves all the answers to a context. It is written with no knowledge of them.
        contexts = [
            None if request.task_name in self.tasks_without_greedy else tuple(context)
            for request, (context, _) in zip(requests, pairs, strict=True)
        ]
        distinct = [context for context in dict.fromkeys(contexts) if context is not None]
        prompts = [_last(list(context), self._context_room(self._longest)) for context in distinct]
        greedy = dict(zip(distinct, self._continue(prompts, self._model.sampler_settings(temperature=0)), strict=True))
        return [
            (log_prob, context is not None and greedy[context][: len(answer)] == answer)
            for (log_prob, _), context, (_, answer) in zip(scores, contexts, pairs, strict=True)
        ]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        windows = [self._rolling_windows(self._encode(request.args[0])) for request in requests]
        return [log_prob for log_prob, _ in self._map(self._score, windows)]

    def generate_until(self, requests: list[Any]) -> list[str]:
        tokenizer = self._model.tokenizer
        groups = defaultdict(list)
        for index, request in enumerate(requests):
            options: dict[str, Any] = dict(normalize_gen_kwargs(request.args[1]))
            if not options["do_sample"]:
                options["temperature"] = 0
            # A diffusion sample is cut afterwards. One that reached a cap while it grew would lack tokens throughout.
            options["max_tokens"] = options["max_gen_toks"] if self._model.objective.writes_in_order else None
            settings = self._model.sampler_settings(**{key: options[key] for key in _SAMPLER_KEYS if key in options})
            groups[settings, tuple(options["until"]), options["max_gen_toks"]].append(index)
        texts = [""] * len(requests)
        for (settings, stops, limit), members in groups.items():
            contexts = (self._encode(requests[index].args[0]) for index in members)
            prompts = [self._truncate(context, self._context_room(limit)) for context in contexts]
            for index, tokens in zip(members, self._continue(prompts, settings), strict=True):
                document = itertools.takewhile(lambda token: token != tokenizer.info.separator, tokens[:limit])
                texts[index] = postprocess_generated_text(tokenizer.decode(list(document)), list(stops), None)
        return texts

    def _encode(self, text: str) -> list[int]:
        return self._start + self._model.tokenizer.encode([text]).tokens.tolist()

    def _encode_pair(self, context: str, continuation: str) -> Window:
        """The ids of a request. White space at the context's end belongs to the answer."""
        stripped = context.rstrip()
        given = self._encode(stripped)
        answer = self._encode(context + continuation)[len(given) :]
        if answer or not continuation:
            return given, answer
        # The whole answer merged into the context's last token, where `hf` fails.
        given, answer = self._model.encode_pair(stripped, context[len(stripped) :] + continuation)
        return self._start + given, answer

    def _windows(self, context: list[int], answer: list[int]) -> list[Window]:
        """Cuts a request into windows that each fit. transformers never reads the last token, so it fits one more."""
        (_, first), *others = self._rolling_windows(answer) or [([], [])]
        return [(self._truncate(context, self._longest + self._is_source - len(first)), first), *others]

    def _rolling_windows(self, tokens: list[int]) -> list[Window]:
        """Cuts a text into windows. The last is filled up with earlier text, if the model was trained to use that."""
        sees_back = self._model.objective.writes_in_order or self._model.objective.fixed_length
        windows = []
        for start in range(0, len(tokens), self._longest):
            scored = tokens[start : start + self._longest]
            given = _last(tokens[:start], self._longest + self._is_source - len(scored)) if sees_back else []
            windows.append((given, scored))
        return windows

    def _score(self, windows: list[Window]) -> tuple[float, bool]:
        """The windows' log-probability, and for a causal model whether each scored token is the likeliest."""
        if isinstance(self._model.objective, Causal):
            scores = [self._exact_score(context, answer) for context, answer in windows if answer]
            return sum(log_prob for log_prob, _ in scores), all(is_greedy for _, is_greedy in scores)
        # Each window has its own seed, so that their errors are independent.
        bounds = (self._model.conditional_elbo(*pair, self._draws, self._seed + n) for n, pair in enumerate(windows))
        return -sum(bound.nats for bound in bounds), False

    @torch.no_grad()
    def _exact_score(self, context: list[int], answer: list[int]) -> tuple[float, bool]:
        network = self._model.network
        context = self._model.bos_before(context, had_bos=False) + context
        read = PinnedSequences.after_prompts(Sequences.of([context + answer[:-1]]), np.array([len(context) - 1]))
        tokens, roles = (torch.from_numpy(values).to(network.device) for values in (read.tokens, read.roles))
        packing = Packing.of(torch.from_numpy(read.lengths), network.device)
        hidden = network(ModelInput(tokens, roles, packing, torch.ones(1, device=network.device))).hidden
        size = chunk_rows(network.token_head.weight)
        log_prob = 0.0
        is_greedy = True
        for rows, wanted in zip(hidden[-len(answer) :].split(size), tokens.new_tensor(answer).split(size), strict=True):
            log_probs = network.token_log_probs(rows)
            log_prob += log_probs.gather(1, wanted[:, None]).double().sum().item()
            is_greedy &= log_probs.argmax(-1).equal(wanted)
        if not np.isfinite(log_prob):
            raise InputError("the model's outputs are not finite, so it has no likelihood: its weights have diverged")
        return log_prob, is_greedy

    def _context_room(self, limit: int) -> int:
        """How long a context may be if `limit` tokens may follow. Without room for that, the answer gets a quarter."""
        if self._model.objective.writes_in_order and limit < self._longest:
            return self._longest - limit
        return self._longest - min(limit, max(1, self._longest // 4))

    def _truncate(self, context: list[int], room: int) -> list[int]:
        if len(context) > room and not self.shortened:
            logging.getLogger("lm_eval").warning(f"a context loses its start, to fit in {self._longest:,} tokens")
        self.shortened += len(context) > room
        return _last(context, room)

    def _continue(self, prompts: list[list[int]], settings: SamplerSettings) -> list[list[int]]:
        """The ids that the model writes after each prompt."""
        templates = [Template.of_tokens(prompt, self._model.tokenizer) for prompt in prompts]
        samples = self._model.fill(templates, settings, self._seed, self._map)
        return [sample.tokens[len(template) :] for template, sample in zip(templates, samples, strict=True)]


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[-count:] if count > 0 else []


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
