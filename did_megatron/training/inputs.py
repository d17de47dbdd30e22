"""A recipe's data and what follows from it, checked with no GPU and no ranks, so that a job can be before it queues."""

from dataclasses import dataclass
from pathlib import Path

from did_megatron.checkpoints.store import Amount, Skipped
from did_megatron.console import say
from did_megatron.core.config import Architecture
from did_megatron.core.randomness import derive_seed
from did_megatron.data_pipeline.examples import Cutting
from did_megatron.data_pipeline.remote import Access
from did_megatron.data_pipeline.stream import Stream
from did_megatron.errors import InputError
from did_megatron.objectives import objective_for
from did_megatron.objectives.base import Objective
from did_megatron.optim.base import check_optimizer
from did_megatron.recipes.schema import Recipe
from did_megatron.training.schedule import Schedule, amount_per_step


@dataclass(frozen=True)
class Inputs:
    """A recipe with its data, its objective and its schedule."""

    recipe: Recipe
    train: Stream
    valid: Stream | None
    objective: Objective
    schedule: Schedule
    skipped: tuple[Skipped, ...] = ()  # the ranges of `data.skip_steps` whose steps had other batches

    @classmethod
    def open(cls, recipe: Recipe) -> "Inputs":
        """Opens the data as for a new run."""
        check_optimizer(recipe)
        train = open_stream(recipe, "data.train", recipe.data.train)
        valid = open_stream(recipe, "data.valid", recipe.data.valid) if recipe.data.valid else None
        ours = train.tokenizer.info
        if valid and not train.tokenizer.same_as(valid.tokenizer):
            theirs = valid.tokenizer.info
            raise InputError(
                f"data.valid was prepared with the tokenizer {theirs.name}, and data.train with {ours.name}"
            )
        objective = objective_for(recipe, ours.vocab_size, ours.separator)
        return cls(recipe, train, valid, objective, Schedule.starting(recipe, step_on(train, recipe)))

    @property
    def architecture(self) -> Architecture:
        return self.objective.architecture

    @property
    def steps(self) -> int:
        return self.schedule.steps

    @property
    def folder(self) -> Path:
        return Path(self.recipe.run.dir).expanduser()

    def check_present(self) -> None:
        """Checks that every shard is there. One rank should call it, as a large dataset has many."""
        for dataset in self.train.datasets + (self.valid.datasets if self.valid else []):
            dataset.check_present()


def step_on(stream: Stream, recipe: Recipe) -> Amount:
    objective = objective_for(recipe, stream.tokenizer.info.vocab_size, stream.tokenizer.info.separator)
    examples = sum(source.examples.size for source in stream.sources)
    return amount_per_step(recipe, objective, stream.mean_length, examples)


def open_stream(recipe: Recipe, key: str, mix: str) -> Stream:
    data = recipe.data
    cutting, seed = Cutting(data.mode, data.seq_len, data.long_documents), derive_seed(recipe.run.seed, key)
    try:
        return Stream(mix, cutting, seed, Access(data.retries, data.cache_dir, data.cache_gib, say))
    except InputError as error:
        raise type(error)(f"{key}: {error}") from None
