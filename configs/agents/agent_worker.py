"""A process that runs episodes of the user's agent, each within a time limit.

The agents share the main thread's event loop. The endpoint and the trainer's messages have a thread and a loop of
their own, so they go on while an agent computes or blocks.
"""

import asyncio
import contextlib
import contextvars
import ctypes
import faulthandler
import functools
import inspect
import math
import os
import pickle
import secrets
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import uvicorn
from agent_endpoint import make_app
from agent_episode import Episode, Format

import train_grpo

TICK_SECONDS = 0.25
GRACE_SECONDS = 10  # after the time limit, for an agent that blocks the loop to give way
RUNNING = contextvars.ContextVar[Episode | None]("episode", default=None)


class Interrupted(BaseException):
    """Ends an agent that blocks the loop. It passes through the agent's `except Exception`."""


class Ending(NamedTuple):
    reward: float | None
    error: str = ""
    causes: str = ""


class Worker:
    def __init__(self, chat_format: Format, connection: Connection) -> None:
        self.format, self.connection = chat_format, connection
        self.config = chat_format.environment
        self.episodes: dict[Hashable, Episode] = {}
        self.by_key: dict[str, Episode] = {}
        self.supervisors: dict[Hashable, asyncio.Task[None]] = {}
        self.agent_loop = asyncio.new_event_loop()
        self.agent_loop.set_default_executor(ThreadPoolExecutor(1 << 16))  # it starts threads only as needed
        self.ticked_at = time.monotonic()

    def run(self) -> None:
        np.random.seed()  # or all workers would draw alike
        asyncio.set_event_loop(self.agent_loop)
        try:
            self.agent = train_grpo.load_function(str(self.config.agent))
            listener = self.listen()
        except (train_grpo.RunError, OSError) as error:
            self.connection.send(("failed", str(error)))
            return
        signal.signal(signal.SIGUSR2, self.count_time)
        threading.Thread(target=self.tick, daemon=True).start()
        threading.Thread(target=asyncio.run, args=[self.serve(listener)], daemon=True).start()
        while True:
            with contextlib.suppress(Interrupted, SystemExit, KeyboardInterrupt):  # from a task that an agent began
                self.agent_loop.run_forever()

    def listen(self) -> socket.socket:
        host = self.config.agent_host
        listener = socket.create_server((host, 0), backlog=4096)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.base_url = f"http://{socket.getfqdn() if host == '0.0.0.0' else host}:{listener.getsockname()[1]}/v1"
        # A client would send its requests, and the key, to any proxy that the environment names.
        exempt = [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), self.base_url.split("/")[2].split(":")[0]]
        if exempt[0] != "*":
            os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, exempt))
        return listener

    # ---- On the endpoint's thread

    async def serve(self, listener: socket.socket) -> None:
        try:
            asyncio.get_running_loop().add_reader(self.connection.fileno(), self.receive)
            self.connection.send(("ready",))
            app = make_app(self.format, self.by_key)
            # A connection stays open while its agent runs a tool, or the client would race with its closing.
            options: dict[str, Any] = {"timeout_keep_alive": 24 * 3600, "lifespan": "off", "backlog": 4096}
            await uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, **options)).serve([listener])
        finally:
            os._exit(1)

    def receive(self) -> None:
        try:
            kind, name, *rest = self.connection.recv()
        except (EOFError, OSError):
            os._exit(0)
        if kind == "start":
            self.episodes[name] = Episode(name, self.format, rest[1], self.connection.send)
            self.supervisors[name] = asyncio.create_task(self.supervise(self.episodes[name], rest[0]))
        elif kind == "answer" and name in self.episodes:
            self.episodes[name].take_answer(*rest)
        elif kind == "abandon" and name in self.supervisors:
            self.supervisors[name].cancel()

    async def supervise(self, episode: Episode, arguments: bytes) -> None:
        key = f"sk-{secrets.token_urlsafe(24)}"
        self.by_key[key] = episode
        playing = asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(self.play(episode, key, arguments), self.agent_loop)
        )
        try:
            while not playing.done() and episode.silence <= self.config.timeout:
                await asyncio.wait([playing], timeout=TICK_SECONDS)
            timed_out = Ending(None, f"timed out after {self.config.timeout:g} s without a request")
            ending = playing.result() if playing.done() and episode.silence <= self.config.timeout else timed_out
            self.connection.send(("end", episode.name, episode.result(*ending)))
        finally:
            playing.cancel()
            episode.close()
            del self.by_key[key], self.episodes[episode.name], self.supervisors[episode.name]

    # ---- On the main thread

    async def play(self, episode: Episode, key: str, arguments: bytes) -> Ending:
        RUNNING.set(episode)
        try:
            given = pickle.loads(arguments) | {"base_url": self.base_url, "api_key": key}
            if inspect.iscoroutinefunction(self.agent):
                result = await self.agent(**given)
            else:
                result = await _in_a_thread(functools.partial(self.agent, **given))
                result = await result if inspect.isawaitable(result) else result
        except BaseException as error:
            place = train_grpo._place_of(error, own_files=[__file__])
            return Ending(None, f"raised {_shown(error, key)} at {place}", _causes(error))
        if train_grpo._is_reward(result):
            return Ending(float(result))
        if result is None and not self.format.needs_reward:
            return Ending(None)
        if result is None:
            return Ending(None, "returned None, and `rewards` has nothing else to grade it,")
        return Ending(None, f"returned {_shown(result, key)}, and not a finite reward,")

    def tick(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)

    def count_time(self, *_: object) -> None:
        """A signal's handler, so it runs within whichever agent holds the loop. The others are not charged for that."""
        now = time.monotonic()
        passed, self.ticked_at = now - self.ticked_at, now
        running = RUNNING.get()
        charged = {running: passed} if running else dict.fromkeys(list(self.episodes.values()), min(passed, 1))
        for episode, seconds in charged.items():
            if not episode.calls_under_way:
                episode.silence += seconds
        if running and running.silence > self.config.timeout:
            raise Interrupted
        # If no signal is handled for so long, or the agent swallows every interruption, only an exit helps.
        faulthandler.dump_traceback_later(math.ceil(self.config.timeout) + GRACE_SECONDS, exit=True)


async def _in_a_thread(function: Callable[[], Any]) -> Any:
    """If this is cancelled, the function is interrupted, or one that loops for ever would slow all later episodes."""
    thread, executor = list[int](), ThreadPoolExecutor(1)
    executor.submit(lambda: thread.append(threading.get_ident()))
    try:
        return await asyncio.wrap_future(executor.submit(function))
    except asyncio.CancelledError:
        for identity in thread:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(identity), ctypes.py_object(Interrupted))
        raise
    finally:
        executor.shutdown(wait=False)


def _causes(error: BaseException | None, depth: int = 8) -> str:
    """Its text, and that of the exceptions that it wraps. One that merely came before it does not count."""
    if error is None or not depth:
        return ""
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    wrapped = [_causes(inner, depth - 1) for inner in [error.__cause__, *members]]
    return " ".join([*traceback.format_exception_only(error), *wrapped])


def _shown(value: object, key: str) -> str:
    """The key is taken out before the text is cut, which could leave a part of it."""
    text = repr(value).replace(key, "[key]")
    return text if len(text) <= 300 else f"{text[:300]} ..."
