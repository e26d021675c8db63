"""--dry-run, on the recipes and on models of their sizes, without weights."""

import re
import shutil
import sys

import pytest
from launching import ROOT, SCRIPT, execute
from safetensors.torch import load_file, save_file
from shapes import SHAPES, make_shape
from tiny import write_jsonl

import train_grpo

SMALL = ("demo", "gsm8k", "arithmetic", "guess")
RECIPES = [path for path in sorted(ROOT.glob("configs/*.yaml")) if path.stem not in SMALL]


@pytest.fixture
def arguments(tmp_path):
    def for_recipe(path):
        name = train_grpo.load_config(path).model.name.rpartition("/")[2]
        rows = [{"problem": "Why\x1b[2J?", "answer": "1"}, {"problem": "x" * 900, "answer": "2"}]
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        local = [f"model.name={make_shape(tmp_path / name, name)}", f"output_dir={tmp_path / 'run'}"]
        return ["--config", str(path), *local, f"data.train.path={data}", f"data.validation.aime.path={data}"], name

    return for_recipe


def dry_run(arguments):
    options, config = train_grpo.parse_command([*arguments, "--dry-run"])
    train_grpo.dry_run(config, options.ranks, options.gpu_gib)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_fits_the_hardware_that_it_states(recipe, arguments, capsys):
    text = recipe.read_text()
    flags = re.search(rf"--config configs/{recipe.name} --dry-run (--ranks (\d+) --gpu-gib (\d+))\n# Status: ", text)
    assert int(re.search(r"Hardware: (\w+) nodes? of 8", text)[1].replace("one", "1")) * 8 == int(flags[2])
    local, name = arguments(recipe)
    dry_run([*local, *flags[1].split()])
    report = capsys.readouterr().out
    assert f"{SHAPES[name][0]:.2f}B parameters" in report
    with pytest.raises(train_grpo.ConfigError, match="not fit"):
        dry_run([*local, f"--ranks={flags[2]}", "--gpu-gib=10"])


def test_the_longest_context_is_the_edge_of_what_passes(arguments, capsys):
    local = [
        *arguments(ROOT / "configs/deepscaler-1.5b-8k.yaml")[0],
        "data.validation.aime.max_new_tokens=8",
        "--gpu-gib=28",
        "--ranks=1",
    ]
    dry_run(local)
    found = re.search(r"fits: ([\d,]+) tokens.* needs ([\d,]+)", capsys.readouterr().out).groups()
    longest, needed = (int(number.replace(",", "")) for number in found)
    dry_run([*local, f"generation.max_new_tokens={8192 + longest - needed}"])
    with pytest.raises(train_grpo.ConfigError, match="may not fit|does not fit"):
        dry_run([*local, f"generation.max_new_tokens={8192 + longest - needed + 1}"])


@pytest.mark.parametrize("change", [0, pytest.param(0.01, marks=pytest.mark.slow)])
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


@pytest.mark.slow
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
