"""A live program against the released ranks, watchdog and entry point. See released_usage.py."""

import json
import os
import signal
import time
from contextlib import contextmanager
from datetime import timedelta
from unittest.mock import Mock, patch

import torch
import torch.distributed as dist
from released_examples import configured, live_config
from released_usage import has, raises
from tiny import read_jsonl

import train_grpo as tg


@contextmanager
def exiting_with(code):
    with patch("os._exit", side_effect=SystemExit) as leave, raises(SystemExit, ""):
        yield
    leave.assert_called_once_with(code)
    tg.ENDING.release()


def check_ranks():
    ranks = tg.Ranks()
    has(ranks, rank=0, size=1, first=True, gpu=False, device=torch.device("cpu"), step=None, phase="start-up")
    has(ranks, progress=0, stop_reason="", peak_bytes=0, TIMEOUT=timedelta(hours=2), HOST_TIMEOUT=timedelta(days=365))
    assert dist.get_backend(ranks.host_group) == "gloo" and ranks.watch_group is not ranks.host_group
    assert ranks.gather("a") == ranks.gather("a", ranks.watch_group) == ["a"] and ranks.from_first(lambda: 3) == 3
    assert ranks.maximum([1, 2]) == [1, 2] and ranks.measure_memory() == 0
    ranks.advance()
    ranks.trainers_turn()
    assert ranks.progress == 2
    with ranks.engines_turn(["request 1"]), raises(tg.GuardError, "request 1"):
        assert list(ranks.running_requests) == ["request 1"]
        ranks.trainers_turn()
    assert not ranks.running_requests
    ranks.gpu = True
    with patch("torch.cuda.synchronize") as synchronize, patch("torch.cuda.mem_get_info", return_value=(3, 10)):
        ranks.fence()
        synchronize.assert_called_once()
        assert ranks.measure_memory() == ranks.peak_bytes == 7


def check_the_watch(folder):
    ranks, console, job = tg.Ranks(), (folder / "console").open("w"), Mock(side_effect=tg.RewardError("lost"))
    watch = tg.Watch(configured("guard.hang_timeout=1000"), ranks, console)
    has(watch, ranks=ranks, console=console, hang_limit=1000, next_rank=0, interrupted=False, limit=7200)
    has(watch, START_UP_LIMIT=7200, SILENCE_LIMIT=300)
    assert watch.threads[0].is_alive() and signal.getsignal(signal.SIGUSR1) == watch.on_signal
    watch.close()  # so that only this program calls the rest
    assert watch.done.is_set() and not watch.threads[0].is_alive()
    ranks.step, ranks.phase, ranks.progress = 3, "train", 5
    assert watch.status()["position"].startswith("step 3, train") and watch.status()["progress"] == [5, "train"]
    watch.store.set("stop", "SIGUSR1")
    before = time.monotonic()
    watch.exchange()
    assert watch.statuses[0]["progress"] == [5, "train"] and watch.limit == 1000 and ranks.stop_reason == "SIGUSR1"
    assert min(watch.heard_at[0], watch.advanced_at) >= before
    watch.judge()
    watch.advanced_at -= 2000
    with raises(tg.RunError, "step 3, train"):
        watch.judge()
    with patch("torch.distributed.recv", side_effect=RuntimeError), raises(tg.RunError, "died"):
        watch.await_death()
    ranks.stop_reason, ranks.step = "", None
    watch.on_signal(signal.SIGINT, None)
    assert watch.interrupted and ranks.stop_reason == "Ctrl-C"
    watch.end_on_error(job)
    job.assert_called_once_with()
    watch.done.clear()
    with patch("faulthandler.dump_traceback_later"):
        with raises(tg.Stopped, "Ctrl-C"):
            watch.beat()
        with exiting_with(4):
            watch.end_on_error(job)
        with exiting_with(5):
            tg.end_with(torch.OutOfMemoryError(), console, "train")
    assert all(text in (folder / "console").read_text() for text in ("Error: lost", "in the phase 'train'"))


def check_the_store_and_the_console(folder):
    tg.Ranks()
    tg.job_store().set("mine", "1")
    assert tg.job_store().get("mine") == b"1"
    assert tg.share_outcome({"code": 3}) == tg.share_outcome({"code": 4}) == {"code": 3}
    streams = {number: os.dup(number) for number in (1, 2)}
    try:
        console = tg.divert_output(folder / "log")
        for number in streams:
            os.write(number, b"%d" % number)
    finally:
        for number, stream in streams.items():
            os.dup2(stream, number)
    assert (folder / "log").read_text() == "12" and os.path.sameopenfile(console.fileno(), 1)


def check_main(folder, model):
    (folder / "config.yaml").write_text(tg.dump_config(live_config(folder, model)))
    with patch.dict(os.environ, TRAIN_GRPO_OUTCOME_FILE=str(folder / "outcome")):
        tg.main(["--config", str(folder / "config.yaml"), "grpo.max_num_steps=1"])
    (line,) = read_jsonl(folder / "run/metrics.jsonl")
    assert (line["step"], line["train/updates"]) == (1, 1) and (folder / "run/final/model.safetensors").exists()
    assert json.loads((folder / "outcome").read_text())["code"] == 0 and not dist.is_initialized()
