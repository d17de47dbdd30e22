"""`did tokenizer`: fits a byte-level BPE, which splits words as GPT-2's does, with the `tokenizers` library."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel
from tqdm import tqdm

from did_megatron.data_pipeline.contents import Content, messages_of
from did_megatron.data_pipeline.documents import Document, Documents, describe_skip, skipped_warning
from did_megatron.data_pipeline.files import refuse_occupied, replace_text
from did_megatron.data_pipeline.readers import ReadOptions
from did_megatron.data_pipeline.sources import Source, listed
from did_megatron.data_pipeline.tokenizer import FILE, Tokenizer
from did_megatron.errors import InputError, Say

_SIZES = range(257, 2**20 + 1)
_LONGEST_WORD = 128  # bytes; the trainer's time grows with the square of a word's length
_PIECE = 2**16  # characters; the trainer holds hundreds of texts at once, at many times their size
_SAMPLE = 2**18  # characters


@dataclass
class Fitted:
    """What a tokenizer was fitted to, and how it compresses the start of that."""

    ids: int = 0
    documents: int = 0
    characters: int = 0
    bytes_a_token: float = 0

    def __str__(self) -> str:
        return (
            f"{self.ids:,} ids, from {self.documents:,} documents of {self.characters:,} characters; "
            f"about {self.bytes_a_token:.2f} bytes a token"
        )


def fit_bpe(
    sources: Sequence[Source],
    options: ReadOptions,
    content: Content,
    skips_bad_records: bool,
    size: int,
    out: Path,
    say: Say,
) -> Fitted:
    if size not in _SIZES:
        raise InputError(f"--vocab-size must be from {_SIZES[0]}, for the bytes and a separator, to {_SIZES[-1]:,}")
    if content in ("ids", "labelled ids"):
        raise InputError(f"field {options.fields[0]!r} holds token ids, and a tokenizer is fitted to text")
    refuse_occupied(out)
    out.mkdir(parents=True, exist_ok=True)

    def messages_in(record: dict[str, Any]) -> list[Document]:
        return [tuple(message.content for message in messages_of(record, options))]

    documents = Documents(sources, options, skips_bad_records, parse=messages_in if content == "chat" else None)
    fitted, sample = Fitted(), list[str]()

    def pieces() -> Iterator[str]:
        with tqdm(total=sum(one.size for one in sources), unit="B", unit_scale=True, disable=None, leave=False) as bar:
            for document in documents:
                fitted.documents += 1
                bar.update(documents.bytes_read - bar.n)
                for piece in (text[at : at + _PIECE] for text in document for at in range(0, len(text), _PIECE)):
                    if fitted.characters < _SAMPLE:
                        sample.append(piece)
                    fitted.characters += len(piece)
                    yield piece

    backend = _trained(pieces(), size)
    if documents.skipped:
        say(skipped_warning(documents.skipped, [describe_skip(skip, sources[0], 0) for skip in documents.first_skips]))
    if not sample:
        raise InputError(f"no text in {listed([source.name for source in sources])}")
    replace_text(out / FILE, backend.to_str())
    tokenizer = Tokenizer.named(str(out / FILE))
    fitted.ids = tokenizer.info.vocab_size
    fitted.bytes_a_token = len("".join(sample).encode()) / len(tokenizer.encode(sample).tokens)
    if fitted.ids < size:
        say(f"warning: this text has too few different words for {size:,} ids")
    return fitted


def _trained(texts: Iterator[str], size: int) -> tokenizers.Tokenizer:
    backend, words = tokenizers.Tokenizer(tokenizers.models.BPE()), ByteLevel(add_prefix_space=False)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [words, tokenizers.pre_tokenizers.FixedLength(_LONGEST_WORD)]
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<|endoftext|>"], initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    backend.pre_tokenizer, backend.decoder = words, tokenizers.decoders.ByteLevel()
    return backend
