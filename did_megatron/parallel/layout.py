"""A rank's place among the data-, tensor- and pipeline-parallel groups."""

import functools
import math
from dataclasses import dataclass

import torch.distributed as dist

from did_megatron.parallel.layers import Part, TensorParallel
from did_megatron.parallel.megatron import parallel_state, run_megatron_on
from did_megatron.parallel.world import World, collective_timeout
from did_megatron.recipes.schema import ParallelSettings


@functools.lru_cache(maxsize=1)
def _make_groups(_everyone: object, tp: int, pp: int, chunks: int, timeout: float) -> None:
    """Not again if they are the same: Megatron would destroy those that another engine of this process still uses."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tp,
        pp,
        chunks if chunks > 1 else None,
        distributed_timeout_minutes=math.ceil(collective_timeout(timeout).total_seconds() / 60),
        create_gloo_process_groups=False,
    )


@dataclass(frozen=True)
class Layout:
    settings: ParallelSettings
    dp_rank: int
    dp_size: int
    parts: list[Part]  # what this rank holds of the model

    @classmethod
    def start(cls, settings: ParallelSettings, world: World) -> "Layout":
        """All ranks must call it. It ends any earlier layout that has other groups."""
        run_megatron_on(world.device)
        _make_groups(dist.group.WORLD, settings.tp, settings.pp, settings.chunks, settings.timeout)
        tp = TensorParallel()
        if settings.tp > 1:
            group = parallel_state.get_tensor_model_parallel_group()
            tp = TensorParallel(group, group.rank(), group.size(), settings.splits_tokens)
        stage = parallel_state.get_pipeline_model_parallel_rank()
        parts = [Part(tp, stage, settings.pp, chunk, settings.chunks) for chunk in range(settings.chunks)]
        data = parallel_state.get_data_parallel_group()
        return cls(settings, data.rank(), data.size(), parts)

    @property
    def tp(self) -> TensorParallel:
        return self.parts[0].tp

    @property
    def reports(self) -> bool:
        """True on one of the ranks that work on the same sequences, and one that sees their loss."""
        return self.parts[-1].is_last and self.tp.rank == 0

    @property
    def holds_whole_model(self) -> bool:
        return self.settings.tp == self.settings.pp == 1 and self.settings.zero < 3

    @property
    def dropout_key(self) -> str:
        """Ranks that repeat each other's work must draw the same masks."""
        return f"{self.dp_rank}/{self.parts[0].pp_rank}/{self.tp.rank if self.tp.splits_tokens else 0}"


class DeepSpeedGroups:
    """DeepSpeed's `mpu`. Its model-parallel group is TP x PP and its model-parallel rank is the TP rank,
    so that the gradient's norm counts each replicated weight once."""

    get_data_parallel_group = staticmethod(parallel_state.get_data_parallel_group)
    get_data_parallel_rank = staticmethod(parallel_state.get_data_parallel_rank)
    get_data_parallel_world_size = staticmethod(parallel_state.get_data_parallel_world_size)
    get_model_parallel_group = staticmethod(parallel_state.get_model_parallel_group)
    get_model_parallel_rank = staticmethod(parallel_state.get_tensor_model_parallel_rank)

    @staticmethod
    def get_model_parallel_world_size() -> int:
        return parallel_state.get_model_parallel_group().size()
