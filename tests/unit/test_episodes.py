"""Episodes without an engine: the test writes the model's turns. The chat templates are those that TRL ships."""

import json
import threading
from importlib.resources import files as package_files

import numpy as np
import pytest
from example_environments import add, unruly
from hypothesis import given
from hypothesis import strategies as st
from launching import ROOT, SUPPORT
from playing import Play
from tiny import make_tokenizer, write_jsonl
from transformers import AutoConfig

import train_grpo

EXAMPLES = SUPPORT / "example_environments.py"
ADD, CHAT = f"environment.tools={EXAMPLES}:add", f"environment.name={EXAMPLES}:Chat"
CHATML, LLAMA = ["<|im_end|>"], ["<|eot_id|>", "<|eom_id|>"]
ARGUMENTS = json.dumps({"a": 2, "b": 3})
HERMES = f'<tool_call>\n{{"name": "add", "arguments": {ARGUMENTS}}}\n</tool_call>'
PARAMETERS = "<parameter=a>\n2\n</parameter>\n<parameter=b>\n3\n</parameter>"
XML = f"<tool_call>\n<function=add>\n{PARAMETERS}\n</function>\n</tool_call>"
GLM = (
    "<tool_call>add<arg_key>a</arg_key><arg_value>2</arg_value><arg_key>b</arg_key><arg_value>3</arg_value></tool_call>"
)
# For each template: the tokens that end a turn, and how its model calls add(2, 3).
FAMILIES = {
    "qwen2_5": (CHATML, HERMES),
    "qwen3_instruct_2507": (CHATML, HERMES),
    "qwen3": (CHATML, HERMES),
    "qwen3_coder": (CHATML, XML),
    "llama3_1": (LLAMA, f'{{"name": "add", "parameters": {ARGUMENTS}}}'),
    "glm4_7": (["<|observation|>", "<|user|>"], f"</think>{GLM}"),
    "smollm2": (CHATML, None),
    "gemma3": (["<end_of_turn>"], None),
    "phi4": (CHATML, None),
}
TAGS = ["<|im_start|>", "<|python_tag|>", "<tool_call>", "</tool_call>"]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A function from a template's name and overrides to an episode."""

    def make(family, *overrides):
        folder, ends = tmp_path_factory.mktemp(family), FAMILIES[family][0]
        tokenizer = make_tokenizer((package_files("trl") / f"chat_templates/{family}.jinja").read_text())
        tokenizer.add_tokens(ends + TAGS, special_tokens=True)
        tokenizer.save_pretrained(folder)
        AutoConfig.for_model("llama", eos_token_id=tokenizer.convert_tokens_to_ids(ends)).save_pretrained(folder)
        return Play(train_grpo.load_config(None, [f"model.name={folder}", "data.train=unused", *overrides]), ends[0])

    return make


@pytest.mark.parametrize("family", FAMILIES)
def test_a_dialogue_reads_as_the_template_writes_it(start, family):
    play = start(family, CHAT)
    opening, end = ("</think>", "<|user|>") if family == "glm4_7" else ("", None)
    heard = play.say(f"{opening}Five", end)
    expected = play.rendered({"role": "assistant", "content": "Five"}, heard)
    assert heard["role"] == "user" and play.text.replace("<think></think>", "</think>") == expected


@pytest.mark.parametrize("family", [name for name, (_, call) in FAMILIES.items() if call])
def test_a_call_is_read_and_answered_as_the_template_writes_it(start, family):
    play = start(family, ADD)
    assert play.say(FAMILIES[family][1])["content"] == "5"
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
    turns = {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "5"}
    expected = play.rendered(*turns, tools=[add])
    assert play.text.replace("<think></think>", "</think>") == expected.replace("<think></think>", "</think>")
    assert play.say("It is 5.")["content"] == "It is 5."
    assert (play.sample.finish_reason, play.sample.dialogue.events) == ("stop", ("tool_calls",))


