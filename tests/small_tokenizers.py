"""A small tokenizer of each kind."""

import functools

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from did_megatron.data_pipeline.tokenizer import Tokenizer

KINDS = ("bytes", "byte-level", "metaspace", "byte-fallback", "wordpiece", "uncased")
_LINES = ["The dog ran, and the dogs ran.", "A café's 🍞 🍟 🍕 is OK", "日本語の本 日曜"]


@functools.cache
def tokenizer_of(kind):
    if kind == "bytes":
        return Tokenizer.named(kind)
    if kind == "byte-level":
        backend = tokenizers.ByteLevelBPETokenizer()
        backend.train_from_iterator(_LINES, 280, 1, show_progress=False, special_tokens=["</s>"])
    elif kind in ("wordpiece", "uncased"):
        words = ["[UNK]", "The", "the", "dog", "ran", "café", "cafe", "OK", "ok", "##s", "##ed", *"a,.'日"]
        backend = tokenizers.Tokenizer(models.WordPiece({word: index for index, word in enumerate(words)}))
        backend.normalizer = normalizers.BertNormalizer(lowercase=kind == "uncased")
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        backend.add_special_tokens(["[UNK]", "[CLS]", "[SEP]"])
    else:
        falls_back = kind == "byte-fallback"
        pieces = ["<unk>", "▁", "▁The", "▁dog", "▁ran", "s", ".", "\n", "a", "O", "K"]
        pieces += [f"<0x{byte:02X}>" for byte in range(256 * falls_back)]
        backend = tokenizers.Tokenizer(models.Unigram([(piece, -1) for piece in pieces], 0, falls_back))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        llamas = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(llamas) if falls_back else decoders.Metaspace(prepend_scheme="first")
        backend.add_special_tokens(["<s>", "</s>"])
    return Tokenizer.of(backend.to_str().encode(), kind)
