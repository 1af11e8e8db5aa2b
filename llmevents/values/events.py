"""Every event that a stream or a run can publish. The rules on order are in docs/events.md."""

import typing
from typing import Any, ClassVar, Literal

import attrs

from llmevents.values.converters import as_optional_text
from llmevents.values.message import Citation, Message, ProviderPart, ToolCall, ToolResult
from llmevents.values.outcome import ErrorInfo, Observation, Usage
from llmevents.values.request import Request


@attrs.frozen
class _Event:
    stream_id: str
    seq: int
    time: float = attrs.field(eq=False)


@attrs.frozen
class MessageStart(_Event):
    """Always first, and before the request is sent. `metadata` is the caller's own tags.

    Attributes:
        parent_id: The run that the call was made in.
        parent_tool: The `index` of that run's tool run, if the call was made in one.
        server: The host and port that it is sent to.
        tapped: Another client makes the call.
    """

    type: ClassVar[Literal["message_start"]] = "message_start"
    provider: str | None = attrs.field(default=None, converter=as_optional_text)
    model: str | None = attrs.field(default=None, converter=as_optional_text)
    request: Request | None = None
    metadata: dict[str, Any] = attrs.Factory(dict)
    parent_id: str | None = attrs.field(default=None, kw_only=True)
    parent_tool: int | None = attrs.field(default=None, kw_only=True)
    server: str | None = attrs.field(default=None, kw_only=True)
    tapped: bool = attrs.field(default=False, kw_only=True)


@attrs.frozen
class TextStart(_Event):
    """A text block opens. A refusal streams as text, flagged, and so does commentary."""

    type: ClassVar[Literal["text_start"]] = "text_start"
    block: int
    refusal: bool = False
    commentary: bool = attrs.field(default=False, kw_only=True)


@attrs.frozen
class TextDelta(_Event):
    """More text. Never empty."""

    type: ClassVar[Literal["text_delta"]] = "text_delta"
    block: int
    delta: str


@attrs.frozen
class TextEnd(_Event):
    """A text block closes. `complete` is false if the stream broke off inside it."""

    type: ClassVar[Literal["text_end"]] = "text_end"
    block: int
    text: str
    complete: bool


@attrs.frozen
class ThinkingStart(_Event):
    """A thinking block opens. It may get no deltas."""

    type: ClassVar[Literal["thinking_start"]] = "thinking_start"
    block: int


@attrs.frozen
class ThinkingDelta(_Event):
    """More thinking. Never empty."""

    type: ClassVar[Literal["thinking_delta"]] = "thinking_delta"
    block: int
    delta: str


@attrs.frozen
class ThinkingEnd(_Event):
    """A thinking block closes. `complete` is false if the stream broke off inside it."""

    type: ClassVar[Literal["thinking_end"]] = "thinking_end"
    block: int
    text: str
    complete: bool


@attrs.frozen
class ToolCallStart(_Event):
    """A call for the application opens. Its `id` and `name` are final."""

    type: ClassVar[Literal["tool_call_start"]] = "tool_call_start"
    block: int
    id: str
    name: str


@attrs.frozen
class ToolCallDelta(_Event):
    """More argument text, as it arrived. Never empty."""

    type: ClassVar[Literal["tool_call_delta"]] = "tool_call_delta"
    block: int
    id: str
    delta: str


@attrs.frozen
class ToolCallEnd(_Event):
    """A call closes. The message may yet fail, so run tools from `Message.tool_calls`."""

    type: ClassVar[Literal["tool_call_end"]] = "tool_call_end"
    block: int
    call: ToolCall
    complete: bool


@attrs.frozen
class CitationAdded(_Event):
    """A source for the text block `block`, which may have ended, or for the reply (`None`)."""

    type: ClassVar[Literal["citation_added"]] = "citation_added"
    block: int | None
    citation: Citation


@attrs.frozen
class PartAdded(_Event):
    """A whole block of any other kind."""

    type: ClassVar[Literal["part_added"]] = "part_added"
    block: int
    part: ProviderPart


@attrs.frozen
class Retry(_Event):
    """Attempt number `attempt` failed, and the next follows in `delay` seconds."""

    type: ClassVar[Literal["retry"]] = "retry"
    attempt: int
    delay: float
    error: ErrorInfo


@attrs.frozen
class RawFrame(_Event):
    """A wire frame, ahead of the events that it causes. Only with `raw_frames=True`."""

    type: ClassVar[Literal["raw_frame"]] = "raw_frame"
    name: str | None
    data: str


@attrs.frozen
class MessageEnd(_Event):
    """Always, once, last. `message.complete` says whether the answer is whole."""

    type: ClassVar[Literal["message_end"]] = "message_end"
    message: Message
    observation: Observation
    metadata: dict[str, Any] = attrs.Factory(dict)


