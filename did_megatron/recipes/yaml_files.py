"""Finds and reads the YAML files of recipes, cluster profiles and studies.

Values stay text, so `1e-4` can be a number, a folder called `0012` keeps its name and `24:00:00` is not 86400.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from did_megatron import configs
from did_megatron.errors import InputError

SHIPPED = Path(configs.__file__).parent
MAX_YAML_BYTES = 2**16


@dataclass(frozen=True)
class YamlValue:
    """A value in a YAML file. Reading it in the wrong form raises an error that gives its line."""

    path: Path
    line: int  # of its key
    _node: yaml.Node | None

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}: "

    @property
    def is_table(self) -> bool:
        return isinstance(self._node, yaml.MappingNode)

    @property
    def scalar(self) -> str | None:
        """The text of a single value, or None for a list or a table."""
        return self._node.value if isinstance(self._node, yaml.ScalarNode) else None

    def text(self, key: str) -> str:
        if self.scalar is None:
            raise InputError(f"{self.place}{key} takes a single value; put it in quotes if it has a colon or a bracket")
        return self.scalar

    def texts(self, key: str) -> list[str]:
        """Reads a list. A single value counts as a list of one."""
        nodes: list[Any] = self._node.value if isinstance(self._node, yaml.SequenceNode) else [self._node]
        if not all(isinstance(node, yaml.ScalarNode) for node in nodes):
            raise InputError(f"{self.place}{key} takes a list of values; quote one that has a colon or a bracket")
        return [node.value for node in nodes]

    def typed(self) -> Any:
        """Reads the value with YAML's typing rules, which suit a file that a program wrote."""
        try:
            return yaml.SafeLoader("").construct_document(self._node)
        except (yaml.YAMLError, ValueError) as error:
            raise InputError(f"{self.place}not valid YAML: {error}") from None

    def entries(self) -> list[tuple[str, "YamlValue"]]:
        """Reads a table, in which a name may come twice."""
        if not isinstance(self._node, yaml.MappingNode):
            raise InputError(f"{self.place}expected lines of `name: value`")
        entries = []
        for name, node in self._node.value:
            line = name.start_mark.line + 1
            entries.append((YamlValue(self.path, line, name).text("a name"), YamlValue(self.path, line, node)))
        return entries

    def table(self) -> dict[str, "YamlValue"]:
        table = {}
        for name, value in self.entries():
            if name in table:
                raise InputError(f"{value.place}{name} is set twice")
            table[name] = value
        return table


def read_yaml(path: Path) -> YamlValue:
    if path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_YAML_BYTES:,} bytes for a file of settings")
    try:
        with path.open("rb") as file:
            return YamlValue(path, 1, yaml.compose(file))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None


def shipped_names(folder: str = "") -> list[str]:
    return sorted(path.stem for path in (SHIPPED / folder).glob("*.yaml"))


def yaml_choices(folder: str = "") -> str:
    """What `find_yaml` takes, for help and errors."""
    return f"a YAML file, or one of {', '.join(shipped_names(folder))}"


def find_yaml(name: str, what: str, folder: str = "", beside: Path = Path()) -> Path:
    """Finds the shipped file with this name in a folder of `configs`, or else the user's file."""
    path = SHIPPED / folder / f"{name}.yaml" if name in shipped_names(folder) else beside / Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"no {what} {name!r}: give {yaml_choices(folder)}")
    return path
