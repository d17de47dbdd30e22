"""Noise schedules, and the times at which a batch is corrupted."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import model_validator

from did_megatron.errors import InputError
from did_megatron.recipes.schema import ObjectiveSettings, key

_SOFT_NOISE = 0.2  # the share of corrupted tokens at which `soft` halves w(t)


class DiffusionSettings(ObjectiveSettings):
    """The built-in objectives share their keys, so that one recipe file serves for them all."""

    schedule: Literal["log-linear", "cosine"] = key(
        "log-linear", "A token survives to time t with probability `1 - t`, or `cos(t * pi / 2)`."
    )
    weighting: Literal["bound", "soft", "simple"] = key(
        "bound",
        "`bound` trains on the negative ELBO. `soft` levels off its weight w(t) where little is corrupted, which "
        "steadies the gradient, and `simple` drops it. The logged bound is the ELBO under all three.",
    )
    prior_length: int | None = key(
        None,
        "For `did` at variable length: a gap's rate is learned relative to what evenly spread deletions imply for a "
        "text of this length. If null, a [conversion](converting.md) takes half of `data.seq_len`.",
        ge=1,
    )
    right_token: bool | None = key(
        None,
        "For `did`: a gap's distribution over tokens also sees the token to its right, through one matrix. "
        "If null, only after a [conversion](converting.md).",
    )
    shift: bool | None = key(
        None,
        "For `masked`: a masked token is predicted from the row before it. If null, only after a "
        "[conversion](converting.md) from a model whose rows predict what follows them.",
    )

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        for leaf, owner in (("prior_length", "did"), ("right_token", "did"), ("shift", "masked")):
            if getattr(self, leaf) and self.name != owner:
                raise InputError(f"objective.{leaf} is only for objective.name={owner}: set it to null")
        return self


class NoiseSchedule(NamedTuple):
    """Functions of time t, at which a token has survived with probability a(t)."""

    noise: Callable[[Any], Any]  # 1 - a(t), written so that it keeps its precision near t = 0
    weight: Callable[[Any], Any]  # w(t) = -a'(t) / (1 - a(t))
    time: Callable[[Any], Any]  # the inverse of `noise`


SCHEDULES = {
    "log-linear": NoiseSchedule(noise=lambda t: t, weight=lambda t: 1 / t, time=lambda noise: noise),
    "cosine": NoiseSchedule(
        noise=lambda t: 2 * np.sin(t * np.pi / 4) ** 2,
        weight=lambda t: np.pi / 2 / np.tan(t * np.pi / 4),
        time=lambda noise: 4 / np.pi * np.arcsin(np.sqrt(noise / 2)),
    ),
}


def loss_weight(settings: DiffusionSettings, t: np.ndarray) -> np.ndarray:
    schedule = SCHEDULES[settings.schedule]
    if settings.weighting == "soft":
        return schedule.weight(t) * schedule.noise(t) / (schedule.noise(t) + _SOFT_NOISE)
    return schedule.weight(t) if settings.weighting == "bound" else np.ones_like(t)


def stratified_times(count: int, rng: np.random.Generator, min_t: float) -> np.ndarray:
    """Draws one time from each of `count` equal parts of (min_t, 1], in random order."""
    return min_t + (1 - min_t) * (rng.permutation(count) + (1 - rng.random(count))) / count
