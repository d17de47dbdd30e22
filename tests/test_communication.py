"""ZeRO-1's traffic: its sums, its bytes, and that it runs beside the passes."""

import itertools
import json
import os
import re
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from did_megatron.core.model import TransformerBlock
from did_megatron.estimates.scaling import bytes_a_weight
from did_megatron.ops.kernels import Kernels
from did_megatron.parallel import buckets, load_balancing
from did_megatron.parallel.buckets import reduce_scatter
from did_megatron.parallel.engine import Engine
from did_megatron.parallel.mesh import Mesh
from did_megatron.parallel.model_stage import ModelStage
from did_megatron.parallel.world import as_rank, joined_world
from did_megatron.recipes.schema import ParallelSettings
from did_megatron.training import loop, stragglers
from helpers import CPU, assert_near, curve, forked, objective_of, random_corrupted, saved, slow, small_recipe, train

TWO_A_NODE = {"LOCAL_WORLD_SIZE": "2"}


def _check_sums(ranks):
    with joined_world(ranks, "cpu", 100) as world:
        groups = Mesh.start(ParallelSettings(), world).data
        assert [dist.get_process_group_ranks(level) for level in groups.levels] == [
            [world.rank // 2 * 2, world.rank // 2 * 2 + 1],
            list(range(world.rank % 2, world.size, 2)),
        ]
        generator = torch.Generator().manual_seed(0)
        for rows in (1, 5, 13):
            every = torch.randint(-20, 20, (world.size, world.size * rows, 3), generator=generator).float()
            every *= torch.rand(world.size, world.size * rows, 1, generator=generator) < 0.4
            every[1] = 0
            for wire in (torch.float32, torch.bfloat16):
                table = every[world.rank].clone()
                reduce_scatter(table.view(-1), groups, wire)
                assert table.chunk(world.size)[world.rank].equal(every.sum(0).chunk(world.size)[world.rank])
        # In bf16, 512 + 1 is 512.
        gradients = torch.full((world.size,), {0: 512.0, 1: 0.0}.get(world.rank, 0.5))
        reduce_scatter(gradients, groups, torch.bfloat16)
        assert gradients[world.rank] == 512 + (world.size - 2) / 2
    return 0


@pytest.mark.parametrize("ranks", [4, slow(6)])
def test_each_rank_gets_the_exact_sum_of_its_part(ranks):
    result = forked(as_rank, _check_sums, ranks=ranks, environment=TWO_A_NODE)
    assert result.statuses == [0] * ranks, result.stderr


def _sum_in_each_layout(ranks):
    """In bf16, 512 + 2 is 512, and 516 + 1 is 516. So a sum in bf16, over passes or over ranks, falls short."""
    with joined_world(ranks, "cpu", 100) as world:
        for zero, offload in itertools.product((1, 2, 3), (False, True)):
            keys = {"parallel.zero": zero, "parallel.offload": offload, "parallel.reduce_precision": "bf16"}
            recipe = small_recipe(keys | {"train.precision": "bf16", "model.style": "llama"})
            objective = objective_of(recipe)
            layout = Mesh.start(recipe.parallel, world)
            network = ModelStage(objective.architecture, Kernels(products="fused"), layout.stages[0], allocated=False)
            engine = Engine([network], recipe, layout, CPU)
            engine.state.start()
            terms = iter([1, 0, 0] if world.rank else [512, 2, 2])

            def loss_of(network, pack, objective=objective, terms=terms):
                return 0 * objective.forward(network, pack).total + next(terms) * network.norm.weight.sum()

            pack = objective.micro_batch(network, random_corrupted(recipe, 257), 1, CPU)
            shards = [shard for shard in engine.gradients([pack] * 3, loss_of) if shard.name == "norm.weight"]
            engine.finish_transfers()
            sums = world.share([value for shard in shards for value in shard.values.flatten().tolist()])
            assert list(itertools.chain(*sums)) == [517] * 32, (keys, sums)
    return 0


def test_every_layout_sums_gradients_in_fp32_though_they_may_travel_in_bf16():
    result = forked(as_rank, _sum_in_each_layout, ranks=2)
    assert result.statuses == [0, 0], result.stderr


def _report_bytes():
    """What the process wrote to its sockets, from the start of step 2 to that of step 4."""
    take_step = loop.take_step
    marks = []

    def counting(run, plan):
        run.engine.finish_transfers()
        marks.append(int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1]))
        if plan.step == 4:
            os.write(2, f"sent: {(marks[3] - marks[1]) // 2}\n".encode())
        return take_step(run, plan)

    loop.take_step = counting


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of written bytes")
@pytest.mark.parametrize(
    ("ranks", "keys", "size"),
    [
        (2, {}, 6),
        slow(4, {"parallel.reduce_precision": "bf16"}, 4),
        slow(2, {"train.precision": "fp32", "parallel.reduce_precision": "bf16"}, 8),
        slow(2, {"parallel.offload": True}, 10),
        slow(2, {"parallel.zero": 2, "parallel.reduce_precision": "bf16"}, 10),
    ],
)
def test_the_bytes_on_the_wire_are_the_models(ranks, keys, size, data, tmp_path):
    settings = {"train.precision": "bf16", "model.width": 128, "train.steps": 4, "log.every": 4, "eval.samples": 0}
    settings |= {"train.batch_size": 24, "data.seq_len": 24} | keys
    log = train(tmp_path, data, settings, ranks, prelude=_report_bytes, environment=TWO_A_NODE).stderr
    recipe = small_recipe(settings)
    weights = objective_of(recipe).architecture.parameters
    assert sum(bytes_a_weight(recipe, passes=1)) == size
    expected = [size * weights * (ranks - 1) / ranks] * ranks
    assert list(map(int, re.findall(r"sent: (\d+)", log))) == pytest.approx(expected, rel=0.06)


