"""Rewrites a schema into the part of JSON Schema that a provider can enforce.

OpenAI, Anthropic and Bedrock want every object closed (`additionalProperties: false`), and refuse
keywords that they do not know.
"""

from typing import Any

from llmevents.formats.schemas.nodes import describe, types_of
from llmevents.values.jsonvalue import Json

SHAPES = frozenset({"type", "enum", "const", "anyOf", "allOf", "$ref"})
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_DROPPED_KEYWORDS = ("$schema", "$id", "$comment", "discriminator")
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean"}


class NotEnforceableError(Exception):
    """The schema allows values that no closed schema describes."""


def restrict(schema: Any, keywords: frozenset[str], where: str, *, require_all: bool) -> Json:
    def inner(member: Any, *path: object) -> Json:
        return restrict(
            member, keywords, "/".join(map(str, (where, *path))), require_all=require_all
        )

    if not isinstance(schema, dict):
        raise NotEnforceableError(f"{where} allows any value")
    node = _with_common_keywords(schema)
    refused = {k: v for k, v in node.items() if k not in keywords}
    if node.get("format", "date") not in _FORMATS:
        refused["format"] = node["format"]
    describe(node, list(refused))
    if not SHAPES & node.keys():
        raise NotEnforceableError(f"{where} allows any value")
    if "object" in types_of(node):
        _close_object(node, where, require_all=require_all)
    for key in ("properties", "$defs", "definitions"):
        if isinstance(node.get(key), dict):
            node[key] = {name: inner(member, key, name) for name, member in node[key].items()}
    for key in ("anyOf", "allOf"):
        if isinstance(node.get(key), list):
            node[key] = [inner(member, key, n) for n, member in enumerate(node[key])]
    if "array" in types_of(node):
        node["items"] = inner(node.get("items"), "items")
    if "$ref" in node and len(node) > 1:  # A reference may have nothing beside it.
        node["anyOf"] = [{"$ref": node.pop("$ref")}]
    return node


def _with_common_keywords(schema: Json) -> Json:
    """A copy that says the same, or allows a little more, in keywords that providers know."""
    node = {key: value for key, value in schema.items() if key not in _DROPPED_KEYWORDS}
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    if node.get("items") == {}:  # `loosen` gives this to an array that has none.
        del node["items"]
    if node.get("prefixItems") and not node.get("items"):
        node["items"] = {"anyOf": node["prefixItems"]}
    values = [node["const"]] if "const" in node else node.get("enum") or []
    names = {_TYPE_NAMES.get(type(value)) for value in values}
    if len(names) == 1 and None not in names:
        node.setdefault("type", names.pop())
    if "properties" in node:
        node.setdefault("type", "object")
    return node


def _close_object(node: Json, where: str, *, require_all: bool) -> None:
    properties = node.get("properties")
    extra = node.get("additionalProperties", not isinstance(properties, dict))
    if extra is not False and (extra is not True or not properties):
        raise NotEnforceableError(f"{where} is an object with keys that it does not name")
    node["additionalProperties"] = False
    optional = [name for name in properties or () if name not in node.get("required", ())]
    if require_all and optional:
        # To require any other field would make the model invent a value for it.
        for name in optional:
            if not _may_be_blank(node["properties"][name]):
                raise NotEnforceableError(
                    f"the field {name!r:.80} at {where} must be required, or else allow null"
                )
        node["required"] = [*node.get("required", ()), *optional]


def _may_be_blank(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    blank = "default" in schema or not {"null", "array"}.isdisjoint(types_of(schema))
    return blank or any(map(_may_be_blank, schema.get("anyOf", ())))
