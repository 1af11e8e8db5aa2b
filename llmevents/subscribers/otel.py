"""Records spans and metrics, by the OpenTelemetry GenAI semantic conventions.

The first event that is seen of a stream or a run starts its span, and its end event ends it. A tool
run has a span under its run's. Each `retry` and `custom` event adds an event to a span, and
`message_end` also records the histograms. All times come from the events, and not from the clock.
So do the parents: only a span that is in no open run takes the current span as its parent. If
`LiveStreams` drops a stream or a run before its end, the span is ended with no outcome.

Subscribed inline, the handler runs on the thread that publishes each event, so several streams may
call it at once. The lock guards only the table of live streams, which includes starting a span and
ending a dropped one. A `_Call` or a `_Run` is changed outside the lock, because the events of one
stream or run arrive one at a time.
"""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import attrs

import llmevents
from llmevents import events as ev
from llmevents.errors import describe, needs
from llmevents.jsonvalue import dumps, fix_surrogates
from llmevents.message import Message, Part, Text, Thinking, ToolCall, ToolResult
from llmevents.process import new_lock
from llmevents.subscribers.calls import Stopwatch
from llmevents.subscribers.live import LiveStreams, check_callback
from llmevents.subscribers.wording import result_text

with needs("opentelemetry-api", "llmevents.subscribers.otel"):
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
    "outcome": "llmevents.outcome",
    "data": "llmevents.data",
}
# The conventions' names for the providers that this library names differently.
_PROVIDERS = {
    "openai-chat": "openai",
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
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
class _Spanned:
    """The state that is kept for a stream or a run until it ends."""

    span: trace.Span
    user_attributes: dict[str, Any] | None = attrs.field(default=None, kw_only=True)

    def end(self, time: int | None = None) -> None:
        self.span.end(time)


@attrs.define
class _Call(_Spanned):
    stopwatch: Stopwatch
    streamed: bool


@attrs.define
class _Run(_Spanned):
    name: str | None
    tools: dict[int, trace.Span] = attrs.Factory(dict)

    def end(self, time: int | None = None) -> None:
        for span in list(self.tools.values()):  # There are some only if their ends were lost.
            span.end(time)
        self.span.end(time)


class OpenTelemetry:
    """Records a span for each call, run and tool run, and histograms of the calls.

    Subscribe it inline, without `via=`, so that the outermost span's parent is the span that is
    current where the stream was run or started, or where the run was entered.

    Args:
        tracer_provider: By default, the global one.
        meter_provider: By default, the global one.
        content: Also record prompts, replies, tools' arguments and results, the data of `custom`
            events, and error details.
        attributes: A function from the `metadata` of a call or a run to your own attributes for its
            span. A tool run has its run's. They are not put on metrics.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        content: bool = False,
        attributes: Callable[[dict[str, Any]], Mapping[str, Any] | None] | None = None,
    ) -> None:
        check_callback(attributes, name="attributes")
        self._content = content
        self._attributes = attributes
        self._lock = new_lock()
        self._live = LiveStreams(self._begin, dropped=lambda state: state.end())
        self._tracer = trace.get_tracer("llmevents", llmevents.__version__, tracer_provider)
        meter = metrics.get_meter("llmevents", llmevents.__version__, meter_provider)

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
        with self._lock:
            state = self._live.state_for(event)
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
            self._add(state, event)

    def _add(self, state: _Call | _Run, event: ev.Event) -> None:
        try:
            if isinstance(state, _Call):
                self._add_to_call(state, event)
            else:
                self._add_to_run(state, event)
        finally:
            if isinstance(event, ev.End):
                state.end(_nanoseconds(event))

    def _begin(self, event: ev.Event) -> _Call | _Run:
        if not isinstance(event, ev.RunEvent):
            return self._begin_call(event)
        name = event.name if isinstance(event, ev.RunStart) else None
        attributes = _named(operation=_AGENT, stream_id=event.stream_id, agent=name)
        span = self._start_span(_span_name(_AGENT, name), attributes, event, self._parent(event))
        return _Run(span, name)

    def _parent(self, event: ev.Event) -> trace.Span | None:
        if not isinstance(event, ev.Start) or event.parent_id is None:
            return None
        run = self._live.states.get(event.parent_id)
        if not isinstance(run, _Run):
            return None
        return run.span if event.parent_tool is None else run.tools.get(event.parent_tool, run.span)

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

    def _add_to_run(self, run: _Run, event: ev.Event) -> None:
        match event:
            case ev.ToolRunStart():
                run.tools[event.index] = self._begin_tool(run, event, event.call)
            case ev.ToolRunEnd():
                self._finish_tool(run, event)
            case ev.Custom():
                has_data = self._content and event.data is not None
                data = _named(data=_json(event.data) if has_data else None)
                run.span.add_event(event.name, data, _nanoseconds(event))
            case ev.RunEnd():
                run.span.set_attributes(
                    _named(
                        input_tokens=event.usage.input_tokens,
                        output_tokens=event.usage.output_tokens,
                    )
                )
                self._set_outcome(run.span, event.outcome, _RUN_ERRORS, event.detail)

    def _begin_tool(self, run: _Run, event: ev.Event, call: ToolCall) -> trace.Span:
        attributes = (run.user_attributes or {}) | _named(
            operation=_TOOL, agent=run.name, tool=call.name, tool_type="function", call_id=call.id
        )
        if self._content and isinstance(event, ev.ToolRunStart):
            attributes |= _named(
                arguments=fix_surrogates(call.raw_arguments or dumps(call.arguments))
            )
        return self._start_span(_span_name(_TOOL, call.name), attributes, event, run.span)

    def _finish_tool(self, run: _Run, end: ev.ToolRunEnd) -> None:
        span = run.tools.pop(end.index, None)
        if span is None:  # Its start came before this was subscribed.
            span = self._begin_tool(run, end, ToolCall(end.result.call_id, end.result.name))
        text = result_text(end.result) if self._content else ""
        span.set_attributes(_named(result=text or None))
        self._set_outcome(span, end.outcome, _TOOL_ERRORS, text)
        span.end(_nanoseconds(end))

    def _set_outcome(
        self, span: trace.Span, outcome: str, errors: dict[str, str], detail: str
    ) -> None:
        span.set_attributes(_named(outcome=outcome, error=errors.get(outcome)))
        if outcome in errors:
            span.set_status(trace.StatusCode.ERROR, (self._content and detail) or errors[outcome])

    def _add_to_call(self, call: _Call, event: ev.Event) -> None:
        call.stopwatch.note(event)
        if isinstance(event, ev.Retry):
            retry = _named(attempt=event.attempt, delay=event.delay, error=event.error.kind.value)
            call.span.add_event("retry", retry, _nanoseconds(event))
        elif isinstance(event, ev.MessageEnd):
            self._finish_call(call, event)

    def _begin_call(self, event: ev.Event) -> _Call:
        attributes = _named(operation=_CHAT, stream_id=event.stream_id)
        model, streamed = None, True
        if isinstance(event, ev.MessageStart):
            model = event.model
            attributes |= _named(provider=_provider(event.provider), model=model)
            attributes |= _server(event.server)
            if request := event.request:
                streamed = not request.buffered
                attributes |= _named(
                    max_tokens=request.max_tokens,
                    temperature=request.temperature,
                    streamed=streamed,
                )
            if request and self._content:
                attributes |= _named(
                    system=request.system and _json([_part(Text(request.system))]),
                    input=_json([_message(message) for message in request.messages]),
                )
        span = self._start_span(_span_name(_CHAT, model), attributes, event, self._parent(event))
        return _Call(span, Stopwatch(event), streamed)

    def _finish_call(self, call: _Call, end: ev.MessageEnd) -> None:
        span, message, record = call.span, end.message, call.stopwatch.record(end)
        error, reason = record.error, str(record.stop_reason)
        first_chunk = record.time_to_first_token if call.streamed else None
        shared = _named(
            operation=_CHAT,
            provider=_provider(record.provider),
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
            | _named(**counts)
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


def _provider(name: str | None) -> str | None:
    return name and _PROVIDERS.get(name, name)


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
