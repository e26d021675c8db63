"""The FP8 engine, on the real vLLM with the two kernels of cpu_fp8.py. test_gpu.py has the real ones."""

import json

import oracle
import pytest
from launching import drive, torchrun, with_options
from tiny import read_jsonl

FP8 = ["vllm.quantization=fp8", "optimizer.lr=1e-3"]


@pytest.fixture(scope="module", params=[1, 2], ids=["one-rank", "tensor-parallel"])
def run(request, model, tmp_path_factory):
    overrides = [f"model.name={model('qwen2')}", *FP8, f"vllm.tensor_parallel_size={request.param}"]
    jobs = {"faults": with_options(overrides, faults=True)}
    return drive(torchrun(request.param), tmp_path_factory.mktemp("fp8"), jobs)["faults"]


@pytest.mark.parametrize("run", [1], indirect=True)
def test_the_loss_corrects_for_the_rounding_of_each_step_s_weights(run):
    errors = [oracle.relative_error(seen["gradient"], expected.gradient) for expected, seen in oracle.replay(run)]
    assert len(errors) == 3 and max(errors) < 2e-4
    assert all(1.01 < line["train/token_mult_prob_error"] < 1.25 for line in read_jsonl(run / "metrics.jsonl"))


def test_the_sync_check_sees_through_the_quantiser(run):
    outcomes = json.loads((run / "faults.json").read_text())
    assert outcomes.pop("healthy") == {"error": None, "moved": True}
    expected = {
        "stale_tensor": "qkv_proj.weight differs",
        "one_bit_off_before_quantising": "o_proj.weight differs",
        "engine_skips_a_quantised_layer": "o_proj.weight is not what this sync quantised",
        "quantised_weight_left_behind": "o_proj.weight is not what this sync quantised",
        "quantised_weight_scale_left_behind": "o_proj.weight_scale is not what this sync quantised",
        "wrong_temperature": "Trainer and engine disagree",
    }
    for fault, outcome in outcomes.items():
        assert expected.pop(fault) in outcome["error"] and not outcome["moved"]
    assert not expected
