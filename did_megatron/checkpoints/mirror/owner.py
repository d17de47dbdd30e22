"""Which run a mirror belongs to, and which of its jobs may write there."""

import contextlib

from did_megatron.checkpoints.mirror.store import Mirror
from did_megatron.data_pipeline.files import Index
from did_megatron.errors import DamagedError
from did_megatron.recipes.schema import Recipe


class Owner(Index):
    """The contents of mirror.json. Each job writes its own, and stops uploading once it finds another there."""

    FILE = "mirror.json"
    FORMAT = "did-megatron mirror"
    VERSION = 1

    run_id: str
    job: str  # random
    folder: str  # the run's, resolved
    recipe: Recipe

    @classmethod
    def of(cls, mirror: Mirror) -> "Owner | None":
        with contextlib.suppress(DamagedError):
            return cls.parse(mirror.read(cls.FILE), f"{mirror.url}/{cls.FILE}")
        return None
