"""Evaluation during training: the ELBO on held-out text, and a few samples. Neither may end a run."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from did_megatron.console import say
from did_megatron.core.batch import MicroBatch, PinnedSequences
from did_megatron.core.config import SamplerSettings
from did_megatron.core.model import Transformer
from did_megatron.core.randomness import derive_seed
from did_megatron.data_pipeline.sequences import Batch
from did_megatron.errors import InputError, first_line
from did_megatron.generation.inference import InferenceModel, check_sample_count
from did_megatron.generation.templates import Template
from did_megatron.objectives.elbo import estimate_elbo, times_for
from did_megatron.optim import WEIGHTS
from did_megatron.tensor_shards import TensorShard, shards_of
from did_megatron.training.run import Run

# There while the model is being evaluated, so that a start can tell what ended the attempt before it.
_MARKER = ".validating"


class _Failed(Exception):
    """A validation or its samples failed. It is raised on all ranks at once."""


def last_evaluation_was_fatal(run: Run) -> bool:
    """Whether the last attempt died while evaluating, as when the host's memory runs out. All ranks must call it."""
    if was_fatal := run.world.share((run.inputs.folder / _MARKER).exists())[0]:
        run.log.say(
            "warning: the last attempt ended during a validation or its samples, so this one saves before each. "
            "If memory ran out, lower eval.sequences or set eval.samples=0"
        )
    return was_fatal


def evaluate_model(run: Run, step: int) -> tuple[dict[str, float], list[str]]:
    """Returns the validation's metrics, and on the first rank the samples. All ranks must call it."""
    metrics, samples = dict[str, float](), list[str]()
    if not (run.valid or run.recipe.eval.samples):
        return metrics, samples
    run.saver.wait()
    with _marked(run), run.engine.evaluating():
        with _or_warning(run, f"no validation at step {step}"):
            for suffix, batch in run.valid:
                metrics |= {name + suffix: value for name, value in validate(run, batch).items()}
        with _or_warning(run, f"no samples at step {step}"):
            samples = sample_texts(run)
    return metrics, samples


@contextlib.contextmanager
def _marked(run: Run) -> Iterator[None]:
    with run.world.together():
        if run.world.is_main:
            (run.inputs.folder / _MARKER).touch()
    yield
    if run.world.is_main:
        (run.inputs.folder / _MARKER).unlink(missing_ok=True)


@contextlib.contextmanager
def _or_warning(run: Run, what: str) -> Iterator[None]:
    try:
        yield
    except _Failed as failure:
        run.log.say(f"warning: {what}, and training goes on: {failure}")


@contextlib.contextmanager
def _on_all_or_none(run: Run) -> Iterator[None]:
    problem = ""
    try:
        yield
    except Exception as error:  # running out of memory has several classes
        problem = first_line(error) if isinstance(error, InputError) else f"{type(error).__name__}: {first_line(error)}"
        if not run.mesh.holds_whole_model:  # its partners may be left waiting until the watchdog ends them
            say(f"[rank {run.world.rank}] {problem}")
    if first := run.world.first(problem):
        raise _Failed(first)


def validate(run: Run, batch: Batch) -> dict[str, float]:
    """Estimates the ELBO with the same noise every time, over all of t, so that its curve shows the model alone."""
    rng = np.random.default_rng(derive_seed(run.recipe.run.seed, "validation noise"))
    times = times_for(run.objective, len(batch), 1, rng)

    def record(network: Transformer, pack: MicroBatch) -> Tensor:
        loss = run.objective.forward(network, pack)
        if run.mesh.reports:
            nats[next(members)] = loss.nats.double()
        return loss.total

    with _on_all_or_none(run):
        corrupted = run.objective.corrupt(
            PinnedSequences.after_prompts(batch, batch.prompt_lengths), times.t[:, 0], rng
        )
        share = run.planner.balance(corrupted)[run.mesh.dp_rank]
        nats, members = torch.zeros(len(corrupted.t), dtype=torch.float64, device=run.world.device), iter(share)
        packs = [run.planner.micro_batch(corrupted, chosen) for chosen in share]
    with _on_all_or_none(run):
        run.engine.forward_only(packs, record)
    bound = estimate_elbo(run.world.gather(nats).sum(0).numpy(), corrupted.clean.free_counts, times)
    return {f"valid_{run.objective.metric}": bound.nats_per_token, "valid_stderr": bound.stderr}


def sample_texts(run: Run) -> list[str]:
    if not run.recipe.eval.samples:
        return []
    network: Transformer | None = run.engine.networks[0] if run.mesh.holds_whole_model else _whole_network(run)
    with _on_all_or_none(run):
        texts = _sample(run, network) if network and run.world.is_main else []
    return texts


def _sample(run: Run, network: Transformer) -> list[str]:
    settings, model = run.recipe.eval, InferenceModel(network, run.objective, run.inputs.train.tokenizer)
    check_sample_count(settings.samples)
    # A model that is being fine-tuned is shown the prompts that it is validated on.
    prompts: list[list[int]] = [[]]
    for _, valid in run.valid[:1]:
        prompts = [valid[index][1 : 1 + length].tolist() for index, length in enumerate(valid.prompt_lengths)]
    chosen = itertools.islice(itertools.cycle(prompts), settings.samples)
    templates = [Template.of_tokens(tokens, model.tokenizer) for tokens in chosen]
    sampling = SamplerSettings(settings.sample_steps, settings.sample_grid)
    return [one.text for one in model.fill(templates, sampling, run.recipe.run.seed)]


def _whole_network(run: Run) -> Transformer | None:
    """Gathers a copy of a sharded model on the first rank. All memory is taken before any tensor travels."""
    own, world, live = defaultdict(list), run.world, run.engine.networks[0]
    for shard in run.engine.state.shards(WEIGHTS):
        own[shard.name].append(shard)
    network, targets = None, []
    with _on_all_or_none(run):
        if world.is_main:
            network = (
                Transformer(live.architecture, live.kernels).to(world.device, next(live.parameters()).dtype).eval()
            )
            targets = list(shards_of(network))
    shapes = world.share([(shard.name, shard.values.shape) for shard in targets])[0]
    with _on_all_or_none(run):
        buffer = torch.empty(max(shape.numel() for _, shape in shapes), device=world.device)
    for index, (name, shape) in enumerate(shapes):
        whole = TensorShard(name, 0, 0, buffer[: shape.numel()].view(shape).zero_())
        for shard in own[name]:
            whole.copy_overlap(shard)
        dist.reduce(whole.values, 0)
        if world.is_main:
            targets[index].copy_overlap(whole)
    return network
