"""Real runs that are killed, stopped, resumed and rolled back, against one that was left in peace."""

import importlib.metadata
import json
import shutil
import sys
import time
from pathlib import Path

import oracle
import pytest
import torch
from launching import (
    CPU,
    ROOT,
    SCRIPT,
    SUPPORT,
    VENV,
    Job,
    base_config,
    execute,
    execute_together,
    torchrun,
    two_nodes,
)
from safetensors.torch import load_file
from tiny import make_model, read_jsonl

import train_grpo

ALONE = [sys.executable]
STEPS = 6


@pytest.fixture(scope="module")
def settings(model, tmp_path_factory):
    """Everything that has a state: a schedule, several updates a step, a reference, and a second pass over the data."""
    folder = tmp_path_factory.mktemp("settings")
    validation = {"path": str(folder / "questions.jsonl"), "limit": 4}
    return [
        *["--config", base_config(folder), f"model.name={model()}", f"data.validation={json.dumps(validation)}"],
        *[f"grpo.max_num_steps={STEPS}", "grpo.val_period=2", "grpo.train_global_batch_size=6"],
        *["optimizer.lr=1e-3", "optimizer.warmup_steps=2", "optimizer.decay=cosine"],
        *["loss.reference_policy_kl_penalty=0.1", "checkpoint.save_period=2"],
    ]


@pytest.fixture(scope="module")
def train(settings):
    def run(launcher, folder, *overrides, mishap=None, code=0):
        script = [SUPPORT / "saboteur.py", mishap] if mishap else [SCRIPT]
        result = execute(*launcher, *script, *settings, f"output_dir={folder}", *overrides)
        assert result.returncode == code, result.stdout[-6000:]
        return result.stdout

    return run


@pytest.fixture(scope="module")
def undisturbed(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    console = train(torchrun(2), folder, "checkpoint.keep_last=3", "checkpoint.background=false")
    assert "training waited" not in console  # the other runs save in the background
    return folder


@pytest.fixture
def copy(undisturbed, tmp_path):
    return shutil.copytree(undisturbed, tmp_path / "run")


def steps_saved(folder):
    return list(train_grpo.saved_checkpoints(folder))


def results(folder):
    lines = read_jsonl(folder / "metrics.jsonl")
    return [{key: value for key, value in line.items() if key.startswith(("step", "train", "val"))} for line in lines]


def weights(folder):
    return oracle.load_model(folder).state_dict()


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.parent.name != "logs"]
    return {path.relative_to(folder): path.read_bytes() for path in files if path.name != ".lock"}


def lasting(paths):
    """Those that stay. Another test's job has files in shared memory while its engine starts."""
    deadline = time.monotonic() + 120
    while any(path.exists() for path in paths) and time.monotonic() < deadline:
        time.sleep(0.2)
    return [path for path in paths if path.exists()]


