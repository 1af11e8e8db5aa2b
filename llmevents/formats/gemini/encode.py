"""Encodes requests for Gemini's generateContent API.

The URL names the model and says whether to stream. System messages go in `systemInstruction`. The
other messages alternate between "user" and "model", but tool results are a user message that holds
nothing else. A thought signature is sent back on the same part that it came on. A call's id is
sent, on the call and on its result, only if Gemini supplied it.
"""

import re
from collections.abc import Sequence
from urllib.parse import quote

from llmevents.formats import files, schemas
from llmevents.formats.encoding import (
    arguments_of,
    attachments,
    given,
    merge_turns,
    stop_sequences,
    system_texts,
)
from llmevents.formats.models import Setting
from llmevents.formats.target import Target
from llmevents.formats.thinking import thinking_for
from llmevents.values import media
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
# Gemini 3 rejects a call with no signature, so a call that Gemini did not make gets this value.
_PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"
# The decoder makes these provider parts from a candidate's metadata. They are not content parts, so
# they are not sent back.
_NOT_PARTS = ("continuation", "searchEntryPoint")
_USER_PARTS = ("inlineData", "fileData", "inline_data", "file_data")
_FILES_URL = "https://generativelanguage.googleapis.com/v1beta/files/"
_MAX_STOPS = 5


def path(request: Request, target: Target) -> str:
    model = quote(request.model if "/" in request.model else f"models/{request.model}")
    method = "generateContent" if request.buffered else "streamGenerateContent?alt=sse"
    # Context caching and the "-latest" aliases exist only in v1beta.
    return f"/v1beta/{model}:{method}"


def hints(target: Target) -> set[str]:
    return set()


def takes(part: ProviderPart) -> bool:
    return part.kind in _USER_PARTS or any(key in part.data for key in _USER_PARTS)


def needs_user_first(target: Target) -> bool:
    return True


def history(messages: Sequence[Message], target: Target) -> Json:
    calls = [part for message in messages for part in message.parts if isinstance(part, ToolCall)]
    with_ids = {call.id for call in calls if call.provider_data.get("id")}
    turns: list[tuple[str, list[Json]]] = []
    for message in messages:
        if message.role == "assistant":
            turns.append(("model", _reply(message)))
        elif message.role == "user":
            turns.append(("user", list(map(_user_part, message.parts))))
        elif message.role == "tool":
            results = [part for part in message.parts if isinstance(part, ToolResult)]
            turns.append(("results", [_result(r, r.call_id in with_ids) for r in results]))
            turns.append(("user", list(map(_user_part, attachments(results)))))
    # The results have a role of their own until here, so that nothing is merged into their turn.
    contents = [
        turn | {"role": "user"} if turn["role"] == "results" else turn
        for turn in merge_turns(turns, "parts")
    ]
    system = given(parts=[{"text": text} for text in system_texts(messages)])
    return given(systemInstruction=system) | {"contents": contents}


def options(request: Request, target: Target) -> Json:
    return given(
        **_tools(request, target),
        generationConfig=given(
            maxOutputTokens=request.max_tokens,
            temperature=request.temperature,
            stopSequences=stop_sequences(request, target, _MAX_STOPS),
            responseMimeType=request.output and "application/json",
            responseJsonSchema=request.output and schemas.for_output(request.output, target),
            thinkingConfig=_thinking(thinking_for(request, target)),
        ),
    )


