import gzip
import json
import re

import pytest
import torch

from did_megatron.ops.linear import linear
from did_megatron.profiler import kind_of, profiling
from did_megatron.recipes.loading import load_recipe
from helpers import assert_identical_runs, train


def test_chosen_steps_leave_a_trace_and_change_nothing(finished_run, data, tmp_path):
    log = train(tmp_path, data, {"log.profile_steps": "2,5,99"}).stderr
    traces = sorted((tmp_path / "profiles").iterdir())
    assert [path.name for path in traces] == ["step-00000002-rank-0.json.gz", "step-00000005-rank-0.json.gz"]
    names = [event["name"] for event in json.loads(gzip.decompress(traces[0].read_bytes()))["traceEvents"]]
    assert names.count("aten::embedding") == 1
    shares = dict(re.findall(r"(\w[\w ]*) (\d+)%", re.search(r"step 5 took .* ms: (.*)", log)[1]))
    assert {"products", "attention", "optimizer", "pointwise and copies", "outside kernels"} <= set(shares)
    assert sum(map(int, shares.values())) == pytest.approx(100, abs=3)
    assert_identical_runs(tmp_path, finished_run)
    assert load_recipe(str(tmp_path / "resolved-recipe.yaml")).log.profile_steps == (2, 5, 99)


def test_a_trace_that_cannot_be_saved_does_not_stop_the_run(data, tmp_path):
    (tmp_path / "profiles").touch()
    assert "the trace of step 1 is not saved" in train(tmp_path, data, {"log.profile_steps": 1}).stderr


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("aten::addmm_", "products"),
        ("nvjet_tst_192x192_64x4_2x1_v_bz_coopB_TNN", "products"),
        ("void pytorch_flash::flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel<cutlass::bfloat16_t>", "attention"),
        ("triton_poi_fused__flash_attention_forward_addmm_cat_3", "pointwise and copies"),
        ("void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor<float, 4>>", "optimizer"),
        ("ncclDevKernel_AllReduce_Sum_f32_RING_LL", "communication"),
    ],
)
def test_kinds_of_kernel(kernel, kind):
    assert kind_of(kernel) == kind


@pytest.mark.parametrize("rows", [512, 1024])
def test_all_three_products_of_onednn_count_as_products(rows):
    x = torch.ones(rows, 512, requires_grad=True)
    weight = torch.ones(1024, 512, requires_grad=True)
    with profiling(x.device) as profile:
        linear(x, weight, None, "onednn").backward(torch.ones(rows, 1024))
    calls = [event.name for event in profile.trace.events() if event.name in profile.kernels()]
    assert sum(kind_of(name) == "products" for name in calls) == 3
