import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launch.check_metrics import main, parse_check
from train_grpo import load_config

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "launch/check_metrics.py"
VAL = "val/gsm-8k.v2/math/avg@1"
LINES = [
    {"step": 0, VAL: 0.25},
    {"step": 1, "train/reward": 1, "train/loss": 0.5},
    {"step": 2, "train/reward": 2, "train/loss": None, VAL: 0.5},
    {"step": 3, "train/reward": 9, "train/loss": 0.5},
    {"step": 4, "train/reward": 4, "train/loss": 0.5, VAL: 0.75},
    {"step": 5, "train/reward": 3, "train/loss": 0.5, "nan": float("nan"), "text": "1"},
]


def write(folder, lines):
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


@pytest.fixture
def run(tmp_path):
    return write(tmp_path, LINES)


@pytest.fixture
def check(run, capsys):
    def call(*arguments, run=run):
        return main([str(run), *map(str, arguments)]), "".join(capsys.readouterr())

    return call


@pytest.mark.parametrize(
    ("term", "value"),
    [
        ("mean(train/reward)", 3.8),
        ("median(train/reward)", 3),
        ("min(train/reward)", 1),
        ("max(train/reward)", 9),
        ("train/reward[3]", 9),
        ("mean(train/reward[2:4])", 5),
        ("mean(train/reward[:2])", 1.5),
        ("mean(train/reward[4:])", 3.5),
        ("mean(train/reward[-3:-2])", 6.5),
        ("max(train/loss[3:])", 0.5),
        (f"{VAL}[-1]", 0.75),
        (f"mean({VAL}[-2:])", 0.625),
        (f"{VAL}[0]-1", -0.75),
        (f"{VAL}[0] + 5e-1", 0.75),
        ("  MAX ( train/reward [ 1 : 2 ] ) * -.5 ", -1),
        ("step[-1]", 5),
    ],
)
def test_a_term_has_its_value(check, term, value):
    assert check(f"{term}=={value}") == (0, f"PASS  {term.lstrip()}=={value}  ({value} == {value})\n")


@pytest.mark.parametrize(
    ("sign", "codes"), [("<", "110"), ("<=", "100"), (">", "011"), (">=", "001"), ("==", "101"), ("!=", "010")]
)
def test_each_comparison_below_at_and_above_its_limit(check, sign, codes):
    assert "".join(str(check(f"train/reward[2] {sign} {limit}")[0]) for limit in (1, 2, 3)) == codes


def test_one_failure_fails_all_and_each_check_gets_a_line(check):
    assert check("2.0000001 < train/reward[2]", f"{VAL}[-1] > {VAL}[0] + 0.03") == (
        1,
        f"FAIL  2.0000001 < train/reward[2]  (2.0000001 < 2.0)\nPASS  {VAL}[-1] > {VAL}[0] + 0.03  (0.75 > 0.28)\n",
    )


@pytest.mark.parametrize(
    ("term", "reason"),
    [
        ("mean(train/rewrad)", "Did you mean train/reward?"),
        ("train/reward[0]", "no value at step 0"),
        (f"{VAL}[3]", "no value at step 3"),
        ("mean(train/reward[4:2])", "no value in steps 4 to 2"),
        ("mean(train/reward[2:6])", "past the run's last step, 5"),
        (f"mean({VAL}[-4:])", "the run has 3"),
        ("min(train/loss)", "not a finite number at step 2"),
        ("nan[5]", "not a finite number"),
        ("text[5]", "not a finite number"),
        ("max(train/reward) * 1e308", "overflows"),
    ],
)
def test_what_the_run_lacks_never_passes(check, term, reason):
    for text in (f"{term} != 123", f"123 > {term}", f"{term} == {term}"):
        code, shown = check(text)
        assert code == 1 and shown.startswith("FAIL") and reason in shown


ENDS = st.none() | st.integers(-5, 13)


