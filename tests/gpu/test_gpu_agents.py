"""Agents, whose calls arrive while the engine decodes in CUDA graphs."""

import pytest
from gpu_checks import GENTLE, MANY_EXPERTS, SHAPE, check_against_the_oracle, check_the_replay
from launching import SUPPORT, drive, torchrun
from tiny import read_jsonl

CASES = {
    "one_rank": (1, ["vllm.sleep=true"]),
    "two_engines_with_lora": (2, ["model.lora={r: 8, lora_alpha: 16}"]),
    "tp2": (2, ["vllm.tensor_parallel_size=2"]),
}


def train_a_rewriting_agent(ranks, folder, overrides):
    agent = [f"environment.agent={SUPPORT}/example_agents.py:rewriting", f"environment.kwargs.log={folder}/log"]
    agent += ["rewards=environment", "environment.agent_processes=2", "environment.context_tokens=256"]
    job = ["model.compile=false", "generation.max_new_tokens=100", "logger.sample_fields=prompt_ids", *GENTLE, *agent]
    return drive(torchrun(ranks), folder, {"run": job + overrides}, env={})["run"]


@pytest.mark.parametrize("case", CASES)
def test_an_agent_that_rewrites_history_follows_the_float32_oracle(case, model, tmp_path):
    ranks, overrides = CASES[case]
    run = train_a_rewriting_agent(ranks, tmp_path, [f"model.name={model('qwen3', **SHAPE)}", *overrides])
    check_against_the_oracle(run)
    assert all(line["train/sequences"] >= 6 for line in read_jsonl(run / "metrics.jsonl"))


def test_routing_replay_covers_an_agents_calls(model, tmp_path):
    overrides = [f"model.name={model('qwen3-moe', **SHAPE | MANY_EXPERTS)}", "model.routing_replay=true"]
    check_the_replay(train_a_rewriting_agent(1, tmp_path, overrides))
