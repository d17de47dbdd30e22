"""A look at the model during training: its bound on held-out text, and a few samples."""

import numpy as np
import torch

from did_megatron.evaluation.bound import estimate_bound
from did_megatron.generation.pretrained import Model
from did_megatron.seeds import derive_seed
from did_megatron.training.run import Run


def validate(run: Run) -> dict[str, float]:
    """The same sequences and noise every time, over all of t, so that the curve shows the model alone."""
    if run.valid_data is None:
        return {}
    rng = np.random.default_rng(derive_seed(run.recipe.run.seed, "validation noise"))
    corrupted = run.objective.corrupt(run.valid_data.take(0, run.recipe.eval.sequences), rng, min_t=0.0)
    nats = torch.zeros(len(corrupted.t), dtype=torch.float64, device=run.world.device)
    for members in filter(None, run.planner.own_share(corrupted)):
        nats[members] = run.objective.loss(
            run.engine.model, run.planner.micro_batch(corrupted, members)
        ).bounds.double()
    bound = estimate_bound(run.world.gather(nats).sum(0).numpy(), corrupted.scored_tokens, corrupted.t)
    return {"valid_bound": bound.nats_per_token, "valid_stderr": bound.stderr}


def sample_texts(run: Run) -> list[str]:
    settings, texts = run.recipe.eval, []
    with run.world.together():
        if run.world.is_main and settings.samples:
            model = Model(run.engine.model, run.objective, run.train_data.dataset.tokenizer)
            samples = model.generate(settings.samples, steps=settings.sample_steps, seed=run.recipe.run.seed)
            texts = [sample.text for sample in samples]
    return texts
