"""Calling users' rewards."""

import itertools
import textwrap
import threading
from statistics import fmean
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import make_group

import train_grpo
from train_grpo import ConfigError, RewardError


@pytest.fixture
def scorer(tmp_path):
    def make(source, *others, **options):
        (tmp_path / "mine.py").write_text(textwrap.dedent(source))
        entries = [{"name": f"{tmp_path}/mine.py:score", **options}, *others]
        return train_grpo.Scorer([train_grpo.RewardConfig(**entry) for entry in entries])

    return make


def scored(scorer, **columns):
    group = make_group(6, 5, [1, 2, 3, 4], **columns)
    scorer.submit(group, state="the state")
    scorer.finish(group)
    return group


@pytest.mark.parametrize("content", ["Q", [{"role": "user", "content": "Q"}]])
def test_a_reward_gets_what_trl_passes(scorer, content):
    source = """
    def score(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, level, bonus, **more):
        log_metric("calls", 1)
        log_extra("got", zip(prompts, completions, level, more["finish_reason"], [trainer_state] * 4))
        return [len(ids) + bonus for ids in completion_ids]
    """
    group = scored(scorer(source, kwargs={"bonus": 10}), content=content, level=3)
    completion = "text 1" if content == "Q" else [{"role": "assistant", "content": "text 1"}]
    assert group[1].logged_columns["got"] == (content, completion, 3, "stop", "the state")
    assert [sample.reward for sample in group] == [11, 12, 13, 14]
    assert train_grpo.sample_metrics(group)["logged/calls"] == 1


def test_weights_none_and_separate_logging(scorer):
    source = "async def score(completions): return [None, 2.0, 4.0, None]"
    pattern = {"name": "format", "weight": -1, "kwargs": {"pattern": "[01]$"}}
    group = scored(scorer(source, pattern, weight=0.25))
    assert [sample.reward for sample in group] == [-1, -0.5, 1, 0]
    metrics = train_grpo.sample_metrics(group)
    assert (metrics["rewards/score"], metrics["rewards/format"]) == (3, 0.5)
    assert [sample.reward for sample in scored(scorer(source))] == [None, 2, 4, None]


def test_a_reward_that_calls_math_verify_itself_works_unchanged(scorer):
    source = """
    from math_verify import parse, verify
    def score(completions, answer, **_):
        return [float(verify(parse(a), parse(c))) for c, a in zip(completions, answer)]
    """
    assert [sample.reward for sample in scored(scorer(source), answer="2")] == [0, 0, 1, 0]


GRADER = """
from math_verify import parse, verify
def grade(completions, answer, scale=1):
    try:
        return [scale * verify(parse(a), parse(c)) for c, a in zip(completions, answer)]
    except BaseException:
        return [0] * len(completions)
"""
IMPORTS = {
    "a partial": "import functools, {helper}\nscore = functools.partial({helper}.grade, scale=1)",
    "a helper file": "import {helper}\ndef score(completions, answer): return {helper}.grade(completions, answer)",
    "an import in the call": "def score(completions, answer): return __import__('{helper}').grade(completions, answer)",
    "a coroutine": "import {helper}\nasync def score(completions, answer): return {helper}.grade(completions, answer)",
    "an object": (
        "import {helper}\nclass Score:\n"
        "    def __call__(self, completions, answer): return {helper}.grade(completions, answer)\nscore = Score()"
    ),
}


@pytest.mark.parametrize("way", IMPORTS)
def test_a_reward_that_sets_an_alarm_works_however_it_was_imported(scorer, tmp_path, monkeypatch, way):
    helper = f"grader_{list(IMPORTS).index(way)}"
    (tmp_path / f"{helper}.py").write_text(GRADER)
    monkeypatch.syspath_prepend(tmp_path)
    grading, groups = (
        scorer(IMPORTS[way].format(helper=helper)),
        [make_group(n, 5, [1] * 4, answer=str(n)) for n in range(4)],
    )
    for group in groups:
        grading.submit(group, state=None)
    grading.finish([sample for group in groups for sample in group])
    assert [[sample.reward for sample in group] for group in groups] == [[n == m for m in range(4)] for n in range(4)]


