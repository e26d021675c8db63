"""Advantages by rank, as an example of grpo.advantage_function. The scale of a source's rewards then does not matter.

grpo: {advantage_function: "configs/objectives/ranks.py:advantages"}
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # an import at run time would load the script a second time
    from train_grpo import Sample


def advantages(rewards: list[np.ndarray], samples: list[list[Sample]]) -> list[np.ndarray]:
    """The share of its group that a sample beats, minus the share that beats it."""
    return [np.sign(group[:, None] - group[None, :]).mean(1) for group in rewards]
