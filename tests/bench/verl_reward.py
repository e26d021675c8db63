"""The workload's reward for verl, whose plain reward functions get text and no token ids."""

from verl.experimental.reward_loop.reward_manager.base import RewardManagerBase
from workload import length_parity


class LengthParity(RewardManagerBase):
    def __init__(self, config, tokenizer, compute_score, **_):
        super().__init__(config, tokenizer, compute_score)

    async def run_single(self, data):
        (reward,) = length_parity(data.batch["responses"])  # one sample, so not padded
        return {"reward_score": reward, "reward_extra_info": {}}
