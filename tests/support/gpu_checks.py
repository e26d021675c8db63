"""What the GPU tests share."""

import json

import oracle
from tiny import read_jsonl

SHAPE = {"head_dim": 64, "initializer_range": 0.04}
# vLLM's kernels for latent attention take DeepSeek-V3's own sizes.
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
LATENT |= {"num_attention_heads": 16, "num_key_value_heads": 16}
MANY_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4}
GENTLE = ["optimizer.lr=3e-4", "vllm.use_inductor=false"]  # at the usual rate, a nucleus shrinks to one token
UNFUSED = ["vllm.fused_decode=false", "model.fused_attention=false"]
# As for a model that is too large to stay gathered, or to hold its whole gradient.
OVERLAPPED = ["optimizer.reduce_once=false", "model.activation_checkpointing=true"]
OVERLAPPED += [
    f"deepspeed.zero_optimization.{setting}"
    for setting in ("overlap_comm=true", "stage3_param_persistence_threshold=0", "stage3_max_reuse_distance=0")
]
BFLOAT16_GAP = 0.1  # of a gradient: bfloat16 keeps 8 bits, and each layer rounds many times


def steps_that_drew(folder):
    """With carry-over, the last step may have nothing left to draw, and so nothing to judge."""
    return [line for line in read_jsonl(folder / "metrics.jsonl") if line.get("train/drawn_tokens") != 0]


def check_against_the_oracle(folder, is_tested=True):
    """`is_tested`: whether the trainer took vLLM for a version that it may patch for speed."""
    errors = [line["train/token_mult_prob_error"] for line in steps_that_drew(folder)]
    gaps = [oracle.relative_error(seen["gradient"], expected.gradient) for expected, seen in oracle.replay(folder)]
    print(folder.name, errors, gaps)
    assert len(errors) >= 2 and max(errors) < 1.05
    assert len(gaps) == 3 and max(gaps) < BFLOAT16_GAP
    assert not json.loads((folder / "passes.json").read_text())["left the default stream"]
    console = (folder.parent / "output.txt").read_text()
    assert "Graph capturing finished" in console, "vLLM's log must be there for the next check to mean anything"
    assert not is_tested or "Warming up ll_bf16" not in console


def check_the_replay(folder):
    routes, lines = json.loads((folder / "routes.json").read_text()), steps_that_drew(folder)
    overruled = [line["train/routing_overruled_fraction"] for line in lines]
    print(routes, overruled, errors := [line["train/token_mult_prob_error"] for line in lines])
    assert routes["compared"] > 1000 and routes["different"] == 0
    assert 0 < max(overruled) < 0.2, "rounding changes some choices, and experts of other tokens would change most"
    assert max(errors) < 1.05
