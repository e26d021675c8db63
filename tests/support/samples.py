"""Samples made without an engine."""

import numpy as np

from train_grpo import Prompt, Sample


def make_group(number, prompt_length, completion_lengths, content="question", **columns):
    random = np.random.default_rng(number)
    prompt = Prompt("rows.jsonl", number + 1, content, str(content), random.integers(5, 200, prompt_length), columns)
    group = [Sample.start(prompt, number, index) for index in range(len(completion_lengths))]
    for sample, length in zip(group, completion_lengths, strict=True):
        sample.extend(random.integers(5, 200, length), -random.random(length), version=0)
        sample.completion, sample.finish_reason = f"text {sample.index}", "stop"
        sample.advantage = float(random.normal())
    return group
