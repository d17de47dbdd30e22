"""Every recipe key, except those that plug-ins add. `make docs` writes docs/recipe-keys.md from these."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from did_megatron.core.config import Architecture, BackboneSpec, Grid
from did_megatron.data_pipeline.locations import is_url, parse_mix
from did_megatron.errors import InputError
from did_megatron.recipes.places import check_no_login, looks_like_url

MAX_SEQ_LEN = 32_768
MAX_SKIPPED_STEPS = 10_000  # limited, since a batch of tokens must be read to find its examples
REDUCE_BUCKET = 200_000_000  # the most gradients that ZeRO sends together
_STEPS = r"[1-9][0-9]{0,11}( *- *[1-9][0-9]{0,11})?"
NULLS = ("null", "none", "~", "")
ORIGIN_KEYS = ("run.init_from", "run.branch_from")
DISTINCT = AfterValidator(lambda items: tuple(dict.fromkeys(items)))  # drops a list's repeated items


def key(default: Any, description: str, **limits: Any) -> Any:
    """Declares a recipe key, with limits such as `ge=0`. A default of `...` makes it required."""
    return Field(default, description=description, **limits)


class Section(BaseModel):
    """A group of typed keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class PluginSection(Section):
    """A section to which plug-ins add keys. A recipe holds those as plain values, so reading it imports nothing."""

    model_config = ConfigDict(extra="allow")


class RunSettings(Section):
    dir: str = key(..., "A local folder for checkpoints and logs; by default `runs/RECIPE`.", min_length=1)
    seed: int = key(0, "Decides the initial weights, the data order and the noise.", ge=0)
    device: Literal["auto", "cpu", "cuda"] = key("auto", "`auto` takes a GPU if there is one.")
    init_from: str | None = key(
        None, "A model whose weights [start this run](training.md#start-from-weights), with its shape.", min_length=1
    )
    branch_from: str | None = key(
        None, "A checkpoint, or a run for its newest, that this run [continues](training.md#branch).", min_length=1
    )
    check_memory: bool = key(True, "Refuse a run whose estimated need is over 1.5 times the available memory.")


class DataSettings(Section):
    train: str = key(
        ..., "A folder or URL from `did prepare`, or a mix by token shares, as in `0.7:web,0.3:books`.", min_length=1
    )
    valid: str | None = key(None, "Data to validate on, named as for `data.train`. They may be equal.", min_length=1)
    seq_len: int = key(1024, "The longest clean sequence, with its BOS.", ge=2, le=MAX_SEQ_LEN)
    mode: Literal["fixed", "variable"] = key(
        "variable", "`fixed` joins documents into full windows (the DICE loss); `variable` keeps them apart (DISE)."
    )
    long_documents: Literal["split", "truncate"] = key(
        "split", "What variable mode does with a document that is too long. A prompt and response are never split."
    )
    new_mix: bool = key(False, "Lets a resume or a branch [change `data.train`](training.md#change-a-run).")
    skip_steps: Annotated[tuple[str, ...], DISTINCT] = key(
        (), "Steps whose examples are [passed over](training.md#roll-back), as in `1200-1300,5000`.", max_length=1000
    )
    retries: int = key(10, "Further tries of a failed download. The pauses double from 0.25 s to 60 s.", ge=0, le=1000)
    cache_dir: str | None = key(
        None, "Where shards from a URL are kept. If null, `did-megatron/shards` in the user's cache.", min_length=1
    )
    cache_gib: float = key(4, "The cache's size limit. With 0, each rank downloads its own shards.", ge=0)
    assumed_vocab_size: int = key(50_257, "What `did plan` assumes when it is given no `data.train`.", ge=1)

    @property
    def skips(self) -> list[range]:
        ends = (text.split("-") for text in self.skip_steps)
        return list(dict.fromkeys(range(int(numbers[0]), int(numbers[-1]) + 1) for numbers in ends))

    @model_validator(mode="after")
    def _skips_parse(self) -> Self:
        if not all(re.fullmatch(_STEPS, text) for text in self.skip_steps) or not all(self.skips):
            raise InputError(f"data.skip_steps={','.join(self.skip_steps)}: write steps or ranges, as in 12-15,20")
        if (count := sum(map(len, self.skips))) > MAX_SKIPPED_STEPS:
            raise InputError(f"data.skip_steps names {count:,} steps, and the limit is {MAX_SKIPPED_STEPS:,}")
        return self

    @model_validator(mode="after")
    def _mixes_parse(self) -> Self:
        for name, mix in (("data.train", self.train), ("data.valid", self.valid)):
            try:
                parse_mix(mix or ".")  # this also refuses a URL with a login, before anything prints or stores it
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
        return self


