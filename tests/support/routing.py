"""Make the engine choose experts that the trainer would not, and see which ones each side used."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

import train_grpo


class NextExperts(TorchFunctionMode):
    """Any router takes the neighbours of its favourites, and weighs them by its own formula."""

    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk) and args[0].shape[1:] == (self.experts,):
            neighbours = (result[1] + 1) % self.experts
            return args[0].gather(1, neighbours), neighbours
        return result


@contextmanager
def contrary_engine(wanted):
    if not wanted or train_grpo._has_newer_vllm():  # with which the trainer refuses a replay on a CPU
        yield
        return
    from vllm.model_executor.layers.fused_moe import cpu_fused_moe

    select = cpu_fused_moe.select_experts

    def contrary(**arguments):
        with NextExperts(arguments["router_logits"].shape[1]):
            return select(**arguments)

    with patch.object(cpu_fused_moe, "select_experts", contrary):
        yield


def remember_choice(experts, arguments):
    experts.used = arguments[1]


def compare_sides(trainer):
    """Count every token's choice in every layer of every training pass, as the experts themselves received it."""
    counts, accumulate = Counter(compared=0, different=0), trainer.policy.accumulate
    layers = {
        int(name.split(".")[2]): module
        for name, module in trainer.policy.lm.named_modules()
        if name.endswith(".experts")
    }
    for experts in layers.values():
        experts.register_forward_pre_hook(remember_choice)

    def comparing(pack, *args):
        scores = accumulate(pack, *args)
        for sample, rows in zip(pack.samples, pack.rows.split([s.length for s in pack.samples]), strict=True):
            segment = int((pack.query_bounds <= rows[0]).sum()) - 1
            places = pack.key_tokens[slice(*pack.key_bounds[segment : segment + 2].tolist())]  # prompt and completion
            first, stop, _ = pack._part.tokens.indices(len(pack.token_ids))
            is_here = (first <= places) & (places < stop)
            for number, experts in layers.items():
                ours = experts.used[places[is_here] - first].sort().values.cpu().numpy()
                theirs = sample.experts[is_here.cpu().numpy(), number]
                counts.update(compared=len(ours), different=int((ours != theirs).any(1).sum()))
        return scores

    trainer.policy.accumulate = comparing
    return counts
