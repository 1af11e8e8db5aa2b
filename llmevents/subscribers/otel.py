"""Records spans and metrics, by the OpenTelemetry GenAI semantic conventions.

The first event that is seen of a stream or a run starts its span, and its end event ends it. A tool
run has a span under its run's. Each `retry` and `custom` event adds an event to a span, and
`message_end` also records the histograms. All times come from the events, and not from the clock.
So do the parents: only a span that is in no open run takes the current span as its parent. If the
transcript abandons a stream or a run before its end, the span is ended with no outcome.

Subscribed inline, the handler runs on the thread that publishes each event, so several streams may
call it at once. The events of one stream or run arrive one at a time, so its span needs no lock.
"""

import contextlib
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

import attrs

import llmevents
from llmevents import (
    Message,
    ModelStep,
    Part,
    Step,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    ToolStep,
    Transcript,
    Turn,
    Update,
    Usage,
)
from llmevents import events as ev
from llmevents.helpers import describe, dumps, fix_surrogates, has_list_prices, needs
from llmevents.subscribers.calls import CallRecord, CallRecorder
from llmevents.subscribers.live import check_callback
from llmevents.subscribers.prices import PricedAs
from llmevents.subscribers.wording import result_text

with needs("opentelemetry-api", "llmevents.subscribers.otel"):
    import opentelemetry.context as context
    import opentelemetry.metrics as metrics
    import opentelemetry.trace as trace

__all__ = ["OpenTelemetry"]