class ModelSettings(Section):
    layers: int = key(12, "Transformer layers.", ge=1)
    width: int = key(768, "Hidden size.", ge=2)
    base_width: int | None = key(
        None, "The width at which `optimizer.lr` was tuned, for [muP](scaling.md#tune-small). If null, `width`.", ge=2
    )
    heads: int = key(12, "Attention heads.", ge=1)
    style: Literal["gpt", "llama"] = key(
        "gpt", "`gpt`: LayerNorm, GELU and biases. `llama`: RMSNorm, SwiGLU and no biases in the layers."
    )
    mlp_width: int | None = key(None, "Inner size of the MLP. If null, four times the width.", ge=1)
    time_width: int = key(128, "Size of the time embedding that drives adaLN. Only variable-length DID has one.", ge=1)
    dropout: float = key(0.0, "Dropout on each residual branch.", ge=0, lt=1)
    kv_heads: int | None = key(None, "Key and value heads, for grouped-query attention. If null, `heads`.", ge=1)
    head_dim: int | None = key(None, "Size of a head, which must be even. If null, `width / heads`.", ge=2)
    attention_bias: Literal["none", "qkv", "all"] = key(
        "none", "Which of attention's projections have biases: `all` adds the output's."
    )
    qk_norm: bool = key(False, "RMSNorm on each head's query and key, before RoPE.")
    norm_eps: float = key(1e-5, "The epsilon of every norm.", gt=0)
    norm_bias: bool | None = key(
        None, "In the `llama` style, a bias after the residual stream's norms. If null, only if a conversion needs it."
    )
    tanh_gelu: bool = key(False, "In the `gpt` style, GELU's tanh approximation, as in GPT-2.")
    tied_embeddings: bool = key(False, "Whether the token head is the embedding's matrix.")
    head_bias: bool = key(False, "Whether the token head has a bias, as in the paper's code and in RADD.")
    rope_base: float = key(10_000.0, "The base of RoPE's frequencies.", gt=1)
    rope_scaling: tuple[PositiveFloat, ...] = key(
        (), "Llama 3's RoPE scaling: factor, low- and high-frequency factors, and original length, as in `8,1,4,8192`."
    )
    learned_positions: int | None = key(
        None, "Rows of a table of positions that replaces RoPE, as in GPT-2. `data.seq_len` may not be more.", ge=2
    )
    short_conv: bool = key(
        False, "Before attention and the MLP, a depthwise convolution over each token's neighbours. Not for `causal`."
    )

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def query_groups(self) -> int:
        """The number of key and value heads. Each serves a group of query heads."""
        return self.kv_heads or self.heads

    @property
    def inner_width(self) -> int:
        return self.mlp_width or 4 * self.width

    def architecture(self, vocab_size: int, seq_len: int, spec: BackboneSpec) -> Architecture:
        shape = self.model_dump(exclude={"mlp_width", "kv_heads", "head_dim"})
        shape |= {"inner_width": self.inner_width, "query_groups": self.query_groups, "head_size": self.head_size}
        return Architecture(vocab_size=vocab_size, seq_len=seq_len, spec=spec, **shape)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.heads % self.query_groups:
            raise InputError(f"model.kv_heads={self.kv_heads} must divide the {self.heads} heads")
        if self.head_dim and self.head_dim % 2:
            raise InputError(f"model.head_dim={self.head_dim} must be even")
        if not self.head_dim and self.width % (2 * self.heads):
            fitting = [heads for heads in range(1, 65) if self.width % (2 * heads) == 0]
            advice = f"model.heads could be {', '.join(map(str, fitting))}" if fitting else "model.width must be even"
            raise InputError(f"model.width={self.width} does not split into {self.heads} even-sized heads; {advice}")
        if (scaling := self.rope_scaling) and not (len(scaling) == 4 and scaling[1] < scaling[2]):
            raise InputError("model.rope_scaling takes four numbers, the third above the second, as in 8,1,4,8192")
        if self.learned_positions and (scaling or self.rope_base != KEYS["model.rope_base"].default):
            raise InputError("model.learned_positions replaces RoPE: leave model.rope_base and rope_scaling unset")
        if self.tanh_gelu and self.style != "gpt":
            raise InputError(f"model.tanh_gelu needs model.style=gpt, as {self.style} has no GELU")
        if self.norm_bias is not None and self.style != "llama":
            raise InputError(f"model.norm_bias needs model.style=llama, as {self.style}'s norms always have a bias")
        return self


