"""One rank of an evaluation, for `did eval` or a study: what it prints, and where its results go."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from did_megatron.checkpoints.weights import Weights
from did_megatron.console import printable, say
from did_megatron.errors import InputError, describe
from did_megatron.evaluation.evaluation import EvalRequest, Evaluation
from did_megatron.evaluation.parallel_map import HANG_SECONDS, map_over_ranks, shared_weights
from did_megatron.evaluation.reports import FOLDER, Report, named_apart, write_report
from did_megatron.generation.inference import InferenceModel
from did_megatron.outputs import run_owning
from did_megatron.parallel.world import Rendezvous, joined_world
from did_megatron.training.trackers.mlflow_store import send_evaluations_now


class EvalOptions(NamedTuple):
    """Which model to evaluate, on what, and how to report."""

    model: str | Path
    weights: str = "auto"
    trust: bool = False
    device: str = "auto"
    compile: bool = False
    json: bool = False
    out: Path | None = None


def measure(ranks: Rendezvous, requests: list[EvalRequest], options: EvalOptions) -> int:
    with joined_world(ranks, options.device, HANG_SECONDS) as world:
        weights = shared_weights(world, options.model, options.weights, options.trust)
        with world.together():
            if world.is_main and (folder := _folder_outside_run(weights, options.out)):
                _check_folder(folder)
            model = InferenceModel.of(weights, world.device, options.compile)
            report_line = say if world.is_main else lambda line: None
            report_line(f"{weights.folder}: step {weights.progress.step:,}, {weights.kind} weights")
        for request in requests:
            with world.together():
                evaluation = Evaluation(request, weights, model, map_over_ranks(world), report_line)
            report = evaluation.run()
            with world.together():
                if world.is_main:
                    print(json.dumps(report) if options.json else printable("\n".join(_lines(report))), flush=True)
                    _keep(report, evaluation.attachments, weights, options.out)
    return 0


def _folder_outside_run(weights: Weights, out: Path | None) -> Path | None:
    """Where the results go besides the folder of the model's run, if anywhere."""
    if not weights.run_dir:
        return out or Path(FOLDER)
    return out if out and out.resolve() != (weights.run_dir / FOLDER).resolve() else None


def _check_folder(folder: Path) -> None:
    """Refuses, before any work, a folder that cannot take the results or that is a run's own."""
    real, advice = folder.resolve(), "--out names another folder"
    nearest = next(path for path in (real, *real.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"the results cannot go into {folder}: {nearest} is no folder that can be written. {advice}")
    if run := run_owning(real):
        raise InputError(f"the results cannot go into {folder}, which belongs to the run {run}. {advice}")


def _keep(report: Report, attachments: dict[str, bytes], weights: Weights, out: Path | None) -> None:
    if folder := _folder_outside_run(weights, out):
        say(f"wrote {write_report(folder, named_apart(folder, report), attachments)}")
    if weights.run_dir:
        try:
            say(f"wrote {write_report(weights.run_dir / FOLDER, report, attachments)}")
        except OSError as error:  # the run may be someone else's
            say(f"warning: the results are not kept in the run: {describe(error)}. --out names another folder")
            return
        send_evaluations_now(weights.run_dir, weights.recipe, weights.run_id or "", say)


def _lines(report: Report) -> Iterator[str]:
    if "nats_per_token" in report:
        what = (
            "in the paper's convention"
            if report["settings"]["as_paper"]
            else "exact"
            if report["exact"]
            else "an upper bound"
        )
        yield f"likelihood, {what}"
        yield from _table(
            {key: report[key] for key in ("nats_per_token", "stderr", "perplexity", "bits_per_byte", "tokens")}
        )
    judged = f", judged by {judge}" if (judge := report["settings"]["judge"]) else ""
    sections = {f"samples{judged}": report.get("samples"), "real text, for comparison": report.get("data")}
    for title, metrics in (sections | report.get("tasks", {})).items():
        if metrics:
            yield title
            yield from _table(metrics)


def _table(metrics: dict[str, float | None]) -> Iterator[str]:
    for name, value in metrics.items():
        if value is not None and not name.endswith("stderr"):
            form = (
                "," if isinstance(value, int) else ".4f" if abs(value) < 10 else ",.1f" if abs(value) < 1e6 else ".3g"
            )
            error = metrics.get("stderr" if name == "nats_per_token" else f"{name}_stderr")
            yield f"  {name:<24} {value:{form}}" + ("" if error is None else f" ± {error:{form}}")
