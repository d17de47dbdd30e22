"""The interface of an objective. docs/extending.md walks through one."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from did_megatron.model.architecture import Architecture, BackboneSpec
from did_megatron.model.roles import FREE
from did_megatron.model.transformer import Outputs, Transformer
from did_megatron.objectives.batches import Loss, MicroBatch, NoisyBatch, Targets
from did_megatron.objectives.pinning import PinnedSequences
from did_megatron.objectives.sampler_state import SamplerState
from did_megatron.recipes.plugins import OBJECTIVE, settings_for
from did_megatron.recipes.schema import ObjectiveSettings, Recipe

_Method = TypeVar("_Method", bound=Callable[..., NoisyBatch])


class ModelCard(NamedTuple):
    """What an export's model card says of the objective."""

    title: str
    description: str  # Markdown
    tags: tuple[str, ...] = ()


def draws_by_token(corrupt: _Method) -> _Method:
    """Marks a `corrupt` that draws at most one `rng.random`, with a number for each of `input_lengths`' tokens.

    A rank can then corrupt a share of a batch by itself. A method that overrides it does not inherit the mark.
    """
    corrupt.draws_by_token = True  # type: ignore[attr-defined]
    return corrupt


class Objective(ABC):
    """A way to corrupt text, a loss for undoing that, and a step of sampling. Time t runs from 0, clean, to 1."""

    Settings: ClassVar[type[ObjectiveSettings]] = ObjectiveSettings
    card: ClassVar[ModelCard] = ModelCard("A language model", "Its objective does not describe itself.")
    has_bound: ClassVar[bool] = True  # whether `Loss.nats`, averaged over even t, is at least -log p
    can_infill: ClassVar[bool] = False  # whether it can fill a blank of unknown length in the middle of a text
    writes_one_token_a_step: ClassVar[bool] = False
    # Whether it writes from left to right, with no grid of steps, and `Loss.nats` is exactly -log p at any t.
    is_autoregressive: ClassVar[bool] = False
    scores_ends = True  # false only in what `for_prefixes` returns
    weight_keys: ClassVar[tuple[str, ...]] = ()  # settings that give its weights their meaning, and so stay with them

    def __init__(self, settings: Any, recipe: Recipe, vocab_size: int, separator: int) -> None:
        self.settings, self.vocab_size, self.separator = settings, vocab_size, separator
        self.seq_len, self.fixed_length, self._model = recipe.data.seq_len, recipe.data.mode == "fixed", recipe.model

    @classmethod
    def of(cls, recipe: Recipe, vocab_size: int, separator: int) -> Self:
        return cls(settings_for(cls, OBJECTIVE, dict(recipe.objective)), recipe, vocab_size, separator)

    def backbone(self) -> BackboneSpec:
        """What it needs of the network."""
        return BackboneSpec()

    @property
    def predicts_next(self) -> bool:
        """Whether row i of the outputs speaks of what follows token i, and not of that token."""
        return False

    @classmethod
    def settings_after_conversion(cls, recipe: Recipe, source_predicts_next: bool) -> dict[str, Any]:
        """The values of `weight_keys` for a run that starts from another objective's weights."""
        return {}

    @property
    def min_t(self) -> float:
        """The smallest time that training draws."""
        return self.settings.min_t

    def noise_level(self, t: np.ndarray) -> np.ndarray:
        """The share of tokens that are corrupted at time t. It is the network's time input."""
        return t

    # Training. The first two run on the host, a step ahead of the network.

    @abstractmethod
    def corrupt(self, clean: PinnedSequences, t: np.ndarray, rng: np.random.Generator) -> NoisyBatch:
        """Corrupts each sequence's free tokens to its time. All randomness must come from `rng`."""

    @abstractmethod
    def targets(self, batch: NoisyBatch, network: Transformer, device: torch.device) -> Targets:
        """What the network should predict for these sequences, of which there may be none."""

    @abstractmethod
    def loss(self, network: Transformer, outputs: Outputs, batch: MicroBatch) -> Loss:
        """The loss of the network's outputs. It must use the token head and every extra logit."""

    def for_prefixes(self) -> Self:
        """An objective whose nats leave out that a text ends where it does, if that can be told apart."""
        other = copy.copy(self)
        other.scores_ends = False
        return other

    # Sampling. A sequence's course must not depend on the others in the state.

    def start_sampling(self, state: SamplerState) -> None:  # noqa: B027
        """Turns sequences of pinned tokens into their state at t = 1."""

    @abstractmethod
    def sample_step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        """Moves each sequence from `state.t` towards `next_t`, and returns the times that they reached."""

    def finished(self, state: SamplerState) -> np.ndarray:
        """Which sequences need no more steps: [sequences]."""
        return state.t <= 0

    def final_tokens(self, state: SamplerState) -> Tensor:
        """Which tokens are text for good, and not padding or what a later step may change: [tokens]."""
        return (state.roles != FREE) | state.per_token(self.finished(state))

    # The cost model, for `did plan`, memory checks and `train.flops`.

    def input_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """The most tokens that the network reads for clean sequences of these lengths."""
        return lengths

    def cost(self, lengths: np.ndarray, pinned: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean tokens read, and rows that reach the token head, of a sequence with so many pinned tokens."""
        read = self.input_lengths(lengths)
        return read, (read - pinned) * self.noise_level(t)

    def read_share(self, mean_length: float) -> float:
        """Tokens read for each clean token, as `train.flops` counts them."""
        return float(self.input_lengths(np.array(mean_length))) / mean_length

    # What the trainer derives from all that.

    @property
    def architecture(self) -> Architecture:
        return Architecture(self._model, self.vocab_size, self.seq_len, self.backbone())

    @property
    def metric(self) -> str:
        """The name under which `Loss.nats` is logged."""
        return "bound" if self.has_bound else "loss"

    def micro_batch(self, network: Transformer, batch: NoisyBatch, filler: int, device: torch.device) -> MicroBatch:
        targets = self.targets(batch, network, device)
        return MicroBatch.of(batch.noisy, self.noise_level(batch.t), targets, filler, network, device)

    def forward(self, network: Transformer, batch: MicroBatch) -> Loss:
        """Runs the network and the loss, and drops the filler from the nats."""
        total, nats = self.loss(network, network(batch.tokens, batch.roles, batch.packing, batch.noise), batch)
        return Loss(total, nats.detach()[:-1])
