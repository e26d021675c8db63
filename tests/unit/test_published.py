"""Reading checkpoints as their makers publish them, and refusing those that cannot be trained."""

import json
import shutil
from importlib.resources import files as package_files

import pytest
import torch
import transformers
import yaml
from dry_runs import dry_run
from launching import ROOT
from oracle import relative_error
from packed_gradients import make_pack, packed_gradient, packed_model, plain_gradient
from published import CONFIGS, UNQUANTISED, make_published
from safetensors.torch import load_file, save_file
from shapes import model_config
from tiny import make_questions, make_tokenizer

import train_grpo
from train_grpo import GIB, ConfigError, Layout

# Some names from each family's model.safetensors.index.json.
NAMES = {
    "qwen3.5": "model.language_model.layers.0.linear_attn.in_proj_qkv.weight model.visual.pos_embed.weight",
    "qwen3.5-moe": "model.language_model.layers.0.mlp.experts.gate_up_proj lm_head.weight mtp.fc.weight",
    "qwen3-next": "model.layers.0.linear_attn.in_proj_qkvz.weight model.layers.0.mlp.experts.3.up_proj.weight",
    "gemma3-vision": "language_model.model.norm.weight multi_modal_projector.mm_input_projection_weight",
    "gemma4": "model.language_model.embed_tokens_per_layer.weight model.language_model.layers.0.layer_scalar",
    "gemma4-moe": "model.language_model.layers.0.experts.down_proj model.language_model.layers.0.router.scale",
    "mistral3": "language_model.lm_head.weight language_model.model.norm.weight vision_tower.patch_conv.weight",
    "ministral3-fp8": "language_model.model.layers.0.mlp.up_proj.activation_scale",
    "gpt-oss": "model.layers.0.mlp.experts.gate_up_proj_blocks model.layers.0.mlp.experts.down_proj_scales",
    "deepseek-v3-fp8": "model.layers.1.mlp.experts.7.up_proj.weight_scale_inv",
    "glm4.5": "model.layers.1.mlp.gate.e_score_correction_bias model.layers.1.mlp.shared_experts.up_proj.weight",
    "granite4-h": "model.layers.0.mamba.A_log model.layers.0.block_sparse_moe.input_linear.weight",
    "nemotron-h": "backbone.embeddings.weight backbone.layers.0.mixer.A_log backbone.norm_f.weight",
    "nemotron-h-moe": "backbone.layers.1.mixer.experts.0.up_proj.weight",
    "lfm2": "model.layers.0.conv.conv.weight model.layers.0.feed_forward.w1.weight",
    "olmo3": "model.layers.0.post_feedforward_layernorm.weight",
}


def open_files(folder):
    return train_grpo.ModelFiles(train_grpo.ModelConfig(name=str(folder)))


@pytest.mark.parametrize("name", CONFIGS)
def test_the_tiny_checkpoints_have_the_published_names(model, name):
    assert set(NAMES[name].split()) - load_file(model(name) / "model.safetensors").keys() == set()


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3-fp8", "ministral3-fp8"])
def test_quantised_weights_are_read_as_the_values_that_they_stand_for(model, name):
    stored = train_grpo._stored_weights(open_files(model(name)))
    read = {weight.name: weight.get_tensor(key).float() for key, weight in stored.items()}
    torch.testing.assert_close(read, load_file(model(name) / UNQUANTISED / "model.safetensors"), rtol=0, atol=0)


def test_scales_may_be_stored_as_exponents():
    values, exponents = torch.ones(3, 4).to(torch.float8_e4m3fn), torch.tensor([[127, 125], [130, 128]]).byte()
    assert train_grpo._from_fp8(values, exponents, [2, 2]).tolist() == [[1, 1, 0.25, 0.25]] * 2 + [[8, 8, 2, 2]]


