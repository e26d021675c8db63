"""Start real jobs, on loopback only."""

import atexit
import functools
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import preload
import psutil
import yaml
from tiny import make_questions

SUPPORT = Path(__file__).resolve().parent
TESTS = SUPPORT.parent
ROOT = TESTS.parent
SCRIPT = ROOT / "train_grpo.py"
BIN = Path(sys.executable).parent
TIMEOUT = 1500
CPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
PRELOADED = [
    SCRIPT,
    ROOT / "launch/export.py",
    *(SUPPORT / f"{name}.py" for name in ("driver", "diagnosing", "saboteur")),
]
SERVER_ENVIRONMENT = os.environ | preload.ENVIRONMENT  # before any test changes it


def free_port():
    """Below those that the kernel hands out, which another test's job could take before the launcher listens."""
    while True:
        port = random.SystemRandom().randrange(10_000, 29_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def torchrun(ranks):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *address]


def two_nodes(ranks_each=1):
    """A launcher for each node."""
    shared = [*torchrun(ranks_each), "--nnodes", 2]
    return [[*shared, "--node-rank", node] for node in range(2)]


def deepspeed(ranks):
    address = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    return [shutil.which("deepspeed", path=f"{BIN}:{os.environ['PATH']}"), "--num_gpus", ranks, *address]


@functools.cache
def preload_server():
    """Its address. It ends when this process does, which closes its input."""
    folder = tempfile.mkdtemp(prefix="preload-")
    address = Path(folder, "socket")
    command = [sys.executable, preload.__file__, "--serve", address]
    server = subprocess.Popen(command, env=SERVER_ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    atexit.register(lambda: (server.stdin.close(), shutil.rmtree(folder)))
    while not address.exists():
        assert server.poll() is None
        time.sleep(0.05)
    return str(address)


def with_libraries_preloaded(command, env):
    """For the usual scripts on a CPU, under Python or torchrun. Other launchers and commands import for themselves."""
    scripts = [place for place, part in enumerate(command) if part in PRELOADED]
    if not scripts or command[0] != sys.executable or "-X" in command or env.get("CUDA_VISIBLE_DEVICES") != "":
        return command, env
    command = [*command[: scripts[0]], preload.__file__, *command[scripts[0] :]]
    return command, env | {preload.ADDRESS: preload_server()}


class Job:
    """A command in the background. Leaving the `with` ends all that is left of it."""

    def __init__(self, *command, env=CPU, cwd=None, preloaded=True):
        if preloaded:
            command, env = with_libraries_preloaded(command, env)
        self.command, self.log = command, tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = psutil.Popen(
            list(map(str, command)), env=os.environ | env, cwd=cwd, stdout=self.log, stderr=subprocess.STDOUT
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.log.close()

    @property
    def output(self):
        self.log.seek(0)
        return self.log.read()

    def kill(self):
        family = [*self.process.children(recursive=True), self.process] if self.process.poll() is None else []
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def wait_for(self, path):
        deadline = time.monotonic() + TIMEOUT
        while not path.exists():
            assert self.process.poll() is None and time.monotonic() < deadline, self.output[-6000:]
            time.sleep(0.05)

    def finish(self):
        """stdout holds both streams."""
        return subprocess.CompletedProcess(self.command, self.process.wait(TIMEOUT), self.output)


def execute(*command, env=CPU, cwd=None):
    with Job(*command, env=env, cwd=cwd) as job:
        return job.finish()


def execute_together(launchers, *arguments, env=CPU):
    with ExitStack() as stack:
        jobs = [stack.enter_context(Job(*launcher, *arguments, env=env)) for launcher in launchers]
        return [job.finish() for job in jobs]


def base_config(folder):
    """Three steps with a learning rate so large that stale weights would be far off."""
    config = {
        "data": {"train": str(make_questions(folder / "questions.jsonl"))},
        "rewards": [f"{SUPPORT}/example_rewards.py:spread"],
        "grpo": {"num_prompts_per_step": 3, "num_generations_per_prompt": 4, "max_num_steps": 3},
        "generation": {"temperature": 0.6, "max_new_tokens": 24},
        "optimizer": {"lr": 3e-3},
        "packing": {"tokens": 160},
    }
    (folder / "base.yaml").write_text(yaml.safe_dump(config))
    return folder / "base.yaml"


def diagnose_each(launcher, folder, jobs, env=CPU):
    """Run diagnosing.py on {name: (fault, overrides)}, and read each report."""
    config, common = str(base_config(folder)), ["generation.max_new_tokens=200"]
    listed = [
        {"config": config, "overrides": [*common, *overrides, f"output_dir={folder / name}"], "fault": fault}
        for name, (fault, overrides) in jobs.items()
    ]
    (folder / "jobs.json").write_text(json.dumps(listed))
    result = execute(*launcher, SUPPORT / "diagnosing.py", folder / "jobs.json", env=env)
    assert result.returncode == 0, result.stdout[-6000:]
    return {name: json.loads((folder / name / "diagnosis/report.json").read_text()) for name in jobs}


def drive(launcher, folder, jobs, env=CPU):
    """Run driver.py on {name: overrides}. Options go by the name: ...faults, ...syncs, contrary..., turns, host."""
    config = str(base_config(folder))
    listed = [
        {"config": config, "overrides": [*overrides, f"output_dir={folder / name}"], "faults": name.endswith("faults")}
        | {"contrary": name.startswith("contrary"), "turns": name == "turns", "host": name == "host"}
        | {"syncs": name.endswith("syncs")}
        for name, overrides in jobs.items()
    ]
    (folder / "jobs.json").write_text(json.dumps(listed))
    launchers = launcher if isinstance(launcher[0], list) else [launcher]
    for result in execute_together(launchers, SUPPORT / "driver.py", folder / "jobs.json", env=env):
        assert result.returncode == 0, result.stdout[-6000:]
        (folder / "output.txt").write_text(result.stdout)
    return {name: folder / name for name in jobs}
