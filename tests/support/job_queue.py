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


def once_for_each_place(create):
    """Gives each line of the trainer the group that it got in an earlier job.

    A gloo group has a thread that wakes 100 times a second, and those of a launch's earlier jobs would fill the CPUs.
    """
    groups = {}

    def create_or_reuse(*arguments, **options):
        caller = sys._getframe(1)
        if caller.f_globals["__name__"] != "train_grpo":
            return create(*arguments, **options)
        place = caller.f_lineno, repr(arguments), repr(options)
        if place not in groups:
            groups[place] = create(*arguments, **options)
        return groups[place]

    return create_or_reuse


def follow(queue):
    """For a rank: yield each job as it arrives."""
    dist.new_group, dist.new_subgroups = map(once_for_each_place, (dist.new_group, dist.new_subgroups))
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
