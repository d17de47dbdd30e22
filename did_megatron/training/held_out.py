"""The sequences that a run validates on."""

from pathlib import PurePosixPath
from typing import NamedTuple

from did_megatron.data_pipeline.sequences import Batch
from did_megatron.training.inputs import Inputs, open_stream


class HeldOut(NamedTuple):
    """One validation set."""

    suffix: str  # of its metrics' names
    batch: Batch


def held_out_sets(inputs: Inputs) -> list[HeldOut]:
    """The validation sets: all of `data.valid`, then each source of a mix alone, so its curve outlives the mix."""
    if not inputs.valid:
        return []
    recipe, locations = inputs.recipe, list(dict.fromkeys(dataset.location for dataset in inputs.valid.datasets))
    sets = [HeldOut("", inputs.valid.take(0, recipe.eval.sequences))]
    for name, location in zip(_short_names(locations), locations, strict=True) if locations[1:] else []:
        sets.append(
            HeldOut(f"/{name}", open_stream(recipe, "data.valid", f"1:{location}").take(0, recipe.eval.sequences))
        )
    return sets


def _short_names(locations: list[str]) -> list[str]:
    """Names each location by as many of its last parts as tell them all apart."""
    paths = [PurePosixPath(location).parts for location in locations]
    for count in range(1, max(map(len, paths)) + 1):
        if len(set(names := ["/".join(parts[-count:]).lstrip("/") for parts in paths])) == len(names):
            return names
    return [str(number) for number in range(1, len(paths) + 1)]
