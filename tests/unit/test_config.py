import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from launching import ROOT

import train_grpo
from train_grpo import ConfigError, load_config

REQUIRED = ["model.name=some/model", "data.train=some/data"]


def configured(*overrides):
    return load_config(None, [*REQUIRED, *overrides])


def test_defaults_are_inherited_in_order_and_relative_to_each_file(tmp_path):
    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/root.yaml").write_text("model: {name: a/b}\ndata: {train: rows.jsonl}\nseed: 1\nloss:\n")
    (tmp_path / "bases/rows.jsonl").touch()
    (tmp_path / "bases/one.yaml").write_text("defaults: root.yaml\noptimizer: {lr: 1e-5, warmup_steps: 3}\nseed: 2")
    (tmp_path / "two.yaml").write_bytes("\ufeffseed: 3\r\ndeepspeed: {a: {b: 1e6}}".encode())
    (tmp_path / "run.yaml").write_text("defaults: [bases/one.yaml, two.yaml]\noptimizer: {warmup_steps: 4}")
    config = load_config(tmp_path / "run.yaml", ["+grpo.num_epochs=2", "++deepspeed.a.c=False"])
    assert (config.seed, config.optimizer.lr, config.optimizer.warmup_steps, config.grpo.num_epochs) == (3, 1e-5, 4, 2)
    assert config.data.train.path == str(tmp_path / "bases/rows.jsonl")
    assert config.deepspeed == {"a": {"b": 1e6, "c": False}}


@pytest.mark.parametrize("spelling", ["False", "false", "FALSE", '"False"', "no", "0"])
def test_false_is_false(spelling):
    config = configured(f"vllm.use_inductor={spelling}", f"vllm.sleep={spelling}")
    assert config.vllm.use_inductor is False
    assert config.vllm.sleep is False


def test_false_is_false_in_free_form_mappings():
    config = configured('data.chat_template_kwargs={enable_thinking: "False"}')
    assert config.data.chat_template_kwargs == {"enable_thinking": False}


@pytest.mark.parametrize(
    "text", ["Q: {prompt}", "{prompt}", r"{prompt} Put it after #### or in \boxed{}", "a={prompt}"]
)
def test_text_in_an_override_stays_as_typed(text):
    assert configured(f"data.prompt_template={text}").data.prompt_template == text


@pytest.mark.parametrize("text", ["2026.10", "1e5", "007", "1_000", "0x1F", "2026-12-28", "no", "12:30"])
def test_a_setting_that_is_text_keeps_its_spelling(text, tmp_path):
    (tmp_path / "run.yaml").write_text(f"output_dir: {text}\ngeneration:\n  stop_strings:\n    - {text}")
    config = load_config(tmp_path / "run.yaml", REQUIRED)
    assert (config.output_dir, config.generation.stop_strings) == (text, [text])
    assert configured(f"output_dir={text}").output_dir == text


def test_a_data_folder_may_be_named_like_a_number():
    assert configured("data.train=2026.10", "data.validation=2026.20").data.train.path == "2026.10"


def test_kwargs_are_a_plain_mapping_to_yaml():
    assert yaml.safe_dump(configured("rewards.0.kwargs.time_limit=1.50").rewards[0].kwargs) == "time_limit: 1.5\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (r"{prompt} Put it in \boxed{}", r"the \\b of \\boxed was read as a control character.*single quotes"),
        (r"{prompt} as \frac{a}{b}", r"the \\f of \\frac"),
        (r"{prompt} in \text{}", r"the \\t of \\text"),
        (r"{prompt} as \Lambda", r"the \\L of \\Lambda"),
        (r"{prompt} like \b42\b", r"\\b was read as a control character"),
        (r"{prompt} as \sqrt{a}", "a backslash begins an escape"),
    ],
)
def test_latex_in_double_quotes_is_explained(text, message, tmp_path):
    (tmp_path / "run.yaml").write_text(f'data:\n  prompt_template: "{text}"')
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "run.yaml", REQUIRED)
    with pytest.raises(ConfigError, match=message):
        configured(f'data.prompt_template="{text}"')
    (tmp_path / "run.yaml").write_text(f"data:\n  prompt_template: '{text}'")
    assert load_config(tmp_path / "run.yaml", REQUIRED).data.prompt_template == text


