"""The rules that keep the script readable, as docs/contributing.md states them."""

import ast
import re

import released_usage
from sections import SECTIONS, SOURCE, TREE, defined_names, walk

RELEASED = "Released names"


def runtime_names(node):
    """The global names that it may look up. Annotations are never evaluated."""
    if isinstance(node, ast.Name):
        yield node.id
    for field, value in ast.iter_fields(node):
        if field not in ("annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from runtime_names(child)


def local_names(statement):
    nodes = list(ast.walk(statement))
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}


def offered():
    (listing,) = (
        node.value for node in TREE.body if isinstance(node, ast.Assign) and "__all__" in defined_names([node])
    )
    return set(ast.literal_eval(listing))


def test_the_map_names_each_section_in_order():
    listed = re.findall(r"(?m)^# (\S+(?: \S+)?)  +\S", SOURCE.partition("from __future__")[0])
    assert listed == list(SECTIONS) and len(listed) > 30


def test_a_section_uses_only_those_above_it():
    below, found = defined_names(sum(SECTIONS.values(), [])), []
    for title, statements in SECTIONS.items():
        below -= defined_names(statements)
        for statement in statements:
            found += [(title, name) for name in (set(runtime_names(statement)) - local_names(statement)) & below]
    assert found == []


def test_classes_and_the_step_stay_short():
    classes = {
        node.name: node
        for title in SECTIONS.keys() - {RELEASED}
        for node in SECTIONS[title]
        if isinstance(node, ast.ClassDef)
    }
    assert [name for name, node in classes.items() if node.end_lineno - node.lineno >= 200] == []
    (step,) = (node for node in classes["Trainer"].body if getattr(node, "name", "") == "step")
    assert step.end_lineno - step.lineno < 30


def test_a_new_name_is_private_or_offered():
    public = {name for name in defined_names(TREE.body) if not name.startswith("_")}
    assert sorted(public - released_usage.TOP_LEVEL - offered()) == []
    assert offered() <= public


def test_no_conditional_expression_is_nested_in_another():
    conditionals = [node for node in ast.walk(TREE) if isinstance(node, ast.IfExp)]
    nested = [
        node.lineno for node in conditionals if any(isinstance(n, ast.IfExp) for n in walk([node.body, node.orelse]))
    ]
    assert nested == []


def test_no_loop_hides_a_condition():
    """As in `for x in xs if wanted else []`."""
    loops = [node for node in ast.walk(TREE) if isinstance(node, ast.For | ast.comprehension)]
    assert [loop.iter.lineno for loop in loops if re.search(r" else (\[\]|\(\))$", ast.unparse(loop.iter))] == []
