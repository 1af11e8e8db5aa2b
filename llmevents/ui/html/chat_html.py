"""`ChatHtml`, which only queues events, and draws them when it is asked for its HTML."""

from collections import deque

from llmevents import Chat, Event
from llmevents.subscribers import wording
from llmevents.system.process import new_lock
from llmevents.ui.failures import plain_failure
from llmevents.ui.html.markup import Row, page_html, rows_of
from llmevents.ui.layout import DrawStep, Layout
from llmevents.ui.pieces import Piece
from llmevents.ui.status import Status, waiting_calls


class ChatHtml:
    """Follows a `Chat`. Any thread may call it. Its HTML has no script, and loads nothing.

    Args:
        chat: The chat to show.
        draw: A function that returns Markdown for a `ToolStep` or a `CustomStep`, or `None`.
        buttons: Put Allow and Deny in a card that asks. Each is a `button` whose `data-decision`
            is the JSON of the arguments for `Bus.decide`, for your page's script to post.

    Attributes:
        chat: The chat.
        version: It grows with each change, so a page need not be sent the same HTML again.
    """

    def __init__(self, chat: Chat, *, draw: DrawStep | None = None, buttons: bool = False) -> None:
        self.chat, self.version = chat, 0
        self._layout = Layout(prompts=True, draw=draw, decide=chat.bus.decide if buttons else None)
        self._status, self._lock = Status(chat), new_lock()
        self._queue: deque[Event] = deque()
        self._finished: dict[Piece, Row] = {}
        chat.subscribe(self._add)
        chat.on_rewind(self._reload)
        self._reload()

    def turns(self) -> list[str]:
        """The HTML of each turn."""
        with self._lock:
            for _ in range(len(self._queue)):
                self._layout.add(self._queue.popleft())
            rows = rows_of(self._layout, self._finished)
        turns: list[list[Row]] = []
        for row in rows:
            if not turns or (row.piece.kind == "prompt" and turns[-1][-1].piece.kind != "prompt"):
                turns.append([])
            turns[-1].append(row)
        return list(map(page_html, turns))

    def html(self) -> str:
        """The whole conversation."""
        return "".join(self.turns())

    def status(self) -> str:
        """Plain text with the model, the tokens and the cost."""
        return self._status.text()

    def last_answer(self) -> str:
        """The last reply as it was written, for a Copy button. One that is not whole says so."""
        for turn in self.chat.transcript.turns[-1:]:
            if reply := turn.reply:
                mark = wording.ending_mark(reply) if reply.stop_reason else "Not finished"
                mark = plain_failure(reply.error) if reply.error else mark
                return f"{reply.text}\n\n[{mark}]" if mark else reply.text
        return ""

    @property
    def asking(self) -> tuple[str, int] | None:
        """The run's id and the index of the first open approval, for buttons of your own."""
        return next(iter(waiting_calls(self.chat)), None)

    def _add(self, event: Event) -> None:
        self._queue.append(event)
        self.version += 1

    def _reload(self) -> None:
        with self._lock:
            queued = [self._queue.popleft() for _ in range(len(self._queue))]
            self._layout.load(self.chat.transcript, queued)
            self._finished.clear()
        self.version += 1
