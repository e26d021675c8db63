"""Start real jobs, on loopback only."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import yaml
from tiny import make_questions

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parent
SCRIPT = ROOT / "train_grpo.py"
BIN = Path(sys.executable).parent
CPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *address]


def deepspeed(ranks):
    address = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    return [BIN / "deepspeed", "--num_gpus", ranks, *address]


def execute(*command, env=CPU, cwd=None):
    """Run to the end. stdout holds both streams."""
    with subprocess.Popen(
        list(map(str, command)),
        env=os.environ | env,
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=1500)[0]
        except BaseException:
            for child in [*psutil.Process(process.pid).children(recursive=True), process]:
                child.kill()
            raise
    return subprocess.CompletedProcess(command, process.returncode, output)


def base_config(folder):
    """Three steps with a learning rate so large that stale weights would be far off."""
    config = {
        "data": {"train": str(make_questions(folder / "questions.jsonl"))},
        "rewards": [f"{TESTS}/example_rewards.py:spread"],
        "grpo": {"num_prompts_per_step": 3, "num_generations_per_prompt": 4, "max_num_steps": 3},
        "generation": {"temperature": 0.6, "max_new_tokens": 24},
        "optimizer": {"lr": 3e-3},
        "packing": {"tokens": 160},
    }
    (folder / "base.yaml").write_text(yaml.safe_dump(config))
    return folder / "base.yaml"


def drive(launcher, folder, jobs, env=CPU):
    """Run driver.py on {name: overrides}. A job called `faults` also gets the planted faults."""
    config = str(base_config(folder))
    listed = [
        {"config": config, "overrides": [*overrides, f"output_dir={folder / name}"], "faults": name == "faults"}
        for name, overrides in jobs.items()
    ]
    (folder / "jobs.json").write_text(json.dumps(listed))
    result = execute(*launcher, TESTS / "driver.py", folder / "jobs.json", env=env)
    assert result.returncode == 0, result.stdout[-6000:]
    return {name: folder / name for name in jobs}
