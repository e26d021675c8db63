"""The GPU kernels in Triton's interpreter, in float32. It must be on before Triton is imported, hence a process."""

import json
import sys

import pytest
from launching import CPU, SUPPORT, execute


@pytest.fixture(scope="module")
def figures(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "figures.json"
    result = execute(sys.executable, SUPPORT / "kernel_checks.py", path, env=CPU | {"TRITON_INTERPRET": "1"})
    assert result.returncode == 0, result.stdout[-6000:]
    return json.loads(path.read_text())


@pytest.mark.parametrize("case", ["one long row", "unequal rows", "large batch"])
def test_a_fused_decode_step_equals_a_plain_one(figures, case):
    gaps, leaves_the_rest_of_the_cache = figures["decode"][case]
    assert all(gap < 1e-5 for gap in gaps) and leaves_the_rest_of_the_cache


def test_attention_and_its_gradients_equal_plain_ones(figures):
    assert len(figures["attention"]) == 4 and all(gap < 1e-5 for gap in figures["attention"])


def test_tokens_are_drawn_with_the_probabilities_that_are_reported(figures):
    sampled = figures["sampling"]
    assert sampled["deviations"] < 4 and sampled["repeats in another row"] and sampled["greedy"]
    assert sampled["logprob gap"] < 1e-5 and sampled["greedy logprob gap"] < 1e-5


def test_the_fingerprint_is_the_one_that_pytorch_gives(figures):
    ours, expected = zip(*figures["fingerprints"], strict=True)
    assert ours == expected and len(set(ours)) == 4
