"""Start real jobs, on loopback only."""

import atexit
import functools
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import job_queue
import preload
import psutil
import pytest
import yaml
from tiny import make_questions

from train_grpo import _has_newer_vllm

SUPPORT = Path(__file__).resolve().parent
TESTS = SUPPORT.parent
ROOT = TESTS.parent
SCRIPT = ROOT / "train_grpo.py"
BIN = Path(sys.executable).parent
VENV = ROOT / (".venv-newest" if os.getenv("TRAIN_GRPO_STACK") == "newest" else ".venv")  # that launch/*.sh use
TIMEOUT = 1500
CPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
PRELOADED = [
    SCRIPT,
    ROOT / "launch/export.py",
    ROOT / "launch/diagnose.py",
    TESTS / "bench/sample_traffic.py",
    *(SUPPORT / f"{name}.py" for name in ("driver", "diagnosing", "saboteur")),
    *(SUPPORT / f"{name}.py" for name in ("policy_alone", "serve_adapter", "serve_model", "trl_losses")),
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
    """For the usual scripts on a CPU, and for their launcher. Other commands import for themselves."""
    scripts = [place for place, part in enumerate(command) if Path(str(part)) in PRELOADED]
    if not scripts or "-X" in command or env.get("CUDA_VISIBLE_DEVICES") != "":
        return command, env
    launcher, script = list(command[: scripts[0]]), command[scripts[0] :]
    if launcher[:2] == [sys.executable, "-m"]:
        launcher = [sys.executable, preload.__file__, *launcher[1:]]
    elif Path(launcher[0]).name == "deepspeed":
        launcher = [sys.executable, preload.__file__, *launcher]
    return [*launcher, preload.__file__, *script], env | {preload.ADDRESS: preload_server()}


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


def execute(*command, env=CPU, cwd=None, preloaded=True):
    with Job(*command, env=env, cwd=cwd, preloaded=preloaded) as job:
        return job.finish()


def execute_together(launchers, *arguments, env=CPU, folders=None):
    with ExitStack() as stack:
        places = zip(launchers, folders or [None] * len(launchers), strict=True)
        jobs = [stack.enter_context(Job(*launcher, *arguments, env=env, cwd=folder)) for launcher, folder in places]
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


class Launch:
    """Ranks that serve many jobs. `launch[name]` runs that job at its first use, and returns the path of its results.

    So only the jobs that the selected tests read are run, and the ranks start with the first of them.
    `describe(name)` gives the job as `script` reads it from job_queue.follow(). It may itself use other jobs.
    """

    def __init__(self, launcher, script, folder, describe, env=CPU):
        self.launchers = launcher if isinstance(launcher[0], list) else [launcher]
        self.script, self.folder, self.describe, self.env = script, folder, describe, env
        self.nodes, self.queue, self.stack = [], None, ExitStack()
        self.earlier_output = ""  # of ranks that a failed job took with it
        self.failures = {}  # by the name of each job that has run: the output if it failed, otherwise None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.stack:
            if self.nodes:
                job_queue.put(self.queue, None)
                for node in self.nodes:
                    assert node.finish().returncode == 0, node.output[-6000:]

    def __getitem__(self, name):
        if name not in self.failures:
            self.failures[name] = self.run(self.describe(name))
        if refusal := re.search(r"ConfigError: (.* needs vLLM [^,]+), and this is", self.failures[name] or ""):
            pytest.skip(refusal[1])  # test_adapters.py says which settings a newer vLLM may refuse
        if "is_act_and_mul=False is supported only for CUDA" in (self.failures[name] or "") and _has_newer_vllm():
            pytest.skip("newer CPU builds of vLLM have no kernel for experts without a gate")
        assert self.failures[name] is None, f"The job {name} failed:\n{self.failures[name]}"
        return self.folder / name

    @property
    def output(self):
        return self.earlier_output + "".join(node.output for node in self.nodes)

    def start(self):
        self.queue = job_queue.create(self.folder)
        self.nodes = [
            self.stack.enter_context(Job(*launcher, self.script, self.queue, env=self.env))
            for launcher in self.launchers
        ]

    def run(self, job):
        """A job that fails takes its ranks with it, so the next job gets new ones."""
        if not self.nodes:
            self.start()
        done, deadline = job_queue.put(self.queue, job), time.monotonic() + TIMEOUT
        while not done.exists():
            if any(node.process.poll() is not None for node in self.nodes) or time.monotonic() > deadline:
                output = "\n".join(node.output[-6000:] for node in self.nodes)
                self.earlier_output = self.output
                self.stack.close()
                self.nodes = []
                return output
            time.sleep(0.02)
        (self.folder / "output.txt").write_text(self.output)
        return None


def with_options(overrides, **options):
    """A job with options for its script. driver.py and diagnosing.py list theirs."""
    return {"overrides": overrides, **options}


def trainings(launcher, folder, jobs, env=CPU, script=SUPPORT / "driver.py", common=()):
    """A Launch of {name: job}. A job is a list of overrides, a with_options(), or a function that returns either.

    The function is for a job that needs another, or something slow to make: `lambda: [resume_from(launch["a"], 2)]`.
    """
    config = str(base_config(folder))

    def describe(name):
        job = jobs[name]() if callable(jobs[name]) else jobs[name]
        if isinstance(job, list):
            job = with_options(job)
        return job | {"config": config, "overrides": [*common, *job["overrides"], f"output_dir={folder / name}"]}

    return Launch(launcher, script, folder, describe, env)


def resume_from(run, step):
    return f"checkpoint.resume_from={run}/checkpoints/step_{step}"


def drive(launcher, folder, jobs, env=CPU):
    """Run all of `jobs` now, and end the ranks."""
    with trainings(launcher, folder, jobs, env) as launch:
        return {name: launch[name] for name in jobs}
