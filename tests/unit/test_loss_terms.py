"""The mistakes that a new loss term can make. integration/test_extending.py has the terms that work."""

from unittest.mock import Mock

import pytest
import torch
from samples import make_group

import train_grpo
from train_grpo import ConfigError


@pytest.fixture
def losses_with(monkeypatch):
    def losses_with(function):
        monkeypatch.setattr(train_grpo, "_LOSS_TERMS", [])
        train_grpo._loss_term("entropy_bonus")(function)  # an existing setting, so that the config stays as it is
        pack = train_grpo.Pack.build([make_group(0, 3, [2, 3])], "cpu")
        return pack.losses(pack.sampled, train_grpo.LossConfig(entropy_bonus=1))

    return losses_with


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda inputs: inputs.logprobs[:, None], r"in the shape \[5\]. It returned the shape \[5, 1\]"),
        (lambda inputs: inputs.logprobs.sum(), r"It returned the shape \[\]"),
        (lambda inputs: 0.5, "It returned 0.5"),
        (lambda inputs: inputs.entropies.square(), "needs uses_entropies=True"),
        (lambda inputs: inputs.logprobs - inputs.reference, "needs loss.reference_policy_kl_penalty"),
    ],
)
def test_a_mistake_is_refused_by_the_terms_name(losses_with, function, words):
    with pytest.raises(ConfigError, match=f"The loss term 'entropy_bonus' .*{words}"):
        losses_with(function)


def test_a_built_in_stream_does_not_pass_for_zeros(losses_with):
    with pytest.raises(ConfigError, match="'logprobs' is built in"):
        losses_with(lambda inputs: inputs.stream("logprobs"))


def test_the_previous_policy_is_known_in_the_first_update_too(losses_with):
    plain, _ = losses_with(lambda inputs: torch.zeros(5))
    changed, _ = losses_with(lambda inputs: inputs.logprobs - inputs.previous + 2)
    torch.testing.assert_close(changed, plain + 2)


def test_a_loss_that_is_nan_names_the_terms():
    updater = Mock(config=Mock(loss=train_grpo.LossConfig(entropy_bonus=0.1)))
    with pytest.raises(train_grpo.GuardError, match="or the values of loss.entropy_bonus"):
        train_grpo._Updater.check_loss(updater, float("nan"))


@pytest.mark.parametrize("arguments", [("ratio_clip_max", "Taken already."), ("undeclared",)])
def test_a_term_that_clashes_with_a_setting_or_lacks_one_is_refused(arguments):
    with pytest.raises(ValueError, match="needs a description if, and only if"):
        train_grpo._loss_term(*arguments)(lambda inputs: inputs.logprobs)
