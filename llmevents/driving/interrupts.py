"""Keeps Ctrl-C from landing between two steps of the pump's bookkeeping.

Python raises `KeyboardInterrupt` wherever the main thread happens to be: after a block has opened
but before its start is published, say. So while the main thread drives a stream, one that would
land in the pump becomes a request to stop, and is raised once the grammar is closed. Anywhere
else, such as in a read or in a user's handler, it is raised at once, and so is a second one.
"""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType

from llmevents.driving.pump import Pump

_NOT_THE_USERS = {"llmevents", "attr", "attrs", "blinker", "msgspec", *sys.stdlib_module_names}
_driving: set[int] = set()  # The ids of the pumps that the main thread drives.


@contextlib.contextmanager
def careful_interrupts(pump: Pump) -> Iterator[None]:
    """Does nothing if the application handles SIGINT itself."""
    on_main = threading.current_thread() is threading.main_thread()
    if not on_main or signal.getsignal(signal.SIGINT) not in (signal.default_int_handler, _handle):
        yield
        return
    try:
        _driving.add(id(pump))
        _install(_handle)
        yield
    finally:
        _driving.discard(id(pump))
        if not _driving and signal.getsignal(signal.SIGINT) is _handle:
            _install(signal.default_int_handler)


def _install(handler: "signal._HANDLER") -> None:
    with contextlib.suppress(ValueError):  # A subinterpreter, or closed from another thread.
        signal.signal(signal.SIGINT, handler)


def _handle(number: int, frame: FrameType | None) -> None:
    pump = _pump_at_work(frame)
    if pump is None or pump.interrupted:
        raise KeyboardInterrupt
    pump.interrupt()


def _pump_at_work(frame: FrameType | None) -> Pump | None:
    """The pump that a driver has called into, unless it has called out to the user's code."""
    pump, callee = None, "llmevents"
    while frame is not None:
        module = frame.f_globals.get("__name__") or "attrs"  # Its generated methods have none.
        if module == "llmevents.driving.blocking":
            return pump
        if module.partition(".")[0] not in _NOT_THE_USERS:
            return None
        if module == "llmevents.bus" and frame.f_code.co_name == "_send":
            if not callee.startswith("llmevents"):  # A handler such as `queue.put`.
                return None
        elif module == "llmevents.driving.pump":
            pump = frame.f_locals.get("self", pump)
        frame, callee = frame.f_back, module
    return None
