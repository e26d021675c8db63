"""From an agent's chats to token ids and back. The ids that were sampled are never tokenised again.

A request that extends an earlier one and its reply takes over their tokens. Any other is tokenised anew, and begins a
new sequence.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import train_grpo
from train_grpo import Message

if TYPE_CHECKING:
    from vision_images import Image

MOST_CHARACTERS_PER_TOKEN = 64  # so that a flood of text is refused before it is tokenised
# How each limit is named in its refusal, and the finish reason that it stands for.
LIMITS = {"(max_turns)": "turns", "(max_new_tokens)": "length", "(environment.context_tokens)": "length"}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # clients and templates differ


class Refusal(Exception):
    """A request that gets OpenAI's form of error."""

    def __init__(self, message: str, code: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code, self.param, self.status = code, param, status


def images_in(messages: Sequence[Message]) -> tuple[Image, ...]:
    return tuple(image for message in messages for image in message.get("images", ()))


class Chat(NamedTuple):
    """What a request asks for."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    most_calls: int | None = None  # of tools, in the reply


class Answer(NamedTuple):
    message: Message
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int


class Format:
    """The model's tokenizer, chat template and tool call parser, and the run's settings."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.environment = train_grpo.EnvironmentConfig.model_construct(**settings["environment"])
        self.generation = train_grpo.GenerationConfig(**settings["generation"])
        self.data = train_grpo.DataConfig(train=None, **settings["data"])
        self.files = train_grpo.ModelFiles(train_grpo.ModelConfig(**settings["model"]))
        self.context: int = settings["context"]
        self.needs_reward: bool = settings["needs_reward"]
        self.template = train_grpo.TurnTemplate(self.files, self.data)
        self.for_tools = train_grpo._ToolFormats(self.template, self.environment.tool_parser).of
        self.think_tags = train_grpo._think_tags(self.files)
        self.begins_in_thought = (
            self.render(Chat([{"role": "user", "content": "?"}], [])).rstrip().endswith(self.think_tags[0])
        )

    def plain_messages(self, given: list[Message]) -> list[Message]:
        """From OpenAI's messages to those that chat templates take."""
        messages = []
        tool_names: dict[str | None, str] = {}  # by the id of the call
        given, images = self.marked(given)
        for turn, own_images in zip(train_grpo._plain_chat(given), images, strict=True):
            role = "system" if turn["role"] == "developer" else turn["role"]
            message = {"role": role, "content": self.template.as_text(turn.get("content", ""))}
            if own_images:
                message["images"] = own_images
            if role == "assistant":
                if thought := next(filter(None, map(turn.get, REASONING_KEYS)), None):
                    message |= dict.fromkeys(REASONING_KEYS, self.template.as_text(thought.strip()))
                if calls := turn.get("tool_calls"):
                    functions = ({key: call["function"][key] for key in ("name", "arguments")} for call in calls)
                    message["tool_calls"] = [
                        {"type": "function", "id": call.get("id"), "function": function}
                        for call, function in zip(calls, functions, strict=True)
                    ]
                    tool_names |= {call.get("id"): call["function"]["name"] for call in calls}
            elif role == "tool":
                call_id = turn.get("tool_call_id")
                message |= {"name": tool_names.get(call_id, turn.get("name", "tool")), "tool_call_id": call_id}
            messages.append(message)
        return messages

    def marked(self, messages: list[Message]) -> tuple[list[Message], list[tuple[Image, ...]]]:
        """With text in place of their images, and the images of each. A request cannot name a file."""
        vision = self.files._vision
        if not vision:
            return messages, [()] * len(messages)
        contents = [vision.illustrate(message.get("content") or "", None) for message in messages]
        plain = [message | {"content": str(content)} for message, content in zip(messages, contents, strict=True)]
        return plain, [tuple(content.images) for content in contents]

    def render(self, chat: Chat) -> str:
        return self.for_tools(chat.tools)[0].files._prompt_text(chat.messages, None, self.data)

    def shown_thoughts(self, chat: Chat) -> dict[int, str]:
        """The reasoning that the template keeps, by the place of its message."""
        thoughts = {place: turn["reasoning"] for place, turn in enumerate(chat.messages) if "reasoning" in turn}
        if not thoughts:
            return {}
        marks = {place: f"{self.template.mark}-{place}-" for place in thoughts}
        marked = [
            turn | dict.fromkeys(REASONING_KEYS, marks[place]) if place in marks else turn
            for place, turn in enumerate(chat.messages)
        ]
        text = self.render(chat._replace(messages=marked))
        return {place: thought for place, thought in thoughts.items() if marks[place] in text}

    def between_turns(self, chat: Chat, observations: Sequence[Message], last_token: int) -> list[int]:
        """The template is given calls with ids of its own, which the results must match."""
        numbers = iter(range(len(observations)))
        renumbered = [
            turn | {"tool_call_id": train_grpo.tool_call(next(numbers), "", {})["id"]}
            if turn["role"] == "tool"
            else turn
            for turn in observations
        ]
        return self.for_tools(chat.tools)[0].between_turns(renumbered, last_token, images_in(observations))

    def read(self, token_ids: list[int], chat: Chat) -> tuple[Message, list[str]]:
        """The model's message, and the events to count. A malformed call stays text, as in vLLM's server."""

        def decoded(special_tokens: bool) -> str:
            written = [token for token in token_ids if token not in self.files.stop_ids]
            text = self.files._decode_turn(written, special_tokens)
            text = train_grpo.StopStrings(self.generation.stop_strings, self.files.tokenizer).cut(text)
            return text[: min((text.index(stop) for stop in chat.stop if stop in text), default=len(text))]

        text, events = decoded(False), []
        calls: list[dict[str, Any]] = []
        _, reader = self.for_tools(chat.tools)
        if reader and chat.most_calls != 0:
            try:
                beside, calls = reader.read(decoded(True))
                text = beside.strip() if calls else text
            except Exception:  # a parser may raise anything at a model's text
                events = ["tool_calls", "malformed_calls"]
        message: Message = {"role": "assistant", **self.split_thought(text)}
        if calls:
            message["tool_calls"] = calls[: chat.most_calls]
        return message, events + ["tool_calls"] * len(message.get("tool_calls", []))

    def split_thought(self, text: str) -> dict[str, str]:
        opening, closing = self.think_tags
        thought, closed, content = text.rpartition(closing)
        if not closed:
            if not (self.begins_in_thought or text.lstrip().startswith(opening)):
                return {"content": text}
            thought, content = text, ""
        thought = thought.strip().removeprefix(opening).strip()
        return {"content": content.lstrip()} | ({"reasoning": thought} if thought else {})


def _essence(message: Message) -> tuple[object, ...]:
    """What must be equal for a message to count as unchanged. Frameworks strip text and write JSON anew."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return message["role"], message["content"].strip(), calls, message.get("images")


@dataclass
class TokenSequence:
    """One of the trainer's samples."""

    number: int
    prompt_text: str
    token_ids: list[int]  # up to the end of its latest reply
    messages: list[Message] = field(default_factory=list)  # after its prompt
    events: list[str] = field(default_factory=list)
    is_busy: bool = False  # a call is extending it


class Exchange(NamedTuple):
    """A request with its reply, which a later request may extend."""

    essence: list[tuple[object, ...]]
    tools: list[dict[str, Any]]
    thoughts: dict[int, str]  # that its tokens hold
    sequence: TokenSequence
    length: int

    @property
    def is_open(self) -> bool:
        return len(self.sequence.token_ids) == self.length and not self.sequence.is_busy


class Episode:
    """The requests that came with one key."""

    def __init__(self, name: Hashable, chat_format: Format, budget: int, send: Callable[[Any], None]) -> None:
        self.name, self.format, self.send = name, chat_format, send
        self.budget = budget  # of sampled tokens
        self.sampled = 0
        self.exchanges: list[Exchange] = []
        self.calls = 0
        self.calls_under_way: dict[int, asyncio.Future[tuple[list[int], str]]] = {}
        self.repeats = Counter[int]()  # by the hash of a call's tokens
        self.silence = 0.0  # seconds since its last call ended
        self.limit = ""  # that its latest request ran into: length or turns
        self.limits_met: set[str] = set()  # by any request
        self.notices: set[str] = set()

    async def complete(self, chat: Chat) -> Answer:
        environment, context = self.format.environment, self.format.context
        if self.calls >= environment.max_turns:
            raise self.over("turns", f"The episode has made its {environment.max_turns} requests (max_turns).")
        if self.sampled >= self.budget:
            raise self.over("length", f"The episode has used its {self.budget} tokens (max_new_tokens).")
        if sum(map(len, train_grpo._texts_in(chat.messages))) > MOST_CHARACTERS_PER_TOKEN * 5 * context:
            raise self.too_long()
        essence, thoughts = list(map(_essence, chat.messages)), self.format.shown_thoughts(chat)
        sequence, observations, added = self.place(chat, essence, thoughts)
        token_ids = sequence.token_ids + added
        limits = [chat.max_tokens, environment.max_turn_tokens]
        room = min(self.budget - self.sampled, context - len(token_ids))
        new_ids, reason = await self.sample(sequence, added, min(filter(None, [room, *limits])), chat)

        self.sampled += len(new_ids)
        self.limit = "length" if reason == "length" and len(new_ids) >= room else ""
        message, events = self.format.read(new_ids, chat)
        for place, call in enumerate(message.get("tool_calls", [])):  # unique, and not by the order of parallel calls
            call["id"] = f"c{train_grpo.stable_hash(token_ids, new_ids, place) % 16**8:08x}"
        sequence.token_ids = token_ids + new_ids
        sequence.messages += [{key: turn[key] for key in turn if key != "images"} for turn in [*observations, message]]
        sequence.events += events + ["cut_turns"] * (reason == "length" and not self.limit)
        (echoed,) = self.format.plain_messages([message])
        if "reasoning" in echoed:
            thoughts[len(essence)] = echoed["reasoning"]
        self.exchanges.append(
            Exchange([*essence, _essence(echoed)], chat.tools, thoughts, sequence, len(sequence.token_ids))
        )
        return Answer(message, "tool_calls" if "tool_calls" in message else reason, len(token_ids), len(new_ids))

    def place(
        self, chat: Chat, essence: list[tuple[object, ...]], thoughts: dict[int, str]
    ) -> tuple[TokenSequence, list[Message], list[int]]:
        """The sequence that a request continues or begins, and the messages and the tokens that it adds to that."""
        files, room = self.format.files, self.format.context - 1
        earlier = self.extended(chat, essence, thoughts)
        if not earlier:
            text = self.format.render(chat)
            token_ids = files._encode_prompt(text, room, images_in(chat.messages))
            if token_ids is None:
                raise self.too_long()
            return TokenSequence(self.calls, text, token_ids), [], []
        observations, before = chat.messages[len(earlier.essence) :], earlier.sequence.token_ids[: earlier.length]
        added = self.format.between_turns(chat, observations, before[-1])
        if len(before) + len(added) > room:
            raise self.too_long()
        if earlier.is_open:
            return earlier.sequence, observations, added
        # A second branch. The shared replies are trained on in the first, so here they belong to the prompt.
        return TokenSequence(self.calls, files.tokenizer.decode(before + added), before + added), [], []

    def extended(self, chat: Chat, essence: list[tuple[object, ...]], thoughts: dict[int, str]) -> Exchange | None:
        """The exchange to which this request only adds messages of the user, tools or the system."""
        replies = [place for place, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if not replies or replies[-1] == len(essence) - 1:
            return None
        history = essence[: replies[-1] + 1], chat.tools, thoughts
        matching = [one for one in self.exchanges if (one.essence, one.tools, one.thoughts) == history]
        return max(matching, key=lambda exchange: exchange.is_open, default=None)

    async def sample(
        self, sequence: TokenSequence, added: list[int], max_tokens: int, chat: Chat
    ) -> tuple[list[int], str]:
        number, self.calls = self.calls, self.calls + 1
        images = images_in(chat.messages)
        whole = hash((*sequence.token_ids, *added, *images))
        self.repeats[whole] += 1
        is_new = not sequence.messages
        fields = {
            "sequence": sequence.number,
            "kept": 0 if is_new else len(sequence.token_ids),
            "token_ids": np.array(sequence.token_ids if is_new else added, np.int32),
            "max_tokens": max_tokens,
            "images": images,
            "stop": tuple(chat.stop),
            "repeat": self.repeats[whole] - 1,
        }
        answer = self.calls_under_way[number] = asyncio.get_running_loop().create_future()
        sequence.is_busy = True
        self.send(("call", self.name, number, fields))
        try:
            return await answer
        except asyncio.CancelledError:  # the client has gone, so its tokens are not part of the episode
            self.send(("cancel", self.name, number))
            raise
        finally:
            del self.calls_under_way[number]
            sequence.is_busy, self.silence = False, 0.0

    def take_answer(self, call: int, token_ids: list[int], finish_reason: str) -> None:
        if call in self.calls_under_way and not self.calls_under_way[call].done():
            self.calls_under_way[call].set_result((token_ids, finish_reason))

    def over(self, limit: str, message: str, code: str = "episode_limit_exceeded", param: str | None = None) -> Refusal:
        self.limit = limit
        self.limits_met.add(limit)
        return Refusal(message, code, param)

    def too_long(self) -> Refusal:
        message = f"This model's maximum context length is {self.format.context} tokens (environment.context_tokens)."
        message += " The messages leave no room for a reply."
        return self.over("length", message, "context_length_exceeded", "messages")

    def close(self) -> None:
        for answer in self.calls_under_way.values():
            if not answer.done():
                answer.set_exception(Refusal("The episode has ended.", "invalid_api_key", status=401))

    def result(self, reward: float | None, error: str, causes: str = "") -> dict[str, Any]:
        """For the trainer. The sequence with the last reply comes first, since the rewards read that.

        `causes` is the text of the agent's exception, with those that it wraps. Most agents let a refusal end them.
        """
        refused = [limit for name, limit in LIMITS.items() if name in causes and limit in self.limits_met]
        if refused and self.exchanges:
            self.limit = refused[0]
            reward, error = self.format.environment.unfinished_reward, ""
        elif not error and not self.exchanges:
            reward, error = None, "returned without a reply from the model"
        sequences = {exchange.sequence.number: exchange.sequence for exchange in self.exchanges}
        last = self.exchanges[-1].sequence if self.exchanges else None
        return {
            "finish_reason": "error" if error else self.limit or "stop",
            "error": error,
            "reward": reward,
            "notices": sorted(self.notices),
            "sequences": [
                (one.number, len(one.token_ids), one.prompt_text, one.messages, one.events)
                for one in sorted(sequences.values(), key=lambda one: (one is not last, one.number))
            ],
        }
