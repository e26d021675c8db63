"""What the two trainers share."""

import time

LEARNING_RATE = 1e-12  # any real update would change the lengths, and so the work


def lora_settings(rank):
    return rank and {"r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear"}


def length_parity(completion_ids, seconds=0.0, **_):
    """Next to no group ties under this reward, so every sample is trained on. It waits `seconds` for each."""
    time.sleep(seconds * len(completion_ids))
    return [float(len(ids) % 2) for ids in completion_ids]


def token_parity(completion_ids, **_):
    """The same, for completions that may all reach the limit."""
    return [float(sum(ids) % 2) for ids in completion_ids]


def alternating(completion_ids, **_):
    """For answers so short that a group's are often all the same."""
    return [float(number % 2) for number in range(len(completion_ids))]
