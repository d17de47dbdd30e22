"""`did tokenizer`: fits a byte-level BPE that splits words as GPT-2's does."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel, FixedLength
from tqdm import tqdm

from did_megatron.data_pipeline.contents import messages_of
from did_megatron.data_pipeline.documents import Document, Documents, skipped_warning
from did_megatron.data_pipeline.files import refuse_occupied, replace_text
from did_megatron.data_pipeline.parts import Settings
from did_megatron.data_pipeline.sources import Source, listed
from did_megatron.data_pipeline.tokenizer import FILE, Tokenizer
from did_megatron.errors import InputError, Say

_SIZES = range(257, 2**20 + 1)
_LONGEST_WORD = 128  # bytes; the trainer's time grows with the square of a word's length
_PIECE = 2**16  # characters; the trainer holds hundreds of texts at once, at many times their size
_SAMPLE = 2**18  # characters on which the compression is measured


def fit_bpe(sources: Sequence[Source], settings: Settings, size: int, out: Path, say: Say) -> str:
    """Writes a tokenizer of `size` ids to `out`, and returns a one-line summary."""
    if size not in _SIZES:
        raise InputError(f"--vocab-size must be from {_SIZES[0]}, for the bytes and a separator, to {_SIZES[-1]:,}")
    if settings.content in ("ids", "labelled ids"):
        raise InputError(f"field {settings.read.fields[0]!r} holds token ids, and a tokenizer is fitted to text")
    refuse_occupied(out)
    out.mkdir(parents=True, exist_ok=True)

    def messages_in(record: dict[str, Any]) -> list[Document]:
        return [tuple(message.content for message in messages_of(record, settings.read))]

    parse = messages_in if settings.content == "chat" else None
    documents = Documents(sources, settings.read, settings.skips_bad_records, parse)
    counts = Counter[str]()
    sample = []

    def pieces() -> Iterator[str]:
        with tqdm(total=sum(one.size for one in sources), unit="B", unit_scale=True, disable=None, leave=False) as bar:
            for document in documents:
                counts["documents"] += 1
                bar.update(documents.bytes_read - bar.n)
                for piece in (text[at : at + _PIECE] for text in document for at in range(0, len(text), _PIECE)):
                    if counts["characters"] < _SAMPLE:
                        sample.append(piece)
                    counts["characters"] += len(piece)
                    yield piece

    backend = _train(pieces(), size)
    if documents.skipped:
        say(skipped_warning(documents.skipped, documents.first_skips))
    if not sample:
        raise InputError(f"no text in {listed([source.name for source in sources])}")
    replace_text(out / FILE, backend.to_str())
    if backend.get_vocab_size() < size:
        say(f"warning: this text has too few different words for {size:,} ids")
    compression = len("".join(sample).encode()) / len(Tokenizer.named(str(out)).encode(sample).tokens)
    text = f"{counts['documents']:,} documents of {counts['characters']:,} characters"
    return f"{backend.get_vocab_size():,} ids, from {text}; about {compression:.2f} bytes a token"


def _train(texts: Iterator[str], size: int) -> tokenizers.Tokenizer:
    words = ByteLevel(add_prefix_space=False)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([words, FixedLength(_LONGEST_WORD)])
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<|endoftext|>"], initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    backend.pre_tokenizer = words
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend
