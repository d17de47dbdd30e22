"""`checkpoint.mirror` on a real S3 server, which is killed and frozen."""

import contextlib
import hashlib
import json
import os
import random
import re
import shutil
import signal
import time
from functools import partial

import pytest

from did_megatron.checkpoints.mirror import uploader
from did_megatron.launchers.cli import main
from did_megatron.training import loop, mirroring
from helpers import contents, curve, forked, overrides, saved_steps, slow, train, wait_until
from s3_server import RCLONE, SECRET, S3Server

pytestmark = pytest.mark.skipif(not RCLONE, reason="needs rclone 1.65 or newer, on PATH or in .venv-s3")
URL = "s3://bucket/run"
# A large epsilon, or Adam would blow the layouts' rounding errors up.
KEYS = {"checkpoint.every": 1, "checkpoint.keep": 2, "optimizer.eps": 1e-4, "eval.samples": 0}
LAYOUTS = [(1, {}), (2, {"parallel.tp": 2}), (2, {"parallel.zero": 3}), (2, {"parallel.pp": 2}), (2, {})]


@pytest.fixture
def server(tmp_path):
    server = S3Server(tmp_path / "s3").start()
    server.environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    yield server
    server.kill()


def newest_whole(mirror):
    """Read from the server's own files, as docs/formats.md says."""
    for folder in sorted(mirror.glob("checkpoints/step-*"), reverse=True):
        with contextlib.suppress(OSError, ValueError):
            index = json.loads((folder / "checkpoint.json").read_text())
            files = [file for kind in index["tensors"].values() for file in kind]
            if all(hashlib.sha256((folder / one["name"]).read_bytes()).hexdigest() == one["sha256"] for one in files):
                return index["progress"]["step"]
    return 0


def _impatient(seconds_a_step=0.0):
    take_step = loop.take_step
    uploader.FIRST_PAUSE_SECONDS = 0.05
    mirroring.PATIENCE_SECONDS = 1
    loop.take_step = lambda *arguments: time.sleep(seconds_a_step) or take_step(*arguments)


def _train_slowly(arguments):
    _impatient(0.1)
    return main(arguments)


def _kill_both(server, rng, since, processes):
    """After a new checkpoint has arrived: the server at a random moment, perhaps twice, and then the trainer."""
    wait_until(lambda: newest_whole(server.bucket / "run") > since or not processes[0].is_alive())
    for _ in range(rng.randint(1, 2)):
        time.sleep(rng.uniform(0, 0.5))
        server.kill()
        time.sleep(rng.uniform(0, 0.2))
        server.start()
    time.sleep(rng.uniform(0, 1))
    for process in processes:
        process.kill()


@pytest.mark.parametrize("rounds", [1, slow(int(os.environ.get("DID_TEST_KILLS", 5)))])
def test_after_kills_and_a_purge_another_layout_goes_on_from_the_newest_whole_checkpoint(
    rounds, server, data, tmp_path
):
    rng = random.Random(rounds)
    run = tmp_path / "run"
    keys = KEYS | {"checkpoint.mirror": URL, "optimizer.lr": 2e-4}
    step = 0
    for number in range(rounds + 1):
        ranks, layout = LAYOUTS[number % len(LAYOUTS)]
        if number < rounds:
            words = overrides(keys | layout | {"run.dir": run, "data.train": data, "train.steps": 10**4})
            meanwhile = partial(_kill_both, server, rng, step)
            options = {"ranks": ranks, "environment": server.environment, "meanwhile": meanwhile}
            result = forked(_train_slowly, ["train", "tiny", *words], **options)
            assert result.statuses == [-signal.SIGKILL] * ranks, result.stderr
        else:
            result = train(run, data, keys | layout | {"train.steps": step + 3}, ranks, environment=server.environment)
            break
        assert re.findall(r"resuming from step (\d+)", result.stderr) == [str(step)] * bool(number)
        shutil.rmtree(run)
        assert newest_whole(server.bucket / "run") > step
        step = newest_whole(server.bucket / "run")
    assert f"resuming from step {step}\n" in result.stderr
    assert newest_whole(server.bucket / "run") == step + 3

    train(tmp_path / "unbroken", data, keys | {"checkpoint.mirror": "null", "train.steps": step + 3})
    assert curve(run) == pytest.approx(curve(tmp_path / "unbroken"), rel=1e-4)
    assert not any(SECRET.encode() in content for content in (contents(run) | contents(server.bucket)).values())


def test_a_server_that_is_wrong_frozen_or_gone(server, data, tmp_path):
    run = tmp_path / "run"
    keys = KEYS | {"checkpoint.mirror": URL, "train.steps": 2}
    options = {"environment": server.environment, "prelude": _impatient}
    wrong = server.environment | {"AWS_SECRET_ACCESS_KEY": "not-the-right-secret"}
    log = train(run, data, keys, status=2, environment=wrong).stderr
    assert "error: checkpoint.mirror: s3://bucket/run/mirror.json" in log
    assert "not-the-right-secret" not in log
    train(run, data, keys, **options)
    sampled = forked(main, ["sample", URL, "--steps", "2"], environment=server.environment)
    assert sampled.statuses == [0], sampled.stderr

    server.process.send_signal(signal.SIGSTOP)
    log = train(run, data, keys | {"train.steps": 4, "parallel.timeout": 2}, **options).stderr
    assert "gave no answer in 1 s. Going on from the run's own folder" in log
    assert "The same command uploads step 4" in log
    assert saved_steps(run) == [3, 4]

    server.kill()
    shutil.rmtree(run)
    assert "so the run does not start afresh" in train(run, data, keys, status=2, **options).stderr
    assert newest_whole(server.bucket / "run") == 2
