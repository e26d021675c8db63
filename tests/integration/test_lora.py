"""LoRA on real vLLM and ZeRO-3, against peft on plain transformers."""

import json
import shutil
import sys

import oracle
import peft
import pytest
import torch
from launching import ROOT, SUPPORT, execute, resume_from, torchrun, trainings, with_options
from safetensors.torch import load_file
from tiny import make_adapter, read_jsonl

import train_grpo

LORA = ["model.lora={r: 4, lora_alpha: 16}", "optimizer.lr=2e-2"]
ATTENTION = "model.lora.target_modules=[q_proj, k_proj, v_proj, o_proj]"
KL = "loss.reference_policy_kl_penalty=0.5"
TP2 = "vllm.tensor_parallel_size=2"
KEEP = ["checkpoint.save_period=1", "checkpoint.keep_last=3"]
RELEASE_AT_ONCE = [
    f"deepspeed.zero_optimization.stage3_{limit}=0" for limit in ("param_persistence_threshold", "max_reuse_distance")
]


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return make_adapter(model("qwen2"), tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def jobs(model):
    plain = [f"model.name={model('qwen2')}", *LORA]
    return {
        "plain": plain,
        "merged": [*plain, KL, *KEEP, "model.lora.merge=true"],
        "bfloat16": [*plain, "model.dtype=bfloat16"],
        "unshared": [*plain, KL, "packing.share_prompts=false"],
        "several": [*plain, KL, "grpo.train_global_batch_size=5", "optimizer.lr=1e-3", "generation.top_k=8"]
        + ["model.activation_checkpointing=true", "model.lora.use_rslora=true"],
        "offloaded": [*plain, KL, "model.offload=true", "optimizer.offload=true"],
        "experts": [f"model.name={model('qwen3-moe')}", *LORA, ATTENTION, KL, "model.routing_replay=true"],
        "unpacked": [f"model.name={model('gemma2')}", *LORA, "model.lora.target_modules=.*1.*(v|down)_proj"],
    }


@pytest.fixture(scope="module")
def one_rank(jobs, model, adapter, tmp_path_factory):
    extra = {
        "syncs": with_options(jobs["merged"], syncs=True),
        "bfloat16-syncs": with_options(jobs["bfloat16"], syncs=True),
        "faults": with_options(jobs["plain"], faults=True),
        "resumed": lambda: [*jobs["merged"], resume_from(launch["syncs"], 1)],
        "continued": [f"model.name={model('qwen2')}", f"model.lora.adapter={adapter}", KL],
    }
    with trainings(torchrun(1), tmp_path_factory.mktemp("one"), jobs | extra) as launch:
        yield launch


@pytest.fixture(scope="module")
def two_ranks(jobs, one_rank, tmp_path_factory):
    chosen = {
        "syncs": with_options([*jobs["merged"], TP2], syncs=True),
        "several": [*jobs["several"], *RELEASE_AT_ONCE],
        "cp2": [*jobs["several"], "model.context_parallel_size=2"],
        "offloaded": jobs["offloaded"],
        "bfloat16-syncs": with_options([*jobs["bfloat16"], TP2], syncs=True),
        "experts": [*jobs["experts"], TP2],
        "resumed": lambda: [*jobs["merged"], resume_from(one_rank["syncs"], 1)],
    }
    with trainings(torchrun(2), tmp_path_factory.mktemp("two"), chosen) as launch:
        yield launch


def runs(one, two=()):
    selection = [("one_rank", name) for name in one] + [("two_ranks", name) for name in two]
    return pytest.mark.parametrize("folder", selection, indirect=True, ids="-".join)


def adapter_of(folder):
    return load_file(folder / "adapter_model.safetensors")


def with_peft(base, adapter):
    return peft.PeftModel.from_pretrained(oracle.load_model(base), adapter)


@runs(
    ["syncs", "unshared", "several", "offloaded", "experts", "unpacked"],
    ["syncs", "several", "cp2", "offloaded", "experts"],
)
def test_both_sides_agree_and_the_gradient_is_pefts(folder):
    errors = [line["train/token_mult_prob_error"] for line in read_jsonl(folder / "metrics.jsonl")]
    assert len(errors) == 3 and all(1 <= error < 1.001 for error in errors)
    replayed = list(oracle.replay(folder))
    assert len(replayed) >= 3
    for expected, seen in replayed:
        assert seen["gradient"].keys() == expected.gradient.keys()
        assert oracle.relative_error(seen["gradient"], expected.gradient) < 2e-4


@runs(["bfloat16-syncs"], ["bfloat16-syncs"])
def test_both_sides_agree_in_bfloat16(folder):
    assert max(line["train/token_mult_prob_error"] for line in read_jsonl(folder / "metrics.jsonl")) < 1.05


def test_the_reference_is_no_second_model_and_the_adapter_moves_far_from_it(one_rank):
    passes = json.loads((one_rank["syncs"] / "passes.json").read_text())
    assert passes["models"] == 1 and passes["reference"]
    first, _, last = (line["train/kl"] for line in read_jsonl(one_rank["syncs"] / "metrics.jsonl"))
    assert first < 1e-8 and last > 0.1


@runs(["syncs", "bfloat16-syncs"], ["syncs", "bfloat16-syncs"])
def test_100_syncs_leave_the_base_weights_bit_for_bit(folder, model):
    held = torch.load(folder / "held.pt")
    base = {name.replace(".base_layer", ""): tensor for name, tensor in held.items() if "lora_" not in name}
    stored = load_file(model("qwen2") / "model.safetensors")
    assert base.keys() == stored.keys()
    assert all(torch.equal(tensor, stored[name].to(tensor.dtype)) for name, tensor in base.items())
    assert all(tensor.any() for name, tensor in held.items() if "lora_B" in name)


@runs([], ["syncs", "several", "experts"])
def test_two_ranks_draw_the_samples_of_one(folder, one_rank):
    for file in (f"samples/step_{step}.jsonl" for step in (1, 2, 3)):
        assert read_jsonl(folder / file) == read_jsonl(one_rank[folder.name] / file)


def test_the_guards_hold(one_rank):
    outcomes = json.loads((one_rank["faults"] / "faults.json").read_text())
    assert outcomes["healthy"] == {"error": None, "moved": True}
    for fault, words in {
        "stale_tensor": "qkv_proj.weight differs",
        "trainer_omits_part_of_a_fused_tensor": "has 32,768 elements",
        "missed_sync": "a sync was missed",
        "wrong_temperature": "Trainer and engine disagree",
    }.items():
        assert words in outcomes[fault]["error"] and not outcomes[fault]["moved"]


def test_a_checkpoint_holds_only_the_adapter_and_its_moments(one_rank):
    files = list((one_rank["syncs"] / "checkpoints/step_3").glob("*.safetensors"))
    keys = {key for file in files for key in load_file(file)}
    names = torch.load(one_rank["syncs"] / "updates.pt")[0]["weights"]
    assert len(names) == 2 * 7 * 2 and all(".lora_" in name for name in names)
    assert keys == {f"{kind}/{name}" for kind in ("weights", "exp_avg", "exp_avg_sq") for name in names}


def test_a_resumed_run_ends_with_the_same_adapter(one_rank, two_ranks):
    whole = adapter_of(one_rank["syncs"] / "final")
    torch.testing.assert_close(adapter_of(one_rank["resumed"] / "final"), whole, rtol=0, atol=0)
    assert oracle.relative_error(adapter_of(two_ranks["resumed"] / "final"), whole) < 1e-3


@runs(["syncs"], ["syncs"])
def test_peft_loads_the_adapter_that_adamw_makes_and_merges_it_alike(folder, model):
    updates, lora = torch.load(folder / "updates.pt"), train_grpo.load_config(folder / "config.yaml").model.lora
    expected = oracle.load_model(model("qwen2"), updates[0]["weights"], lora.model_dump())
    optimizer = torch.optim.AdamW(oracle.trained(expected).values(), lr=2e-2, weight_decay=0)
    for update in updates:
        for name, parameter in oracle.trained(expected).items():
            parameter.grad = update["gradient"][name]
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 1.0)
        optimizer.step()
    loaded = with_peft(model("qwen2"), folder / "final")
    torch.testing.assert_close(loaded.base_model.model.state_dict(), expected.state_dict())
    merged = oracle.load_model(folder / "final/merged")
    torch.testing.assert_close(merged.state_dict(), loaded.merge_and_unload().state_dict())


