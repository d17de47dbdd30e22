"""The one step from the keys of any release to today's. Checkpoints, exports, recipe files and overrides take it."""

import contextlib
from typing import Any

# A released key, and its name today.
RENAMED: dict[str, str] = {}
# Each key that a stored recipe may lack, and the value under which such a run goes on as it did.
ADDED: dict[str, Any] = {
    "log.profile_steps": (),
    "kernels.check": True,
    "run.branch_from": None,
    "run.check_memory": True,
    "data.new_mix": False,
    "data.skip_steps": (),
    "optimizer.name": "adamw",
    "train.callbacks": (),
    "model.kv_heads": None,
    "model.head_dim": None,
    "model.attention_bias": "none",
    "model.qk_norm": False,
    "model.norm_eps": 1e-5,
    "model.tanh_gelu": False,
    "model.tied_embeddings": False,
    "model.rope_base": 10_000.0,
    "model.rope_scaling": (),
    "model.learned_positions": None,
    "objective.prior_length": None,
    "objective.right_token": None,
    "objective.shift": None,
    "train.batch_ramp": 0,
    "eval.sample_grid": "uniform",
    "model.short_conv": False,
    "kernels.products": "auto",
    "kernels.fp8": False,
    "model.norm_bias": None,
}

Sections = dict[str, dict[str, Any]]


def todays_name(key: str) -> str:
    return RENAMED.get(key, key)


def migrated_sections(stored: Any) -> Any:
    """Brings a stored recipe, or some of its sections, up to date. Anything else is left for the schema to refuse."""
    if not isinstance(stored, dict) or not all(isinstance(values, dict) for values in stored.values()):
        return stored
    values = {key: value for key, value in ADDED.items() if key.partition(".")[0] in stored}
    values |= {todays_name(f"{name}.{leaf}"): value for name in stored for leaf, value in stored[name].items()}
    sections: Sections = {}
    for key, value in values.items():
        section, _, leaf = key.partition(".")
        sections.setdefault(section, {})[leaf] = value
    return sections


def objective_name_in(sections: Any) -> Any:
    """The objective's family, for a file that was stored without one. The schema refuses what is not a name."""
    with contextlib.suppress(KeyError, TypeError):
        return sections["objective"]["name"]
    return None
