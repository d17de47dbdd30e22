"""A network ready for inference, and what the public model, the evaluations and training's samples ask of it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from did_megatron.checkpoints.loading import load_weights
from did_megatron.checkpoints.weights import PretrainedWeights, Weights
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError
from did_megatron.generation.sampler import Generated, Sampler, check_blanks, decodes_greedily
from did_megatron.generation.templates import Template, pinned_tokens
from did_megatron.model.roles import CLOSED
from did_megatron.model.transformer import Transformer
from did_megatron.objectives import objective_for
from did_megatron.objectives.base import Objective
from did_megatron.objectives.decoding import SamplerSettings
from did_megatron.objectives.elbo import Elbo, ElboEstimator, ParallelMap, serial_map
from did_megatron.objectives.pinning import PinnedSequences
from did_megatron.ops.kernels import choose_device, choose_kernels, supports_bf16
from did_megatron.recipes.schema import KernelSettings
from did_megatron.seeds import derive_seed

# Samples are made together in batches of at most this many tokens.
BATCH_TOKENS = 32_768


@dataclass(frozen=True)
class Sample:
    """One generated text."""

    text: str  # with the given text, and without special tokens
    tokens: list[int]  # every id after the leading BOS
    fills: list[str]  # what was written after the prompt, or in each blank
    steps: list[int]  # for each token, the step that inserted it; 0 if it was given
    network_calls: int  # made for the batch that this sample was in


@dataclass(frozen=True)
class InferenceModel:
    """A whole network on one device, with its objective and its tokenizer."""

    network: Transformer
    objective: Objective
    tokenizer: Tokenizer
    grid: str = SamplerSettings.grid  # of samples that ask for none
    prompts_follow_bos: bool = True  # or, as in transformers for such a tokenizer, a prompt starts the sequence

    @classmethod
    def of(cls, weights: Weights, device: torch.device, compiled: bool = False) -> "InferenceModel":
        recipe, tokenizer = weights.recipe, Tokenizer.stored_in(weights.folder, weights.tokenizer)
        precision = recipe.train.precision if supports_bf16(device) else "fp32"
        kernels = choose_kernels(KernelSettings(compile=False), device, precision, recipe.model.head_size)
        objective = objective_for(recipe, tokenizer.info.vocab_size, tokenizer.info.separator)
        network = Transformer(objective.architecture, replace(kernels, compile_inference=compiled))
        load_weights(weights, [network])
        network.to(device, torch.bfloat16 if precision == "bf16" else torch.float32).eval()
        follow_bos = not isinstance(weights, PretrainedWeights) or tokenizer.adds_bos
        return cls(network, objective, tokenizer, recipe.eval.sample_grid, follow_bos)

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def room(self) -> int:
        """How many tokens a sequence holds after its BOS."""
        return self.network.architecture.seq_len - 1

    @property
    def batch_size(self) -> int:
        return max(1, BATCH_TOKENS // (self.room + 1))

    def sampler_settings(self, **options: Any) -> SamplerSettings:
        return SamplerSettings(**{"grid": self.grid, **options})

    def check_fits(self, tokens: int, what: str) -> None:
        if tokens > self.room:
            raise InputError(f"{what} has {tokens:,} tokens, and this model's sequences hold at most {self.room:,}")

    def check_can_fill(self, template: Template) -> None:
        check_blanks(self.objective, pinned_tokens([template], self.tokenizer.info.bos))

    def fill(
        self, templates: list[Template], settings: SamplerSettings, seed: int, parallel_map: ParallelMap = serial_map
    ) -> list[Sample]:
        """Fills each template's blanks. Its random numbers come from the seed and its index alone."""
        return list(map(self.sample_of, templates, self.write(templates, settings, seed, parallel_map)))

    def write(
        self, templates: list[Template], settings: SamplerSettings, seed: int, parallel_map: ParallelMap = serial_map
    ) -> list[Generated]:
        """`fill`, before its tokens are decoded."""

        def write_batch(first: int) -> list[Generated]:
            sampler = Sampler(self.network, self.objective)
            texts = sampler.finish(
                self.start(sampler, templates[first : first + self.batch_size], settings, seed, first)
            )
            calls = max(text.network_calls for text in texts)
            return [text._replace(network_calls=calls) for text in texts]

        return [one for batch in parallel_map(write_batch, range(0, len(templates), self.batch_size)) for one in batch]

    def start(
        self, sampler: Sampler, templates: list[Template], settings: SamplerSettings, seed: int, first: int = 0
    ) -> list[int]:
        """Adds templates to a sampler, as those from index `first` on of that seed, and returns their ids."""
        given = self._as_read(pinned_tokens(templates, self.tokenizer.info.bos))
        seeds = [derive_seed(seed, "samples", first + index) for index in range(len(templates))]
        return sampler.add(given, given.lengths + [self.most_new(one, settings) for one in templates], settings, seeds)

    def most_new(self, template: Template, settings: SamplerSettings) -> int:
        """How many tokens may be written into a template."""
        return min(settings.max_tokens or self.room, self.room - len(template)) * bool(template.gaps)

    def sample_of(self, template: Template, text: Generated) -> Sample:
        has_bos = self.prompts_follow_bos or not template.tokens[0]
        tokens, roles, steps = (values[has_bos:] for values in (text.tokens, text.roles, text.steps))
        fills = template.fills([self.tokenizer.info.bos, *tokens], [CLOSED, *roles], self.tokenizer)
        return Sample(template.text(fills), tokens, fills, steps, text.network_calls)

    def encode_pair(self, prompt: str, text: str) -> tuple[list[int], list[int]]:
        first = self.tokenizer.encode([prompt or text]).tokens.tolist()
        return (first, self.tokenizer.encode_after_text(text)) if prompt else ([], first)

    def conditional_elbo(self, prompt: list[int], text: list[int], draws: int, seed: int) -> Elbo:
        """Bounds -log p(text | prompt). All texts meet the same times, which makes their differences less noisy."""
        return ElboEstimator(self.network, self.objective, draws).bound(
            self._pairs([(prompt, text)]), derive_seed(seed, "score")
        )

    def are_greedy(self, pairs: list[tuple[list[int], list[int]]]) -> list[bool]:
        return decodes_greedily(self.network, self.objective, self._pairs(pairs))

    def _pairs(self, pairs: list[tuple[list[int], list[int]]]) -> PinnedSequences:
        sequences = Sequences.of([self.tokenizer.info.bos, *prompt, *text] for prompt, text in pairs)
        return self._as_read(PinnedSequences.after_prompts(sequences, np.array([len(prompt) for prompt, _ in pairs])))

    def _as_read(self, sequences: PinnedSequences) -> PinnedSequences:
        """Drops each BOS that comes before a prompt, for a model that expects none there."""
        if self.prompts_follow_bos:
            return sequences
        is_kept, starts = np.ones(len(sequences.tokens), bool), sequences.offsets[:-1]
        is_kept[starts] = (sequences.lengths == 1) | (sequences.roles[starts] != CLOSED)
        return sequences.keep(is_kept)


def resolve_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if kind not in ("auto", "cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    return choose_device(kind, int(index or 0))
