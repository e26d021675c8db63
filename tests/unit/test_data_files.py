"""Data files as people save them."""

import bz2
import csv
import gzip
import json
import lzma

import pytest
from datasets import Dataset, DatasetDict
from hypothesis import example, given
from hypothesis import strategies as st
from tiny import write_jsonl
from tool_model import TEMPLATE as TOOL_TEMPLATE

import train_grpo
from train_grpo import ConfigError

ROWS = [
    {"prompt": 'Add 3, 4; say "it"\nplease', "answer": "007", "level": 1},
    {"prompt": "Größe in €?", "answer": "1/2", "level": 2},
]
EXPECTED = [(row["prompt"], row["answer"], row["level"]) for row in ROWS]
CSV = 'prompt{0}answer{0}level\n"Add 3, 4; say ""it""\nplease"{0}007{0}1\nGröße in €?{0}1/2{0}2\n'


def essentials(prompts):
    return [(prompt.content, prompt.columns["answer"], prompt.columns["level"]) for prompt in prompts]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "\n".join(map(json.dumps, ROWS))),
        ("a.JSONL", "\ufeff\r\n" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.csv", CSV.format(",")),
        ("a.csv", CSV.format(",").replace("level", 'level,"long\nnote"')),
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


@pytest.mark.parametrize(("suffix", "compression"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
@pytest.mark.parametrize(("kind", "text"), [("jsonl", "\n".join(map(json.dumps, ROWS))), ("csv", CSV.format(","))])
def test_compressed_text(load, tmp_path, suffix, compression, kind, text):
    (path := tmp_path / f"a.{kind}.{suffix}").write_bytes(compression.compress(text.encode()))
    assert essentials(load(path)[0]) == EXPECTED
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ConfigError, match=f"Cannot read {path}"):
        load(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [("train.csv", CSV.format(",")), ("train.csv", CSV.format(";")), ("data/train.json", json.dumps(ROWS))],
)
def test_a_folders_file_reads_as_it_does_by_its_path(load, tmp_path, name, text):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    assert repr(essentials(load(tmp_path)[0])) == repr(EXPECTED)
    assert essentials(load(tmp_path, "data.train.split=train[1:]")[0]) == EXPECTED[1:]


def test_a_folder_of_numbers_keeps_leading_zeros(load, tmp_path):
    (tmp_path / "train.csv").write_text("prompt,answer,level\nQ,007,01\nR,1.10,2\n")
    assert essentials(load(tmp_path)[0]) == [("Q", "007", "01"), ("R", "1.10", "2")]


def test_what_save_to_disk_wrote(load, tmp_path):
    Dataset.from_list(ROWS).with_format("torch", columns=["level"]).save_to_disk(tmp_path / "one")
    DatasetDict(test=Dataset.from_list(ROWS[:1]), train=Dataset.from_list(ROWS)).save_to_disk(tmp_path / "two")
    assert essentials(load(tmp_path / "one")[0]) == essentials(load(tmp_path / "two")[0]) == EXPECTED
    assert essentials(load(tmp_path / "two", "data.train.split=train[1:]+test")[0]) == EXPECTED[::-1]
    assert essentials(load(tmp_path / "one", "data.train.split=train[:1]")[0]) == EXPECTED[:1]
    with pytest.raises(ConfigError, match="Unknown split 'test'"):
        load(tmp_path / "one", "data.train.split=test")


def test_a_pattern_or_a_list_of_files(load, tmp_path, monkeypatch):
    write_jsonl(tmp_path / "part2.jsonl", ROWS[1:])
    write_jsonl(tmp_path / "part1.jsonl", ROWS[:1])
    Dataset.from_list(ROWS[1:]).to_parquet(tmp_path / "b.parquet")
    monkeypatch.chdir(tmp_path)
    for source in ("part*.jsonl", "**/part?.jsonl", "[part1.jsonl, b.parquet]", "{path: [part1.jsonl, b.*]}"):
        assert essentials(load(source)[0]) == EXPECTED
    (tmp_path / "part3.jsonl").write_text("\n{")
    with pytest.raises(ConfigError, match="part3.jsonl, row 2: not valid JSON"):
        load("part*.jsonl")
    with pytest.raises(ConfigError, match="no file matches"):
        load("[part1.jsonl, other*.jsonl]")


@pytest.mark.parametrize(
    "text", ['"To be" is from which play?', '"To be, or not"', '"To be, or not', '"Hamlet"', 'A 5" nail']
)
@pytest.mark.parametrize("ending", ["\n", "\t\n"])
def test_quotes_in_a_plain_tsv_are_text(load, tmp_path, text, ending):
    (tmp_path / "a.tsv").write_text(f"prompt\tanswer\n{text}\t1\nNext\t2{ending}")
    assert [prompt.content for prompt in load(tmp_path / "a.tsv")[0]] == [text, "Next"]


@pytest.mark.parametrize(
    ("cells", "texts"),
    [(['"a, b"', '"c, d"', "e", '"f, g"'], ["a, b", "c, d", "e", "f, g"]), (['"say ""a"""', '"b"'], ['say "a"', "b"])],
)
def test_a_tsv_that_a_program_quoted_loses_those_quotes(load, tmp_path, cells, texts):
    (tmp_path / "a.tsv").write_text("prompt\tanswer\n" + "".join(f"{cell}\t1\n" for cell in cells))
    assert [prompt.content for prompt in load(tmp_path / "a.tsv")[0]] == texts


def test_a_folders_card_may_name_another_encoding(load, tmp_path):
    (tmp_path / "a.csv").write_bytes("prompt,answer\nGröße,1\n".encode("latin-1"))
    card = "---\nconfigs:\n- {config_name: default, data_files: a.csv, encoding: latin-1}\n---\n"
    (tmp_path / "README.md").write_text(card)
    assert load(tmp_path)[0][0].content == "Größe"


@pytest.mark.parametrize("later", ["C,3", '"C, quoted",3'])
def test_an_unclosed_quote_spoils_only_its_line(load, tmp_path, later):
    (path := tmp_path / "a.csv").write_text(f'prompt,answer\nA,1\n"B,2\n{later}\nD,4\n')
    with pytest.raises(ConfigError, match="row 2: a quote in line 3 is not closed"):
        load(path)
    assert [prompt.columns["answer"] for prompt in load(path, "data.drop_invalid_rows=true")[0]] == ["1", "3", "4"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "prompt,answer\nA,1\nGröße,2\nC,3\n"),
        ("a.jsonl", "\n".join(f'{{"prompt": "{text}", "answer": 1}}' for text in ("A", "Größe", "C"))),
    ],
)
def test_a_byte_that_is_not_utf8_spoils_only_its_row(load, tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode("cp1252"))
    with pytest.raises(ConfigError, match="row 2: it is not UTF-8"):
        load(tmp_path / name)
    assert [prompt.content for prompt in load(tmp_path / name, "data.drop_invalid_rows=true")[0]] == ["A", "C"]


