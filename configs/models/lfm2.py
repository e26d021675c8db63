"""LFM2."""

from __future__ import annotations

from typing import TYPE_CHECKING

from _recurrent_layers import with_convolutions

if TYPE_CHECKING:
    from train_grpo import ModelFamily


def describe(family: ModelFamily) -> ModelFamily:
    return with_convolutions(family)
