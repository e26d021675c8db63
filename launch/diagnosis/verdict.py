"""From the evidence to causes and cures. Pure functions."""

from dataclasses import dataclass

from diagnosis import modes
from diagnosis.modes import Evidence
from diagnosis.reference import Row, error_of
from train_grpo import EXPERT_COUNT_KEYS, WARN_ABOVE_ERROR, Config, ModelFiles, config_value, excerpt

Controls = list[tuple[str, str, str | None]]  # a row, the cause that it rules out, and the override that does the same
# The first of these rows that passes, while the run's own fails, names the cause.
ENGINE_CONTROLS: Controls = [
    (modes.UNCACHED, "stale prefix cache", "vllm.kwargs.enable_prefix_caching=false"),
    (modes.AWAKE, "the engine's sleep", "vllm.sleep=false"),
    (modes.PLAIN, "an argument in vllm.kwargs", "vllm.kwargs=null"),
    (modes.GRAPHS, "inductor's kernels", "vllm.use_inductor=false"),
    (modes.EAGER, "CUDA graphs", "vllm.kwargs.enforce_eager=true"),
    (modes.DISK, "the weight sync", None),
    (modes.ALONE, "batching in the engine", "vllm.kwargs.max_num_seqs=1"),
    (modes.AT_ONE, "the engine's sampler", "generation.temperature=1.0 generation.top_p=1.0 generation.top_k=null"),
    (modes.PREFILL, "the engine's decode kernels or KV cache", None),
]
TRAINER_CONTROLS: Controls = [
    (modes.UNCOMPILED, "the trainer's compiled kernels", "model.compile=false"),
    (modes.UNSHARED, "shared prompts", "packing.share_prompts=false"),
    (modes.UNPACKED, "packing", "packing.tokens=1"),
]


@dataclass(frozen=True)
class Finding:
    cause: str
    detail: str
    cure: str | None = None  # overrides
    is_fault: bool = True  # or else a warning


def passes(evidence: Evidence, name: str) -> bool:
    return name in evidence.rows and evidence.rows[name].passes(evidence.length)


def cure_for(evidence: Evidence, controls: Controls) -> str | None:
    return next((cure for name, _, cure in controls if passes(evidence, name)), None)


def wrong_sampling(side: str, row: Row, config: Config, cure: str | None) -> Finding | None:
    if not row.fits:
        return None
    asked = config.generation
    if asked.truncates and row.fits.top_p == 1 and not row.fits.top_k:
        detail = f"The {side}'s logprobs are those of the whole vocabulary, at temperature {row.fits.temperature:.2f}."
        return Finding("top-p or top-k on one side only", detail, "generation.top_p=1.0 generation.top_k=null")
    detail = f"The {side}'s logprobs are those of temperature {row.fits.temperature:.2f}, not {asked.temperature:g}."
    return Finding("wrong temperature", detail, cure)


def unexplained(side: str, row: Row, length: int) -> Finding:
    short, long = row.halves(length)
    if short and long and long.error - 1 > 1.5 * (short.error - 1) and long.error > long.limit:
        detail = (
            f"The {side}'s error grows from {short.error:.4f} to {long.error:.4f} past position {length // 2:,}. That "
            "points to its rotary embedding, such as another scaling, or to its sliding window."
        )
        return Finding("long positions", detail)
    return Finding(f"the {side}'s model", f"In every mode, the {side} computes another function than transformers.")


def explain(side: str, row: Row, evidence: Evidence, config: Config) -> Finding:
    controls = ENGINE_CONTROLS if side == "engine" else TRAINER_CONTROLS
    if finding := wrong_sampling(side, row, config, cure_for(evidence, controls)):
        return finding
    for name, cause, cure in controls:
        if passes(evidence, name):
            detail = f"The {side}'s error is {row.error:.4f}, and {evidence.rows[name].error:.4f} in the row {name!r}."
            if name == modes.DISK and evidence.unlike_disk:
                return Finding("stale tensor", f"{detail} Unlike on disk: {', '.join(evidence.unlike_disk[:8])}.")
            return Finding(cause, detail, cure)
    return unexplained(side, row, evidence.length)


def rounded_rotary(side: str, evidence: Evidence) -> Finding:
    detail = f"The {side}'s {evidence.rounded_rotary[side]} has rounded frequencies, whose error grows with distance."
    in_bfloat16 = evidence.rows[modes.ENGINE].rounding.any()
    return Finding("bfloat16 rotary buffers", detail, "model.dtype=float32" if in_bfloat16 else None)


