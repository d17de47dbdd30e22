"""The likelihood bound on a whole corpus."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from did_megatron.core.batch import PinnedSequences
from did_megatron.core.randomness import derive_seed
from did_megatron.data_pipeline.dataset import Dataset
from did_megatron.data_pipeline.examples import Cutting, Examples, Group, cut
from did_megatron.data_pipeline.sequences import Batch
from did_megatron.data_pipeline.shards import Block
from did_megatron.errors import InputError
from did_megatron.generation.inference import InferenceModel
from did_megatron.objectives.elbo import Elbo, ElboEstimator, ParallelMap
from did_megatron.recipes.schema import Recipe

PAPER_MIN_T = 0.001
# Corruptions that are planned at once, which bounds the memory.
_PLANNED_DRAWS = 2**20

Metrics = dict[str, float | None]


def cutting_for(recipe: Recipe, as_paper: bool) -> Cutting:
    """How to cut a corpus for scoring: nothing is truncated, and only the paper's way drops a last, short window."""
    return Cutting(recipe.data.mode, recipe.data.seq_len, "split", part_windows=not as_paper)


@dataclass(frozen=True)
class Likelihood:
    """Estimates a model's likelihood bound on a corpus, from `draws` corruptions of each sequence."""

    model: InferenceModel
    draws: int
    seed: int
    parallel_map: ParallelMap

    def of_examples(self, examples: Examples, as_paper: bool) -> Metrics:
        manifest = examples.dataset.manifest
        bound = self._bound(map(examples.read, range(len(examples.counts))), as_paper)
        # Prompts count among the bytes but are not scored, and nor is all of the text in the paper's convention.
        has_bytes = manifest.text_bytes and not manifest.has_prompts and not as_paper
        return _metrics(bound) | {
            "bits_per_byte": bound.nats / math.log(2) / manifest.text_bytes if has_bytes else None
        }

    def of_texts(self, texts: list[str], recipe: Recipe, name: str) -> Metrics:
        """The bound's metrics on raw texts, in the paper's convention."""
        tokenizer = self.model.tokenizer
        group = cut(Block(tokenizer.encode(texts), None), cutting_for(recipe, as_paper=True), tokenizer.info.separator)
        if not len(group):
            raise InputError(f"{name} has too little text for one window of {recipe.data.seq_len:,} tokens")
        return _metrics(self._bound([group], as_paper=True))

    def _bound(self, groups: Iterable[Group], as_paper: bool) -> Elbo:
        objective = self.model.objective
        if objective.fixed_length:  # its windows hold their own separators
            objective = objective.for_prefixes()
        scorer = ElboEstimator(self.model.network, objective, self.draws, PAPER_MIN_T * as_paper)
        total = Elbo()
        for number, group in enumerate(filter(len, groups)):
            parts = np.array_split(np.arange(len(group)), math.ceil(len(group) * self.draws / _PLANNED_DRAWS))
            for part, members in enumerate(parts):
                batch = Batch.after(self.model.tokenizer.info.bos, [group[index] for index in members])
                examples = PinnedSequences.after_prompts(batch, batch.prompt_lengths)
                total += scorer.bound(examples, derive_seed(self.seed, "bound", number, part), self.parallel_map)
                total += Elbo(tokens=len(batch) * as_paper)  # the paper counts each BOS
        return total


def examples_of(dataset: Dataset, recipe: Recipe, as_paper: bool) -> Examples:
    dataset.check_present()
    cutting = cutting_for(recipe, as_paper)
    if dataset.manifest.has_prompts:  # a pair cannot be split, so it is cut or refused as in training
        cutting = dataclasses.replace(cutting, long_documents=recipe.data.long_documents)
    return Examples(dataset, cutting)


def _metrics(bound: Elbo) -> Metrics:
    if not bound.tokens:
        raise InputError("the data has no tokens to score")
    nats = bound.nats_per_token
    with np.errstate(over="ignore"):
        return {
            "nats_per_token": nats,
            "stderr": bound.stderr,
            "perplexity": float(np.exp(nats)),
            "tokens": bound.tokens,
        }
