"""What an earlier release saved still exports and resumes."""

import shutil
import sys
from pathlib import Path

import torch
from launching import ROOT, SCRIPT, TESTS, execute
from safetensors.torch import load_file

import train_grpo

STORED = TESTS / "stored/format_1"  # tests/stored/README.md


def test_a_stored_checkpoint_of_format_1_exports_and_resumes(tmp_path):
    exported = execute(sys.executable, ROOT / "launch/export.py", STORED / "run", tmp_path / "model")
    assert exported.returncode == 0, exported.stdout
    expected = load_file(STORED / "after_step_2.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "model/model.safetensors"), expected, rtol=0, atol=0)
    shutil.copytree(STORED, tmp_path / "copy")
    config = Path("run/checkpoints/step_2/config.yaml")
    result = execute(sys.executable, SCRIPT, "--config", config, "grpo.max_num_steps=3", cwd=tmp_path / "copy")
    assert result.returncode == 0, result.stdout
    resumed = load_file(tmp_path / "copy/run/final/model.safetensors")
    if train_grpo._has_newer_vllm():  # which draws other samples for a seed. See test_newest.py.
        return
    torch.testing.assert_close(resumed, load_file(STORED / "after_step_3.safetensors"), rtol=0, atol=1e-5)
