"""The script as users start it."""

import json
import shutil
import sys

import pytest
from launching import BIN, CPU, ROOT, SCRIPT, TESTS, base_config, deepspeed, execute, torchrun
from tiny import read_jsonl, write_jsonl

HEAVY = ("vllm", "deepspeed", "transformers", "datasets")


def test_a_config_error_needs_no_slow_library():
    result = execute(sys.executable, "-X", "importtime", SCRIPT, "model.name=a/b", "data.train=c", "sed=1")
    imported = {line.rpartition("|")[2].strip() for line in result.stdout.splitlines()}
    assert "pydantic" in imported and not imported.intersection(HEAVY)
    assert result.returncode == 2
    assert "Did you mean 'seed'?" in result.stdout and "Traceback" not in result.stdout


@pytest.mark.slow
def test_a_bad_row_ends_the_run_before_the_model_loads(model, tmp_path):
    shutil.copytree(model(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Q", "answer": 1}, {"prompt": "", "answer": 1}])
    settings = ["model.name=model", "data.train=rows.jsonl", "generation.max_new_tokens=8"]
    result = execute(sys.executable, SCRIPT, *settings, cwd=tmp_path)
    assert result.returncode == 2
    assert f"{rows}, row 2: the prompt is empty" in result.stdout


@pytest.fixture(scope="module")
def finished(model, tmp_path_factory):
    """A run of the command that a built wheel installs, started outside the checkout."""
    folder = tmp_path_factory.mktemp("installed")
    (folder / "source").mkdir()
    for name in ("train_grpo.py", "pyproject.toml", "requirements.txt", "README.md"):
        shutil.copy(ROOT / name, folder / "source")
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    offline = ["--no-deps", "--no-index"]
    built = execute(*pip, "wheel", *offline, "--no-build-isolation", "-w", folder, folder / "source")
    assert built.returncode == 0, built.stdout
    installed = execute(*pip, "install", *offline, "--target", folder / "site", *folder.glob("*.whl"))
    assert installed.returncode == 0, installed.stdout
    sets = {
        "greedy": {"path": "questions.jsonl", "samples": 2, "temperature": 0, "limit": 3},
        "sampled": {"path": "questions.jsonl", "samples": 4, "top_p": 0.9, "max_new_tokens": 5},
    }
    rewards = ["math", *(f"{TESTS}/example_rewards.py:{name}" for name in ("spread", "constant"))]
    result = execute(
        folder / "site/bin/train-grpo",
        *["--config", base_config(folder), f"model.name={model('qwen2')}", "output_dir=my run", "grpo.val_period=2"],
        *[f"data.validation={json.dumps(sets)}", f"rewards={json.dumps(rewards)}", "rewards.2.weight=0.5"],
        env=CPU | {"PYTHONPATH": str(folder / "site")},
        cwd=folder,
    )
    assert result.returncode == 0, result.stdout
    return folder / "my run", result.stdout


@pytest.mark.slow
def test_the_console_has_a_line_a_step_and_no_chatter(finished):
    folder, console = finished
    starts = ["Training", *["Data,"] * 3, "Memory:", "Loading", *["step"] * 9, "Saved", "Saved"]
    assert [line.split()[0] for line in console.splitlines()] == starts
    assert "a reward's own chatter" in (folder / "logs/rank_0.log").read_text()


@pytest.mark.slow
def test_metrics_reach_the_file_and_tensorboard(finished):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder, _ = finished
    lines = read_jsonl(folder / "metrics.jsonl")
    assert [(line["step"], "val/reward" in line) for line in lines] == [(0, True), (1, False), (2, True), (3, True)]
    train = "reward loss grad_norm token_mult_prob_error gen_kl_error completion_tokens completion_length entropy"
    train += " truncation_rate tied_group_rate clip_fraction rewards/math rewards/spread rewards/constant"
    names = {f"train/{name}" for name in train.split()} | {f"time/{n}" for n in ("step", "sync", "generate", "train")}
    assert all(names <= line.keys() for line in lines[1:])
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/reward")] == pytest.approx(
        [line["train/reward"] for line in lines[1:]]
    )
    assert "samples/text_summary" in events.Tags()["tensors"]
    for sample in read_jsonl(folder / "samples/step_1.jsonl"):
        assert sample["reward"] == pytest.approx(sample["rewards"]["math"] + sample["rewards"]["spread"] + 0.5)


@pytest.mark.slow
def test_each_validation_set_has_its_own_sampling(finished):
    folder, _ = finished
    greedy, sampled = (read_jsonl(folder / f"samples/val_{name}_step_3.jsonl") for name in ("greedy", "sampled"))
    assert (len(greedy), len(sampled)) == (6, 48)
    assert [s["completion_ids"] for s in greedy[::2]] == [s["completion_ids"] for s in greedy[1::2]]
    assert max(len(sample["completion_ids"]) for sample in sampled) == 5
    last = read_jsonl(folder / "metrics.jsonl")[-1]
    assert last["val/sampled/spread/avg@4"] == pytest.approx(sum(s["rewards"]["spread"] for s in sampled) / 48)
    assert (last["val/greedy/constant/pass@2"], last["val/greedy/spread/pass@2"]) == (1, 0)


@pytest.mark.slow
def test_final_writes_in_transformers_and_vllm_what_the_last_validation_saw(finished):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder, _ = finished
    sample = read_jsonl(folder / "samples/val_greedy_step_3.jsonl")[0]
    chat = [{"role": "user", "content": sample["prompt"]}]
    ids = AutoTokenizer.from_pretrained(folder / "final").apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    assert len({file.stat().st_mode for file in (folder / "final").iterdir()}) == 1
    model = AutoModelForCausalLM.from_pretrained(folder / "final")
    written = model.generate(ids, do_sample=False, repetition_penalty=1.0, max_new_tokens=24)
    assert written[0, ids.shape[1] :].tolist() == sample["completion_ids"]
    program = f"""if True:
        from vllm import LLM, SamplingParams
        memory = dict(kv_cache_memory_bytes=1 << 26, gpu_memory_utilization=0.01)
        llm = LLM({str(folder / "final")!r}, enforce_eager=True, **memory)
        print("ids", list(llm.chat({chat!r}, SamplingParams(temperature=0, max_tokens=24))[0].outputs[0].token_ids))
    """
    in_process = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "TORCHDYNAMO_DISABLE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    assert f"ids {sample['completion_ids']}" in execute(sys.executable, "-c", program, env=CPU | in_process).stdout


@pytest.mark.slow
def test_the_saved_config_reruns_the_job_but_never_over_it(finished, tmp_path):
    folder, _ = finished
    before = (folder / "metrics.jsonl").read_bytes()
    refused = execute(sys.executable, SCRIPT, "--config", folder / "config.yaml", cwd=folder.parent)
    assert refused.returncode == 0 and "already holds the finished run" in refused.stdout
    assert (folder / "metrics.jsonl").read_bytes() == before
    again = execute(*deepspeed(2), SCRIPT, "--config", folder / "config.yaml", "output_dir=again", cwd=tmp_path)
    assert again.returncode == 0, again.stdout
    for name in ("step_3", "val_sampled_step_3"):
        assert read_jsonl(tmp_path / f"again/samples/{name}.jsonl") == read_jsonl(folder / f"samples/{name}.jsonl")


@pytest.mark.slow
def test_an_error_on_one_rank_ends_all_and_is_printed_last(model, tmp_path):
    result = execute(
        *[
            *torchrun(2),
            SCRIPT,
            "--config",
            base_config(tmp_path),
            f"model.name={model()}",
            f"output_dir={tmp_path}/run",
        ],
        f"rewards={TESTS}/example_rewards.py:breaks_on_second_rank",
    )
    assert result.returncode != 0
    assert "[rank 1] Error: The reward 'breaks_on_second_rank' raised" in "\n".join(result.stdout.splitlines()[-4:])
    assert "Connection" not in result.stdout


@pytest.mark.slow
@pytest.mark.skipif(BIN != ROOT / ".venv/bin", reason="run.sh would first set up .venv")
@pytest.mark.parametrize("ranks", ["1", "2"])
def test_run_sh_passes_arguments_intact(tmp_path, ranks):
    result = execute(ROOT / "launch/run.sh", "--config", "it's $(a) b.yaml", env=CPU | {"NPROC": ranks}, cwd=tmp_path)
    assert f"Cannot read the config {tmp_path}/it's $(a) b.yaml" in result.stdout
    assert result.returncode == 2 and "Traceback" not in result.stdout


@pytest.mark.slow
def test_the_benchmark_reports_this_trainers_warm_steps(model, tmp_path):
    data = write_jsonl(tmp_path / "questions.jsonl", [{"question": f"Why {n}?"} for n in range(4)])
    work = ["--prompts", 2, "--group", 4, "--max-new-tokens", 16, "--steps", 2, "--only", "train_grpo"]
    result = execute(sys.executable, TESTS / "bench/compare.py", model(), data, *work, "--output", tmp_path)
    assert result.returncode == 0, result.stdout
    warm = read_jsonl(tmp_path / "train_grpo/metrics.jsonl")[1]
    assert f"tokens {warm['train/completion_tokens']:.2f}" in result.stdout
