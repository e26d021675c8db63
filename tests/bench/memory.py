"""Train on one GPU with default memory settings, and set the dry run's estimate beside what was measured.

    python tests/bench/make_model.py /tmp/7b --shape qwen2.5-7b
    python tests/bench/memory.py /tmp/7b /tmp/7b-run generation.max_new_tokens=1024

Further arguments are overrides for the trainer.
"""

import argparse
import contextlib
import io
import json
import os
import random
import re
import string
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))
import train_grpo  # noqa: E402

TEMPLATE_TOKENS = len("user: \nassistant: ")  # of make_model.py's tokenizer


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the folder that make_model.py wrote")
    parser.add_argument("output", type=Path, help="the run's folder")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    options = parser.parse_intermixed_args()
    options.output.mkdir(parents=True, exist_ok=True)
    letters, data = random.Random(0), options.output / "prompts.jsonl"
    prompts = (
        "".join(letters.choices(string.ascii_letters, k=options.prompt_tokens - TEMPLATE_TOKENS)) for _ in range(256)
    )
    data.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    settings = [f"model.name={options.model}", f"output_dir={options.output}", f"data.train={data}"]
    settings += [f"rewards={HERE}/workload.py:token_parity", "optimizer.lr=1e-12", "grpo.max_num_steps=4"]
    settings += ["checkpoint.save_period=null", *options.overrides]

    with contextlib.redirect_stdout(io.StringIO()) as report:
        train_grpo.main([*settings, "--dry-run"])
    print(report.getvalue()[report.getvalue().index("Model:") :], flush=True)
    estimate = float(re.search(r"peak +([\d.]+)", report.getvalue())[1])
    with open(os.dup(1), "w") as console:  # the trainer diverts stdout
        train_grpo.main(settings)
        steps = train_grpo.read_metrics(options.output / "metrics.jsonl").values()
        for step in steps:
            figures = [f"{key[7:-4]} {value:.2f}" for key, value in step.items() if key.startswith("memory/")]
            longest = options.prompt_tokens + step["train/max_completion_length"]
            print(f"step {step['step']}: longest sample {longest}, GiB:", *figures, sep="  ", file=console)
        peak = max(step.get("memory/peak_gib", 0) for step in steps)
        print(f"peak: estimated {estimate:.1f} GiB, measured {peak:.1f} GiB", file=console)


if __name__ == "__main__":
    main()
