"""A program against the released objective and packing. See released_usage.py."""

import dataclasses
from math import e, log

import numpy as np
import torch
from released_examples import ALONE, prompt_of, sample_of
from released_usage import close, has
from torch import tensor

import train_grpo as tg


def check_advantages():
    close([tg.deviation([1, None, 3]), tg.deviation([5])], [2**0.5, 0])
    close(tg.group_advantages([1, 2, None, 3]), [-1, 0, 0, 1])
    config = tg.GrpoConfig(normalize_rewards="none", use_leave_one_out_baseline=True)
    close(tg.rollout_advantages([[0, 4], [1, 2, 3]], config), [-4, 4, -1.5, 0, 1.5])
    group = [sample_of(reward=reward, rewards={"tied": 1.0}) for reward in (0.0, 1.0)]
    assert tg.has_signal(group, None) and not tg.has_signal(group, "tied")
    assert [tg.overlong_penalty(length, 10, 4) for length in (5, 7, 10)] == [0, -0.25, -1]
    config = tg.OptimizerConfig(lr=1, warmup_steps=2, decay="linear", min_lr_ratio=0.2)
    close([tg.learning_rate(config, step, 5) for step in range(1, 6)], [0.5, 1, 1, 0.6, 0.2])


def check_parts_of_the_loss():
    has(tg, MAX_LOG_RATIO=20, GUARD_GAP_CAP=5)
    close(tg.bounded(tensor([-30.0, 1, 30])), [-20, 1, 20])
    close([tg.kl_estimate(tensor(1.0), *kind) for kind in (["k1"], ["k2"], [])], [-1, 0.5, e - 2])
    values, sequences = tensor([1.0, 3, 5]), tensor([0, 0, 1])
    for level, expected in {False: [1, 3, 5], True: [2, 2, 5], "product": [4, 4, 5]}.items():
        close(tg.over_sequences(values, sequences, level), expected)
    losses, clipped = tg.surrogate_losses(values, tensor([2, 2, 0.5]), tensor([1.0, -1, -1]), tg.LossConfig())
    close(losses, [-1.2, 2, 0.8])
    weights, outside = tg.engine_weights(tensor([0.5, 3]).log(), None, tg.LossConfig())
    close(weights, [0.5, 2])
    assert clipped.tolist() == [True, False, True] and outside.tolist() == [False, True]


def check_token_losses():
    new, sampled, previous, reference = tensor([[0.4, 0.1], [0.4, 0.1], [0.2, 0.1], [0.4, 0.2]]).log()
    config, advantages = tg.LossConfig(reference_policy_kl_penalty=0.5, entropy_bonus=0.1), tensor([1.0, -2])
    losses, statistics = tg.token_losses(new, advantages, sampled, previous, reference, config, None, tensor([1.0, 3]))
    close(losses, [-1.2 * 0.5 - 0.1, 2 + 0.5 * (1 - log(2)) - 0.3])
    expected = {"clip_fraction": [1, 0], "importance_weight": [0.5, 1], "kl": [0, 1 - log(2)]}
    for name, values in (expected | {"approx_kl": [1 - log(2), 0], "truncated_importance_fraction": [0, 0]}).items():
        close(statistics[name], values)
    config = tg.LossConfig(reference_policy_kl_penalty=1, reference_policy_kl_type="k1")
    losses, _ = tg.token_losses(
        new.requires_grad_(), advantages, sampled, None, reference, config, untruncated=previous
    )
    close(losses, [-1 - log(2), 2 - log(2)])
    close(torch.autograd.grad(losses.sum(), new)[0], [-1, 2])


def check_truncation():
    logits = tensor([[0.5, 0.2, 0.2, 0.1]]).log()
    lowest, places = tg.find_cut(logits, lambda values: values, 0.6, None)
    assert (lowest.item(), places.item()) == (logits[0, 1].item(), 1)
    assert tg.find_cut(logits, lambda values: values, 1.0, 3)[1].item() == 2
    close(tg.kept_weights(logits, tensor([[False, False, False, True]]), lowest, places), [[1, 0.5, 0.5, 1]])


