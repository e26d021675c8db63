"""Start a job over ssh on every host of a DeepSpeed hostfile, and stop all hosts when one of them ends.

The head is the machine where this is started. It runs on that machine's python3, so it uses only the standard library.
"""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from config_keys import _key_names
from supervise import _PLAIN_OPTIONS, GO_ON, KILL, STOP, LaunchError, StopSignals, ignore_stop_signals, say

USAGE = "Usage: launch/hostfile.sh HOSTFILE [--config FILE] [key.path=value ...]"
RUN = Path(__file__).absolute().with_name("run.sh")
SSH = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30", "-o", "ServerAliveInterval=60"]
FORWARDED = re.compile(
    r"""
    (?! VLLM_HOST_IP$ | WANDB_SERVICE$ )  # addresses on the head
    (?: (NCCL|GLOO|UCX|MV2|MLFLOW|PYTHON|FI_|TORCH_|PYTORCH_|VLLM_) \w*
      | (TRITON_|TORCHINDUCTOR_|TORCHDYNAMO_|FLASHINFER_|CUDA_CACHE_) \w*  # compilers and their caches
      | XDG_CACHE_HOME | CUTE_DSL_CACHE_DIR | TILELANG_CACHE_DIR | DG_JIT_CACHE_DIR | NUMBA_CACHE_DIR
      | (HF_|HUGGINGFACE_|HUGGING_FACE_|TRANSFORMERS_|TOKENIZERS_|WANDB_) \w* | JUDGE_API_KEY  # services and keys
      | OMP_NUM_THREADS | MASTER_ADDR | MASTER_PORT | MAX_RESTARTS | RESTART_DELAY | SKIP_SETUP_CHECKS
      | TRAIN_GRPO_STACK
    )
    """,
    re.ASCII | re.VERBOSE,
)


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield (location for error messages, line) for each line that is neither blank nor a comment."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise LaunchError(f"Cannot read {path}: {error}") from error
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            yield f"{path}, line {number}", line


def read_hosts(path: Path) -> dict[str, int]:
    hosts: dict[str, int] = {}
    for where, line in read_lines(path):
        match = re.fullmatch(r"(\w[\w.@:-]*)\s+slots=([1-9][0-9]*)\s*(#.*)?", line)
        if not match:
            raise LaunchError(f"{where}: expected 'HOST slots=N' with N at least 1, not {line!r}.")
        if match[1] in hosts:
            raise LaunchError(f"{where}: {match[1]} is listed twice.")
        hosts[match[1]] = int(match[2])
    if not hosts:
        raise LaunchError(f"{path} lists no host.")
    return hosts


def _requested_names() -> set[str]:
    names = os.environ.get("FORWARD_ENV", "").replace(",", " ").split()
    for position, name in enumerate(names, 1):
        if name not in os.environ or not name.isidentifier():
            # The entry is not printed: if the user wrote $NAME for NAME, it is the secret itself.
            raise LaunchError(f"Entry {position} of FORWARD_ENV is not the name of an exported variable.")
    return set(names)


def read_environment(arguments: Sequence[str] = ()) -> dict[str, str]:
    """Return the environment variables to set on every host."""
    named = _requested_names() | _key_names(list(arguments))
    variables = {name: value for name, value in os.environ.items() if name in named or FORWARDED.fullmatch(name)}
    file = os.environ.get("DS_ENV_FILE")
    candidates = [folder / (file or ".deepspeed_env") for folder in (Path.home(), Path())]
    paths = [path for path in candidates if path.is_file()]
    if file and not paths:
        raise LaunchError(f"DS_ENV_FILE names {file}, which is not a file.")
    for path in paths:
        for where, line in read_lines(path):
            match = re.fullmatch(r"""(?:export\s+)?([A-Za-z_][A-Za-z0-9_]*)\s*=\s*(["']?)(.*)\2""", line)
            if not match:
                raise LaunchError(f"{where}: expected NAME=VALUE.")  # the line is not printed: it may hold a token
            variables[match[1]] = match[3]
    return variables


