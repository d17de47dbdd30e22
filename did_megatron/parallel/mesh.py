"""The mesh: a rank's place among the data-, tensor- and pipeline-parallel ranks, and the groups that it belongs to."""

import functools
import math
from dataclasses import dataclass

import torch
import torch.distributed as dist

from did_megatron.parallel.compat.megatron import parallel_state, run_megatron_on
from did_megatron.parallel.model_stage import StageSpec
from did_megatron.parallel.tensor_parallel import TensorParallel
from did_megatron.parallel.world import World, collective_timeout
from did_megatron.recipes.schema import ParallelSettings


@dataclass(frozen=True)
class DataGroups:
    """The ranks that hold the same weights. Their numbers in `everyone` run through one node, and then the next."""

    everyone: dist.ProcessGroup
    levels: tuple[dist.ProcessGroup, ...]  # the ranks of this node, and one from each node; or just everyone


@functools.lru_cache(maxsize=1)
def _make_groups(_everyone: object, tp: int, pp: int, virtual_stages: int, timeout: float, node: int) -> DataGroups:
    """Makes the process groups. It is cached, since making them again would destroy groups that an engine uses."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tp,
        pp,
        virtual_stages if virtual_stages > 1 else None,
        distributed_timeout_minutes=math.ceil(collective_timeout(timeout).total_seconds() / 60),
        create_gloo_process_groups=False,
    )
    data = parallel_state.get_data_parallel_group()
    on_one_node = math.gcd(data.size(), node // tp)
    if on_one_node in (1, data.size()):
        return DataGroups(data, (data,))
    # In Megatron's order: [pp, tp, nodes, data ranks of a node].
    ranks = torch.arange(dist.get_world_size()).view(pp, -1, on_one_node, tp).movedim(-1, 1)
    levels = (
        dist.new_subgroups_by_enumeration(level.flatten(0, 2).tolist(), collective_timeout(timeout))[0]
        for level in (ranks, ranks.mT)
    )
    return DataGroups(data, tuple(levels))


def forget_groups() -> None:
    """Frees the process groups of a world that has ended. Each has its own threads and sockets."""
    parallel_state.destroy_model_parallel()
    _make_groups.cache_clear()


@dataclass(frozen=True)
class Mesh:
    """This rank's share of the data and of the model. The defaults describe one process with no process group."""

    settings: ParallelSettings
    stages: tuple[StageSpec, ...] = (StageSpec(),)  # the parts of the model that this rank holds
    dp_rank: int = 0
    dp_size: int = 1
    data: DataGroups | None = None

    @classmethod
    def start(cls, settings: ParallelSettings, world: World) -> "Mesh":
        """Sets up the groups, which ends any earlier mesh of another shape. All ranks must call it."""
        run_megatron_on(world.device)
        node = world.largest(world.local_size)  # all ranks must make the same groups
        data = _make_groups(dist.group.WORLD, settings.tp, settings.pp, settings.virtual_stages, settings.timeout, node)
        tp = TensorParallel()
        if settings.tp > 1:
            group = parallel_state.get_tensor_model_parallel_group()
            tp = TensorParallel(group=group, rank=group.rank(), size=settings.tp, sequence_parallel=settings.sequence)
        pp_rank = parallel_state.get_pipeline_model_parallel_rank()
        count = settings.pp * settings.virtual_stages
        stages = tuple(StageSpec(tp, index, count, settings.pp) for index in range(pp_rank, count, settings.pp))
        return cls(settings, stages, data.everyone.rank(), data.everyone.size(), data)

    @property
    def tp(self) -> TensorParallel:
        return self.stages[0].tp

    @property
    def pipeline_ends(self) -> dist.ProcessGroup:
        """This rank and its partner at the pipeline's other end."""
        return parallel_state.get_embedding_group()

    @property
    def stage_ranks(self) -> dist.ProcessGroup:
        """The ranks that share this one's layers."""
        if self.settings.tp == 1:
            return parallel_state.get_data_parallel_group()
        return parallel_state.get_tensor_and_data_parallel_group()

    @property
    def reports(self) -> bool:
        """Whether this rank reports its sequences' loss. Exactly one of the ranks that share those sequences does."""
        return self.stages[-1].is_last and self.tp.rank == 0

    @property
    def holds_whole_model(self) -> bool:
        return self.settings.tp == self.settings.pp == 1 and self.settings.zero < 3

    @property
    def dropout_key(self) -> str:
        """A key for dropout's seed. It is the same on ranks that repeat each other's work."""
        return f"{self.dp_rank}/{self.stages[0].index}/{self.tp.rank if self.tp.sequence_parallel else 0}"

    # The mesh is also DeepSpeed's `mpu`. Its model-parallel group is TP x PP and its model-parallel rank is the TP
    # rank, so that the gradient's norm counts each replicated weight once.
    get_data_parallel_group = staticmethod(parallel_state.get_data_parallel_group)
    get_data_parallel_rank = staticmethod(parallel_state.get_data_parallel_rank)
    get_data_parallel_world_size = staticmethod(parallel_state.get_data_parallel_world_size)
    get_model_parallel_group = staticmethod(parallel_state.get_model_parallel_group)
    get_model_parallel_rank = staticmethod(parallel_state.get_tensor_model_parallel_rank)

    def get_model_parallel_world_size(self) -> int:
        return self.settings.tp * self.settings.pp
