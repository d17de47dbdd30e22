"""The part that looks for what would make a GPU slow or fill it, while every result stayed right."""

import torch

from did_megatron.core.batch import PinnedSequences
from did_megatron.core.config import SamplerSettings
from did_megatron.core.model import Transformer
from did_megatron.core.state import SamplerState
from did_megatron.devices import precision_for
from did_megatron.launchers.doctor.acceptance.findings import Assignment
from did_megatron.launchers.doctor.recipe import doctor_recipe
from did_megatron.objectives import objective_for
from did_megatron.ops.kernels import Kernels
from did_megatron.parallel.engine import Engine
from did_megatron.parallel.mesh import Mesh
from did_megatron.parallel.model_stage import ModelStage
from did_megatron.parallel.world import Rendezvous, World, joined_world
from did_megatron.profiler import profiling
from did_megatron.recipes.schema import Recipe

MOST_RESERVED = 1.15  # of the memory in use at the peak
_VOCAB_SIZE = 300


def slow_paths(assignment: Assignment) -> None:
    recipe = doctor_recipe(assignment.overrides, 1)
    with joined_world(Rendezvous.alone(), recipe.run.device, recipe.parallel.timeout) as world:
        recipe = recipe.changed({"train.precision": precision_for(world.device)})
        if assignment.on_gpu:
            ratio = _reserved_over_live(world.device)
            assignment.report(ratio <= MOST_RESERVED, f"growing tensors reserve {ratio:.2f} times their memory")
        else:
            assignment.skip("the allocator: it needs a GPU")
        names = _sdpa_kernels(recipe, world.device)
        is_planless = bool(names) and not any("cudnn" in name for name in names)
        assignment.report(is_planless, f"SDPA on changing shapes, which must not use cuDNN: {', '.join(names)}")
        for zero in (1, 2):
            names = _unaligned_weights(recipe.changed({"parallel.zero": zero}), world)
            assignment.report(not names, f"weights of odd sizes under ZeRO-{zero}: {len(names)} are not aligned")


def _reserved_over_live(device: torch.device) -> float:
    """Each round's tensors are a little larger than the last's, so no freed block fits them unless blocks merge."""
    for mebibytes in range(100, 140, 4):
        tensors = [torch.empty(mebibytes << 20, dtype=torch.uint8, device=device) for _ in range(4)]
        tensors.clear()
    return torch.cuda.max_memory_reserved(device) / torch.cuda.max_memory_allocated(device)


@torch.no_grad()
def _sdpa_kernels(recipe: Recipe, device: torch.device) -> list[str]:
    """The operators that SDPA chooses for a pack, and for a token behind a key-value cache."""
    architecture = objective_for(recipe.changed({"objective.name": "causal"}), _VOCAB_SIZE, 0).architecture
    dtype = torch.bfloat16 if recipe.train.precision == "bf16" else torch.float32
    network = Transformer(architecture, Kernels()).to(device, dtype).eval()
    given = PinnedSequences.of_templates([[[1] * 20, []], [[1] * 19, []]])
    state = SamplerState.of(network, [0, 1], given, given.lengths, SamplerSettings(), [0, 0])
    with profiling(device) as profile:
        state.run_last_tokens(network)  # fills the cache
        state.run_last_tokens(network)
    names = {event.name for event in profile.trace.events()}
    return sorted(name.removeprefix("aten::") for name in names if name.startswith("aten::_scaled_dot_product"))


def _unaligned_weights(recipe: Recipe, world: World) -> list[str]:
    """The weights that do not start at a multiple of 16 bytes, which cuBLAS and Inductor need."""
    recipe = recipe.changed({"model.style": "gpt", "model.mlp_width": 171})
    mesh = Mesh.start(recipe.parallel, world)
    network = ModelStage(objective_for(recipe, _VOCAB_SIZE, 0).architecture, Kernels(), mesh.stages[0])
    Engine([network], recipe, mesh, world.device)
    return [name for name, weight in network.named_parameters() if weight.data_ptr() % 16]
