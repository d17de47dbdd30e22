"""One rank of a training run. `deepspeed --module` and `torchrun -m` start this, and so does `did train`."""

import argparse
import sys

from did_megatron.console import status_after
from did_megatron.errors import InputError
from did_megatron.recipes.layouts import check_ranks
from did_megatron.signals import stop_requests
from did_megatron.training.origins import resolve_recipe


def run_rank(recipe_name: str, overrides: list[str]) -> int:
    """Trains, and returns the exit status."""
    with stop_requests() as request:
        # torch and Megatron take seconds to import. A signal is noted meanwhile, and a bad recipe refused between.
        from did_megatron.parallel.world import Rendezvous, as_rank, joined_world

        def work(ranks: Rendezvous) -> int:
            recipe = resolve_recipe(recipe_name, overrides)
            if recipe.parallel.processes not in (1, ranks.local_size):
                raise InputError(
                    f"parallel.processes={recipe.parallel.processes}, but the launcher started {ranks.local_size} "
                    "here; the key is for `did train`"
                )
            check_ranks(recipe, ranks.size, "the number that the launcher started")
            from did_megatron.training.loop import train
            from did_megatron.training.run import opened_run

            with (
                joined_world(ranks, recipe.run.device, recipe.parallel.timeout) as world,
                opened_run(recipe, world) as run,
            ):
                stop = train(run, request)
            if ranks.rank == 0 and not stop:
                print(f"trained {run.inputs.steps} steps in {recipe.run.dir}")
            return status_after(stop) if stop else 0

        return as_rank(work)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m did_megatron.train", description=__doc__)
    parser.add_argument("recipe", help="a shipped recipe's name or a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # launchers also set LOCAL_RANK
    arguments = parser.parse_intermixed_args()
    return run_rank(arguments.recipe, arguments.overrides)


if __name__ == "__main__":
    sys.exit(main())
