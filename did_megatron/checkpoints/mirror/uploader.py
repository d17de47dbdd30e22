"""Uploads a run's checkpoints in a thread. Nothing that the mirror does can stop or slow the training."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import BaseModel

from did_megatron.checkpoints.mirror.owner import Owner
from did_megatron.checkpoints.mirror.store import RECORDS, Mirror, name_of, without_secrets
from did_megatron.checkpoints.store import CheckpointInfo, checkpoint_folders, folder_for, step_of
from did_megatron.data_pipeline.files import replace_text
from did_megatron.errors import DamagedError, InputError, OutageError, Say, first_line

FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60
_LAST_TRIES = 3  # this and the next apply after the run's last step
_ANSWER_SECONDS = 60
_STATE_FILE = ".mirror-state.json"


class MirrorState(BaseModel):
    """What a run last knew of its mirror, for `did status`."""

    url: str
    step: int | None = None  # of the newest checkpoint there
    problem: str | None = None

    @classmethod
    def of(cls, run_dir: Path) -> "MirrorState | None":
        with contextlib.suppress(FileNotFoundError, ValueError):
            return cls.model_validate_json((run_dir / _STATE_FILE).read_bytes())
        return None

    def __str__(self) -> str:
        holds = f"has step {self.step:,}" if self.step else "has no checkpoint that this job knows of"
        return f"{self.url} {holds}" + (f", and is delayed: {self.problem}" if self.problem else "")


def forget_mirror(run_dir: Path) -> None:
    (run_dir / _STATE_FILE).unlink(missing_ok=True)


class Uploader:
    """Keeps a mirror level with a run's folder."""

    def __init__(
        self, run_dir: Path, url: str, claim: Callable[[], tuple[Mirror, Owner]], distrusted: range, say: Say
    ) -> None:
        """`claim` takes the mirror for this job. What the mirror already has of the `distrusted` steps is damaged."""
        self._run_dir = run_dir
        self._claim = claim
        self._distrusted = distrusted
        self._say = say
        self._state = MirrorState(url=url)
        self._claimed: tuple[Mirror, Owner] | None = None
        self._mirrored: dict[int, CheckpointInfo] = {}  # by step, the indexes that are known to be there
        self._damaged: set[int] = set()  # local checkpoints that must not be uploaded
        self._changed = threading.Condition()  # guards the fields below
        self._held: int | None = None  # the step that is being uploaded
        self._requests = 1
        self._served = 0  # how many of those the mirror is level with
        self._failures = 0  # in a row
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)

    def start(self, must_reach: bool) -> None:
        """With `must_reach`, a mirror that cannot be written is an error. Otherwise it is only an outage."""
        if must_reach:
            self._claimed = self._claim()
        self._thread.start()

    def request(self) -> None:
        """Says that there is a new checkpoint, or new records."""
        with self._changed:
            self._requests += 1
            self._changed.notify_all()

    @contextlib.contextmanager
    def pruning(self) -> Iterator[int | None]:
        """Yields the step that must not be deleted. No other upload starts meanwhile."""
        with self._changed:
            yield self._held

    def finishing(self, patience: float) -> Iterator[bool]:
        """Yields true now and then until the mirror is level, has failed a few times, or has gone silent.

        `patience` is for silence in the middle of a file.
        """
        started = time.monotonic()
        with self._changed:
            self._failures = 0
            self.request()
        while True:
            with self._changed:
                if self._changed.wait_for(self._has_settled, 0.2):
                    return
            mirror = self._claimed[0] if self._claimed else None
            silence = time.monotonic() - max(started, mirror.last_progress if mirror else 0)
            if silence > (patience if mirror and mirror.is_sending else min(patience, _ANSWER_SECONDS)):
                return
            yield True

    def close(self) -> None:
        """Ends the thread after its current file, and says what the mirror lacks."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        newest = max(map(step_of, checkpoint_folders(self._run_dir)), default=None)
        if newest and newest != self._state.step:
            self._say(f"warning: the mirror {self._state}. The same command uploads step {newest:,}")

    def _has_settled(self) -> bool:
        return self._served == self._requests or self._failures >= _LAST_TRIES

    def _work(self) -> None:
        warned_at = 0  # the number of requests, so that an outage is reported once for each
        while not self._is_closed:
            requests = self._requests
            try:
                is_level = self._catch_up()
                problem = None
            except Exception as error:  # whatever goes wrong here, the training goes on
                is_level = False
                problem = without_secrets(first_line(error))
            if self._is_closed:
                return
            if problem and warned_at != requests:
                warned_at = requests
                self._say(f"warning: the mirror is delayed, and training goes on: {problem}")
            self._state.problem = problem
            with contextlib.suppress(OSError):
                replace_text(self._run_dir / _STATE_FILE, self._state.model_dump_json())
            self._rest(requests, is_level, has_failed=bool(problem))

    def _rest(self, requests: int, is_level: bool, has_failed: bool) -> None:
        with self._changed:
            self._held = None
            self._failures = self._failures + 1 if has_failed else 0
            if is_level:
                self._served = requests
            self._changed.notify_all()
            pause = min(FIRST_PAUSE_SECONDS * 2 ** min(self._failures - 1, 20), _LONGEST_PAUSE_SECONDS)
            seconds = None if is_level else pause * has_failed
            self._changed.wait_for(lambda: self._is_closed or self._requests > requests, seconds)

    def _catch_up(self) -> bool:
        """Uploads the two newest checkpoints that the mirror lacks. Returns whether that was all of them.

        So the newest never waits long behind a backlog, and the backlog still shrinks.
        """
        self._claimed = self._claimed or self._claim()
        mirror = self._own_mirror()
        listed = mirror.steps()
        found = {step: self._mirrored.get(step) or self._found(mirror, step) for step in listed}
        self._mirrored = {step: info for step, info in found.items() if info}
        lacking = [info for info in self._local_indexes() if self._mirrored.get(info.progress.step) != info]
        for info in lacking[:2]:
            self._upload(info)
            self._prune(mirror.steps())
        if not lacking:
            self._prune(listed)
        self._write_records(self._own_mirror(), "")
        return len(lacking) <= 2

    def _found(self, mirror: Mirror, step: int) -> CheckpointInfo | None:
        """The index of a checkpoint that an earlier job uploaded, if all its files are still there."""
        info = None if step in self._distrusted else mirror.index(step)
        return info if info and {stored.name for stored in info.files} <= set(mirror.names(name_of(step))) else None

    def _own_mirror(self) -> Mirror:
        assert self._claimed
        mirror, ours = self._claimed
        if self._is_closed:
            raise OutageError("the job has ended")
        if (owner := Owner.of(mirror)) is None:  # as when a disk is no longer mounted
            raise OutageError(f"{mirror.url}/{Owner.FILE} is missing. If the mirror was emptied, restart the run")
        if owner.job != ours.job:
            raise InputError(f"a job in {owner.folder} has taken over {mirror.url}, so this one writes nothing there")
        return mirror

    def _local_indexes(self) -> Iterator[CheckpointInfo]:
        """Newest first."""
        for folder in reversed(checkpoint_folders(self._run_dir)):
            with contextlib.suppress(InputError):  # it may have just been pruned
                if step_of(folder) not in self._damaged:
                    yield CheckpointInfo.read(folder)

    def _upload(self, info: CheckpointInfo) -> None:
        step = info.progress.step
        folder = folder_for(self._run_dir, step)
        with self._changed:
            self._held = step
            if not folder.exists():
                return
        started = time.monotonic()
        try:
            paths = [stored.intact_in(folder) for stored in info.files]
            index = (folder / CheckpointInfo.FILE).read_bytes()
        except DamagedError as error:  # it must not take the place of a whole one
            self._damaged.add(step)
            self._say(f"warning: step {step} is not mirrored: {error}")
            return
        self._mirrored.pop(step, None)
        self._own_mirror().remove(step)  # what an earlier try or another history left
        for path in paths:
            self._own_mirror().upload(path, f"{name_of(step)}/{path.name}")
        self._write_records(self._own_mirror(), f"{name_of(step)}/")
        self._own_mirror().write(f"{name_of(step)}/{CheckpointInfo.FILE}", index)
        self._mirrored[step] = info
        self._say(f"step {step}: mirrored in {time.monotonic() - started:.1f} s")

    def _write_records(self, mirror: Mirror, prefix: str) -> None:
        for name in RECORDS:
            with contextlib.suppress(FileNotFoundError):
                mirror.write(prefix + name, (self._run_dir / name).read_bytes())

    def _prune(self, listed: list[int]) -> None:
        """Deletes by the run's own rules, and only what is older than a checkpoint that both places hold."""
        local = {info.progress.step: info for info in self._local_indexes()}
        newest = next((info for step, info in local.items() if self._mirrored.get(step) == info), None)
        if newest is None:
            return
        self._state.step = newest.progress.step
        older = [step for step in listed if step < newest.progress.step]
        whole = [step for step in reversed(older) if step in self._mirrored]
        wanted = {*whole[: newest.recipe.checkpoint.keep - 1], *local}
        wanted |= {step for step in whole if newest.keeps(step) or self._mirrored[step].keeps(step)}
        for step in older:
            if step not in wanted:
                self._own_mirror().remove(step)
