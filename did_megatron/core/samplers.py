"""Samplers, which advance a state by one step, and the loop that runs them. A sampler is chosen apart from a model."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .batch import FREE, Blanks, PinnedSequences
from .config import MAX_SLIDING_TOKENS, InputError, Length, SamplerSettings
from .model import Transformer
from .state import Rows, SamplerState

# An adaptive step is so short that the average new token comes from a gap with this chance to fire.
TYPICAL_CHANCE = 0.5
_DEVIATIONS = 3  # a draft is given up when it is this many standard deviations ahead of a text that fits


class Sampler:
    """Turns a trained model's outputs into text. This base class does what the objective does by default.

    Each sequence has its own time, settings and random numbers. Its course must not depend on the other sequences.
    """

    fits: ClassVar[type | tuple[type, ...]] = object  # the objectives that it can sample, with their subclasses

    def __init__(self, objective: Any = None) -> None:
        self.objective = objective  # a model sets it on its own copy of a user's sampler

    def start(self, state: SamplerState) -> None:
        """Turns sequences of pinned tokens into their state at t = 1."""
        self.objective.start_sampling(state)

    def step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        """Moves each sequence from `state.t` towards `next_t`, and returns the times that they reached."""
        return self.objective.sample_step(network, state, next_t)

    def finished(self, state: SamplerState) -> np.ndarray:
        """Which sequences need no more steps: [sequences]."""
        return self.objective.finished(state)


def gumbel_noise(state: SamplerState, uniform: Tensor) -> Tensor:
    """With this added, the highest of a sequence's log-probabilities is a draw at its temperature: [tokens]."""
    temperature = state.per_token(np.array([float(settings.temperature) for settings in state.settings]))
    return -temperature * (-uniform.clamp(min=1e-300).log()).log()


class TauLeaping(Sampler):
    """DID's default. Each gap fires by itself, and only the gaps that fired are projected onto the vocabulary.

    A sequence that knows its blanks' lengths takes one token a step once it has enough steps left, which is exact.
    """

    def step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        deleted = self.objective.noise_level(state.t)
        rates = self.objective.rates(network, state)  # [tokens]
        wanted = self.objective.share_to_restore(state.t, next_t)  # [sequences]
        share = state.upload(wanted)
        is_adaptive = np.array([settings.grid == "adaptive" for settings in state.settings]) & (deleted > 0)
        if is_adaptive.any():
            share = torch.where(state.upload(is_adaptive), self._unsaturated_share(state, rates).minimum(share), share)
        chance = rates * share[state.packing.sequence]
        uniform = state.uniform("gap")
        steps_left = np.array([settings.steps for settings in state.settings]) - state.step + 1
        if (is_exact := state.blanks.are_all_exact & (state.room <= steps_left)).any():
            chance = torch.where(state.per_token(is_exact), self._one_gap_each(state, rates, uniform), chance)
        if state.is_greedy.any():
            gaps, taken = self._fire_some_greedily(state, uniform, chance, share)
        else:
            fires = uniform < chance
            counts, taken = state.read(state.packing.sum(fires.long()), share)
            gaps = state.find(fires, counts)
        gaps = self.within_room(state, gaps, uniform, chance)
        state.insert(gaps, self.draw(network, state, gaps, chance))
        is_short = taken < wanted
        return np.where(is_short, self.objective.time_at(deleted * (1 - taken)), next_t) if is_short.any() else next_t

    def draw(self, network: Transformer, state: SamplerState, gaps: Rows, chance: Tensor) -> Tensor:
        return state.draw_tokens(network, gaps)

    @staticmethod
    def within_room(state: SamplerState, fired: Rows, uniform: Tensor, chance: Tensor) -> Rows:
        """Keeps a random subset of the gaps that fired, where a sequence lacks room for all."""
        if (fired.counts <= state.room).all():
            return fired
        again = uniform / chance.clamp(max=1)  # given that a gap fired, this is uniform again
        return state.best_of_each(fired, -again[fired.indices], state.room)[0]

    @staticmethod
    def _one_gap_each(state: SamplerState, rates: Tensor, uniform: Tensor) -> Tensor:
        """1 at one gap of each sequence, and 0 elsewhere. A low temperature sharpens this choice too."""
        speed = rates.log() + gumbel_noise(state, uniform)
        best = speed.new_full((len(state),), -torch.inf).scatter_reduce(0, state.packing.sequence, speed, "amax")
        return ((rates > 0) & (speed == best[state.packing.sequence])).double()

    @staticmethod
    def _unsaturated_share(state: SamplerState, rates: Tensor) -> Tensor:
        """The share of its missing tokens that each sequence can take in one step, since a gap takes only one."""
        squares = state.packing.sum(rates.square())
        return torch.where(squares > 0, TYPICAL_CHANCE * state.packing.sum(rates) / squares, 1)

    @staticmethod
    def _fire_some_greedily(
        state: SamplerState, uniform: Tensor, chance: Tensor, share: Tensor
    ) -> tuple[Rows, np.ndarray]:
        """Returns the gaps that fire, and `share` on the host, for a batch with sequences at temperature 0.

        Such a sequence inserts the expected number of tokens, into the gaps with the highest rates.
        """
        is_greedy = state.is_greedy
        may_fire = torch.where(state.per_token(is_greedy), 0, uniform) < chance
        counts, expected, taken = state.read(
            state.packing.sum(may_fire.long()), state.packing.sum(chance.clamp(max=1)), share
        )
        # Fractions of a token carry over. The last step drops them, and inserts what the network says is missing now.
        expected = expected + np.where(taken < 1, state.carry, 0)
        rounded = np.minimum(np.floor(expected + 0.5), state.room).astype(np.int64)
        state.carry = expected - rounded
        gaps = state.find(may_fire, counts)
        return state.best_of_each(gaps, chance[gaps.indices], np.where(is_greedy, rounded, counts))[0], taken


