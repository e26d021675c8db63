"""Several training sources, and generated ones. tests/integration/test_dialogues.py trains on a mix."""

import json
import math
from collections import Counter
from fractions import Fraction
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from launching import ROOT, SUPPORT
from samples import make_group
from tiny import write_jsonl

import train_grpo
from train_grpo import ConfigError

GENERATED, REWARDS = SUPPORT / "example_sources.py", SUPPORT / "example_rewards.py"
GAME = "configs/tasks/guess.py:Game"


def configured(train, *overrides):
    return train_grpo.load_config(None, ["model.name=m", f"data.train={json.dumps(train)}", *overrides])


# ---- The order


@given(
    weights=st.lists(st.sampled_from([0, 0.001, 0.1, 0.3, 1, 2, 7, 1000]), min_size=1, max_size=7).filter(any),
    block=st.integers(1, 40),
    seed=st.integers(0, 9),
)
def test_each_step_and_the_whole_run_follow_the_weights(weights, block, seed):
    mix = train_grpo._Mix({str(number): weight for number, weight in enumerate(weights)}, block)
    shares = [Fraction(str(weight)) / sum(Fraction(str(other)) for other in weights) for weight in weights]
    total = Counter()
    for step in range(20):
        before = total.copy()
        for draw in range(step * block, (step + 1) * block):
            name, taken = mix.position(draw, seed)
            assert taken == total
            total[name] += 1
        for number, share in enumerate(shares):
            assert math.floor(share * block) <= (total - before)[str(number)] <= math.ceil(share * block)
            assert abs(total[str(number)] - share * block * (step + 1)) < 2


def test_a_draw_depends_on_the_seed_and_not_on_earlier_calls_or_the_order_of_the_names():
    def order(weights, seed, draws=range(64)):
        mix = train_grpo._Mix(weights, 8)
        return [mix.position(draw, seed) for draw in draws]

    assert order({"a": 1, "b": 2}, 0) == order({"b": 2, "a": 1}, 0, range(63, -1, -1))[::-1]
    assert order({"a": 1, "b": 2}, 0) != order({"a": 1, "b": 2}, 1)
    first_engine = [name for name, _ in order({"a": 1, "b": 1}, 0)[::2]]
    assert 8 < first_engine.count("a") < 24


@pytest.fixture
def files(tmp_path):
    sums = [{"prompt": f"{n} + 1", "answer": n + 1} for n in range(6)]
    words = [{"text": f"Word {n}"} for n in range(18)]
    return {
        "sums": {"path": str(write_jsonl(tmp_path / "sums.jsonl", sums))},
        "words": {
            "path": str(write_jsonl(tmp_path / "words.jsonl", words)),
            "prompt_key": "text",
            "rewards": f"{REWARDS}:constant",
        },
    }


@pytest.fixture
def open_inputs(model):
    def open_inputs(train, *overrides, trains=True):
        fixed = [f"model.name={model()}", "generation.max_new_tokens=8", "grpo.num_prompts_per_step=4"]
        config, said = configured(train, *fixed, *overrides), []
        inputs = train_grpo.Inputs(config, train_grpo.Layout.of(config.vllm, 1), said.append, lambda f: f(), trains)
        inputs.said = "\n".join(said)
        return inputs

    return open_inputs


