"""`did sample --prompts` and `did score`, against the Python API."""

import json

import pyarrow.parquet
import pytest

import did_megatron
from helpers import _did, forked, slow

RECORDS = [{"id": 7, "meta": {"tags": ["a"]}, "prompt": "The"}, {"id": 8, "meta": {"tags": []}, "prompt": "é"}]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def parsed(text):
    return list(map(json.loads, text.splitlines()))


@pytest.fixture
def model(finished_run):
    return did_megatron.load(finished_run, "cpu")


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_records_keep_their_fields(did, finished_run, model, tmp_path, name):
    write(tmp_path / "in.jsonl", RECORDS)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "in.parquet")
    options = ("-n", 2, "--seed", 1, "--steps", 4, "--out", out := tmp_path / "out.jsonl")
    assert not did("sample", finished_run, "--prompts", tmp_path / name, *options).out
    samples = model.generate(2, prompt=["The", "é"], seed=1, steps=4)
    assert parsed(out.read_text()) == [
        RECORDS[index // 2] | {"text": one.text, "tokens": one.tokens, "completion": one.fills[0]}
        for index, one in enumerate(samples)
    ]


def test_a_table_of_prompts_and_templates(did, finished_run, model, tmp_path):
    (table := tmp_path / "in.csv").write_text("Template,prompt,text,input_text\nA ___ b,,mine,also\n,The,,\n")
    first, second = parsed(did("sample", finished_run, "--prompts", table, "--seed", 1, "--steps", 4, "--json").out)
    assert first["fills"] == model.infill("A ___ b", seed=1, steps=4)[0].fills
    assert (first["input_input_text"], first["input_text"]) == ("mine", "also")
    assert second["text"] == "The" + second["completion"]


@pytest.mark.parametrize(
    ("command", "record", "message"),
    [
        ("sample", {"template": "no blank"}, "line 2: the template has no blank"),
        ("sample", {"prompt": "long" * 9}, "line 2: the prompt has 36 tokens"),
        ("sample", {"prompt": 3}, "line 2: field 'prompt' must be a string"),
        ("sample", {"other": "a"}, "line 2: no field 'prompt'"),
        ("score", {"prompt": "a"}, "line 2: no field 'text'"),
        ("score", {"text": "long" * 9}, "line 2: the text has 36 tokens"),
    ],
)
def test_a_bad_record_is_named_and_nothing_is_replaced(did, finished_run, tmp_path, command, record, message):
    file, out = write(tmp_path / "in.jsonl", [{"prompt": "a", "text": "b"}, record]), tmp_path / "out"
    out.write_text("earlier")
    arguments = [command, finished_run, *["--prompts"] * (command == "sample"), file, "--out"]
    assert message in did(*arguments, out, status=2).err
    assert out.read_text() == "earlier"
    write(file, [{"prompt": "a", "text": "b"}])
    assert "would replace the input" in did(*arguments, file, status=2).err
    assert "a folder that exists" in did(*arguments, tmp_path / "no/out", status=2).err


def test_scores_are_those_of_python(did, finished_run, model, tmp_path):
    records = [
        {"text": "The cat", "id": 1},
        {"prompt": "The", "text": " cat"},
        {"prompt": "A", "completion": "b", "text": "Ab"},
    ]
    result = did("score", finished_run, write(tmp_path / "in.jsonl", records), "--draws", 4)
    scores = model.score(["The cat", " cat", "b"], prompt=["", "The", "A"], draws=4)
    assert parsed(result.out) == [record | vars(score) for record, score in zip(records, scores, strict=True)]
    assert f"3 texts of 12 tokens: at most {-sum(one.log_prob for one in scores) / 12:.4f} nats" in result.err
    (tmp_path / "in.txt").write_text("The cat\n")
    assert parsed(did("score", finished_run, tmp_path / "in.txt", "--draws", 4).out) == [
        {"text": "The cat"} | vars(scores[0])
    ]
    named = "--prompt-field", "q.a", "--text-field", "r", "--draws", 4
    (line,) = parsed(did("score", finished_run, write(tmp_path / "b.jsonl", [{"q": {"a": "A"}, "r": "b"}]), *named).out)
    assert line["log_prob"] == scores[2].log_prob


@pytest.mark.parametrize("command", [slow("sample"), "score"])
def test_two_processes_give_what_one_does(did, finished_run, tmp_path, command):
    file = write(tmp_path / "in.jsonl", [{"prompt": "ab"[: number % 3], "text": str(number)} for number in range(5)])
    own = ["--prompts", file, "-n", 300, "--steps", 2, "--json"] if command == "sample" else [file, "--draws", 2]
    arguments = [command, str(finished_run), *map(str, own), "--seed", "4"]  # 1,500 samples are two batches
    result = forked(_did, [*arguments, "--processes", "2"], None)
    assert (result.statuses, result.stdout) == ([0], did(*arguments).out), result.stderr
