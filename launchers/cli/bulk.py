"""What `did sample` and `did score` share: their ranks, and their lines of JSON."""

import json
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from did_megatron.console import printable, say
from did_megatron.data_pipeline.rows import sources_of_rows
from did_megatron.errors import InputError
from did_megatron.launchers.cli.options import MAX_PROCESSES, open_model
from did_megatron.launchers.local import Node, run_local_ranks
from did_megatron.outputs import JSON_LINES, PAGE, check_output, write_output

if TYPE_CHECKING:
    from did_megatron.checkpoints.weights import Weights
    from did_megatron.generation.inference import InferenceModel
    from did_megatron.objectives.elbo import ParallelMap
    from did_megatron.parallel.world import Rendezvous

_IS_RANK = "DID_BULK_RANK"  # WORLD_SIZE would not do: a job's script may have set it for its training


class Worker(NamedTuple):
    """One process's model, and how it shares out work. Only the main one reports."""

    weights: "Weights"
    model: "InferenceModel"
    parallel_map: "ParallelMap"
    is_main: bool
    seed: int


def add_bulk_options(command: ArgumentParser) -> None:
    command.add_argument(
        "--out", type=Path, metavar="FILE", help="write JSON Lines there, once all is done; .gz and .zst compress"
    )
    command.add_argument("--processes", type=int, default=1, metavar="N", help="that share the work, one for each GPU")


def run_workers(arguments: Namespace, source: str | None, seed: int, work: Callable[[Worker], None]) -> int:
    if not 1 <= arguments.processes <= MAX_PROCESSES:
        raise InputError(f"--processes must be from 1 to {MAX_PROCESSES}")
    if arguments.processes > 1 and arguments.device not in ("auto", "cpu", "cuda"):
        raise InputError("with --processes, --device must be auto, cpu or cuda")
    inputs = [Path(one.location) for one in sources_of_rows(source, lambda _: None)] if source else []
    if arguments.out:
        check_output(arguments.out, "--out", JSON_LINES, inputs)
    if page := getattr(arguments, "html", None):
        check_output(page, "--html", PAGE, [*inputs, *filter(None, [arguments.out])])
    if arguments.processes > 1 and _IS_RANK not in os.environ:
        command = [str(__package__), *arguments.words]
        return run_local_ranks(arguments.processes, command, Node.only(), variables={_IS_RANK: "1"})

    from did_megatron.evaluation.parallel_map import HANG_SECONDS, map_over_ranks, shared_weights, with_progress
    from did_megatron.generation.inference import InferenceModel
    from did_megatron.parallel.world import as_rank, joined_world

    def as_one_of_many(ranks: "Rendezvous") -> int:
        with joined_world(ranks, arguments.device, HANG_SECONDS) as world:
            weights = shared_weights(world, arguments.model, arguments.weights, arguments.trust)
            with world.together():
                model = InferenceModel.of(weights, world.device, arguments.compile)
            work(Worker(weights, model, map_over_ranks(world), world.is_main, world.share(seed)[0]))
        return 0

    if arguments.processes > 1:
        return as_rank(as_one_of_many)
    work(Worker(*open_model(arguments), with_progress, True, seed))
    return 0


def write_records(records: Iterable[dict[str, Any]], out: Path | None) -> None:
    lines = [json.dumps(record, default=str) + "\n" for record in records]
    if out:
        write_output(out, "".join(lines))
        say(printable(f"wrote {len(lines):,} records to {out}"))
    else:
        print(*lines, sep="", end="", flush=True)
