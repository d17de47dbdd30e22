"""What decides a model's shape, and the work that a pass through it costs."""

from dataclasses import dataclass

import numpy as np

from did_megatron.recipes.schema import ModelSettings, Recipe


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

    @property
    def mlp_width(self) -> int:
        return self.settings.mlp_width or 4 * self.settings.width

    @property
    def padded_vocab_size(self) -> int:
        """Tensor cores are several times slower on a size such as 50,257."""
        return -(-self.vocab_size // 64) * 64

    def layer_flops(self, lengths: np.ndarray) -> np.ndarray:
        """Each sequence's matrix products in the layers, forward and backward."""
        width, n = self.settings.width, lengths.astype(np.float64)
        weights = 4 * width**2 + (3 if self.settings.style == "llama" else 2) * width * self.mlp_width
        modulation = 6 * width * self.settings.time_width if self.sees_time else 0
        return 6 * self.settings.layers * (weights * n + 2 * width * n**2 + modulation)

    def head_flops(self, rows: int) -> float:
        return 6.0 * rows * self.settings.width * self.vocab_size
