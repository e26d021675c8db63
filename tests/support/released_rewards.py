"""A program against the released rewards. See released_usage.py."""

import asyncio
import io
import queue
import re
import threading
import time
from concurrent.futures import Future
from contextlib import closing, redirect_stdout
from unittest.mock import patch

from released_examples import prompt_of, said, sample_of
from released_usage import has, raises

import train_grpo as tg

REWARD = """
def length(completions, level, scale=1, trainer_state=None, log_metric=None, log_extra=None):
    if "bad" in completions:
        raise KeyError("bad")
    log_metric("state", trainer_state)
    log_extra("loud", [text.upper() for text in completions])
    return [scale * level[0] * len(text) for text in completions]
"""
ALARM = """
import signal

def guarded(completions):
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    return [1] * len(completions)
"""


def length_config(folder, **settings):
    (folder / "lengths.py").write_text(REWARD)
    return tg.RewardConfig(name=f"{folder}/lengths.py:length", kwargs={"scale": 10}, **settings)


def group_of(*completions):
    prompt = prompt_of(Level=2, answer="a")
    return [sample_of(index=index, prompt=prompt, completion=text) for index, text in enumerate(completions)]


async def seven():
    return 7


def check_reading_answers():
    has(tg, CHECKED_TAIL=20_000)
    assert re.fullmatch(tg.NUMBER, "-1.5") and not re.fullmatch(tg.NUMBER, "a") and 1 <= tg.MATH_WORKERS <= 8
    assert tg.ANSWER_MARKER.search("So #### 4")[0] == "####" and tg.AMOUNT.fullmatch("1,200 cows")["number"] == "1,200"
    assert tg.NOT_A_UNIT.search(" million") and not tg.NOT_A_UNIT.search(" cows")
    assert tg.has_prose("the cat sat") and not tg.has_prose(r"\frac{1}{2}")
    assert tg.last_boxed(r"Not \boxed{1}, but \boxed{\frac{1}{2}}") == r"\frac{1}{2}" and tg.last_boxed("1") is None
    assert tg.marked_answer("So\n#### 12") == "12" and tg.marked_answer("12") is None
    assert tg.for_math_verify("$1,200 dollars.") == tg.final_answer("Answer: 1200") == r"\boxed{1200}"
    assert tg.reference_answer("3 + 4 #### 7") == r"\boxed{7}"
    assert [tg.as_text(answer) for answer in (18.0, 1e-5, " a ")] == ["18", "0.00001", "a"]
    assert tg.accepted(1) == [1] and tg.accepted([1, 2]) == [1, 2]
    assert tg.answer_problem("a") is None and "empty" in tg.answer_problem([1, " "])
    assert tg.completion_text([said("assistant", "a</think>b")]) == "a</think>b"
    assert tg.completion_text("a</think>b", True) == "b" and tg.completion_text("a", after_think=True) == ""


def check_built_in_rewards():
    assert tg.exact_match_reward([" a ", "A", "b"], ["a", "a", ["c", "b"]]) == [1, 0, 1]
    assert tg.exact_match_reward(["x</think>A", "a"], ["a", "a"], True, True) == [1, 0]
    assert tg.format_reward(["a</think>", "a"], "<think>.*</think>", ["Q <think>"] * 2) == [1, 0]
    assert tg.environment_reward((0.5, None)) == [0.5, None]
    logged = []
    scores = tg.math_reward(
        [r"\boxed{\frac{1}{2}}", "#### 3"], ["0.5", "4"], log_metric=lambda *row: logged.append(row)
    )
    assert scores == [1, 0] and logged == [("math_timeout_rate", 0)] * 2
    assert tg.math_answer_problem("4") is None and "the cat sat" in tg.math_answer_problem("the cat sat")
    assert tg.parses_as_math(r"\boxed{x + 1}") and not tg.parses_as_math("the cat sat")


def check_math_checkers():
    checkers = tg.MathCheckers()
    assert isinstance(tg.MATH_CHECKERS, tg.MathCheckers) and "serve_math_checks()" in checkers.program
    assert checkers.idle.qsize() == tg.MATH_WORKERS
    assert [checkers.check(r"\boxed{2x}", rf"\boxed{{{text}}}", 60) for text in ("x + x", "x")] == [True, False]
    checkers.idle.get().communicate()
    requests = io.StringIO('["$1/2$", "$0.5$", 60]\n["$1/2$", "$2$", 60]\n')
    # It is a whole program, and would change this process's limits and signals.
    with (
        patch("sys.stdin", requests),
        patch("logging.disable"),
        patch("resource.setrlimit"),
        patch.multiple("signal", signal=lambda *_: None, setitimer=lambda *_: None, alarm=lambda _: None),
        redirect_stdout(io.StringIO()) as replies,
    ):
        tg.serve_math_checks()
    assert replies.getvalue().split() == ["true", "false"]