class ObjectiveSettings(PluginSection):
    """The keys under `objective.` that every objective has. Subclass it to add more."""

    name: str = key(
        "did",
        "`did` for Deletion-Insertion Diffusion, `masked` for masked diffusion as in RADD and SMDM, `ilm` for the "
        "insertion language model, `causal` for next-token prediction, or [your own](extending.md) as `module:Class`. "
        "`ilm` and `causal` have no time, so `min_t`, `schedule` and `weighting` do not apply to them.",
    )
    min_t: float = key(0.001, "The smallest t drawn in training. Validation always covers all of (0, 1).", ge=0, lt=1)
    pinned_fraction: float = key(
        0.0, "The share of examples in which random spans are given, to teach prompts and infilling.", ge=0, le=1
    )
    spans: Literal["mixed", "even"] | None = key(
        None,
        "How those spans are [drawn](steering.md#teach-prompts-blanks-and-lengths). `mixed` makes most blanks short. "
        "`even` draws the given share evenly. If null, `mixed` where `length_fraction` is set, and otherwise `even`.",
    )


class TrainSettings(Section):
    steps: int | None = key(1000, "The run's length in optimizer steps.", ge=1)
    tokens: float | None = key(None, "Or its length in clean tokens, such as `3e11`.", gt=0)
    epochs: float | None = key(None, "Or its length in passes over `data.train`.", gt=0)
    flops: float | None = key(None, "Or its length in FLOPs, by [the paper's count](training.md#length).", gt=0)
    batch_size: int | None = key(512, "Clean sequences a step, over all ranks.", ge=1)
    batch_tokens: int | None = key(None, "Or clean tokens a step, to the nearest whole sequence.", ge=1)
    batch_ramp: int = key(
        0, "Steps over which the batch [grows](training.md#change-the-batch-size) from an eighth.", ge=0, le=10**9
    )
    micro_batch_tokens: int = key(
        34_816, "Tokens read in one forward pass. Lower it to [save memory](training.md#memory).", ge=1
    )
    precision: Literal["bf16", "fp32"] = key("bf16", "`bf16` keeps master weights and gradient sums in fp32.")
    activation_checkpointing: bool = key(False, "Recompute each layer in the backward pass, to save memory.")
    ema_decay: float | None = key(
        0.9999, "Decay of the weights' [EMA](training.md#the-ema). If null, none is kept.", gt=0, lt=1
    )
    max_bad_steps: int = key(5, "The run stops after this many steps in a row that are not finite.", ge=1)
    callbacks: Annotated[tuple[str, ...], DISTINCT] = key(
        (), "Any of `tensorboard`, `wandb` and [your own](extending.md#a-callback) `module:Class`.", max_length=100
    )


class OptimizerSettings(PluginSection):
    """The keys under `optimizer.` that every optimizer has. Subclass it to add more."""

    name: str = key(
        "adamw", "`adamw`, [`muon`](training.md#muon), or [your own](extending.md#an-optimizer) as `module:Class`."
    )
    lr: float = key(3e-4, "Peak learning rate.", gt=0)
    schedule: Literal["constant", "cosine", "wsd"] = key(
        "constant", "What follows the warm-up. `wsd` holds the peak, then decays linearly."
    )
    warmup_steps: int | None = key(0, "Steps of linear warm-up.", ge=0)
    warmup_fraction: float | None = key(None, "Or the share of all steps that warm up.", ge=0, le=1)
    final_lr_ratio: float = key(0.1, "`cosine` and `wsd` end at this share of the peak.", ge=0, le=1)
    decay_fraction: float = key(0.1, "The share of all steps over which `wsd` decays.", gt=0, le=1)
    weight_decay: float = key(0.01, "Applies to matrices and embeddings, not to norms or biases.", ge=0)
    clip_norm: float = key(1.0, "Gradients are scaled down to this global norm. 0 turns clipping off.", ge=0)
    spike_ratio: float | None = key(
        None, "After the first 20 updates, skip a step whose gradient norm is this many times its running mean.", gt=1
    )


