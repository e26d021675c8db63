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
