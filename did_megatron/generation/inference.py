"""A network ready for inference, and what the public model, the evaluations and training's samples ask of it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from did_megatron.checkpoints.loading import load_weights
from did_megatron.checkpoints.weights import Weights
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError
from did_megatron.generation.sampler import Generated, Sampler, check_blanks
from did_megatron.generation.templates import Template, pinned_tokens, whole_characters
from did_megatron.model.roles import CLOSED, FREE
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
    met_cap: bool = False  # whether it has as many tokens as were allowed, and so may lack some


@dataclass(frozen=True)
class InferenceModel:
    """A whole network on one device, with its objective and its tokenizer."""

    network: Transformer
    objective: Objective
    tokenizer: Tokenizer
    grid: str = SamplerSettings.grid  # of samples that ask for none
    source_adds_bos: bool | None = None  # as in `Weights`

    @classmethod
    def of(cls, weights: Weights, device: torch.device, compiled: bool = False) -> "InferenceModel":
        recipe, tokenizer = weights.recipe, weights.open_tokenizer()
        precision = recipe.train.precision if supports_bf16(device) else "fp32"
        kernels = choose_kernels(KernelSettings(compile=False), device, precision, recipe.model.head_size)
        objective = objective_for(recipe, tokenizer.info.vocab_size, tokenizer.info.separator)
        network = Transformer(objective.architecture, replace(kernels, compile_inference=compiled))
        load_weights(weights, [network])
        network.to(device, torch.bfloat16 if precision == "bf16" else torch.float32).eval()
        return cls(network, objective, tokenizer, recipe.eval.sample_grid, weights.source_adds_bos)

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
        # With one token a step, fewer steps than there is room for would cut a long text.
        steps = max(SamplerSettings.steps, self.room * self.objective.writes_one_token_a_step)
        return SamplerSettings(**{"grid": self.grid, "steps": steps, **options})

    def check_fits(self, tokens: int, what: str) -> None:
        if tokens > self.room:
            raise InputError(f"{what} has {tokens:,} tokens, and this model's sequences hold at most {self.room:,}")

    def check_can_fill(self, template: Template) -> None:
        check_blanks(self.objective, pinned_tokens([template], self.tokenizer.info.bos))

    def fill(
        self, templates: list[Template], settings: SamplerSettings, seed: int, parallel_map: ParallelMap = serial_map
    ) -> list[Sample]:
        """Fills each template's blanks. Its random numbers come from the seed and its index alone."""
        texts = self.write(templates, settings, seed, parallel_map)
        return [self.sample_of(template, text, settings) for template, text in zip(templates, texts, strict=True)]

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
        given = _as_read(pinned_tokens(templates, self.tokenizer.info.bos), list(map(self.reads_bos, templates)))
        settings = replace(settings, stop_tokens=tuple(self.tokenizer.info.stops))
        seeds = [derive_seed(seed, "samples", first + index) for index in range(len(templates))]
        return sampler.add(given, given.lengths + [self.most_new(one, settings) for one in templates], settings, seeds)

    def most_new(self, template: Template, settings: SamplerSettings) -> int:
        """How many tokens may be written into a template."""
        return min(settings.max_tokens or self.room, self.room - len(template)) * bool(template.gaps)

    def sample_of(self, template: Template, text: Generated, settings: SamplerSettings) -> Sample:
        has_bos, met_cap = self.reads_bos(template), self.met_cap(template, text, settings)
        tokens, roles = self.mended(text) if met_cap else (text.tokens, text.roles)
        fills = template.fills([self.tokenizer.info.bos, *tokens[has_bos:]], [CLOSED, *roles[has_bos:]], self.tokenizer)
        return Sample(
            template.text(fills), text.tokens[has_bos:], fills, text.steps[has_bos:], text.network_calls, met_cap
        )

    def met_cap(self, template: Template, text: Generated, settings: SamplerSettings) -> bool:
        """Whether a text has used all the tokens that it may, or all the steps where a step writes one."""
        is_out_of_steps = self.objective.writes_one_token_a_step and settings.steps in text.steps
        return is_out_of_steps or (bool(template.gaps) and text.roles.count(FREE) >= self.most_new(template, settings))

    def mended(self, text: Generated) -> tuple[list[int], list[int]]:
        """The tokens and roles to decode of a text that met its cap, without the characters that the cap cut in two."""
        if "\ufffd" not in self.tokenizer.decode(text.tokens):
            return text.tokens, text.roles
        lacks_throughout = self.objective.can_infill and not self.objective.fixed_length
        left, tokens, roles = whole_characters(text.tokens, self.tokenizer, lacks_throughout), [], []
        for token, role, own in zip(text.tokens, text.roles, left, strict=True):
            kept = own if role == FREE else [token]
            tokens += kept
            roles += [role] * len(kept)
        return tokens, roles

    def encode_pair(self, prompt: str, text: str) -> tuple[list[int], list[int]]:
        """The ids of the two as one text, divided where the prompt's own ids end."""
        whole, (given,) = self.tokenizer.encode_pairs([(prompt, text)])
        return whole.tokens[:given].tolist(), whole.tokens[given:].tolist()

    def conditional_elbo(self, prompt: list[int], text: list[int], draws: int, seed: int) -> Elbo:
        """Bounds -log p(text | prompt). All texts meet the same times, which makes their differences less noisy."""
        return ElboEstimator(self.network, self.objective, draws).bound(
            self._pairs([(prompt, text)]), derive_seed(seed, "score")
        )

    def _pairs(self, pairs: list[tuple[list[int], list[int]]]) -> PinnedSequences:
        sequences = Sequences.of([self.tokenizer.info.bos, *prompt, *text] for prompt, text in pairs)
        pinned = PinnedSequences.after_prompts(sequences, np.array([len(prompt) for prompt, _ in pairs]))
        return _as_read(pinned, [self.source_adds_bos is not False or not prompt for prompt, _ in pairs])

    def reads_bos(self, template: Template) -> bool:
        """A transformers model gets a BOS only where transformers would give it one, or where nothing else is given."""
        if self.source_adds_bos is None or not template.tokens[0]:
            return True
        return self.source_adds_bos if template.had_bos is None else template.had_bos


def _as_read(sequences: PinnedSequences, reads_bos: list[bool]) -> PinnedSequences:
    is_kept = np.ones(len(sequences.tokens), bool)
    is_kept[sequences.offsets[:-1]] = reads_bos
    return sequences.keep(is_kept)


def resolve_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if kind not in ("auto", "cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    return choose_device(kind, int(index or 0))
