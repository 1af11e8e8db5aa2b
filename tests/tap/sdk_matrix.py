"""What must hold for every SDK and framework under the tap.

Each test makes the same call twice with one client, first without the tap and then with it. The
applications are coroutines. With a sync SDK they never suspend, and run with no event loop.
"""

import asyncio
import contextlib
import functools
import gc
import inspect
import time
from collections.abc import Callable

import attrs
import pytest
from helpers import WAIT, verdict

from llmevents.tap import Tap
from llmevents.testing import Fault, Reply, check_grammar

HI = [{"role": "user", "content": "Hi"}]
KEY = "sk-made-up-0123456789"
FIRST = "One two "  # This is the first delta.
TEXT = FIRST + "three four five"
STALLED = Reply(TEXT, fault=Fault.stall(at=FIRST))
BUSY = Reply.http_error(429, headers={"retry-after-ms": "1"})
# These differ between any two calls.
VOLATILE = {"date", "Date", "id", "created", "timestamp", "run_id", "conversation_id"}


@attrs.frozen
class Sdk:
    """One way to call a model.

    Attributes:
        connect: Takes the server's URL, a number of retries and an `AsyncExitStack`, which is to
            close the client. Returns a function that makes the call, given `stream`.
        retries: It can be told to try again.
        differs: The ending of each case that the SDK itself cannot read.
    """

    connect: Callable
    format: str
    is_async: bool
    retries: bool = True
    differs: dict[str, str] = attrs.Factory(dict)


def both(name, connect, format, **options):
    """`connect` takes `is_async` too."""
    return {
        name + "-async" * is_async: Sdk(
            functools.partial(connect, is_async=is_async), format, is_async, **options
        )
        for is_async in (False, True)
    }


async def resolved(value):
    return await value if inspect.isawaitable(value) else value


def close_later(stack, close):
    async def run():
        await resolved(close())

    stack.push_async_callback(run)


