"""A program that trains one size of a ladder, trunk first, and rewrites the ladder's report. It takes a recipe."""

import gc
import os
import sys
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from did_megatron.console import status_after
from did_megatron.launchers.local import Node, run_local_ranks
from did_megatron.parallel.world import Rendezvous, as_rank
from did_megatron.scaling_laws.ladder import LadderPlan
from did_megatron.scaling_laws.report import write_report
from did_megatron.signals import StopRequest, stop_requests
from did_megatron.train import train_rank
from did_megatron.training.origins import resolve_recipe

MODULE = "did_megatron.launchers.studies.rung"
PLAN_FILE = "ladder-plan.json"
# A shell command that names the latest checkpoint of the trunk in `$run` or of a branch, so a job's progress shows.
NEWEST_CHECKPOINT = (
    """ls -dt "$run"{,-steps*}/checkpoints/step-* 2>/dev/null | head -n 1 | grep -o '[^/]*/checkpoints/[^/]*$'"""
)


class RungPlan(BaseModel):
    """What follows a trunk."""

    branches: list[Path]  # their recipes
    ladder: LadderPlan


def _train(path: Path, trust: bool, request: StopRequest, ranks: Rendezvous) -> int:
    stop = train_rank(resolve_recipe(str(path), trust=trust), ranks, request)
    return status_after(stop) if stop else 0


def main(trunk_recipe: Path, trust: bool) -> int:
    trunk = resolve_recipe(str(trunk_recipe), trust=trust)
    if trunk.parallel.processes > 1 and "WORLD_SIZE" not in os.environ:
        return run_local_ranks(trunk.parallel.processes, [MODULE, *sys.argv[1:]], Node.only())
    folder = Path(trunk.run.dir).expanduser()
    plan = RungPlan.model_validate_json((folder / PLAN_FILE).read_bytes())
    with stop_requests() as request:
        from did_megatron.parallel.mesh import forget_groups

        for path in (trunk_recipe, *plan.branches):
            if status := as_rank(partial(_train, path, trust, request)):
                return status
            forget_groups()
            gc.collect()  # the engine has reference cycles
    if os.environ.get("RANK", "0") == "0":
        write_report(folder.parent, plan.ladder)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), "--trust" in sys.argv[2:]))
