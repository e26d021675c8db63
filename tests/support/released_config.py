"""A program against the released errors and config. See released_usage.py."""

import io
import json
import typing
from collections.abc import Callable
from types import SimpleNamespace

import pydantic
import yaml
from released_examples import configured
from released_usage import has, raises

import train_grpo as tg


def check_errors():
    has(tg.RunError("a"), args=("a",), exit_code=1)
    errors = [tg.ConfigError("a"), tg.GuardError("a"), tg.Disagreement("a"), tg.RewardError("a"), tg.ResourceError("a")]
    assert [error.exit_code for error in errors] == [2, 3, 3, 4, 5]
    assert all(isinstance(error, tg.RunError) for error in [*errors, tg.Stopped("a")])
    assert isinstance(errors[0], ValueError) and isinstance(errors[2], tg.GuardError)
    has(tg.Stopped("Ctrl-C"), reason="Ctrl-C", exit_code=130)
    has(tg.Stopped("SIGTERM", "Go on."), reason="SIGTERM", exit_code=0, args=("Stopped by SIGTERM. Go on.",))
    assert tg.excerpt("a\n") == r"'a\n'" and tg.excerpt("abcdefghij", 6) == "'ab ... ij'"
    assert (
        tg.did_you_mean("mth", ["math", "format"]) == " Did you mean 'math'?" and tg.did_you_mean("x", ["math"]) == ""
    )


def check_readers_of_values():
    assert tg.check_template("Q: {prompt}") == "Q: {prompt}"
    with raises(ValueError, "{prompt}"):
        tg.check_template("Q:")
    assert tg.read_booleans({"a": "False", "b": {"c": "true"}, "d": "x"}) == {"a": False, "b": {"c": True}, "d": "x"}
    assert [tg.read_duration(text) for text in ("3h30m", "1-00:01:02", "90", 7)] == [12600, 86462, 90, 7]
    assert tg.expand("a", "path") == {"path": "a"} and tg.expand({"b": 1}, "path") == {"b": 1}
    assert tg.name_validation_sets("a") == {"default": {"path": "a"}}
    assert tg.name_validation_sets({"x": "a", "y": None}) == {"x": {"path": "a"}}
    assert [tg.as_list(value) for value in (None, 1, [1, 2])] == [[], [1], [1, 2]]
    assert [tg.read_scale(value) for value in (True, False, None, "Batch")] == ["group", "none", "none", "batch"]
    assert [tg.read_switch(value) for value in (True, "false", {"r": 2})] == [{}, None, {"r": 2}]
    assert tg.read_modules("q_proj, v_proj") == ["q_proj", "v_proj"] and tg.read_modules(".*_proj") == ".*_proj"
    assert tg.list_tools("a, b") == ["a", "b"] and tg.list_tools(None) == []
    assert tg.list_rewards(["math", {"name": "format"}]) == [{"name": "math"}, {"name": "format"}]


def check_locating_files(folder):
    (file := folder / "mine.py").write_text("def twice(x):\n    return 2 * x\n")
    (folder / "chat.jinja").write_text("{{ messages }}")
    info = SimpleNamespace(context=[folder])
    assert tg.locate("mine.py", info) == str(file) and tg.locate("absent", info) == "absent"
    assert tg.locate_function("mine.py:twice", info) == tg.locate_tool("mine.py:twice", info) == f"{file}:twice"
    assert tg.locate_reward("mine.py:twice", info) == f"{file}:twice"
    assert tg.locate_reward("math", info) == "math" and tg.locate_tool("method", info) == "method"
    assert tg.read_template_file({"chat_template": "chat.jinja"}, info) == {"chat_template": "{{ messages }}"}
    assert tg.import_file(str(file)).twice(4) == 8 and tg.load_function(f"{file}:twice")(5) == 10
    assert tg.load_function("json:dumps") is json.dumps
    assert tg.locate_preset("Dr. GRPO").parts[-2:] == ("algorithms", "dr_grpo.yaml")


