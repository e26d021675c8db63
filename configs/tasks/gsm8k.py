"""Row filters for GSM8K, whose reference solutions have one step a line."""

from typing import Any


def at_most_three_steps(row: dict[str, Any]) -> dict[str, Any] | None:
    """A small model seldom solves a longer problem except by luck, so those groups give ties or noise."""
    return row if row["answer"].count("\n") <= 3 else None
