"""A trained model for inference, in one process and with no launcher."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from data_pipeline.errors import InputError
from data_pipeline.sequences import Sequences
from data_pipeline.tokenizer import Tokenizer
from did_megatron.checkpoints.store import find_checkpoint
from did_megatron.checkpoints.tensors import load_for_inference
from did_megatron.generation.sampler import SamplerSettings, sample
from did_megatron.model.architecture import Architecture
from did_megatron.model.network import Network
from did_megatron.objectives import objective_for
from did_megatron.objectives.interface import Objective
from did_megatron.ops.kernels import choose_device, choose_kernels, supports_bf16
from did_megatron.recipes.schema import KernelSettings
from did_megatron.seeds import derive_seed

# Samples are made together in batches of at most this many tokens.
BATCH_TOKENS = 32_768


@dataclass(frozen=True)
class Sample:
    text: str  # with the prompt, and without special tokens
    tokens: list[int]  # every id after the leading BOS
    network_calls: int  # made for the batch that this sample was in


class Model:
    def __init__(self, network: Network, objective: Objective, tokenizer: Tokenizer) -> None:
        self._network, self._objective, self._tokenizer = network, objective, tokenizer

    def generate(
        self,
        n: int = 1,
        *,
        prompt: str = "",
        steps: int = 128,
        seed: int | None = None,
        grid: str = "uniform",
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
    ) -> list[Sample]:
        """`n` texts that begin with `prompt`. The same arguments and seed give the same texts on the same device."""
        settings = SamplerSettings(steps, grid, temperature, top_k, top_p)
        if n < 1:
            raise InputError(f"the number of samples must be at least 1, not {n}")
        start = self._encode_prompt(prompt)
        generator = torch.Generator(self._network.token_head.weight.device)
        generator.manual_seed(generator.seed() if seed is None else derive_seed(seed, "samples"))
        batch_size = max(1, BATCH_TOKENS // self._network.architecture.seq_len)
        samples = []
        for first in range(0, n, batch_size):
            prompts = Sequences.of([start] * min(batch_size, n - first))
            sequences, calls = sample(self._network, self._objective, prompts, settings, generator)
            samples += [Sample(self._decode(prompt, start, tokens), tokens[1:], calls) for tokens in sequences]
        return samples

    def _encode_prompt(self, prompt: str) -> list[int]:
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise InputError("the prompt is not valid UTF-8 text") from None
        tokens = self._tokenizer.encode([prompt])[0].tolist()
        room = self._network.architecture.seq_len - 1
        if len(tokens) > room:
            raise InputError(f"the prompt has {len(tokens):,} tokens, and this model's sequences hold at most {room:,}")
        return [self._tokenizer.info.bos, *tokens]

    def _decode(self, prompt: str, start: list[int], tokens: list[int]) -> str:
        """The prompt comes back as it was typed, even through a tokenizer that changes case or spacing."""
        text, decoded_prompt = self._tokenizer.decode(tokens), self._tokenizer.decode(start)
        return prompt + text[len(decoded_prompt) :] if text.startswith(decoded_prompt) else text


def load(path: str | os.PathLike[str], device: str | torch.device = "auto") -> Model:
    """Opens a checkpoint, or a run folder's newest one, with its averaged weights if it has any."""
    target = _resolve_device(str(device))
    checkpoint = find_checkpoint(Path(path).expanduser())
    recipe, tokenizer = checkpoint.info.recipe, checkpoint.tokenizer()
    precision = recipe.train.precision if supports_bf16(target) else "fp32"
    kernels = choose_kernels(KernelSettings(compile=False), target, precision, recipe.model.head_size)
    network = Network(Architecture.of(recipe, tokenizer.info.vocab_size), kernels)
    load_for_inference(checkpoint, [network])
    network.to(target, torch.bfloat16 if precision == "bf16" else torch.float32).eval()
    return Model(network, objective_for(recipe), tokenizer)


def _resolve_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if kind not in ("auto", "cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    return choose_device(kind, int(index or 0))
