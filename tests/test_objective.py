import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from train_grpo import LossConfig, OptimizerConfig, group_advantages, learning_rate, mismatch, token_losses

moderate = st.floats(-6, 0)
extreme = st.floats(-1e4, 0)


@given(st.lists(st.none() | st.integers(-5, 5).map(float), max_size=12))
def test_advantages_standardise_the_scored_samples(rewards):
    scored = [reward for reward in rewards if reward is not None]
    for reward, advantage in zip(rewards, group_advantages(rewards), strict=True):
        if reward is None or len(set(scored)) < 2:
            assert advantage == 0
        else:
            assert advantage == pytest.approx((reward - statistics.mean(scored)) / statistics.stdev(scored), abs=1e-4)


@given(st.floats(-1e9, 1e9), st.integers(1, 16))
def test_a_tie_up_to_rounding_gives_exactly_zero(reward, count):
    assert not any(group_advantages([reward] * count + [math.nextafter(reward, math.inf), reward / 3 * 3]))


@given(moderate, moderate, moderate, moderate, st.floats(-3, 3))
def test_a_token_loss_follows_the_formula(new, old, sampled, reference, advantage):
    config = LossConfig(ratio_clip_min=0.1, ratio_clip_max=0.3, reference_policy_kl_penalty=0.04)
    ratio = math.exp(new - old)
    gain = min(math.exp(old - sampled), 2) * min(ratio * advantage, min(max(ratio, 0.9), 1.3) * advantage)
    kl = math.exp(reference - new) - (reference - new) - 1
    inputs = [torch.tensor([value], dtype=torch.float64) for value in (new, advantage, sampled, old, reference)]
    assert token_losses(*inputs, config)[0].item() == pytest.approx(0.04 * kl - gain, abs=1e-9)


@given(st.lists(st.tuples(extreme, st.floats(-4, 4), extreme, extreme, extreme), max_size=5))
def test_extreme_ratios_and_no_tokens_stay_finite(tokens):
    new, *others = torch.tensor(tokens).reshape(-1, 5).T
    losses, _ = token_losses(new.requires_grad_(), *others, LossConfig(reference_policy_kl_penalty=0.1))
    assert losses.isfinite().all() and torch.autograd.grad(losses.sum(), new)[0].isfinite().all()
    assert all(values.isfinite().all() for values in mismatch(new, others[1]).values())


def test_mismatch_metrics_estimate_the_divergences_that_they_name():
    torch.manual_seed(0)
    trainer, engine = torch.randn(2, 50, dtype=torch.float64).softmax(1)
    expected = {name: (engine * v).sum().item() for name, v in mismatch(trainer.log(), engine.log()).items()}

    def kl(p, q):
        return (p * (p / q).log()).sum().item()

    mixture = (trainer + engine) / 2
    assert expected["gen_kl_error"] == pytest.approx(kl(engine, trainer))
    assert expected["policy_kl_error"] == pytest.approx(kl(trainer, engine))
    assert expected["js_divergence_error"] == pytest.approx((kl(trainer, mixture) + kl(engine, mixture)) / 2)
    assert expected["sampling_importance_ratio"] == pytest.approx(1)
    assert expected["token_mult_prob_error"] == pytest.approx(
        (engine * (trainer / engine).maximum(engine / trainer)).sum()
    )


@pytest.mark.parametrize(
    ("decay", "rates"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.7, 0.4, 0.1]), ("cosine", [1, 0.775, 0.325, 0.1])],
)
def test_warm_up_then_decay(decay, rates):
    config = OptimizerConfig(lr=1, warmup_steps=2, decay=decay)
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == pytest.approx([0.5, 1, *rates])
