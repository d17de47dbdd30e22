"""A causal model that uses every place of a sequence, as transformers does. The harness's figures depend on that."""

import dataclasses

import numpy as np
import torch

from did_megatron.core.batch import ModelInput, Packing, PinnedSequences
from did_megatron.core.config import SamplerSettings
from did_megatron.core.model import chunk_rows
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.errors import InputError
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.templates import Template


class ExactReader(InferenceModel):
    """Scores an answer and tells whether it is greedy in one pass."""

    @classmethod
    def of_model(cls, model: InferenceModel) -> "ExactReader":
        return cls(**{field.name: getattr(model, field.name) for field in dataclasses.fields(model)})

    def most_new(self, template: Template, settings: SamplerSettings) -> int:
        room = self.room + (not self.reads_bos(template)) - len(template)
        return min(settings.max_tokens or room, room)

    def judge(self, windows: list[tuple[list[int], list[int]]]) -> tuple[float, bool]:
        """The log-probability of the windows' answers given their contexts, and whether each token is the likeliest."""
        results = [self._judge_one(context, answer) for context, answer in windows if answer]
        return sum(log_prob for log_prob, _ in results), all(is_greedy for _, is_greedy in results)

    @torch.no_grad()
    def _judge_one(self, context: list[int], answer: list[int]) -> tuple[float, bool]:
        if self.source_adds_bos is None or not context:
            context = [self.tokenizer.info.bos, *context]
        network, device, head = self.network, self.device, self.network.token_head.weight
        read = PinnedSequences.after_prompts(Sequences.of([context + answer[:-1]]), np.array([len(context) - 1]))
        tokens, roles = (torch.from_numpy(values).to(device) for values in (read.tokens, read.roles))
        packing = Packing.of(torch.from_numpy(read.lengths), device)
        hidden = network(ModelInput(tokens, roles, packing, torch.ones(1, device=device))).hidden[-len(answer) :]
        log_prob, is_greedy, size = 0.0, True, chunk_rows(head)
        for rows, wanted in zip(hidden.split(size), torch.tensor(answer, device=device).split(size), strict=True):
            log_probs = network.token_log_probs(rows)
            log_prob += log_probs.gather(1, wanted[:, None]).double().sum().item()
            is_greedy &= log_probs.argmax(-1).equal(wanted)
        if not np.isfinite(log_prob):
            raise InputError("the model's outputs are not finite, so it has no likelihood: its weights have diverged")
        return log_prob, is_greedy
