"""The real launchers, as separate programs."""

import os
import pty
import runpy
import subprocess
import sys
import termios
from pathlib import Path

import psutil
import pytest

from did_megatron.console import format_table
from did_megatron.launchers.cli.dispatch import build_parser
from did_megatron.recipes.yaml_files import SHIPPED
from helpers import curve, forked, free_port, overrides, slow, train, wait_until

BIN = Path(sys.executable).parent
DID = [sys.executable, "-c", "import sys; from did_megatron.launchers.cli import main; sys.exit(main())"]


def command(launcher, settings):
    port = str(free_port())
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    start = {
        "did": [*DID, "train"],
        "deepspeed": [BIN / "deepspeed", "--num_gpus", "2", "--master_port", port, "--module", "did_megatron.train"],
        "torchrun": [*torchrun, "--master-port", port, "-m", "did_megatron.train"],
    }[launcher]
    return [*start, "tiny", *overrides(settings | ({"parallel.processes": 2} if launcher == "did" else {}))]


def run_module(module, *arguments):
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def test_did_train_gives_its_ranks_the_recipe(did, finished_run, data, tmp_path, monkeypatch):
    """The ranks are forked here, which saves them importing torch."""

    def fork_ranks(count, command, node):
        return max(forked(run_module, *command, ranks=count, environment={"LOCAL_WORLD_SIZE": str(count)}).statuses)

    monkeypatch.setattr("did_megatron.launchers.local.run_local_ranks", fork_ranks)
    did("train", "tiny", *overrides({"run.dir": tmp_path, "data.train": data, "parallel.processes": 2}))
    assert "ranks: 2 x CPU" in (tmp_path / "train.log").read_text()
    assert curve(tmp_path) == pytest.approx(curve(finished_run), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["did", "deepspeed", "torchrun"])
def test_two_ranks_train_as_one_does(launcher, finished_run, data, tmp_path):
    result = subprocess.run(
        command(launcher, {"run.dir": tmp_path, "data.train": data}), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "ranks: 2 x CPU" in result.stderr
    assert result.stdout.count("trained 6 steps") == 1
    assert curve(tmp_path) == pytest.approx(curve(finished_run), rel=1e-5)


@pytest.mark.parametrize(
    ("launcher", "settings", "message"),
    [
        slow("deepspeed", {"train.step": 1}, "the nearest is train.steps"),
        slow("did", {}, "data.train: nowhere does not exist"),
    ],
)
def test_a_mistake_prints_one_message(launcher, settings, message, tmp_path):
    settings = settings | {"run.dir": tmp_path / "run", "data.train": "nowhere"}
    result = subprocess.run(command(launcher, settings), capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.count(message) == 1
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()


def test_ranks_print_a_mistake_once(tmp_path):
    assert train(tmp_path / "run", "nowhere", ranks=2, status=2).stderr.count("nowhere does not exist") == 1
    assert not (tmp_path / "run").exists()


def launch(module):
    """The command for our launcher with two ranks of any module."""
    program = f"from did_megatron.launchers.local import *; sys.exit(run_local_ranks(2, [{module!r}], Node.only()))"
    return [sys.executable, "-c", program]


def test_the_launcher_returns_the_status_of_a_rank_that_failed(tmp_path, monkeypatch):
    (tmp_path / "failing.py").write_text("import os; raise SystemExit(2 * int(os.environ['RANK']))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert subprocess.run(launch("failing")).returncode == 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's parent-death signal")
@pytest.mark.parametrize(("victim", "trains"), [("launcher", False), slow("launcher", True), slow("rank", True)])
def test_ranks_do_not_outlive_a_sigkill(victim, trains, data, tmp_path, monkeypatch):
    (tmp_path / "idle.py").write_text("import threading, time; threading.Thread(target=time.sleep, args=[300]).start()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    settings = {"run.dir": tmp_path / "run", "data.train": data, "train.steps": 20_000}
    launcher = psutil.Popen(command("did", settings) if trains else launch("idle"), stderr=subprocess.DEVNULL)
    wait_until(lambda: len(launcher.children()) == 2 and all(rank.num_threads() > 1 for rank in launcher.children()))
    ranks = launcher.children()
    (launcher if victim == "launcher" else ranks[1]).kill()
    assert launcher.wait(120) != 0

    def has_ended(rank):
        try:
            return rank.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_ended, ranks)))


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(data, tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    arguments = overrides({"run.dir": tmp_path, "data.train": data})
    process = subprocess.Popen([*DID, "train", "tiny", *arguments], stderr=theirs, stdout=subprocess.PIPE)
    os.close(theirs)
    screen = b""
    try:
        while chunk := os.read(ours, 4096):
            screen += chunk
    except OSError:  # how Linux says that the other end has closed
        pass
    os.close(ours)
    assert process.communicate()[0].decode() == f"trained 6 steps in {tmp_path}\n"
    assert b"100%|" in screen
    assert b"grad norm" not in screen
    assert b"Warning" not in screen


@pytest.mark.parametrize(("name", "folder"), [("train", ""), ("submit", "clusters"), ("study", "studies")])
def test_help_names_every_shipped_file(name, folder, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "10000")  # argparse would break lines at hyphens
    with pytest.raises(SystemExit):
        build_parser(name).parse_args([name, "--help"])
    shipped = {path.stem for path in (SHIPPED / folder).glob("*.yaml")}
    assert shipped and shipped <= set(capsys.readouterr().out.replace(",", " ").split())


def test_a_table_keeps_each_cell_whole_and_as_text(monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    long = "word " * 60 + "end"
    lines = format_table([["[red]漢 :smile:", "1"], ["a\x1b[2J\n\tb", "22"], [long, "3"]], [False, True]).split("\n")
    assert [line[:-3].strip() for line in lines] == ["[red]漢 :smile:", r"a\x1b[2J\n\tb", long]
    assert [len(line) - len(lines[2]) for line in lines] == [-1, 0, 0]  # 漢 is two columns wide


def test_help_imports_nothing_heavy():
    program = """
import sys
from did_megatron.launchers.cli.dispatch import COMMANDS, build_parser
build_parser().format_help()
print(*sys.modules)
for name in COMMANDS:
    build_parser(name).format_help()
print(*sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    overview, each_command = (set(line.split()) for line in printed.splitlines())
    assert not {"numpy", "pydantic"} & overview
    assert not {"torch", "mlflow", "matplotlib"} & each_command
