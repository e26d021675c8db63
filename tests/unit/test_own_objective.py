"""grpo.advantage_function and loss.function. tests/integration/test_algorithms.py checks their gradients in a run."""

import pytest
import torch
from launching import SUPPORT
from samples import make_group

import train_grpo
from train_grpo import ConfigError

EXAMPLES = SUPPORT / "example_objectives.py"


def configured(*overrides):
    return train_grpo.load_config(None, ["model.name=m", "data.train=d", *overrides])


def advantages(function, *groups, dropped=(), overrides=()):
    samples = []
    for number, rewards in enumerate(groups):
        for sample, reward in zip(make_group(number, 3, range(2, 2 + len(rewards))), rewards, strict=True):
            sample.outcome.reward, sample.outcome.advantage, sample.outcome.dropped = reward, 0.0, number in dropped
            samples.append(sample)
    train_grpo._assign_advantages(samples, configured(f"grpo.advantage_function={function}", *overrides))
    return [sample.outcome.advantage for sample in samples], [sample.outcome.reward for sample in samples]


def test_the_function_gets_only_scored_samples_of_kept_groups():
    groups = [None, 1.0, 4.0], [None, None], [5.0, 7.0], [2.0, 0.0]
    given, _ = advantages(f"{EXAMPLES}:above_the_shortest", *groups, dropped=[2])
    assert given == [0, 0, 3, 0, 0, 0, 0, 0, -2]
    assert advantages(f"{EXAMPLES}:raising", [None, None])[0] == [0, 0], "with nothing scored it is not called"


def test_its_rewards_include_the_length_penalty():
    shaping = ["generation.max_new_tokens=3", "grpo.reward_shaping.overlong_buffer_length=1"]
    assert advantages(f"{EXAMPLES}:above_the_shortest", [1.0, 1.0], overrides=shaping)[0] == [0, -1]


def test_it_cannot_change_the_samples():
    assert advantages(f"{EXAMPLES}:meddling", [1.0, 2.0]) == ([0, 0], [1, 2])


def test_the_shipped_advantages_go_by_rank():
    assert advantages("configs/objectives/ranks.py:advantages", [9.0, 0, 0, 1], [3.0, 3])[0] == [
        0.75,
        -0.5,
        -0.5,
        0.25,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("flat", "not a list of numbers for each group"),
        ("ragged", r"sizes \[1, 1\] for \[2, 2\]"),
        ("undefined_on_ties", r"\[nan, nan\] for the rewards \[3.0, 3.0\] of rows.jsonl, row 2"),
        ("raising", r"IndexError.* at .*example_objectives.py:\d+"),
    ],
)
def test_unusable_advantages_are_named(name, problem):
    with pytest.raises(ConfigError, match=f"grpo.advantage_function: the function .*{problem}"):
        advantages(f"{EXAMPLES}:{name}", [1.0, 2.0], [3.0, 3.0])


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        ([f"grpo.advantage_function={EXAMPLES}:reinforce"], r"must take \(rewards, samples\)"),
        ([f"grpo.advantage_function={EXAMPLES}:flat", "grpo.advantage_function.kwargs.scale=2"], "argument 'scale'"),
        ([f"loss.function={EXAMPLES}:flat"], r"must take \(inputs\)"),
        ([f"loss.function={EXAMPLES}:reinforse"], "Did you mean 'reinforce'"),
        ([f"loss.function={EXAMPLES}:averaged"], r"its loss for each token, in the shape \[6\].* the shape \[\]"),
        ([f"loss.function={EXAMPLES}:with_a_number"], "must give count for each token"),
        ([f"loss.function={EXAMPLES}:detached"], "has no gradient"),
        ([f"loss.function={EXAMPLES}:pooled"], "needs loss.function.uses_reference"),
        ([f"loss.function={EXAMPLES}:pooled", "loss.reference_policy_kl_penalty=1"], "needs uses_entropies"),
        ([f"loss.function={EXAMPLES}:pooled", "loss.function.whole_sequences=false"], "sequence_mean needs"),
    ],
)
def test_a_wrong_function_is_refused_at_the_start(overrides, problem):
    with pytest.raises(ConfigError, match=problem):
        train_grpo._check_own_objective(configured(*overrides))


def test_the_correction_and_the_kl_penalty_still_apply():
    config = configured(f"loss.function={EXAMPLES}:reinforce", "loss.reference_policy_kl_penalty=0.5").loss
    logprobs = torch.tensor([0.2, 0.9]).log()
    engine, reference = torch.tensor([0.4, 0.3]).log(), torch.tensor([0.4, 0.9]).log()
    inputs = train_grpo.LossInputs(logprobs, torch.tensor([1.0, -2]), engine, logprobs, reference)
    losses, _ = train_grpo._token_losses(inputs, config)
    assert losses.tolist() == pytest.approx([0.5 * 1.609438 + 0.5 * 0.306853, 2 * 2 * -0.105361], abs=1e-5)


def test_settings_that_a_function_replaces_are_warned_of():
    own = [f"loss.function={EXAMPLES}:reinforce", f"grpo.advantage_function={EXAMPLES}:flat"]
    assert list(train_grpo.idle_settings(configured(*own))) == []
    warnings = "\n".join(
        train_grpo.idle_settings(configured(*own, "loss.use_cispo=true", "grpo.normalize_rewards=none"))
    )
    assert "loss.use_cispo does nothing" in warnings and "normalize_rewards do nothing" in warnings
