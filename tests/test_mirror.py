"""`checkpoint.mirror` on another disk. test_mirror_on_s3.py has a real server."""

import re
import shutil
import signal
import time
from functools import partial

import pytest
import yaml

from did_megatron.checkpoints.mirror import uploader
from did_megatron.checkpoints.mirror.store import Mirror, without_secrets
from did_megatron.errors import InputError
from did_megatron.training import loop
from helpers import (
    assert_identical_runs,
    assert_near,
    contents,
    curve,
    metrics,
    saved,
    saved_steps,
    start_of,
    train,
    train_each,
    wait_until,
)

EVERY_2 = {"checkpoint.every": 2}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return {"XDG_CACHE_HOME": str(tmp_path / "cache")}


@pytest.fixture(scope="module")
def mirrored(data, tmp_path_factory):
    """As `finished_run`, with a mirror. Tests that change either take `pair`."""
    folder = tmp_path_factory.mktemp("mirrored")
    train(folder / "run", data, EVERY_2 | {"data.valid": data, "checkpoint.mirror": folder / "mirror"})
    return folder


@pytest.fixture
def pair(mirrored, data, tmp_path):
    """That run, its mirror and its keys. They are put back as they were afterwards."""
    shutil.copytree(mirrored, tmp_path / "before")
    keys = EVERY_2 | {"data.valid": data, "checkpoint.mirror": mirrored / "mirror"}
    yield mirrored / "run", mirrored / "mirror", keys
    shutil.rmtree(mirrored)
    shutil.copytree(tmp_path / "before", mirrored)


def spoil(path):
    path.write_bytes(path.read_bytes()[:-4] + b"oops")


def test_a_mirror_changes_nothing_and_holds_the_run(mirrored, finished_run, did):
    assert_identical_runs(mirrored / "run", finished_run)
    assert contents(mirrored / "run/checkpoints").items() <= contents(mirrored / "mirror/checkpoints").items()
    assert metrics(mirrored / "mirror") == metrics(mirrored / "run")
    assert re.search(rf"mirror +{mirrored}/mirror has step 6\n", did("status", mirrored / "run").out)


def test_an_empty_disk_falls_back_past_a_damaged_checkpoint_and_mends_it(pair, data, finished_run):
    run, mirror, keys = pair
    shutil.rmtree(run)
    spoil(mirror / "checkpoints/step-00000006/ema-0000.safetensors")
    assert start_of(run, data, keys).is_elsewhere
    log = train(run, data, keys).stderr
    assert "step-00000006/ema-0000.safetensors is damaged" in log
    assert "resuming from step 4" in log
    assert_identical_runs(run, finished_run)
    assert_near(saved(mirror, "ema"), saved(finished_run, "ema"), 0)
    assert saved_steps(mirror) == [2, 4, 6]


def test_a_purge_of_old_files_is_made_good(pair, data, finished_run):
    run, _, keys = pair
    for path in run.glob("checkpoints/*/weights-*"):
        path.unlink()
    assert "fetched step 6" in train(run, data, keys).stderr
    assert_identical_runs(run, finished_run)
    assert "valid_bound" in metrics(run)[-1]


def test_a_mirror_with_nothing_whole_is_no_reason_to_start_afresh(pair, data):
    run, mirror, keys = pair
    shutil.rmtree(run)
    for path in mirror.glob("checkpoints/*/weights-*"):
        spoil(path)
    before = contents(mirror)
    assert f"no checkpoint of {mirror} is whole" in train(run, data, keys, status=2).stderr
    assert contents(mirror) == before


