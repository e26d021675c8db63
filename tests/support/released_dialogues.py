"""A program against the released environments and episodes. See released_usage.py."""

import asyncio
import threading
from unittest.mock import patch

import numpy as np
from released_examples import configured, ids, prompt_of, said, sample_of
from released_usage import has, raises
from tiny import END_OF_TURN
from tool_model import TEMPLATE

import train_grpo as tg

ENVIRONMENT = """
import threading

class Guess:
    def __init__(self, row):
        self.answer, self.closed = row["answer"], threading.Event()

    def step(self, message):
        return 1.0 if message["content"] == self.answer else "No"

    def close(self):
        self.closed.set()
"""
AFTER_NO = [*ids("user: No"), END_OF_TURN, *ids("assistant: ")]


def make_dialogues(folder, model, *overrides):
    (folder / "guess.py").write_text(ENVIRONMENT)
    config = configured(f"environment.name={folder}/guess.py:Guess", *overrides, model=model)
    return tg.Dialogues(config, tg.ModelFiles(config.model))


def turn(text):
    return sample_of([*ids(text), END_OF_TURN], prompt=prompt_of(Answer="4"), completion=text, finish_reason="stop")


def check_messages_and_rows():
    call = tg.tool_call(3, "add", {"a": 1})
    assert call == {"type": "function", "id": "call00003", "function": {"name": "add", "arguments": {"a": 1}}}
    assert tg.tool_result(call, "2") == {"role": "tool", "name": "add", "tool_call_id": "call00003", "content": "2"}
    assert [tg.nesting(value) for value in (1, [], {"a": [[1]]})] == [0, 1, 3]
    has(tg, MAX_CALL_NESTING=64)
    assert {"tool_calls", "cut_turns"} <= set(tg.DIALOGUE_EVENTS) and "hermes" in tg.TOOL_PARSERS
    row = tg.Row({"Answer": 4})
    assert (row["answer"], row.get("ANSWER"), row.get("x"), row.get("x", 5), "answer" in row) == (4, 4, None, 5, True)


def check_a_turn_template(model):
    files = tg.ModelFiles(tg.ModelConfig(name=str(model)))
    data = tg.DataConfig(train="?", chat_template_kwargs={"chat_template": TEMPLATE})
    template = tg.TurnTemplate(files, data)
    has(template, files=files, data=data, is_plain=False)
    assert template.mark != tg.TurnTemplate(files, data).mark
    assert template.end.findall("<bos>a<end>") == ["<end>"] and len(template.control.findall("<bos>a<end>")) == 2
    assert template.render(said("tool", "a")) == "<bos>user: ?<end>tool: a<end>assistant: "
    assert template.between_turns([said("user", "No")], END_OF_TURN) == AFTER_NO
    assert template.between_turns([said("user", "No")], 50) == [END_OF_TURN, *AFTER_NO]
    assert template.takes_several_results() is True and template.as_text("a<end>") == "a<\u200bend>"
    assert template.written_call(tg.tool_call(0, "f", {})) == '<tool_call>{"name": "f", "arguments": {}}</tool_call>'


def check_a_reply():
    dialogue = tg.Dialogue(turn_start=4)
    has(tg.Reply(dialogue), dialogue=dialogue, token_ids=(), finish_reason="")
    sample = sample_of(awaits_reply=True, episode="live", experts=np.arange(4).reshape(4, 1, 1))
    tg.Reply(dialogue, [30, 31]).apply(sample, 6)
    has(sample, completion_ids=[20, 21, 30, 31], length=2, dialogue=dialogue, awaits_reply=False, episode="live")
    assert sample.versions[-2:].tolist() == [6, 6] and sample.experts.ravel().tolist() == [0, 1, 2, 3, 3, 3]
    tg.Reply(dialogue, (), "turns").apply(sample, 6)
    has(sample, finish_reason="turns", episode=None, completion_length=4)


