"""Sources that the application brings: bytes, files, responses and iterables."""

import inspect
import io
import os
import sys
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any

import msgspec

from llmevents.errors import Failure, malformed, out_of_memory
from llmevents.formats.failures import error_from_body
from llmevents.outcome import ErrorInfo, ErrorKind
from llmevents.stream.source import READ_SIZE, Source


def as_source(given: object) -> Source:
    if isinstance(given, Source):
        return given
    if isinstance(given, bytes | bytearray | memoryview):
        return _Bytes(bytes(given))
    if isinstance(given, os.PathLike):
        os.stat(given)  # A missing file is a mistake to raise now, not a failed stream.
        return _File(given)
    if isinstance(given, str):
        raise TypeError("a source cannot be a str: pass a Path for a file, or bytes for a body")
    if isinstance(given, io.TextIOBase):
        raise TypeError('open the file in binary mode ("rb"), or pass sys.stdin.buffer')
    requests = sys.modules.get("requests")
    if requests and isinstance(given, requests.Response):
        from llmevents.stream.response import ResponseSource

        return ResponseSource(given)
    if isinstance(given, AsyncIterable) and not isinstance(given, Iterable):
        return _AsyncChunks(given)
    if hasattr(given, "iter_bytes") or hasattr(given, "raise_for_status"):
        raise TypeError(
            "pass the response's body: iter_bytes() or aiter_bytes() for httpx, content for aiohttp"
        )
    if callable(getattr(given, "read", None)):
        return _File(given)
    if isinstance(given, Iterable) and not isinstance(given, dict):
        return _Chunks(given)
    hint = ": await it first" if inspect.isawaitable(given) else ""
    raise TypeError(f"cannot read a stream from a {type(given).__name__}{hint}")


class _Bytes(Source):
    blocks = False

    def __init__(self, body: bytes) -> None:
        self._body = body

    def read(self, delay: float) -> Iterator[bytes]:
        for start in range(0, len(self._body), READ_SIZE):
            yield self._body[start : start + READ_SIZE]

    def close(self) -> None:
        self._body = b""


class _Chunks(Source):
    def __init__(self, chunks: Any) -> None:
        self._chunks = chunks

    def read(self, delay: float) -> Iterator[object]:
        yield from self._chunks

    def close(self) -> None:
        if hasattr(self._chunks, "close"):
            self._chunks.close()


class _File(_Chunks):
    def read(self, delay: float) -> Iterator[bytes]:
        if isinstance(self._chunks, os.PathLike):
            self._chunks = open(self._chunks, "rb")  # noqa: SIM115
        # On a pipe, `read` would wait for a full buffer.
        read = getattr(self._chunks, "read1", self._chunks.read)
        while data := read(READ_SIZE):
            yield data


class _AsyncChunks(Source):
    is_async = True

    def __init__(self, chunks: Any) -> None:
        self._chunks = chunks

    def aread(self) -> AsyncIterator[object]:
        # Iterating over an aiohttp body gives lines, and refuses long ones.
        chunks = self._chunks.iter_any() if hasattr(self._chunks, "iter_any") else self._chunks
        return aiter(chunks)  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        close = getattr(self._chunks, "aclose", None) or getattr(self._chunks, "close", None)
        if close and inspect.isawaitable(closing := close()):
            await closing


def chunk_to_frame(chunk: Any) -> tuple[str, bytes] | None:
    """Writes an SDK's chunk as the frame that it came from. `None` for an SDK's own extras."""
    kind = getattr(chunk, "type", None)
    if kind == "chunk":  # The wrapper that OpenAI's `stream()` helper adds.
        chunk = chunk.chunk
    elif hasattr(chunk, "snapshot") and not str(kind).startswith("response."):
        return None  # It repeats the whole text so far, so dumping it would be quadratic.
    if hasattr(chunk, "model_dump"):
        chunk = chunk.model_dump(
            by_alias=True,
            exclude_unset=True,
            exclude={"snapshot", "sdk_http_response"},
            warnings=False,
        )
    if not isinstance(chunk, dict):
        raise malformed(f"a source gives bytes or an SDK's chunks, not {type(chunk).__name__}")
    try:
        return "", msgspec.json.encode(chunk)
    except UnicodeEncodeError:  # Half of a surrogate pair.
        import json

        return "", json.dumps(chunk, default=str).encode()


def failure_of(error: Exception) -> Failure:
    """Classifies an exception from someone else's client, without importing that client."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, MemoryError):
        return out_of_memory()
    body = getattr(error, "body", None) or getattr(error, "details", None)
    if isinstance(body, dict) or (body and type(error).__name__.startswith("API")):
        status = getattr(error, "status_code", None)
        failed = status if isinstance(status, int) and status >= 400 else None
        return Failure(error_from_body(body, failed), "provider_error")
    names = [cls.__name__ for cls in type(error).__mro__]
    detail = f"{names[0]}: {error}" if str(error) else names[0]
    if "ResponseError" in names:  # Ollama's SDK.
        return Failure(error_from_body(str(getattr(error, "error", error))), "provider_error")
    if "JSONDecodeError" in names:
        return Failure(ErrorInfo(ErrorKind.MALFORMED, detail), "invalid_frame")
    timed_out = any("Timeout" in name for name in names) or "timed out" in str(error)
    kind = ErrorKind.TIMEOUT if timed_out else ErrorKind.CONNECTION
    return Failure(ErrorInfo(kind, detail, retryable=True), "read_error")