def test_a_thought_stays_although_the_template_would_drop_it(start):
    play, turn = start("qwen3", CHAT), "<think>\nLet me see.\n</think>\n\nFive"
    heard = play.say(turn)
    assert "Let me see" not in play.rendered({"role": "assistant", "content": turn}, heard)
    assert play.text.endswith(
        f"{turn}<|im_end|>\n<|im_start|>user\n{heard['content']}<|im_end|>\n<|im_start|>assistant\n"
    )


def test_two_calls_get_two_results_and_one_in_a_thought_gets_none(start):
    play = start("qwen3", ADD)
    play.say(f"<think>{HERMES.replace('2', '7')}</think>{HERMES}\n{HERMES.replace('3', '40')}")
    assert [message["content"] for message in play.sample.dialogue.messages[1:]] == ["5", "42"]
    assert "<tool_response>\n5\n</tool_response>\n<tool_response>\n42\n</tool_response><|im_end|>" in play.text


@pytest.mark.parametrize(
    ("written", "event", "words"),
    [
        (HERMES.replace(":", "", 1), "malformed_calls", "is malformed"),
        (HERMES[:30], "malformed_calls", "is malformed"),
        (HERMES.replace(ARGUMENTS, "[2, 3]"), "malformed_calls", "is malformed"),
        (HERMES.replace("2", "[" * 99 + "]" * 99), "malformed_calls", "is malformed"),
        (HERMES.replace("add", "__init__"), "malformed_calls", "There is no tool '__init__'"),
        (HERMES.replace('"b"', '"c"'), "tool_errors", "unexpected keyword argument 'c'"),
        (HERMES.replace("2", "null"), "tool_errors", "unsupported operand"),
    ],
)
def test_a_bad_call_becomes_an_observation(start, written, event, words):
    play = start("qwen2_5", ADD)
    assert words in play.say(written)["content"]
    assert (play.sample.finish_reason, play.sample.dialogue.events) == ("", ("tool_calls", event))


def test_whatever_the_model_writes_only_its_own_tokens_are_chosen(start):
    play = start("qwen2_5", ADD, CHAT, "generation.max_new_tokens=5000")
    pieces = st.sampled_from([HERMES, *TAGS, "</think>", '{"name": "add"', "}", '"\\ud800"']) | st.text(max_size=8)

    @given(st.lists(st.lists(pieces, max_size=4).map("".join), min_size=1, max_size=2))
    def check(turns):
        play.begin()
        for turn in turns:
            play.say(turn)
        sample = play.sample
        assert sample.finish_reason == "" and play.text.endswith("<|im_start|>assistant\n")
        assert sample.token_ids[sample.chosen].tolist() == [
            t for turn in turns for t in play.files.encode(turn + play.end)
        ]

    check()


def test_a_method_of_the_environment_is_a_tool_with_the_episodes_state(start):
    play = start("qwen2_5", f"environment.name={EXAMPLES}:Tally", "environment.tools=[increase]")
    assert play.files.tool_schemas[0]["function"]["parameters"]["required"] == ["by"]
    call = '<tool_call>{"name": "increase", "arguments": {"by": 4}}</tool_call>'
    assert [play.say(call)["content"] for _ in range(2)] == ["4", "8"]
    play.say("Done")
    assert (play.sample.finish_reason, play.sample.dialogue.reward) == ("stop", 8)
    play.begin()
    assert play.say(call)["content"] == "4"


def test_an_episode_keeps_its_thread_and_only_the_text_of_its_messages(start, tmp_path):
    play = start("smollm2", f"environment={EXAMPLES}:Database", f"environment.kwargs.closed={tmp_path / 'log'}")
    for length in range(1, 6):
        assert play.say("x" * length) == {"role": "user", "content": str(length)}
    assert "[user] 5" in train_grpo.transcript(play.sample)


