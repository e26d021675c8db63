"""Start this node's part of a job in the current environment. run.sh and `train-grpo launch` both call this.

It sets defaults for what the user left out. Then supervise.py runs the ranks.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import supervise

_CONFIGS = Path(__file__).absolute().parent.parent / "configs"


def _put_environment_on_path() -> None:
    """Libraries run programs such as ninja by name, and the environment may not be activated."""
    programs = str(Path(sys.executable).parent)
    folders = os.get_exec_path()
    if programs not in folders:
        os.environ["PATH"] = os.pathsep.join([programs, *folders])


def _set_unless_given(name: str, value: str) -> None:
    if not os.environ.get(name):
        os.environ[name] = value


def _count_gpus() -> int:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return len([device for device in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if device])
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], stdin=subprocess.DEVNULL, capture_output=True).stdout
    except OSError:
        return 0
    return len([line for line in listing.splitlines() if line.startswith(b"GPU")])


def _prepare_demo() -> list[str]:
    """Write the demo's data to a new folder, and return the trainer's arguments."""
    os.makedirs("runs", exist_ok=True)
    made = tempfile.mkdtemp(prefix=time.strftime("demo-%Y%m%d-%H%M%S-"), dir="runs")
    folder = Path("runs", Path(made).name)
    subprocess.run([sys.executable, _CONFIGS / "tasks" / "demo.py", folder / "data"], check=True)
    return [
        "--config",
        str(_CONFIGS / "demo.yaml"),
        f"output_dir={folder}",
        f"data.train={folder}/data/train.jsonl",
        f"data.validation.demo.path={folder}/data/validation.jsonl",
    ]


def main(arguments: list[str]) -> int:
    _put_environment_on_path()
    if os.environ.get("NNODES", "") in ("", "1"):  # one node needs no outside address
        _set_unless_given("VLLM_HOST_IP", "127.0.0.1")
        _set_unless_given("GLOO_SOCKET_IFNAME", "lo")
        if not arguments:
            try:
                arguments = _prepare_demo()
            except (OSError, subprocess.CalledProcessError) as error:
                supervise.say(f"Error: Cannot write the demo's data to runs/: {error}")
                return 2
    if supervise._PLAIN_OPTIONS.intersection(arguments):
        os.execv(sys.executable, [sys.executable, str(supervise.TRAINER), *arguments])
    if not os.environ.get("NPROC"):
        os.environ["NPROC"] = str(max(_count_gpus(), 1))
    return supervise.main(arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
