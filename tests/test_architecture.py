"""Rules of the code's structure that import-linter cannot see."""

import ast
import re
from collections import Counter

import pytest

from did_megatron.objectives import BUILT_IN
from helpers import ROOT

NESTED = ("configs", "data_pipeline", "launchers")
SOURCES = {
    str(path.relative_to(ROOT)): ast.parse(path.read_text())
    for folder in ("did_megatron", "benchmarks", *NESTED)
    for path in (ROOT / folder).rglob("*.py")
    if not any(path.is_relative_to(ROOT / "did_megatron" / link) for link in NESTED)
}


def choices_by_name(tree):
    """Comparisons, matches and table look-ups that use an objective's name, or spell a built-in one's."""
    for node in ast.walk(tree):
        operands = {
            ast.Compare: [node],
            ast.match_case: [getattr(node, "pattern", None)],
            ast.Dict: getattr(node, "keys", []),
        }
        for operand in filter(None, operands.get(type(node), [])):
            spells = any(isinstance(part, ast.Constant) and part.value in tuple(BUILT_IN) for part in ast.walk(operand))
            if spells or re.search(r"\b(objective|settings|config)\.name [!=]=", ast.unparse(operand)):
                yield ast.unparse(node)


@pytest.mark.parametrize(
    "code",
    [
        "name == 'ilm'",
        "name in ('did', 'x')",
        "{'masked': 0}[name]",
        "match x:\n case 'did': pass",
        "origin.recipe.objective.name != ours",
    ],
)
def test_the_search_finds_each_form(code):
    assert list(choices_by_name(ast.parse(code)))


def test_only_the_registries_and_the_rule_for_families_choose_by_an_objectives_name():
    """Anywhere else, a subclass of a built-in objective would be treated unlike its base."""
    choosing = {path for path, tree in SOURCES.items() if any(choices_by_name(tree))}
    assert {path for path in choosing if "bench" not in path} == {  # there, "masked" is the name of a side
        "did_megatron/objectives/__init__.py",
        "did_megatron/exporting/modeling_did.py",
        "did_megatron/training/origins.py",
    }


def test_a_statement_assigns_one_value_and_nothing_hangs_on_hasattr():
    def is_refused(node):
        is_pair = isinstance(node, ast.Assign) and isinstance(node.value, ast.Tuple)
        return (is_pair and isinstance(node.targets[0], ast.Tuple)) or getattr(node, "id", None) == "hasattr"

    assert [(path, node.lineno) for path, tree in SOURCES.items() for node in ast.walk(tree) if is_refused(node)] == []


def test_no_two_public_classes_share_a_name():
    classes = (node.name for tree in SOURCES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in Counter(classes).items() if count > 1 and name[0] != "_"] == []


def test_nothing_imports_mock_or_a_top_level_name_that_a_user_may_own():
    imports = ((path, node) for path, tree in SOURCES.items() for node in ast.walk(tree))
    lines = ((path, ast.unparse(node)) for path, node in imports if isinstance(node, ast.Import | ast.ImportFrom))
    assert [pair for pair in lines if re.match(rf"\w+ ({'|'.join(NESTED)}|unittest)\b", pair[1])] == []


def test_only_compat_touches_a_private_name_of_a_training_library():
    def is_foreign(node):
        is_private = isinstance(node, ast.Attribute) and re.match(r"_[a-z]", node.attr) and node.attr != "_replace"
        return is_private and not re.fullmatch(r"self|os|sys|torch\.ops", ast.unparse(node.value))

    users = {path: tree for path, tree in SOURCES.items() if re.match(r"did_megatron/parallel/\w+\.py", path)}
    assert len(users) > 5
    assert [
        (path, ast.unparse(node)) for path, tree in users.items() for node in ast.walk(tree) if is_foreign(node)
    ] == []
