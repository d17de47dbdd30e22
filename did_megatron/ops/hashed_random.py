"""Random numbers that are a function of a key and an index, so that no sequence's draws depend on its batch."""

from torch import Tensor

# SplitMix64's constants (Steele, Lea and Flood, 2014), as signed integers. Products wrap around.
_INCREMENT, _FIRST, _SECOND = (
    number - 2**64 for number in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def split_key(key: Tensor, index: Tensor) -> Tensor:
    """Output number `index` of the SplitMix64 generator that `key` seeds. Both are int64, as is the result."""
    z = key + (index + 1) * _INCREMENT
    z = (z ^ _shift_right(z, 30)) * _FIRST
    z = (z ^ _shift_right(z, 27)) * _SECOND
    return z ^ _shift_right(z, 31)


def hashed_uniform(key: Tensor, index: Tensor) -> Tensor:
    """Output number `index` of that generator, as a float64 in [0, 1)."""
    return _shift_right(split_key(key, index), 11).double() * 2.0**-53


def _shift_right(z: Tensor, bits: int) -> Tensor:
    return (z >> bits) & ((1 << 64 - bits) - 1)  # torch's shift copies the sign
