"""Apertus."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from train_grpo import Config, ModelFamily


def refusal(config: Config, ranks: int) -> str | None:
    if config.model.dtype in ("float16", "float32"):
        return "vLLM holds the weights of its activation in bfloat16. Set model.dtype=bfloat16."
    return None


def describe(family: ModelFamily) -> ModelFamily:
    return replace(family, refusal=refusal)
