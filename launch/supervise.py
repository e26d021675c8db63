"""Run this node's ranks for start.py: forward stop requests, restart after a crash, return the trainer's exit code.

Under hostfile.py, TRAIN_GRPO_ATTACHED is set: orders arrive on stdin, and the cause of a failure leaves on fd 3.
hostfile.py imports this file outside .venv, so only the standard library may be imported at the top.
"""

from __future__ import annotations

import ctypes
import json
import logging
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import TCPStore

SELF = Path(__file__).absolute()
TRAINER = SELF.parent.parent / "train_grpo.py"
if not TRAINER.exists() and TRAINER.parent.name == "train_grpo_files":  # a wheel puts that folder beside the trainer
    TRAINER = SELF.parents[2] / "train_grpo.py"
_PLAIN_OPTIONS = {"-h", "--help", "--version", "--dry-run"}  # these need one process, on one node
_OWN_STORE = "127.0.0.1:0"  # this endpoint tells torchrun() to open the store on a free loopback port
TORCHRUN = "--as-torchrun"
ATTACHED = bool(os.environ.pop("TRAIN_GRPO_ATTACHED", ""))
GO_ON, STOP, KILL = b".", b"s", b"k"  # a hostfile's head repeats one of these on each node's stdin
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
HEAD_TIMEOUT = 300  # seconds; a head that loses power or its network closes no connection
ORPHANED = signal.SIGRTMIN  # fatal, and sent by no scheduler: the one signal that torchrun may act on
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
prctl = ctypes.CDLL(None).prctl

CHECK_CONFIG = """
import sys
sys.path[0] = sys.argv.pop(1)
import train_grpo
try:
    train_grpo.parse_arguments()
except train_grpo.ConfigError as error:
    print(f"Error: {error}", file=sys.stderr)
    sys.exit(2)
"""


class LaunchError(Exception):
    """A setting that cannot work. The exit code is 2."""


def say(message: str, descriptor: int = 2) -> None:
    with suppress(OSError):  # a closed console must not interrupt a save
        os.write(descriptor, f"{message}\n".encode(errors="backslashreplace"))


def ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class StopSignals:
    """Records the stop signals that this process receives."""

    def __init__(self) -> None:
        self.stop = False  # save, then stop
        self.kill = False  # end at once, without saving
        self.interrupted = False  # Ctrl-C was pressed
        self.resumable = False  # every signal so far was SIGUSR1, the scheduler's warning of its time limit
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                signal.signal(number, self.receive)

    def receive(self, number: int, _frame: object) -> None:
        self.resumable = number == signal.SIGUSR1 and (self.resumable or not self.stop)
        self.stop = True
        if number == signal.SIGINT:
            self.kill = self.interrupted  # the second Ctrl-C kills
            self.interrupted = True

    def announce(self) -> None:
        say("Saving and stopping." + (" Press Ctrl-C again to end at once." if self.interrupted else ""))


@dataclass
class Outcome:
    code: int
    stopped: bool = False
    message: str = ""
    shown: bool = False  # the message is already the last thing on this console


def number(name: str, default: int | None, low: int, high: int | None = None) -> int:
    """Read a whole number from the environment variable `name`, and check its range."""
    text = os.environ.get(name) or ("" if default is None else str(default))
    if text.isdecimal() and low <= int(text) and (high is None or int(text) <= high):
        return int(text)
    allowed = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise LaunchError(f"{name} must be a whole number {allowed}, but is {repr(text) if text else 'not set'}.")


def rendezvous_options(nodes: int) -> list[str]:
    if nodes == 1:
        if os.environ.get("NODE_RANK", "") not in ("", "0"):
            raise LaunchError("NODE_RANK is set, so NNODES must give the number of nodes.")
        return ["--rdzv-backend=static", f"--rdzv-endpoint={_OWN_STORE}", "--local-addr=127.0.0.1"]
    rank = number("NODE_RANK", None, 0, nodes - 1)
    port = number("MASTER_PORT", 29500, 1, 65535)
    address = os.environ.get("MASTER_ADDR", "").strip("[]")
    if not address:
        raise LaunchError("With several nodes, MASTER_ADDR must be the name or address of the node with NODE_RANK=0.")
    try:
        socket.getaddrinfo(address, port)  # torchrun would keep trying for ten minutes
    except (OSError, UnicodeError) as error:
        raise LaunchError(f"MASTER_ADDR is {address!r}, which this node cannot resolve.") from error
    endpoint = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
    return [f"--nnodes={nodes}", f"--node-rank={rank}", "--rdzv-backend=static", f"--rdzv-endpoint={endpoint}"]


