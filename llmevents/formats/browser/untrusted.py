"""What a browser may not put into a history: instructions, others' files, or too much."""

import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from llmevents.formats import parts
from llmevents.formats.fields import Fields
from llmevents.values import media
from llmevents.values.hosts import Hosts
from llmevents.values.message import File, Image, Message, ToolResult

# The host is matched strictly, so that every URL parser finds the same one.
_WEB_URL = re.compile(r"https?://([\w.-]++|\[[0-9a-f:.]+\])(:\d+)?([/?#].*)?", re.ASCII | re.I)
# Gemini names an upload by a URL on this host, and reads it with the application's key.
_UPLOADS_HOST = "generativelanguage.googleapis.com"
_MOST_BYTES = 32 << 20
_MOST_VALUES = 1_000_000
_MOST_MESSAGES = 10_000
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def check_size(body: bytes) -> None:
    """Refuse a body before it is parsed, since its values take far more memory than its text."""
    if len(body) > _MOST_BYTES:
        raise ValueError(f"a posted history may be at most {_MOST_BYTES >> 20} MiB")
    if _count_values(body) > _MOST_VALUES:  # Its strings' commas may be all that there is.
        bare, strings = _STRING.subn(b"", body, count=2 * _MOST_VALUES)
        if strings == 2 * _MOST_VALUES or _count_values(bare) > _MOST_VALUES:
            raise ValueError(f"a posted history may hold at most {_MOST_VALUES:,} JSON values")


def _count_values(text: bytes) -> int:
    return sum(map(text.count, (b",", b"[", b"{")))


def check_length(messages: object) -> None:
    if isinstance(messages, list) and len(messages) > _MOST_MESSAGES:
        raise ValueError(f"a posted history may hold at most {_MOST_MESSAGES:,} messages")


def check_files(messages: Iterable[Message], hosts: Hosts) -> None:
    """A model's server fetches a file's URL from inside its own network, and may show the reply."""
    for part in (part for message in messages for part in message.parts):
        for file in part.content if isinstance(part, ToolResult) else [part]:
            url = file.url if isinstance(file, Image | File) else None
            if url and (server := urlsplit(url).netloc) not in hosts:
                raise ValueError(
                    f"the history names a file on {server!r:.100}, which file_hosts= does not allow"
                )


def role_of(message: Fields, *allowed: str) -> str:
    if message.peek("role") in ("system", "developer"):
        raise message.fault(f"a browser may not send a {message.peek('role')} turn", "role")
    return message.one_of("role", {role: role for role in allowed})


def attachment(
    part: Fields,
    media_type: str | None,
    name: str | None,
    *,
    url: str | None = None,
    encoded: str | None = None,
) -> Image | File:
    """A file from its URL or its base64. The rest of `part` becomes its provider data."""
    try:
        data = None if encoded is None else parts.decode_base64(encoded)
        if url and ";base64," in url:  # Pythons differ in what their decoder refuses.
            parts.require_base64(url)
        if inline := media.read_data_url(url or ""):
            (data, media_type), url = inline, None
        elif url is not None:
            _check_url(url)
        # A browser may know only a file's kind, or nothing. Its bytes or its name then decide.
        if media_type in ("image", "audio", "video") and url:
            media_type = media.type_of_url(url) or f"{media_type}/*"
        elif "/" not in (media_type or "") or media_type == "application/octet-stream":
            media_type = None
        return parts.attachment(media_type, part.data(), data=data, url=url, name=name)
    except ValueError as error:
        raise part.fault(f"the file cannot be used: {error}") from None


def _check_url(url: str) -> None:
    """A model's server would open `file:`, `s3:` and `gs:` URLs with its own rights."""
    found = _WEB_URL.fullmatch(url)
    if not found:
        raise ValueError("a browser may send only an http:, https: or base64 data: URL")
    if found[1].lower().rstrip(".") == _UPLOADS_HOST:
        raise ValueError("a browser may not name a file that was uploaded to a provider")
