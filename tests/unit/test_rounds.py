"""When the engine's loop goes on, and what counts as progress, on a stand-in engine."""

import itertools
from unittest.mock import Mock

import train_grpo


def test_with_nothing_due_the_engine_runs_until_a_fresh_sample_has_a_token():
    engine = Mock(version=1, CARRY_CHECK_PERIOD=4, layout=Mock(engines=1, data=1))
    engine.ranks = Mock(stop_reason="", maximum=list)
    rollout = train_grpo.Rollout(engine, [], train_grpo.Sampling(1.0, 99), 0, ahead=[])
    for name, version in {"kept": 0, "fresh": 1}.items():
        rollout.requests[name], rollout.drawn[name], rollout.began_with[name] = Mock(), ([], []), version
    for number, _ in enumerate(train_grpo.Engine.rounds(engine, {}, owes_evidence=rollout.owes_evidence), 1):
        rollout.drawn["fresh" if number >= 30 else "kept"][1].append(-1.0)
        assert number <= 30
    assert number == 30


def test_waiting_for_an_environment_is_no_progress():
    engine = Mock(
        STOP_CHECK_PERIOD=16, layout=Mock(engines=1, data=1), ranks=Mock(stop_reason="", maximum=lambda *_: [0])
    )
    core = engine.llm.llm_engine.engine_core.engine_core
    core.batch_queue, core.scheduler.has_requests.return_value = [], False
    turns = list(itertools.islice(train_grpo.Engine.rounds(engine, awaiting=["an episode"]), 100))
    assert turns == [False] * 100 and engine.ranks.advance.call_count == 0
