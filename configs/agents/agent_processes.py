"""Imports the libraries once, and keeps a number of forked workers alive. agent_pool.py starts it.

Its argument is a socket, over which the trainer gets a connection to each worker, or why there is none.
Its input holds the settings.
"""

import gc
import importlib.util
import os
import pickle
import resource
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection


def fork_worker(control: socket.socket, work: Callable[[Connection], None]) -> None:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        socket.send_fds(control, [b"."], [theirs.fileno()])
        theirs.close()
        if os.fork():
            return
        try:
            control.close()
            work(Connection(ours.detach()))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def import_trainer(script: str) -> None:
    """By its path, since a copy may have another name."""
    spec = importlib.util.spec_from_file_location("train_grpo", script)
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def main(control: socket.socket) -> None:
    settings = pickle.load(sys.stdin.buffer)
    sys.path[1:] = settings["path"]
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each episode holds two sockets
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive a fork
    import_trainer(settings["script"])
    from agent_episode import Format
    from agent_worker import Worker

    chat_format = Format(settings)
    gc.freeze()  # so that the workers go on sharing this memory

    def work(connection: Connection) -> None:
        Worker(chat_format, connection).run()

    for _ in range(settings["workers"]):
        fork_worker(control, work)
    while not select.select([control], [], [], 0.1)[0]:  # it becomes readable only when the trainer is gone
        if os.waitpid(-1, os.WNOHANG)[0]:
            fork_worker(control, work)


if __name__ == "__main__":
    trainer = socket.socket(fileno=int(sys.argv[1]))
    try:
        main(trainer)
    except Exception as error:
        traceback.print_exc()
        trainer.sendall(f"!{error!r}".encode())
    finally:
        os.killpg(0, signal.SIGKILL)  # with all that the agents have started
