"""Checks sampled SMILES with RDKit, and draws the first valid ones. What filled a blank is highlighted.

python examples/molecules/draw.py SAMPLES.jsonl PICTURE.png [TRAINING.smi]
"""

import json
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rdkit import Chem, rdBase
from rdkit.Chem import Draw

rdBase.DisableLog("rdApp.*")  # RDKit would explain each invalid sample
ATOM = re.compile(r"\[[^\]]+\]|Br|Cl|[A-Za-z]")
SHOWN = 12


def canonical(smiles: str) -> str:
    """One spelling for each molecule. It is empty if the text is no molecule."""
    molecule = Chem.MolFromSmiles(smiles)
    return Chem.MolToSmiles(molecule) if molecule else ""


def shares(texts: list[str], training: Collection[str] = ()) -> dict[str, float]:
    """The share of texts that are valid, of those that are distinct, and of those that are not in `training`."""
    valid = list(filter(None, map(canonical, texts)))
    distinct = set(valid)
    found = {"valid": len(valid) / len(texts), "distinct": len(distinct) / max(len(valid), 1)}
    return found | ({"new": len(distinct - set(training)) / max(len(distinct), 1)} if training else {})


def read_training(path: str) -> set[str]:
    lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    return {canonical(line.split()[0]) for line in lines if line.strip()}


def filled_atoms(sample: dict[str, Any]) -> list[int]:
    """The indices of the atoms in a sample's blanks. RDKit numbers atoms in the order of the text."""
    atoms: list[int] = []
    count = 0
    for piece, fill in zip(re.split("___+", sample.get("template", "")), sample.get("fills", ()), strict=False):
        start = count + len(ATOM.findall(piece))
        count = start + len(ATOM.findall(fill))
        atoms += range(start, count)
    return atoms if "template" in sample else []


def draw(samples: list[dict[str, Any]], path: str) -> None:
    distinct = {smiles: sample for sample in samples if (smiles := canonical(sample["text"]))}
    shown = list(distinct.values())[:SHOWN]
    molecules = [Chem.MolFromSmiles(sample["text"]) for sample in shown]
    legends = ["  ".join(sample.get("fills", ())) for sample in shown]
    highlights = list(map(filled_atoms, shown))
    Draw.MolsToGridImage(molecules, 4, (280, 180), legends, highlightAtomLists=highlights).save(path)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    records = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    measured = shares([record["text"] for record in records], read_training(sys.argv[3]) if sys.argv[3:] else ())
    print(f"{len(records):,} samples:", ", ".join(f"{share:.1%} {name}" for name, share in measured.items()))
    if not measured["valid"]:
        sys.exit("there is no molecule to draw")
    draw(records, sys.argv[2])
