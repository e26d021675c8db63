"""Run this trainer and then its peers on one GPU and one workload, and compare their warm steps.

    python tests/bench/make_model.py /tmp/bench-model
    python tests/bench/compare.py /tmp/bench-model gsm8k/train.jsonl --variant grpo.carry_over_steps=4

This trainer gets the workload and no other setting. Each --variant adds a row. Needs tests/bench/requirements.txt.
The peers are TRL and, with --verl-python, verl.
"""

import argparse
import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import psutil
from flops import H100_FLOPS, model_flops, trained_groups
from workload import LEARNING_RATE, lora_settings

HERE = Path(__file__).resolve().parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
PEERS = ("trl", "verl")
PHASES = ("sync", "generate", "train", "step")
CARRYING_STEPS = range(3, 11)  # that are counted: the first fills the engine, and the second lives off that


def our_command(options, folder, variant=()):
    settings = {
        "output_dir": folder,
        "model.name": options.model,
        "data.train": options.data,
        "data.prompt_key": "question",
        "data.shuffle": False,
        "rewards": HERE / "workload.py:length_parity",
        "grpo.num_prompts_per_step": options.prompts,
        "grpo.num_generations_per_prompt": options.group,
        "grpo.max_num_steps": 1000,  # it is ended from outside, since the last steps of a run carry nothing over
        "generation.max_new_tokens": options.max_new_tokens,
        "optimizer.lr": LEARNING_RATE,
        "checkpoint.save_period": "null",
        "model.lora": json.dumps(lora_settings(options.lora_rank)),
    }
    if options.images is not None:
        settings |= {"data.prompt_key": "prompt", "rewards": HERE / "workload.py:alternating"}
        settings["model.vision.processor_kwargs"] = json.dumps(options.images)
    overrides = (f"{key}={value}" for key, value in settings.items())
    return [*TORCHRUN, HERE.parents[1] / "train_grpo.py", *overrides, *options.set, *variant]


def peer_command(peer, options, folder):
    launcher = [options.verl_python] if peer == "verl" else TORCHRUN
    return [*launcher, HERE / f"{peer}_peer.py", json.dumps(vars(options) | {"folder": str(folder)})]


def counted_steps(options, command):
    carries = any(re.match(r"grpo\.carry_over_steps=[1-9]", str(part)) for part in command)
    return CARRYING_STEPS if carries else range(min(2, options.steps), options.steps + 1)  # the first compiles


def lengthen_prompts(data, tokens, path):
    """Run the questions together and cut them to one length. The model's tokenizer has a token for each byte."""
    questions = (json.loads(line)["question"] for line in Path(data).read_bytes().splitlines() if line)
    text = " ".join(questions).encode("ascii", "replace").decode()
    rows = [json.dumps({"question": text[at : at + tokens]}) for at in range(0, len(text) - tokens, tokens)]
    path.write_text("\n".join(rows) + "\n")
    return str(path)


def with_descendants(processes):
    """Those that still run, and all that they started."""
    family = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process not in family and process.is_running():
                family |= {process, *process.children(recursive=True)}
    return family


def end(processes):
    family = with_descendants(processes)
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(family, timeout=30)


def measure(command, folder, steps):
    """The metrics of a run's first steps."""

    def lines():
        return (folder / "metrics.jsonl").read_text().split("\n")[:-1]

    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").touch()
    with (folder / "console.log").open("w") as log:
        job = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        family = [job]
        try:
            while job.poll() is None and len(lines()) < steps:
                # Noted as they appear, since Ray's and vLLM's processes can outlive a parent that fails.
                family = with_descendants(sorted(family, key=lambda process: process != job))
                time.sleep(0.2)
        finally:
            end(family)
    if len(lines()) < steps:
        sys.exit(f"{Path(log.name).read_text()[-3000:]}\nThe run failed; see {log.name}")
    return [json.loads(line) for line in lines()[:steps]]


def summarise(steps, counted):
    warm = [step for step in steps if step["step"] in counted]
    summary = {phase: fmean(step[f"time/{phase}"] for step in warm) for phase in PHASES}
    summary["tokens"] = fmean(step.get("train/trained_tokens", step["train/completion_tokens"]) for step in warm)
    if "train/drawn_tokens" in warm[0]:  # fewer than were trained on would mean living off the earlier steps
        summary["drawn"] = fmean(step["train/drawn_tokens"] for step in warm)
    summary["peak GiB"] = max(step.get("memory/peak_gib", 0) for step in steps)
    return summary | {"tokens/s": summary["tokens"] / summary["step"]}


