"""The part of the model that one rank trains: a pipeline stage, with its matrices split for tensor parallelism."""

import math
import warnings
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from did_megatron.model.architecture import Architecture
from did_megatron.model.shards import Placement
from did_megatron.model.transformer import Outputs, Transformer
from did_megatron.ops.compiling import Dropout
from did_megatron.ops.head import Vocabulary
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.packing import Packing
from did_megatron.parallel.compat.megatron import ModelType, TransformerConfig, split_dimension
from did_megatron.parallel.tensor_parallel import (
    ParallelAttention,
    ParallelEmbedding,
    ParallelMlp,
    ParallelTokenHead,
    TensorParallel,
)


@dataclass(frozen=True)
class StageSpec:
    """Which part of the model a stage is. The default is all of it."""

    tp: TensorParallel = field(default_factory=TensorParallel)
    pp_rank: int = 0
    pp_size: int = 1
    virtual_stage: int = 0  # in an interleaved pipeline, a rank holds several
    virtual_stages: int = 1

    @property
    def index(self) -> int:
        """The stage's position in the order in which a micro-batch passes through all of them."""
        return self.virtual_stage * self.pp_size + self.pp_rank

    @property
    def count(self) -> int:
        return self.virtual_stages * self.pp_size

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1


class ModelStage(Transformer):
    """The model, less the other stages' modules, on Megatron's parallel layers and ready for its schedules.

    Its weights are zero. Unless they are `allocated` they take no memory, and an engine has to give them some.
    """

    model_type = ModelType.encoder_or_decoder

    def __init__(
        self,
        architecture: Architecture,
        kernels: Kernels,
        stage: StageSpec,
        activation_checkpointing: bool = False,
        allocated: bool = True,
    ) -> None:
        with torch.device("meta"):
            super().__init__(architecture, kernels, activation_checkpointing)
        tp, self.stage, self.config = stage.tp, stage, _megatron_config(architecture, stage)
        self.vp_stage = stage.virtual_stage if stage.virtual_stages > 1 else None  # Megatron's schedule reads it
        rows = architecture.padded_vocab_size(tp.size) // tp.size
        self.vocabulary = Vocabulary(architecture.vocab_size, tp.rank * rows, rows, tp.group)
        self.max_seqlen = max(architecture.seq_len, 2 * tp.size * kernels.pack_multiple)  # room for the filler
        self._received: Tensor | None = None

        with torch.device("meta"):
            self._keep_and_split_own_modules()
        self.use(kernels)
        if architecture.settings.tied_embeddings and stage.count == 1:
            self.token_head.weight = self.embedding.weight
        for meta in self.parameters():
            real = nn.Parameter(torch.zeros(meta.shape) if allocated else torch.zeros(()).expand(meta.shape))
            vars(real).update(vars(meta))  # Megatron's marks
            torch.utils.swap_tensors(meta, real)
        for dropout in (module for module in self.modules() if isinstance(module, Dropout)):
            dropout.is_on = torch.tensor(True)
        self.placements = [(weight, self._shard_placement(name, weight)) for name, weight in self.named_parameters()]
        for name, parameter in self.named_parameters():
            if tp.size > 1 and split_dimension(parameter) is None:
                is_partial = name.endswith(("query_norm.weight", "key_norm.weight", "conv.weight"))
                parameter.register_hook(partial(tp.agree_on_gradient, is_partial=is_partial))

    @property
    def tied_weight(self) -> Tensor | None:
        """This stage's copy of a tied embedding, if the pipeline's other end has one too."""
        if not self.architecture.settings.tied_embeddings or self.stage.is_first == self.stage.is_last:
            return None
        return self.embedding.weight if self.stage.is_first else self.token_head.weight

    def _keep_and_split_own_modules(self) -> None:
        architecture, stage, tp, config = self.architecture, self.stage, self.stage.tp, self.config
        table = architecture.padded_vocab_size(tp.size), architecture.settings.width
        if stage.is_first:
            self.embedding = ParallelEmbedding(config, tp, *table)
        else:
            del self.embedding, self.positions, self.pins, self.time
        blocks: Any = self.block["layers"]
        for name, block in list(blocks.items()):
            if int(name) * stage.count // architecture.settings.layers == stage.index:
                block.attention.branch = ParallelAttention(architecture, config, tp)
                block.mlp.branch = ParallelMlp(architecture, config, tp)
            else:
                del blocks[name]
        if stage.is_last:
            self.token_head = ParallelTokenHead(config, tp, *table)
        else:
            del self.norm, self.modulation, self.rate_head, self.right_token, self.token_head

    def forward(self, tokens: Tensor, roles: Tensor, packing: Packing, noise: Tensor) -> Any:
        """Returns the model's outputs on the last stage, and on any other its message for the next."""
        tp = self.stage.tp
        if self.stage.is_first:
            x = self.embedding(tokens) + self.embed_places(tp.own_tokens(roles), tp.own_tokens(packing.position))
            time = None if self.time is None else self.time(noise)
        else:
            x, time = self._open_message(packing)
        context = self.context_for(packing, time, tp.rank * len(x) if tp.sequence_parallel else 0, len(x))
        x = self.run_blocks(x, context)
        if not self.stage.is_last:
            return x if time is None else torch.cat([x, _as_rows(time, x.shape[1])])
        right = self.right_tokens(tokens, packing)
        hidden, logits = self.run_heads(x, context, None if right is None else tp.own_tokens(right))
        return Outputs(tp.all_tokens(hidden), tp.all_tokens(logits) if self.rate_head else x.new_empty(len(tokens), 0))

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        """Takes the previous stage's message from Megatron's schedule."""
        self._received = received[0]

    def message_rows(self, packing: Packing) -> int:
        """The height of a message: the hidden states, and then the time embeddings folded into further rows."""
        return self._token_rows(packing) + math.ceil(self._time_size(packing) / self.architecture.settings.width)

    def _token_rows(self, packing: Packing) -> int:
        return len(packing.sequence) // (self.stage.tp.size if self.stage.tp.sequence_parallel else 1)

    def _time_size(self, packing: Packing) -> int:
        return len(packing.lengths) * self.architecture.settings.time_width * self.architecture.spec.time_input

    def _open_message(self, packing: Packing) -> tuple[Tensor, Tensor | None]:
        assert self._received is not None
        message, tokens, size = self._received.squeeze(1), self._token_rows(packing), self._time_size(packing)
        self._received = None
        x, rest = message.split([tokens, len(message) - tokens])
        return x, rest.flatten()[:size].view(len(packing.lengths), -1).clone() if size else None

    def _shard_placement(self, name: str, parameter: Tensor) -> Placement:
        if name == "token_head.weight" and self.architecture.settings.tied_embeddings:
            return replace(self._shard_placement("embedding.weight", parameter), is_replica=True)
        tp, dim = self.stage.tp, split_dimension(parameter)
        if dim is None:
            return replace(self.placement_of(name, parameter), is_replica=tp.rank > 0)
        shape, corner = list(parameter.shape), [0, 0]
        corner[dim], shape[dim] = tp.rank * shape[dim], tp.size * shape[dim]
        whole = self.placement_of(name, torch.empty(shape, device="meta"))
        return replace(whole, columns=parameter[0].numel(), row=corner[0], column=corner[1])


def _megatron_config(architecture: Architecture, stage: StageSpec) -> TransformerConfig:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "full scope is deprecated")  # about its own default
        return TransformerConfig(
            num_layers=architecture.settings.layers,
            hidden_size=architecture.settings.width,
            num_attention_heads=architecture.settings.heads,
            kv_channels=architecture.settings.head_size,
            pipeline_model_parallel_size=stage.pp_size,
            virtual_pipeline_model_parallel_size=stage.virtual_stages if stage.virtual_stages > 1 else None,
            pipeline_dtype=torch.float32,  # set again when the weights have their type
            batch_p2p_comm=False,  # batched messages swap places between two interleaved ranks
            use_cpu_initialization=True,
            gradient_accumulation_fusion=False,  # DeepSpeed owns the gradient buffers
            calculate_per_token_loss=True,  # or the schedule divides each micro-batch's loss by its own size
        )


def _as_rows(values: Tensor, width: int) -> Tensor:
    return F.pad(values.flatten(), (0, -values.numel() % width)).view(-1, width)
