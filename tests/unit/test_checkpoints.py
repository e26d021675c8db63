"""The rules for saved steps and for a run's folder, without a trainer."""

import json
import re
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from launching import TESTS
from tiny import read_jsonl

import train_grpo
from train_grpo import Checkpoint, CheckpointConfig, ConfigError, Run, load_config, shard_span, steps_to_keep


def fake_checkpoint(folder, step, tensor=None, ranks=1, **facts):
    """Cut up as ZeRO-3 does it: padded to a multiple of the ranks, then in equal parts."""
    path, tensor = folder / f"checkpoints/step_{step}", torch.ones(4) if tensor is None else tensor
    path.mkdir(parents=True)
    padded = torch.cat([tensor, torch.full([-len(tensor) % ranks], torch.nan)])
    for rank, part in enumerate(padded.chunk(ranks)):
        train_grpo.write_tensors([("weights/w", part[~part.isnan()])], path, f"rank_{rank}")
    facts = {"format": 1, "step": step, "ranks": ranks, "shapes": {"w": [len(tensor)]}, "resumed_from": None} | facts
    (path / "checkpoint.json").write_text(json.dumps(facts))
    (path / "checksums.json").write_text(json.dumps({file.name: train_grpo.checksum(file) for file in path.iterdir()}))
    return path


def open_run(folder, *overrides, evaluating=False):
    settings = ["model.name=a/b", "data.train=c/d", f"output_dir={folder}", "logger.verbose=true", *overrides]
    return Run(load_config(None, settings), evaluating)


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 12))
def test_any_number_of_ranks_reads_what_any_other_wrote(tmp_path_factory, elements, writers, readers):
    tensor = torch.arange(float(elements))
    checkpoint = Checkpoint(fake_checkpoint(tmp_path_factory.mktemp("run"), 1, tensor, writers))
    parts = [checkpoint.read("weights/w", shard_span(elements, rank, readers)) for rank in range(readers)]
    assert torch.equal(torch.cat(parts), tensor)


@given(
    st.lists(st.none() | st.integers(0, 5), min_size=1, max_size=30),
    *(st.integers(1, 3), st.none() | st.integers(1, 7), st.integers(0, 3), st.booleans()),
)
def test_pruning_as_a_run_goes_keeps_the_last_the_periodic_and_the_best(scores, last, every, top, higher):
    config = CheckpointConfig(keep_last=last, keep_every=every, keep_top_k=top, higher_is_better=higher)
    history = {step: {"val/reward": score} for step, score in enumerate(scores, 1)}
    kept = set()
    for step in history:
        kept = steps_to_keep(kept | {step}, config, history)
    scored = [step for step in history if scores[step - 1] is not None]
    best = sorted(scored, key=lambda step: scores[step - 1], reverse=higher)[:top]  # a stable sort
    assert kept == {step for step in history if step > len(scores) - last or (every and step % every == 0)} | set(best)


def test_a_step_is_saved_on_its_period_at_the_end_and_when_it_is_the_best(tmp_path):
    saving = ["checkpoint={save_period: 4, keep_every: 6, keep_last: 1, keep_top_k: 1, metric_name: train/reward}"]
    run, saved = open_run(tmp_path, "grpo.max_num_steps=9", *saving), []
    for step, reward in enumerate([0.2, 0.1, 0.7, 0.1, 0.7, 0.1, 0.1, 0.1, 0.1], 1):
        run.log_metrics(step, {"train/reward": reward, "train/updates": 1})
        if run.wants_checkpoint(step):
            saved.append(fake_checkpoint(tmp_path, step).name)
            run.prune_checkpoints()
    assert saved == [f"step_{step}" for step in (1, 3, 4, 6, 8, 9)]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step_3", "step_6", "step_9"]


def test_a_checkpoint_that_is_still_being_written_counts_among_the_best(tmp_path):
    run = open_run(tmp_path, "checkpoint={keep_top_k: 1, metric_name: train/reward}")
    for step, reward in enumerate([0.7, 0.2], 1):
        run.log_metrics(step, {"train/reward": reward, "train/updates": 1})
    assert run.wants_checkpoint(2)
    run._steps_being_saved = [1]
    assert not run.wants_checkpoint(2)


