"""Programs and additions that extend the script, as docs/contributing.md describes them, on real vLLM and ZeRO-3."""

import json
import re
import sys

import pytest
from launching import ROOT, SCRIPT, SUPPORT, base_config, execute

PLACE = "# A new loss term goes here."


@pytest.fixture(scope="module")
def results(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("extended")
    (example,) = re.findall(r"(?s)```python\n(@_loss_term.*?)```", (ROOT / "docs/contributing.md").read_text())
    assert SCRIPT.read_text().count(PLACE) == 1
    (folder / "train_grpo.py").write_text(SCRIPT.read_text().replace(PLACE, f"{example}\n{PLACE}"))
    base_config(folder)
    result = execute(sys.executable, SUPPORT / "extending.py", folder, model())
    assert result.returncode == 0, result.stdout[-6000:]
    return json.loads((folder / "results.json").read_text())


def test_the_example_term_has_its_gradient_its_setting_and_its_metric(results):
    assert results["example"]["gap"] < 1e-4
    assert results["example"]["metrics"]["train/loss_terms/positive_nll"] > 0
    assert "train/loss_terms/positive_nll" not in results["tied"]["metrics"]
    assert "loss.positive_nll = 0.0" in results["help"]


def test_terms_on_streams_and_whole_sequences_train_samples_without_an_advantage(results):
    assert results["tied"]["metrics"]["train/tied_group_rate"] == 1
    assert results["tied"]["gap"] < 1e-4


def test_an_episode_in_two_sequences_has_the_gradient_and_the_metrics_of_one(results):
    whole, split = results["example"], results["split"]
    assert split["sequences"] > 1.5 * whole["sequences"] and split["gap"] < 1e-4
    for name in ("reward", "reward_std", "completion_length", "completion_tokens", "trained_tokens"):
        assert split["metrics"][f"train/{name}"] == whole["metrics"][f"train/{name}"]


@pytest.mark.pinned_vllm
def test_untested_library_versions_lose_the_speed_patches_and_keep_the_gradient(results):
    assert results["example"]["multi-step"] and not results["untested"]["multi-step"]
    assert results["untested"]["gap"] < 1e-4


def test_the_sync_after_the_export_waits_until_a_program_generates(results):
    assert results["lazy"]["syncs"] == [2, 3, 3] and not results["lazy"]["asleep"]


def test_a_replaced_method_that_is_no_longer_called_is_named_once(results):
    assert re.findall(r"the program replaces (\S+),", results["lazy"]["said"]) == ["Run.export"]
