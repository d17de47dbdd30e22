"""`did_megatron.fit`, as a script or a notebook calls it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import did_megatron
from did_megatron.extend import Callback
from examples.uniform_diffusion import UniformDiffusion
from helpers import SMALL, assert_identical_runs, curve, forked, metrics, saved_steps


class CtrlC(Callback):
    def on_log(self, step, metrics):
        if step == 2:
            os.kill(os.getpid(), signal.SIGINT)


def _a_notebook(folder, data):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    keys, state = SMALL | {"data.train": data, "run.dir": folder / "a"}, torch.get_rng_state()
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
