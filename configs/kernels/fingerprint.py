"""The script's `fingerprint` in one pass over a tensor, where PyTorch takes seven."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 8192


@triton.jit
def _hash_kernel(values, total, count, BLOCK: tl.constexpr):
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    bits = tl.load(values + place, place < count, 0.0).to(tl.float32).to(tl.int32, bitcast=True)  # 0 hashes to 0
    bits = ((bits >> 16) ^ bits) * 0x45D9F3B
    tl.atomic_add(total, tl.sum(((bits >> 15) ^ bits).to(tl.int64)), sem="relaxed")


def sum_of_hashes(tensor: Tensor) -> Tensor:
    total = tensor.new_zeros((), dtype=torch.int64)
    _hash_kernel[(triton.cdiv(tensor.numel(), BLOCK),)](tensor.contiguous(), total, tensor.numel(), BLOCK, num_warps=8)
    return total