def test_fp8_without_its_scales_is_not_taken_for_the_weights(model, tmp_path):
    folder = shutil.copytree(model("deepseek-v3-fp8"), tmp_path / "model")
    name, weights = "model.layers.0.mlp.up_proj.weight", load_file(folder / "model.safetensors")
    weights[f"{name}_scale"] = weights.pop(f"{name}_scale_inv")
    save_file(weights, folder / "model.safetensors")
    lm = train_grpo.build_model(files := open_files(folder), torch.float32)
    with pytest.raises(ConfigError, match=r"up_proj\.weight in FP8, but no .*_scale_inv"):
        train_grpo.fill_tensor(lm.get_parameter(name).data, name, lm, files, train_grpo.open_checkpoint(files))


def test_experts_that_were_saved_apart_load_and_count_as_trained(model, tmp_path):
    folder = shutil.copytree(model("qwen3.5-moe"), tmp_path / "model")
    weights, prefix = load_file(folder / "model.safetensors"), "model.language_model.layers.0.mlp.experts"
    fused = weights.pop(f"{prefix}.gate_up_proj")
    for number, (gate, up) in enumerate(expert.chunk(2) for expert in fused):
        weights |= {
            f"{prefix}.{number}.gate_proj.weight": gate.clone(),
            f"{prefix}.{number}.up_proj.weight": up.clone(),
        }
    save_file(weights, folder / "model.safetensors")
    lm, name = (
        train_grpo.build_model(files := open_files(folder), torch.float32),
        "model.layers.0.mlp.experts.gate_up_proj",
    )
    train_grpo.fill_tensor(lm.get_parameter(name).data, name, lm, files, train_grpo.open_checkpoint(files))
    assert torch.equal(lm.get_parameter(name), fused)
    assert {weight.name.split(".")[1] for weight in files._original.untrained} == {"visual", "fc"}


def test_mistrals_own_tokenizer_file_is_passed_over(model, tmp_path):
    folder = shutil.copytree(model("mistral3"), tmp_path / "model")
    shutil.copy(package_files("mistral_common") / "data/tekken_240911.json", folder / "tekken.json")
    assert open_files(folder).encode("Hello") == open_files(model("mistral3")).encode("Hello")


def test_a_template_in_the_processors_file_is_used_and_a_missing_one_is_pointed_out(model, tmp_path):
    folder, said = shutil.copytree(model("mistral3"), tmp_path / "model"), []
    shutil.copy(package_files("mistral_common") / "data/tekken_240911.json", folder / "tekken.json")
    (folder / "chat_template.jinja").unlink()
    config = train_grpo.load_config(None, [f"model.name={folder}", "data.train=unused"])
    train_grpo._open_model(config, Layout(1), said.append)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "[INST]{{ messages[0].content }}[/INST]"}))
    files = train_grpo._open_model(config, Layout(1), said.append)
    assert files._prompt_text("Why?", None, config.data) == "[INST]Why?[/INST]"
    assert len(said) == 1 and "prompts are plain text" in said[0]


@pytest.fixture
def dry(tmp_path):
    """A dry run on a config without weights."""

    def run(config, *more):
        (tmp_path / "config.json").write_text(json.dumps(config))
        make_tokenizer().save_pretrained(tmp_path)
        data = make_questions(tmp_path / "rows.jsonl")
        dry_run([f"model.name={tmp_path}", f"data.train={data}", "generation.max_new_tokens=8", "--gpu-gib=80", *more])

    return run


