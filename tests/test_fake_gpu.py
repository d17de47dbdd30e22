"""The GPU path, as far as it goes with no driver: devices, Inductor's CUDA code, and Triton's binaries."""

import re

import numpy as np
import pytest
import torch
import torch.distributed as dist

from did_megatron.data_pipeline.sequences import Batch, Body
from did_megatron.ops import head
from did_megatron.ops.kernels import Kernels
from did_megatron.parallel.load_balancing import filler_for
from did_megatron.parallel.model_stage import ModelStage, StageSpec
from did_megatron.parallel.tensor_parallel import TensorParallel
from did_megatron.recipes.loading import load_recipe
from did_megatron.training.corruption import corrupt_for_training
from helpers import CPU, GPT2, QWEN, compile_once, forked, objective_of, random_corrupted, small_recipe

pytestmark = [
    pytest.mark.rehearsal,
    pytest.mark.skipif(not re.match(r"2\.11\..*cu", torch.__version__), reason="needs the CUDA build of torch 2.11"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU has tests of its own"),
]


def _second_of_two_ranks(sequence_parallel):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    return StageSpec(TensorParallel(dist.group.WORLD, 1, 2, sequence_parallel))


def _forward_on_a_fake_gpu(settings, attention, misplaces_time):
    from fake_gpu import GPU, FakeGpu, replace_tensors

    recipe = small_recipe(settings)
    stage = _second_of_two_ranks(recipe.parallel.sequence) if recipe.parallel.tp > 1 else StageSpec()
    network = ModelStage(objective_of(recipe, 70).architecture, Kernels(attention), stage).bfloat16()
    objective, corrupted = objective_of(recipe, 70), random_corrupted(recipe, 70)
    with FakeGpu(), torch.no_grad():
        replace_tensors(network, lambda tensor: tensor.to(GPU))
        batch = objective.micro_batch(network, corrupted, filler_for(len(corrupted.noisy.tokens), 24, 2), GPU)
        if misplaces_time:
            vars(batch)["noise"] = batch.noise.sent_from
        loss = objective.forward(network, batch)
    assert loss.total.device == loss.nats.device == GPU


@pytest.mark.parametrize(
    ("settings", "attention"),
    [
        ({"model.dropout": 0.1}, "torch-flash"),
        ({"model.style": "llama", "parallel.tp": 2, "parallel.sequence": True}, "flash-attn-4"),
        ({"data.mode": "fixed"}, "sdpa"),
        ({"objective.name": "masked"}, "torch-flash"),
        ({"objective.name": "ilm"}, "torch-flash"),
        (QWEN, "torch-flash"),
        (GPT2 | {"objective.name": "causal"}, "torch-flash"),
    ],
)
def test_every_tensor_of_a_forward_pass_is_on_the_gpu(settings, attention):
    result = forked(_forward_on_a_fake_gpu, settings, attention, False)
    assert result.statuses == [0], result.stderr


def test_one_that_is_left_on_the_host_is_noticed():
    result = forked(_forward_on_a_fake_gpu, {}, "torch-flash", True)
    assert re.search(r"two different devices (cpu, cuda:0|cuda:0, cpu)", result.stderr), result.stderr


def _packs(recipe, network):
    """A full one, then all the way down to one sequence of a few tokens, and the largest that the budget allows."""
    length, budget, vocab_size = recipe.data.seq_len, recipe.train.micro_batch_tokens, network.vocabulary.size
    objective, rng, full = objective_of(recipe, vocab_size), np.random.default_rng(0), 2 * budget // length
    for count, size in [
        (full - 4, length),
        (full // 2, length),
        (5, length),
        (2, 300),
        (1, 9),
        (900, 20),
        (full, length),
    ]:
        bodies = [Body(np.minimum(rng.zipf(1.2, size - 1), vocab_size - 1), 0) for _ in range(count)]
        corrupted = corrupt_for_training(objective, Batch.after(vocab_size - 1, bodies), rng)
        filler = filler_for(len(corrupted.noisy.tokens), length, network.stage.tp.size)
        yield objective.micro_batch(network, corrupted, filler, CPU)


def _faked(value, mode):
    if torch.is_tensor(value):
        return mode.from_tensor(value, static_shapes=True)
    if isinstance(value, dict):
        return {name: _faked(item, mode) for name, item in value.items()}
    if hasattr(value, "__dataclass_fields__"):
        fields = vars(value).items()
        return type(value)(
            **{name: item.numpy() if name == "own_starts" else _faked(item, mode) for name, item in fields}
        )
    return value


def _compile_for_an_h100(name, sequence_parallel):
    from fake_gpu import H100, FakeTensorMode, compiled_kernels, generate_code_for_an_h100, replace_tensors

    generated, mode = generate_code_for_an_h100(), FakeTensorMode(allow_non_fake_inputs=True)
    compile_once()
    head.CHUNK_LOGITS["cpu"] = head.CHUNK_LOGITS["cuda"]
    recipe = load_recipe(name, ["data.train=unused", "model.layers=2"])
    architecture = objective_of(recipe, recipe.data.assumed_vocab_size).architecture
    stage = _second_of_two_ranks(True) if sequence_parallel else StageSpec()
    network = ModelStage(architecture, Kernels("torch-flash", compile=True), stage).bfloat16()
    replace_tensors(network, lambda tensor: _faked(tensor, mode))
    for pack in _packs(recipe, network):
        pack = _faked(pack, mode)
        with mode:
            objective_of(recipe, architecture.vocab_size).forward(network, pack).total.backward()

    assert len(generated) == 3  # the layer's two passes, and the head
    for code in generated:
        assert not re.search(r"tl\.atomic_|aten\.(index_add|index_put|scatter)[\w.]*\(", code)
        assert not re.search(rf"empty_strided_cuda\(\(s\d+, 32, {recipe.model.width}\)", code), (
            "adaLN's sums are unfused"
        )
        kernels = list(compiled_kernels(code))
        assert len(kernels) == code.count("@triton.jit\ndef triton_") > 0
        for kernel in kernels:
            assert ".target sm_90" in kernel.asm["ptx"]
            assert kernel.asm["cubin"]
            assert kernel.metadata.shared <= H100.shared_memory_per_block_optin


@pytest.mark.parametrize(
    ("name", "sequence_parallel"), [("small-fixed", False), ("small-variable", False), ("1.1b", False), ("1.1b", True)]
)
def test_a_shipped_recipe_compiles_once_for_an_h100_with_no_atomics(name, sequence_parallel):
    result = forked(_compile_for_an_h100, name, sequence_parallel)
    assert result.statuses == [0], result.stderr
