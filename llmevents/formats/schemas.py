"""Rewrites an output schema into the part of JSON Schema that a provider can enforce.

OpenAI, Anthropic and Bedrock want every object closed (`additionalProperties: false`), and refuse
keywords that they do not know. A constraint that they would refuse moves into the description,
where the model still reads it, and `Message.parse` checks it afterwards. Other providers take the
schema as it is.
"""

import re
from typing import Any

from llmevents.formats.target import Target
from llmevents.values.errors import ConfigError
from llmevents.values.jsonvalue import Json, dumps
from llmevents.values.request import Request

_SHAPES = {"type", "enum", "const", "anyOf", "allOf", "$ref"}
_SHARED = {"title", "description", "required", "additionalProperties", "format"}
_SHARED |= {"properties", "items", "$defs", "definitions"}
_CLAUDE = _SHAPES | _SHARED
_OPENAI = (_SHAPES - {"allOf"}) | _SHARED | {"pattern", "minItems", "maxItems", "multipleOf"}
_OPENAI |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_DROPPED_KEYWORDS = ("$schema", "$id", "$comment", "discriminator")
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean"}


class _NotEnforceableError(Exception):
    """The schema allows values that no closed schema describes."""


def name_of(schema: Json) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", str(schema.get("title") or "output"))[:64]


def for_claude(schema: Json, target: Target) -> Json:
    try:
        return _restrict(schema, _CLAUDE, "#", require_all=False)
    except _NotEnforceableError as error:
        raise ConfigError(f"{target.provider} cannot take the output schema: {error}") from None


def for_openai(request: Request, target: Target) -> Json:
    """The name, schema and `strict` flag. A schema that has no strict form is sent as it is."""
    schema = request.output
    assert schema is not None
    if target.dialect.schemas == "object" and schema.get("type") != "object":
        raise ConfigError(
            f"{target.provider} takes an output schema only for an object: "
            "make the value a field of one"
        )
    try:
        strict = _restrict(schema, _OPENAI, "#", require_all=True)
    except _NotEnforceableError:
        return {"name": name_of(schema), "schema": schema, "strict": False}
    # The other hosts of these formats enforce any schema, so they lose none of its constraints.
    sent = strict if target.dialect.closed_schemas else schema
    return {"name": name_of(schema), "schema": sent, "strict": sent == strict}


def _restrict(schema: Any, keywords: set[str], where: str, *, require_all: bool) -> Json:
    def inner(member: Any, *path: object) -> Json:
        return _restrict(
            member, keywords, "/".join(map(str, (where, *path))), require_all=require_all
        )

    if not isinstance(schema, dict):
        raise _NotEnforceableError(f"{where} allows any value")
    node = _with_common_keywords(schema)
    refused = {k: v for k, v in node.items() if k not in keywords}
    if node.get("format", "date") not in _FORMATS:
        refused["format"] = node["format"]
    node = {k: v for k, v in node.items() if k not in refused}
    if refused:
        node["description"] = f"{node.get('description', '')} {dumps(refused)}".lstrip()
    if not _SHAPES & node.keys():
        raise _NotEnforceableError(f"{where} allows any value")
    if "object" in _types(node):
        _close_object(node, where, require_all=require_all)
    for key in ("properties", "$defs", "definitions"):
        if isinstance(node.get(key), dict):
            node[key] = {name: inner(member, key, name) for name, member in node[key].items()}
    for key in ("anyOf", "allOf"):
        if isinstance(node.get(key), list):
            node[key] = [inner(member, key, n) for n, member in enumerate(node[key])]
    if "array" in _types(node):
        node["items"] = inner(node.get("items"), "items")
    if "$ref" in node and len(node) > 1:  # A reference may have nothing beside it.
        node["anyOf"] = [{"$ref": node.pop("$ref")}]
    return node


def _with_common_keywords(schema: Json) -> Json:
    """A copy that says the same, or allows a little more, in keywords that providers know."""
    node = {key: value for key, value in schema.items() if key not in _DROPPED_KEYWORDS}
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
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
        raise _NotEnforceableError(f"{where} is an object with keys that it does not name")
    node["additionalProperties"] = False
    optional = [name for name in properties or () if name not in node.get("required", ())]
    if require_all and optional:
        # To require any other field would make the model invent a value for it.
        if not all(_may_be_blank(node["properties"][name]) for name in optional):
            raise _NotEnforceableError(f"{where} has a field that may be absent")
        node["required"] = [*node.get("required", ()), *optional]


def _may_be_blank(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    blank = "default" in schema or not {"null", "array"}.isdisjoint(_types(schema))
    return blank or any(map(_may_be_blank, schema.get("anyOf", ())))


def _types(schema: Json) -> list[Any]:
    kind = schema.get("type")
    return kind if isinstance(kind, list) else [kind]
