"""Reading and writing JSON and text from outside, and making it safe to hand on."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from llmevents.values.errors import ConfigError, over_limit

Json = dict[str, Any]
# No JSON value may be nested more deeply. Python's own limit on recursion is not far beyond.
MAX_DEPTH = 200

_SURROGATE = re.compile("[\ud800-\udfff]")
_ABOVE_ONE_BYTE = re.compile("[^\x00-\xff]")
_ABOVE_TWO_BYTES = re.compile("[^\x00-\uffff]")
_CONTAINERS = (dict, list, tuple)
_check_json = msgspec.json.Decoder(msgspec.Raw).decode
# Roughly what CPython needs for a value, besides the characters of a string.
_BYTES_PER_REFERENCE = 8
_BYTES_PER_CONTAINER = 56


def encoding_of(head: bytes) -> str:
    """The encoding of a file that an editor or a shell has saved, from its first four bytes."""
    encoding = json.detect_encoding(head)
    # `json` guesses UTF-32 from zero bytes alone. Without a byte-order mark, such zeros are more
    # likely Bedrock's binary frames, or a file that a power cut has damaged.
    return "utf-8" if encoding.startswith("utf-32-") else encoding


def fix_surrogates(text: str) -> str:
    """Join surrogate pairs and replace lone halves, so that the text encodes as UTF-8."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def character_width(text: str) -> int:
    """Python stores every character of a string in as many bytes as the widest one needs."""
    if text.isascii() or not _ABOVE_ONE_BYTE.search(text):
        return 1
    return 4 if _ABOVE_TWO_BYTES.search(text) else 2


def _refuse(constant: str) -> float:
    raise ValueError(f"{constant} is not a JSON number")


def _finite(number: str) -> float:
    value = float(number)
    return value if math.isfinite(value) else _refuse(number[:20])


def loads(text: str) -> Any:
    """Parse strict JSON. Raises `ValueError`, or `RecursionError` for very deep nesting."""
    return json.loads(text, parse_constant=_refuse, parse_float=_finite)


def loads_frame(data: bytes) -> Any:
    """Parse a frame as servers really write them: invalid UTF-8, `-Infinity` in logprobs."""
    return json.loads(data.decode("utf-8", "replace"))


def is_whole(data: bytes | bytearray) -> bool:
    """Whether `data` is one JSON value, with nothing missing and nothing after it."""
    try:
        _check_json(data)  # This builds no value, so a large frame costs no memory.
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        try:
            loads_frame(bytes(data))
        except (ValueError, RecursionError):
            return False
    return True


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def encode(value: Any, *, keep_halves: bool = False) -> bytes:
    """Compact JSON in UTF-8. Half a surrogate pair is replaced, or with `keep_halves` escaped."""
    try:
        return msgspec.json.encode(value)
    except UnicodeError:  # msgspec is much faster than `json`, but refuses those halves.
        text = json.dumps(value, default=str) if keep_halves else fix_surrogates(dumps(value))
        return text.encode()


def is_deeper(value: Any, max_depth: int) -> bool:
    """Whether a parsed value is nested more deeply than this. It is much faster than `clean`."""
    level: list[Any] = [[value]]
    for _ in range(max_depth + 1):
        members = (m for c in level for m in (c.values() if isinstance(c, dict) else c))
        # A container that occurs twice is looked at once, or a cycle could double each level.
        level = list({id(m): m for m in members if isinstance(m, _CONTAINERS)}.values())
        if not level:
            return False
    return True


def too_deep(what: str) -> ConfigError:
    return ConfigError(f"{what} may not be nested more than {MAX_DEPTH} levels deep")


def check_depth(what: str, value: object) -> None:
    if value and is_deeper(value, MAX_DEPTH):
        raise too_deep(what)


def clean(value: Any, max_depth: int) -> tuple[Any, int]:
    """A copy that is plain JSON and encodes as UTF-8, and about how many bytes it retains."""
    size = 0

    def copy(item: Any, room: int) -> Any:
        nonlocal size
        size += _BYTES_PER_REFERENCE
        if isinstance(item, str):
            item = fix_surrogates(item)
            size += len(item) * character_width(item)
            return item
        if isinstance(item, dict | list):
            if not room:
                raise RecursionError
            size += _BYTES_PER_CONTAINER
            if isinstance(item, list):
                return [copy(member, room - 1) for member in item]
            return {copy(key, 0): copy(member, room - 1) for key, member in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    try:
        return copy(value, max_depth), size
    except RecursionError:
        raise over_limit("the nesting of a JSON value", "max_json_depth", max_depth) from None


def to_builtins(value: object) -> Any:
    """Convert dataclasses, attrs and pydantic values, dates and the like. Raises `TypeError`."""
    return msgspec.to_builtins(value, enc_hook=_dump_model)


def _dump_model(value: Any) -> Any:
    if isinstance(value, type) or not hasattr(value, "model_dump"):
        raise TypeError(f"a value of the type {type(value).__name__} has no JSON form")
    return value.model_dump(mode="json")


def plain_copy(what: str, value: Mapping[str, Any] | None) -> dict[str, Any]:
    """A caller's mapping as JSON values, so that every event can be stored and read back."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise ConfigError(f"{what} must be a dict, not {type(value).__name__}")
    copied: Json = plain_value(what, dict(value))
    return copied


def plain_value(what: str, value: object) -> Any:
    """As `plain_copy`, for a value of any kind."""
    try:
        copied = json.loads(fix_surrogates(dumps(to_builtins(value))))
        json.dumps(copied, allow_nan=False)
    except RecursionError:
        raise too_deep(what) from None
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{what} must hold JSON values: {error}") from None
    check_depth(what, copied)
    return copied