class RandomUnmasking(Sampler):
    """Masked diffusion's default. Each mask is revealed by itself, with the same chance."""

    def step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        share = state.per_token(self.objective.share_to_restore(state.t, next_t))
        rows = state.find((state.tokens == self.objective.mask) & (state.uniform("reveal") < share))
        state.run_network(network, state.t, needed=rows.counts > 0)
        state.write(rows, state.draw_tokens(network, Rows(rows.indices - self.objective.shift, rows.counts)))
        return next_t


class OneInsertionAtATime(Sampler):
    """The insertion language model's default. A step ends the text, or inserts one token."""

    def step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        logits = state.run_network(network, state.t, needed=state.room > 0).logits.double()
        log_gap, stop_logit = self.objective.gap_and_stop_logits(logits, state.roles, state.packing)
        is_open = log_gap.isfinite()
        stop_chance, uniform, open_gaps = state.read(
            stop_logit.sigmoid(),
            state.uniform("stop")[state.packing.cu_seqlens[:-1]],
            state.packing.sum(is_open.long()),
        )
        # At temperature 0 a text ends once it would more likely than not have ended by now.
        state.carry = state.carry + (1 - state.carry) * stop_chance
        stops = np.where(state.is_greedy, state.carry > 0.5, uniform < stop_chance)
        if not self.objective.fixed_length:
            state.max_lengths = np.where(stops, state.lengths, state.max_lengths)
        grows = state.room > 0
        candidates = state.find(is_open & state.per_token(grows), open_gaps * grows)
        gumbel = torch.where(state.per_token(state.is_greedy), 0, -(-state.uniform("gap").log()).log())
        gaps, _ = state.best_of_each(candidates, (log_gap + gumbel)[candidates.indices])
        state.insert(gaps, state.draw_tokens(network, gaps))
        return next_t


