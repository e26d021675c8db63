"""An environment on an OpenEnv server. It speaks the server's protocol, so the trainer needs no openenv package.

data:
  train: {path: "configs/tasks/openenv_bridge.py:make_row", kwargs: {url: "http://127.0.0.1:8000"}}
environment: {name: "configs/tasks/openenv_bridge.py:Session", start: reset}

docs/bridges.md describes it.
"""

import functools
import json
import re
from contextlib import ExitStack, closing, suppress
from typing import Any
from urllib.parse import urlsplit

import httpx
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import ClientConnection, connect

CONNECT_SECONDS = 30
CODE_BLOCK = re.compile(r"```(?:json)?(.*?)```", re.DOTALL)

Turn = tuple[str, float, bool]  # the observation, its reward, and whether the episode is over


class InvalidAction(ValueError):
    pass


def make_row(index: int, seed: int, url: str, reset: dict[str, Any] | None = None) -> dict[str, Any]:
    """The episodes of a group share the row's seed, and so their task."""
    _action_schema(url)  # so that a wrong address shows before the model is loaded
    return {"url": url, "reset": {"seed": seed, **(reset or {})}}


def list_tools(row: dict[str, Any], url: str | None = None, **_: object) -> list[dict[str, Any]]:
    """For environment.tool_schemas, if the environment's actions are MCP tools."""
    return _tools(url or row["url"])


class Session:
    """One episode. The server makes an instance of its environment for each connection."""

    def __init__(self, row: dict[str, Any], url: str | None = None, observation_field: str | None = None) -> None:
        self.url = url or row.get("url") or ""
        self.reset_arguments = row.get("reset") or {}
        self.observation_field = observation_field
        self.schema = _action_schema(self.url)
        self.has_tools = self.schema.get("title") in ("Action", "CallToolAction", "ListToolsAction")
        self.text_field = _text_field(self.schema)
        self.server = _Connection(self.url)
        self.first: dict[str, Any] | None = None

    def reset(self) -> str:
        """For environment.start. Without that, the row's prompt opens the episode, and this text is not shown."""
        text = self._text_of(self._first_observation())
        if self.text_field or self.has_tools:
            return text
        return f"{text}\n\nReply with a JSON object of this schema: {json.dumps(self.schema)}"

    def step(self, message: dict[str, Any]) -> Turn | float:
        if self.has_tools:
            return 0.0  # a message without a call ends the episode
        try:
            result = self._act(self._action_in(message["content"]))
        except InvalidAction as error:
            return f"That is not a valid action. {error}", 0.0, False
        return _turn(self._text_of(result["observation"]), result)

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Turn:
        result = self._act({"type": "call_tool", "tool_name": name, "arguments": arguments})
        return _turn(_tool_text(result["observation"]), result)

    def close(self) -> None:
        self.server.close()

    def _first_observation(self) -> dict[str, Any]:
        if self.first is None:
            self.first = self.server.ask("reset", self.reset_arguments)["observation"]
        return self.first

    def _act(self, action: dict[str, Any]) -> dict[str, Any]:
        self._first_observation()
        return self.server.ask("step", action)

    def _action_in(self, reply: str) -> dict[str, Any]:
        reply = reply.rpartition("</think>")[2].partition("<think>")[0].strip()
        if self.text_field:
            return {self.text_field: reply}
        with suppress(ValueError, RecursionError):
            action = json.loads([reply, *CODE_BLOCK.findall(reply)][-1])
            if isinstance(action, dict):
                return action
        raise InvalidAction("Reply with one JSON object.")

    def _text_of(self, observation: dict[str, Any]) -> str:
        fields = {name: value for name, value in observation.items() if name != "metadata"}  # it may hold the answer
        if self.observation_field:
            if self.observation_field not in fields:
                raise ValueError(f"observation_field: {self.observation_field!r} is none of {', '.join(fields)}")
            return _as_text(fields[self.observation_field])
        texts = [value for value in fields.values() if isinstance(value, str)]
        return "".join(texts) if len(fields) == len(texts) <= 1 else _as_text(fields)


