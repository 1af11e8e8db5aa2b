"""Drives a pump from the calling thread."""

import contextlib
from collections.abc import Generator, Iterator
from time import monotonic

from llmevents.events import Event
from llmevents.stream.pump import Pump


def drive(pump: Pump) -> Generator[Event, None, None]:
    """Publishes each event and yields it. If it is left early, call `pump.abort`."""
    for event in _events(pump):
        pump.raise_interrupt()
        yield event
        if pump.full:
            _wait_for_room(pump)


def _events(pump: Pump) -> Iterator[Event]:
    yield from pump.begin()
    while (delay := pump.next_attempt()) is not None:
        yield from _attempt(pump, delay)
    yield from pump.finish()


def _attempt(pump: Pump, delay: float) -> Iterator[Event]:
    chunks = None
    try:
        while pump.wants_input:
            try:
                chunks = chunks or pump.source.read(delay)
                chunk = next(chunks)
            except StopIteration:
                step = pump.reach_eof()
            except Exception as error:
                step = pump.break_off(error)
            else:
                step = pump.absorb(chunk)
            yield from step
        if chunks and pump.end and pump.end.observation.saw_end_marker:
            _drain(chunks, pump.source.linger())
    finally:
        with contextlib.suppress(Exception):
            getattr(chunks, "close", lambda: None)()


def _drain(chunks: Iterator[object], seconds: float) -> None:
    deadline = monotonic() + seconds
    with contextlib.suppress(Exception):
        while monotonic() < deadline:
            next(chunks)


def _wait_for_room(pump: Pump) -> None:
    while pump.full:
        mailbox = pump.full.pop()
        mailbox.wait(mailbox.mark(for_room=True), pump.time_left(), pump.stop)