class Requests(StopSignals):
    """Records requests to stop, from signals and from a hostfile's head."""

    def __init__(self) -> None:
        super().__init__()
        self.heard = time.monotonic()

    def wait(self, seconds: float) -> None:
        """Sleep, then read the orders that the head has sent meanwhile."""
        time.sleep(seconds)
        if not ATTACHED:
            return
        if select.select([0], [], [], 0)[0]:
            orders = os.read(0, 1 << 16)
            self.heard = time.monotonic()
            if not orders or STOP in orders:  # an empty read means that the head has closed the connection
                self.stop = True
            if KILL in orders:
                self.kill = True
        if self.kill or time.monotonic() - self.heard > HEAD_TIMEOUT:
            self.stop = True


def children(parent: int, leaders_only: bool = False) -> set[int]:
    """Return the ids of a process's children, or only of the session leaders among them.

    torchrun makes each rank a session leader, unlike the short-lived tools that importing torch may run.
    """
    found = set()
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError):  # it has ended
            fields = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()
            pid, parent_pid, session = int(name), int(fields[1]), int(fields[3])
            if parent_pid == parent and (not leaders_only or session == pid):
                found.add(pid)
    return found


def _open_loopback_store() -> TCPStore:
    """Open a TCPStore that listens on loopback only.

    A TCPStore listens on every interface, whatever its address, unless it is handed a socket.
    While this one lives, multi_tenant makes torchrun's store on the same port share its server. The static rendezvous
    gives that store to the ranks, where the c10d one would open a second for them.
    """
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    descriptor = listener.detach()  # the store closes it
    return TCPStore(host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=descriptor)


def torchrun(failure_file: str, *arguments: str) -> int:
    """Run torchrun in this process. On a failure, write one line to `failure_file` in place of its long report."""
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    logging.disable(logging.ERROR)
    try:
        options = parse_args(arguments)
        if options.rdzv_endpoint == _OWN_STORE:
            store = _open_loopback_store()
            options.rdzv_endpoint = f"{store.host}:{store.port}"
        run(options)
        return 0
    except ChildFailedError as error:
        rank, first = next(iter(error.failures.items()))  # torchrun itself ended the later ones
        how = f"was killed by {first.signal_name()}" if first.exitcode < 0 else f"ended with code {first.exitcode}"
        cause = f"Rank {rank} {how}."
    except Exception as error:
        cause = f"torchrun failed: {error}".splitlines()[0]
    Path(failure_file).write_text(cause)
    return 1


def prepare_child() -> None:
    # torchrun kills its ranks 30 s after a signal, which would cut a save short. The ranks inherit this too, so a
    # signal that comes before their handlers does no harm.
    ignore_stop_signals()
    prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(ORPHANED))


