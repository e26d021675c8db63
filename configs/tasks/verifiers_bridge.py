"""A `verifiers` environment as an agent. The package needs a Python of its own, which runs verifiers_process.py.

data:
  train:
    path: "configs/tasks/verifiers_bridge.py:make_row"
    kwargs: {python: .venv-verifiers/bin/python, env: {taskset: {id: NAME}}}
environment: {agent: "configs/tasks/verifiers_bridge.py:play"}

docs/bridges.md describes it.
"""

import asyncio
import functools
import itertools
import json
import random
import shutil
import subprocess
import threading
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

SCRIPT = str(Path(__file__).with_name("verifiers_process.py"))
NOT_INSTALLED = 3  # the script's exit code


def make_row(
    index: int, seed: int, python: str, env: dict[str, Any], select: dict[str, Any] | None = None
) -> dict[str, Any]:
    """`env` and `select` are verifiers' own config blocks. Consecutive seeds go through all the selected tasks."""
    if not shutil.which(python):
        raise FileNotFoundError(f"There is no Python at {python}, from the working directory. See docs/bridges.md")
    settings = json.dumps(env)
    listing = _list_tasks(python, settings, json.dumps(select or {}))
    if "error" in listing:
        raise ValueError(listing["error"])
    return {"python": python, "env": settings, "task": listing["tasks"][seed % len(listing["tasks"])]}


async def play(base_url: str, api_key: str, python: str, env: str, task: str) -> float:
    if (python, env) not in _processes or _processes[python, env].has_ended:
        _processes[python, env] = _Process(python, env)
    reply = await _processes[python, env].ask({"base_url": base_url, "api_key": api_key, "task": task})
    if "error" in reply:
        raise RuntimeError(reply["error"])
    return reply["reward"]


@functools.cache
def _list_tasks(python: str, env: str, select: str) -> dict[str, Any]:
    """A failure is returned, so that it is cached too."""
    result = subprocess.run([python, SCRIPT, "list"], input=f"{env}\n{select}\n", stdout=subprocess.PIPE, text=True)
    if result.returncode == NOT_INSTALLED:
        return {"error": f"{python} lacks verifiers 0.4. See docs/bridges.md"}
    if result.returncode:
        return {"error": f"verifiers ended with code {result.returncode}. Its error is above"}
    listing = json.loads(result.stdout)
    random.Random(0).shuffle(listing.get("tasks", []))
    return listing


class _Process:
    """Plays many episodes at once. Requests and replies are lines of JSON, so no key is on a command line."""

    def __init__(self, python: str, env: str) -> None:
        # In a session of its own, so that it outlives a killed trainer for long enough to stop its containers.
        self.process = subprocess.Popen(
            [python, SCRIPT, "play"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self.sender = ThreadPoolExecutor(1)  # a full pipe must not block the agents' loop
        self.numbers = itertools.count()
        self.replies: dict[int, Future[dict[str, Any]]] = {}
        self.has_ended = False
        self.send(json.loads(env))
        threading.Thread(target=self.receive, daemon=True).start()

    async def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        number = next(self.numbers)
        reply = self.replies[number] = Future[dict[str, Any]]()
        try:
            if self.has_ended:
                return {"error": "The verifiers process has ended"}
            self.send({"episode": number, **request})
            return await asyncio.wrap_future(reply)
        except asyncio.CancelledError:
            self.send({"episode": number, "cancel": True})
            raise
        finally:
            del self.replies[number]

    def send(self, message: dict[str, Any]) -> None:
        self.sender.submit(self.write, f"{json.dumps(message)}\n".encode())

    def write(self, line: bytes) -> None:
        assert self.process.stdin
        self.process.stdin.write(line)
        self.process.stdin.flush()

    def receive(self) -> None:
        assert self.process.stdout
        for reply in map(json.loads, self.process.stdout):
            self.settle(reply["episode"], reply)
        self.has_ended = True
        error = f"The verifiers process ended with code {self.process.wait()}"
        for number in list(self.replies):
            self.settle(number, {"error": error})

    def settle(self, number: int, reply: dict[str, Any]) -> None:
        with suppress(KeyError, InvalidStateError):  # the episode was cancelled
            self.replies[number].set_result(reply)


_processes: dict[tuple[str, str], _Process] = {}  # of this agent worker, by Python and env
