"""The part of the model that one rank trains: a pipeline stage, with its matrices split for tensor parallelism."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from did_megatron.core.batch import ModelInput
from did_megatron.core.config import Architecture
from did_megatron.core.model import Context, Transformer
from did_megatron.core.plain_kernels import Vocabulary
from did_megatron.ops.kernels import Kernels
from did_megatron.parallel.compat.megatron import ModelType, TransformerConfig
from did_megatron.parallel.tensor_parallel import (
    ParallelAttention,
    ParallelEmbedding,
    ParallelMlp,
    ParallelTokenHead,
    TensorParallel,
)
from did_megatron.tensor_shards import placements_of


@dataclass(frozen=True)
class StageSpec:
    """Which part of the model a stage is. The default is all of it."""

    tp: TensorParallel = field(default_factory=TensorParallel)
    index: int = 0  # the stage's position in the order in which a micro-batch passes through the stages
    count: int = 1
    pp_size: int = 1  # less than `count` in an interleaved pipeline, where each rank holds several stages

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1


class ModelStage(Transformer):
    """The model without the other stages' modules, on Megatron's parallel layers and ready for its schedules.

    It runs the model's own forward pass. Between stages, a message replaces the embedding and the heads.
    Its weights are zero. Unless `allocated` is set they take no memory, until an engine allocates them.
    """

    model_type = ModelType.encoder_or_decoder
    kernels: Kernels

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
        tp = stage.tp
        rows = architecture.padded_vocab_size(tp.size) // tp.size
        self.stage = stage
        self.sharding = tp
        self.vocabulary = Vocabulary(architecture.vocab_size, tp.rank * rows, rows, tp.group)
        self.max_seqlen = max(architecture.seq_len, 2 * tp.size * kernels.pack_multiple)  # room for the filler
        # Megatron's schedule reads these two.
        self.config = _megatron_config(architecture, stage)
        self.vp_stage = stage.index // stage.pp_size if stage.count > stage.pp_size else None
        self._received: Tensor | None = None

        with torch.device("meta"):
            self._keep_and_split_own_modules()
        self.use(kernels)
        if architecture.tied_embeddings and stage.count == 1:
            self.token_head.weight = self.embedding.weight
        for _, parameter, role in list(self.declared_parameters()):
            shape = parameter.shape
            real = nn.Parameter(torch.zeros(shape) if allocated else torch.zeros(()).expand(shape))
            vars(real).update(vars(parameter))  # Megatron's marks
            torch.utils.swap_tensors(parameter, real)
            if tp.size > 1 and role.split is None:
                parameter.register_hook(partial(tp.agree_on_gradient, is_partial=role.has_partial_gradient))
        self.placements = placements_of(self)  # now, since ZeRO-3 takes the parameters' shapes away

    @property
    def tied_weight(self) -> Any:
        """This stage's copy of a tied embedding, if the pipeline's other end has one too."""
        if not self.architecture.tied_embeddings or self.stage.is_first == self.stage.is_last:
            return None
        return self.embedding.weight if self.stage.is_first else self.token_head.weight

    def _keep_and_split_own_modules(self) -> None:
        architecture = self.architecture
        tp = self.stage.tp
        rows = architecture.padded_vocab_size(tp.size)
        if self.stage.is_first:
            self.embedding = ParallelEmbedding(self.embedding, self.config, tp, rows, architecture.width)
        else:
            del self.embedding, self.positions, self.pins, self.length_embedding, self.time
        blocks: Any = self.block["layers"]
        for name, block in list(blocks.items()):
            if int(name) * self.stage.count // architecture.layers == self.stage.index:
                block.attention.branch = ParallelAttention(architecture, self.config, tp)
                block.mlp.branch = ParallelMlp(architecture, self.config, tp)
            else:
                del blocks[name]
        if self.stage.is_last:
            sizes = architecture.width, rows
            self.token_head = ParallelTokenHead(self.token_head, self.config, tp, *sizes, bias=architecture.head_bias)
        else:
            del self.norm, self.modulation, self.rate_head, self.length_head, self.token_head
            del self.right_token, self.neighbour_gates

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        """Takes the previous stage's message from Megatron's schedule."""
        self._received = received[0]

    def embed(self, inputs: ModelInput, positions: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.stage.is_first:
            return super().embed(inputs, positions)
        assert self._received is not None
        message = self._received.squeeze(1)
        self._received = None
        tokens, time_size = self._message_sizes(inputs)
        x, rest = message.split([tokens, len(message) - tokens])
        return x, rest.flatten()[:time_size].view(len(inputs.noise), -1).clone() if time_size else None

    def read_out(self, inputs: ModelInput, x: Tensor, context: Context) -> Any:
        """Returns the model's outputs on the last stage. Any other stage returns its message for the next."""
        if self.stage.is_last:
            return super().read_out(inputs, x, context)
        if context.time is None:
            return x
        time = context.time[: len(inputs.noise)].flatten()
        return torch.cat([x, F.pad(time, (0, -len(time) % x.shape[1])).view(-1, x.shape[1])])

    def message_rows(self, inputs: ModelInput) -> int:
        """The height of a message: the hidden states, and then the time embeddings folded into further rows."""
        tokens, time_size = self._message_sizes(inputs)
        return tokens + math.ceil(time_size / self.architecture.width)

    def _message_sizes(self, inputs: ModelInput) -> tuple[int, int]:
        """A message's rows of hidden states, and its number of elements of time embeddings."""
        tokens = len(inputs.tokens) // (self.stage.tp.size if self.stage.tp.sequence_parallel else 1)
        return tokens, len(inputs.noise) * self.architecture.time_width * self.architecture.spec.time_input


class Stages(nn.ModuleList):
    """A rank's stages as one module, since ZeRO 2 and 3 work only on passes that start in its `forward`."""

    def __init__(self, networks: Sequence[ModelStage]) -> None:
        super().__init__(networks)
        self.networks = list(networks)
        self.placements = dict(pair for network in networks for pair in network.placements)

    def forward(self, work: Callable[[ModelStage, Any], Tensor], network: ModelStage, pack: ModelInput) -> Tensor:
        return work(network, pack)


def _megatron_config(architecture: Architecture, stage: StageSpec) -> TransformerConfig:
    virtual_stages = stage.count // stage.pp_size
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "full scope is deprecated")  # Megatron warns about its own default
        return TransformerConfig(
            num_layers=architecture.layers,
            hidden_size=architecture.width,
            num_attention_heads=architecture.heads,
            kv_channels=architecture.head_size,
            pipeline_model_parallel_size=stage.pp_size,
            virtual_pipeline_model_parallel_size=virtual_stages if virtual_stages > 1 else None,
            pipeline_dtype=torch.float32,  # set again when the weights have their type
            batch_p2p_comm=False,  # batched messages swap places between two interleaved ranks
            use_cpu_initialization=True,
            gradient_accumulation_fusion=False,  # DeepSpeed owns the gradient buffers
            calculate_per_token_loss=True,  # or the schedule divides each micro-batch's loss by its own size
        )
