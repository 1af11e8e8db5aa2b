"""Records a span and metrics for each call, by the OpenTelemetry GenAI semantic conventions.

The first event that is seen of a stream starts its span. Each `retry` adds an event to the span.
`message_end` sets the response's attributes, records the histograms and ends the span. All times
come from the events, and not from the clock. If `LiveStreams` drops a stream before its
`message_end`, the span is ended with no response attributes.

Subscribed inline, the handler runs on the thread that publishes each event, so several streams may
call it at once. The lock guards only the table of live streams, which includes starting a span and
ending a dropped one. A `_Call` is used outside the lock, because the events of one stream arrive
one at a time.
"""

from typing import Any

import attrs

import llmevents
from llmevents import events as ev
from llmevents.errors import describe, needs
from llmevents.jsonvalue import dumps, fix_surrogates
from llmevents.message import Message, Part, Text, Thinking, ToolCall, ToolResult
from llmevents.process import new_lock
from llmevents.subscribers.calls import CallRecord, Stopwatch
from llmevents.subscribers.live import LiveStreams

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
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
    "token_type": "gen_ai.token.type",
    "system": "gen_ai.system_instructions",
    "input": "gen_ai.input.messages",
    "output": "gen_ai.output.messages",
    "error": "error.type",
    "duration_metric": "gen_ai.client.operation.duration",
    "first_chunk_metric": "gen_ai.client.operation.time_to_first_chunk",
    "tokens_metric": "gen_ai.client.token.usage",
    "stream_id": "llmevents.stream_id",
    "attempt": "llmevents.attempt",
    "delay": "llmevents.delay",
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
_OPERATION = "chat"
# These are the histograms' bucket boundaries. The SDK's defaults suit milliseconds, so with
# durations in seconds nearly every call would fall in the first two buckets.
_SECONDS = [0.01 * 2**power for power in range(14)]
_TOKENS = [4**power for power in range(14)]


@attrs.frozen
class _Call:
    """The state that is kept for one stream until it ends."""

    span: trace.Span
    stopwatch: Stopwatch
    streamed: bool


class OpenTelemetry:
    """Records a client span for each call, and histograms of duration, first chunk and tokens.

    Subscribe it inline, without `via=`, so that the span's parent is the span that is current where
    the stream was run or started.

    Args:
        tracer_provider: By default, the global one.
        meter_provider: By default, the global one.
        content: Also record the prompt, the reply and error details on the span.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        content: bool = False,
    ) -> None:
        self._content = content
        self._lock = new_lock()
        self._live = LiveStreams(self._begin, dropped=lambda call: call.span.end())
        self._tracer = trace.get_tracer("llmevents", llmevents.__version__, tracer_provider)
        meter = metrics.get_meter("llmevents", llmevents.__version__, meter_provider)

        def histogram(name: str, unit: str, about: str) -> metrics.Histogram:
            buckets = _SECONDS if unit == "s" else _TOKENS
            return meter.create_histogram(
                _NAMES[name], unit, about, explicit_bucket_boundaries_advisory=buckets
            )

        self._duration = histogram("duration_metric", "s", "How long a call took")
        self._first_chunk = histogram("first_chunk_metric", "s", "The wait for a call's output")
        self._tokens = histogram("tokens_metric", "{token}", "The tokens that a call used")

    def on_any(self, event: ev.Event) -> None:
        if isinstance(event, ev.RunEvent):
            return
        with self._lock:
            call = self._live.state_for(event)
        call.stopwatch.note(event)
        if isinstance(event, ev.Retry):
            retry = _named(attempt=event.attempt, delay=event.delay, error=event.error.kind.value)
            call.span.add_event("retry", retry, _nanoseconds(event))
        elif isinstance(event, ev.MessageEnd):
            try:
                self._finish(call, event)
            finally:
                call.span.end(_nanoseconds(event))

    def _begin(self, event: ev.Event) -> _Call:
        attributes = _named(operation=_OPERATION, stream_id=event.stream_id)
        model, streamed = None, True
        if isinstance(event, ev.MessageStart):
            model = event.model
            attributes |= _named(provider=_provider(event.provider), model=model)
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
        span = self._tracer.start_span(
            _span_name(model),
            kind=trace.SpanKind.CLIENT,
            attributes=attributes,
            start_time=_nanoseconds(event),
        )
        return _Call(span, Stopwatch(event), streamed)

    def _finish(self, call: _Call, end: ev.MessageEnd) -> None:
        span, message, record = call.span, end.message, call.stopwatch.record(end)
        error, reason = record.error, str(record.stop_reason)
        first_chunk = record.time_to_first_token if call.streamed else None
        shared = _named(
            operation=_OPERATION,
            provider=_provider(record.provider),
            model=record.model,
            response_model=record.response_model,
        )
        failure = _named(error=error and error.kind.value)
        counts = {k: v for k, v in attrs.asdict(record.usage).items() if k in _NAMES}
        span.update_name(_span_name(record.model))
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
        if record.duration is not None:
            self._duration.record(record.duration, shared | failure)
        if first_chunk is not None:
            self._first_chunk.record(first_chunk, shared)
        self._count_tokens(record, shared)

    def _count_tokens(self, record: CallRecord, attributes: dict[str, Any]) -> None:
        usage = record.usage
        for kind, count in (("input", usage.input_tokens), ("output", usage.output_tokens)):
            if count is not None:
                self._tokens.record(count, attributes | _named(token_type=kind))


def _named(**values: Any) -> dict[str, Any]:
    """Return `values` under their attribute names from `_NAMES`, leaving out any `None`."""
    return {_NAMES[name]: value for name, value in values.items() if value is not None}


def _provider(name: str | None) -> str | None:
    return name and _PROVIDERS.get(name, name)


def _span_name(model: str | None) -> str:
    return f"{_OPERATION} {model}" if model else _OPERATION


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
