"""Drives a pump from the calling thread."""

import contextlib
from collections.abc import Generator, Iterator
from time import monotonic

from llmevents.driving.interrupts import careful_interrupts
from llmevents.driving.pump import Pump
from llmevents.events import Event


def drive(pump: Pump) -> Generator[Event, None, None]:
    """However this generator is left, the grammar is closed and so is the source."""
    with careful_interrupts(pump):
        try:
            with contextlib.closing(_events(pump)) as events:
                for event in events:
                    pump.raise_interrupt()
                    yield event
                    if pump.full:
                        _wait_for_room(pump)
        except BaseException as error:  # Ctrl-C, or a loop that was left early.
            pump.request_stop(None if isinstance(error, GeneratorExit) else error)
            for _ in pump.finish():
                pass
            pump.raise_interrupt()
            raise
        finally:
            with contextlib.suppress(Exception):
                pump.source.close()


def _events(pump: Pump) -> Generator[Event, None, None]:
    yield from pump.begin()
    while (delay := pump.next_attempt()) is not None:
        yield from _attempt(pump, delay)
    yield from pump.finish()


def _attempt(pump: Pump, delay: float) -> Iterator[Event]:
    chunks = None
    try:
        chunks = pump.source.read(delay)
        for chunk in chunks:
            yield from pump.absorb(chunk)
            if not pump.wants_input:
                break
        else:
            yield from pump.reach_eof()
        if pump.end and pump.end.observation.saw_end_marker:
            _drain(chunks, pump.source.linger())
    except Exception as error:
        yield from pump.break_off(error)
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
