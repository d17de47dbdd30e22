"""Lion (Chen et al., 2023), which steps by the sign of its momentum and keeps half as much state as AdamW.

did train tiny data.train=DIR optimizer.name=examples.lion:Lion optimizer.lr=3e-4 optimizer.momentum=0.98
"""

import torch

from did_megatron.extend import Optimizer, OptimizerSettings, key


class LionSettings(OptimizerSettings):
    interpolation: float = key(0.9, "The momentum's share, beside the gradient's, in a step's direction.", ge=0, lt=1)
    momentum: float = key(0.99, "Decay of the gradient's running mean.", ge=0, lt=1)


class TorchLion(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                mean = self.state[weight]["exp_avg"]
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(weight.grad.lerp(mean, group["interpolation"]).sign_(), alpha=group["lr"])
                mean.lerp_(weight.grad, 1 - group["momentum"])


class Lion(Optimizer):
    Settings = LionSettings
    state_names = ("exp_avg",)

    def build(self, groups):
        return TorchLion(groups, {"interpolation": self.settings.interpolation, "momentum": self.settings.momentum})
