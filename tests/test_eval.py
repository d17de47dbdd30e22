"""`did eval --data` and `--samples`."""

import json
import math
import shlex
import shutil
import tomllib

import numpy as np
import pytest
import tokenizers
import torch
from packaging.requirements import Requirement

import did_megatron
from did_megatron.data_pipeline.examples import Cutting
from did_megatron.data_pipeline.stream import Stream
from did_megatron.errors import needing_extra
from did_megatron.evaluation import DEFAULT_JUDGE
from did_megatron.evaluation import judge as judges
from did_megatron.evaluation.evaluation import EvalRequest
from did_megatron.evaluation.lengths import length_distance
from did_megatron.evaluation.perplexity_sets import PERPLEXITY_SETS
from did_megatron.evaluation.quality import unigram_entropy
from did_megatron.evaluation.unigram import unigram_nats
from did_megatron.evaluation.workers import ModelOptions
from did_megatron.launchers.evaluating import measure
from did_megatron.objectives import elbo
from did_megatron.parallel.world import Rendezvous
from did_megatron.training import run
from helpers import ROOT, contents, evaluate, prepared, prepared_pairs, slow, train, write_jsonl

TEXTS = ["é" * 30, "short", "", "of some middling size"]
BYTES = 86


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("texts") / "texts", TEXTS)


@pytest.fixture
def report_of(did, capsys):
    def run(*arguments):
        capsys.readouterr()  # what the test printed before
        return json.loads(did("eval", *arguments, "--json").out)

    return run


def small_passes():
    elbo.PASS_TOKENS = 100


def test_the_bound_covers_all_the_text_and_is_the_sum_of_its_scores(report_of, run_copy, texts):
    report = report_of(run_copy, "--data", texts, "--draws", 400)
    assert report["tokens"] == BYTES
    assert report["perplexity"] == pytest.approx(math.exp(report["nats_per_token"]))
    assert report["bits_per_byte"] == pytest.approx(report["nats_per_token"] / math.log(2))
    (path,) = run_copy.glob("evaluations/*/*")
    assert (path.name, json.loads(path.read_text())) == ("step-00000006.json", report)

    model, pieces = (
        did_megatron.load(run_copy),
        [b"\xc3\xa9" * 11 + b"\xc3", b"\xa9" + b"\xc3\xa9" * 11, "é".encode() * 7],
    )
    pieces += [text.encode() for text in TEXTS[1:]]
    parts = [model._inference.conditional_elbo([], list(shard), 400, seed) for seed, shard in enumerate(pieces)]
    total = sum(parts, elbo.Elbo())
    assert report["nats_per_token"] == pytest.approx(
        total.nats_per_token, abs=4 * math.hypot(total.stderr, report["stderr"])
    )
    assert 0 < report["stderr"] < 0.1


def test_the_seed_decides_the_number_and_the_ranks_do_not(run_copy, texts):
    def nats(*options, ranks=1):
        return evaluate(run_copy, "--data", texts, *options, ranks=ranks, prelude=small_passes).report["nats_per_token"]

    assert nats() == nats(ranks=3) != nats("--seed", 1)


def leave_weights_zero():
    run.initialize_weights = lambda *_: None


def test_a_fixed_length_model_in_both_conventions(report_of, data, texts, tmp_path):
    # With all weights zero it has the true score of random tokens, so any text costs log(257) a token.
    train(tmp_path, data, {"data.mode": "fixed", "train.steps": 1, "optimizer.lr": 1e-9}, prelude=leave_weights_zero)
    true, paper = (
        report_of(tmp_path, "--data", texts, "--draws", 300, "--convention", name) for name in ("bound", "paper")
    )
    assert (true["tokens"], paper["tokens"], paper["bits_per_byte"]) == (BYTES + 4, 3 * 24, None)
    assert true["nats_per_token"] == pytest.approx(math.log(257), abs=3 * true["stderr"])
    assert paper["nats_per_token"] == pytest.approx(math.log(257) * 23 / 24, abs=3 * paper["stderr"])
    assert true["stderr"] < 0.08
    assert true["bits_per_byte"] == pytest.approx(true["nats_per_token"] * (BYTES + 4) / BYTES / math.log(2))

    file = write_jsonl(tmp_path / "news.jsonl", TEXTS)
    preset = report_of(tmp_path, "--tasks", f"paper-agnews={file}", "--draws", 300)["tasks"]["paper-agnews"]
    assert preset["nats_per_token"] == paper["nats_per_token"]


