"""launch/diagnose.py on the real vLLM, with planted faults, and from a tripped guard to its cure."""

import json
import math
import shlex
import sys

import pytest
from diagnoses import EXPECTED, diagnoses, report_of
from launching import ROOT, SCRIPT, SUPPORT, base_config, execute, torchrun, with_options
from safetensors.torch import load_file, save_file
from tiny import make_adapter, make_model, read_jsonl

import train_grpo

CHAT = f"environment={SUPPORT}/example_environments.py:Chat"
TRUNCATED = ["generation.top_p=0.9", "generation.top_k=20"]


@pytest.fixture(scope="module")
def launch(model, tmp_path_factory):
    llama, faint = [f"model.name={model()}"], make_model(tmp_path_factory.mktemp("faint"))
    weights = load_file(faint / "model.safetensors")
    weights["model.embed_tokens.weight"][[3, 4]] *= 1e-6
    save_file(weights, faint / "model.safetensors", {"format": "pt"})
    jobs = {fault: with_options(llama + TRUNCATED * ("top_p" in fault), fault=fault) for fault in EXPECTED}
    adapter = make_adapter(model("qwen2"), tmp_path_factory.mktemp("adapter"))
    replaying = [f"model.name={model('qwen3-moe')}", "model.routing_replay=true"]
    jobs |= {
        "experts_of_other_tokens": with_options(replaying, fault="experts_of_other_tokens"),
        "healthy": [*llama, "generation.max_new_tokens=215"],  # the trainer drops the longer prompts
        "healthy experts": replaying + TRUNCATED,
        "healthy unpacked": [f"model.name={model('gemma2')}"],
        "healthy adapter": [f"model.name={model('qwen2')}", f"model.lora.adapter={adapter}", CHAT],
        "fp8": [*llama, "vllm.quantization=fp8"],
        "fp8 past the guard": [*llama, "vllm.quantization=fp8", "guard.max_token_mult_prob_error=1.01"],
        "flagged": [f"model.name={faint}", "generation.max_new_tokens=300"],
    }
    with diagnoses([sys.executable], tmp_path_factory.mktemp("diagnoses"), jobs) as launch:
        yield launch


@pytest.mark.parametrize("name", ["healthy", "healthy experts", "healthy unpacked", "healthy adapter"])
def test_a_healthy_set_up_passes_in_every_mode(launch, name):
    report = report_of(launch[name])
    assert report["findings"] == []
    assert len(report["rows"]) == {"healthy experts": 11, "healthy unpacked": 8}.get(name, 10)
    for row in report["rows"]:
        assert row["result"] == "ok" and row["tok/s"] > 0
        assert 1 <= row["short"] < 1.001 and 1 <= row["long"] < 1.001


@pytest.mark.parametrize("fault", EXPECTED)
def test_a_planted_fault_is_named_alone(launch, fault):
    if fault == "bursts_mix_up_logprobs" and not train_grpo._is_tested("vllm"):
        pytest.skip("needs multi-step decode")
    (finding,), (cause, words, cure) = report_of(launch[fault])["findings"], EXPECTED[fault]
    assert (finding["cause"], finding["is_fault"]) == (cause, True)
    assert words in finding["detail"]
    assert finding["cure"].startswith(cure) if cure else finding["cure"] is None
    assert any(row["result"] == "FAIL" for row in report_of(launch[fault])["rows"]) == ("slightly" not in fault)


@pytest.mark.parametrize("name", ["fp8", "fp8 past the guard"])
def test_fp8_gets_a_row_of_its_own_and_is_a_fault_only_past_the_guard(launch, name):
    (finding,) = report_of(launch[name])["findings"]
    assert (finding["cause"], finding["cure"], finding["is_fault"]) == ("FP8", "vllm.quantization=null", name != "fp8")
    assert [row["mode"] for row in report_of(launch[name])["rows"] if row["result"] != "ok"] == ["FP8 engine"]


def test_faint_embeddings_and_a_context_past_the_models_are_flagged(launch):
    context, embeddings = report_of(launch["flagged"])["findings"]
    assert context["is_fault"] and "is 256 tokens" in context["detail"]
    assert 150 < int(context["cure"].removeprefix("generation.max_new_tokens=")) < 256
    assert not embeddings["is_fault"]
    assert "2 token(s)" in embeddings["detail"] and "3 '<think>'" in embeddings["detail"]


