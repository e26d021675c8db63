"""Qwen3-Next."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from _recurrent_layers import with_gated_delta_net

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from train_grpo import ModelFamily


def describe(family: ModelFamily) -> ModelFamily:
    def adapt_engine_config(config: PreTrainedConfig) -> None:
        config.layer_types = list(family.layer_types)  # vLLM's config class ignores full_attention_interval

    return replace(with_gated_delta_net(family), adapt_engine_config=adapt_engine_config)
