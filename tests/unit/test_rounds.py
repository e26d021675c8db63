"""When the engine's loop goes on, and what counts as progress, on a stand-in for vLLM."""

import itertools
from concurrent.futures import Future
from unittest.mock import Mock

import train_grpo


def stand_in_engine(poll):
    engine = train_grpo.Engine.__new__(train_grpo.Engine)
    engine.version, engine.layout, engine.model_group = 1, train_grpo.Layout(1), None
    engine.ranks = Mock(stop_reason="", maximum=lambda values, *_: values)
    engine._vllm = Mock(poll=poll)
    engine._requests = train_grpo._Requests(engine)
    return engine


def test_with_nothing_due_the_engine_runs_until_a_fresh_sample_has_a_token():
    engine = stand_in_engine(poll=lambda awaits_replies: (True, awaits_replies))
    running = engine._requests.running
    for name, version in {"kept": 0, "fresh": 1}.items():
        running[name] = train_grpo._Request(name, Mock(), version, [])
    rollout = train_grpo._CarryingRollout(engine, [], train_grpo.Sampling(1.0, 99), 0, ahead=[])
    for number, _ in enumerate(rollout.rounds(), 1):
        running["fresh" if number >= 30 else "kept"].logprobs.append(-1.0)
        assert number <= 30
    assert number == 30


def test_waiting_for_an_environment_is_no_progress():
    idle = Mock(layout=train_grpo.Layout(1), core=Mock(batch_queue=[], scheduler=Mock(has_requests=lambda: False)))
    engine = stand_in_engine(poll=lambda awaits_replies: train_grpo._TestedVllm.poll(idle, awaits_replies))
    turns = list(itertools.islice(engine._until_idle(["an episode"]), 100))
    assert turns == [False] * 100 and engine.ranks.advance.call_count == 0


def test_synchronous_replies_wait_for_each_other_and_for_an_idle_engine():
    free, first, second = (Mock(reply=Future(), config=Mock(synchronous=flag)) for flag in (False, True, True))
    episodes = [first, free, second]
    first.reply.set_result("first")
    free.reply.set_result("free")
    assert train_grpo._ready_replies(episodes, idle=True) == {1: "free"}
    second.reply.set_result("second")
    assert train_grpo._ready_replies(episodes, idle=False) == {1: "free"}
    assert train_grpo._ready_replies(episodes, idle=True) == {0: "first", 1: "free", 2: "second"}
