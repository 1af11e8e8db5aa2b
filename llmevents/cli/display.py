"""Shows calls as they stream, with each line numbered by its call, and sums them up at the end."""

import functools
import io
import itertools
from collections.abc import Iterable
from decimal import Decimal
from typing import TextIO

from llmevents.subscribers import ConsoleRenderer, Totals, wording
from llmevents.subscribers.console import wants_color
from llmevents.system.process import new_lock
from llmevents.values import events as ev
from llmevents.values.outcome import Usage, add_usage

_PROMPT_WIDTH = 70


class CallDisplay:
    """One call at a time streams into the open line. The others are shown in whole lines."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._lock = new_lock()
        self._numbers = itertools.count(1)
        self._renderers: dict[str, ConsoleRenderer] = {}
        self._held: dict[int, list[str]] = {}  # By call, this text waits for the end of its line.
        self._streaming: int | None = None  # This call has the open line.

    def on_any(self, event: ev.Event) -> None:
        with self._lock:
            if isinstance(event, ev.RequestEnd):
                facts = event.outcome, event.status and f"HTTP {event.status}"
                text = f"{event.model or '?'} at {event.server}: {event.operation}"
                line = wording.one_line(f"{text} [{' | '.join(map(str, filter(None, facts)))}]")
                self.write(next(self._numbers), f"{line}\n")
            if isinstance(event, ev.MessageStart):
                file = _CallFile(self, next(self._numbers))
                file.write(f"{_heading(event)}\n")
                color = wants_color(self._file)
                self._renderers[event.stream_id] = ConsoleRenderer(file, color=color)
            if renderer := self._renderers.get(event.stream_id):
                renderer.on_any(event)
            if isinstance(event, ev.MessageEnd):
                self._renderers.pop(event.stream_id, None)

    def write(self, call: int, text: str) -> None:
        *lines, rest = text.split("\n")
        for line in lines:
            self._show(call, f"{line}\n")
            self._streaming = None
        if rest and self._streaming in (None, call):
            self._show(call, rest)
        elif rest:
            self._held.setdefault(call, []).append(rest)
        self._file.flush()

    def _show(self, call: int, text: str) -> None:
        if self._streaming != call:
            held = "".join(self._held.pop(call, ()))
            text = "\n" * (self._streaming is not None) + f"[{call}] {held}{text}"
        self._streaming = call
        self._file.write(text)


class _CallFile(io.StringIO):
    """The file that one call's renderer writes to."""

    def __init__(self, display: CallDisplay, number: int) -> None:
        super().__init__()
        self._display, self._number = display, number

    def write(self, text: str) -> int:
        self._display.write(self._number, text)
        return len(text)


def _heading(start: ev.MessageStart) -> str:
    messages = start.request.messages if start.request else ()
    said = next((m.text for m in reversed(messages) if m.role == "user" and m.text), "")
    prompt = wording.one_line(said[: _PROMPT_WIDTH * 10])
    prompt = prompt[:_PROMPT_WIDTH] + "…" * (len(prompt) > _PROMPT_WIDTH)
    return wording.one_line(f"{start.model or '?'} at {start.provider or start.server}: {prompt}")


def summary(totals: Iterable[Totals], has_prices: bool) -> str:
    models = list(totals)
    calls, failed, cancelled, unpriced = (
        sum(getattr(each, name) for each in models)
        for name in ("calls", "failed", "cancelled", "unpriced")
    )
    counts = [f"{calls:,} call{'s' * (calls != 1)}"]
    counts += [f"{n:,} {word}" for n, word in ((failed, "failed"), (cancelled, "cancelled")) if n]
    usage = functools.reduce(add_usage, (each.usage for each in models), Usage())
    known = [each.known_cost for each in models if each.known_cost is not None]
    cost = f"cost: {wording.dollars_text(sum(known, Decimal()))}" if known else "cost: unknown"
    if known and unpriced:
        cost += f", and {unpriced:,} unpriced"
    if unpriced and not has_prices:
        cost += " (for list prices, run: pip install genai-prices)"
    return " | ".join(
        filter(None, (", ".join(counts), wording.token_counts(usage), cost if calls else None))
    )
