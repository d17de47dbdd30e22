"""The shapes of the learning rate's curve."""

import math

from did_megatron.recipes.schema import OptimizerSettings


def learning_rate(settings: OptimizerSettings, step: float, steps: int) -> float:
    """`step` counts from 1, in batches of the size that the run began with."""
    warmup = settings.warmup_steps or round((settings.warmup_fraction or 0) * steps)
    if step <= warmup:
        return settings.lr * step / warmup
    height = 1.0
    if settings.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    elif settings.schedule == "wsd":
        height = min(1.0, (steps - step) / min(settings.decay_fraction * steps, steps - warmup))
    return settings.lr * (height + (1 - height) * settings.final_lr_ratio)
