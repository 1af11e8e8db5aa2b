"""Makes the calls, tools, images and files that the readers of requests have in common."""

import base64
import binascii
import string
from typing import Any

from llmevents.formats.encoding import given
from llmevents.formats.fields import MAX_DEPTH, Fields
from llmevents.values import media
from llmevents.values.jsonvalue import Json, dumps, is_deeper, loads
from llmevents.values.message import File, Image, ToolCall
from llmevents.values.request import Tool

CHOICES = ("auto", "none", "required")
# Line breaks are allowed anywhere, but the padding "=" only at the end.
_BASE64_CHARACTERS = f"{string.ascii_letters}{string.digits}+/\r\n".encode()


def parse_object(text: str, max_depth: int = MAX_DEPTH) -> Json | None:
    """The object that some JSON text holds, if it holds one that the JSON form can store."""
    try:
        value = loads(text)
    except (ValueError, RecursionError):
        return None
    is_too_deep = len(text) > max_depth and is_deeper(value, max_depth)
    return value if isinstance(value, dict) and not is_too_deep else None


def function_call(
    id: str, name: str, arguments: object, data: Json, max_depth: int = MAX_DEPTH
) -> ToolCall:
    """A call from an object or its JSON text. With any other arguments it is not `complete`."""
    if arguments is None or isinstance(arguments, str):
        raw = arguments or "{}"
        arguments = parse_object(raw, max_depth)
    else:
        raw = dumps(arguments)
    if isinstance(arguments, dict):
        return ToolCall(id, name, arguments, raw_arguments=raw, provider_data=data)
    return ToolCall(id, name, raw_arguments=raw, complete=False, provider_data=data)


def function_tool(entry: Fields, function: Fields, schema: Json | None, **hints: Any) -> Tool:
    """`function` has the name and the description. It is `entry`, or an object inside that."""
    name, description = function.need("name", str), function.take("description", str) or ""
    strict = function.take("strict", bool)
    parameters = given(parameters=schema)
    return Tool(name, description, strict=strict, provider_data=entry.data(**hints), **parameters)


def own_tool(entry: Fields) -> Json:
    """One of the provider's own tools, which is kept as it came."""
    tool = entry.rest()
    if "name" in tool and "type" not in tool:
        # `Client.stream` and the JSON form would both take this for a function.
        raise entry.fault("is not a tool of this format")
    return tool


def chosen_name(choice: Fields) -> str | None:
    """The `name` in a tool choice, unless `Request.tool_choice` would read it as a mode."""
    return None if choice.peek("name") in ("", *CHOICES) else choice.take("name", str)


def effort(word: str | None) -> bool | str | None:
    return False if word == "none" else word or None


def output_schema(format: Fields) -> Json | None:
    """The schema of an output format whose type is "json_schema"."""
    if format.peek("type") != "json_schema":
        return None
    schema = format.take("schema", dict) or format.within("json_schema").take("schema", dict)
    if schema:
        format.pop("type")
    return schema


def read_file(source: str, **fields: Any) -> File:
    """`source` is a `data:` URL, another URL, or bare base64."""
    if inline := media.read_data_url(source):
        return File(data=inline[0], **fields | {"media_type": inline[1]})
    if "://" in source:
        return File(url=source, **fields)
    return File(data=base64.b64decode(source), **fields)


def read_image(url: str, data: Json) -> Image:
    if inline := media.read_data_url(url):
        return Image(data=inline[0], media_type=inline[1], provider_data=data)
    return Image(url=url, provider_data=data)


def require_base64(source: str) -> str:
    """Return `source`, or raise `ValueError` if it is neither a link nor standard base64.

    `read_file` and `read_image` skip other characters, because a caller's dicts may have them. In a
    request that is being read, that would silently corrupt the data.
    """
    is_link = "://" in source[:20] and not source.startswith("data:")
    encoded = "" if is_link else source.split(";base64,", 1)[-1]
    if encoded.rstrip("=\r\n").encode().translate(None, _BASE64_CHARACTERS):
        raise ValueError("it is not base64")
    return source


def decode_base64(text: str) -> bytes:
    """Google's SDK uses the URL-safe alphabet, and other clients wrap lines or omit the padding."""
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except binascii.Error:
        for old, new in (("-", "+"), ("_", "/"), ("\n", ""), ("\r", "")):
            text = text.replace(old, new)
        return binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)


def attachment(
    media_type: str | None,
    provider_data: Json,
    *,
    data: bytes | None = None,
    url: str | None = None,
    name: str | None = None,
) -> Image | File:
    """An image or a file, as its type says. Raises `ValueError` if it can be neither."""
    file = File(data=data, url=url, media_type=media_type, name=name, provider_data=provider_data)
    if media.kind_of(file.media_type) != "image":
        return file
    provider_data = provider_data | given(filename=name)
    return Image(data=data, url=url, media_type=file.media_type, provider_data=provider_data)
