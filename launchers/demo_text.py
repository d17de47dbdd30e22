"""Writes the demo's text, from Python's own language reference: `python -m did_megatron.launchers.demo_text DIR`."""

import json
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics


def sentences() -> list[str]:
    """Each distinct sentence of prose, without the indented code, tables and headings."""
    paragraphs = (paragraph for text in topics.values() for paragraph in text.split("\n\n"))
    prose = (" ".join(paragraph.split()) for paragraph in paragraphs if re.match(r" {0,3}[A-Z][^|]*[.:]$", paragraph))
    return list(dict.fromkeys(sentence for text in prose for sentence in re.split(r"(?<=[a-z]\.) (?=[A-Z])", text)))


def write_demo_text(folder: Path) -> None:
    lines = [json.dumps({"text": sentence}) + "\n" for sentence in sentences()]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(line for number, line in enumerate(lines) if number % 20))
    (folder / "valid.jsonl").write_text("".join(lines[::20]))


if __name__ == "__main__":
    write_demo_text(Path(sys.argv[1]))
