"""The weights and the prompts that a diagnosis runs on."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from train_grpo import Config, ConfigError, ModelFiles, Prompt, Sample, excerpt, load_prompts

PROMPTS = 8
LONG_PROMPTS = 4


@dataclass
class Saved:
    """The samples that the guard saved, once with each side's logprobs."""

    engine: list[Sample]
    trainer: list[Sample]
    updates: int  # optimizer steps behind the weights that drew them


def read_saved(path: Path) -> Saved:
    saved = Saved([], [], 0)
    try:
        for number, line in enumerate(filter(bytes.strip, path.read_bytes().splitlines())):
            record = json.loads(line)
            token_ids = np.array(record["token_ids"], np.int32)
            positions = [token["position"] for token in record["tokens"]]
            prompt = Prompt(str(path), record["row"], record["prompt"], record["prompt"], token_ids[: positions[0]], {})
            for side, samples in (("engine", saved.engine), ("trainer", saved.trainer)):
                chosen, logprobs = np.zeros(len(token_ids), bool), np.zeros(len(token_ids), np.float32)
                chosen[positions] = True
                logprobs[positions] = np.array([token[side] for token in record["tokens"]], np.float32)
                samples.append(Sample(prompt, number, 0, token_ids, chosen, logprobs, np.zeros_like(token_ids)))
            saved.updates = int(record["updates"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"{path} is no file of samples that the guard saved: {excerpt(error)}") from error
    if not saved.engine:
        raise ConfigError(f"{path} is empty.")
    return saved


def first_prompts(config: Config, files: ModelFiles) -> list[Prompt]:
    """A max_new_tokens that leaves no room for them is a matter for the verdict, and so no error here."""
    source = config.data.train.model_copy(update={"limit": PROMPTS})
    return load_prompts(source, config.data, files, min(config.generation.max_new_tokens, files.context // 2))[0]


def lengthened(prompts: list[Prompt], longest: int) -> list[Prompt]:
    """Prompts behind runs of the others, up to `longest` tokens. Completions alone may never reach long positions."""
    filler, longer = np.concatenate([prompt.token_ids for prompt in prompts]), []
    for number in range(LONG_PROMPTS):
        prompt = prompts[number % len(prompts)]
        if (missing := longest * (number + 1) // LONG_PROMPTS - len(prompt.token_ids)) > 0:
            longer.append(replace(prompt, token_ids=np.concatenate([np.resize(filler, missing), prompt.token_ids])))
    return longer
