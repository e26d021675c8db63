"""A program against the released layouts, memory plans and library settings. See released_usage.py."""

import gc
from dataclasses import replace
from unittest.mock import patch

import torch
from released_examples import ALONE, configured, ids, plain_model, sample_of
from released_usage import has, raises
from tiny import make_tokenizer
from transformers import AutoConfig

import train_grpo as tg

GIB = 2**30
BILLION = (10**9, 10**8, 20, 2000, 2000, 500, 8000, 50_000, 2)  # a model's shape
PLAN = (1024, False, True, False, GIB, 64, 512)


def check_a_layout(model):
    layout = tg.Layout(16, 2, 2, 8)
    has(layout, ranks=16, tensor=2, pipeline=2, expert=8, engine_ranks=4, engines=4, data=4)
    vllm = tg.VllmConfig(tensor_parallel_size=2, pipeline_parallel_size=3, expert_parallel_size=4)
    assert tg.Layout.of(vllm, 12) == tg.Layout(12, 2, 3, 4) and "TP 2 x PP 2" in str(layout)
    config = AutoConfig.from_pretrained(model)
    assert tg.Layout(2, 2).problem(config) is None and "attention heads" in tg.Layout(3, 3).problem(config)
    tg.Layout(2, 2).check(config)
    with raises(tg.ConfigError, "attention heads"):
        tg.Layout(3, 3).check(config)
    tg.check_architecture(configured(), tg.Layout(1), config)
    with raises(tg.ConfigError, "model.routing_replay"):
        tg.check_architecture(configured("model.routing_replay=true"), tg.Layout(1), config)
    assert tg.config_value(config, "absent", "hidden_size") == 128 and tg.config_value(config, "absent") == 0
    assert {"n_routed_experts", "num_local_experts", "num_experts"} <= set(tg.EXPERT_COUNT_KEYS)
    assert [tg.shard_span(10, rank, 3) for rank in range(3)] == [range(4), range(4, 8), range(8, 10)]


def check_a_shape(model):
    layer = 2 * 128 * 128 + 2 * 128 * 64 + 3 * 128 * 192 + 2 * 128
    total, lm = 2 * layer + 2 * 300 * 128 + 128, plain_model(model)
    assert tg.decoder_layers(lm) == list(lm.model.layers)
    shape = tg.ModelShape.of(lm, torch.bfloat16)
    has(shape, parameters=total, largest_tensor=300 * 128, layers=2, hidden=128, attention=128, kv=64, feed_forward=192)
    has(shape, vocabulary=300, bytes_per_value=2, kv_heads=2, latent=0, largest_layer=layer, trained_parameters=total)
    has(shape, expert_parameters=0, experts_per_token=0, adapter_parameters=0, expert_workspace_bytes=0)
    assert shape == tg.ModelShape(total, 300 * 128, 2, 128, 128, 64, 192, 300, 2, 2, 0, layer)
    assert shape.engine_bytes(tg.Layout(2, 2)) == total and shape.cache_bytes(tg.Layout(2, 2)) == 2 * 64 * 2
    assert shape.engine_bytes(tg.Layout(1), True) == total + 2 * 300 * 128
    widths = 4 * 128 + 2 * (128 + 64) + 3 * 192
    assert shape.activation_bytes(False, True) == 8 * widths
    assert shape.activation_bytes(True, True) == 2 * (2 * 128 + 2 * widths)
    has(replace(shape, experts_per_token=2, adapter_parameters=5), expert_workspace_bytes=1280, trained_parameters=5)


