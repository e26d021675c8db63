"""A program against the released samples, data readers and model files. See released_usage.py."""

import copy
import dataclasses
import hashlib
import pickle

import numpy as np
from released_examples import configured, ids, prompt_of, said, sample_of
from released_usage import has, raises
from tiny import BOS, END_OF_TURN, EOS, STOP_IDS, write_jsonl

import train_grpo as tg

# fmt: off
FIELDS = {
    "group": 4, "index": 1, "token_ids": [10, 11, 12, 20, 21, 22], "chosen": [False] * 3 + [True, False, True],
    "logprobs": [0, 0, 0, -1, 0, -2], "versions": [0, 0, 0, 5, 5, 6], "engine": 3, "completion": "Yes",
    "finish_reason": "stop", "rewards": {"a": 1.0}, "failures": {"b": "no"}, "logged_metrics": [("c", 2.0)],
    "logged_columns": {"d": 3}, "reward": 0.5, "advantage": -0.25, "dropped": True, "experts": [[[0, 1]]] * 5,
    "dialogue": tg.Dialogue(turn_start=2), "awaits_reply": True, "episode": "live", "stale_cache_end": 4,
}
DEFAULTS = {
    "engine": 0, "completion": "", "finish_reason": "", "rewards": {}, "failures": {}, "logged_metrics": [],
    "logged_columns": {}, "reward": None, "advantage": 0, "dropped": False, "experts": None, "dialogue": None,
    "awaits_reply": False, "episode": None, "stale_cache_end": 0,
}
ARRAYS = {"token_ids": np.int32, "chosen": bool, "logprobs": np.float32, "versions": np.int32, "experts": np.int16}
# fmt: on


def fields():
    return {name: np.array(v, ARRAYS[name]) if name in ARRAYS else copy.copy(v) for name, v in FIELDS.items()}


def check_prompts_and_dialogues():
    prompt = tg.Prompt("a.csv", 3, "Why?", "user: Why?", np.array([1, 2]), {"answer": 4})
    has(prompt, source="a.csv", row=3, content="Why?", text="user: Why?", token_ids=[1, 2], columns={"answer": 4})
    assert prompt.place == "a.csv, row 3" and dataclasses.replace(prompt, row=4).place == "a.csv, row 4"
    has(tg.Dialogue(), messages=(), events=(), turn_start=0, reward=None, error="", answered=False, turns=0)
    messages = (said("assistant", "a"), said("user", "b"), said("assistant", "c"))
    dialogue = tg.Dialogue(messages, ("cut_turns",), 5, 0.5, "lost", True)
    has(dialogue, messages=messages, events=("cut_turns",), turn_start=5, reward=0.5, error="lost", answered=True)
    assert dialogue.turns == 2


def check_every_way_to_make_a_sample():
    prompt = prompt_of()
    assigned = tg.Sample.start(prompt, 0, 0)
    for name, value in fields().items():
        setattr(assigned, name, value)
    positional, by_name = tg.Sample(prompt, *fields().values()), tg.Sample(prompt=prompt, **fields())
    replaced = dataclasses.replace(tg.Sample.start(prompt, 0, 0), **fields())
    copies = [pickle.loads(pickle.dumps(by_name)), copy.deepcopy(by_name), dataclasses.replace(by_name)]
    for sample in [assigned, positional, by_name, replaced, copy.copy(by_name), *copies]:
        has(sample, **FIELDS, completion_ids=[20, 21, 22], turn_ids=[22], completion_length=3, length=2)
        assert sample.place == "rows.jsonl, row 7, sample 1, completion 'Yes'"
    has(tg.Sample(prompt, *list(fields().values())[:6]), prompt=prompt, **DEFAULTS)


def check_replacing_some_fields_of_a_sample():
    sample = tg.Sample(prompt_of(), **fields())
    changed = dataclasses.replace(sample, logprobs=sample.logprobs - 1, reward=2.0, experts=None)
    has(changed, **FIELDS | {"logprobs": [-1, -1, -1, -2, -1, -3], "reward": 2, "experts": None})
    changed.extend([23], [-4.0], 7)
    changed.advantage, changed.completion, changed.versions = 9.0, "No", changed.versions + 1
    has(sample, **FIELDS)
    unscored = {"rewards": {}, "failures": {}, "logged_metrics": [], "logged_columns": {}, "reward": None}
    has(tg.unscored(sample), **FIELDS | unscored)
    has(sample.drawn_by(6), **FIELDS | {"chosen": [False] * 5 + [True], "episode": None}, length=1)
    assert sample.owed_to(6).tolist() == [False] * 5 + [True] and not sample.owed_to(5).any()  # on a stale cache
    has(sample, **FIELDS)


