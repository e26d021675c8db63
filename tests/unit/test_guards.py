"""What the guards make of given logprobs and gradient norms."""

import math
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import make_group

import train_grpo


def judge(gaps_by_engine, tensor_parallel_size=1):
    """Each engine drew two samples, whose tokens' logprobs are off by its gaps."""
    config = train_grpo.load_config(None, ["model.name=m", "data.train=d"])
    layout = train_grpo.Layout(len(gaps_by_engine) * tensor_parallel_size, tensor_parallel_size)
    hosts = [f"node{rank // 8}" for rank in range(layout.ranks)]
    ranks = SimpleNamespace(gather=lambda value: hosts if isinstance(value, str) else [value])
    guard = train_grpo._Guard(Mock(config=config, layout=layout), run=Mock(), ranks=ranks, progress=Mock())
    guard.save_worst = lambda *_: ""
    agreement = train_grpo.Agreement()
    samples = []
    for engine, gaps in enumerate(gaps_by_engine):
        group = make_group(engine, 3, [1, len(gaps) - 1])
        for sample in group:
            sample.engine = engine
        pack = train_grpo.Pack.build([group], "cpu")
        logprobs = pack.sampled - torch.tensor(gaps, dtype=torch.float32)
        agreement.compare(pack, train_grpo.Scores(logprobs, logprobs), SimpleNamespace(routers={}))
        samples += group
    return guard.check(agreement, samples)


def off_by(error, tokens):
    return [math.log(error)] * tokens


@pytest.mark.parametrize("tokens", [30, 2000])
def test_one_bad_engine_of_eight_is_named(tokens):
    engines = [off_by(1.6 if number == 5 else 1.015, tokens) for number in range(8)]
    with pytest.raises(
        train_grpo.Disagreement, match=r"1.088 over all engines, and 1.6 on engine 5 \(ranks 10-11 on node1\),"
    ):
        judge(engines, tensor_parallel_size=2)


def test_a_bad_engine_with_few_tokens_does_not_hide_behind_many_good_ones():
    with pytest.raises(train_grpo.Disagreement, match=r"on engine 1 \(rank 1 on node0\)"):
        judge([off_by(1.01, 50_000), off_by(3, 12)])


@pytest.mark.parametrize("gaps", [[0, 1.5], [0.02, 0.02, 3], [0.02] * 40 + [9, 4]])
def test_stray_tokens_on_an_engine_with_few_do_not_stop_the_run(gaps):
    assert judge([off_by(1.02, 5000), gaps])["max_engine_prob_error"] < 1.03


def test_the_noise_of_fp8_passes_on_many_small_engines():
    """Laplace gaps with an error of about 1.16, and one token in a thousand far off."""
    random = np.random.default_rng(0)
    for tokens in (8, 50, 500, 2000):
        gaps = random.laplace(0, 0.12, (256, tokens))
        gaps[random.random(gaps.shape) < 0.001] = 3.5
        assert judge(gaps.tolist())["token_mult_prob_error"] > 1.13


@given(st.lists(st.lists(st.floats(0, 0.2), min_size=3, max_size=9), min_size=1, max_size=4))
def test_an_engines_figure_is_its_mean_without_the_two_worst_tokens(engines):
    expected = max(np.exp(sorted(gaps)[:-2]).mean() for gaps in engines)
    assert judge(engines)["max_engine_prob_error"] == pytest.approx(expected, rel=1e-5)


def norms_after(history, advantage=1.0, **settings):
    norms = train_grpo._GradientNorms(train_grpo.GuardConfig(**settings), [])
    for norm in history:
        norms.add(norm, has_advantages=bool(advantage))
    return norms


def test_the_limits_follow_the_median_from_the_second_update_on():
    assert norms_after([]).limit == math.inf
    assert norms_after([3.5]).limit == norms_after([3.5, 55.5]).limit == 35_000
    assert norms_after([1.0] * 100 + [5.0] * 20).median == 5
    assert [norms_after([]).is_spike(ratio) for ratio in (9.9, 10)] == [False, True]


def test_gradients_without_an_advantage_set_no_limit():
    assert norms_after([1e-9] * 5, advantage=0.0).limit == norms_after([0.0] * 5).limit == math.inf


def test_both_ratios_are_settings():
    assert norms_after([2.0], max_grad_norm_ratio=50).limit == 100
    off = norms_after([2.0], max_grad_norm_ratio=None, warn_grad_norm_ratio=None)
    assert off.limit == math.inf and not off.is_spike(1e30)
