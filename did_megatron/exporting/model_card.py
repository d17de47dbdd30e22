"""An export's README.md: what the model is, how to open it, and what its run recorded. It names no path."""

import json
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import yaml

from did_megatron.checkpoints.exports import ExportInfo
from did_megatron.checkpoints.weights import Weights, is_hub_name
from did_megatron.data_pipeline.locations import parse_mix
from did_megatron.evaluation.reports import FOLDER, metrics_in, read_report, report_path
from did_megatron.objectives.base import Objective
from did_megatron.recipes.plugins import is_outside
from did_megatron.training.run_folder import holds_run, read_metrics

_SHOWN_KEYS = re.compile(r"(model|objective|optimizer)\..*|train\.(?!callbacks).*|data\.(mode|seq_len)|run\.seed")
_CARD = """\
---
{header}---

# {card.title}

{card.description}

| | |
|---|---|
| parameters | {parameters:,} |
| layers x width x heads | {info.model.layers} x {info.model.width:,} x {info.model.heads}, {info.model.style} style |
| length | {length} tokens |
| tokenizer | {tokenizer}, with {info.tokenizer.vocab_size:,} ids |
| training, in its last run | {info.progress.step:,} steps, {info.progress.clean_tokens:,} tokens |
| examples with pinned spans | {info.objective.pinned_fraction:.0%} |
| blanks told their length | {told:.0%} |
| weights | {info.weights}{mean}, in {precision} |

## Use

With did-megatron installed{needs}:

```python
import did_megatron

model = did_megatron.load("OWNER/NAME"{trust})  # this repository, or a folder with its files
print(model.generate(seed=0)[0].text)
```

{in_transformers}"""
_NATIVE = """\
It is also one of transformers' own classes, so an engine such as vLLM needs no code of ours:

```python
from transformers import pipeline

print(pipeline("text-generation", "OWNER/NAME")("The", max_new_tokens=20))
```"""
_REMOTE_CODE = """\
Or with `pip install torch transformers`, which runs the Python files in this folder:

```python
from transformers import AutoModel, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("OWNER/NAME", trust_remote_code=True)
model = AutoModel.from_pretrained("OWNER/NAME", trust_remote_code=True)
inputs = tokenizer(["The"], return_tensors="pt", padding=True)
print(model(**inputs).logits.shape)
{sampling}```"""
_GENERATE = "print(tokenizer.batch_decode(model.generate(**inputs, seed=0), skip_special_tokens=True))\n"
_INFILL = """\
filled = model.infill(**model.encode_templates(tokenizer, ["The ___ is ___"]), seed=0)
print(tokenizer.batch_decode(filled, skip_special_tokens=True))
"""


def shareable(name: str) -> str:
    """A Hub name as it is, and a path's or a URL's last part."""
    return name if is_hub_name(name) else PurePosixPath(name).name


def write_card(
    weights: Weights, info: ExportInfo, objective: Objective, precision: str, is_native: bool, folder: Path
) -> None:
    outside = is_outside(info.objective.name)
    header = {"library_name": "did-megatron", "pipeline_tag": "text-generation", "tags": list(objective.card.tags)}
    sampling = "" if outside else _GENERATE + _INFILL * objective.can_infill
    text = _CARD.format(
        header=yaml.safe_dump(header),
        card=objective.card,
        info=info,
        parameters=objective.architecture.parameters,
        length=f"{'exactly' if info.mode == 'fixed' else 'up to'} {info.seq_len - 1:,}",
        tokenizer=_escaped(info.tokenizer.name),
        precision=precision,
        mean=f", {info.origin}" if info.averaged_steps else "",
        told=objective.config.length_fraction or 0,
        needs=f" and `{info.objective.name}`, which is not in this folder" if outside else "",
        trust=", trust=True" if outside else "",
        in_transformers=_NATIVE if is_native else _REMOTE_CODE.format(sampling=sampling),
    )
    # An export or a transformers model does not record how it was trained.
    training = _training(weights, info, objective.metric, folder) if weights.run_id else ()
    (folder / "README.md").write_text("\n\n".join([text, *training]) + "\n", encoding="utf-8")


def _escaped(name: str) -> str:
    """Replaces whatever Markdown or HTML could take for markup with entities."""
    return re.sub(r"[^a-zA-Z0-9 ./,=-]", lambda match: f"&#{ord(match[0])};", name)


def _training(weights: Weights, info: ExportInfo, metric: str, folder: Path) -> Iterator[str]:
    """Yields the paragraphs about the model's run."""
    recipe = weights.recipe
    start = recipe.run.init_from or recipe.run.branch_from
    yield "## Training"
    yield f"- Data: {_mix(recipe.data.train)}\n- Start: {_escaped(shareable(start)) if start else 'random weights'}"
    if recipe.data.valid:
        yield f"- Validation data: {_mix(recipe.data.valid)}"
    if weights.run_dir and weights.run_id and holds_run(weights.run_dir, weights.run_id):
        yield from _curve(weights.run_dir, info.progress.step, metric, folder)
        if not info.averaged_steps:  # they are of the last checkpoint alone
            yield from _evaluations(weights.run_dir, info)
    shown = {key: value for key, value in recipe.flat().items() if _SHOWN_KEYS.fullmatch(key)}
    lines = (f"{key}: {json.dumps(value)}" for key, value in shown.items() if value not in (None, ()))
    yield "\n".join(["## Recipe\n\n```yaml", *lines, "```"])


def _mix(mix: str) -> str:
    sources = [(share, _escaped(PurePosixPath(location).name)) for share, location in parse_mix(mix)]
    return ", ".join(f"{name} ({float(share):.1%})" if share < 1 else name for share, name in sources)


def _curve(run_dir: Path, step: int, metric: str, folder: Path) -> Iterator[str]:
    from matplotlib.figure import Figure

    lines = [line for line in read_metrics(run_dir) if line["step"] <= step]
    figure = Figure((6, 3.5), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "tokens", "ylabel": f"{metric}, nats a token"})
    for label, key, style in (("training", metric, "-"), ("validation", f"valid_{metric}", ".-")):
        if points := [line for line in lines if line.get(key) is not None]:
            axes.plot([line["clean_tokens"] for line in points], [line[key] for line in points], style, label=label)
    if axes.lines:
        axes.legend()
        figure.savefig(folder / "curve.png", dpi=120)
        yield f"![The {metric} over the run](curve.png)"
    if points:  # the validations
        value = f"{points[-1][key]:.3f} ± {points[-1].get('valid_stderr') or 0:.3f}"
        yield f"At step {points[-1]['step']:,}, the validation {metric} was {value} nats a token."


def _evaluations(run_dir: Path, info: ExportInfo) -> Iterator[str]:
    rows = []
    for path in sorted(run_dir.glob(str(report_path(Path(FOLDER), "*", info.progress.step)))):
        if (report := read_report(path)).get("settings", {}).get("weights") == info.weights:
            options = (f"{key}={value}" for key, value in report["settings"].get("sampling", {}).items())
            name = _escaped(" ".join([report["name"], *options]))
            rows += [f"| {name} | {_escaped(key)} | {value:.5g} |" for key, value in metrics_in(report)]
    if rows:
        yield "\n".join(["## Evaluations\n\n| evaluation | metric | value |", "|---|---|---|", *rows])
