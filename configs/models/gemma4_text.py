"""The language model of Gemma 4."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

import train_grpo

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from train_grpo import ModelFamily


def turn_text(
    tokenizer: PreTrainedTokenizerBase, token_ids: Sequence[int], decode: Callable[[Sequence[int]], str]
) -> str:
    """A thought stands between <|channel>thought and <channel|>."""
    tags = dict(
        zip(tokenizer.convert_tokens_to_ids(["<|channel>", "<channel|>"]), ["<think>", "</think>"], strict=True)
    )
    runs = itertools.groupby(token_ids, tags.get)
    return "".join(tag or decode(list(tokens)) for tag, tokens in runs).replace("<think>thought\n", "<think>")


def adapt_engine_config(config: PreTrainedConfig) -> None:
    """vLLM reads the global layers' sizes from two published keys, which transformers turns into a config a layer."""
    last_layer = config.per_layer_config[-1]
    head_size, kv_heads = last_layer.head_dim, last_layer.num_key_value_heads
    config.per_layer_config = None
    config.architectures = ["Gemma4ForCausalLM"]  # also for the unified models, whose own class vLLM lacks
    config.global_head_dim, config.num_global_key_value_heads = head_size, kv_heads


def describe(family: ModelFamily) -> ModelFamily:
    config = family.config
    first_sharing_layer = family.layers - config.num_kv_shared_layers

    def layer_of(name: str) -> int:
        return int(re.findall(r"\d+", name)[0])

    def keys_serve_as_values(layer: int) -> bool:
        return config.attention_k_eq_v and family.layer_types[layer] == "full_attention"

    def to_engine(name: str, tensor: Tensor) -> dict[str, Tensor]:
        """A layer that takes an earlier one's keys and values has no weights for them, but vLLM's does."""
        tensors = {name: tensor}
        if ".q_" not in name or layer_of(name) < first_sharing_layer:
            return tensors
        layer = config.per_layer_config[layer_of(name)]
        if ".q_norm." in name:
            return tensors | {name.replace(".q_", ".k_"): torch.zeros_like(tensor)}
        unused = tensor.new_zeros(layer.num_key_value_heads * layer.head_dim, *tensor.shape[1:])
        letters = "k" if keys_serve_as_values(layer_of(name)) else "kv"
        return tensors | {name.replace(".q_", f".{letter}_"): unused for letter in letters}

    def in_engine(name: str, tensor: Tensor) -> dict[str, Tensor]:
        if ".k_proj." in name and keys_serve_as_values(layer_of(name)):
            return {name: tensor, name.replace(".k_", ".v_"): tensor}
        return {name: tensor}

    def in_older_engine(name: str, tensor: Tensor) -> dict[str, Tensor]:
        renamed = name.replace(".router.per_expert", ".moe.per_expert").replace(".experts.", ".moe.experts.")
        return in_engine(renamed, tensor)

    if family.experts:  # beside a dense layer, not in its place
        shared = -(-family.dense_width // family.expert_width)
        family = replace(family, has_dense_layers=True, shared_experts=shared)
    family = replace(family, in_engine=in_engine, turn_text=turn_text)
    if train_grpo._has_newer_vllm():  # which follows transformers' model
        return family
    return replace(family, adapt_engine_config=adapt_engine_config, to_engine=to_engine, in_engine=in_older_engine)
