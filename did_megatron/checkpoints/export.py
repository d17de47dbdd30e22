"""`did export`: one model's weights, in a folder for the Hugging Face Hub."""

import os
import shutil
from pathlib import Path

from did_megatron.checkpoints.tensors import load_weights, write_tensors
from did_megatron.checkpoints.weights import ExportInfo, Weights, is_hub_name
from did_megatron.data_pipeline.files import partial_name, publish
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError
from did_megatron.model.architecture import Architecture
from did_megatron.model.network import Network
from did_megatron.ops.kernels import Kernels

_PAPER = '["Beyond Masks"](https://openreview.net/forum?id=VbvXjs5f72) (Ding et al., ICLR 2026)'
# By objective: a tag, and the card's opening.
_KINDS = {
    "did": (
        "deletion-insertion-diffusion",
        "# A Deletion-Insertion Diffusion language model\n\n"
        f"It writes by inserting tokens, in many places at once. The method is from\n{_PAPER}.",
    ),
    "masked": (
        "masked-diffusion",
        f"# A masked diffusion language model\n\nIt writes by filling in masks. It is a baseline of\n{_PAPER}.",
    ),
    "ilm": (
        "insertion-language-model",
        f"# An insertion language model\n\nIt writes by inserting one token at a time. It is a baseline of\n{_PAPER}.",
    ),
}
_CARD = """\
---
library_name: did-megatron
pipeline_tag: text-generation
tags:
- diffusion-language-model
- {tag}
---

{introduction}

| | |
|---|---|
| parameters | {parameters:,} |
| layers x width x heads | {info.model.layers} x {info.model.width:,} x {info.model.heads}, {info.model.style} style |
| length | {length} {room:,} tokens |
| vocabulary | {info.tokenizer.vocab_size:,} ids |
| training, in its last run | {info.progress.step:,} steps, {info.progress.clean_tokens:,} tokens |
| examples with pinned spans | {info.objective.pinned_fraction:.0%} |
| weights | {info.weights}, in fp32 |

It opens with the `did-megatron` package, not with `transformers`.

```python
import did_megatron

model = did_megatron.load("OWNER/NAME")  # this repository, or a folder with its files
print(model.generate(seed=0)[0].text)
```
"""


def export(weights: Weights, out: Path) -> None:
    """The folder appears whole or not at all."""
    out = out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in use: --out takes a new or empty folder")
    recipe, tokenizer = weights.recipe, Tokenizer.stored_in(weights.folder, weights.tokenizer)
    network = Network(Architecture.of(recipe, tokenizer.info.vocab_size), Kernels())
    load_weights(weights, [network])
    tensors = {place.name: parameter.detach()[: place.shape[0]] for parameter, place in network.places}

    name = tokenizer.info.name
    partial = partial_name(out, os.urandom(4).hex())
    partial.mkdir(parents=True)
    try:
        tokenizer.store_in(partial)
        info = ExportInfo(
            model=recipe.model,
            objective=recipe.objective,
            mode=recipe.data.mode,
            seq_len=recipe.data.seq_len,
            long_documents=recipe.data.long_documents,
            precision=recipe.train.precision,
            tokenizer=tokenizer.info.model_copy(update={"name": name if is_hub_name(name) else Path(name).name}),
            progress=weights.progress,
            weights=weights.kind,
            tensors=[write_tensors(partial / "model.safetensors", tensors)],
        )
        info.write(partial)
        length = "exactly" if info.mode == "fixed" else "up to"
        tag, introduction = _KINDS[info.objective.name]
        sizes = {"parameters": network.architecture.parameters, "length": length, "room": info.seq_len - 1}
        card = _CARD.format(info=info, tag=tag, introduction=introduction, **sizes)
        (partial / "README.md").write_text(card, encoding="utf-8")
        publish(partial, out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
