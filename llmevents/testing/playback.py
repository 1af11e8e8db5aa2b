"""Plays replies on one connection of a `FakeServer`."""

import json
import os
import socket
import socketserver
import struct
import threading
import zlib
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from time import sleep
from typing import Any

import attrs

from llmevents.testing.reply import Plan, Reply, plan_of, writer_for

_FORMATS = {
    "/chat/completions": "openai-chat",
    "/messages": "anthropic",
    ":streamRawPredict": "anthropic",
    ":rawPredict": "anthropic",
    "/responses": "openai-responses",
    ":streamGenerateContent": "gemini",
    ":generateContent": "gemini",
    "/api/chat": "ollama",
    "/converse-stream": "bedrock",
    "/converse": "bedrock",
    "/interactions": "gemini-interactions",
    "/invoke": "bedrock-invoke",
    "/invoke-with-response-stream": "bedrock-invoke",
}
_TICK = 0.02  # A stall sends a keep-alive, and checks whether it is over, this often.
_LINGER_OFF = struct.pack("HH" if os.name == "nt" else "ii", 1, 0)


@attrs.frozen(eq=False)
class RecordedRequest:
    """A request as the server saw it.

    Attributes:
        path: The path, with its query.
        headers: The headers, by lower-case name.
        json: The parsed body, or `None` if it is not JSON.
        connection: The connection's number, from 1. Equal numbers mean that it was reused.
        stalled: Set when the reply reaches its stall.
        hung_up: Set when the client is seen to close the connection before the reply's end.
    """

    path: str
    headers: dict[str, str] = attrs.field(repr=False)
    json: Any
    connection: int
    stalled: threading.Event = attrs.field(factory=threading.Event, init=False, repr=False)
    hung_up: threading.Event = attrs.field(factory=threading.Event, init=False, repr=False)


class Playback(BaseHTTPRequestHandler):
    """Serves one connection.

    Args:
        number: The connection's number, for `RecordedRequest.connection`.
        answer: Returns the reply to a request, and the event that ends a stall of that reply.
    """

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(
        self,
        sock: socket.socket,
        number: int,
        answer: Callable[[RecordedRequest], tuple[Reply, threading.Event]],
        listener: socketserver.BaseServer,
    ) -> None:
        self._number = number
        self._answer = answer
        super().__init__(sock, ("127.0.0.1", 0), listener)

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        path = self.path.partition("?")[0]
        format = next((f for suffix, f in _FORMATS.items() if path.endswith(suffix)), None)
        try:
            parsed = json.loads(body)
        except ValueError:
            parsed = None
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = RecordedRequest(self.path, headers, parsed, self._number)
        reply, self._resumed = self._answer(request)
        if format is None and plan_of(reply).capture is None:
            reply = Reply.http_error(404, f"no such path: {path}")
        try:
            self._play(plan_of(reply), request, format or "openai-chat", _is_buffered(path, parsed))
        except OSError:
            self.close_connection = True
            request.hung_up.set()

    def _play(self, plan: Plan, request: RecordedRequest, format: str, buffered: bool) -> None:
        fault = plan.fault
        try:
            head, tail = plan.split(format, buffered)
        except ValueError as error:  # The test has made a mistake, and will see it in the reply.
            self._play(plan_of(Reply.http_error(400, str(error))), request, format, buffered)
            return
        writer = writer_for(format)
        if fault == "stall_before_headers":
            self._stall(request, b"")
        is_json = buffered or plan.status != 200
        self._send_headers(plan, "application/json" if is_json else writer.CONTENT_TYPE)
        self._send_frames(head, plan.pace)
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_OFF)
        if fault in ("reset", "drop"):
            self.close_connection = True
            return
        if fault in ("stall", "keep_alive"):
            self._stall(request, writer.KEEP_ALIVE if fault == "keep_alive" else b"")
        if fault not in ("cut", "error"):
            self._send_frames(tail, plan.pace)
        if self._compressor:
            self._send_raw(self._compressor.flush())
        if self._chunked:
            self.wfile.write(b"0\r\n\r\n")

    def _send_headers(self, plan: Plan, content_type: str) -> None:
        self._chunked = plan.chunked
        self._compressor = zlib.compressobj(wbits=31) if plan.gzip else None
        headers = {"content-type": content_type}
        headers |= {"transfer-encoding": "chunked"} if self._chunked else {"connection": "close"}
        headers |= {"content-encoding": "gzip"} if plan.gzip else {}
        headers |= {name.lower(): value for name, value in plan.headers.items()}
        self.send_response(plan.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_frames(self, frames: list[bytes], pace: float) -> None:
        for frame in frames:
            if pace:
                sleep(pace)
            if self._compressor:
                frame = self._compressor.compress(frame) + self._compressor.flush(zlib.Z_SYNC_FLUSH)
            self._send_raw(frame)

    def _send_raw(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def _stall(self, request: RecordedRequest, keep_alive: bytes) -> None:
        request.stalled.set()
        while not self._resumed.is_set():
            if keep_alive:
                self._send_frames([keep_alive], 0)
            self.connection.settimeout(_TICK)
            try:
                if not self.connection.recv(1):
                    raise ConnectionResetError
            except TimeoutError:
                pass
            finally:
                self.connection.settimeout(None)


def _is_buffered(path: str, body: Any) -> bool:
    streams_by_default = path.endswith((":streamGenerateContent", "-stream", "/api/chat"))
    return not (body if isinstance(body, dict) else {}).get("stream", streams_by_default)
