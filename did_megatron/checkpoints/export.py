"""`did export`: one model's weights, in a folder for the Hugging Face Hub."""

import os
import shutil
from pathlib import Path

import yaml

from did_megatron.checkpoints.loading import load_weights
from did_megatron.checkpoints.tensors import write_tensors
from did_megatron.checkpoints.weights import ExportInfo, Weights, is_hub_name
from did_megatron.data_pipeline.files import partial_name, publish
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError
from did_megatron.model.transformer import Transformer
from did_megatron.objectives import objective_for
from did_megatron.objectives.base import Objective
from did_megatron.ops.kernels import Kernels
from did_megatron.recipes.plugins import is_outside

_CARD = """\
---
library_name: did-megatron
pipeline_tag: text-generation
{tags}
---

# {card.title}

{card.description}

| | |
|---|---|
| parameters | {parameters:,} |
| layers x width x heads | {info.model.layers} x {info.model.width:,} x {info.model.heads}, {info.model.style} style |
| length | {length} {room:,} tokens |
| vocabulary | {info.tokenizer.vocab_size:,} ids |
| training, in its last run | {info.progress.step:,} steps, {info.progress.clean_tokens:,} tokens |
| examples with pinned spans | {info.objective.pinned_fraction:.0%} |
| weights | {info.weights}, in fp32 |

It opens with the `did-megatron` package, not with `transformers`.{needs}

```python
import did_megatron

model = did_megatron.load("OWNER/NAME"{trust})  # this repository, or a folder with its files
print(model.generate(seed=0)[0].text)
```
"""


def export(weights: Weights, out: Path) -> None:
    """Writes an export, which appears whole or not at all."""
    out = out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in use: --out takes a new or empty folder")
    recipe, tokenizer = weights.recipe, Tokenizer.stored_in(weights.folder, weights.tokenizer)
    objective = objective_for(recipe, tokenizer.info.vocab_size, tokenizer.info.separator)
    network = Transformer(objective.architecture, Kernels())
    load_weights(weights, [network])
    tensors = {placement.name: parameter.detach()[: placement.shape[0]] for parameter, placement in network.placements}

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
            sample_grid=recipe.eval.sample_grid,
            tokenizer=tokenizer.info.model_copy(update={"name": name if is_hub_name(name) else Path(name).name}),
            progress=weights.progress,
            weights=weights.kind,
            tensors=[write_tensors(partial / "model.safetensors", tensors)],
        )
        info.write(partial)
        (partial / "README.md").write_text(_card(info, objective), encoding="utf-8")
        publish(partial, out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _card(info: ExportInfo, objective: Objective) -> str:
    outside = is_outside(info.objective.name)
    return _CARD.format(
        info=info,
        card=objective.card,
        tags=yaml.safe_dump({"tags": list(objective.card.tags)}).strip(),
        parameters=objective.architecture.parameters,
        length="exactly" if info.mode == "fixed" else "up to",
        room=info.seq_len - 1,
        needs=f" It also needs `{info.objective.name}`, which is not in this folder." * outside,
        trust=", trust=True" * outside,
    )
