"""The parts of the comparison with verl that need neither verl nor a GPU."""

import json
import sys
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

sys.path.append(str(Path(__file__).resolve().parents[1] / "bench"))
import compare
import verl_attention
import verl_peer

SECONDS = {"step": 20, "gen": 9, "old_log_prob": 3, "adv": 1, "update_actor": 5, "update_weights": 1}
WITH_VERL = ["--verl-python", sys.executable]


def options(*arguments):
    return compare.parse_options(["model", "data", *arguments])


@pytest.mark.parametrize(
    ("arguments", "runs", "ratios"),
    [
        ([], ["train_grpo", "trl"], ["train_grpo / trl = 2.00"]),
        (WITH_VERL, ["train_grpo", "trl", "verl"], ["train_grpo / trl = 2.00", "train_grpo / verl = 3.00"]),
        ([*WITH_VERL, "--only", "verl"], ["verl"], []),
        ([*WITH_VERL, "--only", "trl"], ["trl"], []),
        ([*WITH_VERL, "--only", "train_grpo"], ["train_grpo"], []),
    ],
)
def test_verl_is_timed_only_when_its_python_is_given(arguments, runs, ratios, tmp_path, monkeypatch, capsys):
    started = []

    def measure(command, folder, steps):
        started.append(folder.name)
        assert ("torch.distributed.run" in command) == (folder.name != "verl")
        return [{"step": 2, "train/completion_tokens": 6} | {f"time/{p}": len(started) for p in compare.PHASES}]

    monkeypatch.setattr(compare, "measure", measure)
    monkeypatch.setattr(compare, "utilisation", lambda *_: 0)
    compare.main(options(*arguments, "--output", str(tmp_path)))
    assert started == runs
    assert [line for line in capsys.readouterr().out.splitlines() if " / " in line] == ratios


@pytest.mark.parametrize(
    "arguments", [["--only", "verl"], ["--verl-python", "/no/python"], [*WITH_VERL, "--lora-rank", "8"]]
)
def test_options_that_verl_cannot_run_are_refused_at_once(arguments):
    with pytest.raises(SystemExit):
        options(*arguments)


def test_a_failed_run_leaves_no_process_behind(tmp_path):
    script = f"sleep 60 & echo $! > {tmp_path}/pid; sleep 2; exit 1"
    with pytest.raises(SystemExit, match="The run failed"):
        compare.measure(["sh", "-c", script], tmp_path / "run", 1)
    orphan = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(orphan) or psutil.Process(orphan).status() == psutil.STATUS_ZOMBIE


def test_verl_gets_the_whole_rollout_at_once_and_makes_one_update():
    work = json.loads(compare.peer_command("verl", options(*WITH_VERL), "folder")[-1])
    settings = verl_peer.settings(work, has_flash_attn=True)
    assert settings["data.train_batch_size"] == settings["actor_rollout_ref.actor.ppo_mini_batch_size"] == 32
    assert settings["actor_rollout_ref.rollout.max_num_seqs"] == 512
    assert settings["actor_rollout_ref.rollout.cudagraph_capture_sizes"][-1] == 512
    assert "actor_rollout_ref.model.external_lib" not in settings


def test_the_phases_add_up_to_verls_step():
    step = verl_peer.step_metrics(SECONDS, [{"response_len": 3}, {"response_len": 4}], 2)
    assert [step[f"time/{phase}"] for phase in compare.PHASES] == [1, 10, 9, 20]
    assert step["train/completion_tokens"] == 7


def test_a_step_with_failed_requests_is_not_timed():
    with pytest.raises(RuntimeError, match="1 samples, not 2"):
        verl_peer.step_metrics(SECONDS, [{"response_len": 3}, {"response_len": 1, "is_padding": True}], 2)


def test_packed_samples_do_not_see_each_other(monkeypatch):
    def varlen_attn(query, key, value, bounds, _, longest, __, *, scale, window_size):
        assert window_size == (-1, 0) and bounds.dtype == torch.int32 and longest == 5
        samples = ([x[a:b].transpose(0, 1) for x in (query, key, value)] for a, b in pairwise(bounds.tolist()))
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(*x, is_causal=True, scale=scale, enable_gqa=True).transpose(0, 1) for x in samples])

    monkeypatch.setattr(verl_attention, "varlen_attn", varlen_attn)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen2", vocab_size=9, num_hidden_layers=2, **sizes))
    tokens, lengths = torch.arange(9)[None], [3, 1, 5]
    apart = torch.cat([model(sample).logits for sample in tokens.split(lengths, dim=1)], dim=1)
    model.set_attn_implementation("torch_varlen")
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    torch.testing.assert_close(model(tokens, position_ids=positions, use_cache=False).logits, apart)
