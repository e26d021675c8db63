"""The paths that only a GPU takes: flash attention, compiled layers, bfloat16, CUDA graphs and sleep."""

import json
from types import SimpleNamespace

import oracle
import pytest
import torch
from gpu_checks import GENTLE, LATENT, MANY_EXPERTS, SHAPE, UNFUSED, check_against_the_oracle, check_the_replay
from launching import SUPPORT, drive, torchrun, with_options
from samples import make_group
from tiny import read_jsonl

import train_grpo

CASES = {
    "windows_and_sleep": ("gemma3", ["vllm.sleep=true", "vllm.use_inductor=false"]),
    "reference_and_checkpointing": (
        "qwen3",
        ["loss.reference_policy_kl_penalty=0.1", "model.activation_checkpointing=true", "vllm.sleep=true"],
    ),
    "plain_path": ("gemma2", ["model.compile=false", "vllm.use_inductor=false"]),
    "our_kernels": ("qwen3", ["vllm.sleep=true"]),
    "experts_on_runner_v1": ("qwen3-moe", [*UNFUSED, "vllm.sleep=true"]),
    "experts": ("qwen3-moe", ["vllm.sleep=true"]),
    "offloaded_granite_experts": (
        "granite-moe",
        ["optimizer.offload=true", "model.offload=true", "loss.reference_policy_kl_penalty=0.1"],
    ),
    "float32_head_and_sequence_ratios": (
        "qwen3",
        ["--preset=gspo", "model.float32_head=true", "loss.entropy_bonus=0.01", "vllm.use_inductor=false"],
    ),
    "truncation_and_stop_strings": (
        "qwen3",
        ["--preset=dapo", "generation={top_p: 0.9, top_k: 20, stop_strings: [a, b, c]}", *GENTLE],
    ),
    "nucleus": ("qwen3", ["--preset=grpo", "generation.top_p=0.9", *GENTLE]),
    "lora_and_its_reference": (
        "qwen3",
        ["model.lora={r: 8, lora_alpha: 16}", "loss.reference_policy_kl_penalty=0.1", "vllm.sleep=true"]
        + ["model.activation_checkpointing=true", "vllm.use_inductor=false"],
    ),
    "dialogues": (
        "qwen3",
        [f"environment={SUPPORT}/example_environments.py:Chat", "rewards=environment", "environment.max_turn_tokens=12"]
        + ["generation.max_new_tokens=150", *GENTLE],
    ),
    "latent_attention": ("deepseek-v3", ["vllm.sleep=true", "vllm.use_inductor=false"]),
}
WIDER = {"hidden_size": 256}  # for architectures whose head size vLLM takes from the hidden size
CLOSE_CALLS = {"n_routed_experts": 64, "num_experts_per_tok": 8, "n_group": 4, "topk_group": 2}


@pytest.mark.parametrize(("window", "compiled"), [(None, False), (100, False), (None, True)])
def test_flash_attention_over_shared_prompts_equals_attention_over_each_sample(window, compiled):
    bundles = [make_group(0, 270, [1, 500, 33, 140]), make_group(1, 40, [300]), make_group(2, 129, [2, 700])]
    pack = train_grpo.Pack.build(bundles, torch.device("cuda"), 256)
    torch.manual_seed(0)
    shapes = [(1, len(pack.token_ids), heads, 128) for heads in (12, 2, 2, 12)]
    *states, upstream = (torch.randn(shape, device="cuda").bfloat16() for shape in shapes)
    segments = {name: getattr(pack, name) for name in ("query_bounds", "key_bounds", "key_tokens")}

    def flash(*inputs, **segments):
        heads_first = (x.transpose(1, 2) for x in inputs)
        return train_grpo.packed_attention(None, *heads_first, None, longest=1024, sliding_window=window, **segments)[0]

    def dense(query, key, value, **_):
        visible = torch.zeros(len(pack.token_ids), len(pack.token_ids), dtype=torch.bool, device="cuda")
        for n in range(len(pack.query_bounds) - 1):
            queries, keys = (slice(*bounds[n : n + 2].tolist()) for bounds in (pack.query_bounds, pack.key_bounds))
            visible[queries, pack.key_tokens[keys]] = True
        distance = pack.positions[:, None] - pack.positions
        visible &= (distance >= 0) & (distance < (window or 1024))
        scores = torch.einsum("bqhd,bkhd->bhqk", query, key.repeat_interleave(6, 2)) / 128**0.5
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        return torch.einsum("bhqk,bkhd->bqhd", weights, value.repeat_interleave(6, 2))

    def output_and_gradients(attention, dtype):
        inputs = [x.to(dtype).detach().requires_grad_() for x in states]
        output = attention(*inputs, **segments)
        return [output, *torch.autograd.grad(output, inputs, upstream.to(dtype))]

    ours = output_and_gradients(train_grpo.compile_for_any_length(flash, 1) if compiled else flash, torch.bfloat16)
    for actual, expected in zip(ours, output_and_gradients(dense, torch.float32), strict=True):
        assert (actual - expected).norm() / expected.norm() < 0.01


