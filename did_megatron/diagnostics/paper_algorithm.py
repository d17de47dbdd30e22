"""The paper's algorithm in plain batched torch: the full table of counts, every gap's logits, a table to sample from.

It is DID with those three parts put back, so timing the two shows nothing else.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from did_megatron.errors import InputError
from did_megatron.model.transformer import Transformer
from did_megatron.objectives.batches import MicroBatch, NoisyBatch
from did_megatron.objectives.decoding import draw_tokens
from did_megatron.objectives.did import DeletionInsertion
from did_megatron.objectives.pinning import PinnedSequences
from did_megatron.objectives.sampler_state import Rows, SamplerState
from did_megatron.ops.kernels import Kernels, memory_of

_NEGLIGIBLE = 1e-6  # the authors' threshold


def check_fits(size: float, what: str, device: torch.device) -> None:
    if size > 0.8 * memory_of(device):
        raise InputError(
            f"the baseline's {what} would take {size / 2**30:,.0f} GiB, and there are "
            f"{memory_of(device) / 2**30:,.0f}: lower train.batch_size or data.seq_len, or add --no-baseline"
        )


class PaperAlgorithm(DeletionInsertion):
    """DID as the paper computes it."""

    def n_ratios(self, batch: NoisyBatch, kernels: Kernels, device: torch.device) -> tuple[Tensor, ...]:
        x, y = _rectangle(batch.clean, -1, device), _rectangle(batch.noisy, -2, device)
        check_fits(14 * x.numel() * y.shape[1], "tables of counts", device)
        count, kept = len(x), (y >= 0).sum(1)
        # Suffixes are the prefixes of the mirrored texts, in which the padding comes first.
        starts = torch.cat([torch.zeros_like(kept), y.shape[1] - kept])
        prefixes, suffixes = _log_counts(torch.cat([x, x.flip(1)]), torch.cat([y, y.flip(1)]), starts).split(count, 1)
        total = prefixes[-1].gather(1, kept[:, None])
        cells = suffixes[:-1].flip(0, 2).add_(prefixes[:-1]).sub_(total).exp_()
        place, sequence, gap = ((cells > _NEGLIGIBLE) & (x.T >= 0)[..., None]).nonzero(as_tuple=True)
        first_gaps = torch.from_numpy(batch.noisy.offsets).to(device)
        indices = torch.stack([first_gaps[sequence] + gap, x[sequence, place]])
        size = len(batch.noisy.tokens), int(batch.clean.tokens.max(initial=0)) + 1
        table = torch.sparse_coo_tensor(indices, cells[place, sequence, gap], size, check_invariants=False).coalesce()
        return *table.indices(), table.values()

    def _cross_entropy(
        self, network: Transformer, hidden: Tensor, batch: MicroBatch, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        log_p = _all_log_probs(network, hidden)[batch.target_rows, batch.target_tokens]
        return -(weights * log_p).sum(), log_p.detach()

    def _draw(self, network: Transformer, state: SamplerState, gaps: Rows, chance: Tensor) -> Tensor:
        table = _all_log_probs(network, state.hidden).double().exp_().mul_(chance[:, None])  # [gaps, vocabulary]
        return draw_tokens(table[gaps.indices].log_(), state.settings[0], state.uniform("token")[gaps.indices])


def _all_log_probs(network: Transformer, hidden: Tensor) -> Tensor:
    check_fits(12 * len(hidden) * network.vocabulary.rows, "logits", hidden.device)
    # The padded vocabulary, as in our head: 50,257 columns would slow a GPU's product.
    bias = hidden.new_zeros(network.vocabulary.rows)
    bias[network.vocabulary.size :] = -torch.inf
    return F.linear(hidden, network.token_head.weight, bias).log_softmax(-1, dtype=torch.float32)


def _rectangle(sequences: PinnedSequences, padding: int, device: torch.device) -> Tensor:
    """Pads the sequences into a matrix, without the BOS, which matches only itself."""
    rows = np.full((len(sequences), sequences.lengths.max(initial=2)), padding)
    rows[np.arange(rows.shape[1]) < sequences.lengths[:, None]] = sequences.tokens
    return torch.from_numpy(rows[:, 1:]).to(device)


def _log_counts(x: Tensor, y: Tensor, starts: Tensor) -> Tensor:
    """Builds the table of log counts, with a kernel launch for each row.

    Entry [j, b, i] is the log of how often `y[b, starts[b] : i]` is a subsequence of `x[b, :j]`.
    """
    matches = x.T[..., None] == y
    table = torch.full((x.shape[1] + 1, len(x), y.shape[1] + 1), -torch.inf, device=x.device)
    table[:, torch.arange(len(x), device=x.device), starts] = 0
    for above, row, match in zip(table, table[1:], matches, strict=False):
        torch.logaddexp(above[:, 1:], above[:, :-1].where(match, -torch.inf), out=row[:, 1:])
    return table