def test_an_episode_that_carry_over_gives_up_is_closed(start, tmp_path):
    play = start("smollm2", f"environment={EXAMPLES}:Database", f"environment.kwargs.closed={tmp_path / 'log'}")
    carry = train_grpo.CarryOver(play.config, [], None)
    for draw in range(3):
        play.begin(draw)
        play.say("One")
        carry.working[draw] = [play.sample]
    carry.settle(range(2))
    play.dialogues.pool.shutdown()
    assert (tmp_path / "log").read_text() == "closed\n" and play.sample.episode.environment is None


@pytest.mark.parametrize(
    ("how", "words"), [("exit", "SystemExit"), ("block", "took too long"), ("wait", "TimeoutError")]
)
def test_an_unruly_async_tool_spoils_neither_later_calls_nor_rewards(start, how, words):
    play = start("qwen2_5", f"environment.tools={EXAMPLES}:unruly", "environment.timeout=2")
    call = '<tool_call>{"name": "unruly", "arguments": {"how": "%s"}}</tool_call>'
    assert words in play.say(call % how)["content"]
    assert play.say(call % "well")["content"] == "fine"
    assert train_grpo.call_in_thread(lambda: unruly("well"), 60) == "fine"


def test_a_call_given_up_on_a_blocked_loop_never_begins_and_that_loop_ends(start):
    dialogues = start("qwen2_5", ADD, "environment.timeout=0.2").dialogues
    episode, blocked, release, begun = train_grpo.Episode(dialogues, None), dialogues.loop, threading.Event(), []

    async def side_effect():
        begun.append(True)

    blocked.call_soon_threadsafe(lambda: begun.append(threading.current_thread()) or release.wait())
    with pytest.raises(TimeoutError):
        episode.call(side_effect)
    release.set()
    begun[0].join(60)
    assert blocked.is_closed() and len(begun) == 1


def test_after_a_time_out_the_messages_other_calls_are_not_run(start):
    play = start("qwen2_5", f"environment.tools={EXAMPLES}:bad", "environment.timeout=1")
    assert "An earlier call" in play.say(HERMES.replace("add", "bad").replace("2", "1") * 3)["content"]
    assert play.sample.dialogue.events == ("tool_calls", "tool_timeouts") and len(play.sample.dialogue.messages) == 4


@pytest.mark.parametrize("mangle", [lambda call: f"{call}; {call}", lambda call: call[:-4]])
def test_a_call_that_llama_cannot_make_is_malformed(start, mangle):
    play = start("llama3_1", ADD)
    assert "is malformed" in play.say(mangle(FAMILIES["llama3_1"][1]))["content"]
    assert (play.sample.finish_reason, play.sample.dialogue.events) == ("", ("tool_calls", "malformed_calls"))


@pytest.mark.parametrize(("family", "text"), [("qwen3", f"<think>Maybe {HERMES} but"), ("glm4_7", f"Maybe {GLM} but")])
def test_a_call_in_an_unfinished_thought_is_not_run(start, family, text):
    play = start(family, ADD)
    assert play.say(text, end="")["role"] == "assistant" and "tool_calls" not in play.sample.dialogue.events


def test_rewards_never_see_an_episode_that_failed(start):
    play, group = start("smollm2", f"environment={EXAMPLES}:Faulty", "environment.max_turns=1"), []
    for answer in (0, 1):
        play.begin(answer=answer)
        play.say("One")
        group.append(play.sample)
    scorer = train_grpo.Scorer(play.config.rewards)
    scorer.rewards[0].function = lambda environment_reward: [reward + 5 for reward in environment_reward]
    for samples in (group, group[:1]):
        scorer.submit(samples, None)
    scorer.finish(group)
    assert [sample.reward for sample in group] == [None, 5]


def test_a_tool_that_has_never_worked_is_reported_with_its_line(start):
    play = start("qwen2_5", ADD)
    play.say(HERMES.replace("2", "null"))
    (warning,) = play.dialogues.check_failures([play.sample])
    assert "'add' has succeeded yet" in warning and f"at {EXAMPLES}:" in warning
    play.say(HERMES + HERMES.replace("2", "null"))
    assert play.dialogues.check_failures([play.sample]) == []


