"""gpt-oss, and its harmony format."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from train_grpo import Config, ModelFamily


def _messages(tokenizer: PreTrainedTokenizerBase, token_ids: Sequence[int]) -> Iterator[tuple[str, list[int], bool]]:
    """Each message's header, its content, and whether it was finished. Only real special tokens count."""
    marks = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
    start, channel, content_begins, *ends = tokenizer.convert_tokens_to_ids(marks)
    stops = [place for place, token in enumerate(token_ids) if token in ends]
    for before, stop in zip([-1, *stops], [*stops, None], strict=True):
        message = list(token_ids[before + 1 : stop])
        if content_begins in message:
            middle = message.index(content_begins)
            yield tokenizer.decode(message[:middle]), message[middle + 1 :], stop is not None
        elif start not in message and channel not in message:  # else it was cut off within its header
            yield "", message, stop is not None


def turn_text(
    tokenizer: PreTrainedTokenizerBase, token_ids: Sequence[int], decode: Callable[[Sequence[int]], str]
) -> str:
    """The analysis channel goes into <think> tags, and a message to a tool becomes a call in the Hermes format."""
    parts = []
    for header, content, is_finished in _messages(tokenizer, token_ids):
        text = decode(content)
        recipient = re.search(r"\bto=(?:functions\.)?([^\s<]+)", header)
        if recipient:
            arguments = text.replace("<", r"\u003c")  # the same in JSON, and no string can then end the call
            parts.append(f'<tool_call>{{"name": {json.dumps(recipient[1])}, "arguments": {arguments}}}</tool_call>')
            continue
        text = text.replace("<tool_call>", "<\u200btool_call>")  # which is no call in this model's format
        if "<|channel|>analysis" in header:
            text = f"<think>{text}</think>" if is_finished else f"<think>{text}"
        parts.append(text)
    return "".join(parts)


def to_engine(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Under tensor parallelism vLLM zeroes this bias in the tensor that it is given, which is the trainer's own."""
    return {name: tensor.clone() if name.endswith("down_proj_bias") else tensor}


def describe(family: ModelFamily) -> ModelFamily:
    def refusal(config: Config, ranks: int) -> str | None:
        if family.expert_width % ranks:
            return f"vLLM needs a number of ranks that divides the width of an expert ({family.expert_width})."
        if family.experts % config.vllm.expert_parallel_size:
            return f"vllm.expert_parallel_size must divide its {family.experts} experts."
        return None

    return replace(
        family,
        packs=True,
        needs_gpu=True,
        to_engine=to_engine,
        engine_loads_in_place=True,
        turn_text=turn_text,
        refusal=refusal,
    )
