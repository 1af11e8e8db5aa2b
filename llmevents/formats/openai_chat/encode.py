"""Encodes requests for OpenAI Chat Completions and the servers that imitate it.

System messages keep their place in the list if the server allows it, each tool result is a message
of its own, and a call's arguments are JSON text. The servers differ on the name of the token limit,
on how thinking is turned on and sent back, and on which messages may follow each other. The
provider's `Dialect` decides each of these.
"""

import re
from collections.abc import Sequence

from llmevents.formats import schemas
from llmevents.formats.encoding import (
    AFTER_RESULTS,
    arguments_of,
    attachments,
    cache_mark,
    chosen_own_tool,
    effort_of,
    forces_tool,
    given,
    plain_text,
    result_text,
    stop_sequences,
)
from llmevents.formats.models import model_of
from llmevents.formats.openai_chat.content import PART_TYPES, content_of, join_content
from llmevents.formats.target import Target
from llmevents.formats.thinking import temperature_for, thinking_for
from llmevents.values.errors import ConfigError
from llmevents.values.jsonvalue import Json, dumps
from llmevents.values.message import Message, ProviderPart, Text, Thinking, ToolCall, ToolResult
from llmevents.values.request import Request, Tool

CALL_ID = re.compile(r".{1,64}")


def path(request: Request, target: Target) -> str:
    return "/chat/completions"


def hints(target: Target) -> set[str]:
    dialect = target.dialect
    marks = dialect.cache_marks != "none"
    has_place = {
        "name": bool(dialect.named_roles),
        "detail": True,
        "cache_control": marks or model_of(target).cache_breakpoints,
        "tool_cache_control": marks,
        "cache": dialect.cache_marks == "all" or (marks and "claude" in target.model),
        "reasoning_details": dialect.thinking_history in ("details", "same"),
        "thinking_blocks": dialect.thinking_history == "same",
    }
    return {name for name, taken in has_place.items() if taken}


def takes(part: ProviderPart) -> bool:
    return part.kind in PART_TYPES


def needs_user_first(target: Target) -> bool:
    return target.dialect.turns == "template"


def history(messages: Sequence[Message], target: Target) -> Json:
    dialect = target.dialect
    if dialect.turns == "template":
        messages = sorted(messages, key=lambda message: message.role != "system")
    wire: list[Json] = []
    for turn in (turn for message in messages for turn in _turns(message, target)):
        last, role = wire[-1] if wire else {}, turn["role"]
        if not dialect.user_after_tool and (last.get("role"), role) == ("tool", "user"):
            wire.append({"role": "assistant", "content": AFTER_RESULTS})
        may_join = dialect.turns != "any" and last.get("role") == role != "tool"
        if may_join and last.get("name") == turn.get("name"):
            wire[-1] = last | turn | {"content": join_content(last["content"], turn["content"])}
        else:
            wire.append(turn)
    return {"messages": wire}


def options(request: Request, target: Target) -> Json:
    streaming, dialect = not request.buffered, target.dialect
    return given(
        model=request.model,
        stream=streaming,
        stream_options={"include_usage": True} if streaming and dialect.include_usage else None,
        tools=[tool_of(tool) for tool in request.tools],
        tool_choice=_tool_choice(request),
        temperature=temperature_for(request, target),
        stop=stop_sequences(request, target, dialect.max_stops),
        response_format=_response_format(request, target),
        **{dialect.max_tokens_field: request.max_tokens},
        **_thinking(request, target),
    )


def tool_of(tool: Tool | Json) -> Json:
    """Encode a tool declaration, for this format or Ollama's. A dict is sent unchanged."""
    if not isinstance(tool, Tool):
        return tool
    function = given(name=tool.name, description=tool.description, strict=tool.strict)
    function["parameters"] = tool.parameters
    return {"type": "function", "function": function, **given(cache_control=cache_mark(tool))}


def _tool_choice(request: Request) -> str | Json | None:
    choice = request.tool_choice
    if choice in (None, "auto", "none", "required"):
        return choice
    kind = "custom" if chosen_own_tool(request).get("type") == "custom" else "function"
    return {"type": kind, kind: {"name": choice}}


def _response_format(request: Request, target: Target) -> Json | None:
    if request.output is None:
        return None
    if target.dialect.schemas == "none":
        raise ConfigError(
            f"{target.provider} takes no output schema in this format: "
            'pass format="openai-responses" to Client'
        )
    return {"type": "json_schema", "json_schema": schemas.for_openai(request, target)}


