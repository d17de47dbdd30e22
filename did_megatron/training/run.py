"""Opens a run on one rank: locks its folder, finds its start, and builds everything that the loop needs."""

import contextlib
import socket
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from did_megatron.checkpoints.loading import load_shards
from did_megatron.checkpoints.mirror.uploader import Uploader, forget_mirror
from did_megatron.checkpoints.progress import Health
from did_megatron.checkpoints.recovery import damage_in, load_for_training, newest_whole_checkpoint
from did_megatron.checkpoints.saver import Saver
from did_megatron.checkpoints.store import CheckpointInfo, kept_steps, remove_leftovers, set_aside
from did_megatron.devices import memory_of
from did_megatron.errors import InputError
from did_megatron.initialization import initialize_weights
from did_megatron.objectives import family_of, in_blocks
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.n_ratio_library import library_for
from did_megatron.optim import WEIGHTS
from did_megatron.parallel.engine import Engine
from did_megatron.parallel.mesh import Mesh
from did_megatron.parallel.model_stage import ModelStage
from did_megatron.parallel.world import World
from did_megatron.recipes.constraints import host_bytes
from did_megatron.recipes.kernels import choose_kernels
from did_megatron.recipes.plugin_code import plugin_digests
from did_megatron.recipes.plugins import CALLBACK, plugin_classes, settings_for
from did_megatron.recipes.schema import Recipe
from did_megatron.signals import StopRequest
from did_megatron.training import introduction
from did_megatron.training.batch_planner import BatchPlanner
from did_megatron.training.callbacks import Callbacks, RunInfo
from did_megatron.training.guard import GradientGuard
from did_megatron.training.inputs import Inputs
from did_megatron.training.layer_monitor import LayerMonitor
from did_megatron.training.meter import Meter
from did_megatron.training.mirroring import claim_mirror, restore
from did_megatron.training.peak_speed import PeakSpeed
from did_megatron.training.preflight import Machines, preflight_check
from did_megatron.training.run_folder import LOG_FILE, read_facts, read_metrics, record_start, run_id_for, sole_writer
from did_megatron.training.run_log import RunLog
from did_megatron.training.start import Start, find_origin, start_from
from did_megatron.training.stragglers import Stragglers
from did_megatron.training.trackers.console import Console
from did_megatron.training.trackers.jsonl import JsonLines
from did_megatron.training.trackers.mlflow import Mlflow
from did_megatron.versions import versions


class Run:
    """Everything that the loop needs, on one rank. All ranks must build theirs together."""

    def __init__(self, start: Start, kernels: Kernels, world: World, request: StopRequest, log: RunLog) -> None:
        self.inputs = inputs = start.inputs
        self.recipe = recipe = inputs.recipe
        self.objective = inputs.objective
        self.world = world
        self.request = request
        self.log = log
        self.is_new_branch = start.is_branch
        with world.together():
            self.start = _first_index(start)
            self.valid = inputs.validation_sets()
        self.mesh = Mesh.start(recipe.parallel, world)
        self.engine = engine = _engine(start, kernels, self.mesh, world)
        self.planner = BatchPlanner(recipe, self.objective, engine.networks[0], self.mesh, world.device, inputs.skipped)
        self.guard = GradientGuard(recipe, self.start.health, log.say)
        self.layers = LayerMonitor(recipe.log.layers_every, engine, world)
        self.stragglers = Stragglers(world.share(socket.gethostname()), recipe.parallel, world.device, log.say)
        self.callbacks = Callbacks(log)
        on_save = partial(self.callbacks.call, "on_save")
        self.saver = Saver(inputs.folder, inputs.train.tokenizer, engine.state, world, log.say, on_save)
        self.saver.spared = self.layers.checkpoint_to_spare
        self.peaks, peak = _peak_speeds(start, kernels, world)
        self.meter = Meter(self.start.progress, world, peak)


@contextlib.contextmanager
def opened_run(recipe: Recipe, world: World, request: StopRequest, quiet: bool = False) -> Iterator[Run]:
    with contextlib.ExitStack() as cleanup:
        with world.together():
            kernels = choose_kernels(
                recipe.kernels, world.device, recipe.train.precision, recipe.model.head_size, in_blocks(recipe)
            )
            inputs = Inputs.open(recipe)
            library_for(world.device if kernels.n_ratio == "cuda" else torch.device("cpu"))
            if world.is_main:
                inputs.check_present()
                cleanup.enter_context(sole_writer(inputs.folder))
        log = RunLog(inputs.folder / LOG_FILE if world.is_main else None, quiet)
        start = _find_start(inputs, world, log)
        with world.together():
            for warning in preflight_check(start, _machines(world)):
                (log.write if quiet else log.say)(warning)
        run = Run(start, kernels, world, request, log)
        if world.size == 1:  # closing waits for the device, which after another rank's failure may never end
            cleanup.callback(run.engine.close)
        with run.meter.paused(), world.together():
            if world.is_main:
                cleanup.push(partial(_end, run))
                _start_mirror(run, start, cleanup)
                _announce(run, start, kernels)
        try:
            yield run
        except InputError:  # every rank is alive, so a save under way can still finish
            run.saver.join()
            run.engine.finish_transfers()
            raise
        finally:
            run.saver.close()
        run.engine.finish_transfers()
        if world.size > 1:
            run.engine.close()


