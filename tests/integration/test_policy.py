"""The policy alone, in a process of its own, because DeepSpeed leaves global state behind."""

import json
import sys

import pytest
import torch
from launching import CPU, ROOT, SUPPORT, execute
from samples import make_group

import train_grpo

BUCKET = 50_000


def norms_with_a_layer_left_out(policy, config):
    """Of the gradient that the optimizer got for the last layer: in an update that uses it, then in one without."""
    packs, norms = [train_grpo.Pack.build([make_group(number, 5, [4, 6])], "cpu") for number in range(2)], []
    totals = policy.zero.optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
    for layers in (2, 1):
        policy.lm.config.num_hidden_layers = layers
        for pack in packs:
            policy.accumulate(pack, config.loss, 20)
        policy.step(0)
        norms.append(totals[policy.lm.model.layers[1].mlp.down_proj.weight.ds_id].norm().item())
    return norms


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
    facts["norms"] = norms_with_a_layer_left_out(policy, config)
    print("FACTS", json.dumps(facts))


@pytest.fixture(scope="module")
def facts(model):
    program = f"import test_policy; test_policy.inspect_policy({str(model())!r})"
    result = execute(sys.executable, "-c", program, env=CPU | {"PYTHONPATH": f"{ROOT}:{SUPPORT}"})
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
