"""The output head: cross-entropy against sparse targets, on only the rows that have any, a chunk at a time."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from did_megatron.ops.compiling import compiled_for_any_size

# Logits alive at once. A CPU wants them near its cache; a GPU wants products large enough to fill it.
CHUNK_LOGITS = {"cpu": 2**22 + 2**21, "cuda": 2**27}


def chunk_rows(weight: Tensor) -> int:
    return max(1, CHUNK_LOGITS[weight.device.type] // len(weight))


@dataclass(frozen=True)
class Vocabulary:
    """The run of token ids whose rows of the output matrix a rank holds. Ids from `size` on are padding."""

    size: int
    first: int
    rows: int
    group: dist.ProcessGroup | None = None  # the ranks that hold the other rows


@dataclass(frozen=True)
class SparseTargets:
    """Weights on (row, token) pairs, in order of row and with no pair twice."""

    rows: Tensor  # the rows of the pack that have entries
    row_of_entry: Tensor  # indexes `rows`
    own: Tensor  # the entries whose token this rank holds
    own_starts: Tensor  # on the host: where each row's entries begin in `own`, and the total
    own_token: Tensor  # counted from the rank's first

    @classmethod
    def of(cls, row: Tensor, token: Tensor, vocabulary: Vocabulary) -> "SparseTargets":
        rows, row_of_entry = row.unique_consecutive(return_inverse=True)
        token = token - vocabulary.first
        own = ((token >= 0) & (token < vocabulary.rows)).nonzero().squeeze(1)
        starts = torch.searchsorted(row_of_entry[own], torch.arange(len(rows) + 1, device=rows.device))
        return cls(rows, row_of_entry, own, starts.cpu(), token[own])


def token_log_probs(hidden: Tensor, weight: Tensor, vocabulary: Vocabulary) -> Tensor:
    """This rank's columns of the log-softmax over the vocabulary, in at least float32."""
    logits = F.linear(hidden, weight).to(torch.promote_types(hidden.dtype, torch.float32))
    logits[:, max(0, vocabulary.size - vocabulary.first) :] = -torch.inf
    if vocabulary.group is None:
        return logits.log_softmax(-1)
    largest = logits.amax(-1, keepdim=True)
    dist.all_reduce(largest, dist.ReduceOp.MAX, vocabulary.group)
    total = (logits - largest).exp().sum(-1, keepdim=True)
    dist.all_reduce(total, group=vocabulary.group)
    return logits - largest - total.log()


def token_rows(tokens: Tensor, weight: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Each token's row of the output matrix, whichever rank holds it, with no gradient: [tokens, width]."""
    own = tokens - vocabulary.first
    if vocabulary.group is None:
        return F.embedding(own, weight.detach())
    rows = F.embedding(own % vocabulary.rows, weight.detach()) * (own // vocabulary.rows == 0)[:, None]
    dist.all_reduce(rows, group=vocabulary.group)
    return rows


def sparse_cross_entropy(
    hidden: Tensor, weight: Tensor, vocabulary: Vocabulary, targets: SparseTargets, mass: Tensor, compiled: bool
) -> tuple[Tensor, Tensor]:
    """Returns `-sum(mass * log p)` over the entries, and each entry's `log p`, which carries no gradient."""
    with_gradient = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    return _SparseCrossEntropy.apply(hidden, weight, vocabulary, targets, mass, with_gradient, compiled)


def _chunk(
    hidden: Tensor,
    row_mass: Tensor,
    row: Tensor,
    token: Tensor,
    mass: Tensor,
    *,
    weight: Tensor,
    vocabulary: Vocabulary,
    with_gradient: bool,
) -> tuple[Tensor, Tensor | None]:
    log_probs = token_log_probs(hidden, weight, vocabulary)
    picked = log_probs[row, token]
    if not with_gradient:
        return picked, None
    logit_gradient = log_probs.exp_().mul_(row_mass[:, None]).to(hidden.dtype)
    # Subtract before rounding to bf16: where the model is right, the two terms nearly cancel.
    logit_gradient[row, token] = (picked.exp() * row_mass[row] - mass).to(hidden.dtype)
    return picked, logit_gradient


class _SparseCrossEntropy(torch.autograd.Function):
    """Takes the gradients during the forward pass, so that logits are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        vocabulary: Vocabulary,
        targets: SparseTargets,
        mass: Tensor,
        with_gradient: bool,
        compiled: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.shape, ctx.rows = hidden.shape, targets.rows
        hidden, weight = hidden.detach().index_select(0, targets.rows), weight.detach()
        precise = torch.promote_types(hidden.dtype, torch.float32)
        mass = mass.to(precise)
        log_probs = torch.zeros_like(mass)
        row_mass = mass.new_zeros(len(hidden)).index_add_(0, targets.row_of_entry, mass)
        if with_gradient:
            ctx.gradients = torch.empty_like(hidden), torch.zeros_like(weight, dtype=precise)
        size = chunk_rows(weight)
        for first in range(0, len(hidden), size):
            rows = slice(first, min(first + size, len(hidden)))
            span = slice(int(targets.own_starts[rows.start]), int(targets.own_starts[rows.stop]))
            entries = targets.own[span]
            row, token = targets.row_of_entry[entries] - first, targets.own_token[span]
            sized = hidden[rows], row_mass[rows], row, token, mass[entries]
            # A last chunk of one row or entry would need a graph of its own.
            is_compiled = compiled and with_gradient and min(map(len, sized)) > 1
            log_probs[entries], logit_gradient = (compiled_for_any_size(_chunk) if is_compiled else _chunk)(
                *sized, weight=weight, vocabulary=vocabulary, with_gradient=with_gradient
            )
            if logit_gradient is not None:
                torch.mm(logit_gradient, weight, out=ctx.gradients[0][rows])
                _add_product(ctx.gradients[1], logit_gradient.T, hidden[rows])
        if vocabulary.group is not None:
            dist.all_reduce(log_probs, group=vocabulary.group)
            if with_gradient:
                dist.all_reduce(ctx.gradients[0], group=vocabulary.group)
        ctx.mark_non_differentiable(log_probs)
        return -(mass * log_probs).sum(), log_probs

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        row_gradient, weight_gradient = ctx.gradients
        del ctx.gradients
        # No row comes twice, so a copy does what `index_select`'s backward pass would do with atomic additions.
        hidden_gradient = row_gradient.new_zeros(ctx.shape).index_copy_(0, ctx.rows, row_gradient.mul_(loss_gradient))
        return hidden_gradient, weight_gradient.mul_(loss_gradient).to(row_gradient.dtype), None, None, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)
