"""Scripted replies, and the faults that can be scripted into them."""

import importlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self, cast

import attrs

from llmevents import ConfigError, StopReason, Stream, Text, Thinking, ToolCall, Usage
from llmevents.helpers import (
    ConfigTypeError,
    SyncSource,
    check_count,
    check_format,
    check_seconds,
    check_type,
    dumps,
    unknown_name,
)
from llmevents.testing.writers.script import Script, Scripted, Writer, Written

Place = int | str | None


def writer_for(format: str) -> Writer:
    module = f"llmevents.testing.writers.{check_format(format).replace('-', '_')}"
    return cast(Writer, importlib.import_module(module))


@attrs.frozen
class Fault:
    """A failure to inject into a `Reply`. Make one with a class method.

    `at` is a byte offset in the body, or some of the reply's content, meaning right after the
    delta that completes it. By default the fault comes after the last delta.
    """

    _kind: str = attrs.field(alias="_kind")
    _at: Place = attrs.field(default=None, alias="_at")
    _message: str = attrs.field(default="", alias="_message")

    @classmethod
    def stall_before_headers(cls) -> Self:
        """Send nothing at all, until `FakeServer.resume()` or the client hangs up."""
        return cls("stall_before_headers")

    @classmethod
    def stall(cls, at: Place = None) -> Self:
        """Stop sending, until `FakeServer.resume()` or the client hangs up."""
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

    Every format reports the input and output tokens of `usage`. All but Ollama's report cache
    reads. Anthropic's, Bedrock's and OpenAI's report cache writes, and the first two also one-hour
    writes. All but Bedrock's and Ollama's report reasoning.

    Args:
        content: Strings, `Text`, `Thinking` and `ToolCall`s, in order. A call's `raw_arguments`,
            if set, is sent in place of its `arguments`.
        stop_reason: By default `stop`, or `tool_calls` if there are any.
        usage: The token counts to report, where the format has a place for them. By default, 10
            of input and 5 of output.
        model: The model that the reply says has answered.
        delta_size: The most characters in one delta.
        pace: Seconds between frames.
        fault: A `Fault` to inject into the response.
        headers: Further response headers.
        transfer: A chunked body, or one that ends when the connection closes.
        gzip: Compress the body, flushing each frame.
    """

    def __init__(
        self,
        *content: str | Scripted,
        stop_reason: StopReason | str | None = None,
        usage: Usage | None = None,
        model: str = "fake-model",
        delta_size: int = 8,
        pace: float = 0.0,
        fault: Fault | None = None,
        headers: Mapping[str, str] | None = None,
        transfer: Literal["chunked", "close"] = "chunked",
        gzip: bool = False,
    ) -> None:
        parts = tuple(Text(part) if isinstance(part, str) else part for part in content)
        if not all(isinstance(part, Text | Thinking | ToolCall) for part in parts):
            raise ConfigTypeError("a Reply holds strings, Text, Thinking and ToolCall parts")
        if stop_reason and stop_reason not in list(StopReason):
            raise unknown_name("stop_reason", stop_reason, StopReason)
        if transfer not in ("chunked", "close"):
            raise unknown_name("transfer", transfer, ("chunked", "close"))
        check_count("delta_size", delta_size)
        check_seconds("pace", pace or 0, least=0)
        check_type("fault", fault or None, Fault | None, "a Fault, such as Fault.cut()")
        calls = any(isinstance(part, ToolCall) for part in parts)
        usage = usage or Usage(input_tokens=10, output_tokens=5)
        script = Script(
            parts=parts,
            stop_reason=StopReason(stop_reason or ("tool_calls" if calls else "stop")),
            input_tokens=usage.input_tokens or 0,
            output_tokens=usage.output_tokens or 0,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            cache_write_1h_tokens=usage.cache_write_1h_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            model=model,
            delta_size=delta_size,
        )
        self._plan = Plan(script, pace, dict(headers or {}), transfer == "chunked", gzip)
        if fault:
            self._plan.fault, self._plan.fault_at, self._plan.fault_message = attrs.astuple(fault)

    @classmethod
    def capture(cls, body: bytes | os.PathLike[str], *, status: int = 200, **options: Any) -> Self:
        """Play these bytes, or this file, as they are. `options` are those of `Reply`."""
        reply = cls(**options)
        reply._plan.capture = body if isinstance(body, bytes) else Path(body).read_bytes()
        reply._plan.status = status
        return reply

    @classmethod
    def http_error(cls, status: int, message: str = "the request failed", **options: Any) -> Self:
        """Refuse the request with the format's own error body. `options` are those of `Reply`."""
        reply = cls(**options)
        reply._plan.status, reply._plan.error = status, message
        return reply

    def body(self, format: str = "openai-chat") -> bytes:
        """The whole streamed body, without the fault."""
        return b"".join(frame for frame, _ in self._plan.frames(format, buffered=False))

    def stream(self, format: str = "openai-chat", **options: Any) -> Stream:
        """This reply as a `Stream`, with no socket. `options` are those of `Stream`.

        A stall lasts until the stream is cancelled.
        """
        if self._plan.status != 200:
            raise ConfigError("an HTTP error needs a FakeServer")
        head, _ = self._plan.split(format, buffered=False)
        return Stream(_ScriptedSource(head, self._plan.pace, self._plan.fault), format, **options)