def test_two_runs_never_share_a_mirror(pair, data, finished_run, tmp_path):
    run, mirror, keys = pair
    before = contents(mirror)

    def refusal(folder, more=None):
        with pytest.raises(InputError, match="Two runs never share a mirror") as caught:
            start_of(folder, data, keys | (more or {}))
        return str(caught.value)

    assert f"is the mirror of the run in {run}" in train(tmp_path / "second", data, keys, status=2).stderr
    assert f"is the mirror of the run in {run}" in refusal(shutil.copytree(run, tmp_path / "copy"))
    assert f"is the mirror of the run in {run}" in refusal(tmp_path / "branch", {"run.branch_from": run})
    assert "is the mirror of another run" in refusal(finished_run)
    assert "is not a mirror, and holds other files" in refusal(tmp_path / "new", {"checkpoint.mirror": finished_run})
    # With its folder gone, the run may go on in another, but only as itself.
    shutil.move(run, tmp_path / "moved")
    assert "optimizer.lr was 0.002 and is now 0.1" in refusal(tmp_path / "other", {"optimizer.lr": 0.1})
    assert "run.seed was 0 and is now 1" in refusal(tmp_path / "other", {"run.seed": 1})
    assert start_of(tmp_path / "other", data, keys | {"parallel.tp": 2}).step == 6
    assert start_of(tmp_path / "moved", data, keys).is_complete
    assert contents(mirror) == before


@pytest.mark.parametrize("inside", ["run", "run/mirror", "."])
def test_a_mirror_may_not_overlap_its_run(inside, data, tmp_path):
    with pytest.raises(InputError, match="would be lost together"):
        start_of(tmp_path / "run", data, {"checkpoint.mirror": f"file://{tmp_path / inside}"})


def _before_steps(action):
    take_step = loop.take_step
    uploader.FIRST_PAUSE_SECONDS = 0.01

    def step(run, plan):
        run.saver.join()
        action(run, plan.step)
        return take_step(run, plan)

    loop.take_step = step


def _unplug(mirror, run, step):
    if step == 3:
        wait_until(lambda: "step 2: mirrored" in (run.inputs.folder / "train.log").read_text())
        mirror.rename(mirror.with_name("unplugged"))


def test_an_outage_stops_nothing_and_the_mirror_catches_up(data, tmp_path, finished_run, did):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    keys = {"checkpoint.mirror": mirror, "checkpoint.every": 1, "checkpoint.keep": 1, "checkpoint.keep_every": 4}
    log = train(run, data, keys, prelude=partial(_before_steps, partial(_unplug, mirror))).stderr
    assert "warning: the mirror is delayed, and training goes on" in log
    assert "The same command uploads step 6" in log
    assert "is delayed" in did("status", run).out
    assert curve(run).tolist() == curve(finished_run).tolist()
    assert not mirror.exists()
    assert 2 in saved_steps(mirror.with_name("unplugged"))

    mirror.with_name("unplugged").rename(mirror)
    train(run, data, keys)
    assert saved_steps(mirror) == saved_steps(run) == [4, 6]

    # What was kept for good stays, though the new disk never had it and the key is gone.
    shutil.rmtree(run)
    train(run, data, keys | {"train.steps": 7, "checkpoint.keep_every": "null"})
    assert (saved_steps(run), saved_steps(mirror)) == ([7], [4, 7])


def _slow_until_step_5():
    """The first upload lasts until several later checkpoints have been saved."""
    upload = Mirror.upload
    now = [0]

    def slow_upload(mirror, source, name):
        wait_until(lambda: now[0] >= 5)
        upload(mirror, source, name)

    def note(run, step):
        if step == 2:
            time.sleep(0.5)
        if step == 5:
            spoil(run.inputs.folder / "checkpoints/step-00000004/weights-0000.safetensors")
            signal.raise_signal(signal.SIGTERM)
        now[0] = step
        if step == 5:
            wait_until(lambda: "step 1: mirrored" in (run.inputs.folder / "train.log").read_text())
            time.sleep(0.5)

    Mirror.upload = slow_upload
    _before_steps(note)


def test_a_checkpoint_outlives_its_upload_and_a_damaged_one_is_never_sent(data, tmp_path):
    keys = {"checkpoint.mirror": tmp_path / "mirror", "checkpoint.every": 1, "checkpoint.keep": 1}
    stopped = 128 + signal.SIGTERM
    log = train(tmp_path / "run", data, keys, status=stopped, prelude=_slow_until_step_5).stderr
    assert re.findall(r"step (\d): mirrored", log) == ["1", "5"]
    assert "step 4 is not mirrored" in log
    assert saved_steps(tmp_path / "run") == [5]
    assert saved_steps(tmp_path / "mirror")[-1] == 5


