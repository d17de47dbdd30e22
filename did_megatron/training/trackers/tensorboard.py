"""Writes a run's metrics and samples for TensorBoard, into the run's folder."""

import html
import shlex

from did_megatron.errors import needing_extra
from did_megatron.training.callbacks import Callback, Metrics, RunInfo, Status

with needing_extra("tensorboard", "train.callbacks=tensorboard"):
    from torch.utils.tensorboard import SummaryWriter


class TensorBoard(Callback):
    def on_start(self, run: RunInfo) -> None:
        folder = run.folder / "tensorboard"
        done = run.step if folder.exists() else 0
        # TensorBoard then hides whatever an earlier attempt wrote for later steps.
        self._writer = SummaryWriter(str(folder), purge_step=done + 1)
        for line in run.history:
            if line["step"] > done:
                self.on_log(line["step"], {key: value for key, value in line.items() if key != "step"})
        run.say(f"TensorBoard page: tensorboard --logdir {shlex.quote(str(folder))}")

    def on_log(self, step: int, metrics: Metrics) -> None:
        for key, value in metrics.items():
            if value is not None:
                self._writer.add_scalar(key, value, step)
        self._writer.flush()

    def on_eval(self, step: int, metrics: Metrics, samples: list[str]) -> None:
        for number, text in enumerate(samples, 1):
            self._writer.add_text(f"samples/{number}", f"<pre>{html.escape(text)}</pre>", step)  # it renders Markdown
        self.on_log(step, metrics)

    def on_end(self, status: Status) -> None:
        self._writer.close()
