"""Tiny random checkpoints with the config keys, tensor names and number formats that their makers publish."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import ARCHITECTURES, COMMON, STOP_IDS, make_tokenizer

TEXT = COMMON | {"attention_dropout": 0.0}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
FP8_BLOCK = [32, 48]  # which leaves part-filled blocks at the edges, as DeepSeek-V3's 576 rows do
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": FP8_BLOCK}
TENSOR_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

DELTA_NET = TEXT | {"linear_conv_kernel_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_NET |= {"linear_key_head_dim": 32, "linear_value_head_dim": 64, "full_attention_interval": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 64}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
QWEN3_5 = DELTA_NET | {"layer_types": [LINEAR, FULL], "attn_output_gate": True, "mamba_ssm_dtype": "float32"}
QWEN3_5 |= {"rope_parameters": QWEN_ROPE | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
QWEN_TOWER |= {"num_position_embeddings": 16, "patch_size": 4, "deepstack_visual_indexes": []}
GEMMA4 = TEXT | {"model_type": "gemma4_text", "sliding_window": 8, "global_head_dim": 64}
GEMMA4 |= {"final_logit_softcapping": 3.0, "vocab_size_per_layer_input": 300, "pad_token_id": 299}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 16}
PIXTRAL = TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 28, "patch_size": 14}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 32.0, "beta_slow": 1.0}
NEMOTRON_H = TEXT | {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16}
NEMOTRON_H |= {"architectures": ["NemotronHForCausalLM"], "model_type": "nemotron_h", "rescale_prenorm_residual": False}


def text_only(architecture, model_type, *parts, **settings):
    config = {"architectures": [architecture], "model_type": model_type}
    for part in (TEXT, *parts, settings):
        config |= part
    return config


def multimodal(architecture, model_type, text, vision, **settings):
    return {"architectures": [architecture], "model_type": model_type, "text_config": text, "vision_config": vision} | (
        settings
    )


CONFIGS = {
    "qwen3.5": multimodal(
        "Qwen3_5ForConditionalGeneration",
        "qwen3_5",
        QWEN3_5 | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
        QWEN_TOWER,
        tie_word_embeddings=True,
    ),
    "qwen3.5-moe": multimodal(
        "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe",
        QWEN3_5 | QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text"},
        QWEN_TOWER,
        tie_word_embeddings=False,
    ),
    "qwen3-next": text_only(
        "Qwen3NextForCausalLM", "qwen3_next", DELTA_NET, QWEN_EXPERTS, partial_rotary_factor=0.25, rope_theta=1e7
    ),
    "gemma3-vision": multimodal(
        "Gemma3ForConditionalGeneration",
        "gemma3",
        TEXT | ARCHITECTURES["gemma3"],
        TOWER | {"model_type": "siglip_vision_model", "image_size": 28, "patch_size": 14, "vision_use_head": False},
        mm_tokens_per_image=4,
    ),
    "gemma4": multimodal(  # as E2B: an embedding for each layer, and layers that take earlier ones' keys and values
        "Gemma4ForConditionalGeneration",
        "gemma4",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 16, "use_double_wide_mlp": True},
        GEMMA4_TOWER,
        tie_word_embeddings=True,
    ),
    "gemma4-moe": multimodal(  # as 26B-A4B: its global layers use their keys as values
        "Gemma4ForConditionalGeneration",
        "gemma4",
        GEMMA4
        | {"layer_types": [SLIDING, FULL], "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
        GEMMA4_TOWER,
        tie_word_embeddings=True,
    ),
    "mistral3": multimodal(
        "Mistral3ForConditionalGeneration",
        "mistral3",
        TEXT | {"model_type": "mistral", "sliding_window": None},
        PIXTRAL,
    ),
    "ministral3-fp8": multimodal(
        "Mistral3ForConditionalGeneration",
        "mistral3",
        TEXT
        | {"model_type": "ministral3", "tie_word_embeddings": True}
        | {
            "rope_parameters": YARN
            | {"factor": 16.0, "original_max_position_embeddings": 16, "rope_theta": 1e6}
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
        },
        PIXTRAL,
        quantization_config=TENSOR_FP8,
    ),
    "gpt-oss": text_only(
        "GptOssForCausalLM",
        "gpt_oss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64, "attention_bias": True},
        {"layer_types": [SLIDING, FULL], "sliding_window": 8, "rope_theta": 150000},
        rope_scaling=YARN | {"truncate": False},
        quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    ),
    "deepseek-v3-fp8": text_only(
        "DeepseekV3ForCausalLM",
        "deepseek_v3",
        ARCHITECTURES["deepseek-v3"],
        num_nextn_predict_layers=1,
        quantization_config=BLOCK_FP8,
    ),
    "glm4.5": text_only(
        "Glm4MoeForCausalLM",
        "glm4_moe",
        {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
        {"first_k_dense_replace": 1, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1},
        {"attention_bias": True, "use_qk_norm": True, "partial_rotary_factor": 0.5},
    ),
    "granite4-h": text_only(
        "GraniteMoeHybridForCausalLM",
        "granitemoehybrid",
        {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope", "tie_word_embeddings": True},
        {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 1, "mamba_chunk_size": 16},
        {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64, "shared_intermediate_size": 128},
        {"attention_multiplier": 0.2, "embedding_multiplier": 2.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    ),
    "nemotron-h": NEMOTRON_H | {"num_hidden_layers": 3, "hybrid_override_pattern": "M*-"},
    "nemotron-h-moe": NEMOTRON_H
    | {"num_hidden_layers": 3, "hybrid_override_pattern": "ME*", "n_routed_experts": 4, "routed_scaling_factor": 2.5}
    | {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 128},
    "lfm2": text_only(
        "Lfm2ForCausalLM",
        "lfm2",
        {"layer_types": ["conv", FULL], "conv_L_cache": 3, "conv_dim": 128, "block_dim": 128, "block_ff_dim": 192},
        {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 64},
    ),
    "olmo3": text_only(
        "Olmo3ForCausalLM",
        "olmo3",
        {"layer_types": [SLIDING, FULL], "sliding_window": 8, "rope_theta": 500000},
        rope_scaling=YARN | {"attention_factor": 1.1386294361119891},
    ),
}
RECURRENT = ["qwen3.5", "qwen3.5-moe", "qwen3-next", "granite4-h", "nemotron-h", "nemotron-h-moe", "lfm2"]
# A tensor of the multi-token prediction head, which transformers does not build.
PREDICTION_HEADS = {
    "qwen3.5": "mtp.fc.weight",
    "qwen3.5-moe": "mtp.fc.weight",
    "qwen3-next": "mtp.fc.weight",
    "deepseek-v3-fp8": "model.layers.2.self_attn.o_proj.weight",
    "glm4.5": "model.layers.2.eh_proj.weight",
}
UNQUANTISED = "unquantised"  # the subfolder of a quantised checkpoint with the values that it stands for
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def in_fp8(weight, block):
    """The values, their scales, and what they stand for."""
    weight = weight.float()
    rows, columns = block or weight.shape
    values, exact = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    scales = torch.empty(-(-weight.shape[0] // rows), -(-weight.shape[1] // columns))
    for i, j in torch.ones_like(scales).nonzero().tolist():
        part = slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
        scales[i, j] = weight[part].abs().max() / 448
        values[part] = (weight[part] / scales[i, j]).to(values.dtype)
        exact[part] = values[part].float() * scales[i, j]
    return values, scales if block else scales.reshape(()), exact


def in_mxfp4(weight):
    """As in_fp8. Each 32 inputs share a power of two, and a byte holds two values, the first in its low bits."""
    groups = weight.float().transpose(1, 2).unflatten(2, (-1, 32))
    exponents = (groups.abs().amax(3, keepdim=True) / 6).log2().ceil()
    codes = ((groups / 2**exponents)[..., None] - FP4).abs().argmin(4)
    blocks = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    return blocks, (exponents[..., 0] + 127).to(torch.uint8), (FP4[codes] * 2**exponents).flatten(2).transpose(1, 2)


def quantise(tensors, settings):
    stored, exact = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if settings["quant_method"] == "mxfp4" and tensor.ndim == 3:
            stored[f"{name}_blocks"], stored[f"{name}_scales"], exact[name] = in_mxfp4(stored.pop(name))
        elif settings["quant_method"] == "fp8" and "model.layers." in name and "_proj" in name and tensor.ndim == 2:
            stored[name], stored[f"{name}_scale_inv"], exact[name] = in_fp8(tensor, settings["weight_block_size"])
            if settings["activation_scheme"] == "static":
                stored[name.replace(".weight", ".activation_scale")] = torch.tensor(0.1)
    return stored, exact


@torch.no_grad()
def vary(model):
    """Norms, biases and scales start as constants, which would hide a mix-up."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # slow decays, so that a state which crossed a boundary would show
            tensor.uniform_(-3, 0)
        elif name.endswith("dt_bias"):
            tensor.uniform_(-9, 0)
        elif name.endswith("router.scale"):  # or Gemma 4's experts would be so close that rounding chooses
            tensor.uniform_(8, 16)
        elif name.endswith("k_norm.weight") and "gemma4" in model.config.model_type:  # its attention has no other scale
            tensor.uniform_(0.6, 1.2).div_(len(tensor) ** 0.5)
        elif name.endswith(("put_min", "put_max")):  # the bounds of Gemma 4's tower
            tensor.uniform_(1, 2).mul_(1 if name.endswith("max") else -1)
        elif name.endswith(("conv1d.weight", "conv.conv.weight", "sinks")):
            tensor.normal_(0, 0.5)
        elif tensor.is_floating_point() and (tensor.ndim == 1 or name.endswith("bias")):
            tensor += 0.1 * torch.randn_like(tensor)


