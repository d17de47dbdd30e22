"""Finds, in the logged figures of a run's layers, the first layer that went wrong."""

from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from did_megatron.checkpoints.store import checkpoint_folders, step_of

_JUMP = 10  # times the highest of the earlier readings
_FEWEST_READINGS = 3  # early in a run, everything grows fast
_REMEMBERED_READINGS = 10
_FORGIVEN_AFTER = 25  # readings in a row. A run that lives so long with a jump has found a new level
_HUGE_LOGIT = 1e4  # every run that passed it in Wortsman et al. (2023) diverged
_MEANINGS = {
    "weight_norm": "the norm of its weights",
    "attention_logit": "its largest attention logit",
    "activation_rms": "the size of its output",
    "gradient_norm": "the norm of its gradient",
}


class Fault(NamedTuple):
    part: str
    finding: str
    step: int
    last_healthy_step: int  # 0 if no earlier step was measured

    def __str__(self) -> str:
        return f"{self.part.replace('layer-', 'layer ')} went wrong first, at step {self.step:,}: {self.finding}"

    def checkpoint(self, run_dir: Path) -> Path | None:
        """The newest checkpoint from when the layers were known to be sound, or else the oldest before the fault."""
        earlier = [folder for folder in checkpoint_folders(run_dir) if step_of(folder) < self.step]
        sound = (folder for folder in reversed(earlier) if step_of(folder) <= self.last_healthy_step)
        return next(sound, earlier[0]) if earlier else None

    def way_back(self, run_dir: Path) -> str:
        if (folder := self.checkpoint(run_dir)) is None:
            return "no checkpoint from before that is left"
        if step_of(folder) <= self.last_healthy_step:
            return f"go back to {folder}; the layers were sound at step {self.last_healthy_step:,}"
        return f"go back to {folder}, the oldest checkpoint; no later reading shows that it is sound"


class LayerWatch:
    """Follows the lines of a run's metrics. `fault` is the start of the trouble, until a reading is sound again."""

    def __init__(self, lines: Iterable[dict[str, Any]] = ()) -> None:
        self.fault: Fault | None = None
        self._healthy = defaultdict[str, deque[float]](lambda: deque(maxlen=_REMEMBERED_READINGS))
        self._last_healthy_step = 0
        self._streak = 0
        for line in lines:
            self.read(line)

    def read(self, line: dict[str, Any]) -> None:
        """A figure that is not finite must be None, as in metrics.jsonl."""
        parts = [key.partition("/")[2] for key in line if key.startswith("weight_norm/")]
        if not parts:
            return
        # A fault spreads forward through the activations, and backward through the gradients. Weights show only theirs.
        keys = [f"weight_norm/{part}" for part in parts]
        keys += [f"{figure}/{part}" for part in parts for figure in ("attention_logit", "activation_rms")]
        keys += [f"gradient_norm/{part}" for part in reversed(parts)]
        keys = [key for key in keys if key in line]
        findings = {key: finding for key in keys if (finding := self._finding(key, line[key]))}
        self._streak = self._streak + 1 if findings else 0
        if findings and (self._streak <= _FORGIVEN_AFTER or any(line[key] is None for key in findings)):
            key, finding = next(iter(findings.items()))
            figure, _, part = key.partition("/")
            found = Fault(part, f"{_MEANINGS[figure]} {finding}", line["step"], self._last_healthy_step)
            self.fault = self.fault or found
            return
        self.fault = None
        self._last_healthy_step = line["step"]
        for key in keys:
            self._healthy[key].append(line[key])

    def _finding(self, key: str, value: float | None) -> str | None:
        if value is None:
            return "was not finite"
        if not (earlier := self._healthy[key]):
            return None
        highest = max(earlier)
        is_logit = key.startswith("attention_logit")
        # A logit below 1 is harmless, and the others start at 0 behind adaLN's gates.
        has_jumped = len(earlier) >= _FEWEST_READINGS and value > _JUMP * max(highest, is_logit) > 0
        if has_jumped or (is_logit and highest < _HUGE_LOGIT <= value):
            return f"rose to {value:.3g}, from at most {highest:.3g}"
        return None
