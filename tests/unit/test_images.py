"""Images in rows as people have them, and what a viewer would show of each."""

import base64
import copy
import http.server
import json
import pickle
import threading
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms
from tiny import make_model, write_jsonl
from vision_models import data_url, encoded, make_vision_model, noise

import train_grpo

MARK = "\ufffc"
PICTURE = noise(0, 32, 16)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return make_vision_model(tmp_path_factory.mktemp("qwen"), "qwen2.5-vl")


@pytest.fixture
def load(qwen, tmp_path):
    """From rows, or the path of a data set, to the run's inputs. What it says goes to `load.said`."""

    def inputs(rows, *overrides, model=qwen, folder=tmp_path / "images"):
        path = write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        settings = [f"model.name={model}", f"data.train={path}", "generation.max_new_tokens=16", *overrides]
        config = train_grpo.load_config(None, ["rewards=[{name: format, kwargs: {pattern: a}}]", *settings])
        layout = train_grpo.Layout.of(config.vllm, 2)
        return train_grpo.Inputs(config, layout, inputs.said.append, lambda make: make(), image_folder=folder)

    inputs.said = []
    PICTURE.save(tmp_path / "a.png")
    return inputs


def pixels(prompt):
    return [np.array(image.for_the_model()) for image in prompt.images]


def chat(*blocks):
    return [{"role": "user", "content": [*blocks, {"type": "text", "text": "What?"}]}]


def test_every_way_to_give_an_image_gives_the_same_prompt(load, tmp_path):
    (tmp_path / "sub").mkdir()
    PICTURE.save(tmp_path / "sub/b c.PNG")
    url, bare = data_url(PICTURE), base64.b64encode(encoded(PICTURE)).decode()
    cells = [
        "a.png",
        " ./a.png ",
        str(tmp_path / "a.png"),
        "sub\\b c.PNG",
        (tmp_path / "sub/b c.PNG").as_uri(),
        url,
        bare,
    ]
    cells += [{"path": "a.png", "bytes": None}, {"image": "a.png"}, ["a.png"], '["a.png"]', "['a.png']"]
    rows = [{"prompt": "What?", key: cell} for cell in cells for key in ("image", "Images")]
    rows += [{"prompt": "<image>What?", "images": ["a.png"]}, {"prompt": chat(), "image": "a.png"}]
    rows += [{"prompt": chat({"type": "image", "text": None}), "image": "a.png", "images": None}]
    blocks = [{"type": "image", key: "a.png"} for key in ("image", "path", "url")]
    blocks += [{"type": "image_url", "image_url": {"url": url}}, {"type": "input_image", "image_url": url}]
    blocks += [{"type": "image", "source": {"type": "base64", "data": bare}}]
    rows += [{"prompt": chat(blocks[0]), "image": "a.png"}]
    rows += [{"prompt": chat(block)} for block in blocks] + [{"prompt": json.dumps(chat(blocks[0]))}]
    first, *others = load(rows).prompts
    assert first.content == f"{MARK}What?" and len(others) == len(rows) - 1
    for prompt in others:
        assert np.array_equal(prompt.token_ids, first.token_ids) and np.array_equal(pixels(prompt), [PICTURE])


@pytest.mark.parametrize("kind", ["parquet", "folder", "list", "mapped", "csv"])
def test_a_data_sets_images_go_to_files_and_no_prompt_holds_their_bytes(kind, load, tmp_path):
    large = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    stored = {"bytes": encoded(large, "JPEG"), "path": "x.jpg"}
    name, cell, feature = "image", stored, datasets.Image()
    if kind == "list":
        name, cell, feature = "images", [stored], datasets.List(feature)
    features = datasets.Features({"prompt": datasets.Value("string"), name: feature})
    rows, path = datasets.Dataset.from_dict({"prompt": ["What?"], name: [cell]}, features), tmp_path / "rows.parquet"
    rows.to_parquet(path)
    (tmp_path / "m.py").write_text("def wide(row):\n    return {'width': row['image'].width}\n")
    if kind == "folder":
        rows.save_to_disk(path := tmp_path / "saved")
    if kind == "csv":
        text = base64.b64encode(stored["bytes"]).decode()
        (path := tmp_path / "rows.csv").write_text(f'Title\nPrompt;Image\n\nWhat?;"data:image/jpeg;base64,{text}"\n')
    (prompt,) = load(path, *([f"data.map={tmp_path}/m.py:wide"] if kind == "mapped" else [])).prompts
    assert prompt.images[0].read() == stored["bytes"] and prompt.images[0].path.startswith(str(tmp_path / "images"))
    assert len(pickle.dumps(prompt)) < 2000 < len(stored["bytes"])
    assert kind != "mapped" or prompt.columns["width"] == 64
    assert copy.deepcopy(prompt.columns["images"])[0].size == (64, 64)


