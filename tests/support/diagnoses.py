"""Launches of diagnosing.py, and what the diagnosis should say of each of its faults."""

import json

from launching import CPU, SUPPORT, trainings

# For each planted fault: the cause, words of the explanation, and the override.
EXPECTED = {
    "stale_tensor": ("stale tensor", "model.layers.1.mlp.down_proj.weight differs", None),
    "shuffled_tensor": ("stale tensor", "Unlike on disk: model.layers.1.mlp.down_proj.weight.", None),
    "slightly_shuffled_tensor": ("stale tensor", "Unlike on disk: model.layers.1.mlp.down_proj.weight.", None),
    "experts_of_other_tokens": ("routing replay", "Each side is right", "model.routing_replay=false"),
    "bursts_mix_up_logprobs": ("bursts of decode steps", "without bursts", "vllm.decode_steps=1"),
    "wrong_temperature": (
        "wrong temperature",
        "engine's logprobs are those of temperature 1.00, not 0.6",
        "generation",
    ),
    "trainer_temperature": ("wrong temperature", "trainer's logprobs are those of temperature 0.80, not 0.6", None),
    "trainer_without_top_p": ("top-p or top-k on one side only", "trainer's", "generation.top_p=1.0"),
    "bfloat16_rotary": ("bfloat16 rotary buffers", "model.rotary_emb.inv_freq", None),
    "engine_bfloat16_rotary": ("bfloat16 rotary buffers", "engine's model.layers.0.self_attn.rotary_emb", None),
    "engine_clamps_positions": ("long positions", "engine's error grows", None),
    "stale_prefix_cache": ("stale prefix cache", "prefix cache off", "vllm.kwargs.enable_prefix_caching=false"),
    "broken_prompt_sharing": ("shared prompts", "prompts not shared", "packing.share_prompts=false"),
}


def diagnoses(launcher, folder, jobs, env=CPU):
    return trainings(launcher, folder, jobs, env, SUPPORT / "diagnosing.py", ["generation.max_new_tokens=200"])


def report_of(run):
    return json.loads((run / "diagnosis/report.json").read_text())
