"""The names for an objective, a sampler, an optimizer or a callback of your own. docs/extending.md describes them."""

from did_megatron.core.batch import CLOSED, FREE, OPEN, NoisyBatch, Targets
from did_megatron.core.config import BackboneSpec, InputError
from did_megatron.core.process import Loss
from did_megatron.core.samplers import Sampler
from did_megatron.objectives.base import InPlaceObjective, ModelCard, Objective
from did_megatron.objectives.built_in import DID, Masked
from did_megatron.optim.base import Optimizer
from did_megatron.recipes.schema import CallbackSettings, ObjectiveSettings, OptimizerSettings, key
from did_megatron.training.callbacks import Callback

__all__ = [
    "CLOSED",
    "DID",
    "FREE",
    "OPEN",
    "BackboneSpec",
    "Callback",
    "CallbackSettings",
    "InPlaceObjective",
    "InputError",
    "Loss",
    "Masked",
    "ModelCard",
    "NoisyBatch",
    "Objective",
    "ObjectiveSettings",
    "Optimizer",
    "OptimizerSettings",
    "Sampler",
    "Targets",
    "key",
]