@attrs.frozen
class RequestStart(_Event):
    """Another client is about to send a model a request that is not a chat which we can read.

    Attributes:
        operation: What it asks for, such as `embeddings`, `images`, `batch` or `count_tokens`.
        parent_id: As on `MessageStart`, and so are the other fields.
    """

    type: ClassVar[Literal["request_start"]] = "request_start"
    operation: str
    provider: str | None = None
    model: str | None = None
    server: str | None = None
    metadata: dict[str, Any] = attrs.Factory(dict)
    parent_id: str | None = attrs.field(default=None, kw_only=True)
    parent_tool: int | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class RequestEnd(_Event):
    """Always follows `request_start`, once. `status` is the HTTP status, if one came."""

    type: ClassVar[Literal["request_end"]] = "request_end"
    operation: str
    outcome: Literal["ok", "error", "cancelled"]
    status: int | None = None
    usage: Usage = Usage()
    error: ErrorInfo | None = None
    model: str | None = None
    server: str | None = None
    metadata: dict[str, Any] = attrs.Factory(dict)


ToolOutcome = Literal["ok", "error", "denied", "cancelled", "unknown"]
Decision = Literal["allowed", "denied", "cancelled"]
RunOutcome = Literal["ok", "error", "cancelled", "incomplete"]


@attrs.frozen
class RunStart(_Event):
    """A run's first event. `parent_id` and `parent_tool` are as on `MessageStart`.

    Attributes:
        prompt: What the user said, if the run was told. Otherwise its first request shows that.
    """

    type: ClassVar[Literal["run_start"]] = "run_start"
    name: str | None = None
    metadata: dict[str, Any] = attrs.Factory(dict)
    parent_id: str | None = None
    parent_tool: int | None = None
    prompt: tuple[Message, ...] = attrs.field(default=(), kw_only=True)


@attrs.frozen
class ToolRunStart(_Event):
    """The application begins on a call. `index` counts the run's tool runs, which may overlap."""

    type: ClassVar[Literal["tool_run_start"]] = "tool_run_start"
    index: int
    call: ToolCall


@attrs.frozen
class ApprovalStart(_Event):
    """A tool run waits to be allowed. Answer with `bus.decide(stream_id, index, allowed)`."""

    type: ClassVar[Literal["approval_start"]] = "approval_start"
    index: int
    reason: str | None = None


@attrs.frozen
class ApprovalEnd(_Event):
    """The one answer to an `approval_start`. A timeout is `denied`. `by` says who decided."""

    type: ClassVar[Literal["approval_end"]] = "approval_end"
    index: int
    decision: Decision
    by: str | None = None
    reason: str | None = None


@attrs.frozen
class ToolRunProgress(_Event):
    """More of a tool's output. Never empty."""

    type: ClassVar[Literal["tool_run_progress"]] = "tool_run_progress"
    index: int
    delta: str


@attrs.frozen
class ToolRunEnd(_Event):
    """A tool run ends. `result` is what the model is to be told, whatever the outcome.

    The outcome `unknown` means that the tool may have done its work, or may still be doing it.
    """

    type: ClassVar[Literal["tool_run_end"]] = "tool_run_end"
    index: int
    outcome: ToolOutcome
    result: ToolResult


@attrs.frozen
class Custom(_Event):
    """The application's own event, from `Run.emit`. `data` is any JSON value."""

    type: ClassVar[Literal["custom"]] = "custom"
    name: str
    data: Any = None


@attrs.frozen
class RunEnd(_Event):
    """Always, once, last, and after the ends of everything under the run.

    Attributes:
        outcome: It is `incomplete` if nothing failed, but the run gave up, or its own last reply
            was not whole.
        detail: The exception, or why that reply was not whole. It may quote content.
        usage: The sum over every call under the run.
    """

    type: ClassVar[Literal["run_end"]] = "run_end"
    outcome: RunOutcome
    detail: str = ""
    usage: Usage = Usage()
    metadata: dict[str, Any] = attrs.Factory(dict)


StreamEvent = (
    MessageStart
    | TextStart
    | TextDelta
    | TextEnd
    | ThinkingStart
    | ThinkingDelta
    | ThinkingEnd
    | ToolCallStart
    | ToolCallDelta
    | ToolCallEnd
    | CitationAdded
    | PartAdded
    | Retry
    | RawFrame
    | MessageEnd
)
RunEvent = (
    RunStart
    | ToolRunStart
    | ApprovalStart
    | ApprovalEnd
    | ToolRunProgress
    | ToolRunEnd
    | Custom
    | RunEnd
)
RequestEvent = RequestStart | RequestEnd
Event = StreamEvent | RunEvent | RequestEvent
Delta = TextDelta | ThinkingDelta | ToolCallDelta
Start = MessageStart | RunStart | RequestStart
End = MessageEnd | RunEnd | RequestEnd

EVENT_CLASSES: dict[str, type[Event]] = {cls.type: cls for cls in typing.get_args(Event)}
