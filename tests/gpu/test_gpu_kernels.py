"""The kernels of configs/kernels/ at real sizes, at which one that began too early would read the wrong values."""

import numpy as np
import plain_decode
import pytest
import torch
from kernel_checks import attention_gaps, both_fingerprints, decode, sampling_figures

import train_grpo

needs_hopper = pytest.mark.skipif(not train_grpo._is_hopper(), reason="needs a Hopper GPU")
# The widths of the model and of its feed-forward layers, the heads of queries and of keys, and their size.
SHAPES = {
    "qwen2.5-1.5b": ((1536, 8960, 12, 2, 128), {"bias": True, "dtype": torch.bfloat16}),
    "qwen3-8b": ((4096, 12288, 32, 8, 128), {"norms": True, "dtype": torch.bfloat16}),
    "smollm2-360m": ((960, 2560, 15, 5, 64), {"dtype": torch.float16}),
}


@needs_hopper
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("rows", [2, 32, 48, 160])
def test_a_fused_decode_step_equals_a_plain_one_and_repeats_exactly(shape, rows):
    torch.manual_seed(0)
    lengths = [3000, *np.random.default_rng(0).integers(1, 400, rows - 2), 0]
    step = plain_decode.random_step(lengths, *SHAPES[shape][0], layers=3, device="cuda", **SHAPES[shape][1])
    gaps, leaves_the_rest_of_the_cache = plain_decode.gaps(decode, step)
    print(gaps)
    assert all(gap < 0.01 for gap in gaps) and leaves_the_rest_of_the_cache

    # Inputs alternate, so what an earlier step left in a buffer is wrong for this one.
    inputs = step[0].clone(), torch.randn_like(step[0])
    expected = [decode(embedded, *step[1:]) for embedded in inputs]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = decode(*step)
    differences = 0
    for number in range(200):
        step[0].copy_(inputs[number % 2])
        graph.replay()
        differences += (output != expected[number % 2]).sum()
    assert differences == 0


@pytest.mark.parametrize("temperature", [0.6, 1.0])
def test_tokens_are_drawn_with_the_probabilities_that_are_reported(temperature):
    torch.manual_seed(0)
    logits = (2.5 * torch.randn(151936, device="cuda")).bfloat16()
    logits[4000:9000] = -torch.inf
    print(sampled := sampling_figures(logits, temperature, 60000))
    assert abs(sampled["deviations"]) < 4 and sampled["repeats in another row"] and sampled["greedy"]
    assert sampled["logprob gap"] < 1e-4 and sampled["greedy logprob gap"] < 1e-4


@needs_hopper
@pytest.mark.parametrize(("sizes", "dtype"), [((12, 2, 128), torch.bfloat16), ((15, 5, 64), torch.float16)])
def test_attention_and_its_gradients_equal_plain_ones(sizes, dtype):
    torch.manual_seed(0)
    cases = [([269, 1, 2100, 33, 64, 300], [269, 270, 2369, 302, 333, 300]), ([256], [256]), ([2] * 300, [9] * 300)]
    for queries, keys in cases:
        print(gaps := attention_gaps(queries, keys, *sizes, device="cuda", dtype=dtype))
        assert all(gap < 0.01 for gap in gaps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_fingerprint_is_the_one_that_the_cpu_gives(dtype):
    torch.manual_seed(0)
    values = torch.randn(3001, 1000, device="cuda") * torch.logspace(3, -44, 1000, device="cuda")  # with subnormals
    ours, expected = zip(*both_fingerprints(values.to(dtype)), strict=True)
    assert ours == expected and len(set(ours)) == 4
