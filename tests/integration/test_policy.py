"""The policy alone, in a process of its own, because DeepSpeed leaves global state behind."""

import json
import sys

import pytest
from launching import SUPPORT, execute

BUCKET = 50_000


@pytest.fixture(scope="module")
def facts(model):
    result = execute(sys.executable, SUPPORT / "policy_alone.py", model(), BUCKET)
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


def test_a_parameter_that_an_update_does_not_use_gets_no_stale_gradient(facts):
    used, unused = facts["norms"]
    assert used > 0 and unused == 0
