"""`did compare`, on run folders that are written here with figures that are easy to work out."""

import json
import math
import shutil
from html.parser import HTMLParser

import pytest
import tokenizers
import torch

from did_megatron.comparison import plots
from did_megatron.data_pipeline.tokenizer import Tokenizer
from helpers import evaluate, metrics, objective_of, small_recipe

HOSTILE = "<img src=x onerror=alert(1)> $x^$ $body & é"
BYTES = {"name": "bytes", "vocab_size": 257, "bos": 256, "separator": 256, "file": None}
FACTS = {"parameters": 5, "hardware": "1 x CPU", "tokenizer": BYTES, "train_fingerprint": "t", "valid_fingerprint": "v"}


def write_run(folder, bound=2.0, keys=None, **facts):
    """Steps 10, 20 and 40, at 1, 2 and 4 steps a second: 20 seconds in all."""
    folder.mkdir(parents=True)
    recipe = small_recipe({"data.valid": "valid"} | (keys or {}))
    (folder / "resolved-recipe.yaml").write_text(recipe.to_yaml())
    (folder / "facts.json").write_text(json.dumps(FACTS | facts))
    lines = [
        {"step": step, "flops": 1e6 * step, "steps_per_second": step / 10, "clean_tokens_per_second": 100.0 * step}
        | {"valid_bound": bound and bound + 40 - step, "valid_stderr": 0.01, objective_of(recipe).metric: 3.0}
        for step in (10, 20, 40)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 5')
    return folder


def write_report(run, name, figures, step=40, files=None, **settings):
    settings = {"data": "d", "as_paper": False, "weights": "ema", "judge": "j", "samples": 4, "sampling": {}} | settings
    (folder := run / "evaluations" / name).mkdir(parents=True)
    (folder / f"step-{step:08d}.json").write_text(
        json.dumps(figures | {"settings": {"limit": None, "shots": None} | settings})
    )
    for ending, content in (files or {}).items():
        (folder / f"step-{step:08d}-{ending}").write_text(json.dumps(content))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    @property
    def plots(self):
        return [attributes["aria-label"] for tag, attributes in self.tags if tag == "svg"]


@pytest.fixture
def compare(did, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *runs: json.loads(did("compare", *runs, "--json").out)


@pytest.fixture
def no_plots(monkeypatch):
    for name in ("bound_plots", "sample_plots", "length_plots"):
        monkeypatch.setattr(plots, name, lambda arms: [])


def test_seeds_are_averaged_and_a_repeated_seed_is_not(compare, no_plots, tmp_path):
    for seed, bound in enumerate((2.0, 2.1, 2.5)):
        write_run(tmp_path / f"study/did-seed{seed}", bound, {"run.seed": seed})
    mean, copy = compare("study", write_run(tmp_path / "copy/did-seed0"), "study/did-seed1")["training"]
    assert mean == pytest.approx(
        {"run": "study/did-seed0, did-seed1, did-seed2", "objective": "did", "seeds": 3, "parameters": 5, "steps": 40}
        | {"flops": 4e7, "minutes": 1 / 3, "tokens_per_second": 2000, "tokens_per_second_stderr": 0}
        | {"bound": 2.2, "bound_stderr": math.sqrt(0.14 / 2 / 3)}
    )
    assert (copy["seeds"], copy["bound"], copy["bound_stderr"]) == (1, 2.0, 0.01)
    assert compare("study")["training"][0]["run"] == "did"


def test_seeds_that_agree_keep_their_own_error_and_one_that_diverged_is_not_hidden(compare, no_plots, tmp_path):
    runs = [write_run(tmp_path / str(seed), bound, {"run.seed": seed}) for seed, bound in enumerate((2, 2, None))]
    assert compare(*runs[:2])["training"][0]["bound_stderr"] == pytest.approx(0.01 / math.sqrt(2))
    assert compare(*runs)["training"][0]["bound"] is None


def test_a_speedrun_counts_up_to_the_first_validation_that_reaches_the_best_target(did, compare, no_plots, tmp_path):
    # A run's bounds at steps 10, 20 and 40 are its last plus 30, 20 and 0.
    lasts = {"old-a": (26, 26), "old-b": (24, 26), "new": (2, 8), "slow": (25, 25.1), "diverged": (1, None)}
    for number, (name, bounds) in enumerate(lasts.items()):
        for seed, bound in enumerate(bounds):
            write_run(tmp_path / f"study/{name}-seed{seed}", bound, {"run.seed": seed, "optimizer.lr": 1 + number})
    rows = {row.pop("run"): row for row in compare("study", "--target", "old-*")["speedrun"]}
    assert {name: row["steps"] for name, row in rows.items()} == dict.fromkeys(lasts) | {"old-b": 40, "new": 20}
    assert rows["new"] == pytest.approx(
        {"steps": 20, "flops": 2e7, "minutes": 0.25, "steps_share": 0.5, "flops_share": 0.5, "minutes_share": 0.75}
    )
    assert any("25.000, the best of old-b" in text for text in Page(tmp_path / "comparison.html").texts)
    assert compare("study/new-seed0", "--target", "new")["speedrun"][0]["steps"] == 40
    assert "names no run" in did("compare", "study", "--target", "old", status=2).err


def test_bounds_come_from_did_eval_only_if_all_runs_have_one_of_a_kind(compare, no_plots, tmp_path):
    first = write_run(tmp_path / "a")
    second = write_run(tmp_path / "b", keys={"objective.name": "masked"})
    figures = {"nats_per_token": 1.5, "stderr": 0.1, "data_fingerprint": "v"}
    write_report(first, "same", figures)
    write_report(second, "earlier", figures, step=20)
    write_report(second, "paper", figures, as_paper=True)
    write_report(second, "raw", figures, weights="raw")
    write_report(second, "other", figures | {"data_fingerprint": "w"})
    assert [row["bound"] for row in compare(first, second)["training"]] == [2, 2]
    write_report(second, "same", figures)
    write_report(second, "finer", figures | {"nats_per_token": 1.4, "stderr": 0.05})
    assert [row["bound"] for row in compare(first, second)["training"]] == [1.5, 1.4]


@pytest.mark.parametrize(
    ("keys", "facts", "warning"),
    [
        ({"objective.name": "masked", "data.train": "moved"}, {"tokenizer": BYTES | {"name": "renamed"}}, None),
        ({}, {"train_fingerprint": "x"}, "trained on different data"),
        ({}, {"valid_fingerprint": "x"}, "validated on different data, so their bounds are not comparable"),
        ({}, {"tokenizer": BYTES | {"name": "other", "bos": 0}}, "tokenizers, so their bounds are not comparable"),
        ({"data.mode": "fixed"}, {}, "data.mode, so their bounds are not comparable: variable (a) against fixed (b)"),
        ({"data.seq_len": 9}, {}, "data.seq_len, so their bounds"),
        ({"data.long_documents": "truncate"}, {}, "data.long_documents, so their bounds"),
        ({}, {"hardware": "8 x H100"}, "times are not comparable"),
        ({"objective.name": "ilm", "data.seq_len": 9}, {}, "b has the objective ilm, which has no bound"),
        ({"data.valid": "null"}, {"valid_fingerprint": None}, "b has no bound on held-out text"),
        ({"data.train": "moved"}, {"parameters": "spoilt"}, "different data: unused (a) against moved (b)"),
    ],
)
def test_warnings(keys, facts, warning, compare, no_plots, tmp_path):
    warnings = compare(write_run(tmp_path / "a"), write_run(tmp_path / "b", keys=keys, **facts))["warnings"]
    assert [warning in line for line in warnings] == [True] * bool(warning)
    assert set(warnings) <= set(Page(tmp_path / "comparison.html").texts)


def test_seeds_on_different_hardware_are_averaged_with_a_warning(compare, no_plots, tmp_path):
    tables = compare(*(write_run(tmp_path / name, keys={"run.seed": ord(name)}, hardware=name) for name in "ab"))
    assert [row["seeds"] for row in tables["training"]] == [2]
    assert tables["warnings"] == [
        "the runs had different hardware, so their times are not comparable: a (a) against b (b)"
    ]


def test_the_page_has_every_plot_fetches_nothing_and_keeps_names_and_samples_as_text(compare, did, tmp_path):
    run = write_run(tmp_path / HOSTILE, keys={"data.train": HOSTILE}, hardware=HOSTILE)
    real = {"generative_perplexity": 10, "entropy": 3}
    for steps, perplexity in ((4, 90), (16, 40)):
        figures = {
            "samples": {"generative_perplexity": perplexity, "entropy": 2, "seconds_each": steps / 8},
            "data": real,
        }
        files = {
            "samples.jsonl": {"text": f"</blockquote>{HOSTILE}"},
            "lengths.json": {"samples": [0, 4], "data": [0, 0, 0, 9]},
        }
        write_report(run, str(steps), figures, files=files, sampling={"steps": steps}, judge=HOSTILE)
    write_report(run, "tasks", {"tasks": {HOSTILE: {"acc": 0.5, "acc_stderr": 0.1, "documents": 7}}})
    tables = compare(run, write_run(tmp_path / "a\x1b[2J\nb", keys={"data.seq_len": 9}))
    assert [(row["steps"], row["generative_perplexity"], row["length_distance"]) for row in tables["samples"]] == [
        (4, 90, 2),
        (16, 40, 2),
        (None, 10, None),
    ]
    assert [(row["figure"], row["value"], row["value_stderr"]) for row in tables["tasks"]] == [("acc", 0.5, 0.1)]

    page = Page(tmp_path / "comparison.html")
    axes = [label.partition("against ")[2].partition(",")[0] for label in page.plots]
    assert axes == [
        "steps",
        "FLOPs",
        "minutes of training",
        *["sampling steps", "seconds a sample"] * 2,
        *["length in tokens"] * 2,
    ]
    assert {HOSTILE, f"</blockquote>{HOSTILE}"} <= set(page.texts)
    assert not {"img", "script", "link"} & {tag for tag, _ in page.tags}
    assert "//" not in (tmp_path / "comparison.html").read_text()
    printed = did("compare", tmp_path)
    assert "\x1b" not in printed.out + printed.err


def test_runs_with_no_bound_get_no_plot_of_it(compare, tmp_path):
    compare(write_run(tmp_path / "ilm", None, {"objective.name": "ilm"}))
    assert Page(tmp_path / "comparison.html").plots == []


def test_a_run_records_which_cpu_it_had(finished_run):
    hardware = json.loads((finished_run / "facts.json").read_text())["hardware"]
    assert hardware.endswith(f", {torch.cpu.get_capabilities()['cpu_name']}")


def test_a_real_run_with_no_checkpoint_or_facts_left(compare, no_plots, run_copy, data):
    report = evaluate(run_copy, "--data", data, "--samples", 3, "--steps", 5, "--judge", "none").report
    shutil.rmtree(run_copy / "checkpoints")
    (run_copy / "facts.json").unlink()
    tables = compare(run_copy)
    samples = report["samples"]
    assert (tables["training"][0]["bound"], tables["training"][0]["flops"]) == (
        report["nats_per_token"],
        metrics(run_copy)[-1]["flops"],
    )
    assert all(tables["samples"][0][key] == samples[key] for key in ("entropy", "length_distance", "seconds_each"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent", "does not exist"),
        ("new/resolved-recipe.yaml", "not a folder"),
        ("new", "no step yet"),
        (". --out a/b", "--out"),
    ],
)
def test_refusals(words, message, compare, did, tmp_path):
    (write_run(tmp_path / "new") / "metrics.jsonl").unlink()
    assert message in did("compare", *words.split(), status=2).err


def test_folders_of_one_name_are_told_apart_by_their_contents(compare, no_plots, tmp_path):
    runs = (write_run(tmp_path / name, keys={"data.train": "data"}, train_fingerprint=name * 64) for name in "ab")
    assert compare(*runs)["warnings"] == [
        "the runs were trained on different data: "
        "data with contents aaaaaaaa (a) against data with contents bbbbbbbb (b)"
    ]


@pytest.mark.parametrize(
    ("vocabulary", "has_checkpoint", "data", "differs"),
    [("ab", True, "other", False), ("ba", True, "other", True), ("ab", False, "t", False), ("ba", False, "o", True)],
)
def test_tokenizers_differ_only_if_their_ids_do(vocabulary, has_checkpoint, data, differs, compare, no_plots, tmp_path):
    def run(name, letters, pretty, data, **extras):
        backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, []))
        tokenizer = Tokenizer.of(backend.to_str(pretty).encode(), "words").with_info(**extras)
        facts = {"tokenizer": tokenizer.info.model_dump(), "train_fingerprint": data, "valid_fingerprint": data}
        folder = write_run(tmp_path / name, **facts)
        if has_checkpoint:
            (checkpoint := folder / "checkpoints/step-00000040").mkdir(parents=True)
            tokenizer.store_in(checkpoint)
        return folder

    newer = run("b", vocabulary, True, data, pad=0, stops=(1,), joins_pairs=True, chat_template="x")
    warnings = compare(run("a", "ab", False, "t"), newer)["warnings"]
    assert any("different tokenizers" in line for line in warnings) == differs


