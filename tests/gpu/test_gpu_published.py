"""The families of published.py on the kernels that only a GPU runs, in bfloat16."""

import pytest
import torch
import transformers
from gpu_checks import BFLOAT16_GAP, GENTLE, LATENT, SHAPE, check_against_the_oracle
from launching import drive, torchrun
from oracle import relative_error
from packed_gradients import make_pack, of_sinks, packed_gradient, packed_model, plain_gradient, without_bounds
from published import CONFIGS, RECURRENT, make_published
from shapes import model_config

import train_grpo

GPU = torch.device("cuda")
NAMES = sorted(CONFIGS.keys() - {"deepseek-v3-fp8"})  # which needs other sizes


@pytest.mark.parametrize("name", [*NAMES, "gemma4-wide"])
def test_a_compiled_pack_has_the_gradient_of_its_samples_one_at_a_time(model, name, tmp_path):
    if name == "gemma4-wide":  # with the published heads, which the flash kernel does not take
        text = CONFIGS["gemma4-moe"]["text_config"] | {"head_dim": 256, "global_head_dim": 512}
        folder = make_published(tmp_path, name, CONFIGS["gemma4-moe"] | {"text_config": text})
    else:
        folder = model(name)
    torch.compiler.reset()
    pack, packed = make_pack(GPU, multiple=256), packed_model(folder, GPU, torch.bfloat16, compiled=True)
    actual, expected = packed_gradient(packed, pack), plain_gradient(folder, pack)
    assert relative_error(actual, expected) < BFLOAT16_GAP
    if name == "gpt-oss":
        assert relative_error(of_sinks(actual), of_sinks(expected)) < BFLOAT16_GAP
    if name in RECURRENT:
        assert relative_error(packed_gradient(without_bounds(packed), pack), expected) > 2 * BFLOAT16_GAP


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [(name, 1, "vllm.sleep=true") for name in NAMES]
    + [("qwen3.5", 2, "vllm.tensor_parallel_size=2"), ("gpt-oss", 2, "vllm.expert_parallel_size=2")],
)
def test_training_follows_the_float32_oracle(model, name, ranks, layout, tmp_path):
    overrides = [f"model.name={model(name)}", "packing.tokens=256", "model.compile=false", layout, *GENTLE]
    check_against_the_oracle(drive(torchrun(ranks), tmp_path, {name: overrides}, env={})[name])


def test_training_from_block_fp8_follows_the_float32_oracle(tmp_path):
    folder = make_published(tmp_path / "model", "deepseek-v3-fp8", CONFIGS["deepseek-v3-fp8"] | SHAPE | LATENT)
    overrides = [f"model.name={folder}", "packing.tokens=256", "model.compile=false", *GENTLE]
    check_against_the_oracle(drive(torchrun(1), tmp_path, {"run": overrides}, env={})["run"])


def test_attention_sinks_need_memory_in_proportion_to_a_samples_length_in_a_large_job():
    config = model_config("gpt-oss-20b")
    config.num_hidden_layers, config.layer_types = 2, config.layer_types[:2]
    transformers.AttentionInterface.register("packed", train_grpo.packed_attention)
    with GPU:
        lm = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="packed")
    lm.lm_head = train_grpo.ChunkedHead(lm.lm_head, config, 1.0, compiled=False)
    packed, peaks = train_grpo.PackedModel(lm, True, 8192), []
    for length in (2048, 4096, 8192):
        torch.cuda.reset_peak_memory_stats()
        assert all(
            tensor.isfinite().all() for tensor in packed_gradient(packed, make_pack(GPU, [(8, [length - 8])])).values()
        )
        peaks.append(torch.cuda.max_memory_allocated())
    print(peaks)
    assert peaks[2] - peaks[1] < 64 * (8192**2 - 4096**2), "half of one layer's attention weights in bfloat16"
