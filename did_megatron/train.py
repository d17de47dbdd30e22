"""One rank of a training run. `deepspeed --module` and `torchrun -m` start this, and so does `did train`."""

import argparse
import sys

from data_pipeline.errors import InputError
from did_megatron.console import INPUT_ERROR_STATUS, INTERRUPTED_STATUS
from did_megatron.parallel.world import Rendezvous, joined_world
from did_megatron.recipes.loading import load_recipe


def run_rank(recipe_name: str, overrides: list[str]) -> int:
    """Trains, and returns the exit status."""
    ranks = Rendezvous.alone()
    try:
        ranks = Rendezvous.from_launcher()
        recipe = load_recipe(recipe_name, overrides)
        if recipe.parallel.processes not in (1, ranks.local_size):
            raise InputError(
                f"parallel.processes={recipe.parallel.processes}, but the launcher started {ranks.local_size} here; "
                "the key is for `did train`"
            )
        # Megatron takes seconds to import, so a bad recipe is refused first.
        from did_megatron.training.loop import train
        from did_megatron.training.run import opened_run

        with joined_world(ranks, recipe.run.device) as world, opened_run(recipe, world) as run:
            train(run)
    except (InputError, OSError) as error:
        ranks.report_once(error)
        return INPUT_ERROR_STATUS
    except KeyboardInterrupt:
        if ranks.rank == 0:
            print("interrupted; the same command resumes from the last checkpoint", file=sys.stderr)
        return INTERRUPTED_STATUS
    if ranks.rank == 0:
        print(f"trained {recipe.train.steps} steps in {run.folder}")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m did_megatron.train", description=__doc__)
    parser.add_argument("recipe", help="a shipped recipe's name or a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # launchers also set LOCAL_RANK
    arguments = parser.parse_intermixed_args()
    return run_rank(arguments.recipe, arguments.overrides)


if __name__ == "__main__":
    sys.exit(main())
