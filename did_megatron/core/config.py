"""The frozen settings from which the core is built, and the error that a bad one raises.

This file imports neither torch nor NumPy, so the command line can use it and still start quickly.
"""

import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

Grid = Literal["uniform", "cosine", "adaptive"]
GRIDS = get_args(Grid)
MAX_STEPS = 10**6
MAX_SLIDING_TOKENS = 2**16  # of a sample that outgrows its model's length
TIME_FEATURES = 256
LENGTH_FEATURES = 32
LENGTH_BUCKETS = 104  # one for each length below 16, and then eight for each doubling, up to 32,768
UNLIMITED = 2**40  # the upper end of a length that has none
BANNING_BIAS = -100  # as in OpenAI's API

Length = tuple[int, int]  # the fewest and the most tokens of a blank
ANY_LENGTH = (0, UNLIMITED)
_LENGTH = r"(\d{1,9})(?:\.0| *(-) *(\d{1,9})?)?|any"  # a table's column with gaps is often saved as 3.0


class InputError(ValueError):
    """A mistake that the user can fix. Commands print its message and no stack."""


@dataclass(frozen=True)
class BackboneSpec:
    """What an objective needs from the network."""

    time_input: bool = False  # the noise level drives adaLN
    extra_ids: int = 0  # input ids after the vocabulary's last, such as MASK, which are never predicted
    extra_logits: int = 0  # outputs for each token, besides its distribution over the vocabulary
    causal: bool = False  # a token attends only to itself and the tokens before it
    right_token: bool = False  # the token head also sees the token after each row
    told_lengths: bool = False  # it can be told how many tokens a blank lacks, and has a belief about the others
    length_input: bool = False  # it is told what blanks lack, and has no such belief
    neighbour_gates: bool = False  # a row can raise or lower the logits of its own token and of the next
    in_blocks: bool = False  # closed rows are causal text. Each open row starts a block, which its free rows continue
    learns_pins: bool = True  # training changes the vectors that mark given tokens, which start at zero


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Decides which tensors a model has and what it computes. docs/recipe-keys.md describes the options."""

    vocab_size: int
    seq_len: int
    layers: int
    width: int
    heads: int
    query_groups: int  # key and value heads
    head_size: int
    inner_width: int  # of the MLP
    spec: BackboneSpec = BackboneSpec()
    style: str = "gpt"
    time_width: int = 128
    dropout: float = 0.0
    attention_bias: str = "none"
    qk_norm: bool = False
    norm_eps: float = 1e-5
    norm_bias: bool | None = None
    tanh_gelu: bool = False
    tied_embeddings: bool = False
    head_bias: bool = False
    rope_base: float = 10_000.0
    rope_scaling: tuple[float, ...] = ()
    learned_positions: int | None = None
    short_conv: bool = False
    base_width: int | None = None  # for muP. It changes how the weights start and learn, and not what they compute
    clean_share: float | None = None  # in blocks: the mean share of the rows that are clean. Only FLOPs depend on it

    def __post_init__(self) -> None:
        if self.short_conv and self.spec.causal:
            raise InputError("model.short_conv shows each token the next one, so a causal model cannot have it")

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Architecture":
        """The inverse of `dataclasses.asdict`."""
        return cls(**{**fields, "spec": BackboneSpec(**fields["spec"])})

    @property
    def mup_scale(self) -> float:
        """muP's factor on whatever sums over the width."""
        return (self.base_width or self.width) / self.width

    @property
    def input_vocab_size(self) -> int:
        return self.vocab_size + self.spec.extra_ids

    def padded_vocab_size(self, tp: int) -> int:
        """Rounds the vocabulary up, since tensor cores are several times slower on a size such as 50,257."""
        return math.ceil(self.input_vocab_size / (64 * tp)) * 64 * tp

    @property
    def gate_columns(self) -> int:
        """What gates add to each row that the token head reads: two shifts, and three bytes of each one's token."""
        return 8 * self.spec.neighbour_gates

    @property
    def has_length_input(self) -> bool:
        return self.spec.told_lengths or self.spec.length_input

    @property
    def has_norm_bias(self) -> bool:
        return self.style == "gpt" or bool(self.norm_bias)

    @property
    def attention_width(self) -> int:
        """The size of a token's queries, over all heads."""
        return self.heads * self.head_size

    @property
    def qkv_width(self) -> int:
        return self.attention_width + 2 * self.query_groups * self.head_size

    @property
    def matrix_weights(self) -> int:
        """The number of weights in the matrices of one layer's attention and MLP."""
        mlp = (3 if self.style == "llama" else 2) * self.inner_width
        return self.width * (self.qkv_width + self.attention_width + mlp)

    @property
    def modulation_weights(self) -> int:
        """The number of weights in the matrices of one layer's adaLN."""
        return 6 * self.width * self.time_width if self.spec.time_input else 0

    def paper_flops(self, tokens_read: float) -> float:
        """The paper's count of FLOPs: six for each weight of the layers and each token that the network reads."""
        return 6 * tokens_read * self.layers * (self.matrix_weights + self.modulation_weights)

    def layer_flops(self, lengths: Any) -> Any:
        """The layers' FLOPs, forward and backward, for each sequence in a NumPy array of lengths."""
        n = lengths.astype(float)
        pairs = n * (n + 1) / 2 if self.spec.causal else n**2
        if self.clean_share:  # on average, a row sees half of the clean ones
            pairs = pairs * self.clean_share / 2
        products = self.matrix_weights * n + 2 * self.attention_width * pairs + self.modulation_weights
        return 6 * self.layers * products + 4 * self.spec.right_token * self.width**2 * n

    def head_flops(self, rows: float) -> float:
        return 6.0 * rows * self.width * self.vocab_size

    @property
    def parameters(self) -> int:
        """Counts the parameters without building the model."""
        width = self.width
        norm = 2 * width if self.has_norm_bias else width
        layer = self.matrix_weights + 2 * norm + 2 * self.head_size * self.qk_norm + 4 * width * self.short_conv
        layer += {"none": 0, "qkv": self.qkv_width, "all": self.qkv_width + width}[self.attention_bias]
        if self.style == "gpt":
            layer += self.inner_width + width
        rows = self.input_vocab_size + (self.learned_positions or 0) + 2  # the last two mark pinned tokens
        rows += self.vocab_size * (not self.tied_embeddings) + self.spec.extra_logits + self.spec.right_token * width
        others = rows * width + norm + self.head_bias * self.vocab_size
        others += self.has_length_input * LENGTH_FEATURES * width
        others += (self.spec.told_lengths * LENGTH_BUCKETS + self.spec.neighbour_gates * 7) * (width + 1)
        if self.spec.time_input:
            time = self.time_width
            layer += self.modulation_weights + 6 * width
            others += (TIME_FEATURES + 1) * time + (time + 1) * (time + 2 * width) + self.spec.extra_logits
        return self.layers * layer + others


