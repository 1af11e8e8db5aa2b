"""Encodes requests for Ollama's /api/chat.

A message's content is one string, and its images, thinking and tool calls are separate fields.
Images must be bytes, not URLs. Tools are declared as in Chat Completions, but a call's arguments
are an object and not JSON text. There is no `tool_choice` field: "none" is expressed by declaring
no tools, and a call cannot be forced.
"""

import re

from llmevents.errors import ConfigError
from llmevents.formats.encoding import (
    Dialect,
    Json,
    arguments_of,
    base64_of,
    effort_of,
    given,
    require_data,
    result_text,
)
from llmevents.formats.openai_chat.encode import tool_of
from llmevents.message import Image, Message, Part, ToolCall, ToolResult
from llmevents.request import Request

CALL_ID = re.compile(r".+")


def path(request: Request) -> str:
    return "/api/chat"


def history(messages: list[Message], dialect: Dialect) -> Json:
    wire: list[Json] = []
    for message in messages:
        wire += [_result(part) for part in message.parts if isinstance(part, ToolResult)]
        fields = given(
            images=_images(message.parts),
            tool_calls=[_call(part) for part in message.parts if isinstance(part, ToolCall)],
        )
        if message.text or fields:
            fields |= given(thinking=message.thinking)
            wire.append({"role": message.role, "content": message.text, **fields})
    return {"messages": wire}


def options(request: Request, dialect: Dialect) -> Json:
    if request.tool_choice not in (None, "auto", "none"):
        raise ConfigError('Ollama cannot force a tool call: tool_choice is "auto" or "none"')
    think = request.thinking
    if not isinstance(think, bool | None):
        think = effort_of(think, "Ollama") != "none" and think
    return given(
        model=request.model,
        stream=not request.buffered,
        tools=[tool_of(tool) for tool in request.tools if request.tool_choice != "none"],
        think=think,
        options=given(num_predict=request.max_tokens, temperature=request.temperature),
    )


def _images(parts: tuple[Part, ...]) -> list[str]:
    return [base64_of(require_data(part, "Ollama")) for part in parts if isinstance(part, Image)]


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "function": {"name": call.name, "arguments": arguments_of(call)}}


def _result(result: ToolResult) -> Json:
    fields = given(
        tool_name=result.name, tool_call_id=result.call_id, images=_images(result.content)
    )
    return {"role": "tool", "content": result_text(result), **fields}
