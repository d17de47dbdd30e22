"""Small recipes and models, and `did` in forked processes, which saves importing Megatron for every run."""

import contextlib
import hashlib
import json
import multiprocessing
import os
import re
import socket
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from did_megatron.core.model import Transformer
from did_megatron.data_pipeline.dataset import Dataset
from did_megatron.data_pipeline.parts import Settings
from did_megatron.data_pipeline.prepare import Preparation
from did_megatron.data_pipeline.readers import ReadOptions
from did_megatron.data_pipeline.sequences import Batch, Body
from did_megatron.data_pipeline.sources import FindOptions, find_sources
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.initialization import initialize_weights
from did_megatron.launchers.cli import main
from did_megatron.objectives import objective_for
from did_megatron.ops.kernels import Kernels
from did_megatron.recipes.loading import load_recipe
from did_megatron.tensor_shards import shards_of
from did_megatron.training.corruption import corrupt_for_training
from did_megatron.training.inputs import Inputs
from did_megatron.training.origins import resolve_recipe
from did_megatron.training.start import expected_start

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_the_gpu_stack = pytest.mark.skipif(
    not re.match(r"2\.11\..*cu", torch.__version__) or torch.cuda.is_available(),
    reason="needs the CUDA build of torch 2.11, and no GPU: a real one has tests of its own",
)

UNSET = object()  # as a setting, it leaves the key to the recipe
SMALL = {
    "run.device": "cpu",
    "model.layers": 2,
    "model.width": 32,
    "model.heads": 2,
    "model.time_width": 8,
    "data.seq_len": 24,
    "train.batch_size": 7,
    "train.steps": 6,
    "objective.pinned_fraction": 0.5,
    "optimizer.warmup_steps": 2,
    "log.every": 1,
    "log.mlflow": "false",
    "eval.sequences": 12,
    "eval.samples": 1,
    "eval.sample_steps": 4,
}

# Between them, each of the model's options.
QWEN = {
    "model.style": "llama",
    "model.heads": 4,
    "model.kv_heads": 2,
    "model.head_dim": 16,
    "model.qk_norm": True,
    "model.attention_bias": "qkv",
    "model.tied_embeddings": True,
    "model.rope_scaling": "8,1,4,16",
    "model.short_conv": True,
    "model.head_bias": True,
    "objective.right_token": True,
}
GPT2 = {
    "model.learned_positions": 256,
    "model.attention_bias": "all",
    "model.tanh_gelu": True,
    "model.tied_embeddings": True,
}

_FORK = multiprocessing.get_context("forkserver")
_FORK.set_forkserver_preload(["preload"])


def slow(*values):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def rehearsed(*values):
    """A case that `make rehearse` and `make test-all` run, and `make test` does not."""
    return pytest.param(*values, marks=pytest.mark.rehearsal)


def compile_once(backend="inductor"):
    """In a forked process: makes a graph break or a second compilation an error."""
    compile = torch.compile

    def strictly(function, **arguments):
        changes = {"backend": backend, "fullgraph": True} | ({} if backend == "inductor" else {"options": None})
        return compile(function, **arguments | changes)

    torch.compile, torch._dynamo.config.error_on_recompile = strictly, True


def overrides(settings):
    return [f"{key}={value}" for key, value in (SMALL | settings).items() if value is not UNSET]


def small_recipe(settings):
    return load_recipe("tiny", overrides({"data.train": "unused"} | settings))


def objective_of(recipe, vocab_size=257):
    """The last id is the separator, as in bytes."""
    return objective_for(recipe, vocab_size, vocab_size - 1)


def random_network(recipe, vocab_size, kernels=None, recompute=False):
    """With no weight left at zero or one, so that every path matters."""
    network = Transformer(objective_of(recipe, vocab_size).architecture, kernels or Kernels(), recompute)
    initialize_weights(network, 0)
    generator = torch.Generator().manual_seed(1)
    for shard in shards_of(network):
        shard.values.add_(0.1 * torch.randn(shard.values.shape, generator=generator))
    return network


