"""Encodes and decodes text. A tokenizer is stored with data and checkpoints, so later steps need no network."""

import contextlib
import functools
import hashlib
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from did_megatron.data_pipeline.files import StoredFile, naming
from did_megatron.data_pipeline.lfs import refuse_pointer
from did_megatron.data_pipeline.sequences import Sequences, offsets_of
from did_megatron.errors import InputError, first_line

FILE = "tokenizer.json"
# In order of preference. A tokenizer with no BOS starts with its separator, as GPT-2 does.
_BOS_NAMES = ("<s>", "[CLS]", "<|begin_of_text|>", "<bos>", "<|startoftext|>")
_SEPARATOR_NAMES = ("</s>", "[SEP]", "<|end_of_text|>", "<eos>", "<|endoftext|>")


class TokenizerInfo(BaseModel):
    """What data and checkpoints record of their tokenizer."""

    name: str
    vocab_size: int
    bos: int
    separator: int
    file: StoredFile | None  # none for bytes
    chat_template: str | None = Field(default=None, repr=False, exclude_if=lambda template: template is None)

    def same_as(self, other: "TokenizerInfo") -> bool:
        ignored: Any = {"name": True, "chat_template": True, "file": {"name"}}
        return self.model_dump(exclude=ignored) == other.model_dump(exclude=ignored)


