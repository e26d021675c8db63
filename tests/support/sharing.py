"""Lets a test's ranks run on however many cards there are, and beside other tests."""

import os
from unittest.mock import patch

import torch

import train_grpo


def share_cards():
    """Call it first thing in a rank. Each gets a card of its own if there are enough."""
    cards = torch.cuda.device_count()
    if not cards:
        return
    rank = int(os.environ.get("RANK", "0"))
    os.environ["LOCAL_RANK"] = str(rank % cards)
    if cards < int(os.environ.get("WORLD_SIZE", "1")):
        # NCCL refuses two ranks on one card of one host. As hosts of their own, they talk over loopback sockets.
        os.environ.update(NCCL_HOSTID=f"host-of-rank-{rank}", NCCL_IB_DISABLE="1")
    train_grpo.Engine.sleep = beside_other_processes(train_grpo.Engine.sleep)


def beside_other_processes(engine_sleep):
    """Once asleep, vLLM asserts that the card's free memory has not fallen, which another process can cause."""

    def sleep(engine):
        from vllm.v1.worker.gpu_worker import Worker

        strict = Worker.sleep

        def lenient(worker, level):
            try:
                strict(worker, level)
            except AssertionError as error:
                if "Memory usage increased after sleeping" not in str(error):
                    raise

        with patch.object(Worker, "sleep", lenient):
            engine_sleep(engine)

    return sleep
