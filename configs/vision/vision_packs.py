"""The language model's inputs for a pack with images: embeddings, positions and who attends to whom."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vision_encoder import TRAINED_BATCH_VALUES, Tower, batches
from vision_images import Image

if TYPE_CHECKING:  # an import at run time would load the script a second time
    from vision_processor import Vision

    from train_grpo import Pack, Sample


class ImageBlocks(NamedTuple):
    """For each run of an image's tokens: those as queries, and as keys all of their segment up to the run's end."""

    queries: Tensor  # places in the pack
    keys: Tensor  # places in Pack.key_tokens
    query_bounds: Tensor
    key_bounds: Tensor
    is_only_for_windows: bool  # layers without a sliding window stay causal


def placed(sample: Sample, image_token: int) -> Iterator[tuple[Image, np.ndarray]]:
    """Each image of a sequence, with the places of its placeholders."""
    places = np.flatnonzero(sample.token_ids == image_token)
    for image in sample.images:
        if not len(places):  # the sequence is the beginning of a longer one
            return
        yield image, places[: image.tokens]
        places = places[image.tokens :]


def mrope_positions(length: int, images: Sequence[tuple[Image, np.ndarray]]) -> np.ndarray:
    """[time, row and column; tokens]. The text after an image goes on from its longer side."""
    positions = np.tile(np.arange(length), (3, 1))
    for image, places in images:
        _, height, width = image.grid
        merged = round((height * width / image.tokens) ** 0.5)  # patches along a token's side
        rows, columns = height // merged, width // merged
        start = positions[0, places[0]]
        positions[:, places] = start + np.indices((1, rows, columns)).reshape(3, -1)
        positions[:, places[-1] + 1 :] -= image.tokens - max(rows, columns)
    return positions


class Layout:
    """Where the images of a pack are. `places` are among this rank's tokens, and the rest is of the whole pack."""

    def __init__(self, pack: Pack, vision: Vision) -> None:
        self.first_rows: dict[Image, int] = {}  # of each distinct image, among the features of all
        self.places: list[np.ndarray] = []
        self.rows: list[np.ndarray] = []  # of the features that go there
        self.runs: list[tuple[np.ndarray, np.ndarray]] = []  # queries and keys, where attention goes both ways
        self.positions: list[np.ndarray] = []
        start = first_key = feature_rows = 0
        lowest, highest, _ = pack._part.tokens.indices(len(pack.token_ids))
        for sample, span in pack._origins:
            begin, end, _ = span.indices(len(sample.token_ids))
            images = list(placed(sample, vision.image_token))
            for image, places in images:
                (own,) = np.nonzero((begin <= places) & (places < end))
                if not len(own):
                    continue
                in_pack = start - begin + places[own]
                is_here = (lowest <= in_pack) & (in_pack < highest)
                if is_here.any():
                    if image not in self.first_rows:
                        self.first_rows[image] = feature_rows
                        feature_rows += image.tokens
                    self.places.append(in_pack[is_here] - lowest)
                    self.rows.append(self.first_rows[image] + own[is_here])
                if vision.family.bidirectional:
                    runs = np.split(places[own], np.flatnonzero(np.diff(places[own]) > 1) + 1)
                    self.runs += [(start - begin + run, first_key + np.arange(run[-1] + 1)) for run in runs]
            if vision.family.has_mrope:
                self.positions.append(mrope_positions(len(sample.token_ids), images)[:, span])
            start += end - begin
            first_key += end
        self.positions.append(np.tile(np.arange(len(pack.token_ids) - start), (3, 1)))  # of the filler


def _features(vision: Vision, trained: Tower | None, images: list[Image], like: Tensor) -> Tensor:
    if trained is None:
        on_host = torch.cat(list(vision.encoder.features(images).values()))
        return (on_host.pin_memory() if like.is_cuda else on_host).to(like.device, non_blocking=True)
    # ZeRO-3 needs every rank to pass through the tower. No row of the blank image's features is used.
    parts = batches(vision, images or [vision.blank(64)], TRAINED_BATCH_VALUES)
    return trained(like.new_zeros((), requires_grad=torch.is_grad_enabled()), parts)


def model_inputs(vision: Vision, trained: Tower | None, pack: Pack, body: Any) -> dict[str, Any]:
    """Arguments of `body`, the language model without its head. `trained` is the policy's own tower, if it has one."""
    token_ids = pack._part.own_tokens(pack.token_ids)
    layout, embedded = Layout(pack, vision), body.get_input_embeddings()(token_ids)

    def joined(arrays: Sequence[np.ndarray], dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.from_numpy(np.concatenate([np.zeros(0), *arrays])).to(dtype).to(embedded.device, non_blocking=True)

    inputs: dict[str, Any] = {}
    if vision.family.has_mrope:
        positions = torch.from_numpy(np.concatenate(layout.positions, 1)[:, pack._part.tokens].copy())
        inputs["position_ids"] = positions.to(embedded.device, non_blocking=True)[:, None]
    if layout.places or trained is not None:
        features = _features(vision, trained, list(layout.first_rows), embedded)
        # By way of float32, in which the uses of one image then sum their gradients.
        features = features.float().index_select(0, joined(layout.rows)).to(embedded.dtype)
        own, *deeper = features.split(embedded.shape[1], 1)
        places = joined(layout.places)
        embedded = embedded.index_copy(0, places, own)
        if deeper:
            is_image = embedded.new_zeros(len(embedded), dtype=torch.bool).index_fill(0, places, True)
            inputs |= {"visual_pos_masks": is_image[None], "deepstack_visual_embeds": deeper}
    if vision.family.token_inputs:
        without_images = token_ids.masked_fill(token_ids == vision.image_token, body.config.pad_token_id)
        inputs |= vision.family.token_inputs(body, without_images[None])
    if layout.runs:
        sides = list(zip(*layout.runs, strict=True))
        bounds = (joined([np.cumsum([0, *map(len, side)])], torch.int32) for side in sides)
        inputs["image_blocks"] = ImageBlocks._make(
            [*map(joined, sides), *bounds, vision.family.bidirectional == "sliding"]
        )
    return inputs | {"input_ids": None, "inputs_embeds": embedded[None]}