def check_a_memory_plan():
    has(tg, HEAD_CHUNK_LOGITS=2**28, BUCKET_ELEMENTS=2**27, HOST_WORKING_BYTES=8 * GIB, USABLE_SHARE=0.92)
    assert (tg.chosen("auto", 1), tg.chosen(False, 1)) == (1, False)
    plan = tg.MemoryPlan(*PLAN)
    has(plan, pack_tokens=1024, activation_checkpointing=False, keep_gathered=True, sleep=False, kv_cache_bytes=GIB)
    has(plan, max_sequences=64, max_length=512, tokens_that_fit=None, offload_optimizer=False, offload_parameters=False)
    has(plan, cache_bytes_per_token=1, uneven_stages=False, engine_step_tokens=8192)
    assert "packing.tokens=1024" in str(plan)
    config, shape, layout = configured(), tg.ModelShape(*BILLION), tg.Layout(2)
    budget = tg.MemoryBudget(config, shape, layout)
    has(budget, config=config, shape=shape, layout=layout, trains=True)
    assert budget.state_bytes(plan) == (9e9, 0)
    assert budget.state_bytes(replace(plan, offload_optimizer=True)) == (3e9, 6e9)
    assert tg.MemoryBudget(config, shape, layout, False).state_bytes(plan) == (1e9, 0)
    runtime = 5 * GIB + 12 * 64 * 50_000
    assert budget.phases(plan)["generate"] == {"trainer": 9e9, "runtime": runtime, "engine": 2e9, "KV cache": GIB}
    assert budget.phases(plan, 10)["train"]["activations"] == 10 * 2 * 22 * 37_000
    assert budget.expected(plan)["train"]["activations"] == 1024 * 2 * 22 * 37_000
    has(budget.plan(None, 512), pack_tokens=1024, max_sequences=64, max_length=512, kv_cache_bytes=64 * 40_000 * 768)
    roomy = budget.plan(80 * GIB, 512)
    has(roomy, max_sequences=256, kv_cache_bytes=256 * 40_000 * 768, sleep=False, activation_checkpointing=False)
    assert tg.plan_memory(config, shape, 2, 80 * GIB, 512) == roomy
    fitted = budget.fit(plan, 40 * GIB, float("inf"), GIB)
    peaks = [sum(budget.phases(fitted, fitted.tokens_that_fit + more)["train"].values()) for more in (0, 1)]
    assert peaks[0] <= 40 * GIB < peaks[1]
    longest = budget.longest_context(80 * GIB)
    assert budget.plan(80 * GIB, longest).tokens_that_fit >= longest
    assert budget.plan(80 * GIB, longest + 1).tokens_that_fit <= longest
    with raises(tg.ConfigError, "does not fit"):
        budget.plan(GIB, 512)


def check_settings_of_the_libraries():
    overrides = ["optimizer.max_grad_norm=3", "deepspeed.steps_per_print=7", "vllm.kwargs.block_size=32"]
    config, plan = configured(*overrides, "model.routing_replay=true", "generation.top_p=0.5"), tg.MemoryPlan(*PLAN)
    zero = tg.zero3_config(config, plan, torch.bfloat16, ALONE)
    assert zero["zero_optimization"]["stage"] == 3
    assert {"bf16": {"enabled": True}, "gradient_clipping": 3, "steps_per_print": 7}.items() <= zero.items()
    shared = {"max_model_len": 512, "max_num_seqs": 64, "kv_cache_memory_bytes": GIB, "block_size": 32}
    assert (shared | {"enforce_eager": True}).items() <= tg.engine_arguments(config, plan, False).items()
    assert (shared | {"enable_sleep_mode": False}).items() <= tg.engine_arguments(config, plan, True).items()
    reference = tg.reference_config(config)
    assert (reference.model.routing_replay, reference.generation.top_p, config.generation.top_p) == (False, 1, 0.5)
    with raises(tg.ConfigError, "fp8"):
        tg.check_fp8_support(False)
    with patch("torch.cuda.get_device_capability", return_value=(9, 0)):
        tg.check_fp8_support(True)
    with tg.garbage_collector_paused():
        assert not gc.isenabled()
    assert gc.isenabled()


def check_sampling_and_stop_strings():
    has(tg.Sampling(0.5, 9), temperature=0.5, max_new_tokens=9, top_p=1, top_k=None, stop_strings=())
    config = tg.GenerationConfig(temperature=0.5, max_new_tokens=9, top_p=0.8, top_k=3, stop_strings=["ab"])
    assert tg.Sampling.of(config) == tg.Sampling(0.5, 9, 0.8, 3, ("ab",))
    stops = tg.StopStrings(("ab",), make_tokenizer())
    assert [stops.reached(ids(text)) for text in ("xa", "xb", "xab")] == [False, False, True]
    has(stops, strings=("ab",), window=3, may_end_one=dict(zip(ids("ab"), [False, True], strict=True)))
    assert (stops.cut("xabyab"), stops.cut("xy"), stops.decode(ids("x y"))) == ("xab", "xy", "x y")
    has(tg, PROBE_SAMPLES=8)
    assert [sample.index for sample in tg.few_to_probe([sample_of(index=n) for n in range(17)])] == [0, 3, 6, 9, 12, 15]


def check_comparing_weights():
    values = torch.arange(12.0).view(3, 4)
    assert tg.fingerprint(values) == tg.fingerprint(values.T[:1]) + tg.fingerprint(values.T[1:])
    assert tg.fingerprint(values) != tg.fingerprint(values + 1e-3)
    sent = {"a.q.weight": (2, 10), "a.k.weight": (2, 5)}
    assert tg.find_stale(sent, {"a.qk.weight": (4, 15)}) == []
    (problem,) = tg.find_stale(sent, {"a.qk.weight": (4, 16)})
    assert "a.qk.weight" in problem
    assert tg.average_estimates([("a", (4, 1)), ("a", (4, 2)), ("b", (1, 7))]) == {"a": (4, 1.5), "b": (1, 7)}
    assert tg.first_difference([("a", 1), ("b", 2)], [("a", 1), ("b", 3)]) == "b" and not tg.first_difference([], [])
