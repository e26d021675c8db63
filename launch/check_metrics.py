#!/usr/bin/env python3
"""Check a run's metrics. Exits with 0 if every check passes, 1 if one fails, and 2 for bad input.

  launch/check_metrics.py runs/mine 'median(train/token_mult_prob_error) < 1.1' 'val/reward[-1] > val/reward[0] + 0.03'

A check is TERM OP TERM, with one of < <= > >= == !=. A term is a number, or one of these for a metric M:

  M[30]            at step 30
  M[-1]            the last logged value
  mean(M)          over the run; also median, min and max
  mean(M[10:20])   over steps 10 to 20, both included; either end may be left out
  mean(M[-5:])     over the last five logged values

Each of these may be followed by + NUMBER, - NUMBER or * NUMBER.
"""

import argparse
import difflib
import json
import math
import operator
import re
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

History = dict[int, dict[str, Any]]  # each step's line of metrics.jsonl, in order of step

FUNCTIONS: dict[str, Callable[[list[float]], float]] = {
    "mean": statistics.mean,  # exact, so the mean of equal values is that value
    "median": statistics.median,
    "min": min,
    "max": max,
}
COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}

NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
INDEX = r"(?:\d{1,18}|-[1-9]\d{0,17})"
TERM = re.compile(
    rf"""
    (?: (?P<function>\w+) \s* \( \s* )?
    (?P<metric> [^\s()\[\]]+ ) \s*
    (?: \[ \s* (?: (?P<step>{INDEX}) \s* | (?:(?P<first>{INDEX}) \s*)? : \s* (?:(?P<last>{INDEX}) \s*)? ) \] )?
    (?(function) \s* \) )
    (?: \s* (?P<sign>[-+*]) \s* (?P<operand>{NUMBER}) )?
    """,
    re.VERBOSE,
)


class BadInput(Exception):
    """The metrics or the checks cannot be read. The exit code is 2."""


class NoValue(Exception):
    """The run does not have what a term asks for, so its check fails."""


def _describe_unknown_metric(metric: str, history: History) -> str:
    names = sorted({name for line in history.values() for name in line})
    similar = [name for name in names if name.endswith(metric) and not name.startswith("time/")]
    if not similar:
        similar = difflib.get_close_matches(metric, names, n=1)
    message = f"the run has no metric {metric}"
    if similar:
        message += f". Did you mean {similar[0]}?"
    return message


@dataclass(frozen=True)
class Term:
    """One side of a check, such as mean(M[10:20]) + 0.1. A single step has no function, and first == last."""

    metric: str
    function: str | None
    first: int | None
    last: int | None
    sign: str
    operand: float

    def select(self, history: History) -> list[int]:
        """Return the steps in this term's range at which its metric was logged."""
        logged = [step for step, line in history.items() if self.metric in line]
        if not logged:
            raise NoValue(_describe_unknown_metric(self.metric, history))

        def step_of(index: int) -> int:
            # Without these errors, a run that died early could pass on the steps that it has.
            if index > max(history):
                raise NoValue(f"step {index} is past the run's last step, {max(history)}")
            if -index > len(logged):
                raise NoValue(f"{-index} values of {self.metric} are needed, and the run has {len(logged)}")
            return logged[index] if index < 0 else index

        first = step_of(self.first or 0)
        last = max(history) if self.last is None else step_of(self.last)
        steps = [step for step in logged if first <= step <= last]
        if steps:
            return steps
        where = f"at step {first}" if first == last else f"in steps {first} to {last}"
        raise NoValue(f"{self.metric} has no value {where}")

    def value(self, history: History) -> float:
        values = []
        for step in self.select(history):
            value = history[step][self.metric]
            if not isinstance(value, float) or not math.isfinite(value):
                raise NoValue(f"{self.metric} is not a finite number at step {step}")
            values.append(value)
        reduced = FUNCTIONS[self.function](values) if self.function else values[0]
        result = ARITHMETIC[self.sign](reduced, self.operand)
        if not math.isfinite(result):
            raise NoValue(f"the term with {self.metric} overflows")
        return result


@dataclass(frozen=True)
class Check:
    text: str
    left: Term | float
    comparison: str
    right: Term | float

    def judge(self, history: History) -> tuple[bool, str]:
        """Return whether the check passes, and a text with the compared values or the reason they are missing."""
        try:
            left = self.left.value(history) if isinstance(self.left, Term) else self.left
            right = self.right.value(history) if isinstance(self.right, Term) else self.right
        except NoValue as error:
            return False, str(error)
        style = ".6g"
        if left != right and f"{left:.6g}" == f"{right:.6g}":
            style = ""  # print every digit, since rounding would hide the difference
        return COMPARISONS[self.comparison](left, right), f"{left:{style}} {self.comparison} {right:{style}}"


