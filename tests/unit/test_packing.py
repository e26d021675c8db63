import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import distributions, load_model
from samples import make_group

import train_grpo
from train_grpo import Pack, bundle_samples, bundle_tokens, first_fit_decreasing, plan_packs

groups = st.lists(st.tuples(st.integers(1, 20), st.lists(st.integers(1, 9), min_size=1, max_size=5)), max_size=4)


def test_first_fit_decreasing():
    assert first_fit_decreasing([2, 5, 4, 7, 1, 3, 8, 12], 10) == [[7], [6, 0], [3, 5], [1, 2, 4]]


@given(st.lists(st.integers(0, 40), max_size=60), st.integers(0, 100))
def test_each_item_goes_into_the_first_bin_with_room_longest_first(lengths, capacity):
    bins = []
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        with_room = [one for one in bins if sum(lengths[other] for other in [*one, item]) <= capacity]
        if with_room:
            with_room[0].append(item)
        else:
            bins.append([item])
    assert first_fit_decreasing(lengths, capacity) == bins


@given(st.lists(st.integers(1, 120), max_size=60), st.integers(0, 300), st.integers(1, 8))
def test_every_item_is_packed_once_and_ranks_are_even(lengths, capacity, ranks):
    plan = plan_packs(lengths, capacity, ranks)
    packs = list(itertools.chain(*plan))
    assert sorted(itertools.chain(*packs)) == list(range(len(lengths)))
    assert len(plan) == ranks and len({len(mine) for mine in plan}) == 1
    assert all(len(pack) <= 1 or sum(lengths[item] for item in pack) <= capacity for pack in packs)
    loads = [sum(lengths[item] for pack in mine for item in pack) for mine in plan]
    assert max(loads) - min(loads) <= max([capacity, *lengths])


def test_a_small_batch_is_spread_over_all_ranks():
    assert [len(pack) for (pack,) in plan_packs([10] * 8, 1000, 4)] == [2] * 4


@given(groups, st.integers(0, 60), st.sampled_from([1, 16]))
def test_each_target_sees_exactly_the_tokens_before_it(shapes, limit, multiple):
    samples = [sample for number, shape in enumerate(shapes) for sample in make_group(number, *shape)]
    bundles = bundle_samples(samples, limit)
    assert all(len(bundle) == 1 or bundle_tokens(bundle) <= limit for bundle in bundles)
    pack = Pack.build(bundles, torch.device("cpu"), multiple)
    assert len(pack.token_ids) % multiple == 0 and pack.query_bounds.diff().min() > 0

    def context(row):
        segment = int(torch.searchsorted(pack.query_bounds, row, right=True))
        keys = pack.key_tokens[
            pack.key_bounds[segment - 1] : pack.key_bounds[segment] - pack.query_bounds[segment] + row + 1
        ]
        assert pack.positions[keys].tolist() == list(range(len(keys)))
        return pack.token_ids[keys].tolist()

    chosen = [(sample, at) for sample in samples for at in sample.chosen.nonzero()[0]]
    assert list(map(context, pack.rows.tolist())) == [sample.token_ids[:at].tolist() for sample, at in chosen]
    assert pack.targets.tolist() == [sample.token_ids[at] for sample, at in chosen]
    assert pack.sampled.tolist() == [sample.logprobs[at] for sample, at in chosen]
    assert torch.equal(pack.advantages, torch.tensor([sample.advantage for sample, _ in chosen]))


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "mistral"},
        {"model_type": "qwen2_moe", "use_sliding_window": True, "max_window_layers": 2, "num_experts": 4},
        {"model_type": "phimoe", "num_local_experts": 4},
    ],
    ids=lambda changes: changes["model_type"],
)
def test_packed_attention_keeps_a_window_however_the_model_states_it(model, changes):
    files = train_grpo.ModelFiles(train_grpo.ModelConfig(name=str(model(sliding_window=4, **changes))))
    plain, packed = load_model(files.folder), train_grpo.build_model(files, torch.float32, "packed").eval()
    packed.load_state_dict(plain.state_dict())
    packed.lm_head = train_grpo.ChunkedHead(packed.lm_head, packed.config, temperature=1, compiled=False)
    group = make_group(0, 9, [7, 12])
    with torch.no_grad():
        actual = train_grpo.PackedModel(packed, True, 64)(Pack.build([group], torch.device("cpu")), None)[1]
    records = [{"prompt_ids": s.prompt.token_ids.tolist(), "completion_ids": s.completion_ids} for s in group]
    assert train_grpo.can_pack(packed)
    torch.testing.assert_close(actual, distributions(plain, records, 1)[1], atol=1e-4, rtol=0)
