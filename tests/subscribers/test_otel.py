"""The OpenTelemetry subscriber, with the real SDK."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from audit_helpers import rich_events
from helpers import WAIT, outcome_of, rich_reply, run_python
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.semconv._incubating.metrics import gen_ai_metrics
from opentelemetry.trace import SpanKind, StatusCode

from llmevents.subscribers import otel
from llmevents.testing import Fault, Reply


@pytest.fixture
def sdk():
    exporter, reader, traces = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    traces.add_span_processor(SimpleSpanProcessor(exporter))

    def points():
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {metric.name: metric.data.data_points for metric in scope.metrics}

    return SimpleNamespace(
        providers={"tracer_provider": traces, "meter_provider": MeterProvider([reader])},
        tracer=traces.get_tracer("app"),
        spans=exporter.get_finished_spans,
        points=points,
    )


def test_span_and_metrics(sdk, llm_server, bus):
    bus.subscribe(otel.OpenTelemetry(**sdk.providers))
    llm_server.add(Reply.http_error(503, headers={"retry-after": "0"}), rich_reply())
    llm_server.client(bus=bus, model="m").stream("Oslo?", max_tokens=9).run()
    (span,) = sdk.spans()
    assert (span.name, span.kind, span.status.is_unset) == ("chat m", SpanKind.CLIENT, True)
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m",
        "gen_ai.request.max_tokens": 9,
        "gen_ai.response.finish_reasons": ("tool_calls",),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
    }
    assert {name: span.attributes[name] for name in expected} == expected
    assert [event.name for event in span.events] == ["retry"] and "Oslo" not in span.to_json()
    points = sdk.points()
    tokens = {p.attributes["gen_ai.token.type"]: p.sum for p in points["gen_ai.client.token.usage"]}
    assert tokens == {"input": 10, "output": 5}
    (duration,) = points["gen_ai.client.operation.duration"]
    (first,) = points["gen_ai.client.operation.time_to_first_chunk"]
    assert 0 < first.sum <= duration.sum
    assert duration.sum == pytest.approx((span.end_time - span.start_time) / 1e9, abs=1e-5)


@pytest.mark.parametrize("how", ["run", "background", "await"])
def test_the_parent_is_the_callers_span(sdk, llm_server, bus, how):
    async def wait_for(stream):
        await stream

    bus.subscribe(otel.OpenTelemetry(**sdk.providers))
    llm_server.add("Hi")
    client, parents = llm_server.client(bus=bus), {}
    streams = [client.stream("Hi") for _ in range(3)]
    drive = {
        "run": lambda stream: stream.run(),
        "background": lambda stream: stream.start(),
        "await": lambda stream: asyncio.run(wait_for(stream)),
    }[how]
    for stream in streams:
        with sdk.tracer.start_as_current_span("job") as job:
            parents[stream.id] = job.get_span_context().span_id
            drive(stream)
    for stream in streams:
        stream.result(WAIT)
    calls = [span for span in sdk.spans() if span.name != "job"]
    assert {s.attributes["llmevents.stream_id"]: s.parent.span_id for s in calls} == parents


@pytest.mark.parametrize("content", [False, True])
def test_a_failure_and_content(sdk, llm_server, bus, content):
    bus.subscribe(otel.OpenTelemetry(**sdk.providers, content=content))
    llm_server.add(Reply("Oslo is", fault=Fault.error("Oslo broke")))
    outcome_of(llm_server.client(bus=bus).stream("Oslo?", system="Know Oslo"))
    (span,) = sdk.spans()
    assert (span.status.status_code, span.attributes["error.type"]) == (
        StatusCode.ERROR,
        "provider",
    )
    assert (
        sdk.points()["gen_ai.client.operation.duration"][0].attributes["error.type"] == "provider"
    )
    assert span.to_json().count("Oslo") == 4 * content
    if content:
        parts = [{"type": "text", "content": "Oslo is"}]
        assert json.loads(span.attributes["gen_ai.output.messages"]) == [
            {"role": "assistant", "parts": parts, "finish_reason": "error"}
        ]


def test_attached_mid_stream(sdk):
    subscriber = otel.OpenTelemetry(**sdk.providers)
    for event in rich_events()[4:]:
        subscriber.on_any(event)
    assert [span.name for span in sdk.spans()] == ["chat fake-model"]
    assert list(sdk.points()) == ["gen_ai.client.token.usage"]


def test_the_names_are_the_conventions():
    pytest.importorskip("opentelemetry.sdk.version", minversion="1.46", reason="older names")
    known = {
        str(v) for module in (gen_ai_attributes, gen_ai_metrics) for v in vars(module).values()
    }
    assert {name for name in otel._NAMES.values() if name.startswith("gen_ai")} <= known
    providers = {member.value for member in gen_ai_attributes.GenAiProviderNameValues}
    assert set(otel._PROVIDERS.values()) <= providers


def test_it_is_optional():
    code = (
        "import sys; sys.modules['opentelemetry'] = None; "
        "import llmevents.subscribers, llmevents.audit; print('fine'); "
        "import llmevents.subscribers.otel"
    )
    done = run_python("-c", code)
    assert done.stdout == "fine\n" and "pip install opentelemetry-api" in done.stderr
