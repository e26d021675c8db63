"""What vLLM's CPU back end lacks for expert parallelism. Its groups, loading and scheduling are the real ones."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist

import train_grpo


def local_choices(weights, experts, expert_map):
    """The kernels know no expert map, so give them local numbers, and no weight for other ranks' experts.

    One choice at a time, since they cannot count an expert that a token names twice.
    """
    local = expert_map[experts.long()]
    for weight, ids in zip((weights * (local >= 0)).split(1, 1), local.clamp(min=0).int().split(1, 1), strict=True):
        yield weight.contiguous(), ids.contiguous()


def local_experts_only(forward):
    def mapped(self, layer, hidden, weights, experts, activation, _, *rest):
        choices, count = local_choices(weights, experts, layer.expert_map), int(layer.expert_map.max()) + 1
        return sum(forward(self, layer, hidden, weight, ids, activation, count, *rest) for weight, ids in choices)

    return mapped


def all_gatherv(self, tensors, dim=0, sizes=None):
    if isinstance(tensors, list):
        return [all_gatherv(self, tensor, dim, sizes) for tensor in tensors]
    parts = [None] * self.world_size
    dist.all_gather_object(parts, tensors, group=self.device_group)
    assert sizes is None or [part.shape[dim] for part in parts] == sizes
    return torch.cat(parts, dim)


def reduce_scatterv(self, tensor, dim=-1, sizes=None):
    dist.all_reduce(total := tensor.clone(), group=self.device_group)
    return total.split(sizes or tensor.shape[dim] // self.world_size, dim)[self.rank_in_group]


def with_an_expert_map(apply):
    """As local_experts_only, for the kernel of newer releases."""

    def mapped(self, *, output, topk_weights, topk_ids, expert_map, **arguments):
        total = 0
        for weight, ids in local_choices(topk_weights, topk_ids, expert_map):
            part = torch.empty_like(output)
            apply(self, output=part, topk_weights=weight, topk_ids=ids, expert_map=None, **arguments)
            total += part
        output.copy_(total)

    return mapped


@contextmanager
def mapped_kernel():
    if not train_grpo._is_pinned("vllm"):
        from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts as Kernel

        with patch.object(Kernel, "apply", with_an_expert_map(Kernel.apply)):
            yield
        return
    from vllm.model_executor.layers.fused_moe import cpu_fused_moe
    from vllm.model_executor.utils import replace_parameter

    kernel = cpu_fused_moe.CPUFusedMOE
    with (
        patch.object(kernel, "check_grouped_gemm", lambda *_: (False, "none")),  # the grouped kernel needs AVX-512
        patch.object(kernel, "forward_torch", local_experts_only(kernel.forward_torch)),
        # The GPU's version of this function, which keeps the loader that turns other ranks' experts away.
        patch.object(cpu_fused_moe, "replace_parameter", replace_parameter),
    ):
        yield


@contextmanager
def supplied(needed):
    if not needed:
        yield
        return
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    collectives = {"all_gatherv": all_gatherv, "reduce_scatterv": reduce_scatterv}
    with mapped_kernel(), patch.multiple(CpuCommunicator, **collectives, create=True):
        yield
