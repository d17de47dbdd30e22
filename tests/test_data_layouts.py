"""The forms in which datasets are really published: each gives its whole content, or an error that names the cause."""

import csv
import gzip
import io
import json
import random
import tracemalloc

import pyarrow.parquet
import pytest
import tokenizers

from did_megatron.data_pipeline import readers
from did_megatron.data_pipeline.dataset import Dataset
from did_megatron.data_pipeline.documents import Documents
from did_megatron.data_pipeline.examples import Cutting
from did_megatron.data_pipeline.sources import FindOptions, find_sources
from did_megatron.data_pipeline.stream import Stream
from did_megatron.errors import InputError
from helpers import contents, examples_in, prepared_pairs, write_records

ALPACA = [
    {"instruction": "Double it.", "input": "3 eggs", "output": "6 eggs"},
    {"instruction": "A filling?", "input": "", "output": "Plum jam."},
]
ALPACA_PAIRS = [("Double it.\n\n3 eggs", "6 eggs"), ("A filling?", "Plum jam.")]


@pytest.fixture
def prepare(did, tmp_path):
    def run(records, *options, status=0):
        return did(
            "prepare", write_records(tmp_path / "in.jsonl", records), "--out", tmp_path / "out", *options, status=status
        )

    return run


def pairs_in(folder):
    return [(bytes(tokens[:given]).decode(), bytes(tokens[given:]).decode()) for tokens, given in examples_in(folder)]


@pytest.mark.parametrize("seed", range(12))
def test_an_array_gives_the_records_of_json_load(documents_of, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(readers, "MAX_DOCUMENT_CHARACTERS", rng.randrange(400, 460))
    texts = ["".join(rng.choices('a"\\[]{},\n é☕', k=rng.randrange(90))) for _ in range(rng.randrange(1, 20))]
    records = [{"n": float("nan"), "text": text, "more": [{"big": 10**30}]} for text in texts]
    text = json.dumps(records, indent=rng.choice([None, 0, 2]), ensure_ascii=rng.random() < 0.5) + rng.choice(
        ["", "\n\n"]
    )
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    content = text.replace("\n", rng.choice(["\n", "\r\n"])).encode(encoding)
    name, content = rng.choice([("a.json", content), ("a.json.gz", gzip.compress(content))])
    assert documents_of(name, content, *["--encoding", encoding] * (encoding == "utf-16")) == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"text": "a"},\n{"text": "b"', "line 2: the JSON array is broken"),
        ('[{"text": "a"},\n{"text": "b"}', "line 2: the JSON array is broken"),
        ('[{"text": "a"}\n{"text": "b"}]', "line 1: the JSON array is broken"),
        ('[{"text": "a"}]\n[{"text": "b"}]', "a closing bracket that ends the file"),
        ('[{"text": "a"},\n\n 7]', "line 3: expected one JSON object"),
        ("[]", "no documents"),
    ],
)
def test_a_broken_array_is_named(did, tmp_path, content, message):
    (tmp_path / "a.json").write_text(content)
    assert message in did("prepare", tmp_path / "a.json", "--out", tmp_path / "out", status=2).err


def test_an_array_is_read_in_flat_memory_and_never_divided(did, dumped, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_DOCUMENT_CHARACTERS", 2**13)

    def peak(count):
        (path := tmp_path / f"{count}.json").write_text(json.dumps([{"text": "word " * 100}] * count, indent=1))
        tracemalloc.start()
        assert (
            sum(1 for _ in Documents(find_sources([str(path)], FindOptions(), print), readers.ReadOptions(), False))
            == count
        )
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1000) < 1.5 * peak(100)
    (tmp_path / "a.json").write_text(json.dumps([{"text": str(number)} for number in range(400)], indent=1))
    did("prepare", tmp_path / "a.json", "--out", tmp_path / "out", "--shard-tokens", 64)
    assert dumped(tmp_path / "out") == list(map(str, range(400)))


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet"])
def test_alpaca_needs_no_flags(did, tmp_path, kind):
    path = write_records(tmp_path / f"in.{kind}", ALPACA)
    if kind == "json":
        path.write_text(json.dumps([ALPACA[0], {key: text for key, text in ALPACA[1].items() if text}], indent=4))
    elif kind == "csv":
        path.write_text("\n".join(map(",".join, [["Instruction", "Input", "Output"], *map(dict.values, ALPACA)])))
    elif kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([ALPACA[0], ALPACA[1] | {"input": None}]), path)
    assert "instruction + input as the prompt" in did("prepare", path, "--out", tmp_path / "out").err
    assert pairs_in(tmp_path / "out") == ALPACA_PAIRS


