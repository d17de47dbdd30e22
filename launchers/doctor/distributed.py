"""One rank of `did doctor --distributed`: checks the nodes, their locks and network, the kernels and each layout."""

import contextlib
import functools
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from did_megatron.data_pipeline.files import exclusive
from did_megatron.devices import precision_for
from did_megatron.diagnostics.parity import TOLERANCES, Reference
from did_megatron.errors import InputError, OutageError
from did_megatron.launchers.doctor.findings import Findings, finding
from did_megatron.launchers.doctor.recipe import doctor_recipe
from did_megatron.objectives import in_blocks
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.n_ratio_library import library_for
from did_megatron.parallel.buckets import reduce_scatter
from did_megatron.parallel.mesh import Mesh
from did_megatron.parallel.world import Rendezvous, World, as_rank, joined_world
from did_megatron.recipes.constraints import describe_layout
from did_megatron.recipes.kernels import choose_kernels
from did_megatron.recipes.schema import ParallelSettings, Recipe
from did_megatron.training.peak_speed import timed_flops
from did_megatron.versions import versions

_LAYOUTS: list[dict[str, Any]] = [
    {},
    {"zero": 2},
    {"zero": 3},
    {"offload": True},
    {"tp": 2},
    {"tp": 2, "sequence": True, "zero": 3},
    {"pp": 2},
    {"pp": 2, "interleave": 2},
    {"tp": 2, "sequence": True, "pp": 2},
    {"optimizer.name": "muon"},
]


def examine_ranks(overrides: Sequence[str]) -> int:
    def work(ranks: Rendezvous) -> int:
        recipe = doctor_recipe(overrides, ranks.size)
        failures = 0
        with joined_world(ranks, recipe.run.device, recipe.parallel.timeout) as world:
            for check in (_machines, locks, _bandwidth, reductions, compare_layouts):
                for found in check(recipe, world):
                    failures += found["status"] == "FAILED"
                    world.watchdog.note_progress()
                    if world.is_main:
                        print("{status:<7}{text}".format(**found), flush=True)
            if world.is_main:
                print(f"{failures} of the checks FAILED" if failures else "all checks passed", flush=True)
            world.largest(0)  # no rank leaves before the verdict is printed
        return int(failures > 0)

    return as_rank(work)


def _machines(_: Recipe, world: World) -> Findings:
    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "CPU"
    hosts = world.share(socket.gethostname())
    counts = Counter(world.share(f"{device} on {socket.gethostname()}"))
    yield finding(True, "ranks: " + ", ".join(f"{count} x {name}" for name, count in counts.items()))
    software = dict(zip(world.share(", ".join(map(" ".join, versions().items()))), hosts, strict=True))
    yield finding(len(software) == 1, "versions: " + "; ".join(f"{text} on {host}" for text, host in software.items()))
    speeds = world.share(timed_flops(world.device, precision_for(world.device), "torch") / 1e12)
    slowest = speeds.index(min(speeds))
    text = f"matrix products: {max(speeds):.3g} TFLOP/s at best, {min(speeds):.3g} on rank {slowest} ({hosts[slowest]})"
    yield finding(world.device.type == "cpu" or min(speeds) > 0.7 * max(speeds), text)  # CPU ranks may share cores


def locks(recipe: Recipe, world: World) -> Findings:
    """Checks that one rank's file lock keeps out the others. On Lustre with `localflock` it does not."""
    place = Path(recipe.run.dir).expanduser().absolute()
    place = next(folder for folder in (place, *place.parents) if folder.is_dir())
    with contextlib.ExitStack() as stack:
        folder = problem = ""
        try:
            if world.is_main:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=".did-doctor-", dir=place))
                stack.enter_context(exclusive(Path(folder), ""))
        except (InputError, OSError) as error:
            problem = str(error)
        folder, problem = world.share((folder, problem))[0]
        if not (problem or world.is_main):
            problem = _lock_problem(Path(folder))
        problems = list(dict.fromkeys(filter(None, world.share(problem))))
    hosts = len(set(world.share(socket.gethostname())))
    verdict = f"one rank's lock keeps out the others, on {hosts} host{'s' * (hosts > 1)}" if world.size > 1 else "work"
    yield finding(not problems, f"locks in {place}: {'; '.join(problems[:3]) or verdict}")


