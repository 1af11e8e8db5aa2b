"""All the code that touches sockets, for requests and for aiohttp."""

import sys

from llmevents.runtime import foreign
from llmevents.runtime.source import Source


def _read_response(given: object) -> Source | None:
    """Let `Stream` take a `requests.Response`. Without that package imported, there are none."""
    requests = sys.modules.get("requests")
    if not (requests and isinstance(given, requests.Response)):
        return None
    from llmevents.client.http.response import ResponseSource

    return ResponseSource(given)


foreign.readers.append(_read_response)
