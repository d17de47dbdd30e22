"""A recipe's data and what follows from it, checked with no GPU and no ranks, so that a job can be before it queues."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path

from data_pipeline.errors import DamagedError, InputError
from data_pipeline.examples import Cutting
from data_pipeline.remote import Access
from data_pipeline.stream import Stream
from data_pipeline.tokenizer import TokenizerInfo
from did_megatron.checkpoints.store import Checkpoint, checkpoint_folders
from did_megatron.checkpoints.weights import Weights, find_weights
from did_megatron.console import say
from did_megatron.model.architecture import Architecture
from did_megatron.recipes.schema import Recipe
from did_megatron.seeds import derive_seed

# With any of these changed, saved weights would mean something else; with the others, the saved place in the data.
_MODEL_KEYS = (
    *("model.layers", "model.width", "model.heads", "model.style", "model.mlp_width", "model.time_width"),
    *("data.mode", "objective.name"),
)
_RUN_KEYS = (*_MODEL_KEYS, "run.seed", "data.seq_len", "data.long_documents")


def tokens_per_step(recipe: Recipe, mean_length: float) -> float:
    """Clean ones, on average."""
    tokens = recipe.train.batch_tokens or mean_length * (recipe.train.batch_size or 0)
    whole_sequences = round(tokens / mean_length) * mean_length if recipe.data.mode == "fixed" else tokens
    return max(whole_sequences, mean_length)


def total_steps(recipe: Recipe, architecture: Architecture, mean_length: float, examples: int | None) -> int:
    """`examples` are those of an epoch, if there is data to count them in."""
    train = recipe.train
    if train.epochs and examples is None:
        raise InputError("train.epochs needs data.train, to count its examples")
    tokens = train.tokens or (train.flops or 0) / architecture.paper_flops_per_token(mean_length)
    tokens = tokens or (train.epochs or 0) * (examples or 0) * mean_length
    # Rounded first, or a float's last bit could add a step.
    return train.steps or max(1, math.ceil(round(tokens / tokens_per_step(recipe, mean_length), 6)))


def changed_keys(old: Recipe, new: Recipe) -> dict[str, str]:
    before = old.flat()
    return {key: f"{key} was {before[key]} and is now {now}" for key, now in new.flat().items() if before[key] != now}


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe
    train: Stream
    valid: Stream | None
    architecture: Architecture
    steps: int

    @classmethod
    def open(cls, recipe: Recipe) -> "Inputs":
        train = _open_stream(recipe, "data.train", recipe.data.train)
        valid = _open_stream(recipe, "data.valid", recipe.data.valid) if recipe.data.valid else None
        ours = train.tokenizer.info
        if valid and not ours.same_as(theirs := valid.tokenizer.info):
            raise InputError(
                f"data.valid was prepared with the tokenizer {theirs.name}, and data.train with {ours.name}"
            )
        architecture = Architecture.of(recipe, ours.vocab_size)
        examples = sum(source.examples.size for source in train.sources)
        return cls(recipe, train, valid, architecture, total_steps(recipe, architecture, train.mean_length, examples))

    def check_present(self) -> None:
        """For one rank only: a large dataset has many shards."""
        for dataset in self.train.datasets + (self.valid.datasets if self.valid else []):
            dataset.check_present()

    def check_resumes(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.info
        problems = self._conflicts(saved.recipe, saved.tokenizer, _RUN_KEYS)
        if saved.tokenizer.same_as(self.train.tokenizer.info) and saved.data_fingerprint != self.train.fingerprint:
            problems.append(f"data.train holds other data than {saved.recipe.data.train} did")
        if self.steps < saved.progress.step:
            problems.append(f"train.steps is {self.steps} and the run is at step {saved.progress.step}")
        if problems:
            raise InputError(
                f"cannot resume {self.recipe.run.dir}: {'; '.join(problems)}. For a new run, choose another run.dir"
            )

    def is_unfinished(self) -> bool:
        """Refuses whatever a job would, as far as that can be known without its GPUs."""
        self.check_present()
        for folder in reversed(checkpoint_folders(Path(self.recipe.run.dir).expanduser())):
            with contextlib.suppress(DamagedError):  # the job falls back, and says so
                self.check_resumes(checkpoint := Checkpoint.at(folder))
                return checkpoint.info.progress.step < self.steps
        self.initial_weights()
        return True

    def initial_weights(self) -> Weights | None:
        if self.recipe.run.init_from is None:
            return None
        try:
            weights = find_weights(self.recipe.run.init_from)
        except InputError as error:
            raise InputError(f"run.init_from: {error}") from None
        if problems := self._conflicts(weights.recipe, weights.tokenizer, _MODEL_KEYS):
            raise InputError(f"run.init_from: the weights in {weights.folder} do not fit: {'; '.join(problems)}")
        return weights

    def _conflicts(self, saved: Recipe, theirs: TokenizerInfo, keys: tuple[str, ...]) -> list[str]:
        problems = [text for key, text in changed_keys(saved, self.recipe).items() if key in keys]
        ours = self.train.tokenizer.info
        if not ours.same_as(theirs):
            problems.append(f"data.train has another tokenizer ({ours.name}, not {theirs.name})")
        return problems


def _open_stream(recipe: Recipe, key: str, mix: str) -> Stream:
    data = recipe.data
    cutting, seed = Cutting(data.mode, data.seq_len, data.long_documents), derive_seed(recipe.run.seed, key)
    try:
        return Stream(mix, cutting, seed, Access(data.retries, data.cache_dir, data.cache_gib, say))
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
