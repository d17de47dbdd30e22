"""One rank of a training run. `deepspeed --module` and `torchrun -m` start this, and so do `did train` and `fit`."""

import argparse
import sys
from typing import TYPE_CHECKING

from did_megatron.console import status_after
from did_megatron.errors import InputError
from did_megatron.recipes.constraints import check_ranks
from did_megatron.recipes.schema import Recipe
from did_megatron.signals import StopRequest, stop_requests
from did_megatron.training.origins import resolve_recipe

if TYPE_CHECKING:
    from did_megatron.parallel.world import Rendezvous


def train_rank(recipe: Recipe, ranks: "Rendezvous", request: StopRequest, owns_process: bool = True) -> int:
    """Trains as one of these ranks. Returns the signal that stopped the run before its end, or 0."""
    if recipe.parallel.processes not in (1, ranks.local_size):
        raise InputError(
            f"parallel.processes={recipe.parallel.processes}, but the launcher started {ranks.local_size} "
            "here; the key is for `did train`"
        )
    check_ranks(recipe, ranks.size, "the number that the launcher started")
    from did_megatron.diagnostics.kernel_check import check_fast_path
    from did_megatron.parallel.world import joined_world
    from did_megatron.training.loop import train
    from did_megatron.training.run import opened_run

    with (
        joined_world(ranks, recipe.run.device, recipe.parallel.timeout, owns_process) as world,
        opened_run(recipe, world, request) as run,
    ):
        stop = train(run, check_fast_path)
    if ranks.rank == 0 and not stop:
        print(f"trained {run.inputs.steps} steps in {recipe.run.dir}")
    return stop


def run_rank(recipe_name: str, overrides: list[str], trust: bool) -> int:
    """Trains, and returns the exit status."""
    with stop_requests() as request:
        # torch takes seconds to import, so signals are caught first. Megatron is imported once the recipe has passed.
        from did_megatron.parallel.world import as_rank

        def work(ranks: "Rendezvous") -> int:
            stop = train_rank(resolve_recipe(recipe_name, overrides, trust=trust), ranks, request)
            return status_after(stop) if stop else 0

        return as_rank(work)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m did_megatron.train", description=__doc__)
    parser.add_argument("recipe", help="a shipped recipe's name or a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--trust", action="store_true", help="import the outside code that the recipe's file names")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # launchers also set LOCAL_RANK
    arguments = parser.parse_intermixed_args()
    return run_rank(arguments.recipe, arguments.overrides, arguments.trust)


if __name__ == "__main__":
    sys.exit(main())
