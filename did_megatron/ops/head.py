"""The output head: cross-entropy against sparse targets, on only the rows that have any, a chunk at a time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Logits alive at once. A CPU wants them near its cache; a GPU wants products large enough to fill it.
CHUNK_LOGITS = {"cpu": 2**22 + 2**21, "cuda": 2**27}


def chunk_rows(weight: Tensor) -> int:
    return max(1, CHUNK_LOGITS[weight.device.type] // len(weight))


@dataclass(frozen=True)
class SparseTargets:
    """Weights on (row, token) pairs, in order of row and with no pair twice."""

    rows: Tensor  # the rows of the pack that have entries
    entry_starts: Tensor  # on the host: where each of those rows' entries begin, and the total
    row_of_entry: Tensor  # indexes `rows`
    token: Tensor

    @classmethod
    def of(cls, row: Tensor, token: Tensor) -> "SparseTargets":
        rows, row_of_entry, counts = row.unique_consecutive(return_inverse=True, return_counts=True)
        return cls(rows, F.pad(counts.cumsum(0), (1, 0)).cpu(), row_of_entry, token)


def token_log_probs(hidden: Tensor, weight: Tensor, vocab_size: int) -> Tensor:
    """Log-softmax over the vocabulary in at least float32. Rows of `weight` past `vocab_size` are padding."""
    logits = F.linear(hidden, weight).to(torch.promote_types(hidden.dtype, torch.float32))
    logits[:, vocab_size:] = -torch.inf
    return logits.log_softmax(-1)


def sparse_cross_entropy(
    hidden: Tensor, weight: Tensor, vocab_size: int, targets: SparseTargets, mass: Tensor, compiled: bool = False
) -> tuple[Tensor, Tensor]:
    """`-sum(mass * log p)` over the entries, and each entry's `log p`, which carries no gradient."""
    gathered = hidden.index_select(0, targets.rows)
    with_gradient = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    chunk = _compiled_chunk() if compiled and with_gradient else _chunk
    return _SparseCrossEntropy.apply(gathered, weight, vocab_size, targets, mass, with_gradient, chunk)


def _chunk(
    hidden: Tensor, weight: Tensor, vocab_size: int, row: Tensor, token: Tensor, mass: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    log_probs = token_log_probs(hidden, weight, vocab_size)
    picked = log_probs[row, token]
    if not with_gradient:
        return picked, None
    mass = mass.to(log_probs.dtype)
    row_mass = mass.new_zeros(len(hidden)).index_add_(0, row, mass)
    logit_gradient = log_probs.exp_().mul_(row_mass[:, None]).to(hidden.dtype)
    # Subtract before rounding to bf16: where the model is right, the two terms nearly cancel.
    logit_gradient[row, token] = (picked.exp() * row_mass[row] - mass).to(hidden.dtype)
    return picked, logit_gradient


@functools.cache
def _compiled_chunk() -> Callable[..., tuple[Tensor, Tensor | None]]:
    compiled = torch.compile(_chunk, dynamic=False)

    def run(hidden: Tensor, weight: Tensor, vocab_size: int, *rest: Any) -> tuple[Tensor, Tensor | None]:
        for tensor in (hidden, *rest[:3]):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(hidden, weight, vocab_size, *rest)

    return run


class _SparseCrossEntropy(torch.autograd.Function):
    """Takes the gradients during the forward pass, so that logits are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        vocab_size: int,
        targets: SparseTargets,
        mass: Tensor,
        with_gradient: bool,
        chunk: Callable[..., tuple[Tensor, Tensor | None]],
    ) -> tuple[Tensor, Tensor]:
        hidden, weight = hidden.detach(), weight.detach()
        precise = torch.promote_types(hidden.dtype, torch.float32)
        log_probs = torch.empty_like(mass, dtype=precise)
        if with_gradient:
            ctx.gradients = torch.empty_like(hidden), torch.zeros_like(weight, dtype=precise)
        size = chunk_rows(weight)
        for first in range(0, len(hidden), size):
            rows = slice(first, min(first + size, len(hidden)))
            entries = slice(int(targets.entry_starts[rows.start]), int(targets.entry_starts[rows.stop]))
            row, token = targets.row_of_entry[entries] - first, targets.token[entries]
            log_probs[entries], logit_gradient = chunk(
                hidden[rows], weight, vocab_size, row, token, mass[entries], with_gradient
            )
            if logit_gradient is not None:
                torch.mm(logit_gradient, weight, out=ctx.gradients[0][rows])
                _add_product(ctx.gradients[1], logit_gradient.T, hidden[rows])
        ctx.mark_non_differentiable(log_probs)
        return -(mass * log_probs).sum(), log_probs

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_gradient, weight_gradient = ctx.gradients
        del ctx.gradients
        weight_gradient = weight_gradient.mul_(loss_gradient).to(hidden_gradient.dtype)
        return hidden_gradient.mul_(loss_gradient), weight_gradient, None, None, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)
