"""The folder through which a launching.Launch hands jobs to its ranks: N.json asks, and N.done answers."""

import itertools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch.distributed as dist


def create(parent):
    queue = Path(tempfile.mkdtemp(prefix="queue-", dir=parent))
    (queue / "owner").write_text(str(os.getpid()))
    return queue


def put(queue, job):
    """Returns the file that appears when all ranks have finished the job. None tells them to end."""
    request = queue / f"{len(list(queue.glob('*.json')))}.json"
    (queue / "draft").write_text(json.dumps(job))
    (queue / "draft").rename(request)
    return request.with_suffix(".done")


def follow(queue):
    """For a rank: yield each job as it arrives."""
    owner = int(Path(queue, "owner").read_text())
    for number in itertools.count():
        request = Path(queue, f"{number}.json")
        while not request.exists():
            if not psutil.pid_exists(owner):
                sys.exit("The test process is gone.")
            time.sleep(0.05)
        job = json.loads(request.read_text())
        if job is None:
            return
        yield job
        sys.stdout.flush()
        if dist.is_initialized():
            dist.barrier()
        request.with_suffix(".done").touch()
