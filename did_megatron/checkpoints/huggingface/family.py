"""What an adapter says of a family of models: its config.json as our settings, and its tensors as ours."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Literal, NamedTuple

from pydantic import BaseModel, PositiveInt

from did_megatron.recipes.schema import ModelSettings


class TensorRule(NamedTuple):
    """Where one of their tensors goes."""

    ours: str
    shape: tuple[int, ...]  # as they store it
    is_transposed: bool = False
    qkv: str = ""  # which of the queries, keys and values its outputs are, in order


class Family(BaseModel, ABC):
    """A config.json, with transformers' defaults. A field that we honour only at some values is typed as those."""

    PREFIX: ClassVar[str]  # of the tensors' names, unless the model was saved without its head
    EMBEDDING: ClassVar[str]
    BUFFERS: ClassVar[tuple[str, ...]]  # the endings of stored tensors that are no weights

    vocab_size: PositiveInt
    tie_word_embeddings: bool = False
    quantization_config: None = None
    auto_map: None = None  # code of its own, which may compute anything
    is_causal: Literal[True] = True

    @abstractmethod
    def settings(self) -> ModelSettings: ...

    @abstractmethod
    def longest(self) -> int:
        """The length that the model was made for."""

    def window(self) -> int | None:
        """How many tokens back any layer sees, if that is limited."""
        return None

    @abstractmethod
    def body_rules(self) -> Iterator[tuple[str, TensorRule]]:
        """Each tensor but the embedding and the head, by its name without the prefix."""

    def rules(self) -> dict[str, TensorRule]:
        table = self.vocab_size, self.settings().width
        head = {} if self.tie_word_embeddings else {HEAD: TensorRule("token_head.weight", table)}
        return {self.EMBEDDING: TensorRule("embedding.weight", table), **dict(self.body_rules()), **head}


HEAD = "lm_head.weight"
