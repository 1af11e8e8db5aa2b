"""Encodes requests for Amazon Bedrock's Converse API.

The URL names the model and says whether to stream. System messages go in the top-level `system`
field. The other messages alternate between "user" and "assistant", so tool results are blocks of a
user message. Images and files must be bytes, or in S3. A cache mark is a `cachePoint` block of its
own. Thinking is set in `additionalModelRequestFields`, in fields that differ by the model's maker.
"""

import re
from collections.abc import Sequence
from urllib.parse import quote

from llmevents.formats import files, schemas
from llmevents.formats.anthropic.thinking import thinking_fields
from llmevents.formats.encoding import (
    AFTER_RESULTS,
    arguments_of,
    cache_mark,
    effort_of,
    given,
    merge_turns,
    stop_sequences,
)
from llmevents.formats.models import family_of
from llmevents.formats.target import Target
from llmevents.formats.thinking import temperature_for, thinking_for
from llmevents.values import media
from llmevents.values.errors import ConfigError
from llmevents.values.jsonvalue import Json, dumps
from llmevents.values.message import (
    File,
    Image,
    Message,
    Part,
    ProviderPart,
    Text,
    Thinking,
    ToolCall,
)
from llmevents.values.request import Request, Tool

# Bedrock itself also allows "." and ":", but the Claude models behind it do not.
CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")

_USER_BLOCKS = ("guardContent", "cachePoint", "searchResult")
_FILE_FORMATS = {
    "document": "pdf csv doc docx xls xlsx html txt md",
    "video": "mkv mov mp4 webm flv mpeg mpg wmv",
    "audio": "mp3 opus wav aac flac ogg m4a pcm webm",
}
# A model's id begins with its maker, as in "us.meta.llama4-scout-17b-instruct-v1:0".
_MAKER = re.compile(r"([a-z][a-z0-9]*)\.[a-z][^/]*$")
# These makers' models refuse a turn that has both tool results and a user's message.
_RESULTS_ALONE = ("meta", "mistral", "writer")


def _maker(target: Target) -> str:
    """A name that has no maker, such as an inference profile's ARN, is taken for Claude."""
    name = re.sub(r"(^|/)(us|eu|apac|au|ca|jp|in|global|us-gov)\.", r"\1", target.model.lower())
    found = _MAKER.search(name)
    return found[1] if found else "anthropic"


def path(request: Request, target: Target) -> str:
    method = "converse" if request.buffered else "converse-stream"
    return f"/model/{quote(request.model, safe='')}/{method}"


def hints(target: Target) -> set[str]:
    """Only Claude and Nova have caching that must be asked for. The others refuse a mark."""
    if _maker(target) == "anthropic":
        return {"cache", "cache_control", "tool_cache_control"}
    return {"cache", "cache_control"} if "nova" in target.model else set()


def takes(part: ProviderPart) -> bool:
    # Anthropic also has "document" and "image" blocks, but their sources have a type.
    source = part.data.get("source") if part.kind in ("image", *_FILE_FORMATS) else None
    return part.kind in _USER_BLOCKS or (isinstance(source, dict) and "type" not in source)


def needs_user_first(target: Target) -> bool:
    return "claude" not in target.model


def history(messages: Sequence[Message], target: Target) -> Json:
    turns: list[tuple[str, list[Json]]] = []
    after_results = False
    for message in messages:
        if message.role == "system":
            continue
        is_reply = message.role == "assistant"
        blocks = _reply(message, target) if is_reply else _blocks(message, target)
        has_files = any(kind in block for block in blocks for kind in _FILE_FORMATS)
        if (
            after_results
            and message.role == "user"
            and (has_files or _maker(target) in _RESULTS_ALONE)
        ):
            turns.append(("assistant", [{"text": AFTER_RESULTS}]))
            after_results = False
        elif blocks and message.role != "user":
            after_results = not is_reply
        turns.append(("assistant" if is_reply else "user", blocks))
    wire = merge_turns(turns)
    _complete_documents(wire)
    if wire and wire[-1]["role"] == "assistant":
        # The model continues a final assistant message, which must not end in whitespace.
        last: Json = next((b for b in reversed(wire[-1]["content"]) if "cachePoint" not in b), {})
        last |= given(text=last.get("text", "").rstrip())
    system = [block for m in messages if m.role == "system" for block in _blocks(m, target)]
    return given(system=system) | {"messages": wire}


