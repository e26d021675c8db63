"""Images in bfloat16, with CUDA graphs, sleep and the fast decode path."""

import json

import pytest
from gpu_checks import GENTLE, SHAPE, check_against_the_oracle
from launching import SUPPORT, drive, torchrun, with_options
from published_on_gpu import SIZES
from vision_models import CONFIGS, make_rows, make_vision_model

import train_grpo

FUSED = ["smolvlm", "qwen2.5-vl", "qwen3-vl"]
PUBLISHED_SIZES = {"qwen3.5": SIZES["qwen3.5"], "gemma3": SIZES["gemma3-vision"], "gemma4": SIZES["gemma4"]}
PUBLISHED_SIZES["gemma4-moe"] = SIZES["gemma4-moe"] | {"top_k_experts": 4}  # or rounding would choose the experts


def job(name, folder, *more):
    """With heads of sizes that the flash and the fused kernels take."""
    text = CONFIGS[name]["text_config"] | SHAPE | PUBLISHED_SIZES.get(name, {})
    if name.startswith(("qwen2", "qwen3-vl")):
        sections = [2 * size for size in text["rope_parameters"]["mrope_section"]]
        text["rope_parameters"] = text["rope_parameters"] | {"mrope_section": sections}
        text |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = make_vision_model(folder / "model", name, CONFIGS[name] | {"text_config": text})
    data = [f"data.train={make_rows(folder)}", "model.vision.max_pixels=1500", "grpo.num_prompts_per_step=6"]
    reward = f"rewards={SUPPORT}/example_vision.py:sizes_seen"
    return [f"model.name={model}", *data, reward, "packing.tokens=512", "generation.max_new_tokens=60", *more]


@pytest.mark.parametrize("name", [*FUSED, "qwen3-vl-moe", *PUBLISHED_SIZES])
def test_training_on_images_follows_the_float32_oracle(name, tmp_path):
    overrides = job(name, tmp_path, "optimizer.lr=3e-4", "vllm.sleep=true", "guard.max_token_mult_prob_error=1.05")
    run = drive(torchrun(1), tmp_path, {name: with_options(overrides, images=True)}, env={})[name]
    check_against_the_oracle(run)
    passes = json.loads((run / "passes.json").read_text())
    assert passes["graph steps"] == passes["extra decode steps"] > 30
    assert passes["fused decode"] == (name in FUSED and train_grpo._is_hopper())
    outcomes = json.loads((run / "faults.json").read_text())
    assert outcomes["none"] is None
    assert "disagree" in str(outcomes["trainer"]) and "disagree" in str(outcomes["engine"])
    assert "the engine's image_encoder." in outcomes["tower"]


def test_a_prefill_in_short_chunks_keeps_each_image_whole(tmp_path):
    chunks = "vllm.kwargs={max_num_batched_tokens: 40, max_num_seqs: 8, enable_prefix_caching: false}"
    overrides = job("gemma3", tmp_path, chunks, "model.compile=false", *GENTLE)
    check_against_the_oracle(drive(torchrun(1), tmp_path, {"run": overrides}, env={})["run"])


@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_a_tower_is_trained_on_two_ranks(tensor_parallel, tmp_path):
    more = ["model.vision.train=true", f"vllm.tensor_parallel_size={tensor_parallel}", "model.compile=false", *GENTLE]
    check_against_the_oracle(drive(torchrun(2), tmp_path, {"run": job("qwen3-vl", tmp_path, *more)}, env={})["run"])