def test_an_input_that_first_comes_late_is_read(prepare, tmp_path):
    prepare([{"instruction": "a", "output": "b"}] * 150 + [ALPACA[0] | {"system": "Be brief."}])
    assert pairs_in(tmp_path / "out")[-1] == ("Be brief.\n\nDouble it.\n\n3 eggs", "6 eggs")


@pytest.mark.parametrize("names", [("prompt", "completion"), ("question", "answer"), ("instruction", "response")])
def test_other_well_known_pairs_need_no_flags(prepare, tmp_path, names):
    prepare([dict(zip(names, "ab", strict=True))])
    assert pairs_in(tmp_path / "out") == [("a", "b")]


def test_a_prompt_may_be_several_fields(prepare, tmp_path):
    flags = ["--prompt-field", "instruction", "--response-field", "output"]
    assert "no field 'inptu'" in prepare(ALPACA, *flags, "--prompt-field", "inptu", status=2).err
    assert (
        "warning" not in prepare([*ALPACA, {"instruction": "a", "output": "b"}], *flags, "--prompt-field", "input").err
    )
    assert pairs_in(tmp_path / "out") == [*ALPACA_PAIRS, ("a", "b")]


def test_a_field_that_matters_and_is_not_read_is_named(prepare):
    assert "history" in prepare([ALPACA[0] | {"history": [["a", "b"]]}], status=2).err
    assert "--text-field" in prepare([{"text": "ab", "input_ids": [97, 98], "labels": [-100, 98]}], status=2).err
    assert (
        "input will not be read" in prepare(ALPACA, "--prompt-field", "instruction", "--response-field", "output").err
    )


IDS = [*b"Rye?Yes"]


@pytest.mark.parametrize(
    "record",
    [
        {"input_ids": IDS, "labels": [-100] * 4 + IDS[4:]},
        {"input_ids": [256, *IDS, 256], "labels": [-100] * 5 + IDS[4:] + [256]},
        {"input_ids": [*IDS, 0, 0], "labels": [-100] * 4 + IDS[4:] + [-100] * 2},
        {"input_ids": [0, 0, *IDS], "attention_mask": [0, 0] + [1] * 7, "labels": [0, 0] + [-100] * 4 + IDS[4:]},
        {"input_ids": IDS, "completion_mask": [0] * 4 + [1] * 3},
        {"input_ids": IDS, "assistant_masks": [False] * 4 + [True] * 3},
    ],
)
def test_ids_that_are_not_learned_are_a_prompt(did, tmp_path, record):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "in.parquet")
    for path in (write_records(tmp_path / "in.jsonl", [record]), tmp_path / "in.parquet"):
        did("prepare", path, "--out", tmp_path / path.suffix[1:])
        assert pairs_in(tmp_path / path.suffix[1:]) == [("Rye?", "Yes")]


def test_each_stretch_of_labels_is_a_response(prepare, tmp_path):
    ids = [*b"a?Xb?YY"]
    prepare([{"input_ids": ids, "labels": [token if chr(token).isupper() else -100 for token in ids]}])
    assert pairs_in(tmp_path / "out") == [("a?", "X"), ("a?Xb?", "YY")]


def test_padding_is_not_text(prepare, dumped, tmp_path):
    prepare(
        [
            {"input_ids": [*IDS, 0, 0], "attention_mask": [1] * 7 + [0, 0]},
            {"input_ids": [0, *IDS], "attention_mask": [0] + [1] * 7, "labels": [-100, -100, *IDS[1:]]},
            {"input_ids": [*IDS, 0], "labels": [*IDS, -100]},
            {"input_ids": [256, 256, *IDS, 256, 256, 256]},
        ]
    )
    assert examples_in(tmp_path / "out") == [(IDS, 0)] * 4


