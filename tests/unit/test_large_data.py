"""Large sources: read as a stream and in parallel, and kept on disk. Here a large source is one of a few rows."""

import datetime
import gzip
import json
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import tracemalloc
from decimal import Decimal

import psutil
import pyarrow.parquet
import pytest
from datasets import Dataset
from launching import ROOT
from tiny import write_jsonl
from vision_models import make_vision_model, noise

import train_grpo
from train_grpo import ConfigError

ROWS = [{"prompt": f"Q{number}", "answer": str(number)} for number in range(30)]


@pytest.fixture
def start(model, tmp_path, monkeypatch):
    """The inputs of a run. What it says goes to `start.said`."""
    monkeypatch.setattr(train_grpo, "_LARGE_SOURCE_ROWS", 5)
    monkeypatch.setattr(train_grpo._row_cache(), "CHUNK_ROWS", 4)

    def inputs(source, *overrides, cache=tmp_path / "cache"):
        path = write_jsonl(tmp_path / "rows.jsonl", source) if isinstance(source, list) else source
        settings = [f"model.name={model()}", f"data.train={path}", "generation.max_new_tokens=8", *overrides]
        config, inputs.said = train_grpo.load_config(None, settings), []
        return train_grpo.Inputs(config, train_grpo.Layout(1), inputs.said.append, lambda f: f(), cache_folder=cache)

    return inputs


def everything(inputs):
    sets = inputs._training_sets.values()
    return [repr(vars(prompt) | {"token_ids": prompt.token_ids.tolist()}) for prompts in sets for prompt in prompts]


def is_on_disk(inputs):
    return all(isinstance(prompts, train_grpo._CachedPrompts) for prompts in inputs._training_sets.values())


def same_as_in_memory(start, *arguments):
    expected, said = start(*arguments, cache=None), start.said
    for _ in range(2):
        actual = start(*arguments)
        assert is_on_disk(actual) and everything(actual) == everything(expected)
        assert [line for line in start.said if "reading in parallel" not in line] == said
        assert actual.max_length == expected.max_length
    return actual


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: 1 / 0)


def mixed_rows(chance):
    kinds = [
        lambda n: {"prompt": f"Q{n}", "answer": "007", "level": n},
        lambda n: {"prompt": [{"role": "user", "content": f"Q{n}"}], "answer": [n, r"\frac{1}{2}"]},
        lambda n: {"prompt": "long" * 100 + str(n), "answer": 1},
        lambda n: {"prompt": f"Q{n}", "answer": "n/a"},
        lambda n: {"question": "No prompt"},
        lambda n: {},
    ]
    return [chance.choices(kinds, [6, 3, 1, 1, 1, 1])[0](chance.randrange(12)) for _ in range(40)]