@pytest.mark.parametrize("case", CASES)
def test_bfloat16_training_follows_the_float32_oracle(case, model, tmp_path):
    architecture, overrides = CASES[case]
    shape = SHAPE | {"deepseek-v3": LATENT, "granite-moe": WIDER}.get(architecture, {})
    jobs = {case: [f"model.name={model(architecture, **shape)}", "packing.tokens=256", *overrides]}
    check_against_the_oracle(drive(torchrun(1), tmp_path, jobs, env={})[case])


@pytest.mark.parametrize(
    ("architecture", "shape", "overrides"),
    [
        ("qwen3-moe", MANY_EXPERTS, ["model.activation_checkpointing=true"]),
        ("qwen3-moe", MANY_EXPERTS, [*UNFUSED, "vllm.use_inductor=false"]),
        ("deepseek-v3", LATENT | CLOSE_CALLS, ["vllm.use_inductor=false", "vllm.sleep=true"]),
        ("granite-moe", WIDER | {"num_local_experts": 16}, ["vllm.use_inductor=false"]),
    ],
)
def test_with_routing_replay_both_sides_use_the_same_experts(architecture, shape, overrides, model, tmp_path):
    overrides = [f"model.name={model(architecture, **SHAPE | shape)}", "model.routing_replay=true", *overrides]
    run = drive(torchrun(1), tmp_path, {"run": [*overrides, "grpo.num_prompts_per_step=12"]}, env={})["run"]
    check_the_replay(run)
    assert (
        UNFUSED[0] in overrides
        or architecture == "deepseek-v3"
        or json.loads((run / "passes.json").read_text())["graph steps"] > 10
    )


@pytest.mark.parametrize("keeps_cache", [False, True])
def test_routing_replay_covers_samples_that_are_stopped_or_carried_over(keeps_cache, model, tmp_path):
    overrides = [f"model.name={model('qwen3-moe', **SHAPE | MANY_EXPERTS)}", "model.routing_replay=true", *GENTLE]
    overrides += ["model.compile=false", "packing.tokens=4096", "generation={max_new_tokens: 150, stop_strings: [a]}"]
    overrides += [f"grpo={{carry_over_steps: 1, carry_over_kv_cache: {keeps_cache}, num_prompts_per_step: 40}}"]
    run = drive(torchrun(1), tmp_path, {"run": overrides}, env={})["run"]
    check_the_replay(run)
    assert json.loads((run / "passes.json").read_text())["graph steps"] > 10
    assert read_jsonl(run / "metrics.jsonl")[1]["train/max_staleness"] == 1
    assert any(sample["completion"].endswith("a") for sample in read_jsonl(run / "samples/step_2.jsonl"))


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3-moe"])
def test_the_public_interfaces_follow_the_float32_oracle(architecture, model, tmp_path):
    overrides = [f"model.name={model(architecture, **SHAPE | WIDER)}", "model.compile=false", "vllm.sleep=true"]
    overrides += ["grpo={carry_over_steps: 1, num_prompts_per_step: 12}", "generation.stop_strings=[a]", *GENTLE]
    run = drive(torchrun(1), tmp_path, {"run": with_options(overrides, public=True)}, env={})["run"]
    check_against_the_oracle(run, is_tested=False)
    passes = json.loads((run / "passes.json").read_text())
    assert not (passes["fused decode"] or {"fused sampling", "extra decode steps"} & passes.keys())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("architecture", ["gemma3", "qwen3-moe"])
