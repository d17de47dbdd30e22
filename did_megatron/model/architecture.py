"""A model's shape, and the parameters and FLOPs that follow from it."""

from dataclasses import dataclass

import numpy as np

from did_megatron.errors import InputError
from did_megatron.recipes.schema import ModelSettings

TIME_FEATURES = 256


@dataclass(frozen=True)
class BackboneSpec:
    """What an objective needs of the network."""

    time_input: bool = False  # each sequence's noise level drives adaLN
    extra_ids: int = 0  # input ids after the vocabulary's last, such as MASK, which are never predicted
    extra_logits: int = 0  # outputs for each token, besides its distribution over the vocabulary
    causal: bool = False  # a token attends only to itself and those before it
    right_token: bool = False  # the token head also sees, directly, the token after each row


@dataclass(frozen=True)
class Architecture:
    """Everything that decides which tensors a model has and what it computes."""

    settings: ModelSettings
    vocab_size: int
    seq_len: int
    spec: BackboneSpec = BackboneSpec()

    def __post_init__(self) -> None:
        if self.settings.short_conv and self.spec.causal:
            raise InputError("model.short_conv shows each token the next one, so a causal model cannot have it")

    @property
    def input_vocab_size(self) -> int:
        return self.vocab_size + self.spec.extra_ids

    def padded_vocab_size(self, tp: int) -> int:
        """Rounds the vocabulary up, since tensor cores are several times slower on a size such as 50,257."""
        return -(-self.input_vocab_size // (64 * tp)) * 64 * tp

    @property
    def has_norm_bias(self) -> bool:
        return self.settings.style == "gpt" or bool(self.settings.norm_bias)

    @property
    def attention_width(self) -> int:
        """The size of a token's queries, over all heads."""
        return self.settings.heads * self.settings.head_size

    @property
    def qkv_width(self) -> int:
        return self.attention_width + 2 * self.settings.query_groups * self.settings.head_size

    @property
    def matrix_weights(self) -> int:
        """The number of weights in the matrices of one layer's attention and MLP."""
        mlp = (3 if self.settings.style == "llama" else 2) * self.settings.inner_width
        return self.settings.width * (self.qkv_width + self.attention_width + mlp)

    @property
    def modulation_weights(self) -> int:
        """The number of weights in the matrices of one layer's adaLN."""
        return 6 * self.settings.width * self.settings.time_width if self.spec.time_input else 0

    @property
    def parameters(self) -> int:
        settings, spec = self.settings, self.spec
        width, time, gpt = settings.width, settings.time_width, settings.style == "gpt"
        norm = 2 * width if self.has_norm_bias else width
        biases = (settings.inner_width + width if gpt else 0) + (6 * width if spec.time_input else 0)
        biases += {"none": 0, "qkv": self.qkv_width, "all": self.qkv_width + width}[settings.attention_bias]
        norms = 2 * norm + 2 * settings.head_size * settings.qk_norm
        layer = self.matrix_weights + self.modulation_weights + norms + biases + 4 * width * settings.short_conv
        logits = spec.extra_logits
        timed = (TIME_FEATURES + 1) * time + (time + 1) * (time + 2 * width) + logits if spec.time_input else 0
        head = 0 if settings.tied_embeddings else self.vocab_size
        rows = self.input_vocab_size + head + (settings.learned_positions or 0) + 2  # the last two mark pinned tokens
        return settings.layers * layer + (rows + logits + spec.right_token * width) * width + norm + timed

    def paper_flops(self, tokens_read: float) -> float:
        """The paper's count of FLOPs: six for each weight of the layers and each token that the network reads."""
        return 6 * tokens_read * self.settings.layers * (self.matrix_weights + self.modulation_weights)

    def layer_flops(self, lengths: np.ndarray) -> np.ndarray:
        """The FLOPs of each sequence's matrix products in the layers, forward and backward."""
        n = lengths.astype(np.float64)
        pairs = n * (n + 1) / 2 if self.spec.causal else n**2
        products = self.matrix_weights * n + 2 * self.attention_width * pairs + self.modulation_weights
        return 6 * self.settings.layers * products + 4 * self.spec.right_token * self.settings.width**2 * n

    def head_flops(self, rows: float) -> float:
        return 6.0 * rows * self.settings.width * self.vocab_size