@pytest.mark.parametrize("name", CONFIGS)
def test_a_dry_run_needs_no_weights(dry, name, capsys):
    dry(CONFIGS[name], "--ranks=2", "vllm.tensor_parallel_size=2")
    assert "Longest context that fits" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "more", "words"),
    [
        (CONFIGS["olmo3"] | {"quantization_config": {"quant_method": "awq"}}, [], "is not supported: .*awq"),
        (CONFIGS["olmo3"] | {"architectures": ["Olmo3ForSequenceClassification"]}, [], "generates no text"),
        ({"model_type": "glm4v"}, [], "cannot build its language model alone"),
        ({"model_type": "t5"}, [], "cannot build its language model alone"),
        ({"model_type": "gemma3n"}, [], "without the embeddings of each layer"),
        ({"model_type": "apertus"}, ["model.dtype=float32"], "Set model.dtype=bfloat16"),
        ({"model_type": "mamba"}, [], "kernels that are built at install"),
        (CONFIGS["lfm2"] | {"model_type": "lfm2_moe", "layer_types": None}, [], "transformers cannot build"),
        (CONFIGS["olmo3"] | {"layer_types": ["full_attention"]}, [], "must be equal to the number of `layer_types`"),
        pytest.param(
            CONFIGS["qwen3.5"]["text_config"] | {"architectures": ["Qwen3_5ForCausalLM"]},
            [],
            "cannot run 'Qwen3_5ForCausalLM'.* Use its multimodal checkpoint",
            marks=pytest.mark.pinned_vllm,
        ),
        (CONFIGS["qwen3.5"], ["--ranks=4", "vllm.tensor_parallel_size=4"], r"key heads of linear attention \(2\)"),
        (CONFIGS["nemotron-h"], ["--ranks=4", "vllm.tensor_parallel_size=4"], r"Mamba groups \(2\)"),
        (CONFIGS["gpt-oss"], ["--ranks=3"], r"divides the width of an expert \(64\)"),
        (CONFIGS["gpt-oss"], ["vllm.quantization=fp8"], "loads its weights in place"),
        (
            CONFIGS["gpt-oss"],
            ["model.lora.target_parameters=experts.up"],
            "none of its experts: experts.gate_up_proj, ",
        ),
    ],
)
def test_what_cannot_train_is_refused_from_its_config(dry, config, more, words):
    with pytest.raises(ConfigError, match=words):
        dry(config, *more)


def test_fp8_scales_under_another_name_are_refused_from_the_index(dry, tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a.weight_scale": "a"}}))
    with pytest.raises(ConfigError, match="have no weight_scale_inv"):
        dry(CONFIGS["deepseek-v3-fp8"])


def test_a_hybrid_is_refused_on_a_cpu(model):
    train_grpo._check_cpu_kernels(open_files(model("lfm2"))._family)
    with pytest.raises(ConfigError, match="qwen3_5_text needs a GPU"):
        train_grpo._check_cpu_kernels(open_files(model("qwen3.5"))._family)


def test_granite_without_mamba_layers_packs_and_needs_no_gpu(tmp_path):
    folder = make_published(tmp_path, "dense", CONFIGS["granite4-h"] | {"layer_types": ["attention"] * 2})
    train_grpo._check_cpu_kernels(open_files(folder)._family)
    pack = make_pack(cpu := torch.device("cpu"))
    actual = packed_gradient(packed_model(folder, cpu, torch.float32), pack)
    assert relative_error(actual, plain_gradient(folder, pack)) < 1e-4


@pytest.mark.parametrize("name", ["gemma4", "gpt-oss"])
def test_the_script_alone_asks_for_the_files_of_the_families(model, name, tmp_path, monkeypatch):
    monkeypatch.setattr(train_grpo, "_shipped_files", lambda: tmp_path)
    with pytest.raises(ConfigError, match="Copy configs/models/ beside it"):
        open_files(model(name))


def test_each_refused_family_is_one_of_transformers():
    assert yaml.safe_load((ROOT / "configs/models/refused.yaml").read_text()).keys() <= set(transformers.CONFIG_MAPPING)


def test_the_memory_plan_counts_a_hybrids_state_and_only_its_attention_layers(tmp_path):
    model_config("Qwen3.5-9B").save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    config = train_grpo.load_config(None, [f"model.name={tmp_path}", "data.train=unused", "vllm.kv_cache_gib=2"])
    budget = train_grpo._ModelSetup(config, open_files(tmp_path), Layout(8), gpu=True).budget
    assert budget.shape.cache_bytes(Layout(8)) == 8 * 2 * 4 * 256 * 2  # layers, keys and values, heads, size, bytes
    state = 24 * 32 * 128 * 128 * 4  # layers, heads, a float32 matrix
    assert state < budget.shape._state_bytes(Layout(8)) < 1.5 * state
    assert 16 < budget.plan(79 * GIB, 4096).max_sequences < 2 * GIB / state
