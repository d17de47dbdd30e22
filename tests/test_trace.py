"""`did sample --watch` and `--html`."""

import json
from html.parser import HTMLParser

import pytest

from did_megatron.console import printable
from did_megatron.generation import trace
from did_megatron.generation.inference import Sample
from did_megatron.generation.templates import Template
from small_servers import model_of
from small_tokenizers import KINDS, tokenizer_of

HOSTILE = "</p><script>$last[b]\x1b[2J"


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.spans, self.step = [], [], None
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.step = dict(attributes).get("data-step")
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_endtag(self, tag):
        self.step = None

    def handle_data(self, text):
        if self.step:
            self.spans.append((text, int(self.step)))


def spans_after(prompt, tokens, steps, kind="bytes"):
    tokenizer = tokenizer_of(kind)
    template = Template.of_prompt(prompt, tokenizer)
    tokens, steps = template.tokens[0] + tokens, [0] * len(template) + steps
    fills = template.fills([tokens[len(template) :]], tokenizer)
    return trace.spans_of(Sample(template.text(fills), tokens, fills, steps, 0), template, tokenizer)


def test_a_character_appears_with_the_last_of_its_tokens():
    spans = spans_after("a", [*"é".encode(), 0xC3, *b"b", 256], [5, 2, 4, 1, 3])
    assert spans == [("a", 0), ("é", 5), ("\ufffd", 4), ("b", 1)]


@pytest.mark.parametrize("kind", ["wordpiece", "uncased"])
def test_a_typed_space_is_shown_once_and_each_word_has_its_step(kind):
    tokens = tokenizer_of(kind).encode_after_text("dogs ran")
    assert spans_after("The ", tokens, [3, 1, 2], kind) == [("The ", 0), ("dog", 3), ("s", 1), (" ran", 2)]


@pytest.mark.parametrize("kind", KINDS)
def test_spans_joined_are_the_text(kind):
    model = model_of(kind=kind, mode="fixed" if kind == "bytes" else "variable")
    texts = ["The ___ ran", "___ ___ Dogs  ___s\r\n___", "A CAFÉ\n___, 日本___.", "___", " ___ "]
    templates = [Template.parse(text, "___", model.tokenizer) for text in texts] * 6
    samples = model.fill(templates, model.sampler_settings(steps=4, max_tokens=12), 0)
    assert sum(bool(one.fills[0]) for one in samples) > 10
    for template, sample in zip(templates, samples, strict=True):
        spans = trace.spans_of(sample, template, model.tokenizer)
        assert "".join(text for text, _ in spans) == sample.text
        assert "".join(text for text, step in spans if not step) == "".join(template.pieces)


def test_the_page_holds_the_samples_as_text(did, finished_run, tmp_path):
    options = ("sample", finished_run, "--prompt", HOSTILE[:21], "-n", 2, "--steps", 5, "--seed", 0, "--json")
    printed = did(*options, "--html", tmp_path / "page.html", "--watch")
    assert printed.out == did(*options).out
    page = Page((tmp_path / "page.html").read_text())
    assert (page.tags.count("script"), page.tags.count("p")) == (1, 2)
    assert "".join(text for text, step in page.spans if not step) == HOSTILE[:21].replace("\x1b", "\\x1b") * 2
    texts = [json.loads(line)["text"] for line in printed.out.splitlines()]
    assert "".join(text for text, _ in page.spans) == printable("".join(texts))
    assert "\x1b" not in printed.err


def test_a_terminal_shows_new_tokens_in_colour_and_text_as_text(capsys, monkeypatch):
    spans = [trace.Span(HOSTILE[:20], 1), trace.Span(HOSTILE[20], 2), trace.Span(HOSTILE[21:], 0)]
    trace.play(spans)
    assert capsys.readouterr().err.splitlines()[-1] == "step 2: </p><script>$last[b][\\x1b][2J"
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "80", "NO_COLOR": ""}.items():
        monkeypatch.setenv(name, value)
    trace.play(spans)
    shown = capsys.readouterr().err
    assert "</p><script>$last[b]\x1b[30;42m\\x1b\x1b[0m" in shown
    assert "\x1b[2J" not in shown
