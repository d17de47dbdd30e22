"""A noising process with its targets and its loss, which a recipe calls an objective."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from .batch import FREE, OPEN, MicroBatch, NoisyBatch, Packing, PinnedSequences, Targets
from .config import BackboneSpec, InputError, ProcessConfig, SamplerSettings
from .model import Outputs, Transformer
from .randomness import hashed_uniform
from .state import SamplerState

_Self = TypeVar("_Self", bound="Process")
_SOFT_NOISE = 0.2  # the noise level at which the `soft` weighting halves w(t)
_TOLD_TOGETHER = 0.5  # the share of sequences whose blanks are all told or all untold, as most requests are
_LOG_STEP = 1e-5  # of the numerical derivative in log t


class Loss(NamedTuple):
    """A micro-batch's loss in nats, not yet divided by a number of tokens."""

    total: Tensor  # a scalar, which training minimises
    nats: Tensor  # [sequences]: this draw's estimate of each negative ELBO, or of the loss if there is no bound


def stratified_times(count: int, rng: np.random.Generator, min_t: float) -> np.ndarray:
    """For training: draws one time from each of `count` equal parts of (min_t, 1], in random order."""
    return min_t + (1 - min_t) * (rng.permutation(count) + (1 - rng.random(count))) / count


class Process(ABC):
    """A way to corrupt text, a loss for undoing that, and a default step of sampling. Time runs from 0, clean, to 1."""

    has_bound: ClassVar[bool] = True  # the mean of `Loss.nats` over uniform t is at least -log p
    can_infill: ClassVar[bool] = False  # it can fill a blank of unknown length in the middle of a text
    takes_lengths: ClassVar[Literal["none", "exact", "ranges"]] = "none"  # what it can be asked of a blank
    writes_one_token_a_step: ClassVar[bool] = False
    is_autoregressive: ClassVar[bool] = False  # it writes from left to right, and `Loss.nats` is exactly -log p
    in_blocks: ClassVar[bool] = False  # it writes block after block, and a text may outgrow `seq_len`
    scores_ends = True  # false only in the copy that `for_prefixes` returns

    def __init__(self, config: ProcessConfig) -> None:
        self.config = config
        self.vocab_size = config.vocab_size
        self.separator = config.separator
        self.seq_len = config.seq_len
        self.fixed_length = config.fixed_length

    def backbone(self) -> BackboneSpec:
        """What the objective needs from the network."""
        return BackboneSpec()

    @property
    def predicts_next(self) -> bool:
        """Whether row i of the outputs describes what follows token i, and not token i itself."""
        return False

    @property
    def writes_in_order(self) -> bool:
        """Whether an unfinished sample's text is a prefix of the finished one, so that it can be streamed or cut."""
        return self.is_autoregressive or self.in_blocks

    @property
    def min_t(self) -> float:
        """The smallest time that training draws."""
        return self.config.min_t

    def noise_level(self, t: np.ndarray) -> np.ndarray:
        """The share of tokens that are corrupted at time t. It is the network's time input."""
        return t

    # Training. `corrupt` and `targets` run on the host, a step ahead of the network.

    @abstractmethod
    def corrupt(self, clean: PinnedSequences, t: np.ndarray, rng: np.random.Generator) -> NoisyBatch:
        """Corrupts each sequence's free tokens to its time. All randomness must come from `rng`."""

    def telling_keys(self, count: int, rng: np.random.Generator) -> np.ndarray | None:
        """Each sequence's random key for `with_told_lengths`, or None if no length is ever told."""
        return rng.integers(2**63, size=count) if self.config.length_fraction else None

    def with_told_lengths(self, batch: NoisyBatch, keys: np.ndarray | None) -> NoisyBatch:
        """Chooses the blanks that are told how many tokens they lack. The choice does not depend on their lengths."""
        if keys is None:
            return batch
        clean = batch.clean
        starts = np.flatnonzero(clean.roles == OPEN)
        sequence = clean.offsets.searchsorted(starts, "right") - 1
        key = torch.from_numpy(keys[sequence])
        is_together = hashed_uniform(key, torch.tensor(0)) < _TOLD_TOGETHER
        index = torch.where(is_together, 1, torch.from_numpy(2 + starts - clean.offsets[sequence]))
        is_told = np.zeros(len(clean.tokens), bool)
        is_told[starts] = hashed_uniform(key, index).numpy() < (self.config.length_fraction or 0)
        return replace(batch, is_told=is_told)

    @abstractmethod
    def targets(self, batch: NoisyBatch, network: Transformer, device: torch.device) -> Targets:
        """What the network should predict for these sequences. There may be no sequence."""

    @abstractmethod
    def loss(self, network: Transformer, outputs: Outputs, batch: MicroBatch) -> Loss:
        """The loss of the network's outputs. It must use the token head and every extra logit."""

    def micro_batch(self, network: Transformer, batch: NoisyBatch, filler: int, device: torch.device) -> MicroBatch:
        """Puts a noisy batch and its targets on the device, with a last sequence of `filler` tokens."""

        def put(values: np.ndarray | Tensor) -> Tensor:
            return (values if isinstance(values, Tensor) else torch.as_tensor(values)).to(device)

        def with_filler(values: np.ndarray) -> Tensor:
            return put(np.append(values, 0).astype(np.float32))

        targets = self.targets(batch, network, device)
        _check_targets(targets, len(batch.noisy.tokens), self.vocab_size)
        rows = put(targets.rows)
        tokens = put(targets.tokens)
        weights = np.ones(len(rows)) if targets.weights is None else targets.weights
        return MicroBatch(
            tokens=put(np.pad(batch.noisy.tokens, (0, filler))),
            roles=put(np.pad(batch.noisy.roles, (0, filler), constant_values=FREE)),
            packing=Packing.of(torch.from_numpy(np.append(batch.noisy.lengths, filler)), device),
            noise=with_filler(self.noise_level(batch.t)),
            target_rows=rows,
            target_tokens=tokens,
            target_weights=put(weights.astype(np.float32) if isinstance(weights, np.ndarray) else weights),
            targets=network.kernels.sparse_targets(rows, tokens, network.vocabulary),
            per_sequence={name: with_filler(values) for name, values in targets.per_sequence.items()},
        )

    def forward(self, network: Transformer, batch: MicroBatch) -> Loss:
        """Runs the network and the loss, and drops the filler from the nats."""
        total, nats = self.loss(network, network(batch), batch)
        return Loss(total, nats.detach()[:-1])

    @property
    def metric(self) -> str:
        """The name under which `Loss.nats` is logged."""
        return "bound" if self.has_bound else "loss"

    def for_prefixes(self: _Self) -> _Self:
        """A copy whose nats do not count that the text ends, if the objective can tell that part from the rest."""
        other = copy.copy(self)
        other.scores_ends = False
        return other

    # Sampling. These are the defaults, which a `Sampler` may replace.

    def sampler_settings(self, **options: object) -> SamplerSettings:
        """The settings for these options. With one token a step, the default has enough steps to fill a sequence."""
        steps = max(SamplerSettings.steps, (self.seq_len - 1) * self.writes_one_token_a_step)
        settings = SamplerSettings(**{"steps": steps, **options})  # type: ignore[arg-type]
        if settings.confidence or (settings.left_to_right and not self.is_autoregressive):
            raise InputError("confidence and left-to-right are for a model that was trained with objective.block")
        return settings

    def most_new_tokens(self, room: int, settings: SamplerSettings) -> int:
        """How many tokens a sample may get, if its sequence has room for so many."""
        return min(settings.max_tokens or room, room)

    def settle_lengths(self, network: Transformer, state: SamplerState) -> None:  # noqa: B027
        """May narrow the limits of new samples' blanks. It runs before any sampler starts."""

    def start_sampling(self, state: SamplerState) -> None:  # noqa: B027
        """Turns sequences of pinned tokens into their state at t = 1."""

    @abstractmethod
    def sample_step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        """Moves each sequence from `state.t` towards `next_t`, and returns the times that they reached."""

    def finished(self, state: SamplerState) -> np.ndarray:
        """Which sequences need no more steps: [sequences]."""
        return state.t <= 0

    def final_tokens(self, state: SamplerState) -> Tensor:
        """Which tokens are text that no later step can change, and not padding: [tokens]."""
        return (state.roles != FREE) | state.per_token(self.finished(state))

    # The cost model, for `did plan`, memory checks and `train.flops`.

    def input_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """The most tokens that the network reads for clean sequences of these lengths."""
        return lengths

    def cost(self, lengths: np.ndarray, pinned: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each sequence, the expected number of tokens read and of rows that reach the token head."""
        read = self.input_lengths(lengths)
        return read, (read - pinned) * self.noise_level(t)

    def read_share(self, mean_length: float) -> float:
        """Tokens read for each clean token, as `train.flops` counts them."""
        return float(self.input_lengths(np.array(mean_length))) / mean_length


def _check_targets(targets: Targets, row_count: int, vocab_size: int) -> None:
    """Refuses targets for which the sparse head would be silently wrong. Checking those on a GPU would cost a wait."""
    if (isinstance(targets.rows, Tensor) and targets.rows.device.type != "cpu") or not len(targets.rows):
        return
    rows = np.asarray(targets.rows)
    tokens = np.asarray(targets.tokens)
    if not 0 <= tokens.min() <= tokens.max() < vocab_size:
        raise InputError(f"the objective's target tokens must be from 0 to {vocab_size - 1:,}")
    has_twins = not np.diff(np.sort(rows * vocab_size + tokens, kind="stable")).all()
    if has_twins or (np.diff(rows, prepend=0, append=row_count - 1) < 0).any():
        raise InputError("the objective's targets must be rows of the noisy batch, in rising order, each pair once")


class TokenwiseNoise(Process):
    """An objective whose noise takes one uniform number for each token.

    A rank can then corrupt just its share of a large batch, with the numbers that it would get in the whole.
    """

    @abstractmethod
    def corrupt_tokens(self, clean: PinnedSequences, t: np.ndarray, uniform: np.ndarray) -> NoisyBatch:
        """`uniform` has a number in [0, 1) for each token that `input_lengths` counts."""

    def corrupt(self, clean: PinnedSequences, t: np.ndarray, rng: np.random.Generator) -> NoisyBatch:
        return self.corrupt_tokens(clean, t, rng.random(self.input_lengths(clean.lengths).sum()))


class Diffusion(TokenwiseNoise):
    """Each token is corrupted by itself, with probability `noise_level(t)`.

    The rest of the schedule is derived from `noise_level`, so a subclass changes the schedule by overriding only that.
    """

    def noise_level(self, t: np.ndarray) -> np.ndarray:
        # 1 - cos(t pi / 2), written so that it keeps its precision near t = 0.
        return 2 * np.sin(t * np.pi / 4) ** 2 if self.config.schedule == "cosine" else t

    def check_schedule(self) -> None:
        """Refuses a schedule under which the ELBO would be no bound."""
        levels = self.noise_level(np.linspace(0, 1, 65))
        if not (
            abs(levels[0]) < 1e-6 and abs(levels[-1] - 1) < 1e-6 and (np.diff(levels) >= 0).all() and levels[1] > 0
        ):
            raise InputError(f"the noise_level of {self.config.name} must rise from 0 at t = 0 to 1 at t = 1")

    def elbo_weight(self, t: np.ndarray) -> np.ndarray:
        """w(t), the derivative of log noise_level(t). It is a second-order difference, which never goes past t = 1."""
        here, near, far = (np.log(self.noise_level(t * np.exp(-steps * _LOG_STEP))) for steps in range(3))
        return (3 * here - 4 * near + far) / (2 * _LOG_STEP * t)

    def loss_weight(self, t: np.ndarray) -> np.ndarray:
        """The weight that training gives to a sequence at time t. The logged bound always uses `elbo_weight`."""
        if self.config.weighting == "simple":
            return np.ones_like(t)
        noise = self.noise_level(t)
        return self.elbo_weight(t) * (noise / (noise + _SOFT_NOISE) if self.config.weighting == "soft" else 1)

    def time_at(self, noise: np.ndarray) -> np.ndarray:
        """The inverse of `noise_level`, by bisection."""
        t = np.zeros_like(noise)
        for half in 0.5 ** np.arange(1, 53):
            t += half * (self.noise_level(t + half) <= noise)
        return t

    def share_to_restore(self, t: np.ndarray, next_t: np.ndarray) -> np.ndarray:
        """The share of the corrupted tokens that sampling restores between two times. From t = 0 it is all of them."""
        noise = self.noise_level(t)
        return 1 - np.divide(self.noise_level(next_t), noise, out=np.zeros(len(t)), where=noise > 0)


class InsertionProcess(Process):
    """Corrupts by deleting tokens, and samples by inserting them. Row i describes the gap after token i."""

    can_infill = True
    predicts_next = True

    def final_tokens(self, state: SamplerState) -> Tensor:
        return torch.ones_like(state.tokens, dtype=torch.bool)

    def cost(self, lengths: np.ndarray, pinned: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        deleted = self.noise_level(t)
        kept = (lengths - pinned) * (1 - deleted)
        return pinned + kept, (1 + kept) * deleted  # a gap has a target if the token after it was deleted

    def read_share(self, mean_length: float) -> float:
        return 0.5


class InPlaceProcess(Process):
    """Corrupts tokens where they stand. At variable length it pads to `seq_len` with separators, and learns those."""

    def input_lengths(self, lengths: np.ndarray) -> np.ndarray:
        return lengths if self.fixed_length else np.full_like(lengths, self.seq_len)

    def padded(self, sequences: PinnedSequences) -> PinnedSequences:
        """The sequences as the network reads them when they have no noise."""
        return sequences.extended(self.input_lengths(sequences.lengths), self.separator)

    def start_sampling(self, state: SamplerState) -> None:
        """Gives each sequence its full length. A subclass then writes its noise into `blanks`."""
        state.extend(self.input_lengths(state.max_lengths), self.separator)
        if not self.fixed_length:
            state.settings = np.array([replace(one, padding=self.separator) for one in state.settings], object)

    def blanks(self, state: SamplerState) -> Tensor:
        """Which tokens sampling may write: [tokens]."""
        return (state.roles == FREE) & (state.packing.position < state.per_token(state.max_lengths))

    def padding(self, state: SamplerState) -> Tensor:
        """Which tokens are padding: [tokens]. It is dropped from a sample wherever it fell, as in the paper."""
        return (state.tokens == self.separator) & (state.roles == FREE) & (not self.fixed_length)

    def final_tokens(self, state: SamplerState) -> Tensor:
        return super().final_tokens(state) & ~self.padding(state)