def utilisation(model, folder, counted, seconds):
    """Of an H100, in percent, where a step's training takes `seconds`."""
    from transformers import AutoConfig, AutoTokenizer

    config, tokenizer = AutoConfig.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    steps = (trained_groups(folder / f"samples/step_{step}.jsonl", tokenizer) for step in counted)
    return 100 * fmean(model_flops(config, groups) for groups in steps) / seconds / H100_FLOPS


def parse_options(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the folder that make_model.py wrote")
    parser.add_argument("data", help="JSONL with a `question` in each row")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--group", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, help="join the questions into prompts of this length")
    parser.add_argument("--max-new-tokens", type=int, default=2048)
    parser.add_argument("--lora-rank", type=int, help="train an adapter on all linear layers; not with verl")
    parser.add_argument(
        "--images", type=json.loads, help="the processor's arguments as JSON, for rows with a `prompt` and an `image`"
    )
    parser.add_argument("--steps", type=int, default=3, help="the first counts only if alone; 10 with carry-over")
    parser.add_argument("--only", choices=["train_grpo", *PEERS])
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="overrides for this trainer")
    parser.add_argument(
        "--variant", nargs="+", action="append", default=[], metavar="KEY=VALUE", help="a further run; may be repeated"
    )
    parser.add_argument("--trl-micro-batch", type=int, default=16)
    parser.add_argument("--trl-settings", type=json.loads, default={}, help="GRPOConfig overrides, as JSON")
    parser.add_argument("--trl-vllm", type=json.loads, default={}, help="arguments of TRL's vllm.LLM, as JSON")
    parser.add_argument("--verl-python", metavar="PATH", help="a Python with tests/bench/verl_requirements.txt")
    parser.add_argument("--verl-settings", type=json.loads, default={}, help="verl's dotted keys and values, as JSON")
    parser.add_argument("--output", help="a new folder for the runs; by default a temporary one")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.only == "verl" and not options.verl_python:
        parser.error("--only verl needs --verl-python")
    if "verl" in chosen_peers(options):
        if not shutil.which(options.verl_python):
            parser.error(f"--verl-python: cannot run {options.verl_python}")
        if options.lora_rank or options.images is not None:
            parser.error("verl is not set up for --lora-rank or --images")
    return options


def chosen_peers(options):
    return [peer for peer in PEERS if options.only in (None, peer) and (peer != "verl" or options.verl_python)]


def main(options):
    output = Path(options.output or tempfile.mkdtemp(prefix="train-grpo-bench-"))
    output.mkdir(parents=True, exist_ok=True)
    if options.prompt_tokens:
        options.data = lengthen_prompts(options.data, options.prompt_tokens, output / "prompts.jsonl")
    print(f"Writing to {output}. Times are seconds per step.", flush=True)
    runs = {}
    for number, variant in enumerate([[], *options.variant] if options.only not in PEERS else []):
        folder = output / (f"variant_{number}" if variant else "train_grpo")
        runs[" ".join(["train_grpo", *variant])] = our_command(options, folder, variant), folder
    for peer in chosen_peers(options):
        runs[peer] = peer_command(peer, options, output / peer), output / peer
    speeds = {}
    for name, (command, folder) in runs.items():
        counted = counted_steps(options, command)
        summary = summarise(measure(command, folder, counted[-1]), counted)
        if name not in PEERS and not options.lora_rank and options.images is None:  # flops.py knows neither
            summary["training MFU %"] = utilisation(options.model, folder, counted, summary["train"])
        figures = (f"{key} {value:,.{0 if value > 999 else 2}f}" for key, value in summary.items())
        print(f"{name:<10}", *figures, sep="  ", flush=True)
        speeds[name] = summary["tokens/s"]
    for peer in chosen_peers(options):
        for name in (name for name in speeds if name not in PEERS):
            print(f"{name} / {peer} = {speeds[name] / speeds[peer]:.2f}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated"))  # so that the run's processes are ended too
    main(parse_options())