def random_corrupted(recipe, vocab_size, count=9, seed=0):
    rng, longest = np.random.default_rng(seed), recipe.data.seq_len
    lengths = [longest] * count if recipe.data.mode == "fixed" else [1, longest, *rng.integers(1, longest, count - 2)]
    batch = Batch.after(vocab_size - 1, [Body(rng.integers(0, vocab_size, length - 1), 0) for length in lengths])
    return corrupt_for_training(objective_of(recipe, vocab_size), batch, rng)


def loss_and_gradients(network, recipe, corrupted, filler=3):
    objective, device = objective_of(recipe, network.vocabulary.size), network.device
    loss = objective.forward(network, objective.micro_batch(network, corrupted, filler, device))
    network.zero_grad()
    loss.total.backward()
    return loss, {name: p.grad.cpu().double() for name, p in network.named_parameters()}


def assert_near(actual, expected, tolerance):
    """Tensor by tensor, relative to each one's size."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        error, size = (actual[name] - value).norm(), value.norm()
        assert error <= tolerance * size, f"{name} is off by {error / size:.3g}"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Result:
    statuses: list
    stdout: str
    stderr: str


def _child(function, arguments, environment, logs):
    os.environ.update(environment)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(logs / name, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.exit(function(*arguments))


def forked(function, *arguments, ranks=1, environment=None, meanwhile=None):
    """Runs `function` as each of `ranks` ranks. `meanwhile` is given their processes as they run."""
    shared = dict(environment or {})
    if ranks > 1:
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        logs, processes = Path(folder), []
        for name in ("stdout", "stderr"):
            (logs / name).touch()
        for rank in range(ranks):
            own = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            processes.append(_FORK.Process(target=_child, args=(function, arguments, own, logs)))
            processes[-1].start()
            cleanup.callback(processes[-1].kill)
        if meanwhile:
            meanwhile(processes)
        deadline = time.monotonic() + 600  # Inductor takes two minutes of an idle core
        for process in processes:
            process.join(deadline - time.monotonic())
        return Result([p.exitcode for p in processes], (logs / "stdout").read_text(), (logs / "stderr").read_text())


def _did(arguments, prelude):
    if prelude:
        prelude()
    return main(arguments)


def train(run_dir, data, settings=None, ranks=1, status=0, prelude=None, **options):
    """`did train tiny`, shrunk. `prelude` runs first in each rank, to plant a fault."""
    arguments = ["train", "tiny", *overrides({"run.dir": run_dir, "data.train": data} | (settings or {}))]
    result = forked(_did, arguments, prelude, ranks=ranks, **options)
    assert result.statuses == [status] * ranks, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    assert re.fullmatch(r"(trained .*\n)?", result.stdout), result.stdout
    return result


def _did_in_turn(commands):
    return max(main(arguments) for arguments in commands)


def train_each(runs):
    """Several (folder, data, settings) one after another, in one process."""
    commands = [["train", "tiny", *overrides({"run.dir": run, "data.train": data} | keys)] for run, data, keys in runs]
    result = forked(_did_in_turn, commands)
    assert result.statuses == [0], result.stderr
    return result


def start_of(run_dir, data, settings=None):
    """How that command would start, worked out in this process."""
    keys = overrides({"run.dir": run_dir, "data.train": data} | (settings or {}))
    return expected_start(Inputs.open(resolve_recipe("tiny", keys)))


def as_version_1(run_dir):
    """Rewrites a run's checkpoints and facts with only what the first release wrote."""
    released = json.loads((ROOT / "tests/released/v1/checkpoint/checkpoint.json").read_text())
    for path in run_dir.glob("checkpoints/step-*/checkpoint.json"):
        content = {key: value for key, value in json.loads(path.read_text()).items() if key in released}
        recipe = {
            name: {key: content["recipe"][name][key] for key in keys} for name, keys in released["recipe"].items()
        }
        progress = {key: content["progress"][key] for key in released["progress"]}
        write_index(path, content | {"version": 1, "recipe": recipe, "progress": progress})
    facts = json.loads((run_dir / "facts.json").read_text())
    (run_dir / "facts.json").write_text(json.dumps(dict(list(facts.items())[:5])))


