"""The paper's algorithm in plain batched torch: the full table of counts, every gap's logits, a table to sample from.

Only those three parts of our DID are replaced, so a difference in time is due to them alone.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from did_megatron.core.batch import PinnedSequences
from did_megatron.core.model import Transformer
from did_megatron.core.plain_kernels import Shifts, Vocabulary, full_table_n_ratios
from did_megatron.core.randomness import draw_tokens
from did_megatron.core.samplers import TauLeaping
from did_megatron.core.state import Rows, SamplerState
from did_megatron.devices import memory_of
from did_megatron.errors import InputError
from did_megatron.ops.kernels import Kernels


def check_fits(size: float, what: str, device: torch.device) -> None:
    if size > 0.8 * memory_of(device):
        raise InputError(
            f"the baseline's {what} would take {size / 2**30:,.0f} GiB, and there are "
            f"{memory_of(device) / 2**30:,.0f}: lower train.batch_size or data.seq_len, or add --no-baseline"
        )


@dataclass(frozen=True)
class PaperKernels(Kernels):
    """The targets and the loss as the paper computes them."""

    def n_ratios(self, clean: PinnedSequences, kept: PinnedSequences, device: torch.device) -> tuple[Tensor, ...]:
        cells = len(clean) * clean.lengths.max(initial=0) * kept.lengths.max(initial=0)
        check_fits(14 * cells, "tables of counts", device)
        return full_table_n_ratios(clean, kept, device, torch.float32, threshold=1e-6)  # as the authors have it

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
        assert not shifts, "the paper has no gates"
        log_p = _all_log_probs(hidden, weight, bias, vocabulary)[targets.rows[targets.row_of_entry], targets.own_token]
        return -(mass * log_p).sum(), log_p.detach()


class PaperSampler(TauLeaping):
    """Samples from a float64 table of every gap's scores."""

    def draw(self, network: Transformer, state: SamplerState, gaps: Rows, chance: Tensor) -> Tensor:
        log_probs = _all_log_probs(state.hidden, network.token_head.weight, network.token_head.bias, network.vocabulary)
        table = log_probs.double().exp_().mul_(chance[:, None])  # [gaps, vocabulary]
        return draw_tokens(table[gaps.indices].log_(), state.settings[0], state.uniform("token")[gaps.indices])


def _all_log_probs(hidden: Tensor, weight: Tensor, bias: Tensor | None, vocabulary: Vocabulary) -> Tensor:
    check_fits(12 * len(hidden) * vocabulary.rows, "logits", hidden.device)
    # The vocabulary is padded, as in our head, since 50,257 columns would slow a GPU's product.
    bias = hidden.new_zeros(vocabulary.rows) if bias is None else bias.clone()
    bias[vocabulary.size :] = -torch.inf
    return F.linear(hidden, weight, bias).log_softmax(-1, dtype=torch.float32)
