"""What would slow a GPU's step and can be seen without one: waits for the device, and for other ranks."""

import json
import os
import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from did_megatron.ops.kernels import Kernels
from did_megatron.training import loop, run
from fake_flash import give_flash_attention_a_cpu_kernel
from helpers import needs_gpu, slow, train, wait_until


class _Reads(TorchDispatchMode):
    """Operators that return a value or a shape which the device must first work out."""

    def __init__(self, found, on_host):
        super().__init__()
        self.found, self.on_host = found, {tensor.untyped_storage().data_ptr() for tensor in on_host}

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if operator.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        if waits and arguments[0].untyped_storage().data_ptr() not in self.on_host:
            self.found.append(str(operator))
        return operator(*arguments, **(options or {}))


class _Transfers(TorchFunctionMode):
    """Calls that would copy between the host and the device."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_function__(self, function, _types, arguments=(), options=None):
        name, given = function.__name__, [*arguments, *(options or {}).values()]
        if name in ("tolist", "cpu", "numpy") or (
            name in ("to", "tensor", "as_tensor") and any(isinstance(item, torch.device | str) for item in given)
        ):
            self.found.append(name)
        return function(*arguments, **(options or {}))


def _list_the_waits():
    take_step, run._library = loop.take_step, give_flash_attention_a_cpu_kernel()
    run.choose_kernels = lambda *_: Kernels(attention="torch-flash")

    def watched(current, plan):
        found = []
        on_host = [held for batch in plan.batches for held in (batch.packing.lengths, batch.targets.own_starts)]
        with _Transfers(found), _Reads(found, on_host):
            result = take_step(current, plan)
        os.write(2, f"waits: {json.dumps(found)}\n".encode())
        return result

    loop.take_step = watched


def _waits(log):
    return [json.loads(line.removeprefix("waits: ")) for line in log.splitlines() if line.startswith("waits: ")]


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {"data.mode": "fixed", "model.dropout": 0.1}),
        (2, {"model.style": "llama"}),
        slow(1, {"objective.name": "masked"}),
        slow(1, {"objective.name": "ilm"}),
    ],
)
def test_a_step_waits_for_the_device_only_to_read_the_gradients_norm(ranks, settings, data, tmp_path):
    settings = settings | {"train.steps": 2, "train.micro_batch_tokens": 30, "eval.samples": 0}
    log = train(tmp_path, data, settings, ranks, prelude=_list_the_waits).stderr
    assert _waits(log) == [["tolist"]] * 2 * ranks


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
def test_so_says_cuda(data, tmp_path):
    settings = {"run.device": "cuda", "train.precision": "bf16"}
    # In the last step nothing is compiled, and the planner has nothing more to do.
    assert len(_waits(train(tmp_path, data, settings, prelude=_count_cudas_waits).stderr)[-1]) == 1


def _list_the_collectives():
    """Between one update and the next step, once the planner has caught up."""
    take_step, between = loop.take_step, []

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
