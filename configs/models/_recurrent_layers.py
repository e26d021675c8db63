"""Convolutions and recurrences that stop at the bounds of a pack's samples, for hybrid models.

transformers' layers call a few functions of their module, whose PyTorch versions ignore those bounds. Each is replaced
by one that follows them when it is given a pack's `Sequences`, and that otherwise calls the PyTorch version.
"""

from __future__ import annotations

import functools
import inspect
import math
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

if TYPE_CHECKING:  # an import at run time would load the script a second time
    from transformers import PreTrainedModel

    from train_grpo import ModelFamily, Pack

SCAN_CHUNK = 128  # tokens
# transformers imports fla with the model, also in a dry run on a machine without a GPU.
warnings.filterwarnings("ignore", "Triton is not supported on current platform", module="fla")


class Sequences(NamedTuple):
    """A pack's segments as whole sequences laid end to end, each with a copy of the prompt that it shares."""

    places: Tensor  # [entries]: the token of the pack that each entry is
    bounds: Tensor  # [sequences + 1]. fla waits for the GPU to read it, but only once if all layers pass this tensor.
    entries: Tensor  # [tokens]: each token's entry in its own segment's sequence
    positions: Tensor  # [tokens]

    @classmethod
    def of(cls, pack: Pack) -> Sequences:
        tokens = torch.arange(len(pack.positions), device=pack.positions.device, dtype=torch.int32)
        segments = torch.searchsorted(pack.query_bounds, tokens, right=True) - 1
        bounds = pack.key_bounds.long()
        return cls(pack.key_tokens, bounds, bounds[segments] + pack.positions, pack.positions)

    def spread(self, values: Tensor) -> Tensor:
        """From [1, tokens, ...] to [1, entries, ...]. In float32, so that a prompt's copies sum their gradients so."""
        return values.float().index_select(1, self.places)


def convolution(
    sequences: Sequences,
    original: Callable[..., Any],
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    """Causal and depthwise. `inputs` is [1, channels, tokens], and `weight` is [channels, taps]."""
    values, taps = inputs[0].T.float(), weight.float().T
    total = values * taps[-1]
    for lag in range(1, len(taps)):
        earlier = values.index_select(0, sequences.places[(sequences.entries - lag).clamp(min=0)])
        total = total + torch.where((sequences.positions >= lag)[:, None], earlier, 0) * taps[-1 - lag]
    if bias is not None:
        total = total + bias
    if activation:
        total = ACT2FN[activation](total)
    return total.to(inputs.dtype).T[None]


@torch.compiler.disable
def _delta_rule_by_sequence(original: Callable[..., Any], inputs: list[Tensor], bounds: Tensor) -> Tensor:
    if bounds.is_cuda and inputs[0].dtype != torch.float32:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        return chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=bounds)[0]
    in_pytorch = functools.partial(original, use_qk_l2norm_in_kernel=True)
    if torch.is_grad_enabled():  # its float32 intermediates are several times the size of all else in the layer
        in_pytorch = functools.partial(checkpoint, in_pytorch, use_reentrant=False)
    lengths = bounds.diff().tolist()
    sequences = zip(*(values.split(lengths, 1) for values in inputs), strict=True)
    return torch.cat([in_pytorch(*sequence)[0] for sequence in sequences], 1)


def gated_delta_rule(
    sequences: Sequences,
    original: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    **_: Any,
) -> tuple[Tensor, None]:
    """All are [1, tokens, heads, ...]."""
    inputs = [sequences.spread(values).to(values.dtype) for values in (query, key, value, g, beta)]
    return _delta_rule_by_sequence(original, inputs, sequences.bounds).index_select(1, sequences.entries), None


def _decay_between(cumulative: Tensor, numbers: Tensor) -> Tensor:
    """[..., to, from]: what is left of a contribution, which is nothing in the past or in another sequence."""
    reaches = (numbers[..., :, None] == numbers[..., None, :]).tril()
    return (cumulative[..., :, None] - cumulative[..., None, :]).masked_fill(~reaches, -math.inf).exp()


