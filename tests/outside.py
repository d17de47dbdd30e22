"""Plug-ins that the examples do not cover: some unusual, and some wrong on purpose."""

import json
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from did_megatron.extend import (
    DID,
    FREE,
    BackboneSpec,
    Callback,
    CallbackSettings,
    Loss,
    Masked,
    NoisyBatch,
    Objective,
    ObjectiveSettings,
    Optimizer,
    OptimizerSettings,
    Sampler,
    Targets,
    key,
)
from examples.lion import Lion, TorchLion


class NextTokenSettings(ObjectiveSettings):
    pinned_fraction: float = key(0.25, "Its own default.")
    dense: bool = key(True, "Whether the loss takes all the logits.")
    unused_ids: int = key(0, "Changes the network.", ge=0)
    sizes: tuple[int, ...] = (1, 2)
    label: str | None = None


class NextToken(Objective):
    """Causal attention, and a loss on the whole softmax."""

    Settings = NextTokenSettings

    def backbone(self):
        return BackboneSpec(causal=True, extra_ids=self.settings.unused_ids)

    def corrupt(self, clean, t, rng):
        return NoisyBatch(clean, clean, t)

    def targets(self, batch, network, device):
        rows = np.flatnonzero(batch.clean.roles == FREE)
        return Targets(rows - 1, batch.clean.tokens[rows])

    def loss(self, network, outputs, batch):
        if self.settings.dense:
            logits = network.token_logits(outputs.hidden[batch.target_rows]).float()
            nats = F.cross_entropy(logits, batch.target_tokens, reduction="none")
            total = nats.sum()
        else:
            total, log_p = network.cross_entropy(outputs.hidden, batch.targets, batch.target_weights)
            nats = -log_p
        return Loss(total, torch.zeros_like(batch.noise).index_add(0, batch.target_sequences, nats))

    def sample_step(self, network, state, next_t):
        state.run_network(network, state.t, needed=state.room > 0)
        ends = (
            (state.packing.position == state.per_token(state.lengths - 1)) & state.per_token(state.room > 0)
        ).nonzero()
        state.insert(ends[:, 0], state.draw_tokens(network, ends[:, 0]))
        return next_t


class Unordered(NextToken):
    def targets(self, batch, network, device):
        targets = super().targets(batch, network, device)
        return replace(targets, rows=targets.rows[::-1])


class Unfinished(Objective):
    def corrupt(self, clean, t, rng): ...


class Untyped(NextToken):
    Settings = dict


class Same(DID):
    pass


class SameMasked(Masked):
    pass


class Wider(DID):
    def backbone(self):
        return replace(super().backbone(), extra_logits=2)


class NeverWhole(DID):
    def noise_level(self, t):
        return t / 2


class Eager(DID):
    def rate_logits(self, logits, noise):
        return logits.tanh() - noise.log() + 3


class OwnNoise(DID):
    def corrupt(self, clean, t, rng):
        return super().corrupt(clean, rng.permutation(t), rng)


class OnlyZ(Sampler):
    """Tries to put a z into every open gap, in falling order, whatever the room."""

    fits = DID

    def step(self, network, state, next_t):
        gaps = (state.roles != 2).nonzero()[:, 0].flip(0)
        state.insert(gaps, torch.full_like(gaps, ord("z")))
        return next_t


class StockRmsProp(Optimizer):
    state_names = ("square_avg",)

    def build(self, groups):
        return torch.optim.RMSprop(groups, eps=1e-4)


class _Normalised(TorchLion):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad / weight.grad.norm())


class Normalised(Optimizer):
    def build(self, groups):
        return _Normalised(groups, {})


class Forgetful(Optimizer):
    def build(self, groups):
        return torch.optim.SGD(groups, momentum=0.9)


class Undeclared(Lion):
    state_names = ()


class Clashing(Lion):
    state_names = ("exp_avg", "../weights")


class NeedySettings(OptimizerSettings):
    rank: int = key(..., "It has no default.")


class Needy(StockRmsProp):
    Settings = NeedySettings


class RecorderSettings(CallbackSettings):
    fails_in: str = ""


class Recorder(Callback):
    """Writes each call into the run's events.jsonl."""

    Settings = RecorderSettings

    def on_start(self, run):
        self.file = run.folder / "events.jsonl"
        self.record("on_start", run.step, [line["step"] for line in run.history], run.recipe["train.steps"])

    def on_log(self, step, metrics):
        self.record("on_log", step, metrics.pop("loss"))

    def on_eval(self, step, metrics, samples):
        self.record("on_eval", step, metrics.pop("valid_bound", None), len(samples))

    def on_save(self, step, folder):
        self.record("on_save", step, (folder / "checkpoint.json").is_file())

    def on_end(self, status):
        self.record("on_end", status)

    def record(self, *event):
        with self.file.open("a") as file:
            print(json.dumps(event), file=file)
        if event[0] == self.settings.fails_in:
            raise KeyError("planted")
