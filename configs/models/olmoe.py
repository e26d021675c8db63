"""OLMoE. The trainer loads this file for every model whose config.json has the model_type "olmoe"."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # an import at run time would load the script a second time
    from train_grpo import ModelFamily


def describe(family: ModelFamily) -> ModelFamily:
    """Name the router's formula and the order of its results, which routing replay needs."""
    return replace(family, router=("softmax", ("logits", "weights", "experts")))
