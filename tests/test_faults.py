"""Signals, bad numbers and hangs, each planted in one rank."""

import ctypes
import math
import os
import signal
import threading
import time
from concurrent.futures import Future
from functools import partial

import pytest

from did_megatron.core.did import DeletionInsertion
from did_megatron.data_pipeline.epochs import Epochs
from did_megatron.parallel import watchdog
from did_megatron.training import loop
from helpers import assert_near, curve, forked, metrics, saved, saved_steps, slow, train, wait_until


def _before_steps(rank, action):
    """Calls `action(step)` in one rank."""
    take_step = loop.take_step

    def step_with_fault(run, plan):
        action(plan.step)
        return take_step(run, plan)

    if os.environ["RANK"] == str(rank):
        loop.take_step = step_with_fault


def _signal_in_step_3(rank, number):
    _before_steps(rank, lambda step: step == 3 and os.kill(os.getpid(), number))


@pytest.mark.parametrize(
    ("number", "rank", "layout"),
    [(signal.SIGTERM, 1, {}), slow(signal.SIGUSR1, 0, {"parallel.pp": 2}), slow(signal.SIGINT, 1, {"parallel.tp": 2})],
)
def test_a_signal_to_one_rank_makes_all_save_the_same_step(number, rank, layout, finished_run, data, tmp_path):
    result = train(tmp_path, data, layout, 2, 128 + number, partial(_signal_in_step_3, rank, number))
    assert result.stderr.count(f"stopped by {number.name} at step 3 of 6") == 1
    assert saved_steps(tmp_path) == [3]
    train(tmp_path, data)
    assert curve(tmp_path) == pytest.approx(curve(finished_run), rel=1e-5)


def _spoil(rank, steps, how):
    now = [0]
    loss_of = DeletionInsertion.loss

    def spoiled_loss(*arguments):
        loss = loss_of(*arguments)
        if now[0] not in steps:
            return loss
        if how == "loss":  # whose gradient is finite
            return loss._replace(total=loss.total + math.inf)
        loss.total.register_hook(lambda gradient: gradient * {"gradient": math.nan, "spike": 1000}[how])
        return loss

    _before_steps(rank, lambda step: now.__setitem__(0, step))
    DeletionInsertion.loss = spoiled_loss