def test_a_map_that_changes_an_image_is_followed(load, tmp_path):
    features = datasets.Features({"prompt": datasets.Value("string"), "image": datasets.Image()})
    datasets.Dataset.from_dict({"prompt": ["What?"], "image": [PICTURE]}, features).to_parquet(tmp_path / "r.parquet")
    (tmp_path / "m.py").write_text("def paint(row):\n    row['image'].paste('red', (0, 0, 32, 16))\n    return row\n")
    (prompt,) = load(tmp_path / "r.parquet", f"data.map={tmp_path}/m.py:paint").prompts
    assert (pixels(prompt)[0] == [255, 0, 0]).all()


def rotated(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(PICTURE.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, lossless=True), PICTURE


def half_transparent():
    return encoded(Image.new("RGBA", (32, 16), (0, 0, 255, 51))), Image.new("RGB", (32, 16), (204, 204, 255))


def palette():
    picture = Image.new("P", (32, 16), 1)
    picture.putpalette([0, 0, 0, 9, 9, 9])
    return encoded(picture, "GIF", transparency=1), Image.new("RGB", (32, 16), "white")


def in_another_profile():
    """Its red and blue primaries change places."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"xXYZ").replace(b"bXYZ", b"rXYZ").replace(b"xXYZ", b"bXYZ")
    return encoded(Image.new("RGB", (32, 16), "red"), icc_profile=profile), Image.new("RGB", (32, 16), "blue")


GREY = Image.new("RGB", (32, 16), (128,) * 3)
SHOWN = {
    **{f"rotated {kind}": rotated(kind) for kind in ("PNG", "WEBP", "TIFF")},
    "transparent": half_transparent(),
    "transparent palette": palette(),
    "grey": (encoded(GREY.convert("L")), GREY),
    "grey and clear": (encoded(Image.new("LA", (32, 16))), Image.new("RGB", (32, 16), "white")),
    "grey in 16 bits": (encoded(Image.new("I;16", (32, 16), 128 * 257)), GREY),
    "grey from 0 to 1": (encoded(Image.new("F", (32, 16), 0.5), "TIFF"), GREY),
    "grey in 32 bits": (encoded(Image.new("I", (32, 16), 128), "TIFF"), GREY),
    "cmyk": (encoded(Image.new("CMYK", (32, 16), (255, 0, 0, 0)), "JPEG"), Image.new("RGB", (32, 16), "cyan")),
    "profile": in_another_profile(),
    "damaged profile": (encoded(GREY, icc_profile=b"nonsense"), GREY),
}


@pytest.mark.parametrize("case", SHOWN)
def test_the_model_sees_what_a_viewer_shows(case, load, tmp_path):
    stored, shown = SHOWN[case]
    (tmp_path / "b").write_bytes(stored)
    (prompt,) = load([{"prompt": "What?", "image": "b"}]).prompts
    assert prompt.images[0].size == (32, 16)
    assert np.abs(pixels(prompt)[0].astype(int) - np.array(shown)).max() <= 2


def test_max_pixels_bounds_an_image_and_keeps_its_shape(load):
    rows = [{"prompt": "What?", "image": data_url(noise(0, 400, 100))}]
    assert load(rows, "model.vision.max_pixels=1600").prompts[0].images[0].size == (80, 20)


def huge():
    return data_url(Image.new("1", (8000, 7000)))


BAD = {
    "missing": ({"image": "b.png"}, "there is no image file '.*b.png'"),
    "missing, without a suffix": ({"image": "b"}, "there is no image file '.*b'.*set data.image_key=null"),
    "in a bucket": ({"image": "s3://b/k"}, "there is no image file"),
    "another in a block": ({"image": "a.png", "prompt": chat({"type": "image", "image": "cut.jpg"})}, "has 0 place"),
    "one of two missing": ({"images": ["a.png", "b"]}, "there is no image file"),
    "truncated": ({"image": "cut.jpg"}, "cut.jpg cannot be decoded: image file is truncated"),
    "text": ({"image": "rows.jsonl"}, "is damaged, or in none of the formats JPEG"),
    "oversized": ({"image": huge()}, "8,000 x 7,000 pixels, and the limit is 50,000,000"),
    "a line": ({"image": data_url(noise(0, 900, 2))}, "processor refuses an image of 900 x 2"),
    "url": ({"image": "http://127.0.0.1:1/a.png"}, "set model.vision.fetch_urls=true"),
    "base64": ({"image": "data:image/png;base64,a"}, "base64 text is damaged"),
    "too few places": ({"prompt": "<image>?", "images": ["a.png"] * 2}, r"2 image\(s\), and its prompt has 1 place"),
    "an empty block": ({"prompt": chat({"type": "image"})}, r"0 image\(s\), and its prompt has 1 place"),
    "a placeholder": ({"prompt": "A <|image_pad|>"}, r"the text has 1 of <\|image_pad\|>, and there are 0"),
    "a video's": ({"prompt": "A <|video_pad|>"}, "which only an image may bring"),
    "a video": ({"prompt": chat({"type": "video"})}, "only text and images, not 'video'"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_image_is_a_bad_row_with_its_number(case, load, tmp_path):
    (tmp_path / "cut.jpg").write_bytes(encoded(noise(0, 200, 200), "JPEG")[:-400])
    bad, message = BAD[case]
    rows = [{"prompt": "What?", "image": "a.png"}, {"prompt": "What?"} | bad]
    with pytest.raises(train_grpo.ConfigError, match=f"rows.jsonl, row 2: .*{message}"):
        load(rows)
    assert [prompt.row for prompt in load(rows, "data.drop_invalid_rows=true").prompts] == [1]


def test_a_dry_run_checks_images_and_writes_none(load, tmp_path):
    cut = "data:image/jpeg;base64," + base64.b64encode(encoded(noise(0, 200, 200), "JPEG")[:-400]).decode()
    rows = [{"prompt": "What?", "image": image} for image in (data_url(PICTURE), cut)]
    (prompt,) = load(rows, "data.drop_invalid_rows=true", folder=False).prompts
    assert prompt.images[0].data is None and not (tmp_path / "images").exists()


def test_a_url_is_fetched_only_on_request(load):
    requests = []

    class Pictures(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200 if self.path == "/a" else 404)
            self.end_headers()
            self.wfile.write(encoded(PICTURE))

    with http.server.HTTPServer(("127.0.0.1", 0), Pictures) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows = [{"prompt": "What?", "image": f"http://127.0.0.1:{server.server_port}/{name}"} for name in "ab"]
        with pytest.raises(train_grpo.ConfigError, match="fetch_urls"):
            load(rows)
        assert requests == []
        (prompt,) = load(rows, "model.vision.fetch_urls=true", "data.drop_invalid_rows=true").prompts
        server.shutdown()
    assert np.array_equal(pixels(prompt), [PICTURE]) and requests == ["/a", "/b"] and "404" in load.said[-1]


def test_a_file_that_changes_during_the_run_is_noticed(load, tmp_path):
    (prompt,) = load([{"prompt": "What?", "image": "a.png"}]).prompts
    noise(1, 32, 16).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="a.png has changed"):
        pixels(prompt)


def test_rows_that_differ_only_in_their_image_are_no_repeats(load, tmp_path):
    rows = [{"prompt": "What?", "image": data_url(noise(seed))} for seed in (0, 1, 0)]
    held_out = write_jsonl(tmp_path / "test.jsonl", [{"prompt": "What?", "image": data_url(noise(2))}])
    assert len(load(rows, "data.drop_duplicates=true", f"data.validation={held_out}").prompts) == 2
    assert not any("overlaps" in line for line in load.said)


def test_the_mark_in_a_rows_text_is_no_image(load):
    (prompt,) = load([{"prompt": f"A{MARK}B<image>", "image": "a.png"}]).prompts
    assert prompt.content == f"AB{MARK}"


def test_a_column_of_other_things_than_images_stays_as_it_is(load):
    inputs = load([{"prompt": "Fix it", "image": "python:3.11"}])
    assert inputs.files._vision is None and inputs.prompts[0].columns["image"] == "python:3.11"
    for off in ("model.vision=false", "data.image_key=null"):
        assert load([{"prompt": "What?", "image": "a.png"}], off).files._vision is None


def test_another_column_can_be_named(load):
    assert load([{"prompt": "What?", "Photo": "a.png"}], "data.image_key=photo").prompts[0].images
    (nested,) = load([{"prompt": "What?", "meta": {"img": "a.png", "n": 1}}], "data.image_key=meta.img").prompts
    assert nested.images and copy.deepcopy(nested.columns["meta"])["img"].size == PICTURE.size
    with pytest.raises(train_grpo.ConfigError, match="data.image_key: no row has 'foto'. The first has .*Photo"):
        load([{"prompt": "What?", "Photo": "a.png"}], "data.image_key=foto")


def test_images_in_a_column_of_another_name_get_a_warning(load, tmp_path):
    features = datasets.Features({"prompt": datasets.Value("string"), "img": datasets.Image()})
    datasets.Dataset.from_dict({"prompt": ["What?"], "img": [PICTURE]}, features).to_parquet(tmp_path / "r.parquet")
    for rows in (tmp_path / "r.parquet", [{"prompt": "<image>What?", "img": "a.png"}]):
        load(rows)
        assert "not shown the column 'img'" in load.said.pop()
    load([{"prompt": "What?", "link": "https://example.com/a", "answer": "a.png"}])
    assert not any("Warning" in line for line in load.said)


def test_a_text_model_warns_of_images_that_it_cannot_see(load, tmp_path):
    load([{"prompt": "What?", "image": "a.png"}], model=make_model(tmp_path / "llama"))
    assert "has no vision tower, so it does not see the column 'image'" in load.said[-1]
    load([{"prompt": "What?", "Image": "python:3.11", "IMAGE": "a"}], model=tmp_path / "llama")
    assert load.said[-1].endswith("1 prompts")


def test_an_oversized_chat_in_text_is_refused_before_it_is_parsed(load, monkeypatch):
    monkeypatch.setattr(train_grpo, "_MAX_PROMPT_CHARACTERS", 50)
    with pytest.raises(train_grpo.ConfigError, match="row 2: .* the limit is 50"):
        load([{"prompt": "What?", "image": "a.png"}, {"prompt": "[{'role': 'user', 'content': " + "x" * 50 + "}]"}])


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), max_size=4), st.integers(0, 60), st.integers(1, 60))
def test_a_chunk_of_a_prefill_is_the_longest_that_ends_within_no_image(gaps_and_lengths, computed, new):
    images, within, end = [], set(), 0
    for gap, length in gaps_and_lengths:
        images.append(SimpleNamespace(mm_position=SimpleNamespace(offset=end + gap, length=length)))
        within.update(range(end + gap + 1, end + gap + length))
        end += gap + length
    scheduler = SimpleNamespace(_try_schedule_encoder_inputs=lambda request, computed, new, budget: new)
    train_grpo._prefill_images_whole(scheduler)
    allowed = [count for count in range(new + 1) if count == 0 or computed + count not in within]
    assert scheduler._try_schedule_encoder_inputs(SimpleNamespace(mm_features=images), computed, new, 0) == max(allowed)


def test_an_image_that_outgrows_the_window_of_its_attention_is_refused_at_the_start(load, tmp_path):
    model = make_vision_model(tmp_path / "gemma4", "gemma4-moe")
    with pytest.raises(train_grpo.ConfigError, match="above the model's sliding window of 80"):
        load([{"prompt": "What?", "image": "a.png"}], "model.vision.processor_kwargs.max_soft_tokens=140", model=model)


def test_what_cannot_work_is_refused_at_the_start(load, tmp_path):
    from published import make_published

    rows = [{"prompt": "What?", "image": "a.png"}]
    cases = [
        (["model.vision.processor_kwargs.max_size=3"], {}, "processor_kwargs has 'max_size', and its processor takes"),
        (["model.vision.train=true", "model.lora=true"], {}, "remove vision.train"),
        (["model.vision={train: true, enabled: false}"], {}, "train needs images"),
        (["model.vision=true"], {"model": make_model(tmp_path / "llama")}, "train on images, and it is a llama"),
        ([], {"model": make_published(tmp_path / "mistral", "mistral3")}, "it is a mistral3.*model.vision=false"),
    ]
    if train_grpo._is_pinned("vllm"):  # a newer one has no pipeline for any model
        smolvlm = make_vision_model(tmp_path / "s", "smolvlm")
        cases.append((["vllm.pipeline_parallel_size=2"], {"model": smolvlm}, "no pipeline"))
    for overrides, model, message in cases:
        with pytest.raises(train_grpo.ConfigError, match=message):
            load(rows, *overrides, **model)


def test_the_images_of_episodes_are_removed_and_those_of_the_data_stay(load, tmp_path):
    vision = load([{"prompt": "What?", "image": data_url(PICTURE)}]).files._vision
    for step in (1, 2, 10):
        vision.store.step = lambda step=step: step
        vision.illustrate(noise(step), None)
    vision.store.remove_steps_before(2)
    assert sorted(path.name for path in (tmp_path / "images").iterdir()) == ["data", "step_10", "step_2"]
