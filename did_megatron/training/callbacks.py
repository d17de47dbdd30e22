"""The interface of a callback, and the dispatcher that calls a run's callbacks."""

import copy
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from did_megatron.errors import InputError, first_line
from did_megatron.recipes.schema import CallbackSettings
from did_megatron.training.run_log import RunLog

Metrics = dict[str, Any]
Status = Literal["finished", "stopped", "failed"]
Hook = Literal["on_start", "on_log", "on_eval", "on_save", "on_end"]


@dataclass(frozen=True)
class RunInfo:
    """What a callback is told when a run starts or resumes."""

    folder: Path
    run_id: str  # the same at every resume
    recipe: dict[str, Any]  # by dotted key
    step: int  # how many steps are already done
    steps: int
    history: list[Metrics]  # the lines of metrics.jsonl for those steps
    facts: dict[str, str]  # the model's size, the hardware, the kernels and the versions
    say: Callable[[str], None]  # prints a line, and keeps it in train.log


class Callback:
    """Follows a run, on its first rank only. Training waits for each call. A resume may repeat steps after `step`."""

    Settings: ClassVar[type[CallbackSettings]] = CallbackSettings

    def __init__(self, settings: Any = None) -> None:
        self.settings = settings

    def on_start(self, run: RunInfo) -> None:
        """The run starts or resumes. An error here stops the run. An error in any other hook is a warning."""

    def on_log(self, step: int, metrics: Metrics) -> None:
        """A step is logged, with its loss, learning rate, speed and so on."""

    def on_eval(self, step: int, metrics: Metrics, samples: list[str]) -> None:
        """A validation is over. There may be no metrics, or no samples."""

    def on_save(self, step: int, folder: Path) -> None:
        """A checkpoint is whole on disk. A later save may delete it."""

    def on_end(self, status: Status) -> None:
        """This attempt is over. A process that is killed does not call this."""


class Callbacks:
    """Calls a run's callbacks in the order in which they were started."""

    def __init__(self, log: RunLog) -> None:
        self._log = log
        self._started: list[tuple[Callback, str | None]] = []
        self._warned: set[tuple[str, Hook]] = set()

    def start(self, callback: Callback, run: RunInfo, name: str | None = None) -> None:
        """`name` is the one in `train.callbacks`. A callback with no name is built in, and its errors are fatal."""
        self._call(callback, name, "on_start", run)
        self._started.append((callback, name))

    def call(self, hook: Hook, *arguments: Any) -> None:
        for callback, name in self._started:
            self._call(callback, name, hook, *arguments)

    def _call(self, callback: Callback, name: str | None, hook: Hook, *arguments: Any) -> None:
        try:
            getattr(callback, hook)(*map(copy.copy, arguments))
        except Exception as error:
            if not name:
                raise
            if (name, hook) in self._warned:
                return
            self._warned.add((name, hook))
            self._log.write(traceback.format_exc())
            problem = f"the callback {name} failed in {hook}, with {type(error).__name__}: {first_line(error)}"
            if hook == "on_start":
                raise InputError(f"{problem}. train.log has its stack") from error
            self._log.say(f"warning: {problem}. Training goes on, and train.log has its stack")
