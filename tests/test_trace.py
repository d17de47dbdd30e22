"""`did sample --watch` and `--html`."""

import json
from html.parser import HTMLParser

from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.generation import trace
from did_megatron.generation.inference import Sample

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


def test_a_character_appears_with_the_last_of_its_tokens():
    sample = Sample("", [*"aé".encode(), 0xC3, *b"b", 256], [], [0, 5, 2, 4, 1, 3], 0)
    assert trace.spans_of(sample, Tokenizer.named("bytes")) == [("a", 0), ("é", 5), ("\ufffd", 4), ("b", 1), ("", 3)]


def test_the_page_holds_the_samples_as_text(did, finished_run, tmp_path):
    options = ("sample", finished_run, "--prompt", HOSTILE[:21], "-n", 2, "--steps", 5, "--seed", 0, "--json")
    printed = did(*options, "--html", tmp_path / "page.html", "--watch")
    assert printed.out == did(*options).out
    page = Page((tmp_path / "page.html").read_text())
    assert (page.tags.count("script"), page.tags.count("p")) == (1, 2)
    assert "".join(text for text, step in page.spans if not step) == HOSTILE[:21].replace("\x1b", "\\x1b") * 2
    assert len(page.spans) == sum(len(json.loads(line)["tokens"]) for line in printed.out.splitlines())
    assert "\x1b" not in printed.err


def test_a_terminal_shows_new_tokens_in_colour_and_text_as_text(capsys, monkeypatch):
    spans = trace.spans_of(Sample("", list(HOSTILE.encode()), [], [1] * 20 + [2, 0, 0, 0], 0), Tokenizer.named("bytes"))
    trace.play(spans)
    assert capsys.readouterr().err.splitlines()[-1] == "step 2: </p><script>$last[b][\\x1b][2J"
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "80", "NO_COLOR": ""}.items():
        monkeypatch.setenv(name, value)
    trace.play(spans)
    shown = capsys.readouterr().err
    assert "</p><script>$last[b]\x1b[30;42m\\x1b\x1b[0m" in shown
    assert "\x1b[2J" not in shown
