"""Lets a call be found by a tag that was redacted.

The event gets a salted fingerprint of each such tag, which is erased with the event's content. Only
somebody who already has the value, and the log's key if there is one, can recognise it.
"""

import hmac
import os
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from llmevents.helpers import Where, encode, tag_text

MEMBER = "redacted_tags"


def fingerprints(key: bytes | None, tags: dict[str, Any], logged: dict[str, Any]) -> list[str]:
    """A salt, and then a fingerprint of each tag that is not logged as it is, if there are any."""
    salt = os.urandom(16).hex()
    hidden = [(name, tag_text(value)) for name, value in tags.items() if logged.get(name) != value]
    return [salt, *(_fingerprint(key, salt, *tag) for tag in hidden)] if hidden else []


def _fingerprint(key: bytes | None, salt: object, name: str, text: str) -> str:
    return hmac.new(key or b"", encode([MEMBER, salt, name, text]), "sha256").hexdigest()[:32]


@attrs.frozen
class KnownTags:
    """The tags that are being looked for, each as its name and its value's text."""

    key: bytes | None = None
    pairs: Iterable[tuple[str, str]] = ()

    def restore(self, event: dict[str, Any]) -> None:
        """Put those of them that were redacted back into an event's tags."""
        found, tags = event.get(MEMBER), event.get("metadata")
        if found and isinstance(found, list) and isinstance(tags, dict):
            tags.update(
                tag for tag in self.pairs if _fingerprint(self.key, found[0], *tag) in found
            )


def known_from(where: Where) -> KnownTags:
    """For a reader that has no key, and so finds them only in a log that has none."""
    given = where.items() if isinstance(where, Mapping) else ()
    return KnownTags(None, [(name, tag_text(value)) for name, value in given])
