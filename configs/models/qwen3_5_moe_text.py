"""The language model of Qwen3.5's mixtures of experts."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from _recurrent_layers import with_gated_delta_net

if TYPE_CHECKING:
    from train_grpo import ModelFamily


def describe(family: ModelFamily) -> ModelFamily:
    return replace(
        with_gated_delta_net(family),
        engine_needs_multimodal=True,
        lora_targets=("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj"),
        to_checkpoint_names=lambda model, tensors: tensors,  # its experts are published fused
    )