def check_statistics():
    figures = tg.mismatch(tensor([0.4]).log(), tensor([0.2]).log())
    expected = {"token_mult_prob_error": 2, "token_mult_prob_error_capped": 2, "max_logprob_gap": log(2)}
    expected |= {"sampling_importance_ratio": 2, "gen_kl_error": 1 - log(2), "policy_kl_error": 2 * log(2) - 1}
    expected |= {"js_divergence_error": (log(2 / 3) + 2 * log(4 / 3)) / 2}
    close([figures[name].item() for name in expected], list(expected.values()))
    passes = [dict.fromkeys(figures, value) | {"judged_tokens": tokens} for value, tokens in [(1, 3), (5, 1)]]
    assert tg.pool_agreement(*passes) == dict.fromkeys(figures, 2) | {"max_logprob_gap": 5, "judged_tokens": 4}
    statistics = tg.TokenStatistics()
    statistics.add({"a": tensor([1.0, 2]), "max_a": tensor([1.0, 2])})
    statistics.add({"a": tensor([6.0])})
    assert statistics.reduce(ALONE) == {"a": 3, "max_a": 2} and len(statistics.parts["a"]) == 2


def check_bins_and_bundles():
    assert tg.first_fit_decreasing([2, 5, 3, 9], 7) == [[3], [1, 0], [2]]
    assert tg.spread_evenly([2, 5, 3], 7, 2) == [[1], [2, 0]] and tg.spread_evenly([5, 5, 5], 7, 2) is None
    assert tg.plan_packs([6, 5, 4], 7, 2) == [[[0], []], [[1], [2]]]
    one, two, other = (sample_of(group=group, prompt=prompt_of(range(17))) for group in (0, 0, 1))
    assert (tg.bundle_tokens([one]), tg.bundle_tokens([one, two])) == (18, 22)
    assert tg.share_a_prompt(one, two) and not tg.share_a_prompt(one, other)
    assert [list(map(len, tg.bundle_samples([one, two, other], limit))) for limit in (22, 21)] == [[2, 1], [1, 1, 1]]
    one.experts, two.experts = np.zeros((18, 1, 1)), np.ones((18, 1, 1))
    assert not tg.share_a_prompt(one, two)


def check_a_pack():
    samples = [sample_of([20, 21], advantage=2.0), sample_of([30], index=1, advantage=-1.0)]
    pack = tg.Pack.build([samples], torch.device("cpu"), 3)
    # fmt: off
    fields = {
        "token_ids": [10, 11, 12, 20, 12, 0], "positions": [0, 1, 2, 3, 2, 0], "query_bounds": [0, 2, 4, 5, 6],
        "key_bounds": [0, 2, 6, 9, 10], "key_tokens": [0, 1, 0, 1, 2, 3, 0, 1, 4, 5], "rows": [2, 3, 4],
        "targets": [20, 21, 30], "advantages": [2, 2, -1], "sampled": [-1, -2, -1], "previous": None, "reference": None,
        "sequences": [0, 0, 1], "lengths": [2, 2, 1], "samples": samples, "experts": None,
    }
    # fmt: on
    has(pack, **fields)
    has(tg.Pack(*(getattr(pack, name) for name in fields)), **fields)
    has(tg.Pack(*(getattr(pack, name) for name in list(fields)[:9])), previous=None, lengths=None, samples=())
    close(pack.losses(pack.sampled, tg.LossConfig(normalization="sequence"))[0], [-1, -1, 1])
    config = tg.LossConfig(entropy_bonus=1)
    close(pack.losses(pack.sampled[1:], config, slice(1, 3), entropies=tensor([3.0, 4]))[0], [-5, -3])
    pack.previous, pack.reference = pack.sampled - log(2), pack.sampled + 1
    config = tg.LossConfig(reference_policy_kl_penalty=1, reference_policy_kl_type="k1")
    close(pack.losses(pack.sampled, config)[0], [-2.2, -2.2, 0])
    close(dataclasses.replace(pack, previous=None, reference=None).losses(pack.sampled, config)[0], [-2, -2, 1])
    routed = sample_of(experts=np.arange(4).reshape(4, 1, 1))
    assert tg.Pack.build([[routed]], torch.device("cpu"), 5).experts.ravel().tolist() == [0, 1, 2, 3, -1]