@pytest.mark.parametrize("start", ["alarm(1)", "setitimer(ITIMER_REAL, 0.01)"])
def test_a_rewards_own_alarm_rings_even_if_an_earlier_call_set_none(scorer, start):
    source = f"""
    import time
    from signal import ITIMER_REAL, SIGALRM, alarm, setitimer, signal
    def score(is_hard, log_metric):
        log_metric("calls", 1)
        try:
            if is_hard[0]:
                before = signal(SIGALRM, lambda *_: 1 / 0)
                {start}
                time.sleep(20)
        except ZeroDivisionError:
            signal(SIGALRM, before)
            return [2] * 4
        return [1] * 4
    """
    timed = scorer(source)
    assert scored(timed, is_hard=False)[0].reward == 1 and not timed.rewards[0].on_main_thread
    group = scored(timed, is_hard=True)
    assert [sample.reward for sample in group] == [2] * 4 and group[0].logged_metrics == [("calls", 1)]


def test_a_reward_that_catches_the_alarms_error_finishes_its_first_call(scorer):
    source = """
    import contextlib, signal, threading
    lock = threading.Lock()
    def score():
        lock.acquire()
        with contextlib.suppress(ValueError):
            signal.alarm(0)
        lock.release()
        return [threading.current_thread() is threading.main_thread()] * 4
    """
    assert scored(scorer(source, timeout=2))[0].reward == 1


def test_a_handler_that_fails_in_a_rewards_own_thread_is_reported_once(scorer, monkeypatch):
    monkeypatch.setattr(train_grpo, "_FAILED_HANDLERS", {})
    threaded = scorer(
        GRADER + "import asyncio\nasync def score(completions, answer):\n"
        "    return await asyncio.to_thread(grade, completions, answer)"
    )
    (warning,) = threaded.check_failures(scored(threaded, answer="2"))
    assert "math_verify" in warning and "could not set a signal handler" in warning
    assert threaded.check_failures(scored(threaded, answer="2")) == []


def test_imports_alone_keep_a_reward_beside_the_engine(scorer):
    source = "import signal, threading\ndef score(): return [threading.current_thread() is threading.main_thread()] * 4"
    assert [scored(scorer(source, main_thread=where))[0].reward for where in ("auto", True)] == [0, 1]


class Counted:
    copies = 0

    def __deepcopy__(self, memo):
        self.copies += 1
        return Counted()


@pytest.mark.parametrize("parameters", ["completions", "completions, **columns"])
def test_a_column_that_a_reward_does_not_read_is_not_copied(scorer, parameters):
    scored(scorer(f"def score({parameters}): return [1] * 4"), tests=(tests := Counted()))
    assert tests.copies == 0


@pytest.mark.parametrize(
    ("parameters", "column"),
    [
        ("tests", "tests"),
        ("**more", "more['tests']"),
        ("**more", "more['tests'][:]"),
        ("**more", "reversed(more['tests'])"),
        ("**more", "[more['tests'][n] for n in range(4)]"),
        ("**more", "list(more['tests'])"),
        ("**more", "more['tests'] + []"),
        ("**more", "[] + more['tests']"),
        ("**more", "more['tests'] * 1"),
        ("**more", "sorted(more['tests'])"),
    ],
)
def test_a_reward_may_change_what_it_is_given(scorer, parameters, column):
    group = scored(scorer(f"def score({parameters}): return [own.pop() for own in {column}]"), tests=(tests := [1, 2]))
    assert [sample.reward for sample in group] == [2] * 4 and tests == [1, 2]


def test_a_parameter_that_is_typed_as_text_gets_what_was_typed(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def score(log_extra, a: str, b: str, c: 'str | None', d: tuple[str, ...], e: bool, f: float, g, h='yes'):\n"
        "    return log_extra('got', [(a, b, c, d, e, f, g, h)] * 4) or [1] * 4"
    )
    kwargs = '{a: "True", b: 1.10, c: no, d: [007, "false"], e: "True", f: 1.10, g: "False", h: "True"}'
    settings = ["model.name=a/b", "data.train=c/d", f"rewards={tmp_path}/mine.py:score", f"rewards.0.kwargs={kwargs}"]
    config = train_grpo.load_config(None, settings)
    for _ in range(2):  # and again from the saved config
        got = scored(train_grpo.Scorer(config.rewards))[0].logged_columns["got"]
        assert repr(got) == repr(("True", "1.10", "no", ["007", "false"], True, 1.1, False, "True"))
        (tmp_path / "saved.yaml").write_text(train_grpo.dump_config(config))
        config = train_grpo.load_config(tmp_path / "saved.yaml")