def test_a_checkpoint_that_cannot_be_removed_is_a_warning(tmp_path):
    run = open_run(tmp_path, "checkpoint.keep_last=1")
    oldest, *_ = (fake_checkpoint(tmp_path, step) for step in (1, 2, 3))
    oldest.with_suffix(".partial").touch()  # where it would be moved first
    run.prune_checkpoints()
    assert list(train_grpo.saved_checkpoints(tmp_path)) == [1, 3]
    assert "step 1 could not be removed" in (tmp_path / "logs/console.log").read_text()


def test_a_mistyped_metric_is_refused_at_its_first_chance(tmp_path):
    best = ["data.validation=e/f", "checkpoint.keep_top_k=1"]
    with pytest.raises(ConfigError, match="must be val/reward or begin with val/default/"):
        open_run(tmp_path, *best, "checkpoint.metric_name=val/rewrad")
    run = open_run(tmp_path, *best, "checkpoint.metric_name=val/default/rewrad")
    with pytest.raises(ConfigError, match="Did you mean 'val/default/reward'"):
        run.log_metrics(0, {"val/default/reward": 0.5, "time/validation": 1})


def test_a_resume_that_forgets_the_best_checkpoint_is_warned(tmp_path, capsys):
    for step in (3, 8, 9):
        (fake_checkpoint(tmp_path, step) / "config.yaml").write_text("checkpoint: {keep_top_k: 1}")
    (tmp_path / "metrics.jsonl").write_text('{"step": 3, "val/reward": 1}\n{"step": 9, "val/reward": 0}\n')
    open_run(tmp_path, "data.validation=e/f", "checkpoint.keep_top_k=1").warn_of_pruning()
    assert capsys.readouterr().out == ""
    open_run(tmp_path).warn_of_pruning()
    assert re.findall(r"kept step (\d+)", capsys.readouterr().out) == ["3"]


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda path: (path / "checkpoint.json").unlink(), "damaged.*cannot be read.*resume_from=.*step_1"),
        (lambda path: (path / "checksums.json").write_text('{"che'), "damaged.*cannot be read"),
        (lambda path: (path / "checkpoint.json").write_text('{"format": 1, "step": 7}'), "not as it was written"),
        (lambda path: (path / "checkpoint.json").write_text('{"format": 2}'), "has format 2.*newer train_grpo"),
        (lambda path: next(path.glob("rank_0*")).unlink(), "rank_0-00001.safetensors is missing"),
        (lambda path: next(path.glob("rank_0*")).write_bytes(b""), "not as it was written"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_never_skipped(tmp_path, harm, words):
    fake_checkpoint(tmp_path, 1)
    harm(fake_checkpoint(tmp_path, 2))
    with pytest.raises(ConfigError, match=words):
        start = open_run(tmp_path).start
        start.check_files(start.checksums)


def test_the_latest_complete_checkpoint_is_the_start_and_a_torn_line_is_dropped(tmp_path):
    fake_checkpoint(tmp_path, 9), fake_checkpoint(tmp_path, 10)
    fake_checkpoint(tmp_path, 11).rename(tmp_path / "checkpoints/step_11.partial")
    (tmp_path / "metrics.jsonl").write_text('{"step": 10}\n{"step": 11, "train/rew')
    run = open_run(tmp_path)
    run.rewind()
    run.log_metrics(11, {"train/reward": 1.0})
    assert run.start.step == 10
    assert read_jsonl(tmp_path / "metrics.jsonl") == [{"step": 10}, {"step": 11, "train/reward": 1.0}]


def test_a_stage_refuses_a_used_folder_a_wrong_path_and_too_few_steps(tmp_path):
    origin = f"checkpoint.resume_from={fake_checkpoint(tmp_path / 'first', 5).parents[1]}"
    assert open_run(tmp_path / "new", origin).start.step == 5
    with pytest.raises(ConfigError, match="counts all stages"):
        open_run(tmp_path / "new", origin, "grpo.max_num_steps=5")
    with pytest.raises(ConfigError, match="neither a checkpoint nor a run.* There are step_5"):
        open_run(tmp_path / "new", f"{origin}/checkpoints/step_6")
    fake_checkpoint(tmp_path / "used", 7)
    with pytest.raises(ConfigError, match="holds a run that did not begin from"):
        open_run(tmp_path / "used", origin)
    fake_checkpoint(tmp_path / "new", 8, resumed_from=str(tmp_path / "first"))
    shutil.rmtree(tmp_path / "first")
    assert open_run(tmp_path / "new", origin).start.step == 8


def test_a_rollback_is_not_repeated_after_a_move_or_over_a_damaged_checkpoint(tmp_path):
    fake_checkpoint(tmp_path / "old", 2)
    origin = train_grpo.origin_of(tmp_path / "old/checkpoints/step_2", tmp_path / "old")
    for step in (8, 9):
        fake_checkpoint(tmp_path / "old", step, resumed_from=origin)
    run = (tmp_path / "old").rename(tmp_path / "new")
    back = f"checkpoint.resume_from={run}/checkpoints/step_2"
    assert open_run(run, back).start.step == 9
    assert open_run(run, back, evaluating=True).start.step == 2
    (run / "checkpoints/step_9/checksums.json").write_text("")
    with pytest.raises(ConfigError, match="step_9 is damaged.*resume_from=.*step_8"):
        open_run(run, back)
    shutil.rmtree(run / "checkpoints/step_9")
    assert "resume_from" not in str(Checkpoint(run).damaged("somehow")), "step_2 is what the config says already"


def test_a_later_stage_evaluates_itself_and_reports_its_own_damage(tmp_path):
    origin = fake_checkpoint(tmp_path / "first", 5).parents[1]
    latest = fake_checkpoint(tmp_path / "second", 8, resumed_from=str(origin))
    assert open_run(tmp_path / "second", f"checkpoint.resume_from={origin}", evaluating=True).start.step == 8
    (latest / "checksums.json").unlink()
    with pytest.raises(ConfigError, match="step_8 is damaged"):
        open_run(tmp_path / "second", f"checkpoint.resume_from={origin}")


def test_a_model_without_a_checkpoint_is_never_trained_over(tmp_path):
    (tmp_path / "final").mkdir()
    with pytest.raises(ConfigError, match="already holds a run"):
        open_run(tmp_path)


@pytest.mark.parametrize("text", ["12600", "3h30m", "3.5h", "3H 30min", "03:30:00", "0-03:30:00", "210m"])
def test_a_time_limit_as_people_type_it(text, tmp_path):
    (tmp_path / "c.yaml").write_text(f"checkpoint:\n  time_limit: {text}\n")
    required = ["model.name=a/b", "data.train=c/d"]
    assert load_config(tmp_path / "c.yaml", required).checkpoint.time_limit == 12600
    assert load_config(None, [*required, f"checkpoint.time_limit={text}"]).checkpoint.time_limit == 12600


def test_an_ambiguous_time_limit_is_refused(tmp_path):
    (tmp_path / "c.yaml").write_text("checkpoint:\n  time_limit: 3:30\n")
    for file, overrides in [(tmp_path / "c.yaml", []), (None, ["checkpoint.time_limit=3:30"])]:
        with pytest.raises(ConfigError, match="checkpoint.time_limit: '3:30' must be seconds, or look like"):
            load_config(file, ["model.name=a/b", "data.train=c/d", *overrides])


def test_a_config_saved_by_the_first_release_opens_whole():
    import yaml

    path = TESTS / "stored/config_0.1.yaml"
    changes = train_grpo.changed_settings(yaml.safe_load(path.read_text()), load_config(path).model_dump(mode="json"))
    assert [change for change in changes if ": None -> " not in change] == []