def test_a_declared_padding_token_needs_no_mask(prepare, tmp_path):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "<p>": 1, "<e>": 2, "?": 3}, "?"))
    core.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"pad_token": "<p>", "eos_token": "<e>"}')
    prepare([{"input_ids": [1, 0, 0, 2, 1, 1]}], "--tokenizer", tmp_path)
    assert examples_in(tmp_path / "out") == [([0, 0], 0)]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"labels": [*IDS[1:], -100]}, "not shifted"),
        ({"labels": [-100] * 7}, "leave no token to learn"),
        ({"attention_mask": [1]}, "a number for each of the 7"),
        ({"labels": [-100] * 4 + IDS[4:]}, "those of the first records did not"),
    ],
)
def test_labels_that_cannot_be_honoured_are_refused(prepare, extra, message):
    assert message in prepare([{"input_ids": IDS}] * 100 + [{"input_ids": IDS} | extra], status=2).err


@pytest.mark.parametrize("seed", range(20))
def test_a_tsv_is_read_as_it_was_written_with_or_without_quoting(documents_of, seed):
    rng = random.Random(seed)
    if is_raw := seed % 2:
        texts = ['"Best buns', *rng.sample(["Sold out.", 'a tin of 8"', '"Oh," he said', '"whole"', '"'], 3)]
    else:
        texts = ["".join(rng.choices('ab"\n ', k=rng.randrange(1, 9))) + "." for _ in range(6)]
    rows = [["id", "text"], *([str(number), text] for number, text in enumerate(texts))]
    rows = [row[::-1] for row in rows] if rng.random() < 0.5 else rows
    csv.writer(file := io.StringIO(), "excel-tab").writerows(rows)
    content = "".join("\t".join(row) + "\n" for row in rows) if is_raw else file.getvalue()
    assert documents_of("a.tsv", content.encode()) == texts


@pytest.fixture
def few_words(tmp_path):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.save(str(tmp_path / "words.json"))
    return tmp_path / "words.json"


@pytest.mark.parametrize(
    "record", [{"text": "a b a a c"}, {"prompt": "a b ", "completion": "a a c"}, {"input_ids": [1, 0, 1, 1, 0]}]
)
def test_unknown_tokens_are_counted(prepare, few_words, tmp_path, record):
    assert "2 of 5 tokens are unknown" in prepare([record], "--tokenizer", few_words).err
    assert Dataset(tmp_path / "out").manifest.unknown_tokens == 2


def test_none_are_not_mentioned(prepare, few_words):
    assert "unknown" not in prepare([{"text": "a a"}], "--tokenizer", few_words).err


def test_characters_that_a_tokenizer_drops_are_counted(prepare, tmp_path):
    tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).save(str(tmp_path / "bpe.json"))
    assert "2 of 5 tokens are unknown" in prepare([{"text": "aaßaaßa"}], "--tokenizer", tmp_path / "bpe.json").err


def test_much_damaged_data_is_refused_and_leaves_nothing(prepare, few_words, tmp_path):
    records = [{"text": "a " * 30 + "b"}] * 100
    assert "100 of 3,100 tokens are unknown" in prepare(records, "--tokenizer", few_words, status=2).err
    assert set(contents(tmp_path)) == {"in.jsonl", "words.json"}
    prepare(records, "--tokenizer", few_words, "--allow-unknown")


@pytest.mark.parametrize("mode", ["variable", "fixed"])
def test_a_pair_whose_response_is_wholly_cut_is_left_out(tmp_path, mode):
    pairs = [("p" * 7, "r"), ("p" * 6, "rr"), ("p" * 20, "r"), ("p", "r")]
    stream = Stream(str(prepared_pairs(tmp_path / "out", pairs)), Cutting(mode, 8, "truncate"), 0)
    assert sorted(stream.take(0, 4).prompt_lengths) == [1, 1, 6, 6]
    assert stream.sources[0].examples.tokens == (9 if mode == "variable" else 14)
    assert "1 are truncated; 2 more are left out" in str(stream)
    with pytest.raises(InputError, match="no response is left"):
        Stream(str(tmp_path / "out"), Cutting(mode, 2, "truncate"), 0)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", 'id, text\n1, "a, b"\n2, c\n', ["a, b", "c"]),
        ("a.csv", "sep=;\nid;text\n1;a, b\n", ["a, b"]),
        ("a.tsv", '"id"\t"text"\n"1"\t"a\nb\tc"\n', ["a\nb\tc"]),
    ],
)
def test_a_header_shows_how_its_table_was_saved(documents_of, name, content, texts):
    assert documents_of(name, content.encode()) == texts
