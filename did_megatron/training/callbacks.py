"""The interface of a callback, and the calling of a run's callbacks."""

import contextlib
import copy
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from did_megatron.errors import InputError, first_line
from did_megatron.recipes.schema import CallbackSettings
from did_megatron.training.run_log import RunLog

Metrics = dict[str, Any]
Status = Literal["finished", "stopped", "failed"]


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
        """The run starts or resumes. An error here stops it; in any other hook it is a warning."""

    def on_log(self, step: int, metrics: Metrics) -> None:
        """A step is logged, with its loss, learning rate, speed and so on."""

    def on_eval(self, step: int, metrics: Metrics, samples: list[str]) -> None:
        """A validation is over. There may be no metrics, or no samples."""

    def on_save(self, step: int, folder: Path) -> None:
        """A checkpoint is whole on disk. A later save may delete it."""

    def on_end(self, status: Status) -> None:
        """This attempt is over. It is not called if the process is killed."""


class Callbacks(Callback):
    """Calls the trackers that every run has, whose errors end it, and then those of `train.callbacks`."""

    def __init__(self, log: RunLog, core: Sequence[Callback] = (), named: dict[str, Callback] | None = None) -> None:
        self._log, self._core, self._named = log, core, named or {}
        self._started: list[Callback] = []
        self._warned: set[tuple[str, str]] = set()

    def on_start(self, run: RunInfo) -> None:
        for name, callback in [*(("", one) for one in self._core), *self._named.items()]:
            with self._guarded(name, "on_start"):
                callback.on_start(run)
            self._started.append(callback)

    def on_log(self, step: int, metrics: Metrics) -> None:
        self._call("on_log", step, metrics)

    def on_eval(self, step: int, metrics: Metrics, samples: list[str]) -> None:
        self._call("on_eval", step, metrics, samples)

    def on_save(self, step: int, folder: Path) -> None:
        self._call("on_save", step, folder)

    def on_end(self, status: Status) -> None:
        self._call("on_end", status)

    def _call(self, hook: str, *arguments: Any) -> None:
        names = {id(callback): name for name, callback in self._named.items()}
        for callback in self._started:
            with self._guarded(names.get(id(callback), ""), hook):
                getattr(callback, hook)(*map(copy.copy, arguments))

    @contextlib.contextmanager
    def _guarded(self, name: str, hook: str) -> Iterator[None]:
        try:
            yield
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
