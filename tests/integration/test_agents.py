"""Agents that call the real engine through the openai client, against the float32 oracle and the class's dialogues."""

import itertools
import json
import re
from collections import Counter

import oracle
import psutil
import pytest
from launching import SCRIPT, SUPPORT, Job, base_config, torchrun, trainings
from tiny import make_model, make_tokenizer, read_jsonl, write_jsonl
from tool_model import make_tool_model

import train_grpo

AGENTS, CLASSES = SUPPORT / "example_agents.py", SUPPORT / "example_environments.py"
TP2 = "vllm.tensor_parallel_size=2"
LIMITS = ["generation.max_new_tokens=150", "environment.max_turn_tokens=12"]
WAYS = ["behaves", "disconnects", "talks", "raises", "exits", "waits", "blocks", "forgets", "lazy"]


def agent(name, *overrides):
    common = ["rewards=environment", "logger.sample_fields=prompt_ids", "environment.agent_processes=2"]
    return [f"environment.agent={AGENTS}:{name}", *common, *overrides]


def rows_of(folder, ways):
    rows = write_jsonl(folder / f"{ways[-1]}.jsonl", [{"prompt": f"It {how}.", "how": how} for how in ways])
    return [f"data.train={rows}", "data.shuffle=false", "grpo.num_generations_per_prompt=2"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Without think tags, which a random model would write. The template drops thoughts, and so begins a sequence."""
    tokenizer = make_model(tmp_path_factory.mktemp("llama")) / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("think>", "other>"))
    return f"model.name={tokenizer.parent}"


@pytest.fixture(scope="module")
def one_rank(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")

    def framework():
        rows = write_jsonl(folder / "tries.jsonl", [{"prompt": f"Try {n}"} for n in range(12)])
        sampling = ["generation={max_new_tokens: 300, temperature: 0.9}", "optimizer.lr=1e-4", "packing.tokens=1000"]
        return agent("with_a_framework", f"model.name={make_tool_model(folder / 'm')}", f"data.train={rows}", *sampling)

    unruly = [*rows_of(folder, WAYS), f"grpo.num_prompts_per_step={len(WAYS)}", "grpo.max_num_steps=2"]
    unruly += ["environment.timeout=2", "environment.max_turns=4", "environment.unfinished_reward=-1"]
    rewriting = [f"environment.kwargs.log={folder / 'requests.jsonl'}", "loss.normalization=sequence"]
    jobs = {
        "class": [llama, f"environment={CLASSES}:Chat", "rewards=environment", *LIMITS],
        "rewriting": agent("rewriting", llama, *rewriting, "generation.max_new_tokens=100"),
        "framework": framework,
        "unruly": agent("unruly", llama, *unruly),
    }
    with trainings(torchrun(1), folder, jobs) as launch:
        yield launch


@pytest.fixture(scope="module")
def two_ranks(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    rows, spread = str(folder / "questions.jsonl"), f"{SUPPORT}/example_rewards.py:spread"
    blocking = {"agent": f"{AGENTS}:blocking_chat", "agent_processes": 1, "concurrency": 3}
    sources = {
        "agent": {"path": rows, "rewards": spread, "environment": blocking},
        "class": {"path": rows, "environment": {"name": f"{CLASSES}:Chat", "max_turn_tokens": 12}},
    }
    mixed = [f"data.train={json.dumps(sources)}", "grpo.num_prompts_per_step=4", "generation.max_new_tokens=100"]
    mixed += ["logger.sample_fields=prompt_ids", "model.lora=true", "optimizer.lr=1e-2"]
    jobs = {
        "chat@tp2": agent("chat", llama, *LIMITS, TP2),
        "lora_mix@dp2": [llama, *mixed],
    }
    with trainings(torchrun(2), folder, jobs) as launch:
        yield launch


def samples_of(folder):
    return [sample for file in sorted(folder.glob("samples/step_*")) for sample in read_jsonl(file)]


def episodes_of(folder):
    episodes = []
    for sample in samples_of(folder):
        if not sample.get("part"):
            episodes.append([])
        episodes[-1].append(sample)
    return episodes


JOBS = [("one_rank", name) for name in ("rewriting", "framework", "unruly")]
JOBS += [("two_ranks", name) for name in ("chat@tp2", "lora_mix@dp2")]


@pytest.mark.parametrize("folder", JOBS, indirect=True, ids="-".join)
def test_both_sides_agree_and_the_gradient_is_the_oracles(folder):
    lines = read_jsonl(folder / "metrics.jsonl")
    assert all(1 <= line["train/token_mult_prob_error"] < 1.00005 for line in lines)
    replayed = list(oracle.replay(folder))
    assert len(replayed) == len(lines) >= 2
    for expected, seen in replayed:
        assert oracle.relative_error(seen["gradient"], expected.gradient) < 2e-4


def test_an_agent_on_two_ranks_gets_the_very_tokens_of_the_class_on_one(one_rank, two_ranks):
    def essence(folder):
        keys = ("row", "completion_ids", "completion_mask", "completion", "reward", "advantage")
        return [[sample[key] for key in keys] for sample in samples_of(folder)]

    assert essence(two_ranks["chat@tp2"]) == essence(one_rank["class"])
    texts = [sample["dialogue"][0]["content"] for sample in samples_of(two_ranks["chat@tp2"])]
    assert any("\ufffd" in text for text in texts), "tokenising such a text again would give other ids"


def test_other_sampling_settings_are_mentioned_once(two_ranks):
    console = (two_ranks["chat@tp2"] / "logs/console.log").read_text()
    assert re.findall("asks for its own (.*)\\. The", console) == ["temperature"]


def test_a_rewritten_history_begins_a_sequence_and_the_episode_counts_once(one_rank):
    folder, tokenizer = one_rank["rewriting"], make_tokenizer()
    episodes, logged = episodes_of(folder), read_jsonl(folder.parent / "requests.jsonl")
    assert len(episodes) == len(logged) == 36

    def ids(messages):
        return tuple(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))

    asked = Counter(ids(request) for requests in logged for request in requests if len(request) == 1)
    anew = [part for parts in episodes for part in parts if "Else" not in part["prompt_text"]]
    assert Counter(tuple(part["prompt_ids"]) for part in anew) == asked
    for summary, main, *votes, branch in episodes:
        assert summary["prompt_text"].startswith("<bos>user: So far") and len(votes) == 3
        assert [turn["role"] for turn in main["dialogue"]] == ["assistant", "user", "assistant"]
        assert not set(main["dialogue"][0]["content"]) & set("aeiou")
        first_reply = main["completion_ids"][: main["completion_mask"].index(0)]
        assert branch["prompt_ids"][: len(main["prompt_ids"] + first_reply)] == main["prompt_ids"] + first_reply
        assert len({part["advantage"] for part in [summary, main, *votes, branch]}) == 1
    assert sum(len({tuple(vote["completion_ids"]) for vote in parts[2:5]}) == 3 for parts in episodes) > 30
    line = read_jsonl(folder / "metrics.jsonl")[0]
    assert (line["train/sequences"], line["train/turns"]) == (6, 7)
    assert line["train/reward"] == pytest.approx(sum(parts[0]["reward"] for parts in episodes[:12]) / 12)


def test_a_frameworks_tool_calls_extend_one_sequence(one_rank):
    episodes, results = episodes_of(one_rank["framework"]), 0
    assert {len(parts) for parts in episodes} == {1}
    for (sample,) in episodes:
        for turn, result in itertools.pairwise(sample["dialogue"]):
            call = turn.get("tool_calls", [{}])[0].get("function", {})
            if call.get("name") in ("add", "mul") and result["content"].isdigit():
                a, b = call["arguments"].values()
                assert int(result["content"]) == (a + b if call["name"] == "add" else a * b)
                assert f"tool: {result['content']}<end>" in make_tokenizer().decode(sample["completion_ids"])
                results += 1
    assert results > 8


def test_rewards_score_an_agent_that_returns_none(two_ranks):
    played = [sample for sample in samples_of(two_ranks["lora_mix@dp2"]) if sample["source"] == "agent"]
    assert len(played) == 24 and all(list(sample["rewards"]) == ["spread"] for sample in played)
    assert any(sample["advantage"] for sample in played) and {len(sample["dialogue"]) for sample in played} == {3}


def test_an_unruly_agent_costs_its_episode_only(one_rank):
    folder, outcomes = one_rank["unruly"], {how: set() for how in WAYS}
    for first, *_ in episodes_of(folder):
        error = re.sub(r" at \S+example_agents.py:\d+$", " in the agent", first.get("environment_error", ""))
        outcomes[WAYS[first["row"] - 1]].add((first["finish_reason"], error))
    timed_out = {("error", "timed out after 2 s without a request")}
    assert outcomes == {
        "behaves": {("stop", "")},
        "disconnects": {("stop", "")},
        "talks": {("turns", "")},
        "raises": {("error", "raised KeyError('[key]') in the agent")},
        "exits": {("error", "raised SystemExit(1) in the agent")},
        "waits": timed_out,
        "blocks": timed_out,
        "forgets": {("error", "returned None, and `rewards` has nothing else to grade it,")},
        "lazy": {("error", "returned without a reply from the model")},
    }
    samples = samples_of(folder)
    assert {sample["reward"] for sample in samples if sample["finish_reason"] == "turns"} == {-1}
    assert not any("Never mind" in sample.get("prompt_text", "") for sample in samples)
    assert not any(b"sk-" in path.read_bytes() for path in [*folder.glob("logs/*"), *folder.glob("samples/*")])


def test_a_run_of_crashes_stops_and_saves_and_leaves_no_process(model, tmp_path):
    rows = [*rows_of(tmp_path, ["behaves", *["crashes"] * 3]), "grpo.num_prompts_per_step=1", "grpo.max_num_steps=9"]
    settings = agent("unruly", f"model.name={model()}", f"output_dir={tmp_path}/run", *rows)
    with Job(*torchrun(1), SCRIPT, "--config", base_config(tmp_path), *settings) as job:
        job.wait_for(tmp_path / "run/samples/step_1.jsonl")
        ours = [
            p for p in psutil.process_iter(["cmdline"]) if "agent_processes.py" in " ".join(p.info["cmdline"] or [])
        ]
        ours = [process for process in ours if str(tmp_path) in str(process.open_files())]
        result = job.finish()
    assert "The agent lost its process" in result.stdout and "for 3 rollouts in a row" in result.stdout, result.stdout
    assert train_grpo.Checkpoint(tmp_path / "run").step == 3
    assert ours and not [process for process in psutil.wait_procs(ours, 20)[1] if process.status() != "zombie"]
