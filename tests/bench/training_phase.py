"""Time and profile forward and backward over a step of the reference workload, without an engine.

    python tests/bench/make_model.py /tmp/bench-model
    python tests/bench/training_phase.py /tmp/bench-model gsm8k/train.jsonl packing.tokens=16384

The completions are random tokens with geometric lengths. Further arguments are overrides for the trainer.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import train_grpo

PROMPTS, GROUP, MEAN_LENGTH, LONGEST = 32, 16, 512, 2048
WARM_UP_PACKS = PROFILED_PACKS = 3


def load(model, data, overrides):
    """The config, a policy, and a step's samples."""
    settings = [f"model.name={model}", f"data.train={data}", "data.prompt_key=question"]
    settings.append(f"rewards={Path(__file__).with_name('workload.py')}:length_parity")
    config = train_grpo.load_config(None, [*settings, f"generation.max_new_tokens={LONGEST}", *overrides])
    ranks, layout = train_grpo.Ranks(), train_grpo.Layout.of(config.vllm, 1)
    inputs = train_grpo.Inputs(config, layout, print, ranks.from_first, True)
    setup = train_grpo._ModelSetup(config, inputs.files, layout, ranks.gpu, True)
    print(plan := train_grpo._plan_memory(setup.budget, ranks, inputs.max_length))
    random, samples = np.random.default_rng(0), []
    for number, prompt in enumerate(inputs.prompts[:PROMPTS]):
        for index in range(GROUP):
            sample = train_grpo.Sample.start(prompt, number, index)
            length = min(random.geometric(1 / MEAN_LENGTH), LONGEST)
            sample.extend(random.integers(1, len(inputs.files.tokenizer), length), np.zeros(length), version=0)
            sample.advantage = random.normal()
            samples.append(sample)
    return config, setup.load_policy(plan, ranks, None), samples


def seconds_of(config, policy, samples, packs=None):
    start = time.perf_counter()
    for pack in policy.make_packs(samples)[:packs]:
        policy.accumulate(pack, config.loss, sum(sample.length for sample in samples))
    if policy.ranks.gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def kernel_seconds(config, policy, samples):
    """By the name of each GPU kernel, over the first few packs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds_of(config, policy, samples, PROFILED_PACKS)
    return {event.key: event.self_device_time_total / 1e6 for event in profile.key_averages()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the folder that make_model.py wrote")
    parser.add_argument("data", help="JSONL with a `question` in each row")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    options = parser.parse_args()
    work = _, _, samples = load(options.model, options.data, options.overrides)
    seconds_of(*work, WARM_UP_PACKS)
    seconds, tokens = seconds_of(*work), sum(sample.length for sample in samples)
    print(f"{tokens:,} completion tokens in {seconds:.2f} s: {tokens / seconds:,.0f} tokens/s")
    kernels = kernel_seconds(*work) if torch.cuda.is_available() else {}
    for name in sorted(kernels, key=kernels.get, reverse=True)[:30]:
        print(f"{kernels[name] / sum(kernels.values()):6.1%}  {name[:100]}")


if __name__ == "__main__":
    main()
