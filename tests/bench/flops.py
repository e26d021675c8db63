"""The work that a step's training needs: no recomputation, no padding, and each group's prompt once."""

import json
from collections import defaultdict

H100_FLOPS = 989e12  # dense bfloat16


def model_flops(config, groups):
    """`groups` holds (prompt length, completion lengths). A forward and backward pass is 6 for each weight."""
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    queries, keys = head * config.num_attention_heads, head * config.num_key_value_heads
    experts = getattr(config, "num_experts_per_tok", 0)
    width = experts * config.moe_intermediate_size if experts else config.intermediate_size
    layer = config.hidden_size * (2 * queries + 2 * keys + 3 * width)
    total = 0
    for prompt, completions in groups:
        ends = [prompt + length - 1 for length in completions]  # a sample's last token predicts nothing
        tokens = prompt + sum(end - prompt for end in ends)
        pairs = (prompt**2 + prompt + sum(end**2 + end - prompt**2 - prompt for end in ends)) // 2
        total += config.num_hidden_layers * (6 * layer * tokens + 12 * queries * pairs)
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
