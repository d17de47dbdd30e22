"""The real lm-evaluation-harness, on local files."""

import json
import math
import re
from types import SimpleNamespace

import pytest

import did_megatron
from did_megatron.evaluation.task_names import PRESETS, parse_tasks
from did_megatron.evaluation.workers import Worker
from helpers import evaluate, prepared_pairs, train
from small_servers import reciter
from test_true_score import loaded

SUMS = [(f"{n}+{n}?", f"#### {2 * n:,}") for n in (1, 2, 500)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def requests(*arguments):
    return [SimpleNamespace(args=one, task_name=None) for one in arguments]


@pytest.fixture(scope="module")
def tuned(finished_run, tmp_path_factory):
    """Fine-tuned until it knows three sums by heart."""
    folder = tmp_path_factory.mktemp("tuned")
    settings = {"run.init_from": finished_run, "train.steps": 250, "train.batch_size": 24, "optimizer.lr": 0.01}
    train(
        folder / "run",
        prepared_pairs(folder / "sums", SUMS),
        settings | {"log.every": 250, "optimizer.schedule": "cosine"},
    )
    return folder / "run"


def registered_model(folder):
    from lm_eval.api.registry import get_model

    import did_megatron.evaluation.harness  # noqa: F401

    assert get_model("dummy")
    return get_model("did").create_from_arg_string(f"pretrained={folder},draws=32", {"device": "cpu", "batch_size": 1})


def harness_model(model, **options):
    from did_megatron.evaluation.harness import HarnessModel

    return HarnessModel(Worker(None, model), **options)


def test_log_likelihoods_are_scores(finished_run):
    registered = registered_model(finished_run)
    model = did_megatron.load(finished_run)
    plain, spaced, long = registered.loglikelihood(
        requests(("2+2?", "#### 4"), ("2+2? ", "x"), ("y" * 30 + "2+2?", "z" * 19))
    )
    assert plain[0] == model.score("#### 4", prompt="2+2?", draws=32).log_prob
    assert spaced[0] == model.score(" x", prompt="2+2?", draws=32).log_prob
    assert long[0] == model.score("z" * 19, prompt="2+2?", draws=32).log_prob
    windows = [model.score(text, draws=32, seed=seed).log_prob for seed, text in enumerate(["a" * 23, "bc"])]
    assert registered.loglikelihood_rolling(requests(("a" * 23 + "bc",))) == [pytest.approx(sum(windows))]


@pytest.mark.slow
def test_a_learned_answer_is_likelier_and_greedy(tuned):
    right, wrong = registered_model(tuned).loglikelihood(requests(("2+2?", "#### 4"), ("2+2?", "#### 2")))
    assert wrong[0] < right[0] - 2
    assert (right[1], wrong[1]) == (True, False)


def test_whether_an_answer_is_greedy_is_decided_without_its_length():
    # After "a" the language has "b" and "abb", each the only text of its length. The first is likelier.
    answers = harness_model(loaded("variable"), draws=1).loglikelihood(requests(("a", "b"), ("a", "abb"), ("b", "a")))
    assert [is_greedy for _, is_greedy in answers] == [True, False, True]


@pytest.mark.slow
def test_generation_is_a_sample_that_is_cut_where_it_should_stop(tuned):
    (whole,) = did_megatron.load(tuned).generate(prompt="2+2?", steps=32, temperature=0, seed=0)[0].fills
    options = [{"until": []}, {"until": [",", " "]}, {"until": "x", "max_gen_toks": 2}]
    answers = registered_model(tuned).generate_until(
        requests(*(("2+2?", {"steps": 32, "temperature": 0, **one}) for one in options))
    )
    assert answers == [whole, whole[: whole.index(" ")], "##"]


@pytest.mark.slow
def test_tasks_from_local_files_on_two_ranks(tuned, tmp_path):
    rows = [{"question": question, "answer": f"Because.\n{answer.replace(',', '')}"} for question, answer in SUMS]
    gsm8k = write_rows(tmp_path / "gsm8k.jsonl", rows := [*rows, {"question": "1+1?", "answer": "#### 3"}] * 8)
    choices = write_rows(tmp_path / "choices.jsonl", [{"q": "2+2?", "a": ["#### 2", "#### 4"]}] * 3)
    (tmp_path / "choices-labels.lst").write_bytes(b"1\r\n0\r\n1\r\n")
    (task := tmp_path / "task.yaml").write_text(
        "task: mine\noutput_type: multiple_choice\ndoc_to_text: q\ndoc_to_choice: a\ndoc_to_target: label\n"
        "target_delimiter: ''\nmetric_list:\n- {metric: acc, aggregation: mean, higher_is_better: true}\n"
    )
    tasks = ("--tasks", f"paper-gsm8k={gsm8k}", f"{task}={choices}")
    report = evaluate(tuned, *tasks, "--draws", 16, "--out", tmp_path, ranks=2).report
    answers = map(json.loads, next(tmp_path.glob("*/*-answers.jsonl")).read_text().splitlines())
    texts = [answer["responses"][0][0] for answer in answers if answer["task"] == "paper-gsm8k"]
    numbers = ["".join(re.findall(r"#### ?(\d[\d,]*)", text)[:1]).replace(",", "") for text in texts]
    right = sum(row["answer"].endswith(f" {number}") for row, number in zip(rows, numbers, strict=True))
    assert report["tasks"]["paper-gsm8k"]["exact_match"] == right / 32
    assert 12 <= right <= 24
    assert report["tasks"]["mine"] == {"documents": 3, "acc": pytest.approx(2 / 3), "acc_stderr": pytest.approx(1 / 3)}


def test_max_tokens_replaces_a_tasks_own_limit(monkeypatch, tmp_path):
    from did_megatron.evaluation.tasks import Tasks

    file = write_rows(tmp_path / "sums.jsonl", [{"question": "2+2?", "answer": "#### 4"}])
    model = harness_model(reciter(monkeypatch, "#### 4"))
    _, (answer,) = Tasks({"paper-gsm8k": str(file)}).run(model, None, None, {"max_tokens": 2, "temperature": 0})
    assert answer["responses"] == [["##"]]


@pytest.mark.slow
def test_the_harnesss_own_tasks_take_local_files(finished_run, tmp_path):
    from did_megatron.evaluation.tasks import Tasks

    registered = registered_model(finished_run)
    lambada = write_rows(tmp_path / "lambada.jsonl", [{"text": "The cat sat"}, {"text": "The end", "remark": "unused"}])
    tasks = Tasks({"lambada_openai": str(lambada)})
    figures, answers = tasks.run(registered, 1, None, {})
    ((log_prob, _),) = registered.loglikelihood(requests(("The cat", " sat")))
    assert figures["lambada_openai"]["perplexity"] == pytest.approx(math.exp(-log_prob), rel=1e-5)
    assert [answer["target"] for answer in answers] == [" sat"]
    assert set(PRESETS["paper-downstream"]) <= set(tasks._manager.all_subtasks)
    with pytest.raises(ValueError, match="the nearest is piqa"):
        tasks._specification("piqaa", [])


@pytest.mark.parametrize(
    ("content", "labels", "message"),
    [
        ("", None, "holds no record"),
        ('{"question": "a", "answer": "b"}\n{"question": "a"}', None, "record 2 has no 'answer'"),
        ('{"question": "a", "answer": "b"}\n{"question": null, "answer": "b"}', None, "record 2 has no 'question'"),
        ('{"question": "a", "answer": "b"}\n{"quest', None, "line 2: not JSON"),
        ('{"text": "a"}', None, "has its fields"),
        ('{"question": "a", "answer": "b"}', "1\n0", "for each of the 1 lines"),
    ],
)
def test_a_bad_task_file(content, labels, message, tmp_path):
    from did_megatron.evaluation.tasks import Tasks

    (tmp_path / "a.jsonl").write_text(content)
    if labels:
        (tmp_path / "a-labels.lst").write_text(labels)
    with pytest.raises(ValueError, match=message):
        Tasks({"paper-gsm8k": str(tmp_path / "a.jsonl")})


def test_a_preset_keeps_the_file_of_one_of_its_tasks():
    tasks = parse_tasks([f"piqa={__file__}", "paper-downstream,paper-ptb"])
    assert (len(tasks), tasks["piqa"], tasks["race"]) == (9, __file__, None)
