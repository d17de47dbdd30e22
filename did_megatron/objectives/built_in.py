"""The built-in objectives' keys and model cards."""

from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from did_megatron.core.baselines import InsertionLM, MaskedDiffusion, NextTokenPrediction
from did_megatron.core.did import DeletionInsertion
from did_megatron.errors import InputError
from did_megatron.objectives import in_blocks
from did_megatron.objectives.base import ModelCard, Objective
from did_megatron.objectives.blocks import DidInBlocks, MaskedInBlocks
from did_megatron.recipes.schema import ObjectiveSettings, Recipe, key

_PAPER = '["Beyond Masks"](https://openreview.net/forum?id=VbvXjs5f72) (Ding et al., ICLR 2026)'
_BLOCK_KEYS = ("block", "lean", "block_draws", "next_token_weight")
_DID_KEYS = ("prior_length", "right_token", "length_fraction", "neighbour_gates", "absolute_rates", *_BLOCK_KEYS)
_MASKED_KEYS = ("shift", *_BLOCK_KEYS)


class SharedSettings(ObjectiveSettings):
    """The built-in objectives share their keys, so that one recipe file serves for them all."""

    own_keys: ClassVar[tuple[str, ...]] = ()  # which of the keys after `weighting` this objective uses

    schedule: Literal["log-linear", "cosine"] = key(
        "log-linear", "A token survives to time t with probability `1 - t`, or `cos(t * pi / 2)`."
    )
    weighting: Literal["bound", "soft", "simple"] = key(
        "bound",
        "`bound` trains on the negative ELBO. `soft` levels off its weight w(t) where little is corrupted, which "
        "steadies the gradient, and `simple` drops it. The logged bound is the ELBO under all three.",
    )
    prior_length: int | None = key(
        None,
        "For `did` at variable length: a gap's rate is learned relative to what evenly spread deletions imply for a "
        "text of this length. If null, a [conversion](converting.md) takes half of `data.seq_len`.",
        ge=1,
    )
    right_token: bool | None = key(
        None,
        "For `did`: a gap's distribution over tokens also sees the token to its right, through one matrix. "
        "If null, only after a [conversion](converting.md).",
    )
    length_fraction: float | None = key(
        None,
        "For `did`: the share of blanks that are [told their length](steering.md#teach-prompts-blanks-and-lengths) in "
        "training. A text with nothing given is one blank. If null, that of `run.init_from`, or else 0.",
        ge=0,
        le=1,
    )
    shift: bool | None = key(
        None,
        "For `masked`: a masked token is predicted from the row before it. If null, only after a "
        "[conversion](converting.md) from a model whose rows predict what follows them.",
    )
    neighbour_gates: bool | None = key(
        None,
        "For `did`: a gap can lower the logits of the two tokens beside it, which [cures doubled words]"
        "(generation.md#doubled-tokens). If null, only in blocks.",
    )
    absolute_rates: bool | None = key(
        None,
        "For `did` at variable length: a gap's logit is its log rate, up to `data.seq_len`, as in [the paper's code]"
        "(converting.md#others-checkpoints). If null, only for its models.",
    )
    block: int | None = key(
        None,
        "For `did` and `masked`: write [in blocks](blocks.md) of this many tokens, or with 0 the whole text at once. "
        "If null, that of `run.init_from`, or else 0.",
        ge=0,
        le=256,
    )
    lean: float | None = key(
        None,
        "In blocks: each missing token is this much less likely to be written next than the one before it. 0 is any "
        "order, and near 1 is left to right. If null, that of `run.init_from`, or else 0.",
        ge=0,
        lt=1,
    )
    block_draws: int = key(1, "In blocks: corrupted copies of each block, which share the clean rows.", ge=1, le=16)
    next_token_weight: float = key(
        0.5, "In blocks: the weight of the clean rows' loss on the next token. The bound leaves it out.", ge=0
    )

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        fields = type(self).model_fields
        changed = [leaf for leaf, value in self if leaf in fields and value != fields[leaf].default]
        used = [leaf for leaf in changed if getattr(self, leaf) or fields[leaf].default]
        for leaf in used:
            owners = [name for name, keys in (("did", _DID_KEYS), ("masked", _MASKED_KEYS)) if leaf in keys]
            unset = f"set it to {'null' if fields[leaf].default is None else fields[leaf].default}"
            if owners and leaf not in self.own_keys:
                raise InputError(f"objective.{leaf} is only for objective.name={' or '.join(owners)}: {unset}")
            if leaf in _BLOCK_KEYS and not self.block:
                raise InputError(f"objective.{leaf} needs objective.block: {unset}")
            if (
                leaf in ("schedule", "min_t", "spans", "prior_length", "length_fraction", "absolute_rates")
                and self.block
            ):
                raise InputError(f"objective.{leaf} has no effect with objective.block: {unset}")
        if self.absolute_rates and self.prior_length:
            raise InputError("objective.absolute_rates leaves no place for objective.prior_length: set one to null")
        return self


class DidSettings(SharedSettings):
    own_keys = _DID_KEYS


class MaskedSettings(SharedSettings):
    own_keys = _MASKED_KEYS


class DID(Objective, DeletionInsertion):
    """Deletion-Insertion Diffusion. A subclass that changes nothing is the same model."""

    Settings = DidSettings
    weight_keys = ("prior_length", "right_token", "neighbour_gates", "absolute_rates")
    card = ModelCard(
        "A Deletion-Insertion Diffusion language model",
        f"It writes by inserting tokens, in many places at once. The method is from\n{_PAPER}.",
        ("diffusion-language-model", "deletion-insertion-diffusion"),
    )

    @classmethod
    def settings_after_conversion(cls, recipe: Recipe, source_predicts_next: bool) -> dict[str, Any]:
        has_prior = recipe.data.mode == "variable" and not in_blocks(recipe)
        return {"prior_length": recipe.data.seq_len // 2 if has_prior else None, "right_token": True}

    def arranged(self, recipe: Recipe) -> Objective:
        return DidInBlocks(self, DID, recipe) if self.config.block else self


class Masked(Objective, MaskedDiffusion):
    """Masked diffusion. A subclass that changes nothing is the same model."""

    Settings = MaskedSettings
    weight_keys = ("shift",)
    card = ModelCard(
        "A masked diffusion language model",
        f"It writes by filling in masks. It is a baseline of\n{_PAPER}.",
        ("diffusion-language-model", "masked-diffusion"),
    )

    @classmethod
    def settings_after_conversion(cls, recipe: Recipe, source_predicts_next: bool) -> dict[str, Any]:
        return {"shift": source_predicts_next}

    def arranged(self, recipe: Recipe) -> Objective:
        return MaskedInBlocks(self, Masked, recipe) if self.config.block else self


class ILM(Objective, InsertionLM):
    Settings = SharedSettings
    card = ModelCard(
        "An insertion language model",
        f"It writes by inserting one token at a time. It is a baseline of\n{_PAPER}.",
        ("diffusion-language-model", "insertion-language-model"),
    )


class Causal(Objective, NextTokenPrediction):
    Settings = SharedSettings
    card = ModelCard("A causal language model", "It writes from left to right, a token at a time.", ("causal-lm",))
