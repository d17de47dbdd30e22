"""Shipped recipes at their full size, as one rank of many on the simulated GPU, running their code for an H100."""

import itertools
import json
import re

import numpy as np
import pytest
import torch

from did_megatron.bench.setting import _prepare_text
from did_megatron.core.model import Transformer
from did_megatron.data_pipeline.sequences import Batch, Body
from did_megatron.diagnostics import kernels as diagnostics
from did_megatron.objectives.base import Objective
from did_megatron.ops import flex
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.pointwise import without_dropout
from did_megatron.parallel.buckets import BucketedZero
from did_megatron.parallel.load_balancing import filler_for
from did_megatron.parallel.world import Rendezvous, joined_world
from did_megatron.recipes.loading import load_recipe
from did_megatron.signals import StopRequest
from did_megatron.tensor_shards import shards_of
from did_megatron.training.corruption import corrupt_for_training
from did_megatron.training.loop import take_steps
from did_megatron.training.run import opened_run
from helpers import CPU, compile_once, forked, needs_the_gpu_stack, objective_of, slow, wait_until
from simulated_gpu.allocator import replay
from simulated_gpu.device import GPU
from simulated_gpu.machine import Machine

pytestmark = [pytest.mark.rehearsal, needs_the_gpu_stack]
GIB = 2**30


def _take_steps(name, keys, rank, ranks, steps, fault=None):
    """Prints what the simulation found, and the waits and collectives of each step that neither starts nor logs."""
    from simulated_gpu.generated_code import run_generated_code

    machine = Machine(rank, ranks)
    machine.is_hollow = True
    compile_once()
    run_generated_code(machine)
    if fault:
        fault()
    recipe = load_recipe(name, keys)
    meeting = Rendezvous(torch.distributed.HashStore(), rank, ranks, 0, 8)
    found = {"waits": [], "collectives": []}
    with joined_world(meeting, "cuda", 900) as world, opened_run(recipe, world, StopRequest(), quiet=True) as run:
        for plan, result in take_steps(run):
            assert result.grad_norm > 0
            if plan.step > 1:
                found["waits"].append(machine.waits())
                found["collectives"].append(list(machine.collectives))
            if plan.step == steps:
                break
            wait_until(lambda: all(plan.done() for plan in run.planner._pending))  # as on a host that keeps up
            machine.waits()
            machine.collectives.clear()
        found |= machine.peaks()._asdict() | {"in_fixed_segments": replay(machine.allocations, False).reserved}
        print(json.dumps(found | {"faults": sorted({*machine.order.races, *machine.slow_paths})}), flush=True)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Full-length documents in the large recipes' vocabulary."""
    folder = tmp_path_factory.mktemp("full-size")
    _prepare_text(folder / "text", 32_000, 2048)
    return [f"data.train={folder / 'text'}", "run.check_memory=false", "train.batch_ramp=0", "log.mlflow=false"]


@pytest.fixture
def simulate(keys, tmp_path):
    def run(name, ranks, steps, *changes, rank=0, fault=None):
        own = [*keys, f"run.dir={tmp_path / str(rank)}", "log.every=1000", *changes]
        result = forked(_take_steps, name, own, rank, ranks, steps, fault)
        assert result.statuses == [0], result.stderr
        return json.loads(result.stdout)

    return run


def _disagreements(first, second):
    """The collectives at which two ranks would hang, or mix up their data. A group is named by its size."""
    steps = (
        [[(name, len(ranks), *rest) for name, ranks, *rest in step] for step in found["collectives"]]
        for found in (first, second)
    )
    return [pair for both in zip(*steps, strict=True) for pair in itertools.zip_longest(*both) if pair[0] != pair[1]]


def _gather_backwards_and_look_at_the_loss():
    start_gather = BucketedZero.start_gather
    forward = Objective.forward

    def backwards(buckets):
        buckets._buckets.reverse()
        start_gather(buckets)
        buckets._buckets.reverse()

    def looking(*arguments):
        loss = forward(*arguments)
        loss.total.item()
        return loss

    BucketedZero.start_gather = backwards
    Objective.forward = looking


def test_the_1b_model_on_64_ranks_waits_once_a_step_and_its_ranks_agree_on_their_collectives(simulate):
    first = simulate("1.1b", 64, 3)
    last = simulate("1.1b", 64, 3, "kernels.compile=false", rank=63)
    assert first["waits"] == last["waits"] == [["tolist"]] * 2
    assert first["faults"] == last["faults"] == _disagreements(first, last) == []
    groups = {(name, tuple(ranks)) for name, ranks, *_ in last["collectives"][0]}
    assert groups == {
        ("all_to_all_single", tuple(range(56, 64))),
        ("all_to_all_single", tuple(range(7, 64, 8))),
        ("all_reduce", tuple(range(64))),
        ("all_gather_into_tensor", tuple(range(64))),
    }

    faulty = simulate("1.1b", 64, 3, "kernels.compile=false", rank=9, fault=_gather_backwards_and_look_at_the_loss)
    assert faulty["waits"] == [["aten._local_scalar_dense.default", "tolist"]] * 2
    assert _disagreements(first, faulty)
    assert any("races with all_gather_into_tensor" in fault for fault in faulty["faults"])


