"""Each private or undocumented name of DeepSpeed and Megatron that parallel/compat uses is still there."""

import ast
import functools
import importlib
import inspect
import re
import sys

import pytest

from helpers import CPU, ROOT, forked

_ZERO = "deepspeed.runtime.zero"
_BF16 = "deepspeed.runtime.bf16_optimizer"
# Where each name is defined, and the names.
USED = {
    "deepspeed.comm.torch": "build_shm_op",
    f"{_ZERO}.utils": "ZERO_SUPPORTED_OPTIMIZERS",
    _BF16: "see_memory_usage",
    "deepspeed.runtime.engine:DeepSpeedEngine": (
        "_do_optimizer_sanity_check _configure_bf16_optimizer _config config_class param_names allreduce_gradients "
        "_broadcast_model"
    ),
    f"{_BF16}:BF16_Optimizer": "_setup_for_real_optimizer destroy",
    f"{_ZERO}.stage_1_and_2:DeepSpeedZeroOptimizer": (
        "_global_grad_norm clip_grad update_lp_params get_gradient_for_reduction params_in_partition "
        "scaled_global_norm complete_grad_norm_calculation_for_cpu_offload"
    ),
    "deepspeed.runtime.constants": "BFLOAT16 ds_pipe_replicated",
    f"{_ZERO}.stage3:DeepSpeedZeroOptimizer_Stage3": (
        "_global_grad_norm clip_grad fp32_partitioned_groups_flat grad_position get_param_id dp_process_group "
        "_partition_all_parameters _reassign_or_swap_out_partitioned_parameters"
    ),
    f"{_ZERO}.partition_parameters": "ds_numel convert_to_zero_parameters",
    "deepspeed.utils.mixed_precision_linkage": "_hp_mapping",
    "deepspeed.utils.tensor_fragment:tensor_fragment": "hp_fragment_address lp_fragment_address param_group_index",
    "megatron.core.pipeline_parallel.schedules": "torch",
    "megatron.core.pipeline_parallel.p2p_communication": "torch",
}


@functools.cache
def defined_in(where):
    """The names that its source defines, imports or assigns, as attributes too."""
    module, _, name = where.partition(":")
    found = importlib.import_module(module)
    nodes = list(ast.walk(ast.parse(inspect.getsource(getattr(found, name) if name else found))))
    stored = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
    return {
        *(getattr(node, "attr", None) or getattr(node, "id", None) for node in stored),
        *(node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.alias)),
        *(node.arg for node in nodes if isinstance(node, ast.arg)),
        *(node.value for node in nodes if isinstance(node, ast.Constant)),  # for setattr
    }


def _list_the_missing(used):
    from did_megatron.parallel.compat.deepspeed import import_deepspeed

    import_deepspeed(CPU)
    for where, names in used.items():
        for name in set(names.split()) - defined_in(where):
            print(f"{where} no longer has {name}: mend did_megatron/parallel/compat", file=sys.stdout, flush=True)


def test_the_libraries_still_have_each_name():
    planted = {"deepspeed.runtime.engine": "_moved_away"}
    result = forked(_list_the_missing, USED | planted)
    assert result.statuses == [0], result.stderr
    assert result.stdout == "deepspeed.runtime.engine no longer has _moved_away: mend did_megatron/parallel/compat\n"


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("did_megatron/parallel/compat/[a-z]*.py")), ids=lambda path: path.name
)
def test_the_list_has_each_private_name_that_is_used(path):
    text = path.read_text()
    ours = re.findall(r"self\.(_(?!config)\w+)|def (_(?!do_|configure_|setup_|broadcast_)\w+)", text)
    private = set(re.findall(r"(?:\.|def )(_[a-z]\w*)", text)) - {name for pair in ours for name in pair}
    assert private <= set(" ".join(USED.values()).split())
