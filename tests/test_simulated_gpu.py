"""Training and sampling with `run.device=cuda`, on a simulated GPU: results, waits, and the order of streams."""

import json
import os
import re
from functools import partial

import numpy as np
import pytest
import torch

from did_megatron.core import plain_kernels
from did_megatron.core import state as sampler_state
from did_megatron.core.batch import PinnedSequences
from did_megatron.core.config import SamplerSettings
from did_megatron.core.model import TimeEmbedding
from did_megatron.core.samplers import SampleBatch, Sampler
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.pretrained import Model
from did_megatron.parallel import buckets
from did_megatron.training import batch_planner, loop
from helpers import (
    GPT2,
    QWEN,
    assert_near,
    curve,
    forked,
    metrics,
    objective_of,
    random_network,
    saved,
    small_recipe,
    train,
)
from simulated_gpu.device import GPU
from simulated_gpu.machine import Machine
from test_layer_figures import figures

ON_GPU = {"run.device": "cuda", "kernels.compile": False, "train.micro_batch_tokens": 40}


def _say(label, value):
    os.write(2, f"<{label} {json.dumps(value)}>\n".encode())


def said(label, log):
    return [json.loads(value) for value in re.findall(f"<{label} (.*)>", log)]


def _simulate(fault=None):
    """Reports after each step what the simulation has found, with a bucket for each layer."""
    machine = Machine()
    take_step = loop.take_step
    buckets.SMALLEST_BUCKET = 1
    if fault:
        fault()

    def watched(run, plan):
        machine.waits()
        result = take_step(run, plan)
        _say("waits", machine.waits())
        _say("found", sorted({*machine.order.races, *machine.slow_paths}))
        return result

    loop.take_step = watched


def _findings(log):
    return {finding for found in said("found", log) for finding in found}


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, {"train.precision": "bf16", "parallel.reduce_precision": "bf16", "model.mlp_width": 43, "eval.every": 2}),
        *(
            pytest.param(*case, marks=pytest.mark.rehearsal)
            for case in [
                (1, {"data.mode": "fixed"}),
                (1, {"objective.length_fraction": 0.5, "train.precision": "bf16"}),
                (1, {"objective.name": "masked"}),
                (1, {"objective.name": "ilm"}),
                (1, {"objective.block": 4, "objective.lean": 0.5}),
                (1, GPT2 | {"objective.name": "causal", "train.precision": "bf16"}),
                (2, QWEN | {"optimizer.name": "muon", "train.precision": "bf16"}),
                (2, {"model.style": "llama", "parallel.tp": 2, "parallel.sequence": True}),
            ]
        ),
    ],
)
def test_a_run_follows_the_cpus_with_one_wait_a_step_and_no_race(ranks, settings, data, tmp_path):
    settings = settings | {"train.steps": 3, "data.valid": data, "optimizer.eps": 1e-4, "checkpoint.every": 2}
    train(tmp_path / "cpu", data, settings | {"parallel.tp": 1})
    log = train(tmp_path / "gpu", data, settings | ON_GPU, ranks, prelude=_simulate).stderr
    tolerance = 0.05 if "train.precision" in settings else 1e-4
    assert curve(tmp_path / "gpu") == pytest.approx(curve(tmp_path / "cpu"), rel=tolerance)
    assert_near(saved(tmp_path / "gpu", "exp_avg"), saved(tmp_path / "cpu", "exp_avg"), 2 * tolerance)
    assert "and training goes on" not in log
    assert said("waits", log) == [["tolist"]] * 3 * ranks
    assert _findings(log) == set()
    last = metrics(tmp_path / "gpu")[-1]
    assert last["reserved_memory_gib"] > last["peak_memory_gib"] > 0
    assert ("model.mlp_width is 43, and a GPU's fast products" in log) == ("model.mlp_width" in settings)


