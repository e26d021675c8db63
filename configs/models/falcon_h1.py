"""Falcon-H1, whose every layer has both attention and Mamba-2."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from _recurrent_layers import with_mamba

if TYPE_CHECKING:
    from train_grpo import ModelFamily


def describe(family: ModelFamily) -> ModelFamily:
    config = family.config
    sizes = config.mamba_n_heads, config.mamba_d_head, config.mamba_n_groups, config.mamba_d_state, config.mamba_d_conv
    return replace(with_mamba(family, *sizes), logit_scale=config.lm_head_multiplier)
