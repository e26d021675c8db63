"""From images to tokens and pixels, by the model's own processor. Trainer and engine both get them from here."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import PIL.Image
import torch
import vision_chats
from torch import Tensor
from vision_chats import MARK, Illustrated
from vision_encoder import Encoder, Tower, comparable
from vision_families import family_of
from vision_images import BadImage, Image, ImageStore, InColumn, names_an_image

if TYPE_CHECKING:  # an import at run time would load the script a second time
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from train_grpo import Config, ModelFamily, _VisionConfig

MOST_TOKENS = 8192  # of one image: what vLLM keeps features for
THREADS = min(8, os.cpu_count() or 1)  # that decode, on each rank
TEXT_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "num_soft_tokens_per_image")


class Expansion(NamedTuple):
    """What the processor makes of an image's placeholder."""

    text: str
    tokens: int
    grid: tuple[int, ...]


def _refuse_a_pipeline(config: Config, _: int) -> str | None:
    return "with images, vLLM has no pipeline parallelism for it." if config.vllm.pipeline_parallel_size > 1 else None


class Vision:
    """A model's processor, and the run's images."""

    encoder: Encoder  # once the weights are loaded

    def __init__(self, folder: Path, config: PreTrainedConfig, settings: _VisionConfig, trusts_code: bool) -> None:
        from transformers import AutoProcessor

        self.config, self.settings, self.family = config, settings, family_of(config)
        self.processor = AutoProcessor.from_pretrained(folder, trust_remote_code=trusts_code)
        known = self.processor.image_processor.valid_kwargs.__annotations__
        if unknown := settings.processor_kwargs.keys() - known:
            raise ValueError(f"processor_kwargs has {min(unknown)!r}, and its processor takes {', '.join(known)}")
        self.store = ImageStore(settings.max_pixels, settings.fetch_urls)
        self.image_token: int = config.image_token_id
        placeholders = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        self.placeholder_ids = [token for token in placeholders if token is not None]  # which are never sampled
        self.expansion = functools.cache(self._expansion)
        self.pool = ThreadPoolExecutor(THREADS)

    # ---- Tokens and pixels

    def process(self, text: str, pictures: list[PIL.Image.Image]) -> Mapping[str, Tensor]:
        options = {"images_kwargs": dict(self.settings.processor_kwargs), "add_special_tokens": False}
        return self.processor(text=[text], images=[pictures], return_tensors="pt", **options)

    def _expansion(self, size: tuple[int, int]) -> Expansion:
        """In these families it depends only on the size."""
        try:
            output = self.process(self.processor.image_token, [PIL.Image.new("RGB", size)])
        except Exception as error:  # such as at an aspect ratio
            raise BadImage(
                f"the model's processor refuses an image of {size[0]} x {size[1]} pixels: {error}"
            ) from error
        token_ids = output["input_ids"][0].tolist()
        tokens = token_ids.count(self.image_token)
        if tokens > MOST_TOKENS:
            raise BadImage(f"the image takes {tokens:,} tokens, above {MOST_TOKENS:,}; lower model.vision.max_pixels")
        # vLLM would let the tokens of a longer one attend only to earlier ones.
        if self.family.bidirectional and self.longest_run(token_ids) > self.config.text_config.sliding_window:
            raise BadImage(
                f"an image takes {tokens:,} tokens, above the model's sliding window of "
                f"{self.config.text_config.sliding_window:,}; lower that number in model.vision.processor_kwargs"
            )
        text = self.processor.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        return Expansion(text, tokens, tuple(output["image_grid_thw"][0].tolist()) if self.family.has_mrope else ())

    def longest_run(self, token_ids: Sequence[int]) -> int:
        """Of an image's tokens without another between them. An image that is cut into crops has several runs."""
        return max(len(list(run)) for token, run in itertools.groupby(token_ids) if token == self.image_token)

    def pixels(self, image: Image) -> dict[str, Tensor]:
        """The tower's arguments."""
        output = self.process(self.processor.image_token, [image.for_the_model()])
        return {name: value for name, value in output.items() if name not in TEXT_OUTPUTS}

    def blank(self, side: int) -> Image:
        return self.record(PIL.Image.new("RGB", (side, side), "white"), None)

    def encode(self, text: str, images: Sequence[Image], encode: Callable[[str], list[int]]) -> list[int]:
        """The tokens of a chat template's text, in which each placeholder is expanded for its image."""
        placeholder = self.processor.image_token
        first, *rest = text.split(placeholder)
        if len(rest) > len(images):
            raise BadImage(f"the text has {len(rest)} of {placeholder}, and there are {len(images)} image(s)")
        if len(rest) < len(images):
            raise BadImage(f"{len(images)} image(s) are given, and the chat template, if any, shows {len(rest)}")
        pieces = (self.expansion(image.size).text + after for image, after in zip(images, rest, strict=True))
        token_ids = encode(first + "".join(pieces))
        if sum(map(token_ids.count, self.placeholder_ids)) != sum(image.tokens for image in images):
            names = " or ".join(self.processor.tokenizer.convert_ids_to_tokens(self.placeholder_ids))
            raise BadImage(f"the text has {names}, which only an image may bring")
        return token_ids

    def check_tokens(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Expanding one image at a time must give what the processor gives for a whole chat."""
        images = [self.record(PIL.Image.new("RGB", size), None) for size in ((96, 64), (64, 160), (64, 64))]
        chat = vision_chats.for_template([{"role": "user", "content": f"{MARK}{MARK}Is it\n{MARK}?"}])
        text = str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
        ours = self.encode(text, images, functools.partial(tokenizer.encode, add_special_tokens=False))
        if ours != self.process(text, [image.for_the_model() for image in images])["input_ids"][0].tolist():
            raise ValueError("its processor's tokens for an image depend on the text around it")

    # ---- The model

    def adapt(self, family: ModelFamily) -> ModelFamily:
        """The language model's family, as it is in a run with images."""
        if prefix := self.family.engine_prefix:
            family = replace(family, to_engine=lambda name, tensor: {re.sub(r"^model\.", prefix, name): tensor})
        if not self.family.has_pipeline:
            family = replace(family, refusal=_refuse_a_pipeline)
        return replace(
            family,
            engine_needs_multimodal=True,
            never_sampled=tuple(token for token in self.placeholder_ids if token < family.vocabulary),
            needs_gpu=family.needs_gpu or bool(self.family.bidirectional),
        )

    def tower_names(self, stored: Iterable[str], prefix: str) -> dict[str, str]:
        """For each of a checkpoint's names that belongs to the tower, its name in a `Tower` called `prefix`."""
        with torch.device("meta"):
            tower = Tower(self, torch.float32)
        own = {comparable(name.removeprefix(f"{prefix}.")): name for name in tower.tensors(prefix)}
        return {name: own[comparable(name)] for name in stored if comparable(name) in own}

    # ---- Rows and messages

    def record(self, value: object, folder: Path | None) -> Image:
        image = self.store.take(value, folder)
        _, tokens, grid = self.expansion(image.size)
        return replace(image, tokens=tokens, grid=grid)

    def illustrate(self, content: object, folder: Path | None) -> Illustrated:
        """An observation. It is decoded now, so that a damaged image is the fault of whoever gave it."""

        def take(value: object) -> Image:
            image = self.record(value, folder)
            image.in_full()
            return self.store.keep(image)

        return vision_chats.illustrate(content, take)

    def illustrate_row(
        self, cells: Mapping[str, Any], prompt: object, folder: Path
    ) -> tuple[object, list[Image], dict[str, Any]]:
        """From a row's columns for images: the prompt with marks, its images, those columns, and `images`."""

        def take(value: object) -> Image:
            return self.store.keep(self.record(value, folder))

        def take_from_column(value: object) -> Image:
            try:
                return take(value)
            except BadImage as error:
                if names_an_image(value, folder):
                    raise
                raise BadImage(f"{error}. If its column is not for images, set data.image_key=null") from error

        names = [name for name, cell in cells.items() if vision_chats.cell_images(cell)]
        by_column = {name: list(map(take_from_column, vision_chats.cell_images(cells[name]))) for name in names}
        of_column = next(iter(by_column.values()), [])
        if any(images != of_column for images in by_column.values()):
            raise BadImage(f"the columns {names} have different images; choose one with data.image_key")
        prompt, images = vision_chats.illustrate_prompt(prompt, of_column, take)
        columns: dict[str, Any] = {"images": [InColumn(image) for image in images or of_column]}
        for name in names:
            in_column = [InColumn(image) for image in of_column]
            is_single = len(in_column) == 1 and not isinstance(cells[name], list | tuple)
            columns.setdefault(name, in_column[0] if is_single else in_column)
        return prompt, images, columns

    def problems(self, rows: Iterable[Mapping[str, Any]]) -> list[str | None]:
        """For each row that `illustrate_row` has changed, why one of its images cannot be decoded."""

        def problem(row: Mapping[str, Any]) -> str | None:
            try:
                for one in row["images"]:
                    if one.image.path or one.image.data:
                        one.image.in_full()
            except BadImage as error:
                return str(error)
            return None

        return list(self.pool.map(problem, rows))

    @staticmethod
    def with_marks_only_for_images(content: str) -> str:
        return content if isinstance(content, Illustrated) else content.replace(MARK, "")

    @staticmethod
    def kept_images(content: str, cut: str) -> Sequence[Image]:
        """Those of an observation that are left after it was cut."""
        return getattr(content, "images", ())[: cut.count(MARK)]