def test_line_breaks_and_tabs_in_double_quotes_are_meant():
    assert configured(r'data.system_prompt="A:\n\ttext\nnext\r\n"').data.system_prompt == "A:\n\ttext\nnext\r\n"


def evaluation(*overrides):
    return train_grpo.parse_arguments(["--eval", *overrides])


def test_an_evaluation_needs_no_training_data():
    assert evaluation("model.name=a/b", "data.validation=c/d").data.train is None
    with pytest.raises(ConfigError, match="data.train: is required"):
        load_config(None, ["model.name=a/b", "data.validation=c/d", "data.train=null"])


def test_an_evaluation_begins_with_the_settings_of_its_checkpoint(tmp_path):
    (checkpoint := tmp_path / "moved/checkpoints/step_3").mkdir(parents=True)
    trained = configured("data.validation=c/d", "model.lora.r=4", "rewards=[math, exact_match]", "output_dir=gone")
    for folder in (checkpoint, tmp_path / "moved"):
        (folder / "config.yaml").write_text(train_grpo.dump_config(trained))
    for named in (f"checkpoint.resume_from={checkpoint}", f"output_dir={tmp_path}/moved"):
        config = evaluation(named, "rewards.1.weight=3", "data.validation.default.samples=8")
        assert (config.model, config.output_dir) == (trained.model, str(tmp_path / "moved"))
        assert (config.rewards[1].weight, config.data.validation["default"].samples) == (3, 8)
    resume = f"checkpoint.resume_from={checkpoint}"
    for overrides in (
        ["data.validation={path: e/f, samples: 2}"],
        ["data.validation.path=e/f", "data.validation.samples=2"],
    ):
        ((name, source),) = evaluation(resume, *overrides).data.validation.items()
        assert (name, source.path, source.samples) == ("default", "e/f", 2)
    assert list(evaluation(resume, "data.validation.more=e/f").data.validation) == ["default", "more"]
    assert evaluation(resume, "model.name=moved/base").model.lora.r == 4
    with pytest.raises(ConfigError, match="no run or checkpoint with a config.yaml"):
        evaluation(f"checkpoint.resume_from={tmp_path}")


@given(st.floats(min_value=0, allow_infinity=False))
def test_any_number_survives_an_override(lr):
    assert configured(f"optimizer.lr={lr!r}").optimizer.lr == lr


@pytest.mark.parametrize(
    "name", ["dr_grpo", "Dr. GRPO", "DrGRPO", "dr-grpo", f"{ROOT}/configs/algorithms/dr_grpo.yaml"]
)
def test_a_preset_goes_over_the_config_and_under_the_overrides(name, tmp_path):
    (tmp_path / "run.yaml").write_text("loss: {normalization: sequence, entropy_bonus: 0.1}")
    arguments = ["loss.ratio_clip_max=0.3", "--preset", name, "--config", str(tmp_path / "run.yaml"), *REQUIRED]
    loss = train_grpo.parse_arguments(arguments).loss
    assert (loss.normalization, loss.entropy_bonus, loss.ratio_clip_max) == ("constant", 0.1, 0.3)


def test_a_setting_that_does_nothing_is_pointed_out():
    assert list(train_grpo.idle_settings(configured())) == []
    for idle in (
        "logger.wandb.project=p",
        "grpo.batch_multiplier=2",
        "grpo.carry_over_kv_cache=true",
        "grpo.reward_shaping.overlong_buffer_penalty=0.5",
    ):
        (warning,) = train_grpo.idle_settings(configured(idle))
        assert "nothing without" in warning


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(ConfigError, match="'ppo' is no file, and none of cispo, dapo"):
        train_grpo.parse_arguments(["--preset", "ppo", *REQUIRED])


