"""The output head: cross-entropy against sparse targets, on only the rows that have any, a chunk at a time."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from did_megatron.core.model import chunk_rows
from did_megatron.core.plain_kernels import Vocabulary
from did_megatron.ops.compiling import compiled_for_any_size
from did_megatron.ops.gradient_sums import GradientSum, has_sum, sum_of
from did_megatron.ops.products import product


def training_chunk_rows(weight: Tensor) -> int:
    """On a CPU each chunk reads the matrix twice and writes its gradient, so a wide one takes more rows at once."""
    return max(chunk_rows(weight), 2 * weight.shape[1] if weight.device.type == "cpu" else 0)


@dataclass(frozen=True)
class SparseTargets:
    """(row, token) pairs, in order of row and with no pair twice."""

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


def log_softmax(logits: Tensor, vocabulary: Vocabulary) -> Tensor:
    """This rank's columns of the log-softmax over the vocabulary, in at least float32. It may overwrite `logits`."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits[:, max(0, vocabulary.size - vocabulary.first) :] = -torch.inf
    if vocabulary.group is None:
        overwrites = logits.device.type == "cpu" and not (logits.requires_grad or torch.compiler.is_compiling())
        return torch.log_softmax(logits, -1, out=logits) if overwrites else logits.log_softmax(-1)
    largest = logits.amax(-1, keepdim=True)
    dist.all_reduce(largest, dist.ReduceOp.MAX, vocabulary.group)
    total = (logits - largest).exp().sum(-1, keepdim=True)
    dist.all_reduce(total, group=vocabulary.group)
    return logits - largest - total.log()