def test_two_ranks_diagnose_one_engine_or_two(model, tmp_path):
    llama = [f"model.name={model()}"]
    jobs = {
        "two engines": llama,
        "tensor": with_options([*llama, "vllm.tensor_parallel_size=2"], fault="stale_prefix_cache"),
        "pipeline": [*llama, "vllm.pipeline_parallel_size=2"],
    }
    with diagnoses(torchrun(2), tmp_path, jobs) as launch:
        healthy, stale, pipeline = (report_of(launch[name]) for name in jobs)
    assert healthy["findings"] == pipeline["findings"] == []
    assert [finding["cause"] for finding in stale["findings"]] == ["stale prefix cache"]


def test_a_tripped_guard_leads_to_the_override_that_cures_it(model, tmp_path):
    """The second stage gets an engine that scales its logits. The first gives the diagnosis a checkpoint to read."""
    run = tmp_path / "my run"
    train = [sys.executable, SCRIPT, "--config", base_config(tmp_path), f"model.name={model()}", f"output_dir={run}"]
    assert execute(*train, "grpo.max_num_steps=1").returncode == 0
    tripped = execute(*train, "vllm.kwargs.hf_overrides.logit_scale=0.4")
    assert tripped.returncode == 3, tripped.stdout
    saved = read_jsonl(run / "mismatch/step_2.jsonl")
    rollout = [sample["completion_ids"] for sample in read_jsonl(run / "samples/step_2.jsonl")]
    excess = []
    for record in saved:
        assert [token["id"] for token in record["tokens"]] in rollout
        assert all(record["token_ids"][token["position"]] == token["id"] for token in record["tokens"])
        errors = [math.exp(min(abs(token["trainer"] - token["engine"]), 5)) for token in record["tokens"]]
        assert record["error"] == pytest.approx(sum(errors) / len(errors))
        excess.append(sum(errors) - len(errors))
    assert len(saved) > 1 and excess == sorted(excess, reverse=True)

    checked = execute(sys.executable, ROOT / "launch/check_metrics.py", run, "max(train/token_mult_prob_error) < 1.1")
    assert checked.returncode == 1 and "PASS" in checked.stdout and "stopped the run at step 2" in checked.stdout

    command = shlex.split(tripped.stdout.splitlines()[-1])
    result = execute(*command, preloaded=False)  # once with its own imports, as a user runs it
    assert result.returncode == 3, result.stdout
    assert "temperature 1.50, not 0.6" in result.stdout and "Override: vllm.kwargs=null" in result.stdout
    rows = {row["mode"]: row["result"] for row in json.loads((run / "diagnosis/report.json").read_text())["rows"]}
    assert (rows["saved samples, engine"], rows["saved samples, trainer"]) == ("FAIL", "ok")
    assert (run / "diagnosis/error_by_position.png").read_bytes().startswith(b"\x89PNG")
    assert not (run / "diagnosis/model").exists()

    cured = execute(*command, "vllm.kwargs=null", "generation.temperature=0.9")
    warnings = cured.stdout.count("Warning:") - (not train_grpo._is_tested("vllm"))
    assert cured.stdout.count("Warning: the run had a fault. The engine's") == warnings == 1
    assert (cured.returncode, cured.stdout.splitlines()[-1]) == (0, "Verdict: healthy"), cured.stdout


def test_a_fault_that_began_during_a_run_is_read_from_its_saved_samples(model, tmp_path):
    """With carry-over, so that only the newest tokens of a sample are saved."""
    overrides = [f"model.name={model()}", f"output_dir={tmp_path}/run", "checkpoint.save_period=null"]
    overrides += [f"rewards={SUPPORT}/example_rewards.py:breaks_the_engine", "generation.max_new_tokens=195"]
    overrides += ["grpo.carry_over_steps=1", "grpo.num_prompts_per_step=12"]
    tripped = execute(sys.executable, SCRIPT, "--config", base_config(tmp_path), *overrides)
    assert tripped.returncode == 3, tripped.stdout
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step_1"]
    result = execute(*shlex.split(tripped.stdout.splitlines()[-1]))
    assert (result.returncode, result.stdout.splitlines()[-1]) == (3, "Verdict: wrong temperature"), result.stdout
    assert "saved engine's logprobs are those of temperature 2.00, not 0.6" in result.stdout
