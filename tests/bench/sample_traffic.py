"""What a step's samples cost each rank on their way from the engines into packs, with the same work for each rank.

    torchrun --nproc-per-node 8 tests/bench/sample_traffic.py FOLDER

It needs no GPU and no model. The samples are random, and take the step's own path: summaries, advantages, the samples
file, packs and metrics. It prints the largest figures of any rank as JSON.
"""

import argparse
import json
import re
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parents[1]), str(HERE.parent / "support")]
from counting import Collectives  # noqa: E402
from samples import make_group  # noqa: E402

import train_grpo  # noqa: E402

GROUP_SIZE, PROMPT_TOKENS, MIB = 8, 256, 1 << 20


def resident_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def generated(ranks, groups, tokens):
    own = []
    for number in range(ranks.rank, groups * ranks.size, ranks.size):
        own += make_group(number, PROMPT_TOKENS, [tokens - PROMPT_TOKENS] * GROUP_SIZE)
    for sample in own:
        sample.token_ids = sample.token_ids.astype("int32")  # as a run has them
        sample.completion, sample.reward = f"{sample.index:4}" * sample.length, float(sample.index)
    return own


def step(run, ranks, options, groups):
    own = generated(ranks, groups, options.tokens)
    everyone = ranks._gather_lists(own) if options.whole else train_grpo._share_summaries(own, ranks)
    samples = [sample for group in train_grpo.by_group(everyone) for sample in group]
    train_grpo._assign_advantages(samples, run.config, ranks)
    train_grpo._log_samples(run, ranks, 1, samples)
    plan = train_grpo.MemoryPlan(32768, False, False, False, 0, 0, options.tokens)
    files = SimpleNamespace(_family=SimpleNamespace(prompt_copies_per_token=8))
    policy = SimpleNamespace(ranks=ranks, plan=plan, files=files, packed=True, share_prompts=True)
    packs = train_grpo.Policy.make_packs(policy, samples)
    assert (
        sum(ranks.gather(sum(len(pack.rows) for pack in packs)))
        == train_grpo.rollout_metrics(samples)["completion_tokens"]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="a new one, for the samples file")
    parser.add_argument("--groups", type=int, default=16, help=f"of {GROUP_SIZE} samples, for each rank")
    parser.add_argument("--tokens", type=int, default=16384, help="of a sample")
    parser.add_argument("--whole", action="store_true", help="send all samples to all ranks, as Trainer.roll_out does")
    options = parser.parse_args()
    settings = ["model.name=un/used", "data.train=unused", f"output_dir={options.folder}", "logger.verbose=true"]
    run, ranks = train_grpo.Run(train_grpo.load_config(None, settings)), train_grpo.Ranks()
    with Collectives([ranks.host_group]):
        step(run, ranks, options, groups=1)  # which loads the code
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began = resident_bytes("VmRSS"), time.process_time()
    with Collectives([ranks.host_group]) as counter:
        step(run, ranks, options, options.groups)
    figures = {
        "received MiB": counter.delivered / MIB,
        "of which from other ranks": counter.bytes["host"] / MIB,
        "peak MiB": (resident_bytes("VmHWM") - before) / MIB,
        "CPU seconds": time.process_time() - began,
    }
    everyone = ranks.gather(figures)
    if ranks.first:
        print(json.dumps({name: round(max(own[name] for own in everyone), 2) for name in figures}), flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
