"""Run this trainer and then TRL on one GPU and one workload, and compare their warm steps.

    python tests/bench/make_model.py /tmp/bench-model
    python tests/bench/compare.py /tmp/bench-model gsm8k/train.jsonl

This trainer gets the workload and no other setting. Needs tests/bench/requirements.txt.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from workload import LEARNING_RATE

HERE = Path(__file__).resolve().parent
PHASES = ("sync", "generate", "train", "step")


def our_command(options, folder):
    settings = {
        "output_dir": folder,
        "model.name": options.model,
        "data.train": options.data,
        "data.prompt_key": "question",
        "data.shuffle": False,
        "rewards": HERE / "workload.py:length_parity",
        "grpo.num_prompts_per_step": options.prompts,
        "grpo.num_generations_per_prompt": options.group,
        "grpo.max_num_steps": options.steps,
        "generation.max_new_tokens": options.max_new_tokens,
        "optimizer.lr": LEARNING_RATE,
        "checkpoint.save_period": "null",
    }
    return [HERE.parents[1] / "train_grpo.py", *(f"{key}={value}" for key, value in settings.items()), *options.set]


def trl_command(options, folder):
    return [HERE / "trl_peer.py", json.dumps(vars(options) | {"folder": str(folder)})]


def measure(command, folder):
    folder.mkdir(parents=True)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    with (folder / "console.log").open("w") as log:
        if subprocess.run([*launcher, *command], stdout=log, stderr=subprocess.STDOUT).returncode:
            sys.exit(f"{Path(log.name).read_text()[-3000:]}\nThe run failed; see {log.name}")
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def summarise(steps):
    """Means over the steps after the first, which compiles."""
    warm = steps[1:]
    summary = {phase: fmean(step[f"time/{phase}"] for step in warm) for phase in PHASES}
    summary["tokens"] = fmean(step["train/completion_tokens"] for step in warm)
    summary["peak GiB"] = max(step.get("memory/peak_gib", 0) for step in steps)
    return summary | {"tokens/s": summary["tokens"] / summary["step"]}


def main():
    trainers = {"train_grpo": our_command, "trl": trl_command}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the folder that make_model.py wrote")
    parser.add_argument("data", help="JSONL with a `question` in each row")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--group", type=int, default=16)
    parser.add_argument("--max-new-tokens", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=3, help="with the first, which is not counted")
    parser.add_argument("--only", choices=trainers)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="overrides for this trainer")
    parser.add_argument("--trl-micro-batch", type=int, default=16)
    parser.add_argument("--trl-settings", type=json.loads, default={}, help="GRPOConfig overrides, as JSON")
    parser.add_argument("--output", help="a new folder for both runs; by default a temporary one")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    output = Path(options.output or tempfile.mkdtemp(prefix="train-grpo-bench-"))
    print(f"Writing to {output}. Times are seconds per warm step.", flush=True)
    speeds = {}
    for name in [options.only] if options.only else trainers:
        summary = summarise(measure(trainers[name](options, output / name), output / name))
        print(
            f"{name:<11}" + "  ".join(f"{key} {value:,.{0 if value > 999 else 2}f}" for key, value in summary.items()),
            flush=True,
        )
        speeds[name] = summary["tokens/s"]
    if not options.only:
        print(f"train_grpo / trl = {speeds['train_grpo'] / speeds['trl']:.2f}")


if __name__ == "__main__":
    main()
