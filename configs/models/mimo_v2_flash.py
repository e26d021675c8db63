"""MiMo-V2-Flash."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from train_grpo import ModelFamily


def describe(family: ModelFamily) -> ModelFamily:
    return replace(family, engine_loads_in_place=True)  # a layer-wise reload loses its attention sinks
