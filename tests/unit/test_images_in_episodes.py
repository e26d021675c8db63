"""Images from tools, environments and agents, and where a pack puts them."""

import json

import numpy as np
import pytest
import torch
import transformers
from launching import ROOT, SUPPORT
from playing import Play
from tiny import make_model
from vision_models import data_url, make_vision_model, noise

import train_grpo

EXAMPLES = SUPPORT / "example_vision.py"
CALL = '<tool_call>{"name": "zoom", "arguments": {"what": "%s"}}</tool_call>'


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return make_vision_model(tmp_path_factory.mktemp("qwen"), "qwen2.5-vl")


def config_for(model, *overrides):
    return train_grpo.load_config(None, [f"model.name={model}", "data.train=unused", "model.vision=true", *overrides])


def with_a_tool(model, *overrides):
    return Play(config_for(model, f"environment.tools={EXAMPLES}:zoom", *overrides), "<end>")


SHOWN = {"picture": "\ufffc", "blocks": "Here: \ufffc", "two": "\ufffc\ufffc", "tuple": "Here: \ufffc"}
SHOWN["nested"] = "{'found': [{'crop': \ufffc, 'size': 3}]}"


@pytest.mark.parametrize(("what", "text"), SHOWN.items())
def test_a_tools_image_gets_the_processors_tokens(what, text, qwen):
    play = with_a_tool(qwen)
    message = play.say(CALL % what)
    assert (message["role"], message["content"], type(message["content"])) == ("tool", text, str)
    image = "<|vision_start|>" + "<|image_pad|>" * 6 + "<|vision_end|>"
    assert play.text.endswith("tool: " + text.replace("\ufffc", image) + "<end>assistant: ")
    assert [image.size for image in play.sample.images] == [(24, 16)] * text.count("\ufffc")


def test_a_tools_text_brings_no_image(qwen):
    play = with_a_tool(qwen)
    play.say(CALL % "text")
    assert play.sample.images == () and play.files._vision.image_token not in play.sample.token_ids


@pytest.mark.parametrize("vision", ["true", "false"])
def test_a_result_that_only_resembles_a_message_or_an_image_stays_as_it_is(vision, qwen):
    for what, text in (
        ("user", "{'name': 'Bob', 'role': 'admin'}"),
        ("listing", "[{'type': 'image', 'name': 'cat.png'}]"),
    ):
        assert with_a_tool(qwen, f"model.vision={vision}").say(CALL % what)["content"] == text


MCP_SERVER = """
from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("camera")


@server.tool()
def zoom(what: str):
    return ["Here: ", Image(path=what)]


server.run()
"""


def test_an_mcp_servers_image_is_shown_on_request(qwen, tmp_path):
    (tmp_path / "server.py").write_text(MCP_SERVER)
    noise(0, 24, 16).save(tmp_path / "a.png")
    bridge = ROOT / "configs/tasks/mcp_tools.py"
    settings = {"name": f"{bridge}:Session", "tool_schemas": f"{bridge}:list_tools"}
    settings["kwargs"] = {"server": str(tmp_path / "server.py"), "images": True}
    play = Play(config_for(qwen, f"environment={json.dumps(settings)}", "rewards=math"), "<end>")
    play.begin(tools=train_grpo._row_tools({}, play.config.environment))
    assert play.say(CALL % (tmp_path / "a.png"))["content"] == "Here: \ufffc"
    assert np.array_equal(play.sample.images[0].in_full(), noise(0, 24, 16))
    play.say("Done")


def test_a_damaged_image_is_the_tools_error(qwen):
    assert "cannot be decoded" in with_a_tool(qwen).say(CALL % "damaged")["content"]


def test_images_beyond_the_cut_of_an_observation_are_left_out(qwen):
    play = with_a_tool(qwen, "environment.max_observation_tokens=20")
    assert play.say(CALL % "long")["content"].endswith("[cut]") and len(play.sample.images) == 1


def test_an_environments_image_in_a_run_without_images_names_the_setting(qwen):
    play = Play(config_for(qwen, f"environment={EXAMPLES}:Camera", "model.vision=auto"), "<end>")
    play.say("Hello")
    assert "needs model.vision=true" in play.sample.dialogue.error


