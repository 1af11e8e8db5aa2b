"""Rewrites what a provider would refuse in a schema. The result allows all that the original does.

What is taken out goes into a description, so the model is still told of it.
"""

import itertools
import re
from typing import Any

import attrs

from llmevents.formats.schemas.nodes import (
    DEFINITIONS,
    describe,
    recursive_references,
    resolve,
    types_of,
    walk,
    with_members,
)
from llmevents.values.errors import ConfigError
from llmevents.values.jsonvalue import Json, dumps

_LOOKAROUND = re.compile(r"(?<!\\)(?:\\\\)*\(\?<?[=!]")
_DEFINITION = re.compile(r"#(/(\$defs|definitions)/[^/]+)?")
_CHOICES = ("allOf", "anyOf", "oneOf")
_NOT_AT_TOP = (*_CHOICES, "enum", "const", "not", "if", "then", "else", "unevaluatedProperties")
_MAX_INLINED = 10_000  # References that are written out can multiply.


@attrs.frozen(kw_only=True)
class Takes:
    """What one provider takes in a schema.

    Attributes:
        refuses: The keywords that it refuses anywhere.
        lookaround: Whether a pattern may look ahead or behind.
        references: "any", "alone" if a `$ref` may have nothing beside it, or "inline" if it is not
            followed, so that all but recursive ones must be written out.
        enum_with_types: Whether an `enum` may stand beside a list of types.
        bare_top: Whether a tool's schema may have only `type`, `properties` and `required`.
        names: The pattern for the names of a tool's arguments.
        enforced: The keywords that it knows in strict mode, if it refuses the others.
        requires_all: Whether strict mode has no optional fields.
    """

    refuses: tuple[str, ...] = ()
    lookaround: bool = True
    references: str = "any"
    enum_with_types: bool = True
    bare_top: bool = False
    names: re.Pattern[str] | None = None
    enforced: frozenset[str] | None = None
    requires_all: bool = False


def loosen(schema: Json, takes: Takes) -> Json:
    root = _with_plain_references(schema)
    if takes.references == "inline":
        root = _inlined(root)

    def change(member: Any) -> Any:
        if not isinstance(member, dict):
            return {} if member is True else member
        return _loosened(with_members(_modern(member), change), takes)

    changed: Json = change(root)
    # A value must fit exactly one member of `oneOf`, and members that allow more may now overlap.
    return changed if changed == schema else _without_one_of(changed)


def _modern(schema: Json) -> Json:
    """A copy without the spellings of older drafts and of OpenAPI, which providers call invalid."""
    node = {key: value for key, value in schema.items() if key != "$schema"}
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", {})
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if not isinstance(node.get("required", []), list):
        describe(node, ["required"])
    if node.get("nullable") is True and "type" in node:
        del node["nullable"]
        node["type"] = list(dict.fromkeys([*types_of(node), "null"]))
        if isinstance(node.get("enum"), list) and None not in node["enum"]:
            node["enum"] = [*node["enum"], None]
    return node


def _loosened(node: Json, takes: Takes) -> Json:
    describe(node, takes.refuses)
    if not takes.lookaround and _LOOKAROUND.search(str(node.get("pattern", ""))):
        describe(node, ["pattern"])
    if not takes.enum_with_types and "enum" in node and isinstance(node.get("type"), list):
        del node["type"]
    if "array" in types_of(node):
        node.setdefault("items", {})
    if takes.references == "alone" and "$ref" in node and not all(k[:1] == "$" for k in node):
        describe(node, ["anyOf"])
        node["anyOf"] = [{"$ref": node.pop("$ref")}]
    return node


