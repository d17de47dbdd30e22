"""The model as transformers opens it. It turns padded batches into packs, and back.

An export has this file beside the core's files, which the relative imports refer to. Nothing else imports it.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

import contextlib
import importlib
import os
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.utils import ModelOutput, cached_file

from .baselines import InsertionLM, MaskedDiffusion, NextTokenPrediction
from .batch import CLOSED, FREE, OPEN, ModelInput, Packing, PinnedSequences, Sight
from .blocks import InsertionInBlocks, MaskingInBlocks
from .config import Architecture, InputError, ProcessConfig, parse_lengths, token_controls
from .did import DeletionInsertion
from .model import Embedding, TokenHead, Transformer
from .plain_kernels import PlainKernels
from .process import Diffusion, Process, stratified_times
from .randomness import derive_seed
from .samplers import SampleBatch, Sampler
from .state import SamplerState  # noqa: F401 (transformers copies only the files that this one names)

_OBJECTIVES = {"did": DeletionInsertion, "masked": MaskedDiffusion, "ilm": InsertionLM, "causal": NextTokenPrediction}
_IN_BLOCKS = {"did": InsertionInBlocks, "masked": MaskingInBlocks}
_OWN_OPTIONS = (
    "seed",
    "steps",
    "grid",
    "natural_repeats",
    "confidence",
    "left_to_right",
    "lengths",
    "ban",
    "logit_bias",
)
_SHARED_OPTIONS = ("temperature", "top_k", "top_p", "logits_processor", "max_new_tokens", "max_tokens")
# transformers' options that cannot change what is written.
_IGNORED_OPTIONS = ("use_cache", "bos_token_id", "cache_implementation", "transformers_version", "_from_model_config")
# The values at which its other options ask for nothing, besides None, 0, false and an empty list.
_NEUTRAL = dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "length_penalty", "repetition_penalty"), 1)
_NEUTRAL |= {"encoder_repetition_penalty": 1}

Pieces = list[list[int]]  # given tokens, with a blank between each two pieces


class DidConfig(PreTrainedConfig):
    """An export's config.json."""

    model_type = "did"


@dataclass
class DidOutput(ModelOutput):
    """With labels, only the first two. Otherwise the others, which have a row for each token and zeros at padding.

    For insertion, row i describes the gap after token i.
    """

    loss: Tensor | None = None  # what training minimises, for each token that is learned
    nats: Tensor | None = None  # [batch]: this corruption's estimate of each text's negative ELBO
    last_hidden_state: Tensor | None = None  # [batch, length, width]
    logits: Tensor | None = None  # [batch, length, vocabulary]
    rates: Tensor | None = None  # [batch, length]: the expected number of tokens missing in each gap; only for DID
    extra_logits: Tensor | None = None  # [batch, length, the objective's own]


class _Kernels(PlainKernels):
    """Plain torch, but for did-megatron's N-ratio where that is installed."""

    def n_ratios(self, clean: PinnedSequences, kept: PinnedSequences, device: torch.device) -> tuple[Tensor, ...]:
        with contextlib.suppress(ImportError):
            n_ratio = importlib.import_module("did_megatron").n_ratio
            arrays = (clean.tokens, clean.segment_offsets, kept.tokens, kept.segment_offsets)
            return tuple(part.to(device) for part in n_ratio(*map(torch.from_numpy, arrays)))
        return super().n_ratios(clean, kept, device)


