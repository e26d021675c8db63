"""The dry run's table of what a step sends between ranks. It is calculated from the model's shape and the memory plan.

A collective is counted as NCCL's ring runs it: each rank receives the other ranks' parts, and so does each node.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

import train_grpo
from train_grpo import MemoryPlan, ModelShape

GB = 1e9


class Speeds(NamedTuple):
    gpu_bandwidth: float = 300  # GB/s into a GPU from its own node
    node_bandwidth: float = 200  # GB/s into a node from the others
    tflops: float = 400  # that training sustains on one GPU


@dataclass
class Flow:
    """Some collectives, with the bytes that they bring into one GPU and into its node."""

    calls: float = 0
    into_gpu: float = 0
    into_node: float = 0

    def __add__(self, other: Flow) -> Flow:
        return Flow(self.calls + other.calls, self.into_gpu + other.into_gpu, self.into_node + other.into_node)

    def __mul__(self, times: float) -> Flow:
        return Flow(self.calls * times, self.into_gpu * times, self.into_node * times)

    def seconds(self, speeds: Speeds) -> float:
        return max(self.into_gpu / speeds.gpu_bandwidth, self.into_node / speeds.node_bandwidth) / GB


class Cluster(NamedTuple):
    ranks: int
    node_ranks: int

    def ring(self, size: float, ranks: int, calls: int = 1) -> Flow:
        """An all-gather or a reduce-scatter of `size` bytes in all, over consecutive ranks."""
        received = size * (1 - 1 / ranks)
        return Flow(calls * (ranks > 1), received, received * (self.node_ranks % ranks > 0))

    def all_to_all(self, size: float, ranks: int) -> Flow:
        """Each rank has `size` bytes for the whole group."""
        from_other_nodes = size * max(1 - self.node_ranks / ranks, 0)
        return Flow(1, size * (1 - 1 / ranks), self.node_ranks * from_other_nodes)


class ShardedModel:
    """Follows which parameters ZeRO-3 holds whole. Each method returns the gathers that it causes."""

    def __init__(self, outline: Any, zero: dict[str, Any], cluster: Cluster, has_backward: bool) -> None:
        """`zero` is DeepSpeed's zero_optimization."""
        self.layers = set(train_grpo.decoder_layers(outline))
        within_layers = {module for layer in self.layers for module in layer.modules()} - self.layers
        outer = [module for module in outline.modules() if module not in within_layers]
        owners = [module for module in outer if module in self.layers or list(module.parameters(recurse=False))]
        self.forward_order = [outline, outline.get_decoder(), *owners]
        self.order = self.forward_order + [outline, *owners[::-1]] * has_backward
        self.parameters, self.cluster = list(outline.parameters()), cluster
        threshold = float(zero.get("stage3_param_persistence_threshold", 10**5))
        self.persistent = {parameter for parameter in self.parameters if parameter.numel() <= threshold}
        self.reuse_distance = float(zero.get("stage3_max_reuse_distance", 10**9))
        self.prefetched = float(zero.get("stage3_prefetch_bucket_size", 5 * 10**7))
        self.most_live = float(zero.get("stage3_max_live_parameters", 10**9))
        self.node_shards = zero["zero_hpz_partition_size"]
        self.whole: set[nn.Parameter] = set()
        self.unused: set[nn.Parameter] = set()  # fetched ahead for a backward pass that may not come
        self.released: dict[int, set[nn.Parameter]] = {}  # by step of a pass. ZeRO-3 decides that once.
        self.in_node: set[nn.Parameter] = set()  # of which hpZ has its copy

    def gather(self, parameters: Iterable[nn.Parameter]) -> Flow:
        missing = set(parameters) - self.whole
        self.whole |= missing
        flow = Flow()
        for part, ranks in ((missing & self.in_node, self.node_shards), (missing - self.in_node, self.cluster.ranks)):
            if part:
                flow += self.cluster.ring(sum(parameter.nbytes for parameter in part), ranks)
        return flow

    def run_pass(self, backward: bool) -> Flow:
        """Before each module ZeRO-3 gathers its parameters and some that follow, and after it releases them."""
        needs = [list(module.parameters(recurse=module in self.layers)) for module in self.order]
        queue = [(step, parameter) for step, module in enumerate(needs) for parameter in module]
        needed_until: dict[nn.Parameter, int] = {}
        self.whole -= self.unused
        flow, before, taken, self.unused = Flow(), count(self.whole), 0, set()
        for step, module in enumerate(needs if backward else needs[: len(self.forward_order)]):
            flow += self.gather(module)
            room = min(self.prefetched, self.most_live - count(self.whole) + before)
            ahead: set[nn.Parameter] = set()
            while taken < len(queue) and (queue[taken][0] <= step or room > 0):
                used_at, parameter = queue[taken]
                needed_until[parameter], taken = used_at, taken + 1
                if parameter not in self.whole and parameter not in ahead:
                    ahead.add(parameter)
                    room -= parameter.numel()
            flow += self.gather(ahead)
            self.unused = (self.unused | ahead) - set(module)
            done = {parameter for parameter in set(module) - self.persistent if needed_until[parameter] <= step}
            released = self.released.setdefault(step, done - self.used_soon(step))
            self.whole -= released
            self.in_node |= released if self.node_shards > 1 else set()
        return flow

    def used_soon(self, step: int) -> set[nn.Parameter]:
        """ZeRO-3 counts the parameters of submodules only if the module that it releases is a layer."""
        soon: set[nn.Parameter] = set()
        distance = 0
        for module in self.order[step + 1 :]:
            if distance >= self.reuse_distance:
                break
            parameters = list(module.parameters(recurse=self.order[step] in self.layers))
            soon.update(parameters)
            distance += count(parameters)
        return soon

    def one_by_one(self, parameters: Sequence[nn.Parameter]) -> Flow:
        return self.cluster.ring(sum(parameter.nbytes for parameter in parameters), self.cluster.ranks, len(parameters))

    def update(self) -> Flow:
        self.whole = set(self.persistent)
        self.in_node = {parameter for parameter in self.in_node if not parameter.requires_grad}
        return self.one_by_one(list(self.persistent))

    def sync(self) -> Flow:
        missing = [parameter for parameter in self.parameters if parameter not in self.whole]
        self.whole, self.in_node = set(), set()
        return self.one_by_one(missing)


