"""What would slow a GPU's step and can be seen without one: waits for the device, and a late reduction."""

import json
import os
import warnings
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from did_megatron.ops.kernels import Kernels
from did_megatron.training import loop, run
from fake_flash import give_flash_attention_a_cpu_kernel
from helpers import assert_near, curve, needs_gpu, saved, slow, train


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
    assert _waits(log) == [["aten._local_scalar_dense.default"]] * 2 * ranks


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


def _report_the_order(bucket):
    from did_megatron.parallel.compat import zero1

    zero1.OVERLAP_BUCKET, kind = bucket, zero1.Zero1Optimizer
    all_reduce, accumulate, step = torch.distributed.all_reduce, kind.accumulate_hp_grads_and_remove_lp, kind.step

    def reporting(letter, function, wanted=lambda **_: True):
        def report(*arguments, **options):
            if os.environ["RANK"] == "0" and wanted(**options):
                os.write(2, f"<{letter}>".encode())
            return function(*arguments, **options)

        return report

    torch.distributed.all_reduce = reporting("r", all_reduce, lambda async_op=False, **_: async_op)
    kind.accumulate_hp_grads_and_remove_lp, kind.step = reporting("g", accumulate), reporting("s", step)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(2, {}), slow(4, {"parallel.tp": 2, "parallel.sequence": True}), slow(4, {"parallel.pp": 2})],
)
def test_gradients_leave_during_the_last_backward_pass(ranks, layout, finished_run, data, tmp_path):
    settings = layout | {"train.micro_batch_tokens": 12}
    log = train(tmp_path, data, settings, ranks, prelude=partial(_report_the_order, 3000)).stderr
    first_step = log.partition("<s>")[0]
    assert first_step[: first_step.rindex("<g>")].count("<r>") >= 3
    assert curve(tmp_path) == pytest.approx(curve(finished_run), rel=1e-5)
    assert_near(saved(tmp_path, "exp_avg"), saved(finished_run, "exp_avg"), 1e-3)