def _take_over(mirror, theirs, run, step):
    if step == 1:
        shutil.copyfile(theirs / "mirror.json", mirror / "mirror.json")


def test_a_job_that_has_lost_its_mirror_writes_nothing_there(mirrored, data, tmp_path):
    mirror = tmp_path / "mirror"
    prelude = partial(_before_steps, partial(_take_over, mirror, mirrored / "mirror"))
    log = train(tmp_path / "run", data, EVERY_2 | {"checkpoint.mirror": mirror}, prelude=prelude).stderr
    assert f"a job in {mirrored / 'run'} has taken over" in log
    assert not (mirror / "checkpoints").exists()


def test_a_url_serves_as_a_model_and_as_an_origin(mirrored, data, tmp_path, did, cache, finished_run):
    url = f"file://{mirrored}/mirror"
    options = ("--seed", 0, "--steps", 4)
    assert did("sample", url, *options).out == did("sample", finished_run, *options).out
    assert {path.name for path in tmp_path.glob("cache/**/*.safetensors")} == {"ema-0000.safetensors"}
    for name, model in (
        ("theirs", f"{url}/checkpoints/step-00000004"),
        ("ours", finished_run / "checkpoints/step-00000004"),
    ):
        did("export", model, "--average", 2, "--out", tmp_path / name)
    assert contents(tmp_path / "theirs")["model.safetensors"] == contents(tmp_path / "ours")["model.safetensors"]
    assert "is not a mirror with a whole checkpoint" in did("sample", f"{url}/checkpoints/step-00000005", status=2).err

    branch = {"run.branch_from": f"{url}/checkpoints/step-00000002", "data.valid": data}
    train(tmp_path / "branch", data, branch, environment=cache)
    assert_identical_runs(tmp_path / "branch", finished_run)


def test_a_fine_tuning_resumes_from_its_mirror_when_its_origin_is_lost_too(data, tmp_path):
    source, run = tmp_path / "source", tmp_path / "run"
    keys = {"run.init_from": source, "checkpoint.mirror": tmp_path / "mirror", "eval.samples": 0}
    train_each([(source, data, {"model.style": "llama", "train.steps": 1}), (run, data, keys)])
    shutil.rmtree(source)
    shutil.rmtree(run)
    start = start_of(run, data, keys)
    assert (start.step, start.is_complete, start.inputs.recipe.model.style) == (6, False, "llama")


def test_each_run_of_a_sweep_or_a_study_has_its_own_mirror(data, tmp_path, did, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = (f"data.train={data}", "checkpoint.mirror=far", "--cluster", "cpu", "--dry-run")
    for command in (("submit", "tiny", "--sweep", "run.seed=1,2"), ("study", "laptop", "study.judge=none")):
        script = did(*command, *keys).out
        runs, mirrors = (re.findall(rf"{key}=(\S+?)'?\n", script) for key in ("run.dir", "checkpoint.mirror"))
        assert len(set(mirrors)) == len(runs) > 1
        assert mirrors == [f"{tmp_path}/far/{run.rpartition('/')[2]}" for run in runs]


@pytest.mark.parametrize("key", ["checkpoint.mirror", "run.init_from", "run.branch_from"])
@pytest.mark.parametrize("url", ["s3://key:hunter/2@b/run", "https://hunter2@b/run", "az://b/run?sig=hunter2"])
def test_a_url_with_a_secret_is_refused_and_not_repeated(key, url, data, tmp_path, did):
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"extends": "tiny", key: url}))
    for words in (("plan", "tiny", f"{key}={url}"), ("submit", tmp_path / "mine.yaml", "--dry-run"), ("sample", url)):
        error = did(*words, *[f"data.train={data}"] * (words[0] != "sample"), status=2).err
        assert "may hold no login or query" in error
        assert "hunter" not in error


def test_a_clients_message_loses_its_secrets(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter22")
    message = 'hunter22 failed at "https://me:pass@store/file?signature=abc"'
    assert without_secrets(message) == '$AWS_SECRET_ACCESS_KEY failed at "https://store/file"'
