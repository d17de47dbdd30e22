"""The fp32 sum of a weight's gradients over a step, into which a backward pass can write directly."""

import weakref

from torch import Tensor

from did_megatron.ops.products import add_weight_gradient


class GradientSum:
    """A step's first gradient overwrites the last step's sum, so the buffer is never cleared."""

    def __init__(self, total: Tensor) -> None:
        self.total = total
        self.is_empty = True

    def add(self, gradient: Tensor) -> None:
        (self.total.copy_ if self.is_empty else self.total.add_)(gradient)
        self.is_empty = False

    def add_product(self, gradient: Tensor, x: Tensor, kernel: str) -> None:
        """Adds `gradient.T @ x`. A GPU does it within the product, so no bf16 gradient is written and read again."""
        add_weight_gradient(self.total, gradient, x, kernel, overwrite=self.is_empty)
        self.is_empty = False


# By the weight's address, which is all that identifies it inside a compiled graph.
_SUMS = weakref.WeakValueDictionary[int, GradientSum]()


def attach_sum(weight: Tensor, total: GradientSum) -> None:
    """Lets products write this weight's gradient into `total`, in place of `weight.grad`. The weight must not move."""
    _SUMS[weight.data_ptr()] = total
    weight.has_gradient_sum = True  # type: ignore[attr-defined]


def has_sum(weight: Tensor) -> bool:
    """Reads a mark on the weight, since the compiler can trace an attribute but not a look-up by address."""
    return getattr(weight, "has_gradient_sum", False)


def sum_of(weight: Tensor) -> GradientSum:
    return _SUMS[weight.data_ptr()]
