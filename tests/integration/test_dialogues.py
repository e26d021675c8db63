"""Runs with environments and tools on real vLLM and ZeRO-3, against the oracle."""

import functools
import itertools
import json
import zlib
from collections import Counter

import oracle
import pytest
import torch
from example_environments import add, bad, mul
from launching import SUPPORT, resume_from, torchrun, trainings
from tiny import END_OF_TURN, STOP_IDS, make_tokenizer, read_jsonl, write_jsonl
from tool_model import make_tool_model

EXAMPLES = SUPPORT / "example_environments.py"
LIMITS = ["rewards=environment", "generation.max_new_tokens=150", "environment.max_turn_tokens=12"]
TP2 = "vllm.tensor_parallel_size=2"
# As Qwen3's drops earlier thoughts, this one drops all that the model said before.
REWRITING = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: "
    "{{ '...' if m.role == 'assistant' and loop.revindex > 2 else m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    """A function, since training the model takes a while."""

    @functools.cache
    def overrides():
        folder = tmp_path_factory.mktemp("tools")
        chats = [{"prompt": [{"role": "user", "content": f"Try {n}"}]} for n in range(24)]
        rows = write_jsonl(folder / "rows.jsonl", chats)
        return [
            *[f"model.name={make_tool_model(folder / 'model')}", f"data.train={rows}", "optimizer.lr=1e-4"],
            f"environment.tools=['{EXAMPLES}:add', '{EXAMPLES}:mul', '{EXAMPLES}:bad']",
            f"rewards={EXAMPLES}:tool_use",
            *["generation.max_new_tokens=400", "generation.temperature=0.9", "packing.tokens=1000"],
            *["environment.timeout=2", "environment.max_observation_tokens=70", "grpo.num_prompts_per_step=4"],
        ]

    return overrides


def mixed(tools, *overrides, synchronous=False):
    """The task with tools beside a generated one without, each with its own reward and a validation set."""
    settings = dict(setting.split("=", 1) for setting in tools())
    calling = {
        "path": settings["data.train"],
        "rewards": settings["rewards"],
        "environment": {
            "tools": [f"{EXAMPLES}:{name}" for name in ("add", "mul", "bad")],
            "max_observation_tokens": 70,
            "timeout": 2,
            "synchronous": synchronous,
        },
    }
    plain = {"path": f"{SUPPORT}/example_sources.py:counting", "rewards": f"{SUPPORT}/example_rewards.py:spread"}
    train = {"calling": calling | {"weight": 3}, "plain": plain | {"weight": 5}}
    validation = {"calling": calling | {"limit": 1}, "plain": plain | {"limit": 2}}
    kept = [setting for setting in tools() if not setting.startswith(("environment.", "rewards", "data."))]
    data = [f"data.train={json.dumps(train)}", f"data.validation={json.dumps(validation)}", "grpo.val_at_start=false"]
    return [*kept, *data, "generation.max_new_tokens=300", "checkpoint.keep_every=1", *overrides]


@pytest.fixture(scope="module")
def jobs(model):
    chat = [f"model.name={model(template=REWRITING)}", f"environment={EXAMPLES}:Chat", *LIMITS]
    return {
        "chat": chat,
        "lora": [*chat, "model.lora=true", "optimizer.lr=1e-2", "loss.reference_policy_kl_penalty=0.5"],
        "carried": [*chat, "grpo.carry_over_steps=1", "grpo.max_num_steps=4", "checkpoint.save_period=2"],
        "experts": [*chat, f"model.name={model('qwen3-moe')}", "model.routing_replay=true"],
        "quiz": [*chat, f"environment={{name: '{EXAMPLES}:Quiz', start: reset, max_observation_tokens: 20}}"]
        + ["environment.max_turns=3", "environment.unfinished_reward=-1", "grpo.num_prompts_per_step=4"]
        + ["generation.max_new_tokens=120"],
        "plain": [*chat, "data.use_chat_template=false", "grpo.max_num_steps=1"],
        "patient": [*chat, f"environment.name={EXAMPLES}:Patient", "environment.kwargs.others=11"]
        + ["grpo.max_num_steps=1"],
        "faulty": [*chat, f"environment.name={EXAMPLES}:Faulty", "environment.timeout=2", "data.shuffle=false"]
        + ["environment.max_observation_tokens=8", "environment.max_turns=4", "environment.unfinished_reward=-1"]
        + ["grpo.num_prompts_per_step=6", "grpo.max_num_steps=2"],
    }


@pytest.fixture(scope="module")
def one_rank(jobs, tools, tmp_path_factory):
    carried_experts = [*jobs["carried"], *jobs["experts"], "grpo.num_prompts_per_step=2", "grpo.max_num_steps=6"]
    carried_experts.append("optimizer.lr=1e-9")  # the oracle routes by the newest weights, and a replay by older ones
    kept = [*jobs["carried"], "grpo.carry_over_kv_cache=true", "grpo.num_prompts_per_step=12", "optimizer.lr=3e-4"]
    extra = {"carried_experts": carried_experts, "kept": kept, "tools": tools}
    extra["quiz_carried"] = [*jobs["quiz"], "grpo.carry_over_steps=1"]
    extra["resumed"] = lambda: [*jobs["carried"], resume_from(launch["carried"], 2)]
    extra["mix"] = lambda: mixed(tools, synchronous=True)
    extra["mix_resumed"] = lambda: mixed(tools, resume_from(launch["mix"], 1), synchronous=True)
    extra["mix_carried"] = lambda: mixed(tools, "grpo.carry_over_steps=1", "data.validation=null")
    with trainings(torchrun(1), tmp_path_factory.mktemp("one"), jobs | extra) as launch:
        yield launch


@pytest.fixture(scope="module")
def two_ranks(jobs, tools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    chosen = {name: [*jobs[name], TP2] for name in ("chat", "lora", "carried", "patient", "faulty", "quiz")}
    chosen["quiz"].append("environment.synchronous=true")
    chosen["tools"] = lambda: [*tools(), TP2]
    chosen["chat"].append(f"environment.kwargs.log={folder / 'calls.txt'}")
    chosen["chat@dp2"] = jobs["chat"]
    chosen["mix@dp2"] = lambda: mixed(tools)
    chosen["chat@pp2"] = [*jobs["chat"], "vllm.pipeline_parallel_size=2"]
    chosen["experts"] = [*jobs["experts"], "model.routing_replay=false", "vllm.expert_parallel_size=2"]
    with trainings(torchrun(2), folder, chosen) as launch:
        yield launch


def runs(*names, one=(), two=()):
    selection = [("one_rank", name) for name in (*names, *one)] + [("two_ranks", name) for name in (*names, *two)]
    return pytest.mark.parametrize("folder", selection, indirect=True, ids="-".join)


def samples_of(folder):
    return [sample for file in sorted(folder.glob("samples/step_*")) for sample in read_jsonl(file)]


def stretches(sample):
    """The model's tokens and the others, in turn."""
    marked = zip(sample["completion_mask"], sample["completion_ids"], strict=True)
    return [[token for _, token in run] for _, run in itertools.groupby(marked, lambda pair: pair[0])]


