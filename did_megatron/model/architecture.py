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
    variable_length: bool
    objective: str

    @classmethod
    def of(cls, recipe: Recipe, vocab_size: int) -> "Architecture":
        return cls(recipe.model, vocab_size, recipe.data.seq_len, recipe.data.mode == "variable", recipe.objective.name)

    @property
    def sees_time(self) -> bool:
        """No other true score depends on t."""
        return self.objective == "did" and self.variable_length

    @property
    def masks(self) -> bool:
        return self.objective == "masked"

    @property
    def input_ids(self) -> int:
        """MASK is the id after the vocabulary's last. It is read, and never predicted."""
        return self.vocab_size + self.masks

    @property
    def gap_logits(self) -> int:
        """What the network gives for a row beside its token: a rate, and for ILM whether to stop."""
        return {"masked": 0, "did": 1, "ilm": 2}[self.objective]

    def longest_inputs(self, lengths: np.ndarray) -> np.ndarray:
        """For clean sequences of these lengths, which a masked model pads."""
        return np.full_like(lengths, self.seq_len) if self.masks and self.variable_length else lengths

    def padded_vocab_size(self, tp: int) -> int:
        """Tensor cores are several times slower on a size such as 50,257."""
        return -(-self.input_ids // (64 * tp)) * 64 * tp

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
        tables, rate_head, pins = (self.input_ids + self.vocab_size) * width, self.gap_logits * width, 2 * width
        return self.settings.layers * layer + tables + norm + rate_head + pins + timed

    def paper_flops_per_token(self, mean_length: float) -> float:
        """Six for each weight of the layers and each token read: half the clean ones, or all with masks and padding."""
        read = float(self.longest_inputs(np.array(mean_length))) / mean_length if self.masks else 0.5
        return 6 * read * self.settings.layers * (self.matrix_weights + self.modulation_weights)

    def layer_flops(self, lengths: np.ndarray) -> np.ndarray:
        """Each sequence's matrix products in the layers, forward and backward."""
        n = lengths.astype(np.float64)
        products = self.matrix_weights * n + 2 * self.settings.width * n**2 + self.modulation_weights
        return 6 * self.settings.layers * products

    def head_flops(self, rows: float) -> float:
        return 6.0 * rows * self.settings.width * self.vocab_size
