"""Decides when a run measures its layers, and says when one has gone wrong."""

from collections.abc import Callable
from pathlib import Path

from did_megatron.errors import Say
from did_megatron.parallel.engine import Engine, Update
from did_megatron.parallel.layer_figures import LayerFigures
from did_megatron.parallel.world import World
from did_megatron.training.batch_planner import StepPlan
from did_megatron.training.callbacks import Callback, Metrics, RunInfo
from did_megatron.training.layer_faults import LayerWatch
from did_megatron.training.trackers.jsonl import finite

_STEPS_BETWEEN_SKIPS = 20  # that are measured, since each is run a second time


class LayerMonitor(Callback):
    """Measures the layers on all ranks. On the first it is also a callback, which reads the figures as logged."""

    def __init__(self, every: int | None, engine: Engine, world: World) -> None:
        self._every = every
        self._engine = engine
        self._world = world
        self._next_skip = 0  # the first step that is measured if it is skipped
        self._watch = LayerWatch()
        self._folder = Path()
        self._say: Say = print

    def is_due(self, step: int) -> bool:
        return bool(self._every and step % self._every == 0)

    def wants_skipped(self, step: int, is_fatal: bool) -> bool:
        if is_wanted := bool(self._every) and (is_fatal or step >= self._next_skip):
            self._next_skip = step + _STEPS_BETWEEN_SKIPS
        return is_wanted

    def measured(self, plan: StepPlan, take_step: Callable[[LayerFigures], Update]) -> tuple[Update, Metrics]:
        """Takes a step, and then reads its batch once more for the activations. All ranks must call this."""
        figures = LayerFigures(self._engine.networks, self._engine.state, self._world.device)
        with figures.around_step():
            update = take_step(figures)
        self._engine.read_once_more(plan.batches, figures.around_pass)
        return update, figures.combined(self._world, update.grad_norm)

    def last_words(self) -> str:
        """What is known of the cause, for a run that stops. All ranks must call this."""
        fault = self._watch.fault
        words = f"Of the layers, {fault}; {fault.way_back(self._folder)}. " if fault else ""
        return self._world.share(words)[0]

    def checkpoint_to_spare(self) -> Path | None:
        """The checkpoint to go back to, while a fault lasts."""
        fault = self._watch.fault
        return fault.checkpoint(self._folder) if fault else None

    def on_start(self, run: RunInfo) -> None:
        self._watch = LayerWatch(run.history)
        self._folder = run.folder
        self._say = run.say

    def on_log(self, step: int, metrics: Metrics) -> None:
        self._watch.read({"step": step} | finite(metrics))
        if (fault := self._watch.fault) and fault.step == step:
            self._say(f"warning: {fault}. If the run does not recover, {fault.way_back(self._folder)}")
