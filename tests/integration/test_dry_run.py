"""--dry-run as a command, and a run that it warns of."""

import re
import shutil
import sys

import dry_runs
import pytest
from dry_runs import dry_run
from launching import ROOT, SCRIPT, execute
from safetensors.torch import load_file, save_file
from tiny import write_jsonl

arguments = dry_runs.arguments


@pytest.mark.parametrize("change", [0, 0.01])
def test_a_tied_config_with_another_head_is_pointed_out(model, tmp_path, capsys, change):
    folder = shutil.copytree(model("llama-tied"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][-1, -1] += change
    save_file(weights, folder / "model.safetensors")
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Q", "answer": 1}])
    settings = [f"model.name={folder}", f"data.train={data}", "generation.max_new_tokens=8", f"output_dir={tmp_path}/a"]
    dry_run([*settings, "--gpu-gib=80"])
    assert ("lm_head.weight differs" in capsys.readouterr().out) == bool(change)
    if change:
        refused = execute(sys.executable, SCRIPT, *settings)
        assert refused.returncode == 2 and "set tie_word_embeddings to false" in refused.stdout


def test_the_command_shows_prompts_and_phases_and_writes_nothing(arguments, tmp_path):
    local = arguments(ROOT / "configs/qwen2.5-32b.yaml")[0]
    result = execute(sys.executable, "-X", "importtime", SCRIPT, *local, "--dry-run", "--ranks", 32)
    assert result.returncode == 0, result.stdout[-3000:]
    assert "32 rank(s) as 8 engine(s) of TP 4 x PP 1, on cards of 80 GiB" in result.stdout
    assert r"<bos>user: Why\x1b[2J? Think step by step" in result.stdout and "\x1b" not in result.stdout
    assert re.findall(r"(?m)^  (\w+) +\d+\.\d", result.stdout) == ["generate", "train", "sync", "peak", "host"]
    assert not re.search(r"\| +vllm\b", result.stdout) and not (tmp_path / "run").exists()
    refused = execute(sys.executable, SCRIPT, *local, "--dry-run", "--ranks", 6)
    assert refused.returncode == 2 and "vllm.tensor_parallel_size=2 vllm.pipeline_parallel_size=1" in refused.stdout