def write_checkpoint(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def make_published(folder, name, config=None, dtype=torch.float32):
    config = config or CONFIGS[name]
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    write_checkpoint(folder, plain, {})
    settings = transformers.AutoConfig.from_pretrained(folder)
    if "text_config" in config and "tie_word_embeddings" not in config:
        settings.tie_word_embeddings = getattr(settings.text_config, "tie_word_embeddings", False)
    torch.manual_seed(0)
    model = getattr(transformers, config["architectures"][0])._from_config(settings, dtype=torch.float32)
    vary(model)
    model.to(dtype)
    # transformers' way back to the original names splits Qwen3.5's fused experts, and misnames Qianfan's text layers.
    model.save_pretrained(folder / "saved", save_original_format=name not in ("qwen3.5-moe", "qianfan_ocr"))
    tensors = load_file(folder / "saved/model.safetensors")
    shutil.rmtree(folder / "saved")
    if name in PREDICTION_HEADS:
        tensors[PREDICTION_HEADS[name]] = torch.randn(128, 128)
    if name == "gemma4":  # weights that its layers do not use
        unused = "model.language_model.layers.3.self_attn.k_proj.weight"
        tensors[unused] = torch.randn_like(tensors[unused.replace(".3.", ".1.")])
    if "quantization_config" in config:
        tensors, exact = quantise(tensors, config["quantization_config"])
        write_checkpoint(folder / UNQUANTISED, plain, exact)
    write_checkpoint(folder, config, tensors)
    transformers.GenerationConfig(eos_token_id=STOP_IDS).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder
