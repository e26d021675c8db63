"""The tests' own launching.Launch, with a script that only notes which process ran each job."""

import sys

import pytest
from launching import CPU, SUPPORT, Launch

SCRIPT = """
import os, pathlib, sys
import job_queue

for job in job_queue.follow(sys.argv[1]):
    if job["fails"]:
        sys.exit("This job is broken.")
    with pathlib.Path(job["output"]).open("x") as output:  # so that a second run of a job fails
        output.write(str(os.getpid()))
"""


@pytest.fixture
def launch(tmp_path):
    def describe(name):
        if name == "resumed":
            assert launch["carried"].exists()
        return {"output": str(tmp_path / name), "fails": name == "broken"}

    (tmp_path / "script.py").write_text(SCRIPT)
    env = CPU | {"PYTHONPATH": str(SUPPORT)}
    with Launch([sys.executable], tmp_path / "script.py", tmp_path, describe, env) as launch:
        yield launch


def test_a_job_and_the_one_it_needs_run_once_and_in_one_process(launch):
    assert not launch.nodes
    assert launch["resumed"].read_text() == launch["carried"].read_text()


def test_a_job_that_fails_is_not_repeated_and_spoils_no_other(launch):
    for _ in range(2):
        with pytest.raises(AssertionError, match="This job is broken"):
            launch["broken"]
    assert launch["carried"].exists()
    assert len(list(launch.folder.glob("queue-*"))) == 2