class CallbackSettings(PluginSection):
    """The keys under `callbacks.`, of which there are none until a callback subclasses it."""


class ParallelSettings(Section):
    processes: int = key(1, "Local ranks that `did train` starts, one for each GPU. Other launchers set theirs.", ge=1)
    tp: int = key(1, "Tensor-parallel size. It must divide the key and value heads and the MLP's width.", ge=1)
    sequence: bool = key(False, "With `tp`: sequence parallelism, which splits the tokens too, to save memory.")
    pp: int = key(1, "Pipeline-parallel size. It must divide the layers.", ge=1)
    interleave: int = key(1, "With `pp`: virtual stages on each rank. More of them shrink the bubble.", ge=1)
    zero: int = key(
        1, "ZeRO stage: 1 shards the optimizer, 2 also gradients, 3 also weights. 2 and 3 need `pp=1`.", ge=1, le=3
    )
    offload: bool = key(False, "Keep the optimizer's state in host memory, and update it there.")
    reduce_precision: Literal["fp32", "bf16"] = key(
        "fp32", "The precision in which a bf16 run sends gradients, with `zero=1` and no `offload`. Sums are in fp32."
    )
    timeout: float = key(
        900, "Seconds that a step, a validation or a save may take before the job ends as hung.", gt=0, le=10**6
    )

    @property
    def sequence_parallel(self) -> bool:
        return self.sequence and self.tp > 1

    @property
    def overlaps(self) -> bool:
        """Whether the transfers of gradients and weights overlap the passes, as in `parallel/buckets.py`."""
        return self.zero == 1 and not self.offload

    @property
    def virtual_stages(self) -> int:
        """The number of virtual pipeline stages on each rank."""
        return self.interleave if self.pp > 1 else 1


class KernelSettings(Section):
    attention: Literal["auto", "flash-attn", "flash-attn-3", "flash-attn-4", "torch-flash", "flex", "sdpa"] = key(
        "auto",
        "`auto`, for bf16 on a GPU: `flash-attn` if installed, else PyTorch's FlashAttention. Otherwise `sdpa`. "
        "FlashAttention 3 is for Hopper GPUs, and 4 for Hopper and Blackwell. "
        "With `objective.block`, `flex` takes the place of all those: FlexAttention.",
    )
    n_ratio: Literal["auto", "cuda", "cpp"] = key("auto", "`auto`: `cuda` on a GPU with nvcc, otherwise `cpp`.")
    products: Literal["auto", "fused", "onednn", "torch"] = key(
        "auto",
        "`fused` adds each matrix's gradient to its fp32 sum within the product. `onednn` also gives a CPU's large "
        "products to oneDNN in place of MKL. `torch` is plain autograd. `auto`: `onednn` on AMD's CPUs, else `fused`.",
    )
    fp8: bool = key(False, "Train the layers' matrices with [FP8 products](gpu.md#fp8). A CPU emulates them.")
    norm: Literal["torch", "apex"] = key("torch", "Whose LayerNorm and RMSNorm to use.")
    optimizer: Literal["torch", "apex"] = key("torch", "Whose fused AdamW to use.")
    compile: bool | None = key(None, "Whether to `torch.compile` the layers and the head. If null, on a GPU only.")
    check: bool = key(
        True, "Whether a compiled or fused run first [checks its gradients](gpu.md#a-run-checks-its-own-kernels)."
    )


