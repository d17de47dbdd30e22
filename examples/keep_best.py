"""Keeps the checkpoint that validated best, as RUN_DIR/best/step-N, whatever `checkpoint.keep` deletes.

did train tiny data.train=DIR data.valid=DIR train.callbacks=examples.keep_best:KeepBest
"""

import math
import os
import shutil

from did_megatron.extend import Callback, CallbackSettings, key


class KeepBestSettings(CallbackSettings):
    best_metric: str = key("valid_bound", "The validation's metric, of which the lowest is best.")


class KeepBest(Callback):
    Settings = KeepBestSettings

    def on_start(self, run):
        self.run, self.folder, self.saved = run, run.folder / "best", {}
        kept = {int(path.name.removeprefix("step-")) for path in self.folder.glob("step-*")}
        values = (line.get(self.settings.best_metric) for line in run.history if line["step"] in kept)
        self.lowest = min((value for value in values if value is not None), default=math.inf)

    def on_save(self, step, folder):
        self.saved = {step: folder}

    def on_eval(self, step, metrics, samples):
        value = metrics[self.settings.best_metric]
        if step in self.saved and value < self.lowest:
            # Hard links take no time and no space. The old best goes only once the new one is whole.
            partial, best = self.folder / "partial", self.folder / self.saved[step].name
            shutil.rmtree(partial, ignore_errors=True)
            shutil.copytree(self.saved[step], partial, copy_function=os.link)
            shutil.rmtree(best, ignore_errors=True)
            partial.rename(best)
            for older in set(self.folder.glob("step-*")) - {best}:
                shutil.rmtree(older)
            self.lowest = value
            self.run.say(f"step {step}: the best so far, kept in {best}")
