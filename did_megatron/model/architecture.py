"""What decides a model's shape, and the work that a pass through it costs."""

from dataclasses import dataclass

import numpy as np

from did_megatron.recipes.schema import ModelSettings, Recipe

TIME_FEATURES = 256


@dataclass(frozen=True)
class Architecture:
    settings: ModelSettings
    vocab_size: int
    seq_len: int
    sees_time: bool

    @classmethod
    def of(cls, recipe: Recipe, vocab_size: int) -> "Architecture":
        # At a fixed length, the true score does not depend on t.
        return cls(recipe.model, vocab_size, recipe.data.seq_len, sees_time=recipe.data.mode == "variable")

    def padded_vocab_size(self, tp: int) -> int:
        """Tensor cores are several times slower on a size such as 50,257."""
        return -(-self.vocab_size // (64 * tp)) * 64 * tp

    @property
    def matrix_weights(self) -> int:
        """Of one layer's attention and MLP."""
        width = self.settings.width
        return 4 * width**2 + (3 if self.settings.style == "llama" else 2) * width * self.settings.inner_width

    @property
    def modulation_weights(self) -> int:
        """Of one layer's adaLN."""
        return 6 * self.settings.width * self.settings.time_width if self.sees_time else 0

    @property
    def parameters(self) -> int:
        width, time, gpt = self.settings.width, self.settings.time_width, self.settings.style == "gpt"
        norm = 2 * width if gpt else width
        biases = (self.settings.inner_width + width if gpt else 0) + (6 * width if self.sees_time else 0)
        layer = self.matrix_weights + self.modulation_weights + 2 * norm + biases
        timed = (TIME_FEATURES + 1) * time + (time + 1) * (time + 2 * width) + 1 if self.sees_time else 0
        rate_head, pins = width, 2 * width
        return self.settings.layers * layer + 2 * self.vocab_size * width + norm + rate_head + pins + timed

    @property
    def paper_flops_per_token(self) -> int:
        """Six for each weight of the layers, on the half of the clean tokens that is kept."""
        return 3 * self.settings.layers * (self.matrix_weights + self.modulation_weights)

    def layer_flops(self, lengths: np.ndarray) -> np.ndarray:
        """Each sequence's matrix products in the layers, forward and backward."""
        n = lengths.astype(np.float64)
        products = self.matrix_weights * n + 2 * self.settings.width * n**2 + self.modulation_weights
        return 6 * self.settings.layers * products

    def head_flops(self, rows: float) -> float:
        return 6.0 * rows * self.settings.width * self.vocab_size
