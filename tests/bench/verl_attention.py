"""Padding-free attention for verl where flash-attn is missing, on the FlashAttention 2 kernel inside PyTorch."""

import functools

import torch
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface


@functools.lru_cache(maxsize=1)  # a tensor's hash is its identity, so only a pass's first layer waits for the GPU
def sample_bounds(position_ids):
    """Where the packed samples start and end, and the length of the longest."""
    (positions,) = position_ids
    starts = torch.nonzero(positions == 0)[:, 0]
    bounds = torch.cat([starts, starts.new_tensor([len(positions)])]).int()
    return bounds, int(bounds.diff().max())


def attend(module, query, key, value, attention_mask, *, position_ids, scaling, sliding_window=None, **_):
    bounds, longest = sample_bounds(position_ids)
    packed = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    window = (sliding_window - 1 if sliding_window else -1, 0)
    return varlen_attn(*packed, bounds, bounds, longest, longest, scale=scaling, window_size=window)[None], None


AttentionInterface.register("torch_varlen", attend)
