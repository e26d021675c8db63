"""train_grpo.py as a syntax tree, cut into its sections."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCE = (ROOT / "train_grpo.py").read_text()
TREE = ast.parse(SOURCE)


def cut_into_sections():
    """The top-level statements of each, in the script's order."""
    banners = {
        n: found[1] for n, line in enumerate(SOURCE.splitlines(), 1) if (found := re.match("# ={60} (.+)", line))
    }
    sections = {title: [] for title in banners.values()}
    for statement in TREE.body:
        if above := [title for line, title in banners.items() if line < statement.lineno]:
            sections[above[-1]].append(statement)
    return sections


SECTIONS = cut_into_sections()


def walk(statements):
    return (node for statement in statements for node in ast.walk(statement))


def defined_names(statements):
    """Of functions, classes and variables, but not those within them."""
    names = set()
    for statement in statements:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(statement.name)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            names |= {target.id for target in targets if isinstance(target, ast.Name)}
    return names


def assigned_attributes(statements, of=None):
    """Every NAME of an assignment to something.NAME, or only to the variable `of`."""
    stores = [node for node in walk(statements) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return {node.attr for node in stores if of is None or getattr(node.value, "id", None) == of}


def members(class_definition):
    return defined_names(class_definition.body) | assigned_attributes(class_definition.body, of="self")