@runs(
    "chat", "lora", "carried", "experts", "faulty", "tools",
    one=["carried_experts", "kept"], two=["chat@dp2", "chat@pp2"],
)  # fmt: skip
def test_both_sides_agree_and_only_the_models_tokens_have_a_gradient(folder):
    lines = read_jsonl(folder / "metrics.jsonl")
    judged = [line for line in lines if line.get("train/drawn_tokens") != 0]  # a last step may draw nothing
    assert len(judged) >= 2 and all(1 <= line["train/token_mult_prob_error"] < 1.001 for line in judged)
    assert all(line["train/observation_length"] > 10 for line in lines)
    assert sum(len(stretches(sample)) >= 5 for sample in samples_of(folder)) >= 8, "of three turns or more"
    replayed = list(oracle.replay(folder, [add, mul, bad] if folder.name == "tools" else None))
    assert len(replayed) == len(lines) >= 2
    for expected, seen in replayed:
        assert oracle.relative_error(seen["gradient"], expected.gradient) < 2e-4


@runs(two=["chat", "chat@dp2", "chat@pp2", "experts", "lora", "tools", "mix@dp2"])
def test_any_layout_gives_the_dialogues_of_one_rank(folder, one_rank):
    assert samples_of(folder) == samples_of(one_rank[folder.name.partition("@")[0]])


