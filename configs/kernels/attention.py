"""Causal attention over the segments of a pack, forward and backward, for Hopper.

PyTorch's variable-length kernel is FlashAttention 2, which predates that card's tensor cores, and it starts as many
programs for each segment as the longest may need. Here each program has a tile of tokens that exist. No sum is atomic.

A segment's queries line up with the last of its keys. A tile may reach into the next segment, which the mask hides.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

LOG2_E = tl.constexpr(1.4426950408889634)
TILE = tl.constexpr(64)  # tokens


@triton.jit
def _locate(tile, segments, tiled_bounds, query_bounds, key_bounds):
    """The tile's offset within its segment, and the start and length of that segment's queries and keys."""
    segment = tl.load(segments + tile)
    offset = (tile - tl.load(tiled_bounds + segment) // TILE - segment) * TILE
    query_start, key_start = tl.load(query_bounds + segment), tl.load(key_bounds + segment)
    queries, keys = tl.load(query_bounds + segment + 1) - query_start, tl.load(key_bounds + segment + 1) - key_start
    return offset, query_start, queries, key_start, keys


@triton.jit(do_not_specialize=["tokens"])
def _forward_kernel(
    query, key, value, output, log_totals, segments, query_bounds, key_bounds, tokens, scale,
    GROUP: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    head, tile = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)  # a segment's last tiles take longest
    offset, query_start, queries, key_start, keys = _locate(tile, segments, query_bounds, query_bounds, key_bounds)
    if offset >= queries:
        return
    row = offset + tl.arange(0, TILE)
    last_key = row + keys - queries
    own = query.load([query_start + offset, head * SIZE])
    highest = tl.full((TILE,), -1e30, tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    mixed = tl.zeros((TILE, SIZE), tl.float32)
    for start in range(0, tl.minimum(offset + TILE + keys - queries, keys), TILE):
        logits = tl.dot(own, key.load([key_start + start, head // GROUP * SIZE]).T)
        logits = tl.where(start + tl.arange(0, TILE) <= last_key[:, None], logits, -1e30)
        earlier, highest = highest, tl.maximum(highest, tl.max(logits, 1) * (scale * LOG2_E))
        weights, kept = tl.exp2(logits * (scale * LOG2_E) - highest[:, None]), tl.exp2(earlier - highest)
        total = total * kept + tl.sum(weights, 1)
        values = value.load([key_start + start, head // GROUP * SIZE])
        mixed = tl.dot(weights.to(values.dtype), values, mixed * kept[:, None])
    place = ((query_start + row).to(tl.int64) * tl.num_programs(0) + head)[:, None] * SIZE + tl.arange(0, SIZE)
    tl.store(output + place, mixed / total[:, None], (row < queries)[:, None])
    tl.store(log_totals + head * tokens + query_start + row, highest + tl.log2(total), row < queries)


@triton.jit(do_not_specialize=["tokens"])
def _query_gradient_kernel(
    query, key, value, output, gradient, result, log_totals, means, segments, query_bounds, key_bounds, tokens, scale,
    GROUP: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """It also writes `means`: for each query, the mean gradient of its weights, which the softmax takes from all."""
    head, tile = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    offset, query_start, queries, key_start, keys = _locate(tile, segments, query_bounds, query_bounds, key_bounds)
    if offset >= queries:
        return
    row = offset + tl.arange(0, TILE)
    last_key = row + keys - queries
    own, slopes = query.load([query_start + offset, head * SIZE]), gradient.load([query_start + offset, head * SIZE])
    mean = tl.sum(output.load([query_start + offset, head * SIZE]).to(tl.float32) * slopes, 1)
    tl.store(means + head * tokens + query_start + row, mean, row < queries)
    log_total = tl.load(log_totals + head * tokens + query_start + row, row < queries, 1e30)
    total = tl.zeros((TILE, SIZE), tl.float32)
    for start in range(0, tl.minimum(offset + TILE + keys - queries, keys), TILE):
        these_keys = key.load([key_start + start, head // GROUP * SIZE])
        weights = tl.exp2(tl.dot(own, these_keys.T) * (scale * LOG2_E) - log_total[:, None])
        of_weights = tl.dot(slopes, value.load([key_start + start, head // GROUP * SIZE]).T)
        of_logits = tl.where(start + tl.arange(0, TILE) <= last_key[:, None], weights * (of_weights - mean[:, None]), 0)
        total = tl.dot(of_logits.to(these_keys.dtype), these_keys, total)
    place = ((query_start + row).to(tl.int64) * tl.num_programs(0) + head)[:, None] * SIZE + tl.arange(0, SIZE)
    tl.store(result + place, total * scale, (row < queries)[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _key_gradient_kernel(
    query, key, value, gradient, key_result, value_result, log_totals, means, segments, query_bounds, key_bounds,
    tokens, scale, GROUP: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    kv_head, tile = tl.program_id(0), tl.program_id(1)
    offset, query_start, queries, key_start, keys = _locate(tile, segments, key_bounds, query_bounds, key_bounds)
    if offset >= keys:
        return
    row = offset + tl.arange(0, TILE)
    first_query = row - (keys - queries)
    own_keys = key.load([key_start + offset, kv_head * SIZE])
    own_values = value.load([key_start + offset, kv_head * SIZE])
    of_keys, of_values = tl.zeros((TILE, SIZE), tl.float32), tl.zeros((TILE, SIZE), tl.float32)
    first = tl.maximum(offset - (keys - queries), 0)
    for number in range(tl.cdiv(queries - first, TILE) * GROUP):
        head, start = kv_head * GROUP + number % GROUP, first + number // GROUP * TILE
        column = start + tl.arange(0, TILE)
        these = query.load([query_start + start, head * SIZE])
        slopes = gradient.load([query_start + start, head * SIZE])
        log_total = tl.load(log_totals + head * tokens + query_start + column, column < queries, 1e30)
        mean = tl.load(means + head * tokens + query_start + column, column < queries, 0.0)
        weights = tl.exp2(tl.dot(own_keys, these.T) * (scale * LOG2_E) - log_total)
        weights = tl.where(column >= first_query[:, None], weights, 0)
        of_weights = tl.dot(own_values, slopes.T)
        of_values = tl.dot(weights.to(slopes.dtype), slopes, of_values)
        of_keys = tl.dot((weights * (of_weights - mean)).to(these.dtype), these, of_keys)
    place = ((key_start + row).to(tl.int64) * tl.num_programs(0) + kv_head)[:, None] * SIZE + tl.arange(0, SIZE)
    tl.store(key_result + place, of_keys * scale, (row < keys)[:, None])
    tl.store(value_result + place, of_values, (row < keys)[:, None])


def _segments_of_tiles(bounds: Tensor, length: int) -> Tensor:
    """Segment n's tiles begin at its start // TILE + n. So the host knows enough of them without reading `bounds`."""
    count = len(bounds) - 1
    numbers = torch.arange(length // TILE.value + count, device=bounds.device, dtype=torch.int32)
    return torch.searchsorted(bounds[1:-1] // TILE.value + numbers[1:count], numbers, right=True, out_int32=True)


def _in_tiles(*tensors: Tensor) -> list[TensorDescriptor]:
    return [TensorDescriptor.from_tensor(x.contiguous().flatten(1), [TILE.value, x.shape[2]]) for x in tensors]


@torch.library.custom_op("train_grpo::attention", mutates_args=())
def attention(
    query: Tensor, key: Tensor, value: Tensor, query_bounds: Tensor, key_bounds: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """All are [tokens or keys, heads, size]. Returns the output, and log2 of each softmax's denominator."""
    tokens, heads, size = query.shape
    output, log_totals = query.new_empty(query.shape), query.new_empty(heads, tokens, dtype=torch.float32)
    segments = _segments_of_tiles(query_bounds, tokens)
    shared = query_bounds, key_bounds, tokens, scale, heads // key.shape[1], size
    inputs = _in_tiles(query, key, value)
    _forward_kernel[heads, len(segments)](*inputs, output, log_totals, segments, *shared, num_stages=3)
    return output, log_totals


@torch.library.custom_op("train_grpo::attention_backward", mutates_args=())
def _gradients(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, query_bounds: Tensor, key_bounds: Tensor,
    output: Tensor, log_totals: Tensor, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    (tokens, heads, size), (keys, kv_heads, _) = query.shape, key.shape
    of_query, of_key, of_value = (x.new_empty(x.shape) for x in (query, key, value))
    *inputs, outputs, slopes = _in_tiles(query, key, value, output, gradient)
    sums = log_totals, torch.empty_like(log_totals)
    shared = query_bounds, key_bounds, tokens, scale, heads // kv_heads, size
    segments = _segments_of_tiles(query_bounds, tokens)
    kernel = _query_gradient_kernel[heads, len(segments)]
    kernel(*inputs, outputs, slopes, of_query, *sums, segments, *shared, num_stages=2)
    segments = _segments_of_tiles(key_bounds, keys)
    kernel = _key_gradient_kernel[kv_heads, len(segments)]
    kernel(*inputs, slopes, of_key, of_value, *sums, segments, *shared, num_stages=2)
    return of_query, of_key, of_value


@attention.register_fake
def _attention_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


@_gradients.register_fake
def _gradient_shapes(gradient: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in inputs[:3])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(gradient, *ctx.saved_tensors, ctx.scale), None, None, None


attention.register_autograd(_backward, setup_context=_remember)
