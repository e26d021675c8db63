"""The logic of the adapter for vLLM 0.36, on stand-ins. That release has no CPU build, so tests/gpu/ does the rest."""

from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import train_grpo

LAYERS, CHOICES = 2, 3


@dataclass(slots=True)
class RunnerOutput:
    """As that of 0.36, with neither an index of the requests nor their routes."""

    req_ids: list
    sampled_token_ids: list
    logprobs: None = None


def finished(result):
    future = Future()
    future.set_result(result)
    return future


def multi_step(reports_routes, step_tokens=8192):
    bursts = object.__new__(train_grpo._NewestBursts)
    bursts.longest = 8
    bursts.scheduler = SimpleNamespace(
        aux_output_connector=Mock() if reports_routes else None, max_model_len=100, max_num_scheduled_tokens=step_tokens
    )
    return bursts


@pytest.mark.parametrize("seed", range(10))
def test_each_request_gets_its_own_tokens_and_routes_in_the_order_of_the_steps(seed):
    random = np.random.default_rng(seed)
    requests, count = random.integers(1, 7), random.integers(2, 9)
    names, later_order = [f"request {number}" for number in range(requests)], random.permutation(requests)
    tokens = random.integers(0, 1000, (requests, count))
    routes = random.integers(0, 256, (requests, count, LAYERS, CHOICES), dtype=np.uint8)
    pending = SimpleNamespace(request_ids=names, routed_experts=routes[:, 0], query_start_loc=np.arange(requests + 1))
    steps = [finished(RunnerOutput(names, tokens[:, :1].tolist()))]
    steps[0].async_output = SimpleNamespace(copy_event=Mock(), pending_aux_output=pending)
    for step in range(1, count):
        output = SimpleNamespace(
            req_id_to_index={names[request]: row for row, request in enumerate(later_order)},
            sampled_token_ids=tokens[later_order, step, None],
            routed_experts=routes[later_order, step],
        )
        steps.append(finished(output))

    assert multi_step(reports_routes=True)._output(steps) == RunnerOutput(names, tokens.tolist())
    np.testing.assert_array_equal(np.split(pending.routed_experts, pending.query_start_loc[1:-1]), routes)


@pytest.mark.parametrize(
    ("reports_routes", "has_graph_steps", "step_tokens", "expected"),
    [
        (False, True, 100, 8),
        (False, False, 100, 4),
        (True, True, 8192, 8),
        (True, True, 100, 3),
        (True, False, 8192, 1),
    ],
)
def test_with_routes_the_steps_need_graphs_and_room(reports_routes, has_graph_steps, step_tokens, expected):
    bursts = multi_step(reports_routes, step_tokens)
    requests = [SimpleNamespace(is_prefill_chunk=False, num_computed_tokens=20, num_prompt_tokens=10)] * 32
    bursts.scheduled = SimpleNamespace(has_structured_output_requests=False, total_num_scheduled_tokens=32)
    assert bursts._step_count(requests, has_graph_steps) == expected


@pytest.mark.parametrize(
    ("bidirectional", "asked", "expected"),
    [
        ("", {}, None),
        ("all", {}, {"backend": "TRITON_ATTN"}),
        ("sliding", {"attention_config": {"backend": "FLASH_ATTN"}}, {"backend": "FLASH_ATTN"}),
        ("all", {"attention_backend": "FLASH_ATTN"}, None),  # vLLM refuses both spellings at once
    ],
)
def test_attention_within_images_takes_tritons_kernel_by_default(bidirectional, asked, expected, monkeypatch):
    monkeypatch.setattr(train_grpo._TestedVllm, "start", start := Mock())
    monkeypatch.setattr(train_grpo, "_sampling_plainly_in_the_warm_up", nullcontext)
    vllm = object.__new__(train_grpo._NewestVllm)
    vllm.family = SimpleNamespace(sliding_window=512)
    vllm.vision = SimpleNamespace(family=SimpleNamespace(bidirectional=bidirectional))
    vllm.start(None, None, None, asked)
    assert start.call_args.args[-1].get("attention_config") == expected


def test_a_tensor_that_vllm_misses_trips_the_guard_and_other_errors_stay_as_they_are():
    llm = Mock()
    llm.finish_weight_update.side_effect = RuntimeError("the update did not load 1 parameters (e.g. ['norm.weight'])")
    with pytest.raises(train_grpo.GuardError, match="weight sync is incomplete.*norm.weight"):
        train_grpo._transfer_layers(llm, [])
    llm.finish_weight_update.side_effect = RuntimeError("out of memory")
    with pytest.raises(RuntimeError, match="^out of memory"):
        train_grpo._transfer_layers(llm, [])
