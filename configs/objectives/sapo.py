"""SAPO's loss, as an example of loss.function. A smooth gate on the ratio takes the place of clipping.

loss: {function: {name: "configs/objectives/sapo.py:loss", whole_sequences: false, skip_zero_advantages: true}}
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:  # an import at run time would load the script a second time
    from train_grpo import LossInputs


def loss(inputs: LossInputs, positive: float = 1.0, negative: float = 1.05) -> tuple[Tensor, dict[str, Tensor]]:
    """`positive` and `negative` are the gate's steepness, by the sign of the advantage."""
    ratio = (inputs.logprobs - inputs.previous).clamp(max=20).exp()
    steepness = torch.where(inputs.advantages > 0, positive, negative)
    gate = torch.sigmoid(steepness * (ratio - 1))
    return -inputs.advantages * gate * 4 / steepness, {"gate_slope": 4 * gate * (1 - gate)}
