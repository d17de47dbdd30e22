"""Checks a recipe against its data and run folder, and builds everything that the loop needs."""

import contextlib
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from did_megatron.checkpoints.loading import load_shards
from did_megatron.checkpoints.recovery import damage_in, load_for_training, newest_whole_checkpoint
from did_megatron.checkpoints.saver import Saver
from did_megatron.checkpoints.store import CheckpointInfo, Health, Progress, kept_steps, run_dir_of
from did_megatron.console import say
from did_megatron.devices import memory_of
from did_megatron.errors import InputError
from did_megatron.initialization import initialize_weights
from did_megatron.objectives import family_of
from did_megatron.objectives.base import Objective
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.n_ratio_library import find_nvcc, library_for
from did_megatron.ops.products import cpu_has_bf16
from did_megatron.optim import WEIGHTS
from did_megatron.parallel.engine import Engine
from did_megatron.parallel.mesh import Mesh
from did_megatron.parallel.model_stage import ModelStage
from did_megatron.parallel.world import World
from did_megatron.recipes.constraints import describe_layout, host_bytes
from did_megatron.recipes.kernels import HOW_TO_GET, choose_kernels
from did_megatron.recipes.plugin_code import plugin_digests
from did_megatron.recipes.plugins import CALLBACK, plugin_classes, settings_for
from did_megatron.recipes.schema import Recipe
from did_megatron.signals import StopRequest
from did_megatron.training.batch_planner import BatchPlanner
from did_megatron.training.callbacks import Callback, Callbacks, RunInfo
from did_megatron.training.guard import GradientGuard
from did_megatron.training.held_out import HeldOut, held_out_sets
from did_megatron.training.inputs import Inputs
from did_megatron.training.meter import Meter
from did_megatron.training.peak_speed import PeakSpeed
from did_megatron.training.preflight import Machines, preflight_check
from did_megatron.training.run_folder import LOG_FILE, Facts, read_facts, read_metrics, record_start, sole_writer
from did_megatron.training.run_log import RunLog
from did_megatron.training.start import Start, find_origin, first_start, resume
from did_megatron.training.stragglers import Stragglers
from did_megatron.training.trackers.console import Console
from did_megatron.training.trackers.jsonl import JsonLines
from did_megatron.training.trackers.mlflow import Mlflow
from did_megatron.versions import commit, versions


@dataclass(frozen=True)
class Run:
    """Everything that the loop needs, on one rank."""

    inputs: Inputs
    valid: list[HeldOut]
    world: World
    request: StopRequest
    mesh: Mesh
    start: CheckpointInfo
    is_new_branch: bool
    engine: Engine
    planner: BatchPlanner
    guard: GradientGuard
    meter: Meter
    stragglers: Stragglers
    saver: Saver
    log: RunLog
    callbacks: Callbacks

    @property
    def recipe(self) -> Recipe:
        return self.inputs.recipe

    @property
    def objective(self) -> Objective:
        return self.inputs.objective


