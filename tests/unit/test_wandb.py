"""Weights & Biases, before a run starts."""

import sys

import pytest

import train_grpo

OFFLINE = ["logger.wandb_enabled=true", "logger.wandb={mode: offline, project: 2026.10}"]


def test_a_missing_package_is_named_before_anything_loads(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    config = train_grpo.load_config(None, ["model.name=m", "data.train=d", *OFFLINE])
    with pytest.raises(train_grpo.ConfigError, match="pip install wandb"):
        train_grpo.start_wandb(config, tmp_path)
