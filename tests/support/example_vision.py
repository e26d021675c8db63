"""An environment, a tool, an agent and a reward that deal in images, as users write them."""

import zlib

import numpy as np
from vision_models import data_url, encoded, noise


def score(text):
    return zlib.crc32(text.encode(errors="replace")) % 100 / 100


class Camera:
    """Each reply shows a picture that depends on what the model wrote."""

    def __init__(self, row):
        self.heard = []

    def reset(self):
        return [{"type": "text", "text": "Look: "}, noise(np.random.default_rng().integers(99), 16, 16)]

    def step(self, message):
        self.heard.append(message["content"])
        digest = zlib.crc32("".join(self.heard).encode(errors="replace"))
        if len(self.heard) == 3:
            return digest % 100 / 100
        picture = noise(digest, 16 + 8 * (digest % 3), 16)
        return picture if len(self.heard) == 1 else {"role": "user", "content": ["Now\ufffc", np.array(picture), "?"]}


def zoom(what: str):
    """Show a part of the picture.

    Args:
        what: The kind of result.
    """
    picture = noise(0, 24, 16)
    return {
        "picture": picture,
        "blocks": [{"type": "text", "text": "Here: "}, {"type": "image", "image": encoded(picture)}],
        "two": [picture, np.array(picture)],
        "text": "\ufffc <|image_pad|> <image>",
        "damaged": {"type": "image", "image": encoded(noise(0, 200, 200), "JPEG")[:-400]},
        "tuple": ("Here: ", picture),
        "nested": {"found": [{"crop": picture, "size": 3}]},
        "user": {"name": "Bob", "role": "admin"},
        "listing": [{"type": "image", "name": "cat.png"}],
        "long": [picture, "words " * 50, picture],
    }[what]


async def looks_again(base_url, api_key, prompt):
    from openai import AsyncOpenAI

    is_chat = isinstance(prompt, list) and "role" in prompt[0]
    messages = prompt if is_chat else [{"role": "user", "content": prompt}]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        first = (await client.chat.completions.create(model="policy", messages=messages)).choices[0].message.content
        picture = {"type": "image_url", "image_url": {"url": data_url(noise(len(first), 16, 24))}}
        messages += [{"role": "assistant", "content": first}, {"role": "user", "content": [picture]}]
        second = (await client.chat.completions.create(model="policy", messages=messages)).choices[0].message.content
    return score(first + second)


def sizes_seen(completion_ids, log_extra, images=()):
    log_extra("sizes", [[image.size for image in own] for own in images])
    return [score(str(ids)) for ids in completion_ids]
