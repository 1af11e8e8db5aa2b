"""Reads the Model Context Protocol's tools and results, as its SDKs' objects or as their JSON.

They are told by their fields, so that no SDK has to be imported. Some SDKs spell a field in camel
case, as the protocol does, and some in snake case.
"""

import re
from collections.abc import Mapping
from typing import Any

from llmevents.values.jsonvalue import Json, to_builtins

# The field that each kind of content block must have.
_BLOCKS = {
    "text": "text",
    "image": "mimeType",
    "audio": "mimeType",
    "resource": "resource",
    "resource_link": "uri",
}
_TOOL_FIELDS = {"name", "title", "description", "input_schema", "output_schema"}
_TOOL_FIELDS |= {"annotations", "icons", "execution", "meta", "_meta"}
_RESULT_FIELDS = {"content", "isError", "structuredContent", "resultType", "meta", "_meta"}


def field(value: object, name: str) -> Any:
    """The field with this camel-case name, in either spelling, or `None`."""
    for spelling in (re.sub("([A-Z])", r"_\1", name).lower(), name):
        found = (
            value.get(spelling) if isinstance(value, Mapping) else getattr(value, spelling, None)
        )
        if found is not None:
            return found
    return None


def as_function(tool: object) -> Json | None:
    """An MCP tool's definition as that of a function, or `None` if `tool` is something else."""
    # Anthropic's tools have `input_schema` too. One with other fields of Anthropic's is left alone.
    if isinstance(tool, Mapping) and "inputSchema" not in tool and tool.keys() - _TOOL_FIELDS:
        return None
    if (schema := field(tool, "inputSchema")) is None:
        return None
    about = field(tool, "description") or field(tool, "title")
    return {"name": field(tool, "name"), "description": about, "parameters": schema}


def read_result(result: object) -> tuple[list[Any], bool] | None:
    """The content blocks of an MCP result and whether it is an error, or `None` for other values.

    `result` may also be the blocks alone. A result that has only structured content gets one block
    of the kind "json".
    """
    if isinstance(result, list | tuple):
        # Plain dicts that hold only text lose nothing as JSON, and may be the application's data.
        is_plain = all(isinstance(b, Mapping) and b.get("type") == "text" for b in result)
        return (list(result), False) if not is_plain and all(map(_is_block, result)) else None
    if isinstance(result, Mapping):
        names = {re.sub("(?<=.)_(.)", lambda m: m[1].upper(), str(name)) for name in result}
        if not names <= _RESULT_FIELDS or not (result.get("content") or len(names) > 1):
            return None
    elif field(result, "isError") is None:
        return None
    blocks = field(result, "content")
    if not (isinstance(blocks, list) and all(map(_is_block, blocks))):
        return None
    if not blocks and (structured := field(result, "structuredContent")) is not None:
        blocks = [{"type": "json", "value": to_builtins(structured)}]
    return blocks, bool(field(result, "isError"))


def _is_block(block: object) -> bool:
    kind = field(block, "type")
    return isinstance(kind, str) and kind in _BLOCKS and field(block, _BLOCKS[kind]) is not None
