"""`did eval`: measures a model's likelihood bound, samples or tasks."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from did_megatron.errors import InputError
from did_megatron.evaluation import DEFAULT_JUDGE, DEFAULT_JUDGE_SIZE
from did_megatron.launchers.cli import options
from did_megatron.launchers.local import Node, run_local_ranks

if TYPE_CHECKING:
    from did_megatron.evaluation.evaluation import EvalRequest


def add_arguments(command: ArgumentParser) -> None:
    options.add_model(command)
    add_eval_options(command)


def run(arguments: Namespace) -> int:
    if arguments.processes > 1 and "WORLD_SIZE" not in os.environ:
        request_of(arguments)
        return run_local_ranks(arguments.processes, [str(__package__), *arguments.words], Node.only())

    from did_megatron.launchers.evaluating import measure
    from did_megatron.parallel.world import as_rank

    model = options.model_options(arguments)
    return as_rank(lambda ranks: measure(ranks, [request_of(arguments)], model, arguments.json, arguments.out))


def add_eval_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--data", metavar="DIR", help="prepared data: the likelihood bound on all of it")
    add("--convention", default="bound", choices=("bound", "paper"), help="paper: t from 0.001, and BOS is counted")
    add("--samples", type=int, metavar="N", help="the quality of N samples, beside that of --data")
    add("--judge", metavar="NAME", help=f"a causal model, or none (default: {DEFAULT_JUDGE}, {DEFAULT_JUDGE_SIZE})")
    tasks = "of lm-evaluation-harness, a task's YAML file, paper-perplexity, paper-downstream or paper-gsm8k"
    add("--tasks", nargs="+", action="extend", default=[], metavar="TASK[=FILE]", help=tasks)
    add("--limit", type=int, metavar="N", help="only each task's first N documents")
    add("--shots", type=int, metavar="N", help="examples in a task's prompt (default: the task's own)")
    add("--draws", type=int, metavar="K", help="corruptions of each sequence (default: 8; of a task's answer, 128)")
    add("--seed", type=int, default=0, metavar="S", help="(default: 0)")
    add("--out", type=Path, metavar="DIR", help="for the results (default: evaluations, in the run folder or here)")
    add("--json", action="store_true", help="print the results as JSON")
    options.add_processes(command)
    options.add_sampling(command, has_bans=False)


def request_of(arguments: Namespace) -> "EvalRequest":
    from did_megatron.evaluation.evaluation import EvalRequest
    from did_megatron.evaluation.task_names import parse_tasks

    if arguments.judge and arguments.samples is None:
        raise InputError("--judge goes with --samples")
    if arguments.device not in ("auto", "cpu", "cuda"):  # a launcher or a Slurm job may start several ranks
        raise InputError("--device must be auto, cpu or cuda")
    options.check_processes(arguments)
    return EvalRequest(
        data=arguments.data,
        as_paper=arguments.convention == "paper",
        samples=arguments.samples,
        judge=None if arguments.judge == "none" or not arguments.samples else arguments.judge or DEFAULT_JUDGE,
        tasks=parse_tasks(arguments.tasks),
        limit=arguments.limit,
        shots=arguments.shots,
        draws=arguments.draws,
        seed=arguments.seed,
        sampling=options.sampling_of(arguments) | ({"sampler": arguments.sampler} if arguments.sampler else {}),
    )
