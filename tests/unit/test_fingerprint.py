import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from train_grpo import find_stale, fingerprint


@given(st.integers(0, 1000), st.sampled_from([torch.bfloat16, torch.float32]), st.integers(0, 40))
def test_a_fingerprint_survives_fusing_and_notices_the_smallest_change(seed, dtype, cut):
    tensor = torch.randn(40, 8, generator=torch.Generator().manual_seed(seed)).to(dtype)
    assert fingerprint(tensor) == fingerprint(tensor[:cut].T) + fingerprint(tensor[cut:].float())
    nudged = tensor.clone()
    bits = nudged.view(torch.int16 if dtype == torch.bfloat16 else torch.int32)
    bits[0, 0] += 1
    bits[1, 1] -= 1
    assert fingerprint(nudged) != fingerprint(tensor)


SENT = {
    "l.0.attn.q.weight": (4, 1),
    "l.0.attn.k.weight": (2, 2),
    "l.0.attn.q.bias": (2, 5),
    "l.0.attn.o.weight": (4, 7),
}
HELD = {"l.0.attn.qk.weight": (6, 3), "l.0.attn.qk.bias": (2, 5), "l.0.attn.o.weight": (4, 7)}


@pytest.mark.parametrize(
    ("sent", "held", "problem"),
    [
        ({}, {"l.0.attn.qk.bias": (2, 6)}, "the engine's l.0.attn.qk.bias differs from the trainer's l.0.attn.q.bias"),
        ({"l.0.experts.w": (8, 1)}, {}, "the engine's nothing has 0 elements, but was sent 8 (l.0.experts.w)"),
        ({}, {"head.weight": (8, 1)}, "the engine's head.weight has 8 elements, but was sent 0 (nothing)"),
    ],
)
def test_a_stale_dropped_or_unwritten_tensor_is_named(sent, held, problem):
    assert find_stale(SENT, HELD) == []
    assert find_stale(SENT | sent, HELD | held) == [problem]
