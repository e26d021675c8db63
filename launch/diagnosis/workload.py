"""The saved samples and the prompts that a diagnosis runs on."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from train_grpo import (
    Config,
    ConfigError,
    GenerationConfig,
    ModelFiles,
    Prompt,
    Sample,
    Sampling,
    _vision_module,
    chosen,
    excerpt,
    load_prompts,
)

PROMPTS = 8
LONG_PROMPTS = 4


@dataclass
class Saved:
    """The samples that the guard saved, once with each side's logprobs."""

    engine: list[Sample]
    trainer: list[Sample]
    updates: int = 0  # optimizer steps that the weights had taken when these were sampled
    batch_error: float = 1.0  # the error of the whole batch, of which these are the worst samples
    settings: dict[str, Any] = field(default_factory=dict)
    sampling: Sampling | None = None


def _read_image(fields: dict[str, Any]) -> Any:
    return _vision_module("images").Image(**fields | {"size": tuple(fields["size"]), "grid": tuple(fields["grid"])})


def read_saved(path: Path) -> Saved:
    saved = Saved([], [])
    try:
        for number, line in enumerate(filter(bytes.strip, path.read_bytes().splitlines())):
            record = json.loads(line)
            token_ids = np.array(record["token_ids"], np.int32)
            positions = [token["position"] for token in record["tokens"]]
            images = tuple(map(_read_image, record.get("images", ())))
            prompt_ids = token_ids[: record["prompt_tokens"]]
            prompt = Prompt(str(path), record["row"], record["prompt"], record["prompt"], prompt_ids, {}, images=images)
            for side, samples in (("engine", saved.engine), ("trainer", saved.trainer)):
                loss_mask = np.zeros(len(token_ids), bool)
                loss_mask[positions] = True
                logprobs = np.zeros(len(token_ids), np.float32)
                logprobs[positions] = np.array([token[side] for token in record["tokens"]], np.float32)
                streams = {"loss_mask": loss_mask, "logprobs": logprobs, "versions": np.zeros_like(token_ids)}
                samples.append(Sample(prompt, number, 0, token_ids, streams=streams, images=images))
            saved.updates = int(record["updates"])
            saved.batch_error = float(record["batch_error"] or 1)
            saved.settings = record["settings"]
            saved.sampling = Sampling.of(GenerationConfig.model_validate(saved.settings["generation"]))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"{path} is no file of samples that the guard saved: {excerpt(error)}") from error
    if not saved.engine:
        raise ConfigError(f"{path} is empty.")
    return saved


def first_prompts(config: Config, files: ModelFiles) -> list[Prompt]:
    """Equally many of each training source."""
    sources, new_tokens = config.data._required_train(), config.generation.max_new_tokens
    prompts = []
    for title, source in sources.items():
        environment = config._for_source(title).environment
        source = source.model_copy(update={"limit": max(PROMPTS // len(sources), 1)})
        try:
            prompts += load_prompts(source, config.data, files, new_tokens, environment=environment)[0]
        except ConfigError:  # max_new_tokens may leave no room for any prompt, which context_findings reports
            prompts += load_prompts(source, config.data, files, 1, environment=environment)[0]
    return prompts[:PROMPTS]


def lengthened(prompts: list[Prompt], longest: int, placeholders: Sequence[int] = ()) -> list[Prompt]:
    """Make prompts of up to `longest` tokens, by prepending the text of all prompts as filler.

    Completions alone may never reach long positions.
    """
    filler = np.concatenate([prompt.token_ids for prompt in prompts])
    filler = filler[~np.isin(filler, placeholders)]
    longer = []
    for number in range(LONG_PROMPTS):
        prompt = prompts[number % len(prompts)]
        missing = longest * (number + 1) // LONG_PROMPTS - len(prompt.token_ids)
        if missing > 0:
            longer.append(replace(prompt, token_ids=np.concatenate([np.resize(filler, missing), prompt.token_ids])))
    return longer


def engine_sleeps(config: Config) -> bool:
    """Resolve vllm.sleep. `auto` means what the run chose or, without a run, True, since more can go wrong then."""
    plan = Path(config.output_dir).expanduser() / "memory_plan.json"
    automatic = json.loads(plan.read_bytes())["sleep"] if plan.exists() else True
    return chosen(config.vllm.sleep, automatic)
