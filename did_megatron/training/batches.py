"""Which examples of the stream a step takes, and which `data.skip_steps` passes over."""

import sys
from collections.abc import Sequence

from did_megatron.checkpoints.progress import Skipped
from did_megatron.data_pipeline.sequences import Body
from did_megatron.data_pipeline.stream import Stream
from did_megatron.recipes.schema import TrainSettings
from did_megatron.training.schedule import ramp_share


class Batches:
    """Cuts a stream into batches, as if the skipped examples were not in it."""

    def __init__(self, stream: Stream, skipped: Sequence[Skipped]) -> None:
        self._stream = stream
        self._skipped = sorted(skipped, key=lambda one: one.start)

    def take(self, train: TrainSettings, step: int, position: int) -> tuple[list[Body], int]:
        """A step's examples from `position` on, and the position after them."""
        bodies = list[Body]()
        left = _size(train, step)
        while left > 0:
            position, room = self.next_stretch(position)
            found = (self._stream.bodies if train.batch_size else self._stream.bodies_for)(position, left)[:room]
            if bodies and not train.batch_size and 2 * left < len(found[0].tokens) + 1:
                break  # the batch is closer to its size without the first example after the skipped ones
            bodies += found
            position += len(found)
            if len(found) < room:
                break
            left -= len(found) if train.batch_size else sum(len(body.tokens) + 1 for body in found)
        return bodies, position

    def end_of(self, train: TrainSettings, step: int, position: int) -> int:
        """The position after a step's examples. No data is read, unless the batch is sized in tokens."""
        if not train.batch_size:
            return self.take(train, step, position)[1]
        left = _size(train, step)
        while left:
            position, room = self.next_stretch(position)
            position += min(left, room)
            left -= min(left, room)
        return position

    def next_stretch(self, position: int) -> tuple[int, int]:
        """The first example from `position` on that is not skipped, and how many follow in a row."""
        for skipped in self._skipped:
            if position < skipped.start:
                return position, skipped.start - position
            position = max(position, skipped.end)
        return position, sys.maxsize


def _size(train: TrainSettings, step: int) -> int:
    """The size of a step's batch, in sequences or in tokens."""
    return max(1, round((train.batch_size or train.batch_tokens or 0) * ramp_share(train, step)))
