"""A trainer with train_grpo.py's exit codes, outcome file and signals, and no torch.

PLAN has a word for each attempt: finish, wait (for a signal), late (wait, with slow start-up), time_limit, die (the
last rank is killed), vanish (exit 0 with no outcome) or an exit code. Ranks meet and leave records in RECORDS.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn


class ConfigError(Exception):
    pass


def parse_arguments() -> None:
    if "bad=1" in sys.argv:
        raise ConfigError("bad is no key.")


def write(path: Path, content: object) -> None:
    draft = path.with_name(f".{os.getpid()}")
    draft.write_text(json.dumps(content))
    draft.replace(path)


def end(code: int, message: str = "", stopped: bool = False) -> NoReturn:
    if message and rank == 0:
        print(message, file=sys.stderr, flush=True)
    write(Path(os.environ["TRAIN_GRPO_OUTCOME_FILE"]), {"code": code, "stopped": stopped, "message": message})
    os._exit(code)


def meet(name: str) -> None:
    (records / f"{name}-{attempt}-{rank}").touch()
    while len(list(records.glob(f"{name}-{attempt}-*"))) < size:
        time.sleep(0.02)


if __name__ == "__main__":
    if {"--help", "--version", "--dry-run"}.intersection(sys.argv):
        print(f"plain: {'RANK' not in os.environ and 'TRAIN_GRPO_OUTCOME_FILE' not in os.environ}", file=sys.stderr)
        sys.exit(0)
    records, rank, size = Path(os.environ["RECORDS"]), int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
    try:
        parse_arguments()
    except ConfigError as error:
        print(f"Error: {error}", file=sys.stderr)
        end(2)
    attempt = len(list(records.glob(f"start-*-{rank}")))
    plan = os.environ["PLAN"].split()[attempt]
    record = {"arguments": sys.argv[1:], "cwd": os.getcwd(), "env": dict(os.environ)}
    write(records / f"start-{attempt}-{rank}", record)
    if plan == "late":
        time.sleep(1.5)
    stop = records / f"stop-{attempt}"
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: stop.touch())
    worker = subprocess.Popen(["sleep", "600"], start_new_session=True)  # never ended by this rank
    meet("ready")

    if plan in ("wait", "late"):
        while not stop.exists():
            time.sleep(0.02)
        meet("saving")
        while (records / "hold").exists():  # a long save, which reports to the console
            print("saving", flush=True)
            time.sleep(0.02)
        write(records / f"saved-{attempt}-{rank}", {"worker_alive": worker.poll() is None})
        end(0, stopped=True)
    if plan in ("finish", "time_limit"):
        end(0, stopped=plan == "time_limit")
    if plan == "vanish":
        os._exit(0)
    if plan == "die":
        if rank == size - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        while not stop.exists():  # from torchrun
            time.sleep(0.02)
        end(0, stopped=True)  # which the launcher must not believe
    end(int(plan), f"The cause of code {plan}.")