@contextlib.contextmanager
def opened_run(recipe: Recipe, world: World, request: StopRequest, quiet: bool = False) -> Iterator[Run]:
    with contextlib.ExitStack() as stack:
        with world.together():
            kernels = choose_kernels(recipe.kernels, world.device, recipe.train.precision, recipe.model.head_size)
            inputs = Inputs.open(recipe)
            library_for(world.device if kernels.n_ratio == "cuda" else torch.device("cpu"))
            if world.is_main:
                inputs.check_present()
                stack.enter_context(sole_writer(inputs.folder))
        # Before a damaged checkpoint is set aside, with what it knows.
        kept = world.share(kept_steps(inputs.folder) if world.is_main else [])[0]
        start, damage = _find_start(inputs, world)
        inputs, recipe, folder = start.inputs, start.inputs.recipe, start.inputs.folder
        with world.together():
            doubts = preflight_check(start, _machines(world))
            for doubt in doubts if world.is_main and not quiet else []:
                say(doubt)  # now, as what it warns of may come next
            valid = held_out_sets(inputs)
        mesh = Mesh.start(recipe.parallel, world)
        engine = _engine(start, kernels, mesh, world)
        if world.size == 1:  # closing waits for the device, which after another rank's failure may never end
            stack.callback(engine.close)
        peaks, peak = _peak(start, kernels, world)

        log = RunLog(folder / LOG_FILE if world.is_main else None, quiet)
        run_id, callbacks, meter = "", Callbacks(log), None

        def end(error: type[BaseException] | None, *_: object) -> None:
            world.watchdog.stop()  # a tracker keeps its own time limit
            callbacks.on_end("failed" if error else "finished" if meter and meter.step == inputs.steps else "stopped")

        with world.together():
            if world.is_main:
                run_id, callbacks = _record(start, world, peaks), _callbacks(recipe, log)
                facts = _facts(inputs, kernels, world)
                facts["MFU against"] = f"{peak.flops / 1e12:.3g} TFLOP/s a rank, {peak.source}"
                past = [line for line in read_metrics(_past_of(start)) if line["step"] <= start.step]
                stack.push(end)
                callbacks.on_start(
                    RunInfo(folder, run_id, recipe.flat(), start.step, inputs.steps, past, facts | versions(), log.say)
                )
                for line in [*_introduction(inputs, facts, world), *damage, *start.notes]:
                    log.say(line)
                for doubt in doubts:
                    log.write(doubt)
        tokenizer, saved = inputs.train.tokenizer, start.checkpoint.info if start.checkpoint else None
        info = CheckpointInfo(
            run_id=run_id,
            recipe=recipe,
            objective_family=family_of(recipe),
            tokenizer=tokenizer.info,
            data_fingerprint=inputs.train.fingerprint,
            progress=saved.progress if saved else Progress(),
            health=saved.health if saved else Health(),
            stages=inputs.schedule.stages,
            kept=[step for step in kept if step <= start.step],
            skipped=list(inputs.skipped),
            plugins=plugin_digests(recipe),
        )
        planner = BatchPlanner(recipe, inputs.objective, engine.networks[0], mesh, world.device, inputs.skipped)
        saver = Saver(folder, tokenizer, engine.state, world, log.say, callbacks.on_save)
        guard, meter = GradientGuard(recipe, info.health, log.say), Meter(info.progress, world, peak)
        stragglers = Stragglers(world.share(socket.gethostname()), recipe.parallel, world.device, log.say)
        parts = engine, planner, guard, meter, stragglers, saver, log, callbacks
        try:
            yield Run(inputs, valid, world, request, mesh, info, start.is_branch, *parts)
        except InputError:  # every rank is alive, so a save under way can still finish
            saver.join()
            engine.finish_transfers()
            raise
        finally:
            saver.close()
        engine.finish_transfers()
        if world.size > 1:
            engine.close()


def _callbacks(recipe: Recipe, log: RunLog) -> Callbacks:
    core: list[Callback] = [JsonLines(), Console(log), *([Mlflow(recipe)] if recipe.log.mlflow else [])]
    named = (cls(settings_for(cls, CALLBACK, dict(recipe.callbacks))) for cls in plugin_classes(recipe, CALLBACK))
    return Callbacks(log, core, dict(zip(recipe.train.callbacks, named, strict=True)))


def _find_start(inputs: Inputs, world: World) -> tuple[Start, list[str]]:
    """Finds how the run starts, and a warning for each damaged checkpoint."""
    own, damage = newest_whole_checkpoint(inputs.folder, world, partial(resume, inputs))
    with world.together():
        origin = None if own else find_origin(inputs.recipe)
    origin = world.share(origin)[0]  # its run may have saved again between two ranks' looks
    with world.together():
        start = resume(inputs, own) if own else first_start(inputs, origin)
    if start.checkpoint and start.is_branch and (problem := damage_in(start.checkpoint.folder, world)):
        raise InputError(f"run.branch_from: {problem}")
    return start, damage


def _machines(world: World) -> Machines:
    is_gpu = world.device.type == "cuda"
    gpu = memory_of(world.device) / 2**30 if is_gpu else None
    return Machines(world.size, world.local_size, is_gpu, gpu, host_bytes() / 2**30)