def test_an_agents_request_cannot_name_a_file(qwen, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "configs/agents")
    config = config_for(qwen, f"environment.agent={EXAMPLES}:looks_again")
    chats = train_grpo._Agents(config, train_grpo.ModelFiles(config.model)).settings
    chat_format = __import__("agent_episode").Format(chats)
    noise(0).save(tmp_path / "a.png")

    def read(url):
        return chat_format.plain_messages(
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        )

    assert len(read(data_url(noise(0)))[0]["images"]) == 1
    for url in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri()):
        with pytest.raises(ValueError, match="must be a data URL"):
            read(url)


def test_a_teacher_is_refused(qwen, tmp_path):
    config = config_for(qwen, f"distillation.teacher={make_model(tmp_path)}")
    with pytest.raises(train_grpo.ConfigError, match="does not work with images"):
        train_grpo._Teacher(config, train_grpo.ModelFiles(config.model), 100, gpu=False)


def test_vllm_loads_no_tower_and_does_not_take_a_run_with_images_for_one_of_text(qwen):
    from vllm.engine.arg_utils import EngineArgs

    text, images = (
        EngineArgs(model=str(qwen), **{"language_model_only": True} | more).create_model_config()
        for more in ({}, train_grpo._FEATURES_WITHOUT_TOWERS)
    )
    graph_key = getattr(type(text), "compile_factors", None) or type(text).compute_hash  # vLLM 0.36 has the first
    assert graph_key(text) != graph_key(images), "which names a compiled graph"
    assert not images.multimodal_config.language_model_only, "by which Qwen3.5 would rotate by one position of three"
    assert [images.multimodal_config.get_limit_per_prompt(kind) for kind in ("image", "video", "audio")] == [0, 0, 0]


def test_positions_in_a_pack_are_those_that_transformers_gives_each_sample(qwen):
    vision, chance = train_grpo.ModelFiles(config_for(qwen).model)._vision, np.random.default_rng(0)
    whole = transformers.AutoModel.from_pretrained(qwen)

    def some_tokens_and_images():
        token_ids, images = [7], []
        for _ in range(chance.integers(3)):
            images.append(vision.record(noise(0, *chance.integers(8, 60, 2)), None))
            token_ids += [vision.image_token] * images[-1].tokens + [7] * chance.integers(1, 4)
        return token_ids, tuple(images)

    for _ in range(30):
        bundles = []
        for group in range(3):
            token_ids, images = some_tokens_and_images()
            prompt = train_grpo.Prompt("rows", 1, "", "", np.array([7, *token_ids]), {}, images=images)
            bundles.append(train_grpo.start_group(prompt, group, chance.integers(1, 4)))
            for sample in bundles[-1]:
                token_ids, images = some_tokens_and_images()
                sample.extend([*token_ids, 7], [0.0] * (len(token_ids) + 1), 0)
                sample.images += images
        pack = train_grpo.Pack.build(bundles, torch.device("cpu"), 8)
        ours = np.concatenate(train_grpo._vision_module("packs").Layout(pack, vision).positions, 1)
        expected = []
        for sample, span in pack._origins:
            token_ids = torch.from_numpy(sample.token_ids)[None].long()
            grids = torch.tensor([image.grid for image in sample.images])
            expected.append(
                whole.get_rope_index(token_ids, (token_ids == vision.image_token).int(), grids)[0][:, 0, span]
            )
        expected = torch.cat(expected, 1)
        assert ours.shape[1] == len(pack.token_ids) and np.array_equal(ours[:, : expected.shape[1]], expected)


def test_the_cache_of_features_is_bounded_and_a_new_generation_has_new_names(qwen, monkeypatch):
    vision, module = train_grpo.ModelFiles(config_for(qwen).model)._vision, train_grpo._vision_module("encoder")
    encoder = module.Encoder(vision, module.Tower(vision, torch.float32))
    images = [vision.record(noise(seed), None) for seed in range(5)]
    monkeypatch.setattr(module, "CACHE_BYTES", 2 * 9 * 128 * 4)
    assert [len(features) for features in encoder.features(images).values()] == [9] * 5
    assert list(encoder.cache) == images[-2:]
    before = encoder.name(images[0])
    encoder.forget()
    assert not encoder.cache and encoder.name(images[0]) != before