class CheckpointSettings(Section):
    every: int = key(1000, "Steps between checkpoints. The last step is always saved.", ge=1)
    keep: int = key(3, "How many of the newest checkpoints stay on disk.", ge=1)
    keep_every: int | None = key(None, "Also save, and keep for good, every step that is a multiple of this.", ge=1)
    mirror: str | None = key(
        None, "A URL or a folder that gets [a copy of each checkpoint](mirror.md), to resume from.", min_length=1
    )

    @model_validator(mode="after")
    def _no_secret(self) -> Self:
        check_no_login("checkpoint.mirror", self.mirror)
        if self.mirror and looks_like_url(self.mirror) and not is_url(self.mirror):
            raise InputError("checkpoint.mirror is neither a folder nor a URL such as s3://bucket/run")
        return self


class EvalSettings(Section):
    every: int = key(1000, "Steps between validations and sample texts. Both also come at the last step.", ge=1)
    sequences: int = key(1024, "Noisy sequences in a validation. A smaller set is corrupted repeatedly.", ge=2)
    samples: int = key(2, "Sample texts to log each time.", ge=0)
    sample_steps: int = key(128, "Sampling steps for those texts.", ge=1)
    sample_grid: Grid = key("adaptive", "The [grid](generation.md#sample) of those steps, and this model's default.")


class LogSettings(Section):
    every: int = key(10, "Steps between lines of metrics.", ge=1)
    layers_every: int | None = key(
        200, "Steps between readings of [each layer's figures](training.md#see-inside-a-run). If null, none.", ge=1
    )
    mlflow: bool = key(True, "Whether to track the run in MLflow.")
    mlflow_uri: str | None = key(
        None, "An MLflow server or database. If null, `$MLFLOW_TRACKING_URI`, or else `mlflow.db` in the run folder."
    )
    mlflow_experiment: str = key("did-megatron", "The MLflow experiment that the run joins.", min_length=1)
    profile_steps: Annotated[tuple[PositiveInt, ...], DISTINCT] = key(
        (), "Steps to profile, as in `20,21`. Each rank saves a trace of each in the run's `profiles/`.", max_length=100
    )

    @model_validator(mode="after")
    def _no_password(self) -> Self:
        if "@" in (self.mlflow_uri or "").partition("://")[2].partition("/")[0]:
            raise InputError("log.mlflow_uri is saved, so it may not hold a login: set $MLFLOW_TRACKING_URI instead")
        return self


class Recipe(Section):
    """All of a run's settings. The outside code that a recipe names can be imported only once it is `trusted`."""

    run: RunSettings
    data: DataSettings
    model: ModelSettings = ModelSettings()
    objective: ObjectiveSettings = ObjectiveSettings()
    train: TrainSettings = TrainSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    parallel: ParallelSettings = ParallelSettings()
    kernels: KernelSettings = KernelSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: EvalSettings = EvalSettings()
    log: LogSettings = LogSettings()
    callbacks: CallbackSettings = CallbackSettings()
    _is_trusted: bool = False  # a private attribute, so no file can set it

    @property
    def is_trusted(self) -> bool:
        return self._is_trusted

    def trusted(self) -> "Recipe":
        copy = self.model_copy()
        copy._is_trusted = True
        return copy

    def flat(self) -> dict[str, Any]:
        return {f"{section}.{name}": value for section, values in self for name, value in values}

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(), sort_keys=False, allow_unicode=True)

    def changed(self, values: dict[str, Any]) -> "Recipe":
        sections = self.model_dump()
        for name, value in values.items():
            section, leaf = name.split(".")
            sections[section][leaf] = value
        recipe = Recipe.model_validate(sections)
        return recipe.trusted() if self.is_trusted else recipe

    def in_subfolder(self, name: str) -> "Recipe":
        """As one run of a study or a sweep, which has a subfolder of the run's folder and of its mirror."""
        mirror = self.checkpoint.mirror and f"{self.checkpoint.mirror.rstrip('/')}/{name}"
        return self.changed({"run.dir": str(Path(self.run.dir).expanduser() / name), "checkpoint.mirror": mirror})


def section_keys(name: str, section: Any) -> dict[str, Any]:
    """A section's fields, by dotted key."""
    return {f"{name}.{leaf}": field for leaf, field in section.model_fields.items()}


# `plugins.keys_of` adds the keys of a recipe's plug-ins.
KEYS: dict[str, Any] = {}
for _name, _section in Recipe.model_fields.items():
    KEYS |= section_keys(_name, _section.annotation)
