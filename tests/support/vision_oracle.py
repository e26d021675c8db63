"""The oracle's model for a run with images: transformers' whole model and its processor, one sample at a time."""

import functools
import math
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

MARK = "\ufffc"
processor_of = functools.cache(AutoProcessor.from_pretrained)


def settings(config):
    has_processor = any(Path(config["model"]["name"]).glob("*processor_config.json"))
    vision = config["model"].get("vision", {"enabled": False})
    return vision if has_processor and vision["enabled"] is not False else None


def picture(path, vision):
    image = Image.open(path).convert("RGB")
    shrink = min(1, math.sqrt(vision["max_pixels"] / image.width / image.height))
    return image.resize((int(image.width * shrink), int(image.height * shrink)), Image.Resampling.BICUBIC)


def prompt_ids(config, chat, paths):
    vision, paths, messages = settings(config), iter(paths), []
    for message in chat:
        blocks = []
        for character in message["content"]:
            if character == MARK:
                blocks.append({"type": "image", "image": picture(next(paths), vision)})
            elif blocks and blocks[-1]["type"] == "text":
                blocks[-1]["text"] += character
            else:
                blocks.append({"type": "text", "text": character})
        messages.append(message | {"content": blocks})
    processor = processor_of(config["model"]["name"])
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [block["image"] for message in messages for block in message["content"] if "image" in block]
    given = processor(text=[text], images=[images] if images else None, add_special_tokens=False)
    return list(map(int, given["input_ids"][0]))


class WholeModel(torch.nn.Module):
    """Its parameters have the names that the trainer gives them."""

    def __init__(self, folder, vision):
        super().__init__()
        whole = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        self.whole, self.vision, self.processor = [whole.eval()], vision, processor_of(str(folder))
        self.model, self.lm_head, self.config = whole.get_decoder(), whole.lm_head, whole.config.get_text_config()
        tower = {name: part for name, part in whole.model.named_children() if part is not self.model}
        if vision["train"]:
            self.image_encoder = torch.nn.ModuleDict({"model": torch.nn.ModuleDict(tower)})

    def get_output_embeddings(self):
        return self.lm_head

    def logits(self, rows, samples):
        (whole,), logits = self.whole, []
        placeholders = [getattr(whole.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
        for row, sample in zip(rows, samples, strict=True):
            given = {}
            if pictures := [picture(path, self.vision) for path in sample.get("images", [])]:
                text = "-".join([self.processor.image_token] * len(pictures))
                given = dict(self.processor(text=[text], images=[pictures], return_tensors="pt"))
                del given["input_ids"], given["attention_mask"]
                for name in given.keys() & {"token_type_ids", "mm_token_type_ids"}:
                    given[name] = (row[None] == placeholders[0]).long()
            whole.model.rope_deltas = None  # Qwen's models remember the last sequence's
            own = whole(row[None], use_cache=False, **given).logits[0]
            logits.append(own.index_fill(1, torch.tensor([token for token in placeholders if token]), -1e9))
        return torch.nn.utils.rnn.pad_sequence(logits, batch_first=True)
