"""Shows a conversation in a Jupyter notebook.

Interrupting a kernel raises `KeyboardInterrupt` at any point of the main thread, which is usually
the one that publishes. So `on_any` only queues an event, and a drawing thread applies the events
and updates the display. That thread runs while a stream or a run is open. Each turn replaces it
with a new one, because a thread's context variables tell the kernel which cell an output is for.

The last end event waits for the thread, so that the cell's output is whole when the cell is done.
"""

import threading
import weakref
from collections import deque

from llmevents import Event
from llmevents import events as ev
from llmevents.helpers import take_queued
from llmevents.system.process import new_lock, on_fork
from llmevents.system.threads import Latch, start_thread
from llmevents.ui.layout import DrawStep, History, Layout
from llmevents.ui.notebook.loop import CellLoop
from llmevents.ui.notebook.outputs import Outputs

__all__ = ["StreamView"]

_FRAME_SECONDS = 0.1  # Two updates are at least this far apart.
_CHARACTERS_PER_SECOND = 300_000  # After a large update, the next one waits longer.
_MAX_QUEUED = 5000  # With this many events queued, their publisher waits for them to be applied.
_MAX_OPEN = 1000


class StreamView:
    """Shows each call or run as it streams, below the cell that began it. Any thread may call it.

    The output is plain HTML, so the saved notebook has it too.

    Args:
        prompts: Show the user's message, or the tool results, that each request added.
        draw: A function that returns Markdown for a `ToolStep` or a `CustomStep`, or `None`.
    """

    def __init__(self, *, prompts: bool = True, draw: DrawStep | None = None) -> None:
        from IPython.display import display  # Every kernel has it, so it needs no extra.

        self._layout = Layout(prompts=prompts, draw=draw)
        self._outputs = Outputs(self._layout, display)
        self._draw_lock = new_lock()  # This guards the layout and the outputs.
        self._lock = new_lock()  # This guards the open streams and the thread.
        self._reset()
        on_fork(self, StreamView._reset)

    def _reset(self) -> None:
        self._layout.clear()
        self._outputs.forget()
        self._queue: deque[Event] = deque()
        self._open: dict[str, None] = {}  # These ids are open, the longest idle first.
        self._thread: threading.Thread | None = None
        self._stop = Latch()

    def load(self, history: History) -> None:
        """Show a saved conversation below this cell. The next call does not repeat it."""
        with self._draw_lock:
            self._apply()
            self._layout.load(history, take_queued(self))
            self._outputs.forget()
            self._draw()

    def on_any(self, event: Event) -> None:
        with self._lock:
            is_turn = isinstance(event, ev.Start) and event.parent_id not in self._open
            if is_turn or self._stop.is_set or not self._thread:
                self._replace_thread(is_turn)
            self._queue.append(event)
            self._open.pop(event.stream_id, None)
            if not isinstance(event, ev.End):
                self._open[event.stream_id] = None
            if len(self._open) > _MAX_OPEN:
                del self._open[next(iter(self._open))]
            if isinstance(event, ev.End) and not self._open:
                self._end_thread()
        if len(self._queue) >= _MAX_QUEUED:
            start_thread("llmevents-notebook", self._apply).join()

    def _replace_thread(self, is_turn: bool) -> None:
        self._end_thread()
        if is_turn:
            with self._draw_lock:
                self._outputs.begin_another()
        self._thread, view, stop = None, weakref.ref(self), Latch()
        self._stop, loop = stop, CellLoop()
        self._thread = start_thread(
            "llmevents-notebook", lambda: StreamView._draw_until_stopped(view, stop, loop)
        )

    def _end_thread(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join()

    @staticmethod
    def _draw_until_stopped(held: "weakref.ref[StreamView]", stop: Latch, loop: CellLoop) -> None:
        """The view is held weakly, since one that is unsubscribed mid-stream never gets the end."""
        pause, is_last = _FRAME_SECONDS, False
        while not is_last:
            is_last = stop.wait(pause)
            loop.wake()
            if not (view := held()):
                return
            pause = max(_FRAME_SECONDS, StreamView._draw(view) / _CHARACTERS_PER_SECOND)
            del view

    def _apply(self) -> None:
        with self._draw_lock:
            for _ in range(len(self._queue)):
                self._layout.add(self._queue.popleft())
            self._outputs.catch_up()

    def _draw(self) -> int:
        """Update the notebook, and return the number of characters that were sent."""
        with self._draw_lock:
            self._apply()
            size = self._outputs.send()
            if not self._open:
                self._outputs.release()
            return size
