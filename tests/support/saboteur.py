"""The real command, with one mishap at a chosen moment: `saboteur.py MISHAP:MOMENT:STEP:RANK [arguments]`."""

import os
import re
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import safetensors.torch
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import sharing

import train_grpo

# The mishap follows a call of this function, in this phase. A save may be in the background of any phase.
MOMENTS = {
    "generation": (train_grpo.Engine, "finish", "generate"),
    "validation": (train_grpo.Engine, "finish", "generate"),
    "pack": (train_grpo.Ranks, "trainers_turn", "train"),  # before its collectives
    "training": (train_grpo.Policy, "accumulate", "train"),
    "update": (train_grpo.Policy, "step", "train"),
    "saving": (safetensors.torch, "save_file", None),
    "pruning": (Path, "rename", None),
    "saved": (train_grpo, "steps_to_keep", None),
    "export": (safetensors.torch, "save_file", "export"),
}


def stuck_in_the_saboteur():
    while True:
        time.sleep(1000)


def failing_reward(**_):
    raise ValueError("the judge is away")


def hanging_reward(**_):
    time.sleep(2)  # for the generation to end
    os.kill(os.getpid(), signal.SIGTERM)
    stuck_in_the_saboteur()


def poison_the_gradient(_, __, hidden):
    if hidden.requires_grad:
        hidden.register_hook(lambda gradient: gradient * torch.inf)


def cause(mishap, trainer, step):
    if mishap in ("failing", "hanging"):  # for the groups that follow
        trainer.scorer.rewards[0].function = failing_reward if mishap == "failing" else hanging_reward
    elif mishap == "infinite-gradient":
        trainer.policy.lm.model.norm.register_forward_hook(poison_the_gradient)
    elif mishap == "slow-disk":  # the save goes on only when the next step has changed the weights
        while trainer.steps_done <= step:
            time.sleep(0.05)
    elif mishap == "slow-disk-and-error":  # which comes while the save is still under way
        cause("slow-disk", trainer, step)
        cause("failing", trainer, step)
        time.sleep(5)
    elif mishap == "error":
        raise RuntimeError("something broke")
    elif mishap == "hang":
        stuck_in_the_saboteur()
    elif mishap == "runaway":
        time.sleep(2)  # for the Watch to see that start-up is over
        re.fullmatch("(a+)+b", "a" * 100)  # holds the GIL
    elif mishap == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif mishap == "full-disk":  # for this process, which can no longer write a large file
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    elif mishap == "out-of-memory":
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    else:
        os.kill(os.getpid(), signal.Signals[mishap])


def main(mishap, moment, step, rank):
    sharing.share_cards()
    train_grpo.EXPORT_SHARD_BYTES = 500_000  # so that a save has a middle
    train_grpo.Watch.SILENCE_LIMIT = 10 if mishap == "freeze" else 300
    trainers, start = [], train_grpo.Trainer.train
    train_grpo.Trainer.train = lambda trainer: (trainers.append(trainer), start(trainer))
    owner, name, phase = MOMENTS[moment]
    original = getattr(owner, name)

    def is_now(arguments):
        trainer = trainers[0]
        if moment == "validation" and trainer.steps_done != int(step):
            return False
        if moment == "saving":
            is_due = Path(arguments[1]).parent.name == f"step_{step}.partial"
        elif moment == "saved":
            is_due = trainer.steps_saved == int(step)
        elif moment == "pruning":
            is_due = str(arguments[1]).endswith(".partial") and trainer.steps_saved == int(step)
        else:
            is_due = (trainer.ranks.phase, trainer.ranks.step) == (phase, int(step))
        return is_due and trainer.ranks.rank == int(rank)

    def sabotaged(*arguments, **keywords):
        result = original(*arguments, **keywords)
        if trainers and is_now(arguments):
            trainer = trainers.pop()
            if moment == "pruning":
                shutil.rmtree(result / "model")
            if phase:  # so that it is certain which checkpoints exist
                trainer._saver.wait()
            cause(mishap, trainer, int(step))
        return result

    setattr(owner, name, sabotaged)
    train_grpo.main(sys.argv[2:])


if __name__ == "__main__":
    main(*sys.argv[1].split(":"))
