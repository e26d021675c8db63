import math
import statistics

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import make_group

import train_grpo
from train_grpo import (
    GrpoConfig,
    LossConfig,
    OptimizerConfig,
    group_advantages,
    learning_rate,
    mismatch,
    overlong_penalty,
    pool_agreement,
    rollout_advantages,
    token_losses,
)

moderate = st.floats(-6, 0)
extreme = st.floats(-1e4, 0)
levels = st.sampled_from([False, True, "product"])
losses_of_any_kind = st.builds(
    lambda clip, **axes: LossConfig(**clip, **axes),
    st.sampled_from([{}, {"ratio_clip_c": 3}, {"use_cispo": True}]),
    ratio_clip_max=st.sampled_from([0.28, 4]),
    sequence_level_importance_ratios=levels,
    sequence_level_correction=levels,
    use_importance_sampling_correction=st.booleans(),
    truncated_importance_sampling_type=st.sampled_from(["truncate", "mask"]),
    truncated_importance_sampling_ratio_min=st.sampled_from([0, 0.5]),
    reference_policy_kl_penalty=st.just(0.1),
    reference_policy_kl_type=st.sampled_from(["k1", "k2", "k3"]),
    use_on_policy_kl_approximation=st.booleans(),
    entropy_bonus=st.sampled_from([0, 0.01]),
    seq_logprob_error_threshold=st.sampled_from([None, 1.5]),
)
advantages_of_any_kind = st.builds(
    GrpoConfig, use_leave_one_out_baseline=st.booleans(), normalize_rewards=st.sampled_from(["group", "batch", "none"])
)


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


@given(st.lists(st.lists(st.none() | st.integers(-3, 3), max_size=5), max_size=4), advantages_of_any_kind)
def test_each_baseline_and_scale_follows_its_definition(groups, config):
    expected, batch = [], [reward for group in groups for reward in group if reward is not None]
    for group in groups:
        scored = [reward for reward in group if reward is not None]
        for reward in group:
            if reward is None or len(set(scored)) < 2:
                expected.append(0)
                continue
            others = (sum(scored) - reward) / (len(scored) - 1)
            baseline = others if config.use_leave_one_out_baseline else statistics.mean(scored)
            scales = {"group": statistics.stdev(scored), "batch": statistics.stdev(batch), "none": 1}
            expected.append((reward - baseline) / scales[config.normalize_rewards])
    assert rollout_advantages(groups, config) == pytest.approx(expected, rel=1e-4, abs=0)


@given(st.lists(st.tuples(st.floats(-1e9, 1e9), st.integers(1, 8)), max_size=4), advantages_of_any_kind)
def test_ties_and_groups_of_one_have_no_advantage_under_any_baseline(groups, config):
    rewards = [([reward, math.nextafter(reward, math.inf)] * size)[:size] for reward, size in groups]
    assert rollout_advantages(rewards, config) == [0] * sum(size for _, size in groups)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(0, 999), losses_of_any_kind)
def test_packed_losses_and_gradients_are_those_of_each_sample_alone(lengths, seed, config):
    random = torch.Generator().manual_seed(seed)
    values = torch.randn(6, sum(lengths), generator=random, dtype=torch.float64) * 0.5 - 2
    new, whole, entropy = leaves = [row.clone().requires_grad_() for row in values[:3]]
    old, sampled, reference = values[3:]
    advantages = torch.randn(len(lengths), generator=random, dtype=torch.float64)
    numbers = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    ours = token_losses(new, advantages[numbers], sampled, old, reference, config, numbers, entropy, whole)[0]
    samples = zip(
        advantages.tolist(), *(x.split(lengths) for x in (new, old, sampled, whole, reference, entropy)), strict=True
    )
    expected = torch.cat([oracle.sample_losses(config.model_dump(), *sample)[0] for sample in samples])
    torch.testing.assert_close(ours, expected)
    gradients = (torch.autograd.grad(losses.sum(), leaves, materialize_grads=True) for losses in (ours, expected))
    torch.testing.assert_close(*gradients)


