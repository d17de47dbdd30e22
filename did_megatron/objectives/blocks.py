"""DID and masked diffusion under `objective.block`, as a recipe builds them."""

from dataclasses import replace
from typing import Any

from did_megatron.core.blocks import InBlocks, InsertionInBlocks, MaskingInBlocks
from did_megatron.core.config import Architecture
from did_megatron.errors import InputError
from did_megatron.objectives.base import Objective
from did_megatron.objectives.spans import BlockShifter
from did_megatron.recipes.schema import Recipe

# What blocks take from a variant. Any other member that it overrides would silently have no effect.
_HONOURED = {"Settings", "card", "weight_keys", "settings_after_conversion", "loss_weight", "rate_logits"}


class BlockObjective(Objective, InBlocks):
    """An objective for whole texts, applied to each block."""

    def __init__(self, whole: Objective, built_in: type[Objective], recipe: Recipe) -> None:
        members = (name for name in dir(built_in) if not name.startswith("_") and name not in _HONOURED)
        if changed := [name for name in members if _member(type(whole), name) is not _member(built_in, name)]:
            raise InputError(
                f"objective.block takes only a variant's loss_weight and rate_logits, "
                f"and {recipe.objective.name} also changes {', '.join(changed)}"
            )
        super().__init__(whole.settings, recipe, whole.vocab_size, whole.separator)
        self.whole = whole
        self.spans = BlockShifter(whole.settings.pinned_fraction, self.block)
        description = f"It writes block after block, each of {self.block} tokens. {whole.card.description}"
        vars(self).update(card=whole.card._replace(description=description), weight_keys=whole.weight_keys)

    @property
    def architecture(self) -> Architecture:
        return replace(super().architecture, clean_share=self.clean_share)


def _member(cls: type, name: str) -> Any:
    return next(vars(base)[name] for base in cls.__mro__ if name in vars(base))


class DidInBlocks(BlockObjective, InsertionInBlocks):
    pass


class MaskedInBlocks(BlockObjective, MaskingInBlocks):
    pass