def check_a_section_of_ones_own(folder):
    class Mine(tg.Section):
        size: int | tg.Auto = tg.setting("auto", "Its size.")
        count: typing.Annotated[int, tg.only(1, "Counting")] = tg.setting(1, "Must be 1.")
        path: tg.Location = "absent"
        function: tg.Function = "json:dumps"
        template: tg.Template = "{prompt}"
        kwargs: tg.Kwargs = None
        texts: tg.Texts = "one"
        level: tg.SequenceLevel = "product"
        name: tg.Name = "a.b"
        share: tg.Fraction = 0.5
        seconds: tg.Seconds = "2m"

    has(Mine(), size="auto", count=1, kwargs={}, texts=["one"], level="product", seconds=120)
    (folder / "here").touch()
    assert Mine.model_validate({"path": "here"}, context=[folder]).path == str(folder / "here")
    wrong = {"size": "x", "count": 2, "function": "x", "template": "x", "level": "x", "name": "a b", "share": 1, "x": 1}
    for key, value in wrong.items():
        with raises(pydantic.ValidationError, key):
            Mine(**{key: value})
    described = [(key, info.description) for key, info in tg.config_keys(Mine, "mine.")]
    assert described == [("mine.size", "Its size."), ("mine.count", "Must be 1.")]
    assert tg.Section().model_dump() == {} and tg.Section.model_config["extra"] == "forbid"


def check_constants():
    has(tg, GIB=2**30, OVERLONG_PENALTY="overlong_penalty", Metrics=dict[str, float], Message=dict[str, typing.Any])
    has(tg, Drawn=dict[str, tuple[list[int], list[float]]])
    assert isinstance(tg.T, typing.TypeVar) and typing.get_origin(tg.ChunkLoss) is Callable
    assert {"math", "exact_match", "format", "environment"} <= set(tg.BUILT_IN_REWARDS)
    assert {"model", "dtype", "max_model_len"} <= tg.RESERVED_VLLM_KWARGS and "bool$" in tg.UNION_MEMBER


