"""Training objectives behind one interface: corrupt, loss, sample step."""

from typing import TYPE_CHECKING

from did_megatron.recipes.schema import Recipe

if TYPE_CHECKING:
    from did_megatron.objectives.interface import Objective


def objective_for(recipe: Recipe) -> "Objective":
    # Not at the top: `did plan` reads the noise schedules, and should not wait for Megatron.
    from did_megatron.objectives.did import DeletionInsertion

    return DeletionInsertion(recipe.objective, recipe.data.mode == "fixed")
