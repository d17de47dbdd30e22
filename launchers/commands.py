"""What each `did` command does. Each returns its exit status."""

import json
import os
import sys
from argparse import Namespace

from did_megatron.console import printable


def prepare(arguments: Namespace) -> int:
    from data_pipeline.prepare import prepare
    from data_pipeline.readers import ReadOptions

    options = ReadOptions(arguments.text_field, arguments.text_unit, arguments.encoding)
    manifest = prepare(arguments.inputs, arguments.out, arguments.tokenizer, options)
    print(f"{arguments.out}: {manifest}")
    return 0


def inspect(arguments: Namespace) -> int:
    from data_pipeline.shards import Dataset

    dataset = Dataset(arguments.folder)
    manifest = dataset.manifest
    if arguments.dump:
        for documents in map(dataset.documents, manifest.shards):
            for index in range(len(documents)):
                print(json.dumps({"text": dataset.tokenizer.decode(documents[index].tolist())}))
    elif arguments.json:
        print(json.dumps({"documents": manifest.documents, "tokens": manifest.tokens}))
    else:
        print(printable(f"{arguments.folder}: {manifest}"))
    return 0


def train(arguments: Namespace) -> int:
    # Under another launcher this process is already one of the ranks.
    if "WORLD_SIZE" not in os.environ:
        from did_megatron.recipes.layouts import check_ranks
        from did_megatron.recipes.loading import load_recipe
        from launchers.local import Node, run_local_ranks

        recipe = load_recipe(arguments.recipe, arguments.overrides)
        check_ranks(recipe, processes := recipe.parallel.processes, "parallel.processes")
        if processes > 1:
            return run_local_ranks(
                processes, ["did_megatron.train", arguments.recipe, *arguments.overrides], Node.only()
            )

    from did_megatron.train import run_rank

    return run_rank(arguments.recipe, arguments.overrides)


def sample(arguments: Namespace) -> int:
    from did_megatron.generation.pretrained import load

    options = {
        name: getattr(arguments, name) for name in ("prompt", "steps", "seed", "grid", "temperature", "top_k", "top_p")
    }
    samples = load(arguments.model, arguments.device).generate(arguments.n, **options)
    for number, one in enumerate(samples, 1):
        if arguments.json:
            print(json.dumps({"text": one.text, "tokens": one.tokens}))
        else:
            print(f"--- sample {number}, {len(one.tokens)} tokens\n{printable(one.text)}", flush=True)
    print(f"network calls per batch: up to {max(one.network_calls for one in samples)}", file=sys.stderr)
    return 0


def doctor(_: Namespace) -> int:
    from launchers.doctor import examine

    return examine()