# fmt: off
def check_defaults():
    lora, model, source = tg.LoraConfig(), tg.ModelConfig(name="m"), tg.SourceConfig(path="p")
    has(lora, r=None, lora_alpha=None, target_modules=None, use_rslora=None, lora_dropout=0, adapter=None, merge=False)
    has(model, name="m", dtype="auto", activation_checkpointing="auto", offload="auto", compile=True,
        float32_head=False, routing_replay=False, trust_remote_code=False, lora=None)
    has(source, path="p", subset=None, split="train", limit=None, prompt_key=None, answer_key=None,
        prompt_template=None, system_prompt=None, map=None)
    has(tg.ValidationConfig(path="p"), path="p", samples=1, temperature=None, top_p=1, top_k=None, max_new_tokens=None)
    has(data := tg.DataConfig(train=source), train=source, validation={}, prompt_key="prompt", answer_key="answer",
        prompt_template=None, system_prompt=None, map=None, use_chat_template=True, chat_template_kwargs={},
        max_prompt_tokens=None, drop_invalid_rows=False, drop_duplicates=False, shuffle=True)
    has(reward := tg.RewardConfig(name="math"), name="math", label=None, weight=1, kwargs={}, timeout=300,
        concurrency=32, main_thread="auto", on_error="stop", max_failure_rate=0.25, pass_threshold=1, title="math")
    has(environment := tg.EnvironmentConfig(), name=None, kwargs={}, tools=[], tool_parser="auto", max_turns=8,
        max_turn_tokens=None, max_observation_tokens=1024, timeout=60, concurrency=None, unfinished_reward=0,
        is_used=False)
    has(shaping := tg.RewardShapingConfig(), overlong_buffer_length=0, overlong_buffer_penalty=1)
    has(grpo := tg.GrpoConfig(), num_prompts_per_step=32, num_generations_per_prompt=16, max_num_steps=100,
        val_period=10, val_at_start=True, val_at_end=True, train_global_batch_size=None, num_epochs=1,
        carry_over_steps=0, carry_over_kv_cache=False, use_leave_one_out_baseline=False, normalize_rewards="group",
        use_dynamic_sampling=False, dynamic_sampling_reward=None, dynamic_sampling_max_gen_batches=10,
        batch_multiplier=1, reward_shaping=shaping, overlong_filtering=False, keeps_kv_cache=False)
    has(generation := tg.GenerationConfig(), temperature=1, top_p=1, top_k=None, max_new_tokens=1024, stop_strings=[],
        truncates=False)
    has(loss := tg.LossConfig(), normalization="token", sequence_level_importance_ratios=False,
        force_on_policy_ratio=False, ratio_clip_min=0.2, ratio_clip_max=0.2, ratio_clip_c=None, use_cispo=False,
        reference_policy_kl_penalty=0, reference_policy_kl_type="k3", use_on_policy_kl_approximation=False,
        entropy_bonus=0, use_importance_sampling_correction=True, sequence_level_correction=False,
        truncated_importance_sampling_ratio=2, truncated_importance_sampling_ratio_min=0,
        truncated_importance_sampling_type="truncate", seq_logprob_error_threshold=None, needs_whole_sequences=False)
    has(optimizer := tg.OptimizerConfig(), lr=1e-6, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, max_grad_norm=1,
        warmup_steps=0, decay="constant", min_lr_ratio=0.1, offload="auto")
    has(packing := tg.PackingConfig(), tokens="auto", share_prompts=True)
    has(vllm := tg.VllmConfig(), tensor_parallel_size=1, pipeline_parallel_size=1, expert_parallel_size=1,
        use_inductor=True, decode_steps=8, quantization=None, moe_backend="triton", sleep="auto", kv_cache_gib="auto",
        kwargs={})
    has(guard := tg.GuardConfig(), max_token_mult_prob_error=1.25, hang_timeout="auto")
    has(checkpoint := tg.CheckpointConfig(), save_period=50, keep_last=2, keep_every=None, keep_top_k=0,
        metric_name="val/reward", higher_is_better=True, resume_from=None, time_limit=None)
    has(logger := tg.LoggerConfig(), max_samples=None, verbose=False, wandb_enabled=False, wandb={})
    has(tg.Config(model=model, data=data), seed=0, output_dir="runs/default", model=model, data=data, rewards=[reward],
        environment=environment, grpo=grpo, generation=generation, loss=loss, optimizer=optimizer, packing=packing,
        vllm=vllm, deepspeed={}, guard=guard, checkpoint=checkpoint, logger=logger, checks=[], overlong_buffer_tokens=0)
# fmt: on


def check_derived_settings():
    assert tg.RewardConfig(name="json:dumps").title == "dumps" and tg.RewardConfig(name="math", label="a").title == "a"
    assert tg.EnvironmentConfig(tools=["json:dumps"]).is_used and tg.GenerationConfig(top_k=5).truncates
    assert tg.GrpoConfig(carry_over_steps=1, carry_over_kv_cache=True).keeps_kv_cache
    assert tg.LossConfig(sequence_level_importance_ratios=True).needs_whole_sequences
    assert configured("grpo.reward_shaping.overlong_buffer_length=0.25").overlong_buffer_tokens == 256
    (warning,) = tg.idle_settings(configured("grpo.carry_over_kv_cache=true"))
    assert "grpo.carry_over_kv_cache" in warning and not list(tg.idle_settings(configured()))


