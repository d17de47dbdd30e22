"""A look at the model during training: its bound on held-out text, and a few samples."""

import itertools
from collections import defaultdict

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from data_pipeline.errors import InputError
from did_megatron.generation.loaded import Loaded
from did_megatron.generation.sampler import SamplerSettings
from did_megatron.generation.templates import Template
from did_megatron.model.network import Network
from did_megatron.objectives.bound import bound_times, estimate_bound
from did_megatron.objectives.interface import MicroBatch
from did_megatron.objectives.pinning import Marked
from did_megatron.parallel.engine import WEIGHTS
from did_megatron.parallel.pieces import Piece
from did_megatron.seeds import derive_seed
from did_megatron.training.run import Run


def validate(run: Run) -> dict[str, float]:
    """The same sequences and noise every time, over all of t, so that the curve shows the model alone."""
    if run.valid is None:
        return {}
    rng = np.random.default_rng(derive_seed(run.recipe.run.seed, "validation noise"))
    times = bound_times(len(run.valid), 1, rng)
    corrupted = run.objective.corrupt(Marked.after_prompts(run.valid, run.valid.prompt_lengths), times.t[:, 0], rng)
    share = run.planner.deal(corrupted)[run.layout.dp_rank]
    nats, members = torch.zeros(len(corrupted.t), dtype=torch.float64, device=run.world.device), iter(share)

    def record(network: Network, batch: MicroBatch) -> Tensor:
        loss = run.objective.loss(network, batch)
        if run.layout.reports:
            nats[next(members)] = loss.figures.double()
        return loss.total

    run.engine.forward_only([run.planner.micro_batch(corrupted, chosen) for chosen in share], record)
    bound = estimate_bound(run.world.gather(nats).sum(0).numpy(), corrupted.clean.free_counts, times)
    return {f"valid_{run.objective.figure}": bound.nats_per_token, "valid_stderr": bound.stderr}


def sample_texts(run: Run) -> list[str]:
    settings = run.recipe.eval
    if not settings.samples:
        return []
    network = run.engine.networks[0] if run.layout.holds_whole_model else _whole_network(run)
    if network is None or not run.world.is_main:
        return []
    model = Loaded(network, run.objective, run.inputs.train.tokenizer)
    # A model that is being fine-tuned is shown the prompts that it is validated on.
    prompts: list[list[int]] = [[]]
    if valid := run.valid:
        prompts = [valid[index][1 : 1 + length].tolist() for index, length in enumerate(valid.prompt_lengths)]
    chosen = itertools.islice(itertools.cycle(prompts), settings.samples)
    templates = [Template.of_tokens(tokens, model.tokenizer) for tokens in chosen]
    try:
        samples = model.fill(templates, SamplerSettings(settings.sample_steps), run.recipe.run.seed)
    except InputError as error:
        run.tracker.say(f"warning: no samples: {error}")
        return []
    return [sample.text for sample in samples]


def _whole_network(run: Run) -> Network | None:
    """A copy of a sharded model on the first rank, put together one tensor at a time."""
    own, world, live = defaultdict(list), run.world, run.engine.networks[0]
    for piece in run.engine.pieces(WEIGHTS):
        own[piece.name].append(piece)
    network, targets = None, []
    if world.is_main:
        network = Network(live.architecture, live.kernels).to(world.device, next(live.parameters()).dtype).eval()
        targets = list(network.pieces())
    for index, (name, shape) in enumerate(world.share([(piece.name, piece.values.shape) for piece in targets])[0]):
        whole = Piece(name, 0, 0, torch.zeros(shape, device=world.device))
        for piece in own[name]:
            whole.take_overlap(piece)
        dist.reduce(whole.values, 0)
        if world.is_main:
            targets[index].take_overlap(whole)
    return network
