"""Run the trainer's own Policy and Engine in each mode, and hold every one against the reference."""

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

TRAINER, REPLAYED, UNCOMPILED, UNSHARED, UNPACKED = (
    f"trainer, {how}"
    for how in ("packed", "routing replayed", "not compiled", "prompts not shared", "one sample a pass")
)
ENGINE, AT_ONE, PREFILL, UNCACHED, ALONE, AWAKE, PLAIN, INDUCTOR, GRAPHS, EAGER, DISK = (
    f"engine, {how}"
    for how in (
        "as in the run", "decode", "prefill", "prefix cache off", "one request at a time", "without sleep",
        "without vllm.kwargs", "inductor", "CUDA graphs", "eager", "eager, weights from disk",
    )
)  # fmt: skip
FP8 = "FP8 engine"  # all other rows are without quantisation, whose rounding would hide what they look for
NO_BURSTS = "engine, without bursts"
SAVED_ENGINE, SAVED_TRAINER = "saved samples, engine", "saved samples, trainer"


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
    """Notes what would stop a run, and goes on."""

    sync_complaint, kept_prefix_cache, reads_prefix_cache = "", False, True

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
            prompts = [{"prompt_token_ids": sample.token_ids.tolist()} for sample in samples]
            outputs = self.llm.generate(prompts, parameters, use_tqdm=False)
        scored = []
        for sample, output in zip(samples, outputs, strict=True):
            pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
            scored.append(replace(sample, logprobs=np.array([0, *(at[token].logprob for token, at in pairs)])))
        return scored

    def digests(self) -> dict[str, int]:
        """Unlike the sync's fingerprints, these see the order of values, and the buffers too."""
        buffers = [name for name, _ in self.model.named_buffers() if not name.endswith("_scale")]
        return {
            name: xxhash.xxh3_64_intdigest(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
            for name, tensor in self.tensors(buffers).items()
        }

    def rounded_rotary(self, frequencies: Iterable[Tensor], position: int) -> str | None:
        """A table of cosines and sines that fits these frequencies clearly better once they are rounded."""
        tables = [(name, table) for name, table in self.model.named_buffers() if name.endswith("cos_sin_cache")]
        for (name, table), exact in itertools.product(tables, frequencies):
            if table.shape[1:] == (2 * len(exact),) and position < len(table):
                angles = torch.complex(*table[position].double().chunk(2)).angle()
                off, off_rounded = (
                    ((angles - position * f.double()) / 2).sin().norm() for f in (exact, exact.bfloat16())
                )
                if 3 * off_rounded < off:
                    return name
        return None

    def release(self) -> None:
        """Make room for another engine in this process. vLLM's own shutdown would end the process group."""
        from vllm.model_executor.layers import rotary_embedding

        self.sleep()
        (runner,) = self.llm.collective_rpc(lambda worker: worker.model_runner)
        for tensor in (
            [] if self.asleep else torch.utils._pytree.tree_leaves([*self.model.parameters(), runner.kv_caches])
        ):
            if tensor.is_cuda:
                tensor.untyped_storage().resize_(0)
        rotary_embedding._ROPE_DICT.clear()  # or the next engine would share this one's tables


class Examination:
    """Every method is collective. Only the first rank holds the reference."""

    def __init__(
        self, config: Config, files: ModelFiles, prompts: Sequence[Prompt], length: int, new_tokens: int,
        ranks: Ranks, say: Callable[[str], None],
    ) -> None:  # fmt: skip
        self.config, self.files, self.prompts, self.ranks, self.say = config, files, prompts, ranks, say
        self.sampling = replace(Sampling.of(config.generation), max_new_tokens=new_tokens)
        self.evidence = Evidence(length, (min(len(prompt.token_ids) for prompt in prompts) + length) // 2)
        self.outline = train_grpo.build_outline(config.model, files, ranks.gpu)
        if config.vllm.quantization:
            train_grpo.check_fp8_support(ranks.gpu)
        self.plan = self.plan_memory()
        say("Loading the policy and the reference")
        self.policy = train_grpo.Policy(config, files, self.outline, self.plan, ranks, frozen=True)
        self.reference: Any = Reference(files, self.outline.dtype, ranks.device) if ranks.first else None
        self.engines: list[ObservedEngine] = []  # kept, since all their CUDA graphs share one pool

    def plan_memory(self) -> train_grpo.MemoryPlan:
        """The cache and the packs are no larger than these few samples need, which leaves room for the reference."""
        ranks, shape = self.ranks, train_grpo.ModelShape.of(self.outline, self.outline.dtype)
        budget = train_grpo.MemoryBudget(self.config, shape, Layout.of(self.config.vllm, ranks.size), trains=False)
        free = min(ranks.gather(torch.cuda.mem_get_info()[0])) if ranks.gpu else None
        plan = budget.plan(free and free - Reference.working_bytes(shape, self.evidence.length), self.evidence.length)
        tokens = sum(len(prompt.token_ids) + self.sampling.max_new_tokens + 256 for prompt in self.prompts) * GROUP_SIZE
        cache = min(plan.kv_cache_bytes, max(tokens, 2 * plan.max_length) * plan.cache_bytes_per_token)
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
        began, mine = time.perf_counter(), work()
        self.ranks.fence()
        seconds = time.perf_counter() - began
        return list(itertools.chain(*by_group(itertools.chain(*self.ranks.gather(mine))))), seconds

    def generate(self, engine: ObservedEngine, sampling: Sampling, alone: bool = False) -> tuple[list[Sample], float]:
        groups = [
            [Sample.start(prompt, number, index) for index in range(1 if alone else GROUP_SIZE)]
            for number, prompt in enumerate(self.prompts)
        ]
        engines = engine.layout.engines

        def work() -> list[Sample]:
            finished: list[list[Sample]] = []
            for start in range(0, len(groups), size := engines if alone else len(groups)):
                mine = groups[start : start + size][engine.number :: engines]
                finished.extend(engine.generate(mine, sampling, self.config.seed))
            return list(itertools.chain(*finished)) if engine.leads else []

        return self.timed(work)

    def score(self, samples: Sequence[Sample]) -> tuple[list[Sample], float]:
        """The samples with the trainer's logprobs."""

        def work() -> list[Sample]:
            scored = []
            for pack in self.policy.make_packs(samples):
                parts = self.policy.logprobs(pack).logprobs.cpu().split([sample.length for sample in pack.samples])
                for sample, part in zip(pack.samples, parts, strict=True):
                    scored.append(replace(sample, logprobs=sample.logprobs.copy()))
                    scored[-1].logprobs[sample.chosen] = part.numpy()
            return scored

        return self.timed(work)

    @contextmanager
    def engine(self, sleep: bool = False, from_disk: bool = False, **vllm: Any) -> Iterator[ObservedEngine]:
        """A synced one has held and used other weights before, as in a run, so that anything stale shows."""
        settings = self.config.vllm.model_copy(update={"quantization": None} | vllm)
        if from_disk:
            settings.kwargs = settings.kwargs | {"load_format": "safetensors"}
        config, plan = self.config.model_copy(update={"vllm": settings}), replace(self.plan, sleep=sleep)
        self.engines.append(engine := ObservedEngine(config, self.files, self.outline.dtype, plan, self.ranks))
        engine.version, brief = 0, replace(self.sampling, max_new_tokens=min(4, self.sampling.max_new_tokens))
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
        self.evidence.between_sides = np.concatenate([(a.logprobs - b.logprobs)[a.chosen] for a, b in pairs])
        if self.config.model.routing_replay:
            self.record(REPLAYED, *self.score(drawn))
        samples = [replace(sample, experts=None) for sample in drawn]  # a replay would pass the engine's faults on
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
        """The modes that need no other engine. Returns the samples that it draws as in the run."""
        drawn, seconds = self.generate(engine, self.sampling)
        self.record(ENGINE, drawn, seconds)
        if self.fails(ENGINE) and engine.bursts:
            engine.bursts.longest = 1
            self.record(NO_BURSTS, *self.generate(engine, self.sampling))
            engine.bursts.longest = self.config.vllm.decode_steps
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
        mine = [sample for sample in decoded if sample.engine == engine.number]
        self.record(PREFILL, *self.timed(lambda: engine.prefill(mine) * engine.leads), plain)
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
        graphed = vllm.kwargs | {"enforce_eager": False}
        others: dict[str, dict[str, Any]] = {
            INDUCTOR: {"use_inductor": True, "kwargs": graphed},
            GRAPHS: {"use_inductor": False, "kwargs": graphed},
            EAGER: eager,
        }
        own = EAGER if not ranks.gpu or vllm.kwargs.get("enforce_eager") else INDUCTOR if vllm.use_inductor else GRAPHS
        others = others if ranks.gpu else {}
        others.pop(own, None)
        evidence.rows[own] = evidence.rows[ENGINE]
        if self.fails(ENGINE):
            others |= ({AWAKE: {}} if sleeps else {}) | ({PLAIN: {"kwargs": {}}} if vllm.kwargs else {})
        for name, changes in others.items():
            with self.engine(**changes) as engine:
                self.record(name, *self.generate(engine, self.sampling))
        if vllm.quantization:
            with self.engine(sleeps, quantization=vllm.quantization) as engine:
                self.record(FP8, *self.generate(engine, self.sampling))
            evidence.sync_complaint = evidence.sync_complaint or max(ranks.gather(engine.sync_complaint))
        with self.engine(from_disk=True, **eager) as engine:
            self.record(DISK, *self.generate(engine, self.sampling))
            unlike = [name for name, digest in engine.digests().items() if synced.get(name) != digest]
            parameters = engine.tensors([]).keys()
        for name, is_parameter in sorted({*itertools.chain(*ranks.gather([(n, n in parameters) for n in unlike]))}):
            (evidence.unlike_disk if is_parameter else evidence.buffers_unlike_disk).append(name)
        return evidence