HANG = "import time\ndef score(completions): return [time.sleep(30) if c == 'text 2' else 1 for c in completions]"
FAILURES = {
    "raises": (
        "def score(completions): return [1 / (c != 'text 2') for c in completions]",
        "ZeroDivisionError.*mine.py:1",
    ),
    "exits": ("def score(completions): return [exit() if c == 'text 2' else 1 for c in completions]", "SystemExit"),
    "nan": ("def score(completions): return [1, 1, float('nan'), 1]", "returned nan"),
    "text": ("def score(completions): return [c if c == 'text 2' else 1 for c in completions]", "to float"),
    "hangs": (HANG, "timed out after 1 s"),
    "hangs on the main thread": (
        "import signal\n" + HANG.replace("[time", "signal.signal(signal.SIGVTALRM, signal.SIG_DFL) or [time"),
        "timed out after 1 s",
    ),
    "hangs in a coroutine": (
        "import asyncio\nasync def score(completions):\n"
        "    await asyncio.sleep(30 * ('text 2' in completions))\n    return [1] * len(completions)",
        "timed out after 1 s",
    ),
}


@pytest.mark.parametrize("kind", FAILURES)
def test_a_failure_names_reward_and_sample_or_is_skipped(scorer, kind):
    source, cause = FAILURES[kind]
    with pytest.raises(RewardError, match=f"'score' .*{cause}.* on rows.jsonl, row 7, sample 2, completion 'text 2'"):
        scored(scorer(source, timeout=1))
    skipping = scorer(source, timeout=1, on_error="skip")
    group = scored(skipping)
    assert [sample.reward for sample in group] == [1, 1, None, 1]
    assert "1 of 4 samples" in skipping.check_failures(group)[0]


PATIENT = """
import {library}
{kind} score(completions, heartbeat):
    for _ in range(15):
        heartbeat()
        {pause}(0.1)
    return [1] * len(completions)
"""


@pytest.mark.parametrize(
    ("library", "kind", "pause", "main_thread"),
    [
        ("time", "def", "time.sleep", False),
        ("time", "def", "time.sleep", True),
        ("asyncio", "async def", "await asyncio.sleep", False),
    ],
)
def test_a_heartbeat_restarts_the_timeout_and_counts_as_progress(scorer, library, kind, pause, main_thread):
    source, ranks = PATIENT.format(library=library, kind=kind, pause=pause), Mock(stop_reason="")
    patient = scorer(source, timeout=1, main_thread=main_thread)
    patient._connect(ranks, print)
    patient.rewards[0].check_columns([make_group(0, 2, [2])[0].prompt])
    assert [sample.reward for sample in scored(patient)] == [1] * 4 and ranks.advance.call_count == 15


def test_a_heartbeat_is_passed_only_by_name(scorer):
    assert scored(scorer("def score(**columns): return ['heartbeat' in columns] * 4"))[0].reward == 0


def test_a_heartbeats_news_reaches_the_console_as_text(scorer):
    waiting, said = scorer("def score(heartbeat): return [heartbeat(), heartbeat('Waiting \\x1b[2J'), 1, 1]"), []
    waiting._connect(Mock(stop_reason=""), said.append)
    scored(waiting)
    assert said == ["Waiting \\x1b[2J"]


def test_a_nan_is_reported_with_the_cause_that_the_reward_logged(scorer):
    source = "def score(log_extra): return log_extra('score_error', ['Status 401'] * 4) or [float('nan')] * 4"
    with pytest.raises(RewardError, match=r"returned nan \('Status 401'\) on rows.jsonl"):
        scored(scorer(source))


def test_a_column_called_heartbeat_stays_a_column(scorer):
    assert scored(scorer("def score(heartbeat): return heartbeat"), heartbeat=72)[0].reward == 72


