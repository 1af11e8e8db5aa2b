"""The hook for requests. It wraps `HTTPAdapter.send`, which each request and redirect passes."""

from typing import Any

from requests.adapters import HTTPAdapter

from llmevents.tap.hooks import urllib3
from llmevents.tap.patches import Method, patch, require


def install(library: str) -> None:
    require(HTTPAdapter.send, "request")
    urllib3.install()
    patch(HTTPAdapter, "send", _wrap)


def _wrap(send: Method) -> Method:
    def tapped(adapter: Any, request: Any, *args: Any, **options: Any) -> Any:
        if not (recorder := urllib3.begin_prepared(request)):
            return send(adapter, request, *args, **options)
        with recorder.sending():
            response = send(adapter, request, *args, **options)
        with recorder.watching("requests"):
            recorder.response(response.status_code, response.reason, response.headers)
            response.raw = urllib3.watched(response.raw, recorder)
        return response

    return tapped
