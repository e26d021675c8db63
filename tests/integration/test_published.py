"""Checkpoints as their makers publish them, on real vLLM and ZeRO-3 in float32, against the oracle.

Where vLLM's CPU back end lacks a kernel, cpu_kernels.py supplies a plain one.
"""

import json
import shutil
import sys

import oracle
import peft
import pytest
import torch
import transformers
from diagnoses import diagnoses, report_of
from launching import CPU, ROOT, execute, resume_from, torchrun, trainings, with_options
from published import CONFIGS, UNQUANTISED
from safetensors.torch import load_file
from serving import served_reply
from tiny import read_jsonl

TP2, EP2 = "vllm.tensor_parallel_size=2", "vllm.expert_parallel_size=2"
# As for a model too large to stay gathered.
SHARDED = ["model.activation_checkpointing=true", "deepspeed.zero_optimization.stage3_param_persistence_threshold=0"]
SHARDED += ["deepspeed.zero_optimization.stage3_max_reuse_distance=0"]
LORA = ["model.lora={r: 4, merge: true}", "loss.reference_policy_kl_penalty=0.1"]
EXPERTS = ["model.lora.target_parameters=experts.gate_up_proj,experts.down_proj"]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
ALL_LINEAR = {
    "nemotron-h@lora": [*ATTENTION, "in_proj", "up_proj", "down_proj"],
    "qwen3.5-moe@lora": [*ATTENTION, "in_proj_qkv", "in_proj_z", "out_proj"],
    "gpt-oss@lora": ATTENTION,
    "glm4.5@lora": ATTENTION,
}
ON_ONE_RANK = {name: [] for name in CONFIGS} | {f"{name}@lora": LORA for name in ("gemma3-vision", "nemotron-h")}
ON_TWO_RANKS = {f"{name}@tp": [TP2, *SHARDED] for name in ("qwen3.5", "qwen3-next", "gemma4", "gpt-oss")}
ON_TWO_RANKS |= {f"{name}@tp": [TP2] for name in ("granite4-h", "nemotron-h", "lfm2", "ministral3-fp8")}
ON_TWO_RANKS |= {f"{name}@ep": [EP2] for name in ("qwen3.5-moe", "gemma4-moe", "gpt-oss", "nemotron-h-moe")}
ON_TWO_RANKS |= {f"{name}@cp": ["model.context_parallel_size=2"] for name in ("gemma4", "gpt-oss")}
ON_TWO_RANKS |= {f"{name}@lora": LORA + EXPERTS + SHARDED for name in ("qwen3.5-moe", "gpt-oss", "glm4.5")}


def jobs_of(model, table):
    def job(name):
        return [f"model.name={model(name.partition('@')[0])}", "checkpoint.save_period=2", *table[name]]

    return {name: lambda name=name: job(name) for name in table}


@pytest.fixture(scope="module")
def one_rank(model, tmp_path_factory):
    jobs = jobs_of(model, ON_ONE_RANK)
    for name in ("qwen3.5-moe", "gemma4", "gpt-oss"):
        jobs[f"{name}@resumed"] = lambda name=name: [*jobs[name](), resume_from(launch[name], 2)]
    for name in ("granite4-h", "gemma4", "gpt-oss"):
        jobs[f"{name}@flips"] = lambda name=name: with_options([*jobs[name](), "grpo.max_num_steps=1"], flips=True)
    jobs["continued"] = lambda: [*jobs["gemma3-vision"](), f"model.lora.adapter={launch['gemma3-vision@lora']}/final"]
    with trainings(torchrun(1), tmp_path_factory.mktemp("one"), jobs) as launch:
        yield launch


@pytest.fixture(scope="module")
def two_ranks(model, tmp_path_factory):
    with trainings(torchrun(2), tmp_path_factory.mktemp("two"), jobs_of(model, ON_TWO_RANKS)) as launch:
        yield launch


def runs(on_one_rank=(), on_two_ranks=()):
    cases = [("one_rank", name) for name in on_one_rank] + [("two_ranks", name) for name in on_two_ranks]
    return pytest.mark.parametrize("folder", cases, indirect=True, ids="-".join)


def weights_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def whole_model(folder):
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, report = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


@runs(ON_ONE_RANK, ON_TWO_RANKS)
def test_trainer_and_engine_agree_and_the_gradient_is_the_oracles(folder):
    lines = read_jsonl(folder / "metrics.jsonl")
    assert len(lines) == 3 and all(1 <= line["train/token_mult_prob_error"] < 1.0001 for line in lines)
    lora = {"target_modules": ALL_LINEAR.get(folder.name)}
    gaps = [oracle.relative_error(seen["gradient"], it.gradient) for it, seen in oracle.replay(folder, lora=lora)]
    assert len(gaps) == 3 and max(gaps) < 2e-4
    assert json.loads((folder / "passes.json").read_text())["train"] < 18, "a pack must hold several of 36 samples"


@runs(["gemma4-moe", "gpt-oss"])
def test_small_tensors_leave_the_matrices_aligned_for_gpu_kernels(folder):
    assert json.loads((folder / "passes.json").read_text())["misaligned matrices"] == 0


