"""How a long text streams from a model in blocks: `python benchmarks/long_text.py MODEL [TOKENS]`.

It reads the text after each call, as `did chat` and the server do. The separator is banned, so that the text goes on.
"""

import sys
import time

import numpy as np
import torch

from did_megatron.checkpoints.weights import find_weights
from did_megatron.generation.answers import AnswerReader
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.templates import Template

PARTS = 4


def arrival_times(model: InferenceModel, tokens: int) -> np.ndarray:
    """The seconds after which each token could be shown."""
    settings = model.sampler_settings(max_tokens=tokens, ban=[model.tokenizer.info.separator])
    prompt = Template.of_prompt("", model.tokenizer)
    batch = model.new_batch()
    times: list[float] = []
    start = time.perf_counter()
    (id,) = model.start(batch, [prompt], settings, seed=0)
    while batch:
        answer = AnswerReader().read(model, prompt, batch.step([id])[id], settings)
        times += [time.perf_counter() - start] * (answer.tokens - len(times))
    return np.array(times)


if __name__ == "__main__":
    model = InferenceModel.of(find_weights(sys.argv[1]), torch.device("cpu"))
    arrival_times(model, 8)  # the first call is slow
    times = arrival_times(model, int(sys.argv[2]) if sys.argv[2:] else 2048)
    each = [1000 * part.mean() for part in np.array_split(np.diff(times, prepend=0), PARTS)]
    print(f"{len(times):,} tokens in {times[-1]:.1f} s, of which the first block took {times[0]:.3f} s")
    print("ms a token, in each quarter:", ", ".join(f"{ms:.1f}" for ms in each))
