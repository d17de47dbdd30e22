"""What a checkpoint records of its run's progress."""

from pydantic import BaseModel


class Progress(BaseModel):
    """How far a run has come, over all ranks."""

    step: int = 0
    sequences: int = 0
    clean_tokens: int = 0
    flops: float = 0.0
    skipped_sequences: int = 0  # by data.skip_steps

    @property
    def position(self) -> int:
        """The number of the next example in the data stream."""
        return self.sequences + self.skipped_sequences


class Amount(BaseModel):
    """An amount of training, in each unit that a run's length or a batch can have."""

    steps: float = 0
    sequences: float = 0
    tokens: float = 0
    epochs: float = 0
    flops: float = 0  # by the paper's count


class Phase(BaseModel):
    """Consecutive steps with one batch size and one mix."""

    start: Amount
    per_step: Amount  # on average

    def done_at(self, progress: Progress) -> Amount:
        """The amount of training at a point in this phase, from the run's exact counts rather than the averages."""
        rate = self.per_step
        return Amount(
            steps=progress.step,
            sequences=progress.sequences,
            tokens=progress.clean_tokens,
            epochs=self.start.epochs + (progress.sequences - self.start.sequences) * rate.epochs / rate.sequences,
            flops=self.start.flops + (progress.clean_tokens - self.start.tokens) * rate.flops / rate.tokens,
        )


class Skipped(BaseModel):
    """The examples that a range of `data.skip_steps` stands for, by their positions in the stream."""

    first_step: int
    last_step: int
    start: int
    end: int  # exclusive

    @property
    def steps(self) -> range:
        return range(self.first_step, self.last_step + 1)


class Health(BaseModel):
    """The state that decides whether a step is skipped, and whether the run goes on."""

    skipped_steps: int = 0
    bad_streak: int = 0  # the latest steps in a row that were not finite
    mean_grad_norm: float = 0.0