@pytest.mark.parametrize(
    ("name", "ranks", "steps", "changes"),
    [
        ("1.1b", 8, 10, []),
        slow("7b", 64, 2, []),
        slow("1.1b", 8, 10, ["kernels.fp8=true"]),
        slow("7b", 64, 5, ["kernels.fp8=true"]),
        slow("1.1b-fast", 1, 4, ["train.batch_tokens=65536"]),
        slow("small-fixed", 1, 10, ["train.batch_size=64"]),
    ],
)
def test_reserved_memory_is_near_the_live_memory_and_the_plan(name, ranks, steps, changes, simulate, keys, did):
    found = simulate(name, ranks, steps, *changes)
    plan = json.loads(did("plan", name, *keys, *changes, "--gpus", ranks, "--json").out)
    assert found["faults"] == []
    assert found["reserved"] <= 1.15 * found["live"]
    assert plan["memory_gib"] * GIB == pytest.approx(found["live"], rel=0.1)
    assert 1 <= plan["reserved_gib"] * GIB / found["reserved"] <= 1.12
    if (name, ranks) == ("1.1b", 8):  # as it would be without expandable segments
        assert found["in_fixed_segments"] > 1.3 * found["live"]


def _compare_gradients(name, vocab_size, fp8, rewrite=str):
    """Prints the largest error in one layer's gradients, by the H100's kernels, against eager fp32."""
    from simulated_gpu.generated_code import run_generated_code

    recipe = load_recipe(name, ["data.train=unused", "model.layers=1"])
    rng = np.random.default_rng(0)
    objective = objective_of(recipe, vocab_size)
    length = recipe.data.seq_len
    network = Transformer(objective.architecture, Kernels())
    generator = torch.Generator().manual_seed(0)
    for shard in shards_of(network):
        shard.values.normal_(
            float("norm.weight" in shard.name), 0.3 / shard.values.shape[1] ** 0.5, generator=generator
        )
    small, full = (
        corrupt_for_training(objective, Batch.after(0, [Body(rng.integers(vocab_size, size=n), 0) for n in sizes]), rng)
        for sizes in ([70, 9, 30], [length - 1] * (2 * recipe.train.micro_batch_tokens // length - 2))
    )

    def gradients(corrupted, device):
        batch = objective.micro_batch(network, corrupted, filler_for(len(corrupted.noisy.tokens), length, 16), device)
        with without_dropout(network):
            objective.forward(network, batch).total.backward()
        return [weight.grad.cpu() for weight in network.parameters()]

    network.bfloat16().float()
    expected = gradients(small, CPU)
    network.zero_grad()
    machine = Machine()
    compile_once()
    run_generated_code(machine, rewrite)
    network.to(GPU, torch.bfloat16).use(Kernels("torch-flash", compile=True, products="fused", fp8=fp8))
    machine.is_hollow = True
    gradients(full, GPU)  # Inductor writes its kernels for the first size that it meets
    network.zero_grad()
    machine.is_hollow = False
    pairs = zip(gradients(small, GPU), expected, strict=True)
    errors = torch.stack([(actual - exact).norm() / exact.norm().clamp(min=1e-9) for actual, exact in pairs])
    print(float(errors.max()), flush=True)


def _error_of_the_kernels(*arguments):
    result = forked(_compare_gradients, *arguments)
    assert result.statuses == [0], result.stderr
    return float(result.stdout)


@pytest.mark.parametrize(
    ("name", "vocab_size", "fp8", "limit"),
    [
        ("small-fast", 50_257, "off", 0.06),
        ("1.1b-fast", 1000, "off", 0.06),
        slow("7b", 1000, "off", 0.06),
        slow("small-variable", 1000, "on", 0.2),
    ],
)
def test_the_h100s_kernels_give_eager_pytorchs_gradients(name, vocab_size, fp8, limit):
    assert _error_of_the_kernels(name, vocab_size, fp8) < limit


def _sum_past_a_rows_end(code):
    """Wherever a kernel zeroes the lanes beyond a row's end, it now sets them to one."""
    return re.sub(r"(tl\.where\(r0_mask & xmask, \w+, )0\)", r"\g<1>1)", code)


def test_a_wrong_kernel_is_noticed():
    assert _error_of_the_kernels("small-fixed", 1000, "off", _sum_past_a_rows_end) > 0.1


def _compare_flex_attention(break_it):
    """Prints the error of the H100's kernels for attention in blocks, as `did doctor --full` measures it."""
    from fake_gpu import trace_flex_attention_as_on_a_gpu
    from simulated_gpu.generated_code import run_generated_code

    trace_flex_attention_as_on_a_gpu()
    run_generated_code(Machine())
    diagnostics._LENGTHS = torch.tensor([1, 150, 17])
    if break_it:
        flex.sees = lambda ranges, row, other: other <= row
    print(diagnostics.block_attention_error(Kernels("flex"), GPU, torch.bfloat16), flush=True)


@pytest.mark.parametrize("break_it", [False, slow(True)])
def test_flex_attentions_kernels_give_plain_torchs_results_and_gradients(break_it):
    result = forked(_compare_flex_attention, break_it)
    assert result.statuses == [0], result.stderr
    assert (float(result.stdout) > 0.02) == break_it