def test_the_models_tokens_stay_and_the_templates_come_between(one_rank):
    tokenizer, changed_by_a_round_trip, endings = make_tokenizer(), 0, set()
    for sample in samples_of(one_rank["chat"]):
        parts, messages = stretches(sample), sample["dialogue"]
        assert len(parts) == len(messages) in (5, 7) and sample["finish_reason"] == "stop"
        for own, between, said, heard in zip(parts[::2], parts[1::2], messages[::2], messages[1::2], strict=False):
            ended = own[-1] in STOP_IDS
            assert ended or len(own) == 12
            assert (
                tokenizer.decode(between)
                == "<end>" * (not ended) + f"{heard['role']}: {heard['content']}<end>assistant: "
            )
            changed_by_a_round_trip += (
                tokenizer.encode(said["content"], add_special_tokens=False) != own[: -1 if ended else None]
            )
            endings.add(between[0] == END_OF_TURN)
    assert changed_by_a_round_trip > 20 and endings == {True, False}


def test_without_a_template_the_answer_follows_as_it_is(one_rank):
    for sample in samples_of(one_rank["plain"]):
        between = [make_tokenizer().decode(part) for part in stretches(sample)[1::2]]
        assert len(between) >= 2 and between == [message["content"] for message in sample["dialogue"][1::2]]


def test_under_tp_an_environment_runs_once(two_ranks):
    samples = samples_of(two_ranks["chat"])
    turns = sum(message["role"] == "assistant" for sample in samples for message in sample["dialogue"])
    calls = Counter((two_ranks["chat"].parent / "calls.txt").read_text().splitlines())
    assert calls == {"made 0": len(samples), "step 0": turns, "closed 0": len(samples)}


@runs("patient")
def test_other_episodes_go_on_to_their_end_while_one_waits(folder):
    assert [sample["finish_reason"] for sample in samples_of(folder)] == ["stop"] * 12


@runs("faulty")
def test_an_environment_that_fails_ends_only_its_episode(folder):
    by_answer = {int(sample["answer"]): sample for sample in samples_of(folder)}
    for answer, words in {0: "KeyError('lost')", 2: "timed out after 2 s", 6: "returned None from step"}.items():
        sample = by_answer[answer]
        assert words in sample["environment_error"] and (sample["finish_reason"], sample["reward"]) == ("error", None)
    flooded = by_answer[12]
    assert (flooded["finish_reason"], flooded["reward"], flooded["events"]["cut_observations"]) == ("turns", -1, 3)
    assert flooded["dialogue"][1]["content"] == "flood fl [cut]"
    first, second = read_jsonl(folder / "metrics.jsonl")
    assert (first["train/environment_error_rate"], second["train/environment_error_rate"]) == (0.5, 0)
    assert first["train/turn_limit_rate"] == pytest.approx(1 / 6)
    assert "It failed on 12 of 24 samples" in (folder.parent / "output.txt").read_text()


@runs("tools")
def test_each_call_gets_its_result_or_its_error_and_is_counted(folder):
    seen, counted = Counter(), Counter()
    for sample in samples_of(folder):
        counted.update(sample["events"])
        for said, heard in itertools.pairwise(sample["dialogue"]):
            match said.get("tool_calls", [{}])[0].get("function"):
                case {"name": "add" | "mul" as name, "arguments": {"a": int(a), "b": int(b), **more}} if not more:
                    assert heard["content"] == str(a + b if name == "add" else a * b)
                    seen[name] += 1
            for words in ("no luck", "took too long", "[cut]", "is malformed", "There is no tool"):
                seen[words] += heard["role"] == "tool" and words in heard["content"]
    assert len(+seen) == 7, seen
    assert counted["tool_errors"] >= seen["no luck"] and counted["tool_timeouts"] >= seen["took too long"]
    assert counted["malformed_calls"] >= seen["is malformed"] + seen["There is no tool"]
    lines = read_jsonl(folder / "metrics.jsonl")
    for event, count in counted.items():
        assert sum(line[f"train/{event}"] for line in lines) * 16 == pytest.approx(count)


def test_a_tools_text_cannot_end_a_turn(one_rank):
    floods = [
        part
        for sample in samples_of(one_rank["tools"])
        for part in stretches(sample)[1::2]
        if "[cut]" in make_tokenizer().decode(part)
    ]
    assert floods and all(END_OF_TURN not in part[1:-12] for part in floods)


