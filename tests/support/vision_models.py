"""Tiny random vision-language models with their families' real processors, and rows with pictures."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from published import CONFIGS as PUBLISHED
from published import QWEN_TOWER, TEXT, TOWER, make_published, multimodal
from tiny import make_tokenizer, write_jsonl

FIRST_ID = 261  # after the tiny tokenizer's
LONGER = {"max_position_embeddings": 1024}
QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_IDS = {f"{name}_token_id": n for n, name in enumerate(["image", "video", "vision_start", "vision_end"], FIRST_ID)}
GEMMA4_TOKENS = ("image", "video", "boi", "eoi", "audio", "boa", "eoa")
GEMMA4_IDS = {f"{name}_token_id": n for n, name in enumerate(GEMMA4_TOKENS, FIRST_ID)}
QWEN_TEXT = TEXT | LONGER | {"rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [4, 6, 6]}}
QWEN3_TEXT = QWEN_TEXT | {"rope_parameters": QWEN_TEXT["rope_parameters"] | {"mrope_section": [6, 5, 5]}}
QWEN3_TEXT["rope_parameters"]["mrope_interleaved"] = True
QWEN3_TEXT["num_hidden_layers"] = 3  # what is added to an image after the last layer reaches no text
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
STRONG = {"initializer_range": 0.2}  # so that an image matters as much as text
DEEPSTACK = QWEN_TOWER | STRONG | {"depth": 2, "deepstack_visual_indexes": [0, 1]}
WINDOWS = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
WINDOWS |= STRONG | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}
QWEN2_TOWER = STRONG | {"depth": 1, "embed_dim": 32, "hidden_size": 128, "num_heads": 2, "patch_size": 4}


def with_changes(config, **changes):
    parts = {"text_config": config["text_config"] | LONGER, "vision_config": config["vision_config"] | STRONG}
    return config | parts | changes


CONFIGS = {
    "smolvlm": multimodal(
        "Idefics3ForConditionalGeneration",
        "idefics3",
        TEXT | LONGER | {"model_type": "llama", "tie_word_embeddings": False, "pad_token_id": 299},
        TOWER | STRONG | {"image_size": 32, "patch_size": 8},
        scale_factor=2,
        image_token_id=FIRST_ID,
        pad_token_id=299,
        tie_word_embeddings=False,
    ),
    "qwen2-vl": multimodal(
        "Qwen2VLForConditionalGeneration", "qwen2_vl", QWEN_TEXT, QWEN2_TOWER, tie_word_embeddings=False, **QWEN_IDS
    ),
    "qwen2.5-vl": multimodal(
        "Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", QWEN_TEXT, WINDOWS, tie_word_embeddings=True, **QWEN_IDS
    ),
    "qwen3-vl": multimodal(
        "Qwen3VLForConditionalGeneration", "qwen3_vl", QWEN3_TEXT, DEEPSTACK, tie_word_embeddings=True, **QWEN_IDS
    ),
    "qwen3-vl-moe": multimodal(
        "Qwen3VLMoeForConditionalGeneration",
        "qwen3_vl_moe",
        QWEN3_TEXT | EXPERTS,
        DEEPSTACK,
        tie_word_embeddings=False,
        **QWEN_IDS,
    ),
    "qwen3.5": with_changes(PUBLISHED["qwen3.5"], **QWEN_IDS),
    "qwen3.5-moe": with_changes(PUBLISHED["qwen3.5-moe"], **QWEN_IDS),
    "gemma3": with_changes(
        PUBLISHED["gemma3-vision"],
        image_token_index=FIRST_ID,
        boi_token_index=FIRST_ID + 1,
        eoi_token_index=FIRST_ID + 2,
        mm_tokens_per_image=16,
    ),
    "gemma4": with_changes(PUBLISHED["gemma4"], **GEMMA4_IDS),
    "gemma4-moe": with_changes(PUBLISHED["gemma4-moe"], **GEMMA4_IDS),
}
for gemma4 in (CONFIGS["gemma4"], CONFIGS["gemma4-moe"]):
    gemma4["text_config"] |= {"sliding_window": 80, "pad_token_id": 0}
    gemma4["vision_config"] |= {"pooling_kernel_size": 2, "position_embedding_size": 300, "default_output_length": 70}
CONFIGS["gemma4"]["vision_config"]["use_clipped_linears"] = True  # these two give the tower buffers to load
CONFIGS["gemma4-moe"]["vision_config"]["standardize"] = True
CONFIGS["gemma3"]["text_config"]["sliding_window"] = 20  # which holds an image, as the real one does
CONFIGS["gemma3"]["vision_config"]["patch_size"] = 7


def template(image):
    """Like SmolVLM's first one, it loses content that is not a list of blocks."""
    return (
        "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}: "
        "{% for block in m.content %}{% if block.type == 'image' %}" + image + "{% else %}{{ block.text }}{% endif %}"
        "{% endfor %}{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
        "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )


def tokenizer_with(tokens, **named):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(tokens, special_tokens=True)
    options = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<eos>", "extra_special_tokens": named}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, **options)


def make_processor(name, **changes):
    if name == "smolvlm":
        tokenizer = tokenizer_with(["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"])
        images = transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template("<image>"))
    if name.startswith("gemma4"):
        named = {f"{kind}_token": f"<|{kind}|>" for kind in GEMMA4_TOKENS}
        sizes = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
        images, videos = transformers.Gemma4ImageProcessor(**sizes), transformers.Gemma4VideoProcessor(**sizes)
        sound, tokenizer = transformers.Gemma4AudioFeatureExtractor(), tokenizer_with(list(named.values()), **named)
        return transformers.Gemma4Processor(sound, images, tokenizer, videos, template("<|image|>"), 70)
    if name == "gemma3":
        named = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
        images = transformers.Gemma3ImageProcessor(size={"height": 28, "width": 28})
        tokenizer = tokenizer_with(list(named.values()), **named)
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # which join with those around an image
        return transformers.Gemma3Processor(images, tokenizer, template("<start_of_image>"), image_seq_length=16)
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2048}} | changes
    kind, videos = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor(**sizes)
    if name.startswith("qwen2"):
        kind = transformers.Qwen2VLProcessor if name == "qwen2-vl" else transformers.Qwen2_5_VLProcessor
        videos = transformers.Qwen2VLVideoProcessor(**sizes)
    chat = template("<|vision_start|><|image_pad|><|vision_end|>")
    return kind(transformers.Qwen2VLImageProcessor(**sizes), tokenizer_with(QWEN_TOKENS), videos, chat)


