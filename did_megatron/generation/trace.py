"""How a sample grew, played in a terminal or saved as a page."""

import html
import time
from pathlib import Path
from string import Template
from typing import NamedTuple

from did_megatron.console import printable
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.generation.inference import Sample

PLAY_SECONDS, LONGEST_FRAME_SECONDS = 6.0, 0.2
_LONGEST_CHARACTER = 4  # in tokens, as UTF-8 has at most four bytes
_PAGE = Path(__file__).with_name("trace.html")


class Span(NamedTuple):
    """Some text of a sample, and the step that wrote it."""

    text: str
    step: int  # 0 if it was given


def spans_of(sample: Sample, tokenizer: Tokenizer) -> list[Span]:
    """A span for each token, or for several that make one character together."""
    spans, start, tokens = [], 0, sample.tokens
    while start < len(tokens):
        before = tokens[max(0, start - _LONGEST_CHARACTER) : start]
        ends = range(start + 1, min(start + _LONGEST_CHARACTER, len(tokens)) + 1)
        texts = ((end, tokenizer.decode_after(before, tokens[start:end])) for end in ends)
        broken = start + 1, "\ufffd"
        end, text = next((option for option in texts if "\ufffd" not in option[1]), broken)
        spans.append(Span(printable(text), max(sample.steps[start:end])))
        start = end
    return spans


def play(spans: list[Span]) -> None:
    """Plays a sample's growth on standard error. With no terminal, a frame is a line with new text in brackets."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console, steps = Console(stderr=True), sorted({0, *(span.step for span in spans)})
    if not console.is_terminal or console.is_dumb_terminal:
        for step in steps[1:]:
            text = "".join(f"[{text}]" if born == step else text for text, born in spans if born <= step)
            print(f"step {step}: {text}".replace("\n", "\\n"), file=console.file)
        return
    with Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:
        for step in steps:
            styles = {step: "black on green", 0: "bold"}
            shown = ((text, styles.get(born, "")) for text, born in spans if born <= step)
            live.update(Text.assemble((f"step {step} of {steps[-1]}\n", "dim"), *shown), refresh=True)
            time.sleep(min(LONGEST_FRAME_SECONDS, PLAY_SECONDS / len(steps)))


def page_of(traces: list[list[Span]]) -> str:
    """A self-contained page that plays the samples. They are escaped text in its markup, and never in its script."""
    samples = (
        "<p>" + "".join(f'<span data-step="{step}">{html.escape(text)}</span>' for text, step in spans) + "</p>"
        for spans in traces
    )
    last = max((span.step for spans in traces for span in spans), default=0)
    return Template(_PAGE.read_text(encoding="utf-8")).substitute(samples="\n".join(samples), last=last)
