"""The generated tasks of reasoning-gym, graded by their own scorers. docs/bridges.md describes it.

data:
  train: {path: "configs/tasks/reasoning_gym_tasks.py:make_row", kwargs: {task: chain_sum, max_terms: 3}}
rewards: ["configs/tasks/reasoning_gym_tasks.py:score"]
"""

import difflib
import functools
import json
import os
from collections.abc import Callable
from typing import Any

try:
    import reasoning_gym
    from reasoning_gym.factory import DATASETS
    from reasoning_gym.utils import extract_answer
except ModuleNotFoundError as error:
    raise ImportError(f"{error}. Install it with: pip install reasoning-gym==0.1.25") from None

INSTRUCTION = "Give your final answer between <answer> and </answer>."
# In 0.1.25, these scorers pass the model's answer to eval, directly or through sympy.
EXECUTING = {
    "binary_matrix", "countdown", "intermediate_integration", "n_queens", "polynomial_multiplication", "puzzle24",
    "simple_integration", "spiral_matrix", "string_insertion",
}  # fmt: skip
# These scorers give the full reward for any text, and for "nan".
REWARDING_JUNK = {"game_of_life_halting", "complex_arithmetic"}
# Every rank must make the same row from a seed.
IGNORING_THE_SEED = {"codeio", "list_functions"}
DEPENDING_ON_HASHES = {"isomorphic_strings", "knight_swap", "ransom_note", "word_ladder"}


def make_row(index: int, seed: int, task: str, **settings: Any) -> dict[str, Any]:
    """`settings` are those of the task's config class."""
    _check_task(task)
    entry = reasoning_gym.create_dataset(task, seed=seed, size=1, **settings)[0]
    problem = {"task": task, "settings": json.dumps(settings), "entry": entry}
    return {"prompt": f"{entry['question'].rstrip()}\n\n{INSTRUCTION}", "answer": entry["answer"], "problem": problem}


def score(completions: list[Any], problem: list[dict[str, Any]], **_: object) -> list[float]:
    return [_score(completion, **one) for completion, one in zip(completions, problem, strict=True)]


def _score(completion: Any, task: str, settings: str, entry: dict[str, Any]) -> float:
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    scorer, answer = _scorer(task, settings), extract_answer(text.rpartition("</think>")[2].partition("<think>")[0])
    try:
        return float(scorer(answer, entry))
    except Exception:  # some scorers raise at an answer that they cannot parse
        return 0.0


@functools.cache
def _scorer(task: str, settings: str) -> Callable[[str | None, dict[str, Any]], float]:
    _check_task(task)
    return reasoning_gym.create_dataset(task, seed=0, size=1, **json.loads(settings)).score_answer


def _check_task(task: str) -> None:
    if task not in DATASETS:
        raise ValueError(f"No task {task!r}. The nearest: {', '.join(difflib.get_close_matches(task, DATASETS, 3, 0))}")
    if task == "composite":
        raise ValueError("In place of composite, give data.train one source for each task")
    if task in EXECUTING:
        raise ValueError(f"{task} is refused: its scorer runs the model's answer as Python")
    if task in REWARDING_JUNK:
        raise ValueError(f"{task} is refused: its scorer gives the full reward for a meaningless answer")
    if task in IGNORING_THE_SEED:
        raise ValueError(f"{task} is refused: it makes different rows from one seed")
    if task in DEPENDING_ON_HASHES and not os.environ.get("PYTHONHASHSEED", "").isdecimal():
        raise ValueError(f"{task} needs PYTHONHASHSEED=0, or the ranks' rows would differ")