def test_a_tool_that_stops_working_is_reported(start):
    play = start("qwen2_5", ADD)
    play.say(HERMES)
    assert play.dialogues.check_failures([play.sample]) == []
    play.say(HERMES.replace("2", "null"))
    assert "'add' has succeeded in this rollout" in "".join(play.dialogues.check_failures([play.sample]))


def test_an_environment_finds_a_column_in_any_letter_case():
    row = train_grpo.Row({"Secret": 7, "prompt": "?"})
    assert row["secret"] == row.get("SECRET") == row.get("low", 7) == 7 and "secret" in row and "low" not in row
    with pytest.raises(KeyError, match="low is none of the columns Secret, prompt"):
        row["low"]


@pytest.mark.parametrize("own", [None, "{{ messages[0].content }}"])
def test_a_template_file_takes_the_place_of_the_models_own_or_of_none(model, tmp_path, own):
    (tmp_path / "t.jinja").write_text("Q: {{ messages[0].content }}", "utf-8-sig")
    overrides = [f"model.name={model(template=own)}", f"data.chat_template_kwargs.chat_template={tmp_path}/t.jinja"]
    config = train_grpo.load_config(None, [*overrides, "data.train=?"])
    assert train_grpo.ModelFiles(config.model).render("Why?", None, config.data)[0] == "Q: Why?"


def test_the_calculator_is_a_tool(start):
    play = start("qwen2_5", f"environment.tools={ROOT}/configs/tasks/calculator.py:calculate")
    call = '<tool_call>{"name": "calculate", "arguments": {"expression": "%s"}}</tool_call>'
    assert play.say(call % "6 * 7")["content"] == "42"
    assert "Division by zero" in play.say(call % "1 / 0")["content"]


def test_a_sample_that_pauses_after_an_observation_can_be_replayed(start):
    play = start("smollm2", CHAT)
    routed = len(play.sample.token_ids) + len("One")  # the end token has not been read
    play.sample.experts = experts = np.arange(routed * 4).reshape(routed, 2, 2)
    play.say("One")
    pack = train_grpo.Pack.build([[play.sample]], "cpu")
    assert len(pack.experts) == len(pack.token_ids) > routed and pack.experts[:routed].tolist() == experts.tolist()


def test_a_turn_that_is_cut_is_closed_and_answered(start):
    play = start("smollm2", CHAT)
    play.say("Let me th", end="")
    assert "Let me th<|im_end|>\n<|im_start|>user\n" in play.text and play.sample.length == len("Let me th")
    assert play.sample.dialogue.events == ("cut_turns",)


@pytest.mark.parametrize(
    ("limit", "reason"), [("environment.max_turns=2", "turns"), ("generation.max_new_tokens=50", "length")]
)
def test_a_limit_ends_the_episode_on_the_models_token(start, limit, reason):
    play = start("smollm2", CHAT, limit, "environment.unfinished_reward=-2")
    play.say("One")
    play.say("Two")
    sample = play.sample
    assert (sample.finish_reason, sample.dialogue.reward, sample.dialogue.turns) == (reason, -2, 2)
    assert play.text.endswith("Two<|im_end|>") and sample.completion_length <= 50


def test_an_environment_that_has_never_worked_ends_the_run_and_one_that_has_does_not(start):
    play = start("smollm2", f"environment.name={EXAMPLES}:Faulty")
    play.say("One")
    failed = play.sample
    with pytest.raises(train_grpo.RewardError, match=r"KeyError\('lost'\) at .*example_environments.py:\d+ on rows"):
        play.dialogues.check_failures([failed])
    play.begin(answer=1)
    play.say("One")
    assert play.dialogues.check_failures([play.sample]) == []
    assert "It failed on 1 of 1 samples, which are left out" in play.dialogues.check_failures([failed])[0]