def test_only_the_responses_of_pairs_are_scored(report_of, run_copy, tmp_path):
    report = report_of(run_copy, "--data", prepared_pairs(tmp_path / "pairs", [("a question", "yes")]), "--draws", 400)
    score = did_megatron.load(run_copy).score("yes", prompt="a question", draws=400)
    assert (report["tokens"], report["bits_per_byte"]) == (3, None)
    assert -3 * report["nats_per_token"] == pytest.approx(score.log_prob, abs=6 * score.stderr)


def test_entropy_and_the_distance_between_lengths():
    assert unigram_entropy(np.array([7, 7, 1, 2])) == 1.5
    first, second = np.random.default_rng(0).integers(0, 50, (2, 40))
    assert length_distance(np.bincount(first), 3 * np.bincount(second)) == pytest.approx(
        abs(np.sort(first) - np.sort(second)).mean()
    )


def test_samples_are_judged_as_the_judges_own_loss_would(report_of, run_copy, texts, tmp_path):
    import transformers

    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(TEXTS, vocab_size=257, special_tokens=["<s>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, bos_token="<s>")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=257, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5)
    judge = transformers.GPT2LMHeadModel(config).eval()
    for part in (tokenizer, judge):
        part.save_pretrained(tmp_path / "judge")

    options = ("--samples", 6, "--steps", 9, "--top-k", 20, "--judge", tmp_path / "judge", "--out", tmp_path / "out")
    report = report_of(run_copy, "--data", texts, *options)
    samples = did_megatron.load(run_copy).generate(6, steps=9, top_k=20, seed=0)
    ids = [torch.tensor([[0, *backend.encode(sample.text).ids]]) for sample in samples if sample.text]
    expected = np.mean([judge(one, labels=one).loss.exp().item() for one in ids])
    assert report["samples"]["generative_perplexity"] == pytest.approx(expected, rel=1e-4)
    lengths = np.array([len(sample.tokens) for sample in samples])
    assert report["samples"]["length_distance"] == pytest.approx(abs(np.sort(lengths) - [0, 5, 14, 21, 23, 23]).mean())
    assert (report["data"]["length"], report["data"]["empty"]) == (pytest.approx(BYTES / 6), 1)
    assert next(tmp_path.glob("out/*/*-lengths.png")).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("wikitext", ' = = Man \'s 1 @,@ 000 ( a @-@ b ) , " c " . ', ' == Man\'s 1,000 (a-b), "c". '),
        ("lm1b", "It 's $ 5 ( or so ) , he said .", "It's $5 (or so), he said."),
        ("ptb", "it is n't $ N N <unk>", "it isn't $1 1 ?"),
        ("lambada", " “Go” ", '\n"Go"'),
    ],
)
def test_the_papers_sets_lose_their_spacing(name, text, expected, tmp_path):
    (tmp_path / "a.txt").write_text(text + "\n")
    assert PERPLEXITY_SETS[f"paper-{name}"].texts(str(tmp_path / "a.txt"), None) == [expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "say what to evaluate"),
        ("--data absent", "does not exist"),
        ("--data x --draws 0", "draws must be"),
        ("--data x --limit 5", "go with --tasks"),
        ("--data x --judge y", "goes with --samples"),
        ("--samples 0", "number of samples"),
        ("--tasks paper-ptb=absent", "no such file"),
        ("--tasks paper-downstream=x", "several tasks"),
    ],
)
@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_bad_options_are_reported_once(did, finished_run, options, message, ranks):
    if ranks == 1:
        errors = did("eval", finished_run, *options.split(), status=2).err
    else:
        errors = evaluate(finished_run, *options.split(), ranks=ranks, status=2).stderr
    assert errors.count(message) == 1


def test_data_of_another_tokenizer_is_refused(did, finished_run, tmp_path):
    tokenizers.ByteLevelBPETokenizer({"a": 0}, []).save(str(other := tmp_path / "other.json"))
    did("prepare", write_jsonl(tmp_path / "a.jsonl", ["a"]), "--out", tmp_path / "out", "--tokenizer", other)
    assert "and the model has bytes" in did("eval", finished_run, "--data", tmp_path / "out", status=2).err