def test_other_trainers_spellings_of_off_are_understood():
    assert [configured(f"generation.top_k={off}").generation.top_k for off in (0, -1, "null")] == [None] * 3
    scales = [configured(f"grpo.normalize_rewards={text}").grpo.normalize_rewards for text in ("True", "false", "None")]
    assert scales == ["group", "none", "none"]


@pytest.mark.parametrize("other", ["use_importance_sampling_correction=false", "seq_logprob_error_threshold=2"])
def test_carry_over_is_refused_where_stale_tokens_would_be_mishandled(other):
    with pytest.raises(ConfigError, match=f"carry_over_steps: .*{other.partition('=')[0]}"):
        configured("grpo.carry_over_steps=1", f"loss.{other}")


def test_a_kept_kv_cache_is_refused_with_an_engine_that_sleeps():
    with pytest.raises(ConfigError, match="carry_over_kv_cache: vllm.sleep"):
        configured("grpo.carry_over_steps=1", "grpo.carry_over_kv_cache=true", "vllm.sleep=true")


def test_routing_replay_is_refused_with_a_pipeline_or_without_experts(model):
    with pytest.raises(ConfigError, match="no routing with vllm.pipeline_parallel_size"):
        configured("model.routing_replay=true", "vllm.pipeline_parallel_size=2")
    with pytest.raises(ConfigError, match="for the mixtures of experts .* not llama"):
        train_grpo.dry_run(configured(f"model.name={model()}", "model.routing_replay=true"), 1, 80)


def test_overrides_reach_into_shorthands():
    config = configured("data.train.split=dev", "rewards=[math, exact_match]", "rewards.1.weight=0.5")
    assert (config.data.train.path, config.data.train.split) == ("some/data", "dev")
    assert [(reward.name, reward.weight) for reward in config.rewards] == [("math", 1), ("exact_match", 0.5)]
    assert configured("rewards.0.kwargs.after_think=true").rewards[0].kwargs == {"after_think": True}