def check_validators_called_again_after_a_change():
    config = configured()
    assert config.check_algorithm() is config.check_engine() is config.check_together() is config
    assert config.check_reward_names() is config and config.loss.check_together() is config.loss
    assert config.environment.check_methods() is config.environment
    config.grpo.train_global_batch_size, config.checkpoint.keep_top_k = 513, 1
    config.vllm.quantization, config.model.dtype = "fp8", "float32"
    config.grpo.dynamic_sampling_reward, config.environment.tools = "absent", ["method"]
    config.loss.use_cispo, config.loss.ratio_clip_c = True, 3
    with raises(ValueError, "train_global_batch_size"):
        config.check_algorithm()
    with raises(ValueError, "vllm.quantization"):
        config.check_engine()
    with raises(ValueError, "checkpoint.metric_name"):
        config.check_together()
    with raises(ValueError, "dynamic_sampling_reward"):
        config.check_reward_names()
    with raises(ValueError, "ratio_clip_c"):
        config.loss.check_together()
    with raises(ValueError, "'method'"):
        config.environment.check_methods()
    config.environment.name, config.data.prompt_key = "json:JSONEncoder", "question"
    config.deepspeed = {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}
    assert [reward.name for reward in config.fill_rewards().rewards] == ["environment"]
    assert config.take_over_offloading().optimizer.offload is True and config.deepspeed == {"zero_optimization": {}}
    assert config.data.fill_sources().train.prompt_key == "question"
    dumped = config.data.without_inherited_keys(config.data.train, lambda source: source.model_dump())
    assert dumped["path"] == "?" and "prompt_key" not in dumped
    assert tg.GenerationConfig.check_escapes(["\n"]) == ["\n"] and tg.VllmConfig.keep_reserved({"a": 1}) == {"a": 1}
    with raises(ValueError, "backslash"):
        tg.GenerationConfig.check_escapes([r"\n"])
    with raises(ValueError, "max_model_len"):
        tg.VllmConfig.keep_reserved({"max_model_len": 1})


def check_reading_and_writing(folder):
    loader = tg.ConfigLoader(io.StringIO("lr: 1e-6\nlist: [1]"))
    assert loader.construct_mapping(loader.get_single_node(), deep=True) == {"lr": 1e-6, "list": [1]}
    with raises(yaml.YAMLError, "'a'"):
        yaml.load("a: 1\na: 2", tg.ConfigLoader)
    assert tg.merge({"a": {"b": 1, "c": 2}, "d": [1]}, {"a": {"b": 3}, "d": []}) == {"a": {"b": 3, "c": 2}, "d": []}
    assert [tg.parse_override_value(text) for text in ("1e-3", "[1]", "null", "a: #")] == [1e-3, [1], None, "a: #"]
    assert tg.apply_override({"a": {"b": 1}}, ["a", "c"], 2) == {"a": {"b": 1, "c": 2}}
    assert tg.apply_override(["math"], ["0", "weight"], 2, "rewards") == [{"name": "math", "weight": 2}]
    (folder / "base.yaml").write_text("seed: 1\nmodel: {name: m}\ndata: {train: p}")
    (file := folder / "run.yaml").write_text("defaults: base.yaml\nseed: 2")
    assert tg.read_config_file(file, folders := []) == {"seed": 2, "model": {"name": "m"}, "data": {"train": "p"}}
    assert set(folders) == {folder}
    config = tg.load_config(file, ["optimizer.lr=0.5"], ["gspo"])
    assert (config.seed, config.optimizer.lr, config.loss.sequence_level_importance_ratios) == (2, 0.5, True)
    assert tg.Config.model_validate(yaml.safe_load(tg.dump_config(config))).model_dump() == config.model_dump()
    arguments = ["--config", str(file), "--preset", "gspo", "optimizer.lr=0.5"]
    options, parsed = tg.parse_command([*arguments, "--dry-run", "--ranks", "4"])
    has(options, dry_run=True, eval=False, ranks=4, gpu_gib=None, preset=["gspo"], overrides=["optimizer.lr=0.5"])
    assert parsed == tg.parse_arguments(arguments) == config


def check_explanations():
    assert dict(tg.config_keys())["rewards.N.weight"].default == 1 and "grpo.max_num_steps = 100" in tg.config_help()
    assert "'optimizer.lr'" in tg.explain_unknown_key("learning_rate")
    with raises(pydantic.ValidationError, "seed") as caught:
        tg.Config(model={"name": "m"}, data={"train": "p"}, seed=-1)
    assert "\n  seed: " in tg.explain_invalid_config(caught.value)
