"""The four bridges' recipes against the real packages. launch/bridges.sh installs openenv and verifiers.

The tests write the model's turns, but for the last one, which trains.
"""

import builtins
import json
import os
import socket
import sys
import time
from contextlib import closing, contextmanager, suppress
from importlib.resources import files as package_files
from unittest.mock import patch

import psutil
import pytest
import yaml
from launching import ROOT, SCRIPT, SUPPORT, Job, execute, free_port, torchrun
from playing import Play
from tiny import make_model, make_tokenizer, read_jsonl, write_jsonl
from tool_model import TEMPLATE
from transformers import AutoConfig

import train_grpo

TASKS, EXAMPLES, END = ROOT / "configs/tasks", SUPPORT / "bridged", "<|im_end|>"
VERIFIERS = ROOT / ".venv-verifiers/bin/python"
OPENENV_TOOLS = f"environment.tool_schemas={TASKS}/openenv_bridge.py:list_tools"


def _call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@contextmanager
def _serving(python, script):
    assert os.path.exists(python), "Run launch/bridges.sh"
    port, deadline = free_port(), time.monotonic() + 300
    with Job(python, script, port, env={"PYTHONPATH": str(TASKS), "GRADIO_ANALYTICS_ENABLED": "False"}) as job:
        while True:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            assert job.process.poll() is None and time.monotonic() < deadline, job.output
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}", job


@pytest.fixture
def dead_url():
    """Of a port that is ours, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = make_tokenizer((package_files("trl") / "chat_templates/qwen2_5.jinja").read_text())
    tokenizer.add_tokens([END, "<|im_start|>", "<tool_call>", "</tool_call>"], special_tokens=True)
    return tokenizer


@pytest.fixture(scope="module")
def recipe(tokenizer, tmp_path_factory):
    """A function from a recipe's name and overrides to its inputs. A token is a byte here, so the limits are wider."""
    folder = tmp_path_factory.mktemp("qwen")
    tokenizer.save_pretrained(folder)
    end = tokenizer.convert_tokens_to_ids(END)
    AutoConfig.for_model("llama", eos_token_id=end, max_position_embeddings=8192).save_pretrained(folder)

    def load(name, *overrides):
        common = [f"model.name={folder}", "data.validation=null", "data.train.limit=4", "generation.max_new_tokens=999"]
        config = train_grpo.load_config(ROOT / f"configs/{name}.yaml", [*common, *overrides])
        return train_grpo.Inputs(config, train_grpo.Layout(1), print, lambda make: make())

    return load


class _Episode(Play):
    def __init__(self, inputs, row=0):
        self.config, self.end, self.files, self.dialogues = inputs.config, END, inputs.files, inputs.dialogues
        self.sample = train_grpo.Sample.start(inputs.prompts[row], 0, 0)
        if self.config.environment.start:
            self.dialogues.ask(self.sample, self.config.generation.max_new_tokens)
            self.sample.episode.reply.result().apply(self.sample, 0)

    def hear(self, text):
        return self.say(text)["content"]

    @property
    def ending(self):
        return self.sample.finish_reason, self.sample.dialogue.reward


def _rewards(inputs, samples):
    inputs.scorer.submit(samples, None)
    inputs.scorer.finish(samples)
    assert inputs.scorer.check_failures(samples) == []
    return [sample.outcome.reward for sample in samples]


def _game(seed):
    return train_grpo.load_function(f"{TASKS}/guess.py:make_game")(0, seed)


# ---- MCP


@pytest.fixture(scope="module")
def mcp_url():
    with _serving(sys.executable, TASKS / "mcp_calculator_server.py") as (url, _):
        yield f"{url}/mcp"