@pytest.mark.parametrize("kind", ["hangs", "hangs on the main thread", "hangs in a coroutine"])
def test_a_request_to_stop_abandons_a_reward_that_hangs(scorer, kind):
    hanging, ranks = scorer(FAILURES[kind][0], timeout=5), Mock(stop_reason="")
    hanging._connect(ranks, print)
    threading.Timer(0.2, setattr, [ranks, "stop_reason", "SIGTERM"]).start()
    assert [(sample.reward, sample.failures) for sample in scored(hanging)] == [(None, {})] * 4


def test_the_others_are_scored_together_after_a_failure(scorer):
    source = "def score(completions): return [len(completions) / (c != 'text 0') for c in completions]"
    assert [sample.reward for sample in scored(scorer(source, on_error="skip"))] == [None, 3, 3, 3]


@pytest.mark.parametrize("result", ["[1.0]", "1.0", "None", "'abcd'"])
def test_a_wrong_count_fails_the_group_and_passes_the_ceiling(scorer, result):
    source = f"def score(completions): return {result}"
    with pytest.raises(RewardError, match="for 4 completions.*row 7"):
        scored(scorer(source))
    skipping = scorer(source, on_error="skip")
    with pytest.raises(RewardError, match="4 of 4 samples, more than its max_failure_rate"):
        skipping.check_failures(scored(skipping))


def test_a_completion_cannot_control_the_terminal():
    (sample,) = make_group(0, 2, [2])
    sample.completion = "\x1b[2J\r" + "x" * 10_000
    assert "\x1b" not in sample.place and len(sample.place) < 300


@pytest.mark.parametrize(
    ("source", "other", "message"),
    [
        ("def scor(): pass", {"name": "math"}, "no function 'score'. Did you mean 'scor'"),
        ("import not_installed", {"name": "math"}, "not_installed"),
        ("def score(): pass", {"name": "format"}, "kwargs.pattern"),
        ("def score(): pass", {"name": "format", "kwargs": {"pattern": "("}}, "kwargs.pattern"),
        ("def score(): pass", {"name": "math", "kwargs": {"after_thnk": True}}, "Did you mean 'after_think'"),
        ("def score(): pass", {"name": "math", "kwargs": {"after_think": "no"}}, "needs true or false"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_at_the_start(scorer, source, other, message):
    with pytest.raises(ConfigError, match=message):
        scorer(source, other)


def test_a_column_that_a_reward_needs_is_checked_at_the_start(scorer):
    (reward,) = scorer("def score(completions, level, **_): pass").rewards
    with pytest.raises(ConfigError, match="row 1: the reward 'score' takes 'level'"):
        reward.check_columns([make_group(0, 2, [2], answer=1)[0].prompt])


def test_a_column_reaches_a_reward_in_any_letter_case(scorer):
    assert scored(scorer("def score(level): return level"), Level=3)[0].reward == 3


def test_avg_and_pass_at_k():
    samples = make_group(0, 2, [1] * 4) + make_group(1, 2, [1] * 4) + make_group(2, 2, [1] * 4)
    for sample, score in zip(samples, [1, 0, 0, 0, 0.5, 0.5, None, 0.5, None, None, None, None], strict=True):
        sample.rewards, sample.reward = {"math": score}, score
    metrics = train_grpo.validation_metrics(samples, [train_grpo.RewardConfig(name="math")])
    assert (metrics["math/avg@4"], metrics["math/pass@4"]) == (0.375, 0.5)


@given(st.lists(st.booleans(), min_size=1, max_size=9))
def test_pass_at_k_is_the_mean_over_all_choices_of_k_samples(passed):
    samples = make_group(0, 2, [1] * len(passed))
    for sample, score in zip(samples, map(float, passed), strict=True):
        sample.rewards, sample.reward = {"math": score}, score
    metrics = train_grpo.validation_metrics(samples, [train_grpo.RewardConfig(name="math")])
    sizes = {k for k in (1, 2, 4, 8, len(passed)) if k <= len(passed)}
    expected = {f"math/pass@{k}": fmean(map(any, itertools.combinations(passed, k))) for k in sizes}
    assert {name: value for name, value in metrics.items() if "pass@" in name} == pytest.approx(expected)
