"""Keeps credentials out of everything that is published, logged or raised."""

import functools
import html
import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import attrs

from llmevents.errors import safe_str
from llmevents.jsonvalue import fix_surrogates
from llmevents.outcome import ErrorInfo
from llmevents.request import Request

MASK = "***"
# `Masker.error` truncates an error's `detail` to this many characters.
MAX_DETAIL = 2000
_SECRET_NAME = re.compile(r"authorization|(^|[-_]|api)key$|token$|secret|password|cookie", re.I)
_NO_SECRET = "prompt_cache_key"  # This field is named like a secret, but holds none.
# In a query, Azure Functions calls its key "code", and signed URLs have a "sig" or a "signature".
_SECRET_IN_QUERY = re.compile(r"^(code|auth)$|(key|sig|signature|credential)$", re.I)


def is_secret_name(name: str) -> bool:
    """Whether a header, query parameter or JSON key with this name is taken to hold a secret."""
    return bool(_SECRET_NAME.search(name))


def _spellings(character: str) -> str:
    """Return a regex that matches a character as it is, or escaped for a URL, JSON or HTML.

    Repeated URL or JSON escaping matches too, as when one JSON error is quoted in another.
    """
    # These surrogates stand for bytes in a URL that were not valid UTF-8.
    is_raw_byte = "\udc80" <= character <= "\udcff"
    utf8 = character.encode("utf-8", "surrogateescape" if is_raw_byte else "surrogatepass")
    utf16 = character.encode("utf-16-be", "surrogatepass")
    escaped = [
        "".join(f"%(?:25)?{byte:02x}" for byte in utf8),
        "".join(rf"\\{{1,8}}u{unit}" for unit in utf16.hex(" ", 2).split()),
    ]
    if not character.isalnum():
        escaped.append(rf"\\{{1,8}}{re.escape(json.dumps(character)[-2])}")
        escaped.append(re.escape(html.escape(character)))
        escaped += [f"&#0*{ord(character)};", f"&#x0*{ord(character):x};"]
    # Parsing a query turns `+` into a space, so the real secret may have a `+` here.
    if character == " ":
        escaped.append(_spellings("+"))
    return f"(?:(?i:{'|'.join(escaped)})|{re.escape(character)})"


@functools.lru_cache(maxsize=64)
def _pattern_for(secret: str, escaped: bool) -> re.Pattern[str]:
    """Compile a regex for `secret`. With `escaped`, it also matches the escaped spellings."""
    pattern = "".join(map(_spellings, secret)) if escaped else re.escape(secret)
    # A short placeholder key such as "x" matches only as a whole word. Otherwise it would be masked
    # in every word that contains it.
    return re.compile(pattern if len(secret) >= 8 else rf"(?<!\w){pattern}(?!\w)")


class Masker:
    """Replaces the given secrets wherever a server, or an exception, repeats them.

    It finds them percent-encoded, or escaped for JSON or HTML, too.
    """

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.secrets = frozenset(filter(None, secrets))

    def copy(self) -> "Masker":
        return Masker(self.secrets)

    def add(self, secrets: Iterable[str]) -> None:
        self.secrets |= set(filter(None, secrets))

    def text(self, text: str) -> str:
        # The pattern for a long secret's escaped spellings is slow to compile, so it is used only
        # if the text has a character that could be part of an escape.
        escaped = any(character in text for character in "%\\&+")
        # The longest goes first, so that a secret that contains another is masked whole.
        for secret in sorted(self.secrets, key=len, reverse=True):
            if len(secret) <= len(text):
                text = _pattern_for(secret, escaped).sub(MASK, text)
        return text

    def error(self, error: ErrorInfo) -> ErrorInfo:
        """Return the error with its strings masked, and truncated if they are too long.

        Masking comes first, because truncation could leave part of a secret that no longer matches.
        """

        def safe(text: str, limit: int) -> str:
            text = fix_surrogates(self.text(text))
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
        waiting = [error]
        while waiting:
            if (error := waiting.pop()) is not None and error not in seen:
                seen.append(error)
                waiting.append(error.__cause__ or error.__context__)
                if isinstance(error, BaseExceptionGroup):
                    waiting += error.exceptions
        notes = [note for item in seen for note in getattr(item, "__notes__", None) or ()]
        shown = " ".join(safe_str(item, how) for item in [*seen, *notes] for how in (str, repr))
        return self.text(shown) != shown

    def value(self, value: Any, name: str = "") -> Any:
        """Return a copy of a JSON value with the secrets in its strings masked.

        A string whose key is named like a secret is masked whole, also inside a list. `name` is the
        key of `value`.
        """
        if isinstance(value, dict):
            return {key: self.value(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item, name) for item in value]
        if isinstance(value, str):
            secret = is_secret_name(name) and name != _NO_SECRET
            return MASK if secret else self.text(value)
        return value

    def request(self, request: Request) -> Request:
        """Return the request with `extra_body` and dict tools masked, since they may hold keys."""
        tools = tuple(self.value(t) if isinstance(t, dict) else t for t in request.tools)
        return attrs.evolve(request, tools=tools, extra_body=self.value(request.extra_body))


def header_secrets(headers: Iterable[tuple[str, object]]) -> list[str]:
    """Return the credentials in request headers, with and without a scheme such as "Bearer"."""
    values = [value for name, value in headers if is_secret_name(name) and isinstance(value, str)]
    return [*values, *(value.split()[-1] for value in values if value.split())]


def body_secrets(value: Any, name: str = "") -> list[str]:
    """The strings that `Masker.value` hides because of their keys."""
    if isinstance(value, dict):
        return [secret for key, item in value.items() for secret in body_secrets(item, key)]
    if isinstance(value, list):
        return [secret for item in value for secret in body_secrets(item, name)]
    return header_secrets([(name, value)]) if name != _NO_SECRET else []


def server_of(url: str) -> str:
    """Return the host and port of a URL, without the user name and password before them."""
    return urlsplit(url).netloc.rpartition("@")[2]


def url_secrets(url: str) -> list[str]:
    """The password of a URL, and the credentials in its query."""
    parts = urlsplit(url)
    query = parse_qsl(parts.query, errors="surrogateescape")
    others = [value for name, value in query if _SECRET_IN_QUERY.search(name)]
    password = parts.password or ""
    return [password, unquote(password), *header_secrets(query), *others]
