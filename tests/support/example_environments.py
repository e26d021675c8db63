"""Environments, tools and a reward, as users write them."""

import asyncio
import json
import os
import sqlite3
import sys
import threading
import zlib

closed = threading.Semaphore(0)


class Chat:
    """Three or four turns. Its answers and its reward depend on what the model wrote."""

    def __init__(self, row, log=None):
        self.row, self.log, self.heard = row, log, []
        self.note("made")

    def note(self, event):
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{event} {os.environ['RANK']}\n")

    def step(self, message):
        self.note("step")
        self.heard.append(message["content"])
        digest = zlib.crc32("".join(self.heard).encode())
        if len(self.heard) == 3 + self.row["answer"] // 2 % 2:
            return digest % 100 / 100
        return f"{digest % 1000}?" if len(self.heard) % 2 else [{"role": "system", "content": "Go on"}]

    def close(self):
        self.note("closed")


class Patient(Chat):
    """One episode gives its first answer only after all the others have ended."""

    first = threading.Lock()

    def __init__(self, row, others):
        super().__init__(row)
        self.others = others if self.first.acquire(blocking=False) else 0

    def step(self, message):
        while self.others:
            closed.acquire()
            self.others -= 1
        return super().step(message)

    def close(self):
        closed.release()


class Faulty(Chat):
    def step(self, message):
        match self.row["answer"]:
            case 0:
                raise KeyError("lost")
            case 2:
                threading.Event().wait()
            case 6:
                return None
            case 12:
                return "flood " * 100_000
        return super().step(message)


class Quiz(Chat):
    """It asks first, rewards every turn, and ends some episodes itself."""

    def reset(self):
        if self.row["answer"] == 6:
            raise KeyError("no question")
        return f"Say {self.row['answer']}."

    def step(self, message):
        digest = zlib.crc32(message["content"].encode())
        return "Again.", digest % 10 / 10, digest % 4 == 0


class Shop:
    """Its tools come as schemas."""

    def __init__(self, row, **_):
        self.row = row

    def call_tool(self, name, arguments):
        if name == "pay":
            return None, 1.0, True
        if name == "haggle":
            return "cheaper", arguments["by"]
        return f"{name} {arguments} for {self.row['answer']}"

    def step(self, message):
        return 0.0


async def shops_tools(row, extra):
    return [{"name": name, "inputSchema": {"type": "object"}} for name in (row["NAME"], extra)]


class Misspelt:
    def __init__(self, row):
        self.answer = row["anwser"]

    def step(self, message):
        return self.answer


class Parsing(Chat):
    def step(self, message):
        return json.loads(message["content"])


class Tally:
    def __init__(self, row):
        self.total = 0

    def increase(self, by: int) -> int:
        """Adds to the total.

        Args:
            by: How much.
        """
        self.total += by
        return self.total

    def step(self, message):
        return self.total


class Database:
    """Its connection works only in the thread that made it."""

    def __init__(self, row, closed):
        self.connection, self.closed = sqlite3.connect(":memory:"), closed

    def step(self, message):
        (length,) = self.connection.execute("select length(?)", [message["content"]]).fetchone()
        return {"role": "user", "content": str(length), "tool_calls": None, "raw": self.connection}

    def close(self):
        self.connection.close()
        with open(self.closed, "a") as file:
            file.write("closed\n")


async def unruly(how: str) -> str:
    """Misbehaves on its event loop.

    Args:
        how: exit, block, wait, or else not at all.
    """
    if how == "exit":
        sys.exit(1)
    if how == "block":
        threading.Event().wait()
    if how == "wait":
        await asyncio.wait_for(asyncio.Event().wait(), 0.01)
    return "fine"


def add(a: int, b: int) -> int:
    """
    Adds two integers.

    Args:
        a: The first.
        b: The second.

    Returns:
        Their sum.
    """
    return a + b


async def mul(a: int, b: int) -> int:
    """Multiplies.

    Args:
        a: The first.
        b: The second.
    """
    await asyncio.sleep(0.01)
    return a * b


def bad(a: int, b: int) -> str:
    """Raises, hangs or floods.

    Args:
        a: Decides which.
        b: Is ignored.
    """
    if a % 3 == 0:
        raise ValueError("no luck")
    if a % 3 == 1:
        threading.Event().wait()
    return "<end>x" * 1000


def tool_use(completions, **kwargs):
    """The form of TRL's examples: a completion is a list of messages."""
    return [
        sum(turn["content"].isdigit() for turn in completion if turn["role"] == "tool")
        - 0.1 * sum(len(turn.get("tool_calls", [])) for turn in completion)
        for completion in completions
    ]
