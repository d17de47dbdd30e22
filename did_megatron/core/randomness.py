"""Random draws that are a function of a seed and a key, so that no result depends on its batch or its layout."""

import functools
import hashlib
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .batch import upload
from .config import SamplerSettings

# SplitMix64's constants (Steele, Lea and Flood, 2014), as signed integers. Products wrap around.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_FIRST = 0xBF58476D1CE4E5B9 - 2**64
_SECOND = 0x94D049BB133111EB - 2**64
_BLOCK = 64  # the vocabulary is padded to a multiple of this


def derive_seed(seed: int, *keys: int | str) -> int:
    """A seed for one purpose, such as a step's noise or a tensor's initial values."""
    digest = hashlib.sha256("/".join(map(str, (seed, *keys))).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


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


def draw_tokens(log_probs: Tensor, settings: SamplerSettings, uniform: Tensor) -> Tensor:
    """Draws a token for each row of `log_probs` [rows, vocabulary], from that row's number in [0, 1).

    The distribution is inverted in float64, so that rare tokens keep their true frequency.
    """
    if settings.temperature == 0:
        return _likeliest(log_probs, settings.padding)
    # First a block of ids, and then an id in that block. This keeps the float64 running sums short.
    blocks = _weights(log_probs, settings).unflatten(1, (-1, math.gcd(log_probs.shape[1], _BLOCK)))
    block, uniform = _invert(blocks.sum(-1), 1 - uniform[:, None])
    within, _ = _invert(blocks[torch.arange(len(blocks), device=blocks.device), block], uniform)
    return block * blocks.shape[2] + within


def biased(log_probs: Tensor, biases: frozenset[tuple[int, float]]) -> Tensor:
    """Adds to some tokens' logits. What a token loses goes to the others, in proportion."""
    return (log_probs + _bias_vector(biases, log_probs.shape[1], log_probs.device)).log_softmax(-1)


@functools.lru_cache(maxsize=64)
def _bias_vector(biases: frozenset[tuple[int, float]], size: int, device: torch.device) -> Tensor:
    tokens, values = zip(*biases, strict=True)
    return upload(torch.zeros(size).index_put((torch.tensor(tokens),), torch.tensor(values)), device)


def repeats_or_others(log_probs: Tensor, is_repeat: Tensor, uniform: Tensor) -> Tensor:
    """Draws whether each row repeats a token, at the model's own chance, and conditions `log_probs` on the result.

    Sharpening the whole distribution would favour the commonest tokens at every step, and so repeat them.
    """
    weights = log_probs.exp()
    repeats = (weights * is_repeat).sum(-1).double()
    others = (weights * ~is_repeat).sum(-1).double()
    is_chosen = is_repeat == (uniform < repeats / (repeats + others))[:, None]
    return log_probs.masked_fill(~is_chosen, -torch.inf).log_softmax(-1)


def _likeliest(log_probs: Tensor, padding: int | None) -> Tensor:
    """Padding wins only if it beats all other tokens together. It easily beats each, which would end texts early."""
    if padding is None:
        return log_probs.argmax(-1)
    others = log_probs.clone()
    others[:, padding].fill_(-torch.inf)
    return torch.where(log_probs[:, padding] > math.log(0.5), padding, others.argmax(-1))


def _weights(log_probs: Tensor, settings: SamplerSettings) -> Tensor:
    """Numbers in proportion to each token's chance under the temperature, top-k and top-p."""
    if settings.temperature != 1:
        log_probs = (log_probs.double() - log_probs.amax(-1, keepdim=True)).div_(settings.temperature)
    weights = log_probs.exp()
    if settings.top_k is not None or settings.top_p < 1:
        best, tokens = weights.topk(min(settings.top_k or weights.shape[1], weights.shape[1]))
        cumulative = best.cumsum(-1, dtype=torch.float64)
        mass = (settings.top_p * cumulative[:, -1:]).clamp(min=1e-300)  # at 0, not even the likeliest would stay
        weights.zero_().scatter_(1, tokens, best * (cumulative - best < mass))
    return weights


def _invert(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Finds the column in which each row's number in (0, 1] falls. Its place within that column is uniform again."""
    edges = F.pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    point = uniform * edges[:, -1:]
    after = torch.searchsorted(edges, point)
    low = edges.gather(1, after - 1)
    high = edges.gather(1, after)
    return after.squeeze(1) - 1, (point - low) / (high - low)
