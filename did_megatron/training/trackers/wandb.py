"""Sends a run's metrics and samples to Weights & Biases, which the `WANDB_` variables configure."""

import os
from typing import Any

from did_megatron.errors import first_line, needing_extra
from did_megatron.training.callbacks import Callback, Metrics, RunInfo, Status

with needing_extra("wandb", "train.callbacks=wandb"):
    import wandb


class WeightsAndBiases(Callback):
    def on_start(self, run: RunInfo) -> None:
        options: dict[str, Any] = {
            "project": os.environ.get("WANDB_PROJECT", "did-megatron"),
            "name": os.environ.get("WANDB_NAME", run.folder.name),
            "id": run.run_id,
            "dir": run.folder,
            "config": run.recipe | run.facts,
            "settings": wandb.Settings(console="off"),
        }
        try:
            self._run = wandb.init(resume="allow", allow_val_change=True, **options)
        except wandb.errors.CommError as error:  # an outage must not end a job that has just been requeued
            run.say(f"warning: Weights & Biases failed, so it logs offline for `wandb sync`: {first_line(error)}")
            self._run = wandb.init(mode="offline", **options)
        # W&B drops data whose built-in step repeats, as steps do after a crash. So the x axis is a metric.
        self._run.define_metric("*", step_metric="step")

    def on_log(self, step: int, metrics: Metrics) -> None:
        self._run.log({"step": step} | metrics)

    def on_eval(self, step: int, metrics: Metrics, samples: list[str]) -> None:
        table = {"samples": wandb.Table(["text"], [[text] for text in samples])} if samples else {}
        self.on_log(step, metrics | table)

    def on_end(self, status: Status) -> None:
        self._run.finish(exit_code=int(status == "failed"))
