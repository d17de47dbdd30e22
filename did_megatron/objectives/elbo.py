"""The negative ELBO, a bound on -log p, and its error, from random corruptions. docs/method.md has the estimator."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from did_megatron.core.batch import PinnedSequences
from did_megatron.core.model import Transformer
from did_megatron.core.process import Process, stratified_times
from did_megatron.errors import InputError
from did_megatron.objectives.windows import in_whole_windows

MAX_DRAWS = 2**16
# The clean tokens in one pass, roughly. A pass's noise is keyed by its index, so it is the same on any device.
PASS_TOKENS = 2**15
# Times below twice this are drawn more often, and count for less.
_KNEE = 0.1

# Applies a function to each item, perhaps on several devices, and returns the results in order.
ParallelMap = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]


def serial_map(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [function(item) for item in items]


@dataclass(frozen=True)
class Elbo:
    """An estimate of the negative ELBO of some sequences."""

    nats: float = 0.0
    variance: float = 0.0  # of `nats`, from the draws; NaN after a single one
    tokens: int = 0

    def __add__(self, other: "Elbo") -> "Elbo":
        return Elbo(self.nats + other.nats, self.variance + other.variance, self.tokens + other.tokens)

    @property
    def nats_per_token(self) -> float:
        return self.nats / max(self.tokens, 1)

    @property
    def stderr(self) -> float:
        """The standard error of `nats_per_token`."""
        return math.sqrt(self.variance) / max(self.tokens, 1)


class Times(NamedTuple):
    """The times of some corruptions and their importance weights, each [sequences, draws]."""

    t: np.ndarray
    weight: np.ndarray
    is_exact: bool = False  # whether the nats are the same at any time


def elbo_times(count: int, draws: int, rng: np.random.Generator, min_t: float = 0.0) -> Times:
    """Draws times that are stratified over each sequence's draws, and over all sequences.

    Under uniform times the variance would be infinite, since a rare deletion at a tiny t has a huge weight.
    """
    ranks = rng.permuted(np.tile(np.arange(count)[:, None], draws), axis=0)
    v = (1 + _KNEE) * (np.arange(draws) + (ranks + 1 - rng.random(ranks.shape)) / count) / draws
    t = np.where(v < 2 * _KNEE, v**2 / (4 * _KNEE), np.minimum(v - _KNEE, 1))
    return Times(min_t + (1 - min_t) * t, (1 + _KNEE) * np.minimum(v / (2 * _KNEE), 1))


def estimate_elbo(nats: np.ndarray, tokens: np.ndarray, times: Times) -> Elbo:
    """Combines each draw's nats, given each sequence's number of scored tokens."""
    draws = times.t.shape[1]
    weighted = nats.reshape(times.t.shape) * times.weight
    means = weighted.mean(1)
    total = int(tokens.sum())
    if times.is_exact:
        return Elbo(float(means.sum()), 0.0, total)
    # Differences between sequences are not an error. With one draw they look like noise, so the error is too high.
    expected = means if draws > 1 else means.sum() / max(total, 1) * tokens
    # Stratifying removes the trend in t, so the variance is taken between neighbours in t.
    differences = np.diff((weighted - expected[:, None]).ravel()[times.t.ravel().argsort()])
    variance = float(np.mean(differences**2)) / 2 if len(differences) else math.nan
    return Elbo(float(means.sum()), len(means) * variance / max(draws - 1, 1), total)


def times_for(objective: Process, count: int, draws: int, rng: np.random.Generator, min_t: float = 0.0) -> Times:
    """The times at which to score so many sequences. An exact likelihood needs only one of each."""
    if objective.is_autoregressive:
        return Times(np.ones((count, 1)), np.ones((count, 1)), is_exact=True)
    if objective.in_blocks:  # a block's weight has no pole
        strata = np.arange(draws) + stratified_times(count, rng, 0)[:, None]
        return Times(strata / draws, np.ones((count, draws)))
    return elbo_times(count, draws, rng, min_t)


def no_bound(name: str) -> str:
    return f"the objective {name} has no likelihood bound"


def check_draws(draws: int) -> None:
    if not 1 <= draws <= MAX_DRAWS:
        raise InputError(f"draws must be from 1 to {MAX_DRAWS:,}, not {draws}")


@dataclass(frozen=True)
class ElboEstimator:
    """Estimates ELBOs from so many corruptions of each sequence."""

    network: Transformer
    objective: Process
    draws: int
    min_t: float = 0.0

    def __post_init__(self) -> None:
        check_draws(self.draws)
        if not self.objective.has_bound:
            raise InputError(no_bound(self.objective.config.name))

    def bound(self, examples: PinnedSequences, seed: int, parallel_map: ParallelMap = serial_map) -> Elbo:
        """Bounds minus the log-probability of all the examples' free tokens, given the pinned ones."""
        tokens = examples.free_counts
        examples = in_whole_windows(self.network, self.objective, examples)
        times = times_for(self.objective, len(examples), self.draws, np.random.default_rng([seed, 0]), self.min_t)
        draws = times.t.shape[1]
        passes = (np.repeat(self.objective.input_lengths(examples.lengths), draws).cumsum() - 1) // PASS_TOKENS
        edges = [0, *(np.flatnonzero(np.diff(passes)) + 1).tolist(), len(passes)]

        @torch.no_grad()
        def nats_of(span: tuple[int, int]) -> np.ndarray:
            chosen = np.arange(*span)
            rng = np.random.default_rng([seed, 1, span[0]])
            corrupted = self.objective.corrupt(examples.select(chosen // draws), times.t.ravel()[chosen], rng)
            batch = self.objective.micro_batch(self.network, corrupted, 1, self.network.device)
            nats = self.objective.forward(self.network, batch).nats
            if not nats.isfinite().all():
                raise InputError("the model's outputs are not finite, so it has no bound: its weights have diverged")
            return nats.double().cpu().numpy()

        nats = np.concatenate(parallel_map(nats_of, list(itertools.pairwise(edges))))
        return estimate_elbo(nats, tokens, times)