def sharded_token_rows(tokens: Tensor, weight: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Each token's row of the output matrix, whichever rank holds it, with no gradient: [tokens, width]."""
    own = tokens - vocabulary.first
    rows = F.embedding(own % vocabulary.rows, weight.detach()) * (own // vocabulary.rows == 0)[:, None]
    dist.all_reduce(rows, group=vocabulary.group)
    return rows


def _chunk(
    logits: Tensor,
    row_mass: Tensor,
    row: Tensor,
    token: Tensor,
    mass: Tensor,
    *,
    vocabulary: Vocabulary,
    with_gradient: bool,
) -> tuple[Tensor, Tensor | None]:
    log_probs = log_softmax(logits, vocabulary)
    picked = log_probs[row, token]
    if not with_gradient:
        return picked, None
    logit_gradient = log_probs.exp_().mul_(row_mass[:, None]).to(logits.dtype)
    # Subtract before rounding to bf16: where the model is right, the two terms nearly cancel.
    logit_gradient[row, token] = (picked.exp() * row_mass[row] - mass).to(logits.dtype)
    return picked, logit_gradient


class _WeightGradient:
    """The output matrix's gradient, gathered chunk by chunk before the loss's own gradient is known.

    The last chunk's product waits for the backward pass. So a pack of one chunk needs no buffer of the matrix's size.
    """

    def __init__(self, weight: Tensor, kernel: str) -> None:
        self._sum = sum_of(weight) if kernel != "torch" and has_sum(weight) else None
        self._shape = weight.shape  # ZeRO-3 takes the weight itself away after the forward pass
        self._kernel = kernel
        self._earlier: GradientSum | None = None
        self._last = weight.new_empty(0, len(weight)), weight.new_empty(0, weight.shape[1])

    def add_chunk(self, logit_gradient: Tensor, hidden: Tensor, is_last: bool) -> None:
        if is_last:
            self._last = logit_gradient, hidden
        else:
            self._earlier = self._earlier or self._new_sum()
            self._earlier.add_product(logit_gradient, hidden, self._kernel)

    def finish(self, scale: Tensor) -> Tensor | None:
        """Returns the gradient times `scale`, or adds that to the weight's sum if it has one."""
        logit_gradient, hidden = self._last
        total = self._sum or self._earlier or self._new_sum()
        if self._earlier:
            self._earlier.total.mul_(scale)
            if self._sum:
                total.add(self._earlier.total)
        total.add_product(logit_gradient, hidden * scale, self._kernel)
        return None if self._sum else total.total.to(hidden.dtype)

    def _new_sum(self) -> GradientSum:
        _, hidden = self._last
        return GradientSum(hidden.new_empty(self._shape, dtype=torch.promote_types(hidden.dtype, torch.float32)))


class _Shifter:
    """Adds `Shifts` to a rank's logits, chunk by chunk, and collects their gradient."""

    def __init__(self, tokens: Tensor, values: Tensor, rows: Tensor, vocabulary: Vocabulary) -> None:
        own = tokens[rows] - vocabulary.first
        self._is_own = own // vocabulary.rows == 0
        self._columns = own % vocabulary.rows
        self._values = values.detach()[rows] * self._is_own
        self.gradient = torch.zeros_like(self._values)

    def shift(self, logits: Tensor, rows: slice) -> None:
        logits.scatter_add_(1, self._columns[rows], self._values[rows].to(logits.dtype))

    def note_gradient(self, logit_gradient: Tensor, rows: slice) -> None:
        self.gradient[rows] = logit_gradient.gather(1, self._columns[rows]) * self._is_own[rows]


class SparseCrossEntropy(torch.autograd.Function):
    """Takes the gradients during the forward pass, so that logits are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        vocabulary: Vocabulary,
        targets: SparseTargets,
        mass: Tensor,
        with_gradient: bool,
        products: str,
        compiles: bool,
        shifted: Tensor | None = None,  # this and the next are a `Shifts`
        shifts: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        ctx.shape = hidden.shape
        ctx.rows = targets.rows
        hidden = hidden.detach().index_select(0, targets.rows)
        mass = mass.to(torch.promote_types(hidden.dtype, torch.float32))
        log_probs = torch.zeros_like(mass)
        row_mass = mass.new_zeros(len(hidden)).index_add_(0, targets.row_of_entry, mass)
        if with_gradient:
            ctx.row_gradient = torch.empty_like(hidden)
            ctx.weight_gradient = _WeightGradient(weight, products)
        ctx.bias_gradient = None if bias is None else torch.zeros_like(bias, dtype=mass.dtype)
        ctx.shifter = None if shifted is None or shifts is None else _Shifter(shifted, shifts, targets.rows, vocabulary)
        size = training_chunk_rows(weight)
        for first in range(0, len(hidden), size):
            rows = slice(first, min(first + size, len(hidden)))
            span = slice(int(targets.own_starts[rows.start]), int(targets.own_starts[rows.stop]))
            entries = targets.own[span]
            row = targets.row_of_entry[entries] - first
            token = targets.own_token[span].clone()  # a compiled graph would copy a slice that is not aligned
            # A last chunk of one row or entry would need a graph of its own.
            is_compiled = compiles and with_gradient and min(rows.stop - first, len(entries)) > 1
            logits = product(hidden[rows], weight, bias, products)
            if ctx.shifter:
                ctx.shifter.shift(logits, rows)
            log_probs[entries], logit_gradient = (compiled_for_any_size(_chunk) if is_compiled else _chunk)(
                logits,
                row_mass[rows],
                row,
                token,
                mass[entries],
                vocabulary=vocabulary,
                with_gradient=with_gradient,
            )
            del logits
            if logit_gradient is not None:
                if ctx.shifter:
                    ctx.shifter.note_gradient(logit_gradient, rows)
                if bias is not None:
                    ctx.bias_gradient += logit_gradient.sum(0, dtype=mass.dtype)
                ctx.row_gradient[rows] = product(logit_gradient, weight.T, None, products)
                ctx.weight_gradient.add_chunk(logit_gradient, hidden[rows], is_last=rows.stop == len(hidden))
            del logit_gradient  # before the next chunk's are made
        if vocabulary.group is not None:
            dist.all_reduce(log_probs, group=vocabulary.group)
            if with_gradient:
                dist.all_reduce(ctx.row_gradient, group=vocabulary.group)
                if ctx.shifter:
                    dist.all_reduce(ctx.shifter.gradient, group=vocabulary.group)
        ctx.mark_non_differentiable(log_probs)
        return -(mass * log_probs).sum(), log_probs

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        row_gradient = ctx.row_gradient.mul_(loss_gradient)
        weight_gradient = ctx.weight_gradient.finish(loss_gradient)
        del ctx.row_gradient, ctx.weight_gradient
        # No row comes twice, so a copy does what `index_select`'s backward pass would do with atomic additions.
        hidden_gradient = row_gradient.new_zeros(ctx.shape).index_copy_(0, ctx.rows, row_gradient)
        bias_gradient = None if ctx.bias_gradient is None else ctx.bias_gradient * loss_gradient
        gradients = hidden_gradient, weight_gradient, bias_gradient, None, None, None, None, None, None
        if not ctx.shifter:
            return gradients
        own = ctx.shifter.gradient * loss_gradient
        return *gradients, None, own.new_zeros(ctx.shape[0], own.shape[1]).index_copy_(0, ctx.rows, own)
