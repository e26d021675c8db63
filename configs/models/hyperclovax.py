"""HyperCLOVA X."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from train_grpo import ModelFamily


def describe(family: ModelFamily) -> ModelFamily:
    return replace(family, logit_scale=family.config.logits_scaling)  # it multiplies, where Granite divides