def _find_start(inputs: Inputs, world: World, log: RunLog) -> Start:
    """Damaged checkpoints are set aside last, so that a refused start moves nothing."""
    newest, damaged = newest_whole_checkpoint(inputs.folder, world)
    mirrored_step = 0
    if inputs.recipe.checkpoint.mirror:
        newest, mirrored_step = restore(inputs.recipe, newest, world, log.say)
    if damaged and not newest:
        raise InputError(
            f"no checkpoint of {inputs.folder} is whole: {'; '.join(damaged.values())}. "
            "Restore one from a copy, or choose another run.dir"
        )
    with world.together():
        source = newest or find_origin(inputs.recipe)
    source = world.share(source)[0]  # the origin's run may have saved again between two ranks' looks
    with world.together():
        start = start_from(inputs, source, is_resume=bool(newest))
        if world.is_main:
            kept = kept_steps(inputs.folder)  # a damaged checkpoint's index counts too
            start = replace(start, kept=kept, mirrored_step=mirrored_step)
            remove_leftovers(inputs.folder)
            for folder, problem in damaged.items():
                if newest and folder != newest.folder:  # or the mirror has replaced it
                    log.say(f"warning: {problem}. Moved to {set_aside(folder)}; falling back to an older one")
    if start.checkpoint and start.is_branch and (fault := damage_in(start.checkpoint.folder, world)):
        raise InputError(f"run.branch_from: {fault}")
    return start


def _machines(world: World) -> Machines:
    is_gpu = world.device.type == "cuda"
    gpu_gib = memory_of(world.device) / 2**30 if is_gpu else None
    return Machines(world.size, world.local_size, is_gpu, gpu_gib, host_bytes() / 2**30)


def _first_index(start: Start) -> CheckpointInfo:
    """The index that a checkpoint would have at the start. Only the first rank's is ever written."""
    inputs = start.inputs
    saved = start.checkpoint.info if start.checkpoint else None
    return CheckpointInfo(
        run_id=saved.run_id if saved and not start.is_branch else run_id_for(inputs.folder, inputs.recipe),
        recipe=inputs.recipe,
        objective_family=family_of(inputs.recipe),
        tokenizer=inputs.train.tokenizer.info,
        data_fingerprint=inputs.train.fingerprint,
        progress=start.progress,
        health=saved.health if saved else Health(),
        stages=inputs.schedule.stages,
        kept=[step for step in start.kept if step <= start.step],
        skipped=list(inputs.skipped),
        plugins=plugin_digests(inputs.recipe),
    )


def _engine(start: Start, kernels: Kernels, mesh: Mesh, world: World) -> Engine:
    """Each rank draws or reads only the weights that it updates, and the ranks then share them."""
    recipe = start.inputs.recipe
    with world.together():
        if start.weights:
            start.weights.check_files(world.rank, world.size)
    recomputes = recipe.train.activation_checkpointing
    networks = [ModelStage(start.inputs.architecture, kernels, one, recomputes, allocated=False) for one in mesh.stages]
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


def _peak_speeds(start: Start, kernels: Kernels, world: World) -> tuple[dict[str, float], PeakSpeed]:
    """The peak FLOP/s of each kind of rank that the run has had, and of this one.

    Each is timed only once, since noise in the timing would show as a change of MFU.
    """
    precision = start.inputs.recipe.train.precision
    facts = read_facts(start.history_folder) if world.is_main else None
    peaks = facts.peak_flops if facts else {}
    kind = f"{introduction.describe_rank(world)}, {precision}"
    peak = PeakSpeed.of(world.device, precision, kernels.products, world.share(peaks.get(kind))[0])
    return peaks | {kind: peak.flops}, peak


def _start_mirror(run: Run, start: Start, cleanup: contextlib.ExitStack) -> None:
    forget_mirror(run.inputs.folder)
    if url := run.recipe.checkpoint.mirror:
        is_new = start.is_branch or not start.checkpoint
        claim = partial(claim_mirror, run.recipe, run.start.run_id, is_new, start.mirrored_step)
        damaged = range(start.step + 1, start.mirrored_step + 1)  # or the run would have resumed from them
        run.saver.uploader = uploader = Uploader(run.inputs.folder, url, claim, damaged, run.log.say)
        uploader.start(must_reach=is_new)
        cleanup.callback(uploader.close)


def _announce(run: Run, start: Start, kernels: Kernels) -> None:
    """Records the start in the run's folder, starts the callbacks, and prints the opening lines."""
    inputs = run.inputs
    recipe = run.recipe
    run_id = run.start.run_id
    if start.is_branch or not start.is_complete:  # a complete run keeps the records of how it was trained
        record_start(inputs.folder, run_id, recipe, introduction.stored_facts(inputs, run.world, run.peaks))
    facts = introduction.summary(inputs, run.world, kernels, run.meter.peak)
    history = [line for line in read_metrics(start.history_folder) if line["step"] <= start.step]
    info = RunInfo(
        inputs.folder, run_id, recipe.flat(), start.step, inputs.steps, history, facts | versions(), run.log.say
    )
    for tracker in (JsonLines(), Console(run.log), run.layers, *([Mlflow(recipe)] if recipe.log.mlflow else [])):
        run.callbacks.start(tracker, info)
    for name, cls in zip(recipe.train.callbacks, plugin_classes(recipe, CALLBACK), strict=True):
        run.callbacks.start(cls(settings_for(cls, CALLBACK, dict(recipe.callbacks))), info, name)
    for line in (*introduction.opening_lines(inputs, start.progress, run.world, facts), *start.notes):
        run.log.say(line)


def _end(run: Run, error: type[BaseException] | None, *_: object) -> None:
    run.world.watchdog.stop()  # a tracker has its own time limit
    run.callbacks.call("on_end", "failed" if error else "finished" if run.meter.step == run.inputs.steps else "stopped")