class _Connection:
    def __init__(self, url: str) -> None:
        address, proxy = re.sub("^http", "ws", url.rstrip("/")) + "/ws", _may_use_proxy(url) or None
        self.stack, self.is_waiting = ExitStack(), False
        # No pings, since a server that computes a step may be late to answer them.
        self.socket: ClientConnection = self.stack.enter_context(
            connect(address, proxy=proxy, open_timeout=CONNECT_SECONDS, ping_interval=None, max_size=100 << 20)
        )

    def ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        if self.is_waiting:  # its answer would be taken for this one's
            raise ConnectionError("The OpenEnv server has not answered an earlier call, which timed out")
        self.is_waiting = True
        with suppress(ConnectionClosed):  # a full server has said so, and hung up
            self.socket.send(json.dumps({"type": kind, "data": data}))
        try:
            reply = json.loads(self.socket.recv())
        except ConnectionClosed as error:
            raise ConnectionError(f"The OpenEnv server hung up: {error}") from None
        self.is_waiting = False
        data = reply["data"]
        if reply["type"] != "error":
            return data
        if kind == "step" and data["code"] == "VALIDATION_ERROR":
            problems = [f"{'.'.join(map(str, error['loc']))}: {error['msg']}." for error in data["errors"]]
            raise InvalidAction(" ".join(problems))
        if data["code"] == "CAPACITY_REACHED":
            raise ConnectionError(f"The OpenEnv server is full. Raise its max_concurrent_envs ({data['max_sessions']})")
        raise RuntimeError(f"The OpenEnv server's {kind} failed: {data['message']}")

    def close(self) -> None:
        with self.stack, suppress(ConnectionClosed, TimeoutError):
            self.socket.send(json.dumps({"type": "close"}))
            if not self.is_waiting:
                self.socket.recv(CONNECT_SECONDS)  # the server hangs up once the session's place is free


def _action_schema(url: str) -> dict[str, Any]:
    if not url.startswith(("http://", "https://")):
        raise ValueError(f"`url` must be the OpenEnv server's http:// or https:// address, not {url!r}")
    try:
        return _fetch_schema(url)
    except (httpx.HTTPError, ValueError, KeyError) as error:
        raise ConnectionError(f"No OpenEnv server answers at {url}: {error}") from None


@functools.cache
def _fetch_schema(url: str) -> dict[str, Any]:
    response = httpx.get(f"{url.rstrip('/')}/schema", timeout=CONNECT_SECONDS, trust_env=_may_use_proxy(url))
    return response.raise_for_status().json()["action"]


@functools.cache
def _tools(url: str) -> list[dict[str, Any]]:
    with closing(_Connection(url)) as server, suppress(InvalidAction, KeyError):
        return server.ask("step", {"type": "list_tools"})["observation"]["tools"]
    raise ValueError("This OpenEnv environment has no tools, so remove environment.tool_schemas")


def _may_use_proxy(url: str) -> bool:
    return urlsplit(url).hostname not in ("localhost", "127.0.0.1", "::1")


def _text_field(schema: dict[str, Any]) -> str | None:
    """The field that takes the model's whole message, if an action needs nothing but one free text."""
    match schema.get("required"):
        case [name] if schema["properties"][name].get("type") == "string" and "enum" not in schema["properties"][name]:
            return name
    return None


def _turn(text: str, result: dict[str, Any]) -> Turn:
    return text, float(result["reward"] or 0), bool(result["done"])


def _tool_text(observation: dict[str, Any]) -> str:
    if observation.get("error"):
        return str({"error": observation["error"]["message"]})
    match observation.get("result"):
        case {"content": list(blocks)}:
            return "\n".join(block.get("text", f"[{block['type']}]") for block in blocks)
        case result:
            return _as_text(result)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
