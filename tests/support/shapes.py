"""The sizes of the recipes' models, as folders without weights."""

import copy

from tiny import make_tokenizer
from transformers import AutoConfig
from vision_models import QWEN_IDS, make_processor

NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def sized(model_type, *sizes, **rest):
    common = {"max_position_embeddings": 32768, "tie_word_embeddings": False}
    return common | dict(zip(NAMES, sizes, strict=True), model_type=model_type, **rest)


QWEN3_MOE = {"vocab_size": 151936, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}


def qwen3_5(model_type, *sizes, **rest):
    text = sized(f"{model_type}_text", *sizes, vocab_size=248320, head_dim=256, linear_num_value_heads=32, **rest)
    architecture = "Qwen3_5MoeForConditionalGeneration" if "moe" in model_type else "Qwen3_5ForConditionalGeneration"
    return {"model_type": model_type, "architectures": [architecture], "text_config": text}


GEMMA4 = sized("gemma4_text", 5376, 21504, 60, 32, 16, attention_k_eq_v=True, num_global_key_value_heads=4)
GEMMA4 |= {"hidden_size_per_layer_input": 0, "sliding_window": 1024, "tie_word_embeddings": True}
QWEN2_5_VL = sized("qwen2_5_vl_text", 2048, 11008, 36, 16, 2, vocab_size=151936, tie_word_embeddings=True)
VIT = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 2048}
VL = QWEN_IDS | {"architectures": ["Qwen2_5_VLForConditionalGeneration"], "tie_word_embeddings": True}
# By the last part of model.name: the language model's parameters in billions, and the config.
SHAPES = {
    "DeepSeek-R1-Distill-Qwen-1.5B": (
        1.78,
        sized("qwen2", 1536, 8960, 28, 12, 2, vocab_size=151936, max_position_embeddings=131072),
    ),
    "Qwen2.5-7B-Instruct": (7.62, sized("qwen2", 3584, 18944, 28, 28, 4, vocab_size=152064)),
    "Qwen2.5-32B-Instruct": (32.76, sized("qwen2", 5120, 27648, 64, 40, 8, vocab_size=152064)),
    "Qwen2.5-72B-Instruct": (72.71, sized("qwen2", 8192, 29568, 80, 64, 8, vocab_size=152064)),
    "Qwen3-30B-A3B": (30.53, sized("qwen3_moe", 2048, 6144, 48, 32, 4, moe_intermediate_size=768, **QWEN3_MOE)),
    "Qwen3-235B-A22B": (235.09, sized("qwen3_moe", 4096, 12288, 94, 64, 4, moe_intermediate_size=1536, **QWEN3_MOE)),
    "DeepSeek-V3": (
        671.03,
        sized("deepseek_v3", 7168, 18432, 61, 128, 128, quantization_config={"quant_method": "fp8"}),
    ),
    "Qwen3.5-9B": (8.95, qwen3_5("qwen3_5", 4096, 12288, 32, 16, 4)),
    "Qwen3.5-35B-A3B": (34.66, qwen3_5("qwen3_5_moe", 2048, 512, 40, 16, 2)),
    "gemma-4-31B-it": (30.70, {"model_type": "gemma4", "text_config": GEMMA4}),
    "Qwen2.5-VL-3B-Instruct": (
        3.09,
        {"model_type": "qwen2_5_vl", "text_config": QWEN2_5_VL, "vision_config": VIT} | VL,
    ),
    "gpt-oss-20b": (20.91, sized("gpt_oss", 2880, 2880, 24, 64, 8, num_local_experts=32)),
}


def model_config(name):
    return AutoConfig.for_model(**copy.deepcopy(SHAPES[name][1]))


def make_shape(folder, name):
    model_config(name).save_pretrained(folder)
    if "-VL-" in name:
        make_processor("qwen2.5-vl", patch_size=14, size=None).save_pretrained(folder)
    else:
        make_tokenizer().save_pretrained(folder)
    return folder
