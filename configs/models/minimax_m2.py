"""MiniMax-M2."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from train_grpo import ModelFamily


def describe(family: ModelFamily) -> ModelFamily:
    return replace(family, needs_gpu=True, engine_loads_in_place=True)  # vLLM's reload fails at its norms' loader
