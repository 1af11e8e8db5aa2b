"""Finds the credentials of a call, and keeps them out of its errors and its published request."""

import itertools
import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import attrs

from llmevents.values import keys
from llmevents.values.errors import safe_str
from llmevents.values.jsonvalue import fix_surrogates
from llmevents.values.message import Message, Text
from llmevents.values.outcome import ErrorInfo
from llmevents.values.request import Request, Tool
from llmevents.values.secret_set import MASK, SecretSet

# `Masker.error` truncates an error's `detail` to this many characters.
MAX_DETAIL = 2000
_SECRET_NAME = re.compile(
    r"authorization|authentication|(^|[-_])auth$|(^|[-_]|api)key$|token$|secret|password|cookie",
    re.I,
)
# These are named like secrets, but hold none.
_NO_SECRET = re.compile(r"prompt_cache_key|.*idempotency.key", re.I)
# In a query, Azure Functions calls its key "code", and signed URLs have a "sig" or a "signature".
_SECRET_IN_QUERY = re.compile(r"^code$|(key|sig|signature|credential)$", re.I)
_URL = re.compile(r"\b(?:https?|wss?)://[^\s\"'<>]{1,8192}", re.I)
# Some servers, MCP servers above all, take their key as part of the path or under any name.
_TOKEN_IN_URL = re.compile(
    r"(?=.*\d)(?=.*[a-z])(?=.*[a-z\d]{12})[\w~%+=-]{20,}|eyJ[\w.-]{20,}", re.I
)
_MOST_NOTED = 64
_LEAST_IN_BODY = 12  # A shorter value of a field may be an ordinary word of the prompt.


def is_secret_name(name: str) -> bool:
    """Whether a header, query parameter or JSON key with this name is taken to hold a secret."""
    return bool(_SECRET_NAME.search(name)) and not _NO_SECRET.fullmatch(name)


def _without_keys(request: Request) -> Request:
    """As `keys.without_keys`, but what a conversation's earlier calls searched is passed over."""
    if not keys.known:
        return request
    searched = keys.searched
    new = [m for m in request.messages if searched.get(id(m)) is not m or not _is_text(m)]
    rest = attrs.evolve(request, messages=tuple(new))
    if keys.without_keys(rest) is not rest:
        return keys.without_keys(request)
    # Only some are noted at a time, since a history that was read from JSON never comes again.
    for message in itertools.islice(filter(_is_text, new), _MOST_NOTED):
        searched[id(message)] = message
    return request


def _is_text(message: Message) -> bool:
    """Whether it holds nothing that can change, as a dict can."""
    if type(message) is not Message or message.provider_data or message.sources:
        return False
    for part in message.parts:
        if type(part) is not Text or part.provider_data or part.citations:
            return False
    return True


class Masker:
    """Replaces the given secrets wherever a server, or an exception, repeats them.

    It masks the other keys of the process too, and adds its own to those.
    """

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.secrets = frozenset[str]()
        self._own: SecretSet | None = None  # Most calls never need it.
        self.add(secrets)

    def copy(self) -> "Masker":
        return Masker(self.secrets)

    def add(self, secrets: Iterable[str], *, are_keys: bool = True) -> None:
        """Without `are_keys`, the secrets are masked only in this call."""
        if new := set(filter(None, secrets)):
            self.secrets, self._own = self.secrets | new, None
            # AWS signs each request afresh, and those signatures would crowd out the real keys.
            keys.remember(s for s in new if are_keys and not s.startswith("Signature="))

    def text(self, text: str) -> str:
        if self._own is None:
            # Parsing a query turns `+` into a space, so the real secret may have a `+` there.
            forms = self.secrets | {secret.replace(" ", "+") for secret in self.secrets}
            self._own = SecretSet(forms)
        return keys.known.mask(self._own.mask(text))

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
            return {key: self.value(item, str(key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item, name) for item in value]
        if isinstance(value, str):
            return MASK if is_secret_name(name) else self.text(value)
        return value

    def request(self, request: Request) -> Request:
        """Return the request as it is published, and learn the keys in its tools and extras."""
        own = [request.extra_body, *(tool for tool in request.tools if isinstance(tool, dict))]
        functions = [[t.description, t.parameters] for t in request.tools if isinstance(t, Tool)]
        found = [s for s in _body_secrets(own) if len(s) >= _LEAST_IN_BODY]
        # A field such as `sort_key` is only named like a secret, and mostly holds words.
        self.add(s for s in found if any(map(str.isdigit, s)))
        self.add(found, are_keys=False)
        self.add(s for url in _urls_in(functions) for s in url_secrets(url))
        for url in _urls_in(own):
            self.add([*url_secrets(url), *_tokens_in(url)])
        if any(own):
            tools = tuple(self.value(t) if isinstance(t, dict) else t for t in request.tools)
            request = attrs.evolve(request, tools=tools, extra_body=self.value(request.extra_body))
        return _without_keys(request)


def header_secrets(headers: Iterable[tuple[str, object]]) -> list[str]:
    """Return the credentials in request headers, with and without a scheme such as "Bearer"."""
    values = [value for name, value in headers if is_secret_name(name) and isinstance(value, str)]
    cookies = (re.findall(r"(?:^|; *)[\w.-]+=([^;=]{12,}=*)", value) for value in values)
    bare = (value.split()[-1] for value in values if value.split())
    return [*values, *bare, *itertools.chain(*cookies)]


def _body_secrets(value: Any, name: str = "") -> list[str]:
    """The strings that `Masker.value` hides because of their keys."""
    if isinstance(value, dict):
        return [secret for key, item in value.items() for secret in _body_secrets(item, str(key))]
    if isinstance(value, list):
        return [secret for item in value for secret in _body_secrets(item, name)]
    return header_secrets([(name, value)])


def _urls_in(value: Any) -> list[str]:
    return _URL.findall(json.dumps(value, default=str, skipkeys=True).replace("\\", " "))


def _tokens_in(url: str) -> list[str]:
    _, _, _, *after_host = re.split("[/?]", url, maxsplit=3)
    pieces = (
        re.split(r"[/?&#][\w.-]{1,40}=(?=[^=])|[/?&#]", f"?{after_host[0]}") if after_host else []
    )
    return list(filter(_TOKEN_IN_URL.fullmatch, pieces))


def server_of(url: str) -> str:
    """Return the host and port of a URL, without the user name and password before them."""
    return urlsplit(url).netloc.rpartition("@")[2]


def url_secrets(url: str) -> list[str]:
    """The password of a URL, and the credentials in its query."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return []
    query = parse_qsl(parts.query, errors="surrogateescape")
    others = [value for name, value in query if _SECRET_IN_QUERY.search(name)]
    password = parts.password or ""
    others += filter(_TOKEN_IN_URL.fullmatch, [parts.username or ""])  # A token may be the user.
    return [password, unquote(password), *header_secrets(query), *others]
