"""A network ready for inference, and what the public model, the evaluations and training's samples ask of it."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from did_megatron.checkpoints.tensors import load_weights
from did_megatron.checkpoints.weights import Weights
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError
from did_megatron.generation.sampler import SamplerSettings, decodes_greedily, sample
from did_megatron.generation.templates import Template, marked
from did_megatron.model.architecture import Architecture
from did_megatron.model.network import Network
from did_megatron.objectives import objective_for
from did_megatron.objectives.bound import Bound, Scorer, Spread, one_by_one
from did_megatron.objectives.interface import Objective
from did_megatron.objectives.pinning import Marked
from did_megatron.ops.kernels import choose_device, choose_kernels, supports_bf16
from did_megatron.recipes.schema import KernelSettings
from did_megatron.seeds import derive_seed

# Samples are made together in batches of at most this many tokens.
BATCH_TOKENS = 32_768


@dataclass(frozen=True)
class Sample:
    text: str  # with the given text, and without special tokens
    tokens: list[int]  # every id after the leading BOS
    fills: list[str]  # what was written after the prompt, or in each blank
    steps: list[int]  # for each token, the step that inserted it; 0 if it was given
    network_calls: int  # made for the batch that this sample was in


@dataclass(frozen=True)
class Loaded:
    network: Network
    objective: Objective
    tokenizer: Tokenizer

    @classmethod
    def of(cls, weights: Weights, device: torch.device, compiled: bool = False) -> "Loaded":
        recipe, tokenizer = weights.recipe, Tokenizer.stored_in(weights.folder, weights.tokenizer)
        precision = recipe.train.precision if supports_bf16(device) else "fp32"
        kernels = choose_kernels(KernelSettings(compile=False), device, precision, recipe.model.head_size)
        network = Network(
            Architecture.of(recipe, tokenizer.info.vocab_size), replace(kernels, compile_inference=compiled)
        )
        load_weights(weights, [network])
        network.to(device, torch.bfloat16 if precision == "bf16" else torch.float32).eval()
        return cls(network, objective_for(recipe, tokenizer.info.vocab_size, tokenizer.info.separator), tokenizer)

    @property
    def device(self) -> torch.device:
        return self.network.token_head.weight.device

    @property
    def room(self) -> int:
        """Tokens in a sequence, after its BOS."""
        return self.network.architecture.seq_len - 1

    @property
    def batch_size(self) -> int:
        return max(1, BATCH_TOKENS // (self.room + 1))

    def check_fits(self, tokens: int, what: str) -> None:
        if tokens > self.room:
            raise InputError(f"{what} has {tokens:,} tokens, and this model's sequences hold at most {self.room:,}")

    def fill(
        self, templates: list[Template], settings: SamplerSettings, seed: int, spread: Spread = one_by_one
    ) -> list[Sample]:
        """Each batch has a generator of its own, so the samples do not depend on how batches are spread."""

        def fill_batch(first: int) -> list[Sample]:
            batch = templates[first : first + self.batch_size]
            given = marked(batch, self.tokenizer.info.bos)
            new = [min(settings.max_tokens or self.room, self.room - len(one)) * bool(one.gaps) for one in batch]
            generator = torch.Generator(self.device).manual_seed(derive_seed(seed, "samples", first))
            drafts = sample(self.network, self.objective, given, given.lengths + new, settings, generator)
            samples, columns = [], map(drafts.each, (drafts.tokens, drafts.roles, drafts.born))
            for template, tokens, roles, born in zip(batch, *columns, strict=True):
                fills = template.fills(tokens, roles, self.tokenizer)
                samples.append(Sample(template.text(fills), tokens[1:], fills, born[1:], drafts.network_calls))
            return samples

        return [one for batch in spread(fill_batch, range(0, len(templates), self.batch_size)) for one in batch]

    def encode_pair(self, prompt: str, text: str) -> tuple[list[int], list[int]]:
        first = self.tokenizer.encode([prompt or text]).tokens.tolist()
        return (first, self.tokenizer.encode_after_text(text)) if prompt else ([], first)

    def conditional_bound(self, prompt: list[int], text: list[int], draws: int, seed: int) -> Bound:
        """Every text meets the same times, so that the differences between texts are less noisy than each."""
        return Scorer(self.network, self.objective, draws).bound(
            self._pairs([(prompt, text)]), derive_seed(seed, "score")
        )

    def are_greedy(self, pairs: list[tuple[list[int], list[int]]]) -> list[bool]:
        return decodes_greedily(self.network, self.objective, self._pairs(pairs))

    def _pairs(self, pairs: list[tuple[list[int], list[int]]]) -> Marked:
        sequences = Sequences.of([self.tokenizer.info.bos, *prompt, *text] for prompt, text in pairs)
        return Marked.after_prompts(sequences, np.array([len(prompt) for prompt, _ in pairs]))


def resolve_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if kind not in ("auto", "cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    return choose_device(kind, int(index or 0))
