"""`did submit`: queues a run or a sweep on Slurm."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import NoReturn

from did_megatron.console import say
from did_megatron.errors import InputError
from did_megatron.launchers.cli.eval import add_eval_options, request_of
from did_megatron.launchers.cli.options import PROFILES, add_recipe
from did_megatron.launchers.slurm.cluster import take_cluster
from did_megatron.launchers.slurm.sweeps import sweep_overrides
from did_megatron.recipes.places import check_local
from did_megatron.recipes.plugins import trust_flag


def add_arguments(command: ArgumentParser) -> None:
    add_recipe(command, "cluster.nodes=2")
    add = command.add_argument
    add("--cluster", default="one-node", metavar="PROFILE", help=f"{PROFILES} (default: one-node)")
    add("--sweep", action="append", default=[], metavar="key=a,b", help="queue a run for each value; repeatable")
    add("--eval", metavar="OPTIONS", help="run `did eval` on each kept checkpoint, as in --eval='--data DIR'")
    add("--dry-run", action="store_true", help="check everything, and print all that would run")


def run(arguments: Namespace) -> None:
    from did_megatron.launchers.slurm.evaluations import evaluation_scripts
    from did_megatron.launchers.slurm.submit import fitted_to, submit_runs
    from did_megatron.training.inputs import Inputs
    from did_megatron.training.origins import mirror_in, read_in_place, resolve_recipe
    from did_megatron.training.start import expected_start

    cluster, overrides = take_cluster(arguments.cluster, arguments.overrides)
    values = read_in_place(arguments.recipe, overrides).values
    run_dir = values["run.dir"]
    check_local("run.dir", run_dir)  # an absolute path would no longer look like a URL
    folder = Path(run_dir).expanduser().absolute()
    starts = []
    for swept in sweep_overrides(arguments.sweep, folder, mirror_in(values)) if arguments.sweep else [[]]:
        recipe = fitted_to(cluster, resolve_recipe(arguments.recipe, [*overrides, *swept], trust=arguments.trust))
        start = expected_start(Inputs.open(recipe))
        if start.is_complete:
            say(f"{recipe.run.dir} is already complete; raise train.{start.inputs.schedule.unit} to go on")
        else:
            starts.append(start)
    if not starts:
        return
    files: dict[Path, str] = {}
    if arguments.eval is not None:  # checked now, so that a mistake does not first show in a job a week from now
        words, options = _parse_eval(arguments.eval)
        request = request_of(options)
        for inputs in (start.inputs for start in starts):
            recipe = inputs.recipe
            request.open_data(recipe, inputs.train.tokenizer, say)
            flags = [f"--processes={recipe.parallel.processes}", f"--device={recipe.run.device}", *trust_flag(recipe)]
            command = f'-m did_megatron.launchers.cli eval "$1" {shlex.join(flags + words)}'
            files |= evaluation_scripts(command, recipe.checkpoint.keep_every or inputs.steps, inputs, cluster)
        request.fetch(with_weights=not arguments.dry_run)
    submit_runs(folder, starts, cluster, files, arguments.dry_run)


class _EvalParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"--eval: {message}")


def _parse_eval(text: str) -> tuple[list[str], Namespace]:
    parser = _EvalParser(add_help=False, allow_abbrev=False)
    add_eval_options(parser)
    parser.add_argument("--weights", choices=("auto", "ema", "raw"))
    try:
        words = shlex.split(text)
    except ValueError as error:
        parser.error(str(error))
    return words, parser.parse_args(words)
