"""Agents, as users write them."""

import asyncio
import json
import os
import sys
import threading
import zlib
from contextlib import suppress
from urllib.parse import urlsplit

import openai
from example_environments import Chat, add, mul


def user(text):
    return {"role": "user", "content": text}


async def ask(client, messages, **options):
    response = await client.chat.completions.create(model="any", messages=messages, **options)
    return {"role": "assistant", "content": response.choices[0].message.content}


async def chat(base_url, api_key, prompt, **row):
    """Plays the class Chat."""
    client, game, messages = openai.AsyncOpenAI(base_url=base_url, api_key=api_key), Chat(row), [user(prompt)]
    while True:
        messages.append(await ask(client, messages, temperature=0.123))
        result = game.step(messages[-1])
        if isinstance(result, float):
            return result
        messages += [user(result)] if isinstance(result, str) else result


def blocking_chat(base_url, api_key, prompt):
    """Not async, and it leaves the reward to `rewards`."""
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    first = client.chat.completions.create(model="any", messages=[user(prompt)]).choices[0].message
    client.chat.completions.create(model="any", messages=[user(prompt), first, user("Sure?")])


async def rewriting(base_url, api_key, prompt, log):
    """Two turns, three sub-agents at once, a second branch, and a last turn on a summary. It logs each request."""
    client, requests = openai.AsyncOpenAI(base_url=base_url, api_key=api_key), []

    async def turn(messages, **options):
        requests.append(messages)
        stream = await client.chat.completions.create(
            model="any", messages=messages, max_tokens=10, stream=True, **options
        )
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
        return [*messages, {"role": "assistant", "content": text}]

    first = await turn([user(prompt)], stop=list("aeiou"))
    second = await turn([*first, user("More")])
    votes = await asyncio.gather(*(turn([user("Vote")]) for _ in range(3)))
    await turn([*first, user("Else")])
    digest = zlib.crc32("".join(sorted(vote[-1]["content"] for vote in votes)).encode())
    await turn([user(f"So far: {digest % 1000}")])
    with open(log, "a") as file:
        file.write(json.dumps(requests) + "\n")
    return zlib.crc32(second[-1]["content"].encode()) % 100 / 100


async def with_a_framework(base_url, api_key, prompt):
    """The OpenAI Agents SDK, with tools."""
    import agents

    agents.set_tracing_disabled(True)  # which would send traces to OpenAI
    results = []

    @agents.function_tool
    def bad(a: int, b: int) -> str:
        """Fails."""
        raise ValueError("no luck")

    class Hooks(agents.RunHooks):
        async def on_tool_end(self, context, agent, tool, result):
            results.append(str(result))

    model = agents.OpenAIChatCompletionsModel("any", openai.AsyncOpenAI(base_url=base_url, api_key=api_key))
    tools = [agents.function_tool(add), agents.function_tool(mul), bad]
    try:
        await agents.Runner.run(agents.Agent("solver", model=model, tools=tools), prompt, hooks=Hooks())
    except agents.ModelBehaviorError:  # such as a call of an unknown tool
        return -1.0
    return sum(int(result) for result in results if result.isdigit()) / 10


async def leave_in_the_middle(base_url, api_key, prompt):
    address, body = urlsplit(base_url), json.dumps({"messages": [user(f"{prompt} Never mind.")]})
    _, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {api_key}\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    writer.close()
    await writer.wait_closed()


async def unruly(base_url, api_key, prompt, how):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    if how == "lazy":
        return 1.0
    if how == "disconnects":
        await leave_in_the_middle(base_url, api_key, prompt)
    messages = [user(prompt), await ask(client, [user(prompt)], max_tokens=8)]
    match how:
        case "raises":
            raise KeyError(api_key)
        case "exits":
            sys.exit(1)
        case "waits":
            await asyncio.Event().wait()
        case "blocks":
            with suppress(Exception):
                threading.Event().wait()
        case "forgets":
            return None
        case "crashes":
            os._exit(1)
        case "talks":
            while True:
                messages += [user("Go"), await ask(client, [*messages, user("Go")], max_tokens=2)]
    return zlib.crc32(messages[-1]["content"].encode()) % 100 / 100
