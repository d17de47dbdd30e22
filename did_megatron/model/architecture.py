"""A model's shape, and the parameters and FLOPs that follow from it."""

from dataclasses import dataclass

import numpy as np

from did_megatron.recipes.schema import ModelSettings

TIME_FEATURES = 256


@dataclass(frozen=True)
class BackboneSpec:
    """What an objective needs of the network."""

    time_input: bool = False  # each sequence's noise level drives adaLN
    extra_ids: int = 0  # input ids after the vocabulary's last, such as MASK, which are never predicted
    extra_logits: int = 0  # outputs for each token, besides its distribution over the vocabulary
    causal: bool = False  # a token attends only to itself and those before it


@dataclass(frozen=True)
class Architecture:
    """Everything that decides which tensors a model has and what it computes."""

    settings: ModelSettings
    vocab_size: int
    seq_len: int
    spec: BackboneSpec = BackboneSpec()

    @property
    def input_vocab_size(self) -> int:
        return self.vocab_size + self.spec.extra_ids

    def padded_vocab_size(self, tp: int) -> int:
        """Rounds the vocabulary up, since tensor cores are several times slower on a size such as 50,257."""
        return -(-self.input_vocab_size // (64 * tp)) * 64 * tp

    @property
    def matrix_weights(self) -> int:
        """The number of weights in the matrices of one layer's attention and MLP."""
        width = self.settings.width
        return 4 * width**2 + (3 if self.settings.style == "llama" else 2) * width * self.settings.inner_width

    @property
    def modulation_weights(self) -> int:
        """The number of weights in the matrices of one layer's adaLN."""
        return 6 * self.settings.width * self.settings.time_width if self.spec.time_input else 0

    @property
    def parameters(self) -> int:
        width, time, gpt = self.settings.width, self.settings.time_width, self.settings.style == "gpt"
        norm = 2 * width if gpt else width
        biases = (self.settings.inner_width + width if gpt else 0) + (6 * width if self.spec.time_input else 0)
        layer = self.matrix_weights + self.modulation_weights + 2 * norm + biases
        logits = self.spec.extra_logits
        timed = (TIME_FEATURES + 1) * time + (time + 1) * (time + 2 * width) + logits if self.spec.time_input else 0
        tables, pins = (self.input_vocab_size + self.vocab_size) * width, 2 * width
        return self.settings.layers * layer + tables + norm + logits * width + pins + timed

    def paper_flops(self, tokens_read: float) -> float:
        """The paper's count of FLOPs: six for each weight of the layers and each token that the network reads."""
        return 6 * tokens_read * self.settings.layers * (self.matrix_weights + self.modulation_weights)

    def layer_flops(self, lengths: np.ndarray) -> np.ndarray:
        """The FLOPs of each sequence's matrix products in the layers, forward and backward."""
        n = lengths.astype(np.float64)
        pairs = n * (n + 1) / 2 if self.spec.causal else n**2
        products = self.matrix_weights * n + 2 * self.settings.width * pairs + self.modulation_weights
        return 6 * self.settings.layers * products

    def head_flops(self, rows: float) -> float:
        return 6.0 * rows * self.settings.width * self.vocab_size