def drawn(inputs, draws, start=None):
    """The sources and rows of some draws, and a checkpoint after them."""
    stream = train_grpo._PromptStream(inputs, start)
    prompts = [stream.prompt(draw) for draw in draws]
    facts = json.loads(json.dumps({"draws": draws.stop} | stream.checkpoint_facts()))
    after = SimpleNamespace(step=draws.stop // 4, facts=facts, settings={"seed": inputs.config.seed})
    return [(prompt.source_name, prompt.row) for prompt in prompts], after


def rows_of(name, draws):
    return [row for source, row in draws if source == name]


def test_without_weights_sizes_count_and_each_source_has_its_own_epochs(open_inputs, files):
    draws, _ = drawn(open_inputs(files), range(48))
    assert [len(rows_of("sums", draws[start : start + 4])) for start in range(0, 48, 4)] == [1] * 12
    draws, _ = drawn(open_inputs(files, "data.train.sums.weight=1", "data.train.words.weight=1"), range(36))
    epochs = [rows_of("sums", draws)[start : start + 6] for start in (0, 6, 12)]
    assert all(sorted(epoch) == [1, 2, 3, 4, 5, 6] for epoch in epochs) and len(set(map(tuple, epochs))) == 3
    assert sorted(rows_of("words", draws)) == list(range(1, 19))


def test_a_single_source_keeps_the_released_order_and_checkpoint(open_inputs, files):
    draws, after = drawn(open_inputs(files["sums"], "seed=5"), range(20))
    assert rows_of("", draws) == [train_grpo.draw_prompt(range(1, 7), draw, 5, True) for draw in range(20)]
    assert after.facts == {"draws": 20}
    resumed, _ = drawn(open_inputs(files["sums"], "seed=5", "grpo.num_prompts_per_step=3"), range(20, 30), after)
    assert rows_of("", resumed) == [train_grpo.draw_prompt(range(1, 7), draw, 5, True) for draw in range(20, 30)]


def test_a_resume_in_the_middle_of_a_block_repeats_the_order(open_inputs, files):
    inputs = open_inputs(files, "data.train.sums.weight=1", "data.train.words.weight=2")
    first, after = drawn(inputs, range(10))
    assert first + drawn(inputs, range(10, 40), after)[0] == drawn(inputs, range(40))[0]


def test_after_the_mix_changes_each_source_goes_on_where_it_stood(open_inputs, files):
    def stage(sources, draws, start, *overrides):
        return drawn(open_inputs(sources, "data.shuffle=false", *overrides), draws, start)

    first, after = stage(files, range(6), None)
    second, after = stage(files, range(6, 14), after, "data.train.sums.weight=3", "data.train.words.weight=1")
    third, after = stage(files, range(14, 17), after, "data.train.words=null")
    fourth, _ = stage(files, range(17, 25), after, "grpo.num_prompts_per_step=8")
    assert [len(rows_of("sums", part)) for part in (second, third, fourth)] == [6, 3, 2]
    sums, words = (rows_of(name, first + second + third + fourth) for name in files)
    assert sums == [1 + number % 6 for number in range(len(sums))] and words == list(range(1, len(words) + 1))


# ---- Rewards and environments


def test_a_row_is_checked_only_against_the_rewards_of_its_source(open_inputs, files):
    assert "Data, train words: 18 prompts" in open_inputs(files).said
    with pytest.raises(ConfigError, match="words.jsonl, row 1: no column 'answer'"):
        open_inputs(files, "data.train.words.rewards=null")
    with pytest.raises(ConfigError, match="sums.jsonl, row 1: the reward 'of_a_wrapped_answer' takes 'wrapped'"):
        open_inputs(files, f"data.train.sums.rewards={REWARDS}:of_a_wrapped_answer")


def test_a_source_inherits_what_it_does_not_set():
    sources = {"a": "a", "b": {"path": "b", "environment": None, "rewards": "math"}, "c": {"path": "c"}}
    config = configured(sources, f"environment={GAME}", "environment.max_turns=3", f"data.train.c.environment={GAME}")
    for version in (config, train_grpo.Config.model_validate(yaml.safe_load(train_grpo.dump_config(config)))):
        own = [version._for_source(f"train {name}") for name in sources]
        assert [settings.rewards[0].name for settings in own] == ["environment", "math", "environment"]
        assert [settings.environment.is_used and settings.environment.max_turns for settings in own] == [3, False, 8]


def test_a_sources_environment_cannot_lose_the_top_level_one_by_a_slip():
    given = ["model.name=m", "data.train={a: {path: d}}", "environment.tools=math:gcd"]
    with pytest.raises(ConfigError, match="data.train.a.environment: replaces the whole"):
        train_grpo.load_config(None, [*given, "data.train.a.environment.max_turns=2"])
    assert not train_grpo.load_config(None, [*given, "data.train.a.rewards=math", "rewards=[]"]).rewards


def test_an_evaluation_loads_nothing_of_the_training_sources(open_inputs, files, tmp_path):
    (tmp_path / "broken.py").write_text("raise ImportError")
    overrides = [
        f"data.train.sums.rewards={tmp_path}/broken.py:score",
        f"data.validation.w={json.dumps(files['words'])}",
    ]
    inputs = open_inputs(files, *overrides, trains=False)
    assert inputs.prompts == [] and inputs._task("validation w").scorer.rewards[0].title == "constant"


def test_dynamic_sampling_goes_by_the_total_where_a_source_lacks_the_named_reward():
    group = make_group(0, 3, [2, 2])
    for sample in group:
        sample.outcome.rewards, sample.outcome.reward = {"own": 1.0}, float(sample.index)
    assert train_grpo.has_signal(group, "of another source") and not train_grpo.has_signal(group, "own")


def test_the_overlap_warning_covers_every_source(open_inputs, files):
    assert "validation w overlaps" in open_inputs(files, f"data.validation.w={json.dumps(files['words'])}").said


# ---- The settings


def test_overrides_reach_add_remove_and_replace_sources():
    named = {"a": "a.jsonl", "b": ["b1.csv", "b2.csv"]}
    changed = configured(named, "data.train.a.limit=3", "data.train.b=null", "data.train.c=c.jsonl").data.train
    assert {name: (one.path, one.limit) for name, one in changed.items()} == {
        "a": ("a.jsonl", 3),
        "c": ("c.jsonl", None),
    }
    assert configured(named, "data.train={path: x}").data.train.path == "x"
    assert list(configured({"path": "x", "limit": 3}, "data.train={a: y}").data.train) == ["a"]
    own = configured({"a": {"path": "a", "rewards": ["math", "exact_match"]}}, "data.train.a.rewards.1.weight=2")
    assert [reward.weight for reward in own.data.train["a"].rewards] == [1, 2]


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("data.train.a.weight=2", "train.b has no weight"),
        ("data.train.a.weight=-1", "data.train.a.weight: Input should be greater"),
        ("data.train={a: {weight: 0}, b: {weight: 0}}", "every weight is 0"),
        ("data.train.a.wieght=2", "data.train.a.wieght: unknown key. Did you mean 'weight'"),
        ("data.train.a.environment.max_turn=2", "Did you mean 'max_turns'"),
        ("data.train.a.rewards=[mth]", "data.train.a.rewards.0.name: 'mth' is none of"),
        ("data.train.a.rewards=[]", "data.train.a.rewards: .* at least 1"),
        ("data.train.a.rewards=[math, math]", "data.train.a.rewards: 2 are called 'math'"),
        ("data.train.a.rewards=environment", "needs a class in data.train.a.environment.name"),
        ("data.train.a.rewards.0.weight=2", "no rewards of its own"),
        ("data.train.limit=5", "both the source 'a' and the key 'limit'"),
        ("data.train=[{path: a}, {path: b}]", "several sources by name"),
        ("data.train={a: null, b: null}", "data.train: .*no source"),
        (f"data.train.a={GENERATED}:counting", "train.a has no size to go by"),
        (f"data.train.a=[x.jsonl, '{GENERATED}:counting']", "not part of a list"),
        ("data.train.a=absent.py:rows", "absent.py is neither"),
        (f"data.validation={GENERATED}:counting", "needs a `limit`"),
        ("data.validation={path: v, weight: 2}", "weight is not supported"),
        ("grpo.dynamic_sampling_reward=absent", r"none of the rewards \(math\)"),
    ],
)
def test_a_wrong_setting_is_explained(override, problem):
    with pytest.raises(ConfigError, match=problem):
        configured({"a": {"path": "a"}, "b": {"path": "b"}}, override)


