"""A contract for import-linter that lists what a package may import. Its own contracts list only what it may not."""

import sys

from importlinter import Contract, ContractCheck, fields, output


class OnlyImports(Contract):
    source_module = fields.StringField()
    allowed = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        own = graph.find_descendants(self.source_module) | {self.source_module}
        allowed = {*own, *self.allowed, *sys.stdlib_module_names}
        found = [(name, other) for name in own for other in graph.find_modules_directly_imported_by(name) - allowed]
        return ContractCheck(kept=not found, metadata={"found": sorted(found)})

    def render_broken_contract(self, check):
        for name, other in check.metadata["found"]:
            output.print_error(f"{name} imports {other}")
