"""The exponential moving average (EMA) of the weights."""

from collections.abc import Sequence

from torch import Tensor


class Ema:
    """An average of each of some flat tensors."""

    def __init__(self, weights: Sequence[Tensor], decay: float) -> None:
        self.averages, self._decay = {weight: weight.detach().clone() for weight in weights}, decay

    def update(self, updates: int) -> None:
        decay = min(self._decay, (1 + updates) / (10 + updates))
        for weight, average in self.averages.items():
            average.lerp_(weight.detach(), 1 - decay)

    def swap(self) -> None:
        """Exchanges the weights and their averages, in slices, since a third copy might not fit."""
        for tensors in self.averages.items():
            for weight, average in zip(*(tensor.detach().split(2**22) for tensor in tensors), strict=True):
                held = weight.clone()
                weight.copy_(average)
                average.copy_(held)
