"""The operations that a run may replace with faster code, in plain torch. Each fast kernel is tested against these."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .batch import Attend, Packing, PinnedSequences, Sight, upload

TILE_ROWS = {"cpu": 192, "cuda": 1024}  # a GPU wants fewer calls, and a CPU fewer scores that the mask throws away


@dataclass(frozen=True)
class Vocabulary:
    """The token ids whose rows of the output matrix a rank holds. Ids from `size` on are padding."""

    size: int
    first: int
    rows: int
    group: Any = None  # the process group that holds the other rows, under tensor parallelism


class Shifts(NamedTuple):
    """What is added to the logits of a few tokens in each row."""

    tokens: Tensor  # [rows, shifts]
    values: Tensor

    def added_to(self, logits: Tensor) -> Tensor:
        return logits.scatter_add(1, self.tokens, self.values.to(logits.dtype))


class _PlainSegments(NamedTuple):
    segment: Tensor  # [tokens]

    def repeat(self, values: Tensor) -> Tensor:
        return values[self.segment]


class _PlainTargets(NamedTuple):
    rows: Tensor  # the distinct rows
    row_of_entry: Tensor  # indexes `rows`
    tokens: Tensor


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """Keeps SDPA off cuDNN, which it prefers on Hopper. cuDNN builds a plan for each new shape, and ours all differ."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@dataclass(frozen=True)
class PlainKernels:
    """Runs on one device, in any precision."""

    def compiled(self, function: Callable[..., Any], training: bool) -> Callable[..., Any]:
        return function

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def layer_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A product in a layer's attention or MLP. Only these may be in FP8."""
        return self.linear(x, weight, bias)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps)

    def dropout(self, x: Tensor, module: Any) -> Tensor:
        return F.dropout(x, module.p, module.training)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Applies RoPE to `x` [tokens, heads, head size], pairing its two halves."""
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    def segments(self, packing: Packing, first: int, count: int) -> Any:
        """An object whose `repeat` maps [segments, width] to [count, width], for the tokens from `first` on."""
        return _PlainSegments(packing.sequence[first : first + count])

    def sdpa(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = False) -> Tensor:
        """Attention on [sequences, heads, length, head size]. Neighbouring query heads may share a key and a value."""
        sharing = query.shape[1] // key.shape[1]
        if sharing > 1 and query.device.type == "cuda":
            # With a mask or in fp32, a GPU has no fused kernel for shared keys. So a call takes one head of each group.
            members = query.unflatten(1, (-1, sharing)).unbind(2)
            return torch.stack([self.sdpa(member, key, value, mask, causal) for member in members], 2).flatten(1, 2)
        with without_cudnn():
            return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, enable_gqa=sharing > 1)

    def packed_attention(self, packing: Packing, max_seqlen: int, causal: bool) -> Attend:
        """Attention within each sequence. `max_seqlen` is any constant at or above the longest length."""
        return functools.partial(self._attend_padded, packing, causal)

    def _attend_padded(self, packing: Packing, causal: bool, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        places = packing.sequence, packing.position
        shape = len(packing.lengths), int(packing.lengths.max())

        def padded(x: Tensor) -> Tensor:
            return x.new_zeros(*shape, *x.shape[1:]).index_put(places, x).transpose(1, 2)

        is_real = torch.arange(shape[1], device=query.device) < packing.cu_seqlens.diff()[:, None, None, None]
        output = self.sdpa(padded(query), padded(key), padded(value), None if causal else is_real, causal)
        return output.transpose(1, 2)[places]

    def block_attention(self, sight: Sight, device: torch.device) -> Attend:
        """Attention from each row to its two ranges of rows, a tile of rows at a time."""
        ranges = upload(sight.ranges, device)

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            outputs = []
            for rows, seen, mask in tiles_of(sight.tiles(TILE_ROWS[device.type]).tolist(), ranges):
                outputs.append(self.masked_attention(query[rows], key[seen], value[seen], mask))
            return torch.cat(outputs)

        return attend

    def masked_attention(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """Attention on [rows, heads, head size], under a mask [queries, keys]."""
        query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
        return self.sdpa(query, key, value, mask)[0].transpose(0, 1)

    def token_rows(self, tokens: Tensor, weight: Tensor, vocabulary: Vocabulary) -> Tensor:
        """Each token's row of the output matrix, with no gradient: [tokens, width]."""
        return F.embedding(tokens, weight.detach())

    def token_log_probs(
        self, hidden: Tensor, weight: Tensor, vocabulary: Vocabulary, bias: Tensor | None = None
    ) -> Tensor:
        """The log-softmax over the vocabulary, in at least float32. The ids that pad it get minus infinity."""
        logits = self.linear(hidden, weight, bias).to(torch.promote_types(hidden.dtype, torch.float32))
        logits[:, vocabulary.size :] = -torch.inf
        return logits.log_softmax(-1)

    def sparse_targets(self, rows: Tensor, tokens: Tensor, vocabulary: Vocabulary) -> Any:
        """Lays out (row, token) pairs for `cross_entropy`."""
        distinct, row_of_entry = rows.unique_consecutive(return_inverse=True)
        return _PlainTargets(distinct, row_of_entry, tokens)

    def cross_entropy(
        self,
        hidden: Tensor,
        weight: Tensor,
        vocabulary: Vocabulary,
        targets: Any,
        mass: Tensor,
        shifts: Shifts | None = None,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns `-sum(mass * log p)` over the targets, and each target's `log p` with no gradient."""
        log_probs = self.token_log_probs(hidden[targets.rows], weight, vocabulary, bias)
        if shifts:
            log_probs = Shifts(*(part[targets.rows] for part in shifts)).added_to(log_probs).log_softmax(-1)
        log_p = log_probs[targets.row_of_entry, targets.tokens]
        return -(mass * log_p).sum(), log_p.detach()

    def n_ratios(self, clean: PinnedSequences, kept: PinnedSequences, device: torch.device) -> tuple[Tensor, ...]:
        """The gap, the token and the value of each nonzero N-ratio, in order of gap: each [targets]."""
        return full_table_n_ratios(clean, kept, device, torch.float64, 0)


def sees(columns: Sequence[Tensor], row: Tensor, other: Tensor) -> Tensor:
    """Whether rows see others, given the four columns of `Sight.ranges`."""
    first, end, near_first, near_end = (column[row] for column in columns)
    return ((first <= other) & (other < end)) | ((near_first <= other) & (other < near_end))


def tiles_of(tiles: list[list[int]], ranges: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each of `Sight.tiles`: its rows, the rows that any of those sees, and the mask between the two."""
    index = torch.arange(len(ranges), device=ranges.device)
    for start, stop, *ends in tiles:
        seen = torch.cat([index[ends[0] : ends[1]], index[ends[2] : ends[3]]])
        yield slice(start, stop), seen, sees(ranges.unbind(1), index[start:stop, None], seen)


def full_table_n_ratios(
    clean: PinnedSequences, kept: PinnedSequences, device: torch.device, dtype: torch.dtype, threshold: float
) -> tuple[Tensor, ...]:
    """The N-ratios from whole tables of counts, as in the paper. Terms at or below `threshold` are dropped."""
    has_text = np.diff(clean.segment_offsets) > 1  # each token of a prompt is a segment, and needs no table
    x = _padded_segments(clean, has_text, -1, device)
    y = _padded_segments(kept, has_text, -2, device)
    lengths = (y >= 0).sum(1)
    # Suffixes are the prefixes of the mirrored texts, in which the padding comes first.
    starts = torch.cat([torch.zeros_like(lengths), y.shape[1] - lengths])
    table = _log_counts(torch.cat([x, x.flip(1)]), torch.cat([y, y.flip(1)]), starts, dtype)
    prefixes, suffixes = table.tensor_split(2, 1)
    total = prefixes[-1].gather(1, lengths[:, None])
    terms = suffixes[:-1].flip(0, 2).add_(prefixes[:-1]).sub_(total).exp_()
    place, segment, gap = ((terms > threshold) & (x.T >= 0)[..., None]).nonzero(as_tuple=True)
    first_gaps = torch.from_numpy(kept.segment_offsets[:-1][has_text]).to(device)
    indices = torch.stack([first_gaps[segment] + gap, x[segment, place]])
    size = len(kept.tokens), int(clean.tokens.max(initial=0)) + 1
    with torch.sparse.check_sparse_tensor_invariants(False):  # said explicitly, or torch 2.11 warns
        ratios = torch.sparse_coo_tensor(indices, terms[place, segment, gap], size).coalesce()
    return *ratios.indices(), ratios.values()


def _padded_segments(sequences: PinnedSequences, chosen: np.ndarray, padding: int, device: torch.device) -> Tensor:
    """A row for each chosen segment. Its pinned first token is left out, since that matches only itself."""
    lengths = np.diff(sequences.segment_offsets)
    rows = np.full((chosen.sum(), lengths.max(initial=2)), padding)
    rows[np.arange(rows.shape[1]) < lengths[chosen, None]] = sequences.tokens[chosen.repeat(lengths)]
    return torch.from_numpy(rows[:, 1:]).to(device)


def _log_counts(x: Tensor, y: Tensor, starts: Tensor, dtype: torch.dtype) -> Tensor:
    """Entry [j, b, i] is the log of how often `y[b, starts[b] : i]` is a subsequence of `x[b, :j]`."""
    matches = x.T[..., None] == y
    table = torch.full((x.shape[1] + 1, len(x), y.shape[1] + 1), -torch.inf, dtype=dtype, device=x.device)
    table[:, torch.arange(len(x), device=x.device), starts] = 0
    for above, row, match in zip(table, table[1:], matches, strict=False):
        torch.logaddexp(above[:, 1:], above[:, :-1].where(match, -torch.inf), out=row[:, 1:])
    return table