def count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)


class Step:
    """One in which every sample has `prompt_tokens` and the longest completion, and has an advantage."""

    def __init__(self, setup: train_grpo._ModelSetup, plan: MemoryPlan, prompt_tokens: int) -> None:
        self.setup, self.plan, self.config, self.budget = setup, plan, setup.config, setup.budget
        self.shape, self.layout, grpo = setup.budget.shape, setup.budget.layout, setup.config.grpo
        self.cluster = Cluster(self.layout.ranks, min(setup.budget.node_ranks, self.layout.ranks))
        self.prompt_tokens, self.new_tokens = prompt_tokens, setup.config.generation.max_new_tokens
        self.length = prompt_tokens + self.new_tokens
        prompt = train_grpo.Prompt("", 1, "", "", np.zeros(prompt_tokens, np.int32), {})
        sample = train_grpo.Sample.start(prompt, 0, 0)
        sample.extend([0] * self.new_tokens, [0.0] * self.new_tokens, 0)
        groups = np.repeat(range(grpo.num_prompts_per_step), grpo.num_generations_per_prompt)
        self.samples = [replace(sample, group=group) for group in groups]
        size = grpo.train_global_batch_size or len(self.samples)
        self.batches = [self.samples[start : start + size] for start in range(0, len(self.samples), size)]
        self.packs = [self.pack_tokens(batch, plan, setup.outline) for batch in self.batches]

    def pack_tokens(self, batch: Sequence[train_grpo.Sample], plan: MemoryPlan, outline: Any) -> list[float]:
        """For each round of packs, a rank's mean number of tokens."""
        family, shares = train_grpo.ModelFamily.of(outline.config), self.config.packing.share_prompts
        plans = train_grpo._plan_for_ranks(
            batch, plan, self.cluster.ranks, family, train_grpo.can_pack(outline), shares
        )
        rounds = [[bundle for pack in packs for bundle in pack] for packs in zip(*plans, strict=True)]
        totals = [sum(self.prompt_tokens - 1 + len(bundle) * self.new_tokens for bundle in all_) for all_ in rounds]
        return [total / self.cluster.ranks / plan.context_parallel_size for total in totals]

    def sharded(self, outline: Any, plan: MemoryPlan, frozen: bool) -> ShardedModel:
        job: Any = np.empty(self.cluster.ranks)  # of which only the size is read
        settings = train_grpo.zero3_config(self.config, plan._if_frozen if frozen else plan, outline.dtype, job)
        return ShardedModel(outline, settings["zero_optimization"], self.cluster, has_backward=not frozen)

    def passes(self) -> Iterator[tuple[str, float]]:
        """What the trainer does in turn, with a rank's tokens."""
        loss = self.config.loss
        for number, packs in enumerate(self.packs):
            for tokens in packs:
                if loss._needs_reference:
                    yield "forward" if self.shape.adapter_parameters else "reference", tokens
                if number and not loss.force_on_policy_ratio:
                    yield "forward", tokens
        for packs in self.packs * self.config.grpo.num_epochs:
            yield from (("train", tokens) for tokens in packs)
            yield "update", 0

    def training(self) -> dict[str, Flow]:
        setup, plan = self.setup, self.plan
        policy, reference = (self.sharded(setup.outline, plan, frozen) for frozen in (False, True))
        reference.run_pass(False)  # in an earlier step
        flows = {"gathering weights": self.teaching(), "reducing gradients": Flow(), "exchanging heads": Flow()}
        for act, tokens in self.passes():
            if act == "update":
                flows["gathering weights"] += policy.update()
            else:
                flows["gathering weights"] += (reference if act == "reference" else policy).run_pass(act == "train")
                flows["exchanging heads"] += self.exchange(tokens) * self.repeats(act, backward=1)
            if act == ("update" if plan.reduces_once else "train"):
                flows["reducing gradients"] += self.reduction()
        return flows | {"sending samples": self.sending(), "the sync": policy.sync()}

    def repeats(self, act: str, backward: int) -> int:
        """A pass's cost in forward passes, where a backward pass costs `backward`."""
        return 1 + (backward + self.plan.activation_checkpointing) * (act == "train")

    def teacher_packs(self) -> list[float]:
        teacher = self.setup.teacher
        if not (teacher and self.config._distils):
            return []
        plan = self.plan._for_teacher(gpu=True)
        return [tokens for batch in self.batches for tokens in self.pack_tokens(batch, plan, teacher.outline)]

    def teaching(self) -> Flow:
        if not self.setup.teacher:
            return Flow()
        teacher = self.sharded(self.setup.teacher.outline, self.plan._for_teacher(gpu=True), frozen=True)
        teacher.run_pass(False)  # in an earlier step
        return teacher.run_pass(False) * len(self.teacher_packs())

    def reduction(self) -> Flow:
        named = self.setup.outline.named_parameters()
        sizes = [p.numel() for name, p in named if train_grpo.is_adapter(name) or not self.shape.adapter_parameters]
        width = 4 if self.config.deepspeed.get("communication_data_type", "fp32") == "fp32" else 2
        return self.cluster.ring(width * sum(sizes), self.cluster.ranks, len(train_grpo._in_buckets(sizes, int)))

    def exchange(self, tokens: float) -> Flow:
        """Of one forward pass: queries, keys, values and the output of each layer."""
        shape, ranks = self.shape, self.plan.context_parallel_size
        kv = shape.kv * ranks // math.gcd(shape.kv_heads, ranks)
        mean_size = tokens * shape.bytes_per_value * (shape.attention + kv) / 2
        return self.cluster.all_to_all(mean_size, ranks) * (4 * shape.layers * (ranks > 1))

    def sending(self) -> Flow:
        """Between the hosts."""
        ranks, copies = self.cluster.ranks, self.plan.context_parallel_size + self.config._distils
        tokens = len(self.samples) * self.length * copies / ranks
        flow = self.cluster.all_to_all(tokens * self.budget._token_host_bytes(), ranks)
        return replace(
            flow, calls=2 * len(self.batches) * math.ceil(tokens / len(self.batches) / train_grpo._EXCHANGED_TOKENS)
        )

    def generation(self, block_tokens: int = 16) -> Flow:
        """Within an engine, and between engines that share their experts. A group shares its prompt's whole blocks."""
        shape, layout, ring = self.shape, self.layout, self.cluster.ring
        sequences = len(self.samples) / layout.engines
        sampled = sequences * self.new_tokens
        shared, unshared = divmod(self.prompt_tokens - 1, block_tokens)
        tokens = sampled + sequences * (unshared + shared * block_tokens / self.config.grpo.num_generations_per_prompt)
        steps = self.new_tokens * math.ceil(sequences / self.plan.max_sequences)
        hidden, layers = tokens * shape.hidden * shape.bytes_per_value, shape.layers / layout.pipeline
        flow = ring(2 * hidden, layout.tensor, steps) * (2 * layers + 1)  # an all-reduce goes around the ring twice
        flow += ring(sampled * shape.vocabulary * shape.bytes_per_value, layout.tensor, steps)
        if layout.pipeline > 1:  # the hidden state and the residual
            flow += Flow(2 * steps, 2 * hidden, 2 * hidden * (layout.engine_ranks > self.cluster.node_ranks))
        if layout.data > 1:  # all engines' tokens go to the experts, and come back
            flow += ring(layout.data * hidden, layout.expert, steps) * (2 * layers)
        return flow

    def compute_seconds(self, tflops: float) -> float:
        operations = sum(tokens * self.repeats(act, backward=2) for act, tokens in self.passes())
        operations *= self.forward_operations(self.setup.outline, self.shape)
        if teacher := self.setup.teacher:
            operations += sum(self.teacher_packs()) * self.forward_operations(teacher.outline, teacher.shape)
        return operations / (tflops * 1e12)

    def forward_operations(self, outline: Any, shape: ModelShape) -> float:
        """For one token: two for each weight that it meets, and four for each key and dimension of attention."""
        family = train_grpo.ModelFamily.of(outline.config)
        idle_experts = shape.expert_parameters * (1 - family.experts_per_token / max(family.experts, 1))
        embeddings: torch.Tensor = outline.get_input_embeddings().weight
        looked_up = embeddings.numel() * (embeddings is not outline.get_output_embeddings().weight)
        windowed = family.layer_types.count("sliding_attention")
        keys = (family.attention_layers - windowed) * self.length / 2
        keys += windowed * min(family.sliding_window, self.length / 2)
        return 2 * (shape.parameters - idle_experts - looked_up) + 4 * keys * shape.attention