def _lock_problem(taken: Path) -> str:
    if not taken.is_dir():
        return f"{socket.gethostname()} does not see this folder"
    try:
        with exclusive(taken, ""):
            return (
                f"a rank on {socket.gethostname()} took a lock that the first rank holds, so two jobs could write one "
                "run. Lustre must be mounted with flock, not localflock, and NFS without local_lock or nolock"
            )
    except InputError as error:
        return "" if isinstance(error, OutageError) else str(error)


def _bandwidth(_: Recipe, world: World) -> Findings:
    if world.size == 1:
        return
    values = torch.empty(2**27 if world.device.type == "cuda" else 2**22, device=world.device)
    seconds = []
    for _round in range(5):
        values.fill_(world.rank + 1)
        world.largest(0)
        start = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()
        seconds.append(time.perf_counter() - start)
    is_wrong = world.largest(int((values != world.size * (world.size + 1) // 2).any()))
    rate = 2 * (world.size - 1) / world.size * values.nbytes / max(world.share(sorted(seconds)[2]))
    link = "within-node" if world.size == world.local_size else "between-nodes"
    text = f"all-reduce over {dist.get_backend()}: {rate / 1e9:.3g} GB/s of bus bandwidth, for `did plan --{link}`"
    yield finding(not is_wrong, text)


def reductions(_: Recipe, world: World) -> Findings:
    """Checks ZeRO-1's sums of gradients, on numbers whose sums bf16 holds exactly."""
    ranks = Mesh.start(ParallelSettings(), world).data
    assert ranks is not None
    rows = torch.arange(64 * world.size, device=world.device)[:, None]
    values = (rows + torch.arange(8, device=world.device)) % 50.0
    senders = (rows // 3 % world.size == world.rank).float() + (rows // 5 % world.size == world.rank)
    gradients = values * senders
    reduce_scatter(gradients.view(-1), ranks, torch.bfloat16)
    is_wrong = (gradients - 2 * values).chunk(world.size)[world.rank].any()
    levels = " x ".join(str(level.size()) for level in ranks.levels)
    yield finding(not world.largest(int(is_wrong)), f"gradients summed over {levels} ranks")


def compare_layouts(recipe: Recipe, world: World, layouts: Sequence[Mapping[str, Any]] = _LAYOUTS) -> Findings:
    """Compares each layout with one process: closely in fp32, and then with a real run's precision and kernels."""
    precision = precision_for(world.device)
    with world.together():
        fast = choose_kernels(recipe.kernels, world.device, precision, recipe.model.head_size, in_blocks(recipe))
        library_for(world.device if fast.n_ratio == "cuda" else torch.device("cpu"))
    yield finding(len(set(world.share(fast))) == 1, f"kernels, which must be the same on all ranks: {fast}")
    reference_for = functools.cache(lambda name: Reference(recipe.changed({"optimizer.name": name})))
    for keys in layouts:
        changed = recipe.changed({key if "." in key else f"parallel.{key}": value for key, value in keys.items()})
        name = changed.optimizer.name
        needs_torch = changed.parallel.offload or name != "adamw"
        if world.size % (changed.parallel.tp * changed.parallel.pp) or (needs_torch and fast.optimizer == "apex"):
            continue
        layout = describe_layout(changed.parallel, world.size) + f", {name}" * (name != "adamw")
        for kind, kernels in dict.fromkeys([("fp32", Kernels()), (precision, fast)]):
            torch.compiler.reset()  # each layout has its own graphs, and torch would stop compiling after eight
            variant = changed.changed({"train.precision": kind, "kernels.optimizer": kernels.optimizer})
            error = reference_for(name).error_of(variant, kernels, world)
            text = f"{layout}, {kind}{' on those kernels' * (kernels is fast)}: {error:.0e} from one process"
            yield finding(error <= TOLERANCES[kind], f"{text} (limit {TOLERANCES[kind]:.0e})")