def _complete_documents(turns: list[Json]) -> None:
    """No two documents may have one name, and a turn that has a document must also have text."""
    uses: dict[str, int] = {}
    for turn in turns:
        blocks = turn["content"]
        if any("document" in b for b in blocks) and not any("text" in b for b in blocks):
            blocks.insert(0, {"text": "See the document."})
        in_results = [item for b in blocks for item in b.get("toolResult", {}).get("content", ())]
        for block in (*in_results, *blocks):
            if "document" in block:
                name = unique = str(block["document"].get("name"))
                while unique in uses:
                    uses[name] += 1
                    unique = f"{name} ({uses[name]})"
                uses[unique] = 1
                if unique != name:
                    block["document"] = block["document"] | {"name": unique}


def options(request: Request, target: Target) -> Json:
    own = _thinking(request, target)
    inference = given(
        maxTokens=own.pop("max_tokens", request.max_tokens),
        temperature=temperature_for(request, target),
        stopSequences=stop_sequences(request, target, None),
    )
    return given(
        inferenceConfig=inference,
        toolConfig=_tool_config(request),
        outputConfig=request.output and _output_config(request.output, target),
        additionalModelRequestFields=own,
    )


def _output_config(schema: Json, target: Target) -> Json:
    definition = {
        "name": schemas.name_of(schema),
        "schema": dumps(schemas.for_output(schema, target)),
    }
    return {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": definition}}}


def _thinking(request: Request, target: Target) -> Json:
    """The model's own fields for thinking, and for Claude the `max_tokens` that thinking needs."""
    maker = _maker(target)
    if request.thinking is False and target.model.startswith("arn:") and not family_of(target):
        # The newest models refuse "disabled", and the older ones refuse all that replaces it.
        target.warn("The ARN does not name its model, so thinking is left at the model's default.")
        return {}
    if maker == "anthropic":
        fields = thinking_fields(request, target)
        is_on = fields.get("thinking", {}).get("type") in ("adaptive", "enabled")
        return fields if is_on else given(thinking=fields.get("thinking"))
    thinking = thinking_for(request, target)
    if thinking is None:
        return {}
    effort = effort_of(thinking, target.model)
    if maker == "amazon":
        on = {"type": "enabled", "maxReasoningEffort": effort}
        return {"reasoningConfig": on if thinking else {"type": "disabled"}}
    if maker == "qwen":
        return {"reasoning_config": effort}
    if maker in ("openai", "xai") and "gpt-oss" not in target.model:
        return {"reasoning": {"effort": effort}}
    return {"reasoning_effort": effort}


def _tool_config(request: Request) -> Json:
    choice = request.tool_choice
    called = {
        p.name: Tool(p.name)
        for m in request.messages
        for p in m.parts
        if isinstance(p, ToolCall) and p.complete
    }
    if choice == "none" and called:
        raise ConfigError('Bedrock has no tool_choice="none" for a history that holds tool calls')
    # Bedrock rejects a history with tool calls unless tools are declared. If the caller gave none,
    # the tools that were called are declared by name. Bedrock has no "none" choice, so that is
    # expressed by declaring no tools.
    tools = [] if choice == "none" else request.tools or list(called.values())
    if not tools:
        return {}
    chosen: dict[str | None, Json | None] = {
        None: None,
        "auto": {"auto": {}},
        "required": {"any": {}},
    }
    declared = [entry for tool in tools for entry in _tool(tool)]
    return given(tools=declared, toolChoice=chosen.get(choice, {"tool": {"name": choice}}))


def _tool(tool: Tool | Json) -> list[Json]:
    if not isinstance(tool, Tool):
        return [tool]
    spec = given(name=tool.name, description=tool.description, strict=tool.strict)
    spec["inputSchema"] = {"json": tool.parameters}
    return [{"toolSpec": spec}, *_cache_point(tool)]


def _cache_point(marked: Part | Tool) -> list[Json]:
    mark = cache_mark(marked)
    return [{"cachePoint": given(type="default", ttl=mark.get("ttl"))}] if mark else []


def _reply(message: Message, target: Target) -> list[Json]:
    """Encode an assistant message, without any thinking at its end."""
    blocks = _blocks(message, target)
    # An incomplete reply may hold a server-side tool call without its result. It is removed.
    if not message.complete:
        answered = [
            block["toolResult"].get("toolUseId") for block in blocks if "toolResult" in block
        ]
        blocks = [
            b
            for b in blocks
            if b.get("toolUse", {}).get("type") != "server_tool_use"
            or b["toolUse"].get("toolUseId") in answered
        ]
    while blocks and "reasoningContent" in blocks[-1]:
        blocks.pop()
    return blocks


def _blocks(message: Message, target: Target) -> list[Json]:
    blocks: list[Json] = []
    for part in message.parts:
        if block := _block(part, target):
            blocks += [block, *_cache_point(part)]
    return blocks


def _block(part: Part, target: Target) -> Json | None:
    if isinstance(part, Text):
        return {"text": part.text} if part.text.strip() else None
    if isinstance(part, Thinking):
        return given(reasoningContent=_reasoning(part))
    if isinstance(part, ToolCall):
        return {"toolUse": {"toolUseId": part.id, "name": part.name, "input": arguments_of(part)}}
    if isinstance(part, ProviderPart):
        return None if "partial_json" in part.data else {part.kind: part.data}
    if isinstance(part, Image):
        part = files.common_image(part, target)
        source = _source(part if _in_s3(part) else files.require_data(part, "Bedrock"))
        name = part.media_type or media.type_of_url(part.url or "") or ""
        return {"image": {"format": media.extension_of(name), "source": source}}
    if isinstance(part, File):
        return _file(part, target)
    content = [b for item in part.content if (b := _block(item, target))] or [{"text": "(empty)"}]
    if any("audio" in block for block in content):
        raise ConfigError(f"{target.provider} takes no audio in a tool result")
    status = "error" if part.is_error else None
    if status and _maker(target) != "anthropic" and "nova" not in target.model:
        status, content = None, [{"text": "Error:"}, *content]  # Only those two take a status.
    return {"toolResult": given(toolUseId=part.call_id, content=content, status=status)}


def _in_s3(part: Image | File) -> bool:
    return (part.url or "").startswith("s3://")


def _source(part: Image | File) -> Json:
    return {"s3Location": {"uri": part.url}} if part.url else {"bytes": files.base64_of(part)}


def _file(file: File, target: Target) -> Json:
    kind, format = media.kind_of(file.media_type), media.extension_of(file.media_type or "")
    if kind == "text":
        kind, format = "document", format if format in _FILE_FORMATS["document"].split() else "txt"
    if not (file.data or _in_s3(file)) or format not in _FILE_FORMATS.get(kind, "").split():
        formats = ", ".join(dict.fromkeys(" ".join(_FILE_FORMATS.values()).split()))
        raise files.cannot_take(file, target, f"bytes or an s3:// URL of: {formats}")
    block = {"format": format, "source": _source(file)}
    if kind == "document":
        words = re.findall(r"[A-Za-z0-9()\[\]-]+", file.name or "")
        block["name"] = " ".join(words)[:190].rstrip() or "Document"
    return {kind: block}


def _reasoning(part: Thinking) -> Json | None:
    if "redacted" in part.provider_data:
        return {"redactedContent": part.provider_data["redacted"]}
    signature = part.provider_data.get("signature")
    return {"reasoningText": {"text": part.text, "signature": signature}} if signature else None
