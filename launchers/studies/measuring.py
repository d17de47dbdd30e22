"""Evaluates a study's finished run and renews the study's page. A study starts it, here or in a Slurm job."""

import os
import sys
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from did_megatron.comparison.comparison import Comparison
from did_megatron.comparison.page import write_page
from did_megatron.comparison.runs import has_metrics
from did_megatron.evaluation.evaluation import EvalRequest
from did_megatron.launchers.evaluating import EvalOptions, measure
from did_megatron.launchers.local import Node, run_local_ranks
from did_megatron.parallel.world import Rendezvous, as_rank

MODULE = "did_megatron.launchers.studies.measuring"
ORDER_FILE = "study-evaluations.json"


class Order(BaseModel):
    """The evaluations that a study wants of one run, and the comparison page to renew after them."""

    requests: list[EvalRequest]
    device: str
    processes: int
    runs: list[Path]  # of the whole study
    page: Path
    target: str | None = None


def main(run_dir: Path, trust: bool) -> int:
    order = Order.model_validate_json((run_dir / ORDER_FILE).read_bytes())
    if order.processes > 1 and "WORLD_SIZE" not in os.environ:
        return run_local_ranks(order.processes, [MODULE, *sys.argv[1:]], Node.only())

    def work(ranks: Rendezvous) -> int:
        measure(ranks, order.requests, EvalOptions(run_dir, trust=trust, device=order.device))
        if ranks.rank == 0:
            with FileLock(order.page.with_name(".comparison.lock")):  # or an older view could be written last
                write_page(Comparison.of(list(filter(has_metrics, order.runs)), order.target), order.page)
        return 0

    return as_rank(work)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), "--trust" in sys.argv[2:]))
