"""The checkpoints of published.py in bfloat16, with the published sizes of heads and states. Those select kernels."""

import torch
from gpu_checks import LATENT
from published import CONFIGS, QWEN3_5, make_published

DELTA_NET = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
DELTA_NET |= {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
QWEN = DELTA_NET | {"rope_parameters": QWEN3_5["rope_parameters"] | {"mrope_section": [11, 11, 10]}}
GEMMA4 = {"head_dim": 256, "global_head_dim": 512}
NEMOTRON_H = {"head_dim": 128, "mamba_num_heads": 4, "mamba_head_dim": 64, "ssm_state_size": 128, "chunk_size": 128}
SIZES = {
    "qwen3.5": QWEN,
    "qwen3.5-moe": QWEN,
    "qwen3-next": DELTA_NET,
    "gemma3-vision": {"head_dim": 256, "query_pre_attn_scalar": 256},
    "gemma4": GEMMA4,
    "gemma4-moe": GEMMA4,
    "mistral3": {"head_dim": 128},
    "ministral3-fp8": {"head_dim": 128},
    "gpt-oss": {"head_dim": 64},
    "deepseek-v3-fp8": LATENT | {"head_dim": 64},
    "glm4.5": {"head_dim": 128},
    "granite4-h": {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_chunk_size": 256},
    "nemotron-h": NEMOTRON_H,
    "nemotron-h-moe": NEMOTRON_H,
    "lfm2": {"num_attention_heads": 2, "head_dim": 64},
    "olmo3": {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128},
}


def make_for_gpu(folder, name, **changes):
    config, sizes = CONFIGS[name], SIZES[name] | {"initializer_range": 0.04} | changes
    if "text_config" in config:
        sizes = {"text_config": config["text_config"] | sizes}
    return make_published(folder, name, config | sizes, torch.bfloat16)