# The conventions are not yet stable. Every attribute and metric name is here, and nowhere else.
_NAMES = {
    "operation": "gen_ai.operation.name",
    "provider": "gen_ai.provider.name",
    "model": "gen_ai.request.model",
    "max_tokens": "gen_ai.request.max_tokens",
    "temperature": "gen_ai.request.temperature",
    "output_type": "gen_ai.output.type",
    "streamed": "gen_ai.request.stream",
    "response_id": "gen_ai.response.id",
    "response_model": "gen_ai.response.model",
    "finish_reasons": "gen_ai.response.finish_reasons",
    "first_chunk": "gen_ai.response.time_to_first_chunk",
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cache_read_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_write.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
    "system": "gen_ai.system_instructions",
    "input": "gen_ai.input.messages",
    "output": "gen_ai.output.messages",
    "agent": "gen_ai.agent.name",
    "tool": "gen_ai.tool.name",
    "tool_type": "gen_ai.tool.type",
    "call_id": "gen_ai.tool.call.id",
    "arguments": "gen_ai.tool.call.arguments",
    "result": "gen_ai.tool.call.result",
    "address": "server.address",
    "port": "server.port",
    "error": "error.type",
    "duration_metric": "gen_ai.client.inference.duration",
    "first_chunk_metric": "gen_ai.client.inference.time_to_first_chunk",
    "input_metric": "gen_ai.client.inference.operation.input_tokens",
    "output_metric": "gen_ai.client.inference.operation.output_tokens",
    "stream_id": "llmevents.stream_id",
    "attempt": "llmevents.attempt",
    "delay": "llmevents.delay",
    "cost": "llmevents.cost",
    "outcome": "llmevents.outcome",
    "decision": "llmevents.approval.decision",
    "by": "llmevents.approval.by",
    "reason": "llmevents.approval.reason",
    "data": "llmevents.data",
}
# The conventions' names for the providers that this library names differently.
_PROVIDERS = {
    "openai-chat": "openai",
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "gemini-interactions": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
    "vertex-anthropic": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_CHAT, _AGENT, _TOOL = "chat", "invoke_agent", "execute_tool"
# This is the `error.type` of each outcome that is a failure. A denial or a cancel was intended.
_RUN_ERRORS = {"error": "run_error", "incomplete": "incomplete"}
_TOOL_ERRORS = {"error": "tool_error"}
# These are the histograms' bucket boundaries. The SDK's defaults suit milliseconds, so with
# durations in seconds nearly every call would fall in the first two buckets.
_SECONDS = [0.01 * 2**power for power in range(14)]
_TOKENS = [4**power for power in range(14)]


@attrs.define
class _Open:
    """The span of a call, a run or a tool run that has not ended."""

    step: Step
    span: trace.Span
    user_attributes: dict[str, Any] | None = None
    streamed: bool = True
    block: tuple[str, int | None] | None = None


class _WhileInBlock(trace.NonRecordingSpan):
    """Stands for a block's span until the block is left, and then for the span that it displaced.

    A generator may leave its block out of order, or in another task. Nothing can then take the
    span out of the context that it was put in, so the span that is there must change instead.
    """

    def __init__(self, span: trace.Span, before: trace.Span) -> None:
        self._span, self._before = span, before

    def leave(self) -> None:
        self._span = self._before
        if trace.get_current_span() is self:
            context.attach(trace.set_span_in_context(self._before))

    def __getattribute__(self, name: str) -> Any:
        is_own = name in ("_span", "_before", "leave")
        return object.__getattribute__(self, name) if is_own else getattr(self._span, name)


class OpenTelemetry:
    """Records a span for each call, run and tool run, and histograms of the calls.

    Subscribe it inline, without `via=`, so that the outermost span's parent is the span that is
    current where the stream was run or started, or where the run was entered.

    A run's or a tool's span is then current inside its `with` block too. Any other span's parent is
    the run or tool run that its events name, however they arrive. `attributes` is called just after
    a span starts, so a sampler does not see its result. `None` values and our own names are left
    out, and if it raises, the span is recorded without them.

    Args:
        tracer_provider: By default, the global one.
        meter_provider: By default, the global one.
        content: Also record prompts, replies, tools' arguments and results, the data of `custom`
            events, and error details.
        attributes: A function from the `metadata` of a call or a run to your own attributes for its
            span. A tool run has its run's. They are not put on metrics.
        prices: As for `CallRecorder`. By default, list prices are used if they are installed.
        priced_as: As for `CallRecorder`.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        content: bool = False,
        attributes: Callable[[dict[str, Any]], Mapping[str, Any] | None] | None = None,
        prices: bool | Callable[[CallRecord], Decimal | float | None] | None = None,
        priced_as: PricedAs = None,
    ) -> None:
        if prices is None:
            prices = has_list_prices()
        self._recorder = CallRecorder(prices=prices, priced_as=priced_as)
        check_callback(attributes, name="attributes")
        self._content = content
        self._attributes = attributes
        self._transcript = Transcript(keep=False)
        self._blocks: dict[object, _Open] = {}  # These are by a run's id and a tool's index.
        self._open: dict[int, _Open] = {}  # These are by the `id()` of their steps.
        self._tracer = trace.get_tracer("llmevents", llmevents.__version__, tracer_provider)
        meter = metrics.get_meter("llmevents", llmevents.__version__, meter_provider)

        self._counters = {
            name: meter.create_counter(
                _NAMES[name].replace("gen_ai.", "gen_ai.client.inference."),
                "{token}",
                "Tokens in all",
            )
            for name in attrs.fields_dict(Usage).keys() & _NAMES.keys() - {"cost"}
        }
        self._histograms = {
            name: meter.create_histogram(
                _NAMES[name], unit, about, explicit_bucket_boundaries_advisory=buckets
            )
            for name, unit, buckets, about in (
                ("duration_metric", "s", _SECONDS, "How long a call took"),
                ("first_chunk_metric", "s", _SECONDS, "The wait for a call's output"),
                ("input_metric", "{token}", _TOKENS, "The input tokens that a call used"),
                ("output_metric", "{token}", _TOKENS, "The output tokens that a call used"),
            )
        }

    def on_any(self, event: ev.Event) -> None:
        if isinstance(event, ev.Delta | ev.ToolRunProgress | ev.RequestEvent):
            return
        update = self._transcript.add(event)
        for abandoned in update.abandoned:
            self._end(abandoned.step, None)
        step = update.step.parent if isinstance(event, ev.Custom) else update.step
        assert step is not None
        if (state := self._open.get(id(step))) is None:
            state = self._open[id(step)] = self._begin(step, event)
            if isinstance(event, ev.RunStart | ev.ToolRunStart):
                state.block = event.stream_id, getattr(event, "index", None)
                self._blocks[state.block] = state
        try:
            # The end also has the metadata, in case the start came before this was subscribed.
            if (
                self._attributes
                and state.user_attributes is None
                and isinstance(event, ev.Start | ev.End)
            ):
                state.user_attributes = {}  # If the function raises, it is not called again.
                state.user_attributes = _user_attributes(self._attributes(event.metadata))
                state.span.set_attributes(state.user_attributes)
        finally:
            self._add(state, update)

    def enter_block(self, run_id: str, index: int | None) -> Callable[[], None] | None:
        """A run calls this in its `with` block, so that spans made there are its children."""
        if (state := self._blocks.get((run_id, index))) is None:
            return None
        current = _WhileInBlock(state.span, trace.get_current_span())
        context.attach(trace.set_span_in_context(current))
        return current.leave

    def _add(self, state: _Open, update: Update) -> None:
        event = update.event
        try:
            self._describe(state, event)
        finally:
            if isinstance(event, ev.End | ev.ToolRunEnd):
                # A tool has a span that is still open only if its end was lost.
                for step in (*update.tools, state.step):
                    self._end(step, _nanoseconds(event))

    def _end(self, step: Step, time: int | None) -> None:
        if state := self._open.pop(id(step), None):
            self._blocks.pop(state.block, None)
            state.span.end(time)

    def _begin(self, step: Step, event: ev.Event) -> _Open:
        if isinstance(step, ToolStep):
            return self._begin_tool(step, event)
        if not isinstance(step, Turn):
            return self._begin_call(step, event)
        attributes = _named(
            operation=_AGENT, stream_id=step.id, agent=step.name, provider="llmevents"
        )
        name = _span_name(_AGENT, step.name)
        return _Open(step, self._start_span(name, attributes, event, self._parent(step)))

    def _parent(self, step: Step) -> trace.Span | None:
        above = self._open.get(id(step.parent))
        return above.span if above else None

    def _start_span(
        self,
        name: str,
        attributes: dict[str, Any],
        event: ev.Event,
        parent: trace.Span | None,
    ) -> trace.Span:
        is_local = isinstance(event, ev.RunEvent)
        return self._tracer.start_span(
            name,
            context=None if parent is None else trace.set_span_in_context(parent),
            kind=trace.SpanKind.INTERNAL if is_local else trace.SpanKind.CLIENT,
            attributes=attributes,
            start_time=_nanoseconds(event),
        )

    def _describe(self, state: _Open, event: ev.Event) -> None:
        span = state.span
        match event:
            case ev.Retry():
                retry = _named(
                    attempt=event.attempt, delay=event.delay, error=event.error.kind.value
                )
                span.add_event("retry", retry, _nanoseconds(event))
            case ev.MessageEnd() if isinstance(state.step, ModelStep):
                record = CallRecord.of(state.step)
                try:
                    with contextlib.suppress(OverflowError, OSError):  # Its time is out of range.
                        record = self._recorder.priced(state.step)
                finally:  # The application's own price function may have raised.
                    self._finish_call(state, record, event.message)
            case ev.ToolRunEnd():
                text = result_text(event.result) if self._content else ""
                span.set_attributes(_named(result=text or None))
                self._set_outcome(span, event.outcome, _TOOL_ERRORS, text)
            case ev.ApprovalStart():
                asked = _named(reason=event.reason if self._content else None)
                span.add_event(event.type, asked, _nanoseconds(event))
            case ev.ApprovalEnd():
                decided = _named(decision=event.decision, by=event.by)
                span.set_attributes(decided)
                decided |= _named(reason=event.reason if self._content else None)
                span.add_event(event.type, decided, _nanoseconds(event))
            case ev.Custom():
                has_data = self._content and event.data is not None
                data = _named(data=_json(event.data) if has_data else None)
                span.add_event(event.name, data, _nanoseconds(event))
            case ev.RunEnd():
                usage = event.usage
                span.set_attributes(
                    _named(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens)
                )
                self._set_outcome(span, event.outcome, _RUN_ERRORS, event.detail)

    def _begin_tool(self, tool: ToolStep, event: ev.Event) -> _Open:
        call, turn = tool.call, tool.parent
        assert turn is not None
        # Its run may have begun before this was subscribed.
        run = self._open.get(id(turn)) or self._open.setdefault(id(turn), self._begin(turn, event))
        attributes = (run.user_attributes or {}) | _named(
            operation=_TOOL,
            agent=turn.name if isinstance(turn, Turn) else None,
            tool=call.name,
            tool_type="function",
            call_id=call.id,
        )
        if self._content and isinstance(event, ev.ToolRunStart):
            attributes |= _named(
                arguments=fix_surrogates(call.raw_arguments or dumps(call.arguments))
            )
        return _Open(
            tool, self._start_span(_span_name(_TOOL, call.name), attributes, event, run.span)
        )

    def _set_outcome(
        self, span: trace.Span, outcome: str, errors: dict[str, str], detail: str
    ) -> None:
        span.set_attributes(_named(outcome=outcome, error=errors.get(outcome)))
        if outcome in errors:
            span.set_status(trace.StatusCode.ERROR, (self._content and detail) or errors[outcome])

    def _begin_call(self, step: Step, event: ev.Event) -> _Open:
        attributes = _named(operation=_CHAT, stream_id=event.stream_id)
        model, streamed = None, True
        if isinstance(event, ev.MessageStart):
            model = event.model
            attributes |= _named(provider=_provider(event.provider, step), model=model)
            attributes |= _server(event.server)
            if request := event.request:
                streamed = not request.buffered
                attributes |= _named(
                    max_tokens=request.max_tokens,
                    temperature=request.temperature,
                    streamed=streamed,
                    output_type=None if request.output is None else "json",
                )
            if request and self._content:
                attributes |= _named(
                    system=request.system and _json([_part(Text(request.system))]),
                    input=_json([_message(message) for message in request.messages]),
                )
        span = self._start_span(_span_name(_CHAT, model), attributes, event, self._parent(step))
        return _Open(step, span, streamed=streamed)

    def _finish_call(self, call: _Open, record: CallRecord, message: Message) -> None:
        span = call.span
        error, reason = record.error, str(record.stop_reason)
        first_chunk = record.time_to_first_token if call.streamed else None
        shared = _named(
            operation=_CHAT,
            provider=_provider(record.provider, call.step),
            model=record.model,
            response_model=record.response_model,
        )
        failure = _named(error=error and error.kind.value)
        counts = {k: v for k, v in attrs.asdict(record.usage).items() if k in _NAMES}
        span.update_name(_span_name(_CHAT, record.model))
        span.set_attributes(
            shared
            | failure
            | _named(response_id=message.id, finish_reasons=[reason], first_chunk=first_chunk)
            | _named(**counts | {"cost": None if record.cost is None else float(record.cost)})
        )
        if self._content:
            output = _message(message) | {"finish_reason": reason}
            span.set_attributes(_named(output=_json([output])))
        if error:
            shown = error if self._content else attrs.evolve(error, detail="")
            span.set_status(trace.StatusCode.ERROR, describe(shown))
        self._record("duration_metric", record.duration, shared | failure)
        self._record("first_chunk_metric", first_chunk, shared)
        self._record("input_metric", record.usage.input_tokens, shared)
        self._record("output_metric", record.usage.output_tokens, shared)
        for name, counter in self._counters.items():
            if count := getattr(record.usage, name):
                counter.add(count, shared)

    def _record(self, name: str, value: float | None, attributes: dict[str, Any]) -> None:
        if value is not None:
            self._histograms[name].record(value, attributes)


def _named(**values: Any) -> dict[str, Any]:
    """Return `values` under the conventions' attribute names, leaving out any `None`."""
    return {_NAMES[name]: value for name, value in values.items() if value is not None}


def _user_attributes(given: object) -> dict[str, Any]:
    """Return the user's attributes, leaving out any `None` and the names that are set here."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f"attributes= must return a dict, not {type(given).__name__}")
    ours = set(_NAMES.values())
    return {k: v for k, v in (given or {}).items() if v is not None and k not in ours}


def _provider(name: str | None, step: Step) -> str:
    """The conventions require one. For a host that is not known, they name the API's maker."""
    format = step.message.format if isinstance(step, ModelStep) else None
    name = name or {"openai-responses": "openai"}.get(format or "", format) or "unknown"
    return _PROVIDERS.get(name, name)


def _span_name(operation: str, subject: str | None) -> str:
    return f"{operation} {subject}" if subject else operation


def _server(server: str | None) -> dict[str, Any]:
    """The event does not say the URL's scheme, so a default port is left out."""
    try:
        parts = urlsplit(f"//{server or ''}")
        return _named(address=parts.hostname, port=parts.port)
    except ValueError:
        return {}


def _nanoseconds(event: ev.Event) -> int:
    return int(event.time * 1e9)


def _json(value: Any) -> str:
    return fix_surrogates(dumps(value))


def _message(message: Message) -> dict[str, Any]:
    return {"role": message.role, "parts": [_part(part) for part in message.parts]}


def _part(part: Part) -> dict[str, Any]:
    match part:
        case Text():
            return {"type": "text", "content": part.text}
        case Thinking():
            return {"type": "reasoning", "content": part.text}
        case ToolCall():
            arguments = part.arguments or part.raw_arguments
            return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": arguments}
        case ToolResult():
            return {"type": "tool_call_response", "id": part.call_id, "response": part.text}
    # Other parts, such as images, are too large for a span, so only their type is recorded.
    return {"type": getattr(part, "kind", part.type)}