CELLS = st.text('ab ,;"\t\n', max_size=6).map("Q{}".format) | st.text('ab ,;"', max_size=6).map("{}Q".format)


@given(
    st.lists(CELLS, min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
@example(texts=["Q\t\n"], separator="\t", quoting=csv.QUOTE_MINIMAL)
def test_any_table_that_python_writes_reads_back(tmp_path_factory, texts, separator, quoting):
    with (path := tmp_path_factory.getbasetemp() / "table.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator, quoting=quoting).writerows(
            [("prompt", "answer"), *((t, 1) for t in texts)]
        )
    source = train_grpo.SourceConfig(path=str(path), prompt_key="prompt", answer_key="answer")
    lines = [line for line in path.read_text().splitlines() if line.strip()]
    is_bare_tsv = (separator, quoting) == ("\t", csv.QUOTE_MINIMAL)
    if is_bare_tsv and "\n" in "".join(texts) and all(line.count("\t") == 1 for line in lines):
        # Each line would also do as a row of a TSV without quoting.
        with pytest.raises(train_grpo.ConfigError, match="may be text, or begin a field of several lines"):
            list(train_grpo.read_rows(source))
    else:
        assert [row["prompt"] for row in train_grpo.read_rows(source)] == texts


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


CHATS = [
    [{"role": "system", "content": 'It\'s "brief"'}, {"role": "user", "content": "Add\nthem"}],
    [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": None, "tool_calls": [call("add", a=1, b=2), call("say", text="hi")]},
        {"role": "tool", "name": "add", "content": "3"},
    ],
]
RENDERED = [
    '<bos>system: It\'s "brief"<end>user: Add\nthem<end>assistant: ',
    '<bos>user: Q<end>assistant: <tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'
    '<tool_call>{"name": "say", "arguments": {"text": "hi"}}</tool_call><end>tool: 3<end>assistant: ',
]


def with_arguments_as_text(rows):
    return json.loads(
        json.dumps(rows), object_hook=lambda d: d | {k: json.dumps(d[k]) for k in d.keys() & {"arguments"}}
    )


def with_chats_as(write, rows):
    return [row | {"prompt": write(row["prompt"])} for row in rows]


SAVERS = {
    "a.jsonl": write_jsonl,
    "openai.jsonl": lambda path, rows: write_jsonl(path, with_arguments_as_text(rows)),
    "text.jsonl": lambda path, rows: write_jsonl(path, with_chats_as(json.dumps, rows)),
    "twice.jsonl": lambda path, rows: write_jsonl(path, with_chats_as(json.dumps, with_chats_as(json.dumps, rows))),
    "a.parquet": lambda path, rows: Dataset.from_list(rows).to_parquet(path),
    "saved": lambda path, rows: Dataset.from_list(rows).save_to_disk(path),
    "json.csv": lambda path, rows: Dataset.from_list(with_chats_as(json.dumps, rows)).to_csv(path),
    "python.tsv": lambda path, rows: Dataset.from_list(with_chats_as(repr, rows)).to_csv(path, sep="\t"),
}


@pytest.mark.parametrize("name", SAVERS)
def test_chats_with_tool_calls_give_the_same_prompts_in_every_format(load, tmp_path, name):
    SAVERS[name](tmp_path / name, [{"prompt": chat, "answer": 1} for chat in CHATS])
    assert [prompt.text for prompt in load(tmp_path / name, template=TOOL_TEMPLATE)[0]] == RENDERED


def test_a_chat_column_that_datasets_saved_to_csv(load, tmp_path):
    Dataset.from_list([{"prompt": CHATS[0], "answer": 1}]).to_csv(tmp_path / "a.csv")
    assert load(tmp_path / "a.csv")[0][0].text == RENDERED[0]
