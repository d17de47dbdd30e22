"""Given text with blanks in it. A prompt is a template with one blank, at its end."""

import itertools
import re
from dataclasses import dataclass

import numpy as np

from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError
from did_megatron.model.roles import CLOSED, FREE, OPEN
from did_megatron.objectives.pinning import PinnedSequences

BLANK = "___"


def checked_text(text: str, what: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"the {what} is not valid UTF-8 text") from None
    return text


@dataclass(frozen=True)
class Template:
    """Pieces of given text, with blanks between them."""

    pieces: list[str]  # as typed, with a blank between each two
    tokens: list[list[int]]  # of each piece
    frees_spaces: bool = False  # whether a space before a blank is missing from `tokens`

    @classmethod
    def of_prompt(cls, prompt: str, tokenizer: Tokenizer) -> "Template":
        return cls([prompt, ""], [tokenizer.encode([checked_text(prompt, "prompt")]).tokens.tolist(), []])

    @classmethod
    def of_tokens(cls, prompt: list[int], tokenizer: Tokenizer) -> "Template":
        return cls([tokenizer.decode(prompt), ""], [prompt, []])

    @classmethod
    def parse(cls, text: str, blank: str, tokenizer: Tokenizer) -> "Template":
        if not blank:
            raise InputError("the mark for a blank cannot be empty")
        return cls.of_pieces(
            re.split(re.escape(blank) + "+" * (len(set(blank)) == 1), checked_text(text, "template")), tokenizer
        )

    @classmethod
    def of_pieces(cls, pieces: list[str], tokenizer: Tokenizer) -> "Template":
        # In a vocabulary of words, a space belongs to the token after it, and the model has to choose that.
        frees_spaces = tokenizer.info.file is not None
        first, *others = [*(piece.removesuffix(" " * frees_spaces) for piece in pieces[:-1]), pieces[-1]]
        tokens = [tokenizer.encode([first]).tokens.tolist(), *map(tokenizer.encode_after_text, others)]
        return cls(pieces, tokens, frees_spaces)

    def __len__(self) -> int:
        return sum(map(len, self.tokens))

    @property
    def gaps(self) -> list[int]:
        """For each blank, the given token that it follows, counted from BOS."""
        return list(itertools.accumulate(map(len, self.tokens[:-1])))

    def fills(self, tokens: list[int], roles: list[int], tokenizer: Tokenizer) -> list[str]:
        """The text of each blank in a finished sequence. Where several share a gap, the first has it all."""
        edges, fills = [place for place, role in enumerate(roles) if role != FREE] + [len(roles)], []
        for number, (previous, gap) in enumerate(itertools.pairwise([-1, *self.gaps])):
            inserted = tokens[edges[gap] + 1 : edges[gap + 1]] if gap != previous else []
            fill = tokenizer.decode_after(self.tokens[number], inserted)
            fills.append(fill.removeprefix(" ") if self.frees_spaces and self.pieces[number].endswith(" ") else fill)
        return fills

    def text(self, fills: list[str]) -> str:
        """The whole text, with the pieces as they were typed, even if the tokenizer changes case or spacing."""
        return "".join(piece + fill for piece, fill in zip(self.pieces, [*fills, ""], strict=True))


def pinned_tokens(templates: list[Template], bos: int) -> PinnedSequences:
    """The templates' tokens after BOS, with an open gap at each blank."""
    given = Sequences.of([bos, *itertools.chain(*template.tokens)] for template in templates)
    roles = np.full(len(given.tokens), CLOSED, np.int8)
    for start, template in zip(given.offsets, templates, strict=False):
        roles[[start + gap for gap in template.gaps]] = OPEN
    return PinnedSequences(given.tokens, given.offsets, roles)
