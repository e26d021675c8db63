"""The paths that only a GPU takes: flash attention, compiled layers, bfloat16, CUDA graphs and sleep."""

import json

import oracle
import pytest
from launching import drive, torchrun
from tiny import read_jsonl

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
CASES = {
    "windows_and_sleep": ("gemma3", ["vllm.sleep=true", "vllm.use_inductor=false"]),
    "reference_and_checkpointing": (
        "qwen3",
        ["loss.reference_policy_kl_penalty=0.1", "model.activation_checkpointing=true", "vllm.sleep=true"],
    ),
    "plain_path": ("gemma2", ["model.compile=false", "vllm.use_inductor=false"]),
}
SHAPE = {"head_dim": 64, "initializer_range": 0.04}


@pytest.mark.parametrize("case", CASES)
def test_bfloat16_training_follows_the_float32_oracle(case, model, tmp_path):
    architecture, overrides = CASES[case]
    jobs = {case: [f"model.name={model(architecture, **SHAPE)}", "packing.tokens=256", *overrides]}
    folder = drive(torchrun(1), tmp_path, jobs, env={})[case]
    errors = [line["train/token_mult_prob_error"] for line in read_jsonl(folder / "metrics.jsonl")]
    gaps = [oracle.relative_error(seen["gradient"], expected.gradient) for expected, seen in oracle.replay(folder)]
    print(case, errors, gaps)
    assert max(errors) < 1.05
    assert len(gaps) == 3 and max(gaps) < 0.1  # bfloat16 keeps 8 bits, and each layer rounds many times


def test_planted_faults_are_caught(model, tmp_path):
    jobs = {"faults": [f"model.name={model('qwen2', head_dim=32)}", "vllm.use_inductor=false", "model.compile=false"]}
    outcomes = json.loads((drive(torchrun(1), tmp_path, jobs, env={})["faults"] / "faults.json").read_text())
    assert outcomes.pop("healthy") == {"error": None, "moved": True}
    assert {name: outcome for name, outcome in outcomes.items() if outcome["moved"] or not outcome["error"]} == {}