@pytest.mark.parametrize("transport", ["http", "stdio"])
def test_mcp_tools_are_shown_and_called_and_the_configs_reward_grades(recipe, mcp_url, transport):
    server = mcp_url if transport == "http" else "mcp_calculator_server.py"
    inputs = recipe("mcp", f"environment.kwargs.server={server}")
    before, episode = set(psutil.Process().children()), _Episode(inputs)
    assert '"name": "calculate"' in episode.text and "Calculate an arithmetic expression" in episode.text
    assert episode.sample.prompt.tool_schemas[0]["function"]["parameters"]["required"] == ["expression"]
    assert "error" in episode.hear(_call("calculate", expression="len('abc')"))
    answer = episode.hear(_call("calculate", expression=episode.sample.prompt.content[len("What is ") : -1]))
    assert answer == str(episode.sample.prompt.columns["answer"])
    assert len(set(psutil.Process().children()) - before) == (transport == "stdio")
    episode.say(f"It is {answer}.")
    assert episode.sample.dialogue.events == ("tool_calls", "tool_errors", "tool_calls")
    assert set(psutil.Process().children()) <= before
    assert episode.ending == ("stop", 0) and _rewards(inputs, [episode.sample]) == [1]


def test_mcp_settings_that_are_wrong_are_named(recipe, mcp_url, dead_url):
    for kwargs, message in [
        ({"server": dead_url}, f"The MCP server {dead_url} gave no tools: ConnectError"),
        ({"server": "missing.py"}, "must be a URL, a FILE.py from the working directory, or a command"),
        ({"server": [sys.executable, "-c", ""]}, "gave no tools"),
        ({"server": mcp_url, "only": "add"}, "has no tool 'add'. It has calculate"),
    ]:
        with pytest.raises(train_grpo.ConfigError, match=message):
            recipe("mcp", f"environment.kwargs={json.dumps(kwargs)}")
    with pytest.raises(train_grpo.ConfigError, match="gives no reward"):
        recipe("mcp", "rewards=environment")


def test_mcp_server_that_dies_fails_its_episodes(recipe):
    with _serving(sys.executable, TASKS / "mcp_calculator_server.py") as (url, job):
        inputs = recipe("mcp", f"environment.kwargs.server={url}/mcp", "environment.max_turns=4")
        connected, later = _Episode(inputs), _Episode(inputs)
        assert connected.hear(_call("calculate", expression="2 * 3")) == "6"
        inputs.dialogues.check_failures([])
        job.kill()
    for episode in (connected, later):
        episode.say(_call("calculate", expression="2 * 3"))
        assert episode.ending == ("error", None) and "call to the MCP server failed" in episode.sample.dialogue.error


# ---- OpenEnv


@pytest.fixture(scope="module")
def openenv_url():
    with _serving(ROOT / ".venv-openenv/bin/python", EXAMPLES / "openenv_examples.py") as (url, _):
        yield url


@pytest.fixture
def openenv(recipe, openenv_url):
    def load(path, *overrides):
        url = f"data.train.kwargs.url={openenv_url}{path}"
        return recipe("openenv", url, "environment.max_observation_tokens=999", *overrides)

    return load


def test_openenv_episodes_of_a_row_play_the_same_game_each_on_its_own(openenv):
    inputs = openenv("")
    winner, loser, other = _Episode(inputs), _Episode(inputs), _Episode(inputs, 1)
    game, other_game = (_game(prompt.columns["reset"]["seed"]) for prompt in inputs.prompts[:2])
    assert winner.sample.prompt.content == loser.sample.prompt.content == game["prompt"]
    assert other.sample.prompt.content == other_game["prompt"] and game["secret"] != other_game["secret"]
    assert winner.hear(f"{game['secret'] - 1}") == "Pick a higher number."
    assert [loser.hear("99") for _ in range(4)] == ["Pick a lower number."] * 3 + ["99"]
    winner.say(f"{game['secret']}")
    other.say(f"{other_game['secret']}")
    assert (winner.ending, loser.ending, other.ending) == (("stop", 1), ("turns", 0), ("stop", 1))
    assert _rewards(inputs, [winner.sample, loser.sample]) == [1, 0]


def test_openenv_actions_in_json_are_checked_and_their_rewards_add_up(openenv):
    episode = _Episode(openenv("/walk", "data.train.kwargs.reset={goal: 7}"))
    assert episode.sample.prompt.content.startswith('{"position": 0, "goal": 7}\n\nReply with a JSON object')
    assert episode.hear("Forward!") == "That is not a valid action. Reply with one JSON object."
    assert "not a valid action. steps: Input should be a valid integer" in episode.hear('{"steps": "3 + 4"}')
    assert episode.hear('So:\n```json\n{"steps": 3}\n```') == '{"position": 3, "goal": 7}'
    episode.say('{"steps": 4}')
    assert episode.ending == ("stop", 0.5) and episode.sample.dialogue.turn_rewards == (0, 0, -0.25, 0.75)
    assert "4711" not in episode.text


