"""The scope of a `ToolRun`: its start, its approval, its output and its outcome."""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import cast

from llmevents.runtime.approval import Answer, Question
from llmevents.runtime.blocks import BlockScope, family_lock
from llmevents.runtime.run_scope import RunScope
from llmevents.runtime.sender import MakeEvent
from llmevents.transcript.runs import DENIED, NOT_STARTED, STOPPED, UNKNOWN, error_result
from llmevents.values import events as ev
from llmevents.values.errors import (
    RunCancelled,
    describe_exception,
)
from llmevents.values.jsonvalue import fix_surrogates
from llmevents.values.keys import KeyFilter, without_keys
from llmevents.values.message import ToolCall, ToolResult


class ToolScope(BlockScope):
    """The scope of a `ToolRun`. Its index is `tool`.

    Attributes:
        settled: The outcome and result that the application has set.
        final: The outcome and result that the tool run has ended with.
        goes_on: The block has been left, but its work continues on a thread.
    """

    def __init__(self, run: RunScope, call: ToolCall, catch: tuple[type, ...]) -> None:
        super().__init__(run.bus, run.sender, run.metadata)
        self.was_given_bus = run.was_given_bus
        self._run, self.call = run, call
        self.settled: tuple[ev.ToolOutcome, ToolResult] | None = None
        self.final: tuple[ev.ToolOutcome, ToolResult] | None = None
        self.goes_on = False
        self._catch = catch
        self._output = KeyFilter()
        self._question: Question | None = None

    @property
    def run(self) -> RunScope:
        return self._run

    def check_run_is_open(self) -> None:
        run = self.run
        if run.state == "new":
            raise RuntimeError("the run has not begun: enter its `with` block first")
        if run.cancelled.is_set or run.state != "open":
            why = "was cancelled" if run.cancelled.is_set else "has ended"
            reason = f"the run {why}, so {self.call.name!r:.80} was not run"
            self.run.note_refusal()
            raise RunCancelled(reason, run.channel.stream_id)

    @property
    def is_asking(self) -> bool:
        return self.tool in self.run.asking

    def ask(self, reason: str | None, timeout: float | None) -> Question:
        assert self.tool is not None
        if self._question:
            raise RuntimeError("a tool run asks for approval once")
        self._question = self.run.asking[self.tool] = question = Question(timeout)
        if self.cancelled.is_set:
            question.offer(Answer("cancelled"))
        self._send_now(partial(ev.ApprovalStart, index=self.tool, reason=reason))
        return question

    def conclude_approval(self) -> bool:
        """Publish the decision, and return whether the tool may run."""
        self._send_now(self._approval_end)
        if self.cancelled.is_set:
            self.settled = self.settled or ("cancelled", error_result(self.call, NOT_STARTED))
        return self.settled is None

    def _send_now(self, make: MakeEvent) -> None:
        if self.publishing_thread == threading.get_ident():
            raise RuntimeError("a tool cannot ask for approval inside a handler of its own run")
        if fatal := self.sender.send(make):
            self.run.fail(fatal)
            raise fatal

    def _approval_end(self, id: str, seq: int, time: float) -> ev.ApprovalEnd | None:
        if self._question is None or self.tool is None:
            return None
        answer = self._close_question(self._question)
        return ev.ApprovalEnd(id, seq, time, self.tool, answer.decision, answer.by, answer.reason)

    def _close_question(self, question: Question) -> Answer:
        answer = question.offer(Answer("cancelled"))
        self.run.asking.pop(cast(int, self.tool), None)
        if answer.decision == "denied":
            self.settled = "denied", error_result(self.call, answer.reason or DENIED)
        elif answer.decision == "cancelled":
            self.settled = "cancelled", error_result(self.call, NOT_STARTED)
        return answer

    def publish_output(self, text: str) -> None:
        make = partial(self._output_event, partial(self._output.feed, text))
        self.run.publish(make, self.cancelled)

    def _output_event(
        self, take: Callable[[], str], id: str, seq: int, time: float
    ) -> ev.ToolRunProgress | None:
        """The text is taken only in its turn, since several threads may give output."""
        index, text = self.tool, take()
        return (
            ev.ToolRunProgress(id, seq, time, index, text) if text and index is not None else None
        )

    def cancel(self) -> None:
        self.cancelled.set()
        if self._question:
            self._question.offer(Answer("cancelled"))
        super().cancel()

    def swallows(self, error: BaseException) -> bool:
        is_own = error is self._failure() and error is not self.run.fatal
        return is_own and isinstance(error, self._catch)

    def _begin(self) -> BaseException | None:
        if self.publishing_thread == threading.get_ident():
            raise RuntimeError("a tool run cannot begin inside a handler of its own run's events")
        try:
            with family_lock:
                self.check_run_is_open()
                self.above = self.run
                self.run.adopt(self)
        except RunCancelled:
            self.cancel()
            raise
        fatal = self.sender.send(self._start_event)
        if self.tool is None:  # The run has ended this block in the meantime.
            self.check_run_is_open()
        return fatal

    def _publish_end(self) -> None:
        with self.sender.lock if self.above else contextlib.nullcontext():
            if self._question and self.is_asking:  # The decision was never taken up.
                self._close_question(self._question)
                self.settled = self.settled or ("cancelled", error_result(self.call, NOT_STARTED))
            self.final = self.final or self._outcome()
            rest_of_output = partial(self._output_event, self._output.flush)
            for make in (self._approval_end, rest_of_output, self._end_event):
                if self.above and (fatal := self.sender.send(make)):
                    self.run.fail(fatal)
                    self.to_raise = fatal

    def _start_event(self, id: str, seq: int, time: float) -> ev.ToolRunStart | None:
        if self.final:
            return None
        self.tool = self.sender.fold.tools
        return ev.ToolRunStart(id, seq, time, self.tool, self.call)

    def _end_event(self, id: str, seq: int, time: float) -> ev.ToolRunEnd | None:
        assert self.final is not None
        index = self.tool
        return None if index is None else ev.ToolRunEnd(id, seq, time, index, *self.final)

    def _outcome(self) -> tuple[ev.ToolOutcome, ToolResult]:
        if failure := self._failure():
            detail = without_keys(fix_surrogates(describe_exception(failure)))
            return "error", error_result(self.call, detail)
        if self.settled:
            return self.settled
        if self.goes_on or not self._left_at:
            return "unknown", error_result(self.call, UNKNOWN)
        if self.cancelled.is_set:
            return "cancelled", error_result(self.call, STOPPED)
        return "ok", ToolResult(self.call.id, self.call.name, "")
