"""Checks a recipe against its data and run folder, and builds everything that the loop needs."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from data_pipeline.errors import InputError
from data_pipeline.sequences import Batch
from did_megatron.checkpoints.recovery import newest_whole_checkpoint
from did_megatron.checkpoints.saver import Saver
from did_megatron.checkpoints.store import Checkpoint, CheckpointInfo, Health, Progress
from did_megatron.checkpoints.tensors import load_for_training, load_weights
from did_megatron.model.network import Network
from did_megatron.objectives import objective_for
from did_megatron.objectives.interface import Objective
from did_megatron.ops.kernels import HOW_TO_GET, Kernels, choose_kernels
from did_megatron.ops.n_ratio_library import find_nvcc, library_for
from did_megatron.parallel.engine import Engine
from did_megatron.parallel.layout import Layout
from did_megatron.parallel.world import World
from did_megatron.recipes.layouts import describe_layout
from did_megatron.recipes.schema import Recipe
from did_megatron.training.guard import Guard
from did_megatron.training.inputs import Inputs, changed_keys
from did_megatron.training.meter import Meter, peak_flops
from did_megatron.training.planning import Planner
from did_megatron.training.run_folder import Facts, record_start, sole_writer
from did_megatron.training.tracking import RunTracker, Tracker
from did_megatron.versions import versions


@dataclass(frozen=True)
class Run:
    inputs: Inputs
    valid: Batch | None
    world: World
    layout: Layout
    start: CheckpointInfo
    objective: Objective
    engine: Engine
    planner: Planner
    guard: Guard
    meter: Meter
    saver: Saver
    tracker: Tracker

    @property
    def recipe(self) -> Recipe:
        return self.inputs.recipe


@contextlib.contextmanager
def opened_run(recipe: Recipe, world: World, quiet: bool = False) -> Iterator[Run]:
    folder = Path(recipe.run.dir).expanduser()
    with contextlib.ExitStack() as stack:
        with world.together():
            kernels = choose_kernels(recipe.kernels, world.device, recipe.train.precision, recipe.model.head_size)
            inputs = Inputs.open(recipe)
            valid = inputs.valid.take(0, recipe.eval.sequences) if inputs.valid else None
            library_for(world.device if kernels.n_ratio == "cuda" else torch.device("cpu"))
            if world.is_main:
                inputs.check_present()
                stack.enter_context(sole_writer(folder))
        checkpoint, warnings = newest_whole_checkpoint(folder, world, inputs.check_resumes)
        progress, health = (checkpoint.info.progress, checkpoint.info.health) if checkpoint else (Progress(), Health())
        layout = Layout.start(recipe.parallel, world)
        engine, origin = _engine(inputs, kernels, layout, world, checkpoint)
        peak, peak_source = peak_flops(world.device, recipe.train.precision)

        run_id, tracker = "", Tracker()
        with world.together():
            if world.is_main:
                if checkpoint and progress.step == inputs.steps:  # its records stay those of how it was trained
                    run_id = checkpoint.info.run_id
                else:
                    run_id = record_start(folder, recipe, _lasting_facts(inputs, world), checkpoint)
                facts = _facts(inputs, kernels, world)
                facts["MFU against"] = f"{peak / 1e12:.3g} TFLOP/s a rank, {peak_source}"
                tracker = RunTracker(folder, recipe, run_id, progress.step, inputs.steps, facts | versions(), quiet)
                stack.callback(tracker.close)
                stack.callback(world.watchdog.stop)  # the tracker keeps its own time limit
                for line in [*_introduction(inputs, facts, world), *warnings, *origin]:
                    tracker.say(line)
        tokenizer = inputs.train.tokenizer
        objective = objective_for(recipe, tokenizer.info.vocab_size, tokenizer.info.separator)
        start = CheckpointInfo(
            run_id=run_id,
            recipe=recipe,
            tokenizer=tokenizer.info,
            data_fingerprint=inputs.train.fingerprint,
            progress=progress,
            health=health,
        )
        planner = Planner(recipe, objective, engine.networks[0], layout, world.device)
        saver = Saver(folder, tokenizer, engine, world, tracker.say)
        guard, meter = Guard(recipe, health, tracker.say), Meter(progress, world, peak)
        try:
            yield Run(inputs, valid, world, layout, start, objective, engine, planner, guard, meter, saver, tracker)
        except BaseException as error:
            tracker.status = "FAILED"
            if isinstance(error, InputError):  # every rank is alive, so a save under way can still finish
                saver.join()
            raise


def _engine(
    inputs: Inputs, kernels: Kernels, layout: Layout, world: World, checkpoint: Checkpoint | None
) -> tuple[Engine, list[str]]:
    """Also says where the weights came from."""
    recipe, origin = inputs.recipe, []
    with world.together():
        donor = None if checkpoint else inputs.initial_weights()
        networks = [
            Network(inputs.architecture, kernels, recipe.train.activation_checkpointing, part) for part in layout.parts
        ]
        if donor:
            load_weights(donor, networks)
            origin = [f"starting from the weights of {donor.folder}"]
        elif not checkpoint:
            for network in networks:
                network.initialize(recipe.run.seed)
    engine = Engine(networks, recipe, layout, world.device)
    if checkpoint:
        load_for_training(checkpoint, engine, world)
        changes = changed_keys(checkpoint.info.recipe, recipe).values()
        origin = [f"resuming from step {checkpoint.info.progress.step}", *changes]
    return engine, origin


def describe_hardware(world: World) -> str:
    if world.device.type == "cuda":
        return f"{world.size} x {torch.cuda.get_device_name(world.device)}"
    return f"{world.size} x CPU (threads: {torch.get_num_threads()}), {torch.cpu.get_capabilities()['cpu_name']}"


def _lasting_facts(inputs: Inputs, world: World) -> Facts:
    return Facts(
        parameters=inputs.architecture.parameters,
        hardware=describe_hardware(world),
        tokenizer=inputs.train.tokenizer.info,
        train_fingerprint=inputs.train.fingerprint,
        valid_fingerprint=inputs.valid.fingerprint if inputs.valid else None,
    )


def _facts(inputs: Inputs, kernels: Kernels, world: World) -> dict[str, str]:
    recipe = inputs.recipe
    kind = f"objective {recipe.objective.name}, {recipe.data.mode} length, {recipe.train.precision}"
    return {
        "model": f"{inputs.architecture.parameters:,} parameters, {kind}",
        "ranks": f"{describe_hardware(world)}, {describe_layout(recipe.parallel, world.size)}",
        "kernels": str(kernels),
    }


def _introduction(inputs: Inputs, facts: dict[str, str], world: World) -> Iterator[str]:
    yield f"versions: {', '.join(f'{name} {version}' for name, version in versions().items())}"
    yield f"training data: {inputs.train}"
    yield f"validation data: {inputs.valid or 'none; set data.valid to see the bound on held-out text'}"
    yield from (f"{name}: {value}" for name, value in facts.items())
    if world.device.type == "cuda" and inputs.recipe.kernels.n_ratio == "auto" and not find_nvcc():
        yield f"warning: no nvcc, so the N-ratio runs on the CPU. For the CUDA one, {HOW_TO_GET['nvcc']}"
