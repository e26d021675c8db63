"""Runs the released_*.py programs, and notes which names of stored/interface.txt they themselves call and read.

A program's source is instrumented, and the script is not. So what the script calls internally never counts, and it
does not matter how a name is implemented. A program's `check_*` functions may take `folder` and `model`.
"""

import ast
import functools
import inspect
import typing
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from _pytest.assertion.rewrite import rewrite_asserts

import train_grpo

# A line is "NAME ARGUMENT ..." or "CLASS: ATTRIBUTE ...", with the attributes of the class's instances.
LINES = [line.split() for line in (Path(__file__).parents[1] / "stored/interface.txt").read_text().splitlines()]
SIGNATURES = [line for line in LINES if not line[0].endswith(":")]
NAMES = {name for name, *_ in SIGNATURES}
ATTRIBUTES = {f"{owner[:-1]}.{name}" for owner, *names in LINES if owner.endswith(":") for name in names}
TOP_LEVEL = {name for name in NAMES if "." not in name}

FAST_PROGRAMS = ["config", "data", "rewards", "dialogues", "objective", "planning", "model", "records"]
LIVE_PROGRAMS = ["policy", "engine", "patches", "trainer", "features", "run", "job"]  # job ends the process group
# These, with their members, are left to the live programs.
LIVE = {
    *["Ranks", "Policy", "OptimizerState", "AdapterOff", "Engine", "DecodeBursts", "Rollout", "CarryOver", "Agreement"],
    *["Checkpoint", "Run", "Watch", "Trainer", "Batch", "Inputs", "ToolCalls", "Requantised", "GraphSteps"],
    *["skip_deepspeed_cpu_build", "shorten_gradient_path", "estimate_whole", "check_vllm_build", "find_start"],
    *["keep_cpu_weights_unpacked", "record_cpu_routing", "private_cpu_shared_memory", "lasting_compile_caches"],
    *["widen_logprob_kernel", "job_store", "share_outcome", "end_with", "ENDING", "divert_output", "dry_run", "main"],
}
NEEDS_A_GPU = {"GraphSteps.launch": "replays CUDA graphs through vLLM's GPU model runner"}

read, called = set(), set()


def resolve(name):
    return functools.reduce(getattr, name.split("."), train_grpo)


@functools.cache
def released_bases(kind):
    classes = {name: getattr(train_grpo, name, None) for name in TOP_LEVEL}
    return [name for name, base in classes.items() if any(base is parent for parent in kind.__mro__)]


def noted(owner, attribute, is_called=False):
    if owner is train_grpo:
        names = [attribute]
    else:
        names = [f"{base}.{attribute}" for base in released_bases(owner if inspect.isclass(owner) else type(owner))]
    read.update(names)
    if is_called:
        called.update(names)
    return owner


def left_out(live):
    """Of one tier's names: functions, classes and methods that were not called, and the others that were not read."""

    def is_used(name):
        found = None if name in ATTRIBUTES else resolve(name)
        is_never_made = inspect.isclass(found) and issubclass(found, torch.autograd.Function)
        return name in (called if callable(found) and not typing.get_origin(found) and not is_never_made else read)

    names = [name for name in NAMES | ATTRIBUTES if (name.partition(".")[0] in LIVE) == live]
    return sorted(name for name in names if not is_used(name) and name not in NEEDS_A_GPU)


class Instrument(ast.NodeTransformer):
    """Turns `owner.name` into `noted(owner, "name", is_called).name`."""

    def visit_Call(self, node):
        node.func.is_called = True
        return self.generic_visit(node)

    def visit_Attribute(self, node):
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            arguments = [node.value, ast.Constant(node.attr), ast.Constant(hasattr(node, "is_called"))]
            node.value = ast.Call(ast.Name("noted", ast.Load()), arguments, [])
        return node


def instrumented(source, mode="exec"):
    return ast.fix_missing_locations(Instrument().visit(ast.parse(source, mode=mode)))


def load_checks(programs):
    checks = {}
    for program in programs:
        path = Path(__file__).with_name(f"released_{program}.py")
        tree = instrumented(path.read_text())
        rewrite_asserts(tree, path.read_bytes(), str(path))
        module = ModuleType(path.stem)
        module.__file__, module.noted = str(path), noted
        exec(compile(tree, path, "exec"), vars(module))
        checks |= {f"{program}.{name[6:]}": check for name, check in vars(module).items() if name.startswith("check_")}
    return checks


def run_check(check, **fixtures):
    check(**{name: fixtures[name] for name in inspect.signature(check).parameters})


def plain(value):
    return value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value


def has(owner, /, **expected):
    """Assert the values of attributes. Arrays and tensors are given as lists."""
    for name, value in expected.items():
        actual = plain(getattr(noted(owner, name), name))
        assert actual == value, f"{type(owner).__name__}.{name} is {actual!r}, not {value!r}"


def close(actual, expected, tolerance=1e-5):
    actual, expected = (np.asarray(plain(values), float) for values in (actual, expected))
    assert actual.shape == expected.shape, f"{actual} is not {expected}"
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def raises(kind, text):
    return pytest.raises(kind, check=lambda error: text in str(error))