def parse_number(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise BadInput(f"{text} is too large")
    return number


def parse_term(text: str) -> Term | float:
    if re.fullmatch(NUMBER, text):
        return parse_number(text)
    found = TERM.fullmatch(text)
    if not found:
        raise BadInput(f"'{text}' is neither a number nor a term such as M[30], mean(M) or max(M[10:20]) + 0.1")
    function = found["function"].lower() if found["function"] else None
    if function and function not in FUNCTIONS:
        raise BadInput(f"{function} is none of the functions ({', '.join(FUNCTIONS)})")
    if not function and not found["step"]:
        raise BadInput(f"'{text}' needs one step, as in M[-1], or a function, as in mean(M)")
    first: int | None
    last: int | None
    if found["step"]:
        first = last = int(found["step"])
    else:
        first = int(found["first"]) if found["first"] else None
        last = int(found["last"]) if found["last"] else None
    return Term(found["metric"], function, first, last, found["sign"] or "+", parse_number(found["operand"] or "0"))


def parse_check(text: str) -> Check:
    parts = [part.strip() for part in re.split(r"([<>=!]+)", text)]
    try:
        if len(parts) != 3 or parts[1] not in COMPARISONS:
            raise BadInput(f"it needs exactly one of {' '.join(COMPARISONS)}")
        left, right = parse_term(parts[0]), parse_term(parts[2])
        if not isinstance(left, Term) and not isinstance(right, Term):  # such as a shell variable gone wrong
            raise BadInput("it names no metric")
    except BadInput as error:
        raise BadInput(f"Cannot read the check '{text}': {error}") from None
    return Check(text.strip(), left, parts[1], right)


def read_history(path: Path) -> History:
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}") from error
    history = {}
    for number, line in enumerate(lines, 1):
        try:
            metrics = json.loads(line, parse_int=float)
        except (ValueError, RecursionError):
            # A crash can cut only the last line. Damage elsewhere may hide the very value that would fail.
            if not line.strip() or (number == len(lines) and line.startswith(b"{")):
                continue
            metrics = None
        step = metrics.get("step") if isinstance(metrics, dict) else None
        if not (isinstance(step, float) and step.is_integer()):
            raise BadInput(f"{path}, line {number}: not a JSON object with a step")
        history[int(step)] = metrics
    return dict(sorted(history.items()))


def read_checks(path: Path, is_recipe: bool) -> list[str]:
    """Return the `checks` of a recipe, or of a run's config.yaml.

    The imports are local, so that checks on the command line need only the standard library. Only a recipe needs torch.
    """
    try:
        if is_recipe:
            sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
            from train_grpo import _or_shipped, read_config_file

            config = read_config_file(_or_shipped(path), [])
        else:
            import yaml

            config = yaml.safe_load(path.read_bytes())
    except ImportError as error:
        advice = "Use a Python that has the trainer's dependencies; in a checkout, .venv/bin/python."
        raise BadInput(f"Cannot read {path}: {error}. {advice}") from error
    except Exception as error:  # a traceback's exit code would read as a failed check
        raise BadInput(f"Cannot take checks from {path}: {' '.join(str(error).split())}") from error
    checks = config.get("checks") if isinstance(config, dict) else None
    if not checks:
        raise BadInput(f"{path} has no checks. List them under `checks:`, or give them on the command line.")
    if not isinstance(checks, list):
        checks = [checks]  # the trainer also accepts a single check
    if not all(isinstance(check, str) for check in checks):
        raise BadInput(f"{path}: `checks` must be a list of strings")
    return checks


def _last_mismatch_step(run: Path) -> int:
    """Return the last step at which the guard saved samples to mismatch/, or 0 if it never did."""
    numbers = [file.stem.removeprefix("step_") for file in run.glob("mismatch/step_*.jsonl")]
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def escape(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escape(message))


def main(arguments: list[str] | None = None, command: str | None = None) -> int:
    """Run the checks and return the exit code. `command` is this tool's name in --help."""
    command = command or sys.argv[0]
    text = __doc__.replace("launch/check_metrics.py", command)
    parser = Parser(command, description=text, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", metavar="RUN", type=Path, help="a run's folder, or a metrics.jsonl")
    parser.add_argument("checks", metavar="CHECK", nargs="*", default=[], help="default: the checks in RUN/config.yaml")
    parser.add_argument("--config", metavar="FILE", type=Path, help="run this recipe's checks, and then any CHECK")
    options = parser.parse_intermixed_args(arguments)
    try:
        path = options.run / "metrics.jsonl" if options.run.is_dir() else options.run
        mismatch_step = _last_mismatch_step(path.parent)
        history = {} if mismatch_step and not path.exists() else read_history(path)
        texts = options.checks
        if options.config:
            texts = read_checks(options.config, is_recipe=True) + texts
        if not texts:
            texts = read_checks(path.with_name("config.yaml"), is_recipe=False)
        checks = [parse_check(text) for text in texts]
    except (BadInput, OSError) as error:
        print(escape(f"Error: {error}"), file=sys.stderr)
        return 2
    verdicts = [check.judge(history) for check in checks]
    for check, (passed, detail) in zip(checks, verdicts, strict=True):
        print(escape(f"{'PASS' if passed else 'FAIL'}  {check.text}  ({detail})"))
    if mismatch_step > max(history, default=0):  # that step has no metrics, so no check could see it
        print(f"FAIL  the guard stopped the run at step {mismatch_step}: see mismatch/step_{mismatch_step}.jsonl")
        return 1
    return 0 if all(passed for passed, _ in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
