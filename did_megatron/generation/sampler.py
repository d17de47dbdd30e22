"""Runs an objective's sample step down a grid of times."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from did_megatron.errors import InputError
from did_megatron.model.network import Network
from did_megatron.model.roles import FREE
from did_megatron.objectives.drafts import Drafts
from did_megatron.objectives.interface import DrawTokens, Objective, Step
from did_megatron.objectives.pinning import Marked
from did_megatron.ops.head import chunk_rows, token_log_probs

GRIDS = ("uniform", "cosine", "adaptive")
MAX_STEPS = MAX_SAMPLES = 10**6
_BLOCK = 64  # the vocabulary is padded to a multiple of it


@dataclass(frozen=True)
class SamplerSettings:
    steps: int = 128
    grid: str = "uniform"
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    max_tokens: int | None = None  # new ones; a fixed-length model makes exactly so many, if they fit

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


def check_sample_count(count: int) -> None:
    if not 1 <= count <= MAX_SAMPLES:
        raise InputError(f"the number of samples must be at least 1 and at most {MAX_SAMPLES:,}, not {count}")


@torch.no_grad()
def sample(
    network: Network,
    objective: Objective,
    given: Marked,
    limits: np.ndarray,
    settings: SamplerSettings,
    generator: torch.Generator,
) -> Drafts:
    """Grows each sequence of pinned tokens into a whole one, of at most its limit."""
    draw = token_drawer(network, settings, generator)
    drafts, t = objective.start_drafts(network, given, limits), 1.0
    while t > 0:
        step = Step(t, _next_time(settings, t, drafts.steps), may_shrink=settings.grid == "adaptive")
        t = objective.sample_step(network, drafts, step, draw, generator)
    while objective.needs_more_steps(drafts):
        objective.sample_step(network, drafts, step._replace(may_shrink=False), draw, generator)
    return drafts


def token_drawer(network: Network, settings: SamplerSettings, generator: torch.Generator) -> DrawTokens:
    weight = network.token_head.weight

    def draw(hidden: Tensor) -> Tensor:
        chunks = (token_log_probs(rows, weight, network.vocabulary) for rows in hidden.split(chunk_rows(weight)))
        return torch.cat([draw_tokens(log_probs, settings, generator) for log_probs in chunks])

    return draw


def _next_time(settings: SamplerSettings, t: float, steps_taken: int) -> float:
    if settings.grid == "adaptive":
        return t - 1 / settings.steps if t * settings.steps > 1.001 else 0.0
    left = 1 - (steps_taken + 1) / settings.steps
    return math.sin(left * math.pi / 2) if settings.grid == "cosine" else left


@torch.no_grad()
def decodes_greedily(network: Network, objective: Objective, examples: Marked) -> list[bool]:
    """Whether each example results from inserting the likeliest token, again and again, until it has its length."""
    drafts = objective.start_drafts(network, examples.keep(examples.roles != FREE), examples.lengths)
    targets = [examples[index].tolist() for index in range(len(examples))]
    for _ in range(int(drafts.room.max())):
        objective.likeliest_step(network, drafts)
        # A draft that can no longer become its example needs no more work.
        possible = torch.tensor(list(map(_is_subsequence, drafts.each(drafts.tokens), targets)))
        drafts.limits = torch.where(possible, drafts.limits, drafts.lengths)
        if not drafts.room.any():
            break
    return [tokens == target for tokens, target in zip(drafts.each(drafts.tokens), targets, strict=True)]


def _is_subsequence(part: list[int], whole: list[int]) -> bool:
    rest = iter(whole)
    return all(token in rest for token in part)


def draw_tokens(log_probs: Tensor, settings: SamplerSettings, generator: torch.Generator) -> Tensor:
    """One token a row, by inverting the distribution in float64, so that rare tokens keep their true frequency."""
    if settings.temperature == 0:
        return log_probs.argmax(-1)
    # It finds a block of ids, and then an id in that block. So the running sums, which need float64, are short.
    blocks = _weights(log_probs, settings).unflatten(1, (-1, math.gcd(log_probs.shape[1], _BLOCK)))
    uniform = 1 - torch.rand(len(blocks), 1, dtype=torch.float64, device=blocks.device, generator=generator)
    block, uniform = _invert(blocks.sum(-1), uniform)
    within, _ = _invert(blocks[torch.arange(len(blocks), device=blocks.device), block], uniform)
    return block * blocks.shape[2] + within


def _weights(log_probs: Tensor, settings: SamplerSettings) -> Tensor:
    """In proportion to each token's chance."""
    if settings.temperature != 1:
        log_probs = (log_probs.double() - log_probs.amax(-1, keepdim=True)).div_(settings.temperature)
    weights = log_probs.exp()
    if settings.top_k is not None or settings.top_p < 1:
        best, tokens = weights.topk(min(settings.top_k or weights.shape[1], weights.shape[1]))
        cumulative = best.cumsum(-1, dtype=torch.float64)
        weights.zero_().scatter_(1, tokens, best * (cumulative - best < settings.top_p * cumulative[:, -1:]))
    return weights


def _invert(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The column that each row's number in (0, 1] falls in, and how far into it, which is again such a number."""
    edges = F.pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    point = uniform * edges[:, -1:]
    after = torch.searchsorted(edges, point)
    low, high = edges.gather(1, after - 1), edges.gather(1, after)
    return after.squeeze(1) - 1, (point - low) / (high - low)