@dataclass(frozen=True, kw_only=True)
class ProcessConfig:
    """The text that a process corrupts, and the built-in processes' options. docs/recipe-keys.md describes those."""

    vocab_size: int
    separator: int
    seq_len: int
    fixed_length: bool = False
    name: str = "did"  # for messages
    min_t: float = 0.001
    schedule: str = "log-linear"
    weighting: str = "bound"
    prior_length: int | None = None
    right_token: bool | None = None
    shift: bool | None = None
    length_fraction: float | None = None
    neighbour_gates: bool | None = None
    absolute_rates: bool | None = None
    block: int | None = None
    lean: float | None = None
    block_draws: int = 1
    next_token_weight: float = 0.5


@dataclass(frozen=True)
class SamplerSettings:
    """The options of one sample."""

    steps: int = 128
    grid: str = "uniform"
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    max_tokens: int | None = None  # new tokens; a fixed-length model writes exactly this many, if they fit
    natural_repeats: bool = False  # temperature, top-k and top-p do not change the chance of a repeated token
    confidence: float | None = None  # in blocks: a call also writes wherever the model is at least this sure
    left_to_right: bool = False  # in blocks: the clean rows write the text, as a causal model would
    stop_tokens: tuple[int, ...] = ()  # these end a left-to-right text, as the separator does
    padding: int | None = None  # the id that fills up a text; set by an objective that pads
    biases: frozenset[tuple[int, float]] = frozenset()  # each id with what is added to its logit; -inf bans it
    processors: tuple[Callable[..., Any], ...] = field(default=(), hash=False)  # as transformers' logits processors

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise InputError(f"max-tokens must be at least 1, not {self.max_tokens}")
        if not 1 <= self.steps <= MAX_STEPS:
            raise InputError(f"steps must be at least 1 and at most {MAX_STEPS:,}, not {self.steps}")
        if self.grid not in GRIDS:
            raise InputError(f"grid must be one of {', '.join(GRIDS)}, not {self.grid!r}")
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be a finite number from 0 up, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top-k must be at least 1, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1, not {self.top_p}")
        if self.confidence is not None and not 0 < self.confidence <= 1:
            raise InputError(f"confidence must be above 0 and at most 1, not {self.confidence}")
        if self.confidence and self.left_to_right:
            raise InputError("left-to-right writes one token a call, so it takes no confidence")


