"""The setting of the GPU's allocator, and the replay of its rules that the rehearsal relies on."""

import pytest
import torch

from did_megatron.ops.allocator import use_expandable_segments
from helpers import CPU
from simulated_gpu.allocator import MIB, replay


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ["expandable_segments:True"]),
        ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:99"}, ["max_split_size_mb:99,expandable_segments:True"]),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}, []),
        ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, []),
    ],
)
def test_segments_expand_unless_the_user_says_otherwise(variables, expected, monkeypatch):
    settings = []
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", settings.append)
    use_expandable_segments(CPU)
    use_expandable_segments(torch.device("cuda", 0))
    assert settings == expected


def reserved(expandable, *events):
    """In MiB. An event is a name and a size, or a name alone to free it. Capitals are on another stream."""
    trace = [(event[0], event[0].isupper(), round(float(event[1:] or 0) * MIB)) for event in events]
    return replay(trace, expandable).reserved / MIB


@pytest.mark.parametrize(
    ("events", "fixed", "expanding"),
    [
        ("a0.001 b1", 2, 2),  # small blocks share 2 MiB
        ("a3 b3", 20, 20),  # and those under 10 MiB share 20
        ("a101", 102, 120),
        ("a100 a b110 b c120", 330, 120),  # each is too large for what was freed
        ("a100 a b60 c40 b c d100", 100, 100),  # a block is split, and merges again
        ("a100 b100 a c110", 310, 320),  # a hole before a live block cannot grow
        ("a100 a B100", 200, 200),  # streams share nothing
    ],
)
def test_the_replay_by_hand(events, fixed, expanding):
    assert [reserved(expandable, *events.split()) for expandable in (False, True)] == [fixed, expanding]
