"""GRPO for language models, with the policy in ZeRO-3 and a vLLM engine on the same ranks.

    torchrun --nproc-per-node 8 train_grpo.py [--config FILE] [key.path=value ...]
    deepspeed --num_gpus 8 train_grpo.py [--config FILE] [key.path=value ...]
    python train_grpo.py [--config FILE] [key.path=value ...]

A step samples a group of completions for each prompt and minimises the mean over their tokens of

    w * max(-A * r, -A * clip(r, 1 - ratio_clip_min, 1 + ratio_clip_max)) + kl_penalty * KL(policy, reference)

A is the advantage: the sample's reward, standardised within its group. r is PPO's ratio, policy / previous policy.
w is the truncated importance sampling weight, previous policy / engine, which corrects for vLLM's logprobs.
Each part is a setting, and configs/algorithms/ combines them into DAPO, GSPO and others.
`--help` lists every setting. The same command resumes a run that was stopped.
"""

# Begin with Trainer.step. Each section uses only the sections above it.
#
# Errors             the errors that end a run, with their exit codes
# Config             every setting, and how files and overrides are read
# Ranks              this process's place in the job, and collectives on the host
# Libraries          the tested versions of vLLM and DeepSpeed, and how they are patched
# Model families     ModelFamily: all that depends on a model's architecture
# Weight files       reading and writing safetensors
# LoRA               all that differs when an adapter is trained
# Samples            Prompt and Sample, the records that flow through a step
# Sample exchange    summaries for all ranks, and tokens only for the rank that trains on them
# Images             the seam to configs/vision/, for vision-language models
# Data               from data files to tokenised prompts, and the order of several sources
# Rewards            the built-in rewards, and calling the user's
# Objective          advantages, the loss and its terms, the learning rate
# Routing replay     making the trainer use the experts that the engine chose
# Context parallelism  ranks that share a pack, for samples too long for one GPU
# Packing            from samples to packs: micro-batches without padding
# Layout             which ranks form an engine
# Memory             the plan that settles every `auto` memory setting
# Model              the forward pass over a pack, and the chunked output head
# DeepSpeed adapter  the only code that touches DeepSpeed
# Policy             the model in ZeRO-3: logprobs, gradients, the optimizer step
# Distillation       a teacher that scores the policy's samples
# Fingerprints       proving that the engine holds the weights that it was sent
# vLLM adapter       the only code that touches vLLM
# Dialogues          environments and tools, for episodes of several turns
# Engine             the weight sync, requests in flight, and a rollout
# Agents             the user's own agent, which calls the engine as an OpenAI-compatible endpoint
# Checkpoints        the stored format
# Metrics            the figures and records that are logged of samples
# Run                the output folder and the console
# Watchdog           ending the whole job on a signal, an error or a hang
# Set-up             what training, the dry run and the diagnosis all begin with
# Progress           how far the run has come, and where its time goes
# Collector          the prompt stream, a step's scored samples, and validation
# Carry-over         partial rollouts, which go on in later steps
# Guard              the checks of logprob mismatch and gradient norm
# Update             from samples with advantages to optimizer steps
# Saving             writing a checkpoint, also after an error
# Trainer            the loop
# Released names     delegates that keep programs for earlier releases working. A reader can stop before it.
#
# Slow libraries are imported where they are needed, so that --help and a config error answer at once.

from __future__ import annotations

import abc
import argparse
import array
import ast
import asyncio
import bisect
import bz2
import contextvars
import copy
import csv
import difflib
import errno
import faulthandler
import fcntl
import fractions
import functools
import gc
import glob
import gzip
import hashlib
import heapq
import importlib.metadata
import importlib.util
import inspect
import itertools
import json
import lzma
import math
import numbers
import operator
import os
import pickle
import pkgutil
import queue
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import traceback
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, BrokenExecutor, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from statistics import fmean, median_low, pstdev
from types import ModuleType, SimpleNamespace
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    NamedTuple,
    NoReturn,
    Protocol,
    Self,
    TextIO,
    TypeVar,
    cast,
    get_args,
)

import numpy as np
import psutil
import pydantic
import torch
import torch.distributed as dist
import torch.nn.functional as F
import xxhash
import yaml
from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt
from pydantic.fields import FieldInfo
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

if TYPE_CHECKING:
    import peft
    from datasets import Dataset
    from torch.utils.tensorboard import SummaryWriter
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, TrainerState
    from vision_images import Image
    from vision_packs import ImageBlocks
    from vision_processor import Vision
    from wandb.sdk.wandb_run import Run as WandbRun

__version__ = "0.2.0"

# What programs and files outside this script may build on.
__all__ = [
    "Config", "ConfigError", "Environment", "GuardError", "LogprobSource", "LossInputs", "ModelFamily", "Prompt",
    "ResourceError", "RewardError", "RewardFunction", "Run", "RunError", "Sample", "Stopped", "Trainer", "load_config",
    "main",
]  # fmt: skip

T = TypeVar("T")
Metrics = dict[str, float]
Message = dict[str, Any]  # of a chat
_NamedTensors = Iterable[tuple[str, Tensor]]
_Decode = Callable[[Sequence[int]], str]
GIB = 1 << 30


# ============================================================ Errors


class RunError(Exception):
    """An expected failure. Its message is printed without a traceback."""

    exit_code = 1


class ConfigError(RunError, ValueError):
    """The settings, the data or the model cannot work."""

    exit_code = 2


class GuardError(RunError):
    """Trainer and engine disagree, or a number is not finite."""

    exit_code = 3


class Disagreement(GuardError):
    """A failed check that all ranks see together, while the weights are still those of the last complete step."""


class _Overflow(GuardError):
    """All ranks have dropped a float16 gradient. It can be accumulated again, now at a lower loss scale."""


class RewardError(RunError):
    """A reward failed."""

    exit_code = 4


class ResourceError(RunError):
    """Memory or disk space ran out."""

    exit_code = 5


class Stopped(RunError):
    """The run was asked to end early. This is not a failure."""

    def __init__(self, reason: str, consequence: str = "") -> None:
        super().__init__(f"Stopped by {reason}. {consequence}")
        self.reason = reason
        self.exit_code = 130 if reason == "Ctrl-C" else 0


class _NetworkError(RunError):
    """A service could not be reached. Its exit code is that of a crash, so the launcher tries again."""


class _RankLost(RunError):
    """A rank died or froze, so its shards of the model are lost."""


def _error_chain(error: BaseException) -> list[BaseException]:
    """Return the error and all its causes, including those that `from None` hides."""
    chain = [error]
    for link in chain:
        chain.extend(behind for behind in (link.__cause__, link.__context__) if behind and behind not in chain)
    return chain


def _is_network_fault(error: BaseException) -> bool:
    import httpx

    chain = _error_chain(error)
    if any("OfflineModeIsEnabled" in repr(link) for link in chain):  # datasets keeps only this error's name
        return False
    for link in chain:
        status = getattr(getattr(link, "response", None), "status_code", None) or 0
        if status in (408, 429) or status >= 500:
            return True
        if isinstance(link, ConnectionError | TimeoutError | socket.gaierror | httpx.TransportError):
            return True
    return False


def _loading_error(message: str, cause: BaseException) -> RunError:
    """Return the error for an input that failed to load. Only a network fault makes the launcher try again."""
    if _is_network_fault(cause):
        return _NetworkError(f"{message}\nThis looks like a network fault, so the same command may work later.")
    return ConfigError(message)


def _float16_advice(dtype: str) -> str:
    """What to add to the report of a NaN in a forward pass."""
    if dtype != "float16":
        return ""
    return " The likely cause is model.dtype=float16, which this model's activations may overflow. Use bfloat16."


def excerpt(value: object, limit: int = 200) -> str:
    """Quote someone else's text for a terminal: short, with control characters escaped."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


# ============================================================ Config

BUILT_IN_REWARDS = ("math", "exact_match", "format", "environment")
_REWARD_MODEL = "reward_model"  # the name of a reward that has a `model`
OVERLONG_PENALTY = "overlong_penalty"  # its name among a sample's rewards
# The memory plan and the agreement of trainer and engine rest on these, so vllm.kwargs may not change them.
RESERVED_VLLM_KWARGS = {
    "model", "dtype", "distributed_executor_backend", "logprobs_mode", "generation_config", "quantization",
    "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "enable_expert_parallel",
    "enable_sleep_mode", "max_model_len", "gpu_memory_utilization", "kv_cache_memory_bytes",
}  # fmt: skip
# In an error's location, pydantic adds a name for each member of a union such as `bool | "auto"`.
UNION_MEMBER = r"bool$|str$|list\[|literal\[|constrained-|function-before\[|source\["

# A LaTeX command whose first letter was read as an escape: "\frac" becomes a form feed and "rac".
# Tabs and line breaks also come before ordinary words, so only known commands count after them.
_SWALLOWED_COMMAND = re.compile(
    r"[\a\x08\v][a-zA-Z]+|\f(?:ra[ck]|box|orall|lat|rown)|\x1b(?:psilon|xp|ta|ll|quiv|nd|mp[ht]|xists)"
    r"|\t(?:imes|heta|riangle|herefore|frac|extstyle|(?:ext(?:bf|it|rm)?|ilde) ?\{)"
    r"|\r(?:ight|ho\b|angle|ceil|floor|vert)|\n(?:abla|otin\b|eq\b(?! *[=(:.]))"
    r"|\u2028(?:eft|ambda|ong)|\u2029[hs]?i\b"
    r"|(?:\t(?:an|au|o)|(?<=[ $])\n(?:e|u|mid)|\rm)\b(?=[^$\n\t]{0,40}\$(?![\w{(]))"  # short ones, within a formula
)


# ---- Finding files and functions


def _shipped_files() -> Path:
    """Return the folder that holds configs/ and launch/: the checkout, or the one that a wheel installs."""
    here = Path(__file__).absolute().parent
    in_checkout = (here / "configs" / "algorithms").is_dir() and (here / "launch").is_dir()
    if not in_checkout and (here / "train_grpo_files").is_dir():
        return here / "train_grpo_files"
    return here


def _or_shipped(name: str | Path, folder: Path = Path()) -> Path:
    """Return `folder / name`. If that is missing and `name` begins with configs/, try the shipped file."""
    own, shipped = folder / name, _shipped_files() / name
    if not own.exists() and Path(name).parts[:1] == ("configs",) and shipped.is_file():
        return shipped
    return own


def _tool_command(subcommand: str) -> str:
    """Return the name by which a message refers to the tool launch/SUBCOMMAND.py."""
    if (Path(__file__).parent / "launch" / f"{subcommand}.py").is_file():
        return f"launch/{subcommand}.py"
    return f"`train-grpo {subcommand}`"


def locate(path: str, info: pydantic.ValidationInfo) -> str:
    """Make a path absolute if it exists in the working directory, beside a config file or among the shipped ones."""
    for folder in [Path.cwd(), *(info.context or [])]:
        if (found := folder / Path(path).expanduser()).exists():
            return os.path.abspath(found)
    shipped = _or_shipped(path)
    return str(shipped) if shipped.exists() else path


def locate_function(spec: str, info: pydantic.ValidationInfo) -> str:
    file, colon, function = spec.rpartition(":")
    if not colon or not function.isidentifier():
        raise ValueError(f"{spec!r} must look like FILE.py:FUNCTION or MODULE:FUNCTION")
    if file.endswith(".py"):
        file = locate(file, info)
        if not Path(file).is_file():
            raise ValueError(f"{file} is neither in the working directory nor beside the config")
    return f"{file}:{function}"


def locate_reward(name: str, info: pydantic.ValidationInfo) -> str:
    if name == _REWARD_MODEL:
        return name
    if name not in BUILT_IN_REWARDS and ":" not in name:
        choices = ", ".join(BUILT_IN_REWARDS)
        advice = did_you_mean(name, BUILT_IN_REWARDS) or " A module's function is MODULE:FUNCTION."
        raise ValueError(f"{name!r} is none of {choices} or FILE.py:FUNCTION.{advice}")
    return name if name in BUILT_IN_REWARDS else locate_function(name, info)


def locate_tool(spec: str, info: pydantic.ValidationInfo) -> str:
    return spec if spec.isidentifier() else locate_function(spec, info)


def _locate_schemas(value: Any, info: pydantic.ValidationInfo) -> Any:
    return locate_function(value, info) if isinstance(value, str) and ":" in value else value


def check_template(template: str) -> str:
    if "{prompt}" not in template:
        raise ValueError("must contain {prompt}")
    return template


def read_template_file(kwargs: dict[str, Any], info: pydantic.ValidationInfo) -> dict[str, Any]:
    """If chat_template is a path, read that file. transformers would use the path itself as the template."""
    template = kwargs.get("chat_template")
    if not isinstance(template, str) or "{" in template or template.isidentifier():  # a named template of the model
        return kwargs
    try:
        return kwargs | {"chat_template": Path(locate(template, info)).read_text("utf-8-sig")}
    except OSError as error:
        raise ValueError(f"chat_template is neither a Jinja template nor a file of one: {error}") from error


# ---- Keeping values as they were typed


class _Spelled:
    """A YAML number or boolean that remembers its text, so that a text setting gets 2026.10 and not 2026.1."""

    text: str
    value: bool | int | float

    def __str__(self) -> str:  # pydantic calls this for a text setting
        return self.text


class _SpelledInt(_Spelled, int):
    """An integer or a boolean, since bool cannot be subclassed."""


class _SpelledFloat(_Spelled, float):
    pass


def _map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, dict):
        return {_unspelled(key): _map_leaves(value, change) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_map_leaves(item, change) for item in tree]
    return change(tree)


def _unspelled(value: Any) -> Any:
    return value.value if isinstance(value, _Spelled) else value


def _as_typed(value: Any) -> Any:
    """Return a boolean, number or date as the text that was typed for it."""
    if isinstance(value, bool):
        return json.dumps(value)
    return str(value) if isinstance(value, int | float | date) else value


class _Arguments(dict[str, Any]):
    """Free-form keyword arguments that remember how each was typed in the config."""

    def __init__(self, given: dict[str, Any]) -> None:
        super().__init__(read_booleans(_map_leaves(given, _unspelled)))
        self.given = given

    def as_given(self, name: str) -> Any:
        """Return an argument as it was typed, or its current value if a program has changed it."""
        is_unchanged = name in self.given and _Arguments({name: self.given[name]})[name] == self[name]
        return self.given[name] if is_unchanged else self[name]


for _dumper in (yaml.SafeDumper, yaml.Dumper):
    _dumper.add_representer(_Arguments, yaml.SafeDumper.represent_dict)


def _dump_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments to save. A "True" that was typed as text stays text."""
    if not isinstance(arguments, _Arguments):
        return arguments
    return {name: _map_leaves(arguments.as_given(name), _unspelled) for name in arguments}


def _fits_annotation(value: object, annotation: Any) -> bool:
    forms = [value, tuple(value)] if isinstance(value, list) else [value]
    for form in forms:
        with suppress(Exception):  # pydantic does not know every annotation
            pydantic.TypeAdapter(annotation).validate_python(form, strict=True)
            return True
    return False


def _restore_text(arguments: dict[str, Any], function: Callable[..., Any]) -> None:
    """Where `function` expects text, replace a parsed argument by what was typed: 1.10 becomes "1.10"."""
    with suppress(TypeError, ValueError):  # no signature
        parameters = inspect.signature(function).parameters
        with suppress(Exception):  # an annotation may name what only a type checker imports
            parameters = inspect.signature(function, eval_str=True).parameters
        for name in arguments.keys() & parameters.keys():
            given = arguments.as_given(name) if isinstance(arguments, _Arguments) else arguments[name]
            text = _map_leaves(given, _as_typed)
            annotation = parameters[name].annotation
            if annotation is inspect.Parameter.empty:
                wants_text = isinstance(parameters[name].default, str) and isinstance(given, str)
            else:
                wants_text = _fits_annotation(text, annotation) and not _fits_annotation(arguments[name], annotation)
            if wants_text:
                arguments[name] = text


def _swallowed_backslash(text: str) -> str | None:
    """Describe a LaTeX command that was read as an escape, if any. In JSON, \\boxed is a backspace and "oxed"."""
    found = _SWALLOWED_COMMAND.search(text)
    if not found:
        return None
    letters = dict(zip("\a\b\t\n\v\f\r\x1b\u2028\u2029", "abtnvfreLP", strict=True))
    letter = letters[found[0][0]]
    command = f"\\{letter}{found[0][1:].rstrip('{')}"
    return f"the \\{letter} of {command} was read as a control character; write \\{command}"


# ---- Short forms of settings


def read_booleans(value: Any) -> Any:
    """Turn "true" and "false", in any letter case, into booleans. A free-form mapping has no schema to do so."""
    if isinstance(value, dict):
        return {key: read_booleans(item) for key, item in value.items()}
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value


def only(supported: object, feature: str) -> AfterValidator:
    """Return a validator that accepts only the value `supported`."""

    def check(value: T) -> T:
        if value != supported:
            raise ValueError(f"{feature} is not supported; leave this at {json.dumps(supported)}")
        return value

    return AfterValidator(check)


def read_duration(value: Any) -> Any:
    """Return the seconds in a plain number, in 3h30m, or in Slurm's [DAYS-]HOURS:MINUTES:SECONDS."""
    if not isinstance(value, str):
        return value
    text = value.lower().replace(" ", "")
    units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):  # 2-12:00:00
        return sum(int(part or 0) * unit for part, unit in zip(clock.groups(), units.values(), strict=True))
    if re.fullmatch(r"(\d+(\.\d+)?(d|h|min|m|s))+", text):  # 3h30m
        return sum(float(number) * units[unit] for number, unit in re.findall(r"([\d.]+)([dhms])", text))
    if not text.isdigit():
        raise ValueError(f"{value!r} must be seconds, or look like 3h30m, 03:30:00 or 2-12:00:00")
    return int(text)


def expand(value: Any, key: str) -> Any:
    """Expand a string, which is the short form of a source or a reward, to {key: string}."""
    return {key: value} if isinstance(value, str) else value


def _expand_name(value: Any) -> Any:
    return expand(value, "name")


def _expand_source(value: Any) -> Any:
    if isinstance(value, float | date):  # a folder such as 2026.10
        return {"path": _as_typed(value)}
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return {"path": value}
    return expand(value, "path")


def _names_a_function(path: object) -> bool:
    """Whether a source's path is FILE.py:FUNCTION or MODULE:FUNCTION."""
    return isinstance(path, str) and bool(re.fullmatch(r"(.+\.py|[\w.]+):[^\W\d]\w*", path)) and not Path(path).exists()


def _locate_data(path: Any, info: pydantic.ValidationInfo) -> Any:
    """Like `locate`, for a path, a pattern such as data/*.jsonl, a list of those, or a function."""
    if isinstance(path, list):
        if any(map(_names_a_function, path)):
            raise ValueError("a function must be a source of its own, and not part of a list")
        return [_locate_data(item, info) for item in path]
    if _names_a_function(path):
        return locate_function(path, info)
    if glob.has_magic(path) and not Path(locate(path, info)).exists():
        for folder in [Path.cwd(), *(info.context or [])]:
            pattern = os.path.join(glob.escape(str(folder)), os.path.expanduser(path))
            if glob.glob(pattern, recursive=True):
                return pattern
    return locate(path, info)


def _is_one_source(value: Any) -> bool:
    source = _expand_source(value)
    return isinstance(source, dict) and "path" in source


def _has_named_sources(train: Any) -> bool:
    return isinstance(train, dict) and bool(train) and train.keys().isdisjoint(SourceConfig.model_fields)


def _expand_training_sources(value: Any) -> Any:
    """Expand the short forms in data.train, which is one source or several by name."""
    if _has_named_sources(value):
        if all(source is None for source in value.values()):
            raise ValueError("has no source, since all are null")
        return {str(name): _expand_source(source) for name, source in value.items() if source is not None}
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        raise ValueError("a list holds the files of one source. Give several sources by name: {maths: ..., code: ...}")
    if isinstance(value, dict):
        named = [key for key in value if isinstance(value[key], dict) and key not in SourceConfig.model_fields]
        if named:
            key = min(value.keys() & SourceConfig.model_fields)
            raise ValueError(
                f"has both the source {named[0]!r} and the key {key!r}, which belongs inside a source. "
                "If that comes from a file under `defaults`, give the source a name there too."
            )
    return _expand_source(value)


def name_validation_sets(value: Any) -> Any:
    """Return the validation sets by name. A single source is called "default"."""
    if not value:
        return {}
    sets = {"default": value} if _is_one_source(value) else value
    if not isinstance(sets, dict):
        raise ValueError("must be one source, or a mapping from names to sources")
    return {str(name): _expand_source(source) for name, source in sets.items() if source is not None}


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def read_scale(value: Any) -> Any:
    """Read normalize_rewards. It accepts NeMo-RL's true and false, and null for "none"."""
    name = str(_unspelled(value)).lower()
    return {"true": "group", "false": "none"}.get(name, name)


def read_switch(value: Any) -> Any:
    """Read an optional section: true turns it on with its defaults, and false turns it off."""
    value = {"true": {}, "false": None}.get(str(_unspelled(value)).lower(), value)
    if isinstance(value, str | int | float):
        raise ValueError(f"must be true, false or a mapping such as {{r: 16}}, not {excerpt(value, 60)}")
    return value


def read_modules(value: Any) -> Any:
    """Split q_proj,v_proj into a list. peft would read the string as a regular expression that matches nothing."""
    is_names = isinstance(value, str) and re.fullmatch(r"\w+([,\s]+\w+)*", value.strip())
    return re.findall(r"\w+", value) if is_names else value


def _split_at_commas(value: Any) -> list[Any]:
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else as_list(value)


def list_tools(value: Any) -> list[Any]:
    return _split_at_commas(value)


def list_rewards(value: Any) -> list[Any]:
    rewards = value if isinstance(value, list) else [value]
    return [expand(reward, "name") for reward in rewards]


# ---- The settings

Auto = Literal["auto"]
Location = Annotated[str, Field(min_length=1), AfterValidator(locate)]
Function = Annotated[str, AfterValidator(locate_function)]
Template = Annotated[str, AfterValidator(check_template)]
_Mapping = Annotated[dict[str, Any], BeforeValidator(lambda v: {} if v is None else v)]
Kwargs = Annotated[_Mapping, AfterValidator(lambda given: dict(_Arguments(given)))]
_UserKwargs = Annotated[_Mapping, AfterValidator(_Arguments), pydantic.PlainSerializer(_dump_arguments)]
Texts = Annotated[list[Annotated[str, Field(min_length=1, max_length=1000)]], BeforeValidator(as_list)]
SequenceLevel = bool | Literal["product"]  # true: the geometric mean of a sequence's ratios
Name = Annotated[str, Field(pattern=r"^[\w.-]+$")]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Seconds = Annotated[float, Field(gt=0), BeforeValidator(read_duration)]


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, validate_default=True, defer_build=True
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _date_as_text(cls, value: Any) -> Any:
        """Turn a date back into text, as in output_dir: 2026-12-28."""
        if isinstance(value, list):
            return [cls._date_as_text(item) for item in value]
        return value.isoformat() if type(value) is date else value


class LoraConfig(Section):
    r: PositiveInt | None = setting(None, "The LoRA rank. null: the adapter's, or 8.")
    lora_alpha: float | None = setting(None, "The update is scaled by lora_alpha / r. null: the adapter's, or 8.", gt=0)
    target_modules: Annotated[str | list[str] | None, BeforeValidator(read_modules)] = setting(
        None, "Names of linear layers, or a regular expression. null: the adapter's, or all-linear."
    )
    target_parameters: Annotated[list[str], BeforeValidator(_split_at_commas)] | None = setting(
        None, "Experts to adapt as well: [experts.gate_up_proj, experts.down_proj]. null: the adapter's, or none."
    )
    use_rslora: bool | None = setting(None, "Scale by lora_alpha / sqrt(r). null: the adapter's, or false.")
    lora_dropout: Annotated[float, only(0, "The engine has no dropout, so it")] = setting(0, "Must be 0.")
    adapter: Location | None = setting(None, "Folder or hub id of a peft adapter to start from.")
    merge: bool = setting(False, "Also write a merged model, to final/merged.")


class _VisionConfig(Section):
    enabled: bool | Auto = setting("auto", "Show the model images. auto: if a row has one, or with `train`.")
    train: bool = setting(False, "Also train the vision tower and its projector.")
    max_pixels: int = setting(1 << 20, "A larger image is scaled down before the processor sees it.", ge=1024)
    processor_kwargs: Kwargs = setting({}, "For the model's image processor, such as do_image_splitting.")
    fetch_urls: bool = setting(False, "Download images that are given as http or https URLs.")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _read_switch(cls, given: Any) -> Any:
        return {"enabled": given} if isinstance(given, bool | str) else given or {}

    @pydantic.model_validator(mode="after")
    def _check_training(self) -> Self:
        if self.train and self.enabled is False:
            raise ValueError("train needs images, which enabled=false turns off")
        return self


class ModelConfig(Section):
    name: Location = setting(..., "Hub id or folder of a model in safetensors. docs/models.md lists the families.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = setting(
        "auto", "auto is bfloat16 on a GPU, float32 on a CPU. float16 has less mismatch, if the model fits its range."
    )
    activation_checkpointing: bool | Auto = setting("auto", "Recompute each layer in the backward pass.")
    offload: bool | Auto = setting("auto", "Offload the weight shards of policy and reference to CPU memory.")
    context_parallel_size: PositiveInt | Auto = setting(
        "auto", "CP: ranks that share each micro-batch. auto: 1, or as many as the longest sample needs."
    )
    compile: bool = setting(True, "Use torch.compile for the trainer's layers and LM head on a GPU.")
    fused_attention: bool = setting(True, "Our own attention kernel, in compiled layers on Hopper.")
    float32_head: bool = setting(False, "Compute logits in float32 in trainer and engine, to reduce their mismatch.")
    routing_replay: bool = setting(False, "MoE: the trainer routes each token to the experts that the engine used.")
    trust_remote_code: bool = setting(False, "Run Python code that comes with the model.")
    lora: Annotated[LoraConfig | None, BeforeValidator(read_switch)] = setting(
        None, "Train a LoRA adapter: true, or a mapping."
    )
    vision: _VisionConfig = setting({}, "")

    @pydantic.model_validator(mode="after")
    def _check_tower(self) -> Self:
        if self.lora and self.vision.train:
            raise ValueError("with lora only the adapter of the language model is trained, so remove vision.train")
        return self


class RewardConfig(Section):
    name: Annotated[str, AfterValidator(locate_reward)] = setting(
        ..., "math, exact_match, format, environment, FILE.py:FUNCTION or MODULE:FUNCTION."
    )
    model: Location | None = setting(None, "In place of `name`: the hub id or folder of a sequence classifier.")
    label: Name | None = setting(None, "Its name in metrics and samples. null is the function's name.")
    weight: float = setting(1.0, "Its weight in the total reward.")
    kwargs: _UserKwargs = setting({}, "Extra keyword arguments for the function.")
    timeout: float = setting(300.0, "Seconds allowed for one call, which scores one group.", gt=0)
    concurrency: PositiveInt = setting(32, "The most concurrent calls on each rank.")
    main_thread: bool | Auto = setting(
        "auto", "Call it on the main thread, after generation. auto: only if it tries to set a signal alarm."
    )
    on_error: Literal["stop", "skip"] = setting("stop", "skip leaves a failed sample out of baseline and loss.")
    max_failure_rate: float = setting(0.25, "With skip, stop if a larger share of a step's samples fails.", ge=0, le=1)
    pass_threshold: float = setting(1.0, "The score that counts as a pass in pass@k.")

    @property
    def title(self) -> str:
        return self.label or self.name.rpartition(":")[2]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _name_a_model(cls, given: Any) -> Any:
        return {"name": _REWARD_MODEL} | given if isinstance(given, dict) and given.get("model") else given

    @pydantic.model_validator(mode="after")
    def _check_model(self) -> Self:
        if bool(self.model) != (self.name == _REWARD_MODEL):
            raise ValueError("a reward model is {model: HUB_ID_OR_FOLDER}, without a name. A function's go into kwargs")
        return self


class EnvironmentConfig(Section):
    name: Function | None = setting(
        None, "FILE.py:CLASS. Each episode builds one from its data row, and it replies to the model's messages."
    )
    agent: Function | None = setting(
        None, "FILE.py:FUNCTION, in place of a class. It plays an episode through an OpenAI-compatible endpoint."
    )
    kwargs: _UserKwargs = setting({}, "Extra keyword arguments for the class or the agent.")
    tools: Annotated[list[Annotated[str, AfterValidator(locate_tool)]], BeforeValidator(list_tools)] = setting(
        [], "What the model may call: FILE.py:FUNCTION, MODULE:FUNCTION, or the name of a method of the class."
    )
    tool_schemas: Annotated[str | list[Kwargs] | None, AfterValidator(_locate_schemas)] = setting(
        None,
        "Tools as JSON schemas, which the class's call_tool runs: a list, the name of a column, or a FILE.py:FUNCTION "
        "of the row.",
    )
    start: str | None = setting(None, "The class's method that gives an episode's first message, such as reset.")
    tool_parser: str = setting("auto", "vLLM's tool call parser. auto picks one that matches the chat template.")
    max_turns: PositiveInt = setting(8, "The most assistant turns in an episode, or requests of an agent.")
    max_turn_tokens: PositiveInt | None = setting(None, "Tokens per turn. max_new_tokens limits the whole episode.")
    max_observation_tokens: PositiveInt = setting(1024, "Longer observations (tool or environment replies) are cut.")
    timeout: Seconds = setting(60, "Seconds for a call of a tool or the environment, or between an agent's requests.")
    concurrency: PositiveInt | None = setting(
        None, "The most episodes that run your code at once, per engine. null: all."
    )
    synchronous: bool = setting(False, "Episodes take each turn together. Slower, but a resume repeats them exactly.")
    unfinished_reward: float = setting(0.0, "The environment's reward if a turn or token limit ends the episode.")
    max_failure_rate: float = setting(0.9, "Stop if a larger share of episodes fails 3 rollouts in a row.", ge=0, le=1)
    context_tokens: PositiveInt | None = setting(
        None, "The most tokens in an agent's request with its reply. null: generation.max_new_tokens + 4096."
    )
    agent_processes: PositiveInt | Auto = setting("auto", "That run the agents of each engine. auto: by the cores.")
    agent_host: str = setting("127.0.0.1", "The address at which the agents' endpoint listens.")

    @property
    def is_used(self) -> bool:
        return bool(self.name or self.tools or self.agent)

    @property
    def _gives_reward(self) -> bool:
        return bool(self.name or self.agent)

    @property
    def _opening_tokens(self) -> int:
        """By how much an episode's first message may lengthen its prompt, with the chat template's tokens."""
        return self.max_observation_tokens + 64 if self.start else 0

    @pydantic.model_validator(mode="after")
    def check_methods(self) -> Self:
        for tool in self.tools:
            if tool.isidentifier() and not self.name:
                raise ValueError(f"the tool {tool!r} must look like FILE.py:FUNCTION, as there is no class in `name`")
        if (self.start or self.tool_schemas) and not self.name:
            raise ValueError("start and tool_schemas need a class in `name`")
        if self.agent and (self.name or self.tools):
            raise ValueError("an agent brings its own tools and replies, so remove `name` and `tools`")
        if self.agent and self.synchronous:
            raise ValueError(
                "synchronous is not for an agent, since nothing tells when it has made all calls of a turn"
            )
        return self


_Rewards = Annotated[list[RewardConfig], BeforeValidator(list_rewards)]
_Environment = Annotated[EnvironmentConfig, BeforeValidator(lambda value: expand(value or {}, "name"))]


class SourceConfig(Section):
    path: Annotated[str | list[str], Field(min_length=1), AfterValidator(_locate_data)] = setting(
        ...,
        "A JSONL, JSON, CSV or Parquet file, a pattern or list of them, a data set's folder, a hub id, "
        "or a FILE.py:FUNCTION that makes a row from an index and a seed.",
    )
    kwargs: _UserKwargs = setting({}, "Extra keyword arguments for a function in `path`.")
    subset: str | None = setting(None, "The subset of a folder or hub id.")
    split: str | None = setting("train", "The split of a folder or hub id.")
    limit: PositiveInt | None = setting(None, "Use only the first N usable rows.")
    prompt_key: str | None = setting(None, "Overrides data.prompt_key.")
    answer_key: str | None = setting(None, "Overrides data.answer_key.")
    prompt_template: Template | None = setting(None, "Overrides data.prompt_template.")
    system_prompt: str | None = setting(None, "Overrides data.system_prompt.")
    map: Function | None = setting(None, "Overrides data.map.")
    rewards: _Rewards | None = setting(
        None, "Replaces `rewards` for this source. With a class in its own environment, the default is [environment]."
    )
    environment: _Environment | None = setting(None, "Replaces `environment` for this source. If given, null is none.")
    weight: float | None = setting(
        None, "Of a named source: its part of each step's prompts, relative to the others. null: by size.", ge=0
    )

    @pydantic.model_validator(mode="after")
    def _settle_environment(self) -> Self:
        if self.environment is None and "environment" in self.model_fields_set:
            self.environment = EnvironmentConfig()
        if self.kwargs and not _names_a_function(self.path):
            raise ValueError("kwargs are for a function, and `path` names none")
        return self

    @property
    def _is_endless(self) -> bool:
        return _names_a_function(self.path) and not self.limit


class ValidationConfig(SourceConfig):
    split: str | None = setting(
        None, "The split of a folder or hub id. null: validation, else test, else the only one."
    )
    samples: PositiveInt = setting(1, "Completions per prompt: the k of avg@k, and the largest k of pass@k.")
    temperature: float | None = setting(None, "0 is greedy; null is generation.temperature.", ge=0)
    top_p: float = setting(1.0, "Nucleus sampling.", gt=0, le=1)
    top_k: PositiveInt | None = setting(None, "Sample among the k likeliest tokens.")
    max_new_tokens: PositiveInt | None = setting(None, "null is generation.max_new_tokens.")
    weight: Annotated[float | None, only(None, "A validation set's weight")] = setting(None, "")

    @pydantic.model_validator(mode="after")
    def _check_size(self) -> Self:
        if self._is_endless:
            raise ValueError("a function needs a `limit` here: the number of rows to make")
        return self


_TrainingSources = Annotated[
    Annotated[SourceConfig, pydantic.Tag("source[one]")]
    | Annotated[dict[Name, SourceConfig], pydantic.Tag("source[named]")],
    pydantic.Discriminator(lambda value: "source[named]" if _has_named_sources(value) else "source[one]"),
]


class DataConfig(Section):
    train: Annotated[_TrainingSources | None, BeforeValidator(_expand_training_sources)] = setting(
        ..., "The training data: a path, a mapping of the keys below, or several of those by name. --eval needs none."
    )
    validation: Annotated[dict[Name, ValidationConfig], BeforeValidator(name_validation_sets)] = setting(
        {}, "Validation data: one source, or several by name."
    )
    prompt_key: str = setting("prompt", "The column of plain prompts or chats. May be nested, as in a.b.")
    answer_key: str | None = setting("answer", "The column that rewards receive as `answer`. May be nested.")
    image_key: str | None = setting("auto", "The column of a row's images. auto: image or images. null: none.")
    prompt_template: Template | None = setting(None, "Text around {prompt}; in a chat, around the last user turn.")
    system_prompt: str | None = setting(None, "Added to prompts that have no system turn.")
    map: Function | None = setting(None, "FILE.py:FUNCTION, applied first to each row. Returning None drops the row.")
    use_chat_template: bool = setting(True, "false sends plain text even if the tokenizer has a template.")
    continue_final_message: bool = setting(False, "If a chat ends with an assistant message, the model continues it.")
    chat_template_kwargs: Annotated[Kwargs, AfterValidator(read_template_file)] = setting(
        {}, "Passed to the chat template, such as enable_thinking. chat_template replaces it, by text or a file."
    )
    max_prompt_tokens: PositiveInt | None = setting(
        None, "Longer prompts are dropped. null: the model's context length minus max_new_tokens."
    )
    drop_invalid_rows: bool = setting(False, "Drop and count rows with a bad prompt or answer, instead of stopping.")
    drop_duplicates: bool = setting(False, "Keep only the first of rows with the same prompt and answer.")
    shuffle: bool = setting(True, "Shuffle the training prompts again in each epoch.")

    @pydantic.model_validator(mode="after")
    def fill_sources(self) -> Self:
        for source in self._sources.values():
            for key in {"prompt_key", "answer_key", "prompt_template", "system_prompt", "map"}:
                if key not in source.model_fields_set:
                    object.__setattr__(source, key, getattr(self, key))  # stays unset, so it is not saved
        return self

    @pydantic.model_validator(mode="after")
    def _check_weights(self) -> Self:
        sources = self._named_train
        unweighted = [name for name, source in sources.items() if source.weight is None]
        endless = [name for name, source in sources.items() if source._is_endless]
        if 0 < len(unweighted) < len(sources):
            raise ValueError(f"train.{unweighted[0]} has no weight. Give one to every source, or to none")
        if unweighted and endless and len(sources) > 1:
            raise ValueError(f"train.{endless[0]} has no size to go by. Give it a limit, or every source a weight")
        if sources and not unweighted and not any(source.weight for source in sources.values()):
            raise ValueError("train: every weight is 0")
        return self

    @property
    def _named_train(self) -> dict[str, SourceConfig]:
        """Empty if data.train is a single source without a name."""
        return self.train if isinstance(self.train, dict) else {}

    @property
    def _train_sources(self) -> dict[str, SourceConfig]:
        """By title: "train", or "train NAME"."""
        if isinstance(self.train, SourceConfig):
            return {"train": self.train}
        return {f"train {name}": source for name, source in self._named_train.items()}

    @property
    def _sources(self) -> dict[str, SourceConfig]:
        """Those for training, and each "validation NAME"."""
        return self._train_sources | {f"validation {name}": source for name, source in self.validation.items()}

    def _required_train(self) -> dict[str, SourceConfig]:
        if not self.train:
            raise ConfigError("data.train: is required, except with --eval.")
        return self._train_sources

    @property
    def _continues(self) -> bool:
        """Whether continue_final_message is set, either here or, as in TRL, among the template's arguments."""
        return self.continue_final_message or bool(self.chat_template_kwargs.get("continue_final_message"))

    @pydantic.field_serializer("train", "validation", mode="wrap")
    def without_inherited_keys(self, value: Any, dump: Callable[[Any], Any]) -> Any:
        """Leave out what a source inherits, so that overrides such as data.prompt_key work on a saved config."""
        if isinstance(value, dict):
            return {name: self.without_inherited_keys(source, dump) for name, source in value.items()}
        if value is None:
            return None
        inherited = {*DataConfig.model_fields, "rewards", "environment", "weight", "kwargs"}
        return value.model_dump(exclude=inherited - value.model_fields_set)


class RewardShapingConfig(Section):
    overlong_buffer_length: float = setting(
        0,
        "DAPO's length penalty grows over the last so many of max_new_tokens. Below 1, it is a fraction. 0 is off.",
        ge=0,
    )
    overlong_buffer_penalty: float = setting(1.0, "Subtracted from the reward at max_new_tokens.", ge=0)


class _AdvantageFunctionConfig(Section):
    name: Function = setting(..., "FILE.py:FUNCTION. It gets each group's rewards and samples, and returns advantages.")
    kwargs: _UserKwargs = setting({}, "Extra keyword arguments for the function.")


class GrpoConfig(Section):
    num_prompts_per_step: PositiveInt = setting(32, "Prompts in a rollout, over all ranks.")
    num_generations_per_prompt: int = setting(16, "Completions sampled for each prompt: the group size.", ge=1)
    max_num_steps: int = setting(100, "Steps in the run. Each samples one rollout and trains on it.", ge=0)
    val_period: int = setting(10, "Validate every N steps. 0 turns periodic validation off.", ge=0)
    val_at_start: bool = setting(True, "Validate before the first step.")
    val_at_end: bool = setting(True, "Validate after the last step.")
    train_global_batch_size: PositiveInt | None = setting(None, "Samples per update. null: the whole rollout.")
    num_epochs: PositiveInt = setting(1, "Training passes over each rollout.")
    carry_over_steps: int = setting(
        0, "Partial rollouts: start samples up to N steps early, to keep the engine full. 0 is on-policy.", ge=0, le=64
    )
    carry_over_kv_cache: bool = setting(
        False, "Paused samples keep their KV cache from older weights and skip the prefill. The engine cannot sleep."
    )
    use_leave_one_out_baseline: bool = setting(False, "The baseline is the mean of the group's other samples.")
    normalize_rewards: Annotated[Literal["group", "batch", "none"], BeforeValidator(read_scale)] = setting(
        "group", "Divide advantages by the standard deviation of the group or of the batch: group, batch or none."
    )
    advantage_function: Annotated[_AdvantageFunctionConfig | None, BeforeValidator(_expand_name)] = setting(
        None, "Your own advantages, in place of the baseline and the normalisation: FILE.py:FUNCTION, or a mapping."
    )
    use_dynamic_sampling: bool = setting(False, "Keep sampling until num_prompts_per_step groups vary in reward.")
    dynamic_sampling_reward: str | None = setting(None, "The reward that must vary in a group. null: the weighted sum.")
    dynamic_sampling_max_gen_batches: PositiveInt = setting(10, "The most sampling rounds before a step trains.")
    batch_multiplier: float = setting(
        1.0, "With dynamic sampling: a round takes this many times num_prompts_per_step.", ge=1, le=100
    )
    reward_shaping: RewardShapingConfig = setting({}, "")
    overlong_filtering: bool = setting(False, "Samples cut off at max_new_tokens count in the baseline, not the loss.")

    @property
    def keeps_kv_cache(self) -> bool:
        return bool(self.carry_over_steps and self.carry_over_kv_cache)


class GenerationConfig(Section):
    temperature: float = setting(1.0, "Applied in both engine and trainer.", ge=0.01)  # vLLM raises lower ones
    top_p: float = setting(1.0, "Nucleus sampling, after top_k. The trainer renormalises too.", gt=0, le=1)
    top_k: Annotated[int | None, Field(ge=2), BeforeValidator(lambda k: None if k in (0, -1) else k)] = setting(
        None, "Sample among the k likeliest tokens. null, 0 or -1 is all. 1 would leave nothing to learn."
    )
    max_new_tokens: PositiveInt = setting(1024, "The most tokens in a completion.")
    stop_strings: Texts = setting([], "A completion ends with the first of these, in validation too.")

    @pydantic.field_validator("stop_strings")
    @classmethod
    def check_escapes(cls, strings: list[str]) -> list[str]:
        for string in strings:
            if re.search(r"\\[nt](?![a-z])", string):  # but not LaTeX's \nu or \text
                raise ValueError(rf"""{string} has a backslash. For a line break or tab, use double quotes: ["\n"]""")
        return strings

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k is not None


class _LossFunctionConfig(Section):
    name: Function = setting(..., "FILE.py:FUNCTION. It gets LossInputs, and returns a loss for each token.")
    kwargs: _UserKwargs = setting({}, "Extra keyword arguments for the function.")
    uses_reference: bool = setting(False, "Load the reference model for inputs.reference, even without a KL penalty.")
    uses_entropies: bool = setting(False, "Give it inputs.entropies, with their gradient.")
    whole_sequences: bool = setting(True, "false is faster, if each token's loss depends on no other token.")
    skip_zero_advantages: bool = setting(False, "true is faster, if a sample without an advantage has no gradient.")


class LossConfig(Section):
    function: Annotated[_LossFunctionConfig | None, BeforeValidator(_expand_name)] = setting(
        None, "Your own per-token loss, in place of the clipped policy gradient: FILE.py:FUNCTION, or a mapping."
    )
    normalization: Literal["token", "sequence", "constant"] = setting(
        "token",
        "token: mean over all tokens. sequence: mean of sample means. constant: sum / (samples x max_new_tokens).",
    )
    sequence_level_importance_ratios: SequenceLevel = setting(
        False, "Use one policy ratio per sample. true: the geometric mean of its token ratios. product: their product."
    )
    force_on_policy_ratio: bool = setting(False, "Fix the ratio at 1 and skip the previous-policy pass.")
    ratio_clip_min: float = setting(0.2, "The ratio is clipped below at 1 minus this (TRL's epsilon).", ge=0, le=1)
    ratio_clip_max: float = setting(0.2, "The ratio is clipped above at 1 plus this (TRL's epsilon_high).", ge=0)
    ratio_clip_c: float | None = setting(None, "Dual clipping: caps the ratio where the advantage is negative.", gt=1)
    use_cispo: bool = setting(False, "CISPO: weight the logprob by the clipped ratio, so every token keeps a gradient.")
    reference_policy_kl_penalty: float = setting(0.0, "The KL coefficient. At 0 no reference model is loaded.", ge=0)
    reference_policy_kl_type: Literal["k1", "k2", "k3"] = setting(
        "k3", "The KL estimator: k1, k2 or k3. k1 pulls towards the reference only with use_on_policy_kl_approximation."
    )
    use_on_policy_kl_approximation: bool = setting(False, "Weight each token's KL by policy / sampling policy.")
    entropy_bonus: float = setting(0.0, "This times each token's entropy is subtracted from its loss.", ge=0)
    use_importance_sampling_correction: bool = setting(
        True, "Multiply each token's loss by the importance sampling weight, previous policy / engine."
    )
    sequence_level_correction: SequenceLevel = setting(
        False, "Use one importance sampling weight per sample: true (geometric mean) or product."
    )
    truncated_importance_sampling_ratio: float = setting(2.0, "Upper bound of the importance sampling weight.", ge=1)
    truncated_importance_sampling_ratio_min: float = setting(0.0, "Lower bound of that weight.", ge=0, le=1)
    truncated_importance_sampling_type: Literal["truncate", "mask"] = setting(
        "truncate", "truncate clamps an importance sampling weight to its bounds. mask sets it to 0 outside them."
    )
    seq_logprob_error_threshold: float | None = setting(
        None, "Mask out of the loss any sample whose own token_mult_prob_error is above this.", gt=1
    )

    @property
    def needs_whole_sequences(self) -> bool:
        corrects = self.use_importance_sampling_correction and self.sequence_level_correction
        pools = self.function.whole_sequences if self.function else self.sequence_level_importance_ratios
        return bool(pools or corrects or self.seq_logprob_error_threshold)

    @property
    def _needs_reference(self) -> bool:
        return bool(self.reference_policy_kl_penalty or (self.function and self.function.uses_reference))

    @pydantic.model_validator(mode="after")
    def check_together(self) -> Self:
        if self.use_cispo and self.ratio_clip_c:
            raise ValueError("ratio_clip_c has no meaning with use_cispo, whose weight ratio_clip_max bounds")
        return self


class _DistillationConfig(Section):
    teacher: Location | None = setting(None, "Hub id or folder of a model with the policy's token ids. null is off.")
    weight: float = setting(1.0, "A token's advantage gains this times (teacher's logprob - policy's).", ge=0)
    offload: bool | Auto = setting("auto", "Offload the teacher's weight shards to CPU memory.")


class OptimizerConfig(Section):
    lr: float = setting(1e-6, "AdamW's peak learning rate.", ge=0)
    betas: tuple[Fraction, Fraction] = setting([0.9, 0.999], "AdamW's decay rates.")
    eps: float = setting(1e-8, "AdamW's epsilon.", gt=0)
    weight_decay: float = setting(0.0, "Applies to every parameter.", ge=0)
    max_grad_norm: float | None = setting(1.0, "Clip the gradient to this norm. null is no clipping.", gt=0)
    warmup_steps: int = setting(0, "Steps of linear warm-up.", ge=0)
    decay: Literal["constant", "linear", "cosine"] = setting("constant", "constant, linear or cosine, after warm-up.")
    min_lr_ratio: float = setting(0.1, "With a decay, the final learning rate as a share of the peak.", ge=0, le=1)
    offload: bool | Auto = setting("auto", "Offload the float32 weights and Adam's moments to CPU memory.")
    reduce_once: bool | Auto = setting(
        "auto", "Reduce the gradient once an update, and not for each micro-batch. Each rank then holds all of it."
    )


class PackingConfig(Section):
    tokens: PositiveInt | Auto = setting("auto", "Tokens per micro-batch and rank. A longer sample goes alone.")
    share_prompts: bool = setting(True, "A group's samples in one micro-batch share one forward pass of their prompt.")


def _drafter_with_weights(kwargs: Mapping[str, Any]) -> object:
    """The method or the model of speculative decoding, as vLLM infers it, unless that drafter has no weights."""
    settings = kwargs.get("speculative_config") or {}
    if not isinstance(settings, dict):
        raise ValueError("speculative_config must be a mapping")
    method = kwargs.get("spec_method") or settings.get("method")
    model = kwargs.get("spec_model") or settings.get("model")
    if method:
        weightless = ("ngram", "[ngram]", "ngram_gpu", "suffix", "custom_class", "extract_hidden_states")
        return None if method in weightless else method
    is_a_class = re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)+", str(model))
    return None if is_a_class or model in ("ngram", "[ngram]") else model


class VllmConfig(Section):
    tensor_parallel_size: PositiveInt = setting(1, "TP: ranks that share each layer of an engine.")
    pipeline_parallel_size: PositiveInt = setting(1, "PP: stages of an engine, which has TP x PP ranks.")
    expert_parallel_size: PositiveInt = setting(1, "Ranks that share a layer's experts: 1, TP, or all ranks / PP.")
    use_inductor: bool = setting(True, "Compile with Inductor. false uses vLLM's own kernels, still with CUDA graphs.")
    decode_steps: int = setting(8, "Multi-step decode: the most decode steps per scheduler call.", ge=1, le=64)
    fused_decode: bool = setting(
        True, "Our own GPU kernels to decode and sample, and vLLM's V2 model runner for MoE and hybrid models."
    )
    quantization: Annotated[Literal["fp8"] | None, BeforeValidator(lambda v: str(v).lower() if v else None)] = setting(
        None,
        "fp8 quantises the engine's linear layers and experts at each weight sync. The loss corrects the mismatch.",
    )
    moe_backend: str = setting("triton", "vLLM's kernels for mixture-of-experts layers on a GPU.")
    sleep: bool | Auto = setting("auto", "Free the engine's memory during training.")
    kv_cache_gib: pydantic.PositiveFloat | Auto = setting("auto", "The size of the KV cache on each rank, in GiB.")
    kwargs: Kwargs = setting({}, "Merged over the arguments of vllm.LLM.")

    @pydantic.field_validator("kwargs")
    @classmethod
    def keep_reserved(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        if "quantization" in kwargs:
            raise ValueError("the trainer decides quantization itself; for FP8, set vllm.quantization=fp8")
        if reserved := sorted(RESERVED_VLLM_KWARGS & kwargs.keys()):
            raise ValueError(f"the trainer decides {', '.join(reserved)} itself; for memory, see vllm.kv_cache_gib")
        if drafter := _drafter_with_weights(kwargs):
            raise ValueError(
                f"speculative decoding with {excerpt(drafter, 80)} needs a drafter's weights. The engine starts with "
                "dummy weights, and a sync brings only the policy's. Use a method without weights, such as ngram"
            )
        return kwargs


class GuardConfig(Section):
    max_token_mult_prob_error: float = setting(
        1.25, "Stop if mean exp(min(|logprob gap|, 5)) exceeds this + 5 / tokens, overall or on one engine.", gt=1
    )
    warn_grad_norm_ratio: float | None = setting(
        10.0, "Warn when the gradient norm reaches this times its recent median. null: never.", gt=1
    )
    max_grad_norm_ratio: float | None = setting(
        10000.0,
        "Stop, without applying the update, when the gradient norm reaches this times that median. null: never.",
        gt=1,
    )
    hang_timeout: Seconds | Auto = setting(
        "auto",
        "Watchdog: end the job after this long without progress. auto: 30m, or 6 times the longest other timeout.",
    )


class CheckpointConfig(Section):
    save_period: PositiveInt | None = setting(50, "Save every N steps, and at the end. null: only when stopped.")
    keep_last: PositiveInt = setting(2, "Keep the latest N checkpoints.")
    keep_every: PositiveInt | None = setting(None, "Also save and keep the steps that are multiples of this.")
    keep_top_k: int = setting(0, "Also save and keep the best k steps by metric_name.", ge=0)
    metric_name: str = setting("val/reward", "The metric in metrics.jsonl that ranks steps for keep_top_k.")
    higher_is_better: bool = setting(True, "Whether a higher value of metric_name is better.")
    resume_from: Location | None = setting(None, "A checkpoint of any run, or another run, to resume from.")
    background: bool = setting(True, "Write periodic checkpoints while training goes on, if host memory has room.")
    time_limit: Seconds | None = setting(None, "Save and exit before this time is up: seconds, 3h30m or 03:30:00.")


class LoggerConfig(Section):
    max_samples: int | None = setting(None, "Training samples saved each step. null is all.", ge=0)
    sample_fields: Annotated[
        list[Literal["prompt_text", "prompt_ids", "logprobs"]], BeforeValidator(_split_at_commas)
    ] = setting(
        [], "Also saved with each sample: prompt_text and prompt_ids, as the model saw them, and the engine's logprobs."
    )
    sample_columns: Annotated[list[str], BeforeValidator(_split_at_commas)] = setting(
        [], "The data's columns that are saved with each sample. May be nested."
    )
    verbose: bool = setting(False, "Leave libraries' and rewards' output on the console instead of in logs/.")
    wandb_enabled: bool = setting(False, "Also send the config and the metrics to Weights & Biases.")
    wandb: _UserKwargs = setting({}, "Arguments of wandb.init, such as project, entity, name or mode.")


class Config(Section):
    seed: int = setting(0, "Seeds the order of prompts and all sampling.", ge=0)
    output_dir: str = setting("runs/default", "Where the run is written. A run found there is resumed.", min_length=1)
    model: ModelConfig = setting({}, "")
    data: DataConfig = setting({}, "")
    rewards: _Rewards = setting(
        ["math"],
        "Reward names or mappings, weighted and summed. With a class or an agent in environment: [environment].",
    )
    environment: _Environment = setting({}, "")
    grpo: GrpoConfig = setting({}, "")
    generation: GenerationConfig = setting({}, "")
    loss: LossConfig = setting({}, "")
    distillation: Annotated[_DistillationConfig, BeforeValidator(lambda v: expand(v or {}, "teacher"))] = setting(
        {}, ""
    )
    optimizer: OptimizerConfig = setting({}, "")
    packing: PackingConfig = setting({}, "")
    vllm: VllmConfig = setting({}, "")
    deepspeed: Kwargs = setting({}, "Merged over the generated ZeRO-3 config.")
    guard: GuardConfig = setting({}, "")
    checkpoint: CheckpointConfig = setting({}, "")
    logger: LoggerConfig = setting({}, "")
    checks: Texts = setting([], "Conditions on the finished run's metrics, for `train-grpo check`.")

    @property
    def overlong_buffer_tokens(self) -> float:
        length = self.grpo.reward_shaping.overlong_buffer_length
        return length * self.generation.max_new_tokens if length < 1 else length

    def _for_source(self, title: str) -> Config:
        """These settings, with the rewards and the environment that apply to the source of this title."""
        source = self.data._sources.get(title)
        if not source or (source.rewards is None and not source.environment):
            return self
        rewards = self.rewards
        if source.rewards is not None:
            rewards = source.rewards
        elif source.environment and source.environment._gives_reward:
            rewards = [RewardConfig.model_validate({"name": "environment"})]
        environment = source.environment or self.environment
        return self.model_copy(update={"rewards": rewards, "environment": environment})

    def _variants(self) -> dict[str, Config]:
        """These settings, and those of each source that has its own, by the prefix of their keys."""
        own = {f"data.{title.replace(' ', '.')}.": self._for_source(title) for title in self.data._sources}
        return {"": self} | {prefix: config for prefix, config in own.items() if config is not self}

    @pydantic.model_validator(mode="after")
    def fill_rewards(self) -> Self:
        if self.environment._gives_reward and "rewards" not in self.model_fields_set:
            self.rewards = [RewardConfig.model_validate({"name": "environment"})]
        for prefix, config in self._variants().items():
            own = config.environment
            if self.environment.is_used and not own.is_used and own.model_dump(exclude_defaults=True):
                raise ValueError(
                    f"{prefix}environment: replaces the whole top-level section, so repeat its name, tools or agent"
                )
            if not own._gives_reward and any(reward.name == "environment" for reward in config.rewards):
                raise ValueError(
                    f"{prefix}rewards: `environment` needs a class in {prefix}environment.name, or an agent"
                )
        return self

    @pydantic.model_validator(mode="after")
    def check_reward_names(self) -> Self:
        is_inherited = any(self._for_source(title) is self for title in self.data._sources) or not self.data._sources
        for prefix, config in self._variants().items():
            titles = Counter(reward.title for reward in config.rewards)
            if not titles and not self.distillation.teacher and (prefix or is_inherited):
                raise ValueError(f"{prefix}rewards: needs at least 1 item, unless there is a distillation.teacher")
            for title, count in titles.items():
                if count > 1:
                    raise ValueError(f"{prefix}rewards: {count} are called {title!r}; give each its own label")
            if self.overlong_buffer_tokens and OVERLONG_PENALTY in titles:
                raise ValueError(
                    f"{prefix}rewards: {OVERLONG_PENALTY!r} is the name of grpo.reward_shaping; choose another label"
                )
        trained = [self._for_source(title) for title in self.data._train_sources]
        known = dict.fromkeys(reward.title for config in trained for reward in config.rewards)
        named = self.grpo.dynamic_sampling_reward
        if named is not None and trained and named not in known:
            raise ValueError(f"grpo.dynamic_sampling_reward: {named!r} is none of the rewards ({', '.join(known)})")
        return self

    @pydantic.model_validator(mode="after")
    def check_algorithm(self) -> Self:
        grpo, loss = self.grpo, self.loss
        rollout = grpo.num_prompts_per_step * grpo.num_generations_per_prompt
        if (grpo.train_global_batch_size or 0) > rollout:
            raise ValueError(f"grpo.train_global_batch_size: is larger than a rollout of {rollout} samples")
        if self.overlong_buffer_tokens > self.generation.max_new_tokens:
            raise ValueError("grpo.reward_shaping.overlong_buffer_length: is more than generation.max_new_tokens")
        if grpo.carry_over_steps and not loss.use_importance_sampling_correction:
            raise ValueError(
                "grpo.carry_over_steps: needs loss.use_importance_sampling_correction for the older tokens"
            )
        if grpo.carry_over_steps and any(
            self._for_source(title).environment.agent for title in self.data._train_sources
        ):
            raise ValueError(
                "grpo.carry_over_steps: does not work with an agent, whose requests would stay open through an update "
                "and run into its client's time-outs"
            )
        if grpo.carry_over_steps and any(config.environment.synchronous for config in self._variants().values()):
            raise ValueError("grpo.carry_over_steps: keeps the engine busy, and environment.synchronous waits for it")
        if grpo.carry_over_steps and loss.seq_logprob_error_threshold:
            raise ValueError("grpo.carry_over_steps: loss.seq_logprob_error_threshold would drop samples for their age")
        return self

    @property
    def _distils(self) -> bool:
        return bool(self.distillation.teacher and self.distillation.weight)

    @pydantic.model_validator(mode="after")
    def _check_signal(self) -> Self:
        """Refuse settings under which no sample can have an advantage."""
        grpo = self.grpo
        is_alone = grpo.num_generations_per_prompt == 1
        has_no_rewards = any(not self._for_source(title).rewards for title in self.data._train_sources)
        if is_alone and not (self._distils or grpo.advantage_function):
            raise ValueError(
                "grpo.num_generations_per_prompt: must be greater than or equal to 2, since a group of one has no "
                "baseline. 1 is for distillation, or for a grpo.advantage_function"
            )
        if has_no_rewards and not self._distils:
            raise ValueError("distillation.weight: is 0, so a source without rewards would have nothing to learn from")
        if grpo.use_dynamic_sampling and (is_alone or has_no_rewards):
            raise ValueError("grpo.use_dynamic_sampling: would drop every group of one, and every one without rewards")
        return self

    @pydantic.model_validator(mode="after")
    def check_engine(self) -> Self:
        if self.vllm.quantization and self.model.dtype == "float32":
            raise ValueError("vllm.quantization: vLLM's FP8 kernels need model.dtype=bfloat16 or float16")
        if self.vllm.quantization and not self.loss.use_importance_sampling_correction:
            raise ValueError("vllm.quantization: needs loss.use_importance_sampling_correction for its mismatch")
        if self.grpo.keeps_kv_cache and self.vllm.sleep is True:
            raise ValueError("grpo.carry_over_kv_cache: vllm.sleep=true would free that cache in every step")
        if self.model.routing_replay and self.vllm.pipeline_parallel_size > 1:
            raise ValueError("model.routing_replay: vLLM reports no routing with vllm.pipeline_parallel_size above 1")
        return self

    @pydantic.model_validator(mode="after")
    def _keep_loss_scaling(self) -> Self:
        if self.model.dtype == "float16" and "fp16" in self.deepspeed:
            raise ValueError("deepspeed.fp16: remove it, since the trainer scales the loss itself")
        return self

    @pydantic.model_validator(mode="after")
    def take_over_offloading(self) -> Self:
        """Move DeepSpeed's offload settings to model.offload and optimizer.offload, which the memory plan reads."""
        zero = self.deepspeed.get("zero_optimization", {})
        if not isinstance(zero, dict) or zero.get("stage", 3) != 3:
            raise ValueError("deepspeed.zero_optimization: must be a mapping, and its stage must be 3")
        for key, name in {"offload_optimizer": "optimizer", "offload_param": "model"}.items():
            section = getattr(self, name)
            asked = zero.pop(key, None) or {}
            device = asked.get("device", "none") if isinstance(asked, dict) else asked
            if device not in ("none", "cpu") or (device == "cpu" and section.offload is False):
                raise ValueError(f"deepspeed.zero_optimization.{key}: remove it, and set {name}.offload instead")
            if device == "cpu":
                section.offload = True
        if zero.get("overlap_comm") not in (None, "auto"):
            try:
                zero["overlap_comm"] = pydantic.TypeAdapter(bool).validate_python(zero["overlap_comm"])
            except pydantic.ValidationError:
                raise ValueError("deepspeed.zero_optimization.overlap_comm: must be true, false or auto") from None
        return self

    @property
    def _zero_settings(self) -> dict[str, Any]:
        """Those of deepspeed.zero_optimization that are not left to the trainer."""
        zero = self.deepspeed.get("zero_optimization", {})
        return {key: value for key, value in zero.items() if value not in (None, "auto")}

    @pydantic.model_validator(mode="after")
    def check_together(self) -> Self:
        """Check that a validation set can supply checkpoint.metric_name."""
        metric = self.checkpoint.metric_name
        if self.checkpoint.keep_top_k and metric.startswith("val/"):
            if not self.data.validation:
                raise ValueError(f"checkpoint.metric_name: {metric} needs data.validation, or keep_top_k=0")
            sets = tuple(f"val/{name}/" for name in self.data.validation)
            if metric not in ("val/reward", "val/teacher_kl") and not metric.startswith(sets):
                raise ValueError(f"checkpoint.metric_name: must be val/reward or begin with {' or '.join(sets)}")
            if metric == "val/reward" and not any(
                self._for_source(f"validation {n}").rewards for n in self.data.validation
            ):
                raise ValueError("checkpoint.metric_name: no validation set has rewards. Rank by val/teacher_kl")
        if self.checkpoint.keep_top_k and metric.endswith("/teacher_kl") and self.checkpoint.higher_is_better:
            raise ValueError(f"checkpoint.metric_name: {metric} needs checkpoint.higher_is_better=false")
        return self


# ---- Help and error messages


def idle_settings(config: Config) -> Iterator[str]:
    """Yield a warning for each setting that was changed but has no effect without another."""
    grpo, shaping = config.grpo, config.grpo.reward_shaping
    if config.logger.wandb and not config.logger.wandb_enabled:
        yield "logger.wandb does nothing without logger.wandb_enabled=true"
    if (grpo.batch_multiplier > 1 or grpo.dynamic_sampling_reward) and not grpo.use_dynamic_sampling:
        yield "grpo.batch_multiplier and dynamic_sampling_reward do nothing without grpo.use_dynamic_sampling=true"
    if grpo.carry_over_kv_cache and not grpo.carry_over_steps:
        yield "grpo.carry_over_kv_cache does nothing without grpo.carry_over_steps"
    if shaping.overlong_buffer_penalty not in (0, 1) and not shaping.overlong_buffer_length:
        yield "grpo.reward_shaping.overlong_buffer_penalty does nothing without an overlong_buffer_length"
    if grpo.advantage_function and (grpo.use_leave_one_out_baseline or grpo.normalize_rewards != "group"):
        yield "grpo.use_leave_one_out_baseline and normalize_rewards do nothing with grpo.advantage_function"
    if config.distillation.model_dump(exclude_defaults=True) and not config.distillation.teacher:
        yield "the settings under distillation do nothing without distillation.teacher"
    has_rewards = any(config._for_source(title).rewards for title in config.data._train_sources)
    if grpo.num_generations_per_prompt == 1 and has_rewards and not grpo.advantage_function:
        yield "with grpo.num_generations_per_prompt=1, rewards have no baseline, and are only logged"
    changed = config.loss.model_dump(exclude_defaults=True)
    for key in ("ratio_clip_min", "ratio_clip_max", "ratio_clip_c", "use_cispo", "sequence_level_importance_ratios"):
        if config.loss.function and key in changed:
            yield f"loss.{key} does nothing with loss.function"
    for prefix, own in config._variants().items():
        is_for_its_reward = own.environment.name and not own.environment.tool_schemas
        if is_for_its_reward and all(reward.name != "environment" for reward in own.rewards):
            among = f"among the {prefix}rewards"
            yield f"the reward with which the environment ends does nothing without `environment` {among}"
        if own.environment.agent and config.data.system_prompt:
            yield f"data.system_prompt does nothing for {prefix}environment.agent, which writes its own messages"
        if not own.environment.is_used and own.environment.model_dump(exclude_defaults=True):
            yield f"the settings under {prefix}environment do nothing without environment.name or environment.tools"


def config_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, pydantic.fields.FieldInfo]]:
    """Yield every dotted key with its pydantic field. N stands for a position and NAME for a name."""
    for name, info in section.model_fields.items():
        if info.description:
            yield prefix + name, info
        separator = {"rewards": ".N.", "validation": ".NAME."}.get(name, ".")
        # A source's rewards and environment are not listed again. They sit deeper in their annotations.
        is_source = section is DataConfig and name == "train"
        inner_types = [SourceConfig] if is_source else [info.annotation, *get_args(info.annotation)]
        for inner in inner_types:
            if isinstance(inner, type) and issubclass(inner, Section):
                yield from config_keys(inner, prefix + name + separator)


def config_help() -> str:
    lines = ["keys, with their defaults:"]
    for key, info in config_keys():
        default = "(required)" if info.is_required() else json.dumps(info.default)
        lines += [f"  {key} = {default}", f"        {info.description}"]
    return "\n".join(lines)


def _keys_and_sections() -> list[str]:
    keys = [name for name, _ in config_keys()]
    sections = {key[: dot.start()] for key in keys for dot in re.finditer(r"(?<![A-Z])\.", key)}  # not .N or .NAME
    return [*keys, *sorted(sections)]


def _suggest_key(parent: str, leaf: str, known: Sequence[str], typed_parent: str) -> str:
    """Suggest a key of that name in another section, or else a similar one in `parent`."""
    synonyms = {"learning_rate": "lr", "beta": "kl_penalty", "stop": "stop_strings", "rank": "r", "lora_rank": "r"}
    leaf = synonyms.get(leaf, leaf)  # the names in TRL, vLLM and verl
    prefix = f"{parent}." if parent else ""
    siblings = sorted({name.removeprefix(prefix).split(".")[0] for name in known if name.startswith(prefix)})
    elsewhere = [name for name in known if name.endswith((f".{leaf}", f"_{leaf}")) or name == leaf]
    is_typo = leaf not in siblings and difflib.get_close_matches(leaf, siblings, cutoff=0.8)
    if is_typo or not elsewhere:
        return did_you_mean(leaf.lower(), siblings) or f" The keys here are {', '.join(siblings)}."
    meant = min(elsewhere, key=lambda name: (name != leaf, len(name)))
    if meant == leaf and parent:
        return f" {meant!r} belongs at the top level, not under {typed_parent!r}."
    home = meant.rpartition(".")[0]
    if home == parent:
        return f" Did you mean {meant!r}?"
    return f" Did you mean {meant!r}? It belongs under {home!r}."


def explain_unknown_key(key: str) -> str:
    if key in ("preset", "algorithm"):
        return "unknown key. Choose an algorithm with --preset NAME, or list its file under `defaults`."
    if ":" in key:
        return "unknown key. A colon needs a space after it."
    known = _keys_and_sections()
    # As --help spells it
    general = re.sub(r"^data\.(train|validation)(\.[^.]+)?\.(?=(rewards|environment)\.)", "", key)
    general = re.sub(r"^data\.train\.[^.]+\.", "data.train.", general)
    general = re.sub(r"^data\.validation\.[^.]+", "data.validation.NAME", general)
    general = re.sub(r"^rewards\.\d+", "rewards.N", general)
    parent, _, leaf = general.rpartition(".")
    typed_parent = key.rpartition(".")[0]
    if general in known:  # so the dotted path was written as one YAML key
        return f"unknown key. In YAML, dots do not nest: put {leaf!r} under {typed_parent!r}, indented."
    return "unknown key." + _suggest_key(parent, leaf, known, typed_parent)


def explain_invalid_config(error: pydantic.ValidationError) -> str:
    problems: dict[str, list[str]] = defaultdict(list)
    for problem in error.errors():
        key = ".".join(str(part) for part in problem["loc"] if not re.match(UNION_MEMBER, str(part)))
        if problem["type"] == "extra_forbidden":
            problems[key].append(explain_unknown_key(key))
        elif problem["type"] == "missing":
            problems[key].append("is required")
        elif problem["type"] == "value_error":
            problems[key].append(problem["msg"].removeprefix("Value error, "))
        else:
            problems[key].append(f"{problem['msg']} (got {excerpt(problem['input'], 60)})")
    lines = ["The config is not valid (--help lists every key):"]
    for key, messages in problems.items():
        text = "; or: ".join(messages)
        lines.append(f"  {key}: {text}" if key else f"  {text}")
    return "\n".join(lines)


# ---- Reading YAML files and overrides


class ConfigLoader(yaml.SafeLoader):
    """A YAML loader that reads 1e-6 as a number and a time limit of 3:30 as text, and rejects repeated keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, count in Counter(str(key.value) for key, _ in node.value).items():
            if count > 1:
                raise yaml.MarkedYAMLError(problem=f"the key {key!r} appears twice", problem_mark=node.start_mark)
        for key, section in node.value:
            if key.value in ("checkpoint", "guard") and isinstance(section, yaml.MappingNode):
                for _, value in section.value:
                    if ":" in value.value:  # YAML would read 3:30 in base 60, as 210
                        value.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: Any) -> Any:
        text = node.value if getattr(node, "style", "") == '"' else ""
        problem = _swallowed_backslash(text)
        if not problem and "\b" in text:  # as in a regular expression
            problem = "\\b was read as a control character; write \\\\b"
        if problem:
            raise yaml.MarkedYAMLError(problem=f"{problem}, or use single quotes", problem_mark=node.start_mark)
        return super().construct_scalar(node)


ConfigLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), None)


class _SpellingLoader(ConfigLoader):
    """Also keeps the text of each number and boolean, for the settings that expect text."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        if type(value) not in (bool, int, float) or node.value == json.dumps(value):
            return value
        spelled = _SpelledFloat(value) if isinstance(value, float) else _SpelledInt(value)
        spelled.text, spelled.value = node.value, value
        return spelled


def _explain_yaml(error: Exception) -> str:
    advice = "\nIn double quotes a backslash begins an escape. Use single quotes, or write each backslash twice."
    return f"{error}{advice}" if "escape" in str(error) else str(error)


def merge(base: Any, over: Any) -> Any:
    """Return `over` merged onto `base`. Mappings merge key by key, and anything else is replaced."""
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: merge(base.get(key), value) for key, value in over.items()}
    return over


def read_config_file(
    path: Path, folders: list[Path], heirs: tuple[Path, ...] = (), _loader: type[ConfigLoader] = ConfigLoader
) -> dict[str, Any]:
    """Return a YAML file merged over its `defaults`, and add the folder of each file to `folders`."""
    path = path.expanduser().resolve()
    if path in heirs:
        raise ConfigError(f"{path} inherits from itself through `defaults`")
    try:
        with path.open("rb") as file:
            own = yaml.load(file, _loader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read the config {path}: {_explain_yaml(error)}") from error
    if not isinstance(own, dict):
        raise ConfigError(f"{path} must hold a mapping of keys to values")
    folders.append(path.parent)
    parents = own.pop("defaults", None) or []
    inherited: dict[str, Any] = {}
    for parent in as_list(parents):
        parent_file = _or_shipped(str(parent), path.parent)
        inherited = merge(inherited, read_config_file(parent_file, folders, (*heirs, path), _loader))
    # A section whose lines are all commented out reads as null.
    return merge(inherited, {k: v for k, v in own.items() if v is not None or k not in Config.model_fields})


# An override that is read as YAML: a list, a mapping, a quoted string, null, a boolean or a number.
_YAML_VALUE = re.compile(r"(?is)\[.*\]|\{(\s*|.*:.*)\}|\".*\"|'.*'|null|true|false|-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?")


def parse_override_value(text: str, _loader: type[ConfigLoader] = ConfigLoader) -> Any:
    """Parse the value in key=value. Text that does not look like YAML stays as typed, with any # and :."""
    if _YAML_VALUE.fullmatch(text):
        try:
            return yaml.load(text, _loader)
        except yaml.YAMLError as error:
            if "escape" in str(error) or "control character" in str(error):
                raise ConfigError(f"Cannot read the value {excerpt(text)}: {_explain_yaml(error)}") from error
    return None if text == "None" else text


def _overridden(old: Any, new: Any, key: str) -> Any:
    if key == "lora" and isinstance(old, dict) and str(_unspelled(new)).lower() == "true":
        return old  # it is on already, and keeps its settings
    if key == "validation" and _is_one_source(new) and not _is_one_source(old):
        return new  # one source replaces the named sets
    if key == "train" and (_is_one_source(new) if _has_named_sources(old) else _has_named_sources(new)):
        return new  # one source replaces the named ones, and they replace one
    return merge(old, new)


def _override_reward(rewards: Any, position: str, keys: list[str], value: Any) -> list[Any]:
    rewards = list_rewards(rewards or Config.model_fields["rewards"].default)
    if not position.isdigit() or int(position) >= len(rewards):
        raise ConfigError(f"rewards.{position}: use a position from 0 to {len(rewards) - 1}, or give the whole list")
    rewards[int(position)] = apply_override(rewards[int(position)], keys, value)
    return rewards


def apply_override(tree: Any, keys: list[str], value: Any, within: str = "") -> Any:
    """Return `tree` with `value` set at the path `keys`. `within` is the key under which `tree` itself stands."""
    if not keys:
        return _overridden(tree, value, within)
    key, *rest = keys
    if within == "rewards":
        return _override_reward(tree, key, rest, value)
    # A single validation source is saved under the name "default", and data.validation.limit=5 still refers to it.
    is_saved_source = within == "validation" and isinstance(tree, dict) and list(tree) == ["default"]
    if is_saved_source and key in ValidationConfig.model_fields and not rest:
        key, rest = "default", keys
    if within == "distillation":
        tree = expand(tree, "teacher")
    tree = _expand_name(tree) if within in ("environment", "function", "advantage_function") else _expand_source(tree)
    if not isinstance(tree, dict):
        tree = {}
    if within and key == "rewards" and rest and not tree.get(key):
        raise ConfigError(f"{within}.rewards.{rest[0]}: this source has no rewards of its own. Give the whole list.")
    return tree | {key: apply_override(tree.get(key), rest, value, key)}


def locate_preset(preset: str) -> Path:
    """Return the path of a preset, given as a file or as a name in configs/algorithms/."""
    known = {path.stem: path for path in sorted((_shipped_files() / "configs" / "algorithms").glob("*.yaml"))}
    name = re.sub(r"[-. _]+", "_", preset.lower()).replace("drgrpo", "dr_grpo")
    path = known.get(name, _or_shipped(preset).expanduser())
    if not path.is_file():
        names = f"none of {', '.join(known)}" if known else "this script has no configs/algorithms/ beside it"
        raise ConfigError(f"--preset: {preset!r} is no file, and {names}.")
    return path


def _given_settings(
    tree: dict[str, Any], files: Iterable[Path], overrides: Iterable[str], folders: list[Path]
) -> dict[str, Any]:
    """Return `tree` with the files and then the overrides applied, not yet validated."""
    for file in files:
        tree = merge(tree, read_config_file(file, folders, _loader=_SpellingLoader))
    # The environment goes first, since its class decides the default reward that rewards.0 refers to.
    for override in sorted(overrides, key=lambda text: not text.lstrip("+").startswith("environment")):
        key, equals, text = override.lstrip("+").partition("=")
        if not equals or not key:
            raise ConfigError(f"{override!r} must look like key.path=value. A config file goes after --config.")
        match tree.get("environment"):
            case str() | {"name": str()} | {"agent": str()} if key.startswith("rewards."):
                tree = {"rewards": ["environment"]} | tree
        tree = apply_override(tree, key.strip().split("."), parse_override_value(text, _SpellingLoader))
    return tree


def _validated(tree: dict[str, Any], folders: list[Path]) -> Config:
    try:
        return Config.model_validate(tree, context=folders)
    except pydantic.ValidationError as error:
        raise ConfigError(explain_invalid_config(error)) from None


def _config_files(path: str | Path | None, presets: Iterable[str]) -> list[Path]:
    files = [_or_shipped(path)] if path else []
    return files + [locate_preset(preset) for preset in presets]


def load_config(path: str | Path | None = None, overrides: Iterable[str] = (), presets: Iterable[str] = ()) -> Config:
    folders: list[Path] = []
    config = _validated(_given_settings({}, _config_files(path, presets), overrides, folders), folders)
    config.data._required_train()
    return config


def _saved_settings(run_or_checkpoint: Path) -> dict[str, Any]:
    """Return a run's saved settings for an evaluation. Its training data may be gone, and it may have moved."""
    if not (run_or_checkpoint / "config.yaml").is_file():
        raise ConfigError(f"checkpoint.resume_from: {run_or_checkpoint} is no run or checkpoint with a config.yaml.")
    folder = run_or_checkpoint.resolve()
    tree = read_config_file(run_or_checkpoint / "config.yaml", [])
    tree = merge(tree, {"data": {"train": None}, "checkpoint": {"resume_from": None, "keep_top_k": 0}})
    tree = merge(tree, {"model": {"context_parallel_size": "auto"}})  # an evaluation may have fewer ranks
    return tree | {"output_dir": str(folder.parents[1] if folder.parent.name == "checkpoints" else folder)}


def _load_evaluation_config(path: str | None, overrides: Sequence[str], presets: Iterable[str]) -> Config:
    """Load the config for --eval. Unless model and data are given, start from the named run's saved settings."""
    files = _config_files(path, presets)
    folders: list[Path] = []
    # rewards.N may refer to a saved reward, so it cannot be applied before the saved settings are known.
    early_overrides = [text for text in overrides if not text.lstrip("+").startswith("rewards.")]
    base: dict[str, Any] = {"data": {"train": None}}
    match _given_settings({}, files, early_overrides, []):
        case {"model": {"name": _}, "data": {"validation": _}}:
            pass
        case {"checkpoint": {"resume_from": start}} if start:
            base = _saved_settings(Path(str(start)).expanduser())
        case {"output_dir": run} if (Path(str(run)).expanduser() / "config.yaml").is_file():
            base = _saved_settings(Path(str(run)).expanduser())
    return _validated(_given_settings(base, files, overrides, folders), folders)


def dump_config(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


# ---- The command line


_DRY_RUN_OPTIONS = {
    "--ranks": (int, "by default this node's GPUs"),
    "--gpu-gib": (float, "by default this node's card, or 80"),
    "--gpus-per-node": (int, "by default this node's GPUs, or 8"),
    "--gpu-bandwidth": (float, "GB/s into a GPU from its own node (300)"),
    "--node-bandwidth": (float, "GB/s into a node from the others (200)"),
    "--tflops": (float, "that training sustains on one GPU (400)"),
}


def _argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=config_help(), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action="version", version=f"train_grpo {__version__}")
    parser.add_argument("--config", metavar="FILE", help="a YAML file, or a recipe such as configs/gsm8k.yaml")
    parser.add_argument(
        "--preset",
        action="append",
        default=[],
        metavar="NAME",
        help="grpo, dapo, dr_grpo, gspo, cispo, rloo or a YAML file, applied over --config; may be repeated",
    )
    parser.add_argument("overrides", nargs="*", metavar="key.path=value", help="applied over the files, in order")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--eval", action="store_true", help="only validate the run's checkpoint, or else the model")
    mode.add_argument("--dry-run", action="store_true", help="print layout, memory and prompts, without GPU or weights")
    mode.add_argument("--check-cluster", action="store_true", help="test and time the job's network and storage")
    for option, (kind, meaning) in _DRY_RUN_OPTIONS.items():
        parser.add_argument(option, type=kind, metavar="N", help=f"for --dry-run: {meaning}")
    # Abbreviations that were unique before the options above.
    parser.add_argument("--c", dest="config", help=argparse.SUPPRESS)
    parser.add_argument("--g", "--gp", "--gpu", "--gpu-", dest="gpu_gib", type=float, help=argparse.SUPPRESS)
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # from the DeepSpeed launcher
    return parser


def parse_command(arguments: Sequence[str] | None = None) -> tuple[argparse.Namespace, Config]:
    parsed, unknown = _argument_parser().parse_known_intermixed_args(arguments)
    if unknown:
        advice = did_you_mean(
            unknown[0], ["--config", "--preset", "--dry-run", "--eval", "--check-cluster", *_DRY_RUN_OPTIONS]
        )
        raise ConfigError(f"{unknown[0]} is no option.{advice} Give a setting as key.path=value, without dashes.")
    for option in _DRY_RUN_OPTIONS:
        value = getattr(parsed, option[2:].replace("-", "_"))
        if value is not None and not (parsed.dry_run and 0 < value <= 1 << 16):
            raise ConfigError(f"{option} goes with --dry-run, and takes a positive number up to 65536.")
    load = _load_evaluation_config if parsed.eval else load_config
    return parsed, load(parsed.config, parsed.overrides, parsed.preset)


# ---- Importing and calling the user's code


@functools.cache
def import_file(file: str) -> ModuleType:
    name = f"train_grpo_user_{Path(file).stem}_{stable_hash(file):x}"
    spec: Any = importlib.util.spec_from_file_location(name, file)
    sys.path.append(str(Path(file).parent))  # so that it can import the files beside it
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_function(spec: str) -> Callable[..., Any]:
    where, _, name = spec.rpartition(":")
    try:
        module = import_file(where) if where.endswith(".py") else pkgutil.resolve_name(where)
    except Exception as error:
        raise _loading_error(f"Cannot import {where}:\n{traceback.format_exc(limit=-1).rstrip()}", error) from error
    if not callable(getattr(module, name, None)):
        kind = "class" if name[:1].isupper() else "function"
        advice = f" It is a {type(getattr(module, name)).__name__}." if hasattr(module, name) else ""
        raise ConfigError(f"{where} has no {kind} {name!r}.{advice or did_you_mean(name, dir(module))}")
    return getattr(module, name)


_main_thread_loop = functools.cache(asyncio.new_event_loop)


def _resolved_here(call: Callable[[], Any]) -> Any:
    """Return the result of a sync or async call, run on the calling thread."""
    result = call()
    if not inspect.isawaitable(result):
        return result
    loop = _main_thread_loop()
    task = asyncio.ensure_future(result, loop=loop)
    try:
        return loop.run_until_complete(task)
    finally:
        task.cancel()  # after a time-out


def _place_of(error: BaseException, own_files: Iterable[str] = ()) -> str:
    """The last line of the user's code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    not_users = (__file__, *own_files, sys.prefix, sys.base_prefix, "<")
    frame = ([frame for frame in frames if not frame.filename.startswith(not_users)] or frames)[-1]
    return f"{frame.filename}:{frame.lineno}"


@functools.cache
def _shipped_kernel(file: str, function: str) -> Callable[..., Any] | None:
    """A function of configs/kernels/. Those only buy speed, so a script that was copied alone does without."""
    path = _shipped_files() / "configs" / "kernels" / f"{file}.py"
    return load_function(f"{path}:{function}") if path.is_file() else None


def _shipped_tool(file: str) -> Any:
    """A module of launch/ that builds on this script, or None if the script was copied alone."""
    path = _shipped_files() / "launch" / file
    if not path.is_file():
        return None
    sys.modules.setdefault("train_grpo", sys.modules[__name__])  # or it would import the script a second time
    return import_file(str(path))


def stable_hash(*parts: object) -> int:
    """Return a 63-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


# ============================================================ Ranks


def _use_this_ranks_gpu() -> None:
    """CUDA's current device belongs to a thread, and every new thread begins on GPU 0."""
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))


def _ranks_on_this_node() -> int:
    """torchrun sets the first variable, and DeepSpeed's launcher the second."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def _set_default_environment(**variables: str) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


class Ranks:
    """This process's place in the job. Trainer and engine share the default process group."""

    TIMEOUT = timedelta(hours=2)  # for all ranks to arrive, and for the trainer's collectives
    HOST_TIMEOUT = timedelta(days=365)  # ranks wait while the slowest one generates. The watchdog finds hangs.

    def __init__(self) -> None:
        _set_default_environment(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        self.rank = int(os.environ["RANK"])
        self.size = int(os.environ["WORLD_SIZE"])
        self.first = self.rank == 0
        self.gpu = torch.cuda.is_available()
        self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if self.gpu else torch.device("cpu")
        if self.gpu:
            torch.cuda.set_device(self.device)
        else:
            os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
            _set_default_environment(VLLM_CPU_OMP_THREADS_BIND="nobind")
        if _ranks_on_this_node() == self.size:  # nothing needs to be reachable from outside
            _set_default_environment(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1")
        if not dist.is_initialized():
            self._join_the_job()
        self.host_group = dist.new_group(backend="gloo", timeout=self.HOST_TIMEOUT)
        self.watch_group = dist.new_group(backend="gloo", timeout=self.HOST_TIMEOUT)
        self._spare_group = dist.new_group(backend="gloo", timeout=self.HOST_TIMEOUT)
        self._this_thread = threading.local()
        self._subgroups: dict[int, dist.ProcessGroup] = {}  # by size
        self.running_requests: Collection[str] = ()
        self.peak_bytes = 0  # on the GPU, since it was last reset
        # The watchdog reads these.
        self.step: int | None = None  # None during start-up
        self.phase = "start-up"
        self.progress = 0  # grows with each piece of work
        self.stop_reason = ""
        self._save_after_error: Callable[[], None] = lambda: None  # the trainer sets it

    def _join_the_job(self) -> None:
        backend = "nccl" if self.gpu else "gloo"
        if self.size == 1:  # which needs no launcher and no port
            dist.init_process_group(backend, timeout=self.TIMEOUT, store=dist.HashStore(), rank=0, world_size=1)
        else:
            dist.init_process_group(backend, timeout=self.TIMEOUT)

    def gather(self, value: T, group: dist.ProcessGroup | None = None) -> list[T]:
        """All-gather a Python object, over a gloo group or else over all ranks."""
        members: dist.ProcessGroup = group or getattr(self._this_thread, "group", self.host_group)
        values = [value] * members.size()
        if len(values) > 1:
            dist.all_gather_object(values, value, group=members)
        return values

    def _gather_lists(self, items: Iterable[T]) -> list[T]:
        """All ranks' items in one list, in the order of the ranks."""
        return [item for share in self.gather(list(items)) for item in share]

    def _exchange(self, outgoing: Sequence[list[T]]) -> list[T]:
        """Send each rank its own list. Returns what this one was sent, in the order of the senders."""
        messages = [pickle.dumps(items, pickle.HIGHEST_PROTOCOL) if items else b"" for items in outgoing]
        sizes = torch.tensor([len(message) for message in messages])
        expected = torch.empty_like(sizes)
        dist.all_to_all_single(expected, sizes, group=self.host_group)
        sent = torch.from_numpy(np.concatenate([np.frombuffer(message, np.uint8) for message in messages]))
        del messages
        received = sent.new_empty(int(expected.sum()))
        dist.all_to_all_single(received, sent, expected.tolist(), sizes.tolist(), group=self.host_group)
        return [item for part in received.split(expected.tolist()) if len(part) for item in pickle.loads(part.numpy())]

    def _subgroup(self, size: int) -> dist.ProcessGroup:
        """Collective. This rank's group of `size` consecutive ranks, for tensors on its device."""
        if size not in self._subgroups:
            self._subgroups[size] = dist.new_subgroups(size, timeout=self.TIMEOUT)[0]
        return self._subgroups[size]

    def from_first(self, make: Callable[[], T]) -> T:
        """Run `make` on the first rank only, and give every rank the result."""
        box: list[Any] = [make() if self.first else None]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.host_group)
        return box[0]

    @contextmanager
    def _beside_the_main_thread(self) -> Iterator[None]:
        """For gathers and copies to the host while the main thread and its stream may be stuck in a collective."""
        _use_this_ranks_gpu()
        self._this_thread.group = self._spare_group
        try:
            with torch.cuda.stream(torch.cuda.Stream()) if self.gpu else nullcontext():
                yield
        finally:
            del self._this_thread.group

    def advance(self) -> None:
        """Tell the watchdog that this rank is getting on."""
        self.progress += 1

    def maximum(self, values: Sequence[int], group: dist.ProcessGroup | None = None) -> list[int]:
        """All-reduce each value to its maximum, over a gloo group or else over all ranks."""
        result = torch.tensor(values, dtype=torch.int64)
        if self.size > 1:
            dist.all_reduce(result, dist.ReduceOp.MAX, group=group or self.host_group)
        return result.tolist()

    def _stop_if_asked(self, further_reason: str = "") -> None:
        """Collective. Raises Stopped on all ranks if any has a reason. Call it only before a step's first update."""
        reason = self.stop_reason or further_reason
        if any(self.maximum([bool(reason)])):
            raise Stopped(min(filter(None, self.gather(reason))))

    def fence(self) -> None:
        """Return when every rank is here and no device has work in flight."""
        if self.gpu:
            torch.cuda.synchronize()
        self.maximum([0])

    @contextmanager
    def engines_turn(self, requests: Collection[str]) -> Iterator[None]:
        """Trainer and engine have separate NCCL communicators, which can deadlock if their collectives overlap."""
        self.fence()
        self.running_requests = requests
        try:
            yield
        finally:
            self.running_requests = ()
        self.fence()

    def trainers_turn(self) -> None:
        """Call this before every collective of the trainer. It checks that the engine is idle."""
        self.advance()
        if self.running_requests:
            request = next(iter(self.running_requests))
            raise GuardError(f"Rank {self.rank} began a collective of the trainer while its engine ran {request}.")

    def measure_memory(self) -> int:
        """The bytes in use on the GPU. The allocator's own count would include a sleeping engine."""
        if not self.gpu:
            return 0
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        self.peak_bytes = max(self.peak_bytes, total - free)
        return total - free


# ============================================================ Libraries

_PINNED_VERSIONS = {"vllm": "0.26.0", "deepspeed": "0.20.3"}
_NEWEST_VLLM = "0.36.0"  # which is tested too
_UNTESTED_COSTS = {
    "vllm": "keeps to vLLM's public interfaces, and generates more slowly without multi-step decode and fused decode",
    "deepspeed": "may fail, and will be slower, since it leaves out its speed-ups of DeepSpeed",
}


@functools.cache
def _installed_versions() -> dict[str, str]:
    versions = {}
    for package in ("torch", "vllm", "vllm-cpu", "deepspeed", "transformers"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _installed_version(library: str) -> str:
    """Without the name of the build, as in 0.26.0+cu130."""
    versions = _installed_versions()
    version = versions.get(library) or versions.get(f"{library}-cpu", "an unknown version")
    return version.partition("+")[0]


def _is_pinned(library: str) -> bool:
    return _installed_version(library) == _PINNED_VERSIONS[library]


def _tested_versions(library: str) -> list[str]:
    return [_PINNED_VERSIONS[library], *([_NEWEST_VLLM] if library == "vllm" else [])]


def _is_tested(library: str) -> bool:
    """Patches that only buy speed are left out on any other version, where they could be wrong in silence."""
    return _installed_version(library) in _tested_versions(library)


def _has_newer_vllm() -> bool:
    """For the files of model families, whose weights later releases may name or lay out differently."""
    return not _installed_version("vllm").startswith("0.26.")


def _version_warnings() -> Iterator[str]:
    for library, cost in _UNTESTED_COSTS.items():
        if not _is_tested(library):
            yield (
                f"train_grpo is tested with {library} {' and '.join(_tested_versions(library))}, and this is "
                f"{_installed_version(library)}. The run {cost}. See docs/installing.md."
            )


def _is_hopper() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9


def _patch(owner: object, name: str, replacement: object) -> None:
    """Replace an attribute of a library. If the library had renamed it, an assignment would do nothing in silence."""
    if not hasattr(owner, name):
        title = getattr(owner, "__name__", type(owner).__name__)
        pinned = " and ".join(f"{library} {version}" for library, version in _PINNED_VERSIONS.items())
        raise ConfigError(f"The installed {title} has no {name}, which train_grpo relies on. Install {pinned}.")
    setattr(owner, name, replacement)


@contextmanager
def _patched(owner: type | ModuleType, name: str, replacement: object) -> Iterator[None]:
    """`_patch` for the duration of a block."""
    original = inspect.getattr_static(owner, name, None)  # a static method stays one
    _patch(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


# ============================================================ Model families

_TOWER = "image_encoder"  # the attribute of the language model that holds a vision tower, if that is trained
EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
# The next two tables are built in so that the script runs these families when it is copied alone.
# Any other family's facts go into configs/models/.
ROUTERS = {
    "qwen3_moe": ("softmax", ("logits", "weights", "experts")),
    "mixtral": ("softmax", ("logits", "weights", "experts")),
    "granitemoe": ("softmax", ("experts", "weights", "logits")),
    "deepseek_v3": ("sigmoid", ("logits", "weights", "experts")),
}
_BUILT_IN_FAMILIES: dict[str, dict[str, Any]] = {
    "deepseek_v3": {"packs": True},  # it expands the latent vectors before it calls the attention function
    "nemotron": {"packs": False},  # its layers do not hand a pack's bounds on to that function
}


def config_value(model_config: PreTrainedConfig, *names: str) -> int:
    """The first of these keys that is set, or 0. Model families call the same size by different names."""
    for name in names:
        if value := getattr(model_config, name, None):
            return value
    return 0


def _undo_transformers_renaming(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def _same_tensor(name: str, tensor: Tensor) -> dict[str, Tensor]:
    return {name: tensor}


@dataclass(frozen=True)
class ModelFamily:
    """All that the trainer knows of a language model's architecture. A size that the model does not have is 0.

    Most of it is read from the transformers config. Where that is wrong or not enough, configs/models/MODEL_TYPE.py
    defines `describe(family)`, which returns the record with its corrections.
    """

    config: PreTrainedConfig = field(compare=False, repr=False)  # of a multimodal model, its text config
    is_multimodal: bool
    model_type: str
    vocabulary: int
    context: int  # the most tokens in a sequence
    layers: int
    hidden: int
    # Attention
    heads: int
    kv_heads: int
    head_size: int  # of queries and keys
    has_wider_values: bool  # than its keys
    latent_rank: int  # with latent attention (MLA)
    latent_rotary_size: int  # cached beside the latent vector
    layer_types: tuple[str, ...]  # empty if the config lists none
    sliding_window: int
    attention_logit_cap: float
    # Feed-forward layers
    dense_width: int
    has_dense_layers: bool
    experts: int
    experts_per_token: int
    shared_experts: int  # their width, in that of a routed expert
    expert_width: int
    # Output head
    logit_scale: float
    logit_cap: float
    never_sampled: tuple[int, ...] = field(default=(), kw_only=True)  # with images, their placeholders
    # Recurrent layers, which keep a state in place of keys and values. Both sizes are for the memory plan.
    recurrent_state: int = 0  # the float32 values that one such layer keeps of a sequence
    recurrent_width: int = 0  # the values that training it needs for each token
    # A causal language model, where transformers has none.
    model_class: type[PreTrainedModel] | None = field(default=None, kw_only=True)
    # Packing
    packs: bool | None = None  # whether several samples can share a pass. None goes by what transformers declares.
    prompt_copies_per_token: int = 8  # so many copies of a shared prompt's token cost as much memory as one token
    prepare: Callable[[PreTrainedModel], None] | None = None  # changes a model that has just been built
    pack_inputs: Callable[[Pack], dict[str, Any]] | None = None  # further arguments of its forward pass
    lora_targets: tuple[str, ...] = ()  # what all-linear means, if not the usual
    # For routing replay: "softmax" or "sigmoid", and the order in which the router returns its three results.
    router: tuple[str, tuple[str, ...]] | None = None
    # From the model and some of its tensors by name, those tensors as its checkpoints and vLLM name and split them.
    to_checkpoint_names: Callable[[PreTrainedModel, dict[str, Tensor]], dict[str, Tensor]] = _undo_transformers_renaming
    # vLLM
    needs_gpu: bool = False  # vLLM's CPU back end lacks its kernels
    engine_needs_multimodal: bool = False  # vLLM has its language model only as a part of the multimodal one
    tensor_parallel_sizes: Mapping[str, int] = field(default_factory=dict)  # further ones that TP must divide, by name
    engine_arguments: Mapping[str, Any] = field(default_factory=dict)  # of vllm.LLM
    adapt_engine_config: Callable[[PreTrainedConfig], None] | None = None  # changes the text config that vLLM has read
    to_engine: Callable[[str, Tensor], dict[str, Tensor]] = _same_tensor  # from a checkpoint's tensor to what is sent
    in_engine: Callable[[str, Tensor], dict[str, Tensor]] = _same_tensor  # from that to what vLLM must then hold
    engine_loads_in_place: bool = False  # vLLM's layer-wise reload fails on it, or loses what it is sent
    # For a model that marks its thoughts in a way of its own: from its tokenizer, the tokens of a turn and a function
    # that decodes some of them, that turn with <think> tags.
    turn_text: Callable[[PreTrainedTokenizerBase, Sequence[int], _Decode], str] | None = None
    # From the run's settings and its number of ranks, why the model cannot be trained so, or None.
    refusal: Callable[[Config, int], str | None] | None = None

    @classmethod
    def of(cls, config: PreTrainedConfig | ModelFamily) -> ModelFamily:
        if isinstance(config, ModelFamily):
            return config
        family = cls._read(config)
        family = replace(family, **_BUILT_IN_FAMILIES.get(family.model_type, {}))
        for file in (_shipped_files() / "configs" / "models").glob("*.py"):
            if file.stem == family.model_type:
                family = load_function(f"{file}:describe")(family)
                if not isinstance(family, ModelFamily):
                    raise ConfigError(f"{file}: describe must return the family, not {excerpt(family, 60)}.")
                family._check_router(file)
        return family

    def _check_router(self, file: Path) -> None:
        orders = list(itertools.permutations(["logits", "weights", "experts"]))
        if self.router and self.router not in list(itertools.product(["softmax", "sigmoid"], orders)):
            raise ConfigError(
                f"{file}: router must be a tuple of 'softmax' or 'sigmoid', and a tuple of 'logits', 'weights' and "
                f"'experts' in the order of its results. It is {excerpt(self.router)}."
            )

    @classmethod
    def _read(cls, config: PreTrainedConfig) -> ModelFamily:
        text = config.get_text_config() if hasattr(config, "get_text_config") else config
        first_layer = text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text

        def read(*names: str) -> int:
            return max(as_list(config_value(first_layer, *names)))  # some list a size for each layer

        model_type = getattr(text, "model_type", "")
        heads = read("num_attention_heads")
        experts = read(*EXPERT_COUNT_KEYS)
        expert_width = read("moe_intermediate_size", "intermediate_size")
        shared_width = read("shared_expert_intermediate_size", "shared_intermediate_size") if experts else 0
        layer_types = tuple(getattr(text, "layer_types", None) or ())
        return cls(
            config=text,
            is_multimodal=text is not config,
            model_type=model_type,
            vocabulary=read("vocab_size"),
            context=read("max_position_embeddings"),
            layers=read("num_hidden_layers"),
            hidden=read("hidden_size"),
            heads=heads,
            kv_heads=read("num_key_value_heads") or heads,
            head_size=read("qk_head_dim", "head_dim") or read("hidden_size") // max(heads, 1),
            has_wider_values=read("v_head_dim") > read("qk_head_dim"),
            latent_rank=read("kv_lora_rank"),
            latent_rotary_size=read("qk_rope_head_dim"),
            layer_types=layer_types,
            sliding_window=read("sliding_window"),
            attention_logit_cap=read("attn_logit_softcapping"),
            dense_width=read("intermediate_size"),
            has_dense_layers=not experts or bool(config_value(text, "first_k_dense_replace", "mlp_only_layers")),
            experts=experts,
            experts_per_token=read("num_experts_per_tok", "top_k_experts"),
            shared_experts=read("n_shared_experts") or math.ceil(shared_width / max(expert_width, 1)),
            expert_width=expert_width,
            logit_scale=(read("logit_scale") or 1) / (read("logits_scaling") or 1),
            logit_cap=read("final_logit_softcapping"),
            router=ROUTERS.get(model_type),
            needs_gpu="linear_attention" in layer_types,
        )

    @property
    def attention_layers(self) -> int:
        """Those with a KV cache."""
        return self.layers - sum(kind in ("linear_attention", "conv", "mlp", "moe") for kind in self.layer_types)


def _bare_model(config: PreTrainedConfig, trust_remote_code: bool, **options: Any) -> PreTrainedModel:
    """A language model as transformers builds it, with weights that are not filled."""
    from transformers import AutoModelForCausalLM
    from transformers.initialization import no_init_weights

    build = functools.partial(AutoModelForCausalLM.from_config, trust_remote_code=trust_remote_code)
    own_class = ModelFamily.of(config).model_class
    with no_init_weights():
        model = (own_class._from_config if own_class else build)(copy.deepcopy(config), **options)
    model.tie_weights()
    for name, buffer in model.named_buffers():  # such as a router's bias, which from_config would round
        if any(part in name for part in model._keep_in_fp32_modules_strict or []):
            buffer.data = buffer.data.float()
    return model


def _is_recurrent(model: PreTrainedModel) -> bool:
    """Newer releases of transformers say so only in the kinds of its layers."""
    kinds = set(ModelFamily.of(model.config).layer_types)
    return getattr(model, "_is_stateful", bool(kinds & {"linear_attention", "hybrid", "hybrid_sliding"}))


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    layer_classes = model._no_split_modules or []
    modules = (module for name, module in model.named_modules() if not name.startswith(_TOWER))
    return [module for module in modules if type(module).__name__ in layer_classes]


# ============================================================ Weight files

BUCKET_ELEMENTS = 1 << 27  # parameters gathered, reduced or stepped at once, or one tensor if that is larger
EXPORT_SHARD_BYTES = 4 * GIB  # the most that a rank holds in host memory while it writes, or one tensor
_PROCESSOR_FILES = ("*processor_config.json", "chat_template.json")
# Where multimodal checkpoints keep their language model: the prefixes that stand for those of a text model.
_LANGUAGE_MODEL_PREFIXES = (
    {"model.": "model.language_model."},
    {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."},
    {"model.": "model.text_model."},
)


def fetch_folder(name: str, *patterns: str) -> Path:
    """A local folder, or else a folder with the matching files of a hub id."""
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    if name.startswith((".", "/", "~")):
        raise FileNotFoundError("no such folder")
    return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns="*/*"))


@dataclass(frozen=True)
class StoredFile:
    """A safetensors file that is mapped only during a read, so that what was read does not stay resident."""

    path: Path

    @classmethod
    def index(cls, paths: Iterable[Path]) -> dict[str, StoredFile]:
        from safetensors import safe_open

        return {key: cls(path) for path in paths for key in safe_open(path, "pt").keys()}  # noqa: SIM118

    def get_tensor(self, key: str, rows: slice | None = None) -> Tensor:
        from safetensors import safe_open

        with safe_open(self.path, "pt") as file:
            whole = rows is None or not file.get_slice(key).get_shape()
            return file.get_tensor(key) if whole else file.get_slice(key)[rows]


def _published_files(files: ModelFiles) -> dict[str, StoredFile]:
    """For each name in the checkpoint, the safetensors file that holds it."""
    from safetensors import SafetensorError

    try:
        folder = files.fetch("model*.safetensors")
        index = folder / "model.safetensors.index.json"
        names = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        return StoredFile.index(folder / name for name in names)
    except (OSError, SafetensorError) as error:
        message = f"model.name: cannot read the safetensors weights of {files.name}: {error}"
        raise _loading_error(message, error) from error


@dataclass(frozen=True)
class _StoredWeight(StoredFile):
    """A weight that is stored under another name than it is asked for, or in a quantised form."""

    name: str
    dequantised: Callable[[], Tensor] | None = None

    def get_tensor(self, key: str, rows: slice | None = None) -> Tensor:
        if self.dequantised:
            return self.dequantised()[rows or slice(None)]
        return super().get_tensor(self.name, rows)


def _from_fp8(values: Tensor, scales: Tensor, block: Sequence[int] | None) -> Tensor:
    """`scales` has an entry for each block of the last two dimensions, or else broadcasts. Edge blocks may be cut."""
    if scales.dtype == torch.uint8:  # powers of two, by their exponents
        scales = scales.view(torch.float8_e8m0fnu)
    scales = scales.float()
    if block and scales.ndim >= 2:
        scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
        scales = scales[..., : values.shape[-2], : values.shape[-1]]
    return values.float().mul_(scales)


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """From [experts, outputs, groups, 16 bytes] and a scale for each group to [experts, inputs, outputs]."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks, scales)  # in bfloat16, which holds every such value exactly


def _dequantising(published: Mapping[str, StoredFile], settings: Mapping[str, Any]) -> dict[str, _StoredWeight]:
    """A checkpoint's weights without their scales. A quantised one is dequantised when it is read."""

    def reader(convert: Callable[..., Tensor], *names: str) -> Callable[[], Tensor]:
        return lambda: convert(*(published[name].get_tensor(name) for name in names))

    from_fp8 = functools.partial(_from_fp8, block=settings.get("weight_block_size"))
    weights = {name: _StoredWeight(file.path, name) for name, file in published.items()}
    for key, file in published.items():
        if key.endswith("_scale_inv"):
            name = key.removesuffix("_scale_inv")
            weights[name] = _StoredWeight(file.path, name, reader(from_fp8, name, key))
            del weights[key]
        elif key.endswith("_scales") and settings.get("quant_method") == "mxfp4":
            name = key.removesuffix("_scales")
            weights[name] = _StoredWeight(file.path, name, reader(_from_mxfp4, f"{name}_blocks", key))
            del weights[key], weights[f"{name}_blocks"]
        elif key.endswith("activation_scale"):
            del weights[key]
    return weights


def _language_model_prefixes(names: Collection[str]) -> dict[str, str]:
    for prefixes in _LANGUAGE_MODEL_PREFIXES:
        if any(name.startswith(prefixes["model."]) for name in names):
            return prefixes
    return {}


def _change_prefix(name: str, changes: Iterable[tuple[str, str]]) -> str:
    for old, new in changes:
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def _stored_weights(files: ModelFiles) -> dict[str, _StoredWeight]:
    """By the name that each would have in an unquantised text model's checkpoint, or in the policy's vision tower."""
    weights = _dequantising(_published_files(files), files._quantisation)
    changes = [(stored, plain) for plain, stored in _language_model_prefixes(weights).items()]
    of_tower = files._vision.tower_names(weights, _TOWER) if files._vision else {}
    return {of_tower.get(name) or _change_prefix(name, changes): weight for name, weight in weights.items()}


def _under_checkpoint_names(family: ModelFamily, lm: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A vision tower's tensors keep their names, until `_Original.complete`."""
    of_tower = {name: tensor for name, tensor in tensors.items() if name.startswith(_TOWER)}
    return family.to_checkpoint_names(lm, {name: tensors[name] for name in tensors if name not in of_tower}) | of_tower


def open_checkpoint(files: ModelFiles) -> dict[str, StoredFile]:
    """What to read each tensor from: just its file, unless it is renamed or quantised there."""
    return {
        name: weight if weight.dequantised or weight.name != name else StoredFile(weight.path)
        for name, weight in _stored_weights(files).items()
    }


def identify_model(files: ModelFiles) -> str:
    """A hash of the vocabulary and of the first row of each stored tensor. It survives moving and resharding."""
    digest = xxhash.xxh3_128(json.dumps(files.tokenizer.get_vocab(), sort_keys=True).encode())
    for key, file in sorted(_published_files(files).items()):
        first_row = file.get_tensor(key, slice(0, 1))
        digest.update(key.encode() + first_row.float().numpy().tobytes())
    return digest.hexdigest()


def _check_ties(outline: nn.Module, files: ModelFiles) -> None:
    """Only one of two tied tensors is read. If the checkpoint stores both, they must be equal."""
    stored = open_checkpoint(files)
    first_names: dict[int, str] = {}
    for name, parameter in outline.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name)
        if first == name or first not in stored or name not in stored:
            continue
        for start in range(0, len(parameter), 8192):
            rows = slice(start, start + 8192)
            one, other = stored[first].get_tensor(first, rows), stored[name].get_tensor(name, rows)
            dtype = min(one.dtype, other.dtype, key=lambda kind: kind.itemsize)
            if not torch.equal(one.to(dtype), other.to(dtype)):
                raise ConfigError(
                    f"model.name: the config of {files.name} says tie_word_embeddings, but its {name} differs from "
                    f"its {first}, and would be lost. To keep it, set tie_word_embeddings to false in config.json."
                )


def _cast_weight(value: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    """Refuses a value that would become infinite."""
    result = value.to(dtype)
    if dtype == torch.float16 and result.isinf().any() and (result.isinf() != value.isinf()).any():
        largest = value[value.isfinite()].abs().max()
        raise ConfigError(f"{name} has a value of {largest:.3g}, and float16 ends at 65,504. Use bfloat16.")
    return result


def fill_tensor(
    tensor: Tensor, name: str, model: PreTrainedModel, files: ModelFiles, stored: Mapping[str, StoredFile]
) -> None:
    """Read the tensor that `model` calls `name` from its checkpoint."""

    def read(key: str, shape: torch.Size) -> Tensor:
        if key not in stored:
            key = key.removeprefix(f"{model.base_model_prefix}.")
        value = stored[key].get_tensor(key) if key in stored else None
        if value is None or value.shape != shape:
            raise ConfigError(f"model.name: {files.name} has no tensor {key} of shape {list(shape)}")
        if value.is_floating_point() and value.itemsize == 1:
            raise ConfigError(f"model.name: {files.name} has {key} in FP8, but no {key}_scale_inv with its scales.")
        return _cast_weight(value.to(tensor.device), key, tensor.dtype)

    if name in stored:
        tensor.copy_(read(name, tensor.shape))
        return
    # transformers renames some tensors and fuses experts. Undoing that on indices shows where each stored part goes.
    # Experts are indexed by the row, as an index for each element would take four times their memory.
    by_row = tensor.ndim == 3 and tensor.numel() > BUCKET_ELEMENTS
    units = tensor.flatten(0, 1) if by_row else tensor.view(-1)
    indices = torch.arange(len(units), device=tensor.device)
    indices = indices.view(*tensor.shape[:2], 1).expand(-1, -1, 2) if by_row else indices.view(tensor.shape)
    parts = files._family.to_checkpoint_names(model, {name: indices})
    if name in parts:  # a family whose experts are published fused may also have been saved with them apart
        parts = _undo_transformers_renaming(model, {name: indices})
    for key, places in parts.items():
        if by_row:
            places = places[..., 0]
        units[places] = read(key, torch.Size([*places.shape, *units.shape[1:]]))


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        digest = xxhash.xxh3_128()
        while block := file.read(1 << 24):  # large, since a thread waits for the interpreter after each
            digest.update(block)
        return digest.hexdigest()


def replace_text(path: Path, text: str) -> None:
    """Write a file atomically, so that a crash or a full disk leaves the old text."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    flush(partial)
    partial.replace(path)


@contextmanager
def appearing_whole(folder: Path) -> Iterator[Path]:
    """A folder to write to, which takes the name only when it is complete."""
    partial = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_tensors(
    tensors: Iterable[tuple[str, Tensor]], folder: Path, stem: str, shard_bytes: int | None = None
) -> dict[str, Path]:
    """Stream tensors into safetensors files of bounded size. Returns each one's file."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    homes: dict[str, Path] = {}
    size = 0

    def file_of(item: tuple[str, Tensor]) -> Path:
        nonlocal size
        size += item[1].nbytes
        return folder / f"{stem}-{size // (shard_bytes or EXPORT_SHARD_BYTES) + 1:05}.safetensors"

    for file, items in itertools.groupby(tensors, file_of):
        shard = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in items}
        try:
            save_file(shard, file, metadata={"format": "pt"})
        except SafetensorError as error:
            raise ResourceError(f"Cannot write {file}: {error}") from error
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read it
        flush(file)
        homes |= dict.fromkeys(shard, file)
        del shard
    return homes


def _with_dtype(settings: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The content of a config.json, for the same model unquantised in `dtype`."""
    changed: dict[str, Any] = {}
    for key, value in settings.items():
        if key in ("dtype", "torch_dtype"):
            changed[key] = dtype
        elif key != "quantization_config":
            changed[key] = _with_dtype(value, dtype) if isinstance(value, dict) else value
    return changed


def save_model_files(files: ModelFiles, dtype: torch.dtype, folder: Path) -> None:
    """Write all files of a Hugging Face folder but the weights."""
    # The original's keys are kept. transformers would write newer ones, which vLLM and older releases do not know.
    settings = files._config_json | {"dtype": None}
    if files._family.is_multimodal:
        settings["tie_word_embeddings"] = files.config.tie_word_embeddings
    folder.mkdir(parents=True, exist_ok=True)
    settings = _with_dtype(settings, str(dtype).removeprefix("torch."))
    (folder / "config.json").write_text(json.dumps(settings, indent=2))
    files.tokenizer.save_pretrained(folder)
    _copy_model_files(files, folder, "generation_config.json", "*.py", *_PROCESSOR_FILES)


def _copy_model_files(files: ModelFiles, folder: Path, *patterns: str) -> None:
    for pattern in patterns:
        for extra in files.folder.glob(pattern):
            shutil.copyfile(extra, folder / extra.name)


class _Original:
    """What an export takes from the checkpoint that a run began with: its names, and the parts that are not trained."""

    def __init__(self, files: ModelFiles) -> None:
        stored = _stored_weights(files)
        self.prefixes = _language_model_prefixes([weight.name for weight in stored.values()])
        with torch.device("meta"):
            model = _bare_model(files._family.config, files.trust_remote_code)
        trained = set(model.state_dict())
        for convert in {files._family.to_checkpoint_names, _undo_transformers_renaming}:  # as in fill_tensor
            trained.update(convert(model, model.state_dict()))
        trained |= {name.removeprefix(f"{model.base_model_prefix}.") for name in trained}
        self.tower_names = {name: weight.name for name, weight in stored.items() if name.startswith(_TOWER)}
        if files._vision and files._vision.settings.train:
            trained.update(self.tower_names)
        # Such as a frozen vision tower, or a multi-token prediction head.
        self.untrained = [stored[name] for name in sorted(stored.keys() - trained)]

    def complete(self, weights: _NamedTensors, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            yield self.tower_names.get(name) or _change_prefix(name, self.prefixes.items()), tensor
        for weight in self.untrained:
            tensor = weight.get_tensor(weight.name)
            yield weight.name, tensor.to(dtype) if weight.dequantised else tensor


def export_model(weights: _NamedTensors, files: ModelFiles, dtype: torch.dtype, folder: Path) -> None:
    """Write a model in Hugging Face format."""
    with appearing_whole(folder) as partial:
        homes = write_tensors(weights, partial, "model")
        shards = set(homes.values())
        if len(shards) == 1:
            shards.pop().rename(partial / "model.safetensors")
        else:
            index = {
                "metadata": {"total_size": sum(shard.stat().st_size for shard in shards)},
                "weight_map": {key: file.name for key, file in homes.items()},
            }
            (partial / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        save_model_files(files, dtype, partial)


def _drain(*streams: _NamedTensors) -> None:
    """Gathering a policy's weights is collective, so a rank that writes nothing must go through them too."""
    for _ in itertools.chain(*streams):
        pass


def _export_weights(weights: _NamedTensors, files: ModelFiles, dtype: torch.dtype, folder: Path, writes: bool) -> str:
    """Collective. Returns what to tell the user."""
    if writes:
        export_model(files._original.complete(weights, dtype), files, dtype, folder)
    _drain(weights)
    return f"Saved the model to {folder}"


# ============================================================ LoRA
# The rest of the script calls the methods of _FullTuning, and _LoraTuning overrides them.


def is_adapter(name: str) -> bool:
    """Whether a parameter of this name belongs to a LoRA adapter."""
    return ".lora_" in name


def peft_name(name: str) -> str:
    """A parameter's name in an adapter's file."""
    return "base_model.model." + name.replace(".default.", ".")


def lora_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def lora_scales(model: nn.Module) -> dict[str, float]:
    return {name: layer.scaling["default"] for name, layer in lora_layers(model).items()}


def round_without_bias(matrix: Tensor, seed: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Stochastic rounding from float32 to bfloat16 or float16, with the same result on every device.

    Base weights are such values already, so rounding to the nearest would drop most of a small adapter's update.
    """
    dropped = 16 if dtype == torch.bfloat16 else 13  # bits. Below 6e-5 float16 drops more, and those to the nearest.
    generator = torch.Generator().manual_seed(seed)
    rows, columns = (
        torch.randint(1 << dropped, [size], generator=generator, dtype=torch.int32).to(matrix.device)
        for size in matrix.shape
    )
    noise = rows[:, None] ^ columns  # random bits for each element
    bits = noise.add_(matrix.view(torch.int32))
    return bits.bitwise_and_(-1 << dropped).view(torch.float32).to(dtype)


def _adapted_experts(model: nn.Module) -> dict[str, tuple[str, bool]]:
    """By the name of each LoRA layer on fused experts: its parameter, and whether that is [experts, in, out]."""
    return {
        name: (layer.parameter_name, getattr(layer.get_base_layer(), "is_transposed", False))
        for name, layer in lora_layers(model).items()
        if hasattr(layer, "parameter_name")
    }


def _without_lora(name: str) -> str:
    """peft moves a layer to `base_layer`, and fused experts once for each of their adapted parameters."""
    return name.replace(".base_layer", "")


def merge_adapter(
    tensors: Mapping[str, Tensor], scales: Mapping[str, float], experts: Mapping[str, tuple[str, bool]] | None = None
) -> dict[str, Tensor]:
    """The tensors of the same model without LoRA. They are new ones, as unmerging in place would leave rounding."""
    merged = {_without_lora(name): tensor for name, tensor in tensors.items() if not is_adapter(name)}
    for layer, scale in scales.items():
        parameter, is_transposed = (experts or {}).get(layer, ("weight", False))
        name = _without_lora(f"{layer}.{parameter}")
        if name not in merged:
            continue
        base = merged[name]
        down, up = (tensors[f"{layer}.lora_{side}.default.weight"].float() for side in "AB")
        if base.ndim == 2:
            total = torch.addmm(base.float(), up, down, alpha=scale)
        else:  # peft's factors are [experts x rank, in] and [out, rank x experts]
            up, down = up.unflatten(1, (-1, len(base))).permute(2, 0, 1), down.unflatten(0, (len(base), -1))
            total = torch.baddbmm(base.float(), *((down.mT, up.mT) if is_transposed else (up, down)), alpha=scale)
        if base.dtype != torch.float32:
            total = round_without_bias(total.flatten(0, -2), stable_hash(layer), base.dtype).view_as(base)
        merged[name] = total
    return merged


def write_adapter(
    weights: _NamedTensors, settings: peft.LoraConfig, tokenizer: PreTrainedTokenizerBase, folder: Path
) -> None:
    """Write an adapter as peft does, in a single file."""
    (file,) = set(write_tensors(weights, folder, "adapter", shard_bytes=1 << 60).values())
    file.rename(folder / "adapter_model.safetensors")
    settings.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _write_adapter_for(files: ModelFiles, weights: _NamedTensors, settings: peft.LoraConfig, folder: Path) -> None:
    """An adapter of a multimodal model gets the names of the whole model, and leaves its vision tower alone."""
    if files._family.is_multimodal:
        from transformers import AutoModelForImageTextToText

        with torch.device("meta"):
            whole = AutoModelForImageTextToText.from_config(copy.deepcopy(files.config))
        (embeddings, *_) = (name for name, module in whole.named_modules() if module is whole.get_input_embeddings())
        prefixes = [(peft_name("model"), peft_name(embeddings.rpartition(".")[0]))]
        renamed = {_change_prefix(name, prefixes): tensor.to("cpu", copy=True) for name, tensor in weights}
        weights, settings = renamed.items(), copy.copy(settings)
        settings.target_modules, settings.task_type = _linear_targets(renamed), None
        _copy_model_files(files, folder, *_PROCESSOR_FILES)
    write_adapter(weights, settings, files.tokenizer, folder)


def _linear_targets(adapter_names: Iterable[str]) -> set[str]:
    """The full names of the linear layers that an adapter's file adapts."""
    layers = {name.removeprefix(peft_name("")).partition(".lora_")[0] for name in adapter_names if is_adapter(name)}
    return {layer for layer in layers if not _without_lora(layer).endswith(".experts")}


class Adapter:
    """A run's LoRA settings as peft takes them, and the weights to begin from."""

    def __init__(self, config: LoraConfig, base_model: str) -> None:
        import peft

        self.source = config.adapter
        self.stored: dict[str, Tensor] = {}
        asked = config.model_dump(exclude={"lora_dropout", "adapter", "merge"}, exclude_none=True)
        settings = peft.LoraConfig(**{"target_modules": "all-linear"} | asked)
        self.settings = self.read(self.source) if self.source else settings
        for key in asked:
            found = getattr(self.settings, key)
            if found != getattr(settings, key):
                raise ConfigError(f"model.lora.{key}: {self.source} has {excerpt(found)}. Set it to null.")
        self.settings.lora_dropout = 0.0
        self.settings.init_lora_weights = True
        self.settings.task_type = "CAUSAL_LM"
        self.settings.base_model_name_or_path = base_model
        self.settings.inference_mode = False

    def read(self, source: str) -> Any:
        import peft
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            folder = fetch_folder(source, "adapter_config.json", "adapter_model.safetensors")
            self.stored = load_file(folder / "adapter_model.safetensors")
            settings = peft.PeftConfig.from_pretrained(str(folder))
        except (OSError, ValueError, TypeError, KeyError, SafetensorError) as error:
            raise _loading_error(
                f"model.lora.adapter: {source!r} is no peft adapter in safetensors, here or on the hub: {error}\n"
                f"A run has one in final/, and {_tool_command('export')} makes one of a checkpoint.",
                error,
            ) from error
        if type(settings) is not peft.LoraConfig:
            raise ConfigError(f"model.lora.adapter: {source} has a {type(settings).__name__}, and is no LoRA adapter.")
        if re.match("pissa|olora|corda|loftq|lora_ga", str(settings.init_lora_weights)):
            raise ConfigError(
                f"model.lora.adapter: {source} was begun with {settings.init_lora_weights}, which changes the base "
                "weights. Have peft convert it to plain LoRA."
            )
        if prefixes := _language_model_prefixes([name.removeprefix(peft_name("")) for name in self.stored]):
            changes = [(peft_name(prefixes["model."]), peft_name("model."))]  # it is for a whole multimodal model
            self.stored = {_change_prefix(name, changes): tensor for name, tensor in self.stored.items()}
            settings.target_modules = _linear_targets(self.stored)
        return settings

    def inject(self, model: PreTrainedModel) -> None:
        """Wrap the model's linear layers, and its experts if asked. Only the adapter is left to be trained."""
        import peft

        linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        in_layers = [name.rpartition(".")[2] for name in linear if re.search(r"\.\d+\.", name)]
        choices = ", ".join(dict.fromkeys(in_layers))
        self._settle_targets(model, linear, choices)
        may_adapt_experts = bool(self.settings.target_parameters or self.source)  # peft may add them unasked
        try:
            peft.inject_adapter_in_model(self.settings, model)
        except (ValueError, re.error) as error:
            raise ConfigError(f"model.lora: {str(error)[:300]}\nThe linear layers are {choices}.") from error
        supported, experts = set(), _adapted_experts(model)
        for name, layer in lora_layers(model).items():
            is_plain = name in linear and type(layer.base_layer) is nn.Linear and not layer.lora_variant
            is_experts = name in experts and may_adapt_experts and _without_lora(name).endswith(".experts")
            if is_experts:  # peft makes a new class in each pass, which would compile again
                layer.forward = torch.compiler.disable(layer.forward)
            if is_experts or (is_plain and layer is not model.get_output_embeddings()):
                supported |= {f"{name}.lora_A.default.weight", f"{name}.lora_B.default.weight"}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and name not in supported:
                raise ConfigError(
                    f"model.lora: would train {name}. Only plain LoRA on the linear layers {choices}, and on experts "
                    "by target_parameters, is supported: no embeddings, head, routers, biases, DoRA or modules_to_save."
                )

    def _settle_targets(self, model: PreTrainedModel, linear: list[str], choices: str) -> None:
        """Say what all-linear means for this model, and refuse a misspelling, which peft lets pass."""
        family, settings = ModelFamily.of(model.config), self.settings
        if settings.target_modules == "all-linear" and family.lora_targets:
            settings.target_modules = {name.rpartition(".")[2] for name in linear} & set(family.lora_targets)
        elif settings.target_modules == "all-linear" and family.experts_per_token:
            settings.target_modules = {name.rpartition(".")[2] for name in linear if ".self_attn." in name}
        if self.source:
            return
        if not isinstance(settings.target_modules, str):
            for target in sorted(settings.target_modules):
                if not any(f".{name}".endswith(f".{target}") for name in linear):
                    raise ConfigError(f"model.lora.target_modules: {target!r} is none of the linear layers {choices}.")
        experts = [name for name, _ in model.named_parameters() if re.search(r"\.experts\.\w+_proj$", name)]
        for target in sorted(settings.target_parameters or ()):
            if not any(f".{name}".endswith(f".{target}") for name in experts):
                known = ", ".join(dict.fromkeys(name[name.index(".experts.") + 1 :] for name in experts))
                raise ConfigError(
                    f"model.lora.target_parameters: {target!r} is none of its experts: {known or 'none'}."
                )

    def describe(self, outline: nn.Module) -> str:
        size = sum(tensor.numel() for name, tensor in outline.named_parameters() if is_adapter(name))
        start = f", begun from {self.source}" if self.source else ""
        return f"LoRA: {size:,} parameters of rank {self.settings.r} in {len(lora_layers(outline))} layers{start}"

    def check_stored(self, outline: nn.Module) -> None:
        if not self.source:
            return
        wanted = {peft_name(name): tensor.shape for name, tensor in outline.named_parameters() if is_adapter(name)}
        for key in wanted | self.stored:
            if key not in self.stored or self.stored[key].shape != wanted.get(key):
                raise ConfigError(f"model.lora.adapter: {self.source} is not for this model: they differ at {key}.")

    def initial(self, name: str, shape: torch.Size, seed: int) -> Tensor:
        """peft's initialisation, but with a seed for each tensor, so that the number of ranks does not matter."""
        if self.source:
            return self.stored[peft_name(name)]
        bound = shape[1] ** -0.5 if ".lora_A." in name else 0.0
        generator = torch.Generator().manual_seed(stable_hash(seed, name))
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)


class AdapterOff:
    """The KL reference of a LoRA policy: the same model with its adapter switched off."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.layers = list(lora_layers(policy.lm).values())

    def logprobs(self, pack: Pack) -> Scores:
        """As a separate reference would give them: without routing replay, top-p or top-k."""
        for layer in self.layers:
            layer.enable_adapters(False)
        try:
            scores = self.policy.logprobs(replace(pack, experts=None))
        finally:
            for layer in self.layers:
                layer.enable_adapters(True)
        if scores.untruncated is None:
            return scores
        return replace(scores, logprobs=scores.untruncated, untruncated=None, forced=None)


class _FullTuning:
    """Training of every weight."""

    checkpoints_hold_the_model = True
    starting_point = "model.name as it is"

    def wrap(self, model: PreTrainedModel) -> None:
        """Add what is to be trained to a model that has just been built."""

    def check(self, outline: PreTrainedModel) -> None:
        """Refuse weights to begin from that do not suit the model."""

    def describe(self, outline: PreTrainedModel) -> list[str]:
        """Lines for the console."""
        return []

    def choose_trained(self, model: PreTrainedModel, frozen: bool) -> None:
        model.requires_grad_(not frozen)

    def may_begin_bucket(self, name: str) -> bool:
        """Whether this parameter may be gathered apart from the one before it."""
        return True

    def fill(self, policy: Policy, name: str, tensor: Tensor, stored: Mapping[str, StoredFile]) -> None:
        """Give one of the policy's tensors its first value."""
        fill_tensor(tensor, name, policy.lm, policy.files, stored)

    def merged(self, model: PreTrainedModel, buckets: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        """The buckets of gathered tensors as a plain model has them."""
        yield from buckets

    def reference_within(self, policy: Policy) -> LogprobSource | None:
        """The KL reference, if the policy can serve as its own."""
        return None

    def checkpoint_facts(self, outline: PreTrainedModel) -> dict[str, Any]:
        return {}

    def save_settings(self, checkpoint_folder: Path) -> None:
        """Write what a checkpoint needs besides tensors."""

    def export(self, policy: Policy, dtype: torch.dtype, folder: Path) -> str:
        """Collective. Write the result of the run, and return what to tell the user."""
        return _export_weights(policy.weights(), policy.files, dtype, folder, policy.ranks.first)


class _LoraTuning(_FullTuning):
    """Training of an adapter. The engine gets merged weights, and so knows nothing of it."""

    checkpoints_hold_the_model = False

    def __init__(self, adapter: Adapter, exports_merged: bool) -> None:
        self.adapter = adapter
        self.exports_merged = exports_merged
        if adapter.source:
            self.starting_point = "model.name with model.lora.adapter"

    def wrap(self, model: PreTrainedModel) -> None:
        self.adapter.inject(model)

    def check(self, outline: PreTrainedModel) -> None:
        self.adapter.check_stored(outline)

    def describe(self, outline: PreTrainedModel) -> list[str]:
        return [self.adapter.describe(outline)]

    def choose_trained(self, model: PreTrainedModel, frozen: bool) -> None:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not frozen and is_adapter(name))
        # ZeRO-3 reduces a layer's gradient too early if the layer's input needs none.
        embeddings = model.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, __, output: output.requires_grad_(torch.is_grad_enabled()))

    def may_begin_bucket(self, name: str) -> bool:
        """A layer's first weight is merged with the parameters that follow it."""
        return not is_adapter(name) and (".base_layer." not in name or name.endswith((".weight", "up_proj")))

    def fill(self, policy: Policy, name: str, tensor: Tensor, stored: Mapping[str, StoredFile]) -> None:
        if is_adapter(name):
            tensor.copy_(_cast_weight(self.adapter.initial(name, tensor.shape, policy.seed), name, tensor.dtype))
        else:
            super().fill(policy, _without_lora(name), tensor, stored)

    def merged(self, model: PreTrainedModel, buckets: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        scales, experts = lora_scales(model), _adapted_experts(model)
        for bucket in buckets:
            yield merge_adapter(bucket, scales, experts)

    def reference_within(self, policy: Policy) -> LogprobSource:
        return AdapterOff(policy)

    def checkpoint_facts(self, outline: PreTrainedModel) -> dict[str, Any]:
        return {"lora_scales": lora_scales(outline), "lora_experts": _adapted_experts(outline)}

    def save_settings(self, checkpoint_folder: Path) -> None:
        self.adapter.settings.save_pretrained(checkpoint_folder / "adapter")

    def export(self, policy: Policy, dtype: torch.dtype, folder: Path) -> str:
        return _export_adapter(policy, self.adapter.settings, dtype if self.exports_merged else None, folder)


def _adapter_weights(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """Collective. The adapter's whole tensors, under peft's names."""
    for bucket in policy.buckets():
        for name, tensor in bucket.items():
            if is_adapter(name):
                yield peft_name(name), tensor


def _export_adapter(policy: Policy, settings: peft.LoraConfig, merged_dtype: torch.dtype | None, folder: Path) -> str:
    """Collective. Returns what to tell the user."""
    adapter = _adapter_weights(policy)
    merged = policy.weights() if merged_dtype else iter(())
    if policy.ranks.first:
        with appearing_whole(folder) as partial:
            _write_adapter_for(policy.files, adapter, settings, partial)
            if merged_dtype:
                _export_weights(merged, policy.files, merged_dtype, partial / "merged", writes=True)
    _drain(adapter, merged)
    if merged_dtype:
        return f"Saved the adapter to {folder}, and the model to merged/ in it"
    return f"Saved the adapter to {folder}"


def _check_same_lora(checkpoint: Checkpoint, scales: dict[str, float], shapes: dict[str, list[int]]) -> None:
    """A resumed run must have the checkpoint's adapter, or none if that had none."""
    if checkpoint.facts.get("lora_scales", {}) != scales or (scales and shapes != checkpoint.facts["shapes"]):
        before = json.dumps(checkpoint.settings["model"].get("lora"))
        now = "this config has other layers, ranks or scales" if scales else "this config has no LoRA"
        raise ConfigError(
            f"model.lora: {checkpoint.folder} was trained with {before}, and {now}. Nothing was changed. Use those "
            "settings and that model, as in the run's config.yaml, or begin anew in another output_dir from what "
            f"{_tool_command('export')} makes of it."
        )


def _check_adapter_is_kept(config: ModelConfig, run_folder: Path) -> None:
    adapter = config.lora and config.lora.adapter
    if adapter and Path(adapter).resolve() == (run_folder / "final").resolve():
        raise ConfigError(
            f"model.lora.adapter: {adapter} is this run's own result, which it would replace. To go on with the run, "
            "leave that setting out. To begin from the adapter, choose another output_dir."
        )


# ============================================================ Samples


@dataclass
class Prompt:
    """A usable row of the data."""

    source: str  # its file or data set
    row: int  # from 1
    content: str | list[Message]  # as rewards see it
    text: str  # as the model sees it
    token_ids: np.ndarray
    columns: dict[str, Any]
    origin: str = field(default="", kw_only=True)  # its source in the config: train, train NAME or validation NAME
    tool_schemas: Sequence[dict[str, Any]] = field(default=(), kw_only=True)  # from environment.tool_schemas
    images: tuple[Image, ...] = field(default=(), kw_only=True)  # each stands in `content` as U+FFFC

    @property
    def source_name(self) -> str:
        """Its source's name under data.train or data.validation. Empty for a single training source without one."""
        return self.origin.partition(" ")[2]

    @property
    def place(self) -> str:
        return f"{self.source}, row {self.row}"


@dataclass(frozen=True)
class Dialogue:
    """The messages and events of an episode with tools or an environment. Its tokens are the sample's."""

    messages: tuple[Message, ...] = ()  # after the prompt
    events: tuple[str, ...] = ()  # of DIALOGUE_EVENTS
    turn_start: int = 0  # where in the completion the model's latest turn begins
    reward: float | None = None  # with which the environment ended
    error: str = ""  # with which the environment failed
    answered: bool = False  # whether the environment's `step` or `call_tool` has returned at least once
    turn_rewards: tuple[float, ...] = ()  # that came with observations. `reward` includes them.
    is_agents: bool = False  # the sequence's prompt is then a request, and not the row's
    overruled: tuple[str, ...] = ()  # the sampling settings that an agent asked for in vain

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)


@dataclass
class _Outcome:
    """What the rewards made of an episode."""

    rewards: dict[str, float | None] = field(default_factory=dict)  # by the reward's title
    failures: dict[str, str] = field(default_factory=dict)
    logged_metrics: list[tuple[str, float]] = field(default_factory=list)
    logged_columns: dict[str, Any] = field(default_factory=dict)
    reward: float | None = None  # the weighted sum. None keeps the episode out of the baseline and the loss.
    advantage: float = 0.0
    dropped: bool = False  # with its group, by dynamic sampling
    has_no_rewards: bool = False  # it learns from the teacher alone, and its reward of 0 counts in no statistic


_TEACHER_STREAM = "teacher_logprobs"  # with distillation
# The streams that the trainer itself writes. Any other reaches the loss as it is, and is saved with carry-over.
_BUILT_IN_STREAMS = (
    "loss_mask",  # true where the policy sampled the token, and false in the prompt and in observations
    "logprobs",  # the engine's, with which the token was sampled
    "versions",  # of the weights that sampled it: the number of updates that they had had
    "routes",  # with routing replay: [tokens, layers, choices], the experts of the pass that predicted the token
    "stale_cache",  # with carry-over: true where the token may have been sampled on the KV cache of older weights
)


@dataclass
class Sample:
    """One sequence, prompt included: the record that flows from the engine to the loss.

    An episode is usually one sample. If it is several, they follow each other with the same `group` and `index`.
    The first has the rewards, all get its advantage, and the episode counts once in its group.
    """

    prompt: Prompt
    group: int  # the draw number: how many prompts the run had taken from the data before this one
    index: int  # of the episode within its group
    token_ids: np.ndarray
    streams: dict[str, np.ndarray] = field(kw_only=True)  # by name, arrays with an entry for each token
    part: int = field(default=0, kw_only=True)  # of this sequence within its episode
    outcome: _Outcome = field(default_factory=_Outcome, kw_only=True)
    images: tuple[Image, ...] = field(default=(), kw_only=True)  # the prompt's, and then those of observations
    engine: int = 0  # that sampled it
    completion: str = ""
    finish_reason: str = ""  # empty until it is finished
    # These three are for tools and environments.
    dialogue: Dialogue | None = None  # from the first reply on
    awaits_reply: bool = False
    episode: Episode | None = None  # the live environment, on its engine's first rank and until the end

    @classmethod
    def start(cls, prompt: Prompt, group: int, index: int) -> Sample:
        dtypes = {"loss_mask": bool, "logprobs": np.float32, "versions": np.int32}
        streams = {name: np.zeros(len(prompt.token_ids), dtype) for name, dtype in dtypes.items()}
        return cls(prompt, group, index, prompt.token_ids, streams=streams, images=prompt.images)

    def extend(self, token_ids: Sequence[int], logprobs: Sequence[float], version: int, chosen: bool = True) -> None:
        """Append tokens. `chosen` is their loss mask. Routes repeat their last entry, and other streams get zeros."""
        count = len(token_ids)
        self.token_ids = np.append(self.token_ids, np.array(token_ids, np.int32))
        given = {"loss_mask": chosen, "logprobs": logprobs, "versions": version}
        for name, values in self.streams.items():
            added = np.empty((count, *values.shape[1:]), values.dtype)
            added[:] = values[-1] if name == "routes" else given.get(name, 0)
            self.streams[name] = np.concatenate([values, added])

    def _copy(self, **streams: np.ndarray) -> Sample:
        """A copy that can be extended and scored on its own, with some streams replaced."""
        outcome = _Outcome(*map(copy.copy, vars(self.outcome).values()))
        return replace(self, streams=self.streams | streams, outcome=outcome)

    def _prefix(self, length: int) -> Sample:
        """A copy with only the first tokens."""
        sample = self._copy(**{name: values[:length] for name, values in self.streams.items()})
        sample.token_ids = self.token_ids[:length]
        return sample

    def owed_to(self, version: int) -> np.ndarray:
        """The tokens that the mismatch check can compare: sampled by this version, on a KV cache that it computed."""
        is_current = self.loss_mask & (self.versions == version)
        if "stale_cache" in self.streams:
            is_current &= ~self.streams["stale_cache"]
        return is_current

    def drawn_by(self, version: int) -> Sample:
        """A copy whose loss mask is `owed_to(version)`. It can be sent to other ranks."""
        sample = self._copy(loss_mask=self.owed_to(version))
        sample.episode = None
        return sample

    @property
    def loss_mask(self) -> np.ndarray:
        return self.streams["loss_mask"]

    @property
    def logprobs(self) -> np.ndarray:
        return self.streams["logprobs"]

    @property
    def versions(self) -> np.ndarray:
        return self.streams["versions"]

    @property
    def completion_ids(self) -> list[int]:
        return self.token_ids[len(self.prompt.token_ids) :].tolist()

    @property
    def turn_ids(self) -> list[int]:
        """The tokens of the model's latest turn."""
        start = self.dialogue.turn_start if self.dialogue else 0
        return self.completion_ids[start:]

    @property
    def completion_length(self) -> int:
        """The number of tokens after the prompt, observations included."""
        return len(self.token_ids) - len(self.prompt.token_ids)

    @property
    def length(self) -> int:
        """The number of tokens in the loss mask."""
        return int(self.loss_mask.sum())

    @property
    def place(self) -> str:
        return f"{self.prompt.place}, sample {self.index}, completion {excerpt(self.completion)}"

    # The loop asks these in place of the arrays, since a `_SampleSummary` can answer them too.

    @property
    def _prompt_length(self) -> int:
        return len(self.prompt.token_ids)

    @property
    def _size(self) -> int:
        return self._prompt_length + self.completion_length

    @property
    def _logprob_sum(self) -> float:
        return float(self.logprobs.sum())

    @property
    def _tokens_by_version(self) -> dict[int, int]:
        versions, counts = np.unique(self.versions[self.loss_mask], return_counts=True)
        return dict(zip(versions.tolist(), counts.tolist(), strict=True))

    def _holders(self, ranks: Ranks) -> Sequence[int]:
        """The ranks that have its tokens, as `_held`."""
        return range(ranks.size)

    @property
    def _held(self) -> Sample:
        return self


def start_group(prompt: Prompt, number: int, size: int) -> list[Sample]:
    return [Sample.start(prompt, number, index) for index in range(size)]


def by_group(samples: Iterable[Sample]) -> list[list[Sample]]:
    ordered = sorted(samples, key=lambda sample: (sample.group, sample.index, sample.part))
    return [list(group) for _, group in itertools.groupby(ordered, lambda sample: sample.group)]


def _grouped(samples: Iterable[Sample], key: Callable[[Sample], T]) -> dict[T, list[Sample]]:
    groups: dict[T, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(key(sample), []).append(sample)
    return groups


def _by_episode(samples: Iterable[Sample]) -> list[list[Sample]]:
    episodes: list[list[Sample]] = []
    for sample in samples:
        if sample.part == 0:
            episodes.append([])
        episodes[-1].append(sample)
    return episodes


def _first_parts(samples: Iterable[Sample]) -> list[Sample]:
    """The sample that stands for each episode where it is scored."""
    return [sample for sample in samples if sample.part == 0]


def _outcomes(samples: Iterable[Sample]) -> list[_Outcome]:
    """One for each episode."""
    return [sample.outcome for sample in _first_parts(samples)]


# ============================================================ Sample exchange
# A scored sample stays on its engine's first rank. All ranks get its summary, from which they work out advantages,
# packs and metrics alike. Its tokens then go only to the ranks whose pack it is in. On one rank, and for programs that
# need them, the lists hold whole samples instead, and nothing has to be fetched.

_EXCHANGED_TOKENS = 1 << 16  # for each rank at a time, which bounds the copies on the way


class _SampleSummary(Sample):
    """A sample's lengths and rewards. It has no tokens, no streams and no text."""

    length = completion_length = _prompt_length = 0
    _logprob_sum = 0.0
    _tokens_by_version: dict[int, int] = {}
    place = ""  # only of one that has failed
    _held: Any = None  # on its holder

    def __init__(self, sample: Sample, prompt: Prompt, outcome: _Outcome, holder: int) -> None:
        """`prompt` and `outcome` are lean copies, which several summaries may share."""
        self.prompt, self.outcome, self.holder = prompt, outcome, holder
        for name in ("group", "index", "part", "engine", "finish_reason", "length", "completion_length"):
            setattr(self, name, getattr(sample, name))
        self._prompt_length, self._logprob_sum = sample._prompt_length, sample._logprob_sum
        self._tokens_by_version = sample._tokens_by_version
        self.checkable = {version: int(sample.owed_to(version).sum()) for version in self._tokens_by_version}
        routes = sample.streams.get("routes", sample.prompt.token_ids)[: self._prompt_length]
        self.prompt_key = stable_hash(*map(_array_hash, (sample.prompt.token_ids, routes)), sample.prompt.images)
        if sample.dialogue:
            self.dialogue = replace(sample.dialogue, messages=({"role": "assistant"},) * sample.dialogue.turns)
        if outcome.failures or (sample.dialogue and sample.dialogue.error):
            self.place = sample.place

    def __repr__(self) -> str:
        return f"<summary of sample {self.group}.{self.index}, held by rank {self.holder}>"

    def drawn_by(self, version: int) -> Sample:
        summary = object.__new__(_SampleSummary)
        vars(summary).update(vars(self), length=self.checkable.get(version, 0))
        return summary

    def _holders(self, ranks: Ranks) -> Sequence[int]:
        return [self.holder]

    def whole(self) -> Sample:
        """On its holder: the sample, with the advantage and all else that the summary's outcome has gained."""
        return replace(self._held, outcome=replace(self.outcome, logged_columns=self._held.outcome.logged_columns))


def _array_hash(values: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(values.astype(np.int32).tobytes())


def _share_summaries(own: Sequence[Sample], ranks: Ranks) -> list[Sample]:
    """Collective. The summaries of all ranks' samples, in the order of the ranks."""
    no_tokens = np.zeros(0, np.int32)
    prompts = {
        id(s.prompt): Prompt(s.prompt.source, s.prompt.row, "", "", no_tokens, {}, origin=s.prompt.origin) for s in own
    }
    outcomes = {id(sample.outcome): replace(sample.outcome, logged_columns={}) for sample in own}
    shares = ranks.gather([_SampleSummary(s, prompts[id(s.prompt)], outcomes[id(s.outcome)], ranks.rank) for s in own])
    for summary, sample in zip(shares[ranks.rank], own, strict=True):
        summary._held = sample
    return list(itertools.chain(*shares))


def _are_summaries(samples: Iterable[Sample]) -> bool:
    return any(isinstance(sample, _SampleSummary) for sample in samples)


def _fetch_samples(wanted: Sequence[Sequence[Any]], ranks: Ranks, with_routes: bool = True) -> list[Sample]:
    """Collective. `wanted` lists samples or summaries for each rank from the first on. Returns this rank's, whole."""
    own = wanted[ranks.rank] if ranks.rank < len(wanted) else ()
    if not _are_summaries(itertools.chain(*wanted)):
        return list(own)
    rounds: dict[int, list[list[tuple[int, Sample]]]] = defaultdict(lambda: [[] for _ in range(ranks.size)])
    for rank, summaries in enumerate(wanted):
        tokens = 0
        for place, summary in enumerate(summaries):
            outgoing = rounds[tokens // _EXCHANGED_TOKENS]  # every rank takes part in every round
            tokens += summary._size
            if summary.holder == ranks.rank:
                sample = summary.whole()
                sample.streams = {name: it for name, it in sample.streams.items() if with_routes or name != "routes"}
                outgoing[rank].append((place, sample))
    arrived: dict[int, Sample] = {}
    for number in sorted(rounds):
        ranks.advance()
        arrived.update(ranks._exchange(rounds[number]))
    return [arrived[place] for place in range(len(own))]


# ============================================================ Images
# A sample carries small records of its images, and placeholder tokens for them. Each rank has one copy of the vision
# tower, whose features go to both vLLM and the trainer. A tower that is trained is also a part of the policy, and each
# sync updates that copy. configs/vision/ does the work, and `ModelFiles._vision` is None in a run without images.


def _vision_folder() -> Path | None:
    """The script may have been copied alone, or with only configs/models/."""
    folder = _shipped_files() / "configs" / "vision"
    return folder if folder.is_dir() else None


@functools.cache
def _vision_module(name: str) -> Any:
    """By its plain name, under which its records are sent to other ranks."""
    if not (folder := _vision_folder()):
        raise ConfigError("model.vision: needs configs/vision/ beside the script, or the installed package.")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    return importlib.import_module(f"vision_{name}")


def _may_see_images(files: ModelFiles) -> bool:
    return files._family.is_multimodal and bool(_vision_folder())


def _open_vision(files: ModelFiles, settings: _VisionConfig) -> None:
    """From now on the model's prompts may have images, and all go through its processor's chat template."""
    try:
        vision = _vision_module("processor").Vision(files.folder, files.config, settings, files.trust_remote_code)
        files._vision, files._family = vision, vision.adapt(files._family)
        files.tokenizer.chat_template = vision.processor.chat_template or files.tokenizer.chat_template
        files.hidden_ids.update(vision.placeholder_ids)
        vision.check_tokens(files.tokenizer)
    except RunError:
        raise
    except Exception as error:  # transformers may raise anything at a processor's files
        raise ConfigError(
            f"model.vision: {files.name} cannot be shown images: {error}. To train on text alone, set "
            "model.vision=false."
        ) from error


def _load_image_encoder(files: ModelFiles, dtype: torch.dtype, ranks: Ranks) -> None:
    """Collective. Only the first rank reads."""
    if not files._vision or hasattr(files._vision, "encoder"):
        return
    module = _vision_module("encoder")
    with ranks.device:
        tower = module.Tower(files._vision, dtype)
    stored = open_checkpoint(files) if ranks.first else {}
    for name, tensor in tower.tensors(_TOWER).items():
        if ranks.first:
            fill_tensor(tensor, name, tower.model, files, stored)
        dist.broadcast(tensor, 0)
    files._vision.encoder = module.Encoder(files._vision, tower)


def _image_column(sample: Sample) -> list[Any]:
    """A deep copy of this has PIL images."""
    return [_vision_module("images").InColumn(image) for image in sample.images]


# ============================================================ Data

THINK_TAG = re.compile(r"(?i)[<\[]/?think[>\]]")
CSV_SEPARATORS = ",;\t|"
CSV_HEADER_LINES = 20  # searched for the header, which a title may precede
_FILE_KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_MODEL_FILE_PATTERNS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")  # all but the weights
_NOT_UTF8 = "it is not UTF-8 text; save the file as UTF-8"
_UNDECODED = re.compile("[\udc80-\udcff]")  # how a byte that is not UTF-8 is read
_MAX_PROMPT_CHARACTERS = 10_000_000
_PIECE_CHARACTERS = 100_000  # tokenised at once, since a tokenizer needs hundreds of bytes for each
_LARGE_SOURCE_ROWS = 20_000  # a source with more is read in parallel, and kept on disk
MATH_WORKERS = min(8, os.cpu_count() or 1)  # answers checked at once on each rank


class InvalidRow(ValueError):
    """The message completes the sentence "FILE, row N: ..."."""


# ---- The model's config, its tokenizer and its chat template


def _load_tokenizer(folder: Path, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    # The tokenizer class for Mistral's own format takes no chat template.
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, mistral_format=False)
    processors_template = folder / "chat_template.json"  # where some multimodal models have their only one
    if not tokenizer.chat_template and processors_template.exists():
        tokenizer.chat_template = json.loads(processors_template.read_bytes())["chat_template"]
    return tokenizer


def _check_fp8_scales(files: ModelFiles) -> None:
    """Loading checks each tensor. A sharded checkpoint's index tells before any is downloaded."""
    index = files.folder / "model.safetensors.index.json"
    if files._quantisation.get("quant_method") == "fp8" and index.exists() and b"_scale_inv" not in index.read_bytes():
        raise ConfigError(f"model.name: {files.name} is not supported, since its FP8 weights have no weight_scale_inv.")


def _take_quantisation(model_config: PreTrainedConfig, name: str) -> dict[str, Any]:
    """Remove and return the quantization_config, since the weights are dequantised as they load."""
    settings: dict[str, Any] = {}
    for part in (model_config, model_config.get_text_config()):
        settings |= vars(part).pop("quantization_config", None) or {}
    if settings and settings.get("quant_method") not in ("fp8", "mxfp4"):
        raise ConfigError(
            f"model.name: the quantization_config of {name} is not supported: {excerpt(settings, 120)}. Only a "
            "quant_method of fp8 or mxfp4 is dequantised as it loads. Use the model's unquantised checkpoint."
        )
    return settings


def _settle_tying(multimodal: PreTrainedConfig, written: Mapping[str, Any]) -> None:
    """Give both levels of the config the same tie_word_embeddings. The outer one's default is wrong for Mistral 3."""
    text = multimodal.get_text_config()
    default = getattr(text, "tie_word_embeddings", getattr(multimodal, "tie_word_embeddings", False))
    multimodal.tie_word_embeddings = text.tie_word_embeddings = written.get("tie_word_embeddings", default)


def _refusals(file_name: str) -> dict[str, str]:
    """A table of configs/models/, with a reason for each model_type."""
    table = _shipped_files() / "configs" / "models" / file_name
    return yaml.safe_load(table.read_bytes()) if table.exists() else {}  # the script may have been copied alone


def _check_language_model(model_config: PreTrainedConfig, config: ModelConfig) -> None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    text = model_config.get_text_config()
    reasons = _refusals("refused.yaml")
    if reason := reasons.get(model_config.model_type) or reasons.get(text.model_type):
        raise ConfigError(f"model.name: {config.name} is not supported, since {reason}")
    for architecture in as_list(model_config.architectures):
        if re.search("Classification|QuestionAnswering|Reward", architecture):
            raise ConfigError(f"model.name: {config.name} is a {excerpt(architecture, 80)}, which generates no text.")
    has_own_code = config.trust_remote_code and "AutoModelForCausalLM" in getattr(model_config, "auto_map", {})
    is_known = type(text) in MODEL_FOR_CAUSAL_LM_MAPPING or (has_own_code and text is model_config)
    is_known = is_known or bool(ModelFamily.of(model_config).model_class)
    if not is_known or getattr(text, "vision_config", None) or getattr(model_config, "is_encoder_decoder", False):
        raise ConfigError(
            f"model.name: {config.name} is not supported, since transformers cannot build its language model alone, "
            "as a causal one. docs/models.md lists the families that train."
        )


class ModelFiles:
    """A model's folder, config and tokenizer: all that can be known without its weights."""

    _vision: Vision | None = None
    _expects_no_images = False  # model.vision=auto has found none in the first rows

    def __init__(self, config: ModelConfig) -> None:
        from transformers import AutoConfig

        self.name = config.name
        self.trust_remote_code = config.trust_remote_code
        try:
            self.folder = self.fetch(*_MODEL_FILE_PATTERNS)
            if (self.folder / "adapter_config.json").exists() and not (self.folder / "config.json").exists():
                raise ValueError("it holds an adapter. Give it as model.lora.adapter, and its base model here.")
            self.config = AutoConfig.from_pretrained(self.folder, trust_remote_code=config.trust_remote_code)
            self._config_json = json.loads((self.folder / "config.json").read_bytes())
            self.tokenizer = _load_tokenizer(self.folder, config.trust_remote_code)
        except Exception as error:  # a config's class may raise anything at its values
            message = f"model.name: {config.name!r} is no model folder or reachable hub id: {error}"
            raise _loading_error(message, error) from error
        self._quantisation = _take_quantisation(self.config, config.name)
        self._family = ModelFamily.of(self.config)
        if self._family.is_multimodal:
            _settle_tying(self.config, self._config_json)
        _check_language_model(self.config, config)
        _check_fp8_scales(self)
        if (self._family.is_multimodal or self._quantisation) and not (_shipped_files() / "configs/models").is_dir():
            raise ConfigError(
                f"model.name: {config.name} is multimodal or quantised, which is not supported by the script alone. "
                "Copy configs/models/ beside it, or install the package."
            )
        self.context = self._family.context or 1 << 20
        self._embeddings = self._family.vocabulary or len(self.tokenizer)
        self.stop_ids = self._read_stop_ids()
        self.hidden_ids = set(self.stop_ids)  # the tokens that `decode` leaves out
        for number, token in self.tokenizer.added_tokens_decoder.items():
            if token.special and not THINK_TAG.match(token.content):
                self.hidden_ids.add(number)
        self.adds_bos = self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id]
        self.tool_schemas: list[dict[str, Any]] = []  # that every prompt shows
        self.adapter: Adapter | None = None
        self._tuning = _FullTuning()
        if config.lora:
            self.adapter = Adapter(config.lora, config.name)
            self._tuning = _LoraTuning(self.adapter, config.lora.merge)
        if config.vision.enabled is True or config.vision.train:
            _open_vision(self, config.vision)

    def fetch(self, *patterns: str) -> Path:
        return fetch_folder(self.name, *patterns)

    def _with_tools(self, schemas: Sequence[dict[str, Any]]) -> ModelFiles:
        """The same model, whose prompts also show these tools."""
        files = copy.copy(self)
        files.tool_schemas = [*self.tool_schemas, *schemas]
        return files

    @functools.cached_property
    def _original(self) -> _Original:
        """The one thing here that needs the weights."""
        return _Original(self)

    def _read_stop_ids(self) -> list[int]:
        """The tokenizer, the config and the generation config may each name one EOS token or several."""
        from transformers import GenerationConfig as CheckpointGenerationConfig

        ends = [getattr(source, "eos_token_id", None) for source in (self.tokenizer, self.config, self._family.config)]
        if (self.folder / "generation_config.json").exists():
            ends.append(CheckpointGenerationConfig.from_pretrained(self.folder).eos_token_id)
        return sorted({int(token) for end in ends if end is not None for token in np.ravel(end)})

    def _prompt_text(self, content: str | list[Message], system: str | None, data: DataConfig) -> str:
        """The prompt as the model sees it, with one BOS if the model uses it."""
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        if self.uses_template(data):
            if data._continues and messages[-1]["role"] == "assistant":
                return self.apply_template(messages, data, add_generation_prompt=False, continue_final_message=True)
            return self.apply_template(messages, data)
        if any(message.get("tool_calls") for message in messages):
            raise InvalidRow("the chat has tool calls, which need a chat template")
        bos = self.tokenizer.bos_token if self.adds_bos else ""
        return bos + "\n\n".join(message["content"].removeprefix(bos) for message in messages)

    def _template_marks(self, data: DataConfig) -> re.Pattern[str]:
        """A pattern that finds text which has been through this chat template, or through one of the usual kind."""
        if not self.uses_template(data):
            return re.compile("(?!)")  # which never matches
        before = after = ""  # what the template puts around a user's message
        with suppress(Exception):  # a template may need more than one turn
            before, _, after = self.apply_template([{"role": "user", "content": "\0"}], data).partition("\0")
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values()]
        controls = [text for text in added if text.strip() and text in before + after and not THINK_TAG.match(text)]
        usual = r"<[|｜]\w[\w▁]*[|｜]>|(<s>\s*)?\[INST\]|(<bos>)?<start_of_turn>"
        openings = [usual, *(re.escape(text) for text in [self.tokenizer.bos_token, *controls] if text)]
        marks = [rf"\A\s*({'|'.join(openings)})"]
        ending = after.strip()
        if len(ending) > 3:
            is_unmistakable = any(text in ending for text in controls)  # "Assistant:" counts only at the very end
            marks.append(re.escape(ending) if is_unmistakable else rf"{re.escape(ending)}\s*\Z")
        return re.compile("|".join(marks))

    def _encode_prompt(self, text: str, longest: int, images: Sequence[Image] = ()) -> list[int] | None:
        """The token ids, or None if there are more than `longest`."""
        if len(text) > _PIECE_CHARACTERS:
            estimate = 0
            for start in range(0, len(text), _PIECE_CHARACTERS):
                estimate += len(self.encode(text[start : start + _PIECE_CHARACTERS]))
                if estimate > 2 * longest:
                    return None
        token_ids = self._encode_with(images, text)
        if not token_ids:
            raise InvalidRow("the prompt has no tokens")
        highest = max(token_ids)
        if highest >= self._embeddings:
            raise InvalidRow(
                f"the token {excerpt(self.tokenizer.convert_ids_to_tokens(highest))} has the id {highest}, and the "
                f"model has embeddings only for ids below {self._embeddings}"
            )
        return token_ids if len(token_ids) <= longest else None

    def uses_template(self, data: DataConfig) -> bool:
        template = data.chat_template_kwargs.get("chat_template") or self.tokenizer.chat_template
        return data.use_chat_template and bool(template)

    def apply_template(self, messages: Sequence[Message], data: DataConfig, **changes: Any) -> str:
        options = {"add_generation_prompt": True, "tools": self.tool_schemas or None} | data.chat_template_kwargs
        options.pop("continue_final_message", None)  # which depends on the chat
        if self._vision or self._template_needs_blocks:
            messages = _vision_module("chats").for_template(messages)
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options | changes)

    @functools.cached_property
    def _template_needs_blocks(self) -> bool:
        """Some multimodal models' templates lose a message whose content is plain text."""
        if _may_see_images(self):
            with suppress(Exception):  # there may be no template, or one that needs more
                return "4711" not in self.tokenizer.apply_chat_template(
                    [{"role": "user", "content": "4711"}], tokenize=False
                )
        return False

    def _encode_with(self, images: Sequence[Image], text: str) -> list[int]:
        """For a chat template's text, in which each of these images has one placeholder."""
        return self._vision.encode(text, images, self.encode) if self._vision else self.encode(text)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text without special tokens, except the think tags that rewards look for."""
        visible = [token for token in token_ids if token not in self.hidden_ids]
        return self.tokenizer.decode(visible, clean_up_tokenization_spaces=False)

    def _decode_turn(self, token_ids: Sequence[int], special_tokens: bool = False) -> str:
        """A turn of the model, as rewards get it or, with the special tokens, as a tool call parser does."""
        decode: _Decode = self.decode
        if special_tokens:
            decode = functools.partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        turn_text = self._family.turn_text
        return turn_text(self.tokenizer, token_ids, decode) if turn_text else decode(token_ids)


# ---- Reading files

_Row = dict[str, Any]
_Record = list[str] | InvalidRow  # the cells of one CSV or TSV row
_PlacedRow = tuple[str, int, Any]  # the file, the row's number in it, and the row as it was read
_NUMERIC_CELL = re.compile(r"[-+]?(((0|[1-9]\d{0,99})(\.\d*)?|\.\d+)(e[-+]?\d{1,2})?|inf)")  # 7 or 1e-3, but not 007
_DECIMAL_COMMA = re.compile(r"\s*-?\d[\d.\s]*,\d+\s*")  # 1.234,5


def same_name(one: object, other: object) -> bool:
    return str(one).strip().casefold() == str(other).strip().casefold()


def lookup(row: Any, key: str) -> Any:
    """Return a column of the row by its name or dotted path, in any letter case."""
    if not isinstance(row, Mapping):
        raise KeyError(key)
    names = [key] if key in row else [name for name in row if same_name(name, key)]
    if len(names) > 1:
        raise InvalidRow(f"the columns {names} could both be {key!r}")
    if names:
        return row[names[0]]
    outer, dot, inner = key.partition(".")
    if not dot:
        raise KeyError(key)
    return lookup(lookup(row, outer), inner)


class Row(dict[str, Any]):
    """A data row as an environment gets it. As in the data's settings, a key finds its column in any letter case."""

    def __missing__(self, key: str) -> Any:
        for name in self:
            if same_name(name, key):
                return self[name]
        raise KeyError(f"{key} is none of the columns {', '.join(map(str, self))}")

    def __contains__(self, key: object) -> bool:
        return any(same_name(name, key) for name in self)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _file_kind(path: Path) -> str:
    """Return the suffix that tells the format: .jsonl for both a.jsonl and a.jsonl.gz."""
    return (path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path).suffix.lower()


def _read_lines(path: Path, start: int = 0) -> Iterator[str]:
    """Yield the lines of a file that may be compressed, from the one at index `start`. Each ends with a line break.

    A byte that is not UTF-8 is kept, so that only its own row is invalid.
    """
    open_file = _DECOMPRESSORS.get(path.suffix.lower(), open)
    with open_file(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        if "\0" in file.read(8):  # UTF-16
            raise ValueError(_NOT_UTF8)
        file.seek(0)
        for line in itertools.islice(file, start, None):
            yield line if line.endswith("\n") else line + "\n"


def _explain_json(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return excerpt(error)
    message = error.msg.removesuffix(" at")
    return f"{message}, so write each backslash twice" if "escape" in message else message


def _parse_json_line(line: str) -> Any:
    if _UNDECODED.search(line):
        return InvalidRow(_NOT_UTF8)
    try:
        return json.loads(line) if line.strip() else {}
    except (ValueError, RecursionError) as error:
        column = getattr(error, "colno", 1)
        return InvalidRow(f"not valid JSON at column {column} ({_explain_json(error)}): {excerpt(line, 80)}")


def _has_a_row_in_each_line(path: Path) -> bool:
    first_two = list(itertools.islice(filter(str.strip, _read_lines(path)), 2))
    return len(first_two) == 2 and isinstance(_parse_json_line(first_two[0]), dict)


def read_json_rows(path: Path) -> Iterator[Any]:
    """Yield the rows of a JSON or JSONL file. `datasets` is not used: it turns "007" into 7 and dates into times."""
    if _has_a_row_in_each_line(path):
        yield from (_parse_json_line(line[:-1]) for line in _read_lines(path))
        return
    text = "".join(_read_lines(path))
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith("[") and _file_kind(path) == ".json":
            raise ValueError(f"not valid JSON at line {getattr(error, 'lineno', 1)}: {_explain_json(error)}") from error
        is_indented = re.match(r"\s*\{\n\s", text)  # one object after another, as jq prints them
        lines = re.split(r"(?<=\n\})\n", text) if is_indented else text.split("\n")
        yield from map(_parse_json_line, lines)
        return
    has_bad_bytes = _UNDECODED.search(text)
    rows = whole if isinstance(whole, list) else [whole]
    for row in rows:
        is_bad = has_bad_bytes and _UNDECODED.search(json.dumps(row, ensure_ascii=False))
        yield InvalidRow(_NOT_UTF8) if is_bad else row


def _find_header(lines: Sequence[str], prompt_key: str | None) -> tuple[int, str, list[str]]:
    """Return the index, separator and names of the first line that names the prompt column, or else the widest."""
    splits = []
    for at, line in enumerate(lines[:CSV_HEADER_LINES]):
        for separator in CSV_SEPARATORS:
            names = next(csv.reader([line[:10_000]], delimiter=separator), [])
            splits.append((at, separator, names))
    headers = [split for split in splits if any(same_name(name, prompt_key) for name in split[2])]
    if headers:
        return min(headers, key=lambda split: (split[0], -len(split[2])))
    return max(splits, key=lambda split: len(split[2]))


def _read_header(lines: Sequence[str], prompt_key: str | None) -> tuple[int, str, list[str]]:
    """Return the index of the header's last line, the separator, and the checked column names."""
    at, separator, names = _find_header(lines, prompt_key)
    with suppress(csv.Error):  # a name may have a line break
        header = csv.reader(itertools.islice(lines, at, CSV_HEADER_LINES), delimiter=separator, strict=True)
        names = next(header)
        at += header.line_num - 1
    if any(map(_UNDECODED.search, names)):
        raise ValueError(_NOT_UTF8)
    names = [name.strip() or f"Unnamed: {number}" for number, name in enumerate(names)]
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} columns are called {name!r}")
    return at, separator, names


def _quoted_records(path: Path, start: int, separator: str) -> Iterator[_Record]:
    """Yield records by CSV's quoting rules. After one with broken quotes, resume at its second line."""
    unread = _read_lines(path, start)
    put_back: list[str] = []  # the next line is the last
    of_record: list[str] = []

    def lines() -> Iterator[str]:
        while line := put_back.pop() if put_back else next(unread, ""):
            of_record.append(line)
            yield line

    while True:
        try:
            for record in csv.reader(lines(), delimiter=separator, strict=True):
                yield record
                start += len(of_record)
                of_record.clear()
            return
        except csv.Error:
            yield InvalidRow(
                f"a quote in line {start + 1} is not closed at the end of its field; put the whole field in quotes, "
                f"and write each quote within it twice: {excerpt(of_record[0], 80)}"
            )
            start += 1
            put_back += reversed(of_record[1:])
            of_record.clear()


def _tsv_reader(path: Path, start: int, width: int, has_quoted_header: bool) -> Callable[[], Iterator[_Record]]:
    """Choose how to read a TSV. Spreadsheets and pandas quote cells as in a CSV, while other programs do not."""
    quoted: Callable[[], Iterator[Any]] = functools.partial(_quoted_records, path, start, "\t")

    def literal() -> Iterator[list[str]]:
        return (line[:-1].split("\t") for line in _read_lines(path, start))

    def misfits(records: Iterable[_Record]) -> int:
        return sum(isinstance(row, InvalidRow) or (len(row) != width and any(map(str.strip, row))) for row in records)

    if not any('"' in line for line in _read_lines(path, start)):
        return literal
    if has_quoted_header or misfits(quoted()) < misfits(literal()):
        return quoted
    if any(isinstance(record, InvalidRow) for record in quoted()):
        return literal
    for line, record in enumerate(quoted(), start + 1):
        if "\n" in "".join(record):
            raise ValueError(
                f"the quote in line {line} may be text, or begin a field of several lines; use JSONL or CSV"
            )
    return quoted if _has_csv_quoting(literal(), quoted()) else literal


def _has_csv_quoting(literal: Iterable[list[str]], quoted: Iterable[list[str]]) -> bool:
    """Compare two readings of a TSV, and return whether a program added the quotes around its cells.

    Such a program quotes every cell that has a quote in it. Excel also quotes every cell with a comma.
    """
    in_quotes, by_quote, by_comma = 0, False, True
    for raw_cells, cells in zip(literal, quoted, strict=True):
        for raw, cell in zip(raw_cells, cells, strict=False):
            is_quoted = raw != cell
            if '"' in cell and not is_quoted:
                return False
            in_quotes += is_quoted
            by_quote = by_quote or '"' in cell
            by_comma = by_comma and is_quoted == ("," in cell)
    return by_quote or (by_comma and in_quotes > 2)


def _cell_readers(rows: Iterable[object], names: Sequence[str]) -> dict[str, Callable[[str], bool | float | str]]:
    """Return each column's converter: to booleans or numbers if all its cells are such, or else to text."""
    booleans, numeric = set(names), set(names)
    for row in (row for row in rows if isinstance(row, dict)):
        if not (booleans or numeric):
            break
        for name in booleans | numeric:
            cell = row[name].strip().lower()
            if cell not in ("true", "false", ""):
                booleans.discard(name)
            if cell and not _NUMERIC_CELL.fullmatch(cell):
                numeric.discard(name)
    readers: dict[str, Callable[[str], bool | float | str]] = dict.fromkeys(names, str)
    readers |= dict.fromkeys(numeric, lambda cell: int(Decimal(cell)) if float(cell).is_integer() else float(cell))
    return readers | dict.fromkeys(booleans, lambda cell: cell.strip().lower() == "true")


def _csv_row(record: _Record, names: Sequence[str], separator: str, answer_key: str | None) -> _Row | InvalidRow:
    if isinstance(record, InvalidRow):
        return record
    if any(map(_UNDECODED.search, record)):
        return InvalidRow(_NOT_UTF8)
    if "".join(record[len(names) :]).strip():
        return InvalidRow(f"it has more fields than the header; put text that contains {separator!r} in quotes")
    row = dict(itertools.zip_longest(names, record[: len(names)], fillvalue=""))
    answer = next((row[name] for name in row if same_name(name, answer_key)), "")
    if separator == ";" and _DECIMAL_COMMA.fullmatch(answer):  # locales with a decimal comma separate by ;
        return InvalidRow(f"the answer {answer!r} may have a decimal comma; use a point, or ', ' in a list")
    return row


def read_csv_rows(path: Path, source: SourceConfig) -> Iterator[_Row | InvalidRow]:
    """Yield the rows of a CSV or TSV file. `datasets` is not used: it turns 007 into 7, and hides stray quotes."""
    csv.field_size_limit(sys.maxsize)
    top = list(itertools.islice(_read_lines(path), CSV_HEADER_LINES)) or ["\n"]
    at, separator, names = _read_header(top, source.prompt_key)
    if not any(map(str.strip, _read_lines(path, at + 1))):
        raise ValueError("there are no rows under the header")
    if len(names) == 1 and _file_kind(path) == ".tsv":
        separator = "\t"
    records: Callable[[], Iterator[_Record]] = functools.partial(_quoted_records, path, at + 1, separator)
    if separator == "\t":
        records = _tsv_reader(path, at + 1, len(names), '"' in top[at])

    def rows() -> Iterator[_Row | InvalidRow]:
        return (_csv_row(record, names, separator, source.answer_key) for record in records())

    typed = [name for name in names if not (same_name(name, source.prompt_key) or same_name(name, source.answer_key))]
    readers = _cell_readers(rows(), typed)
    for row in rows():
        if isinstance(row, dict):
            row |= {name: read(row[name]) if row[name].strip() else None for name, read in readers.items()}
        yield row


def _rows_per_batch(with_images: bool) -> int:
    return 100 if with_images else 1000


def _dataset_rows(dataset: Dataset, with_images: bool) -> Iterator[_Row | InvalidRow]:
    """Yield rows, decoded in batches. If a batch fails, decode its rows one by one to find the bad ones."""
    if with_images:
        _vision_module("images").leave_encoded(dataset.info.features)
    size = _rows_per_batch(with_images)
    for start in range(0, len(dataset), size):
        numbers = range(start, min(start + size, len(dataset)))
        try:
            batch = dataset[numbers.start : numbers.stop]
            yield from [dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True)]
        except Exception:  # Arrow's, or that of an image's decoder
            for number in numbers:
                try:
                    yield dataset[number]
                except Exception as error:
                    yield InvalidRow(f"it cannot be decoded: {excerpt(error)}")


def _parquet_rows(path: Path, with_images: bool) -> Iterator[_Row | InvalidRow]:
    """`Dataset.from_parquet` would convert the whole file, into a cache that goes by the file's time."""
    import datasets
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(_rows_per_batch(with_images)):
            table = pyarrow.Table.from_batches([batch], file.schema_arrow)  # whose metadata names the features
            yield from _dataset_rows(datasets.Dataset(table, fingerprint="rows"), with_images)


def _file_rows(path: Path, source: SourceConfig, with_images: bool) -> Iterator[Any]:
    kind = _file_kind(path)
    if kind not in _FILE_KINDS:
        raise ValueError(f"a data file must end in one of {', '.join(_FILE_KINDS)}, or text also in .gz, .bz2 or .xz")
    if not path.stat().st_size:
        raise ValueError("the file is empty")
    if kind == ".parquet":
        return _parquet_rows(path, with_images)
    return read_csv_rows(path, source) if kind in (".csv", ".tsv") else read_json_rows(path)


@contextmanager
def _reading(path: str | Path) -> Iterator[None]:
    """Turn any error in reading `path` into a message that names it."""
    import datasets

    try:
        yield
    except RunError:
        raise
    except Exception as error:  # datasets and Arrow share no narrower base
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else error
        reason = _NOT_UTF8 if isinstance(cause, UnicodeError) else str(cause).strip()
        raise _loading_error(f"Cannot read {path}: {reason}", error) from error


def _numbered(path: str, rows: Iterable[Any]) -> Iterator[_PlacedRow]:
    return ((path, number, row) for number, row in enumerate(rows, 1))


def _generated_row(source: SourceConfig, index: int, seed: int) -> _PlacedRow:
    """Call a source's function. Each row gets a seed of its own, in the range that every library takes."""
    path = str(source.path)
    function = load_function(path)
    try:
        return path, index + 1, function(index, (seed + index) % 2**31, **source.kwargs)
    except Exception as error:
        return path, index + 1, InvalidRow(f"the function, called with an index and a seed, raised {excerpt(error)}")


def _part_of_split(term: str, length: int) -> range:
    """The rows that a term such as train[:10%] takes of its split."""
    import datasets

    (part,) = datasets.ReadInstruction.from_spec(term).to_absolute({term.partition("[")[0]: length})
    return range(part.from_, part.to)


class _Rows:
    """Iterates over a source's rows, each with its file and its row number."""

    def __init__(self, source: SourceConfig, seed: int = 0, with_images: bool = False) -> None:
        self.source, self.seed, self.with_images = source, seed, with_images
        self.title = ", ".join(as_list(source.path))
        self.chosen_splits: list[str] = []  # picked here, if the source names no split

    def __iter__(self) -> Iterator[_PlacedRow]:
        if _names_a_function(self.source.path):
            count = self.source.limit or _EndlessPrompts.CHECKED_ROWS
            yield from (_generated_row(self.source, index, self.seed) for index in range(count))
            return
        for name in as_list(self.source.path):
            for path in self.matches(name):
                with _reading(path):
                    rows = self.of_file(path) if Path(path).is_file() else self.of_data_set(path)
                    if self.with_images and self.source.map:  # which expects PIL images, as `datasets` gives them
                        opened = _vision_module("images").opened_lazily
                        rows = ((file, number, opened(row)) for file, number, row in rows)
                    yield from rows

    @staticmethod
    def matches(name: str) -> list[str]:
        path = Path(name)
        if not path.exists() and glob.has_magic(name):
            files = sorted(filter(os.path.isfile, glob.glob(name, recursive=True)))
            if not files:
                raise ConfigError(f"data: no file matches {name}.")
            return files
        if not path.exists() and _file_kind(path) in _FILE_KINDS:
            neighbours = map(str, path.parent.glob(f"*{path.suffix}"))
            raise ConfigError(f"data: there is no file {path}.{did_you_mean(name, neighbours)}")
        return [name]

    def of_file(self, path: str) -> Iterator[_PlacedRow]:
        with _reading(path):
            yield from _numbered(path, _file_rows(Path(path), self.source, self.with_images))

    def of_data_set(self, path: str) -> Iterator[_PlacedRow]:
        """Yield the rows of a folder or hub id. The split may be an expression such as train[:100]+test."""
        splits = self.splits(path)
        if not isinstance(splits, Mapping):  # a single Dataset from save_to_disk
            if self.source.split in (None, "train", str(splits.split)):
                yield from _numbered(path, _dataset_rows(splits, self.with_images))
                return
            splits = {"train": splits}
        expression = self.source.split or self.held_out(path, list(splits))
        terms = list(splits) if expression == "all" else re.split(r"\s*\+\s*", expression)
        for term in terms:
            name = term.partition("[")[0]
            if name not in splits:
                raise ValueError(f"Unknown split {name!r}. It has {', '.join(splits)}.")
            rows = splits[name]
            if isinstance(rows, list):
                yield from self.of_folder(rows, term)
            elif part := _part_of_split(term, len(rows)):
                yield from _numbered(path, _dataset_rows(rows.select(part), self.with_images))

    def splits(self, path: str) -> Any:
        """Return each split by name: a Dataset, or a folder's text files, which `of_file` then reads."""
        import datasets

        if any(Path(path, name).is_file() for name in ("state.json", "dataset_dict.json")):
            return datasets.load_from_disk(path).with_format(None)
        if Path(path).is_dir():
            config = datasets.load_dataset_builder(path, self.source.subset).config
            files = {str(split): list(names) for split, names in (config.data_files or {}).items()}
            kinds = {_file_kind(Path(name)) for names in files.values() for name in names}
            has_own_format = any(getattr(config, key, None) for key in ("field", "column_names", "features"))
            has_own_format |= getattr(config, "encoding", None) not in (None, "utf-8")
            if kinds and kinds <= set(_FILE_KINDS) - {".parquet"} and not has_own_format:
                return files
        return datasets.load_dataset(path, self.source.subset)

    def of_folder(self, files: Sequence[str], term: str) -> Iterator[_PlacedRow]:
        """Yield the rows of all files. As in `datasets`, a column that only some rows have is None in the others."""

        def rows() -> Iterator[_PlacedRow]:
            return (placed for file in files for placed in self.of_file(file) if placed[2] != {})

        columns: _Row = {}
        count = 0
        for _, _, row in rows():
            count += 1
            if isinstance(row, dict):
                columns |= dict.fromkeys(row)
        part = _part_of_split(term, count)
        for file, number, row in itertools.islice(rows(), part.start, part.stop):
            yield file, number, columns | row if isinstance(row, dict) else row

    def held_out(self, path: str, names: list[str]) -> str:
        """Choose the split to validate on."""
        usual: list[str] = [name for name in ("validation", "test") if name in names]
        choices = usual or [name for name in names if name != "train"]
        if len(choices) > 1 and choices[0] != "validation":
            raise ConfigError(f"data.validation: {path} has the splits {', '.join(names)}. Choose one with `split`.")
        self.chosen_splits.append((choices or names)[0])
        return self.chosen_splits[-1]


# ---- From a row to a prompt


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def check_chat(messages: list[Any], continues: bool = False) -> None:
    for message in messages:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InvalidRow(f"a chat message needs a role and a content, not {excerpt(message, 80)}")
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise InvalidRow(f"a chat message's content must be text, not {excerpt(message.get('content'), 80)}")
    if messages[-1]["role"] == "assistant" and not continues:
        raise InvalidRow(
            "the chat ends with the assistant's turn; to have the model go on from there, set "
            "data.continue_final_message=true, or else remove that turn with data.map"
        )
    if is_blank(messages[-1].get("content")):
        raise InvalidRow("the prompt is empty")


def _chat_in_text(text: str) -> Any:
    """Parse a chat that was saved as text, in JSON or as Python or NumPy prints it. Return other text unchanged."""
    chat = text.strip()
    if re.match(r'"\[\s*\{\s*\\"', chat):  # JSON that was encoded twice: "[{\"role...
        with suppress(ValueError):
            chat = json.loads(chat)
    if not re.match(r"""\[?\s*\{\s*["']""", chat):  # it must begin like [{"role or {'role
        return text
    has_speaker = re.search(r"""["'](role|from)["']\s*:\s*["'](?i:system|developer|user|human)["']""", chat)
    has_content = re.search(r"""(content|value)["']\s*:""", chat)
    if not (has_speaker and has_content):
        return text
    if not chat.endswith(("]", "}")) and re.search(r"\}\s*\]|^\{", chat):  # such JSON, followed by a question about it
        return text
    unreadable = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
    with suppress(*unreadable):
        return as_list(json.loads(chat))
    with suppress(*unreadable):
        return as_list(ast.literal_eval(re.sub(r"\}\n +\{", "}, {", chat)))  # NumPy prints no commas
    raise InvalidRow(
        f"the prompt looks like a chat saved as text, but cannot be read; save it as JSON: {excerpt(chat, 80)}"
    )


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _text_of_blocks(blocks: list[Any]) -> str:
    for block in blocks:
        if not isinstance(block, Mapping) or not isinstance(block.get("text"), str):
            raise InvalidRow(f"a chat message's content may have only blocks of text, not {excerpt(block, 80)}")
    return "".join(block["text"] for block in blocks)


def _plain_chat(chat: list[Any]) -> list[Any]:
    """Return a copy in the form that chat templates take: content as text, and tool call arguments as mappings."""
    if not all(isinstance(message, Mapping) for message in chat):
        return chat
    # Arrow gives each message and each call the keys of all the others, which a template would write as null.
    is_padded = any(turn.get("tool_calls", ()) is None and turn.get("role") != "assistant" for turn in chat)
    chat = _without_nulls(chat) if is_padded else copy.deepcopy(chat)
    messages = []
    for given in chat:
        message = {key: value for key, value in given.items() if value is not None}
        if message.get("tool_calls") == []:
            del message["tool_calls"]
        if isinstance(message.get("content"), list):
            message["content"] = _text_of_blocks(message["content"])
        for call in message.get("tool_calls", []):
            message.setdefault("content", "")
            function = call.get("function", call)
            if isinstance(function.get("arguments"), str):  # OpenAI's form, which a template would encode again
                with suppress(ValueError):
                    function["arguments"] = json.loads(function["arguments"])
        messages.append(message)
    return messages


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)


def _check_text(value: object, title: str) -> None:
    """Reject text that was damaged on the way: a LaTeX command read as an escape, or half a surrogate pair."""
    for text in _texts_in(value):
        if problem := _swallowed_backslash(text):
            raise InvalidRow(f"in {title}, {problem}")
        if half := re.search("[\ud800-\udfff]", text):
            raise InvalidRow(f"{title} has {half[0]!a}, which is half of a character, as in text that was cut short")


def map_row(row: object, mapper: Callable[[_Row], _Row | None]) -> _Row | None:
    """Return the row, updated with the columns that data.map returns, or None if that drops the row."""
    if isinstance(row, InvalidRow):
        raise row
    if not isinstance(row, Mapping):
        raise InvalidRow(f"a row must be an object with named columns, not {excerpt(row, 80)}")
    try:
        changes = mapper(dict(row))
        return None if changes is None else {**row, **changes}
    except Exception as error:
        raise InvalidRow(f"data.map failed with {excerpt(error)}") from error


def read_prompt(
    row: _Row, source: SourceConfig, needs_answer: bool, continues: bool = False, needs_prompt: bool = True
) -> tuple[str | list[Message], _Row]:
    """Return a row's prompt, wrapped in prompt_template, and the columns that rewards receive.

    Without `needs_prompt`, a row may lack a prompt, and then gives a chat without messages.
    """

    def column(key: str | None, setting_name: str) -> Any:
        try:
            return lookup(row, str(key))
        except KeyError:
            raise InvalidRow(f"no column {key!r} among {excerpt(list(row))}; set data.{setting_name}") from None

    content = None
    with nullcontext() if needs_prompt or source.prompt_key != "prompt" else suppress(InvalidRow):
        content = column(source.prompt_key, "prompt_key")
    columns = dict(row)
    if needs_answer or source.answer_key not in (None, "answer") or any(same_name(name, "answer") for name in row):
        columns["answer"] = column(source.answer_key or "answer", "answer_key")
    size = sum(map(len, _texts_in(content)))
    if size > _MAX_PROMPT_CHARACTERS:
        raise InvalidRow(f"the prompt has {size:,} characters, and the limit is {_MAX_PROMPT_CHARACTERS:,}")
    if isinstance(content, str):
        content = _chat_in_text(content)
    _check_text(content, "the prompt")
    _check_text(columns.get("answer"), "the answer")
    if is_blank(content) or content == []:
        if needs_prompt:
            raise InvalidRow("the prompt is empty")
        return [], columns
    template = source.prompt_template or "{prompt}"
    if isinstance(content, str):
        return template.replace("{prompt}", content), columns
    if not isinstance(content, list):
        raise InvalidRow(f"the prompt must be text or a list of messages, not {excerpt(content, 80)}")
    messages = _plain_chat(content)
    check_chat(messages, continues)
    user_turns = [message for message in messages if message["role"] == "user"]
    if user_turns:
        user_turns[-1]["content"] = template.replace("{prompt}", user_turns[-1]["content"])
    return messages, columns


def _tool_schema(tool: object) -> dict[str, Any]:
    """A tool in the form that chat templates take, from OpenAI's two forms, MCP's or Anthropic's."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidRow(f"a tool's schema needs a name, and {excerpt(tool, 80)} has none")
    parameters = function.get("parameters") or function.get("inputSchema") or function.get("input_schema") or {}
    if isinstance(parameters, str):  # as Parquet files often hold them
        with suppress(ValueError):
            parameters = json.loads(parameters)
    if not isinstance(parameters, Mapping):
        raise InvalidRow(f"the parameters of the tool {excerpt(function['name'], 80)} must be a JSON schema")
    described = {"name": function["name"], "description": function.get("description") or ""}
    parameters = {"type": "object", "properties": {}, **parameters}
    return {"type": "function", "function": described | {"parameters": parameters}}


def _names_a_function_of_tools(environment: EnvironmentConfig) -> bool:
    return isinstance(environment.tool_schemas, str) and ":" in environment.tool_schemas


def _row_tools(row: _Row, environment: EnvironmentConfig) -> list[dict[str, Any]]:
    """What environment.tool_schemas gives for this row."""
    tools: Any = environment.tool_schemas
    if _names_a_function_of_tools(environment):
        try:
            tools = _resolved_here(functools.partial(load_function(tools), Row(row), **environment.kwargs))
        except Exception as error:
            raise InvalidRow(f"environment.tool_schemas raised {excerpt(error)} at {_place_of(error)}") from error
    elif isinstance(tools, str):
        try:
            tools = _without_nulls(lookup(row, tools))  # Arrow gives each tool the arguments of all the others
        except KeyError:
            raise InvalidRow(f"no column {tools!r} among {excerpt(list(row))}; set environment.tool_schemas") from None
    if isinstance(tools, str):
        try:
            tools = json.loads(tools.strip() or "[]")
        except ValueError:
            raise InvalidRow(f"the tools must be JSON, not {excerpt(tools, 80)}") from None
    return [_tool_schema(tool) for tool in as_list(tools)]


def _user_texts(content: str | list[Message]) -> list[str]:
    return [content] if isinstance(content, str) else [turn["content"] for turn in content if turn["role"] == "user"]


def _questions(content: str | list[Message], source: SourceConfig) -> list[str]:
    """Return the text of each user turn, without the source's prompt_template."""
    before, _, after = (source.prompt_template or "").partition("{prompt}")
    return [text.removeprefix(before).removesuffix(after) for text in _user_texts(content)]


# ---- A row's images


def _folder_of(file: str) -> Path:
    """Where the relative paths in a source's rows begin."""
    path = Path(file)
    if path.is_file():
        return path.parent
    return path if path.is_dir() else Path()


def _given_prompt(row: _Row, source: SourceConfig) -> Any:
    """As the row has it, or None. `read_prompt` says what is wrong with it."""
    try:
        content = lookup(row, str(source.prompt_key))
    except KeyError:
        return None
    return _chat_in_text(content) if isinstance(content, str) and len(content) <= _MAX_PROMPT_CHARACTERS else content


def _with_column(row: Mapping[str, Any], key: str, value: object) -> _Row:
    """A copy in which the column that `lookup` finds has this value."""
    if names := [name for name in row if same_name(name, key)]:
        return {**row, names[0]: value}
    outer, _, inner = key.partition(".")
    return _with_column(row, outer, _with_column(lookup(row, outer), inner, value))


def _image_cells(row: Mapping[str, Any], data: DataConfig) -> _Row:
    """The columns that data.image_key names."""
    cells = {}
    for key in ("image", "images") if data.image_key == "auto" else as_list(data.image_key):
        with suppress(KeyError):
            cells[key] = lookup(row, key)
    return cells


def _take_images(
    row: _Row, file: str, source: SourceConfig, data: DataConfig, vision: Vision
) -> tuple[_Row, list[Image]]:
    """The row with records in place of its images, and those of them that its prompt shows."""
    given = _given_prompt(row, source)
    cells = _image_cells(row, data)
    prompt, images, columns = vision.illustrate_row(cells, given, _folder_of(file))
    if given is not None:
        row = _with_column(row, str(source.prompt_key), prompt)
    for key in cells.keys() & columns:
        row = _with_column(row, key, columns[key])
    return row | {"images": columns["images"]}, images


def _shows_images(row: _Row, file: str, source: SourceConfig, data: DataConfig) -> bool:
    cells, chats = _image_cells(row, data), _vision_module("chats")
    if cells and (data.image_key != "auto" or chats.image_columns(cells, _folder_of(file))):
        return True
    return chats.chat_has_images(_given_prompt(row, source))


def _has_images(source: SourceConfig, data: DataConfig, seed: int) -> bool:
    """Whether one of its first rows has any."""
    mapper, usable = load_function(source.map) if source.map else dict, 0
    for file, _, row in itertools.islice(_Rows(source, seed, with_images=True), _LARGE_SOURCE_ROWS):
        with suppress(InvalidRow):
            mapped = map_row(row, mapper) or {}
            usable += bool(mapped)
            if _shows_images(mapped, file, source, data):
                return True
        if usable == source.limit:
            break
    return False


# ---- Loading a source's prompts


def _row_problem(error: Exception) -> str:
    """Describe why a row failed. A chat template or a tokenizer may raise any error."""
    from jinja2 import TemplateError

    if isinstance(error, InvalidRow | TemplateError):
        return str(error)
    if _vision_folder() and isinstance(error, _vision_module("images").BadImage):
        return str(error)
    return f"it cannot be made a prompt: {excerpt(error)}"


def _reference_problem(check_answer: Callable[[Any], str | None], prompt: Prompt) -> str | None:
    try:
        return check_answer(prompt.columns["answer"])
    except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
        return f"the reference answer {excerpt(prompt.columns['answer'], 80)} cannot be read: {excerpt(error)}"


class _Verdict(NamedTuple):
    """What one row turned out to be, whatever the rows before it were."""

    file: str
    number: int
    kind: Literal["usable", "without a prompt", "filtered", "too long", "invalid", "repeat"]
    identity: int | None = None  # equal for duplicates
    problem: str = ""


@dataclass
class _PromptReader:
    """Turns one source's rows into prompts. Only `mapped` must see all rows, in order and in one process."""

    source: SourceConfig
    data: DataConfig
    model: ModelFiles
    longest: int
    environment: EnvironmentConfig
    check_answer: Callable[[Any], str | None] | None
    reward_columns: Collection[str]
    whole_rows: bool = False

    def __post_init__(self) -> None:
        self.mapper = load_function(self.source.map) if self.source.map else dict
        self.template_marks = self.model._template_marks(self.data)

    def mapped(self, rows: Iterable[_PlacedRow]) -> Iterator[_PlacedRow]:
        """Skip empty rows. Each other becomes what data.map makes of it: a row, None or an InvalidRow."""
        for file, number, row in rows:
            if not (isinstance(row, Mapping) and all(map(is_blank, row.values()))):
                try:
                    yield file, number, map_row(row, self.mapper)
                except InvalidRow as error:
                    yield file, number, error

    def read(
        self, rows: Iterable[_PlacedRow], earlier: Container[int] = (), threads: int = MATH_WORKERS
    ) -> list[tuple[_Verdict, Prompt | None]]:
        """For mapped rows. No work is spent on those that will be dropped as repeats of one of these or `earlier`."""
        seen: set[int] = set()
        results = [self.read_row(placed, seen, earlier) for placed in rows]
        problems = iter(self.late_problems([prompt for _, prompt in results if prompt], threads))
        for at, (verdict, prompt) in enumerate(results):
            if prompt and (problem := next(problems)):
                results[at] = verdict._replace(kind="invalid", problem=problem), None
        return results

    def read_row(self, placed: _PlacedRow, seen: set[int], earlier: Container[int]) -> tuple[_Verdict, Prompt | None]:
        """Without the late checks. Its identity is added to `seen`."""
        file, number, row = placed
        if row is None:
            return _Verdict(file, number, "filtered"), None
        identity = None
        try:
            content, columns, images = self.contents(file, row)
            answer = sorted(columns.items()) if self.whole_rows else columns.get("answer")
            identity = stable_hash(content, answer, *images)
            if self.data.drop_duplicates and (identity in seen or identity in earlier):
                return _Verdict(file, number, "repeat", identity), None
            seen.add(identity)
            prompt = self.prompt(file, number, content, columns, images)
        except Exception as error:
            return _Verdict(file, number, "invalid", identity, _row_problem(error)), None
        if prompt is None:
            return _Verdict(file, number, "too long", identity), None
        return _Verdict(file, number, "usable" if content else "without a prompt", identity), prompt

    def contents(self, file: str, row: _Row | InvalidRow) -> tuple[str | list[Message], _Row, list[Image]]:
        """A row's prompt, columns and images."""
        if isinstance(row, InvalidRow):
            raise row
        images: list[Image] = []
        if self.model._vision:
            row, images = _take_images(row, file, self.source, self.data, self.model._vision)
        elif self.model._expects_no_images and _shows_images(row, file, self.source, self.data):
            raise InvalidRow("it has an image, and the first rows have none; set model.vision to true or false")
        needs_prompt = not (self.environment.start or self.environment.agent)
        content, columns = read_prompt(row, self.source, bool(self.check_answer), self.data._continues, needs_prompt)
        for name in (columns.keys() & self.reward_columns) - {"answer"}:  # read_prompt has checked the answer
            _check_text(columns[name], f"the column {name!r}")
        if any(map(self.template_marks.search, _user_texts(content) + _questions(content, self.source))):
            raise InvalidRow("the prompt has been through a chat template already; set data.use_chat_template=false")
        return content, columns, images

    def prompt(
        self, file: str, number: int, content: str | list[Message], columns: _Row, images: Sequence[Image]
    ) -> Prompt | None:
        """None if it is too long."""
        tools = _row_tools(columns, self.environment)
        model = self.model._with_tools(tools)
        for name, count in Counter(schema["function"]["name"] for schema in model.tool_schemas).items():
            if count > 1:
                raise InvalidRow(f"{count} tools are called {excerpt(name, 80)}")
        text = model._prompt_text(content or "...", self.source.system_prompt, self.data)
        token_ids = model._encode_prompt(text, self.longest, images)
        if token_ids is None:
            return None
        ids = np.array(token_ids, np.int32)
        return Prompt(file, number, content, text, ids, columns, tool_schemas=tools, images=(*images,))

    def late_problems(self, prompts: Sequence[Prompt], threads: int) -> list[str | None]:
        """The slow checks, which threads can share: decoding the images, and parsing the answers."""
        problems: list[str | None] = [None] * len(prompts)
        if self.model._vision:
            problems = self.model._vision.problems(prompt.columns for prompt in prompts)
        if not self.check_answer:
            return problems
        check = functools.partial(_reference_problem, self.check_answer)
        with ThreadPoolExecutor(threads) as pool:
            of_answers = pool.map(check, prompts) if threads > 1 else map(check, prompts)
            return [of_images or of_answer for of_images, of_answer in zip(problems, of_answers, strict=True)]


class _RowCount:
    """Goes through a source's rows in order: chooses those to use, and counts the others."""

    MOST_INVALID = 100  # after which an error need not wait for the rest

    def __init__(self, reader: _PromptReader, rows: _Rows) -> None:
        self.source, self.data, self.longest, self.rows = reader.source, reader.data, reader.longest, rows
        self.kinds: Counter[str] = Counter()
        self.invalid: list[tuple[str, int, str]] = []  # file, row number and problem
        self.seen: set[int] = set()
        self.used = 0

    @property
    def is_done(self) -> bool:
        has_failed = len(self.invalid) >= self.MOST_INVALID and not self.data.drop_invalid_rows
        return has_failed or self.used == self.source.limit

    def choose(self, results: Iterable[tuple[_Verdict, T | None]]) -> Iterator[T]:
        for verdict, prompt in results:
            if verdict.identity in self.seen:
                self.kinds["repeat"] += 1
                if self.data.drop_duplicates:
                    continue
            elif verdict.identity is not None:
                self.seen.add(verdict.identity)
            self.kinds[verdict.kind] += 1
            if verdict.kind == "invalid":
                self.invalid.append((verdict.file, verdict.number, verdict.problem))
            if prompt is not None:
                self.used += 1
                yield prompt
            if self.is_done:
                return

    def invalid_examples(self) -> list[str]:
        """Return the first invalid row for each of up to five different problems."""
        examples: dict[str, str] = {}
        for file, number, problem in sorted(self.invalid):
            examples.setdefault(problem, f"{file}, row {number}: {problem}")
        return list(examples.values())[:5]

    def invalid_rows_error(self) -> ConfigError:
        lines = self.invalid_examples()
        if len(self.invalid) > len(lines):
            lines.append("... and more rows.")
        if self.used:
            lines.append("To drop such rows instead, set data.drop_invalid_rows=true.")
        return ConfigError("\n".join(lines))

    def summary(self) -> str:
        usable = f"{self.used:,} prompts"
        if self.rows.chosen_splits:
            usable += f" from the split {self.rows.chosen_splits[0]!r}"
        meanings = {
            "too long": f"dropped as longer than {self.longest:,} tokens",
            "invalid": "dropped as invalid",
            "filtered": "dropped by data.map",
            "repeat": "dropped as repeats" if self.data.drop_duplicates else "are repeats (see data.drop_duplicates)",
        }
        if not _names_a_function(self.source.path):
            meanings["without a prompt"] = f"have no {self.source.prompt_key!r} (see data.prompt_key)"
        counts = (f"{self.kinds[kind]:,} {meaning}" for kind, meaning in meanings.items() if self.kinds[kind])
        return ", ".join([usable, *counts])

    def report(self) -> str:
        """At the end. Raises if the source cannot be used."""
        if self.invalid and not self.data.drop_invalid_rows:
            raise self.invalid_rows_error()
        lines = [self.summary(), *self.invalid_examples()]
        if not self.used:
            raise ConfigError(f"{self.rows.title} has no usable row: " + "\n".join(lines))
        return "\n  ".join(lines)


def _load_into_memory(reader: _PromptReader, count: _RowCount, mapped: Iterator[_PlacedRow]) -> list[Prompt]:
    prompts: list[Prompt] = []
    limit = reader.source.limit or sys.maxsize
    for first in mapped:  # Each row is read before the next is made, since the user's code may reuse its objects.
        rows = itertools.chain([first], itertools.islice(mapped, min(256, limit - count.used) - 1))
        prompts += count.choose(reader.read(rows, count.seen))
        if count.is_done:
            break
    return prompts


def _question_hash(prompt: Prompt, source: SourceConfig, whole_rows: bool) -> int:
    """It ignores prompt_template, system prompt and spacing."""
    if whole_rows:
        return stable_hash(sorted(prompt.columns.items()))
    return stable_hash([text.split() for text in _questions(prompt.content, source)], *prompt.images)


# ---- Large sources, which configs/data/row_cache.py reads in parallel and keeps on disk


def _row_cache() -> Any:
    """The module. It only saves time and memory, so a script that was copied alone does without."""
    path = _shipped_files() / "configs" / "data" / "row_cache.py"
    return import_file(str(path)) if path.is_file() else None


class _CachedPrompts(Sequence[Prompt]):
    """Each prompt is read from the disk when it is needed. Other ranks are sent only the path."""

    def __init__(self, index: Path) -> None:
        self.stored = _row_cache().Stored(index)
        self.lengths, self.questions, self.shapes = map(self.stored.fact, range(3))
        self.origin = ""

    @staticmethod
    def facts(prompt: Prompt, reader: _PromptReader) -> tuple[int, int, int]:
        """What the checks at the start need of all prompts."""
        shape = stable_hash(list(prompt.columns), bool(prompt.content))
        return len(prompt.token_ids), _question_hash(prompt, reader.source, reader.whole_rows), shape

    def __reduce__(self) -> tuple[Any, ...]:
        return _CachedPrompts, (self.stored.path,)

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, number: Any) -> Any:
        return replace(self.stored[number], origin=self.origin)


def _one_of_each_shape(prompts: Sequence[Prompt]) -> Sequence[Prompt]:
    """Enough of them to include the first with each set of columns."""
    if isinstance(prompts, _CachedPrompts):
        return [prompts[number] for number in sorted(np.unique(prompts.shapes, return_index=True)[1])]
    return prompts


def _with_origin(prompts: Sequence[Prompt], origin: str) -> Sequence[Prompt]:
    if isinstance(prompts, _CachedPrompts):
        prompts.origin = origin
    else:
        for prompt in prompts:
            prompt.origin = origin
    return prompts


def _longest_prompt(prompts: Sequence[Prompt]) -> int:
    if isinstance(prompts, _CachedPrompts):
        return int(prompts.lengths.max())
    return max(len(prompt.token_ids) for prompt in prompts)


def _question_hashes(prompts: Sequence[Prompt], source: SourceConfig, whole_rows: bool) -> np.ndarray:
    if isinstance(prompts, _CachedPrompts):
        return prompts.questions
    return np.array([_question_hash(prompt, source, whole_rows) for prompt in prompts], np.int64)


def _reading_settings(reader: _PromptReader) -> str:
    """All that decides what becomes of a mapped row."""
    model, source = reader.model, reader.source
    code = [Path(__file__), Path(_row_cache().__file__), *(_shipped_files() / "configs").glob("vision/*.py")]
    model_files = [path for pattern in _MODEL_FILE_PATTERNS for path in model.folder.glob(pattern)]
    templates = repr([model.tokenizer.chat_template, reader.data.chat_template_kwargs])
    settings = [
        __name__,  # under which a pickle finds our classes
        [(path.name, checksum(path)) for path in sorted(code + model_files)],
        [importlib.metadata.version(name) for name in ("transformers", "tokenizers", "jinja2", "math-verify", "numpy")],
        [getattr(source, key) for key in ("prompt_key", "answer_key", "prompt_template", "system_prompt")],
        reader.data.model_dump(exclude={"train", "validation", "shuffle", "map"}),
        reader.environment.model_dump(include={"tool_schemas", "start", "agent"}),
        [templates, "strftime_now" in templates and date.today(), model.tool_schemas, model._expects_no_images],
        [
            reader.longest,
            reader.whole_rows,
            sorted(reader.reward_columns),
            getattr(reader.check_answer, "__name__", ""),
        ],
    ]
    return repr(settings)


def _files_key(source: SourceConfig) -> str | None:
    """The checksums of a source's files, if those alone decide its rows. Nothing tells what a map depends on."""
    if source.map or source.limit or _names_a_function(source.path):
        return None
    paths = [Path(path) for name in as_list(source.path) for path in _Rows.matches(name)]
    return repr([(path, checksum(path)) for path in paths]) if all(map(Path.is_file, paths)) else None


class _CachePlace(NamedTuple):
    folder: Path  # of one source
    announce: Callable[[], None]  # that a long read begins


def _pickled_rows(mapped: Iterable[_PlacedRow], source: SourceConfig, unfit: list[_PlacedRow]) -> Iterator[bytes]:
    """It ends before a row that cannot be stored, and puts that into `unfit`."""
    is_users = source.map or _names_a_function(source.path)
    for row in mapped:
        try:
            pickled = pickle.dumps(row)
            if is_users:
                pickle.loads(pickled)
        except Exception:  # an object may raise anything from its __reduce__
            pickled = b""
        if not pickled or (is_users and len(pickled) > 1 << 20):  # such as a table that all rows share
            unfit.append(row)
            return
        yield pickled


def _load_through_cache(reader: _PromptReader, count: _RowCount, place: _CachePlace) -> tuple[Sequence[Prompt], str]:
    """As `load_prompts`. A source that is small, or has a row that cannot be stored, still goes into memory."""
    source, rows = reader.source, iter(count.rows)
    open_cache = functools.cache(lambda: _row_cache().RowCache(place.folder, _reading_settings(reader)))
    with _reading(count.rows.title):
        key = _files_key(source)
    if key and place.folder.exists() and (stored := open_cache().find(key)):
        return _CachedPrompts(stored.path), stored.report
    if not _names_a_function(source.path):  # whose size is its limit
        first_rows = list(itertools.islice(rows, _LARGE_SOURCE_ROWS + 1))
        rows = itertools.chain(first_rows, rows)
        if len(first_rows) <= _LARGE_SOURCE_ROWS:
            return _load_into_memory(reader, count, reader.mapped(rows)), count.report()

    def read_chunk(pickled: list[bytes]) -> Iterator[tuple[_Verdict, Prompt | None, Sequence[int]]]:
        for verdict, prompt in reader.read(map(pickle.loads, pickled), threads=1):
            yield verdict, prompt, _CachedPrompts.facts(prompt, reader) if prompt else ()

    place.announce()
    mapped = reader.mapped(rows)
    unfit: list[_PlacedRow] = []
    try:
        with closing(open_cache().read(_pickled_rows(mapped, source, unfit), read_chunk)) as results:
            entries = array.array("q", itertools.chain.from_iterable(count.choose(results)))
    except BrokenExecutor as error:
        raise ResourceError(
            f"A process that read {count.rows.title} was killed, perhaps for lack of memory. The same command goes on "
            "with the rows that are left."
        ) from error
    if unfit and not count.is_done:
        prompts = list(open_cache().save(entries, count.used, "", None)) if entries else []
        return prompts + _load_into_memory(reader, count, itertools.chain(unfit, mapped)), count.report()
    report = count.report()
    has_not_changed = key == _files_key(source)
    return _CachedPrompts(open_cache().save(entries, count.used, report, key if has_not_changed else None).path), report


def _remove_unused_caches(folder: Path, sets: Iterable[Sequence[Prompt]]) -> None:
    used = {prompts.stored.path.parent for prompts in sets if isinstance(prompts, _CachedPrompts)}
    for unused in set(folder.glob("train*")) - used:
        shutil.rmtree(unused, ignore_errors=True)


# ---- A source's prompts


def load_prompts(
    source: SourceConfig,
    data: DataConfig,
    model: ModelFiles,
    max_new_tokens: int,
    check_answer: Callable[[Any], str | None] | None = None,
    whole_rows: bool = False,
    reward_columns: Collection[str] = (),
    seed: int = 0,
    environment: EnvironmentConfig | None = None,
    cache: _CachePlace | None = None,
) -> tuple[Any, str]:
    """Return a list of a source's usable prompts, and a summary of the rows that were dropped.

    `check_answer` returns what is wrong with a reference answer, or None. With `whole_rows`, as for an environment,
    rows are duplicates only if all their columns are equal. `seed` is for a source that is a function.
    With a `cache`, a large source's prompts stay there, and come as a sequence that cannot be changed.
    """
    if max_new_tokens >= model.context:
        raise ConfigError(f"max_new_tokens={max_new_tokens} leaves no room in the model's context of {model.context}")
    environment = environment or EnvironmentConfig()
    room = model.context - max_new_tokens - environment._opening_tokens
    if room <= 0:
        raise ConfigError(
            f"max_new_tokens={max_new_tokens} and a first message of environment.max_observation_tokens="
            f"{environment.max_observation_tokens} leave no room in the model's context of {model.context}"
        )
    longest = min(data.max_prompt_tokens or room, room)
    reader = _PromptReader(source, data, model, longest, environment, check_answer, reward_columns, whole_rows)
    count = _RowCount(reader, _Rows(source, seed, bool(model._vision)))
    # An image's file, or what a function gives as a row's tools, can change while the row stays the same.
    is_in_its_rows = not (model._vision or _names_a_function_of_tools(environment))
    may_be_large = (source.limit or math.inf) > _LARGE_SOURCE_ROWS and not source._is_endless
    if cache and may_be_large and is_in_its_rows and _row_cache():
        return _load_through_cache(reader, count, cache)
    return _load_into_memory(reader, count, reader.mapped(count.rows)), count.report()


@dataclass(frozen=True)
class _EndlessPrompts:
    """The prompts of a function without a `limit`. Each is made when it is drawn, by every rank."""

    CHECKED_ROWS = 256  # before training starts
    SEEDS = 100  # that are tried for one index, if its rows are dropped

    source: SourceConfig
    data: DataConfig
    model: ModelFiles
    longest: int
    seed: int
    check_answer: Callable[[Any], str | None] | None
    reward_columns: Collection[str]
    environment: EnvironmentConfig

    def make(self, index: int) -> Prompt:
        checks = self.environment, self.check_answer, self.reward_columns
        reader = _PromptReader(self.source, self.data, self.model, self.longest, *checks)
        for attempt in range(self.SEEDS):
            count = _RowCount(reader, _Rows(self.source))
            row = _generated_row(self.source, index, stable_hash(self.seed, attempt) if attempt else self.seed)
            prompts = _load_into_memory(reader, count, reader.mapped([row]))
            if count.invalid and not self.data.drop_invalid_rows:
                raise ConfigError(
                    f"{count.invalid_rows_error()}\nTo go on without it, set data.drop_invalid_rows=true."
                )
            if prompts:
                return prompts[0]
        raise ConfigError(
            f"{self.source.path} gave no usable row {index + 1} with {self.SEEDS} seeds. The last try: "
            f"{count.summary()}. With a `limit`, such rows are left out."
        )

    def check_repeatable(self) -> None:
        pairs = ((self.make(index), self.make(index)) for index in range(4))
        if any((one.text, one.images) != (other.text, other.images) for one, other in pairs):
            raise ConfigError(
                f"{self.source.path} gave two different prompts for one index and seed, so the ranks would disagree. "
                "Take all its randomness from the seed, as with random.Random(seed)."
            )


def _check_picklable(prompts: Iterable[Prompt]) -> None:
    for prompt in prompts:
        for name, value in prompt.columns.items():
            try:
                pickle.dumps(value)
            except Exception as error:  # an object may raise anything from its __reduce__
                raise ConfigError(
                    f"{prompt.place}: the column {name!r} from data.map cannot be sent to other ranks ({error}). "
                    "Use plain values, or objects of classes at the top level of a file."
                ) from error


@functools.lru_cache(maxsize=64)  # for several sources
def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def draw_prompt(prompts: Sequence[T], draw: int, seed: int, shuffle: bool) -> T:
    """Return the prompt at position `draw` of the endless stream of epochs. No other state is needed to resume."""
    epoch, position = divmod(draw, len(prompts))
    return prompts[epoch_order(len(prompts), seed, epoch)[position] if shuffle else position]


# ---- Mixing several sources


class _Mix:
    """Which source each draw comes from. Draws are dealt in blocks of a step's size, each shuffled.

    In a block, a source gets its share rounded down or up. The places left over after rounding down go to the sources
    that are furthest behind their share, so a small weight is met over several steps.
    """

    def __init__(
        self, weights: Mapping[str, float], block: int, first_draw: int = 0, taken: Mapping[str, int] | None = None
    ) -> None:
        """`taken` counts each source's draws before `first_draw`. It may include sources that have left the mix."""
        self.weights, self.block, self.first_draw = dict(sorted(weights.items())), block, first_draw
        self.taken = Counter(taken)
        exact = {name: fractions.Fraction(str(weight)) for name, weight in self.weights.items()}
        self.quotas = {name: block * weight / sum(exact.values()) for name, weight in exact.items()}
        self.dealt = [dict.fromkeys(self.weights, 0)]  # before each block

    def sources_of_block(self, number: int, seed: int) -> list[str]:
        while len(self.dealt) < number + 2:
            dealt = {name: self.dealt[-1][name] + math.floor(quota) for name, quota in self.quotas.items()}
            leads = {name: dealt[name] - len(self.dealt) * quota for name, quota in self.quotas.items() if quota % 1}
            for name in sorted(leads, key=leads.__getitem__)[: len(self.dealt) * self.block - sum(dealt.values())]:
                dealt[name] += 1
            self.dealt.append(dealt)
        before, after = self.dealt[number : number + 2]
        names = [name for name in self.weights for _ in range(after[name] - before[name])]
        # In a regular order, an engine might get all prompts of one source.
        return [names[place] for place in epoch_order(self.block, seed, number)]

    def position(self, draw: int, seed: int) -> tuple[str, Counter[str]]:
        """The source of a draw, and how many of the draws before it came from each source."""
        number, within = divmod(draw - self.first_draw, self.block)
        names = self.sources_of_block(number, seed)
        return names[within], self.taken + Counter(self.dealt[number]) + Counter(names[:within])

    def facts(self) -> dict[str, Any]:
        return {"weights": self.weights, "block": self.block, "first_draw": self.first_draw, "taken": dict(self.taken)}


# ============================================================ Rewards

# ---- Math: extracting the final answer (skip to "Built-in rewards" unless you are changing this)

NUMBER = r"-?\d+(?:\.\d+)?"
ANSWER_MARKER = re.compile(r"(?i)####|\banswer\**(?: ?:| is\b:?)\**")  # "####", "**Answer:**" or "answer is"
# A number, perhaps followed by words: "1,200.5 dollars".
AMOUNT = re.compile(r"(?P<number>-?\d+(?:[,\s]\d{3})*(?:\.\d+)?(?:[eE][-+]\d\d)?)(?P<words>[.,]? +[^\W\d_]{3}.*)?")
# Words after a number that change it: a second answer, a scale, a second unit, a function or a calculation.
NOT_A_UNIT = re.compile(r"\b(and|or) +\W?\d|^ +(hundred|thousand|[a-z]+illion)|^ +\w+( +\d|\()|=")
CHECKED_TAIL = 20_000  # characters; a final answer is at the end, and the patterns below stay quick

_LATEX_WORD = re.compile(r"\\(?:text\w*|mbox|mathrm|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+")  # \text{cm} or \frac
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_ANSWER_TAG = re.compile(r"(?is)<answer>((?:(?!</?answer>).)*)(</answer>|\Z)")  # the last may be unclosed
# A formula in $$...$$, $...$, \(...\) or \[...\]. A dollar sign before a digit closes nothing: it is a price.
_FORMULA = r"\$\$[^$]+\$\$|(?<!\\)\$(?:\\.|[^$\\\n])+\$(?!\d)|\\\(.{1,500}?\\\)|\\\[(?s:.{1,2000}?)\\\]"
# The same, or in the group "bare" a run of numbers, commands and operators without delimiters: 2\sqrt{3} + 1.
_FORMULA_PART = r"\\(?:pi|sqrt|[dt]?frac|infty|times|cdot)|\d+(?:[.,]\d+)*(?:[eE][-+]?\d+)?|\{[^{}]*\}|[-+*/^=()×]"
_BARE_FORMULA = re.compile(rf"{_FORMULA}|(?P<bare>(?<![\w^{{])(?=-?[\d\\(])(?:(?:{_FORMULA_PART}) *)+)")
# Unicode signs that math-verify does not read, or reads only within delimiters.
_SIGNS = str.maketrans({
    "−": "-", "–": "-", "⁄": "/", "∕": "/", "∗": "*", "·": r"\cdot ", "⋅": r"\cdot ", "∙": r"\cdot ", "π": r"\pi ",
    "∞": r"\infty ", "°": r"^{\circ}", "≈": r"\approx ", "⩽": "≤", "⩾": "≥", "∓": r"\mp ", "ℝ": r"\mathbb{R}",
    "⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil ",
})  # fmt: skip
# A final unit so short that it would be read as variables: "5 km/h". Without a space, 2mg is a product.
_SHORT_UNIT = re.compile(
    r"((?<=[\d}]) *([kcm]m|kg|mi|ft|lb|oz|hr|m(?=/))|(?<=\d) +(m[glL]|m(?=\^)))(/[a-z]+)?(\^\{?\d\}?)?$"
    r"|(?<=circ\}) *[CF]$"
)
# Where a remark begins after an answer: "18. This is", "18 because", "18 (9 x 2)".
_REMARK = re.compile(
    r"(?<=\S)\.\** +(?=[A-Z(])|(?:, +so|,? +(?:because|since|which|where|for (?:all|any|every)))\b"
    r"| \((?:[a-z]{4}\w*[ )]|[^()]*(?:=|\d x \d))"
)
_ANSWER_IN_WORDS = re.compile(
    r"(?i)\b(no (real )?(solution|answer)|none|impossible|undefined|zero|two|three|four|five|six|seven|eight|nine|ten"
    r"|eleven|twelve|\w+teen|(twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|(don.t|not) know)"
    r"s?\b"
)
_ROOTS = {"√": r"\sqrt", "∛": r"\sqrt[3]", "∜": r"\sqrt[4]"}
_ROOT = re.compile(r"([√∛∜]) *(\d+(?:\.\d+)?|\\pi|[a-zA-Z]|\((?:[^()]|\([^()]*\))*\)|\{[^{}]*\})")  # √2, √(x + 1)
# What tables and spreadsheets hold in place of a value.
_MISSING = re.compile(
    r"(?i)[#<(]?(n[./]?a|na[nt]|none|null|nil|unknown|missing|blank|empty|error|tbd|todo)[>).]?"
    r"|#[a-z/0]+[!?]|\\N|[-–—?]+"
)


def has_prose(text: str) -> bool:
    """Return whether the text has a word next to another word or number, outside LaTeX commands."""
    return bool(re.search(r"[^\W\d_]{3} +\w|\w +[^\W\d_]{3}", _LATEX_WORD.sub(" ", text)))


def _latex_root(found: re.Match[str]) -> str:
    sign, radicand = found.groups()
    if radicand.startswith("{"):
        radicand = radicand.strip("{}")
    return f"{_ROOTS[sign]}{{{radicand}}}"


def _as_latex(text: str) -> str:
    """Convert Unicode and keyboard mathematics to LaTeX, such as 2√3, x², 1½ and 3 x 10^-4."""
    plain = functools.partial(unicodedata.normalize, "NFKC")
    text = re.sub("[⁰¹²³⁴-⁻ⁿ]+", lambda raised: f"^{{{plain(raised[0])}}}", text)
    text = re.sub("[₀-₋]+", lambda lowered: f"_{{{plain(lowered[0])}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda part: r"\frac{{{}}}{{{}}}".format(*plain(part[0]).split("⁄")), text)
    text = plain(text.translate(_SIGNS)).translate(_SIGNS)  # normalising may produce further signs
    text = re.sub(" {3,}", "  ", text)  # a long run would make later patterns slow
    text = re.sub(r"(?<=\d)\\[,; ](?=\d{3}(?!\d))", "", text)  # 1\,000
    text = re.sub(r"(?<![a-zA-Z\\])sqrt(?=\()", "√", text)  # sqrt(2)
    text = re.sub(r"\\boxed\{\s*\}", "a box", text)  # an empty box is not an answer
    text = re.sub(r"\\boxed +(-?\w+(\.\d+)?)", r"\\boxed{\1}", text)  # \boxed 18
    text = re.sub(r"(?<![\w/.^])(\d+) ([1-9]\d?)/([1-9]\d?)\b(?![/.]\d)", r"\1\\frac{\2}{\3}", text)  # 1 1/2
    for _ in range(3):  # roots within roots
        text = _ROOT.sub(_latex_root, text)
    text = re.sub(r"\\mathrm\{([ei])\}", r" \1", text)  # or e and i would pass for units
    text = re.sub(r"(?<=\d)\*\*(?=-?\d)", "^", text)  # 2**3
    text = re.sub(r"(?<=\d) ?x ?(?=10\^)", r" \\times ", text)  # 3 x 10^4
    text = re.sub(r"(?<![a-zA-Z\\])pi\b", r"\\pi", text)  # 2pi
    return re.sub(r"\^(-\d+)", r"^{\1}", text)  # 10^-4


def _delimit_formulas(text: str) -> str:
    """Put bare formulas in LaTeX delimiters. In a sentence, math-verify would read 7\\pi or 7e-9 as 7."""

    def delimit(found: re.Match[str]) -> str:
        formula = (found["bare"] or "").rstrip("-+*/=( ")
        if formula.count(")") > formula.count("("):
            formula = formula.rpartition(")")[0]
        if not re.search(r"\\(?!times|cdot)|\^|\d[eE]", formula):  # plain arithmetic needs no delimiters
            return found[0]
        return rf"\({formula}\){found[0][len(formula) :]}"

    return _BARE_FORMULA.sub(delimit, text)


def _joins_a_list(between: str) -> bool:
    """Return whether text between two answers is, markup aside, only a comma, "and", "or", or like "or x = "."""
    words = re.sub(r"\\(?:text\w*|mbox|q?quad|[^a-zA-Z])|[\s$*&~{}]", "", between)
    return bool(re.fullmatch(r"(?i)|(?:[,;]|and|or)+(?:[a-z](?:_\w+)?=)?", words))


def _last_list(text: str, spans: Iterable[tuple[int, int, str]]) -> list[str]:
    """Return the contents of the last spans that form one list. `spans` are (start, end, content), last first."""
    contents: list[str] = []
    following = len(text)
    for start, end, content in spans:
        if contents and (end > following or not _joins_a_list(text[end:following])):
            break
        contents.append(content.strip())
        following = start
    return list(dict.fromkeys(reversed(contents)))


def _as_one_answer(parts: Sequence[str]) -> str:
    """Put several answers into one box, so that none of them counts alone."""
    if len(parts) == 1:
        return parts[0]
    bare = (re.sub(r"(?s)^\\boxed\{(.*)\}$", r"\1", for_math_verify(part)) for part in parts)
    return rf"\boxed{{{', '.join(bare)}}}"


def _boxes_backwards(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield (start, end, content) of each \\boxed{}, last first. Stop at one that is not closed."""
    for opening in reversed([*_BOX.finditer(text)]):
        rest = text[opening.end() :]
        depth = 1
        for brace in re.finditer(r"\\.|[{}]", rest):  # an escaped brace does not count
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                yield opening.start(), opening.end() + brace.end(), rest[: brace.start()]
                break
        else:
            return


def last_boxed(text: str) -> str | None:
    """Return the content of the last box. Boxes joined only by commas, "and" or "or" are one answer."""
    parts = _last_list(text, _boxes_backwards(text))
    return _as_one_answer(parts) if parts else None


def _without_remarks(line: str) -> str:
    """Remove the words after the answer from a line that begins with one."""
    statement = _REMARK.split(line)[0]
    is_sentence = re.match(r"[\s*]*([AI] )?[^\W\d_]{2}", statement)  # begins with a word
    if is_sentence or re.search(r"\d[^=]{0,20}=", re.sub(_FORMULA, "", statement)):  # or is like 9 * 2 = 18
        return line  # the answer may come later in it
    # A formula and then words: "$2\pi$ radians".
    formula = re.fullmatch(rf"[\s*]*({_FORMULA})\**(,? +(?!and|or)[^\W\d_]{{2}}.*)", _delimit_formulas(statement))
    return formula[1] if formula and not NOT_A_UNIT.search(formula[2]) else statement


def marked_answer(text: str) -> str | None:
    """Return the content of the last \\boxed{}, or else what follows the last ####, "Answer:" or "answer is"."""
    if (boxed := last_boxed(text)) is not None:
        return boxed
    markers = list(ANSWER_MARKER.finditer(text))
    if not markers:
        return None
    rest = _as_latex(text[markers[-1].end() :])
    line, _, later = re.sub(r"^(\s|\$\$|\\\[)+", "", rest).partition("\n")  # without an opening $$ or \[
    if re.search(r"(?i)\. +(or|wait|actually|maybe|no,|alternatively)(?!\w).*\d", line):  # "18. Wait, it is 20"
        return None
    is_formula = re.match(r"[\s*]*(?!\d+[.):] )[-$(\\\d][^=]*$", line)  # "18" or "$x$", but not "1. Find the total"
    is_heading = not is_formula and re.search(r"\d", later)  # with the working below it
    return _without_remarks(line) if line and not is_heading else None


def for_math_verify(answer: str) -> str:
    """Return a short answer in the form that math-verify reads best: boxed, and without markup or a unit."""
    if answer.startswith(r"\boxed{"):
        return answer
    written = _as_latex(answer[-1000:])
    answer = re.sub(r"\\?\$|(?<!\\)\\[][()]", "", written)  # dollar signs and LaTeX delimiters
    answer = "".join(sign for sign in answer if unicodedata.category(sign) not in ("Sc", "So"))  # € and ✓
    # Bold marks and punctuation at either end, and an opening "=", "\approx" or "Total:".
    answer = re.sub(r"^(\*\*|[\s=`]|\\approx|[^\W\d_]{3,}\**:)+|(\*\*|[\s.,`\ufe0f])+$", "", answer)
    answer = _SHORT_UNIT.sub("", answer)
    if amount := AMOUNT.fullmatch(answer):
        if not NOT_A_UNIT.search(amount["words"] or ""):
            number = Decimal(re.sub(r"[,\s]", "", amount["number"]))
            return rf"\boxed{{{number:f}}}"
        if "=" not in answer:
            return rf"\boxed{{{answer}}}"
    is_sentence = has_prose(re.sub(r" (and|or) ", ", ", answer))
    return _delimit_formulas(written) if is_sentence else rf"\boxed{{{answer}}}"


def _may_hold_an_answer(text: str) -> bool:
    """Return whether the text has a digit, LaTeX or an answer marker, or is a single letter."""
    return bool(re.search(r"(?i)[\d\\$]|<answer>|^\W*\w\W*$", _as_latex(text)) or ANSWER_MARKER.search(text))


def final_answer(completion: str) -> str:
    """Return the part of a completion that math-verify should read."""
    text = completion[-CHECKED_TAIL:].strip()
    conclusion = re.split(r"(?i)</think(?:ing)?>|\[/think\]", text)[-1]
    if conclusion != text and (_may_hold_an_answer(conclusion) or _ANSWER_IN_WORDS.search(conclusion)):
        text = conclusion.strip()
    tags = [tag for tag in _ANSWER_TAG.finditer(text) if tag[2] or _may_hold_an_answer(tag[1])]
    if tags and not _BOX.search(text, tags[-1].end()):
        parts = _last_list(text, ((*tag.span(), tag[1]) for tag in reversed(tags)))
        return _as_one_answer([final_answer(part) for part in parts])
    text = _as_latex(re.sub(r"</?[a-zA-Z_]{3,}>", "\n", text).strip())  # other tags, or one that the prompt opened
    if (marked := marked_answer(text)) is not None:
        return for_math_verify(marked)
    # Several lines, words or chained equations show a worked solution rather than a bare answer.
    is_working = re.search(r"\n|[^\W\d_]{2}[ ,:]|= *\S+ *=", _LATEX_WORD.sub("#", text))
    if not is_working and len(text) < 200:
        return for_math_verify(text)
    # math-verify takes the last number or formula, unless the word "answer" points it to an earlier one.
    return _delimit_formulas(re.sub("(?i)answer", "", text))


def as_text(answer: object) -> str:
    """Return a reference answer as text. The float 18.0 becomes "18", and 1e-05 becomes "0.00001"."""
    return format(Decimal(str(answer)).normalize(), "f") if isinstance(answer, float) else str(answer).strip()


def reference_answer(answer: object) -> str:
    """Return the part of a reference answer, which may be a worked solution, that math-verify should read."""
    text = as_text(answer)[-CHECKED_TAIL:]
    if _ANSWER_TAG.search(text):
        return final_answer(text)
    marked = text.rpartition("####")[2] if "####" in text else marked_answer(text)
    return for_math_verify(text if marked is None else marked)


# ---- Math: comparing answers in separate processes


def serve_math_checks() -> None:
    """Answer one JSON request a line. This source is a checker process's whole program, so it has its own imports."""
    import contextlib
    import json
    import logging
    import re
    import resource
    import signal
    import sys

    import sympy
    from math_verify import grader, parse, verify

    library_equal = grader.sympy_numeric_eq
    operator = r"(?:[-+*×÷]|\\times|\\cdot|\\div| / )"
    # Arithmetic on plain numbers that has not been worked out: "4 + 7".
    calculation = re.compile(rf"(?=.*[\d)]\s*{operator}[\s(]*-?\d)(?:[-+*×÷/\d\s.,()]|\\times|\\cdot|\\div)+=?\s*")

    def numerically_equal(one: Any, other: Any, *precision: int) -> bool:
        """Replace math-verify's test, which rounds to six decimals and so finds all small numbers equal."""
        with contextlib.suppress(Exception):  # such as matrices, whose elements come back here
            if not any(side.is_Matrix or side.has(sympy.UnevaluatedExpr) for side in (one, other)):  # a percentage
                decimals = {n: sympy.Rational(str(n)) for side in (one, other) for n in side.atoms(sympy.Float)}
                exact = [side.xreplace(decimals).doit() for side in (one, other)]
                gap = exact[0] - exact[1]
                if not (decimals and one.is_number and other.is_number):
                    may_be_zero = gap.is_number and gap.is_zero is not False
                    return gap == 0 or (may_be_zero and library_equal(one, other, *precision))
                size = max(abs(side.evalf()) for side in exact)
                if gap == 0 or size < 1e-3:
                    return bool(abs(gap.evalf()) <= 5e-6 * size)  # six digits
        return library_equal(one, other, *precision)

    def read(text: str, fallback: str) -> list[Any]:
        """Return every reading of the text: 2e-1 may be 0.2, or hold Euler's number."""
        mode = "first_match" if text.startswith(r"\boxed{") else "any_match"  # no part of an unreadable box may count
        unsigned = re.sub(r"(?<=\d)e(?=\d)", "E", text)
        readings = dict.fromkeys([re.sub(r"(?<=\d)e(?=[-+]\d)", "E", unsigned), unsigned])
        options = {"fallback_mode": fallback, "extraction_mode": mode, "parsing_timeout": None}
        return [found for reading in readings for found in parse(reading, **options)]

    def is_correct(reference: str, candidate: str | None) -> bool:
        expected = read(reference, "no_fallback")
        if not expected or candidate is None:
            return bool(expected)
        found = read(candidate, "first_match") if candidate else []
        # math-verify would work out "4 + 7" itself, and so reward a model for repeating the question.
        if found and getattr(expected[0], "is_Number", False) and calculation.fullmatch(str(found[-1])[:200]):
            return False
        bases = [set(re.findall(r"\d_\{?(\d+)", text)) for text in (reference, candidate)]  # it ignores the 2 of 101_2
        if all(bases) and bases[0] != bases[1]:
            return False
        return bool(verify(expected, found, timeout_seconds=None))

    grader.sympy_numeric_eq = numerically_equal
    logging.disable()
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # the trainer saves first, and then closes the pipe
        signal.signal(stop, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    verify(parse(r"\boxed{\frac{1}{2}}"), parse("$x + 1$"))  # the first call builds the parser, so it is not timed
    for line in sys.stdin:
        reference, candidate, seconds = json.loads(line)
        # The kernel ends this process at the limit, even inside a C routine. CPU time does not depend on the load.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        correct = is_correct(reference, candidate)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(correct), flush=True)


class MathCheckers:
    """Processes that run math-verify, started on demand. An answer such as 9^9^9^9 kills one of them, not the run."""

    def __init__(self) -> None:
        # Read now: the file may have been edited by the time that a process is replaced.
        self.program = (
            f"from __future__ import annotations\n{inspect.getsource(serve_math_checks)}\nserve_math_checks()"
        )
        self._begin_without_processes()

    def _begin_without_processes(self) -> None:
        self._owner = os.getpid()
        self.idle: queue.LifoQueue[subprocess.Popen[str] | None] = queue.LifoQueue()
        for _ in range(MATH_WORKERS):
            self.idle.put(None)

    def _start(self) -> subprocess.Popen[str]:
        command = [sys.executable, "-P", "-W", "ignore", "-c", self.program]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)

    def check(self, reference: str, candidate: str | None, seconds: float) -> bool | None:
        """Return whether the two are equal, or with no candidate whether the reference parses. None is a time-out."""
        if self._owner != os.getpid():  # after a fork, the pipes are the parent's
            self._begin_without_processes()
        process = self.idle.get()
        try:
            if process is None or process.poll() is not None:
                process = self._start()
            print(json.dumps([reference, candidate, seconds]), file=process.stdin, flush=True)
            if reply := cast(TextIO, process.stdout).readline():
                return bool(json.loads(reply))
            process.communicate()
            if process.returncode != -signal.SIGPROF:
                raise RuntimeError(f"the math-verify process ended with status {process.returncode}")
            return None
        finally:
            self.idle.put(process)


MATH_CHECKERS = MathCheckers()


# ---- Built-in rewards

_Text = str | list[Message]  # a prompt or a completion: messages if the prompt is a chat


def answer_problem(answer: object) -> str | None:
    """Return what is wrong with a reference answer, or None."""
    if is_blank(answer) or answer == [] or answer != answer:  # the last is NaN
        return "the reference answer is empty"
    if isinstance(answer, list):
        return next(filter(None, map(answer_problem, answer)), None)
    return None if isinstance(answer, str | int | float) else f"the reference answer {excerpt(answer, 80)} is not text"


def math_answer_problem(answer: object) -> str | None:
    if problem := answer_problem(answer):
        return problem
    for text in map(as_text, accepted(answer)):
        reference = reference_answer(text)
        if _MISSING.fullmatch(text.rpartition("####")[2].strip("$ ")) or re.search(r"(?i)\{(n/a|nan)\}+$", reference):
            return f"the reference answer {excerpt(answer, 80)} marks a missing value; write a word as \\text{{...}}"
        if re.fullmatch(r"""\[\s*(["']).*\1\s*\]""", text):  # ['1', '2']
            return f"the reference answer {excerpt(answer, 80)} is a list saved as text; parse it with data.map"
        if not parses_as_math(reference):
            return f"the reference answer {excerpt(answer, 80)} is no number or formula, and has no \\boxed{{}} or ####"
    return None


@functools.lru_cache(maxsize=1 << 16)
def parses_as_math(reference: str) -> bool:
    if re.fullmatch(rf"\\boxed\{{{NUMBER}\}}", reference):
        return True
    return reference.startswith(r"\boxed{") and bool(MATH_CHECKERS.check(reference, None, 10))


def accepted(answer: Any) -> list[Any]:
    """Return the accepted answers. A reference that is a list accepts any of its items."""
    return answer if isinstance(answer, list) else [answer]


def completion_text(completion: _Text, after_think: bool = False) -> str:
    """Return the last message's text. With `after_think`, only what follows </think>, or "" if there is none."""
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    if not after_think:
        return text
    _, closed, conclusion = text.rpartition("</think>" if "</think>" in text else "[/THINK]")  # or Mistral's tag
    return conclusion if closed else ""


def math_reward(
    completions: Sequence[_Text],
    answer: Sequence[Any],
    after_think: bool = False,
    time_limit: float = 5.0,
    log_metric: Callable[[str, float], None] | None = None,
    **_: Any,
) -> list[float]:
    """Score 1 if the final answer equals the reference mathematically. Over `time_limit` CPU seconds scores 0."""
    scores = []
    for completion, reference in zip(completions, answer, strict=True):
        if problem := math_answer_problem(reference):
            raise ValueError(problem)
        candidate = final_answer(completion_text(completion, after_think))
        verdicts = [
            candidate == expected or MATH_CHECKERS.check(expected, candidate, time_limit)
            for expected in map(reference_answer, accepted(reference))
        ]
        scores.append(float(any(verdicts)))
        if log_metric:
            log_metric("math_timeout_rate", float(None in verdicts))
    return scores


def exact_match_reward(
    completions: Sequence[_Text], answer: Sequence[Any], after_think: bool = False, ignore_case: bool = False, **_: Any
) -> list[float]:
    """Score 1 if the completion is the reference answer, apart from white space around it, else 0."""
    fold = str.casefold if ignore_case else str
    scores = []
    for completion, reference in zip(completions, answer, strict=True):
        text = fold(completion_text(completion, after_think).strip())
        scores.append(float(text in [fold(as_text(option)) for option in accepted(reference)]))
    return scores


def format_reward(
    completions: Sequence[_Text], pattern: str, prompt_text: Sequence[str] | None = None, **_: Any
) -> list[float]:
    """Score 1 if `pattern` is found in the completion, else 0. A <think> that ends the prompt counts as part of it."""
    scores = []
    for completion, prompt in zip(completions, prompt_text or [""] * len(completions), strict=True):
        opened = re.search(r"<think>\s*\Z", prompt)
        text = (opened[0] if opened else "") + completion_text(completion)
        scores.append(float(re.search(pattern, text.strip(), re.DOTALL) is not None))
    return scores


def environment_reward(environment_reward: Sequence[float | None]) -> list[float | None]:
    """Score each episode with the reward that the environment gave at its end."""
    return list(environment_reward)


# ---- Calling the user's code with a time limit

_POLL_SECONDS = 0.1  # how often a wait for a reward checks for a time-out or a stop


def start_event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(initializer=_use_this_ranks_gpu))  # for asyncio.to_thread

    def run() -> None:
        _use_this_ranks_gpu()
        with closing(loop):
            loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop


@functools.cache
def reward_event_loop() -> asyncio.AbstractEventLoop:
    """Return the one event loop of all async rewards. Their clients stay bound to the first loop that they see."""
    return start_event_loop()


class TimedOut(TimeoutError):
    """A call exceeded this script's time limit, as opposed to a time-out within the user's code."""


class _Deadline:
    """The time limit of one call. It can be restarted from any thread."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.restart()

    def restart(self) -> None:
        self.ends_at = time.monotonic() + self.seconds

    @property
    def remaining(self) -> float:
        return self.ends_at - time.monotonic()

    def wait_for(self, future: Future[Any]) -> bool:
        """Wait until the future is done or the time is up, and return whether it is done."""
        while not future.done() and self.remaining > 0:
            wait([future], self.remaining)
        return future.done()


class Worker:
    """One thread for calls that belong together, such as those on an SQLite connection.

    A thread that hangs cannot be killed, so it is left behind, and the next call gets another.
    """

    def __init__(self, loop: Callable[[], asyncio.AbstractEventLoop], uses_gpu: bool = True) -> None:
        self.loop, self.uses_gpu = loop, uses_gpu
        self.jobs: queue.SimpleQueue[Any] | None = None

    def call(self, call: Callable[[], Any], seconds: float | _Deadline) -> Any:
        """Return the result of a sync or async call, or raise TimedOut."""
        deadline = seconds if isinstance(seconds, _Deadline) else _Deadline(seconds)
        if self.jobs is None:
            self.jobs = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=[iter(self.jobs.get, None)], daemon=True).start()
        future = Future[Any]()
        self.jobs.put((call, deadline, future))
        if not deadline.wait_for(future):
            self.close()
            raise TimedOut
        return future.result()

    def _serve(self, jobs: Iterable[tuple[Callable[[], Any], _Deadline, Future[Any]]]) -> None:
        for call, deadline, future in jobs:
            try:
                if self.uses_gpu:
                    _use_this_ranks_gpu()
                future.set_result(self._resolve(call(), deadline))
            except BaseException as error:
                future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    def _resolve(self, result: Any, deadline: _Deadline) -> Any:
        if not inspect.isawaitable(result):
            return result
        running = asyncio.run_coroutine_threadsafe(self._awaited_in_time(result, deadline), self.loop())
        if not deadline.wait_for(running):
            running.cancel()
            raise TimedOut
        return running.result()

    @staticmethod
    async def _awaited_in_time(result: Awaitable[Any], deadline: _Deadline) -> Any:
        if deadline.remaining <= 0:  # the loop was blocked, and a call that was given up must not begin now
            asyncio.ensure_future(result).cancel()
            raise TimedOut
        try:
            return await result
        except (SystemExit, KeyboardInterrupt) as error:  # these would end the loop
            raise RuntimeError(repr(error)) from error

    def close(self) -> None:
        if self.jobs:
            self.jobs.put(None)
        self.jobs = None


def call_in_thread(call: Callable[[], Any], seconds: float | _Deadline, uses_gpu: bool = True) -> Any:
    with closing(Worker(reward_event_loop, uses_gpu)) as worker:
        return worker.call(call, seconds)


class _Abandoned(BaseException):
    """Ends a call on the main thread. It passes through the function's `except Exception`."""


def call_on_main_thread(
    call: Callable[[], Any], seconds: float | _Deadline, is_unwanted: Callable[[], bool] = lambda: False
) -> Any:
    """Run a call that sets alarms, as math-verify does. SIGALRM is left to it, so the time limit uses SIGUSR2."""
    deadline = seconds if isinstance(seconds, _Deadline) else _Deadline(seconds)
    returned = Future[None]()

    def abandon(*_: object) -> None:
        if not returned.done():
            raise _Abandoned

    def interrupt_when_due() -> None:
        while not wait([returned], _POLL_SECONDS).done:
            if deadline.remaining <= 0 or is_unwanted():  # again and again, in case the function swallows it
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
                wait([returned], 1)

    signal.signal(signal.SIGUSR2, abandon)
    try:
        threading.Thread(target=interrupt_when_due, daemon=True).start()
        return call()
    except _Abandoned:
        raise TimedOut from None
    finally:
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        returned.set_result(None)


class _NeedsMainThread(RewardError):
    """The call must be repeated on the main thread."""


# During a reward's call and the tasks that it starts: an event that is set if it tries an alarm off the main thread.
_ALARM_ATTEMPT = contextvars.ContextVar[threading.Event | None]("alarm_attempt", default=None)
_FAILED_HANDLERS: dict[str, bool] = {}  # each FILE:LINE that failed to set a signal handler, and if it was reported


@functools.cache
def _notice_alarms() -> None:
    """Wrap the signal functions, to detect rewards that set an alarm off the main thread.

    There, setting a handler raises an error that the reward may swallow, and the alarm would hit the trainer.
    """
    alarms = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)

    def watch(module: ModuleType, name: str) -> None:
        original = getattr(module, name)

        @functools.wraps(original)
        def watched(*arguments: Any) -> Any:
            attempt = _ALARM_ATTEMPT.get()
            is_alarm = name != "signal" or arguments[0] in alarms
            if threading.current_thread() is not threading.main_thread():
                if attempt and is_alarm:
                    attempt.set()
                    raise ValueError("An alarm works only on the main thread.")
                if name == "signal" and (attempt or is_alarm):
                    caller = traceback.extract_stack(limit=3)[0]
                    _FAILED_HANDLERS.setdefault(f"{caller.filename}:{caller.lineno}", False)
            return original(*arguments)

        setattr(module, name, watched)

    watch(sys.modules["_signal"], "signal")  # which signal.signal calls, under whatever name it was imported
    watch(signal, "alarm")
    watch(signal, "setitimer")


# ---- Scoring samples

_Scores = Sequence[float | None] | np.ndarray | Tensor


class RewardFunction(Protocol):
    """A reward as in TRL: a sync or async function that is called with keyword arguments, once for each group.

    It names the arguments that it needs, and gets the others only if it takes `**kwargs`. Each list has one entry
    for each completion. Every column of the data row, such as `answer`, arrives as such a list, and the reward's
    `kwargs` from the config arrive as they are. Episodes add the lists `dialogue` and `environment_reward`.
    A function that names `heartbeat` gets a function that restarts its time limit.

    It returns one score for each completion. None means that the reward does not apply. NaN or an exception is a
    failure, which `on_error` handles; to find the cause, the function may be called again on part of the group.
    """

    def __call__(
        self,
        *,
        prompts: list[str | list[Message]],
        completions: list[str | list[Message]],  # messages if the prompt is a chat
        completion_ids: list[list[int]],
        prompt_text: list[str],  # after the chat template
        finish_reason: list[str],
        trainer_state: TrainerState,  # global_step, max_steps and epoch
        log_metric: Callable[[str, float], None],  # adds to metrics.jsonl
        log_extra: Callable[[str, Iterable[Any]], None],  # adds a column to the saved samples
        **columns: Any,
    ) -> _Scores | Awaitable[_Scores]: ...


class _CopiedOnUse(list[Any]):
    """A column's value for each sample, deep-copied when first read, so that unused columns cost nothing."""

    is_shared = True

    def own(self) -> list[Any]:
        if self.is_shared:
            self[:] = [copy.deepcopy(value) for value in super().__iter__()]
            self.is_shared = False
        return super().copy()

    def __getitem__(self, index: Any) -> Any:
        return self.own()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.own())

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self.own())

    def __add__(self, other: Any) -> Any:
        return self.own() + other

    def __radd__(self, other: Any) -> Any:
        return other + self.own()

    def __mul__(self, times: Any) -> Any:
        return self.own() * times

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.own(),)

    def pop(self, index: Any = -1) -> Any:
        self.own()
        return super().pop(index)

    copy = own


def _repeat_column(value: object, count: int, copy_now: bool) -> list[Any]:
    """Repeat a value for each sample. A reward that changes one entry changes neither the data nor the others."""
    values = [value] * count
    if isinstance(value, str | numbers.Number | None):
        return values
    return _CopiedOnUse(values).own() if copy_now else _CopiedOnUse(values)


def _completion_messages(sample: Sample) -> list[Message]:
    if sample.dialogue:
        return copy.deepcopy(list(sample.dialogue.messages))
    return [{"role": "assistant", "content": sample.completion}]


def _completion_arguments(samples: Sequence[Sample]) -> dict[str, list[Any]]:
    """Return the arguments of a reward that differ between the samples of a group."""
    is_chat = not isinstance(samples[0].prompt.content, str)
    arguments: dict[str, list[Any]] = {
        "prompts": [copy.deepcopy(sample.prompt.content) for sample in samples],  # an environment may begin each anew
        "prompt_text": [sample.prompt.text for sample in samples],
        "completions": [_completion_messages(sample) if is_chat else sample.completion for sample in samples],
        "completion_ids": [sample.completion_ids for sample in samples],
        "finish_reason": [sample.finish_reason for sample in samples],
    }
    dialogues = [sample.dialogue for sample in samples if sample.dialogue]
    if dialogues:
        arguments["dialogue"] = [_completion_messages(sample) for sample in samples]
        arguments["environment_reward"] = [dialogue.reward for dialogue in dialogues]
    return arguments


def _checked_scores(scores: object, count: int) -> list[float | None]:
    if not isinstance(scores, list | tuple | np.ndarray | Tensor) or len(scores) != count:
        raise WrongCount(f"returned {excerpt(scores, 80)} for {count} completions; it must return one score each")
    return [None if score is None else float(score) for score in scores]


def _check_format_pattern(kwargs: Mapping[str, Any]) -> None:
    try:
        re.compile(kwargs["pattern"])
    except (KeyError, TypeError, re.error) as error:
        raise ConfigError(f"The reward 'format' needs a regular expression in kwargs.pattern: {error!r}") from error


def describe_failure(error: Exception, timeout: float) -> str:
    if isinstance(error, TimedOut):
        return f"timed out after {timeout:g} s"
    if isinstance(error, WrongResult):
        return str(error)
    return f"raised {excerpt(error)} at {_place_of(error)}"


class WrongResult(ValueError):
    """The user's code returned an unusable result, which the message describes."""


class WrongCount(WrongResult):
    """A reward did not return one score for each completion."""


@contextmanager
def _blaming_reward_model(name: str | None) -> Iterator[None]:
    try:
        yield
    except (RunError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers may raise anything at a checkpoint
        raise _loading_error(f"rewards: the model {name!r} cannot be used: {error}", error) from error


@functools.cache  # so that sources with the same reward model share it
def _open_reward_model(name: str, kwargs: str) -> Any:
    with _blaming_reward_model(name):
        return load_function(f"{_shipped_files()}/configs/tasks/reward_model.py:RewardModel")(
            name, **json.loads(kwargs)
        )


class Reward:
    """Calls one RewardFunction, and traces each failure to the sample that caused it."""

    SUPPLIED = {"prompts", "completions", "completion_ids", "finish_reason", "prompt_text"}
    SUPPLIED |= {"trainer_state", "log_metric", "log_extra"}
    OF_DIALOGUES = {"dialogue", "environment_reward"}

    def __init__(self, config: RewardConfig) -> None:
        self.config, self.title = config, config.title
        built_in: dict[str, Any] = {"math": math_reward, "exact_match": exact_match_reward, "format": format_reward}
        built_in["environment"] = environment_reward
        _notice_alarms()  # before the reward's file imports the functions that this replaces
        self._model = _open_reward_model(config.model, json.dumps(config.kwargs)) if config.model else None
        self.function: RewardFunction = self._model or built_in.get(config.name) or load_function(config.name)
        _restore_text(config.kwargs, self.function)
        parameters = inspect.signature(self.function).parameters.values()
        self.named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        required = {name for name, p in self.named.items() if p.default is p.empty}
        self.needed_columns = required - self.SUPPLIED - config.kwargs.keys() - {"heartbeat"}
        self.check_kwargs(strict=config.name in built_in or not self.takes_any)
        self._sets_alarms = False
        self.on_main_thread = config.main_thread is True and not inspect.iscoroutinefunction(self.function)
        self.pool = ThreadPoolExecutor(config.concurrency)
        # Scorer._connect sets these two.
        self._on_heartbeat: Callable[[str], None] = lambda news: None
        self._is_stopping: Callable[[], bool] = lambda: False

    def check_kwargs(self, strict: bool) -> None:
        unknown = self.config.kwargs.keys() - self.named.keys()
        if strict and unknown:
            name = min(unknown)
            raise ConfigError(f"The reward {self.title!r} has no argument {name!r}.{did_you_mean(name, self.named)}")
        for name, value in self.config.kwargs.items():
            if name in self.named and isinstance(self.named[name].default, bool) and isinstance(value, str):
                raise ConfigError(f"The reward {self.title!r} needs true or false for {name!r}, not {value!r}")
        if self.function is format_reward:
            _check_format_pattern(self.config.kwargs)

    def columns(self, prompt: Prompt) -> dict[str, Any]:
        """Return the row's columns, each also in the letter case in which the function names it."""
        respelled = {name: v for name in self.named for key, v in prompt.columns.items() if same_name(key, name)}
        return respelled | prompt.columns

    def check_columns(self, prompts: Iterable[Prompt], in_dialogues: bool = False) -> None:
        needed = self.needed_columns - self.OF_DIALOGUES if in_dialogues else self.needed_columns
        for prompt in prompts:
            if needed <= prompt.columns.keys():
                continue
            if missing := needed - self.columns(prompt).keys():
                raise ConfigError(
                    f"{prompt.place}: the reward {self.title!r} takes {min(missing)!r}, which is neither in its kwargs "
                    f"nor among the columns {excerpt(list(prompt.columns))}"
                )

    def call(self, samples: Sequence[Sample], state: TrainerState, logged: bool = True) -> list[float | None]:
        """Return the function's scores for samples of one prompt. Unless `logged`, discard what it logs."""
        metrics: list[tuple[str, float]] = []

        def log_metric(name: str, value: float) -> None:
            metrics.append((name, float(value)))

        def log_extra(name: str, values: Iterable[Any]) -> None:
            logged_samples = samples if logged else []
            for sample, value in zip(logged_samples, values, strict=False):
                sample.outcome.logged_columns[name] = value

        arguments = self._arguments(samples, trainer_state=state, log_metric=log_metric, log_extra=log_extra)
        try:
            scores = self._call_in_time(arguments)
        except _NeedsMainThread:
            metrics.clear()
            if threading.current_thread() is not threading.main_thread():
                raise
            return self.call(samples, state, logged)
        finally:
            if logged:
                samples[0].outcome.logged_metrics += metrics
        return _checked_scores(scores, len(samples))

    def _arguments(self, samples: Sequence[Sample], **extras: object) -> dict[str, Any]:
        """Return the keyword arguments that the function takes."""
        prompt = samples[0].prompt
        shared = self.columns(prompt).items()
        columns = {name: _repeat_column(value, len(samples), name in self.named) for name, value in shared}
        if any(sample.images for sample in samples):  # also those of observations
            images = _CopiedOnUse(map(_image_column, samples))
            columns["images"] = images.own() if "images" in self.named else images
        arguments = columns | _completion_arguments(samples) | extras
        if self.config.name in BUILT_IN_REWARDS:  # a column called `time_limit` is not an option
            known = self.SUPPLIED | self.OF_DIALOGUES | {"answer"}
            arguments = {name: value for name, value in arguments.items() if name in known}
        taken = {name: value for name, value in arguments.items() if self.takes_any or name in self.named}
        return taken | self.config.kwargs

    def _call_in_time(self, arguments: dict[str, Any]) -> Any:
        deadline = _Deadline(self.config.timeout)

        def heartbeat(news: str = "") -> None:
            deadline.restart()
            self._on_heartbeat(news)

        if "heartbeat" in self.named:  # only by name: a function with **columns would take it for a column
            arguments = {"heartbeat": heartbeat} | arguments
        call = functools.partial(self.function, **arguments)
        if not self.on_main_thread:
            return self._call_in_background(call, deadline)
        if threading.current_thread() is not threading.main_thread():  # it was submitted before that was known
            raise _NeedsMainThread(f"The reward {self.title!r} must be called on the main thread.")
        return call_on_main_thread(functools.partial(_resolved_here, call), deadline, self._is_stopping)

    def _call_in_background(self, call: Callable[[], Any], deadline: _Deadline) -> Any:
        attempt = threading.Event()

        def watched_call() -> Any:
            _ALARM_ATTEMPT.set(None if self.config.main_thread is False else attempt)
            return call()

        try:
            return call_in_thread(watched_call, deadline)
        finally:
            if attempt.is_set():  # even if the function caught the error and returned scores
                self.on_main_thread = self._sets_alarms = True
                raise _NeedsMainThread(f"The reward {self.title!r} sets an alarm, and so needs the main thread.")

    def describe(self, error: Exception) -> str:
        return describe_failure(error, self.config.timeout)

    def find_culprits(self, group: Sequence[Sample], state: TrainerState) -> None:
        """After a group's call failed, try its samples alone, and mark those that fail again."""
        time_outs = 0
        for sample in group:
            try:
                self.call([sample], state, logged=False)
            except _NeedsMainThread:
                raise
            except Exception as error:
                if self._is_stopping():
                    return
                sample.outcome.failures[self.title] = self.describe(error)
                if isinstance(error, TimeoutError):
                    time_outs += 1
                if self.config.on_error == "stop" or time_outs == 3:  # a stalled service would cost a time-out each
                    return

    def score(self, group: Sequence[Sample], state: TrainerState, retry: bool = True) -> None:
        """Give each sample an entry in `rewards` or in `failures`."""
        try:
            scores = self.call(group, state)
        except _NeedsMainThread:
            for sample in group:
                sample.outcome.failures.pop(self.title, None)
            raise
        except Exception as error:
            if self._is_stopping():
                return
            if retry and not isinstance(error, WrongCount):
                self.find_culprits(group, state)
            rest = [sample for sample in group if self.title not in sample.outcome.failures]
            if len(rest) == len(group):
                for sample in group:
                    sample.outcome.failures[self.title] = f"{self.describe(error)} (for the whole group)"
            elif rest and self.config.on_error == "skip":
                self.score(rest, state, retry=False)  # together again, since a reward may compare them
        else:
            for sample, score in zip(group, scores, strict=True):
                self._record(sample, score)
        failed = [sample for sample in group if self.title in sample.outcome.failures]
        if failed and self.config.on_error == "stop" and not self._is_stopping():
            raise RewardError(f"{self.blame(failed[0])}\nTo leave such samples out, give it on_error: skip.")

    def _record(self, sample: Sample, score: float | None) -> None:
        if score is None or math.isfinite(score):
            sample.outcome.rewards[self.title] = score
            return
        cause = sample.outcome.logged_columns.get(f"{self.config.name.rpartition(':')[2]}_error")
        detail = f" ({excerpt(cause, 400)})" if cause else ""
        sample.outcome.failures[self.title] = f"returned {score}{detail}"

    def blame(self, sample: Sample) -> str:
        return f"The reward {self.title!r} {sample.outcome.failures[self.title]} on {sample.place}"


class Scorer:
    """Runs all rewards. A group is submitted as soon as it is complete, and scored while generation continues."""

    def __init__(self, configs: Sequence[RewardConfig]) -> None:
        self.rewards = [Reward(config) for config in configs]
        self.pending: list[Callable[[], None]] = []
        self._is_stopping: Callable[[], bool] = lambda: False
        names = {config.name for config in configs}
        self.check_answer: Callable[[Any], str | None] | None = None
        if "math" in names:
            self.check_answer = math_answer_problem
        elif "exact_match" in names:
            self.check_answer = answer_problem

    def _connect(self, ranks: Ranks, say: Callable[[str], None]) -> None:
        """Count a reward's heartbeat as progress, and give up on all rewards when the run is asked to stop."""

        def on_heartbeat(news: str) -> None:
            ranks.advance()
            if news:
                say(excerpt(news, 400)[1:-1])  # without the quotes

        self._is_stopping = lambda: bool(ranks.stop_reason)
        for reward in self.rewards:
            reward._on_heartbeat, reward._is_stopping = on_heartbeat, self._is_stopping

    def submit(self, group: Sequence[Sample], state: TrainerState) -> None:
        group = [sample for sample in group if sample.finish_reason != "error"]
        if not group:
            return
        for reward in self.rewards:
            job = functools.partial(reward.score, group, state)
            if not reward.on_main_thread:
                job = functools.partial(self._wait_for, reward.pool.submit(job), job)
            self.pending.append(job)

    def _wait_for(self, job: Future[None], repeat_here: Callable[[], None]) -> None:
        while not self._is_stopping():
            if wait([job], _POLL_SECONDS).done:
                return repeat_here() if isinstance(job.exception(), _NeedsMainThread) else job.result()

    def finish(self, samples: Iterable[Sample], on_progress: Callable[[], None] = lambda: None) -> None:
        """Wait for every submitted group, and total each sample's rewards."""
        pending, self.pending = self.pending, []
        for complete in pending:
            if self._is_stopping():  # the step is abandoned
                return
            complete()
            on_progress()
        for sample in samples:
            sample.outcome.rewards = {reward.title: sample.outcome.rewards.get(reward.title) for reward in self.rewards}
            scores = [(reward.config.weight, sample.outcome.rewards[reward.title]) for reward in self.rewards]
            parts = [weight * score for weight, score in scores if score is not None]
            sample.outcome.has_no_rewards = not self.rewards
            needs_no_score = not self.rewards and sample.finish_reason != "error"
            is_scored = (parts or needs_no_score) and not sample.outcome.failures
            sample.outcome.reward = math.fsum(parts) if is_scored else None

    def check_failures(self, samples: Sequence[Sample]) -> list[str]:
        """Return a warning for each reward that failed on some samples, or raise above its max_failure_rate."""
        warnings = []
        for reward in self.rewards:
            if failed := [sample for sample in samples if reward.title in sample.outcome.failures]:
                summary = f"{reward.blame(failed[0])}\nIt failed on {len(failed)} of {len(samples)} samples"
                if len(failed) > reward.config.max_failure_rate * len(samples):
                    raise RewardError(f"{summary}, more than its max_failure_rate of {reward.config.max_failure_rate}.")
                warnings.append(f"{summary}, which are left out.")
        unreported = [place for place, is_reported in _FAILED_HANDLERS.copy().items() if not is_reported]
        for place in unreported:
            _FAILED_HANDLERS[place] = True
            warnings.append(
                f"{place} could not set a signal handler, since it ran in a thread. If a reward or tool catches that "
                "error, its result may be wrong. Call such code directly from a reward with main_thread: true."
            )
        return warnings


# ============================================================ Objective

MAX_LOG_RATIO = 20.0  # keeps exp finite
GUARD_GAP_CAP = 5.0  # so that one outlier token cannot trip the guard, while a broken sample does


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    """Report an error in the user's function under the setting that names it."""
    try:
        yield
    except (RunError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ConfigError(f"{key}: the function {describe_failure(error, 0)}") from error


# ---- Advantages


def deviation(rewards: Iterable[float | None]) -> float:
    """The standard deviation of the rewards that are not None, plus an epsilon."""
    scored = [reward for reward in rewards if reward is not None]
    if len(scored) < 2:
        return 1e-6
    return float(np.std(scored, ddof=1)) + 1e-6


def group_advantages(rewards: Sequence[float | None]) -> list[float]:
    """Rewards standardised within a group. None gets 0, and so does a reward that is the mean up to rounding."""
    scored = np.array([reward for reward in rewards if reward is not None], np.float64)
    if len(scored) < 2:
        return [0.0] * len(rewards)
    mean, scale = scored.mean(), deviation(rewards)
    rounding = 2.0**-22 * np.abs(scored).max() + 1e-12  # of float32, in which a reward may have been computed
    advantages = []
    for reward in rewards:
        if reward is None or abs(reward - mean) <= rounding:
            advantages.append(0.0)
        else:
            advantages.append(float((reward - mean) / scale))
    return advantages


def rollout_advantages(groups: Sequence[Sequence[float | None]], config: GrpoConfig) -> list[float]:
    """The advantages of all groups, in order. Other baselines and scales are factors on `group_advantages`."""
    advantages = []
    batch_deviation = deviation(itertools.chain(*groups))
    for rewards in groups:
        own_deviation = deviation(rewards)
        divisor = {"group": own_deviation, "batch": batch_deviation, "none": 1.0}[config.normalize_rewards]
        factor = own_deviation / divisor
        if config.use_leave_one_out_baseline:
            size = sum(reward is not None for reward in rewards)
            factor *= size / max(size - 1, 1)
        advantages += [advantage * factor for advantage in group_advantages(rewards)]
    return advantages


def has_signal(group: Sequence[Sample], reward: str | None) -> bool:
    """Whether the group's episodes differ in the reward of this title. Without such a reward, the total counts."""
    scored = [outcome for outcome in _outcomes(group) if outcome.reward is not None]
    return any(group_advantages([outcome.rewards.get(reward or "", outcome.reward) for outcome in scored]))


def overlong_penalty(length: int, limit: int, buffer: float) -> float:
    """DAPO's length penalty: 0 until the buffer begins, and from there linear down to -1 at the limit."""
    return min(0.0, (limit - buffer - length) / buffer)


def _own_advantages(config: _AdvantageFunctionConfig, groups: Sequence[Sequence[Sample]]) -> list[float]:
    """What grpo.advantage_function gives for these scored episodes, in order."""
    if not groups:
        return []
    rewards = [np.array([sample.outcome.reward for sample in group], np.float64) for group in groups]
    copies = [[sample._copy() for sample in group] for group in groups]
    with _blaming("grpo.advantage_function"):
        result = load_function(config.name)(rewards, copies, **config.kwargs)
        try:
            advantages = [[float(value) for value in group] for group in result]
        except (TypeError, ValueError, RuntimeError):
            raise WrongResult(f"returned {excerpt(result, 80)}, and not a list of numbers for each group") from None
        sizes, expected = ([len(group) for group in table] for table in (advantages, groups))
        if sizes != expected:
            raise WrongResult(f"returned groups of the sizes {excerpt(sizes, 80)} for {excerpt(expected, 80)}")
        for values, given in zip(advantages, groups, strict=True):
            if not all(map(math.isfinite, values)):
                shown = excerpt([sample.outcome.reward for sample in given], 80)
                raise WrongResult(f"returned {excerpt(values, 80)} for the rewards {shown} of {given[0].prompt.place}")
    return list(itertools.chain(*advantages))


def _assign_advantages(samples: Sequence[Sample], config: Config, ranks: Ranks | None = None) -> None:
    """The length penalty is added here, after dynamic sampling, or tied groups would seem to differ in reward."""
    episodes = _by_episode(samples)
    buffer = config.overlong_buffer_tokens
    for episode in episodes:
        outcome = episode[0].outcome
        if buffer and outcome.reward is not None:
            is_agents = episode[0].dialogue and episode[0].dialogue.is_agents  # whose limit leaves out observations
            length = sum(sample.length if is_agents else sample.completion_length for sample in episode)
            limit = config.generation.max_new_tokens  # which an agent's parallel calls can exceed
            penalty = overlong_penalty(min(length, limit), limit, buffer)
            outcome.has_no_rewards = False
            outcome.rewards[OVERLONG_PENALTY] = penalty
            outcome.reward += config.grpo.reward_shaping.overlong_buffer_penalty * penalty
        for later in episode[1:]:
            later.outcome = outcome
    kept = [sample for sample in _first_parts(samples) if not sample.outcome.dropped]
    if config.grpo.advantage_function:
        groups = by_group(sample for sample in kept if sample.outcome.reward is not None)
        scored = list(itertools.chain(*groups))
        whole = by_group(_fetch_samples([scored], ranks, with_routes=False)) if ranks else groups
        compute = functools.partial(_own_advantages, config.grpo.advantage_function, whole)
        advantages = ranks.from_first(compute) if ranks else compute()  # ranks must agree, whatever the function does
    else:
        groups = by_group(sample for sample in kept if not sample.outcome.has_no_rewards)
        advantages = rollout_advantages([[sample.outcome.reward for sample in group] for group in groups], config.grpo)
    for sample, advantage in zip(itertools.chain(*groups), advantages, strict=True):
        sample.outcome.advantage = advantage


# ---- The loss


@dataclass(frozen=True)
class LossInputs:
    """What the loss knows of some tokens within the loss mask. Every tensor is [tokens]."""

    logprobs: Tensor  # the policy's, with their gradient, after temperature, top-p and top-k
    advantages: Tensor
    engine_logprobs: Tensor  # with which the tokens were sampled
    previous: Tensor  # the policy's logprobs before this step's first update, without a gradient
    reference: Tensor | None = None  # the reference model's logprobs, with a KL penalty or `uses_reference`
    sequences: Tensor | None = None  # numbers each token's sample from 0
    entropies: Tensor | None = None  # the policy's, with `uses_entropies`
    untruncated: Tensor | None = None  # with top-p or top-k: the policy's logprobs without them
    streams: Mapping[str, Tensor] = field(default_factory=dict)
    teacher: Tensor | None = None  # the teacher's logprobs, with distillation. `advantages` already has their term.

    def sequence_mean(self, values: Tensor) -> Tensor:
        """Give each token the mean of `values` over its sample."""
        if self.sequences is None:
            raise ConfigError("loss.function: sequence_mean needs loss.function.whole_sequences=true.")
        return over_sequences(values, self.sequences, True)

    def stream(self, name: str) -> Tensor:
        """A stream that was added to the samples, such as a teacher's logprobs. It is 0 in samples that lack it."""
        if name in _BUILT_IN_STREAMS:
            raise ConfigError(f"The stream {name!r} is built in. A loss term gets only those that were added.")
        return self.streams.get(name, torch.zeros_like(self.engine_logprobs))


def bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def kl_estimate(log_ratio: Tensor, kind: str = "k3") -> Tensor:
    """Schulman's estimators of KL(q, p), from log(p / q) at tokens sampled from q."""
    log_ratio = bounded(log_ratio)
    if kind == "k1":
        return -log_ratio
    if kind == "k2":
        return log_ratio.square() / 2
    return log_ratio.expm1() - log_ratio


def over_sequences(values: Tensor, sequences: Tensor | None, level: SequenceLevel) -> Tensor:
    """Give each token its sequence's mean of `values`, or with "product" their sum. False changes nothing."""
    if not level:
        return values
    numbers = torch.zeros_like(values, dtype=torch.int64) if sequences is None else sequences

    def total(terms: Tensor) -> Tensor:
        return torch.zeros_like(terms).index_add(0, numbers, terms).index_select(0, numbers)

    if level == "product":
        return total(values)
    return total(values) / total(torch.ones_like(values))


def surrogate_losses(logprobs: Tensor, ratio: Tensor, advantages: Tensor, config: LossConfig) -> tuple[Tensor, Tensor]:
    """The policy-gradient term, and where its ratio was clipped."""
    clipped = ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)
    if config.use_cispo:
        return -advantages * clipped.detach() * logprobs, clipped != ratio
    pessimistic = torch.where(advantages * clipped < advantages * ratio, clipped, ratio)
    if config.ratio_clip_c:
        pessimistic = torch.where(advantages < 0, pessimistic.clamp(max=config.ratio_clip_c), pessimistic)
    return -advantages * pessimistic, pessimistic != ratio


def _ratios(change: Tensor, inputs: LossInputs, config: LossConfig) -> Tensor:
    """Each token's PPO ratio, from `change`, which is log(policy / previous policy)."""
    level = config.sequence_level_importance_ratios
    log_ratio = over_sequences(change, inputs.sequences, level)
    if level and inputs.teacher is not None:
        # GSPO-token: the same value with each token's own gradient, or a sample's advantages would be averaged.
        count = over_sequences(torch.ones_like(change), inputs.sequences, level)
        log_ratio = log_ratio.detach() + count * (change - change.detach())
    return bounded(log_ratio).exp()


def engine_weights(gap: Tensor, sequences: Tensor | None, config: LossConfig) -> tuple[Tensor, Tensor]:
    """The importance sampling weights, and where they were out of bounds. `gap` is log(previous policy / engine)."""
    weights = bounded(over_sequences(gap, sequences, config.sequence_level_correction)).exp()
    within = weights.clamp(config.truncated_importance_sampling_ratio_min, config.truncated_importance_sampling_ratio)
    outside = within != weights
    if config.truncated_importance_sampling_type == "mask":
        return within * ~outside, outside
    return within, outside


def _own_losses(config: _LossFunctionConfig, inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
    """What loss.function gives: each token's loss, and the statistics that it may return beside those."""
    shape = inputs.logprobs.shape
    if not inputs.logprobs.numel():  # the pack of a rank that has nothing left to train on
        return inputs.logprobs, {}
    # Without the settings that ask for them, these two are there only at times, or without their gradient.
    inputs = replace(
        inputs,
        entropies=inputs.entropies if config.uses_entropies else None,
        sequences=inputs.sequences if config.whole_sequences else None,
    )
    with _blaming("loss.function"):
        result = load_function(config.name)(inputs, **config.kwargs)
        losses, statistics = result if isinstance(result, tuple) else (result, {})
        for name, values in [("its loss", losses), *statistics.items()]:
            if not isinstance(values, Tensor) or values.shape != shape:  # another would broadcast
                found = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else excerpt(values, 60)
                raise WrongResult(f"must give {name} for each token, in the shape {list(shape)}, and returned {found}")
        if inputs.logprobs.requires_grad and not losses.requires_grad:
            raise WrongResult("returned a loss that has no gradient")
    return losses, {f"loss_function/{name}": values.detach() for name, values in statistics.items()}


def _check_own_objective(config: Config) -> None:
    """Find what can be found wrong with the user's functions before any weight is loaded."""
    advantages, loss = config.grpo.advantage_function, config.loss.function
    if advantages:
        _check_call(advantages, "grpo.advantage_function", "rewards", "samples")
    if not loss:
        return
    _check_call(loss, "loss.function", "inputs")
    sequences = torch.tensor([0, 0, 0, 0, 1, 1], device="cuda" if torch.cuda.is_available() else "cpu")
    logprobs = torch.linspace(-2, -1, len(sequences), device=sequences.device, requires_grad=True)
    fixed = logprobs.detach()
    reference = fixed if config.loss._needs_reference else None
    untruncated = logprobs if config.generation.truncates else None
    inputs = LossInputs(logprobs, 1 - 2.0 * sequences, fixed, fixed, reference, sequences, -logprobs, untruncated)
    try:
        _own_losses(loss, replace(inputs, teacher=fixed if config._distils else None))
    except ConfigError as error:
        if "NoneType" not in str(error):
            raise
        raise ConfigError(
            f"{error}\ninputs.reference needs loss.function.uses_reference, inputs.entropies needs uses_entropies, "
            "inputs.sequences needs whole_sequences, inputs.teacher needs distillation.teacher, and "
            "inputs.untruncated is None without top-p and top-k."
        ) from error


def _check_call(config: _AdvantageFunctionConfig | _LossFunctionConfig, key: str, *arguments: str) -> None:
    function = load_function(config.name)
    _restore_text(config.kwargs, function)
    try:
        inspect.signature(function).bind(*arguments, **config.kwargs)
    except TypeError as error:
        raise ConfigError(f"{key}: {config.name} must take ({', '.join(arguments)}) and its kwargs: {error}") from None


def _token_losses(inputs: LossInputs, config: LossConfig) -> tuple[Tensor, dict[str, Tensor]]:
    """Each token's loss, and per-token statistics whose means become metrics."""
    logprobs, sequences = inputs.logprobs, inputs.sequences
    change = logprobs - inputs.previous  # log(policy / previous policy)
    gap = inputs.previous - inputs.engine_logprobs  # log(previous policy / engine)

    # The clipped policy gradient, or the user's loss
    if config.function:
        losses, statistics = _own_losses(config.function, inputs)
    else:
        losses, clipped = surrogate_losses(logprobs, _ratios(change, inputs, config), inputs.advantages, config)
        statistics = {"clip_fraction": clipped}
    statistics["approx_kl"] = kl_estimate(change.detach())
    if inputs.teacher is not None:
        statistics["teacher_kl"] = kl_estimate(inputs.teacher - inputs.previous, "k1")

    # The correction for tokens that the engine sampled with slightly other probabilities
    weights = torch.ones_like(gap)
    if config.use_importance_sampling_correction:
        weights, outside = engine_weights(gap, sequences, config)
        losses = losses * weights
        statistics |= {"truncated_importance_fraction": outside, "importance_weight": weights}

    # The KL penalty, over the whole vocabulary
    if inputs.reference is not None:
        kind = config.reference_policy_kl_type
        untruncated = logprobs if inputs.untruncated is None else inputs.untruncated
        kl = kl_estimate(inputs.reference - untruncated, kind)
        if config.use_on_policy_kl_approximation:
            # For the gradient of KL(policy, reference), k1 and k3 need that of the ratio too. k2 has it by itself.
            kl = kl * weights * bounded(change.detach() if kind == "k2" else change).exp()
        losses = losses + config.reference_policy_kl_penalty * kl
        statistics["kl"] = kl.detach()

    # Further terms, which are defined below
    for term in _active_terms(config):
        if term.uses_entropies and inputs.entropies is None:  # a caller of Pack.losses may have none
            continue
        values = term.values(inputs)
        losses = losses + getattr(config, term.key) * values
        if term.is_logged:
            statistics[f"loss_terms/{term.key}"] = values.detach()

    if config.seq_logprob_error_threshold:
        left_out = over_sequences(bounded(gap.abs()).exp(), sequences, True) > config.seq_logprob_error_threshold
        losses = losses * ~left_out
        statistics["logprob_error_masked_fraction"] = left_out
    return losses, statistics


# ---- Further loss terms


@dataclass(frozen=True)
class _LossTerm:
    function: Callable[[LossInputs], Tensor]
    key: str
    is_logged: bool
    uses_entropies: bool
    whole_sequences: bool

    def values(self, inputs: LossInputs) -> Tensor:
        try:
            values = self.function(inputs)
        except (TypeError, AttributeError) as error:
            if "NoneType" not in str(error):
                raise
            raise ConfigError(
                f"The loss term {self.key!r} used an input that is None ({error}). inputs.entropies needs "
                "uses_entropies=True, and inputs.reference needs loss.reference_policy_kl_penalty."
            ) from error
        if not isinstance(values, Tensor) or values.shape != inputs.logprobs.shape:  # another would broadcast
            found = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else excerpt(values, 60)
            raise ConfigError(
                f"The loss term {self.key!r} must return a value for each token, in the shape "
                f"{list(inputs.logprobs.shape)}. It returned {found}."
            )
        return values


_LOSS_TERMS: list[_LossTerm] = []


def _loss_term(
    key: str, description: str = "", *, uses_entropies: bool = False, whole_sequences: bool = False
) -> Callable[[Callable[[LossInputs], Tensor]], Callable[[LossInputs], Tensor]]:
    """Add a function's per-token values to the loss, weighted by the setting loss.KEY.

    `description` declares that setting, with a default of 0 and this text in --help, and the metric
    train/loss_terms/KEY. Leave it out only for a key that LossConfig has.
    `uses_entropies` gives the function `inputs.entropies`, with their gradient.
    `whole_sequences` is for a function that combines tokens. Without it, it may be given part of a sample.
    """

    def register(function: Callable[[LossInputs], Tensor]) -> Callable[[LossInputs], Tensor]:
        if (key in LossConfig.model_fields) == bool(description):
            raise ValueError(f"The loss term {key!r} needs a description if, and only if, it is a new setting.")
        if description:  # pydantic builds the schema at its first use, which is still to come
            LossConfig.model_fields[key] = FieldInfo.from_annotated_attribute(float, setting(0.0, description, ge=0))
        _LOSS_TERMS.append(_LossTerm(function, key, bool(description), uses_entropies, whole_sequences))
        return function

    return register


def _active_terms(config: LossConfig) -> list[_LossTerm]:
    return [term for term in _LOSS_TERMS if getattr(config, term.key)]


@_loss_term("entropy_bonus", uses_entropies=True)
def _negative_entropy(inputs: LossInputs) -> Tensor:
    assert inputs.entropies is not None
    return -inputs.entropies


# A new loss term goes here. docs/contributing.md has an example.


# ---- Top-p and top-k in the trainer


@torch.no_grad()
def find_cut(
    logits: Tensor, temper: Callable[[Tensor], Tensor], top_p: float, top_k: int | None, width: int = 256
) -> tuple[Tensor, Tensor]:
    """Apply top-k, then top-p, to logits [rows, vocabulary]. Returns the lowest kept logit, and how many kept equal it.

    `temper` is the increasing function from these logits to the ones that are sampled from.
    """
    top = logits.topk(min(top_k or width, logits.shape[1])).values
    probabilities = (temper(top) - temper(top if top_k else logits).logsumexp(1, keepdim=True)).exp()
    mass = probabilities.cumsum(1)
    threshold = top_p if top_p < 1 else math.inf
    count = (mass[:, :-1] < threshold).sum(1, keepdim=True) + 1
    lowest = top.gather(1, count - 1)
    places = count - (top > lowest).sum(1, keepdim=True)
    # Most nuclei are narrow, so only the other rows pay for a longer sort.
    if not top_k and width < logits.shape[1]:
        wide = (mass[:, -1] < top_p).nonzero()[:, 0]
        if len(wide):
            lowest[wide], places[wide] = find_cut(logits[wide], temper, top_p, None, 32 * width)
    return lowest, places


def kept_weights(logits: Tensor, is_target: Tensor, lowest: Tensor, places: Tensor) -> Tensor:
    """[rows, vocabulary]: 1 for a token that top-p and top-k keep, and 0 for others. The sampled token is always kept.

    bfloat16 logits often tie at the cut. Which of them the engine kept is unknown, so each gets a fraction.
    """
    tied = logits == lowest
    rivals = tied & ~is_target
    share = (places - (tied & is_target).sum(1, keepdim=True)) / rivals.sum(1, keepdim=True).clamp(min=1)
    return torch.where(rivals, share, (logits > lowest) | is_target)


# ---- Statistics and the learning rate


def mismatch(trainer: Tensor, engine: Tensor) -> dict[str, Tensor]:
    """Per-token measures of the gap between two sides' logprobs [tokens] of the same tokens under the same weights."""
    gap = trainer.double() - engine.double()
    to_mixture = torch.logaddexp(gap, torch.zeros_like(gap)) - math.log(2)  # log(mixture / engine)
    ratio = bounded(gap).exp()
    return {
        "token_mult_prob_error": bounded(gap.abs()).exp(),
        "token_mult_prob_error_capped": gap.abs().clamp(max=GUARD_GAP_CAP).exp(),
        "max_logprob_gap": gap.abs(),
        "sampling_importance_ratio": ratio,
        "gen_kl_error": kl_estimate(gap),
        "policy_kl_error": ratio * kl_estimate(-gap),
        "js_divergence_error": (kl_estimate(to_mixture) + ratio * kl_estimate(to_mixture - gap)) / 2,
    }


class TokenStatistics:
    """Per-token values that stay on the device until they are reduced: to a mean, or for `max_...` a maximum."""

    def __init__(self) -> None:
        self.parts: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self.parts[name].append(value.detach())

    def reduce(self, ranks: Ranks) -> Metrics:
        """Collective."""
        own = []
        for name, parts in self.parts.items():
            values = torch.cat(parts).double()
            if len(values):
                own.append((name, values.sum().item(), len(values), values.max().item()))
        rows = defaultdict(list)
        for name, *row in itertools.chain(*ranks.gather(own)):
            rows[name].append(row)
        metrics = {}
        for name, table in rows.items():
            sums, counts, maxima = np.array(table).T
            metrics[name] = float(maxima.max() if name.startswith("max_") else sums.sum() / counts.sum())
        return metrics


def learning_rate(config: OptimizerConfig, step: int, last_step: int) -> float:
    """The rate of a step, counted from 1. All updates of one step share it."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - config.warmup_steps - 1) / max(1, last_step - config.warmup_steps - 1)
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[config.decay]
    return config.lr * (1 - (1 - left) * (1 - config.min_lr_ratio))


# ============================================================ Routing replay
# Rounding makes the engine's and the trainer's routers pick different experts for some tokens. With replay, the
# engine reports its picks, a sample carries them in its "routes" stream, and the trainer's routers take them over.


def _check_routing_replay(config: ModelConfig, family: ModelFamily) -> None:
    if config.routing_replay and not family.router:
        raise ConfigError(
            f"model.routing_replay: is for the mixtures of experts {', '.join(ROUTERS)} and those in configs/models/, "
            f"not {family.model_type}. docs/contributing.md shows how to describe another family's router."
        )


def _store_routes(sample: Sample, reported: Sequence[np.ndarray]) -> None:
    """`reported` is in pieces, and covers every token that the engine has read: all but the sample's last."""
    for_first_token = np.zeros_like(reported[0], shape=(1, *reported[0].shape[1:]))  # which no pass predicted
    sample.streams["routes"] = np.sort(np.concatenate([for_first_token, *reported]))


def _input_routes(sample: Sample) -> np.ndarray | None:
    """[tokens - 1, layers, choices]: the experts that each token passed through as an input."""
    return sample.streams["routes"][1:] if "routes" in sample.streams else None


def _check_routes(sample: Sample) -> None:
    if "routes" in sample.streams and len(sample.streams["routes"]) != len(sample.token_ids):
        raise GuardError(f"The engine did not report the experts of every token: {sample.place}")


def _are_routed_alike(one: Sample, other: Sample, tokens: int) -> bool:
    """Rounding can make the engine route one prompt in two ways, and a replay then needs a pass for each."""
    ours, theirs = _input_routes(one), _input_routes(other)
    return ours is None or theirs is None or np.array_equal(ours[:tokens], theirs[:tokens])


def _pack_routes(segments: Iterable[tuple[Sample, slice]], filler: int) -> Tensor | None:
    """The routes of a pack's input tokens. -1, for the filler, leaves the choice to the router."""
    parts = []
    for sample, span in segments:
        routes = _input_routes(sample)
        if routes is not None:
            parts.append(routes[span])
    if not parts:
        return None
    parts.append(np.full((filler, *parts[0].shape[1:]), -1))
    return torch.from_numpy(np.concatenate(parts, dtype=np.int16, casting="unsafe"))


def make_routers_replay(lm: PreTrainedModel) -> dict[int, Any]:
    """Make each router take its experts from its attribute `replayed`, and return the routers by layer.

    The router still computes those experts' weights, and so still gets a gradient.
    """
    description = ModelFamily.of(lm.config).router
    assert description
    scoring, order = description
    routers = {}
    for number, layer in enumerate(decoder_layers(lm)):
        for module in layer.modules():
            if type(module).__name__.endswith("Router"):
                routers[number] = module
    original: Any = type(next(iter(routers.values())))

    def forward(router: Any, hidden: Tensor) -> tuple[Tensor, ...]:
        results = original.forward(router, hidden)
        # Releases of transformers differ in whether a family's experts come first or last.
        names = order[::-1] if results[order.index("experts")].is_floating_point() else order
        own = dict(zip(names, results, strict=True))
        experts = torch.where(router.replayed < 0, own["experts"], router.replayed)  # [tokens, choices]
        router.overruled = (own["experts"][:, :, None] != experts[:, None]).all(2).any(1)  # [tokens]
        logits = own["logits"].float()
        scores = logits.log_softmax(1) if scoring == "softmax" else F.logsigmoid(logits)
        scores = scores.gather(1, experts)
        weights = scores.softmax(1) if getattr(router, "norm_topk_prob", True) else scores.exp()
        weights = (weights * getattr(router, "routed_scaling_factor", 1.0)).to(own["weights"].dtype)
        replayed = own | {"experts": experts, "weights": weights}
        return tuple(replayed[name] for name in names)

    replaying = type(original.__name__, (original,), {"forward": forward})  # one class, so that layers compile once
    for router in routers.values():
        router.__class__ = replaying
    return routers


def _replay_routes(routers: Mapping[int, Any], pack: Pack) -> None:
    """Hand the routers a pack's routes. They keep them for the recomputation in the backward pass."""
    if not routers:
        return
    token_ids = pack._part.own_tokens(pack.token_ids)
    routes = None if pack.experts is None else pack._part.own_tokens(pack.experts).to(token_ids.device)
    for layer, router in routers.items():
        router.replayed = token_ids.new_full((len(token_ids), router.top_k), -1)
        if routes is not None:
            router.replayed.copy_(routes[:, layer])
        torch._dynamo.maybe_mark_dynamic(router.replayed, 0)


def _overruled_share(routers: Mapping[int, Any], pack: Pack) -> Tensor:
    """After a pass, for each token in the loss mask: the share of layers whose router would have picked otherwise."""
    shares = torch.stack([router.overruled for router in routers.values()]).float().mean(0)
    return pack._part.joined([shares[pack._part.own_rows(pack.rows)]])[0]


# ============================================================ Context parallelism
# Consecutive ranks share a pack, and each takes an equal run of its tokens through the model and the head. Only
# attention needs all tokens. Around it the ranks exchange tokens for heads, and back (DeepSpeed-Ulysses).

ChunkLoss = Callable[..., Tensor]  # takes a chunk's logprobs, its span in the pack, and what `Scores.for_loss` gives


class _ContextGroup(NamedTuple):
    """The ranks that share a pack, in plain values that a compiled layer can take."""

    name: str  # of the process group
    size: int
    place: int  # of this rank

    def all_to_all(self, parts: Tensor) -> Tensor:
        """Send parts[N] to the group's rank N. These operators have a gradient, and torch.compile traces them."""
        collectives, one_each = torch.ops._c10d_functional, [1] * self.size
        return collectives.wait_tensor(collectives.all_to_all_single(parts.contiguous(), one_each, one_each, self.name))

    def split_heads(self, values: Tensor) -> Tensor:
        """[own tokens, heads, size] to [all tokens, own heads, size]. Too few key-value heads are repeated."""
        copies = self.size // math.gcd(values.shape[1], self.size)
        if copies > 1:
            values = values.repeat_interleave(copies, 1)
        return self.all_to_all(values.unflatten(1, (self.size, -1)).transpose(0, 1)).flatten(0, 1)

    def join_heads(self, values: Tensor) -> Tensor:
        """[all tokens, own heads, size] to [own tokens, heads, size]."""
        return self.all_to_all(values.unflatten(0, (self.size, -1))).transpose(0, 1).flatten(1, 2)


class _WholePack:
    """A rank's part of a pack, if it has all of it. A row is a token in the loss mask, as in `Pack.rows`."""

    tokens = rows = slice(0, None)
    group: _ContextGroup | None = None
    reports = True  # whether this rank counts the pack in the metrics

    def own_tokens(self, values: Tensor) -> Tensor:
        return values

    def own_rows(self, rows: Tensor) -> Tensor:
        """From `Pack.rows`, this rank's, as places among its own tokens."""
        return rows

    def joined(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """From results for this rank's rows, those for all rows. Only its own keep their gradient."""
        return results

    def own_loss(self, loss: ChunkLoss) -> ChunkLoss:
        """From the pack's loss, one that takes this rank's rows."""
        return loss


class _SharedPack(_WholePack):
    """A rank's part of a pack under context parallelism."""

    group: _ContextGroup

    def __init__(self, pack: Pack, members: dist.ProcessGroup) -> None:
        importlib.import_module("torch.distributed._functional_collectives")  # which gives the operators a gradient
        self.members, self.all_rows = members, len(pack.rows)
        self.group = _ContextGroup(members.group_name, members.size(), members.rank())
        self.reports = members.rank() == 0
        length = len(pack.token_ids) // members.size()
        edges = [members.rank() * length, (members.rank() + 1) * length]
        self.tokens = slice(*edges)
        self.rows = slice(*torch.searchsorted(pack.rows, pack.rows.new_tensor(edges)).tolist())

    def own_tokens(self, values: Tensor) -> Tensor:
        return values[self.tokens].clone()  # of a view, compiled code would depend on the whole's size

    def own_rows(self, rows: Tensor) -> Tensor:
        return rows[self.rows] - self.tokens.start

    def joined(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        own = torch.stack(list(results))
        whole = F.pad(own.detach(), (self.rows.start, self.all_rows - self.rows.stop))
        if self.all_rows:
            dist.all_reduce(whole, group=self.members)
        return torch.cat([whole[:, : self.rows.start], own, whole[:, self.rows.stop :]], 1).unbind()

    def own_loss(self, loss: ChunkLoss) -> ChunkLoss:
        def of_own_rows(logprobs: Tensor, span: slice, **more: Tensor) -> Tensor:
            if span != slice(None):
                return loss(logprobs, slice(self.rows.start + span.start, self.rows.start + span.stop), **more)
            logprobs, *others = self.joined([logprobs, *more.values()])  # for a loss that combines a sample's tokens
            return loss(logprobs, span, **dict(zip(more, others, strict=True)))

        return of_own_rows


# ============================================================ Packing
# A pack is a micro-batch: samples laid end to end, without padding. A bundle is some samples of one group that go
# into one pack and share a single pass over their prompt.


def first_fit_decreasing(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Indices in bins of `capacity` tokens. A longer item gets a bin of its own."""
    waiting: dict[int, deque[int]] = defaultdict(deque)  # by length
    for item, length in enumerate(lengths):
        waiting[length].append(item)
    sizes = sorted(waiting)
    bins: list[list[int]] = []
    while sizes:  # Filling one bin after another, each time with the longest item that fits, gives the same bins.
        bins.append([])
        room, at = capacity, len(sizes) - 1
        while at >= 0:
            room -= sizes[at]
            bins[-1].append(waiting[sizes[at]].popleft())
            if not waiting[sizes[at]]:
                del sizes[at]
            at = bisect.bisect_right(sizes, room) - 1
    return bins


def spread_evenly(lengths: Sequence[int], capacity: int, count: int) -> list[list[int]] | None:
    """Indices in `count` bins, each item going to the emptiest; None if one does not fit there."""
    bins: list[list[int]] = [[] for _ in range(count)]
    heap = list(range(count))  # of load * count + bin
    sizes = np.array(lengths, np.int64)
    order = np.argsort(-sizes, kind="stable")
    for item, length in zip(order.tolist(), sizes[order].tolist(), strict=True):
        load, home = divmod(heap[0], count)
        if load and load + length > capacity:
            return None
        bins[home].append(item)
        heapq.heapreplace(heap, heap[0] + length * count)
    return bins


def plan_packs(lengths: Sequence[int], capacity: int, ranks: int) -> list[list[list[int]]]:
    """For each rank its packs, as indices into `lengths`. All ranks get equally many; some may be empty."""
    bins = first_fit_decreasing(lengths, capacity)
    count = math.ceil(len(bins) / ranks) * ranks
    if ranks > 1:  # ranks go through their packs in lock-step, so each round costs its fullest pack
        bins += [[] for _ in range(count - len(bins))]
        bins = spread_evenly(lengths, capacity, count) or bins
    sizes = [sum(lengths[item] for item in pack) for pack in bins]
    fullest_first = sorted(range(count), key=sizes.__getitem__, reverse=True)
    plan: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for start in range(0, count, ranks):
        lightest_first = sorted(range(ranks), key=loads.__getitem__)
        for rank, number in zip(lightest_first, fullest_first[start : start + ranks], strict=True):
            plan[rank].append(bins[number])
            loads[rank] += sizes[number]
    return plan


def bundle_tokens(bundle: Sequence[Sample], copies_per_token: int = 8) -> int:
    """What a bundle costs in a pack, in tokens.

    Each further sample needs only a copy of the prompt's keys and values, which costs a fraction of a whole token.
    """
    shared = bundle[0]._prompt_length - 1
    unshared_cost = sum(sample._size - 1 for sample in bundle)
    return unshared_cost - (len(bundle) - 1) * (shared - shared // copies_per_token)


def share_a_prompt(one: Sample, other: Sample) -> bool:
    """An environment or an agent may give each sequence of a group a prompt of its own."""
    if isinstance(one, _SampleSummary) and isinstance(other, _SampleSummary):
        return (one.group, one.prompt_key) == (other.group, other.prompt_key)
    if one.group != other.group or not np.array_equal(one.prompt.token_ids, other.prompt.token_ids):
        return False
    return one.prompt.images == other.prompt.images and _are_routed_alike(one, other, len(one.prompt.token_ids) - 1)


def bundle_samples(samples: Sequence[Sample], limit: int, copies_per_token: int = 8) -> list[list[Sample]]:
    """Cut each group into bundles of at most `limit` tokens, or of one sample."""
    bundles: list[list[Sample]] = []
    for sample in samples:
        shares = bundles and share_a_prompt(bundles[-1][0], sample)
        if shares and bundle_tokens([*bundles[-1], sample], copies_per_token) <= limit:
            bundles[-1].append(sample)
        else:
            bundles.append([sample])
    return bundles


class _Segments:
    """The inputs of a pack while it is being built."""

    NOTHING = np.zeros(0, np.int64)

    def __init__(self) -> None:
        self.length = 0
        self.token_ids: list[np.ndarray] = []
        self.positions: list[np.ndarray] = []
        self.keys: list[np.ndarray] = []  # for each segment, the places in the pack that it attends to
        self.rows: list[np.ndarray] = []  # for each sample, the places that predict a token in its loss mask
        self.origins: list[tuple[Sample, slice]] = []  # of each segment but the filler

    def add(self, token_ids: np.ndarray, context: np.ndarray = NOTHING) -> np.ndarray:
        """Add a segment that follows the places in `context`, and return its own places."""
        places = self.length + np.arange(len(token_ids))
        self.length += len(token_ids)
        self.token_ids.append(token_ids)
        self.positions.append(len(context) + np.arange(len(token_ids)))
        self.keys.append(np.concatenate([context, places]))
        return places

    def add_bundle(self, bundle: Sequence[Sample]) -> None:
        # Each sample keeps the prompt's last token, which predicts its first. Its own last token predicts nothing.
        shared = len(bundle[0].prompt.token_ids) - 1 if len(bundle) > 1 else 0
        prompt = self.NOTHING
        if shared:
            prompt = self.add(bundle[0].token_ids[:shared])
            self.origins.append((bundle[0], slice(shared)))
        for sample in bundle:
            own = slice(shared, len(sample.token_ids) - 1)
            places = self.add(sample.token_ids[own], prompt)
            self.origins.append((sample, own))
            self.rows.append(places[sample.loss_mask[shared + 1 :]])


def _further_streams(samples: Sequence[Sample]) -> dict[str, np.ndarray]:
    """The streams that are not built in, within the loss mask. A sample that lacks one gets zeros."""
    examples = {name: values for sample in samples for name, values in sample.streams.items()}
    joined = {}
    for name in examples.keys() - _BUILT_IN_STREAMS:
        parts = []
        for sample in samples:
            if name in sample.streams:
                parts.append(sample.streams[name][sample.loss_mask])
            else:
                parts.append(np.zeros_like(examples[name], shape=(sample.length, *examples[name].shape[1:])))
        joined[name] = np.concatenate(parts)
    return joined


@dataclass
class Pack:
    """A micro-batch of segments laid end to end. The hidden state at `rows[i]` predicts `targets[i]`.

    A shared prompt is a segment of its own. Each of its samples attends to the prompt's keys, and then to its own.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    query_bounds: Tensor  # [segments + 1], as FlashAttention's cu_seqlens_q
    key_bounds: Tensor  # [segments + 1], into key_tokens
    key_tokens: Tensor  # [keys]: places in the pack
    rows: Tensor  # `rows` to `lengths` each have an entry for every token in the loss mask
    targets: Tensor
    advantages: Tensor
    sampled: Tensor  # the engine's logprobs
    previous: Tensor | None = None  # the policy's logprobs before the step's first update
    reference: Tensor | None = None  # the reference model's logprobs
    sequences: Tensor | None = None  # the place of a token's sample in `samples`
    lengths: Tensor | None = None  # of a token's episode
    samples: Sequence[Sample] = ()
    experts: Tensor | None = None  # the routes to replay, on the host: [tokens, layers, choices]
    _streams: dict[str, Tensor] = field(default_factory=dict)  # the samples' added streams, within the loss mask
    _teacher_weight: float = 0.0  # of the stream _TEACHER_STREAM in the advantages
    _origins: Sequence[tuple[Sample, slice]] = ()  # of each segment but the filler
    _planned: Sequence[Sample] = ()  # the samples or summaries that `samples` were fetched for
    _part: _WholePack = field(default_factory=_WholePack)  # that this rank takes through the model

    @classmethod
    def build(cls, bundles: Sequence[Sequence[Sample]], device: torch.device, multiple: int = 1) -> Pack:
        """A filler segment rounds the length up to `multiple`, and is all that an empty pack holds."""
        segments = _Segments()
        for bundle in bundles:
            segments.add_bundle(bundle)
        filler = -segments.length % multiple if bundles else multiple
        if filler:
            segments.add(np.zeros(filler, np.int64))
        samples = list(itertools.chain(*bundles))

        def join(arrays: Iterable[np.ndarray], dtype: torch.dtype) -> Tensor:
            return torch.from_numpy(np.concatenate([_Segments.NOTHING, *arrays])).to(device, dtype)

        def bounds(arrays: Iterable[np.ndarray]) -> Tensor:
            return join([np.cumsum([0, *map(len, arrays)])], torch.int32)

        def repeated(values: Iterable[float], dtype: torch.dtype) -> Tensor:
            """From a value for each sample, one for each token in its loss mask."""
            return join((np.full(sample.length, value) for sample, value in zip(samples, values, strict=True)), dtype)

        return cls(
            token_ids=join(segments.token_ids, torch.int64),
            positions=join(segments.positions, torch.int64),
            query_bounds=bounds(segments.token_ids),
            key_bounds=bounds(segments.keys),
            key_tokens=join(segments.keys, torch.int64),
            rows=join(segments.rows, torch.int64),
            targets=join((sample.token_ids[sample.loss_mask] for sample in samples), torch.int64),
            advantages=repeated((sample.outcome.advantage for sample in samples), torch.float32),
            sampled=join((sample.logprobs[sample.loss_mask] for sample in samples), torch.float32),
            sequences=repeated(range(len(samples)), torch.int64),
            lengths=repeated((sample.length for sample in samples), torch.float32),
            samples=samples,
            experts=_pack_routes(segments.origins, filler),
            _origins=segments.origins,
            _streams={name: torch.from_numpy(values).to(device) for name, values in _further_streams(samples).items()},
        )

    def losses(
        self, logprobs: Tensor, config: LossConfig, span: slice = slice(None), **more: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Losses and statistics of the tokens in `span`. `more` may hold `entropies` and `untruncated`."""

        def part(values: Tensor | None) -> Tensor | None:
            return None if values is None else values[span]

        previous = logprobs.detach() if self.previous is None else self.previous[span]
        advantages, teacher = self.advantages[span], part(self._streams.get(_TEACHER_STREAM))
        if teacher is not None:
            advantages = advantages + self._teacher_weight * bounded(teacher - previous)
        is_product = config.sequence_level_importance_ratios == "product" and not (config.use_cispo or config.function)
        if is_product and self.lengths is not None:
            # The gradient of a product grows with its sequence's length, where that of the whole episode is due.
            own_lengths = over_sequences(torch.ones_like(previous), part(self.sequences), "product")
            advantages = advantages * (self.lengths[span] / own_lengths)
        inputs = LossInputs(
            logprobs=logprobs,
            advantages=advantages,
            teacher=teacher,
            engine_logprobs=self.sampled[span],
            previous=previous,
            reference=part(self.reference),
            sequences=part(self.sequences),
            streams={name: values[span] for name, values in self._streams.items()},
            **more,
        )
        losses, statistics = _token_losses(inputs, config)
        if config.normalization == "sequence" and self.lengths is not None:
            losses = losses / self.lengths[span]
        return losses, statistics


# ============================================================ Layout


@dataclass(frozen=True)
class Layout:
    """How the ranks form engines: vLLM's TP, PP and EP sizes. The trainer is always sharded over all ranks."""

    ranks: int
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1

    @classmethod
    def of(cls, vllm: VllmConfig, ranks: int) -> Layout:
        return cls(ranks, vllm.tensor_parallel_size, vllm.pipeline_parallel_size, vllm.expert_parallel_size)

    @property
    def engine_ranks(self) -> int:
        """The size of an engine: consecutive ranks that run the same requests."""
        return self.tensor * self.pipeline

    @property
    def engines(self) -> int:
        return self.ranks // self.engine_ranks

    @property
    def data(self) -> int:
        """vLLM's data-parallel size: the engines that share one set of experts, and so step together."""
        return max(self.expert // self.tensor, 1)

    def __str__(self) -> str:
        experts = f", experts over {self.expert} ranks (DP {self.data} x TP {self.tensor})" if self.expert > 1 else ""
        return f"{self.ranks} rank(s) as {self.engines} engine(s) of TP {self.tensor} x PP {self.pipeline}{experts}"

    def problem(self, model: PreTrainedConfig | ModelFamily) -> str | None:
        """Why vLLM cannot run this model in this layout."""
        family = ModelFamily.of(model)
        if self.ranks % self.engine_ranks:
            return f"{self.ranks} rank(s) do not divide into engines of TP x PP = {self.engine_ranks}"
        return self._tensor_problem(family) or self._pipeline_problem(family) or self._expert_problem(family)

    def _tensor_problem(self, family: ModelFamily) -> str | None:
        widths = {"attention heads": family.heads, "padded vocabulary": math.ceil(family.vocabulary / 64) * 64}
        if family.has_dense_layers:
            widths["feed-forward width"] = family.dense_width
        if family.experts and self.expert == 1:
            widths["width of an expert"] = family.expert_width
        for what, width in [*widths.items(), *family.tensor_parallel_sizes.items()]:
            if width % self.tensor:
                return f"TP {self.tensor} does not divide the model's {what} ({width})"
        kv_heads = family.kv_heads
        if kv_heads % self.tensor and self.tensor % kv_heads:
            return f"TP {self.tensor} neither divides nor is a multiple of the model's key-value heads ({kv_heads})"
        return None

    def _pipeline_problem(self, family: ModelFamily) -> str | None:
        if self.pipeline > family.layers:
            return f"PP {self.pipeline} is more than the model's {family.layers} layers"
        # Each stage has a scheduler of its own, and those agree only if they manage the same kind of KV cache.
        kinds = family.layer_types
        stage = family.layers // self.pipeline
        mixes = {tuple(sorted(kinds[start : start + stage])) for start in range(0, len(kinds), stage)}
        if len(set(kinds)) > 1 and (len(mixes) > 1 or len(kinds) % self.pipeline):
            return f"PP {self.pipeline} does not give each stage the same mix of the model's kinds of attention"
        return None

    def _expert_problem(self, family: ModelFamily) -> str | None:
        if self.expert > 1 and not family.experts:
            return "expert parallelism needs a mixture of experts, and this model is dense"
        if self.expert not in (1, self.tensor, self.ranks // self.pipeline):
            return f"EP must be 1, TP ({self.tensor}) or ranks / PP ({self.ranks // self.pipeline}), not {self.expert}"
        if family.experts and max(self.expert, self.tensor) > family.experts:
            return f"the model's {family.experts} experts are too few for {max(self.expert, self.tensor)} ranks"
        return None

    def check(self, model: PreTrainedConfig | ModelFamily) -> None:
        """Refuse a layout that cannot work, and suggest the nearest ones that can."""
        family = ModelFamily.of(model)
        problem = self.problem(family)
        if not problem:
            return
        sizes = [size for size in range(1, self.ranks + 1) if self.ranks % size == 0]
        working = []
        for tensor, pipeline in itertools.product(sizes, sizes):
            for expert in sorted({1, tensor, self.ranks // pipeline}):
                if not Layout(self.ranks, tensor, pipeline, expert).problem(family):
                    working.append((tensor, pipeline, expert))
        asked = np.log([self.tensor, self.pipeline, self.expert])
        nearest = sorted(working, key=lambda layout: np.abs(np.log(layout) - asked).sum())[:6]
        line = "  vllm.tensor_parallel_size={} vllm.pipeline_parallel_size={} vllm.expert_parallel_size={}"
        title = f"This layout cannot work: {problem}. The nearest that can, on {self.ranks} rank(s):"
        raise ConfigError("\n".join([title, *(line.format(*layout) for layout in nearest)]))


# ============================================================ Memory

HEAD_CHUNK_LOGITS = 1 << 28  # logits that exist at once
HOST_WORKING_BYTES = 8 * GIB  # a rank's libraries, and the file that it is saving
_SUMMARY_BYTES = 2000  # of Python's objects, for each sample on every rank
USABLE_SHARE = 0.92  # of the free memory. The rest is for fragmentation and the CUDA libraries.


def _cgroup_room(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The bytes that this process's cgroups still allow. The kernel gives up cached files before it kills."""
    room = math.inf
    if not membership.exists():
        return room
    for line in membership.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # version 2
            top, files, prefix = root, ("memory.max", "memory.current"), ""
        elif "memory" in controllers.split(","):
            top, files, prefix = root / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"
        else:
            continue
        group = Path(name.lstrip("/"))
        for level in [group, *group.parents]:
            # A level may have no limit ("max"), and a container sees only some levels.
            with suppress(OSError, ValueError):
                limit, used = (int((top / level / file).read_text()) for file in files)
                counts = dict(row.split() for row in (top / level / "memory.stat").read_text().splitlines())
                cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                room = min(room, limit - used + cached)
    return room


def _host_bytes_per_rank() -> float:
    return min(psutil.virtual_memory().available, _cgroup_room()) / _ranks_on_this_node()


@dataclass(frozen=True)
class ModelShape:
    """The sizes that decide how much memory a model needs."""

    parameters: int
    largest_tensor: int
    layers: int
    hidden: int
    attention: int  # the width of the queries
    kv: int  # the width of the keys
    feed_forward: int  # the width that a token passes through, over all its experts
    vocabulary: int
    bytes_per_value: int
    kv_heads: int = 1
    latent: int = 0  # what latent attention caches of a token, in place of keys and values
    largest_layer: int = 0  # in parameters
    expert_parameters: int = 0
    experts_per_token: int = 0
    adapter_parameters: int = 0  # with LoRA, the only ones that are trained
    adapts_experts: bool = False  # with LoRA
    layers_without_cache: int = 0  # that keep no keys and values
    recurrent_state: int = 0  # in float32 values, of one layer and one sequence
    recurrent_width: int = 0  # what training such a layer needs for each token

    @classmethod
    def of(cls, model: PreTrainedModel, dtype: torch.dtype) -> ModelShape:
        """The model may be on the meta device."""
        family = ModelFamily.of(model.config)
        sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
        layer_sizes = [sum(parameter.numel() for parameter in layer.parameters()) for layer in decoder_layers(model)]
        width = family.expert_width or 4 * family.hidden
        return cls(
            parameters=sum(sizes.values()),
            largest_tensor=max(sizes.values()),
            layers=family.layers,
            hidden=family.hidden,
            attention=family.head_size * family.heads,
            kv=family.head_size * family.kv_heads,
            feed_forward=width * max(family.experts_per_token + family.shared_experts, 1),
            vocabulary=family.vocabulary,
            bytes_per_value=dtype.itemsize,
            kv_heads=family.kv_heads,
            latent=family.latent_rank + family.latent_rotary_size,
            largest_layer=max(layer_sizes, default=0),
            expert_parameters=sum(size for name, size in sizes.items() if ".experts." in name),
            experts_per_token=family.experts_per_token,
            adapter_parameters=sum(size for name, size in sizes.items() if is_adapter(name)),
            adapts_experts=bool(_adapted_experts(model)),
            layers_without_cache=family.layers - family.attention_layers,
            recurrent_state=family.recurrent_state,
            recurrent_width=family.recurrent_width,
        )

    @property
    def trained_parameters(self) -> int:
        return self.adapter_parameters or self.parameters

    def engine_bytes(self, layout: Layout, fp8: bool = False) -> float:
        """The engine's weights on one rank. The ends of a pipeline hold the embeddings besides their layers."""
        embeddings = self.vocabulary * self.hidden if layout.pipeline > 1 else 0
        stage = (self.parameters - self.expert_parameters * (1 - 1 / layout.data)) / layout.pipeline
        in_fp8 = 0.0
        if fp8:  # which leaves out the embeddings and the head
            in_fp8 = max(stage - 2 * self.vocabulary * self.hidden / layout.pipeline, 0)
        return ((stage + embeddings - in_fp8) * self.bytes_per_value + in_fp8) / layout.tensor

    def cache_bytes(self, layout: Layout) -> int:
        """The KV cache of one token, on a rank of the largest pipeline stage."""
        width = self.latent or 2 * self.kv // min(layout.tensor, self.kv_heads or 1)
        return math.ceil((self.layers - self.layers_without_cache) / layout.pipeline) * width * self.bytes_per_value

    def _state_bytes(self, layout: Layout) -> int:
        """The recurrent state of one sequence. vLLM makes attention's blocks as large, so every layer counts."""
        return math.ceil(self.layers / layout.pipeline) * 4 * self.recurrent_state // layout.tensor

    @property
    def expert_workspace_bytes(self) -> int:
        """What vLLM's expert kernels need for each token of an engine step."""
        routed = self.experts_per_token * self.hidden
        if not routed:
            return 0
        return self.bytes_per_value * (max(routed, self.feed_forward) + max(routed, 2 * self.feed_forward))

    def activation_bytes(self, checkpointing: bool, compiled: bool) -> float:
        """What training needs for each token of a pack."""
        widths = (4 + 2 * self.experts_per_token) * self.hidden + 2 * (self.attention + self.kv) + 3 * self.feed_forward
        widths += self.recurrent_width
        whole_layer = widths if compiled else 1.6 * widths
        kept_per_layer = self.hidden if checkpointing else whole_layer
        return self.bytes_per_value * (self.layers * kept_per_layer + 2 * whole_layer)


@dataclass(frozen=True)
class MemoryPlan:
    """The memory settings of a run, with every `auto` settled."""

    pack_tokens: int
    activation_checkpointing: bool
    keep_gathered: bool  # the whole policy stays on each rank between micro-batches
    sleep: bool
    kv_cache_bytes: int
    max_sequences: int  # that an engine runs at once
    max_length: int  # of prompt and completion together
    tokens_that_fit: int | None = None  # in one pack, by the estimate
    offload_optimizer: bool = False
    offload_parameters: bool = False
    cache_bytes_per_token: int = 1
    uneven_stages: bool = False  # the pipeline's stages differ in their number of layers
    engine_step_tokens: int = 8192
    offload_teacher: bool | None = None  # None without a teacher
    context_parallel_size: int = 1  # `pack_tokens` is for each of these ranks, and `tokens_that_fit` for all
    # These three save time between ranks, and cost memory.
    reduces_once: bool = False  # each rank sums the whole gradient of its packs
    overlaps: bool = False  # gathers and reductions run beside the compute
    node_shards: int = 1  # the ranks that hold a further copy of the weights between them, and gather from that (hpZ)
    largest_layer: int = 0  # in parameters

    def __str__(self) -> str:
        teacher = "" if self.offload_teacher is None else f" distillation.offload={self.offload_teacher}"
        shared = f" model.context_parallel_size={self.context_parallel_size}" if self.context_parallel_size > 1 else ""
        return (
            f"packing.tokens={self.pack_tokens}{shared} model.activation_checkpointing={self.activation_checkpointing} "
            f"vllm.sleep={self.sleep} vllm.kv_cache_gib={self.kv_cache_bytes / GIB:.2f} "
            f"optimizer.offload={self.offload_optimizer} model.offload={self.offload_parameters}{teacher}"
        )

    def _describe_traffic(self) -> str:
        weights = "are gathered for each pack"
        if self.keep_gathered:
            weights = "stay gathered"
        elif self.node_shards > 1:
            weights += f" within groups of {self.node_shards} ranks"
        reduced = "once an update" if self.reduces_once else "for each pack"
        overlap = ", beside the compute" if self.overlaps else ""
        return f"Between ranks: weights {weights}, and gradients are reduced {reduced}{overlap}"

    @property
    def _longest_part(self) -> int:
        """A rank's tokens of the longest sample."""
        return math.ceil(self.max_length / self.context_parallel_size)

    @property
    def _if_frozen(self) -> MemoryPlan:
        """Only the policy's weights have room outside their shards."""
        return replace(self, keep_gathered=False, node_shards=1)

    def _for_teacher(self, gpu: bool) -> MemoryPlan:
        """Context parallelism and the overlap were chosen for the policy's shape."""
        plan = replace(self, context_parallel_size=1, overlaps=False, offload_parameters=bool(self.offload_teacher))
        return replace(plan, pack_tokens=self._teacher_pack_tokens) if gpu else plan

    @property
    def _teacher_pack_tokens(self) -> int:
        """A pass without a gradient keeps no activations, and a large pack spreads the cost of gathering."""
        return max(self.max_length, 16384)


def chosen(value: T | Auto, automatic: T) -> T:
    """A setting's value, or `automatic` if it is "auto"."""
    return automatic if value == "auto" else cast(T, value)


def _teaching_bytes(teacher: ModelShape, model: ModelConfig, plan: MemoryPlan, kept: int) -> dict[str, float]:
    """The teacher's forward pass. ZeRO-3 holds a layer or the head, and fetches at most 1e9 parameters ahead."""
    size = teacher.bytes_per_value
    in_flight = max(teacher.largest_layer, teacher.largest_tensor) + min(teacher.parameters, 10**9)
    activations = replace(teacher, layers=0).activation_bytes(False, model.compile) / 2  # of one layer
    head = (2 * size + 6 * model.float32_head) * HEAD_CHUNK_LOGITS
    return {
        "gathered": kept + size * in_flight,
        "buffers": head,
        "activations": plan._teacher_pack_tokens * activations,
    }


def _drawbacks(plan: MemoryPlan, good_cache_bytes: int, trains: bool) -> tuple[bool, ...]:
    """For choosing among plans: the worst first. Of equals, `min` takes the earliest, which offloads least."""
    has_no_room_for_longest = (plan.tokens_that_fit or 0) < plan.max_length
    starves_generation = plan.kv_cache_bytes < good_cache_bytes
    is_cramped = plan.activation_checkpointing or (plan.tokens_that_fit or 0) < 8192
    teacher_crowds_training = trains and plan.offload_teacher is False and is_cramped
    return has_no_room_for_longest, plan.offload_parameters, starves_generation, teacher_crowds_training


def _does_not_fit(config: Config, layout: Layout, reasons: list[str]) -> ConfigError:
    why = "; with offloading, ".join(dict.fromkeys([reasons[0], reasons[-1]]))
    message = (
        f"The model does not fit on {layout}: {why}. Use more GPUs, a larger vllm.tensor_parallel_size, "
        "offloading, a shorter generation.max_new_tokens or a smaller vllm.kv_cache_gib."
    )
    if config.grpo.keeps_kv_cache and config.vllm.sleep == "auto":
        message += " With grpo.carry_over_kv_cache=false the engine could sleep."
    return ConfigError(message)


@dataclass(frozen=True)
class _MemoryEstimate:
    """What a plan needs on each rank."""

    config: Config
    shape: ModelShape
    layout: Layout
    trains: bool = True  # false for --eval, which has no optimizer
    teacher: ModelShape | None = None
    reward_model_bytes: int = 0
    vision_bytes: int = 0  # the engine's copy of a vision tower, and the activations of a pass through one
    context_parallel_sizes: tuple[int, ...] = (1,)  # that the model and the number of ranks allow
    node_ranks: int = 1  # on each node, or 1 if the nodes differ

    def state_bytes(self, plan: MemoryPlan) -> tuple[float, float]:
        """The trainer's shards of weights, gradients and optimizer state: on the GPU, and in host memory."""
        shape, ranks = self.shape, self.layout.ranks
        has_reference = self.trains and self.config.loss._needs_reference and not shape.adapter_parameters
        models = 2 if has_reference else 1
        weights = models * shape.bytes_per_value * shape.parameters / ranks
        trained = shape.trained_parameters / ranks if self.trains else 0
        gradient = 4 * trained
        optimizer = 12 * trained  # float32 weights, and Adam's two moments
        on_host = 0.0
        if plan.offload_parameters:
            on_host += weights
        if plan.offload_optimizer:
            on_host += optimizer
        on_gpu = weights + gradient + optimizer - on_host
        return on_gpu, on_host + (self._teacher_shard_bytes if plan.offload_teacher else 0)

    @property
    def _teacher_shard_bytes(self) -> float:
        return self.teacher.bytes_per_value * self.teacher.parameters / self.layout.ranks if self.teacher else 0

    def phases(self, plan: MemoryPlan, pack_tokens: int = 0) -> dict[str, dict[str, float]]:
        """The bytes on a GPU in each phase of a step, by what they hold."""
        shape, ranks = self.shape, self.layout.ranks
        # None of this sleeps: vLLM's graphs and sampler, NCCL's buffers, and the experts' workspace for all engines.
        runtime = (2 if ranks == 1 else 5) * GIB + 12 * plan.max_sequences * shape.vocabulary
        runtime += self.layout.data * plan.engine_step_tokens * shape.expert_workspace_bytes
        always = {"trainer": self.state_bytes(plan)[0], "runtime": runtime}
        if self.teacher and not plan.offload_teacher:
            always["teacher"] = self._teacher_shard_bytes
        if self.reward_model_bytes:
            always["reward model"] = self.reward_model_bytes
        if self.vision_bytes:
            always["vision tower"] = self.vision_bytes
        weights = shape.engine_bytes(self.layout, fp8=bool(self.config.vllm.quantization))
        engine = {"engine": weights, "KV cache": float(plan.kv_cache_bytes)}
        kept = shape.bytes_per_value * shape.parameters if plan.keep_gathered and ranks > 1 else 0
        phases = {"generate": always | engine}
        if plan.node_shards > 1:  # the sync drops it
            always["node's copy"] = shape.bytes_per_value * shape.parameters / plan.node_shards
        beside_training = {} if plan.sleep else engine
        if self.teacher:
            phases["distil"] = always | beside_training | _teaching_bytes(self.teacher, self.config.model, plan, kept)
        if self.trains:
            phases["train"] = always | beside_training | self._training_bytes(plan, kept, pack_tokens)
        # vLLM holds on to a module's tensors until all have come, and those of experts are copies.
        copies = 5 if shape.adapter_parameters else 2  # as are merged ones, which go by way of float32
        largest = max(shape.largest_tensor, BUCKET_ELEMENTS, shape.largest_layer)
        phases["sync"] = always | engine | {"gathered": kept + shape.bytes_per_value * copies * largest}
        if plan.sleep:  # the cache wakes after the sync
            phases["sync"]["KV cache"] = 0
        return phases

    def _training_bytes(self, plan: MemoryPlan, kept: int, pack_tokens: int) -> dict[str, float]:
        config, shape, ranks = self.config, self.shape, self.layout.ranks
        size = shape.bytes_per_value
        largest = max(shape.largest_tensor, BUCKET_ELEMENTS)
        # A layer, its gradient, and what ZeRO-3 fetches ahead, which is at most 1e9 parameters.
        in_flight = 0 if plan.keep_gathered else size * (2 * shape.largest_layer + min(shape.parameters, 10**9))
        if shape.adapts_experts:  # a pass merges them into a copy, keeps that, and takes its gradient
            in_flight += size * (
                2 * shape.largest_layer + (0 if plan.activation_checkpointing else shape.expert_parameters)
            )
        head_gradient = 0 if shape.adapter_parameters else max(shape.vocabulary * shape.hidden, BUCKET_ELEMENTS)
        head = 3 * size * HEAD_CHUNK_LOGITS + (4 + 2 * size) * head_gradient
        if config.model.float32_head:
            head += 6 * HEAD_CHUNK_LOGITS
        if config.generation.truncates:
            head += 6 * HEAD_CHUNK_LOGITS
        on_the_wire = 4 if config.deepspeed.get("communication_data_type", "fp32") == "fp32" else 2
        reducing = 2 * on_the_wire * largest if ranks > 1 else size * shape.largest_layer  # by way of two copies
        stepping = (16 if plan.offload_optimizer else 4) * (largest / ranks + BUCKET_ELEMENTS)
        buffers = max(head, reducing, stepping)
        if plan.overlaps and not plan.keep_gathered:  # the whole next layer is fetched ahead
            in_flight += size * max(shape.largest_layer - 10**9, 0)
        if plan.overlaps and not plan.reduces_once:  # the last layer's gradient is still being reduced
            buffers += size * min(shape.largest_layer, shape.trained_parameters)
        parts = {"gathered": kept + in_flight, "buffers": buffers, "activations": pack_tokens * self._token_bytes(plan)}
        return parts | ({"whole gradient": 4 * shape.trained_parameters} if plan.reduces_once else {})

    def _token_bytes(self, plan: MemoryPlan) -> float:
        """What training needs for each of a rank's tokens."""
        shape, size = self.shape, plan.context_parallel_size
        if size > 1:  # attention's output is kept on both sides of the exchange, and key-value heads may be repeated
            kv = shape.kv * size // math.gcd(shape.kv_heads, size)
            shape = replace(shape, kv=kv + shape.attention // 2)
        return shape.activation_bytes(plan.activation_checkpointing, self.config.model.compile)

    def expected(self, plan: MemoryPlan) -> dict[str, dict[str, float]]:
        """The phases, with the fullest pack that can occur."""
        grpo = self.config.grpo
        samples = grpo.train_global_batch_size or grpo.num_prompts_per_step * grpo.num_generations_per_prompt
        share = math.ceil(samples / self.layout.ranks) * plan.max_length
        return self.phases(plan, max(plan._longest_part, min(plan.pack_tokens, share)))

    def _token_host_bytes(self) -> int:
        """A sample's id, loss mask, logprob and version of one token, about 4 bytes of text, and further streams."""
        routes = self.shape.layers * self.shape.experts_per_token if self.config.model.routing_replay else 0
        return 17 + routes + (4 if self.config._distils else 0)

    def _sample_bytes(self, plan: MemoryPlan) -> float:
        """The host memory for a step's samples on an engine's first rank, if all have the longest length."""
        grpo, layout, token = self.config.grpo, self.layout, self._token_host_bytes()
        batch = grpo.num_prompts_per_step * grpo.num_generations_per_prompt
        rollout = batch * (grpo.batch_multiplier * grpo.dynamic_sampling_max_gen_batches) ** grpo.use_dynamic_sampling
        held = (rollout + 2 * grpo.carry_over_steps * batch) / layout.engines  # a step works on copies of carried ones
        running = min(held, plan.max_sequences) * (100 + token)  # as Python's lists
        trained = batch * plan.context_parallel_size / layout.ranks * 3 * token  # as they arrive, and in their packs
        return plan.max_length * (held * token + max(running, trained)) + rollout * _SUMMARY_BYTES

    def _staging_bytes(self) -> float:
        """A rank's part of a checkpoint."""
        return 12 * self.shape.trained_parameters / self.layout.ranks


@dataclass(frozen=True)
class MemoryBudget(_MemoryEstimate):
    """Finds the plan that suits a card."""

    def plan(self, free_bytes: int | None, max_length: int, host_bytes: float = math.inf) -> MemoryPlan:
        """Settle every `auto`. `free_bytes` is None on a CPU, and `host_bytes` is one rank's share."""
        asked = self.config.model.context_parallel_size
        too_small: list[MemoryPlan] = []
        for size in self.context_parallel_sizes if asked == "auto" else [asked]:
            plan = self._plan_for(size, free_bytes, max_length, host_bytes)
            if plan.tokens_that_fit is None or plan.tokens_that_fit >= max_length:
                return plan
            if not too_small or size <= self.node_ranks:  # only a sure fit is worth an exchange between nodes
                too_small.append(plan)
        return too_small[-1]

    def _plan_for(self, context_size: int, free_bytes: int | None, max_length: int, host_bytes: float) -> MemoryPlan:
        config = self.config
        per_sequence = self.shape.cache_bytes(self.layout) * (max_length + 256)  # with slack for part-filled blocks
        per_sequence += self.shape._state_bytes(self.layout)
        asked_cache = None if config.vllm.kv_cache_gib == "auto" else int(config.vllm.kv_cache_gib * GIB)
        groups = math.ceil(config.grpo.num_prompts_per_step / self.layout.engines)
        sequences = min(max(groups * config.grpo.num_generations_per_prompt, 256), 1024) if free_bytes else 64
        wanted_cache = asked_cache or sequences * per_sequence  # so that no request is ever pre-empted
        candidates = self._candidates(context_size, max_length, sequences, wanted_cache)
        if free_bytes is None:
            cache = asked_cache or max(min(wanted_cache, 2 * GIB), 2 * per_sequence)
            return self._with_less_traffic(replace(candidates[0], kv_cache_bytes=cache), lambda _: True)
        plans, reasons = [], []
        least_cache = asked_cache or 2 * per_sequence
        for candidate in candidates:
            try:
                plans.append(self.fit(candidate, USABLE_SHARE * free_bytes, host_bytes, least_cache))
            except ConfigError as error:
                reasons.append(str(error))
        if not plans:
            raise _does_not_fit(config, self.layout, reasons)
        return min(plans, key=lambda plan: _drawbacks(plan, min(wanted_cache, 16 * per_sequence), self.trains))

    def _candidates(self, context_size: int, max_length: int, sequences: int, cache_bytes: int) -> list[MemoryPlan]:
        """The plan for unlimited memory: as it is, and then offloading the teacher, the optimizer and the weights."""
        config = self.config
        step_tokens = max(sequences + 32, 8192 // self.layout.data)  # shared experts take all engines' tokens at once
        offloaded = [(False, False, False), (True, False, False), (True, True, False), (True, True, True)]
        plans = [
            MemoryPlan(
                pack_tokens=chosen(config.packing.tokens, 1024),
                activation_checkpointing=chosen(config.model.activation_checkpointing, False),
                keep_gathered=not chosen(config.model.offload, parameters),
                sleep=chosen(config.vllm.sleep, False),
                kv_cache_bytes=cache_bytes,
                max_sequences=sequences,
                max_length=max_length,
                offload_optimizer=chosen(config.optimizer.offload, optimizer),
                offload_parameters=chosen(config.model.offload, parameters),
                cache_bytes_per_token=self.shape.cache_bytes(self.layout),
                uneven_stages=self.shape.layers % self.layout.pipeline > 0,
                engine_step_tokens=config.vllm.kwargs.get("max_num_batched_tokens") or step_tokens,
                offload_teacher=chosen(config.distillation.offload, teacher) if self.teacher else None,
                context_parallel_size=context_size,
                largest_layer=self.shape.largest_layer,
                **self._asked_for(),
            )
            for teacher, optimizer, parameters in offloaded
        ]
        return list(dict.fromkeys(plans))

    def _asked_for(self) -> dict[str, Any]:
        """The savings of traffic that the config turns on or off itself."""
        zero = self.config._zero_settings
        asked = {
            "overlaps": zero.get("overlap_comm", "auto"),
            "node_shards": zero.get("zero_hpz_partition_size", "auto"),
            "reduces_once": self.config.optimizer.reduce_once,
        }
        return {name: value for name, value in asked.items() if value != "auto" and self.layout.ranks > 1}

    def _with_less_traffic(self, plan: MemoryPlan, fits: Callable[[MemoryPlan], bool]) -> MemoryPlan:
        """Add each saving that there is room for, the cheapest first."""
        if self.layout.ranks == 1 or not self.trains or not _is_tested("deepspeed"):
            return plan
        gathers_across_nodes = self.node_ranks < self.layout.ranks and not plan.keep_gathered
        node_shards = self.node_ranks if gathers_across_nodes and not plan.offload_parameters else 1
        savings: dict[str, Any] = {"overlaps": True, "node_shards": node_shards, "reduces_once": True}
        for name, value in savings.items():
            if name not in self._asked_for() and fits(better := replace(plan, **{name: value})):
                plan = better
        if plan.keep_gathered and plan.reduces_once:  # a pack then has no traffic to hide
            plan = replace(plan, overlaps=self._asked_for().get("overlaps", False))
        return plan

    def fit(self, plan: MemoryPlan, usable: float, host_bytes: float, least_cache: int) -> MemoryPlan:
        """Fit a candidate into `usable` bytes: settle sleep, the KV cache, checkpointing and the pack size, in turn."""
        config, shape = self.config, self.shape

        def spare(phase: str, **changes: Any) -> float:
            return usable - sum(self.phases(replace(plan, **changes)).get(phase, {}).values())

        def spare_while_awake(**changes: Any) -> float:
            return min(spare("sync", **changes), spare("distil", **changes))

        def tokens_that_fit(**changes: Any) -> int:
            return self._tokens_that_fit(replace(plan, **changes), usable)

        on_gpu, on_host = self.state_bytes(plan)
        needed_host = on_host + HOST_WORKING_BYTES
        if on_host and needed_host > host_bytes:
            raise ConfigError(f"a rank needs {needed_host / GIB:.0f} GiB of host memory and has {host_bytes / GIB:.0f}")
        is_small = self.layout.ranks == 1 or shape.parameters * shape.bytes_per_value < 0.25 * (usable - on_gpu)
        plan = replace(plan, keep_gathered=plan.keep_gathered and is_small)

        # Below about 16,384 tokens a pack is bound by ZeRO-3's hooks, and above 32,768 little more is gained.
        good_pack = max(plan._longest_part, chosen(config.packing.tokens, 16384))
        is_roomy = tokens_that_fit(sleep=False) >= good_pack and spare_while_awake(sleep=False) >= 0
        stays_awake = is_roomy or config.grpo.keeps_kv_cache
        plan = replace(plan, sleep=chosen(config.vllm.sleep, not stays_awake) and self.trains)

        room = spare("generate", kv_cache_bytes=0) if plan.sleep else spare_while_awake(kv_cache_bytes=0)
        if self.trains and not plan.sleep and not is_roomy:
            room /= 3  # the rest is for packs
        plan = replace(plan, kv_cache_bytes=int(max(min(plan.kv_cache_bytes, room), least_cache)))
        if state := shape._state_bytes(self.layout):  # vLLM refuses more sequences than it has states for
            plan = replace(plan, max_sequences=max(min(plan.max_sequences, plan.kv_cache_bytes // state), 1))
        fullest = min(self.phases(plan), key=spare)
        if spare(fullest) < 0:
            parts = ", ".join(f"{name} {size / GIB:.0f}" for name, size in self.phases(plan)[fullest].items() if size)
            raise ConfigError(f"to {fullest}, a GPU needs more than its {usable / GIB:.0f} usable GiB ({parts})")

        # Without checkpointing autograd holds on to every gathered weight, so that needs a model that stays gathered.
        least_pack = max(plan._longest_part, chosen(config.packing.tokens, 4096))
        is_needed = not plan.keep_gathered or tokens_that_fit(activation_checkpointing=False) < least_pack
        plan = replace(plan, activation_checkpointing=chosen(config.model.activation_checkpointing, is_needed))

        # Less traffic may cost a third of a pack's size. With smaller packs, more of them would undo the saving.
        least_pack = max(plan._longest_part, chosen(config.packing.tokens, min(tokens_that_fit(), 32768) * 2 // 3))

        def has_room(other: MemoryPlan) -> bool:
            return all(sum(parts.values()) <= usable for parts in self.phases(other, least_pack).values())

        plan = self._with_less_traffic(plan, has_room)
        tokens = tokens_that_fit()
        pack = chosen(config.packing.tokens, min(max(tokens // 1024, 1) * 1024, 32768))
        return replace(plan, pack_tokens=pack, tokens_that_fit=tokens * plan.context_parallel_size)

    def _tokens_that_fit(self, plan: MemoryPlan, usable: float) -> int:
        """On one rank."""
        return max(int((usable - sum(self.phases(plan).get("train", {}).values())) / self._token_bytes(plan)), 0)

    def longest_context(self, free_bytes: int) -> int:
        """The longest prompt and completion together that can be generated and trained on."""

        def is_too_long(length: int) -> bool:
            try:
                return (self.plan(free_bytes, length).tokens_that_fit or 0) < length
            except ConfigError:
                return True

        return bisect.bisect_left(range(1, 1 << 22), True, key=is_too_long)


def _plan_memory(budget: MemoryBudget, ranks: Ranks, max_length: int, reserved_bytes: int = 0) -> MemoryPlan:
    """Collective. All ranks take the plan that suits the one with the least free memory."""
    if not ranks.gpu:
        return budget.plan(None, max_length)
    on_gpus, on_hosts = zip(*ranks.gather((torch.cuda.mem_get_info()[0], _host_bytes_per_rank())), strict=True)
    return budget.plan(min(on_gpus) - reserved_bytes, max_length, min(on_hosts))


# ============================================================ Model

_RULED_OUT = -8192.0  # a logit. It is finite, since an entropy multiplies it by 0, and exact in every dtype.
PACK_MULTIPLE = 256  # packs of a few sizes reuse the allocator's blocks


# ---- Attention within a pack

_WIDEST_FLASH_HEAD = 256


class _FlashAttentionWithSinks(torch.autograd.Function):
    """A sink is one more logit in each head's softmax, with no value. The flash kernels know nothing of it.

    It only enlarges the softmax's denominator. Given that denominator and the output under it, the usual backward
    kernel is exact for queries, keys and values.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        query_bounds: Tensor,
        key_bounds: Tensor,
        longest: int,
        scale: float | None,
        window: tuple[int, int],
    ) -> Tensor:
        ctx.sizes = longest, longest, window == (-1, 0)
        ctx.options = scale, list(window)
        inputs = query, key, value
        output, without_sink, rng = torch.ops.torch_attn._varlen_attn(
            *inputs, query_bounds, key_bounds, *ctx.sizes, *ctx.options
        )
        log_total = torch.logaddexp(without_sink, sinks.float()[:, None])  # [heads, tokens]
        # Always a copy: torch.compile drops the gradient of a result that is also one of the intermediate tensors.
        output = (output * (without_sink - log_total).exp().T[..., None]).to(output.dtype, copy=True)
        ctx.save_for_backward(*inputs, output, log_total, query_bounds, key_bounds, rng, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradients[0].contiguous()
        *inputs, output, log_total, query_bounds, key_bounds, rng, sinks = ctx.saved_tensors
        of_inputs = torch.ops.torch_attn._varlen_attn_backward(
            gradient, *inputs, output, log_total, query_bounds, key_bounds, *ctx.sizes, rng, *ctx.options
        )
        sink_probabilities = (sinks.float()[:, None] - log_total).exp()
        of_sinks = -(sink_probabilities * (gradient.float() * output).sum(2).T).sum(1)
        return *of_inputs, of_sinks.to(sinks.dtype), None, None, None, None, None


def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    bounds: tuple[Tensor, Tensor],
    longest: int,
    scale: float | None,
    sliding_window: int | None,
    causal: bool = True,
) -> Tensor:
    """All are [tokens or keys, heads, size]."""
    from torch.nn.attention.varlen import varlen_attn

    width = value.shape[2]
    if width < key.shape[2]:  # latent attention has narrower values, which the flash kernel does not take
        value = F.pad(value, (0, key.shape[2] - width))
    window = (sliding_window - 1 if sliding_window else -1, 0 if causal else -1)
    output: Any
    if sinks is None:
        # PyTorch 2.11 has no such argument, and takes grouped heads without it.
        grouped: Any = {"enable_gqa": True} if "enable_gqa" in (varlen_attn.__kwdefaults__ or {}) else {}
        output = varlen_attn(query, key, value, *bounds, longest, longest, scale=scale, window_size=window, **grouped)
    else:
        output = _FlashAttentionWithSinks.apply(query, key, value, sinks, *bounds, longest, scale, window)
    return output[..., :width]


def _segment_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scale: float | None,
    sliding_window: int | None,
    causal: bool = True,
) -> Tensor:
    """For one segment. All are [1, heads, tokens or keys, size]."""
    queries, keys = query.shape[2], key.shape[2]
    if query.shape[3] > _WIDEST_FLASH_HEAD and not sliding_window and sinks is None and causal:
        from torch.nn.attention.bias import causal_lower_right

        # A mask tensor would take quadratic memory, and so would the only kernel that takes such heads in groups.
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        return F.scaled_dot_product_attention(query, key, value, causal_lower_right(queries, keys), scale=scale)
    mask = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries if causal else keys)
    if sliding_window:
        mask = mask.triu(keys - queries - sliding_window + 1)
    if sinks is not None:  # as one more key and value of zeros, whose logit comes from the mask
        key, value = (F.pad(x, (0, 0, 0, 1)) for x in (key, value))
        logits = torch.where(mask, 0.0, -math.inf).expand(len(sinks), -1, -1)
        mask = torch.cat([logits, sinks[:, None, None].expand(-1, queries, 1)], 2).to(query.dtype)
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


@torch._disable_dynamo  # its loop depends on the pack's bounds. The public decorator would slow down --help.
def _attention_by_segment(
    query: Tensor, key: Tensor, value: Tensor, bounds: tuple[Tensor, Tensor], **options: Any
) -> Tensor:
    """Takes and gives what `_flash_attention` does."""
    queries, keys = (part.diff().tolist() for part in bounds)
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    segments = zip(query.split(queries, 2), key.split(keys, 2), value.split(keys, 2), strict=True)
    return (
        torch.cat([_segment_attention(*segment, **options) for segment in segments], 2)[0].transpose(0, 1).contiguous()
    )


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    query_bounds: Tensor,
    key_bounds: Tensor,
    key_tokens: Tensor,
    longest: int,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    image_blocks: ImageBlocks | None = None,
    context_group: _ContextGroup | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Causal attention within each segment of a pack: [1, heads, tokens, size] to [1, tokens, heads, size].

    A segment's queries line up with the last of its keys. `s_aux` is transformers' name for attention sinks.
    With `image_blocks`, the tokens of an image also attend to its later ones.
    With `context_group`, the tokens are this rank's part of the pack, and the bounds are those of the whole.
    """
    sliding_window = getattr(module, "packed_window", sliding_window)
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    if context_group:
        query, key, value = (context_group.split_heads(x) for x in (query, key, value))
        s_aux = None if s_aux is None else s_aux.chunk(context_group.size)[context_group.place]
    # [keys, heads, size]. By way of float32, in which the copies of a shared prompt then sum their gradients.
    key, value = (x.float().index_select(0, key_tokens).to(x.dtype) for x in (key, value))
    bounds = query_bounds, key_bounds
    options: dict[str, Any] = {"sinks": s_aux, "scale": scaling, "sliding_window": sliding_window}
    attend: Callable[..., Tensor] = _attention_by_segment
    if query.is_cuda and query.dtype != torch.float32 and query.shape[2] <= _WIDEST_FLASH_HEAD:
        attend, options["longest"] = _flash_attention, longest
    is_plain = not sliding_window and s_aux is None and query.shape[2] == value.shape[2] and query.shape[2] in (64, 128)
    if is_plain and getattr(module, "has_hopper_kernel", False):
        output = torch.ops.train_grpo.attention(query, key, value, *bounds, scaling or query.shape[2] ** -0.5)[0]
    else:
        output = attend(query, key, value, bounds=bounds, **options)
    if image_blocks and (sliding_window or not image_blocks.is_only_for_windows):
        queries, keys, *own_bounds = image_blocks[:4]
        both_ways = attend(query[queries], key[keys], value[keys], bounds=own_bounds, causal=False, **options)
        output = output.index_copy(0, queries, both_ways)
    if context_group:
        output = context_group.join_heads(output)
    return output[None], None


def can_pack(model: PreTrainedModel) -> bool:
    """Whether tokens meet only where a pack's bounds keep samples apart. If not, a pack is one sample."""
    family = ModelFamily.of(model.config)
    if family.attention_logit_cap or family.has_wider_values:
        return False
    if family.packs is False or (family.packs and not model.is_custom_code()):  # a file describes transformers' code
        return family.packs
    return bool(
        model._supports_attention_backend
        and model._supports_sdpa
        and not _is_recurrent(model)
        and set(family.layer_types) <= {"full_attention", "sliding_attention"}
        and not family.latent_rank
    )


def _context_parallel_obstacle(outline: PreTrainedModel, family: ModelFamily) -> str | None:
    if family.pack_inputs or _is_recurrent(outline) or family.attention_layers < family.layers:
        return "has recurrent layers, whose state would have to pass from rank to rank"
    if not can_pack(outline):
        return "needs transformers' own attention, which takes a whole sample"
    if "longrope" in str(getattr(family.config, "rope_parameters", "")):
        return "scales its positions by the last one in a pass, which would differ from rank to rank"
    return None


def _context_parallel_sizes(config: ModelConfig, outline: PreTrainedModel, ranks: int) -> tuple[int, ...]:
    """Those that can work, from 1 on. Raises if model.context_parallel_size is none of them."""
    family, asked = ModelFamily.of(outline.config), chosen(config.context_parallel_size, 1)
    if obstacle := _context_parallel_obstacle(outline, family):
        if asked > 1:
            raise ConfigError(f"model.context_parallel_size: must be 1, since {family.model_type} {obstacle}.")
        return (1,)
    sizes = tuple(size for size in range(1, ranks + 1) if math.gcd(ranks, family.heads) % size == 0)
    if asked not in sizes:
        raise ConfigError(
            f"model.context_parallel_size: {asked} must divide both the number of ranks ({ranks}) and the model's "
            f"attention heads ({family.heads}). These do: {', '.join(map(str, sizes))}. A dry run takes --ranks."
        )
    return sizes


def _attention_implementation(outline: PreTrainedModel, family: ModelFamily) -> str:
    if can_pack(outline):
        return "packed"
    return "sdpa" if outline._supports_sdpa and not family.attention_logit_cap else "eager"


def mark_sliding_windows(model: PreTrainedModel) -> None:
    """Some models put their window only into the attention mask, which packed attention does not read."""
    family = ModelFamily.of(model.config)
    for module in model.modules():
        if getattr(module, "is_causal", False) and hasattr(module, "layer_idx"):
            slides = not family.layer_types or family.layer_types[module.layer_idx] == "sliding_attention"
            module.packed_window = family.sliding_window if slides and family.sliding_window else None


def _use_hopper_attention(model: PreTrainedModel) -> None:
    if _is_hopper() and model.dtype != torch.float32 and _shipped_kernel("attention", "attention"):
        for module in model.modules():
            if getattr(module, "is_causal", False):
                module.has_hopper_kernel = True


def compile_for_any_length(function: Callable[..., T], token_dimension: int) -> Callable[..., T]:
    """Compile once for all numbers of tokens and segments, with every other size fixed."""
    # Each kind of layer compiles with and without a gradient, and Gemma 4 has six. Past the limit of 8, none would.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    # That fusion is chosen by the number of tokens, which would compile again at the first small pack.
    compiled = torch.compile(function, options={"triton.mix_order_reduction": False})

    def call(*args: Any, **kwargs: Any) -> T:
        for tensor in torch.utils._pytree.tree_leaves((args, kwargs)):
            if isinstance(tensor, Tensor) and not isinstance(tensor, nn.Parameter):
                torch._dynamo.maybe_mark_dynamic(tensor, min(token_dimension, tensor.ndim - 1))
        return compiled(*args, **kwargs)

    return call


# ---- The output head
# The logits of a whole pack would be its largest tensor. So the head takes a chunk of tokens at a time, from hidden
# states to the loss and back to their gradient, and then joins those gradients to the model's graph.


class KnownGradients(torch.autograd.Function):
    """Joins gradients that were worked out chunk by chunk to the graph of their tensors."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.gradients = [gradient.to(tensor.dtype) for gradient, tensor in zip(gradients, tensors, strict=True)]
        return tensors[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, scale: Any) -> Any:
        gradients, ctx.gradients = ctx.gradients, None
        return None, *(gradient.mul_(scale) for gradient in gradients)


def float32_product(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """left @ right in float32, added in place to `onto` if that is given. A GPU needs no float32 copies for it."""
    if left.is_cuda and left.dtype != torch.float32:
        if onto is None:
            return torch.mm(left, right, out_dtype=torch.float32)
        return torch.addmm(onto, left, right, out_dtype=torch.float32, out=onto)
    if onto is None:
        return left.float() @ right.float()
    return onto.addmm_(left.float(), right.float())


def _ruling_out(token_ids: Iterable[int], logits: Tensor) -> Tensor:
    """In place."""
    for token in token_ids:
        logits[:, token] = _RULED_OUT
    return logits


@dataclass
class Scores:
    """The result of a forward pass, each [tokens in the loss mask]. It unpacks as (logprobs, entropies)."""

    logprobs: Tensor  # after temperature, top-p and top-k
    entropies: Tensor  # after temperature, over the whole vocabulary
    untruncated: Tensor | None = None  # with top-p or top-k: the logprobs without them
    forced: Tensor | None = None  # with top-p or top-k: 1 where the trainer would not have kept the sampled token

    def __getitem__(self, index: int) -> Tensor:
        return (self.logprobs, self.entropies)[index]

    def for_loss(self, entropies: bool) -> dict[str, Tensor]:
        """What the loss may take a gradient of, besides the logprobs."""
        named = {}
        if entropies:
            named["entropies"] = self.entropies
        if self.untruncated is not None:
            named["untruncated"] = self.untruncated
        return named


class LogprobSource(Protocol):
    """A model that scores the tokens of a pack: the policy, or the reference of the KL penalty."""

    def logprobs(self, pack: Pack) -> Scores:
        """Collective: every rank calls it equally often, each with a pack of its own. No gradient is kept."""


class ChunkedHead(nn.Module):
    """Stands in for the output layer, under its parameters' names, and never holds the logits of a whole pack."""

    def __init__(
        self,
        linear: nn.Linear,
        model_config: PreTrainedConfig | ModelFamily,
        temperature: float,
        compiled: bool,
        top_p: float = 1.0,
        top_k: int | None = None,
        float32: bool = False,
        trains_entropy: bool = False,
    ) -> None:
        super().__init__()
        family = ModelFamily.of(model_config)
        self.weight = linear.weight
        self.register_parameter("bias", linear.bias)
        logits_at_once = HEAD_CHUNK_LOGITS if torch.cuda.is_available() else HEAD_CHUNK_LOGITS // 16
        self.chunk = max(1, logits_at_once // family.vocabulary)  # in tokens
        self.truncates = top_p < 1 or top_k is not None
        self.trains_entropy = trains_entropy
        self.float32 = float32
        self._never_sampled = family.never_sampled
        scale, cap = family.logit_scale, family.logit_cap

        def temper(raw: Tensor) -> Tensor:
            """From the layer's output to the logits that are sampled from."""
            raw = raw.float()
            if cap:
                capped = (raw * (scale / cap)).tanh() * (cap / temperature)
                return capped.masked_fill(raw == _RULED_OUT, _RULED_OUT) if family.never_sampled else capped
            return raw * (scale / temperature)

        def read(raw: Tensor, targets: Tensor, *cut: Tensor) -> tuple[Tensor, ...]:
            """The fields of `Scores`, from raw [rows, vocabulary] and what `find_cut` gave."""
            logits = temper(raw)
            total = logits.logsumexp(1)
            with torch.set_grad_enabled(trains_entropy and raw.requires_grad):
                entropy = total - ((logits - total[:, None]).exp() * logits).sum(1)
            # A comparison, not a gather, so that the backward pass fuses and needs no scatter into zeros.
            is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
            logprobs = torch.where(is_target, logits, 0).sum(1) - total
            if not cut:
                return logprobs, entropy
            kept_mass = ((logits - total[:, None]).exp() * kept_weights(raw, is_target, *cut)).sum(1)
            return logprobs - kept_mass.log(), entropy, logprobs, (is_target & (raw < cut[0])).any(1)

        compiled_read = compile_for_any_length(read, 0) if compiled else read

        def score(raw: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
            if not self.truncates:
                return compiled_read(raw, targets)
            # The search is not compiled, and goes in parts, since a sort needs ten times the memory of its input.
            cuts = [find_cut(part, temper, top_p, top_k) for part in raw.detach().chunk(8)]
            lowest, places = (torch.cat(parts) for parts in zip(*cuts, strict=True))
            return compiled_read(raw, targets, lowest, places)

        self.score = score

    def forward(
        self, hidden: Tensor, targets: Tensor, loss: ChunkLoss | None, whole_sequences: bool = False
    ) -> tuple[Tensor, ...]:
        """From hidden [rows, width] and targets [rows]: a scalar with the gradient of `loss`, then `Scores`' fields."""
        if loss and whole_sequences:
            _, *fields = self.forward(hidden, targets, None)
            loss = self.linearised(loss, Scores(*fields))
        weight = self.weight.data
        trained = [parameter for parameter in self.parameters() if loss and parameter.requires_grad]
        totals = [torch.zeros_like(parameter.data, dtype=torch.float32) for parameter in trained]  # their gradients
        hidden_gradient = torch.empty_like(hidden)
        results = hidden.new_empty((4 if self.truncates else 2, len(targets)), dtype=torch.float32)
        edges = np.linspace(0, len(targets), math.ceil(len(targets) / self.chunk) + 1).astype(int).tolist()
        for start, stop in itertools.pairwise(edges):
            span = slice(start, stop)
            part = hidden[span].detach()
            raw = self._project(part).requires_grad_(loss is not None)
            values = self.score(raw, targets[span].clone())
            for result, value in zip(results, values, strict=True):
                result[span] = value.detach()
            if loss:  # the layer's backward pass is by hand, so that the weight's gradient goes straight into its total
                chunk_loss = loss(values[0], span, **Scores(*values).for_loss(self.trains_entropy))
                raw_gradient = torch.autograd.grad(chunk_loss, raw)[0].to(weight.dtype)
                hidden_gradient[span] = raw_gradient @ weight
                if totals:
                    float32_product(raw_gradient.T, part, onto=totals[0])
                if len(totals) == 2:  # there is a bias
                    totals[1] += raw_gradient.sum(0, dtype=torch.float32)
                del raw_gradient, chunk_loss
            del raw, values  # before the next chunk's are made
        carrier = KnownGradients.apply([hidden_gradient, *totals], hidden, *trained) if loss else hidden.new_zeros(())
        return carrier, *results

    def _project(self, hidden: Tensor) -> Tensor:
        weight, *bias = (parameter.data for parameter in self.parameters())
        if not self.float32:
            return _ruling_out(self._never_sampled, F.linear(hidden, weight, *bias))
        raw = float32_product(hidden, weight.T)
        return _ruling_out(self._never_sampled, raw + bias[0] if bias else raw)

    def linearised(self, loss: ChunkLoss, scores: Scores) -> ChunkLoss:
        """A sum over tokens with the same gradient as `loss`, which combines tokens and so cannot go by chunks."""
        logprobs = scores.logprobs.clone().requires_grad_()
        more = {name: values.clone().requires_grad_() for name, values in scores.for_loss(self.trains_entropy).items()}
        whole = loss(logprobs, slice(None), **more)
        slopes = torch.stack(torch.autograd.grad(whole, [logprobs, *more.values()], materialize_grads=True))

        def linear_loss(values: Tensor, span: slice, **others: Tensor) -> Tensor:
            return (slopes[:, span] * torch.stack([values, *others.values()])).sum()

        return linear_loss


# ---- The whole model


class PackedModel(nn.Module):
    """A transformers model with a ChunkedHead, which takes a pack and returns what that head does."""

    def __init__(self, lm: PreTrainedModel, packed: bool, longest: int, replays_routing: bool = False) -> None:
        super().__init__()
        self.lm = lm
        self.packed = packed
        self.longest = longest  # a bound on the length of a sequence, for the attention kernel
        self.routers = make_routers_replay(lm) if replays_routing else {}
        self._family = ModelFamily.of(lm.config)
        self._vision: Vision | None = None

    def forward(self, pack: Pack, loss: ChunkLoss | None, whole_sequences: bool = False) -> tuple[Tensor, ...]:
        _replay_routes(self.routers, pack)
        part = pack._part
        token_ids, positions = part.own_tokens(pack.token_ids), part.own_tokens(pack.positions)
        inputs: dict[str, Any] = {"input_ids": token_ids[None], "position_ids": positions[None], "use_cache": False}
        if part.group:
            inputs["context_group"] = part.group
        if self.packed:  # transformers hands these on to packed_attention
            inputs |= {"query_bounds": pack.query_bounds, "key_bounds": pack.key_bounds}
            inputs |= {"key_tokens": pack.key_tokens, "longest": self.longest}
            if self._family.pack_inputs:
                inputs |= self._family.pack_inputs(pack)
        body = self.lm.model if self.lm.base_model is self.lm else self.lm.base_model  # Llama 4 misnames it
        if self._vision:
            inputs |= _vision_module("packs").model_inputs(self._vision, getattr(self.lm, _TOWER, None), pack, body)
        hidden = body(**inputs).last_hidden_state[0]
        hidden, targets = hidden[part.own_rows(pack.rows)], pack.targets[part.rows]
        carrier, *scores = self.lm.get_output_embeddings()(
            hidden, targets, loss and part.own_loss(loss), whole_sequences
        )
        return carrier, *part.joined(scores)

    def overruled(self, pack: Pack) -> Tensor:
        return _overruled_share(self.routers, pack)


def build_model(files: ModelFiles, dtype: torch.dtype, attention: str | None = None) -> PreTrainedModel:
    """The architecture, with weights that are not yet filled."""
    from transformers import AttentionInterface

    AttentionInterface.register("packed", packed_attention)
    family = files._family
    model = _bare_model(family.config, files.trust_remote_code, dtype=dtype, attn_implementation=attention)
    if family.prepare and not model.is_custom_code():
        family.prepare(model)
    mark_sliding_windows(model)
    files._tuning.wrap(model)
    if files._vision and files._vision.settings.train:
        setattr(model, _TOWER, _vision_module("encoder").Tower(files._vision, dtype))
    return model


def build_outline(config: ModelConfig, files: ModelFiles, gpu: bool) -> PreTrainedModel:
    """The outline is the model on the meta device, in the run's dtype: names and shapes, and no memory."""
    dtype = getattr(torch, chosen(config.dtype, "bfloat16" if gpu else "float32"))
    try:
        with torch.device("meta"):
            outline = build_model(files, dtype)
    except RunError:
        raise
    except Exception as error:  # a model's code may raise anything at its config
        raise ConfigError(f"model.name: transformers cannot build {files.name}: {excerpt(error, 400)}") from error
    files._tuning.check(outline)
    return outline


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    stored = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def saved_tensors(outline: nn.Module) -> dict[str, Tensor]:
    """What a checkpoint holds of a model: its adapter, or else everything. Tied tensors come once."""
    tensors = dict(outline.named_parameters()) | persistent_buffers(outline)
    adapter = {name: tensor for name, tensor in tensors.items() if is_adapter(name)}
    return adapter or tensors


def saved_shapes(model: nn.Module) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in saved_tensors(model).items()}


# ============================================================ DeepSpeed adapter
# Much of this relies on private names of the tested DeepSpeed. tests/unit/test_adapters.py checks that they exist.

if TYPE_CHECKING:
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3


def zero3_config(config: Config, plan: MemoryPlan, dtype: torch.dtype, ranks: Ranks) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": 3,
        "overlap_comm": plan.overlaps,
        "reduce_bucket_size": BUCKET_ELEMENTS,
        "sub_group_size": BUCKET_ELEMENTS,
        "contiguous_gradients": False,  # a copy into a bucket, which the reduction would only copy again
        "memory_efficient_linear": False,  # it replaces F.linear in the whole process, with one that does not compile
    }
    if plan.keep_gathered:
        for limit in ("param_persistence_threshold", "max_live_parameters", "max_reuse_distance"):
            zero[f"stage3_{limit}"] = 1 << 50
    elif plan.overlaps:  # by default only a large layer's first tensors would be fetched ahead
        zero["stage3_prefetch_bucket_size"] = plan.largest_layer
        zero["stage3_max_live_parameters"] = max(2 * plan.largest_layer, 10**9)
    if plan.offload_parameters:
        zero["offload_param"] = {"device": "cpu"}
    generated = {
        "zero_optimization": zero,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "gradient_clipping": config.optimizer.max_grad_norm or 0.0,
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # any number of packs may make an update
        "timers": {"throughput": {"enabled": False}},  # it waits for the GPU before each pack
    }
    if dtype == torch.float16:  # DeepSpeed's own loss scale would enter after the head has rounded its gradient
        generated["fp16"] = {"enabled": True, "loss_scale": 1.0}
    if ranks.size > 1:
        generated["communication_data_type"] = "fp32"
    # The plan has read this key of the config, and leaves it out for a frozen model.
    asked = config._zero_settings | {"zero_hpz_partition_size": plan.node_shards}
    return merge(generated, config.deepspeed | {"zero_optimization": asked})


def skip_deepspeed_cpu_build() -> None:
    """On a CPU, DeepSpeed would compile its shared-memory collectives at every first start. Gloo does the job."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


@contextmanager
def _sharding_new_parameters(settings: dict[str, Any], dtype: torch.dtype, ranks: Ranks) -> Iterator[None]:
    """A model that is built within this block never exists whole on a rank."""
    import deepspeed

    if not ranks.gpu:
        skip_deepspeed_cpu_build()
        # DeepSpeed refuses float16 on a CPU without instructions for it, where PyTorch is only slower.
        _patch(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True)
    deepspeed.init_distributed(dist.get_backend())
    # DeepSpeed makes hpZ's group once in a process, and fails at a second model that is not given it.
    has_node_shards = settings["zero_optimization"]["zero_hpz_partition_size"] > 1
    node = deepspeed.utils.groups._get_zero_param_intra_parallel_group() if has_node_shards else None
    with deepspeed.zero.Init(config_dict_or_path=settings, dtype=dtype, zero_param_parallel_group=node):
        yield


@contextmanager
def _gathered(parameters: Collection[nn.Parameter], modifier_rank: int | None) -> Iterator[None]:
    """Collective. Within this block the parameters are whole. What `modifier_rank` writes to them is kept."""
    from deepspeed.runtime.zero import GatheredParameters

    with GatheredParameters(list(parameters), modifier_rank=modifier_rank):
        yield
    _drop_node_shards(parameters)


def _drop_node_shards(parameters: Iterable[Any]) -> None:
    """hpZ's copy takes the KV cache's room, and goes stale when shards are overwritten. The next pass makes it anew."""
    for parameter in parameters:
        parameter.ds_secondary_tensor = None


def _whole_shape(sharded: Any) -> torch.Size:
    return sharded.ds_shape


def _whole_size(sharded: Any) -> int:
    return sharded.ds_numel


def _own_shard(sharded: Any) -> Tensor:
    """This rank's part of a parameter, flat and with its padding."""
    return sharded.ds_tensor.data


def shard_span(elements: int, rank: int, ranks: int) -> range:
    """The part of a flattened tensor that ZeRO-3 gives a rank, without its padding."""
    size = math.ceil(elements / ranks)
    return range(elements)[rank * size : (rank + 1) * size]


def shorten_gradient_path(zero: DeepSpeedZeroOptimizer_Stage3, ranks: Ranks) -> None:
    """Two patches for speed, which can go when DeepSpeed no longer does this work.

    ZeRO-3 waits for the GPU after each backward pass, and on one rank it still copies and divides every gradient.
    It reduces on a CUDA stream of its own, which need not be the one that computes.
    """
    totals = zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
    reducing = zero.reduce_and_partition_stream

    def add_without_a_float32_copy(parameters: list[Any], _: torch.dtype) -> list[Tensor]:
        """An update's first gradients are left to partition_grads, which also zeroes the totals of unused weights."""
        for parameter in parameters:
            if parameter.ds_id in zero._offload_boundary_param_ids:  # which already have a gradient in this update
                totals[parameter.ds_id].add_(parameter.grad.view(-1))
                if ranks.gpu:  # or another stream could reuse the memory before the sum has read it
                    parameter.grad.record_stream(reducing)
                parameter.grad = None
        parameters[:] = [parameter for parameter in parameters if parameter.grad is not None]
        return [parameter.grad.view(-1) for parameter in parameters]

    def wait_unless_in_order() -> None:
        """Work on the reducing stream itself comes after the reduction anyway."""
        if torch.cuda.current_stream() != reducing:
            type(reducing).synchronize(reducing)

    if ranks.size == 1:
        _patch(zero, "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads", add_without_a_float32_copy)
    if ranks.gpu:
        _patch(reducing, "synchronize", wait_unless_in_order)


class _GradientSums:
    """Stands between the backward pass and ZeRO-3's reduction, and can hold the gradients back in float32 sums.

    It can go when DeepSpeed's coalesce_grad_reduction sums in float32 and takes any number of micro-batches.
    """

    def __init__(self, zero: DeepSpeedZeroOptimizer_Stage3) -> None:
        self.zero = zero
        self.sums: dict[Any, Tensor] | None = None  # by parameter, while they are held back
        self.reduce_at_once = zero.reduce_ready_partitions_and_remove_grads
        _patch(zero, "reduce_ready_partitions_and_remove_grads", self.take)

    def take(self, parameter: nn.Parameter) -> None:
        gradient = parameter.grad
        if gradient is None:
            return
        if self.sums is None:
            # The reducing stream reads it later. ZeRO-3 would free it too early on a rank that has no part of it.
            if gradient.is_cuda:
                gradient.record_stream(self.zero.reduce_and_partition_stream)
            self.reduce_at_once(parameter)
            return
        parameter.grad = None
        if parameter in self.sums:
            self.sums[parameter].add_(gradient)
        else:
            self.sums[parameter] = gradient.float()

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """Collective. The block's backward passes reduce nothing, and its end reduces their sum."""
        from deepspeed.runtime.comm.coalesced_collectives import reduce_scatter_coalesced

        sums: dict[Any, Tensor] = {}
        self.sums = sums
        try:
            yield
        finally:
            self.sums = None
        for bucket in _in_buckets(sorted(sums, key=lambda parameter: parameter.ds_id), _whole_size):
            whole = [sums.pop(parameter).to(self.zero.communication_data_type) for parameter in bucket]
            self.zero.partition_grads(bucket, reduce_scatter_coalesced(whole))


def _in_buckets(
    items: Iterable[T], size: Callable[[T], int], may_begin: Callable[[T], bool] | None = None
) -> list[list[T]]:
    """In order, up to BUCKET_ELEMENTS at a time. A bucket begins only with an item that `may_begin` allows."""
    buckets: list[list[T]] = []
    filled = 0
    for item in items:
        if not buckets or (filled + size(item) > BUCKET_ELEMENTS and (not may_begin or may_begin(item))):
            buckets.append([])
            filled = 0
        buckets[-1].append(item)
        filled += size(item)
    return buckets


class _NormLimit:
    """Has ZeRO-3 skip an update whose gradient norm is too large, as it does when the norm is infinite.

    The patch can go when DeepSpeed gives the norm before it steps.
    """

    def __init__(self, zero: DeepSpeedZeroOptimizer_Stage3) -> None:
        self.limit = math.inf
        self.norm = 0.0  # of the latest update, applied or not
        self.zero = zero
        self.group_norms = zero._get_norm_groups
        _patch(zero, "_get_norm_groups", self.checked_group_norms)
        # In float16 ZeRO-3 would first search for overflows, with a byte for each parameter. The norm shows them too.
        _patch(zero, "check_overflow", lambda: None)

    def checked_group_norms(self) -> list[Tensor]:
        from deepspeed.runtime.utils import combine_grad_norm_groups

        norms = self.group_norms()
        total = combine_grad_norm_groups(norms)
        self.norm = float(total) / self.zero.loss_scale
        return norms if self.norm < self.limit else [torch.full_like(total, math.inf)]


def copy_to_host(tensor: Tensor) -> Tensor:
    """A copy in pinned memory. PyTorch's own allocator for that would round each tensor up to a power of two."""
    host = torch.zeros_like(tensor, device="cpu")
    if tensor.is_cuda:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    return host.copy_(tensor.detach())


class OptimizerState:
    """The float32 weights and Adam's moments of ZeRO-3's sub-groups, and their offloading.

    An offloaded sub-group is copied to the GPU for its step. DeepSpeed's own offloading would step on the CPU, take
    20 bytes a parameter there in place of 12, and move the whole gradient back and forth for every pack.
    """

    KINDS = ("weights", "exp_avg", "exp_avg_sq")

    def __init__(self) -> None:
        self.groups: list[dict[str, Tensor]] = []  # flat, by kind
        self.steps: list[Tensor] = []

    @contextmanager
    def attached(self, offload: bool) -> Iterator[None]:
        """Goes around deepspeed.initialize, so that the weights leave the GPU before the gradient takes its place."""
        from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

        initialize = DeepSpeedZeroOptimizer_Stage3.initialize_optimizer_states

        def initialize_and_adopt(zero: DeepSpeedZeroOptimizer_Stage3) -> None:
            initialize(zero)
            self.adopt(zero, offload)

        with _patched(DeepSpeedZeroOptimizer_Stage3, "initialize_optimizer_states", initialize_and_adopt):
            yield

    def adopt(self, zero: DeepSpeedZeroOptimizer_Stage3, offload: bool) -> None:
        """Create the moments, which Adam would do only in its first step. A resume needs them earlier."""
        homes: list[list[tuple[Tensor, Tensor]]] = []  # for each sub-group, offloaded tensors and their host memory
        for weights, rounded in zip(zero.fp32_partitioned_groups_flat, zero.fp16_partitioned_groups_flat, strict=True):
            moments = {kind: torch.zeros_like(weights) for kind in self.KINDS[1:]}
            self.steps.append(weights.new_zeros(()))
            self.groups.append({"weights": weights, **moments})
            zero.optimizer.state[weights] = {"step": self.steps[-1], **moments}
            homes.append([])
            for tensor in self.groups[-1].values():
                if offload and tensor is not rounded:  # a float32 model computes with these very weights
                    home = copy_to_host(tensor)
                    tensor.data = home
                    homes[-1].append((tensor, home))
        torch.cuda.empty_cache()
        prepare, release = zero._prepare_sub_group, zero._release_sub_group

        def fetch_and_prepare(number: int, timers: object) -> None:
            for tensor, home in homes[number]:
                tensor.data = home.to(self.steps[number].device, non_blocking=True, copy=True)
            prepare(number, timers)

        def release_and_return(number: int, timers: object) -> None:
            release(number, timers)
            for tensor, home in homes[number]:
                tensor.data = home.copy_(tensor.data)

        _patch(zero, "_prepare_sub_group", fetch_and_prepare)
        _patch(zero, "_release_sub_group", release_and_return)


class _Zero3:
    """A sharded model with its optimizer, or without one if it is frozen. Every method is collective."""

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[nn.Module],
        optimizer: torch.optim.Optimizer | None,
        settings: dict[str, Any],
        plan: MemoryPlan,
        ranks: Ranks,
    ) -> None:
        import deepspeed

        # One gather a layer: fewer hooks, none inside compiled code, and no hang when experts differ by rank.
        if layers:
            deepspeed.utils.set_z3_leaf_modules(model, list({type(layer) for layer in layers}))
        self.state = OptimizerState()
        with self.state.attached(plan.offload_optimizer):
            self.engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
        _drop_node_shards(model.parameters())
        self.has_own_streams = ranks.gpu and self.engine.zero_overlap_comm()
        self.summing: Callable[[], AbstractContextManager[None]] = nullcontext  # goes around an update's passes
        if optimizer is not None:
            self.norm_limit = _NormLimit(self.engine.optimizer)
            if plan.reduces_once or (ranks.size > 1 and _is_tested("deepspeed")):
                sums = _GradientSums(self.engine.optimizer)
                self.summing = sums.held_back if plan.reduces_once else nullcontext
            if _is_tested("deepspeed"):
                shorten_gradient_path(self.engine.optimizer, ranks)

    def forward(self, *inputs: object) -> tuple[Tensor, ...]:
        if self.has_own_streams:  # ZeRO-3's gathers do not wait for what this stream has written to the shards
            torch.cuda.current_stream().synchronize()
        return self.engine(*inputs)

    def backward(self, loss: Tensor) -> None:
        """Add the mean of the ranks' gradients to the total."""
        self.engine.backward(loss, scale_wrt_gas=False)

    def step(self, lr: float, loss_factor: float) -> bool:
        """Returns whether the update was applied. DeepSpeed skips one in silence if the norm is not finite.

        The gradient is divided by `loss_factor` before it is clipped.
        """
        zero = self.engine.optimizer
        for group in zero.param_groups:
            group["lr"] = lr
        zero.loss_scale = loss_factor
        self.engine.step()
        zero.loss_scale = 1.0  # or `backward` would multiply by it too
        return self.engine.was_step_applied()

    def optimizer_shards(self) -> Iterator[tuple[str, nn.Parameter, Tensor]]:
        """Each kind of state of each trained parameter, with a view of this rank's part of it, padding included."""
        for number, group in enumerate(self.state.groups):
            parameters = self.engine.optimizer.fp16_groups[number]
            for kind, flat in group.items():
                parts = flat.data.split([parameter.partition_numel() for parameter in parameters])
                for parameter, part in zip(parameters, parts, strict=True):
                    yield kind, parameter, part

    def release_gathered(self) -> None:
        """Drop the whole copies of parameters, which would go stale when their shards are overwritten."""
        self.engine.empty_partition_cache()
        _drop_node_shards(self.engine.parameters())


# ============================================================ Policy


class _LossScale:
    """Keeps a float16 gradient in range. It does nothing in other dtypes, and is the same on all ranks.

    The scale is the weight that a typical token's loss has in the backward pass. So one value suits any batch size,
    number of ranks and unit of reward. Far below 1, the slopes of unlikely tokens' logits round to 0. Far above it,
    the sum over a pack overflows in a weight's gradient.
    """

    LOWEST, FIRST, HIGHEST = 2.0**-8, 1.0, 2.0**10  # that an update begins with
    FLOOR = 2.0**-20  # of a repeat. A gradient so large that it needs this has little to lose by underflow.
    BACKOFF = 4
    GROWTH_PERIOD = 100  # updates without an overflow. So growth costs at most one repeat in 200.

    def __init__(self, dtype: torch.dtype) -> None:
        self.is_on = dtype == torch.float16
        # Only an applied update changes these two, so a step that is abandoned leaves no trace in a checkpoint.
        self.scale = self.FIRST
        self.clean_updates = 0
        self.overflows = 0  # of the update under way
        self.token_weight = 1.0  # typical of its loss, before the normaliser
        self.factor = 0.0  # on its loss. 0 until its first pack.

    def fit(self, samples: Sequence[Sample], config: LossConfig, teacher_weight: float = 0.0) -> None:
        """Before an update on these samples of all ranks: take the root mean square of their tokens' weights."""
        lengths = np.array([sample.length for sample in samples])
        terms = [config.reference_policy_kl_penalty, *(getattr(config, term.key) for term in _active_terms(config))]
        weights = np.array([abs(sample.outcome.advantage) + sum(terms) + teacher_weight for sample in samples])
        if config.normalization == "sequence":
            weights = weights / lengths.clip(min=1)
        self.token_weight = math.sqrt((lengths * weights**2).sum() / max(lengths.sum(), 1)) or 1.0

    def applied_to(self, normaliser: float) -> float:
        """From the multiplier of a pack's summed losses, the scaled one. All packs of an update get one factor."""
        if self.is_on and not self.factor:
            self.factor = self.scale / self.BACKOFF**self.overflows / (normaliser * self.token_weight)
        return normaliser * (self.factor or 1.0)

    def settle(self, norm: float, is_applied: bool) -> None:
        """After an optimizer step. Raises _Overflow if the update is to be repeated."""
        if not self.is_on:
            return
        tried, overflows = self.scale / self.BACKOFF**self.overflows, self.overflows
        self.factor, self.overflows = 0.0, 0
        if is_applied and overflows:  # only once, or a single spike would leave the scale too low for other updates
            self.scale, self.clean_updates = max(self.scale / self.BACKOFF, self.LOWEST), 0
        elif is_applied:
            self.clean_updates += 1
            if self.clean_updates >= self.GROWTH_PERIOD:
                self.scale, self.clean_updates = min(2 * self.scale, self.HIGHEST), 0
        elif not math.isfinite(norm):
            if tried / self.BACKOFF < self.FLOOR:
                raise GuardError(
                    f"The gradient is not finite even at a loss scale of {tried:.3g}, and was not applied. The likely "
                    "cause is model.dtype=float16. The run can resume with bfloat16."
                )
            self.overflows = overflows + 1
            raise _Overflow(f"The gradient overflowed float16 at a loss scale of {tried:.3g}, and was not applied.")

    def metrics(self, repeats: int) -> Metrics:
        return {"loss_scale": self.scale, "overflow_repeats": repeats} if self.is_on else {}

    def checkpoint_facts(self) -> dict[str, Any]:
        return {"loss_scale": [self.scale, self.clean_updates]} if self.is_on else {}

    def restore(self, facts: Mapping[str, Any]) -> None:
        self.scale, self.clean_updates = facts.get("loss_scale", (self.FIRST, 0))


class Policy:
    """A model in ZeRO-3. A frozen one serves as the reference. Every method is collective."""

    def __init__(
        self,
        config: Config,
        files: ModelFiles,
        outline: PreTrainedModel,
        plan: MemoryPlan,
        ranks: Ranks,
        frozen: bool = False,
        load: bool = True,
    ) -> None:
        """`outline` is the same model on the meta device. Without `load`, `restore` must follow."""
        self.files, self.ranks, self.plan = files, ranks, plan
        self.packed = can_pack(outline)
        self.share_prompts = config.packing.share_prompts
        self.seed = config.seed
        self.version = 0  # optimizer steps so far
        self._is_whole = True  # false while an update is under way, and for good if one fails halfway
        self._loss_scale = _LossScale(outline.dtype)

        _load_image_encoder(files, outline.dtype, ranks)
        settings = zero3_config(config, plan._if_frozen if frozen else plan, outline.dtype, ranks)
        with _sharding_new_parameters(settings, outline.dtype, ranks):
            self.lm = build_model(files, outline.dtype, _attention_implementation(outline, files._family))
        for buffer in self.lm.buffers():
            buffer.data = buffer.data.to(ranks.device)
        if load or not files._tuning.checkpoints_hold_the_model:
            self.load()

        compiled = config.model.compile and ranks.gpu
        if compiled and config.model.fused_attention:
            _use_hopper_attention(self.lm)
        self.lm.set_output_embeddings(_build_head(config, self.lm, files._family, compiled))
        # The longest segment is a sample or a pack's filler. It is rounded, so that other data compiles nothing.
        longest = max(1 << plan.max_length.bit_length(), plan.context_parallel_size * PACK_MULTIPLE)
        self.model = PackedModel(self.lm, self.packed, longest, config.model.routing_replay)
        self.model._vision = files._vision
        files._tuning.choose_trained(self.lm, frozen)
        layers = decoder_layers(self.lm)
        for layer in layers:
            if compiled and self.packed and outline.dtype != torch.float32:
                layer.forward = compile_for_any_length(layer.forward, 1)
            if plan.activation_checkpointing and not frozen:  # below ZeRO's hooks, so recomputing gathers nothing
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)

        optimizer = None if frozen else _build_optimizer(config.optimizer, self.model)
        leaves = [*layers, *as_list(getattr(self.lm, _TOWER, None))]
        self._zero = _Zero3(self.model, leaves, optimizer, settings, plan, ranks)
        self.model.eval()  # the engine has no dropout

    # ---- Training

    def make_packs(self, samples: Sequence[Sample]) -> list[Pack]:
        """This rank's packs, out of the samples of all ranks."""
        ranks, shared_by = self.ranks, self.plan.context_parallel_size
        plans = _plan_for_ranks(samples, self.plan, ranks.size, self.files._family, self.packed, self.share_prompts)
        wanted = [[sample for bundles in plan for bundle in bundles for sample in bundle] for plan in plans]
        arrived, packs = iter(_fetch_samples(wanted, ranks)), []
        multiple = shared_by * (PACK_MULTIPLE if self.packed and ranks.gpu else 1)
        for bundles in plans[ranks.rank]:
            pack = Pack.build([[next(arrived) for _ in bundle] for bundle in bundles], ranks.device, multiple)
            pack._planned = list(itertools.chain(*bundles))
            if shared_by > 1:
                pack._part = _SharedPack(pack, ranks._subgroup(shared_by))
            packs.append(pack)
        return packs

    @torch.no_grad()
    def logprobs(self, pack: Pack) -> Scores:
        """A forward pass, at the run's temperature, top-p and top-k."""
        self.ranks.trainers_turn()
        _, *scores = self._zero.forward(pack, None)
        return Scores(*scores)

    def accumulate(self, pack: Pack, config: LossConfig, batch_tokens: int) -> Scores:
        """A forward and a backward pass: add the gradient of the pack's summed losses, divided by `Batch.tokens`."""
        self.ranks.trainers_turn()
        # DeepSpeed averages over ranks, where a sum is wanted.
        # The loss scale enters here, so that the head has it before it rounds the logits' gradient.
        scale = self._loss_scale.applied_to(self.ranks.size / batch_tokens)

        def loss(logprobs: Tensor, span: slice, **more: Tensor) -> Tensor:
            losses, _ = pack.losses(logprobs, config, span, **more)
            return losses.sum() * scale

        whole_sequences = config.needs_whole_sequences or any(term.whole_sequences for term in _active_terms(config))
        # The head computes the loss and its gradient. `carrier` is a scalar whose backward pass passes that on.
        carrier, *scores = self._zero.forward(pack, loss, whole_sequences)
        self._zero.backward(carrier)
        return Scores(*scores)

    def step(self, lr: float) -> float:
        """Apply the accumulated gradient. Returns its norm before clipping."""
        self.ranks.trainers_turn()
        self._is_whole = False
        is_applied = self._zero.step(lr, self._loss_scale.factor or 1.0)
        if self.ranks.gpu:  # a save after an error reads the weights on another stream
            torch.cuda.synchronize()
        self._is_whole = True
        norm, limit = self._zero.norm_limit.norm, self._zero.norm_limit.limit
        self._loss_scale.settle(norm, is_applied)
        if not is_applied:
            advice = "Check the rewards' scale and optimizer.lr."
            if not math.isfinite(norm):
                raise GuardError(f"The gradient is not finite, and was not applied. {advice}")
            raise GuardError(
                f"The gradient's norm is {norm:.3g}, and guard.max_grad_norm_ratio times the recent median is "
                f"{limit:.3g}. The update was not applied. {advice}"
            )
        self.version += 1
        return norm

    def _limit_gradient_norm(self, limit: float) -> None:
        """From now on `step` refuses a gradient whose norm is this or more."""
        self._zero.norm_limit.limit = limit

    # ---- Whole weights

    def buckets(self, modifier_rank: int | None = None) -> Iterator[dict[str, Tensor]]:
        """Whole parameters, a bounded number at a time, then the persistent buffers. Tied ones come once.

        What `modifier_rank` writes to them becomes their value on all ranks.
        """
        for bucket in _parameter_buckets(self):
            self.ranks.trainers_turn()
            with _gathered(bucket.values(), modifier_rank):
                yield {name: parameter.data for name, parameter in bucket.items()}
        buffers = persistent_buffers(self.lm)
        yield buffers
        if modifier_rank is not None:
            for buffer in buffers.values():
                dist.broadcast(buffer, modifier_rank)

    def load(self) -> None:
        """Fill the shards from safetensors."""
        _read_in_parallel(self)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors under their checkpoint names, for the sync and the export. Every rank must drain this."""
        for tensors in self.files._tuning.merged(self.lm, self.buckets()):
            yield from _under_checkpoint_names(self.files._family, self.lm, tensors).items()
            del tensors  # before the next bucket's are made

    # ---- Shards, for checkpoints

    def shards(self) -> Iterator[tuple[str, range, Tensor]]:
        """This rank's part of the training state, as "KIND/NAME", its span in the whole, and a flat view of it."""
        names = {parameter: name for name, parameter in self.lm.named_parameters()}
        for kind, parameter, part in self._zero.optimizer_shards():
            span = self._own_span(_whole_size(parameter))
            yield f"{kind}/{names[parameter]}", span, part[: len(span)]
        for name, tensor in saved_tensors(self.lm).items():
            if not isinstance(tensor, nn.Parameter):
                span = self._own_span(tensor.numel())
                yield f"weights/{name}", span, tensor.view(-1)[span.start : span.stop]

    def restore(self, read: Callable[[str, range], Tensor], version: int) -> None:
        """Take what `shards` gave, on any number of ranks. A frozen policy takes only the weights."""
        self._zero.release_gathered()
        for key, span, part in self.shards():
            self.ranks.advance()
            part.copy_(read(key, span))
        for name, tensor in saved_tensors(self.lm).items():
            if isinstance(tensor, nn.Parameter):
                span = self._own_span(_whole_size(tensor))
                _own_shard(tensor)[: len(span)] = _cast_weight(read(f"weights/{name}", span), name, tensor.dtype)
            else:
                tensor.view(-1).copy_(read(f"weights/{name}", range(tensor.numel())))
        for step in self._zero.state.steps:
            step.fill_(version)
        self.version = version

    def _own_span(self, elements: int) -> range:
        return shard_span(elements, self.ranks.rank, self.ranks.size)


def _plan_for_ranks(
    samples: Sequence[Sample], plan: MemoryPlan, ranks: int, family: ModelFamily, can_pack: bool, share_prompts: bool
) -> list[list[list[list[Sample]]]]:
    """For each rank its packs, as bundles. The ranks of a context-parallel group get the same."""
    shared_by, copies = plan.context_parallel_size, family.prompt_copies_per_token
    capacity, groups = shared_by * plan.pack_tokens if can_pack else 0, ranks // shared_by
    balanced = sum(sample._size for sample in samples) // (4 * groups)  # several bundles a group
    bundles = bundle_samples(samples, min(capacity, balanced) if share_prompts else 0, copies)
    numbers = plan_packs([bundle_tokens(bundle, copies) for bundle in bundles], capacity, groups)
    plans = [[[bundles[number] for number in pack] for pack in packs] for packs in numbers]
    return [plans[rank // shared_by] for rank in range(ranks)]


def _parameter_buckets(policy: Policy) -> list[dict[str, nn.Parameter]]:
    named, may_begin = policy.lm.named_parameters(), policy.files._tuning.may_begin_bucket
    return [*map(dict, _in_buckets(named, lambda pair: _whole_size(pair[1]), lambda pair: may_begin(pair[0])))]


def _readers_of(files: ModelFiles, ranks: Ranks) -> list[int]:
    """Collective. The ranks that see the first one's weight files, or copies of the same size and time."""

    def stamps(paths: Iterable[Path]) -> dict[Path, tuple[int, int]]:
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in set(paths)}

    expected = ranks.from_first(lambda: stamps(file.path for file in _published_files(files).values()))
    sees_them = False
    with suppress(OSError):
        sees_them = stamps(expected) == expected
    return list(itertools.compress(range(ranks.size), ranks.gather(sees_them or ranks.first)))


def _read_in_parallel(policy: Policy) -> None:
    """Collective. The ranks read a bucket each at the same time, and then hand them out. So each is read once."""
    ranks, files, buckets = policy.ranks, policy.files, _parameter_buckets(policy)
    readers = _readers_of(files, ranks)[: len(buckets)]
    stored = open_checkpoint(files) if ranks.rank in readers else {}
    for start in range(0, len(buckets), len(readers)):
        assigned, read = dict(zip(readers, buckets[start:], strict=False)), {}
        for name, parameter in assigned.get(ranks.rank, {}).items():
            read[name] = torch.empty(_whole_shape(parameter), dtype=parameter.dtype, device=ranks.device)
            files._tuning.fill(policy, name, read[name], stored)
        for reader, bucket in assigned.items():
            ranks.trainers_turn()
            with _gathered(bucket.values(), reader):
                for name in bucket.keys() & read.keys():
                    bucket[name].data.copy_(read.pop(name))
    for name, buffer in persistent_buffers(policy.lm).items():
        if ranks.first:
            files._tuning.fill(policy, name, buffer, stored)
        dist.broadcast(buffer, 0)


def _build_head(config: Config, lm: PreTrainedModel, family: ModelFamily, compiled: bool) -> ChunkedHead:
    sampling = config.generation
    return ChunkedHead(
        lm.get_output_embeddings(),
        family,
        sampling.temperature,
        compiled,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        float32=config.model.float32_head,
        trains_entropy=any(
            part and part.uses_entropies for part in [config.loss.function, *_active_terms(config.loss)]
        ),
    )


def _build_optimizer(config: OptimizerConfig, model: nn.Module) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # ZeRO-3 lays them end to end, and one rank computes with them there. Kernels need 16-byte alignment, which a
    # tensor of an odd size would take from all that follow it.
    trained.sort(key=lambda parameter: -math.gcd(_whole_size(parameter), 8))
    return torch.optim.AdamW(trained, config.lr, config.betas, config.eps, config.weight_decay, fused=True)


def reference_config(config: Config) -> Config:
    """The reference picks its own experts, and the KL is taken over the whole vocabulary."""
    model = config.model.model_copy(update={"routing_replay": False})
    generation = config.generation.model_copy(update={"top_p": 1.0, "top_k": None})
    return config.model_copy(update={"model": model, "generation": generation})


# ============================================================ Distillation
# A frozen teacher scores the tokens that the policy sampled. Pack.losses adds the difference of the two logprobs to
# each token's advantage, so the policy gradient descends on KL(policy, teacher).


@contextmanager
def _blaming_the_teacher() -> Iterator[None]:
    """The code that reads a model speaks of model.name."""
    try:
        yield
    except (ConfigError, _NetworkError) as error:
        raise type(error)(f"distillation.teacher: {str(error).removeprefix('model.name: ')}") from error


def _check_same_token_ids(policy: ModelFiles, teacher: ModelFiles) -> None:
    """The teacher may have further tokens, and its embedding may be padded otherwise."""
    theirs = teacher.tokenizer.get_vocab()
    for token, number in sorted(policy.tokenizer.get_vocab().items(), key=operator.itemgetter(1)):
        if theirs.get(token) != number:
            found = f"the id {theirs[token]}" if token in theirs else "none"
            raise ConfigError(
                f"{teacher.name} has another tokenizer than the policy, which gives {excerpt(token)} the id {number}. "
                f"The teacher's gives it {found}."
            )
    trial = "The 12,345 naïve cats' sum is\n\n    x_1 + 2.50 = 数学!"
    if policy.encode(trial) != teacher.encode(trial):
        raise ConfigError(f"{teacher.name} has the policy's tokens, but its tokenizer splits a text into other ones.")


def _logprob_streams(model: Policy, samples: Sequence[Sample]) -> list[tuple[Sample, np.ndarray]]:
    """Collective. Each sample that this rank holds, with the model's logprobs in its loss mask, without top-p or top-k.

    A policy with more padding in its embedding can sample an id that the model lacks.
    """
    ranks, vocabulary, scored = model.ranks, model.files._family.vocabulary, []
    for pack in model.make_packs(samples):
        ranks._stop_if_asked()
        is_unknown = pack.targets >= vocabulary
        pack.token_ids, pack.targets = (ids.masked_fill(ids >= vocabulary, 0) for ids in (pack.token_ids, pack.targets))
        scores = model.logprobs(pack)
        logprobs = scores.logprobs if scores.untruncated is None else scores.untruncated
        if pack._part.reports:
            scored.append((pack._planned or pack.samples, logprobs.masked_fill(is_unknown, -10 * MAX_LOG_RATIO)))
    places = {id(sample): place for place, sample in enumerate(samples)}
    outgoing: list[list[tuple[int, np.ndarray]]] = [[] for _ in range(ranks.size)]
    for packed, logprobs in scored:
        for sample, part in zip(packed, logprobs.cpu().split([sample.length for sample in packed]), strict=True):
            for holder in sample._holders(ranks):
                outgoing[holder].append((places[id(sample)], part.numpy()))
    results = dict(ranks._exchange(outgoing))
    return [(samples[place]._held, results[place]) for place in sorted(results)]


class _Teacher:
    """distillation.teacher. It makes packs of its own, since it may be of a family that packs otherwise."""

    model: Policy  # from `load` on

    def __init__(self, config: Config, policy: ModelFiles, max_length: int, gpu: bool) -> None:
        """Reads all but the weights."""
        if policy._vision:
            raise ConfigError("distillation.teacher: does not work with images, which the teacher would not see.")
        changes = {"name": config.distillation.teacher, "lora": None}
        if config.model.dtype == "float16":  # which its activations might overflow
            changes["dtype"] = "auto"
        self.config = reference_config(config.model_copy(update={"model": config.model.model_copy(update=changes)}))
        with _blaming_the_teacher():
            self.files = ModelFiles(self.config.model)
            _check_same_token_ids(policy, self.files)
            if self.files.context < max_length:
                raise ConfigError(
                    f"its context is {self.files.context:,} tokens, and a sample may have {max_length:,}."
                )
            self.outline = build_outline(self.config.model, self.files, gpu)
        self.shape = ModelShape.of(self.outline, self.outline.dtype)

    def load(self, plan: MemoryPlan, ranks: Ranks) -> None:
        plan = plan._for_teacher(ranks.gpu)
        with _blaming_the_teacher():
            ranks.from_first(lambda: _check_ties(self.outline, self.files))
            self.model = Policy(self.config, self.files, self.outline, plan, ranks, frozen=True)

    def logprobs(self, samples: Sequence[Sample]) -> list[tuple[Sample, np.ndarray]]:
        """Collective. As `_logprob_streams` gives them."""
        scored = _logprob_streams(self.model, samples)
        if not all(np.isfinite(logprobs).all() for _, logprobs in scored):
            raise GuardError("The teacher's logprobs are NaN or infinite.")
        return scored

    def annotate(self, samples: Sequence[Sample]) -> None:
        """Collective. Give the samples the stream of the teacher's logprobs."""
        for sample, logprobs in self.logprobs(samples):
            sample.streams[_TEACHER_STREAM] = np.zeros(len(sample.token_ids), np.float32)
            sample.streams[_TEACHER_STREAM][sample.loss_mask] = logprobs

    def kl(self, policy: Policy, samples: Sequence[Sample]) -> float | None:
        """Collective. The mean over the sampled tokens of the policy's logprob less the teacher's."""
        samples = [sample for sample in samples if sample.length]
        if not samples:
            return None
        total = tokens = 0.0
        for (_, ours), (_, theirs) in zip(_logprob_streams(policy, samples), self.logprobs(samples), strict=True):
            total += (ours - theirs).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO).sum(dtype=np.float64)
            tokens += len(ours)
        total, tokens = np.sum(policy.ranks.gather((total, tokens)), 0)
        return float(total / tokens)


# ============================================================ Fingerprints
# After a sync, each tensor's number of elements and fingerprint must be the same in the engine as in the trainer.

_Summary = tuple[int, int]  # a tensor's number of elements, and its fingerprint


def fingerprint(tensor: Tensor) -> Tensor:
    """The sum of a hash of each value: exact, and the same however a tensor is fused, split or transposed."""
    if tensor.is_cuda and tensor.numel() and tensor.dtype in (torch.bfloat16, torch.float16, torch.float32):
        in_one_pass = _shipped_kernel("fingerprint", "sum_of_hashes")
        if in_one_pass:
            return in_one_pass(tensor.detach())
    total = tensor.new_zeros((), dtype=torch.int64)
    elements_at_once = 1 << 26 if tensor.is_cuda else 1 << 18
    for part in tensor.detach().reshape(-1).split(elements_at_once):
        # The bits are mixed, or +1 in one value and -1 in another would cancel.
        bits = part.float().view(torch.int32)
        bits = (bits >> 16).bitwise_xor_(bits).mul_(0x45D9F3B)
        total += (bits >> 15).bitwise_xor_(bits).sum(dtype=torch.int64)
    return total


def _layer_number(name: str) -> str:
    """Empty for a tensor outside the layers."""
    found = re.search(r"\.(\d+)\.", name)
    return found[1] if found else ""


def find_stale(sent: Mapping[str, _Summary], held: Mapping[str, _Summary]) -> list[str]:
    """Compare the trainer's tensors with the engine's, and describe each difference.

    vLLM fuses and renames tensors. Those without a namesake are compared together, under the deepest module
    that both sides have: q_proj, k_proj and v_proj meet qkv_proj under self_attn.
    """

    def modules(*names: str) -> set[str]:
        return {name[: dot.start()] for name in names for dot in re.finditer(r"\.", name)}

    def total(summaries: Iterable[_Summary]) -> _Summary:
        rows = list(summaries)
        return sum(elements for elements, _ in rows), sum(value for _, value in rows)

    def listed(names: list[str]) -> str:
        return ", ".join(names if len(names) <= 4 else [*names[:4], "..."]) or "nothing"

    shared = modules(*sent) & modules(*held)
    groups: dict[tuple[str, bool], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((sent, held)):
        for name in names:
            home = name if name in sent and name in held else max(shared & modules(name), key=len, default="")
            groups[home, name.endswith("bias")][side].append(name)

    def agree(sources: list[str], targets: list[str]) -> bool:
        return total(sent[name] for name in sources) == total(held[name] for name in targets)

    one_sided = defaultdict(list)  # by layer: tensors that vLLM has moved to another of its modules, or that are lost
    for key, sides in groups.items():
        if not all(sides):
            one_sided[_layer_number(key[0] + ".")].append(key)
    for keys in one_sided.values():
        if agree(*([name for key in keys for name in groups[key][side]] for side in (0, 1))):
            groups = {key: sides for key, sides in groups.items() if key not in keys}
    problems = []
    for sources, targets in groups.values():
        count, value = total(sent[name] for name in sources)
        held_count, held_value = total(held[name] for name in targets)
        ours, theirs = listed(sources), listed(targets)
        if count != held_count:
            problems.append(f"the engine's {theirs} has {held_count:,} elements, but was sent {count:,} ({ours})")
        elif value != held_value:
            problems.append(f"the engine's {theirs} differs from the trainer's {ours}")
    return problems


def average_estimates(estimates: Iterable[tuple[str, _Summary]]) -> dict[str, Any]:
    """For each name, the exact mean of what the ranks' `estimate_whole` gave."""
    by_name = defaultdict(list)
    for name, estimate in estimates:
        by_name[name].append(estimate)
    means = {}
    for name, rows in by_name.items():
        counts, values = zip(*rows, strict=True)
        means[name] = sum(counts) // len(rows), fractions.Fraction(sum(values), len(rows))
    return means


# ============================================================ vLLM adapter
# Much of this relies on private names of the two tested versions. tests/unit/test_adapters.py checks that they exist
# in the one that is installed. Any other version is driven through its public interfaces, by `_Vllm`.

if TYPE_CHECKING:
    from vllm import LLM, SamplingParams
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request as VllmRequest
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


# ---- Starting vLLM


def check_vllm_build(gpu: bool) -> None:
    from vllm.platforms import current_platform

    if current_platform.is_cpu() == gpu:
        raise ConfigError(
            "PyTorch sees a GPU, but this vLLM is a CPU build. Install train_grpo in a new environment: in a "
            f"checkout, remove {sys.prefix} and run launch/setup.sh."
            if gpu
            else "PyTorch sees no GPU, and this vLLM needs one. Check the driver (CUDA 13) and CUDA_VISIBLE_DEVICES. "
            "On a machine without a GPU, a checkout's launch/setup.sh installs a CPU build."
        )


def check_fp8_support(gpu: bool) -> None:
    if not gpu or torch.cuda.get_device_capability() < (8, 9):
        raise ConfigError("vllm.quantization: fp8 needs a GPU of compute capability 8.9 or more, such as an H100.")


def _check_vllm_version(config: Config, on_cpu: bool = False) -> None:
    """Refuse what the installed vLLM cannot do, and a tested one can."""
    pinned, tested = [_PINNED_VERSIONS["vllm"]], _tested_versions("vllm")
    replays, installed = config.model.routing_replay, _installed_version("vllm")
    has_agent = any(own.environment.agent for own in config._variants().values())
    lacks_prefix_cache = config.vllm.kwargs.get("enable_prefix_caching") is False
    limits = {  # whether the run uses it, and the versions that have it
        "vllm.pipeline_parallel_size above 1": (config.vllm.pipeline_parallel_size > 1, pinned),
        "model.routing_replay on a CPU": (replays and on_cpu, pinned),
        "model.routing_replay without the prefix cache": (replays and lacks_prefix_cache, pinned),
        # The public interface gives a request's experts only if vLLM itself ends the request.
        "model.routing_replay with generation.stop_strings": (replays and config.generation.stop_strings, tested),
        "model.routing_replay with grpo.carry_over_steps": (replays and config.grpo.carry_over_steps, tested),
        "model.routing_replay with an agent": (replays and has_agent, tested),
    }
    for feature, (is_used, versions) in limits.items():
        if is_used and installed not in versions:
            raise ConfigError(
                f"{feature} needs vLLM {' or '.join(versions)}, and this is {installed}. "
                f"In a checkout, launch/setup.sh installs {pinned[0]} unless TRAIN_GRPO_STACK is set."
            )


def _has_weight_transfer() -> bool:
    """Whether vLLM has a public way to take weights from its own process."""
    return importlib.util.find_spec("vllm.distributed.weight_transfer.inproc_engine") is not None


def _engine_architectures(files: ModelFiles) -> list[str]:
    """vLLM runs a multimodal checkpoint's language model alone, where it can."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    family = files._family
    if family.is_multimodal and not family.engine_needs_multimodal:
        return [MODEL_FOR_CAUSAL_LM_MAPPING[type(family.config)].__name__]
    return files.config.architectures or []


def _check_vllm_knows(files: ModelFiles, outline: PreTrainedModel, kwargs: Mapping[str, Any]) -> None:
    """vLLM needs an implementation of its own, or else one in transformers that takes its attention."""
    if outline.is_backend_compatible() and not _is_recurrent(outline):  # most are, and importing vLLM takes seconds
        return
    from vllm import ModelRegistry
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    given = kwargs.get("hf_overrides", {}).get("architectures") or _engine_architectures(files)
    if given and not set(given) & set(ModelRegistry.get_supported_archs()):
        advice = "Use its multimodal checkpoint." if files._family.engine_needs_multimodal else "See docs/models.md."
        if not _has_newer_vllm():
            advice += " The newest vLLM may know it: see docs/installing.md."
        raise ConfigError(
            f"model.name: vLLM {_installed_version('vllm')} cannot run {excerpt(given[0], 80)}, the architecture of "
            f"{files.name}. {advice}"
        )


def engine_arguments(
    config: Config, plan: MemoryPlan, gpu: bool, model_config: PreTrainedConfig | ModelFamily | None = None
) -> dict[str, Any]:
    """The arguments of vllm.LLM."""
    layout, family = Layout.of(config.vllm, ranks=0), ModelFamily.of(model_config)
    arguments: dict[str, Any] = {
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": layout.tensor,
        "pipeline_parallel_size": layout.pipeline,
        "data_parallel_size": layout.data,
        "enable_expert_parallel": layout.expert > 1,
        "load_format": "dummy",  # the first sync brings the weights
        "logprobs_mode": "processed_logprobs",  # after temperature, top-p and top-k
        "generation_config": "vllm",  # not the checkpoint's sampling defaults
        "config_format": "hf",  # the trainer's files, not those in Mistral's own format beside them
        "tokenizer_mode": "hf",
        "trust_remote_code": config.model.trust_remote_code,
        "seed": 0,  # every request brings its own
        "max_model_len": plan.max_length,
        "max_num_seqs": plan.max_sequences,
        "kv_cache_memory_bytes": plan.kv_cache_bytes,
        "gpu_memory_utilization": 0.01,  # now only checked against free memory, much of which the trainer holds
    }
    arguments |= _gpu_arguments(config, plan, family) if gpu else _cpu_arguments(plan)
    arguments = merge(arguments, dict(family.engine_arguments))
    if family.engine_needs_multimodal:
        arguments["language_model_only"] = True
    if family.attention_layers < family.layers and not (_is_pinned("vllm") or config.model.routing_replay):
        # Newer releases would cache recurrent states too, which the memory plan does not count. Their replay needs it.
        arguments["enable_prefix_caching"] = False
    if config.vllm.quantization:
        arguments["quantization"] = config.vllm.quantization
    if config.model.float32_head:
        arguments["hf_overrides"] = {"head_dtype": "float32"}
    if config.model.routing_replay:
        arguments["enable_return_routed_experts"] = True
    if layout.data > 1 or layout.pipeline > 1:
        arguments["async_scheduling"] = False
    if plan.uneven_stages:  # a stage with fewer layers would get more blocks, and then schedule differently
        block = config.vllm.kwargs.get("block_size", 64 if gpu else 128)
        arguments["block_size"] = block
        arguments["num_gpu_blocks_override"] = plan.kv_cache_bytes // plan.cache_bytes_per_token // block
    if layout.engine_ranks * layout.data > 1:
        patience = int(Ranks.TIMEOUT.total_seconds())  # so that the watchdog reports a hang before vLLM aborts
        arguments |= {"distributed_timeout_seconds": patience, "cpu_distributed_timeout_seconds": patience}
        # Only NCCL reduces. vLLM's own kernels spin on their peers' memory, where a fault would go unseen.
        arguments["disable_custom_all_reduce"] = True
        arguments["compilation_config"]["pass_config"] = {"fuse_allreduce_rms": False}
    return merge(arguments, config.vllm.kwargs)


def _gpu_arguments(config: Config, plan: MemoryPlan, family: ModelFamily) -> dict[str, Any]:
    # A third as many CUDA graphs as vLLM's default, for a faster start, and enough to cover every decode step.
    graph_sizes = [1, 2, 4, 8, 16, 32, 48, *range(64, plan.max_sequences + 32, 32)]
    arguments: dict[str, Any] = {
        "max_num_batched_tokens": plan.engine_step_tokens,
        "enable_sleep_mode": plan.sleep,
        "moe_backend": config.vllm.moe_backend,
        "compilation_config": {"cudagraph_capture_sizes": graph_sizes},
    }
    if config.vllm.use_inductor:
        # A padded product has gaps between its rows, which vLLM's kernels and its next subgraph would read as values.
        arguments["compilation_config"]["inductor_compile_config"] = {"shape_padding": False}
    else:
        arguments["compilation_config"]["backend"] = "eager"
        # Without inductor vLLM uses its own kernels, and dynamo cannot trace these two.
        arguments["compilation_config"]["custom_ops"] = ["all", "-rms_norm_gated", "-mixer2_gated_rms_norm"]
    # On a B200 vLLM would pick FlashInfer's attention, which compiles with the system's nvcc at run time.
    is_b200 = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 10
    if is_b200 and "attention_backend" not in config.vllm.kwargs and config.model.dtype != "float32":
        arguments["attention_config"] = {"backend": "CUTLASS_MLA" if family.latent_rank else "FLASH_ATTN"}
    asks_for_flashinfer = "flashinfer" in str(config.vllm.model_dump()).lower()
    if not asks_for_flashinfer:
        arguments["enable_flashinfer_autotune"] = False
    return arguments


def _cpu_arguments(plan: MemoryPlan) -> dict[str, Any]:
    return {
        "enforce_eager": True,
        "enable_chunked_prefill": False,  # on a CPU a seeded request crashes in a chunked prefill
        "max_num_batched_tokens": max(plan.max_length, 2048),
        # The CPU's rotary kernel takes no strided heads, which latent attention gives it.
        "compilation_config": {"custom_ops": ["all", "-rotary_embedding"]},
    }


def _config_overrides(files: ModelFiles, given: dict[str, Any]) -> Any:
    """vLLM's hf_overrides, with which it reads the model's config as the trainer does."""
    family = files._family
    if not (files._quantisation or family.is_multimodal or family.adapt_engine_config):
        return given

    def update(model_config: PreTrainedConfig, changes: dict[str, Any]) -> None:
        for key, value in changes.items():
            if key in model_config.sub_configs:
                update(getattr(model_config, key), value)
            else:
                setattr(model_config, key, value)

    def override(model_config: PreTrainedConfig) -> PreTrainedConfig:
        if model_config.model_type.startswith("dummy_"):  # vLLM first asks only for the model type
            return model_config
        _take_quantisation(model_config, files.name)
        if family.is_multimodal:
            _settle_tying(model_config, files._config_json)
            if not family.engine_needs_multimodal:
                model_config = model_config.get_text_config()
            model_config.architectures = _engine_architectures(files)
        if family.adapt_engine_config:
            family.adapt_engine_config(model_config.get_text_config())
        update(model_config, given)
        return model_config

    return override


def _set_vllm_environment(layout: Layout, gpu: bool) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ["VLLM_DISABLE_REQUEST_ID_RANDOMIZATION"] = "1"  # or the ranks would name a request differently
    _set_default_environment(VLLM_NO_USAGE_STATS="1")
    # As for the all-reduce kernels in engine_arguments.
    _set_default_environment(VLLM_ALLREDUCE_USE_SYMM_MEM="0", VLLM_ALLREDUCE_USE_FLASHINFER="0")
    if layout.data > 1 and "VLLM_USE_V2_MODEL_RUNNER" in dir(importlib.import_module("vllm.envs")):  # 0.36 refuses it
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    if not gpu:
        os.environ["VLLM_MLA_DISABLE"] = "1"  # the CPU back end has latent attention only in expanded form


@contextmanager
def lasting_compile_caches() -> Iterator[None]:
    """Keep all compiled kernels in vLLM's cache folder, in a part of it for this host.

    PyTorch would keep them in /tmp, and a starting engine would move them to a folder named for its settings.
    """
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir
    from vllm import envs

    root = Path(envs.VLLM_CACHE_ROOT)
    if root.name != socket.gethostname():  # nodes that share a home would read each other's half-written kernels
        root /= socket.gethostname()
    os.environ["VLLM_CACHE_ROOT"] = str(root)
    home = root / "train_grpo"
    asked = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    _set_default_environment(TRITON_CACHE_DIR=str(home / "triton"))
    yield
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = asked if asked and asked != default_cache_dir() else str(home / "inductor")


# ---- Patches. Each says what goes wrong without it, and when it can go.


def _patch_vllm(config: Config, gpu: bool) -> None:
    if not gpu:
        keep_cpu_weights_unpacked()
        return
    _keep_vllm_on_this_stream()
    _skip_unused_kernels(config)
    if _is_tested("vllm"):
        widen_logprob_kernel()
    if _is_pinned("vllm") and config.vllm.fused_decode:
        _prefer_runner_v2()


def _keep_vllm_on_this_stream() -> None:
    """vLLM moves a thread to a new CUDA stream for good, unless its own patch of set_stream has seen a call.

    ZeRO-3 would then reduce on another stream than the trainer computes on. This can go when vLLM keeps the stream.
    """
    importlib.import_module("vllm.utils.torch_utils")  # which applies the patch
    torch.cuda.set_stream(torch.cuda.current_stream())


def _skip_unused_kernels(config: Config) -> None:
    """vLLM would prepare these for every model, which takes a minute, and some need the system's nvcc.

    The patch can go when vLLM warms up only the kernels that the model uses.
    """
    _set_default_environment(
        VLLM_USE_FLASHINFER_SAMPLER="0",  # it takes no seeds, so only the warm-up would use it
        VLLM_USE_DEEP_GEMM="1" if "deep_gemm" in config.vllm.moe_backend else "0",
    )
    if _is_tested("vllm"):
        from vllm.model_executor.warmup import kernel_warmup

        # 17 kernels for the routers of four particular models. A router that needs one compiles it on first use.
        _patch(kernel_warmup, "_warmup_ll_bf16_router_gemm", lambda *_: None)


def widen_logprob_kernel() -> None:
    """vLLM's kernel walks the vocabulary in 300 small blocks, which takes a tenth of a decode step in any batch.

    The patch can go when vLLM tunes that kernel.
    """
    from vllm.v1.worker.gpu.sample.logprob import _topk_log_softmax_kernel as kernel

    wide = {"BLOCK_SIZE": 16384, "num_warps": 16}
    _patch(kernel, "run", lambda *args, **kwargs: type(kernel).run(kernel, *args, **kwargs | wide))


@functools.cache
def _prefer_runner_v2() -> None:
    """vLLM gives most mixtures of experts and all hybrids its older model runner, which waits for the host each step.

    It still does so for settings that V2 lacks, and with VLLM_USE_V2_MODEL_RUNNER=0. This can go with that runner.
    """
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    lacking = VllmConfig._get_v2_model_runner_unsupported_features

    def still_lacking(settings: VllmConfig) -> list[str]:
        return [feature for feature in lacking(settings) if feature != "routed experts capture"]

    _patch(VllmConfig, "_is_default_v2_model_runner_model", lambda settings: settings.model_config is not None)
    _patch(VllmConfig, "_get_v2_model_runner_unsupported_features", still_lacking)
    GPUModelRunner.init_routed_experts_capturer = _report_routes


def _report_routes(runner: GPUModelRunner) -> None:
    """Have runner V2 tell the scheduler which experts each token took, as V1 does. It can go when V2 does that."""
    from vllm.model_executor.layers.fused_moe.routed_experts_capturer import RoutedExpertsCapturer
    from vllm.v1.outputs import RoutedExpertsLists
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner as OlderRunner

    capturer = RoutedExpertsCapturer(runner.max_num_tokens, runner.vllm_config)
    OlderRunner._bind_routed_experts_capturer(runner, capturer)
    cache_group = OlderRunner._get_attention_kv_cache_gid(runner)
    sample_tokens = runner.sample_tokens

    def copy_routes(tokens: int) -> RoutedExpertsLists:
        """Of the latest pass. They are on the host once the stream has got as far as it is queued now."""
        on_gpu = capturer.device_buffer, runner.block_tables.slot_mappings[cache_group]
        return RoutedExpertsLists(*(values[:tokens].to("cpu", non_blocking=True).numpy() for values in on_gpu))

    def sample_and_report(grammar: object) -> Any:
        routes = copy_routes(runner.execute_model_state.input_batch.num_tokens)
        output = sample_tokens(grammar)
        output.model_runner_output.routed_experts = routes
        return output

    runner.copy_routes = copy_routes
    _patch(runner, "sample_tokens", sample_and_report)


def _reporting_routes_on_every_rank() -> AbstractContextManager[None]:
    """Newer releases keep the routes on an engine's first rank, and the scheduler of any other rank then fails.

    The patch can go when vLLM knows that each rank has a scheduler of its own under external_launcher.
    """
    if not importlib.util.find_spec("vllm.distributed.aux_output_connector"):
        return nullcontext()
    connector = importlib.import_module("vllm.distributed.aux_output_connector.worker")
    return _patched(connector, "get_tp_group", lambda: SimpleNamespace(is_first_rank=True))


@torch.inference_mode()
def _clear_discarded_inputs(runner: GPUModelRunner, vision: Vision | None) -> None:
    """vLLM keeps M-RoPE's positions and the buffers for images among the weights, so a sleep discards them.

    Rows of padding or of text would then read whatever the new memory holds. It can go when vLLM restores them.
    """
    state = getattr(runner, "model_state", None)
    buffers = list(as_list(getattr(runner.get_model(), vision.family.engine_buffers, None))) if vision else []
    if rotary := getattr(state, "rope_state", None):
        buffers.append(rotary.positions)
    if state and state.supports_mm_inputs:
        buffers.append(state.encoder_runner.inputs_embeds)
    for buffer in buffers:
        buffer.zero_()


# With language_model_only, Qwen3.5 would ignore M-RoPE on a GPU, and vLLM would reuse a graph compiled for text.
_FEATURES_WITHOUT_TOWERS = {
    "language_model_only": False,
    "limit_mm_per_prompt": {"image": 0, "video": 0, "audio": 0},
    "enable_mm_embeds": True,
    "mm_processor_cache_gb": 0,  # it would fill with features of earlier steps
}


def _taking_image_features(vision: Vision, never_sampled: Sequence[int]) -> AbstractContextManager[None]:
    """Have vLLM's model take the features that `_image_inputs` sends. Not every family takes any, or in one form."""
    from vllm.model_executor.model_loader import base_loader

    initialize = base_loader.initialize_model

    def initialize_and_adapt(**arguments: Any) -> nn.Module:
        with _keeping_deepstack() if vision.family.has_deepstack and _has_newer_vllm() else nullcontext():
            model = initialize(**arguments)
        compute_logits = model.compute_logits

        def masked_logits(hidden: Tensor) -> Tensor | None:
            logits = compute_logits(hidden)
            return None if logits is None else _ruling_out(never_sampled, logits)

        _patch(model, "embed_multimodal", lambda features, **_: list(features))
        _patch(model, "compute_logits", masked_logits)
        if hasattr(model, "_suppress_token_ids"):  # a sampling default, which Gemma 4 applies itself
            model._suppress_token_ids = None
        buffers = getattr(model, vision.family.engine_buffers, None)
        if isinstance(buffers, list):  # without a tower they are on the meta device
            buffers[:] = [torch.zeros(buffer.shape) for buffer in buffers]
        return model

    return _patched(base_loader, "initialize_model", initialize_and_adapt)


@contextmanager
def _keeping_deepstack() -> Iterator[None]:
    """Newer releases take a Qwen3-VL without its tower for a text model, which has no use for deepstack features."""
    from vllm.model_executor.models import qwen3_vl, qwen3_vl_moe

    no_classes = ()  # for the isinstance with which they look for a missing tower
    with _patched(qwen3_vl, "StageMissingLayer", no_classes), _patched(qwen3_vl_moe, "StageMissingLayer", no_classes):
        yield


def _prefill_images_whole(scheduler: Any) -> None:
    """A chunk of a prefill must not end within an image whose tokens attend to its later ones.

    vLLM sees to that only for an image that it has no features of yet. The patch can go when it does so for all.
    """
    schedule = scheduler._try_schedule_encoder_inputs

    def schedule_whole(request: VllmRequest, computed: int, new: int, *arguments: Any, **options: Any) -> Any:
        for place in (image.mm_position for image in request.mm_features):
            if place.offset < computed + new < place.offset + place.length:
                new = max(place.offset - computed, 0)
        return schedule(request, computed, new, *arguments, **options)

    _patch(scheduler, "_try_schedule_encoder_inputs", schedule_whole)


def _image_inputs(sample: Sample, vision: Vision, features: Mapping[Image, Tensor]) -> dict[str, Any]:
    """What vLLM's own processing would add to a prompt, with features in place of pixels."""
    from vllm.multimodal import inputs

    items, names, ranges = [], [], []
    for image, places in _vision_module("packs").placed(sample, vision.image_token):
        fields = {"features": inputs.MultiModalFieldElem(features[image], inputs.MultiModalBatchedField())}
        if image.grid:
            on_host = inputs.MultiModalBatchedField(keep_on_cpu=True)
            fields["image_grid_thw"] = inputs.MultiModalFieldElem(torch.tensor(image.grid), on_host)
        items.append(inputs.MultiModalKwargsItem(fields))
        names.append(vision.encoder.name(image))
        is_placeholder = torch.from_numpy(sample.token_ids[places[0] : places[-1] + 1] == vision.image_token)
        ranges.append(inputs.PlaceholderRange(int(places[0]), len(is_placeholder), is_placeholder))
    parts = {"mm_kwargs": items, "mm_hashes": names, "mm_placeholders": ranges}
    return {"type": "multimodal"} | {key: {"image": values} for key, values in parts.items()}


@contextmanager
def _keeping_transformers_configs() -> Iterator[None]:
    """vLLM registers config classes of its own with AutoConfig, from which transformers then cannot build a model.

    The patch can go when vLLM uses transformers' classes wherever there are some.
    """
    from transformers import CONFIG_MAPPING

    registered = dict(CONFIG_MAPPING._extra_content)
    try:
        yield
    finally:
        CONFIG_MAPPING._extra_content = registered


def _keeping_transformers_classes() -> AbstractContextManager[None]:
    """Where vLLM runs transformers' own code, it rewrites the model's class to compile it, which breaks the trainer's.

    Such an engine is left uncompiled. The patch can go when vLLM compiles a subclass.
    """
    from vllm.model_executor.models.transformers.base import Base

    return _patched(Base, "_decorate_for_torch_compile", lambda *_, **__: None)


def _cpu_experts_unpacked() -> AbstractContextManager[None]:
    """Weights that are loaded in place need a kernel that takes them as they come. It can go with that loading."""
    from vllm.model_executor.layers.fused_moe.cpu_fused_moe import CPUFusedMOE

    return _patched(CPUFusedMOE, "check_grouped_gemm", lambda *_: (False, "none"))


def keep_cpu_weights_unpacked() -> None:
    """vLLM's CPU kernels compute from packed copies of the weights, which the sync's check cannot read.

    A reload also leaves the copy of a tied head stale. The patch can go when vLLM has a switch for the packing.
    """
    module = "vllm._cpu_ops" if importlib.util.find_spec("vllm._cpu_ops") else "vllm._custom_ops"
    _patch(importlib.import_module(module), "_supports_onednn", False)


@contextmanager
def _repacking_cpu_experts(model: nn.Module, in_place: bool) -> Iterator[None]:
    """Around a reload. Newer CPU builds pack experts for their kernel only when they create it, and not for new values.

    The patch can go when a reload packs them.
    """
    layers: list[Any] = [m for m in model.modules() if getattr(getattr(m, "quant_method", None), "moe_kernel", None)]
    for layer in layers:
        layer.quant_method.moe_kernel = None
    yield
    if in_place:  # a layer-wise reload does this itself
        for layer in layers:
            layer.quant_method.process_weights_after_loading(layer)


def record_cpu_routing(experts: Any, record: Callable[[Tensor], None]) -> None:
    """vLLM's CPU kernel picks the experts itself, and so reports no routing. The patch can go when it does."""
    from vllm.model_executor.layers.fused_moe import cpu_fused_moe

    forward, select = experts.forward_monolithic, cpu_fused_moe.select_experts

    def select_and_record(**arguments: Any) -> tuple[Tensor, Tensor]:
        weights, numbers = select(**arguments)
        record(numbers)
        return weights, numbers

    def recording_forward(**arguments: Any) -> Tensor:
        with _patched(cpu_fused_moe, "select_experts", select_and_record):
            return forward(**arguments)

    _patch(experts, "forward_monolithic", recording_forward)


@contextmanager
def private_cpu_shared_memory(ranks: Ranks) -> Iterator[None]:
    """vLLM's CPU collectives name their shared memory alike in every job, and a killed job leaves it behind.

    The patch can go when those names differ by job.
    """
    if ranks.gpu:
        yield
        return
    from vllm.distributed.device_communicators.cpu_communicator import _CPUSHMDistributed

    usual_name = _CPUSHMDistributed.make_group_name
    job = ranks.from_first(lambda: os.urandom(8).hex())
    try:
        with _patched(_CPUSHMDistributed, "make_group_name", staticmethod(lambda group: f"{usual_name(group)}-{job}")):
            yield
    finally:
        for segment in Path("/dev/shm").glob(f"*{job}*"):  # by now every rank has mapped what it needs
            segment.unlink(missing_ok=True)


# ---- Our own kernels, from configs/kernels/. They are only for speed, and need runner V2.

_FUSED_ARCHITECTURES = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")  # vLLM's classes
_FUSED_WITHIN = ("Idefics3", "Qwen2VL", "Qwen2_5_VL", "Qwen3VL")  # and these with ForConditionalGeneration
_OWN_REQUEST = {"train_grpo": True}  # marks the trainer's requests, which do not need the sampled token's rank


def _has_runner_v2(settings: Any) -> bool:
    return getattr(settings, "use_v2_model_runner", True)  # 0.36 has no other


class _DenseLayer(NamedTuple):
    """What a decode step needs of a Llama-style layer. The tensors are vLLM's own."""

    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    query_norm: Tensor | None
    key_norm: Tensor | None
    rotary_table: Tensor  # [positions, cosines then sines]
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor
    epsilon: float  # of all norms
    attention_scale: float
    cache: Tensor  # [pages, key-value heads, tokens of a page, key then value]
    pages: Tensor  # [requests, pages]
    lengths: Tensor  # [requests], with the new token. 0 is padding.
    slots: Tensor  # [requests]: the new token's place in the cache. -1 is padding.

    @staticmethod
    def describes(layer: Any) -> bool:
        """Whether these tensors are all there is to the layer, in sizes that the kernels take."""
        from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding

        attention, kernel, rotary = layer.self_attn, layer.self_attn.attn, layer.self_attn.rotary_emb
        linears = attention.qkv_proj, attention.o_proj, layer.mlp.gate_up_proj, layer.mlp.down_proj
        dtypes = {linear.weight.dtype for linear in linears} | {kernel.kv_cache.dtype}
        return (
            dtypes in ({torch.bfloat16}, {torch.float16})
            and all(linear.tp_size == 1 and linear.weight.shape[1] % 64 == 0 for linear in linears)
            and all(linear.bias is None for linear in linears[1:])
            and (kernel.attn_backend.get_name(), kernel.attn_type, kernel.sliding_window)
            == ("FLASH_ATTN", "decoder", None)
            and type(rotary).forward_native in (RotaryEmbedding.forward_native, MRotaryEmbedding.forward_native)
            and rotary.is_neox_style
            and rotary.rotary_dim == kernel.head_size
            and kernel.head_size in (64, 128)
        )

    @classmethod
    def of(cls, layer: Any, metadata: Mapping[str, Any]) -> _DenseLayer:
        attention, kernel = layer.self_attn, layer.self_attn.attn
        has_norms, own = hasattr(attention, "q_norm"), metadata[kernel.layer_name]
        return cls(
            attention_norm=layer.input_layernorm.weight,
            qkv=attention.qkv_proj.weight,
            qkv_bias=attention.qkv_proj.bias,
            query_norm=attention.q_norm.weight if has_norms else None,
            key_norm=attention.k_norm.weight if has_norms else None,
            rotary_table=attention.rotary_emb.cos_sin_cache,
            output=attention.o_proj.weight,
            mlp_norm=layer.post_attention_layernorm.weight,
            gate_up=layer.mlp.gate_up_proj.weight,
            down=layer.mlp.down_proj.weight,
            epsilon=layer.input_layernorm.variance_epsilon,
            attention_scale=attention.scaling,
            cache=kernel.kv_cache,
            pages=own.block_table,
            lengths=own.seq_lens,
            slots=own.slot_mapping,
        )


def _dense_body(model: Any) -> Any:
    """The module with the layers, if vLLM's model is one that the kernels know."""
    if type(model).__name__.removesuffix("ForConditionalGeneration") in _FUSED_WITHIN:
        language_model = model.get_language_model()
        return getattr(language_model, "model", language_model)
    return model.model if type(model).__name__ in _FUSED_ARCHITECTURES else None


def _fused_forward(decode: Any, body: Any, **inputs: Any) -> Tensor:
    from vllm.forward_context import get_forward_context

    layers = [_DenseLayer.of(layer, get_forward_context().attn_metadata) for layer in body.layers]
    embedded = inputs.get("inputs_embeds")
    if embedded is None:
        embedded = body.embed_input_ids(inputs["input_ids"])
    positions = torch.atleast_2d(inputs["positions"])[0]  # M-RoPE's three are equal for text
    return decode(embedded, positions, layers, body.norm.weight)


def _using_in_full_graphs(model: Any, forward: Callable[..., Tensor]) -> AbstractContextManager[None]:
    """The other graphs are piecewise, for steps with a prefill. They keep the model's own forward pass."""
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    capture, vllms_forward = CudaGraphManager.capture, model.forward

    def capture_each(graphs: CudaGraphManager, prepare: Callable[..., Any], *arguments: Any) -> None:
        def prepare_one(graph: BatchExecutionDescriptor, **options: Any) -> Any:
            model.forward = forward if graph.cg_mode.name == "FULL" else vllms_forward
            return prepare(graph, **options)

        capture(graphs, prepare_one, *arguments)
        vars(model).pop("forward", None)

    return _patched(CudaGraphManager, "capture", capture_each)


def _capturing_fused_decode() -> AbstractContextManager[None]:
    """Where they suit the model, vLLM's CUDA graphs of decode steps then hold our kernels in place of its own."""
    from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

    capture, decode = ModelCudaGraphManager.capture, _shipped_kernel("decode", "decode")

    def capture_fused(graphs: ModelCudaGraphManager, model: Any, *arguments: Any, **options: Any) -> None:
        body = _dense_body(model)
        only_decodes = graphs.cudagraph_mode.separate_routine() and not graphs.use_breakable_cg
        is_known = decode and body is not None and not graphs.vllm_config.lora_config
        suits = only_decodes and is_known and all(map(_DenseLayer.describes, body.layers))
        with _using_in_full_graphs(model, functools.partial(_fused_forward, decode, body)) if suits else nullcontext():
            capture(graphs, model, *arguments, **options)

    return _patched(ModelCudaGraphManager, "capture", capture_fused)


class _FusedSampler:
    """Stands in for the runner's `sample` in a batch whose requests have a temperature and nothing else."""

    def __init__(self, runner: GPUModelRunner, draw: Callable[..., tuple[Tensor, Tensor]]) -> None:
        self.runner, self.draw = runner, draw
        self.is_plain = np.zeros(runner.max_num_reqs, bool)  # by the request's place in the runner
        self.batch: Any = None  # the latest, which the steps of a multi-step decode share
        self.vllms_add_request, self.vllms_sample = runner.sampler.add_request, runner.sample
        _patch(runner.sampler, "add_request", self.add_request)
        _patch(runner, "sample", self.sample)

    def add_request(self, place: int, *arguments: Any) -> None:
        """A program may have changed the trainer's parameters, or may send requests of its own."""
        asked: SamplingParams = arguments[-1]
        truncates = asked.top_p < 1 or asked.top_k > 0 or asked.min_p
        penalises = asked.presence_penalty or asked.frequency_penalty or asked.repetition_penalty != 1
        restricts = asked.logit_bias or asked.allowed_token_ids or asked.bad_words or asked.min_tokens
        is_own = asked.extra_args == _OWN_REQUEST and asked.logprobs == 0
        self.is_plain[place] = is_own and not (truncates or penalises or restricts)
        self.vllms_add_request(place, *arguments)

    def sample(self, hidden: Tensor, batch: Any, grammar: object) -> tuple[Any, Tensor, Tensor]:
        from vllm.v1.outputs import LogprobsTensors
        from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
        from vllm.v1.worker.gpu.sample.output import SamplerOutput

        runner = self.runner
        if grammar is not None or not self.is_plain[batch.idx_mapping_np].all():
            return self.vllms_sample(hidden, batch, grammar)
        if batch is not self.batch:
            self.batch, states, ones = batch, runner.sampler.sampling_states, batch.seq_lens.new_ones(batch.num_reqs)
            self.settings = states.temperature.gpu[batch.idx_mapping], states.seeds.gpu[batch.idx_mapping]
            lengths = batch.seq_lens, batch.cu_num_logits, batch.idx_mapping, runner.req_states.prefill_len.gpu
            self.counts = get_num_sampled_and_rejected(ones, *lengths)  # an unfinished prefill samples nothing
        logits = runner.model.compute_logits(hidden.index_select(0, batch.logits_indices))
        tokens, logprobs = self.draw(logits, *self.settings, batch.positions.index_select(0, batch.logits_indices))
        no_ranks = self.counts[1]  # zeros
        return SamplerOutput(tokens, LogprobsTensors(tokens, logprobs, no_ranks), None, *self.counts), *self.counts


# ---- Multi-step decode. It is only for speed, and can go when vLLM's scheduler keeps up with the GPU.


class GraphSteps:
    """Decode steps that take their inputs from the step before, on the GPU, so that the host need not wait for one.

    They replay the CUDA graphs of vLLM's model runner V2.
    """

    # These read the lengths on the GPU, so one plan of the attention serves all steps.
    _BACKENDS = {"FLASH_ATTN", "TRITON_ATTN", "GDN_ATTN", "MAMBA2_ATTN", "SHORT_CONV_ATTN"}

    def __init__(self, runner: GPUModelRunner) -> None:
        self.runner = runner

    @staticmethod
    def suits(runner: GPUModelRunner) -> bool:
        if not _has_runner_v2(runner.vllm_config) or runner.use_dcp or runner.pcp_manager or runner.lora_config:
            return False
        return {group.backend.get_name() for group in itertools.chain(*runner.attn_groups)} <= GraphSteps._BACKENDS

    def graph(self, requests: int) -> BatchExecutionDescriptor | None:
        """The CUDA graph for so many requests, or None where these steps cannot run."""
        if torch.cuda.current_stream() != self.runner.main_stream:  # only a stream's order makes each step wait
            return None
        graph = self.runner.cudagraph_manager.dispatch(requests, requests, 1, 0)
        return graph if graph.cg_mode.name == "FULL" else None

    def _batch(self, step: SchedulerOutput, graph: BatchExecutionDescriptor) -> Any:
        return self.runner.prepare_inputs(step, graph)

    @torch.inference_mode()
    def launch(self, first: SchedulerOutput, count: int) -> list[Any]:
        """Queue `count` steps, of which `first` describes the first. Each one's `result()` is as the runner's."""
        runner = self.runner
        size = first.total_num_scheduled_tokens
        graph = self.graph(size)
        assert graph is not None
        runner.update_requests(first)
        batch = self._batch(first, graph)
        caches = (*runner.prepare_attn(batch), runner.attn_groups, runner.kv_cache_config)
        runner.model_state.prepare_attn(batch, graph.cg_mode, *caches)
        token_ids, positions, lengths = (values[:size] for values in (batch.input_ids, batch.positions, batch.seq_lens))
        sampled: list[tuple[Tensor, ...]] = []  # for each step: the tokens, then the three tensors of their logprobs
        routes = []
        for _ in range(count):
            if sampled:
                token_ids.copy_(sampled[-1][0][:, 0])
                positions.add_(1)
                lengths.add_(1)
                runner.block_tables.compute_slot_mappings(
                    batch.idx_mapping, batch.query_start_loc, batch.positions, batch.num_tokens_after_padding
                )
            runner.model_state.prepare_inputs(batch, runner.req_states)  # positions of several dimensions, if any
            if runner.model_state.supports_mm_inputs:  # its graphs take embeddings
                runner.model_state.encoder_runner.inputs_embeds[:size] = runner.model.embed_input_ids(token_ids)
            output, *counts = runner.sample(runner.cudagraph_manager.run_fullgraph(graph), batch, None)
            runner.postprocess_sampled(batch.idx_mapping, output.sampled_token_ids, *counts, batch.query_start_loc)
            sampled.append((output.sampled_token_ids, *(output.logprobs_tensors or ())[:3]))
            routes.append(runner.copy_routes(size) if hasattr(runner, "copy_routes") else None)
        tokens, *logprobs = (
            torch.stack(part).to("cpu", non_blocking=True).numpy() for part in zip(*sampled, strict=True)
        )
        copied = torch.cuda.current_stream().record_event()
        rows = {name: row for row, name in enumerate(batch.req_ids)}

        def result(number: int) -> SimpleNamespace:
            copied.synchronize()
            columns = [column[number] for column in logprobs]
            return SimpleNamespace(
                req_id_to_index=rows, sampled_token_ids=tokens[number], logprobs=columns, routed_experts=routes[number]
            )

        return [SimpleNamespace(result=functools.partial(result, number)) for number in range(count)]


def _rows_of(output: ModelRunnerOutput) -> Mapping[str, int]:
    """By the request's name. The outputs of 0.36 only list the names."""
    return getattr(output, "req_id_to_index", None) or {name: row for row, name in enumerate(output.req_ids)}


class DecodeBursts:
    """Multi-step decode: several decode steps for each call of vLLM's scheduler, which is slower than the GPU.

    The scheduler sees one step that sampled several tokens, and drops those past a request's end, as it does for
    speculative decoding.
    """

    REQUESTS_PER_STEP = 8  # without GraphSteps, a smaller batch gains less than the wasted steps cost
    _GRAPH_STEPS = GraphSteps

    def __init__(self, core: EngineCore, longest: int) -> None:
        executor = core.model_executor
        self.scheduler = core.scheduler
        self.longest = longest
        self.execute, self.sample = executor.execute_model, executor.sample_tokens
        _patch(executor, "execute_model", self.execute_model)
        _patch(executor, "sample_tokens", self.sample_tokens)
        _patch(self.scheduler, "num_lookahead_tokens", longest - 1)  # room in the KV cache
        self.in_flight: deque[Future[ModelRunnerOutput]] = deque(maxlen=2)
        (runner,) = executor.collective_rpc(lambda worker: worker.model_runner)
        self.graph_steps = self._GRAPH_STEPS(runner) if GraphSteps.suits(runner) else None
        self._routes: dict[str, np.ndarray] = {}  # by request, of the steps last joined: [steps, layers, choices]

    @staticmethod
    def suits(core: EngineCore) -> bool:
        scheduler = core.scheduler
        steps_with_other_ranks = scheduler.use_pp or core.vllm_config.parallel_config.data_parallel_size > 1
        # Steps past a request's end spoil its recurrent state, which matters only if a prefix cache keeps that.
        keeps_states = scheduler.has_mamba_layers and core.vllm_config.cache_config.enable_prefix_caching
        return not (steps_with_other_ranks or keeps_states or scheduler.num_spec_tokens or scheduler.connector)

    @property
    def _reports_routes(self) -> bool:
        return self.scheduler.enable_return_routed_experts

    def execute_model(self, scheduled: SchedulerOutput, non_block: bool = False) -> Any:
        if len(self.in_flight) == 2:  # the runner has two sets of input buffers
            self.in_flight[0].result()
        self.scheduled = scheduled
        return self.execute(scheduled, non_block)

    def sample_tokens(self, grammar: object, non_block: bool = False) -> Any:
        scheduled, scheduler = self.scheduled, self.scheduler
        steps = [self._sample_step(grammar)]
        requests = [scheduler.requests[name] for name in scheduled.num_scheduled_tokens]
        graph_steps = self.graph_steps if self.graph_steps and self.graph_steps.graph(len(requests)) else None
        extra = self._step_count(requests, graph_steps is not None) - 1
        if extra:
            following = self.following_steps(requests, extra)
            if graph_steps:
                steps += graph_steps.launch(next(following), extra)
            else:
                steps += [self.run_whole_step(step) for step in following]
            self.in_flight[-1] = steps[-1]  # the input buffers are in use until the last of them ends
            for request in requests:
                scheduled.num_scheduled_tokens[request.request_id] += extra
                request.num_computed_tokens += extra
                request.num_in_flight_tokens += extra
                if scheduler.scheduler_config.async_scheduling:
                    request.num_output_placeholders += extra
        return SimpleNamespace(result=lambda: self._output(steps)) if non_block else self._output(steps)

    def _sample_step(self, grammar: object) -> Future[ModelRunnerOutput]:
        step = self.sample(grammar, True)
        if self._reports_routes and step.done():  # runner V1's next step would overwrite them
            step.result().routed_experts = copy.deepcopy(step.result().routed_experts)
        self.in_flight.append(step)
        return step

    def _output(self, steps: Sequence[Future[ModelRunnerOutput]]) -> ModelRunnerOutput:
        output, self._routes = self.join(steps), {}
        if len(steps) > 1 and output.routed_experts:
            by_request = np.split(output.routed_experts.routing_data, len(output.req_ids))
            self._routes = dict(zip(output.req_ids, by_request, strict=True))
        return output

    def _step_count(self, requests: Sequence[VllmRequest], has_graph_steps: bool) -> int:
        if self.scheduled.has_structured_output_requests:  # a grammar must see each token
            return 1
        if any(request.is_prefill_chunk for request in requests):
            return 1
        if self._reports_routes:  # the scheduler reports a prefill's routes and no others
            ends_prompt = any(request.num_computed_tokens <= request.num_prompt_tokens for request in requests)
            if ends_prompt or self.scheduled.total_num_scheduled_tokens > len(requests):
                return 1
        room = self.scheduler.max_model_len - max(request.num_computed_tokens for request in requests)
        if not has_graph_steps:
            room = min(room, len(requests) // self.REQUESTS_PER_STEP)
        return max(min(self.longest, room), 1)

    def run_whole_step(self, scheduled: SchedulerOutput) -> Future[ModelRunnerOutput]:
        self.execute_model(scheduled, True)
        return self._sample_step(None)

    def _empty_step(self) -> SchedulerOutput:
        return replace(self.scheduled.make_empty(), num_common_prefix_blocks=self.scheduled.num_common_prefix_blocks)

    def following_steps(self, requests: Sequence[VllmRequest], count: int) -> Iterator[SchedulerOutput]:
        """What the scheduler would decide for the next steps, if no request ended."""
        names = [request.request_id for request in requests]
        computed = np.array([request.num_computed_tokens for request in requests])
        prompts = np.array([request.num_prompt_tokens for request in requests])
        for number in range(count):
            step = self._empty_step()
            step.num_scheduled_tokens = dict.fromkeys(names, 1)
            step.total_num_scheduled_tokens = len(names)
            step.scheduled_cached_reqs = replace(
                step.scheduled_cached_reqs,
                req_ids=names,
                new_block_ids=[None] * len(names),
                num_computed_tokens=(computed + number).tolist(),
                num_output_tokens=(computed + number + 1 - prompts).tolist(),
            )
            yield step

    @staticmethod
    def join(steps: Sequence[Future[ModelRunnerOutput]]) -> ModelRunnerOutput:
        """The outputs of several steps as that of one, with several tokens for each request."""
        outputs = [step.result() for step in steps]
        first = outputs[0]
        if len(outputs) == 1:
            return first
        orders = [[rows[name] for name in first.req_ids] for rows in map(_rows_of, outputs)]

        def by_request(tables: Iterable[Any]) -> np.ndarray:
            """From each step's [requests, ...] to [requests, steps, ...]."""
            return np.stack([np.asarray(table)[order] for table, order in zip(tables, orders, strict=True)], 1)

        def flat(field: str, count: int) -> list[np.ndarray]:
            """The first tables of a field, each as [requests x steps, ...]."""
            tables = (by_request(getattr(output, field)[part] for output in outputs) for part in range(count))
            return [table.reshape(-1, *table.shape[2:]) for table in tables]

        tokens = by_request(output.sampled_token_ids for output in outputs)[..., 0]
        joined = replace(first, sampled_token_ids=tokens.tolist())
        if first.logprobs:
            joined.logprobs = type(first.logprobs)(*flat("logprobs", 3), list(range(0, tokens.size + 1, len(outputs))))
        if getattr(first, "routed_experts", None):
            joined.routed_experts = type(first.routed_experts)(*flat("routed_experts", 2))
        return joined


# ---- Reading the weights that vLLM holds


def estimate_whole(model: nn.Module, name: str, tensor: Tensor, sent_elements: int | None) -> _Summary:
    """The number of elements and the fingerprint of a rank's part of a tensor, times the number of distinct parts.

    The mean of this over the ranks that hold the tensor is that of the whole, whether it is split or replicated.
    """
    from vllm.model_executor.layers.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    owner, _, kind = name.rpartition(".")
    module: Any = model.get_submodule(owner)
    parent: Any = model.get_submodule(owner.rpartition(".")[0])
    if isinstance(parent, MambaMixer2) and type(module) is ColumnParallelLinear:  # its one group is replicated
        start = parent.tped_intermediate_size * (2 if module is parent.in_proj else 1)
        end = start + 2 * parent.ssm_state_size
        parts = [(tensor[:start], module.tp_size), (tensor[start:end], 1), (tensor[end:], module.tp_size)]
    elif isinstance(module, QKVParallelLinear):  # with more ranks than key-value heads, those are replicated
        queries = module.num_heads * module.head_size
        parts = [(tensor[:queries], module.tp_size), (tensor[queries:], module.tp_size // module.num_kv_head_replicas)]
    elif isinstance(module, ColumnParallelLinear | VocabParallelEmbedding):
        parts = [(tensor, module.tp_size)]
    elif isinstance(module, RowParallelLinear):
        parts = [(tensor, 1 if kind == "bias" else module.tp_size)]
    elif kind.startswith(("w13_", "w2_")):  # experts
        count = module.moe_config.ep_size * module.moe_config.tp_size
        if kind == "w2_bias" and module.moe_config.tp_rank:  # the first rank adds it, and the others hold zeros
            return 0, int(fingerprint(tensor)) * count
        parts = [(tensor, count)]
    else:
        parts = [(tensor, max((sent_elements or 0) // max(tensor.numel(), 1), 1))]
    elements = sum(part.numel() * count for part, count in parts)
    return elements, sum(int(fingerprint(part)) * count for part, count in parts)


class Requantised:
    """An FP8 engine does not hold what it was sent. So this records what each layer's quantiser takes and gives."""

    def __init__(self, model: nn.Module) -> None:
        self.taken: dict[str, _Summary] = {}  # as `estimate_whole` gives it
        self.given: dict[str, Tensor] = {}  # fingerprints
        self.names: list[str] = []  # of the FP8 weights and their scales
        for owner, module in model.named_modules():
            own = dict(module.named_parameters(owner, recurse=False))
            weights = [name for name, parameter in own.items() if parameter.dtype == torch.float8_e4m3fn]
            if weights:
                names = weights + [name for name in own if name.endswith("_scale")]
                self.names += names
                self.observe(model, module.quant_method, weights, names)

    def observe(self, model: nn.Module, method: Any, weights: Sequence[str], names: Sequence[str]) -> None:
        quantise = method.process_weights_after_loading

        def observed(module: nn.Module) -> None:
            self.taken |= {name: estimate_whole(model, name, model.get_parameter(name).data, None) for name in weights}
            quantise(module)
            self.given |= {name: fingerprint(model.get_parameter(name)) for name in names}

        _patch(method, "process_weights_after_loading", observed)

    def account_for(self, tensors: dict[str, Tensor]) -> tuple[list[tuple[str, _Summary]], list[str]]:
        """Take the quantised ones out of `tensors`. Returns what they were made from in this sync, and problems."""
        taken, given = self.taken, self.given
        self.taken, self.given = {}, {}
        held = {name: fingerprint(tensors.pop(name)) for name in self.names}
        stale = [name for name, value in held.items() if name not in given or value != given[name]]
        return list(taken.items()), [f"the engine's {name} is not what this sync quantised" for name in stale]


# ---- The running engine


class _StepOutput(NamedTuple):
    """What one step of the engine gave one request."""

    name: str
    token_ids: list[int]
    logprobs: list[float]
    routes: np.ndarray | None  # with routing replay: [tokens read, layers, choices]
    finish_reason: str  # empty if the request goes on


def _sampling_parameters(
    temperature: float, top_p: float, top_k: int | None, max_tokens: int, stop_ids: Iterable[int], seed: int
) -> SamplingParams:
    from vllm import SamplingParams

    return SamplingParams(
        temperature=temperature,
        top_p=top_p,
        top_k=top_k or 0,
        max_tokens=max_tokens,
        stop_token_ids=list(stop_ids),
        seed=seed,
        logprobs=0,  # only that of the sampled token
        detokenize=False,
        skip_clone=True,
        extra_args=dict(_OWN_REQUEST),
    )


def _start_llm(files: ModelFiles, dtype: torch.dtype, arguments: dict[str, Any], ranks: Ranks) -> LLM:
    from vllm import LLM

    family, vision, threads = files._family, files._vision, torch.get_num_threads()
    arguments = arguments | {"hf_overrides": _config_overrides(files, arguments.get("hf_overrides", {}))}
    with (
        _taking_image_features(vision, family.never_sampled) if vision else nullcontext(),
        _reporting_routes_on_every_rank() if arguments.get("enable_return_routed_experts") else nullcontext(),
        private_cpu_shared_memory(ranks),
        lasting_compile_caches(),
        _keeping_transformers_configs(),
        _keeping_transformers_classes(),
    ):
        llm = LLM(str(files.folder), dtype=dtype, **arguments | (_FEATURES_WITHOUT_TOWERS if vision else {}))
    if ranks.gpu and torch.get_num_threads() < threads:
        torch.set_num_threads(threads)  # newer releases leave one, too few for an offloaded optimizer
    if finalizer := getattr(llm.llm_engine.engine_core, "_finalizer", None):
        finalizer.detach()  # with it, newer releases end the trainer's process group when an engine is collected
    if vision and vision.family.bidirectional:
        _prefill_images_whole(llm.llm_engine.engine_core.engine_core.scheduler)
    return llm


def _transfer_layers(llm: LLM, layers: Iterable[_NamedTensors]) -> None:
    llm.start_weight_update()
    for layer in layers:
        llm.update_weights({"update_info": {"weights": layer}})
    try:
        llm.finish_weight_update()
    except RuntimeError as error:
        if "the update did not load" not in str(error):
            raise
        raise GuardError(f"The weight sync is incomplete. vLLM says: {error}") from None


def _reload_layers(model: Any, layers: Iterable[_NamedTensors], model_config: object) -> None:
    """As vLLM's `reload_weights`. It can go when the pinned vLLM has `_transfer_layers`' interface."""
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

    head_bias = {}

    def noting_the_bias(layer: _NamedTensors) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in layer:
            if name == "lm_head.bias":
                head_bias[name] = tensor.clone()
            yield name, tensor

    initialize_layerwise_reload(model)
    for layer in layers:
        model.load_weights(noting_the_bias(layer))
    finalize_layerwise_reload(model, model_config)
    # Where vLLM runs transformers' code, the head gains its bias while it loads, and the reload may drop it again.
    if head_bias and "lm_head.bias" not in dict(model.named_parameters()):
        model.load_weights(head_bias.items())


class _Vllm:
    """This rank's vllm.LLM, in the same process and with dummy weights until the first sync."""

    multi_step: DecodeBursts | None = None

    def __init__(self, config: Config, files: ModelFiles, dtype: torch.dtype, plan: MemoryPlan, ranks: Ranks) -> None:
        self.ranks = ranks
        self.layout = Layout.of(config.vllm, ranks.size)
        _set_vllm_environment(self.layout, ranks.gpu)
        importlib.import_module("vllm.entrypoints.llm")  # before the freeze, since it makes most of the objects
        _patch_vllm(config, ranks.gpu)
        gc.collect()
        gc.freeze()  # as vLLM does once it has started. Until then it would search all objects several times.
        torch.cuda.empty_cache()
        self.family, self.vision = files._family, files._vision
        self.reports_routing = config.model.routing_replay
        self.is_nested = self.family.engine_needs_multimodal and self.family.is_multimodal
        self.transfers = _has_weight_transfer() and not self.is_nested  # it would load into the outer model
        self.start(config, files, dtype, engine_arguments(config, plan, ranks.gpu, self.family))
        self.steps_in_flight, self.is_paused = 0, False
        model = self.model
        self.requantised = Requantised(model)
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        self.name_mapper = mapper and replace(mapper, orig_to_new_stacked={})  # q_proj stays q_proj
        self.holds_decay_rates = any(name.endswith(".A") for name, _ in model.named_parameters())  # as Mamba does
        self.half_dtypes = {name: p.dtype for name, p in model.named_parameters() if p.dtype == dtype != torch.float32}

    def start(self, config: Config, files: ModelFiles, dtype: torch.dtype, arguments: dict[str, Any]) -> None:
        transfer = {"weight_transfer_config": {"backend": "inproc"}} if self.transfers else {}
        self.llm = _start_llm(files, dtype, arguments | transfer, self.ranks)
        self.frontend = self.llm.llm_engine
        if self.transfers:
            self.llm.init_weight_transfer_engine({"init_info": {}})

    @property
    def model(self) -> Any:
        """The language model. Within a multimodal one, it takes a text model's checkpoint."""
        (model,) = self.llm.apply_model(lambda model: model)
        inner = model.get_language_model() if self.is_nested else model
        return inner if hasattr(inner, "compute_logits") else model

    def connect_routers(self) -> None:
        """A monolithic kernel picks its experts itself, past the router that would report them."""
        for layer in self.model.modules():
            if hasattr(layer, "routed_experts") and layer.is_monolithic:
                if self.ranks.gpu:
                    raise ConfigError(
                        "model.routing_replay: these kernels hide the routing. Set vllm.moe_backend=triton."
                    )
                record_cpu_routing(layer.routed_experts, layer.router.capture_fn)

    def describe_cache(self) -> tuple[int, list[str]]:
        """The KV cache's number of blocks, and its kinds."""
        return self.frontend.vllm_config.cache_config.num_gpu_blocks, []  # kinds differ only in a pipeline

    # ---- Memory and weights

    def sleep(self) -> None:
        """Discard the weights and the KV cache."""
        self.llm.sleep(level=2)

    def wake_up(self, part: Literal["weights", "kv_cache"]) -> None:
        torch.cuda.empty_cache()  # vLLM's allocator cannot use what PyTorch's has cached
        self.llm.wake_up([part])
        settings = self.frontend.vllm_config.model_config
        if part == "weights" and (settings.uses_mrope or settings.is_multimodal_model):
            self.llm.collective_rpc(lambda worker: _clear_discarded_inputs(worker.model_runner, self.vision))

    def reset_prefix_cache(self) -> bool:
        return self.llm.reset_prefix_cache()

    def rotary_tables(self) -> dict[str, Tensor]:
        """By the buffer's name: [positions, cosines then sines]."""
        return {name: table for name, table in self.model.named_buffers() if name.endswith("cos_sin_cache")}

    def release(self) -> None:
        """Make room for another engine in this process. vLLM's own shutdown would end the process group."""
        from vllm.model_executor.layers import rotary_embedding

        if not self.frontend.is_sleeping():
            (runner,) = self.llm.collective_rpc(lambda worker: worker.model_runner)
            for tensor in torch.utils._pytree.tree_leaves([*self.model.parameters(), runner.kv_caches]):
                if tensor.is_cuda:
                    tensor.untyped_storage().resize_(0)
        rotary_embedding._ROPE_DICT.clear()  # or the next engine would share this one's tables

    def reload(self, weights: _NamedTensors) -> None:
        from vllm.config import set_current_vllm_config

        settings, model = self.frontend.vllm_config, self.model
        in_place = self.family.engine_loads_in_place and not self.transfers
        repacks = not (self.ranks.gpu or _is_pinned("vllm"))
        # A layer at a time, since some loaders, such as Granite's, collect all that they get.
        layers = (layer for _, layer in itertools.groupby(weights, lambda weight: _layer_number(weight[0])))
        with (
            set_current_vllm_config(settings),
            torch.no_grad(),
            _repacking_cpu_experts(model, in_place) if repacks else nullcontext(),
        ):
            if self.transfers:
                _transfer_layers(self.llm, layers)
            elif in_place:
                model.load_weights(weights)
            else:
                _reload_layers(model, layers, settings.model_config)

    def expected(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """What vLLM must hold of a tensor that it is sent, by its own names."""
        for held_name, held in self.family.in_engine(name, tensor).items():
            if held_name.endswith(".A_log") and self.holds_decay_rates:
                held_name, held = held_name.removesuffix("_log"), -held.float().exp()
            renamed = self.name_mapper.apply_list([held_name]) if self.name_mapper else []
            held_name = renamed[0] if renamed else held_name  # what vLLM would drop is then missed
            # transformers keeps some parameters in float32, such as a router, and vLLM may not.
            yield held_name, held.to(self.half_dtypes.get(held_name, held.dtype))

    def tensors(self, buffers: Container[str]) -> dict[str, Tensor]:
        """What this rank computes with: all parameters, without the vocabulary's padding, and the named buffers."""
        model = self.model
        tensors = {name: buffer for name, buffer in model.named_buffers() if name in buffers}
        for name, parameter in model.named_parameters():
            vocabulary = getattr(model.get_submodule(name.rpartition(".")[0]), "shard_indices", None)
            tensors[name] = parameter.data[: vocabulary.num_org_elements] if vocabulary else parameter.data
        return tensors

    def estimate_weights(self, sent: Mapping[str, _Summary]) -> tuple[list[tuple[str, _Summary]], list[str]]:
        """After a reload: `estimate_whole` of each tensor on this rank, and the problems that FP8 shows."""
        model, tensors = self.model, self.tensors(sent)
        estimates, problems = self.requantised.account_for(tensors)
        for name, tensor in tensors.items():
            # Latent attention decodes with the two halves of kv_b_proj, which are checked as one.
            if name.endswith(".W_UK_T"):
                continue
            if name.endswith(".W_UV"):
                tensor = torch.cat([tensor.flatten(), tensors[name.replace(".W_UV", ".W_UK_T")].flatten()])
                name = re.sub(r"mla_attn\..*", "kv_b_proj.weight", name)
            sent_elements = sent[name][0] if name in sent else None
            own_name = name.replace(".experts._shared_experts._layer.", ".")  # vLLM moves those of transformers' code
            estimates.append((own_name, estimate_whole(model, name, tensor, sent_elements)))
        return estimates, problems

    # ---- Requests

    def submit(
        self, name: str, token_ids: list[int], cache_salt: int, parameters: SamplingParams, **images: Any
    ) -> None:
        """Only requests with the same salt share the prefix cache."""
        from vllm.sampling_params import RequestOutputKind

        parameters.output_kind = RequestOutputKind.DELTA  # each step reports its new tokens
        prompt = {"type": "token", "prompt_token_ids": token_ids, "cache_salt": str(cache_salt)} | images
        self.frontend.add_request(name, prompt, parameters)

    def abort(self, names: Iterable[str]) -> None:
        self.frontend.abort_request(list(names))

    def poll(self, awaits_replies: bool) -> tuple[bool, bool]:
        """Whether `step` has work, and `awaits_replies`. For engines that share experts, both are true if any is."""
        has_requests = not self.is_paused and self.frontend.has_unfinished_requests()
        if has_requests:  # vLLM may have begun further steps by the time that the last request ends
            self.steps_in_flight = self.frontend.vllm_config.max_concurrent_batches
        if self.layout.data > 1:
            awaits_replies = bool(self.ranks.maximum([awaits_replies])[0])
        return self.steps_in_flight > 0, awaits_replies

    def step(self) -> list[_StepOutput]:
        self.steps_in_flight -= 1
        results = []
        for output in self.frontend.step():
            (new,) = output.outputs
            logprobs = [place[token].logprob for token, place in zip(new.token_ids, new.logprobs, strict=True)]
            reason = new.finish_reason or ""
            results.append(_StepOutput(output.request_id, list(new.token_ids), logprobs, new.routed_experts, reason))
        return results

    def finish_all(self) -> dict[str, Any]:
        """In place of `step`: vLLM's own outputs of all requests, by name."""
        outputs: dict[str, Any] = {}
        while self.frontend.has_unfinished_requests():
            outputs |= {output.request_id: output for output in self.frontend.step()}
        return outputs

    def discard_step(self) -> None:
        """Finish a step whose requests were aborted."""
        self.step()

    def pause_scheduler(self) -> None:
        """The requests stay, with their KV cache. Steps in flight are still to be fetched."""
        self.llm.sleep(level=0, mode="keep")
        self.is_paused = True

    def resume_scheduler(self) -> None:
        self.llm.wake_up(["scheduling"])
        self.is_paused = False

    def requests_with_cache(self, names: Iterable[str]) -> list[str]:
        """Those of these requests that may hold a KV cache."""
        return list(names)


class _TestedVllm(_Vllm, abc.ABC):
    """Adds our kernels and multi-step decode, and reads the outputs of vLLM's core directly."""

    BURSTS = DecodeBursts

    def start(self, config: Config, files: ModelFiles, dtype: torch.dtype, arguments: dict[str, Any]) -> None:
        fuses = config.vllm.fused_decode and self.ranks.gpu
        with _capturing_fused_decode() if fuses and _is_hopper() else nullcontext():
            super().start(config, files, dtype, arguments)
        self.core: EngineCore = self.frontend.engine_core.engine_core
        draw = _shipped_kernel("sampling", "draw") if fuses else None
        if draw and self.suits_fused_sampler():
            self.llm.collective_rpc(lambda worker: _FusedSampler(worker.model_runner, draw))
        if config.vllm.decode_steps > 1 and self.suits_multi_step():
            self.multi_step = self.BURSTS(self.core, config.vllm.decode_steps)

    @abc.abstractmethod
    def suits_fused_sampler(self) -> bool: ...

    def suits_multi_step(self) -> bool:
        return DecodeBursts.suits(self.core)

    def poll(self, awaits_replies: bool) -> tuple[bool, bool]:
        has_requests = self.core.scheduler.has_requests()
        state = [has_requests, bool(self.core.batch_queue), awaits_replies]
        if self.layout.data > 1:
            state = self.ranks.maximum(state, self.frontend.dp_group)
            if state[0] and not has_requests:  # the other engines need this one's experts
                self.frontend.engine_core.execute_dummy_batch()
        return any(state[:2]), bool(state[2])

    @abc.abstractmethod
    def step_core(self) -> Iterable[tuple[Any, Any]]:
        """Run a step. For each request, the core's output and its logprobs."""

    def step(self) -> list[_StepOutput]:
        """`LLMEngine.step` without its output processor, whose work for each token is slow and only needed for text."""
        results = []
        for output, scores in self.step_core():
            name, token_ids = output.request_id, output.new_token_ids
            # The first column is the sampled token's.
            logprobs = scores.logprobs[: len(token_ids), 0].tolist() if token_ids else []
            routes = None
            if self.reports_routing and output.routed_experts is not None:
                routes = output.routed_experts
                if self.multi_step and name in self.multi_step._routes:  # the scheduler would take the last steps'
                    routes = self.multi_step._routes[name][: len(token_ids)]
                routes = routes.astype(output.routed_experts.dtype)  # a copy, or the whole step's would stay alive
            finish_reason = ""
            if output.finish_reason is not None:
                finish_reason = str(output.finish_reason)
                self.frontend.output_processor.abort_requests([name], internal=True)  # only forgets it
            results.append(_StepOutput(name, token_ids, logprobs, routes, finish_reason))
        return results

    def discard_step(self) -> None:
        self.step_core()

    def requests_with_cache(self, names: Iterable[str]) -> list[str]:
        """Not those that still queue, or that were pre-empted."""
        return [request.request_id for request in self.core.scheduler.running]


# ---- What is particular to vLLM 0.26


class _PinnedVllm(_TestedVllm):
    def start(self, config: Config, files: ModelFiles, dtype: torch.dtype, arguments: dict[str, Any]) -> None:
        with _cpu_experts_unpacked() if self.family.engine_loads_in_place and not self.ranks.gpu else nullcontext():
            super().start(config, files, dtype, arguments)
        if self.reports_routing:
            self.connect_routers()

    def suits_fused_sampler(self) -> bool:
        return _has_runner_v2(self.core.vllm_config)

    def suits_multi_step(self) -> bool:
        scheduler = self.core.scheduler
        needs_runner_v2 = self.ranks.gpu and (scheduler.enable_return_routed_experts or scheduler.has_mamba_layers)
        return super().suits_multi_step() and (_has_runner_v2(self.core.vllm_config) or not needs_runner_v2)

    def describe_cache(self) -> tuple[int, list[str]]:
        cache = self.core.scheduler.kv_cache_config
        return cache.num_blocks, [type(group.kv_cache_spec).__name__ for group in cache.kv_cache_groups]

    def step_core(self) -> Iterable[tuple[Any, Any]]:
        return [(output, output.new_logprobs) for output in self.frontend.engine_core.get_output().outputs]


# ---- What is particular to vLLM 0.36


def _prefer_native_models() -> None:
    """vLLM runs Llama and Qwen2 on transformers' code, which cannot be compiled here or take the fused decode.

    It keeps its own Llama for other models, and its own Qwen3 is a Qwen2 with two settings changed. This can go when
    vLLM compiles a subclass of transformers' model, and the fused decode knows its layers.
    """
    from vllm import ModelRegistry
    from vllm.model_executor.models import llama, qwen3

    class Qwen2ForCausalLM(qwen3.Qwen3ForCausalLM):
        def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
            qwen3.use_qwen2_attention(vllm_config.model_config.hf_config.get_text_config())
            super().__init__(vllm_config=vllm_config, prefix=prefix)

    for model_class in (llama.LlamaForCausalLM, Qwen2ForCausalLM):
        ModelRegistry.register_model(model_class.__name__, model_class)


def _reduce_with_nccl_only() -> None:
    """Some models call FlashInfer's all-reduce whatever the settings say. It can go when they follow the settings."""
    from vllm.config.compilation import PassConfig

    _patch(PassConfig, "default_fi_allreduce_fusion_max_size_mb", staticmethod(dict))  # it then fits no tensor


def _sampling_plainly_in_the_warm_up() -> AbstractContextManager[None]:
    """To measure memory, vLLM samples once with every option, and top-p's kernel takes half a minute to compile.

    The patch can go when vLLM measures nothing if it is given the size of the KV cache.
    """
    from vllm import SamplingParams

    return _patched(SamplingParams, "for_sampler_warmup", staticmethod(SamplingParams))


class _NewestGraphSteps(GraphSteps):
    def __init__(self, runner: GPUModelRunner) -> None:
        super().__init__(runner)
        if runner.aux_output_connector:
            snapshot = runner.aux_output_connector._capturer.snapshot_routing_data
            runner.copy_routes = lambda tokens: snapshot(tokens).to("cpu", non_blocking=True).numpy()

    def _batch(self, step: SchedulerOutput, graph: BatchExecutionDescriptor) -> Any:
        requests, _ = self.runner.gather_batch_req_state(step, dummy_run=False)
        return self.runner.prepare_inputs(step, requests, graph, num_active_loras=0)


class _NewestBursts(DecodeBursts):
    _GRAPH_STEPS = _NewestGraphSteps

    @property
    def _reports_routes(self) -> bool:
        return self.scheduler.aux_output_connector is not None

    def _empty_step(self) -> SchedulerOutput:
        return self.scheduled.make_empty()

    def _step_count(self, requests: Sequence[VllmRequest], has_graph_steps: bool) -> int:
        count = super()._step_count(requests, has_graph_steps)
        if not self._reports_routes:
            return count
        room = self.scheduler.max_num_scheduled_tokens // len(requests)  # vLLM buffers the routes of so many tokens
        return min(count, room) if has_graph_steps else 1

    def _output(self, steps: Sequence[Future[ModelRunnerOutput]]) -> ModelRunnerOutput:
        """vLLM is given the routes of all steps as those of the first, since it keeps them for its prefix cache."""
        if self._reports_routes and len(steps) > 1:
            first = cast(Any, steps[0]).async_output
            first.copy_event.synchronize()
            pending, later = first.pending_aux_output, [step.result() for step in steps[1:]]
            order = [later[0].req_id_to_index[name] for name in pending.request_ids]
            routes = np.stack([pending.routed_experts, *(step.routed_experts[order] for step in later)], 1)
            pending.routed_experts = routes.reshape(-1, *routes.shape[2:])
            pending.query_start_loc = pending.query_start_loc * len(steps)
        return self.join(steps)


class _NewestVllm(_TestedVllm):
    BURSTS = _NewestBursts

    def start(self, config: Config, files: ModelFiles, dtype: torch.dtype, arguments: dict[str, Any]) -> None:
        if arguments.get("disable_custom_all_reduce"):
            _reduce_with_nccl_only()
        if not self.family.sliding_window:  # which vLLM's own Qwen3 cannot give to only some layers
            _prefer_native_models()
        # vLLM's warm-up compiles kernels that the run may never use, and it then warns of the trainer's.
        arguments = merge({"kernel_config": {"enable_jit_warmup": False}}, arguments)
        if self.vision and self.vision.family.bidirectional and "attention_backend" not in arguments:
            # vLLM's own choice switches between two kernels, which rules out multi-step decode in CUDA graphs.
            arguments = merge({"attention_config": {"backend": "TRITON_ATTN"}}, arguments)
        with _sampling_plainly_in_the_warm_up():
            super().start(config, files, dtype, arguments)

    def suits_fused_sampler(self) -> bool:
        """Not with a setting of vllm.kwargs that changes how every request is sampled."""
        settings = self.core.vllm_config
        model = settings.model_config
        changes_logits = model.masked_token_ids or model.logits_processors or settings.watermark_config
        return not (changes_logits or model.return_sampling_mask)

    def step_core(self) -> Iterable[tuple[Any, Any]]:
        client = self.frontend.engine_core
        shares_experts = self.layout.data > 1 and self.core.scheduler.has_requests()
        step = client.get_output()
        if shares_experts and not client.last_step_model_executed:  # the step only let go of finished requests
            client.execute_dummy_batch()
        scores = step.packed_logprobs
        return [(output, scores and scores.slice_request(place)) for place, output in enumerate(step.outputs)]


def _vllm_adapter() -> type[_Vllm]:
    return {_PINNED_VERSIONS["vllm"]: _PinnedVllm, _NEWEST_VLLM: _NewestVllm}.get(_installed_version("vllm"), _Vllm)


# ---- Tool parsers


def _tool_parser_names() -> list[str]:
    from vllm.tool_parsers import ToolParserManager

    return ToolParserManager.list_registered()


class _ToolParser:
    """One of vLLM's. It may raise anything: at a tokenizer that lacks its tokens, and at a model's text."""

    def __init__(self, name: str, files: ModelFiles) -> None:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.tool_parsers import ToolParserManager

        self.request = ChatCompletionRequest(messages=[], tools=files.tool_schemas, tool_choice="auto")
        self.parser = ToolParserManager.get_tool_parser(name)(files.tokenizer, self.request.tools)

    def read(self, text: str) -> tuple[str, list[tuple[str, str]]]:
        """The text beside the calls, and each call's name and its arguments in JSON."""
        found = self.parser.extract_tool_calls(text, self.request)
        return found.content or "", [(call.function.name, call.function.arguments) for call in found.tool_calls]


# ============================================================ Dialogues
# After each turn of the model, its tools or the environment reply with observations. Those are tokenised and
# appended outside the loss mask. What the model sampled is never tokenised again.

DIALOGUE_EVENTS = ("tool_calls", "malformed_calls", "tool_errors", "tool_timeouts", "cut_observations", "cut_turns")
MAX_CALL_NESTING = 64
# The parsers of vLLM that `auto` tries.
TOOL_PARSERS = (
    "hermes", "qwen3_xml", "llama3_json", "mistral", "glm47", "deepseek_v31", "deepseek_v3", "kimi_k2", "granite",
    "olmo3", "lfm2", "gemma4",
)  # fmt: skip

_Observations = str | Message | list[Message]
_StepResult = float | _Observations | tuple[_Observations, float] | tuple[_Observations | None, float, bool]


class Environment(Protocol):
    """The class that environment.name names. Each episode gets an instance, on a thread of its own.

    It may also have `close(self)`, which is called when the episode ends, the methods that environment.tools and
    environment.start name, and `call_tool(self, name, arguments)` for environment.tool_schemas.
    """

    def __init__(self, row: Row, **kwargs: Any) -> None:
        """`row` is the episode's own copy of the data row, and `kwargs` are environment.kwargs."""

    def step(self, message: Message) -> _StepResult | Awaitable[_StepResult]:
        """Reply to a message of the model that has no tool call.

        A number ends the episode and is its reward. Text, or messages of the roles user, tool or system, continue it.
        Those may come with a reward for this turn, as (messages, reward) or (messages, reward, is_done).
        """


def tool_call(number: int, name: str, arguments: Any) -> dict[str, Any]:
    """A call as chat templates take it. Mistral's wants an id of nine letters and digits."""
    return {"type": "function", "id": f"call{number:05}", "function": {"name": name, "arguments": arguments}}


def tool_result(call: Mapping[str, Any], content: str) -> Message:
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": content}


def nesting(value: object) -> int:
    """How many levels of lists and mappings a value has."""
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return 0
    return 1 + max(map(nesting, value), default=0)


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")  # which never matches


class TurnTemplate:
    """Finds the tokens that go between two turns of the model.

    A chat template may rewrite earlier turns. So the observations are rendered after a dummy turn, not the real ones.
    """

    def __init__(self, files: ModelFiles, data: DataConfig) -> None:
        self.files, self.data = files, data
        self.mark = os.urandom(8).hex()  # the content of the dummy turn
        self.is_plain = not files.uses_template(data)
        added = files.tokenizer.added_tokens_decoder
        unsafe = files.hidden_ids | {number for number in added if number >= files._embeddings}
        self.end = _any_of(added[number].content for number in files.stop_ids if number in added)
        self.control = _any_of(added[number].content for number in unsafe if number in added)

    def render(self, *messages: Message, **options: Any) -> str:
        return self.files.apply_template([{"role": "user", "content": "?"}, *messages], self.data, **options)

    def _with_tools(self, schemas: Sequence[dict[str, Any]]) -> TurnTemplate:
        template = copy.copy(self)
        template.files = self.files._with_tools(schemas)
        return template

    def between_turns(
        self, observations: Sequence[Message], last_token: int, images: Sequence[Image] = ()
    ) -> list[int]:
        """The tokens from after the model's last one to the opening of its next turn."""
        encode = functools.partial(self.files._encode_with, images)
        if self.is_plain:
            return encode("".join(message["content"] for message in observations))
        turn: Message = {"role": "assistant", "content": self.mark}
        results = [message for message in observations if message["role"] == "tool"]
        if results:
            names = [result.get("name", "tool") for result in results]
            turn["tool_calls"] = [tool_call(number, name, {"mark": self.mark}) for number, name in enumerate(names)]
            if self.mark in self.render(turn | {"content": ""}, *observations):
                turn["content"] = ""  # which Gemma 4's template would put after the results
        _, marked, text = self.render(turn, *observations).rpartition(self.mark)
        end = self.end.search(text)
        if not marked or (results and not end):
            raise ValueError("the chat template does not show where the model's turn ends")
        if not end:
            return encode(text)
        # Before the end token stands the rest of the dummy call, if there is one.
        token_ids = encode(text[end.start() :] if results else text)
        begins_with_end = bool(results) or not text[: end.start()].strip()
        if begins_with_end and last_token in self.files.stop_ids:  # the model has sampled its own end token
            end_position = [token in self.files.stop_ids for token in token_ids].index(True)
            return token_ids[end_position + 1 :]
        return token_ids

    def takes_several_results(self) -> bool:
        from jinja2 import TemplateError

        with suppress(TemplateError):
            return bool(self.between_turns([tool_result(tool_call(n, "tool", {}), "1") for n in range(2)], -1))
        return False

    def as_text(self, content: str) -> str:
        """A tool's <|im_end|> must not end a turn, so it gets a zero-width space. A lone surrogate has no token."""
        encodable = content.encode(errors="replace").decode()
        return self.control.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", encodable)

    def written_call(self, call: Mapping[str, Any]) -> str:
        """The text with which the model would make this call."""
        whole = self.render({"role": "assistant", "content": "", "tool_calls": [call]}, add_generation_prompt=False)
        opening = re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([whole, self.render()]))  # not half of a tag
        return self.end.split(whole[len(opening) :])[0].rpartition("</think>")[2]


_TRIAL_TOOL = _tool_schema({"name": "trial", "parameters": {"properties": {"x": {"type": "string"}}}})


def _think_tags(files: ModelFiles) -> tuple[str, str]:
    is_mistrals = "[THINK]" in files.tokenizer.get_added_vocab()
    return ("[THINK]", "[/THINK]") if is_mistrals else ("<think>", "</think>")


def _untagged_calls(files: ModelFiles) -> list[str]:
    return [f'{{"name": "{schema["function"]["name"]}"' for schema in files.tool_schemas]


class ToolCalls:
    """Reads the model's tool calls with one of vLLM's parsers, once that has read a call from the chat template."""

    def __init__(self, name: str, template: TurnTemplate) -> None:
        files, known = template.files, _tool_parser_names()
        if name not in ("auto", *known):
            raise ConfigError(f"environment.tool_parser: {name!r} is none of auto, {', '.join(known)}.")
        self.lock = threading.Lock()
        tools = [schema["function"] for schema in files.tool_schemas]
        trial_arguments = dict.fromkeys(list(tools[0]["parameters"]["properties"])[:1], "1")
        written = template.written_call(tool_call(0, tools[0]["name"], trial_arguments))
        if files._family.turn_text:
            written = files._decode_turn(files.encode(written), special_tokens=True)
        # A text with one of these and no call has a malformed call. Llama's calls have no tag.
        self._tags = re.findall(r"^\s*(<[^<>]+>|\[[A-Z_]+\])", written)
        self.opening = self._tags or _untagged_calls(files)
        self._think_tags = _think_tags(files)
        self.begins_in_thought = template.render().rstrip().endswith(self._think_tags[0])
        self.takes_several = template.takes_several_results()
        for candidate in TOOL_PARSERS if name == "auto" else [name]:
            with suppress(Exception):
                self._parser, self.name = _ToolParser(candidate, files), candidate
                if name != "auto" and not written:  # there is nothing to try it on, as with LFM2's first template
                    return
                _, (call,) = self.read(self._think_tags[1] + written)
                function = call["function"]
                if function["name"] == tools[0]["name"] and function["arguments"].keys() == trial_arguments.keys():
                    return
        problem = f"{name} cannot read a call as the chat template writes it, {excerpt(written)}"
        if name == "auto" and not written:
            problem = "the chat template does not show how a call is written, so name the model's parser"
        raise ConfigError(f"environment.tool_parser: {problem}. vLLM has {', '.join(known)}.")

    def _for_tools_of(self, files: ModelFiles) -> ToolCalls:
        """The same reader for other tools. Some parsers convert arguments by their schemas."""
        calls = copy.copy(self)
        calls._parser = _ToolParser(self.name, files)
        calls.opening = self._tags or _untagged_calls(files)
        return calls

    def read(self, text: str) -> tuple[str, list[dict[str, Any]]]:
        """The text beside the calls, and the calls. A call within think tags does not count. A malformed one raises."""
        thought, closed, conclusion = text.rpartition(self._think_tags[1])
        if self.begins_in_thought and not closed:
            return text, []
        conclusion, opened, unfinished = conclusion.partition(self._think_tags[0])
        with self.lock:
            content, found = self._parser.read(conclusion)
        if not found and any(tag in conclusion for tag in self.opening):
            raise ValueError("no call follows the tag")
        if len(found) > 1 and not self.takes_several:
            raise ValueError("the chat template takes one call at a time")
        calls = [tool_call(number, name, json.loads(arguments)) for number, (name, arguments) in enumerate(found)]
        if nesting(calls) > MAX_CALL_NESTING:
            raise ValueError("the arguments are nested too deeply to be copied or sent")
        return thought + closed + content + opened + unfinished, calls


class _ToolFormats:
    """The template and the reader of calls for each set of tools, where those differ by row or by request."""

    def __init__(self, template: TurnTemplate, parser: str) -> None:
        self.template, self.parser = template, parser
        self.by_json = functools.lru_cache(maxsize=256)(self.make)

    @functools.cached_property
    def tried(self) -> ToolCalls:
        trial = self.template._with_tools([_TRIAL_TOOL])
        _check_dialogue_template(trial, has_user_turns=False)
        return ToolCalls(self.parser, trial)

    def make(self, schemas: str) -> tuple[TurnTemplate, ToolCalls | None]:
        template = self.template._with_tools(json.loads(schemas))
        return template, self.tried._for_tools_of(template.files) if template.files.tool_schemas else None

    def of(self, schemas: Sequence[dict[str, Any]]) -> tuple[TurnTemplate, ToolCalls | None]:
        return self.by_json(json.dumps(schemas))


def _check_dialogue_template(template: TurnTemplate, has_user_turns: bool) -> None:
    """Some templates leave out tools, or the messages of a role, in silence."""
    from jinja2 import TemplateError

    files, trials = template.files, []
    tools = [schema["function"]["name"] for schema in files.tool_schemas]
    if has_user_turns:
        trials.append({"role": "user", "content": "4711"})
    if tools:
        trials.append(tool_result(tool_call(0, tools[0], {}), "4711"))
    try:
        if tools and (template.is_plain or not all(name in template.render() for name in tools)):
            raise ValueError("it does not show the model its tools")
        for trial in trials:
            if "4711" not in files.decode(template.between_turns([trial], -1)):
                raise ValueError(f"it does not show the model a message of the role {trial['role']}")
    except (ValueError, TypeError, TemplateError) as error:
        raise ConfigError(
            f"environment: the chat template of {files.name} does not suit: {error}. Use another model, or "
            "name another template's file in data.chat_template_kwargs.chat_template."
        ) from error


@dataclass
class Reply:
    """What follows a turn of the model: observations, or the episode's end. It goes to every rank of the engine."""

    dialogue: Dialogue
    token_ids: Sequence[int] = ()
    finish_reason: str = ""
    prompt: Prompt | None = None  # before the first turn: the row's, with the environment's first message
    images: Sequence[Image] = ()  # among the tokens

    def apply(self, sample: Sample, version: int) -> None:
        if self.prompt:
            begun = Sample.start(self.prompt, sample.group, sample.index)
            sample.prompt, sample.token_ids, sample.streams = begun.prompt, begun.token_ids, begun.streams
            sample.images = begun.images
        sample.images += tuple(self.images)
        sample.extend(self.token_ids, [0.0] * len(self.token_ids), version, chosen=False)
        sample.dialogue = self.dialogue
        sample.finish_reason = self.finish_reason
        sample.awaits_reply = False
        if self.finish_reason:
            sample.episode = None


def _has_only_its_environments_reward(config: Config) -> bool:
    return {reward.name for reward in config.rewards} == {"environment"}


class Dialogues:
    """The run's environment and tools, checked against the model's chat template."""

    _MAX_FAILED_ROLLOUTS = 3  # in a row, so that a short outage does not end the run
    _TITLE = "The environment"

    def __init__(self, config: Config, files: ModelFiles) -> None:
        self.config = config.environment
        self.files = files
        self.template = TurnTemplate(files, config.data)
        self.environment = self.load_environment(self.config.name) if self.config.name else None
        if _has_only_its_environments_reward(config) and not getattr(self.environment, "gives_reward", True):
            raise ConfigError(f"rewards: {self.config.name} gives no reward, so name one that grades its episodes.")
        self.tools: dict[str, Callable[..., Any] | None] = {}  # None for a method of the environment
        for spec in self.config.tools:
            self.add_tool(spec)
        self.check_template()
        self.calls = ToolCalls(self.config.tool_parser, self.template) if self.tools else None
        self._formats = _ToolFormats(self.template, self.config.tool_parser)
        if self.config.tool_schemas or (self.config.agent and self.config.tool_parser != "auto"):
            self.calls = self.calls or self._formats.tried
        self.pool = ThreadPoolExecutor(self.config.concurrency or 1 << 16)  # it starts threads only as needed
        self.loop = start_event_loop()  # not the rewards', which a tool that blocks it would make fail
        self.has_worked = False  # whether any episode has succeeded
        self._failed_rollouts = 0
        self.working_tools: set[str] = set()
        self._lately_working_tools: set[str] = set()  # in this rollout
        self.tool_failures: dict[str, str] = {}  # the latest of each, on this rank

    def load_environment(self, spec: str) -> type[Environment]:
        environment = cast(type[Environment], load_function(spec))
        _restore_text(self.config.kwargs, environment)
        wanted = "__init__(self, row) that also takes environment.kwargs"
        try:
            inspect.signature(environment).bind({}, **self.config.kwargs)
            wanted = "step(self, message)"
            inspect.signature(environment.step).bind(None, {})
            if self.config.start:
                wanted = f"{self.config.start}(self), for environment.start"
                inspect.signature(getattr(environment, self.config.start)).bind(None)
            if self.config.tool_schemas:
                wanted = "call_tool(self, name, arguments), for environment.tool_schemas"
                inspect.signature(cast(Any, environment).call_tool).bind(None, "", {})
        except (TypeError, AttributeError) as error:
            message = f"environment.name: {spec} must be a class that has a method {wanted}: {error}"
            if hasattr(environment, "reset") and wanted.startswith(("__init__", "step")):
                message += ". TRL's reset and get_reward map to __init__ and step."
            if inspect.isfunction(environment):
                message += ". A function that plays a whole episode goes into environment.agent."
            raise ConfigError(message) from error
        return environment

    def add_tool(self, spec: str) -> None:
        from transformers.utils import get_json_schema

        function = None if spec.isidentifier() else load_function(spec)
        try:
            schema = get_json_schema(function or getattr(self.environment, spec))
        except Exception as error:  # transformers' two errors share no narrower base
            raise ConfigError(
                f"environment.tools: {spec} must have type hints, and a docstring with an Args: section: {error}"
            ) from error
        name = schema["function"]["name"]
        if name in self.tools:
            raise ConfigError(f"environment.tools: two are called {name!r}.")
        self.tools[name] = function
        self.files.tool_schemas.append(schema)

    def check_template(self) -> None:
        _check_dialogue_template(self.template, has_user_turns=bool(self.environment))

    def ask(self, sample: Sample, max_new_tokens: int) -> None:
        """Begin, in the background, to reply to the turn that the engine has just finished, or to open an episode."""
        sample.episode = sample.episode or Episode(self, sample.prompt)
        sample.episode.reply = self.pool.submit(sample.episode.answer, sample._copy(), max_new_tokens)

    def replace_blocked_loop(self) -> None:
        """An async tool that blocks would make all later calls time out too."""
        loop = self.loop
        ping = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop)
        if not wait([ping], min(self.config.timeout, 5)).done and self.loop is loop:
            self.loop = start_event_loop()
            loop.call_soon_threadsafe(loop.call_later, self.config.timeout, loop.stop)  # once its calls have expired

    def check_failures(self, samples: Sequence[Sample]) -> list[str]:
        """Warnings of tools that do not work and of all ranks' failed episodes, or an error for a dead environment."""
        warnings = self._tool_warnings()
        failed = [(sample, sample.dialogue.error) for sample in samples if sample.dialogue and sample.dialogue.error]
        # An episode that was cut off before it met the environment says nothing about it.
        sound = [sample.dialogue for sample in samples if sample.dialogue and not sample.dialogue.error]
        succeeded = sum(1 for dialogue in sound if dialogue.answered or not self.environment)
        self.has_worked |= succeeded > 0
        if len(failed) > self.config.max_failure_rate * (len(failed) + succeeded):
            self._failed_rollouts += 1
        elif succeeded:
            self._failed_rollouts = 0
        if not failed:
            return warnings
        sample, error = failed[0]
        blame = f"{self._TITLE} {error} on {sample.place}"
        summary = f"{blame}\nIt failed on {len(failed)} of {len(samples)} samples"
        if not self.has_worked:
            raise RewardError(f"{summary}, and no episode has succeeded since the launch.")
        if self._failed_rollouts >= self._MAX_FAILED_ROLLOUTS:
            raise RewardError(
                f"{blame}\nIt failed on {len(failed)} of the {len(failed) + succeeded} episodes that met it. That is "
                f"above environment.max_failure_rate={self.config.max_failure_rate}, for {self._failed_rollouts} "
                "rollouts in a row."
            )
        return [*warnings, f"{summary}, which are left out."]

    def _tool_warnings(self) -> list[str]:
        failures, self.tool_failures = self.tool_failures, {}
        working, self._lately_working_tools = self._lately_working_tools, set()
        warnings = []
        for name, failure in sorted(failures.items()):
            if name not in working:
                when = "in this rollout" if name in self.working_tools else "yet"
                warnings.append(f"No call of the tool {name!r} has succeeded {when}. The last one {failure}")
        return warnings


def _is_observation(message: object) -> bool:
    if not isinstance(message, dict):
        return False
    return isinstance(message.get("content"), str) and message.get("role") in ("user", "tool", "system")


def _observations(result: object, method: str) -> list[Message]:
    messages = [{"role": "user", "content": result}] if isinstance(result, str) else as_list(result)
    if not messages or not all(map(_is_observation, messages)):
        wanted = "text, messages or a finite reward" if method == "step" else "text or messages"
        raise WrongResult(f"returned {excerpt(result, 80)} from {method}, and not {wanted},")
    kept = ("role", "content", "name", "tool_call_id")  # others might not reach another rank or the logs
    as_text = [{key: str(message[key]) for key in kept if message.get(key) is not None} for message in messages]
    return [text | {"content": message["content"]} for text, message in zip(as_text, messages, strict=True)]


def _with_images(content: Any, files: ModelFiles) -> str | None:
    """From what the user's code gave, text that knows its images. None if it has none."""
    if files._vision:
        parts = _vision_module("chats").result_parts(content)
        return parts and files._vision.illustrate(parts, Path())
    if _may_see_images(files) and _vision_module("chats").has_pil_images(content):
        raise WrongResult("gave an image, which needs model.vision=true,")
    return None


def _illustrated(result: Any, files: ModelFiles) -> Any:
    """An environment's result, in which content with images has become text."""
    if result is not None and all(isinstance(one, dict) and "role" in one for one in as_list(result)):
        texts = [(one, _with_images(one.get("content"), files)) for one in as_list(result)]
        messages = [one | {"content": text} if text else one for one, text in texts]
        return messages if isinstance(result, list) else messages[0]
    return _with_images(result, files) or result


def _tool_text(result: object, files: ModelFiles) -> str:
    return _with_images(result, files) or str(result)


def _bounded_messages(messages: Iterable[Message], episode: Episode) -> tuple[list[Message], list[Image]]:
    """Observations that are cut to their limit, and the images that are left in them."""
    vision, cut = episode.dialogues.files._vision, []
    images: list[Image] = []
    for message in messages:
        content = vision.with_marks_only_for_images(message["content"]) if vision else message["content"]
        cut.append(message | {"content": str(episode.bounded(content))})
        if vision:
            images += vision.kept_images(content, cut[-1]["content"])
    return cut, images


def _is_reward(value: object) -> bool:
    return isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)


def _rewarded_turn(result: tuple[Any, ...], method: str) -> tuple[object, float, bool]:
    """From (observations, reward) or (observations, reward, is_done), the latter."""
    if (
        len(result) in (2, 3)
        and _is_reward(result[1])
        and all(isinstance(flag, bool | np.bool_) for flag in result[2:])
    ):
        return result[0], float(result[1]), any(result[2:])
    wanted = "(message, reward) or (message, reward, done) with a finite reward"
    raise WrongResult(f"returned {excerpt(result, 80)} from {method}, and not {wanted},")


def _with_first_messages(content: str | list[Message], first: list[Message]) -> str | list[Message]:
    """A row's prompt, followed by these. Many templates refuse two turns of the user in a row, so those are joined."""
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else list(content)
    if messages and first[0]["role"] == "system":  # which templates take only at the beginning
        system, *first = first
        if messages[0]["role"] == "system":
            system = system | {"content": f"{messages.pop(0)['content']}\n\n{system['content']}"}
        messages.insert(0, system)
    if messages and first and messages[-1]["role"] == first[0]["role"] == "user":
        first = [first[0] | {"content": f"{messages.pop()['content']}\n\n{first[0]['content']}"}, *first[1:]]
    messages += first
    was_a_chat = bool(content) and not isinstance(content, str)
    return messages if was_a_chat or len(messages) > 1 else messages[0]["content"]


def _opened(
    prompt: Prompt, first: list[Message], images: Sequence[Image], template: TurnTemplate, most_new_tokens: int
) -> Prompt:
    """The prompt with an environment's first messages."""
    if images and first[0]["role"] == "system" and _vision_module("chats").MARK in first[0]["content"]:
        raise WrongResult("began with an image in a system message, and not in the user's,")
    images = (*prompt.images, *images)
    content, data = _with_first_messages(prompt.content, first), template.data
    text = template.files._prompt_text(content, data._sources.get(prompt.origin, data).system_prompt, data)
    token_ids = template.files._encode_prompt(text, len(prompt.token_ids) + most_new_tokens, images)
    if token_ids is None:
        raise WrongResult("began with messages that together exceed environment.max_observation_tokens")
    return replace(prompt, content=content, text=text, token_ids=np.array(token_ids, np.int32), images=images)


class Episode:
    """One sample's live environment. It replies off the engine's thread, and catches whatever the user's code does."""

    reply: Future[Reply]  # to the latest turn

    def __init__(self, dialogues: Dialogues, prompt: Prompt) -> None:
        self.dialogues = dialogues
        self.config = dialogues.config
        self.prompt = prompt
        self.worker = Worker(lambda: dialogues.loop)
        self.environment: Environment | None = None  # made when it is first needed
        self.messages: list[Message] = []
        self.events: list[str] = []
        self.answered = False
        self._turn_rewards: list[float] = []
        self._is_done = False  # by the environment's word

    @property
    def _format(self) -> tuple[TurnTemplate, ToolCalls | None]:
        if self.config.tool_schemas:
            return self.dialogues._formats.of(self.prompt.tool_schemas)
        return self.dialogues.template, self.dialogues.calls

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the user's code on this episode's thread, within environment.timeout."""
        try:
            return self.worker.call(functools.partial(function, *args, **kwargs), self.config.timeout)
        except TimedOut:
            self.dialogues.replace_blocked_loop()
            raise

    def answer(self, sample: Sample, max_new_tokens: int) -> Reply:
        try:
            room = max_new_tokens - sample.completion_length
            reply = self._begin() if self.config.start and not sample.finish_reason else self.advance(sample, room)
        except Exception as error:
            reply = self.end("error", None, describe_failure(error, self.config.timeout))
        if reply.finish_reason:
            self.close()
        return reply

    def close(self) -> None:
        environment, self.environment = self.environment, None
        try:
            if environment is not None and hasattr(environment, "close"):
                self.call(environment.close)
        except Exception:  # the episode's result stands
            traceback.print_exc()
        self.worker.close()

    def abandon(self) -> None:
        """Close it in the background, after any answer that is under way."""
        self.reply.add_done_callback(lambda _: self.dialogues.pool.submit(self.close))

    def record(self, **fields: Any) -> Dialogue:
        fields |= {"answered": self.answered, "turn_rewards": tuple(self._turn_rewards)}
        return Dialogue(tuple(self.messages), tuple(self.events), **fields)

    def end(self, reason: str, reward: float | None, error: str = "") -> Reply:
        total = None if reward is None else math.fsum([*self._turn_rewards, reward])
        return Reply(self.record(reward=total, error=error), finish_reason=reason)

    def _create_environment(self) -> None:
        if self.dialogues.environment and self.environment is None:
            row = Row(copy.deepcopy(self.prompt.columns))
            self.environment = self.call(self.dialogues.environment, row, **self.config.kwargs)

    def _begin(self) -> Reply:
        self._create_environment()
        method = str(self.config.start)
        given = _illustrated(self.call(getattr(self.environment, method)), self.dialogues.files)
        first, images = _bounded_messages(_observations(given, method), self)
        prompt = _opened(self.prompt, first, images, self._format[0], self.config._opening_tokens)
        return Reply(self.record(), prompt=prompt)

    def advance(self, sample: Sample, room: int) -> Reply:
        """Reply to the sample's latest turn, whose finish reason it has. `room` is what is left of max_new_tokens."""
        dialogues, config = self.dialogues, self.config
        unfinished_reward = config.unfinished_reward if dialogues.environment else None
        calls = self.read(sample)
        is_last_turn = self.record().turns >= config.max_turns
        if sample.finish_reason == "length":
            if not room:
                return self.end("length", unfinished_reward)
            self.events.append("cut_turns")
        self._create_environment()
        if calls:
            if is_last_turn:  # the model sees no more results, but call_tool may still give a reward
                own = {schema["function"]["name"] for schema in self.prompt.tool_schemas}
                calls = [call for call in calls if call["function"]["name"] in own]
            observations = self.run_tools(calls)
        elif self.environment is None:
            return self.end(sample.finish_reason, None)
        else:
            result = self.step()
            if isinstance(result, float):
                return self.end("stop", result)
            observations = result
        if self._is_done:
            return self.end("stop", 0.0)
        if is_last_turn:
            return self.end("turns", unfinished_reward)
        observations, images = _bounded_messages(observations, self)
        token_ids = self._format[0].between_turns(observations, int(sample.token_ids[-1]), images)
        if len(token_ids) >= room:
            return self.end("length", unfinished_reward)
        self.messages += observations
        return Reply(self.record(turn_start=sample.completion_length + len(token_ids)), token_ids, images=images)

    def read(self, sample: Sample) -> list[dict[str, Any]]:
        """Record the model's message, and return its tool calls. A malformed call has None as its arguments."""
        files, (_, reader) = self.dialogues.files, self._format
        message: Message = {"role": "assistant", "content": sample.completion}
        self.messages.append(message)
        if not reader:
            return []
        written = [token for token in sample.turn_ids if token not in files.stop_ids]  # a call's tags may be special
        try:
            content, calls = reader.read(files._decode_turn(written, special_tokens=True))
        except Exception:  # a parser may raise anything at a model's text
            return [tool_call(0, "unknown", None)]
        if calls:
            message |= {"content": content.strip(), "tool_calls": calls}
        return calls

    def run_tools(self, calls: Sequence[dict[str, Any]]) -> list[Message]:
        """Run the calls in order. After a time-out the rest are skipped, since a message may hold any number."""
        results = []
        earlier_events = len(self.events)
        for call in itertools.takewhile(lambda _: not self._is_done, calls):
            if "tool_timeouts" in self.events[earlier_events:]:
                content = str({"error": "An earlier call took too long."})
            else:
                content = self.run_tool(**call["function"])
            results.append(tool_result(call, content))
        return results

    def run_tool(self, name: str, arguments: Any) -> str:
        """The tool's result as text, or its error in the form that TRL gives it."""
        functions = self.dialogues.tools
        tools = [*functions, *(schema["function"]["name"] for schema in self.prompt.tool_schemas)]
        self.events.append("tool_calls")
        if name not in tools or not isinstance(arguments, dict):
            self.events.append("malformed_calls")
            problem = "The call is malformed."
            if isinstance(arguments, dict):
                problem = f"There is no tool {excerpt(name, 80)}."
            return str({"error": f"{problem} The tools are: {', '.join(tools)}."})
        try:
            if name in functions:
                function = functions[name] or getattr(self.environment, name)
                result = _tool_text(self.call(function, **copy.deepcopy(arguments)), self.dialogues.files)
            else:
                result = self.call(cast(Any, self.environment).call_tool, name, copy.deepcopy(arguments))
                self.answered = True
        except Exception as error:
            if isinstance(error, ConnectionError) and name not in functions:  # no fault of the model's
                raise
            self.dialogues.tool_failures[name] = describe_failure(error, self.config.timeout)
            if isinstance(error, TimedOut):
                self.events.append("tool_timeouts")
                return str({"error": "The tool took too long."})
            self.events.append("tool_errors")
            return str({"error": str(error) or repr(error)})
        self.dialogues.working_tools.add(name)
        self.dialogues._lately_working_tools.add(name)
        if name in functions:
            return result
        return _tool_text(self._without_reward(result, "call_tool"), self.dialogues.files)

    def _without_reward(self, result: object, method: str) -> object:
        if not isinstance(result, tuple):
            return result
        observations, reward, self._is_done = _rewarded_turn(result, method)
        self._turn_rewards.append(reward)
        return observations

    def step(self) -> float | list[Message]:
        """Call the environment's `step`, and return its reward or its observations."""
        assert self.environment is not None
        result = self.call(self.environment.step, copy.deepcopy(self.messages[-1]))
        self.answered = True
        if _is_reward(result):
            return float(result)
        observations = self._without_reward(result, "step")
        return [] if self._is_done else _observations(_illustrated(observations, self.dialogues.files), "step")

    def bounded(self, content: str) -> str:
        """An observation's text, cut to environment.max_observation_tokens."""
        files, limit = self.dialogues.files, self.config.max_observation_tokens
        most_characters = 64 * limit  # so that a flood of output is never tokenised
        text = self.dialogues.template.as_text(content[:most_characters])
        token_ids = files.encode(text)
        if len(token_ids) <= limit and len(content) <= most_characters:
            return text
        self.events.append("cut_observations")
        return files.decode(token_ids[:limit]) + " [cut]"


# ============================================================ Engine


@dataclass(frozen=True)
class Sampling:
    temperature: float
    max_new_tokens: int
    top_p: float = 1.0
    top_k: int | None = None
    stop_strings: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: GenerationConfig) -> Sampling:
        return cls(config.temperature, config.max_new_tokens, config.top_p, config.top_k, tuple(config.stop_strings))


class StopStrings:
    """Finds where a completion's text first contains a stop string, however that falls into tokens."""

    def __init__(self, strings: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> None:
        self.strings = strings
        self.decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self.window = max((len(string.encode()) for string in strings), default=0) + 1  # a token has a byte at least
        self.may_end_one: dict[int, bool] = {}  # by token. Decoding after each would double the time of a step.

    def reached(self, token_ids: Sequence[int]) -> bool:
        """Whether the last token completes a stop string. Ask after every token."""
        token = token_ids[-1]
        if token not in self.may_end_one:
            piece = self.decode([token, token])  # twice, as some tokenizers drop a leading space
            self.may_end_one[token] = "\ufffd" in piece or any(string[-1] in piece for string in self.strings)
        if not self.may_end_one[token]:
            return False
        tail = self.decode(token_ids[-self.window :])
        return any(string in tail for string in self.strings)

    def cut(self, text: str) -> str:
        """The text up to the end of the first stop string. The last token may go on past it."""
        ends = [text.index(string) + len(string) for string in self.strings if string in text]
        return text[: min(ends)] if ends else text


def first_difference(ours: Sequence[tuple[str, Any]], theirs: Sequence[tuple[str, Any]]) -> str | None:
    """The first request in which two ranks' lists of (request, content) differ."""
    for one, other in itertools.zip_longest(ours, theirs):
        if one != other:
            return (one or other)[0]
    return None


@contextmanager
def garbage_collector_paused() -> Iterator[None]:
    """vLLM's scheduler makes so many small objects that collecting them takes a fifth of generation."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class _EngineImages:
    """The engine's side of a run with images: this rank's copy of the vision tower."""

    def __init__(self, vision: Vision) -> None:
        self.vision, self.encoder = vision, vision.encoder
        self.tensors = self.encoder.tower.tensors(_TOWER)
        self.frozen = {} if vision.settings.train else self.summaries()  # as they were loaded

    def summaries(self) -> dict[str, _Summary]:
        return {name: (tensor.numel(), int(fingerprint(tensor))) for name, tensor in self.tensors.items()}

    def take_tower(self, weights: _NamedTensors, sent: dict[str, tuple[int, Any]]) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights that are vLLM's. `sent` gets what the tower must then hold."""
        self.encoder.forget()
        sent |= self.frozen
        for name, tensor in weights:
            if name in self.tensors:
                sent[name] = tensor.numel(), fingerprint(tensor)
                self.tensors[name].copy_(tensor)
            else:
                yield name, tensor

    def inputs(self, samples: Sequence[Sample]) -> Iterator[dict[str, Any]]:
        """For each sample, the further arguments of `_Vllm.submit`."""
        features = self.encoder.features(image for sample in samples for image in sample.images)
        return (_image_inputs(sample, self.vision, features) if sample.images else {} for sample in samples)


class Engine:
    """This rank's part of a vLLM engine. Each rank runs its own scheduler, so an engine's ranks must act alike."""

    STOP_CHECK_PERIOD = 16  # in engine steps
    CARRY_CHECK_PERIOD = 4  # with carry-over, the steps between two checks of whether all engines are done

    def __init__(
        self,
        config: Config,
        files: ModelFiles,
        dtype: torch.dtype,
        plan: MemoryPlan,
        ranks: Ranks,
        dialogues: Dialogues | None = None,
    ) -> None:
        self.files, self.ranks, self.dialogues = files, ranks, dialogues
        self._own_dialogues: dict[str, Dialogues | None] = {}  # by a prompt's origin, in place of `dialogues`
        self.layout = Layout.of(config.vllm, ranks.size)
        self.number, position = divmod(ranks.rank, self.layout.engine_ranks)
        self.leads = position == 0  # the first rank of an engine scores its samples and hands them on
        self.group = dist.new_subgroups(self.layout.engine_ranks, backend="gloo", timeout=ranks.HOST_TIMEOUT)[0]
        self.model_group = ranks.host_group if self.layout.data > 1 else self.group  # holds one whole model
        self.capacity = plan.max_sequences
        self.sleeps = plan.sleep
        self.keeps_cache = config.grpo.keeps_kv_cache
        self._nan_advice = _float16_advice(config.model.dtype)
        self._vllm = _vllm_adapter()(config, files, dtype, plan, ranks)
        self._images = _EngineImages(files._vision) if files._vision else None
        self._requests = _Requests(self)
        self.check_alike("has another size or kind", [("the KV cache", self._vllm.describe_cache())])
        self.stops = StopStrings((), files.tokenizer)  # of the current rollout
        self.rollouts = 0
        self.cache_salt = 0
        self.version: int | None = None  # of the weights that it holds
        self._deferred_sync: Callable[[], None] | None = None  # to run if the engine is used again
        self.asleep = False
        self.sleep()  # the first sync, like the others, needs the room of the KV cache

    # ---- Weights

    def sleep(self) -> None:
        """Give up weights and KV cache until the next sync, if the memory plan says so."""
        if self.sleeps and not self.asleep:
            self._vllm.sleep()
            self.version = None
            self.asleep = True

    def sync(self, weights: _NamedTensors, version: int) -> None:
        """Take in the trainer's weights, and prove that every value arrived."""
        if self._deferred_sync:
            self._deferred_sync = None
            self.sleep()  # for the room of the KV cache
        sent: dict[str, tuple[int, Tensor]] = {}
        if self._images:
            weights = self._images.take_tower(weights, sent)

        def recorded() -> Iterator[tuple[str, Tensor]]:
            for weight in weights:
                for name, tensor in self.files._family.to_engine(*weight).items():
                    for held_name, held in self._vllm.expected(name, tensor):
                        sent[held_name] = held.numel(), fingerprint(held)
                    yield name, tensor

        if self.asleep:
            self._vllm.wake_up("weights")
        self.reload(recorded())
        self.check_weights({name: (elements, int(value)) for name, (elements, value) in sent.items()})
        if self.asleep:
            self.ranks.measure_memory()
            self._vllm.wake_up("kv_cache")
        self.clear_prefix_cache()
        self.version = version
        self.asleep = False

    def _defer(self, sync: Callable[[], None]) -> None:
        """Run `sync` only if the engine is used again."""
        self._deferred_sync = sync
        if self.asleep:  # a process that exits with vLLM asleep unmaps its memory a second time
            self._vllm.wake_up("weights")
            self._vllm.wake_up("kv_cache")
            self.asleep = False

    def _catch_up(self) -> None:
        if self._deferred_sync:
            self._deferred_sync()

    def reload(self, weights: _NamedTensors) -> None:
        self._vllm.reload(weights)

    def check_weights(self, sent: Mapping[str, _Summary]) -> None:
        """Collective. `sent` has the number of elements and the fingerprint of each of the trainer's tensors."""
        own, own_problems = self._vllm.estimate_weights(sent)
        if self._images:
            own += self._images.summaries().items()
        estimates, fp8_problems = zip(*self.ranks.gather((own, own_problems), self.model_group), strict=True)
        problems = find_stale(sent, average_estimates(itertools.chain(*estimates)))
        problems += sorted(set(itertools.chain(*fp8_problems)))
        if problems:
            title = f"The weight sync of engine {self.number} is incomplete in {len(problems)} place(s):"
            raise GuardError("\n  ".join([title, *problems[:8]]))

    def clear_prefix_cache(self) -> None:
        if self._requests.paused:  # their blocks must stay, but requests with another salt do not find them
            self.cache_salt += 1
        elif not self._vllm.reset_prefix_cache():
            raise GuardError("vLLM kept its prefix cache, which holds keys and values of the old weights.")

    # ---- Generation

    def _begin_rollout(self, sampling: Sampling) -> None:
        self._catch_up()
        if self.version is None:
            raise GuardError("The engine has no weights: it must be synced before it generates.")
        self.clear_prefix_cache()  # a hit changes the rounding, and a resumed run would not have it
        if self._images:  # for the same reason
            self._images.encoder.forget()
        self.rollouts += 1
        self.stops = StopStrings(sampling.stop_strings, self.files.tokenizer)

    def _dialogues_of(self, sample: Sample) -> Dialogues | None:
        return self._own_dialogues.get(sample.prompt.origin, self.dialogues)

    def parameters(self, sample: Sample, sampling: Sampling, seed: int) -> SamplingParams:
        """For the request that continues a sample."""
        room = sampling.max_new_tokens - sample.completion_length
        dialogues = self._dialogues_of(sample)
        if dialogues and dialogues.config.max_turn_tokens:
            room = min(room, dialogues.config.max_turn_tokens - len(sample.turn_ids))
        own_seed = stable_hash(seed, sample.group, sample.index, sample.token_ids.tolist())  # never the rank
        stop_ids = self.files.stop_ids
        return _sampling_parameters(sampling.temperature, sampling.top_p, sampling.top_k, room, stop_ids, own_seed)

    def finish(self, sample: Sample, reason: str) -> None:
        """Decode and check a sample whose request has ended."""
        sample.engine = self.number
        sample.finish_reason = reason
        sample.completion = self.stops.cut(self.files._decode_turn(sample.turn_ids))
        _check_routes(sample)
        if reason not in ("stop", "length"):
            raise GuardError(f"The engine ended a request with {reason!r}: {sample.place}")
        if not np.isfinite(sample.logprobs).all():
            raise GuardError(
                f"The engine returned logprobs that are NaN or infinite: {sample.place}.{self._nan_advice}"
            )

    def _until_idle(self, *awaiting: Collection[object]) -> Iterator[bool]:
        """Yield whether vLLM has a step to run, until it has none and no sample is `awaiting` a reply.

        It ends early if the run is asked to stop.
        """
        for number in itertools.count(1):
            if number % self.STOP_CHECK_PERIOD == 0:
                (is_stopping,) = self.ranks.maximum([bool(self.ranks.stop_reason)], self.model_group)
                if is_stopping:
                    return
            has_work, awaits_replies = self._vllm.poll(any(awaiting))
            if not (has_work or awaits_replies):
                return
            yield has_work

    def check_alike(self, difference: str, requests: Sequence[tuple[str, Any]]) -> None:
        """Check that all ranks of this engine have the same (request, content) pairs.

        Ranks that differ would mix unrelated activations, or hang. So this comes before the next step.
        """
        if self.layout.engine_ranks == 1:
            return
        digest = stable_hash(requests)
        if self.ranks.maximum([digest, -digest], self.group) == [digest, -digest]:  # it is the highest and the lowest
            return
        everyone = self.ranks.gather(requests, self.group)
        usual = max(everyone, key=everyone.count)
        first = self.number * self.layout.engine_ranks
        for rank, theirs in enumerate(everyone, first):
            if request := first_difference(theirs, usual):
                raise GuardError(
                    f"The ranks of engine {self.number} are out of step: for {request}, rank {rank} {difference} than "
                    f"rank {first + everyone.index(usual)}. Check that they run the same software on the same cards."
                )


@dataclass
class _Request:
    """One turn of a sample, while vLLM generates it."""

    name: str
    sample: Sample
    prefilled_by: int | None  # the version of the weights, and so the oldest in its KV cache
    token_ids: list[int]  # of the whole turn, in which a stop string may have begun before this request
    logprobs: list[float] = field(default_factory=list)  # of the last of those: the ones that the sample lacks
    routes: list[np.ndarray] = field(default_factory=list)  # with routing replay, from the prompt's first token on
    finish_reason: str = ""
    stops: StopStrings | None = None  # in place of the rollout's


class _Requests:
    """The owner of all requests that an engine has in vLLM."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.vllm = engine._vllm
        self.running: dict[str, _Request] = {}  # by name
        self.paused: dict[Hashable, _Request] = {}  # between two rollouts, with their KV cache
        self.sampled_tokens = 0  # that samples have got since this was last reset

    def submit(self, samples: Iterable[Sample], sampling: Sampling, seed: int) -> list[_Request]:
        engine, submitted, samples = self.engine, [], list(samples)
        images = engine._images.inputs(samples) if engine._images else itertools.repeat({})
        for sample, own_images in zip(samples, images, strict=False):
            part = f", part {sample.part}" if sample.part else ""
            turn = f", turn {sample.dialogue.turns + 1}" if sample.dialogue else ""
            name = f"request {engine.rollouts}.{sample.group}.{sample.index} (row {sample.prompt.row}{part}{turn})"
            self.running[name] = _Request(name, sample, engine.version, sample.turn_ids)
            parameters = engine.parameters(sample, sampling, seed)
            self.vllm.submit(name, sample.token_ids.tolist(), engine.cache_salt, parameters, **own_images)
            submitted.append((name, (parameters.seed, sampling, *sample.images)))  # the seed stands for the tokens too
        engine.check_alike("was given other input", submitted)
        return [self.running[name] for name, _ in submitted]

    def step(self) -> list[_Request]:
        """Run vLLM once, and return the requests that ended."""
        engine, outputs = self.engine, self.vllm.step()
        if outputs:
            engine.ranks.advance()
        if engine.layout.engine_ranks > 1:
            engine.check_alike("drew another token", [(output.name, output.token_ids) for output in outputs])
        ended = []
        for output in outputs:
            request = self.running[output.name]
            self.add_output(request, output)
            if request.finish_reason:
                ended.append(self.running.pop(output.name))
        return ended

    def add_output(self, request: _Request, output: _StepOutput) -> None:
        stops = request.stops or self.engine.stops
        request.finish_reason = output.finish_reason
        if output.routes is not None:
            request.routes.append(output.routes)
        if not stops.strings:
            request.token_ids += output.token_ids
            request.logprobs += output.logprobs
            return
        for count, (token, logprob) in enumerate(zip(output.token_ids, output.logprobs, strict=True), 1):
            request.token_ids.append(token)
            request.logprobs.append(logprob)
            if stops.reached(request.token_ids):
                if output.routes is not None and count < len(output.token_ids):
                    request.routes[-1] = output.routes[:count]
                if not output.finish_reason:
                    self.vllm.abort([request.name])
                request.finish_reason = "stop"
                return

    def flush(self, request: _Request) -> None:
        """Move a request's new tokens into its sample."""
        sample, count = request.sample, len(request.logprobs)
        if not count:
            return
        sample.extend(request.token_ids[-count:], request.logprobs, self.engine.version or 0)
        sample.engine = self.engine.number
        if self.vllm.reports_routing:
            _store_routes(sample, request.routes)
        request.logprobs = []
        self.sampled_tokens += count

    def abort(self, request: _Request) -> None:
        self.vllm.abort([self.running.pop(request.name).name])

    def abort_running(self) -> list[_Request]:
        aborted = list(self.running.values())
        self.vllm.abort(self.running)
        self.running.clear()
        return aborted

    def pause(self, request: _Request, key: Hashable) -> None:
        self.paused[key] = self.running.pop(request.name)

    def resume(self, key: Hashable, sample: Sample) -> None:
        """Go on with a paused request, for an equal copy of its sample."""
        request = self.paused.pop(key)
        request.sample = sample
        self.running[request.name] = request

    def abort_paused(self) -> None:
        """Give up those that were not resumed, and let vLLM schedule again."""
        self.vllm.abort(request.name for request in self.paused.values())
        self.paused.clear()
        if self.engine.keeps_cache:
            self.vllm.resume_scheduler()


def _ready_replies(episodes: Sequence[Episode], idle: bool) -> dict[int, Reply]:
    """By the episode's place. Synchronous ones come all at once to an idle engine, so its batches follow no clock."""
    together = [episode.reply for episode in episodes if episode.config.synchronous]
    if idle:  # only briefly, since other engines may be in lock-step with this one
        wait([episode.reply for episode in episodes], 0.002, ALL_COMPLETED if together else FIRST_COMPLETED)
    is_their_turn = idle and all(reply.done() for reply in together)
    return {
        place: episode.reply.result()
        for place, episode in enumerate(episodes)
        if (is_their_turn if episode.config.synchronous else episode.reply.done())
    }


class _Rollout:
    """Generates some groups to their end. Every rank runs one at the same time, with its engine's groups.

    A sample is in one of three places: `waiting` to be submitted, running as a request, or `awaiting` a reply.
    """

    def __init__(self, engine: Engine, groups: Sequence[list[Sample]], sampling: Sampling, seed: int) -> None:
        self.engine, self.sampling, self.seed = engine, sampling, seed
        self.in_flight = engine._requests
        self.groups = groups
        self.due = dict(enumerate(groups))  # those that have not been yielded yet
        self.homes = {id(sample): number for number, group in enumerate(groups) for sample in group}  # keys of `due`
        self.waiting: deque[Sample] = deque()
        self.awaiting: list[Sample] = []
        self.enqueue(groups)

    def enqueue(self, groups: Iterable[list[Sample]]) -> None:
        for sample in itertools.chain(*groups):
            dialogues = self.engine._dialogues_of(sample)
            if dialogues and dialogues.config.start and not (sample.dialogue or sample.awaits_reply):
                self.ask(dialogues, sample)
            elif sample.awaits_reply:
                self.awaiting.append(sample)
            elif not sample.finish_reason:
                self.waiting.append(sample)

    def run(self) -> Iterator[list[Sample]]:
        """Yield each group as soon as it is complete. It returns early if the run is asked to stop."""
        self.engine._begin_rollout(self.sampling)
        yield from self.complete(list(self.due))
        with self.engine.ranks.engines_turn(self.in_flight.running), garbage_collector_paused():
            try:
                yield from self.generate()
            finally:
                self.in_flight.abort_running()

    def generate(self) -> Iterator[list[Sample]]:
        self.in_flight.abort_paused()
        self.admit()
        for has_work in self.rounds():
            finished = self.step() if has_work else iter(())
            for sample in itertools.chain(finished, self.take_replies(idle=not has_work)):
                if id(sample) in self.homes:
                    yield from self.complete([self.homes[id(sample)]])
            if self.waiting:
                self.admit()

    def rounds(self) -> Iterator[bool]:
        return self.engine._until_idle(self.awaiting)

    def complete(self, numbers: Iterable[int]) -> list[list[Sample]]:
        """Of the groups with these numbers, take the finished ones out of `due`."""
        finished = [n for n in numbers if n in self.due and all(sample.finish_reason for sample in self.due[n])]
        return [self.due.pop(number) for number in finished]

    def admit(self) -> None:
        """Submit waiting samples. vLLM queues those that it has no room for."""
        count = len(self.waiting)
        if self.engine._images:  # whose features a request holds while it queues
            is_full = len(self.in_flight.running) > self.engine.capacity
            count = 0 if is_full else min(count, self.engine.capacity)
        self.in_flight.submit([self.waiting.popleft() for _ in range(count)], self.sampling, self.seed)

    def flush(self, request: _Request) -> None:
        self.in_flight.flush(request)

    def step(self) -> Iterator[Sample]:
        """Run the engine once, and yield the samples that are finished. In a dialogue, they await a reply instead."""
        for request in self.in_flight.step():
            self.flush(request)
            self.engine.finish(request.sample, request.finish_reason)
            yield from self.end_turn(request.sample)

    def end_turn(self, sample: Sample) -> Iterator[Sample]:
        if dialogues := self.engine._dialogues_of(sample):
            self.ask(dialogues, sample)
        else:
            yield sample

    def ask(self, dialogues: Dialogues, sample: Sample) -> None:
        if self.engine.leads:
            dialogues.ask(sample, self.sampling.max_new_tokens)
        sample.finish_reason = ""
        sample.awaits_reply = True
        self.awaiting.append(sample)

    def take_replies(self, idle: bool) -> Iterator[Sample]:
        """Apply the replies that the engine's first rank has by now, on all its ranks. Yields the finished samples."""
        if not self.awaiting:
            return
        engine = self.engine
        ready = {}
        if engine.leads:
            ready = _ready_replies([cast(Episode, sample.episode) for sample in self.awaiting], idle)
        ready = engine.ranks.gather(ready, engine.group)[0]
        for place, reply in reversed(ready.items()):
            engine.ranks.advance()
            sample = self.awaiting.pop(place)
            reply.apply(sample, engine.version or 0)
            if sample.finish_reason:
                messages = reply.dialogue.messages  # none, if the environment failed to begin
                sample.completion = messages[-1]["content"] if messages else ""
                yield sample
            else:
                self.waiting.appendleft(sample)


# ============================================================ Agents
# An agent is the user's function that plays a whole episode, and calls the model through an OpenAI-compatible endpoint.
# Both run in other processes, from configs/agents/. Those turn chats into token ids, and this section samples for them.


class _Agents(Dialogues):
    """A source's agent, and on an engine's first rank the processes that run it."""

    _TITLE = "The agent"
    ROOM_FOR_PROMPTS = 4096  # in the default context

    def __init__(self, config: Config, files: ModelFiles) -> None:
        super().__init__(config, files)
        self.pool_file = _shipped_files() / "configs" / "agents" / "agent_pool.py"
        if not self.pool_file.is_file():
            raise ConfigError("environment.agent: needs configs/agents/ beside the script, or the installed package.")
        self.context = self.config.context_tokens or config.generation.max_new_tokens + self.ROOM_FOR_PROMPTS
        if self.config.context_tokens and self.context > files.context:
            raise ConfigError(f"environment.context_tokens: is more than the model's context of {files.context:,}.")
        self.context = min(self.context, files.context)
        function = load_function(str(self.config.agent))
        if inspect.isclass(function):
            raise ConfigError("environment.agent: must be a function. A class with `step` goes into environment.name.")
        _restore_text(self.config.kwargs, function)
        self.signature = inspect.signature(function)
        self.check_call(self.signature.bind_partial, {}, "environment.agent")
        vision = config.model.vision.model_dump() | {"enabled": bool(files._vision)}
        self.settings = {
            "script": str(Path(__file__).absolute()),
            "model": config.model.model_dump(include={"name", "trust_remote_code"}) | {"vision": vision},
            "data": config.data.model_dump(include={"use_chat_template", "chat_template_kwargs"}),
            "generation": config.generation.model_dump(),
            "environment": self.config.model_dump(exclude={"kwargs"}),
            "context": self.context,
            "needs_reward": _has_only_its_environments_reward(config),
        }
        self.processes: Any = None  # a Pool of agent_pool.py
        self.reported: set[str] = set()

    def check_call(self, bind: Callable[..., object], columns: Mapping[str, Any], place: str) -> None:
        try:
            bind(**{**columns, **self.config.kwargs, "base_url": "", "api_key": ""})
        except TypeError as error:
            wanted = "base_url, api_key, columns of the row and environment.kwargs"
            raise ConfigError(f"{place}: {self.config.agent} must take {wanted}, by name: {error}") from None

    def arguments(self, prompt: Prompt) -> dict[str, Any]:
        """The columns that the agent names, in any letter case, or all if it takes **columns."""
        row = Row(prompt.columns | ({"prompt": prompt.content} if prompt.content else {}))
        if self.files._vision:
            for_agent = _vision_module("chats").for_agent
            row = Row(
                {name: for_agent(value, prompt.images if name == "prompt" else ()) for name, value in row.items()}
            )
        parameters = self.signature.parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        named = {name: row[name] for name in parameters if name in row}
        return {**(row if takes_all else {}), **named, **self.config.kwargs}

    def check_columns(self, prompts: Iterable[Prompt]) -> None:
        for prompt in prompts:
            self.check_call(self.signature.bind, self.arguments(prompt), prompt.place)

    def start_processes(self, layout: Layout) -> None:
        cores = len(os.sched_getaffinity(0)) * layout.engine_ranks // _ranks_on_this_node()
        workers = chosen(self.config.agent_processes, min(max(cores - 2 * layout.engine_ranks, 1), 16))
        self.processes = load_function(f"{self.pool_file}:Pool")(self.settings, workers, self.config.concurrency)

    def poll(self, seconds: float) -> list[tuple[Any, ...]]:
        try:
            events = self.processes.poll(seconds)
        except ChildProcessError as error:
            raise RewardError(f"The agent cannot run: {error}") from None
        for kind, *_, details in events:
            if kind == "call" and self.files._vision:  # before other ranks are told
                details["images"] = tuple(map(self.files._vision.store.keep, details["images"]))
        return events

    def check_failures(self, samples: Sequence[Sample]) -> list[str]:
        asked = {name for sample in samples if sample.dialogue for name in sample.dialogue.overruled} - self.reported
        self.reported |= asked
        warnings = super().check_failures(samples)
        if asked:
            warnings.append(f"The agent asks for its own {', '.join(sorted(asked))}. The run's settings apply instead.")
        return warnings


@dataclass
class _AgentEpisode:
    """An agent's episode while it is played."""

    agents: _Agents
    start: Sample  # which holds its place in the group
    sequences: dict[int, Sample] = field(default_factory=dict)
    requests: dict[int, _Request] = field(default_factory=dict)  # under way, by the number of the agent's call

    def prepare(self, call: int, sequence: int, kept: int, token_ids: np.ndarray, images: tuple[Image, ...]) -> Sample:
        """The sample for a call: the first `kept` tokens of a sequence, and then these. `images` are of the whole."""
        if kept:
            sample = self.sequences[sequence]._prefix(kept)
            sample.extend(token_ids.tolist(), [0.0] * len(token_ids), 0, chosen=False)
        else:
            prompt = replace(self.start.prompt, token_ids=token_ids, images=images)
            sample = Sample.start(prompt, self.start.group, self.start.index)
        sample.images = images
        sample.part = call  # for now, so that each request has a name of its own
        sample.dialogue = Dialogue(turn_start=sample.completion_length)
        self.sequences[sequence] = sample
        return sample

    def parts(self, result: Mapping[str, Any]) -> list[Sample]:
        """The episode's finished samples. Tokens that never reached the agent are left out."""
        samples = []
        for number, length, text, messages, events in result.get("sequences", []):
            sample = self.sequences[number]._prefix(length)
            sample.prompt, sample.completion = replace(sample.prompt, text=text), messages[-1]["content"]
            sample.dialogue = Dialogue(tuple(messages), tuple(events), is_agents=True)
            samples.append(sample)
        samples = samples or [self.start]
        for part, sample in enumerate(samples):
            sample.part, sample.finish_reason, sample.outcome = part, result["finish_reason"], samples[0].outcome
        ending = {
            "reward": result.get("reward"),
            "error": result["error"],
            "overruled": tuple(result.get("notices", ())),
        }
        samples[0].dialogue = replace(samples[0].dialogue or Dialogue(), **ending)
        return samples


class _AgentRollout(_Rollout):
    """A rollout in which agents play some groups. The engine's first rank hears from them, and tells the others."""

    def __init__(self, engine: Engine, groups: Sequence[list[Sample]], sampling: Sampling, seed: int) -> None:
        self.playing: dict[tuple[int, int, int], _AgentEpisode] = {}  # by rollout, group and index
        super().__init__(engine, groups, sampling, seed)
        self.agents = list(dict.fromkeys(episode.agents for episode in self.playing.values()))
        self.stop_strings = functools.cache(lambda strings: StopStrings(strings, engine.files.tokenizer))

    def enqueue(self, groups: Iterable[list[Sample]]) -> None:
        for group in groups:
            agents = self.engine._dialogues_of(group[0])
            if not isinstance(agents, _Agents):
                super().enqueue([group])
                continue
            for sample in group:
                self.playing[self.engine.rollouts + 1, sample.group, sample.index] = _AgentEpisode(agents, sample)

    def generate(self) -> Iterator[list[Sample]]:
        if not self.engine.leads:
            yield from super().generate()
            return
        for name, episode in self.playing.items():
            arguments = episode.agents.arguments(episode.start.prompt)
            episode.agents.processes.start(name, arguments, self.sampling.max_new_tokens)
        try:
            yield from super().generate()
        finally:
            for agents in self.agents:
                agents.processes.abandon_all()

    def rounds(self) -> Iterator[bool]:
        return self.engine._until_idle(self.awaiting, self.playing)

    def end_turn(self, sample: Sample) -> Iterator[Sample]:
        name = self.engine.rollouts, sample.group, sample.index
        if name not in self.playing:
            yield from super().end_turn(sample)
            return
        del self.playing[name].requests[sample.part]
        if self.engine.leads:
            self.playing[name].agents.processes.answer(name, sample.part, sample.turn_ids, sample.finish_reason)

    def take_replies(self, idle: bool) -> Iterator[Sample]:
        yield from super().take_replies(idle)
        if not self.playing:
            return
        engine, events = self.engine, []
        if engine.leads:
            events = [event for agents in self.agents for event in agents.poll(0.002 if idle else 0)]
        for kind, name, *details in engine.ranks.gather(events, engine.group)[0]:
            engine.ranks.advance()
            episode = self.playing[name]
            if kind == "call":
                self.submit_call(episode, details[0], **details[1])
            elif kind == "cancel" and details[0] in episode.requests:
                self.in_flight.abort(episode.requests.pop(details[0]))
            elif kind == "end":
                yield self.end_episode(self.playing.pop(name), details[0])

    def submit_call(
        self, episode: _AgentEpisode, call: int, max_tokens: int, stop: tuple[str, ...], repeat: int, **tokens: Any
    ) -> None:
        """`repeat` counts the episode's earlier calls with the same tokens, which would else get the same reply."""
        sample = episode.prepare(call, **tokens)
        sampling = replace(self.sampling, max_new_tokens=sample.completion_length + max_tokens)
        (request,) = self.in_flight.submit([sample], sampling, stable_hash(self.seed, repeat) if repeat else self.seed)
        request.stops = self.stop_strings((*sampling.stop_strings, *stop))
        episode.requests[call] = request

    def end_episode(self, episode: _AgentEpisode, result: Mapping[str, Any]) -> Sample:
        """Put its samples into its group, and return the first."""
        for request in episode.requests.values():
            self.in_flight.abort(request)
        parts, home = episode.parts(result), self.homes.pop(id(episode.start))
        group = self.groups[home]
        place = [sample is episode.start for sample in group].index(True)
        group[place : place + 1] = parts
        self.homes[id(parts[0])] = home
        return parts[0]


# ============================================================ Checkpoints

CHECKPOINT_FORMAT = 1


@functools.cache
def _versions() -> dict[str, str]:
    """The versions of all that writes a run. The script's hash tells two commits of one version apart."""
    return {"train_grpo": __version__, "script": checksum(Path(__file__))} | _installed_versions()


def saved_checkpoints(run_folder: Path) -> dict[int, Path]:
    """A run's complete checkpoints, by step, in order."""
    found = []
    for path in (run_folder / "checkpoints").glob("step_*"):
        if name := re.fullmatch(r"step_(\d+)", path.name):
            found.append((int(name[1]), path))
    return dict(sorted(found))


def origin_of(resume_from: str | Path, run_folder: Path) -> str:
    """How a checkpoint records `resume_from`. Within the run it is relative, so that the run may move."""
    path, home = Path(resume_from).resolve(), run_folder.resolve()
    return str(path.relative_to(home) if path.is_relative_to(home) else path)


class Checkpoint:
    """A saved step. Each rank wrote its span of every flattened tensor, so any number of ranks can read it.

    checkpoint.json   the `facts`: format, versions, step, updates, draws, ranks, model, dtype, shapes, resumed_from,
                      grad_norms, loss_scale, lora_scales
    checksums.json    of every other file
    config.yaml       the config at the time
    model/            the model's config and tokenizer
    adapter/          with LoRA: peft's config
    rank_R-N.safetensors
    carried-R-N.safetensors   with carry-over: the samples begun for later steps
    """

    def __init__(self, path: Path) -> None:
        """`path` is a checkpoint, or a run, which stands for its latest one."""
        self.folder = [path, *saved_checkpoints(path).values()][-1].resolve()
        is_in_a_run = self.folder.parent.name == "checkpoints" and self.folder.is_dir()
        if not is_in_a_run and not (self.folder / "checkpoint.json").exists():
            message = f"{path} is neither a checkpoint nor a run that has one."
            if others := saved_checkpoints(path.parent.parent):
                message += f" There are {', '.join(other.name for other in others.values())}."
            raise ConfigError(message)
        self.facts: dict[str, Any] = {}
        try:
            self.facts |= json.loads((self.folder / "checkpoint.json").read_bytes())
            if self.facts["format"] > CHECKPOINT_FORMAT:
                raise ConfigError(
                    f"{self.folder} has format {self.facts['format']}, and this release reads up to "
                    f"{CHECKPOINT_FORMAT}. Use a newer train_grpo."
                )
            self.checksums: dict[str, str] = dict(json.loads((self.folder / "checksums.json").read_bytes()))
            self.step: int = self.facts["step"]
        except ConfigError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self.damaged(f"its checkpoint.json or checksums.json cannot be read ({excerpt(error)})") from error
        self.check_files(["checkpoint.json"])
        self.stored: dict[int, dict[str, StoredFile]] = {}  # by the rank that wrote them

    def belongs_to(self, run_folder: Path) -> bool:
        return self.folder.parent == (run_folder / "checkpoints").resolve()

    def damaged(self, how: str) -> ConfigError:
        run_folder = self.folder.parents[1]
        others = [path for path in saved_checkpoints(run_folder).values() if path.resolve() != self.folder]
        advice = ""
        # The checkpoint that it came from is named in the config already, and so would lead back here.
        if others and origin_of(others[-1], run_folder) != self.facts.get("resumed_from"):
            advice = f", or set checkpoint.resume_from={others[-1]}"
        return ConfigError(
            f"The checkpoint {self.folder} is damaged: {how}. Nothing was changed. Restore it, or move it away{advice}."
        )

    def check_files(self, names: Iterable[str]) -> None:
        for name in names:
            if not (self.folder / name).is_file():
                raise self.damaged(f"{name} is missing")
            if checksum(self.folder / name) != self.checksums.get(name):
                raise self.damaged(f"{name} is not as it was written")

    def check_model(self, name: str, identity: str, shapes: dict[str, list[int]]) -> None:
        saved = self.facts["shapes"]
        changed = [key for key in saved | shapes if saved.get(key) != shapes.get(key)]
        if changed and all(key.startswith(f"{_TOWER}.") for key in changed):
            raise ConfigError(
                f"model.vision.train: {self.folder} needs it to be {json.dumps(changed[0] in saved)}, as it was in "
                "that run. Nothing was changed."
            )
        if changed or identity != self.facts["model"]:
            how = f"has another shape (first at {changed[0]})" if changed else "has other weights or another vocabulary"
            raise ConfigError(
                f"model.name: {name} {how} than the model that {self.folder} began from, "
                f"{self.settings['model']['name']}. Nothing was changed. To resume, name that model, which also is the "
                "KL reference. To begin anew, choose another output_dir, without checkpoint.resume_from."
            )

    @property
    def settings(self) -> dict[str, Any]:
        return yaml.safe_load((self.folder / "config.yaml").read_bytes())

    def read(self, key: str, span: range) -> Tensor:
        """Part of a flattened tensor, such as exp_avg/lm_head.weight."""
        if not span:
            return torch.zeros(0)
        elements = math.prod(self.facts["shapes"][key.partition("/")[2]])
        size = len(shard_span(elements, 0, self.facts["ranks"]))  # of each rank's shard
        parts = []
        for rank in range(span.start // size, math.ceil(span.stop / size)):
            if rank not in self.stored:
                self.stored[rank] = StoredFile.index(self._files(f"rank_{rank}"))
            rows = slice(max(span.start - rank * size, 0), min(span.stop - rank * size, size))
            parts.append(self.stored[rank][key].get_tensor(key, rows))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _files(self, stem: str) -> list[Path]:
        return [self.folder / name for name in self.checksums if name.startswith(f"{stem}-")]


class _CheckpointWriter:
    """Writes a checkpoint in three stages. The folder appears by one rename, once all of it is on the disk."""

    def __init__(self, folder: Path, policy: Policy) -> None:
        self.folder, self.policy = folder, policy
        self.ranks = policy.ranks
        self.partial = folder.with_name(f"{folder.name}.partial")
        self.checksums: dict[str, str] = {}

    def write(self, config: Config, facts: dict[str, Any], carried: _NamedTensors) -> str | None:
        """Collective, as are `begin` and `finish`. Returns what went wrong on any rank, after which nothing is left.

        `carried` are this rank's own.
        """
        return self.begin(config, facts) or self.finish(((key, part) for key, _, part in self.policy.shards()), carried)

    def begin(self, config: Config, facts: dict[str, Any]) -> str | None:
        return self.attempt(lambda: self.write_shared_files(config, facts), self.ranks.first)

    def finish(self, shards: _NamedTensors, carried: _NamedTensors) -> str | None:
        """It uses only its arguments, and so may run while the policy trains."""
        problem = self.attempt(lambda: self.write_own_files(shards, carried), True)
        return problem or self.attempt(self.commit, self.ranks.first)

    def attempt(self, stage: Callable[[], dict[str, str]], takes_part: bool) -> str | None:
        """Run a stage, and give all ranks the checksums of what it wrote, or its first failure."""
        failure, written = None, {}
        try:
            if takes_part:
                written = stage()
        except Exception as error:  # the tokenizer's and safetensors' I/O errors are no OSError
            failure = f"rank {self.ranks.rank}: {error}"
        for problem, checksums in self.ranks.gather((failure, written)):
            if problem:
                if self.ranks.first:
                    shutil.rmtree(self.partial, ignore_errors=True)
                return problem
            self.checksums |= checksums
        return None

    def write_shared_files(self, config: Config, facts: dict[str, Any]) -> dict[str, str]:
        partial, files = self.partial, self.policy.files
        for debris in self.folder.parent.glob("step_*.partial"):
            shutil.rmtree(debris)
        (partial / "model").mkdir(parents=True)
        save_model_files(files, getattr(torch, facts["dtype"]), partial / "model")
        files._tuning.save_settings(partial)
        (partial / "config.yaml").write_text(dump_config(config), encoding="utf-8")
        header = {"format": CHECKPOINT_FORMAT, "versions": _versions()}
        (partial / "checkpoint.json").write_text(json.dumps(header | facts))
        return self.seal(partial.rglob("*"))

    def write_own_files(self, shards: _NamedTensors, carried: _NamedTensors) -> dict[str, str]:
        def with_progress() -> Iterator[tuple[str, Tensor]]:
            for shard in shards:
                self.ranks.advance()
                yield shard

        homes = write_tensors(with_progress(), self.partial, f"rank_{self.ranks.rank}")
        homes |= write_tensors(carried, self.partial, f"carried-{self.ranks.rank}")
        return self.seal(set(homes.values()))

    def commit(self) -> dict[str, str]:
        partial = self.partial
        unseen = self.checksums.keys() - {str(path.relative_to(partial)) for path in partial.rglob("*")}
        if unseen:
            raise ResourceError(f"the first rank cannot see {min(unseen)}; output_dir must be on shared storage")
        (partial / "checksums.json").write_text(json.dumps(self.checksums, indent=0))
        self.seal([partial / "checksums.json", partial])
        partial.rename(self.folder)
        flush(self.folder.parent)
        return {}

    def seal(self, paths: Iterable[Path]) -> dict[str, str]:
        """Flush files and folders to the disk, and return the files' checksums."""
        checksums = {}
        for path in paths:
            self.ranks.advance()
            flush(path)
            if path.is_file():
                checksums[str(path.relative_to(self.partial))] = checksum(path)
        return checksums


def best_steps(steps: Iterable[int], config: CheckpointConfig, history: Mapping[int, Metrics]) -> list[int]:
    """The top k of the steps that have the metric. Of equals, the earlier one stays."""
    sign = -1 if config.higher_is_better else 1
    ranked = []
    for step in set(steps):
        score = history.get(step, {}).get(config.metric_name)
        if score is not None:
            ranked.append((sign * score, step))
    return [step for _, step in sorted(ranked)[: config.keep_top_k]]


def steps_to_keep(steps: Collection[int], config: CheckpointConfig, history: Mapping[int, Metrics]) -> set[int]:
    periodic = [step for step in steps if config.keep_every and step % config.keep_every == 0]
    return {*sorted(steps)[-config.keep_last :], *periodic, *best_steps(steps, config, history)}


def changed_settings(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from changed_settings(old.get(name), new.get(name), f"{key}.{name}")
    elif old != new:
        yield f"{key[1:]}: {excerpt(old, 100)} -> {excerpt(new, 100)}"


def find_start(config: Config, folder: Path, evaluating: bool = False) -> Checkpoint | None:
    """The checkpoint that a job in `folder` begins from."""
    if not evaluating:
        _check_adapter_is_kept(config.model, folder)
    saved, asked = saved_checkpoints(folder), config.checkpoint.resume_from
    if not asked:
        return Checkpoint(folder) if saved else None
    origin = None
    for path in reversed(saved.values()):  # the latest that can be read says where this run came from
        with suppress(ConfigError):
            origin = Checkpoint(path).facts["resumed_from"]
            break
    wants_that_step = evaluating and (Path(asked) / "checkpoint.json").exists()
    if origin == origin_of(asked, folder) and not wants_that_step:  # or each restart would go back again
        return Checkpoint(folder)
    start = Checkpoint(Path(asked))
    if evaluating or start.belongs_to(folder):
        return start
    if saved:
        Checkpoint(folder)  # raises if the latest is damaged, in which case its origin is unknown
        raise ConfigError(
            f"output_dir: {folder} holds a run that did not begin from {asked}. Choose another folder, or continue "
            "that run with checkpoint.resume_from=null."
        )
    if start.step >= config.grpo.max_num_steps:
        raise ConfigError(f"grpo.max_num_steps: counts all stages, so it must be above the {start.step} of {asked}.")
    return start


# ============================================================ Metrics


def mean_metrics(values: Mapping[str, Iterable[float | None]]) -> Metrics:
    """The mean of each series without its Nones. A series with nothing else is left out."""
    present = {name: [value for value in series if value is not None] for name, series in values.items()}
    return {name: fmean(series) for name, series in present.items() if series}


def sample_metrics(samples: Sequence[Sample]) -> Metrics:
    """Means over episodes, for training and validation alike."""
    series: dict[str, list[float | None]] = defaultdict(list)
    for episode in _by_episode(samples):
        outcome, last = episode[0].outcome, episode[-1]
        length = sum(sample.length for sample in episode)
        series["reward"].append(None if outcome.has_no_rewards else outcome.reward)
        series["completion_length"].append(length)
        series["truncation_rate"].append(last.finish_reason == "length")
        series["unscored_rate"].append(outcome.reward is None)
        for title, score in outcome.rewards.items():
            series[f"rewards/{title}"].append(score)
            series[f"reward_failure_rate/{title}"].append(title in outcome.failures)
        for name, value in outcome.logged_metrics:
            series[f"logged/{name}"].append(value)
        if last.dialogue:
            dialogues = [sample.dialogue for sample in episode if sample.dialogue]
            if last.dialogue.is_agents:
                series["sequences"].append(len(episode))
            series["turns"].append(sum(dialogue.turns for dialogue in dialogues))
            series["observation_length"].append(sum(sample.completion_length for sample in episode) - length)
            series["turn_limit_rate"].append(last.finish_reason == "turns")
            series["environment_error_rate"].append(last.finish_reason == "error")
            for event in DIALOGUE_EVENTS:
                series[event].append(sum(dialogue.events.count(event) for dialogue in dialogues))
    return mean_metrics(series)


def rollout_metrics(samples: Sequence[Sample]) -> Metrics:
    lengths = [sum(sample.length for sample in episode) for episode in _by_episode(samples)]
    metrics = sample_metrics(samples)
    if graded := [sample for sample in samples if not sample.outcome.has_no_rewards]:
        rewards = [outcome.reward for outcome in _outcomes(graded) if outcome.reward is not None]
        is_tied = [not any(outcome.advantage for outcome in _outcomes(group)) for group in by_group(graded)]
        metrics |= {"reward_std": pstdev(rewards or [0.0]), "tied_group_rate": fmean(is_tied)}
    return metrics | {
        "min_completion_length": min(lengths),
        "max_completion_length": max(lengths),
        "completion_tokens": sum(lengths),
        "prompt_tokens": sum(sample._prompt_length for sample in samples),
        "approx_entropy": -sum(sample._logprob_sum for sample in samples) / max(sum(lengths), 1),
    }


def _source_metrics(samples: Sequence[Sample], names: Iterable[str]) -> Metrics:
    """Of each named training source. One without a prompt in this step has only `prompts`."""
    metrics: Metrics = {}
    for name in names:
        own = [sample for sample in samples if sample.prompt.source_name == name]
        figures = {"prompts": len(by_group(own))} | (rollout_metrics(own) if own else {})
        metrics |= {f"sources/{name}/{key}": value for key, value in figures.items()}
    return metrics


def _pass_sizes(samples: int) -> list[int]:
    """The k for which pass@k is reported: the powers of two, and the number of samples."""
    return sorted({samples, *(1 << power for power in range(samples.bit_length()))})


def _pass_at(k: int, passed: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed."""
    k = min(k, samples)
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def validation_metrics(samples: Sequence[Sample], rewards: Iterable[RewardConfig]) -> Metrics:
    groups = [_outcomes(group) for group in by_group(samples)]
    group_size = len(groups[0])
    series: dict[str, list[float]] = defaultdict(list)
    for reward, group in itertools.product(rewards, groups):
        given = [outcome.rewards[reward.title] for outcome in group]
        scores = [score for score in given if score is not None]
        if scores:
            series[f"{reward.title}/avg@{group_size}"].append(fmean(scores))
            passed = sum(score >= reward.pass_threshold for score in scores)
            for k in _pass_sizes(group_size):
                series[f"{reward.title}/pass@{k}"].append(_pass_at(k, passed, len(scores)))
    return sample_metrics(samples) | mean_metrics(series)


def dialogue_record(sample: Sample, dialogue: Dialogue) -> dict[str, Any]:
    record = {
        "dialogue": dialogue.messages,
        "completion_mask": sample.loss_mask[len(sample.prompt.token_ids) :].astype(int).tolist(),
        "events": Counter(dialogue.events),
    }
    if dialogue.turn_rewards:
        record["turn_rewards"] = dialogue.turn_rewards
    if dialogue.error:
        record["environment_error"] = dialogue.error
    return record


def sample_record(sample: Sample) -> dict[str, Any]:
    """A line of a file in samples/."""
    outcome = sample.outcome
    record = {
        "row": sample.prompt.row,
        "group": sample.group,
        "prompt": sample.prompt.content,
        "answer": sample.prompt.columns.get("answer"),
        "completion": sample.completion,
        "completion_ids": sample.completion_ids,
        "rewards": outcome.rewards,
        "reward": outcome.reward,
        "advantage": outcome.advantage,
        "finish_reason": sample.finish_reason,
    }
    if sample.dialogue:
        record |= dialogue_record(sample, sample.dialogue)
    rare = {"part": sample.part, "dropped": outcome.dropped, "failures": outcome.failures}
    rare |= {"extra": outcome.logged_columns, "images": [image.path for image in sample.images]}
    return record | {name: value for name, value in rare.items() if value}


def transcript(sample: Sample) -> str:
    if not sample.dialogue:
        return sample.prompt.text + sample.completion
    lines = [sample.prompt.text]
    for message in sample.dialogue.messages:
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", []))
        lines.append(" ".join([f"[{message['role']}]", message["content"], *calls]))
    return "\n".join(lines).encode(errors="replace").decode()


def _column_or(missing: T, prompt: Prompt, key: str) -> Any | T:
    try:
        return lookup(prompt.columns, key)
    except (KeyError, InvalidRow):
        return missing


def _check_some_row_has(setting_name: str, keys: Iterable[str], sets: Sequence[Sequence[Prompt]]) -> None:
    for key in keys:
        examples = itertools.chain(*map(_one_of_each_shape, sets), *(sets if "." in key else ()))
        if all(_column_or(KeyError, prompt, key) is KeyError for prompt in examples):
            raise ConfigError(f"{setting_name}: no row has {key!r}. The first has {excerpt(list(sets[0][0].columns))}.")


def _optional_fields(sample: Sample, logger: LoggerConfig, source: SourceConfig | None) -> dict[str, Any]:
    """What a sample's record gains by its source, and by the logger's settings."""
    prompt = sample.prompt
    fields: dict[str, Any] = {"source": prompt.source_name} if prompt.source_name else {}
    if source and prompt.source != source.path:  # one of several files, in each of which rows count from 1
        fields["file"] = prompt.source
    if "prompt_text" in logger.sample_fields or (sample.dialogue and sample.dialogue.is_agents):
        fields["prompt_text"] = prompt.text
    if "prompt_ids" in logger.sample_fields:
        fields["prompt_ids"] = prompt.token_ids.tolist()
    if "logprobs" in logger.sample_fields:
        start = len(prompt.token_ids)
        pairs = zip(sample.logprobs[start:].tolist(), sample.loss_mask[start:].tolist(), strict=True)
        fields["logprobs"] = [logprob if is_sampled else None for logprob, is_sampled in pairs]
    if logger.sample_columns:
        fields["columns"] = {key: _column_or(None, prompt, key) for key in logger.sample_columns}
    return fields


# ============================================================ Run

_SHOWN_SAMPLES = 4  # in TensorBoard


def _json_line(record: Mapping[str, Any]) -> bytes:
    text = json.dumps(record, ensure_ascii=False, default=str) + "\n"
    return text.encode(errors="backslashreplace")  # a lone surrogate as its JSON escape


def write_jsonl(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.writelines(map(_json_line, records))


def _write_lines_together(path: Path, lines: Mapping[int, bytes], ranks: Ranks) -> None:
    """Collective. Each rank writes its own `lines`, by their numbers, at their places in one file on shared storage."""
    sizes = dict(ranks._gather_lists((number, len(line)) for number, line in lines.items()))
    starts = [0, *itertools.accumulate(sizes[number] for number in range(len(sizes)))]
    partial = path.with_name(f"{path.name}.partial")
    path.parent.mkdir(exist_ok=True)
    for _, run in itertools.groupby(enumerate(lines), lambda pair: pair[1] - pair[0]):  # of consecutive lines
        first, *_ = numbers = [number for _, number in run]
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            # Without the lock, an NFS client may write back whole pages, over another node's lines.
            fcntl.lockf(file, fcntl.LOCK_EX, starts[numbers[-1] + 1] - starts[first], starts[first])
            file.seek(starts[first])
            file.writelines(lines[number] for number in numbers)
    ranks.fence()
    if ranks.first:
        os.truncate(partial, starts[-1])  # a crash may have left a longer one
        partial.replace(path)


def read_metrics(path: Path) -> dict[int, Metrics]:
    """The lines of a metrics.jsonl by step. One that a crash cut short is left out."""
    if not path.exists():
        return {}
    history = {}
    for line in path.read_bytes().split(b"\n"):
        with suppress(ValueError):
            metrics = json.loads(line)
            history[metrics["step"]] = metrics
    return history


def start_wandb(config: Config, folder: Path) -> WandbRun:
    """A folder keeps its W&B run through resumes. Charts go by `step`, since W&B's own step cannot go back."""
    try:
        import wandb
    except ImportError as error:
        raise ConfigError("logger.wandb_enabled: needs the wandb package. Run: pip install wandb") from error
    _restore_text(config.logger.wandb, wandb.init)
    identity = folder / "wandb_id"
    if not identity.exists():
        replace_text(identity, os.urandom(8).hex())
    defaults = {
        "project": "train_grpo",
        "name": f"{folder.parent.name}/eval" if folder.name == "eval" else folder.name,
        "id": identity.read_text().strip(),
        "resume": "allow",
        "dir": str(folder),
        "config": config.model_dump(mode="json"),
        "settings": {"console": "off"},
    }
    try:
        run = wandb.init(**merge(defaults, config.logger.wandb))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"logger.wandb: {error}") from error
    except wandb.Error as error:
        message = f"logger.wandb: {error}\nWithout an account or a network, set logger.wandb.mode=offline."
        is_refusal = re.search(r"returned error 4(?!08|29)\d\d", str(error))  # only the text has the status
        if type(error) is wandb.errors.CommError and not is_refusal:  # its subclass is for a bad key
            raise _NetworkError(message) from error
        raise ConfigError(message) from error
    run.define_metric("*", step_metric="step")
    return run


def divert_output(log: Path) -> TextIO:
    """Send all that libraries print, from Python or from C, to a file. Returns the console."""
    console = os.fdopen(os.dup(1), "w", buffering=1, errors="backslashreplace")
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    return console


def write_line(text: str, console: TextIO) -> None:
    with suppress(OSError):  # a save must outlive the console: Ctrl-C also ends a `| tee`
        tqdm.write(text, file=console)
        console.flush()


def _append_line(text: str, log: Path | None) -> None:
    if log:
        with suppress(OSError), log.open("a", encoding="utf-8", errors="backslashreplace") as file:  # a full disk
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")


def lock_folder(folder: Path) -> TextIO:
    """The lock lasts as long as the returned file is open, and so never outlives the process."""
    lock = (folder / ".lock").open("a+")
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        holder = excerpt((folder / ".lock").read_text())
        raise ConfigError(f"output_dir: another job ({holder}) is writing to {folder}.") from None
    except OSError as error:
        raise ConfigError(f"output_dir: the file system of {folder} has no POSIX locks ({error}).") from error
    lock.truncate(0)
    print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=lock, flush=True)
    return lock


class Run:
    """The output folder and the console. Only the first rank writes to them through this class."""

    _steps_being_saved: Sequence[int] = ()  # in the background

    # The word on the console, the metric, and its format.
    STEP_LINE = (
        ("reward", "train/reward", ".3f"),
        ("length", "train/completion_length", ".0f"),
        ("turns", "train/turns", ".1f"),
        ("truncated", "train/truncation_rate", ".0%"),
        ("tied", "train/tied_group_rate", ".0%"),
        ("entropy", "train/approx_entropy", ".2f"),
        ("kl", "train/kl", ".4f"),
        ("teacher_kl", "train/teacher_kl", ".4f"),
        ("grad", "train/grad_norm", ".2f"),
        ("prob_error", "train/token_mult_prob_error", ".4f"),
        ("tok/s", "performance/tokens_per_second", ",.0f"),
        ("secs", "time/step", ".1f"),
    )
    _latest_log: Path | None = None  # for the job's last message, which any thread may write

    def __init__(self, config: Config, evaluating: bool = False) -> None:
        """An evaluation gets a folder of its own inside the run's, and so may go on beside the training."""
        self.config, self.evaluating = config, evaluating
        self.started_at = time.monotonic()
        home = Path(config.output_dir).expanduser().absolute()
        self.folder = home / "eval" if evaluating else home
        rank = int(os.environ.get("RANK", "0"))
        self.first = rank == 0
        try:
            (self.folder / "logs").mkdir(parents=True, exist_ok=True)
            self.lock = lock_folder(self.folder) if self.first else None
        except OSError as error:
            raise ConfigError(f"output_dir: cannot write to {self.folder}: {error}") from error
        # These two are known to the first rank only.
        self.start = find_start(config, home, evaluating) if self.first else None
        self.history = read_metrics(self.folder / "metrics.jsonl") if self.first else {}
        if self.first and (self.folder / "final").exists() and not saved_checkpoints(self.folder):
            raise ConfigError(
                f"output_dir: {self.folder} already holds a run, and no checkpoint of it. Choose another folder."
            )
        self.purge_from: int | None = None  # the first step that TensorBoard is to forget
        self._log = Run._latest_log = self.folder / "logs" / "console.log"
        self.console = sys.stdout if config.logger.verbose else divert_output(self.folder / "logs" / f"rank_{rank}.log")
        self.wandb = start_wandb(config, self.folder) if self.first and config.logger.wandb_enabled else None
        self.bar = tqdm(
            total=config.grpo.max_num_steps,
            file=self.console,
            unit="step",
            leave=False,
            dynamic_ncols=True,
            disable=None if self.first else True,  # None: only on a terminal
        )

    @functools.cached_property
    def tensorboard(self) -> SummaryWriter:
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(str(self.folder / "tensorboard"), purge_step=self.purge_from)

    @property
    def is_finished(self) -> bool:
        if not self.start or self.start.step < max(saved_checkpoints(self.folder), default=0):  # a roll-back
            return False
        if max(self.history, default=0) < self.config.grpo.max_num_steps or not (self.folder / "final").exists():
            return False
        return self.start.settings["model"]["name"] == self.config.model.name  # another is checked as for a resume

    def say(self, text: str) -> None:
        if self.first:
            write_line(text, self.console)
            _append_line(text, self._log)

    def rewind(self) -> None:
        """Move aside all that lies beyond the start, so that no step appears twice and nothing is lost."""
        if not self.first or self.evaluating:
            return
        step = self.start.step if self.start and self.start.belongs_to(self.folder) else -1
        later = _written_after(step, self.folder)
        if later or max(self.history, default=-1) > step:
            aside = _move_aside(later, self.folder)
            self.say(f"Moved what came after {f'step {step}' if step >= 0 else 'the start'} to {aside}")
        self.history = {number: metrics for number, metrics in self.history.items() if number <= step}
        if (self.folder / "metrics.jsonl").exists():
            self.rewrite_metrics()
            self.purge_from = step + 1

    def save_settings(self, plan: MemoryPlan) -> None:
        self.say(f"Memory: {plan}")
        if plan.tokens_that_fit is not None and plan.tokens_that_fit < plan.max_length:
            self.say(
                f"Warning: a sample may reach {plan.max_length:,} tokens, but training has room for about "
                f"{plan.tokens_that_fit:,}. Lower generation.max_new_tokens or use more GPUs."
            )
        if self.first:
            replace_text(self.folder / "config.yaml", dump_config(self.config))
            (self.folder / "memory_plan.json").write_text(json.dumps(asdict(plan), indent=2) + "\n")
            with (self.folder / "versions.jsonl").open("a") as file:
                print(json.dumps({"after_step": self.start.step if self.start else 0} | _versions()), file=file)

    # ---- Metrics and samples

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        if not self.first:
            return
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        earlier = self.history.get(step, {})  # without the validation that a stop cut short, or of an earlier --eval
        self.history[step] = cast(Metrics, {"step": step} | earlier | finite)
        if earlier:
            self.rewrite_metrics()
        else:
            with (self.folder / "metrics.jsonl").open("a") as file:
                print(json.dumps(self.history[step]), file=file)
            flush(self.folder / "metrics.jsonl")  # before the step's checkpoint
        for name, value in metrics.items():
            self.tensorboard.add_scalar(name, value, step)
        self.tensorboard.flush()
        if self.wandb:
            self.wandb.log({"step": step} | metrics)
        last = self.config.grpo.max_num_steps
        title = f"step {step:>{len(str(last))}}/{last}"
        if "time/step" in metrics:
            self.bar.update()
            self.say("  ".join([title, *_console_figures(metrics)]))
        for line in _source_lines(self.config, metrics):
            self.say(f"{title}  {line}")
        for line in _validation_lines(self.config, metrics):
            self.say(f"{title}  {line}")
        self.check_metric_name(metrics)

    def rewrite_metrics(self) -> None:
        replace_text(self.folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in self.history.values()))

    def log_samples(self, step: int, samples: Sequence[Sample], validation_set: str | None = None) -> None:
        if self.first and samples:
            write_jsonl(self._samples_file(step, validation_set), map(self._record, samples))
            _show_samples(self.tensorboard, samples[:_SHOWN_SAMPLES], step, validation_set)

    def _samples_file(self, step: int, validation_set: str | None) -> Path:
        prefix = f"val_{validation_set}_" if validation_set else ""
        return self.folder / "samples" / f"{prefix}step_{step}.jsonl"

    def _record(self, sample: Sample) -> dict[str, Any]:
        source = self.config.data._sources.get(sample.prompt.origin)
        return sample_record(sample) | _optional_fields(sample, self.config.logger, source)

    def close(self, exit_code: int = 0) -> None:
        """W&B gets a bounded time, so that a network fault cannot hold up the job's end."""
        if self.wandb:
            with suppress(Exception):
                call_in_thread(functools.partial(self.wandb.finish, exit_code), 20, uses_gpu=False)

    # ---- Which checkpoints to write and to keep

    def wants_checkpoint(self, step: int) -> bool:
        saving = self.config.checkpoint
        is_periodic = any(period and step % period == 0 for period in (saving.save_period, saving.keep_every))
        rivals = [*self._steps_being_saved, *saved_checkpoints(self.folder)]
        is_among_best = step in best_steps([*rivals, step], saving, self.history)
        is_last = bool(saving.save_period) and step == self.config.grpo.max_num_steps
        return is_periodic or is_among_best or is_last

    def check_metric_name(self, metrics: Metrics) -> None:
        """Refuse a misspelt checkpoint.metric_name before that costs the best checkpoint."""
        name = self.config.checkpoint.metric_name
        should_have_it = metrics.get("time/validation" if name.startswith("val") else "train/updates")
        was_logged = any(name in line for line in self.history.values())
        if self.config.checkpoint.keep_top_k and should_have_it and not was_logged:
            raise ConfigError(f"checkpoint.metric_name: there is no metric {name!r}.{did_you_mean(name, metrics)}")

    def warn_of_pruning(self) -> None:
        """A forgotten override must not cost the best checkpoint unannounced."""
        if self.start and not self.evaluating:
            steps = [step for step in saved_checkpoints(self.folder) if step <= self.start.step] + [self.start.step + 1]
            before = CheckpointConfig.model_validate(self.start.settings["checkpoint"])
            old, new = (steps_to_keep(steps, saving, self.history) for saving in (before, self.config.checkpoint))
            for step in sorted(old - new):
                self.say(f"Warning: the earlier checkpoint settings kept step {step}. Under these, it will be removed.")

    def prune_checkpoints(self) -> None:
        if not self.first:
            return
        saved, saving = saved_checkpoints(self.folder), self.config.checkpoint
        for step in saved.keys() - steps_to_keep(saved, saving, self.history):
            if saved[step].resolve() != Path(saving.resume_from or ".").resolve():
                try:
                    shutil.rmtree(saved[step].rename(f"{saved[step]}.partial"), ignore_errors=True)  # never half of one
                except OSError as error:
                    self.say(f"Warning: the checkpoint of step {step} could not be removed ({error}).")


def _is_shared(run: Run, ranks: Ranks) -> bool:
    """Collective. Whether all ranks see the run's folder."""
    return all(ranks.gather((run.folder / ".lock").exists()))


def _log_samples(run: Run, ranks: Ranks, step: int, samples: Sequence[Any], validation_set: str | None = None) -> None:
    """Collective. `Run.log_samples`, with each line written by the rank that holds its sample."""
    if _are_summaries(samples) and not _is_shared(run, ranks):
        samples = _fetch_samples([samples], ranks, with_routes=False)
    if not _are_summaries(samples):
        run.log_samples(step, samples, *as_list(validation_set))
        return
    own = {number: summary for number, summary in enumerate(samples) if summary.holder == ranks.rank}
    lines = {number: _json_line(run._record(summary.whole())) for number, summary in own.items()}
    _write_lines_together(run._samples_file(step, validation_set), lines, ranks)
    if shown := _fetch_samples([samples[:_SHOWN_SAMPLES]], ranks, with_routes=False):
        _show_samples(run.tensorboard, shown, step, validation_set)


def _show_samples(tensorboard: SummaryWriter, samples: Sequence[Sample], step: int, validation_set: str | None) -> None:
    tag = f"val_{validation_set}_samples" if validation_set else "samples"
    shown = [f"[row {one.prompt.row}, reward {one.outcome.reward}]\n{transcript(one)}" for one in samples]
    as_code_block = textwrap.indent("\n\n".join(shown), "    ")  # TensorBoard reads Markdown
    tensorboard.add_text(tag, as_code_block, step)
    _show_images(tensorboard, tag, samples, step)


def _show_images(tensorboard: SummaryWriter, tag: str, samples: Sequence[Sample], step: int) -> None:
    """Up to four of each sample, as thumbnails. One that an earlier sample has is left out."""
    shown = set()
    for number, sample in enumerate(samples, 1):
        for place, image in enumerate(sample.images[:4], 1):
            if image not in shown:
                shown.add(image)
                picture = image.for_the_model()
                picture.thumbnail((384, 384))
                tensorboard.add_image(f"{tag}/{number}/image_{place}", np.array(picture), step, dataformats="HWC")


def _console_figures(metrics: Metrics) -> list[str]:
    return [f"{word} {metrics[key]:{form}}" for word, key, form in Run.STEP_LINE if key in metrics]


def _source_lines(config: Config, metrics: Metrics) -> Iterator[str]:
    for name in config.data._named_train:
        own = {key.replace(f"/sources/{name}/", "/"): metrics[key] for key in metrics if f"/sources/{name}/" in key}
        if own.get("train/prompts"):
            yield "  ".join([f"source {name}", f"prompts {own['train/prompts']:.0f}", *_console_figures(own)])


def _validation_lines(config: Config, metrics: Metrics) -> Iterator[str]:
    for name, source in config.data.validation.items():
        keys = []
        for main_reward in config._for_source(f"validation {name}").rewards[:1]:
            keys += ["reward", f"{main_reward.title}/avg@{source.samples}"]
            if source.samples > 1:
                keys += [f"{main_reward.title}/pass@{k}" for k in _pass_sizes(source.samples)]
        keys.append("teacher_kl")
        scores = [f"{key} {metrics[f'val/{name}/{key}']:.4f}" for key in keys if f"val/{name}/{key}" in metrics]
        if scores:
            yield "  ".join([f"validation {name}", *scores])


def _written_after(step: int, run_folder: Path) -> list[Path]:
    """The latest come first, so that a crash while they are moved leaves a consistent run."""
    later = list(run_folder.glob("final"))
    later += [path for number, path in reversed(saved_checkpoints(run_folder).items()) if number > step]
    for path in (run_folder / "samples").glob("*step_*.jsonl"):
        number = re.search(r"step_(\d+)\.jsonl$", path.name)
        if number and int(number[1]) > step:
            later.append(path)
    return later


def _move_aside(paths: Iterable[Path], run_folder: Path) -> Path:
    """Move them into a new folder in superseded/, with a copy of the run's metrics and config."""
    candidates = (run_folder / "superseded" / str(number) for number in itertools.count(1))
    aside = next(path for path in candidates if not path.exists())
    aside.mkdir(parents=True)
    for record in [*run_folder.glob("metrics.jsonl"), *run_folder.glob("config.yaml")]:
        shutil.copy(record, aside)
    for path in paths:
        target = aside / path.relative_to(run_folder)
        target.parent.mkdir(exist_ok=True)
        path.rename(target)
    return aside


# ============================================================ Watchdog
# An outcome here is how a job ended: its exit code and last message. Ranks agree on the first through the job's store.

ENDING = threading.Lock()  # held by the thread that ends the process
_ERROR_SAVE_LIMIT = 1800.0  # seconds for the save after an error
OUT_OF_MEMORY_ADVICE = {
    "generate": "Lower vllm.kv_cache_gib or vllm.kwargs.max_num_seqs",
    "train": "Lower packing.tokens or generation.max_new_tokens, or set model.activation_checkpointing=true, "
    "vllm.sleep=true or optimizer.offload=true",
    "other": "Lower vllm.kv_cache_gib, raise vllm.tensor_parallel_size, or set optimizer.offload=true or "
    "model.offload=true",
}


def job_store() -> dist.Store:
    """A new connection to the job's key-value store, so that no other thread's wait can block it."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    shared: Any = dist.distributed_c10d._get_default_store()
    return dist.PrefixStore(f"train_grpo/{attempt}", shared.clone())


def explain_failure(error: BaseException, phase: str) -> tuple[int, str]:
    """The exit code, and the last thing to print."""
    if isinstance(error, RunError):
        return error.exit_code, str(error) if isinstance(error, Stopped) else f"Error: {error}"
    if isinstance(error, KeyboardInterrupt):
        return 130, "Interrupted, without saving. The same command resumes from the latest checkpoint."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ResourceError.exit_code, f"Error: The disk is full ({error}). Free some space and repeat the command."
    report = "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        advice = "Use more nodes, offload less, or lower packing.tokens or grpo.num_prompts_per_step"
        return ResourceError.exit_code, f"{report}\nError: Out of host memory in the phase {phase!r}. {advice}."
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):  # vLLM's allocator has no class
        advice = OUT_OF_MEMORY_ADVICE.get(phase, OUT_OF_MEMORY_ADVICE["other"])
        return ResourceError.exit_code, f"{report}\nError: Out of GPU memory in the phase {phase!r}. {advice}."
    return 1, report


def share_outcome(own: dict[str, Any]) -> dict[str, Any]:
    """Offer this rank's outcome, and return the job's first one."""
    store = job_store()
    first = json.loads(store.compare_set("outcome", "", json.dumps(own)))
    store.add("informed", 1)
    deadline = time.monotonic() + 4  # the store may live in this process, so the others get a moment to read it
    with suppress(dist.DistError):
        while store.add("informed", 0) < dist.get_world_size() and time.monotonic() < deadline:
            time.sleep(0.1)
    return first


def report_outcome(outcome: Mapping[str, Any]) -> None:
    """Write it where launch/supervise.py looks, because torchrun turns every exit code into 1."""
    if path := os.environ.get("TRAIN_GRPO_OUTCOME_FILE"):
        draft = Path(f"{path}.{os.getpid()}")
        draft.write_text(json.dumps(outcome))
        draft.replace(path)


def end_with(
    error: BaseException, console: TextIO, phase: str = "start-up", save: Callable[[], None] | None = None
) -> NoReturn:
    """Save, print the job's first error once on each node, and exit. Every other rank's watchdog does the same."""
    has_peers = dist.is_initialized() and dist.get_world_size() > 1
    code, message = explain_failure(error, phase)
    if has_peers and code == 1 and not isinstance(error, RunError):
        time.sleep(2)  # if this is a connection that a dead rank broke, the watchdog has the better report
    if not ENDING.acquire(blocking=not isinstance(error, KeyboardInterrupt)):
        os._exit(code)  # a second Ctrl-C does not wait for another thread's save
    rank = int(os.environ.get("RANK", "0"))
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    is_stop = isinstance(error, Stopped)
    own: dict[str, Any] = {
        "code": code,
        "stopped": is_stop,
        "message": f"[rank {rank}] {message}" if has_peers and not is_stop else message,
        "rank": rank,
        "node": rank - local_rank,
        "saves": not isinstance(error, Stopped | KeyboardInterrupt | _RankLost),
    }
    first = own
    if has_peers:
        try:
            first = call_in_thread(lambda: share_outcome(own), 15, uses_gpu=False)
        except (RuntimeError, TimeoutError):  # without a store, let the others notice that before they miss this rank
            time.sleep(3)
    if save and first["saves"]:
        faulthandler.dump_traceback_later(_ERROR_SAVE_LIMIT, file=console, exit=True)  # in place of the watchdog
        with suppress(Exception, KeyboardInterrupt):  # the first error is the one to report
            save()
    if first["rank"] == rank or (local_rank == 0 and first["node"] != own["node"]):
        with suppress(OSError):
            erase_progress_bar = "\r\033[K" if console.isatty() else ""
            print(erase_progress_bar + first["message"], file=console, flush=True)
    if first["rank"] == rank:
        _append_line(first["message"], Run._latest_log)
    with suppress(OSError):  # the disk may be full
        report_outcome(first)
        if report := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun prints this last of all
            Path(report).write_text(json.dumps({"message": first["message"], "timestamp": int(time.time())}))
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(first["code"])  # a normal exit would wait for collectives and reward threads


def describe_positions(positions: Mapping[int, str]) -> str:
    """A line for each run of ranks that stand at the same place."""
    lines = []
    for position, run in itertools.groupby(positions, positions.__getitem__):
        first, *rest = run
        lines.append(f"  ranks {first}-{rest[-1]}: {position}" if rest else f"  rank {first}: {position}")
    return "\n".join(lines)


class Watch:
    """The watchdog: threads that pass on a request to stop, and end the job on an error, a death or a hang anywhere."""

    START_UP_LIMIT = 7200.0  # seconds; downloading and compiling show no progress
    SILENCE_LIMIT = 300.0  # seconds without a heartbeat, after which a node counts as lost

    def __init__(self, config: Config, ranks: Ranks, console: TextIO) -> None:
        self.ranks, self.console = ranks, console
        self.done = threading.Event()
        timeouts = [own.environment.timeout for own in config._variants().values()]
        timeouts += [reward.timeout for own in config._variants().values() for reward in own.rewards]
        automatic = max(1800, 6 * max(timeouts))
        self.hang_limit: float = chosen(config.guard.hang_timeout, automatic)
        self.store = job_store() if ranks.size > 1 else dist.HashStore()
        self.next_rank = (ranks.rank + 1) % ranks.size
        self.statuses: dict[int, dict[str, Any]] = {}  # the latest heartbeat of each rank that this one follows
        self.heard_at: dict[int, float] = {}
        self.advanced_at = time.monotonic()  # when any of them last made progress
        self.interrupted = False
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            signal.signal(number, self.on_signal)
        jobs = [self.beat, self.await_death] if ranks.size > 1 else [self.beat]
        self.threads = [threading.Thread(target=self.end_on_error, args=[job], daemon=True) for job in jobs]
        for thread in self.threads:
            thread.start()

    def on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            if self.interrupted:
                raise KeyboardInterrupt
            self.interrupted = True
        if not self.ranks.stop_reason:
            self.ranks.stop_reason = "Ctrl-C" if self.interrupted else signal.Signals(number).name

    def end_on_error(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            if not self.done.is_set():
                end_with(error, self.console, self.ranks.phase, self.ranks._save_after_error)

    def status(self) -> dict[str, Any]:
        """This rank's heartbeat, which says where its main thread stands."""
        ranks = self.ranks
        main = sys._current_frames()[threading.main_thread().ident or 0]
        stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(main)]
        ours = [(code, line) for code, line in stack if code.co_filename == __file__]
        places = [f"{code.co_qualname} ({Path(code.co_filename).name}:{line})" for code, line in stack[:1] + ours[:2]]
        step = "" if ranks.step is None else f"step {ranks.step}, "
        return {
            "position": f"{step}{ranks.phase}, in {' < '.join(dict.fromkeys(places))}",
            "progress": [ranks.progress, ranks.phase],
            "starting": ranks.step is None,
            "host": socket.gethostname(),
            "time": time.time(),
        }

    def exchange(self) -> None:
        """Write this rank's heartbeat and read others'. The first two ranks follow all, and any other the next one."""
        ranks, store = self.ranks, self.store
        store.set(f"status/{ranks.rank}", json.dumps(self.status()))
        if ranks.stop_reason:
            store.compare_set("stop", "", ranks.stop_reason)
        elif store.check(["stop"]):
            ranks.stop_reason = store.get("stop").decode()
        if store.check(["outcome"]):
            raise RunError("Another rank ended.")
        followed = range(ranks.size) if ranks.rank < 2 else [self.next_rank]
        for rank in followed:
            if store.check([f"status/{rank}"]):
                old, new = self.statuses.get(rank, {}), json.loads(store.get(f"status/{rank}"))
                self.statuses[rank] = new
                if new["time"] != old.get("time"):
                    self.heard_at[rank] = time.monotonic()
                if new["progress"] != old.get("progress"):
                    self.advanced_at = time.monotonic()

    def beat(self) -> None:
        """The heartbeat thread."""
        has_announced_stop = False
        awake_at = time.monotonic()
        while not self.done.wait(0.5):
            now = time.monotonic()
            if now - awake_at > 30:  # this process was suspended, so the others' silence means nothing
                self.heard_at = dict.fromkeys(self.heard_at, now)
                self.advanced_at = now
            awake_at = now
            # C code that holds the GIL, such as a runaway regular expression, stops this thread but not this timer.
            if not ENDING.locked():
                faulthandler.dump_traceback_later(self.limit + 15, file=self.console, exit=True)
            try:
                call_in_thread(self.exchange, self.SILENCE_LIMIT, uses_gpu=False)
            except (dist.DistError, TimeoutError) as error:
                raise _RankLost("Lost the job's store: rank 0, its launcher or its node has died.") from error
            if reason := self.ranks.stop_reason:
                if self.ranks.step is None:
                    raise Stopped(reason, "Training had not begun.")
                if self.ranks.first and not has_announced_stop:
                    hint = " Press it again to quit without saving." if reason == "Ctrl-C" else ""
                    write_line(f"Got {reason}: saving and stopping.{hint}", self.console)
                has_announced_stop = True
            if self.ranks.rank < 2:
                self.judge()

    @property
    def limit(self) -> float:
        """The seconds without progress that count as a hang."""
        is_starting = self.ranks.step is None or any(status["starting"] for status in self.statuses.values())
        return max(self.hang_limit, self.START_UP_LIMIT) if is_starting else self.hang_limit

    def judge(self) -> None:
        """Raise if a rank has gone silent, or if none makes progress."""
        now, limit = time.monotonic(), self.limit
        silences = {rank: now - heard for rank, heard in self.heard_at.items()}
        quietest = max(silences, key=silences.__getitem__)
        kind: type[RunError]
        if silences[quietest] > self.SILENCE_LIMIT:
            kind, cause = _RankLost, f"Rank {quietest} is frozen, or its node is lost."
        elif now - self.advanced_at > limit:
            kind, cause = RunError, f"The job hangs: no rank has advanced for {limit:g} s (guard.hang_timeout)."
        else:
            return
        positions = {}
        for rank, status in sorted(self.statuses.items()):
            positions[rank] = status["position"]
            if silences[rank] > 5:
                positions[rank] += f"; {status['host']} has been silent for {silences[rank]:.0f} s"
        raise kind(f"{cause} The ranks stood at:\n{describe_positions(positions)}")

    def await_death(self) -> None:
        """Block on a receive from the next rank. It completes at shutdown, and raises at once if that process dies."""
        try:
            dist.recv(torch.zeros(1), self.next_rank, self.ranks.watch_group)
        except RuntimeError as error:
            last = self.statuses.get(self.next_rank, {"host": "its node", "position": "start-up"})
            raise _RankLost(
                f"Rank {self.next_rank} on {last['host']} died without a message, at {last['position']}. It crashed or "
                f"was killed, as happens when host memory runs out. See logs/rank_{self.next_rank}.log and dmesg."
            ) from error

    def close(self) -> None:
        """Collective."""
        self.ranks.fence()  # the first rank may still be writing
        self.done.set()
        self.threads[0].join()
        faulthandler.cancel_dump_traceback_later()
        self.ranks.fence()
        if self.ranks.size > 1:
            dist.send(torch.zeros(1), (self.ranks.rank - 1) % self.ranks.size, self.ranks.watch_group)
            self.threads[1].join()


# ============================================================ Set-up


_Once = Callable[[Callable[[], Any]], Any]  # calls a function on behalf of all ranks


def check_architecture(config: Config, layout: Layout, model_config: PreTrainedConfig | ModelFamily) -> None:
    family = ModelFamily.of(model_config)
    layout.check(family)
    if config.vllm.quantization and family.latent_rank:
        raise ConfigError("vllm.quantization: the sync check cannot follow latent attention's weights through FP8.")
    _check_routing_replay(config.model, family)
    if family.engine_loads_in_place and (config.vllm.quantization or config.vllm.moe_backend != "triton"):
        raise ConfigError(
            f"vllm.quantization and vllm.moe_backend: leave both at their defaults for {family.model_type}. vLLM loads "
            "its weights in place, and so cannot convert them for other kernels."
        )
    if config.model.dtype == "float16" and (reason := _refusals("refused_in_float16.yaml").get(family.model_type)):
        raise ConfigError(f"model.dtype: {family.model_type} cannot run in float16, since {reason} Use bfloat16.")
    if family.refusal and (reason := family.refusal(config, layout.ranks)):
        raise ConfigError(f"model.name: {config.model.name} cannot be trained: {reason}")


def _open_model(config: Config, layout: Layout, say: Callable[[str], None]) -> ModelFiles:
    """The model's config and tokenizer, once they are known to suit the settings."""
    for warning in _version_warnings():
        say(f"Warning: {warning}")
    files = ModelFiles(config.model)
    check_architecture(config, layout, files._family)
    _check_vllm_version(config)
    if (
        config.data.use_chat_template
        and not files.uses_template(config.data)
        and (files.folder / "tekken.json").exists()
    ):
        say(
            "Warning: prompts are plain text, since Mistral's own format is not read and the model has no chat "
            "template. If it is an instruct model, name a template's file in data.chat_template_kwargs.chat_template."
        )
    return files


def _look_for_images(config: Config, files: ModelFiles, sources: Mapping[int, SourceConfig], once: _Once) -> None:
    """Settle model.vision.enabled=auto. `sources` are by their seeds."""
    is_open = config.model.vision.enabled == "auto" and _may_see_images(files) and not files._vision
    if is_open and once(lambda: any(_has_images(source, config.data, seed) for seed, source in sources.items())):
        _open_vision(files, config.model.vision)
    files._expects_no_images = is_open and not files._vision


def _unseen_images(prompts: Sequence[Prompt], config: Config, files: ModelFiles) -> str | None:
    """A warning if the rows have images that the model is not shown."""
    is_wanted = config.model.vision.enabled and config.data.image_key
    if not is_wanted or any(prompt.images for prompt in prompts) or not _vision_folder():
        return None
    if not files._family.is_multimodal:
        cells = {}
        with suppress(InvalidRow):  # two columns whose names differ only in case, which a text model does not read
            cells = _image_cells(prompts[0].columns, config.data)
        names = cells and _vision_module("chats").image_columns(cells, Path())
        return f"{files.name} has no vision tower, so it does not see the column {names[0]!r}." if names else None
    columns = {name: cell for name, cell in prompts[0].columns.items() if name != "answer"}
    names = _vision_module("chats").other_image_columns(columns)
    return f"the model is not shown the column {names[0]!r}. If it should be, set data.image_key." if names else None


def _check_cpu_kernels(family: ModelFamily) -> None:
    if family.needs_gpu:
        raise ConfigError(f"model.name: {family.model_type} needs a GPU, since vLLM's CPU back end lacks its kernels.")


def _check_machine(config: Config, family: ModelFamily, ranks: Ranks) -> None:
    check_vllm_build(ranks.gpu)
    if not ranks.gpu:
        _check_cpu_kernels(family)
        _check_vllm_version(config, on_cpu=True)
    if config.vllm.quantization:
        check_fp8_support(ranks.gpu)


class _Task(NamedTuple):
    """How the prompts of a source are shown to the model, answered and scored."""

    files: ModelFiles  # whose prompts list this source's tools
    dialogues: Dialogues | None
    scorer: Scorer

    @property
    def environment_gives_reward(self) -> bool:
        return self.environment._gives_reward

    @property
    def environment(self) -> EnvironmentConfig:
        return self.dialogues.config if self.dialogues else EnvironmentConfig()

    @property
    def reward_columns(self) -> set[str]:
        return {name for reward in self.scorer.rewards for name in reward.named}

    def check_columns(self, prompts: Sequence[Prompt]) -> None:
        for reward in self.scorer.rewards:
            reward.check_columns(prompts, bool(self.dialogues))
        if isinstance(self.dialogues, _Agents):
            self.dialogues.check_columns(prompts)


def _open_dialogues(config: Config, files: ModelFiles, say: Callable[[str], None], title: str = "") -> Dialogues | None:
    if config.environment.agent:
        return _Agents(config, files)
    dialogues = Dialogues(config, files) if config.environment.is_used else None
    if dialogues and dialogues.calls:
        heading = f"Tools, {title}" if title else "Tools"
        tools = list(dialogues.tools)
        if config.environment.tool_schemas:
            tools.append("those of environment.tool_schemas")
        say(f"{heading}: {', '.join(tools)}, read with vLLM's parser {dialogues.calls.name}")
    return dialogues


class Inputs(abc.ABC):  # noqa: B024 (for Inputs.register, in the last section)
    """The model's files, the prompts and the rewards: all that can be wrong before any weight is loaded."""

    def __init__(
        self,
        config: Config,
        layout: Layout,
        say: Callable[[str], None],
        once: _Once,
        trains: bool = True,
        image_folder: Path | bool = True,
        cache_folder: Path | None = None,
    ) -> None:
        """`image_folder` is for images that are no files yet. True keeps them in memory, and False drops them.

        `cache_folder` is for the prompts of large training sources. All ranks must see it.
        """
        self.config, self.layout, self.say = config, layout, say
        for warning in idle_settings(config):
            say(f"Warning: {warning}.")
        self.scorer = Scorer(config.rewards)
        if trains:
            _check_own_objective(config)
        self.files = _open_model(config, layout, say)
        training = config.data._required_train() if trains else {}
        used = {
            t: source for t, source in config.data._sources.items() if trains or t not in config.data._train_sources
        }
        _look_for_images(config, self.files, {self._seed_of(title): used[title] for title in used}, once)
        if self.files._vision:
            self.files._vision.store.folder = image_folder
            check_architecture(config, layout, self.files._family)
        self.dialogues = _open_dialogues(config, self.files, say)
        self._own_tasks: dict[str, _Task] = {}  # by title, of the sources with rewards or an environment of their own
        for title, source in used.items():
            self._prepare_source(title, source)

        def load(title: str, source: SourceConfig, sampling: Sampling) -> Any:
            return _with_origin(once(lambda: self.load_source(title, source, sampling)), title)

        self.sampling = Sampling.of(config.generation)
        self._cache_folder = cache_folder
        self._training_sets: dict[str, Sequence[Prompt]] = {t: load(t, s, self.sampling) for t, s in training.items()}
        self._cache_folder = None  # the rest stays in memory
        if cache_folder:
            once(lambda: _remove_unused_caches(cache_folder, self._training_sets.values()))
        self._endless = {title: self._endless_prompts(title, s) for title, s in training.items() if s._is_endless}
        self.validation_sets: dict[str, tuple[list[Prompt], Sampling]] = {}
        for name, held_out in config.data.validation.items():
            sampling = self._validation_sampling(held_out)
            self.validation_sets[name] = load(f"validation {name}", held_out, sampling), sampling

        self.max_length = max(
            map(self._longest_sequence, [*training, *(f"validation {n}" for n in self.validation_sets)])
        )
        trained = list(self._training_sets.values())
        validated = [prompts for prompts, _ in self.validation_sets.values()]
        _check_some_row_has("logger.sample_columns", config.logger.sample_columns, trained + validated)
        if trained and config.model.vision.enabled and config.data.image_key != "auto":
            _check_some_row_has("data.image_key", as_list(config.data.image_key), trained)
        if training and self.validation_sets:
            once(lambda: _warn_of_overlap(self))

    @functools.cached_property
    def prompts(self) -> list[Prompt]:
        """All training prompts. The loop does not ask for them, since this brings a large source into memory."""
        sets = {title: own if isinstance(own, list) else list(own) for title, own in self._training_sets.items()}
        self._training_sets.update(sets)
        return sets.get("train") or list(itertools.chain(*sets.values()))

    def _cache_of(self, title: str) -> _CachePlace | None:
        if not self._cache_folder:
            return None
        folder = self._cache_folder / title.replace(" ", "_")
        return _CachePlace(folder, lambda: self.say(f"Data, {title}: reading in parallel, into {folder}"))

    def _prepare_source(self, title: str, source: SourceConfig) -> None:
        """On every rank, since a row may hold objects of the classes in the user's files."""
        if source.map:
            load_function(source.map)
        if _names_a_function(source.path):
            _restore_text(source.kwargs, load_function(str(source.path)))
        own, task = self.config._for_source(title), self._task()
        if own.rewards is not self.config.rewards:
            task = task._replace(scorer=Scorer(own.rewards))
        if source.environment:
            files = copy.copy(self.files)
            files.tool_schemas = []
            task = task._replace(files=files, dialogues=_open_dialogues(own, files, self.say, title))
        if own is not self.config:
            self._own_tasks[title] = task

    def _task(self, title: str = "") -> _Task:
        return self._own_tasks.get(title) or _Task(self.files, self.dialogues, self.scorer)

    @property
    def _tasks(self) -> list[_Task]:
        return [self._task(), *self._own_tasks.values()]

    def _longest_sequence(self, title: str) -> int:
        """Of the source with this title, in tokens."""
        if isinstance(agents := self._task(title).dialogues, _Agents):
            return agents.context
        if title in self._training_sets:
            prompts, sampling = self._training_sets[title], self.sampling
        else:
            prompts, sampling = self.validation_sets[title.removeprefix("validation ")]
        longest = self._endless[title].longest if title in self._endless else _longest_prompt(prompts)
        return longest + self._task(title).environment._opening_tokens + sampling.max_new_tokens

    @property
    def _reward_models(self) -> list[Any]:
        rewards = (reward for task in self._tasks for reward in task.scorer.rewards)
        return list(dict.fromkeys(reward._model for reward in rewards if reward._model))

    def _start_helpers(self, ranks: Ranks) -> None:
        """Load the reward models and start the agents' processes, on each engine's first rank."""
        for task in self._tasks:
            task.scorer._connect(ranks, self.say)
        if ranks.rank % self.layout.engine_ranks == 0:
            for dialogues in dict.fromkeys(task.dialogues for task in self._tasks):
                if isinstance(dialogues, _Agents):
                    dialogues.start_processes(self.layout)
            for model in self._reward_models:
                with _blaming_reward_model(model.name):
                    model.load(ranks.device)

    def _seed_of(self, title: str) -> int:
        """For a source that is a function. A validation set is the same in every run."""
        return stable_hash(title, self.config.seed if title in self.config.data._train_sources else 0)

    def _endless_prompts(self, title: str, source: SourceConfig) -> _EndlessPrompts:
        task, data = self._task(title), self.config.data
        longest_seen = _longest_prompt(self._training_sets[title])
        room = task.files.context - self.sampling.max_new_tokens - task.environment._opening_tokens
        longest = min(data.max_prompt_tokens or 2 * longest_seen, room)
        self.say(
            f"Data, {title}: more are made as they are needed, of up to {longest:,} tokens (data.max_prompt_tokens)"
        )
        checks = task.scorer.check_answer, task.reward_columns, task.environment
        endless = _EndlessPrompts(source, data, task.files, longest, self._seed_of(title), *checks)
        endless.check_repeatable()
        return endless

    def _training_prompt(self, title: str, position: int) -> Prompt:
        """The prompt that a source gives after `position` others, through all its epochs."""
        if title in self._endless:
            prompt = replace(self._endless[title].make(position), origin=title)
            self._task(title).check_columns([prompt])
            return prompt
        seed = self.config.seed if title == "train" else stable_hash(self.config.seed, title)
        return draw_prompt(self._training_sets[title], position, seed, self.config.data.shuffle)

    def _training_weights(self) -> dict[str, float]:
        """By title."""
        sources = self.config.data._train_sources
        if len(self._training_sets) == 1:
            return dict.fromkeys(sources, 1)
        given = {title: sources[title].weight for title in self._training_sets}
        return {title: len(self._training_sets[title]) if weight is None else weight for title, weight in given.items()}

    def _validation_sampling(self, source: ValidationConfig) -> Sampling:
        training = self.sampling
        temperature = training.temperature if source.temperature is None else source.temperature
        length = source.max_new_tokens or training.max_new_tokens
        return Sampling(temperature, length, source.top_p, source.top_k, training.stop_strings)

    def load_source(self, title: str, source: SourceConfig, sampling: Sampling) -> list[Prompt]:
        task = self._task(title)
        prompts, summary = load_prompts(
            source,
            self.config.data,
            task.files,
            sampling.max_new_tokens,
            task.scorer.check_answer,
            whole_rows=task.environment_gives_reward,
            reward_columns=task.reward_columns,
            seed=self._seed_of(title),
            environment=task.environment,
            cache=self._cache_of(title),
        )
        examples = _one_of_each_shape(prompts)
        task.check_columns(examples)
        if (source.map or _names_a_function(source.path)) and self.layout.ranks > 1:
            _check_picklable(examples)
        self.say(f"Data, {title}: {summary}")
        if warning := _unseen_images(examples, self.config, self.files):
            self.say(f"Warning: {warning}")
        return prompts


def _warn_of_overlap(inputs: Inputs) -> None:
    def questions(title: str, prompts: Sequence[Prompt]) -> np.ndarray:
        return _question_hashes(
            prompts, inputs.config.data._sources[title], inputs._task(title).environment_gives_reward
        )

    trained = np.concatenate(list(itertools.starmap(questions, inputs._training_sets.items())))
    for name, (prompts, _) in inputs.validation_sets.items():
        shared = list(itertools.compress(prompts, np.isin(questions(f"validation {name}", prompts), trained)))
        if shared:
            inputs.say(
                f"Warning: validation {name} overlaps the training data: {len(shared):,} of its "
                f"{len(prompts):,} prompts are also trained on, such as {shared[0].place}."
            )


def _check_node_shards(config: Config, ranks: int) -> None:
    size = config._zero_settings.get("zero_hpz_partition_size", 1)
    if ranks > 1 and not (type(size) is int and size > 0 and ranks % size == 0):
        raise ConfigError(f"deepspeed.zero_optimization.zero_hpz_partition_size: must divide the {ranks} ranks.")


def _node_ranks(ranks: Ranks) -> int:
    """Collective. The ranks on each node, or 1 if the nodes differ."""
    counts = set(ranks.gather(_ranks_on_this_node()))
    return counts.pop() if len(counts) == 1 else 1


class _ModelSetup:
    """From a model's files to its outline and memory budget, which need no weights, and on to the loaded models."""

    def __init__(self, config: Config, files: ModelFiles, layout: Layout, gpu: bool, trains: bool = True) -> None:
        self.config, self.files, self.trains = config, files, trains
        self.outline = build_outline(config.model, files, gpu)
        _check_vllm_knows(files, self.outline, config.vllm.kwargs)
        self.dtype: torch.dtype = self.outline.dtype
        self.shapes = saved_shapes(self.outline)
        shape = ModelShape.of(self.outline, self.dtype)
        sizes = _context_parallel_sizes(config.model, self.outline, layout.ranks)
        self.budget = MemoryBudget(config, shape, layout, trains, context_parallel_sizes=sizes)
        if trains:
            _check_node_shards(config, layout.ranks)
        if files._vision:
            needed = _vision_module("encoder").needed_bytes(files._vision, self.dtype)
            self.budget = replace(self.budget, vision_bytes=needed)
        self.teacher: _Teacher | None = None

    @classmethod
    def of(cls, inputs: Inputs, gpu: bool, trains: bool = True, node_ranks: int = 1) -> _ModelSetup:
        """With the teacher and the reward models."""
        setup = cls(inputs.config, inputs.files, inputs.layout, gpu, trains)
        if inputs.config.distillation.teacher:
            setup.teacher = _Teacher(inputs.config, inputs.files, inputs.max_length, gpu)
        reward_bytes = sum(model.gpu_bytes for model in inputs._reward_models)
        teacher_shape = setup.teacher.shape if setup.teacher else None
        setup.budget = replace(setup.budget, teacher=teacher_shape, reward_model_bytes=reward_bytes)
        setup.budget = replace(setup.budget, node_ranks=node_ranks)
        return setup

    def describe(self) -> list[str]:
        lines = self.files._tuning.describe(self.outline)
        if vision := self.files._vision:
            tower = "trained" if vision.settings.train else "frozen"
            lines.append(f"Images: of up to {vision.settings.max_pixels:,} pixels, with a {tower} vision tower")
        if self.teacher:
            lines.append(f"Teacher: {self.teacher.files.name}, {self.teacher.shape.parameters / 1e9:.2f}B parameters")
        return lines

    def check_adapter(self, start: Checkpoint) -> None:
        _check_same_lora(start, lora_scales(self.outline), self.shapes)

    def check_ties(self) -> None:
        _check_ties(self.outline, self.files)

    def load_policy(self, plan: MemoryPlan, ranks: Ranks, start: Checkpoint | None = None) -> Policy:
        policy = Policy(self.config, self.files, self.outline, plan, ranks, frozen=not self.trains, load=not start)
        if start:
            policy.restore(start.read, start.facts["updates"])
            policy._loss_scale.restore(start.facts)
        return policy

    def load_reference(self, policy: Policy) -> LogprobSource | None:
        if not (self.trains and self.config.loss._needs_reference):
            return None
        if within := self.files._tuning.reference_within(policy):
            return within
        return Policy(reference_config(self.config), self.files, self.outline, policy.plan, policy.ranks, frozen=True)


def _check_start(run: Run, ranks: Ranks, setup: _ModelSetup, identity: str) -> Checkpoint | None:
    """Collective. The checkpoint to begin from, once it is known to be whole and of the model with this identity."""
    if not _is_shared(run, ranks):
        run.say("Warning: some nodes do not share output_dir with the first, so no checkpoint can be saved.")
    start = ranks.from_first(lambda: run.start)
    if not start:
        if run.evaluating:
            run.say(f"There is no checkpoint in {run.folder.parent}, so this is {setup.files._tuning.starting_point}.")
        ranks.from_first(setup.check_ties)  # not at a resume: a run that began tied goes on so
        return None
    run.say(f"{'Reading' if run.evaluating else 'Resuming from'} {start.folder}")
    start.check_files(sorted(start.checksums)[ranks.rank :: ranks.size])
    ranks.fence()
    setup.check_adapter(start)
    start.check_model(setup.config.model.name, identity, setup.shapes)
    for change in _changes_since(start, setup.config, ranks.size):
        if not (run.evaluating and change.startswith(("data.train", "checkpoint.", "output_dir"))):
            run.say(f"  changed {change}")
    run.warn_of_pruning()
    return start


def _changes_since(start: Checkpoint, config: Config, ranks: int) -> Iterator[str]:
    # A setting that the checkpoint's release did not have was at its default.
    defaults = load_config(None, ["model.name=?", "data.train=?"]).model_dump(mode="json")
    version = start.facts.get("versions", {}).get("train_grpo", "0.1.0")
    old = merge(defaults, start.settings) | {"ranks": start.facts["ranks"], "version": version}
    new = config.model_dump(mode="json") | {"ranks": ranks, "version": __version__}
    return changed_settings(old, new)


def dry_run(
    config: Config, ranks: int | None, gpu_gib: float | None, gpus_per_node: int | None = None, **speeds: float | None
) -> None:
    """Print what a run would do on GPUs. It leaves no file, and needs neither GPUs nor the weights.

    `speeds` are gpu_bandwidth, node_bandwidth and tflops, as on the command line.
    """
    _set_default_environment(VLLM_LOGGING_LEVEL="ERROR")
    cards = torch.cuda.device_count()
    smallest = Layout.of(config.vllm, 0)
    ranks = ranks or int(os.environ.get("WORLD_SIZE", cards)) or smallest.engine_ranks * smallest.data
    gpu_gib = gpu_gib or (torch.cuda.get_device_properties(0).total_memory / GIB if cards else 80)
    if gpus_per_node and ranks > gpus_per_node and ranks % gpus_per_node:
        raise ConfigError(f"--gpus-per-node: {gpus_per_node} does not divide the {ranks} ranks.")
    node_ranks = gpus_per_node or (cards if cards > 1 else 8)
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(config, Layout.of(config.vllm, ranks), print, lambda make: make(), True, False, Path(scratch))
        setup = _ModelSetup.of(inputs, True, True, ranks if ranks <= node_ranks else math.gcd(ranks, node_ranks))
        prompt_tokens = max(
            max(map(inputs._longest_sequence, inputs._training_sets)) - inputs.sampling.max_new_tokens, 1
        )
        _print_first_prompts(inputs)
    try:
        if start := find_start(config, Path(config.output_dir).expanduser().absolute()):
            print(f"Start: {start.folder}")
            setup.check_adapter(start)
        elif any(Path(config.model.name).glob("model*.safetensors")):
            setup.check_ties()
    except ConfigError as error:  # an earlier stage may not have run yet
        print(f"Warning: the run could not start now. {error}")
    print(f"Model: {config.model.name}, {setup.budget.shape.parameters / 1e9:.2f}B parameters in {setup.dtype}")
    for line in setup.describe():
        print(line)
    print(f"Layout: {inputs.layout}, on cards of {gpu_gib:.3g} GiB")
    free_bytes = int(max(gpu_gib - 1, 0.1) * GIB)  # the driver and the CUDA context take the rest
    longest = setup.budget.longest_context(free_bytes)
    print(
        f"Longest context that fits: {longest:,} tokens. The model's own is {inputs.files.context:,}, "
        f"and this run needs {inputs.max_length:,}."
    )
    plan = setup.budget.plan(free_bytes, inputs.max_length)
    _print_memory(setup.budget, plan)
    if ranks > 1 and (traffic := _shipped_tool("traffic.py")):
        print(*traffic.report(setup, plan, prompt_tokens, **{key: v for key, v in speeds.items() if v}), sep="\n")
    if longest < inputs.max_length:
        raise ConfigError("The longest samples may not fit. Lower generation.max_new_tokens, or use more GPUs.")


def _print_first_prompts(inputs: Inputs) -> None:
    for title, prompts in inputs._training_sets.items():
        for position in range(min(2, len(prompts))):
            prompt = inputs._training_prompt(title, position)
            place = f"{prompt.source_name} row {prompt.row}".lstrip()
            dialogues = inputs._task(title).dialogues
            if isinstance(dialogues, _Agents):
                print(f"Prompt {position + 1} ({place}): the agent gets {excerpt(dialogues.arguments(prompt), 2000)}")
                continue
            print(f"Prompt {position + 1} ({place}, {len(prompt.token_ids):,} tokens): {excerpt(prompt.text, 2000)}")


def _print_memory(budget: MemoryBudget, plan: MemoryPlan) -> None:
    print(f"Memory: {plan}")
    if budget.layout.ranks > 1:
        print(plan._describe_traffic())
    print("GiB on each rank:")

    def print_sum(title: str, parts: Mapping[str, float]) -> None:
        terms = " + ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size)
        print(f"  {title:<9}{sum(parts.values()) / GIB:6.1f} = {terms}")

    phases = budget.expected(plan)
    for phase, parts in phases.items():
        print_sum(phase, parts)
    print(f"  {'peak':<9}{max(sum(parts.values()) for parts in phases.values()) / GIB:6.1f}")
    _, offloaded = budget.state_bytes(plan)
    print_sum("host", {"runtime": HOST_WORKING_BYTES, "offloaded": offloaded, "samples": budget._sample_bytes(plan)})
    print(
        f"A checkpoint takes {12 * budget.shape.trained_parameters / GIB:,.1f} GiB. To write it in the background, a "
        f"rank needs {budget._staging_bytes() / GIB:.1f} GiB more of host memory."
    )


# ============================================================ Progress


class _Progress:
    """How far the run has come. A save after an error reads this from another thread, in the middle of a step."""

    def __init__(self, start: Checkpoint | None) -> None:
        self.steps_done = start.step if start else 0
        self.steps_saved = self.steps_done
        self.first_step = self.steps_done + 1  # of this launch
        self.collected_step = self.steps_done  # the latest that has its samples
        self.changed_step = self.steps_done  # the latest that has changed what a checkpoint holds
        self.lock = threading.RLock()  # held while that is changed or written

    @contextmanager
    def changing_state(self) -> Iterator[None]:
        """After this block, the step under way can no longer be abandoned."""
        with self.lock:
            yield
            self.changed_step = self.collected_step


class _Monitor:
    """Measures the time and the memory of each phase, and tells the watchdog and the progress bar which one runs."""

    def __init__(self, run: Run, ranks: Ranks) -> None:
        self.run, self.ranks = run, ranks
        self.times: Metrics = defaultdict(float)  # seconds, by phase
        self.memory: Metrics = {}  # bytes on the GPU at the end of each phase

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        self.run.bar.set_postfix_str(phase)
        outer_phase = self.ranks.phase
        self.ranks.phase = phase
        start = time.perf_counter()
        yield
        self.memory[phase] = self.ranks.measure_memory()  # which waits for the GPU
        self.times[phase] += time.perf_counter() - start
        self.ranks.phase = outer_phase  # not after an error, whose report names the phase

    def step_metrics(self, completion_tokens: float, is_first_step: bool) -> Metrics:
        """Collective."""
        metrics = {f"time/{phase}": seconds for phase, seconds in self.times.items()}
        metrics["performance/tokens_per_second"] = completion_tokens / self.times["step"]
        if is_first_step:
            metrics["time/to_first_step"] = time.time() - psutil.Process().create_time()
        return metrics | self.memory_metrics()

    def memory_metrics(self) -> Metrics:
        """Collective. Each figure is that of the fullest rank."""
        used = {"host": psutil.Process().memory_info().rss}
        if self.ranks.gpu:
            used |= {phase: int(self.memory[phase]) for phase in ("generate", "train")}
            used |= {"peak": self.ranks.peak_bytes, "tensors": torch.cuda.memory_allocated()}
            self.ranks.peak_bytes = 0
        fullest = self.ranks.maximum(list(used.values()))
        return {f"memory/{name}_gib": size / GIB for name, size in zip(used, fullest, strict=True)}


# ============================================================ Collector

PROBE_SAMPLES = 8  # of each engine, in the guard's own forward pass


def few_to_probe(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Up to PROBE_SAMPLES of them, evenly spaced."""
    spacing = max(math.ceil(len(samples) / PROBE_SAMPLES), 1)
    return samples[::spacing]


def _few_of_each_engine(samples: Sequence[Sample], leaving_out: Collection[int] = ()) -> list[Sample]:
    few: list[Sample] = []
    samples = [sample for sample in samples if sample.length]  # an episode can fail before its first turn
    for engine in sorted({sample.engine for sample in samples}.difference(leaving_out)):
        few += few_to_probe([sample for sample in samples if sample.engine == engine])
    return few


class _PromptStream:
    """The training prompts in the order in which a run takes them. A draw is a place in that order, from 0."""

    def __init__(self, inputs: Inputs, start: Checkpoint | None) -> None:
        self.config, self.inputs = inputs.config, inputs
        self.per_step = inputs.config.grpo.num_prompts_per_step
        self.first_draw: int = start.facts["draws"] if start else 0  # of this launch
        self.offset = 0  # the draws so far beyond `per_step` for each step, which dynamic sampling has used
        self.seek(start.step if start else 0, self.first_draw)
        self.mix = _Mix(inputs._training_weights(), self.per_step)
        if start:
            self.go_on_from(start)

    def go_on_from(self, start: Checkpoint) -> None:
        """If the sources, their weights or the size of a step have changed, each source goes on where it stood."""
        earlier = _Mix(**start.facts.get("mix", {"weights": {"train": 1}, "block": self.per_step}))
        if (earlier.weights, earlier.block) == (self.mix.weights, self.mix.block):
            self.mix = earlier
        else:
            _, taken = earlier.position(self.first_draw, start.settings["seed"])
            self.mix = _Mix(self.mix.weights, self.per_step, self.first_draw, taken)

    def checkpoint_facts(self) -> dict[str, Any]:
        has_only_been_one_source = {*self.mix.weights, *self.mix.taken} == {"train"}
        return {} if has_only_been_one_source else {"mix": self.mix.facts()}

    @property
    def prompts(self) -> list[Prompt]:
        return self.inputs.prompts

    @prompts.setter
    def prompts(self, prompts: list[Prompt]) -> None:
        self.inputs.prompts = self.inputs._training_sets["train"] = prompts

    def prompt(self, draw: int) -> Prompt:
        title, taken = self.mix.position(draw, self.config.seed)
        return self.inputs._training_prompt(title, taken[title])

    def draws(self, step: int) -> range:
        """The places of a step's prompts. Dynamic sampling may take more, after which these are its last ones."""
        stop = self.offset + step * self.per_step
        return range(stop - self.per_step, stop)

    def seek(self, step: int, next_draw: int) -> None:
        """Let the step after this one begin with `next_draw`."""
        self.offset = next_draw - step * self.per_step

    def epochs(self, steps_done: int) -> float:
        return self.epoch_metrics(self.draws(steps_done).stop).get("epoch", 0)

    def epoch_metrics(self, draws: int) -> Metrics:
        """The passes that so many draws make over all data, and over each named source. An endless one has none."""
        inputs = self.inputs
        size = sum(map(len, inputs._training_sets.values()))
        metrics = {"epoch": draws / size} if size and not inputs._endless else {}
        for title, prompts in inputs._training_sets.items():
            if title != "train" and title not in inputs._endless:
                _, taken = self.mix.position(draws, self.config.seed)
                metrics[f"sources/{prompts[0].source_name}/epoch"] = taken[title] / len(prompts)
        return metrics


@dataclass
class _Evidence:
    """The tokens on which the guard compares trainer and engine in one step."""

    trained: Sequence[Sample]  # these pass through the policy for the update anyway
    probed: Sequence[Sample]  # these get a forward pass of their own
    version: int | None = None  # if given, only tokens that these weights sampled count


class _Collector:
    """Generates and scores a step's samples. Every method is collective, and every rank gets all summaries."""

    def __init__(
        self, inputs: Inputs, engine: Engine, progress: _Progress, monitor: _Monitor, start: Checkpoint | None
    ) -> None:
        self.config, self.inputs = inputs.config, inputs
        self.engine, self.progress, self.monitor = engine, progress, monitor
        self.run = monitor.run
        self.stream = _PromptStream(inputs, start)
        self.next_draw = self.stream.first_draw  # after the latest collected step
        self.shares_tokens = False  # every rank gets whole samples in place of the summaries

    def collect(self, step: int) -> tuple[list[Sample], Metrics]:
        """The step's scored samples in the order of their draws, and dynamic sampling's metrics."""
        self.engine._requests.sampled_tokens = 0
        if self.config.grpo.use_dynamic_sampling:
            return self.sample_dynamically(step)
        return self.sample(self.stream.draws(step), step), {}

    def sample_dynamically(self, step: int) -> tuple[list[Sample], Metrics]:
        """Sample in rounds until enough groups differ in reward. The others stay in the list, marked as dropped.

        Groups past the last one that is needed are forgotten, and the next step takes their prompts again.
        """
        grpo = self.config.grpo
        needed = grpo.num_prompts_per_step
        round_size = math.ceil(grpo.batch_multiplier * needed)
        samples: list[Sample] = []
        kept = rounds = 0
        while kept < needed and rounds < grpo.dynamic_sampling_max_gen_batches:
            start = self.stream.draws(step).start + rounds * round_size
            rounds += 1
            for group in by_group(self.sample(range(start, start + round_size), step)):
                if kept == needed:
                    break
                is_kept = has_signal(group, grpo.dynamic_sampling_reward)
                if is_kept:
                    kept += 1
                for outcome in _outcomes(group):
                    outcome.dropped = not is_kept
                samples += group
        if kept < needed:
            self.run.say(
                f"Warning: step {step} trains on {kept} of {needed} groups. After {rounds} rounds "
                f"(grpo.dynamic_sampling_max_gen_batches) and {rounds * round_size} prompts, no others differed in "
                f"{grpo.dynamic_sampling_reward or 'reward'}. The prompts may be too easy or too hard; if not, raise "
                "that bound or grpo.batch_multiplier."
            )
        return samples, {"dynamic_sampling_num_gen_batches": rounds, "dynamic_sampling_kept_groups": kept}

    def sample(self, draws: range, step: int) -> list[Sample]:
        prompts = {draw: self.stream.prompt(draw) for draw in draws}
        size = self.config.grpo.num_generations_per_prompt
        return self.roll_out(prompts, size, self.inputs.sampling, self.config.seed, step - 1)

    def roll_out(
        self, prompts: Mapping[int, Prompt], size: int, sampling: Sampling, seed: int, steps_done: int
    ) -> list[Sample]:
        """A scored group of `size` samples for each numbered prompt. The engines take the prompts in turn."""
        engine = self.engine
        own = list(prompts.items())[engine.number :: engine.layout.engines]
        groups = [start_group(prompt, number, size) for number, prompt in own]
        has_agents = any(isinstance(engine._dialogues_of(group[0]), _Agents) for group in groups)
        rollout = _AgentRollout if has_agents else _Rollout
        return self.generate_and_score(rollout(engine, groups, sampling, seed), steps_done)

    def generate_and_score(self, rollout: _Rollout, steps_done: int) -> list[Sample]:
        from transformers import TrainerState

        engine, ranks, task_of = self.engine, self.engine.ranks, self.inputs._task
        last_step = self.config.grpo.max_num_steps
        state = TrainerState(global_step=steps_done, max_steps=last_step, epoch=self.stream.epochs(steps_done))
        with self.monitor.timed("generate"):
            for group in rollout.run():
                if engine.leads:  # it is scored while the engine goes on
                    task_of(group[0].prompt.origin).scorer.submit(_first_parts(group), state)
        ranks._stop_if_asked()  # a rollout can take longer than a job scheduler waits, so a stop abandons it
        own = list(itertools.chain(*rollout.groups)) if engine.leads else []
        with self.monitor.timed("reward"):
            for scorer, scored in self.by_scorer(own).items():
                scorer.finish(scored, ranks.advance)
            ranks._stop_if_asked()
            everyone = self.share(own)
        samples = list(itertools.chain(*by_group(everyone)))
        for dialogues, played in _grouped(samples, engine._dialogues_of).items():
            if dialogues:
                self.warn(dialogues.check_failures(_first_parts(played)))
        for scorer, scored in self.by_scorer(samples).items():
            self.warn(scorer.check_failures(scored))
        return samples

    def share(self, own: Iterable[Sample]) -> list[Sample]:
        ranks = self.engine.ranks
        if ranks.size == 1 or any(ranks.maximum([self.shares_tokens])):
            return ranks._gather_lists(own)
        return _share_summaries(list(own), ranks)

    def by_scorer(self, samples: Iterable[Sample]) -> dict[Scorer, list[Sample]]:
        return _grouped(_first_parts(samples), lambda sample: self.inputs._task(sample.prompt.origin).scorer)

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            self.run.say(f"Warning: {warning}")

    def accept(self, step: int, samples: Sequence[Sample]) -> Metrics:
        """Note that the step trains on these samples, and return metrics of how they were collected."""
        with self.progress.lock:
            self.progress.collected_step = step
            self.next_draw = samples[-1].group + 1
        return self.stream.epoch_metrics(self.next_draw)

    def move_on(self) -> None:
        """Move past the latest accepted samples in the data. A second call changes nothing."""
        with self.progress.changing_state():
            self.stream.seek(self.progress.collected_step, self.next_draw)

    def is_on_policy(self, samples: Sequence[Sample], version: int) -> bool:
        return all(sample._tokens_by_version.keys() <= {version} for sample in samples)

    def evidence(self, samples: Sequence[Sample], trained: Sequence[Sample], version: int) -> _Evidence:
        """Choose the samples for the mismatch check.

        Samples without an advantage skip training, and a broken engine's often all have the same reward. So each
        engine without a trained sample is probed.
        """
        covered = {sample.engine for sample in trained}
        return _Evidence(trained, _few_of_each_engine(samples, leaving_out=covered))

    def unfinished_tensors(self) -> _NamedTensors:
        """What a checkpoint is to hold of this rank's samples for later steps."""
        return ()


class _Validator:
    """Each set is sampled with the same seeds every time, so that a change in its scores comes from the weights."""

    def __init__(
        self,
        inputs: Inputs,
        collector: _Collector,
        run: Run,
        teacher_kl: Callable[[Sequence[Sample]], float | None] | None = None,
    ) -> None:
        self.inputs, self.collector, self.run, self.teacher_kl = inputs, collector, run, teacher_kl

    def is_due(self, step: int) -> bool:
        grpo = self.inputs.config.grpo
        is_periodic = grpo.val_period and step % grpo.val_period == 0
        is_last = grpo.val_at_end and step == grpo.max_num_steps
        return bool(self.inputs.validation_sets and (is_periodic or is_last))

    def is_missing(self, steps_done: int) -> bool:
        """Whether to validate before this launch's first step. Only the first rank knows."""
        if line := self.run.history.get(steps_done):
            return self.is_due(steps_done) and "time/validation" not in line
        return bool(self.inputs.validation_sets and self.inputs.config.grpo.val_at_start)

    def validate(self, step: int) -> Metrics:
        config, sets = self.inputs.config, self.inputs.validation_sets
        metrics: Metrics = {}
        start = time.perf_counter()
        for name, (prompts, sampling) in sets.items():
            size, seed = config.data.validation[name].samples, stable_hash(config.seed, name)
            samples = self.collector.roll_out(dict(enumerate(prompts)), size, sampling, seed, step)
            _log_samples(self.run, self.collector.engine.ranks, step, samples, name)
            for key, value in validation_metrics(samples, config._for_source(f"validation {name}").rewards).items():
                metrics[f"val/{name}/{key}"] = value
            if self.teacher_kl:
                metrics |= mean_metrics({f"val/{name}/teacher_kl": [self.teacher_kl(samples)]})
        for key in ("reward", "teacher_kl"):
            metrics |= mean_metrics({f"val/{key}": [metrics.get(f"val/{name}/{key}") for name in sets]})
        return metrics | {"time/validation": time.perf_counter() - start}


# ============================================================ Carry-over
# Partial rollouts. The last and longest samples of a step leave the engine nearly idle, so samples of the next steps
# fill it. They pause when the step's own groups are complete, and go on under the new weights.

FINISH_REASONS = ("", "stop", "length")  # as stored; the first is that of an unfinished sample


class _CarryingRollout(_Rollout):
    """Fills the engine with the groups `ahead`, until the due groups of all engines are complete."""

    RESUMED_TOKENS = 16384  # submitted before a step, so that the GPU prefills these while the host submits more

    def __init__(
        self,
        engine: Engine,
        groups: Sequence[list[Sample]],
        sampling: Sampling,
        seed: int,
        ahead: Sequence[list[Sample]],
    ) -> None:
        super().__init__(engine, groups, sampling, seed)
        self.ahead = ahead
        self.enqueue(ahead)
        self.took_evidence = False  # whether a sample has got a token that the guard can check

    def generate(self) -> Iterator[list[Sample]]:
        self.unpause()
        yield from super().generate()
        if self.engine.keeps_cache:
            self.pause()
        for request in self.in_flight.abort_running():  # the next rollout prefills these
            self.flush(request)
        for _ in self.engine._until_idle():
            self.engine._vllm.discard_step()

    def rounds(self) -> Iterator[bool]:
        return _until_none_is_due(self.engine, lambda: bool(self.due) or self.owes_evidence(), self.awaiting)

    def admit(self) -> None:
        """Submit only what the engine has room for, so that the due samples, which come first, run first."""
        room = self.engine.capacity - len(self.in_flight.running)
        if room <= self.engine.capacity // 16:  # many at a time, because a step with a prefill has no CUDA graph
            return
        admitted: list[Sample] = []
        tokens = 0
        while self.waiting and len(admitted) < room and tokens < self.RESUMED_TOKENS:
            admitted.append(self.waiting.popleft())
            tokens += admitted[-1].completion_length
        self.in_flight.submit(admitted, self.sampling, self.seed)

    def flush(self, request: _Request) -> None:
        if not request.logprobs:
            return
        super().flush(request)
        if request.prefilled_by == self.engine.version:
            self.took_evidence = True
        else:
            request.sample.streams["stale_cache"] = np.ones(len(request.sample.token_ids), bool)

    def owes_evidence(self) -> bool:
        """True until a token has been sampled with the current weights alone, if any sample can still give one."""
        fresh = [request for request in self.in_flight.running.values() if request.prefilled_by == self.engine.version]
        if self.took_evidence or any(request.logprobs for request in fresh):
            return False
        return bool(fresh or self.waiting)

    # ---- With grpo.carry_over_kv_cache

    def progress(self, sample: Sample) -> Hashable:
        """The key of a paused request. It cannot be the sample, since each step works on its own copy."""
        return sample.group, sample.index, sample.token_ids.tobytes(), self.sampling, self.seed

    def pause(self) -> None:
        """Leave the running requests in vLLM, with their KV cache."""
        vllm = self.engine._vllm
        vllm.pause_scheduler()
        for _ in self.engine._until_idle():  # the steps in flight, whose tokens are of these weights
            list(self.step())
        for name in vllm.requests_with_cache(self.in_flight.running):
            request = self.in_flight.running[name]
            if request.logprobs:
                self.flush(request)
                self.in_flight.pause(request, self.progress(request.sample))

    def unpause(self) -> None:
        """Resume the paused requests. Up to 8 are prefilled again instead, so that the guard checks long sequences."""
        if not self.in_flight.paused:
            return
        paused = [sample for sample in self.waiting if self.progress(sample) in self.in_flight.paused]
        can_wait = [sample for sample in paused if id(sample) not in self.homes]  # a prefill queues behind the others
        prefilled = {id(sample) for sample in few_to_probe(can_wait or paused)}
        resumed = {id(sample) for sample in paused} - prefilled
        for sample in paused:
            if id(sample) in resumed:
                self.in_flight.resume(self.progress(sample), sample)
        self.waiting = deque(sample for sample in self.waiting if id(sample) not in resumed)


def _until_none_is_due(engine: Engine, is_due: Callable[[], bool], awaiting: Collection[Sample]) -> Iterator[bool]:
    """Yield whether vLLM has a step to run, until `is_due` is false on all ranks, or the run is asked to stop."""
    period = engine.CARRY_CHECK_PERIOD if engine.layout.engines > 1 else 1
    for steps in itertools.count():
        if steps % period == 0:
            is_stopping, any_is_due = engine.ranks.maximum([bool(engine.ranks.stop_reason), is_due()])
            # A few steps run even if nothing is due, so that the guard has tokens to check.
            if is_stopping or (not any_is_due and steps >= engine.CARRY_CHECK_PERIOD):
                return
        has_work, awaits_replies = engine._vllm.poll(bool(awaiting))
        if has_work or awaits_replies:
            yield has_work


def unscored(sample: Sample) -> Sample:
    """A copy to work on. Dynamic sampling may have scored a group that it then left to the next step."""
    fresh = sample._copy()
    fresh.outcome = _Outcome(advantage=sample.outcome.advantage, dropped=sample.outcome.dropped)
    return fresh


class CarryOver:
    """The groups that this rank's engine has begun for later steps, by draw. They are scored when their step comes.

    A step trains on the same prompts as without carry-over. So no sample is favoured for being short, and none is
    staler than the grpo.carry_over_steps by which it may be begun early.
    """

    def __init__(self, config: Config, prompts: Sequence[Prompt], engine: Engine) -> None:
        self.config, self.prompts, self.engine = config, prompts, engine
        self._prompt_of = lambda draw: draw_prompt(self.prompts, draw, config.seed, config.data.shuffle)
        self._share: Callable[[Iterable[Sample]], list[Sample]] = lambda own: engine.ranks._gather_lists(own)
        self.settled: dict[int, list[Sample]] = {}  # as they were after the last whole step, to which a stop goes back
        self.working: dict[int, list[Sample]] = {}  # the copies that the step under way extends

    def groups(self, draws: Iterable[int]) -> list[list[Sample]]:
        """The working groups of those draws that fall to this engine."""
        config, engine = self.config, self.engine
        own = [draw for draw in draws if draw % engine.layout.engines == engine.number]
        for draw in own:
            if draw not in self.working:
                size = config.grpo.num_generations_per_prompt
                group = self.settled.get(draw) or start_group(self._prompt_of(draw), draw, size)
                self.working[draw] = [unscored(sample) for sample in group]
        return [self.working[draw] for draw in own]

    def window(self, next_draw: int, steps_done: int) -> range:
        """The draws that may be begun early. Each step takes a batch of draws at least, so all are trained in time."""
        grpo = self.config.grpo
        steps = min(grpo.carry_over_steps, grpo.max_num_steps - steps_done)
        return range(next_draw, next_draw + steps * grpo.num_prompts_per_step)

    def settle(self, window: range) -> None:
        """At the end of a step, keep the groups within the window."""
        groups = self.settled | self.working
        self.settled = {draw: group for draw, group in groups.items() if draw in window}
        self.working = {}
        for sample in itertools.chain(*groups.values()):
            if sample.episode and sample.group not in window:  # dynamic sampling had looked further ahead
                sample.episode.abandon()

    def newest(self, version: int, besides: Iterable[Sample] = ()) -> list[Sample]:
        """Collective. Of each engine a few samples that grew under these weights, with only that part in the mask."""
        taken = {(sample.group, sample.index) for sample in besides}
        grown = []
        for sample in itertools.chain(*self.working.values()):
            if (sample.group, sample.index) not in taken and sample.owed_to(version).any():
                grown.append(sample)
        few = few_to_probe(grown) if self.engine.leads else []
        return self._share(sample.drawn_by(version) for sample in few)

    def _begun(self) -> list[Sample]:
        """On an engine's first rank, its begun samples, for a checkpoint."""
        begun = []
        if self.engine.leads:
            begun = [sample for sample in itertools.chain(*self.settled.values()) if sample.length]
        return [sample for sample in begun if not self.engine._dialogues_of(sample)]  # an environment cannot be saved

    def restore(self, start: Checkpoint) -> None:
        """Take over a checkpoint's samples, on any number of engines. Those of other settings or data begin anew."""
        config, engine = self.config, self.engine
        stored = _read_carried(start, lambda draw: draw % engine.layout.engines == engine.number)
        window = self.window(start.facts["draws"], start.step)
        if stored and _carry_settings(start.settings) == _carry_settings(config.model_dump()):
            engine.stops = StopStrings(config.generation.stop_strings, engine.files.tokenizer)
            for sample in itertools.chain(*self.groups(window)):
                fields = stored.get((sample.group, sample.index))
                if not fields or ("experts" in fields) != config.model.routing_replay or engine._dialogues_of(sample):
                    continue
                has_same_prompt = np.array_equal(fields["token_ids"][~fields["chosen"]], sample.token_ids)
                if has_same_prompt and fields.pop("images", None) == _images_hash(sample):
                    _restore_sample(sample, fields)
                    if sample.finish_reason:
                        engine.finish(sample, sample.finish_reason)
        self.settle(window)


def _carry_settings(settings: Mapping[str, Any]) -> tuple[GenerationConfig, int, int]:
    """The settings that decide how carried samples are generated, and how stale they get."""
    grpo = GrpoConfig.model_validate(settings["grpo"])
    return GenerationConfig.model_validate(settings["generation"]), grpo.num_prompts_per_step, grpo.carry_over_steps


def _images_hash(sample: Sample) -> int | None:
    return stable_hash(sample.images) if sample.images else None


def carried_tensors(sample: Sample) -> Iterator[tuple[str, Tensor]]:
    """A sample as a checkpoint stores it. Three streams have another name and form there."""
    streams = dict(sample.streams)
    fields = {"token_ids": sample.token_ids, "chosen": streams.pop("loss_mask")}
    if "routes" in streams:
        fields["experts"] = streams.pop("routes")[1:]
    if "stale_cache" in streams:
        fields["stale_cache_end"] = streams.pop("stale_cache").sum()
    if sample.images:
        fields["images"] = np.array(_images_hash(sample))
    fields["finish_reason"] = np.array([FINISH_REASONS.index(sample.finish_reason)])
    for name, values in (fields | streams).items():
        yield f"{sample.group}/{sample.index}/{name}", torch.as_tensor(values)


def _read_carried(checkpoint: Checkpoint, is_wanted: Callable[[int], bool]) -> dict[tuple[int, int], dict[str, Any]]:
    """The stored fields of the carried samples of some draws, by draw and index."""
    from safetensors import safe_open

    samples: dict[tuple[int, int], dict[str, Any]] = defaultdict(dict)
    for path in checkpoint._files("carried"):
        with safe_open(path, "np") as file:
            for key in file.keys():  # noqa: SIM118
                draw, index, name = key.split("/")
                if not is_wanted(int(draw)):
                    continue
                values, fields = file.get_tensor(key), samples[int(draw), int(index)]
                if name == "finish_reason":
                    fields[name] = FINISH_REASONS[values[0]]
                else:
                    fields[name] = values if values.ndim else values.item()
    return samples


def _restore_sample(sample: Sample, stored: Mapping[str, Any]) -> None:
    fields = dict(stored)
    sample.token_ids = fields.pop("token_ids")
    sample.finish_reason = fields.pop("finish_reason")
    sample.streams["loss_mask"] = fields.pop("chosen")
    if "experts" in fields:
        _store_routes(sample, [fields.pop("experts")])
    if "stale_cache_end" in fields:
        sample.streams["stale_cache"] = np.arange(len(sample.token_ids)) < fields.pop("stale_cache_end")
    sample.streams |= fields


def staleness_metrics(samples: Sequence[Sample], version: int) -> Metrics:
    """A token's staleness is the number of updates since it was sampled."""
    tokens: Counter[int] = Counter()  # by age
    for sample in samples:
        tokens.update({version - sampled_by: count for sampled_by, count in sample._tokens_by_version.items()})
    if not tokens:
        return {}
    return {
        "staleness": sum(age * count for age, count in tokens.items()) / tokens.total(),
        "max_staleness": max(tokens),
        "stale_fraction": sum(count for age, count in tokens.items() if age > 0) / tokens.total(),
    }


class _CarryingCollector(_Collector):
    def __init__(
        self, inputs: Inputs, engine: Engine, progress: _Progress, monitor: _Monitor, start: Checkpoint | None
    ) -> None:
        super().__init__(inputs, engine, progress, monitor, start)
        self.carry = CarryOver(inputs.config, inputs._training_sets.get("train", []), engine)
        self.carry._prompt_of, self.carry._share = self.stream.prompt, self.share
        if start:
            self.carry.restore(start)

    def sample(self, draws: range, step: int) -> list[Sample]:
        due = self.carry.groups(draws)
        ahead = self.carry.groups(self.carry.window(draws.stop, step))
        rollout = _CarryingRollout(self.engine, due, self.inputs.sampling, self.config.seed, ahead)
        return self.generate_and_score(rollout, step - 1)

    def accept(self, step: int, samples: Sequence[Sample]) -> Metrics:
        engine = self.engine
        metrics = super().accept(step, samples) | staleness_metrics(samples, engine.version or 0)
        own_tokens = engine._requests.sampled_tokens if engine.leads else 0
        return metrics | {"drawn_tokens": sum(engine.ranks.gather(own_tokens))}

    def move_on(self) -> None:
        with self.progress.lock:
            super().move_on()
            self.carry.settle(self.carry.window(self.next_draw, self.progress.collected_step))

    def is_on_policy(self, samples: Sequence[Sample], version: int) -> bool:
        """Older tokens are expected, so only the engine's weights can tell."""
        return self.engine.version == version

    def evidence(self, samples: Sequence[Sample], trained: Sequence[Sample], version: int) -> _Evidence:
        """Only tokens of the current weights can be checked, and most of those belong to later steps."""
        current_parts = [sample.drawn_by(version) for sample in trained]
        probed = self.carry.newest(version, besides=trained)
        return _Evidence([part for part in current_parts if part.length], probed, version)

    def unfinished_tensors(self) -> _NamedTensors:
        return itertools.chain.from_iterable(map(carried_tensors, self.carry._begun()))


# ============================================================ Guard

WARN_ABOVE_ERROR = 1.1
WORST_SAMPLES = 8  # saved when the guard trips
_MAX_OUTLIERS = 16  # of an engine's worst tokens, which its own figure leaves out

_BadSample = tuple[float, Sample, np.ndarray]  # its mean error, the sample, and the trainer's logprobs


class Agreement(TokenStatistics):
    """Collects the trainer's and the engine's logprobs of the same tokens. Given a `version`, only its tokens count."""

    def __init__(self, version: int | None = None) -> None:
        super().__init__()
        self.version = version
        self.seen: list[tuple[Sequence[Sample], Tensor, Tensor]] = []  # for each pack: samples, trainer, engine

    def compare(self, pack: Pack, scores: Scores, model: PackedModel) -> None:
        """Call it right after the pass that gave `scores`, on all ranks that share the pack."""
        overruled = model.overruled(pack) if model.routers else None
        if not pack._part.reports:
            return
        samples = pack.samples
        counted: Tensor | slice = slice(None)
        if self.version is not None and samples:
            is_counted = np.concatenate([sample.owed_to(self.version)[sample.loss_mask] for sample in samples])
            counted = torch.from_numpy(np.flatnonzero(is_counted))
            if pack.sampled.is_cuda:  # an index on the host would make the host wait for each pack
                counted = counted.pin_memory().to(pack.sampled.device, non_blocking=True)
            samples = [sample.drawn_by(self.version) for sample in samples]
        trainer, engine = scores.logprobs[counted], pack.sampled[counted]
        self.seen.append((samples, trainer, engine))
        self.add(mismatch(trainer, engine))
        if scores.forced is not None:
            self.add({"forced_token_fraction": scores.forced[counted]})
        if overruled is not None:
            self.add({"routing_overruled_fraction": overruled[counted]})

    def _by_sample(self) -> Iterator[tuple[Sample, Tensor, Tensor]]:
        """Each sample with its tokens' capped errors and the trainer's logprobs, on the host."""
        for samples, trainer, engine in self.seen:
            lengths = [sample.length for sample in samples]
            errors = mismatch(trainer, engine)["token_mult_prob_error_capped"]
            yield from zip(samples, errors.cpu().split(lengths), trainer.cpu().split(lengths), strict=True)

    def worst(self, ranks: Ranks) -> list[_BadSample]:
        """Collective. The samples that add most to the guard's figure."""

        def standing(item: _BadSample) -> tuple[float, int, int]:
            return (1 - item[0]) * item[1].length, item[1].group, item[1].index

        own = []
        for sample, errors, logprobs in self._by_sample():
            if len(errors):
                own.append((errors.nan_to_num(math.exp(MAX_LOG_RATIO)).mean().item(), sample, logprobs.numpy()))
        lowest = sorted(ranks._gather_lists(map(standing, own)))[:WORST_SAMPLES]  # only those samples are sent
        return sorted(ranks._gather_lists(item for item in own if standing(item) in lowest), key=standing)[
            :WORST_SAMPLES
        ]

    def _by_engine(self, ranks: Ranks) -> dict[int, tuple[float, int]]:
        """Collective. Each engine's capped error, and the number of tokens behind it.

        Among many engines with few tokens each, some will have outliers by chance. So the worst few do not count.
        """
        parts: dict[int, list[Tensor]] = defaultdict(list)
        for sample, errors, _ in self._by_sample():
            parts[sample.engine].append(errors)
        own = {}
        for number, of_engine in parts.items():
            errors = torch.cat(of_engine)
            largest = errors.topk(min(_MAX_OUTLIERS, len(errors))).values
            own[number] = errors.sum().item(), len(errors), largest.tolist()
        everyone = ranks.gather(own)
        figures = {}
        for number in sorted(set().union(*everyone)):
            sums, counts, worst = zip(*(share[number] for share in everyone if number in share), strict=True)
            outliers = min(2 + math.isqrt(sum(counts)) // 10, _MAX_OUTLIERS)  # chance grows with the square root
            tokens = sum(counts) - outliers
            if tokens > 0:
                left_out = sorted(itertools.chain(*worst))[-outliers:]
                figures[number] = (sum(sums) - sum(left_out)) / tokens, tokens
        return figures


def pool_agreement(*passes: Metrics) -> Metrics:
    """The figures of `mismatch` over the tokens of several passes."""
    tokens = [figures["judged_tokens"] for figures in passes]
    pooled = {}
    for name in mismatch(torch.zeros(0), torch.zeros(0)):
        values = [figures[name] for figures in passes]
        pooled[name] = max(values) if name.startswith("max_") else fmean(values, tokens)
    worst_engines = [figures["max_engine_prob_error"] for figures in passes if "max_engine_prob_error" in figures]
    if worst_engines:
        pooled["max_engine_prob_error"] = max(worst_engines)
    return pooled | {"judged_tokens": sum(tokens)}


def logprob_settings(config: Config) -> dict[str, Any]:
    """The settings that can move the logprobs of either side."""
    return config.model_dump(mode="json", include={"model", "generation", "packing", "vllm"})


def mismatch_record(sample: Sample, trainer_logprobs: np.ndarray, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """A sample with both sides' logprobs, token by token. launch/diagnose.py reads it back."""
    tokens = []
    for position, logprob in zip(sample.loss_mask.nonzero()[0], trainer_logprobs, strict=True):
        token = int(sample.token_ids[position])
        both = {"engine": float(sample.logprobs[position]), "trainer": float(logprob) if np.isfinite(logprob) else None}
        tokens.append({"position": int(position), "id": token, "text": tokenizer.decode([token])} | both)
    return {
        "row": sample.prompt.row,
        "engine_number": sample.engine,
        "updates": int(sample.versions[-1]),
        "prompt": sample.prompt.text,
        "completion": sample.completion,
        "tokens": tokens,
        "token_ids": sample.token_ids.tolist(),
        "prompt_tokens": len(sample.prompt.token_ids),
    } | ({"images": [asdict(image) | {"data": None} for image in sample.images]} if sample.images else {})


class _GradientNorms:
    """Compares an update's gradient norm with the median of the latest ones. No other check sees the backward pass."""

    _WINDOW = 32

    def __init__(self, config: GuardConfig, recent: Iterable[float]) -> None:
        self.config = config
        self.recent = deque(recent, maxlen=self._WINDOW)

    @property
    def median(self) -> float:
        return median_low(self.recent) if self.recent else math.inf

    @property
    def limit(self) -> float:
        return (self.config.max_grad_norm_ratio or math.inf) * self.median

    def is_spike(self, ratio: float) -> bool:
        return ratio >= (self.config.warn_grad_norm_ratio or math.inf)

    def add(self, norm: float, has_advantages: bool) -> float:
        """Returns the norm over the median, or 0 if there is none yet."""
        ratio = norm / self.median
        # A gradient of the KL or the entropy alone can be next to 0, and any real one would then pass for a spike.
        if norm > 0 and has_advantages:
            self.recent.append(norm)
        return ratio


def _disagrees(capped_error: float, tokens: float, limit: float) -> bool:
    """The limit is wider for few tokens, since in bfloat16 a single logprob can be off by more than 1."""
    return capped_error > limit + 5 / tokens


class _Guard:
    """Stops the run before an update if trainer and engine disagree on the logprobs. Every method is collective."""

    def __init__(self, inputs: Inputs, run: Run, ranks: Ranks, progress: _Progress) -> None:
        self.config, self.layout, self.files = inputs.config, inputs.layout, inputs.files
        self.run, self.ranks, self.progress = run, ranks, progress

    def probe(self, policy: Policy, samples: Sequence[Sample]) -> Metrics:
        """Check samples in a forward pass of their own."""
        if not samples:
            return {}
        agreement = Agreement()
        for pack in policy.make_packs(samples):
            scores = policy.logprobs(pack)
            agreement.compare(pack, scores, policy.model)
            agreement.add({"entropy": scores.entropies})
        return self.check(agreement, samples)

    def check(self, agreement: TokenStatistics, compared: Iterable[Sample]) -> Metrics:
        """Raise if the error is above the limit, over all engines or for one. Otherwise return its metrics."""
        metrics = agreement.reduce(self.ranks)
        if not math.isfinite(metrics["max_logprob_gap"]):
            advice = _float16_advice(self.config.model.dtype) + self.save_worst(agreement, None)
            raise GuardError(f"The trainer's logprobs are NaN or infinite. The update was not applied.{advice}")
        metrics["judged_tokens"] = sum(sample.length for sample in compared)
        engines = agreement._by_engine(self.ranks) if isinstance(agreement, Agreement) else {}
        if engines:
            metrics["max_engine_prob_error"] = max(error for error, _ in engines.values())

        limit = self.config.guard.max_token_mult_prob_error
        error, capped = metrics["token_mult_prob_error"], metrics["token_mult_prob_error_capped"]
        figures = f"token_mult_prob_error is {error:.4g}, and the largest logprob gap {metrics['max_logprob_gap']:.3g}"
        bad_engines = {number: own for number, (own, tokens) in engines.items() if _disagrees(own, tokens, limit)}
        if bad_engines or _disagrees(capped, metrics["judged_tokens"], limit):
            where = f"{capped:.4g}"
            if bad_engines and self.layout.engines > 1:
                where += f" over all engines, and {self.name_engines(bad_engines)}"
            advice = self.save_worst(agreement, max([capped, *bad_engines.values()]))
            raise Disagreement(
                f"Trainer and engine disagree: {figures}. Capped, the error is {where}, above "
                f"guard.max_token_mult_prob_error={limit}. The update was not applied.{advice}"
            )
        if error > WARN_ABOVE_ERROR and not self.config.vllm.quantization:  # with FP8, that would be every step
            self.run.say(f"Warning: {figures}.")
        return metrics

    def name_engines(self, errors: Mapping[int, float]) -> str:
        """The worst few, with their ranks and hosts."""
        hosts = self.ranks.gather(socket.gethostname())
        size = self.layout.engine_ranks
        names = []
        for number in sorted(errors, key=errors.__getitem__, reverse=True)[:4]:
            first = number * size
            ranks = f"rank {first}" if size == 1 else f"ranks {first}-{first + size - 1}"
            names.append(f"{errors[number]:.4g} on engine {number} ({ranks} on {hosts[first]})")
        if len(errors) > len(names):
            names.append(f"less on {len(errors) - len(names)} more")
        return ", ".join(names)

    def save_worst(self, agreement: TokenStatistics, batch_error: float | None) -> str:
        """Write the worst samples for the diagnosis, and return what to tell the user."""
        if not isinstance(agreement, Agreement):
            return ""
        worst = agreement.worst(self.ranks)
        path = self.run.folder / "mismatch" / f"step_{self.progress.steps_done + 1}.jsonl"
        shared = {"batch_error": batch_error, "settings": logprob_settings(self.config)}
        records = (
            {"error": error} | mismatch_record(sample, logprobs, self.files.tokenizer) | shared
            for error, sample, logprobs in worst
        )
        self.ranks.from_first(lambda: write_jsonl(path, records))
        advice = self.how_to_diagnose(path)
        return f"\nThe {len(worst)} worst samples are saved, with both logprobs of each token. {advice}"

    def how_to_diagnose(self, path: Path) -> str:
        command, where = [sys.executable], ""
        if len(set(self.ranks.gather(socket.gethostname()))) > 1:
            command += ["-m", "torch.distributed.run", "OPTIONS"]
            where = " this on each of the job's nodes, with its options for torchrun"
        elif self.ranks.size > 1:
            command += ["-m", "torch.distributed.run", f"--nproc-per-node={self.ranks.size}"]
        tool = _shipped_files() / "launch" / "diagnose.py"
        if not tool.exists():  # this script was copied alone
            tool = Path("launch/diagnose.py")
            where = f"{where or ' this'} in a checkout of train_grpo"
        return f"To find the cause, run{where}:\n  {shlex.join([*command, str(tool), str(path)])}"


# ============================================================ Update


@dataclass
class Batch:
    """A mini-batch: what one optimizer step trains on."""

    samples: list[Sample]  # of all ranks, without those that have no gradient
    packs: list[Pack]  # of this rank
    tokens: int  # the loss's denominator: tokens or samples, by loss.normalization. Those without a gradient count.


class _Updater:
    """Turns samples with advantages into optimizer steps. Every method is collective."""

    def __init__(
        self,
        config: Config,
        policy: Policy,
        reference: LogprobSource | None,
        guard: _Guard,
        progress: _Progress,
        start: Checkpoint | None,
        teacher: _Teacher | None = None,
    ) -> None:
        self.config, self.policy, self.reference = config, policy, reference
        self.teacher = teacher if config._distils else None  # at a weight of 0 it only validates
        self.teacher_weight = config.distillation.weight if self.teacher else 0.0
        self.guard, self.progress = guard, progress
        self.ranks, self.run = policy.ranks, guard.run
        self.gradient_norms = _GradientNorms(config.guard, start.facts.get("grad_norms", []) if start else [])

    def make_batches(self, samples: Sequence[Sample]) -> list[Batch]:
        """The step's mini-batches, without those that have no gradient. An episode's sequences stay together."""
        config = self.config
        episodes = [episode for episode in _by_episode(samples) if not episode[0].outcome.dropped]
        size = config.grpo.train_global_batch_size or max(len(episodes), 1)
        own = config.loss.function
        has_other_terms = config.loss.reference_policy_kl_penalty or _active_terms(config.loss) or self.teacher
        learns_without_advantage = has_other_terms or (not own.skip_zero_advantages if own else self.reference)
        batches = []
        for start in range(0, len(episodes), size):
            counted = list(itertools.chain(*filter(self.is_in_loss, episodes[start : start + size])))
            normaliser = {
                "token": sum(sample.length for sample in counted),
                "sequence": len(_outcomes(counted)),
                "constant": len(_outcomes(counted)) * config.generation.max_new_tokens,
            }[config.loss.normalization]
            active = [sample for sample in counted if sample.outcome.advantage or learns_without_advantage]
            if active:
                batches.append(Batch(active, self.make_packs(active), normaliser))
        return batches

    def make_packs(self, samples: Sequence[Sample]) -> list[Pack]:
        if self.teacher:
            self.teacher.annotate(samples)
        packs = self.policy.make_packs(samples)
        for pack in packs:
            pack._teacher_weight = self.teacher_weight
        if any(sample.part for sample in samples):  # a mean over a sample's tokens is then one over its episode's
            episodes = _grouped(samples, lambda sample: (sample.group, sample.index))
            for pack in packs:
                totals = [sum(part.length for part in episodes[one.group, one.index]) for one in pack.samples]
                pack.lengths = pack.sampled.new_tensor(totals)[pack.sequences]
        return packs

    def is_in_loss(self, episode: Sequence[Sample]) -> bool:
        is_filtered = self.config.grpo.overlong_filtering and episode[-1].finish_reason == "length"
        return episode[0].outcome.reward is not None and not is_filtered

    def seen_before_update(self, batches: Sequence[Batch]) -> list[Sample]:
        """The samples that pass through the policy while it still has the weights that the engine has."""
        seen = batches[:1] if self.config.loss.force_on_policy_ratio else batches
        return [sample for batch in seen for sample in batch.samples]

    def optimise(self, batches: list[Batch], evidence: _Evidence, lr: float) -> Metrics:
        """One optimizer step for each batch in each epoch. The guard checks the evidence before the first."""
        metrics: Metrics = {}
        statistics, agreement = TokenStatistics(), Agreement(evidence.version)
        self.score_ahead(batches, agreement)
        losses, norms, ratios = [], [], []
        repeats = 0
        for number, batch in enumerate(batches * self.config.grpo.num_epochs):
            is_first = number == 0
            self.policy._loss_scale.fit(batch.samples, self.config.loss, self.teacher_weight)
            with self.policy._zero.summing():
                loss = self.accumulate(batch, statistics, agreement if is_first else None)
            if is_first and evidence.trained:
                metrics |= self.guard.check(agreement, evidence.trained)
            self.check_loss(loss)
            while True:
                try:
                    norm, ratio = self.apply_gradient(batch, lr)
                    break
                except _Overflow:
                    repeats += 1
                with self.policy._zero.summing():
                    for pack in batch.packs:  # only for the gradient: the metrics and the guard have the first pass
                        self.policy.accumulate(pack, self.config.loss, batch.tokens)
            losses.append(loss)
            norms.append(norm)
            ratios.append(ratio)
        metrics |= {
            "loss": fmean(losses),
            "grad_norm": fmean(norms),
            "updates": len(norms),
            "grad_norm_ratio": max(ratios),
            "grad_norm_spikes": sum(map(self.gradient_norms.is_spike, ratios)),
            "trained_tokens": sum(sample.length for batch in batches for sample in batch.samples),
        }
        metrics |= statistics.reduce(self.ranks) | self.policy._loss_scale.metrics(repeats)
        if metrics.get("importance_weight", 1) < 0.5 or metrics.get("logprob_error_masked_fraction", 0) > 0.5:
            self.run.say(
                "Warning: the importance sampling weights remove most of the loss. Widen their bounds or "
                "loss.seq_logprob_error_threshold, and avoid loss.sequence_level_correction=product on long samples."
            )
        return metrics

    def score_ahead(self, batches: Sequence[Batch], agreement: Agreement) -> None:
        """Give the packs the reference's and the previous policy's logprobs, before the weights change."""
        for number, batch in enumerate(batches):
            # The first batch needs no pass for the previous policy: its training pass has the same weights.
            needs_previous = number > 0 and not self.config.loss.force_on_policy_ratio
            for pack in batch.packs:
                self.ranks._stop_if_asked()
                if self.reference:
                    pack.reference = self.reference.logprobs(pack)[0]
                if needs_previous:
                    scores = self.policy.logprobs(pack)
                    agreement.compare(pack, scores, self.policy.model)
                    pack.previous = scores.logprobs

    def accumulate(self, batch: Batch, statistics: TokenStatistics, agreement: Agreement | None) -> float:
        """Forward and backward over a batch's packs. Returns its loss. Only a step's first update has `agreement`."""
        config = self.config.loss
        loss = torch.zeros((), device=self.ranks.device)
        for pack in batch.packs:
            if agreement:  # the weights are unchanged, so the step can still be abandoned
                self.ranks._stop_if_asked()
            scores = self.policy.accumulate(pack, config, batch.tokens)
            if pack._part.reports:  # The head took the gradient by chunks. This repeats the loss, for the metrics.
                losses, token_statistics = pack.losses(scores.logprobs, config, slice(None), **scores.for_loss(True))
                loss += losses.sum() / batch.tokens
                statistics.add(token_statistics | {"entropy": scores.entropies})
            if agreement:
                agreement.compare(pack, scores, self.policy.model)
                if not config.force_on_policy_ratio:
                    pack.previous = scores.logprobs  # for later epochs
        return sum(self.ranks.gather(loss.item()))

    def check_loss(self, loss: float) -> None:
        if not math.isfinite(loss):
            keys = [term.key for term in _active_terms(self.config.loss)]
            if self.config.loss.function:
                keys.append("function")
            terms = "".join(f", or the values of loss.{key}" for key in keys)
            problem = f"The policy's or the reference's logprobs are NaN{terms}."
            raise GuardError(f"{problem} The update was not applied.{_float16_advice(self.config.model.dtype)}")

    def apply_gradient(self, batch: Batch, lr: float) -> tuple[float, float]:
        """Returns the gradient's norm, and that over the recent median."""
        norms = self.gradient_norms
        self.policy._limit_gradient_norm(norms.limit)
        with self.progress.changing_state():
            norm = self.policy.step(lr)
            ratio = norms.add(norm, bool(self.teacher) or any(sample.outcome.advantage for sample in batch.samples))
        if norms.is_spike(ratio):
            self.run.say(
                f"Warning: a gradient norm of {norm:.3g} is {ratio:.3g} times the recent median "
                "(guard.warn_grad_norm_ratio). The update was applied."
            )
        return norm, ratio


# ============================================================ Saving

_ERROR_SAVE_PATIENCE = 30.0  # seconds for all ranks to join a save after an error


class _Staging:
    """Host memory for a copy of this rank's shards, and a thread that writes that copy while training goes on."""

    def __init__(self, policy: Policy) -> None:
        """Collective. The memory is taken now and kept, since fresh pages take about as long to fill as a disk."""
        self.policy = policy
        group = dist.new_group(backend="gloo", timeout=Ranks.HOST_TIMEOUT)
        self.thread = ThreadPoolExecutor(1, initializer=setattr, initargs=(policy.ranks._this_thread, "group", group))
        sizes = {key: (len(part), part.dtype) for key, _, part in policy.shards()}
        self.copies = self.thread.submit(
            lambda: {key: torch.zeros(length, dtype=dtype, device="cpu") for key, (length, dtype) in sizes.items()}
        )

    def copy_shards(self) -> dict[str, str]:
        """A stage of `_CheckpointWriter`, which writes no file."""
        for key, _, part in self.policy.shards():
            self.policy.ranks.advance()
            self.copies.result()[key].copy_(part)
        return {}


def _has_room_to_stage(budget: MemoryBudget, plan: MemoryPlan, ranks: Ranks) -> bool:
    """Collective. The copy may take half of what the samples and the file being written leave of the host's memory."""
    needed = 2 * budget._staging_bytes() + min(budget._staging_bytes(), EXPORT_SHARD_BYTES) + budget._sample_bytes(plan)
    return all(ranks.gather(needed < _host_bytes_per_rank()))


class _Saver:
    """Writes the state of the policy, the collector and the updater. Every method is collective."""

    def __init__(self, run: Run, setup: _ModelSetup, identity: str, collector: _Collector, updater: _Updater) -> None:
        self.run, self.setup, self.identity = run, setup, identity
        self.collector, self.updater = collector, updater
        self.policy, self.progress, self.ranks = updater.policy, updater.progress, updater.ranks
        self.has_untrained_parts = self.ranks.from_first(lambda: bool(setup.files._original.untrained))
        self.seconds = 0.0  # that the latest save took
        self.unlogged: Metrics = {}  # of the last whole step, while it is being validated
        self.staging: _Staging | None = None
        self.must_block = False  # for a program that acts on each checkpoint
        self.pending: Future[None] | None = None  # the latest save in the background

    def prepare_background(self) -> None:
        """If the run may save before its last step."""
        saving, last = self.setup.config.checkpoint, self.setup.config.grpo.max_num_steps
        saves_early = saving.keep_top_k or min(saving.save_period or last, saving.keep_every or last) < last
        if self.staging or not (saving.background and saves_early):
            return
        if _has_room_to_stage(self.setup.budget, self.policy.plan, self.ranks):
            self.staging = _Staging(self.policy)
        else:
            self.run.say("Training will wait for each checkpoint, since host memory has no room for a copy of it.")

    def log_step(self) -> None:
        """A step's line must be in metrics.jsonl before its checkpoint is written."""
        with self.progress.lock:
            metrics, self.unlogged = self.unlogged, {}
            if metrics:
                self.run.log_metrics(self.progress.steps_done, metrics)

    def facts(self, step: int) -> dict[str, Any]:
        setup, origin = self.setup, self.setup.config.checkpoint.resume_from
        return {
            "step": step,
            "updates": self.policy.version,
            "draws": self.collector.stream.draws(step).stop,
            "ranks": self.ranks.size,
            "model": self.identity,
            "dtype": str(setup.dtype).removeprefix("torch."),
            "shapes": setup.shapes,
            "has_untrained_parts": self.has_untrained_parts,
            "resumed_from": origin and origin_of(origin, self.run.folder),
            "grad_norms": list(self.updater.gradient_norms.recent),
            **self.collector.stream.checkpoint_facts(),
            **self.policy._loss_scale.checkpoint_facts(),
            **setup.files._tuning.checkpoint_facts(setup.outline),
        }

    def write(self, prune: bool) -> str | None:
        """Write a checkpoint of the last whole step, and only then remove older ones. Returns what went wrong."""
        step, began = self.progress.steps_done, time.monotonic()
        problem = self.writer(step).write(self.setup.config, self.facts(step), self.collector.unfinished_tensors())
        return self.conclude(step, problem, prune, began)

    def save_and_go_on(self, save_now: Callable[[], str | None], monitor: _Monitor) -> None:
        """A periodic save: in the background, or else by `save_now`. A failure is a warning."""
        if self.staging and not any(self.ranks.maximum([self.must_block])):
            with monitor.timed("save"):
                self.wait()
                self.ranks.gather(None)  # if that has raised on some rank, the others must not hold the lock
                with self.progress.lock:
                    self.write_in_background(self.staging)
        elif failure := save_now():
            self.run.say(f"Warning: {failure}")

    def write_in_background(self, staging: _Staging) -> None:
        """Returns once the state is copied to host memory."""
        step, began = self.progress.steps_done, time.monotonic()
        writer, carried = self.writer(step), list(self.collector.unfinished_tensors())
        problem = writer.begin(self.setup.config, self.facts(step)) or writer.attempt(staging.copy_shards, True)
        note = f", of which training waited {time.monotonic() - began:.1f} s"

        def finish() -> None:
            outcome = problem or writer.finish(staging.copies.result().items(), carried)
            try:
                if failure := self.conclude(step, outcome, True, began, note):
                    self.run.say(f"Warning: {failure}")
            finally:
                self.run._steps_being_saved = []
                self.ranks.gather(None)  # so that no rank begins a save while the first still removes older ones

        self.run._steps_being_saved = [step]
        self.pending = staging.thread.submit(finish)

    def wait(self) -> None:
        """Until the save in the background is done. Its error is raised once, and so cannot prevent the next save."""
        if pending := self.pending:
            try:
                pending.result()
            finally:
                self.pending = None

    @property
    def seconds_to_stop(self) -> float:
        """For a last save, and one that is still under way."""
        return self.seconds * (2 if self.pending and not self.pending.done() else 1)

    def writer(self, step: int) -> _CheckpointWriter:
        return _CheckpointWriter(self.run.folder / "checkpoints" / f"step_{step}", self.policy)

    def conclude(self, step: int, problem: str | None, prune: bool, began: float, note: str = "") -> str | None:
        if problem:
            return f"Step {step} could not be saved ({problem}). Earlier checkpoints are untouched."
        self.progress.steps_saved = step
        if prune:
            self.run.prune_checkpoints()
        self.seconds = time.monotonic() - began
        self.run.say(f"Saved {self.writer(step).folder} in {self.seconds:.0f} s{note}")
        return None

    def save_after_error(self) -> None:
        """From any thread, wherever the main one stands. No older checkpoint is removed."""
        self.ranks._save_after_error = lambda: None  # one attempt
        with suppress(Exception):  # it needs nothing of the main thread
            self.wait()
        if not self.progress.lock.acquire(timeout=_ERROR_SAVE_PATIENCE):
            self.run.say("Warning: nothing was saved, because an update or a save was under way.")
            return
        try:
            if failure := self.save_interrupted_run():
                self.run.say(f"Warning: {failure}")
        except Exception as error:
            self.run.say(f"Warning: step {self.progress.steps_done} could not be saved ({excerpt(error)}).")
        finally:
            self.progress.lock.release()

    def save_interrupted_run(self) -> str | None:
        self.wait()
        ranks, progress = self.ranks, self.progress
        is_cut_short = progress.changed_step > progress.steps_done
        if is_cut_short:  # its updates cannot be undone
            self.collector.move_on()
            progress.steps_done = progress.changed_step
        step = progress.steps_done
        if step == progress.steps_saved:
            return None
        own = (step, self.policy.version) if self.policy._is_whole else None
        everyone = call_in_thread(lambda: ranks.gather(own, ranks._spare_group), _ERROR_SAVE_PATIENCE, uses_gpu=False)
        if own is None or set(everyone) != {own}:
            return "nothing was saved, because an update was under way."
        note = ", which has changed the weights and so counts as done" if is_cut_short else ""
        self.run.say(f"The run ends with an error. Saving step {step}{note}. A resume goes on from there.")
        if is_cut_short:  # a step without a line would never be validated
            self.unlogged = {"train/cut_short": 1}
        with suppress(RunError, OSError):
            self.log_step()
        with ranks._beside_the_main_thread():
            return self.write(prune=False)


# ============================================================ Trainer


@contextmanager
def _without_full_collections() -> Iterator[None]:
    """Importing and compiling make millions of objects that stay. Searching those takes a fifth of the start-up."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class Trainer:
    """The loop. Every rank runs it, and every method is collective."""

    @_without_full_collections()
    def __init__(self, config: Config, run: Run, ranks: Ranks | None = None) -> None:
        ranks = ranks or Ranks()
        self.config, self.run, self.ranks = config, run, ranks
        trains = not run.evaluating
        layout = Layout.of(config.vllm, ranks.size)
        verb, device = "Training" if trains else "Evaluating", "GPU" if ranks.gpu else "CPU"
        run.say(f"{verb} {config.model.name} on {ranks.size} {device} rank(s), into {run.folder}")

        # All that can be refused comes before anything is loaded or written.
        dist.barrier(ranks.host_group)  # `_is_shared` looks for a file that the first rank may still be making
        folders = run.folder / "images", run.folder / "prompt_cache" if _is_shared(run, ranks) else None
        self._inputs = inputs = Inputs(config, layout, run.say, ranks.from_first, trains, *folders)
        if inputs.files._vision:
            inputs.files._vision.store.step = lambda: ranks.step
        if layout.engine_ranks > 1 or layout.expert > 1:
            run.say(f"Layout: {layout}")
        if layout.expert > 1 and not ranks.gpu:
            run.say("Warning: vLLM's CPU back end lacks expert parallelism, and will fail unless it is patched.")
        self._setup = setup = _ModelSetup.of(inputs, ranks.gpu, trains, _node_ranks(ranks))
        for line in setup.describe():
            run.say(line)
        plan = self.plan_memory(setup.budget)
        _check_machine(config, inputs.files._family, ranks)
        self.identity = ranks.from_first(lambda: identify_model(inputs.files))
        start = self.check_start()
        run.rewind()
        run.save_settings(plan)
        if ranks.size > 1 and trains:
            run.say(plan._describe_traffic())

        run.say("Loading the policy and starting vLLM")
        inputs._start_helpers(ranks)
        self.policy = setup.load_policy(plan, ranks, start)
        reference = setup.load_reference(self.policy)
        if setup.teacher:
            setup.teacher.load(plan, ranks)
        self.engine = Engine(config, inputs.files, setup.dtype, plan, ranks, inputs.dialogues)
        self.engine._own_dialogues = {title: task.dialogues for title, task in inputs._own_tasks.items()}

        self._progress = _Progress(start)
        self._monitor = _Monitor(run, ranks)
        collector = _CarryingCollector if config.grpo.carry_over_steps and trains else _Collector
        self._collector = collector(inputs, self.engine, self._progress, self._monitor, start)
        self._validator = _Validator(inputs, self._collector, run, self._teacher_kl if setup.teacher else None)
        self._guard = _Guard(inputs, run, ranks, self._progress)
        self._updater = _Updater(config, self.policy, reference, self._guard, self._progress, start, setup.teacher)
        self._saver = _Saver(run, setup, self.identity, self._collector, self._updater)

    def plan_memory(self, budget: MemoryBudget) -> MemoryPlan:
        return _plan_memory(budget, self.ranks, self._inputs.max_length)

    def check_start(self) -> Checkpoint | None:
        return _check_start(self.run, self.ranks, self._setup, self.identity)

    # ---- One step

    def step(self, step: int) -> Metrics:
        """prompts -> engine -> samples -> rewards -> advantages -> packs -> update -> sync"""
        config, monitor = self.config, self._monitor
        monitor.times.clear()
        is_first_step = step == self._progress.first_step
        with monitor.timed("step"), _without_full_collections() if is_first_step else nullcontext():
            samples, metrics = self._collector.collect(step)  # generated and scored
            metrics |= self._collector.accept(step, samples)
            self.assign_advantages(samples)
            _log_samples(self.run, self.ranks, step, samples[: config.logger.max_samples])  # before a guard can trip
            lr = learning_rate(config.optimizer, step, config.grpo.max_num_steps)
            with monitor.timed("train"):
                metrics |= self.update(samples, lr)
            self.sync()
            self._collector.move_on()
            metrics |= rollout_metrics(samples) | _source_metrics(samples, config.data._named_train)
        measured = monitor.step_metrics(metrics["completion_tokens"], is_first_step)
        if is_first_step:
            gc.collect()
            gc.freeze()  # or each of vLLM's sleeps would search all that compiling has left, for a tenth of a second
        return {f"train/{name}": value for name, value in metrics.items()} | measured

    def assign_advantages(self, samples: Sequence[Sample]) -> None:
        _assign_advantages(samples, self.config, self.ranks)

    def update(self, samples: Sequence[Sample], lr: float) -> Metrics:
        """All optimizer steps of one rollout. Trainer and engine are compared before the first."""
        if not self._collector.is_on_policy(samples, self.policy.version):
            raise GuardError("The rollout was sampled with other weights than the trainer's: a sync was missed.")
        self.engine.sleep()
        batches = self._updater.make_batches(samples)
        evidence = self._collector.evidence(samples, self._updater.seen_before_update(batches), self.policy.version)
        probed = self._guard.probe(self.policy, evidence.probed)
        if not batches:
            nothing = dict.fromkeys(["loss", "grad_norm", "clip_fraction", "updates", "trained_tokens"], 0)
            return probed | {"lr": lr} | nothing
        trained = self._updater.optimise(batches, evidence, lr)
        pooled = pool_agreement(probed, trained) if evidence.probed and evidence.trained else {}
        return probed | {"lr": lr} | trained | pooled

    def sync(self) -> None:
        with self._monitor.timed("sync"):
            if self.engine.version != self.policy.version:
                self.engine.sync(self.policy.weights(), self.policy.version)

    # ---- The run

    def train(self) -> None:
        """Run the remaining steps, and export the model. A run that ends early saves first."""
        ranks, run, progress = self.ranks, self.run, self._progress
        ranks.step = progress.steps_done
        ranks._save_after_error = self._saver.save_after_error
        try:
            self._run_steps()
        except Stopped as stop:
            if run.first:  # of the abandoned step, which the resumed run repeats
                (run.folder / "samples" / f"step_{progress.steps_done + 1}.jsonl").unlink(missing_ok=True)
            if failure := self.save():
                raise ResourceError(failure) from stop
            raise Stopped(stop.reason, f"The same command resumes after step {progress.steps_done}.") from None
        except Exception as error:
            # With several ranks, end_with saves, once all of them have heard of the error.
            if ranks.size == 1 or isinstance(error, Disagreement):
                ranks._save_after_error()
            raise
        self.export()

    def _run_steps(self) -> None:
        ranks, run, progress = self.ranks, self.run, self._progress
        self.sync()
        self._saver.prepare_background()
        if ranks.from_first(lambda: self._validator.is_missing(progress.steps_done)):
            run.log_metrics(progress.steps_done, self.validate(progress.steps_done))
        run.bar.reset()  # or the start-up would count as the first step's time
        run.bar.n = run.bar.last_print_n = run.bar.initial = progress.steps_done
        longest_step = 0.0
        for step in range(progress.first_step, self.config.grpo.max_num_steps + 1):
            self.stop_if_asked(next_step_seconds=longest_step)
            ranks.step = step
            began = time.monotonic()
            metrics = self.step(step)
            with progress.lock:
                progress.steps_done, self._saver.unlogged = step, metrics
            try:
                if self._validator.is_due(step):
                    metrics |= self.validate(step)
            finally:
                self._saver.log_step()
            longest_step = max(longest_step, time.monotonic() - began)
            if run.first and (vision := self._inputs.files._vision):
                vision.store.remove_steps_before(step - self.config.grpo.carry_over_steps - 1)
            if ranks.from_first(functools.partial(run.wants_checkpoint, step)):
                self._saver.save_and_go_on(self.save, self._monitor)
        self._saver.wait()

    def stop_if_asked(self, next_step_seconds: float = 0.0) -> None:
        """Raise Stopped after a signal, or if another step and a save would not fit into checkpoint.time_limit."""
        needed = time.monotonic() - self.run.started_at + next_step_seconds + self._saver.seconds_to_stop
        is_out_of_time = next_step_seconds and needed > (self.config.checkpoint.time_limit or math.inf)
        self.ranks._stop_if_asked("checkpoint.time_limit" if is_out_of_time else "")

    def validate(self, step: int) -> Metrics:
        return self._validator.validate(step)

    def _teacher_kl(self, samples: Sequence[Sample]) -> float | None:
        assert self._setup.teacher
        self.engine.sleep()  # the forward passes need its room
        kl = self._setup.teacher.kl(self.policy, samples)
        self.sync()
        return kl

    def evaluate(self) -> None:
        """--eval: validate the checkpoint or the model, and train nothing."""
        step = self.ranks.step = self._progress.steps_done
        self.sync()
        self.run.log_metrics(step, self.validate(step))

    def save(self, prune: bool = True) -> str | None:
        """Write a checkpoint of the last whole step, unless there is one. Returns what went wrong."""
        self._saver.wait()
        if self._progress.steps_done == self._progress.steps_saved:
            return None
        with self._progress.lock, self._monitor.timed("save"):
            return self._saver.write(prune)

    def export(self) -> None:
        """Write final/."""
        setup = self._setup
        self.engine.sleep()  # gathering needs the room of the KV cache
        try:
            with self._monitor.timed("export"):
                report = setup.files._tuning.export(self.policy, setup.dtype, self.run.folder / "final")
        except ResourceError as error:
            advice = f"With more room, the same command resumes after step {self._progress.steps_saved}."
            raise ResourceError(f"{error}\n{advice}") from error
        self.run.say(report)
        if self.engine.version != self.policy.version:
            self.engine._defer(self.sync)  # for a program that goes on to generate


def _report_finished_run(run: Run) -> None:
    config = run.config
    run.say(f"{run.folder} already holds the finished run. To go on, raise grpo.max_num_steps.")
    if config.model.lora and config.model.lora.merge and not (run.folder / "final" / "merged").exists():
        run.say(f"To merge its adapter now, use {_tool_command('export')} with --merge.")
    if config.checkpoint.resume_from:
        run.say("checkpoint.resume_from applies once. To start from there again, choose a new output_dir.")


def _check_cluster(config: Config) -> None:
    if not (cluster := _shipped_tool("cluster.py")):
        raise ConfigError("--check-cluster needs launch/ beside the script, or the installed package.")
    config.guard.hang_timeout = chosen(config.guard.hang_timeout, 180.0)
    ranks = Ranks()
    ranks.step = 0  # past the start-up, for which the watchdog would wait for hours
    watchdog = Watch(config, ranks, sys.stderr)
    for line in cluster.check(ranks, Path(config.output_dir).expanduser().absolute()):
        ranks._stop_if_asked()
        if ranks.first:
            print(line, flush=True)
    watchdog.close()
    dist.destroy_process_group()
    report_outcome({"code": 0, "stopped": False, "message": ""})


def _open_run(arguments: Sequence[str] | None) -> Run | None:
    """Read the command line and open the run's folder. A dry run or a cluster's check is done here: None."""
    try:
        options, config = parse_command(arguments)
        if options.dry_run:
            if os.environ.get("RANK", "0") == "0":
                speeds = {name: getattr(options, name) for name in ("gpu_bandwidth", "node_bandwidth", "tflops")}
                dry_run(config, options.ranks, options.gpu_gib, options.gpus_per_node, **speeds)
            return None
        if options.check_cluster:
            _check_cluster(config)
            return None
        if options.eval and not config.data.validation:
            raise ConfigError("--eval needs data.validation.")
        return Run(config, options.eval)
    except RunError:
        has_peers = int(os.environ.get("WORLD_SIZE", "1")) > 1 and "--dry-run" not in (arguments or sys.argv)
        if has_peers and not dist.is_initialized():
            divert_output(Path(os.devnull))
            Ranks()  # the others may have no such error, and would wait for this rank
        raise


def main(arguments: Sequence[str] | None = None) -> None:
    console = os.fdopen(os.dup(2), "w", errors="backslashreplace")  # stderr itself is soon diverted to a log
    run = ranks = None
    try:
        run = _open_run(arguments)
        if run is None:
            return
        ranks = Ranks()
        watchdog = Watch(run.config, ranks, console)
        if ranks.from_first(lambda: run.is_finished):
            _report_finished_run(run)
        elif run.evaluating:
            Trainer(run.config, run, ranks).evaluate()
        else:
            Trainer(run.config, run, ranks).train()
        run.bar.close()
        watchdog.close()
        run.close()
        dist.destroy_process_group()
        report_outcome({"code": 0, "stopped": False, "message": ""})
    except (Exception, KeyboardInterrupt) as error:
        if run:
            exit_code, _ = explain_failure(error, "")
            run.close(exit_code)
        if ranks:
            end_with(error, console, ranks.phase, ranks._save_after_error)
        end_with(error, console)


# ============================================================ Released names
# Programs written against earlier releases use these. Each hands on to the code above, which needs none of them.
# tests/stored/interface.txt lists all that was released.


_DELEGATES: dict[tuple[type, str], Callable[..., Any]] = {}  # the methods below, by their class and name


def _extends(owner: type) -> Callable[[type], type]:
    """Give `owner` the members of the decorated class. mypy does not see them, which keeps the script off them."""

    def attach(members: type) -> type:
        for name, member in vars(members).items():
            if inspect.isfunction(member) or not name.startswith("__"):
                setattr(owner, name, member)
            if inspect.isroutine(member) and not name.startswith("_"):
                _DELEGATES[owner, name] = getattr(owner, name)
        return members

    return attach


def _moved(path: str) -> property:
    """An attribute that now lives at this dotted path."""
    parent, _, name = path.rpartition(".")
    holder = operator.attrgetter(parent)
    return property(
        lambda self: getattr(holder(self), name),
        lambda self, value: setattr(holder(self), name, value),
        lambda self: delattr(holder(self), name),
    )


def _as_stream(name: str) -> property:
    return property(lambda self: self.streams[name], lambda self, values: self.streams.update({name: values}))


Drawn = dict[str, tuple[list[int], list[float]]]  # for each running request, its tokens and logprobs so far


def parse_arguments(arguments: Sequence[str] | None = None) -> Config:
    return parse_command(arguments)[1]


def read_rows(source: SourceConfig) -> Iterator[Any]:
    return (row for _, _, row in _Rows(source))


def token_losses(
    logprobs: Tensor, advantages: Tensor, sampled: Tensor, previous: Tensor | None, reference: Tensor | None,
    config: LossConfig, sequences: Tensor | None = None, entropies: Tensor | None = None,
    untruncated: Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:  # fmt: skip
    previous = logprobs.detach() if previous is None else previous
    inputs = LossInputs(logprobs, advantages, sampled, previous, reference, sequences, entropies, untruncated)
    return _built_in_token_losses(inputs, config)


_built_in_token_losses, _released_token_losses = _token_losses, token_losses


def _through_token_losses(inputs: LossInputs, config: LossConfig) -> tuple[Tensor, dict[str, Tensor]]:
    """Stands in for `_token_losses` once a program has replaced `token_losses`."""
    arguments = inputs.logprobs, inputs.advantages, inputs.engine_logprobs, inputs.previous, inputs.reference, config
    return token_losses(*arguments, inputs.sequences, entropies=inputs.entropies, untruncated=inputs.untruncated)


def plan_memory(config: Config, shape: ModelShape, ranks: int, free_bytes: int | None, max_length: int) -> MemoryPlan:
    return MemoryBudget(config, shape, Layout.of(config.vllm, ranks)).plan(free_bytes, max_length)


class Float32Product(torch.autograd.Function):
    """hidden @ weight.T in float32, with a gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return float32_product(hidden, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        hidden, weight = ctx.saved_tensors
        gradient = gradient.to(weight.dtype)
        return gradient @ weight, gradient.T @ hidden


_UNSET: Any = object()
_init_sample = Sample.__init__


@_extends(Sample)
class _ReleasedSample:
    def __init__(
        self: Any, prompt: Prompt, group: int, index: int, token_ids: np.ndarray, chosen: np.ndarray = _UNSET,
        logprobs: np.ndarray = _UNSET, versions: np.ndarray = _UNSET, engine: int = 0, completion: str = "",
        finish_reason: str = "", rewards: dict[str, float | None] = _UNSET, failures: dict[str, str] = _UNSET,
        logged_metrics: list[tuple[str, float]] = _UNSET, logged_columns: dict[str, Any] = _UNSET,
        reward: float | None = _UNSET, advantage: float = _UNSET, dropped: bool = _UNSET,
        experts: np.ndarray | None = _UNSET, dialogue: Dialogue | None = None, awaits_reply: bool = False,
        episode: Episode | None = None, stale_cache_end: int = _UNSET, *,
        streams: dict[str, np.ndarray] | None = None, part: int = 0, outcome: _Outcome | None = None,
        images: tuple[Image, ...] = (),
    ) -> None:  # fmt: skip
        """Also takes the fields that have moved. It copies their homes, so dataclasses.replace spares the original."""
        given = locals()
        _init_sample(
            self, prompt, group, index, token_ids, engine, completion, finish_reason, dialogue, awaits_reply, episode,
            streams=dict(streams or {}), part=part, outcome=copy.copy(outcome or _Outcome()), images=images,
        )  # fmt: skip
        for name in ("chosen", "logprobs", "versions", "experts", "stale_cache_end", *vars(self.outcome)):
            if given.get(name, _UNSET) is not _UNSET:
                setattr(self, name, given[name])

    def __copy__(self: Any) -> Sample:
        return replace(self)

    chosen = _as_stream("loss_mask")
    logprobs = _as_stream("logprobs")
    versions = _as_stream("versions")
    rewards = _moved("outcome.rewards")
    failures = _moved("outcome.failures")
    logged_metrics = _moved("outcome.logged_metrics")
    logged_columns = _moved("outcome.logged_columns")
    reward = _moved("outcome.reward")
    advantage = _moved("outcome.advantage")
    dropped = _moved("outcome.dropped")

    @property
    def experts(self: Any) -> np.ndarray | None:
        return _input_routes(self)

    @experts.setter
    def experts(self: Any, routes: np.ndarray | None) -> None:
        self.streams.pop("routes", None)
        if routes is not None:
            self.streams["routes"] = np.insert(routes, 0, 0, axis=0)

    @property
    def stale_cache_end(self: Any) -> int:
        return int(np.sum(self.streams.get("stale_cache", 0)))

    @stale_cache_end.setter
    def stale_cache_end(self: Any, end: int) -> None:
        self.streams.pop("stale_cache", None)
        if end:
            self.streams["stale_cache"] = np.arange(len(self.token_ids)) < end


@_extends(ModelFiles)
class _ReleasedModelFiles:
    def render(self: Any, content: str | list[Message], system: str | None, data: DataConfig) -> tuple[str, list[int]]:
        text = self._prompt_text(content, system, data)
        return text, self.encode(text)


@_extends(Worker)
class _ReleasedWorker:
    def serve(self: Any, jobs: queue.SimpleQueue[Any]) -> None:
        self._serve((call, _Deadline(end - time.monotonic()), future) for call, end, future in iter(jobs.get, None))

    @staticmethod
    async def awaited(result: Awaitable[Any], deadline: float) -> Any:
        """With a fixed deadline on the monotonic clock."""
        left = _Deadline(deadline - time.monotonic())
        try:
            async with asyncio.timeout_at(deadline) as limit:
                return await Worker._awaited_in_time(result, left)
        except TimeoutError as error:
            raise TimedOut if limit.expired() else error from None


@_extends(Reward)
class _ReleasedReward:
    def uses_signals(self: Any) -> bool:
        return self._sets_alarms


@_extends(ToolCalls)
class _ReleasedToolCalls:
    parser = _moved("_parser.parser")
    request = _moved("_parser.request")


@_extends(Policy)
class _ReleasedPolicy:
    zero = _moved("_zero.engine")
    state = _moved("_zero.state")

    def adapter_weights(self: Any) -> Iterator[tuple[str, Tensor]]:
        return _adapter_weights(self)

    def fill(self: Any, name: str, tensor: Tensor, stored: Mapping[str, StoredFile]) -> None:
        self.files._tuning.fill(self, name, tensor, stored)


@_extends(Engine)
class _ReleasedEngine:
    bursts = _moved("_vllm.multi_step")
    reports_routing = _moved("_vllm.reports_routing")
    requantised = _moved("_vllm.requantised")
    tokens_drawn = _moved("_requests.sampled_tokens")

    @property
    def llm(self: Any) -> Any:
        self._catch_up()
        return self._vllm.llm

    @property
    def model(self: Any) -> Any:
        self._catch_up()
        return self._vllm.model

    @property
    def paused(self: Any) -> dict[Hashable, tuple[str, int | None]]:
        return {key: (request.name, request.prefilled_by) for key, request in self._requests.paused.items()}

    @property
    def routes(self: Any) -> dict[str, list[np.ndarray]]:
        return {name: request.routes for name, request in self._requests.running.items() if request.routes}

    def connect_routers(self: Any) -> None:
        self._vllm.connect_routers()

    def tensors(self: Any, sent: Container[str]) -> dict[str, Tensor]:
        self._catch_up()
        return self._vllm.tensors(sent)

    def generate(
        self: Any, groups: Sequence[list[Sample]], sampling: Sampling, seed: int,
        ahead: Sequence[list[Sample]] | None = None,
    ) -> Iterator[list[Sample]]:  # fmt: skip
        if ahead is None:
            for sample in itertools.chain(*groups):
                sample.finish_reason = ""  # that of an earlier call
        yield from Rollout(self, groups, sampling, seed, ahead).run()

    def rounds(
        self: Any, due: Collection[int] | None = None, awaiting: Collection[Sample] = (),
        owes_evidence: Callable[[], bool] = lambda: False,
    ) -> Iterator[bool]:  # fmt: skip
        if due is None:
            return self._until_idle(awaiting)
        return _until_none_is_due(self, lambda: bool(due) or owes_evidence(), awaiting)

    def step(self: Any, drawn: Drawn) -> Iterator[tuple[str, list[int], list[float], str]]:
        requests = _Requests(self)
        for name, (token_ids, logprobs) in drawn.items():
            known = self._requests.running.get(name) or _Request(name, _UNSET, self.version, [])
            requests.running[name] = replace(known, token_ids=token_ids, logprobs=logprobs)
        for request in requests.step():
            yield request.name, *drawn.pop(request.name), request.finish_reason


class Rollout(_CarryingRollout):
    """A rollout with carry-over, or without it if `ahead` is None."""

    def __init__(
        self, engine: Engine, groups: Sequence[list[Sample]], sampling: Sampling, seed: int,
        ahead: Sequence[list[Sample]] | None,
    ) -> None:  # fmt: skip
        super().__init__(engine, groups, sampling, seed, ahead or [])
        self.carries = ahead is not None

    def generate(self) -> Iterator[list[Sample]]:
        return super().generate() if self.carries else _Rollout.generate(self)

    def rounds(self) -> Iterator[bool]:
        return super().rounds() if self.carries else _Rollout.rounds(self)

    def admit(self) -> None:
        return super().admit() if self.carries else _Rollout.admit(self)

    def unpause(self) -> None:
        super().unpause()
        self.in_flight.abort_paused()

    def take(self, name: str, token_ids: list[int], logprobs: list[float]) -> Sample:
        request = self.in_flight.running.pop(name)
        request.token_ids, request.logprobs = token_ids, logprobs
        self.flush(request)
        return request.sample

    @property
    def requests(self) -> dict[str, Sample]:
        return {name: request.sample for name, request in self.in_flight.running.items()}

    @property
    def drawn(self) -> Drawn:
        return {name: (request.token_ids, request.logprobs) for name, request in self.in_flight.running.items()}

    @property
    def began_with(self) -> dict[str, int | None]:
        return {name: request.prefilled_by for name, request in self.in_flight.running.items()}


@_extends(CarryOver)
class _ReleasedCarryOver:
    def everyone(self: Any) -> list[Sample]:
        return self.engine.ranks._gather_lists(self._begun())


@_extends(Checkpoint)
class _ReleasedCheckpoint:
    def carried(self: Any) -> dict[tuple[int, int], dict[str, Any]]:
        return _read_carried(self, lambda _: True)

    def check_lora(self: Any, scales: dict[str, float], shapes: dict[str, list[int]]) -> None:
        _check_same_lora(self, scales, shapes)

    @staticmethod
    def write(
        folder: Path, policy: Policy, config: Config, facts: dict[str, Any], carried: Iterable[Sample] = ()
    ) -> str | None:
        tensors = itertools.chain.from_iterable(map(carried_tensors, carried))
        return _CheckpointWriter(folder, policy).write(config, facts, tensors if policy.ranks.first else ())


@_extends(Run)
class _ReleasedRun:
    def export(self: Any, weights: _NamedTensors, files: ModelFiles, dtype: torch.dtype) -> None:
        self.say(_export_weights(weights, files, dtype, self.folder / "final", self.first))

    def export_adapter(self: Any, policy: Policy, settings: peft.LoraConfig, merged_in: torch.dtype | None) -> None:
        self.say(_export_adapter(policy, settings, merged_in, self.folder / "final"))


Inputs.register(Trainer)


_init_trainer, _load_source = Trainer.__init__, Inputs.load_source


@contextmanager
def _whole_samples(collector: _Collector) -> Iterator[None]:
    before, collector.shares_tokens = collector.shares_tokens, True
    try:
        yield
    finally:
        collector.shares_tokens = before


@_extends(Trainer)
class _ReleasedTrainer:
    """These call the method of a part's class, since `_follow_overrides` may point the part's own one back here."""

    def __init__(self: Any, config: Config, run: Run, ranks: Ranks | None = None) -> None:
        def load_source(inputs: Inputs, *arguments: Any) -> list[Prompt]:
            self._inputs = inputs
            return self.load_source(*arguments)

        with ExitStack() as patches:
            if _is_overridden(self, "load_source"):  # which may change the list that it gets
                patches.enter_context(_patched(Inputs, "load_source", load_source))
                patches.enter_context(_patched(Inputs, "_cache_of", lambda *_: None))
            _init_trainer(self, config, run, ranks)

    layout = _moved("_inputs.layout")
    say = _moved("_inputs.say")
    files = _moved("_inputs.files")
    dialogues = _moved("_inputs.dialogues")
    validation_sets = _moved("_inputs.validation_sets")
    max_length = _moved("_inputs.max_length")
    dtype = _moved("_setup.dtype")
    shapes = _moved("_setup.shapes")
    scorer = _moved("_inputs.scorer")
    sampling = _moved("_inputs.sampling")
    prompts = _moved("_collector.stream.prompts")
    reference = _moved("_updater.reference")
    times = _moved("_monitor.times")
    memory = _moved("_monitor.memory")
    first_step = _moved("_progress.first_step")
    steps_done = _moved("_progress.steps_done")
    steps_saved = _moved("_progress.steps_saved")
    save_seconds = _moved("_saver.seconds")

    @property
    def lora_scales(self: Any) -> dict[str, float]:
        return lora_scales(self._setup.outline)

    @property
    def carry(self: Any) -> CarryOver | None:
        return getattr(self._collector, "carry", None)

    @property
    def first_draw(self: Any) -> int:
        return self._collector.stream.first_draw

    @first_draw.setter
    def first_draw(self: Any, draw: int) -> None:
        self._collector.stream.offset += draw - self.first_draw
        self._collector.stream.first_draw = draw

    @property
    def extra_draws(self: Any) -> int:
        return self.draws(self.first_step).start - self.first_draw

    @extra_draws.setter
    def extra_draws(self: Any, count: int) -> None:
        self._collector.stream.offset += count - self.extra_draws

    def load_source(self: Any, title: str, source: SourceConfig, sampling: Sampling) -> list[Prompt]:
        return _load_source(self._inputs, title, source, sampling)

    def is_validated(self: Any, step: int) -> bool:
        return _Validator.is_due(self._validator, step)

    def lacks_validation(self: Any) -> bool:
        return _Validator.is_missing(self._validator, self.steps_done)

    def draws(self: Any, step: int) -> range:
        return _PromptStream.draws(self._collector.stream, step)

    def timed(self: Any, phase: str) -> AbstractContextManager[None]:
        return _Monitor.timed(self._monitor, phase)

    def memory_metrics(self: Any) -> Metrics:
        return _Monitor.memory_metrics(self._monitor)

    def roll_out(
        self: Any, prompts: Mapping[int, Prompt], size: int, sampling: Sampling, seed: int, steps_done: int
    ) -> list[Sample]:
        with _whole_samples(self._collector):
            return _Collector.roll_out(self._collector, prompts, size, sampling, seed, steps_done)

    def fill_batch(self: Any, step: int) -> tuple[list[Sample], Metrics]:
        _follow_overrides(self)
        with _whole_samples(self._collector):
            return _Collector.collect(self._collector, step)

    def complete(
        self: Any, groups: list[list[Sample]], sampling: Sampling, seed: int, steps_done: int,
        ahead: list[list[Sample]] | None = None,
    ) -> list[Sample]:  # fmt: skip
        rollout: Any = SimpleNamespace(groups=groups, run=lambda: self.engine.generate(groups, sampling, seed, ahead))
        with _whole_samples(self._collector):
            return _Collector.generate_and_score(self._collector, rollout, steps_done)

    def make_batches(self: Any, samples: Sequence[Sample]) -> list[Batch]:
        return _Updater.make_batches(self._updater, samples)

    def score_ahead(self: Any, batches: Sequence[Batch], agreement: Agreement) -> None:
        _Updater.score_ahead(self._updater, batches, agreement)

    def optimise(self: Any, batches: list[Batch], compared: Sequence[Sample], lr: float) -> Metrics:
        evidence = _Evidence(compared, [], self.policy.version if self.carry else None)
        return _Updater.optimise(self._updater, batches, evidence, lr)

    def probe(self: Any, samples: Sequence[Sample], covered_engines: set[int]) -> Metrics:
        return _Guard.probe(self._guard, self.policy, _few_of_each_engine(samples, covered_engines))

    def check_agreement(self: Any, agreement: TokenStatistics, compared: Iterable[Sample]) -> Metrics:
        return _Guard.check(self._guard, agreement, compared)

    def save_worst(self: Any, agreement: TokenStatistics, batch_error: float | None) -> str:
        return _Guard.save_worst(self._guard, agreement, batch_error)


def _is_overridden(instance: object, name: str) -> bool:
    """Whether a program has replaced a delegate: in a subclass, in the class itself, or on this instance."""
    method = getattr(instance, name)
    return getattr(method, "__func__", method) not in _DELEGATES.values()


def _follow_overrides(trainer: Any) -> None:
    """The parts call no delegate. Where a program has overridden one, have them call it, or else warn."""

    def complete(rollout: _Rollout, steps_done: int) -> list[Sample]:
        ahead = getattr(rollout, "ahead", None)
        return trainer.complete(rollout.groups, rollout.sampling, rollout.seed, steps_done, ahead)

    collector, updater, guard, validator = trainer._collector, trainer._updater, trainer._guard, trainer._validator
    hooks = {
        "is_validated": (validator, "is_due", lambda step: trainer.is_validated(step)),
        "lacks_validation": (validator, "is_missing", lambda _: trainer.lacks_validation()),
        "draws": (collector.stream, "draws", lambda step: trainer.draws(step)),
        "timed": (trainer._monitor, "timed", lambda phase: trainer.timed(phase)),
        "memory_metrics": (trainer._monitor, "memory_metrics", lambda: trainer.memory_metrics()),
        "fill_batch": (collector, "collect", lambda step: trainer.fill_batch(step)),
        "roll_out": (collector, "roll_out", lambda *arguments: trainer.roll_out(*arguments)),
        "complete": (collector, "generate_and_score", complete),
        "generate": (collector, "generate_and_score", complete),  # the engine's, which `complete` calls
        "make_batches": (updater, "make_batches", lambda samples: trainer.make_batches(samples)),
        "score_ahead": (updater, "score_ahead", lambda *arguments: trainer.score_ahead(*arguments)),
        "optimise": (
            updater,
            "optimise",
            lambda batches, evidence, lr: trainer.optimise(batches, evidence.trained, lr),
        ),
        "probe": (guard, "probe", lambda _, samples: trainer.probe(samples, set())),
        "check_agreement": (guard, "check", lambda *arguments: trainer.check_agreement(*arguments)),
        "save_worst": (guard, "save_worst", lambda *arguments: trainer.save_worst(*arguments)),
    }
    instances = {Trainer: trainer, Engine: trainer.engine, Policy: trainer.policy, Run: trainer.run}
    handled = vars(trainer).setdefault("_handled_overrides", {"load_source"})
    for owner, name in _DELEGATES:
        if name not in handled and _is_overridden(instances.get(owner, owner), name):
            handled.add(name)
            if name in hooks:
                setattr(*hooks[name])
            else:
                trainer.run.say(f"Warning: the program replaces {owner.__name__}.{name}, which no longer is called.")
    if token_losses is not _released_token_losses:
        globals()["_token_losses"] = _through_token_losses
    readers = _replaced(trainer, _READ_ALL_SAMPLES)
    if readers and trainer.ranks.size > 1 and "whole samples" not in handled:
        handled.add("whole samples")
        trainer.run.say(f"The program replaces {readers[0]}, so every rank gets all samples whole.")
    collector.shares_tokens = bool(readers)
    trainer._saver.must_block = bool(_replaced(trainer, _ACT_ON_CHECKPOINTS))


def _replaced(trainer: Any, originals: Mapping[str, object]) -> list[str]:
    """Those of the functions and methods that a program has replaced: in a subclass, a class or an instance."""
    owners = {"Trainer": trainer, "Policy": trainer.policy, "Run": trainer.run, "Scorer": trainer.scorer}
    owners |= {"Dialogues": trainer.dialogues, "CarryOver": trainer.carry}
    replaced = []
    for path, original in originals.items():
        owner, _, name = path.rpartition(".")
        current = getattr(owners[owner] or globals()[owner], name) if owner else globals()[name]
        if getattr(current, "__func__", current) not in (original, _Agents.check_failures):
            replaced.append(path)
    return replaced


def _as_they_are(paths: str) -> dict[str, object]:
    return {path: operator.attrgetter(path)(SimpleNamespace(**globals())) for path in paths.split()}


def _following_overrides(method: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(method)
    def call(self: Trainer, *arguments: Any, **keywords: Any) -> T:
        _follow_overrides(self)
        return method(self, *arguments, **keywords)

    return call


for _name in ("train", "step", "update", "validate"):
    setattr(Trainer, _name, _following_overrides(getattr(Trainer, _name)))

# The loop gives these the samples of all ranks. A replacement may read their tokens, which a summary does not have.
_READ_ALL_SAMPLES = _as_they_are("""
    Trainer.assign_advantages Trainer.update Trainer.make_batches Trainer.score_ahead Trainer.optimise Trainer.probe
    Trainer.check_agreement Policy.make_packs Run.log_samples Scorer.check_failures Dialogues.check_failures
    CarryOver.newest by_group has_signal bundle_samples bundle_tokens share_a_prompt few_to_probe sample_metrics
    rollout_metrics validation_metrics staleness_metrics write_jsonl
""")
_ACT_ON_CHECKPOINTS = _as_they_are("Trainer.save Run.prune_checkpoints")

# `from train_grpo import *` has always given every name without an underscore.
__all__ += [name for name in globals() if not name.startswith("_") and name not in __all__]

if __name__ == "__main__":
    main()
