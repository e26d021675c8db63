"""Rewards that launched test runs load by path."""

import os
import sys
import time
from dataclasses import replace


def spread(completion_ids, **_):
    """Differs within most groups. Every third prompt ties, so that some samples have no advantage."""
    tied = _["answer"][0] % 3 == 2
    return [0.5 if tied else sum(ids) % 7 / 7 for ids in completion_ids]


def never_tied(completions, **_):
    return [float(number**2) for number in range(len(completions))]


def of_a_wrapped_answer(completion_ids, wrapped, **_):
    return spread(completion_ids, answer=[item.value for item in wrapped])


def constant(completions, **_):
    print("a reward's own chatter")
    return [1.0] * len(completions)


def flaky(completion_ids, **_):
    if any(ids[0] % 5 == 0 for ids in completion_ids):
        raise ValueError("cannot grade this")
    return [len(ids) / 10 for ids in completion_ids]


def breaks_on_second_rank(completions, **_):
    if os.environ["RANK"] == "1":
        raise ValueError("the judge is away")
    time.sleep(1)
    return [1.0] * len(completions)


def breaks_the_engine(**columns):
    """From the second rollout on, the engine samples at temperature 2."""
    trainer = sys.modules["__main__"]
    generate = trainer.Engine.generate
    trainer.Engine.generate = lambda engine, groups, how, *rest: generate(
        engine, groups, replace(how, temperature=2), *rest
    )
    return spread(**columns)
