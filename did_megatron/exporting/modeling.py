"""The model as transformers opens it. It only turns padded batches into packs, and back."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.templates import BLANK, Template
from did_megatron.model.architecture import Architecture, BackboneSpec
from did_megatron.model.roles import FREE, OPEN
from did_megatron.model.transformer import Transformer
from did_megatron.objectives.causal import Causal
from did_megatron.objectives.did import DeletionInsertion
from did_megatron.objectives.ilm import InsertionLM
from did_megatron.objectives.masked import MaskedDiffusion
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.packing import Packing

_OBJECTIVES = {cls.__name__: cls for cls in (DeletionInsertion, MaskedDiffusion, InsertionLM, Causal)}


class DidConfig(PreTrainedConfig):
    """An export's config.json."""

    model_type = "did"


@dataclass
class DidOutput(ModelOutput):
    """A row for each token, with zeros at padding. For insertion, row i speaks for the gap after token i."""

    last_hidden_state: Tensor | None = None  # [batch, length, width]
    logits: Tensor | None = None  # [batch, length, vocabulary]
    rates: Tensor | None = None  # [batch, length]: how many tokens each gap is thought to lack; only for DID
    extra_logits: Tensor | None = None  # [batch, length, the objective's own]


class DidModel(PreTrainedModel):
    """A model that was trained with did-megatron."""

    config_class = DidConfig
    base_model_prefix = "network"
    _tied_weights_keys: ClassVar = {"network.token_head.weight": "network.embedding.weight"}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        # Namespaces stand for our typed settings, which need pydantic.
        resolved = config.resolved
        ids: Any = SimpleNamespace(**{"stops": ()} | config.tokenizer)
        settings: Any = SimpleNamespace(**resolved["model"])
        architecture = Architecture(settings, ids.vocab_size, config.seq_len, BackboneSpec(**resolved["backbone"]))
        self.network = Transformer(architecture, Kernels())
        for module in (self.network.embedding, self.network.token_head):  # the files leave out the padding rows
            rows = next(place.shape[0] for weight, place in self.network.placements if weight is module.weight)
            module.weight = nn.Parameter(module.weight[:rows].detach())
        self.network.placements, self._ids, self._objective = [], ids, None
        if cls := _OBJECTIVES.get(resolved["objective_class"]):
            data = SimpleNamespace(seq_len=config.seq_len, mode=config.mode)
            recipe: Any = SimpleNamespace(model=settings, data=data)
            self._objective = cls(SimpleNamespace(**resolved["objective"]), recipe, ids.vocab_size, ids.separator)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Every weight comes from the files."""

    def get_input_embeddings(self) -> nn.Module:
        return self.network.embedding

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        noise: Tensor | float = 0.5,
        roles: Tensor | None = None,
    ) -> DidOutput:
        """Runs sequences that start with BOS, padded on either side.

        `noise` is the share of the text that is corrupted, for all sequences or for each. A token's role is 0 if it was
        written; if it was given, 1 where text may follow it and otherwise 2. By default only BOS is given.
        """
        is_real = self._mask(input_ids, attention_mask)
        packing = Packing.of(is_real.sum(1).cpu(), input_ids.device)
        if not 1 <= packing.lengths.min() <= packing.lengths.max() <= self.config.seq_len:
            raise InputError(f"each sequence must have from 1 to {self.config.seq_len:,} tokens, with its BOS")
        roles = torch.where(packing.position == 0, OPEN, FREE) if roles is None else roles[is_real]
        level = torch.as_tensor(noise, dtype=torch.float32, device=input_ids.device).expand(len(input_ids))
        outputs = self.network(input_ids[is_real], roles, packing, level)
        rates = None
        if isinstance(self._objective, DeletionInsertion):
            missing = (self.config.seq_len - packing.lengths).to(level)
            rates = self._objective.log_rates(outputs, roles, packing, level, missing).exp()

        def padded(rows: Tensor) -> Tensor:
            return rows.new_zeros(*is_real.shape, *rows.shape[1:]).index_put((is_real,), rows)

        return DidOutput(
            last_hidden_state=padded(outputs.hidden),
            logits=padded(self.network.token_logits(outputs.hidden)),
            rates=None if rates is None else padded(rates),
            extra_logits=padded(outputs.logits),
        )

    def generate(self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **options: Any) -> Tensor:
        """Returns `input_ids`, each followed by what is written after it and then by padding.

        It takes `seed`, `steps`, `grid`, `temperature`, `top_k`, `top_p`, `natural_repeats` and `max_new_tokens`.
        """
        if input_ids is None:
            input_ids = torch.tensor([[self._ids.bos]], device=self.device)
        rows = zip(input_ids, self._mask(input_ids, attention_mask), strict=True)
        prompts = [self._template([row[is_real].tolist(), []]) for row, is_real in rows]
        written = self._fill(prompts, options)
        new = [tokens[len(prompt) :] for prompt, tokens in zip(prompts, written, strict=True)]
        return torch.cat([input_ids, self._padded(new, self._ids.separator).to(input_ids)], 1)

    def infill(self, input_ids: Tensor, blanks: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Tensor:
        """Inserts text after each token at which `blanks` is true, and returns whole sequences, padded on the right.

        It takes the options of `generate`. `encode_templates` makes its inputs from text.
        """
        templates = []
        for row, marks, is_real in zip(input_ids, blanks, self._mask(input_ids, attention_mask), strict=True):
            pieces = row[is_real].tensor_split((marks[is_real].nonzero().squeeze(1) + 1).tolist())
            templates.append(self._template([piece.tolist() for piece in pieces]))
        return self._padded([[self._ids.bos, *row] for row in self._fill(templates, options)], self._ids.separator)

    def encode_templates(self, tokenizer: Any, templates: str | list[str], blank: str = BLANK) -> dict[str, Tensor]:
        """The inputs of `infill`, for texts such as "The ___ sat on ___"."""
        ours = Tokenizer(self._ids, tokenizer.backend_tokenizer.to_str().encode())
        parsed = [
            Template.parse(text, blank, ours) for text in ([templates] if isinstance(templates, str) else templates)
        ]
        rows = [[self._ids.bos, *(token for piece in template.tokens for token in piece)] for template in parsed]
        blanks = [[place in one.gaps for place in range(len(row))] for one, row in zip(parsed, rows, strict=True)]
        return {
            "input_ids": self._padded(rows, self._ids.separator),
            "attention_mask": self._padded([[1] * len(row) for row in rows], 0),
            "blanks": self._padded(blanks, 0).bool(),
        }

    def _fill(self, templates: list[Template], options: dict[str, Any]) -> list[list[int]]:
        if self._objective is None:
            raise InputError(f"sampling needs did-megatron and the objective {self.config.objective['name']}")
        adds_bos = getattr(self.config, "source_adds_bos", None)
        tokenizer = Tokenizer(self._ids, None)
        model = InferenceModel(self.network, self._objective, tokenizer, self.config.sample_grid, adds_bos)
        if (seed := options.pop("seed", None)) is None:
            seed = int(torch.randint(2**62, ()))
        if "max_new_tokens" in options:
            options["max_tokens"] = options.pop("max_new_tokens")
        model.check_fits(max(map(len, templates)), "the longest input")
        texts = model.write(templates, model.sampler_settings(**options), seed)
        return [text.tokens[model.reads_bos(template) :] for template, text in zip(templates, texts, strict=True)]

    def _template(self, pieces: list[list[int]]) -> Template:
        had_bos = pieces[0][:1] == [self._ids.bos]
        return Template([""] * len(pieces), [pieces[0][had_bos:], *pieces[1:]], had_bos=had_bos)

    def _padded(self, rows: list[Any], filler: int) -> Tensor:
        longest = max(map(len, rows))
        return torch.tensor([[*row, *[filler] * (longest - len(row))] for row in rows], device=self.device).long()

    @staticmethod
    def _mask(input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        return torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
