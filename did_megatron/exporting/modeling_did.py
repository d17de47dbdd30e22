"""The model as transformers opens it. It turns padded batches into packs, and back.

An export has this file beside the core's files, which the relative imports refer to. Nothing else imports it.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.utils import ModelOutput

from .baselines import InsertionLM, MaskedDiffusion, NextTokenPrediction
from .batch import CLOSED, FREE, OPEN, ModelInput, Packing, PinnedSequences, Sight
from .blocks import InsertionInBlocks, MaskingInBlocks
from .config import Architecture, BackboneSpec, InputError, ProcessConfig, parse_lengths, token_controls
from .did import DeletionInsertion
from .model import Embedding, Transformer
from .plain_kernels import PlainKernels
from .process import Process
from .randomness import derive_seed
from .samplers import Sampler, sample
from .state import SamplerState  # noqa: F401 (transformers copies only the files that this one names)

_OBJECTIVES = {"did": DeletionInsertion, "masked": MaskedDiffusion, "ilm": InsertionLM, "causal": NextTokenPrediction}
_IN_BLOCKS = {"did": InsertionInBlocks, "masked": MaskingInBlocks}

Pieces = list[list[int]]  # given tokens, with a blank between each two pieces


class DidConfig(PreTrainedConfig):
    """An export's config.json."""

    model_type = "did"


@dataclass
class DidOutput(ModelOutput):
    """A row for each token, with zeros at padding. For insertion, row i describes the gap after token i."""

    last_hidden_state: Tensor | None = None  # [batch, length, width]
    logits: Tensor | None = None  # [batch, length, vocabulary]
    rates: Tensor | None = None  # [batch, length]: the expected number of tokens missing in each gap; only for DID
    extra_logits: Tensor | None = None  # [batch, length, the objective's own]


class DidModel(PreTrainedModel):
    """A model that was trained with did-megatron."""

    config_class = DidConfig
    base_model_prefix = "network"
    _tied_weights_keys: ClassVar = {"network.token_head.weight": "network.embedding.weight"}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        shape = config.resolved["architecture"]
        self.network = Transformer(Architecture(**shape | {"spec": BackboneSpec(**shape["spec"])}), PlainKernels())
        for module in (self.network.embedding, self.network.token_head):  # the files leave out the padding rows
            module.weight = nn.Parameter(module.weight[: module.parameter_roles["weight"].real_rows].detach())
        kind = (_IN_BLOCKS if shape["spec"]["in_blocks"] else _OBJECTIVES).get(config.objective["name"])
        self._objective: Process | None = kind(ProcessConfig(**config.resolved["objective"])) if kind else None
        self._bos = config.tokenizer["bos"]
        self._padding = config.tokenizer["separator"]
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Every weight comes from the files."""

    def get_input_embeddings(self) -> Embedding:
        return self.network.embedding

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        noise: Tensor | float = 0.5,
        roles: Tensor | None = None,
    ) -> DidOutput:
        """Runs sequences that start with BOS, padded on either side.

        `noise` is the share of the text that is corrupted, for all sequences or for each.
        A token's role is 0 if it was generated. If it was given, it is 1 where text may follow and 2 elsewhere.
        By default only BOS is given. A model in blocks reads given text alone, and predicts each next token.
        """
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
        return DidOutput(padded(hidden), padded(logits), rates, padded(extra_logits))

    def generate(self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **options: Any) -> Tensor:
        """Returns each row of `input_ids`, followed by its new tokens and then by padding.

        It takes `seed`, `steps`, `grid`, `temperature`, `top_k`, `top_p`, `natural_repeats`, `max_new_tokens`,
        `lengths`, `ban`, `logit_bias` and `logits_processor`. A model in blocks also takes `confidence` and
        `left_to_right`.
        """
        if input_ids is None:
            input_ids = torch.tensor([[self._bos]], device=self.device)
        rows = zip(input_ids, _mask(input_ids, attention_mask), strict=True)
        prompts = [self._with_bos([row[is_real].tolist(), []]) for row, is_real in rows]
        new = [tokens[len(pieces[0]) :] for pieces, tokens in zip(prompts, self._fill(prompts, options), strict=True)]
        return torch.cat([input_ids, self._padded(new, self._padding).to(input_ids)], 1)

    def infill(self, input_ids: Tensor, blanks: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Tensor:
        """Inserts text after each token at which `blanks` is true, and returns whole sequences, padded on the right.

        It takes the options of `generate`. `encode_templates` makes its inputs from text.
        """
        templates = []
        for row, marks, is_real in zip(input_ids, blanks, _mask(input_ids, attention_mask), strict=True):
            pieces = row[is_real].tensor_split((marks[is_real].nonzero().squeeze(1) + 1).tolist())
            templates.append(self._with_bos([piece.tolist() for piece in pieces]))
        rows = [[self._bos] * (row[0] != self._bos) + row for row in self._fill(templates, options)]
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

    def _fill(self, templates: list[Pieces], options: dict[str, Any]) -> list[list[int]]:
        if self._objective is None:
            raise InputError(f"sampling needs did-megatron and the objective {self.config.objective['name']}")
        if (seed := options.pop("seed", None)) is None:
            seed = int(torch.randint(2**62, ()))
        if "max_new_tokens" in options:
            options["max_tokens"] = options.pop("max_new_tokens")
        asked = options.pop("lengths", None)
        lengths = [length for pieces in templates for length in parse_lengths(asked, len(pieces) - 1)]
        options = token_controls(options, self.network.architecture.vocab_size, lambda: self._token_texts)
        defaults = {"grid": self.config.sample_grid, "stop_tokens": tuple(self.config.tokenizer.get("stops", ()))}
        settings = self._objective.sampler_settings(**defaults | options)
        given = PinnedSequences.of_templates(templates)
        room = self.config.seq_len - given.lengths
        if room.min() < 0:
            raise InputError(f"an input is too long: this model's sequences hold {self.config.seq_len - 1:,} tokens")
        new = np.array([self._objective.most_new_tokens(left, settings) for left in room.tolist()])
        new *= [len(pieces) > 1 for pieces in templates]
        seeds = [derive_seed(seed, "samples", index) for index in range(len(templates))]
        texts = sample(self.network, Sampler(self._objective), given, given.lengths + new, settings, seeds, lengths)
        return [text.tokens for text in texts]

    @cached_property
    def _token_texts(self) -> list[str]:
        revision = getattr(self.config, "_commit_hash", None)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(self.name_or_path, revision=revision)
        ids = [[id] for id in range(self.network.architecture.vocab_size)]
        return tokenizer.backend_tokenizer.decode_batch(ids, skip_special_tokens=True)

    def _padded(self, rows: list[list[int]], filler: int) -> Tensor:
        longest = max(map(len, rows))
        return torch.tensor([[*row, *[filler] * (longest - len(row))] for row in rows], device=self.device).long()


def _mask(input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    return torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
