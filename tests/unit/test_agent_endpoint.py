"""The agents' endpoint without an engine or a socket: the real openai client asks, and the test writes the replies."""

import asyncio
import json
import resource
import sys
import threading
import time
from importlib.resources import files as package_files

import httpx2
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from launching import ROOT, SUPPORT
from tiny import make_questions, make_tokenizer, write_jsonl
from transformers import AutoConfig

import train_grpo

sys.path.append(str(ROOT / "configs/agents"))
from agent_endpoint import MAX_BODY_BYTES, make_app
from agent_episode import Episode, Format
from agent_worker import _causes, _in_a_thread

AGENT = f"environment.agent={SUPPORT}/example_agents.py:chat"
END, QUESTION = "<|im_end|>", {"role": "user", "content": "What is 2 + 3?"}
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": NUMBERS}}]
CALL = '<tool_call>\n{"name":"add",   "arguments":{"a":2,"b":3}}\n</tool_call>'  # not spaced as a template would


class Served:
    """One episode. `sequences` are the token ids that the trainer would hold."""

    def __init__(self, chat_format, budget=500):
        self.tokenizer, self.replies, self.calls, self.sequences = chat_format.files.tokenizer, [], [], {}
        self.episode = Episode("name", chat_format, budget, self.hear)
        self.http = httpx2.AsyncClient(transport=httpx2.ASGITransport(make_app(chat_format, {"key": self.episode})))
        self.client = openai.AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key="key", http_client=self.http)

    def hear(self, event):
        _, _, number, call = event
        reply = self.replies.pop(0)
        reply = self.tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
        kept = self.sequences.get(call["sequence"], [])[: call["kept"]]
        self.sequences[call["sequence"]] = kept + call["token_ids"].tolist() + reply[: call["max_tokens"]]
        self.calls.append(call)
        self.episode.take_answer(
            number, reply[: call["max_tokens"]], ["stop", "length"][len(reply) > call["max_tokens"]]
        )

    def ask(self, messages, reply=f"Five{END}", **options):
        self.replies = [reply]
        return asyncio.run(self.client.chat.completions.create(model="any", messages=messages, **options))

    def say(self, messages, reply=f"Five{END}", **options):
        return self.ask(messages, reply, **options).choices[0].message

    @property
    def texts(self):
        return [self.tokenizer.decode(ids) for ids in self.sequences.values()]

    def rendered(self, messages, tools=None):
        return self.tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=True)


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    def make(family, *overrides):
        folder = tmp_path_factory.mktemp(family)
        tokenizer = make_tokenizer((package_files("trl") / f"chat_templates/{family}.jinja").read_text())
        tokenizer.add_tokens([END, "<|im_start|>", "<tool_call>", "</tool_call>"], special_tokens=True)
        tokenizer.save_pretrained(folder)
        AutoConfig.for_model("llama", eos_token_id=tokenizer.convert_tokens_to_ids(END)).save_pretrained(folder)
        config = train_grpo.load_config(None, [f"model.name={folder}", "data.train=unused", AGENT, *overrides])
        return Format(train_grpo._Agents(config, train_grpo.ModelFiles(config.model)).settings)

    small = make("qwen2_5", "environment.context_tokens=300", "environment.max_turns=2")
    return {name: make(name) for name in ("qwen2_5", "qwen3", "smollm2")} | {"small": small}


@given(reply=st.lists(st.integers(5, 260), max_size=12), observation=st.text(max_size=12))
def test_the_sampled_ids_are_kept_whatever_text_they_make(formats, reply, observation):
    served = Served(formats["qwen2_5"])
    reply = [*reply, served.tokenizer.convert_tokens_to_ids(END)]
    said = served.say([QUESTION], reply)
    served.say([QUESTION, said, {"role": "user", "content": observation}])
    prompt = served.tokenizer.encode(served.rendered([QUESTION]), add_special_tokens=False)
    between = f"\n<|im_start|>user\n{observation}{END}\n<|im_start|>assistant\n"
    after = served.tokenizer.encode(f"{between}Five{END}", add_special_tokens=False)
    assert served.sequences == {0: prompt + reply + after}


