"""The gradient is right on any CUDA stream. Tiny jobs hide a race, so one test forces it and one is large."""

import json
import sys

import pytest
from gpu_checks import BFLOAT16_GAP, OVERLAPPED, SHAPE
from launching import SUPPORT, TESTS, execute, torchrun
from tiny import read_jsonl, write_jsonl

IN_TURN = ["optimizer.reduce_once=false", "deepspeed.zero_optimization.overlap_comm=false"]


@pytest.mark.parametrize(("ranks", "ways"), [(1, [[]]), (2, [IN_TURN, OVERLAPPED, []])], ids=["1", "2"])
def test_a_reduction_that_runs_late_changes_nothing(ranks, ways, model, tmp_path):
    output, norms = tmp_path / "norms.json", []
    for overrides in ways:
        arguments = ["delayed", model("qwen3", **SHAPE), output, *overrides]
        result = execute(*torchrun(ranks), SUPPORT / "racing.py", *arguments, env={})
        assert result.returncode == 0, result.stdout[-6000:]
        norms += json.loads(output.read_text()).values()
    print(norms)
    assert norms[0] > 0 and norms == pytest.approx([norms[0]] * 3 * len(ways), rel=1e-3)


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    made = execute(sys.executable, TESTS / "bench/make_model.py", folder, "--layers", 8, "--mean-length", 128, env={})
    assert made.returncode == 0, made.stdout
    return folder


LARGE_JOBS = {  # ranks, whether it is compiled, whether it has our kernels, and overrides
    "plain": (1, False, False, []),
    "compiled": (1, True, False, []),
    "fused": (1, True, True, []),
    "in_turn": (2, False, False, [*IN_TURN, "vllm.tensor_parallel_size=2"]),
    "reduced_once": (2, False, True, []),
    "overlapped": (2, True, True, OVERLAPPED),
    "cp2": (2, True, True, ["model.context_parallel_size=2", *OVERLAPPED]),
}


@pytest.mark.parametrize("job", LARGE_JOBS)
def test_a_large_job_gives_the_plain_gradient_of_its_samples(job, large_model, tmp_path):
    ranks, compiled, fused, overrides = LARGE_JOBS[job]
    steps = 4 // ranks
    questions = [{"prompt": f"What is {n} + {n * n}?" + " Think it over." * (8 + n % 16)} for n in range(64)]
    settings = {
        "model": {"name": str(large_model), "compile": compiled, "activation_checkpointing": False, "offload": False},
        "data": {"train": str(write_jsonl(tmp_path / "questions.jsonl", questions))},
        "rewards": [f"{TESTS}/bench/workload.py:length_parity"],
        "grpo": {"num_prompts_per_step": 16, "num_generations_per_prompt": 16, "max_num_steps": steps},
        "generation": {"max_new_tokens": 512},
        "optimizer": {"lr": 1e-12, "offload": False},
        "packing": {"tokens": 8192},
        "vllm": {"sleep": False, "use_inductor": False},
        "checkpoint": {"save_period": None},
        "output_dir": str(tmp_path / "run"),
    }
    settings["model"]["fused_attention"] = settings["vllm"]["fused_decode"] = fused
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    output = tmp_path / "gaps.json"
    arguments = ["side", output, "--config", tmp_path / "run.yaml", *overrides]
    result = execute(*torchrun(ranks), SUPPORT / "racing.py", *arguments, env={})
    assert result.returncode == 0, result.stdout[-6000:]
    found = json.loads(output.read_text())
    print(found, [line["train/grad_norm"] for line in read_jsonl(tmp_path / "run/metrics.jsonl")])
    assert found["stream"] == "side"
    assert len(found["gaps"]) == steps and max(found["gaps"]) < BFLOAT16_GAP
