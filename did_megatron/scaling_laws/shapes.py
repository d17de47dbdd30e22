"""A recipe's model at another size."""

import math

from did_megatron.core.config import Architecture
from did_megatron.errors import InputError
from did_megatron.recipes.schema import ModelSettings, Recipe

SIZE_KEYS = tuple(f"model.{leaf}" for leaf in ("width", "layers", "heads", "kv_heads", "mlp_width", "base_width"))
_MLP_MULTIPLE = 64  # what a GPU's products like


def layer_weights(architecture: Architecture) -> int:
    """A model's size in a scaling law: the weights that the paper's count of FLOPs has."""
    return architecture.layers * (architecture.matrix_weights + architecture.modulation_weights)


def width_step(model: ModelSettings) -> int:
    """The widths that keep the size of this model's heads are multiples of this."""
    return model.width // math.gcd(model.width, model.heads)


def resized(recipe: Recipe, width: int, layers: int) -> Recipe:
    """Keeps the size of a head and the proportions of a layer, so that muP carries the recipe's rate over."""
    model = recipe.model
    if width % width_step(model):
        raise InputError(f"a width must be a multiple of {width_step(model)} to keep the heads' size, and not {width}")
    heads = model.heads * width // model.width
    keys = {"width": width, "layers": layers, "heads": heads, "base_width": model.base_width or model.width}
    if model.kv_heads:
        keys["kv_heads"] = heads // math.gcd(heads, model.heads // model.kv_heads)
    if model.mlp_width:
        multiple = math.gcd(model.mlp_width, _MLP_MULTIPLE)
        keys["mlp_width"] = multiple * max(1, round(model.mlp_width * width / model.width / multiple))
    return recipe.changed({f"model.{leaf}": value for leaf, value in keys.items()})
