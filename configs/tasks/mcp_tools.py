"""The tools of an MCP server. docs/bridges.md describes it.

environment:
  name: "configs/tasks/mcp_tools.py:Session"
  tool_schemas: "configs/tasks/mcp_tools.py:list_tools"
  kwargs: {server: "http://127.0.0.1:8000/mcp"}
"""

import functools
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, MCPError, StdioServerParameters
from mcp.types import (
    CONNECTION_CLOSED,
    CallToolResult,
    ContentBlock,
    EmbeddedResource,
    ImageContent,
    TextContent,
    TextResourceContents,
)

LISTING_SECONDS = 60

Server = str | tuple[str, ...]  # a URL or a Python file, or else a command


class Session:
    """An episode's own connection, which is opened at its first call."""

    gives_reward = False

    def __init__(self, row: dict[str, Any], server: str | list[str], only: object = None, images: bool = False) -> None:
        self.server, self.shows_images = _hashable(server), images
        self.stack = ExitStack()
        self.connection: tuple[BlockingPortal, Client] | None = None

    def call_tool(self, name: str, arguments: dict[str, Any]) -> str | list[object]:
        try:
            self.connection = self.connection or self.stack.enter_context(_connect(self.server))
            portal, client = self.connection
            result = portal.call(client.call_tool, name, arguments)
        except Exception as error:
            cause = _cause(error)
            if isinstance(cause, MCPError) and cause.code != CONNECTION_CLOSED:  # the server refused the model's call
                raise RuntimeError(cause.message) from None
            raise ConnectionError(f"The call to the MCP server failed: {cause!r}") from None
        if result.is_error:
            raise RuntimeError(_text_of(result))
        if self.shows_images and any(isinstance(block, ImageContent) for block in result.content):
            return [block.model_dump() if isinstance(block, ImageContent) else _text(block) for block in result.content]
        return _text_of(result)

    def step(self, message: dict[str, Any]) -> float:
        """A message without a call ends the episode. MCP has no rewards, so those of the config grade it."""
        return 0.0

    def close(self) -> None:
        self.stack.close()


def list_tools(
    row: dict[str, Any], server: str | list[str], only: str | list[str] | None = None, images: object = None
) -> list[dict[str, Any]]:
    """The schemas of the server's tools, or of those that `only` names."""
    schemas = _schemas(_hashable(server))
    if isinstance(schemas, Exception):
        raise ConnectionError(f"The MCP server {server} gave no tools: {schemas!r}. A URL usually ends in /mcp.")
    only = [only] if isinstance(only, str) else only
    if unknown := [name for name in only or [] if name not in schemas]:
        raise ValueError(f"The MCP server has no tool {unknown[0]!r}. It has {', '.join(schemas)}.")
    return [schemas[name] for name in only or schemas]


@functools.cache
def _schemas(server: Server) -> dict[str, dict[str, Any]] | Exception:
    """A failure is cached too, or every row would wait for it again."""
    schemas: dict[str, dict[str, Any]] = {}
    cursor = None
    try:
        with _connect(server, LISTING_SECONDS) as (portal, client):
            while True:
                page = portal.call(functools.partial(client.list_tools, cursor=cursor))
                schemas |= {tool.name: tool.model_dump(mode="json", by_alias=True) for tool in page.tools}
                if not (cursor := page.next_cursor):
                    return schemas or LookupError("its list is empty")
    except Exception as error:
        return _cause(error)


def _cause(error: Exception) -> Exception:
    """The client's task groups wrap an error in groups that say nothing."""
    return _cause(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


@contextmanager
def _connect(server: Server, seconds: float | None = None) -> Iterator[tuple[BlockingPortal, Client]]:
    """The client must be opened and closed by one task, so it gets an event loop on a thread of its own."""
    client = Client(_transport(server), read_timeout_seconds=seconds)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
        yield portal, client


def _transport(server: Server) -> str | StdioServerParameters:
    if isinstance(server, str):
        if server.startswith(("http://", "https://")):
            return server
        files = [file for file in (Path(server), Path(__file__).parent / server) if file.is_file()]
        if not server.endswith(".py") or not files:
            raise ValueError("`server` must be a URL, a FILE.py from the working directory, or a command as a list")
        server = (sys.executable, str(files[0]))
    return StdioServerParameters(command=server[0], args=list(server[1:]), env=dict(os.environ))


def _hashable(server: str | list[str]) -> Server:
    return server if isinstance(server, str) else tuple(map(str, server))


def _text_of(result: CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(map(_text, result.content))


def _text(block: ContentBlock) -> str:
    part = block.resource if isinstance(block, EmbeddedResource) else block
    return part.text if isinstance(part, TextContent | TextResourceContents) else f"[{block.type}]"
