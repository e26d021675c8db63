"""A verifiers harness that chats and calls the task's tools, within the process of verifiers_process.py.

verifiers' own `null` harness does the same, but installs packages and starts a Python for each turn of the user.
"""

import json
import ssl
from contextlib import AsyncExitStack
from typing import Any

import openai
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

__all__ = ["ChatHarness"]

TLS = ssl.create_default_context()  # slow to make, so the clients share it


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> vf.ProgramResult:
        messages = _first_messages(*self.resolve_prompt(data))
        servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        http = openai.DefaultAsyncHttpxClient(verify=TLS)
        client = openai.AsyncOpenAI(base_url=endpoint, api_key=secret, timeout=None, max_retries=0, http_client=http)
        async with client, AsyncExitStack() as stack:
            tools: Any
            tools, routes, connections = await connect_mcp({"mcpServers": servers}, stack)
            while True:
                try:
                    response = await client.chat.completions.create(
                        model=ctx.model, messages=messages, tools=tools or openai.omit
                    )
                except openai.APIStatusError as error:  # also how verifiers stops an episode, which it then scores
                    return vf.ProgramResult(exit_code=1, stdout="", stderr=str(error))
                reply = response.choices[0].message.model_dump(exclude_none=True)
                if not reply.get("tool_calls"):
                    return vf.ProgramResult(exit_code=0, stdout="", stderr="")
                messages.append(reply)
                for call in reply["tool_calls"]:
                    name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
                    content = f"error: call one of {', '.join(routes)} with a JSON object"
                    if name in routes and isinstance(arguments, dict):
                        content = await call_mcp(connections, routes, name, arguments)
                    messages.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": content})


def _first_messages(system_prompt: str | None, prompt: str | vf.Messages | None) -> list[Any]:
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    if isinstance(prompt, str):
        return [*system, {"role": "user", "content": prompt}]
    return [*system, *map(message_to_wire, prompt or [])]