@pytest.mark.parametrize(
    ("successes", "stops_at"),
    [([20, 0, 0, 0], 3), ([20, 1, 1, 1], 3), ([20, 0, 0, 20, 0, 0, 5, 0, 0], None), ([10] * 9, None)],
)
def test_an_environment_that_dies_ends_the_run_and_one_that_recovers_does_not(start, successes, stops_at):
    play = start("smollm2", f"environment.name={EXAMPLES}:Faulty")
    play.say("One")
    failed = play.sample
    play.begin(answer=1)
    play.say("One")
    stopped_at = None
    for number, count in enumerate(successes):
        try:
            play.dialogues.check_failures([play.sample] * count + [failed] * (20 - count))
        except train_grpo.RewardError as error:
            assert "KeyError('lost')" in str(error) and "3 rollouts in a row" in str(error)
            stopped_at = number
            break
    assert stopped_at == stops_at


def test_an_error_within_a_library_is_traced_to_the_users_line(start):
    play = start("smollm2", f"environment.name={EXAMPLES}:Parsing")
    play.say("One")
    assert "JSONDecodeError" in play.sample.dialogue.error and f"at {EXAMPLES}:" in play.sample.dialogue.error


def test_a_sample_that_is_cut_off_does_not_vouch_for_a_broken_environment(start):
    play = start("smollm2", f"environment.name={EXAMPLES}:Misspelt", "generation.max_new_tokens=20")
    play.say("One")
    failed = play.sample
    play.begin()
    play.say("x" * 20, "")
    assert (failed.finish_reason, play.sample.finish_reason) == ("error", "length")
    with pytest.raises(train_grpo.RewardError, match=r"anwser is none of .* at .*example_environments.py:\d+"):
        play.dialogues.check_failures([failed, play.sample])


