"""Given text with blanks in it. A prompt is a template with one blank, at its end."""

import codecs
import itertools
import re
from dataclasses import dataclass, replace
from typing import Any

from did_megatron.core.config import ANY_LENGTH, UNLIMITED, Length, parse_lengths
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError

BLANK = "___"


def checked_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"a {what} must be a string, not {type(text).__name__}")
    if re.search(r"[\ud800-\udfff]", text):
        raise InputError(f"the {what} is not valid UTF-8 text")
    return text


@dataclass(frozen=True)
class Template:
    """Pieces of given text, with a blank between each two."""

    pieces: list[str]  # as typed
    tokens: list[list[int]]  # of each piece
    # For each blank, the white space before it that `tokens` leaves out, since the blank's first token includes it.
    spaces: list[str]
    had_bos: bool | None = None  # for a prompt of ids: whether they began with a BOS, which `tokens` leaves out
    lengths: list[Length] | None = None  # of each blank

    @classmethod
    def of_prompt(cls, prompt: str, tokenizer: Tokenizer) -> "Template":
        tokens = tokenizer.encode([checked_text(prompt, "prompt")]).tokens.tolist()
        if not (tokenizer.info.joins_pairs and prompt[-1:].isspace()):
            return cls([prompt, ""], [tokens, []], [""])
        # In training a response followed the prompt, and that changes the tokens of its last white space.
        _, (given,) = tokenizer.encode_pairs([(prompt, "a")], allows_unknown=True)
        return cls([prompt, ""], [tokens[:given], []], [tokenizer.decode_after(tokens[:given], tokens[given:])])

    @classmethod
    def of_tokens(cls, prompt: list[int], tokenizer: Tokenizer) -> "Template":
        had_bos = prompt[:1] == [tokenizer.info.bos]
        return cls([tokenizer.decode(prompt), ""], [prompt[had_bos:], []], [""], had_bos)

    @classmethod
    def parse(cls, text: str, blank: str, tokenizer: Tokenizer) -> "Template":
        """Splits a text at its blanks. If the mark repeats one character, a longer run of it is still one blank."""
        if not blank:
            raise InputError("the mark for a blank cannot be empty")
        pattern = re.escape(blank) + ("+" if len(set(blank)) == 1 else "")
        return cls.of_pieces(re.split(pattern, checked_text(text, "template")), tokenizer)

    @classmethod
    def of_pieces(cls, pieces: list[str], tokenizer: Tokenizer) -> "Template":
        # In a vocabulary of words, a space belongs to the token after it, which the model has to choose.
        has_words = tokenizer.info.file and not tokenizer.is_by_pattern
        spaces = [" " if has_words and piece.endswith(" ") else "" for piece in pieces[:-1]]
        first, *others = [*map(str.removesuffix, pieces, spaces), pieces[-1]]
        tokens = [tokenizer.encode([first]).tokens.tolist(), *map(tokenizer.encode_after_text, others)]
        return cls(pieces, tokens, spaces)

    def __len__(self) -> int:
        return sum(map(len, self.tokens))

    def with_lengths(self, lengths: Any) -> "Template":
        """The template with a length for each blank, as `parse_lengths` takes them."""
        return self if lengths is None else replace(self, lengths=parse_lengths(lengths, len(self.spaces)))

    @property
    def gap_lengths(self) -> list[Length]:
        """The length of each open gap. Blanks with no token between them share one."""
        sums = (map(sum, zip(*lengths, strict=True)) for lengths in self._lengths_by_gap().values())
        return [(least, min(most, UNLIMITED)) for least, most in sums]

    def _lengths_by_gap(self) -> dict[int, list[Length]]:
        """The blanks' lengths, by the number of given tokens before them."""
        gaps: dict[int, list[Length]] = {}
        given = itertools.accumulate(map(len, self.tokens[:-1]))
        for gap, length in zip(given, self.lengths or itertools.repeat(ANY_LENGTH), strict=False):
            gaps.setdefault(gap, []).append(length)
        return gaps

    def places(self, steps: list[int]) -> list[slice]:
        """Where each blank is in a sample, given `Sample.steps`. Of adjacent blanks, the first gets all that it may."""
        edges = [-1, *(place for place, step in enumerate(steps) if not step), len(steps)]
        places = []
        for gap, lengths in self._lengths_by_gap().items():
            start = edges[gap] + 1
            later = sum(least for least, _ in lengths)
            for least, most in lengths:
                later -= least
                stop = max(start, min(start + most, edges[gap + 1] - later))
                places.append(slice(start, stop))
                start = stop
        return places

    def fills(self, blanks: list[list[int]], tokenizer: Tokenizer) -> list[str]:
        """Decodes each blank's tokens, without repeating the white space that was typed before it."""
        fills = []
        for piece, given, space, written in zip(self.pieces, self.tokens, self.spaces, blanks, strict=False):
            if not space and piece[-1:].isspace() and not tokenizer.decode(given)[-1:].isspace():
                space = " "  # WordPiece drops white space, and its decoder puts a space before each word
            fill = tokenizer.decode_after(given, written)
            for character in space:
                fill = fill.removeprefix(character)
            fills.append(fill)
        return fills

    def text(self, fills: list[str]) -> str:
        """The whole text, with the pieces as they were typed, even if the tokenizer changes case or spacing."""
        return "".join(piece + fill for piece, fill in zip(self.pieces, [*fills, ""], strict=True))


def stray_bytes(data: bytes) -> list[bool]:
    """For each byte, whether it belongs to no character."""
    text = data.decode(errors="surrogateescape")
    return ["\udc80" <= character <= "\udcff" for character in text for _ in character.encode(errors="surrogateescape")]


def whole_characters(tokens: list[int], tokenizer: Tokenizer, anywhere: bool) -> list[int]:
    """Removes an unfinished last character from tokens. With `anywhere`, it removes all parts of characters."""
    parts = [tokenizer.token_bytes(token) for token in tokens]
    data = b"".join(parts)
    _, end = codecs.utf_8_decode(data, "replace", False)
    is_removed = iter(stray_bytes(data) if anywhere else [place >= end for place in range(len(data))])
    remaining = []
    for token, part in zip(tokens, parts, strict=True):
        kept = bytes(byte for byte in part if not next(is_removed))
        remaining += [token] if kept == part else tokenizer.byte_tokens(kept)
    return remaining
