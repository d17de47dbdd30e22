"""`did eval`: opens and checks everything that was asked for, and then measures it."""

import dataclasses
import importlib.util
import itertools
import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from did_megatron.checkpoints.weights import Weights
from did_megatron.core.config import SamplerSettings
from did_megatron.data_pipeline.dataset import Dataset
from did_megatron.data_pipeline.epochs import Epochs
from did_megatron.data_pipeline.examples import Cutting, Examples
from did_megatron.data_pipeline.remote import Access
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.data_pipeline.stream import POOL_GROUPS
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError, Say, install_command
from did_megatron.evaluation import ANSWER_DRAWS, CORPUS_DRAWS
from did_megatron.evaluation.judge import Judge, check_judge
from did_megatron.evaluation.lengths import length_distance, plot_lengths
from did_megatron.evaluation.likelihood import Likelihood, examples_of
from did_megatron.evaluation.perplexity_sets import PERPLEXITY_SETS
from did_megatron.evaluation.quality import quality_of
from did_megatron.evaluation.reports import Report, name_for, without_nans
from did_megatron.generation.inference import InferenceModel, check_sample_count, fitting_sampler
from did_megatron.generation.templates import Template
from did_megatron.objectives import objective_class, objective_for
from did_megatron.objectives.elbo import ParallelMap, check_draws, no_bound
from did_megatron.recipes.schema import Recipe

if TYPE_CHECKING:
    from did_megatron.evaluation.tasks import Tasks

_LENGTHS_COMPARED = 10_000


@dataclass(frozen=True)
class EvalRequest:
    """What to measure and with which options, checked on construction."""

    data: str | None = None
    as_paper: bool = False
    samples: int | None = None
    judge: str | None = None
    tasks: dict[str, str | None] = field(default_factory=dict)
    limit: int | None = None
    shots: int | None = None
    draws: int | None = None
    seed: int = 0
    sampling: dict[str, Any] = field(default_factory=dict)  # only the options that were given

    def __post_init__(self) -> None:
        if not (self.data or self.tasks) and self.samples is None:
            raise InputError("say what to evaluate: --data DIR, --samples N or --tasks NAME")
        if self.samples is not None:
            check_sample_count(self.samples)
        if self.draws is not None:
            check_draws(self.draws)
        if (self.limit, self.shots) != (None, None) and not self.tasks:
            raise InputError("--limit and --shots go with --tasks")
        if (self.limit is not None and self.limit < 1) or (self.shots or 0) < 0:
            raise InputError("--limit must be at least 1, and --shots at least 0")
        if "sampler" in self.sampling and not (self.samples or self.harness_tasks):
            raise InputError("--sampler goes with --samples or with the harness's tasks, since a bound does not use it")
        SamplerSettings(**self.sampler_options)
        if self.harness_tasks and not importlib.util.find_spec("lm_eval"):
            raise InputError(f"these tasks need lm-evaluation-harness: {install_command('eval')}")

    @property
    def sampler_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.sampling.items() if name != "sampler"}

    @property
    def harness_tasks(self) -> dict[str, str | None]:
        return {name: file for name, file in self.tasks.items() if name not in PERPLEXITY_SETS}

    def report_name(self, weights_kind: str, examples: Examples | None) -> str:
        subject = [Path(self.data).name] if self.data else []
        subject += ["samples"] * bool(self.samples) + [Path(name).stem for name in self.tasks]
        identity = {"weights": weights_kind, "data": examples.dataset.fingerprint if examples else None}
        return name_for("-".join(subject), dataclasses.asdict(self) | identity)

    def fetch(self, with_weights: bool) -> None:
        """Puts the tasks and the judge in this user's caches, for nodes with no network."""
        self.open_tasks()
        if self.judge:
            check_judge(self.judge, with_weights)

    def open_tasks(self) -> tuple[dict[str, list[str]], "Tasks | None"]:
        """The texts of the perplexity sets, and the harness's tasks."""
        sets = {name: file for name, file in self.tasks.items() if name in PERPLEXITY_SETS}
        corpora = {name: PERPLEXITY_SETS[name].texts(file, self.limit) for name, file in sets.items()}
        if not self.harness_tasks:
            return corpora, None
        from did_megatron.evaluation.tasks import Tasks

        return corpora, Tasks(self.harness_tasks)

    def open_data(self, recipe: Recipe, tokenizer: Tokenizer, say: Say) -> Examples | None:
        """Opens `data`, and refuses a metric that this model does not have."""
        needs_bound = (self.data and not self.samples) or len(self.harness_tasks) < len(self.tasks)
        if needs_bound and not objective_class(recipe).has_bound:
            raise InputError(f"{no_bound(recipe.objective.name)}. Judge its samples instead, with --samples N")
        if sampler := self.sampling.get("sampler"):
            fitting_sampler(sampler, objective_for(recipe, tokenizer.info.vocab_size, tokenizer.info.separator))
        if not self.data:
            return None
        dataset = Dataset(self.data, Access(say=say))
        if not tokenizer.same_as(dataset.tokenizer):
            ours, theirs = tokenizer.info.name, dataset.tokenizer.info.name
            raise InputError(
                f"{self.data} was prepared with the tokenizer {theirs}, and the model has {ours}: "
                "give the model to `did prepare --tokenizer`"
            )
        return examples_of(dataset, recipe, self.as_paper)


