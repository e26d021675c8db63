"""One long sample through the trainer at each context-parallel size: a rank's memory, and the gradient.

    python tests/bench/make_model.py /tmp/bench-model
    torchrun --nproc-per-node 2 tests/bench/long_sample.py /tmp/bench-model

The ranks share a card if there are too few. Further arguments are overrides for the trainer.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parents[1]), str(HERE.parent / "support")]
import oracle  # noqa: E402
import racing  # noqa: E402
import sharing  # noqa: E402
from samples import make_group  # noqa: E402

import train_grpo  # noqa: E402

PROMPT_TOKENS = 256


def measure(policy, config, tokens):
    """The most bytes that any rank allocates for a pass beyond what it held before, and in all. Also the gradient."""
    (sample,) = make_group(0, PROMPT_TOKENS, [tokens - PROMPT_TOKENS])
    (pack,) = policy.make_packs([sample])
    gpu = policy.ranks.gpu
    with policy._zero.summing():
        policy.accumulate(pack, config.loss, tokens)  # which compiles, gathers the weights and begins the sums
        if gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated() if gpu else 0
        policy.accumulate(pack, config.loss, tokens)
        peak = torch.cuda.max_memory_allocated() if gpu else 0
    gradient = racing.whole_gradient(policy)
    policy.step(lr=0)
    return *policy.ranks.maximum([peak - held, peak]), gradient


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the folder that make_model.py wrote")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    parser.add_argument("--tokens", type=int, default=65536)
    parser.add_argument("--sharded", action="store_true", help="gather each layer for each pass, as in a large model")
    options = parser.parse_intermixed_args()
    sharing.share_cards()
    settings = [f"model.name={options.model}", "data.train=unused", "model.activation_checkpointing=true"]
    config = train_grpo.load_config(
        None, [*settings, "loss.use_importance_sampling_correction=false", *options.overrides]
    )
    ranks = train_grpo.Ranks()
    layout = train_grpo.Layout.of(config.vllm, ranks.size)
    setup = train_grpo._ModelSetup(config, train_grpo.ModelFiles(config.model), layout, ranks.gpu)
    plan = setup.budget.plan(None, options.tokens)
    if options.sharded:
        plan = replace(plan, keep_gathered=False, reduces_once=False, overlaps=True)
    policy, unshared = setup.load_policy(plan, ranks), None
    measure(policy, config, 2 * PROMPT_TOKENS)  # the first update allocates state that then stays
    for size in setup.budget.context_parallel_sizes:
        policy.plan = replace(plan, context_parallel_size=size)
        for_the_pass, peak, gradient = measure(policy, config, options.tokens)
        parts = setup.budget.phases(policy.plan, options.tokens // size)["train"]
        estimate = sum(held for part, held in parts.items() if part not in ("runtime", "engine", "KV cache"))
        unshared = unshared or gradient
        if ranks.first:
            print(
                f"CP {size}: {for_the_pass / train_grpo.GIB:.2f} GiB for the pass, and a peak of "
                f"{peak / train_grpo.GIB:.2f} GiB (estimated {estimate / train_grpo.GIB:.2f}). "
                f"The gradient differs from that of CP 1 by {oracle.relative_error(gradient, unshared):.2g}.",
                flush=True,
            )
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
