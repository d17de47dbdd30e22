"""The network's two outputs: a distribution over the vocabulary, and an objective's extra logits."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from did_megatron.model.modules import Linear


class ExtraHead(Linear):
    """[tokens, width] to [tokens, extra logits], in float32, since a rate's logit is exponentiated."""

    def forward(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        return F.linear(hidden.float(), self.weight.float(), bias)


class TokenHead(Linear):
    """The output matrix [padded vocabulary, width]. `project` may fuse its product with a loss."""

    def forward(self, hidden: Tensor, project: Callable[[Tensor, Tensor], Any] | None = None) -> Any:
        return project(hidden, self.weight) if project else super().forward(hidden)
