"""The scope of a `Run`: its start, its outcome, and which exceptions its block swallows."""

import logging
import sys
from typing import Any

from llmevents.bus.bus import Bus
from llmevents.runtime.approval import Answer, Question
from llmevents.runtime.blocks import BlockScope, family_lock
from llmevents.runtime.sender import MakeEvent, Sender
from llmevents.system.threads import Latch
from llmevents.values import events as ev
from llmevents.values.errors import (
    RunCancelled,
    Stopped,
    describe,
    describe_exception,
    subscriber_error,
)
from llmevents.values.jsonvalue import fix_surrogates
from llmevents.values.keys import without_keys
from llmevents.values.message import Message
from llmevents.values.outcome import Usage

_log = logging.getLogger("llmevents")


class RunScope(BlockScope):
    """The scope of a `Run`.

    Attributes:
        fatal: The error of a critical subscriber, which has stopped the run.
        asking: The approvals that are open, by the index of their tool run.
    """

    def __init__(
        self,
        bus: Bus,
        sender: Sender,
        metadata: dict[str, Any],
        name: str | None,
        prompt: tuple[Message, ...],
    ) -> None:
        super().__init__(bus, sender, metadata)
        self.channel.set_producer(self)
        self.fatal: Exception | None = None
        self.asking: dict[int, Question] = {}
        self.why_incomplete: str | None = None
        self._name, self._prompt = name, prompt
        # These count the requests to cancel its task, at its start and at its first `RunCancelled`.
        self._cancels_at_start = 0
        self._cancels_at_refusal: int | None = None

    @property
    def run(self) -> "RunScope":
        return self

    def publish(self, make: MakeEvent, cancelled: Latch) -> None:
        """Send an event from inside the run. A handler's fatal error stops it, and is raised."""
        if fatal := self.sender.send_or_defer(make):
            self.fail(fatal)
            raise fatal
        self.sender.wait_for_room(cancelled)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            self.fatal = self.fatal or error
            self.cancel()

    def swallows(self, error: BaseException) -> bool:
        is_stop = self.cancelled.is_set and self.is_stop(error, self.channel.stream_id)
        if (
            is_stop
            and isinstance(error, Exception)
            and not isinstance(error, RunCancelled | ExceptionGroup)
        ):
            # One that was raised while `Stopped` passed may be a fault in the application's
            # clean-up.
            level = logging.WARNING if isinstance(error.__context__, Stopped) else logging.INFO
            _log.log(
                level, "a stopped run has swallowed %s", without_keys(describe_exception(error))
            )
        return is_stop

    def decide(self, index: int, allowed: bool, by: str | None, reason: str | None) -> bool:
        texts = by and fix_surrogates(by), reason and fix_surrogates(reason)
        answer, question = (
            Answer("allowed" if allowed else "denied", *texts),
            self.asking.get(index),
        )
        return question is not None and question.offer(answer) is answer

    def note_refusal(self) -> None:
        if self._cancels_at_refusal is None:
            self._cancels_at_refusal = self._cancels()

    def raise_lost_cancel(self, error: BaseException) -> None:
        """A `TaskGroup` that has both a cancel and a `RunCancelled` raises only the latter."""
        if (more := self._cancels() - self._cancels_at_start) <= 0:
            return
        came_first = (self._cancels_at_refusal or 0) > self._cancels_at_start
        if came_first or more > _cancels_left_by_groups(error):
            raise sys.modules["asyncio"].CancelledError

    def _cancels(self) -> int:
        task = self._task()
        return task.cancelling() if task else 0

    def _begin(self) -> BaseException | None:
        self._cancels_at_start = self._cancels()
        with family_lock:
            self.above = self.above and self.above.open_ancestor()
            if self.above:
                self.above.adopt(self)
        self.channel.report_late_errors_to(self.fail)
        return self.sender.send(self._start_event)

    def _publish_end(self) -> None:
        if self.sender.fold.start is None:  # An interrupt came before it was sent.
            self.sender.send(self._start_event)
        self.to_raise = self.sender.send(self._end_event) or self.to_raise or self.fatal
        if self.sender.fold.end:  # It has not been sent yet if a handler is leaving the block.
            self.backlog = self.backlog or self.channel.async_backlog()
            self.channel.close()

    def _start_event(self, id: str, seq: int, time: float) -> ev.RunStart:
        above = self.above
        parent = (above.channel.stream_id, above.tool) if above else (None, None)
        return ev.RunStart(
            id, seq, time, self._name, dict(self.metadata), *parent, prompt=self._prompt
        )

    def _end_event(self, id: str, seq: int, time: float) -> ev.RunEnd:
        usage = self.sender.fold.usage or Usage()
        return ev.RunEnd(id, seq, time, *self._outcome(), usage, dict(self.metadata))

    def _outcome(self) -> tuple[ev.RunOutcome, str]:
        if self.fatal:
            return "error", fix_surrogates(subscriber_error(self.fatal).detail)
        if failure := self._failure():
            return "error", fix_surrogates(describe_exception(failure))
        if self.cancelled.is_set:
            return "cancelled", ""
        if self.why_incomplete is not None:
            return "incomplete", self.why_incomplete
        if (reply := self.last_reply) and not reply.complete:
            return "incomplete", describe(reply.error) if reply.error else str(reply.stop_reason)
        return "ok", ""


def _cancels_left_by_groups(error: BaseException) -> int:
    """How often the `TaskGroup`s that raised `error` cancelled their task, and did not undo that.

    Before Python 3.13 a group does so if a task of its own fails after its block has been left. An
    exception that came out of the block would be the group's context.
    """
    if sys.version_info >= (3, 13) or not isinstance(error, BaseExceptionGroup):
        return 0
    context = error.__context__
    # This may be a group that is nested in the same task.
    if context and context in error.exceptions:
        return _cancels_left_by_groups(context)
    return int(not isinstance(context, sys.modules["asyncio"].CancelledError))