def test_a_run_killed_again_and_again_ends_bit_for_bit_the_same(train, undisturbed, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    kills = {"update:2:0": [], "saving:4:1": [2], "generation:6:1": [2, 4], "pruning:6:0": [4, 6], "export:6:0": [4, 6]}
    for number, (moment, left) in enumerate(kills.items()):
        offload = f"optimizer.offload={number % 2 == 1}"
        console = train(torchrun(2), tmp_path, offload, mishap=f"SIGKILL:{moment}", code=1)
        assert "SIGKILL" in console
        assert steps_saved(tmp_path) == left
        assert not (tmp_path / "final").exists()
        assert any(tmp_path.rglob("*.partial")) == moment.startswith(("saving", "pruning", "export"))
    train(torchrun(2), tmp_path)
    torch.testing.assert_close(weights(tmp_path / "final"), weights(undisturbed / "final"), rtol=0, atol=0)
    assert results(tmp_path) == results(undisturbed)
    assert contents(tmp_path / "samples") == contents(undisturbed / "samples")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/reward")] == list(range(1, STEPS + 1))


def test_every_request_to_stop_saves_and_any_number_of_ranks_goes_on(train, undisturbed, model, tmp_path):
    console = train(torchrun(2), tmp_path, mishap="SIGTERM:generation:2:1")
    assert "Stopped by SIGTERM. The same command resumes after step 1." in console
    console = train(ALONE, tmp_path, mishap="SIGUSR1:validation:2:0")
    assert "changed ranks: 2 -> 1" in console and "val/reward" not in results(tmp_path)[2]
    segments = set(Path("/dev/shm").glob("*cpushm*"))
    console = train(torchrun(2), tmp_path, "vllm.tensor_parallel_size=2", "checkpoint.time_limit=1s")
    assert "Stopped by checkpoint.time_limit" in console and steps_saved(tmp_path) == [2, 3]
    assert not lasting(set(Path("/dev/shm").glob("*cpushm*")) - segments), "these would block the next job"
    # The first update of step 4 is applied by now, so the step must be completed.
    console = train(ALONE, tmp_path, mishap="SIGINT:update:4:0", code=130)
    assert "Stopped by Ctrl-C" in console and steps_saved(tmp_path) == [3, 4]
    train(torchrun(3), tmp_path)  # three, so that the shards are padded
    assert contents(tmp_path / "samples") == contents(undisturbed / "samples")
    for ours, theirs in zip(results(tmp_path), results(undisturbed), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)
    original = weights(model())
    ours, theirs = ({k: v - original[k] for k, v in weights(run / "final").items()} for run in (tmp_path, undisturbed))
    assert oracle.relative_error(ours, theirs) < 1e-3  # of the change, not of the weights


def test_a_stop_does_not_wait_for_a_reward_that_hangs(train, tmp_path):
    console = train(torchrun(2), tmp_path, "rewards.0.timeout=20", mishap="hanging:generation:2:1")
    assert "Stopped by SIGTERM. The same command resumes after step 1." in console and steps_saved(tmp_path) == [1]


def test_a_finished_run_is_left_alone_until_it_gets_more_steps(train, copy, undisturbed):
    assert "already holds the finished run" in train(ALONE, copy)
    assert contents(copy) == contents(undisturbed)
    longer = ["grpo.max_num_steps=7", "generation.max_new_tokens=40", "grpo.num_prompts_per_step=2"]
    console = train(ALONE, copy, *longer, "optimizer.lr=2e-4", "optimizer.decay=constant")
    assert "changed optimizer.lr: 0.001 -> 0.0002" in console and "changed seed" not in console
    assert [line["step"] for line in results(copy)] == list(range(8))
    assert results(copy)[-1]["train/lr"] == 2e-4
    assert {sample["group"] for sample in read_jsonl(copy / "samples/step_7.jsonl")} == {18, 19}
    before, after = (json.loads((run / "memory_plan.json").read_text())["max_length"] for run in (undisturbed, copy))
    assert after == before + 16
    assert contents(copy / "superseded/1/final") == contents(undisturbed / "final")


def test_a_rollback_loses_nothing_and_happens_once(train, copy, undisturbed):
    back = [f"checkpoint.resume_from={copy}/checkpoints/step_2", "optimizer.lr=1e-4", "checkpoint.keep_last=1"]
    train(ALONE, copy, *back, mishap="SIGTERM:training:4:0")
    assert steps_saved(copy) == [2, 3] and not (copy / "samples/step_4.jsonl").exists()
    assert f"Resuming from {copy}/checkpoints/step_3" in train(ALONE, copy, *back)
    assert [line["step"] for line in results(copy)] == list(range(STEPS + 1))
    assert results(copy)[:3] == results(undisturbed)[:3] and results(copy)[3]["train/lr"] == 1e-4
    for name in ("final", "checkpoints/step_4", "checkpoints/step_6"):
        assert contents(copy / "superseded/1" / name) == contents(undisturbed / name)
    assert results(copy / "superseded/1") == results(undisturbed)


def test_the_next_stage_has_the_optimizer_and_the_original_reference(train, undisturbed, model, tmp_path):
    before = contents(undisturbed)
    moved = shutil.copytree(model(), tmp_path / "moved model")
    origin = f"checkpoint.resume_from={undisturbed}/checkpoints/step_4"
    train(torchrun(2), tmp_path / "stage", origin, f"model.name={moved}")
    assert [line["step"] for line in results(tmp_path / "stage")] == [4, 5, 6]
    assert results(tmp_path / "stage")[1:] == results(undisturbed)[5:]
    assert results(undisturbed)[5]["train/kl"] > 0.01
    torch.testing.assert_close(weights(tmp_path / "stage/final"), weights(undisturbed / "final"), rtol=0, atol=0)
    assert contents(undisturbed) == before


def test_a_changed_model_is_refused(train, copy, undisturbed, tmp_path):
    more = "grpo.max_num_steps=7"
    assert "has other weights" in train(ALONE, copy, f"model.name={undisturbed / 'final'}", code=2)
    wider = make_model(tmp_path / "wider", intermediate_size=256)
    assert "another shape (first at model.layers.0.mlp.gate_proj" in train(
        ALONE, copy, more, f"model.name={wider}", code=2
    )
    assert contents(copy) == contents(undisturbed)


def test_one_changed_bit_in_a_checkpoint_is_refused(train, copy):
    victim = next(copy.glob("checkpoints/step_6/rank_1-*"))
    data = bytearray(victim.read_bytes())
    data[len(data) // 2] ^= 1
    victim.write_bytes(data)
    before = contents(copy)
    console = train(ALONE, copy, "grpo.max_num_steps=7", code=2)
    assert f"{victim.name} is not as it was written" in console
    assert f"checkpoint.resume_from={copy}/checkpoints/step_4" in console
    assert contents(copy) == before


def test_a_full_disk_on_one_rank_costs_no_checkpoint(train, copy, undisturbed):
    more = ["grpo.max_num_steps=9", "checkpoint.keep_last=1"]
    console = train(torchrun(2), copy, *more, mishap="full-disk:saving:8:1")
    assert "Warning: Step 8 could not be saved (rank 1:" in console
    assert contents(copy / "checkpoints") == contents(undisturbed / "checkpoints")
    assert results(copy)[-1]["step"] == 9 and (copy / "final").exists()


def test_a_checkpoint_is_exported_and_evaluated_as_it_was(train, copy, tmp_path):
    exported = execute(sys.executable, ROOT / "launch/export.py", copy, tmp_path / "model")
    assert exported.returncode == 0, exported.stdout
    assert contents(tmp_path / "model") == contents(copy / "final")
    again = execute(sys.executable, ROOT / "launch/export.py", copy, tmp_path / "model")
    assert again.returncode == 2 and "exists already" in again.stdout
    before = contents(copy)
    evaluated = execute(*ALONE, SCRIPT, "--eval", f"checkpoint.resume_from={copy}/checkpoints/step_4")
    assert evaluated.returncode == 0, evaluated.stdout[-6000:]
    assert contents(copy / "eval/samples") == {
        name: data for name, data in contents(copy / "samples").items() if name.name == "val_default_step_4.jsonl"
    }
    assert results(copy / "eval") == [{k: v for k, v in results(copy)[4].items() if not k.startswith("train")}]
    shutil.rmtree(copy / "eval")
    assert contents(copy) == before


def test_a_second_job_cannot_write_to_the_folder(train, settings, tmp_path):
    command = [sys.executable, SUPPORT / "saboteur.py", "hang:training:2:0", *settings, f"output_dir={tmp_path}"]
    with Job(*command, preloaded=False) as first:  # so that the process is the one that holds the lock
        first.wait_for(tmp_path / "samples/step_2.jsonl")
        history = (tmp_path / "metrics.jsonl").read_bytes()
        assert f"another job ('process {first.process.pid} on" in train(torchrun(2), tmp_path, code=1)
        assert (tmp_path / "metrics.jsonl").read_bytes() == history


def shards(checkpoint):
    files = checkpoint.glob("rank_*")
    return {(path.name.partition("-")[0], key): tensor for path in files for key, tensor in load_file(path).items()}


@pytest.mark.parametrize(
    ("mishap", "code", "words"),
    [
        ("SIGKILL:training:3:1", 1, ["Rank 1 on", "died without a message"]),
        ("out-of-memory:training:3:1", 5, ["[rank 1]", "Out of GPU memory in the phase 'train'", "packing.tokens"]),
        ("hang:generation:3:1", 1, ["hangs", "rank 0: step 3, generate, in ", "Ranks.fence", "stuck_in_the_saboteur"]),
        ("failing:validation:2:1", 4, ["[rank 1] Error: The reward 'spread' raised", "the judge is away"]),
    ],
)
def test_trouble_on_one_node_ends_the_other_with_the_cause(settings, undisturbed, tmp_path, mishap, code, words):
    outcome, run = tmp_path / "outcome.json", tmp_path / "run"
    arguments = [SUPPORT / "saboteur.py", mishap, *settings, f"output_dir={run}", "checkpoint.save_period=null"]
    arguments += ["guard.hang_timeout=8"] * mishap.startswith("hang")
    env = CPU | {"TRAIN_GRPO_OUTCOME_FILE": str(outcome)}
    first, second = execute_together(two_nodes(), *arguments, env=env)
    assert first.returncode and second.returncode
    assert json.loads(outcome.read_text())["code"] == code
    for word in words:
        assert word in first.stdout
    if mishap.startswith("SIGKILL"):
        assert steps_saved(run) == [] and "saving" not in first.stdout
    else:  # with all ranks alive, nothing is lost
        assert steps_saved(run) == [2]
        ours, theirs = (shards(folder / "checkpoints/step_2") for folder in (run, undisturbed))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert [line["step"] for line in results(run)] == [0, 1, 2]


def test_training_goes_on_during_a_save_which_holds_its_own_step_and_outlasts_an_error(train, undisturbed, tmp_path):
    more = ["checkpoint.save_period=null", "checkpoint.keep_every=2", "grpo.val_period=0"]
    console = train(torchrun(2), tmp_path, *more, mishap="slow-disk-and-error:saving:2:1", code=1)
    assert "the judge is away" in console and console.index("step 3/6") < console.index("of which training waited")
    assert steps_saved(tmp_path)[0] == 2 and steps_saved(tmp_path)[-1] >= 3 and not any(tmp_path.rglob("*.partial"))
    ours, theirs = (shards(folder / "checkpoints/step_2") for folder in (tmp_path, undisturbed))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_an_error_in_a_background_save_ends_the_run_and_costs_no_step(train, tmp_path):
    console = train(torchrun(2), tmp_path, mishap="error:saved:2:0", code=1)
    assert "something broke" in console and steps_saved(tmp_path) == [2, 4]


def test_an_error_between_the_updates_of_a_step_keeps_those_that_were_made(train, undisturbed, tmp_path):
    console = train(ALONE, tmp_path, "checkpoint.save_period=null", mishap="infinite-gradient:update:3:0", code=3)
    assert steps_saved(tmp_path) == [3] and "counts as done" in console
    assert "gradient is not finite" in console.splitlines()[-1]
    assert results(tmp_path)[-1] == {"step": 3, "train/cut_short": 1}
    facts, before = (train_grpo.Checkpoint(path).facts for path in (tmp_path, undisturbed / "checkpoints/step_2"))
    assert (facts["updates"], facts["draws"]) == (before["updates"] + 1, before["draws"] + 3)


def test_runs_and_checkpoints_record_the_version_that_wrote_them(undisturbed):
    versions = train_grpo.Checkpoint(undisturbed).facts.get("versions", {})
    assert versions.get("torch") == importlib.metadata.version("torch")
    assert (versions["train_grpo"], versions["script"]) == (train_grpo.__version__, train_grpo.checksum(SCRIPT))
    assert read_jsonl(undisturbed / "versions.jsonl") == [{"after_step": 0} | versions]


def test_a_hang_that_holds_the_interpreter_ends_with_its_place(train, tmp_path):
    console = train(ALONE, tmp_path, "guard.hang_timeout=8", mishap="runaway:training:1:0", code=1)
    assert "Timeout" in console and "in fullmatch" in console


def test_a_frozen_node_is_named(settings, tmp_path):
    arguments = [SUPPORT / "saboteur.py", "freeze:generation:1:1", *settings, f"output_dir={tmp_path}"]
    launchers = two_nodes()
    with Job(*launchers[0], *arguments) as first, Job(*launchers[1], *arguments):
        assert "Rank 1 is frozen, or its node is lost" in first.finish().stdout


@pytest.mark.skipif(not (VENV / "setup-stamp").exists(), reason="run.sh would first run set-up")
def test_run_sh_restarts_a_killed_rank_and_finishes(settings, undisturbed, tmp_path):
    command = [ROOT / "launch/run.sh", *settings, f"output_dir={tmp_path}"]
    with Job(*command, env=CPU | {"NPROC": "2", "RESTART_DELAY": "1"}) as job:
        job.wait_for(tmp_path / "checkpoints/step_2")
        holder = int((tmp_path / ".lock").read_text().split()[1])
        next(process for process in job.process.children(recursive=True) if process.pid == holder).kill()
        result = job.finish()
    assert result.returncode == 0 and "Restart 1 of 3" in result.stdout, result.stdout
    torch.testing.assert_close(weights(tmp_path / "final"), weights(undisturbed / "final"), rtol=0, atol=0)
