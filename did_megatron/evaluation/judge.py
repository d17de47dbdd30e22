"""A causal language model from transformers that judges samples by their perplexity."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from did_megatron import console
from did_megatron.core.plain_kernels import without_cudnn
from did_megatron.errors import InputError, Say, first_line
from did_megatron.evaluation import DEFAULT_JUDGE, DEFAULT_JUDGE_SIZE

_LONGEST_WINDOW = 2048  # a window's logits are held whole


def check_judge(name: str, with_weights: bool) -> None:
    """Checks that a judge's config opens, and perhaps the rest. What is opened stays in the Hub's cache."""
    for kind in ("AutoTokenizer", "AutoModelForCausalLM") if with_weights else ("AutoConfig",):
        _open(name, kind, console.say)


def _open(name: str, kind: str, say: Say) -> Any:
    """Opens a part of a judge. A download of weights is announced before it starts, and shows its progress."""
    import transformers
    from huggingface_hub import constants

    cached = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").glob("snapshots/*/*")
    is_here = Path(name).exists() or any(file.suffix in (".safetensors", ".bin") for file in cached)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if kind == "AutoModelForCausalLM" and not (is_here or constants.HF_HUB_OFFLINE):
        size = f" ({DEFAULT_JUDGE_SIZE})" if name == DEFAULT_JUDGE else ""
        say(f"downloading the judge {name}{size} into {constants.HF_HUB_CACHE}. See --judge, or a study's study.judge")
        transformers.logging.enable_progress_bar()
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the library's errors share no base class
        raise InputError(f"the judge {name} did not open as a causal language model: {first_line(error)}") from None


class Judge:
    """A causal language model and its tokenizer, on one device."""

    def __init__(self, name: str, device: torch.device, say: Say) -> None:
        self._tokenizer = _open(name, "AutoTokenizer", say)
        bos = self._tokenizer.bos_token_id
        self._start = self._tokenizer.eos_token_id if bos is None else bos
        if self._start is None:
            raise InputError(f"the judge {name} is not a causal language model: it has no token to start a text with")
        model = _open(name, "AutoModelForCausalLM", say)
        self._model = model.to(device, torch.float32 if device.type == "cpu" else None).eval()
        self._window = min(getattr(model.config, "max_position_embeddings", None) or math.inf, _LONGEST_WINDOW)

    @torch.no_grad()
    @without_cudnn()
    def perplexity(self, text: str) -> float | None:
        """A text's perplexity over the judge's own tokens, the first included, or None if it is empty."""
        tokens = self._tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        if not tokens:
            return None
        ids = torch.tensor([self._start, *tokens], device=self._model.device)
        nats = 0.0
        for inputs, targets in zip(ids[:-1].split(self._window), ids[1:].split(self._window), strict=True):
            nats += F.cross_entropy(self._model(inputs[None]).logits[0].float(), targets, reduction="sum").item()
        return math.exp(nats / len(tokens))
