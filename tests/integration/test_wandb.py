"""Weights & Biases in its offline mode, read back from the files that it would upload."""

import json
import struct
import sys

import pytest
import refusing
from launching import CPU, SCRIPT, base_config, execute
from tiny import read_jsonl

address = refusing.address
OFFLINE = ["logger.wandb_enabled=true", "logger.wandb={mode: offline, project: 2026.10}"]


def records(path):
    """The file is a LevelDB log: blocks of 32 KiB, in which each fragment has a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_resumed_run_goes_on_in_the_same_wandb_run_and_a_failure_is_marked(model, tmp_path):
    command = [sys.executable, SCRIPT, "--config", base_config(tmp_path), f"model.name={model()}", *OFFLINE]
    env = CPU | {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    env["WANDB_ERROR_REPORTING"] = "false"
    for more, code in ((["grpo.max_num_steps=2"], 0), (["vllm.kwargs.hf_overrides.logit_scale=0.4"], 3)):
        result = execute(*command, f"output_dir={tmp_path}/run", *more, env=env)
        assert result.returncode == code, result.stdout
    first, second = (list(records(path)) for path in sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb")))
    runs = [record.run for record in first + second if record.HasField("run")]
    assert {(run.run_id, run.project) for run in runs} == {((tmp_path / "run/wandb_id").read_text(), "2026.10")}
    assert values(runs[0].config.update)["generation"]["temperature"] == 0.6
    history = [values(record.history.item) for record in first if record.HasField("history")]
    logged = [{name: value for name, value in line.items() if not name.startswith("_")} for line in history]
    assert logged == read_jsonl(tmp_path / "run/metrics.jsonl") and len(logged) == 2
    assert [record.exit.exit_code for record in first + second if record.HasField("exit")] == [0, 3]


@pytest.mark.parametrize(("address", "code"), [("down", 1), (401, 2)], indirect=["address"])
def test_only_a_fault_of_wandb_is_worth_a_restart(tmp_path, address, code):
    env = CPU | {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")} | {"HOME": str(tmp_path)}
    env |= {"WANDB_BASE_URL": address, "WANDB_API_KEY": "a" * 40, "WANDB_ERROR_REPORTING": "false"}
    env |= {"WANDB_INIT_TIMEOUT": "2", "WANDB_HTTP_TIMEOUT": "2", "no_proxy": "127.0.0.1"}
    settings = ["model.name=m", "data.train=d", "logger.wandb_enabled=true", f"output_dir={tmp_path}/run"]
    result = execute(sys.executable, SCRIPT, *settings, env=env)
    assert result.returncode == code and "logger.wandb" in result.stdout, result.stdout
