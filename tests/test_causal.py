"""The autoregressive baseline, against enumeration, transformers and lm-evaluation-harness's own model."""

import itertools
import json
import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import did_megatron
from causal_lms import CONFIGS, IDS, NO_SHAPE, their_log_probs
from did_megatron.checkpoints.weights import find_weights
from did_megatron.core import state
from did_megatron.core.batch import PinnedSequences
from did_megatron.core.config import SamplerSettings
from did_megatron.core.samplers import Sampler, sample
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.generation.inference import InferenceModel
from did_megatron.launchers.cli import main
from did_megatron.launchers.demo_text import sentences
from did_megatron.objectives.elbo import ElboEstimator
from helpers import (
    CPU,
    evaluate,
    forked,
    metrics,
    objective_of,
    overrides,
    prepared,
    random_network,
    small_recipe,
    train,
)


def prompts(*rows):
    sequences = Sequences.of(rows)
    return PinnedSequences.after_prompts(sequences, sequences.lengths - 1)


@pytest.mark.parametrize("mode", ["fixed", "variable"])
def test_the_likelihoods_of_all_texts_add_up_to_1_and_are_the_samples_frequencies(mode):
    recipe = small_recipe({"objective.name": "causal", "data.mode": mode, "data.seq_len": 4})
    network, objective, count = random_network(recipe, 3), objective_of(recipe, 3), 4000
    letters, lengths = ((0, 1, 2), [3]) if mode == "fixed" else ((0, 1), range(4))
    chances = {}
    for text in (text for length in lengths for text in itertools.product(letters, repeat=length)):
        exact = ElboEstimator(network, objective, 8).bound(PinnedSequences.after_prompts(Sequences.of([[2, *text]])), 0)
        assert exact.variance == 0
        chances[text] = math.exp(-exact.nats)
    assert sum(chances.values()) == pytest.approx(1, abs=1e-5)

    made = sample(
        network, Sampler(objective), prompts(*[[2]] * count), np.full(count, 4), SamplerSettings(steps=1), range(count)
    )
    seen = Counter(tuple(one.tokens[1:]) for one in made)
    assert seen.keys() <= chances.keys()
    for text, chance in chances.items():
        assert abs(seen[text] - count * chance) <= 4 * math.sqrt(count * chance) + 1


@pytest.mark.parametrize("family", CONFIGS)
def test_greedy_texts_from_the_cache_are_transformers_as_sequences_join_and_leave(family, causal_lm, monkeypatch):
    monkeypatch.setattr(state, "_CACHE_GROWTH", 2)
    ours, theirs = InferenceModel.of(find_weights(causal_lm(family).folder), CPU), causal_lm(family).model
    sampler, made, reads = ours.new_batch(), {}, []
    ours.network.embedding.register_forward_hook(lambda _, inputs, output: reads.append(len(output)))
    joining = {0: ([5, 9, 200], 30), 1: ([7], 6), 4: ([3, 1, 4, 1, 5, 9, 2, 6], 40), 33: ([8, 8], 5)}
    for step in range(40):
        if step in joining:
            sampler.add(prompts(joining[step][0]), np.array([joining[step][1]]), SamplerSettings(temperature=0), [0])
        made |= sampler.step()
    for id, (tokens, longest) in enumerate(joining.values()):
        while len(tokens) < longest and (token := their_log_probs(theirs, tokens)[-1].argmax().item()):
            tokens = [*tokens, token]
        assert made[id].tokens == tokens
    assert sum(reads) <= sum(len(one.tokens) + 1 for one in made.values())


@pytest.mark.parametrize("template", ["___ is here", "It ___ here"])
def test_a_blank_before_the_end_is_refused(template, causal_lm):
    with pytest.raises(ValueError, match="its only blank must be at the end"):
        did_megatron.load(causal_lm("gpt2").folder).infill(template)


def test_a_runs_score_eval_and_validation_are_exact_and_include_the_end(causal_lm, tmp_path):
    source, texts = causal_lm("llama"), [text[:30] for text in sentences()[:4]]
    shards = prepared(tmp_path / "shards", texts, source.folder)
    settings = {"run.init_from": source.folder, "objective.name": "causal", "data.valid": shards, "data.seq_len": 40}
    train(
        tmp_path / "run", shards, NO_SHAPE | settings | {"train.steps": 1, "optimizer.lr": 1e-12, "eval.sequences": 4}
    )
    model = did_megatron.load(tmp_path / "run")
    rows = [[0, *model._inference.tokenizer.encode([text])[0].tolist(), 0] for text in texts]
    expected = [their_log_probs(source.model, row)[range(len(row) - 1), row[1:]].sum().item() for row in rows]
    assert [(one.log_prob, one.stderr) for one in model.score(texts)] == [(pytest.approx(x), 0) for x in expected]

    nats = pytest.approx(-sum(expected) / sum(len(row) - 2 for row in rows))
    report, (line,) = evaluate(tmp_path / "run", "--data", shards).report, metrics(tmp_path / "run")
    assert (report["nats_per_token"], report["stderr"], report["exact"]) == (nats, 0, True)
    assert (line["valid_bound"], line["valid_stderr"]) == (nats, 0)


def test_the_harness_gets_the_answers_of_its_own_hf_model(causal_lm):
    import transformers
    from lm_eval.models.huggingface import HFLM

    from did_megatron.evaluation.harness import HarnessModel

    source = causal_lm("qwen3")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(source.folder / "tokenizer.json"), eos_token="<|endoftext|>"
    )
    ours, theirs = HarnessModel(str(source.folder), "cpu"), HFLM(source.model, tokenizer=tokenizer)
    likeliest = tokenizer.decode([their_log_probs(source.model, [0], IDS)[0].argmax().item()])
    pairs = [("The value", " is returned"), ("If the ", "name"), ("", "The"), ("", likeliest)]
    asked = [SimpleNamespace(args=pair) for pair in pairs]
    assert ours.loglikelihood(asked) == [(pytest.approx(x, abs=1e-4), y) for x, y in theirs.loglikelihood(asked)]
    options = {"until": ["\n"], "max_gen_toks": 9, "do_sample": False}
    asked = [SimpleNamespace(args=(context, options)) for context in ("The value", "If")]
    assert ours.generate_until(asked) == theirs.generate_until(asked)


@pytest.mark.slow
def test_a_study_samples_it_once_and_compares_it(data, did, tmp_path):
    (tmp_path / "study.yaml").write_text("runs: {causal: {objective.name: causal}}")
    keys = {"run.dir": tmp_path / "runs", "data.train": data, "data.valid": data, "study.judge": "none"}
    result = forked(main, ["study", str(tmp_path / "study.yaml"), *overrides(keys | {"study.samples": 4})])
    assert result.statuses == [0], result.stderr
    tables = json.loads(did("compare", tmp_path / "runs", "--json", "--out", tmp_path / "page.html").out)
    assert [(row["run"], row["steps"]) for row in tables["samples"]] == [("causal-seed0", 23), ("real text", None)]
    assert tables["training"][0]["bound_stderr"] == 0
