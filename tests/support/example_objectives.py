"""Advantage functions and losses that tests load by path."""

import numpy as np
import torch


def above_the_shortest(rewards, samples, scale=1.0):
    baselines = [min(group, key=lambda sample: sample.length).outcome.reward for group in samples]
    return [scale * (group - baseline) for group, baseline in zip(rewards, baselines, strict=True)]


def flat(rewards, samples):
    return np.concatenate(rewards)


def ragged(rewards, samples):
    return [group[1:] for group in rewards]


def undefined_on_ties(rewards, samples):
    return [np.where(group.std() > 0, group, np.nan) for group in rewards]


def raising(rewards, samples):
    return rewards[99]


def meddling(rewards, samples):
    samples[0][0].outcome.reward = 99
    return torch.zeros(len(rewards), len(rewards[0]))


def pooled(inputs):
    """It combines a sample's tokens, and has a gradient without an advantage."""
    ratio = inputs.sequence_mean(inputs.logprobs - inputs.previous).exp()
    losses = -inputs.advantages * ratio + 0.2 * (inputs.logprobs - inputs.reference).square() + 0.1 * inputs.entropies
    return losses, {"spread": inputs.entropies}


def reinforce(inputs):
    return -inputs.advantages * inputs.logprobs


def averaged(inputs):
    return reinforce(inputs).mean()


def detached(inputs):
    return -inputs.advantages * inputs.previous


def with_a_number(inputs):
    return reinforce(inputs), {"count": 3}
