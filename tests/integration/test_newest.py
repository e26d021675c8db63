"""With TRAIN_GRPO_STACK=newest: what only that stack can do, and its checkpoints on the default one."""

import sys

import oracle
import pytest
import torch
from launching import ROOT, SCRIPT, SUPPORT, base_config, drive, execute, resume_from, torchrun
from published import CONFIGS, make_published
from safetensors.torch import load_file
from tiny import COMMON, read_jsonl

pytestmark = pytest.mark.newer_vllm
DEFAULT_PYTHON = ROOT / ".venv/bin/python"


@pytest.mark.skipif(not DEFAULT_PYTHON.exists(), reason="needs the default stack too")
def test_a_checkpoint_goes_to_the_newest_stack_and_back_unchanged(model, tmp_path):
    """The two draw other samples. So the step in the middle has tied rewards, and the last one needs all the state."""
    config = base_config(tmp_path)

    def train(python, name, steps, *more):
        settings = [f"model.name={model()}", f"output_dir={tmp_path / name}", f"grpo.max_num_steps={steps}", *more]
        result = execute(python, SCRIPT, "--config", config, *settings, preloaded=False)
        assert result.returncode == 0, result.stdout
        return tmp_path / name

    start, ends = train(DEFAULT_PYTHON, "start", 2), []
    for name, python in {"away": sys.executable, "home": DEFAULT_PYTHON}.items():
        middle = train(python, name, 3, resume_from(start, 2), f"rewards={SUPPORT}/example_rewards.py:constant")
        end = train(DEFAULT_PYTHON, f"{name}-end", 4, resume_from(middle, 3))
        assert read_jsonl(end / "metrics.jsonl")[-1]["train/grad_norm"] > 0
        ends.append(load_file(end / "final/model.safetensors"))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


NEW_FAMILIES = {
    "qwen3.5-text": CONFIGS["qwen3.5"]["text_config"] | {"architectures": ["Qwen3_5ForCausalLM"]},
    "granite-swa": COMMON
    | {"model_type": "granite_swa", "architectures": ["GraniteSWAForCausalLM"], "sliding_window": 8},
    "kolibri1": COMMON  # which vLLM runs with transformers' code
    | {"model_type": "kolibri1", "architectures": ["Kolibri1ForCausalLM"], "sliding_window": 8}
    | {"layer_types": ["sliding_attention", "full_attention"], "num_local_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
}


def test_families_that_the_default_stack_lacks_follow_the_oracle(tmp_path):
    jobs = {}
    for name, config in NEW_FAMILIES.items():
        (folder := tmp_path / f"model-{name}").mkdir()
        jobs[name] = [f"model.name={make_published(folder, name, config)}"]
    for run in drive(torchrun(1), tmp_path, jobs).values():
        gaps = [oracle.relative_error(seen["gradient"], expected.gradient) for expected, seen in oracle.replay(run)]
        assert len(gaps) == 3 and max(gaps) < 2e-4
        assert max(line["train/token_mult_prob_error"] for line in read_jsonl(run / "metrics.jsonl")) < 1.001
