"""Encodes requests for the OpenAI Responses API.

The history is a flat list of items, in which reasoning, tool calls and tool results stand beside
the messages. Leading system messages go in `instructions`. Requests set `store` to false, so
earlier replies are sent back in full, rebuilt from the items that the decoder kept in each part's
provider data. The shape of a tool result depends on the type of the call that it answers.
"""

import re
from collections.abc import Sequence

from llmevents.formats import files, schemas
from llmevents.formats.encoding import (
    attachments,
    cache_mark,
    chosen_own_tool,
    effort_of,
    given,
    result_text,
)
from llmevents.formats.hints import BREAKPOINT
from llmevents.formats.models import family_of, model_of
from llmevents.formats.openai_responses.items import BUILT_IN_CALLS, USER_ITEMS, VIDEO_CALLS
from llmevents.formats.target import Target
from llmevents.formats.thinking import temperature_for, thinking_for
from llmevents.values import media
from llmevents.values.errors import ConfigError
from llmevents.values.jsonvalue import Json, dumps, loads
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

CALL_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
_CONTENT_TYPES = ("input_text", "input_image", "input_file", "input_audio")


def path(request: Request, target: Target) -> str:
    return "/responses"


def hints(target: Target) -> set[str]:
    return {"detail", "cache_control"} if model_of(target).cache_breakpoints else {"detail"}


def takes(part: ProviderPart) -> bool:
    return part.kind in _CONTENT_TYPES or _is_item(part)


def _is_item(part: Part) -> bool:
    return isinstance(part, ProviderPart) and bool(USER_ITEMS.fullmatch(part.kind))


def needs_user_first(target: Target) -> bool:
    return target.dialect.turns == "template"


def history(messages: Sequence[Message], target: Target) -> Json:
    instructions: list[str] = []
    wire: list[Json] = []
    calls: dict[str, Json] = {}
    for message in messages:
        if message.role == "assistant":
            wire += (items := _reply(message))
            calls |= {
                item["call_id"]: item for item in items if isinstance(item.get("call_id"), str)
            }
        elif message.role == "tool":
            results = [part for part in message.parts if isinstance(part, ToolResult)]
            wire += [_result(result, calls.get(result.call_id, {}), target) for result in results]
        elif message.role == "system" and _is_instruction(message, wire, target):
            instructions.append(message.text)
        else:
            wire += [_input_part(part, target) for part in message.parts if _is_item(part)]
            if said := [part for part in message.parts if not _is_item(part)]:
                wire.append({"role": message.role, "content": _content(said, target)})
    return given(instructions="\n\n".join(instructions)) | {"input": wire}


def _is_instruction(message: Message, wire: list[Json], target: Target) -> bool:
    """`instructions` has no place for a cache mark."""
    is_first = not wire and not any(map(cache_mark, message.parts))
    return is_first or target.dialect.turns == "template"


def options(request: Request, target: Target) -> Json:
    if request.stop:
        raise ConfigError(
            'the Responses API has no stop sequences: pass format="openai-chat" to Client'
        )
    thinking, family = thinking_for(request, target), family_of(target)
    when = target.dialect.encrypted_reasoning
    may_think = family is None or family.thinks
    asks = may_think and (when == "always" or (when == "thinking" and thinking))
    format = request.output and {"type": "json_schema", **schemas.for_openai(request, target)}
    return given(
        model=request.model,
        stream=not request.buffered,
        store=False,  # The default keeps the conversation on the provider's servers.
        include=["reasoning.encrypted_content"] if asks else None,
        tools=[_tool(tool) for tool in request.tools],
        tool_choice=_tool_choice(request),
        max_output_tokens=request.max_tokens,
        temperature=temperature_for(request, target),
        text=given(format=format),
        reasoning=None if thinking is None else _reasoning(thinking),
    )


def _tool_choice(request: Request) -> str | Json | None:
    if request.tool_choice in (None, "auto", "none", "required"):
        return request.tool_choice
    own = chosen_own_tool(request)
    if own.get("type") in (None, "custom"):
        return {"type": own.get("type", "function"), "name": request.tool_choice}
    return given(type=own["type"], server_label=own.get("server_label"))


def _reasoning(thinking: bool | int | str) -> Json:
    effort = effort_of(thinking, "the Responses API")
    return given(effort=effort, summary=None if effort == "none" else "auto")


def _tool(tool: Tool | Json) -> Json:
    if not isinstance(tool, Tool):
        return tool
    # `strict` is always sent, because the server makes the schema strict if the field is absent.
    fields = given(name=tool.name, description=tool.description, strict=bool(tool.strict))
    return {"type": "function", **fields, "parameters": tool.parameters}


def _content(parts: Sequence[Part], target: Target) -> str | list[Json]:
    if len(parts) == 1 and isinstance(parts[0], Text) and not cache_mark(parts[0]):
        return parts[0].text
    marks = (BREAKPOINT if cache_mark(part) else {} for part in parts)
    return [_input_part(part, target) | mark for part, mark in zip(parts, marks, strict=True)]


def _input_part(part: Part, target: Target) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, ProviderPart):
        return {"type": part.kind, **part.data}
    assert isinstance(part, Image | File)
    image = {"type": "input_image", "detail": part.provider_data.get("detail", "auto")}
    if isinstance(part, Image):
        return image | {"image_url": files.url_of(part)}
    kind = media.kind_of(part.media_type)
    if kind == "video" or (kind == "audio" and part.url):
        raise files.cannot_take(part, target, "documents and text, and audio as bytes or by id")
    if kind == "audio":
        clip = {"file_id": part.id} if part.id else {"audio_url": files.url_of(part)}
        return {"type": "input_audio", **clip}
    if part.data is None:
        source = given(file_id=part.id, file_url=part.url)
        return (image if kind == "image" else {"type": "input_file"}) | source
    return {"type": "input_file", "filename": files.name_of(part), "file_data": files.url_of(part)}


