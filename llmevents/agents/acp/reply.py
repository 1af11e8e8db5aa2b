"""Publishes one stretch of an agent's text and thinking as a stream.

The stretch is written as the chunks of Chat Completions, so that it gets its brackets, its limits
and its ending from the same engine as any model's reply.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from llmevents import Message, Request, Run, Stream, StreamError, ToolCall
from llmevents.helpers import Json, dumps


class ReplyWriter:
    def __init__(self, run: Run, model: str, request: Request | None) -> None:
        self._chunks: asyncio.Queue[Json | None] = asyncio.Queue()
        self._is_read = asyncio.Event()
        self._stream = Stream(
            self._read(), "openai-chat", provider="acp", model=model, request=request, parent=run
        )
        self._task = asyncio.ensure_future(self._drive())

    async def has_begun(self) -> bool:
        """Wait until `message_start` is out. False if a subscriber or a Stop has ended it."""
        await self._is_read.wait()
        return not self._task.done()

    def write(self, **delta: Any) -> None:
        self._chunks.put_nowait({"choices": [{"index": 0, "delta": delta}]})

    async def end_with(self, call: ToolCall) -> Message:
        function = {"name": call.name, "arguments": dumps(call.arguments)}
        self.write(tool_calls=[{"index": 0, "id": call.id, "function": function}])
        # The whole turn's cost is put on its last reply.
        return await self.end("tool_calls", {"cost": 0})

    async def end(self, finish_reason: str, usage: Json) -> Message:
        choice = {"index": 0, "delta": {}, "finish_reason": finish_reason}
        return await self._finish({"choices": [choice], "usage": usage})

    async def fail(self, reason: str) -> Message:
        return await self._finish({"error": {"message": reason}})

    async def cancel(self) -> Message:
        self._stream.cancel()
        return await asyncio.shield(self._task)

    async def _finish(self, last: Json) -> Message:
        self._chunks.put_nowait(last)
        self._chunks.put_nowait(None)
        return await asyncio.shield(self._task)

    async def _read(self) -> AsyncIterator[Json]:
        self._is_read.set()
        while (chunk := await self._chunks.get()) is not None:
            yield chunk

    async def _drive(self) -> Message:
        try:
            with contextlib.suppress(StreamError):
                await self._stream
            return self._stream.message
        finally:
            self._is_read.set()
