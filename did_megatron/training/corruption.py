"""Corrupts a training batch, or one team's share of it. A sequence gets the same noise either way."""

from typing import Any, NamedTuple

import numpy as np

from did_megatron.data_pipeline.sequences import Batch, Body, Sequences, offsets_of
from did_megatron.objectives.base import Objective
from did_megatron.objectives.batches import NoisyBatch
from did_megatron.objectives.noise import stratified_times
from did_megatron.objectives.pinning import PinnedSequences, Spans, draw_spans, pin_spans


class Share(NamedTuple):
    """Some sequences of a global batch."""

    members: np.ndarray  # their places in it
    corrupted: NoisyBatch
    free_tokens: int  # of the global batch


def corrupt_for_training(objective: Objective, batch: Batch, rng: np.random.Generator) -> NoisyBatch:
    spans, t = _spans_and_times(objective, batch.lengths, batch.prompt_lengths, rng)
    return objective.corrupt(pin_spans(PinnedSequences.after_prompts(batch, batch.prompt_lengths), spans), t, rng)


def corrupt_share(
    objective: Objective, bodies: list[Body], bos: int, rng: np.random.Generator, team: int, teams: int
) -> Share:
    """Deals the sequences to teams by their expected cost, and touches the tokens of one team's alone."""
    if teams == 1:
        whole = corrupt_for_training(objective, Batch.after(bos, bodies), rng)
        return Share(np.arange(len(bodies)), whole, int(whole.clean.free_counts.sum()))
    lengths = np.array([len(body.tokens) + 1 for body in bodies])
    prompts = np.array([body.prompt_length for body in bodies])
    spans, t = _spans_and_times(objective, lengths, prompts, rng)
    pinned = 1 + prompts
    pinned[list(spans)] = [1 + drawn.given for drawn in spans.values()]

    # Back and forth, from the dearest on.
    order = np.argsort(-objective.cost(lengths, pinned, t)[0], kind="stable")
    members = np.sort(np.concatenate([order[team :: 2 * teams], order[2 * teams - 1 - team :: 2 * teams]]))
    own = Batch.after(bos, [bodies[index] for index in members]) if len(members) else Sequences.of([])
    own_spans = {place: spans[index] for place, index in enumerate(members.tolist()) if index in spans}
    clean = pin_spans(PinnedSequences.after_prompts(own, prompts[members]), own_spans)
    draws: Any = _DrawsOf(members, offsets_of(objective.input_lengths(lengths)), rng)
    return Share(members, objective.corrupt(clean, t[members], draws), int((lengths - pinned).sum()))


def _spans_and_times(
    objective: Objective, lengths: np.ndarray, prompts: np.ndarray, rng: np.random.Generator
) -> tuple[dict[int, Spans], np.ndarray]:
    spans = draw_spans(lengths, prompts, objective.settings.pinned_fraction, rng)
    return spans, stratified_times(len(lengths), rng, objective.min_t)


class _DrawsOf(NamedTuple):
    """Stands in for the generator, and gives the numbers that it would draw for some of a batch's sequences."""

    members: np.ndarray
    offsets: np.ndarray  # of each sequence's draws
    rng: Any

    def random(self, size: int) -> np.ndarray:
        parts, drawn = [np.empty(0)], 0
        for start, end in zip(
            self.offsets[self.members].tolist(), self.offsets[self.members + 1].tolist(), strict=True
        ):
            self.rng.bit_generator.advance(start - drawn)  # a jump, which takes no time
            parts.append(self.rng.random(end - start))
            drawn = end
        return np.concatenate(parts).reshape(size)
