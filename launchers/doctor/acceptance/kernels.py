"""The parts that set a kernel, or the compiled step, against plain torch."""

import functools
import time
from dataclasses import replace

import numpy as np
import torch

from did_megatron.core.batch import PinnedSequences
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.devices import choose_device, precision_for, supports_fp8
from did_megatron.diagnostics import kernels as errors
from did_megatron.diagnostics.parity import TOLERANCES, largest_error, train_alone
from did_megatron.launchers.demo_text import sentences
from did_megatron.launchers.doctor.acceptance.findings import Assignment
from did_megatron.launchers.doctor.recipe import doctor_recipe
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.n_ratio_library import library_for
from did_megatron.parallel.mesh import Mesh
from did_megatron.parallel.world import Rendezvous, joined_world
from did_megatron.recipes.kernels import NOT_INSTALLED, OPTIONAL, choose_kernels, import_problem
from did_megatron.recipes.schema import Recipe


def _setting(overrides: list[str]) -> tuple[Recipe, torch.device, torch.dtype]:
    recipe = doctor_recipe(overrides, 1)
    device = choose_device(recipe.run.device)
    precision = precision_for(device)
    return (
        recipe.changed({"train.precision": precision}),
        device,
        torch.bfloat16 if precision == "bf16" else torch.float32,
    )


def n_ratio(assignment: Assignment) -> None:
    recipe, device, _ = _setting(assignment.overrides)
    text = np.frombuffer(" ".join(sentences()).encode(), np.uint8)[: 14 * 512].reshape(14, 512).tolist()
    # Repeats have a wide band of alignments, which text has not.
    clean = PinnedSequences.after_prompts(
        Sequences.of([256, *tokens] for tokens in [*text[:7], [1] * 300, [1, 2] * 150, *text[7:]])
    )

    def compare(name: str, kernel: str) -> None:
        error_of = functools.partial(errors.n_ratio_error, recipe, clean, Kernels(n_ratio=kernel), device)
        assignment.compare(f"the {name} N-ratio", errors.N_RATIO_TOLERANCE, error_of)

    compare("C++", "cpp")
    if not assignment.on_gpu or recipe.kernels.n_ratio == "cpp":
        assignment.skip(f"the CUDA N-ratio: {'kernels.n_ratio=cpp' if assignment.on_gpu else 'it needs a GPU'}")
        return
    start = time.monotonic()
    library_for(device)
    assignment.report(True, f"the CUDA N-ratio is built, after {time.monotonic() - start:.0f} s")
    compare("CUDA", "cuda")


def attention(assignment: Assignment) -> None:
    (kernel,), (_, device, fastest) = assignment.arguments, _setting(assignment.overrides)
    for dtype in dict.fromkeys([torch.float32, fastest] if kernel == "sdpa" else [fastest]):
        error_of = functools.partial(errors.attention_error, kernel, device, dtype)
        assignment.compare(
            f"attention {kernel} in {str(dtype).removeprefix('torch.')}", errors.TOLERANCES[dtype], error_of
        )


def others(assignment: Assignment) -> None:
    recipe, device, dtype = _setting(assignment.overrides)
    limit, exact = errors.TOLERANCES[dtype], errors.TOLERANCES[torch.float32]
    chosen = choose_kernels(recipe.kernels, device, recipe.train.precision, recipe.model.head_size)
    for package in OPTIONAL if assignment.on_gpu else ():
        if (problem := import_problem(package)) not in (None, NOT_INSTALLED):
            assignment.report(False, f"{package} is {problem}, so it was not tested")
    assignment.compare("the layers' products", limit, functools.partial(errors.product_error, chosen, device, dtype))
    eager = replace(chosen, compile=False)
    assignment.compare("the sparse head", limit, functools.partial(errors.head_error, eager, device, dtype))
    assignment.compare("adaLN's sums", exact, functools.partial(errors.segment_error, device))
    for maker in ("torch", "apex") if assignment.on_gpu and not import_problem("apex") else ("torch",):
        kernels, variant = Kernels(norm=maker), recipe.changed({"kernels.optimizer": maker})
        assignment.compare(
            f"{maker}'s norms", limit, functools.partial(errors.norm_error, recipe, kernels, device, dtype)
        )
        assignment.compare(f"{maker}'s fused AdamW", exact, functools.partial(errors.optimizer_error, variant, device))


def compiled_step(assignment: Assignment) -> None:
    """Checks two whole training steps against plain torch, compiling them even on a CPU."""
    recipe, device, _ = _setting(["kernels.compile=true", *assignment.overrides])
    _compare_steps(assignment, recipe, device, recipe.train.precision)


def fp8_obstacle(device: torch.device) -> str | None:
    """Why FP8 cannot be tried here. A torchao that is installed and broken is no such reason."""
    if device.type == "cuda" and not supports_fp8(device):
        return "FP8 needs an Ada or Hopper GPU, or a newer one"
    return "FP8 needs torchao" if import_problem("torchao") == NOT_INSTALLED else None


def fp8(assignment: Assignment) -> None:
    """Checks FP8's products, and then whole steps. A CPU emulates them."""
    recipe, device, _ = _setting(assignment.overrides)
    if obstacle := fp8_obstacle(device):
        assignment.skip(obstacle)
        return
    recipe = recipe.changed({"train.precision": "bf16", "kernels.fp8": True})
    kernels = choose_kernels(recipe.kernels, device, "bf16", recipe.model.head_size)
    error_of = functools.partial(errors.product_error, kernels, device, torch.bfloat16)
    assignment.compare("the layers' products in FP8", errors.FP8_TOLERANCE, error_of)
    _compare_steps(assignment, recipe, device, "fp8")


def _compare_steps(assignment: Assignment, recipe: Recipe, device: torch.device, precision: str) -> None:
    recipe = recipe.changed({"train.micro_batch_tokens": 160})
    kernels = choose_kernels(recipe.kernels, device, recipe.train.precision, recipe.model.head_size)
    with joined_world(Rendezvous.alone(), device.type, recipe.parallel.timeout) as world:
        reference, mesh = train_alone(recipe), Mesh.start(recipe.parallel, world)
        error_of = functools.partial(largest_error, reference, recipe, kernels, mesh, world)
        assignment.compare(f"two steps in {precision} with {kernels}", TOLERANCES[precision], error_of)
