"""LoRA's settings, targets and merging, without a trainer."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import make_adapter

import train_grpo


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return make_adapter(model("qwen2"), tmp_path_factory.mktemp("adapter"))


@given(st.integers(0, 2**63 - 1), st.floats(-0.01, 0.01, width=64), st.sampled_from([-3.0, 0.02, 1e-4]))
def test_rounding_gives_a_neighbour_and_is_right_on_average(seed, change, size):
    base = torch.full((512, 512), size).bfloat16()
    exact, step = base.float() * (1 + change), abs(size) / 128
    rounded = train_grpo.round_without_bias(exact, seed).double()
    assert (rounded - exact).abs().max() <= step and len(rounded.unique()) <= 2
    assert abs((rounded - exact).mean()) < 0.01 * step
    assert torch.equal(train_grpo.round_without_bias(base.float(), seed), base)


def test_a_merge_in_bfloat16_keeps_an_adapter_below_its_precision():
    torch.manual_seed(0)
    sizes = {(512, 256): 0.1, (8, 256): 0.03, (512, 8): 1e-4}
    base, down, up = (torch.randn(shape).mul(size).bfloat16() for shape, size in sizes.items())
    tensors = {"l.base_layer.weight": base, "l.lora_A.default.weight": down, "l.lora_B.default.weight": up}
    delta = 2 * up.double() @ down.double()

    def kept(merged):
        return ((merged.double() - base.double()) * delta).sum() / delta.square().sum()

    assert kept((base.double() + delta).bfloat16()) < 0.2
    assert kept(train_grpo.merge_adapter(tensors, {"l": 2.0})["l.weight"]) == pytest.approx(1, abs=0.05)


def outline(base, *overrides):
    config = train_grpo.load_config(None, [f"model.name={base}", "data.train=unused", *overrides]).model
    return train_grpo.build_outline(config, train_grpo.ModelFiles(config), gpu=False)


@pytest.mark.parametrize(
    ("architecture", "lora", "layers"),
    [
        ("llama", "true", {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}),
        ("llama", "false", set()),
        ("llama", "{target_modules: 'q_proj, v_proj'}", {"q_proj", "v_proj"}),
        ("llama", "{target_modules: v_proj}", {"v_proj"}),
        ("llama", "{target_modules: '.*mlp.(up|down)_proj'}", {"up_proj", "down_proj"}),
        ("mixtral", "true", {"q_proj", "k_proj", "v_proj", "o_proj"}),
        ("deepseek-v3", "true", {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"}),
    ],
)
def test_target_modules(model, architecture, lora, layers):
    scales = train_grpo.lora_scales(outline(model(architecture), f"model.lora={lora}"))
    assert {name.rpartition(".")[2] for name in scales} == layers


@pytest.mark.parametrize(
    ("architecture", "targets", "words"),
    [
        ("llama", "[q_proj, v_prj]", "'v_prj' is none of the linear layers q_proj"),
        ("llama", "[lm_head]", "would train lm_head"),
        ("llama", "'.*embed_tokens'", "would train model.embed_tokens"),
        ("llama", "'(q'", "The linear layers are q_proj"),
        ("qwen3-moe", "[q_proj, up_proj]", "'up_proj' is none of the linear layers"),
    ],
)
def test_other_targets_are_refused(model, architecture, targets, words):
    with pytest.raises(train_grpo.ConfigError, match=words):
        outline(model(architecture), f"model.lora={{target_modules: {targets}}}")


def test_a_run_does_not_begin_from_the_adapter_that_it_would_replace(tmp_path):
    config = train_grpo.load_config(None, ["model.name=?", "data.train=?", f"model.lora.adapter={tmp_path}/final"])
    with pytest.raises(train_grpo.ConfigError, match="own result"):
        train_grpo.find_start(config, tmp_path)
    assert train_grpo.find_start(config, tmp_path, evaluating=True) is None
    assert train_grpo.find_start(config, tmp_path / "next") is None


def test_turning_lora_on_keeps_its_settings():
    config = train_grpo.load_config(None, ["model.name=?", "data.train=?", "model.lora.r=16", "model.lora=True"])
    assert config.model.lora.r == 16


@pytest.mark.parametrize(
    ("typed", "words"), [("=16", "true, false or a mapping"), ("={r:16}", "needs a space"), (".rank=16", "r'\\?")]
)
def test_a_mistyped_setting_is_explained(typed, words):
    with pytest.raises(train_grpo.ConfigError, match=words):
        train_grpo.load_config(None, ["model.name=?", "data.train=?", f"model.lora{typed}"])


def test_an_adapter_that_does_not_suit_is_refused(model, adapter, tmp_path):
    for base, overrides, words in [
        (model("qwen2"), [f"model.lora.adapter={adapter}", "model.lora.r=16"], "model.lora.r: .* has 2"),
        (model("qwen2", num_hidden_layers=3), [f"model.lora.adapter={adapter}"], "is not for this model"),
        (model("qwen2"), [f"model.lora.adapter={model('qwen2')}"], "is no peft adapter"),
        (model("qwen2"), [f"model.lora.adapter={make_adapter(model('qwen2'), tmp_path, use_dora=True)}"], "DoRA"),
        (adapter, [], "Give it as model.lora.adapter"),
    ]:
        with pytest.raises(train_grpo.ConfigError, match=words):
            outline(base, *overrides)
