"""Training objectives behind one interface: corrupt, loss, sample step."""

from did_megatron.objectives.did import DeletionInsertion
from did_megatron.objectives.interface import Objective
from did_megatron.recipes.schema import Recipe


def objective_for(recipe: Recipe) -> Objective:
    return DeletionInsertion(recipe.objective, recipe.data.mode == "fixed", recipe.data.seq_len)
