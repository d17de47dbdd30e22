"""`did_megatron.fit`, as a script or a notebook calls it."""

import gc
import io
import os
import pdb
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import did_megatron
from did_megatron.core.model import Transformer
from did_megatron.extend import Callback
from examples.uniform_diffusion import UniformDiffusion
from helpers import SMALL, assert_identical_runs, curve, forked, metrics, saved_steps, train


class CtrlC(Callback):
    def on_log(self, step, metrics):
        if step == 2:
            os.kill(os.getpid(), signal.SIGINT)


def _a_notebook(folder, data):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    keys = SMALL | {"data.train": data, "run.dir": folder / "a"}
    state = torch.get_rng_state()
    with pytest.raises(ValueError, match=r"the nearest is train\.steps"):
        did_megatron.fit("tiny", **keys, train={"step": 1})
    with pytest.raises(ValueError, match="nowhere does not exist"):
        did_megatron.fit("tiny", **keys, data={"valid": "nowhere"})
    with pytest.raises(KeyboardInterrupt):
        did_megatron.fit("tiny", **keys, train={"callbacks": [CtrlC]})
    assert saved_steps(folder / "a") == [3]
    assert did_megatron.load(did_megatron.fit("tiny", **keys)).generate(steps=2, seed=0)

    changes = {"objective": {"name": UniformDiffusion, "power": 2}, "train": {"ema_decay": None, "steps": 1}}
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(did_megatron.fit, "tiny", **keys, **changes, run={"dir": folder / "b"}).result()
    assert did_megatron.load(run, trust=True).generate(steps=2, seed=0)
    with pytest.raises(ValueError, match="trust=True"):
        did_megatron.fit(run / "resolved-recipe.yaml")
    did_megatron.fit(run / "resolved-recipe.yaml", trust=True, train={"steps": 2})
    assert torch.get_rng_state().equal(state)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_runs_follow_mistakes_and_each_other_in_one_process(finished_run, data, tmp_path):
    result = forked(_a_notebook, tmp_path, data)
    assert result.statuses == [0], result.stderr
    assert_identical_runs(tmp_path / "a", finished_run)
    assert len(metrics(tmp_path / "b")) == 2


def _fit_again_and_again(folder, data):
    process = psutil.Process()
    held = []
    keys = SMALL | {"data.train": data, "train.steps": 1, "eval.samples": 0}
    for number, more in enumerate([{"log.mlflow": True}, {"parallel.zero": 3}, {"log.mlflow": True}]):
        did_megatron.fit("tiny", **keys | more, run={"dir": folder / str(number)})
        assert not [one for one in gc.get_objects() if issubclass(type(one), Transformer)]
        held.append((process.num_threads(), process.num_fds(), len(gc.get_objects())))
    threads, files, objects = (last - first for first, last in zip(held[0], held[-1], strict=True))
    assert threads <= 0 and files <= 0 and objects < 10_000, held


def test_a_call_gives_back_its_model_its_threads_and_its_files(data, tmp_path):
    result = forked(_fit_again_and_again, tmp_path, data)
    assert result.statuses == [0], result.stderr


class Pause(Callback):
    def on_log(self, step, metrics):
        if step == 2:
            time.sleep(1.5)


class Breakpoint(Callback):
    def on_log(self, step, metrics):
        if step == 2:
            commands = io.StringIO("!time.sleep(5)\ncontinue\n")
            pdb.Pdb(stdin=commands, stdout=io.StringIO(), nosigint=True).set_trace()


class CtrlCTwice(Callback):
    def on_log(self, step, metrics):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)


def _a_notebook_that_pauses(folder, data):
    keys = SMALL | {"data.train": data, "run.dir": folder, "parallel.timeout": 1, "eval.samples": 0}
    with pytest.raises(KeyboardInterrupt):
        did_megatron.fit("tiny", **keys, train={"callbacks": [CtrlCTwice]})
    did_megatron.fit("tiny", **keys, train={"callbacks": [Pause]})
    print("still here", file=sys.stderr)


def test_neither_a_long_pause_nor_a_second_ctrl_c_ends_the_process(data, tmp_path):
    result = forked(_a_notebook_that_pauses, tmp_path, data)
    assert result.statuses == [0], result.stderr
    assert "warning: no progress for 1 seconds" in result.stderr and "still here" in result.stderr
    assert saved_steps(tmp_path) == [6]


@pytest.mark.slow
def test_a_breakpoint_is_no_hang_for_the_command_either(data, tmp_path):
    train(tmp_path, data, {"train.callbacks": "test_fit:Breakpoint", "parallel.timeout": 4, "train.steps": 2})


def _fit_on_two_ranks(folder, data, processes):
    keys = SMALL | {"data.train": data, "run.dir": folder, "parallel.processes": processes}
    for _ in range(2):
        assert did_megatron.fit("tiny", **keys, train={"callbacks": "outside:Recorder"}) == folder


@pytest.mark.parametrize(("processes", "ranks"), [pytest.param(2, 1, marks=pytest.mark.slow), (1, 2)])
def test_it_starts_ranks_or_is_one(processes, ranks, finished_run, data, tmp_path):
    result = forked(_fit_on_two_ranks, tmp_path, data, processes, ranks=ranks)
    assert result.statuses == [0] * ranks, result.stderr
    assert "ranks: 2 x CPU" in result.stderr
    assert curve(tmp_path) == pytest.approx(curve(finished_run), rel=1e-5)


def test_a_class_that_other_processes_or_a_checkpoint_cannot_name_is_refused(monkeypatch):
    class Local(Callback): ...

    with pytest.raises(ValueError, match="define Local at the top of a module"):
        did_megatron.fit("tiny", train={"callbacks": [Local]})
    monkeypatch.setattr("__main__.CtrlC", CtrlC, raising=False)
    with pytest.raises(ValueError, match="other processes cannot import __main__:CtrlC"):
        did_megatron.fit("tiny", data={"train": "x"}, train={"callbacks": "__main__:CtrlC"}, parallel={"processes": 2})
