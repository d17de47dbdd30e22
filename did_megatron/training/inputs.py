"""Opens a recipe's data, objective and schedule. No GPU is needed, so a job can be checked before it queues."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from did_megatron.checkpoints.progress import Amount, Skipped
from did_megatron.console import say
from did_megatron.core.config import Architecture
from did_megatron.core.randomness import derive_seed
from did_megatron.data_pipeline.examples import Cutting
from did_megatron.data_pipeline.remote import Access
from did_megatron.data_pipeline.sequences import Batch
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
    skipped: tuple[Skipped, ...] = ()  # the ranges of `data.skip_steps` whose steps had another batch

    @classmethod
    def open(cls, recipe: Recipe) -> "Inputs":
        """Opens the data as for a new run."""
        check_optimizer(recipe)
        train, per_step = open_training_data(recipe, recipe.data.train)
        valid = open_stream(recipe, "data.valid", recipe.data.valid) if recipe.data.valid else None
        info = train.tokenizer.info
        if valid and not train.tokenizer.same_as(valid.tokenizer):
            other = valid.tokenizer.info.name
            raise InputError(f"data.valid was prepared with the tokenizer {other}, and data.train with {info.name}")
        objective = objective_for(recipe, info.vocab_size, info.separator)
        return cls(recipe, train, valid, objective, Schedule.starting(recipe, per_step))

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
        """Checks that every shard is there. Only one rank should call this, since there may be many."""
        for dataset in self.train.datasets + (self.valid.datasets if self.valid else []):
            dataset.check_present()

    def validation_sets(self) -> dict[str, Batch]:
        """All of `data.valid`, and each source of a mix alone. The keys are the suffixes of their metrics' names."""
        streams = {"": self.valid} if self.valid else {}
        locations = list(dict.fromkeys(dataset.location for dataset in self.valid.datasets)) if self.valid else []
        if len(locations) > 1:
            for name, location in zip(_short_names(locations), locations, strict=True):
                streams[f"/{name}"] = open_stream(self.recipe, "data.valid", f"1:{location}")
        return {suffix: stream.take(0, self.recipe.eval.sequences) for suffix, stream in streams.items()}


def _short_names(locations: list[str]) -> list[str]:
    """Names each location by the fewest trailing parts that tell all of them apart."""
    paths = [PurePosixPath(location).parts for location in locations]
    for count in range(1, max(map(len, paths)) + 1):
        if len(set(names := ["/".join(parts[-count:]).lstrip("/") for parts in paths])) == len(names):
            return names
    return [str(number) for number in range(1, len(paths) + 1)]


def open_training_data(recipe: Recipe, mix: str) -> tuple[Stream, Amount]:
    stream = open_stream(recipe, "data.train", mix)
    return stream, step_on(stream, recipe)


def step_on(stream: Stream, recipe: Recipe) -> Amount:
    """The mean amount of training in a step of this recipe on this stream."""
    objective = objective_for(recipe, stream.tokenizer.info.vocab_size, stream.tokenizer.info.separator)
    examples = sum(source.examples.size for source in stream.sources)
    return amount_per_step(recipe, objective, stream.mean_length, examples)


def open_stream(recipe: Recipe, key: str, mix: str) -> Stream:
    data = recipe.data
    access = Access(data.retries, data.cache_dir, data.cache_gib, say)
    cutting = Cutting(data.mode, data.seq_len, data.long_documents)
    try:
        return Stream(mix, cutting, derive_seed(recipe.run.seed, key), access)
    except InputError as error:
        raise type(error)(f"{key}: {error}") from None
