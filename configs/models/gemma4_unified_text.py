"""The language model of Gemma 4 without a vision tower."""

from __future__ import annotations

from typing import TYPE_CHECKING

import gemma4_text

if TYPE_CHECKING:
    from train_grpo import ModelFamily


def describe(family: ModelFamily) -> ModelFamily:
    return gemma4_text.describe(family)
