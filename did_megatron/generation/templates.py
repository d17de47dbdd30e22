"""Given text with blanks in it. A prompt is a template with one blank, at its end."""

import itertools
import re
from dataclasses import dataclass

from did_megatron.core.batch import FREE
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError

BLANK = "___"
# The first bytes of a character of UTF-8, and nothing after them.
_UNFINISHED = re.compile(
    rb"([\xc2-\xf4]|\xe0[\xa0-\xbf]|[\xe1-\xec\xee\xef][\x80-\xbf]|\xed[\x80-\x9f]"
    rb"|(\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])[\x80-\xbf]?)\Z"
)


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
    # Of each piece, the white space at its end that is missing from `tokens`. The blank's first token will bring it.
    freed: tuple[str, ...] = ()
    had_bos: bool | None = None  # if it was given as ids: whether they began with a BOS, which `tokens` lacks

    @classmethod
    def of_prompt(cls, prompt: str, tokenizer: Tokenizer) -> "Template":
        tokens = tokenizer.encode([checked_text(prompt, "prompt")]).tokens.tolist()
        if not (tokenizer.info.joins_pairs and prompt[-1:].isspace()):
            return cls([prompt, ""], [tokens, []])
        # The model met such prompts with a response after them, which changes the tokens of their white space.
        _, (given,) = tokenizer.encode_pairs([(prompt, "a")])
        return cls([prompt, ""], [tokens[:given], []], (tokenizer.decode_after(tokens[:given], tokens[given:]),))

    @classmethod
    def of_tokens(cls, prompt: list[int], tokenizer: Tokenizer) -> "Template":
        had_bos = prompt[:1] == [tokenizer.info.bos]
        return cls([tokenizer.decode(prompt), ""], [prompt[had_bos:], []], had_bos=had_bos)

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
        freed = tuple(" " if frees_spaces and piece.endswith(" ") else "" for piece in pieces[:-1])
        first, *others = [*map(str.removesuffix, pieces, freed), pieces[-1]]
        tokens = [tokenizer.encode([first]).tokens.tolist(), *map(tokenizer.encode_after_text, others)]
        return cls(pieces, tokens, freed)

    def __len__(self) -> int:
        return sum(map(len, self.tokens))

    @property
    def gaps(self) -> list[int]:
        """For each blank, the given token that it follows, counted from BOS."""
        return list(itertools.accumulate(map(len, self.tokens[:-1])))

    def fills(self, tokens: list[int], roles: list[int], tokenizer: Tokenizer) -> list[str]:
        """The text of each blank in a finished sequence. Where several share a gap, the first has it all."""
        fills = []
        for number, place in enumerate(self.places([role != FREE for role in roles[1:]])):
            fill = tokenizer.decode_after(self.tokens[number], tokens[1:][place])
            for character in self._typed_space(number, tokenizer):
                fill = fill.removeprefix(character)
            fills.append(fill)
        return fills

    def places(self, is_given: list[bool]) -> list[slice]:
        """Where each blank's tokens are, among a sample's tokens after BOS."""
        edges = [-1, *(place for place, given in enumerate(is_given) if given), len(is_given)]
        return [
            slice(edges[gap] + 1, edges[gap + 1]) if gap != previous else slice(0, 0)
            for previous, gap in itertools.pairwise([-1, *self.gaps])
        ]

    def _typed_space(self, number: int, tokenizer: Tokenizer) -> str:
        """The white space that a piece has and its tokens lack, so that the blank after it would repeat it."""
        if self.freed and self.freed[number]:
            return self.freed[number]
        is_dropped = self.pieces[number][-1:].isspace() and not tokenizer.decode(self.tokens[number])[-1:].isspace()
        return " " * is_dropped  # as by WordPiece, whose decoder puts a space before each word

    def text(self, fills: list[str]) -> str:
        """The whole text, with the pieces as they were typed, even if the tokenizer changes case or spacing."""
        return "".join(piece + fill for piece, fill in zip(self.pieces, [*fills, ""], strict=True))


def stray_bytes(data: bytes) -> list[bool]:
    """For each byte, whether it belongs to no character."""
    return [
        "\udc80" <= character <= "\udcff"
        for character in data.decode(errors="surrogateescape")
        for _ in character.encode(errors="surrogateescape")
    ]


def whole_characters(tokens: list[int], tokenizer: Tokenizer, anywhere: bool) -> list[list[int]]:
    """What is left of each token without an unfinished last character, or without parts of characters `anywhere`."""
    parts = [tokenizer.token_bytes(token) for token in tokens]
    data = b"".join(parts)
    end = unfinished.start() if (unfinished := _UNFINISHED.search(data)) else len(data)
    is_lost = iter(stray_bytes(data) if anywhere else [place >= end for place in range(len(data))])
    left = []
    for token, part in zip(tokens, parts, strict=True):
        kept = [place for place in range(len(part)) if not next(is_lost)]
        if 0 < len(kept) < len(part):  # a byte-level token, each of whose bytes is a token too
            left.append(tokenizer.byte_tokens(bytes(part[place] for place in kept)))
        else:
            left.append([token] if kept else [])
    return left
