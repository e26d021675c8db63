"""Finds the images in rows and messages. In text, each then stands as one character, so all else treats it as text."""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import PIL.Image
from vision_images import BadImage, Image, InColumn, is_picture, looks_like_an_image, names_an_image, payload

MARK = "\ufffc"  # Unicode's object replacement character
TAG = "<image>"  # where verl's and LLaVA's data put the images of a column
IMAGE_BLOCKS = ("image", "image_url", "input_image")
Message = dict[str, Any]


class Illustrated(str):
    """Text, with an image for each MARK."""

    images: Sequence[Image] = ()


def _is_image_part(part: object) -> bool:
    return is_picture(part) or (isinstance(part, Mapping) and part.get("type") in IMAGE_BLOCKS)


def _parts(content: object) -> list[Any]:
    return content if isinstance(content, list) else [content]


def has_pil_images(result: object) -> bool:
    """At any depth. Nothing else in a result is an image beyond doubt."""
    if isinstance(result, Mapping):
        result = list(result.values())
    return any(map(has_pil_images, result)) if isinstance(result, list | tuple) else isinstance(result, PIL.Image.Image)


def result_parts(result: object) -> list[Any] | None:
    """What a tool or an environment gave, as texts and images. None if it has no image."""

    def is_image(part: object) -> bool:  # a listing of files may also have the type "image"
        return _is_image_part(part) and payload(part) is not None

    def is_text(part: object) -> bool:
        return isinstance(part, str) or (isinstance(part, Mapping) and part.get("type") == "text")

    parts = list(result) if isinstance(result, list | tuple) else [result]
    if any(map(is_image, parts)) and all(is_image(part) or is_text(part) for part in parts):
        return parts
    images, place = [], uuid.uuid4().hex

    def emptied(value: object) -> object:
        if is_image(value):
            images.append(value)
            return place
        if isinstance(value, Mapping):
            return {key: emptied(item) for key, item in value.items()}
        return [emptied(item) for item in value] if isinstance(value, list | tuple) else value

    first, *rest = str(emptied(result)).split(repr(place))  # as any other result is shown, with images in their places
    return [first, *(part for pair in zip(images, rest, strict=True) for part in pair)] if images else None


def _marked(content: object, reads_tags: bool = False) -> tuple[str, list[object]]:
    """The text, and for each MARK in it the image as it was given, or None where only its place was."""
    text, given = "", []
    for part in _parts(content):
        if _is_image_part(part):
            text += MARK
            given.append(payload(part))
            continue
        piece = part.get("text") if isinstance(part, Mapping) else part
        if not isinstance(piece, str):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise BadImage(f"a message's content may have only text and images, not {str(kind)[:40]!r}")
        piece = piece.replace(MARK, "")
        if reads_tags:
            given += [None] * piece.count(TAG)
            piece = piece.replace(TAG, MARK)
        text += piece
    return text, given


def illustrate(content: object, take: Callable[[object], Image]) -> Illustrated:
    """Of content that brings its own images."""
    text, given = _marked(content)
    if any(image is None for image in given):
        raise BadImage("an image block has no image")
    illustrated = Illustrated(text)
    illustrated.images = [take(image) for image in given]
    return illustrated


def cell_images(cell: object) -> list[object]:
    """A column may hold one image, a list, or a list as text in a CSV file."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError):
            cell = json.loads(cell if '"' in cell else cell.replace("'", '"'))
    values = cell if isinstance(cell, list | tuple) else [cell]
    return [value for value in values if value is not None and not (isinstance(value, str) and not value.strip())]


def image_columns(cells: Mapping[str, Any], folder: Path) -> list[str]:
    """Of the columns that are named for images, those that hold any."""
    return [name for name, cell in cells.items() if any(names_an_image(value, folder) for value in cell_images(cell))]


def other_image_columns(columns: Mapping[str, Any]) -> list[str]:
    """Of columns with any name, those that seem to hold images."""
    return [name for name, cell in columns.items() if any(map(looks_like_an_image, cell_images(cell)))]


def _messages_in(prompt: object) -> list[Any]:
    return [message for message in _parts(prompt) if isinstance(message, Mapping) and message.get("content")]


def chat_has_images(prompt: object) -> bool:
    return any(any(map(_is_image_part, _parts(message["content"]))) for message in _messages_in(prompt))


def illustrate_prompt(
    prompt: object, of_column: Sequence[Image], take: Callable[[object], Image]
) -> tuple[object, list[Image]]:
    """A row's prompt with marks, and their images. Those of a column fill its empty places, or else go first."""
    if isinstance(prompt, str):
        chat: Any = [{"role": "user", "content": prompt}]
    elif isinstance(prompt, list) and all(isinstance(message, Mapping) for message in prompt):
        chat = [dict(message) for message in prompt]
    else:
        return prompt, []
    given: list[object] = []
    for message in chat:
        if isinstance(message.get("content"), str | list):
            message["content"], own = _marked(message["content"], reads_tags=bool(of_column))
            given += own
    users = [message for message in chat if message.get("role") == "user" and isinstance(message.get("content"), str)]
    if of_column and not given and users:
        users[0]["content"] = MARK * len(of_column) + users[0]["content"]
        given = [None] * len(of_column)
    places = sum(image is None for image in given)
    in_blocks = [take(image) for image in given if image is not None]
    if places != len(of_column) and (places or in_blocks != of_column):  # some data has each image in both
        raise BadImage(
            f"the row's column has {len(of_column)} image(s), and its prompt has {places} place(s) for them "
            f"({TAG}, or an image block without an image)"
        )
    waiting, own_images = iter(of_column), iter(in_blocks)
    images = [next(waiting if image is None else own_images) for image in given]
    return (chat[0]["content"] if isinstance(prompt, str) else chat), images


def _blocks(text: str, image_blocks: Iterator[Message]) -> list[Message]:
    blocks = []
    for number, piece in enumerate(text.split(MARK)):
        if number:
            blocks.append(next(image_blocks))
        if piece or not text:
            blocks.append({"type": "text", "text": piece})
    return blocks


def for_template(messages: Iterable[Message]) -> list[Message]:
    """A processor's chat template takes blocks, and some lose content that is plain text."""
    return [
        message | {"content": _blocks(message["content"], iter(lambda: {"type": "image"}, None))}
        for message in messages
    ]


def for_agent(value: Any, images: Sequence[Image] | None = None) -> Any:
    """A column with data URLs for its images. Given its `images`, a prompt as OpenAI's clients take it."""
    if images:
        blocks = ({"type": "image_url", "image_url": {"url": image.as_data_url()}} for image in images)
        if isinstance(value, str):
            return _blocks(value, blocks)
        return [one | {"content": _blocks(one["content"], blocks)} if MARK in one["content"] else one for one in value]
    if isinstance(value, InColumn):
        return value.image.as_data_url()
    return [for_agent(item) for item in value] if isinstance(value, list) else value
