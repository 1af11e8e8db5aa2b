"""Sources that the application brings: bytes, files, responses, iterables and SDKs' objects."""

import inspect
import io
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Self

from llmevents.formats.framing.frames import Frame
from llmevents.runtime.source import READ_SIZE, AsyncSource, Source, SyncSource
from llmevents.system.threads import running_loop
from llmevents.values.errors import ConfigError, ConfigTypeError, Failure, malformed
from llmevents.values.jsonvalue import encode
from llmevents.values.serialize import to_plain

# Each of these returns a source if it knows the object. Socket code adds one for its responses.
readers: list[Callable[[object], Source | None]] = []


def as_source(given: object) -> Source:
    if isinstance(given, Source):
        return given
    if isinstance(given, bytes | bytearray | memoryview):
        return _Bytes(bytes(given))
    if isinstance(given, os.PathLike):
        os.stat(given)  # A missing file is a mistake to raise now, not a failed stream.
        return _File(given)
    if isinstance(given, str):
        raise ConfigTypeError(
            "a source cannot be a str: pass a Path for a file, or bytes for a body"
        )
    if isinstance(given, io.TextIOBase):
        raise ConfigTypeError('open the file in binary mode ("rb"), or pass sys.stdin.buffer')
    for read in readers:
        if source := read(given):
            return source
    if isinstance(given, AsyncIterable) and not isinstance(given, Iterable):
        return _AsyncChunks(given)
    if hasattr(given, "iter_bytes") or hasattr(given, "raise_for_status"):
        raise ConfigTypeError(
            "pass the response's body: iter_bytes() or aiter_bytes() for httpx, content for aiohttp"
        )
    if callable(getattr(given, "read", None)):
        return _File(given)
    if isinstance(given, dict) and "ResponseMetadata" in given and "stream" in given:
        return _Chunks(given["stream"])  # This is what boto3's `converse_stream` returns.
    if isinstance(given, dict) or hasattr(given, "model_dump"):
        if _is_piece_of_stream(given):
            raise ConfigError("this is a chunk or an unfinished snapshot: pass the stream itself")
        # As a body, and not as a frame, it is read just as our own client's whole replies are.
        return _Bytes(encode(to_plain(_as_dict(given)), keep_halves=True))
    if isinstance(given, Iterable):
        return _Chunks(given)
    # A client or a session is a context manager too, but one that can be closed by itself.
    if not (hasattr(given, "close") or hasattr(given, "aclose")):
        if isinstance(given, AbstractContextManager):
            return _Chunks(_entered(given))
        if isinstance(given, AbstractAsyncContextManager):
            return _AsyncChunks(_entered_async(given))
    hint = ": await it first" if inspect.isawaitable(given) else ""
    raise ConfigTypeError(f"cannot read a stream from a {type(given).__name__}{hint}")


class _Bytes(SyncSource, AsyncSource):
    """Reading never blocks, so an event loop needs no thread for it."""

    def __init__(self, body: bytes) -> None:
        super().__init__()
        self._body = body

    def open(self) -> Iterator[bytes]:
        for start in range(0, len(self._body), READ_SIZE):
            yield self._body[start : start + READ_SIZE]

    async def aopen(self) -> AsyncIterator[bytes]:
        for data in self.open():
            yield data

    def close(self) -> None:
        self._body = b""


class _Chunks(SyncSource):
    def __init__(self, chunks: Any) -> None:
        super().__init__()
        self._chunks = chunks

    def open(self) -> Iterator[object]:
        items = iter(self._chunks)
        try:
            yield from map(_as_chunk, items)
        except GeneratorExit:
            getattr(items, "close", lambda: None)()
            raise

    def close(self) -> None:
        if hasattr(self._chunks, "close"):
            self._chunks.close()


class _File(_Chunks):
    def open(self) -> Iterator[object]:
        if isinstance(self._chunks, os.PathLike):
            self._chunks = open(self._chunks, "rb")  # noqa: SIM115
        # On a pipe, `read` would wait for a full buffer.
        read = getattr(self._chunks, "read1", self._chunks.read)
        while data := read(READ_SIZE):
            yield _as_chunk(data)


class _AsyncChunks(AsyncSource):
    def __init__(self, chunks: Any) -> None:
        super().__init__()
        self._chunks = chunks
        self._loop = running_loop()
        self._is_closed = False

    def aopen(self) -> Self:
        # Iterating over an aiohttp body gives lines, and refuses long ones.
        chunks = self._chunks.iter_any() if hasattr(self._chunks, "iter_any") else self._chunks
        self._iterator = aiter(chunks)
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> object:
        return _as_chunk(await anext(self._iterator))

    async def aclose(self) -> None:
        was_closed, self._is_closed = self._is_closed, True
        close = getattr(self._chunks, "aclose", None) or getattr(self._chunks, "close", None)
        if close and not was_closed and inspect.isawaitable(closing := close()):
            await closing

    def close(self) -> None:
        """The stream was never driven, and has been ended by code that cannot await."""
        import asyncio

        loop = self._loop if self._loop and self._loop.is_running() else running_loop()
        if loop:
            asyncio.run_coroutine_threadsafe(self.aclose(), loop)
        else:
            asyncio.run(self.aclose())


def _is_piece_of_stream(reply: object) -> bool:
    """Whether this is one of an SDK's chunks, or its snapshot of a stream that has not finished.

    Read as a body, either could pass for a whole reply. A missing finish reason is not enough to
    tell, since some compatible servers send none. But OpenAI's snapshots also have `parsed`.
    """
    for choice in getattr(reply, "choices", None) or ():
        message = getattr(choice, "message", None)
        if message is None and hasattr(choice, "delta"):
            return True
        if hasattr(message, "parsed") and choice.finish_reason is None:
            return True
    return getattr(reply, "stop_reason", "") is None


def _entered(manager: AbstractContextManager[Any]) -> Iterator[object]:
    """Entering sends the request, so it waits for the first read. Closing this exits `manager`."""
    with manager as chunks:
        if not isinstance(chunks, Iterable):
            raise _not_chunks(chunks)
        yield from chunks


async def _entered_async(manager: AbstractAsyncContextManager[Any]) -> AsyncIterator[object]:
    async with manager as chunks:
        if not isinstance(chunks, AsyncIterable):
            raise _not_chunks(chunks)
        async for chunk in chunks:
            yield chunk


def _not_chunks(item: object) -> Failure:
    return malformed(f"a source gives bytes or an SDK's chunks, not {type(item).__name__}")


def _as_chunk(item: Any) -> bytes | Frame:
    """An SDK's chunk becomes the frame that it came from. An SDK's own extras become no bytes."""
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    kind = getattr(item, "type", None)
    if kind == "chunk":  # This is the wrapper that OpenAI's `stream()` helper adds.
        item = item.chunk
    elif hasattr(item, "snapshot") and not str(kind).startswith("response."):
        return b""  # It repeats the whole text so far, so dumping it would be quadratic.
    # The next chunk may complete a surrogate pair.
    return "", encode(_as_dict(item), keep_halves=True)


def _as_dict(item: Any) -> dict[str, Any]:
    """Return the fields that the server sent for an SDK's chunk or reply."""
    if hasattr(item, "model_dump"):
        item = item.model_dump(
            by_alias=True,
            exclude_unset=True,
            exclude={"snapshot", "sdk_http_response"},
            warnings=False,
        )
    if not isinstance(item, dict):
        raise _not_chunks(item)
    return item