def check_dialogues(folder, model):
    dialogues = make_dialogues(folder, model)
    has(dialogues, tools={}, calls=None, has_worked=False, working_tools=set(), tool_failures={})
    assert dialogues.load_environment(dialogues.config.name) is dialogues.environment
    assert dialogues.environment.__name__ == "Guess" and dialogues.template.files is dialogues.files
    assert dialogues.pool.submit(len, "ab").result() == 2
    dialogues.ask(sample := turn("3"), 50)
    has(sample.episode.reply.result(), token_ids=AFTER_NO, finish_reason="")
    environment = sample.episode.environment
    sample.episode.abandon()
    assert environment.closed.wait(60)
    failed, sound = sample_of(dialogue=tg.Dialogue(error="broke")), sample_of(dialogue=tg.Dialogue(answered=True))
    with raises(tg.RewardError, "broke"):
        dialogues.check_failures([failed])
    (warning,) = dialogues.check_failures([failed, sound])
    assert "1 of 2" in warning and dialogues.has_worked
    dialogues.check_template()
    dialogues.add_tool("example_environments:add")
    assert dialogues.tools["add"](1, 2) == 3 and dialogues.files.tool_schemas[0]["function"]["name"] == "add"
    with raises(tg.ConfigError, "chat template"):  # which shows no tools
        dialogues.check_template()


def check_a_blocked_loop(folder, model):
    dialogues, release = make_dialogues(folder, model, "environment.timeout=0.01"), threading.Event()
    (blocked := dialogues.loop).call_soon_threadsafe(release.wait)
    dialogues.replace_blocked_loop()
    assert dialogues.loop is not blocked
    assert asyncio.run_coroutine_threadsafe(asyncio.sleep(0, 7), dialogues.loop).result() == 7
    release.set()


def check_an_episode(folder, model):
    dialogues, first = make_dialogues(folder, model, "environment.max_observation_tokens=3"), turn("3")
    episode = tg.Episode(dialogues, first.prompt)
    has(episode, dialogues=dialogues, config=dialogues.config, prompt=first.prompt, environment=None)
    has(episode, messages=[], events=[], answered=False)
    assert episode.call(int, "11", base=2) == 3
    assert episode.call(threading.get_ident) == episode.worker.call(threading.get_ident, 60)
    messages = (said("assistant", "3"), said("user", "No"))
    dialogue = tg.Dialogue(messages, turn_start=2 + len(AFTER_NO), answered=True)
    has(episode.advance(first, 50), token_ids=AFTER_NO, finish_reason="", dialogue=dialogue)
    has(episode.record(reward=2), messages=messages, reward=2, answered=True)
    has(reply := episode.end("error", 0.5, "broke"), finish_reason="error", token_ids=())
    has(reply.dialogue, messages=messages, reward=0.5, error="broke")
    assert episode.read(turn("5")) == [] and episode.messages[-1] == said("assistant", "5")
    assert episode.step() == [said("user", "No")]
    assert episode.bounded("abc") == "abc" and episode.bounded("abcd") == "abc [cut]"
    environment, reply = episode.environment, episode.answer(turn("4"), 50)
    assert reply.finish_reason == "stop" and environment.closed.is_set()
    has(reply.dialogue, reward=1, turns=3, events=("cut_observations",))
    episode.environment = environment = dialogues.environment({"answer": "4"})
    episode.close()
    assert environment.closed.is_set() and episode.environment is None


def check_running_tools(folder, model):
    dialogues = make_dialogues(folder, model)
    episode = tg.Episode(dialogues, prompt_of())
    with patch.dict(dialogues.tools, divide=lambda a, b: a // b):
        assert episode.run_tool("divide", {"a": 6, "b": 3}) == "2" and dialogues.working_tools == {"divide"}
        calls = [tg.tool_call(0, "divide", {"a": 1, "b": 0}), tg.tool_call(1, "absent", {})]
        failed, unknown = episode.run_tools(calls)
    assert "by zero" in failed["content"] and "'absent'" in unknown["content"]
    assert unknown["tool_call_id"] == "call00001" and "ZeroDivisionError" in dialogues.tool_failures["divide"]
    assert episode.events == ["tool_calls", "tool_calls", "tool_errors", "tool_calls", "malformed_calls"]
