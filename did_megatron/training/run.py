"""Checks a recipe against its data and run folder, and builds everything that the loop needs."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from data_pipeline.errors import InputError
from data_pipeline.shards import Dataset
from data_pipeline.stream import Stream
from did_megatron.checkpoints.store import Checkpoint, CheckpointInfo, Progress
from did_megatron.checkpoints.tensors import load_for_training
from did_megatron.model.architecture import Architecture
from did_megatron.model.network import Network
from did_megatron.objectives import objective_for
from did_megatron.objectives.interface import Objective
from did_megatron.ops.kernels import HOW_TO_GET, choose_kernels
from did_megatron.ops.n_ratio_library import find_nvcc, library_for
from did_megatron.parallel.engine import Engine
from did_megatron.parallel.megatron import start_megatron
from did_megatron.parallel.world import World
from did_megatron.recipes.schema import Recipe
from did_megatron.seeds import derive_seed
from did_megatron.training.meter import Meter, peak_flops
from did_megatron.training.planning import Planner
from did_megatron.training.run_folder import changed_keys, checkpoint_to_resume, record_start, sole_writer
from did_megatron.training.tracking import RunTracker, Tracker
from did_megatron.versions import versions


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    world: World
    folder: Path
    start: CheckpointInfo
    train_data: Stream
    valid_data: Stream | None
    objective: Objective
    engine: Engine
    planner: Planner
    meter: Meter
    tracker: Tracker


@contextlib.contextmanager
def opened_run(recipe: Recipe, world: World) -> Iterator[Run]:
    folder = Path(recipe.run.dir).expanduser()
    with contextlib.ExitStack() as stack:
        with world.together():
            kernels = choose_kernels(recipe.kernels, world.device, recipe.train.precision, recipe.model.head_size)
            train_data, valid_data = _open_streams(recipe)
            library_for(world.device if kernels.n_ratio == "cuda" else torch.device("cpu"))
            if world.is_main:
                stack.enter_context(sole_writer(folder))
        dataset = train_data.dataset
        with world.together():
            checkpoint = checkpoint_to_resume(folder, recipe, dataset)

        start_megatron(world.device)
        architecture = Architecture.of(recipe, dataset.tokenizer.info.vocab_size)
        network = Network(architecture, kernels, recipe.train.activation_checkpointing)
        network.initialize(recipe.run.seed)
        engine = Engine(network, recipe, world)
        if checkpoint:
            load_for_training(checkpoint, engine, world)
        progress = checkpoint.info.progress if checkpoint else Progress()
        peak, peak_source = peak_flops(world.device, recipe.train.precision)

        run_id, tracker = "", Tracker()
        with world.together():
            if world.is_main:
                run_id = record_start(folder, recipe, checkpoint)
                facts = _facts(recipe, network, world)
                facts["MFU against"] = f"{peak / 1e12:.3g} TFLOP/s a rank, {peak_source}"
                tracker = RunTracker(folder, recipe, run_id, progress.step, facts | versions())
        start = CheckpointInfo(
            run_id=run_id,
            recipe=recipe,
            tokenizer=dataset.tokenizer.info,
            data_fingerprint=dataset.fingerprint,
            progress=progress,
        )
        objective = objective_for(recipe)
        planner, meter = Planner(recipe, objective, network, world), Meter(progress, world, peak)
        run = Run(recipe, world, folder, start, train_data, valid_data, objective, engine, planner, meter, tracker)
        status = "FAILED"
        try:
            if world.is_main:
                _announce(run, facts, checkpoint)
            yield run
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            tracker.close(status)


def _open_streams(recipe: Recipe) -> tuple[Stream, Stream | None]:
    def open_stream(key: str, folder: str) -> Stream:
        try:
            dataset = Dataset(Path(folder).expanduser())
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
        return Stream(dataset, recipe.data.mode, recipe.data.seq_len, derive_seed(recipe.run.seed, key))

    train = open_stream("data.train", recipe.data.train)
    if recipe.data.valid is None:
        return train, None
    valid = open_stream("data.valid", recipe.data.valid)
    ours, theirs = train.dataset.tokenizer.info, valid.dataset.tokenizer.info
    if not ours.same_as(theirs):
        raise InputError(f"data.valid was prepared with the tokenizer {theirs.name}, and data.train with {ours.name}")
    return train, valid


def _facts(recipe: Recipe, network: Network, world: World) -> dict[str, str]:
    parameters = sum(parameter[:rows].numel() for _, parameter, rows in network.parameters_and_rows())
    on_gpu = world.device.type == "cuda"
    device = torch.cuda.get_device_name(world.device) if on_gpu else f"CPU with {torch.get_num_threads()} threads"
    return {
        "model": f"{parameters:,} parameters, {recipe.data.mode} length, {recipe.train.precision}",
        "ranks": f"{world.size} x {device}, ZeRO-{recipe.parallel.zero}",
        "kernels": str(network.kernels),
    }


def _announce(run: Run, facts: dict[str, str], checkpoint: Checkpoint | None) -> None:
    say = run.tracker.say
    say(f"versions: {', '.join(f'{name} {version}' for name, version in versions().items())}")
    say(f"training data: {run.train_data}")
    say(f"validation data: {run.valid_data or 'none; set data.valid to see the bound on held-out text'}")
    for name, value in facts.items():
        say(f"{name}: {value}")
    if run.world.device.type == "cuda" and run.recipe.kernels.n_ratio == "auto" and not find_nvcc():
        say(f"warning: no nvcc, so the N-ratio runs on the CPU. For the CUDA one, {HOW_TO_GET['nvcc']}")
    if checkpoint:
        say(f"resuming from step {checkpoint.info.progress.step}")
        for key, (old, new) in changed_keys(checkpoint.info.recipe, run.recipe).items():
            say(f"{key} was {old} and is now {new}")
