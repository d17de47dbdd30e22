"""`did bench`: its baseline is right, its check can fail, and its figures add up. Nothing here asserts a speed."""

import itertools
import json
from functools import partial

import pytest
import torch

from did_megatron.bench import benchmark, paper_algorithm
from did_megatron.bench.paper_algorithm import PaperKernels
from did_megatron.launchers.cli import main
from did_megatron.ops import kernels as fast_kernels
from did_megatron.ops.kernels import Kernels
from did_megatron.training.peak_speed import PeakSpeed
from exact import ratios_by_full_table
from helpers import CPU, forked, needs_gpu, prepared_pairs, random_corrupted, slow, small_recipe

SMALL = ["model.layers=1", "model.width=16", "data.seq_len=32", "data.assumed_vocab_size=500", "train.batch_size=4"]


def _bench(arguments, prelude):
    if prelude:
        prelude()
    return main(["bench", *map(str, arguments)])


def bench(what, *arguments, status=0, prelude=None, device="cpu"):
    result = forked(_bench, [what, "--rounds", 2, *SMALL, f"run.device={device}", *arguments], prelude)
    assert result.statuses == [status], result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


@pytest.mark.parametrize("mode", ["fixed", "variable"])
@pytest.mark.parametrize("vocab_size", [2, 5])
def test_the_baselines_table_is_exact(mode, vocab_size):
    recipe = small_recipe({"data.mode": mode, "objective.pinned_fraction": 0})
    batch = random_corrupted(recipe, vocab_size, count=20)
    entries = PaperKernels().n_ratios(batch.clean, batch.noisy, CPU)
    actual, expected = torch.zeros(2, len(batch.noisy.tokens), vocab_size)
    actual[entries[:2]] = entries[2]
    for index, first in enumerate(batch.noisy.offsets[:-1]):
        for (gap, token), ratio in ratios_by_full_table(
            batch.clean[index].tolist(), batch.noisy[index].tolist()
        ).items():
            expected[first + gap, token] = float(ratio)
    assert actual.numpy() == pytest.approx(expected.numpy(), rel=1e-4, abs=1e-5)


def _fake_the_clock():
    """The n-th turn of the whole benchmark takes n * n seconds, and the device's peak is one FLOP/s."""
    ticks = itertools.accumulate(seconds for n in itertools.count(1) for seconds in (1000, n * n))
    benchmark.perf_counter = ticks.__next__
    PeakSpeed.of = lambda *_: PeakSpeed(1, "made up")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("arguments", "more"),
    [
        (["n-ratio"], []),
        (["sample", "--steps", 4], []),
        (["train", "--masked", "--bare", "model.dropout=0.1"], ["masked", "bare"]),
        slow(
            ["train", "--bare", "--recipe", "1.1b", "model.heads=2", "model.mlp_width=32", "train.precision=bf16"],
            ["bare"],
        ),
    ],
)
def test_each_benchmark_agrees_and_reports(arguments, more, device):
    report = json.loads(bench(*arguments, "--rounds", 3, "--json", prelude=_fake_the_clock, device=device).stdout)
    sides = report["sides"]
    assert list(sides) == ["ours", "baseline", *more]
    assert report["vocab_size"] == 500
    assert report["speedup"] == pytest.approx({0: 36 / 25, 1: 64 / 49, 2: 100 / 81}[len(more)])
    repeats = 3 if arguments[0] == "train" else 1
    for place, side in enumerate(sides.values(), 1):
        # The sides take turns, and the first round only warms up.
        fastest, middle, slowest = ((place + number * len(sides)) ** 2 / repeats for number in (1, 2, 3))
        assert [side[key] for key in ("fastest_seconds", "seconds", "slowest_seconds")] == [fastest, middle, slowest]
        assert side["clean_tokens_per_second"] == pytest.approx(4 * 32 / middle)
        assert side["peak_memory_gib"] * 2**30 > (1000 if arguments == ["n-ratio"] else 2 * report["parameters"])
        assert (side["mfu"] is None) == (arguments == ["n-ratio"])
    if arguments[0] == "train":  # logits that our head skips are not useful work
        flops = {name: side["mfu"] / side["clean_tokens_per_second"] for name, side in sides.items()}
        assert flops["baseline"] == pytest.approx(flops["ours"], rel=0.25)


def test_figures_are_for_one_step():
    turns = [(seconds, benchmark.Work(600, 120.0, 3)) for seconds in (6.0, 3.0, 12.0)]
    assert benchmark._metrics(turns, peak_bytes=2**29, peak_flops=100) == {
        "seconds": 2,
        "fastest_seconds": 1,
        "slowest_seconds": 4,
        "peak_memory_gib": 0.5,
        "clean_tokens_per_second": 100,
        "mfu": 0.2,
    }


def test_the_table_on_text_of_ones_own(data):
    arguments = f"data.train={data}", "data.mode=variable", "--rounds", 1
    lines = bench("train", *arguments, prelude=_fake_the_clock).stdout.splitlines()
    assert lines[0] == "a training step: 4 x 32 tokens, variable length, vocabulary 257"
    assert lines[4].split()[0] == "median"
    assert lines[5].split()[:5] == ["ours", "3,000.0", "3,000.0", "3,000.0", "1.00"]
    assert lines[6].split()[:5] == ["baseline", "5,333.3", "5,333.3", "5,333.3", "1.78"]
    assert lines[-1] == "speedup: 1.78x"


def _spoil(what):
    if what == "sample":
        log_probs = Kernels.token_log_probs
        Kernels.token_log_probs = lambda self, hidden, *rest: log_probs(self, hidden.roll(1, 0), *rest)
    else:
        n_ratio = fast_kernels.n_ratio
        fast_kernels.n_ratio = lambda *arrays: (*n_ratio(*arrays)[:2], n_ratio(*arrays)[2] * 1.03)


@pytest.mark.parametrize("what", ["n-ratio", slow("train"), slow("sample")])
def test_a_wrong_result_is_not_timed(what):
    result = bench(what, status=2, prelude=partial(_spoil, what))
    assert "Nothing was timed" in result.stderr
    assert result.stdout == ""


def _shrink_the_memory():
    paper_algorithm.memory_of = lambda _: 1000


def test_a_baseline_that_cannot_fit_is_refused_and_can_be_left_out():
    assert "add --no-baseline" in bench("n-ratio", status=2, prelude=_shrink_the_memory).stderr
    assert json.loads(bench("n-ratio", "--no-baseline", "--json", prelude=_shrink_the_memory).stdout)["speedup"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--rounds", 0], "--rounds must be from 1"),
        (["sample", "--masked"], "--masked and --bare go with `did bench train`"),
        (["train", "--steps", 3], "--steps goes with `did bench sample`"),
        (["sample", "--steps", 0], "steps must be at least 1"),
        (["train", "objective.name=masked"], "sets objective.name itself"),
        (["train", "run.dir=runs/mine"], "sets run.dir itself"),
        (["train", "train.flops=1e9"], "sets train.flops itself"),
        (["train", "train.batch_tokens=100"], "takes its batch as train.batch_size"),
        (["train", "model.widht=8"], "the nearest is model.width"),
        (["train", "data.assumed_vocab_size=1"], "must be from 2 to"),
    ],
)
def test_refusals(arguments, message, did):
    assert message in did("bench", *arguments, status=2).err


def test_pairs_are_refused(did, tmp_path):
    pairs = prepared_pairs(tmp_path / "pairs", [("a question", "its answer")])
    assert "needs plain text" in did("bench", "train", f"data.train={pairs}", "data.mode=variable", status=2).err
