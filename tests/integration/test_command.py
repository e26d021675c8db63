"""The script and the installed package, as users start them."""

import json
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import oracle
import pytest
import torch
from launching import BIN, CPU, ROOT, SCRIPT, SUPPORT, TESTS, VENV, base_config, deepspeed, execute, torchrun
from sites import STAND_INS, Site, finish
from tiny import make_tokenizer, read_jsonl, write_jsonl

from train_grpo import _is_tested


def test_a_bad_row_ends_the_run_before_the_model_loads(model, tmp_path):
    shutil.copytree(model(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Q", "answer": 1}, {"prompt": "", "answer": 1}])
    settings = ["model.name=model", "data.train=rows.jsonl", "generation.max_new_tokens=8"]
    result = execute(sys.executable, SCRIPT, *settings, cwd=tmp_path)
    assert result.returncode == 2
    assert f"{rows}, row 2: the prompt is empty" in result.stdout
    assert f"{rows}, row 2: the prompt is empty" in next(tmp_path.rglob("logs/console.log")).read_text()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with a wheel, built by way of an sdist, and with that wheel installed in site/."""
    folder = tmp_path_factory.mktemp("installed")
    source = folder / "source"
    for name in ("configs", "docs", "launch"):
        shutil.copytree(ROOT / name, source / name)
        (source / name / "__pycache__").mkdir(exist_ok=True)
        (source / name / "__pycache__/stale.cpython-311.pyc").touch()
    for name in ("train_grpo.py", "pyproject.toml", "requirements.txt", "README.md"):
        shutil.copy(ROOT / name, source)
    packed = execute(sys.executable, "-c", "from setuptools.build_meta import build_sdist as b; b('..')", cwd=source)
    assert packed.returncode == 0, packed.stdout
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    offline = ["--no-deps", "--no-index", "--no-cache-dir"]
    built = execute(*pip, "wheel", *offline, "--no-build-isolation", "-w", folder, *folder.glob("*.tar.gz"))
    assert built.returncode == 0, built.stdout
    unpacked = execute(*pip, "install", *offline, "--target", folder / "site", *folder.glob("*.whl"))
    assert unpacked.returncode == 0, unpacked.stdout
    return folder


def run_installed(folder, *arguments, **env):
    env = CPU | {"PYTHONPATH": str(folder / "site")} | env
    return execute(folder / "site/bin/train-grpo", *arguments, env=env, cwd=folder)


@pytest.fixture(scope="module")
def finished(model, installed):
    """A run of the command that the wheel installs, started outside the checkout."""
    folder = installed
    sets = {
        "greedy": {"path": "questions.jsonl", "samples": 2, "temperature": 0, "limit": 3},
        "sampled": {"path": "questions.jsonl", "samples": 4, "top_p": 0.9, "max_new_tokens": 5},
    }
    rewards = ["math", *(f"{SUPPORT}/example_rewards.py:{name}" for name in ("spread", "constant"))]
    result = run_installed(
        folder,
        *["--config", base_config(folder), f"model.name={model('qwen2')}", "output_dir=my run", "grpo.val_period=2"],
        *[f"data.validation={json.dumps(sets)}", f"rewards={json.dumps(rewards)}", "rewards.2.weight=0.5"],
        *["logger.sample_fields=[prompt_text, logprobs]", "logger.sample_columns=answer"],
        CC="false",  # set-up asks for no compiler on a CPU
        CXX="false",
    )
    assert result.returncode == 0, result.stdout
    return folder / "my run", result.stdout


def test_the_wheel_is_whole_and_has_nothing_else(installed):
    with zipfile.ZipFile(next(installed.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        metadata = wheel.read(next(name for name in names if name.endswith("/METADATA"))).decode()
    source = installed / "source"
    patterns = ["configs/**/*.yaml", "configs/**/*.py", "launch/**/*.py", "launch/slurm.sh", "docs/*"]
    wanted = [path for pattern in patterns for path in source.glob(pattern) if path.is_file()]
    shipped = {name for name in names if ".dist-info/" not in name}
    assert shipped == {"train_grpo.py", *(f"train_grpo_files/{path.relative_to(source)}" for path in wanted)}
    assert "Requires-Dist: matplotlib" in metadata and "Requires-Dist: tabulate" in metadata
    version = metadata.partition("\nVersion: ")[2].split()[0]
    assert f'__version__ = "{version}"' in (source / "train_grpo.py").read_text()


def test_installed_recipes_presets_and_tasks_load(installed):
    program = """if True:
        import train_grpo
        config = train_grpo.load_config("configs/qwen2.5-7b.yaml", ["rewards=configs/tasks/judge.py:judge"], ["dapo"])
        print(train_grpo.load_function(config.rewards[0].name).__code__.co_filename)
        from train_grpo_files.launch.check_metrics import Path, read_checks
        assert read_checks(Path("configs/qwen2.5-7b.yaml"), is_recipe=True) == list(config.checks)
    """
    result = execute(sys.executable, "-c", program, env=CPU | {"PYTHONPATH": str(installed / "site")}, cwd=installed)
    assert result.stdout == f"{installed}/site/train_grpo_files/configs/tasks/judge.py\n"


def test_the_installed_help_names_commands_that_are_there(installed):
    overview = run_installed(installed, "--help").stdout
    for name in ("launch", "export", "diagnose", "check", "files"):
        assert f"train-grpo {name}" in overview
    assert "--preset NAME" in overview
    for name in ("launch", "check", "diagnose"):
        result = run_installed(installed, name, "--help")
        assert result.returncode == 0 and result.stdout.startswith(f"usage: train-grpo {name}")
        assert not re.search(r"launch/\w+\.py|run\.sh|hostfile\.sh", result.stdout)
    mistyped = run_installed(installed, "lanch")
    assert mistyped.returncode == 2 and "'lanch' is no command" in mistyped.stdout
    assert "train-grpo launch" in mistyped.stdout


def test_the_installed_check_and_export_read_a_run(installed, finished):
    from safetensors.torch import load_file

    folder, _ = finished
    passed = run_installed(installed, "check", folder, "step[-1] == 3", PYTHONPROFILEIMPORTTIME="1")
    assert passed.returncode == 0 and "PASS" in passed.stdout
    assert "| torch\n" not in passed.stdout and "| json\n" in passed.stdout
    assert run_installed(installed, "check", folder, "step[-1] == 4").returncode == 1
    exported = run_installed(installed, "export", folder, "exported")
    assert exported.returncode == 0, exported.stdout
    ours, final = (load_file(next(path.glob("*.safetensors"))) for path in (installed / "exported", folder / "final"))
    assert ours.keys() == final.keys() and all(ours[name].equal(final[name]) for name in final)


@pytest.fixture
def site(installed, tmp_path):
    """The installed package with the stand-in trainer, and no checkout."""
    site = Site(tmp_path)
    shutil.rmtree(site.root)
    shutil.copytree(installed / "site", site.root)
    shutil.copy(STAND_INS / "trainer.py", site.root / "train_grpo.py")
    site.command = site.root / "bin/train-grpo"
    site.env |= {"PYTHONPATH": str(site.root), "PATH": f"{STAND_INS}:{site.command.parent}:{os.defpath}"}
    yield site
    assert not site.close() and not list(tmp_path.rglob(".venv"))


def run_command(site, *arguments, **options):
    process = site.start(site.command, *arguments, **options)
    output = process.communicate(timeout=120)[0]
    return process.returncode, output


def test_the_installed_launch_runs_the_demo_and_restarts_it(site):
    code, output = run_command(site, "launch", plan="1 finish")
    assert code == 0 and "Restart 1 of 3" in output
    first, second = site.read("start")
    assert first["arguments"] == second["arguments"]
    assert first["arguments"][:2] == ["--config", str(site.root / "train_grpo_files/configs/demo.yaml")]
    assert list(site.work.glob("runs/demo-*/data/train.jsonl")) and str(BIN) in first["env"]["PATH"].split(":")


def test_the_installed_launch_starts_a_rank_for_each_gpu(site):
    assert run_command(site, "launch", "a=$$", plan="3", CUDA_VISIBLE_DEVICES="4,6") == (3, "The cause of code 3.\n")
    ranks = [(start["env"]["RANK"], start["arguments"]) for start in site.read("start")]
    assert ranks == [("0", ["a=$$"]), ("1", ["a=$$"])]


def test_the_installed_launch_takes_a_hostfile(site):
    (site.work / "hosts").write_text("127.0.0.1 slots=1\n")
    assert run_command(site, "launch", "--hostfile", "hosts", "a=1", HF_TOKEN="hush") == (0, "")
    assert [(start["arguments"], start["env"]["HF_TOKEN"]) for start in site.read("start")] == [(["a=1"], "hush")]
    assert site.files("ssh")


def test_the_installed_slurm_script_needs_no_checkout(site):
    code, output = run_command(site, "files")
    assert (code, output) == (0, f"{site.root}/train_grpo_files\n")
    script = Path(output.strip(), "launch/slurm.sh")
    job = site.sbatch("a=1", script=script, plan="time_limit", SLURM_SUBMIT_DIR=site.work)
    assert finish(job)[0] == 0 and site.read("requeued") == [77]


def test_the_console_has_a_line_a_step_and_no_chatter(finished):
    folder, console = finished
    version = [] if _is_tested("vllm") else ["Warning:"]
    starts = [
        "Training",
        *version,
        *["Data,"] * 3,
        *["Warning:"] * 2,
        "Memory:",
        "Loading",
        *["step"] * 9,
        "Saved",
        "Saved",
    ]
    assert [line.split()[0] for line in console.splitlines()] == starts
    assert "a reward's own chatter" in (folder / "logs/rank_0.log").read_text()
    assert "validation greedy overlaps the training data: 3 of its 3 prompts" in console
    assert re.search(r"validation sampled .*math/pass@1 .*math/pass@2 .*math/pass@4 ", console)
    assert re.sub(r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d ", "", (folder / "logs/console.log").read_text()) == console


def test_samples_can_hold_the_prompts_text_columns_and_logprobs(finished, model):
    policy, tokenizer = oracle.load_model(model("qwen2")), make_tokenizer()
    for sample in read_jsonl(finished[0] / "samples/step_1.jsonl"):
        assert sample["prompt_text"] == f"<bos>user: {sample['prompt']}<end>assistant: "
        assert sample["columns"] == {"answer": sample["answer"]}
        drawn = torch.tensor(sample["completion_ids"])
        ids = torch.cat([torch.tensor(tokenizer.encode(sample["prompt_text"], add_special_tokens=False)), drawn])
        logprobs = (policy(ids[None]).logits[0, -len(drawn) - 1 : -1] / 0.6).log_softmax(-1)
        assert sample["logprobs"] == pytest.approx(logprobs[range(len(drawn)), drawn].tolist(), abs=1e-3)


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


def test_each_validation_set_has_its_own_sampling(finished):
    folder, _ = finished
    greedy, sampled = (read_jsonl(folder / f"samples/val_{name}_step_3.jsonl") for name in ("greedy", "sampled"))
    assert (len(greedy), len(sampled)) == (6, 48)
    assert [s["completion_ids"] for s in greedy[::2]] == [s["completion_ids"] for s in greedy[1::2]]
    assert max(len(sample["completion_ids"]) for sample in sampled) == 5
    last = read_jsonl(folder / "metrics.jsonl")[-1]
    assert last["val/sampled/spread/avg@4"] == pytest.approx(sum(s["rewards"]["spread"] for s in sampled) / 48)
    assert (last["val/greedy/constant/pass@2"], last["val/greedy/spread/pass@2"]) == (1, 0)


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
    served = execute(sys.executable, SUPPORT / "serve_model.py", folder / "final", sample["prompt"])
    assert f"ids {sample['completion_ids']}" in served.stdout


def test_the_saved_config_reruns_the_job_but_never_over_it(finished, tmp_path):
    folder, _ = finished
    before = (folder / "metrics.jsonl").read_bytes()
    refused = execute(sys.executable, SCRIPT, "--config", folder / "config.yaml", cwd=folder.parent)
    assert refused.returncode == 0 and "already holds the finished run" in refused.stdout
    assert (folder / "metrics.jsonl").read_bytes() == before
    again = execute(*deepspeed(2), SCRIPT, "--config", folder / "config.yaml", "output_dir=again", cwd=tmp_path)
    assert again.returncode == 0, again.stdout
    for name in ("step_3", "val_sampled_step_3"):
        repeated, first = (read_jsonl(run / f"samples/{name}.jsonl") for run in (tmp_path / "again", folder))
        assert repeated == [sample | {"logprobs": pytest.approx(sample["logprobs"], abs=1e-3)} for sample in first]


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
        f"rewards={SUPPORT}/example_rewards.py:breaks_on_second_rank",
    )
    assert result.returncode != 0
    assert "[rank 1] Error: The reward 'breaks_on_second_rank' raised" in "\n".join(result.stdout.splitlines()[-4:])
    assert "Connection" not in result.stdout


@pytest.mark.skipif(BIN != VENV / "bin", reason="run.sh would first run set-up")
@pytest.mark.parametrize("ranks", ["1", "2"])
def test_run_sh_passes_arguments_intact(tmp_path, ranks):
    result = execute(ROOT / "launch/run.sh", "--config", "it's $(a) b.yaml", env=CPU | {"NPROC": ranks}, cwd=tmp_path)
    assert f"Cannot read the config {tmp_path}/it's $(a) b.yaml" in result.stdout
    assert result.returncode == 2 and "Traceback" not in result.stdout


def test_the_benchmark_reports_this_trainers_warm_steps(model, tmp_path):
    data = write_jsonl(tmp_path / "questions.jsonl", [{"question": f"Why {n}?"} for n in range(4)])
    work = ["--prompts", 2, "--group", 4, "--max-new-tokens", 16, "--steps", 2, "--only", "train_grpo"]
    result = execute(sys.executable, TESTS / "bench/compare.py", model(), data, *work, "--output", tmp_path)
    assert result.returncode == 0, result.stdout
    warm = read_jsonl(tmp_path / "train_grpo/metrics.jsonl")[1]
    assert f"tokens {warm['train/completion_tokens']:.2f}" in result.stdout