class DidModel(PreTrainedModel, GenerationMixin):
    """A model that was trained with did-megatron."""

    config_class = DidConfig
    base_model_prefix = "network"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # so that Trainer averages the batches that it accumulates
    _tied_weights_keys: ClassVar = {"network.token_head.weight": "network.embedding.weight"}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        architecture = Architecture.from_dict(config.resolved["architecture"])
        self.network = Transformer(architecture, _Kernels())
        for module in (self.network.embedding, self.network.token_head):  # the files leave out the padding rows
            for name, whole in list(module.named_parameters()):
                setattr(module, name, nn.Parameter(whole[: module.parameter_roles[name].real_rows].detach()))
        kind = (_IN_BLOCKS if architecture.spec.in_blocks else _OBJECTIVES).get(config.objective["name"])
        self._objective: Process | None = kind(ProcessConfig(**config.resolved["objective"])) if kind else None
        self._bos = config.tokenizer["bos"]
        self._padding = config.tokenizer["separator"]
        self.gradient_checkpointing = False
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Every weight comes from the files."""

    def get_input_embeddings(self) -> Embedding:
        return self.network.embedding

    def get_output_embeddings(self) -> TokenHead:
        return self.network.token_head

    def save_pretrained(self, save_directory: str | os.PathLike[str], *arguments: Any, **options: Any) -> None:
        """Also copies the file from which did-megatron reads the tokenizer."""
        super().save_pretrained(save_directory, *arguments, **options)
        if stored := self.config.tokenizer["file"]:
            with contextlib.suppress(OSError):  # it is there already, or the model's first folder is gone
                source = cached_file(self.name_or_path, stored["name"], revision=self._revision)
                shutil.copyfile(source, f"{save_directory}/{stored['name']}")

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        noise: Tensor | float | None = None,
        roles: Tensor | None = None,
        labels: Tensor | None = None,
        seed: Any = None,
        **others: Any,
    ) -> DidOutput:
        """Runs sequences that start with BOS, padded on either side.

        `noise` is the share of the text that is corrupted, for all sequences or for each. By default it is a half.
        A token's role is 0 if it was generated. If it was given, it is 1 where text may follow and 2 elsewhere.
        By default only BOS is given. A model in blocks reads given text alone, and predicts each next token.

        With `labels`, the sequences are clean. They are corrupted here, at a random `noise` by default, and a label of
        -100 marks a given token. `seed` decides the corruption, and by default comes from torch's generator.
        """
        for name, value in others.items():
            if name not in ("return_dict", "use_cache") and value is not None and value is not False:
                raise InputError(f"this model's forward takes no {name}")
        for block in self.network.blocks:
            block.activation_checkpointing = self.gradient_checkpointing
        if labels is None:
            return self._read(input_ids, attention_mask, 0.5 if noise is None else noise, roles)
        if roles is not None:
            raise InputError("labels say which tokens are given, so they take no roles")
        return self._learn(self._examples(input_ids, attention_mask, labels), noise, _or_drawn(seed))

    def _learn(self, clean: PinnedSequences, noise: Tensor | float | None, seed: Any) -> DidOutput:
        """Draws its random numbers in the order of did-megatron's trainer."""
        objective = self._built_in("a loss")
        has_text = clean.blank_counts > 0
        clean = clean.select(np.flatnonzero(has_text))
        rng = np.random.default_rng(seed)
        if noise is None:
            t = stratified_times(len(clean), rng, objective.min_t)
        else:
            level = torch.as_tensor(noise, dtype=torch.float64).cpu().expand(len(has_text)).numpy()[has_text]
            if not ((level > 0) & (level <= 1)).all():
                raise InputError("with labels, noise must be above 0 and at most 1")
            t = objective.time_at(level) if isinstance(objective, Diffusion) else level
        keys = objective.telling_keys(len(clean), rng) if self.training else None
        corrupted = objective.with_told_lengths(objective.corrupt(clean, t, rng), keys)
        total, nats = objective.forward(self.network, objective.micro_batch(self.network, corrupted, 1, self.device))
        all_nats = nats.new_zeros(len(has_text)).masked_scatter(torch.from_numpy(has_text).to(nats.device), nats)
        return DidOutput(loss=total / max(1, int(clean.free_counts.sum())), nats=all_nats)

    def _examples(self, input_ids: Tensor, attention_mask: Tensor | None, labels: Tensor) -> PinnedSequences:
        """The clean sequences with their roles. Each row is as did-megatron would have prepared it."""
        if labels.shape != input_ids.shape or ((labels != input_ids) & (labels != -100)).any():
            raise InputError("each label must be its own token or -100, with no shift")
        rows = []
        roles = []
        is_real = _mask(input_ids, attention_mask)
        for tokens, is_free, own in zip(*(x.cpu().numpy() for x in (input_ids, labels != -100, is_real)), strict=True):
            tokens, is_free = self._unpadded(tokens[own], is_free[own])
            row_roles = np.where(is_free, FREE, np.where(np.append(is_free[1:], False), OPEN, CLOSED)).astype(np.int8)
            if len(tokens) > self.config.seq_len:
                raise InputError(f"a sequence has {len(tokens):,} tokens with its BOS, and {self.config.seq_len:,} fit")
            if self.network.architecture.spec.in_blocks and (is_free[:-1] & ~is_free[1:]).any():
                raise InputError("a model in blocks takes -100 only for a prompt: give each answer a row of its own")
            filling = (self.config.seq_len - len(tokens)) * (self.config.mode == "fixed" and is_free[-1])
            rows.append(np.pad(tokens, (0, filling), constant_values=self._padding))
            roles.append(np.pad(row_roles, (0, filling), constant_values=FREE))
        offsets = np.cumsum([0, *map(len, rows)])
        return PinnedSequences(np.concatenate(rows).astype(np.int64), offsets, np.concatenate(roles))

    def _unpadded(self, tokens: np.ndarray, is_free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A row without the padding that no mask marked, and with a given BOS."""
        is_padding = (tokens == self._padding) & ~is_free
        text = np.flatnonzero(~is_padding)
        kept = slice(max(0, text[0] - (self._bos == self._padding)), text[-1] + 1) if len(text) else slice(0)
        # A collator hides every separator, since it is also the padding token. One after learned text is learned.
        is_free = (is_free | (is_padding & np.append(False, is_free[:-1])))[kept]
        has_bos = tokens[kept][:1].tolist() == [self._bos]
        return np.append(self._bos, tokens[kept][has_bos:]), np.append(False, is_free[has_bos:])

    def _read(self, input_ids: Tensor, attention_mask: Tensor | None, noise: Any, roles: Tensor | None) -> DidOutput:
        is_real = _mask(input_ids, attention_mask)
        packing = Packing.of(is_real.sum(1).cpu(), input_ids.device)
        if not 1 <= packing.lengths.min() <= packing.lengths.max() <= self.config.seq_len:
            raise InputError(f"each sequence must have from 1 to {self.config.seq_len:,} tokens, with its BOS")
        level = torch.as_tensor(noise, dtype=torch.float32, device=input_ids.device).expand(len(input_ids))
        if self.network.architecture.spec.in_blocks:
            if roles is not None:
                raise InputError("a model in blocks takes no roles")
            roles = torch.full_like(packing.position, CLOSED)
            sight = Sight.of(*(values.cpu().numpy() for values in (packing.cu_seqlens, roles, packing.position)))
            outputs = self.network(ModelInput(input_ids[is_real], roles, packing, level, attention=sight))
        else:
            roles = torch.where(packing.position == 0, OPEN, FREE) if roles is None else roles[is_real]
            outputs = self.network(ModelInput(input_ids[is_real], roles, packing, level))

        def padded(rows: Tensor) -> Tensor:
            return rows.new_zeros(*is_real.shape, *rows.shape[1:]).index_put((is_real,), rows)

        rates = None
        if isinstance(self._objective, DeletionInsertion):
            missing = (self.config.seq_len - packing.lengths).to(level)
            rates = padded(self._objective.log_rates(outputs, roles, packing, level, missing).exp())
        logits = self.network.token_logits(outputs.hidden)
        extra_logits = outputs.logits[:, : self.network.architecture.spec.extra_logits]
        hidden = outputs.hidden[:, : self.network.architecture.width]
        return DidOutput(None, None, padded(hidden), padded(logits), rates, padded(extra_logits))

    def generate(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        streamer: Any = None,
        **options: Any,
    ) -> Tensor:
        """Returns each row of `input_ids`, then its new tokens up to the first end token, and then padding.

        Of transformers' options it takes `do_sample`, `temperature`, `top_k`, `top_p`, `max_new_tokens`, `max_length`,
        `num_return_sequences`, `eos_token_id`, `pad_token_id`, `suppress_tokens` and `logits_processor`.
        Its own are `seed`, `steps`, `grid`, `natural_repeats`, `lengths`, `ban` and `logit_bias`.
        A model in blocks also takes `confidence` and `left_to_right`.
        """
        input_ids = options.pop("inputs", None) if input_ids is None else input_ids
        if input_ids is None:
            input_ids = torch.tensor([[self._bos]], device=self.device)
        options = self._with_defaults(options, generation_config)
        copies = options.pop("num_return_sequences", 1)
        padding = options.pop("pad_token_id", self._padding)
        ends = np.ravel(torch.as_tensor(options.pop("eos_token_id", ())).tolist()).tolist()
        if "max_length" in options:
            options.setdefault("max_new_tokens", options.pop("max_length") - input_ids.shape[1])
        is_real = _mask(input_ids, attention_mask).repeat_interleave(copies, 0)
        input_ids = input_ids.repeat_interleave(copies, 0)
        if streamer and len(input_ids) > 1:
            raise InputError("a streamer takes one sequence at a time")
        prompts = [self._with_bos([row[own].tolist(), []]) for row, own in zip(input_ids, is_real, strict=True)]
        batch, ids = self._start(prompts, options)
        starts = {id: len(pieces[0]) for id, pieces in zip(ids, prompts, strict=True)}
        new = self._write(batch, starts, ends, streamer, input_ids)
        return torch.cat([input_ids, self._padded(new, padding).to(input_ids)], 1)

    def _write(
        self, batch: SampleBatch, starts: dict[int, int], ends: list[int], streamer: Any, prompt: Tensor
    ) -> list[list[int]]:
        """Each sample's new tokens. Only a text that grows in order can end early, or be streamed as it grows."""
        watched = list(starts) if self._built_in("sampling").writes_in_order else []
        new: dict[int, list[int]] = {id: [] for id in starts}
        with contextlib.ExitStack() as stack:
            if streamer:
                stack.callback(streamer.end)  # or an error would leave its reader waiting
                streamer.put(prompt.cpu())
            while batch:
                for id, text in batch.step(watched).items():
                    tokens = text.tokens[starts[id] :]
                    if end := next((count for count, token in enumerate(tokens, 1) if token in ends), None):
                        batch.remove([id])
                    if streamer and (more := tokens[len(new[id]) : end]):
                        streamer.put(torch.tensor(more))
                    new[id] = tokens[:end]
        return list(new.values())

    def _with_defaults(self, options: dict[str, Any], given: GenerationConfig | None) -> dict[str, Any]:
        """Arguments override the given config, and that the model's own. Options that ask for nothing are dropped."""
        merged: dict[str, Any] = {}
        for layer in (self.generation_config.to_dict(), given.to_dict() if given else {}, options):
            if layer.get("max_length"):
                merged.pop("max_new_tokens", None)
            merged |= {name: value for name, value in layer.items() if value is not None}
        return {name: value for name, value in merged.items() if name not in _IGNORED_OPTIONS}

    def infill(self, input_ids: Tensor, blanks: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Tensor:
        """Inserts text after each token at which `blanks` is true, and returns whole sequences, padded on the right.

        It takes the options of `generate` that steer sampling. `encode_templates` makes its inputs from text.
        """
        templates = []
        for row, marks, is_real in zip(input_ids, blanks, _mask(input_ids, attention_mask), strict=True):
            pieces = row[is_real].tensor_split((marks[is_real].nonzero().squeeze(1) + 1).tolist())
            templates.append(self._with_bos([piece.tolist() for piece in pieces]))
        batch, ids = self._start(templates, options)
        rows = [[self._bos] * (text.tokens[0] != self._bos) + text.tokens for text in batch.finish(ids)]
        return self._padded(rows, self._padding)

    def encode_templates(self, tokenizer: Any, templates: str | list[str], blank: str = "___") -> dict[str, Tensor]:
        """Makes the inputs of `infill` from texts such as "The ___ sat on ___"."""

        def encode(text: str) -> list[int]:
            return tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids

        def encode_after_text(text: str) -> list[int]:
            """Some tokenizers add a space at the start of a document."""
            before, together = map(encode, ("\n", "\n" + text))
            return together[len(before) :] if together[: len(before)] == before else encode(text)

        backend = tokenizer.backend_tokenizer
        is_by_pattern = type(backend.model).__name__ == "WordLevel" and type(backend.decoder).__name__ == "Fuse"
        if not blank:
            raise InputError("the mark for a blank cannot be empty")
        rows = []
        for text in [templates] if isinstance(templates, str) else templates:
            pieces = re.split(re.escape(blank) + "+" * (len(set(blank)) == 1), text)
            if is_by_pattern:
                if backend.decode(encode("".join(pieces))) != "".join(pieces):
                    raise InputError(f"the template {text[:80]!r} holds a token that the vocabulary lacks")
            elif self.config.tokenizer["file"]:  # in a vocabulary of words, a space belongs to the token after it
                pieces[:-1] = [piece.removesuffix(" ") for piece in pieces[:-1]]
            rows.append([[self._bos, *encode(pieces[0])], *map(encode_after_text, pieces[1:])])
        given = PinnedSequences.of_templates(rows)
        return {
            "input_ids": self._padded([given[row].tolist() for row in range(len(rows))], self._padding),
            "attention_mask": self._padded([[1] * length for length in given.lengths], 0),
            "blanks": self._padded([given.roles_of(row).tolist() for row in range(len(rows))], FREE) == OPEN,
        }

    def _with_bos(self, pieces: Pieces) -> Pieces:
        """Adds a missing BOS. A model that came from transformers gets one only if nothing else is given."""
        is_ours = getattr(self.config, "source_adds_bos", None) is None
        lacks_bos = not pieces[0] or (is_ours and pieces[0][0] != self._bos)
        return [[self._bos] * lacks_bos + pieces[0], *pieces[1:]]

    def _built_in(self, purpose: str) -> Process:
        if self._objective is None:
            raise InputError(f"{purpose} needs did-megatron and the objective {self.config.objective['name']}")
        return self._objective

    def _start(self, templates: list[Pieces], options: dict[str, Any]) -> tuple[SampleBatch, list[int]]:
        objective = self._built_in("sampling")
        options = _sampling_options(options)
        seed = _or_drawn(options.pop("seed", None))
        if "max_new_tokens" in options:
            options["max_tokens"] = options.pop("max_new_tokens")
        asked = options.pop("lengths", None)
        lengths = [length for pieces in templates for length in parse_lengths(asked, len(pieces) - 1)]
        options = token_controls(options, self.network.architecture.vocab_size, lambda: self._token_texts)
        defaults = {"grid": self.config.sample_grid, "stop_tokens": tuple(self.config.tokenizer.get("stops", ()))}
        settings = objective.sampler_settings(**defaults | options)
        given = PinnedSequences.of_templates(templates)
        room = self.config.seq_len - given.lengths
        if room.min() < 0:
            raise InputError(f"an input is too long: this model's sequences hold {self.config.seq_len - 1:,} tokens")
        new = np.array([objective.most_new_tokens(left, settings) for left in room.tolist()])
        new *= [len(pieces) > 1 for pieces in templates]
        seeds = [derive_seed(seed, "samples", index) for index in range(len(templates))]
        batch = SampleBatch(self.network, Sampler(objective))
        return batch, batch.add(given, given.lengths + new, settings, seeds, lengths)

    @property
    def _revision(self) -> str | None:
        return getattr(self.config, "_commit_hash", None)

    @cached_property
    def _token_texts(self) -> list[str]:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(self.name_or_path, revision=self._revision)
        ids = [[id] for id in range(self.network.architecture.vocab_size)]
        return tokenizer.backend_tokenizer.decode_batch(ids, skip_special_tokens=True)

    def _padded(self, rows: list[list[int]], filler: int) -> Tensor:
        longest = max(map(len, rows))
        return torch.tensor([[*row, *[filler] * (longest - len(row))] for row in rows], device=self.device).long()


def _mask(input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    return torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()


def _or_drawn(seed: Any) -> Any:
    return int(torch.randint(2**62, ())) if seed is None else seed


def _sampling_options(options: dict[str, Any]) -> dict[str, Any]:
    """Turns transformers' options into the samplers' own, and refuses by name any other that asks for something."""
    options = dict(options)
    if not options.pop("do_sample", True):
        options["temperature"] = 0
    if suppressed := options.pop("suppress_tokens", None):
        options["logit_bias"] = (options.get("logit_bias") or {}) | dict.fromkeys(suppressed, -100)
    if not options.get("top_k"):  # 0 is transformers' way to turn it off
        options.pop("top_k", None)
    for name in options.keys() - {*_OWN_OPTIONS, *_SHARED_OPTIONS}:
        value = options.pop(name)
        if isinstance(value, Tensor) or (value and value != _NEUTRAL.get(name)):
            raise InputError(f"this model's samplers cannot apply {name}: leave it out")
    return options
