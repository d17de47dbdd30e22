"""What each `did` command does. Each returns its exit status."""

import os
import re
from argparse import Namespace

from did_megatron.console import printable, say
from did_megatron.errors import InputError


def prepare(arguments: Namespace) -> int:
    from did_megatron.data_pipeline.parts import Settings
    from did_megatron.data_pipeline.prepare import Preparation
    from did_megatron.data_pipeline.readers import ReadOptions
    from did_megatron.data_pipeline.sources import FindOptions, find_sources
    from did_megatron.launchers.preparing import find_tokenizer, prepare_here, submit_preparation

    fields: tuple[str, ...] = (arguments.prompt_field, arguments.response_field)
    if set(fields) == {None}:
        fields = ("text" if arguments.text_field is None else arguments.text_field,)
    elif None in fields or arguments.text_field is not None:
        raise InputError("--prompt-field and --response-field go together, and in place of --text-field")
    if arguments.workers is not None and not 1 <= arguments.workers <= 4096:
        raise InputError("--workers must be from 1 to 4,096")
    words = [*arguments.inputs, *arguments.overrides]
    overrides = [word for word in words if re.match(r"cluster\.[\w.-]+=", word)]
    if overrides and not arguments.cluster:
        raise InputError(f"{overrides[0]} goes with --cluster")
    read = ReadOptions(fields, arguments.encoding, arguments.delimiter, not arguments.no_quotes)
    settings = Settings(read, arguments.valid_fraction, arguments.shard_tokens, arguments.skip_bad_records)
    finding = FindOptions(arguments.format, arguments.text_unit, arguments.config, arguments.split)
    sources = find_sources([word for word in words if word not in overrides], finding, say)
    preparation = Preparation(sources, settings, find_tokenizer(arguments.tokenizer), arguments.out)
    if arguments.cluster:
        submit_preparation(preparation, arguments.cluster, overrides, arguments.workers)
    else:
        prepare_here(preparation, arguments.workers)
    return 0


def inspect(arguments: Namespace) -> int:
    from did_megatron.data_pipeline.dataset import Dataset
    from did_megatron.data_pipeline.remote import Access
    from did_megatron.launchers import inspection

    dataset = Dataset(arguments.location, Access(retries=4, cache_gib=0, say=say))
    if arguments.dump:
        inspection.dump(dataset)
    else:
        inspection.report(dataset, arguments.check, arguments.json)
    return 0


def train(arguments: Namespace) -> int:
    # Under another launcher this process is already one of the ranks.
    if "WORLD_SIZE" not in os.environ:
        from did_megatron.launchers.local import Node, run_local_ranks

        from did_megatron.recipes.layouts import check_processes, check_ranks
        from did_megatron.training.origins import resolve_recipe

        recipe = resolve_recipe(arguments.recipe, arguments.overrides)
        check_ranks(recipe, processes := recipe.parallel.processes, "parallel.processes")
        check_processes(recipe)
        if processes > 1:
            return run_local_ranks(
                processes, ["did_megatron.train", arguments.recipe, *arguments.overrides], Node.only()
            )

    from did_megatron.train import run_rank

    return run_rank(arguments.recipe, arguments.overrides)


def sample(arguments: Namespace) -> int:
    from did_megatron.launchers.sampling import sample

    sample(arguments)
    return 0


def evaluate(arguments: Namespace) -> int:
    from did_megatron.launchers.evaluating import evaluate

    return evaluate(arguments)


def export(arguments: Namespace) -> int:
    from did_megatron.checkpoints.export import export
    from did_megatron.checkpoints.weights import find_weights

    export(weights := find_weights(arguments.model, arguments.weights), arguments.out)
    print(printable(f"exported the {weights.kind} weights of step {weights.progress.step:,} to {arguments.out}"))
    return 0


def plan(arguments: Namespace) -> int:
    from did_megatron.launchers.plan import Hardware, print_plan

    hardware = Hardware(arguments.gpus, arguments.gpu_memory, arguments.tflops, arguments.mfu)
    print_plan(arguments.recipe, arguments.overrides, hardware, arguments.json)
    return 0


def submit(arguments: Namespace) -> int:
    from did_megatron.launchers.slurm.cluster import take_cluster
    from did_megatron.launchers.slurm.submit import submit

    cluster, overrides = take_cluster(arguments.cluster, arguments.overrides)
    submit(arguments.recipe, overrides, cluster, arguments.sweep, arguments.eval, arguments.dry_run)
    return 0


def study(arguments: Namespace) -> int:
    from did_megatron.launchers.studies.running import run_study

    return run_study(arguments.study, arguments.overrides, arguments.cluster, arguments.jobs, arguments.dry_run)


def compare(arguments: Namespace) -> int:
    from did_megatron.launchers.comparing import compare

    compare(arguments.runs, arguments.out, arguments.json)
    return 0


def bench(arguments: Namespace) -> int:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # the memory profiler warns of tensors older than itself
    from did_megatron.launchers.benching import bench

    bench(arguments)
    return 0


def status(arguments: Namespace) -> int:
    from did_megatron.launchers.slurm.watch import status

    status(arguments.folder)
    return 0


def logs(arguments: Namespace) -> int:
    from did_megatron.launchers.slurm.watch import logs

    logs(arguments.folder, arguments.follow)
    return 0


def cancel(arguments: Namespace) -> int:
    from did_megatron.launchers.slurm.watch import cancel

    cancel(arguments.folder)
    return 0


def doctor(arguments: Namespace) -> int:
    if arguments.full != (arguments.out is not None):
        raise InputError("--full and --out DIR go together")
    if arguments.full:
        if arguments.distributed or arguments.cluster:
            raise InputError("--full tests this machine alone, so it takes neither --distributed nor --cluster")
        from did_megatron.launchers.acceptance.running import accept

        return accept(arguments.out, arguments.overrides)
    if not (arguments.distributed or arguments.cluster or arguments.overrides):
        from did_megatron.launchers.doctor import examine

        return examine()
    if not arguments.distributed:
        raise InputError("--cluster goes with --distributed, and key=value with that or --full")

    from did_megatron.launchers.checkup import check_here, submit_check
    from did_megatron.launchers.slurm.cluster import take_cluster

    if not arguments.cluster:
        return check_here(arguments.overrides)
    submit_check(*take_cluster(arguments.cluster, arguments.overrides))
    return 0
