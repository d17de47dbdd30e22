"""Continuous batching: a thread steps one packed batch, which requests join and leave between any two steps."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from did_megatron.console import say
from did_megatron.core.config import SamplerSettings
from did_megatron.core.samplers import Generated
from did_megatron.errors import first_line
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.templates import Template


class QueueFull(Exception):
    """There is no place for a request now."""


class Stopping(Exception):
    """The server is stopping, and will not finish the request."""


@dataclass(eq=False)
class Generation:
    """The samples of one request. `notify` is called, from the batcher's thread, when it has news."""

    templates: list[Template]
    settings: SamplerSettings
    seed: int
    notify: Callable[[], None]
    is_watched: bool = False  # whether every step is news, and not only the last
    # Whether a sample may stop early, given its index and its text so far.
    has_ended: Callable[[int, Generated], bool] | None = None
    texts: dict[int, Generated] = field(default_factory=dict)  # the latest of each template; replaced, never changed
    unfinished: dict[int, int] = field(default_factory=dict)  # the template of each of the sampler's ids
    is_done: bool = False
    is_cancelled: bool = False
    error: Exception | None = None


class Batcher:
    """Runs requests in the order of their arrival, with at most `places` samples at once and `queue` more waiting."""

    def __init__(self, model: InferenceModel, places: int, queue: int) -> None:
        self.model, self.places, self._queue = model, places, queue
        self._batch = model.new_batch()
        self._waiting, self._running = deque[Generation](), list[Generation]()
        self._changed, self._is_closed = threading.Condition(), False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, name="batcher", daemon=True)
        thread.start()
        try:
            yield
        finally:
            with self._changed:
                self._is_closed = True
                self._changed.notify()
            thread.join()

    def counts(self) -> dict[str, int]:
        """The samples that are running, and those that wait."""
        with self._changed:
            return {
                "running": sum(len(one.unfinished) for one in self._running),
                "waiting": sum(len(one.templates) for one in self._waiting),
            }

    def submit(self, generation: Generation) -> None:
        count = len(generation.templates)
        assert count <= self.places  # or it would wait for ever
        with self._changed:
            if self._is_closed:
                raise Stopping
            if sum(self.counts().values()) + count > self.places + self._queue:
                raise QueueFull
            self._waiting.append(generation)
            self._changed.notify()

    def cancel(self, generation: Generation) -> None:
        """Frees a request's places: in the queue at once, and in the batch after this step."""
        with self._changed:
            generation.is_cancelled = True
            if generation in self._waiting:
                self._waiting.remove(generation)

    def abandon(self) -> None:
        """Ends every request at once, and takes no more."""
        with self._changed:
            self._is_closed = True
            for generation in (*self._running, *self._waiting):
                generation.error = Stopping()
                generation.notify()
            self._waiting.clear()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self._waiting or self._running)
                if self._is_closed:
                    return
            try:
                self._admit()
                self._step()
            except Exception as error:  # such as running out of memory; later requests may well fit
                say(f"error: a step failed, and its {len(self._running):,} requests with it: {first_line(error)}")
                self._batch = self.model.new_batch()
                for generation in list(self._running):
                    self._end(generation, error)

    def _admit(self) -> None:
        for generation in [one for one in self._running if one.is_cancelled]:
            self._batch.remove(generation.unfinished)
            self._end(generation)
        with self._changed:
            while self._waiting and len(self._batch) + len(self._waiting[0].templates) <= self.places:
                self._running.append(one := self._waiting.popleft())
                ids = self.model.start(self._batch, one.templates, one.settings, one.seed)
                one.unfinished = {id: index for index, id in enumerate(ids)}

    def _step(self) -> None:
        followed = [id for one in self._running if one.is_watched or one.has_ended for id in one.unfinished]
        texts = self._batch.step(followed)
        finished = {id for id in texts if id not in self._batch}
        cut = list[int]()
        for one in list(self._running):
            if not (news := {id: index for id, index in one.unfinished.items() if id in texts}):
                continue
            one.texts = one.texts | {index: texts[id] for id, index in news.items()}
            ended = [
                id
                for id, index in news.items()
                if id in finished or (one.has_ended and one.has_ended(index, texts[id]))
            ]
            one.unfinished = {id: index for id, index in one.unfinished.items() if id not in ended}
            cut += (id for id in ended if id not in finished)
            if not one.unfinished:
                self._end(one)
            elif one.is_watched:
                one.notify()
        self._batch.remove(cut)

    def _end(self, generation: Generation, error: Exception | None = None) -> None:
        with self._changed:
            self._running.remove(generation)
        generation.error, generation.is_done = error, True
        generation.notify()