@runs("carried")
def test_a_carried_episode_goes_on_under_new_weights(folder):
    versions = json.loads((folder / "versions.json").read_text())
    assert any(len(set(tokens)) > 1 for tokens in versions.values())
    assert Counter(sample["finish_reason"] for sample in samples_of(folder)) == {"stop": 48}


def test_after_a_resume_carried_episodes_begin_anew(one_rank):
    lines = read_jsonl(one_rank["resumed"] / "metrics.jsonl")
    assert [line["step"] for line in lines] == [3, 4] and lines[0]["train/max_staleness"] == 0
    rows = [[sample["row"] for sample in samples_of(one_rank[name])[-24:]] for name in ("resumed", "carried")]
    assert rows[0] == rows[1]


@runs(one=["mix", "mix_carried"], two=["mix@dp2"])
def test_in_a_mix_each_source_has_its_own_tools_and_rewards_and_the_gradient_is_the_oracles(folder):
    kinds = {(sample["source"], "dialogue" in sample, *sample["rewards"]) for sample in samples_of(folder)}
    assert kinds == {("calling", True, "tool_use"), ("plain", False, "spread")}
    assert {sample["source"] for sample in samples_of(folder) if sample["advantage"]} == {"calling", "plain"}
    replayed = list(oracle.replay(folder, {"calling": [add, mul, bad]}))
    assert len(replayed) == 3
    for expected, seen in replayed:
        assert oracle.relative_error(seen["gradient"], expected.gradient) < 2e-4


def test_a_mix_is_reported_by_source(one_rank):
    folder = one_rank["mix"]
    lines, console = read_jsonl(folder / "metrics.jsonl"), (folder / "logs/console.log").read_text()
    assert [line["train/sources/calling/prompts"] for line in lines] == [2, 1, 2]
    assert [line["train/sources/calling/epoch"] for line in lines] == [2 / 24, 3 / 24, 5 / 24]
    for line, name in itertools.product(lines, ["calling", "plain"]):
        rows = read_jsonl(folder / f"samples/step_{line['step']}.jsonl")
        rewards = [row["reward"] for row in rows if row["source"] == name]
        mean = line[f"train/sources/{name}/reward"]
        assert mean == pytest.approx(sum(rewards) / len(rewards))
        assert f"step {line['step']}/3  source {name}  prompts {len(rewards) // 4}  reward {mean:.3f}" in console
        assert (f"train/sources/{name}/turns" in line) == (name == "calling")
    scores = {key for key in lines[-1] if "avg@" in key}
    assert scores == {"val/calling/tool_use/avg@1", "val/plain/spread/avg@1"} and "val/calling/turns" in lines[-1]


def test_a_mix_resumes_bit_for_bit(one_rank):
    whole, resumed = one_rank["mix"], one_rank["mix_resumed"]
    assert samples_of(resumed) == samples_of(whole)[16:]
    torch.testing.assert_close(torch.load(resumed / "updates.pt"), torch.load(whole / "updates.pt")[1:], rtol=0, atol=0)


@runs("quiz", one=["quiz_carried"])
def test_an_environment_gives_the_first_message_and_a_reward_for_each_turn(folder):
    played = samples_of(folder)
    failed = [sample for sample in played if sample["finish_reason"] == "error"]
    assert [(sample["answer"], sample["completion_ids"]) for sample in failed] == [(6, [])] * 4
    assert {sample["finish_reason"] for sample in played} == {"error", "stop", "turns"}
    for sample in (sample for sample in played if sample not in failed):
        assert sample["prompt"].endswith(f"?\n\nSay {sample['answer']}.")
        said = [turn["content"] for turn in sample["dialogue"] if turn["role"] == "assistant"]
        assert sample["turn_rewards"] == [zlib.crc32(text.encode()) % 10 / 10 for text in said]
        assert sample["reward"] == pytest.approx(sum(sample["turn_rewards"]) - (sample["finish_reason"] == "turns"))
    replayed = list(oracle.replay(folder))
    assert len(replayed) == 3
    for expected, seen in replayed:
        assert oracle.relative_error(seen["gradient"], expected.gradient) < 2e-4
