"""The guessing game and its data."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import train_grpo

FILE = Path(__file__).parents[2] / "configs/tasks/guess.py"
guess = train_grpo.import_file(str(FILE))
TURNS = 4


def say(row, text):
    return guess.Game(row).step({"role": "assistant", "content": text})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guess") / "data"
    subprocess.run([sys.executable, FILE, folder], check=True, timeout=60)
    return folder


def rows(folder, name):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("text", ["7", "Not 3, so it is 7.", "**07**", "5-7", "7, give or take 0.5"])
def test_the_last_integer_wins(text):
    assert say({"secret": 7, "low": 1, "high": 10}, text) == 1.0


@pytest.mark.parametrize(
    ("text", "reply"),
    [("6", "higher"), ("-7", "higher"), ("77", "lower"), ("1 2 3 4 5 6 7 8 9 10", "lower")]
    + [(text, "from 1 to 10") for text in ("", "seven", "2.7", "9" * 5000)],
    ids=lambda value: value[:20],
)
def test_anything_else_gets_a_hint_or_a_reminder(text, reply):
    assert reply in say({"secret": 7, "low": 1, "high": 10}, text)


def test_a_secret_outside_its_range_is_refused():
    with pytest.raises(ValueError, match="secret 11 is not from 1 to 10"):
        guess.Game({"secret": 11, "low": 1, "high": 10})


def test_the_data_is_seeded_and_shares_no_range(folder, tmp_path):
    guess.write_games(tmp_path)
    assert all(rows(folder, name) == rows(tmp_path, name) for name in ("train", "validation"))
    train, validation = ({(row["low"], row["high"]) for row in rows(folder, name)} for name in ("train", "validation"))
    assert train and validation and not train & validation


def wins_by_halving(row):
    low, high = row["low"], row["high"]
    for _ in range(TURNS):
        middle = (low + high) // 2
        if (reply := say(row, str(middle))) == 1.0:
            return True
        low, high = (middle + 1, high) if "higher" in reply else (low, middle - 1)
    return False


@pytest.mark.parametrize("name", ["train", "validation"])
def test_using_the_hints_beats_ignoring_them(folder, name):
    games = rows(folder, name)
    assert all(map(wins_by_halving, games))
    counting_up = [any(say(row, str(row["low"] + turn)) == 1.0 for turn in range(TURNS)) for row in games]
    assert sum(counting_up) / len(games) < 0.4
