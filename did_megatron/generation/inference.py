"""A network that is ready for inference. The public model, evaluations and a run's samples all go through it."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from did_megatron.checkpoints.loading import load_weights
from did_megatron.checkpoints.weights import Weights
from did_megatron.core.batch import Blanks, PinnedSequences
from did_megatron.core.config import SamplerSettings, token_controls
from did_megatron.core.model import Transformer
from did_megatron.core.process import Process
from did_megatron.core.randomness import derive_seed
from did_megatron.core.samplers import Generated, SampleBatch, Sampler, check_blanks
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.devices import DTYPES, choose_device, supports_bf16
from did_megatron.errors import InputError
from did_megatron.generation.templates import Template, whole_characters
from did_megatron.objectives import in_blocks, objective_for
from did_megatron.objectives.elbo import Elbo, ElboEstimator, ParallelMap, serial_map
from did_megatron.recipes.kernels import choose_kernels
from did_megatron.recipes.plugins import checked_class
from did_megatron.recipes.schema import KernelSettings

BATCH_TOKENS = 32_768  # the most tokens in a batch of samples
MAX_SAMPLES = 10**6

AnySampler = str | type[Sampler] | Sampler  # a name is `module:Class`


class TooLongError(InputError):
    """An input does not fit in the model's sequences."""


@dataclass(frozen=True)
class Sample:
    """One generated text."""

    text: str  # with the given text, and without special tokens
    tokens: list[int]  # every id after the leading BOS
    fills: list[str]  # what was written after the prompt, or in each blank
    steps: list[int]  # for each token, the step that inserted it; 0 if it was given
    network_calls: int  # made for the batch that this sample was in
    met_cap: bool = False  # whether a cap stopped it, so that it may lack tokens


