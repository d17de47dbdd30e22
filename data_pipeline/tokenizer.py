"""Encodes and decodes text. A tokenizer is stored with data and checkpoints, so later steps need no network."""

import contextlib
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from did_megatron.data_pipeline.files import StoredFile, naming
from did_megatron.data_pipeline.sequences import Sequences, offsets_of
from did_megatron.errors import InputError

FILE = "tokenizer.json"
# A tokenizer.json with no config declares no BOS or separator. These names are then tried in order.
_BOS_NAMES = ("<s>", "[CLS]", "<|begin_of_text|>", "<bos>", "<|startoftext|>")
_SEPARATOR_NAMES = ("</s>", "[SEP]", "<|end_of_text|>", "<eos>", "<|endoftext|>")
# A byte-level vocabulary spells the printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
BYTE_OF |= {chr(256 + number): byte for number, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_SPELLING_OF = {byte: spelling for spelling, byte in BYTE_OF.items()}


class TokenizerInfo(BaseModel):
    """What data and checkpoints record of their tokenizer."""

    name: str
    vocab_size: int
    bos: int
    separator: int
    file: StoredFile | None  # None for the byte tokenizer
    chat_template: str | None = Field(default=None, exclude_if=lambda template: template is None)
    pad: int | None = Field(default=None, exclude_if=lambda pad: pad is None)
    stops: tuple[int, ...] = Field(default=(), exclude_if=lambda stops: not stops)  # other ids that end a text
    # Whether a prompt was encoded together with its response, which may then hold the prompt's last white space.
    joins_pairs: bool = Field(default=False, exclude_if=lambda joins: not joins)


class Tokenizer:
    """A Hugging Face tokenizer or the byte tokenizer, with a BOS and a separator."""

    def __init__(self, info: TokenizerInfo, definition: bytes | None) -> None:
        self.info = info
        self._definition = definition

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.info, self._definition)  # a pickled backend would forget its settings

    @classmethod
    def named(cls, name: str) -> "Tokenizer":
        """Loads `bytes`, or a tokenizer.json or its folder. No file beside it is read."""
        if name == "bytes":
            return cls(TokenizerInfo(name=name, vocab_size=257, bos=256, separator=256, file=None), None)
        path = Path(name).expanduser()
        return cls.of((path / FILE if path.is_dir() else path).read_bytes(), name)

    @classmethod
    def of(cls, definition: bytes, name: str, bos: int | None = None, separator: int | None = None) -> "Tokenizer":
        """Parses a tokenizer.json. A missing separator gets a new id. A missing BOS is the separator, as in GPT-2."""
        backend = _parse(definition, name)
        size = max(backend.get_vocab().values(), default=-1) + 1
        if separator is None:
            added = {token.content: index for index, token in backend.get_added_tokens_decoder().items()}
            separator = next((added[token] for token in _SEPARATOR_NAMES if token in added), size)
            bos = next((added[token] for token in _BOS_NAMES if token in added), None) if bos is None else bos
        info = TokenizerInfo(
            name=name.encode(errors="replace").decode(),  # a path need not be UTF-8
            vocab_size=max(size, separator + 1),
            bos=separator if bos is None else bos,
            separator=separator,
            file=StoredFile(name=FILE, size=len(definition), sha256=hashlib.sha256(definition).hexdigest()),
        )
        return cls(info, definition)

    @classmethod
    def stored_in(cls, folder: Path, info: TokenizerInfo) -> "Tokenizer":
        if not info.file:
            return cls(info, None)
        usual = info.file.model_copy(update={"name": FILE})  # an export has it under another name
        return cls(info.model_copy(update={"file": usual}), info.file.read_from(folder))

    def with_info(self, **changes: Any) -> "Tokenizer":
        return Tokenizer(self.info.model_copy(update=changes), self._definition)

    def standalone_backend(self) -> Any:
        """A new `tokenizers.Tokenizer` with the same ids, in which BOS and the separator are special tokens."""
        backend = _byte_backend() if self._definition is None else _parse(self._definition, self.info.name)
        special = {index for index, token in backend.get_added_tokens_decoder().items() if token.special}
        missing = [index for index in (self.info.bos, self.info.separator) if index not in special]
        backend.add_special_tokens([backend.id_to_token(index) or "<|endoftext|>" for index in missing])
        return backend

    def with_aliases(self, aliases: dict[str, int]) -> tuple["Tokenizer", np.ndarray]:
        """A tokenizer that reads each alias as that special token, and the table from its ids to this one's."""
        from tokenizers import AddedToken

        backend = self.standalone_backend()
        special = backend.get_added_tokens_decoder()
        for alias, index in aliases.items():
            options = {key: getattr(special[index], key) for key in ("lstrip", "rstrip", "normalized")}
            backend.add_tokens([AddedToken(alias, **options)])
        alias_ids = list(map(backend.token_to_id, aliases))
        table = np.arange(max(self.info.vocab_size, max(alias_ids) + 1))
        table[alias_ids] = list(aliases.values())
        return Tokenizer(self.info.model_copy(update={"vocab_size": len(table)}), backend.to_str().encode()), table

    def store_in(self, folder: Path) -> None:
        if self._definition is not None:
            with naming(folder / FILE):
                (folder / FILE).write_bytes(self._definition)

    @functools.cached_property
    def _backend(self) -> Any:
        assert self._definition is not None
        return _parse(self._definition, self.info.name)

    @functools.cached_property
    def _unknown(self) -> int | None:
        model = json.loads(self._definition)["model"] if self._definition else {}
        return self._backend.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

    @functools.cached_property
    def _spellings(self) -> dict[int, list[int]]:
        """The ordinary tokens that spell each special token. The unknown token is left out, as text may give it."""
        return {
            index: [piece.id for character in token.content for piece in self._backend.model.tokenize(character)]
            for index, token in self._backend.get_added_tokens_decoder().items()
            if (token.special or index in (self.info.bos, self.info.separator)) and index != self._unknown
        }

    @functools.cached_property
    def is_by_pattern(self) -> bool:
        """Whether its tokens are a pattern's matches, with nothing between them, as `did tokenizer --pattern` makes."""
        if self._definition is None:
            return False
        return type(self._backend.model).__name__ == "WordLevel" and type(self._backend.decoder).__name__ == "Fuse"

    @functools.cached_property
    def token_texts(self) -> list[str]:
        """The text of each id, decoded alone. A special token has none."""
        ends = (self.info.bos, self.info.separator)
        rows = [[] if token in ends else [token] for token in range(self.info.vocab_size)]
        if self._definition is None:
            return list(map(self.decode, rows))
        return self._backend.decode_batch(rows, skip_special_tokens=True)

    @property
    def dtype(self) -> str:
        """The type of ids in shards."""
        return "<u2" if self.info.vocab_size <= 2**16 else "<u4"

    @property
    def adds_bos(self) -> bool:
        """Whether transformers would put a BOS before a text."""
        return self._backend.encode("a").ids[:1] == [self.info.bos]

    def has_ids_of(self, other: "Tokenizer") -> bool:
        """Whether each id means the same in both, however their files were saved."""
        if self._definition is None or other._definition is None:
            return self._definition == other._definition
        return self._definition == other._definition or self._backend.get_vocab() == other._backend.get_vocab()

    def same_as(self, other: "Tokenizer") -> bool:
        has_same_ends = self.info.bos == other.info.bos and self.info.separator == other.info.separator
        return has_same_ends and self.has_ids_of(other)

    def encode(self, texts: list[str], allows_unknown: bool = False) -> Sequences:
        """Each text's ids, with no BOS or separator, in the type that shards hold.

        A pattern's vocabulary refuses a token that it lacks, unless `allows_unknown`.
        """
        dtype = self.dtype
        if self._definition is None:
            rows: list[Any] = [text.encode() for text in texts]
            tokens = np.frombuffer(b"".join(rows), np.uint8).astype(dtype)
        else:
            with as_input_error(f"the tokenizer {self.info.name} cannot encode the text"):
                rows = [row.ids for row in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
            tokens = np.fromiter(itertools.chain.from_iterable(rows), dtype)
            # A model whose vocabulary holds the special tokens, such as T5's, still finds them in text.
            if np.isin(tokens, list(self._spellings)).any():
                rows = [[plain for token in row for plain in self._spellings.get(token, [token])] for row in rows]
                tokens = np.fromiter(itertools.chain.from_iterable(rows), dtype)
            if self.is_by_pattern and not allows_unknown and (tokens == self._unknown).any():
                self._refuse_unknown(next(text for text, row in zip(texts, rows, strict=True) if self._unknown in row))
        return Sequences(tokens, offsets_of(np.fromiter(map(len, rows), np.int64)))

    def _refuse_unknown(self, text: str) -> None:
        matches = (match for match, _ in self._backend.pre_tokenizer.pre_tokenize_str(text))
        known = set(self.token_texts)
        lacking = next((match for match in matches if match not in known), text)
        raise InputError(f"the tokenizer {self.info.name} has no token {lacking[:40]!r}, which is in {text[:80]!r}")

    def encode_pairs(
        self, pairs: Sequence[Sequence[str]], allows_unknown: bool = False
    ) -> tuple[Sequences, np.ndarray]:
        """Encodes each pair as one text, and counts the prompt's ids. A token that spans both is the response's."""
        prompts = self.encode([prompt for prompt, _ in pairs], allows_unknown=True)  # one may end within a token
        wholes = self.encode(list(map("".join, pairs)), allows_unknown)
        return wholes, np.array([common_start(prompts[row], wholes[row]) for row in range(len(pairs))])

    def count_unknown(self, tokens: np.ndarray, text: str) -> int:
        """Counts the unknown tokens. With no unknown token, counts the characters of `text` that encoding drops."""
        if self._unknown is not None:
            return int((tokens == self._unknown).sum())
        characters = [character for character in set(text) if not character.isspace()] if self._definition else []
        encoded = self.encode(characters)
        read_back = (self.decode(encoded[row].tolist()) for row in range(len(characters)))
        return sum(text.count(one) for one, back in zip(characters, read_back, strict=True) if not back.strip())

    def encode_after_text(self, text: str) -> list[int]:
        """Encodes text as in the middle of a document, since some tokenizers add a space at the start of one."""
        alone = self.encode([text]).tokens.tolist()
        before = self.encode(["\n"], allows_unknown=True).tokens.tolist()
        together = self.encode(["\n" + text], allows_unknown=True).tokens.tolist()
        return together[len(before) :] if together[: len(before)] == before else alone

    def decode_after(self, before: list[int], tokens: list[int]) -> str:
        """What `tokens` add to the text of `before`, with any space between them."""
        start = self.decode(before)
        whole = self.decode(before + tokens)
        return whole[len(start) :] if whole.startswith(start) else self.decode(tokens)

    def decode(self, tokens: list[int]) -> str:
        """Decodes ids to text, leaving out special tokens."""
        tokens = [token for token in tokens if token not in (self.info.bos, self.info.separator)]
        if self._definition is None:
            return bytes(tokens).decode(errors="replace")
        return self._backend.decode(tokens, skip_special_tokens=True)

    def token_bytes(self, token: int) -> bytes:
        """The bytes of a token that holds part of a character. A space stands for any other token."""
        if "\ufffd" not in self.decode([token]):
            return b" "
        if self._definition is None:
            return bytes([token])
        spelling = self._backend.id_to_token(token)
        if re.fullmatch("<0x[0-9A-Fa-f]{2}>", spelling):  # SentencePiece's byte fallback
            return bytes.fromhex(spelling[3:5])
        return bytes(map(BYTE_OF.__getitem__, spelling)) if BYTE_OF.keys() >= set(spelling) else b" "

    def byte_tokens(self, data: bytes) -> list[int]:
        """The single-byte token of each byte. The vocabulary must be byte-level."""
        if self._definition is None:
            return list(data)
        return [self._backend.token_to_id(_SPELLING_OF[byte]) for byte in data]

    def show(self, token: int) -> str:
        """One token as a person would read it, in quotes. Part of a character appears as its id."""
        text = self.decode([token])
        return repr(text) if text and "\ufffd" not in text else f"#{token}"


def common_start(first: Any, second: Any) -> int:
    """How many ids two sequences share at their start."""
    length = min(len(first), len(second))
    return int(np.append(np.not_equal(first[:length], second[:length]), True).argmax())


@contextlib.contextmanager
def as_input_error(what: str) -> Iterator[None]:
    """Reports a failure of the tokenizers library. It raises bare Exception, or panics if a regex runs too long."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # it cannot be imported
            raise
        reason = "its pattern backtracks too much, as (a+)+b does" if "retry-limit" in str(error) else error
        raise InputError(f"{what}: {reason}") from None


def _byte_backend() -> Any:
    import tokenizers

    backend = tokenizers.Tokenizer(tokenizers.models.BPE(BYTE_OF, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _parse(definition: bytes, name: str) -> Any:
    import tokenizers

    with as_input_error(f"--tokenizer {name} is not a Hugging Face {FILE}"):
        backend = tokenizers.Tokenizer.from_str(definition.decode("utf-8-sig"))
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None  # dropout would give a text other ids each time
    backend.encode_special_tokens = True  # a special token spelled out in a document stays text
    return backend
