"""--dry-run, on the recipes and on models of their sizes, without weights."""

import re

import dry_runs
import pytest
from dry_runs import dry_run
from launching import ROOT
from shapes import SHAPES

import train_grpo

arguments = dry_runs.arguments
SMALL = ("demo", "gsm8k", "arithmetic", "guess", "guess-agent", "mix", "own-objective", "distil")
SMALL += ("mcp", "openenv", "reasoning-gym", "verifiers", "shapes")
RECIPES = [path for path in sorted(ROOT.glob("configs/*.yaml")) if path.stem not in SMALL]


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


def table_row(report, title):
    return [float(cell.replace(",", "")) for cell in re.search(rf"  {title} +(.*)", report)[1].split()]


def test_the_traffic_table_is_what_a_ring_sends(arguments, capsys):
    local = arguments(ROOT / "configs/qwen3-30b-a3b.yaml")[0]
    dry_run([*local, "--ranks=16", "--gpu-gib=80", "--gpus-per-node=8", "--node-bandwidth=50"])
    report = capsys.readouterr().out
    packs = int(re.search(r"in (\d+) pack", report)[1])
    _, into_gpu, into_node, seconds = table_row(report, "reducing gradients")
    assert "reduced for each pack" in report and into_gpu == into_node
    assert into_gpu == pytest.approx(packs * 4 * 30.53 * 15 / 16, rel=1e-3)
    assert seconds == pytest.approx(into_node / 50, abs=0.1)
    dry_run([*local, "--ranks=16", "--gpu-gib=80", "--gpus-per-node=16"])
    assert table_row(capsys.readouterr().out, "reducing gradients")[2] == 0


def test_the_host_memory_for_samples_counts_their_routes_and_falls_with_more_engines(arguments, capsys):
    def gib(*more):
        dry_run([*local, "--gpu-gib=140", *more])
        return float(re.search(r"\+ samples ([\d.]+)", capsys.readouterr().out)[1])

    local = arguments(ROOT / "configs/qwen3-235b-a22b.yaml")[0]
    replayed = gib("--ranks=128", "model.routing_replay=true")
    assert replayed > 5 * gib("--ranks=128", "model.routing_replay=false") > 0
    assert gib("--ranks=256", "model.routing_replay=true") == pytest.approx(replayed / 2, rel=0.1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--ranks=12", "--gpus-per-node=8"], "8 does not divide the 12"), (["--tflops=0"], "--tflops goes with")],
)
def test_an_impossible_cluster_is_refused(flags, words, arguments):
    with pytest.raises(train_grpo.ConfigError, match=words):
        dry_run([*arguments(ROOT / "configs/qwen2.5-7b.yaml")[0], *flags])
