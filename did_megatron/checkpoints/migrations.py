"""Brings what earlier releases stored up to date as it is opened. No other module knows of old versions."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from did_megatron.checkpoints.progress import Amount, Phase
from did_megatron.data_pipeline.locations import parse_mix
from did_megatron.data_pipeline.stream import Stream
from did_megatron.errors import InputError, Say
from did_megatron.recipes.schema import Recipe

if TYPE_CHECKING:
    from did_megatron.checkpoints.store import CheckpointInfo


def migrate_index(content: dict[str, Any]) -> dict[str, Any]:
    """Fills in what an older checkpoint or export lacks. A key that is not named here takes today's default."""
    with contextlib.suppress(KeyError, TypeError, AttributeError):  # the schema refuses a malformed index
        content.setdefault("objective_family", content.get("recipe", content)["objective"]["name"])
        content["recipe"]["eval"].setdefault("sample_grid", "uniform")
    return content


def migrate_with_data(
    info: "CheckpointInfo", mix: str, open_data: Callable[[Recipe, str], tuple[Stream, Amount]], say: Say
) -> "CheckpointInfo":
    """Works out the `stages` and `sources` that version 1 lacks, from the data that the run was trained on.

    That data may now be `mix`, or one source of it. `open_data` opens a mix, and measures a step on it.
    """
    if info.stages:
        return info
    for candidate in (mix, info.recipe.data.train, *(location for _, location in parse_mix(mix))):
        with contextlib.suppress(InputError):
            stream, per_step = open_data(info.recipe, candidate)
            if stream.fingerprint == info.data_fingerprint:
                stages = _stages(info, per_step, say)
                return info.model_copy(update={"stages": stages, "sources": stream.bookmarks(info.progress.position)})
    raise InputError(
        f"data.new_mix: the checkpoint is of an older format, and its data is no longer at {info.recipe.data.train}. "
        "Resume or branch once with that data where it is now, and change the mix after the next checkpoint"
    )


def _stages(info: "CheckpointInfo", per_step: Amount, say: Say) -> list[Phase]:
    """Version 1 knows only its last batch. If the counts show that it had others, the past gets their mean."""
    phase = Phase(start=Amount(), per_step=per_step)
    done = phase.done_at(info.progress)
    mean = Amount(**{unit: total / done.steps for unit, total in done})
    train = info.recipe.train
    has_same_tokens = abs(mean.tokens - per_step.tokens) <= info.recipe.data.seq_len / 2
    if mean.sequences == train.batch_size if train.batch_size else has_same_tokens:
        return [phase]
    if not train.steps:
        say("warning: this run's batch had changed, so its length and learning rate now follow the tokens it has seen")
    return [Phase(start=Amount(), per_step=mean), Phase(start=done, per_step=per_step)]
