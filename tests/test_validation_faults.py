"""A validation or a sample that fails, in any way, costs no training."""

import os
import signal
import time
from functools import partial

import pytest
import torch

from did_megatron.checkpoints.saver import Saver
from did_megatron.core.model import TransformerBlock
from did_megatron.generation.inference import InferenceModel
from did_megatron.training import meter, validation
from helpers import curve, metrics, saved_steps, slow, train


def _fail(*_):
    raise torch.OutOfMemoryError("out of memory")


def _in_the_first_validation(ranks, fault):
    forward = TransformerBlock.forward
    left = [1] if os.environ["RANK"] in ranks else []

    def faulty(self, *arguments, **named):
        if not torch.is_grad_enabled() and left and left.pop():
            fault()
        return forward(self, *arguments, **named)

    TransformerBlock.forward = faulty


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        ("1", {}),
        slow("0", {"parallel.pp": 2}),
        slow("1", {"parallel.pp": 2}),
        slow("01", {"parallel.tp": 2, "parallel.sequence": True}),
        slow("01", {"parallel.zero": 3}),
    ],
)
def test_a_validation_that_runs_out_of_memory_is_a_warning(ranks, layout, finished_run, data, tmp_path):
    keys = layout | {"data.valid": data, "eval.every": 2, "train.micro_batch_tokens": 40}
    log = train(tmp_path, data, keys, 2, prelude=partial(_in_the_first_validation, ranks, _fail)).stderr
    assert log.count("warning: no validation at step 2, and training goes on: OutOfMemoryError: out of memory") == 1
    assert [line["step"] for line in metrics(tmp_path) if "valid_bound" in line] == [4, 6]
    assert curve(tmp_path) == pytest.approx(curve(finished_run), rel=1e-5)
    assert metrics(tmp_path)[-1]["valid_bound"] == pytest.approx(metrics(finished_run)[-1]["valid_bound"], rel=1e-5)


def _no_room_for_a_whole_model():
    validation.Transformer = _fail


def _no_room_to_sample():
    InferenceModel.fill = _fail


@pytest.mark.parametrize("fault", [_no_room_for_a_whole_model, slow(_no_room_to_sample)])
def test_so_are_samples(fault, data, tmp_path):
    log = train(tmp_path, data, {"parallel.tp": 2, "data.valid": data, "eval.every": 3}, 2, prelude=fault).stderr
    assert log.count("warning: no samples at step") == log.count("validation bound") == 2


def _kill():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_validation_that_kills_the_process_is_passed_after_one_attempt(finished_run, data, tmp_path):
    keys = {"data.valid": data, "eval.every": 2, "checkpoint.every": 3}
    killing = partial(_in_the_first_validation, "0", _kill)
    train(tmp_path, data, keys | {"checkpoint.every": 2, "train.steps": 2}, 1, -signal.SIGKILL, killing)
    assert saved_steps(tmp_path) == [2]  # a save that is due comes first
    (tmp_path / ".validating").unlink()
    train(tmp_path, data, keys, 1, -signal.SIGKILL, killing)
    assert saved_steps(tmp_path) == [2, 3]
    assert "saves before each" in train(tmp_path, data, keys, 1, -signal.SIGKILL, killing).stderr
    assert saved_steps(tmp_path) == [2, 3, 4]
    train(tmp_path, data, keys)
    assert curve(tmp_path).tolist() == curve(finished_run).tolist()
    assert not (tmp_path / ".validating").exists()


def _saves_and_validations_take_a_day():
    class Clock:
        skipped = 0

        def perf_counter(self):
            return time.perf_counter() + self.skipped

    def slowed(function):
        def call(*arguments):
            meter.time.skipped += 86_400
            return function(*arguments)

        return call

    meter.time = Clock()
    Saver.start = slowed(Saver.start)
    validation.validate = slowed(validation.validate)


def test_throughput_leaves_out_saving_and_validation(data, tmp_path):
    keys = {"checkpoint.every": 2, "eval.every": 3, "data.valid": data}
    train(tmp_path, data, keys, prelude=_saves_and_validations_take_a_day)
    assert max(1 / line["steps_per_second"] for line in metrics(tmp_path)) < 86_400


def test_a_last_validation_that_kills_the_process_gets_one_more_try(data, tmp_path):
    keys = {"data.valid": data, "train.steps": 1}
    killing = partial(_in_the_first_validation, "0", _kill)
    for status in (-signal.SIGKILL, -signal.SIGKILL, 0):
        train(tmp_path, data, keys, 1, status, killing)
