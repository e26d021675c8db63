"""The script as users start it, where it ends before any model loads."""

import sys

from launching import SCRIPT, execute

import train_grpo

HEAVY = ("vllm", "deepspeed", "transformers", "datasets")


def test_a_config_error_needs_no_slow_library():
    result = execute(sys.executable, "-X", "importtime", SCRIPT, "model.name=a/b", "data.train=c", "sed=1")
    imported = {line.rpartition("|")[2].strip() for line in result.stdout.splitlines()}
    assert "pydantic" in imported and not imported.intersection(HEAVY)
    assert result.returncode == 2
    assert "Did you mean 'seed'?" in result.stdout and "Traceback" not in result.stdout


def test_abbreviated_options_of_the_first_release_still_work():
    for short in ("--g", "--gp", "--gpu", "--gpu-", "--gpu-g"):
        options, _ = train_grpo.parse_command(["--c", "configs/gsm8k.yaml", "--d", "--r", "2", short, "40"])
        assert (options.config, options.dry_run, options.ranks, options.gpu_gib) == ("configs/gsm8k.yaml", True, 2, 40)