@pytest.mark.rehearsal
@pytest.mark.parametrize("settings", [QWEN, {"objective.block": 4}])
def test_the_layers_figures_follow_the_cpus_with_no_race(settings, data, tmp_path):
    settings = settings | {"train.steps": 2, "optimizer.eps": 1e-4, "log.layers_every": 1, "eval.samples": 0}
    train(tmp_path / "cpu", data, settings)
    log = train(tmp_path / "gpu", data, settings | ON_GPU, 2, prelude=_simulate).stderr
    assert figures(metrics(tmp_path / "gpu")[-1]) == pytest.approx(figures(metrics(tmp_path / "cpu")[-1]), rel=1e-3)
    assert _findings(log) == set()


def _send_before_the_gradients_end():
    type(torch.cuda.current_stream()).wait_stream = lambda *_: None


def _use_weights_before_they_arrive():
    buckets.BucketedZero._await_weights = lambda *_: None


def _use_a_plan_before_it_is_whole():
    type(torch.cuda.current_stream()).synchronize = lambda _: None
    # Copies from the host would make the planner wait all the same.
    micro_batch = batch_planner.BatchPlanner.micro_batch

    def ending_in_a_kernel(*arguments):
        batch = micro_batch(*arguments)
        batch.tokens.add_(0)
        return batch

    batch_planner.BatchPlanner.micro_batch = ending_in_a_kernel
    batch_planner.BatchPlanner.plan_ahead = lambda _: None


def _free_a_message_in_flight():
    start = buckets._TransferQueue.start

    def with_a_message_from_the_main_stream(queue, transfer):
        message = torch.zeros(4, device=GPU)
        start(queue, lambda: (message.add_(1), transfer()))

    buckets._TransferQueue.start = with_a_message_from_the_main_stream


def _leave_the_time_on_the_host():
    forward = TimeEmbedding.forward
    TimeEmbedding.forward = lambda embedding, noise: forward(embedding, noise.cpu())


@pytest.mark.rehearsal
def test_a_tensor_that_is_left_on_the_host_is_noticed(data, tmp_path):
    with pytest.raises(AssertionError, match="expected all tensors to be on the same device"):
        train(tmp_path, data, ON_GPU, prelude=partial(_simulate, _leave_the_time_on_the_host))


def _pack_weights_tightly():
    buckets._ALIGNMENT = 1


@pytest.mark.rehearsal
@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (_send_before_the_gradients_end, r"races with aten\.addmm\.dtype_out"),
        (_use_weights_before_they_arrive, "races with all_gather_into_tensor"),
        (_use_a_plan_before_it_is_whole, r"embedding.* races with aten\.add_"),
        (_free_a_message_in_flight, r"freed while aten\.add_"),
        (_pack_weights_tightly, "not aligned"),
    ],
)
def test_a_planted_fault_is_found(fault, finding, data, tmp_path):
    settings = ON_GPU | {"train.precision": "bf16", "model.mlp_width": 43, "train.steps": 2, "eval.samples": 0}
    settings |= {"kernels.check": False, "train.micro_batch_tokens": 500, "log.every": 2}
    log = train(tmp_path, data, settings, 2, prelude=partial(_simulate, fault)).stderr
    assert re.search(finding, "\n".join(_findings(log))), _findings(log)


def _write(network, objective, greedy, count_waits):
    """Sequences of mixed settings, of which one joins late, one is watched, and some lack room."""
    sampler = SampleBatch(network, Sampler(objective))
    texts = {}
    waits = []
    given = PinnedSequences.after_prompts(Sequences.of([[69], [69, 3, 4], [69, 5]]), np.array([0, 2, 1]))
    steps = 20 if objective.writes_one_token_a_step else 5
    sampler.add(
        given,
        np.array([20, 9, 5]),
        SamplerSettings(steps, "adaptive", temperature=0 if greedy else 1, top_p=0.9),
        range(3),
    )
    while sampler:
        if len(waits) == 2:
            sampler.add(given.select([1]), np.array([12]), SamplerSettings(steps, natural_repeats=True), [7])
        count_waits()
        news = sampler.step([0] if len(waits) == 1 else [])
        waits.append((len(count_waits()), bool(news)))
        texts |= news
    return texts, waits


