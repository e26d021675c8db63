"""From rows to prompts. test_data_files.py has the file formats."""

import json
import shutil

import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st
from launching import SUPPORT
from tiny import BOS, make_tokenizer, write_jsonl

import train_grpo
from train_grpo import ConfigError

VERL_ROW = {
    "data_source": "made-up",
    "prompt": [{"role": "user", "content": "Six times seven?"}],
    "reward_model": {"style": "rule", "ground_truth": "42"},
    "extra_info": {"index": 0},
}
NESTED = "data.answer_key=reward_model.ground_truth"
OPENED = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "So"}]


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
        ("<bos>user: Q<end>assistant: ", ["data.use_chat_template=false"], True, "<bos>user: Q<end>assistant: "),
        (OPENED, ["data.continue_final_message=true"], True, "<bos>user: Q<end>assistant: So"),
        (OPENED, ["data.chat_template_kwargs.continue_final_message=true"], True, "<bos>user: Q<end>assistant: So"),
        (OPENED[:1], ["data.continue_final_message=true"], True, "<bos>user: Q<end>assistant: "),
        (
            [{"role": "user", "content": [{"type": "text", "text": "Q"}, {"type": "text", "text": "R"}]}],
            ["data.prompt_template=<{prompt}>"],
            True,
            "<bos>user: <QR><end>assistant: ",
        ),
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
        ('{"prompt": "Q", "answer": "N/A"}', "the reference answer 'N/A' marks a missing value"),
        (r'{"prompt": "Q", "answer": "\frac{1}{2}"}', r"in the answer, the \\f of \\frac was read as a control"),
        (r'{"prompt": "Use \boxed{}", "answer": 1}', r"in the prompt, the \\b of \\boxed .* write \\\\boxed"),
        (r'{"prompt": "$2 \times 3$", "answer": 1}', r"in the prompt, the \\t of \\times"),
        (r'{"prompt": [{"role": "user", "content": "a \neq b"}], "answer": 1}', r"in the prompt, the \\n of \\neq"),
        (r'{"prompt": "If $x \ne y$", "answer": 1}', r"in the prompt, the \\n of \\ne "),
        (r'{"prompt": "Q", "answer": "5 \text {cm}"}', r"in the answer, the \\t of \\text "),
        ('{"prompt": "Q", "answer": "None."}', "the reference answer 'None.' marks a missing value"),
        ('{"prompt": "<s>[INST] Q [/INST]", "answer": 1}', "the prompt has been through a chat template"),
        (r'{"prompt": "\sqrt{4}", "answer": 2}', "not valid JSON .*write each backslash twice"),
        (r'{"prompt": "Cut \ud83d", "answer": 2}', "the prompt has .* half of a character"),
        ('{"prompt": "<bos>user: Q<end>assistant: ", "answer": 1}', "the prompt has been through a chat template"),
        ('{"prompt": "user: Q<end>assistant: ", "answer": 1}', "the prompt has been through a chat template"),
        ('{"prompt": "<|im_start|>user Q<|im_end|>", "answer": 1}', "the prompt has been through a chat template"),
        ("""{"prompt": "[{'role': 'user', 'content': 'Q", "answer": 1}""", "the prompt looks like a chat saved as"),
        ('{"prompt": [{"role": "user", "content": [{"type": "image"}]}], "answer": 1}', ".* only blocks of text"),
        ('{"prompt": [{"role": "user", "content": "Q", "tool_calls": 3}], "answer": 1}', "it cannot be made a prompt"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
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
    "text",
    [
        "Columns:\tan apple\tto go\nequal parts\r\nnext",
        r"Put $\frac{1}{2} \times 3$ in \boxed{}",
        "What does <end> mean?",
        '[{"role": "user", "content": "Hi"}] has how many keys?',
        '[{"name": "Ada"}]',
        '{"role": "engineer", "content": "Build"}',
        '{"from": "USD", "to": "EUR", "value": 100}',
        "It costs $5 \ne.g. at $6 each",
    ],
)
def test_text_that_only_resembles_a_mistake_is_kept(load, tmp_path, text):
    (prompt,), _ = load(write_jsonl(tmp_path / "a.jsonl", [{"prompt": text, "answer": 1}]))
    assert prompt.content == text


def test_a_templated_prompt_is_found_inside_the_prompt_template(load, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "<bos>user: Q<end>", "answer": 1}])
    with pytest.raises(ConfigError, match="through a chat template already"):
        load(path, "data.prompt_template=Solve {prompt}")


@pytest.mark.parametrize("failure", ["raise_exception('No B')", "1 // 0", "m.content + 1"])
def test_a_template_that_fails_on_a_row_makes_it_a_bad_row(load, tmp_path, failure):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": text, "answer": 1} for text in "ABC"])
    template = "{% for m in messages %}{{ " + failure + " if m.content == 'B' else m.content }}{% endfor %}"
    chosen = f"data.chat_template_kwargs.chat_template={json.dumps(template)}"
    with pytest.raises(ConfigError, match="a.jsonl, row 2: "):
        load(path, chosen)
    assert [prompt.text for prompt in load(path, chosen, "data.drop_invalid_rows=true")[0]] == ["A", "C"]


