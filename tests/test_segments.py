"""adaLN's sums over each sequence, against `index_select` and its own backward pass."""

import numpy as np
import pytest
import torch

from did_megatron.core.batch import Packing
from did_megatron.ops.segments import Segments
from helpers import CPU, compile_once, forked


def _check_random_stretches(compiled):
    compile_once("aot_eager")
    repeat = torch.compile(Segments.repeat, dynamic=True) if compiled else Segments.repeat
    torch._dynamo.config.error_on_recompile = False  # some stretches have one token
    rng = np.random.default_rng(0)
    for _ in range(60):
        lengths = rng.choice([1, 2, 31, 32, 33, 64, 200], rng.integers(2, 9))
        packing, total = Packing.of(torch.from_numpy(lengths), CPU), int(lengths.sum())
        first, end = sorted(rng.choice(total + 1, 2, replace=False).tolist()) if rng.random() < 0.7 else (0, total)
        values = torch.randn(len(lengths) + 1, 11, requires_grad=True)
        upstream = torch.from_numpy(rng.integers(-99, 99, (end - first, 11))).float()  # whole, so sums are exact
        upstream[0, 0] = torch.inf  # a block's spare slots read this row
        actual = repeat(Segments.of(packing, first, end - first), values)
        expected = values.index_select(0, packing.sequence[first:end])
        assert actual.equal(expected)
        assert torch.equal(*(torch.autograd.grad(output, values, upstream)[0] for output in (actual, expected)))


@pytest.mark.parametrize("compiled", [False, True])
def test_any_stretch_of_a_pack(compiled):
    result = forked(_check_random_stretches, compiled)
    assert result.statuses == [0], result.stderr
