import multiprocessing
import os
import random
import shlex
import subprocess
from fractions import Fraction
from math import comb

import numpy as np
import pytest
import torch

import did_megatron
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.errors import InputError
from did_megatron.ops import n_ratio as op
from did_megatron.ops.n_ratio_library import SOURCES, Library, build_cuda_library, find_nvcc
from exact import ratios_by_definition, ratios_by_full_table
from helpers import ROOT, needs_gpu, slow

BOS, A, B, C, D = 9, 0, 1, 2, 3
needs_nvcc = pytest.mark.skipif(not find_nvcc() and not os.environ.get("CI"), reason="needs nvcc")


@pytest.fixture(scope="session")
def cuda_source_on_host(tmp_path_factory):
    path = tmp_path_factory.mktemp("emulated") / "n_ratio.so"
    flags = ["-O2", "-std=c++17", "-shared", "-fPIC", "-I", ROOT / "tests" / "fake_cuda", "-x", "c++"]
    subprocess.run(["c++", *flags, SOURCES / "n_ratio.cu", "-o", path], check=True)
    return Library(path, parallel=True)


@pytest.fixture(params=["cpp", "cuda source on the host", pytest.param("cuda", marks=needs_gpu)])
def solve(request, monkeypatch):
    """Takes (clean, kept) pairs as one packed batch, and gives {(gap, token): ratio} for each."""
    if request.param == "cuda source on the host":
        library = request.getfixturevalue("cuda_source_on_host")
        monkeypatch.setattr(op, "library_for", lambda device: library)
    device = "cuda" if request.param == "cuda" else "cpu"

    def run(*pairs):
        clean, kept = (Sequences.of(side) for side in zip(*pairs, strict=True))
        arrays = (clean.tokens, clean.offsets, kept.tokens, kept.offsets)
        entries = did_megatron.n_ratio(*(torch.from_numpy(array).to(device) for array in arrays))
        assert all(tensor.device.type == device for tensor in entries)
        assert (entries[0].diff() >= 0).all()
        results = [{} for _ in pairs]
        segments = np.searchsorted(kept.offsets, entries[0].cpu().numpy(), side="right") - 1
        for segment, gap, token, ratio in zip(segments, *(tensor.tolist() for tensor in entries), strict=True):
            place = (gap - int(kept.offsets[segment]), token)
            assert place not in results[segment], "the loss relies on merged entries"
            results[segment][place] = ratio
        return results

    return run


def assert_exact(actual, expected):
    assert actual == pytest.approx({place: float(value) for place, value in expected.items()}, rel=1e-6, abs=1e-30)


def deleted_from(clean, survival, rng):
    return clean, clean[:1] + [token for token in clean[1:] if rng.random() < survival]


def test_worked_examples(solve):
    first, second, third = solve(
        ([BOS, A, B, A, C], [BOS, A, C]), ([BOS, A, B, BOS, C, D], [BOS, D]), ([BOS] + [A] * 9, [BOS] + [A] * 3)
    )
    assert_exact(first, {(0, A): 0.5, (0, B): 0.5, (1, B): 0.5, (1, A): 0.5})
    assert_exact(second, {(0, A): 1, (0, B): 1, (0, BOS): 1, (0, C): 1})
    assert_exact(third, {(gap, A): 1.5 for gap in range(4)})


def test_short_random_cases_match_the_definition(solve):
    rng = random.Random(0)
    alphabets = [[A], [A, B], [A, B, BOS], [BOS], [A, B, C, D], [-5, 2**40, 2**40 + 2**32]]
    cleans = [[BOS, *rng.choices(rng.choice(alphabets), k=rng.randrange(14))] for _ in range(400)]
    pairs = [deleted_from(clean, rng.choice([0, 1, rng.random(), rng.random()]), rng) for clean in cleans]
    for pair, result in zip(pairs, solve(*pairs), strict=True):
        expected = ratios_by_definition(*pair)
        assert_exact(result, expected)
        assert_exact(ratios_by_full_table(*pair), expected)


@pytest.mark.parametrize("scratch", [op.PARALLEL_BAND_CELLS, 1], ids=["a band each", "one band for all"])
def test_long_random_cases_with_runs(solve, scratch, monkeypatch):
    monkeypatch.setattr(op, "PARALLEL_BAND_CELLS", scratch)
    rng = random.Random(1)
    pairs = []
    for vocabulary in (2, 5, 30, 1000):
        for survival in (0.03, 0.5, 0.95):
            runs = ([rng.randrange(vocabulary)] * rng.choice([1] * 30 + [3, 170]) for _ in range(70))
            pairs.append(deleted_from([BOS, *(token for run in runs for token in run)], survival, rng))
    for pair, result in zip(pairs, solve(*pairs), strict=True):
        assert_exact(result, ratios_by_full_table(*pair))


