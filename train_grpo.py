"""GRPO for language models, with the policy in ZeRO-3 and a vLLM engine on the same ranks.

    torchrun --nproc-per-node 8 train_grpo.py [--config FILE] [key.path=value ...]
    deepspeed --num_gpus 8 train_grpo.py [--config FILE] [key.path=value ...]
    python train_grpo.py [--config FILE] [key.path=value ...]

A step samples a group of completions for each prompt and minimises the mean over their tokens of

    w * max(-A * r, -A * clip(r, 1 - ratio_clip_min, 1 + ratio_clip_max)) + kl_penalty * KL(policy, reference)

A is the sample's reward, standardised within its group. r is policy / previous policy. w is previous
policy / engine, truncated. Each part is a setting, and configs/algorithms/ combines them into DAPO, GSPO and others.
`--help` lists every setting. The same command resumes a run that was stopped.
"""

# Sections, each using only those above it:
# Errors, Config, Ranks, LoRA, Data, Rewards, Dialogues, Objective, Packing, Layout, Memory, Policy, Engine,
# Checkpoints, Run, Watch, Loop.
# Slow libraries are imported where they are needed, so that --help and a config error answer at once.

from __future__ import annotations

import argparse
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
import importlib.metadata
import importlib.util
import inspect
import itertools
import json
import lzma
import math
import numbers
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
import textwrap
import threading
import time
import traceback
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from statistics import fmean, median_low, pstdev
from types import ModuleType, SimpleNamespace
from typing import Annotated, Any, Literal, NoReturn, Self, TextIO, TypeVar, cast, get_args

import numpy as np
import psutil
import pydantic
import torch
import torch.distributed as dist
import torch.nn.functional as F
import xxhash
import yaml
from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

__version__ = "0.2.0"

T = TypeVar("T")
Metrics = dict[str, float]
Message = dict[str, Any]  # of a chat
GIB = 1 << 30


# ============================================================ Errors


class RunError(Exception):
    """A failure whose message says all there is to say, so no traceback is shown."""

    exit_code = 1


class ConfigError(RunError, ValueError):
    """The settings, the data or the model cannot work."""

    exit_code = 2


class GuardError(RunError):
    """Trainer and engine disagree, or a number is not finite."""

    exit_code = 3


class Disagreement(GuardError):
    """Found by all ranks at once, while the weights are still those of the last whole step."""


class RewardError(RunError):
    """A reward failed."""

    exit_code = 4


class ResourceError(RunError):
    """Memory or disk space ran out."""

    exit_code = 5


class Stopped(RunError):
    """No failure: the run ends early because it was asked to."""

    def __init__(self, reason: str, consequence: str = "") -> None:
        super().__init__(f"Stopped by {reason}. {consequence}")
        self.reason, self.exit_code = reason, 130 if reason == "Ctrl-C" else 0


class _NetworkError(RunError):
    """A service could not be reached. Its exit code is that of a crash, so the launcher tries again."""


class _RankLost(RunError):
    """A rank died or froze, and its shards with it."""


def _error_chain(error: BaseException) -> list[BaseException]:
    """With the errors behind it, also those that `from None` hides."""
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
    """For an input that may have to be downloaded. Only a network fault is worth another attempt."""
    if _is_network_fault(cause):
        return _NetworkError(f"{message}\nThis looks like a network fault, so the same command may work later.")
    return ConfigError(message)


def excerpt(value: object, limit: int = 200) -> str:
    """Quote someone else's text for a terminal: short, with control characters escaped."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


# ============================================================ Config

BUILT_IN_REWARDS = ("math", "exact_match", "format", "environment")
OVERLONG_PENALTY = "overlong_penalty"  # its name among a sample's rewards
# The memory plan and the agreement of trainer and engine rest on these, so vllm.kwargs may not change them.
RESERVED_VLLM_KWARGS = {
    "model", "dtype", "distributed_executor_backend", "logprobs_mode", "generation_config", "quantization",
    "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "enable_expert_parallel",
    "enable_sleep_mode", "max_model_len", "gpu_memory_utilization", "kv_cache_memory_bytes",
}  # fmt: skip
# pydantic reports each member of a union such as `bool | "auto"` under a name of its own.
UNION_MEMBER = r"bool$|str$|list\[|literal\[|constrained-|function-before\["

# LaTeX's commands after their first letter has become an escape. Tabs and line breaks also come before other words.
_SWALLOWED_COMMAND = re.compile(
    r"[\a\x08\v][a-zA-Z]+|\f(?:ra[ck]|box|orall|lat|rown)|\x1b(?:psilon|xp|ta|ll|quiv|nd|mp[ht]|xists)"
    r"|\t(?:imes|heta|riangle|herefore|frac|extstyle|(?:ext(?:bf|it|rm)?|ilde) ?\{)"
    r"|\r(?:ight|ho\b|angle|ceil|floor|vert)|\n(?:abla|otin\b|eq\b(?! *[=(:.]))"
    r"|\u2028(?:eft|ambda|ong)|\u2029[hs]?i\b"
    r"|(?:\t(?:an|au|o)|(?<=[ $])\n(?:e|u|mid)|\rm)\b(?=[^$\n\t]{0,40}\$(?![\w{(]))"  # short ones, within a formula
)


def _shipped_files() -> Path:
    """The folder of configs/ and launch/: the checkout, or the one that a wheel installs beside this script."""
    here = Path(__file__).absolute().parent
    in_checkout = (here / "configs" / "algorithms").is_dir() and (here / "launch").is_dir()
    if not in_checkout and (here / "train_grpo_files").is_dir():
        return here / "train_grpo_files"
    return here


def _or_shipped(name: str | Path, folder: Path = Path()) -> Path:
    """`name` in `folder`. If it is not there and begins with configs/, the file that came with the trainer."""
    own, shipped = folder / name, _shipped_files() / name
    if not own.exists() and Path(name).parts[:1] == ("configs",) and shipped.is_file():
        return shipped
    return own


def _tool_command(subcommand: str) -> str:
    """How a message names the tool launch/SUBCOMMAND.py."""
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
    if file.endswith(".py") and not Path(file := locate(file, info)).is_file():
        raise ValueError(f"{file} is neither in the working directory nor beside the config")
    return f"{file}:{function}"


def locate_reward(name: str, info: pydantic.ValidationInfo) -> str:
    if name not in BUILT_IN_REWARDS and ":" not in name:
        choices = ", ".join(BUILT_IN_REWARDS)
        advice = did_you_mean(name, BUILT_IN_REWARDS) or " A module's function is MODULE:FUNCTION."
        raise ValueError(f"{name!r} is none of {choices} or FILE.py:FUNCTION.{advice}")
    return name if name in BUILT_IN_REWARDS else locate_function(name, info)


def locate_tool(spec: str, info: pydantic.ValidationInfo) -> str:
    return spec if spec.isidentifier() else locate_function(spec, info)


def check_template(template: str) -> str:
    if "{prompt}" not in template:
        raise ValueError("must contain {prompt}")
    return template


def read_template_file(kwargs: dict[str, Any], info: pydantic.ValidationInfo) -> dict[str, Any]:
    """transformers would take a path for a template, and every prompt would be that path."""
    template = kwargs.get("chat_template")
    if not isinstance(template, str) or "{" in template or template.isidentifier():  # a name of one of the model's
        return kwargs
    try:
        return kwargs | {"chat_template": Path(locate(template, info)).read_text("utf-8-sig")}
    except OSError as error:
        raise ValueError(f"chat_template is neither a Jinja template nor a file of one: {error}") from error


class _Spelled:
    """A value of YAML's that remembers how it was typed. As text, 2026.10 is not 2026.1, and no is not false."""

    text: str
    value: bool | int | float

    def __str__(self) -> str:  # which pydantic asks for where a setting is text
        return self.text


class _SpelledInt(_Spelled, int):
    """Or a boolean, which has no subclasses."""


class _SpelledFloat(_Spelled, float):
    pass


def _map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, dict):
        return {_unspelled(key): _map_leaves(value, change) for key, value in tree.items()}
    return [_map_leaves(item, change) for item in tree] if isinstance(tree, list) else change(tree)


def _unspelled(value: Any) -> Any:
    return value.value if isinstance(value, _Spelled) else value


def _as_typed(value: Any) -> Any:
    return (
        json.dumps(value) if isinstance(value, bool) else str(value) if isinstance(value, int | float | date) else value
    )


class _Arguments(dict[str, Any]):
    """A free-form mapping, and what was typed for it."""

    def __init__(self, given: dict[str, Any]) -> None:
        super().__init__(read_booleans(_map_leaves(given, _unspelled)))
        self.given = given

    def as_given(self, name: str) -> Any:
        """Unless a program has changed it since."""
        is_unchanged = name in self.given and _Arguments({name: self.given[name]})[name] == self[name]
        return self.given[name] if is_unchanged else self[name]


for _dumper in (yaml.SafeDumper, yaml.Dumper):
    _dumper.add_representer(_Arguments, yaml.SafeDumper.represent_dict)


def _dump_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """A saved "True" keeps its quotes."""
    if not isinstance(arguments, _Arguments):
        return arguments
    return {name: _map_leaves(arguments.as_given(name), _unspelled) for name in arguments}


def _restore_text(arguments: dict[str, Any], function: Callable[..., Any]) -> None:
    """Give a parameter that is typed as text what was typed for it. The config then saves it as text."""

    def fits(value: Any, annotation: Any) -> bool:
        for form in (value, tuple(value)) if isinstance(value, list) else (value,):
            with suppress(Exception):  # pydantic does not know every annotation
                pydantic.TypeAdapter(annotation).validate_python(form, strict=True)
                return True
        return False

    with suppress(TypeError, ValueError):  # no signature
        parameters = inspect.signature(function).parameters
        with suppress(Exception):  # an annotation may name what only a type checker imports
            parameters = inspect.signature(function, eval_str=True).parameters
        for name in arguments.keys() & parameters.keys():
            given = arguments.as_given(name) if isinstance(arguments, _Arguments) else arguments[name]
            text, parameter = _map_leaves(given, _as_typed), parameters[name]
            if parameter.annotation is parameter.empty:
                is_text = isinstance(parameter.default, str) and isinstance(given, str)
            else:
                is_text = fits(text, parameter.annotation) and not fits(arguments[name], parameter.annotation)
            arguments[name] = text if is_text else arguments[name]


def _swallowed_backslash(text: str) -> str | None:
    """In JSON and in YAML's double quotes, \\boxed is a backspace and "oxed". Says so, if that has happened."""
    if not (found := _SWALLOWED_COMMAND.search(text)):
        return None
    letter = "abtnvfreLP"["\a\b\t\n\v\f\r\x1b\u2028\u2029".index(found[0][0])]
    command = f"\\{letter}{found[0][1:].rstrip('{')}"
    return f"the \\{letter} of {command} was read as a control character; write \\{command}"


def read_booleans(value: Any) -> Any:
    """Free-form mappings have no schema to tell that "False" is false."""
    if isinstance(value, dict):
        return {key: read_booleans(item) for key, item in value.items()}
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value


def only(supported: object, feature: str) -> AfterValidator:
    """A key that is part of the interface, although only one of its values works."""

    def check(value: T) -> T:
        if value != supported:
            raise ValueError(f"{feature} is not supported; leave this at {json.dumps(supported)}")
        return value

    return AfterValidator(check)


def read_duration(value: Any) -> Any:
    """Seconds, from a number of them, from 3h30m, or from Slurm's [DAYS-]HOURS:MINUTES:SECONDS."""
    if not isinstance(value, str):
        return value
    text, units = value.lower().replace(" ", ""), {"d": 86400, "h": 3600, "m": 60, "s": 1}
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):
        return sum(int(part or 0) * unit for part, unit in zip(clock.groups(), units.values(), strict=True))
    if re.fullmatch(r"(\d+(\.\d+)?(d|h|min|m|s))+", text):
        return sum(float(number) * units[unit] for number, unit in re.findall(r"([\d.]+)([dhms])", text))
    if not text.isdigit():
        raise ValueError(f"{value!r} must be seconds, or look like 3h30m, 03:30:00 or 2-12:00:00")
    return int(text)


def expand(value: Any, key: str) -> Any:
    """A source or a reward may be given as the string of its main key."""
    return {key: value} if isinstance(value, str) else value


def _expand_source(value: Any) -> Any:
    is_files = isinstance(value, list) and all(isinstance(item, str) for item in value)
    is_name = isinstance(value, float | date)  # a folder such as 2026.10
    return {"path": _as_typed(value)} if is_name else {"path": value} if is_files else expand(value, "path")


def _locate_data(path: Any, info: pydantic.ValidationInfo) -> Any:
    """A path, a pattern such as data/*.jsonl, or a list of those."""
    if isinstance(path, list):
        return [_locate_data(item, info) for item in path]
    if glob.has_magic(path) and not Path(locate(path, info)).exists():
        for folder in [Path.cwd(), *(info.context or [])]:
            pattern = os.path.join(glob.escape(str(folder)), os.path.expanduser(path))
            if glob.glob(pattern, recursive=True):
                return pattern
    return locate(path, info)


def _is_one_source(value: Any) -> bool:
    return isinstance(source := _expand_source(value), dict) and "path" in source


def name_validation_sets(value: Any) -> Any:
    sets = {"default": value} if value and _is_one_source(value) else value or {}
    if not isinstance(sets, dict):
        raise ValueError("must be one source, or a mapping from names to sources")
    return {str(name): _expand_source(source) for name, source in sets.items() if source is not None}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def read_scale(value: Any) -> Any:
    """NeMo-RL's setting of this name is true or false, and a typed None arrives as null."""
    return {"true": "group", "false": "none"}.get(name := str(_unspelled(value)).lower(), name)


def read_switch(value: Any) -> Any:
    """A section that is off by default may be given as true or false."""
    value = {"true": {}, "false": None}.get(str(_unspelled(value)).lower(), value)
    if isinstance(value, str | int | float):
        raise ValueError(f"must be true, false or a mapping such as {{r: 16}}, not {excerpt(value, 60)}")
    return value


def read_modules(value: Any) -> Any:
    """peft reads a string as a regular expression, and q_proj,v_proj would then match nothing."""
    is_names = isinstance(value, str) and re.fullmatch(r"\w+([,\s]+\w+)*", value.strip())
    return re.findall(r"\w+", value) if is_names else value


def list_tools(value: Any) -> list[Any]:
    return [tool.strip() for tool in value.split(",")] if isinstance(value, str) else as_list(value)


def list_rewards(value: Any) -> list[Any]:
    return [expand(reward, "name") for reward in (value if isinstance(value, list) else [value])]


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
        """Such as output_dir: 2026-12-28."""
        if isinstance(value, list):
            return [cls._date_as_text(item) for item in value]
        return value.isoformat() if type(value) is date else value


class LoraConfig(Section):
    r: PositiveInt | None = setting(None, "The rank. null is the adapter's, or else 8.")
    lora_alpha: float | None = setting(None, "The scale is this over r. null is the adapter's, or else 8.", gt=0)
    target_modules: Annotated[str | list[str] | None, BeforeValidator(read_modules)] = setting(
        None, "Names of linear layers, or a regular expression. null is the adapter's, or else all-linear."
    )
    use_rslora: bool | None = setting(None, "Scale by the root of r. null is the adapter's, or else false.")
    lora_dropout: Annotated[float, only(0, "The engine has no dropout, so it")] = setting(0, "Must be 0.")
    adapter: Location | None = setting(None, "Folder or hub id of a peft adapter to begin from.")
    merge: bool = setting(False, "Also write a merged model, to final/merged.")


class ModelConfig(Section):
    name: Location = setting(..., "Hub id or folder of a causal language model in safetensors.")
    dtype: Literal["auto", "bfloat16", "float32"] = setting("auto", "auto is bfloat16 on a GPU, float32 on a CPU.")
    activation_checkpointing: bool | Auto = setting("auto", "Recompute each layer in the backward pass.")
    offload: bool | Auto = setting("auto", "Keep the trainer's and the reference's weight shards in host memory.")
    compile: bool = setting(True, "Compile the trainer's layers and head on a GPU.")
    float32_head: bool = setting(False, "Trainer and engine both give float32 logits, which brings them closer.")
    routing_replay: bool = setting(False, "In a mixture of experts, the trainer uses those that the engine chose.")
    trust_remote_code: bool = setting(False, "Run Python code that comes with the model.")
    lora: Annotated[LoraConfig | None, BeforeValidator(read_switch)] = setting(
        None, "Train a LoRA adapter: true, or a mapping."
    )


class SourceConfig(Section):
    path: Annotated[str | list[str], Field(min_length=1), AfterValidator(_locate_data)] = setting(
        ..., "A JSONL, JSON, CSV or Parquet file, a pattern or list of them, a data set's folder, or a hub id."
    )
    subset: str | None = setting(None, "The subset of a folder or hub id.")
    split: str | None = setting("train", "The split of a folder or hub id.")
    limit: PositiveInt | None = setting(None, "Use only the first so many usable rows.")
    prompt_key: str | None = setting(None, "Overrides data.prompt_key.")
    answer_key: str | None = setting(None, "Overrides data.answer_key.")
    prompt_template: Template | None = setting(None, "Overrides data.prompt_template.")
    system_prompt: str | None = setting(None, "Overrides data.system_prompt.")
    map: Function | None = setting(None, "Overrides data.map.")


class ValidationConfig(SourceConfig):
    split: str | None = setting(None, "Of a folder or hub id. null is validation, or else test, or else its only one.")
    samples: PositiveInt = setting(1, "Completions per prompt: the k of avg@k, and the largest of pass@k.")
    temperature: float | None = setting(None, "0 is greedy; null is generation.temperature.", ge=0)
    top_p: float = setting(1.0, "Nucleus sampling.", gt=0, le=1)
    top_k: PositiveInt | None = setting(None, "Sample among the k likeliest tokens.")
    max_new_tokens: PositiveInt | None = setting(None, "null is generation.max_new_tokens.")


class DataConfig(Section):
    train: Annotated[SourceConfig | None, BeforeValidator(_expand_source)] = setting(
        ..., "A source: its path, or a mapping. --eval needs none."
    )
    validation: Annotated[dict[Name, ValidationConfig], BeforeValidator(name_validation_sets)] = setting(
        {}, "One source, or several by name."
    )
    prompt_key: str = setting("prompt", "The column of plain prompts or chats. May be nested, as in a.b.")
    answer_key: str | None = setting("answer", "The column that rewards receive as `answer`. May be nested.")
    prompt_template: Template | None = setting(None, "Text around {prompt}; in a chat, around the last user turn.")
    system_prompt: str | None = setting(None, "Added to prompts that have no system turn.")
    map: Function | None = setting(None, "FILE.py:FUNCTION, from row to row, applied first. None drops the row.")
    use_chat_template: bool = setting(True, "false sends plain text even if the tokenizer has a template.")
    continue_final_message: bool = setting(False, "Where a chat ends with the assistant's words, the model goes on.")
    chat_template_kwargs: Annotated[Kwargs, AfterValidator(read_template_file)] = setting(
        {}, "Passed to the chat template, such as enable_thinking. chat_template is another one, or its file."
    )
    max_prompt_tokens: PositiveInt | None = setting(
        None, "Longer prompts are dropped. null is the model's context less max_new_tokens."
    )
    drop_invalid_rows: bool = setting(False, "Drop and count rows with a bad prompt or answer, instead of stopping.")
    drop_duplicates: bool = setting(False, "Keep only the first of rows with the same prompt and answer.")
    shuffle: bool = setting(True, "Draw training prompts in a new random order in each pass.")

    @pydantic.model_validator(mode="after")
    def fill_sources(self) -> Self:
        for source in filter(None, [self.train, *self.validation.values()]):
            for key in {"prompt_key", "answer_key", "prompt_template", "system_prompt", "map"}:
                if key not in source.model_fields_set:
                    object.__setattr__(source, key, getattr(self, key))  # stays unset, so it is not saved
        return self

    def _required_train(self) -> SourceConfig:
        if not self.train:
            raise ConfigError("data.train: is required, except with --eval.")
        return self.train

    @property
    def _continues(self) -> bool:
        """TRL's users know the setting as an argument of the template."""
        return self.continue_final_message or bool(self.chat_template_kwargs.get("continue_final_message"))

    @pydantic.field_serializer("train", "validation", mode="wrap")
    def without_inherited_keys(self, value: Any, dump: Callable[[Any], Any]) -> Any:
        """Keep a saved config open to overrides such as data.prompt_key."""
        if isinstance(value, dict):
            return {name: self.without_inherited_keys(source, dump) for name, source in value.items()}
        return value and value.model_dump(exclude=set(DataConfig.model_fields) - value.model_fields_set)


class RewardConfig(Section):
    name: Annotated[str, AfterValidator(locate_reward)] = setting(
        ..., "math, exact_match, format, environment, FILE.py:FUNCTION or MODULE:FUNCTION."
    )
    label: Name | None = setting(None, "Its name in metrics and samples. null is the function's name.")
    weight: float = setting(1.0, "Its factor in the total reward.")
    kwargs: _UserKwargs = setting({}, "Further arguments of the function.")
    timeout: float = setting(300.0, "Seconds allowed for one call, which scores one group.", gt=0)
    concurrency: PositiveInt = setting(32, "Calls at once on each rank.")
    main_thread: bool | Auto = setting(
        "auto", "Call it on the main thread, after generation. auto: once it has tried to set a signal alarm."
    )
    on_error: Literal["stop", "skip"] = setting("stop", "skip leaves a failed sample out of baseline and loss.")
    max_failure_rate: float = setting(0.25, "With skip, stop if more of a step's samples fail.", ge=0, le=1)
    pass_threshold: float = setting(1.0, "The score that counts as a pass in pass@k.")

    @property
    def title(self) -> str:
        return self.label or self.name.rpartition(":")[2]


class EnvironmentConfig(Section):
    name: Function | None = setting(
        None, "FILE.py:CLASS. It is made from a data row, and answers the model's messages."
    )
    kwargs: _UserKwargs = setting({}, "Further arguments of the class.")
    tools: Annotated[list[Annotated[str, AfterValidator(locate_tool)]], BeforeValidator(list_tools)] = setting(
        [], "What the model may call: FILE.py:FUNCTION, MODULE:FUNCTION, or the name of a method of the class."
    )
    tool_parser: str = setting(
        "auto", "vLLM's parser of tool calls. auto: one that reads what the chat template writes."
    )
    max_turns: PositiveInt = setting(8, "The model's messages in an episode.")
    max_turn_tokens: PositiveInt | None = setting(None, "In one of them. generation.max_new_tokens bounds the episode.")
    max_observation_tokens: PositiveInt = setting(1024, "A longer message of a tool or the environment is cut.")
    timeout: Seconds = setting(60, "Allowed for one call of a tool or the environment.")
    concurrency: PositiveInt | None = setting(None, "Episodes that are answered at once on each engine. null is all.")
    unfinished_reward: float = setting(0.0, "The environment's reward where a limit ends the episode.")
    max_failure_rate: float = setting(0.9, "Stop if more of the episodes fail in three rollouts in a row.", ge=0, le=1)

    @property
    def is_used(self) -> bool:
        return bool(self.name or self.tools)

    @pydantic.model_validator(mode="after")
    def check_methods(self) -> Self:
        for tool in self.tools:
            if tool.isidentifier() and not self.name:
                raise ValueError(f"the tool {tool!r} must look like FILE.py:FUNCTION, as there is no class in `name`")
        return self


class RewardShapingConfig(Section):
    overlong_buffer_length: float = setting(
        0, "The last tokens before max_new_tokens, over which a penalty grows. Below 1, a share of it. 0 is off.", ge=0
    )
    overlong_buffer_penalty: float = setting(1.0, "Taken from the reward at max_new_tokens.", ge=0)


class GrpoConfig(Section):
    num_prompts_per_step: PositiveInt = setting(32, "Prompts in a rollout, over all ranks.")
    num_generations_per_prompt: int = setting(16, "The size of a group.", ge=2)
    max_num_steps: int = setting(100, "Rollouts in the run.", ge=0)
    val_period: int = setting(10, "Validate every so many steps. 0 is never in between.", ge=0)
    val_at_start: bool = setting(True, "Validate before the first step.")
    val_at_end: bool = setting(True, "Validate after the last step.")
    train_global_batch_size: PositiveInt | None = setting(None, "Samples per update. null is the whole rollout.")
    num_epochs: PositiveInt = setting(1, "Passes over each rollout.")
    carry_over_steps: int = setting(
        0, "Keep the engine full with the samples of up to so many later steps. 0 is strictly on-policy.", ge=0, le=64
    )
    carry_over_kv_cache: bool = setting(
        False, "Paused samples keep the KV cache of older weights, and are not read again. The engine cannot sleep."
    )
    use_leave_one_out_baseline: bool = setting(False, "The baseline is the mean of the group's other samples.")
    normalize_rewards: Annotated[Literal["group", "batch", "none"], BeforeValidator(read_scale)] = setting(
        "group", "group, batch or none: whose standard deviation divides the advantages."
    )
    use_dynamic_sampling: bool = setting(False, "Draw prompts until num_prompts_per_step groups differ in reward.")
    dynamic_sampling_reward: str | None = setting(None, "The reward that must differ. null is the weighted sum.")
    dynamic_sampling_max_gen_batches: PositiveInt = setting(10, "Rounds in a step. Then it trains on what it has.")
    batch_multiplier: float = setting(1.0, "A round draws so many times num_prompts_per_step.", ge=1, le=100)
    reward_shaping: RewardShapingConfig = setting({}, "")
    overlong_filtering: bool = setting(False, "Samples cut off at max_new_tokens count in the baseline, not the loss.")

    @property
    def keeps_kv_cache(self) -> bool:
        return bool(self.carry_over_steps and self.carry_over_kv_cache)


class GenerationConfig(Section):
    temperature: float = setting(1.0, "Applied by engine and trainer alike.", ge=0.01)  # vLLM raises lower ones
    top_p: float = setting(1.0, "Nucleus sampling, after top_k. The trainer renormalises alike.", gt=0, le=1)
    top_k: Annotated[int | None, Field(ge=2), BeforeValidator(lambda k: None if k in (0, -1) else k)] = setting(
        None, "Sample among the k likeliest tokens. null, 0 or -1 is all. 1 would leave nothing to learn."
    )
    max_new_tokens: PositiveInt = setting(1024, "The longest completion.")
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


class LossConfig(Section):
    normalization: Literal["token", "sequence", "constant"] = setting(
        "token", "token: mean of all tokens. sequence: mean of samples' means. constant: over samples x max_new_tokens."
    )
    sequence_level_importance_ratios: SequenceLevel = setting(
        False, "One ratio for a sample: true is the geometric mean of its tokens' ratios, product is their product."
    )
    force_on_policy_ratio: bool = setting(False, "Fix the ratio at 1 and skip the previous-policy pass.")
    ratio_clip_min: float = setting(0.2, "The ratio is clipped below at 1 minus this.", ge=0, le=1)
    ratio_clip_max: float = setting(0.2, "The ratio is clipped above at 1 plus this.", ge=0)
    ratio_clip_c: float | None = setting(None, "Dual clipping: caps the ratio where the advantage is negative.", gt=1)
    use_cispo: bool = setting(False, "The clipped ratio only weighs the logprob, so every token keeps a gradient.")
    reference_policy_kl_penalty: float = setting(0.0, "At 0 no reference model is loaded.", ge=0)
    reference_policy_kl_type: Literal["k1", "k2", "k3"] = setting(
        "k3", "k1, k2 or k3. k1 pulls towards the reference only with use_on_policy_kl_approximation."
    )
    use_on_policy_kl_approximation: bool = setting(False, "Weigh the KL by policy / the policy that drew the token.")
    entropy_bonus: float = setting(0.0, "Times each token's entropy, taken from its loss.", ge=0)
    use_importance_sampling_correction: bool = setting(True, "Weigh each token by previous policy / engine.")
    sequence_level_correction: SequenceLevel = setting(False, "One such weight for a sample, as for the ratio.")
    truncated_importance_sampling_ratio: float = setting(2.0, "The upper bound of that weight.", ge=1)
    truncated_importance_sampling_ratio_min: float = setting(0.0, "Its lower bound.", ge=0, le=1)
    truncated_importance_sampling_type: Literal["truncate", "mask"] = setting(
        "truncate", "truncate moves a weight outside the bounds onto them. mask makes it 0."
    )
    seq_logprob_error_threshold: float | None = setting(
        None, "Samples whose own token_mult_prob_error is above this get no loss.", gt=1
    )

    @property
    def needs_whole_sequences(self) -> bool:
        corrects = self.use_importance_sampling_correction and self.sequence_level_correction
        return bool(self.sequence_level_importance_ratios or corrects or self.seq_logprob_error_threshold)

    @pydantic.model_validator(mode="after")
    def check_together(self) -> Self:
        if self.use_cispo and self.ratio_clip_c:
            raise ValueError("ratio_clip_c has no meaning with use_cispo, whose weight ratio_clip_max bounds")
        return self


class OptimizerConfig(Section):
    lr: float = setting(1e-6, "AdamW's peak learning rate.", ge=0)
    betas: tuple[Fraction, Fraction] = setting([0.9, 0.999], "AdamW's decay rates.")
    eps: float = setting(1e-8, "AdamW's epsilon.", gt=0)
    weight_decay: float = setting(0.0, "Applies to every parameter.", ge=0)
    max_grad_norm: float | None = setting(1.0, "Clip the gradient to this norm. null is no clipping.", gt=0)
    warmup_steps: int = setting(0, "Steps of linear warm-up.", ge=0)
    decay: Literal["constant", "linear", "cosine"] = setting("constant", "constant, linear or cosine, after warm-up.")
    min_lr_ratio: float = setting(0.1, "The last step's share of the peak, with a decay.", ge=0, le=1)
    offload: bool | Auto = setting("auto", "Keep the float32 weights and Adam's moments in host memory.")


class PackingConfig(Section):
    tokens: PositiveInt | Auto = setting("auto", "Tokens per micro-batch. A longer sample gets one to itself.")
    share_prompts: bool = setting(True, "Samples of a group in one pack pass their prompt through the model once.")


class VllmConfig(Section):
    tensor_parallel_size: PositiveInt = setting(1, "TP: ranks that share each layer of an engine.")
    pipeline_parallel_size: PositiveInt = setting(1, "PP: stages of an engine, which has TP x PP ranks.")
    expert_parallel_size: PositiveInt = setting(1, "Ranks that share a layer's experts: 1, TP, or all ranks / PP.")
    use_inductor: bool = setting(True, "false uses vLLM's own kernels and keeps CUDA graphs.")
    decode_steps: int = setting(8, "The most decode steps that follow from one decision of the scheduler.", ge=1, le=64)
    quantization: Annotated[Literal["fp8"] | None, BeforeValidator(lambda v: str(v).lower() if v else None)] = setting(
        None, "fp8 rounds the engine's linear layers and experts at each sync. The loss corrects for the mismatch."
    )
    moe_backend: str = setting("triton", "vLLM's kernels for mixture-of-experts layers on a GPU.")
    sleep: bool | Auto = setting("auto", "Free the engine's memory during training.")
    kv_cache_gib: pydantic.PositiveFloat | Auto = setting("auto", "The KV cache on each rank.")
    kwargs: Kwargs = setting({}, "Merged over the arguments of vllm.LLM.")

    @pydantic.field_validator("kwargs")
    @classmethod
    def keep_reserved(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        if "quantization" in kwargs:
            raise ValueError("the trainer decides quantization itself; for FP8, set vllm.quantization=fp8")
        if reserved := sorted(RESERVED_VLLM_KWARGS & kwargs.keys()):
            raise ValueError(f"the trainer decides {', '.join(reserved)} itself; for memory, see vllm.kv_cache_gib")
        return kwargs


class GuardConfig(Section):
    max_token_mult_prob_error: float = setting(
        1.25, "Stop above this error, of all engines or of one, with each token's logprob gap capped at 5.", gt=1
    )
    warn_grad_norm_ratio: float | None = setting(
        10.0, "Warn of a gradient norm of so many times the recent median. null is never.", gt=1
    )
    max_grad_norm_ratio: float | None = setting(
        10000.0, "Stop at so many times that median, without applying the update. null is never.", gt=1
    )
    hang_timeout: Seconds | Auto = setting(
        "auto", "End the job if no rank advances for so long. auto: 30m, or six times the longest other timeout."
    )


class CheckpointConfig(Section):
    save_period: PositiveInt | None = setting(50, "Save every so many steps, and at the end. null: only when stopped.")
    keep_last: PositiveInt = setting(2, "Keep the latest so many checkpoints.")
    keep_every: PositiveInt | None = setting(None, "Also save and keep the steps that are multiples of this.")
    keep_top_k: int = setting(0, "Also save and keep the best so many steps by metric_name.", ge=0)
    metric_name: str = setting("val/reward", "A name in metrics.jsonl.")
    higher_is_better: bool = setting(True, "Of that metric.")
    resume_from: Location | None = setting(None, "A checkpoint to return to, or another run or its checkpoint.")
    time_limit: Seconds | None = setting(None, "Save and exit before this time is up: seconds, 3h30m or 03:30:00.")


class LoggerConfig(Section):
    max_samples: int | None = setting(None, "Training samples saved each step. null is all.", ge=0)
    sample_fields: Annotated[list[Literal["prompt_text", "logprobs"]], BeforeValidator(list_tools)] = setting(
        [], "Also saved with each sample: prompt_text, as the model saw it, and the engine's logprobs."
    )
    sample_columns: Annotated[list[str], BeforeValidator(list_tools)] = setting(
        [], "The data's columns that are saved with each sample. May be nested."
    )
    verbose: bool = setting(False, "Leave libraries' and rewards' output on the console instead of in logs/.")
    wandb_enabled: bool = setting(False, "Also send the config and the metrics to Weights & Biases.")
    wandb: _UserKwargs = setting({}, "Arguments of wandb.init, such as project, entity, name or mode.")


class Config(Section):
    seed: int = setting(0, "Decides the order of prompts and every sample.", ge=0)
    output_dir: str = setting("runs/default", "Where the run is written. A run found there is resumed.", min_length=1)
    model: ModelConfig = setting({}, "")
    data: DataConfig = setting({}, "")
    rewards: Annotated[list[RewardConfig], BeforeValidator(list_rewards)] = setting(
        ["math"], "Names or mappings, to be weighted and summed. With environment.name: [environment].", min_length=1
    )
    environment: Annotated[EnvironmentConfig, BeforeValidator(lambda value: expand(value or {}, "name"))] = setting(
        {}, ""
    )
    grpo: GrpoConfig = setting({}, "")
    generation: GenerationConfig = setting({}, "")
    loss: LossConfig = setting({}, "")
    optimizer: OptimizerConfig = setting({}, "")
    packing: PackingConfig = setting({}, "")
    vllm: VllmConfig = setting({}, "")
    deepspeed: Kwargs = setting({}, "Merged over the generated ZeRO-3 config.")
    guard: GuardConfig = setting({}, "")
    checkpoint: CheckpointConfig = setting({}, "")
    logger: LoggerConfig = setting({}, "")
    checks: Texts = setting([], "What the finished run's metrics should satisfy, for `train-grpo check`.")

    @property
    def overlong_buffer_tokens(self) -> float:
        length = self.grpo.reward_shaping.overlong_buffer_length
        return length * self.generation.max_new_tokens if length < 1 else length

    @pydantic.model_validator(mode="after")
    def fill_rewards(self) -> Self:
        if self.environment.name and "rewards" not in self.model_fields_set:
            self.rewards = [RewardConfig.model_validate({"name": "environment"})]
        if not self.environment.name and any(reward.name == "environment" for reward in self.rewards):
            raise ValueError("rewards: `environment` needs a class in environment.name")
        return self

    @pydantic.model_validator(mode="after")
    def check_reward_names(self) -> Self:
        titles, named = [reward.title for reward in self.rewards], self.grpo.dynamic_sampling_reward
        title, count = Counter(titles).most_common(1)[0]
        if count > 1:
            raise ValueError(f"rewards: {count} are called {title!r}; give each its own label")
        if named is not None and named not in titles:
            raise ValueError(f"grpo.dynamic_sampling_reward: {named!r} is none of the rewards ({', '.join(titles)})")
        if self.overlong_buffer_tokens and OVERLONG_PENALTY in titles:
            raise ValueError(f"rewards: {OVERLONG_PENALTY!r} is the name of grpo.reward_shaping; choose another label")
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
        if grpo.carry_over_steps and loss.seq_logprob_error_threshold:
            raise ValueError("grpo.carry_over_steps: loss.seq_logprob_error_threshold would drop samples for their age")
        return self

    @pydantic.model_validator(mode="after")
    def check_engine(self) -> Self:
        if self.vllm.quantization and self.model.dtype == "float32":
            raise ValueError("vllm.quantization: vLLM's FP8 kernels need model.dtype=bfloat16")
        if self.vllm.quantization and not self.loss.use_importance_sampling_correction:
            raise ValueError("vllm.quantization: needs loss.use_importance_sampling_correction for its mismatch")
        if self.grpo.keeps_kv_cache and self.vllm.sleep is True:
            raise ValueError("grpo.carry_over_kv_cache: vllm.sleep=true would free that cache in every step")
        if self.model.routing_replay and self.vllm.pipeline_parallel_size > 1:
            raise ValueError("model.routing_replay: vLLM reports no routing with vllm.pipeline_parallel_size above 1")
        return self

    @pydantic.model_validator(mode="after")
    def take_over_offloading(self) -> Self:
        """From DeepSpeed's names for these two settings. The memory plan and Policy carry them out."""
        zero = self.deepspeed.get("zero_optimization", {})
        if not isinstance(zero, dict) or zero.get("stage", 3) != 3:
            raise ValueError("deepspeed.zero_optimization: must be a mapping, and its stage must be 3")
        for key, name in {"offload_optimizer": "optimizer", "offload_param": "model"}.items():
            asked, section = zero.pop(key, None) or {}, getattr(self, name)
            device = asked.get("device", "none") if isinstance(asked, dict) else asked
            if device not in ("none", "cpu") or (device == "cpu" and section.offload is False):
                raise ValueError(f"deepspeed.zero_optimization.{key}: remove it, and set {name}.offload instead")
            section.offload = True if device == "cpu" else section.offload
        return self

    @pydantic.model_validator(mode="after")
    def check_together(self) -> Self:
        """The checkpoint's metric and the validation sets."""
        saving = self.checkpoint
        if saving.keep_top_k and (metric := saving.metric_name).startswith("val/"):
            if not self.data.validation:
                raise ValueError(f"checkpoint.metric_name: {metric} needs data.validation, or keep_top_k=0")
            sets = tuple(f"val/{name}/" for name in self.data.validation)
            if metric != "val/reward" and not metric.startswith(sets):
                raise ValueError(f"checkpoint.metric_name: must be val/reward or begin with {' or '.join(sets)}")
        return self


def idle_settings(config: Config) -> Iterator[str]:
    """Those that were changed, and do nothing for want of another."""
    grpo, shaping = config.grpo, config.grpo.reward_shaping
    if config.logger.wandb and not config.logger.wandb_enabled:
        yield "logger.wandb does nothing without logger.wandb_enabled=true"
    if (grpo.batch_multiplier > 1 or grpo.dynamic_sampling_reward) and not grpo.use_dynamic_sampling:
        yield "grpo.batch_multiplier and dynamic_sampling_reward do nothing without grpo.use_dynamic_sampling=true"
    if grpo.carry_over_kv_cache and not grpo.carry_over_steps:
        yield "grpo.carry_over_kv_cache does nothing without grpo.carry_over_steps"
    if shaping.overlong_buffer_penalty not in (0, 1) and not shaping.overlong_buffer_length:
        yield "grpo.reward_shaping.overlong_buffer_penalty does nothing without an overlong_buffer_length"
    if config.environment.name and all(reward.name != "environment" for reward in config.rewards):
        yield "the reward with which the environment ends does nothing without `environment` among the rewards"
    if not config.environment.is_used and config.environment.model_dump(exclude_defaults=True):
        yield "the settings under environment do nothing without environment.name or environment.tools"


def config_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key with its pydantic field. N stands for a position and NAME for a name."""
    for name, info in section.model_fields.items():
        if info.description:
            yield prefix + name, info
        for inner in (info.annotation, *get_args(info.annotation)):
            if isinstance(inner, type) and issubclass(inner, Section):
                yield from config_keys(inner, prefix + name + {"rewards": ".N.", "validation": ".NAME."}.get(name, "."))


def config_help() -> str:
    lines = ["keys, with their defaults:"]
    for key, info in config_keys():
        default = "(required)" if info.is_required() else json.dumps(info.default)
        lines += [f"  {key} = {default}", f"        {info.description}"]
    return "\n".join(lines)


def explain_unknown_key(key: str) -> str:
    if key in ("preset", "algorithm"):
        return "unknown key. Choose an algorithm with --preset NAME, or list its file under `defaults`."
    if ":" in key:
        return "unknown key. A colon needs a space after it."
    leaves = [name for name, _ in config_keys()]
    sections = {name[: dot.start()] for name in leaves for dot in re.finditer(r"(?<![A-Z])\.", name)}
    known = [*leaves, *sorted(sections)]
    general = re.sub(r"^rewards\.\d+", "rewards.N", re.sub(r"^data\.validation\.[^.]+", "data.validation.NAME", key))
    parent, _, leaf = general.rpartition(".")
    if general in known:  # so it was written as one key
        return f"unknown key. In YAML, dots do not nest: put {leaf!r} under {key.rpartition('.')[0]!r}, indented."
    synonyms = {"learning_rate": "lr", "beta": "kl_penalty", "stop": "stop_strings", "rank": "r", "lora_rank": "r"}
    leaf = synonyms.get(leaf, leaf)  # TRL's, vLLM's and verl's
    prefix = f"{parent}." if parent else ""
    siblings = sorted({name.removeprefix(prefix).split(".")[0] for name in known if name.startswith(prefix)})
    elsewhere = [name for name in known if name.endswith((f".{leaf}", f"_{leaf}")) or name == leaf]
    if elsewhere and (not difflib.get_close_matches(leaf, siblings, cutoff=0.8) or leaf in siblings):
        meant = min(elsewhere, key=lambda name: (name != leaf, len(name)))
        if meant == leaf and parent:
            return f"unknown key. {meant!r} belongs at the top level, not under {key.rpartition('.')[0]!r}."
        home = meant.rpartition(".")[0]
        return f"unknown key. Did you mean {meant!r}?" + f" It belongs under {home!r}." * (home != parent)
    return "unknown key." + (did_you_mean(leaf.lower(), siblings) or f" The keys here are {', '.join(siblings)}.")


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
    lines = [f"  {key}{': ' if key else ''}{'; or: '.join(messages)}" for key, messages in problems.items()]
    return "\n".join(["The config is not valid (--help lists every key):", *lines])


class ConfigLoader(yaml.SafeLoader):
    """PyYAML alone reads 1e-6 as text and a time limit of 3:30 as 210, and lets a repeated key win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, count in Counter(str(key.value) for key, _ in node.value).items():
            if count > 1:
                raise yaml.MarkedYAMLError(problem=f"the key {key!r} appears twice", problem_mark=node.start_mark)
        for key, section in node.value:
            if key.value in ("checkpoint", "guard") and isinstance(section, yaml.MappingNode):
                for _, value in section.value:
                    value.tag = "tag:yaml.org,2002:str" if ":" in value.value else value.tag
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: Any) -> Any:
        text = node.value if getattr(node, "style", "") == '"' else ""
        backspace = "\\b was read as a control character; write \\\\b" * ("\b" in text)  # as in a regular expression
        if problem := _swallowed_backslash(text) or backspace:
            raise yaml.MarkedYAMLError(problem=f"{problem}, or use single quotes", problem_mark=node.start_mark)
        return super().construct_scalar(node)


ConfigLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), None)


class _SpellingLoader(ConfigLoader):
    """For Config, which knows where text is wanted."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        if type(value) not in (bool, int, float) or node.value == json.dumps(value):
            return value
        spelled = _SpelledFloat(value) if isinstance(value, float) else _SpelledInt(value)
        spelled.text, spelled.value = node.value, value
        return spelled


def _explain_yaml(error: Exception) -> str:
    advice = "\nIn double quotes a backslash begins an escape. Use single quotes, or write each backslash twice."
    return str(error) + advice * ("escape" in str(error))


def merge(base: Any, over: Any) -> Any:
    """Mappings merge key by key; anything else is replaced."""
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: merge(base.get(key), value) for key, value in over.items()}
    return over


def read_config_file(
    path: Path, folders: list[Path], heirs: tuple[Path, ...] = (), _loader: Any = ConfigLoader
) -> dict[str, Any]:
    """A YAML file merged over its `defaults`. Adds the folder of each file to `folders`."""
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
    for parent in parents if isinstance(parents, list) else [parents]:
        file_above = _or_shipped(str(parent), path.parent)
        inherited = merge(inherited, read_config_file(file_above, folders, (*heirs, path), _loader))
    # A section whose lines are all commented out reads as null.
    return merge(inherited, {k: v for k, v in own.items() if v is not None or k not in Config.model_fields})


def parse_override_value(text: str, _loader: Any = ConfigLoader) -> Any:
    """YAML for lists, mappings, quoted strings, numbers and null. Other text stays as typed, with its # and :."""
    if re.fullmatch(
        r"(?is)\[.*\]|\{(\s*|.*:.*)\}|\".*\"|'.*'|null|true|false|-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?", text
    ):
        try:
            return yaml.load(text, _loader)
        except yaml.YAMLError as error:
            if "escape" in str(error) or "control character" in str(error):
                raise ConfigError(f"Cannot read the value {excerpt(text)}: {_explain_yaml(error)}") from error
    return None if text == "None" else text


def apply_override(tree: Any, keys: list[str], value: Any, within: str = "") -> Any:
    if not keys:
        is_on_already = within == "lora" and isinstance(tree, dict) and str(_unspelled(value)).lower() == "true"
        replaces_sets = within == "validation" and _is_one_source(value) and not _is_one_source(tree)
        return tree if is_on_already else value if replaces_sets else merge(tree, value)
    key, *rest = keys
    is_saved_form = within == "validation" and isinstance(tree, dict) and list(tree) == ["default"]
    if is_saved_form and key in ValidationConfig.model_fields and not rest:  # of a single source without a name
        key, rest = "default", keys
    if within == "rewards":
        tree = list_rewards(tree or Config.model_fields["rewards"].default)
        if not key.isdigit() or int(key) >= len(tree):
            raise ConfigError(f"rewards.{key}: use a position from 0 to {len(tree) - 1}, or give the whole list")
        tree[int(key)] = apply_override(tree[int(key)], rest, value)
        return tree
    tree = expand(tree, "name") if within == "environment" else _expand_source(tree)
    tree = tree if isinstance(tree, dict) else {}
    return tree | {key: apply_override(tree.get(key), rest, value, key)}


def locate_preset(preset: str) -> Path:
    """A file, or the name of one in configs/algorithms/."""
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
    for file in files:
        tree = merge(tree, read_config_file(file, folders, _loader=_SpellingLoader))
    for override in sorted(overrides, key=lambda text: not text.lstrip("+").startswith("environment")):
        key, equals, text = override.lstrip("+").partition("=")
        if not equals or not key:
            raise ConfigError(f"{override!r} must look like key.path=value. A config file goes after --config.")
        match tree.get("environment"):  # its class decides the default that rewards.0 refers to
            case str() | {"name": str()} if key.startswith("rewards."):
                tree = {"rewards": ["environment"]} | tree
        tree = apply_override(tree, key.strip().split("."), parse_override_value(text, _SpellingLoader))
    return tree


def _validated(tree: dict[str, Any], folders: list[Path]) -> Config:
    try:
        return Config.model_validate(tree, context=folders)
    except pydantic.ValidationError as error:
        raise ConfigError(explain_invalid_config(error)) from None


def _config_files(path: str | Path | None, presets: Iterable[str]) -> list[Path]:
    return ([_or_shipped(path)] if path else []) + [locate_preset(preset) for preset in presets]


def load_config(path: str | Path | None = None, overrides: Iterable[str] = (), presets: Iterable[str] = ()) -> Config:
    folders: list[Path] = []
    config = _validated(_given_settings({}, _config_files(path, presets), overrides, folders), folders)
    config.data._required_train()
    return config


def _saved_settings(run_or_checkpoint: Path) -> dict[str, Any]:
    """Those that an evaluation of it needs. The training data may be gone, and the run may have moved."""
    if not (run_or_checkpoint / "config.yaml").is_file():
        raise ConfigError(f"checkpoint.resume_from: {run_or_checkpoint} is no run or checkpoint with a config.yaml.")
    tree, folder = read_config_file(run_or_checkpoint / "config.yaml", []), run_or_checkpoint.resolve()
    tree = merge(tree, {"data": {"train": None}, "checkpoint": {"resume_from": None, "keep_top_k": 0}})
    return tree | {"output_dir": str(folder.parents[1] if folder.parent.name == "checkpoints" else folder)}


def _load_evaluation_config(path: str | None, overrides: Sequence[str], presets: Iterable[str]) -> Config:
    """Unless model and data are given, the settings begin as those of the checkpoint or run that is named."""
    files, folders = _config_files(path, presets), list[Path]()
    telling = [text for text in overrides if not text.lstrip("+").startswith("rewards.")]  # positions may come later
    base: dict[str, Any] = {"data": {"train": None}}
    match _given_settings({}, files, telling, []):
        case {"model": {"name": _}, "data": {"validation": _}}:
            pass
        case {"checkpoint": {"resume_from": start}} if start:
            base = _saved_settings(Path(str(start)).expanduser())
        case {"output_dir": run} if (Path(str(run)).expanduser() / "config.yaml").is_file():
            base = _saved_settings(Path(str(run)).expanduser())
    return _validated(_given_settings(base, files, overrides, folders), folders)


def dump_config(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def parse_command(arguments: Sequence[str] | None = None) -> tuple[argparse.Namespace, Config]:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=config_help(), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action="version", version=f"train_grpo {__version__}")
    parser.add_argument("--config", metavar="FILE", help="a YAML file, or a recipe such as configs/gsm8k.yaml")
    parser.add_argument(
        "--preset", action="append", default=[], metavar="NAME",
        help="grpo, dapo, dr_grpo, gspo, cispo, rloo or a YAML file, applied over --config; may be repeated",
    )  # fmt: skip
    parser.add_argument("overrides", nargs="*", metavar="key.path=value", help="applied over the files, in order")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--eval", action="store_true", help="only validate the run's checkpoint, or else the model")
    mode.add_argument("--dry-run", action="store_true", help="print layout, memory and prompts, without GPU or weights")
    parser.add_argument("--ranks", type=int, metavar="N", help="for --dry-run; by default this node's GPUs")
    parser.add_argument("--gpu-gib", type=float, metavar="G", help="for --dry-run; by default this node's card, or 80")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # from the DeepSpeed launcher
    parsed, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        advice = did_you_mean(unknown[0], ["--config", "--preset", "--dry-run", "--eval", "--ranks", "--gpu-gib"])
        raise ConfigError(f"{unknown[0]} is no option.{advice} Give a setting as key.path=value, without dashes.")
    for value in (parsed.ranks, parsed.gpu_gib):
        if value is not None and not (parsed.dry_run and 0 < value <= 1 << 16):
            raise ConfigError("--ranks and --gpu-gib go with --dry-run, and take a positive number up to 65536.")
    load = _load_evaluation_config if parsed.eval else load_config
    return parsed, load(parsed.config, parsed.overrides, parsed.preset)


def parse_arguments(arguments: Sequence[str] | None = None) -> Config:
    return parse_command(arguments)[1]


@functools.cache
def import_file(file: str) -> ModuleType:
    name = f"train_grpo_user_{Path(file).stem}_{stable_hash(file):x}"
    spec: Any = importlib.util.spec_from_file_location(name, file)
    sys.path.append(str(Path(file).parent))  # for the file's neighbours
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
        raise ConfigError(f"{where} has no {kind} {name!r}.{did_you_mean(name, dir(module))}")
    return getattr(module, name)


def stable_hash(*parts: object) -> int:
    """63 bits that are the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


# ============================================================ Ranks


def _use_this_ranks_gpu() -> None:
    """CUDA's current device belongs to a thread, and every new thread begins on GPU 0."""
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))


def _ranks_on_this_node() -> int:
    """torchrun sets the first variable, and DeepSpeed's launcher the second."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


class Ranks:
    """This process's place in the job. Trainer and engine share the default process group."""

    TIMEOUT = timedelta(hours=2)  # for all ranks to arrive, and for the trainer's collectives
    HOST_TIMEOUT = timedelta(days=365)  # ranks wait on the host while the slowest one generates. Watch finds hangs.

    def __init__(self) -> None:
        for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
            os.environ.setdefault(name, value)
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.first = self.rank == 0
        self.gpu = torch.cuda.is_available()
        self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if self.gpu else torch.device("cpu")
        if self.gpu:
            torch.cuda.set_device(self.device)
        else:
            os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
            os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        if _ranks_on_this_node() == self.size:  # nothing needs to be reachable from outside
            loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
            for name, value in loopback.items():
                os.environ.setdefault(name, value)
        if not dist.is_initialized():
            alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if self.size == 1 else {}
            dist.init_process_group("nccl" if self.gpu else "gloo", timeout=self.TIMEOUT, **alone)
        self.host_group = dist.new_group(backend="gloo", timeout=self.HOST_TIMEOUT)
        self.watch_group = dist.new_group(backend="gloo", timeout=self.HOST_TIMEOUT)
        self._spare_group = dist.new_group(backend="gloo", timeout=self.HOST_TIMEOUT)
        self._this_thread = threading.local()
        self.running_requests: Collection[str] = ()
        self.peak_bytes = 0  # on the GPU, since it was last reset
        # These are for the Watch.
        self.step: int | None = None  # None during start-up
        self.phase = "start-up"
        self.progress = 0  # grows with each piece of work
        self.stop_reason = ""
        self._save_after_error: Callable[[], None] = lambda: None  # the trainer sets it

    def gather(self, value: T, group: Any = None) -> list[T]:
        """Every rank's value, on every rank of a gloo group or else of the job."""
        group = group or getattr(self._this_thread, "group", self.host_group)
        values = [value] * group.size()
        if len(values) > 1:
            dist.all_gather_object(values, value, group=group)
        return values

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
        self.progress += 1

    def maximum(self, values: Sequence[int], group: Any = None) -> list[int]:
        """Of each value, over a gloo group or else over all ranks."""
        result = torch.tensor(values, dtype=torch.int64)
        if self.size > 1:
            dist.all_reduce(result, dist.ReduceOp.MAX, group=group or self.host_group)
        return result.tolist()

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
        """Precedes every collective of the trainer."""
        self.advance()
        for request in self.running_requests:
            raise GuardError(f"Rank {self.rank} began a collective of the trainer while its engine ran {request}.")

    def measure_memory(self) -> int:
        """The bytes in use on the GPU. The allocator's own count would include a sleeping engine."""
        if not self.gpu:
            return 0
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        self.peak_bytes = max(self.peak_bytes, total - free)
        return total - free


# ============================================================ LoRA


def fetch_folder(name: str, *patterns: str) -> Path:
    """A local folder, or those files of a hub id."""
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    if name.startswith((".", "/", "~")):
        raise FileNotFoundError("no such folder")
    return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns="*/*"))


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def peft_name(name: str) -> str:
    """What an adapter's file calls a parameter."""
    return "base_model.model." + name.replace(".default.", ".")


def lora_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def lora_scales(model: nn.Module) -> dict[str, float]:
    return {name: layer.scaling["default"] for name, layer in lora_layers(model).items()}


def round_without_bias(matrix: Tensor, seed: int) -> Tensor:
    """From float32 to bfloat16, up or down at random, and alike on every device.

    Base weights lie on bfloat16's grid, so the nearest value would drop most of a young adapter.
    """
    generator = torch.Generator().manual_seed(seed)
    rows, columns = (
        torch.randint(1 << 16, [size], generator=generator, dtype=torch.int32).to(matrix.device)
        for size in matrix.shape
    )
    bits = (rows[:, None] ^ columns).add_(matrix.view(torch.int32))
    return bits.bitwise_and_(-1 << 16).view(torch.float32).bfloat16()


def merge_adapter(tensors: Mapping[str, Tensor], scales: Mapping[str, float]) -> dict[str, Tensor]:
    """The tensors of a model without LoRA. Sums are new tensors: taking a delta off again would not round back."""
    merged = {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items() if not is_adapter(name)}
    for layer, scale in scales.items():
        if (weight := f"{layer}.weight") in merged:
            base, (down, up) = merged[weight], (tensors[f"{layer}.lora_{side}.default.weight"] for side in "AB")
            total = torch.addmm(base.float(), up.float(), down.float(), alpha=scale)
            merged[weight] = round_without_bias(total, stable_hash(layer)) if base.dtype == torch.bfloat16 else total
    return merged


class Adapter:
    """A run's LoRA settings as peft takes them, and the weights to begin from."""

    def __init__(self, config: LoraConfig, base_model: str) -> None:
        import peft

        self.source, self.stored = config.adapter, dict[str, Tensor]()
        asked = config.model_dump(include={"r", "lora_alpha", "target_modules", "use_rslora"}, exclude_none=True)
        self.settings = peft.LoraConfig(**{"target_modules": "all-linear"} | asked)
        if self.source:
            self.settings, ours = self.read(self.source), self.settings
            for key in asked:
                if (theirs := getattr(self.settings, key)) != getattr(ours, key):
                    raise ConfigError(f"model.lora.{key}: {self.source} has {excerpt(theirs)}. Set it to null.")
        self.settings.lora_dropout, self.settings.init_lora_weights = 0.0, True
        self.settings.task_type, self.settings.base_model_name_or_path = "CAUSAL_LM", base_model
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
        return settings

    def inject(self, model: Any) -> None:
        """Wrap the model's linear layers. Only the adapter is left to be trained."""
        import peft

        linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        if self.settings.target_modules == "all-linear" and getattr(model.config, "num_experts_per_tok", None):
            self.settings.target_modules = {name.rpartition(".")[2] for name in linear if ".self_attn." in name}
        choices = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linear if re.search(r"\.\d+\.", name)))
        targets = self.settings.target_modules
        listed = [] if isinstance(targets, str) or self.source else sorted(targets)
        for target in listed:  # peft lets a misspelling pass
            if not any(f".{name}".endswith(f".{target}") for name in linear):
                raise ConfigError(f"model.lora.target_modules: {target!r} is none of the linear layers {choices}.")
        try:
            peft.inject_adapter_in_model(self.settings, model)
        except (ValueError, re.error) as error:
            raise ConfigError(f"model.lora: {str(error)[:300]}\nThe linear layers are {choices}.") from error
        plain = {
            f"{name}.lora_{side}.default.weight"
            for name, layer in lora_layers(model).items()
            if name in linear and type(layer.base_layer) is nn.Linear and not layer.lora_variant
            if layer is not model.get_output_embeddings()
            for side in "AB"
        }
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and name not in plain:
                raise ConfigError(
                    f"model.lora: would train {name}. Only plain LoRA on the linear layers {choices} is supported: "
                    "no embeddings, head, routers, experts, biases, DoRA or modules_to_save."
                )

    def describe(self, outline: nn.Module) -> str:
        size = sum(tensor.numel() for name, tensor in outline.named_parameters() if is_adapter(name))
        start = f", begun from {self.source}" if self.source else ""
        return f"LoRA: {size:,} parameters of rank {self.settings.r} in {len(lora_layers(outline))} layers{start}"

    def check_stored(self, outline: nn.Module) -> None:
        wanted = {peft_name(name): tensor.shape for name, tensor in outline.named_parameters() if is_adapter(name)}
        for key in wanted | self.stored if self.source else []:
            if key not in self.stored or self.stored[key].shape != wanted.get(key):
                raise ConfigError(f"model.lora.adapter: {self.source} is not for this model: they differ at {key}.")

    def initial(self, name: str, shape: torch.Size, seed: int) -> Tensor:
        """As peft begins, but from a seed of the tensor's own, so that the number of ranks does not matter."""
        if self.source:
            return self.stored[peft_name(name)]
        bound = shape[1] ** -0.5 if ".lora_A." in name else 0.0
        return torch.empty(shape).uniform_(
            -bound, bound, generator=torch.Generator().manual_seed(stable_hash(seed, name))
        )


# ============================================================ Data

THINK_TAG = re.compile(r"(?i)[<\[]/?think[>\]]")
CSV_SEPARATORS = ",;\t|"
CSV_HEADER_LINES = 20  # searched for the header, which a title may precede
_FILE_KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_NOT_UTF8 = "it is not UTF-8 text; save the file as UTF-8"
_UNDECODED = re.compile("[\udc80-\udcff]")  # how a byte that is not UTF-8 is read
_MAX_PROMPT_CHARACTERS = 10_000_000
_PIECE_CHARACTERS = 100_000  # tokenised at once, since a tokenizer needs hundreds of bytes for each
MATH_WORKERS = min(8, os.cpu_count() or 1)  # answers checked at once on each rank


class InvalidRow(ValueError):
    """The message completes the sentence "FILE, row N: ..."."""


@dataclass
class Prompt:
    source: str
    row: int  # from 1
    content: str | list[dict[str, Any]]  # as rewards see it
    text: str  # as the model sees it
    token_ids: np.ndarray
    columns: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.source}, row {self.row}"


@dataclass(frozen=True)
class Dialogue:
    """What an episode adds to a sample's record. Its tokens are the sample's."""

    messages: tuple[Message, ...] = ()  # after the prompt
    events: tuple[str, ...] = ()  # of DIALOGUE_EVENTS
    turn_start: int = 0  # where in the completion the model's latest turn begins
    reward: float | None = None  # with which the environment ended
    error: str = ""  # with which it failed
    answered: bool = False  # by the environment's `step`, at least once

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)


@dataclass
class Sample:
    """The one record that flows from the engine to the loss. Its four arrays have an entry for every token."""

    prompt: Prompt
    group: int  # the prompt's draw number
    index: int  # within the group
    token_ids: np.ndarray
    chosen: np.ndarray  # by the policy, and so trained on
    logprobs: np.ndarray  # that the engine drew it with
    versions: np.ndarray  # of the weights that it was drawn from
    engine: int = 0  # that drew it
    completion: str = ""
    finish_reason: str = ""
    rewards: dict[str, float | None] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    logged_metrics: list[tuple[str, float]] = field(default_factory=list)
    logged_columns: dict[str, Any] = field(default_factory=dict)
    reward: float | None = None  # None keeps the sample out of the baseline and the loss
    advantage: float = 0.0
    dropped: bool = False  # with its group, by dynamic sampling
    experts: np.ndarray | None = None  # that the engine chose, with routing replay: [tokens - 1, layers, choices]
    dialogue: Dialogue | None = None  # from the end of the first turn
    awaits_reply: bool = False
    episode: Any = None  # the live environment, on its engine's first rank and until the end
    stale_cache_end: int = 0  # tokens before this position may have been drawn on the KV cache of older weights

    @classmethod
    def start(cls, prompt: Prompt, group: int, index: int) -> Sample:
        chosen, logprobs, versions = (np.zeros(len(prompt.token_ids), kind) for kind in (bool, np.float32, np.int32))
        return cls(prompt, group, index, prompt.token_ids, chosen, logprobs, versions)

    def extend(self, token_ids: Sequence[int], logprobs: Sequence[float], version: int, chosen: bool = True) -> None:
        self.token_ids = np.append(self.token_ids, np.array(token_ids, np.int32))
        self.chosen = np.append(self.chosen, np.full(len(token_ids), chosen))
        self.logprobs = np.append(self.logprobs, np.array(logprobs, np.float32))
        self.versions = np.append(self.versions, np.full(len(token_ids), version, np.int32))

    def owed_to(self, version: int) -> np.ndarray:
        """For each token, whether those weights alone chose it, so that their logprob must be the engine's."""
        return self.chosen & (self.versions == version) & (np.arange(len(self.chosen)) >= self.stale_cache_end)

    def drawn_by(self, version: int) -> Sample:
        """A copy in which only the tokens of those weights count as chosen."""
        return replace(self, chosen=self.owed_to(version), episode=None)

    @property
    def completion_ids(self) -> list[int]:
        return self.token_ids[len(self.prompt.token_ids) :].tolist()

    @property
    def turn_ids(self) -> list[int]:
        return self.completion_ids[self.dialogue.turn_start if self.dialogue else 0 :]

    @property
    def completion_length(self) -> int:
        """With the tokens of tools and the environment, which `length` leaves out."""
        return len(self.token_ids) - len(self.prompt.token_ids)

    @property
    def length(self) -> int:
        return int(self.chosen.sum())

    @property
    def place(self) -> str:
        return f"{self.prompt.place}, sample {self.index}, completion {excerpt(self.completion)}"


def start_group(prompt: Prompt, number: int, size: int) -> list[Sample]:
    return [Sample.start(prompt, number, index) for index in range(size)]


def by_group(samples: Iterable[Sample]) -> list[list[Sample]]:
    ordered = sorted(samples, key=lambda sample: (sample.group, sample.index))
    return [list(group) for _, group in itertools.groupby(ordered, lambda sample: sample.group)]


class ModelFiles:
    """A model's folder, config and tokenizer: all that can be known without its weights."""

    def __init__(self, config: ModelConfig) -> None:
        from transformers import AutoConfig, AutoTokenizer
        from transformers import GenerationConfig as CheckpointGenerationConfig

        self.name, self.trust_remote_code = config.name, config.trust_remote_code
        try:
            self.folder = self.fetch("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")
            if (self.folder / "adapter_config.json").exists() and not (self.folder / "config.json").exists():
                raise ValueError("it holds an adapter. Give it as model.lora.adapter, and its base model here.")
            self.config: Any = AutoConfig.from_pretrained(self.folder, trust_remote_code=config.trust_remote_code)
            self.tokenizer: Any = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=config.trust_remote_code)
        except (OSError, ValueError) as error:
            message = f"model.name: {config.name!r} is no model folder or reachable hub id: {error}"
            raise _loading_error(message, error) from error
        for key, kind in {"vision_config": "Vision models", "quantization_config": "Quantised checkpoints"}.items():
            if getattr(self.config, key, None):
                raise ConfigError(f"model.name: {config.name} has a {key}. {kind} are not supported.")
        self.context: int = getattr(self.config, "max_position_embeddings", None) or 1 << 20
        ends = [self.tokenizer.eos_token_id, getattr(self.config, "eos_token_id", None)]
        if (self.folder / "generation_config.json").exists():
            ends.append(CheckpointGenerationConfig.from_pretrained(self.folder).eos_token_id)
        self.stop_ids = sorted({int(token) for end in ends if end is not None for token in np.ravel(end)})
        added = self.tokenizer.added_tokens_decoder.items()
        self.hidden_ids = {i for i, token in added if token.special and not THINK_TAG.match(token.content)}
        self.hidden_ids.update(self.stop_ids)
        self.adds_bos = self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id]
        self.adapter = Adapter(config.lora, config.name) if config.lora else None
        self.tool_schemas: list[dict[str, Any]] = []  # that every prompt shows
        self._embeddings: int = getattr(self.config, "vocab_size", None) or len(self.tokenizer)

    def fetch(self, *patterns: str) -> Path:
        return fetch_folder(self.name, *patterns)

    def render(
        self, content: str | list[dict[str, Any]], system: str | None, data: DataConfig
    ) -> tuple[str, list[int]]:
        """A prompt's text and token ids, with one BOS if the model uses it."""
        text = self._prompt_text(content, system, data)
        return text, self.encode(text)

    def _prompt_text(self, content: str | list[Message], system: str | None, data: DataConfig) -> str:
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        if self.uses_template(data):
            continues = data._continues and messages[-1]["role"] == "assistant"
            going_on = {"add_generation_prompt": False, "continue_final_message": True} if continues else {}
            return self.apply_template(messages, data, **going_on)
        if any(message.get("tool_calls") for message in messages):
            raise InvalidRow("the chat has tool calls, which need a chat template")
        bos = self.tokenizer.bos_token if self.adds_bos else ""
        return bos + "\n\n".join(message["content"].removeprefix(bos) for message in messages)

    def _template_marks(self, data: DataConfig) -> re.Pattern[str]:
        """Finds text that has been through this chat template, or through one of the usual kind."""
        if not self.uses_template(data):
            return re.compile("(?!)")
        mark, before, after = "\0", "", ""
        with suppress(Exception):  # a template may need more than one turn
            before, _, after = self.apply_template([{"role": "user", "content": mark}], data).partition(mark)
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values()]
        controls = [text for text in added if text.strip() and text in before + after and not THINK_TAG.match(text)]
        usual = r"<[|｜]\w[\w▁]*[|｜]>|(<s>\s*)?\[INST\]|(<bos>)?<start_of_turn>"
        openings = [usual, *map(re.escape, filter(None, [self.tokenizer.bos_token, *controls]))]
        marks = [rf"\A\s*({'|'.join(openings)})"]
        if len(ending := after.strip()) > 3:
            marks.append(re.escape(ending) + ("" if any(text in ending for text in controls) else r"\s*\Z"))
        return re.compile("|".join(marks))

    def _encode_prompt(self, text: str, longest: int) -> list[int] | None:
        """None if it has more tokens than `longest`."""
        if len(text) > _PIECE_CHARACTERS:
            parts = (text[at : at + _PIECE_CHARACTERS] for at in range(0, len(text), _PIECE_CHARACTERS))
            if any(count > 2 * longest for count in itertools.accumulate(len(self.encode(part)) for part in parts)):
                return None
        token_ids = self.encode(text)
        if not token_ids:
            raise InvalidRow("the prompt has no tokens")
        if (token := max(token_ids)) >= self._embeddings:
            raise InvalidRow(
                f"the token {excerpt(self.tokenizer.convert_ids_to_tokens(token))} has the id {token}, and the "
                f"model has embeddings only for ids below {self._embeddings}"
            )
        return token_ids if len(token_ids) <= longest else None

    def uses_template(self, data: DataConfig) -> bool:
        template = data.chat_template_kwargs.get("chat_template") or self.tokenizer.chat_template
        return data.use_chat_template and bool(template)

    def apply_template(self, messages: Sequence[Message], data: DataConfig, **changes: Any) -> str:
        options = {"add_generation_prompt": True, "tools": self.tool_schemas or None} | data.chat_template_kwargs
        options.pop("continue_final_message", None)  # which depends on the chat
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options | changes)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, token_ids: Iterable[int]) -> str:
        """Without special tokens, except the think tags that rewards look for."""
        visible = [token for token in token_ids if token not in self.hidden_ids]
        return self.tokenizer.decode(visible, clean_up_tokenization_spaces=False)


def same_name(one: object, other: object) -> bool:
    return str(one).strip().casefold() == str(other).strip().casefold()


def lookup(row: Any, key: str) -> Any:
    """A column by its name or dotted path, in any letter case."""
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


def _file_kind(path: Path) -> str:
    """Its suffix, without that of a compression."""
    return (path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path).suffix.lower()


def _read_text(path: Path) -> str:
    """A byte that is not UTF-8 spoils only its own row."""
    with _DECOMPRESSORS.get(path.suffix.lower(), open)(
        path, "rt", encoding="utf-8-sig", errors="surrogateescape"
    ) as file:
        text: str = file.read()
    if "\0" in text[:8]:  # UTF-16
        raise ValueError(_NOT_UTF8)
    return text


def _explain_json(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return excerpt(error)
    return error.msg.removesuffix(" at") + (", so write each backslash twice" if "escape" in error.msg else "")


def read_json_rows(path: Path) -> Iterator[Any]:
    """A list of rows, or one row a line. Not through `datasets`, which turns "007" into 7 and dates into times."""
    text = _read_text(path)
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith("[") and _file_kind(path) == ".json":
            raise ValueError(f"not valid JSON at line {getattr(error, 'lineno', 1)}: {_explain_json(error)}") from error
        is_indented = re.match(r"\s*\{\n\s", text)  # one object after another, as jq prints them
        for line in re.split(r"(?<=\n\})\n", text) if is_indented else text.split("\n"):
            try:
                yield InvalidRow(_NOT_UTF8) if _UNDECODED.search(line) else json.loads(line) if line.strip() else {}
            except (ValueError, RecursionError) as broken:
                where = f"column {getattr(broken, 'colno', 1)}"
                yield InvalidRow(f"not valid JSON at {where} ({_explain_json(broken)}): {excerpt(line, 80)}")
    else:
        is_spoilt = _UNDECODED.search(text)
        for row in whole if isinstance(whole, list) else [whole]:
            yield InvalidRow(_NOT_UTF8) if is_spoilt and _UNDECODED.search(json.dumps(row, ensure_ascii=False)) else row


def _find_header(lines: Sequence[str], prompt_key: str | None) -> tuple[int, str, list[str]]:
    """Its line, separator and names. It is the first line that names the prompt's column, or else the widest."""
    splits = [
        (at, separator, next(csv.reader([line[:10_000]], delimiter=separator), []))
        for at, line in enumerate(lines[:CSV_HEADER_LINES])
        for separator in CSV_SEPARATORS
    ]
    headers = [split for split in splits if any(same_name(name, prompt_key) for name in split[2])]
    return min(headers or splits, key=lambda split: (split[0] if headers else 0, -len(split[2]), split[0]))


def _quoted_records(lines: Sequence[str], start: int, separator: str) -> Iterator[list[str] | InvalidRow]:
    """After a record whose quotes are broken, it goes on at that record's second line."""
    while start < len(lines):
        reader = csv.reader(map(lines.__getitem__, range(start, len(lines))), delimiter=separator, strict=True)
        first = start
        try:
            for record in reader:
                yield record
                start = first + reader.line_num
        except csv.Error:
            yield InvalidRow(
                f"a quote in line {start + 1} is not closed at the end of its field; put the whole field in quotes, "
                f"and write each quote within it twice: {excerpt(lines[start], 80)}"
            )
            start += 1


def _tsv_records(lines: Sequence[str], header: int, width: int) -> list[Any]:
    """Spreadsheets and pandas quote a TSV as they do a CSV. Other programs write each text as it is."""
    quoted: list[Any] = list(_quoted_records(lines, header + 1, "\t"))
    literal = [line[:-1].split("\t") for line in lines[header + 1 :]]

    def misfits(records: list[Any]) -> int:
        return sum(isinstance(row, InvalidRow) or (len(row) != width and any(map(str.strip, row))) for row in records)

    if '"' in lines[header] or misfits(quoted) < misfits(literal):
        return quoted
    if any(isinstance(record, InvalidRow) for record in quoted):
        return literal
    if len(quoted) < len(literal):
        line = next(n for n, record in enumerate(quoted, header + 2) if "\n" in "".join(record))
        raise ValueError(f"the quote in line {line} may be text, or begin a field of several lines; use JSONL or CSV")
    cells = [pair for records in zip(literal, quoted, strict=True) for pair in zip(*records, strict=False)]
    in_quotes, bare = ([cell for raw, cell in cells if (raw != cell) == was] for was in (True, False))
    # Such a program quotes every cell that has a quote in it. Excel also quotes every cell with a comma.
    by_comma = len(in_quotes) > 2 and all("," in cell for cell in in_quotes) and "," not in "".join(bare)
    return quoted if '"' not in "".join(bare) and ('"' in "".join(in_quotes) or by_comma) else literal


def _cell_reader(cells: Iterable[str]) -> Callable[[str], Any]:
    """For a column: to numbers or booleans if all its cells are those. 007 is no number."""
    filled = {cell.strip().lower() for cell in cells} - {""}
    if filled <= {"true", "false"}:
        return lambda cell: cell.strip().lower() == "true"
    if all(re.fullmatch(r"[-+]?(((0|[1-9]\d{0,99})(\.\d*)?|\.\d+)(e[-+]?\d{1,2})?|inf)", cell) for cell in filled):
        return lambda cell: int(Decimal(cell)) if float(cell).is_integer() else float(cell)
    return str


def read_csv_rows(path: Path, source: SourceConfig) -> Iterator[Any]:
    """Not through `datasets`, which turns 007 into 7, and drops a stray quote or merges the rows after it."""
    csv.field_size_limit(sys.maxsize)
    lines = [line + "\n" for line in _read_text(path).removesuffix("\n").split("\n")]
    at, separator, names = _find_header(lines, source.prompt_key)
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
    if not any(map(str.strip, lines[at + 1 :])):
        raise ValueError("there are no rows under the header")
    separator = "\t" if len(names) == 1 and _file_kind(path) == ".tsv" else separator
    records = _tsv_records(lines, at, len(names)) if separator == "\t" else _quoted_records(lines, at + 1, separator)

    def as_row(record: list[str] | InvalidRow) -> dict[str, Any] | InvalidRow:
        if isinstance(record, InvalidRow):
            return record
        if any(map(_UNDECODED.search, record)):
            return InvalidRow(_NOT_UTF8)
        if "".join(record[len(names) :]).strip():
            return InvalidRow(f"it has more fields than the header; put text that contains {separator!r} in quotes")
        row = dict(zip(names, record + [""] * len(names), strict=False))
        answer = next((row[name] for name in row if same_name(name, source.answer_key)), "")
        if separator == ";" and re.fullmatch(r"\s*-?\d[\d.\s]*,\d+\s*", answer):  # the mark of a decimal-comma locale
            return InvalidRow(f"the answer {answer!r} may have a decimal comma; use a point, or ', ' in a list")
        return row

    rows = list(map(as_row, records))
    others = [
        name for name in names if not same_name(name, source.prompt_key) and not same_name(name, source.answer_key)
    ]
    readers = {name: _cell_reader(row[name] for row in rows if isinstance(row, dict)) for name in others}
    for row in rows:
        if isinstance(row, dict):
            row.update({name: read(row[name]) if row[name].strip() else None for name, read in readers.items()})
        yield row


def _dataset_rows(dataset: Any) -> Iterator[Any]:
    """A row that cannot be decoded does not take the others with it."""
    for start in range(0, len(dataset), 1000):
        numbers = range(start, min(start + 1000, len(dataset)))
        try:
            yield from list(dataset.select(numbers))
        except Exception:  # Arrow's, or that of an image's decoder
            for number in numbers:
                try:
                    yield dataset[number]
                except Exception as error:
                    yield InvalidRow(f"it cannot be decoded: {excerpt(error)}")


def _file_rows(path: Path, source: SourceConfig) -> Iterator[Any]:
    import datasets

    if (kind := _file_kind(path)) not in _FILE_KINDS:
        raise ValueError(f"a data file must end in one of {', '.join(_FILE_KINDS)}, or text also in .gz, .bz2 or .xz")
    if not path.stat().st_size:
        raise ValueError("the file is empty")
    if kind == ".parquet":
        return _dataset_rows(datasets.Dataset.from_parquet(glob.escape(str(path))))
    return read_csv_rows(path, source) if kind in (".csv", ".tsv") else read_json_rows(path)


@contextmanager
def _reading(path: str | Path) -> Iterator[None]:
    import datasets

    try:
        yield
    except RunError:
        raise
    except Exception as error:  # datasets and Arrow share no narrower base
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else error
        reason = _NOT_UTF8 if isinstance(cause, UnicodeError) else str(cause).strip()
        raise _loading_error(f"Cannot read {path}: {reason}", error) from error


def _numbered(path: str, rows: Iterable[Any]) -> Iterator[tuple[str, int, Any]]:
    return ((path, number, row) for number, row in enumerate(rows, 1))


class _Rows:
    """A source's rows, each with its file and its number there."""

    def __init__(self, source: SourceConfig) -> None:
        self.source, self.title = source, ", ".join(as_list(source.path))
        self.chosen_splits: list[str] = []  # where the source names none

    def __iter__(self) -> Iterator[tuple[str, int, Any]]:
        for name in as_list(self.source.path):
            for path in self.matches(name):
                with _reading(path):
                    yield from self.of_file(path) if Path(path).is_file() else self.of_data_set(path)

    @staticmethod
    def matches(name: str) -> list[str]:
        path = Path(name)
        if not path.exists() and glob.has_magic(name):
            if not (files := sorted(filter(os.path.isfile, glob.glob(name, recursive=True)))):
                raise ConfigError(f"data: no file matches {name}.")
            return files
        if not path.exists() and _file_kind(path) in _FILE_KINDS:
            neighbours = map(str, path.parent.glob(f"*{path.suffix}"))
            raise ConfigError(f"data: there is no file {path}.{did_you_mean(name, neighbours)}")
        return [name]

    def of_file(self, path: str) -> Iterator[tuple[str, int, Any]]:
        with _reading(path):
            yield from _numbered(path, _file_rows(Path(path), self.source))

    def of_data_set(self, path: str) -> Iterator[tuple[str, int, Any]]:
        """`split` may be an expression of `datasets`, such as train[:100]+test."""
        import datasets

        splits = self.splits(path)
        if not isinstance(splits, Mapping):  # one that save_to_disk wrote alone
            if self.source.split in (None, "train", str(splits.split)):
                yield from _numbered(path, _dataset_rows(splits))
                return
            splits = {"train": splits}
        expression = self.source.split or self.held_out(path, list(splits))
        for term in list(splits) if expression == "all" else re.split(r"\s*\+\s*", expression):
            if (name := term.partition("[")[0]) not in splits:
                raise ValueError(f"Unknown split {name!r}. It has {', '.join(splits)}.")
            rows = self.of_folder(splits[name]) if isinstance(splits[name], list) else splits[name]
            (part,) = datasets.ReadInstruction.from_spec(term).to_absolute({name: len(rows)})
            if isinstance(rows, list):
                yield from rows[part.from_ : part.to]
            elif part.to > part.from_:
                yield from _numbered(path, _dataset_rows(rows.select(range(part.from_, part.to))))

    def splits(self, path: str) -> Any:
        """By name: a Dataset, or the text files of a folder, which are read as they would be by their paths."""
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

    def of_folder(self, files: Iterable[str]) -> list[tuple[str, int, Any]]:
        """As in `datasets`, a column that only some rows have is None in the others."""
        rows = [placed for file in files for placed in self.of_file(file) if placed[2] != {}]
        columns = dict.fromkeys(name for _, _, row in rows if isinstance(row, dict) for name in row)
        return [(file, number, columns | row if isinstance(row, dict) else row) for file, number, row in rows]

    def held_out(self, path: str, names: list[str]) -> str:
        usual: list[str] = [name for name in ("validation", "test") if name in names]
        choices = usual or [name for name in names if name != "train"]
        if len(choices) > 1 and choices[0] != "validation":
            raise ConfigError(f"data.validation: {path} has the splits {', '.join(names)}. Choose one with `split`.")
        self.chosen_splits.append((choices or names)[0])
        return self.chosen_splits[-1]


def read_rows(source: SourceConfig) -> Iterator[Any]:
    return (row for _, _, row in _Rows(source))


def is_blank(value: Any) -> bool:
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
    """A table holds a chat as JSON, or as Python or NumPy prints it. Other text stays as it is."""
    chat = text.strip()
    if re.match(r'"\[\s*\{\s*\\"', chat):  # encoded twice
        with suppress(ValueError):
            chat = json.loads(chat)
    if not re.match(r"""\[?\s*\{\s*["']""", chat):
        return text
    has_speaker = re.search(r"""["'](role|from)["']\s*:\s*["'](?i:system|developer|user|human)["']""", chat)
    if not (has_speaker and re.search(r"""(content|value)["']\s*:""", chat)):
        return text
    if not chat.endswith(("]", "}")) and re.search(r"\}\s*\]|^\{", chat):  # a question about such JSON
        return text
    for read in (json.loads, lambda printed: ast.literal_eval(re.sub(r"\}\n +\{", "}, {", printed))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return as_list(read(chat))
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
    """As chat templates take it: text as content, and a call's arguments as a mapping."""
    if not all(isinstance(message, Mapping) for message in chat):
        return chat
    # Arrow gives each message and each call the keys of all the others, which a template would write as null.
    is_padded = any(turn.get("tool_calls", ()) is None and turn.get("role") != "assistant" for turn in chat)
    messages = []
    for given in _without_nulls(chat) if is_padded else copy.deepcopy(chat):
        message = {
            key: value for key, value in given.items() if value is not None and (key, value) != ("tool_calls", [])
        }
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


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)


def _check_text(value: Any, title: str) -> None:
    for text in _texts_in(value):
        if problem := _swallowed_backslash(text):
            raise InvalidRow(f"in {title}, {problem}")
        if half := re.search("[\ud800-\udfff]", text):
            raise InvalidRow(f"{title} has {half[0]!a}, which is half of a character, as in text that was cut short")


def map_row(row: Any, mapper: Callable[[dict[str, Any]], Any]) -> dict[str, Any] | None:
    """The row with the columns that the user's function gives, or None if it drops the row."""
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
    row: dict[str, Any], source: SourceConfig, needs_answer: bool, continues: bool = False
) -> tuple[Any, dict[str, Any]]:
    """A row's prompt, in its template, and the columns that rewards receive."""

    def column(key: str | None, setting_name: str) -> Any:
        try:
            return lookup(row, str(key))
        except KeyError:
            raise InvalidRow(f"no column {key!r} among {excerpt(list(row))}; set data.{setting_name}") from None

    content, columns = column(source.prompt_key, "prompt_key"), dict(row)
    if needs_answer or source.answer_key not in (None, "answer") or any(same_name(name, "answer") for name in row):
        columns["answer"] = column(source.answer_key or "answer", "answer_key")
    if (size := sum(map(len, _texts_in(content)))) > _MAX_PROMPT_CHARACTERS:
        raise InvalidRow(f"the prompt has {size:,} characters, and the limit is {_MAX_PROMPT_CHARACTERS:,}")
    content = _chat_in_text(content) if isinstance(content, str) else content
    _check_text(content, "the prompt")
    _check_text(columns.get("answer"), "the answer")
    if is_blank(content) or content == []:
        raise InvalidRow("the prompt is empty")
    template = source.prompt_template or "{prompt}"
    if isinstance(content, str):
        return template.replace("{prompt}", content), columns
    if not isinstance(content, list):
        raise InvalidRow(f"the prompt must be text or a list of messages, not {excerpt(content, 80)}")
    check_chat(messages := _plain_chat(content), continues)
    for message in [message for message in messages if message["role"] == "user"][-1:]:
        message["content"] = template.replace("{prompt}", message["content"])
    return messages, columns


def _user_texts(content: str | list[Message]) -> list[str]:
    return [content] if isinstance(content, str) else [turn["content"] for turn in content if turn["role"] == "user"]


def _questions(content: str | list[Message], source: SourceConfig) -> list[str]:
    """What the user says, without the source's prompt_template."""
    before, _, after = (source.prompt_template or "").partition("{prompt}")
    return [text.removeprefix(before).removesuffix(after) for text in _user_texts(content)]


def _row_problem(error: Exception) -> str:
    """A template or a tokenizer may raise anything."""
    from jinja2 import TemplateError

    return (
        str(error) if isinstance(error, InvalidRow | TemplateError) else f"it cannot be made a prompt: {excerpt(error)}"
    )


def _answer_problems(prompts: Sequence[Prompt], check_answer: Callable[[Any], str | None]) -> list[str | None]:
    def problem(prompt: Prompt) -> str | None:
        try:
            return check_answer(prompt.columns["answer"])
        except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
            return f"the reference answer {excerpt(prompt.columns['answer'], 80)} cannot be read: {excerpt(error)}"

    with ThreadPoolExecutor(MATH_WORKERS) as pool:
        return list(pool.map(problem, prompts))


def load_prompts(
    source: SourceConfig,
    data: DataConfig,
    model: ModelFiles,
    max_new_tokens: int,
    check_answer: Callable[[Any], str | None] | None = None,
    whole_rows: bool = False,
    reward_columns: Collection[str] = (),
) -> tuple[list[Prompt], str]:
    """A source's usable prompts, and a line that counts the rest. `check_answer` says what is wrong with one.

    With `whole_rows`, any column tells two rows apart, as it does for an environment.
    """
    if max_new_tokens >= model.context:
        raise ConfigError(f"max_new_tokens={max_new_tokens} leaves no room in the model's context of {model.context}")
    longest = min(data.max_prompt_tokens or model.context, model.context - max_new_tokens)
    prompts: list[Prompt] = []
    invalid: list[tuple[str, int, str]] = []
    seen: set[int] = set()
    too_long = repeated = filtered = 0
    mapper, template_marks = load_function(source.map) if source.map else dict, model._template_marks(data)
    for file, number, row in (rows := _Rows(source)):
        if isinstance(row, Mapping) and all(map(is_blank, row.values())):
            continue
        try:
            if (mapped := map_row(row, mapper)) is None:
                filtered += 1
                continue
            content, columns = read_prompt(mapped, source, check_answer is not None, data._continues)
            for name in (columns.keys() & reward_columns) - {"answer"}:  # which read_prompt has checked
                _check_text(columns[name], f"the column {name!r}")
            texts = [*_user_texts(content), *_questions(content, source)]
            if any(map(template_marks.search, texts)):
                raise InvalidRow(
                    "the prompt has been through a chat template already; set data.use_chat_template=false"
                )
            identity = stable_hash(content, sorted(columns.items()) if whole_rows else columns.get("answer"))
            repeated += identity in seen
            if identity in seen and data.drop_duplicates:
                continue
            seen.add(identity)
            token_ids = model._encode_prompt(text := model._prompt_text(content, source.system_prompt, data), longest)
        except Exception as error:
            invalid.append((file, number, _row_problem(error)))
            if len(invalid) >= 100 and not data.drop_invalid_rows:
                break
            continue
        if token_ids is None:
            too_long += 1
            continue
        prompts.append(Prompt(file, number, content, text, np.array(token_ids, np.int32), columns))
        if len(prompts) == source.limit and not data.drop_invalid_rows:
            break
    if check_answer:
        checked = list(zip(prompts, _answer_problems(prompts, check_answer), strict=True))
        invalid += [(prompt.source, prompt.row, problem) for prompt, problem in checked if problem]
        prompts = [prompt for prompt, problem in checked if not problem]
    first_reports: dict[str, str] = {}  # one for each kind of problem
    for file, number, problem in sorted(invalid):
        first_reports.setdefault(problem, f"{file}, row {number}: {problem}")
    examples = list(first_reports.values())[:5]
    if invalid and not data.drop_invalid_rows:
        advice = ["To drop such rows instead, set data.drop_invalid_rows=true."] if prompts else []
        raise ConfigError("\n".join(examples + ["... and more rows."] * (len(invalid) > len(examples)) + advice))
    prompts = prompts[: source.limit]
    counts = {
        f"dropped as longer than {longest:,} tokens": too_long,
        "dropped as invalid": len(invalid),
        "dropped by data.map": filtered,
        "dropped as repeats" if data.drop_duplicates else "are repeats (see data.drop_duplicates)": repeated,
    }
    usable = f"{len(prompts):,} prompts" + "".join(f" from the split {name!r}" for name in rows.chosen_splits[:1])
    summary = ", ".join([usable, *(f"{n:,} {what}" for what, n in counts.items() if n)])
    if not prompts:
        raise ConfigError("\n".join([f"{rows.title} has no usable row: {summary}", *examples]))
    return prompts, "\n  ".join([summary, *examples])


def _question_hashes(prompts: Iterable[Prompt], source: SourceConfig, whole_rows: bool) -> Iterator[int]:
    """Of what each asks, whatever its source's template, system prompt and spacing."""
    for prompt in prompts:
        if whole_rows:
            yield stable_hash(sorted(prompt.columns.items()))
        else:
            yield stable_hash([text.split() for text in _questions(prompt.content, source)])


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


@functools.lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def draw_prompt(prompts: Sequence[T], draw: int, seed: int, shuffle: bool) -> T:
    """The prompt of a draw number. The position in the data is that number and nothing else."""
    epoch, position = divmod(draw, len(prompts))
    return prompts[epoch_order(len(prompts), seed, epoch)[position] if shuffle else position]


# ============================================================ Rewards

NUMBER = r"-?\d+(?:\.\d+)?"
ANSWER_MARKER = re.compile(r"(?i)####|\banswer\**(?: ?:| is\b:?)\**")
AMOUNT = re.compile(r"(?P<number>-?\d+(?:[,\s]\d{3})*(?:\.\d+)?(?:[eE][-+]\d\d)?)(?P<words>[.,]? +[^\W\d_]{3}.*)?")
# Words after a number that change it: a second answer, a scale, a second unit, a function or a calculation.
NOT_A_UNIT = re.compile(r"\b(and|or) +\W?\d|^ +(hundred|thousand|[a-z]+illion)|^ +\w+( +\d|\()|=")
_POLL_SECONDS = 0.1  # how often a wait for a reward looks for a reason to give up
CHECKED_TAIL = 20_000  # characters; a final answer is at the end, and the patterns below stay quick


_LATEX_WORD = re.compile(r"\\(?:text\w*|mbox|mathrm|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_ANSWER_TAG = re.compile(r"(?is)<answer>((?:(?!</?answer>).)*)(</answer>|\Z)")
# In LaTeX's delimiters. A dollar sign before a digit closes nothing: it is a price.
_FORMULA = r"\$\$[^$]+\$\$|(?<!\\)\$(?:\\.|[^$\\\n])+\$(?!\d)|\\\(.{1,500}?\\\)|\\\[(?s:.{1,2000}?)\\\]"
_FORMULA_PART = r"\\(?:pi|sqrt|[dt]?frac|infty|times|cdot)|\d+(?:[.,]\d+)*(?:[eE][-+]?\d+)?|\{[^{}]*\}|[-+*/^=()×]"
_BARE_FORMULA = re.compile(rf"{_FORMULA}|(?P<bare>(?<![\w^{{])(?=-?[\d\\(])(?:(?:{_FORMULA_PART}) *)+)")
# Those that math-verify does not read, or reads only within delimiters.
_SIGNS = str.maketrans({
    "−": "-", "–": "-", "⁄": "/", "∕": "/", "∗": "*", "·": r"\cdot ", "⋅": r"\cdot ", "∙": r"\cdot ", "π": r"\pi ",
    "∞": r"\infty ", "°": r"^{\circ}", "≈": r"\approx ", "⩽": "≤", "⩾": "≥", "∓": r"\mp ", "ℝ": r"\mathbb{R}",
    "⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil ",
})  # fmt: skip
# Too short to pass for words, so that they would be read as variables. Without a space, 2mg is a product.
_SHORT_UNIT = re.compile(
    r"((?<=[\d}]) *([kcm]m|kg|mi|ft|lb|oz|hr|m(?=/))|(?<=\d) +(m[glL]|m(?=\^)))(/[a-z]+)?(\^\{?\d\}?)?$"
    r"|(?<=circ\}) *[CF]$"
)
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
# What tables and spreadsheets hold in place of a value.
_MISSING = re.compile(
    r"(?i)[#<(]?(n[./]?a|na[nt]|none|null|nil|unknown|missing|blank|empty|error|tbd|todo)[>).]?"
    r"|#[a-z/0]+[!?]|\\N|[-–—?]+"
)


def has_prose(text: str) -> bool:
    """Whether there are words, beside others, outside LaTeX commands."""
    return bool(re.search(r"[^\W\d_]{3} +\w|\w +[^\W\d_]{3}", _LATEX_WORD.sub(" ", text)))


def _as_latex(text: str) -> str:
    """Mathematics in Unicode signs or as typed on a keyboard, such as 2√3, x², 1½ and 3 x 10^-4."""
    plain = functools.partial(unicodedata.normalize, "NFKC")
    text = re.sub("[⁰¹²³⁴-⁻ⁿ]+", lambda raised: f"^{{{plain(raised[0])}}}", text)
    text = re.sub("[₀-₋]+", lambda lowered: f"_{{{plain(lowered[0])}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda part: r"\frac{{{}}}{{{}}}".format(*plain(part[0]).split("⁄")), text)
    text = plain(text.translate(_SIGNS)).translate(_SIGNS)  # which may give further signs
    text = re.sub(" {3,}", "  ", text)  # a long run would make later patterns slow
    text = re.sub(r"(?<![a-zA-Z\\])sqrt(?=\()", "√", re.sub(r"(?<=\d)\\[,; ](?=\d{3}(?!\d))", "", text))
    text = re.sub(r"\\boxed +(-?\w+(\.\d+)?)", r"\\boxed{\1}", re.sub(r"\\boxed\{\s*\}", "a box", text))
    text = re.sub(r"(?<![\w/.^])(\d+) ([1-9]\d?)/([1-9]\d?)\b(?![/.]\d)", r"\1\\frac{\2}{\3}", text)  # 1 1/2
    root = re.compile(r"([√∛∜]) *(\d+(?:\.\d+)?|\\pi|[a-zA-Z]|\((?:[^()]|\([^()]*\))*\)|\{[^{}]*\})")
    for _ in range(3):  # roots within roots
        text = root.sub(
            lambda found: f"{_ROOTS[found[1]]}{{{found[2].strip('{}') if found[2][0] == '{' else found[2]}}}", text
        )
    text = re.sub(r"\\mathrm\{([ei])\}", r" \1", text)  # or they would pass for units
    text = re.sub(r"(?<=\d) ?x ?(?=10\^)", r" \\times ", re.sub(r"(?<=\d)\*\*(?=-?\d)", "^", text))
    return re.sub(r"\^(-\d+)", r"^{\1}", re.sub(r"(?<![a-zA-Z\\])pi\b", r"\\pi", text))


def _delimit_formulas(text: str) -> str:
    """In a sentence, math-verify would read a bare 7\\pi or 7e-9 as 7."""

    def delimit(found: re.Match[str]) -> str:
        formula = (found["bare"] or "").rstrip("-+*/=( ")
        if formula.count(")") > formula.count("("):
            formula = formula.rpartition(")")[0]
        if not re.search(r"\\(?!times|cdot)|\^|\d[eE]", formula):
            return found[0]
        return rf"\({formula}\){found[0][len(formula) :]}"

    return _BARE_FORMULA.sub(delimit, text)


def _joins_a_list(between: str) -> bool:
    """Whether, typesetting aside, it is only a comma, "and" or "or", perhaps with a name as in "or x = "."""
    words = re.sub(r"\\(?:text\w*|mbox|q?quad|[^a-zA-Z])|[\s$*&~{}]", "", between)
    return bool(re.fullmatch(r"(?i)|(?:[,;]|and|or)+(?:[a-z](?:_\w+)?=)?", words))


def _last_list(text: str, spans: Iterable[tuple[int, int, str]]) -> list[str]:
    """Of (start, end, content) from the last one backwards, the contents that form one list."""
    contents: list[str] = []
    following = len(text)
    for start, end, content in spans:
        if contents and (end > following or not _joins_a_list(text[end:following])):
            break
        contents.append(content.strip())
        following = start
    return list(dict.fromkeys(reversed(contents)))


def _as_one_answer(parts: Sequence[str]) -> str:
    """Several go into one box, so that none of them counts alone."""
    if len(parts) == 1:
        return parts[0]
    bare = (re.sub(r"(?s)^\\boxed\{(.*)\}$", r"\1", for_math_verify(part)) for part in parts)
    return rf"\boxed{{{', '.join(bare)}}}"


def _boxes_backwards(text: str) -> Iterator[tuple[int, int, str]]:
    """Ends at one that is not closed."""
    for opening in reversed([*_BOX.finditer(text)]):
        depth, rest = 1, text[opening.end() :]
        for brace in re.finditer(r"\\.|[{}]", rest):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                yield opening.start(), opening.end() + brace.end(), rest[: brace.start()]
                break
        else:
            return


def last_boxed(text: str) -> str | None:
    """What is in the last box. Boxes that only commas, "and" or "or" join are one answer."""
    parts = _last_list(text, _boxes_backwards(text))
    return _as_one_answer(parts) if parts else None


def _without_remarks(line: str) -> str:
    """A line that begins with its answer, without the words after it."""
    statement = _REMARK.split(line)[0]
    if re.match(r"[\s*]*([AI] )?[^\W\d_]{2}", statement) or re.search(
        r"\d[^=]{0,20}=", re.sub(_FORMULA, "", statement)
    ):
        return line  # a sentence or a calculation, which may go on
    formula = re.fullmatch(rf"[\s*]*({_FORMULA})\**(,? +(?!and|or)[^\W\d_]{{2}}.*)", _delimit_formulas(statement))
    return formula[1] if formula and not NOT_A_UNIT.search(formula[2]) else statement


def marked_answer(text: str) -> str | None:
    """What is in the last \\boxed{}, or else what follows the last ####, "Answer:" or "answer is"."""
    if (boxed := last_boxed(text)) is not None:
        return boxed
    for marker in [*ANSWER_MARKER.finditer(text)][-1:]:
        line, _, later = re.sub(r"^(\s|\$\$|\\\[)+", "", _as_latex(text[marker.end() :])).partition("\n")
        if re.search(r"(?i)\. +(or|wait|actually|maybe|no,|alternatively)(?!\w).*\d", line):  # a second thought
            return None
        is_formula = re.match(r"[\s*]*(?!\d+[.):] )[-$(\\\d][^=]*$", line)
        if line and (is_formula or not re.search(r"\d", later)):  # else it is a heading, with the working below it
            return _without_remarks(line)
    return None


def for_math_verify(answer: str) -> str:
    """A short answer in the form that math-verify reads best: boxed, and without dressing or a unit."""
    if answer.startswith(r"\boxed{"):
        return answer
    written = _as_latex(answer[-1000:])
    answer = re.sub(r"\\?\$|(?<!\\)\\[][()]", "", written)
    answer = "".join(sign for sign in answer if unicodedata.category(sign) not in ("Sc", "So"))  # € and ✓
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
    return bool(re.search(r"(?i)[\d\\$]|<answer>|^\W*\w\W*$", _as_latex(text)) or ANSWER_MARKER.search(text))


def final_answer(completion: str) -> str:
    """What math-verify is to read of a completion."""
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
    is_working = re.search(r"\n|[^\W\d_]{2}[ ,:]|= *\S+ *=", _LATEX_WORD.sub("#", text))
    if not is_working and len(text) < 200:
        return for_math_verify(text)
    # math-verify takes the last number or formula, unless the word "answer" draws it to an earlier one.
    return _delimit_formulas(re.sub("(?i)answer", "", text))


def as_text(answer: Any) -> str:
    """18.0 from a numeric column is "18", and 1e-05 is not e minus five."""
    return format(Decimal(str(answer)).normalize(), "f") if isinstance(answer, float) else str(answer).strip()


def reference_answer(answer: Any) -> str:
    text = as_text(answer)[-CHECKED_TAIL:]
    if _ANSWER_TAG.search(text):
        return final_answer(text)
    marked = text.rpartition("####")[2] if "####" in text else marked_answer(text)
    return for_math_verify(text if marked is None else marked)


def serve_math_checks() -> None:
    """The whole program of a checker process, so it imports what it needs: one JSON request and reply a line."""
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

    def numerically_equal(one: Any, other: Any, *precision: int) -> bool:
        """math-verify rounds to six decimals and ignores gaps below 1e-15, so that all small numbers are equal."""
        with contextlib.suppress(Exception):  # such as matrices, whose elements come back here
            if not any(side.is_Matrix or side.has(sympy.UnevaluatedExpr) for side in (one, other)):  # a percentage
                decimals = {n: sympy.Rational(str(n)) for side in (one, other) for n in side.atoms(sympy.Float)}
                exact = [side.xreplace(decimals).doit() for side in (one, other)]
                gap = exact[0] - exact[1]
                if not (decimals and one.is_number and other.is_number):
                    return gap == 0 or (
                        gap.is_number and gap.is_zero is not False and library_equal(one, other, *precision)
                    )
                size = max(abs(side.evalf()) for side in exact)
                if gap == 0 or size < 1e-3:
                    return bool(abs(gap.evalf()) <= 5e-6 * size)  # six digits
        return library_equal(one, other, *precision)

    def read(text: str, fallback: str) -> list[Any]:
        """2e-1 may be 0.2, or hold Euler's number. Of a box that it cannot read, no part may count."""
        mode = "first_match" if text.startswith(r"\boxed{") else "any_match"
        unsigned = re.sub(r"(?<=\d)e(?=\d)", "E", text)
        readings = dict.fromkeys([re.sub(r"(?<=\d)e(?=[-+]\d)", "E", unsigned), unsigned])
        options = {"fallback_mode": fallback, "extraction_mode": mode, "parsing_timeout": None}
        return [found for reading in readings for found in parse(reading, **options)]

    grader.sympy_numeric_eq = numerically_equal
    logging.disable()
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # the trainer saves first, and then closes the pipe
        signal.signal(stop, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    verify(parse(r"\boxed{\frac{1}{2}}"), parse("$x + 1$"))  # the first call builds the parser, off the clock
    # math-verify would work out "4 + 7" itself, and so reward a model for repeating the question.
    operator = r"(?:[-+*×÷]|\\times|\\cdot|\\div| / )"
    calculation = re.compile(rf"(?=.*[\d)]\s*{operator}[\s(]*-?\d)(?:[-+*×÷/\d\s.,()]|\\times|\\cdot|\\div)+=?\s*")
    for line in sys.stdin:
        reference, candidate, seconds = json.loads(line)
        # The kernel ends this process at the limit, even inside a C routine. CPU time does not depend on the load.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        expected = read(reference, "no_fallback")
        found = read(candidate, "first_match") if candidate and expected else []
        if found and getattr(expected[0], "is_Number", False) and calculation.fullmatch(str(found[-1])[:200]):
            found = []
        bases = [set(re.findall(r"\d_\{?(\d+)", text or "")) for text in (reference, candidate)]  # which it drops
        if all(bases) and bases[0] != bases[1]:
            found = []
        correct = expected and (candidate is None or verify(expected, found, timeout_seconds=None))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(bool(correct)), flush=True)


class MathCheckers:
    """Processes that run math-verify, started on demand. A tower of powers costs one of them, not the run."""

    def __init__(self) -> None:
        self.idle: queue.LifoQueue[subprocess.Popen[str] | None] = queue.LifoQueue()
        # Read now: the file may have been edited by the time that a process is replaced.
        self.program = (
            f"from __future__ import annotations\n{inspect.getsource(serve_math_checks)}\nserve_math_checks()"
        )
        for _ in range(MATH_WORKERS):
            self.idle.put(None)

    def check(self, reference: str, candidate: str | None, seconds: float) -> bool | None:
        """Whether the two are equal; with no candidate, whether the reference parses. None is a time-out."""
        process: Any = self.idle.get()
        try:
            if process is None or process.poll() is not None:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-W", "ignore", "-c", self.program],
                    stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"},
                )  # fmt: skip
            print(json.dumps([reference, candidate, seconds]), file=process.stdin, flush=True)
            if reply := process.stdout.readline():
                return bool(json.loads(reply))
            process.communicate()
            if process.returncode != -signal.SIGPROF:
                raise RuntimeError(f"the math-verify process ended with status {process.returncode}")
            return None
        finally:
            self.idle.put(process)


MATH_CHECKERS = MathCheckers()


def answer_problem(answer: Any) -> str | None:
    if is_blank(answer) or answer == [] or answer != answer:
        return "the reference answer is empty"
    if isinstance(answer, list):
        return next(filter(None, map(answer_problem, answer)), None)
    return None if isinstance(answer, str | int | float) else f"the reference answer {excerpt(answer, 80)} is not text"


def math_answer_problem(answer: Any) -> str | None:
    if problem := answer_problem(answer):
        return problem
    for text in map(as_text, accepted(answer)):
        reference = reference_answer(text)
        if _MISSING.fullmatch(text.rpartition("####")[2].strip("$ ")) or re.search(r"(?i)\{(n/a|nan)\}+$", reference):
            return f"the reference answer {excerpt(answer, 80)} marks a missing value; write a word as \\text{{...}}"
        if re.fullmatch(r"""\[\s*(["']).*\1\s*\]""", text):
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
    """A list of reference answers accepts any of them."""
    return answer if isinstance(answer, list) else [answer]


def completion_text(completion: Any, after_think: bool = False) -> str:
    """With `after_think`, only what follows </think>: nothing, if the thought is unfinished."""
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    _, closed, conclusion = text.rpartition("</think>")
    return text if not after_think else conclusion if closed else ""


def math_reward(
    completions: Sequence[Any],
    answer: Sequence[Any],
    after_think: bool = False,
    time_limit: float = 5.0,
    log_metric: Callable[[str, float], None] | None = None,
    **_: Any,
) -> list[float]:
    """1 if the final answer equals the reference mathematically, else 0, also after `time_limit` CPU seconds."""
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
    completions: Sequence[Any], answer: Sequence[Any], after_think: bool = False, ignore_case: bool = False, **_: Any
) -> list[float]:
    """1 if the completion is the reference answer, white space around it aside, else 0."""
    fold = str.casefold if ignore_case else str
    return [
        float(fold(completion_text(completion, after_think).strip()) in [fold(as_text(a)) for a in accepted(reference)])
        for completion, reference in zip(completions, answer, strict=True)
    ]


def format_reward(
    completions: Sequence[Any], pattern: str, prompt_text: Sequence[str] | None = None, **_: Any
) -> list[float]:
    """1 if `pattern` is found in the completion, else 0. A <think> that the chat template opened counts as written."""
    scores = []
    for completion, prompt in zip(completions, prompt_text or [""] * len(completions), strict=True):
        opened = re.search(r"<think>\s*\Z", prompt)
        text = (opened[0] if opened else "") + completion_text(completion)
        scores.append(float(re.search(pattern, text.strip(), re.DOTALL) is not None))
    return scores


def environment_reward(environment_reward: Sequence[float | None]) -> list[float | None]:
    """The one with which the environment ended the episode."""
    return list(environment_reward)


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
    """One loop for all async rewards, because their clients stay bound to the first one they see."""
    return start_event_loop()


class TimedOut(TimeoutError):
    """At the limit that this script set, and not at one within the user's code."""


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
        """Whether it was done in time."""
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
        """The result of a sync or async call."""
        deadline = seconds if isinstance(seconds, _Deadline) else _Deadline(seconds)
        if self.jobs is None:
            self.jobs = queue.SimpleQueue()
            threading.Thread(target=self.serve, args=[self.jobs], daemon=True).start()
        future = Future[Any]()
        self.jobs.put((call, deadline, future))
        if not deadline.wait_for(future):
            self.close()
            raise TimedOut
        return future.result()

    def serve(self, jobs: queue.SimpleQueue[Any]) -> None:
        for call, deadline, future in iter(jobs.get, None):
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

    @staticmethod
    async def awaited(result: Awaitable[Any], deadline: float) -> Any:
        """With a fixed deadline on the monotonic clock."""
        left = _Deadline(deadline - time.monotonic())
        try:
            async with asyncio.timeout_at(deadline) as limit:
                return await Worker._awaited_in_time(result, left)
        except TimeoutError as error:
            raise TimedOut if limit.expired() else error from None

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
    """For functions that set alarms, as math-verify does. They own SIGALRM, so the limit uses SIGUSR2."""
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
    """The call is to be made again, from the main thread."""


# Within a reward's call, and the tasks that it starts: is set when that tries to use an alarm off the main thread.
_ALARM_ATTEMPT = contextvars.ContextVar[threading.Event | None]("alarm_attempt", default=None)
_FAILED_HANDLERS: dict[str, bool] = {}  # where a signal's handler could not be set, and whether that was reported


@functools.cache
def _notice_alarms() -> None:
    """Off the main thread, a handler raises an error that a reward may swallow, and an alarm would hit the trainer."""
    alarms = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)

    def watch(module: ModuleType, name: str) -> None:
        original = getattr(module, name)

        @functools.wraps(original)
        def watched(*arguments: Any) -> Any:
            attempt, is_alarm = _ALARM_ATTEMPT.get(), name != "signal" or arguments[0] in alarms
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


_main_thread_loop = functools.cache(asyncio.new_event_loop)


def _resolved_here(call: Callable[[], Any]) -> Any:
    """The result of a sync or async call, on the calling thread."""
    if not inspect.isawaitable(result := call()):
        return result
    loop = _main_thread_loop()
    task = asyncio.ensure_future(result, loop=loop)
    try:
        return loop.run_until_complete(task)
    finally:
        task.cancel()  # after a time-out


class _CopiedOnUse(list[Any]):
    """A column's value for each sample. Those that a reward reads are its own copies; the others cost nothing."""

    is_shared = True

    def own(self) -> list[Any]:
        if self.is_shared:
            self.is_shared, self[:] = False, [copy.deepcopy(value) for value in super().__iter__()]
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


def describe_failure(error: Exception, timeout: float) -> str:
    if isinstance(error, TimedOut):
        return f"timed out after {timeout:g} s"
    if isinstance(error, WrongResult):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not frame.filename.startswith((__file__, sys.prefix, sys.base_prefix, "<"))]
    frame = (users or frames)[-1]
    return f"raised {excerpt(error)} at {frame.filename}:{frame.lineno}"


class WrongResult(ValueError):
    """The user's code raised nothing. The message says what it returned."""


class WrongCount(WrongResult):
    """A reward returned another number of scores than it got completions."""


class Reward:
    """One reward function, called as TRL calls it, with each failure traced to its sample."""

    SUPPLIED = {"prompts", "completions", "completion_ids", "finish_reason", "prompt_text"}
    SUPPLIED |= {"trainer_state", "log_metric", "log_extra"}
    OF_DIALOGUES = {"dialogue", "environment_reward"}

    def __init__(self, config: RewardConfig) -> None:
        self.config, self.title = config, config.title
        built_in: dict[str, Any] = {"math": math_reward, "exact_match": exact_match_reward, "format": format_reward}
        built_in["environment"] = environment_reward
        _notice_alarms()  # before the reward's file imports the functions that this replaces
        self.function = built_in.get(config.name) or load_function(config.name)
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
        # A run sets these two.
        self._on_heartbeat: Callable[[str], None] = lambda news: None
        self._is_stopping: Callable[[], bool] = lambda: False

    def check_kwargs(self, strict: bool) -> None:
        for name in self.config.kwargs.keys() - self.named.keys() if strict else []:
            raise ConfigError(f"The reward {self.title!r} has no argument {name!r}.{did_you_mean(name, self.named)}")
        for name, value in self.config.kwargs.items():
            if name in self.named and isinstance(self.named[name].default, bool) and isinstance(value, str):
                raise ConfigError(f"The reward {self.title!r} needs true or false for {name!r}, not {value!r}")
        if self.function is format_reward:
            try:
                re.compile(self.config.kwargs["pattern"])
            except (KeyError, TypeError, re.error) as error:
                raise ConfigError(
                    f"The reward 'format' needs a regular expression in kwargs.pattern: {error!r}"
                ) from error

    def uses_signals(self) -> bool:
        """Whether a call has tried to set an alarm so far."""
        return self._sets_alarms

    def columns(self, prompt: Prompt) -> dict[str, Any]:
        """The row, and its columns again under the letter case in which the function names them."""
        respelled = {name: v for name in self.named for key, v in prompt.columns.items() if same_name(key, name)}
        return respelled | prompt.columns

    def check_columns(self, prompts: Iterable[Prompt], in_dialogues: bool = False) -> None:
        needed = self.needed_columns - self.OF_DIALOGUES if in_dialogues else self.needed_columns
        for prompt in prompts:
            if needed <= prompt.columns.keys():
                continue
            for name in needed - self.columns(prompt).keys():
                raise ConfigError(
                    f"{prompt.place}: the reward {self.title!r} takes {name!r}, which is neither in its kwargs "
                    f"nor among the columns {excerpt(list(prompt.columns))}"
                )

    def call(self, samples: Sequence[Sample], state: Any, logged: bool = True) -> list[float | None]:
        metrics: list[tuple[str, float]] = []

        def log_metric(name: str, value: float) -> None:
            metrics.append((name, float(value)))

        def log_extra(name: str, values: Iterable[Any]) -> None:
            for sample, value in zip(samples if logged else [], values, strict=False):
                sample.logged_columns[name] = value

        def messages(sample: Sample) -> list[Message]:
            alone = [{"role": "assistant", "content": sample.completion}]
            return copy.deepcopy(list(sample.dialogue.messages)) if sample.dialogue else alone

        prompt = samples[0].prompt
        chat = not isinstance(prompt.content, str)
        shared = self.columns(prompt) | {"prompts": prompt.content, "prompt_text": prompt.text}
        arguments = {name: self._column(name, value, len(samples)) for name, value in shared.items()} | {
            "completions": [messages(sample) if chat else sample.completion for sample in samples],
            "completion_ids": [sample.completion_ids for sample in samples],
            "finish_reason": [sample.finish_reason for sample in samples],
            "trainer_state": state,
            "log_metric": log_metric,
            "log_extra": log_extra,
        }
        if dialogues := [sample.dialogue for sample in samples if sample.dialogue]:
            arguments |= {"dialogue": list(map(messages, samples)), "environment_reward": [d.reward for d in dialogues]}
        if self.config.name in BUILT_IN_REWARDS:  # a column called `time_limit` is not an option
            known = self.SUPPLIED | self.OF_DIALOGUES | {"answer"}
            arguments = {name: value for name, value in arguments.items() if name in known}
        arguments = {name: value for name, value in arguments.items() if self.takes_any or name in self.named}
        try:
            scores = self._call_in_time(arguments | self.config.kwargs)
        except _NeedsMainThread:
            metrics.clear()
            if threading.current_thread() is not threading.main_thread():
                raise
            return self.call(samples, state, logged)
        finally:
            samples[0].logged_metrics += metrics if logged else []
        if not isinstance(scores, list | tuple | np.ndarray | Tensor) or len(scores) != len(samples):
            raise WrongCount(
                f"returned {excerpt(scores, 80)} for {len(samples)} completions; it must return one score each"
            )
        return [None if score is None else float(score) for score in scores]

    def _column(self, name: str, value: Any, count: int) -> list[Any]:
        """A reward that changes it must change neither the data nor another sample's."""
        values = [value] * count
        if isinstance(value, str | numbers.Number | None):
            return values
        return _CopiedOnUse(values).own() if name in self.named else _CopiedOnUse(values)

    def _call_in_time(self, arguments: dict[str, Any]) -> Any:
        deadline = _Deadline(self.config.timeout)

        def heartbeat(news: str = "") -> None:
            deadline.restart()
            self._on_heartbeat(news)

        if "heartbeat" in self.named:  # only by name: a function with **columns would take it for a column
            arguments = {"heartbeat": heartbeat} | arguments
        call = functools.partial(self.function, **arguments)
        if not self.on_main_thread:
            return self._call_beside_the_engine(call, deadline)
        if threading.current_thread() is not threading.main_thread():  # it was submitted before that was known
            raise _NeedsMainThread(f"The reward {self.title!r} must be called on the main thread.")
        return call_on_main_thread(functools.partial(_resolved_here, call), deadline, self._is_stopping)

    def _call_beside_the_engine(self, call: Callable[[], Any], deadline: _Deadline) -> Any:
        attempt = threading.Event()

        def watched_call() -> Any:
            _ALARM_ATTEMPT.set(None if self.config.main_thread is False else attempt)
            return call()

        try:
            return call_in_thread(watched_call, deadline)
        finally:
            if attempt.is_set():  # whatever it has made of the interruption
                self.on_main_thread = self._sets_alarms = True
                raise _NeedsMainThread(f"The reward {self.title!r} sets an alarm, and so needs the main thread.")

    def describe(self, error: Exception) -> str:
        return describe_failure(error, self.config.timeout)

    def find_culprits(self, group: Sequence[Sample], state: Any) -> None:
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
                sample.failures[self.title] = self.describe(error)
                time_outs += isinstance(error, TimeoutError)
                if self.config.on_error == "stop" or time_outs == 3:  # a stalled service would cost a time-out each
                    return

    def score(self, group: Sequence[Sample], state: Any, retry: bool = True) -> None:
        """Give each sample an entry in `rewards` or in `failures`."""
        try:
            scores = self.call(group, state)
        except _NeedsMainThread:
            for sample in group:
                sample.failures.pop(self.title, None)
            raise
        except Exception as error:
            if self._is_stopping():
                return
            if retry and not isinstance(error, WrongCount):
                self.find_culprits(group, state)
            rest = [sample for sample in group if self.title not in sample.failures]
            if len(rest) == len(group):
                for sample in group:
                    sample.failures[self.title] = f"{self.describe(error)} (for the whole group)"
            elif rest and self.config.on_error == "skip":
                self.score(rest, state, retry=False)  # together again, since a reward may compare them
        else:
            for sample, score in zip(group, scores, strict=True):
                if score is None or math.isfinite(score):
                    sample.rewards[self.title] = score
                else:
                    cause = sample.logged_columns.get(f"{self.config.name.rpartition(':')[2]}_error")
                    sample.failures[self.title] = f"returned {score}" + (f" ({excerpt(cause, 400)})" if cause else "")
        for sample in group:
            if self.config.on_error == "stop" and self.title in sample.failures and not self._is_stopping():
                raise RewardError(f"{self.blame(sample)}\nTo leave such samples out, give it on_error: skip.")

    def blame(self, sample: Sample) -> str:
        return f"The reward {self.title!r} {sample.failures[self.title]} on {sample.place}"


class Scorer:
    """All rewards. A group is submitted as soon as it is complete, and scored while the engine goes on."""

    def __init__(self, configs: Sequence[RewardConfig]) -> None:
        self.rewards = [Reward(config) for config in configs]
        self.pending: list[Callable[[], None]] = []
        self._is_stopping: Callable[[], bool] = lambda: False
        names = {config.name for config in configs}
        self.check_answer = (
            math_answer_problem if "math" in names else answer_problem if "exact_match" in names else None
        )

    def _connect(self, ranks: Ranks, say: Callable[[str], None]) -> None:
        """Count a reward's heartbeat as progress, and give up on all rewards when the run is asked to stop."""

        def on_heartbeat(news: str) -> None:
            ranks.advance()
            if news:
                say(excerpt(news, 400)[1:-1])  # without the quotes

        self._is_stopping = lambda: bool(ranks.stop_reason)
        for reward in self.rewards:
            reward._on_heartbeat, reward._is_stopping = on_heartbeat, self._is_stopping

    def submit(self, group: Sequence[Sample], state: Any) -> None:
        group = [sample for sample in group if sample.finish_reason != "error"]
        for reward in self.rewards if group else []:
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
            sample.rewards = {reward.title: sample.rewards.get(reward.title) for reward in self.rewards}
            parts = [r.config.weight * score for r in self.rewards if (score := sample.rewards[r.title]) is not None]
            sample.reward = math.fsum(parts) if parts and not sample.failures else None

    def check_failures(self, samples: Sequence[Sample]) -> list[str]:
        """A warning for each reward that failed on some of all ranks' samples, or an error past its ceiling."""
        warnings = []
        for reward in self.rewards:
            if failed := [sample for sample in samples if reward.title in sample.failures]:
                summary = f"{reward.blame(failed[0])}\nIt failed on {len(failed)} of {len(samples)} samples"
                if len(failed) > reward.config.max_failure_rate * len(samples):
                    raise RewardError(f"{summary}, more than its max_failure_rate of {reward.config.max_failure_rate}.")
                warnings.append(f"{summary}, which are left out.")
        for place in [place for place, is_reported in _FAILED_HANDLERS.copy().items() if not is_reported]:
            _FAILED_HANDLERS[place] = True
            warnings.append(
                f"{place} could not set a signal handler, since it ran in a thread. If a reward or tool catches that "
                "error, its result may be wrong. Call such code directly from a reward with main_thread: true."
            )
        return warnings


# ============================================================ Dialogues

DIALOGUE_EVENTS = ("tool_calls", "malformed_calls", "tool_errors", "tool_timeouts", "cut_observations", "cut_turns")
MAX_CALL_NESTING = 64
# Those of vLLM that `auto` tries.
TOOL_PARSERS = (
    "hermes", "qwen3_xml", "llama3_json", "mistral", "glm47", "deepseek_v31", "deepseek_v3", "kimi_k2", "granite",
    "olmo3", "lfm2", "gemma4",
)  # fmt: skip


def tool_call(number: int, name: str, arguments: Any) -> dict[str, Any]:
    """Mistral's template wants an id of nine letters and digits."""
    return {"type": "function", "id": f"call{number:05}", "function": {"name": name, "arguments": arguments}}


def nesting(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value
    return 1 + max(map(nesting, items), default=0) if isinstance(value, dict | list) else 0


def tool_result(call: Mapping[str, Any], content: str) -> Message:
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": content}


class TurnTemplate:
    """The tokens between two turns of the model. They come from a made-up dialogue, which a template may rewrite."""

    def __init__(self, files: ModelFiles, data: DataConfig) -> None:
        self.files, self.data, self.mark = files, data, os.urandom(8).hex()
        self.is_plain = not files.uses_template(data)
        added = files.tokenizer.added_tokens_decoder
        unsafe = files.hidden_ids | {number for number in added if number >= files._embeddings}
        ends, controls = ([added[n].content for n in ids if n in added] for ids in (files.stop_ids, unsafe))
        self.end, self.control = (re.compile("|".join(map(re.escape, texts)) or "(?!)") for texts in (ends, controls))

    def render(self, *messages: Message, **options: Any) -> str:
        return self.files.apply_template([{"role": "user", "content": "?"}, *messages], self.data, **options)

    def between_turns(self, observations: Sequence[Message], last_token: int) -> list[int]:
        """From the model's last token to the opening of its next turn."""
        if self.is_plain:
            return self.files.encode("".join(message["content"] for message in observations))
        results = [message for message in observations if message["role"] == "tool"]
        calls = [tool_call(n, result.get("name", "tool"), {"mark": self.mark}) for n, result in enumerate(results)]
        turn = {"role": "assistant", "content": self.mark} | ({"tool_calls": calls} if calls else {})
        _, marked, text = self.render(turn, *observations).rpartition(self.mark)
        end = self.end.search(text)
        if not marked or (calls and not end):
            raise ValueError("the chat template does not show where the model's turn ends")
        token_ids = self.files.encode(text[end.start() :] if calls and end else text)
        if end and last_token in self.files.stop_ids and (calls or not text[: end.start()].strip()):
            return token_ids[[token in self.files.stop_ids for token in token_ids].index(True) + 1 :]
        return token_ids

    def takes_several_results(self) -> bool:
        from jinja2 import TemplateError

        with suppress(TemplateError):
            return bool(self.between_turns([tool_result(tool_call(n, "tool", {}), "1") for n in range(2)], -1))
        return False

    def as_text(self, content: str) -> str:
        """A tool's <|im_end|> must not end a turn, so it gets a zero-width space. A lone surrogate has no token."""
        return self.control.sub(
            lambda token: f"{token[0][0]}\u200b{token[0][1:]}", content.encode(errors="replace").decode()
        )

    def written_call(self, call: Mapping[str, Any]) -> str:
        """What the model would write to make it."""
        whole = self.render({"role": "assistant", "content": "", "tool_calls": [call]}, add_generation_prompt=False)
        opening = re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([whole, self.render()]))
        return self.end.split(whole[len(opening) :])[0].rpartition("</think>")[2]


class ToolCalls:
    """Reads them with one of vLLM's parsers, which is first shown to read what the chat template writes."""

    def __init__(self, name: str, template: TurnTemplate) -> None:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.tool_parsers import ToolParserManager

        files, known = template.files, ToolParserManager.list_registered()
        if name not in ("auto", *known):
            raise ConfigError(f"environment.tool_parser: {name!r} is none of auto, {', '.join(known)}.")
        self.request = ChatCompletionRequest(messages=[], tools=files.tool_schemas, tool_choice="auto")
        self.lock, tool = threading.Lock(), files.tool_schemas[0]["function"]
        arguments = dict.fromkeys(list(tool["parameters"]["properties"])[:1], "1")
        written = template.written_call(tool_call(0, tool["name"], arguments))
        # A text with one of these and no call has a malformed one. Llama's have no tag.
        names = [schema["function"]["name"] for schema in files.tool_schemas]
        self.opening = re.findall(r"^\s*(<[^<>]+>|\[[A-Z_]+\])", written) or [f'{{"name": "{n}"' for n in names]
        self.begins_in_thought = template.render().rstrip().endswith("<think>")
        self.takes_several = template.takes_several_results()
        for candidate in TOOL_PARSERS if name == "auto" else [name]:
            with suppress(Exception):  # a parser refuses a tokenizer that lacks its tokens
                self.parser = ToolParserManager.get_tool_parser(candidate)(files.tokenizer, self.request.tools)
                (call,) = self.read(f"</think>{written}")[1]
                if (
                    call["function"]["name"] == tool["name"]
                    and call["function"]["arguments"].keys() == arguments.keys()
                ):
                    self.name = candidate
                    return
        raise ConfigError(
            f"environment.tool_parser: {name} cannot read a call as the chat template writes it, {excerpt(written)}. "
            f"vLLM has {', '.join(known)}."
        )

    def read(self, text: str) -> tuple[str, list[dict[str, Any]]]:
        """The text beside the calls, and the calls. One within a thought does not count. A malformed one raises."""
        thought, closed, conclusion = text.rpartition("</think>")
        if self.begins_in_thought and not closed:
            return text, []
        conclusion, opened, unfinished = conclusion.partition("<think>")
        with self.lock:
            found = self.parser.extract_tool_calls(conclusion, self.request)
        if not found.tool_calls and any(tag in conclusion for tag in self.opening):
            raise ValueError("no call follows the tag")
        if len(found.tool_calls) > 1 and not self.takes_several:
            raise ValueError("the chat template takes one call at a time")
        calls = [
            tool_call(n, c.function.name, json.loads(c.function.arguments)) for n, c in enumerate(found.tool_calls)
        ]
        if nesting(calls) > MAX_CALL_NESTING:
            raise ValueError("the arguments are nested too deeply to be copied or sent")
        return thought + closed + (found.content or "") + opened + unfinished, calls


@dataclass
class Reply:
    """What follows a turn of the model. It goes to every rank of the engine."""

    dialogue: Dialogue
    token_ids: Sequence[int] = ()
    finish_reason: str = ""

    def apply(self, sample: Sample, version: int) -> None:
        sample.extend(self.token_ids, [0.0] * len(self.token_ids), version, chosen=False)
        if sample.experts is not None:  # stand-ins until the engine has read these tokens; no logprob depends on them
            sample.experts = np.pad(sample.experts, [(0, len(self.token_ids)), (0, 0), (0, 0)], "edge")
        sample.dialogue, sample.finish_reason, sample.awaits_reply = self.dialogue, self.finish_reason, False
        sample.episode = None if self.finish_reason else sample.episode


class Dialogues:
    """The run's environment and tools, checked against the model's chat template."""

    _MAX_FAILED_ROLLOUTS = 3  # in a row, so that a short outage does not end the run

    def __init__(self, config: Config, files: ModelFiles) -> None:
        self.config, self.files, self.template = config.environment, files, TurnTemplate(files, config.data)
        self.environment = self.load_environment(self.config.name) if self.config.name else None
        self.tools: dict[str, Callable[..., Any] | None] = {}  # None for a method of the environment
        for spec in self.config.tools:
            self.add_tool(spec)
        self.check_template()
        self.calls = ToolCalls(self.config.tool_parser, self.template) if self.tools else None
        self.pool = ThreadPoolExecutor(self.config.concurrency or 1 << 16)  # it starts threads only as needed
        self.loop = start_event_loop()  # not the rewards', which a tool that blocks it would make fail
        self.has_worked = False
        self._failed_rollouts = 0
        self.working_tools: set[str] = set()
        self._lately_working_tools: set[str] = set()  # in this rollout
        self.tool_failures: dict[str, str] = {}  # the latest of each, on this rank

    def load_environment(self, spec: str) -> Any:
        environment: Any = load_function(spec)
        _restore_text(self.config.kwargs, environment)
        wanted = "__init__(self, row) that also takes environment.kwargs"
        try:
            inspect.signature(environment).bind({}, **self.config.kwargs)
            wanted = "step(self, message)"
            inspect.signature(environment.step).bind(None, {})
        except (TypeError, AttributeError) as error:
            advice = ". TRL's reset and get_reward map to __init__ and step." * hasattr(environment, "reset")
            raise ConfigError(
                f"environment.name: {spec} must be a class that has a method {wanted}: {error}{advice}"
            ) from error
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
        if (name := schema["function"]["name"]) in self.tools:
            raise ConfigError(f"environment.tools: two are called {name!r}.")
        self.tools[name] = function
        self.files.tool_schemas.append(schema)

    def check_template(self) -> None:
        from jinja2 import TemplateError

        template, trials = self.template, [{"role": "user", "content": "4711"}] * bool(self.environment)
        trials += [tool_result(tool_call(0, name, {}), "4711") for name in self.tools][:1]
        try:
            if self.tools and (template.is_plain or not all(name in template.render() for name in self.tools)):
                raise ValueError("it does not show the model its tools")
            for trial in trials:
                if "4711" not in self.files.decode(template.between_turns([trial], -1)):
                    raise ValueError(f"it does not show the model a message of the role {trial['role']}")
        except (ValueError, TypeError, TemplateError) as error:
            raise ConfigError(
                f"environment: the chat template of {self.files.name} does not suit: {error}. Use another model, or "
                "name another template's file in data.chat_template_kwargs.chat_template."
            ) from error

    def ask(self, sample: Sample, max_new_tokens: int) -> None:
        """Begin to answer the turn that the engine has just finished."""
        sample.episode = sample.episode or Episode(self, sample.prompt)
        sample.episode.reply = self.pool.submit(sample.episode.answer, replace(sample), max_new_tokens)

    def replace_blocked_loop(self) -> None:
        answer = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop := self.loop)
        if not wait([answer], min(self.config.timeout, 5)).done and self.loop is loop:
            self.loop = start_event_loop()
            loop.call_soon_threadsafe(loop.call_later, self.config.timeout, loop.stop)  # once its calls have expired

    def check_failures(self, samples: Sequence[Sample]) -> list[str]:
        """Warnings of tools that do not work, and of all ranks' failed episodes. An error for a dead environment."""
        warnings = self._tool_warnings()
        failed = [(sample, sample.dialogue.error) for sample in samples if sample.dialogue and sample.dialogue.error]
        # One that was cut off before it met the environment says nothing about it.
        sound = [sample.dialogue for sample in samples if sample.dialogue and not sample.dialogue.error]
        succeeded = sum(dialogue.answered or not self.environment for dialogue in sound)
        self.has_worked |= succeeded > 0
        if len(failed) > self.config.max_failure_rate * (len(failed) + succeeded):
            self._failed_rollouts += 1
        elif succeeded:
            self._failed_rollouts = 0
        if not failed:
            return warnings
        sample, error = failed[0]
        blame = f"The environment {error} on {sample.place}"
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


class Row(dict[str, Any]):
    """As an environment gets it. Like the data's settings, a key finds its column in any letter case."""

    def __missing__(self, key: str) -> Any:
        for name in self:
            if same_name(name, key):
                return self[name]
        raise KeyError(f"{key} is none of the columns {', '.join(map(str, self))}")

    def __contains__(self, key: object) -> bool:
        return any(same_name(name, key) for name in self)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class Episode:
    """One sample's environment. It answers off the engine's thread, and nothing that the user's code does escapes."""

    reply: Future[Reply]

    def __init__(self, dialogues: Dialogues, prompt: Prompt) -> None:
        self.dialogues, self.config, self.prompt = dialogues, dialogues.config, prompt
        self.worker = Worker(lambda: dialogues.loop)
        self.environment: Any = None
        self.messages: list[Message] = []
        self.events: list[str] = []
        self.answered = False

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.worker.call(functools.partial(function, *args, **kwargs), self.config.timeout)
        except TimedOut:
            self.dialogues.replace_blocked_loop()
            raise

    def answer(self, sample: Sample, max_new_tokens: int) -> Reply:
        try:
            reply = self.advance(sample, room=max_new_tokens - sample.completion_length)
        except Exception as error:
            reply = self.end("error", None, describe_failure(error, self.config.timeout))
        if reply.finish_reason:
            self.close()
        return reply

    def close(self) -> None:
        environment, self.environment = self.environment, None
        try:
            if hasattr(environment, "close"):
                self.call(environment.close)
        except Exception:  # the episode's result stands
            traceback.print_exc()
        self.worker.close()

    def abandon(self) -> None:
        """Close it in the background, after any answer that is under way."""
        self.reply.add_done_callback(lambda _: self.dialogues.pool.submit(self.close))

    def record(self, **fields: Any) -> Dialogue:
        return Dialogue(tuple(self.messages), tuple(self.events), answered=self.answered, **fields)

    def end(self, reason: str, reward: float | None, error: str = "") -> Reply:
        return Reply(self.record(reward=reward, error=error), finish_reason=reason)

    def advance(self, sample: Sample, room: int) -> Reply:
        """The sample's finish reason is that of its turn."""
        dialogues, config, is_cut = self.dialogues, self.config, sample.finish_reason == "length"
        unfinished = config.unfinished_reward if dialogues.environment else None
        calls = self.read(sample)
        is_last = self.record().turns >= config.max_turns
        if is_cut and not room:
            return self.end("length", unfinished)
        self.events += ["cut_turns"] * is_cut
        if dialogues.environment and self.environment is None:
            row = Row(copy.deepcopy(self.prompt.columns))
            self.environment = self.call(dialogues.environment, row, **config.kwargs)
        if calls:
            observations = [] if is_last else self.run_tools(calls)
        elif self.environment is None:
            return self.end(sample.finish_reason, None)
        elif isinstance(result := self.step(), float):
            return self.end("stop", result)
        else:
            observations = result
        if is_last:
            return self.end("turns", unfinished)
        observations = [message | {"content": self.bounded(message["content"])} for message in observations]
        token_ids = dialogues.template.between_turns(observations, int(sample.token_ids[-1]))
        if len(token_ids) >= room:
            return self.end("length", unfinished)
        self.messages += observations
        return Reply(self.record(turn_start=sample.completion_length + len(token_ids)), token_ids)

    def read(self, sample: Sample) -> list[dict[str, Any]]:
        """Note the model's message, and return its calls. A malformed one has no arguments."""
        files, message = self.dialogues.files, cast(Message, {"role": "assistant", "content": sample.completion})
        self.messages.append(message)
        if not self.dialogues.calls:
            return []
        written = [token for token in sample.turn_ids if token not in files.stop_ids]  # a call's tags may be special
        try:
            content, calls = self.dialogues.calls.read(
                files.tokenizer.decode(written, clean_up_tokenization_spaces=False)
            )
        except Exception:  # a parser may raise anything at a model's text
            return [tool_call(0, "unknown", None)]
        message |= {"content": content.strip(), "tool_calls": calls} if calls else {}
        return calls

    def run_tools(self, calls: Sequence[dict[str, Any]]) -> list[Message]:
        """In order, and none after a time-out: a message may hold any number of calls."""
        results, first = [], len(self.events)
        for call in calls:
            skips = "tool_timeouts" in self.events[first:]
            content = str({"error": "An earlier call took too long."}) if skips else self.run_tool(**call["function"])
            results.append(tool_result(call, content))
        return results

    def run_tool(self, name: str, arguments: Any) -> str:
        """Its result, or the error, in TRL's form."""
        tools = self.dialogues.tools
        self.events.append("tool_calls")
        if name not in tools or not isinstance(arguments, dict):
            self.events.append("malformed_calls")
            problem = (
                f"There is no tool {excerpt(name, 80)}." if isinstance(arguments, dict) else "The call is malformed."
            )
            return str({"error": f"{problem} The tools are: {', '.join(tools)}."})
        try:
            result = str(self.call(tools[name] or getattr(self.environment, name), **copy.deepcopy(arguments)))
        except Exception as error:
            self.dialogues.tool_failures[name] = describe_failure(error, self.config.timeout)
            is_late = isinstance(error, TimedOut)
            self.events.append("tool_timeouts" if is_late else "tool_errors")
            return str({"error": "The tool took too long." if is_late else str(error) or repr(error)})
        self.dialogues.working_tools.add(name)
        self.dialogues._lately_working_tools.add(name)
        return result

    def step(self) -> float | list[Message]:
        result = self.call(self.environment.step, copy.deepcopy(self.messages[-1]))
        self.answered = True
        if isinstance(result, numbers.Real | np.bool_) and math.isfinite(result):
            return float(result)
        messages = [{"role": "user", "content": result}] if isinstance(result, str) else as_list(result)
        if not messages or not all(
            isinstance(m, dict) and isinstance(m.get("content"), str) and m.get("role") in ("user", "tool", "system")
            for m in messages
        ):
            raise WrongResult(f"returned {excerpt(result, 80)} from step, and not text, messages or a finite reward,")
        kept = ("role", "content", "name", "tool_call_id")  # others might not reach another rank or the logs
        return [{key: str(message[key]) for key in kept if message.get(key) is not None} for message in messages]

    def bounded(self, content: str) -> str:
        files, limit = self.dialogues.files, self.config.max_observation_tokens
        text = self.dialogues.template.as_text(content[: 64 * limit])  # so that no flood is tokenised
        token_ids = files.encode(text)
        if len(token_ids) <= limit and len(content) <= 64 * limit:
            return text
        self.events.append("cut_observations")
        return files.decode(token_ids[:limit]) + " [cut]"


# ============================================================ Objective

MAX_LOG_RATIO = 20.0  # keeps exp finite
GUARD_GAP_CAP = 5.0  # so that a stray token cannot trip the guard, while a broken sample does


def deviation(rewards: Iterable[float | None]) -> float:
    scored = [reward for reward in rewards if reward is not None]
    return (float(np.std(scored, ddof=1)) if len(scored) > 1 else 0.0) + 1e-6


def group_advantages(rewards: Sequence[float | None]) -> list[float]:
    """Rewards standardised within a group. None takes no part, and the mean up to rounding gives exactly 0."""
    scored = np.array([reward for reward in rewards if reward is not None], np.float64)
    if len(scored) < 2:
        return [0.0] * len(rewards)
    mean, scale = scored.mean(), deviation(rewards)
    rounding = 2.0**-22 * np.abs(scored).max() + 1e-12  # of float32, in which a reward may have been computed
    return [0.0 if r is None or abs(r - mean) <= rounding else float((r - mean) / scale) for r in rewards]


def rollout_advantages(groups: Sequence[Sequence[float | None]], config: GrpoConfig) -> list[float]:
    """For all samples in order. Another baseline or scale is a factor on `group_advantages`, and so keeps its ties."""
    advantages, of_batch = [], deviation(itertools.chain(*groups))
    for rewards in groups:
        own, size = deviation(rewards), sum(reward is not None for reward in rewards)
        factor = own / {"group": own, "batch": of_batch, "none": 1.0}[config.normalize_rewards]
        factor *= size / max(size - 1, 1) if config.use_leave_one_out_baseline else 1
        advantages += [advantage * factor for advantage in group_advantages(rewards)]
    return advantages


def has_signal(group: Sequence[Sample], reward: str | None) -> bool:
    return any(group_advantages([s.rewards[reward] if reward and s.reward is not None else s.reward for s in group]))


def overlong_penalty(length: int, limit: int, buffer: float) -> float:
    """DAPO's: 0 until the buffer begins, and from there in a line to -1 at the limit."""
    return min(0.0, (limit - buffer - length) / buffer)


def bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def kl_estimate(log_ratio: Tensor, kind: str = "k3") -> Tensor:
    """Schulman's estimators of KL(q, p), from log(p / q) at tokens drawn from q."""
    log_ratio = bounded(log_ratio)
    return -log_ratio if kind == "k1" else log_ratio.square() / 2 if kind == "k2" else log_ratio.expm1() - log_ratio


def over_sequences(values: Tensor, sequences: Tensor | None, level: SequenceLevel) -> Tensor:
    """Give each token its sequence's mean of `values`, or for a product of ratios the sum. false changes nothing."""
    if not level:
        return values
    numbers = torch.zeros_like(values, dtype=torch.int64) if sequences is None else sequences

    def total(terms: Tensor) -> Tensor:
        return torch.zeros_like(terms).index_add(0, numbers, terms).index_select(0, numbers)

    return total(values) if level == "product" else total(values) / total(torch.ones_like(values))


def surrogate_losses(logprobs: Tensor, ratio: Tensor, advantages: Tensor, config: LossConfig) -> tuple[Tensor, Tensor]:
    """The policy-gradient term, and where its ratio was clipped."""
    clipped = ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)
    if config.use_cispo:
        return -advantages * clipped.detach() * logprobs, clipped != ratio
    pessimistic = torch.where(advantages * clipped < advantages * ratio, clipped, ratio)
    if config.ratio_clip_c:
        pessimistic = torch.where(advantages < 0, pessimistic.clamp(max=config.ratio_clip_c), pessimistic)
    return -advantages * pessimistic, pessimistic != ratio


def engine_weights(gap: Tensor, sequences: Tensor | None, config: LossConfig) -> tuple[Tensor, Tensor]:
    """From log(previous policy / engine): the importance weight, and where it was out of bounds."""
    weights = bounded(over_sequences(gap, sequences, config.sequence_level_correction)).exp()
    within = weights.clamp(config.truncated_importance_sampling_ratio_min, config.truncated_importance_sampling_ratio)
    outside = within != weights
    return within * ~outside if config.truncated_importance_sampling_type == "mask" else within, outside


def token_losses(
    logprobs: Tensor, advantages: Tensor, sampled: Tensor, previous: Tensor | None, reference: Tensor | None,
    config: LossConfig, sequences: Tensor | None = None, entropies: Tensor | None = None,
    untruncated: Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:  # fmt: skip
    """Each token's loss and statistics. Every tensor is [tokens].

    `sampled` holds the engine's logprobs. With no `previous` the update is on-policy and the ratio is 1.
    `sequences` numbers each token's sample from 0. `untruncated` are the logprobs without top-p and top-k.
    """
    previous = logprobs.detach() if previous is None else previous
    change, gap, weights = logprobs - previous, previous - sampled, torch.ones_like(sampled)
    ratio = bounded(over_sequences(change, sequences, config.sequence_level_importance_ratios)).exp()
    losses, clipped = surrogate_losses(logprobs, ratio, advantages, config)
    statistics = {"clip_fraction": clipped, "approx_kl": kl_estimate(change.detach())}
    if config.use_importance_sampling_correction:
        weights, statistics["truncated_importance_fraction"] = engine_weights(gap, sequences, config)
        losses, statistics["importance_weight"] = losses * weights, weights
    if reference is not None:
        kind = config.reference_policy_kl_type
        kl = kl_estimate(reference - (logprobs if untruncated is None else untruncated), kind)
        if config.use_on_policy_kl_approximation:
            # For the gradient of KL(policy, reference), k1 and k3 need that of the ratio too. k2 has it by itself.
            kl = kl * weights * bounded(change.detach() if kind == "k2" else change).exp()
        losses, statistics["kl"] = losses + config.reference_policy_kl_penalty * kl, kl.detach()
    if config.entropy_bonus and entropies is not None:
        losses = losses - config.entropy_bonus * entropies
    if config.seq_logprob_error_threshold:
        left_out = over_sequences(bounded(gap.abs()).exp(), sequences, True) > config.seq_logprob_error_threshold
        losses, statistics["logprob_error_masked_fraction"] = losses * ~left_out, left_out
    return losses, statistics


@torch.no_grad()
def find_cut(
    logits: Tensor, temper: Callable[[Tensor], Tensor], top_p: float, top_k: int | None, width: int = 256
) -> tuple[Tensor, Tensor]:
    """Top-k, then top-p, on logits [rows, vocabulary]: the lowest one that is kept, and how many kept ones equal it.

    `temper` is the rising function from these logits to those that are sampled from.
    """
    top = logits.topk(min(top_k or width, logits.shape[1])).values
    probabilities = (temper(top) - temper(top if top_k else logits).logsumexp(1, keepdim=True)).exp()
    mass = probabilities.cumsum(1)
    count = (mass[:, :-1] < (top_p if top_p < 1 else math.inf)).sum(1, keepdim=True) + 1
    lowest = top.gather(1, count - 1)
    places = count - (top > lowest).sum(1, keepdim=True)
    # Most nuclei are narrow, so only the other rows pay for a longer sort.
    if not top_k and width < logits.shape[1] and len(wide := (mass[:, -1] < top_p).nonzero()[:, 0]):
        lowest[wide], places[wide] = find_cut(logits[wide], temper, top_p, None, 32 * width)
    return lowest, places


def kept_weights(logits: Tensor, is_target: Tensor, lowest: Tensor, places: Tensor) -> Tensor:
    """Each token's part in the kept set [rows, vocabulary]. The sampled one is always in.

    bfloat16 logits often tie at the cut. Which of them the engine kept is unknown, so they share the places.
    """
    tied = logits == lowest
    rivals = tied & ~is_target
    share = (places - (tied & is_target).sum(1, keepdim=True)) / rivals.sum(1, keepdim=True).clamp(min=1)
    return torch.where(rivals, share, (logits > lowest) | is_target)


def mismatch(trainer: Tensor, engine: Tensor) -> dict[str, Tensor]:
    """How far two sides' logprobs [tokens] of the same tokens under the same weights are apart, per token."""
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
        joined = {name: torch.cat(parts).double() for name, parts in self.parts.items()}
        mine = [(name, v.sum().item(), len(v), v.max().item()) for name, v in joined.items() if len(v)]
        rows = defaultdict(list)
        for name, *row in itertools.chain(*ranks.gather(mine)):
            rows[name].append(row)
        tables = {name: np.array(table) for name, table in rows.items()}
        return {
            n: float(t[:, 2].max() if n.startswith("max_") else t[:, 0].sum() / t[:, 1].sum())
            for n, t in tables.items()
        }


def learning_rate(config: OptimizerConfig, step: int, last_step: int) -> float:
    """For a step counted from 1. All updates of one rollout share it."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - config.warmup_steps - 1) / max(1, last_step - config.warmup_steps - 1)
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[config.decay]
    return config.lr * (1 - (1 - left) * (1 - config.min_lr_ratio))


# ============================================================ Packing


def first_fit_decreasing(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Indices in bins of `capacity` tokens. A longer item gets a bin of its own."""
    bins: list[list[int]] = []
    room = np.full(len(lengths), capacity)
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        fits = room[: len(bins) + 1] >= lengths[item]
        home = int(fits.argmax()) if fits.any() else len(bins)
        if home == len(bins):
            bins.append([])
        bins[home].append(item)
        room[home] -= lengths[item]
    return bins


def spread_evenly(lengths: Sequence[int], capacity: int, count: int) -> list[list[int]] | None:
    """Indices in `count` bins, each item going to the emptiest; None if one does not fit there."""
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = np.zeros(count, np.int64)
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        home = int(loads.argmin())
        if loads[home] and loads[home] + lengths[item] > capacity:
            return None
        bins[home].append(item)
        loads[home] += lengths[item]
    return bins


def plan_packs(lengths: Sequence[int], capacity: int, ranks: int) -> list[list[list[int]]]:
    """For each rank its packs, as indices into `lengths`. All ranks get equally many; some may be empty."""
    bins = first_fit_decreasing(lengths, capacity)
    count = math.ceil(len(bins) / ranks) * ranks
    if ranks > 1:  # ranks go through their packs in lock-step, so each round costs its fullest pack
        bins = spread_evenly(lengths, capacity, count) or bins + [[] for _ in range(count - len(bins))]
    bins.sort(key=lambda members: -sum(lengths[item] for item in members))
    plan: list[list[list[int]]] = [[] for _ in range(ranks)]
    for start in range(0, count, ranks):
        lightest_first = sorted(plan, key=lambda packs: sum(lengths[item] for pack in packs for item in pack))
        for packs, members in zip(lightest_first, bins[start : start + ranks], strict=True):
            packs.append(members)
    return plan


def bundle_tokens(bundle: Sequence[Sample]) -> int:
    """What samples that share a prompt cost in a pack. A copy of its keys and values counts as an eighth of it."""
    shared = len(bundle[0].prompt.token_ids) - 1
    return sum(len(sample.token_ids) - 1 for sample in bundle) - (len(bundle) - 1) * (shared - shared // 8)


def share_a_prompt(one: Sample, other: Sample) -> bool:
    """Rounding can make the engine route one prompt in two ways, and a replay then needs both."""
    if one.group != other.group or one.experts is None or other.experts is None:
        return one.group == other.group
    shared = len(one.prompt.token_ids) - 1
    return np.array_equal(one.experts[:shared], other.experts[:shared])


def bundle_samples(samples: Sequence[Sample], limit: int) -> list[list[Sample]]:
    """Cut each group into runs of at most `limit` tokens, or of one sample. These are what gets packed."""
    bundles: list[list[Sample]] = []
    for sample in samples:
        if bundles and share_a_prompt(bundles[-1][0], sample) and bundle_tokens([*bundles[-1], sample]) <= limit:
            bundles[-1].append(sample)
        else:
            bundles.append([sample])
    return bundles


@dataclass
class Pack:
    """Segments laid end to end. The hidden state at `rows[i]` predicts `targets[i]`.

    A shared prompt is a segment of its own. The keys of each of its samples are the prompt's, then the sample's.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    query_bounds: Tensor  # [segments + 1]
    key_bounds: Tensor  # [segments + 1], into key_tokens
    key_tokens: Tensor  # [keys]
    rows: Tensor  # this and all below: [chosen tokens]
    targets: Tensor
    advantages: Tensor
    sampled: Tensor
    previous: Tensor | None = None
    reference: Tensor | None = None
    sequences: Tensor | None = None  # the place of a token's sample in `samples`
    lengths: Tensor | None = None  # of a token's sample
    samples: Sequence[Sample] = ()
    experts: Tensor | None = None  # to replay, on the host: [tokens, layers, choices], and -1 for the filler

    @classmethod
    def build(cls, bundles: Sequence[Sequence[Sample]], device: torch.device, multiple: int = 1) -> Pack:
        """A filler segment rounds the length up to `multiple`, and is all that an empty pack holds."""
        inputs, positions, keys, rows = [], [], [], []
        routes: list[np.ndarray] = []
        length = 0

        def add_segment(token_ids: np.ndarray, context: np.ndarray, experts: np.ndarray | None = None) -> np.ndarray:
            nonlocal length
            routes.extend([] if experts is None else [experts[len(context) : len(context) + len(token_ids)]])
            places = np.arange(length, length := length + len(token_ids))
            inputs.append(token_ids)
            positions.append(len(context) + np.arange(len(token_ids)))
            keys.append(np.concatenate([context, places]))
            return places

        nothing = np.zeros(0, np.int64)
        for bundle in bundles:
            # Each sample keeps the prompt's last token, which predicts its first. Its own last token predicts nothing.
            shared = len(bundle[0].prompt.token_ids) - 1 if len(bundle) > 1 else 0
            prompt = add_segment(bundle[0].token_ids[:shared], nothing, bundle[0].experts) if shared else nothing
            for sample in bundle:
                rows.append(
                    add_segment(sample.token_ids[shared:-1], prompt, sample.experts)[sample.chosen[shared + 1 :]]
                )
        if filler := -length % multiple if bundles else multiple:
            add_segment(np.zeros(filler, np.int64), nothing)
        samples, experts = list(itertools.chain(*bundles)), None
        if routes:
            routes.append(np.full((filler, *routes[0].shape[1:]), -1))
            experts = torch.from_numpy(np.concatenate(routes, dtype=np.int16, casting="unsafe"))

        def join(arrays: Iterable[np.ndarray], dtype: torch.dtype) -> Tensor:
            return torch.from_numpy(np.concatenate([nothing, *arrays])).to(device, dtype)

        return cls(
            token_ids=join(inputs, torch.int64),
            positions=join(positions, torch.int64),
            query_bounds=join([np.cumsum([0, *map(len, inputs)])], torch.int32),
            key_bounds=join([np.cumsum([0, *map(len, keys)])], torch.int32),
            key_tokens=join(keys, torch.int64),
            rows=join(rows, torch.int64),
            targets=join((s.token_ids[s.chosen] for s in samples), torch.int64),
            advantages=join((np.full(s.length, s.advantage) for s in samples), torch.float32),
            sampled=join((s.logprobs[s.chosen] for s in samples), torch.float32),
            sequences=join((np.full(s.length, number) for number, s in enumerate(samples)), torch.int64),
            lengths=join((np.full(s.length, s.length) for s in samples), torch.float32),
            samples=samples,
            experts=experts,
        )

    def losses(
        self, logprobs: Tensor, config: LossConfig, span: slice = slice(None), **more: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Terms that the batch's normaliser turns into its loss. `more` goes to `token_losses`."""
        previous, reference, sequences, lengths = (
            None if values is None else values[span]
            for values in (self.previous, self.reference, self.sequences, self.lengths)
        )
        losses, statistics = token_losses(
            logprobs, self.advantages[span], self.sampled[span], previous, reference, config, sequences, **more
        )
        return losses / lengths if config.normalization == "sequence" and lengths is not None else losses, statistics


# ============================================================ Layout


@dataclass(frozen=True)
class Layout:
    """How the ranks form engines. The trainer is sharded over all ranks, whatever this says."""

    ranks: int
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1

    @classmethod
    def of(cls, vllm: VllmConfig, ranks: int) -> Layout:
        return cls(ranks, vllm.tensor_parallel_size, vllm.pipeline_parallel_size, vllm.expert_parallel_size)

    @property
    def engine_ranks(self) -> int:
        """Consecutive ranks that run the same requests."""
        return self.tensor * self.pipeline

    @property
    def engines(self) -> int:
        return self.ranks // self.engine_ranks

    @property
    def data(self) -> int:
        """Engines that share one set of experts, and so step together: vLLM's data parallelism."""
        return max(self.expert // self.tensor, 1)

    def __str__(self) -> str:
        experts = f", experts over {self.expert} ranks (DP {self.data} x TP {self.tensor})" if self.expert > 1 else ""
        return f"{self.ranks} rank(s) as {self.engines} engine(s) of TP {self.tensor} x PP {self.pipeline}{experts}"

    def problem(self, model: Any) -> str | None:
        """Why vLLM cannot run a model with this transformers config."""
        heads, experts = model.num_attention_heads, config_value(model, *EXPERT_COUNT_KEYS)
        kv_heads = config_value(model, "num_key_value_heads") or heads
        widths = {"attention heads": heads, "padded vocabulary": math.ceil(model.vocab_size / 64) * 64}
        if not experts or config_value(model, "first_k_dense_replace", "mlp_only_layers"):
            widths["feed-forward width"] = config_value(model, "intermediate_size")
        if experts and self.expert == 1:
            widths["width of an expert"] = config_value(model, "moe_intermediate_size", "intermediate_size")
        if self.ranks % self.engine_ranks:
            return f"{self.ranks} rank(s) do not divide into engines of TP x PP = {self.engine_ranks}"
        for what, width in widths.items():
            if width % self.tensor:
                return f"TP {self.tensor} does not divide the model's {what} ({width})"
        if kv_heads % self.tensor and self.tensor % kv_heads:
            return f"TP {self.tensor} neither divides nor is a multiple of the model's key-value heads ({kv_heads})"
        if self.pipeline > model.num_hidden_layers:
            return f"PP {self.pipeline} is more than the model's {model.num_hidden_layers} layers"
        # Each stage has a scheduler of its own, and those agree only if they manage the same kind of cache.
        kinds, stage = getattr(model, "layer_types", None) or [], model.num_hidden_layers // self.pipeline
        stages = {tuple(sorted(kinds[at : at + stage])) for at in range(0, len(kinds), stage)}
        if len(set(kinds)) > 1 and (len(stages) > 1 or len(kinds) % self.pipeline):
            return f"PP {self.pipeline} does not give each stage the same mix of the model's kinds of attention"
        if self.expert > 1 and not experts:
            return "expert parallelism needs a mixture of experts, and this model is dense"
        if self.expert not in (1, self.tensor, self.ranks // self.pipeline):
            return f"EP must be 1, TP ({self.tensor}) or ranks / PP ({self.ranks // self.pipeline}), not {self.expert}"
        if experts and max(self.expert, self.tensor) > experts:
            return f"the model's {experts} experts are too few for {max(self.expert, self.tensor)} ranks"
        return None

    def check(self, model: Any) -> None:
        if not (problem := self.problem(model)):
            return
        sizes = [size for size in range(1, self.ranks + 1) if self.ranks % size == 0]
        working = [
            (tensor, pipeline, expert)
            for tensor, pipeline in itertools.product(sizes, sizes)
            for expert in sorted({1, tensor, self.ranks // pipeline})
            if not Layout(self.ranks, tensor, pipeline, expert).problem(model)
        ]
        asked = np.log([self.tensor, self.pipeline, self.expert])
        nearest = sorted(working, key=lambda layout: np.abs(np.log(layout) - asked).sum())[:6]
        line = "  vllm.tensor_parallel_size={} vllm.pipeline_parallel_size={} vllm.expert_parallel_size={}"
        title = f"This layout cannot work: {problem}. The nearest that can, on {self.ranks} rank(s):"
        raise ConfigError("\n".join([title, *itertools.starmap(line.format, nearest)]))


EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")


def config_value(model_config: Any, *names: str) -> int:
    """Model families call the same size by different names. 0 if there is none."""
    return next(filter(None, (getattr(model_config, name, None) for name in names)), 0)


def decoder_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or [])]


# ============================================================ Memory

HEAD_CHUNK_LOGITS = 1 << 28  # logits that exist at once
BUCKET_ELEMENTS = 1 << 27  # parameters gathered, reduced or stepped at once, or one tensor if that is larger
HOST_WORKING_BYTES = 8 * GIB  # a rank's libraries, and the file that it is saving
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
        for folder in (top / level for level in [group, *group.parents]):
            # A level may have no limit ("max"), and a container sees only some levels.
            with suppress(OSError, ValueError):
                limit, used = (int((folder / file).read_text()) for file in files)
                counts = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                room = min(room, limit - used + cached)
    return room


def _host_bytes_per_rank() -> float:
    return min(psutil.virtual_memory().available, _cgroup_room()) / _ranks_on_this_node()


@dataclass(frozen=True)
class ModelShape:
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

    @classmethod
    def of(cls, model: Any, dtype: torch.dtype) -> ModelShape:
        """From a transformers model, which may be on the meta device."""
        config, sizes = model.config, {name: parameter.numel() for name, parameter in model.named_parameters()}
        first = functools.partial(config_value, config)
        head = first("qk_head_dim", "head_dim") or config.hidden_size // config.num_attention_heads
        width = first("moe_intermediate_size", "intermediate_size") or 4 * config.hidden_size
        routed, kv_heads = first("num_experts_per_tok"), first("num_key_value_heads", "num_attention_heads")
        return cls(
            sum(sizes.values()), max(sizes.values()), config.num_hidden_layers, config.hidden_size,
            head * config.num_attention_heads, head * kv_heads, width * (routed + first("n_shared_experts") or 1),
            config.vocab_size, dtype.itemsize, kv_heads, first("kv_lora_rank") + first("qk_rope_head_dim"),
            largest_layer=max((sum(p.numel() for p in part.parameters()) for part in decoder_layers(model)), default=0),
            expert_parameters=sum(size for name, size in sizes.items() if ".experts." in name),
            experts_per_token=routed, adapter_parameters=sum(size for name, size in sizes.items() if is_adapter(name)),
        )  # fmt: skip

    @property
    def trained_parameters(self) -> int:
        return self.adapter_parameters or self.parameters

    def engine_bytes(self, layout: Layout, fp8: bool = False) -> float:
        """The weights on one rank. The ends of a pipeline hold the embeddings besides their layers."""
        embeddings = self.vocabulary * self.hidden if layout.pipeline > 1 else 0
        stage = (self.parameters - self.expert_parameters * (1 - 1 / layout.data)) / layout.pipeline
        in_fp8 = max(stage - 2 * self.vocabulary * self.hidden / layout.pipeline, 0) if fp8 else 0  # not head and table
        return ((stage + embeddings - in_fp8) * self.bytes_per_value + in_fp8) / layout.tensor

    def cache_bytes(self, layout: Layout) -> int:
        """A token's keys and values on a rank of the largest stage."""
        width = self.latent or 2 * self.kv // min(layout.tensor, self.kv_heads)
        return math.ceil(self.layers / layout.pipeline) * width * self.bytes_per_value

    @property
    def expert_workspace_bytes(self) -> int:
        """For each token of an engine step."""
        routed = self.experts_per_token * self.hidden
        return (
            self.bytes_per_value * (max(routed, self.feed_forward) + max(routed, 2 * self.feed_forward)) * (routed > 0)
        )

    def activation_bytes(self, checkpointing: bool, compiled: bool) -> float:
        """For each token of a pack."""
        widths = (4 + 2 * self.experts_per_token) * self.hidden + 2 * (self.attention + self.kv) + 3 * self.feed_forward
        layer = widths * (1 if compiled else 1.6)
        return self.bytes_per_value * (self.layers * (self.hidden if checkpointing else layer) + 2 * layer)


@dataclass(frozen=True)
class MemoryPlan:
    pack_tokens: int
    activation_checkpointing: bool
    keep_gathered: bool  # the whole policy stays on each rank between micro-batches
    sleep: bool
    kv_cache_bytes: int
    max_sequences: int
    max_length: int  # of prompt and completion together
    tokens_that_fit: int | None = None  # in one pack, by the estimate
    offload_optimizer: bool = False
    offload_parameters: bool = False
    cache_bytes_per_token: int = 1
    uneven_stages: bool = False
    engine_step_tokens: int = 8192

    def __str__(self) -> str:
        return (
            f"packing.tokens={self.pack_tokens} model.activation_checkpointing={self.activation_checkpointing} "
            f"vllm.sleep={self.sleep} vllm.kv_cache_gib={self.kv_cache_bytes / GIB:.2f} "
            f"optimizer.offload={self.offload_optimizer} model.offload={self.offload_parameters}"
        )


def chosen(value: Any, automatic: T) -> T:
    return automatic if value == "auto" else value


@dataclass(frozen=True)
class MemoryBudget:
    """What a plan needs on each rank, and the plan that suits a card."""

    config: Config
    shape: ModelShape
    layout: Layout
    trains: bool = True  # false for --eval, which has no optimizer

    def state_bytes(self, plan: MemoryPlan) -> tuple[float, float]:
        """The trainer's shards: on the GPU, and in host memory."""
        shape, ranks = self.shape, self.layout.ranks
        has_reference = self.trains and self.config.loss.reference_policy_kl_penalty and not shape.adapter_parameters
        weights = (2 if has_reference else 1) * shape.bytes_per_value * shape.parameters / ranks
        trained = shape.trained_parameters / ranks if self.trains else 0
        gradient, optimizer = 4 * trained, 12 * trained  # float32 weights, and Adam's two moments
        on_host = weights * plan.offload_parameters + optimizer * plan.offload_optimizer
        return weights + gradient + optimizer - on_host, on_host

    def phases(self, plan: MemoryPlan, pack_tokens: int = 0) -> dict[str, dict[str, float]]:
        """The bytes on a GPU in each phase, by what they hold."""
        shape, size, ranks = self.shape, self.shape.bytes_per_value, self.layout.ranks
        largest = max(shape.largest_tensor, BUCKET_ELEMENTS)
        # None of this sleeps: vLLM's graphs and sampler, NCCL's buffers, and the experts' workspace for all engines.
        runtime = (2 if ranks == 1 else 5) * GIB + 12 * plan.max_sequences * shape.vocabulary
        runtime += self.layout.data * plan.engine_step_tokens * shape.expert_workspace_bytes
        always = {"trainer": self.state_bytes(plan)[0], "runtime": runtime}
        weights = shape.engine_bytes(self.layout, fp8=bool(self.config.vllm.quantization))
        engine = {"engine": weights, "KV cache": float(plan.kv_cache_bytes)}
        kept = size * shape.parameters if plan.keep_gathered and ranks > 1 else 0
        # A layer, its gradient, and what ZeRO-3 fetches ahead, which is at most 1e9 parameters.
        in_flight = 0 if plan.keep_gathered else size * (2 * shape.largest_layer + min(shape.parameters, 10**9))
        head_gradient = 0 if shape.adapter_parameters else max(shape.vocabulary * shape.hidden, BUCKET_ELEMENTS)
        head = 3 * size * HEAD_CHUNK_LOGITS + (4 + 2 * size) * head_gradient
        head += 6 * HEAD_CHUNK_LOGITS * (self.config.model.float32_head + self.config.generation.truncates)
        on_the_wire = 4 if self.config.deepspeed.get("communication_data_type", "fp32") == "fp32" else 2
        reducing = 2 * on_the_wire * largest if ranks > 1 else size * shape.largest_layer  # by way of two copies
        stepping = (16 if plan.offload_optimizer else 4) * (largest / ranks + BUCKET_ELEMENTS)
        activations = pack_tokens * shape.activation_bytes(plan.activation_checkpointing, self.config.model.compile)
        training = {"gathered": kept + in_flight, "buffers": max(head, reducing, stepping), "activations": activations}
        # vLLM holds on to a module's tensors until all have come, and those of experts are copies.
        copies = 5 if shape.adapter_parameters else 2  # as are merged ones, which go by way of float32
        syncing = {"gathered": kept + size * copies * max(largest, shape.largest_layer)}
        return {
            "generate": always | engine,
            **({"train": always | ({} if plan.sleep else engine) | training} if self.trains else {}),
            "sync": always | engine | ({"KV cache": 0} if plan.sleep else {}) | syncing,
        }

    def expected(self, plan: MemoryPlan) -> dict[str, dict[str, float]]:
        """The phases, with the fullest pack that can occur."""
        grpo = self.config.grpo
        samples = grpo.train_global_batch_size or grpo.num_prompts_per_step * grpo.num_generations_per_prompt
        share = math.ceil(samples / self.layout.ranks) * plan.max_length
        return self.phases(plan, max(plan.max_length, min(plan.pack_tokens, share)))

    def plan(self, free_bytes: int | None, max_length: int, host_bytes: float = math.inf) -> MemoryPlan:
        """Settle every `auto`. `free_bytes` is None on a CPU, and `host_bytes` is one rank's share."""
        config, grpo = self.config, self.config.grpo
        rollout = math.ceil(grpo.num_prompts_per_step / self.layout.engines) * grpo.num_generations_per_prompt
        sequences = min(max(rollout, 256), 1024) if free_bytes else 64
        per_token = self.shape.cache_bytes(self.layout)
        per_sequence = per_token * (max_length + 256)  # with slack for part-filled blocks
        asked = None if config.vllm.kv_cache_gib == "auto" else int(config.vllm.kv_cache_gib * GIB)
        wanted = asked or sequences * per_sequence  # no request is ever pre-empted
        step_tokens = max(sequences + 32, 8192 // self.layout.data)  # shared experts take all engines' tokens at once
        wish = MemoryPlan(
            pack_tokens=chosen(config.packing.tokens, 1024),
            activation_checkpointing=chosen(config.model.activation_checkpointing, False),
            keep_gathered=True,
            sleep=chosen(config.vllm.sleep, False),
            kv_cache_bytes=wanted,
            max_sequences=sequences,
            max_length=max_length,
            cache_bytes_per_token=per_token,
            uneven_stages=self.shape.layers % self.layout.pipeline > 0,
            engine_step_tokens=config.vllm.kwargs.get("max_num_batched_tokens") or step_tokens,
        )
        offloading = [(chosen(config.optimizer.offload, n > 0), chosen(config.model.offload, n > 1)) for n in range(3)]
        starts = [
            replace(wish, offload_optimizer=optimizer, offload_parameters=parameters, keep_gathered=not parameters)
            for optimizer, parameters in dict.fromkeys(offloading)
        ]
        if free_bytes is None:
            return replace(starts[0], kv_cache_bytes=asked or max(min(wanted, 2 * GIB), 2 * per_sequence))
        plans, reasons = [], []
        for start in starts:
            try:
                plans.append(self.fit(start, USABLE_SHARE * free_bytes, host_bytes, asked or 2 * per_sequence))
            except ConfigError as error:
                reasons.append(str(error))
        if not plans:
            kept = "; with offloading, ".join(dict.fromkeys(reasons[:1] + reasons[-1:]))
            kept_awake = grpo.keeps_kv_cache and config.vllm.sleep == "auto"
            awake = " With grpo.carry_over_kv_cache=false the engine could sleep." * kept_awake
            raise ConfigError(
                f"The model does not fit on {self.layout}: {kept}. Use more GPUs, a larger vllm.tensor_parallel_size, "
                f"offloading, a shorter generation.max_new_tokens or a smaller vllm.kv_cache_gib.{awake}"
            )
        # Offload only for the longest sample, and the optimizer also for a cache that would starve generation.
        enough = min(wanted, 16 * per_sequence)
        return min(
            plans,
            key=lambda p: ((p.tokens_that_fit or 0) < max_length, p.offload_parameters, p.kv_cache_bytes < enough),
        )

    def fit(self, plan: MemoryPlan, usable: float, host_bytes: float, least_cache: int) -> MemoryPlan:
        """Complete a plan that has its offloading and the cache that it would like."""
        config, shape = self.config, self.shape

        def spare(phase: str, **changes: Any) -> float:
            return usable - sum(self.phases(replace(plan, **changes)).get(phase, {}).values())

        def tokens_that_fit(**changes: Any) -> int:
            checkpointing = replace(plan, **changes).activation_checkpointing
            return max(int(spare("train", **changes) / shape.activation_bytes(checkpointing, config.model.compile)), 0)

        on_gpu, on_host = self.state_bytes(plan)
        if on_host and (needed_host := on_host + HOST_WORKING_BYTES) > host_bytes:
            raise ConfigError(f"a rank needs {needed_host / GIB:.0f} GiB of host memory and has {host_bytes / GIB:.0f}")
        small = self.layout.ranks == 1 or shape.parameters * shape.bytes_per_value < 0.25 * (usable - on_gpu)
        plan = replace(plan, keep_gathered=plan.keep_gathered and small)
        # Below about 16,384 tokens a pack is bound by ZeRO-3's hooks, and above 32,768 little more is gained.
        good_pack = max(plan.max_length, chosen(config.packing.tokens, 16384))
        roomy = tokens_that_fit(sleep=False) >= good_pack and spare("sync", sleep=False) >= 0
        plan = replace(plan, sleep=chosen(config.vllm.sleep, not (roomy or config.grpo.keeps_kv_cache)) and self.trains)
        room = spare("generate" if plan.sleep else "sync", kv_cache_bytes=0)
        room /= 1 if plan.sleep or roomy or not self.trains else 3  # the rest is for packs
        plan = replace(plan, kv_cache_bytes=int(max(min(plan.kv_cache_bytes, room), least_cache)))
        if spare(phase := min(self.phases(plan), key=spare)) < 0:
            parts = ", ".join(f"{name} {size / GIB:.0f}" for name, size in self.phases(plan)[phase].items() if size)
            raise ConfigError(f"to {phase}, a GPU needs more than its {usable / GIB:.0f} usable GiB ({parts})")
        # Without checkpointing autograd holds on to every gathered weight, so that needs a model that stays gathered.
        least_pack = max(plan.max_length, chosen(config.packing.tokens, 4096))
        needed = not plan.keep_gathered or tokens_that_fit(activation_checkpointing=False) < least_pack
        plan = replace(plan, activation_checkpointing=chosen(config.model.activation_checkpointing, needed))
        fit = tokens_that_fit()
        pack = chosen(config.packing.tokens, min(max(fit // 1024, 1) * 1024, 32768))
        return replace(plan, pack_tokens=pack, tokens_that_fit=fit)

    def longest_context(self, free_bytes: int) -> int:
        """The longest prompt and completion together that can be generated and trained on."""

        def is_too_long(length: int) -> bool:
            try:
                return (self.plan(free_bytes, length).tokens_that_fit or 0) < length
            except ConfigError:
                return True

        return bisect.bisect_left(range(1, 1 << 22), True, key=is_too_long)


def plan_memory(config: Config, shape: ModelShape, ranks: int, free_bytes: int | None, max_length: int) -> MemoryPlan:
    return MemoryBudget(config, shape, Layout.of(config.vllm, ranks)).plan(free_bytes, max_length)


# ============================================================ Policy

ChunkLoss = Callable[..., Tensor]  # of logprobs, their span, and by name what else has a gradient
PACK_MULTIPLE = 256  # packs of a few sizes reuse the allocator's blocks


def packed_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *,
    query_bounds: Tensor, key_bounds: Tensor, key_tokens: Tensor, longest: int,
    scaling: float | None = None, sliding_window: int | None = None, **_: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Causal attention within each segment of a pack: [1, heads, tokens, size] to [1, tokens, heads, size].

    A segment's queries line up with the last of its keys.
    """
    sliding_window = getattr(module, "packed_window", sliding_window)
    # [keys, heads, size]. By way of float32, in which the copies of a shared prompt then sum their gradients.
    key, value = (x[0].transpose(0, 1).float().index_select(0, key_tokens).to(x.dtype) for x in (key, value))
    if query.is_cuda and query.dtype != torch.float32:
        from torch.nn.attention.varlen import varlen_attn

        query, width = query[0].transpose(0, 1), value.shape[2]
        if width < key.shape[2]:  # latent attention has narrower values, which the flash kernel does not take
            value = F.pad(value, (0, key.shape[2] - width))
        window = (sliding_window - 1 if sliding_window else -1, 0)
        output: Any = varlen_attn(
            query, key, value, query_bounds, key_bounds, longest, longest, scale=scaling, window_size=window
        )
        return output[None, ..., :width], None
    outputs = []
    key, value = (x.transpose(0, 1)[None] for x in (key, value))
    queries, keys = query_bounds.diff().tolist(), key_bounds.diff().tolist()
    for q, k, v in zip(query.split(queries, 2), key.split(keys, 2), value.split(keys, 2), strict=True):
        offset = k.shape[2] - q.shape[2]
        mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(offset)
        mask = mask.triu(offset - sliding_window + 1) if sliding_window else mask
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask, scale=scaling, enable_gqa=True))
    return torch.cat(outputs, 2).transpose(1, 2), None


def can_pack(model: Any) -> bool:
    """Whether tokens meet only in attention that `packed_attention` can compute. If not, a pack is one sample."""
    layer_types = set(getattr(model.config, "layer_types", None) or [])
    return bool(
        model._supports_attention_backend
        and model._supports_sdpa  # models with attention sinks do not
        and not model._is_stateful
        and layer_types <= {"full_attention", "sliding_attention"}
        and not getattr(model.config, "attn_logit_softcapping", None)
        and (model.config.model_type == "deepseek_v3" or not getattr(model.config, "kv_lora_rank", None))
        and config_value(model.config, "qk_head_dim") >= config_value(model.config, "v_head_dim")
        and model.config.model_type != "nemotron"  # its layers do not pass the bounds on
    )


def mark_sliding_windows(model: Any) -> None:
    """Some models put their window only into the mask, which packed attention does not read."""
    layer_types = getattr(model.config, "layer_types", None)
    for module in model.modules():
        if getattr(module, "is_causal", False) and hasattr(module, "layer_idx"):
            slides = not layer_types or layer_types[module.layer_idx] == "sliding_attention"
            module.packed_window = getattr(model.config, "sliding_window", None) if slides else None


def compile_for_any_length(function: Callable[..., T], token_dimension: int) -> Callable[..., T]:
    """Compile once for all numbers of tokens and segments, with every other size fixed."""
    # That fusion is chosen by the number of tokens, which would compile again at the first small pack.
    compiled = torch.compile(function, options={"triton.mix_order_reduction": False})

    def call(*args: Any, **kwargs: Any) -> T:
        for tensor in torch.utils._pytree.tree_leaves((args, kwargs)):
            if isinstance(tensor, Tensor) and not isinstance(tensor, nn.Parameter):
                torch._dynamo.maybe_mark_dynamic(tensor, min(token_dimension, tensor.ndim - 1))
        return compiled(*args, **kwargs)

    return call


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
    """left @ right, not rounded to their dtype, and added `onto` a total in place. A GPU makes no float32 copies."""
    if not left.is_cuda or left.dtype == torch.float32:
        return left.float() @ right.float() if onto is None else onto.addmm_(left.float(), right.float())
    if onto is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.addmm(onto, left, right, out_dtype=torch.float32, out=onto)


class Float32Product(torch.autograd.Function):
    """hidden @ weight.T in float32, for programs that want it with a gradient. The head works out its own."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return float32_product(hidden, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        hidden, weight = ctx.saved_tensors
        gradient = gradient.to(weight.dtype)
        return gradient @ weight, gradient.T @ hidden


@dataclass
class Scores:
    """What a pass says of a pack's chosen tokens, each [chosen tokens]. It unpacks as (logprobs, entropies)."""

    logprobs: Tensor  # of the distribution that is sampled from
    entropies: Tensor  # of the whole distribution
    untruncated: Tensor | None = None  # these two only with top-p or top-k
    forced: Tensor | None = None  # 1 where the token lay outside the trainer's kept set

    def __getitem__(self, index: int) -> Tensor:
        return (self.logprobs, self.entropies)[index]

    def for_loss(self, entropies: bool) -> dict[str, Tensor]:
        named = {"entropies": self.entropies if entropies else None, "untruncated": self.untruncated}
        return {name: values for name, values in named.items() if values is not None}


class ChunkedHead(nn.Module):
    """Stands in for the output layer, under its names, and never holds the logits of a whole pack."""

    def __init__(
        self, linear: Any, model_config: Any, temperature: float, compiled: bool,
        top_p: float = 1.0, top_k: int | None = None, float32: bool = False, trains_entropy: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        self.weight = linear.weight
        self.register_parameter("bias", linear.bias)
        self.chunk = max(1, HEAD_CHUNK_LOGITS // model_config.vocab_size // (1 if torch.cuda.is_available() else 16))
        self.truncates, self.trains_entropy = top_p < 1 or top_k is not None, trains_entropy
        scale = (getattr(model_config, "logit_scale", None) or 1) / (getattr(model_config, "logits_scaling", None) or 1)
        cap = getattr(model_config, "final_logit_softcapping", None)

        def temper(raw: Tensor) -> Tensor:
            raw = raw.float()
            return (raw * (scale / cap)).tanh() * (cap / temperature) if cap else raw * (scale / temperature)

        def read(raw: Tensor, targets: Tensor, *cut: Tensor) -> tuple[Tensor, ...]:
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

        read_stage = compile_for_any_length(read, 0) if compiled else read

        def score(raw: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
            """The search for the cut is not compiled."""
            parts = raw.detach().chunk(8) if self.truncates else []  # a sort needs ten times its input
            cuts = [find_cut(part, temper, top_p, top_k) for part in parts]
            return read_stage(raw, targets, *map(torch.cat, zip(*cuts, strict=True)))

        self.score, self.float32 = score, float32

    def forward(
        self, hidden: Tensor, targets: Tensor, loss: ChunkLoss | None, whole_sequences: bool = False
    ) -> tuple[Tensor, ...]:
        """From hidden [rows, width] and targets [rows]: a scalar with the gradient of `loss`, then `Scores`' fields."""
        if loss and whole_sequences:
            loss = self.linearised(loss, Scores(*self.forward(hidden, targets, None)[1:]))
        weight, *bias = (parameter.data for parameter in self.parameters())
        trained = [parameter for parameter in self.parameters() if loss and parameter.requires_grad]
        results = hidden.new_empty((4 if self.truncates else 2, len(targets)), dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden)
        totals = [torch.zeros_like(parameter.data, dtype=torch.float32) for parameter in trained]
        edges = np.linspace(0, len(targets), math.ceil(len(targets) / self.chunk) + 1).astype(int).tolist()
        for span in itertools.starmap(slice, itertools.pairwise(edges)):
            part = hidden[span].detach()
            raw = sum(bias, float32_product(part, weight.T)) if self.float32 else F.linear(part, weight, *bias)
            values = self.score(raw.requires_grad_(loss is not None), targets[span].clone())
            for result, value in zip(results, values, strict=True):
                result[span] = value.detach()
            if loss:  # by hand, so that the weight's gradient goes straight into its total
                chunk_loss = loss(values[0], span, **Scores(*values).for_loss(self.trains_entropy))
                slope = torch.autograd.grad(chunk_loss, raw)[0].to(weight.dtype)
                hidden_gradient[span] = slope @ weight
                for total in totals[:1]:
                    float32_product(slope.T, part, onto=total)
                for total in totals[1:]:
                    total += slope.sum(0, dtype=torch.float32)
                del slope, chunk_loss
            del raw, values  # before the next chunk's are made
        carrier = KnownGradients.apply([hidden_gradient, *totals], hidden, *trained) if loss else hidden.new_zeros(())
        return carrier, *results

    def linearised(self, loss: ChunkLoss, scores: Scores) -> ChunkLoss:
        """A loss that couples tokens cannot be taken by chunks. This sum over tokens has the same gradient."""
        named = {"logprobs": scores.logprobs} | scores.for_loss(self.trains_entropy)
        logprobs, *more = leaves = [values.clone().requires_grad_() for values in named.values()]
        whole = loss(logprobs, slice(None), **dict(zip(list(named)[1:], more, strict=True)))
        slopes = torch.stack(torch.autograd.grad(whole, leaves, materialize_grads=True))
        return lambda values, span, **more: (slopes[:, span] * torch.stack([values, *more.values()])).sum()


# For each family: how its router turns logits into scores, and the order of the router's results.
ROUTERS = {
    "qwen3_moe": ("softmax", ("logits", "weights", "experts")),
    "mixtral": ("softmax", ("logits", "weights", "experts")),
    "granitemoe": ("softmax", ("experts", "weights", "logits")),
    "deepseek_v3": ("sigmoid", ("logits", "weights", "experts")),
}


def check_architecture(config: Config, layout: Layout, model_config: Any) -> None:
    layout.check(model_config)
    if config.vllm.quantization and config_value(model_config, "kv_lora_rank"):
        raise ConfigError("vllm.quantization: the sync check cannot follow latent attention's weights through FP8.")
    if config.model.routing_replay and model_config.model_type not in ROUTERS:
        raise ConfigError(
            f"model.routing_replay: is for the mixtures of experts {', '.join(ROUTERS)}, not {model_config.model_type}."
        )


def make_routers_replay(lm: Any) -> dict[int, Any]:
    """By layer, routers that take their experts from `replayed`. The experts' weights remain their own, and learn."""
    scoring, order = ROUTERS[lm.config.model_type]
    routers = {
        number: module
        for number, layer in enumerate(decoder_layers(lm))
        for module in layer.modules()
        if type(module).__name__.endswith("Router")
    }
    original: Any = type(next(iter(routers.values())))

    def forward(router: Any, hidden: Tensor) -> tuple[Tensor, ...]:
        own = dict(zip(order, original.forward(router, hidden), strict=True))
        experts = torch.where(router.replayed < 0, own["experts"], router.replayed)
        router.overruled = (own["experts"][:, :, None] != experts[:, None]).all(2).any(1)
        logits = own["logits"].float()
        scores = (logits.log_softmax(1) if scoring == "softmax" else F.logsigmoid(logits)).gather(1, experts)
        weights = scores.softmax(1) if getattr(router, "norm_topk_prob", True) else scores.exp()
        weights = (weights * getattr(router, "routed_scaling_factor", 1.0)).to(own["weights"].dtype)
        return tuple((own | {"experts": experts, "weights": weights})[name] for name in order)

    replaying = type(original.__name__, (original,), {"forward": forward})  # one class, so that layers compile once
    for router in routers.values():
        router.__class__ = replaying
    return routers


class PackedModel(nn.Module):
    """A transformers model that takes a pack."""

    def __init__(self, lm: Any, packed: bool, longest: int, replays_routing: bool = False) -> None:
        super().__init__()
        self.lm, self.packed, self.longest = lm, packed, longest
        self.routers = make_routers_replay(lm) if replays_routing else {}

    def forward(self, pack: Pack, loss: ChunkLoss | None, whole_sequences: bool = False) -> tuple[Tensor, ...]:
        experts = pack.experts.to(pack.token_ids.device) if self.routers and pack.experts is not None else None
        for layer, router in self.routers.items():  # they keep it for the recomputation in the backward pass
            router.replayed = pack.token_ids.new_full((len(pack.token_ids), router.top_k), -1)
            if experts is not None:
                router.replayed.copy_(experts[:, layer])
            torch._dynamo.maybe_mark_dynamic(router.replayed, 0)
        segments = {name: getattr(pack, name) for name in ("query_bounds", "key_bounds", "key_tokens")}
        hidden = self.lm.base_model(
            input_ids=pack.token_ids[None], position_ids=pack.positions[None], use_cache=False,
            **(segments | {"longest": self.longest} if self.packed else {}),
        ).last_hidden_state[0]  # fmt: skip
        return self.lm.get_output_embeddings()(hidden[pack.rows], pack.targets, loss, whole_sequences)

    def overruled(self, pack: Pack) -> Tensor:
        """After a pass, for each chosen token: the share of layers whose router would have chosen other experts."""
        return torch.stack([router.overruled for router in self.routers.values()]).float().mean(0)[pack.rows]


def build_model(files: ModelFiles, dtype: torch.dtype, attention: str | None = None) -> Any:
    """The architecture, with weights that are not yet filled."""
    from transformers import AttentionInterface, AutoModelForCausalLM
    from transformers.initialization import no_init_weights

    AttentionInterface.register("packed", packed_attention)
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(files.config), dtype=dtype, attn_implementation=attention,
            trust_remote_code=files.trust_remote_code,
        )  # fmt: skip
    model.tie_weights()
    mark_sliding_windows(model)
    for name, buffer in model.named_buffers():  # DeepSeek-V3's router bias, which from_config would round
        if any(part in name for part in model._keep_in_fp32_modules_strict or []):
            buffer.data = buffer.data.float()
    if files.adapter:
        files.adapter.inject(model)
    return model


def build_outline(config: ModelConfig, files: ModelFiles, gpu: bool) -> Any:
    """The model on the meta device, in the run's dtype."""
    with torch.device("meta"):
        outline = build_model(files, getattr(torch, chosen(config.dtype, "bfloat16" if gpu else "float32")))
    if files.adapter:
        files.adapter.check_stored(outline)
    return outline


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    stored = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def saved_tensors(outline: nn.Module) -> dict[str, Any]:
    """What a checkpoint holds of a model: its adapter, or else everything. Tied tensors come once."""
    tensors = dict(outline.named_parameters()) | persistent_buffers(outline)
    return {name: tensor for name, tensor in tensors.items() if is_adapter(name)} or tensors


def saved_shapes(model: nn.Module) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in saved_tensors(model).items()}


def skip_deepspeed_cpu_build() -> None:
    """On a CPU, DeepSpeed would compile its shared-memory collectives at every first start. Gloo does the job."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def zero3_config(config: Config, plan: MemoryPlan, dtype: torch.dtype, ranks: Ranks) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": 3, "overlap_comm": False}
    zero |= {"reduce_bucket_size": BUCKET_ELEMENTS, "sub_group_size": BUCKET_ELEMENTS}
    zero["contiguous_gradients"] = False  # a copy into a bucket, which the reduction would only copy again
    zero["memory_efficient_linear"] = False  # it replaces F.linear in the whole process, with one that does not compile
    if plan.keep_gathered:
        limits = ("param_persistence_threshold", "max_live_parameters", "max_reuse_distance")
        zero |= {f"stage3_{limit}": 1 << 50 for limit in limits}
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
        **({"communication_data_type": "fp32"} if ranks.size > 1 else {}),
    }
    return merge(generated, config.deepspeed)


def shorten_gradient_path(zero: Any, ranks: Ranks) -> None:
    """ZeRO-3 waits for the GPU after each backward pass, and on one rank still copies and divides every gradient.

    It reduces on a stream of its own, which need not be the one that computes. This relies on DeepSpeed's private
    interface.
    """
    totals, reducing = zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition, zero.reduce_and_partition_stream

    def add_without_a_float32_copy(parameters: list[Any], _: torch.dtype) -> list[Tensor]:
        """Leaves an update's first gradients to partition_grads. If that is replaced, unused totals are not zeroed."""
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
        zero._DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads = add_without_a_float32_copy
    if ranks.gpu:
        reducing.synchronize = wait_unless_in_order


class _NormLimit:
    """Has ZeRO-3 skip an update whose gradient norm is too large. This relies on DeepSpeed's private interface."""

    def __init__(self, zero: Any) -> None:
        self.limit = math.inf
        self.norm = 0.0  # of the latest update, applied or not
        self.group_norms, zero._get_norm_groups = zero._get_norm_groups, self.judged_group_norms

    def judged_group_norms(self) -> list[Tensor]:
        from deepspeed.runtime.utils import combine_grad_norm_groups

        norms = self.group_norms()
        total = combine_grad_norm_groups(norms)
        self.norm = float(total)
        return norms if self.norm < self.limit else [torch.full_like(total, math.inf)]


def shard_span(elements: int, rank: int, ranks: int) -> range:
    """The part of a flattened tensor that ZeRO-3 gives a rank, without its padding."""
    size = math.ceil(elements / ranks)
    return range(elements)[rank * size : (rank + 1) * size]


def copy_to_host(tensor: Tensor) -> Tensor:
    """Page-locked by hand, because PyTorch's allocator would round each tensor up to a power of two."""
    host = torch.zeros_like(tensor, device="cpu")
    if tensor.is_cuda:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    return host.copy_(tensor.detach())


class OptimizerState:
    """The float32 weights and Adam's moments of ZeRO-3's sub-groups. This relies on DeepSpeed's private interface.

    Offloaded, a sub-group visits the GPU for its step. DeepSpeed's own offloading would step on the CPU, take 20
    bytes a parameter there in place of 12, and move the whole gradient back and forth for every pack.
    """

    KINDS = ("weights", "exp_avg", "exp_avg_sq")

    def __init__(self) -> None:
        self.groups: list[dict[str, Tensor]] = []  # flat, by kind
        self.steps: list[Tensor] = []

    @contextmanager
    def attached(self, offload: bool) -> Iterator[None]:
        """Goes around deepspeed.initialize, so that the weights leave the GPU before the gradient takes its place."""
        from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3

        initialize = Stage3.initialize_optimizer_states

        def initialize_and_adopt(zero: Any) -> None:
            initialize(zero)
            self.adopt(zero, offload)

        Stage3.initialize_optimizer_states = initialize_and_adopt
        try:
            yield
        finally:
            Stage3.initialize_optimizer_states = initialize

    def adopt(self, zero: Any, offload: bool) -> None:
        """Adam would make its moments in its first step. A resume needs them earlier."""
        homes: list[list[tuple[Tensor, Tensor]]] = []
        for weights, rounded in zip(zero.fp32_partitioned_groups_flat, zero.fp16_partitioned_groups_flat, strict=True):
            moments = {kind: torch.zeros_like(weights) for kind in self.KINDS[1:]}
            self.steps.append(weights.new_zeros(()))
            self.groups.append({"weights": weights, **moments})
            zero.optimizer.state[weights] = {"step": self.steps[-1], **moments}
            leaving = [t for t in self.groups[-1].values() if offload and t is not rounded]  # one tensor in float32
            homes.append([(tensor, copy_to_host(tensor)) for tensor in leaving])
            for tensor, home in homes[-1]:
                tensor.data = home
        torch.cuda.empty_cache()
        prepare, release = zero._prepare_sub_group, zero._release_sub_group

        def fetch_and_prepare(number: int, timers: Any) -> None:
            for tensor, home in homes[number]:
                tensor.data = home.to(self.steps[number].device, non_blocking=True, copy=True)
            prepare(number, timers)

        def release_and_return(number: int, timers: Any) -> None:
            release(number, timers)
            for tensor, home in homes[number]:
                tensor.data = home.copy_(tensor.data)

        zero._prepare_sub_group, zero._release_sub_group = fetch_and_prepare, release_and_return


class Policy:
    """A model in ZeRO-3. A frozen one serves as the reference. Every method is collective."""

    def __init__(
        self, config: Config, files: ModelFiles, outline: Any, plan: MemoryPlan, ranks: Ranks,
        frozen: bool = False, load: bool = True,
    ) -> None:  # fmt: skip
        """`outline` is the same model on the meta device. Without `load`, `restore` must follow."""
        import deepspeed

        if not ranks.gpu:
            skip_deepspeed_cpu_build()
        deepspeed.init_distributed(dist.get_backend())
        self.files, self.ranks, self.plan, self.packed = files, ranks, plan, can_pack(outline)
        self.share_prompts, self.seed = config.packing.share_prompts, config.seed
        self.version = 0  # optimizer steps so far
        self._is_whole = True  # false while an update is under way, and for good if one fails halfway
        dtype = outline.dtype
        settings = zero3_config(config, replace(plan, keep_gathered=False) if frozen else plan, dtype, ranks)
        plain = (
            "sdpa" if outline._supports_sdpa and not getattr(files.config, "attn_logit_softcapping", None) else "eager"
        )
        with deepspeed.zero.Init(config_dict_or_path=settings, dtype=dtype):
            self.lm = build_model(files, dtype, "packed" if self.packed else plain)
        for buffer in self.lm.buffers():
            buffer.data = buffer.data.to(ranks.device)
        if load or files.adapter:  # a checkpoint of an adapter has no base weights
            self.load()

        compiled, sampling = config.model.compile and ranks.gpu, config.generation
        head = ChunkedHead(
            self.lm.get_output_embeddings(), files.config, sampling.temperature, compiled, sampling.top_p,
            sampling.top_k, config.model.float32_head, trains_entropy=config.loss.entropy_bonus > 0,
        )  # fmt: skip
        self.lm.set_output_embeddings(head)
        longest = max(1 << plan.max_length.bit_length(), PACK_MULTIPLE)  # rounded, so that other data compiles nothing
        self.model = model = PackedModel(self.lm, self.packed, longest, config.model.routing_replay)
        for name, parameter in self.lm.named_parameters():
            parameter.requires_grad_(not frozen and (is_adapter(name) or not files.adapter))
        if files.adapter:  # ZeRO-3 takes a layer's gradient too early if its input needs none
            embeddings = self.lm.get_input_embeddings()
            embeddings.register_forward_hook(lambda _, __, output: output.requires_grad_(torch.is_grad_enabled()))
        layers = decoder_layers(self.lm)
        for layer in layers:
            if compiled and self.packed and dtype != torch.float32:
                layer.forward = compile_for_any_length(layer.forward, 1)
            if plan.activation_checkpointing and not frozen:  # below ZeRO's hooks, so recomputing gathers nothing
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        # One gather a layer: fewer hooks, none inside compiled code, and no hang when experts differ by rank.
        if layers:
            deepspeed.utils.set_z3_leaf_modules(model, list({type(layer) for layer in layers}))
        adam = config.optimizer.model_dump(include={"lr", "betas", "eps", "weight_decay"})
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = None if frozen else torch.optim.AdamW(trained, fused=True, **adam)
        self.state = OptimizerState()
        with self.state.attached(plan.offload_optimizer):
            self.zero = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
        if not frozen:
            shorten_gradient_path(self.zero.optimizer, ranks)
            self._norm_limit = _NormLimit(self.zero.optimizer)
        model.eval()  # the engine has no dropout

    def buckets(self, modifier_rank: int | None = None) -> Iterator[dict[str, Tensor]]:
        """Whole parameters, a bounded number at a time, then the persistent buffers. Tied ones come once."""
        from deepspeed.runtime.zero import GatheredParameters

        buckets: list[dict[str, Any]] = [{}]
        for name, parameter in self.lm.named_parameters():
            is_full = sum(p.ds_numel for p in [parameter, *buckets[-1].values()]) > BUCKET_ELEMENTS
            if buckets[-1] and is_full and not (is_adapter(name) or ".base_layer.bias" in name):  # these are merged
                buckets.append({})
            buckets[-1][name] = parameter
        for bucket in buckets:
            self.ranks.trainers_turn()
            with GatheredParameters(list(bucket.values()), modifier_rank=modifier_rank):
                yield {name: parameter.data for name, parameter in bucket.items()}
        buffers = persistent_buffers(self.lm)
        yield buffers
        for buffer in buffers.values() if modifier_rank is not None else []:
            dist.broadcast(buffer, modifier_rank)

    def load(self) -> None:
        """Fill the shards from safetensors. Only the first rank reads, and only a bucket at a time."""
        stored = open_checkpoint(self.files) if self.ranks.first else {}
        for bucket in self.buckets(modifier_rank=0):
            for name, tensor in bucket.items() if self.ranks.first else []:
                self.fill(name, tensor, stored)

    def fill(self, name: str, tensor: Tensor, stored: Mapping[str, Any]) -> None:
        if self.files.adapter and is_adapter(name):
            tensor.copy_(self.files.adapter.initial(name, tensor.shape, self.seed))
        else:
            fill_tensor(tensor, name.replace(".base_layer.", "."), self.lm, self.files, stored)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors under their checkpoint names, for sync and export. Every rank must drain this."""
        from transformers.core_model_loading import revert_weight_conversion

        scales = lora_scales(self.lm)
        for bucket in self.buckets():
            yield from revert_weight_conversion(self.lm, merge_adapter(bucket, scales)).items()

    def adapter_weights(self) -> Iterator[tuple[str, Tensor]]:
        """As `weights`, under peft's names."""
        for bucket in self.buckets():
            yield from ((peft_name(name), tensor) for name, tensor in bucket.items() if is_adapter(name))

    def shards(self) -> Iterator[tuple[str, range, Tensor]]:
        """This rank's part of the training state, as "KIND/NAME", its span in the whole, and a flat view of it."""
        names, rank, ranks = {p: name for name, p in self.lm.named_parameters()}, self.ranks.rank, self.ranks.size
        for number, group in enumerate(self.state.groups):
            parameters = self.zero.optimizer.fp16_groups[number]
            for kind, flat in group.items():
                parts = flat.data.split([parameter.partition_numel() for parameter in parameters])
                for parameter, part in zip(parameters, parts, strict=True):
                    span = shard_span(parameter.ds_numel, rank, ranks)
                    yield f"{kind}/{names[parameter]}", span, part[: len(span)]
        for name, tensor in saved_tensors(self.lm).items():
            if not isinstance(tensor, nn.Parameter):
                span = shard_span(tensor.numel(), rank, ranks)
                yield f"weights/{name}", span, tensor.view(-1)[span.start : span.stop]

    def restore(self, read: Callable[[str, range], Tensor], version: int) -> None:
        """Take what `shards` gave, on any number of ranks. A frozen policy takes only the weights."""
        self.zero.empty_partition_cache()
        for key, span, part in self.shards():
            self.ranks.advance()
            part.copy_(read(key, span))
        for name, tensor in saved_tensors(self.lm).items():
            if isinstance(tensor, nn.Parameter):
                sharded: Any = tensor
                span = shard_span(sharded.ds_numel, self.ranks.rank, self.ranks.size)
                sharded.ds_tensor.data[: len(span)] = read(f"weights/{name}", span)
            else:
                tensor.view(-1).copy_(read(f"weights/{name}", range(tensor.numel())))
        for step in self.state.steps:
            step.fill_(version)
        self.version = version

    def make_packs(self, samples: Sequence[Sample]) -> list[Pack]:
        """This rank's share of samples that all ranks hold."""
        ranks, capacity = self.ranks, self.plan.pack_tokens if self.packed else 0
        balanced = sum(len(sample.token_ids) for sample in samples) // (4 * ranks.size)  # several bundles a rank
        bundles = bundle_samples(samples, min(capacity, balanced) if self.share_prompts else 0)
        mine = plan_packs(list(map(bundle_tokens, bundles)), capacity, ranks.size)[ranks.rank]
        multiple = PACK_MULTIPLE if self.packed and ranks.gpu else 1
        return [Pack.build([bundles[item] for item in members], ranks.device, multiple) for members in mine]

    @torch.no_grad()
    def logprobs(self, pack: Pack) -> Scores:
        """At the run's temperature, top-p and top-k."""
        self.ranks.trainers_turn()
        return Scores(*self.zero(pack, None)[1:])

    def accumulate(self, pack: Pack, config: LossConfig, batch_tokens: int) -> Scores:
        """Add the gradient of the pack's losses over the batch's normaliser. Returns what `logprobs` does."""
        self.ranks.trainers_turn()
        scale = self.ranks.size / batch_tokens  # DeepSpeed averages over ranks, where a sum is wanted

        def loss(logprobs: Tensor, span: slice, **more: Tensor) -> Tensor:
            return pack.losses(logprobs, config, span, **more)[0].sum() * scale

        carrier, *scores = self.zero(pack, loss, config.needs_whole_sequences)
        self.zero.backward(carrier, scale_wrt_gas=False)
        return Scores(*scores)

    def step(self, lr: float) -> float:
        """Apply the accumulated gradient. Returns its norm before clipping."""
        self.ranks.trainers_turn()
        for group in self.zero.optimizer.param_groups:
            group["lr"] = lr
        self._is_whole = False
        self.zero.step()
        if self.ranks.gpu:  # a save after an error reads the weights on another stream
            torch.cuda.synchronize()
        self._is_whole = True
        norm, advice = self._norm_limit.norm, "Check the rewards' scale and optimizer.lr."
        if not self.zero.was_step_applied():  # DeepSpeed skips such a step in silence
            if not math.isfinite(norm):
                raise GuardError(f"The gradient is not finite, and was not applied. {advice}")
            raise GuardError(
                f"The gradient's norm is {norm:.3g}, and guard.max_grad_norm_ratio times the recent median is "
                f"{self._norm_limit.limit:.3g}. The update was not applied. {advice}"
            )
        self.version += 1
        return norm


def reference_config(config: Config) -> Config:
    """The reference has experts of its own choice, and the KL is taken over the whole vocabulary."""
    model = config.model.model_copy(update={"routing_replay": False})
    generation = config.generation.model_copy(update={"top_p": 1.0, "top_k": None})
    return config.model_copy(update={"model": model, "generation": generation})


class AdapterOff:
    """The reference of a LoRA policy, which costs no second model. It sees what `reference_config` would."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.layers = policy, list(lora_layers(policy.lm).values())

    def logprobs(self, pack: Pack) -> Scores:
        for layer in self.layers:
            layer.enable_adapters(False)
        try:
            scores = self.policy.logprobs(replace(pack, experts=None))
        finally:
            for layer in self.layers:
                layer.enable_adapters(True)
        return Scores(scores.logprobs if scores.untruncated is None else scores.untruncated, scores.entropies)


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


def open_checkpoint(files: ModelFiles) -> dict[str, StoredFile]:
    """For each tensor's name, the safetensors file that holds it."""
    from safetensors import SafetensorError

    try:
        folder = files.fetch("model*.safetensors")
        index = folder / "model.safetensors.index.json"
        names = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        return StoredFile.index(folder / name for name in names)
    except (OSError, SafetensorError) as error:
        message = f"model.name: cannot read the safetensors weights of {files.name}: {error}"
        raise _loading_error(message, error) from error


def _check_ties(outline: nn.Module, files: ModelFiles) -> None:
    """Only one of two tied tensors is read, so another that is stored must be the same."""
    stored, first_names = open_checkpoint(files), dict[int, str]()
    for name, parameter in outline.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name)
        if first == name or first not in stored or name not in stored:
            continue
        for start in range(0, len(parameter), 8192):
            one, other = (stored[key].get_tensor(key, slice(start, start + 8192)) for key in (first, name))
            dtype = min(one.dtype, other.dtype, key=lambda kind: kind.itemsize)
            if not torch.equal(one.to(dtype), other.to(dtype)):
                raise ConfigError(
                    f"model.name: the config of {files.name} says tie_word_embeddings, but its {name} differs from "
                    f"its {first}, and would be lost. To keep it, set tie_word_embeddings to false in config.json."
                )


def fill_tensor(tensor: Tensor, name: str, model: Any, files: ModelFiles, stored: Mapping[str, StoredFile]) -> None:
    """Read what `model` calls `name` from its checkpoint."""
    from transformers.core_model_loading import revert_weight_conversion

    def read(key: str, shape: torch.Size) -> Tensor:
        key = key if key in stored else key.removeprefix(f"{model.base_model_prefix}.")
        value = stored[key].get_tensor(key) if key in stored else None
        if value is None or value.shape != shape:
            raise ConfigError(f"model.name: {files.name} has no tensor {key} of shape {list(shape)}")
        return value.to(tensor)

    if name in stored:
        tensor.copy_(read(name, tensor.shape))
        return
    # transformers renames some tensors and fuses experts. Undoing that on indices shows where each part goes.
    # Experts are indexed by the row, as an index for each element would take four times their memory.
    by_row = tensor.ndim == 3 and tensor.numel() > BUCKET_ELEMENTS
    units = tensor.flatten(0, 1) if by_row else tensor.view(-1)
    indices = torch.arange(len(units), device=tensor.device)
    indices = indices.view(*tensor.shape[:2], 1).expand(-1, -1, 2) if by_row else indices.view(tensor.shape)
    for key, places in revert_weight_conversion(model, {name: indices}).items():
        places = places[..., 0] if by_row else places
        units[places] = read(key, torch.Size([*places.shape, *units.shape[1:]]))


# ============================================================ Engine

PROBE_SAMPLES = 8  # checked for each engine whose samples the update does not reach
Drawn = dict[str, tuple[list[int], list[float]]]  # for each running request, its tokens and logprobs so far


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
    """Finds where a completion's text first contains one of them, however it falls into tokens."""

    def __init__(self, strings: Sequence[str], tokenizer: Any) -> None:
        self.strings, self.decode = strings, functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self.window = max((len(string.encode()) for string in strings), default=0) + 1  # a token has a byte at least
        self.may_end_one: dict[int, bool] = {}  # decoding after every token would double the time of a step

    def reached(self, token_ids: Sequence[int]) -> bool:
        """To be asked after every token."""
        if (token := token_ids[-1]) not in self.may_end_one:
            piece = self.decode([token, token])  # twice, as some tokenizers drop a leading space
            self.may_end_one[token] = "\ufffd" in piece or any(string[-1] in piece for string in self.strings)
        if not self.may_end_one[token]:
            return False
        tail = self.decode(token_ids[-self.window :])
        return any(string in tail for string in self.strings)

    def cut(self, text: str) -> str:
        """The last token may go on past the string."""
        return text[: min((text.index(s) + len(s) for s in self.strings if s in text), default=None)]


def fingerprint(tensor: Tensor) -> Tensor:
    """The sum of a hash of each value: exact, and the same however a tensor is fused, split or transposed."""
    total = tensor.new_zeros((), dtype=torch.int64)
    for part in tensor.detach().reshape(-1).split(1 << (26 if tensor.is_cuda else 18)):
        bits = part.float().view(torch.int32)
        bits = (bits >> 16).bitwise_xor_(bits).mul_(0x45D9F3B)
        # Mixed, or +1 and -1 in two values would cancel.
        total += (bits >> 15).bitwise_xor_(bits).sum(dtype=torch.int64)
    return total


def find_stale(sent: Mapping[str, tuple[int, int]], held: Mapping[str, tuple[int, int]]) -> list[str]:
    """Compare the trainer's and the engine's tensors, each given as (elements, fingerprint) by name.

    vLLM fuses and renames tensors. Those without a namesake are compared together, under the deepest module
    that both sides have: q_proj, k_proj and v_proj meet qkv_proj under self_attn.
    """

    def modules(*names: str) -> set[str]:
        return {name[: dot.start()] for name in names for dot in re.finditer(r"\.", name)}

    shared = modules(*sent) & modules(*held)
    groups: dict[tuple[str, bool], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((sent, held)):
        for name in names:
            home = name if name in sent and name in held else max(shared & modules(name), key=len, default="")
            groups[home, name.endswith("bias")][side].append(name)
    problems = []
    for sources, targets in groups.values():
        count, value = (sum(sent[name][part] for name in sources) for part in (0, 1))
        held_count, held_value = (sum(held[name][part] for name in targets) for part in (0, 1))
        ours, theirs = (", ".join(names[:4] + ["..."] * (len(names) > 4)) or "nothing" for names in (sources, targets))
        if count != held_count:
            problems.append(f"the engine's {theirs} has {held_count:,} elements, but was sent {count:,} ({ours})")
        elif value != held_value:
            problems.append(f"the engine's {theirs} differs from the trainer's {ours}")
    return problems


def estimate_whole(model: Any, name: str, tensor: Tensor, sent_elements: int | None) -> tuple[int, int]:
    """The (elements, fingerprint) of a rank's part of a tensor, times the number of distinct parts.

    The mean of this over the ranks that hold the tensor is that of the whole, whether it is split or replicated.
    """
    from vllm.model_executor.layers import linear, vocab_parallel_embedding

    owner, _, kind = name.rpartition(".")
    module = model.get_submodule(owner)
    if isinstance(module, linear.QKVParallelLinear):  # with more ranks than key-value heads, those are replicated
        queries = module.num_heads * module.head_size
        parts = [(tensor[:queries], module.tp_size), (tensor[queries:], module.tp_size // module.num_kv_head_replicas)]
    elif isinstance(module, linear.ColumnParallelLinear | vocab_parallel_embedding.VocabParallelEmbedding):
        parts = [(tensor, module.tp_size)]
    elif isinstance(module, linear.RowParallelLinear):
        parts = [(tensor, 1 if kind == "bias" else module.tp_size)]
    elif kind.startswith(("w13_", "w2_")):  # experts
        parts = [(tensor, module.moe_config.ep_size * (1 if kind == "w2_bias" else module.moe_config.tp_size))]
    else:
        parts = [(tensor, max((sent_elements or 0) // max(tensor.numel(), 1), 1))]
    return sum(part.numel() * n for part, n in parts), sum(int(fingerprint(part)) * n for part, n in parts)


def average_estimates(estimates: Iterable[tuple[str, tuple[int, int]]]) -> dict[str, Any]:
    """For each name, the exact mean of what the ranks' `estimate_whole` gave."""
    by_name = defaultdict(list)
    for name, estimate in estimates:
        by_name[name].append(estimate)
    return {
        name: (sum(count for count, _ in rows) // len(rows), fractions.Fraction(sum(v for _, v in rows), len(rows)))
        for name, rows in by_name.items()
    }


class Requantised:
    """An FP8 engine does not hold what it was sent. So this notes what each layer's quantiser takes and gives."""

    def __init__(self, model: Any) -> None:
        self.taken: dict[str, tuple[int, int]] = {}  # as `estimate_whole` gives it
        self.given: dict[str, Tensor] = {}  # fingerprints
        self.names: list[str] = []  # of the FP8 weights and their scales
        for owner, module in model.named_modules():
            own = dict(module.named_parameters(owner, recurse=False))
            if weights := [name for name, parameter in own.items() if parameter.dtype == torch.float8_e4m3fn]:
                self.names += (names := weights + [name for name in own if name.endswith("_scale")])
                self.observe(model, module.quant_method, weights, names)

    def observe(self, model: Any, method: Any, weights: Sequence[str], names: Sequence[str]) -> None:
        quantise = method.process_weights_after_loading

        def observed(module: Any) -> None:
            self.taken |= {name: estimate_whole(model, name, model.get_parameter(name).data, None) for name in weights}
            quantise(module)
            self.given |= {name: fingerprint(model.get_parameter(name)) for name in names}

        method.process_weights_after_loading = observed

    def account_for(self, tensors: dict[str, Tensor]) -> tuple[list[tuple[str, tuple[int, int]]], list[str]]:
        """Take the quantised ones out of `tensors`. Returns what they were made from in this sync, and problems."""
        taken, given, self.taken, self.given = self.taken, self.given, {}, {}
        held = {name: fingerprint(tensors.pop(name)) for name in self.names}
        stale = [name for name, value in held.items() if name not in given or value != given[name]]
        return list(taken.items()), [f"the engine's {name} is not what this sync quantised" for name in stale]


def first_difference(ours: Sequence[tuple[str, Any]], theirs: Sequence[tuple[str, Any]]) -> str | None:
    """The first request in which two ranks' lists of (request, content) differ."""
    for one, other in itertools.zip_longest(ours, theirs):
        if one != other:
            return (one or other)[0]
    return None


def check_vllm_build(gpu: bool) -> None:
    from vllm.platforms import current_platform

    if current_platform.is_cpu() == gpu:
        raise ConfigError(
            "PyTorch sees a GPU, but this vLLM is a CPU build. Install train_grpo in a new environment: in a "
            "checkout, remove .venv and run launch/setup.sh."
            if gpu
            else "PyTorch sees no GPU, and this vLLM needs one. Check the driver (CUDA 13) and CUDA_VISIBLE_DEVICES. "
            "On a machine without a GPU, a checkout's launch/setup.sh installs a CPU build."
        )


def check_fp8_support(gpu: bool) -> None:
    if not gpu or torch.cuda.get_device_capability() < (8, 9):
        raise ConfigError("vllm.quantization: fp8 needs a GPU of compute capability 8.9 or more, such as an H100.")


def keep_cpu_weights_unpacked() -> None:
    """vLLM's CPU kernels compute from private copies of the weights.

    A reload leaves the copy of a tied head stale, and no check could read the others.
    """
    from vllm import _custom_ops

    _custom_ops._supports_onednn = False


def record_cpu_routing(experts: Any, record: Callable[[Tensor], None]) -> None:
    """vLLM's CPU kernel chooses the experts itself, past the router that would report them."""
    from vllm.model_executor.layers.fused_moe import cpu_fused_moe

    forward, select = experts.forward_monolithic, cpu_fused_moe.select_experts

    def select_and_record(**arguments: Any) -> tuple[Tensor, Tensor]:
        weights, numbers = select(**arguments)
        record(numbers)
        return weights, numbers

    def recording_forward(**arguments: Any) -> Tensor:
        cpu_fused_moe.select_experts = select_and_record
        try:
            return forward(**arguments)
        finally:
            cpu_fused_moe.select_experts = select

    experts.forward_monolithic = recording_forward


@contextmanager
def private_cpu_shared_memory(ranks: Ranks) -> Iterator[None]:
    """vLLM's CPU collectives name their shared memory alike in every job, and a killed job leaves it behind."""
    if ranks.gpu:
        yield
        return
    from vllm.distributed.device_communicators.cpu_communicator import _CPUSHMDistributed as Collectives

    name, job = Collectives.make_group_name, ranks.from_first(lambda: os.urandom(8).hex())
    Collectives.make_group_name = staticmethod(lambda group: f"{name(group)}-{job}")
    try:
        yield
    finally:
        Collectives.make_group_name = staticmethod(name)
        for segment in Path("/dev/shm").glob(f"*{job}*"):  # by now every rank has mapped what it needs
            segment.unlink(missing_ok=True)


def _attention_backend(config: Config, model_config: Any) -> str | None:
    """None is vLLM's choice. On a B200 that would be FlashInfer, which compiles with the system's nvcc at run time."""
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 10:
        return None
    if "attention_backend" in config.vllm.kwargs or config.model.dtype == "float32":
        return None
    return "CUTLASS_MLA" if config_value(model_config, "kv_lora_rank") else "FLASH_ATTN"


def _skip_unused_kernels(config: Config) -> None:
    """vLLM would prepare these for every model, and some need the system's nvcc. This relies on a private name."""
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # it takes no seeds, so only the warm-up would use it
    os.environ.setdefault("VLLM_USE_DEEP_GEMM", "1" if "deep_gemm" in config.vllm.moe_backend else "0")
    from vllm.model_executor.warmup import kernel_warmup

    # 17 kernels for the routers of four particular models. A router that needs one compiles it on first use.
    kernel_warmup._warmup_ll_bf16_router_gemm = lambda: None


def _keep_vllm_on_this_stream() -> None:
    """vLLM moves a thread to a new CUDA stream for good, unless its patch of set_stream has seen a call."""
    importlib.import_module("vllm.utils.torch_utils")  # which applies the patch
    torch.cuda.set_stream(torch.cuda.current_stream())


def engine_arguments(config: Config, plan: MemoryPlan, gpu: bool, model_config: Any = None) -> dict[str, Any]:
    layout = Layout.of(config.vllm, ranks=0)
    arguments: dict[str, Any] = {
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": layout.tensor,
        "pipeline_parallel_size": layout.pipeline,
        "data_parallel_size": layout.data,
        "enable_expert_parallel": layout.expert > 1,
        **({"async_scheduling": False} if layout.data > 1 or layout.pipeline > 1 else {}),
        "load_format": "dummy",  # the first sync brings the weights
        "logprobs_mode": "processed_logprobs",  # after the temperature
        "generation_config": "vllm",  # not the checkpoint's sampling defaults
        "trust_remote_code": config.model.trust_remote_code,
        "seed": 0,  # every request brings its own
        "max_model_len": plan.max_length,
        "max_num_seqs": plan.max_sequences,
        "kv_cache_memory_bytes": plan.kv_cache_bytes,
        "gpu_memory_utilization": 0.01,  # now only checked against free memory, much of which the trainer holds
        **({"quantization": config.vllm.quantization} if config.vllm.quantization else {}),
        **({"hf_overrides": {"head_dtype": "float32"}} if config.model.float32_head else {}),
        **({"enable_return_routed_experts": True} if config.model.routing_replay else {}),
    }
    if plan.uneven_stages:  # a stage with fewer layers would get more blocks, and then schedule differently
        block = config.vllm.kwargs.get("block_size", 64 if gpu else 128)
        blocks = plan.kv_cache_bytes // plan.cache_bytes_per_token // block
        arguments |= {"block_size": block, "num_gpu_blocks_override": blocks}
    if gpu:
        # A third as many graphs as vLLM's default, for a faster start, and enough to cover every decode step.
        graphs = {"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32, 48, *range(64, plan.max_sequences + 32, 32)]}
        arguments |= {
            "max_num_batched_tokens": plan.engine_step_tokens,
            "enable_sleep_mode": plan.sleep,
            "moe_backend": config.vllm.moe_backend,
            "compilation_config": graphs | ({} if config.vllm.use_inductor else {"backend": "eager"}),
        }
        if backend := _attention_backend(config, model_config):
            arguments["attention_config"] = {"backend": backend}
        asks_for_flashinfer = "flashinfer" in str(config.vllm.model_dump()).lower()
        if not asks_for_flashinfer:
            arguments["enable_flashinfer_autotune"] = False
    else:  # on a CPU a seeded request crashes in a chunked prefill
        arguments |= {"enforce_eager": True, "enable_chunked_prefill": False}
        arguments |= {"max_num_batched_tokens": max(plan.max_length, 2048)}
        # The CPU's rotary kernel takes no strided heads, which latent attention gives it.
        arguments |= {"compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}
    if layout.engine_ranks * layout.data > 1:
        patience = int(Ranks.TIMEOUT.total_seconds())  # so that the Watch reports a hang before vLLM aborts
        arguments |= {"distributed_timeout_seconds": patience, "cpu_distributed_timeout_seconds": patience}
        # Only NCCL reduces. vLLM's own kernels spin on their peers' memory, where a fault would go unseen.
        arguments["disable_custom_all_reduce"] = True
        arguments["compilation_config"]["pass_config"] = {"fuse_allreduce_rms": False}
    return merge(arguments, config.vllm.kwargs)


@contextmanager
def garbage_collector_paused() -> Iterator[None]:
    """vLLM's scheduler makes so many small objects that collecting them takes a fifth of generation."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextmanager
def lasting_compile_caches() -> Iterator[None]:
    """PyTorch keeps compiled kernels in /tmp, and a starting engine moves them to a folder named for its settings."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir
    from vllm import envs

    root = Path(envs.VLLM_CACHE_ROOT)
    if root.name != socket.gethostname():  # nodes that share a home would read each other's half-written kernels
        root /= socket.gethostname()
    os.environ["VLLM_CACHE_ROOT"] = str(root)
    home, asked = root / "train_grpo", os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    os.environ.setdefault("TRITON_CACHE_DIR", str(home / "triton"))
    yield
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = asked if asked and asked != default_cache_dir() else str(home / "inductor")


def widen_logprob_kernel() -> None:
    """vLLM's walks a vocabulary in 300 small steps, which takes a tenth of a decode step however small the batch."""
    from vllm.v1.worker.gpu.sample.logprob import _topk_log_softmax_kernel as kernel

    wide = {"BLOCK_SIZE": 16384, "num_warps": 16}
    kernel.run = lambda *args, **kwargs: type(kernel).run(kernel, *args, **kwargs | wide)


class GraphSteps:
    """Decode steps that take their inputs from the step before, on the GPU, so that the host need not wait for one.

    This relies on the private interface of vLLM's second model runner.
    """

    def __init__(self, runner: Any) -> None:
        self.runner = runner

    @staticmethod
    def suits(runner: Any) -> bool:
        """Other attention back ends plan each step on the host."""
        if not runner.vllm_config.use_v2_model_runner or runner.use_dcp or runner.pcp_manager or runner.lora_config:
            return False
        backends = {group.backend.get_name() for group in itertools.chain(*runner.attn_groups)}
        return backends == {"FLASH_ATTN"} and getattr(runner.model_state, "rope_state", True) is None

    def graph(self, requests: int) -> Any:
        """None where these steps cannot run. Only the order of one stream makes each wait for the one before."""
        if torch.cuda.current_stream() != self.runner.main_stream:
            return None
        graph = self.runner.cudagraph_manager.dispatch(requests, requests, 1, 0)
        return graph if graph.cg_mode.name == "FULL" else None

    @torch.inference_mode()
    def launch(self, first: Any, count: int) -> list[Any]:
        """Queue `count` steps, of which `first` describes the first. Each one's `result()` is as the runner's."""
        runner, graph = self.runner, self.graph(size := first.total_num_scheduled_tokens)
        runner.update_requests(first)
        batch = runner.prepare_inputs(first, graph)
        drawn: list[tuple[Tensor, ...]] = []
        caches = (*runner.prepare_attn(batch), runner.attn_groups, runner.kv_cache_config)
        for _ in range(count):
            if drawn:
                batch.input_ids[:size] = drawn[-1][0][:, 0]
                for lengths in (batch.positions, batch.seq_lens, batch.seq_lens_cpu_upper_bound):
                    lengths[:size].add_(1)
                runner.block_tables.compute_slot_mappings(
                    batch.idx_mapping, batch.query_start_loc, batch.positions, batch.num_tokens_after_padding
                )
            runner.model_state.prepare_attn(batch, graph.cg_mode, *caches)
            output, *counts = runner.sample(runner.cudagraph_manager.run_fullgraph(graph), batch, None)
            runner.postprocess_sampled(batch.idx_mapping, output.sampled_token_ids, *counts, batch.query_start_loc)
            drawn.append((output.sampled_token_ids, *(output.logprobs_tensors or ())[:3]))
        tokens, *logprobs = (
            torch.stack(part).to("cpu", non_blocking=True).numpy() for part in zip(*drawn, strict=True)
        )
        copied, rows = torch.cuda.current_stream().record_event(), {name: n for n, name in enumerate(batch.req_ids)}

        def result(number: int) -> Any:
            copied.synchronize()
            columns = [column[number] for column in logprobs]
            return SimpleNamespace(req_id_to_index=rows, sampled_token_ids=tokens[number], logprobs=columns)

        return [SimpleNamespace(result=functools.partial(result, number)) for number in range(count)]


class DecodeBursts:
    """Runs several decode steps for each call of vLLM's scheduler, whose work per request would outlast the GPU's.

    The scheduler sees one step that drew several tokens, and drops those past a request's end, as it does for
    speculation. This relies on vLLM's private interface.
    """

    REQUESTS_PER_STEP = 8  # without GraphSteps, a smaller batch gains less than the wasted steps cost

    def __init__(self, core: Any, longest: int) -> None:
        self.scheduler, self.longest, executor = core.scheduler, longest, core.model_executor
        self.execute, self.sample = executor.execute_model, executor.sample_tokens
        executor.execute_model, executor.sample_tokens = self.execute_model, self.sample_tokens
        self.scheduler.num_lookahead_tokens = longest - 1  # room in the KV cache
        self.in_flight: deque[Future[Any]] = deque(maxlen=2)
        (runner,) = executor.collective_rpc(lambda worker: worker.model_runner)
        self.graph_steps = GraphSteps(runner) if GraphSteps.suits(runner) else None

    @staticmethod
    def suits(core: Any) -> bool:
        """Stages and engines that share experts step together, and the others keep state for each step."""
        scheduler, parallel = core.scheduler, core.vllm_config.parallel_config
        stateful = scheduler.enable_return_routed_experts or scheduler.has_mamba_layers or scheduler.num_spec_tokens
        return not (stateful or scheduler.connector or scheduler.use_pp or parallel.data_parallel_size > 1)

    def execute_model(self, scheduled: Any, non_block: bool = False) -> Any:
        if len(self.in_flight) == 2:  # the runner has two sets of input buffers
            self.in_flight[0].result()
        self.scheduled = scheduled
        return self.execute(scheduled, non_block)

    def sample_tokens(self, grammar: Any, non_block: bool = False) -> Any:
        scheduled, scheduler = self.scheduled, self.scheduler
        self.in_flight.append(self.sample(grammar, True))
        steps, requests = [self.in_flight[-1]], [scheduler.requests[name] for name in scheduled.num_scheduled_tokens]
        room = min(1 if r.is_prefill_chunk else scheduler.max_model_len - r.num_computed_tokens for r in requests)
        room = 1 if scheduled.has_structured_output_requests else room  # a grammar must see each token
        on_gpu = self.graph_steps if self.graph_steps and self.graph_steps.graph(len(requests)) else None
        room = room if on_gpu else min(room, len(requests) // self.REQUESTS_PER_STEP)
        if extra := max(min(self.longest, room), 1) - 1:
            following = self.following_steps(requests, extra)
            steps += on_gpu.launch(next(following), extra) if on_gpu else map(self.run_whole_step, following)
            self.in_flight[-1] = steps[-1]  # the input buffers are in use until the last of them ends
            for request in requests:
                scheduled.num_scheduled_tokens[request.request_id] += extra
                request.num_computed_tokens += extra
                request.num_in_flight_tokens += extra
                request.num_output_placeholders += extra * scheduler.scheduler_config.async_scheduling
        return SimpleNamespace(result=lambda: self.join(steps)) if non_block else self.join(steps)

    def run_whole_step(self, scheduled: Any) -> Future[Any]:
        self.execute_model(scheduled, True)
        self.in_flight.append(self.sample(None, True))
        return self.in_flight[-1]

    def following_steps(self, requests: Sequence[Any], count: int) -> Iterator[Any]:
        names = [request.request_id for request in requests]
        computed, prompts = np.array([(r.num_computed_tokens, r.num_prompt_tokens) for r in requests]).T
        for number in range(count):
            step = type(self.scheduled).make_empty()
            step.num_scheduled_tokens, step.total_num_scheduled_tokens = dict.fromkeys(names, 1), len(names)
            step.num_common_prefix_blocks = self.scheduled.num_common_prefix_blocks
            step.scheduled_cached_reqs = replace(
                step.scheduled_cached_reqs, req_ids=names, new_block_ids=[None] * len(names),
                num_computed_tokens=(computed + number).tolist(),
                num_output_tokens=(computed + number + 1 - prompts).tolist(),
            )  # fmt: skip
            yield step

    @staticmethod
    def join(steps: Sequence[Future[Any]]) -> Any:
        first, *_ = outputs = [step.result() for step in steps]
        if len(outputs) == 1:
            return first
        orders = [[output.req_id_to_index[name] for name in first.req_ids] for output in outputs]

        def by_request(tables: Iterable[Any]) -> np.ndarray:
            return np.stack([np.asarray(table)[order] for table, order in zip(tables, orders, strict=True)], 1)

        tokens, logprobs = by_request(output.sampled_token_ids for output in outputs)[..., 0], None
        if first.logprobs:
            columns = (by_request(output.logprobs[part] for output in outputs) for part in range(3))
            starts = list(range(0, tokens.size + 1, len(outputs)))
            logprobs = type(first.logprobs)(*(c.reshape(tokens.size, *c.shape[2:]) for c in columns), starts)
        return replace(first, sampled_token_ids=tokens.tolist(), logprobs=logprobs)


class Engine:
    """This rank's part of a vLLM engine. Each rank runs its own scheduler, so an engine's ranks must act alike."""

    STOP_CHECK_PERIOD = 16  # in engine steps
    CARRY_CHECK_PERIOD = 4

    def __init__(
        self, config: Config, files: ModelFiles, dtype: torch.dtype, plan: MemoryPlan, ranks: Ranks,
        dialogues: Dialogues | None = None,
    ) -> None:  # fmt: skip
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ["VLLM_DISABLE_REQUEST_ID_RANDOMIZATION"] = "1"  # or the ranks would name a request differently
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_ALLREDUCE_USE_SYMM_MEM", "0")  # as for the all-reduce kernels in engine_arguments
        self.layout = layout = Layout.of(config.vllm, ranks.size)
        if layout.data > 1:
            os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
        if not ranks.gpu:
            os.environ["VLLM_MLA_DISABLE"] = "1"  # the CPU back end has latent attention only in expanded form
        from vllm import LLM

        if ranks.gpu:
            _keep_vllm_on_this_stream()
            _skip_unused_kernels(config)
            widen_logprob_kernel()
        else:
            keep_cpu_weights_unpacked()
        self.files, self.sleeps, self.ranks, self.dialogues = files, plan.sleep, ranks, dialogues
        self.number, position = divmod(ranks.rank, layout.engine_ranks)
        self.leads = position == 0  # and so scores the engine's samples and hands them on
        self.group = dist.new_subgroups(layout.engine_ranks, backend="gloo", timeout=ranks.HOST_TIMEOUT)[0]
        self.model_group = ranks.host_group if layout.data > 1 else self.group  # holds one whole model
        self.rollouts, self.capacity = 0, plan.max_sequences
        self.tokens_drawn = 0
        self.keeps_cache, self.cache_salt = config.grpo.keeps_kv_cache, 0
        self.paused: dict[Hashable, tuple[str, int | None]] = {}  # each request's name, and the weights it began with
        torch.cuda.empty_cache()
        with private_cpu_shared_memory(ranks), lasting_compile_caches():
            self.llm = LLM(str(files.folder), dtype=dtype, **engine_arguments(config, plan, ranks.gpu, files.config))
        core = self.llm.llm_engine.engine_core.engine_core
        longest = config.vllm.decode_steps
        self.bursts = DecodeBursts(core, longest) if longest > 1 and DecodeBursts.suits(core) else None
        cache = core.scheduler.kv_cache_config
        kinds = [type(group.kv_cache_spec).__name__ for group in cache.kv_cache_groups]
        self.check_alike("has another size or kind", [("the KV cache", (cache.num_blocks, kinds))])
        self.stops = StopStrings((), files.tokenizer)
        self.routes: dict[str, list[np.ndarray]] = defaultdict(list)  # for each running request, its experts so far
        self.reports_routing = config.model.routing_replay
        if self.reports_routing:
            self.connect_routers()
        self.requantised = Requantised(self.model)
        self.version: int | None = None  # of the weights that it holds
        self.asleep = False
        self.sleep()  # the first sync, like the others, needs the room of the cache

    def connect_routers(self) -> None:
        for layer in self.model.modules():
            if hasattr(layer, "routed_experts") and layer.is_monolithic:
                if self.ranks.gpu:
                    raise ConfigError(
                        "model.routing_replay: these kernels hide the routing. Set vllm.moe_backend=triton."
                    )
                record_cpu_routing(layer.routed_experts, layer.router.capture_fn)

    def sleep(self) -> None:
        """Give up weights and KV cache until the next sync, if the memory plan says so."""
        if self.sleeps and not self.asleep:
            self.llm.sleep(level=2)
            self.version, self.asleep = None, True

    def sync(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Take in the trainer's weights, and prove that every value arrived."""
        sent: dict[str, tuple[int, Tensor]] = {}

        def recorded() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                sent[name] = tensor.numel(), fingerprint(tensor)
                yield name, tensor

        if self.asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(["weights"])
        self.reload(recorded())
        self.check_weights({name: (elements, int(value)) for name, (elements, value) in sent.items()})
        if self.asleep:
            self.ranks.measure_memory()
            torch.cuda.empty_cache()
            self.llm.wake_up(["kv_cache"])
        self.clear_prefix_cache()
        self.version, self.asleep = version, False

    @property
    def model(self) -> Any:
        return self.llm.apply_model(lambda model: model)[0]

    def reload(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """vLLM's `reload_weights`, but a layer at a time: some loaders, such as Granite's, collect all they get."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import reload

        settings, model = self.llm.llm_engine.vllm_config, self.model
        with set_current_vllm_config(settings), torch.no_grad():
            reload.initialize_layerwise_reload(model)
            for _, layer in itertools.groupby(weights, lambda item: re.findall(r"\.\d+\.", item[0])[:1]):
                model.load_weights(layer)
            reload.finalize_layerwise_reload(model, settings.model_config)

    def tensors(self, sent: Container[str]) -> dict[str, Tensor]:
        """What this rank computes with: all parameters, and the buffers that the trainer has too."""
        model = self.model
        tensors = {name: buffer for name, buffer in model.named_buffers() if name in sent}
        for name, parameter in model.named_parameters():
            vocabulary = getattr(model.get_submodule(name.rpartition(".")[0]), "shard_indices", None)
            tensors[name] = parameter.data[: vocabulary.num_org_elements] if vocabulary else parameter.data  # unpadded
        return tensors

    def check_weights(self, sent: Mapping[str, tuple[int, int]]) -> None:
        model, tensors = self.model, self.tensors(sent)
        held, stale = self.requantised.account_for(tensors)
        for name, tensor in tensors.items():
            if name.endswith(".W_UV"):  # latent attention decodes with the two halves of kv_b_proj
                tensor = torch.cat([tensor.flatten(), tensors[name.replace(".W_UV", ".W_UK_T")].flatten()])
                name = re.sub(r"mla_attn\..*", "kv_b_proj.weight", name)
            if not name.endswith(".W_UK_T"):
                held.append((name, estimate_whole(model, name, tensor, sent.get(name, [None])[0])))
        estimates, unlike = zip(*self.ranks.gather((held, stale), self.model_group), strict=True)
        problems = find_stale(sent, average_estimates(itertools.chain(*estimates)))
        if problems := problems + sorted(set(itertools.chain(*unlike))):
            title = f"The weight sync of engine {self.number} is incomplete in {len(problems)} place(s):"
            raise GuardError("\n  ".join([title, *problems[:8]]))

    def clear_prefix_cache(self) -> None:
        if self.paused:  # their blocks must stay, but requests with another salt do not find them
            self.cache_salt += 1
        elif not self.llm.reset_prefix_cache():
            raise GuardError("vLLM kept its prefix cache, which holds keys and values of the old weights.")

    def generate(
        self, groups: Sequence[list[Sample]], sampling: Sampling, seed: int, ahead: Sequence[list[Sample]] | None = None
    ) -> Iterator[list[Sample]]:
        """Extend every sample to its end, and yield each group as soon as it is complete.

        Every rank calls this, with its engine's groups. It returns early if the run is asked to stop.
        The samples `ahead` fill the room that is left, until all engines' `groups` are complete.
        """
        if self.version is None:
            raise GuardError("The engine has no weights: it must be synced before it generates.")
        self.clear_prefix_cache()  # a hit changes the rounding, and a resumed run would not have it
        self.rollouts += 1
        self.stops = StopStrings(sampling.stop_strings, self.files.tokenizer)
        self.routes.clear()
        for sample in itertools.chain(*groups) if ahead is None else []:
            sample.finish_reason = ""  # that of an earlier call
        yield from Rollout(self, groups, sampling, seed, ahead).run()

    def parameters(self, sample: Sample, sampling: Sampling, seed: int) -> Any:
        from vllm import SamplingParams

        room = sampling.max_new_tokens - sample.completion_length
        if self.dialogues and (turn_limit := self.dialogues.config.max_turn_tokens):
            room = min(room, turn_limit - len(sample.turn_ids))
        return SamplingParams(
            temperature=sampling.temperature, top_p=sampling.top_p, top_k=sampling.top_k or 0,
            max_tokens=room, stop_token_ids=list(self.files.stop_ids),
            seed=stable_hash(seed, sample.group, sample.index, sample.token_ids.tolist()),  # never the rank
            logprobs=0, detokenize=False, skip_clone=True,
        )  # fmt: skip

    def rounds(
        self, due: Collection[int] | None = None, awaiting: Collection[Sample] = (),
        owes_evidence: Callable[[], bool] = lambda: False,
    ) -> Iterator[bool]:  # fmt: skip
        """Yield whether to step, until nothing is in flight or `awaiting`, or else until no engine has anything `due`.

        This relies on vLLM's private interface.
        """
        engine, ranks = self.llm.llm_engine, self.ranks
        core = engine.engine_core.engine_core
        for number in itertools.count(1):
            if due is not None:
                if (number - 1) % (self.CARRY_CHECK_PERIOD if self.layout.engines > 1 else 1) == 0:
                    stopping, needed = ranks.maximum([bool(ranks.stop_reason), len(due) or owes_evidence()])
                    # Some tokens are drawn even if nothing is due, so that the guard has them to judge.
                    if stopping or (not needed and number > self.CARRY_CHECK_PERIOD):
                        return
            elif number % self.STOP_CHECK_PERIOD == 0 and any(
                ranks.maximum([bool(ranks.stop_reason)], self.model_group)
            ):
                return
            state = [schedules := core.scheduler.has_requests(), bool(core.batch_queue), bool(awaiting)]
            if self.layout.data > 1:
                state = ranks.maximum(state, engine.dp_group)
                if state[0] and not schedules:  # the other engines need this one's experts
                    engine.engine_core.execute_dummy_batch()
            if any(state):
                yield any(state[:2])
            elif due is None:
                return

    def check_alike(self, difference: str, requests: Sequence[tuple[str, Any]]) -> None:
        """Ranks that differ would mix unrelated activations, or hang. So this comes before the next step."""
        if self.layout.engine_ranks == 1:
            return
        digest = stable_hash(requests)
        if self.ranks.maximum([digest, -digest], self.group) == [digest, -digest]:
            return
        everyone = self.ranks.gather(requests, self.group)
        usual, first = max(everyone, key=everyone.count), self.number * self.layout.engine_ranks
        for rank, theirs in enumerate(everyone, first):
            if request := first_difference(theirs, usual):
                raise GuardError(
                    f"The ranks of engine {self.number} are out of step: for {request}, rank {rank} {difference} than "
                    f"rank {first + everyone.index(usual)}. Check that they run the same software on the same cards."
                )

    def finish(self, sample: Sample, reason: str) -> None:
        sample.engine, sample.finish_reason = self.number, reason
        sample.completion = self.stops.cut(self.files.decode(sample.turn_ids))
        if sample.experts is not None and len(sample.experts) != len(sample.token_ids) - 1:
            raise GuardError(f"The engine did not report the experts of every token: {sample.place}")
        if reason not in ("stop", "length"):
            raise GuardError(f"The engine ended a request with {reason!r}: {sample.place}")
        if not np.isfinite(sample.logprobs).all():
            raise GuardError(f"The engine returned logprobs that are NaN or infinite: {sample.place}")

    def step(self, drawn: Drawn) -> Iterator[tuple[str, list[int], list[float], str]]:
        """Run the engine once, add its tokens to `drawn`, and yield the requests that ended.

        This is `LLMEngine.step` without its output processor, whose work per token slows generation and is
        only needed for text. It relies on vLLM's private interface.
        """
        engine = self.llm.llm_engine
        outputs = engine.engine_core.get_output().outputs
        if outputs:  # an idle turn is no progress
            self.ranks.advance()
        if self.layout.engine_ranks > 1:
            self.check_alike("drew another token", [(output.request_id, output.new_token_ids) for output in outputs])
        for output in outputs:
            name, stopped = output.request_id, False
            token_ids, logprobs = drawn[name]
            known = len(token_ids)
            for token in output.new_token_ids:
                token_ids.append(token)
                if self.stops.strings and (stopped := self.stops.reached(token_ids)):
                    break
            if count := len(token_ids) - known:
                logprobs += output.new_logprobs.logprobs[:count, 0].tolist()  # the sampled token comes first
            if self.reports_routing and output.routed_experts is not None:
                self.routes[name].append(output.routed_experts.copy())  # a view would keep the whole step's alive
            if output.finish_reason is not None:
                engine.output_processor.abort_requests([name], internal=True)  # only forgets it
            elif stopped:
                engine.abort_request([name], internal=True)
            else:
                continue
            yield name, *drawn.pop(name), "stop" if stopped else str(output.finish_reason)


def few_to_probe(samples: Sequence[Sample]) -> Sequence[Sample]:
    return samples[:: math.ceil(len(samples) / PROBE_SAMPLES) or 1]


class Rollout:
    """One call of `Engine.generate`. A sample waits for room, runs as a request, and in a dialogue awaits a reply."""

    RESUMED_TOKENS = 16384  # submitted before a step, so that the GPU reads these while the host submits more

    def __init__(
        self, engine: Engine, groups: Sequence[list[Sample]], sampling: Sampling, seed: int,
        ahead: Sequence[list[Sample]] | None,
    ) -> None:  # fmt: skip
        self.engine, self.sampling, self.seed, self.carries = engine, sampling, seed, ahead is not None
        self.due = dict(enumerate(groups))
        self.homes = {id(sample): number for number, group in self.due.items() for sample in group}
        unfinished = [sample for sample in itertools.chain(*groups, *ahead or []) if not sample.finish_reason]
        self.waiting = deque(sample for sample in unfinished if not sample.awaits_reply)
        self.awaiting = [sample for sample in unfinished if sample.awaits_reply]
        self.requests: dict[str, Sample] = {}
        self.drawn = Drawn()
        self.began_with: dict[str, int | None] = {}  # the oldest weights in each request's KV cache
        self.took_evidence = False  # tokens that the guard can judge

    def run(self) -> Iterator[list[Sample]]:
        engine, vllm = self.engine, self.engine.llm.llm_engine
        yield from self.complete(list(self.due) if self.carries else [])
        with engine.ranks.engines_turn(self.requests), garbage_collector_paused():
            try:
                if engine.keeps_cache:
                    self.unpause()
                self.admit()
                for steps in engine.rounds(self.due if self.carries else None, self.awaiting, self.owes_evidence):
                    for sample in itertools.chain(self.step() if steps else [], self.take_replies(idle=not steps)):
                        yield from self.complete([self.homes.get(id(sample), -1)])
                    if self.waiting:
                        self.admit()
                if engine.keeps_cache and self.carries:
                    self.pause()
            finally:
                vllm.abort_request(list(self.requests), internal=True)
            if self.carries:
                for name in list(self.requests):
                    self.take(name, *self.drawn.pop(name))
                for _ in engine.rounds():  # steps are still in flight, and vLLM drops their tokens
                    vllm.engine_core.get_output()

    def owes_evidence(self) -> bool:
        """Whether the guard has no token to judge yet, though a sample that will give one is on its way."""
        fresh = [self.drawn[name][1] for name in self.requests if self.began_with[name] == self.engine.version]
        return bool(fresh or self.waiting) and not (self.took_evidence or any(fresh))

    def progress(self, sample: Sample) -> Hashable:
        """What a paused request goes on from. Each step works on its own copy of a sample."""
        return sample.group, sample.index, sample.token_ids.tobytes(), self.sampling, self.seed

    def pause(self) -> None:
        """Leave the running requests in vLLM. Those that queue there, or were pre-empted, have no cache to keep."""
        engine = self.engine
        engine.llm.sleep(level=0, mode="keep")  # only stops the scheduler
        for _ in engine.rounds():  # the steps in flight, whose tokens are of these weights
            list(self.step())
        for request in engine.llm.llm_engine.engine_core.engine_core.scheduler.running:
            if self.drawn[name := request.request_id][1]:
                engine.paused[self.progress(self.take(name, *self.drawn.pop(name)))] = name, self.began_with[name]

    def unpause(self) -> None:
        """A few paused samples are read again all the same, so that the guard has long ones to judge."""
        engine = self.engine
        paused, engine.paused = engine.paused, {}
        wanted = [sample for sample in self.waiting if self.progress(sample) in paused]
        can_wait = [sample for sample in wanted if id(sample) not in self.homes]  # they go to the end of vLLM's queue
        read_again = set(map(id, few_to_probe(can_wait or wanted)))
        unfinished, self.waiting = self.waiting, deque()
        for sample in unfinished:
            if id(sample) in read_again or not (found := paused.pop(self.progress(sample), None)):
                self.waiting.append(sample)
                continue
            name, self.began_with[name] = found
            self.requests[name], self.drawn[name] = sample, (sample.turn_ids, [])
            if sample.experts is not None:
                engine.routes[name].append(sample.experts)
        engine.llm.llm_engine.abort_request([name for name, _ in paused.values()], internal=True)
        engine.llm.wake_up(["scheduling"])

    def complete(self, numbers: Iterable[int]) -> list[list[Sample]]:
        return [self.due.pop(n) for n in numbers if n in self.due and all(s.finish_reason for s in self.due[n])]

    def admit(self) -> None:
        engine, submitted = self.engine, list[tuple[str, Any]]()
        room, tokens = (engine.capacity - len(self.requests), self.RESUMED_TOKENS) if self.carries else (math.inf,) * 2
        if room <= engine.capacity // 16:  # many at a time, because a step with a prompt in it has no CUDA graph
            return
        while self.waiting and len(submitted) < room and tokens > 0:
            tokens -= (sample := self.waiting.popleft()).completion_length
            turn = f", turn {sample.dialogue.turns + 1}" if sample.dialogue else ""
            name = f"request {engine.rollouts}.{sample.group}.{sample.index} (row {sample.prompt.row}{turn})"
            self.requests[name], self.drawn[name] = sample, (sample.turn_ids, [])  # a stop string may have begun
            parameters, self.began_with[name] = engine.parameters(sample, self.sampling, self.seed), engine.version
            prompt = {"prompt_token_ids": sample.token_ids.tolist(), "cache_salt": str(engine.cache_salt)}
            engine.llm.llm_engine.add_request(name, {"type": "token", **prompt}, parameters)
            submitted.append((name, (parameters.seed, self.sampling)))  # the seed stands for the tokens too
        engine.check_alike("was given other input", submitted)

    def take(self, name: str, token_ids: list[int], logprobs: list[float]) -> Sample:
        engine, sample = self.engine, self.requests.pop(name)
        sample.extend(token_ids[len(token_ids) - len(logprobs) :], logprobs, engine.version or 0)
        if logprobs:
            engine.tokens_drawn += len(logprobs)
            if self.began_with[name] == engine.version:
                self.took_evidence = True
            else:
                sample.stale_cache_end = len(sample.token_ids)
            sample.engine = engine.number
            sample.experts = np.sort(np.concatenate(engine.routes.pop(name))) if engine.reports_routing else None
        return sample

    def step(self) -> Iterator[Sample]:
        """Run the engine once, and yield the samples that are finished."""
        engine = self.engine
        for name, token_ids, logprobs, finish_reason in engine.step(self.drawn):
            engine.finish(sample := self.take(name, token_ids, logprobs), finish_reason)
            if not engine.dialogues:
                yield sample
                continue
            if engine.leads:
                engine.dialogues.ask(sample, self.sampling.max_new_tokens)
            sample.finish_reason, sample.awaits_reply = "", True
            self.awaiting.append(sample)

    def take_replies(self, idle: bool) -> Iterator[Sample]:
        """Those that the engine's first rank has by now, on all its ranks. Yields the samples that they finish."""
        if not self.awaiting:
            return
        engine = self.engine
        futures = [sample.episode.reply for sample in self.awaiting] if engine.leads else []
        if idle and futures:  # only briefly, since other engines may be in lock-step with this one
            wait(futures, 0.002, FIRST_COMPLETED)
        ready = {number: future.result() for number, future in enumerate(futures) if future.done()}
        for number, reply in reversed(engine.ranks.gather(ready, engine.group)[0].items()):
            engine.ranks.advance()
            reply.apply(sample := self.awaiting.pop(number), engine.version or 0)
            if sample.finish_reason:
                sample.completion = reply.dialogue.messages[-1]["content"]
                yield sample
            else:
                self.waiting.appendleft(sample)


# ============================================================ Checkpoints

CHECKPOINT_FORMAT = 1
FINISH_REASONS = ("", "stop", "length")  # as stored; the first is that of an unfinished sample
EXPORT_SHARD_BYTES = 4 * GIB  # the most that a rank holds in host memory while it writes, or one tensor


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@functools.cache
def _versions() -> dict[str, str]:
    """Of what writes a run. The script's hash tells two commits of one version apart."""
    versions = {"train_grpo": __version__, "script": checksum(Path(__file__))}
    for library in ("torch", "vllm", "vllm-cpu", "deepspeed", "transformers"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return versions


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


def save_model_files(files: ModelFiles, dtype: torch.dtype, folder: Path) -> None:
    """All of a Hugging Face folder but the weights."""
    files.config.dtype = dtype
    files.config.save_pretrained(folder)
    files.tokenizer.save_pretrained(folder)
    for extra in [*files.folder.glob("generation_config.json"), *files.folder.glob("*.py")]:
        shutil.copyfile(extra, folder / extra.name)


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


def export_model(weights: Iterable[tuple[str, Tensor]], files: ModelFiles, dtype: torch.dtype, folder: Path) -> None:
    """Write a model in Hugging Face format."""
    with appearing_whole(folder) as partial:
        homes = write_tensors(weights, partial, "model")
        if len(shards := set(homes.values())) == 1:
            shards.pop().rename(partial / "model.safetensors")
        else:
            size, names = sum(shard.stat().st_size for shard in shards), {key: file.name for key, file in homes.items()}
            index = {"metadata": {"total_size": size}, "weight_map": names}
            (partial / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        save_model_files(files, dtype, partial)


def write_adapter(weights: Iterable[tuple[str, Tensor]], settings: Any, tokenizer: Any, folder: Path) -> None:
    """As peft saves one, in a single file."""
    (file,) = set(write_tensors(weights, folder, "adapter", shard_bytes=1 << 60).values())
    file.rename(folder / "adapter_model.safetensors")
    settings.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def identify_model(files: ModelFiles) -> str:
    """A hash of the vocabulary and of the first row of each stored tensor. It survives moving and resharding."""
    digest = xxhash.xxh3_128(json.dumps(files.tokenizer.get_vocab(), sort_keys=True).encode())
    for key, file in sorted(open_checkpoint(files).items()):
        digest.update(key.encode() + file.get_tensor(key, slice(0, 1)).float().numpy().tobytes())
    return digest.hexdigest()


def saved_checkpoints(run_folder: Path) -> dict[int, Path]:
    """The complete ones, by step, in order."""
    found = [re.fullmatch(r"step_(\d+)", path.name) for path in (run_folder / "checkpoints").glob("step_*")]
    return dict(sorted((int(name[1]), run_folder / "checkpoints" / name[0]) for name in found if name))


def origin_of(resume_from: str | Path, run_folder: Path) -> str:
    """How a checkpoint records `resume_from`. Within the run it is relative, so that the run may move."""
    path, home = Path(resume_from).resolve(), run_folder.resolve()
    return str(path.relative_to(home) if path.is_relative_to(home) else path)


def carried_tensors(sample: Sample) -> Iterator[tuple[str, Tensor]]:
    fields = {name: getattr(sample, name) for name in ("token_ids", "chosen", "logprobs", "versions", "experts")}
    fields |= {"stale_cache_end": sample.stale_cache_end or None}
    for name, values in (fields | {"finish_reason": [FINISH_REASONS.index(sample.finish_reason)]}).items():
        if values is not None:
            yield f"{sample.group}/{sample.index}/{name}", torch.as_tensor(values)


class Checkpoint:
    """A saved step. Each rank wrote its span of every flattened tensor, so any number of ranks can read it.

    checkpoint.json   format, versions, step, updates, draws, ranks, model, dtype, shapes, resumed_from, lora_scales,
                      grad_norms
    checksums.json    of every other file
    config.yaml       the config at the time
    model/            the model's config and tokenizer
    adapter/          with LoRA: peft's config
    rank_R-N.safetensors
    carried-N.safetensors   with carry-over: the samples begun for later steps
    """

    def __init__(self, path: Path) -> None:
        """`path` is a checkpoint, or a run, which stands for its latest one."""
        self.folder = [path, *saved_checkpoints(path).values()][-1].resolve()
        in_a_run = self.folder.parent.name == "checkpoints" and self.folder.is_dir()
        if not in_a_run and not (self.folder / "checkpoint.json").exists():
            steps = ", ".join(saved.name for saved in saved_checkpoints(path.parent.parent).values())
            raise ConfigError(
                f"{path} is neither a checkpoint nor a run that has one." + f" There are {steps}." * bool(steps)
            )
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
        self.stored: dict[int, dict[str, StoredFile]] = {}

    def belongs_to(self, run_folder: Path) -> bool:
        return self.folder.parent == (run_folder / "checkpoints").resolve()

    def damaged(self, how: str) -> ConfigError:
        others = [path for path in saved_checkpoints(self.folder.parents[1]).values() if path.resolve() != self.folder]
        # The checkpoint that it came from is named in the config already, and so would lead back here.
        is_new = others and origin_of(others[-1], self.folder.parents[1]) != self.facts.get("resumed_from")
        advice = f", or set checkpoint.resume_from={others[-1]}" if is_new else ""
        return ConfigError(
            f"The checkpoint {self.folder} is damaged: {how}. Nothing was changed. Restore it, or move it away{advice}."
        )

    def check_files(self, names: Iterable[str]) -> None:
        for name in names:
            if not (self.folder / name).is_file():
                raise self.damaged(f"{name} is missing")
            if checksum(self.folder / name) != self.checksums.get(name):
                raise self.damaged(f"{name} is not as it was written")

    def check_lora(self, scales: dict[str, float], shapes: dict[str, list[int]]) -> None:
        saved = self.facts.get("lora_scales", {})
        if saved != scales or (scales and shapes != self.facts["shapes"]):
            now = "this config has other layers, ranks or scales" if scales else "this config has no LoRA"
            raise ConfigError(
                f"model.lora: {self.folder} was trained with {json.dumps(self.settings['model'].get('lora'))}, and "
                f"{now}. Nothing was changed. Use those settings and that model, as in the run's config.yaml, or "
                f"begin anew in another output_dir from what {_tool_command('export')} makes of it."
            )

    def check_model(self, name: str, identity: str, shapes: dict[str, list[int]]) -> None:
        saved = self.facts["shapes"]
        changed = [key for key in saved | shapes if saved.get(key) != shapes.get(key)]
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
        elements, ranks = math.prod(self.facts["shapes"][key.partition("/")[2]]), self.facts["ranks"]
        size, parts = len(shard_span(elements, 0, ranks)), []
        for rank in range(span.start // size, math.ceil(span.stop / size)) if span else []:
            if rank not in self.stored:
                names = [name for name in self.checksums if name.startswith(f"rank_{rank}-")]
                self.stored[rank] = StoredFile.index(self.folder / name for name in names)
            rows = slice(max(span.start - rank * size, 0), min(span.stop - rank * size, size))
            parts.append(self.stored[rank][key].get_tensor(key, rows))
        return parts[0] if len(parts) == 1 else torch.cat(parts or [torch.zeros(0)])

    def carried(self) -> dict[tuple[int, int], dict[str, Any]]:
        """The fields of each carried sample, by its draw and its index."""
        from safetensors.numpy import load_file

        samples: dict[tuple[int, int], dict[str, Any]] = defaultdict(dict)
        for file in (name for name in self.checksums if name.startswith("carried-")):
            for key, values in load_file(self.folder / file).items():
                draw, index, name = key.split("/")
                value = values if values.ndim else values.item()
                samples[int(draw), int(index)][name] = FINISH_REASONS[values[0]] if name == "finish_reason" else value
        return samples

    @staticmethod
    def write(
        folder: Path, policy: Policy, config: Config, facts: dict[str, Any], carried: Iterable[Sample] = ()
    ) -> str | None:
        """Collective. The folder appears by one rename, once all is on the disk. Returns what went wrong."""
        ranks, partial = policy.ranks, folder.with_name(f"{folder.name}.partial")
        checksums: dict[str, str] = {}

        def begin() -> None:
            for debris in folder.parent.glob("step_*.partial"):
                shutil.rmtree(debris)
            (partial / "model").mkdir(parents=True)
            save_model_files(policy.files, getattr(torch, facts["dtype"]), partial / "model")
            if adapter := policy.files.adapter:
                adapter.settings.save_pretrained(partial / "adapter")
            (partial / "config.yaml").write_text(dump_config(config), encoding="utf-8")
            header = {"format": CHECKPOINT_FORMAT, "versions": _versions()}
            (partial / "checkpoint.json").write_text(json.dumps(header | facts))
            write_tensors(itertools.chain.from_iterable(map(carried_tensors, carried)), partial, "carried")
            seal(partial.rglob("*"))

        def seal(paths: Iterable[Path]) -> None:
            for path in paths:
                ranks.advance()
                flush(path)
                checksums.update({str(path.relative_to(partial)): checksum(path)} if path.is_file() else {})

        def shards() -> Iterator[tuple[str, Tensor]]:
            for key, _, part in policy.shards():
                ranks.advance()
                yield key, part

        def fill() -> None:
            seal(set(write_tensors(shards(), partial, f"rank_{ranks.rank}").values()))

        def commit() -> None:
            for name in checksums.keys() - {str(path.relative_to(partial)) for path in partial.rglob("*")}:
                raise ResourceError(f"the first rank cannot see {name}; output_dir must be on shared storage")
            (partial / "checksums.json").write_text(json.dumps(checksums, indent=0))
            seal([partial / "checksums.json", partial])
            partial.rename(folder)
            flush(folder.parent)

        for stage in (begin, fill, commit):
            failure = None
            try:
                if ranks.first or stage is fill:
                    stage()
            except Exception as error:  # the tokenizer's and safetensors' I/O errors are no OSError
                failure = f"rank {ranks.rank}: {error}"
            for problem, written in ranks.gather((failure, checksums if stage is fill else {})):
                checksums.update(written)
                if problem:
                    if ranks.first:
                        shutil.rmtree(partial, ignore_errors=True)
                    return problem
        return None


def best_steps(steps: Iterable[int], config: CheckpointConfig, history: Mapping[int, Metrics]) -> list[int]:
    """The top k of those that have the metric. Of equals, the earlier one stays."""
    scores = {step: score for step in steps if (score := history.get(step, {}).get(config.metric_name)) is not None}
    sign = -1 if config.higher_is_better else 1
    return sorted(scores, key=lambda step: (sign * scores[step], step))[: config.keep_top_k]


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


# ============================================================ Run


def mean_metrics(values: Mapping[str, Iterable[float | None]]) -> Metrics:
    """The mean of each series without its Nones. A series with nothing else is left out."""
    present = {name: [value for value in series if value is not None] for name, series in values.items()}
    return {name: fmean(series) for name, series in present.items() if series}


def sample_metrics(samples: Sequence[Sample]) -> Metrics:
    series: dict[str, list[float | None]] = defaultdict(list)
    for sample in samples:
        series["reward"].append(sample.reward)
        series["completion_length"].append(sample.length)
        series["truncation_rate"].append(sample.finish_reason == "length")
        series["unscored_rate"].append(sample.reward is None)
        for title, score in sample.rewards.items():
            series[f"rewards/{title}"].append(score)
            series[f"reward_failure_rate/{title}"].append(title in sample.failures)
        for name, value in sample.logged_metrics:
            series[f"logged/{name}"].append(value)
        if dialogue := sample.dialogue:
            series["turns"].append(dialogue.turns)
            series["observation_length"].append(sample.completion_length - sample.length)
            series["turn_limit_rate"].append(sample.finish_reason == "turns")
            series["environment_error_rate"].append(sample.finish_reason == "error")
            for event in DIALOGUE_EVENTS:
                series[event].append(dialogue.events.count(event))
    return mean_metrics(series)


def rollout_metrics(samples: Sequence[Sample]) -> Metrics:
    lengths, groups = [sample.length for sample in samples], by_group(samples)
    return sample_metrics(samples) | {
        "reward_std": pstdev([sample.reward for sample in samples if sample.reward is not None] or [0.0]),
        "tied_group_rate": fmean(not any(sample.advantage for sample in group) for group in groups),
        "min_completion_length": min(lengths),
        "max_completion_length": max(lengths),
        "completion_tokens": sum(lengths),
        "prompt_tokens": sum(len(sample.prompt.token_ids) for sample in samples),
        "approx_entropy": -sum(float(sample.logprobs.sum()) for sample in samples) / sum(lengths),
    }


def staleness_metrics(samples: Sequence[Sample], version: int) -> Metrics:
    ages = version - np.concatenate([sample.versions[sample.chosen] for sample in samples])
    return {
        "staleness": float(ages.mean()),
        "max_staleness": int(ages.max()),
        "stale_fraction": float((ages > 0).mean()),
    }


def _pass_sizes(samples: int) -> list[int]:
    return sorted({samples, *(1 << power for power in range(samples.bit_length()))})


def _pass_at(k: int, passed: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed."""
    k = min(k, samples)
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def validation_metrics(samples: Sequence[Sample], rewards: Iterable[RewardConfig]) -> Metrics:
    groups, series = by_group(samples), {}
    k = len(groups[0])
    for reward in rewards:
        scores = [[score for s in group if (score := s.rewards[reward.title]) is not None] for group in groups]
        series[f"{reward.title}/avg@{k}"] = [fmean(group) for group in scores if group]
        passes = [(sum(score >= reward.pass_threshold for score in group), len(group)) for group in scores if group]
        for size in _pass_sizes(k):
            series[f"{reward.title}/pass@{size}"] = [_pass_at(size, passed, scored) for passed, scored in passes]
    return sample_metrics(samples) | mean_metrics(series)


def dialogue_record(sample: Sample, dialogue: Dialogue) -> dict[str, Any]:
    return {
        "dialogue": dialogue.messages,
        "completion_mask": sample.chosen[len(sample.prompt.token_ids) :].astype(int).tolist(),
        "events": Counter(dialogue.events),
        **({"environment_error": dialogue.error} if dialogue.error else {}),
    }


def transcript(sample: Sample) -> str:
    if not sample.dialogue:
        return sample.prompt.text + sample.completion
    lines = [sample.prompt.text]
    for message in sample.dialogue.messages:
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", []))
        lines.append(" ".join([f"[{message['role']}]", message["content"], *calls]))
    return "\n".join(lines).encode(errors="replace").decode()


def sample_record(sample: Sample) -> dict[str, Any]:
    return {
        "row": sample.prompt.row,
        "group": sample.group,
        "prompt": sample.prompt.content,
        "answer": sample.prompt.columns.get("answer"),
        "completion": sample.completion,
        "completion_ids": sample.completion_ids,
        "rewards": sample.rewards,
        "reward": sample.reward,
        "advantage": sample.advantage,
        "finish_reason": sample.finish_reason,
        **(dialogue_record(sample, sample.dialogue) if sample.dialogue else {}),
        **({"dropped": True} if sample.dropped else {}),
        **({"failures": sample.failures} if sample.failures else {}),
        **({"extra": sample.logged_columns} if sample.logged_columns else {}),
    }


def _column_or(missing: T, prompt: Prompt, key: str) -> Any | T:
    try:
        return lookup(prompt.columns, key)
    except (KeyError, InvalidRow):
        return missing


def _check_sample_columns(keys: Iterable[str], prompts: Sequence[Prompt]) -> None:
    for key in keys:
        if all(_column_or(KeyError, prompt, key) is KeyError for prompt in prompts):
            raise ConfigError(
                f"logger.sample_columns: no row has {key!r}. The first has {excerpt(list(prompts[0].columns))}."
            )


def _optional_fields(sample: Sample, logger: LoggerConfig, source: SourceConfig | None) -> dict[str, Any]:
    prompt, fields = sample.prompt, dict[str, Any]()
    if source and prompt.source != source.path:  # one of several, in each of which rows count from 1
        fields["file"] = prompt.source
    if "prompt_text" in logger.sample_fields:
        fields["prompt_text"] = prompt.text
    if "logprobs" in logger.sample_fields:
        drawn = (values[len(prompt.token_ids) :].tolist() for values in (sample.logprobs, sample.chosen))
        fields["logprobs"] = [logprob if is_chosen else None for logprob, is_chosen in zip(*drawn, strict=True)]
    if logger.sample_columns:
        fields["columns"] = {key: _column_or(None, prompt, key) for key in logger.sample_columns}
    return fields


def logprob_settings(config: Config) -> dict[str, Any]:
    """Those that can move the logprobs of either side."""
    return config.model_dump(mode="json", include={"model", "generation", "packing", "vllm"})


def mismatch_record(sample: Sample, trainer_logprobs: np.ndarray, tokenizer: Any) -> dict[str, Any]:
    """A sample with both sides' logprobs, token by token. launch/diagnose.py reads it back."""
    tokens = [
        {"position": int(at), "id": (token := int(sample.token_ids[at])), "text": tokenizer.decode([token]),
         "engine": float(sample.logprobs[at]), "trainer": float(logprob) if np.isfinite(logprob) else None}
        for at, logprob in zip(sample.chosen.nonzero()[0], trainer_logprobs, strict=True)
    ]  # fmt: skip
    return {
        "row": sample.prompt.row, "engine_number": sample.engine, "updates": int(sample.versions[-1]),
        "prompt": sample.prompt.text, "completion": sample.completion, "tokens": tokens,
        "token_ids": sample.token_ids.tolist(), "prompt_tokens": len(sample.prompt.token_ids),
    }  # fmt: skip


def write_jsonl(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:  # a lone surrogate as its JSON escape
        for record in records:
            print(json.dumps(record, ensure_ascii=False, default=str), file=file)


def start_wandb(config: Config, folder: Path) -> Any:
    """A folder keeps its W&B run through resumes. Charts go by `step`, since W&B's own cannot go back."""
    try:
        import wandb
    except ImportError as error:
        raise ConfigError("logger.wandb_enabled: needs the wandb package. Run: pip install wandb") from error
    _restore_text(config.logger.wandb, wandb.init)
    if not (identity := folder / "wandb_id").exists():
        replace_text(identity, os.urandom(8).hex())
    name = f"{folder.parent.name}/eval" if folder.name == "eval" else folder.name
    defaults: dict[str, Any] = {
        "project": "train_grpo",
        "name": name,
        "id": identity.read_text().strip(),
        "resume": "allow",
    }
    defaults |= {"dir": str(folder), "config": config.model_dump(mode="json"), "settings": {"console": "off"}}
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


def read_metrics(path: Path) -> dict[int, Metrics]:
    """By step. A line that a crash cut short is left out."""
    history = {}
    for line in path.read_bytes().split(b"\n") if path.exists() else []:
        with suppress(ValueError):
            metrics = json.loads(line)
            history[metrics["step"]] = metrics
    return history


def replace_text(path: Path, text: str) -> None:
    """A crash or a full disk leaves the old text."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    flush(partial)
    partial.replace(path)


def find_start(config: Config, folder: Path, evaluating: bool = False) -> Checkpoint | None:
    """The checkpoint that a job in `folder` begins from."""
    saved, asked = saved_checkpoints(folder), config.checkpoint.resume_from
    adapter = config.model.lora and config.model.lora.adapter
    if adapter and not evaluating and Path(adapter).resolve() == (folder / "final").resolve():
        raise ConfigError(
            f"model.lora.adapter: {adapter} is this run's own result, which it would replace. To go on with the run, "
            "leave that setting out. To begin from the adapter, choose another output_dir."
        )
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
        Checkpoint(folder)  # if that is damaged, its origin is unknown
        raise ConfigError(
            f"output_dir: {folder} holds a run that did not begin from {asked}. Choose another folder, or continue "
            "that run with checkpoint.resume_from=null."
        )
    if start.step >= config.grpo.max_num_steps:
        raise ConfigError(f"grpo.max_num_steps: counts all stages, so it must be above the {start.step} of {asked}.")
    return start


class Run:
    """The output folder and the console. Only the first rank writes to them."""

    STEP_LINE = (
        ("reward", "train/reward", ".3f"), ("length", "train/completion_length", ".0f"),
        ("turns", "train/turns", ".1f"), ("truncated", "train/truncation_rate", ".0%"),
        ("tied", "train/tied_group_rate", ".0%"),
        ("entropy", "train/approx_entropy", ".2f"), ("kl", "train/kl", ".4f"), ("grad", "train/grad_norm", ".2f"),
        ("prob_error", "train/token_mult_prob_error", ".4f"), ("tok/s", "performance/tokens_per_second", ",.0f"),
        ("secs", "time/step", ".1f"),
    )  # fmt: skip
    _latest_log: Path | None = None  # for the job's last message, which any thread may write

    def __init__(self, config: Config, evaluating: bool = False) -> None:
        """An evaluation gets a folder of its own inside the run's, and so may go on beside the training."""
        self.config, self.evaluating, self.started_at = config, evaluating, time.monotonic()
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
        self.purge_from: int | None = None
        self._log = Run._latest_log = self.folder / "logs" / "console.log"
        self.console = sys.stdout if config.logger.verbose else divert_output(self.folder / "logs" / f"rank_{rank}.log")
        self.wandb = start_wandb(config, self.folder) if self.first and config.logger.wandb_enabled else None
        self.bar = tqdm(
            total=config.grpo.max_num_steps, file=self.console, unit="step", leave=False, dynamic_ncols=True,
            disable=None if self.first else True,  # None: only on a terminal
        )  # fmt: skip

    @functools.cached_property
    def tensorboard(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(str(self.folder / "tensorboard"), purge_step=self.purge_from)

    @property
    def is_finished(self) -> bool:
        rolls_back = self.start and self.start.step < max(saved_checkpoints(self.folder), default=0)
        done = max(self.history, default=0) >= self.config.grpo.max_num_steps
        if rolls_back or not (self.start and done and (self.folder / "final").exists()):
            return False
        return self.start.settings["model"]["name"] == self.config.model.name  # another is checked as for a resume

    def rewind(self) -> None:
        """Move aside all that lies beyond the start, so that no step appears twice and nothing is lost."""
        if not self.first or self.evaluating:
            return
        is_own = self.start and self.start.belongs_to(self.folder)
        step = self.start.step if self.start and is_own else -1
        later = [self.folder / "final"] * (self.folder / "final").exists()
        later += [path for number, path in reversed(saved_checkpoints(self.folder).items()) if number > step]
        samples = (self.folder / "samples").glob("*step_*.jsonl")
        later += [path for path in samples if (n := re.search(r"step_(\d+)\.jsonl$", path.name)) and int(n[1]) > step]
        if later or max(self.history, default=-1) > step:
            names = (self.folder / "superseded" / str(number) for number in itertools.count(1))
            aside = next(path for path in names if not path.exists())
            aside.mkdir(parents=True)
            for record in [*self.folder.glob("metrics.jsonl"), *self.folder.glob("config.yaml")]:
                shutil.copy(record, aside)
            for path in later:
                (home := aside / path.relative_to(self.folder)).parent.mkdir(exist_ok=True)
                path.rename(home)
            self.say(f"Moved what came after {f'step {step}' if is_own else 'the start'} to {aside}")
        self.history = {number: metrics for number, metrics in self.history.items() if number <= step}
        if (self.folder / "metrics.jsonl").exists():
            self.rewrite_metrics()
            self.purge_from = step + 1

    def rewrite_metrics(self) -> None:
        replace_text(self.folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in self.history.values()))

    def wants_checkpoint(self, step: int) -> bool:
        saving, last = self.config.checkpoint, self.config.grpo.max_num_steps
        periodic = any(period and step % period == 0 for period in (saving.save_period, saving.keep_every))
        among_best = step in best_steps([*saved_checkpoints(self.folder), step], saving, self.history)
        return periodic or among_best or bool(saving.save_period and step == last)

    def check_metric_name(self, metrics: Metrics) -> None:
        """Before a typing error costs the best checkpoint."""
        name = self.config.checkpoint.metric_name
        complete = metrics.get("time/validation" if name.startswith("val") else "train/updates")
        if self.config.checkpoint.keep_top_k and complete and not any(name in line for line in self.history.values()):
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
        saved, saving = saved_checkpoints(self.folder), self.config.checkpoint
        for step in saved.keys() - steps_to_keep(saved, saving, self.history) if self.first else []:
            if saved[step].resolve() != Path(saving.resume_from or ".").resolve():
                shutil.rmtree(saved[step].rename(f"{saved[step]}.partial"), ignore_errors=True)  # never half of one

    def say(self, text: str) -> None:
        if self.first:
            write_line(text, self.console)
            _append_line(text, self._log)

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

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        if not self.first:
            return
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        earlier = self.history.get(step)  # without the validation that a stop cut short, or of an earlier --eval
        self.history[step] = {"step": step} | (earlier or {}) | finite  # type: ignore[assignment]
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
        title = f"step {step:>{len(str(self.config.grpo.max_num_steps))}}/{self.config.grpo.max_num_steps}"
        if "time/step" in metrics:
            self.bar.update()
            figures = (f"{word} {metrics[key]:{form}}" for word, key, form in self.STEP_LINE if key in metrics)
            self.say("  ".join([title, *figures]))
        for name, source in self.config.data.validation.items():
            main = self.config.rewards[0].title
            keys = ["reward", f"{main}/avg@{source.samples}"]
            keys += [f"{main}/pass@{k}" for k in _pass_sizes(source.samples) if source.samples > 1]
            if scores := [f"{key} {metrics[full]:.4f}" for key in keys if (full := f"val/{name}/{key}") in metrics]:
                self.say("  ".join([title, f"validation {name}", *scores]))
        self.check_metric_name(metrics)

    def log_samples(self, step: int, samples: Sequence[Sample], validation_set: str | None = None) -> None:
        if not self.first or not samples:
            return
        prefix = f"val_{validation_set}_" if validation_set else ""
        source = self.config.data.validation.get(validation_set or "", self.config.data.train)
        records = (sample_record(sample) | _optional_fields(sample, self.config.logger, source) for sample in samples)
        write_jsonl(self.folder / "samples" / f"{prefix}step_{step}.jsonl", records)
        shown = "\n\n".join(f"[row {s.prompt.row}, reward {s.reward}]\n{transcript(s)}" for s in samples[:4])
        as_code_block = textwrap.indent(shown, "    ")  # TensorBoard reads Markdown
        self.tensorboard.add_text(f"{prefix}samples", as_code_block, step)

    def close(self, exit_code: int = 0) -> None:
        """W&B gets a bounded time, so that a network fault cannot hold up the job's end."""
        if self.wandb:
            with suppress(Exception):
                call_in_thread(functools.partial(self.wandb.finish, exit_code), 20, uses_gpu=False)

    def export(self, weights: Iterable[tuple[str, Tensor]], files: ModelFiles, dtype: torch.dtype) -> None:
        if self.first:
            export_model(weights, files, dtype, self.folder / "final")
        for _ in weights:  # the gathers are collective
            pass
        self.say(f"Saved the model to {self.folder / 'final'}")

    def export_adapter(self, policy: Policy, settings: Any, merged_in: torch.dtype | None) -> None:
        adapter, merged = policy.adapter_weights(), policy.weights() if merged_in else iter(())
        if self.first:
            with appearing_whole(self.folder / "final") as partial:
                write_adapter(adapter, settings, policy.files.tokenizer, partial)
                if merged_in:
                    export_model(merged, policy.files, merged_in, partial / "merged")
        for _ in itertools.chain(adapter, merged):  # the gathers are collective
            pass
        self.say(f"Saved the adapter to {self.folder / 'final'}" + ", and the model to merged/ in it" * bool(merged_in))


# ============================================================ Watch

ENDING = threading.Lock()  # held by the thread that ends the process
_ERROR_SAVE_LIMIT = 1800.0  # seconds for the save after an error
OUT_OF_MEMORY_ADVICE = {
    "generate": "Lower vllm.kv_cache_gib or vllm.kwargs.max_num_seqs",
    "train": "Lower packing.tokens or generation.max_new_tokens, or set model.activation_checkpointing=true, "
    "vllm.sleep=true or optimizer.offload=true",
    "other": "Lower vllm.kv_cache_gib, raise vllm.tensor_parallel_size, or set optimizer.offload=true or "
    "model.offload=true",
}


def job_store() -> Any:
    """A connection of its own to the job's key-value store, which no waiting thread can block."""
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
    """The job's first outcome. The store may live in this process, so the others get a moment to read it."""
    store = job_store()
    first = json.loads(store.compare_set("outcome", "", json.dumps(own)))
    store.add("informed", 1)
    deadline = time.monotonic() + 4
    with suppress(dist.DistError):
        while store.add("informed", 0) < dist.get_world_size() and time.monotonic() < deadline:
            time.sleep(0.1)
    return first


def report_outcome(outcome: Mapping[str, Any]) -> None:
    """For launch/supervise.py, because torchrun turns every exit code into 1."""
    if path := os.environ.get("TRAIN_GRPO_OUTCOME_FILE"):
        (draft := Path(f"{path}.{os.getpid()}")).write_text(json.dumps(outcome))
        draft.replace(path)


def end_with(
    error: BaseException, console: TextIO, phase: str = "start-up", save: Callable[[], None] | None = None
) -> NoReturn:
    """Save, report the job's first error once on each node, and leave. Every other rank's Watch does the same."""
    several = dist.is_initialized() and dist.get_world_size() > 1
    code, message = explain_failure(error, phase)
    if several and code == 1 and not isinstance(error, RunError):
        time.sleep(2)  # if this is a connection that a dead rank broke, the Watch has the better report
    if not ENDING.acquire(blocking=not isinstance(error, KeyboardInterrupt)):
        os._exit(code)  # a second Ctrl-C does not wait for another thread's save
    rank, local_rank = (int(os.environ.get(name, "0")) for name in ("RANK", "LOCAL_RANK"))
    stopped = isinstance(error, Stopped)
    message = f"[rank {rank}] {message}" if several and not stopped else message
    own: dict[str, Any] = dict(code=code, stopped=stopped, message=message, rank=rank, node=rank - local_rank)  # noqa: C408
    own["saves"] = not isinstance(error, Stopped | KeyboardInterrupt | _RankLost)
    first = own
    if several:
        try:
            first = call_in_thread(lambda: share_outcome(own), 15, uses_gpu=False)
        except (RuntimeError, TimeoutError):  # without a store, let the others notice that before they miss this rank
            time.sleep(3)
    if save and first["saves"]:
        faulthandler.dump_traceback_later(_ERROR_SAVE_LIMIT, file=console, exit=True)  # in place of the Watch
        with suppress(Exception, KeyboardInterrupt):  # the first error is the one to report
            save()
    if first["rank"] == rank or (local_rank == 0 and first["node"] != own["node"]):
        with suppress(OSError):
            print("\r\033[K" * console.isatty() + first["message"], file=console, flush=True)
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
    """Threads that pass on a request to stop, and end the job on an error, a death or a hang anywhere."""

    START_UP_LIMIT = 7200.0  # seconds; downloading and compiling show no progress
    SILENCE_LIMIT = 300.0  # seconds without a heartbeat, after which a node counts as lost

    def __init__(self, config: Config, ranks: Ranks, console: TextIO) -> None:
        self.ranks, self.console, self.done = ranks, console, threading.Event()
        automatic = max(1800, 6 * config.environment.timeout, *(6 * reward.timeout for reward in config.rewards))
        self.hang_limit = chosen(config.guard.hang_timeout, automatic)
        self.store = job_store() if ranks.size > 1 else dist.HashStore()
        self.next_rank = (ranks.rank + 1) % ranks.size
        self.statuses: dict[int, dict[str, Any]] = {}
        self.heard_at: dict[int, float] = {}
        self.advanced_at = time.monotonic()
        self.interrupted = False
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            signal.signal(number, self.on_signal)
        jobs = [self.beat, self.await_death] if ranks.size > 1 else [self.beat]
        self.threads = [threading.Thread(target=self.end_on_error, args=[job], daemon=True) for job in jobs]
        for thread in self.threads:
            thread.start()

    def on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self.interrupted:
            raise KeyboardInterrupt
        self.interrupted |= number == signal.SIGINT
        self.ranks.stop_reason = self.ranks.stop_reason or (
            "Ctrl-C" if self.interrupted else signal.Signals(number).name
        )

    def end_on_error(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            if not self.done.is_set():
                end_with(error, self.console, self.ranks.phase, self.ranks._save_after_error)

    def status(self) -> dict[str, Any]:
        ranks, main = self.ranks, sys._current_frames()[threading.main_thread().ident or 0]
        stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(main)]
        ours = [(code, line) for code, line in stack if code.co_filename == __file__]
        places = dict.fromkeys(
            f"{code.co_qualname} ({Path(code.co_filename).name}:{n})" for code, n in stack[:1] + ours[:2]
        )
        step = "" if ranks.step is None else f"step {ranks.step}, "
        return {
            "position": f"{step}{ranks.phase}, in {' < '.join(places)}", "progress": [ranks.progress, ranks.phase],
            "starting": ranks.step is None, "host": socket.gethostname(), "time": time.time(),
        }  # fmt: skip

    def exchange(self) -> None:
        """The first two ranks follow all, and every other follows the next."""
        ranks, store = self.ranks, self.store
        store.set(f"status/{ranks.rank}", json.dumps(self.status()))
        if ranks.stop_reason:
            store.compare_set("stop", "", ranks.stop_reason)
        elif store.check(["stop"]):
            ranks.stop_reason = store.get("stop").decode()
        if store.check(["outcome"]):
            raise RunError("Another rank ended.")
        for rank in range(ranks.size) if ranks.rank < 2 else [self.next_rank]:
            if store.check([f"status/{rank}"]):
                old, new = self.statuses.get(rank, {}), json.loads(store.get(f"status/{rank}"))
                self.statuses[rank] = new
                if new["time"] != old.get("time"):
                    self.heard_at[rank] = time.monotonic()
                if new["progress"] != old.get("progress"):
                    self.advanced_at = time.monotonic()

    def beat(self) -> None:
        announced, awake_at = False, time.monotonic()
        while not self.done.wait(0.5):
            if time.monotonic() - awake_at > 30:  # this process was suspended, so it is no judge of the silence
                self.heard_at, self.advanced_at = dict.fromkeys(self.heard_at, time.monotonic()), time.monotonic()
            awake_at = time.monotonic()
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
                if self.ranks.first and not announced:
                    again = " Press it again to quit without saving." * (reason == "Ctrl-C")
                    write_line(f"Got {reason}: saving and stopping.{again}", self.console)
                announced = True
            if self.ranks.rank < 2:
                self.judge()

    @property
    def limit(self) -> float:
        starting = self.ranks.step is None or any(status["starting"] for status in self.statuses.values())
        return max(self.hang_limit, self.START_UP_LIMIT) if starting else self.hang_limit

    def judge(self) -> None:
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
        positions = {
            rank: status["position"]
            + f"; {status['host']} has been silent for {silences[rank]:.0f} s" * (silences[rank] > 5)
            for rank, status in sorted(self.statuses.items())
        }
        raise kind(f"{cause} The ranks stood at:\n{describe_positions(positions)}")

    def await_death(self) -> None:
        """The next rank sends nothing but its farewell. If it dies, the kernel closes its connection at once."""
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


# ============================================================ Loop

WARN_ABOVE_ERROR = 1.1
WORST_SAMPLES = 8  # saved when the guard trips
_MAX_STRAY_TOKENS = 16  # of an engine's worst, which its own figure leaves out
_ERROR_SAVE_PATIENCE = 30.0  # seconds for all ranks to join a save after an error


@dataclass
class Batch:
    """What one optimizer step trains on."""

    samples: list[Sample]  # of all ranks
    packs: list[Pack]  # of this rank
    tokens: int  # the normaliser: tokens, samples or a constant for each, with the samples that have no gradient


class Agreement(TokenStatistics):
    """Trainer against engine, with the logprobs behind the statistics. Given a `version`, only its tokens count."""

    def __init__(self, version: int | None = None) -> None:
        super().__init__()
        self.version = version
        self.seen: list[tuple[Sequence[Sample], Tensor, Tensor]] = []

    def compare(self, pack: Pack, scores: Scores, model: PackedModel) -> None:
        """Right after the pass that gave `scores`."""
        samples, counted = pack.samples, cast(Any, slice(None))
        if self.version is not None and samples:
            owed = np.concatenate([sample.owed_to(self.version)[sample.chosen] for sample in samples])
            counted = torch.from_numpy(np.flatnonzero(owed))
            if pack.sampled.is_cuda:  # an index on the host would make it wait for each pack
                counted = counted.pin_memory().to(pack.sampled.device, non_blocking=True)
            samples = [sample.drawn_by(self.version) for sample in samples]
        self.seen.append((samples, trainer := scores.logprobs[counted], engine := pack.sampled[counted]))
        self.add(mismatch(trainer, engine))
        if scores.forced is not None:
            self.add({"forced_token_fraction": scores.forced[counted]})
        if model.routers:
            self.add({"routing_overruled_fraction": model.overruled(pack)[counted]})

    def worst(self, ranks: Ranks) -> list[tuple[float, Sample, np.ndarray]]:
        """Collective. Samples with their error and the trainer's logprobs, by what they add to the guard's figure."""
        found = []
        for samples, trainer, engine in self.seen:
            errors = mismatch(trainer, engine)["token_mult_prob_error_capped"].nan_to_num(math.exp(MAX_LOG_RATIO))
            parts = (values.cpu().split([sample.length for sample in samples]) for values in (errors, trainer))
            found += [(e.mean().item(), s, ours.numpy()) for s, e, ours in zip(samples, *parts, strict=True) if len(e)]

        def top(items: Iterable[tuple[float, Sample, np.ndarray]]) -> list[tuple[float, Sample, np.ndarray]]:
            return sorted(items, key=lambda item: (1 - item[0]) * item[1].length)[:WORST_SAMPLES]

        return top(itertools.chain(*ranks.gather(top(found))))

    def _by_engine(self, ranks: Ranks) -> dict[int, tuple[float, int]]:
        """Collective. Each engine's capped error, and the number of tokens behind it.

        Among many engines with few tokens each, some will have stray ones by chance. So the worst few do not count.
        """
        parts: dict[int, list[Tensor]] = defaultdict(list)
        for samples, trainer, engine in self.seen:
            errors = mismatch(trainer, engine)["token_mult_prob_error_capped"].cpu()
            for sample, part in zip(samples, errors.split([sample.length for sample in samples]), strict=True):
                parts[sample.engine].append(part)
        mine = {}
        for number, own in parts.items():
            errors = torch.cat(own)
            largest = errors.topk(min(_MAX_STRAY_TOKENS, len(errors))).values
            mine[number] = errors.sum().item(), len(errors), largest.tolist()
        everyone, figures = ranks.gather(mine), {}
        for number in sorted(set().union(*everyone)):
            sums, counts, worst = zip(*(share[number] for share in everyone if number in share), strict=True)
            strays = min(2 + math.isqrt(sum(counts)) // 10, _MAX_STRAY_TOKENS)  # chance grows with the root
            tokens = sum(counts) - strays
            if tokens > 0:
                left_out = sorted(itertools.chain(*worst))[-strays:]
                figures[number] = (sum(sums) - sum(left_out)) / tokens, tokens
        return figures


class _GradientNorms:
    """Compares an update's gradient norm with the median of the latest ones. The other guards cannot see a gradient."""

    _WINDOW = 32

    def __init__(self, config: GuardConfig, recent: Iterable[float]) -> None:
        self.config, self.recent = config, deque(recent, maxlen=self._WINDOW)

    @property
    def median(self) -> float:
        return median_low(self.recent) if self.recent else math.inf

    @property
    def limit(self) -> float:
        return (self.config.max_grad_norm_ratio or math.inf) * self.median

    def is_spike(self, ratio: float) -> bool:
        return ratio >= (self.config.warn_grad_norm_ratio or math.inf)

    def add(self, norm: float, batch: Batch) -> float:
        """Returns the norm over the median, or 0 if there is none yet."""
        ratio = norm / self.median
        # A gradient of the KL or the entropy alone can be next to 0, and any real one would then pass for a spike.
        if norm > 0 and any(sample.advantage for sample in batch.samples):
            self.recent.append(norm)
        return ratio


def _disagrees(capped_error: float, tokens: float, limit: float) -> bool:
    """In bfloat16 a single token can be off by more than 1, which must not end a run that has only a few."""
    return capped_error > limit + 5 / tokens


def pool_agreement(*passes: Metrics) -> Metrics:
    """The figures of `mismatch` over the tokens of several passes."""
    tokens = [figures["judged_tokens"] for figures in passes]
    columns = {name: [figures[name] for figures in passes] for name in mismatch(torch.zeros(0), torch.zeros(0))}
    pooled = {name: max(row) if name.startswith("max_") else fmean(row, tokens) for name, row in columns.items()}
    if worst := [figures["max_engine_prob_error"] for figures in passes if "max_engine_prob_error" in figures]:
        pooled["max_engine_prob_error"] = max(worst)
    return pooled | {"judged_tokens": sum(tokens)}


class CarryOver:
    """The groups that this rank's engine has begun for later steps, by draw. They are scored when their step comes.

    A step trains on the same prompts as without carry-over. So no sample is favoured for being short, and none is
    staler than the grpo.carry_over_steps by which it may be begun early.
    """

    def __init__(self, config: Config, prompts: Sequence[Prompt], engine: Engine) -> None:
        self.config, self.prompts, self.engine = config, prompts, engine
        self.settled: dict[int, list[Sample]] = {}  # after the last whole step, to which a stop goes back
        self.working: dict[int, list[Sample]] = {}

    def groups(self, draws: Iterable[int]) -> list[list[Sample]]:
        """Those of this engine."""
        config, engine = self.config, self.engine
        mine = [draw for draw in draws if draw % engine.layout.engines == engine.number]
        for draw in mine:
            if draw not in self.working:
                prompt = draw_prompt(self.prompts, draw, config.seed, config.data.shuffle)
                group = self.settled.get(draw) or start_group(prompt, draw, config.grpo.num_generations_per_prompt)
                self.working[draw] = list(map(unscored, group))
        return [self.working[draw] for draw in mine]

    def window(self, next_draw: int, steps_done: int) -> range:
        """Every step takes a batch of draws at least, so these are all trained on in time."""
        grpo = self.config.grpo
        steps = min(grpo.carry_over_steps, grpo.max_num_steps - steps_done)
        return range(next_draw, next_draw + steps * grpo.num_prompts_per_step)

    def settle(self, window: range) -> None:
        groups = self.settled | self.working
        self.settled, self.working = {draw: group for draw, group in groups.items() if draw in window}, {}
        for sample in itertools.chain(*groups.values()):
            if sample.episode and sample.group not in window:  # dynamic sampling had looked further ahead
                sample.episode.abandon()

    def newest(self, version: int, besides: Iterable[Sample] = ()) -> list[Sample]:
        """Collective. Of each engine a few samples that grew under these weights, with only that part as chosen."""
        taken = {(sample.group, sample.index) for sample in besides}
        others = (s for s in itertools.chain(*self.working.values()) if (s.group, s.index) not in taken)
        grown = [sample for sample in others if sample.owed_to(version).any()]
        few = few_to_probe(grown) if self.engine.leads else []
        return list(itertools.chain(*self.engine.ranks.gather([sample.drawn_by(version) for sample in few])))

    def everyone(self) -> list[Sample]:
        """Collective. A live environment cannot be saved, so after a resume its episodes begin anew."""
        saves = self.engine.leads and not self.engine.dialogues
        mine = [sample for sample in itertools.chain(*self.settled.values()) if sample.length and saves]
        return list(itertools.chain(*self.engine.ranks.gather(mine)))

    def restore(self, start: Checkpoint) -> None:
        """On any number of engines. Samples that other settings or other data would not have drawn are begun anew."""
        config, stored, window = self.config, start.carried(), self.window(start.facts["draws"], start.step)

        def decisive(settings: Mapping[str, Any]) -> tuple[Any, ...]:
            """What decides how samples are drawn, and how stale they get."""
            grpo = GrpoConfig.model_validate(settings["grpo"])
            generation = GenerationConfig.model_validate(settings["generation"])
            return generation, grpo.num_prompts_per_step, grpo.carry_over_steps

        if stored and not self.engine.dialogues and decisive(start.settings) == decisive(config.model_dump()):
            self.engine.stops = StopStrings(config.generation.stop_strings, self.engine.files.tokenizer)
            for group in self.groups(window):
                for index, sample in enumerate(group):
                    fields = stored.get((sample.group, index))
                    usable = fields and ("experts" in fields) == config.model.routing_replay
                    if fields and usable and np.array_equal(fields["token_ids"][~fields["chosen"]], sample.token_ids):
                        group[index] = sample = replace(sample, **fields)
                        if sample.finish_reason:
                            self.engine.finish(sample, sample.finish_reason)
        self.settle(window)


def unscored(sample: Sample) -> Sample:
    """A copy to work on. Dynamic sampling may have scored a group that it then left to the next step."""
    return replace(sample, rewards={}, failures={}, logged_metrics=[], logged_columns={}, reward=None)


class Inputs:
    """The model's files, the prompts and the rewards: all that can be wrong before any weight is loaded."""

    def __init__(
        self,
        config: Config,
        layout: Layout,
        say: Callable[[str], None],
        once: Callable[[Any], Any],
        trains: bool = True,
    ) -> None:
        """`once` calls a function on behalf of all ranks."""
        self.config, self.layout, self.say, generation = config, layout, say, config.generation
        for warning in idle_settings(config):
            say(f"Warning: {warning}.")
        self.scorer = Scorer(config.rewards)
        self.files = ModelFiles(config.model)
        check_architecture(config, layout, self.files.config)
        self.dialogues = Dialogues(config, self.files) if config.environment.is_used else None
        if self.dialogues and self.dialogues.calls:
            say(f"Tools: {', '.join(self.dialogues.tools)}, read with vLLM's parser {self.dialogues.calls.name}")
        self.sampling = Sampling.of(generation)
        train = config.data._required_train() if trains else None
        for source in filter(None, [train, *config.data.validation.values()]):
            if source.map:  # on every rank, since a row may hold objects of that file's classes
                load_function(source.map)
        self.prompts = once(lambda: self.load_source("train", train, self.sampling)) if train else []
        self.validation_sets: dict[str, tuple[list[Prompt], Sampling]] = {}
        for name, source in config.data.validation.items():
            temperature = generation.temperature if source.temperature is None else source.temperature
            length = source.max_new_tokens or generation.max_new_tokens
            sampling = Sampling(temperature, length, source.top_p, source.top_k, self.sampling.stop_strings)
            prompts = once(functools.partial(self.load_source, f"validation {name}", source, sampling))
            self.validation_sets[name] = prompts, sampling
        sources = [(self.prompts, self.sampling), *self.validation_sets.values()]
        self.max_length = max(len(p.token_ids) + how.max_new_tokens for prompts, how in sources for p in prompts)
        _check_sample_columns(config.logger.sample_columns, [prompt for prompts, _ in sources for prompt in prompts])
        if train and self.validation_sets:
            once(lambda: self._warn_of_overlap(train))

    def _warn_of_overlap(self, train: SourceConfig) -> None:
        whole_rows = bool(self.config.environment.name)
        trained = set(_question_hashes(self.prompts, train, whole_rows))
        for name, (prompts, _) in self.validation_sets.items():
            hashes = _question_hashes(prompts, self.config.data.validation[name], whole_rows)
            if shared := [prompt for prompt, number in zip(prompts, hashes, strict=True) if number in trained]:
                self.say(
                    f"Warning: validation {name} overlaps the training data: {len(shared):,} of its "
                    f"{len(prompts):,} prompts are also trained on, such as {shared[0].place}."
                )

    def load_source(self, title: str, source: SourceConfig, sampling: Sampling) -> list[Prompt]:
        config, check_answer = self.config, self.scorer.check_answer
        whole_rows, named = bool(config.environment.name), {name for r in self.scorer.rewards for name in r.named}
        prompts, summary = load_prompts(
            source, config.data, self.files, sampling.max_new_tokens, check_answer, whole_rows, named
        )
        for reward in self.scorer.rewards:
            reward.check_columns(prompts, config.environment.is_used)
        if source.map and self.layout.ranks > 1:
            _check_picklable(prompts)
        self.say(f"Data, {title}: {summary}")
        return prompts


def dry_run(config: Config, ranks: int | None, gpu_gib: float | None) -> None:
    """Print what a run would do on GPUs. It writes nothing, and needs neither those nor the weights."""
    cards, least = torch.cuda.device_count(), Layout.of(config.vllm, 0)
    ranks = ranks or int(os.environ.get("WORLD_SIZE", cards)) or least.engine_ranks * least.data
    gpu_gib = gpu_gib or (torch.cuda.get_device_properties(0).total_memory / GIB if cards else 80)
    inputs = Inputs(config, Layout.of(config.vllm, ranks), print, lambda make: make())
    outline = build_outline(config.model, inputs.files, gpu=True)
    budget = MemoryBudget(config, ModelShape.of(outline, outline.dtype), inputs.layout)
    for draw in range(min(2, len(inputs.prompts))):
        prompt = draw_prompt(inputs.prompts, draw, config.seed, config.data.shuffle)
        print(f"Prompt {draw + 1} (row {prompt.row}, {len(prompt.token_ids):,} tokens): {excerpt(prompt.text, 2000)}")
    try:
        if start := find_start(config, Path(config.output_dir).expanduser().absolute()):
            print(f"Start: {start.folder}")
            start.check_lora(lora_scales(outline), saved_shapes(outline))
        elif any(Path(config.model.name).glob("model*.safetensors")):
            _check_ties(outline, inputs.files)
    except ConfigError as error:  # an earlier stage may not have run yet
        print(f"Warning: the run could not start now. {error}")
    print(f"Model: {config.model.name}, {budget.shape.parameters / 1e9:.2f}B parameters in {outline.dtype}")
    if inputs.files.adapter:
        print(inputs.files.adapter.describe(outline))
    print(f"Layout: {inputs.layout}, on cards of {gpu_gib:.3g} GiB")
    free_bytes = int(max(gpu_gib - 1, 0.1) * GIB)  # the driver and the CUDA context take the rest
    longest = budget.longest_context(free_bytes)
    print(
        f"Longest context that fits: {longest:,} tokens. The model's own is {inputs.files.context:,}, "
        f"and this run needs {inputs.max_length:,}."
    )
    plan = budget.plan(free_bytes, inputs.max_length)
    print(f"Memory: {plan}\nGiB on each rank:")
    phases, on_host = budget.expected(plan), budget.state_bytes(plan)[1]
    for phase, parts in phases.items():
        terms = " + ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size)
        print(f"  {phase:<9}{sum(parts.values()) / GIB:6.1f} = {terms}")
    print(f"  {'peak':<9}{max(sum(parts.values()) for parts in phases.values()) / GIB:6.1f}")
    print(f"  {'host':<9}{(on_host + HOST_WORKING_BYTES) / GIB:6.1f}, of which {on_host / GIB:.1f} are offloaded")
    print(f"A checkpoint takes {12 * budget.shape.trained_parameters / GIB:,.1f} GiB.")
    if longest < inputs.max_length:
        raise ConfigError("The longest samples may not fit. Lower generation.max_new_tokens, or use more GPUs.")


class Trainer(Inputs):
    def __init__(self, config: Config, run: Run, ranks: Ranks | None = None) -> None:
        self.run, self.ranks = run, (ranks := ranks or Ranks())
        self.times: Metrics = defaultdict(float)
        self.memory: Metrics = {}
        verb, trains = "Evaluating" if run.evaluating else "Training", not run.evaluating
        run.say(
            f"{verb} {config.model.name} on {ranks.size} {'GPU' if ranks.gpu else 'CPU'} rank(s), into {run.folder}"
        )
        super().__init__(config, Layout.of(config.vllm, ranks.size), run.say, ranks.from_first, trains)
        self.scorer._connect(ranks, run.say)
        if self.layout.engine_ranks > 1 or self.layout.expert > 1:
            run.say(f"Layout: {self.layout}")
        if self.layout.expert > 1 and not ranks.gpu:
            run.say("Warning: vLLM's CPU back end lacks expert parallelism, and will fail unless it is patched.")
        outline = build_outline(config.model, self.files, ranks.gpu)
        self.dtype = outline.dtype
        self.shapes, self.lora_scales = saved_shapes(outline), lora_scales(outline)
        if self.files.adapter:
            run.say(self.files.adapter.describe(outline))
        plan = self.plan_memory(MemoryBudget(config, ModelShape.of(outline, self.dtype), self.layout, trains))
        check_vllm_build(ranks.gpu)
        if config.vllm.quantization:
            check_fp8_support(ranks.gpu)
        self.identity = ranks.from_first(lambda: identify_model(self.files))
        start = self.check_start()
        if not start:  # a run that began tied goes on so
            ranks.from_first(lambda: _check_ties(outline, self.files))
        self.first_step = start.step + 1 if start else 1
        self.first_draw: int = start.facts["draws"] if start else 0
        self.extra_draws = 0  # that dynamic sampling has used since
        self.steps_done = self.steps_saved = self.first_step - 1
        self.save_seconds = 0.0
        self._gradient_norms = _GradientNorms(config.guard, start.facts.get("grad_norms", []) if start else [])
        # For a save after an error, which may come from another thread and in the middle of a step.
        self._state_lock = threading.RLock()  # held while what a checkpoint holds is changed or written
        self._rollout = (self.steps_done, self.first_draw)  # the latest step that has its samples, and its next draw
        self._last_changed_in = self.steps_done
        self._unlogged: Metrics = {}  # of the last whole step, during its validation
        run.rewind()
        run.save_settings(plan)

        run.say("Loading the policy and starting vLLM")
        self.policy = Policy(config, self.files, outline, plan, ranks, frozen=not trains, load=not start)
        if start:
            self.policy.restore(start.read, start.facts["updates"])
        self.reference: Policy | AdapterOff | None = None
        if config.loss.reference_policy_kl_penalty and trains and config.model.lora:
            self.reference = AdapterOff(self.policy)
        elif config.loss.reference_policy_kl_penalty and trains:
            self.reference = Policy(reference_config(config), self.files, outline, plan, ranks, frozen=True)
        self.engine = Engine(config, self.files, self.dtype, plan, ranks, self.dialogues)
        self.carry = CarryOver(config, self.prompts, self.engine) if config.grpo.carry_over_steps and trains else None
        if self.carry and start:
            self.carry.restore(start)

    def plan_memory(self, budget: MemoryBudget) -> MemoryPlan:
        if not self.ranks.gpu:
            return budget.plan(None, self.max_length)
        free = self.ranks.gather((torch.cuda.mem_get_info()[0], _host_bytes_per_rank()))
        return budget.plan(min(gpu for gpu, _ in free), self.max_length, min(host for _, host in free))

    def check_start(self) -> Checkpoint | None:
        """The checkpoint to begin from, once it is known to be whole and of this model."""
        ranks, run = self.ranks, self.run
        if not all(ranks.gather((run.folder / ".lock").exists())):
            run.say("Warning: some nodes do not share output_dir with the first, so no checkpoint can be saved.")
        if start := ranks.from_first(lambda: run.start):
            run.say(f"{'Reading' if run.evaluating else 'Resuming from'} {start.folder}")
            start.check_files(sorted(start.checksums)[ranks.rank :: ranks.size])
            ranks.fence()
            start.check_lora(self.lora_scales, self.shapes)
            start.check_model(self.config.model.name, self.identity, self.shapes)
            # A setting that the checkpoint's release did not have was at its default.
            defaults = load_config(None, ["model.name=?", "data.train=?"]).model_dump(mode="json")
            old = merge(defaults, start.settings) | {"ranks": start.facts["ranks"]}
            new = self.config.model_dump(mode="json")
            old["version"], new["version"] = start.facts.get("versions", {}).get("train_grpo", "0.1.0"), __version__
            for change in changed_settings(old, new | {"ranks": ranks.size}):
                if not (run.evaluating and change.startswith(("data.train", "checkpoint.", "output_dir"))):
                    run.say(f"  changed {change}")
            run.warn_of_pruning()
        elif run.evaluating:
            state = "with model.lora.adapter" if self.files.adapter and self.files.adapter.source else "as it is"
            run.say(f"There is no checkpoint in {run.folder.parent}, so this is model.name {state}.")
        return start

    def train(self) -> None:
        ranks, run = self.ranks, self.run
        ranks.step, ranks._save_after_error = self.steps_done, self._save_after_error
        try:
            self.sync()
            if ranks.from_first(self.lacks_validation):
                run.log_metrics(self.steps_done, self.validate(self.steps_done))
            run.bar.reset()  # or the start-up would count as the first step's time
            run.bar.n = run.bar.last_print_n = run.bar.initial = self.steps_done
            longest = 0.0
            for step in range(self.first_step, self.config.grpo.max_num_steps + 1):
                self.stop_if_asked(next_step_seconds=longest)
                ranks.step, began = step, time.monotonic()
                metrics = self.step(step)
                self.steps_done, self._unlogged = step, metrics
                try:
                    metrics |= self.validate(step) if self.is_validated(step) else {}
                finally:
                    self._log_step()
                longest = max(longest, time.monotonic() - began)
                if ranks.from_first(functools.partial(run.wants_checkpoint, step)) and (failure := self.save()):
                    run.say(f"Warning: {failure}")
        except Stopped as stop:
            if run.first:  # of the abandoned step, which the resumed run repeats
                (run.folder / "samples" / f"step_{self.steps_done + 1}.jsonl").unlink(missing_ok=True)
            if failure := self.save():
                raise ResourceError(failure) from stop
            raise Stopped(stop.reason, f"The same command resumes after step {self.steps_done}.") from None
        except Exception as error:
            # An error of one rank among several must first reach the others, so there end_with saves.
            if ranks.size == 1 or isinstance(error, Disagreement):
                ranks._save_after_error()
            raise
        self.export()

    def _log_step(self) -> None:
        with self._state_lock:
            metrics, self._unlogged = self._unlogged, {}
            if metrics:
                self.run.log_metrics(self.steps_done, metrics)

    def export(self) -> None:
        run = self.run
        self.engine.sleep()  # gathering needs the room of the cache
        try:
            with self.timed("export"):
                if (lora := self.config.model.lora) and (adapter := self.files.adapter):
                    run.export_adapter(self.policy, adapter.settings, self.dtype if lora.merge else None)
                else:
                    run.export(self.policy.weights(), self.files, self.dtype)
        except ResourceError as error:
            raise ResourceError(
                f"{error}\nWith more room, the same command resumes after step {self.steps_saved}."
            ) from error
        self.sync()  # for a caller that goes on to generate

    def evaluate(self) -> None:
        self.ranks.step = self.steps_done
        self.sync()
        self.run.log_metrics(self.steps_done, self.validate(self.steps_done))

    def is_validated(self, step: int) -> bool:
        grpo = self.config.grpo
        due = (grpo.val_period and step % grpo.val_period == 0) or (grpo.val_at_end and step == grpo.max_num_steps)
        return bool(self.validation_sets and due)

    def lacks_validation(self) -> bool:
        """Before the first step of a folder, or after a stop that cut a validation short."""
        if line := self.run.history.get(self.steps_done):
            return self.is_validated(self.steps_done) and "time/validation" not in line
        return bool(self.validation_sets and self.config.grpo.val_at_start)

    def stop_if_asked(self, next_step_seconds: float = 0.0) -> None:
        """Collective. Called only where the weights are still those of the last whole step."""
        ranks, limit = self.ranks, self.config.checkpoint.time_limit or math.inf
        needed = time.monotonic() - self.run.started_at + next_step_seconds + self.save_seconds
        reason = ranks.stop_reason or ("checkpoint.time_limit" if next_step_seconds and needed > limit else "")
        if any(ranks.maximum([bool(reason)])):
            raise Stopped(min(filter(None, ranks.gather(reason))))

    def draws(self, step: int) -> range:
        """Those that the next step begins with, or that the last one ended with."""
        count = self.config.grpo.num_prompts_per_step
        start = self.first_draw + self.extra_draws + (step - self.first_step) * count
        return range(start, start + count)

    def save(self, prune: bool = True) -> str | None:
        """Write a checkpoint of the last whole step, and only then remove older ones. Returns what went wrong."""
        if self.steps_done == self.steps_saved:
            return None
        with self._state_lock, self.timed("save"):
            return self._write_checkpoint(prune)

    def _write_checkpoint(self, prune: bool) -> str | None:
        step, origin = self.steps_done, self.config.checkpoint.resume_from
        facts = {
            "step": step, "updates": self.policy.version, "draws": self.draws(step).stop, "ranks": self.ranks.size,
            "model": self.identity, "dtype": str(self.dtype).removeprefix("torch."), "shapes": self.shapes,
            "resumed_from": origin and origin_of(origin, self.run.folder),
            "grad_norms": list(self._gradient_norms.recent),
            **({"lora_scales": self.lora_scales} if self.lora_scales else {}),
        }  # fmt: skip
        folder, began = self.run.folder / "checkpoints" / f"step_{step}", time.monotonic()
        carried = self.carry.everyone() if self.carry else []
        if failure := Checkpoint.write(folder, self.policy, self.config, facts, carried):
            return f"Step {step} could not be saved ({failure}). Earlier checkpoints are untouched."
        self.steps_saved = step
        if prune:
            self.run.prune_checkpoints()
        self.save_seconds = time.monotonic() - began
        self.run.say(f"Saved {folder} in {self.save_seconds:.0f} s")
        return None

    def _save_after_error(self) -> None:
        """Collective, from any thread and wherever the main one stands. No older checkpoint is removed."""
        self.ranks._save_after_error = lambda: None  # one attempt
        if not self._state_lock.acquire(timeout=_ERROR_SAVE_PATIENCE):
            self.run.say("Warning: nothing was saved, because an update or a save was under way.")
            return
        try:
            if failure := self._save_interrupted_run():
                self.run.say(f"Warning: {failure}")
        except Exception as error:
            self.run.say(f"Warning: step {self.steps_done} could not be saved ({excerpt(error)}).")
        finally:
            self._state_lock.release()

    def _save_interrupted_run(self) -> str | None:
        ranks = self.ranks
        is_cut_short = self._last_changed_in > self.steps_done
        if is_cut_short:  # its updates cannot be undone
            self._close_step()
            self.steps_done = self._last_changed_in
        if self.steps_done == self.steps_saved:
            return None
        own = (self.steps_done, self.policy.version) if self.policy._is_whole else None
        everyone = call_in_thread(lambda: ranks.gather(own, ranks._spare_group), _ERROR_SAVE_PATIENCE, uses_gpu=False)
        if own is None or set(everyone) != {own}:
            return "nothing was saved, because an update was under way."
        note = ", which has changed the weights and so counts as done" if is_cut_short else ""
        self.run.say(f"The run ends with an error. Saving step {self.steps_done}{note}. A resume goes on from there.")
        if is_cut_short:  # a step without a line would never be validated
            self._unlogged = {"train/cut_short": 1}
        with suppress(RunError, OSError):
            self._log_step()
        with ranks._beside_the_main_thread():
            return self._write_checkpoint(prune=False)

    def _close_step(self) -> None:
        """Move on in the data, past the latest rollout. A second call changes nothing."""
        with self._state_lock:
            step, next_draw = self._rollout
            self.extra_draws += next_draw - self.draws(step).stop
            if self.carry:
                self.carry.settle(self.carry.window(next_draw, step))
            self._last_changed_in = step

    def step(self, step: int) -> Metrics:
        config = self.config
        self.times.clear()
        with self.timed("step"):
            self.engine.tokens_drawn = 0
            samples, drawing = self.fill_batch(step)
            self._rollout = step, samples[-1].group + 1
            self.assign_advantages(samples)
            self.run.log_samples(step, samples[: config.logger.max_samples])  # first, so a tripped guard leaves them
            if self.carry:
                drawing |= staleness_metrics(samples, self.policy.version)
                drawing["drawn_tokens"] = sum(self.ranks.gather(self.engine.tokens_drawn * self.engine.leads))
            with self.timed("train"):
                trained = self.update(samples, learning_rate(config.optimizer, step, config.grpo.max_num_steps))
            self.sync()
            self._close_step()
            trained |= drawing | rollout_metrics(samples) | {"epoch": self.draws(step).stop / len(self.prompts)}
        metrics = {f"train/{name}": value for name, value in trained.items()}
        metrics |= {f"time/{name}": seconds for name, seconds in self.times.items()}
        metrics["performance/tokens_per_second"] = trained["completion_tokens"] / self.times["step"]
        if step == self.first_step:
            metrics["time/to_first_step"] = time.time() - psutil.Process().create_time()
            gc.collect()
            gc.freeze()  # or each of vLLM's sleeps would search all that compiling has left, for a tenth of a second
        return metrics | self.memory_metrics()

    def fill_batch(self, step: int) -> tuple[list[Sample], Metrics]:
        """The step's scored samples, in draw order. Dynamic sampling goes on in rounds and marks what it drops.

        Groups past the last one that is needed are forgotten, and the next step draws their prompts again.
        """
        config, grpo, draws = self.config, self.config.grpo, self.draws(step)

        def draw_groups(numbers: range) -> list[Sample]:
            if carry := self.carry:
                due, ahead = carry.groups(numbers), carry.groups(carry.window(numbers.stop, step))
                return self.complete(due, self.sampling, config.seed, step - 1, ahead)
            prompts = {draw: draw_prompt(self.prompts, draw, config.seed, config.data.shuffle) for draw in numbers}
            return self.roll_out(prompts, grpo.num_generations_per_prompt, self.sampling, config.seed, step - 1)

        if not grpo.use_dynamic_sampling:
            return draw_groups(draws), {}
        samples: list[Sample] = []
        kept, rounds, size = 0, 0, math.ceil(grpo.batch_multiplier * len(draws))
        while kept < len(draws) and rounds < grpo.dynamic_sampling_max_gen_batches:
            for group in by_group(draw_groups(range(start := draws.start + rounds * size, start + size))):
                if kept < len(draws):
                    kept += (signal := has_signal(group, grpo.dynamic_sampling_reward))
                    samples += [replace(sample, dropped=not signal) for sample in group]
            rounds += 1
        if kept < len(draws):
            self.run.say(
                f"Warning: step {step} trains on {kept} of {len(draws)} groups. After {rounds} rounds "
                f"(grpo.dynamic_sampling_max_gen_batches) and {rounds * size} prompts, no others differed in "
                f"{grpo.dynamic_sampling_reward or 'reward'}. The prompts may be too easy or too hard; if not, raise "
                "that bound or grpo.batch_multiplier."
            )
        return samples, {"dynamic_sampling_num_gen_batches": rounds, "dynamic_sampling_kept_groups": kept}

    def assign_advantages(self, samples: Sequence[Sample]) -> None:
        """The penalty for length comes after dynamic sampling, or it would pass for a signal."""
        config, buffer = self.config, self.config.overlong_buffer_tokens
        for sample in samples:
            if buffer and sample.reward is not None:
                penalty = overlong_penalty(sample.completion_length, config.generation.max_new_tokens, buffer)
                sample.rewards[OVERLONG_PENALTY] = penalty
                sample.reward += config.grpo.reward_shaping.overlong_buffer_penalty * penalty
        groups = by_group(sample for sample in samples if not sample.dropped)
        advantages = rollout_advantages([[sample.reward for sample in group] for group in groups], config.grpo)
        for sample, advantage in zip(itertools.chain(*groups), advantages, strict=True):
            sample.advantage = advantage

    def memory_metrics(self) -> Metrics:
        """Of the fullest rank."""
        used = {"host": psutil.Process().memory_info().rss}
        if self.ranks.gpu:
            used |= {phase: int(self.memory[phase]) for phase in ("generate", "train")}
            used |= {"peak": self.ranks.peak_bytes, "tensors": torch.cuda.memory_allocated()}
            self.ranks.peak_bytes = 0
        fullest = self.ranks.maximum(list(used.values()))
        return {f"memory/{name}_gib": size / GIB for name, size in zip(used, fullest, strict=True)}

    def roll_out(
        self, prompts: Mapping[int, Prompt], size: int, sampling: Sampling, seed: int, steps_done: int
    ) -> list[Sample]:
        """Generate and score a group for each numbered prompt. Every rank gets all samples, in order."""
        mine = list(prompts.items())[self.engine.number :: self.layout.engines]
        return self.complete([start_group(prompt, n, size) for n, prompt in mine], sampling, seed, steps_done)

    def complete(
        self, groups: list[list[Sample]], sampling: Sampling, seed: int, steps_done: int,
        ahead: list[list[Sample]] | None = None,
    ) -> list[Sample]:  # fmt: skip
        """Finish and score this engine's groups. Every rank gets all engines' samples, in order."""
        from transformers import TrainerState

        ranks, engine = self.ranks, self.engine
        epoch = self.draws(steps_done).stop / len(self.prompts) if self.prompts else 0
        state = TrainerState(global_step=steps_done, max_steps=self.config.grpo.max_num_steps, epoch=epoch)
        with self.timed("generate"):
            for group in engine.generate(groups, sampling, seed, ahead):
                if engine.leads:
                    self.scorer.submit(group, state)
        self.stop_if_asked()  # a rollout can take longer than a scheduler waits, so a stop abandons it
        groups = groups if engine.leads else []
        with self.timed("reward"):
            self.scorer.finish(itertools.chain(*groups), ranks.advance)
            self.stop_if_asked()
            everyone = [sample for share in ranks.gather(groups) for group in share for sample in group]
        samples = list(itertools.chain(*by_group(everyone)))
        for source in filter(None, [self.dialogues, self.scorer]):
            for warning in source.check_failures(samples):
                self.run.say(f"Warning: {warning}")
        return samples

    def update(self, samples: Sequence[Sample], lr: float) -> Metrics:
        """All optimizer steps of one rollout. Trainer and engine are compared before the first."""
        policy = self.policy
        if self.carry:
            missed_sync = self.engine.version != policy.version
        else:
            missed_sync = any((sample.versions[sample.chosen] != policy.version).any() for sample in samples)
        if missed_sync:
            raise GuardError("The rollout was drawn from other weights than the trainer's: a sync was missed.")
        self.engine.sleep()
        batches = self.make_batches(samples)
        # Without a previous-policy pass, only the first batch is seen under the weights that drew it.
        seen = batches[:1] if self.config.loss.force_on_policy_ratio else batches
        compared = [sample for batch in seen for sample in batch.samples]
        if self.carry:  # most of what these weights drew belongs to later steps, and so gets a pass of its own
            metrics = self.probe(self.carry.newest(policy.version, besides=compared), set()) | {"lr": lr}
            compared = [part for sample in compared if (part := sample.drawn_by(policy.version)).length]
        else:
            metrics = self.probe(samples, {sample.engine for sample in compared}) | {"lr": lr}
        if not batches:
            return metrics | dict.fromkeys(["loss", "grad_norm", "clip_fraction", "updates", "trained_tokens"], 0)
        probed, metrics = metrics, metrics | self.optimise(batches, compared, lr)
        if compared and "judged_tokens" in probed:  # with carry-over, the training pass may have judged only a few
            metrics |= pool_agreement(probed, metrics)
        if min(metrics.get("importance_weight", 1), 1 - metrics.get("logprob_error_masked_fraction", 0)) < 0.5:
            self.run.say(
                "Warning: the correction for the engine's logprobs takes away most of the loss. Widen its bounds or "
                "loss.seq_logprob_error_threshold, and use no loss.sequence_level_correction=product on long samples."
            )
        return metrics

    def score_ahead(self, batches: Sequence[Batch], agreement: Agreement) -> None:
        """Give packs the reference's and the previous policy's logprobs, before the weights change."""
        for number, batch in enumerate(batches):
            for pack in batch.packs:
                self.stop_if_asked()
                if self.reference:
                    pack.reference = self.reference.logprobs(pack)[0]
                if number and not self.config.loss.force_on_policy_ratio:  # the first has its own training pass
                    agreement.compare(pack, scores := self.policy.logprobs(pack), self.policy.model)
                    pack.previous = scores.logprobs

    def optimise(self, batches: list[Batch], compared: Sequence[Sample], lr: float) -> Metrics:
        config, policy, metrics = self.config, self.policy, Metrics()
        statistics, agreement = TokenStatistics(), Agreement(policy.version if self.carry else None)
        self.score_ahead(batches, agreement)
        norms, ratios, losses = [], [], []
        for number, batch in enumerate(batches * config.grpo.num_epochs):
            loss = torch.zeros((), device=self.ranks.device)
            for pack in batch.packs:
                if number == 0:
                    self.stop_if_asked()
                scores = policy.accumulate(pack, config.loss, batch.tokens)
                token_loss, token_statistics = pack.losses(
                    scores.logprobs, config.loss, slice(None), **scores.for_loss(True)
                )
                loss += token_loss.sum() / batch.tokens
                statistics.add(token_statistics | {"entropy": scores.entropies})
                if number == 0:
                    agreement.compare(pack, scores, policy.model)
                    pack.previous = None if config.loss.force_on_policy_ratio else scores.logprobs
            if number == 0 and compared:
                metrics |= self.check_agreement(agreement, compared)
            losses.append(sum(self.ranks.gather(loss.item())))
            if not math.isfinite(losses[-1]):
                raise GuardError("The policy's or the reference's logprobs are NaN. The update was not applied.")
            norm, ratio = self._apply_gradient(batch, lr)
            norms.append(norm)
            ratios.append(ratio)
        metrics |= {"loss": fmean(losses), "grad_norm": fmean(norms), "updates": len(norms)}
        metrics |= {"grad_norm_ratio": max(ratios), "grad_norm_spikes": sum(map(self._gradient_norms.is_spike, ratios))}
        metrics["trained_tokens"] = sum(sample.length for batch in batches for sample in batch.samples)
        return metrics | statistics.reduce(self.ranks)

    def _apply_gradient(self, batch: Batch, lr: float) -> tuple[float, float]:
        """Returns its norm, and that over the recent median."""
        norms = self._gradient_norms
        self.policy._norm_limit.limit = norms.limit
        with self._state_lock:
            norm = self.policy.step(lr)
            ratio = norms.add(norm, batch)
            self._last_changed_in = self._rollout[0]
        if norms.is_spike(ratio):
            self.run.say(
                f"Warning: a gradient norm of {norm:.3g} is {ratio:.3g} times the recent median "
                "(guard.warn_grad_norm_ratio). The update was applied."
            )
        return norm, ratio

    def make_batches(self, samples: Sequence[Sample]) -> list[Batch]:
        """The mini-batches that have a gradient."""
        grpo, loss, batches = self.config.grpo, self.config.loss, []
        samples = [sample for sample in samples if not sample.dropped]
        size = grpo.train_global_batch_size or max(len(samples), 1)
        for start in range(0, len(samples), size):
            counted = [sample for sample in samples[start : start + size] if sample.reward is not None]
            counted = [
                sample for sample in counted if not (grpo.overlong_filtering and sample.finish_reason == "length")
            ]
            normaliser = {
                "token": sum(sample.length for sample in counted),
                "sequence": len(counted),
                "constant": len(counted) * self.config.generation.max_new_tokens,
            }[loss.normalization]
            if active := [sample for sample in counted if sample.advantage or self.reference or loss.entropy_bonus]:
                batches.append(Batch(active, self.policy.make_packs(active), normaliser))
        return batches

    def probe(self, samples: Sequence[Sample], covered_engines: set[int]) -> Metrics:
        """Check the other engines in a pass of their own: a broken one gives tied rewards, and so is not trained on."""
        chosen: list[Sample] = []
        for engine in sorted({sample.engine for sample in samples} - covered_engines):
            chosen += few_to_probe([sample for sample in samples if sample.engine == engine])
        if not chosen:
            return {}
        agreement = Agreement()
        for pack in self.policy.make_packs(chosen):
            agreement.compare(pack, scores := self.policy.logprobs(pack), self.policy.model)
            agreement.add({"entropy": scores.entropies})
        return self.check_agreement(agreement, chosen)

    def check_agreement(self, agreement: TokenStatistics, compared: Iterable[Sample]) -> Metrics:
        metrics, limit = agreement.reduce(self.ranks), self.config.guard.max_token_mult_prob_error
        error, capped = metrics["token_mult_prob_error"], metrics["token_mult_prob_error_capped"]
        figures = f"token_mult_prob_error is {error:.4g}, and the largest logprob gap {metrics['max_logprob_gap']:.3g}"
        if not math.isfinite(metrics["max_logprob_gap"]):
            advice = self.save_worst(agreement, None)
            raise GuardError(f"The trainer's logprobs are NaN or infinite. The update was not applied.{advice}")
        metrics["judged_tokens"] = sum(sample.length for sample in compared)
        engines = agreement._by_engine(self.ranks) if isinstance(agreement, Agreement) else {}
        if engines:
            metrics["max_engine_prob_error"] = max(own for own, _ in engines.values())
        bad = {number: own for number, (own, tokens) in engines.items() if _disagrees(own, tokens, limit)}
        if bad or _disagrees(capped, metrics["judged_tokens"], limit):
            where = f"{capped:.4g}"
            if bad and self.layout.engines > 1:
                where = f"{capped:.4g} over all engines, and {self._name_engines(bad)}"
            raise Disagreement(
                f"Trainer and engine disagree: {figures}. Capped, the error is {where}, above "
                f"guard.max_token_mult_prob_error={limit}. The update was not applied."
                + self.save_worst(agreement, max([capped, *bad.values()]))
            )
        if error > WARN_ABOVE_ERROR and not self.config.vllm.quantization:  # with FP8, that would be every step
            self.run.say(f"Warning: {figures}.")
        return metrics

    def _name_engines(self, errors: Mapping[int, float]) -> str:
        """Collective. The worst few, with their ranks and hosts."""
        hosts, size, names = self.ranks.gather(socket.gethostname()), self.layout.engine_ranks, []
        for number in sorted(errors, key=errors.__getitem__, reverse=True)[:4]:
            first = number * size
            ranks = f"rank {first}" if size == 1 else f"ranks {first}-{first + size - 1}"
            names.append(f"{errors[number]:.4g} on engine {number} ({ranks} on {hosts[first]})")
        if len(errors) > len(names):
            names.append(f"less on {len(errors) - len(names)} more")
        return ", ".join(names)

    def save_worst(self, agreement: TokenStatistics, batch_error: float | None) -> str:
        """Collective. Returns what to tell the user."""
        if not isinstance(agreement, Agreement):
            return ""
        worst, path = agreement.worst(self.ranks), self.run.folder / "mismatch" / f"step_{self.steps_done + 1}.jsonl"
        shared = {"batch_error": batch_error, "settings": logprob_settings(self.config)}
        records = (
            {"error": error} | mismatch_record(s, ours, self.files.tokenizer) | shared for error, s, ours in worst
        )
        self.ranks.from_first(lambda: write_jsonl(path, records))
        where, torchrun = "", ["-m", "torch.distributed.run", f"--nproc-per-node={self.ranks.size}"]
        if len(set(self.ranks.gather(socket.gethostname()))) > 1:
            where, torchrun[-1] = " this on each of the job's nodes, with its options for torchrun", "OPTIONS"
        tool = _shipped_files() / "launch" / "diagnose.py"
        if not tool.exists():  # this script was copied alone
            where, tool = f"{where or ' this'} in a checkout of train_grpo", Path("launch/diagnose.py")
        command = shlex.join([sys.executable, *torchrun * (self.ranks.size > 1), str(tool), str(path)])
        return (
            f"\nThe {len(worst)} worst samples are saved, with both logprobs of each token. To find the cause, "
            f"run{where}:\n  {command}"
        )

    def sync(self) -> None:
        with self.timed("sync"):
            if self.engine.version != self.policy.version:
                self.engine.sync(self.policy.weights(), self.policy.version)

    def validate(self, step: int) -> Metrics:
        """Each set is sampled with the same seeds every time, so that a change comes from the weights."""
        metrics: Metrics = {}
        start = time.perf_counter()
        for name, (prompts, sampling) in self.validation_sets.items():
            size, seed = self.config.data.validation[name].samples, stable_hash(self.config.seed, name)
            samples = self.roll_out(dict(enumerate(prompts)), size, sampling, seed, step)
            self.run.log_samples(step, samples, name)
            metrics |= {
                f"val/{name}/{key}": value for key, value in validation_metrics(samples, self.config.rewards).items()
            }
        metrics |= mean_metrics({"val/reward": [metrics.get(f"val/{name}/reward") for name in self.validation_sets]})
        return metrics | {"time/validation": time.perf_counter() - start}

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        self.run.bar.set_postfix_str(phase)
        outer, self.ranks.phase, start = self.ranks.phase, phase, time.perf_counter()
        yield
        self.memory[phase] = self.ranks.measure_memory()  # which waits for the GPU
        self.times[phase] += time.perf_counter() - start
        self.ranks.phase = outer  # not after an error, whose report names the phase


def main(arguments: Sequence[str] | None = None) -> None:
    console, ranks, run = os.fdopen(os.dup(2), "w", errors="backslashreplace"), None, None
    try:
        try:
            options, config = parse_command(arguments)
            if options.dry_run:
                return dry_run(config, options.ranks, options.gpu_gib) if os.environ.get("RANK", "0") == "0" else None
            if options.eval and not config.data.validation:
                raise ConfigError("--eval needs data.validation.")
            run = Run(config, options.eval)
        except RunError:
            if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "--dry-run" not in (arguments or sys.argv):
                divert_output(Path(os.devnull))
                Ranks()  # the others may have no such error, and would wait for this rank
            raise
        ranks = Ranks()
        watch = Watch(config, ranks, console)
        if ranks.from_first(lambda: run.is_finished):
            run.say(f"{run.folder} already holds the finished run. To go on, raise grpo.max_num_steps.")
            if config.model.lora and config.model.lora.merge and not (run.folder / "final" / "merged").exists():
                run.say(f"To merge its adapter now, use {_tool_command('export')} with --merge.")
            if config.checkpoint.resume_from:
                run.say("checkpoint.resume_from applies once. To start from there again, choose a new output_dir.")
        else:
            trainer = Trainer(config, run, ranks)
            trainer.evaluate() if options.eval else trainer.train()
        run.bar.close()
        watch.close()
        run.close()
        dist.destroy_process_group()
        report_outcome({"code": 0, "stopped": False, "message": ""})
    except (Exception, KeyboardInterrupt) as error:
        if run:
            run.close(explain_failure(error, "")[0])
        if ranks:
            end_with(error, console, ranks.phase, ranks._save_after_error)
        end_with(error, console)


if __name__ == "__main__":
    main()
