"""What a browser may not put into a history: instructions, and files that are not its own."""

import re

from llmevents import media
from llmevents.formats import parts
from llmevents.formats.fields import Fields
from llmevents.message import File, Image

# The host is matched strictly, so that every URL parser finds the same one.
_WEB_URL = re.compile(r"https?://([\w.-]++|\[[0-9a-f:.]+\])(:\d+)?([/?#].*)?", re.ASCII | re.I)
# Gemini names an upload by a URL on this host, and reads it with the application's key.
_UPLOADS_HOST = "generativelanguage.googleapis.com"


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
