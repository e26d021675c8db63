"""The sizes of the recipes' models, as folders without weights."""

from tiny import make_tokenizer
from transformers import AutoConfig

NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def sized(model_type, *sizes, **rest):
    common = {"max_position_embeddings": 32768, "tie_word_embeddings": False}
    return common | dict(zip(NAMES, sizes, strict=True), model_type=model_type, **rest)


QWEN3_MOE = {"vocab_size": 151936, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
# By the last part of model.name: the published number of parameters in billions, and the config.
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
    "DeepSeek-V3-bf16": (671.03, sized("deepseek_v3", 7168, 18432, 61, 128, 128)),  # the rest is transformers' default
}


def model_config(name):
    return AutoConfig.for_model(**SHAPES[name][1])


def make_shape(folder, name):
    model_config(name).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder
