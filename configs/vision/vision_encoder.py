"""From pixels to the features that stand in a sequence for an image's placeholders."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from vision_images import Image

if TYPE_CHECKING:
    from vision_processor import Vision

BATCH_VALUES = 1 << 24  # of pixels in one pass of a frozen tower, unless one image has more
TRAINED_BATCH_VALUES = 1 << 22  # the same for a pass whose activations are kept
CACHE_BYTES = 2 << 30  # of features, in each rank's host memory
DECODED_AHEAD = 32  # images
Batch = tuple[list[Image], dict[str, Tensor]]


def comparable(name: str) -> str:
    """A tower's tensor by a name that does not depend on the release of transformers that saved it."""
    return name.removeprefix("model.").replace("vision_model.", "")


def batches(vision: Vision, images: Iterable[Image], most_values: int) -> Iterator[Batch]:
    """Other threads decode a bounded number of images ahead."""

    def decoded() -> Iterator[tuple[Image, dict[str, Tensor]]]:
        ahead: deque[tuple[Image, Future[dict[str, Tensor]]]] = deque()
        waiting = iter(images)
        while True:
            for image in itertools.islice(waiting, DECODED_AHEAD - len(ahead)):
                ahead.append((image, vision.pool.submit(vision.pixels, image)))
            if not ahead:
                return
            image, pixels = ahead.popleft()
            yield image, pixels.result()

    def joined(parts: Sequence[tuple[Image, dict[str, Tensor]]]) -> Batch:
        members, pixels = zip(*parts, strict=True)
        return list(members), {name: torch.cat([one[name] for one in pixels]) for name in pixels[0]}

    for _, alike in itertools.groupby(decoded(), lambda part: part[1]["pixel_values"].shape[1:]):
        parts: list[tuple[Image, dict[str, Tensor]]] = []
        values = 0
        for part in alike:
            size = part[1]["pixel_values"].numel()
            if parts and values + size > most_values:
                yield joined(parts)
                parts, values = [], 0
            parts.append(part)
            values += size
        yield joined(parts)


def _by_token(features: Tensor | Iterable[Tensor]) -> Tensor:
    """transformers gives one tensor, or one for each image."""
    return features.flatten(0, -2) if isinstance(features, Tensor) else torch.cat(list(features))


class Tower(nn.Module):
    """transformers' whole model without its language model: the vision tower and its projector."""

    def __init__(self, vision: Vision, dtype: torch.dtype) -> None:
        from transformers import AutoModel
        from transformers.initialization import no_init_weights

        super().__init__()
        config = copy.deepcopy(vision.config)
        text = config.get_text_config()
        text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
        if hasattr(config, "audio_config"):
            config.audio_config = None
        with no_init_weights():
            self.model = AutoModel.from_config(config, dtype=dtype, attn_implementation="sdpa")
        delattr(self.model, vision.family.language_model)
        self.has_deepstack = vision.family.has_deepstack

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        """All that a checkpoint holds of it: parameters, and buffers such as Gemma 4's bounds for activations."""
        return self.state_dict(prefix=f"{prefix}.")

    def encode(self, batch: Batch, like: Tensor) -> Tensor:
        """[tokens of all its images, width], with the device and dtype of `like`."""
        images, pixels = batch
        inputs = {name: value.to(like.device, non_blocking=True) for name, value in pixels.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(like.dtype)
        output: Any = self.model.get_image_features(**inputs, return_dict=True)
        features = _by_token(output.pooler_output)
        if self.has_deepstack:  # side by side, as vLLM takes them
            features = torch.cat([features, *map(_by_token, output.deepstack_features)], 1)
        if len(features) != sum(image.tokens for image in images):
            raise ValueError("The vision tower and the processor disagree on an image's number of tokens.")
        return features

    def forward(self, anchor: Tensor, parts: Iterable[Batch]) -> Tensor:
        """For a tower in ZeRO-3, which reduces a module's gradient when that of its input, `anchor`, is complete."""
        encode = self.encode
        if torch.is_grad_enabled():
            encode = functools.partial(checkpoint, encode, use_reentrant=False)
        return torch.cat([encode(batch, anchor.detach()) for batch in parts]) + anchor


def needed_bytes(vision: Vision, dtype: torch.dtype) -> int:
    """The weights of an `Encoder`, and an estimate of the activations of one pass through a tower."""
    with torch.device("meta"):
        weights = sum(parameter.numel() for parameter in Tower(vision, dtype).parameters())
    tower = vision.config.vision_config
    width = getattr(tower, "embed_dim", None) or tower.hidden_size
    layers = getattr(tower, "depth", None) or tower.num_hidden_layers
    largest = min(math.isqrt(vision.settings.max_pixels), 2048)
    one_image = vision.pixels(vision.blank(largest))["pixel_values"].numel()
    values_per_patch = 3 * tower.patch_size**2 * getattr(tower, "temporal_patch_size", 1)
    layer_values = 2 * max(BATCH_VALUES, one_image)
    if vision.settings.train:
        layer_values = max(layer_values, layers * max(TRAINED_BATCH_VALUES, one_image))
    return dtype.itemsize * (weights + 20 * width * layer_values // values_per_patch)


class Encoder:
    """A rank's whole copy of the tower. It serves the engine, and the trainer too if the tower is frozen."""

    def __init__(self, vision: Vision, tower: Tower) -> None:
        self.vision, self.tower = vision, tower.eval().requires_grad_(False)
        self.cache: OrderedDict[Image, Tensor] = OrderedDict()  # the least recently used come first
        self.cached_bytes = 0
        self.generation = 0  # counts `forget`

    def forget(self) -> None:
        self.cache.clear()
        self.cached_bytes = 0
        self.generation += 1

    def name(self, image: Image) -> str:
        """For vLLM's caches, which so never hit on features from before a `forget`."""
        return f"{image.digest} {image.size} {self.generation}"

    @torch.no_grad()
    def features(self, images: Iterable[Image]) -> dict[Image, Tensor]:
        """On the host. Each image is decoded and encoded once, however often it occurs."""
        wanted = dict.fromkeys(images)
        like = next(self.tower.parameters())
        for batch in batches(self.vision, [image for image in wanted if image not in self.cache], BATCH_VALUES):
            members, _ = batch
            parts = self.tower.encode(batch, like).cpu().split([image.tokens for image in members])
            self.cache.update(zip(members, (part.clone() for part in parts), strict=True))
            self.cached_bytes += sum(part.nbytes for part in parts)
        found = {image: self.cache[image] for image in wanted}
        for image in wanted:
            self.cache.move_to_end(image)
        while self.cached_bytes > CACHE_BYTES:
            self.cached_bytes -= self.cache.popitem(last=False)[1].nbytes
        return found
