"""Tiny random models with a real tokenizer, made on the spot."""

import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

BOS, EOS, END_OF_TURN = 0, 1, 2
SPECIAL = ["<bos>", "<eos>", "<end>", "<think>", "</think>"]
# The checkpoint ends at many tokens, so that completions of a random model differ in length.
STOP_IDS = [EOS, END_OF_TURN, *range(240, 261)]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% if thinking %}<think>\n{% endif %}{% endif %}"
)
COMMON = {
    "vocab_size": 300,  # beyond the tokenizer's 261, and no multiple of the 64 that vLLM pads to
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "attention_dropout": 0.5,
    "initializer_range": 0.08,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 48}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64, "attention_multiplier": 0.2}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32}
GROUPED_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
GROUPED_EXPERTS |= {"moe_intermediate_size": 64, "first_k_dense_replace": 1}
GROUPED_EXPERTS |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # vLLM reads these two
ARCHITECTURES = {
    "llama": {"model_type": "llama", "tie_word_embeddings": False},
    "llama-tied": {"model_type": "llama", "tie_word_embeddings": True},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": False},
    "gemma2": {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **WINDOWED},
    "gemma3": {"model_type": "gemma3_text", **WINDOWED},
    "granite": {"model_type": "granite", "logits_scaling": 2.0, "attention_multiplier": 0.1},
    "phi": {"model_type": "phi", "num_key_value_heads": 4, "intermediate_size": 512},  # its head has a bias
    "qwen3-moe": {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "granite-moe": {"model_type": "granitemoe", "tie_word_embeddings": True, **EXPERTS},
    "olmoe": {"model_type": "olmoe", "num_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    "mixtral": {"model_type": "mixtral", **EXPERTS},
    "deepseek-v3": {"model_type": "deepseek_v3", **LATENT, **GROUPED_EXPERTS},
}


def make_tokenizer(template=TEMPLATE):
    words = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", pad_token="<eos>", chat_template=template
    )


def make_model(folder, architecture="llama", template=TEMPLATE, **changes):
    torch.manual_seed(0)
    changes = {key: list(value) if isinstance(value, tuple) else value for key, value in changes.items()}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**COMMON | ARCHITECTURES[architecture] | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start as constants, which would hide a mix-up
                parameter += 0.1 * torch.randn_like(parameter)
            if architecture.startswith("gemma") and parameter is model.model.embed_tokens.weight:
                parameter *= 0.5
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer += 0.2 * torch.randn_like(buffer)
    # Sampling defaults that a run must ignore.
    model.generation_config = GenerationConfig(eos_token_id=STOP_IDS, do_sample=True, top_k=2, repetition_penalty=2.0)
    model.save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder


def make_endless_model(folder, **changes):
    """With a small top-k it never ends a completion, since the logits of its end tokens are 0."""
    weights = load_file(make_model(folder, **changes) / "model.safetensors")
    weights["lm_head.weight"][STOP_IDS] = 0
    save_file(weights, folder / "model.safetensors")
    return folder


def make_adapter(base, folder, **settings):
    import peft

    torch.manual_seed(1)
    settings = {"r": 2, "lora_alpha": 1, "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False} | settings
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(**settings)).save_pretrained(folder)
    return folder


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def make_questions(path, count=12):
    rows = [{"prompt": f"What is {n} + {n * n}?" + " Well?" * (n % 4), "answer": n + n * n} for n in range(count)]
    return write_jsonl(path, rows)
