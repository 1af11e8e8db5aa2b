"""Encodes requests for Gemini's Interactions API.

The history is a flat list of steps, which is sent whole each time, so the server need store none.
"""

import re
from collections.abc import Iterator, Sequence

from llmevents.formats import files, schemas
from llmevents.formats.encoding import arguments_of, effort_of, given, stop_sequences, system_texts
from llmevents.formats.gemini_interactions import MEDIA
from llmevents.formats.target import Target
from llmevents.formats.thinking import thinking_for
from llmevents.values.jsonvalue import Json
from llmevents.values.message import (
    File,
    Image,
    Message,
    Part,
    ProviderPart,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
)
from llmevents.values.request import Request, Tool

CALL_ID = re.compile(r".+")
_MODES = {"auto": "auto", "none": "none", "required": "any"}


def path(request: Request, target: Target) -> str:
    return "/v1beta/interactions"


def hints(target: Target) -> set[str]:
    return set()


def takes(part: ProviderPart) -> bool:
    return part.kind in MEDIA


def needs_user_first(target: Target) -> bool:
    return True


def history(messages: Sequence[Message], target: Target) -> Json:
    steps = [step for m in messages if m.role != "system" for step in _steps(m, target)]
    return given(system_instruction="\n\n".join(system_texts(messages))) | {"input": steps}


def options(request: Request, target: Target) -> Json:
    if any(isinstance(tool, Tool) and tool.strict for tool in request.tools):
        target.leave_out("strict=True")
    choice = request.tool_choice
    named = {"allowed_tools": {"mode": "any", "tools": [choice]}} if choice else None
    schema = request.output and schemas.for_output(request.output, target)
    return given(
        model=request.model,
        stream=not request.buffered,
        store=False,
        tools=list(map(_tool, request.tools)),
        response_format=schema
        and {"type": "text", "mime_type": "application/json", "schema": schema},
        generation_config=given(
            max_output_tokens=request.max_tokens,
            temperature=request.temperature,
            stop_sequences=stop_sequences(request, target, 5),
            tool_choice=_MODES.get(choice or "", named),
            **_thinking(request, target),
        ),
    )


def _thinking(request: Request, target: Target) -> Json:
    if (setting := thinking_for(request, target)) is None:
        return {}
    if setting is False:
        target.warn("This format cannot turn thinking off, so the least is asked for.")
        return {"thinking_level": "minimal"}
    is_default = request.thinking is True
    level = None if is_default else effort_of(request.thinking or "minimal", target.format)
    return {"thinking_level": level, "thinking_summaries": "auto"}


def _tool(tool: Tool | Json) -> Json:
    if not isinstance(tool, Tool):
        return tool
    fields = given(description=tool.description, parameters=tool.parameters)
    return {"type": "function", "name": tool.name, **fields}


def _steps(message: Message, target: Target) -> Iterator[Json]:
    kind = "model_output" if message.role == "assistant" else "user_input"
    content: list[Json] = []
    for part in message.parts:
        if (step := _own_step(part, target)) is None:
            content.append(_content(part, target))
            continue
        yield from [{"type": kind, "content": content}] if content else []
        yield step
        content = []
    yield from [{"type": kind, "content": content}] if content else []


def _own_step(part: Part, target: Target) -> Json | None:
    """This is `None` for a part that is content."""
    signed = (
        given(signature=part.provider_data.get("signature"))
        if isinstance(part, Thinking | ToolCall)
        else {}
    )
    match part:
        case Thinking():
            summary = [{"type": "text", "text": part.text}] if part.text else []
            return {"type": "thought", **signed, **given(summary=summary)}
        case ToolCall():
            call = {"id": part.id, "name": part.name, "arguments": arguments_of(part)}
            return {"type": "function_call", **call, **signed}
        case ToolResult():
            result = [_content(each, target) for each in part.content]
            fields = given(name=part.name, is_error=part.is_error or None)
            return {"type": "function_result", "call_id": part.call_id, "result": result, **fields}
        case ProviderPart() if part.kind not in MEDIA:
            return {"type": part.kind, **part.data}
    return None


def _content(part: Part, target: Target) -> Json:
    if isinstance(part, ProviderPart):
        return {"type": part.kind, **part.data}
    if isinstance(part, File) and files.is_inline_text(part):
        return {"type": "text", "text": files.quoted(part)}
    if not isinstance(part, Image | File):
        assert isinstance(part, Text)
        return {"type": "text", "text": part.text}
    family = "image" if isinstance(part, Image) else (part.media_type or "").partition("/")[0]
    address = part.url or getattr(part, "id", None)
    source = {"uri": address} if part.data is None else {"data": files.base64_of(part)}
    kind = family if family in MEDIA else "document"
    return {"type": kind, **source, **given(mime_type=part.media_type)}
