"""launch/diagnose.py on a GPU."""

import sys

from diagnoses import EXPECTED
from launching import diagnose_each


def test_planted_faults_stand_out_from_the_rounding_of_bfloat16(model, tmp_path):
    quick = [f"model.name={model('qwen3', head_dim=64)}", "model.compile=false", "vllm.kwargs.enforce_eager=true"]
    faults = ["stale_tensor", "wrong_temperature", "bfloat16_rotary", "stale_prefix_cache"]
    jobs = {fault: (fault, [*quick, "vllm.sleep=false"]) for fault in [None, *faults]}
    healthy, *faulty = diagnose_each([sys.executable], tmp_path, {str(k): v for k, v in jobs.items()}, env={}).values()
    assert healthy["findings"] == []
    assert [[f["cause"] for f in report["findings"]] for report in faulty] == [[EXPECTED[f][0]] for f in faults]
