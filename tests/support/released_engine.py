"""A live program against the released engine, outside a trainer. See released_usage.py."""

import itertools
from collections import deque
from concurrent.futures import Future
from dataclasses import make_dataclass
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from released_examples import ids, is_drawn_from, live_config, plain_model, prompt_of, sample_of
from released_usage import close, has, raises
from tiny import STOP_IDS

import train_grpo as tg

NORM = "model.norm.weight"
SAMPLING = tg.Sampling(0.7, 12)


def make_engine(folder, model, *overrides, sleep=False):
    config = live_config(folder, model, *overrides)
    plan = tg.MemoryPlan(1024, False, True, sleep, 2**24, 64, 64)
    return tg.Engine(config, tg.ModelFiles(config.model), torch.float32, plan, tg.Ranks())


def completions(samples):
    return [sample.completion_ids for sample in samples]


def check_weights_and_generation(folder, model):
    engine, plain = make_engine(folder, model, sleep=True), plain_model(model)
    has(
        engine, layout=tg.Layout(1), number=0, leads=True, capacity=64, dialogues=None, reports_routing=False, routes={}
    )
    has(engine, version=None, sleeps=True, asleep=True, rollouts=0, tokens_drawn=0, keeps_cache=False, paused={})
    has(engine, cache_salt=0, STOP_CHECK_PERIOD=16, CARRY_CHECK_PERIOD=4)
    assert dist.get_world_size(engine.group) == dist.get_world_size(engine.model_group) == engine.ranks.size == 1
    assert engine.files.folder == model and engine.requantised.names == [] and engine.bursts.longest == 8
    group = tg.start_group(prompt_of(), 0, 4)
    with raises(tg.GuardError, "sync"):
        list(engine.generate([group], SAMPLING, 3))
    engine.sync(plain.state_dict().items(), 5)
    assert list(engine.generate([group], SAMPLING, 3)) == [group] and is_drawn_from(plain, group, 0.7)
    has(engine, version=5, asleep=False, rollouts=1, tokens_drawn=sum(sample.length for sample in group))
    for sample in group:
        has(sample, finish_reason="stop" if sample.completion_ids[-1] in STOP_IDS else "length")
        assert set(sample.versions[sample.chosen]) == {5}
        assert sample.completion == engine.files.decode(sample.completion_ids)
    parameters = engine.parameters(sample_of(group=4, index=1), tg.Sampling(0.5, 9, 0.8, 3), 6)
    has(parameters, temperature=0.5, max_tokens=7, top_p=0.8, top_k=3, stop_token_ids=STOP_IDS)
    assert parameters.seed == tg.stable_hash(6, 4, 1, [10, 11, 12, 20, 21])
    engine.stops = tg.StopStrings(["b"], engine.files.tokenizer)
    engine.finish(sample := sample_of(ids("abc"), engine=9), "stop")
    has(sample, completion="ab", finish_reason="stop", engine=0)
    assert list(engine.generate([], SAMPLING, 3)) == [] and engine.stops.strings == ()

    sent = {name: (tensor.numel(), int(tg.fingerprint(tensor))) for name, tensor in plain.state_dict().items()}
    engine.check_weights(sent)
    engine.reload((plain.state_dict() | {NORM: torch.ones(128)}).items())
    close([engine.tensors(sent)[NORM].tolist(), engine.model.get_parameter(NORM).tolist()], np.ones((2, 128)))
    assert engine.tensors(sent)["lm_head.weight"].shape == (300, 128)
    with raises(tg.GuardError, NORM):
        engine.check_weights(sent)
    with patch.object(engine.llm, "reset_prefix_cache", return_value=False), raises(tg.GuardError, "prefix cache"):
        engine.clear_prefix_cache()
    engine.sleep()
    has(engine, version=None, asleep=True)

    engine.check_alike("differs", [("request 1", 1)])
    second_rank = {"maximum": lambda *_: [], "gather": lambda own, _: [own, [("request 1", 2)]]}
    with (
        patch.object(engine, "layout", tg.Layout(2, 2)),
        patch.multiple(engine.ranks, **second_rank),
        raises(tg.GuardError, "request 1, rank 1 differs"),
    ):
        engine.check_alike("differs", [("request 1", 1)])

    recorded, layer = [], torch.nn.Module()
    with patch("vllm.model_executor.layers.fused_moe.cpu_fused_moe.select_experts", return_value=(0, [3, 1])):
        from vllm.model_executor.layers.fused_moe import cpu_fused_moe

        layer.routed_experts = SimpleNamespace(forward_monolithic=lambda: cpu_fused_moe.select_experts())
        layer.is_monolithic, layer.router = True, SimpleNamespace(capture_fn=recorded.append)
        engine.model.add_module("stand_in", layer)
        engine.connect_routers()
        layer.routed_experts.forward_monolithic()
    assert recorded == [[3, 1]]


