"""The train-grpo command: the trainer, or one of the tools in this folder. Each is imported only when it is chosen."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

_HERE = Path(__file__).absolute().parent

_OVERVIEW = """\
Commands, each with its own --help:
  train-grpo launch      train on all of this node's GPUs or on several nodes, with restarts (no arguments: the demo)
  train-grpo export      write a checkpoint's weights in Hugging Face format
  train-grpo diagnose    find why trainer and engine give different logprobs
  train-grpo check       compare a run's metrics with limits
  train-grpo files       print the folder that holds configs/, docs/ and launch/slurm.sh

Without a command, train-grpo is one rank of the trainer:
"""

_LAUNCH_HELP = """\
usage: train-grpo launch [--hostfile FILE] [--config FILE] [--preset NAME] [key.path=value ...]

Train with one rank for each GPU, and restart after a crash. With no arguments, run the demo.
--hostfile must come first, and starts the job over ssh on each 'HOST slots=N' in FILE.
All other arguments go to the trainer: train-grpo --help lists them.

variables:
  NPROC                       ranks on this node (one for each visible GPU)
  NNODES, NODE_RANK           the number of nodes (1), and this node's index, from 0
  MASTER_ADDR, MASTER_PORT    where the other nodes reach node 0 (port 29500)
  MAX_RESTARTS                restarts after a crash (3)
  RESTART_DELAY               seconds before each restart (10)
  FORWARD_ENV                 with --hostfile, more variables to send to the hosts: NAME,NAME

Under Slurm:
  sbatch --nodes 4 --gpus-per-node 8 "$(train-grpo files)/launch/slurm.sh" --config run.yaml

See {manual}"""

_FILES_HELP = """\
usage: train-grpo files

Print the folder that holds the recipes, presets and example tasks (configs/), docs/ and launch/slurm.sh."""


def _import_tool(name: str) -> ModuleType:
    """Import a tool as a top-level module. The tools also run as scripts, so they import each other that way."""
    if str(_HERE) not in sys.path:
        sys.path.insert(0, str(_HERE))
    return importlib.import_module(name)


def _asks_for_help(arguments: list[str]) -> bool:
    return "-h" in arguments or "--help" in arguments


def _launch(arguments: list[str]) -> int:
    if _asks_for_help(arguments):
        print(_LAUNCH_HELP.format(manual=_HERE.parent / "docs" / "launching.md"))
        return 0
    if arguments and arguments[0].startswith("--hostfile="):
        arguments = [*arguments[0].split("=", 1), *arguments[1:]]
    if arguments[:1] == ["--hostfile"]:
        usage = _LAUNCH_HELP.splitlines()[0]
        return _import_tool("hostfile")._run(arguments[1:], usage, [sys.executable, str(_HERE / "start.py")])
    return _import_tool("start").main(arguments)


def _files(arguments: list[str]) -> int:
    if not arguments:
        print(_HERE.parent)
        return 0
    if _asks_for_help(arguments):
        print(_FILES_HELP)
        return 0
    print(_FILES_HELP, file=sys.stderr)
    return 2


def main() -> int | None:
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    arguments = sys.argv[2:]
    if name == "launch":
        return _launch(arguments)
    if name == "files":
        return _files(arguments)
    tools = {"export": "export", "diagnose": "diagnose", "check": "check_metrics"}
    if name in tools:
        return _import_tool(tools[name]).main(arguments, command=f"train-grpo {name}")
    if name.isalpha() or not name:  # neither an option nor a setting
        problem = f"Error: {name!r} is no command." if name else "Error: Give a command, or the trainer's settings."
        print(f"{_OVERVIEW}  train-grpo [--config FILE] [key.path=value ...]\n\n{problem}", file=sys.stderr)
        return 2
    if _asks_for_help(sys.argv):
        print(_OVERVIEW, flush=True)
    import train_grpo

    train_grpo.main()
    return 0
