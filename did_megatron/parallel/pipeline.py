"""Runs a step's packs through Megatron's schedules: plain accumulation, 1F1B or interleaved."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from did_megatron.ops.packing import Packing
from did_megatron.parallel.megatron import MegatronModule, schedules


class Pack(Protocol):
    @property
    def tokens(self) -> Tensor: ...

    @property
    def roles(self) -> Tensor: ...

    @property
    def packing(self) -> Packing: ...

    @property
    def noise(self) -> Tensor: ...


# Runs the network that ends the model on a pack.
LossOf = Callable[[Any, Any], Tensor]


def run_schedule(
    networks: Sequence[MegatronModule], packs: Sequence[Pack], loss_of: LossOf, call: Callable[..., Tensor]
) -> None:
    """Accumulates the gradient of the packs' summed loss, if gradients are on. Each pass goes through `call`."""
    # Every stage plans the same packs, so all know the largest message. Padding the others to its size spares
    # Megatron's exchange of shapes, which stalls the GPU before each one. No stage computes on the padding.
    rows = max(networks[0].message_rows(pack.packing) for pack in packs)
    no_tokens, failures = torch.zeros((), dtype=torch.int), list[Exception]()

    def relay(network: MegatronModule, pack: Pack) -> Tensor:
        message = network(pack.tokens, pack.roles, pack.packing, pack.noise)
        return F.pad(message, (0, 0, 0, rows - len(message)))[:, None]

    def forward_step(remaining: Iterator[Pack], network: MegatronModule) -> tuple[Tensor, Callable[[Tensor], Any]]:
        try:
            output = call(loss_of if network.part.is_last else relay, network, next(remaining))
        except Exception as error:
            if torch.is_grad_enabled():
                raise
            # The schedule runs to its end, or the other stages would wait for good.
            failures.append(error.with_traceback(None))
            shape = () if network.part.is_last else (rows, 1, network.config.hidden_size)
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