class LeftToRight(Sampler):
    """A causal model's default. A step appends one token, with a key-value cache."""

    def step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        last = state.run_last_tokens(network)
        tokens = state.draw_tokens(network, Rows(last, np.ones(len(state), np.int64)))
        drawn = zip(state.read(tokens)[0], state.settings, strict=True)
        ends = np.array([token in (self.objective.separator, *settings.stop_tokens) for token, settings in drawn])
        grows = (state.room > 0) & (~ends | self.objective.fixed_length)
        state.max_lengths = np.where(grows, state.max_lengths, state.lengths)
        growing = state.upload(np.flatnonzero(grows))
        state.insert(Rows(last[growing], grows.astype(np.int64)), tokens[growing])
        return next_t


class Generated(NamedTuple):
    """A sample's text so far, from its first given token on."""

    tokens: list[int]
    steps: list[int]  # for each token, the step that wrote it, or 0 if it was given
    network_calls: int
    is_planned: bool = False  # whether it was made to fit its limits, so that no cap has cut it
    is_squeezed: bool = False  # whether the network last wanted more tokens than there was room for


def next_times(settings: SamplerSettings, t: np.ndarray, step: np.ndarray) -> np.ndarray:
    """The grid: the time at which step number `step`, counted from 1, should end if it starts at `t`."""
    if settings.grid == "adaptive":
        return np.where(t * settings.steps > 1.001, t - 1 / settings.steps, 0)
    left = np.maximum(1 - step / settings.steps, 0)
    return np.sin(left * np.pi / 2) if settings.grid == "cosine" else left


def check_blanks(objective: Any, blanks: Blanks, room: np.ndarray) -> None:
    """Refuses blanks that the objective cannot fill, and lengths that need more than a sequence's `room`."""
    name = f"the objective {objective.config.name}"
    if objective.in_blocks and blanks.is_inner.any():
        raise InputError("a model with objective.block writes only after a prompt, so a blank must be at the end")
    if blanks.is_limited.any() and objective.takes_lengths == "none":
        raise InputError(f"{name} cannot fill a blank to a given length; max-tokens caps its text")
    is_beyond_it = blanks.any(blanks.is_limited | blanks.is_inner) & ~blanks.are_all_exact
    if not objective.can_infill and is_beyond_it.any():
        advice = ", or lengths must give each blank one exact length" if objective.takes_lengths == "exact" else ""
        raise InputError(
            f"{name} cannot choose how long a blank is, so its only blank must be at the end, as in a prompt{advice}"
        )
    for needed, left in zip(blanks.owed.tolist(), room.tolist(), strict=True):
        if needed > left:
            limits = "max-tokens and the model's length leave"
            raise InputError(f"the lengths need at least {needed:,} tokens, and {limits} room for {left:,}")