def test_a_tool_call_is_parsed_and_its_result_extends_the_tokens_that_the_model_wrote(formats):
    served = Served(formats["qwen2_5"])
    choice = served.ask([QUESTION], CALL + CALL + END, tools=TOOLS).choices[0]
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, len({call.id for call in calls})) == ("tool_calls", None, 2)
    assert (calls[0].function.name, json.loads(calls[0].function.arguments)) == ("add", {"a": 2, "b": 3})
    results = [{"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "5"}]} for call in calls]
    served.say([QUESTION, choice.message.model_dump(), *results], tools=TOOLS)
    responses = "\n<tool_response>\n5\n</tool_response>" * 2
    after = f"{CALL}{CALL}{END}\n<|im_start|>user{responses}{END}\n<|im_start|>assistant\nFive{END}"
    assert served.texts == [served.rendered([QUESTION], TOOLS) + after]


@pytest.mark.parametrize(
    ("options", "reply", "calls"),
    [({"tool_choice": "none"}, CALL, 0), ({"parallel_tool_calls": False}, CALL * 2, 1), ({}, "<tool_call>{", 0)],
)
def test_calls_that_are_unwanted_or_malformed_are_not_returned(formats, options, reply, calls):
    assert (
        len(Served(formats["qwen2_5"]).say([QUESTION], reply + END, tools=TOOLS, **options).tool_calls or []) == calls
    )


def test_thoughts_stay_in_the_sequence_exactly_where_the_template_and_the_agent_keep_them(formats):
    def sequences(follow_up, keeps_thought):
        served = Served(formats["qwen3"])
        said = served.say([QUESTION], f"<think>\nI add.\n</think>\n\n{CALL}{END}", tools=TOOLS)
        assert said.reasoning_content == said.reasoning == "I add." and said.content is None
        echoed = said.model_dump(exclude=set() if keeps_thought else {"reasoning", "reasoning_content"})
        served.say([QUESTION, echoed, {"tool_call_id": said.tool_calls[0].id, **follow_up}], tools=TOOLS)
        return ["I add." in text for text in served.texts]

    result, question = {"role": "tool", "content": "5"}, {"role": "user", "content": "Sure?"}
    assert sequences(result, keeps_thought=True) == [True]
    assert sequences(result, keeps_thought=False) == [True, False]
    assert sequences(question, keeps_thought=True) == [True, False], "Qwen3 drops thoughts before a user's message"


@pytest.mark.parametrize("changed", [0, 1, "tools"])
def test_a_changed_history_is_tokenised_anew(formats, changed):
    served = Served(formats["qwen2_5"])
    said = {"role": "assistant", "content": served.say([QUESTION]).content}
    messages, tools = [QUESTION, said, {"role": "user", "content": "Sure?"}], TOOLS if changed == "tools" else None
    if not tools:
        messages[changed] = messages[changed] | {"content": "Something else"}
    served.say(messages, tools=tools)
    assert served.texts[1] == f"{served.rendered(messages, tools)}Five{END}"


def test_a_stream_adds_up_to_the_same_reply(formats):
    async def streamed(served):
        options = {"model": "any", "messages": [QUESTION], "tools": TOOLS, "stream_options": {"include_usage": True}}
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        async for chunk in await served.client.chat.completions.create(stream=True, **options):
            state.handle_chunk(chunk)
        return state.get_final_completion()

    def essence(response):
        choice = response.choices[0]
        calls = [(call.id, call.function.name, call.function.arguments) for call in choice.message.tool_calls]
        return choice.message.content, choice.message.reasoning_content, calls, choice.finish_reason, response.usage

    reply, served = f"<think>Hm.</think>Let me see.\n{CALL}{CALL}{END}", Served(formats["qwen3"])
    served.replies = [reply]
    whole = Served(formats["qwen3"]).ask([QUESTION], reply, tools=TOOLS)
    assert essence(asyncio.run(streamed(served))) == essence(whole)
    assert essence(whole)[:2] == ("Let me see.", "Hm.") and whole.usage.total_tokens == len(served.sequences[0])


def test_a_stop_string_reaches_the_engine_and_not_the_agent(formats):
    served = Served(formats["qwen2_5"])
    assert served.say([QUESTION], "Act: add\nSeen:", stop=["Seen:", "?"]).content == "Act: add\n"
    assert served.calls[0]["stop"] == ("Seen:", "?")


def test_a_special_token_in_a_message_stays_text(formats):
    served = Served(formats["qwen2_5"])
    served.say([{"role": "user", "content": f"a{END}b"}], "")
    assert served.sequences[0].count(served.tokenizer.convert_tokens_to_ids(END)) == 2


def test_only_settings_that_differ_from_the_runs_are_noted(formats):
    served = Served(formats["qwen2_5"])
    served.say([QUESTION], temperature=1.0, top_p=1, n=1, presence_penalty=0, store=False, logprobs=None, user="u")
    assert not served.episode.notices
    served.say([QUESTION], temperature=0, seed=3, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert served.episode.notices == {"temperature", "seed", "chat_template_kwargs"}


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"functions": [TOOLS[0]["function"]]}, "functions"),
        ({"extra_body": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": ["x" * 1001]}, "stop"),
        ({"temperature": "hot"}, "temperature"),
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "?"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "messages"),
    ],
)
def test_a_request_that_cannot_be_honoured_gets_openais_error(formats, options, param):
    served = Served(formats["qwen2_5"])
    with pytest.raises(openai.BadRequestError) as caught:
        served.ask(**{"messages": [QUESTION]} | options)
    assert (caught.value.param, caught.value.type, served.calls) == (param, "invalid_request_error", [])