def test_sources_inherit_from_data_unless_they_say_otherwise():
    sets = "{a: x/a, b: {path: x/b, prompt_key: problem, system_prompt: null}}"
    data = configured("data.prompt_key=q", "data.system_prompt=Hi", f"data.validation={sets}").data
    assert [(s.prompt_key, s.system_prompt) for s in data.validation.values()] == [("q", "Hi"), ("problem", None)]
    assert list(configured("data.validation=x/a").data.validation) == ["default"]
    assert configured("data.validation=x/a", "data.validation.samples=4").data.validation["default"].samples == 4


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("grpo.max_steps=3", "grpo.max_steps: unknown key. Did you mean 'max_num_steps'"),
        ("loss.kl_penalty=1", "Did you mean 'loss.reference_policy_kl_penalty'"),
        ("learning_rate=1", "Did you mean 'optimizer.lr'"),
        ("optimiser.lr=1", "Did you mean 'optimizer'"),
        ("grpo.rewards=math", "'rewards' belongs at the top level, not under 'grpo'"),
        ("data.seed=1", "'seed' belongs at the top level, not under 'data'"),
        ("lora=true", "Did you mean 'model.lora'. It belongs under 'model'"),
        ("lr=1", "Did you mean 'optimizer.lr'"),
        ("grpo.temperature=1", "Did you mean 'generation.temperature'"),
        ("optimizer.step_size=1", "The keys here are .*lr"),
        ("data.validation={a: {path: x, sample: 2}}", "Did you mean 'samples'"),
        ("rewards=maths", "Did you mean 'math'"),
        ("rewards=[math, math]", "give each its own label"),
        ("rewards=[]", "rewards"),
        ("rewards.3.weight=1", "position from 0 to 0"),
        ("rewards=missing.py:score", "missing.py is neither"),
        ("generation.stop=END", "Did you mean 'generation.stop_strings'|Did you mean 'stop_strings'"),
        (r"generation.stop_strings=\n\nQ:", "use double quotes"),
        ("preset=dapo", "--preset NAME"),
        ("generation.top_p=0", "greater than 0"),
        ("generation.top_k=1", "greater than or equal to 2"),
        ('generation.stop_strings=[""]', "at least 1 character"),
        ("grpo.dynamic_sampling_reward=maths", r"'maths' is none of the rewards \(math\)"),
        ("grpo.reward_shaping.overlong_buffer_length=1025", "more than generation.max_new_tokens"),
        ("grpo.normalize_rewards=prompt", "'group', 'batch' or 'none'"),
        ("loss={use_cispo: true, ratio_clip_c: 3}", "no meaning with use_cispo"),
        ("grpo.seq_logprob_error_threshold=2", "Did you mean 'loss.seq_logprob_error_threshold'"),
        ("generation.temperature=0", "generation.temperature"),
        ("vllm.tensor_parallel_size=0", "greater than 0"),
        ("guard.hang_timeout=soon", "guard.hang_timeout: 'soon' must be seconds"),
        ("model.lora={r: 8, lora_dropout: 0.1}", "engine has no dropout"),
        ("model.lora.alpha=16", "Did you mean 'model.lora.lora_alpha'"),
        ("rewards=environment", "needs a class in environment.name"),
        ("environment.tools=add", "must look like FILE.py:FUNCTION"),
        ("vllm.kwargs.logprobs_mode=raw_logprobs", "decides logprobs_mode itself"),
        ("deepspeed.zero_optimization.stage=2", "must be 3"),
        ("deepspeed.zero_optimization=null", "must be a mapping"),
        ("deepspeed.zero_optimization.offload_optimizer.device=nvme", "set optimizer.offload instead"),
        ("vllm.kwargs.gpu_memory_utilization=0.5", "see vllm.kv_cache_gib"),
        ("grpo.num_generations_per_prompt=1", "greater than or equal to 2"),
        ("grpo.train_global_batch_size=513", "larger than a rollout of 512"),
        ("packing.tokens=big", r"packing.tokens: .*integer.*'auto'"),
        ("vllm.use_inductor=maybe", "boolean"),
        ("optimizer.lr=nan", "finite"),
        ("data.prompt_template=Solve", "must contain {prompt}"),
        ("run.yaml", "after --config"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(ConfigError, match=message):
        configured(override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "model.name: is required"),
        ("defaults: run.yaml", "inherits from itself"),
        ("defaults: gone.yaml", "gone.yaml"),
        ("seed: 1\nseed: 2", "'seed' appears twice"),
        ("optimizer.lr: 1", "dots do not nest: put 'lr' under 'optimizer'"),
        ("a: [", "line 1"),
        ("- 1", "must hold a mapping"),
    ],
)
def test_a_broken_file_is_named(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "run.yaml")


@pytest.mark.parametrize("recipe", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_a_saved_config_means_the_same_from_any_folder(recipe, tmp_path, monkeypatch):
    config = load_config(recipe)
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False))
    monkeypatch.chdir(tmp_path)
    assert repr(load_config("saved.yaml")) == repr(config)
    sources = load_config("saved.yaml", ["data.prompt_key=other"]).data._train_sources
    assert {source.prompt_key for source in sources.values()} == {"other"}


def test_help_lists_every_key(capsys):
    with pytest.raises(SystemExit):
        train_grpo.parse_arguments(["--help"])
    shown = capsys.readouterr().out

    def leaves(tree, prefix=""):
        for key, value in tree.items():
            value = {"N": value[0]} if key == "rewards" else value
            yield from leaves(value, f"{prefix}{key}.") if value and isinstance(value, dict) else [prefix + key]

    keys = list(leaves(configured("data.validation.NAME=x").model_dump()))
    assert len(keys) > 70
    assert [key for key in keys if f"  {key} = " not in shown] == []


def test_only_data_train_has_the_keys_of_a_source():
    keys = dict(train_grpo.config_keys())
    assert "data.train.path" in keys and "model.vision.train" in keys
    assert [key for key in keys if key.startswith("model.vision.train.")] == []
