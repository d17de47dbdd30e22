"""What would slow a GPU's step: waits for the device, for other ranks and for the GIL."""

import json
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from did_megatron.parallel.engine import Engine
from did_megatron.training import batch_planner, loop
from helpers import needs_gpu, slow, train, wait_until


def _waits(log):
    return [json.loads(line.removeprefix("waits: ")) for line in log.splitlines() if line.startswith("waits: ")]


def _count_cudas_waits():
    take_step = loop.take_step

    def watched(current, plan):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            result = take_step(current, plan)
            torch.cuda.set_sync_debug_mode("default")
        found = [warning.filename for warning in caught if "synchronizing CUDA" in str(warning.message)]
        os.write(2, f"waits: {json.dumps(found)}\n".encode())
        return result

    loop.take_step = watched


@needs_gpu
def test_cuda_says_that_a_step_waits_once(data, tmp_path):
    settings = {"run.device": "cuda", "train.precision": "bf16"}
    # In the last step nothing is compiled, and the planner has nothing more to do.
    assert len(_waits(train(tmp_path, data, settings, prelude=_count_cudas_waits).stderr)[-1]) == 1


def _list_the_collectives():
    """Between one update and the next step, once the planner has caught up."""
    take_step = loop.take_step
    between = []

    def noting(name):
        collective = getattr(torch.distributed, name)
        setattr(torch.distributed, name, lambda *given, **more: between.append(name) or collective(*given, **more))

    def watched(current, plan):
        os.write(2, f"waits: {json.dumps(between)}\n".encode() * (plan.step > 1))
        wait_until(lambda: current.planner.is_ready)
        result = take_step(current, plan)
        between.clear()
        return result

    for name in ("all_reduce", "all_gather", "all_gather_object", "barrier", "broadcast"):
        noting(name)
    loop.take_step = watched


@pytest.mark.parametrize("zero", [1, slow(3)])
def test_ranks_meet_between_steps_only_to_log(zero, data, tmp_path):
    log = train(tmp_path, data, {"log.every": 4, "parallel.zero": zero}, 2, prelude=_list_the_collectives).stderr
    assert sorted(map(bool, _waits(log))) == [False] * 8 + [True] * 2


def _list_when_planning_starts():
    """With a planner that is never behind, each plan starts the moment that it is asked for."""
    events = []
    take_step = loop.take_step
    run_passes = Engine._run_passes

    class AtOnce(ThreadPoolExecutor):
        def submit(self, *work):
            events.append("plan")
            future = super().submit(*work)
            future.result()
            return future

    def stepping(current, plan):
        events.append("launch")
        result = take_step(current, plan)
        os.write(2, f"waits: {json.dumps(events)}\n".encode())
        return result

    def running(*arguments):
        table = run_passes(*arguments)
        events.append("launched")
        return table

    batch_planner.side_thread = lambda _: AtOnce(1)
    loop.take_step = stepping
    Engine._run_passes = running


def test_planning_starts_only_when_a_steps_kernels_are_all_launched(data, tmp_path):
    log = train(tmp_path, data, {"train.steps": 4, "eval.samples": 0}, prelude=_list_when_planning_starts).stderr
    assert _waits(log)[-1] == ["plan"] * 2 + ["launch", "launched", "plan"] * 2 + ["launch", "launched"] * 2
