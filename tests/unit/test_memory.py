from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

import train_grpo
from train_grpo import GIB, ConfigError, Layout, MemoryBudget, ModelShape, engine_arguments, load_config

SMALL = ModelShape(361_821_120, 47_185_920, 32, 960, 960, 320, 2560, 49152, 2)  # SmolLM2-360M
MEDIUM = ModelShape(1_543_714_304, 233_373_696, 28, 1536, 1536, 256, 8960, 151936, 2)  # Qwen2.5-1.5B
LARGE = ModelShape(7_615_616_512, 544_997_376, 28, 3584, 3584, 512, 18944, 152064, 2)  # Qwen2.5-7B
CARD = 78 * GIB
NO_OFFLOADING = ["optimizer.offload=false", "model.offload=false"]


def configured(*overrides):
    return load_config(None, ["model.name=a/b", "data.train=c/d", *overrides])


def plan_memory(config, shape, ranks, free_bytes, max_length, host_bytes=1024 * GIB, trains=True, **options):
    """The planner of a run, on a job in which the last rank has the least free memory."""
    job = SimpleNamespace(gpu=True, gather=lambda own: [(own[0] + GIB, own[1] + GIB)] * (ranks - 1) + [own])
    budget = MemoryBudget(config, shape, Layout.of(config.vllm, ranks), trains)
    with (
        patch("torch.cuda.mem_get_info", return_value=(free_bytes, 80 * GIB)),
        patch.object(train_grpo, "_host_bytes_per_rank", return_value=host_bytes),
    ):
        return train_grpo._plan_memory(budget, job, max_length, **options)


def test_the_plan_suits_the_rank_with_the_least_memory_less_what_is_reserved():
    budget = MemoryBudget(configured(), LARGE, Layout(8))
    assert plan_memory(configured(), LARGE, 8, CARD, 2048) == budget.plan(CARD, 2048) != budget.plan(CARD + GIB, 2048)
    assert plan_memory(configured(), LARGE, 8, CARD, 2048, reserved_bytes=GIB) == budget.plan(CARD - GIB, 2048)


def test_the_engine_sleeps_and_layers_are_recomputed_only_when_memory_calls_for_it():
    plans = [
        plan_memory(configured(), *case)
        for case in [(SMALL, 1, CARD, 512), (MEDIUM, 1, CARD, 3072), (MEDIUM, 1, CARD, 25000)]
    ]
    assert [(plan.sleep, plan.activation_checkpointing) for plan in plans] == [
        (False, False),
        (True, False),
        (True, True),
    ]


@pytest.mark.parametrize("steps", [0, 4])
def test_an_engine_that_keeps_its_cache_stays_awake(steps):
    config = configured(f"grpo.carry_over_steps={steps}", "grpo.carry_over_kv_cache=true")
    assert plan_memory(config, MEDIUM, 1, CARD, 3072).sleep == (not steps)


def test_a_model_that_fits_only_with_a_sleeping_engine_is_refused_a_kept_cache():
    overrides = ["grpo.carry_over_steps=4", "model.offload=false"]
    assert plan_memory(configured(*overrides), LARGE, 1, CARD, 2048).sleep
    with pytest.raises(ConfigError, match="carry_over_kv_cache=false"):
        plan_memory(configured(*overrides, "grpo.carry_over_kv_cache=true"), LARGE, 1, CARD, 2048)


def test_a_model_that_cannot_fit_is_refused_and_fits_on_more_ranks():
    with pytest.raises(ConfigError, match="does not fit"):
        plan_memory(configured(*NO_OFFLOADING), LARGE, 1, CARD, 2048)
    assert plan_memory(configured(*NO_OFFLOADING), LARGE, 8, CARD, 2048).pack_tokens >= 4096


def test_as_little_is_offloaded_as_will_do():
    plans = [plan_memory(configured(), LARGE, ranks, gib * GIB, 2048) for ranks, gib in [(8, 78), (1, 78), (1, 60)]]
    assert [plan.offload_optimizer + plan.offload_parameters for plan in plans] == [0, 1, 2]
    with pytest.raises(ConfigError, match="GiB of host memory and has 64"):
        plan_memory(configured(), LARGE, 1, CARD, 2048, host_bytes=64 * GIB)


def test_deepspeeds_names_for_offloading_are_understood():
    config = configured("deepspeed.zero_optimization={offload_optimizer: {device: cpu}, offload_param: {device: cpu}}")
    plan = plan_memory(config, SMALL, 1, CARD, 512)
    assert plan.offload_optimizer and plan.offload_parameters


def test_engines_that_share_experts_take_smaller_steps():
    """vLLM's workspace grows with the tokens of all of them: at 8,192 each, DeepSeek-V3's would be 56 GiB."""
    shape = replace(MEDIUM, hidden=7168, experts_per_token=8, feed_forward=9 * 2048)
    assert 32 * 8192 * shape.expert_workspace_bytes == 56 * GIB
    config = configured("vllm.tensor_parallel_size=8", "vllm.expert_parallel_size=256")
    arguments = engine_arguments(config, plan_memory(config, shape, 256, CARD, 2048), gpu=True)
    assert arguments["max_num_seqs"] <= arguments["max_num_batched_tokens"] < 512
    assert (arguments["data_parallel_size"], arguments["enable_expert_parallel"]) == (32, True)


