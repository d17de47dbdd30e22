"""Saves checkpoints in the background. Each rank writes the state that it owns, and no tensor travels."""

import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
from pydantic import BaseModel

from did_megatron.checkpoints.staging import host_buffers
from did_megatron.checkpoints.store import CheckpointInfo, folder_for, prune, remove_leftovers
from did_megatron.checkpoints.tensors import write_shards
from did_megatron.data_pipeline.files import StoredFile, partial_name, publish
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import OutageError, Say, describe
from did_megatron.parallel.sharded_state import ShardedState
from did_megatron.parallel.world import World
from did_megatron.tensor_shards import TensorShard

_POLL_SECONDS = 0.02
_CLOSING_SECONDS = 3  # less than a launcher gives the ranks that remain
_Buffers = dict[str, list[TensorShard]]  # on the host, for each kind of state


class _Report(BaseModel):
    """What a rank tells the first when it has written its files."""

    files: dict[str, StoredFile] = {}
    problem: str = ""


class Saver:
    """Writes checkpoints in a thread, so that training waits only for a copy to host memory.

    The ranks' threads talk through the store, never a collective.
    """

    def __init__(
        self,
        run_dir: Path,
        tokenizer: Tokenizer,
        state: ShardedState,
        world: World,
        say: Say,
        on_save: Callable[[int, Path], None],
    ) -> None:
        self._run_dir, self._tokenizer, self._state, self._world, self._say = run_dir, tokenizer, state, world, say
        # Ranks left over from a killed job must not write into this one's folders.
        self._token = world.share(os.urandom(4).hex())[0]
        # Pinning memory takes seconds, so a GPU's rank keeps its buffers. A CPU's needs the memory between saves.
        self._pinned = self._new_buffers(pinned=True) if world.device.type == "cuda" else None
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._started = self._stall = 0.0
        self._deadline = math.inf  # for the other ranks' reports
        self._on_save, self._unannounced = on_save, list[int]()

    def start(self, info: CheckpointInfo) -> None:
        """Copies the state to the host, and starts writing it. All ranks must call it."""
        start = time.monotonic()
        self.wait()
        buffers = self._pinned or self._new_buffers(pinned=False)
        for kind, copies in buffers.items():
            for copy, shard in zip(copies, self._state.shards(kind), strict=True):
                copy.values.copy_(shard.values, non_blocking=True)
        if self._world.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        self._started = time.monotonic()
        self._stall = self._started - start
        self._thread = threading.Thread(target=self._save, args=(info, buffers), name="checkpoint", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Waits for the save under way, and raises its failure on every rank. All ranks must call it."""
        self.join()
        with self._world.together():
            self.poll()

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def close(self) -> None:
        """Lets a save under way finish, or removes its files if another rank has failed. It needs no other rank."""
        self._deadline = time.monotonic() + _CLOSING_SECONDS
        self.join()

    @property
    def has_news(self) -> bool:
        """Whether `poll` has anything to do."""
        return bool(self._unannounced or self._failure)

    def poll(self) -> None:
        """Passes on, in the caller's thread, what the saving thread has finished or failed at."""
        while self._unannounced:
            step = self._unannounced.pop(0)
            self._on_save(step, folder_for(self._run_dir, step))
        if self._failure:
            raise self._failure

    def _new_buffers(self, pinned: bool) -> _Buffers:
        owned = {kind: shards for kind in self._state.kinds if (shards := list(self._state.shards(kind)))}
        shapes = [shard.values.shape for shards in owned.values() for shard in shards]
        buffers = iter(host_buffers(shapes, pinned))
        return {kind: [shard._replace(values=next(buffers)) for shard in owned[kind]] for kind in owned}

    def _save(self, info: CheckpointInfo, buffers: _Buffers) -> None:
        step = info.progress.step
        final = folder_for(self._run_dir, step)
        partial = partial_name(final, self._token)
        keys = [f"save/{self._token}/{step}/{rank}" for rank in range(self._world.size)]
        try:
            self._world.store.set(keys[self._world.rank], self._write_own_files(partial, buffers).model_dump_json())
            if self._world.is_main:
                self._commit(info, partial, final, [self._receive(key) for key in keys])
        except OSError as error:
            self._failure = OutageError(
                f"could not save step {step}: {describe(error)}. The older checkpoints in {self._run_dir} are whole"
            )
        except BaseException as error:
            self._failure = error
        finally:
            if self._world.is_main:
                remove_leftovers(self._run_dir)

    def _write_own_files(self, partial: Path, buffers: _Buffers) -> _Report:
        report = _Report()
        try:
            partial.mkdir(parents=True, exist_ok=True)
            for kind, shards in buffers.items():
                report.files[kind] = write_shards(partial / f"{kind}-{self._world.rank:04d}.safetensors", shards)
        except Exception as error:  # whatever it is, the first rank is waiting for a report
            problem = describe(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
            report.problem = problem.encode(errors="backslashreplace").decode()
        return report

    def _receive(self, key: str) -> _Report:
        store = self._world.store
        while not store.check([key]):  # a blocking wait would hold the store against the other threads
            if time.monotonic() > self._deadline:
                return _Report(problem="another rank has failed")
            time.sleep(_POLL_SECONDS)
        report = _Report.model_validate_json(store.get(key))
        store.delete_key(key)
        return report

    def _commit(self, info: CheckpointInfo, partial: Path, final: Path, reports: list[_Report]) -> None:
        tensors: dict[str, list[StoredFile]] = {}
        for report in reports:
            if report.problem:
                raise OSError(report.problem)
            for kind, stored in report.files.items():
                tensors.setdefault(kind, []).append(stored)
        self._tokenizer.store_in(partial)
        info.model_copy(update={"tensors": tensors}).write(partial)
        publish(partial, final)
        seconds = time.monotonic() - self._started
        self._say(f"step {info.progress.step}: saved in {seconds:.1f} s, after a pause of {self._stall:.2f} s")
        self._unannounced.append(info.progress.step)
        prune(self._run_dir, info)