def test_the_unigram_baseline_of_a_mix_weighs_each_source_by_its_share(tmp_path):
    many, few = prepared(tmp_path / "many", ["aaa"] * 90), prepared(tmp_path / "few", ["bbb"] * 10)
    train_mix, valid_mix = (
        Stream(f"{share}:{many},{1 - share}:{few}", Cutting("variable", 8), 0) for share in (0.25, 0.5)
    )
    # Of 300 tokens, 75 are a and 225 are b. Smoothing adds one to each of 257 ids.
    assert unigram_nats(train_mix, valid_mix) == pytest.approx(-(math.log(76 / 557) + math.log(226 / 557)) / 2)
    pairs = Stream(str(prepared_pairs(tmp_path / "pairs", [("bbbb", "a")])), Cutting("variable", 8), 0)
    assert unigram_nats(train_mix, pairs) == pytest.approx(-math.log(76 / 557))


def test_a_judge_is_announced_before_it_is_downloaded(monkeypatch, tmp_path):
    import transformers
    from huggingface_hub import constants

    events = []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: events.append("opened"))

    def first_event(name):
        events.clear()
        judges._open(name, "AutoModelForCausalLM", events.append)
        return events[0]

    # A study's check leaves only the config in the cache.
    snapshot = tmp_path / "models--openai-community--gpt2-large/snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    assert first_event(DEFAULT_JUDGE).startswith("downloading the judge openai-community/gpt2-large (3 GB)")
    (snapshot / "model.safetensors").touch()
    assert first_event(DEFAULT_JUDGE) == first_event(str(tmp_path)) == "opened"


def test_a_stored_request_cannot_name_a_sampler(finished_run):
    request = EvalRequest(samples=1, sampling={"sampler": "nowhere:Sampler"})
    with pytest.raises(ValueError, match="only --sampler can name a sampler"):
        measure(Rendezvous.alone(), [request], ModelOptions(finished_run))


def test_the_summary_shows_each_figure_with_its_error(did, report_of, run_copy, texts):
    options = "--data", texts, "--samples", 2, "--steps", 2, "--judge", "none"
    report = report_of(run_copy, *options)
    lines = did("eval", run_copy, *options).out.splitlines()
    assert [line for line in lines if line[0] != " "] == [
        "likelihood, an upper bound",
        "samples",
        "real text, for comparison",
    ]
    assert lines[1].split() == ["nats_per_token", f"{report['nats_per_token']:.4f}", "±", f"{report['stderr']:.4f}"]


def test_results_replace_no_input_and_no_file_of_a_run(did, run_copy, finished_run, texts, tmp_path):
    file = write_jsonl(tmp_path / "news.jsonl", TEXTS)
    before = contents(tmp_path)
    for out in (file, run_copy / "metrics.jsonl", run_copy / "checkpoints", run_copy / "evaluations"):
        error = did("eval", finished_run, "--tasks", f"paper-agnews={file}", "--out", out, status=2).err
        assert "the results cannot go into" in error
    assert contents(tmp_path) == before


def test_two_models_at_one_step_keep_their_own_results(did, texts, tmp_path):
    first, second = (shutil.copytree(ROOT / "tests/released/v1/export", tmp_path / name) for name in "ab")
    for model in (first, second, second):
        did("eval", model, "--data", texts, "--out", tmp_path / "out")
    kept = [json.loads(path.read_text())["model"] for path in sorted(tmp_path.glob("out/*/*.json"))]
    assert kept == [str(first), str(second)]


@pytest.mark.parametrize("extra", ["eval", "serve", "tensorboard", "wandb"])
def test_a_missing_extra_is_installed_by_its_packages_own_names(extra):
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
    with pytest.raises(ValueError, match="x needs a package: pip install ") as raised, needing_extra(extra, "x"):
        raise ImportError("absent")
    named = shlex.split(str(raised.value).partition("pip install ")[2])[:-1]
    assert {Requirement(one) for one in wanted} <= set(map(Requirement, named))
    assert "did-megatron" not in str(raised.value)
