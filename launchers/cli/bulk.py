"""What `did sample` and `did score` share: their ranks, and their output."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from did_megatron.console import say
from did_megatron.data_pipeline.rows import sources_of_rows
from did_megatron.evaluation.reports import json_lines
from did_megatron.launchers.cli.options import add_processes, check_processes, model_options
from did_megatron.launchers.local import Node, run_local_ranks
from did_megatron.outputs import JSON_LINES, PAGE, check_output, write_output

if TYPE_CHECKING:
    from did_megatron.evaluation.workers import Worker

_IS_RANK = "DID_BULK_RANK"  # WORLD_SIZE would not do: a job's script may have set it for its training


def add_bulk_options(command: ArgumentParser) -> None:
    command.add_argument("--out", type=Path, metavar="FILE", help="write JSON Lines there; .gz and .zst compress")
    add_processes(command)


def run_workers(arguments: Namespace, source: str | None, page: Path | None, work: "Callable[[Worker], None]") -> int:
    """Checks the output files, and then calls `work` in each process."""
    check_processes(arguments)
    taken = [Path(one.location) for one in sources_of_rows(source, lambda _: None)] if source else []
    for flag, path, suffixes in (("--out", arguments.out, JSON_LINES), ("--html", page, PAGE)):
        if path:
            check_output(path, flag, suffixes, taken)
            taken.append(path)
    if arguments.processes > 1 and _IS_RANK not in os.environ:
        command = [str(__package__), *arguments.words]
        return run_local_ranks(arguments.processes, command, Node.only(), variables={_IS_RANK: "1"})

    from did_megatron.evaluation.workers import joined_worker
    from did_megatron.parallel.world import Rendezvous, as_rank

    def run(ranks: Rendezvous) -> int:
        with joined_worker(ranks, model_options(arguments)) as worker:
            work(worker)
        return 0

    return as_rank(run) if arguments.processes > 1 else run(Rendezvous.alone())


def write_records(records: list[dict[str, Any]], out: Path | None) -> None:
    if out:
        write_output(out, json_lines(records))
        say(f"wrote {len(records):,} records to {out}")
    else:
        print(json_lines(records), end="", flush=True)
