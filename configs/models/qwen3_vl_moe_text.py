"""The language model of Qwen3-VL's mixtures of experts."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from _language_model_alone import within_multimodal

import train_grpo

if TYPE_CHECKING:
    from torch import Tensor

    from train_grpo import ModelFamily


def with_transposed_experts(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """As they are published. vLLM 0.26 takes either layout, and later releases only this one."""
    return {name: tensor.mT if ".experts." in name else tensor}


def describe(family: ModelFamily) -> ModelFamily:
    family = within_multimodal(family)
    return replace(family, to_engine=with_transposed_experts) if train_grpo._has_newer_vllm() else family
