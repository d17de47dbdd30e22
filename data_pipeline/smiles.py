"""Reads .smi files. Each line has a molecule's SMILES, and may then have its name."""

import re
from typing import IO

from did_megatron.data_pipeline.readers import BadRecord, ReadOptions, Record, Records, sequence_field
from did_megatron.data_pipeline.sources import Source
from did_megatron.data_pipeline.text_files import fault_in, numbered_lines

# A CXSMILES extension is set between bars, after the SMILES.
_COLUMNS = re.compile(r' *"?(?P<smiles>[^\s,;"]*)"?(?:\s+(?P<extension>\|[^|]*\|))?[\s,;]?(?P<name>.*)')
_EMPTY_ROW = re.compile(r"[\s,;]*")
_HEADING = re.compile(r"[\w.-]*smiles[\w.-]*|smile|smi|structure|molecule", re.IGNORECASE)
# Only the alphabet is checked. That tells a name from a molecule, and still lets invalid samples be scored.
_SMILES = re.compile(r"(?:\[[^\[\]]*+\]|Cl|Br|[BCNOPSFIbcnops*0-9()%.=#$:/\\~<>-])++")
# These fit the alphabet and are not molecules: a number, an id such as NSC123, and a SMILES with spaces in it.
_IDENTIFIER = re.compile(r"[\d.-]+|[A-Z]+-?\d{3,}")
_SPACED_OUT = re.compile(r"(?:\[[^\[\]]*+\]|Cl|Br|\S)(?: (?:\[[^\[\]]*+\]|Cl|Br|%\d\d|\S)){3,}+")


def read_smiles(text: IO[str], source: Source, options: ReadOptions) -> Records:
    field = sequence_field(source, options)
    for number, line in numbered_lines(text):
        line = line.removesuffix("\n")
        if record := fault_in(line, options) or _molecule(line, field, options):
            yield number, record


def _molecule(line: str, field: str, options: ReadOptions) -> Record | None:
    """The record of a line, or None for a blank line, a comment or a header."""
    columns = _COLUMNS.match(line)
    assert columns  # every part may be empty
    smiles = columns["smiles"]
    # No heading is also a SMILES, so a header is known anywhere, as in files that were joined with `cat`.
    if _EMPTY_ROW.fullmatch(line) or line.lstrip().startswith("#") or _HEADING.fullmatch(smiles):
        return None
    advice = "; for another layout, give --format csv, tsv or text" * options.has_flags
    if not _SMILES.fullmatch(smiles) or _IDENTIFIER.fullmatch(smiles):
        return BadRecord(f"a line must start with a SMILES, and this one starts with {smiles[:40]!r}{advice}")
    if _SPACED_OUT.fullmatch(line.strip()):
        return BadRecord(f"a space ends a SMILES, and this line has one after every token{advice}")
    name = re.sub(r'^"([^"]*)"$', r"\1", columns["name"].strip())
    others = {"name": name, "extension": columns["extension"]}
    return {field: smiles} | {key: value for key, value in others.items() if value}
