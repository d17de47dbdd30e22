"""Saves checkpoints in the background. Each rank writes its share of the state, so no tensor is sent between ranks."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from pydantic import TypeAdapter

from did_megatron.checkpoints.mirror.uploader import Uploader
from did_megatron.checkpoints.store import CheckpointInfo, folder_for, prune, remove_leftovers, step_of
from did_megatron.checkpoints.tensors import write_shards
from did_megatron.data_pipeline.files import StoredFile, partial_name, publish
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import OutageError, Say, describe
from did_megatron.parallel.sharded_state import ShardedState
from did_megatron.parallel.world import World
from did_megatron.tensor_shards import TensorShard

_POLL_SECONDS = 0.02
_CLOSING_SECONDS = 3  # less than a launcher gives the surviving ranks
_Buffers = dict[str, list[TensorShard]]  # on the host, for each kind of state
_OnSave = Callable[[int, Path], None]  # takes a finished checkpoint's step and folder
_Report = dict[str, StoredFile] | str  # what a rank tells the first: its file of each kind, or what went wrong
_REPORT: TypeAdapter[_Report] = TypeAdapter(_Report)


class Saver:
    """Writes checkpoints in a thread, so that training waits only for a copy to host memory.

    The ranks' threads talk through the key-value store, since a collective would interleave with training's.
    """

    def __init__(
        self, run_dir: Path, tokenizer: Tokenizer, state: ShardedState, world: World, say: Say, on_save: _OnSave
    ) -> None:
        self._run_dir = run_dir
        self._tokenizer = tokenizer
        self._state = state
        self._world = world
        self._say = say
        self._on_save = on_save
        self._token = world.share(os.urandom(4).hex())[0]  # keeps the ranks of a killed job out of this job's folders
        # Pinning memory takes seconds, so a GPU's rank keeps its buffers. A CPU's needs the memory between saves.
        self._pinned = self._new_buffers(pinned=True) if world.device.type == "cuda" else None
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._saved_steps: list[int] = []  # not yet passed to `on_save`
        self._deadline = math.inf  # for the other ranks' reports
        self.uploader: Uploader | None = None  # on the first rank of a run with a mirror
        self.spared: Callable[[], Path | None] = lambda: None  # a checkpoint that `checkpoint.keep` must not drop

    def start(self, info: CheckpointInfo) -> None:
        """Copies the state to the host, and starts writing it. All ranks must call this."""
        started = time.monotonic()
        self.wait()
        buffers = self._pinned or self._new_buffers(pinned=False)
        for kind, copies in buffers.items():
            for copy, shard in zip(copies, self._state.shards(kind), strict=True):
                copy.values.copy_(shard.values, non_blocking=True)
        if self._world.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        pause = time.monotonic() - started
        self._thread = threading.Thread(target=self._save, args=(info, buffers, pause), name="checkpoint", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Waits for the save under way, and raises its failure on every rank. All ranks must call this."""
        self.join()
        with self._world.together():
            self.poll()

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def close(self) -> None:
        """Lets a save under way finish, or removes its files if another rank has failed. No other rank is needed."""
        self._deadline = time.monotonic() + _CLOSING_SECONDS
        self.join()

    @property
    def needs_poll(self) -> bool:
        return bool(self._saved_steps or self._failure)

    def poll(self) -> None:
        """Reports a finished save to `on_save`, or raises a failed save's error, in the caller's thread."""
        while self._saved_steps:
            step = self._saved_steps.pop(0)
            self._on_save(step, folder_for(self._run_dir, step))
        if self._failure:
            raise self._failure

    def prune(self, newest: CheckpointInfo) -> None:
        with self.uploader.pruning() if self.uploader else contextlib.nullcontext() as uploading:
            spared = self.spared()
            prune(self._run_dir, newest, {uploading, step_of(spared) if spared else None})

    def _new_buffers(self, pinned: bool) -> _Buffers:
        owned = {kind: shards for kind in self._state.kinds if (shards := list(self._state.shards(kind)))}
        buffers = iter(host_buffers([shard.values.shape for shards in owned.values() for shard in shards], pinned))
        return {kind: [shard._replace(values=next(buffers)) for shard in owned[kind]] for kind in owned}

    def _save(self, info: CheckpointInfo, buffers: _Buffers, pause: float) -> None:
        started = time.monotonic()
        step = info.progress.step
        final = folder_for(self._run_dir, step)
        partial = partial_name(final, self._token)
        keys = [f"save/{self._token}/{step}/{rank}" for rank in range(self._world.size)]
        try:
            self._world.store.set(keys[self._world.rank], _REPORT.dump_json(self._write(partial, buffers)).decode())
            if self._world.is_main:
                info.model_copy(update={"tensors": self._collect_files(keys)}).write(partial)
                self._tokenizer.store_in(partial)
                publish(partial, final)
                self._say(f"step {step}: saved in {time.monotonic() - started:.1f} s, after a pause of {pause:.2f} s")
                self._saved_steps.append(step)
                self.prune(info)
                if self.uploader:
                    self.uploader.request()
        except OSError as error:
            self._failure = OutageError(
                f"could not save step {step}: {describe(error)}. The older checkpoints in {self._run_dir} are whole"
            )
        except BaseException as error:
            self._failure = error
        finally:
            if self._world.is_main:
                remove_leftovers(self._run_dir)

    def _write(self, folder: Path, buffers: _Buffers) -> _Report:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            suffix = f"-{self._world.rank:04d}.safetensors"
            return {kind: write_shards(folder / (kind + suffix), shards) for kind, shards in buffers.items()}
        except Exception as error:  # the first rank waits for a report, whatever has gone wrong
            problem = describe(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
            return problem.encode(errors="backslashreplace").decode()

    def _collect_files(self, keys: list[str]) -> dict[str, list[StoredFile]]:
        """Waits until every rank has reported, and returns their files by kind."""
        store = self._world.store
        while not store.check(keys):  # a blocking wait would lock the other threads out of the store
            if time.monotonic() > self._deadline:
                raise OSError("another rank has failed")
            time.sleep(_POLL_SECONDS)
        files: dict[str, list[StoredFile]] = {}
        for key in keys:
            if isinstance(report := _REPORT.validate_json(store.get(key)), str):
                raise OSError(report)
            store.delete_key(key)
            for kind, stored in report.items():
                files.setdefault(kind, []).append(stored)
        return files


def host_buffers(shapes: Sequence[torch.Size], pinned: bool) -> list[torch.Tensor]:
    """Allocates an fp32 buffer of each shape. They share slabs, as PyTorch rounds pinned memory up to a power of 2."""
    buffers: dict[int, torch.Tensor] = {}
    free: list[torch.Tensor] = []  # the unused end of each slab
    remaining = sum(shape.numel() for shape in shapes)
    for index in sorted(range(len(shapes)), key=lambda index: -shapes[index].numel()):
        size = shapes[index].numel()
        slab = next((number for number, rest in enumerate(free) if len(rest) >= size), len(free))
        if slab == len(free):
            unplaced = max(1, remaining - sum(map(len, free)))
            free.append(torch.empty(1 << max(unplaced.bit_length() - 1, (size - 1).bit_length()), pin_memory=pinned))
        buffers[index] = free[slab][:size].view(shapes[index])
        free[slab] = free[slab][size:]
        remaining -= size
    return [buffers[index] for index in range(len(shapes))]
