"""A program against the released metrics, records and files. See released_usage.py."""

import errno
import json
import os
import shutil
import sys
from io import StringIO
from unittest.mock import MagicMock, patch

import numpy as np
import torch
import xxhash
from released_examples import configured, ids, plain_model, prompt_of, said, same_tensors, sample_of
from released_usage import has, plain
from safetensors.torch import load_file, save_file
from tiny import make_tokenizer, read_jsonl

import train_grpo as tg


def scored_group():
    first = sample_of([20], version=3, reward=1.0, rewards={"math": 1.0}, advantage=1.0, logged_metrics=[("a", 4.0)])
    return [first, sample_of([20, 21, 22], index=1, version=5, reward=0.0, rewards={"math": 0}, finish_reason="length")]


def check_metrics():
    assert tg.mean_metrics({"a": [1, None, 2], "b": [None]}) == {"a": 1.5}
    shared = {"reward": 0.5, "completion_length": 2, "truncation_rate": 0.5, "unscored_rate": 0, "rewards/math": 0.5}
    shared |= {"reward_failure_rate/math": 0, "logged/a": 4}
    assert shared.items() <= tg.sample_metrics(scored_group()).items()
    rollout = {"reward_std": 0.5, "tied_group_rate": 0, "min_completion_length": 1, "max_completion_length": 3}
    rollout |= {"completion_tokens": 4, "prompt_tokens": 6, "approx_entropy": 7 / 4}
    assert (shared | rollout).items() <= tg.rollout_metrics(scored_group()).items()
    validation = tg.validation_metrics(scored_group(), [tg.RewardConfig(name="math")])
    assert (shared | {"math/avg@2": 0.5, "math/pass@2": 1}).items() <= validation.items()
    assert tg.staleness_metrics(scored_group(), 5) == {"staleness": 0.5, "max_staleness": 2, "stale_fraction": 0.25}


def check_records_of_samples():
    sample = sample_of(ids("ab"), 4, 1, prompt_of(answer=9), 3, completion="ab", finish_reason="stop", engine=2)
    sample.reward, sample.advantage, sample.rewards = 1.0, 0.5, {"math": 1.0}
    expected = {"row": 7, "group": 4, "prompt": "Why?", "answer": 9, "completion": "ab", "completion_ids": ids("ab")}
    expected |= {"rewards": {"math": 1}, "reward": 1, "advantage": 0.5, "finish_reason": "stop"}
    assert expected.items() <= tg.sample_record(sample).items() and tg.transcript(sample) == "user: Why?ab"
    record = tg.mismatch_record(sample, np.array([-1.5, np.nan]), make_tokenizer())
    assert {"row": 7, "engine_number": 2, "updates": 3, "prompt_tokens": 3}.items() <= record.items()
    assert record["tokens"][0] == {"position": 3, "id": 69, "text": "a", "engine": -1, "trainer": -1.5}
    carried = {"token_ids": [10, 11, 12, 69, 70], "chosen": [False] * 3 + [True] * 2, "finish_reason": [1]}
    carried |= {"logprobs": [0, 0, 0, -1, -2], "versions": [0, 0, 0, 3, 3]}
    assert {key: plain(v) for key, v in tg.carried_tensors(sample)} == {f"4/1/{key}": v for key, v in carried.items()}
    assert tg.FINISH_REASONS[:3] == ("", "stop", "length")
    sample.extend([30], [0.0], 3, False)
    sample.dialogue = dialogue = tg.Dialogue((said("assistant", "ab"), said("user", "No")), ("cut_turns",), error="x")
    expected = {"dialogue": dialogue.messages, "completion_mask": [1, 1, 0], "events": {"cut_turns": 1}}
    assert tg.dialogue_record(sample, dialogue) == expected | {"environment_error": "x"}
    assert tg.transcript(sample) == "user: Why?\n[assistant] ab\n[user] No"
    settings = tg.logprob_settings(configured("generation.top_k=5"))
    assert settings["generation"]["top_k"] == 5 and "optimizer" not in settings


