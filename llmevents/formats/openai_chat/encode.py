"""Encodes requests for OpenAI Chat Completions and the servers that imitate it.

System messages keep their place in the list, each tool result is a message of its own, and a call's
arguments are JSON text. The servers differ on the name of the token limit, on how thinking is
turned on and sent back, and on which messages may follow each other. The provider's `Dialect`
decides each of these.
"""

import re

from llmevents.formats.encoding import (
    Dialect,
    Json,
    arguments_of,
    effort_of,
    given,
    result_text,
    url_of,
)
from llmevents.jsonvalue import dumps
from llmevents.message import Image, Message, Part, Text, Thinking, ToolCall, ToolResult
from llmevents.request import Request, Tool

CALL_ID = re.compile(r".{1,64}")


def path(request: Request) -> str:
    return "/chat/completions"


def history(messages: list[Message], dialect: Dialect) -> Json:
    wire: list[Json] = []
    for message in messages:
        if message.role == "assistant":
            turns = _assistant(message, dialect)
        elif message.role == "tool":
            turns = _results([part for part in message.parts if isinstance(part, ToolResult)])
        else:
            turns = [{"role": message.role, "content": _content(message.parts)}]
        for turn in turns:
            after_tool = wire and (wire[-1]["role"], turn["role"]) == ("tool", "user")
            if after_tool and not dialect.user_after_tool:
                wire.append({"role": "assistant", "content": "Done."})
            wire.append(turn)
    return {"messages": wire}


def options(request: Request, dialect: Dialect) -> Json:
    streaming = not request.buffered
    return given(
        model=request.model,
        stream=streaming,
        stream_options={"include_usage": True} if streaming and dialect.include_usage else None,
        tools=[tool_of(tool) for tool in request.tools],
        tool_choice=_tool_choice(request.tool_choice),
        temperature=request.temperature,
        **{dialect.max_tokens_field: request.max_tokens},
        **({} if request.thinking is None else _thinking(request.thinking, dialect)),
    )


def tool_of(tool: Tool | Json) -> Json:
    """Encode a tool declaration, for this format or Ollama's. A dict is sent unchanged."""
    if not isinstance(tool, Tool):
        return tool
    function = given(name=tool.name, description=tool.description, strict=tool.strict)
    return {"type": "function", "function": function | {"parameters": tool.parameters}}


def _tool_choice(choice: str | None) -> str | Json | None:
    if choice in (None, "auto", "none", "required"):
        return choice
    return {"type": "function", "function": {"name": choice}}


def _thinking(thinking: bool | int | str, dialect: Dialect) -> Json:
    on = thinking not in (False, "none")
    budget = thinking if type(thinking) is int else None
    effort = thinking if isinstance(thinking, str) and on else None
    if dialect.thinking_switch == "reasoning":
        return {"reasoning": given(max_tokens=budget, effort=effort) or {"enabled": on}}
    if dialect.thinking_switch == "enable":
        return given(enable_thinking=on, thinking_budget=budget, reasoning_effort=effort)
    # The remaining switches have no field for a token budget, so this raises if one was given.
    named = effort_of(thinking, "this provider")
    if dialect.thinking_switch == "type":
        return given(thinking={"type": "enabled" if on else "disabled"}, reasoning_effort=effort)
    if dialect.thinking_switch == "template":
        return given(chat_template_kwargs={"enable_thinking": on}, reasoning_effort=effort)
    return {"reasoning_effort": named}


def _content(parts: tuple[Part, ...]) -> str | list[Json]:
    if len(parts) == 1 and isinstance(parts[0], Text):
        return parts[0].text
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, Text)
        else {"type": "image_url", "image_url": {"url": url_of(part)}}
        for part in parts
        if isinstance(part, Text | Image)
    ]


def _results(results: list[ToolResult]) -> list[Json]:
    turns: list[Json] = [
        {"role": "tool", "tool_call_id": result.call_id, "content": result_text(result)}
        for result in results
    ]
    # A tool message holds only text, so its images follow in a user turn.
    images = tuple(part for result in results for part in result.content if isinstance(part, Image))
    return [*turns, {"role": "user", "content": _content(images)}] if images else turns


def _assistant(message: Message, dialect: Dialect) -> list[Json]:
    """Encode an assistant message as a list of one, or of none if it has no text or calls."""
    calls = [_call(part) for part in message.parts if isinstance(part, ToolCall)]
    if not (message.text or calls):
        return []
    turn: Json = {"role": "assistant", "content": message.text or None, **given(tool_calls=calls)}
    thoughts = [part for part in message.parts if isinstance(part, Thinking)]
    field = dialect.thinking_history
    if field == "details":
        details = [d for part in thoughts for d in part.provider_data.get("reasoning_details", ())]
        turn |= given(reasoning_details=details) or given(reasoning=message.thinking)
    elif field == "chunk" and thoughts:
        text = [{"type": "text", "text": message.text}] if message.text else []
        turn["content"] = [*map(_thinking_chunk, thoughts), *text]
    elif field != "chunk" and field and (message.thinking or dialect.thinking_always):
        turn[field] = message.thinking
    return [turn]


def _thinking_chunk(part: Thinking) -> Json:
    chunk = {"type": "thinking", "thinking": [{"type": "text", "text": part.text}]}
    return chunk | given(signature=part.provider_data.get("signature"))


def _call(call: ToolCall) -> Json:
    if call.kind == "custom" and call.provider_data.get("custom"):
        body = {"name": call.name, "input": call.raw_arguments}
        return {"id": call.id, "type": "custom", "custom": body}
    body = {"name": call.name, "arguments": dumps(arguments_of(call))}
    extra = given(extra_content=call.provider_data.get("extra_content"))
    return {"id": call.id, "type": "function", "function": body, **extra}