def _chunked_scan(values: Tensor, log_decays: Tensor, keys: Tensor, queries: Tensor, is_first: Tensor) -> Tensor:
    """state = exp(log_decay) * state + outer(key, value), and output = query @ state. A sequence begins with no state.

    `values` is [entries, groups, heads of a group, size], and `keys` and `queries` are [entries, groups, state].
    """
    entries = len(values)

    def in_chunks(tensor: Tensor) -> Tensor:
        padding = (0, 0) * (tensor.ndim - 1) + (0, -entries % SCAN_CHUNK)
        return F.pad(tensor, padding).unflatten(0, (-1, SCAN_CHUNK))

    # The letters: c and d chunks, t and s tokens in a chunk, g groups, h heads, p a head's size, n the state's.
    values, keys, queries = in_chunks(values), in_chunks(keys), in_chunks(queries)
    numbers = in_chunks(is_first.cumsum(0))  # of each entry's sequence, from 1
    cumulative = in_chunks(log_decays).cumsum(1).permute(0, 2, 3, 1)  # cght
    within = _decay_between(cumulative, numbers[:, None, None])  # cghts
    scores = torch.einsum("ctgn,csgn->cgts", queries, keys)
    output = torch.einsum("cghts,csghp->ctghp", within * scores[:, :, None], values)

    added = torch.einsum("csgn,csghp->cghnp", keys, values * within[..., -1, :].permute(0, 3, 1, 2)[..., None])
    totals = cumulative[..., -1].double().cumsum(0).permute(1, 2, 0)  # float32 would lose a long pack's differences
    states = torch.einsum("ghcd,dghnp->cghnp", _decay_between(totals, numbers[:, -1]).float(), added)

    continues = numbers == F.pad(numbers[:-1, -1:], (0, 0, 1, 0))  # the sequence with which the chunk before ended
    carried = torch.einsum("ctgn,cghnp->ctghp", queries, states.roll(1, 0))
    output = output + carried * (cumulative.exp().permute(0, 3, 1, 2) * continues[..., None, None])[..., None]
    return output.flatten(0, 1)[:entries]


def state_space_scan(
    sequences: Sequences,
    original: Callable[..., Any],
    inputs: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    dt_limit: tuple[float, float],
    **_: Any,
) -> Tensor:
    """Mamba-2's, under its paper's names. `inputs` is [1, tokens, heads, size], and B and C [1, tokens, groups, state].

    Its makers' kernel must be built at install, and transformers' PyTorch version takes gigabytes for 1,000 tokens.
    """

    def scan(inputs: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        values, log_decays = (
            sequences.spread(tensor)[0].unflatten(1, (B.shape[2], -1)) for tensor in (inputs * dt[..., None], dt * A)
        )
        is_first = sequences.positions[sequences.places] == 0
        output = _chunked_scan(values, log_decays, sequences.spread(B)[0], sequences.spread(C)[0], is_first)
        return output.flatten(1, 2).index_select(0, sequences.entries)[None]

    dt = F.softplus(dt.float() + dt_bias).clamp(*dt_limit)
    return checkpoint(scan, inputs, dt, A, B, C, use_reentrant=False) + D.float()[:, None] * inputs


def _replace_function(module: Any, name: str, packed: Callable[..., Any]) -> None:
    original = inspect.unwrap(getattr(module, name))  # without transformers' wrapper, which prefers installed kernels
    if hasattr(original, "follows_packs"):
        return

    def either(*args: Any, **kwargs: Any) -> Any:
        sequences = kwargs.get("seq_idx")
        if isinstance(sequences, Sequences):
            return packed(sequences, original, *args, **kwargs)
        return original(*args, **kwargs)

    either.follows_packs = True  # type: ignore[attr-defined]
    setattr(module, name, either)


def with_convolutions(family: ModelFamily, **recurrences: Callable[..., Any]) -> ModelFamily:
    """Have a family pack. `recurrences` replace the functions of those names in its transformers module."""

    def prepare(model: PreTrainedModel) -> None:
        for name, packed in {"causal_conv1d_fn": convolution, **recurrences}.items():
            _replace_function(sys.modules[type(model).__module__], name, packed)

    # seq_idx is the one argument that every such layer hands on to these functions.
    return replace(family, packs=True, prepare=prepare, pack_inputs=lambda pack: {"seq_idx": Sequences.of(pack)})


def with_gated_delta_net(family: ModelFamily) -> ModelFamily:
    config = family.config
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    key_size, value_size = config.linear_key_head_dim, config.linear_value_head_dim
    channels = 2 * key_heads * key_size + heads * value_size
    return replace(
        with_convolutions(family, torch_chunk_gated_delta_rule=gated_delta_rule),
        prompt_copies_per_token=2,
        recurrent_state=heads * key_size * value_size + channels * config.linear_conv_kernel_dim,
        recurrent_width=2 * channels + heads * (2 * key_size + 3 * value_size),
        tensor_parallel_sizes={"key heads of linear attention": key_heads},
        engine_arguments={"gdn_prefill_backend": "triton"},  # FlashInfer's compiles with the system's nvcc
    )


def with_mamba(family: ModelFamily, heads: int, head_size: int, groups: int, state: int, taps: int) -> ModelFamily:
    channels = heads * head_size + 2 * groups * state
    # In the backward pass, one layer at a time has about five float32 tensors of decays and as many of states.
    scan_width = 10 * heads * (SCAN_CHUNK + head_size * state // SCAN_CHUNK)
    return replace(
        with_convolutions(family, mamba2_chunk_scan=state_space_scan),
        needs_gpu=True,
        prompt_copies_per_token=1,  # a prompt's copy takes all of the scan's memory, though none of the other work
        recurrent_state=heads * head_size * state + channels * taps,
        recurrent_width=2 * channels + 5 * heads * head_size + scan_width // 3,
        tensor_parallel_sizes={"Mamba heads": heads} | ({"Mamba groups": groups} if groups > 1 else {}),
    )
