"""An export's README.md: what the model is, how to open it, and what its run recorded. It names no path."""

import json
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from did_megatron.checkpoints.weights import ExportInfo, Weights, is_hub_name
from did_megatron.data_pipeline.locations import parse_mix
from did_megatron.evaluation.reports import FOLDER, metrics_in, read_report, report_path
from did_megatron.objectives.base import Objective
from did_megatron.recipes.plugins import is_outside
from did_megatron.recipes.schema import Recipe
from did_megatron.training.run_folder import holds_run, read_metrics

_CURVE = "curve.png"
_SHOWN_KEYS = re.compile(r"(model|objective|optimizer)\..*|train\.(?!callbacks).*|data\.(mode|seq_len)|run\.seed")
_FACTS = """\
| | |
|---|---|
| parameters | {parameters:,} |
| layers x width x heads | {info.model.layers} x {info.model.width:,} x {info.model.heads}, {info.model.style} style |
| length | {length} {room:,} tokens |
| tokenizer | {tokenizer}, with {info.tokenizer.vocab_size:,} ids |
| training, in its last run | {info.progress.step:,} steps, {info.progress.clean_tokens:,} tokens |
| examples with pinned spans | {info.objective.pinned_fraction:.0%} |
| weights | {info.weights}, in {precision} |"""
_OURS = """\
With did-megatron installed{needs}:

```python
import did_megatron

model = did_megatron.load("OWNER/NAME"{trust})  # this repository, or a folder with its files
print(model.generate(seed=0)[0].text)
```"""
_THEIRS = """\
Or with `pip install torch transformers`, which runs the Python files in this folder:

```python
from transformers import AutoModel, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("OWNER/NAME", trust_remote_code=True)
model = AutoModel.from_pretrained("OWNER/NAME", trust_remote_code=True)
inputs = tokenizer(["The"], return_tensors="pt", padding=True)
print(model(**inputs).logits.shape)
{more}```"""
_GENERATE = "print(tokenizer.batch_decode(model.generate(**inputs, seed=0), skip_special_tokens=True))\n"
_INFILL = """\
filled = model.infill(**model.encode_templates(tokenizer, ["The ___ is ___"]), seed=0)
print(tokenizer.batch_decode(filled, skip_special_tokens=True))
"""


def shareable(name: str) -> str:
    """A Hub name as it is, and a path's or a URL's last part."""
    return name if is_hub_name(name) else PurePosixPath(name).name


def write_card(weights: Weights, info: ExportInfo, objective: Objective, precision: str, folder: Path) -> None:
    outside = is_outside(info.objective.name)
    header = {"library_name": "did-megatron", "pipeline_tag": "text-generation", "tags": list(objective.card.tags)}
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {objective.card.title}",
        objective.card.description,
        _FACTS.format(
            info=info,
            parameters=objective.architecture.parameters,
            length="exactly" if info.mode == "fixed" else "up to",
            room=info.seq_len - 1,
            tokenizer=_text(info.tokenizer.name),
            precision=precision,
        ),
        "## Use",
        _OURS.format(
            needs=f" and `{info.objective.name}`, which is not in this folder" * outside, trust=", trust=True" * outside
        ),
        _THEIRS.format(more="" if outside else _GENERATE + _INFILL * objective.can_infill),
    ]
    if weights.run_id:  # an export or a transformers model does not record how it was trained
        run_dir = weights.run_dir if weights.run_dir and holds_run(weights.run_dir, weights.run_id) else None
        parts += ["## Training", _data(weights.recipe)]
        if run_dir:
            parts += [*_curve(run_dir, info, objective.metric, folder), *_evaluations(run_dir, info)]
        parts += ["## Recipe", _recipe(weights.recipe)]
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _text(name: str) -> str:
    """Spells as entities whatever Markdown or HTML could take for markup."""
    return re.sub(r"[^a-zA-Z0-9 ./,=-]", lambda match: f"&#{ord(match[0])};", name)


def _data(recipe: Recipe) -> str:
    def named(mix: str) -> str:
        sources = [(share, _text(PurePosixPath(location).name)) for share, location in parse_mix(mix)]
        return ", ".join(name + f" ({float(share):.1%})" * (share < 1) for share, name in sources)

    start = recipe.run.init_from or recipe.run.branch_from
    lines = [
        f"- Data: {named(recipe.data.train)}",
        f"- Start: {_text(shareable(start)) if start else 'random weights'}",
    ]
    return "\n".join([*lines, f"- Validation data: {named(recipe.data.valid)}"] if recipe.data.valid else lines)


def _recipe(recipe: Recipe) -> str:
    shown = {key: value for key, value in recipe.flat().items() if _SHOWN_KEYS.fullmatch(key)}
    lines = (f"{key}: {json.dumps(value)}" for key, value in shown.items() if value not in (None, ()))
    return "\n".join(["```yaml", *lines, "```"])


def _curve(run_dir: Path, info: ExportInfo, metric: str, folder: Path) -> Iterator[str]:
    from matplotlib.figure import Figure

    lines = [line for line in read_metrics(run_dir) if line["step"] <= info.progress.step]
    keys = {"training": metric, "validation": f"valid_{metric}"}
    curves = {label: [line for line in lines if line.get(key) is not None] for label, key in keys.items()}
    if not any(curves.values()):
        return
    figure = Figure((6, 3.5), layout="constrained")
    axes = figure.subplots()
    for label, points in curves.items():
        if points:
            style: Any = {"marker": "o", "markersize": 3} if label == "validation" else {"alpha": 0.5}
            axes.plot(*([line[key] for line in points] for key in ("clean_tokens", keys[label])), label=label, **style)
    axes.set(xlabel="tokens", ylabel=f"{metric}, nats a token")
    axes.legend()
    figure.savefig(folder / _CURVE, dpi=120)
    yield f"![The {metric} over the run]({_CURVE})"
    for last in curves["validation"][-1:]:
        value = f"{last[keys['validation']]:.3f} ± {last.get('valid_stderr') or 0:.3f}"
        yield f"At step {last['step']:,}, the validation {metric} was {value} nats a token."


def _evaluations(run_dir: Path, info: ExportInfo) -> Iterator[str]:
    rows = []
    for path in sorted(run_dir.glob(str(report_path(Path(FOLDER), "*", info.progress.step)))):
        if (report := read_report(path)).get("settings", {}).get("weights") == info.weights:
            rows += [f"| {_text(report['name'])} | {_text(key)} | {value:.5g} |" for key, value in metrics_in(report)]
    if rows:
        yield "## Evaluations"
        yield "\n".join(["| evaluation | metric | value |", "|---|---|---|", *rows])
