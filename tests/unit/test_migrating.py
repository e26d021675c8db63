"""The names in the tables of docs/migrating.md exist, here and in the installed TRL."""

import dataclasses
import inspect
import re

from launching import ROOT

from train_grpo import config_keys, load_config

HEADER = ["Here", "TRL", "verl", "NeMo-RL"]


def rows():
    lines = (ROOT / "docs/migrating.md").read_text().splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]


def entries(column):
    """What a column has in backticks: NAME or NAME=VALUE."""
    return {entry for row in rows() for entry in re.findall(r"`([^`]+)`", row[HEADER.index(column)])}


def names(column):
    return {entry.partition("=")[0] for entry in entries(column)}


def test_every_table_has_the_same_columns():
    table = rows()
    headers = [row for row, below in zip(table, table[1:], strict=False) if below[0] == "---"]
    assert headers and all(header == HEADER for header in headers)
    assert [row for row in table if len(row) != len(HEADER)] == []


def test_our_keys_are_settings():
    assert len(names("Here")) >= 40
    assert names("Here") - dict(config_keys()).keys() == set()


def test_our_values_are_accepted():
    overrides = [entry for entry in entries("Here") if "=" in entry]
    assert len(overrides) >= 3
    for override in overrides:
        load_config(None, ["model.name=some/model", "data.train=some/data", override])


def test_trl_has_the_names():
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    known = {field.name for field in dataclasses.fields(GRPOConfig)} | set(inspect.signature(GRPOTrainer).parameters)
    if "peft_config" in known:
        known |= {f"peft_config.{field.name}" for field in dataclasses.fields(LoraConfig)}
    assert len(names("TRL")) >= 35
    assert names("TRL") - known == set()