def test_openenv_server_that_is_full_or_raises_fails_that_episode(openenv):
    inputs = openenv("/walk", "environment.kwargs.observation_field=position")
    first, second = _Episode(inputs), _Episode(inputs)
    assert second.ending == ("error", None) and "Raise its max_concurrent_envs (1)" in second.sample.dialogue.error
    assert first.hear('{"steps": 2}') == "2"
    first.say('{"steps": -1}')
    assert first.ending == ("error", None) and "step failed: no way back" in first.sample.dialogue.error
    third = _Episode(inputs)
    third.say('{"steps": 5}')
    assert third.ending == ("stop", 0.75), "the failed episode has given up its place"


def test_openenv_tools_are_shown_and_called(openenv, openenv_url, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Count to 5."}])
    data = [f"data.train.path={rows}", "data.train.kwargs=null", "environment.start=null"]
    episode = _Episode(openenv("", *data, OPENENV_TOOLS, f"environment.kwargs.url={openenv_url}/counter"))
    assert "Add to the total." in episode.text
    assert episode.sample.prompt.tool_schemas[0]["function"]["parameters"]["required"] == ["amount"]
    assert episode.hear(_call("add", amount=2)) == "Total 2"
    assert "error" in episode.hear(_call("add", amount="many"))
    episode.say(_call("add", amount=3))
    assert episode.ending == ("stop", 1)


def test_openenv_never_takes_the_answer_to_an_abandoned_call_for_the_next(openenv_url):
    bridge = train_grpo.import_file(str(TASKS / "openenv_bridge.py"))
    session = bridge.Session({}, url=f"{openenv_url}/counter")
    with closing(session):
        assert session.call_tool("add", {"amount": 1})[0] == "Total 1"
        with patch.object(session.server.socket, "recv", side_effect=TimeoutError), pytest.raises(TimeoutError):
            session.call_tool("add", {"amount": 1})
        with pytest.raises(ConnectionError, match="has not answered an earlier call"):
            session.call_tool("add", {"amount": 2})


def test_openenv_settings_that_are_wrong_are_named(openenv, dead_url):
    for override, message in [
        (f"data.train.kwargs.url={dead_url}", f"No OpenEnv server answers at {dead_url}"),
        ("data.train.kwargs.url=localhost", "must be the OpenEnv server's http"),
        (OPENENV_TOOLS, "has no tools, so remove environment.tool_schemas"),
    ]:
        with pytest.raises(train_grpo.ConfigError, match=message):
            openenv("", override)
    inputs = openenv("", "environment.kwargs.observation_field=hint")
    with pytest.raises(train_grpo.RewardError, match="observation_field: 'hint' is none of text"):
        inputs.dialogues.check_failures([_Episode(inputs).sample])


# ---- reasoning-gym


def _scores(inputs, completions):
    samples = [train_grpo.Sample.start(inputs.prompts[0], 0, index) for index in range(len(completions))]
    for sample, completion in zip(samples, completions, strict=True):
        sample.completion, sample.finish_reason = completion, "stop"
    return _rewards(inputs, samples)


def test_reasoning_gym_rows_follow_the_seed_and_settings_and_its_scorer_grades(recipe):
    settings = "data.train.kwargs={min_terms: 3, max_digits: 1}"
    inputs, again, other = (recipe("reasoning-gym", settings, f"seed={seed}") for seed in (1, 1, 2))
    texts = [[prompt.text for prompt in one.prompts] for one in (inputs, again, other)]
    assert texts[0] == texts[1] != texts[2] and len(set(texts[0])) == 4
    terms = inputs.prompts[0].content.partition(":")[2].partition("=")[0].replace("+ ", "+").replace("- ", "-").split()
    assert len(terms) == 3 and all(abs(int(term)) < 10 for term in terms)
    total = sum(map(int, terms))
    right, wrong = f"<answer>{total}</answer>", f"<answer>{total + 1}</answer>"
    assert _scores(inputs, [f"So {right}", wrong, f"{total}", f"<think>{right}</think>", ""]) == [1, 0, 0, 0, 0]
    assert _scores(inputs, [f"<think>Maybe {right} or"]) == [0]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ("{task: chain_sums}", "No task 'chain_sums'. The nearest: chain_sum"),
        ("{terms: 3}", "unexpected keyword argument 'terms'"),
        ("{task: composite}", "one source for each task"),
        ("{task: countdown}", "runs the model's answer as Python"),
        ("{task: complex_arithmetic}", "full reward for a meaningless answer"),
        ("{task: codeio}", "different rows from one seed"),
        ("{task: word_ladder}", "needs PYTHONHASHSEED=0"),
    ],
)
def test_reasoning_gym_settings_that_are_wrong_are_named(recipe, monkeypatch, kwargs, message):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with pytest.raises(train_grpo.ConfigError, match=message):
        recipe("reasoning-gym", f"data.train.kwargs={kwargs}")


