"""A model family's record, and the files that correct it."""

import re

import pytest
import torch
from shapes import model_config
from tiny import ARCHITECTURES, COMMON
from transformers import AutoConfig, AutoModelForCausalLM

import train_grpo
from train_grpo import ConfigError, ModelFamily


def tiny_family(architecture):
    return ModelFamily.of(AutoConfig.for_model(**COMMON | ARCHITECTURES[architecture]))


def test_sizes_are_read_whatever_a_family_calls_them():
    qwen, deepseek = (ModelFamily.of(model_config(name)) for name in ("Qwen3-30B-A3B", "DeepSeek-V3"))
    assert (qwen.experts, qwen.experts_per_token, qwen.expert_width, qwen.has_dense_layers) == (128, 8, 768, False)
    assert (qwen.heads, qwen.kv_heads, qwen.head_size, qwen.latent_rank) == (32, 4, 128, 0)
    assert (deepseek.experts, deepseek.shared_experts, deepseek.has_dense_layers) == (256, 1, True)
    assert (deepseek.head_size, deepseek.latent_rank, deepseek.latent_rotary_size) == (192, 512, 64)


def test_a_list_of_sizes_and_a_list_of_layers_are_told_apart():
    assert ModelFamily.of(AutoConfig.for_model("qwen3_moe", mlp_only_layers=[0])).has_dense_layers
    assert ModelFamily.of(AutoConfig.for_model("gemma3n_text", intermediate_size=[8] * 34 + [16])).dense_width == 16


def test_logit_scales_caps_and_routers():
    gemma, granite = tiny_family("gemma2"), tiny_family("granite")
    assert (gemma.logit_cap, gemma.attention_logit_cap, gemma.sliding_window) == (3.0, 2.0, 8)
    assert (granite.logit_scale, granite.logit_cap, granite.router) == (0.5, 0, None)
    assert tiny_family("deepseek-v3").router[0] == "sigmoid"


@pytest.mark.parametrize("architecture", ["qwen3-moe", "granite-moe", "olmoe", "mixtral", "deepseek-v3"])
def test_a_replaying_router_gives_its_results_in_the_order_of_the_installed_transformers(architecture):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**COMMON | ARCHITECTURES[architecture])
    lm, hidden = AutoModelForCausalLM.from_config(config), torch.randn(9, config.hidden_size)
    router = next(module for module in lm.modules() if type(module).__name__.endswith("Router"))
    expected = router(hidden)
    (own_choice,) = (result for result in expected if not result.is_floating_point())
    train_grpo.make_routers_replay(lm)
    router.replayed = own_choice
    torch.testing.assert_close(router(hidden), expected)
    assert not router.overruled.any()


@pytest.fixture
def describe_llama(tmp_path, monkeypatch):
    def write(body):
        (tmp_path / "configs/models").mkdir(parents=True)
        source = f"from dataclasses import replace\ndef describe(family):\n    {body}\n"
        (tmp_path / "configs/models/llama.py").write_text(source)
        monkeypatch.setattr(train_grpo, "_shipped_files", lambda: tmp_path)

    return write


def test_a_file_reaches_packing_the_head_and_the_layout(describe_llama, model):
    describe_llama("return replace(family, packs=False, logit_scale=2.0, heads=3)")
    config = train_grpo.ModelConfig(name=str(model()))
    files = train_grpo.ModelFiles(config)
    assert not train_grpo.can_pack(train_grpo.build_outline(config, files, gpu=False))
    assert "attention heads (3)" in train_grpo.Layout(2, 2).problem(files.config)
    linear, hidden, targets = torch.nn.Linear(4, files._family.vocabulary), torch.randn(3, 4), torch.tensor([1, 2, 3])
    _, logprobs, _ = train_grpo.ChunkedHead(linear, files.config, 1.0, False)(hidden, targets, None)
    torch.testing.assert_close(logprobs, (2 * linear(hidden)).log_softmax(1)[range(3), targets])
    assert tiny_family("qwen2").packs is None


def test_a_file_that_returns_no_family_is_named(describe_llama):
    describe_llama("replace(family, heads=3)")
    with pytest.raises(ConfigError, match=r"llama\.py: describe must return the family, not None"):
        tiny_family("llama")


@pytest.mark.parametrize(
    "router", ['("Softmax", ("logits", "weights", "experts"))', '("softmax", ("logits",))', '"softmax"']
)
def test_a_misspelt_router_is_refused(describe_llama, router):
    describe_llama(f"return replace(family, router={router})")
    with pytest.raises(ConfigError, match=r"llama\.py: router must be"):
        tiny_family("llama")


def test_the_docs_example_is_the_shipped_description_of_olmoe():
    page = (train_grpo._shipped_files() / "docs/contributing.md").read_text()
    exec(re.search(r"(?s)```python\n(from dataclasses.*?)```", page)[1], example := {})
    config = AutoConfig.for_model("olmoe")
    assert example["describe"](ModelFamily._read(config)) == ModelFamily.of(config)


def test_each_shipped_file_is_named_for_a_model_type_and_changes_something():
    files = list((train_grpo._shipped_files() / "configs/models").glob("[!_]*.py"))
    assert files
    for file in files:
        config = AutoConfig.for_model(file.stem, **{"hyperclovax": {"logits_scaling": 2.0}}.get(file.stem, {}))
        assert ModelFamily.of(config) != ModelFamily._read(config)
