"""A network that is ready for inference. The public model, evaluations and a run's samples all go through it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from did_megatron.checkpoints.loading import load_weights
from did_megatron.checkpoints.weights import Weights
from did_megatron.core.batch import CLOSED, FREE, PinnedSequences
from did_megatron.core.config import SamplerSettings
from did_megatron.core.model import Transformer
from did_megatron.core.process import Process
from did_megatron.core.randomness import derive_seed
from did_megatron.core.samplers import Generated, SampleBatch, Sampler, check_blanks
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.devices import choose_device, supports_bf16
from did_megatron.errors import InputError
from did_megatron.generation.templates import Template, whole_characters
from did_megatron.objectives import objective_for
from did_megatron.objectives.elbo import Elbo, ElboEstimator, ParallelMap, serial_map
from did_megatron.recipes.kernels import choose_kernels
from did_megatron.recipes.plugins import checked_class
from did_megatron.recipes.schema import KernelSettings

BATCH_TOKENS = 32_768  # the most tokens in a batch of samples
MAX_SAMPLES = 10**6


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
    """A whole network on one device, with its objective, its tokenizer and a sampler."""

    network: Transformer
    objective: Process
    tokenizer: Tokenizer
    grid: str = SamplerSettings.grid  # for samples that ask for none
    source_adds_bos: bool | None = None  # as in `Weights`
    sampler: type[Sampler] = Sampler

    @classmethod
    def of(cls, weights: Weights, device: torch.device, compiled: bool = False) -> Self:
        recipe = weights.recipe
        tokenizer = weights.open_tokenizer()
        precision = recipe.train.precision if supports_bf16(device) else "fp32"
        kernels = choose_kernels(KernelSettings(compile=False), device, precision, recipe.model.head_size)
        objective = objective_for(recipe, tokenizer.info.vocab_size, tokenizer.info.separator)
        network = Transformer(objective.architecture, replace(kernels, compile_inference=compiled))
        load_weights(weights, [network])
        network.to(device, torch.bfloat16 if precision == "bf16" else torch.float32).eval()
        return cls(network, objective, tokenizer, recipe.eval.sample_grid, weights.source_adds_bos)

    def with_sampler(self, sampler: str | type[Sampler] | None) -> Self:
        """The same model with another sampler. A name is imported, so it must be one that the user typed."""
        return self if sampler is None else replace(self, sampler=fitting_sampler(sampler, self.objective))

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
        return self.objective.sampler_settings(**{"grid": self.grid, **options})

    def check_fits(self, tokens: int, what: str) -> None:
        if tokens > self.room:
            raise InputError(f"{what} has {tokens:,} tokens, and this model's sequences hold at most {self.room:,}")

    def check_can_fill(self, template: Template) -> None:
        check_blanks(self.objective, self._given([template]))

    def new_batch(self) -> SampleBatch:
        return SampleBatch(self.network, self.sampler(self.objective))

    def fill(
        self, templates: list[Template], settings: SamplerSettings, seed: int, parallel_map: ParallelMap = serial_map
    ) -> list[Sample]:
        """Fills each template's blanks. A sample's random numbers come from the seed and its index alone."""

        def fill_batch(first: int) -> list[Generated]:
            batch = self.new_batch()
            texts = batch.finish(self.start(batch, templates[first : first + self.batch_size], settings, seed, first))
            calls = max(text.network_calls for text in texts)
            return [text._replace(network_calls=calls) for text in texts]

        batches = parallel_map(fill_batch, range(0, len(templates), self.batch_size))
        texts = (text for batch in batches for text in batch)
        return [self.sample_of(template, text, settings) for template, text in zip(templates, texts, strict=True)]

    def start(
        self, batch: SampleBatch, templates: list[Template], settings: SamplerSettings, seed: int, first: int = 0
    ) -> list[int]:
        """Adds templates to a batch as the seed's samples from index `first` on, and returns their ids."""
        given = self._given(templates)
        max_lengths = given.lengths + [self.most_new(template, settings) for template in templates]
        seeds = [derive_seed(seed, "samples", first + index) for index in range(len(templates))]
        return batch.add(given, max_lengths, replace(settings, stop_tokens=tuple(self.tokenizer.info.stops)), seeds)

    def _given(self, templates: list[Template]) -> PinnedSequences:
        bos = [self.tokenizer.info.bos]
        rows = [[bos * self.reads_bos(one) + one.tokens[0], *one.tokens[1:]] for one in templates]
        return PinnedSequences.of_templates(rows)

    def reads_bos(self, template: Template) -> bool:
        """A transformers model gets a BOS only where transformers would give it one, or where nothing else is given."""
        if self.source_adds_bos is None or not template.tokens[0]:
            return True
        return self.source_adds_bos if template.had_bos is None else template.had_bos

    def most_new(self, template: Template, settings: SamplerSettings) -> int:
        """How many tokens may be written into a template."""
        return min(settings.max_tokens or self.room, self.room - len(template)) * bool(template.gaps)

    def sample_of(self, template: Template, text: Generated, settings: SamplerSettings) -> Sample:
        start = int(self.reads_bos(template))
        met_cap = self.met_cap(template, text, settings)
        tokens, roles = self.without_cut_characters(text) if met_cap else (text.tokens, text.roles)
        fills = template.fills([self.tokenizer.info.bos, *tokens[start:]], [CLOSED, *roles[start:]], self.tokenizer)
        return Sample(template.text(fills), text.tokens[start:], fills, text.steps[start:], text.network_calls, met_cap)

    def met_cap(self, template: Template, text: Generated, settings: SamplerSettings) -> bool:
        """Whether a text has used all the tokens that it may, or all its steps if a step writes one token."""
        is_out_of_steps = self.objective.writes_one_token_a_step and settings.steps in text.steps
        return is_out_of_steps or (bool(template.gaps) and text.roles.count(FREE) >= self.most_new(template, settings))

    def without_cut_characters(self, text: Generated) -> tuple[list[int], list[int]]:
        """The tokens and roles of a text that met its cap, without the characters that the cap cut in two."""
        if "\ufffd" not in self.tokenizer.decode(text.tokens):
            return text.tokens, text.roles
        has_holes = self.objective.can_infill and not self.objective.fixed_length
        remains = whole_characters(text.tokens, self.tokenizer, anywhere=has_holes)
        pairs = [
            (kept, role)
            for token, role, rest in zip(text.tokens, text.roles, remains, strict=True)
            for kept in (rest if role == FREE else [token])
        ]
        return [token for token, _ in pairs], [role for _, role in pairs]

    def encode_pair(self, prompt: str, text: str) -> tuple[list[int], list[int]]:
        """The ids of the two as one text, divided where the prompt's own ids end."""
        whole, (given,) = self.tokenizer.encode_pairs([(prompt, text)])
        return whole.tokens[:given].tolist(), whole.tokens[given:].tolist()

    def conditional_elbo(self, prompt: list[int], text: list[int], draws: int, seed: int) -> Elbo:
        """Bounds -log p(text | prompt). All texts get the same times, which makes their differences less noisy."""
        given = [self.tokenizer.info.bos] * (self.source_adds_bos is not False or not prompt) + prompt
        example = PinnedSequences.after_prompts(Sequences.of([given + text]), np.array([len(given) - 1]))
        return ElboEstimator(self.network, self.objective, draws).bound(example, derive_seed(seed, "score"))


def fitting_sampler(sampler: str | type[Sampler], objective: Process) -> type[Sampler]:
    """Imports a sampler if it is given as `module:Class`, and refuses one that does not fit the objective."""
    label = f"the sampler {getattr(sampler, '__name__', sampler)}"
    kind = checked_class(sampler, Sampler, label)
    if not isinstance(objective, kind.fits):
        names = " or ".join(one.__name__ for one in (kind.fits if isinstance(kind.fits, tuple) else [kind.fits]))
        raise InputError(f"{label} fits only {names} and its subclasses, and this model is {objective.config.name}")
    return kind


def check_sample_count(count: int) -> None:
    if not 1 <= count <= MAX_SAMPLES:
        raise InputError(f"the number of samples must be at least 1 and at most {MAX_SAMPLES:,}, not {count}")


def resolve_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if kind not in ("auto", "cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    return choose_device(kind, int(index or 0))
