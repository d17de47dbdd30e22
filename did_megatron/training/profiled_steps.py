"""`log.profile_steps`: a trace of a step, and a line on where its time went."""

import contextlib
from collections.abc import Iterator

from did_megatron.errors import describe
from did_megatron.profiler import profiling
from did_megatron.training.run import Run

FOLDER = "profiles"


@contextlib.contextmanager
def profiled(run: Run, step: int) -> Iterator[None]:
    if step not in run.recipe.log.profile_steps:
        yield
        return
    with profiling(run.world.device) as result:
        yield
    with run.meter.paused():
        shares = ", ".join(f"{kind} {seconds / result.seconds:.0%}" for kind, seconds in result.kinds().items())
        run.log.say(f"step {step} took {1000 * result.seconds:,.1f} ms: {shares}")
        path = run.inputs.folder / FOLDER / f"step-{step:08d}-rank-{run.world.rank}.json.gz"
        try:
            path.parent.mkdir(exist_ok=True)
            result.trace.export_chrome_trace(str(path))
            run.log.say(f"wrote {path}")
        except OSError as error:  # a trace is not worth a run
            run.log.say(f"warning: the trace of step {step} is not saved: {describe(error)}")