@pytest.mark.parametrize("seed", range(4))
def test_the_prompts_and_the_counts_are_those_of_a_source_in_memory(start, seed):
    settings = ["data.drop_invalid_rows=true", f"data.drop_duplicates={bool(seed % 2)}"]
    same_as_in_memory(start, mixed_rows(random.Random(seed)), *settings, *["data.train.limit=9"][: seed // 2])
    assert "dropped as invalid" in start.said[-1] or seed > 1


def test_repeats_are_found_across_chunks(start):
    inputs = same_as_in_memory(start, ROWS[:7] * 3, "data.drop_duplicates=true")
    assert [prompt.row for prompt in inputs.prompts] == [1, 2, 3, 4, 5, 6, 7]
    assert start.said == ["Data, train: 7 prompts, 14 dropped as repeats"]


def test_values_keep_their_types(start, tmp_path):
    more = {"code": "007", "day": datetime.date(2026, 1, 2), "price": Decimal("1.50"), "blob": b"\0"}
    Dataset.from_list([row | more for row in ROWS]).to_parquet(tmp_path / "rows.parquet")
    assert same_as_in_memory(start, tmp_path / "rows.parquet").prompts[29].columns == ROWS[29] | more
    (tmp_path / "rows.csv").write_text("prompt;answer;code;level\n" + "Q;1;7;2\n" * 20 + "Q;007;007;2.5\n")
    prompts = same_as_in_memory(start, tmp_path / "rows.csv").prompts
    assert [list(prompts[at].columns.values()) for at in (0, -1)] == [["Q", "1", "7", 2], ["Q", "007", "007", 2.5]]


def test_named_sources_and_a_function_are_cached_each_on_its_own(start, tmp_path):
    (tmp_path / "make.py").write_text("def row(index, seed):\n    return {'prompt': f'S{seed}', 'answer': index}")
    made = f"{{path: '{tmp_path}/make.py:row', limit: 9}}"
    inputs = same_as_in_memory(start, f"{{a: {write_jsonl(tmp_path / 'a.jsonl', ROWS)}, b: {made}}}")
    assert inputs._training_prompt("train b", 3).source_name == "b"


def test_bad_rows_are_found_before_training_at_every_start(start):
    rows = [*ROWS, {"prompt": "Q", "answer": r"\boxed{\frac{1}}}}"}, *ROWS, {"prompt": " ", "answer": 1}]
    for _ in range(2):
        with pytest.raises(ConfigError, match="row 31: the reference answer .*\n.*row 62: the prompt is empty"):
            start(rows)


def test_a_column_that_a_reward_needs_is_looked_for_in_every_row(start, tmp_path):
    (tmp_path / "own.py").write_text("def reward(completions, level, **_):\n    return level")
    rows = [row | {"level": 1} for row in ROWS]
    start([*rows, ROWS[0], *rows])
    with pytest.raises(ConfigError, match="row 31: the reward .* takes 'level'"):
        start([*rows, ROWS[0], *rows], f"rewards=[math, '{tmp_path}/own.py:reward']")


def test_an_overlap_with_validation_and_a_rare_column_are_found(start, tmp_path):
    held_out = write_jsonl(tmp_path / "test.jsonl", [{"prompt": "New", "answer": 1}, ROWS[17]])
    rows = [*ROWS, {"prompt": "Q", "answer": 1, "meta": {"id": 1}}]
    same_as_in_memory(start, rows, f"data.validation={held_out}", "logger.sample_columns=[meta, meta.id]")
    assert "1 of its 2 prompts are also trained on" in start.said[-1]
    with pytest.raises(ConfigError, match="no row has 'meta.name'"):
        start(rows, "logger.sample_columns=[meta.name]")


def test_a_restart_reads_no_row_and_other_ranks_get_only_a_path(start, monkeypatch):
    expected = everything(start(ROWS))
    assert "Data, train: reading in parallel, into" in start.said[0]
    forbid(monkeypatch, train_grpo, "read_json_rows")
    inputs = start(ROWS, "data.shuffle=false", "optimizer.lr=1")
    assert everything(inputs) == expected
    sent = pickle.dumps(inputs._training_sets["train"])
    assert b"Q17" not in sent and pickle.loads(sent)[17].content == "Q17"


def test_a_map_sees_each_row_once_and_in_order_and_nothing_is_tokenised_again(start, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text("seen = []\ndef count(row):\n    seen.append(1)\n    return {'n': len(seen)}")
    setting = f"data.map={tmp_path}/own.py:count"
    inputs = start(ROWS, setting)
    assert is_on_disk(inputs) and [prompt.columns["n"] for prompt in inputs.prompts] == list(range(1, 31))
    train_grpo.import_file(f"{tmp_path}/own.py").seen.clear()
    forbid(monkeypatch, train_grpo._PromptReader, "read")
    assert everything(start(ROWS, setting)) == everything(inputs)


def test_a_file_that_changed_under_the_same_size_and_time_is_read_again(start, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    start(path)
    before, chunks = path.stat(), set((tmp_path / "cache/train").glob("*.chunk"))
    path.write_text(path.read_text().replace("Q17", "X17"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert same_as_in_memory(start, path).prompts[17].content == "X17"
    now = set((tmp_path / "cache/train").glob("*.chunk"))
    assert len(now - chunks) == len(chunks - now) == 1, "the other chunks stay, and the old one goes"


def test_a_map_whose_result_changed_by_any_cause_is_not_served_from_the_cache(start, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(
        "import os\ndef add(row):\n    return {'prompt': row['prompt'] + os.environ['END']}"
    )
    for end in "?!":
        monkeypatch.setenv("END", end)
        assert same_as_in_memory(start, ROWS, f"data.map={tmp_path}/own.py:add").prompts[29].content == "Q29" + end


@pytest.mark.parametrize(
    "change",
    [
        "data.prompt_template='Solve {prompt}'",
        "data.train.system_prompt=Be brief",
        "data.prompt_key=answer",
        "data.use_chat_template=false",
        "data.max_prompt_tokens=22",
        "data.train.limit=7",
    ],
)
def test_a_changed_setting_is_not_served_from_the_cache(start, change):
    rows = [{"prompt": "Q" * number, "answer": str(number)} for number in range(1, 30)]
    before = everything(start(rows))
    assert everything(same_as_in_memory(start, rows, change)) != before


def test_a_changed_template_tokenizer_or_date_is_not_served_from_the_cache(start, model, tmp_path, monkeypatch):
    from transformers.utils import chat_template_utils

    folder = shutil.copytree(model(), tmp_path / "model")
    seen = []

    def check():
        seen.append(everything(same_as_in_memory(start, ROWS, f"model.name={folder}")))
        assert seen[-1] not in seen[:-1]

    check()
    template = "{{ messages[0].content }}{% if messages[0].content == 'Q29' %}END{{ strftime_now('%Y') }}{% endif %}"
    for end in "AB":
        (folder / "chat_template.jinja").write_text(template.replace("END", end))
        check()
    clock = type("Clock", (), dict.fromkeys(["now", "today"], staticmethod(lambda: datetime.datetime(1999, 1, 1))))
    monkeypatch.setattr(train_grpo, "date", clock)
    monkeypatch.setattr(chat_template_utils, "datetime", clock)
    check()
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["Q"], ids["R"] = ids["R"], ids["Q"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    check()


@pytest.mark.parametrize("pattern", ["*.chunk", "*.npy", "*.json"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, path.stat().st_size // 2)])
def test_a_cache_that_lost_a_file_or_its_end_is_made_again(start, tmp_path, pattern, damage):
    start(ROWS)
    damage(min((tmp_path / "cache/train").glob(pattern)))
    same_as_in_memory(start, ROWS)


def test_a_small_source_stays_in_memory_and_its_earlier_cache_goes(start, tmp_path):
    assert is_on_disk(start(ROWS))
    assert not is_on_disk(start(ROWS[:5])) and not is_on_disk(start(ROWS, "data.train.limit=5"))
    assert not list((tmp_path / "cache").iterdir())


OWN_OBJECTS = """
calls, CHAT = [], [{"role": "user", "content": ""}]

class Unloadable(Exception):
    def __init__(self, one, other):
        super().__init__(one)

def reuse(row):
    CHAT[0]["content"] = row["prompt"]
    return {"prompt": CHAT}

def reused(index, seed):
    return reuse({"prompt": f"Q{index}"}) | {"answer": str(index)}

def late(row):
    calls.append(1)
    return {"n": len(calls), "more": VALUE if len(calls) > AFTER else None}
"""


@pytest.mark.parametrize("count", [4, 30])
def test_a_map_or_a_function_may_reuse_its_chat(start, tmp_path, count):
    (tmp_path / "own.py").write_text(OWN_OBJECTS)
    mapped = ROWS[:count], f"data.map={tmp_path}/own.py:reuse"
    for arguments in (mapped, (f"{tmp_path}/own.py:reused", f"data.train.limit={count}")):
        assert [prompt.content[0]["content"] for prompt in start(*arguments).prompts] == [f"Q{n}" for n in range(count)]


@pytest.mark.parametrize(("value", "after"), [("lambda: 1", 0), ("Unloadable(1, 2)", 21), ("bytes(2**20)", 21)])
def test_from_a_row_that_cannot_be_stored_on_all_prompts_are_in_memory(start, tmp_path, value, after):
    (tmp_path / "own.py").write_text(f"{OWN_OBJECTS}\nVALUE, AFTER = {value}, {after}")
    inputs = start([*ROWS, ROWS[0]], f"data.map={tmp_path}/own.py:late", "data.drop_duplicates=true")
    assert not is_on_disk(inputs) and [prompt.columns["n"] for prompt in inputs.prompts] == list(range(1, 31))
    assert inputs.prompts[-1].columns["more"] is train_grpo.import_file(f"{tmp_path}/own.py").VALUE


def test_a_parquet_file_is_read_only_up_to_the_limit_and_by_its_content(start, tmp_path):
    path = tmp_path / "rows.parquet"
    for word in ("Old", "New"):
        Dataset.from_dict({"prompt": [word] * 30, "answer": ["1"] * 30}).to_parquet(path)
        os.utime(path, (0, 0))
        assert start(path).prompts[0].content == word
    Dataset.from_list(ROWS * 100).to_parquet(path, batch_size=1000)
    last_group = pyarrow.parquet.read_metadata(path).row_group(2).column(0)
    with path.open("r+b") as file:
        file.seek(last_group.data_page_offset)
        file.write(bytes(20))
    assert len(start(path, "data.train.limit=3").prompts) == 3
    with pytest.raises(ConfigError, match="Cannot read"):
        start(path)


def test_a_program_that_asks_for_all_prompts_gets_a_list_that_the_run_then_uses(start):
    inputs = start(ROWS, "data.shuffle=false")
    inputs.prompts.reverse()
    assert inputs._training_prompt("train", 0).content == "Q29"


def test_an_image_after_the_first_rows_is_not_lost_in_silence(start, tmp_path):
    vision_model = f"model.name={make_vision_model(tmp_path / 'model', 'qwen2.5-vl')}"
    noise(0).save(tmp_path / "a.png")
    rows = [*ROWS, {"prompt": "Q", "answer": "1", "image": "a.png"}]
    assert is_on_disk(start(ROWS, vision_model)) and is_on_disk(start(rows, vision_model, "model.vision=false"))
    with pytest.raises(ConfigError, match="row 31: it has an image, .* set model.vision to true or false"):
        start(rows, vision_model)
    assert start(rows, vision_model, "model.vision=true").prompts[30].images


def test_a_worker_that_is_killed_gives_a_message(start, monkeypatch):
    monkeypatch.setattr(train_grpo._PromptReader, "read", lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(train_grpo.ResourceError, match="A process that read .*rows.jsonl was killed"):
        start(ROWS)


def test_a_worker_outlasts_the_signals_that_a_scheduler_sends_to_all(start, monkeypatch):
    read = train_grpo._PromptReader.read

    def signalled(*arguments, **options):
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            os.kill(os.getpid(), number)
        return read(*arguments, **options)

    monkeypatch.setattr(train_grpo._PromptReader, "read", signalled)
    assert len(start(ROWS).prompts) == 30


def test_the_workers_end_with_their_parent(tmp_path):
    program = (
        "import itertools, pathlib, sys, row_cache\n"
        "cache = row_cache.RowCache(pathlib.Path(sys.argv[1]), '')\n"
        "results = cache.read(itertools.count(), lambda rows: [(1, 1, ())])\n"
        "print(next(results), flush=True)\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-B", "-c", program, tmp_path], cwd=ROOT / "configs/data", **pipes) as parent:
        parent.stdout.readline()
        assert parent.children()
        parent.kill()
        assert parent.communicate(timeout=60)[0] == b"", "each worker holds this pipe open"


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.jsonl.gz", "rows.csv", "rows.tsv", "folder/train.jsonl"])
def test_a_file_is_never_whole_in_memory(load, tmp_path, name):
    padding = "x" * 2000
    lines = [json.dumps({"prompt": "Q", "answer": "1", "more": padding})] * 10_000
    if name.endswith("sv"):
        separator = "," if name.endswith("csv") else "\t"
        lines = [separator.join(cells) for cells in [("prompt", "answer", "more"), *[('"Q"', "1", padding)] * 10_000]]
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    with (gzip.open if name.endswith(".gz") else open)(path, "wt") as file:
        file.write("\n".join(lines))
    arguments = tmp_path / name.partition("/")[0], "data.train.limit=10", "data.drop_invalid_rows=true"
    load(*arguments)  # which imports
    tracemalloc.start()
    try:
        assert len(load(*arguments)[0]) == 10
        assert tracemalloc.get_traced_memory()[1] < 4e6, "a fifth of the file"
    finally:
        tracemalloc.stop()
