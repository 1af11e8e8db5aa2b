"""What a chat window does, apart from any toolkit. It runs on the toolkit's thread."""

import contextlib
import getpass
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from llmevents import ConfigError, Event, LLMEventsError, Message, Text
from llmevents.helpers import ConfigTypeError, dumps
from llmevents.subscribers.wording import one_line
from llmevents.ui.approvals import Decide
from llmevents.ui.status import Status, waiting_calls

if TYPE_CHECKING:
    from llmevents import Chat

_CHANGES = ("run_start", "run_end", "message_end", "approval_start", "approval_end")
_MAX_QUOTED = 160


def decider(chat: "Chat", by: str | None) -> Decide:
    """The function for a view's buttons. By default they decide as the system's user."""
    if not hasattr(chat, "transcript"):
        raise ConfigTypeError(f"a ChatView shows a Chat, not {type(chat).__name__}")
    with contextlib.suppress(KeyError, OSError):
        by = by or getpass.getuser()
    return partial(chat.bus.decide, by=by)


class ChatControl:
    """Connects a chat to a `StreamView` and a composer.

    Args:
        view: A toolkit's `StreamView`.
        read: Returns the composer's text.
        write: Replaces it.
        refresh: Shows `status`, `can_stop` and `can_redo` again.
    """

    def __init__(
        self,
        chat: "Chat",
        view: Any,
        read: Callable[[], str],
        write: Callable[[str], object],
        refresh: Callable[[], object],
    ) -> None:
        self._chat, self._view = chat, view
        self._read, self._write, self._refresh = read, write, refresh
        self._status, self._notice = Status(chat), ""
        self._edit: tuple[str, str] | None = None  # This has the turn's id, and the earlier draft.
        self._undo = contextlib.ExitStack()
        view.approvals.keys = "Ctrl+Y", "Ctrl+N"

    def connect(self) -> None:
        chat, via = self._chat, self._view.default_via
        self._undo.enter_context(chat.subscribe(self._view))
        self._undo.enter_context(chat.subscribe(self._note_change))
        self._undo.callback(chat.on_rewind(lambda: via.schedule(self._reload)))
        self._reload()

    def disconnect(self) -> None:
        self._undo.close()

    @property
    def can_stop(self) -> bool:
        return self._chat.is_busy

    @property
    def can_redo(self) -> bool:
        return not self._chat.is_busy and bool(self._chat.transcript.turns)

    @property
    def status(self) -> str:
        editing = "Editing the last message. Esc cancels." if self._edit else ""
        return self._notice or editing or self._question() or self._status.text()

    def _question(self) -> str:
        """Name the call that the keys decide, since its card may have scrolled out of sight."""
        if not (calls := list(waiting_calls(self._chat).values())):
            return ""
        call = one_line(f"{calls[0].name} {dumps(calls[0].arguments)}"[: _MAX_QUOTED + 1])
        if len(call) > _MAX_QUOTED:
            call = f"{call[:_MAX_QUOTED]}… (its card has the rest)"
        return f"Ctrl+Y allows{f' the first of {len(calls)}' * (len(calls) > 1)}: {call}"

    def send(self) -> None:
        """An edited turn is dropped only now, so that cancelling an edit loses nothing."""
        if not (text := self._read()).strip():
            return
        with self._noting_errors():
            kept, draft = [], ""
            if self._edit and [turn.id for turn in self._chat.transcript.turns[-1:]] == [
                self._edit[0]
            ]:
                (turn,), draft = self._chat.rewind(), self._edit[1]
                kept = [part for m in turn.prompt for part in m.parts if not isinstance(part, Text)]
            self._chat.send(Message("user", [Text(text), *kept]))
            self._edit = None
            self._write(draft)

    def stop(self) -> None:
        with self._noting_errors():
            self._cancel_edit()
            self._chat.stop()

    def regenerate(self) -> None:
        with self._noting_errors():
            self._cancel_edit()
            self._chat.regenerate()

    def edit(self) -> None:
        with self._noting_errors():
            if self.can_redo and not self._edit:
                turn = self._chat.transcript.turns[-1]
                self._edit = turn.id, self._read()
                self._write("\n".join(message.text for message in turn.prompt))

    def _cancel_edit(self) -> None:
        if self._edit:
            self._write(self._edit[1])
        self._edit = None

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        self._notice = ""
        try:
            yield
        except (LLMEventsError, OSError) as error:
            is_busy = isinstance(error, ConfigError) and self._chat.is_busy
            self._notice = "Still answering. Esc stops." if is_busy else str(error)
        self._refresh()

    def _note_change(self, event: Event) -> None:
        """This runs on the chat's thread."""
        if event.type in _CHANGES:
            self._view.default_via.schedule(self._show_change)

    def _show_change(self) -> None:
        if not self._view.default_via.closed:
            self._notice = ""
            self._refresh()

    def _reload(self) -> None:
        if not self._view.default_via.closed:
            self._view.load(self._chat.transcript)
            self._refresh()
