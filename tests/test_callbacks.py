"""What callbacks are told and when, and the TensorBoard and W&B trackers, read back with their own libraries."""

import json
import os
import shutil
import signal
import struct
import sys

import pytest

from did_megatron.errors import InputError
from did_megatron.recipes.loading import load_recipe
from did_megatron.training import loop
from helpers import assert_identical_runs, metrics, train

RECORDED = {"train.callbacks": "outside:Recorder", "checkpoint.every": 2}


def events(run_dir):
    return [json.loads(line) for line in (run_dir / "events.jsonl").read_text().splitlines()]


def _stop_in_step_3():
    take_step = loop.take_step

    def stopping(run, plan):
        if plan.step == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return take_step(run, plan)

    loop.take_step = stopping


def test_a_callback_sees_each_event_once_on_one_rank(data, tmp_path):
    keys = RECORDED | {"data.valid": data, "log.every": 2, "eval.every": 4, "checkpoint.keep": 1}
    train(tmp_path, data, keys, ranks=2, prelude=_stop_in_step_3, status=128 + signal.SIGTERM)
    train(tmp_path, data, keys)
    line = {line["step"]: line for line in metrics(tmp_path)}

    def evaluated(step):
        return [
            ["on_log", step, line[step]["loss"]],
            ["on_save", step, True],
            ["on_eval", step, line[step]["valid_bound"], 1],
        ]

    assert events(tmp_path) == [
        ["on_start", 0, [], 6],
        ["on_log", 2, line[2]["loss"]],
        ["on_save", 2, True],
        ["on_save", 3, True],
        ["on_end", "stopped"],
        ["on_start", 3, [2], 6],
        *evaluated(4),
        *evaluated(6),
        ["on_end", "finished"],
    ]


def test_a_callback_that_fails_costs_one_warning_and_no_step(finished_run, data, tmp_path):
    log = train(tmp_path, data, RECORDED | {"callbacks.fails_in": "on_log"}).stderr
    assert log.count("warning: the callback outside:Recorder failed in on_log, with KeyError: 'planted'") == 1
    assert 'raise KeyError("planted")' in (tmp_path / "train.log").read_text()
    assert_identical_runs(tmp_path, finished_run)


def test_one_that_cannot_start_stops_all_ranks(data, tmp_path):
    log = train(tmp_path, data, RECORDED | {"callbacks.fails_in": "on_start"}, ranks=2, status=2).stderr
    assert log.count("error: the callback outside:Recorder failed in on_start") == 1
    assert metrics(tmp_path) == []


def test_a_run_that_diverges_ends_as_failed(data, tmp_path):
    train(tmp_path, data, RECORDED | {"optimizer.lr": 1e30, "train.max_bad_steps": 1}, status=2)
    assert events(tmp_path)[-1] == ["on_end", "failed"]


@pytest.mark.parametrize(("name", "module"), [("tensorboard", "torch.utils.tensorboard"), ("wandb", "wandb")])
def test_a_tracker_that_is_not_installed_is_refused_with_its_extra(name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"did_megatron.training.trackers.{name}", raising=False)
    with pytest.raises(InputError, match=rf"pip install '{name}"):
        load_recipe("tiny", ["data.train=x", f"train.callbacks={name}"])


def test_tensorboard_has_each_step_once_from_before_it_was_named_and_after_a_rollback(run_copy, data):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    for lr in (1e-3, 1e-2):
        shutil.rmtree(run_copy / "checkpoints/step-00000006")
        train(run_copy, data, {"train.callbacks": "tensorboard", "data.valid": data, "optimizer.lr": lr})
    board = EventAccumulator(str(run_copy / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    for key in ("loss", "valid_bound"):
        expected = {line["step"]: pytest.approx(line[key]) for line in metrics(run_copy) if key in line}
        assert [(point.step, *point.tensor_proto.float_val) for point in board.Tensors(key)] == list(expected.items())
    assert [text.step for text in board.Tensors("samples/1/text_summary")] == [6]


def wandb_records(path):
    """The file is a LevelDB log: a header, and then blocks of 32 KiB that hold records in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    start = 7
    pieces = b""
    while start + 7 <= len(content):
        if -start % 2**15 in range(1, 7):
            start += -start % 2**15
            continue
        _, size, kind = struct.unpack_from("<IHB", content, start)
        pieces = pieces + content[start + 7 : start + 7 + size]
        start = start + 7 + size
        if kind in (1, 4):  # whole, or last
            yield Record.FromString(pieces)
            pieces = b""


def test_wandb_gets_the_recipe_and_the_metrics_offline(data, tmp_path):
    home = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
    environment = home | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    log = train(tmp_path, data, {"train.callbacks": "wandb", "data.valid": data}, environment=environment).stderr
    assert "warning: the callback" not in log
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(path))
    run = next(record.run for record in records if record.HasField("run"))
    assert run.run_id == (tmp_path / ".run-id").read_text()
    assert {item.key: item.value_json for item in run.config.update}["train.steps"] == "6"
    histories = (record.history.item for record in records if record.HasField("history"))
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items} for items in histories
    ]
    for key in ("loss", "valid_bound"):
        expected = {line["step"]: line[key] for line in metrics(tmp_path) if key in line}
        assert {row["step"]: row[key] for row in rows if key in row} == expected
