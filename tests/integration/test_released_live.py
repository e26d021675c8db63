"""What unit/test_released.py leaves out, because it needs vLLM, DeepSpeed or a process of its own."""

import json
import sys
from pathlib import Path

import pytest
import released_usage as usage
from launching import CPU, SUPPORT, execute

import train_grpo

pytestmark = pytest.mark.slow

NEED_THE_PINNED_VLLM = ["engine.weights_and_generation", "engine.rollouts_by_hand", "patches.cpu_patches"]


@pytest.fixture(scope="module")
def results(tmp_path_factory, model):
    folder, env = tmp_path_factory.mktemp("released"), CPU | {"PYTHONPATH": str(Path(train_grpo.__file__).parent)}
    output = execute(sys.executable, SUPPORT / "released_launch.py", folder, model(), env=env).stdout[-6000:]
    assert (folder / "results.json").exists(), output
    results = json.loads((folder / "results.json").read_text())
    assert results["script"] == train_grpo.__file__
    return results | {"output": output}


@pytest.mark.parametrize("name", usage.load_checks(usage.LIVE_PROGRAMS))
def test_a_program_against_the_release_gets_the_same_results(results, name):
    if name in NEED_THE_PINNED_VLLM and train_grpo._has_newer_vllm():
        pytest.skip("uses multi-step decode or a patch of vLLM 0.26")
    if failure := results["failures"].get(name, f"The launch ended early:\n{results['output']}"):
        pytest.fail(failure, pytrace=False)


@pytest.mark.pinned_vllm
def test_the_programs_use_every_released_name(results):
    assert results["left_out"] == []