def report(setup: train_grpo._ModelSetup, plan: MemoryPlan, prompt_tokens: int, **given: float) -> Iterator[str]:
    """The lines of the table. `given` has fields of Speeds."""
    step, speeds = Step(setup, plan, prompt_tokens), Speeds(**given)
    flows, cluster = step.training() | {"generation": step.generation()}, step.cluster
    packs = sum(map(len, step.packs)) * step.config.grpo.num_epochs
    yield (
        f"A step's traffic, calculated for {len(step.samples):,} samples of {step.length:,} tokens in {packs:,} "
        f"pack(s) a rank, on {math.ceil(cluster.ranks / cluster.node_ranks)} node(s) of {cluster.node_ranks} GPUs:"
    )
    yield f"  {'':<20}{'collectives':>12}{'GB into a GPU':>15}{'GB into a node':>16}{'seconds':>9}"
    for title, flow in flows.items():
        if flow.calls:
            sizes = f"{flow.into_gpu / GB:15,.2f}{flow.into_node / GB:16,.2f}"
            yield f"  {title:<20}{flow.calls:12,.0f}{sizes}{flow.seconds(speeds):9,.1f}"
    weights = flows["gathering weights"].seconds(speeds) + flows["reducing gradients"].seconds(speeds)
    yield (
        f"Training computes for {step.compute_seconds(speeds.tflops):,.1f} s. Its weights and gradients travel for "
        f"{weights:,.1f} s, {'beside the compute' if plan.overlaps else 'on top of that'}."
    )
    yield (
        f"This assumes --gpu-bandwidth {speeds.gpu_bandwidth:g} and --node-bandwidth {speeds.node_bandwidth:g} (GB/s), "
        f"--tflops {speeds.tflops:g}, and no latency."
    )
