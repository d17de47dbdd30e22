"""Warnings about the metrics of a comparison that are not comparable."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from did_megatron.comparison.arms import Arm
from did_megatron.comparison.comparison import Comparison
from did_megatron.training.run_folder import Facts

_APART = "so their bounds are not comparable"

Trait = Callable[[Arm], Any]


def warnings_for(comparison: Comparison) -> Iterator[str]:
    arms, bounded = comparison.arms, comparison.bounded
    recorded = [arm for arm in arms if arm.runs[0].facts]
    # If a run has no facts on record, all data goes by its name.
    train, valid = (_fact("train_fingerprint"), _fact("valid_fingerprint")) if recorded == arms else (None, None)
    yield from _differ("were trained on different data", arms, _key("data.train"), train)
    yield from _differ(
        f"have different tokenizers, {_APART}, nor are entropies or lengths",
        recorded,
        lambda arm: _facts(arm).tokenizer.name,
        lambda arm: _tokenizer_identity(next(other for other in recorded if _same_ids(arm, other))),
    )
    validated = [arm for arm in bounded if arm.recipe.data.valid]
    yield from _differ(f"were validated on different data, {_APART}", validated, _key("data.valid"), valid)
    variable = [arm for arm in bounded if arm.recipe.data.mode == "variable"]
    for key, affected in (("data.mode", bounded), ("data.seq_len", bounded), ("data.long_documents", variable)):
        yield from _differ(f"differ in {key}, {_APART}", affected, _key(key))

    machines = [part for arm in recorded for part in _by_hardware(arm)]
    yield from _differ("had different hardware, so their times are not comparable", machines, _fact("hardware"))
    judged = list(filter(_judges, arms))
    yield from _differ("had different judges, so their samples' perplexities are not comparable", judged, _judges)
    for arm in arms:
        if not arm.has_bound:
            yield f"{arm.name} has the objective {arm.recipe.objective.name}, which has no bound: compare its samples"
        elif not arm.recipe.data.valid and not comparison.evaluated:
            yield f"{arm.name} has no bound on held-out text: set data.valid, or run `did eval --data` on each run"


def _differ(problem: str, arms: list[Arm], label: Trait, identity: Trait | None = None) -> Iterator[str]:
    sides = defaultdict(list)
    for arm in arms:
        sides[(identity or label)(arm)].append(arm)
    if len(sides) > 1:
        labels = [str(label(side[0])) for side in sides.values()]
        named = []
        for own, (contents, side) in zip(labels, sides.items(), strict=True):
            # Two folders may have one name, as may a folder that was prepared again.
            detail = f" with contents {str(contents)[:8]}" if labels.count(own) > 1 else ""
            named.append(f"{own}{detail} ({', '.join(arm.name for arm in side)})")
        yield f"the runs {problem}: {' against '.join(named)}"


def _same_ids(first: Arm, second: Arm) -> bool:
    """Whether two arms' tokenizers give each id the same meaning. One vocabulary can be saved as different files."""
    ours, theirs = _facts(first).tokenizer, _facts(second).tokenizer
    if (ours.vocab_size, ours.bos, ours.separator) != (theirs.vocab_size, theirs.bos, theirs.separator):
        return False
    if not ours.file or not theirs.file:
        return ours.file == theirs.file
    if ours.file.sha256 == theirs.file.sha256:
        return True
    if (one := first.runs[0].tokenizer) and (other := second.runs[0].tokenizer):
        return one.same_as(other)
    # Only the logs are left. Data that came out as the same ids had the same tokenizer.
    data = [{_facts(arm).train_fingerprint, _facts(arm).valid_fingerprint} - {None} for arm in (first, second)]
    return bool(data[0] & data[1])


def _tokenizer_identity(arm: Arm) -> str:
    info = _facts(arm).tokenizer
    fields = info.vocab_size, info.bos, info.separator, info.file and info.file.sha256
    return hashlib.sha256(repr(fields).encode()).hexdigest()


def _key(name: str) -> Trait:
    return lambda arm: arm.recipe.flat()[name]


def _fact(name: str) -> Trait:
    return lambda arm: getattr(_facts(arm), name)


def _facts(arm: Arm) -> Facts:
    assert arm.runs[0].facts
    return arm.runs[0].facts


def _by_hardware(arm: Arm) -> list[Arm]:
    alone = [Arm([run]) for run in arm.runs]
    return alone if len(set(map(_fact("hardware"), alone))) > 1 else [arm]


def _judges(arm: Arm) -> str:
    return " and ".join(sorted({sampling.judge for sampling in arm.samplings() if sampling.judge}))
