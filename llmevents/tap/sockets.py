"""Records a WebSocket to a model, for the tap and for the proxy.

On the Responses API each `response.create` is a call, whose events come back with its `stream_id`.
Any other model's socket, such as a realtime session, is one request for as long as it is open.
"""

import contextlib
from collections import deque
from collections.abc import Mapping
from functools import partial
from urllib.parse import parse_qs, urlsplit

from llmevents.tap.exchange import begin
from llmevents.tap.recorder import Listener, Recorder
from llmevents.values.jsonvalue import Json, encode, loads_frame

_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")


class SocketRecorder:
    """Tell it of each message before it is sent, and as it is received."""

    def __init__(
        self, url: str, headers: Mapping[str, object], proxy: Listener | None = None
    ) -> None:
        self._url, self._headers, self._proxy = url, headers, proxy
        self._is_responses = urlsplit(url).path.rstrip("/").endswith("/responses")
        self._has_begun = False
        self._session: Recorder | None = None
        self._calls: dict[str, deque[Recorder]] = {}  # Those of one `stream_id` run in turn.

    def sending(self, message: object) -> list[Recorder]:
        """Return the calls that are open, whose Stop must close the socket."""
        if not (self._is_responses or self._has_begun):
            model = parse_qs(urlsplit(self._url).query).get("model", [None])[0]
            self._session = self._begin({"model": model})
            self._has_begun = True
        elif self._is_responses and (event := _event(message)).get("type") == "response.create":
            body = {"input": [], **event, "stream": True}
            if recorder := self._begin({k: v for k, v in body.items() if k != "type"}):
                self._calls.setdefault(str(event.get("stream_id")), deque()).append(recorder)
        return self._open()

    def received(self, message: object) -> None:
        event = _event(message) if self._calls else {}
        key = str(event.get("stream_id"))
        if not (event and (calls := self._calls.get(key))):
            return
        recorder = calls[0]
        if is_last := event.get("type") in (*_ENDINGS, "error"):
            calls.popleft()
            if not calls:
                del self._calls[key]
        recorder.data(b"data: %s\n\n" % encode(event), inflated=True)
        if is_last:
            recorder.end()

    def ended(self, error: BaseException | None) -> None:
        """The server has closed the socket: cleanly, or with this error."""
        recorders, self._calls, self._session = self._open(), {}, None
        with contextlib.ExitStack() as each:
            for recorder in recorders:
                each.callback(partial(recorder.failed, error) if error else recorder.end)

    def closed(self) -> None:
        """The application is closing the socket, which is how a session usually ends."""
        session, self._session = self._session, None
        for recorder in self._open():
            recorder.closed()
        self._calls = {}
        if session:
            session.end()

    def _begin(self, body: Json) -> Recorder | None:
        return begin("POST", self._url, self._headers, encode(body), self._proxy)

    def _open(self) -> list[Recorder]:
        calls = [recorder for each in list(self._calls.values()) for recorder in list(each)]
        return [*calls, self._session] if self._session else calls


def _event(message: object) -> Json:
    data = message.encode(errors="replace") if isinstance(message, str) else message
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(data, bytes) and isinstance(event := loads_frame(data), dict):
            return event
    return {}