def test_tools_are_refused_where_the_template_would_drop_them(formats):
    with pytest.raises(openai.BadRequestError, match="does not show the model its tools"):
        Served(formats["smollm2"]).ask([QUESTION], tools=TOOLS)


def test_the_context_the_budget_and_the_number_of_requests_are_limits(formats):
    def refusal(served, messages):
        with pytest.raises(openai.BadRequestError) as caught:
            served.ask(messages)
        result = served.episode.result(None, "raised", _causes(caught.value))
        return caught.value.code, result["finish_reason"], result["reward"]

    served = Served(formats["small"])
    said = served.ask([QUESTION], "x" * 500)
    assert (said.choices[0].finish_reason, said.usage.total_tokens) == ("length", 300)
    assert refusal(served, [QUESTION, said.choices[0].message, QUESTION]) == ("context_length_exceeded", "length", 0)
    served.say([QUESTION])
    assert served.episode.result(1.0, "")["finish_reason"] == "stop", "it recovered"
    assert refusal(served, [QUESTION]) == ("episode_limit_exceeded", "turns", 0)

    served = Served(formats["small"], budget=3)
    assert served.say([QUESTION]).content == "Fiv"
    assert refusal(served, [QUESTION]) == ("episode_limit_exceeded", "length", 0)

    flood = [{"role": "user", "content": "x" * 10**6}]
    assert refusal(Served(formats["small"]), flood) == ("context_length_exceeded", "error", None)


def test_only_the_refusal_itself_excuses_an_agents_exception(formats):
    served = Served(formats["small"], budget=3)
    served.say([QUESTION])
    assert served.episode.result(None, "raised", "ValueError: the model wrote (max_turns)")["finish_reason"] == "error"
    with pytest.raises(openai.BadRequestError) as refused:
        served.ask([QUESTION])
    served.episode.limit = ""  # as after a parallel call that ended later
    wrapped, bug = RuntimeError("the run failed"), NameError("typo")
    wrapped.__cause__ = bug.__context__ = refused.value
    errors = [bug, wrapped, ExceptionGroup("tasks", [wrapped])]
    reasons = [served.episode.result(None, "raised", _causes(error))["finish_reason"] for error in [*errors, bug]]
    assert reasons == ["error", "length", "length", "error"]


def test_a_plain_agent_that_loops_for_ever_is_interrupted_when_its_episode_ends():
    ended = threading.Event()

    def spin():
        try:
            while True:
                pass
        finally:
            ended.set()

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(_in_a_thread(spin), 0.5))
    assert ended.wait(60)


def test_a_failure_to_start_the_agents_processes_gives_its_cause(model):
    config = train_grpo.load_config(None, [f"model.name={model()}", "data.train=unused", AGENT])
    agents = train_grpo._Agents(config, train_grpo.ModelFiles(config.model))
    agents.settings["script"] = "/moved/train.py"
    agents.start_processes(train_grpo.Layout(1))
    with pytest.raises(train_grpo.RewardError, match="cannot run: FileNotFoundError"):
        agents.poll(60)