def test_reasoning_gym_tasks_are_refused_exactly_if_their_scorer_would_run_the_answer(monkeypatch):
    bridge, running = train_grpo.import_file(str(TASKS / "reasoning_gym_tasks.py")), set()

    def watched(function, task):
        def call(source, *args, **kwargs):
            if "models_word" not in str(source):
                return function(source, *args, **kwargs)
            running.add(task)

        return call

    for task in bridge.DATASETS.keys() - {"composite"}:
        dataset = bridge.reasoning_gym.create_dataset(task, seed=0, size=1)
        entry = dataset[0]
        with monkeypatch.context() as patch:
            for name in ("eval", "exec"):
                patch.setattr(builtins, name, watched(getattr(builtins, name), task))
            for answer in ("models_word", "[models_word]", "1 + models_word"):
                with suppress(Exception):
                    dataset.score_answer(answer, entry)
    assert running == bridge.EXECUTING


# ---- verifiers


@pytest.fixture(scope="module")
def verifiers(recipe):
    def load(*overrides):
        wider = ["environment.context_tokens=4000", "environment.max_turn_tokens=200", "environment.agent_processes=1"]
        return recipe("verifiers", f"data.train.kwargs.python={VERIFIERS}", *wider, *overrides)

    assert VERIFIERS.exists(), "Run launch/bridges.sh"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(EXAMPLES), prepend=os.pathsep)
        yield load


@pytest.fixture(scope="module")
def agents(verifiers):
    """The processes serve any verifiers environment, since the row names it."""
    agents = verifiers().dialogues
    agents.start_processes(train_grpo.Layout(1))
    yield agents
    agents.processes.close()
    agents.processes.process.wait(60)


def _play(agents, prompt, scripts, tokenizer):
    """Play an episode for each list of replies, all at once. Returns each one's result, with the text of its requests.

    A reply may also be a function, which is called instead.
    """
    names = [os.urandom(4).hex() for _ in scripts]
    replies, heard, results = dict(zip(names, map(iter, scripts), strict=True)), {name: [] for name in names}, {}
    for name in names:
        agents.processes.start(name, agents.arguments(prompt), 999)
    deadline = time.monotonic() + 300
    while len(results) < len(names):
        assert time.monotonic() < deadline
        for kind, name, *details in agents.poll(0.1):
            if kind == "end":
                results[name] = details[0] | {"heard": heard[name]}
            elif kind == "call" and callable(reply := next(replies[name])):
                reply()
            elif kind == "call":
                heard[name].append(tokenizer.decode(details[1]["token_ids"]))
                token_ids = tokenizer.encode(reply + END, add_special_tokens=False)
                agents.processes.answer(name, details[0], token_ids, "stop")
    return [results[name] for name in names]


def test_verifiers_plays_the_users_turns_in_one_sequence_and_gives_the_reward(verifiers, agents, tokenizer):
    prompt = verifiers().prompts[0]
    task = json.loads(prompt.columns["task"])
    assert 64 <= task["idx"] < 1088 and task["secret"] == _game(task["idx"])["secret"]
    winner, loser = _play(agents, prompt, [["99", "-1", str(task["secret"])], ["99"] * 4], tokenizer)
    assert [(one["reward"], one["error"], len(one["sequences"])) for one in (winner, loser)] == [(1, "", 1), (0, "", 1)]
    turn = "\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n".format
    opening = f"<|im_start|>system\nBe brief.{END}{turn(task['prompt'])}"
    assert winner["heard"] == [opening, turn("Pick a lower number."), turn("Pick a higher number.")]


