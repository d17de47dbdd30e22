"""`did tokenizer --pattern`: makes a vocabulary of the matches of a regular expression."""

from collections import Counter
from pathlib import Path

import tokenizers
from tokenizers.pre_tokenizers import Split

from did_megatron.data_pipeline.files import refuse_occupied, replace_text
from did_megatron.data_pipeline.fitting import Corpus
from did_megatron.data_pipeline.sources import listed
from did_megatron.data_pipeline.tokenizer import FILE, as_input_error
from did_megatron.errors import InputError, Say

_UNKNOWN = "<unk>"
_SPECIAL = ("<|endoftext|>", _UNKNOWN)
_SIZES = range(len(_SPECIAL) + 1, 2**20 + 1)


def fit_pattern(corpus: Corpus, pattern: str, size: int | None, out: Path, say: Say) -> str:
    """Writes a tokenizer of the commonest matches to `out`, and returns a one-line summary."""
    if size is not None and size not in _SIZES:
        raise InputError(f"with --pattern, --vocab-size must be from {_SIZES[0]} to {_SIZES[-1]:,}")
    splitter = _splitter(pattern)
    refuse_occupied(out)
    out.mkdir(parents=True, exist_ok=True)
    counts = _count(corpus, splitter)
    ranked = sorted(counts, key=lambda token: (-counts[token], token))
    tokens = list(dict.fromkeys([*_SPECIAL, *ranked]))[:size]
    kept = set(tokens[len(_SPECIAL) :])
    if left_out := [token for token in ranked if token not in kept]:
        lost = f"{sum(counts[token] for token in left_out):,} of {counts.total():,} tokens"
        say(f"warning: {lost} will be unknown, as the vocabulary lacks {listed([repr(one[:40]) for one in left_out])}")

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({one: at for at, one in enumerate(tokens)}, _UNKNOWN))
    backend.pre_tokenizer = splitter
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(list(_SPECIAL))
    replace_text(out / FILE, backend.to_str())
    return f"{len(tokens):,} ids, from {corpus}; about {counts.total() / corpus.documents:,.1f} tokens a document"


def _splitter(pattern: str) -> Split:
    with as_input_error("--pattern is not a regular expression that tokenizers can read"):
        tokenizers.Regex(pattern)  # the brackets below could complete one that is broken
        # This removes a character only if the pattern matches without moving past the start.
        matches_empty = not Split(tokenizers.Regex(rf"\A(?:{pattern})\A."), "removed").pre_tokenize_str("a")
    if matches_empty:  # such a match would win over every alternative after it
        raise InputError("--pattern matches the empty string: write + in place of *, and leave no side of a | empty")
    # A character outside every match is a token too, so no text is dropped.
    # A line feed at the start stands alone, since one is put there to encode the text after a blank.
    return Split(tokenizers.Regex(rf"\A\n|(?:{pattern})|[\s\S]"), "isolated")


def _count(corpus: Corpus, splitter: Split) -> Counter[str]:
    counts = Counter[str]()
    for document in corpus:
        # A prompt and its response are encoded as one text.
        for text in document if corpus.is_chat else ["".join(document)]:
            with as_input_error(f"--pattern cannot split document {corpus.documents:,}"):
                counts.update(token for token, _ in splitter.pre_tokenize_str(text))
        if len(counts) + len(_SPECIAL) > _SIZES[-1]:
            raise InputError(f"--pattern gives more than the limit of {_SIZES[-1]:,} ids: make it match shorter text")
    return counts