@pytest.mark.parametrize(
    ("family", "overrides", "words"),
    [
        ("smollm2", [ADD], "does not show the model its tools"),
        ("qwen2_5", [ADD, "data.use_chat_template=false"], "does not show the model its tools"),
        ("qwen2_5", [ADD, "environment.tool_parser=hermse"], "'hermse' is none of auto, .*hermes"),
        ("qwen3_coder", [ADD, "environment.tool_parser=hermes"], "hermes cannot read a call"),
        ("qwen2_5", [f"environment.tools={EXAMPLES}:tool_use"], "must have type hints"),
        ("qwen2_5", [f"{ADD}, {EXAMPLES}:add"], "two are called 'add'"),
        ("qwen2_5", ["environment.tools=add"], "must look like FILE.py:FUNCTION"),
        ("qwen2_5", [CHAT, "environment.tools=increase"], "has no attribute 'increase'"),
        ("qwen2_5", [f"environment={EXAMPLES}:tool_use"], r"has a method step\(self, message\)"),
        ("qwen2_5", [f"environment={EXAMPLES}:Patient"], r"__init__\(self, row\).*'others'"),
        ("qwen2_5", [CHAT, "data.chat_template_kwargs.chat_template=no.jinja"], "nor a file"),
        ("qwen2_5", [CHAT, "environment.kwargs.lgo=1"], "unexpected keyword argument 'lgo'"),
        ("qwen2_5", [ADD, "rewards=environment"], "needs a class in environment.name"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(start, family, overrides, words):
    with pytest.raises(train_grpo.ConfigError, match=words):
        start(family, *overrides)


def test_rows_that_differ_only_for_the_environment_are_no_duplicates(model, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Guess", "secret": secret} for secret in (1, 2, 1)])
    overrides = [f"model.name={model()}", f"data.train={rows}", "generation.max_new_tokens=9", CHAT]
    config = train_grpo.load_config(None, [*overrides, "data.drop_duplicates=true"])
    inputs = train_grpo.Inputs(config, train_grpo.Layout.of(config.vllm, 1), print, lambda make: make())
    assert [prompt.columns["secret"] for prompt in inputs.prompts] == [1, 2]


def test_the_reward_is_the_environments_unless_others_are_named():
    def rewards(*overrides):
        config = train_grpo.load_config(None, ["model.name=?", "data.train=?", *overrides])
        return [(reward.title, reward.weight) for reward in config.rewards]

    assert rewards(CHAT) == [("environment", 1)]
    assert rewards(ADD) == rewards(CHAT, "rewards=math") == [("math", 1)]
    assert rewards(CHAT, "rewards.0.weight=2") == rewards("rewards.0.weight=2", CHAT) == [("environment", 2)]


SHOP = [f"environment.name={EXAMPLES}:Shop", "environment.tool_schemas=tools", "environment.max_turns=3"]


def schemas(*names, **properties):
    return [train_grpo._tool_schema({"name": name, "parameters": {"properties": properties}}) for name in names]


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("family", [name for name, (_, call) in FAMILIES.items() if call])
def test_a_rows_own_tool_is_called_with_arguments_of_its_schemas_types(start, family):
    play = start(family, *SHOP)
    play.begin(answer=7, tools=(tools := schemas("add", a={"type": "integer"}, b={"type": "integer"})))
    assert play.say(FAMILIES[family][1])["content"] == "add {'a': 2, 'b': 3} for 7"
    expected = play.rendered(*play.sample.dialogue.messages, tools=tools)
    assert play.text.replace("<think></think>", "</think>") == expected.replace("<think></think>", "</think>")

    play.begin(tools=schemas("other"))
    assert "The tools are: other." in play.say(FAMILIES[family][1])["content"]


def test_a_tool_may_give_a_reward_and_end_the_episode(start):
    play = start("qwen2_5", *SHOP, ADD)
    play.begin(tools=schemas("haggle", "pay"))
    assert play.say(hermes("haggle", by=0.25) + HERMES)["content"] == "5"
    play.say(hermes("pay") + hermes("haggle", by=100))
    assert (play.sample.finish_reason, play.sample.dialogue.reward) == ("stop", 1.25)

    play.begin(tools=schemas("haggle"))
    play.say(hermes("haggle", by="much"))
    assert play.sample.finish_reason == "error" and "with a finite reward" in play.sample.dialogue.error


def test_call_tool_grades_a_call_in_the_last_turn(start):
    play = start("qwen2_5", *SHOP, ADD, "environment.max_turns=1")
    play.begin(tools=schemas("pay"))
    play.say(HERMES + hermes("pay"))
    assert (play.sample.finish_reason, play.sample.dialogue.reward) == ("stop", 1)
    assert play.sample.dialogue.events == ("tool_calls",), "the function is not run"


def test_a_first_system_message_goes_before_the_rows_prompt():
    def chat(system, user):
        return [{"role": "system", "content": system}, {"role": "user", "content": user}]

    assert train_grpo._with_first_messages("Row", chat("Rules", "Go")) == chat("Rules", "Row\n\nGo")
    assert train_grpo._with_first_messages(chat("Own", "Row"), chat("Rules", "")[:1]) == chat("Own\n\nRules", "Row")


def test_the_rewards_of_earlier_turns_are_kept_at_the_token_limit(start):
    play = start("qwen2_5", *SHOP, "generation.max_new_tokens=200", "environment.unfinished_reward=-1")
    play.begin(tools=schemas("haggle"))
    play.say(hermes("haggle", by=0.25))
    play.say("x" * (200 - play.sample.completion_length), end="")
    assert (play.sample.finish_reason, play.sample.dialogue.reward) == ("length", -0.75)


def prompts_of(play, path, rows):
    config = play.config
    source = config.data.train.model_copy(update={"path": str(write_jsonl(path / "rows.jsonl", rows))})
    return train_grpo.load_prompts(source, config.data, play.files, 8, environment=config.environment)[0]


def test_each_rows_prompt_shows_its_tools_in_whichever_form_they_were_saved(start, tmp_path):
    parameters = {"type": "object", "properties": {"by": {"type": "number"}}}
    bare = {"name": "haggle", "description": "Lowers the price.", "parameters": parameters}
    padded = bare | {"parameters": parameters | {"properties": parameters["properties"] | {"other": None}}}
    forms = [[{"type": "function", "function": bare}], [bare], bare, json.dumps([bare]), [padded]]
    forms += [[bare | {"parameters": None, key: parameters}] for key in ("inputSchema", "input_schema")]
    forms += [[bare | {"parameters": json.dumps(parameters)}]]
    play = start("qwen2_5", *SHOP)
    rows = [{"prompt": play.QUESTION["content"], "Tools": form} for form in [*forms, None, "", []]]
    expected = [play.rendered(tools=forms[0])] * len(forms) + [play.rendered()] * 3
    assert [prompt.text for prompt in prompts_of(play, tmp_path, rows)] == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({}, "no column 'tools'"),
        ({"tools": "add, mul"}, "must be JSON"),
        ({"tools": [{"description": "?"}]}, "needs a name"),
        ({"tools": [{"name": "add"}]}, "2 tools are called 'add'"),
        ({"tools": [{"name": "a", "parameters": [1]}]}, "must be a JSON schema"),
    ],
)
def test_a_row_with_unusable_tools_is_named(start, tmp_path, row, message):
    with pytest.raises(train_grpo.ConfigError, match=f"row 1: .*{message}"):
        prompts_of(start("qwen2_5", *SHOP, ADD), tmp_path, [{"prompt": "?"} | row])


def test_a_function_gives_each_row_its_tools(start, tmp_path):
    play = start("qwen2_5", *SHOP, f"environment.tool_schemas={EXAMPLES}:shops_tools", "environment.kwargs.extra=pay")
    prompts = prompts_of(play, tmp_path, [{"prompt": "?", "name": name} for name in "ab"])
    assert [prompt.tool_schemas for prompt in prompts] == [schemas("a", "pay"), schemas("b", "pay")]


@pytest.mark.parametrize(
    ("row", "content"),
    [
        ({}, "Say 1."),
        ({"prompt": "Listen."}, "Listen.\n\nSay 1."),
        ({"prompt": [{"role": "user", "content": "Listen."}]}, [{"role": "user", "content": "Listen.\n\nSay 1."}]),
    ],
)
def test_the_first_message_joins_the_rows_prompt_if_it_has_one(start, tmp_path, row, content):
    play = start("gemma3", f"environment={{name: '{EXAMPLES}:Quiz', start: reset, max_observation_tokens: 9}}")
    play.config.data.train.system_prompt = "Obey."
    (prompt,) = prompts_of(play, tmp_path, [row | {"answer": 1}])
    prompt.origin = "train"
    sample = train_grpo.Sample.start(prompt, 0, 0)
    play.dialogues.ask(sample, 8)
    sample.episode.reply.result().apply(sample, 0)
    chat = [{"role": "user", "content": content}] if isinstance(content, str) else content
    expected = play.files.tokenizer.apply_chat_template(
        [{"role": "system", "content": "Obey."}, *chat], add_generation_prompt=True, return_dict=False
    )
    assert (sample.prompt.content, sample.token_ids.tolist(), sample.length) == (content, expected, 0)


def test_a_reset_is_not_called_unless_the_config_names_it(start):
    play = start("qwen2_5", f"environment={EXAMPLES}:Quiz")
    play.begin(answer=6)  # for which it would raise
    play.say("Six")
    assert not play.sample.dialogue.error and play.sample.prompt.content == [play.QUESTION]


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("qwen2_5", [CHAT, "environment.start=reset"], "reset.self., for environment.start"),
        ("qwen2_5", [CHAT, "environment.tool_schemas=tools"], "call_tool.self, name, arguments."),
        ("qwen2_5", ["environment.start=reset"], "need a class"),
        ("smollm2", SHOP, "does not show the model its tools"),
    ],
)
def test_a_first_message_or_schemas_that_cannot_work_are_refused_at_the_start(start, family, overrides, message):
    with pytest.raises(train_grpo.ConfigError, match=message):
        start(family, *overrides)
