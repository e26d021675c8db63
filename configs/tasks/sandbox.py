"""A reward of 1 if the completion's last code block passes the row's `tests` in your sandbox. Nothing runs here.

    rewards:
      - name: "tasks/sandbox.py:passes_tests"
        on_error: skip
        concurrency: 4  # groups, so times the group's size in requests
        kwargs: {url: "http://localhost:8080/run_code"}

The service speaks SandboxFusion's /run_code protocol. `tests` is Python, or a list of lines, that raises on a wrong
solution: plain asserts, since no pytest or unittest collects them. A row whose `tests` is null gets no score.
If the service fails, so does the sample. The cause is in logs/, and in the sample's `passes_tests_error`.

The solution shares a process with the tests. It cannot pass by exiting early, but it could by searching the
interpreter's frames or by returning an object that equals everything, so read some of the samples that pass.
"""

import re
import secrets
import textwrap
from typing import Any

import requests
from requests.adapters import HTTPAdapter, Retry
from service import LogExtra, check_url, score_concurrently

CODE_BLOCK = re.compile(r"^[^`\n]*```[^`\n]*\n(.*?)```[ \t\r]*$", re.MULTILINE | re.DOTALL)

# Exit status 0 does not show that the tests ran; a receipt that is written after them does. It comes by stdin, as the
# solution can read this source. Other output is dropped, since the service cuts a long one short.
PROGRAM = """\
import os, sys, types

def main(run=exec):
    receipt, output = input(), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    tests = compile({tests!a}, "tests", "exec")
    solution = sys.modules["solution"] = types.ModuleType("solution")
    run({code!a}, vars(solution))
    run(tests, dict(vars(solution), __name__="__main__"))
    output.write(receipt)
    output.flush()

main()
"""


def passes_tests(
    completions: list[Any],
    tests: list[str | list[str] | None],
    url: str,
    run_timeout: float = 10.0,
    request_timeout: float = 60.0,
    max_retries: int = 2,
    log_extra: LogExtra | None = None,
) -> list[float | None]:
    """Code that exceeds `run_timeout` scores 0. A service that is silent for `request_timeout` has failed."""
    check_url("url", url)

    def score(completion: Any, row_tests: str | list[str] | None) -> float | None:
        if row_tests is None:
            return None
        source = row_tests if isinstance(row_tests, str) else "\n".join(row_tests)
        if not source.strip():
            raise ValueError("The row's tests are empty, so any code would pass")
        if not (code := last_code_block(completion)):
            return 0.0
        receipt = secrets.token_hex(16)
        program = PROGRAM.format(code=code, tests=source)
        request = {"language": "python", "code": program, "stdin": receipt + "\n", "run_timeout": run_timeout}
        return read_result(post(url, request, request_timeout, max_retries), receipt)

    return score_concurrently("passes_tests", score, [completions, tests], log_extra)


def last_code_block(completion: Any) -> str:
    text = completion if isinstance(completion, str) else completion[-1].get("content") or ""
    blocks = CODE_BLOCK.findall(text)
    return textwrap.dedent(blocks[-1]).strip() if blocks else ""


def post(url: str, request: dict[str, Any], timeout: float, max_retries: int) -> Any:
    retry = Retry(max_retries, allowed_methods=["POST"], status_forcelist=[429, 500, 502, 503, 504], backoff_factor=0.5)
    with requests.Session() as session:
        session.mount(url.partition(":")[0] + "://", HTTPAdapter(max_retries=retry))
        response = session.post(url, json=request, timeout=timeout)
    response.raise_for_status()
    return response.json()


def read_result(reply: Any, receipt: str) -> float:
    match reply:
        case {"status": "Success", "run_result": {"status": "Finished", "stdout": str(output)}}:
            return float(receipt in output)
        case {"status": "Failed", "run_result": {"status": "Finished" | "TimeLimitExceeded"}}:
            return 0.0
    raise ValueError(f"The sandbox did not run the code: {reply!r:.400}")
