"""Writes the demo's text, from Python's own manual: `python -m did_megatron.launchers.demo_text DIR [docstrings]`."""

import ast
import json
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

_NO_PROSE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_DOCUMENTED = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef


def sentences() -> list[str]:
    """The language reference's sentences."""
    return _sentences_of(topics.values())


def docstring_sentences() -> list[str]:
    """The language reference's sentences, and those of the standard library's docstrings."""
    return _sentences_of([*topics.values(), *_docstrings()])


def _docstrings() -> Iterator[str]:
    """The files are parsed and not imported, since importing some modules has effects."""
    library = Path(sysconfig.get_path("stdlib"))
    for folder in sorted(path for path in library.iterdir() if path.name not in _NO_PROSE):
        for path in sorted(folder.rglob("*.py")) if folder.is_dir() else [folder]:
            if path.suffix == ".py" and _NO_PROSE.isdisjoint(path.relative_to(library).parts):
                nodes = ast.walk(ast.parse(path.read_bytes()))
                yield from (ast.get_docstring(node) or "" for node in nodes if isinstance(node, _DOCUMENTED))


def _sentences_of(texts: Iterable[str]) -> list[str]:
    """Each distinct sentence of prose, without the indented code, tables and headings."""
    paragraphs = (paragraph for text in texts for paragraph in text.split("\n\n"))
    prose = (" ".join(paragraph.split()) for paragraph in paragraphs if re.match(r" {0,3}[A-Z][^|]*[.:]$", paragraph))
    return list(dict.fromkeys(sentence for text in prose for sentence in re.split(r"(?<=[a-z]\.) (?=[A-Z])", text)))


def write_demo_text(folder: Path, with_docstrings: bool = False) -> None:
    texts = docstring_sentences() if with_docstrings else sentences()
    lines = [json.dumps({"text": sentence}) + "\n" for sentence in texts]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(line for number, line in enumerate(lines) if number % 20))
    (folder / "valid.jsonl").write_text("".join(lines[::20]))


if __name__ == "__main__":
    write_demo_text(Path(sys.argv[1]), sys.argv[2:] == ["docstrings"])