@dataclass(frozen=True)
class InferenceModel:
    """A whole network on one device, with its objective, its tokenizer and a sampler."""

    network: Transformer
    objective: Process
    tokenizer: Tokenizer
    grid: str = SamplerSettings.grid  # the default
    source_adds_bos: bool | None = None  # as in `Weights`
    sampler: Sampler | None = None  # by default, the objective's

    @classmethod
    def of(cls, weights: Weights, device: torch.device, compiled: bool = False) -> Self:
        recipe = weights.recipe
        tokenizer = weights.tokenizer
        precision = recipe.train.precision if supports_bf16(device) else "fp32"
        kernels = choose_kernels(
            KernelSettings(compile=False), device, precision, recipe.model.head_size, in_blocks(recipe)
        )
        objective = objective_for(recipe, tokenizer.info.vocab_size, tokenizer.info.separator)
        network = Transformer(objective.architecture, replace(kernels, compile_inference=compiled))
        load_weights(weights, [network])
        network.to(device, DTYPES[precision]).eval()
        return cls(network, objective, tokenizer, recipe.eval.sample_grid, weights.source_adds_bos)

    def with_sampler(self, sampler: AnySampler | None) -> Self:
        """The same model with another sampler. A name is imported, so it must be one that the user typed."""
        return self if sampler is None else replace(self, sampler=fitting_sampler(sampler, self.objective))

    @property
    def room(self) -> int:
        """How many tokens a sequence holds after its BOS."""
        return self.network.architecture.seq_len - 1

    def sampler_settings(self, **options: Any) -> SamplerSettings:
        options = token_controls(options, self.tokenizer.info.vocab_size, lambda: self.tokenizer.token_texts)
        return self.objective.sampler_settings(**{"grid": self.grid, **options})

    def check_fits(self, tokens: int, what: str) -> None:
        if tokens > self.room:
            raise TooLongError(f"{what} has {tokens:,} tokens, and this model's sequences hold at most {self.room:,}")

    def checked(self, template: Template, what: str, settings: SamplerSettings, lengths: Any = None) -> Template:
        """The template with these lengths, if it fits and if the objective can fill its blanks."""
        self.check_fits(len(template), what)
        try:
            template = template.with_lengths(lengths)
            cap = np.array([self._cap(template, settings)])
            check_blanks(self.objective, Blanks.of(self._pinned([template]), template.gap_lengths), cap)
        except InputError as error:
            raise InputError(f"{what}: {error}") from None
        return template

    def bos_before(self, tokens: list[int], had_bos: bool | None = None) -> list[int]:
        """The BOS that the network reads before these ids, or an empty list.

        A model that we trained always reads one. A transformers model gets one only where transformers would give it
        one, or where nothing else is given. Ids that a caller encoded say so themselves, through `had_bos`.
        """
        in_transformers = self.source_adds_bos if had_bos is None else had_bos
        return [self.tokenizer.info.bos] if self.source_adds_bos is None or in_transformers or not tokens else []

    def new_batch(self) -> SampleBatch:
        sampler = copy.copy(self.sampler or Sampler())  # the user may put the same one on several models
        sampler.objective = self.objective
        return SampleBatch(self.network, sampler)

    def fill(
        self, templates: list[Template], settings: SamplerSettings, seed: int, parallel_map: ParallelMap = serial_map
    ) -> list[Sample]:
        """Fills each template's blanks. A sample's random numbers come from the seed and its index alone."""
        size = max(1, BATCH_TOKENS // (self.room + 1))

        def fill_batch(first: int) -> list[Generated]:
            batch = self.new_batch()
            texts = batch.finish(self.start(batch, templates[first : first + size], settings, seed, first))
            calls = max(text.network_calls for text in texts)
            return [text._replace(network_calls=calls) for text in texts]

        texts = (text for batch in parallel_map(fill_batch, range(0, len(templates), size)) for text in batch)
        return [self.sample_of(template, text, settings) for template, text in zip(templates, texts, strict=True)]

    def start(
        self, batch: SampleBatch, templates: list[Template], settings: SamplerSettings, seed: int, first: int = 0
    ) -> list[int]:
        """Adds templates to a batch as the seed's samples from index `first` on, and returns their ids."""
        given = self._pinned(templates)
        max_lengths = given.lengths + [self._cap(template, settings) for template in templates]
        seeds = [derive_seed(seed, "samples", first + index) for index in range(len(templates))]
        settings = replace(settings, stop_tokens=tuple(self.tokenizer.info.stops))
        return batch.add(given, max_lengths, settings, seeds, [gap for one in templates for gap in one.gap_lengths])

    def sample_of(self, template: Template, text: Generated, settings: SamplerSettings) -> Sample:
        blanks, met_cap = self.blanks_of(template, text, settings)
        fills = template.fills(blanks, self.tokenizer)
        start = len(self._bos(template))
        return Sample(template.text(fills), text.tokens[start:], fills, text.steps[start:], text.network_calls, met_cap)

    def blanks_of(self, template: Template, text: Generated, settings: SamplerSettings) -> tuple[list[list[int]], bool]:
        """The tokens of each blank, and whether the text reached its cap. Characters that the cap cut are left out."""
        start = len(self._bos(template))
        blanks = [text.tokens[start:][place] for place in template.places(text.steps[start:])]
        is_full = bool(blanks) and not text.is_planned and sum(map(len, blanks)) >= self._cap(template, settings)
        is_full |= text.is_squeezed and settings.max_tokens is not None  # such a text may end just short of its cap
        met_cap = is_full or (self.objective.writes_one_token_a_step and settings.steps in text.steps)
        if met_cap and "\ufffd" in self.tokenizer.decode(text.tokens):
            has_holes = self.objective.can_infill and not self.objective.fixed_length
            blanks = [whole_characters(blank, self.tokenizer, anywhere=has_holes) for blank in blanks]
        return blanks, met_cap

    def _bos(self, template: Template) -> list[int]:
        return self.bos_before(template.tokens[0], template.had_bos)

    def _pinned(self, templates: list[Template]) -> PinnedSequences:
        return PinnedSequences.of_templates([[self._bos(one) + one.tokens[0], *one.tokens[1:]] for one in templates])

    def _cap(self, template: Template, settings: SamplerSettings) -> int:
        """How many tokens may be written into a template. Ids with no BOS may use its place, as in transformers."""
        room = self.room - len(template) + (template.had_bos is False and not self._bos(template))
        return self.objective.most_new_tokens(room, settings) if len(template.pieces) > 1 else 0

    def encode_pair(self, prompt: str, text: str) -> tuple[list[int], list[int]]:
        """Encodes the two as one text, and splits the ids where the prompt's end."""
        whole, (given,) = self.tokenizer.encode_pairs([(prompt, text)])
        return whole.tokens[:given].tolist(), whole.tokens[given:].tolist()

    def conditional_elbo(self, prompt: list[int], text: list[int], draws: int, seed: int) -> Elbo:
        """Bounds -log p(text | prompt). All texts get the same times, which makes their differences less noisy."""
        given = self.bos_before(prompt) + prompt
        example = PinnedSequences.after_prompts(Sequences.of([given + text]), np.array([len(given) - 1]))
        return ElboEstimator(self.network, self.objective, draws).bound(example, derive_seed(seed, "score"))


def fitting_sampler(sampler: AnySampler, objective: Process) -> Sampler:
    """Imports a sampler if it is given by name, and refuses one that does not fit the objective."""
    wanted = type(sampler) if isinstance(sampler, Sampler) else sampler
    label = f"the sampler {getattr(wanted, '__name__', wanted)}"
    kind = checked_class(wanted, Sampler, label)
    if not isinstance(objective, kind.fits):
        names = " or ".join(one.__name__ for one in (kind.fits if isinstance(kind.fits, tuple) else [kind.fits]))
        raise InputError(f"{label} fits only {names} and its subclasses, and this model is {objective.config.name}")
    return sampler if isinstance(sampler, Sampler) else kind()


def check_sample_count(count: int) -> None:
    if not 1 <= count <= MAX_SAMPLES:
        raise InputError(f"the number of samples must be at least 1 and at most {MAX_SAMPLES:,}, not {count}")


def resolve_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if kind not in ("auto", "cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    return choose_device(kind, int(index or 0))
