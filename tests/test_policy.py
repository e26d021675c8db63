"""The policy alone, in a process of its own, because DeepSpeed leaves global state behind."""

import json
import sys

import pytest
import torch
from launching import CPU, ROOT, TESTS, execute

import train_grpo

pytestmark = pytest.mark.slow
BUCKET = 50_000


def inspect_policy(folder):
    train_grpo.BUCKET_ELEMENTS = BUCKET
    config = train_grpo.load_config(None, [f"model.name={folder}", "data.train=unused"])
    ranks, files, linear = train_grpo.Ranks(), train_grpo.ModelFiles(config.model), torch.nn.functional.linear
    with torch.device("meta"):
        outline = train_grpo.build_model(files, torch.bfloat16)
    plan = train_grpo.plan_memory(config, train_grpo.ModelShape.of(outline, torch.bfloat16), 1, None, 64)
    policy = train_grpo.Policy(config, files, outline, plan, ranks)
    facts = {
        "frequencies": policy.lm.model.rotary_emb.inv_freq.tolist(),
        "dtypes": sorted({str(tensor.dtype) for _, tensor in policy.weights()}),
        "gathered": [sum(p.numel() for p in policy.lm.parameters()) for _ in policy.weights()],
        "linear_is_torchs": torch.nn.functional.linear is linear,
    }
    print("FACTS", json.dumps(facts))


@pytest.fixture(scope="module")
def facts(model):
    program = f"import test_policy; test_policy.inspect_policy({str(model())!r})"
    result = execute(sys.executable, "-c", program, env=CPU | {"PYTHONPATH": f"{ROOT}:{TESTS}"})
    assert result.returncode == 0, result.stdout
    return json.loads(result.stdout.partition("FACTS")[2].splitlines()[0])


def test_a_bfloat16_policy_keeps_its_rotary_frequencies_exact(facts):
    assert facts["dtypes"] == ["torch.bfloat16"]
    assert facts["frequencies"] == pytest.approx([10_000 ** (-n / 16) for n in range(16)], rel=1e-6)


def test_the_weight_stream_never_gathers_more_than_a_bucket(facts):
    assert len(facts["gathered"]) == 21
    assert 0 < min(facts["gathered"]) <= max(facts["gathered"]) <= BUCKET


def test_deepspeed_leaves_the_linear_function_compilable(facts):
    assert facts["linear_is_torchs"]