class Evaluation:
    """One request run on one model, which gives a report and its attachments."""

    def __init__(
        self, request: EvalRequest, weights: Weights, model: InferenceModel, parallel_map: ParallelMap, say: Say
    ) -> None:
        self._request, self._weights, self._model, self._parallel_map, self._say = (
            request,
            weights,
            model.with_sampler(request.sampling.get("sampler")),
            parallel_map,
            say,
        )
        self._examples = request.open_data(weights.recipe, model.tokenizer, say)
        self._corpora, self._tasks = request.open_tasks()
        # The judge comes last, so that a mistake elsewhere does not wait for its download.
        self._judge = Judge(request.judge, model.device, say) if request.judge else None
        self.attachments: dict[str, bytes] = {}

    def run(self) -> Report:
        request, weights = self._request, self._weights
        likelihood = Likelihood(self._model, request.draws or CORPUS_DRAWS, request.seed, self._parallel_map)
        report: Report = {}
        is_exact = self._model.objective.is_autoregressive
        how = "exact" if is_exact else f"draws of each: {likelihood.draws:,}"
        if self._examples and not self._model.objective.has_bound:
            self._say(f"{no_bound(weights.recipe.objective.name)}, so the data is only set beside its samples")
        elif self._examples:
            self._say(f"likelihood: {self._examples.size:,} sequences, {how}")
            report["exact"] = is_exact
            report |= likelihood.of_examples(self._examples, request.as_paper)
        if request.samples:
            report |= self._sample_quality(request.samples)
        if request.tasks:
            report["tasks"] = self._harness_metrics()
        for name, texts in self._corpora.items():
            self._say(f"{name}: {len(texts):,} texts in windows, {how}")
            report["tasks"][name] = likelihood.of_texts(texts, weights.recipe, name)

        return without_nans(report) | {
            "model": str(weights.folder.absolute()),
            "run_id": weights.run_id,
            "step": weights.progress.step,
            "name": request.report_name(weights.kind, self._examples),
            "settings": dataclasses.asdict(request) | {"weights": weights.kind},
            "data_fingerprint": self._examples.dataset.fingerprint if self._examples else None,
        }

    def _sample_quality(self, count: int) -> Report:
        tokenizer, settings = self._model.tokenizer, self._model.sampler_settings(**self._request.sampler_options)
        most = min(settings.max_tokens or self._model.room, self._model.room)
        steps = most if self._model.objective.is_autoregressive else settings.steps
        self._say(f"samples: {count:,}, in {steps:,} steps")
        empty = Template.of_prompt("", tokenizer)
        self._model.fill([empty], SamplerSettings(steps=1, max_tokens=1), 0)  # a device's first call is slow
        start = time.perf_counter()
        samples = self._model.fill([empty] * count, settings, self._request.seed, self._parallel_map)
        seconds = time.perf_counter() - start
        made, real = Sequences.of(sample.tokens for sample in samples), self._real_examples()
        report: Report = {"samples": quality_of(made, tokenizer, self._judge, self._parallel_map)}
        report["sampling_steps"] = steps
        if not self._model.objective.is_autoregressive:
            report["sampling_grid"] = settings.grid
        report["samples"]["network_calls"] = max(sample.network_calls for sample in samples)
        report["samples"]["seconds_each"] = seconds / count
        lengths = {"samples": np.bincount(made.lengths)}
        if real:
            lengths["data"] = np.bincount(real.lengths)
            some = Sequences.of(real[index] for index in range(min(count, len(real))))
            report["data"] = quality_of(some, tokenizer, self._judge, self._parallel_map)
            report["samples"]["length_distance"] = length_distance(lengths["samples"], lengths["data"])
        self.attachments["samples.jsonl"] = _json_lines([{"text": one.text, "tokens": one.tokens} for one in samples])
        self.attachments["lengths.png"] = plot_lengths(lengths["samples"], lengths.get("data"))
        self.attachments["lengths.json"] = _json_lines([{name: counts.tolist() for name, counts in lengths.items()}])
        return report

    def _real_examples(self) -> Sequences | None:
        """Random real examples, cut as in training. There are none for SFT pairs, since samples have no prompt."""
        if not self._examples or self._examples.dataset.manifest.has_prompts:
            return None
        data = self._weights.recipe.data
        examples = Examples(self._examples.dataset, Cutting(data.mode, data.seq_len, data.long_documents, True))
        bodies = Epochs(examples, POOL_GROUPS, seed=0).bodies(0)
        return Sequences.of(body.tokens for body in itertools.islice(bodies, min(examples.size, _LENGTHS_COMPARED)))

    def _harness_metrics(self) -> Report:
        if not self._tasks:
            return {}
        from did_megatron.evaluation.harness import HarnessModel

        request = self._request
        model = HarnessModel(
            self._model, draws=request.draws or ANSWER_DRAWS, seed=request.seed, parallel_map=self._parallel_map
        )
        metrics, answers = self._tasks.run(model, request.limit, request.shots, request.sampler_options)
        if model.shortened:
            self._say(f"warning: {model.shortened:,} requests lost context to fit in {self._model.room:,} tokens")
        self.attachments["answers.jsonl"] = _json_lines(answers)
        return metrics


def _json_lines(rows: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(row, default=str) + "\n" for row in rows).encode()