@runs(CONFIGS)
def test_the_export_is_the_original_with_trained_weights(folder, model):
    source, final = model(folder.name), folder / "final"
    plain = source / UNQUANTISED if (source / UNQUANTISED).exists() else source
    before, after = weights_in(plain), weights_in(final)
    assert {name: t.shape for name, t in after.items()} == {name: t.shape for name, t in before.items()}
    written, published = (json.loads((where / "config.json").read_text()) for where in (final, plain))
    assert written.items() >= published.items() and "quantization_config" not in written
    assert written["dtype"] == "float32" and whole_model(final).dtype == torch.float32

    expected = oracle.load_model(source)
    optimizer = torch.optim.AdamW(oracle.trained(expected).values(), lr=3e-3, weight_decay=0)
    for update in torch.load(folder / "updates.pt"):
        for name, parameter in oracle.trained(expected).items():
            parameter.grad = update["gradient"][name]
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 1.0)
        optimizer.step()
    torch.testing.assert_close(oracle.load_model(final).state_dict(), expected.state_dict())
    for name in (name for name in before if any(part in name for part in ("vision", "visual", "projector", "mtp."))):
        assert torch.equal(after[name], before[name])


@pytest.mark.parametrize("name", ["deepseek-v3-fp8", "glm4.5"])
def test_the_prediction_head_is_exported_unquantised(one_rank, model, name):
    plain = model(name) / UNQUANTISED if "fp8" in name else model(name)
    head = {key: tensor for key, tensor in weights_in(plain).items() if ".layers.2." in key}
    assert head and all(torch.equal(weights_in(one_rank[name] / "final")[key], head[key]) for key in head)


@pytest.mark.parametrize("name", ["lfm2", "gemma3-vision", "deepseek-v3-fp8"])
def test_plain_vllm_serves_the_export(one_rank, name):
    final = one_rank[name] / "final"
    # The CPU back end has no latent attention, and its rotary kernel is wrong for strided heads.
    options = {"compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}, "dtype": "float32"}
    env = CPU | {"VLLM_MLA_DISABLE": "1"}
    reply, logprobs = served_reply(final, options | {"language_model_only": True, "enable_prefix_caching": False}, env)
    assert logprobs.argmax(1).tolist() == reply


@runs([f"{name}@resumed" for name in ("qwen3.5-moe", "gemma4", "gpt-oss")])
def test_a_resumed_run_ends_with_the_same_model(folder, one_rank):
    whole = one_rank[folder.name.partition("@")[0]]
    torch.testing.assert_close(weights_in(folder / "final"), weights_in(whole / "final"), rtol=0, atol=0)


@runs([f"{name}@flips" for name in ("granite4-h", "gemma4", "gpt-oss")])
def test_no_tensor_of_the_engine_is_exempt_from_the_sync_check(folder):
    noticed = json.loads((folder / "flips.json").read_text())
    assert len(noticed) > 20 and [name for name in noticed if not noticed[name]] == []
    assert any(name.endswith((".A", ".sinks", ".layer_scalar")) for name in noticed)


@runs(["gemma3-vision@lora"], ["qwen3.5-moe@lora", "gpt-oss@lora", "glm4.5@lora"])
def test_peft_loads_the_adapter_into_the_whole_model_and_merges_it_alike(folder, model):
    source = model(folder.name.partition("@")[0])
    base = source / UNQUANTISED if (source / UNQUANTISED).exists() else source
    loaded = peft.PeftModel.from_pretrained(whole_model(base), folder / "final")
    adapter = {name: tensor for name, tensor in loaded.named_parameters() if ".lora_B." in name}
    assert all(tensor.any() for tensor in adapter.values()) and not any("vis" in name for name in adapter)
    assert any(".experts." in name for name in adapter) == (folder.name != "gemma3-vision@lora")
    torch.testing.assert_close(
        whole_model(folder / "final/merged").state_dict(), loaded.merge_and_unload().state_dict()
    )


def test_a_run_starts_from_an_adapter_of_the_whole_model(one_rank):
    stored = load_file(one_rank["gemma3-vision@lora"] / "final/adapter_model.safetensors")
    first = torch.load(one_rank["continued"] / "updates.pt")[0]["weights"]
    renamed = {
        f"base_model.model.model.language_model{name[5:].replace('.default', '')}": first[name] for name in first
    }
    torch.testing.assert_close(renamed, stored, rtol=0, atol=0)


@runs(["qwen3.5-moe", "deepseek-v3-fp8"], ["gpt-oss@lora"])
def test_exporting_a_checkpoint_gives_the_final_model(folder, tmp_path):
    assert execute(sys.executable, ROOT / "launch/export.py", folder, tmp_path / "out", "--merge").returncode == 0
    final = folder / ("final/merged" if "lora" in folder.name else "final")
    torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(final))


@pytest.mark.parametrize(("name", "code"), [("qwen3.5", 2), ("glm4.5", 0)])
def test_without_the_original_only_a_text_model_can_be_exported(one_rank, model, tmp_path, name, code):
    other = shutil.copytree(model("lfm2"), tmp_path / "other")
    result = execute(sys.executable, ROOT / "launch/export.py", one_rank[name], tmp_path / "out", "--base", other)
    assert result.returncode == code and "parts that were not trained" in result.stdout
    assert (tmp_path / "out").exists() == (code == 0)


@pytest.fixture(scope="module")
def diagnosed(model, tmp_path_factory):
    with diagnoses([sys.executable], tmp_path_factory.mktemp("diagnoses"), jobs_of(model, ON_ONE_RANK)) as launch:
        yield launch


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "mistral3", "gpt-oss", "nemotron-h"])
def test_the_diagnosis_finds_nothing_wrong(diagnosed, name):
    report = report_of(diagnosed[name])
    assert report["findings"] == [] and len(report["rows"]) >= 9
    assert all(row["result"] == "ok" and row["long"] < 1.001 for row in report["rows"])
