"""AdamW, on torch's fused kernel or on Apex's."""

from typing import Any

import torch

from did_megatron.optim.base import Optimizer
from did_megatron.recipes.schema import OptimizerSettings, key


class AdamWSettings(OptimizerSettings):
    beta1: float = key(0.9, "AdamW's first beta, and the decay of Muon's momentum.", ge=0, lt=1)
    beta2: float = key(0.999, "AdamW's second beta.", ge=0, lt=1)
    eps: float = key(1e-8, "AdamW's epsilon.", gt=0)


class AdamW(Optimizer):
    """Adam with decoupled weight decay."""

    Settings = AdamWSettings
    state_names = ("exp_avg", "exp_avg_sq")
    has_apex_kernel = True
    settings: AdamWSettings

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, fused=True, **self._options)

    def build_on_apex(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        from apex.optimizers import FusedAdam

        return FusedAdam(groups, adam_w_mode=True, **self._options)

    @property
    def _options(self) -> dict[str, Any]:
        return {"lr": self.settings.lr, "betas": (self.settings.beta1, self.settings.beta2), "eps": self.settings.eps}
