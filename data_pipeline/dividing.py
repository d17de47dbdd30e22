"""Decides where a huge file is divided into shares, each of which is a part of its own."""

import codecs
import contextlib
import dataclasses
import io
import itertools
import lzma
import re
import zlib
from pathlib import Path

from did_megatron.data_pipeline.columnar import row_group_sizes
from did_megatron.data_pipeline.documents import open_source
from did_megatron.data_pipeline.readers import DECOMPRESSORS, ReadOptions, is_json_array, zstd
from did_megatron.data_pipeline.sources import FileShare, Source

HUGE = 4  # parts' worth of bytes, from which a file is divided
DIVISIBLE = (
    "Parquet with several row groups, and UTF-8 JSON Lines or --text-unit line, uncompressed or as a local .gz or .zst"
)
# Each share of a compressed file decompresses all that precedes it, so their number bounds the wasted work.
_MOST_COMPRESSED_SHARES = 32
_SAMPLE_BYTES = 2**22
_FAULTS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)  # a sample's end, or the reader's to report
# In these, the byte 0x0a is always a line's end, and decoding can start after it.
_ENCODINGS = re.compile(r"utf-8|ascii|iso8859-\d+|cp125\d")

_Starts = dict[int, int]  # each share's start, and about how many of the stored bytes lie before it


def divide(source: Source, part_size: int, options: ReadOptions) -> list[Source]:
    """The file once for each of its shares, or as it is if it stays whole."""
    count, starts = source.size // part_size, _Starts()
    if count >= HUGE:
        has_lines = source.format == "jsonl" or (source.format, source.text_unit) == ("text", "line")
        if has_lines and _ENCODINGS.fullmatch(codecs.lookup(options.encoding).name):
            starts = {} if _is_array(source, options) else _in_lines(source, count)
        elif source.format == "parquet" and not source.compression:
            starts = _in_row_groups(source, count)
    if len(starts) < 2:
        return [source]
    sizes = [after - before for before, after in itertools.pairwise([*starts.values(), source.size])]
    shares = map(FileShare, starts, [*list(starts)[1:], None], sizes)
    return [dataclasses.replace(source, share=share) for share in shares]


def _is_array(source: Source, options: ReadOptions) -> bool:
    with open_source(source) as file, contextlib.suppress(*_FAULTS):
        return source.format == "jsonl" and is_json_array(DECOMPRESSORS[source.compression](file), options)
    return False


def _in_lines(source: Source, count: int) -> _Starts:
    length = source.size
    if source.compression:
        # xz and bz2 are too slow to pass through, and a file on the Hub would be downloaded for each share.
        if source.compression not in ("gzip", "zstd") or not Path(source.location).is_absolute():
            return {}
        count, length = min(count, _MOST_COMPRESSED_SHARES), _estimated_length(source)
    return {length * number // count: source.size * number // count for number in range(count)} if length else {}


def _estimated_length(source: Source) -> int:
    """The file's size once decompressed, judged by its start. A poor estimate only makes the shares uneven."""
    with open_source(source) as file:
        sample, length = file.read(_SAMPLE_BYTES), 0
    with contextlib.suppress(*_FAULTS), DECOMPRESSORS[source.compression](io.BytesIO(sample)) as content:
        while chunk := content.read1(2**16):
            length += len(chunk)
    return length * source.size // min(source.size, _SAMPLE_BYTES)


def _in_row_groups(source: Source, count: int) -> _Starts:
    with open_source(source) as file:
        *befores, total = itertools.accumulate(row_group_sizes(file), initial=0)
    firsts: dict[int, int] = {}
    for group, before in enumerate(befores):
        firsts.setdefault(before * count // (total + 1), group)
    return {group: befores[group] * source.size // (total + 1) for group in firsts.values()}