def test_vllm_serves_the_adapter(one_rank, model, tmp_path):
    final = one_rank["syncs"] / "final"
    result = execute(sys.executable, SUPPORT / "serve_adapter.py", model("qwen2"), final, tmp_path / "drawn.json")
    assert result.returncode == 0, result.stdout[-4000:]
    drawn = json.loads((tmp_path / "drawn.json").read_text())
    with_it, without = (
        (oracle.distributions(each, [drawn], 1)[1] - torch.tensor(drawn["logprobs"])).abs().mean()
        for each in (with_peft(model("qwen2"), final), oracle.load_model(model("qwen2")))
    )
    assert with_it < 0.1 * without  # vLLM applies adapters only in 16 bits


def test_a_run_starts_from_an_adapter_of_pefts(one_rank, model, adapter):
    folder = one_rank["continued"]
    first = torch.load(folder / "updates.pt")[0]["weights"]
    theirs = dict(with_peft(model("qwen2"), adapter).base_model.model.named_parameters())
    torch.testing.assert_close(first, {name: p.data for name, p in theirs.items() if "lora_" in name}, rtol=0, atol=0)
    lines = read_jsonl(folder / "metrics.jsonl")
    assert lines[0]["train/kl"] > 0.01 and all(line["train/token_mult_prob_error"] < 1.001 for line in lines)
    settings = json.loads((folder / "final/adapter_config.json").read_text())
    assert (settings["r"], settings["lora_alpha"], sorted(settings["target_modules"])) == (2, 1, ["q_proj", "up_proj"])


