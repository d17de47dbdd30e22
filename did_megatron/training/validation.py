"""Evaluation during training: the ELBO on held-out text, and a few samples. A failure of either is only a warning."""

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
from did_megatron.tensor_shards import shards_of
from did_megatron.training.run import Run
from did_megatron.training.run_folder import read_facts, read_metrics

# This file exists during an evaluation, so that the next start can tell that the attempt died in one.
_MARKER = ".validating"
_LAST_TRY = "again"


class _Failed(Exception):
    """A validation or its samples failed. All ranks raise this together."""


def last_evaluation_was_fatal(run: Run) -> bool:
    """Whether the last attempt died while evaluating, as when the host's memory runs out. All ranks must call this."""
    if was_fatal := run.world.share((run.inputs.folder / _MARKER).exists())[0]:
        run.log.say(
            "warning: the last attempt ended during a validation or its samples, so this one saves before each. "
            "If memory ran out, lower eval.sequences or set eval.samples=0"
        )
    return was_fatal


def owes_last_validation(run: Run) -> bool:
    """Whether a complete run was killed before its last validation. It gets one more try. All ranks must call this."""
    folder = run.inputs.folder
    is_owed = False
    with run.world.together():
        if run.world.is_main and run.inputs.valid and (facts := read_facts(folder)):
            is_same_data = facts.valid_fingerprint == run.inputs.valid.fingerprint
            is_missing = any("valid_stderr" not in line for line in read_metrics(folder)[-1:])
            was_tried = (folder / _MARKER).exists() and (folder / _MARKER).read_text() == _LAST_TRY
            if is_owed := is_same_data and is_missing and not was_tried:
                (folder / _MARKER).write_text(_LAST_TRY)
    return run.world.share(is_owed)[0]


def evaluate_model(run: Run, step: int) -> tuple[dict[str, float], list[str]]:
    """Returns the validation's metrics, and on the first rank the samples. All ranks must call this."""
    metrics: dict[str, float] = {}
    samples: list[str] = []
    if not (run.valid or run.recipe.eval.samples):
        return metrics, samples
    run.saver.wait()
    with run.world.together():
        if run.world.is_main:
            (run.inputs.folder / _MARKER).touch()
    with run.engine.evaluating():
        with _or_warning(run, f"no validation at step {step}"):
            for suffix, batch in run.valid.items():
                metrics |= {name + suffix: value for name, value in validate(run, batch).items()}
        with _or_warning(run, f"no samples at step {step}"):
            samples = _sample_texts(run) if run.recipe.eval.samples else []
    if run.world.is_main:
        (run.inputs.folder / _MARKER).unlink(missing_ok=True)
    return metrics, samples


@contextlib.contextmanager
def _or_warning(run: Run, what: str) -> Iterator[None]:
    try:
        yield
    except _Failed as failure:
        run.log.say(f"warning: {what}, and training goes on: {failure}")


@contextlib.contextmanager
def _on_all_or_none(run: Run) -> Iterator[None]:
    """If any rank fails inside, all raise `_Failed`."""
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
    """Estimates the ELBO over all of t. The noise is the same every time, so only the model moves the curve."""
    rng = np.random.default_rng(derive_seed(run.recipe.run.seed, "validation noise"))
    times = times_for(run.objective, len(batch), 1, rng)

    def record(network: Transformer, pack: MicroBatch) -> Tensor:
        loss = run.objective.forward(network, pack)
        if run.mesh.reports:
            nats[next(members)] = loss.nats.double()
        return loss.total

    with _on_all_or_none(run), torch.no_grad():
        clean = PinnedSequences.after_prompts(batch, batch.prompt_lengths)
        corrupted = run.objective.corrupt(clean, times.t[:, 0], rng)
        share = run.planner.balance(corrupted)[run.mesh.dp_rank]
        members = iter(share)
        nats = torch.zeros(len(corrupted.t), dtype=torch.float64, device=run.world.device)
        packs = [run.planner.micro_batch(corrupted, chosen) for chosen in share]
    with _on_all_or_none(run):
        run.engine.forward_only(packs, record)
    bound = estimate_elbo(run.world.gather(nats).sum(0).numpy(), corrupted.clean.free_counts, times)
    return {f"valid_{run.objective.metric}": bound.nats_per_token, "valid_stderr": bound.stderr}


def _sample_texts(run: Run) -> list[str]:
    network = run.engine.networks[0] if run.mesh.holds_whole_model else _whole_network(run)
    settings = run.recipe.eval
    texts = []
    with _on_all_or_none(run):
        if run.world.is_main:
            check_sample_count(settings.samples)
            model = InferenceModel(network, run.objective, run.inputs.train.tokenizer)
            prompts: list[list[int]] = [[]]
            if valid := run.valid.get(""):  # a model that is being fine-tuned gets the prompts of its validation
                prompts = [valid[index][1 : 1 + length].tolist() for index, length in enumerate(valid.prompt_lengths)]
            chosen = itertools.islice(itertools.cycle(prompts), settings.samples)
            templates = [Template.of_tokens(tokens, model.tokenizer) for tokens in chosen]
            sampling = SamplerSettings(settings.sample_steps, settings.sample_grid)
            texts = [sample.text for sample in model.fill(templates, sampling, run.recipe.run.seed)]
    return texts


def _whole_network(run: Run) -> Transformer:
    """Gathers a copy of a sharded model on the first rank. The other ranks' copies have shapes but no memory."""
    live = run.engine.networks[0]
    held = defaultdict(list)
    for shard in run.engine.state.shards(WEIGHTS):
        held[shard.name].append(shard)
    with _on_all_or_none(run):  # all memory is allocated first, since a failure between collectives would hang
        with torch.device("cpu" if run.world.is_main else "meta"):
            network = Transformer(live.architecture, live.kernels).eval()
        if run.world.is_main:
            network.to(run.world.device, next(live.parameters()).dtype)
        buffer = torch.empty(max(target.values.numel() for target in shards_of(network)), device=run.world.device)
    for target in shards_of(network):
        whole = target._replace(values=buffer[: target.values.numel()].view(target.values.shape).zero_())
        for shard in held[target.name]:
            whole.copy_overlap(shard)
        dist.reduce(whole.values, 0)
        if run.world.is_main:
            target.copy_overlap(whole)
    return network