def node_script(variables: dict[str, str], arguments: list[str], program: Sequence[str] = (str(RUN),)) -> bytes:
    """Return the script that starts the job on one host.

    It goes to bash's stdin, so that no value passes through a login shell or shows in ssh's command line.
    """
    directory = os.environ.get("PWD", "")  # keeps symbolic links, whose targets may differ between hosts
    if os.path.realpath(directory) != os.getcwd() or not directory:
        directory = os.getcwd()
    # The braces make bash read the whole script before it starts.
    # The second cat discards the output once the head is gone.
    script = f"""{{
        cd {shlex.quote(directory)} || exit 2
        export {shlex.join(f"{name}={value}" for name, value in variables.items())}
        {shlex.join([*program, *arguments])} 3>&2 2>&1 | {{ trap '' TERM USR1 HUP; cat || cat >/dev/null; }}
        exit "${{PIPESTATUS[0]}}"
    }}\n"""
    return os.fsencode(script)


class Host:
    def __init__(self, name: str, script: bytes) -> None:
        self.name = name
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115  ssh's own errors, and the cause of the node's failure
        try:
            self.ssh = subprocess.Popen(
                [*SSH, name, "bash"],
                stdin=subprocess.PIPE,
                stderr=self.errors,
                start_new_session=True,
                preexec_fn=ignore_stop_signals,  # the connection must last until the node has saved
            )
        except OSError as error:
            raise LaunchError(f"Cannot start ssh: {error}") from error
        self.send(script)

    def send(self, data: bytes) -> None:
        assert self.ssh.stdin
        with suppress(BrokenPipeError):
            while data:
                data = data[os.write(self.ssh.stdin.fileno(), data) :]

    def report(self) -> int:
        """Print why this host failed, and return the job's exit code."""
        code = self.ssh.returncode
        self.errors.seek(0)
        cause = self.errors.read().decode(errors="replace").strip()
        what = f"ssh to {self.name} failed." if code == 255 else f"{self.name} ended with exit code {code}."
        say(f"{what}\n{cause}".strip())
        return code if code in (2, 3, 4, 5, 130) else 1


def _next_order(signals: StopSignals, a_host_has_ended: bool) -> bytes:
    if signals.kill:
        return KILL
    if signals.stop or a_host_has_ended:
        return STOP
    return GO_ON


def watch(running: list[Host], signals: StopSignals) -> int:
    """Send the hosts an order twice a second until all have ended, and return the job's exit code."""
    ended: list[Host] = []
    announced = False
    deadline = float("inf")
    while running and time.monotonic() < deadline:
        if signals.stop and not announced:
            signals.announce()
            announced = True
        if signals.kill:
            deadline = min(deadline, time.monotonic() + 10)  # for a host that does not answer
        for host in running:
            host.send(_next_order(signals, bool(ended)))
        time.sleep(0.5)
        ended += [host for host in running if host.ssh.poll() is not None]
        running = [host for host in running if host not in ended]
    for host in running:
        host.ssh.kill()
        say(f"{host.name} did not answer. Its ranks may still be running.")
    for host in ended:
        if host.ssh.returncode:
            return host.report()
    return 130 if signals.interrupted else 0


def main(hostfile: Path, arguments: list[str], program: Sequence[str] = (str(RUN),)) -> int:
    """Run `program` with `arguments` on each host, and return the job's exit code."""
    slots = read_hosts(hostfile)
    variables = read_environment(arguments)
    names = list(slots)
    variables.setdefault("MASTER_ADDR", names[0].rpartition("@")[2])
    variables.update(NNODES=str(len(names)), TRAIN_GRPO_ATTACHED="1")
    if _PLAIN_OPTIONS.intersection(arguments):
        del names[1:]
    signals = StopSignals()
    hosts = []
    for rank, name in enumerate(names):
        host_variables = {**variables, "NODE_RANK": str(rank), "NPROC": str(slots[name])}
        hosts.append(Host(name, node_script(host_variables, arguments, program)))
    return watch(hosts, signals)


def _run(arguments: list[str], usage: str, program: Sequence[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(usage)
        return 0
    try:
        if not arguments or arguments[0].startswith("-"):
            raise LaunchError(f"The first argument must be a hostfile.\n{usage}")
        return main(Path(arguments[0]), arguments[1:], program)
    except LaunchError as error:
        say(f"Error: {error}")
        return 2


if __name__ == "__main__":
    sys.exit(_run(sys.argv[1:], USAGE, [str(RUN)]))
