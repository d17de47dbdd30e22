"""What `--tasks` may name: the harness's tasks, task files, and the paper's presets."""

from pathlib import Path

from did_megatron.errors import InputError
from did_megatron.evaluation.perplexity_sets import PERPLEXITY_SETS

GSM8K = "paper-gsm8k"
_DOWNSTREAM = ["arc_challenge", "arc_easy", "hellaswag", "openbookqa", "piqa", "race", "social_iqa", "winogrande"]
PRESETS = {"paper-perplexity": list(PERPLEXITY_SETS), "paper-downstream": _DOWNSTREAM}


def parse_tasks(words: list[str]) -> dict[str, str | None]:
    """Maps each task to any local file that stands in for its data. `paper-downstream piqa=FILE` is still 8 tasks."""
    tasks: dict[str, str | None] = {}
    for word in words:
        name, equals, file = (word, "", "") if Path(word).is_file() else word.partition("=")
        if equals and name in PRESETS:
            raise InputError(f"{name} is several tasks: give a file to each, as in {PRESETS[name][0]}=FILE")
        if equals and not Path(file).expanduser().is_file():
            raise InputError(f"--tasks {word}: no such file")
        if equals and tasks.get(name):
            raise InputError(f"--tasks gives {name} two files")
        for task in [name] if equals or Path(word).is_file() else filter(None, name.split(",")):
            for member in PRESETS.get(task, [task]):
                tasks[member] = file or tasks.get(member)
    return tasks
