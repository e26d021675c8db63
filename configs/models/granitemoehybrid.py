"""Granite 4.0."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from _recurrent_layers import with_mamba

if TYPE_CHECKING:
    from train_grpo import ModelFamily


def describe(family: ModelFamily) -> ModelFamily:
    if "linear_attention" not in family.layer_types:  # its models without an H in their names
        return replace(family, packs=True)
    config = family.config
    sizes = config.mamba_n_heads, config.mamba_d_head, config.mamba_n_groups, config.mamba_d_state, config.mamba_d_conv
    if family.experts:
        family = replace(family, lora_targets=("q_proj", "k_proj", "v_proj", "o_proj", "in_proj", "out_proj"))
    return with_mamba(family, *sizes)
