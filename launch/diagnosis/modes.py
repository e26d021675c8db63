"""Run the trainer's own Policy and Engine in each mode, and compare every one with the reference."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

import train_grpo
from diagnosis.reference import Reference, Row
from diagnosis.workload import Saved, engine_sleeps
from train_grpo import Config, GuardError, Layout, ModelFiles, Prompt, Ranks, Sample, Sampling, by_group

GROUP_SIZE = 4
ALONE_TOKENS = 64

# The rows of the report.
TRAINER = "trainer, packed"
REPLAYED = "trainer, routing replayed"
UNCOMPILED = "trainer, not compiled"
UNSHARED = "trainer, prompts not shared"
UNPACKED = "trainer, one sample a pass"
ENGINE = "engine, as in the run"
AT_ONE = "engine, decode"
PREFILL = "engine, prefill"
UNCACHED = "engine, prefix cache off"
ALONE = "engine, one request at a time"
AWAKE = "engine, without sleep"
PLAIN = "engine, without vllm.kwargs"
UNFUSED = "engine, vLLM's own kernels"
INDUCTOR = "engine, inductor"
GRAPHS = "engine, CUDA graphs"
EAGER = "engine, eager"
DISK = "engine, eager, weights from disk"
FP8 = "FP8 engine"  # all other rows are without quantisation, whose rounding would hide what they look for
NO_BURSTS = "engine, without bursts"  # without multi-step decode
SAVED_ENGINE = "saved samples, engine"
SAVED_TRAINER = "saved samples, trainer"


@dataclass
class Evidence:
    length: int  # the longest sample that the run allows
    long_from: int  # positions count as long from halfway there
    rows: dict[str, Row] = field(default_factory=dict)
    between_sides: np.ndarray = field(default_factory=lambda: np.zeros(0))  # the gaps that the guard would see
    sync_complaint: str = ""
    kept_prefix_cache: bool = False
    unlike_disk: list[str] = field(default_factory=list)  # parameters of the synced engine
    buffers_unlike_disk: list[str] = field(default_factory=list)
    saved: Saved | None = None
    rounded_rotary: dict[str, str] = field(default_factory=dict)  # by side, a buffer made from bfloat16 frequencies
    faint_tokens: dict[int, int] = field(default_factory=dict)  # and how often each occurred


class ObservedEngine(train_grpo.Engine):
    """Records what would stop a run, and goes on."""

    sync_complaint = ""
    kept_prefix_cache = False
    reads_prefix_cache = True

    def check_weights(self, sent: Mapping[str, tuple[int, int]]) -> None:
        try:
            super().check_weights(sent)
        except GuardError as error:
            self.sync_complaint = str(error)

    def clear_prefix_cache(self) -> None:
        try:
            super().clear_prefix_cache()
        except GuardError:
            self.kept_prefix_cache = True

    def finish(self, sample: Sample, reason: str) -> None:
        with suppress(GuardError):  # a NaN fails its row
            super().finish(sample, reason)

    def parameters(self, sample: Sample, sampling: Sampling, seed: int) -> Any:
        parameters = super().parameters(sample, sampling, seed)
        parameters.skip_reading_prefix_cache = not self.reads_prefix_cache
        return parameters

    def prefill(self, samples: Sequence[Sample]) -> list[Sample]:
        """The samples with the logprobs that their tokens get as a prompt. vLLM gives those at temperature 1."""
        from vllm import SamplingParams

        parameters = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False, temperature=0)
        with self.ranks.engines_turn(()):
            images = self._images.inputs(samples) if self._images else itertools.repeat({})
            for number, (sample, own) in enumerate(zip(samples, images, strict=False)):
                self._vllm.submit(str(number), sample.token_ids.tolist(), self.cache_salt, parameters, **own)
            finished = self._vllm.finish_all()
        outputs = [finished[str(number)] for number in range(len(samples))]
        scored = []
        for sample, output in zip(samples, outputs, strict=True):
            pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
            scored.append(sample._copy(logprobs=np.array([0, *(at[token].logprob for token, at in pairs)])))
        return scored

    def digests(self) -> dict[str, int]:
        """Unlike the sync's fingerprints, these see the order of values, and the buffers too."""
        buffers = [name for name, _ in self._vllm.model.named_buffers() if not name.endswith("_scale")]
        return {
            name: xxhash.xxh3_64_intdigest(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
            for name, tensor in self._vllm.tensors(buffers).items()
        }

    def rounded_rotary(self, frequencies: Iterable[Tensor], position: int) -> str | None:
        """The name of a rotary table that fits these frequencies clearly better once they are rounded to bfloat16."""

        def distance(angles: Tensor, frequencies: Tensor) -> Tensor:
            return ((angles - position * frequencies.double()) / 2).sin().norm()

        for (name, table), exact in itertools.product(self._vllm.rotary_tables().items(), frequencies):
            if table.shape[1:] == (2 * len(exact),) and position < len(table):
                angles = torch.complex(*table[position].double().chunk(2)).angle()
                if 3 * distance(angles, exact.bfloat16()) < distance(angles, exact):
                    return name
        return None

    def release(self) -> None:
        """Make room for another engine in this process."""
        self.sleep()
        self._vllm.release()


class Examination:
    """Every method is collective. Only the first rank holds the reference."""

    def __init__(
        self,
        config: Config,
        files: ModelFiles,
        prompts: Sequence[Prompt],
        length: int,
        new_tokens: int,
        ranks: Ranks,
        say: Callable[[str], None],
    ) -> None:
        self.config, self.files, self.prompts, self.ranks, self.say = config, files, prompts, ranks, say
        self.sampling = replace(Sampling.of(config.generation), max_new_tokens=new_tokens)
        self.evidence = Evidence(length, (min(len(prompt.token_ids) for prompt in prompts) + length) // 2)
        self.setup = train_grpo._ModelSetup(config, files, Layout.of(config.vllm, ranks.size), ranks.gpu, trains=False)
        self.outline = self.setup.outline
        self.plan = self.plan_memory()
        say("Loading the policy and the reference")
        if files._quantisation:
            say("  Both are dequantised by the same code, so a fault in that would not show.")
        self.policy = self.setup.load_policy(self.plan, ranks)
        self.reference: Any = Reference(files, self.outline.dtype, ranks.device) if ranks.first else None
        self.engines: list[ObservedEngine] = []  # kept, since all their CUDA graphs share one pool

    def plan_memory(self) -> train_grpo.MemoryPlan:
        """The cache and the packs are no larger than these few samples need, which leaves room for the reference."""
        budget, length = self.setup.budget, self.evidence.length
        plan = train_grpo._plan_memory(budget, self.ranks, length, Reference.working_bytes(budget.shape, length))
        tokens = sum(len(prompt.token_ids) + self.sampling.max_new_tokens + 256 for prompt in self.prompts) * GROUP_SIZE
        states = plan.max_sequences * budget.shape._state_bytes(budget.layout)  # which vLLM insists on
        cache = min(plan.kv_cache_bytes, max(tokens, 2 * plan.max_length) * plan.cache_bytes_per_token + states)
        return replace(plan, kv_cache_bytes=cache, pack_tokens=min(plan.pack_tokens, 8192))

    def record(
        self, name: str, samples: Sequence[Sample], seconds: float | None = None, sampling: Sampling | None = None
    ) -> None:
        how, long_from = sampling or self.sampling, self.evidence.long_from
        row = self.ranks.from_first(lambda: self.reference.judge(samples, how, long_from))
        row.tokens_per_second = len(row.gaps) / seconds if seconds else None
        self.evidence.rows[name] = row
        self.say(f"  {name}: {row.error:.4f}")

    def timed(self, work: Callable[[], list[Sample]]) -> tuple[list[Sample], float]:
        self.ranks.fence()
        began = time.perf_counter()
        own = work()
        self.ranks.fence()
        seconds = time.perf_counter() - began
        return list(itertools.chain(*by_group(self.ranks._gather_lists(own)))), seconds

    def generate(self, engine: ObservedEngine, sampling: Sampling, alone: bool = False) -> tuple[list[Sample], float]:
        groups = [
            [Sample.start(prompt, number, index) for index in range(1 if alone else GROUP_SIZE)]
            for number, prompt in enumerate(self.prompts)
        ]
        engines = engine.layout.engines
        at_once = engines if alone else len(groups)

        def work() -> list[Sample]:
            finished: list[list[Sample]] = []
            for start in range(0, len(groups), at_once):
                own = groups[start : start + at_once][engine.number :: engines]
                finished.extend(train_grpo._Rollout(engine, own, sampling, self.config.seed).run())
            return list(itertools.chain(*finished)) if engine.leads else []

        return self.timed(work)

    def score(self, samples: Sequence[Sample]) -> tuple[list[Sample], float]:
        """The samples with the trainer's logprobs."""

        def work() -> list[Sample]:
            scored = []
            for pack in self.policy.make_packs(samples):
                parts = self.policy.logprobs(pack).logprobs.cpu().split([sample.length for sample in pack.samples])
                if not pack._part.reports:
                    continue
                for sample, part in zip(pack.samples, parts, strict=True):
                    scored.append(sample._copy(logprobs=sample.logprobs.copy()))
                    scored[-1].logprobs[sample.loss_mask] = part.numpy()
            return scored

        return self.timed(work)

    @contextmanager
    def engine(self, sleep: bool = False, from_disk: bool = False, **vllm: Any) -> Iterator[ObservedEngine]:
        """A synced one has held and used other weights before, as in a run, so that anything stale shows."""
        settings = self.config.vllm.model_copy(update={"quantization": None} | vllm)
        if from_disk:
            settings.kwargs = settings.kwargs | {"load_format": "safetensors"}
        config = self.config.model_copy(update={"vllm": settings})
        engine = ObservedEngine(config, self.files, self.outline.dtype, replace(self.plan, sleep=sleep), self.ranks)
        engine.version = 0
        self.engines.append(engine)
        brief = replace(self.sampling, max_new_tokens=min(4, self.sampling.max_new_tokens))
        if not from_disk:
            engine.sync(((name, tensor * 0.75) for name, tensor in self.policy.weights()), -1)
            self.generate(engine, brief)
            engine.sleep()
            engine.sync(self.policy.weights(), 0)
        self.generate(engine, brief)  # so that no row's time has a first call in it
        yield engine
        engine.release()

    def fails(self, name: str) -> bool:
        return not self.evidence.rows[name].passes(self.evidence.long_from)

    def examine_trainer(self, drawn: Sequence[Sample]) -> None:
        policy, ranks = self.policy, self.ranks
        pairs = zip(self.score(drawn)[0], drawn, strict=True)  # which also compiles
        self.evidence.between_sides = np.concatenate([(a.logprobs - b.logprobs)[a.loss_mask] for a, b in pairs])
        if self.config.model.routing_replay:
            self.record(REPLAYED, *self.score(drawn))
        samples = [sample._copy() for sample in drawn]
        for sample in samples:  # a replay would pass the engine's faults on
            sample.streams.pop("routes", None)
        self.record(TRAINER, *self.score(samples))
        if ranks.gpu and self.config.model.compile:
            with torch.compiler.set_stance("force_eager"):
                self.record(UNCOMPILED, *self.score(samples))
        if policy.packed:
            policy.share_prompts = False
            self.record(UNSHARED, *self.score(samples))
            policy.plan = replace(policy.plan, pack_tokens=1)
            self.record(UNPACKED, *self.score(samples))
        if ranks.first:
            ours = dict(policy.lm.named_buffers())
            for name, exact in self.reference.rotary_frequencies().items():
                if torch.equal(ours[name].float(), exact.bfloat16().float()) and not torch.equal(ours[name], exact):
                    self.evidence.rounded_rotary.setdefault("trainer", name)
            tokens = np.concatenate([sample.token_ids for sample in drawn])
            faint = self.reference.faint_embeddings(len(self.files.tokenizer))
            self.evidence.faint_tokens = {token: int((tokens == token).sum()) for token in faint}

    def examine_requests(self, engine: ObservedEngine) -> list[Sample]:
        """The modes that need no other engine. Returns the samples that it generates as in the run."""
        drawn, seconds = self.generate(engine, self.sampling)
        self.record(ENGINE, drawn, seconds)
        multi_step = engine._vllm.multi_step
        if self.fails(ENGINE) and multi_step:
            multi_step.longest = 1
            self.record(NO_BURSTS, *self.generate(engine, self.sampling))
            multi_step.longest = self.config.vllm.decode_steps
        engine.reads_prefix_cache = False
        self.record(UNCACHED, *self.generate(engine, self.sampling))
        engine.reads_prefix_cache = True
        brief = replace(self.sampling, max_new_tokens=min(ALONE_TOKENS, self.sampling.max_new_tokens))
        self.record(ALONE, *self.generate(engine, brief, alone=True))
        frequencies = self.reference.rotary_frequencies().values() if self.ranks.first else []
        if table := engine.rounded_rotary(frequencies, self.evidence.length - 1):
            self.evidence.rounded_rotary["engine"] = table
        plain = replace(self.sampling, temperature=1.0, top_p=1.0, top_k=None)
        decoded, seconds = self.generate(engine, plain)
        self.record(AT_ONE, decoded, seconds, plain)
        if engine.layout.pipeline > 1:
            self.say(f"  {PREFILL}: left out, since vLLM cannot score a prompt with pipeline parallelism")
            return drawn

        def prefill() -> list[Sample]:
            scored = engine.prefill([sample for sample in decoded if sample.engine == engine.number])
            return scored if engine.leads else []

        self.record(PREFILL, *self.timed(prefill), plain)
        return drawn

    def run(self, saved: Saved | None) -> Evidence:
        evidence, ranks, vllm = self.evidence, self.ranks, self.config.vllm
        if saved:
            evidence.saved = saved
            self.record(SAVED_ENGINE, saved.engine, sampling=saved.sampling)
            self.record(SAVED_TRAINER, saved.trainer, sampling=saved.sampling)
        self.say("Starting vLLM, once for each way to run it")
        sleeps = ranks.gpu and ranks.from_first(lambda: engine_sleeps(self.config))
        with self.engine(sleeps) as engine:
            drawn, synced = self.examine_requests(engine), engine.digests()
        evidence.sync_complaint = max(ranks.gather(engine.sync_complaint))
        evidence.kept_prefix_cache = any(ranks.gather(engine.kept_prefix_cache))
        self.examine_trainer(drawn)

        eager: dict[str, Any] = {"use_inductor": False, "kwargs": vllm.kwargs | {"enforce_eager": True}}
        others: dict[str, dict[str, Any]] = {}  # the changes to the vllm settings, by row
        own = EAGER
        if ranks.gpu:
            graphed = vllm.kwargs | {"enforce_eager": False}
            others[INDUCTOR] = {"use_inductor": True, "kwargs": graphed}
            others[GRAPHS] = {"use_inductor": False, "kwargs": graphed}
            others[EAGER] = eager
            if not vllm.kwargs.get("enforce_eager"):
                own = INDUCTOR if vllm.use_inductor else GRAPHS
            del others[own]
        evidence.rows[own] = evidence.rows[ENGINE]
        if self.fails(ENGINE) and sleeps:
            others[AWAKE] = {}
        if self.fails(ENGINE) and vllm.kwargs:
            others[PLAIN] = {"kwargs": {}}
        if self.fails(ENGINE) and ranks.gpu and vllm.fused_decode:
            others[UNFUSED] = {"fused_decode": False}
        for name, changes in others.items():
            with self.engine(**changes) as engine:
                self.record(name, *self.generate(engine, self.sampling))
        if vllm.quantization:
            with self.engine(sleeps, quantization=vllm.quantization) as engine:
                self.record(FP8, *self.generate(engine, self.sampling))
            evidence.sync_complaint = evidence.sync_complaint or max(ranks.gather(engine.sync_complaint))
        if self.files._family.is_multimodal or self.files._quantisation:
            self.say(f"  {DISK}: left out, since the engine holds another model than the checkpoint describes")
        else:
            self.compare_with_disk(synced, eager)
        return evidence

    def compare_with_disk(self, synced: Mapping[str, int], settings: Mapping[str, Any]) -> None:
        """`synced` has the digests of an engine that got its weights from the trainer."""
        evidence, ranks = self.evidence, self.ranks
        with self.engine(from_disk=True, **settings) as engine:
            self.record(DISK, *self.generate(engine, self.sampling))
            unlike = [name for name, digest in engine.digests().items() if synced.get(name) != digest]
            parameters = engine._vllm.tensors([]).keys()
        for name, is_parameter in sorted(set(ranks._gather_lists((name, name in parameters) for name in unlike))):
            if is_parameter:
                evidence.unlike_disk.append(name)
            else:
                evidence.buffers_unlike_disk.append(name)
