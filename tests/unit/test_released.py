"""A program that calls what a release defined keeps working."""

import functools
import inspect

import pytest
from launching import TESTS

import train_grpo

RELEASED = [line.split() for line in (TESTS / "stored/interface.txt").read_text().splitlines()]


def broken_calls(function, released):
    """`released` lists the arguments: a final = marks an optional one, and those after * go by name only."""
    by_position = released[: released.index("*")] if "*" in released else released
    names, signature = [name.rstrip("=") for name in released if name != "*"], inspect.signature(function)
    problems = [f"no argument {name}" for name in names if name not in signature.parameters]
    if list(signature.parameters)[: len(by_position)] != names[: len(by_position)]:
        problems.append("another order")
    for name, parameter in signature.parameters.items():
        is_starred = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_starred and name not in released:
            problems.append(f"{name} is now required")
    return problems


def test_released_names_and_arguments_remain():
    problems = []
    for name, *arguments in RELEASED:
        try:
            found = functools.reduce(getattr, name.split("."), train_grpo)
        except AttributeError:
            problems.append(f"{name} is gone")
        else:
            problems += [f"{name}: {how}" for how in broken_calls(found, arguments)] if arguments else []
    assert len(RELEASED) > 300 and problems == []


@pytest.mark.parametrize(
    ("function", "breaks"),
    [
        (lambda a, b=1, d=2, *, c=3: 0, False),
        (lambda a=0, b=1, c=3: 0, False),
        (lambda a, renamed=1, *, c=3: 0, True),
        (lambda a, d=2, b=1, *, c=3: 0, True),
        (lambda a, b, *, c=3: 0, True),
        (lambda a, b=1, *, c=3, d: 0, True),
        (lambda a, b=1: 0, True),
    ],
)
def test_a_changed_signature_is_noticed(function, breaks):
    assert bool(broken_calls(function, ["a", "b=", "*", "c="])) == breaks
