"""DeepSpeed's ZeRO engine, set up for our recipe and our model."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from did_megatron.core.layers import TransformerBlock
from did_megatron.parallel.buckets import Buckets
from did_megatron.parallel.compat.deepspeed import import_deepspeed, partitioned_one_by_one, start_engine
from did_megatron.parallel.layout import DeepSpeedGroups
from did_megatron.recipes.schema import REDUCE_BUCKET, Recipe


def zero_engine(
    module: nn.Module, optimizer: torch.optim.Optimizer, recipe: Recipe, like: Tensor, buckets: Buckets | None
) -> Any:
    """The engine, with weights of zero that have the device and type of `like`."""
    deepspeed = import_deepspeed(like.device)
    deepspeed.init_distributed(deepspeed.get_accelerator().communication_backend_name())
    from did_megatron.parallel.compat.zero1 import Zero1Engine

    config = deepspeed_config(recipe, sum(p.numel() for p in module.parameters()))
    if recipe.parallel.zero == 3:  # gather a block at a time, outside its compiled graph
        deepspeed.utils.set_z3_leaf_modules(module, [TransformerBlock])
        for block in module.modules():
            if isinstance(block, TransformerBlock):
                let_gathered_weights_go(block)
        partitioned_one_by_one(_allocated(module, like), DeepSpeedGroups(), config)
        module.to(like.device)  # the buffers, which the engine would now leave where they are
    elif not buckets:
        list(_allocated(module, like))
    kind = partial(Zero1Engine, buckets) if buckets else deepspeed.DeepSpeedEngine
    return start_engine(kind, module, optimizer, DeepSpeedGroups(), config)


def _allocated(module: nn.Module, like: Tensor) -> Iterator[nn.Parameter]:
    for parameter in module.parameters():
        parameter.data = like.new_zeros(parameter.shape)
        yield parameter


def deepspeed_config(recipe: Recipe, parameters: int) -> dict[str, Any]:
    parallel, bf16 = recipe.parallel, recipe.train.precision == "bf16"
    return {
        # Megatron's schedule runs the micro-batches, so to DeepSpeed each step() is one whole step.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": recipe.optimizer.clip_norm,
        "zero_optimization": {
            "stage": parallel.zero,
            "overlap_comm": False,
            "parameter_alignment": True,  # or cuBLAS and Inductor fall back, or copy
            "memory_efficient_linear": False,  # it replaces `F.linear` in the whole process, and breaks compiled graphs
            "reduce_bucket_size": min(parameters, REDUCE_BUCKET),
            "stage3_param_persistence_threshold": 8 * recipe.model.width,  # vectors stay whole
            "stage3_max_live_parameters": parameters // 8,
            "stage3_max_reuse_distance": parameters // 8,
            "stage3_prefetch_bucket_size": parameters // recipe.model.layers,
            **({"offload_optimizer": {"device": "cpu", "pin_memory": True}} if parallel.offload else {}),
        },
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on the host too, and needs no build
        "zero_allow_untested_optimizer": True,  # `optim.check_optimizer` has tested it
        "bf16": {"enabled": bf16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",  # it sums in the type that travels
        "timers": {"throughput": {"enabled": False}},  # it synchronises the device
    }


def let_gathered_weights_go(layer: nn.Module) -> None:
    """Lets ZeRO-3 free a layer's gathered weights between its forward and backward passes.

    Autograd would save views of them. The layer saves where to find them instead, once they are gathered again.
    """
    forward = layer.forward

    def unpack(saved: Any) -> Tensor:
        return saved if isinstance(saved, Tensor) else saved[0].detach().as_strided(*saved[1:])

    def forward_saving_references(*arguments: Any, **options: Any) -> Any:
        gathered = {parameter.data_ptr(): parameter for parameter in layer.parameters()}

        def pack(tensor: Tensor) -> Any:
            parameter = gathered.get(tensor.data_ptr())
            return tensor.detach() if parameter is None else (parameter, tensor.shape, tensor.stride())

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return forward(*arguments, **options)

    layer.forward = forward_saving_references
