"""`did tokenizer`: fits a byte-level BPE that splits words as GPT-2's does."""

from collections.abc import Iterator
from pathlib import Path

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel, FixedLength

from did_megatron.data_pipeline.files import refuse_occupied, replace_text
from did_megatron.data_pipeline.fitting import Corpus
from did_megatron.data_pipeline.tokenizer import FILE, Tokenizer
from did_megatron.errors import InputError, Say

_SIZES = range(257, 2**20 + 1)
_LONGEST_WORD = 128  # bytes; the trainer's time grows with the square of a word's length
_PIECE = 2**16  # characters; the trainer holds hundreds of texts at once, at many times their size
_SAMPLE = 2**18  # characters on which the compression is measured


def fit_bpe(corpus: Corpus, size: int, out: Path, say: Say) -> str:
    """Writes a tokenizer of `size` ids to `out`, and returns a one-line summary."""
    if size not in _SIZES:
        raise InputError(f"--vocab-size must be from {_SIZES[0]}, for the bytes and a separator, to {_SIZES[-1]:,}")
    refuse_occupied(out)
    out.mkdir(parents=True, exist_ok=True)
    sample = []

    def pieces() -> Iterator[str]:
        room = _SAMPLE
        for document in corpus:
            for piece in (text[at : at + _PIECE] for text in document for at in range(0, len(text), _PIECE)):
                if room > 0:
                    sample.append(piece)
                room -= len(piece)
                yield piece

    backend = _train(pieces(), size)
    replace_text(out / FILE, backend.to_str())
    if backend.get_vocab_size() < size:
        say(f"warning: this text has too few different words for {size:,} ids")
    compression = len("".join(sample).encode()) / len(Tokenizer.named(str(out)).encode(sample).tokens)
    return f"{backend.get_vocab_size():,} ids, from {corpus}; about {compression:.2f} bytes a token"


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