def _tools(request: Request, target: Target) -> Json:
    functions = [
        given(name=tool.name, description=tool.description, parametersJsonSchema=tool.parameters)
        for tool in request.tools
        if isinstance(tool, Tool)
    ]
    tools: list[Json] = [{"functionDeclarations": functions}] if functions else []
    tools += [tool for tool in request.tools if not isinstance(tool, Tool)]
    declares = any({"functionDeclarations", "function_declarations"} & t.keys() for t in tools)
    if declares or "tools" in request.extra_body:
        choice = _tool_choice(request.tool_choice)
        is_strict = any(isinstance(tool, Tool) and tool.strict for tool in request.tools)
        if is_strict and request.tool_choice in (None, "auto"):
            choice = {"mode": "VALIDATED"}  # A forced call is always held to its schema.
        config = given(functionCallingConfig=choice)
        return {"tools": tools, "toolConfig": config}
    # Gemini refuses a tool choice unless functions are declared. It has none for its own tools.
    if request.tool_choice not in (None, "auto", "none"):
        target.leave_out("a tool_choice without function tools")
    return {"tools": [] if request.tool_choice == "none" else tools}


def _tool_choice(choice: str | None) -> Json | None:
    if choice is None:
        return None
    mode = {"auto": "AUTO", "none": "NONE", "required": "ANY"}.get(choice)
    return {"mode": mode} if mode else {"mode": "ANY", "allowedFunctionNames": [choice]}


def _thinking(thinking: Setting) -> Json | None:
    if thinking is None:
        return None
    if thinking is False:
        return {"thinkingBudget": 0}
    return given(
        includeThoughts=True,
        thinkingLevel=thinking.upper() if isinstance(thinking, str) else None,
        thinkingBudget=thinking if type(thinking) is int else None,
    )


def _user_part(part: Part) -> Json:
    if isinstance(part, Text):
        return {"text": part.text}
    if isinstance(part, ProviderPart):
        return part.data if any(key in part.data for key in _USER_PARTS) else {part.kind: part.data}
    assert isinstance(part, Image | File)
    media_type = part.media_type or media.type_of_url(part.url or "")
    if media.kind_of(media_type) == "text" and not str(media_type).startswith("text/"):
        media_type = "text/plain"  # Gemini refuses the likes of "application/json".
    if part.data is not None:
        return {"inlineData": {"mimeType": media_type, "data": files.base64_of(part)}}
    uri = part.id if isinstance(part, File) and part.id else part.url or ""
    if part.url is None and "://" not in uri:
        uri = _FILES_URL + uri.removeprefix("files/")
    return {"fileData": given(mimeType=media_type, fileUri=uri)}


def _result(result: ToolResult, echo_id: bool) -> Json:
    response = {"error" if result.is_error else "output": result.text}
    fields = given(id=result.call_id if echo_id else None, name=result.name, response=response)
    return {"functionResponse": fields}


def _reply(message: Message) -> list[Json]:
    """Encode an assistant message. One with only thinking or empty text gives no parts."""
    parts: list[Json] = []
    for part in message.parts:
        if isinstance(part, Text | Thinking):
            parts += _prose(part)
        elif isinstance(part, ToolCall):
            unsigned = None if message.format == "gemini" else _PLACEHOLDER_SIGNATURE
            signature = part.provider_data.get("signature") or unsigned
            call = given(id=part.id if part.provider_data.get("id") else None, name=part.name)
            call["args"] = arguments_of(part)
            parts.append(given(functionCall=call, thoughtSignature=signature))
        elif isinstance(part, ProviderPart) and part.kind not in _NOT_PARTS:
            parts.append(part.data)
    return [] if all(part.get("thought") or part.get("text") == "" for part in parts) else parts


def _prose(part: Text | Thinking) -> list[Json]:
    """Split a block into parts again, so that each signature is on the text that it came with."""
    if "part" in part.provider_data:
        return [part.provider_data["part"]]
    flags = {"thought": True} if isinstance(part, Thinking) else {}
    pieces: list[Json] = []
    position = 0
    for signed in part.provider_data.get("signatures", ()):
        pieces.append({"text": part.text[position : signed["start"]]})
        position = signed["end"]
        text = part.text[signed["start"] : position]
        pieces.append({"text": text, "thoughtSignature": signed["signature"]})
    pieces.append({"text": part.text[position:]})
    return [piece | flags for piece in pieces if piece != {"text": ""}]
