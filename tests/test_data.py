import json

import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from launching import TESTS
from tiny import BOS, write_jsonl

import train_grpo
from train_grpo import ConfigError

ROWS = [
    {"prompt": 'Add 3, 4; say "it"\nplease', "answer": "007", "level": 1},
    {"prompt": "Größe in €?", "answer": "1/2", "level": 2},
]
EXPECTED = [(row["prompt"], row["answer"], row["level"]) for row in ROWS]
CSV = 'prompt{0}answer{0}level\n"Add 3, 4; say ""it""\nplease"{0}007{0}1\nGröße in €?{0}1/2{0}2\n'


@pytest.fixture
def load(model):
    def load(path, *overrides, **model_changes):
        config = train_grpo.load_config(
            None, [f"model.name={model(**model_changes)}", f"data.train={path}", *overrides]
        )
        files, check = train_grpo.ModelFiles(config.model), train_grpo.Scorer(config.rewards).check_answer
        return train_grpo.load_prompts(config.data.train, config.data, files, 56, check)

    return load


def essentials(prompts):
    return [(prompt.content, prompt.columns["answer"], prompt.columns["level"]) for prompt in prompts]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "\n".join(map(json.dumps, ROWS))),
        ("a.JSONL", "\ufeff\r\n" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
        ("a.csv", CSV.format(",")),
        ("a.csv", "\ufeff" + CSV.format(";")),
        ("a.tsv", CSV.format("\t")),
        ("a.csv", "My questions, 2026\n\n" + CSV.format(";") + ";;\n\n"),
        ("a.csv", CSV.format(",").replace("prompt,answer", "Prompt, ANSWER ")),
        ("a [1].csv", CSV.format(",")),
    ],
)
def test_files_as_people_save_them(load, tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert repr(essentials(load(tmp_path / name)[0])) == repr(EXPECTED)


def test_parquet_and_a_data_set_with_subsets_and_splits(load, tmp_path):
    Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet")
    Dataset.from_list(ROWS[:1]).to_parquet(tmp_path / "b.parquet")
    assert essentials(load(tmp_path / "a.parquet")[0]) == EXPECTED
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- {config_name: main, data_files: [{split: test, path: a.parquet}]}"
        "\n- {config_name: other, data_files: [{split: train, path: b.parquet}]}\n---\n"
    )
    assert essentials(load(tmp_path, "data.train.subset=main", "data.train.split=test")[0]) == EXPECTED
    with pytest.raises(ConfigError, match="Unknown split"):
        load(tmp_path, "data.train.subset=other", "data.train.split=test")


def test_json_values_keep_their_type(load, tmp_path):
    answers = [18, "007", "2024-01-02", 1.5]
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q", "answer": answer} for answer in answers])
    assert [prompt.columns["answer"] for prompt in load(path, "rewards=exact_match")[0]] == answers


VERL_ROW = {
    "data_source": "made-up",
    "prompt": [{"role": "user", "content": "Six times seven?"}],
    "reward_model": {"style": "rule", "ground_truth": "42"},
    "extra_info": {"index": 0},
}
NESTED = "data.answer_key=reward_model.ground_truth"


@pytest.mark.parametrize(
    ("rows", "overrides"),
    [
        ([{"question": "Six times seven?", "answer": "6*7=<<6*7=42>>42\n#### 42"}], ["data.prompt_key=question"]),
        ([{"problem": "Six times seven?", "answer": r"\frac{84}{2}", "solution": ""}], ["data.prompt_key=problem"]),
        (
            [{"problem": "Six times seven?", "solution": r"It is $\boxed{42}$.", "answer": "42", "level": 1}],
            ["data.prompt_key=problem", "data.answer_key=solution"],
        ),
        ([VERL_ROW] * 100, [NESTED, "data.drop_duplicates=true"]),
        ([VERL_ROW], [NESTED]),
    ],
    ids=["gsm8k", "deepscaler", "math-500", "dapo", "verl"],
)
def test_well_known_layouts_need_config_alone(load, tmp_path, rows, overrides):
    Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    (prompt,), _ = load(tmp_path / "a.parquet", *overrides)
    assert prompt.text == "<bos>user: Six times seven?<end>assistant: "
    assert train_grpo.math_reward(["Answer: 42", "Answer: 7"], [prompt.columns["answer"]] * 2) == [1, 0]


