"""The language model of Ministral 3, and of the other Mistral 3 models that have its model_type."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from train_grpo import ModelFamily


def adapt_engine_config(config: PreTrainedConfig) -> None:
    """vLLM knows these two scales of attention only by the names that Mistral's own format has for them."""
    rope = config.rope_parameters
    if beta := rope.get("llama_4_scaling_beta"):
        period = rope["original_max_position_embeddings"]
        config.llama_4_scaling = {"beta": beta, "original_max_position_embeddings": period}
    if rope["rope_type"] == "yarn":
        _, factor = ROPE_INIT_FUNCTIONS["yarn"](config, "cpu")
        rope |= {"apply_yarn_scaling": False, "attn_factor": factor}


def describe(family: ModelFamily) -> ModelFamily:
    return replace(family, adapt_engine_config=adapt_engine_config)
