"""The OpenAI-compatible endpoint: chat completions and the list of models. A request's key selects its episode."""

import asyncio
import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic
from agent_episode import Answer, Chat, Episode, Format, Refusal
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from vllm.entrypoints.openai.chat_completion import protocol

import train_grpo

MAX_BODY_BYTES = 16 << 20
MAX_STOP_STRINGS, MAX_STOP_LENGTH = 16, 1000
HONOURED = {
    "messages", "model", "tools", "tool_choice", "parallel_tool_calls", "max_tokens", "max_completion_tokens", "stop",
    "stream", "stream_options", "user", "request_id", "priority", "cache_salt",
}  # fmt: skip
# The run's settings decide these, so that trainer and engine describe one distribution.
OVERRULED = {
    "temperature", "top_p", "top_k", "min_p", "seed", "frequency_penalty", "presence_penalty", "repetition_penalty",
    "logit_bias", "reasoning_effort", "chat_template_kwargs",
}  # fmt: skip


class _Request(protocol.ChatCompletionRequest):
    stop: str | list[str] | None = []  # newer vLLM would allow only four


def make_app(chat_format: Format, episodes: Mapping[str, Episode]) -> FastAPI:
    """`episodes` are those under way, by their keys."""
    app, model = FastAPI(openapi_url=None), chat_format.files.name
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "train_grpo"}

    def episode_of(request: Request) -> Episode:
        episode = episodes.get(request.headers.get("authorization", "").partition(" ")[2].strip())
        if not episode:
            raise Refusal("The API key is that of no episode under way.", "invalid_api_key", status=401)
        return episode

    @app.exception_handler(Refusal)
    async def refuse(_: Request, error: Refusal) -> Response:
        fields = {"message": str(error), "type": "invalid_request_error", "param": error.param, "code": error.code}
        return Response(json.dumps({"error": fields}), error.status, media_type="application/json")

    @app.exception_handler(HTTPException)
    async def refuse_path(request: Request, error: HTTPException) -> Response:
        message = "Only POST /v1/chat/completions and GET /v1/models are served."
        return await refuse(request, Refusal(message, "unknown_url", status=error.status_code))

    @app.exception_handler(ClientDisconnect)
    async def ignore(*_: object) -> Response:
        return Response(status_code=400)

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        episode_of(request)
        return JSONResponse({"object": "list", "data": [card | {"max_model_len": chat_format.context}]})

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        episode_of(request)
        body = await _read_body(request)
        episode = episode_of(request)  # which may have ended meanwhile
        asked = _validated(body)
        episode.notices |= set(_overruled(asked, chat_format))
        answer = await _while_connected(request, episode, _chat(asked, body, chat_format))
        if asked.stream:
            return Response("".join(_events(answer, asked, model)), media_type="text/event-stream")
        return Response(_response(answer, model).model_dump_json(), media_type="application/json")

    return app


