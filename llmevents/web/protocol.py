"""The base class of the three web protocols, and the library's own protocol."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

from llmevents import Event, to_dict
from llmevents.helpers import Json
from llmevents.web.privacy import PrivacyFilter


def frame(value: Json) -> str:
    """Encode `value` as one server-sent event."""
    # The JSON is kept to ASCII, because some clients also split lines at U+2028 and U+0085.
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n"


def present(**members: Any) -> Json:
    """Return the members that are not `None`.

    The AG-UI and AI SDK clients both reject a null in an optional member.
    """
    return {name: value for name, value in members.items() if value is not None}


class Protocol:
    """Encodes the events of one stream or run as server-sent events. Use it only once.

    Attributes:
        headers: The extra HTTP response headers that the protocol needs.
        resumes: Whether a client can reconnect and continue from the middle of a stream.
    """

    headers: ClassVar[Mapping[str, str]] = {}
    resumes = False

    def __init__(self, privacy: PrivacyFilter) -> None:
        self._privacy = privacy

    def encode(self, event: Event) -> str:
        """Return the frames to send for `event`, with nothing private. There may be none."""
        raise NotImplementedError


class OwnProtocol(Protocol):
    """The library's own protocol, which sends each event in its JSON form."""

    resumes = True

    def encode(self, event: Event) -> str:
        return frame(to_dict(self._privacy.event(event)))
