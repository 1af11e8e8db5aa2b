"""The bus of a run that was given none, which passes the run's events on to where its calls go.

`with Run():` is easily written without `bus=client.bus`. The client's subscribers, such as an audit
log, would then get the model's calls and miss the tools. So this bus keeps the run's events. When a
call in the run turns out to use another bus, or a tool call to have come from one, that bus gets
them too, from the run's start.
"""

import weakref
from collections.abc import Iterable

from llmevents import events as ev
from llmevents.bus.bus import Bus, open_channel
from llmevents.message import ToolCall
from llmevents.process import new_lock

# Once this many events are kept, a tool's output is passed on but no longer kept.
_MOST_KEPT = 10_000
_origins: dict[int, "weakref.ref[Bus]"] = {}  # By the `id` of each tool call that is alive.


def note_origin(calls: Iterable[ToolCall], bus: Bus) -> None:
    """Remember the bus on which these calls were published."""
    for call in calls:
        if id(call) not in _origins:
            _origins[id(call)] = weakref.ref(bus)
            weakref.finalize(call, _origins.pop, id(call), None).atexit = False


def origin_of(call: ToolCall) -> Bus | None:
    held = _origins.get(id(call))
    return held() if held else None


class ForwardingBus(Bus):
    def __init__(self) -> None:
        super().__init__()
        self._forwarder = _Forwarder()
        self.subscribe(self._forwarder, critical=True)

    def forward_to(self, bus: Bus | None) -> None:
        if bus and not isinstance(bus, ForwardingBus):
            self._forwarder.add(bus)


class _Forwarder:
    """It is critical, so that a critical subscriber of another bus can stop the run."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._kept: list[ev.Event] = []
        self._sent: dict[Bus, int] = {}  # Each bus has had this many of the kept events.

    def add(self, bus: Bus) -> None:
        with self._lock:
            if bus not in self._sent:
                self._sent[bus] = 0
                # A critical subscriber that fails here fails at the call or the tool too.
                self._catch_up()

    def _forward(self, event: ev.Event) -> None:
        with self._lock:
            self._kept.append(event)
            fatal = self._catch_up()
            if len(self._kept) > _MOST_KEPT and isinstance(self._kept[-1], ev.ToolRunProgress):
                self._kept.pop()
                self._sent = dict.fromkeys(self._sent, len(self._kept))
        if fatal:
            raise fatal

    on_run_start = on_run_end = on_custom = _forward
    on_tool_run_start = on_tool_run_progress = on_tool_run_end = _forward

    def _catch_up(self) -> BaseException | None:
        fatal = None
        for bus in list(self._sent):
            while (count := self._sent[bus]) < len(self._kept):
                event, self._sent[bus] = self._kept[count], count + 1
                if result := open_channel(bus, event.stream_id).send(event):
                    fatal = fatal or result.fatal
        return fatal
