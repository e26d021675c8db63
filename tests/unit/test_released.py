"""A program that calls what a release defined keeps working.

The programs are support/released_*.py. To run them, and those of integration/test_released_live.py, against the
train_grpo.py in another folder, add: -o "pythonpath=FOLDER tests/support"
"""

import inspect
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import released_usage as usage

CHECKS = usage.load_checks(usage.FAST_PROGRAMS)
has_run = set()


@pytest.mark.parametrize("name", CHECKS)
def test_a_program_against_the_release_gets_the_same_results(name, tmp_path, model):
    has_run.add(name)
    usage.run_check(CHECKS[name], folder=tmp_path, model=model())


def test_the_programs_use_every_released_name(tmp_path_factory, model):
    for name in sorted(CHECKS.keys() - has_run):
        usage.run_check(CHECKS[name], folder=tmp_path_factory.mktemp(name), model=model())
    assert usage.left_out(live=False) == []


def test_only_a_direct_call_counts_as_one():
    program = "tg.Layout(1).engines, tg.group_advantages([1, 2]), tg.excerpt"
    with patch.multiple(usage, read=set(), called=set()):
        eval(compile(usage.instrumented(program, "eval"), "", "eval"), {"tg": usage.train_grpo, "noted": usage.noted})
        unused = set(usage.left_out(live=False))
    assert not unused & {"Layout", "Layout.engines", "group_advantages"}
    assert {"Layout.engine_ranks", "Layout.ranks", "deviation", "excerpt"} <= unused


def test_every_check_fails_on_a_module_of_empty_lambdas(tmp_path_factory, model):
    empty = SimpleNamespace(**dict.fromkeys(usage.TOP_LEVEL, lambda *args, **kwargs: None))
    failures = AssertionError, AttributeError, TypeError, FileNotFoundError, pytest.fail.Exception
    for name, check in CHECKS.items():
        with patch.dict(check.__globals__, tg=empty), pytest.raises(failures):
            usage.run_check(check, folder=tmp_path_factory.mktemp(name), model=model())


def test_a_star_import_gives_every_released_name():
    exec("from train_grpo import *", imported := {})
    assert sorted(usage.TOP_LEVEL - imported.keys()) == []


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
    for name, *arguments in usage.SIGNATURES:
        try:
            found = usage.resolve(name)
        except AttributeError:
            problems.append(f"{name} is gone")
        else:
            problems += [f"{name}: {how}" for how in broken_calls(found, arguments)] if arguments else []
    assert len(usage.SIGNATURES) > 300 and problems == []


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
