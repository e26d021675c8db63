"""A tiny config for any family: transformers' default one, with every size that we can name made small."""

from tiny import BOS, EOS
from transformers import AutoConfig

LAYERS = 4
# Each replaces a key of that name that the default config sets.
SIZES = {
    300: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len model_max_length",
    192: "intermediate_size ffn_dim ffn_hidden_size n_inner intermediate_size_mlp dense_intermediate_size",
    128: "hidden_size n_embd d_model word_embed_proj_dim attention_chunk_size",
    64: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        q_lora_rank moe_shared_expert_intermediate_size""",
    32: """head_dim kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim
        mamba_head_dim mamba_d_head swa_head_dim query_pre_attn_scalar index_head_dim linear_head_dim""",
    16: """rotary_dim ssm_state_size mamba_d_state state_size chunk_size mamba_chunk_size laurel_rank
        hidden_size_per_layer_input""",
    8: "sliding_window mamba_n_heads mamba_num_heads n_mamba_heads",
    4: """num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads num_heads num_experts
        num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads""",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk linear_num_key_heads",
    1: "n_group topk_group first_k_dense_replace num_dense_layers n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
}
SIZE_OF = {key: size for size, keys in SIZES.items() for key in keys.split()}
TOWER_SIZES = dict.fromkeys(["hidden_size", "intermediate_size", "embed_dim", "mlp_dim"], 32)
TOWER_SIZES |= dict.fromkeys(["num_hidden_layers", "depth", "conf_num_hidden_layers"], 1)
TOWER_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_heads": 2, "head_dim": 16}
LATENT = {"num_key_value_heads": 4}
SIGMOID_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
LFM2 = {"layer_types": ["conv", "full_attention"] * 2, "conv_dim": 128, "block_dim": 128}
MAMBA = {"mamba_d_ssm": 256, "mamba_n_heads": 8, "mamba_d_head": 32}
# What the rule above misses: keys that published configs have and the default lacks, and sizes that depend on others.
CHANGES = {
    "deepseek_v2": {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "topk_method": "greedy"},
    "falcon": {"ffn_hidden_size": 512},
    "falcon_h1": MAMBA | {"lm_head_multiplier": 0.5, "head_dim": 32},
    "glm4_moe_lite": SIGMOID_ROUTER | {"first_k_dense_replace": 1, "mlp_layer_types": ["dense", *["sparse"] * 3]},
    "hunyuan_v1_dense": {"use_qk_norm": True},
    "hunyuan_v1_moe": {"use_qk_norm": True, "use_mixed_mlp_moe": 1, "num_shared_expert": 1}
    | {"moe_intermediate_size": 192},
    "hy_v3": {"expert_hidden_dim": 64, "first_k_dense_replace": 1, "mlp_layer_types": ["dense", *["sparse"] * 3]},
    "hyperclovax": {"logits_scaling": 0.5},
    "kimi_linear": {"mla_use_nope": True},
    "lfm2": LFM2 | {"block_ff_dim": 192},
    "lfm2_moe": LFM2,
    "llama4_text": {"num_experts_per_tok": 1, "moe_layers": [0, 1, 2, 3]},
    "mimo_v2_flash": SIGMOID_ROUTER
    | {"hybrid_layer_pattern": [0, 1, 0, 1], "moe_layer_freq": [0, 1, 0, 1], "layernorm_epsilon": 1e-5}
    | {"head_dim": 96, "v_head_dim": 96, "swa_head_dim": 96, "swa_v_head_dim": 96, "sliding_window_size": 8}
    | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "add_swa_attention_sink_bias": True}
    | {"partial_rotary_factor": 0.334, "rope_theta": 5e6, "swa_rope_theta": 1e4},
    "minicpm3": {"dim_model_base": 32, "scale_emb": 2},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "phi": {"intermediate_size": 512},
}
# Where the default config of a multimodal family is of no use.
AS_PUBLISHED = {
    "granite4_vision": {"text_config": {"model_type": "granite"}, "downsample_rate": "4/8", "deepstack_layer_map": []},
}


def shrunk_text(settings):
    small = {key: SIZE_OF[key] for key, value in settings.items() if key in SIZE_OF and value}
    depth = settings.get("num_hidden_layers")
    for key, value in settings.items():
        if isinstance(value, list) and len(value) == depth and key not in small:  # an entry for each layer
            kinds = list(dict.fromkeys(value))
            small[key] = [kinds[layer % len(kinds)] for layer in range(LAYERS)]
    if settings.get("num_key_value_heads", 0) in (None, settings.get("num_attention_heads")):
        small["num_key_value_heads"] = 4
    if "head_dim" in settings:
        small["head_dim"] = 32
    if "kv_lora_rank" in settings:
        small |= LATENT
    small |= {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS, "initializer_range": 0.08}
    derived = ("qk_head_dim", "per_layer_config", "hybrid_layer_ids", "transformers_version")
    return {key: value for key, value in settings.items() if key not in derived} | small


def tiny_config(model_type, architecture):
    default = AutoConfig.for_model(model_type, **AS_PUBLISHED.get(model_type, {}))
    settings = default.to_diff_dict() | {"architectures": [architecture]}
    if default.get_text_config() is default:
        return shrunk_text(settings) | CHANGES.get(model_type, {})
    for key in default.sub_configs:
        if (part := getattr(default, key)) and key != "text_config":
            settings[key] = part.to_dict() | {name: size for name, size in TOWER_SIZES.items() if name in vars(part)}
    text = default.get_text_config()
    settings["text_config"] = shrunk_text(text.to_diff_dict()) | CHANGES.get(text.model_type, {})
    settings["text_config"]["model_type"] = text.model_type
    return settings
