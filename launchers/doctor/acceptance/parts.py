"""The parts of the acceptance test, in order."""

from collections.abc import Sequence
from typing import NamedTuple

_CHECK_SECONDS = 200
_SMALL = "train small-fixed train.batch_size=64"


class Check(NamedTuple):
    """A part of the acceptance test: its function, time limit and arguments."""

    name: str
    function: str
    seconds: float  # its time limit on a GPU
    arguments: Sequence[str] = ()


def checks(attention_kernels: Sequence[str]) -> list[Check]:
    """The correctness checks, slowest first. They time nothing, so they run side by side."""

    def check(name: str, function: str, *arguments: str) -> Check:
        return Check(name, f"{__package__}.{function}", _CHECK_SECONDS, arguments)

    return [
        check("compiled step", "kernels:compiled_step"),
        check("two ranks", "ranks:two_ranks"),
        check("pretraining", "runs:pretrain_and_sample"),
        check("kill and resume", "runs:kill_and_resume"),
        check("FP8", "kernels:fp8"),
        check("N-ratio", "kernels:n_ratio"),
        *(check(f"attention, {kernel}", "kernels:attention", kernel) for kernel in attention_kernels),
        check("other kernels", "kernels:others"),
        check("slow paths", "slow_paths:slow_paths"),
    ]


def benchmarks(other_attention_kernels: Sequence[str]) -> list[Check]:
    """The rows of the GPU table in docs/performance.md. Each has the machine to itself."""

    def row(name: str, seconds: float, gib: int, command: str, variants: str = "ours", trace: str = "") -> Check:
        return Check(name, f"{__package__}.timing:time_row", seconds, [str(gib), variants, trace, *command.split()])

    return [
        row("a step, small, 64 x 1,024", 100, 22, _SMALL, "ours bare", "small-fixed"),
        row(
            "a step, small, variable length", 90, 22, "train small-variable train.batch_size=64", trace="small-variable"
        ),
        row("N-ratio, 64 x 1,024", 50, 4, "n-ratio small-fixed train.batch_size=64", "ours baseline"),
        row("a step, 1.1B, 64 x 2,048", 150, 70, "train 1.1b train.batch_size=64", trace="1.1b"),
        row("sampling, small, 32 x 1,024, 64 steps", 90, 8, "sample small-fixed train.batch_size=32"),
        row("a step, large, 64 x 1,024", 120, 70, "train large-fixed train.batch_size=64", trace="large-fixed"),
        row("a step, 1.1B, FP8", 150, 70, "train 1.1b train.batch_size=64 train.precision=bf16 kernels.fp8=true"),
        row("a step, small, beside the baseline and masked", 100, 70, _SMALL, "ours baseline masked"),
        *(
            row(f"a step, small, {kernel}", 120, 22, f"{_SMALL} kernels.attention={kernel}")
            for kernel in other_attention_kernels
        ),
    ]
