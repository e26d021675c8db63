"""A guessing game of several turns. Write its data with: python guess.py FOLDER

    environment: {name: "tasks/guess.py:Game", max_turns: 4, max_turn_tokens: 16}
    data: {train: FOLDER/train.jsonl, validation: FOLDER/validation.jsonl}

It is made for four turns. Halving the range then always wins, and ignoring the hints wins under 40% of games.
"""

import itertools
import json
import random
import re
import sys
from pathlib import Path
from typing import Any

LOWS = range(1, 21)
SIZES = range(9, 13)
HELD_OUT_RANGES = 12
PROMPT = "Pick a number from {low} to {high}. Reply with only the number."
NUMBER = re.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)?")  # the dash in 1-10 is not a minus sign


class Game:
    def __init__(self, row: dict[str, Any], **_: object) -> None:
        self.secret = int(row["secret"])
        self.low = int(row["low"])
        self.high = int(row["high"])
        if not self.low <= self.secret <= self.high:
            raise ValueError(f"The secret {self.secret} is not from {self.low} to {self.high}")

    def step(self, message: dict[str, Any]) -> str | float:
        """Return a hint as the next observation, or the reward, which ends the game."""
        integers = [number for number in map(float, NUMBER.findall(message["content"])) if number.is_integer()]
        if not integers:
            return f"Reply with a number from {self.low} to {self.high}."
        guess = integers[-1]  # only one counts, so listing them all gains nothing
        if guess == self.secret:
            return 1.0
        return "Pick a higher number." if guess < self.secret else "Pick a lower number."


def make_game(index: int, seed: int) -> dict[str, Any]:
    """A row of a generated source."""
    draw = random.Random(seed)
    low = draw.choice(LOWS)
    high = low + draw.choice(SIZES) - 1
    return _row(low, high, draw.randint(low, high))


def _row(low: int, high: int, secret: int) -> dict[str, Any]:
    return {"prompt": PROMPT.format(low=low, high=high), "secret": secret, "low": low, "high": high}


def write_games(folder: Path) -> None:
    """Write a row for every secret in each range, so that the prompt gives no clue to the secret."""
    ranges = [(low, low + size - 1) for low, size in itertools.product(LOWS, SIZES)]
    shuffle = random.Random(0).shuffle
    shuffle(ranges)
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in {"validation": ranges[:HELD_OUT_RANGES], "train": ranges[HELD_OUT_RANGES:]}.items():
        rows = [_row(low, high, secret) for low, high in part for secret in range(low, high + 1)]
        shuffle(rows)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write_games(Path(sys.argv[1]))
