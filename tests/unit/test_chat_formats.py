"""Thoughts and tool calls as the newer families write them, with the copies of their chat templates that TRL ships."""

import json
import re
from importlib.resources import files as package_files
from typing import NamedTuple

import pytest
from example_environments import add
from hypothesis import given
from hypothesis import strategies as st
from launching import SUPPORT
from playing import Play
from tiny import make_tokenizer
from transformers import AutoConfig

import train_grpo

ADD = f"environment.tools={SUPPORT}/example_environments.py:add"
PARAMETERS = "<parameter=a>\n2\n</parameter>\n<parameter=b>\n3\n</parameter>"
XML = f"<tool_call>\n<function=add>\n{PARAMETERS}\n</function>\n</tool_call>"
KEYS_AND_VALUES = "<arg_key>a</arg_key>\n<arg_value>2</arg_value>\n<arg_key>b</arg_key>\n<arg_value>3</arg_value>"
GLM = f"<tool_call>add\n{KEYS_AND_VALUES}\n</tool_call>"
ANALYSIS, FINAL, NEXT = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|><|start|>assistant"
TO_ADD = "<|channel|>commentary to=functions.add <|constrain|>json<|message|>"


class Format(NamedTuple):
    model_type: str
    ends: tuple[str, str]  # of a turn with a call, and of one without
    call: str  # add(2, 3)
    thought: tuple[str, str] | None = None  # what the model writes before and after one
    before_answer: str = ""


CHATML = ("<|im_end|>", "<|im_end|>")
FORMATS = {
    "qwen3_5_think": Format("qwen3_5_text", CHATML, XML, ("", "\n</think>\n\n")),
    "qwen3_5_nothink": Format("qwen3_5_text", CHATML, XML),
    "qwen3_coder_next": Format("qwen3_next", CHATML, XML),
    "gemma4": Format(
        "gemma4_text",
        ("<|tool_response>", "<turn|>"),
        "<|tool_call>call:add{a:2,b:3}<tool_call|>",
        ("<|channel>thought\n", "<channel|>"),
    ),
    "gptoss": Format("gpt_oss", ("<|call|>", "<|return|>"), TO_ADD + '{"a":2,"b":3}', (ANALYSIS, NEXT), FINAL),
    "glm4moe": Format("glm4_moe", ("<|observation|>", "<|user|>"), GLM, ("\n<think>", "</think>\n")),
    "mistral_medium_3_5": Format(
        "ministral3", ("<eos>", "<eos>"), '[TOOL_CALLS]add[ARGS]{"a": 2, "b": 3}', ("[THINK]", "[/THINK]")
    ),
    "nemotron_3_nano": Format("nemotron_h", CHATML, XML, ("", "\n</think>\n")),
    "lfm2_v2": Format("lfm2", CHATML, "<|tool_call_start|>[add(a=2, b=3)]<|tool_call_end|>"),
    "olmo3_instruct": Format("olmo3", CHATML, "<function_calls>add(a=2, b=3)</function_calls>"),
}
THINKING = [name for name, form in FORMATS.items() if form.thought]
SPECIAL = r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]+\]'


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    def make(name, *overrides, template=None):
        folder, form = tmp_path_factory.mktemp(name), FORMATS[name]
        text = (package_files("trl") / f"chat_templates/{template or name}.jinja").read_text()
        tokenizer = make_tokenizer(text)
        tokenizer.add_tokens(sorted({*form.ends, *re.findall(SPECIAL, text + form.call)}), special_tokens=True)
        tokenizer.save_pretrained(folder)
        ends = tokenizer.convert_tokens_to_ids(list(form.ends))
        AutoConfig.for_model(form.model_type, eos_token_id=ends).save_pretrained(folder)
        config = train_grpo.load_config(None, [f"model.name={folder}", "data.train=unused", ADD, *overrides])
        return Play(config, form.ends[0])

    return make


