"""Keeps credentials out of everything that is published, logged or raised."""

import re
from collections.abc import Iterable
from typing import Any

import attrs

from llmevents.jsonvalue import mend
from llmevents.outcome import ErrorInfo

MASK = "***"
MAX_DETAIL = 2000
_SECRET_NAME = re.compile(r"authorization|(^|[-_]|api)key$|token$|secret|password|cookie", re.I)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


class Masker:
    """Replaces the given secrets wherever a server, or an exception, repeats them."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._secrets: set[str] = set()
        self._pattern: re.Pattern[str] | None = None
        self.add(secrets)

    def copy(self) -> "Masker":
        return Masker(self._secrets)

    def add(self, secrets: Iterable[str]) -> None:
        self._secrets.update(filter(None, secrets))
        # A short stand-in key such as "x" must not be cut out of every word that contains it.
        patterns = [
            re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
            for secret in sorted(self._secrets, key=len, reverse=True)
        ]
        self._pattern = re.compile("|".join(patterns)) if patterns else None

    def text(self, text: str) -> str:
        return self._pattern.sub(MASK, text) if self._pattern else text

    def error(self, error: ErrorInfo) -> ErrorInfo:
        """Masked first and capped second, so that the cap cannot leave half a key."""

        def safe(text: str, limit: int) -> str:
            text = mend(self.text(text))
            return text if len(text) <= limit else text[: limit - 1] + "…"

        return attrs.evolve(
            error,
            detail=safe(error.detail, MAX_DETAIL),
            code=error.code and safe(error.code, 200),
            request_id=error.request_id and safe(error.request_id, 200),
        )

    def leaks(self, error: BaseException | None) -> bool:
        """Whether a traceback of this exception would show a secret."""
        seen: list[BaseException] = []
        while error is not None and error not in seen:
            seen.append(error)
            error = error.__cause__ or error.__context__
        shown = " ".join(f"{item} {item!r}" for item in seen)
        return self.text(shown) != shown

    def value(self, value: Any, name: str = "") -> Any:
        """A JSON value without our secrets, and without anything that is named like one."""
        if isinstance(value, dict):
            return {key: self.value(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, str):
            secret = is_secret_name(name) and name != "prompt_cache_key"
            return MASK if secret else self.text(value)
        return value


def header_secrets(headers: Iterable[tuple[str, object]]) -> list[str]:
    """The credentials among some request headers, with and without their scheme."""
    values = [value for name, value in headers if is_secret_name(name) and isinstance(value, str)]
    return [*values, *(value.split()[-1] for value in values if value.split())]
