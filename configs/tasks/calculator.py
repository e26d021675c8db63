"""A calculator tool. It parses the model's arithmetic and executes nothing.

    environment: {tools: ["tasks/calculator.py:calculate"]}

Whole results are exact, and others are rounded to twelve decimals or more.
"""

import ast
import decimal
import operator
import re
from collections.abc import Callable
from fractions import Fraction

MAX_LENGTH = 500
MAX_NESTING = 30
MAX_DIGITS = 100
MAX_EXACT_POWER_BITS = 4000
DECIMALS = 12
OUT_OF_RANGE = f"A number is too large or too small: the limit is {MAX_DIGITS} digits."
NOT_ARITHMETIC = "Write one expression with numbers, + - * / // % ** and parentheses, such as 2 * (3 + 4)."
SPELLINGS = str.maketrans({"×": "*", "·": "*", "÷": "/", "−": "-", "–": "-", "^": "**", "$": ""})


def calculate(expression: str) -> str:
    """Calculate an arithmetic expression.

    Args:
        expression: Numbers with + - * / // % ** and parentheses, such as 2 * (3 + 4).
    """
    text = normalise(str(expression))  # models also send a bare JSON number
    try:
        return show(evaluate(ast.parse(text, mode="eval").body, text))
    except SyntaxError:
        raise ValueError(NOT_ARITHMETIC) from None
    except ZeroDivisionError:
        raise ValueError("Division by zero.") from None


def normalise(expression: str) -> str:
    """Rewrite a model's arithmetic in Python's syntax. Anything ambiguous is refused rather than guessed at."""
    if len(expression) > MAX_LENGTH:
        raise ValueError(f"The expression is too long: the limit is {MAX_LENGTH} characters.")
    text = " ".join(expression.translate(SPELLINGS).split()).removesuffix("=").strip()
    # Remove thousands separators, as in 1,000.
    text = re.sub(r"(?<![\d.,])[1-9]\d{0,2}(,\d{3})+(?![\d,])", lambda number: number[0].replace(",", ""), text)
    text = re.sub(r"(?<=[\d)]) ?(?<!\b0)x ?(?=[\d.(-])", "*", text)  # 2 x 3 is 2 * 3, but 0x10 is not 0 * 10
    text = re.sub(r"(?<![\d.])0+(?=\d)", "", text)  # Python refuses 07
    if unknown := re.search(r"(?![eE][-+]?\d)[a-zA-Z]+|[^0-9eE.+\-*/%() ]", text):
        raise ValueError(f"Cannot read {unknown[0][:20]!r}. {NOT_ARITHMETIC}")
    if re.search(r"(?<! )%(?! ?[\d.(])", text):  # 20% + 5 would parse, as a remainder
        raise ValueError("% is the remainder. Write a percentage such as 15% as 0.15.")
    if re.search(r"[eE][-+]?\d{4}", text):
        raise ValueError(OUT_OF_RANGE)
    if _nesting_depth(text) > MAX_NESTING:
        raise ValueError(f"Parentheses are nested too deeply: the limit is {MAX_NESTING}.")
    return text


def _nesting_depth(text: str) -> int:
    depth = deepest = 0
    for character in text:
        if character == "(":
            depth += 1
            deepest = max(deepest, depth)
        elif character == ")":
            depth -= 1
    return deepest


def power(base: Fraction, exponent: Fraction) -> Fraction:
    bits = max(abs(base.numerator), base.denominator).bit_length() - 1
    if base == 0 or (exponent.denominator == 1 and bits * abs(exponent) <= MAX_EXACT_POWER_BITS):
        return Fraction(base**exponent)
    if base < 0 and exponent.denominator != 1:
        raise ValueError("A negative number has no real fractional power.")
    # At a fixed precision any power is quick. The spare digits are rounded away, so that 8 ** (1/3) is 2.
    context = decimal.Context(prec=MAX_DIGITS + 30, Emax=999, Emin=-999, traps=[decimal.Overflow, decimal.Underflow])
    try:
        decimal_base = context.divide(base.numerator, base.denominator)
        decimal_exponent = context.divide(exponent.numerator, exponent.denominator)
        result = context.power(decimal_base, decimal_exponent)
    except decimal.DecimalException:
        raise ValueError(OUT_OF_RANGE) from None
    return Fraction(decimal.Context(prec=MAX_DIGITS + 20).plus(result))


OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: power,
}


def evaluate(node: ast.expr, text: str) -> Fraction:
    match node:
        case ast.Constant(int() | float()):
            value = Fraction(text[node.col_offset : node.end_col_offset])  # as typed, since the float 0.1 is not 1/10
        case ast.UnaryOp(sign, operand):
            value = OPERATORS[type(sign)](evaluate(operand, text))
        case ast.BinOp(left, operation, right):
            value = Fraction(OPERATORS[type(operation)](evaluate(left, text), evaluate(right, text)))
        case _:
            raise ValueError(NOT_ARITHMETIC)
    if abs(value) >= 10**MAX_DIGITS:
        raise ValueError(OUT_OF_RANGE)
    return value


def show(value: Fraction) -> str:
    context = decimal.Context(prec=len(str(abs(int(value)))) + DECIMALS)
    rounded = context.normalize(context.divide(value.numerator, value.denominator))
    return format(rounded, "e" if rounded.adjusted() < -DECIMALS else "f")
