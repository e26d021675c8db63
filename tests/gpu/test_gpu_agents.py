"""Agents, whose calls arrive while the engine decodes in CUDA graphs."""

import pytest
from gpu_checks import GENTLE, SHAPE, check_against_the_oracle
from launching import SUPPORT, drive, torchrun
from tiny import read_jsonl

CASES = {
    "one_rank": (1, ["vllm.sleep=true"]),
    "two_engines_with_lora": (2, ["model.lora={r: 8, lora_alpha: 16}"]),
    "tp2": (2, ["vllm.tensor_parallel_size=2"]),
}


@pytest.mark.parametrize("case", CASES)
def test_an_agent_that_rewrites_history_follows_the_float32_oracle(case, model, tmp_path):
    ranks, overrides = CASES[case]
    agent = [f"environment.agent={SUPPORT}/example_agents.py:rewriting", f"environment.kwargs.log={tmp_path}/log"]
    agent += ["rewards=environment", "environment.agent_processes=2", "environment.context_tokens=256"]
    common = [f"model.name={model('qwen3', **SHAPE)}", "model.compile=false", "generation.max_new_tokens=100", *GENTLE]
    job = [*common, *agent, "logger.sample_fields=prompt_ids", *overrides]
    run = drive(torchrun(ranks), tmp_path, {case: job}, env={})[case]
    check_against_the_oracle(run)
    assert all(line["train/sequences"] >= 6 for line in read_jsonl(run / "metrics.jsonl"))
