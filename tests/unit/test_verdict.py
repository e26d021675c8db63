"""The diagnosis's arguments, and its verdicts on evidence that is made up."""

import numpy as np
import pytest

import diagnose
from diagnosis import modes, verdict
from diagnosis.reference import Row
from train_grpo import ConfigError, Sampling, dump_config, load_config

REQUIRED = ["model.name=some/model", "data.train=some/data"]


def row(gap, tokens=4000):
    """Rounding alone gives a gap of 0.02."""
    return Row(Sampling(1.0, 8), np.arange(tokens) % 100, np.full(tokens, gap), np.full(tokens, 0.02))


def causes(**rows):
    named = {getattr(modes, name): value for name, value in rows.items()}
    return [(found.cause, found.cure) for found in verdict.engine_findings(modes.Evidence(100, 50, named))]


def test_the_mildest_override_whose_row_passes_is_given():
    assert causes(ENGINE=row(0.3), GRAPHS=row(0.02), EAGER=row(0.02)) == [
        ("inductor's kernels", "vllm.use_inductor=false")
    ]
    assert causes(ENGINE=row(0.3), GRAPHS=row(0.3), EAGER=row(0.02)) == [
        ("CUDA graphs", "vllm.kwargs.enforce_eager=true")
    ]
    assert causes(ENGINE=row(0.3), UNFUSED=row(0.02), EAGER=row(0.02)) == [
        ("the fused decode kernels", "vllm.fused_decode=false")
    ]
    assert causes(ENGINE=row(np.nan), AWAKE=row(0.02)) == [("the engine's sleep", "vllm.sleep=false")]
    assert causes(ENGINE=row(0.03), EAGER=row(0.02)) == []


def test_a_row_that_passes_only_by_its_wider_limit_explains_nothing():
    alone = row(0.05, tokens=100)
    assert alone.passes(50)
    assert causes(ENGINE=row(0.05), ALONE=alone) == [("the engine's model", None)]


@pytest.fixture
def run(tmp_path):
    for folder in (tmp_path, tmp_path / "checkpoints/step_3"):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.yaml").write_text(dump_config(load_config(None, [*REQUIRED, "output_dir=elsewhere"])))
    (folder / "checkpoint.json").touch()
    (tmp_path / "mismatch").mkdir()
    return tmp_path


def test_a_checkpoint_stands_for_its_run_at_that_step(run):
    config = diagnose.parse([str(run / "checkpoints/step_3"), "seed=3"])[0]
    assert (config.output_dir, config.checkpoint.resume_from, config.seed) == (str(run), f"{run}/checkpoints/step_3", 3)
    assert diagnose.parse([str(run)])[0].checkpoint.resume_from is None


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("mismatch/step_1.jsonl", "", "is empty"),
        ("mismatch/step_1.jsonl", '{"row": 1}', "no file of samples that the guard saved"),
        ("mismatch/step_1.jsonl", None, "There is no"),
        ("mismatch", None, "is no run's folder"),
    ],
)
def test_what_is_neither_a_run_nor_saved_samples_is_refused(run, name, text, words):
    if text is not None:
        (run / name).write_text(text)
    with pytest.raises(ConfigError, match=words):
        diagnose.parse([str(run / name)])