def test_a_token_without_an_embedding_makes_a_bad_row(load, model, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([f"<extra{number}>" for number in range(261, 301)])
    tokenizer.save_pretrained(folder := shutil.copytree(model(), tmp_path / "model"))
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"Q <extra{number}>", "answer": 1} for number in (299, 300)])
    with pytest.raises(ConfigError, match="row 2: the token '<extra300>' has the id 300"):
        load(path, f"model.name={folder}")
    (prompt,), _ = load(path, f"model.name={folder}", "data.drop_invalid_rows=true")
    assert max(prompt.token_ids) == 299
    config = train_grpo.load_config(None, [f"model.name={folder}", f"data.train={path}"])
    files = train_grpo.ModelFiles(config.model)
    tools_reply = train_grpo.TurnTemplate(files, config.data).as_text("<extra299><extra300>")
    assert max(files.encode(tools_reply)) == 299


def test_a_huge_prompt_never_reaches_the_tokenizer_whole(load, tmp_path, monkeypatch):
    sizes, encode = [], train_grpo.ModelFiles.encode
    monkeypatch.setattr(train_grpo.ModelFiles, "encode", lambda me, text: sizes.append(len(text)) or encode(me, text))
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "x " * n, "answer": 1} for n in (1, 6_000_000, 2_000_000)])
    with pytest.raises(ConfigError, match="row 2: the prompt has 12,000,000 characters, and the limit is 10,000,000"):
        load(path)
    summary = load(path, "data.drop_invalid_rows=true")[1]
    assert summary.startswith("1 prompts, 1 dropped as longer than 200 tokens, 1 dropped as invalid")
    assert max(sizes) == 100_000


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
    config = train_grpo.load_config(None, [*overrides, f"data.map={SUPPORT}/example_maps.py:add_a_lambda"])
    assert len(train_grpo.Inputs(config, train_grpo.Layout(1), print, lambda make: make()).prompts) == 1
    with pytest.raises(train_grpo.ConfigError, match="row 1: the column 'check' from data.map cannot be sent"):
        train_grpo.Inputs(config, train_grpo.Layout(2), print, lambda make: make())


@pytest.fixture
def inputs(model):
    """What a run reads at its start, and what it says."""

    def read(*overrides):
        config = train_grpo.load_config(None, [f"model.name={model()}", "generation.max_new_tokens=8", *overrides])
        said = []
        return train_grpo.Inputs(config, train_grpo.Layout(1), said.append, lambda make: make()), "\n".join(said)

    return read


@pytest.mark.parametrize(
    ("splits", "chosen"),
    [("train test", "test"), ("train validation test", "validation"), ("train", "train"), ("test", "test")],
)
@pytest.mark.parametrize("is_saved", [False, True])
def test_validation_takes_a_held_out_split_and_names_it(inputs, tmp_path, splits, chosen, is_saved):
    rows = {split: [{"prompt": f"From {split}", "answer": 1}] for split in splits.split()}
    (folder := tmp_path / "set").mkdir()
    if is_saved:
        DatasetDict({split: Dataset.from_list(rows[split]) for split in rows}).save_to_disk(folder)
    for split in [] if is_saved else rows:
        write_jsonl(folder / f"{split}.jsonl", rows[split])
    train = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "From train", "answer": 1}])
    read, said = inputs(f"data.train={train}", f"data.validation={folder}")
    assert [prompt.content for prompt in read.validation_sets["default"][0]] == [f"From {chosen}"]
    assert f"from the split {chosen!r}" in said and ("overlaps the training data" in said) == (chosen == "train")


def test_validation_does_not_guess_among_unusual_splits(inputs, tmp_path):
    rows = Dataset.from_list([{"prompt": "Q", "answer": 1}])
    DatasetDict(train=rows, easy=rows, hard=rows).save_to_disk(tmp_path)
    with pytest.raises(ConfigError, match="has the splits train, easy, hard. Choose one with `split`"):
        inputs(f"data.train={tmp_path}", f"data.validation={tmp_path}")


def test_an_overlap_is_found_through_other_templates_and_spacing(inputs, tmp_path):
    train = write_jsonl(tmp_path / "a.jsonl", [{"prompt": text, "answer": 1} for text in ("A b", "C")])
    rows = [{"prompt": [{"role": "user", "content": text}], "answer": "1"} for text in ("D", " A  b", "E")]
    validation = {"path": str(write_jsonl(tmp_path / "b.jsonl", rows)), "prompt_template": "Solve: {prompt}"}
    said = inputs(f"data.train={train}", f"data.validation={json.dumps(validation)}")[1]
    assert f"1 of its 3 prompts are also trained on, such as {tmp_path}/b.jsonl, row 2." in said


def test_a_sample_column_that_no_row_has_is_refused(inputs, tmp_path):
    train = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q", "answer": 1, "meta": {"level": 2}}])
    with pytest.raises(ConfigError, match="logger.sample_columns: no row has 'levl'"):
        inputs(f"data.train={train}", "logger.sample_columns=[meta.level, levl]")