def check_calls_with_a_time_limit():
    loop, release = tg.start_event_loop(), threading.Event()
    assert tg.reward_event_loop() is tg.reward_event_loop() is not loop
    assert asyncio.run_coroutine_threadsafe(seven(), loop).result() == 7
    assert asyncio.run_coroutine_threadsafe(seven(), tg.reward_event_loop()).result() == 7
    with closing(tg.Worker(lambda: loop)) as worker:
        assert worker.jobs is None and worker.loop() is loop
        assert worker.call(threading.get_ident, 60) == worker.call(threading.get_ident, 60) != threading.get_ident()
        assert worker.call(seven, 60) == 7 and worker.jobs.empty()
        worker.close()
        assert worker.jobs is None
    assert asyncio.run(tg.Worker.awaited(seven(), time.monotonic() + 60)) == 7
    loop.call_soon_threadsafe(loop.stop)
    assert tg.call_in_thread(seven, 60) == 7 and tg.call_in_thread(threading.get_ident, 60) != threading.get_ident()
    assert tg.call_on_main_thread(threading.get_ident, 60) == threading.get_ident()
    with raises(tg.TimedOut, ""):
        tg.call_in_thread(release.wait, 0.01)
    release.set()
    assert isinstance(tg.TimedOut(), TimeoutError) and "after 2 s" in tg.describe_failure(tg.TimedOut(), 2)
    assert (
        isinstance(tg.WrongCount("a"), tg.WrongResult) and tg.describe_failure(tg.WrongResult("gave 3"), 2) == "gave 3"
    )


def check_a_worker_on_a_queue_of_ones_own():
    jobs, future = queue.SimpleQueue(), Future()
    jobs.put((seven, time.monotonic() + 60, future))
    jobs.put(None)
    tg.Worker(tg.reward_event_loop).serve(jobs)
    assert future.result(0) == 7


def check_a_reward(folder):
    config = length_config(folder, on_error="skip", timeout=90)
    reward, group = tg.Reward(config), group_of("a", "bc")
    has(reward, config=config, title="length", takes_any=False, needed_columns={"level"}, on_main_thread=False)
    assert reward.function.__name__ == "length" and reward.named["scale"].default == 1
    assert reward.pool.submit(len, "ab").result() == 2 and reward.uses_signals() is False
    assert {"completions", "log_extra"} <= tg.Reward.SUPPLIED and "environment_reward" in tg.Reward.OF_DIALOGUES
    assert reward.columns(group[0].prompt) == {"Level": 2, "level": 2, "answer": "a"}
    reward.check_columns([group[0].prompt])
    with raises(tg.ConfigError, "'level'"):
        reward.check_columns([prompt_of()], in_dialogues=True)
    assert reward.call(group, 4, logged=False) == [20, 40] and not group[0].logged_metrics
    reward.score(group, 5)
    has(group[0], rewards={"length": 20}, logged_metrics=[("state", 5)], logged_columns={"loud": "A"})
    reward.score(group := group_of("a", "bad"), 5)
    assert group[0].rewards == {"length": 20} and "KeyError('bad')" in group[1].failures["length"]
    assert group[1].failures["length"] in reward.blame(group[1]) and group[1].place in reward.blame(group[1])
    reward.find_culprits(group := group_of("bad", "a"), 5)
    assert [list(sample.failures) for sample in group] == [["length"], []]
    assert "after 90 s" in reward.describe(tg.TimedOut())
    reward.config.kwargs["scael"] = 1
    reward.check_kwargs(False)
    with raises(tg.ConfigError, "'scael'"):
        reward.check_kwargs(True)
    (folder / "alarms.py").write_text(ALARM)
    alarming = tg.Reward(tg.RewardConfig(name=f"{folder}/alarms.py:guarded"))
    assert alarming.call(group_of("a"), 5) == [1]
    assert alarming.uses_signals() and alarming.on_main_thread


def check_a_scorer(folder):
    scorer = tg.Scorer([length_config(folder, on_error="skip"), tg.RewardConfig(name="exact_match", weight=0.5)])
    assert [reward.title for reward in scorer.rewards] == ["length", "exact_match"]
    assert scorer.check_answer("a") is None and "empty" in scorer.check_answer("")
    group, progress = group_of("a", "bc", "bad", "d"), []
    scorer.submit(group, 0)
    assert len(scorer.pending) == 2
    scorer.finish(group, lambda: progress.append(1))
    assert [sample.reward for sample in group] == [20.5, 40, None, 20] and len(progress) == 2 and not scorer.pending
    assert group[2].rewards == {"length": None, "exact_match": 0}
    (warning,) = scorer.check_failures(group)
    assert "1 of 4" in warning
    with raises(tg.RewardError, "1 of 3"):
        scorer.check_failures(group[1:])
