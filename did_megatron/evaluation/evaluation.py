"""`did eval`: opens and checks everything that was asked for, and then measures it."""

import hashlib
import importlib.util
import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from did_megatron.core.config import SamplerSettings
from did_megatron.data_pipeline.dataset import Dataset
from did_megatron.data_pipeline.examples import Examples
from did_megatron.data_pipeline.remote import Access
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError, Say, install_command
from did_megatron.evaluation import ANSWER_DRAWS, CORPUS_DRAWS
from did_megatron.evaluation.judge import Judge, check_judge
from did_megatron.evaluation.likelihood import Likelihood, examples_of
from did_megatron.evaluation.perplexity_sets import PERPLEXITY_SETS
from did_megatron.evaluation.quality import sample_quality
from did_megatron.evaluation.reports import Attachments, Report, json_lines, without_nans
from did_megatron.evaluation.workers import Worker, together
from did_megatron.generation.inference import check_sample_count, fitting_sampler
from did_megatron.objectives import objective_class, objective_for
from did_megatron.objectives.elbo import check_draws, no_bound
from did_megatron.recipes.schema import Recipe

if TYPE_CHECKING:
    from did_megatron.evaluation.tasks import Tasks


@dataclass(frozen=True)
class EvalRequest:
    """What to measure, and with which options. A report's name is a hash of these fields."""

    data: str | None = None
    as_paper: bool = False
    samples: int | None = None
    judge: str | None = None
    tasks: dict[str, str | None] = field(default_factory=dict)  # each with any local file of its data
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
        """A name that is the same at every step for the same data and options, so that results form one curve."""
        words = [Path(self.data).name] if self.data else []
        words += ["samples"] * bool(self.samples) + [Path(name).stem for name in self.tasks]
        subject = re.sub(r"[^A-Za-z0-9_]+", "-", "-".join(words)).strip("-")[:40] or "data"
        identity = asdict(self) | {"weights": weights_kind, "data": examples.dataset.fingerprint if examples else None}
        return f"{subject}-{hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:6]}"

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
        """Opens `data`, and refuses a metric or a sampler that does not suit the model."""
        needs_bound = (self.data and not self.samples) or len(self.harness_tasks) < len(self.tasks)
        if needs_bound and not objective_class(recipe).has_bound:
            raise InputError(f"{no_bound(recipe.objective.name)}. Judge its samples instead, with --samples N")
        if sampler := self.sampling.get("sampler"):
            fitting_sampler(sampler, objective_for(recipe, tokenizer.info.vocab_size, tokenizer.info.separator))
        if not self.data:
            return None
        dataset = Dataset(self.data, Access(say=say))
        if not tokenizer.same_as(dataset.tokenizer):
            raise InputError(
                f"{self.data} was prepared with the tokenizer {dataset.tokenizer.info.name}, "
                f"and the model has {tokenizer.info.name}: give the model to `did prepare --tokenizer`"
            )
        return examples_of(dataset, recipe, self.as_paper)


def evaluate(request: EvalRequest, worker: Worker) -> tuple[Report, Attachments]:
    weights, model, world = worker
    with together(world):
        examples = request.open_data(weights.recipe, model.tokenizer, worker.say)
        corpora, tasks = request.open_tasks()
        # The judge comes last, so that a mistake elsewhere does not wait for its download.
        judge = Judge(request.judge, model.network.device, worker.say) if request.judge else None
    likelihood = Likelihood(worker, request.draws or CORPUS_DRAWS, request.seed)
    report: Report = {}
    attachments: Attachments = {}
    if examples and model.objective.has_bound:
        report = {"exact": model.objective.is_autoregressive, **likelihood.of_examples(examples, request.as_paper)}
    elif examples:
        worker.say(f"{no_bound(weights.recipe.objective.name)}, so the data is only compared with its samples")
    if request.samples:
        settings = model.sampler_settings(**request.sampler_options)
        quality, attachments = sample_quality(worker, request.samples, settings, request.seed, examples, judge)
        report |= quality
    if tasks:
        from did_megatron.evaluation.harness import HarnessModel

        harness = HarnessModel(worker, draws=request.draws or ANSWER_DRAWS, seed=request.seed)
        report["tasks"], answers = tasks.run(harness, request.limit, request.shots, request.sampler_options)
        attachments["answers.jsonl"] = json_lines(answers).encode()
        if harness.shortened:
            worker.say(f"warning: {harness.shortened:,} requests lost context to fit in {model.room:,} tokens")
    for name, texts in corpora.items():
        report.setdefault("tasks", {})[name] = likelihood.of_texts(texts, name)
    return without_nans(report) | {
        "model": str(weights.folder.absolute()),
        "run_id": weights.run_id,
        "step": weights.progress.step,
        "name": request.report_name(weights.kind, examples),
        "settings": asdict(request) | {"weights": weights.kind},
        "data_fingerprint": examples.dataset.fingerprint if examples else None,
    }, attachments
