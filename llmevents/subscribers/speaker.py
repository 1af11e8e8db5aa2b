"""`Speaker`, which reads answers aloud through a function of the application's."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable

from llmevents import StopReason
from llmevents import events as ev
from llmevents.subscribers.live import check_callback
from llmevents.system.process import new_lock
from llmevents.system.threads import start_thread
from llmevents.transforms import Speech

_log = logging.getLogger("llmevents")


class Speaker:
    """Gives `say` each sentence of an answer, as `Speech` writes it, on a thread of its own.

    When a call or a run is stopped, the sentences that are still waiting are dropped. The calls
    that tools make are not spoken.

    Args:
        say: Speaks one sentence, and returns when it has finished.
        interrupt: Breaks off the sentence that is being spoken. It must not block.
    """

    def __init__(
        self, say: Callable[[str], object], *, interrupt: Callable[[], object] | None = None
    ) -> None:
        check_callback(say, name="say")
        check_callback(interrupt, name="interrupt")
        self._say, self._interrupt = say, interrupt
        self._lock = new_lock()
        self._speech: dict[str, Speech] = {}
        self._in_tools: set[str] = set()
        self._waiting: deque[str] = deque()
        self._is_silent = threading.Event()
        self._is_silent.set()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until all has been said, as before a program exits. Returns whether it has."""
        return self._is_silent.wait(timeout)

    def stop(self) -> None:
        """Fall silent. Speech lags behind the text, so call this from your Stop button too."""
        with self._lock:
            self._waiting.clear()
            self._speech.clear()
            was_speaking = not self._is_silent.is_set()
        if was_speaking and self._interrupt:
            self._interrupt()

    def on_any(self, event: ev.Event) -> None:
        id, speech = event.stream_id, self._speech.get(event.stream_id)
        match event:
            case ev.MessageStart() | ev.RunStart() if (
                event.parent_tool is not None or event.parent_id in self._in_tools
            ):
                self._in_tools.add(id)
            case ev.MessageEnd() | ev.RunEnd() if id in self._in_tools:
                self._in_tools.remove(id)
            case ev.MessageStart():
                self._speech[id] = Speech()
            case ev.TextDelta() if speech:
                self._add(id, speech.feed(event.delta))
            case ev.RunEnd(outcome="cancelled"):
                self.stop()
            case ev.MessageEnd() if event.message.stop_reason is StopReason.CANCELLED:
                self.stop()
            case ev.MessageEnd() if speech:
                self._add(
                    id, [speech.flush() if event.message.complete else speech.flush_cut_off()]
                )
                self._speech.pop(id, None)

    def _add(self, id: str, sentences: Iterable[str]) -> None:
        with self._lock:
            self._waiting += filter(None, map(str.strip, sentences)) if id in self._speech else ()
            if self._waiting and self._is_silent.is_set():
                start_thread("llmevents-speaker", self._speak)
                self._is_silent.clear()

    def _speak(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._is_silent.set()
                    return
                sentence = self._waiting.popleft()
            try:
                self._say(sentence)
            except Exception:
                _log.exception("a Speaker's say= function raised")
