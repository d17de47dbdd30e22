"""A linear map whose three products are in FP8, by torchao, with one scale for each tensor. Importing it needs torchao.

Inputs and weights are rounded to e4m3, and gradients to e5m2. Each scale comes from the tensor at hand, so there is no
state for a checkpoint to hold.
"""

import logging

from torch import Tensor, nn

# torchao reports each of its own CUDA libraries that does not load, and this needs none of them.
logging.getLogger("torchao").setLevel(logging.ERROR)

from torchao.float8 import Float8LinearConfig, convert_to_float8_training  # noqa: E402
from torchao.float8.float8_linear import matmul_with_hp_or_float8_args  # noqa: E402


def _settings(emulate: bool) -> tuple[object, object]:
    """What torchao's own linear would pass to its product. That module cannot replace Megatron's."""
    converted = convert_to_float8_training(nn.Linear(1, 1, device="meta"), config=Float8LinearConfig(emulate=emulate))
    return converted.linear_mm_config, converted.config


_SETTINGS = {"on": _settings(emulate=False), "emulated": _settings(emulate=True)}


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None, mode: str) -> Tensor:
    """[rows, inputs] to [rows, outputs]. `emulated` rounds as `on` does, and then multiplies in fp32."""
    result = matmul_with_hp_or_float8_args.apply(x, weight.t(), *_SETTINGS[mode])
    return result if bias is None else result + bias
