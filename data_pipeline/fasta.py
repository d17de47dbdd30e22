"""Reads FASTA files. A record is a line with `>` and a name, and then the lines of a sequence.

Biopython's parser gives no line numbers, holds a record of any size, and takes any character for a residue.
"""

import io
import re
from typing import IO

from did_megatron.data_pipeline import readers
from did_megatron.data_pipeline.readers import BadRecord, ReadOptions, Record, Records, over_the_limit, sequence_field
from did_megatron.data_pipeline.sources import Source
from did_megatron.data_pipeline.text_files import fault_in, is_blank, numbered_lines

_NOT_A_RESIDUE = re.compile(r"[^A-Za-z*.-]")  # a star is a stop, and the others are gaps in an alignment
_COMMENTS = (";", "#")


class _Entry:
    """A record whose lines are being read. After its first fault it takes no more of them."""

    def __init__(self, line: int, name: str, fault: BadRecord | None) -> None:
        self._line = line
        self._name = name
        self._fault = fault
        self._sequence = io.StringIO()

    def add(self, number: int, line: str, options: ReadOptions) -> None:
        if self._fault:
            return
        residues = "".join(line.split())
        self._sequence.write(residues)
        self._fault = fault_in(line, options) or _fault_among(residues)
        if self._fault:
            self._line = number
        elif self._sequence.tell() > readers.MAX_DOCUMENT_CHARACTERS:
            self._fault = over_the_limit()

    def finish(self, field: str) -> tuple[int, Record]:
        return self._line, self._fault or {field: self._sequence.getvalue(), "name": self._name}


def read_fasta(text: IO[str], source: Source, options: ReadOptions) -> Records:
    field = sequence_field(source, options)
    entry = None
    for number, line in numbered_lines(text):
        line = line.removesuffix("\n")
        trimmed = line.strip()
        if is_blank(line) or trimmed.startswith(_COMMENTS):
            continue
        if trimmed.startswith(">"):
            if entry:
                yield entry.finish(field)
            entry = _Entry(number, trimmed[1:].lstrip(), fault_in(line, options))
        elif entry:
            entry.add(number, line, options)
        else:
            advice = "; for a sequence on each line, give --format text --text-unit line" * options.has_flags
            nameless = BadRecord(f"a FASTA record must start with a line of `>` and a name{advice}")
            entry = _Entry(number, "", fault_in(line, options) or nameless)
    if entry:
        yield entry.finish(field)


def _fault_among(residues: str) -> BadRecord | None:
    if found := _NOT_A_RESIDUE.search(residues):
        return BadRecord(f"{found[0]!r} is not a residue: a sequence holds only letters, `*`, `-` and `.`")
    return None