def engine_findings(evidence: Evidence, config: Config) -> list[Finding]:
    if evidence.sync_complaint:
        return [Finding("stale tensor", evidence.sync_complaint, cure_for(evidence, ENGINE_CONTROLS[1:5]))]
    if evidence.kept_prefix_cache:
        return [Finding("stale prefix cache", "vLLM refuses to clear it after a sync.", ENGINE_CONTROLS[0][2])]
    if "engine" in evidence.rounded_rotary:
        return [rounded_rotary("engine", evidence)]
    if not passes(evidence, modes.ENGINE):
        return [explain("engine", evidence.rows[modes.ENGINE], evidence, config)]
    failing = [name for name in evidence.rows if name.startswith("engine") and not passes(evidence, name)]
    return [Finding("a mode that the run does not use", f"Avoid {name!r}.", is_fault=False) for name in failing]


def trainer_findings(evidence: Evidence, config: Config) -> list[Finding]:
    if "trainer" in evidence.rounded_rotary:
        return [rounded_rotary("trainer", evidence)]
    if passes(evidence, modes.TRAINER):
        return []
    return [explain("trainer", evidence.rows[modes.TRAINER], evidence, config)]


def saved_findings(evidence: Evidence, config: Config) -> list[Finding]:
    """For a fault that the run had and this process does not."""
    findings = []
    for side, name in (("engine", modes.SAVED_ENGINE), ("trainer", modes.SAVED_TRAINER)):
        if name in evidence.rows and not passes(evidence, name):
            detail = (
                f"The {side}'s saved logprobs have an error of {evidence.rows[name].error:.4f}, which does not recur "
                "here. Suspect what this process lacks: the run's GPUs, its number of ranks, or its age."
            )
            fitted = wrong_sampling(f"saved {side}", evidence.rows[name], config, None)
            findings.append(fitted or Finding(f"the {side}, during the run", detail))
    return findings


def rounding_findings(evidence: Evidence, config: Config, files: ModelFiles) -> list[Finding]:
    """Both sides are as close to float32 as the dtype allows, and yet they may be far apart."""
    error, limit = error_of(evidence.between_sides), config.guard.max_token_mult_prob_error
    if modes.SAVED_ENGINE in evidence.rows:
        error = max(error, error_of(evidence.rows[modes.SAVED_ENGINE].gaps - evidence.rows[modes.SAVED_TRAINER].gaps))
    if error <= min(limit, WARN_ABOVE_ERROR):
        return []
    model, has_experts = config.model, config_value(files.config, *EXPERT_COUNT_KEYS) > 0
    cures = ["model.routing_replay=true"] * (has_experts and not model.routing_replay)
    cures += ["model.float32_head=true"] * (not model.float32_head)
    detail = f"Neither side is wrong, but rounding alone puts them {error:.4f} apart. The guard allows {limit:g}."
    return [Finding("rounding", detail, " ".join(cures) or "model.dtype=float32", is_fault=error > limit)]


def embedding_findings(evidence: Evidence, files: ModelFiles) -> list[Finding]:
    if not (faint := evidence.faint_tokens):
        return []
    commonest = sorted(faint, key=lambda token: -faint[token])[:5]
    shown = ", ".join(f"{token} {excerpt(files.tokenizer.decode([token]), 40)}" for token in commonest)
    detail = (
        f"{len(faint):,} token(s) have nearly no embedding, such as {shown}. They occur {sum(faint.values()):,} "
        "time(s) in these samples. Where they do, logprobs are unstable, so keep them out of prompts and templates."
    )
    return [Finding("near-zero embeddings", detail, is_fault=False)]


def context_findings(config: Config, files: ModelFiles, longest_prompt: int) -> list[Finding]:
    new_tokens = config.generation.max_new_tokens
    needed = max(longest_prompt, config.data.max_prompt_tokens or 0) + new_tokens
    contexts = {
        "The model's context": files.context,
        "By its tokenizer, the model's context": files.tokenizer.model_max_length,
    }
    for source, context in contexts.items():
        if needed > context:
            detail = f"{source} is {context:,} tokens, and prompt and completion may take {needed:,}."
            cure = f"generation.max_new_tokens={room}" if (room := context - needed + new_tokens) > 0 else None
            return [
                Finding("context longer than the model's", detail, cure, longest_prompt + new_tokens > files.context)
            ]
    return []


def find_causes(evidence: Evidence, config: Config, files: ModelFiles) -> list[Finding]:
    findings = engine_findings(evidence, config) + trainer_findings(evidence, config)
    for further in (saved_findings(evidence, config), rounding_findings(evidence, config, files)):
        findings += [] if any(finding.is_fault for finding in findings) else further
    return findings + embedding_findings(evidence, files)
