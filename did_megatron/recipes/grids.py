"""The grids of times that a sample can take. It imports nothing, so the command line and exports share it."""

from typing import Literal, get_args

Grid = Literal["uniform", "cosine", "adaptive"]
GRIDS = get_args(Grid)
