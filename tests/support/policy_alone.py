"""Print facts about a policy without an engine: `policy_alone.py MODEL BUCKET_ELEMENTS`."""

import json
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from samples import make_group

import train_grpo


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


def inspect_policy(folder, bucket_elements):
    train_grpo.BUCKET_ELEMENTS = bucket_elements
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


if __name__ == "__main__":
    inspect_policy(sys.argv[1], int(sys.argv[2]))
