"""Continuous batching: a thread steps one packed batch, which requests join and leave between any two steps."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from did_megatron.console import say
from did_megatron.errors import first_line
from did_megatron.generation.inference import InferenceModel
from did_megatron.serving.replies import Reply, Texts
from did_megatron.serving.requests import ApiError

_STOPPED = "the server was stopped before it could answer"


@dataclass(eq=False)
class Generation:
    """The samples of one request. `notify` is called, from any thread, when they change and when the job ends."""

    reply: Reply
    notify: Callable[[], object]
    texts: Texts = field(default_factory=dict)  # replaced and never changed, since other threads read it
    running: dict[int, int] = field(default_factory=dict)  # each unfinished sample's index, by its id in the batch
    is_done: bool = False
    error: ApiError | None = None

    def end(self, error: ApiError | None = None) -> None:
        """Ends the job. Its samples leave the batch before the next step."""
        self.error = error
        self.is_done = True
        self.notify()


class Batcher:
    """Runs jobs in order of arrival, with at most `places` samples at once and `queue` more waiting."""

    def __init__(self, model: InferenceModel, places: int, queue: int) -> None:
        self.model = model
        self.places = places
        self._queue = queue
        self._batch = model.new_batch()
        self._jobs: list[Generation] = []
        self._is_closed = False
        self._changed = threading.Condition()  # guards the two above

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, name="batcher", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.close()
            thread.join()

    def counts(self) -> dict[str, int]:
        """How many samples are running, and how many are waiting."""
        jobs = [(job, len(job.running)) for job in self._jobs if not job.is_done]
        waiting = sum(len(job.reply.templates) for job, running in jobs if not running)
        return {"running": sum(running for _, running in jobs), "waiting": waiting}

    def submit(self, job: Generation) -> None:
        with self._changed:
            if self._is_closed:
                raise ApiError(503, _STOPPED)
            if sum(self.counts().values()) + len(job.reply.templates) > self.places + self._queue:
                raise ApiError(429, "the server's queue is full: try again shortly", code="rate_limit_exceeded")
            self._jobs.append(job)
            self._changed.notify()

    def close(self) -> None:
        """Ends every unfinished job with a 503, and takes no more."""
        with self._changed:
            self._is_closed = True
            for job in self._jobs:
                if not job.is_done:
                    job.end(ApiError(503, _STOPPED))
            self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self._jobs)
                if self._is_closed:
                    return
                ended = [job for job in self._jobs if job.is_done]
                self._jobs = [job for job in self._jobs if job not in ended]
                started = [job for job in self._jobs if job.running]
                waiting = [job for job in self._jobs if not job.running]
            try:
                self._batch.remove([id for job in ended for id in job.running])
                while waiting and len(self._batch) + len(waiting[0].reply.templates) <= self.places:
                    started.append(job := waiting.pop(0))
                    ids = self.model.start(self._batch, job.reply.templates, job.reply.settings, job.reply.seed)
                    job.running = {id: index for index, id in enumerate(ids)}
                self._step(started)
            except Exception as error:  # such as running out of memory; later requests may well fit
                say(f"error: a step failed, and its {len(started):,} requests with it: {first_line(error)}")
                self._batch = self.model.new_batch()
                for job in started:
                    job.end(ApiError(500, f"sampling failed: {first_line(error)}"))
                    job.running = {}  # the new batch reuses its ids

    def _step(self, jobs: list[Generation]) -> None:
        texts = self._batch.step([id for job in jobs if job.reply.reads_each_step for id in job.running])
        for job in jobs:
            if not (changed := {id: index for id, index in job.running.items() if id in texts}):
                continue
            job.texts = job.texts | {index: texts[id] for id, index in changed.items()}
            unfinished = (id for id in changed if id in self._batch)
            self._batch.remove([id for id in unfinished if job.reply.can_stop(changed[id], texts[id])])
            running = {id: index for id, index in job.running.items() if id not in changed or id in self._batch}
            if not running:
                job.end()
            elif job.reply.is_streamed and job.reply.reads_each_step:
                job.notify()
            job.running = running
