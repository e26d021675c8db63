"""A limit on the requests that all ranks of a job together have in flight to a service."""

import hashlib
import importlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store


class _Tally:
    """Stands in for the job's store where there is one process."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.lock = threading.Lock()

    def add(self, key: str, amount: int) -> int:
        with self.lock:
            self.counts[key] += amount
            return self.counts[key]


def _open_store() -> "Store | _Tally":
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_initialized() and distributed.get_world_size() > 1):
        return _Tally()
    script = sys.modules["__main__"]  # usually the trainer, which an import would load a second time
    trainer = script if hasattr(script, "job_store") else importlib.import_module("train_grpo")
    return trainer.job_store()


class _Slots:
    """A semaphore over all ranks. Tickets are served in order, so a request that needs every slot gets its turn."""

    def __init__(self, url: str, count: int) -> None:
        self.count = count
        self.store = _open_store()
        self.key = f"service/{hashlib.sha256(url.encode()).hexdigest()}/{count}"
        self.turn = threading.Lock()  # one thread of each rank has a ticket and polls
        self.freed_here = threading.Event()

    @contextmanager
    def hold(self, slots: int, heartbeat: Callable[[], None]) -> Iterator[None]:
        while not self.turn.acquire(timeout=0.5):
            heartbeat()
        try:
            ticket = self.store.add(f"{self.key}/taken", slots)
            while ticket - self.store.add(f"{self.key}/freed", 0) > self.count:
                heartbeat()
                self.freed_here.wait(0.02)
                self.freed_here.clear()
        finally:
            self.turn.release()
        try:
            yield
        finally:
            self.store.add(f"{self.key}/freed", slots)
            self.freed_here.set()
