"""Counts the collectives of this rank, and the bytes that they bring it from others."""

import inspect
import json
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import train_grpo


class Collectives(TorchDispatchMode):
    """Sees them in PyTorch's dispatcher, and so whichever library calls them. A ring sends each byte once or twice."""

    def __init__(self, host_groups):
        super().__init__()
        self.host_groups = {group.group_name for group in host_groups}
        self.calls, self.bytes = Counter(), Counter()
        self.delivered = 0  # on the host, with what the rank has sent to itself

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace in ("c10d", "_c10d_functional") and "wait" not in operator.__name__:
            self.note(operator.__name__.partition(".")[0], args)
        return operator(*args, **(kwargs or {}))

    def note(self, name, args):
        def size(tensors):
            return sum(tensor.nbytes for tensor in torch.utils._pytree.tree_leaves(tensors))

        boxed = [arg for arg in args if isinstance(arg, torch.ScriptObject)]
        group = dist.ProcessGroup.unbox(boxed[0]) if boxed else dist.distributed_c10d._resolve_process_group(args[-1])
        others = 1 - 1 / group.size()
        if name == "alltoall_base_" and args[3]:
            kind, received = "exchange", size(args[0]) - args[3][group.rank()] * args[0].itemsize
        else:
            kind, received = {
                "allgather_": ("gather", others * size(args[0])),
                "_allgather_base_": ("gather", others * size(args[0])),
                "_reduce_scatter_base_": ("reduction", others * size(args[1]) if "scatter" in name else 0),
                "allreduce_": ("all-reduce", 2 * others * size(args[0])),
                "broadcast_": ("broadcast", size(args[0])),
                "alltoall_base_": ("exchange", others * size(args[0])),
                "all_to_all_single": ("exchange", others * size(args[0])),
            }[name]
        if group.group_name in self.host_groups:
            kind = "host"
            self.delivered += size(args[0])
        elif kind == "gather" and group.size() < dist.get_world_size():
            kind = "gather within a node"
        self.calls[kind] += 1
        self.bytes[kind] += received


@contextmanager
def engines_collectives(counter):
    """vLLM's CPU back end goes through shared memory, past PyTorch."""
    from vllm.distributed.parallel_state import GroupCoordinator

    def counted(method, share):
        def call(group, tensor, *args, **kwargs):
            if group.world_size > 1:
                counter.calls["engine"] += 1
                counter.bytes["engine"] += share(group.world_size) * tensor.nbytes
            with torch.utils._python_dispatch._disable_current_modes():
                return method(group, tensor, *args, **kwargs)

        return call

    shares = {"all_reduce": lambda ranks: 2 - 2 / ranks, "all_gather": lambda ranks: ranks - 1}
    with ExitStack() as stack:
        for name, share in shares.items():
            method = inspect.getattr_static(GroupCoordinator, name)
            stack.enter_context(patch.object(GroupCoordinator, name, counted(method, share)))
        yield


def count_the_last_step(trainer):
    """Returns a mapping that is filled when that step is done. ZeRO-3 learns the order of layers in the first."""
    counts, step = {}, trainer.step

    def counted_step(number):
        if number < trainer.config.grpo.max_num_steps:
            return step(number)
        with Collectives([trainer.ranks.host_group, trainer.engine.group]) as counter, engines_collectives(counter):
            metrics = step(number)
        counts.update(calls=counter.calls, bytes=counter.bytes, delivered=counter.delivered)
        return metrics

    trainer.step = counted_step
    return counts


def write_beside_the_estimate(counts, trainer):
    """The estimate takes hpZ's groups for nodes."""
    setup, plan = trainer._setup, trainer.policy.plan
    setup.budget = replace(setup.budget, node_ranks=plan.node_shards)
    step = train_grpo._shipped_tool("traffic.py").Step(setup, plan, len(trainer.prompts[0].token_ids))
    block_tokens = trainer.engine.llm.llm_engine.vllm_config.cache_config.block_size
    flows = step.training() | {"generation": step.generation(block_tokens)}
    estimate = {"flows": {title: asdict(flow) for title, flow in flows.items()}, "packs": sum(map(len, step.packs))}
    everyone = trainer.ranks.gather(counts)
    if trainer.ranks.first:
        (trainer.run.folder / "traffic.json").write_text(json.dumps({"ranks": everyone} | estimate))