def test_decode_bursts_and_carry_over_follow_the_float32_oracle(architecture, fused, model, tmp_path):
    overrides = [f"model.name={model(architecture, **SHAPE)}", "model.compile=false", "vllm.sleep=true", *GENTLE]
    overrides += ["grpo.carry_over_steps=1", "grpo.num_prompts_per_step=40", "generation.max_new_tokens=150"]
    overrides += ["packing.tokens=4096", "generation.stop_strings=[a]", "vllm.kv_cache_gib=0.002"]
    overrides += [f"vllm.fused_decode={fused}"]
    run = drive(torchrun(1), tmp_path, {"run": overrides}, env={})["run"]
    print(passes := json.loads((run / "passes.json").read_text()))
    assert passes["extra decode steps"] > 20 and passes["preemptions"]
    check_against_the_oracle(run)
    assert read_jsonl(run / "metrics.jsonl")[1]["train/max_staleness"] == 1


@pytest.mark.parametrize(("architecture", "fused"), [("qwen3", False), ("qwen3", True), ("qwen3-moe", False)])
def test_a_kept_kv_cache_follows_the_float32_oracle(architecture, fused, model, tmp_path):
    shape = SHAPE | {"vocab_size": 2000}  # fewer of its tokens end a sample
    overrides = [f"model.name={model(architecture, **shape)}", "model.compile=false", *GENTLE, "packing.tokens=4096"]
    overrides += ["grpo={carry_over_steps: 2, carry_over_kv_cache: true, num_prompts_per_step: 40}"]
    overrides += [f"vllm.fused_decode={fused}"]
    run = drive(torchrun(1), tmp_path, {"run": [*overrides, "generation.max_new_tokens=150"]}, env={})["run"]
    readings, versions = (json.loads((run / f"{name}.json").read_text()) for name in ("readings", "versions"))
    print(kept := sum(len(set(versions[name])) > len(readings[name]) for name in versions), "kept")
    assert kept > 5
    check_against_the_oracle(run)


# The card's own FlashAttention, and that of A100, L40S and RTX cards.
@pytest.mark.parametrize(("flash_version", "fused"), [("null", False), ("2", False), ("null", True)])
def test_the_host_stays_out_of_packs_and_of_bursts(flash_version, fused, model, tmp_path):
    overrides = [f"model.name={model('qwen3', **SHAPE)}", "generation.max_new_tokens=150", "packing.tokens=512"]
    overrides += ["grpo.num_prompts_per_step=12", f"vllm.kwargs.attention_config.flash_attn_version={flash_version}"]
    overrides += [] if fused else UNFUSED
    try:
        run = drive(torchrun(1), tmp_path, {"host": with_options([*overrides, *GENTLE], host=True)}, env={})["host"]
    except AssertionError as failure:
        needs_newer_driver = "PTX was compiled with an unsupported toolchain" in str(failure)
        if flash_version == "2" and needs_newer_driver and train_grpo._has_newer_vllm():
            pytest.skip("vLLM has FlashAttention 2 for this card only as PTX, which needs a newer driver")
        raise
    print(passes := json.loads((run / "passes.json").read_text()))
    check_against_the_oracle(run)
    assert flash_version == "null" or passes["FlashAttention 2"] == 2
    assert passes["fused decode"] == (fused and train_grpo._is_hopper())
    assert (passes.get("fused sampling", 0) > 100) == fused
    on_the_gpu, by_the_runner = json.loads((run / "bursts.json").read_text())
    assert passes["graph steps"] == passes["extra decode steps"] > 100
    assert [tokens for tokens, _ in on_the_gpu] == [tokens for tokens, _ in by_the_runner]
    assert on_the_gpu == by_the_runner, "the logprobs differ"
    assert passes["first packs"] > 1 and passes["later packs"] >= passes["opening packs"] == 2
    assert passes["first compiled"] and not passes["opening compiled"] and not passes["later compiled"]
    # A sync leaves the weights sharded, and ZeRO-3 waits once as it takes them back, while the GPU is still idle.
    assert sum(count for name, count in passes.items() if name.startswith("opening wait")) <= passes["opening packs"]
    assert [name for name in passes if name.startswith("later wait")] == []


