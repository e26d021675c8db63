"""float16 on a GPU's kernels, with an update that overflows and is repeated."""

import json
import sys

import oracle
import pytest
from gpu_checks import GENTLE, SHAPE
from launching import SUPPORT, TESTS, drive, execute, torchrun, with_options
from tiny import read_jsonl, write_jsonl

FLOAT16_GAP = 0.02  # of a gradient: float16 keeps 3 bits more than bfloat16
# Every token goes to all experts, so that no close call of a router counts as an error.
ALL_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4}
CASES = {
    "two_ranks": (2, "qwen3", {}, ["model.compile=false", "vllm.sleep=true", "loss.reference_policy_kl_penalty=0.1"]),
    "compiled_experts": (1, "qwen3-moe", ALL_EXPERTS, ["optimizer.offload=true"]),
    "lora": (1, "qwen3", {}, ["model.compile=false", "model.lora={r: 8, lora_alpha: 16}", "model.float32_head=true"]),
}


@pytest.mark.parametrize("case", CASES)
def test_float16_training_follows_the_float32_oracle(case, model, tmp_path):
    ranks, architecture, shape, overrides = CASES[case]
    overrides = [f"model.name={model(architecture, **SHAPE | shape)}", "model.dtype=float16", *GENTLE, *overrides]
    job = with_options([*overrides, "packing.tokens=256"], overflows={2: 1})
    run = drive(torchrun(ranks), tmp_path, {case: job}, env={})[case]
    lines = read_jsonl(run / "metrics.jsonl")
    errors, repeats = (
        [line[f"train/{name}"] for line in lines] for name in ("token_mult_prob_error", "overflow_repeats")
    )
    updates = list(oracle.replay(run))
    gaps = [oracle.relative_error(seen["gradient"], expected.gradient) for expected, seen in updates]
    print(case, errors, gaps, repeats)
    assert repeats == [0, 1, 0]
    assert max(errors) < 1.004
    assert len(gaps) == 3 and max(gaps) < FLOAT16_GAP
    norms = [oracle.flatten(expected.gradient).norm().item() for expected, _ in updates]
    assert [line["train/grad_norm"] for line in lines] == pytest.approx(norms, rel=FLOAT16_GAP)


def test_a_large_job_gives_the_plain_gradient_before_and_after_an_overflow(tmp_path):
    """The host runs ahead of the card here, and the vocabulary and the normaliser are of a real size."""
    folder = tmp_path / "model"
    made = execute(sys.executable, TESTS / "bench/make_model.py", folder, "--layers", 8, "--mean-length", 128, env={})
    assert made.returncode == 0, made.stdout
    questions = [{"prompt": f"What is {n} + {n * n}?" + " Think it over." * (8 + n % 16)} for n in range(64)]
    settings = {
        "model": {"name": str(folder), "dtype": "float16", "activation_checkpointing": False, "offload": False},
        "data": {"train": str(write_jsonl(tmp_path / "questions.jsonl", questions))},
        "rewards": [f"{TESTS}/bench/workload.py:length_parity"],
        "grpo": {"num_prompts_per_step": 16, "num_generations_per_prompt": 16, "max_num_steps": 3},
        "generation": {"max_new_tokens": 512},
        "optimizer": {"lr": 1e-12, "offload": False},
        "packing": {"tokens": 8192},
        "vllm": {"sleep": False, "use_inductor": False},
        "checkpoint": {"save_period": None},
        "output_dir": str(tmp_path / "run"),
    }
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    output = tmp_path / "gaps.json"
    result = execute(*torchrun(1), SUPPORT / "racing.py", "side", output, "--config", tmp_path / "run.yaml", env={})
    assert result.returncode == 0, result.stdout[-6000:]
    found, lines = json.loads(output.read_text()), read_jsonl(tmp_path / "run/metrics.jsonl")
    errors, repeats = (
        [line[f"train/{name}"] for line in lines] for name in ("token_mult_prob_error", "overflow_repeats")
    )
    print(found, errors, repeats)
    assert len(found["gaps"]) == 3 and max(found["gaps"]) < FLOAT16_GAP
    assert max(errors) < 1.004
    assert repeats == [0, 1, 0], "only the planted overflow"
    assert found["stream"] == "side"
