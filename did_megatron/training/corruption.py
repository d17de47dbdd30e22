"""Corrupts a training batch, or one group of ranks' share of it. A sequence gets the same noise either way."""

from typing import Any, NamedTuple

import numpy as np

from did_megatron.core.batch import NoisyBatch, PinnedSequences
from did_megatron.core.process import TokenwiseNoise, stratified_times
from did_megatron.data_pipeline.sequences import Batch, Body, Sequences, offsets_of
from did_megatron.objectives.base import Objective
from did_megatron.objectives.spans import Runs, given_in, pin_spans


class Share(NamedTuple):
    """Some sequences of a global batch."""

    members: np.ndarray  # their indices in it
    corrupted: NoisyBatch
    free_tokens: int  # of the global batch


def corrupt_for_training(objective: Objective, batch: Batch, rng: np.random.Generator) -> NoisyBatch:
    spans, t, keys = _draw_for_sequences(objective, batch.lengths, batch.prompt_lengths, rng)
    clean = pin_spans(PinnedSequences.after_prompts(batch, batch.prompt_lengths), spans)
    return objective.with_told_lengths(objective.corrupt(clean, t, rng), keys)


def corrupt_share(
    objective: Objective, bodies: list[Body], bos: int, rng: np.random.Generator, group: int, groups: int
) -> Share:
    """Splits the sequences among groups by their expected cost, and corrupts only one group's."""
    if groups == 1:
        whole = corrupt_for_training(objective, Batch.after(bos, bodies), rng)
        return Share(np.arange(len(bodies)), whole, int(whole.clean.free_counts.sum()))
    assert isinstance(objective, TokenwiseNoise)
    lengths = np.array([len(body.tokens) + 1 for body in bodies])
    prompts = np.array([body.prompt_length for body in bodies])
    spans, t, keys = _draw_for_sequences(objective, lengths, prompts, rng)
    pinned = 1 + prompts
    pinned[list(spans)] = [1 + given_in(runs) for runs in spans.values()]

    # The most expensive sequences go first, to the groups in alternating order, which evens out their totals.
    order = np.argsort(-objective.cost(lengths, pinned, t)[0], kind="stable")
    members = np.sort(np.concatenate([order[group :: 2 * groups], order[2 * groups - 1 - group :: 2 * groups]]))
    own = Batch.after(bos, [bodies[index] for index in members]) if len(members) else Sequences.of([])
    own_spans = {place: spans[index] for place, index in enumerate(members.tolist()) if index in spans}
    clean = pin_spans(PinnedSequences.after_prompts(own, prompts[members]), own_spans)
    uniform = _draws_of(members, offsets_of(objective.input_lengths(lengths)), rng)
    corrupted = objective.corrupt_tokens(clean, t[members], uniform)
    corrupted = objective.with_told_lengths(corrupted, None if keys is None else keys[members])
    return Share(members, corrupted, int((lengths - pinned).sum()))


def _draw_for_sequences(
    objective: Objective, lengths: np.ndarray, prompts: np.ndarray, rng: np.random.Generator
) -> tuple[dict[int, Runs], np.ndarray, np.ndarray | None]:
    """The pinned spans, each sequence's time, and each sequence's key for `with_told_lengths`."""
    spans = objective.spans.draw(lengths, prompts, rng)
    t = stratified_times(len(lengths), rng, objective.min_t)
    return spans, t, objective.telling_keys(len(lengths), rng)


def _draws_of(members: np.ndarray, offsets: np.ndarray, rng: Any) -> np.ndarray:
    """The members' part of `rng.random(offsets[-1])`. The generator jumps over the rest, which takes no time."""
    parts = [np.empty(0)]
    drawn = 0
    for start, end in zip(offsets[members].tolist(), offsets[members + 1].tolist(), strict=True):
        rng.bit_generator.advance(start - drawn)
        parts.append(rng.random(end - start))
        drawn = end
    return np.concatenate(parts)
