"""The trainer's end of the processes that run one engine's agents. Messages to and from them are plain tuples.

To a worker:    ("start", episode, pickled arguments, max_new_tokens)
                ("answer", episode, call, token_ids, finish_reason)
                ("abandon", episode)
From a worker:  ("call", episode, call, fields), ("cancel", episode, call) and ("end", episode, fields)
"""

import contextlib
import pickle
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any


class _Worker:
    def __init__(self, descriptor: int) -> None:
        self.connection = Connection(descriptor)
        self.sender = ThreadPoolExecutor(1)  # so that a worker that does not read cannot hold up the engine
        self.episodes: set[Hashable] = set()
        self.is_ready = False

    def send(self, *message: object) -> None:
        self.sender.submit(self.connection.send, message)


class Pool:
    def __init__(self, settings: dict[str, Any], workers: int, concurrency: int | None) -> None:
        """The processes start in the background. They end when this object or this process does."""
        self.size, self.concurrency = workers, concurrency or sys.maxsize
        self.workers: dict[Connection, _Worker] = {}
        self.homes: dict[Hashable, _Worker] = {}  # of the episodes under way
        self.queued: deque[tuple[Hashable, bytes, int]] = deque()
        self.has_started = False
        self.control, theirs = socket.socketpair()
        command = [sys.executable, str(Path(__file__).with_name("agent_processes.py")), str(theirs.fileno())]
        with theirs:  # in a session of its own, since Ctrl-C is for the trainer
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], start_new_session=True
            )
        assert self.process.stdin
        with self.process.stdin as stream:
            pickle.dump(settings | {"workers": workers, "path": sys.path}, stream)

    def start(self, episode: Hashable, arguments: dict[str, Any], max_new_tokens: int) -> None:
        self.queued.append((episode, pickle.dumps(arguments), max_new_tokens))

    def answer(self, episode: Hashable, call: int, token_ids: list[int], finish_reason: str) -> None:
        if episode in self.homes:
            self.homes[episode].send("answer", episode, call, token_ids, finish_reason)

    def abandon_all(self) -> None:
        self.queued.clear()
        for episode, worker in list(self.homes.items()):
            worker.send("abandon", episode)
            self.forget(episode)

    def poll(self, seconds: float) -> list[tuple[Any, ...]]:
        """The agents' calls and ends so far. If there are none, it waits so long for one."""
        self.hand_out()
        events: list[tuple[Any, ...]] = []
        for ready in wait([self.control, *self.workers], seconds):
            if isinstance(ready, Connection):
                events += self.read(self.workers[ready])
            else:
                self.welcome()
        return events

    def hand_out(self) -> None:
        ready = [worker for worker in self.workers.values() if worker.is_ready]
        self.has_started |= len(ready) == self.size  # or the first worker would get every episode
        while self.queued and self.has_started and ready and len(self.homes) < self.concurrency:
            episode, *rest = self.queued.popleft()
            worker = self.homes[episode] = min(ready, key=lambda worker: len(worker.episodes))
            worker.episodes.add(episode)
            worker.send("start", episode, *rest)

    def welcome(self) -> None:
        sign, descriptors, *_ = socket.recv_fds(self.control, 1, 1)
        if sign == b"!":
            raise ChildProcessError(self.control.recv(4096).decode(errors="replace"))
        if not descriptors:
            raise ChildProcessError(f"the agents' processes ended with code {self.process.wait()}")
        worker = _Worker(descriptors[0])
        self.workers[worker.connection] = worker

    def read(self, worker: _Worker) -> list[tuple[Any, ...]]:
        events = []
        with contextlib.suppress(EOFError, ConnectionError):
            while worker.connection.poll():
                match event := worker.connection.recv():
                    case ("ready",):
                        worker.is_ready = True
                    case ("failed", reason):
                        raise ChildProcessError(reason)
                    case (kind, episode, *_) if episode in worker.episodes:
                        events.append(event)
                        if kind == "end":
                            self.forget(episode)
            return events
        return events + self.bury(worker)

    def bury(self, worker: _Worker) -> list[tuple[Any, ...]]:
        """A new worker takes its place."""
        if not worker.is_ready:
            raise ChildProcessError("a process died while it imported the agent")
        del self.workers[worker.connection]
        worker.sender.submit(worker.connection.close)
        worker.sender.shutdown(wait=False)
        lost = list(worker.episodes)
        for episode in lost:
            self.forget(episode)
        error = "lost its process, which crashed or could not be interrupted,"
        return [("end", episode, {"finish_reason": "error", "error": error}) for episode in lost]

    def forget(self, episode: Hashable) -> None:
        self.homes.pop(episode).episodes.remove(episode)

    def close(self) -> None:
        self.control.close()