def _thinking(request: Request, target: Target) -> Json:
    thinking, dialect = thinking_for(request, target), target.dialect
    if forces_tool(request) and not dialect.forces_while_thinking:
        if thinking:
            raise ConfigError(
                f"{target.provider} cannot be forced to call a tool while it thinks: "
                'pass thinking=False, or tool_choice="auto"'
            )
        thinking = False  # Its models think unless they are told not to.
    if thinking is None:
        return {}
    on = thinking is not False
    budget = thinking if type(thinking) is int else None
    effort = thinking if isinstance(thinking, str) else None
    if dialect.thinking_switch == "reasoning":
        return {"reasoning": given(max_tokens=budget, effort=effort) or {"enabled": on}}
    if dialect.thinking_switch == "enable":
        return given(enable_thinking=on, thinking_budget=budget, reasoning_effort=effort)
    # The remaining switches have no field for a token budget, so this raises if one was given.
    named = effort_of(thinking, target.provider)
    if dialect.thinking_switch == "type":
        return given(thinking={"type": "enabled" if on else "disabled"}, reasoning_effort=effort)
    if dialect.thinking_switch == "template":
        names = filter(None, ("enable_thinking", model_of(target).template_switch))
        return given(chat_template_kwargs=dict.fromkeys(names, on), reasoning_effort=effort)
    return {"reasoning_effort": named}


def _turns(message: Message, target: Target) -> list[Json]:
    if message.role == "tool":
        return _results([part for part in message.parts if isinstance(part, ToolResult)], target)
    if (text := plain_text(message)) and not target.dialect.thinking_always:
        return [{"role": message.role, "content": text}]
    turn = {"role": message.role, **given(name=_name(message, target))}
    if message.role != "assistant":
        return [turn | {"content": content_of(message.parts, target)}]
    calls = [_call(part, target) for part in message.parts if isinstance(part, ToolCall)]
    if not (message.text or calls):
        return []
    texts = [part for part in message.parts if isinstance(part, Text)]
    content = content_of(texts, target) if any(map(cache_mark, texts)) else message.text or None
    return [turn | {"content": content} | given(tool_calls=calls) | _thoughts(message, target)]


def _name(message: Message, target: Target) -> str | None:
    name = message.provider_data.get("name")
    if name and message.role not in target.dialect.named_roles:
        target.leave_out(f"the name of a message from the {message.role}")
        return None
    return re.sub(r"[\s<|\\/>]", "_", str(name or ""))[:64]  # OpenAI refuses these characters.


def _results(results: list[ToolResult], target: Target) -> list[Json]:
    turns: list[Json] = []
    for result in results:
        marks = [cache_mark(item) for item in result.content if isinstance(item, Text)]
        data = given(cache_control=next(filter(None, marks), None))
        content = content_of([Text(result_text(result), provider_data=data)], target)
        turns.append({"role": "tool", "tool_call_id": result.call_id, "content": content})
    # A tool message holds only text, so its images and files follow in a user turn.
    rest = attachments(results)
    return [*turns, {"role": "user", "content": content_of(rest, target)}] if rest else turns


def _thoughts(message: Message, target: Target) -> Json:
    """The fields of an assistant message that carry its thinking."""
    thoughts = [part for part in message.parts if isinstance(part, Thinking)]
    field, data = target.dialect.thinking_history, message.provider_data
    details = [d for part in thoughts for d in part.provider_data.get("reasoning_details", ())]
    signed = given(reasoning_details=details or data.get("reasoning_details"))
    if field == "details":
        return signed or given(reasoning=message.thinking)
    if field == "same":
        text = {data["thinking_field"]: message.thinking} if data.get("thinking_field") else {}
        return signed | given(**text, thinking_blocks=data.get("thinking_blocks"))
    if field == "chunk":
        answer = [{"type": "text", "text": message.text}] if message.text else []
        return {"content": [*map(_thinking_chunk, thoughts), *answer]} if thoughts else {}
    is_sent = field and (message.thinking or target.dialect.thinking_always)
    return {field: message.thinking} if is_sent else {}


def _thinking_chunk(part: Thinking) -> Json:
    chunk = {"type": "thinking", "thinking": [{"type": "text", "text": part.text}]}
    return chunk | given(signature=part.provider_data.get("signature"))


def _call(call: ToolCall, target: Target) -> Json:
    mark = given(cache_control=cache_mark(call)) if target.dialect.cache_marks != "none" else {}
    if call.kind == "custom" and call.provider_data.get("custom"):
        body = {"name": call.name, "input": call.raw_arguments}
        return {"id": call.id, "type": "custom", "custom": body, **mark}
    body = {"name": call.name, "arguments": dumps(arguments_of(call))}
    extra = given(extra_content=call.provider_data.get("extra_content"))
    return {"id": call.id, "type": "function", "function": body, **extra, **mark}