def test_an_evaluation_needs_no_room_for_the_optimizer():
    plan = plan_memory(configured(), LARGE, 1, CARD, 2048, trains=False)
    assert not (plan.offload_optimizer or plan.offload_parameters or plan.sleep)


def test_tensor_parallelism_splits_the_cache_only_down_to_one_head():
    shape = replace(LARGE, kv_heads=4)
    assert [shape.cache_bytes(Layout(8, tensor)) for tensor in (1, 4, 8)] == [57344, 14336, 14336]
    assert replace(shape, latent=576).cache_bytes(Layout(8, 8)) == 28 * 576 * 2


def test_a_cache_or_a_sample_that_cannot_fit_shows_in_the_plan():
    with pytest.raises(ConfigError, match="kv_cache_gib"):
        plan_memory(configured("vllm.kv_cache_gib=200"), SMALL, 1, CARD, 512)
    assert plan_memory(configured(*NO_OFFLOADING), MEDIUM, 1, 39 * GIB, 32768).tokens_that_fit < 32768


def test_settings_win_over_the_plan():
    config = configured(
        "packing.tokens=777", "vllm.sleep=true", "vllm.kv_cache_gib=3", "model.activation_checkpointing=true"
    )
    plan = plan_memory(config, SMALL, 1, CARD, 512)
    assert (plan.pack_tokens, plan.sleep, plan.kv_cache_bytes, plan.activation_checkpointing) == (
        777,
        True,
        3 * GIB,
        True,
    )


@given(st.sampled_from([SMALL, MEDIUM]), st.integers(1, 64), st.integers(40, 180), st.integers(64, 32768))
def test_the_cache_holds_the_longest_sample_and_fits_beside_the_trainer(shape, ranks, gib, length):
    plan = plan_memory(configured(), shape, ranks, gib * GIB, length)
    assert plan.kv_cache_bytes >= length * shape.layers * 2 * shape.kv * 2
    assert plan.kv_cache_bytes + shape.parameters * (2 + (18 - 12 * plan.offload_optimizer) / ranks) < gib * GIB


def test_without_inductor_cuda_graphs_stay():
    config = configured("vllm.use_inductor=false")
    arguments = engine_arguments(config, plan_memory(config, SMALL, 1, CARD, 512), gpu=True)
    assert arguments["compilation_config"]["backend"] == "eager"
    assert max(arguments["compilation_config"]["cudagraph_capture_sizes"]) >= arguments["max_num_seqs"]
    assert "enforce_eager" not in arguments


def plan_on_nodes(shape, ranks, gib, *overrides):
    return MemoryBudget(configured(*overrides), shape, Layout(ranks), node_ranks=min(ranks, 8)).plan(gib * GIB, 4096)


def savings(plan):
    return plan.reduces_once, plan.overlaps, plan.node_shards


def test_traffic_is_saved_as_far_as_memory_allows():
    huge = ModelShape(32_763_876_352, 778_567_680, 64, 5120, 5120, 1024, 27648, 152064, 2)  # Qwen2.5-32B
    assert savings(plan_on_nodes(MEDIUM, 1, 78)) == (False, False, 1)
    assert savings(plan_on_nodes(MEDIUM, 16, 78)) == (True, False, 1)
    assert savings(plan_on_nodes(huge, 8, 140)) == (False, True, 1), "one node has no slower network to avoid"
    assert savings(plan_on_nodes(huge, 64, 140)) == (False, True, 8)
    assert savings(plan_on_nodes(LARGE, 32, 64)) == (True, True, 8)


def test_the_config_decides_over_each_saving():
    zero = "deepspeed.zero_optimization"
    asked = ["optimizer.reduce_once=false", f"{zero}.overlap_comm=false", f"{zero}.zero_hpz_partition_size=4"]
    assert savings(plan_on_nodes(MEDIUM, 16, 78, *asked)) == (False, False, 4)
    assert savings(plan_on_nodes(MEDIUM, 16, 78, asked[0])) == (False, True, 1)


def test_deepspeeds_auto_leaves_a_setting_to_the_plan():
    keys = ("overlap_comm", "zero_hpz_partition_size", "stage3_param_persistence_threshold")
    automatic = [f"deepspeed.zero_optimization.{key}=auto" for key in keys]
    plan = plan_on_nodes(MEDIUM, 16, 78, *automatic)
    ours, plain = (
        train_grpo.zero3_config(configured(*overrides), plan, None, SimpleNamespace(size=16))
        for overrides in (automatic, [])
    )
    assert plan == plan_on_nodes(MEDIUM, 16, 78) and ours == plain
    with pytest.raises(ConfigError, match="overlap_comm: must be true, false or auto"):
        configured("deepspeed.zero_optimization.overlap_comm=maybe")
