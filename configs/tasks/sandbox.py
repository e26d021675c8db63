"""A reward of 1 if the completion's last code block passes the row's `tests` in your sandbox. Nothing runs here.

    rewards:
      - name: "configs/tasks/sandbox.py:passes_tests"
        on_error: skip
        kwargs: {url: "http://localhost:8080/run_code"}

The service speaks SandboxFusion's /run_code protocol. `tests` is Python, or a list of lines, that raises on a wrong
solution: plain asserts, since no pytest or unittest collects them. A row whose `tests` is null gets no score.
If the service fails, so does the sample. The cause is in logs/, and in the sample's `passes_tests_error`.
An outage is waited out for `max_outage` seconds, and the whole job sends at most `max_in_flight` requests at once.

The solution shares a process with the tests. It cannot pass by exiting early, but it could by searching the
interpreter's frames or by returning an object that equals everything, so read some of the samples that pass.
"""

import functools
import re
import secrets
import textwrap
from collections.abc import Callable
from typing import Any

import requests
from requests.adapters import HTTPAdapter, Retry
from service import LogExtra, _Text, check_url, score_concurrently
from service_outages import _raise_if_transient, _raise_unless_misconfigured, _Service, _Unavailable
from service_secrets import _without_secrets

CODE_BLOCK = re.compile(r"^[^`\n]*```[^`\n]*\n(.*?)```[ \t\r]*$", re.MULTILINE | re.DOTALL)

# The program that the sandbox runs. Exit status 0 does not prove that the tests ran, so it prints a random receipt
# after them. The receipt comes by stdin, since the solution can read this source. Other output is dropped, since the
# service truncates long output.
# The program exits when it has used its CPU time limit, which also comes by stdin. A busy machine cannot trigger that.
# Only the main thread's CPU time counts, since a library's threads can together use more than the wall-clock time.
PROGRAM = """\
import os, signal, sys, time, types

def limit_cpu(seconds, clock=time.thread_time, leave=os._exit):
    def check(*_):
        if clock() >= seconds:
            leave(1)

    signal.signal(signal.SIGPROF, check)
    signal.setitimer(signal.ITIMER_PROF, seconds, 0.01)

def main(run=exec):
    receipt, output = input(), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    limit_cpu(float(sys.stdin.readline() or 0))
    tests = compile({tests!a}, "tests", "exec")
    solution = sys.modules["solution"] = types.ModuleType("solution")
    run({code!a}, vars(solution))
    run(tests, dict(vars(solution), __name__="__main__"))
    signal.setitimer(signal.ITIMER_PROF, 0)
    output.write(receipt)
    output.flush()

main()
"""
_CPU_SHARE = 0.9  # the CPU time limit as a share of run_timeout, so that a loop ends before the service's limit

# A control program, which computes for a moment and reports if it had less than half of a core.
_STARVED = 75
_CONTROL = f"""\
import os, time
began, cpu_before = time.monotonic(), time.process_time()
while time.process_time() - cpu_before < {{seconds}}:
    pass
if time.monotonic() - began > 2 * (time.process_time() - cpu_before):
    os._exit({_STARVED})
"""