class Node:
    def __init__(self, arguments: list[str], requests: Requests) -> None:
        self.arguments = arguments
        self.requests = requests
        self.nodes = number("NNODES", 1, 1)
        ranks = number("NPROC", 1, 1)
        self.max_restarts = number("MAX_RESTARTS", 3, 0)
        self.delay = number("RESTART_DELAY", 10, 0)
        self.options = [f"--nproc-per-node={ranks}", *rendezvous_options(self.nodes)]
        self.plain = self.nodes * ranks == 1  # a single rank runs without torchrun
        if not arguments:
            raise LaunchError("The demo runs on one node. Give --config FILE.")
        self.bystanders = children(os.getpid())  # such as the tee of `run.sh > >(tee log)`
        prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))  # the orphans of a dead rank become our children

    def run(self) -> Outcome:
        if not self.plain:
            self.check_config()
        outcome = self.attempt()
        for restart in range(1, self.max_restarts + 1):
            if outcome.code != 1 or self.requests.stop:
                break
            cause = outcome.message.rstrip().rpartition("\n")[2]
            say(f"Restart {restart} of {self.max_restarts} in {self.delay} s, after: {cause}")
            outcome.shown = False
            until = time.monotonic() + self.delay  # for the other nodes to leave the old attempt's store
            while time.monotonic() < until and not self.requests.stop:
                self.requests.wait(0.1)
            if not self.requests.stop:
                outcome = self.attempt()
        return outcome

    def check_config(self) -> None:
        """Report a config error once, not from every rank, and before waiting for other nodes."""
        command = [sys.executable, "-c", CHECK_CONFIG, str(TRAINER.parent), *self.arguments]
        check = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        if check.returncode == 2:
            raise LaunchError(os.fsdecode(check.stderr).strip().removeprefix("Error: "))

    def command(self, folder: Path) -> list[str]:
        if self.plain:
            return [sys.executable, str(TRAINER), *self.arguments]
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # torchrun's default
        launcher = [sys.executable, str(SELF), TORCHRUN, str(folder / "failure"), *self.options]
        # torchrun reads each argument as a string.Template, which would turn $$ into $.
        escaped = [argument.replace("$", "$$") for argument in (str(TRAINER), *self.arguments)]
        return [*launcher, f"--log-dir={folder}", f"--signals-to-handle={ORPHANED.name}", "--", *escaped]

    def attempt(self) -> Outcome:
        """Start the ranks once, and wait until they end."""
        self.requests.wait(0)
        if not self.requests.stop:
            with tempfile.TemporaryDirectory(prefix="train_grpo-") as name:
                folder = Path(name)
                child = subprocess.Popen(
                    self.command(folder),
                    env=os.environ | {"TRAIN_GRPO_OUTCOME_FILE": str(folder / "outcome.json")},
                    stdin=subprocess.DEVNULL if ATTACHED else None,
                    start_new_session=True,  # out of reach of the terminal's Ctrl-C
                    preexec_fn=prepare_child,
                )
                try:
                    ended = self.watch(child, folder)
                finally:
                    self.kill_all()
                if ended:
                    return self.read_outcome(child.returncode, folder)
        if self.requests.kill:
            return Outcome(130, message="Killed. Steps since the last checkpoint are lost.")
        return Outcome(0, stopped=True, message="Stopped before the ranks started.")

    def watch(self, child: subprocess.Popen[bytes], folder: Path) -> bool:
        """Wait for the child to end, forwarding stop requests to the ranks. Return False if it must be killed."""
        signalled = 0.0
        while child.poll() is None:
            if self.requests.kill:
                return False
            # The signal is repeated every second, because a rank that is still starting ignores it.
            if self.requests.stop and time.monotonic() - signalled > 1 and not (folder / "outcome.json").exists():
                ranks = {child.pid} if self.plain else children(child.pid, leaders_only=True)
                if not signalled and not ranks:  # nothing to save, and the other nodes may never come
                    return False
                if not signalled and not ATTACHED:
                    self.requests.announce()
                for rank in ranks:
                    with suppress(ProcessLookupError):
                        os.kill(rank, signal.SIGUSR1 if self.requests.resumable else signal.SIGTERM)
                signalled = time.monotonic()
            self.requests.wait(0.1)
        return True

    def kill_all(self) -> None:
        """Kill all descendants, a generation at a time: the orphans of each become our children."""
        deadline = time.monotonic() + 60  # a process that is stuck in a driver cannot be killed
        while True:
            left = children(os.getpid()) - self.bystanders
            if not left or time.monotonic() >= deadline:
                return
            for pid in left:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
            time.sleep(0.05)

    def read_outcome(self, status: int, folder: Path) -> Outcome:
        with suppress(OSError, ValueError):
            report = json.loads((folder / "outcome.json").read_text())
            if report["code"]:
                # A rank has printed the message, but after a crash or a lost store other ranks may print below it.
                shown = self.plain or (self.nodes == 1 and report["code"] != 1)
                return Outcome(report["code"], message=report["message"], shown=shown)
            if status == 0:
                return Outcome(0, stopped=report["stopped"])
        with suppress(OSError):
            return Outcome(1, message=(folder / "failure").read_text())
        name = "The trainer" if self.plain else "torchrun"
        if status < 0:
            return Outcome(1, message=f"{name} was killed by signal {-status} ({signal.strsignal(-status)}).")
        if status == 2:  # a usage error that came before the trainer could report
            return Outcome(2)
        return Outcome(1, message=f"{name} ended with exit code {status} and reported no outcome.")


def main(arguments: list[str] | None = None) -> int:
    requests = Requests()
    try:
        requeue_code = number("REQUEUE_EXIT_CODE", 0, 0, 255)
        outcome = Node(sys.argv[1:] if arguments is None else arguments, requests).run()
    except LaunchError as error:
        outcome = Outcome(2, message=f"Error: {error}")
    if outcome.message and (ATTACHED or not outcome.shown):
        say(outcome.message, 3 if ATTACHED else 2)
    if outcome.code:
        return outcome.code
    if requests.interrupted:
        return 130
    if outcome.stopped and (requests.resumable or not requests.stop):
        return requeue_code
    return 0


if __name__ == "__main__":
    if sys.argv[1:2] == [TORCHRUN]:
        sys.exit(torchrun(*sys.argv[2:]))
    sys.exit(main())
