"""The paper's zero-shot perplexity sets.

Several come with spaces around their punctuation. The rules that undo this follow the authors' evaluation, which has
them from SEDD (Lou et al., 2024); their order matters.
"""

import re
from typing import NamedTuple

from did_megatron.console import say
from did_megatron.data_pipeline.documents import Documents
from did_megatron.data_pipeline.readers import ReadOptions
from did_megatron.data_pipeline.sources import FindOptions, find_sources
from did_megatron.errors import InputError, first_line

Rules = list[tuple[str, str]]


def _enclosed(pairs: str, padding: str, inside: str) -> Rules:
    """Rules that remove the padding inside pairs of marks, such as brackets.

    `inside` is a pattern with a place for the marks that cannot occur there.
    """
    marks = [(re.escape(first), re.escape(last), first + r"\1" + last) for first, last in map(list, pairs.split())]
    return [(f"{a}{padding}({inside.format(first=a, last=b)}){padding}{b}", tight) for a, b, tight in marks]


def _spaced(marks: str) -> Rules:
    return [(f" {re.escape(mark)} ", f"{mark} ") for mark in marks]


_WIKITEXT: Rules = [
    ("s '", "s'"),
    *((f" @{re.escape(mark)}@ ", mark) for mark in "-,."),
    *_spaced(":;.!?,"),
    *_enclosed("() [] {} \"\" ''", r"\s*", "[^{last}]*?"),
    *((" ".join("=" * depth), "=" * depth) for depth in (4, 3, 2)),
    *[(" ° ", "°"), (" \n", "\n"), ("\n ", "\n"), (" N ", " 1 "), (" 's", "'s")],
]
_LM1B: Rules = [
    *[("(https?) : / / ", r"\1://"), (r" '(\w+)", r"'\1"), (r" (\w+) \. ", r" \1. "), (r" (\w+) \.$", r" \1.")],
    *(rule for mark in "?!" for rule in (*_spaced(mark), (f" {re.escape(mark)}$", mark))),
    *_spaced(",:;"),
    (" / ", "/"),
    *_enclosed("\"\" '' () []", " ", "[^{first}{last}]+"),
    ("([$£]) ", r"\1"),
]
_PTB: Rules = [
    *[(" 's", "'s"), ("s ' ", "s' "), (" n't", "n't"), (" \n ", "\n"), (r"\\/", "/")],
    *[("(?<= )N(?= )", "1"), ("([$#]) 1", r"\g<1>1"), ("<unk>", "?")],
]
_LAMBADA: Rules = [("[“”]", '"'), (r"\A\s+|(?<=\S)\s+\Z", ""), (r"\A", "\n")]


class PerplexitySet(NamedTuple):
    """A zero-shot test set: its text field, the rules that detokenize it, and where it is on the Hub."""

    field: str
    rules: Rules
    path: str
    name: str | None = None
    revision: str | None = None

    def texts(self, file: str | None, limit: int | None) -> list[str]:
        """The detokenized texts of the set's test split on the Hub, or of a local file in its place."""
        texts = (self._from_file(file) if file else self._from_hub())[:limit]
        for pattern, replacement in self.rules:
            texts = [re.sub(pattern, replacement, text) for text in texts]
        return texts

    def _from_file(self, file: str) -> list[str]:
        sources = find_sources([file], FindOptions(text_unit="line"), say)
        return [text for (text,) in Documents(sources, ReadOptions((self.field,), has_flags=False), False)]

    def _from_hub(self) -> list[str]:
        import datasets

        try:
            return list(datasets.load_dataset(self.path, self.name, split="test", revision=self.revision)[self.field])
        except Exception as error:  # the library's errors share no base class
            advice = "With a local copy, write TASK=FILE"
            raise InputError(f"could not load {self.path}: {first_line(error)}. {advice}") from None


PERPLEXITY_SETS = {
    "paper-wikitext": PerplexitySet("text", _WIKITEXT, "Salesforce/wikitext", "wikitext-103-raw-v1"),
    "paper-lambada": PerplexitySet("text", _LAMBADA, "EleutherAI/lambada_openai", "default"),
    "paper-pubmed": PerplexitySet("abstract", _WIKITEXT + _LM1B, "ccdv/pubmed-summarization", "section"),
    "paper-agnews": PerplexitySet("text", [], "fancyzhx/ag_news"),
    "paper-lm1b": PerplexitySet("text", _LM1B, "dvruette/lm1b"),
    "paper-arxiv": PerplexitySet("abstract", _WIKITEXT + _LM1B, "ccdv/arxiv-summarization", "section"),
    "paper-ptb": PerplexitySet("sentence", _PTB, "ptb-text-only/ptb_text_only", revision="refs/convert/parquet"),
}
