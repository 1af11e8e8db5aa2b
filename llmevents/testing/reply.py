"""Scripted replies, and the faults that can befall them."""

import importlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self, cast

import attrs

from llmevents.formats.registry import check_format
from llmevents.jsonvalue import dumps
from llmevents.message import Text, Thinking, ToolCall
from llmevents.outcome import StopReason, Usage
from llmevents.stream.source import Source
from llmevents.stream.stream import Stream
from llmevents.testing.writers.script import Script, Scripted, Writer, Written
from llmevents.threads import Latch

Place = int | str | None


def writer_for(format: str) -> Writer:
    module = f"llmevents.testing.writers.{check_format(format).replace('-', '_')}"
    return cast(Writer, importlib.import_module(module))


@attrs.frozen
class Fault:
    """Something that goes wrong. Make one with a class method.

    `at` is a byte offset in the body, or some of the reply's content, meaning right after the
    delta that completes it. By default the fault comes after the last delta.
    """

    _kind: str = attrs.field(alias="_kind")
    _at: Place = attrs.field(default=None, alias="_at")
    _message: str = attrs.field(default="", alias="_message")

    @classmethod
    def stall_before_headers(cls) -> Self:
        """Say nothing at all, until `FakeServer.resume()` or the client hangs up."""
        return cls("stall_before_headers")

    @classmethod
    def stall(cls, at: Place = None) -> Self:
        """Fall silent, until `FakeServer.resume()` or the client hangs up."""
        return cls("stall", at)

    @classmethod
    def keep_alive(cls, at: Place = None) -> Self:
        """As `stall`, but send the format's keep-alives meanwhile."""
        return cls("keep_alive", at)

    @classmethod
    def cut(cls, at: Place = None) -> Self:
        """End the HTTP body properly, but early, as a proxy does when its upstream dies."""
        return cls("cut", at)

    @classmethod
    def drop(cls, at: Place = None) -> Self:
        """Close the connection in the middle of the body."""
        return cls("drop", at)

    @classmethod
    def reset(cls, at: Place = None) -> Self:
        """Reset the connection."""
        return cls("reset", at)

    @classmethod
    def error(cls, message: str = "the model failed", at: Place = None) -> Self:
        """Send the format's in-stream error, and end."""
        return cls("error", at, message)


class Reply:
    """What a model says, in whichever format is asked for.

    Args:
        content: Strings, `Text`, `Thinking` and `ToolCall`s, in order. A call's `raw_arguments`,
            if set, is sent in place of its `arguments`.
        stop_reason: By default `stop`, or `tool_calls` if there are any.
        usage: Its input and output counts are reported. By default 10 and 5.
        delta_size: Characters a delta.
        pace: Seconds between frames.
        fault: What goes wrong.
        headers: Further response headers.
        transfer: A chunked body, or one that ends when the connection closes.
        gzip: Compress the body, flushing each frame.
    """

    def __init__(
        self,
        *content: str | Scripted,
        stop_reason: StopReason | str | None = None,
        usage: Usage | None = None,
        delta_size: int = 8,
        pace: float = 0.0,
        fault: Fault | None = None,
        headers: Mapping[str, str] | None = None,
        transfer: Literal["chunked", "close"] = "chunked",
        gzip: bool = False,
    ) -> None:
        parts = tuple(Text(part) if isinstance(part, str) else part for part in content)
        if not all(isinstance(part, Text | Thinking | ToolCall) for part in parts):
            raise TypeError("a Reply holds strings, Text, Thinking and ToolCall parts")
        calls = any(isinstance(part, ToolCall) for part in parts)
        usage = usage or Usage(input_tokens=10, output_tokens=5)
        self._script = Script(
            parts=parts,
            stop_reason=StopReason(stop_reason or ("tool_calls" if calls else "stop")),
            input_tokens=usage.input_tokens or 0,
            output_tokens=usage.output_tokens or 0,
            model="fake-model",
            delta_size=delta_size,
        )
        self._pace = pace
        self._fault = fault
        self._headers = dict(headers or {})
        self._transfer = transfer
        self._gzip = gzip
        self._status = 200
        self._capture: bytes | None = None
        self._error = ""

    @classmethod
    def capture(cls, body: bytes | os.PathLike[str], *, status: int = 200, **options: Any) -> Self:
        """Play these bytes, or this file, as they are. `options` are those of `Reply`."""
        reply = cls(**options)
        reply._capture = body if isinstance(body, bytes) else Path(body).read_bytes()
        reply._status = status
        return reply

    @classmethod
    def http_error(cls, status: int, message: str = "the request failed", **options: Any) -> Self:
        """Refuse the request with the format's own error body. `options` are those of `Reply`."""
        reply = cls(**options)
        reply._status, reply._error = status, message
        return reply

    def body(self, format: str = "openai-chat") -> bytes:
        """The whole streamed body, without the fault."""
        return b"".join(frame for frame, _ in self._frames(format, buffered=False))

    def stream(self, format: str = "openai-chat", **options: Any) -> Stream:
        """This reply as a `Stream`, with no socket. `options` are those of `Stream`.

        A stall lasts until the stream is cancelled.
        """
        if self._status != 200:
            raise ValueError("an HTTP error needs a FakeServer")
        head, _ = self._split(format, buffered=False)
        source = _ScriptedSource(head, self._pace, self._fault._kind if self._fault else "")
        return Stream(source, format, **options)

    def _frames(self, format: str, buffered: bool) -> list[Written]:
        if self._capture is not None:
            return [(line, "") for line in self._capture.splitlines(keepends=True)]
        writer = writer_for(format)
        if self._status != 200:
            return [(dumps(writer.error_body(self._error, self._status)).encode(), "")]
        if buffered:
            return [(dumps(writer.whole(self._script)).encode(), "")]
        return list(writer.stream(self._script))

    def _split(self, format: str, buffered: bool) -> tuple[list[bytes], list[bytes]]:
        """The frames before the fault, and after it."""
        written = self._frames(format, buffered)
        frames, fault = [frame for frame, _ in written], self._fault
        if fault is None:
            return frames, []
        offset = 0 if fault._kind == "stall_before_headers" else _offset(written, fault._at)
        head, tail = [], []
        for frame in frames:
            keep = max(0, offset)
            head += [frame[:keep]] if frame[:keep] else []
            tail += [frame[keep:]] if frame[keep:] else []
            offset -= len(frame)
        if fault._kind == "error":
            head.append(writer_for(format).error_frame(fault._message))
        return head, tail


def _offset(written: list[Written], at: Place) -> int:
    if isinstance(at, int):
        return at
    content = "".join(text for _, text in written)
    if at is not None and at not in content:
        raise ValueError(f"the fault is at {at!r}, which the reply's deltas do not hold")
    remaining = len(content) if at is None else content.index(at) + len(at)
    offset = 0
    for frame, text in written:
        if remaining <= 0:
            break
        offset, remaining = offset + len(frame), remaining - len(text)
    return offset


class _ScriptedSource(Source):
    def __init__(self, frames: list[bytes], pace: float, fault: str) -> None:
        self._frames = frames
        self._pace = pace
        self._fault = fault
        self._interrupted = Latch()

    def read(self, delay: float) -> Iterator[bytes]:
        for frame in self._frames:
            if self._pace:
                self._interrupted.wait(self._pace)
            yield frame
        if self._fault in ("drop", "reset"):
            raise ConnectionResetError("the scripted connection broke")
        if self._fault in ("stall", "stall_before_headers", "keep_alive"):
            self._interrupted.wait()

    def interrupt(self) -> None:
        self._interrupted.set()