def _without_one_of(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    node = with_members(schema, _without_one_of)
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    describe(node, ["oneOf"])
    return node


def _with_plain_references(root: Json) -> Json:
    """Make each `$ref` name a definition, since the place that it points to may be rewritten."""
    names: dict[str, str] = {}
    hoisted: Json = {}
    defined = _mapping(root, "$defs")
    unused = (name for n in itertools.count(1) if (name := f"shared_{n}") not in defined)

    def change(member: Any) -> Any:
        if not isinstance(member, dict):
            return member
        node = with_members(member, change)
        if "$ref" not in node:
            return node
        if (target := resolve(root, reference := node["$ref"])) is None:
            describe(node, ["$ref"])
        elif not _DEFINITION.fullmatch(reference):
            if reference not in names:
                name = names[reference] = next(unused)
                hoisted[name] = change(target)
            node["$ref"] = f"#/$defs/{names[reference]}"
        return node

    changed: Json = change(root)
    return changed | {"$defs": _mapping(changed, "$defs") | hoisted} if hoisted else changed


def _inlined(root: Json) -> Json:
    recursive, count = recursive_references(root), 0

    def change(member: Any) -> Any:
        nonlocal count
        if (count := count + 1) > _MAX_INLINED:
            raise ConfigError(f"a schema has over {_MAX_INLINED:,} parts with its $ref written out")
        if not isinstance(member, dict):
            return member
        if "$ref" not in member or member["$ref"] in recursive:
            return with_members(member, change)
        target = resolve(root, member["$ref"])
        notes = {key: member[key] for key in ("title", "description", "default") if key in member}
        node = change(target) | notes if isinstance(target, dict) else notes
        beside = {key: value for key, value in member.items() if key != "$ref" and key not in notes}
        if beside:
            node["description"] = f"{node.get('description') or ''} {dumps(beside)}".lstrip()
        return node

    top = root if recursive else {k: v for k, v in root.items() if k not in DEFINITIONS}
    if "$ref" in top:  # `as_object` writes that one out.
        return root
    changed: Json = change(top)
    if '"$ref"' in dumps(changed):  # It is under a keyword such as `not`, which is left as it is.
        changed = {key: root[key] for key in DEFINITIONS if key in root} | changed
    return changed


def as_object(schema: Json, *, is_closed: bool) -> tuple[Json, Json]:
    """Write a schema's top as one object. Return that, and the constraints that had to go.

    A choice between objects becomes an object with the fields of them all. Unless the result
    `is_closed` later, a field may hold anything if one of the choices lets it.
    """
    root = _with_plain_references(schema)
    top = _flattened(root, root, is_closed, {"#": {}})
    lost = {key: top.pop(key) for key in _NOT_AT_TOP if key in top}
    top = top | {"type": "object", "properties": top.get("properties") or {}}
    if lost and any("$ref" in node for node in walk(top)):  # One may name the top, now wider.
        top = _without_one_of(top)
    return top, lost


def _flattened(schema: Any, root: Json, is_closed: bool, seen: dict[str, Json]) -> Json:
    """`seen` has the result for each reference. That is empty while it is being worked out."""
    if not isinstance(schema, dict):
        return {}
    node = dict(schema)
    parts = [_flattened(each, root, is_closed, seen) for each in _listed(node, "allOf")]
    if (reference := node.pop("$ref", "#")) not in seen:
        seen[reference] = {}
        seen[reference] = _flattened(resolve(root, reference), root, is_closed, seen)
    if target := seen[reference]:
        if not node.keys() & {"properties", "patternProperties", *_CHOICES}:
            return target | node
        parts.append(target)
    for key in ("anyOf", "oneOf"):
        members = [m for m in _listed(node, key) if not isinstance(m, dict) or _may_be_object(m)]
        if members:
            parts.append(
                _either([_flattened(m, root, is_closed, seen) for m in members], is_closed)
            )
    for part in parts:
        own = _properties(node)
        node["properties"] = own | {n: s for n, s in _properties(part).items() if not own.get(n)}
        if required := [*_listed(node, "required"), *_listed(part, "required")]:
            node["required"] = list(dict.fromkeys(required))
    return node


def _either(choices: list[Json], is_closed: bool) -> Json:
    properties = {}
    for name in dict.fromkeys(name for choice in choices for name in _properties(choice)):
        options = [_properties(choice)[name] for choice in choices if name in _properties(choice)]
        if not is_closed and any(_lets_in(choice, name) for choice in choices):
            options.append({})
        distinct = list({dumps(option): option for option in options}.values())
        properties[name] = distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
    first, *rest = (_listed(choice, "required") for choice in choices)
    return {"properties": properties, "required": [n for n in first if all(n in r for r in rest)]}


def _lets_in(choice: Json, name: str) -> bool:
    """Whether an object takes a key that it does not name."""
    is_open = choice.get("additionalProperties") is not False or "patternProperties" in choice
    return is_open and name not in _properties(choice)


def _may_be_object(schema: Json) -> bool:
    return "type" not in schema or "object" in types_of(schema)


def _properties(node: Json) -> Json:
    return _mapping(node, "properties")


def _mapping(node: Json, key: str) -> Json:
    return value if isinstance(value := node.get(key), dict) else {}


def _listed(node: Json, key: str) -> list[Any]:
    return value if isinstance(value := node.get(key), list) else []
