"""A subscriber that records events, for tests to inspect."""

import threading

from llmevents import Event
from llmevents import events as ev
from llmevents.helpers import check_count, unknown_name
from llmevents.system.process import new_lock


class EventRecorder:
    """Keeps every event in `events`. Threads may share it."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._lock = new_lock()
        self._arrived = threading.Condition(self._lock)

    def on_any(self, event: Event) -> None:
        # Append before taking the lock, so that Ctrl-C during that wait cannot lose the event.
        self.events.append(event)
        with self._lock:
            self._arrived.notify_all()

    @property
    def types(self) -> list[str]:
        """The `type` of each event, in order."""
        return [event.type for event in self.events]

    def wait_for(self, type: str, *, count: int = 1, timeout: float = 10) -> Event:
        """Block until `count` events of this type have arrived, and return the `count`th.

        Raises `TimeoutError` if that takes more than `timeout` seconds.
        """
        if type not in ev.EVENT_CLASSES:
            raise unknown_name("event type", type, ev.EVENT_CLASSES)
        check_count("count", count)
        with self._arrived:
            if not self._arrived.wait_for(lambda: self.types.count(type) >= count, timeout):
                types = self.types
                found = f"only {types.count(type)} of {count}" if type in types else "no"
                raise TimeoutError(f"{found} {type} within {timeout} s; the last were {types[-5:]}")
            return [event for event in self.events if event.type == type][count - 1]
