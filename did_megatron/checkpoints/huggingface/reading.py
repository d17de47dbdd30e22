"""Shows a transformers model's tensors as shards of ours. They are mapped, so only what is then copied is read."""

from collections.abc import Container, Iterator, Sequence

from safetensors import safe_open
from torch import Tensor

from did_megatron.checkpoints.huggingface.family import TensorRule
from did_megatron.checkpoints.huggingface.source import StoredTensor
from did_megatron.recipes.schema import ModelSettings
from did_megatron.tensor_shards import TensorShard


def mapped_shards(
    tensors: Sequence[StoredTensor], model: ModelSettings, names: Container[str]
) -> Iterator[TensorShard]:
    for tensor in tensors:
        if tensor.rule.ours in names:
            # A mapping for each tensor, so that the pages that were read are let go before the next.
            with safe_open(tensor.path, "pt") as file:
                yield from _as_ours(file.get_tensor(tensor.key), tensor.rule, model)


def _as_ours(values: Tensor, rule: TensorRule, model: ModelSettings) -> Iterator[TensorShard]:
    values = values[:, None] if values.dim() == 1 else values.T if rule.is_transposed else values
    if not rule.qkv:
        yield TensorShard(rule.ours, 0, 0, values)
        return
    # They keep all queries together, then the keys, then the values. Ours go group by group.
    size, groups = model.head_size, model.query_groups
    queries = model.heads // groups * size
    heights, starts = {"q": queries, "k": size, "v": size}, {"q": 0, "k": queries, "v": queries + size}
    for kind, rows in zip(rule.qkv, values.split([groups * heights[kind] for kind in rule.qkv]), strict=True):
        for group, part in enumerate(rows.split(heights[kind])):
            yield TensorShard(rule.ours, group * (queries + 2 * size) + starts[kind], 0, part)
