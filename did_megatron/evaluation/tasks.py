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
from did_megatron.evaluation.reports import Report
from did_megatron.evaluation.task_names import GSM8K
from did_megatron.recipes.schema import MAX_SEQ_LEN

_FINAL_ANSWER = {"function": "regex", "regex_pattern": r"####\s*\$?(-?\d[\d,]*(?:\.\d+)?)"}
_EXACT_MATCH = {"metric": "exact_match", "aggregation": "mean", "higher_is_better": True, "regexes_to_ignore": [","]}
_AUTHORS_SAMPLING = {"until": [], "do_sample": True, "temperature": 1.0, "top_p": 0.6, "max_gen_toks": MAX_SEQ_LEN}
_GSM8K = {
    "task": GSM8K,
    "dataset_path": "openai/gsm8k",
    "dataset_name": "main",
    "test_split": "test",
    "output_type": "generate_until",
    "doc_to_text": "{{question}}",  # the bare question, as `did prepare --prompt-field question` makes it
    "doc_to_target": "{{answer.split('####')[-1].strip()}}",
    "generation_kwargs": _AUTHORS_SAMPLING,
    "filter_list": [{"name": "none", "filter": [_FINAL_ANSWER, {"function": "take_first"}]}],
    "metric_list": [_EXACT_MATCH],
}
_ONE_SPLIT = {"training_split": None, "validation_split": None, "test_split": "test", "fewshot_split": "test"}
_BY_LIKELIHOOD = {"acc", "acc_norm", "acc_bytes", "acc_mutual_info", "brier_score", "f1", "mcc"}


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
            rows, gaps = _read_task_file(Path(file).expanduser()) if file else ([], "")
            specification = self._specification(name, rows)
            try:
                loaded = self._manager.load([specification])
            except Exception as error:  # from the Hub, YAML, Jinja or a task's own code
                advice = f"Check that {file} has its fields{gaps}" if file else "With a local copy, write TASK=FILE"
                raise InputError(f"the task {name} did not load: {first_line(error)}. {advice}") from None
            self._tasks += [loaded["groups"][name]] if name in loaded["groups"] else loaded["tasks"].values()
            self._without_greedy |= {task.task_name for task in loaded["tasks"].values() if _ignores_greedy(task)}

    def run(
        self, model: HarnessModel, limit: int | None, shots: int | None, sampling: dict[str, Any]
    ) -> tuple[Report, list[dict[str, Any]]]:
        """Returns the metrics by task, and each document's answers. Only a node's first rank gets them."""
        options = {key.replace("max_tokens", "max_gen_toks"): value for key, value in sampling.items()}
        if options.get("temperature") or options.keys() & {"top_p", "top_k"}:
            options = {"do_sample": True, "temperature": 1.0} | options
        model.tasks_without_greedy = self._without_greedy
        with contextlib.redirect_stdout(sys.stderr):
            outcome = evaluator.simple_evaluate(
                model,
                tasks=self._tasks,
                task_manager=self._manager,
                num_fewshot=shots,
                limit=limit,
                gen_kwargs=options or None,
                bootstrap_iters=1000,  # for the errors of metrics that are not means
            )
        if outcome is None:
            return {}, []
        answers = []
        for task, rows in outcome["samples"].items():
            for row in rows:
                replies = row["resps"]
                if task in self._without_greedy:
                    replies = [[(log_prob, None) for log_prob, _ in repeats] for repeats in replies]
                answers.append({"task": task, "document": row["doc_id"], "target": row["target"], "responses": replies})
        return {task: _metrics(values) for task, values in outcome["results"].items()}, answers

    def _specification(self, name: str, rows: list[dict[str, Any]]) -> str | dict[str, Any]:
        """A task as the harness loads it, with any local rows as its test split."""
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
    """Whether a task never asks if an answer is greedy. Finding that out costs a diffusion model a sample."""
    return (
        task.OUTPUT_TYPE == "multiple_choice"
        and type(task).process_results is ConfigurableTask.process_results
        and not task.config.process_results
        and set(task.aggregation()) <= _BY_LIKELIHOOD
    )


def _read_task_file(path: Path) -> tuple[list[dict[str, Any]], str]:
    """Reads a task's records, and says which fields it left out because some record lacks them."""
    rows = [row.fields for row in read_rows(str(path), "record", print, "jsonl")]
    if (labels_file := path.with_name(f"{path.stem}-labels.lst")).is_file():  # as PIQA and Social IQa are published
        labels = labels_file.read_text(encoding="utf-8-sig", errors="replace").split()
        if len(labels) != len(rows) or not all(label.isdecimal() for label in labels):
            raise InputError(f"{labels_file} must hold a whole number for each of the {len(rows):,} lines of {path}")
        rows = [row | {"label": int(label)} for row, label in zip(rows, labels, strict=True)]
    # A task's template would print a missing value as the word None.
    fields = dict.fromkeys(field for row in rows for field in row)
    gaps = {field: next((n for n, row in enumerate(rows, 1) if row.get(field) is None), None) for field in fields}
    complete = [{field: row[field] for field, gap in gaps.items() if not gap} for row in rows]
    return complete, "".join(f"; record {gap} has no {field!r}" for field, gap in gaps.items() if gap)[:500]


def _metrics(values: dict[str, Any]) -> Report:
    """Converts a task's results from the harness, which names each `METRIC,FILTER` and gives a missing one as text."""
    metrics = {"documents": values.get("sample_len")}
    for key, value in values.items():
        metric, comma, kept_by = key.partition(",")
        if comma:
            name = metric if kept_by == "none" else f"{kept_by}/{metric}"
            metrics[name] = None if isinstance(value, str) else float(value)
    return metrics