@pytest.mark.parametrize("kept", [1, 2, 4096, slow(8000), 8193])
def test_one_token_repeated_8192_times(solve, kept):
    (result,) = solve(([BOS] + [A] * 8192, [BOS] + [A] * (kept - 1)))
    assert_exact(result, {(gap, A): Fraction(8193 - kept, kept) for gap in range(kept) if kept < 8193})


@pytest.mark.parametrize("period", [[A, B], [A, B, C], [A, A, B], [A, BOS]])
def test_periodic_text(solve, period):
    pair = deleted_from([BOS] + period * (900 // len(period)), 0.3, random.Random(2))
    assert_exact(solve(pair)[0], ratios_by_full_table(*pair))


def test_period_two_at_length_8192(solve):
    # (ab)^k lies in (ab)^p in C(p + k, 2k) ways, and with one more token anywhere in C(p + k, 2k + 1).
    def expected(p, k):
        ratio = Fraction(comb(p + k, 2 * k + 1), comb(p + k, 2 * k))
        return {(gap, token): ratio for gap in range(2 * k + 1) for token in (A, B)}

    assert expected(6, 2) == ratios_by_definition([BOS] + [A, B] * 6, [BOS] + [A, B] * 2)
    assert_exact(solve(([BOS] + [A, B] * 4096, [BOS] + [A, B] * 1500))[0], expected(4096, 1500))


def test_nothing_or_everything_deleted(solve):
    clean = [BOS, *random.Random(3).choices(range(500), k=5000)]
    untouched, emptied = solve((clean, clean), (clean, [BOS]))
    assert untouched == {}
    assert emptied == {(0, token): clean[1:].count(token) for token in set(clean[1:])}


@pytest.mark.parametrize("kept", [[BOS, B, A], [BOS, C], [A, B], [BOS, BOS], [BOS, A, B, B], [BOS, A, A]])
def test_a_kept_that_is_no_subsequence_is_an_error(solve, kept):
    with pytest.raises(ValueError, match="segment 1: kept is not a subsequence"):
        solve(([BOS, A], [BOS]), ([BOS, A, B], kept), ([BOS, A], [BOS, A]))


def test_a_band_past_the_limit_is_refused_without_being_walked(solve):
    with pytest.raises(ValueError, match="too repetitive"):
        solve(([BOS] + [A] * 2_000_000, [BOS] + [A] * 1_000_000))


def test_any_integer_type_and_stride_and_an_empty_batch():
    clean = torch.tensor([BOS, 7, A, 7, B, 7], dtype=torch.uint8)[::2]
    offsets = torch.tensor([0, 3], dtype=torch.int32)
    entries = did_megatron.n_ratio(clean, offsets, clean[:2].short(), torch.tensor([0, 2]))
    assert [tensor.tolist() for tensor in entries] == [[1], [B], [1.0]]
    assert [len(tensor) for tensor in did_megatron.n_ratio(clean[:0], offsets[:1], clean[:0], offsets[:1])] == [0] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"clean": [1.0, 2.0, 3.0]}, "clean must be a 1-D integer"),
        ({"kept": [[1, 3]]}, "kept must be a 1-D integer"),
        ({"clean_offsets": [0, 3]}, "same number of segments"),
        ({"clean_offsets": [0, 2, 4]}, "clean_offsets must run from 0"),
        ({"kept_offsets": [1, 1, 2]}, "kept_offsets must run from 0"),
        ({"clean_offsets": [0, 9, 3]}, "must increase"),
        ({"kept_offsets": [0, 0, 2]}, "at least its pinned token"),
    ],
)
def test_malformed_arguments(change, message):
    arguments = {"clean": [1, 2, 3], "clean_offsets": [0, 2, 3], "kept": [1, 3], "kept_offsets": [0, 1, 2]} | change
    with pytest.raises(ValueError, match=message):
        did_megatron.n_ratio(**{name: torch.tensor(values) for name, values in arguments.items()})


def install_nvcc(toolkit, on_build):
    """A toolkit whose nvcc runs a line of shell before each build."""
    nvcc = toolkit / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(f'#!/bin/sh\n[ "$1" = --version ] || {on_build}\nexec {shlex.quote(find_nvcc())} "$@"\n')
    nvcc.chmod(0o755)


@needs_nvcc
def test_ranks_that_start_together_build_with_nvcc_once(tmp_path, monkeypatch):
    install_nvcc(tmp_path, 'echo built >> "$CUDA_HOME/builds"')
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    with multiprocessing.get_context("fork").Pool(4) as pool:
        (library,) = set(pool.map(build_cuda_library, ["90"] * 4, chunksize=1))
    assert build_cuda_library("90") == library
    assert (tmp_path / "builds").read_text() == "built\n"
    assert Library(library, parallel=True)._handle.did_n_ratio_fill


@needs_nvcc
def test_a_failed_build_shows_the_compiler_message_and_caches_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(InputError, match=r"(?s)could not build.*sm_1"):
        build_cuda_library("1")
    assert {path.suffix for path in (tmp_path / "did-megatron").iterdir()} <= {".lock"}
