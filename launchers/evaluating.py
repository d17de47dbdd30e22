"""One rank of an evaluation, for `did eval` or a study: what it prints, and where its results go."""

import hashlib
import json
import os
from pathlib import Path

from did_megatron.checkpoints.weights import Weights
from did_megatron.console import printable, say
from did_megatron.errors import InputError, describe
from did_megatron.evaluation.evaluation import EvalRequest, evaluate
from did_megatron.evaluation.reports import FOLDER, Attachments, Report, read_report, report_path, write_report
from did_megatron.evaluation.workers import ModelOptions, joined_worker, together
from did_megatron.outputs import run_owning
from did_megatron.parallel.world import Rendezvous
from did_megatron.training.trackers.mlflow_store import send_evaluations_now


def measure(
    ranks: Rendezvous, requests: list[EvalRequest], model: ModelOptions, as_json: bool = False, out: Path | None = None
) -> int:
    if any(request.sampling.get("sampler") != model.sampler for request in requests):  # a study's come from a file
        raise InputError("only --sampler can name a sampler")
    with joined_worker(ranks, model) as worker:
        weights = worker.weights
        with together(worker.world):
            folder = _folder_outside_run(weights, out) if worker.is_main else None
        worker.say(f"{weights.folder}: step {weights.progress.step:,}, {weights.kind} weights")
        for request in requests:
            report, attachments = evaluate(request, worker)
            with together(worker.world):
                if worker.is_main:
                    print(json.dumps(report) if as_json else _summary(report), flush=True)
                    _save(report, attachments, weights, folder)
    return 0


def _folder_outside_run(weights: Weights, out: Path | None) -> Path | None:
    """Where the results go besides the model's run, if anywhere. A bad folder is refused before any work."""
    if weights.run_dir and (not out or out.resolve() == (weights.run_dir / FOLDER).resolve()):
        return None
    folder = (out or Path(FOLDER)).resolve()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"the results cannot go into {folder}, since {nearest} is not a writable folder. See --out")
    if run := run_owning(folder):
        raise InputError(f"the results cannot go into {folder}, which belongs to the run {run}. See --out")
    return folder


def _save(report: Report, attachments: Attachments, weights: Weights, folder: Path | None) -> None:
    if folder:
        name = report["name"]
        owner = report["run_id"] or report["model"]
        earlier = read_report(report_path(folder, name, report["step"]))
        if earlier and (earlier.get("run_id") or earlier.get("model")) != owner:  # another model's report stays
            name += f"-{hashlib.sha256(os.fsencode(owner)).hexdigest()[:6]}"
        say(f"wrote {write_report(folder, report | {'name': name}, attachments)}")
    if weights.run_dir:
        try:
            say(f"wrote {write_report(weights.run_dir / FOLDER, report, attachments)}")
        except OSError as error:  # the run may be someone else's
            say(f"warning: the results are not kept in the run: {describe(error)}. --out names another folder")
            return
        send_evaluations_now(weights.run_dir, weights.recipe, weights.run_id or "", say)


def _summary(report: Report) -> str:
    settings = report["settings"]
    kind = "in the paper's convention" if settings["as_paper"] else "exact" if report.get("exact") else "an upper bound"
    likelihood = ("nats_per_token", "stderr", "perplexity", "bits_per_byte", "tokens")
    sections = {
        f"likelihood, {kind}": {key: report[key] for key in likelihood if key in report},
        f"samples, judged by {settings['judge']}" if settings["judge"] else "samples": report.get("samples", {}),
        "real text, for comparison": report.get("data", {}),
    }
    lines = [f"sampler {settings['sampling']['sampler']}"] if "sampler" in settings["sampling"] else []
    for title, metrics in (sections | report.get("tasks", {})).items():
        lines += [title] if metrics else []
        for name, value in metrics.items():
            if value is not None and not name.endswith("stderr"):
                error = metrics.get("stderr" if name == "nats_per_token" else f"{name}_stderr")
                form = "," if isinstance(value, int) else ".4f" if value < 10 else ",.1f" if value < 1e6 else ".3g"
                lines.append(f"  {name:<24} {value:{form}}" + ("" if error is None else f" ± {error:{form}}"))
    return printable("\n".join(lines))
