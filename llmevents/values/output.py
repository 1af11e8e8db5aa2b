"""Structured output: a JSON Schema from a Python type, and a value of that type from JSON text.

msgspec does both for dataclasses, attrs classes, `TypedDict`s and the containers of them. A type
that is or holds a pydantic model goes to pydantic, so that its aliases and validators apply.
"""

import importlib.util
from collections.abc import Mapping
from typing import Any

import msgspec

from llmevents.values.errors import ConfigError
from llmevents.values.jsonvalue import MAX_DEPTH, check_depth, plain_copy, too_deep

_JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


def schema_of(output: object, name: str = "output") -> dict[str, Any]:
    """The JSON Schema that the `output` argument of a call stands for."""
    if isinstance(output, Mapping):
        if isinstance(kind := output.get("type"), str) and kind not in _JSON_TYPES:
            raise ConfigError(f"output is the JSON Schema itself, and {kind!r} is no type in one")
        if isinstance(output.get("schema"), Mapping) and "type" not in output:
            raise ConfigError('output is the JSON Schema itself: pass what is under "schema"')
        if not output:
            raise ConfigError('output is an empty schema. For any object, pass {"type": "object"}')
        return plain_copy("output", output)
    try:
        adapter = _pydantic_adapter(output)
        schema = adapter.json_schema() if adapter else msgspec.json.schema(output)
    except (TypeError, NameError, RuntimeError) as error:
        raise ConfigError(
            f"{name} is a JSON Schema, or a dataclass, attrs, TypedDict or pydantic type. "
            f"{output!r:.80} has no schema: {error}"
        ) from None
    return plain_copy(name, _with_root_inline(schema))


def convert(text: str, type: Any) -> Any:
    """Read JSON text as a value of `type`. Raises `ValueError` if it is not one."""
    adapter = _pydantic_adapter(type)
    try:
        if text.count("[") + text.count("{") > MAX_DEPTH:
            check_depth("the JSON", msgspec.json.decode(text))
        return adapter.validate_json(text) if adapter else msgspec.json.decode(text, type=type)
    except RecursionError:
        raise too_deep("the JSON") from None
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None


def _pydantic_adapter(type: Any) -> Any:
    """pydantic's `TypeAdapter` if the type needs one, or else `None`."""
    if isinstance(type, str | Mapping):
        raise TypeError("expected a type, such as a dataclass or dict")
    unknown: list[Any] = []

    def note(cls: Any) -> dict[str, Any]:
        unknown.append(cls)
        return {"type": "object"}

    if not _is_pydantic(type):
        try:
            msgspec.json.schema(type, schema_hook=note)
        except TypeError as error:  # Only pydantic reads a union of classes.
            if not importlib.util.find_spec("pydantic"):
                raise TypeError(f"{error}. For such a type, run: pip install pydantic") from None
        else:
            if not any(map(_is_pydantic, unknown)):
                return None
    import pydantic

    return pydantic.TypeAdapter(type)


def _is_pydantic(type: Any) -> bool:
    return hasattr(type, "__pydantic_validator__")


def _with_root_inline(schema: dict[str, Any]) -> dict[str, Any]:
    """Providers want the top level written out, where the generators give a `$ref` to it."""
    if "$ref" not in schema:
        return schema
    definitions, name = dict(schema["$defs"]), schema["$ref"].rpartition("/")[2]
    is_recursive = repr(schema["$ref"]) in repr(definitions)
    root: dict[str, Any] = definitions[name] if is_recursive else definitions.pop(name)
    return root | {"$defs": definitions} if definitions else root
