"""A sample's named streams, and episodes of several sequences."""

import copy
import pickle
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import make_group

import train_grpo
from train_grpo import Pack


def configured(*overrides):
    return train_grpo.load_config(None, ["model.name=a/b", "data.train=c/d", *overrides])


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=5))
def test_every_stream_keeps_an_entry_for_each_token(turns):
    (sample,) = make_group(0, 3, [2])
    sample.streams["teacher"] = np.arange(10.0).reshape(5, 2)
    train_grpo._store_routes(sample, [np.full((4, 1, 2), 7, np.uint8)])
    for count, is_sampled in turns:
        sample.extend([9] * count, [-1.0] * count, version=3, chosen=is_sampled)
    assert {len(values) for values in sample.streams.values()} == {len(sample.token_ids)}
    assert sample.length == 2 + sum(count for count, is_sampled in turns if is_sampled)
    assert sample.streams["teacher"].sum() == 45 and (sample.streams["routes"][1:] == 7).all()


def test_a_further_stream_reaches_the_pack_within_the_loss_mask():
    first, second = make_group(0, 3, [2, 3])
    second.loss_mask[4] = False
    second.streams["teacher"] = np.arange(6, dtype=np.float32)
    pack = Pack.build([[first, second]], "cpu")
    assert {name: values.tolist() for name, values in pack._streams.items()} == {"teacher": [0, 0, 3, 5]}


def test_a_carried_sample_comes_back_with_all_its_streams(tmp_path):
    (sample,), (fresh,) = make_group(4, 3, [2]), make_group(4, 3, [0])
    sample.streams |= {"teacher": np.arange(5.0), "stale_cache": np.arange(5) < 4}
    train_grpo._store_routes(sample, [np.arange(8, dtype=np.uint8).reshape(4, 1, 2)])
    homes = train_grpo.write_tensors(train_grpo.carried_tensors(sample), tmp_path, "carried")
    stored = train_grpo._read_carried(Mock(_files=lambda _: set(homes.values())), lambda draw: draw == 4)
    train_grpo._restore_sample(fresh, stored[4, 0])
    np.testing.assert_equal(fresh.streams, sample.streams)
    np.testing.assert_equal(fresh.token_ids, sample.token_ids)


def test_a_shallow_copy_can_be_scored_and_extended_on_its_own():
    (sample,) = make_group(0, 3, [2])
    other = copy.copy(sample)
    other.reward = 1.0
    other.extend([5], [-1.0], 0)
    assert sample.reward is None and len(sample.logprobs) == 5


@pytest.fixture
def group():
    """Three episodes with the rewards 0, 1 and 2. The second is three sequences."""
    first, second, third, fourth, last = make_group(0, 3, [2, 3, 4, 5, 6])
    later = [replace(sample, index=1, part=part) for part, sample in enumerate([third, fourth], 1)]
    last.index = 2
    for reward, sample in enumerate([first, second, last]):
        sample.reward, sample.rewards = float(reward), {"math": float(reward)}
    return [first, second, *later, last]


def test_an_episode_counts_once_in_its_group_and_all_its_sequences_get_its_advantage(group):
    group[-1].reward = 5.0
    train_grpo._assign_advantages(group, configured("grpo.normalize_rewards=none"))
    assert [sample.advantage for sample in group] == pytest.approx([-2, -1, -1, -1, 3])
    metrics = train_grpo.rollout_metrics(group)
    assert (metrics["reward"], metrics["max_completion_length"], metrics["unscored_rate"]) == (2, 12, 0)
    assert train_grpo.validation_metrics(group, configured().rewards)["math/avg@3"] == 1


def test_an_episodes_sequences_stay_in_one_update_and_share_only_equal_prompts(group):
    config = configured("grpo.train_global_batch_size=2", "loss.entropy_bonus=0.1")
    train_grpo._assign_advantages(group, config)
    batches = train_grpo._Updater(config, Mock(make_packs=lambda _: []), None, Mock(), Mock(), None).make_batches(group)
    assert [(len(batch.samples), batch.tokens) for batch in batches] == [(4, 14), (1, 6)]
    group[2].prompt = replace(group[2].prompt, token_ids=group[2].prompt.token_ids[:-1])
    assert [len(bundle) for bundle in train_grpo.bundle_samples(group, 1000)] == [2, 1, 2]


@given(st.lists(st.tuples(st.integers(1, 40), st.lists(st.integers(1, 60), min_size=2, max_size=4)), min_size=1))
def test_summaries_give_the_advantages_packs_and_metrics_of_whole_samples(groups):
    whole = [sample for n, (prompt, lengths) in enumerate(groups) for sample in make_group(n, prompt, lengths)]
    for sample in whole:
        sample.reward = sample.length % 3 / 2
        sample.versions[-1] = sample.index % 2
    job = Mock(rank=0, gather=lambda own: [pickle.loads(pickle.dumps(own))])
    summaries = train_grpo._share_summaries(copy.deepcopy(whole), job)

    def results(samples):
        train_grpo._assign_advantages(samples, configured())
        plan = train_grpo.MemoryPlan(100, False, False, False, 0, 0, 100)
        plans = train_grpo._plan_for_ranks(samples, plan, 3, Mock(prompt_copies_per_token=8), True, True)
        packs = [[[[(s.group, s.index) for s in bundle] for bundle in pack] for pack in own] for own in plans]
        metrics = train_grpo.rollout_metrics(samples) | train_grpo.staleness_metrics(samples, 1)
        return [sample.advantage for sample in samples], packs, metrics

    assert results(summaries) == results(whole)
    assert [summary.whole().advantage for summary in summaries] == [sample.advantage for sample in whole]


def test_a_summary_does_not_grow_with_its_sample():
    sizes = []
    job = Mock(rank=0, gather=lambda own: sizes.append(len(pickle.dumps(own))) or [own])
    for tokens in (300, 30_000):
        group = make_group(0, tokens, [tokens] * 2, content="a" * tokens, column="b" * tokens)
        for sample in group:
            sample.completion, sample.outcome.logged_columns = "c" * tokens, {"note": "d" * tokens}
        train_grpo._share_summaries(group, job)
    assert sizes[1] < sizes[0] + 20
