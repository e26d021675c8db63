"""Packs of the families with recurrent layers, attention sinks or wide heads, against one sample at a time."""

import inspect
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import ROOT
from oracle import relative_error
from packed_gradients import (
    gaps_of_small_tensors,
    make_pack,
    packed_gradient,
    packed_model,
    plain_gradient,
    without_bounds,
)
from published import CONFIGS, RECURRENT
from transformers.models.qwen3_5 import modeling_qwen3_5

import train_grpo

CPU = torch.device("cpu")
layers = train_grpo.import_file(str(ROOT / "configs/models/_recurrent_layers.py"))
groups = st.lists(st.tuples(st.integers(1, 140), st.lists(st.integers(1, 140), min_size=1, max_size=3)), max_size=3)


@pytest.mark.parametrize("name", sorted(CONFIGS.keys() - {"deepseek-v3-fp8"}))
def test_a_pack_has_the_gradient_of_its_samples_one_at_a_time(model, name):
    pack, packed = make_pack(CPU), packed_model(model(name), CPU, torch.float32)
    actual, expected = packed_gradient(packed, pack), plain_gradient(model(name), pack)
    assert relative_error(actual, expected) < 1e-4
    gaps = gaps_of_small_tensors(actual, expected)
    assert all(gap < 1e-3 for gap in gaps.values()), gaps
    assert any(key.endswith(".sinks") for key in gaps) == (name == "gpt-oss")
    if name in RECURRENT:
        assert relative_error(packed_gradient(without_bounds(packed), pack), expected) > 0.2


def sequences_of(pack):
    """For each segment: the places of its whole sequence, and how many of them are its own."""
    return zip(pack.key_tokens.split(pack.key_bounds.diff().tolist()), pack.query_bounds.diff().tolist(), strict=True)


@settings(max_examples=25)
@given(groups, st.integers(1, 4))
def test_the_convolution_sees_only_its_own_sequence(lengths, taps):
    pack = make_pack(CPU, lengths, multiple=4)
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(1, 3, len(pack.token_ids)), torch.randn(3, taps), torch.randn(3)
    expected = [
        torch.conv1d(torch.nn.functional.pad(inputs[..., places], (taps - 1, 0)), weight[:, None], bias, groups=3)[
            ..., -own:
        ]
        for places, own in sequences_of(pack)
    ]
    actual = layers.convolution(layers.Sequences.of(pack), None, inputs, weight, bias)
    torch.testing.assert_close(actual, torch.cat(expected, 2))


@settings(max_examples=25)
@given(groups)
def test_the_delta_rule_sees_its_shared_prompt_and_no_other_sample(lengths):
    pack, plain = make_pack(CPU, lengths, multiple=4), inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    torch.manual_seed(0)
    query, key, value, g, beta = (torch.rand(1, len(pack.token_ids), 2, *size) for size in [(4,), (4,), (3,), (), ()])
    inputs = [x.requires_grad_() for x in (query, key - 0.5, value, g / -20, beta)]
    whole = [
        plain(*(x[:, places] for x in inputs), use_qk_l2norm_in_kernel=True)[0][:, -own:]
        for places, own in sequences_of(pack)
    ]
    actual, expected = layers.gated_delta_rule(layers.Sequences.of(pack), plain, *inputs)[0], torch.cat(whole, 1)
    upstream = torch.randn_like(expected)
    ours, theirs = (torch.autograd.grad(x, inputs, upstream) for x in (actual, expected))
    torch.testing.assert_close([actual, *ours], [expected, *theirs], atol=1e-4, rtol=1e-4)


@settings(max_examples=25)
@given(groups, st.sampled_from([0.01, 1.0, 30.0]))
def test_the_scan_equals_the_recurrence(lengths, rate):
    pack = make_pack(CPU, lengths, multiple=4)
    torch.manual_seed(0)
    inputs, dt, B, C = (torch.randn(1, len(pack.token_ids), *shape) for shape in [(4, 3), (4,), (2, 5), (2, 5)])
    A, D, bias = -rate * torch.rand(4), torch.randn(4), torch.randn(4)
    expected = []
    for places, own in sequences_of(pack):
        state, outputs = torch.zeros(4, 3, 5, dtype=torch.float64), []
        for t in places:
            step = torch.nn.functional.softplus(dt[0, t] + bias)[:, None, None]
            key, query = (x[0, t].repeat_interleave(2, 0)[:, None] for x in (B, C))
            state = (step * A[:, None, None]).exp() * state + step * inputs[0, t, :, :, None] * key
            outputs.append((state * query).sum(2) + D[:, None] * inputs[0, t])
        expected += outputs[-own:]
    options = {"D": D, "dt_bias": bias, "dt_limit": (0, math.inf)}
    actual = layers.state_space_scan(layers.Sequences.of(pack), None, inputs, dt, A, B, C, **options)
    assert relative_error({"": actual}, {"": torch.stack(expected)}) < 1e-4


