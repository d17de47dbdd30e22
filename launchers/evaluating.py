"""`did eval`: its ranks, what it prints, and where its results go."""

import json
import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from did_megatron.launchers.local import Node, run_local_ranks
from did_megatron.launchers.options import DEFAULT_JUDGE, sampling_of

from did_megatron.checkpoints.weights import Weights, find_weights
from did_megatron.console import printable, say
from did_megatron.errors import InputError, describe
from did_megatron.evaluation.evaluation import Evaluation, Request
from did_megatron.evaluation.reports import FOLDER, Report, write_report
from did_megatron.evaluation.spreading import spread_over
from did_megatron.evaluation.task_names import parse_tasks
from did_megatron.generation.loaded import Loaded
from did_megatron.parallel.world import Rendezvous, as_rank, joined_world
from did_megatron.training.mlflow_store import send_evaluations_now

MAX_PROCESSES = 64
_HANG_SECONDS = 86_400  # a download may take hours


def request_of(arguments: Namespace) -> Request:
    if arguments.judge and arguments.samples is None:
        raise InputError("--judge goes with --samples")
    if not 1 <= arguments.processes <= MAX_PROCESSES:
        raise InputError(f"--processes must be from 1 to {MAX_PROCESSES}")
    return Request(
        data=arguments.data,
        as_paper=arguments.convention == "paper",
        samples=arguments.samples,
        judge=None if arguments.judge == "none" or not arguments.samples else arguments.judge or DEFAULT_JUDGE,
        tasks=parse_tasks(arguments.tasks),
        limit=arguments.limit,
        shots=arguments.shots,
        draws=arguments.draws,
        seed=arguments.seed,
        sampling=sampling_of(arguments),
    )


def evaluate(arguments: Namespace) -> int:
    if arguments.processes > 1 and "WORLD_SIZE" not in os.environ:
        request_of(arguments)
        return run_local_ranks(arguments.processes, ["did_megatron.launchers.cli", *arguments.words], Node.only())

    return as_rank(lambda ranks: measure(ranks, [request_of(arguments)], arguments))


def measure(ranks: Rendezvous, requests: list[Request], arguments: Namespace) -> int:
    with joined_world(ranks, arguments.device, _HANG_SECONDS) as world:
        world.watchdog.end_startup()
        with world.together():
            weights = find_weights(arguments.model, arguments.weights)
        weights = world.share(weights)[0]  # a run may have saved again between two ranks' looks
        with world.together():
            model = Loaded.of(weights, world.device, arguments.compile)
            report_line = say if world.is_main else lambda line: None
            report_line(f"{weights.folder}: step {weights.progress.step:,}, {weights.kind} weights")
        for request in requests:
            with world.together():
                evaluation = Evaluation(request, weights, model, spread_over(world), report_line)
            report = evaluation.run()
            with world.together():
                if world.is_main:
                    print(json.dumps(report) if arguments.json else printable("\n".join(_lines(report))), flush=True)
                    _keep(report, evaluation.attachments, weights, arguments.out)
    return 0


def _keep(report: Report, attachments: dict[str, bytes], weights: Weights, out: Path | None) -> None:
    if out or not weights.run_dir:
        say(f"wrote {write_report((out or Path(FOLDER)).expanduser(), report, attachments)}")
    if weights.run_dir:
        try:
            say(f"wrote {write_report(weights.run_dir / FOLDER, report, attachments)}")
        except OSError as error:  # the run may be someone else's
            say(f"warning: the results are not kept in the run: {describe(error)}. --out names another folder")
            return
        send_evaluations_now(weights.run_dir, weights.recipe, weights.run_id or "", say)


def _lines(report: Report) -> Iterator[str]:
    if "nats_per_token" in report:
        what = "in the paper's convention" if report["settings"]["as_paper"] else "an upper bound"
        yield f"likelihood, {what}"
        yield from _table(
            {key: report[key] for key in ("nats_per_token", "stderr", "perplexity", "bits_per_byte", "tokens")}
        )
    judged = f", judged by {judge}" if (judge := report["settings"]["judge"]) else ""
    sections = {f"samples{judged}": report.get("samples"), "real text, for comparison": report.get("data")}
    for title, figures in (sections | report.get("tasks", {})).items():
        if figures:
            yield title
            yield from _table(figures)


def _table(figures: dict[str, float | None]) -> Iterator[str]:
    for name, value in figures.items():
        if value is not None and not name.endswith("stderr"):
            form = (
                "," if isinstance(value, int) else ".4f" if abs(value) < 10 else ",.1f" if abs(value) < 1e6 else ".3g"
            )
            error = figures.get("stderr" if name == "nats_per_token" else f"{name}_stderr")
            yield f"  {name:<24} {value:{form}}" + ("" if error is None else f" ± {error:{form}}")