class Tokenizer:
    """A Hugging Face tokenizer or the byte tokenizer, with a BOS and a separator."""

    def __init__(self, info: TokenizerInfo, definition: bytes | None) -> None:
        self.info = info
        self._definition = definition

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.info, self._definition)  # a pickled backend would forget its settings

    @classmethod
    def named(cls, name: str) -> "Tokenizer":
        """Loads `bytes`, a tokenizer.json or a folder with one, or a name on the Hugging Face Hub."""
        if name == "bytes":
            return cls(TokenizerInfo(name=name, vocab_size=257, bos=256, separator=256, file=None), None)
        definition = _find_definition(name).read_bytes()
        refuse_pointer(definition, f"--tokenizer {name}")
        backend = _parse(definition, name)
        size = max(backend.get_vocab().values(), default=-1) + 1
        added = {token.content: index for index, token in backend.get_added_tokens_decoder().items()}
        # One that has no separator gets a new id for it.
        separator = next((added[token] for token in _SEPARATOR_NAMES if token in added), size)
        bos = next((added[token] for token in _BOS_NAMES if token in added), separator)
        file = StoredFile(name=FILE, size=len(definition), sha256=hashlib.sha256(definition).hexdigest())
        name = name.encode(errors="replace").decode()  # a path need not be UTF-8
        info = TokenizerInfo(name=name, vocab_size=max(size, separator + 1), bos=bos, separator=separator, file=file)
        return cls(info, definition)

    @classmethod
    def stored_in(cls, folder: Path, info: TokenizerInfo) -> "Tokenizer":
        if not info.file:
            return cls(info, None)
        usual = info.file.model_copy(update={"name": FILE})  # an export has it under another name
        return cls(info.model_copy(update={"file": usual}), info.file.read_from(folder))

    def with_chat_template(self, template: str | None) -> "Tokenizer":
        return Tokenizer(self.info.model_copy(update={"chat_template": template}), self._definition)

    def standalone_backend(self) -> Any:
        """A new `tokenizers.Tokenizer` with the same ids, even for bytes, whose BOS and separator are special."""
        backend = _byte_backend() if self._definition is None else _parse(self._definition, self.info.name)
        ends, known = (self.info.bos, self.info.separator), backend.get_added_tokens_decoder()
        missing = [index for index in ends if index not in known or not known[index].special]
        backend.add_special_tokens([backend.id_to_token(index) or "<|endoftext|>" for index in missing])
        return backend

    def with_aliases(self, aliases: dict[str, int]) -> tuple["Tokenizer", np.ndarray]:
        """A tokenizer that reads each alias as that special token, and the table from its ids to this one's."""
        from tokenizers import AddedToken

        backend = self.standalone_backend()
        special = backend.get_added_tokens_decoder()
        backend.add_tokens(
            [
                AddedToken(alias, lstrip=special[index].lstrip, rstrip=special[index].rstrip, normalized=False)
                for alias, index in aliases.items()
            ]
        )
        own = list(map(backend.token_to_id, aliases))
        table = np.arange(max(self.info.vocab_size, max(own) + 1))
        table[own] = list(aliases.values())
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
    def _spellings(self) -> dict[int, list[int]]:
        """Each special token spelled in ordinary ones, except the unknown token, which text may rightly give."""
        assert self._definition is not None
        model, added = json.loads(self._definition)["model"], self._backend.get_added_tokens_decoder()
        return {
            index: [piece.id for character in token.content for piece in self._backend.model.tokenize(character)]
            for index, token in added.items()
            if (token.special or index in (self.info.bos, self.info.separator))
            and index != model.get("unk_id")
            and token.content != model.get("unk_token")
        }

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
        return self.info.same_as(other.info) or self._backend.get_vocab() == other._backend.get_vocab()

    def encode(self, texts: list[str]) -> Sequences:
        """Each text's ids, with no BOS or separator, in the type that shards hold."""
        dtype = self.dtype
        if self._definition is None:
            rows: list[Any] = [text.encode() for text in texts]
            tokens = np.frombuffer(b"".join(rows), np.uint8).astype(dtype)
        else:
            try:
                rows = [row.ids for row in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
            except Exception as error:  # the library raises bare Exception
                raise InputError(f"the tokenizer {self.info.name} cannot encode the text: {error}") from None
            tokens = np.fromiter(itertools.chain.from_iterable(rows), dtype)
            # Where special tokens are in the model's own vocabulary, as in T5's, it finds them in text.
            if np.isin(tokens, list(self._spellings)).any():
                rows = [[plain for token in row for plain in self._spellings.get(token, [token])] for row in rows]
                tokens = np.fromiter(itertools.chain.from_iterable(rows), dtype)
        return Sequences(tokens, offsets_of(np.fromiter(map(len, rows), np.int64)))

    def encode_after_text(self, text: str) -> list[int]:
        """Encodes text as in the middle of a document, since some tokenizers add a space at the start of one."""
        before, together, alone = (self.encode([part]).tokens.tolist() for part in ("\n", "\n" + text, text))
        return together[len(before) :] if together[: len(before)] == before else alone

    def decode_after(self, before: list[int], tokens: list[int]) -> str:
        """What `tokens` add to the text of `before`, with any space between them."""
        start, whole = self.decode(before), self.decode(before + tokens)
        return whole[len(start) :] if whole.startswith(start) else self.decode(tokens)

    def decode(self, tokens: list[int]) -> str:
        """Decodes ids to text, leaving out special tokens."""
        tokens = [token for token in tokens if token not in (self.info.bos, self.info.separator)]
        if self._definition is None:
            return bytes(tokens).decode(errors="replace")
        return self._backend.decode(tokens, skip_special_tokens=True)

    def show(self, token: int) -> str:
        """One token as a person would read it, in quotes. Part of a character appears as its id."""
        text = self.decode([token])
        return repr(text) if text and "\ufffd" not in text else f"#{token}"


def _find_definition(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if (path / FILE).is_file():
        return path / FILE
    if path.is_dir():
        raise InputError(f"--tokenizer {name} has no {FILE}: save_pretrained in transformers writes one")
    if path.suffix.lower() == ".json":
        raise InputError(f"--tokenizer {name}: no such file")

    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    from did_megatron.data_pipeline.hub import patiently

    with contextlib.ExitStack() as stack:
        try:
            if not try_to_load_from_cache(name, FILE):  # a copy from before serves at once if the Hub is down
                stack.enter_context(patiently())
            return Path(hf_hub_download(name, FILE))
        except Exception as error:  # the client's errors share no base class
            raise InputError(
                f"--tokenizer {name} is not `bytes` or a local {FILE}, and the Hub gave none: {first_line(error)}"
            ) from None


def _byte_backend() -> Any:
    import tokenizers

    # A byte-level BPE with no merges. It spells printable bytes as themselves, and the others from U+0100 on.
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    others = (character for character in alphabet if ord(character) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(others): byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _parse(definition: bytes, name: str) -> Any:
    import tokenizers

    try:
        backend = tokenizers.Tokenizer.from_str(definition.decode("utf-8-sig"))
    except Exception as error:  # the library raises bare Exception
        raise InputError(f"--tokenizer {name} is not a Hugging Face {FILE}: {error}") from None
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None  # or a text would have other ids each time
    backend.encode_special_tokens = True  # a special token spelled out in a document stays text
    return backend
