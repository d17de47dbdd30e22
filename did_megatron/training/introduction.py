"""What a run records and prints about itself when it starts."""

from collections.abc import Iterator

import torch

from did_megatron.checkpoints.progress import Progress
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.n_ratio_library import find_nvcc
from did_megatron.ops.products import cpu_has_bf16
from did_megatron.parallel.world import World
from did_megatron.recipes.constraints import describe_layout
from did_megatron.recipes.kernels import HOW_TO_GET
from did_megatron.training.data_use import data_use
from did_megatron.training.inputs import Inputs
from did_megatron.training.peak_speed import PeakSpeed
from did_megatron.training.run_folder import Facts
from did_megatron.versions import commit, versions


def describe_rank(world: World) -> str:
    if world.device.type == "cuda":
        return torch.cuda.get_device_name(world.device)
    return f"CPU (threads: {torch.get_num_threads()}), {torch.cpu.get_capabilities()['cpu_name']}"


def describe_hardware(world: World) -> str:
    return f"{world.size} x {describe_rank(world)}"


def stored_facts(inputs: Inputs, world: World, peaks: dict[str, float]) -> Facts:
    return Facts(
        parameters=inputs.architecture.parameters,
        hardware=describe_hardware(world),
        tokenizer=inputs.train.tokenizer.info,
        train_fingerprint=inputs.train.fingerprint,
        valid_fingerprint=inputs.valid.fingerprint if inputs.valid else None,
        run_dir=inputs.recipe.run.dir,
        steps=inputs.steps,
        commit=commit(),
        peak_flops=peaks,
        stages=inputs.schedule.stages,
        skipped=list(inputs.skipped),
    )


def summary(inputs: Inputs, world: World, kernels: Kernels, peak: PeakSpeed) -> dict[str, str]:
    """The facts that are printed and given to trackers."""
    recipe = inputs.recipe
    kind = f"objective {inputs.objective.config.name}, {recipe.data.mode} length, {recipe.train.precision}"
    return {
        "model": f"{inputs.architecture.parameters:,} parameters, {kind}",
        "optimizer": recipe.optimizer.name,
        "ranks": f"{describe_hardware(world)}, {describe_layout(recipe.parallel, world.size)}",
        "kernels": str(kernels),
        "MFU against": f"{peak.flops / 1e12:.3g} TFLOP/s a rank, {peak.source}",
    }


def opening_lines(inputs: Inputs, done: Progress, world: World, facts: dict[str, str]) -> Iterator[str]:
    recipe = inputs.recipe
    yield f"versions: {', '.join(f'{name} {version}' for name, version in versions().items())}"
    yield f"training data: {inputs.train}"
    yield from (f"the run takes {use}" for use in data_use(inputs, done))
    yield f"validation data: {inputs.valid or 'none; set data.valid to see the bound on held-out text'}"
    yield from (f"{name}: {value}" for name, value in facts.items())
    if inputs.objective.config.length_fraction == 1:
        yield "warning: with objective.length_fraction=1 it never learns to choose a length, so give each blank one"
    if recipe.parallel.reduce_precision == "bf16" and not recipe.parallel.overlaps:
        yield "gradients travel in fp32: parallel.reduce_precision is only for parallel.zero=1 with no offload"
    if world.device.type == "cpu" and recipe.train.precision == "bf16" and not cpu_has_bf16():
        yield "this CPU has no bf16 instructions, so it multiplies in fp32. train.precision=fp32 would be a bit faster"
    if world.device.type == "cuda" and recipe.kernels.n_ratio == "auto" and not find_nvcc():
        yield f"warning: no nvcc, so the N-ratio runs on the CPU. For the CUDA one, {HOW_TO_GET['nvcc']}"
