"""Makes a float16 gradient overflow."""

from collections import Counter


def plant_overflows(trainer, counts):
    """`counts` says how many attempts at an update fail, by its number from 1. Only the last rank overflows."""
    policy, step = trainer.policy, trainer.policy.step
    left = Counter({int(update): count for update, count in counts.items()})

    def overflow(_, __, hidden):
        if hidden.requires_grad and left[policy.version + 1] > 0 and trainer.ranks.rank == trainer.ranks.size - 1:
            hidden.register_hook(lambda gradient: gradient * 1e4 * 1e4 * 1e4)

    def counting_step(lr):
        left[policy.version + 1] -= 1
        return step(lr)

    policy.lm.model.norm.register_forward_hook(overflow)
    policy.step = counting_step
