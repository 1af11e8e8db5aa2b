"""`Smooth`: spreads bursts of text over time.

Each delta gets a deadline, a little less than `max_lag` after it came. At each poll, text is
released at the lowest steady rate that meets every deadline. So the rate follows the model's,
whatever that is, and the lag is bounded. Other events wait their turn behind the text.

A stream has a queue of its own, except that all under one run share one, so that a parent's end
still comes after its children's. The unit is the grapheme. A delta's last one may be continued by
the next delta, so it is queued only with that, or at its deadline.
"""

from collections import deque
from time import monotonic

import attrs

from llmevents import Stage
from llmevents import events as ev
from llmevents.helpers import check_seconds

TICK = 1 / 60  # A paced stage is polled this often, in seconds.
_Prose = ev.TextDelta | ev.ThinkingDelta
# No real grapheme is this long. A longer one is split, or each delta would search all of it again.
_LONGEST_GRAPHEME = 256
_MARGIN = 0.25  # This share of `max_lag` is left for late polls, and for the subscriber's queue.


class Smooth(Stage):
    """Delivers text and thinking at an even pace, in whole graphemes, and never slows the stream.

    If the stream is stopped or fails, the rest comes at once. The subscriber's handlers run on its
    `via`, or else on a thread of their own.

    Args:
        max_lag: The most seconds by which the text may be behind the stream.
    """

    def __init__(self, max_lag: float = 0.3) -> None:
        self._max_lag = check_seconds("max_lag", max_lag)

    def for_subscriber(self) -> Stage:
        return _SmoothStage(max(0.0, self._max_lag * (1 - _MARGIN) - TICK))


@attrs.define
class _Item:
    """An event that waits. For a delta, `graphemes` are what is left of its text."""

    event: ev.Event
    deadline: float
    graphemes: deque[str] = attrs.Factory(deque)


@attrs.define(eq=False)
class _Queue:
    """The waiting events of one stream, or of one run and all under it.

    Attributes:
        tails: By stream, the last grapheme so far of its open block.
        credit: The graphemes that may be released now. It starts at 1, so that text begins at once.
    """

    items: deque[_Item] = attrs.Factory(deque)
    tails: dict[str, _Item] = attrs.Factory(dict)
    credit: float = 1.0
    polled: float = 0.0

    def add_text(self, item: _Item) -> None:
        last = self.items[-1] if self.items else None
        # Joining the deltas of a burst keeps the queue short, since each poll looks at all of it.
        if (
            last
            and last.graphemes
            and _same_block(last, item)
            and item.deadline - last.deadline < TICK
        ):
            last.graphemes += item.graphemes
        elif item.graphemes:
            self.items.append(item)

    def release(self, now: float, *, everything: bool) -> list[ev.Event]:
        for id, tail in list(self.tails.items()):
            if everything or (tail.deadline <= now and not _is_unfinished(tail.graphemes[0])):
                self.add_text(self.tails.pop(id))
        count, rate, due = 0, 0.0, 0
        for item in self.items:
            count += len(item.graphemes)
            if everything or item.deadline <= now:
                due = count
            else:
                rate = max(rate, (count - self.credit) / (item.deadline - self.polled))
        self.credit = max(self.credit + rate * (now - self.polled), due)
        self.polled = now
        return self.take()

    def take(self) -> list[ev.Event]:
        events: list[ev.Event] = []
        while self.items:
            item = self.items[0]
            if not isinstance(item.event, _Prose):
                events.append(item.event)
            elif count := min(int(self.credit), len(item.graphemes)):
                self.credit -= count
                text = "".join([item.graphemes.popleft() for _ in range(count)])
                events.append(attrs.evolve(item.event, delta=text))
            if item.graphemes:
                return events
            self.items.popleft()
        self.credit = min(self.credit, 1.0)
        return events


class _SmoothStage(Stage):
    is_paced = True

    def __init__(self, lag: float) -> None:
        import regex  # It is slow to import, so it waits until it is needed.

        self._split = regex.compile(r"\X").findall
        self._lag = lag
        self._queues: dict[str, _Queue] = {}  # By the id of each open stream and run.
        self._holding: dict[_Queue, None] = {}

    def push(self, event: ev.Event) -> list[ev.Event]:
        id, now = event.stream_id, monotonic()
        if isinstance(event, ev.Start):
            self._queues[id] = self._queues.get(event.parent_id or "") or _Queue()
        queue = self._queues.pop(id) if isinstance(event, ev.End) else self._queues[id]
        if not queue.items:
            queue.polled = now
        if isinstance(event, _Prose):
            self._add_delta(queue, event, now + self._lag)
        else:
            if isinstance(event, ev.TextEnd | ev.ThinkingEnd) and id in queue.tails:
                queue.add_text(queue.tails.pop(id))
            queue.items.append(_Item(event, now + self._lag))
        self._holding[queue] = None
        events = queue.release(now, everything=True) if _breaks_off(event) else queue.take()
        self._forget_if_empty(queue)
        return events

    def poll(self, *, everything: bool) -> list[ev.Event]:
        events, now = [], monotonic()
        for queue in list(self._holding):
            events += queue.release(now, everything=everything)
            self._forget_if_empty(queue)
        return events

    def is_holding(self) -> bool:
        return bool(self._holding)

    def _add_delta(self, queue: _Queue, event: _Prose, deadline: float) -> None:
        tail = queue.tails.get(event.stream_id)
        graphemes = self._graphemes((tail.graphemes[0] if tail else "") + event.delta)
        if tail and len(graphemes) > 1:
            queue.add_text(_Item(event, tail.deadline, deque([graphemes.popleft()])))
        queue.tails[event.stream_id] = _Item(event, deadline, deque([graphemes.pop()]))
        queue.add_text(_Item(event, deadline, graphemes))

    def _graphemes(self, text: str) -> deque[str]:
        """Split a stretch at a time, since `regex` counts a row of flags again from its start."""
        graphemes, start = deque[str](), 0
        while start < len(text):
            found = self._split(text[start : start + _LONGEST_GRAPHEME])
            if len(found) > 1 and start + _LONGEST_GRAPHEME < len(text):
                found.pop()  # It may go on in the next stretch.
            graphemes += found
            start += sum(map(len, found))
        return graphemes

    def _forget_if_empty(self, queue: _Queue) -> None:
        if not (queue.items or queue.tails):
            del self._holding[queue]


def _same_block(first: _Item, second: _Item) -> bool:
    """Two deltas of one stream with nothing between them are of one block."""
    return first.event.stream_id == second.event.stream_id


def _is_unfinished(grapheme: str) -> bool:
    """Whether it ends in a joiner, or is half of a flag."""
    is_half_a_flag = len(grapheme) == 1 and "\U0001f1e6" <= grapheme <= "\U0001f1ff"
    return is_half_a_flag or grapheme.endswith("\u200d")


def _breaks_off(event: ev.Event) -> bool:
    if isinstance(event, ev.MessageEnd):
        return event.message.stop_reason in ("error", "cancelled")
    return isinstance(event, ev.RunEnd) and event.outcome in ("error", "cancelled")
