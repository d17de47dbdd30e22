"""Tables for a terminal."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from did_megatron.console import printable


def aligned(table: Sequence[Sequence[str]], to_the_right: Sequence[bool]) -> Iterator[str]:
    rows = [[printable(cell).replace("\n", "\\n") for cell in row] for row in table]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        spaces = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = zip(row, spaces, to_the_right, strict=True)
        yield "  ".join(["", *(space + cell if right else cell + space for cell, space, right in cells)]).rstrip()