class SampleBatch:
    """Runs a sampler on a batch that samples may join and leave between any two steps."""

    def __init__(self, network: Transformer, sampler: Sampler) -> None:
        self._network = network
        self._sampler = sampler
        self._ids = itertools.count()
        self._state: SamplerState | None = None

    def __len__(self) -> int:
        return len(self._state or ())

    def __contains__(self, id: int) -> bool:
        """Whether that sample is still under way."""
        return self._state is not None and id in self._state.ids

    @torch.no_grad()
    def add(
        self,
        given: PinnedSequences,
        max_lengths: np.ndarray,
        settings: SamplerSettings,
        seeds: Sequence[int],
        lengths: Sequence[Length] | None = None,
    ) -> list[int]:
        """Starts a sample from each sequence of pinned tokens, and returns their ids. `lengths` covers all blanks."""
        blanks = Blanks.of(given, lengths)
        check_blanks(self._sampler.objective, blanks, max_lengths - given.lengths)
        max_lengths = np.minimum(max_lengths, given.lengths + blanks.sum(blanks.most))
        ids = list(itertools.islice(self._ids, len(given)))
        if settings.temperature == 0:  # anything that a sampler still draws must not depend on the seed
            seeds = [0] * len(given)
        state = SamplerState.of(self._network, ids, given, max_lengths, settings, seeds, blanks)
        self._start(state)
        return ids

    def _start(self, state: SamplerState) -> None:
        self._sampler.objective.settle_lengths(self._network, state)
        self._sampler.start(state)
        self._state = self._state.joined(state) if self._state else state

    def remove(self, ids: Collection[int]) -> None:
        if self._state and ids:
            self._state = self._state.select(~np.isin(self._state.ids, list(ids)))

    @torch.no_grad()
    def step(self, watched: Collection[int] = ()) -> dict[int, Generated]:
        """Takes a step of every sample. Returns the `watched` ones, and the finished ones, which leave the batch.

        An unfinished text has only the tokens that no later step can change.
        """
        if not (state := self._state):
            return {}
        next_t = np.empty(len(state))
        for settings, members in state.by_settings().items():
            next_t[members] = next_times(settings, state.t[members], state.step[members])
            longest = max(self._network.architecture.seq_len, min(settings.max_tokens or 0, MAX_SLIDING_TOKENS))
            if state.step[members].max() > 10 * (settings.steps + longest) + 100:
                raise InputError(f"a sample is unfinished after {state.step.max() - 1:,} steps: its sampler is stuck")
        reached = self._sampler.step(self._network, state, next_t)
        if np.shape(reached) != next_t.shape:
            raise InputError("a sampler's step must return the time that each sequence reached, such as `next_t`")
        state.t = reached
        state.step = state.step + 1
        is_too_long = self._outgrow_their_caps(state)
        finished = self._sampler.finished(state) & (state.blanks.owed == 0) & ~is_too_long
        if (finished | is_too_long).any():
            self._state = state.select(~(finished | is_too_long))
        if is_too_long.any():
            self._start(state.select(is_too_long).restarted())
        wanted = finished | np.isin(state.ids, list(watched))
        return self._texts(state.select(wanted), finished[wanted]) if wanted.any() else {}

    def _outgrow_their_caps(self, state: SamplerState) -> np.ndarray:
        """Which drafts are over their cap, or have far more tokens by now than a text within it would."""
        if not state.is_draft.any():
            return state.is_draft
        cap = (state.max_lengths - 1 - state.given_lengths) * state.is_draft
        noise = self._sampler.objective.noise_level(state.t)
        most = cap * (1 - noise) + _DEVIATIONS * np.sqrt(cap * noise * (1 - noise)) + 1
        return state.is_draft & (state.lengths - state.given_lengths > np.minimum(most, cap))

    def finish(self, ids: Sequence[int]) -> list[Generated]:
        """Steps until no sample is left, and returns these."""
        finished: dict[int, Generated] = {}
        while self:
            finished |= self.step()
        return [finished[id] for id in ids]

    def _texts(self, state: SamplerState, finished: np.ndarray) -> dict[int, Generated]:
        state.t = np.where(finished, 0, state.t)  # a sampler may finish before its grid does
        final = self._sampler.objective.final_tokens(state)
        if (may_restart := state.is_draft & ~finished).any():
            final = final & ((state.roles != FREE) | ~state.per_token(may_restart))
        counts, is_final, *values = state.read(state.packing.sum(final.long()), final, state.tokens, state.written_at)
        texts = np.split(np.stack(values)[:, is_final > 0], counts.cumsum()[:-1], 1)  # each has its tokens and steps
        for index, past in enumerate(state.past):
            if past is not None:
                texts[index] = np.concatenate([texts[index][:, :1], past, texts[index][:, 1:]], 1)
        details = zip(state.network_calls.tolist(), state.is_planned.tolist(), state.is_squeezed.tolist(), strict=True)
        return {
            id: Generated(text[0].tolist(), text[1].tolist(), *more)
            for id, text, more in zip(state.ids.tolist(), texts, details, strict=True)
        }


def sample(
    network: Transformer,
    sampler: Sampler,
    given: PinnedSequences,
    max_lengths: np.ndarray,
    settings: SamplerSettings,
    seeds: Sequence[int],
    lengths: Sequence[Length] | None = None,
) -> list[Generated]:
    """Grows each sequence of pinned tokens into a whole text."""
    batch = SampleBatch(network, sampler)
    return batch.finish(batch.add(given, max_lengths, settings, seeds, lengths))
