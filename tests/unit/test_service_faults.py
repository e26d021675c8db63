"""Outages, overload and secrets, for the judge and sandbox rewards at their default settings."""

import base64
import email.utils
import html
import json
import logging
import math
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from urllib.parse import quote

import pytest
import service_rewards
import torch.distributed as dist
from launching import ROOT, SUPPORT
from local_service import CUT_OFF, HANG_UP, STALL, TRICKLE, Reply
from samples import make_group
from service_rewards import BOTH, RIGHT, TASKS, TESTS, fenced, judge, rewards, run_result, sandbox, scored, verdict

import train_grpo
from train_grpo import RewardError

service = service_rewards.service
TIMED_OUT = {"status": "Failed", "run_result": {"status": "TimeLimitExceeded"}}
SLEEPER = "import time\ntime.sleep(999)"
KEY = "sk-Zq7/Xw9+Lm2\\Vb4'Nc6\"Rt8&Yh1=Jk3Pd5Gf0"


class Clock:
    """Stands in for the module `time`. A sleep passes at once."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def time(self):
        return 2e9 + self.now

    def sleep(self, seconds):
        self.now += seconds + 1e-9


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(sys.modules["service_outages"], "time", clock)
    return clock


def score(name, url, codes=(RIGHT,), on_error="skip", **kwargs):
    completions = list(map(fenced, codes))
    if name == "judge":
        return scored("judge.py:judge", {"base_url": url, "model": "grader"} | kwargs, completions, on_error)
    return scored("sandbox.py:passes_tests", {"url": url} | kwargs, completions, on_error, tests=TESTS)


def succeed(name, body):
    return BOTH[name][1](body)


def cause(name, sample):
    return sample.logged_columns[f"{name}_error"]


# ============================================================ Outages


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(
    "fault", [408, 429, 502, 503, 504, HANG_UP, CUT_OFF], ids=[408, 429, 502, 503, 504, "hang-up", "cut-off"]
)
def test_an_outage_of_minutes_is_ridden_out(service, clock, capsys, name, fault):
    service.answer = lambda body: fault if clock.now < 300 else succeed(name, body)
    assert rewards(score(name, service.url)) == [1]
    assert capsys.readouterr().out.count("is waiting for its service") == 1
    assert len(service.requests) < 60


@pytest.mark.parametrize(
    ("name", "fault", "count"), [("judge", STALL, 3), ("passes_tests", STALL, 3), ("judge", TRICKLE, 1)]
)
def test_a_stall_is_ridden_out(service, clock, name, fault, count):
    service.answer = lambda body: fault if len(service.requests) <= count else succeed(name, body)
    assert rewards(score(name, service.url, request_timeout=0.1)) == [1]


@pytest.mark.parametrize("name", BOTH)
def test_a_refused_connection_is_waited_for(service, clock, name):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # the port is ours, and nothing listens
        (sample,) = score(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert clock.now == pytest.approx(600) and "refused" in cause(name, sample)


@pytest.mark.parametrize("name", BOTH)
def test_what_waiting_cannot_cure_fails_at_once(service, clock, name):
    for status in (400, 401, 403, 404, 413, 422, 501):
        service.answer = lambda body, status=status: status
        assert str(status) in cause(name, score(name, service.url)[0])
    assert len(service.requests) == 7 and clock.now == 0


def test_a_tls_fault_fails_at_once(service, clock):
    for name in BOTH:
        assert "SSL" in cause(name, score(name, service.url.replace("http", "https"))[0])
    assert clock.now == 0


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(
    ("headers", "least"),
    [
        ({"Retry-After": "200"}, 200),
        ({"Retry-After": email.utils.formatdate(2e9 + 200, usegmt=True)}, 200),
        ({"Retry-After": "Sun, 06 Nov 1994 08:03:20 GMT", "Date": "Sun, 06 Nov 1994 08:00:00 GMT"}, 200),
        ({"Retry-After-Ms": "200000"}, 200),
    ],
)
def test_retry_after_is_honoured(service, clock, name, headers, least):
    service.answer = lambda body: Reply(429, headers=headers) if len(service.requests) == 1 else succeed(name, body)
    assert rewards(score(name, service.url)) == [1] and least <= clock.now < least + 1


@pytest.mark.parametrize("value", ["99999999", "1e999", "nan", "-5", "soon", "Fri, 31 Dec 99999 23:59:59 GMT"])
def test_a_senseless_retry_after_is_ignored(service, clock, value):
    name = "passes_tests"
    fault = Reply(503, headers={"Retry-After": value})
    service.answer = lambda body: fault if len(service.requests) == 1 else succeed(name, body)
    assert rewards(score(name, service.url)) == [1] and 0 < clock.now < 1


@pytest.mark.parametrize("name", BOTH)
def test_a_dead_service_costs_one_wait_and_is_used_again_once_it_is_back(service, clock, name):
    service.answer = lambda body: 503
    for _ in range(3):
        assert rewards(score(name, service.url)) == [None]
        assert clock.now == pytest.approx(600)
    service.answer = lambda body: succeed(name, body)
    assert rewards(score(name, service.url)) == [1]
    service.answer = lambda body: 503 if clock.now < 900 else succeed(name, body)
    assert rewards(score(name, service.url)) == [1]


def test_an_old_outage_does_not_shorten_the_next_wait(service, clock):
    service.answer = lambda body: 503 if clock.now < 2000 else verdict(body)
    assert rewards(score("judge", service.url)) == [None]
    clock.now = 1900
    assert rewards(score("judge", service.url)) == [1]


@pytest.mark.parametrize("name", BOTH)
def test_queued_groups_do_not_stall_in_turn_on_a_dead_service(service, clock, name):
    service.answer = lambda body: STALL
    score(name, service.url, request_timeout=0.1, max_outage=0.2)
    service.answer = lambda body: succeed(name, body)
    assert "Not sent" in cause(name, score(name, service.url, max_outage=0.2)[0])
    clock.now += 5.1
    assert rewards(score(name, service.url, max_outage=0.2)) == [1]


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(("fault", "limit"), [(500, 40), (503, 40), (HANG_UP, 40), (429, 160)])
def test_a_request_that_always_fails_does_not_cost_the_whole_wait(service, clock, name, fault, limit):
    service.answer = lambda body: fault if "unlucky" in str(body) else succeed(name, body)
    (sample,) = score(name, service.url, ["unlucky"])
    assert "answers other requests" in cause(name, sample) and clock.now < limit
    assert rewards(score(name, service.url)) == [1]


@pytest.mark.parametrize("name", BOTH)
def test_a_rate_limit_that_lets_small_requests_through_is_waited_for(service, clock, name):
    service.answer = lambda body: 429 if "double" in str(body) and clock.now < 70 else succeed(name, body)
    assert rewards(score(name, service.url)) == [1]


@pytest.mark.parametrize("name", BOTH)
def test_a_group_rides_out_an_outage_that_is_longer_than_the_trainers_timeout(service, capsys, name):
    service.answer = lambda body: fault if len(service.requests) <= 4 else succeed(name, body)
    fault = Reply(503, headers={"Retry-After": "2"})
    file, kwargs = (
        ("judge", {"base_url": service.url, "model": "m"}) if name == "judge" else ("sandbox", {"url": service.url})
    )
    config = train_grpo.RewardConfig(name=f"{TASKS}/{file}.py:{name}", kwargs=kwargs, timeout=1.9)
    group = make_group(0, 2, [1] * 4, tests=TESTS)
    for sample in group:
        sample.completion = fenced(RIGHT)
    reward = train_grpo.Reward(config)
    assert not reward.on_main_thread
    assert reward.call(group, None) == [1] * 4
    assert capsys.readouterr().out.count("is waiting") == 1


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize("retries", [0, 1, 4])
def test_max_retries_counts_the_attempts(service, clock, name, retries):
    service.answer = lambda body: 503
    assert rewards(score(name, service.url, max_retries=retries)) == [None]
    assert len(service.requests) == retries + 1


@pytest.mark.parametrize("kwargs", [{"max_in_flight": 0}, {"max_outage": "10m"}, {"max_retries": -1}])
def test_a_bad_limit_is_named(service, kwargs):
    with pytest.raises(RewardError, match=f"Set kwargs.{next(iter(kwargs))}"):
        score("judge", service.url, on_error="stop", **kwargs)


# ============================================================ Load


def hold_until_full(service, name, bound):
    """Answer nothing until `bound` requests are in flight, and any that exceed it have had time to arrive."""
    full = threading.Event()

    def answer(body):
        if service.in_flight >= bound and not full.is_set():
            time.sleep(0.5)
            full.set()
        full.wait(30)
        return succeed(name, body)

    service.answer = answer


@pytest.mark.parametrize(("name", "bound"), [("judge", 64), ("passes_tests", 32)])
def test_requests_in_flight_are_bounded(service, name, bound):
    hold_until_full(service, name, bound)
    assert rewards(score(name, service.url, [RIGHT] * 80)) == [1] * 80
    assert service.most_in_flight == bound


def test_the_bound_holds_over_all_ranks(service):
    hold_until_full(service, "passes_tests", 32)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    listener = socket.create_server(("127.0.0.1", 0))  # left to itself, the store listens on every interface
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    commands = [[sys.executable, SUPPORT / "service_rank.py", rank, str(store.port), service.url] for rank in "01"]
    ranks = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        totals = [rank.communicate(timeout=120)[0].split()[-1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert totals == ["36.0", "36.0"] and service.most_in_flight == 32


@pytest.mark.parametrize("capacity", [1, 8])
def test_right_code_that_times_out_under_load_scores_one(service, capsys, capacity):
    everyone = threading.Barrier(12, timeout=20)

    def answer(body):
        load = service.in_flight
        if len(service.requests) <= 12:
            everyone.wait()
            load = 12
        time.sleep(0.01)
        is_late = load > capacity and "double" in body["code"]  # a control is light enough to pass
        return TIMED_OUT if is_late or "sleep(999)" in body["code"] else run_result(body["stdin"])

    service.answer = answer
    assert rewards(score("passes_tests", service.url, [RIGHT] * 11 + [SLEEPER])) == [1] * 11 + [0]
    assert capsys.readouterr().out.count("lower kwargs.max_in_flight") == 1


@pytest.mark.parametrize(("seconds", "expected"), [(5, [1, 0]), (300, [1, 0]), (math.inf, [None, None])])
def test_a_sandbox_that_times_everything_out_scores_nothing(service, clock, seconds, expected):
    def answer(body):
        return TIMED_OUT if clock.now < seconds or "sleep(999)" in body["code"] else run_result(body["stdin"])

    service.answer = answer
    assert [rewards(score("passes_tests", service.url, [code]))[0] for code in (RIGHT, SLEEPER)] == expected
    assert clock.now < 601


def test_overload_that_begins_after_the_first_control_is_noticed(service, clock):
    def answer(body):
        return run_result(body["stdin"]) if len(service.requests) == 3 or clock.now > 3 else TIMED_OUT

    service.answer = answer
    assert rewards(score("passes_tests", service.url)) == [1]


def test_a_time_out_on_a_starved_machine_fails_its_sample(service, clock):
    def answer(body):
        if "double" in body["code"]:
            return TIMED_OUT
        return run_result("", 75) if "process_time" in body["code"] else run_result(body["stdin"])

    service.answer = answer
    (sample,) = score("passes_tests", service.url)
    assert sample.reward is None and "half of a core" in cause("passes_tests", sample) and clock.now < 160


def test_code_that_finishes_alone_on_a_starved_machine_is_scored(service, clock):
    def answer(body):
        if "process_time" in body["code"]:
            return run_result("", 75)
        return TIMED_OUT if len(service.requests) <= 2 else run_result(body["stdin"])

    service.answer = answer
    assert rewards(score("passes_tests", service.url)) == [1] and clock.now == 0


def execute(body, seconds=20):
    """Run a program of this file's own."""
    command = [sys.executable, "-ISc", body["code"]]
    try:
        done = subprocess.run(command, input=body["stdin"], capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return TIMED_OUT
    return run_result(done.stdout, done.returncode)


@pytest.mark.parametrize(
    "loop", ["while True: pass", "while True:\n    try:\n        while True: pass\n    except BaseException: pass"]
)
def test_an_endless_loop_ends_itself_and_is_sent_once(service, loop):
    replies = []

    def answer(body):
        replies.append(execute(body, 5))
        return replies[-1]

    service.answer = answer
    assert rewards(score("passes_tests", service.url, [loop], run_timeout=0.2)) == [0]
    assert [reply["run_result"]["status"] for reply in replies] == ["Finished"]


def test_the_cpu_time_of_other_threads_does_not_count(service):
    code = f"""{RIGHT}
import threading, time
def work():
    while time.process_time() < 0.5:
        pass
thread = threading.Thread(target=work)
thread.start()
while thread.is_alive():
    time.sleep(0.02)"""
    service.answer = execute
    assert rewards(score("passes_tests", service.url, [code], run_timeout=0.3)) == [1]


@pytest.mark.parametrize(("slowness", "return_code"), [(1, 0), (3, 75)])
def test_the_control_reports_a_small_share_of_a_core(slowness, return_code):
    wall_clock = f"import time\ntime.monotonic = lambda: {slowness} * time.process_time()\n"
    program = sandbox.PROGRAM.format(code=wall_clock + sandbox._CONTROL.format(seconds=0.02), tests="pass")
    assert execute({"code": program, "stdin": "receipt\n"})["run_result"]["return_code"] == return_code


# ============================================================ Secrets


@pytest.fixture
def shown(capsys, caplog):
    """Everything that a failing reward lets a user see."""
    caplog.set_level(logging.DEBUG)

    def collect(name, url):
        (sample,) = score(name, url)
        with pytest.raises(RewardError) as stop:
            score(name, url, on_error="stop")
        parts = [*sample.logged_columns.values(), *sample.failures.values(), *traceback.format_exception(stop.value)]
        return "\n".join([*parts, *capsys.readouterr(), caplog.text])

    return collect


def leaks(text):
    """KEY's special characters split it into these, and no escape changes them."""
    return [part for part in ("Zq7", "Xw9", "Lm2", "Vb4", "Nc6", "Rt8", "Yh1", "Jk3P", "5Gf0") if part in text]


@pytest.mark.parametrize(
    "key", [*(f"sk-Zq7Xw9{stray}Lm2Vb4" for stray in "\n\r\té\u200b\xa0"), '"sk-Zq7Xw9"', "'sk-Zq7Xw9'", "\ufeffsk-Zq7"]
)
def test_a_key_with_a_stray_character_is_refused_by_its_variables_name(service, clock, monkeypatch, shown, key):
    monkeypatch.setenv("JUDGE_API_KEY", key)
    text = shown("judge", service.url)
    assert not leaks(text) and "JUDGE_API_KEY has a stray character" in text and not service.requests
    with pytest.raises(ValueError, match="JUDGE_API_KEY") as error:
        judge.judge(["Q"], ["A"], service.url, "grader")
    assert not leaks("".join(traceback.format_exception(error.value)))


ECHOES = {
    "whole": KEY,
    "repr": repr(repr(KEY)),
    "json": json.dumps(KEY).replace("/", "\\/").replace("&", "\\u0026"),
    "url": quote(quote(KEY, safe="")),
    "html": html.escape(KEY),
    "start": KEY[:11],
    "end": KEY[-11:],
}


@pytest.mark.parametrize("spelling", ECHOES)
def test_an_echoed_key_is_hidden(service, clock, monkeypatch, shown, spelling):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    echo = f"Bad key {ECHOES[spelling]} given"
    answers = [
        lambda body: Reply(401, {"error": {"message": echo}}),
        lambda body: Reply(503 if "double" in str(body) else 400, {"error": {"message": echo}}),
        lambda body: echo.encode(),
        lambda body: {"error": echo},
        lambda body: verdict(body, echo),
        lambda body: verdict(body, echo, "length"),
    ]
    for service.answer in answers:
        text = shown("judge", service.url)
        assert not leaks(text) and "Bad key" in text


def test_a_key_at_the_edge_of_an_excerpt_is_hidden(service, monkeypatch, shown):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    for service.answer in (lambda body: verdict(body, KEY + "." * 196), lambda body: ("." * 393 + KEY[3:]).encode()):
        text = shown("judge", service.url)
        assert not leaks(text) and "***" in text


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(
    "form",
    ["http://me:{secret}@{host}", "http://{secret}@{host}", "http://{host}/?token={secret}", "http://{host}/{secret}"],
)
def test_a_secret_in_the_address_is_hidden(service, clock, shown, name, form):
    url = form.format(secret=quote(KEY, safe=""), host=service.url.removeprefix("http://"))
    logins = [base64.b64encode(login.encode()).decode() for login in (f"me:{KEY}", f"{KEY}:")]

    def echo(body):
        request = service.requests[-1]
        return {"error": [KEY, request["path"], request["headers"]["Authorization"]]}

    for service.answer in (lambda body: 401, echo):
        text = shown(name, url)
        assert not leaks(text) and not any(login[:12] in text for login in logins) and "returns nan" in text


@pytest.mark.parametrize("name", BOTH)
def test_an_address_that_a_password_spoils_is_not_quoted(service, shown, name):
    text = shown(name, service.url.replace("127.0.0.1", "127.0.0.1:Zq7Xw9/Lm2@127.0.0.1"))
    assert not leaks(text) and "Percent-encode" in text