@given(st.lists(st.tuples(extreme, st.floats(-4, 4), extreme, extreme, extreme), max_size=6), losses_of_any_kind)
def test_every_loss_stays_finite_at_extreme_ratios_and_without_tokens(tokens, config):
    new, *others = torch.tensor(tokens).reshape(-1, 5).T
    losses, found = token_losses(new.requires_grad_(), *others, config, torch.arange(len(tokens)) // 3, -new)
    assert losses.isfinite().all() and torch.autograd.grad(losses.sum(), new)[0].isfinite().all()
    assert all(values.isfinite().all() for values in found.values())


@pytest.mark.parametrize("kind", ["k1", "k2", "k3"])
def test_the_corrected_kl_has_the_true_gradient_on_samples_of_an_older_policy(kind):
    torch.manual_seed(0)
    logits = torch.randn(3, 30, dtype=torch.float64, requires_grad=True)
    policy, (older, reference) = logits[0].log_softmax(0), logits[1:].detach().log_softmax(1)

    def gradient(value):
        return torch.autograd.grad(value, logits, retain_graph=True)[0]

    def estimate(corrected):
        settings = {"reference_policy_kl_type": kind, "use_on_policy_kl_approximation": corrected}
        config = LossConfig(reference_policy_kl_penalty=1, **settings)
        return gradient((older.exp() * token_losses(policy, 0 * older, older, older, reference, config)[0]).sum())

    true = gradient((policy.exp() * (policy - reference)).sum())
    torch.testing.assert_close(estimate(True), true)
    assert (estimate(False) - true).norm() > 0.1 * true.norm()


def test_a_sequence_level_mask_keeps_a_long_sample_with_ordinary_rounding():
    torch.manual_seed(0)
    trainer = torch.full((30_000,), -1.0)
    engine = trainer + 0.05 * torch.randn(30_000) + 0.05**2 / 2

    def weight(level):
        bounds = {"truncated_importance_sampling_type": "mask", "truncated_importance_sampling_ratio_min": 0.5}
        config = LossConfig(sequence_level_correction=level, **bounds)
        return token_losses(trainer, torch.ones(30_000), engine, None, None, config)[1]["importance_weight"].mean()

    assert weight(True) == pytest.approx(1, abs=0.01)
    assert weight("product") == 0


def test_the_length_penalty_has_dapos_values():
    penalties = [overlong_penalty(length, 20480, 4096) for length in (1, 16384, 17408, 20480)]
    assert penalties == [0, 0, -0.25, -1]


@pytest.mark.parametrize(("is_agents", "more", "penalty"), [(True, 25, -0.2), (False, 25, -0.8), (True, 500, -1)])
def test_the_length_penalty_counts_what_max_new_tokens_limits(is_agents, more, penalty):
    """An agent's budget is of sampled tokens, which parallel calls can exceed. A class's includes the observations."""
    limits = ["generation.max_new_tokens=100", "grpo.reward_shaping.overlong_buffer_length=50"]
    first, second, other = make_group(0, 5, [35, more, 10])
    first.extend([7] * 30, [0.0] * 30, 0, chosen=False)
    second.index, second.part = first.index, 1
    for sample in (first, second, other):
        sample.dialogue, sample.outcome.reward = train_grpo.Dialogue(is_agents=is_agents), 1.0
    config = train_grpo.load_config(None, ["model.name=m", "data.train=d", *limits])
    train_grpo._assign_advantages([first, second, other], config)
    assert [sample.outcome.reward for sample in (first, second, other)] == pytest.approx([1 + penalty, 1 + penalty, 1])


@pytest.mark.parametrize(("level", "scale"), [(False, 1 / 8), (True, 1 / 8), ("product", 1)])
@pytest.mark.parametrize("distils", [False, True])
def test_on_policy_each_token_of_an_episode_in_two_parts_gets_its_own_advantage(level, scale, distils):
    parts, gaps = make_group(0, 5, [6, 2]), torch.tensor([0.9, 0, 0, -2.9, 0.5, 0, 0.1, -1]) * distils
    parts[1].index, parts[1].part = parts[0].index, 1
    for part in parts:
        part.outcome.advantage = 2.0
    pack = train_grpo.Pack.build([[part] for part in parts], torch.device("cpu"))
    pack.lengths, pack._teacher_weight = torch.full([8], 8.0), 1.0
    if distils:
        pack._streams["teacher_logprobs"] = pack.sampled + gaps
    logprobs = pack.sampled.clone().requires_grad_()
    pack.losses(logprobs, LossConfig(normalization="sequence", sequence_level_importance_ratios=level))[
        0
    ].sum().backward()
    torch.testing.assert_close(-logprobs.grad, scale * (2 + gaps))


def test_a_source_without_rewards_is_in_no_statistic_of_rewards():
    graded, ungraded = make_group(0, 5, [3, 4]), make_group(1, 5, [3, 4])
    for sample, reward in zip(graded + ungraded, [5, 7, 0, 0], strict=True):
        sample.outcome.reward, sample.outcome.advantage, sample.outcome.has_no_rewards = reward, 0, not reward
    config = train_grpo.load_config(None, ["model.name=m", "data.train=d", "grpo.normalize_rewards=batch"])
    train_grpo._assign_advantages(graded + ungraded, config)
    assert [sample.outcome.advantage for sample in graded + ungraded] == pytest.approx([-0.7071, 0.7071, 0, 0], 1e-4)
    metrics = train_grpo.rollout_metrics(graded + ungraded)
    assert [metrics[name] for name in ("reward", "reward_std", "tied_group_rate")] == [6, 1, 0]
    assert "reward" not in train_grpo.rollout_metrics(ungraded)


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


@given(st.lists(st.lists(st.tuples(moderate, moderate), min_size=1, max_size=6), min_size=1, max_size=3))
def test_pooled_agreement_is_that_of_one_pass_over_all_tokens(passes):
    def figures(pairs):
        by_token = mismatch(*torch.tensor(pairs).T)
        means = {name: values.mean().item() for name, values in by_token.items()}
        return means | {"max_logprob_gap": by_token["max_logprob_gap"].max().item(), "judged_tokens": len(pairs)}

    whole = figures([pair for pairs in passes for pair in pairs])
    assert pool_agreement(*map(figures, passes)) == pytest.approx(whole)


@pytest.mark.parametrize(
    ("decay", "rates"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.7, 0.4, 0.1]), ("cosine", [1, 0.775, 0.325, 0.1])],
)
def test_warm_up_then_decay(decay, rates):
    config = OptimizerConfig(lr=1, warmup_steps=2, decay=decay)
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == pytest.approx([0.5, 1, *rates])
