"""Divides a huge file into shares, so that several workers can read it."""

import codecs
import contextlib
import dataclasses
import gzip
import io
import itertools
import re
from pathlib import Path

from did_megatron.data_pipeline.documents import open_source
from did_megatron.data_pipeline.readers import DECOMPRESSORS, ReadOptions
from did_megatron.data_pipeline.sources import FileShare, Source
from did_megatron.data_pipeline.text_files import decoded, is_json_array

HUGE = 4  # a file is divided if it has the bytes of this many parts
# Each share of a compressed file decompresses everything before it, so their number bounds the wasted work.
_MOST_COMPRESSED_SHARES = 32
_SAMPLE_BYTES = 2**22
# In these encodings the byte 0x0a always ends a line, and decoding can start after it.
_ENCODINGS = re.compile(r"utf-8|ascii|iso8859-\d+|cp125\d")

_Starts = dict[int, int]  # for each share's start, about how many stored bytes lie before it


def divide(source: Source, part_size: int, options: ReadOptions) -> list[Source]:
    """One source for each share of the file, or the source itself if the file stays whole."""
    count = source.size // part_size
    if count < HUGE or source.share:
        return [source]
    starts = _row_group_starts(source, count) if source.format == "parquet" else _line_starts(source, count, options)
    if len(starts) < 2:
        return [source]
    sizes = [after - before for before, after in itertools.pairwise([*starts.values(), source.size])]
    shares = map(FileShare, starts, [*list(starts)[1:], None], sizes)
    return [dataclasses.replace(source, share=share) for share in shares]


def _line_starts(source: Source, count: int, options: ReadOptions) -> _Starts:
    has_lines = source.format in ("jsonl", "smiles", "fasta") or (
        source.format == "text" and source.text_unit == "line"
    )
    # xz and bz2 are too slow to seek in, and a compressed file on the Hub would be downloaded for each share.
    is_local = Path(source.location).is_absolute()
    can_seek = not source.compression or (source.compression in ("gzip", "zstd") and is_local)
    if not (has_lines and can_seek and _ENCODINGS.fullmatch(codecs.lookup(options.encoding).name)):
        return {}
    with open_source(source) as file, decoded(DECOMPRESSORS[source.compression](file), options) as text:
        if source.format == "jsonl" and is_json_array(text):
            return {}
    length = _decompressed_size(source) if source.compression else source.size
    count = min(count, _MOST_COMPRESSED_SHARES) if source.compression else count
    return {length * number // count: source.size * number // count for number in range(count)}


def _decompressed_size(source: Source) -> int:
    """An estimate from the file's start. A poor estimate only makes the shares uneven."""
    length = 0
    with open_source(source) as file, contextlib.suppress(EOFError, gzip.BadGzipFile):  # the sample ends anywhere
        content = DECOMPRESSORS[source.compression](io.BytesIO(file.read(_SAMPLE_BYTES)))
        while chunk := content.read1(2**16):
            length += len(chunk)
    return length * source.size // min(source.size, _SAMPLE_BYTES)


def _row_group_starts(source: Source, count: int) -> _Starts:
    from did_megatron.data_pipeline.columnar import row_group_sizes

    with open_source(source) as file:
        *offsets, total = itertools.accumulate([] if source.compression else row_group_sizes(file, source), initial=0)
    first_groups: dict[int, int] = {}
    for group, offset in enumerate(offsets):
        first_groups.setdefault(offset * count // (total + 1), group)
    return {group: offsets[group] * source.size // (total + 1) for group in first_groups.values()}