def make_vision_model(folder, name, config=None):
    from safetensors.torch import load_file, save_file

    make_published(folder, name if name in ("qwen3.5", "qwen3.5-moe", "gemma4") else "", config or CONFIGS[name])
    if name == "gemma3":  # its projector begins at 0
        tensors = load_file(folder / "model.safetensors")
        (key,) = (key for key in tensors if key.endswith("mm_input_projection_weight"))
        save_file(tensors | {key: 0.2 * torch.randn_like(tensors[key])}, folder / "model.safetensors")
    (folder / "chat_template.jinja").unlink()
    make_processor(name).save_pretrained(folder)
    return folder


def noise(seed, width=24, height=24):
    """Patches of colour, which survive scaling."""
    cells = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.NEAREST)


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(picture):
    return "data:image/png;base64," + base64.b64encode(encoded(picture)).decode()


def make_rows(folder):
    """With no image, one and several, of different sizes and given in different ways."""
    (folder / "pictures").mkdir(parents=True)
    for number, size in enumerate([(24, 24), (40, 16), (16, 32), (90, 60)]):
        noise(number, *size).save(folder / f"pictures/{number}.png")
    ImageOps.invert(noise(0)).save(folder / "pictures/4.png")
    block = {"type": "image_url", "image_url": {"url": data_url(noise(7, 16, 24))}}
    rows = [
        {"prompt": "What?", "image": "pictures/0.png"},
        {"prompt": "What is 2 + 2?"},
        {"prompt": "Is <image> like <image>?", "images": ["pictures/1.png", "pictures/2.png"]},
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": "See"}, block]}]},
        {"prompt": "What?", "image": "pictures/4.png"},
        {"prompt": "Twice", "images": ["pictures/3.png", "pictures/3.png"]},
    ]
    return write_jsonl(folder / "rows.jsonl", [row | {"answer": "1"} for row in rows])
