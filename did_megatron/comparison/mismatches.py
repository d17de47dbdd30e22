"""Warnings about differences between runs that make their metrics incomparable."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from did_megatron.comparison.arms import Arm
from did_megatron.comparison.comparison import Comparison
from did_megatron.comparison.runs import RunRecord

_BOUNDS = "so their bounds are not comparable"


def warnings_for(comparison: Comparison) -> Iterator[str]:
    arms = comparison.arms
    bounded = comparison.bounded
    for part, problem, affected in (
        ("train", "were trained on different data", arms),
        ("valid", f"were validated on different data, {_BOUNDS}", [arm for arm in bounded if arm.recipe.data.valid]),
    ):
        # Data is identified by its contents, or by its path if any run lacks its facts.
        contents = [getattr(arm.facts, f"{part}_fingerprint") for arm in affected if arm.facts]
        paths = {arm: arm.recipe.flat()[f"data.{part}"] for arm in affected}
        yield from _differ(problem, paths, contents if all(arm.facts for arm in arms) else None)

    tokenizers = {arm: arm.facts.tokenizer for arm in arms if arm.facts}
    firsts = (next(other for other in tokenizers if _same_ids(arm.runs[0], other.runs[0])) for arm in tokenizers)
    yield from _differ(
        f"have different tokenizers, {_BOUNDS}, nor are entropies or lengths",
        {arm: info.name for arm, info in tokenizers.items()},
        (hashlib.sha256(tokenizers[first].model_dump_json().encode()).hexdigest() for first in firsts),
    )
    variable = [arm for arm in bounded if arm.recipe.data.mode == "variable"]
    for key, affected in (("data.mode", bounded), ("data.seq_len", bounded), ("data.long_documents", variable)):
        yield from _differ(f"differ in {key}, {_BOUNDS}", {arm: arm.recipe.flat()[key] for arm in affected})
    hardware = {run: run.facts.hardware for arm in arms for run in arm.runs if run.facts}
    yield from _differ("had different hardware, so their times are not comparable", hardware)
    judges = {arm: " and ".join(sorted({one.judge for one in arm.samplings if one.judge})) for arm in arms}
    judges = {arm: names for arm, names in judges.items() if names}
    yield from _differ("had different judges, so their samples' perplexities are not comparable", judges)
    for arm in arms:
        if not arm.has_bound:
            yield f"{arm.name} has the objective {arm.recipe.objective.name}, which has no bound: compare its samples"
        elif not arm.recipe.data.valid and not comparison.evaluated:
            yield f"{arm.name} has no bound on held-out text: set data.valid, or run `did eval --data` on each run"


def comparable_groups(comparison: Comparison) -> dict[str, list[Arm]]:
    """Arms whose bounds measure the same thing, under a description of that. Those with no bound come last."""
    groups: dict[tuple[Any, ...], list[Arm]] = defaultdict(list)
    measured = [arm for arm in comparison.bounded if comparison.bound(arm)]
    for arm in measured:
        data = arm.recipe.data
        text = None if comparison.evaluated else arm.facts.valid_fingerprint if arm.facts else data.valid
        alike = (other for other in measured if other.facts and arm.facts and _same_ids(arm.runs[0], other.runs[0]))
        cutting = data.mode, data.seq_len, data.mode == "variable" and data.long_documents
        groups[text, next(alike, None), cutting].append(arm)
    titles = []
    for number, (first, *_) in enumerate(groups.values(), 1):
        data = first.recipe.data
        source = comparison.evaluated[first.runs[0].name].settings["data"] if comparison.evaluated else data.valid
        tokens = f" in {first.facts.tokenizer.name}" if first.facts else ""
        titles.append(f"Group {number}: {source}{tokens}, at {data.mode} length {data.seq_len:,}")
    others = [arm for arm in comparison.arms if arm not in measured]
    return dict(zip(titles, groups.values(), strict=True)) | ({"No bound to compare": others} if others else {})


def _differ(problem: str, labels: dict[Any, Any], hashes: Iterable[str] | None = None) -> Iterator[str]:
    """Yields a warning unless the arms or runs have equal labels. If there are hashes, those are compared instead."""
    sides = defaultdict(list)
    for identity, (member, label) in zip(hashes or labels.values(), labels.items(), strict=True):
        sides[identity].append((label, member.name))
    shown = [side[0][0] for side in sides.values()]
    parts = []
    for label, (identity, side) in zip(shown, sides.items(), strict=True):
        detail = f" with contents {str(identity)[:8]}" if shown.count(label) > 1 else ""
        parts.append(f"{label}{detail} ({', '.join(name for _, name in side)})")
    if len(parts) > 1:
        yield f"the runs {problem}: {' against '.join(parts)}"


def _same_ids(first: RunRecord, second: RunRecord) -> bool:
    """Whether two runs' tokenizers give each id the same meaning. One vocabulary can be saved as different files."""
    assert first.facts and second.facts
    one, other = (facts.tokenizer for facts in (first.facts, second.facts))
    if (one.vocab_size, one.bos, one.separator) != (other.vocab_size, other.bos, other.separator):
        return False
    if not one.file or not other.file:
        return one.file == other.file
    if one.file.sha256 == other.file.sha256:
        return True
    if first.tokenizer and second.tokenizer:
        return first.tokenizer.same_as(second.tokenizer)
    # No checkpoint is left to ask. Runs that share any prepared data had the same tokenizer.
    data = [{facts.train_fingerprint, facts.valid_fingerprint} - {None} for facts in (first.facts, second.facts)]
    return bool(data[0] & data[1])
