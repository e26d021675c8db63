"""Row mappings for GSM8K, whose reference solutions have one step a line, with calculations as <<48/2=24>>."""

import re
import zlib
from typing import Any


def at_most_three_steps(row: dict[str, Any]) -> dict[str, Any] | None:
    """Keep only short problems. A small model solves longer ones only by luck, so their groups give ties or noise."""
    return row if row["answer"].count("\n") <= 3 else None


def calculation(row: dict[str, Any], held_out: bool) -> dict[str, Any] | None:
    """Make a question of the solution's last calculation on two whole numbers.

    A fifth of all pairs of numbers, in either order, is held out. `held_out` says which side of that split to keep.
    """
    calculations = re.findall(r"<<(\d+)([-+*/])(\d+)=(\d+)>>", row["answer"])
    if not calculations:
        return None
    first, operator, second, result = calculations[-1]
    pair_is_held_out = zlib.crc32(f"{sorted([first, second])}".encode()) % 5 == 0
    if pair_is_held_out != held_out:
        return None
    return {"question": f"What is {first} {operator} {second}?", "answer": result}


def calculation_for_training(row: dict[str, Any]) -> dict[str, Any] | None:
    return calculation(row, held_out=False)


def calculation_held_out(row: dict[str, Any]) -> dict[str, Any] | None:
    return calculation(row, held_out=True)