# ---- Generated sources


def test_generated_rows_never_run_out_and_depend_only_on_the_seed(open_inputs):
    def seeds(*overrides):
        inputs = open_inputs(
            f"{GENERATED}:counting", f"data.validation={{path: '{GENERATED}:counting', limit: 3}}", *overrides
        )
        stream = train_grpo._PromptStream(inputs, None)
        prompts = [stream.prompt(draw) for draw in (0, 1, 5000)]
        assert [prompt.columns["answer"] for prompt in prompts] == [0, 1, 5000] and stream.epoch_metrics(9) == {}
        return [{prompt.columns["seed"] for prompt in part} for part in (prompts, inputs.validation_sets["default"][0])]

    (trained, held_out), (other_trained, other_held_out) = seeds(), seeds("seed=1")
    assert seeds() == [trained, held_out] and held_out == other_held_out
    assert len(trained | held_out | other_trained) == 9 and max(trained | held_out) < 2**31


def test_with_a_limit_a_function_is_a_data_set_of_that_size(open_inputs):
    draws, _ = drawn(open_inputs({"path": f"{GENERATED}:counting", "limit": 5}), range(10))
    assert sorted(rows_of("", draws)) == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]


def test_a_function_gets_its_sources_kwargs_and_a_file_takes_none(open_inputs):
    inputs = open_inputs({"path": f"{GENERATED}:greeting", "kwargs": {"name": "Ada"}})
    assert inputs._training_prompt("train", 400).content == "Greet Ada"
    with pytest.raises(ConfigError, match="kwargs are for a function"):
        train_grpo.load_config(None, ["model.name=m", "data.train={path: some/data, kwargs: {name: Ada}}"])


def test_a_later_row_that_the_engine_has_no_room_for_is_made_again(open_inputs):
    inputs = open_inputs(f"{GENERATED}:at_times_long")
    prompts = [inputs._training_prompt("train", position) for position in range(256, 276)]
    assert [prompt.row for prompt in prompts] == list(range(257, 277))
    assert all(len(prompt.token_ids) + 8 <= inputs.max_length and "long" not in prompt.text for prompt in prompts)


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("long_from_300", "no usable row 301 with 100 seeds.* dropped as longer than"),
        ("broken_at_300", "row 301: the function, called with an index and a seed, raised ZeroDivisionError"),
        ("without_a_seed", "row 1: .* takes 1 positional argument"),
        ("absent", "has no function 'absent'"),
        ("uuid", "has no function 'uuid'. It is a module"),
        ("unseeded", "two different prompts for one index and seed"),
    ],
)
def test_a_function_that_gives_no_row_is_named(open_inputs, name, problem):
    with pytest.raises(ConfigError, match=problem):
        open_inputs(f"{GENERATED}:{name}")._training_prompt("train", 300)


@pytest.mark.parametrize(("recipe", "shown"), [("mix", "(games row 2,"), ("own-objective", "(row 2,")])
def test_the_recipes_need_no_files(recipe, shown, model, tmp_path, capsys):
    local = [f"model.name={model(max_position_embeddings=512)}", f"output_dir={tmp_path}"]
    train_grpo.dry_run(train_grpo.load_config(ROOT / f"configs/{recipe}.yaml", local), 1, 80)
    assert f"Prompt 2 {shown}" in capsys.readouterr().out
