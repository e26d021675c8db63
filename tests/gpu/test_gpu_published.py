"""The families of published.py on the kernels that only a GPU runs, in bfloat16."""

import json
import sys
from unittest.mock import patch

import pytest
import torch
import transformers
from diagnoses import diagnoses, report_of
from gpu_checks import BFLOAT16_GAP, GENTLE, check_against_the_oracle
from launching import drive, torchrun, with_options
from oracle import relative_error
from packed_gradients import (
    gaps_of_small_tensors,
    make_pack,
    packed_gradient,
    packed_model,
    plain_gradient,
    without_attention_bounds,
    without_bounds,
)
from published import CONFIGS, RECURRENT
from published_on_gpu import make_for_gpu
from serving import served_reply
from shapes import model_config

import train_grpo

GPU = torch.device("cuda")
TP2, EP2 = "vllm.tensor_parallel_size=2", "vllm.expert_parallel_size=2"
LORA_ON_EXPERTS = "model.lora={r: 4, target_modules: [q_proj, v_proj], target_parameters: [experts.down_proj]}"
# Inductor would decide by timing whether to pad a matrix product, which breaks the engine.
PAD_IF_ALLOWED = "vllm.kwargs.compilation_config.inductor_compile_config.force_shape_pad=true"
# tests/integration/test_published.py serves the exports that vLLM can run on a CPU.
SERVED = ["qwen3.5", "qwen3.5-moe", "gpt-oss", "granite4-h", "nemotron-h"]
ON_TWO_RANKS = {
    "qwen3.5": [TP2],
    "granite4-h": [TP2],
    "gpt-oss": [EP2],
    "qwen3.5-moe": [TP2, EP2, LORA_ON_EXPERTS, "model.activation_checkpointing=true"],
}


def largest_gap(actual, expected):
    """Of the whole gradient, and of each tensor that is too small to show in it."""
    gaps = gaps_of_small_tensors(actual, expected) | {"whole": relative_error(actual, expected)}
    print({key: round(gap, 4) for key, gap in gaps.items()})
    assert all(gap == gap for gap in gaps.values()), "a gradient is not a number"
    return max(gaps.values())


@pytest.mark.parametrize("name", CONFIGS)
def test_a_pack_has_the_gradient_of_its_samples_one_at_a_time(name, tmp_path):
    folder, pack = make_for_gpu(tmp_path, name), make_pack(GPU, multiple=256)
    expected = plain_gradient(folder, pack)
    torch.compiler.reset()
    for compiled in (True, False):
        packed = packed_model(folder, GPU, torch.bfloat16, compiled)
        assert largest_gap(packed_gradient(packed, pack), expected) < BFLOAT16_GAP

    if name in RECURRENT:
        assert relative_error(packed_gradient(without_bounds(packed), pack), expected) > 2 * BFLOAT16_GAP
    else:
        assert largest_gap(packed_gradient(packed, without_attention_bounds(pack)), expected) > BFLOAT16_GAP
    if name == "gpt-oss":
        attention = train_grpo._FlashAttentionWithSinks
        backward = attention.backward
        with patch.object(attention, "backward", lambda *args: (*backward(*args)[:3], *[None] * 6)):
            assert largest_gap(packed_gradient(packed, pack), expected) > BFLOAT16_GAP


