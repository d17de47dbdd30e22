"""The part that runs two ranks: on two GPUs, on one if NCCL allows, or on the CPU. As a module, it is one of them."""

import itertools
import os
import signal
import sys

import torch
import torch.distributed as dist

from did_megatron.console import status_after
from did_megatron.launchers.doctor.acceptance.findings import Assignment
from did_megatron.launchers.doctor.recipe import doctor_recipe
from did_megatron.launchers.local import Node, run_local_ranks
from did_megatron.parallel.world import Rendezvous, as_rank, joined_world

_MEETING_SECONDS = 60
_REFUSED = "refused"  # a file
_LAYOUTS: list[dict[str, int | str]] = [
    {},
    {"tp": 2, "sequence": True},
    {"zero": 3},
    {"pp": 2},
    {"optimizer.name": "muon"},
]


def _share_a_gpu(assignment: Assignment) -> bool:
    return assignment.on_gpu and torch.cuda.device_count() == 1


def two_ranks(assignment: Assignment) -> None:
    status = run_local_ranks(2, [__name__, assignment.model_dump_json()], Node.only())
    # Only NCCL's own refusal, or its hang at the first collective, is an excuse. Any other end is a crash.
    is_refused = (assignment.work / _REFUSED).exists() or status == status_after(signal.SIGALRM)
    if _share_a_gpu(assignment) and is_refused:
        assignment.skip("two NCCL ranks could not share the one GPU, so no layout was tried")
    elif status:
        assignment.report(False, f"the ranks ended with status {status}")


def _work(assignment: Assignment, ranks: Rendezvous) -> int:
    from did_megatron.launchers.doctor.distributed import compare_layouts, reductions

    recipe = doctor_recipe(assignment.overrides, ranks.size)
    with joined_world(ranks, recipe.run.device, recipe.parallel.timeout) as world:
        signal.alarm(_MEETING_SECONDS)
        try:
            has_met = world.largest(world.rank) == 1
        except dist.DistBackendError:
            (assignment.work / _REFUSED).touch()
            raise
        signal.alarm(0)
        if world.is_main:
            assignment.report(
                has_met, f"they meet over {dist.get_backend()}{', on one GPU' * _share_a_gpu(assignment)}"
            )
        for passed, text in itertools.chain(reductions(recipe, world), compare_layouts(recipe, world, _LAYOUTS)):
            if world.is_main:
                assignment.report(passed, text)
    return 0


if __name__ == "__main__":
    given = Assignment.model_validate_json(sys.argv[1])
    if _share_a_gpu(given):
        # NCCL refuses two ranks on one GPU of a host, so each claims a host of its own, reached over the loopback.
        os.environ |= {"NCCL_HOSTID": f"did-{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    sys.exit(as_rank(lambda ranks: _work(given, ranks)))
