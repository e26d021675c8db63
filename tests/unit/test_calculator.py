"""The calculator tool."""

import contextlib
import math
from fractions import Fraction
from pathlib import Path

import pytest
import sympy
from hypothesis import assume, given
from hypothesis import strategies as st

import train_grpo

calculate = train_grpo.load_function(f"{Path(__file__).parents[2]}/configs/tasks/calculator.py:calculate")

# The oracle builds each text together with its value in sympy, so it parses nothing. None is a division by zero.
OPERATIONS = {
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - b,
    "*": lambda a, b: a * b,
    "×": lambda a, b: a * b,
    "/": lambda a, b: a / b if b else None,
    "÷": lambda a, b: a / b if b else None,
    "//": lambda a, b: sympy.floor(a / b) if b else None,
    "%": lambda a, b: a - b * sympy.floor(a / b) if b else None,
}


def combine(left, symbol, right):
    value = None if None in (left[1], right[1]) else OPERATIONS[symbol](left[1], right[1])
    return f"({left[0]} {symbol} {right[0]})", value


def raise_to(base, symbol, exponent):
    undefined = base[1] is None or (base[1] == 0 and exponent < 0)
    return f"(-({base[0]}){symbol}{exponent})", None if undefined else -(base[1] ** exponent)


integers = st.integers(0, 10**7).map(lambda n: (f"{n:,}", sympy.Integer(n)))
prices = st.integers(0, 10**6).map(lambda n: (f"${n // 100}.{n % 100:02}", sympy.Rational(n, 100)))
expressions = st.recursive(
    integers | prices,
    lambda parts: (
        st.builds(combine, parts, st.sampled_from(list(OPERATIONS)), parts)
        | st.builds(raise_to, integers | prices, st.sampled_from(["**", "^"]), st.integers(-2, 2))
    ),
    max_leaves=6,
)


@given(expressions, st.sampled_from(list(OPERATIONS)), expressions)
def test_it_agrees_with_sympy(left, symbol, right):
    text, value = combine(left, symbol, right)
    assume(len(text) <= 500 and (value is None or abs(value) < 10**100))
    if value is None:
        with pytest.raises(ValueError, match="Division by zero"):
            calculate(text)
    else:
        exact = Fraction(value.p, value.q)
        assert abs(Fraction(calculate(text)) - exact) <= (0 if value.is_integer else min(1, abs(exact)) / 10**12)


@given(st.floats(0.01, 100), st.floats(-20, 0))
def test_fractional_powers_agree_with_floats(base, exponent):
    for power in (exponent, -exponent):
        assert float(calculate(f"{base} ^ {power}")) == pytest.approx(math.pow(base, power), rel=1e-11, abs=0)


@given(st.text() | st.lists(st.sampled_from([*"0199.e+-*/%^(), x=", "**", "//"]), max_size=12).map("".join))
def test_any_text_gives_a_number_or_a_value_error(text):
    result = "0"
    with contextlib.suppress(ValueError):
        result = calculate(text)
    Fraction(result)


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("0.1+0.2", "0.3"),
        ("1/3*3", "1"),
        ("100/7", "14.285714285714"),
        ("2 + 3 * 2^3^2", "1538"),
        ("-2^2", "-4"),
        ("7 % -3 + 7%4", "1"),
        (" $1,250,000.50 × 2 ÷ 4 −\n 1 = ", "624999.25"),
        ("3 x 4x(10x2)", "240"),
        ("007 + .5 + 1.05 + 1e-03", "8.551"),
        ("2**100", str(2**100)),
        ("8^(1/3) // 1", "2"),
        ("0^0.5", "0"),
        ("(-1)^(10^99 + 1)", "-1"),
        ("(1 + 1/10^9)^(10^9)", "2.7182818271"),
        ("1/10^20", "1e-20"),
        ("+".join("1" * 250), "250"),
        ("-" * 499 + "1", "-1"),
        (12, "12"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_models_type(expression, result):
    assert calculate(expression) == result


REFUSED = {
    "too large or too small": ["9**9**9**9", "10^100", "0.5^(10^50)", "1e999999999", "1e-999999999", "9" * 101],
    "too long": ["1+" * 10**6],
    "nested too deeply": ["(" * 200 + "1" + ")" * 200],
    "Division by zero": ["1/0", "1//0", "1%0", "0^-1", "0^-0.5"],
    "no real fractional power": ["(-4)^0.5"],
    "percentage": ["20% + 5", "50 * 15%"],
    "Cannot read ','": ["1,5", "0,125", "1,2345", "1234,567", "0.123,456"],
    "Cannot read 'sqrt'": ["sqrt(4)"],
    "Cannot read": ["__import__('math')", "True", "1j", "0x10", "1 << 9", "[1]", "1+1=2", "1\0", "2²"],
    "Write one expression": ["", "1 +", "2(3)", "1 2", "()", "...", "e5", "(1).e5", "(*1)"],
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_says_why(message):
    for expression in REFUSED[message]:
        with pytest.raises(ValueError, match=message):
            calculate(expression)


def test_it_has_a_tool_schema():
    from transformers.utils import get_json_schema

    parameters = get_json_schema(calculate)["function"]["parameters"]
    assert parameters["required"] == ["expression"] and parameters["properties"]["expression"]["type"] == "string"
