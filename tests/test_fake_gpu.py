"""Inductor's CUDA code for the shipped recipes, and Triton's binaries of it."""

import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode

from did_megatron.core.model import CHUNK_LOGITS
from did_megatron.data_pipeline.sequences import Batch, Body
from did_megatron.ops.kernels import Kernels
from did_megatron.parallel.load_balancing import filler_for
from did_megatron.parallel.model_stage import ModelStage, StageSpec
from did_megatron.parallel.tensor_parallel import TensorParallel
from did_megatron.recipes.loading import load_recipe
from did_megatron.training.corruption import corrupt_for_training
from helpers import (
    CPU,
    compile_once,
    forked,
    needs_the_gpu_stack,
    objective_of,
    slow,
)

pytestmark = [pytest.mark.rehearsal, needs_the_gpu_stack]


def _second_of_two_ranks(sequence_parallel):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    return StageSpec(TensorParallel(group=dist.group.WORLD, rank=1, size=2, sequence_parallel=sequence_parallel))


def _packs(recipe, network):
    """A full one, then all the way down to one sequence of a few tokens, and the largest that the budget allows."""
    length = recipe.data.seq_len
    budget = recipe.train.micro_batch_tokens
    vocab_size = network.vocabulary.size
    objective = objective_of(recipe, vocab_size)
    rng = np.random.default_rng(0)
    full = 2 * budget // length
    for count, size in [
        (max(full - 4, full // 2 + 1), length),
        (full // 2, length),
        (5, length),
        (2, 300),
        (1, 9),
        (900, 20),
        (full, length),
    ]:
        bodies = [Body(np.minimum(rng.zipf(1.2, size - 1), vocab_size - 1), 0) for _ in range(count)]
        corrupted = corrupt_for_training(objective, Batch.after(vocab_size - 1, bodies), rng)
        filler = filler_for(len(corrupted.noisy.tokens), length, network.stage.tp.size * network.kernels.pack_multiple)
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


def _compile_for_an_h100(name, sequence_parallel, fp8):
    from fake_gpu import H100, compiled_kernels, generate_code_for_an_h100, replace_tensors

    generated = generate_code_for_an_h100()
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    compile_once()
    CHUNK_LOGITS["cpu"] = CHUNK_LOGITS["cuda"]
    recipe = load_recipe(name, ["data.train=unused", "model.layers=2"])
    architecture = objective_of(recipe, recipe.data.assumed_vocab_size).architecture
    stage = _second_of_two_ranks(True) if sequence_parallel else StageSpec()
    kernels = Kernels("torch-flash", compile=True, products="fused", fp8=fp8)
    network = ModelStage(architecture, kernels, stage).bfloat16()
    replace_tensors(network, lambda tensor: _faked(tensor, mode))
    for pack in _packs(recipe, network):
        pack = _faked(pack, mode)
        with mode:
            objective_of(recipe, architecture.vocab_size).forward(network, pack).total.backward()

    assert len(generated) == 5  # two passes each of the layer and the last norm, and the head
    matrices = 5 if recipe.model.style == "llama" else 4
    assert "".join(generated).count("extern_kernels._scaled_mm(") == (3 * matrices if fp8 == "on" else 0)
    # Attention takes its keys as they are, with no copy for each query head.
    key = re.search(r"_varlen_attn\.default\(\w+, (\w+),", generated[0])[1]
    groups = recipe.model.query_groups // stage.tp.size
    assert re.search(rf"{key} = \w+\((\w+, )?\([\w*]+, {groups}, {recipe.model.head_size}\)", generated[0])
    for code in generated:
        assert not re.search(r"tl\.atomic_|aten\.(index_add|index_put|scatter)[\w.]*\(", code)
        assert not re.search(rf"empty_strided_cuda\(\(s\d+, 32, {recipe.model.width}\)", code), (
            "adaLN's sums are unfused"
        )
        binaries = list(compiled_kernels(code))
        assert len(binaries) == code.count("@triton.jit\ndef triton_") > 0
        for kernel in binaries:
            assert ".target sm_90" in kernel.asm["ptx"]
            assert kernel.asm["cubin"]
            assert kernel.metadata.shared <= H100.shared_memory_per_block_optin


@pytest.mark.parametrize(
    ("name", "sequence_parallel", "fp8"),
    [
        ("small-fast", False, "off"),
        ("small-variable", False, "off"),
        ("1.1b-fast", True, "off"),
        ("7b", False, "off"),
        ("1.1b", False, "on"),
        slow("small-fixed", False, "on"),
        slow("7b", True, "on"),
        *(slow(name, False, "off") for name in ("small-fixed", "1.1b", "1.1b-fast")),
        slow("1.1b", True, "off"),
    ],
)
def test_a_shipped_recipe_compiles_once_for_an_h100_with_no_atomics(name, sequence_parallel, fp8):
    result = forked(_compile_for_an_h100, name, sequence_parallel, fp8)
    assert result.statuses == [0], result.stderr


def _compile_blocks_for_an_h100():
    from fake_gpu import (
        H100,
        compiled_kernels,
        generate_code_for_an_h100,
        replace_tensors,
        trace_flex_attention_as_on_a_gpu,
    )

    trace_flex_attention_as_on_a_gpu()
    generated = generate_code_for_an_h100()
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    compile_once()
    CHUNK_LOGITS["cpu"] = CHUNK_LOGITS["cuda"]
    recipe = load_recipe(
        "small-variable", ["data.train=unused", "model.layers=2", "model.kv_heads=4", "objective.block=16"]
    )
    objective = objective_of(recipe, recipe.data.assumed_vocab_size)
    network = ModelStage(
        objective.architecture, Kernels("flex", compile=True, products="fused"), StageSpec()
    ).bfloat16()
    replace_tensors(network, lambda tensor: _faked(tensor, mode))
    for pack in _packs(recipe, network):
        pack = _faked(pack, mode)
        with mode:
            objective.forward(network, pack).total.backward()

    assert len(generated) == 5
    assert (
        sum("def triton_tem_" in code for code in generated) == 2
    )  # FlexAttention's two passes, in the layer's graphs
    for code in generated:
        assert not re.search(r"tl\.atomic_|empty_strided_cuda\(\([\w, ]*s\d+, s\d+", code)
        for kernel in compiled_kernels(code):
            assert kernel.asm["cubin"]
            assert kernel.metadata.shared <= H100.shared_memory_per_block_optin


def test_blocks_compile_once_for_an_h100_with_no_table_of_all_scores():
    result = forked(_compile_blocks_for_an_h100)
    assert result.statuses == [0], result.stderr
