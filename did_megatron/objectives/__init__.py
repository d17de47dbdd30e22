"""Training objectives behind one interface: corrupt, loss, sample step."""

from typing import TYPE_CHECKING

from did_megatron.recipes.schema import Recipe

if TYPE_CHECKING:
    from did_megatron.objectives.interface import Objective


def objective_for(recipe: Recipe, vocab_size: int, separator: int) -> "Objective":
    # Not at the top: `did plan` reads the noise schedules, and should not wait for Megatron.
    from did_megatron.objectives.did import DeletionInsertion
    from did_megatron.objectives.ilm import InsertionLM
    from did_megatron.objectives.masked import Masked

    settings, fixed = recipe.objective, recipe.data.mode == "fixed"
    if settings.name == "masked":
        return Masked(settings, mask=vocab_size, pad=separator, padded_length=None if fixed else recipe.data.seq_len)
    return InsertionLM(fixed) if settings.name == "ilm" else DeletionInsertion(settings, fixed)
