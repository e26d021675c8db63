"""The work that a step's training needs: no recomputation, no padding, and each group's prompt once."""

import json
from collections import defaultdict

H100_FLOPS = 989e12  # dense bfloat16


def delta_net_work(config):
    """A token's multiplications in a Gated DeltaNet layer: its projections, and three with the recurrent state."""
    heads = config.linear_num_value_heads
    keys, values = config.linear_num_key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim
    return config.hidden_size * (2 * keys + 3 * values + 2 * heads) + 3 * config.linear_key_head_dim * values


def model_flops(config, groups):
    """`groups` holds (prompt length, completion lengths). A forward and backward pass is 6 for each weight."""
    config = config.get_text_config()
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    queries, keys = head * config.num_attention_heads, head * config.num_key_value_heads
    experts = getattr(config, "num_experts_per_tok", 0)
    width = experts * config.moe_intermediate_size if experts else config.intermediate_size
    recurrent = (getattr(config, "layer_types", None) or []).count("linear_attention")
    attending = config.num_hidden_layers - recurrent
    gates = queries if config.model_type.startswith("qwen3_5") else 0
    work = config.hidden_size * (attending * (2 * queries + gates + 2 * keys) + config.num_hidden_layers * 3 * width)
    if recurrent:
        work += recurrent * delta_net_work(config)
    total = 0
    for prompt, completions in groups:
        ends = [prompt + length - 1 for length in completions]  # a sample's last token predicts nothing
        tokens = prompt + sum(end - prompt for end in ends)
        pairs = (prompt**2 + prompt + sum(end**2 + end - prompt**2 - prompt for end in ends)) // 2
        total += 6 * work * tokens + 12 * attending * queries * pairs
        total += 6 * config.vocab_size * config.hidden_size * sum(completions)
    return total


def trained_groups(samples_file, tokenizer):
    groups = defaultdict(list)
    for sample in map(json.loads, samples_file.read_bytes().splitlines()):
        if sample["advantage"]:
            groups[sample["group"], sample["prompt"]].append(len(sample["completion_ids"]))
    return [
        (
            len(
                tokenizer.apply_chat_template(
                    [{"role": "user", "content": text}], add_generation_prompt=True, return_dict=False
                )
            ),
            lengths,
        )
        for (_, text), lengths in groups.items()
    ]
