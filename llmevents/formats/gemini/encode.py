"""Encodes requests for Gemini's generateContent API.

The URL names the model and says whether to stream. System messages go in `systemInstruction`. The
other messages alternate between "user" and "model", so tool results are parts of a user message. A
thought signature is sent back on the same part that it came on. A call's id is sent, on the call
and on its result, only if Gemini supplied it.
"""

import mimetypes
import re
from urllib.parse import quote

from llmevents.formats.encoding import (
    Dialect,
    Json,
    arguments_of,
    base64_of,
    given,
    merge_turns,
    system_texts,
)
from llmevents.message import Image, Message, ProviderPart, Text, Thinking, ToolCall, ToolResult
from llmevents.request import Request, Tool

CALL_ID = re.compile(r".+")
# Gemini 3 rejects a call with no signature, so a call that Gemini did not make gets this value.
_PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"
# The decoder makes these provider parts from a candidate's metadata. They are not content parts, so
# they are not sent back.
_NOT_PARTS = ("continuation", "searchEntryPoint")


def path(request: Request) -> str:
    model = quote(request.model if "/" in request.model else f"models/{request.model}")
    # The "-latest" model aliases exist only in v1beta.
    version = "v1beta" if model.endswith("-latest") else "v1"
    method = "generateContent" if request.buffered else "streamGenerateContent?alt=sse"
    return f"/{version}/{model}:{method}"


def history(messages: list[Message], dialect: Dialect) -> Json:
    calls = [part for message in messages for part in message.parts if isinstance(part, ToolCall)]
    with_ids = {call.id for call in calls if call.provider_data.get("id")}
    turns = (
        ("model", _reply(message))
        if message.role == "assistant"
        else ("user", _user_parts(message, with_ids))
        for message in messages
        if message.role != "system"
    )
    system = given(parts=[{"text": text} for text in system_texts(messages)])
    return given(systemInstruction=system) | {"contents": merge_turns(turns, "parts")}


def options(request: Request, dialect: Dialect) -> Json:
    functions = [
        given(name=tool.name, description=tool.description, parametersJsonSchema=tool.parameters)
        for tool in request.tools
        if isinstance(tool, Tool)
    ]
    tools = [{"functionDeclarations": functions}] if functions else []
    return given(
        tools=tools + [tool for tool in request.tools if not isinstance(tool, Tool)],
        toolConfig=given(functionCallingConfig=_tool_choice(request.tool_choice)),
        generationConfig=given(
            maxOutputTokens=request.max_tokens,
            temperature=request.temperature,
            thinkingConfig=_thinking(request.thinking),
        ),
    )


def _tool_choice(choice: str | None) -> Json | None:
    if choice is None:
        return None
    mode = {"auto": "AUTO", "none": "NONE", "required": "ANY"}.get(choice)
    return {"mode": mode} if mode else {"mode": "ANY", "allowedFunctionNames": [choice]}


def _thinking(thinking: bool | int | str | None) -> Json | None:
    if thinking is None:
        return None
    if thinking in (False, "none"):
        return {"thinkingBudget": 0}
    return given(
        includeThoughts=True,
        thinkingLevel=thinking.upper() if isinstance(thinking, str) else None,
        thinkingBudget=thinking if type(thinking) is int else None,
    )


def _user_parts(message: Message, with_ids: set[str]) -> list[Json]:
    """Encode a user or tool message: its tool results, and then its text and images.

    Images from tool results come last, as parts of their own. `with_ids` holds the ids of the calls
    whose results should carry an id.
    """
    results = [part for part in message.parts if isinstance(part, ToolResult)]
    images = [item for result in results for item in result.content if isinstance(item, Image)]
    rest = [part for part in (*message.parts, *images) if isinstance(part, Text | Image)]
    return [
        *(_result(result, result.call_id in with_ids) for result in results),
        *({"text": part.text} if isinstance(part, Text) else _image(part) for part in rest),
    ]


def _result(result: ToolResult, echo_id: bool) -> Json:
    response = {"error" if result.is_error else "output": result.text}
    fields = given(id=result.call_id if echo_id else None, name=result.name, response=response)
    return {"functionResponse": fields}


def _image(image: Image) -> Json:
    if image.url is None:
        return {"inlineData": {"mimeType": image.media_type, "data": base64_of(image)}}
    media_type = image.media_type or mimetypes.guess_type(image.url.partition("?")[0])[0]
    return {"fileData": given(mimeType=media_type, fileUri=image.url)}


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
