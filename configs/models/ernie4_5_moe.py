"""ERNIE 4.5's mixtures of experts."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from train_grpo import ModelFamily


def describe(family: ModelFamily) -> ModelFamily:
    return replace(family, needs_gpu=True)  # on a CPU, vLLM ignores the router's bias
