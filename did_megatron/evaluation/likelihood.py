"""The likelihood bound on a whole corpus."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from did_megatron.core.batch import PinnedSequences
from did_megatron.core.randomness import derive_seed
from did_megatron.data_pipeline.dataset import Dataset
from did_megatron.data_pipeline.examples import Cutting, Examples, Group, cut
from did_megatron.data_pipeline.sequences import Batch
from did_megatron.data_pipeline.shards import Block
from did_megatron.errors import InputError
from did_megatron.evaluation.reports import Report
from did_megatron.evaluation.workers import Worker
from did_megatron.objectives.elbo import Elbo, ElboEstimator
from did_megatron.recipes.schema import Recipe

PAPER_MIN_T = 0.001
_PLANNED_DRAWS = 2**20  # corruptions that are planned at once, which bounds the memory


def examples_of(dataset: Dataset, recipe: Recipe, as_paper: bool) -> Examples:
    """Cuts a corpus for scoring. Nothing is truncated, and only the paper's convention drops a short last window."""
    dataset.check_present()
    # A pair cannot be split, so it is cut or refused as in training.
    long_documents = recipe.data.long_documents if dataset.manifest.has_prompts else "split"
    return Examples(dataset, Cutting(recipe.data.mode, recipe.data.seq_len, long_documents, part_windows=not as_paper))


class Likelihood(NamedTuple):
    """Estimates a model's likelihood bound on a corpus, from `draws` corruptions of each sequence."""

    worker: Worker
    draws: int
    seed: int

    def of_examples(self, examples: Examples, as_paper: bool) -> Report:
        manifest = examples.dataset.manifest
        groups = map(examples.read, range(len(examples.counts)))
        metrics = self._measure(groups, as_paper, f"likelihood: {examples.size:,} sequences")
        bits = metrics["nats_per_token"] * metrics["tokens"] / math.log(2)
        # Prompts count among the bytes but are not scored. The paper's convention leaves out some text too.
        has_bytes = manifest.text_bytes and not manifest.has_prompts and not as_paper
        return metrics | {"bits_per_byte": bits / manifest.text_bytes if has_bytes else None}

    def of_texts(self, texts: list[str], name: str) -> Report:
        """Scores raw texts in the paper's convention."""
        tokenizer = self.worker.model.tokenizer
        data = self.worker.weights.recipe.data
        cutting = Cutting(data.mode, data.seq_len, "split", part_windows=False)
        group = cut(Block(tokenizer.encode(texts), None), cutting, tokenizer.info.separator)
        if not len(group):
            raise InputError(f"{name} has too little text for one window of {data.seq_len:,} tokens")
        return self._measure([group], True, f"{name}: {len(texts):,} texts in windows")

    def _measure(self, groups: Iterable[Group], as_paper: bool, title: str) -> Report:
        model = self.worker.model
        how = "exact" if model.objective.is_autoregressive else f"draws of each: {self.draws:,}"
        self.worker.say(f"{title}, {how}")
        # Fixed-length windows hold their own separators.
        objective = model.objective.for_prefixes() if model.objective.fixed_length else model.objective
        estimator = ElboEstimator(model.network, objective, self.draws, PAPER_MIN_T if as_paper else 0)
        total = Elbo()
        for number, group in enumerate(filter(len, groups)):
            parts = np.array_split(np.arange(len(group)), math.ceil(len(group) * self.draws / _PLANNED_DRAWS))
            for part, members in enumerate(parts):
                batch = Batch.after(model.tokenizer.info.bos, [group[index] for index in members])
                examples = PinnedSequences.after_prompts(batch, batch.prompt_lengths)
                total += estimator.bound(examples, derive_seed(self.seed, "bound", number, part), self.worker.map)
                total += Elbo(tokens=len(batch) if as_paper else 0)  # the paper counts each BOS
        if not total.tokens:
            raise InputError("the data has no tokens to score")
        nats = total.nats_per_token
        perplexity = math.exp(nats) if nats < 700 else math.inf
        return {"nats_per_token": nats, "stderr": total.stderr, "perplexity": perplexity, "tokens": total.tokens}
