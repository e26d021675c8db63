"""Reads a large source in several processes, and keeps the result on disk.

The rows come in chunks. A chunk's file is named for a hash of its rows and of the settings that they are read with, so
no file can be stale. It holds a pickle for each value, and then one for the list of the chunk's results. An index lists
where the values that are used stand, and each is read when it is needed.
"""

from __future__ import annotations

import array
import itertools
import json
import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

CHUNK_ROWS = 2048
MOST_WORKERS = 32
# For each row: a result, the value to store or None, and that value's facts.
ReadChunk = Callable[[list[Any]], Iterable[tuple[Any, Any, Sequence[int]]]]
_read_chunk: ReadChunk  # in a worker


@contextmanager
def _appearing_whole(path: Path) -> Iterator[IO[bytes]]:
    partial = path.with_suffix(f".{os.getpid()}.partial")
    with partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _start_worker(read_chunk: ReadChunk) -> None:
    global _read_chunk
    _read_chunk = read_chunk
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads are not forked
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
    parent: Any = multiprocessing.parent_process()

    def await_the_parents_end() -> None:
        """A worker that outlived it would keep the lock on the run's folder."""
        parent.join()
        os._exit(1)

    def await_the_parents_signal() -> None:
        """A job scheduler signals every process, and the parent then decides when to stop."""
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
            pass
        os._exit(1)

    for watch in (await_the_parents_end, await_the_parents_signal):
        threading.Thread(target=watch, daemon=True).start()


def _write_chunk(rows: bytes, path: Path) -> None:
    with _appearing_whole(path) as file:
        results = []
        for result, value, facts in _read_chunk(pickle.loads(rows)):
            results.append((result, None if value is None else (file.tell(), *facts)))
            if value is not None:
                pickle.dump(value, file)
        start = file.tell()
        pickle.dump(results, file)
        file.write(start.to_bytes(8) + path.name.encode())


def _is_whole(chunk: Path) -> bool:
    """A chunk's file ends with its own name, which a copy that was cut short lacks."""
    try:
        with chunk.open("rb") as file:
            file.seek(-len(chunk.name), os.SEEK_END)
            return file.read() == chunk.name.encode()
    except OSError:
        return False


def _results_in(path: Path) -> list[tuple[Any, tuple[int, ...] | None]]:
    with path.open("rb") as file:
        file.seek(-8 - len(path.name), os.SEEK_END)
        file.seek(int.from_bytes(file.read(8)))
        return pickle.load(file)


class Stored(Sequence[Any]):
    """The values that an index lists."""

    def __init__(self, index: Path) -> None:
        self.path = index
        written = json.loads(index.with_suffix(".json").read_bytes())
        self.report: str = written["report"]
        self.files = [index.with_name(name) for name in written["chunks"]]
        self.entries = np.load(index, mmap_mode="r")  # [values; chunk, offset and then the facts]

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, number: Any) -> Any:
        chunk, offset, *_ = self.entries[int(number)].tolist()
        with self.files[chunk].open("rb") as file:
            file.seek(offset)
            return pickle.load(file)

    def fact(self, number: int) -> np.ndarray:
        return self.entries[:, 2 + number]


class RowCache:
    """One source's folder. It keeps only what the latest index needs."""

    def __init__(self, folder: Path, settings: str) -> None:
        self.folder, self.settings = folder, settings.encode()
        self.chunks: list[Path] = []

    def path(self, content: bytes, suffix: str) -> Path:
        return self.folder / (xxhash.xxh3_128(xxhash.xxh3_128(self.settings).digest() + content).hexdigest() + suffix)

    def find(self, key: str) -> Stored | None:
        """What `save` was given with this key, if all of it is still there."""
        try:
            stored = Stored(self.path(key.encode(), ".npy"))
        except (OSError, ValueError, EOFError):
            return None
        return stored if all(map(_is_whole, stored.files)) else None

    def read(self, rows: Iterator[Any], read_chunk: ReadChunk) -> Iterator[tuple[Any, tuple[int, ...] | None]]:
        """Yield each row's result in order, with the entry of its value. Only new chunks go to `read_chunk`."""
        self.folder.mkdir(parents=True, exist_ok=True)
        workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
        # A fork has the tokenizer and the user's code at once, where a new process would import for many seconds.
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (read_chunk,))
        ahead: deque[tuple[Path, Future[None] | None]] = deque()
        try:
            while True:
                while len(ahead) < 2 * workers and (chunk := list(itertools.islice(rows, CHUNK_ROWS))):
                    pickled = pickle.dumps(chunk)
                    path = self.path(pickled, ".chunk")
                    ahead.append((path, None if _is_whole(path) else pool.submit(_write_chunk, pickled, path)))
                if not ahead:
                    return
                path, writing = ahead.popleft()
                if writing:
                    writing.result()
                if path not in self.chunks:  # a file may be listed twice
                    self.chunks.append(path)
                number = self.chunks.index(path)
                for result, entry in _results_in(path):
                    yield result, entry and (number, *entry)
        finally:
            pool.shutdown(cancel_futures=True)

    def save(self, entries: array.array[int], count: int, report: str, key: str | None) -> Stored:
        """Write the index of `count` entries, which are laid end to end. With a key, `find` will find it."""
        index = self.path(key.encode() if key else entries.tobytes() + repr(self.chunks).encode(), ".npy")
        with _appearing_whole(index) as file:
            np.save(file, np.frombuffer(entries, np.int64).reshape(count, -1))
        with _appearing_whole(index.with_suffix(".json")) as file:
            file.write(json.dumps({"chunks": [chunk.name for chunk in self.chunks], "report": report}).encode())
        for unused in set(self.folder.iterdir()) - {index, index.with_suffix(".json"), *self.chunks}:
            if unused.suffix in (".chunk", ".npy", ".json", ".partial"):
                unused.unlink()
        return Stored(index)
