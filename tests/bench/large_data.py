"""Time the start of a run on large data, and of its restart, up to where the weights would be loaded.

    python tests/bench/large_data.py HuggingFaceTB/SmolLM2-135M-Instruct gsm8k/train.jsonl /tmp/large --rows 2000000

Each row is a question of the given JSONL with a number of its own, and an answer for the `math` reward to check.
"""

import argparse
import itertools
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))


def write_rows(questions, path, count):
    texts = [json.loads(line)["question"] for line in Path(questions).read_bytes().splitlines() if line]
    with path.open("w") as file:
        for number, text in zip(range(count), itertools.cycle(texts)):
            print(json.dumps({"prompt": f"Problem {number}. {text}", "answer": str(number % 997)}), file=file)


def start(options):
    import train_grpo

    settings = [f"model.name={options.model}", f"data.train={options.folder / 'rows.jsonl'}", *options.set]
    config = train_grpo.load_config(None, settings)
    cache = options.folder / "prompt_cache"
    inputs = train_grpo.Inputs(config, train_grpo.Layout(1), print, lambda make: make(), cache_folder=cache)
    lengths = [len(inputs._training_prompt("train", position).token_ids) for position in range(1000)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"1,000 prompts drawn, of {sum(lengths) / len(lengths):.0f} tokens on average. Peak memory {peak:.2f} GiB.")


def main(options):
    options.folder.mkdir(parents=True)
    write_rows(options.questions, options.folder / "rows.jsonl", options.rows)
    for title in ("First start", "Restart"):
        began = time.perf_counter()
        subprocess.run([sys.executable, *sys.argv, "--start"], check=True)
        print(f"{title}: {time.perf_counter() - began:.1f} s, imports included", flush=True)
    size = sum(path.stat().st_size for path in (options.folder / "prompt_cache").rglob("*.*"))
    print(f"Data {(options.folder / 'rows.jsonl').stat().st_size / 2**30:.2f} GiB, cache {size / 2**30:.2f} GiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("questions", help="JSONL with a `question` in each row")
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="overrides")
    parser.add_argument("--start", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    (start if options.start else main)(options)
