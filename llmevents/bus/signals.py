"""A blinker signal that tells its bus when anything about it changes."""

import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import blinker

_F = TypeVar("_F", bound=Callable[..., Any])


class EventSignal(blinker.NamedSignal):
    """Calls `changed` whenever its receivers change, so that the router can clear its cache."""

    def __init__(self, name: str, lock: threading.RLock, changed: Callable[[], None]) -> None:
        self._lock = lock
        self._changed = changed
        # These are the plain receivers that were connected for one stream, by the stream's id.
        # blinker has no public way to ask that. Those for any other sender are under `None`.
        self.by_stream: dict[str | None, set[object]] = {}
        super().__init__(name)

    @property
    def is_muted(self) -> bool:
        return self._muted

    @is_muted.setter
    def is_muted(self, muted: bool) -> None:
        with self._lock:
            self._muted = muted
            self._changed()

    def connect(self, receiver: _F, sender: Any = blinker.ANY, weak: bool = True) -> _F:
        with self._lock:
            if sender is not blinker.ANY:
                stream_id = sender if isinstance(sender, str) else None
                self.by_stream.setdefault(stream_id, set()).add(_identity(receiver))
            self._changed()
            return super().connect(receiver, sender, weak)

    def disconnect(self, receiver: Callable[..., Any], sender: Any = blinker.ANY) -> None:
        with self._lock:
            self._changed()
            if sender is blinker.ANY:
                for receivers in self.by_stream.values():
                    receivers.discard(_identity(receiver))
            elif isinstance(sender, str):
                self.by_stream.get(sender, set()).discard(_identity(receiver))
            super().disconnect(receiver, sender)

    def in_order_for(self, stream_id: str) -> list[Callable[..., Any]]:
        """As `receivers_for`, but in the order connected."""
        with self._lock:
            wanted = list(self.receivers_for(stream_id))
            held = [r() if isinstance(r, weakref.ref) else r for r in list(self.receivers.values())]
        return sorted(wanted, key=held.index)

    def forget(self, stream_id: str) -> None:
        """Drop what was connected for a finished stream, which blinker would keep for ever."""
        with self._lock:
            asked = self.by_stream.pop(stream_id, ())
            staying = set(map(_identity, self.receivers_for(None))).union(*self.by_stream.values())
            for receiver in list(self.receivers_for(stream_id)):
                if (identity := _identity(receiver)) in asked:
                    self.disconnect(receiver, stream_id if identity in staying else blinker.ANY)
            # This method is private, but blinker documents it for this purpose. Should it go, all
            # that is left behind is an empty set for each stream.
            getattr(self, "_cleanup_bookkeeping", lambda: None)()


def _identity(receiver: Callable[..., Any]) -> object:
    """A key for a receiver that does not keep it alive, and is the same for equal methods."""
    if inspect.ismethod(receiver):
        return id(receiver.__self__), id(receiver.__func__)
    return id(receiver)
