"""What a recipe adds to the core's objective: typed keys, a model card, and rules for converting weights."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

from did_megatron.core.config import Architecture, ProcessConfig
from did_megatron.core.process import Diffusion, InPlaceProcess, Process
from did_megatron.errors import InputError
from did_megatron.objectives.spans import BlockShifter, SpanDrawer
from did_megatron.recipes.plugins import OBJECTIVE, settings_for
from did_megatron.recipes.schema import ObjectiveSettings, Recipe

_CONFIG_KEYS = {field.name for field in dataclasses.fields(ProcessConfig)}


class ModelCard(NamedTuple):
    """What an export's model card says of the objective."""

    title: str
    description: str  # Markdown
    tags: tuple[str, ...] = ()


class Objective(Process):
    """An objective that a recipe can name. docs/extending.md walks through one."""

    Settings: ClassVar[type[ObjectiveSettings]] = ObjectiveSettings
    card: ClassVar[ModelCard] = ModelCard("A language model", "Its objective does not describe itself.")
    weight_keys: ClassVar[tuple[str, ...]] = ()  # settings that give the weights their meaning, and so stay with them

    def __init__(self, settings: Any, recipe: Recipe, vocab_size: int, separator: int) -> None:
        options: dict[str, Any] = {name: value for name, value in settings if name in _CONFIG_KEYS}
        options |= {"vocab_size": vocab_size, "separator": separator, "seq_len": recipe.data.seq_len}
        options["fixed_length"] = recipe.data.mode == "fixed"
        super().__init__(ProcessConfig(**options))
        self.settings = settings
        self._model = recipe.model
        is_mixed = settings.spans == "mixed" if settings.spans else bool(self.config.length_fraction)
        self.spans: SpanDrawer | BlockShifter = SpanDrawer(settings.pinned_fraction, is_mixed, self.seq_len)

    @classmethod
    def of(cls, recipe: Recipe, vocab_size: int, separator: int) -> "Objective":
        objective = cls(settings_for(cls, OBJECTIVE, dict(recipe.objective)), recipe, vocab_size, separator)
        if isinstance(objective, Diffusion):
            objective.check_schedule()
        if objective.config.length_fraction and not objective.backbone().told_lengths:
            raise InputError(
                f"objective.length_fraction needs `told_lengths` in the backbone of {recipe.objective.name}"
            )
        return objective.arranged(recipe)

    def arranged(self, recipe: Recipe) -> "Objective":
        """The objective that runs: this one, or its counterpart in blocks."""
        return self

    @classmethod
    def settings_after_conversion(cls, recipe: Recipe, source_predicts_next: bool) -> dict[str, Any]:
        """The values of `weight_keys` for a run that starts from another objective's weights."""
        return {}

    @property
    def architecture(self) -> Architecture:
        return self._model.architecture(self.vocab_size, self.seq_len, self.backbone())


class InPlaceObjective(Objective, InPlaceProcess):
    """An objective whose noise replaces tokens where they stand, so that lengths never change."""
