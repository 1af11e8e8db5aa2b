"""Converters that make a caller's values regular, so that what we accept can be read back.

`Tool("f", None)` has an empty description, and `Text(5)` holds "5". The JSON form is read through
the same converters, so values that an earlier release stored unconverted can still be loaded.
"""

import json
from collections.abc import Mapping
from enum import Enum
from typing import Any


def as_text(value: object) -> str:
    """Return a string as it is, `None` as "", and any other JSON value as its JSON text."""
    if isinstance(value, str):
        return value
    try:
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    except TypeError:
        raise TypeError(f"expected a string, not {type(value).__name__}") from None


def as_optional_text(value: object) -> str | None:
    """An id, a name or a URL may also be an object that prints as one, such as a `UUID`."""
    if value is None or isinstance(value, str):
        return value
    try:
        return as_text(value.value if isinstance(value, Enum) else value)
    except TypeError:
        return str(value)


def as_flag(value: object) -> bool:
    return bool(value)


def as_optional_flag(value: object) -> bool | None:
    return None if value is None else bool(value)


def as_object(value: object) -> dict[str, Any]:
    """`None` is empty, JSON text is parsed, and whatever else is no mapping is kept as "value"."""
    if isinstance(value, dict):
        return value
    if isinstance(value, Mapping):
        return dict(value)
    if value is None:
        return {}
    try:
        parsed = json.loads(value) if isinstance(value, str) else None
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"value": value}


# These take any JSON value, so a field that has one needs no check when it is read.
CONVERTERS = (as_text, as_optional_text, as_flag, as_optional_flag, as_object)