@given(
    st.dictionaries(st.integers(0, 12), st.sampled_from([*range(-9, 10), None, "absent", "absent"]), min_size=6),
    st.sampled_from(["mean", "median", "min", "max"]),
    ENDS,
    ENDS,
    st.integers(-9, 9),
)
def test_a_range_agrees_with_a_naive_computation(column, function, first, last, limit):
    history = {step: {} if v == "absent" else {"m": v if v is None else float(v)} for step, v in sorted(column.items())}
    logged = [step for step in history if history[step]]
    values = []
    for position, step in enumerate(logged, -len(logged)):
        begun = first is None or (position if first < 0 else step) >= first
        ended = last is not None and (position if last < 0 else step) > last
        values += [column[step]] if begun and not ended else []
    within = all(end is None or -len(logged) <= end <= max(column) for end in (first, last))
    term = f"{function}(m[{first}:{last}])".replace("None", "")
    if within and values and None not in values:
        values.sort()
        middle = (values[len(values) // 2] + values[(len(values) - 1) // 2]) / 2
        naive = {"mean": sum(values) / len(values), "median": middle, "min": values[0], "max": values[-1]}[function]
        assert parse_check(f"{term} == {naive}").judge(history)[0]
        assert parse_check(f"{term} < {limit}").judge(history)[0] == (naive < limit)
    else:
        assert not parse_check(f"{term} != 99").judge(history)[0]


@pytest.mark.parametrize(
    "text",
    ["", "m[1]", "m[1] <", "m[1] = 1", "m[1] => 1", "0 < m[1] < 2", "1 < 2", "m < 1", "m[1:2] < 1", "m[] < 1"]
    + ["m[1.5] < 1", "m[-0] < 1", "sum(m) < 1", "mean(m < 1", "m[1]) < 1", "mean(m[1:2:3]) < 1", "m[1] / 2 < 1"]
    + ["m[1] + m[2] < 1", "m[1] + 1 + 1 < 1", "m[1] != nan", "m[1] < inf", "m[1] < 1e999", "m[1] < 1 or True"],
)
def test_bad_syntax_stops_all_checks(check, text):
    code, shown = check("train/reward[1] > 0", text)
    assert code == 2 and shown.startswith(f"Error: Cannot read the check '{text}'") and "PASS" not in shown


def test_input_is_never_executed(check, run):
    touch = f"__import__('pathlib').Path('{run}/touched').touch()"
    for text in (touch, f"{touch} == 1", f"mean({touch}) < 1", f"train/reward[{touch}] < 1", f"step[1] < {touch}"):
        assert check(text)[0] == 2
    (run / "config.yaml").write_text(f"checks: !!python/object/apply:os.mkdir ['{run}/touched']")
    assert check()[0] == check("--config", run / "config.yaml")[0] == 2
    assert not (run / "touched").exists()


def test_control_characters_are_escaped(check, run, capsys):
    write(run, [{"step": 1, "train/reward\x1b[2J": 1}])
    shown = [check("mean(train/reward\x07)\n> 0")[1], check("\x1b[2J")[1], check(run=run / "\x1b[2J")[1]]
    with pytest.raises(SystemExit):
        check("--\x1b[2J")
    for text in (*shown, capsys.readouterr().err.split("error:")[1]):
        assert r"\x1b[2J" in text and text[:-1].isprintable()


def test_only_the_last_line_may_be_cut_short(check, run):
    path = run / "metrics.jsonl"
    whole = path.read_text()
    path.write_text(whole + '{"step": 6, "train/rew')
    assert check("step[-1] == 5", run=path)[0] == 0
    for damage in ('{"step": 6, "train/rew', "[]", '{"loss": 1}', '{"step": 1.5}'):
        path.write_text(f"{damage}\n{whole}")
        assert check("step[-1] == 5") == (2, f"Error: {path}, line 1: not a JSON object with a step\n")
    path.write_text("")
    assert check("step[-1] >= 0")[0] == 1
    path.unlink()
    assert check("step[-1] >= 0")[0] == 2


@pytest.mark.parametrize("config", [None, "", "seed: 1", "checks: []", "checks: [1]", "checks: {a: b}", "checks: ["])
def test_no_usable_checks_is_an_error(check, run, config):
    if config is not None:
        (run / "config.yaml").write_text(config)
    assert check()[0] == check("--config", run / "config.yaml")[0] == 2


def test_where_checks_come_from(check, run):
    (run / "config.yaml").write_text("checks:\n- step[1] == 1")
    (run / "base.yaml").write_text("checks: step[2] == 2")
    (run / "recipe.yaml").write_text("defaults: base.yaml")
    own, recipe, typed = (f"PASS  step[{n}] == {n}  ({n} == {n})\n" for n in (1, 2, 3))
    assert check() == check(run=run / "metrics.jsonl") == (0, own)
    assert check("step[3] == 3") == (0, typed)
    assert check("--config", run / "recipe.yaml") == (0, recipe)
    assert check("--config", run / "recipe.yaml", "step[3] == 3") == (0, recipe + typed)


def test_the_command_is_executable_and_does_not_import_torch(run):
    (run / "config.yaml").write_text("checks: ['max(train/reward) < 9']")
    env = os.environ | {"PATH": str(Path(sys.executable).parent), "PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run([SCRIPT, run], capture_output=True, text=True, env=env, timeout=60)
    assert (result.returncode, result.stdout) == (1, "FAIL  max(train/reward) < 9  (9 < 9)\n")
    assert "yaml" in result.stderr and "torch" not in result.stderr


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_every_recipe_carries_checks_that_parse(recipe):
    assert [parse_check(text) for text in load_config(recipe).checks]


@pytest.mark.parametrize(
    ("recipe", "before", "after", "error"), [("demo", 0.17, 0.84, 1), ("gsm8k", 0.089, 0.156, 1.012)]
)
def test_a_measured_recipe_passes_only_if_it_learns(check, run, recipe, before, after, error):
    for reward, code in ((after, 0), (before, 1)):
        last = {"val/reward": reward, "val/gsm8k/truncation_rate": 0.03, "train/token_mult_prob_error": error}
        write(run, [{"step": 0, "val/reward": before}, {"step": 8} | last])
        assert check("--config", ROOT / f"configs/{recipe}.yaml")[0] == code
