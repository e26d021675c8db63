"""The chunked head's options, against whole logits and against vLLM's own top-p and top-k."""

from types import SimpleNamespace
from unittest.mock import patch

import oracle
import torch
from hypothesis import given
from hypothesis import strategies as st

import train_grpo
from train_grpo import ChunkedHead, Scores

VOCABULARY = 700  # more than the first search for a nucleus takes in
truncations = st.tuples(st.sampled_from([0.05, 0.5, 0.9, 0.99, 1.0]), st.sampled_from([None, 2, 20, 5000]))


def make_head(seed, dtype=torch.float32, temperature=0.6, **options):
    torch.manual_seed(seed)
    linear = torch.nn.Linear(16, VOCABULARY).to(dtype)
    head = ChunkedHead(linear, SimpleNamespace(vocab_size=VOCABULARY), temperature, False, **options)
    head.chunk = 4
    sharpness = torch.logspace(-1, 1, 10)[:, None]  # nuclei from nearly all tokens to one
    return head, (torch.randn(10, 16) * sharpness).to(dtype).requires_grad_(), torch.randint(VOCABULARY, (10,))


def gradients(value, head, hidden):
    return torch.autograd.grad(value, [hidden, head.weight, head.bias])


@given(st.integers(0, 50), truncations.filter(lambda both: both != (1.0, None)))
def test_truncation_forces_the_token_in_and_renormalises(seed, truncation):
    top_p, top_k = truncation
    head, hidden, targets = make_head(seed, top_p=top_p, top_k=top_k)
    everything = (torch.nn.functional.linear(hidden, head.weight, head.bias) / 0.6).log_softmax(1)
    targets[::2] = everything.argmax(1)[::2]
    expected = oracle.truncated(everything, targets.tolist(), top_p, top_k)
    whole = everything.gather(1, targets[:, None])[:, 0]
    carrier, *results = head(hidden, targets, lambda values, _, untruncated: values.sum() + 2 * untruncated.sum())
    scores = Scores(*results)
    torch.testing.assert_close((scores.logprobs, scores.untruncated), (expected, whole), atol=1e-4, rtol=1e-5)
    wanted = gradients(expected.sum() + 2 * whole.sum(), head, hidden)
    torch.testing.assert_close(gradients(carrier, head, hidden), wanted, atol=2e-4, rtol=1e-4)
    assert not scores.forced[::2].any()
    assert scores.forced.any() or top_k != 2


@given(st.integers(0, 50), st.sampled_from([0.3, 0.9, 0.99]))
def test_tokens_that_vllm_keeps_get_its_logprobs_also_where_logits_tie(seed, top_p):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    head, hidden, _ = make_head(seed, torch.bfloat16, top_p=top_p)
    with torch.no_grad():
        head.bias += 20  # where bfloat16 has steps of 1/8, as for a real model's logits
    logits = torch.nn.functional.linear(hidden, head.weight, head.bias).detach().float() / 0.6
    theirs = apply_top_k_top_p_pytorch(logits.clone(), None, torch.full((10,), top_p)).log_softmax(1)
    last_kept = theirs.nan_to_num(neginf=1).argmin(1)
    assert ((logits == logits.gather(1, last_kept[:, None])) & theirs.isinf()).any(), "the cut must split a tie"
    for targets in (last_kept, theirs.argmax(1)):
        scores = Scores(*head(hidden, targets, None)[1:])
        torch.testing.assert_close(scores.logprobs, theirs.gather(1, targets[:, None])[:, 0], atol=1e-4, rtol=0)
        assert not scores.forced.any()


def test_the_default_head_neither_sorts_nor_passes_twice():
    head, hidden, targets = make_head(0)
    with patch.object(train_grpo, "find_cut") as find_cut, patch.object(head, "score", wraps=head.score) as score:
        assert len(head(hidden, targets, lambda values, _: values.sum())) == 3
    assert (find_cut.call_count, score.call_count) == (0, 3)


def test_a_loss_over_whole_sequences_gets_its_gradient_across_chunks():
    head, hidden, targets = make_head(0, trains_entropy=True)
    everything = (torch.nn.functional.linear(hidden, head.weight, head.bias) / 0.6).log_softmax(1)

    def loss(logprobs, _, entropies):
        return (logprobs.mean() / 10).exp() * entropies.sum()

    whole = loss(everything.gather(1, targets[:, None])[:, 0], None, -(everything.exp() * everything).sum(1))
    ours = gradients(head(hidden, targets, loss, whole_sequences=True)[0], head, hidden)
    torch.testing.assert_close(ours, gradients(whole, head, hidden), atol=1e-4, rtol=1e-4)


def test_the_float32_head_does_not_round_its_logits():
    errors = {}
    for float32 in (False, True):
        head, hidden, targets = make_head(0, torch.bfloat16, float32=float32)
        logits = torch.nn.functional.linear(hidden.double(), head.weight.double(), head.bias.double())
        exact = (logits / 0.6).log_softmax(1).gather(1, targets[:, None])[:, 0]
        carrier, logprobs, _ = head(hidden, targets, lambda values, _: values.sum())
        errors[float32] = (logprobs - exact).abs().max()
        for ours, wanted in zip(gradients(carrier, head, hidden), gradients(exact.sum(), head, hidden), strict=True):
            assert (ours - wanted).norm() < 0.05 * wanted.norm()
    assert errors[True] < 1e-4 and errors[False] > 1e-2


def test_the_float32_product_has_a_linear_layers_gradient():
    torch.manual_seed(0)
    inputs, upstream = [torch.randn(rows, 8, requires_grad=True) for rows in (3, 5)], torch.randn(3, 5)
    ours, theirs = train_grpo.Float32Product.apply(*inputs), torch.nn.functional.linear(*inputs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, upstream) for result in (ours, theirs)))
