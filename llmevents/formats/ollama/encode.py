"""Encodes requests for Ollama's /api/chat.

A message's content is one string, and its images, thinking and tool calls are separate fields.
Images must be bytes, not URLs. Tools are declared as in Chat Completions, but a call's arguments
are an object and not JSON text. There is no `tool_choice` field: "none" is expressed by declaring
no tools, and a call cannot be forced.
"""

import re
from collections.abc import Sequence

import attrs

from llmevents.formats import files, schemas
from llmevents.formats.encoding import arguments_of, forces_tool, given, result_text
from llmevents.formats.openai_chat.encode import tool_of
from llmevents.formats.target import Target
from llmevents.formats.thinking import thinking_for
from llmevents.values.errors import ConfigError
from llmevents.values.jsonvalue import Json
from llmevents.values.message import File, Image, Message, Part, ProviderPart, ToolCall, ToolResult
from llmevents.values.request import Request, Tool

CALL_ID = re.compile(r".+")


def path(request: Request, target: Target) -> str:
    return "/api/chat"


def hints(target: Target) -> set[str]:
    return set()


def takes(part: ProviderPart) -> bool:
    return False


def needs_user_first(target: Target) -> bool:
    return False


def history(messages: Sequence[Message], target: Target) -> Json:
    wire: list[Json] = []
    for message in messages:
        wire += [_result(part, target) for part in message.parts if isinstance(part, ToolResult)]
        text = _with_files(message.text, message.parts, target)
        fields = given(
            images=_images(message.parts),
            tool_calls=[_call(part) for part in message.parts if isinstance(part, ToolCall)],
        )
        if text or fields:
            fields |= given(thinking=message.thinking)
            wire.append({"role": message.role, "content": text, **fields})
    return {"messages": wire}


def options(request: Request, target: Target) -> Json:
    if any(isinstance(tool, Tool) and tool.strict for tool in request.tools):
        target.leave_out("strict=True")
    tools = [attrs.evolve(t, strict=None) if isinstance(t, Tool) else t for t in request.tools]
    if forces_tool(request):
        raise ConfigError('Ollama cannot force a tool call: tool_choice is "auto" or "none"')
    return given(
        model=request.model,
        stream=not request.buffered,
        tools=[tool_of(tool) for tool in tools if request.tool_choice != "none"],
        think=thinking_for(request, target),
        format=request.output and schemas.for_output(request.output, target),
        options=given(
            num_predict=request.max_tokens, temperature=request.temperature, stop=list(request.stop)
        ),
    )


def _with_files(text: str, parts: Sequence[Part], target: Target) -> str:
    """The text files among the parts, and then the text."""
    attached = [part for part in parts if isinstance(part, File)]
    for file in attached:
        if not files.is_inline_text(file):
            raise files.cannot_take(file, target, "only text, as bytes")
    return "\n\n".join(filter(None, [*map(files.quoted, attached), text]))


def _images(parts: Sequence[Part]) -> list[str]:
    images = [part for part in parts if isinstance(part, Image)]
    return [files.base64_of(files.require_data(image, "Ollama")) for image in images]


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "function": {"name": call.name, "arguments": arguments_of(call)}}


def _result(result: ToolResult, target: Target) -> Json:
    fields = given(
        tool_name=result.name, tool_call_id=result.call_id, images=_images(result.content)
    )
    text = _with_files(result_text(result), result.content, target)
    return {"role": "tool", "content": text, **fields}
