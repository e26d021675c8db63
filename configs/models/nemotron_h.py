"""Nemotron-H, and the Nemotron Nano models that are built on it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from _recurrent_layers import with_mamba

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from train_grpo import ModelFamily


def describe(family: ModelFamily) -> ModelFamily:
    config = family.config
    sizes = config.mamba_num_heads, config.mamba_head_dim, config.n_groups, config.ssm_state_size, config.conv_kernel
    packed = with_mamba(family, *sizes)

    def prepare(model: PreTrainedModel) -> None:
        assert packed.prepare
        packed.prepare(model)
        for module in model.modules():
            if hasattr(module, "time_step_limit"):  # transformers raises small time steps, and vLLM does not
                module.time_step_limit = (0.0, math.inf)

    targets = ("q_proj", "k_proj", "v_proj", "o_proj", "in_proj")  # peft refuses this family's out_proj
    family = replace(packed, prepare=prepare, has_dense_layers="mlp" in family.layer_types, lora_targets=targets)
    if "moe" in family.layer_types:
        return family
    family = replace(family, lora_targets=(*targets, "up_proj", "down_proj"))
    return replace(family, experts=0, experts_per_token=0, shared_experts=0, expert_width=family.dense_width)
