"""Prints a run's metrics, validations and samples."""

from did_megatron.console import time_left
from did_megatron.training.callbacks import Callback, Metrics, RunInfo, Status
from did_megatron.training.run_log import RunLog

_SHOWN_CHARACTERS = 300
_LINE = (
    "loss {loss:.4f}  grad norm {grad_norm:.3f}  lr {lr:.2e}  "
    "{clean_tokens_per_second:,.0f} clean tokens/s  MFU {mfu:.0%}  {peak_memory_gib:.1f} GiB"
)


class Console(Callback):
    def __init__(self, log: RunLog) -> None:
        self._log = log

    def on_start(self, run: RunInfo) -> None:
        self._steps = run.steps

    def on_log(self, step: int, metrics: Metrics) -> None:
        reserved = f" ({gib:.1f} reserved)" if (gib := metrics.get("reserved_memory_gib")) else ""
        left = time_left(self._steps - step, metrics["steps_per_second"])
        line = f"step {step}/{self._steps}  {_LINE.format(**metrics)}{reserved}  {left}"
        if self._log.bar.disable:
            self._log.say(line)
        else:
            self._log.write(line)
            self._log.bar.set_postfix_str("loss {loss:.3f}, {clean_tokens_per_second:,.0f} tokens/s".format(**metrics))

    def on_eval(self, step: int, metrics: Metrics, samples: list[str]) -> None:
        for text in samples:
            self._log.say(f"step {step}: sample {text[:_SHOWN_CHARACTERS]!r}{'...' * (len(text) > _SHOWN_CHARACTERS)}")
        for key, value in metrics.items():
            name, slash, source = key.removeprefix("valid_").partition("/")
            if name != "stderr":
                error = metrics[f"valid_stderr{slash}{source}"]
                where = f" on {source}" if source else ""
                self._log.say(f"step {step}: validation {name} {value:.4f} ± {error:.4f} nats a token{where}")

    def on_end(self, status: Status) -> None:
        self._log.bar.close()