def evaluate(model, *options, ranks=1, status=0, prelude=None):
    """`did eval --json`. The result has the printed `report`."""
    result = forked(_did, ["eval", *map(str, (model, *options)), "--json"], prelude, ranks=ranks)
    assert result.statuses == [status] * ranks, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return SimpleNamespace(report=None if status else json.loads(result.stdout), stderr=result.stderr)


def wait_until(condition, seconds=120, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(pause)
    return found


def saved_steps(run_dir):
    """Fails on anything but a finished checkpoint."""
    return sorted(int(path.name.removeprefix("step-")) for path in (run_dir / "checkpoints").iterdir())


def assert_identical_runs(actual, expected):
    assert curve(actual).tolist() == curve(expected).tolist()
    for kind in ("weights", "ema", "exp_avg", "exp_avg_sq"):
        assert_near(saved(actual, kind), saved(expected, kind), 0)


def metrics(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def curve(run_dir, keys=("step", "loss", "bound", "grad_norm", "lr", "clean_tokens", "flops")):
    return np.array([[line[key] for key in keys if key != "bound" or key in line] for line in metrics(run_dir)])


def saved(run_dir, kind):
    """The newest checkpoint's whole tensors, put together as docs/formats.md says."""
    pieces = defaultdict(list)
    for path in max((run_dir / "checkpoints").glob("step-*")).glob(f"{kind}-*"):
        for key, value in load_file(path).items():
            name, _, corner = key.partition("@")
            row, column = map(int, (corner or "0,0").split(","))
            pieces[name].append((slice(row, row + len(value)), slice(column, column + value.shape[1]), value))
    whole = {}
    for name, parts in pieces.items():
        tensor = torch.full([max(part[axis].stop for part in parts) for axis in (0, 1)], torch.nan)
        assert sum(value.numel() for *_, value in parts) == tensor.numel(), name
        for rows, columns, value in parts:
            tensor[rows, columns] = value
        whole[name] = tensor.squeeze(1)
    return whole


def write_index(path, content):
    """With the checksum that docs/formats.md describes."""
    content = {key: value for key, value in content.items() if key != "checksum"}
    checksum = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    path.write_text(json.dumps(content | {"checksum": checksum}))


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_jsonl(path, texts):
    return write_records(path, [{"text": text} for text in texts])


def examples_in(folder):
    """Each example's ids, and how many are its prompt's."""
    dataset = Dataset(folder)
    blocks = map(dataset.read, dataset.manifest.shards)
    return [
        (block.documents[index].tolist(), 0 if block.prompt_lengths is None else block.prompt_lengths[index])
        for block in blocks
        for index in range(len(block.documents))
    ]


def prepared(out, texts, tokenizer="bytes", **settings):
    """From a file beside `out`."""
    sources = find_sources([str(write_jsonl(out.with_suffix(".jsonl"), texts))], FindOptions(), print)
    Preparation(sources, Settings(**settings), Tokenizer.named(str(tokenizer)), out).run(1, print)
    return out


def prepared_pairs(out, pairs):
    path = out.with_suffix(".jsonl")
    path.write_text("".join(json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in pairs))
    settings = Settings(ReadOptions(("question", "answer")))
    Preparation(find_sources([str(path)], FindOptions(), print), settings, Tokenizer.named("bytes"), out).run(1, print)
    return out


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_corpus(folder, files=4, documents=60):
    """Files that each make a part of their own at `--shard-tokens 128`. Returns their documents."""
    folder.mkdir()
    texts = [
        [f"file {file}, document {number}" + "!" * (number % 17) for number in range(documents)]
        for file in range(files)
    ]
    for file, own in enumerate(texts):
        write_jsonl(folder / f"{file}.jsonl", own)
    return [text for own in texts for text in own]