def test_with_carry_over_the_host_does_not_wait_to_compare_a_pack():
    group = make_group(0, 20, [30, 9000])
    group[1].versions[-8500:] = 7
    pack, agreement = train_grpo.Pack.build([group], torch.device("cuda")), train_grpo.Agreement(7)
    torch.cuda.set_sync_debug_mode("error")
    try:
        agreement.compare(pack, train_grpo.Scores(pack.sampled, pack.sampled), SimpleNamespace(routers={}))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(agreement.seen[0][1], pack.sampled[-8500:])


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3-moe"])
def test_an_fp8_engine_is_requantised_and_checked_at_each_sync(architecture, model, tmp_path):
    plants_faults = architecture == "qwen3"
    overrides = [f"model.name={model(architecture, **SHAPE | WIDER)}", "vllm.quantization=fp8", "vllm.sleep=true"]
    job = with_options([*overrides, "model.compile=false", "optimizer.lr=1e-3"], faults=plants_faults)
    run = drive(torchrun(1), tmp_path, {"run": job}, env={})["run"]
    print(errors := [line["train/token_mult_prob_error"] for line in read_jsonl(run / "metrics.jsonl")])
    assert errors[0] > 1.02 and max(errors) < 1.2
    print(outcomes := json.loads((run / "faults.json").read_text()))
    if plants_faults:
        assert outcomes.pop("healthy") == {"error": None, "moved": True}
        assert all(outcome["error"] and not outcome["moved"] for outcome in outcomes.values())


def test_planted_faults_are_caught(model, tmp_path):
    overrides = [f"model.name={model('qwen2', head_dim=32)}", "vllm.use_inductor=false", "model.compile=false"]
    jobs = {"faults": with_options(overrides, faults=True)}
    outcomes = json.loads((drive(torchrun(1), tmp_path, jobs, env={})["faults"] / "faults.json").read_text())
    assert outcomes.pop("healthy") == {"error": None, "moved": True}
    assert outcomes.pop("large_gradient")["train/grad_norm_spikes"] == 1
    assert {name: outcome for name, outcome in outcomes.items() if outcome["moved"] or not outcome["error"]} == {}


def test_a_run_resumes_with_its_optimizer_offloaded(model, tmp_path):
    """The next stage of a run of two steps, from its first, must repeat the second."""
    plain = [f"model.name={model('qwen2', **SHAPE | WIDER)}", "vllm.use_inductor=false", "grpo.max_num_steps=2"]
    stage = [f"checkpoint.resume_from={tmp_path}/whole/checkpoints/step_1", "optimizer.offload=true"]
    jobs = {"whole": [*plain, "checkpoint.save_period=1"], "resumed": plain + stage}
    whole, resumed = drive(torchrun(1), tmp_path, jobs, env={}).values()
    assert read_jsonl(resumed / "samples/step_2.jsonl") == read_jsonl(whole / "samples/step_2.jsonl")
    start = torch.load(whole / "updates.pt")[1]["weights"]
    torch.testing.assert_close(torch.load(resumed / "updates.pt")[0]["weights"], start, rtol=0, atol=0)

    def change(run):
        read = train_grpo.Checkpoint(run).read
        return {name: read(f"weights/{name}", range(old.numel())) - old.flatten() for name, old in start.items()}

    print("resumed", gap := oracle.relative_error(change(resumed), change(whole)))
    assert gap < 0.05  # without Adam's moments it would be near 1; the GPU sums gradients in no fixed order
