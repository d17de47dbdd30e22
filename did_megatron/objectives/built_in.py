"""The built-in objectives' keys and model cards."""

from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from did_megatron.core.baselines import InsertionLM, MaskedDiffusion, NextTokenPrediction
from did_megatron.core.did import DeletionInsertion
from did_megatron.errors import InputError
from did_megatron.objectives.base import ModelCard, Objective
from did_megatron.recipes.schema import ObjectiveSettings, Recipe, key

_PAPER = '["Beyond Masks"](https://openreview.net/forum?id=VbvXjs5f72) (Ding et al., ICLR 2026)'


class SharedSettings(ObjectiveSettings):
    """The built-in objectives share their keys, so that one recipe file serves for them all."""

    own_keys: ClassVar[tuple[str, ...]] = ()  # which of the last four keys this objective uses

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

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        owners = {"prior_length": "did", "right_token": "did", "length_fraction": "did", "shift": "masked"}
        for leaf, owner in owners.items():
            if getattr(self, leaf) and leaf not in self.own_keys:
                raise InputError(f"objective.{leaf} is only for objective.name={owner}: set it to null")
        return self


class DidSettings(SharedSettings):
    own_keys = ("prior_length", "right_token", "length_fraction")


class MaskedSettings(SharedSettings):
    own_keys = ("shift",)


class DID(Objective, DeletionInsertion):
    """Deletion-Insertion Diffusion. A subclass that changes nothing is the same model."""

    Settings = DidSettings
    weight_keys = ("prior_length", "right_token")
    card = ModelCard(
        "A Deletion-Insertion Diffusion language model",
        f"It writes by inserting tokens, in many places at once. The method is from\n{_PAPER}.",
        ("diffusion-language-model", "deletion-insertion-diffusion"),
    )

    @classmethod
    def settings_after_conversion(cls, recipe: Recipe, source_predicts_next: bool) -> dict[str, Any]:
        prior_length = recipe.data.seq_len // 2 if recipe.data.mode == "variable" else None
        return {"prior_length": prior_length, "right_token": True}


class Masked(Objective, MaskedDiffusion):
    """Masked diffusion. A subclass that changes nothing is the same model."""

    Settings = MaskedSettings
    weight_keys = MaskedSettings.own_keys
    card = ModelCard(
        "A masked diffusion language model",
        f"It writes by filling in masks. It is a baseline of\n{_PAPER}.",
        ("diffusion-language-model", "masked-diffusion"),
    )

    @classmethod
    def settings_after_conversion(cls, recipe: Recipe, source_predicts_next: bool) -> dict[str, Any]:
        return {"shift": source_predicts_next}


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
