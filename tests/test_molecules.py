"""The commands of docs/molecules.md, on a few molecules and a model that is shrunk."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from did_megatron.launchers.cli import main
from helpers import ROOT, forked, overrides

pytest.importorskip("rdkit")
from examples.molecules.draw import filled_atoms, shares

MOLECULES = ["c1ccccc1CC(=O)NCc1ccncc1", "CC(=O)Nc1ccc(Cl)cc1", "c1ccccc1OCCN1CCOCC1", "C[C@H](N)CCCl"]


def test_shares_count_molecules_and_not_spellings():
    found = shares(["CCO", "OCC", "C1CC", "", "c1ccccc1"], {"CCO"})
    assert found == pytest.approx({"valid": 3 / 5, "distinct": 2 / 3, "new": 1 / 2})


def test_the_highlighted_atoms_are_the_fills():
    assert filled_atoms({"template": "ClC___[NH3+]___", "fills": ["C(=O)", "Br"]}) == [2, 3, 5]


def test_the_pages_commands_run(did, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("molecules-train.smi", "molecules-valid.smi"):
        (tmp_path / name).write_text("\n".join(MOLECULES * 4))
    page = (ROOT / "docs/molecules.md").read_text().partition("## Results")[0]
    page = page.replace("$ATOM", re.search("^ATOM='(.*)'", page, re.MULTILINE)[1])
    commands = [shlex.split(line) for line in re.findall(r"^did (.*)", page, re.MULTILINE)]
    assert [command[0] for command in commands] == ["tokenizer", "prepare", "prepare", "train", "sample", "sample"]
    (tmp_path / "linkers.jsonl").write_text(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    for command in commands:
        if command[0] == "train":
            small = overrides({"data.seq_len": 48, "train.steps": 150, "run.dir": tmp_path / "runs/molecules"})
            words = [word.replace("=data/", f"={tmp_path}/data/") for word in command]
            assert forked(main, [*words, *small, "log.every=50"]).statuses == [0]
        else:
            did(*command, *["-n", 20] * (command[0] == "sample"))
    records = [json.loads(line) for line in (tmp_path / "filled.jsonl").read_text().splitlines()]
    assert all(record["text"].startswith("c1ccccc1") and record["fills"][0] for record in records)
    script = [sys.executable, ROOT / "examples/molecules/draw.py", "filled.jsonl", "out.png", "molecules-train.smi"]
    assert "% valid" in subprocess.run(script, capture_output=True, text=True, check=True).stdout
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