def parse_lengths(lengths: Any, blanks: int) -> list[Length]:
    """The length of each blank, from a list such as `[3, (2, 8), None]` or a text such as `3,2-8,any`."""
    if lengths is None:
        return [ANY_LENGTH] * blanks
    items = lengths.split(",") if isinstance(lengths, str) else _as_items(lengths)
    if len(items) != blanks:
        raise InputError(f"lengths needs one entry for each blank, as in 3,2-8,any: {blanks:,}, not {len(items):,}")
    return list(map(_parse_length, items))


def _parse_length(item: Any) -> Length:
    ends = item
    if isinstance(item, str) and (match := re.fullmatch(_LENGTH, item.strip().lower())):
        least, dash, most = match.groups()
        ends = (int(least), most and int(most)) if dash else least and int(least)
    if ends is None:
        return ANY_LENGTH
    least, most = ends if isinstance(ends, list | tuple) and len(ends) == 2 else [ends] * 2
    most = UNLIMITED if most is None else most
    if not (_is_integer(least) and _is_integer(most) and 0 <= least <= most):
        raise InputError(f"a length is a count such as 3, a rising range such as 2-8, or any; not {str(item)[:40]!r}")
    return min(int(least), UNLIMITED), min(int(most), UNLIMITED)


def _is_integer(value: Any) -> bool:
    is_whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    return is_whole and not isinstance(value, bool)


def token_controls(options: Mapping[str, Any], vocab_size: int, texts: Callable[[], list[str]]) -> dict[str, Any]:
    """Turns the options `ban`, `logit_bias` and `logits_processor` into settings, and passes the others on.

    `texts` gives the text of each id, which is empty for a special token.
    """
    others = dict(options)
    logit_bias = others.pop("logit_bias", None) or {}
    bans = _as_items(others.pop("ban", None))
    processors = _as_items(others.pop("logits_processor", None))
    if not all(map(callable, processors)):
        raise InputError("logits_processor must be a function of (input_ids, scores), or a list of those")
    if not isinstance(logit_bias, Mapping):
        raise InputError("logit_bias must map token ids to numbers")
    biases = {}
    for token, bias in logit_bias.items():
        is_number: bool = isinstance(bias, numbers.Real)
        if not (is_number and BANNING_BIAS <= bias <= -BANNING_BIAS):
            raise InputError(f"a logit_bias must be from {BANNING_BIAS} to {-BANNING_BIAS}, not {str(bias)[:40]}")
        biases[_checked_id(token, vocab_size, "logit_bias")] = -math.inf if bias == BANNING_BIAS else float(bias)
    banned = [_checked_id(ban, vocab_size, "ban") for ban in bans if not isinstance(ban, str)]
    if words := [ban for ban in bans if isinstance(ban, str)]:
        banned += _ids_spelled(words, texts())
    biases |= dict.fromkeys(banned, -math.inf)
    if -math.inf in biases.values() and all(biases.get(id) == -math.inf for id, text in enumerate(texts()) if text):
        raise InputError("every token is banned, so no text can be written")
    return others | {"biases": frozenset(pair for pair in biases.items() if pair[1]), "processors": tuple(processors)}


def _as_items(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else [value]


def _checked_id(token: Any, vocab_size: int, option: str) -> int:
    id = int(token) if isinstance(token, str) and re.fullmatch(r"\d{1,9}", token) else token  # JSON's keys are text
    if not (_is_integer(id) and 0 <= id < vocab_size):
        raise InputError(f"{option}: a token id must be from 0 to {vocab_size - 1:,}, not {str(token)[:40]!r}")
    return int(id)


def _ids_spelled(words: list[str], texts: list[str]) -> list[int]:
    """The tokens that spell one of these words, with or without a space before it."""

    def bare(text: str) -> str:
        return text.removeprefix(" ") or text

    wanted = set(map(bare, words))
    found = {id: bare(text) for id, text in enumerate(texts) if text and bare(text) in wanted}
    if missing := wanted - set(found.values()):
        raise InputError(f"cannot ban {min(missing)[:40]!r}: a ban is of one token, and this model has no such token")
    return list(found)
