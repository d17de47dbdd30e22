"""The one sampler: it steps a packed batch down each sequence's grid of times, and lets sequences join and leave."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch

from did_megatron.errors import InputError
from did_megatron.model.roles import OPEN
from did_megatron.model.transformer import Transformer
from did_megatron.objectives.base import Objective
from did_megatron.objectives.decoding import SamplerSettings
from did_megatron.objectives.pinning import PinnedSequences
from did_megatron.objectives.sampler_state import SamplerState

MAX_SAMPLES = 10**6


class Generated(NamedTuple):
    """A sequence's text so far, from its BOS on."""

    tokens: list[int]
    roles: list[int]
    steps: list[int]  # for each token, the step that wrote it, or 0
    network_calls: int


class Sampler:
    """A batch of samples under way. Up to rounding, each depends only on its own tokens, settings and seed."""

    def __init__(self, network: Transformer, objective: Objective) -> None:
        self._network, self._objective, self._ids = network, objective, itertools.count()
        self._state: SamplerState | None = None

    def __len__(self) -> int:
        return len(self._state or ())

    @torch.no_grad()
    def add(
        self, given: PinnedSequences, max_lengths: np.ndarray, settings: SamplerSettings, seeds: Sequence[int]
    ) -> list[int]:
        """Starts a sample from each sequence of pinned tokens, and returns their ids."""
        check_blanks(self._objective, given)
        ids = list(itertools.islice(self._ids, len(given)))
        if settings.temperature == 0:  # whatever an objective still draws must not depend on the seed
            seeds = [0] * len(given)
        state = SamplerState.of(self._network, ids, given, max_lengths, settings, seeds)
        self._objective.start_sampling(state)
        self._state = self._state.joined(state) if self._state else state
        return ids

    def __contains__(self, id: int) -> bool:
        """Whether that sample is still under way."""
        return self._state is not None and id in self._state.ids

    def remove(self, ids: Collection[int]) -> None:
        if self._state and ids:
            self._state = self._state.select(~np.isin(self._state.ids, list(ids)))

    @torch.no_grad()
    def step(self, watched: Collection[int] = ()) -> dict[int, Generated]:
        """Takes a step of every sample. Returns those that it finished, which leave the batch, and those `watched`.

        An unfinished one has only the tokens that it has written for good.
        """
        if not (state := self._state):
            return {}
        next_t = np.empty(len(state))
        for settings, members in state.by_settings().items():
            next_t[members] = settings.next_times(state.t[members], state.step[members])
        state.t, state.step = self._objective.sample_step(self._network, state, next_t), state.step + 1
        finished = self._objective.finished(state)
        if finished.any():
            self._state = state.select(~finished)
        wanted = finished | np.isin(state.ids, list(watched))
        return self._texts(state.select(wanted)) if wanted.any() else {}

    def finish(self, ids: Sequence[int]) -> list[Generated]:
        """Steps until no sample is left, and returns these."""
        finished: dict[int, Generated] = {}
        while self:
            finished |= self.step()
        return [finished[id] for id in ids]

    def _texts(self, state: SamplerState) -> dict[int, Generated]:
        final = self._objective.final_tokens(state)
        counts, is_final, *values = state.read(
            state.packing.sum(final.long()), final, state.tokens, state.roles, state.written_at
        )
        columns = [column[is_final > 0].tolist() for column in values]
        spans = itertools.starmap(slice, itertools.pairwise([0, *counts.cumsum().tolist()]))
        return {
            id: Generated(columns[0][span], columns[1][span], columns[2][span], calls)
            for id, span, calls in zip(state.ids.tolist(), spans, state.network_calls.tolist(), strict=True)
        }


def check_blanks(objective: Objective, given: PinnedSequences) -> None:
    if not objective.can_infill and (np.delete(given.roles, given.offsets[1:] - 1) == OPEN).any():
        raise InputError(
            f"the objective {objective.settings.name} cannot choose how long a blank is, "
            "so its only blank must be at the end, as in a prompt"
        )


def check_sample_count(count: int) -> None:
    if not 1 <= count <= MAX_SAMPLES:
        raise InputError(f"the number of samples must be at least 1 and at most {MAX_SAMPLES:,}, not {count}")


def sample(
    network: Transformer,
    objective: Objective,
    given: PinnedSequences,
    max_lengths: np.ndarray,
    settings: SamplerSettings,
    seeds: Sequence[int],
) -> list[Generated]:
    """Grows each sequence of pinned tokens into a whole one."""
    sampler = Sampler(network, objective)
    return sampler.finish(sampler.add(given, max_lengths, settings, seeds))