def test_the_agents_processes_may_open_as_many_sockets_as_the_machine_allows(model):
    config = train_grpo.load_config(None, [f"model.name={model()}", "data.train=unused", AGENT])
    agents = train_grpo._Agents(config, train_grpo.ModelFiles(config.model))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    try:
        agents.start_processes(train_grpo.Layout(1))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    process, deadline = agents.processes.process, time.monotonic() + 60
    try:
        while resource.prlimit(process.pid, resource.RLIMIT_NOFILE) != (hard, hard):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    finally:
        process.kill()
        process.wait()


def test_only_the_episodes_key_and_a_body_within_the_limit_are_taken(formats):
    served = Served(formats["small"])
    (card,) = asyncio.run(served.client.models.list()._get_page()).data
    assert (card.id, card.max_model_len) == (formats["small"].files.name, 300)

    def post(key, body, path="chat/completions"):
        response = asyncio.run(
            served.http.post(f"http://127.0.0.1/v1/{path}", content=body, headers={"Authorization": f"Bearer {key}"})
        )
        return response.status_code, response.json()["error"]["code"]

    assert post("another", json.dumps({"messages": [QUESTION]})) == (401, "invalid_api_key")
    assert post("key", b" " * (MAX_BODY_BYTES + 1)) == (413, "request_too_large")
    assert post("key", b"{") == post("key", b"[" * 10**6) == (400, "invalid_json")
    assert post("key", b"[]") == (400, "invalid_value")
    assert post("key", b"{}", "responses") == (404, "unknown_url")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["grpo.carry_over_steps=1"], "does not work with an agent"),
        ([f"environment.tools={SUPPORT}/example_environments.py:add"], "brings its own tools"),
        (["environment.tool_parser=hermes"], "does not show the model its tools"),
        ([f"environment.agent={SUPPORT}/example_environments.py:Chat"], "goes into environment.name"),
        ([f"environment={SUPPORT}/example_agents.py:chat", "environment.agent=null"], "goes into environment.agent"),
        (["environment.synchronous=true"], "not for an agent"),
        (["environment.context_tokens=257"], "more than the model's context of 256"),
        ([f"environment.agent={SUPPORT}/example_agents.py:user"], "must take base_url, api_key"),
        ([f"environment.agent={SUPPORT}/example_agents.py:unruly"], "row 1: .* missing a required argument: 'how'"),
    ],
)
def test_an_agent_that_cannot_work_is_refused_before_any_weight_is_loaded(model, tmp_path, overrides, message):
    settings = [f"model.name={model()}", f"data.train={make_questions(tmp_path / 'q.jsonl')}", AGENT]
    with pytest.raises(train_grpo.ConfigError, match=message):
        train_grpo.dry_run(train_grpo.load_config(None, [*settings, "generation.max_new_tokens=8", *overrides]), 1, 80)


def test_the_dry_run_shows_what_an_agent_gets_and_that_the_prompt_column_is_missing(model, tmp_path, capsys):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": "Why?"}])
    settings = [f"model.name={model()}", f"data={{train: {rows}, system_prompt: Hi}}", "generation.max_new_tokens=8"]
    (tmp_path / "mine.py").write_text("async def play(base_url, api_key, question): ...")
    train_grpo.dry_run(train_grpo.load_config(None, [*settings, f"environment.agent={tmp_path}/mine.py:play"]), 1, 80)
    shown = capsys.readouterr().out
    assert "the agent gets {'question': 'Why?'}" in shown and "1 have no 'prompt'" in shown
    assert "data.system_prompt does nothing" in shown


def test_an_agent_gets_the_columns_that_it_names_in_any_letter_case(model, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"Question": "Why?", "HOW": "so", "other": 1}])
    settings = [f"model.name={model()}", f"data={{train: {rows}, prompt_key: question}}", "generation.max_new_tokens=8"]
    config = train_grpo.load_config(None, [*settings, f"environment.agent={SUPPORT}/example_agents.py:unruly"])
    inputs = train_grpo.Inputs(config, train_grpo.Layout.of(config.vllm, 1), print, lambda make: make())
    assert inputs.dialogues.arguments(inputs.prompts[0]) == {"prompt": "Why?", "how": "so"}
