"""Turn the measurements into findings: a cause, and the override that fixes it. All functions here are pure."""

from dataclasses import dataclass

from diagnosis import modes
from diagnosis.modes import Evidence
from diagnosis.reference import Row, error_of
from train_grpo import (
    WARN_ABOVE_ERROR,
    Config,
    ModelFiles,
    changed_settings,
    excerpt,
    logprob_settings,
)

# A control is a mode with one feature turned off: (its row, the cause that it removes, the matching override).
Controls = list[tuple[str, str, str | None]]
NO_PREFIX_CACHE = "vllm.kwargs.enable_prefix_caching=false"
OTHER_ENGINES: Controls = [  # each of these starts a new engine, with its own weight sync
    (modes.AWAKE, "the engine's sleep", "vllm.sleep=false"),
    (modes.PLAIN, "an argument in vllm.kwargs", "vllm.kwargs=null"),
    (modes.UNFUSED, "the fused decode kernels", "vllm.fused_decode=false"),
    (modes.GRAPHS, "inductor's kernels", "vllm.use_inductor=false"),
    (modes.EAGER, "CUDA graphs", "vllm.kwargs.enforce_eager=true"),
]
# The first of these rows that passes, while the run's own fails, names the cause.
ENGINE_CONTROLS: Controls = [
    (modes.UNCACHED, "stale prefix cache", NO_PREFIX_CACHE),
    (modes.NO_BURSTS, "bursts of decode steps", "vllm.decode_steps=1"),
    *OTHER_ENGINES,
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
    cure: str | None = None  # the overrides that fix it
    is_fault: bool = True  # False makes it a warning


def passes(evidence: Evidence, name: str) -> bool:
    return name in evidence.rows and evidence.rows[name].passes(evidence.long_from)


def first_cure(evidence: Evidence, row: Row, controls: Controls) -> tuple[str, str, str | None] | None:
    """Return the first control that passes and has less than half of `row`'s excess error.

    Passing alone is not enough, since a row with fewer tokens has a wider limit.
    """
    half = row.excess(evidence.long_from) / 2
    for name, cause, cure in controls:
        if passes(evidence, name) and evidence.rows[name].excess(evidence.long_from) < half:
            return name, cause, cure
    return None


def wrong_sampling(side: str, row: Row, cure: str | None) -> Finding | None:
    fits = row.fits
    if not fits:
        return None
    if (fits.top_p, fits.top_k) != (row.sampling.top_p, row.sampling.top_k):
        detail = f"The {side}'s logprobs are those of the whole vocabulary, at temperature {fits.temperature:.2f}."
        return Finding("top-p or top-k on one side only", detail, "generation.top_p=1.0 generation.top_k=null")
    detail = f"The {side}'s logprobs are those of temperature {fits.temperature:.2f}, not {row.sampling.temperature:g}."
    return Finding("wrong temperature", detail, cure)


def unexplained(side: str, row: Row, long_from: int) -> Finding:
    short, long = row.halves(long_from)
    if short and long and long.error - 1 > 1.5 * (short.error - 1) and long.error > long.limit:
        detail = (
            f"The {side}'s error grows from {short.error:.4f} to {long.error:.4f} past position {long_from:,}. That "
            "points to its rotary embedding, such as another scaling, or to its sliding window."
        )
        return Finding("long positions", detail)
    return Finding(f"the {side}'s model", f"In every mode, the {side} computes different logprobs from transformers.")


def explain(side: str, row: Row, evidence: Evidence) -> Finding:
    controls = ENGINE_CONTROLS if side == "engine" else TRAINER_CONTROLS
    control = first_cure(evidence, row, controls)
    if finding := wrong_sampling(side, row, control[2] if control else None):
        return finding
    if not control:
        return unexplained(side, row, evidence.long_from)
    name, cause, cure = control
    detail = f"The {side}'s error is {row.error:.4f}, and {evidence.rows[name].error:.4f} in the row {name!r}."
    if side == "engine" and evidence.buffers_unlike_disk:
        detail += f" These buffers differ from a fresh engine's: {', '.join(evidence.buffers_unlike_disk[:8])}."
    return Finding(cause, detail, cure)


def rounded_rotary(side: str, evidence: Evidence) -> Finding:
    detail = f"The {side}'s {evidence.rounded_rotary[side]} has rounded frequencies, whose error grows with distance."
    in_bfloat16 = evidence.rows[modes.ENGINE].rounding.any()
    return Finding("bfloat16 rotary buffers", detail, "model.dtype=float32" if in_bfloat16 else None)


def engine_findings(evidence: Evidence) -> list[Finding]:
    if evidence.sync_complaint or evidence.unlike_disk:  # however little the logprobs have moved
        detail = evidence.sync_complaint or f"Unlike on disk: {', '.join(evidence.unlike_disk[:8])}."
        row = evidence.rows[modes.ENGINE]
        control = None if row.passes(evidence.long_from) else first_cure(evidence, row, OTHER_ENGINES)
        return [Finding("stale tensor", detail, control[2] if control else None)]
    if evidence.kept_prefix_cache:
        return [Finding("stale prefix cache", "vLLM refuses to clear it after a sync.", NO_PREFIX_CACHE)]
    if "engine" in evidence.rounded_rotary:
        return [rounded_rotary("engine", evidence)]
    if not passes(evidence, modes.ENGINE):
        return [explain("engine", evidence.rows[modes.ENGINE], evidence)]
    failing = [name for name in evidence.rows if name.startswith("engine") and not passes(evidence, name)]
    return [Finding("a mode that the run does not use", f"Avoid {name!r}.", is_fault=False) for name in failing]


def trainer_findings(evidence: Evidence) -> list[Finding]:
    if "trainer" in evidence.rounded_rotary:
        return [rounded_rotary("trainer", evidence)]
    if not passes(evidence, modes.TRAINER):
        return [explain("trainer", evidence.rows[modes.TRAINER], evidence)]
    if modes.REPLAYED in evidence.rows and passes(evidence, modes.ENGINE) and not passes(evidence, modes.REPLAYED):
        detail = "Each side is right by itself, so the experts that the engine reports are not those that it used."
        return [Finding("routing replay", detail, "model.routing_replay=false")]
    return []


def saved_findings(evidence: Evidence, config: Config) -> list[Finding]:
    """Report a fault that shows in the run's saved samples but does not recur in this process."""
    findings = []
    for side, name in (("engine", modes.SAVED_ENGINE), ("trainer", modes.SAVED_TRAINER)):
        if not evidence.saved or passes(evidence, name):
            continue
        detail = f"The {side}'s saved logprobs have an error of {evidence.rows[name].error:.4f}, which does not recur"
        changes = ", ".join(changed_settings(evidence.saved.settings, logprob_settings(config)))
        if changes:
            findings.append(Finding("the run had a fault", f"{detail} with {changes}.", is_fault=False))
        else:
            detail += ". Suspect what this process lacks: the run's GPUs, its number of ranks, or its age."
            fitted = wrong_sampling(f"saved {side}", evidence.rows[name], None)
            findings.append(fitted or Finding(f"the {side}, during the run", detail))
    return findings


def rounding_findings(evidence: Evidence, config: Config, files: ModelFiles) -> list[Finding]:
    """Report when rounding alone puts trainer and engine far apart, though each is as exact as its dtype allows."""
    error = error_of(evidence.between_sides)
    limit = config.guard.max_token_mult_prob_error
    if evidence.saved and evidence.saved.settings == logprob_settings(config):
        error = max(error, evidence.saved.batch_error)
    if error <= min(limit, WARN_ABOVE_ERROR):
        return []
    cures = []
    if files._family.router and not config.model.routing_replay:
        cures.append("model.routing_replay=true")
    if not config.model.float32_head:
        cures.append("model.float32_head=true")
    cure = " ".join(cures) or "model.dtype=float32"
    if not evidence.rows[modes.ENGINE].rounding.any():  # the run is in float32 already, so the guard's limit is too low
        cure = f"guard.max_token_mult_prob_error={WARN_ABOVE_ERROR}"
    detail = f"Neither side is wrong, but rounding alone puts them {error:.4f} apart. The guard allows {limit:g}."
    return [Finding("rounding", detail, cure, is_fault=error > limit)]


def quantisation_findings(evidence: Evidence, config: Config) -> list[Finding]:
    if modes.FP8 not in evidence.rows:
        return []
    error = evidence.rows[modes.FP8].error
    limit = config.guard.max_token_mult_prob_error
    if evidence.saved and evidence.saved.batch_error - 1 < 2 * (error - 1):  # a far larger one has another cause
        error = max(error, evidence.saved.batch_error)
    detail = f"In FP8, the engine's error is {error:.4f}. The guard allows {limit:g}."
    return [Finding("FP8", detail, "vllm.quantization=null", is_fault=error > limit)]


def embedding_findings(evidence: Evidence, files: ModelFiles) -> list[Finding]:
    faint = evidence.faint_tokens
    if not faint:
        return []
    commonest = sorted(faint, key=lambda token: -faint[token])[:5]
    shown = ", ".join(f"{token} {excerpt(files.tokenizer.decode([token]), 40)}" for token in commonest)
    detail = (
        f"{len(faint):,} token(s) have a near-zero embedding, such as {shown}. They occur {sum(faint.values()):,} "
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
            room = context - needed + new_tokens
            cure = f"generation.max_new_tokens={room}" if room > 0 else None
            is_fault = longest_prompt + new_tokens > files.context
            return [Finding("context longer than the model's", detail, cure, is_fault)]
    return []


def find_causes(evidence: Evidence, config: Config, files: ModelFiles) -> list[Finding]:
    if config.model.dtype == "float16" and any(row.overflows for row in evidence.rows.values()):
        detail = "Plain transformers gives NaN in float16 too, so the model's activations are beyond its range."
        return [Finding("float16 overflow", detail, "model.dtype=bfloat16")]  # the rows' limits then mean nothing
    findings = engine_findings(evidence) + trainer_findings(evidence)
    for further in (
        quantisation_findings(evidence, config),
        saved_findings(evidence, config),
        rounding_findings(evidence, config, files),
    ):
        if not any(finding.is_fault for finding in findings):
            findings += further
    return findings + embedding_findings(evidence, files)
