"""Walking a JSON Schema, and following its references."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from llmevents.values.jsonvalue import Json, dumps

DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", *DEFINITIONS)
# To allow more in one of these allows more in the whole. That is not so of `not` and `if`.
_INNER = ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf", "then", "else")


def with_members(node: Json, change: Callable[[Any], Any]) -> Json:
    """A copy of a node in which each schema that is directly inside it has been changed."""
    changed = dict(node)
    for key, value in node.items():
        if key in _BY_NAME and isinstance(value, dict):
            changed[key] = {name: change(member) for name, member in value.items()}
        elif key in _INNER and isinstance(value, list):
            changed[key] = list(map(change, value))
        elif key in _INNER and (isinstance(value, dict) or key == "items"):
            changed[key] = change(value)
    return changed


def walk(schema: Any) -> Iterator[Json]:
    stack = [schema]
    while stack:
        if isinstance(node := stack.pop(), dict):
            yield node
            with_members(node, stack.append)


def resolve(root: Json, reference: object) -> Any:
    """The schema that a `$ref` names, or `None` if that is not inside `root`."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    found: Any = root
    for step in reference.split("/")[1:]:
        name = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(found, list) and name.isdecimal() and int(name) < len(found):
            found = found[int(name)]
        else:
            found = found.get(name) if isinstance(found, dict) else None
    return found if isinstance(found, dict | bool) else None


def recursive_references(root: Json) -> set[str]:
    """The references that lead, at any depth, to one that leads back to itself."""

    def inside(reference: str) -> set[str]:
        target = resolve(root, reference)
        own = (
            {k: v for k, v in target.items() if k not in DEFINITIONS}
            if isinstance(target, dict)
            else {}
        )
        return {str(node["$ref"]) for node in walk(own) if "$ref" in node}

    edges = {ref: inside(ref) for ref in {str(n["$ref"]) for n in walk(root) if "$ref" in n}}
    while leaves := [ref for ref, targets in edges.items() if targets.isdisjoint(edges)]:
        for leaf in leaves:
            del edges[leaf]
    return set(edges)


def describe(node: Json, keywords: Iterable[str]) -> None:
    """Move constraints into a node's description, where the model still reads them."""
    if moved := {key: node.pop(key) for key in keywords if key in node}:
        node["description"] = f"{node.get('description') or ''} {dumps(moved)}".lstrip()


def types_of(schema: Json) -> list[Any]:
    kind = schema.get("type")
    return kind if isinstance(kind, list) else [kind]
