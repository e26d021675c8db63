"""The script as users start it, where it ends before any model loads."""

import sys

from launching import SCRIPT, execute

HEAVY = ("vllm", "deepspeed", "transformers", "datasets")


def test_a_config_error_needs_no_slow_library():
    result = execute(sys.executable, "-X", "importtime", SCRIPT, "model.name=a/b", "data.train=c", "sed=1")
    imported = {line.rpartition("|")[2].strip() for line in result.stdout.splitlines()}
    assert "pydantic" in imported and not imported.intersection(HEAVY)
    assert result.returncode == 2
    assert "Did you mean 'seed'?" in result.stdout and "Traceback" not in result.stdout