def test_export_gives_the_adapter_or_the_merged_model(two_ranks, model, tmp_path):
    def export(name, *flags):
        return execute(sys.executable, ROOT / "launch/export.py", two_ranks["syncs"], tmp_path / name, *flags)

    final = two_ranks["syncs"] / "final"
    assert export("adapter").returncode == 0
    torch.testing.assert_close(*(with_peft(model("qwen2"), f).state_dict() for f in (tmp_path / "adapter", final)))
    assert export("merged", "--base", shutil.copytree(model("qwen2"), tmp_path / "moved")).returncode == 0
    torch.testing.assert_close(*(oracle.load_model(f).state_dict() for f in (tmp_path / "merged", final / "merged")))
    refused = export("wrong", "--base", model("llama"))
    assert refused.returncode == 2 and "is not the model" in refused.stdout and not (tmp_path / "wrong").exists()


def outline(base, *overrides):
    config = train_grpo.load_config(None, [f"model.name={base}", "data.train=unused", *overrides]).model
    return train_grpo.build_outline(config, train_grpo.ModelFiles(config), gpu=False)


@pytest.mark.parametrize("lora", ["{r: 8, lora_alpha: 32}", "{r: 4, lora_alpha: 8}", "null"])
def test_a_resume_with_another_adapter_is_refused(one_rank, model, lora):
    other = outline(model("qwen2"), f"model.lora={lora}")
    shapes = train_grpo.saved_shapes(other)
    with pytest.raises(train_grpo.ConfigError, match="was trained with"):
        train_grpo.Checkpoint(one_rank["syncs"] / "checkpoints/step_3").check_lora(
            train_grpo.lora_scales(other), shapes
        )
