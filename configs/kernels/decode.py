"""One decode step of a Llama-style model, in Triton kernels for Hopper.

A small batch only has to read the weights and the KV cache once. But each of a step's hundreds of kernels takes
microseconds to start and to end, and meanwhile nothing is read. Here a layer is nine kernels. Each starts while the one
before it still runs (programmatic dependent launch), and reads what it can of its weights while it waits.

Blocks and stages were chosen by timing whole steps on an H100. Sums have a fixed order, so a step repeats exactly.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

if TYPE_CHECKING:  # an import at run time would load the script a second time
    from train_grpo import _DenseLayer

TILE = 64  # the most rows of a weight that one program multiplies
SMALL_BATCH = 64  # above so many rows, cuBLAS multiplies faster


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    overlaps = arguments[0].is_cuda  # Triton's interpreter, which the tests use on a CPU, runs one kernel at a time
    kernel[grid](*arguments, OVERLAPS=overlaps, launch_pdl=overlaps, **options)


def _processors(tensor: Tensor) -> int:
    return torch.cuda.get_device_properties(tensor.device).multi_processor_count if tensor.is_cuda else 16


@triton.jit
def _wait_for_inputs(OVERLAPS: tl.constexpr):
    """Before this, a kernel must write nothing, and read nothing that another kernel of the layers writes."""
    if OVERLAPS:
        gdc_launch_dependents()
        gdc_wait()


# ---- Matrix products


@triton.jit(do_not_specialize=["rows", "columns"])
def _product_kernel(
    inputs, weight, output, rows, width, depth, split_depth, columns, GATED: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr, AHEAD: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """One program for some `columns` of the result, and a split of the depth."""
    row, tile, split = tl.arange(0, ROWS), tl.program_id(0), tl.program_id(1)
    column = tile * columns + tl.arange(0, TILE)
    stop = tl.minimum(tile * columns + columns, width)
    is_column = (column < stop)[:, None]
    weight_row = column
    if GATED:  # each gate beside its value
        weight_row = column // 2 + column % 2 * (width // 2)
    start = split * split_depth
    length = tl.minimum(split_depth, depth - start)
    # The weight is the left operand, since the tensor cores need 64 rows of that, and only 8 columns of the right.
    left = (weight + weight_row.to(tl.int64) * depth + start)[:, None]
    right = inputs + tl.minimum(row, rows - 1) * depth + start
    if AHEAD:
        first = tl.arange(0, AHEAD)
        early = tl.load(left + first, is_column & (first < length), 0.0)
    _wait_for_inputs(OVERLAPS)

    total = tl.zeros((TILE, ROWS), tl.float32)
    for offset in range(AHEAD, length, DEPTH):
        within = offset + tl.arange(0, DEPTH)
        total = tl.dot(tl.load(left + within, is_column, 0.0), tl.load(right + within[:, None]), total)
    if AHEAD:
        total = tl.dot(early, tl.load(right + first[:, None], first[:, None] < length, 0.0), total)
    result, is_row = tl.trans(total), (row < rows)[:, None]
    if GATED:
        gate, value = tl.split(tl.reshape(result, (ROWS, TILE // 2, 2)))
        pair = tile * columns // 2 + tl.arange(0, TILE // 2)
        place = row[:, None] * (width // 2) + pair
        tl.store(output + place, gate * tl.sigmoid(gate) * value, is_row & (2 * pair < stop))
    else:
        tl.store(output + (split * rows + row[:, None]) * width + column, result, is_row & (column < stop))


@triton.jit
def _gate_kernel(inputs, output, width, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr):
    _wait_for_inputs(OVERLAPS)
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(inputs + 2 * row * width + column, column < width).to(tl.float32)
    value = tl.load(inputs + (2 * row + 1) * width + column, column < width)
    tl.store(output + row * width + column, gate * tl.sigmoid(gate) * value, column < width)


def _even_columns(width: int, programs_at_once: int) -> int:
    """A program's columns, such that all processors get equally many."""
    programs = triton.cdiv(width, TILE * programs_at_once) * programs_at_once
    return 2 * triton.cdiv(width, 2 * programs)


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """inputs @ weight.T, as [splits, rows, width]. The kernel that reads it adds up the splits."""
    (rows, depth), width = inputs.shape, len(weight)
    if rows > SMALL_BATCH:
        return F.linear(inputs, weight)[None]
    block_rows, block_depth = max(triton.next_power_of_2(rows), 16), 64 if depth % 128 else 128
    # A narrow weight has too few tiles to keep all processors reading, so they also divide its depth.
    wanted = min(max(_processors(inputs) // triton.cdiv(width, TILE), 1), 8)
    split_depth = triton.cdiv(depth // block_depth, wanted) * block_depth
    splits = triton.cdiv(depth, split_depth)
    columns = _even_columns(width, _processors(inputs) // splits)
    output = inputs.new_empty(splits, rows, width, dtype=torch.float32)
    arguments = inputs, weight, output, rows, width, depth, split_depth, columns
    blocks = {"ROWS": block_rows, "TILE": TILE, "DEPTH": block_depth, "AHEAD": 256}
    grid = triton.cdiv(width, columns), splits
    _launch(_product_kernel, grid, *arguments, GATED=False, **blocks, num_stages=6 if rows <= 16 else 4)
    return output


def gated_product(inputs: Tensor, weight: Tensor) -> Tensor:
    """SiLU of the first half of inputs @ weight.T, times its second half."""
    (rows, depth), width = inputs.shape, len(weight)
    output = inputs.new_empty(rows, width // 2)
    if rows > SMALL_BATCH:
        _launch(_gate_kernel, (rows, triton.cdiv(width // 2, 1024)), F.linear(inputs, weight), output, width // 2, 1024)
        return output
    block_depth, stages = (64, 4) if rows > 32 or depth % 128 else (128, 3)  # so that three share a processor
    columns = _even_columns(width, _processors(inputs))
    arguments = inputs, weight, output, rows, width, depth, depth, columns
    blocks = {"ROWS": max(triton.next_power_of_2(rows), 16), "TILE": TILE, "DEPTH": block_depth, "AHEAD": 0}
    _launch(_product_kernel, (triton.cdiv(width, columns),), *arguments, GATED=True, **blocks, num_stages=stages)
    return output


# ---- What follows a product


@triton.jit
def _sum_splits(pointers, stride, mask, SPLITS: tl.constexpr):
    total = tl.load(pointers, mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(pointers + split * stride, mask, 0.0)
    return total


@triton.jit
def _norm_kernel(
    parts, residual, weight, output, stride, width, epsilon,
    SPLITS: tl.constexpr, WIDTH: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, WIDTH)
    place, mask = tl.program_id(0) * width + column, column < width
    scale = tl.load(weight + column, mask, 0.0)
    _wait_for_inputs(OVERLAPS)
    total = tl.load(residual + place, mask, 0.0) + _sum_splits(parts + place, stride, mask, SPLITS)
    tl.store(residual + place, total, mask)
    tl.store(output + place, total * tl.rsqrt(tl.sum(total * total) / width + epsilon) * scale, mask)


def add_and_norm(parts: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Add the splits of a product to `residual` in place, and return the RMS norm of that."""
    splits, rows, width = parts.shape
    output = weight.new_empty(rows, width)
    arguments = parts, residual, weight, output, rows * width, width, epsilon, splits, triton.next_power_of_2(width)
    _launch(_norm_kernel, (rows,), *arguments, num_warps=16 if rows <= SMALL_BATCH else 8)
    return output


@triton.jit
def _rotate_kernel(
    parts, bias, query_norm, key_norm, rotary_table, positions, slots, queries, cache,
    stride, epsilon, page_stride, head_stride, token_stride, SPLITS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """One program for each head of a row's queries, keys and values. It has the head's two halves side by side."""
    row, head = tl.program_id(0), tl.program_id(1)
    half = tl.arange(0, SIZE // 2)
    within = half[:, None] + tl.arange(0, 2) * (SIZE // 2)
    slot = tl.load(slots + row)
    is_real = slot >= 0  # or the row is padding, and its position may be anything
    angles = rotary_table + tl.where(is_real, tl.load(positions + row), 0) * SIZE + half
    cos, sin = tl.load(angles).to(tl.float32), tl.load(angles + SIZE // 2).to(tl.float32)
    values = tl.zeros(within.shape, tl.float32)
    if bias is not None:
        values += tl.load(bias + head * SIZE + within)
    _wait_for_inputs(OVERLAPS)

    values += _sum_splits(parts + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE + within, stride, within >= 0, SPLITS)
    if head < HEADS + KV_HEADS:
        if query_norm is not None:
            scale = tl.where(head < HEADS, tl.load(query_norm + within), tl.load(key_norm + within))
            values *= tl.rsqrt(tl.sum(values * values) / SIZE + epsilon) * scale
        first, second = tl.split(values)
        values = tl.join(first * cos - second * sin, second * cos + first * sin)
    if head < HEADS:
        tl.store(queries + (row * HEADS + head) * SIZE + within, values)
    elif is_real:
        place = slot // PAGE * page_stride + slot % PAGE * token_stride + (head - HEADS) % KV_HEADS * head_stride
        tl.store(cache + place + (head - HEADS) // KV_HEADS * SIZE + within, values)


def rotate_and_cache(parts: Tensor, layer: _DenseLayer, positions: Tensor) -> Tensor:
    """From the splits of the QKV product: write keys and values to the cache, and return the queries."""
    splits, rows, width = parts.shape
    _, kv_heads, page, both = layer.cache.shape
    size = both // 2
    heads = width // size - 2 * kv_heads
    queries = layer.cache.new_empty(rows, heads, size)
    tensors = layer.qkv_bias, layer.query_norm, layer.key_norm, layer.rotary_table, positions, layer.slots
    sizes = rows * width, layer.epsilon, *layer.cache.stride()[:3], splits, heads, kv_heads, size, page
    _launch(_rotate_kernel, (rows, width // size), parts, *tensors, queries, layer.cache, *sizes, num_warps=1)
    return queries


# ---- Attention. Each sequence is split among programs in proportion to its length, and their results are merged.


class Splits(NamedTuple):
    of_programs: Tensor  # [programs, 4]: a row, its number of splits, and the start and stop of this one
    of_rows: Tensor  # [rows, 2]: its first program, and its number of splits
    most: int  # of one row
    stages: int  # of the attention kernel's loop. Five take so much memory that a processor runs one program at a time.


@triton.jit(do_not_specialize=["rows", "most"])
def _split_kernel(lengths, of_programs, of_rows, rows, most, ROWS: tl.constexpr):
    program, row = tl.program_id(0), tl.arange(0, ROWS)
    length = tl.load(lengths + row, row < rows, 0).to(tl.int64)
    is_real = (length > 0).to(tl.int64)
    spare = tl.num_programs(0) - tl.sum(is_real)
    splits = tl.minimum(is_real + length * spare // tl.maximum(tl.sum(length), 1), most)
    first = tl.cumsum(splits) - splits
    if program == 0:
        tl.store(of_rows + 2 * row, first, row < rows)
        tl.store(of_rows + 2 * row + 1, splits, row < rows)
    share = tl.cdiv(length, 16 * tl.maximum(splits, 1)) * 16
    start = (program - first) * share
    is_own = ((first <= program) & (program < first + splits)).to(tl.int64)  # a program that is left over gets zeros
    tl.store(of_programs + 4 * program, tl.sum(is_own * row))
    tl.store(of_programs + 4 * program + 1, tl.sum(is_own * splits))
    tl.store(of_programs + 4 * program + 2, tl.sum(is_own * start))
    tl.store(of_programs + 4 * program + 3, tl.sum(is_own * tl.minimum(start + share, length)))


def split_sequences(lengths: Tensor, kv_heads: int) -> Splits:
    rows, processors = len(lengths), _processors(lengths)
    programs, stages = processors // kv_heads, 5
    if programs < 2 * rows:
        programs, stages = max(2 * processors // kv_heads, rows + rows // 2), 3
    most = min(max(triton.next_power_of_2(4 * programs // rows), 8), 64)
    splits = Splits(lengths.new_empty(programs, 4), lengths.new_empty(rows, 2), most, stages)
    _split_kernel[(programs,)](lengths, *splits[:2], rows, most, max(triton.next_power_of_2(rows), 128))
    return splits


@triton.jit
def _attention_kernel(
    queries, cache, pages, of_programs, output, parts, log_totals, scale, pages_stride, page_stride, head_stride,
    token_stride, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    TOKENS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """One program for a key-value head with its group of queries, and a split of a sequence."""
    kv_head, program = tl.program_id(0), tl.program_id(1)
    row, splits = tl.load(of_programs + 4 * program), tl.load(of_programs + 4 * program + 1)
    start, stop = tl.load(of_programs + 4 * program + 2), tl.load(of_programs + 4 * program + 3)
    _wait_for_inputs(OVERLAPS)

    member, within = tl.arange(0, PADDED_GROUP), tl.arange(0, SIZE)
    head, heads, is_head = kv_head * GROUP + member, tl.num_programs(0) * GROUP, member < GROUP
    query = tl.load(queries + (row * heads + head[:, None]) * SIZE + within, is_head[:, None], 0.0)
    highest = tl.full((PADDED_GROUP,), -1e30, tl.float32)
    total = tl.zeros((PADDED_GROUP,), tl.float32)
    mixed = tl.zeros((PADDED_GROUP, SIZE), tl.float32)
    blocks = tl.cdiv(tl.maximum(stop - start, 0), TOKENS)
    for number in range(blocks):
        # Rows begin at different blocks. Otherwise all would read their shared prompt at once, and leave memory idle.
        token = start + (number + 3 * row) % blocks * TOKENS + tl.arange(0, TOKENS)
        is_token = token < stop
        page = tl.load(pages + row * pages_stride + token // PAGE, is_token, 0).to(tl.int64)
        entries = cache + (page * page_stride + kv_head * head_stride + token % PAGE * token_stride)[:, None] + within
        keys, values = tl.load(entries, is_token[:, None], 0.0), tl.load(entries + SIZE, is_token[:, None], 0.0)
        logits = tl.where(is_token, tl.dot(query, tl.trans(keys)) * scale, -1e30)
        earlier, highest = highest, tl.maximum(highest, tl.max(logits, 1))
        weights, kept = tl.exp(logits - highest[:, None]), tl.exp(earlier - highest)
        total = total * kept + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * kept[:, None])
    total = tl.maximum(total, 1.0)  # which it is anyway, unless the split is empty
    mixed /= total[:, None]
    if splits == 1:
        tl.store(output + (row * heads + head[:, None]) * SIZE + within, mixed, is_head[:, None])
    elif splits > 1:
        tl.store(parts + (program * heads + head[:, None]) * SIZE + within, mixed, is_head[:, None])
        tl.store(log_totals + program * heads + head, highest + tl.log(total), is_head)


@triton.jit
def _merge_kernel(
    parts, log_totals, of_rows, output, width,
    SIZE: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """A row of padding has no splits, and gets zeros."""
    row, start = tl.program_id(0), tl.program_id(1) * BLOCK
    first, splits = tl.load(of_rows + 2 * row), tl.load(of_rows + 2 * row + 1)
    _wait_for_inputs(OVERLAPS)
    if splits != 1:
        program, column = first + tl.arange(0, SPLITS), start + tl.arange(0, BLOCK)
        is_split = program < first + splits
        logs = tl.load(log_totals + (program * width + start) // SIZE, is_split, -1e30)
        values = tl.load(parts + program[:, None] * width + column, is_split[:, None], 0.0)
        weights = tl.exp(logs - tl.max(logs))
        tl.store(output + row * width + column, tl.sum(values * weights[:, None], 0) / tl.sum(weights))


def attend(queries: Tensor, layer: _DenseLayer, splits: Splits) -> Tensor:
    """From [rows, heads, size] to [rows, heads * size]."""
    rows, heads, size = queries.shape
    _, kv_heads, page, _ = layer.cache.shape
    programs, group, width = len(splits.of_programs), heads // kv_heads, heads * size
    output = queries.new_empty(rows, width)
    parts, log_totals = (queries.new_empty(programs, length, dtype=torch.float32) for length in (width, heads))
    tensors = queries, layer.cache, layer.pages, splits.of_programs, output, parts, log_totals
    numbers = layer.attention_scale, layer.pages.stride(0), *layer.cache.stride()[:3]
    blocks = group, max(triton.next_power_of_2(group), 16), size, page, 128
    _launch(_attention_kernel, (kv_heads, programs), *tensors, *numbers, *blocks, num_stages=splits.stages)
    block = size if splits.most <= 8 else 32
    arguments = parts, log_totals, splits.of_rows, output, width, size, splits.most, block
    _launch(_merge_kernel, (rows, width // block), *arguments, num_warps=1 if splits.most <= 16 else 4)
    return output


# ---- The step


def decode(embedded: Tensor, positions: Tensor, layers: Sequence[_DenseLayer], final_norm: Tensor) -> Tensor:
    """The last hidden states [rows, width] of one new token in each row."""
    splits = split_sequences(layers[0].lengths, layers[0].cache.shape[1])
    # This ordinary kernel begins only when the splits are written, so later kernels may read those before they wait.
    residual = torch.zeros_like(embedded, dtype=torch.float32)
    parts = embedded[None]
    for layer in layers:
        hidden = add_and_norm(parts, residual, layer.attention_norm, layer.epsilon)
        queries = rotate_and_cache(product(hidden, layer.qkv), layer, positions)
        parts = product(attend(queries, layer, splits), layer.output)
        hidden = add_and_norm(parts, residual, layer.mlp_norm, layer.epsilon)
        parts = product(gated_product(hidden, layer.gate_up), layer.down)
    return add_and_norm(parts, residual, final_norm, layers[-1].epsilon)
