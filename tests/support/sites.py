"""A place to launch jobs from, with the programs in stand_ins/ for the trainer, ssh and Slurm."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import psutil
from launching import BIN, ROOT, SUPPORT, free_port

STAND_INS = SUPPORT / "stand_ins"


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Site:
    """A checkout with the stand-in trainer, and a working folder outside it."""

    def __init__(self, folder):
        self.root, self.work, self.records = folder / "the $$ checkout", folder / "it's work", folder / "records"
        shutil.copytree(ROOT / "launch", self.root / "launch")
        shutil.copytree(ROOT / "configs", self.root / "configs")
        shutil.copy(STAND_INS / "trainer.py", self.root / "train_grpo.py")
        (self.root / "launch/setup.sh").write_text("#!/bin/sh\n")
        for made in (self.work, self.records, folder / "home", folder / "tmp"):
            made.mkdir()
        self.env = {
            "PATH": f"{STAND_INS}:{BIN}:{os.environ['PATH']}",
            "HOME": str(folder / "home"),
            "TMPDIR": str(folder / "tmp"),
            "RECORDS": str(self.records),
            "CUDA_VISIBLE_DEVICES": "",
            "MASTER_PORT": str(free_port()),
            "RESTART_DELAY": "0",
        }

    def start(self, script, *arguments, plan="finish", **env):
        return subprocess.Popen(
            [self.root / "launch" / script, *arguments],
            env=self.env | {"PLAN": plan} | {name: str(value) for name, value in env.items()},
            cwd=self.work,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # the tests may run under nohup
        )

    def run(self, *arguments, **options):
        return finish(self.start("run.sh", *arguments, **options))

    def hostfile(self, text, *arguments, **options):
        (self.work / "hosts").write_bytes(text.encode())
        return self.start("hostfile.sh", "hosts", *arguments, **options)

    def sbatch(self, *arguments, nodes=1, script=None, **options):
        copy = shutil.copy(script or self.root / "launch/slurm.sh", self.records.parent / "slurm_script")
        job = {"SLURM_JOB_ID": 77, "SLURM_JOB_NUM_NODES": nodes, "SLURM_JOB_NODELIST": "127.0.0.1,127.0.0.2"}
        return self.start(copy, *arguments, **{"SLURM_SUBMIT_DIR": self.root} | job | options)

    def files(self, kind):
        return sorted(self.records.glob(f"{kind}*"))

    def read(self, kind):
        return [json.loads(file.read_text()) for file in self.files(kind)]

    def wait_for(self, kind, count):
        until(lambda: len(self.files(kind)) >= count)

    def processes(self):
        """Those that this site started, wherever they are in the process tree."""
        everyone = psutil.process_iter(["environ"])
        return [one for one in everyone if (one.info["environ"] or {}).get("RECORDS") == str(self.records)]

    def close(self):
        """Kill the processes that are left, and return them."""
        left = self.processes()
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return left


def finish(process):
    output = process.communicate(timeout=120)[0]
    assert "Traceback" not in output
    return process.returncode, output