def passes_tests(
    completions: list[_Text],
    tests: list[str | list[str] | None],
    url: str,
    run_timeout: float = 10.0,
    request_timeout: float = 60.0,
    max_retries: int | None = None,
    log_extra: LogExtra | None = None,
    max_outage: float = 600.0,
    max_in_flight: int = 32,
    heartbeat: Callable[..., None] | None = None,
) -> list[float | None]:
    """Score each completion with 1 if it passes its tests, and otherwise with 0.

    Code that exceeds `run_timeout` on a healthy service scores 0. No reply within `request_timeout` is an outage.
    """
    check_url("url", url)

    def run(code: str, source: str, receipt: str) -> Any:
        program = PROGRAM.format(code=code, tests=source)
        stdin = f"{receipt}\n{_CPU_SHARE * run_timeout}\n"
        request = {"language": "python", "code": program, "stdin": stdin, "run_timeout": run_timeout}
        return _send(url, request, request_timeout)

    def run_control(code: str) -> Any:
        reply = run(code, "pass", secrets.token_hex(16))
        if not _ran_in_time(reply):
            raise _Unavailable("The sandbox is overloaded: a trivial program timed out", stalled=True)
        return reply

    def probe() -> None:
        run_control("pass")

    service = _Service("passes_tests", url, probe, request_timeout, max_retries, max_outage, max_in_flight, heartbeat)

    def confirm_time_out(send: Callable[[], Any]) -> Any:
        """Rerun code that timed out. The time-out counts only if it recurs alone, between two healthy control runs."""
        control = _CONTROL.format(seconds=min(0.2, run_timeout / 10))

        def send_between_controls() -> Any:
            before = run_control(control)
            reply = send()  # even on a slow machine, where it may well finish
            if not _ran_in_time(reply):
                _check_control(before)
                _check_control(run_control(control))
            return reply

        if max_in_flight > 4:  # a quarter of the load settles most cases, without holding up the whole job
            reply = service.ask(send, slots=4, is_answer=_ran_in_time)
            if _ran_in_time(reply):
                return reply
        return service.ask(send_between_controls, slots=max_in_flight)

    def score(completion: _Text, row_tests: str | list[str] | None) -> float | None:
        if row_tests is None:
            return None
        source = row_tests if isinstance(row_tests, str) else "\n".join(row_tests)
        if not source.strip():
            raise ValueError("The row's tests are empty, so any code would pass")
        code = last_code_block(completion)
        if not code:
            return 0.0
        receipt = secrets.token_hex(16)
        send = functools.partial(run, code, source, receipt)
        reply = service.ask(send, is_answer=_ran_in_time)
        if not _ran_in_time(reply) and max_retries != 0:  # 0 asks for each program to be sent once
            reply = confirm_time_out(send)
            if _ran_in_time(reply):
                _advise_once(url, max_in_flight)
        return read_result(reply, receipt)

    return score_concurrently("passes_tests", score, [completions, tests], log_extra)


def last_code_block(completion: _Text) -> str:
    text = completion if isinstance(completion, str) else (completion[-1].get("content") or "")
    blocks = CODE_BLOCK.findall(text)
    return textwrap.dedent(blocks[-1]).strip() if blocks else ""


def post(url: str, request: dict[str, Any], timeout: float, max_retries: int) -> Any:
    retry = Retry(max_retries, allowed_methods=["POST"], status_forcelist=[429, 500, 502, 503, 504], backoff_factor=0.5)
    with requests.Session() as session:
        session.mount(url.partition(":")[0] + "://", HTTPAdapter(max_retries=retry if max_retries else 0))
        response = session.post(url, json=request, timeout=timeout)
    response.raise_for_status()
    return response.json()


def _send(url: str, request: dict[str, Any], timeout: float) -> Any:
    try:
        return post(url, request, timeout, max_retries=0)
    except requests.HTTPError as error:
        if error.response is not None:
            _raise_if_transient(error, error.response.status_code, error.response.headers)
        raise
    except (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError) as error:
        # Silence in the middle of a reply comes as a ConnectionError.
        _raise_unless_misconfigured(error, stalled=isinstance(error, requests.Timeout) or "timed out" in str(error))
        raise


def _ran_in_time(reply: object) -> bool:
    match reply:
        case {"run_result": {"status": "TimeLimitExceeded"}}:
            return False
    return True


@functools.cache
def _advise_once(url: str, max_in_flight: int) -> None:
    print(
        "The reward 'passes_tests' ran code again that had timed out under load. "
        f"If steps are slow, lower kwargs.max_in_flight ({max_in_flight}) to the sandbox's number of cores.",
        flush=True,
    )


def _check_control(reply: Any) -> None:
    read_result(reply, "")  # raises if it did not run
    if reply["run_result"].get("return_code") == _STARVED:
        raise _Unavailable("The sandbox is overloaded: a program gets less than half of a core", busy=True)


def read_result(reply: object, receipt: str) -> float:
    match reply:
        case {"status": "Success", "run_result": {"status": "Finished", "stdout": str(output)}}:
            return 1.0 if receipt in output else 0.0
        case {"status": "Failed", "run_result": {"status": "Finished" | "TimeLimitExceeded"}}:
            return 0.0
    raise ValueError(f"The sandbox did not run the code: {_without_secrets(repr(reply)):.400}")
