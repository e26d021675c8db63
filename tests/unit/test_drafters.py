"""A speculative drafter with weights would keep vLLM's dummy ones, so it is refused."""

import json

import pytest

import train_grpo


def load(kwargs):
    return train_grpo.load_config(None, ["model.name=m", "data.train=d", f"vllm.kwargs={json.dumps(kwargs)}"])


def spellings(settings):
    """vLLM takes each key in speculative_config, or as an argument of its own."""
    yield {"speculative_config": settings | {"num_speculative_tokens": 3}}
    yield {f"spec_{key}": value for key, value in settings.items()} | {"spec_tokens": 3}
    for key, value in settings.items():
        yield {f"spec_{key}": value, "speculative_config": {name: settings[name] for name in settings.keys() - {key}}}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model": "Qwen/Qwen2.5-0.5B"}, "Qwen/Qwen2.5-0.5B"),
        ({"model": "drafter-v1.5"}, "drafter-v1.5"),
        ({"model": "suffix"}, "suffix"),  # without a method, vLLM takes it for a model's name
        ({"method": "draft_model", "model": "drafts.small"}, "draft_model"),
        ({"method": "eagle3", "model": "some/head"}, "eagle3"),
        ({"method": "medusa", "model": "some/heads"}, "medusa"),
        ({"method": "mtp"}, "mtp"),
        ({"method": "of_a_later_vllm"}, "of_a_later_vllm"),
    ],
)
def test_a_drafter_with_weights_is_refused(settings, named):
    for kwargs in spellings(settings):
        with pytest.raises(train_grpo.ConfigError, match=f"vllm.kwargs: speculative decoding with '{named}' needs"):
            load(kwargs)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "ngram"},
        {"method": "ngram_gpu"},
        {"method": "suffix"},
        {"model": "[ngram]"},
        {"model": "my_package.Proposer"},
        {"method": "custom_class", "model": "my_package.Proposer"},
    ],
)
def test_a_drafter_without_weights_is_passed_on(settings):
    for kwargs in spellings(settings):
        assert load(kwargs).vllm.kwargs == kwargs


def test_the_settings_must_be_a_mapping_or_null():
    load({"speculative_config": None})
    with pytest.raises(train_grpo.ConfigError, match="speculative_config must be a mapping"):
        load({"speculative_config": "eagle"})