def check_small_files(folder):
    tg.write_jsonl(path := folder / "new" / "metrics.jsonl", [{"step": 1, "a": "é"}, {"step": 2}])
    assert read_jsonl(path) == [{"step": 1, "a": "é"}, {"step": 2}]
    tg.replace_text(path, '{"step": 3}\n{"ste')
    assert tg.read_metrics(path) == {3: {"step": 3}} and tg.read_metrics(folder / "absent") == {}
    assert tg.checksum(path) == xxhash.xxh3_128_hexdigest(b'{"step": 3}\n{"ste')
    synced = []
    with patch("os.fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino)):
        tg.flush(path)
    assert synced == [path.stat().st_ino]
    tg.write_line("Hi", console := StringIO())
    assert console.getvalue() == "Hi\n"
    with tg.lock_folder(folder):
        assert str(os.getpid()) in (folder / ".lock").read_text()
    with tg.appearing_whole(folder / "whole") as partial:
        (partial / "part").touch()
        assert not (folder / "whole").exists()
    assert (folder / "whole" / "part").exists()


def check_exports(folder, model):
    has(tg, EXPORT_SHARD_BYTES=4 * 2**30, CHECKPOINT_FORMAT=1)
    tensors = {"a": torch.ones(2), "b": torch.zeros(2)}
    homes = tg.write_tensors(tensors.items(), folder, "part", 12)
    assert homes == {"a": folder / "part-00001.safetensors", "b": folder / "part-00002.safetensors"}
    assert same_tensors(load_file(homes["a"]) | load_file(homes["b"]), tensors)
    files = tg.ModelFiles(tg.ModelConfig(name=str(model), lora={"r": 3}))
    weights = load_file(model / "model.safetensors")
    tg.export_model(weights.items(), files, torch.float32, folder / "export")
    assert same_tensors(plain_model(folder / "export").state_dict(), weights)
    exported = tg.ModelFiles(tg.ModelConfig(name=str(folder / "export")))
    assert tg.identify_model(exported) == tg.identify_model(files)
    save_file(weights | {"model.norm.weight": torch.ones(128)}, folder / "export" / "model.safetensors")
    assert tg.identify_model(exported) != tg.identify_model(files)
    tg.save_model_files(files, torch.bfloat16, folder / "export")
    assert json.loads((folder / "export" / "config.json").read_text())["dtype"] == "bfloat16"
    shutil.rmtree(folder / "export")
    tg.write_adapter(tensors.items(), files.adapter.settings, files.tokenizer, folder)
    assert same_tensors(load_file(folder / "adapter_model.safetensors"), tensors)
    assert json.loads((folder / "adapter_config.json").read_text())["r"] == 3 and (folder / "tokenizer.json").exists()


def check_which_checkpoints_stay(folder):
    for name in ("step_10", "step_2", "step_3.partial"):
        (folder / "checkpoints" / name).mkdir(parents=True)
    assert list(tg.saved_checkpoints(folder).items()) == [(n, folder / f"checkpoints/step_{n}") for n in (2, 10)]
    assert tg.origin_of(folder / "a/b", folder) == "a/b" and tg.origin_of(folder, folder / "a") == str(folder)
    config = tg.CheckpointConfig(keep_last=1, keep_every=4, keep_top_k=2)
    history = {step: {"val/reward": reward} for step, reward in {1: 0.5, 2: 0.1, 3: 0.9}.items()}
    assert tg.best_steps(range(1, 7), config, history) == [3, 1]
    assert tg.steps_to_keep(range(1, 7), config, history) == {1, 3, 4, 6}
    assert list(tg.changed_settings({"a": {"b": 1, "c": 2}}, {"a": {"b": 3, "c": 2}})) == ["a.b: 1 -> 3"]


def check_reports(folder):
    assert tg.explain_failure(tg.RewardError("lost"), "train") == (4, "Error: lost")
    assert [tg.explain_failure(error, "")[0] for error in (KeyError(), OSError(errno.ENOSPC, "full"))] == [1, 5]
    code, message = tg.explain_failure(torch.OutOfMemoryError(), "train")
    assert code == 5 and tg.OUT_OF_MEMORY_ADVICE["train"] in message and "packing.tokens" in message
    assert tg.describe_positions({0: "a", 1: "a", 2: "b"}) == "  ranks 0-1: a\n  rank 2: b"
    with patch.dict(os.environ, TRAIN_GRPO_OUTCOME_FILE=str(folder / "outcome")):
        tg.report_outcome({"code": 3})
    assert json.loads((folder / "outcome").read_text()) == {"code": 3}
    has(tg, WARN_ABOVE_ERROR=1.1, WORST_SAMPLES=8)
    with patch.dict(sys.modules, wandb=(wandb := MagicMock())):
        assert tg.start_wandb(configured("logger.wandb.project=mine"), folder) is wandb.init.return_value
    expected = {"project": "mine", "name": folder.name, "id": (folder / "wandb_id").read_text()}
    assert expected.items() <= wandb.init.call_args.kwargs.items()