async def _read_body(request: Request) -> Any:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise Refusal(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", "request_too_large", status=413)
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The body is not JSON: {error}", "invalid_json") from None


def _validated(body: Any) -> protocol.ChatCompletionRequest:
    if not isinstance(body, dict):
        raise Refusal("The body must be a JSON object.", "invalid_value")
    try:
        asked = _Request.model_validate(dict(body))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        raise Refusal(f"{param or 'The request'}: {first['msg']}", "invalid_value", param) from None
    except Exception as error:  # vLLM's validators raise errors of several kinds
        raise Refusal(f"The request is not valid: {train_grpo.excerpt(error)}", "invalid_value") from None
    for name in sorted(_changed(asked) - HONOURED - OVERRULED):
        if not (name == "response_format" and asked.response_format.type == "text"):
            raise Refusal(f"{name} is not supported in training.", "unsupported_parameter", name)
    for name in ("functions", "function_call", "audio"):  # OpenAI's, which vLLM would drop in silence
        if body.get(name):
            raise Refusal(f"{name} is not supported in training.", "unsupported_parameter", name)
    if asked.tool_choice not in (None, "auto", "none"):
        raise Refusal("tool_choice must be auto or none, since no call is forced.", "unsupported_value", "tool_choice")
    return asked


def _changed(asked: protocol.ChatCompletionRequest) -> set[str]:
    """The fields that are neither null nor at their defaults."""
    fields = type(asked).model_fields
    given = asked.model_fields_set & fields.keys()
    return {
        name for name in given if vars(asked)[name] not in (None, fields[name].get_default(call_default_factory=True))
    }


def _overruled(asked: protocol.ChatCompletionRequest, chat_format: Format) -> Iterator[str]:
    generation = chat_format.generation
    ours = {"temperature": generation.temperature, "top_p": generation.top_p, "top_k": generation.top_k or -1}
    ours |= {"min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    for name in _changed(asked) & OVERRULED:
        value = getattr(asked, name)
        if name == "chat_template_kwargs" and value.items() <= chat_format.data.chat_template_kwargs.items():
            continue
        if value != ours.get(name, {}):
            yield name


def _chat(asked: protocol.ChatCompletionRequest, body: dict[str, Any], chat_format: Format) -> Chat:
    stop = tuple(filter(None, train_grpo.as_list(asked.stop)))
    if len(stop) > MAX_STOP_STRINGS or any(len(string) > MAX_STOP_LENGTH for string in stop):
        message = f"stop takes up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_LENGTH} characters."
        raise Refusal(message, "invalid_value", "stop")
    # Reading max_tokens as an attribute would warn that it is deprecated.
    max_tokens = vars(asked)["max_tokens"] if asked.max_completion_tokens is None else asked.max_completion_tokens
    if max_tokens is not None and max_tokens < 1:
        raise Refusal("max_tokens must be at least 1.", "invalid_value", "max_tokens")
    if not body["messages"]:
        raise Refusal("messages is empty.", "invalid_value", "messages")
    most_calls = 1 if asked.parallel_tool_calls is False else None
    try:
        messages = chat_format.plain_messages(body["messages"])
        tools = [train_grpo._tool_schema(tool) for tool in body.get("tools") or []]
    except Exception as error:  # vLLM's class lets many shapes of message through
        raise _unreadable(error) from None
    return Chat(messages, tools, max_tokens, stop, 0 if body.get("tool_choice") == "none" else most_calls)


def _unreadable(error: Exception) -> Refusal:
    problem = str(error) if isinstance(error, train_grpo.RunError) else train_grpo._row_problem(error)
    return Refusal(f"The chat cannot be shown to the model: {problem}", "invalid_value", "messages")


async def _while_connected(request: Request, episode: Episode, chat: Chat) -> Answer:
    answering, leaving = asyncio.create_task(episode.complete(chat)), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            raise ClientDisconnect
        error = answering.exception()
        if isinstance(error, Exception) and not isinstance(error, Refusal):  # a chat template may raise anything
            raise _unreadable(error) from error
        return answering.result()
    finally:
        answering.cancel()
        leaving.cancel()


def _message(answer: Answer) -> dict[str, Any]:
    message = answer.message
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    fields = {"role": "assistant", "content": message["content"], "tool_calls": calls}
    if calls and not message["content"]:
        fields["content"] = None
    if "reasoning" in message:
        fields |= dict.fromkeys(["reasoning", "reasoning_content"], message["reasoning"])
    return fields


def _usage(answer: Answer) -> protocol.UsageInfo:
    prompt, completion = answer.prompt_tokens, answer.completion_tokens
    return protocol.UsageInfo(prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion)


def _response(answer: Answer, model: str) -> protocol.ChatCompletionResponse:
    message = protocol.ChatMessage(**_message(answer))
    choice = protocol.ChatCompletionResponseChoice(index=0, message=message, finish_reason=answer.finish_reason)
    return protocol.ChatCompletionResponse(model=model, choices=[choice], usage=_usage(answer))


def _events(answer: Answer, asked: protocol.ChatCompletionRequest, model: str) -> Iterator[str]:
    """A stream's server-sent events. They are sent together, once the reply is complete."""
    message = _message(answer)
    deltas: list[dict[str, Any]] = [{"role": "assistant", "content": ""}]
    if "reasoning" in message:
        deltas.append({key: message[key] for key in ("reasoning", "reasoning_content")})
    if message["content"]:
        deltas.append({"content": message["content"]})
    deltas += [{"tool_calls": [call | {"index": index}]} for index, call in enumerate(message["tool_calls"])]
    choices = [[{"index": 0, "delta": delta}] for delta in deltas]
    choices.append([{"index": 0, "delta": {}, "finish_reason": answer.finish_reason}])
    first = protocol.ChatCompletionStreamResponse(model=model, choices=[])
    shared = {"id": first.id, "object": first.object, "created": first.created, "model": model}
    chunks = [protocol.ChatCompletionStreamResponse(**shared, choices=one) for one in choices]
    if asked.stream_options and asked.stream_options.include_usage:
        chunks.append(protocol.ChatCompletionStreamResponse(**shared, choices=[], usage=_usage(answer)))
    for chunk in chunks:
        yield f"data: {chunk.model_dump_json(exclude_unset=True)}\n\n"
    yield "data: [DONE]\n\n"
