"""A turn and its steps. `fold.py` makes them from events, and changes them as more arrive.

Times are in seconds since the epoch. One is `None` if its event has not come, or was not seen.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

import attrs

from llmevents.engine.fold import Fold
from llmevents.transcript.repair import UNFINISHED
from llmevents.values import events as ev
from llmevents.values.message import Message, ToolCall, ToolResult
from llmevents.values.outcome import Observation, StopReason, Usage
from llmevents.values.request import Request

ToolState = Literal[
    "requested", "asking", "running", "ok", "error", "denied", "cancelled", "returned", "unknown"
]
Logged = Literal["kept", "not logged", "erased"]
# This is the `detail` of a run whose end was never seen.
NEVER_ENDED = "truncated: the record ends before the run does"


def _link() -> Any:
    """A field that points up or across the tree, which `==` and `repr` must not follow."""
    return attrs.field(default=None, eq=False, repr=False)


@attrs.define(kw_only=True)
class ModelStep:
    """One call to a model.

    Attributes:
        id: The `stream_id` of its events.
        operation: `None` for a chat. For a `request_start`, its own. The reply is then empty.
        provider: The provider's name.
        model: The model that was asked for.
        server: The host and port that it went to.
        tapped: Another client made the call.
        metadata: Its tags.
        request: What was sent, if that is known.
        prompt: The user-role messages that this request added. Only a turn's `prompt` is known to
            be what the user said.
        retries: A `retry` event for each attempt that failed.
        failed_calls: The earlier attempts that were calls of their own, as an SDK's retries are.
        observation: How it ended, once it has.
        time: The time of the first of its events that was seen.
        started: The time of `message_start`.
        first_output: The time at which its first block began.
        ended: The time of `message_end`.
        content: In a turn from an audit log, whether the log has the content.
        tools: The steps of the tools that its reply asked for or ran, by block.
        parent: The turn or the tool step that holds it.
    """

    id: str
    operation: str | None = None
    provider: str | None = None
    model: str | None = None
    server: str | None = None
    tapped: bool = False
    metadata: dict[str, Any] = attrs.Factory(dict)
    request: Request | None = attrs.field(default=None, repr=False)
    prompt: tuple[Message, ...] = ()
    retries: list[ev.Retry] = attrs.Factory(list)
    failed_calls: "list[ModelStep]" = attrs.Factory(list)
    observation: Observation | None = None
    time: float = 0.0
    started: float | None = None
    first_output: float | None = None
    ended: float | None = None
    content: Logged = "kept"
    tools: "dict[int, ToolStep]" = attrs.field(factory=dict, eq=False, repr=False)
    parent: "Turn | ToolStep | None" = _link()
    _fold: Fold = attrs.field(factory=Fold, eq=Fold.message, repr=lambda f: repr(f.message()))
    _lock: contextlib.AbstractContextManager[object] = attrs.field(
        factory=contextlib.nullcontext, eq=False, repr=False
    )

    @property
    def message(self) -> Message:
        """The reply so far. Its `stop_reason` is `None` until the call ends."""
        with self._lock:
            return self._fold.message()

    @property
    def was_sent(self) -> bool:
        """False if the call is known to have ended before its request left."""
        return self.observation is None or self.observation.attempts > 0

    @property
    def is_unfinished(self) -> bool:
        """Whether its record broke off, so that its real ending is not known."""
        return self.observation is not None and self.message.error == UNFINISHED

    @property
    def outcome(self) -> ev.RunOutcome | None:
        """How it ended, in the words of `Turn.outcome`."""
        if self.observation is None:
            return None
        if (reply := self.message).complete or reply.stop_reason is None:
            return "ok"
        if reply.stop_reason is StopReason.CANCELLED:
            return "cancelled"
        return "error" if reply.stop_reason is StopReason.ERROR else "incomplete"


@attrs.define(kw_only=True)
class Approval:
    """A tool run's request to be allowed.

    Attributes:
        question: The `reason` that it gave for asking.
        decision: `allowed`, `denied` or `cancelled`, or `None` while it waits.
        by: Who decided.
        reason: The reason for the decision.
        started: When it asked.
        ended: When it was decided.
    """

    question: str | None = None
    decision: ev.Decision | None = None
    by: str | None = None
    reason: str | None = None
    started: float | None = None
    ended: float | None = None


@attrs.define(kw_only=True)
class ToolStep:
    """One call to a tool, from the model's asking for it to its result.

    Attributes:
        call: The call, as it was run if that was seen.
        state: `requested` until more is seen. `asking`, `running`, `ok`, `error`, `denied` and
            `cancelled` were seen to happen.
            `returned` means that a later request held a result, and did not
            flag it as an error. `unknown` means that the turn is over, and no result was seen.
        result: What the model is told.
        approval: Its request to be allowed, if it made one.
        by_provider: The provider ran it, as with web search, code execution and hosted MCP.
        index: The `index` of its tool run, if it had one.
        time: The time of the first of its events that was seen.
        started: The time of `tool_run_start`. If it asked, the time at which it was allowed.
        ended: The time of `tool_run_end`.
        chunks: The deltas of `output`.
        steps: The calls and turns under it.
        asked_by: The call whose reply holds it.
        parent: The turn or the tool step that holds it.
    """

    call: ToolCall
    state: ToolState = "requested"
    result: ToolResult | None = None
    approval: Approval | None = None
    by_provider: bool = False
    index: int | None = None
    time: float = 0.0
    started: float | None = None
    ended: float | None = None
    chunks: list[str] = attrs.field(factory=list, eq="".join, repr=False)
    steps: "list[Step]" = attrs.Factory(list)
    asked_by: ModelStep | None = _link()
    parent: "Turn | ToolStep | None" = _link()

    @property
    def output(self) -> str:
        """The progress that it has reported."""
        return "".join(self.chunks)


@attrs.define(kw_only=True)
class CustomStep:
    """An event of the application's own. `during` has the `index` of each open tool run."""

    name: str
    data: Any = None
    time: float = 0.0
    during: tuple[int, ...] = ()
    parent: "Turn | ToolStep | None" = _link()