@pytest.mark.parametrize("name", CONFIGS)
def test_training_follows_the_float32_oracle(name, tmp_path):
    # With top-2 routing, the choices that rounding changes alone move Gemma 4's gradient by up to 10%.
    folder = make_for_gpu(tmp_path / "model", name, **({"top_k_experts": 4} if name == "gemma4-moe" else {}))
    overrides = [f"model.name={folder}", "packing.tokens=256", "optimizer.lr=3e-4"]
    run = drive(torchrun(1), tmp_path, {name: [*overrides, "vllm.sleep=true", PAD_IF_ALLOWED]}, env={})[name]
    check_against_the_oracle(run)
    if name in SERVED:
        options = {"language_model_only": True, "gdn_prefill_backend": "triton", "max_num_seqs": 4}
        if train_grpo._has_newer_vllm():  # whose warm-up would compile for minutes
            options["kernel_config"] = {"enable_jit_warmup": False, "enable_flashinfer_autotune": False}
        without_nvcc = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
        reply, logprobs = served_reply(run / "final", options | {"moe_backend": "triton"}, without_nvcc)
        shortfall = logprobs.amax(1) - logprobs[range(len(reply)), reply]
        assert shortfall.max() < 0.1, "a greedy token must be the likeliest, but for rounding"


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "granite4-h", "nemotron-h", "lfm2", "gpt-oss", "glm4.5"])
def test_multi_step_decode_draws_the_tokens_of_whole_steps(name, tmp_path):
    overrides = [f"model.name={make_for_gpu(tmp_path / 'model', name)}", "model.compile=false", "packing.tokens=1024"]
    overrides += ["generation.max_new_tokens=100", "vllm.sleep=true", *GENTLE]
    # FlashAttention 3 would split a sequence by its length at the first of several steps, which rounds differently.
    overrides += ["vllm.kwargs.attention_config.flash_attn_max_num_splits_for_cuda_graph=1"]
    run = drive(torchrun(1), tmp_path, {name: with_options(overrides, bursts=True)}, env={})[name]
    check_against_the_oracle(run)
    passes = json.loads((run / "passes.json").read_text())
    assert passes["graph steps"] == passes["extra decode steps"] > 30
    on_the_gpu, by_the_runner = json.loads((run / "bursts.json").read_text())
    assert on_the_gpu == by_the_runner


@pytest.mark.parametrize("name", ON_TWO_RANKS)
def test_two_ranks_follow_the_float32_oracle(name, tmp_path):
    overrides = [f"model.name={make_for_gpu(tmp_path / 'model', name)}", "packing.tokens=256", "model.compile=false"]
    run = drive(torchrun(2), tmp_path, {name: [*overrides, *GENTLE, *ON_TWO_RANKS[name]]}, env={})[name]
    check_against_the_oracle(run)


def test_the_diagnosis_finds_nothing_wrong_with_a_hybrid(tmp_path):
    overrides = [f"model.name={make_for_gpu(tmp_path / 'model', 'qwen3.5')}", "vllm.use_inductor=false"]
    jobs = {"run": [*overrides, "model.compile=false", "vllm.sleep=false"]}
    with diagnoses([sys.executable], tmp_path, jobs, env={}) as launch:
        report = report_of(launch["run"])
    print(json.dumps(report["rows"]))
    assert report["findings"] == [] and len(report["rows"]) >= 9


def test_attention_sinks_need_memory_in_proportion_to_a_samples_length_in_a_large_job():
    config = model_config("gpt-oss-20b")
    config.num_hidden_layers, config.layer_types = 2, config.layer_types[:2]
    transformers.AttentionInterface.register("packed", train_grpo.packed_attention)
    with GPU:
        lm = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="packed")
    lm.lm_head = train_grpo.ChunkedHead(lm.lm_head, config, 1.0, compiled=False)
    packed, peaks = train_grpo.PackedModel(lm, True, 16384), []
    for length in (8192, 12288, 16384):  # long enough for the head's chunks to be near their largest
        lm.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        gradient = packed_gradient(packed, make_pack(GPU, [(8, [length - 8])]))
        peaks.append(torch.cuda.max_memory_allocated())
        assert all(tensor.isfinite().all() and tensor.any() for tensor in gradient.values())
        del gradient
    print([round(peak / 2**30, 2) for peak in peaks], "GiB")
    assert (peaks[2] - peaks[0]) / 8192 < 0.75 * 2**20, "bytes for each token, mostly the experts' activations"
    # What grows in proportion to the length cancels out of this.
    bytes_for_a_pair_of_tokens = (peaks[2] - 2 * peaks[1] + peaks[0]) / (2 * 4096**2)
    assert bytes_for_a_pair_of_tokens < 2, "one layer's attention weights in bfloat16 would take 128"