def check_rollouts_by_hand(folder, model):
    engine, plain = make_engine(folder, model, "vllm.decode_steps=1"), plain_model(model)
    engine.sync(plain.state_dict().items(), 5)
    expected, whole, stepped, taken = (tg.start_group(prompt_of(), 0, 32) for _ in range(4))
    assert list(engine.generate([expected], SAMPLING, 3)) == [expected] and engine.bursts is None
    assert list(tg.Rollout(engine, [whole], SAMPLING, 3, None).run()) == [whole]

    rollout = tg.Rollout(engine, [stepped], SAMPLING, 3, None)
    has(rollout, engine=engine, sampling=SAMPLING, seed=3, carries=False, due={0: stepped}, waiting=deque(stepped))
    has(rollout, homes=dict.fromkeys(map(id, stepped), 0), awaiting=[], requests={}, took_evidence=False)
    rollout.admit()
    names = list(rollout.requests)
    has(rollout, requests=dict(zip(names, stepped, strict=True)), waiting=deque(), RESUMED_TOKENS=16384)
    has(rollout, drawn=dict.fromkeys(names, ([], [])), began_with=dict.fromkeys(names, 5))
    assert rollout.owes_evidence() and rollout.complete([0]) == []
    finished = [sample.index for _ in engine.rounds() for sample in rollout.step()]
    assert sorted(finished) == list(range(32)) and not rollout.owes_evidence() and rollout.complete([0]) == [stepped]
    has(rollout, due={}, requests={}, drawn={}, took_evidence=True)

    rollout = tg.Rollout(engine, [taken], SAMPLING, 3, None)
    rollout.admit()
    for _ in engine.rounds():
        for name, token_ids, logprobs, reason in engine.step(rollout.drawn):
            sample = rollout.take(name, token_ids, logprobs)
            assert sample.completion_ids == token_ids and reason == expected[sample.index].finish_reason
    assert completions(whole) == completions(stepped) == completions(taken) == completions(expected)
    assert is_drawn_from(plain, [*whole, *stepped, *taken], 0.7)
    decode_in_bursts(engine, plain, expected)


def decode_in_bursts(engine, plain, expected):
    core, lengths = engine.llm.llm_engine.engine_core.engine_core, set()
    executor, execute, sample = (
        core.model_executor,
        core.model_executor.execute_model,
        core.model_executor.sample_tokens,
    )
    assert tg.DecodeBursts.suits(core)
    with patch.object(core.scheduler, "use_pp", True):
        assert not tg.DecodeBursts.suits(core)
    bursts = tg.DecodeBursts(core, 3)
    has(bursts, scheduler=core.scheduler, longest=3, execute=execute, sample=sample, graph_steps=None)
    has(bursts, in_flight=deque(), REQUESTS_PER_STEP=8)

    def sample_tokens(grammar, non_block=False):
        output = bursts.sample_tokens(grammar)
        lengths.update(map(len, output.sampled_token_ids))
        return done(output) if non_block else output

    executor.execute_model = lambda scheduled, non_block=False: bursts.execute_model(scheduled, non_block)
    executor.sample_tokens = sample_tokens
    (group,) = engine.generate([tg.start_group(prompt_of(), 0, 32)], SAMPLING, 3)
    assert max(lengths) == 3 and completions(group) == completions(expected) and is_drawn_from(plain, group, 0.7)
    steps = list(
        bursts.following_steps([SimpleNamespace(request_id="a", num_computed_tokens=7, num_prompt_tokens=3)], 2)
    )
    has(steps[1].scheduled_cached_reqs, req_ids=["a"], num_computed_tokens=[8], num_output_tokens=[6])
    with patch.object(bursts, "execute") as executed, patch.object(bursts, "sample", return_value=done("tokens")):
        assert bursts.run_whole_step(steps[0]).result() == "tokens"
    assert executed.call_args.args[0] is bursts.scheduled is steps[0]
    output = make_dataclass("Output", ["req_ids", "req_id_to_index", "sampled_token_ids", "logprobs"])
    outputs = [output(["a", "b"], {"a": 0, "b": 1}, [[1], [2]], None), output([], {"a": 1, "b": 0}, [[3], [4]], None)]
    assert tg.DecodeBursts.join(list(map(done, outputs))).sampled_token_ids == [[1, 4], [2, 3]]


def done(result):
    future = Future()
    future.set_result(result)
    return future


def check_pausing_by_hand(folder, model):
    overrides = ["grpo.carry_over_steps=1", "grpo.carry_over_kv_cache=true", "vllm.decode_steps=1"]
    engine, plain = make_engine(folder, model, *overrides), plain_model(model)
    engine.sync(plain.state_dict().items(), 5)
    first = tg.Rollout(engine, [], SAMPLING, 3, [group := tg.start_group(prompt_of(), 0, 24)])
    first.admit()
    for _ in itertools.islice(engine.rounds(), 3):
        list(first.step())
    first.pause()
    unfinished = [sample for sample in group if not sample.finish_reason]
    assert first.carries and engine.keeps_cache and len(unfinished) > 8 and all(sample.length for sample in group)
    assert engine.paused.keys() == {first.progress(sample) for sample in unfinished}
    assert len(engine.paused) == len(unfinished)
    engine.sync(plain.state_dict().items(), 6)
    second = tg.Rollout(engine, [group], SAMPLING, 3, [])
    second.unpause()
    kept, again = list(second.requests.values()), list(second.waiting)
    assert kept and again and len(kept + again) == len(unfinished) and set(second.began_with.values()) == {5}
    has(engine, paused={}, cache_salt=1)
    second.admit()
    for _ in engine.rounds():
        list(second.step())
    assert second.complete([0]) == [group] and is_drawn_from(plain, group, 0.7)
    assert all(sample.stale_cache_end == len(sample.token_ids) for sample in kept)
    assert all(sample.owed_to(6).any() for sample in again)