def _reply(message: Message) -> list[Json]:
    """Encode an assistant message as a list of items.

    The server rejects a reasoning item without the item that followed it, and rejects that item's
    id without the reasoning. Reasoning is therefore held back until an item follows it. Once a
    reasoning item has had to be dropped, later items are sent without their ids.
    """
    wire: list[Json] = []
    reasoning: list[Json] = []
    orphaned = False
    for part in message.parts:
        if isinstance(part, Thinking):
            item = part.provider_data.get("item")
            if item and (item.get("encrypted_content") or item.get("content")):
                reasoning.append(item)
            else:
                # This item has an id but no content, and with `store: false` the server has not
                # kept the content either.
                orphaned = orphaned or bool(item)
        elif item := _item(part, wire[-1] if wire and not reasoning else {}, keep_id=not orphaned):
            wire += [*(reasoning if message.complete or "id" in item else ()), item]
            reasoning = []
    return wire


def _item(part: Part, before: Json, *, keep_id: bool) -> Json | None:
    """Encode one part as an item, or return `None` if it adds no item.

    `before` is the previous item. Text that came from the same message item is appended to it in
    place. A provider part is dropped if it is unfinished or cannot be sent with its id.
    """
    if isinstance(part, ProviderPart):
        whole = part.data.get("status") != "in_progress" and "id" in part.data
        return part.data if whole and keep_id else None
    assert isinstance(part, Text | ToolCall)
    item = {k: v for k, v in part.provider_data.get("item", {}).items() if keep_id or k != "id"}
    if isinstance(part, ToolCall):
        return _call(part, item)
    if part.commentary:
        item["phase"] = "commentary"
    if not item.get("id"):
        return {"role": "assistant", "content": part.text, **given(phase=item.get("phase"))}
    content = (
        {"type": "refusal", "refusal": part.text}
        if part.refusal
        else {
            "type": "output_text",
            "text": part.text,
            "annotations": [c.data for c in part.citations],
        }
    )
    if (before.get("type"), before.get("id")) == ("message", item["id"]):
        before["content"].append(content)
        return None
    return {"role": "assistant", "status": "completed", **item, "content": [content]}


def _call(call: ToolCall, item: Json) -> Json:
    item = item | {"call_id": call.id}
    if item.get("type") in BUILT_IN_CALLS:
        return item
    if call.kind == "custom":
        return item | {"type": "custom_tool_call", "name": call.name, "input": call.raw_arguments}
    return item | {"type": "function_call", "name": call.name, "arguments": dumps(call.arguments)}


def _result(result: ToolResult, call: Json, target: Target) -> Json:
    """Encode a tool result in the shape that the type of `call`, the call's item, requires."""
    # A result that `from_wire` has read keeps its item, which matters if the server holds the call.
    kept = result.content[0].provider_data.get("item", {}) if result.content else {}
    is_custom = kept.get("type") == "custom_tool_call_output"
    kind = call.get("type", "custom_tool_call" if is_custom else "function_call")
    text = result_text(result)
    images = [part for part in result.content if isinstance(part, Image)]
    mark = given(cache_control=cache_mark(result))
    content = [*([Text(text, provider_data=mark)] if text else []), *attachments([result])]
    fields: Json = {"output": _content(content, target) or text}
    if kind == "apply_patch_call":
        fields = {"status": "failed" if result.is_error else "completed", "output": result.text}
    elif kind == "local_shell_call":
        fields = {"id": result.call_id, "output": text}
    elif kind == "shell_call":
        fields = {"output": _json_list(result) or [_shell_output(result)]}
    elif kind == "computer_call":
        shot = given(image_url=files.url_of(images[0]) if images else None)
        uploads = (part.id for part in result.content if isinstance(part, File))
        shot = shot or given(file_id=next(uploads, None))
        fields = {"output": {"type": "computer_screenshot", **shot}}
        fields |= given(acknowledged_safety_checks=kept.get("acknowledged_safety_checks"))
    elif kind in VIDEO_CALLS:
        value = next(iter(_json_list(result, wrapped=True)), text)
        status = {"status": "completed"} if kind == "video_read_call" else {}
        fields = {"execution": "client", "output": value, **status}
    elif kind == "tool_search_call":
        kind, fields = "tool_search", {"execution": "client", "tools": _json_list(result)}
    caller = given(caller=call.get("caller"))
    return {"type": f"{kind}_output", "call_id": result.call_id, **fields, **caller}


def _json_list(result: ToolResult, *, wrapped: bool = False) -> list[Json]:
    """Return the result's text parsed as a JSON list of objects, or `[]` if it is not one."""
    try:
        value = [loads(result.text)] if wrapped else loads(result.text)
    except (ValueError, RecursionError):
        return []
    return value if isinstance(value, list) and all(isinstance(v, dict) for v in value) else []


def _shell_output(result: ToolResult) -> Json:
    streams = ("", result.text) if result.is_error else (result.text, "")
    outcome = {"type": "exit", "exit_code": int(result.is_error)}
    return {"stdout": streams[0], "stderr": streams[1], "outcome": outcome}