def _make_passes_and_transfers_wait_for_each_other():
    """The head's weights are held until the first layer has run, and the first layer's gradient until some have left.

    Were either transfer not beside its pass, the run would stop.
    """
    buckets.SMALLEST_BUCKET = 1
    forward = TransformerBlock.forward
    gather = dist.all_gather_into_tensor
    take_step = loop.take_step
    reduce = buckets.reduce_scatter
    state = {"step": 0}
    layer_ran = threading.Event()
    sent = threading.Event()

    def stepping(run, plan):
        state.update(step=plan.step, first=run.engine.networks[0].blocks[0], head=run.engine.networks[0].token_head)
        sent.clear()
        return take_step(run, plan)

    def held(weights, *others):
        if 0 < state["step"] < 6 and weights.data_ptr() == state["head"].weight.data_ptr():
            assert layer_ran.wait(20)
            time.sleep(0.02)  # a head that did not wait would now use the old weights
        return gather(weights, *others)

    def end_backward_pass(_):
        layer_ran.clear()
        os.write(2, f"<sent {sent.wait(20)}>".encode())

    def running(block, x, **named):
        if block is state.get("first") and x.requires_grad:
            layer_ran.set()
            x.register_hook(end_backward_pass)
        return forward(block, x, **named)

    loop.take_step = stepping
    dist.all_gather_into_tensor = held
    TransformerBlock.forward = running
    buckets.reduce_scatter = lambda *arguments: reduce(*arguments) or sent.set()


def assert_same(actual, expected):
    assert curve(actual) == pytest.approx(curve(expected), rel=1e-5)
    assert_near(saved(actual, "exp_avg"), saved(expected, "exp_avg"), 1e-3)


def test_gradients_leave_in_the_backward_pass_and_weights_come_in_the_forward_pass(finished_run, data, tmp_path):
    log = train(tmp_path, data, {}, 2, prelude=_make_passes_and_transfers_wait_for_each_other).stderr
    assert re.findall(r"<sent (\w+)>", log) == ["True"] * 12
    assert_same(tmp_path, finished_run)


def _as_if_large():
    """A bucket for each layer, and a group for each rank."""
    buckets.SMALLEST_BUCKET = 1
    load_balancing.GROUP_TOKENS = 1


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (4, {}),
        slow(4, {"parallel.tp": 2, "parallel.sequence": True}),
        slow(4, {"parallel.pp": 2}),
        slow(8, {}),
        slow(3, {"parallel.offload": True}),
    ],
)
def test_a_large_jobs_paths_equal_one_process(ranks, layout, finished_run, data, tmp_path):
    settings = layout | {"train.micro_batch_tokens": 12}
    train(tmp_path, data, settings, ranks, prelude=_as_if_large, environment=TWO_A_NODE)
    assert_same(tmp_path, finished_run)


def warnings_of(seconds, loads, **layout):
    said = []
    rng = np.random.default_rng(0)
    watch = stragglers.Stragglers(
        [f"node{rank // 2}" for rank in range(4)], ParallelSettings(**layout), CPU, said.append
    )
    for step in range(3 * stragglers.WINDOW):
        watch.review(np.array(seconds(step)) * rng.normal(1, 0.02, 4), np.array(loads, float))
    return [re.search(r"rank \d on \w+ took \d", line)[0] for line in said]


def test_only_a_rank_that_is_steadily_slow_for_its_work_is_named_and_once():
    assert warnings_of(lambda _: [1, 1, 1, 1.35], [9, 9, 9, 9]) == ["rank 3 on node1 took 3"]
    assert warnings_of(lambda step: [1, 1, 1, 1 + 5 * (step % 3 == 0)], [9, 9, 9, 9]) == []
    assert warnings_of(lambda _: [1, 1, 1, 1.2], [10, 10, 10, 12]) == []
    assert warnings_of(lambda _: [1, 0.1, 0.1, 0.1], [9, 0, 0, 0]) == []
    assert warnings_of(lambda _: [1.5, 1.5, 1, 1], [9, 9, 9, 9], pp=2) == []


def _give_rank_1_a_slow_clock():
    ticks = iter(range(1000))
    stragglers.WINDOW = 4
    stragglers._SIMILAR = 0
    stragglers.Stragglers._now = lambda _: next(ticks) * (1 + 9 * (os.environ["RANK"] == "1"))


def test_a_run_names_its_slow_rank(data, tmp_path):
    log = train(tmp_path, data, {}, 2, prelude=_give_rank_1_a_slow_clock).stderr
    assert re.findall(r"warning: rank (\d) on \S+ took", log) == ["1"]


def _report_the_starts_memory():
    from did_megatron.training import run
    from peak_memory import Growth

    build = run._engine

    def measured(*arguments):
        with Growth() as growth:
            engine = build(*arguments)
        os.write(2, f"held: {json.dumps([growth.peak, growth.now])}\n".encode())
        return engine

    run._engine = measured


@pytest.mark.parametrize("zero", [1, slow(3)])
def test_a_start_holds_little_more_than_the_ranks_own_state(zero, data, tmp_path):
    settings = {"model.layers": 12, "model.width": 64, "train.precision": "bf16", "parallel.zero": zero}
    settings |= {"train.steps": 1, "eval.samples": 0}
    log = train(tmp_path, data, settings, 2, prelude=_report_the_starts_memory).stderr
    whole = 4 * objective_of(small_recipe(settings)).architecture.parameters
    held = [json.loads(pair) for pair in re.findall("held: (.*)", log)]
    assert [(peak - now) / whole < 0.3 for peak, now in held] == [True, True]
