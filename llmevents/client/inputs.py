"""Validates the options of a call, as far as that does not depend on the provider."""

import math
from collections.abc import Iterable

from llmevents.formats.encoding import name_of_tool
from llmevents.values.errors import ConfigError, check_count
from llmevents.values.message import Message, Text
from llmevents.values.request import Request


def read_stop(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    """A string is one stop sequence."""
    if stop is None:
        return ()
    sequences = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(sequence, str) and sequence for sequence in sequences):
        raise ConfigError(
            f"stop is a string or a list of strings, none of them empty, not {stop!r}"
        )
    return sequences


def check(request: Request, format: str) -> None:
    """Raise `ConfigError` if the request has nothing to send, or an option is invalid."""
    names = map(name_of_tool, request.tools)
    if request.tool_choice not in (None, "auto", "none", "required", *names):
        raise ConfigError(
            f'tool_choice is "auto", "none", "required" or the name of a tool, '
            f"not {request.tool_choice!r}"
        )
    if not any(m.role != "system" and _has_content(m) for m in request.messages):
        raise ConfigError("there is nothing to send: messages is empty")
    tokens, temperature = request.max_tokens, request.temperature
    if tokens is not None:
        check_count(
            "max_tokens", tokens, 0 if format == "anthropic" else 1
        )  # 0 only fills the cache.
    if temperature is not None and not _is_number(temperature):
        raise ConfigError(f"temperature must be a number, not {temperature!r}")
    if not isinstance(request.system, str | None):
        raise ConfigError("system must be a string")
    if not isinstance(request.thinking, bool | int | str | None):
        raise ConfigError(
            'thinking is True, False, an effort such as "high", or a token budget. '
            "Put a provider's own settings in extra_body"
        )


def _has_content(message: Message) -> bool:
    return any(not isinstance(part, Text) or part.text.strip() for part in message.parts)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def check_timeout(name: str, seconds: float | None) -> float | None:
    if seconds is not None and not (_is_number(seconds) and seconds > 0):
        raise ConfigError(f"{name} must be a positive number of seconds, or None, not {seconds!r}")
    return seconds