def plan_of(reply: Reply) -> "Plan":
    """This is a function, and not a method, because plans are not part of the public API."""
    return reply._plan  # noqa: SLF001


@attrs.define
class Plan:
    """What a `Reply` holds, for the code that plays it."""

    script: Script
    pace: float
    headers: dict[str, str]
    chunked: bool
    gzip: bool
    fault: str = ""
    fault_at: Place = None
    fault_message: str = ""
    status: int = 200
    error: str = ""
    capture: bytes | None = None

    def frames(self, format: str, buffered: bool) -> list[Written]:
        if self.capture is not None:
            return [(line, "") for line in self.capture.splitlines(keepends=True)]
        writer = writer_for(format)
        if self.status != 200:
            return [(dumps(writer.error_body(self.error, self.status)).encode(), "")]
        if buffered:
            return [(dumps(writer.whole(self.script)).encode(), "")]
        return list(writer.stream(self.script))

    def split(self, format: str, buffered: bool) -> tuple[list[bytes], list[bytes]]:
        """The frames before the fault, and after it."""
        written = self.frames(format, buffered)
        if not self.fault:
            return [frame for frame, _ in written], []
        if buffered and isinstance(self.fault_at, str):
            raise ConfigError("the request is not streamed, so give the fault's at= in bytes")
        offset = 0 if self.fault == "stall_before_headers" else _offset(written, self.fault_at)
        head, tail = [], []
        for frame, _ in written:
            keep = max(0, offset)
            head += [frame[:keep]] if frame[:keep] else []
            tail += [frame[keep:]] if frame[keep:] else []
            offset -= len(frame)
        if self.fault == "error":
            head.append(writer_for(format).error_frame(self.fault_message))
        return head, tail


def _offset(written: list[Written], at: Place) -> int:
    if isinstance(at, int):
        return at
    content = "".join(text for _, text in written)
    if at is not None and at not in content:
        raise ConfigError(f"the fault is at {at!r}, which the reply's deltas do not hold")
    remaining = len(content) if at is None else content.index(at) + len(at)
    offset = 0
    for frame, text in written:
        if remaining <= 0:
            break
        offset, remaining = offset + len(frame), remaining - len(text)
    return offset


class _ScriptedSource(SyncSource):
    def __init__(self, frames: list[bytes], pace: float, fault: str) -> None:
        super().__init__()
        self._frames = frames
        self._pace = pace
        self._fault = fault

    def open(self) -> Iterator[bytes]:
        for frame in self._frames:
            if self._pace:
                self.interrupted.wait(self._pace)
            yield frame
        if self._fault in ("drop", "reset"):
            raise ConnectionResetError("the scripted connection broke")
        if self._fault in ("stall", "stall_before_headers", "keep_alive"):
            self.interrupted.wait()