def check_changing_a_sample_in_place():
    sample, other = tg.start_group(prompt_of(), 4, 2)
    has(other, group=4, index=1, token_ids=[10, 11, 12], chosen=[False] * 3, logprobs=[0] * 3, versions=[0] * 3)
    sample.extend([20, 21], [-1.0, -2.0], 5)
    sample.extend([22], [0.0], 6, chosen=False)
    has(sample, token_ids=[10, 11, 12, 20, 21, 22], logprobs=[0, 0, 0, -1, -2, 0], versions=[0, 0, 0, 5, 5, 6])
    has(sample, chosen=[False] * 3 + [True, True, False], length=2, completion_length=3, turn_ids=[20, 21, 22])
    assert all(getattr(sample, name).dtype == ARRAYS[name] for name in ("token_ids", "chosen", "logprobs", "versions"))
    sample.chosen[3], sample.token_ids[4], sample.versions[4] = False, 99, 8
    sample.logprobs[sample.chosen] -= 1
    sample.rewards["a"], sample.failures["b"], sample.logged_columns["d"] = 1.0, "no", 3
    sample.logged_metrics.append(("c", 2.0))
    sample.advantage += 2
    has(sample, length=1, completion_ids=[20, 99, 22], logprobs=[0, 0, 0, -1, -3, 0], versions=[0, 0, 0, 5, 8, 6])
    has(sample, rewards={"a": 1}, failures={"b": "no"}, logged_columns={"d": 3}, logged_metrics=[("c", 2)], advantage=2)
    has(other, **DEFAULTS)
    has(tg.Pack.build([[sample]], "cpu"), targets=[99], sampled=[-3], advantages=[2])


def check_order_of_prompts_and_samples():
    groups = tg.by_group(sample_of(group=group, index=index) for group, index in [(2, 1), (0, 0), (2, 0)])
    assert [[(sample.group, sample.index) for sample in group] for group in groups] == [[(0, 0)], [(2, 0), (2, 1)]]
    order = np.random.default_rng([3, 1]).permutation(5).tolist()
    assert tg.epoch_order(5, 3, 1).tolist() == order
    assert [tg.draw_prompt(range(5), draw, 3, True) for draw in range(5, 10)] == order
    assert tg.draw_prompt("abcde", 7, 3, False) == "c"
    assert tg.stable_hash(1, "a") == int(hashlib.blake2b(b"(1, 'a')", digest_size=8).hexdigest(), 16) // 2


def check_model_files(model):
    files, data = tg.ModelFiles(tg.ModelConfig(name=str(model))), tg.DataConfig(train="?")
    has(files, name=str(model), folder=model, trust_remote_code=False, context=256, stop_ids=STOP_IDS, adds_bos=True)
    has(files, hidden_ids={BOS, *STOP_IDS}, adapter=None, tool_schemas=[])
    assert files.config.hidden_size == 128 and files.tokenizer.eos_token_id == EOS
    assert files.fetch("*.json") == tg.fetch_folder(str(model), "*.json") == model
    assert files.encode("a b") == ids("a b") and files.decode([BOS, 3, *ids("a b"), EOS]) == "<think>a b"
    text, token_ids = files.render("Hi", "Be", data)
    assert text == "<bos>system: Be<end>user: Hi<end>assistant: "
    assert token_ids == [BOS, *ids("system: Be"), END_OF_TURN, *ids("user: Hi"), END_OF_TURN, *ids("assistant: ")]
    assert files.apply_template([said("user", "Hi")], data, add_generation_prompt=False) == "<bos>user: Hi<end>"
    without = tg.DataConfig(train="?", use_chat_template=False)
    assert files.uses_template(data) and not files.uses_template(without)
    assert files.render("Hi", None, without) == ("<bos>Hi", [BOS, *ids("Hi")])


def check_rows():
    assert tg.same_name(" Answer", "answer") and not tg.same_name("a", "b")
    assert tg.lookup({"A": {"b": 1}}, "a.B") == 1
    assert [tg.is_blank(value) for value in (None, " ", 0, "a")] == [True, True, False, False]
    assert isinstance(tg.InvalidRow("bad"), ValueError) and tg.check_chat([said("user", "Hi")]) is None
    with raises(tg.InvalidRow, "role"):
        tg.check_chat([{"content": "Hi"}])
    assert tg.map_row({"a": 1}, lambda row: {"b": row["a"] + 1}) == {"a": 1, "b": 2}
    assert tg.map_row({"a": 1}, lambda row: None) is None
    source = tg.SourceConfig(path="?", prompt_key="q", answer_key="a", prompt_template="Q: {prompt}")
    assert tg.read_prompt({"q": "Hi", "a": 1}, source, True) == ("Q: Hi", {"q": "Hi", "a": 1, "answer": 1})
    has(tg, CSV_HEADER_LINES=20)
    assert set(",;\t|") <= set(tg.CSV_SEPARATORS) and tg.THINK_TAG.match("</think>") and not tg.THINK_TAG.match("<a>")


def check_data_files(folder, model):
    rows = [{"prompt": "Hi", "answer": "007"}, {"prompt": "x" * 300, "answer": "1"}, {"prompt": "Ho", "answer": "2"}]
    path = write_jsonl(folder / "rows.jsonl", rows)
    (table := folder / "rows.csv").write_text("prompt;answer\nHi;007\n")
    config = configured(f"data.train={path}", model=model)
    source, files = config.data.train, tg.ModelFiles(config.model)
    assert list(tg.read_json_rows(path))[:3] == list(tg.read_rows(source))[:3] == rows
    assert list(tg.read_csv_rows(table, source)) == rows[:1]
    (first, second), summary = tg.load_prompts(source, config.data, files, 8)
    has(first, source=str(path), row=1, content="Hi", text="<bos>user: Hi<end>assistant: ", columns=rows[0])
    has(second, row=3, token_ids=[BOS, *ids("user: Ho"), END_OF_TURN, *ids("assistant: ")])
    assert summary.startswith("2 prompts, 1 dropped")
    with raises(tg.ConfigError, "row 3: is even"):
        tg.load_prompts(source, config.data, files, 8, {"2": "is even"}.get, True)
