"""Row mappings for GSM8K, whose reference solutions have one step a line, with calculations as <<48/2=24>>."""

import re
import zlib
from typing import Any


def at_most_three_steps(row: dict[str, Any]) -> dict[str, Any] | None:
    """A small model seldom solves a longer problem except by luck, so those groups give ties or noise."""
    return row if row["answer"].count("\n") <= 3 else None


def calculation(row: dict[str, Any], held_out: bool) -> dict[str, Any] | None:
    """The solution's last calculation on two whole numbers. A fifth of all pairs, in either order, is held out."""
    for first, operator, second, result in re.findall(r"<<(\d+)([-+*/])(\d+)=(\d+)>>", row["answer"])[-1:]:
        if (zlib.crc32(f"{sorted([first, second])}".encode()) % 5 == 0) == held_out:
            return {"question": f"What is {first} {operator} {second}?", "answer": result}
    return None


def calculation_for_training(row: dict[str, Any]) -> dict[str, Any] | None:
    return calculation(row, held_out=False)


def calculation_held_out(row: dict[str, Any]) -> dict[str, Any] | None:
    return calculation(row, held_out=True)