def logits_of(query, key, query_bounds, key_bounds, scale, window):
    """[heads, tokens, keys], with all that a token may not see at minus infinity."""
    logits = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(query.shape[1] // key.shape[1], 1)) * scale
    visible = torch.zeros(logits.shape[1:], dtype=torch.bool)
    for n in range(len(query_bounds) - 1):
        part = visible[query_bounds[n] : query_bounds[n + 1], key_bounds[n] : key_bounds[n + 1]]
        back = torch.arange(len(part))[:, None] + part.shape[1] - len(part) - torch.arange(part.shape[1])
        part[:] = (back >= 0) & (back <= (window[0] if window[0] >= 0 else math.inf))
    return logits.masked_fill(~visible, -math.inf)


@pytest.fixture(scope="module")
def flash_kernels():
    """What FlashAttention computes, for the CPU. Its backward pass trusts the output and denominator that it gets."""
    import torch.nn.attention.varlen

    def forward(query, key, value, query_bounds, key_bounds, _, __, is_causal, scale, window, *newer_options):
        logits = logits_of(query, key, query_bounds, key_bounds, scale, window)
        value = value.repeat_interleave(query.shape[1] // key.shape[1], 1)
        return torch.einsum("hqk,khd->qhd", logits.softmax(2), value), logits.logsumexp(2), torch.zeros(2)

    def backward(upstream, query, key, value, output, log_total, *rest):
        query_bounds, key_bounds, _, _, _, _, scale, window = rest
        weights = (logits_of(query, key, query_bounds, key_bounds, scale, window) - log_total[..., None]).exp()
        group = query.shape[1] // key.shape[1]
        of_weights = torch.einsum("qhd,khd->hqk", upstream, value.repeat_interleave(group, 1))
        of_logits = scale * weights * (of_weights - (upstream * output).sum(2).T[..., None])
        of_keys, of_values = (torch.einsum("hqk,qhd->khd", *pair) for pair in [(of_logits, query), (weights, upstream)])
        of_queries = torch.einsum("hqk,khd->qhd", of_logits, key.repeat_interleave(group, 1))
        return of_queries, *(x.unflatten(1, (-1, group)).sum(2) for x in (of_keys, of_values))

    with torch.library._scoped_library("torch_attn", "IMPL") as library:
        library.impl("_varlen_attn", forward, "CPU")
        library.impl("_varlen_attn_backward", backward, "CPU")
        yield


@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize(
    ("path", "has_sinks", "size"),
    [
        ("flash", True, 8),
        ("flash", False, 8),
        ("compiled flash", True, 8),
        ("segments", True, 8),
        ("segments", False, 512),
    ],
)
def test_attention_equals_a_softmax_with_one_more_logit_for_a_sink(flash_kernels, path, has_sinks, size, window):
    pack, scale = make_pack(CPU), size**-0.5
    bounds, tokens, keys = (pack.query_bounds, pack.key_bounds), len(pack.token_ids), len(pack.key_tokens)
    torch.manual_seed(0)
    shapes = [(tokens, 4, size), (keys, 2, size), (keys, 2, size), (4,)]
    query, key, value, sinks = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    given = sinks if has_sinks else None
    if path != "segments":
        attend = torch.compile(
            train_grpo._flash_attention, backend="aot_eager", fullgraph=True, disable=path == "flash"
        )
        actual = attend(query, key, value, given, bounds, 256, scale, window)
    else:
        actual = train_grpo._attention_by_segment(
            query, key, value, bounds, sinks=given, scale=scale, sliding_window=window
        )
    logits = logits_of(query, key, *bounds, scale, (window - 1 if window else -1, 0))
    extra = (sinks if has_sinks else sinks - math.inf)[:, None, None].expand(-1, tokens, 1)
    expected = torch.einsum(
        "hqk,khd->qhd", torch.cat([logits, extra], 2).softmax(2)[..., :-1], value.repeat_interleave(2, 1)
    )
    upstream = torch.randn_like(expected)
    ours, theirs = (torch.autograd.grad(x, inputs, upstream, materialize_grads=True) for x in (actual, expected))
    torch.testing.assert_close([actual, *ours], [expected, *theirs], atol=1e-4, rtol=1e-4)
