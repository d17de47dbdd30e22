"""Checks sampled SMILES with RDKit, and draws the first valid ones. What filled a blank is highlighted.

python examples/draw_molecules.py SAMPLES.jsonl PICTURE.png [TRAINING.smi]
"""

import json
import re
import sys
from pathlib import Path

from rdkit import Chem, RDLogger
from rdkit.Chem import Draw

RDLogger.DisableLog("rdApp.*")  # RDKit would explain each invalid sample
ATOM = re.compile(r"\[[^\]]+\]|Br|Cl|[A-Za-z]")


def canonical(smiles):
    """One spelling for each molecule, or None if the text is no molecule."""
    molecule = Chem.MolFromSmiles(smiles) if smiles else None
    return molecule and Chem.MolToSmiles(molecule)


def shares(texts, training=()):
    """The share of texts that are valid, of those that are distinct, and of those that are not in `training`."""
    valid = list(filter(None, map(canonical, texts)))
    distinct = set(valid)
    found = {"valid": len(valid) / len(texts), "distinct": len(distinct) / max(len(valid), 1)}
    return found | ({"new": len(distinct - set(training)) / max(len(distinct), 1)} if training else {})


def read_training(path):
    return {canonical(line.split()[0]) for line in Path(path).read_text().splitlines() if line.strip()}


def filled_atoms(sample):
    """The indices of the atoms in a sample's blanks. RDKit numbers atoms in the order of the text."""
    atoms = []
    count = 0
    for piece, fill in zip(sample.get("template", "").split("___"), sample.get("fills", ()), strict=False):
        start = count + len(ATOM.findall(piece))
        count = start + len(ATOM.findall(fill))
        atoms += range(start, count)
    return atoms


def draw(samples, path, count=12):
    shown = list({canonical(one["text"]): one for one in reversed(samples) if canonical(one["text"])}.values())[-count:]
    molecules = [Chem.MolFromSmiles(one["text"]) for one in shown]
    legends = ["  ".join(one.get("fills", ())) for one in shown]
    highlights = list(map(filled_atoms, shown))
    Draw.MolsToGridImage(molecules, 4, (280, 180), legends, highlightAtomLists=highlights).save(path)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    samples = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    found = shares([one["text"] for one in samples], read_training(sys.argv[3]) if sys.argv[3:] else ())
    print(f"{len(samples):,} samples:", ", ".join(f"{share:.1%} {name}" for name, share in found.items()))
    if not found["valid"]:
        sys.exit("there is no molecule to draw")
    draw(samples, sys.argv[2])
