"""Temperature 0 leaves nothing to chance, and still writes a whole text."""

import itertools
import math

import numpy as np
import pytest
import torch

from did_megatron.core.batch import PinnedSequences
from did_megatron.core.config import SamplerSettings
from did_megatron.core.model import Outputs
from did_megatron.core.samplers import Sampler, sample
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.pretrained import Model
from helpers import objective_of, random_network, small_recipe
from test_baselines import perfect
from test_true_score import LANGUAGES, LETTERS, Counting, Oracle, loaded, objective

NAMES = ["did", "masked", "ilm", "causal", "examples.uniform_diffusion:UniformDiffusion"]
every_kind = pytest.mark.parametrize(("name", "mode"), list(itertools.product(NAMES, LANGUAGES)))


def random_model(name, mode):
    rates = {"objective.prior_length": 60} if (name, mode) == ("did", "variable") else {}  # or it writes nothing
    recipe = small_recipe({"objective.name": name, "data.mode": mode} | rates)
    return InferenceModel(random_network(recipe, 257).eval(), objective_of(recipe), Tokenizer.named("bytes"))


@every_kind
@pytest.mark.parametrize("options", [{}, {"grid": "adaptive", "natural_repeats": True}], ids=str)
def test_the_seed_does_not_matter(name, mode, options):
    model = Model(random_model(name, mode))
    samples = [one for seed in (0, 1) for one in model.generate(3, seed=seed, steps=6, temperature=0, **options)]
    assert len({(*one.tokens, *one.steps) for one in samples}) == 1
    assert samples[0].tokens or name == "ilm"  # whose random network is likelier to stop than to start


@pytest.mark.parametrize("name", ["did", "masked", "ilm"])
def test_cold_and_warm_samples_share_a_batch_unchanged(name):
    model, given = random_model(name, "variable"), PinnedSequences.after_prompts(Sequences.of([[256, 7]]), 1)
    requests = [(given, np.array([20]), SamplerSettings(9, temperature=t), [n]) for n, t in enumerate((1, 0, 0.5, 0))]
    sampler = model.new_batch()
    together = sampler.finish([id for request in requests for id in sampler.add(*request)])
    alone = [sample(model.network, Sampler(model.objective), *request)[0] for request in requests]
    assert [one[:2] for one in together] == [one[:2] for one in alone]


@pytest.mark.parametrize("mode", LANGUAGES)
@pytest.mark.parametrize("name", ["did", "masked", "ilm"])
def test_a_perfect_model_writes_texts_of_its_language(name, mode):
    model = Model(loaded(mode) if name == "did" else perfect(name, mode))
    texts = [one.text for one in model.generate(prompt=["", "a", "b", "aa", "bb"], temperature=0)]
    assert set(texts) <= LANGUAGES[mode].keys() - {""}


@pytest.mark.parametrize("grid", ["cosine", "adaptive"])
def test_did_writes_as_many_tokens_as_its_rates_say(grid):
    network = Counting("variable")
    network.architecture = objective_of(small_recipe({"data.seq_len": 2000}), 3).architecture
    model = Model(InferenceModel(network, objective("variable"), LETTERS))
    assert [len(one.tokens) for one in model.generate(2, steps=64, grid=grid, temperature=0)] == [1000, 1000]


class Unsure(Oracle):
    """Wherever it is asked, ending is the likeliest single choice, and still unlikely."""

    def __init__(self, recipe):
        self.architecture = objective_of(recipe, 3).architecture

    def outputs(self, tokens, roles, packing, deleted):
        ends = torch.where(packing.position > 5, 0.9, 0.4).double()
        hidden = torch.stack([0.55 * (1 - ends), 0.45 * (1 - ends), ends], 1).log()
        logits = torch.tensor([0, math.log(0.1 / 0.9)]).expand(len(tokens), 2)
        return Outputs(hidden, logits[:, : self.architecture.spec.extra_logits])


# Five places are likelier to be text than padding. An ILM that stops one time in ten goes on six times in 53%.
@pytest.mark.parametrize(("name", "length"), [("masked", 5), ("ilm", 6)])
def test_a_baseline_writes_a_text_of_the_median_length(name, length):
    recipe = small_recipe({"objective.name": name})
    model = Model(InferenceModel(Unsure(recipe), objective_of(recipe, 3), LETTERS))
    assert {len(one.tokens) for one in model.generate(4, temperature=0)} == {length}
