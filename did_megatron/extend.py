"""The names that an objective, an optimizer or a callback of your own needs. docs/extending.md describes them."""

from did_megatron.errors import InputError
from did_megatron.model.architecture import BackboneSpec
from did_megatron.model.roles import CLOSED, FREE, OPEN
from did_megatron.objectives.base import ModelCard, Objective
from did_megatron.objectives.batches import Loss, NoisyBatch, Targets
from did_megatron.objectives.in_place import InPlaceObjective
from did_megatron.optim.base import Optimizer
from did_megatron.recipes.schema import CallbackSettings, ObjectiveSettings, OptimizerSettings, key
from did_megatron.training.callbacks import Callback

__all__ = [
    "CLOSED",
    "FREE",
    "OPEN",
    "BackboneSpec",
    "Callback",
    "CallbackSettings",
    "InPlaceObjective",
    "InputError",
    "Loss",
    "ModelCard",
    "NoisyBatch",
    "Objective",
    "ObjectiveSettings",
    "Optimizer",
    "OptimizerSettings",
    "Targets",
    "key",
]
