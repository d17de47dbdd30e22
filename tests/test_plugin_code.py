"""A resume notices that the code of a plug-in has changed."""

import importlib
import sys
import types

import pytest

from did_megatron.errors import InputError
from did_megatron.recipes.plugin_code import plugin_digests
from helpers import small_recipe, start_of, train

FILES = {
    "idea/__init__.py": "",
    "idea/loss.py": """
from did_megatron.extend import DID
from .constants import SCALE

class Scaled(DID):
    def loss(self, *arguments):
        import idea_helper
        loss = super().loss(*arguments)
        return loss._replace(total=loss.total * SCALE * idea_helper.more() * 1)
""",
    "idea/constants.py": "SCALE = 1",
    "idea_helper.py": "def more():\n    return 1",
    "idea_optimizer.py": "from did_megatron.optim.adamw import AdamW\nclass Mine(AdamW):\n    version = 1",
    "idea_watcher.py": "from did_megatron.extend import Callback\nclass Watcher(Callback):\n    version = 1",
}
KEYS = {
    "objective.name": "idea.loss:Scaled",
    "optimizer.name": "idea_optimizer:Mine",
    "train.callbacks": "idea_watcher:Watcher",
    "eval.samples": 0,
}


def write_files(folder):
    (folder / "idea").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("idea"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train(folder / "run", data, KEYS | {"train.steps": 1})
    return folder / "run"


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Puts the same files in another place, where one is then edited."""
    write_files(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda name, old, new: (tmp_path / name).write_text(FILES[name].replace(old, new))
    for name in [name for name in sys.modules if name.startswith("idea")]:
        del sys.modules[name]
    importlib.invalidate_caches()


@pytest.mark.parametrize(
    ("file", "plugin", "module"),
    [
        ("idea/loss.py", "idea.loss:Scaled", "idea.loss"),
        ("idea/constants.py", "idea.loss:Scaled", "idea.constants"),
        ("idea_helper.py", "idea.loss:Scaled", "idea_helper"),
        ("idea_optimizer.py", "idea_optimizer:Mine", "idea_optimizer"),
    ],
)
def test_other_code_is_refused_at_a_resume_and_announced_at_a_branch(file, plugin, module, edit, run, data, tmp_path):
    edit(file, "1", "2")
    change = f"the code of {plugin} has changed since step 1, in {module}"
    with pytest.raises(InputError, match=rf"^cannot resume {run}: {change} \(restore it.*run\.branch_from="):
        start_of(run, data, KEYS)
    assert change in start_of(tmp_path / "branch", data, KEYS | {"run.branch_from": run}).notes


def test_a_callbacks_change_is_announced_and_a_comment_is_no_change(edit, run, data):
    edit("idea_watcher.py", "1", "2")
    edit("idea/loss.py", "class", "# A comment.\n\n\nclass")
    assert start_of(run, data, KEYS).notes[1:] == [
        "train.steps was 1 and is now 6",
        "the code of idea_watcher:Watcher has changed since step 1, in idea_watcher",
    ]


CELLS = """
from did_megatron.optim.adamw import AdamW
STEPS = 100
EPS = 0.5

def tuned(groups):
    return [group | {"eps": EPS * 3} for group in groups]

class Mine(AdamW):
    factor = 7

    def build(self, groups):
        return super().build(tuned(groups[:9]))
"""


def test_in_a_notebook_only_what_the_class_uses_counts(monkeypatch):
    def digests(cells):
        monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
        exec(cells, vars(notebook))
        return plugin_digests(small_recipe({"optimizer.name": "__main__:Mine"}))

    assert digests("\n\n" + CELLS.replace("100", "200")) == digests(CELLS)
    assert [old for old in ("0.5", "3", "7", "9") if digests(CELLS.replace(old, "4")) == digests(CELLS)] == []