def test_task_figures_that_were_measured_differently_have_rows_of_their_own(compare, no_plots, tmp_path):
    options = {
        "piqa": {},
        "piqa weights=raw": {"weights": "raw"},
        "piqa draws=16": {"draws": 16},
        "piqa seed=1": {"seed": 1},
        "piqa temperature=0.5": {"sampling": {"temperature": 0.5}},
        "piqa from=mine.jsonl": {"tasks": {"piqa": "mine.jsonl"}},
        "piqa from=other.yaml": {"tasks": {"other.yaml": None}},
    }
    for seed in range(2):
        run = write_run(tmp_path / f"study/did-seed{seed}", keys={"run.seed": seed})
        for number, settings in enumerate(options.values()):
            defaults = {"draws": (None, 128)[seed], "seed": 0, "tasks": {"piqa": None}}
            write_report(run, str(number), {"tasks": {"piqa": {"acc": number + seed / 2}}}, **defaults | settings)
    rows = {row["task"]: (row["seeds"], row["value"]) for row in compare("study")["tasks"]}
    assert rows == {label: (2, number + 0.25) for number, label in enumerate(options)}


@pytest.mark.slow
def test_a_phone_shows_every_name_and_bound_without_scrolling_sideways(compare, no_plots, tmp_path):
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    sync_playwright = pytest.importorskip("playwright.sync_api").sync_playwright

    name = "did_small_variable_with_a_name_that_goes_on_and_on_and_on"
    compare(write_run(tmp_path / name), write_run(tmp_path / "b", 2.5, {"data.seq_len": 9}))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page(viewport={"width": 320, "height": 640})
        page.goto((tmp_path / "comparison.html").as_uri())
        shown = page.evaluate(
            """[...document.querySelectorAll("td")]
            .map(cell => [cell.innerText, cell.getBoundingClientRect(), cell.scrollWidth - cell.clientWidth])
            .map(([text, box, hidden]) => [text, box.width > 0 && box.right <= 320 && hidden <= 0])"""
        )
    assert {name, "2.000 ± 0.010", "2.500 ± 0.010"} <= {text for text, _ in shown}
    assert [text for text, is_whole in shown if not is_whole] == []


def test_the_page_groups_what_can_be_compared_and_marks_the_best(compare, no_plots, tmp_path):
    cases = {"worse": (3.0, {}), "lowest": (2.0, {"optimizer.lr": 1}), "near": (2.01, {"optimizer.lr": 2})}
    cases |= {"shorter": (1.0, {"data.seq_len": 9}), "boundless": (None, {"objective.name": "ilm"})}
    runs = [write_run(tmp_path / name, *case) for name, case in cases.items()]
    compare(*runs, write_run(tmp_path / "elsewhere", 0.5, valid_fingerprint="w"))
    texts = (text.strip().partition(":")[0] for text in Page(tmp_path / "comparison.html").texts)
    expected = ["Group 1", "lowest", "best", "near", "within error", "worse", "Group 2", "shorter"]
    expected += ["Group 3", "elsewhere", "No bound to compare", "boundless"]
    assert [text for text in texts if text in expected][: len(expected)] == expected