@attrs.define(kw_only=True)
class Turn:
    """A run with all under it, or a call outside any run with the calls that answer its tools.

    Attributes:
        id: The `stream_id` of the run, or of the first call.
        is_run: Whether it is a run.
        name: The run's name.
        metadata: Its tags.
        prompt: The messages that the user added. In a turn under a tool, they are the sub-agent's.
        steps: Its calls, tools, custom events and nested runs, in the order in which they began.
        outcome: `None` while it is open. Outside a run, a call that continues it opens it again.
        detail: Why it is not `ok`. It may quote content.
        usage: The sum over the calls under it that have ended.
        time: The time of the first of its events that was seen.
        started: The time of its start.
        ended: The time of its end.
        content: In a turn from an audit log, whether the log has the content.
        parent: The turn or the tool step that holds it, if it is nested.
    """

    id: str
    is_run: bool = True
    name: str | None = None
    metadata: dict[str, Any] = attrs.Factory(dict)
    prompt: tuple[Message, ...] = ()
    steps: "list[Step]" = attrs.Factory(list)
    outcome: ev.RunOutcome | None = None
    detail: str = ""
    usage: Usage = Usage()
    time: float = 0.0
    started: float | None = None
    ended: float | None = None
    content: Logged = "kept"
    parent: "Turn | ToolStep | None" = _link()

    @property
    def reply(self) -> Message | None:
        """The reply of the last call that was made directly in it."""
        calls = (step for step in reversed(self.steps) if isinstance(step, ModelStep))
        return next((call.message for call in calls if not call.operation), None)

    @property
    def is_unfinished(self) -> bool:
        """Whether its record broke off, as in a crash. Its outcome is then `error`."""
        if self.is_run:
            return self.detail == NEVER_ENDED
        return any(step.is_unfinished for step in self.steps if isinstance(step, ModelStep))

    def walk(self) -> "Iterator[tuple[int, Step]]":
        """Yield all that is under it, parents first, each with its depth. Its own steps have 0."""
        stack = [(0, step) for step in reversed(self.steps)]
        while stack:
            depth, step = stack.pop()
            if isinstance(step, ModelStep):
                yield from ((depth, failed) for failed in step.failed_calls)
            yield depth, step
            if isinstance(step, Turn | ToolStep):
                stack += [(depth + 1, inner) for inner in reversed(step.steps)]


Step = ModelStep | ToolStep | CustomStep | Turn


@attrs.define
class Update:
    """What one event did to a transcript.

    Attributes:
        event: The event.
        turn: The outermost turn that it is in.
        step: What it is about. For `run_start` and `run_end`, that is the run's turn.
        tools: The tool steps that it made or changed on the way: a reply asks for tools, a request
            holds their results, and the end of a turn leaves the rest `unknown`.
        prompt: What the user said, if the event shows that for the first time.
        abandoned: The ends that had to be made up first, because the event uses an open id again,
            or too many were open.
    """

    event: ev.Event
    turn: Turn
    step: Step
    tools: tuple[ToolStep, ...] = ()
    prompt: tuple[Message, ...] = ()
    abandoned: "tuple[Update, ...]" = ()


def ancestors(step: Step) -> Iterator[Turn | ToolStep]:
    """What holds a step, the nearest first."""
    above = step.parent
    while above is not None:
        yield above
        above = above.parent
