"""The language model of Qwen3-VL's mixtures of experts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from _language_model_alone import within_multimodal

if TYPE_CHECKING:
    from train_grpo import ModelFamily


def describe(family: ModelFamily) -> ModelFamily:
    return within_multimodal(family)