@pytest.mark.parametrize(
    ("content", "overrides", "template", "text"),
    [
        ("Q", [], True, "<bos>user: Q<end>assistant: "),
        ("Q", ["data.chat_template_kwargs.thinking=true"], True, "<bos>user: Q<end>assistant: <think>\n"),
        (
            "Q",
            ["data.system_prompt=S", r"data.prompt_template={prompt} \boxed{}"],
            True,
            r"<bos>system: S<end>user: Q \boxed{}<end>assistant: ",
        ),
        (
            [{"role": "system", "content": "Own"}, {"role": "user", "content": "Q"}],
            ["data.system_prompt=S", "data.prompt_template=<{prompt}>"],
            True,
            "<bos>system: Own<end>user: <Q><end>assistant: ",
        ),
        ("Q", ["data.use_chat_template=false"], True, "<bos>Q"),
        ("Q", [], False, "<bos>Q"),
        ("<bos>Q", [], False, "<bos>Q"),
        ([{"role": "user", "content": "Q"}], ["data.system_prompt=S"], False, "<bos>S\n\nQ"),
    ],
)
def test_rendering_has_one_bos(load, tmp_path, content, overrides, template, text):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": content, "answer": 1}])
    (prompt,), _ = load(path, *overrides, **({} if template else {"template": None}))
    assert prompt.text == text
    assert prompt.token_ids[0] == BOS and BOS not in prompt.token_ids[1:]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"question": "Q", "answer": 1}', "no column 'prompt' among .*question"),
        ('{"prompt": "Q"}', "no column 'answer'"),
        ('{"prompt": " ", "answer": 1}', "the prompt is empty"),
        ('{"prompt": [{"role": "user", "content": ""}], "answer": 1}', "the prompt is empty"),
        ('{"prompt": ["Q"], "answer": 1}', "a chat message needs a role"),
        ('{"prompt": [{"role": "assistant", "content": "1"}], "answer": 1}', "the chat ends with the assistant"),
        ('{"prompt": "Q", "answer": ""}', "the reference answer is empty"),
        ('{"prompt": "Q", "answer": "see the appendix"}', "the reference answer 'see the appendix' is no number"),
        ('{"prompt": "Q", "answer": ', "not valid JSON"),
        ("7", "a row must be an object"),
    ],
)
def test_a_bad_row_is_named_or_dropped_and_counted(load, tmp_path, line, message):
    path = tmp_path / "rows.jsonl"
    path.write_text(f'{{"prompt": "A", "answer": 0}}\n\n{line}\n{{"prompt": "B", "answer": 0}}\n')
    with pytest.raises(ConfigError, match=f"rows.jsonl, row 3: {message}"):
        load(path)
    prompts, summary = load(path, "data.drop_invalid_rows=true")
    assert [prompt.row for prompt in prompts] == [1, 4]
    assert "1 dropped as invalid" in summary


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.format(",").encode("cp1252"), "not UTF-8"),
        ("a.csv", b"prompt,answer\nAdd 3, 4,7\n", "more fields than the header"),
        ("a.csv", b"prompt,answer,answer\nQ,1,2\n", "2 columns are called 'answer'"),
        ("a.csv", b"question;answer\nQ;1\n", r"no column 'prompt' among \['question', 'answer'\]"),
        ("a.csv", b"prompt;answer\nQ;2,5\n", "row 1: the answer '2,5' may have a decimal comma"),
        ("a.csv", b"prompt,answer\n", "no rows under the header"),
        ("a.jsonl", b"", "empty"),
        ("a.json", b'[{"prompt": "Q",]', "not valid JSON"),
        ("a.parquet", b"text", "Cannot read"),
        ("a.xlsx", b"PK", "must end in"),
    ],
)
def test_an_unreadable_file_is_explained(load, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        load(tmp_path / name)


def test_long_prompts_are_dropped_and_counted(load, tmp_path):
    # The template adds 19 tokens, and 56 of the context's 256 are kept for the completion.
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "x" * n, "answer": 1} for n in (10, 181, 182)])
    prompts, summary = load(path)
    assert [len(prompt.token_ids) for prompt in prompts] == [29, 200]
    assert summary == "2 prompts, 1 dropped as longer than 200 tokens"
    with pytest.raises(ConfigError, match="no usable row.*3 dropped as longer than 20"):
        load(path, "data.max_prompt_tokens=20")


def test_map_changes_and_drops_rows(load, tmp_path):
    (tmp_path / "task.py").write_text("def shape(row):\n    return {'prompt': f'{row[\"n\"]}?'} if row['n'] else None")
    path = write_jsonl(tmp_path / "a.jsonl", [{"n": n, "answer": n} for n in range(4)])
    prompts, summary = load(path, f"data.map={tmp_path}/task.py:shape", "data.train.limit=2")
    assert [(prompt.content, prompt.columns["n"]) for prompt in prompts] == [("1?", 1), ("2?", 2)]
    assert "1 dropped by data.map" in summary


def test_decoding_keeps_think_tags_and_survives_ids_beyond_the_tokenizer(model):
    files = train_grpo.ModelFiles(train_grpo.ModelConfig(name=str(model())))
    ids = files.tokenizer.encode("<think>a</think>b ,<end>")
    assert files.decode([*ids, 299]) == "<think>a</think>b ,"


@pytest.mark.parametrize("key", ["quantization_config", "vision_config"])
def test_unsupported_models_are_refused(tmp_path, model, key):
    for file in model().glob("*.json"):
        extra = {key: {"some": 1}} if file.name == "config.json" else {}
        (tmp_path / file.name).write_text(json.dumps(json.loads(file.read_text()) | extra))
    with pytest.raises(ConfigError, match="not supported"):
        train_grpo.ModelFiles(train_grpo.ModelConfig(name=str(tmp_path)))


@given(st.integers(1, 40), st.integers(0, 2**40), st.integers(0, 5))
def test_each_pass_draws_every_prompt_once(count, seed, epoch):
    drawn = [train_grpo.draw_prompt(range(count), epoch * count + n, seed, True) for n in range(count)]
    assert sorted(drawn) == list(range(count))
    following = [train_grpo.draw_prompt(range(count), (epoch + 1) * count + n, seed, True) for n in range(count)]
    assert count < 12 or drawn != following


def test_a_column_that_cannot_reach_other_ranks_is_refused_with_its_row(model, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Q", "answer": 1}')
    overrides = [f"model.name={model()}", f"data.train={tmp_path}/rows.jsonl", "generation.max_new_tokens=8"]
    config = train_grpo.load_config(None, [*overrides, f"data.map={TESTS}/example_maps.py:add_a_lambda"])
    assert len(train_grpo.Inputs(config, train_grpo.Layout(1), print, lambda make: make()).prompts) == 1
    with pytest.raises(train_grpo.ConfigError, match="row 1: the column 'check' from data.map cannot be sent"):
        train_grpo.Inputs(config, train_grpo.Layout(2), print, lambda make: make())