def plain(value):
    """A value that can be compared, and that has the names of the classes."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if key not in VOLATILE}
    if hasattr(value, "model_dump"):
        return [type(value).__name__, plain(value.model_dump(warnings=False))]
    return repr(value)


@attrs.define
class Outcome:
    """What the application has got."""

    values: list = attrs.Factory(list)
    error: tuple[type, str] | None = None

    def note(self, value):
        """Returns whether this has the first delta."""
        self.values.append(plain(value))
        return FIRST in str(self.values[-1])

    @contextlib.contextmanager
    def catching(self):
        try:
            yield self
        except (Exception, asyncio.CancelledError) as error:
            self.error = type(error), str(error)


async def read(chunks, outcome, at_first_delta=lambda: None):
    if hasattr(chunks, "__aiter__") and is_on_a_loop():
        async for chunk in chunks:
            if outcome.note(chunk) and at_first_delta() == "break":
                break
    else:
        for chunk in chunks:
            if outcome.note(chunk) and at_first_delta() == "break":
                break


def is_on_a_loop():
    with contextlib.suppress(RuntimeError):
        return bool(asyncio.get_running_loop())


async def buffered(call):
    with Outcome().catching() as outcome:
        outcome.note(await resolved(call(stream=False)))
    return outcome


@contextlib.asynccontextmanager
async def opened(call):
    """Some frameworks give their chunks only inside a block."""
    stream = await resolved(call(stream=True))
    if hasattr(stream, "__aiter__") or hasattr(stream, "__iter__"):
        yield stream
    else:
        async with stream as chunks:
            yield chunks


async def streamed(call):
    with Outcome().catching() as outcome:
        async with opened(call) as chunks:
            await read(chunks, outcome)
    return outcome


async def broken_off(call):
    """It closes the stream after the `break`, if the SDK has a way to."""
    with Outcome().catching() as outcome:
        async with opened(call) as chunks:
            await read(chunks, outcome, at_first_delta=lambda: "break")
            names = ("aclose", "close") if is_on_a_loop() else ("close",)
            if name := next((name for name in names if hasattr(chunks, name)), None):
                await resolved(getattr(chunks, name)())
    return outcome


async def dropped(call):
    with Outcome().catching() as outcome:
        async with opened(call) as chunks:
            await read(chunks, outcome, at_first_delta=lambda: "break")
    return outcome


async def cancelled(call):
    def cancel_when_it_waits():
        asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)

    async def application():
        async with opened(call) as chunks:
            await read(chunks, outcome, at_first_delta=cancel_when_it_waits)

    with Outcome().catching() as outcome:
        await asyncio.create_task(application())
    return outcome


async def wait_for(event):
    """A dropped stream may be in a reference cycle, and an async one is closed by the loop."""
    deadline = time.monotonic() + WAIT
    while not (await asyncio.to_thread(event.wait, 0.02) if is_on_a_loop() else event.wait(0.02)):
        assert time.monotonic() < deadline
        gc.collect()


class Trial:
    def __init__(self, sdk, server, bus, event_recorder):
        self.sdk, self.server, self.bus, self.recorder = sdk, server, bus, event_recorder

    def run(self, application, *replies, retries=0):
        """Returns the outcome without the tap, that with it, and the messages on the bus."""
        steps = self._run(application, replies, retries)
        if self.sdk.is_async:
            return asyncio.run(steps)
        with pytest.raises(StopIteration) as stop:
            steps.send(None)
        return stop.value.value

    async def _run(self, application, replies, retries):
        async def once():
            self.server.add(*replies)
            outcome = await application(call)
            if replies[-1] is STALLED:
                await wait_for(self.server.requests[-1].hung_up)
            return outcome

        async with contextlib.AsyncExitStack() as stack:
            call = self.sdk.connect(self.server.url, retries, stack)
            without = await once()
            with Tap(self.bus):
                under = await once()
                if application is dropped:  # The collector leaves the ending to another thread.
                    self.recorder.wait_for("message_end")
                events = list(
                    self.recorder.events
                )  # Uninstalling would end a call that is still open.
        check_grammar(events)
        assert events == self.recorder.events and KEY not in repr(events)
        sent = [request.json for request in self.server.requests]
        assert sent[: len(replies)] == sent[len(replies) :]
        starts = [event for event in events if event.type == "message_start"]
        assert [(start.model, start.tapped) for start in starts] == [("m", True)] * len(replies)
        for start in starts:
            assert start.request.messages[-1].text == "Hi"
            assert start.request.buffered == (application is buffered)
        return without, under, [event.message for event in events if event.type == "message_end"]


CASES = {
    "whole": (streamed, Reply(TEXT), "stop"),
    "non-streaming": (buffered, Reply(TEXT), "stop"),
    "gzip": (streamed, Reply(TEXT, gzip=True), "stop"),
    "non-streaming-gzip": (buffered, Reply(TEXT, gzip=True), "stop"),
    "cut": (streamed, Reply(TEXT, fault=Fault.cut(at=FIRST)), "truncated"),
    "reset": (streamed, Reply(TEXT, fault=Fault.reset(at=FIRST)), "connection"),
    "429": (streamed, BUSY, "rate_limit"),
    "break": (broken_off, STALLED, "cancelled"),
    "dropped": (dropped, STALLED, "cancelled"),
    "task-cancelled": (cancelled, STALLED, "cancelled"),
}


class Matrix:
    """A test class inherits from this, and sets `sdks`."""

    sdks: dict[str, Sdk]

    def pytest_generate_tests(self, metafunc):
        sdks = self.sdks.items()
        if "case" in metafunc.fixturenames:
            rows = [
                pytest.param(sdk, case, id=f"{name}-{case}")
                for name, sdk in sdks
                for case in CASES
                if sdk.is_async or case != "task-cancelled"
            ]
            metafunc.parametrize(("sdk", "case"), rows)
        else:
            metafunc.parametrize("sdk", [pytest.param(s, id=n) for n, s in sdks if s.retries])

    @pytest.fixture
    def trial(self, sdk, llm_server, bus, event_recorder, caplog):
        gc.freeze()  # Each collection would otherwise go through all that the SDKs have imported.
        yield Trial(sdk, llm_server, bus, event_recorder)
        gc.unfreeze()
        assert not [r for r in caplog.get_records("call") if r.name in ("llmevents", "asyncio")]

    def test_ending(self, trial, sdk, case):
        application, reply, ending = CASES[case]
        ending = sdk.differs.get(case, ending)
        without, under, [message] = trial.run(application, reply)
        assert (verdict(message), message.format) == (ending, sdk.format)
        if case == "reset":  # How much is read before the reset is noticed is a matter of chance.
            count = min(len(without.values), len(under.values))
            del without.values[count:], under.values[count:]
        assert under == without
        if ending == "stop":
            assert (message.text, message.usage.output_tokens) == (TEXT, 5)
        if case not in sdk.differs and ending in ("stop", "cancelled"):
            assert FIRST in str(under.values) and message.text.startswith(FIRST)
            assert (under.error is None) == (application is not cancelled)

    def test_each_retry_is_a_stream(self, trial):
        without, under, messages = trial.run(buffered, BUSY, Reply(TEXT), retries=1)
        assert [verdict(message) for message in messages] == ["rate_limit", "stop"]
        assert under == without and under.error is None