def _engine(start: Start, kernels: Kernels, mesh: Mesh, world: World) -> Engine:
    """Each rank draws or reads only the weights that it updates, and the ranks then share them."""
    recipe, architecture = start.inputs.recipe, start.inputs.architecture
    with world.together():
        if start.weights:
            start.weights.check_files(world.rank, world.size)
    recomputes = recipe.train.activation_checkpointing
    networks = [ModelStage(architecture, kernels, stage, recomputes, allocated=False) for stage in mesh.stages]
    engine = Engine(networks, recipe, mesh, world.device)
    if start.checkpoint:
        load_for_training(start.checkpoint, engine.state, world)
        return engine
    with world.together():
        for network in networks:
            shards = list(engine.state.shards(WEIGHTS, with_replicas=True, network=network))
            if start.weights:
                load_shards(start.weights, network, shards, start.converts, recipe.run.seed)
            else:
                initialize_weights(network, recipe.run.seed, shards)
    engine.state.start()
    return engine


def _past_of(start: Start) -> Path:
    """The folder with the records of the steps so far."""
    return (start.checkpoint and run_dir_of(start.checkpoint.folder)) or start.inputs.folder


def _peak(start: Start, kernels: Kernels, world: World) -> tuple[dict[str, float], PeakSpeed]:
    """The peak FLOP/s, timed once for each kind of rank, since noise in it would show as a change of MFU."""
    precision, facts = start.inputs.recipe.train.precision, read_facts(_past_of(start)) if world.is_main else None
    kind = f"{_describe_rank(world)}, {precision}"
    peaks = facts.peak_flops if facts else {}
    peak = PeakSpeed.of(world.device, precision, kernels.products, world.share(peaks.get(kind))[0])
    return peaks | {kind: peak.flops}, peak


def _describe_rank(world: World) -> str:
    if world.device.type == "cuda":
        return torch.cuda.get_device_name(world.device)
    return f"CPU (threads: {torch.get_num_threads()}), {torch.cpu.get_capabilities()['cpu_name']}"


def describe_hardware(world: World) -> str:
    return f"{world.size} x {_describe_rank(world)}"


def _record(start: Start, world: World, peaks: dict[str, float]) -> str:
    """Writes the recipe and the facts of this start, and returns the run's id."""
    inputs, run_id = start.inputs, start.checkpoint.info.run_id if start.checkpoint and not start.is_branch else None
    if run_id and start.is_complete:  # its records stay those of how it was trained
        return run_id
    facts = Facts(
        parameters=inputs.architecture.parameters,
        hardware=describe_hardware(world),
        tokenizer=inputs.train.tokenizer.info,
        train_fingerprint=inputs.train.fingerprint,
        valid_fingerprint=inputs.valid.fingerprint if inputs.valid else None,
        run_dir=inputs.recipe.run.dir,
        steps=inputs.steps,
        commit=commit(),
        peak_flops=peaks,
        stages=inputs.schedule.stages,
        skipped=list(inputs.skipped),
    )
    return record_start(inputs.folder, inputs.recipe, facts, run_id)


def _facts(inputs: Inputs, kernels: Kernels, world: World) -> dict[str, str]:
    recipe = inputs.recipe
    kind = f"objective {recipe.objective.name}, {recipe.data.mode} length, {recipe.train.precision}"
    return {
        "model": f"{inputs.architecture.parameters:,} parameters, {kind}",
        "optimizer": recipe.optimizer.name,
        "ranks": f"{describe_hardware(world)}, {describe_layout(recipe.parallel, world.size)}",
        "kernels": str(kernels),
    }


def _introduction(inputs: Inputs, facts: dict[str, str], world: World) -> Iterator[str]:
    yield f"versions: {', '.join(f'{name} {version}' for name, version in versions().items())}"
    yield f"training data: {inputs.train}"
    yield f"validation data: {inputs.valid or 'none; set data.valid to see the bound on held-out text'}"
    yield from (f"{name}: {value}" for name, value in facts.items())
    parallel = inputs.recipe.parallel
    if parallel.reduce_precision == "bf16" and not parallel.overlaps:
        yield "gradients travel in fp32: parallel.reduce_precision is only for parallel.zero=1 with no offload"
    if world.device.type == "cpu" and inputs.recipe.train.precision == "bf16" and not cpu_has_bf16():
        yield "this CPU has no bf16 instructions, so it multiplies in fp32. train.precision=fp32 would be a bit faster"
    if world.device.type == "cuda" and inputs.recipe.kernels.n_ratio == "auto" and not find_nvcc():
        yield f"warning: no nvcc, so the N-ratio runs on the CPU. For the CUDA one, {HOW_TO_GET['nvcc']}"
