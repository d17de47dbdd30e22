"""Runs a step's micro-batches through Megatron's schedules: gradient accumulation, 1F1B or interleaved."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from did_megatron.core.batch import MicroBatch
from did_megatron.parallel.compat.megatron import schedules
from did_megatron.parallel.model_stage import ModelStage

# Runs the last stage on a micro-batch.
LossOf = Callable[[ModelStage, MicroBatch], Tensor]


def run_schedule(
    networks: Sequence[ModelStage], packs: Sequence[MicroBatch], loss_of: LossOf, call: Callable[..., Tensor]
) -> None:
    """Accumulates the gradient of the packs' summed loss, if gradients are on. Each pass goes through `call`."""
    # Every stage plans the same packs, so all know the largest message. Padding the others to its size spares
    # Megatron's exchange of shapes, which stalls the GPU before each one. No stage computes on the padding.
    rows = max(networks[0].message_rows(pack) for pack in packs)
    no_tokens, failures = torch.zeros((), dtype=torch.int), list[Exception]()

    def relay(network: ModelStage, pack: MicroBatch) -> Tensor:
        message = network(pack)
        return F.pad(message, (0, 0, 0, rows - len(message)))[:, None]

    def forward_step(remaining: Iterator[MicroBatch], network: ModelStage) -> tuple[Tensor, Callable[[Tensor], Any]]:
        try:
            output = call(loss_of if network.stage.is_last else relay, network, next(remaining))
        except Exception as error:
            if torch.is_grad_enabled():
                raise
            # The schedule runs to its end, or the other stages would wait for good.
            failures.append(error.with_traceback(None))
            shape = () if network.stage.is_last else (rows, 1, network.config.hidden_size)
            output = next(network.parameters()).new_zeros(shape)
        return output, lambda loss: (loss, no_tokens, None)

    for network in networks:
        network.config.pipeline_dtype = next(network.parameters()).dtype
    schedules.get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[iter(packs) for _ in networks],
        model=list(networks),
        num_microbatches=len(packs),
        seq_length=rows,
        micro_batch_size=1,
        forward_only=not torch.is_grad_enabled(),
    )
    if failures:
        raise failures[0]
