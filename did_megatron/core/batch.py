"""Packed sequences: tokens laid end to end with no padding, on the host and on a device."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .config import ANY_LENGTH, UNLIMITED

# A token's role. Noise never touches a pinned token, and nothing is inserted into a closed gap.
FREE = 0  # may be corrupted; the gap after it is open
OPEN = 1  # pinned, and the gap after it is open
CLOSED = 2  # pinned, and the gap after it is closed
UNTOLD = -1  # in place of the number of tokens that a blank lacks

# Takes query, key and value, each [tokens, heads, head size]. Neighbouring query heads may share a key and a value.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Queues a copy from the host. A plain copy to a GPU would first wait for all of its queued kernels."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def places_within(counts: np.ndarray) -> np.ndarray:
    """Each item's place in its group, for groups of these sizes that lie end to end."""
    return np.arange(counts.sum()) - _offsets(counts)[:-1].repeat(counts)


@dataclass(frozen=True)
class PinnedSequences:
    """Sequences on the host, with a role for each token."""

    tokens: np.ndarray  # [tokens]
    offsets: np.ndarray  # [sequences + 1], from 0
    roles: np.ndarray  # [tokens]

    @classmethod
    def after_prompts(cls, sequences: Any, prompt_lengths: np.ndarray | int = 0) -> "PinnedSequences":
        """Pins BOS and the next `prompt_lengths` tokens. `sequences` has `tokens` and `offsets`."""
        lengths = np.diff(sequences.offsets)
        ends = np.minimum(np.add.outer(prompt_lengths, [0, 1, len(sequences.tokens)]), lengths[:, None])
        roles = np.tile(np.array([CLOSED, OPEN, FREE], np.int8), len(lengths))
        return cls(sequences.tokens, sequences.offsets, roles.repeat(np.diff(ends, prepend=0).ravel()))

    @classmethod
    def of_templates(cls, templates: list[list[list[int]]]) -> "PinnedSequences":
        """Pins each template's pieces, and opens a gap between each two. The first piece must not be empty."""
        offsets = _offsets(np.array([sum(map(len, pieces)) for pieces in templates]))
        tokens = np.array([token for pieces in templates for piece in pieces for token in piece], np.int64)
        roles = np.full(len(tokens), CLOSED, np.int8)
        for start, pieces in zip(offsets, templates, strict=False):
            roles[[start + end - 1 for end in itertools.accumulate(map(len, pieces[:-1]))]] = OPEN
        return cls(tokens, offsets, roles)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]

    def roles_of(self, index: int) -> np.ndarray:
        return self.roles[self.offsets[index] : self.offsets[index + 1]]

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def segment_offsets(self) -> np.ndarray:
        """The offsets of the segments. Each pinned token starts one."""
        return np.append(np.flatnonzero(self.roles != FREE), len(self.roles))

    @property
    def free_counts(self) -> np.ndarray:
        return self.lengths - np.diff(self.segment_offsets.searchsorted(self.offsets))

    @property
    def blank_counts(self) -> np.ndarray:
        """How many blanks each sequence has. A blank is a segment whose first token is open."""
        return np.diff(np.flatnonzero(self.roles == OPEN).searchsorted(self.offsets))

    def per_token(self, values: np.ndarray) -> np.ndarray:
        """Repeats each sequence's value over its tokens: [sequences] to [tokens]."""
        return np.repeat(values, self.lengths)

    def token_indices(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """The indices of all tokens of those sequences."""
        lengths = self.lengths[indices]
        return self.offsets[indices].repeat(lengths) + places_within(lengths)

    def select(self, indices: Sequence[int] | np.ndarray) -> "PinnedSequences":
        chosen = self.token_indices(indices)
        return PinnedSequences(self.tokens[chosen], _offsets(self.lengths[indices]), self.roles[chosen])

    def keep(self, kept: np.ndarray) -> "PinnedSequences":
        """Deletes the tokens at which `kept` is false."""
        return PinnedSequences(self.tokens[kept], _offsets(kept)[self.offsets], self.roles[kept])

    def extended(self, lengths: np.ndarray, token: int) -> "PinnedSequences":
        """Appends free copies of `token` to each sequence, up to these lengths."""
        offsets = _offsets(lengths)
        old = np.arange(len(self.tokens)) + self.per_token(offsets[:-1] - self.offsets[:-1])
        tokens = np.full(offsets[-1], token, np.int64)
        tokens[old] = self.tokens
        roles = np.full(offsets[-1], FREE, np.int8)
        roles[old] = self.roles
        return PinnedSequences(tokens, offsets, roles)


@dataclass(frozen=True)
class NoisyBatch:
    """Sequences before and after their corruption."""

    clean: PinnedSequences
    noisy: PinnedSequences  # what the network reads
    t: np.ndarray  # [sequences]
    aux: np.ndarray | None = None  # [clean tokens]: anything else that the targets need to know of the corruption
    is_told: np.ndarray | None = None  # [clean tokens]: true at the start of each blank that is told what it lacks

    def select(self, indices: Sequence[int]) -> "NoisyBatch":
        per_token = self.aux, self.is_told
        aux, is_told = (None if values is None else values[self.clean.token_indices(indices)] for values in per_token)
        return NoisyBatch(self.clean.select(indices), self.noisy.select(indices), self.t[list(indices)], aux, is_told)


@dataclass(frozen=True)
class Blanks:
    """How many more tokens each blank of some samples needs, and how many it may take. All are on the host."""

    counts: np.ndarray  # [sequences]: how many blanks each has
    least: np.ndarray  # [blanks]
    most: np.ndarray  # [blanks]; `UNLIMITED` if there is no limit
    is_inner: np.ndarray  # [blanks]: whether given text follows it

    @classmethod
    def of(cls, given: PinnedSequences, lengths: Sequence[tuple[int, int]] | None = None) -> "Blanks":
        """The empty blanks of templates. `lengths` has the fewest and the most tokens of each."""
        counts = given.blank_counts
        least, most = np.array(lengths or [ANY_LENGTH] * counts.sum(), np.int64).reshape(-1, 2).T
        is_inner = ~np.isin(np.flatnonzero(given.roles == OPEN) + 1, given.offsets)
        return cls(counts, least, most, is_inner)

    def select(self, chosen: np.ndarray) -> "Blanks":
        kept = self.per_blank(chosen)
        return Blanks(self.counts[chosen], self.least[kept], self.most[kept], self.is_inner[kept])

    def joined(self, other: "Blanks") -> "Blanks":
        return Blanks(*map(np.append, vars(self).values(), vars(other).values()))

    def per_blank(self, values: np.ndarray) -> np.ndarray:
        """Repeats each sequence's value over its blanks: [sequences] to [blanks]."""
        return np.repeat(values, self.counts)

    @property
    def sequence(self) -> np.ndarray:
        return self.per_blank(np.arange(len(self.counts)))

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Sums integers over each sequence: [blanks] to [sequences]."""
        return np.diff(_offsets(values)[_offsets(self.counts)])

    @property
    def is_exact(self) -> np.ndarray:
        return self.least == self.most

    @property
    def is_limited(self) -> np.ndarray:
        return (self.least > 0) | (self.most < UNLIMITED)

    @property
    def is_range(self) -> np.ndarray:
        return self.is_limited & ~self.is_exact

    def any(self, flags: np.ndarray) -> np.ndarray:
        """Which sequences have a flagged blank: [blanks] to [sequences]."""
        return self.sum(flags) > 0

    @property
    def owed(self) -> np.ndarray:
        """How many tokens each sequence still needs: [sequences]."""
        return self.sum(self.least)

    @property
    def are_all_exact(self) -> np.ndarray:
        """Which sequences know the length of every blank: [sequences]."""
        return ~self.any(~self.is_exact)

    def narrowed(self, chosen: np.ndarray, least: np.ndarray, most: np.ndarray) -> "Blanks":
        """Replaces the limits of the blanks at which `chosen` is true. All three are [blanks]."""
        return replace(self, least=np.where(chosen, least, self.least), most=np.where(chosen, most, self.most))

    def feasible(self, room: np.ndarray, must_fill: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each blank's limits, given that a sequence's blanks share its `room`, and perhaps `must_fill` all of it."""
        most = np.minimum(self.most, self.least + self.per_blank(room - self.owed))
        return np.maximum(self.least, most - self.per_blank(self.sum(most) - room)) if must_fill else self.least, most

    def admitted(self, blank: np.ndarray, priority: np.ndarray, room: np.ndarray) -> np.ndarray:
        """Which new tokens fit, given the blank and the priority of each. Room is kept for what other blanks need."""
        rank = _ranks(blank, priority)
        is_needed = rank < self.least[blank]
        is_optional = ~is_needed & (rank < self.most[blank])
        sequence = self.sequence[blank]
        has_room = _ranks(np.where(is_optional, sequence, -1), priority) < (room - self.owed)[sequence]
        return is_needed | (is_optional & has_room)

    def after(self, taken: np.ndarray) -> "Blanks":
        """The blanks once each has taken so many more tokens."""
        most = np.where(self.most < UNLIMITED, self.most - taken, UNLIMITED)
        return replace(self, least=np.maximum(self.least - taken, 0), most=most)


def _ranks(group: np.ndarray, priority: np.ndarray) -> np.ndarray:
    """Each item's place within its group, from 0 for the highest priority."""
    order = np.lexsort((-priority, group))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - group[order].searchsorted(group[order])
    return ranks


@dataclass(frozen=True)
class Targets:
    """The (row, token) pairs that the token head should predict. Rows never fall, and no pair comes twice."""

    rows: np.ndarray | Tensor  # [targets]: indices into the noisy tokens
    tokens: np.ndarray | Tensor  # [targets]
    weights: np.ndarray | Tensor | None = None  # [targets]; 1 if not given
    per_sequence: Mapping[str, np.ndarray] = field(default_factory=dict)  # anything else that the loss needs


@dataclass(frozen=True)
class Packing:
    """The boundaries of the sequences in a pack of tokens on a device."""

    lengths: Tensor  # [sequences], on the host, so that reading it never waits for a GPU
    cu_seqlens: Tensor  # [sequences + 1], int32: the cumulative lengths, from 0
    sequence: Tensor  # [tokens]: the sequence that each token is in
    position: Tensor  # [tokens]: the token's index in that sequence

    @classmethod
    def of(cls, lengths: Tensor, device: torch.device) -> "Packing":
        tokens = int(lengths.sum())
        cu_seqlens = upload(F.pad(lengths.cumsum(0), (1, 0)), device)
        sequence = torch.repeat_interleave(cu_seqlens.diff(), output_size=tokens)
        position = torch.arange(tokens, device=device) - cu_seqlens[sequence]
        return cls(lengths, cu_seqlens.int(), sequence, position)

    def neighbours(self) -> Tensor:
        """Whether each token has a neighbour in its sequence, on the left and on the right: [tokens, 2]."""
        return torch.stack([self.position, self.position.roll(-1)], 1) > 0

    def sum(self, values: Tensor) -> Tensor:
        """Sums over each sequence: [tokens] to [sequences]."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.sequence, values)

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Normalises logits [tokens] within each sequence."""
        return log_softmax_within(logits, self.sequence, len(self.lengths))


def log_softmax_within(logits: Tensor, group: Tensor, groups: int) -> Tensor:
    """Normalises logits within groups. `group` has each logit's group, from 0 to below `groups`."""
    largest = logits.new_full((groups,), -torch.inf)
    largest.scatter_reduce_(0, group, logits.detach(), "amax")
    shifted = logits - largest[group]
    return shifted - logits.new_zeros(groups).index_add(0, group, shifted.exp()).index_select(0, group).log()


class AttentionPattern:
    """Decides which tokens attend to which. Here a token attends to its own sequence, causally if the model is."""

    is_compilable = True  # whether all layers can share one compiled graph

    def for_layers(self, network: Any, packing: Packing) -> Iterable[Attend]:
        """The attention of each layer in turn."""
        causal = network.architecture.spec.causal
        return itertools.repeat(network.kernels.packed_attention(packing, network.max_seqlen, causal))


@dataclass(frozen=True)
class Sight(AttentionPattern):
    """The pattern of blocks: closed rows are causal, and a block sees itself and the closed rows before its start."""

    ranges: np.ndarray  # [tokens, 4]: the first and the end of the earlier rows that a row sees, and of those around it

    @classmethod
    def of(cls, offsets: np.ndarray, roles: np.ndarray, positions: np.ndarray) -> "Sight":
        """`offsets` are the sequences'. In each, the closed rows come first, and then the blocks."""
        row = np.arange(len(roles))
        text_start = offsets[:-1].repeat(np.diff(offsets))
        edges = np.append(np.flatnonzero((roles == OPEN) | (row == text_start)), len(roles))
        start, end = (edge.repeat(np.diff(edges)) for edge in (edges[:-1], edges[1:]))
        ranges = [text_start, text_start + positions[start], start, np.where(roles == CLOSED, row + 1, end)]
        return cls(np.stack(ranges, 1).astype(np.int32))

    def tiles(self, size: int) -> np.ndarray:
        """Cuts the rows into tiles. Each has its own range, and two that hold all that it sees: [tiles, 6]."""
        starts = np.arange(0, len(self.ranges), size)
        first, end, near_first, near_end = self.ranges.T
        near = near_first[starts]
        # The earlier rows of a tile's later sequences lie among its near ones.
        far_end = np.maximum.reduceat(np.where(first < near.repeat(size)[: len(first)], end, 0), starts)
        far = [first[starts], far_end.clip(first[starts], near)]
        return np.stack(
            [starts, np.append(starts[1:], len(first)), *far, near, np.maximum.reduceat(near_end, starts)], 1
        )

    def for_layers(self, network: Any, packing: Packing) -> Iterable[Attend]:
        return itertools.repeat(network.kernels.block_attention(self, packing.sequence.device))


@dataclass(frozen=True)
class ModelInput:
    """Everything that one forward pass reads."""

    tokens: Tensor  # [tokens]
    roles: Tensor  # [tokens]
    packing: Packing  # the sequences
    noise: Tensor  # [segments]: each segment's condition, which is its noise level from 0 to 1
    segments: Packing | None = None  # by default, each sequence is one segment
    positions: Tensor | None = None  # [tokens]; by default, each token's index in its sequence
    attention: AttentionPattern = field(default_factory=AttentionPattern)
    lacking: Tensor | None = None  # [tokens]: how many tokens each token's blank lacks; by default `UNTOLD`


class LengthTargets(NamedTuple):
    """The blanks that are not told their length. Each is [blanks]."""

    rows: Tensor  # the blank's first token
    kept: Tensor  # how many of its tokens the network reads
    lengths: Tensor  # how many it had


@dataclass(frozen=True, kw_only=True)
class MicroBatch(ModelInput):
    """A model's input with its targets. The last sequence is filler: it rounds the size, and must add no loss."""

    target_rows: Tensor  # [targets]
    target_tokens: Tensor  # [targets]
    target_weights: Tensor  # [targets]
    targets: Any  # the same rows and tokens, laid out for `Transformer.cross_entropy`
    per_sequence: dict[str, Tensor]  # each [sequences], in float32, and 0 for the filler
    length_targets: LengthTargets | None = None

    @property
    def head_rows(self) -> int:
        """How many rows reach the token head."""
        return len(self.targets.rows)

    @property
    def target_sequences(self) -> Tensor:
        """The sequence that each target is in: [targets]."""
        return self.packing.sequence[self.target_rows]
