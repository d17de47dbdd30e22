"""What a run makes of its data: the epochs of each source, the tokens that are cut off or split, and overfitting."""

from collections.abc import Iterator
from typing import NamedTuple

from did_megatron.checkpoints.progress import Progress
from did_megatron.training.inputs import Inputs

# Up to these, repeated text was about as good as new text: in Muennighoff et al. (2023) for next-token prediction,
# and in Prabhudesai et al. (2025) for masked diffusion.
_SAFE_CAUSAL_EPOCHS = 4
_SAFE_DIFFUSION_EPOCHS = 100


class SourceUse(NamedTuple):
    """How a whole run uses one source."""

    source: str
    tokens: int  # in an epoch
    epochs: float
    cut_share: float  # of the source's tokens, those that no example has
    split_share: float  # those in documents that are divided among examples

    def __str__(self) -> str:
        epochs = f"{self.epochs:,.0f}" if self.epochs >= 100 else f"{self.epochs:.3g}"
        shares = f"{self.cut_share:.1%} of its tokens are cut off, and {self.split_share:.1%} are in split documents"
        return f"{epochs} epochs of {self.source}; {shares}"


def data_use(inputs: Inputs, done: Progress) -> list[SourceUse]:
    """`done` is where the run starts or resumes."""
    end = done.position + round(inputs.schedule.total.sequences) - done.sequences
    uses = []
    for source, mark in zip(inputs.train.sources, inputs.train.bookmarks(end), strict=False):
        examples = source.examples
        epochs = mark.taken / examples.size
        location = examples.dataset.location
        uses.append(SourceUse(location, examples.tokens, epochs, examples.cut_share, examples.split_share))
    return uses


def overfitting(inputs: Inputs, done: Progress) -> Iterator[str]:
    """A warning for each source that is repeated too often."""
    architecture = inputs.architecture
    predicts_next = architecture.spec.causal or architecture.spec.in_blocks
    for use in data_use(inputs, done):
        repeats = f"the run makes {use.epochs:,.0f} epochs of {use.source}"
        if use.epochs > (safe := _SAFE_CAUSAL_EPOCHS if predicts_next else _SAFE_DIFFUSION_EPOCHS):
            yield f"{repeats}, and may overfit: past about {safe}, repeats are worth less than new text"
        elif use.epochs > _SAFE_CAUSAL_EPOCHS and architecture.parameters > use.tokens:
            yield f"{repeats}, and may overfit: the model has more parameters than that has tokens ({use.tokens:,})"
