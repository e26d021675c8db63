"""released_launch.py FOLDER MODEL [CHECK ...] runs the live programs on one rank, and writes FOLDER/results.json."""

import json
import sys
import traceback
from pathlib import Path

import pytest
import released_usage as usage
from driver import forget_vllm_groups

import train_grpo


def main(folder, model, names):
    checks, failures = usage.load_checks(usage.LIVE_PROGRAMS), {}
    for name in names or checks:
        (folder / name).mkdir()
        try:
            usage.run_check(checks[name], folder=folder / name, model=model)
            failures[name] = None
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
        results = {"script": train_grpo.__file__, "failures": failures, "left_out": usage.left_out(live=True)}
        (folder / "results.json").write_text(json.dumps(results))  # after each, as the next may end the process
        forget_vllm_groups()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
