"""Dry runs of the recipes, on models of their sizes without weights."""

import pytest
from shapes import make_shape
from tiny import write_jsonl
from vision_models import data_url, noise

import train_grpo


@pytest.fixture
def arguments(tmp_path):
    def for_recipe(path):
        name = train_grpo.load_config(path).model.name.rpartition("/")[2]
        rows = [{"problem": "Why\x1b[2J?", "answer": "1"}, {"problem": "x" * 900, "answer": "2"}]
        held_out = "aime"
        if "-VL-" in name:
            row = {"image": data_url(noise(0, 480, 320)), "problem": "How many?", "solution": "<answer> 3 </answer>"}
            rows, held_out = [row], "clevr"
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        local = [f"model.name={make_shape(tmp_path / name, name)}", f"output_dir={tmp_path / 'run'}"]
        return [
            "--config",
            str(path),
            *local,
            f"data.train.path={data}",
            f"data.validation.{held_out}.path={data}",
        ], name

    return for_recipe


def dry_run(arguments):
    train_grpo._open_run([*arguments, "--dry-run"])
