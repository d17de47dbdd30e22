"""Runs tasks in lm-evaluation-harness, on their own data or on local files."""

import contextlib
import difflib
import logging
import os
import random
import sys
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from lm_eval import evaluator
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from did_megatron.data_pipeline.rows import read_rows
from did_megatron.errors import InputError, first_line
from did_megatron.evaluation.harness import HarnessModel
from did_megatron.evaluation.likelihood import Metrics
from did_megatron.evaluation.task_names import GSM8K
from did_megatron.recipes.schema import MAX_SEQ_LEN

# The prompt is the bare question, as `did prepare --prompt-field question` makes it. The authors use top-p 0.6.
_GSM8K = {
    "task": GSM8K,
    "dataset_path": "openai/gsm8k",
    "dataset_name": "main",
    "test_split": "test",
    "output_type": "generate_until",
    "doc_to_text": "{{question}}",
    "doc_to_target": "{{answer.split('####')[-1].strip()}}",
    "generation_kwargs": {
        "until": [],
        "do_sample": True,
        "temperature": 1.0,
        "top_p": 0.6,
        "max_gen_toks": MAX_SEQ_LEN,
    },
    "filter_list": [
        {
            "name": "none",
            "filter": [
                {"function": "regex", "regex_pattern": r"####\s*\$?(-?\d[\d,]*(?:\.\d+)?)"},
                {"function": "take_first"},
            ],
        }
    ],
    "metric_list": [
        {"metric": "exact_match", "aggregation": "mean", "higher_is_better": True, "regexes_to_ignore": [","]}
    ],
}
_ONE_SPLIT = {"training_split": None, "validation_split": None, "test_split": "test", "fewshot_split": "test"}
_BY_LIKELIHOOD = {"acc", "acc_norm", "acc_bytes", "acc_mutual_info", "brier_score", "f1", "mcc"}
_RESAMPLES = 1000  # for the errors of metrics that are not means