def _sample_on_both(cases, fault=None):
    recipes = [(small_recipe(settings), greedy) for settings, greedy in cases]
    models = [(random_network(recipe, 70).eval(), objective_of(recipe, 70), greedy) for recipe, greedy in recipes]
    expected = [_write(*model, list)[0] for model in models]
    machine = Machine()
    if fault:
        fault()
    for (network, objective, greedy), on_the_cpu in zip(models, expected, strict=True):
        texts, waits = _write(network.to(GPU), objective, greedy, machine.waits)
        assert texts == on_the_cpu
        _say("waits", sorted(set(waits)))
    _say("found", machine.slow_paths)


OTHER_MODELS = [
    QWEN | {"data.mode": "fixed"},
    {"objective.name": "masked"},
    {"objective.name": "ilm"},
    {"objective.name": "causal", "model.heads": 4, "model.kv_heads": 2},
]


@pytest.mark.parametrize("kinds", [[{}], pytest.param(OTHER_MODELS, marks=pytest.mark.rehearsal)])
def test_a_sampling_step_waits_once_and_once_more_to_hand_over_texts(kinds):
    cases = [(settings, greedy) for settings in kinds for greedy in (False, True)]
    result = forked(_sample_on_both, cases)
    assert result.statuses == [0], result.stderr
    steps = {tuple(step) for waits in said("waits", result.stderr) for step in waits}
    assert steps == {(1, False), (2, True)}
    assert _findings(result.stderr) == set()


@pytest.mark.rehearsal
def test_a_step_in_blocks_waits_only_to_close_a_block_or_to_hand_over_texts():
    kinds = [QWEN | {"objective.block": 4}, {"objective.block": 3, "objective.name": "masked"}]
    result = forked(_sample_on_both, [(settings, False) for settings in kinds])
    assert result.statuses == [0], result.stderr
    steps = {tuple(step) for waits in said("waits", result.stderr) for step in waits}
    assert (0, False) in steps and all(count <= 1 + has_news for count, has_news in steps)
    assert _findings(result.stderr) == set()


def _steer_on_both():
    def texts(model):
        options = {"seed": 0, "steps": 4, "ban": "e", "logit_bias": {1: 3}}
        samples = Model(model).infill("a___b___", 3, lengths=[2, 3], **options)
        if model.objective.can_infill:
            samples += Model(model).infill("a___b___", 3, lengths=[(1, 4), None], max_tokens=9, **options)
            samples += Model(model).generate(3, max_tokens=4, **options)
        return samples + Model(model).generate(logits_processor=lambda _, scores: scores * 2, **options)

    recipes = map(small_recipe, ({}, {"objective.length_fraction": 0.5}, {"objective.name": "masked"}))
    tokenizer = Tokenizer.named("bytes")
    models = [InferenceModel(random_network(one, 257).eval(), objective_of(one), tokenizer) for one in recipes]
    expected = list(map(texts, models))
    Machine()
    for model, on_the_cpu in zip(models, expected, strict=True):
        model.network.to(GPU)
        assert texts(model) == on_the_cpu


def test_lengths_and_bans_give_the_cpus_samples():
    result = forked(_steer_on_both)
    assert result.statuses == [0], result.stderr


def _copy_plainly_and_allow_cudnn():
    sampler_state.upload = lambda values, device: torch.as_tensor(values).to(device)
    plain_kernels.without_cudnn = torch.no_grad


def test_a_plain_copy_to_the_gpu_counts_as_a_wait_and_cudnn_is_noticed():
    result = forked(_sample_on_both, [({}, False)], _copy_plainly_and_allow_cudnn)
    assert min(count for count, _ in said("waits", result.stderr)[0]) > 5
    assert _findings(result.stderr) == {"SDPA may choose cuDNN"}
