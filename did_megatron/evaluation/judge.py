"""A causal language model that judges samples by their perplexity."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from did_megatron import console
from did_megatron.core.plain_kernels import without_cudnn
from did_megatron.errors import InputError, Say, first_line
from did_megatron.evaluation import DEFAULT_JUDGE, DEFAULT_JUDGE_SIZE

_LONGEST_WINDOW = 2048  # its logits are held whole
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")


def check_judge(name: str, with_weights: bool) -> None:
    """Checks that a judge's config opens, or with weights all of it. What it opens stays in the Hub's cache."""
    if with_weights:
        _open_whole(name, console.say)
    else:
        _open(name, "AutoConfig")


def _open_whole(name: str, say: Say) -> tuple[Any, Any]:
    """The judge's tokenizer and model. A download is announced before it starts, and shows its progress."""
    from huggingface_hub import constants

    downloads = not (Path(name).exists() or constants.HF_HUB_OFFLINE or _is_cached(name))
    if downloads:
        size = f" ({DEFAULT_JUDGE_SIZE})" if name == DEFAULT_JUDGE else ""
        say(
            f"downloading the judge {name}{size} from the Hugging Face Hub into {constants.HF_HUB_CACHE}. "
            "--judge, or a study's study.judge, takes another model or none"
        )
    return _open(name, "AutoTokenizer"), _open(name, "AutoModelForCausalLM", shows_progress=downloads)


def _is_cached(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:  # no name on the Hub, which opening it will say
        return False
    return isinstance(config, str) and any(any(Path(config).parent.glob(pattern)) for pattern in _WEIGHT_FILES)


def _open(name: str, kind: str, shows_progress: bool = False) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    if shows_progress:
        transformers.logging.enable_progress_bar()
    else:
        transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the library's errors share no base class
        raise InputError(f"the judge {name} did not open as a causal language model: {first_line(error)}") from None


class Judge:
    """A Hugging Face causal language model that gives texts their perplexity."""

    def __init__(self, name: str, device: torch.device, say: Say) -> None:
        self._tokenizer, model = _open_whole(name, say)
        self._model, self._device = model.to(device, torch.float32 if device.type == "cpu" else None).eval(), device
        self._window = min(getattr(model.config, "max_position_embeddings", None) or math.inf, _LONGEST_WINDOW)
        starts = (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id)
        if starts == (None, None):
            raise InputError(
                f"the judge {name} has no token to start a text with, so it is not a causal language model"
            )
        self._start = next(token for token in starts if token is not None)

    @torch.no_grad()
    @without_cudnn()
    def perplexity(self, text: str) -> float | None:
        """A text's perplexity over the judge's own tokens, the first included, or None if it is empty."""
        tokens = self._tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        if not tokens:
            return None
        ids, nats = torch.tensor([self._start, *tokens], device=self._device), 0.0
        for inputs, targets in zip(ids[:-1].split(self._window), ids[1:].split(self._window), strict=True):
            logits = self._model(inputs[None]).logits[0]
            nats += F.cross_entropy(logits.float(), targets, reduction="sum").item()
        return math.exp(nats / len(tokens))
