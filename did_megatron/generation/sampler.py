"""Runs an objective's sample step down a grid of times."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from data_pipeline.errors import InputError
from data_pipeline.sequences import Sequences
from did_megatron.model.network import Network
from did_megatron.objectives.interface import Objective
from did_megatron.ops.head import chunk_rows, token_log_probs

GRIDS = {"uniform": lambda u: u, "cosine": lambda u: math.sin(u * math.pi / 2)}


@dataclass(frozen=True)
class SamplerSettings:
    steps: int = 128
    grid: str = "uniform"
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise InputError(f"steps must be at least 1, not {self.steps}")
        if self.grid not in GRIDS:
            raise InputError(f"grid must be one of {', '.join(GRIDS)}, not {self.grid!r}")
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be a finite number from 0 up, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top-k must be at least 1, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1, not {self.top_p}")


@torch.no_grad()
def sample(
    network: Network, objective: Objective, prompts: Sequences, settings: SamplerSettings, generator: torch.Generator
) -> tuple[list[list[int]], int]:
    """Each prompt grown into a whole sequence, and the number of network calls that took."""
    weight = network.token_head.weight

    def draw(hidden: Tensor) -> Tensor:
        chunks = (token_log_probs(rows, weight, network.vocabulary) for rows in hidden.split(chunk_rows(weight)))
        return torch.cat([draw_tokens(log_probs, settings, generator) for log_probs in chunks])

    drafts = objective.start_drafts(network, prompts)
    times = [GRIDS[settings.grid](u) for u in np.linspace(1, 0, settings.steps + 1).tolist()]
    for t, next_t in itertools.pairwise(times):
        objective.sample_step(network, drafts, t, next_t, draw, generator)
    while objective.needs_more_steps(drafts):
        objective.sample_step(network, drafts, times[-2], 0.0, draw, generator)
    return [tokens.tolist() for tokens in drafts.tokens.cpu().split(drafts.lengths.tolist())], drafts.network_calls


def draw_tokens(log_probs: Tensor, settings: SamplerSettings, generator: torch.Generator) -> Tensor:
    """One token a row, by inverting the distribution in float64, so that rare tokens keep their true frequency."""
    if settings.temperature == 0:
        return log_probs.argmax(-1)
    probs = ((log_probs - log_probs.amax(-1, keepdim=True)).double() / settings.temperature).softmax(-1)
    if settings.top_k is not None or settings.top_p < 1:
        best, tokens = probs.topk(min(settings.top_k or probs.shape[1], probs.shape[1]))
        best *= best.cumsum(-1) - best < settings.top_p * best.sum(-1, keepdim=True)
        probs = torch.zeros_like(probs).scatter_(1, tokens, best)
    cumulative = probs.cumsum(-1)
    uniform = 1 - torch.rand(len(probs), 1, dtype=probs.dtype, device=probs.device, generator=generator)
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).squeeze(1)
