"""Score with the judge and sandbox rewards, and play their services."""

import re
import subprocess
import sys

import pytest
from launching import ROOT
from local_service import local_service
from samples import make_group

import train_grpo

TASKS = ROOT / "configs/tasks"
judge, sandbox = (train_grpo.import_file(str(TASKS / name)) for name in ("judge.py", "sandbox.py"))
TESTS = "assert double(2) == 4"
RIGHT, WRONG = "def double(x):\n    return 2 * x", "def double(x):\n    return x"


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("JUDGE_API_KEY", raising=False)
    outages, secrets = sys.modules["service_outages"], sys.modules["service_secrets"]
    for state in (outages._slots, outages._health, secrets._secret_pieces):  # a port may come up again
        state.clear()
    with local_service() as service:
        yield service


def scored(name, kwargs, completions, on_error="skip", **columns):
    scorer = train_grpo.Scorer([train_grpo.RewardConfig(name=f"{TASKS}/{name}", kwargs=kwargs, on_error=on_error)])
    group = make_group(0, 2, [1] * len(completions), **columns)
    for sample, completion in zip(group, completions, strict=True):
        sample.completion = completion
    scorer.rewards[0].check_columns([group[0].prompt])
    scorer.submit(group, state=None)
    scorer.finish(group)
    return group


def judged(service, completions, kwargs=None, **options):
    kwargs = {"base_url": service.url + "/v1", "model": "grader", "max_retries": 0} | (kwargs or {})
    return scored("judge.py:judge", kwargs, completions, **options)


def sandboxed(service, completions, kwargs=None, tests=TESTS, **options):
    kwargs = {"url": service.url + "/run_code", "max_retries": 0} | (kwargs or {})
    return scored("sandbox.py:passes_tests", kwargs, completions, tests=tests, **options)


def rewards(group):
    return [sample.reward for sample in group]


def fenced(code):
    return f"```python\n{code}\n```"


def question(body):
    return body["messages"][-1]["content"]


def verdict(body, text="{label}: 10", finish_reason="stop"):
    label = re.findall(r"Score-\w+", question(body))[-1]
    message = {"role": "assistant", "content": text and text.replace("{label}", label)}
    return {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}


def run_result(stdout, return_code=0):
    result = {"status": "Finished", "return_code": return_code, "stdout": stdout, "stderr": ""}
    return {"status": "Failed" if return_code else "Success", "message": "", "run_result": result}


def runs_only(code, tests):
    """A sandbox that runs the test's own program, and refuses any other."""
    program = sandbox.PROGRAM.format(code=code, tests=tests)

    def answer(body):
        if body["code"] != program:
            return 403
        command = [sys.executable, "-ISc", program]
        done = subprocess.run(command, input=body["stdin"].encode(), capture_output=True, timeout=30)
        return run_result(done.stdout.decode(), done.returncode)

    return answer


# For each reward: how to score with it, and a reply that gives 1.
BOTH = {"judge": (judged, verdict), "passes_tests": (sandboxed, lambda body: run_result(body["stdin"]))}
