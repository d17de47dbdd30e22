"""A comparison as one page, with no script and nothing to fetch."""

import contextlib
import html
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from string import Template

from did_megatron.comparison import plots
from did_megatron.comparison.arms import Arm
from did_megatron.comparison.comparison import Comparison
from did_megatron.comparison.mismatches import warnings_for
from did_megatron.comparison.tables import Column, Table, speed_of, tables_of
from did_megatron.console import printable
from did_megatron.evaluation.reports import attachment_path
from did_megatron.outputs import write_output
from did_megatron.recipes.keys import as_text

_PAGE = Path(__file__).with_name("page.html")
_SAMPLES_SHOWN, _LONGEST_SAMPLE = 2, 1500


def write_page(comparison: Comparison, path: Path) -> None:
    tables = {table.name: _table(table) for table in tables_of(comparison)}
    keys = [_key(number, arm) for number, arm in enumerate(comparison.arms)]
    bounded = [key for key, arm in zip(keys, comparison.arms, strict=True) if arm.has_bound]
    sampled = [key for key, arm in zip(keys, comparison.arms, strict=True) if arm.samplings()]
    real = [f'<span class="key"><b style="color:{plots.REAL_COLOUR}">▬</b> real text</span>']
    real *= any(arm.real_lengths() is not None for arm in comparison.arms)
    unsampled = (
        "<p class=note>No run has samples of its last step. <code>did eval RUN --samples N</code> draws them.</p>"
    )
    sections = {
        "Training": tables["training"] + tables.get("speedrun", ""),
        "The bound": _plots(plots.bound_plots(comparison), bounded, "Lower is better. A band spans the seeds."),
        "Training speed": _speeds(comparison.arms),
        "Samples": tables.get("samples", unsampled)
        + _plots(
            plots.sample_plots(comparison), sampled + real, "A low perplexity counts only beside a natural entropy."
        ),
        "Lengths": _plots(plots.length_plots(comparison), sampled + real, "All seeds together."),
        "Tasks": tables.get("tasks", ""),
        "Sample texts": "".join(_texts(key, arm) for key, arm in zip(keys, comparison.arms, strict=True)),
        "Runs": _table(_runs(comparison)) + _table(_differences(comparison.arms)),
    }
    body = [f'<p class="warning">{_text(warning)}</p>' for warning in warnings_for(comparison)]
    body += [f"<h2>{title}</h2>\n{content}" for title, content in sections.items() if content]
    write_output(path, Template(_PAGE.read_text(encoding="utf-8")).substitute(body="\n".join(body)))


def _text(text: str) -> str:
    return html.escape(printable(text))


def _key(number: int, arm: Arm) -> str:
    colour, _, mark = plots.style_of(number)
    return f'<span class="key"><b style="color:{colour}">{mark}</b> <bdi>{_text(arm.name)}</bdi></span>'


def _table(table: Table) -> str:
    def cell(tag: str, column: Column, text: str) -> str:
        kind = " class=number" * bool(column.form)
        # A narrow screen has no row of titles, and shows each beside its value.
        title = f' data-title="{_text(column.title)}"' * (tag == "td")
        return f"<{tag}{kind}{title}>{_text(text)}</{tag}>"

    def row(tag: str, texts: list[str]) -> str:
        return f"<tr>{''.join(cell(tag, *pair) for pair in zip(table.columns, texts, strict=True))}</tr>"

    head, *body = table.texts()
    rows = "\n".join([row("th", head), *(row("td", cells) for cells in body)])
    note = _text(table.note[0].upper() + table.note[1:])
    return f'<p class="note">{note}.</p><div class="wide"><table>\n{rows}\n</table></div>' if body else ""


def _plots(images: Iterable[str], keys: list[str], note: str) -> str:
    drawn = "\n".join(images)
    return drawn and f'<p class="note">{note}</p><p>{" ".join(keys)}</p><div class="plots">{drawn}</div>'


def _speeds(arms: list[Arm]) -> str:
    speeds = [estimate.mean if (estimate := speed_of(arm)) else 0 for arm in arms]
    bars = (
        f'{_key(number, arm)}<span><i style="width:{80 * speed / (max(speeds) or 1):.1f}%;'
        f'background:{plots.style_of(number)[0]}"></i> {speed:,.0f}</span>'
        for number, (arm, speed) in enumerate(zip(arms, speeds, strict=True))
    )
    return f'<p class="note">Clean tokens a second, without padding.</p><div class="bars">{"".join(bars)}</div>'


def _texts(key: str, arm: Arm) -> str:
    """HTML for the first samples of an arm's first seed, at its largest number of steps."""
    if not (samplings := arm.samplings()):
        return ""
    sampling = max(samplings, key=lambda one: one.steps)
    texts = _first_texts(attachment_path(sampling.reports[0].path, "samples.jsonl"))
    shown = (_text(text[:_LONGEST_SAMPLE] + "…" * (len(text) > _LONGEST_SAMPLE)) for text in texts)
    return f"<p>{key} {sampling.steps:,} steps</p>" + "".join(f"<blockquote>{text}</blockquote>" for text in shown)


def _first_texts(path: Path) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError, ValueError), path.open("rb") as file:
        for _ in range(_SAMPLES_SHOWN):
            yield json.loads(file.readline())["text"]


def _runs(comparison: Comparison) -> Table:
    columns = [Column(name, name) for name in ("run", "data", "tokenizer", "hardware")] + [Column("seed", "seed", "d")]
    rows = [
        {"run": run.name, "data": run.recipe.data.train, "seed": run.recipe.run.seed}
        | {"tokenizer": run.facts and run.facts.tokenizer.name, "hardware": run.facts and run.facts.hardware}
        for run in comparison.runs
    ]
    return Table.of("runs", "those that differ only in their seed are averaged above", columns, rows)


def _differences(arms: list[Arm]) -> Table:
    recipes = [arm.recipe.flat() for arm in arms]
    every = dict.fromkeys(key for one in recipes for key in one if key not in ("run.dir", "run.seed"))
    keys = [key for key in every if len({as_text(one.get(key)) for one in recipes}) > 1]
    rows = [{"key": key} | {str(number): one.get(key) for number, one in enumerate(recipes)} for key in keys]
    columns = [Column("key", "key"), *(Column(str(number), arm.name) for number, arm in enumerate(arms))]
    return Table("keys", "the keys in which their recipes differ", columns, rows)