@pytest.fixture(scope="module")
def skipped_alone(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("skipped")
    train(folder, data, {"checkpoint.every": 1, "checkpoint.keep": 9}, prelude=partial(_spoil, 0, [3], "gradient"))
    return folder


def test_a_skipped_step_changes_no_state(skipped_alone):
    def files(step):
        return {path.name: path.read_bytes() for path in skipped_alone.glob(f"checkpoints/*0{step}/*.safetensors")}

    assert files(2) == files(3) != files(4)
    assert [(line["grad_norm"] is None, line["skipped_steps"]) for line in metrics(skipped_alone)[1:4]] == [
        (False, 0),
        (True, 1),
        (False, 1),
    ]


@pytest.mark.parametrize(
    ("how", "settings"),
    [
        ("loss", {}),
        slow("gradient", {"parallel.tp": 2}),
        slow("loss", {"parallel.pp": 2}),
        slow("gradient", {"parallel.zero": 2}),
        ("gradient", {"parallel.zero": 3}),
        slow("gradient", {"parallel.offload": True}),
        slow("gradient", {"parallel.offload": True, "parallel.pp": 2}),
        slow("loss", {"train.precision": "bf16"}),
        slow("gradient", {"train.precision": "bf16", "parallel.zero": 3, "parallel.offload": True}),
    ],
)
def test_a_bad_number_on_one_rank_skips_the_step_on_all(how, settings, skipped_alone, data, tmp_path):
    log = train(tmp_path, data, settings, ranks=2, prelude=partial(_spoil, 1, [3], how)).stderr
    assert log.count("step 3 skipped: its loss or gradient is not finite (examples 14 to 20 of the stream)") == 1
    tolerance = 0.03 if "train.precision" in settings else 1e-5
    assert curve(tmp_path)[3:] == pytest.approx(curve(skipped_alone)[3:].astype(float), rel=tolerance)


def test_a_resume_after_a_skipped_step_keeps_adams_count(skipped_alone, data, tmp_path):
    train(tmp_path, data, {"train.steps": 4}, prelude=partial(_spoil, 0, [3], "gradient"))
    train(tmp_path, data)
    assert_near(saved(tmp_path, "weights"), saved(skipped_alone, "weights"), 0)


def test_a_streak_stops_the_run_and_names_the_batch(data, tmp_path):
    settings = {"train.steps": 20, "train.max_bad_steps": 3, "checkpoint.every": 4}
    log = train(tmp_path, data, settings, ranks=2, status=2, prelude=partial(_spoil, 1, [2, 3, 5, 6, 7], "loss")).stderr
    assert log.count("error:") == 1
    assert "not finite in steps 5 to 7" in log
    assert f"examples 42 to 48 of the stream from {data}" in log
    assert saved_steps(tmp_path) == [4]
    assert "A lower optimizer.lr" in log


def test_a_loss_that_was_never_finite_is_not_blamed_on_the_rate(data, tmp_path):
    log = train(tmp_path, data, {"train.max_bad_steps": 2}, status=2, prelude=partial(_spoil, 0, [1, 2], "loss")).stderr
    assert "No update was ever made" in log and "optimizer.lr" not in log


@pytest.mark.parametrize(("ratio", "zero", "skipped"), [slow(None, 1, 0), (20, 1, 1), slow(20, 3, 1)])
def test_spikes_are_skipped_if_asked(ratio, zero, skipped, data, tmp_path):
    settings = {"train.steps": 23, "checkpoint.every": 22, "optimizer.spike_ratio": ratio, "parallel.zero": zero}
    train(tmp_path, data, settings, ranks=2, prelude=partial(_spoil, 1, [23], "spike"))
    assert metrics(tmp_path)[-1]["skipped_steps"] == skipped
    before, after = (path.read_bytes() for path in sorted(tmp_path.glob("checkpoints/*/weights-0001*")))
    assert (before == after) == bool(skipped)


def _shards_stop_coming(number):
    """From step 3 on, each read hangs."""
    load_pool = Epochs._load_pool
    timers = [threading.Timer(0.5, os.kill, (os.getpid(), number))] if number and os.environ["RANK"] == "0" else []

    def hang(self, place):
        self._groups = {index: Future() for index in place.members}
        if timers:  # one signal: a later one could arrive after the run has ended
            timers.pop().start()
        load_pool(self, place)

    _before_steps(os.environ["RANK"], lambda step: step == 3 and setattr(Epochs, "_load_pool", hang))


@pytest.mark.parametrize(("number", "status", "timeout"), [slow(0, 2, 4), (signal.SIGUSR2, 140, 900)])
def test_data_that_never_comes_ends_in_a_save(number, status, timeout, data, tmp_path):
    keys = {"train.steps": 99, "parallel.timeout": timeout}
    fault = partial(_shards_stop_coming, number)
    log = train(tmp_path, data, keys, 1 if number else 2, status, fault).stderr
    assert ("did not arrive in time" in log) == (not number)
    assert saved_steps(tmp_path) == [metrics(tmp_path)[-1]["step"]]


def _stuck_in_python(step):
    if step == 3:
        time.sleep(600)


def _stuck_with_the_gil(step):
    if step == 3:
        ctypes.PyDLL(None).sleep(600)


@pytest.mark.slow
def test_a_hung_rank_ends_the_job_with_its_stack(data, tmp_path):
    log = train(tmp_path, data, {"parallel.timeout": 3}, 2, 124, partial(_before_steps, 1, _stuck_in_python)).stderr
    assert "[rank 0] error: no progress for 3 seconds" in log
    assert any(line.startswith("[rank 1]") and "_stuck_in_python" in line for line in log.splitlines())


@pytest.mark.slow
def test_so_does_a_hang_in_native_code(data, tmp_path):
    log = train(tmp_path, data, {"parallel.timeout": 2}, 1, 1, partial(_before_steps, 0, _stuck_with_the_gil)).stderr
    assert "in _stuck_with_the_gil" in log


def _hang_under_a_quick_watchdog(stuck):
    vars(watchdog).update(STARTUP_SECONDS=0, _TICK_SECONDS=0.05, _LINGER_SECONDS=0)
    if stuck is _stuck_with_the_gil:
        watchdog._FAULTHANDLER_DELAY = 0.5
    watchdog.Watchdog(7, 0.2)
    stuck(3)


@pytest.mark.parametrize(("stuck", "status"), [(_stuck_in_python, 124), (_stuck_with_the_gil, 1)])
def test_the_watchdog_ends_a_hung_process_with_its_stack(stuck, status):
    result = forked(_hang_under_a_quick_watchdog, stuck)
    assert result.statuses == [status]
    assert f"in {stuck.__name__}" in result.stderr
    assert ("[rank 7] error: no progress for 0.2 seconds" in result.stderr) == (status == 124)


def test_the_watchdog_leaves_the_stack_of_a_run_that_makes_progress_alone(monkeypatch):
    """Walking a running thread's stack at every tick crashed Python now and then."""
    looks = []
    ticks = []
    monkeypatch.setattr(watchdog, "_TICK_SECONDS", 0.001)
    monkeypatch.setattr(watchdog.sys, "_current_frames", lambda: looks.append(1) or {})
    monkeypatch.setattr(watchdog.faulthandler, "dump_traceback_later", lambda *_, **__: ticks.append(1))
    dog = watchdog.Watchdog(0, 900)
    wait_until(lambda: len(ticks) > 10, pause=0.001)
    dog.stop()
    assert looks == []
