"""A live program against the released run folders and checkpoints. See released_usage.py."""

import json
import time
from io import StringIO
from unittest.mock import Mock

import torch
from released_examples import close_tensors, live_config, plain_model, sample_of
from released_policy import NORM, PLAN, make_policy
from released_usage import close, has, raises
from safetensors.torch import load_file
from tiny import read_jsonl

import train_grpo as tg


def check_a_run(folder, model):
    config, before = live_config(folder, model, "checkpoint.save_period=3", "grpo.max_num_steps=7"), time.monotonic()
    run, home = tg.Run(config), folder / "run"
    has(run, config=config, folder=home, evaluating=False, first=True, start=None, history={}, is_finished=False)
    has(run, purge_from=None, wandb=None)
    assert before <= run.started_at <= time.monotonic() and run.lock.name == str(home / ".lock") and run.bar.total == 7
    has(tg.Run(config, True), folder=home / "eval", evaluating=True)
    assert [step for step in range(1, 8) if run.wants_checkpoint(step)] == [3, 6, 7]
    run.console = StringIO()
    run.say("Hi")
    run.log_metrics(1, {"train/reward": 0.5, "time/step": 1.0})
    assert run.console.getvalue().startswith("Hi\nstep 1/7  reward 0.500")
    assert ("reward", "train/reward", ".3f") in tg.Run.STEP_LINE and run.tensorboard.log_dir == str(
        home / "tensorboard"
    )
    assert read_jsonl(home / "metrics.jsonl") == [run.history[1]] == [{"step": 1, "train/reward": 0.5, "time/step": 1}]
    run.history[1] = {"step": 1, "mine": 2}
    run.rewrite_metrics()
    assert read_jsonl(home / "metrics.jsonl") == [{"step": 1, "mine": 2}]
    run.log_samples(1, [sample_of(completion="a")])
    run.log_samples(2, [sample_of(completion="b")], "held")
    assert [read_jsonl(home / f"samples/{n}.jsonl")[0]["completion"] for n in ("step_1", "val_held_step_2")] == [
        "a",
        "b",
    ]
    run.save_settings(tg.MemoryPlan(*PLAN))
    assert json.loads((home / "memory_plan.json").read_text())["pack_tokens"] == 8
    assert tg.load_config(home / "config.yaml").grpo == config.grpo
    weights = load_file(model / "model.safetensors")
    run.export(iter(weights.items()), tg.ModelFiles(config.model), torch.float32)
    assert close_tensors(plain_model(home / "final").state_dict(), weights)
    run.check_metric_name({"time/validation": 1})
    config.checkpoint.keep_top_k = 1
    with raises(tg.ConfigError, "val/reward"):
        run.check_metric_name({"time/validation": 1})
    run.wandb = wandb = Mock()
    run.close(3)
    wandb.finish.assert_called_once_with(3)


def check_checkpoints_and_a_resume(folder, model):
    config, policy, home = live_config(folder, model), make_policy(folder, model), folder / "run"
    weights, run = load_file(model / "model.safetensors"), tg.Run(config)
    facts = {"updates": 5, "draws": 9, "ranks": 1, "dtype": "float32", "resumed_from": None}
    facts |= {"model": tg.identify_model(policy.files), "shapes": tg.saved_shapes(plain_model(model))}
    first, second = (home / f"checkpoints/step_{step}" for step in (1, 2))
    assert tg.find_start(config, home) is None
    assert tg.Checkpoint.write(first, policy, config, facts | {"step": 1}) is None
    assert tg.Checkpoint.write(second, policy, config, facts | {"step": 2}, [sample_of(group=9, index=1)]) is None
    checkpoint = tg.Checkpoint(home)
    has(checkpoint, folder=second, step=2, stored={})
    assert (facts | {"format": 1}).items() <= checkpoint.facts.items() and checkpoint.settings["optimizer"][
        "lr"
    ] == 0.01
    close(checkpoint.read(f"weights/{NORM}", range(3, 7)), weights[NORM][3:7])
    assert f"exp_avg/{NORM}" in checkpoint.stored[0] and checkpoint.carried()[9, 1]["logprobs"].tolist()[-2:] == [
        -1,
        -2,
    ]
    assert checkpoint.checksums["config.yaml"] == tg.checksum(second / "config.yaml")
    assert checkpoint.belongs_to(home) and not checkpoint.belongs_to(folder)
    damage = checkpoint.damaged("it burnt")
    assert isinstance(damage, tg.ConfigError) and "it burnt" in str(damage) and str(first) in str(damage)
    checkpoint.check_files(checkpoint.checksums)
    with raises(tg.ConfigError, "absent"):
        checkpoint.check_files(["absent"])
    checkpoint.check_model("name", facts["model"], facts["shapes"])
    with raises(tg.ConfigError, "other weights"):
        checkpoint.check_model("name", "another", facts["shapes"])

    for step in (1, 2):
        run.log_metrics(step, {"train/reward": step})
    (home / "final").mkdir()
    assert tg.find_start(config, home).step == 2 and tg.Run(config).is_finished
    forgetful = tg.Run(live_config(folder, model, "checkpoint.keep_last=1"))
    forgetful.console = StringIO()
    forgetful.warn_of_pruning()
    assert "step 2" in forgetful.console.getvalue() and forgetful.start.step == 2
    trainer = tg.Trainer(config, tg.Run(config))
    has(trainer, first_step=3, first_draw=9, steps_done=2, steps_saved=2)
    assert trainer.check_start().folder == second and trainer.policy.version == 5 and trainer.draws(3) == range(9, 11)
    trainer.steps_done = 3
    assert trainer.save(prune=False) is None and list(tg.saved_checkpoints(home)) == [1, 2, 3]
    trainer.run.prune_checkpoints()
    assert list(tg.saved_checkpoints(home)) == [2, 3]
    trainer.run.log_metrics(3, {"train/reward": 3})
    back = tg.Run(live_config(folder, model, f"checkpoint.resume_from={second}"))
    back.rewind()
    assert list(tg.saved_checkpoints(home)) == [2] and list(back.history) == [1, 2] and back.purge_from == 3
    assert list(tg.read_metrics(home / "metrics.jsonl")) == [1, 2] and list(
        home.glob("superseded/*/checkpoints/step_3")
    )