def after_a_thought(form, thought, rest):
    return (thought.join(form.thought) if form.thought else "") + rest


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_is_answered_as_the_template_writes_it_and_the_answer_is_scored(start, name):
    play, form = start(name), FORMATS[name]
    assert play.say(after_a_thought(form, "I will add.", form.call))["content"] == "5"
    call = train_grpo.tool_call(0, "add", {"a": 2, "b": 3})
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    expected = play.rendered(turn, train_grpo.tool_result(call, "5"), tools=[add])
    observed = play.files.tokenizer.decode(play.sample.token_ids[play.sample.loss_mask.nonzero()[0][-1] :])
    assert "5" in observed and expected.endswith(observed)

    answer = play.say(after_a_thought(form, r"Or \boxed{6}?", form.before_answer + r"\boxed{5}"), form.ends[1])
    assert (play.sample.finish_reason, play.sample.dialogue.events) == ("stop", ("tool_calls",))
    assert train_grpo.completion_text([answer], after_think=bool(form.thought)).strip() == r"\boxed{5}"


@pytest.mark.parametrize("name", sorted(set(THINKING) - {"gptoss"}))  # whose calls are messages of their own
def test_a_call_within_a_thought_is_not_run(start, name):
    play, form = start(name), FORMATS[name]
    play.say(after_a_thought(form, form.call, "No need."), form.ends[1])
    assert (play.sample.finish_reason, play.sample.dialogue.events) == ("stop", ())


@pytest.mark.parametrize("name", THINKING)
def test_an_unfinished_thought_has_no_answer(start, name):
    message = start(name).say(FORMATS[name].thought[0] + r"Perhaps \boxed{5}", end="")
    assert "Perhaps" in message["content"] and train_grpo.completion_text([message], after_think=True) == ""


def test_a_template_that_writes_no_call_needs_a_named_parser(start):
    with pytest.raises(train_grpo.ConfigError, match="does not show how a call is written"):
        start("lfm2_v2", template="lfm2")
    play = start("lfm2_v2", "environment.tool_parser=lfm2", template="lfm2")
    assert play.say(FORMATS["lfm2_v2"].call)["content"] == "5"


@pytest.fixture(scope="module")
def harmony(start):
    return start("gptoss")


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (f"{ANALYSIS}Hm.{NEXT}{FINAL}Five<|return|>", "<think>Hm.</think>Five"),
        (f"{FINAL}Five", "Five"),
        (f"{ANALYSIS}Hm.{NEXT}<|channel|>fin", "<think>Hm.</think>"),
        (f"{ANALYSIS}Hm.{NEXT}", "<think>Hm.</think>"),
        ("No channel<|return|>", "No channel"),
    ],
)
def test_harmony_reaches_rewards_with_think_tags(harmony, written, text):
    assert harmony.files._decode_turn(harmony.files.encode(written)) == text


def test_a_channel_that_is_only_spelt_out_begins_no_message(harmony):
    files = harmony.files
    spelt = [token for letter in NEXT + FINAL for token in files.encode(letter)]
    assert files._decode_turn([*files.encode(ANALYSIS), *spelt]) == f"<think>{NEXT}{FINAL}"


@pytest.mark.parametrize(
    ("written", "events"),
    [
        (' to=functions.add<|channel|>commentary json<|message|>{"a": 2, "b": 3}', ("tool_calls",)),
        (TO_ADD + '{"a": 2, "b"', ("tool_calls", "malformed_calls")),
        ('<|channel|>analysis to=python<|message|>{"a": 2}', ("tool_calls", "malformed_calls")),
        (FINAL + '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>', ()),
    ],
)
def test_only_a_message_to_a_tool_is_a_call_in_harmony(harmony, written, events):
    harmony.begin()
    harmony.say(written)
    assert harmony.sample.dialogue.events == events


@given(
    st.lists(st.sampled_from(["</tool_call>", "<tool_call>", "</think>", '"', "\\", "<", "é", " ", "}"])).map("".join)
)
def test_any_text_in_a_harmony_calls_arguments_arrives(harmony, text):
    written = harmony.files.encode(TO_ADD + json.dumps({"a": text}, ensure_ascii=False))
    _, (call,) = harmony.dialogues.calls.read(harmony.files._decode_turn(written, special_tokens=True))
    assert call["function"]["arguments"] == {"a": text}
