"""A sample's settings, its grid of times, and the drawing of a token at a temperature, top-k and top-p."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from did_megatron.errors import InputError
from did_megatron.recipes.grids import GRIDS

MAX_STEPS = 10**6
_BLOCK = 64  # the vocabulary is padded to a multiple of it


@dataclass(frozen=True)
class SamplerSettings:
    """The options of one sample."""

    steps: int = 128
    grid: str = "uniform"
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    max_tokens: int | None = None  # new ones; a fixed-length model makes exactly so many, if they fit
    natural_repeats: bool = False  # temperature, top-k and top-p leave the chance of a repeated token as it is
    stop_tokens: tuple[int, ...] = ()  # which end a left-to-right text as the separator does
    padding: int | None = None  # the id that fills up a text, which an objective that has one sets

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise InputError(f"max-tokens must be at least 1, not {self.max_tokens}")
        if not 1 <= self.steps <= MAX_STEPS:
            raise InputError(f"steps must be at least 1 and at most {MAX_STEPS:,}, not {self.steps}")
        if self.grid not in GRIDS:
            raise InputError(f"grid must be one of {', '.join(GRIDS)}, not {self.grid!r}")
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be a finite number from 0 up, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top-k must be at least 1, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1, not {self.top_p}")

    def next_times(self, t: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Where the grid ends the step of that number, counted from 1, which starts at time `t`."""
        if self.grid == "adaptive":
            return np.where(t * self.steps > 1.001, t - 1 / self.steps, 0)
        left = np.maximum(1 - step / self.steps, 0)
        return np.sin(left * np.pi / 2) if self.grid == "cosine" else left


def draw_tokens(log_probs: Tensor, settings: SamplerSettings, uniform: Tensor) -> Tensor:
    """Draws a token for each row of `log_probs` [rows, vocabulary], from its number in [0, 1).

    The distribution is inverted in float64, so that rare tokens keep their true frequency.
    """
    if settings.temperature == 0:
        return _likeliest(log_probs, settings.padding)
    # It finds a block of ids, and then an id in that block. So the running sums, which need float64, are short.
    blocks = _weights(log_probs, settings).unflatten(1, (-1, math.gcd(log_probs.shape[1], _BLOCK)))
    block, uniform = _invert(blocks.sum(-1), 1 - uniform[:, None])
    within, _ = _invert(blocks[torch.arange(len(blocks), device=blocks.device), block], uniform)
    return block * blocks.shape[2] + within


def repeats_or_others(log_probs: Tensor, is_repeat: Tensor, uniform: Tensor) -> Tensor:
    """Draws whether each row repeats a token, at the model's own chance, and conditions its `log_probs` on that.

    Sharpening the whole distribution favours the commonest tokens at every step, and so the same ones again.
    """
    weights = log_probs.exp()
    repeats, others = ((weights * side).sum(-1).double() for side in (is_repeat, ~is_repeat))
    is_chosen = is_repeat == (uniform < repeats / (repeats + others))[:, None]
    return log_probs.masked_fill(~is_chosen, -torch.inf).log_softmax(-1)


def _likeliest(log_probs: Tensor, padding: int | None) -> Tensor:
    """Padding must be likelier than all other tokens together. It easily beats each, which would end texts early."""
    if padding is None:
        return log_probs.argmax(-1)
    others = log_probs.clone()
    others[:, padding].fill_(-torch.inf)
    return torch.where(log_probs[:, padding] > math.log(0.5), padding, others.argmax(-1))


def _weights(log_probs: Tensor, settings: SamplerSettings) -> Tensor:
    """Numbers in proportion to each token's chance under the settings."""
    if settings.temperature != 1:
        log_probs = (log_probs.double() - log_probs.amax(-1, keepdim=True)).div_(settings.temperature)
    weights = log_probs.exp()
    if settings.top_k is not None or settings.top_p < 1:
        best, tokens = weights.topk(min(settings.top_k or weights.shape[1], weights.shape[1]))
        cumulative = best.cumsum(-1, dtype=torch.float64)
        mass = (settings.top_p * cumulative[:, -1:]).clamp(min=1e-300)  # at 0, not even the likeliest would stay
        weights.zero_().scatter_(1, tokens, best * (cumulative - best < mass))
    return weights


def _invert(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Finds the column that each row's number in (0, 1] falls in, and how far into it, which is again such a number."""
    edges = F.pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    point = uniform * edges[:, -1:]
    after = torch.searchsorted(edges, point)
    low, high = edges.gather(1, after - 1), edges.gather(1, after)
    return after.squeeze(1) - 1, (point - low) / (high - low)
