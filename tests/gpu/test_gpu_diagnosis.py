"""launch/diagnose.py on a GPU."""

import sys

from diagnoses import EXPECTED, diagnoses, report_of
from launching import with_options


def test_planted_faults_stand_out_from_the_rounding_of_bfloat16(model, tmp_path):
    quick = [f"model.name={model('qwen3', head_dim=64)}", "model.compile=false", "vllm.kwargs.enforce_eager=true"]
    faults = ["stale_tensor", "wrong_temperature", "bfloat16_rotary", "stale_prefix_cache"]
    jobs = {fault or "healthy": with_options([*quick, "vllm.sleep=false"], fault=fault) for fault in [None, *faults]}
    with diagnoses([sys.executable], tmp_path, jobs, env={}) as launch:
        healthy, *faulty = (report_of(launch[name]) for name in jobs)
    assert healthy["findings"] == []
    assert [[f["cause"] for f in report["findings"]] for report in faulty] == [[EXPECTED[f][0]] for f in faults]
