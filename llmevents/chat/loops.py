"""The two ways to take a turn: the smallest loop over a client, and a function of the user's."""

import asyncio
import contextlib
import inspect
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import attrs

from llmevents import (
    AsyncClient,
    Client,
    ConfigError,
    ErrorKind,
    File,
    Image,
    Message,
    Run,
    StopReason,
    Stream,
    StreamError,
    Text,
    ToolCall,
    ToolResult,
)
from llmevents.agents import AcpAgent
from llmevents.chat.toolbox import Toolbox
from llmevents.system.aio import first_of, threadsafe
from llmevents.system.worker import Worker
from llmevents.tap import Tap

_T = TypeVar("_T")
TakeTurn = Callable[[Run, list[Message]], Any]
_STOP_TIMEOUT = 1.0  # After a Stop, the user's function has this long to return.
_MAX_STOPPED = 32  # Each tap costs every model call a little.
_COMMON_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_NOT_RUN = (
    "The call was not run, since the arguments of a call in this reply are not a JSON object."
)


async def run_loop(
    client: Client | AsyncClient,
    run: Run,
    history: list[Message],
    toolbox: Toolbox,
    max_steps: int,
    options: dict[str, Any],
) -> None:
    offer = await _unless_stopped(run, toolbox.open())
    for _ in range(max_steps):
        stream = _prepare(partial(client.stream, tools=offer.tools, parent=run, **options), history)
        if client.bus is not run.bus:  # The chat has changed its client.
            stream.subscribe(run.bus.publish, critical=True)
        try:
            reply = await stream
        except StreamError as failure:
            broken = [part for part in failure.partial.parts if isinstance(part, ToolCall)]
            if failure.error.kind is not ErrorKind.INVALID_TOOL_CALL or not broken:
                raise
            history += [failure.partial, *(Message.tool_result(c, _NOT_RUN, True) for c in broken)]
            continue
        if not (reply.tool_calls or reply.stop_reason is StopReason.PAUSE):
            return
        calls = (offer.answer(run, call) for call in reply.tool_calls)
        results = await asyncio.gather(*calls, return_exceptions=True)
        run.raise_if_cancelled()
        history.append(reply)
        for result in results:
            if isinstance(result, BaseException):
                raise result
            history.append(result)
    run.give_up(f"it reached its limit of {max_steps} steps")


def _prepare(prepare: Callable[[list[Message]], Stream], history: list[Message]) -> Stream:
    """If the model cannot take a file that a tool gave, it is told so. Common images go last."""
    try:
        return prepare(history)
    except ConfigError:
        for kept in (_COMMON_IMAGES, ()):
            with contextlib.suppress(ConfigError):
                return prepare([_without_files(message, kept) for message in history])
        raise


def _without_files(message: Message, kept: tuple[str, ...]) -> Message:
    def told(part: Any) -> Any:
        if isinstance(part, Image | File) and part.media_type not in kept:
            return Text(
                f"[The tool gave {part.media_type or 'a file'}, which you cannot be shown.]"
            )
        return part

    parts = [
        attrs.evolve(p, content=tuple(map(told, p.content))) if isinstance(p, ToolResult) else p
        for p in message.parts
    ]
    return attrs.evolve(message, parts=parts)


class FunctionRunner:
    """Takes one chat's turns with a function, under a tap."""

    def __init__(self) -> None:
        self._worker = Worker("llmevents-turn")
        # A stopped turn's tools may go on with their work, and its tap refuses their later calls.
        self._stopped: deque[Tap] = deque()
        weakref.finalize(self, _uninstall, self._stopped, 0)

    async def take_turn(self, function: TakeTurn, run: Run, history: list[Message]) -> None:
        if isinstance(function, AcpAgent):  # It ends its own turn in bounded time.
            await function(run, history)
            return
        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        work = function(run, history) if is_async else self._on_a_thread(function, run, history)
        tap = Tap(run.bus, within=run).install()
        try:
            await _unless_stopped(run, work)
        finally:
            if run.cancelled:
                self._stopped.append(tap)
                _uninstall(self._stopped, _MAX_STOPPED)
            else:
                tap.uninstall()

    def close(self) -> None:
        self._worker.close()
        _uninstall(self._stopped, 0)

    async def _on_a_thread(self, function: TakeTurn, run: Run, history: list[Message]) -> None:
        def work() -> Any:
            with Tap(run.bus, within=run):  # This thread may outlive even the chat.
                return function(run, history)

        thread = self._worker.run(work)
        try:
            result = await asyncio.shield(thread)
        except asyncio.CancelledError:
            thread.add_done_callback(lambda done: done.exception())
            await asyncio.wait([thread], timeout=_STOP_TIMEOUT)
            raise
        if inspect.isawaitable(result):  # It was a lambda round an async call.
            await result


def _uninstall(taps: deque[Tap], keep: int) -> None:
    while len(taps) > keep:
        taps.popleft().uninstall()


async def _unless_stopped(run: Run, work: Awaitable[_T]) -> _T:
    stopped, task = asyncio.Event(), asyncio.ensure_future(work)
    run.on_cancel(threadsafe(asyncio.get_running_loop(), stopped.set))
    if not await first_of(task, stopped):
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([task], timeout=_STOP_TIMEOUT)
        run.raise_if_cancelled()
    return task.result()
