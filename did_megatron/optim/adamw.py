"""AdamW, on torch's fused kernel."""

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
    settings: AdamWSettings

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        settings = self.settings
        return torch.optim.AdamW(groups, settings.lr, (settings.beta1, settings.beta2), settings.eps, fused=True)
