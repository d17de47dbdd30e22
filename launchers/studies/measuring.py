"""A program that evaluates one finished run of a study and rewrites the study's page, locally or in a Slurm job."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter

from did_megatron.comparison.comparison import Comparison
from did_megatron.comparison.page import write_page
from did_megatron.comparison.runs import has_metrics
from did_megatron.evaluation.evaluation import EvalRequest
from did_megatron.evaluation.workers import ModelOptions
from did_megatron.launchers.evaluating import measure
from did_megatron.launchers.local import Node, run_local_ranks
from did_megatron.parallel.world import Rendezvous, as_rank

MODULE = "did_megatron.launchers.studies.measuring"
PLAN_FILE = "study-evaluations.json"


@dataclass(frozen=True)
class EvaluationPlan:
    """The evaluations that a study wants of one run, and the comparison page to rewrite after them."""

    requests: list[EvalRequest]
    device: str
    processes: int
    runs: list[Path]  # of the whole study
    page: Path
    target: str | None = None

    def to_json(self) -> str:
        return TypeAdapter(EvaluationPlan).dump_json(self, indent=1).decode()


def main(run_dir: Path, trust: bool) -> int:
    plan = TypeAdapter(EvaluationPlan).validate_json((run_dir / PLAN_FILE).read_bytes())
    if plan.processes > 1 and "WORLD_SIZE" not in os.environ:
        return run_local_ranks(plan.processes, [MODULE, *sys.argv[1:]], Node.only())

    def work(ranks: Rendezvous) -> int:
        measure(ranks, plan.requests, ModelOptions(run_dir, trust=trust, device=plan.device))
        if ranks.rank == 0:
            with FileLock(plan.page.with_name(".comparison.lock")):  # so that the newest results are written last
                write_page(Comparison(list(filter(has_metrics, plan.runs)), plan.target), plan.page)
        return 0

    return as_rank(work)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), "--trust" in sys.argv[2:]))
