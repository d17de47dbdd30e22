"""How a sample grew, played in a terminal or saved as a page."""

import html
import itertools
import string
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from did_megatron.console import printable
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.generation.inference import Sample
from did_megatron.generation.templates import Template, stray_bytes

PLAY_SECONDS = 6.0
LONGEST_FRAME_SECONDS = 0.2


class Span(NamedTuple):
    """Some text of a sample, and the step that wrote it."""

    text: str
    step: int  # 0 if it was given


def spans_of(sample: Sample, template: Template, tokenizer: Tokenizer) -> list[Span]:
    """The sample's text, with a span for each given piece and each token. Tokens that share a character share one."""
    spans = [Span(template.pieces[0], 0)]
    for number, place in enumerate(template.places(sample.steps)):
        decoded = _decoded(template.tokens[number], sample.tokens[place], sample.steps[place], tokenizer)
        spans += _aligned(list(decoded), sample.fills[number])
        spans.append(Span(template.pieces[number + 1], 0))
    return [span for span in spans if span.text]


def _decoded(before: list[int], tokens: list[int], steps: list[int], tokenizer: Tokenizer) -> Iterator[Span]:
    """Decodes a blank's tokens one by one, but never splits a character."""
    parts = [tokenizer.token_bytes(token) for token in tokens]
    data = b"".join(parts)
    is_stray = stray_bytes(data)
    offsets = list(itertools.accumulate(map(len, parts), initial=0))
    starts = [index for index, at in enumerate(offsets[:-1]) if is_stray[at] or not 0x80 <= data[at] < 0xC0]
    for start, end in itertools.pairwise([*starts, len(tokens)]):
        text = tokenizer.decode_after(before, tokens[start:end])
        yield Span(text, max(steps[start:end]))
        if text and "\ufffd" not in text:  # a decoder may spoil the bytes that follow a stray one
            before = tokens[start:end]


def _aligned(spans: list[Span], fill: str) -> Iterator[Span]:
    """Splits a fill where the spans do. They may differ from it in spaces and in replacement characters."""
    end = 0
    for number, (text, step) in enumerate(spans, 1):
        start = end
        for character in text:
            while character != "\ufffd" and fill[end : end + 1] in {" ", "\ufffd"} - {character}:
                end += 1
            end += fill.startswith(character, end)
        yield Span(fill[start : end if number < len(spans) else None], step)


def play(spans: list[Span]) -> None:
    """Plays a sample's growth on standard error. With no terminal, a frame is a line with new text in brackets."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    spans = [Span(printable(text), step) for text, step in spans]
    console = Console(stderr=True)
    steps = sorted({0, *(span.step for span in spans)})
    if not console.is_terminal or console.is_dumb_terminal:
        for step in steps[1:]:
            text = "".join(f"[{text}]" if written == step else text for text, written in spans if written <= step)
            print(f"step {step}: {text}".replace("\n", "\\n"), file=console.file)
        return
    with Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:
        for step in steps:
            styles = {step: "black on green", 0: "bold"}
            shown = ((text, styles.get(written, "")) for text, written in spans if written <= step)
            live.update(Text.assemble((f"step {step} of {steps[-1]}\n", "dim"), *shown), refresh=True)
            time.sleep(min(LONGEST_FRAME_SECONDS, PLAY_SECONDS / len(steps)))


def page_of(traces: list[list[Span]]) -> str:
    """A self-contained page that plays the samples. They are escaped text in its markup, and never in its script."""
    samples = (f"<p>{''.join(map(_markup, spans))}</p>" for spans in traces)
    last = max((span.step for spans in traces for span in spans), default=0)
    page = string.Template(Path(__file__).with_name("trace.html").read_text("utf-8"))
    return page.substitute(samples="\n".join(samples), last=last)


def _markup(span: Span) -> str:
    return f'<span data-step="{span.step}">{html.escape(printable(span.text))}</span>'