class Tasks:
    """The harness's tasks, loaded on construction so that a wrong name or file is found before any work."""

    def __init__(self, files: dict[str, str | None]) -> None:
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        os.environ.setdefault("DISABLE_MULTIPROC", "1")  # its bootstrap would fork a process that has threads
        evaluator.get_git_commit_hash = lambda: None  # outside a repository, git would print "fatal"
        # Some tasks shuffle as they load, and all ranks must get the same requests. These are the harness's own seeds.
        random.seed(0)
        np.random.seed(1234)
        # Indexing the harness's own tasks takes seconds.
        self._manager = TaskManager(include_defaults=any(name != GSM8K and not Path(name).is_file() for name in files))
        self._tasks: list[Any] = []
        self._without_greedy: set[str] = set()
        for name, file in files.items():
            rows, gaps = _complete_fields(_labelled_rows(Path(file).expanduser())) if file else ([], "")
            specification = self._specification(name, rows)
            try:
                loaded = self._manager.load([specification])
            except Exception as error:  # from the Hub, YAML, Jinja or a task's own code
                advice = (
                    f"Check that {file} has its fields{gaps}"
                    if file
                    else "With a local copy of its data, write TASK=FILE"
                )
                raise InputError(f"the task {name} did not load: {first_line(error)}. {advice}") from None
            self._tasks += [loaded["groups"][name]] if name in loaded["groups"] else loaded["tasks"].values()
            self._without_greedy |= {task.task_name for task in loaded["tasks"].values() if _ignores_greedy(task)}

    def run(
        self, model: HarnessModel, limit: int | None, shots: int | None, sampling: dict[str, Any]
    ) -> tuple[dict[str, Metrics], list[dict[str, Any]]]:
        """Returns the metrics by task, and each document's answers. Only a node's first rank gets them."""
        if sampling.get("temperature") or sampling.keys() & {"top_p", "top_k"}:
            sampling = {"do_sample": True, "temperature": 1.0} | sampling
        if "max_tokens" in sampling:  # the harness's own name for it would win
            sampling = {key.replace("max_tokens", "max_gen_toks"): value for key, value in sampling.items()}
        model.tasks_without_greedy = self._without_greedy
        with contextlib.redirect_stdout(sys.stderr):
            outcome = evaluator.simple_evaluate(
                model,
                tasks=self._tasks,
                task_manager=self._manager,
                num_fewshot=shots,
                limit=limit,
                gen_kwargs=sampling or None,
                bootstrap_iters=_RESAMPLES,
            )
        if outcome is None:
            return {}, []
        answers = [
            {"task": task, "document": row["doc_id"], "target": row["target"], "responses": self._responses(task, row)}
            for task, rows in outcome["samples"].items()
            for row in rows
        ]
        return {task: _metrics(values) for task, values in outcome["results"].items()}, answers

    def _responses(self, task: str, row: dict[str, Any]) -> list[Any]:
        if task not in self._without_greedy:
            return row["resps"]
        return [[(log_prob, None) for log_prob, _ in repeats] for repeats in row["resps"]]

    def _specification(self, name: str, rows: list[dict[str, Any]]) -> str | dict[str, Any]:
        entry = self._manager.task_index.get(name)
        if name != GSM8K and entry is None and not Path(name).is_file():
            near = difflib.get_close_matches(name, [GSM8K, *self._manager.all_tasks], 1)
            raise InputError(f"{name} is not a task or a task file{f'; the nearest is {near[0]}' if near else ''}")
        if not rows:
            return dict(_GSM8K) if name == GSM8K else name
        if name != GSM8K and entry and name not in self._manager.all_subtasks:
            raise InputError(f"{name} is several tasks: give a file to each")
        config = _GSM8K if name == GSM8K else load_yaml(entry.yaml_path if entry else Path(name))
        return config | _ONE_SPLIT | {"custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)}}


def _ignores_greedy(task: Any) -> bool:
    """Whether no figure of a task depends on an answer's being greedy, which costs a diffusion model a sample."""
    return (
        task.OUTPUT_TYPE == "multiple_choice"
        and type(task).process_results is ConfigurableTask.process_results
        and not task.config.process_results
        and set(task.aggregation()) <= _BY_LIKELIHOOD
    )


def _labelled_rows(path: Path) -> list[dict[str, Any]]:
    """Reads a task's records, with any labels from a second file, as PIQA and Social IQa are published."""
    rows = [row.fields for row in read_rows(str(path), "record", print, "jsonl")]
    labels_file = path.with_name(f"{path.stem}-labels.lst")
    if not labels_file.is_file():
        return rows
    labels = labels_file.read_text(encoding="utf-8-sig", errors="replace").split()
    if len(labels) != len(rows) or not all(label.isdecimal() for label in labels):
        raise InputError(f"{labels_file} must hold a whole number for each of the {len(rows):,} lines of {path}")
    return [row | {"label": int(label)} for row, label in zip(rows, labels, strict=True)]


def _complete_fields(rows: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], str]:
    """Leaves out the fields that some record lacks, and says which. A template would read a gap as the word None."""
    fields = dict.fromkeys(field for row in rows for field in row)
    gaps = {field: next((n for n, row in enumerate(rows, 1) if row.get(field) is None), None) for field in fields}
    complete = [{field: row[field] for field, gap in gaps.items() if not gap} for row in rows]
    return complete, "".join(f"; record {gap} has no {field!r}" for field, gap in gaps.items() if gap)[:500]


def _metrics(values: dict[str, Any]) -> Metrics:
    """Converts a task's results from the harness, which names each `METRIC,FILTER` and gives a missing one as text."""
    metrics: Metrics = {"documents": values.get("sample_len")}
    for key, value in values.items():
        metric, comma, kept_by = key.partition(",")
        if comma:
            name = metric if kept_by == "none" else f"{kept_by}/{metric}"
            metrics[name] = None if isinstance(value, str) else float(value)
    return metrics
