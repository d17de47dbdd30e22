"""`did train`: trains or resumes a run, in this process or in ranks that it starts."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.launchers.cli.options import add_recipe


def add_arguments(command: ArgumentParser) -> None:
    add_recipe(command)


def run(arguments: Namespace) -> int:
    # On a CPU, oneDNN and PyTorch each keep 1,024 shapes of product, in gigabytes. A pack's shapes seldom come again.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "128")
    # Under another launcher this process is already one of the ranks.
    if "WORLD_SIZE" not in os.environ:
        from did_megatron.launchers.local import Node, run_local_ranks
        from did_megatron.recipes.constraints import check_processes, check_ranks
        from did_megatron.recipes.plugins import trust_flag
        from did_megatron.training.origins import resolve_recipe
        from did_megatron.training.run_folder import tidy_after_ranks

        recipe = resolve_recipe(arguments.recipe, arguments.overrides, trust=arguments.trust)
        check_ranks(recipe, processes := recipe.parallel.processes, "parallel.processes")
        check_processes(recipe)
        if processes > 1:
            command = ["did_megatron.train", *trust_flag(recipe), arguments.recipe, *arguments.overrides]
            status = run_local_ranks(processes, command, Node.only())
            tidy_after_ranks(Path(recipe.run.dir).expanduser())
            return status

    from did_megatron.train import run_rank

    return run_rank(arguments.recipe, arguments.overrides, arguments.trust)
