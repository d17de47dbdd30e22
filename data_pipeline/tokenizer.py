"""Text to token ids and back. A tokenizer is stored with data and checkpoints, so later steps need no network."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from data_pipeline.errors import InputError
from data_pipeline.files import StoredFile

FILE = "tokenizer.json"
# In order of preference. A tokenizer with no BOS starts with its separator, as GPT-2 does.
_BOS_NAMES = ("<s>", "[CLS]", "<|begin_of_text|>", "<bos>", "<|startoftext|>")
_SEPARATOR_NAMES = ("</s>", "[SEP]", "<|end_of_text|>", "<eos>", "<|endoftext|>")


class TokenizerInfo(BaseModel):
    name: str
    vocab_size: int
    bos: int
    separator: int
    file: StoredFile | None  # none for bytes

    def same_as(self, other: "TokenizerInfo") -> bool:
        return self.model_dump(exclude={"name"}) == other.model_dump(exclude={"name"})


class Tokenizer:
    def __init__(self, info: TokenizerInfo, definition: bytes | None) -> None:
        self.info = info
        self._definition = definition

    @classmethod
    def named(cls, name: str) -> "Tokenizer":
        """`bytes`, a tokenizer.json or a folder with one, or a name on the Hugging Face Hub."""
        if name == "bytes":
            return cls(TokenizerInfo(name=name, vocab_size=257, bos=256, separator=256, file=None), None)
        definition = _find_definition(name).read_bytes()
        backend = _parse(definition, name)
        size = max(backend.get_vocab().values(), default=-1) + 1
        added = {token.content: index for index, token in backend.get_added_tokens_decoder().items()}
        # One that has no separator gets a new id for it.
        separator = next((added[token] for token in _SEPARATOR_NAMES if token in added), size)
        bos = next((added[token] for token in _BOS_NAMES if token in added), separator)
        file = StoredFile(name=FILE, size=len(definition), sha256=hashlib.sha256(definition).hexdigest())
        info = TokenizerInfo(name=name, vocab_size=max(size, separator + 1), bos=bos, separator=separator, file=file)
        return cls(info, definition)

    @classmethod
    def stored_in(cls, folder: Path, info: TokenizerInfo) -> "Tokenizer":
        return cls(info, info.file.intact_in(folder).read_bytes() if info.file else None)

    def store_in(self, folder: Path) -> None:
        if self._definition is not None:
            (folder / FILE).write_bytes(self._definition)

    @functools.cached_property
    def _backend(self) -> Any:
        assert self._definition is not None
        return _parse(self._definition, self.info.name)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Each text's ids, with no BOS or separator."""
        if self._definition is None:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, tokens: list[int]) -> str:
        """The text without special tokens."""
        tokens = [token for token in tokens if token not in (self.info.bos, self.info.separator)]
        if self._definition is None:
            return bytes(tokens).decode(errors="replace")
        return self._backend.decode(tokens, skip_special_tokens=True)


def _find_definition(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if (path / FILE).is_file():
        return path / FILE
    if path.suffix.lower() == ".json":
        raise InputError(f"--tokenizer {name}: no such file")

    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, FILE))
    except Exception as error:  # the client's errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"--tokenizer {name} is not `bytes` or a local {FILE}, and the Hugging Face Hub gave none: {reason}"
        ) from None


def _parse(definition: bytes, name: str) -> Any:
    import tokenizers

    try:
        backend = tokenizers.Tokenizer.from_str(definition.decode("utf-8-sig"))
    except Exception as error:  # the library raises bare Exception
        raise InputError(f"--tokenizer {name} is not a Hugging Face {FILE}: {error}") from None
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True  # a special token spelled out in a document stays text
    return backend