def test_verifiers_process_that_dies_costs_its_episodes_and_is_replaced(verifiers, agents, tokenizer):
    def kill():
        family = psutil.Process(agents.processes.process.pid).children(recursive=True)
        for process in [one for one in family if one.cmdline()[-1:] == ["play"]]:
            process.kill()

    prompt = verifiers().prompts[0]
    (lost,) = _play(agents, prompt, [[kill]], tokenizer)
    assert lost["finish_reason"] == "error" and "The verifiers process ended with code -9" in lost["error"]
    (won,) = _play(agents, prompt, [[str(json.loads(prompt.columns["task"])["secret"])]], tokenizer)
    assert won["reward"] == 1


def test_verifiers_tools_keep_a_state_for_each_episode(verifiers, agents, tokenizer):
    inputs = verifiers("data.train.kwargs.env.taskset.id=counting_taskset", "data.train.kwargs.select.skip=0")
    add = [_call("counter_add", amount=amount) for amount in range(4)]
    scripts = [[add[2], add[3], "Done"], [_call("bash", command="true"), add[1], "Done"], ["Fail"], [add[1]] * 4]
    five, one, failed, endless = _play(agents, inputs.prompts[0], scripts, tokenizer)
    assert [(result["reward"], len(result["sequences"])) for result in (five, one)] == [(2.5, 1), (0.5, 1)]
    assert "Add to the total." in five["heard"][0] and "Total 5" in five["heard"][2]
    assert "error: call one of counter_add" in one["heard"][1]
    assert failed["finish_reason"] == "error" and "the grader is broken" in failed["error"]
    assert (endless["finish_reason"], endless["reward"]) == ("turns", 0)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("python=missing/python", "There is no Python at missing/python"),
        (f"python={sys.executable}", "lacks verifiers"),
        ("env.taskset.id=missing_taskset", "missing_taskset"),
        ("select.limit=null", "The taskset is endless, so set select.limit"),
        ("env.agent.harness.id=bash", "The harness bash runs the model's code"),
    ],
    ids=["python", "package", "taskset", "endless", "shell"],
)
def test_verifiers_settings_that_are_wrong_are_named(verifiers, override, message):
    with pytest.raises(train_grpo.ConfigError, match=message):
        verifiers(f"data.train.kwargs.{override}")


# ---- All four


def test_the_recipes_train_as_the_sources_of_one_run(mcp_url, openenv_url, tmp_path):
    sources = {}
    for name in ("mcp", "openenv", "reasoning-gym", "verifiers"):
        text = (ROOT / f"configs/{name}.yaml").read_text().replace('"tasks/', f'"{TASKS}/')
        text = text.replace("http://127.0.0.1:8000/mcp", mcp_url).replace("http://127.0.0.1:8000", openenv_url)
        given = yaml.safe_load(text)
        own = {key: given[key] for key in ("environment", "rewards") if key in given}
        sources[name] = given["data"]["train"] | own | {"limit": 2}
    sources["verifiers"]["environment"]["agent_processes"] = 1
    config = {
        "output_dir": str(tmp_path / "run"),
        "model": {"name": str(make_model(tmp_path / "model", template=TEMPLATE, max_position_embeddings=1024))},
        "data": {"train": sources},
        "grpo": {"num_prompts_per_step": 4, "num_generations_per_prompt": 2, "max_num_steps": 1},
        "generation": {"max_new_tokens": 200},
        "loss": {"entropy_bonus": 0.01},  # so that samples without an advantage go through the model too
    }
    (tmp_path / "all.yaml").write_text(yaml.safe_dump(config))
    result = execute(*torchrun(1), SCRIPT, "--config", tmp_path / "all.yaml", cwd=ROOT)
    assert result.returncode == 0, result.stdout[-6000:]
    samples = read_jsonl(tmp_path / "run/samples/step_1.jsonl")
    assert sorted(sample["source"] for sample in samples if not sample.get("part")) == sorted([*sources] * 2)
    assert all(sample["reward"] is not None and sample["finish_reason"] != "error" for sample in samples)
    assert 1 <= read_jsonl(tmp_path / "run/metrics.jsonl")[0]["train/token_mult_prob_error"] < 1.00005
