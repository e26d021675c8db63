"""Draws a token and gives its logprob, with one pass over the logits.

vLLM makes four passes, and draws a random number for every token of the vocabulary. Here the Gumbel-max trick first
picks a block of the vocabulary by its total probability, and then a token within it, which is the same distribution.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048  # tokens


@triton.jit
def _tempered(logits, stride, vocabulary, temperatures, row, block, BLOCK: tl.constexpr):
    temperature = tl.load(temperatures + row)
    token = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row.to(tl.int64) * stride + token, token < vocabulary, -float("inf"))
    return values.to(tl.float32) * (1 / tl.where(temperature > 0, temperature, 1.0))


@triton.jit
def _log_sum_exp(values):
    highest = tl.maximum(tl.max(values), -1e30)  # top-p and top-k may have left nothing of a block
    return highest + tl.log(tl.sum(tl.exp(values - highest)))


@triton.jit
def _gumbel(seed, position, numbers):
    counter = numbers.to(tl.uint32)
    bits, _, _, _ = tl.philox(seed, counter, position.to(tl.uint32), counter * 0, counter * 0)
    # The winners come from the smallest `small`, where float32 is finest. 1 - small would round them away.
    small = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    return -tl.log(tl.where(small < 0.01, small * (1 + small * (0.5 + small / 3)), -tl.log(1 - small)))


@triton.jit
def _blocks_kernel(logits, stride, vocabulary, temperatures, totals, maxima, BLOCK: tl.constexpr):
    row, block = tl.program_id(1), tl.program_id(0)
    values = _tempered(logits, stride, vocabulary, temperatures, row, block, BLOCK)
    tl.store(totals + row * tl.num_programs(0) + block, _log_sum_exp(values))
    tl.store(maxima + row * tl.num_programs(0) + block, tl.max(values))


@triton.jit
def _draw_kernel(
    logits, stride, vocabulary, temperatures, totals, maxima, seeds, positions, tokens, logprobs, blocks,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row, numbers, within = tl.program_id(0), tl.arange(0, BLOCKS), tl.arange(0, BLOCK)
    seed, position, is_greedy = tl.load(seeds + row), tl.load(positions + row), tl.load(temperatures + row) == 0
    masses = tl.load(totals + row * blocks + numbers, numbers < blocks, -float("inf"))
    highest = tl.load(maxima + row * blocks + numbers, numbers < blocks, -float("inf"))
    block = tl.argmax(tl.where(is_greedy, highest, masses + _gumbel(seed, position, BLOCK + numbers)), 0)
    values = _tempered(logits, stride, vocabulary, temperatures, row, block, BLOCK)
    chosen = tl.argmax(tl.where(is_greedy, values, values + _gumbel(seed, position, within)), 0)
    tl.store(tokens + row, tl.minimum(block * BLOCK + chosen, vocabulary - 1))  # even from logits that are NaN
    tl.store(logprobs + row, tl.sum(tl.where(within == chosen, values, 0.0)) - _log_sum_exp(masses))


def draw(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens and logprobs [rows, 1], from logits [rows, vocabulary]. A temperature of 0 takes the likeliest token.

    A row's random numbers depend only on its seed and its position.
    """
    rows, vocabulary = logits.shape
    blocks = triton.cdiv(vocabulary, BLOCK)
    totals, maxima = (logits.new_empty(rows, blocks, dtype=torch.float32) for _ in range(2))
    tokens, logprobs = logits.new_empty(rows, 1, dtype=torch.int64), logits.new_empty(rows, 1, dtype=torch.float32)
    shared = logits, logits.stride(0), vocabulary, temperatures, totals, maxima
    _blocks_kernel[blocks, rows](*shared, BLOCK)
    results = tokens, logprobs, blocks
    _draw_kernel[(rows,)](*shared, seeds, positions, *results, BLOCK, triton.next_power_of_2(blocks), num_warps=8)
    return tokens, logprobs
