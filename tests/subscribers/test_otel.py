"""The OpenTelemetry subscriber, with the real SDK."""

import asyncio
import contextvars
import json
from types import SimpleNamespace

import pytest
from audit_helpers import play_turn, replayed, rich_events, turn_events, write
from helpers import WAIT, outcome_of, rich_reply, run_python
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.semconv._incubating.metrics import gen_ai_metrics
from opentelemetry.trace import SpanKind, StatusCode

from llmevents import Bus, MessageStart, Run, ToolCall, Usage
from llmevents.delivery import ThreadDelivery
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
    (duration,) = points["gen_ai.client.inference.duration"]
    (first,) = points["gen_ai.client.inference.time_to_first_chunk"]
    for name, total in {
        "operation.input_tokens": 10,
        "operation.output_tokens": 5,
    }.items():
        assert [point.sum for point in points[f"gen_ai.client.inference.{name}"]] == [total]
    server = f"http://{span.attributes['server.address']}:{span.attributes['server.port']}"
    assert server == llm_server.url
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
        sdk.points()["gen_ai.client.inference.duration"][0].attributes["error.type"] == "provider"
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
    assert len(sdk.points()) == 4 and all("token" in name for name in sdk.points())


def tree_of(spans):
    """Each span's name, parent's name, outcome and error type, in the order of their ends."""
    names = {span.context.span_id: span.name for span in spans}
    for span in spans:
        assert span.status.is_ok == ("error.type" not in span.attributes)
        ending = map(span.attributes.get, ("llmevents.outcome", "error.type"))
        yield span.name, span.parent and names[span.parent.span_id], *ending


@pytest.mark.parametrize("how", ["inline", "via", "replay"])
def test_a_turn_is_a_tree_of_spans(sdk, bus, how, tmp_path):
    subscriber = otel.OpenTelemetry(**sdk.providers)
    if how == "replay":
        write(tmp_path / "log", turn_events())
        for event in replayed(tmp_path / "log"):
            subscriber.on_any(event)
    else:
        subscription = bus.subscribe(subscriber, via=ThreadDelivery() if how == "via" else None)
        play_turn(bus)
        assert subscription.flush(WAIT)
    assert list(tree_of(spans := sdk.spans())) == [
        ("chat fake-model", "invoke_agent answer", None, None),
        ("execute_tool rm", "invoke_agent answer", "denied", None),
        ("chat fake-model", "invoke_agent helper", None, None),
        ("invoke_agent helper", "execute_tool shell", "incomplete", "incomplete"),
        ("execute_tool shell", "invoke_agent answer", "ok", None),
        ("execute_tool fetch", "invoke_agent answer", "error", "tool_error"),
        ("invoke_agent answer", None, "ok", None),
    ]
    assert spans[-1].kind == spans[-2].kind == SpanKind.INTERNAL
    assert spans[-1].attributes["gen_ai.usage.input_tokens"] == 20
    assert [event.name for event in spans[-1].events] == ["approved"]
    assert not any("tides" in span.to_json() for span in spans)
    assert not subscriber._open


@pytest.mark.parametrize("content", [False, True])
def test_a_failed_and_a_stopped_run_under_the_callers_span(sdk, bus, content):
    bus.subscribe(otel.OpenTelemetry(**sdk.providers, content=content))
    with sdk.tracer.start_as_current_span("job"):
        with pytest.raises(OSError, match="Oslo"), Run(bus=bus):
            raise OSError("Oslo")
        with Run("b", bus=bus) as run, run.tool(ToolCall("c", "f")):
            run.cancel()
    assert list(tree_of(sdk.spans()))[:3] == [
        ("invoke_agent", "job", "error", "run_error"),
        ("execute_tool f", "invoke_agent b", "cancelled", None),
        ("invoke_agent b", "job", "cancelled", None),
    ]
    assert sdk.spans()[0].status.description == ("OSError: Oslo" if content else "run_error")


def test_a_turns_content(sdk, bus):
    bus.subscribe(otel.OpenTelemetry(**sdk.providers, content=True))
    play_turn(bus)
    *_, shell, fetch, run = sdk.spans()
    assert json.loads(shell.attributes["gen_ai.tool.call.arguments"]) == {"q": "tides"}
    assert shell.attributes["gen_ai.tool.call.result"] == "Exit 0, tides"
    assert fetch.status.description == "OSError: tides"
    assert json.loads(run.events[0].attributes["llmevents.data"]) == {"by": "tides"}


def test_attached_anywhere_in_a_turn(sdk):
    events = turn_events()
    for cut in range(len(events)):
        subscriber = otel.OpenTelemetry(**sdk.providers, attributes=dict)
        before = len(sdk.spans())
        for event in events[cut:]:
            subscriber.on_any(event)
        ends = [e for e in events[cut:] if e.type in ("message_end", "tool_run_end", "run_end")]
        assert len(sdk.spans()) - before == len(ends)
        assert sdk.spans()[-1].attributes["user"] == "u1"


def test_attributes_go_on_every_span_and_no_metric(sdk, bus):
    def labels(metadata):
        return {"app.user": metadata["user"], "app.none": None, "gen_ai.operation.name": "mine"}

    bus.subscribe(otel.OpenTelemetry(**sdk.providers, attributes=labels))
    play_turn(bus)
    for span in sdk.spans():
        assert span.attributes["app.user"] == "u1" and "app.none" not in span.attributes
        assert span.name.startswith(span.attributes["gen_ai.operation.name"])
    assert not any("app.user" in p.attributes for each in sdk.points().values() for p in each)
    with pytest.raises(TypeError, match="attributes must be a plain function"):
        otel.OpenTelemetry(attributes={"app": "a"})


@pytest.mark.parametrize("labels", [lambda metadata: metadata["missing"], lambda metadata: "a"])
def test_attributes_that_fail_cost_no_span(sdk, labels):
    errors = []
    bus = Bus(on_error=lambda *report: errors.append(report))
    bus.subscribe(otel.OpenTelemetry(**sdk.providers, attributes=labels))
    play_turn(bus)
    assert (len(sdk.spans()), len(errors)) == (7, 4)


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        ("example.org", ["example.org", None]),
        ("[::1]:8080", ["::1", 8080]),
        ("example.org:port", [None, None]),
        (None, [None, None]),
    ],
)
def test_the_server(sdk, server, expected):
    subscriber = otel.OpenTelemetry(**sdk.providers)
    for event in (MessageStart("s", 0, 0.0, server=server), rich_events()[-1]):
        subscriber.on_any(event)
    assert list(map(sdk.spans()[0].attributes.get, ["server.address", "server.port"])) == expected


def test_cache_writes_are_counted(sdk, bus):
    bus.subscribe(otel.OpenTelemetry(**sdk.providers))
    usage = Usage(input_tokens=9, output_tokens=1, cache_write_tokens=4)
    Reply("Hi", usage=usage).stream("anthropic", bus=bus).run()
    assert sdk.spans()[0].attributes["gen_ai.usage.cache_write.input_tokens"] == 4


def test_the_names_are_the_conventions():
    pytest.importorskip("opentelemetry.sdk.version", minversion="1.46", reason="older names")
    known = {
        str(v) for module in (gen_ai_attributes, gen_ai_metrics) for v in vars(module).values()
    }
    # The package stops at the names from before the conventions moved to their own repository.
    names = otel._NAMES.values()
    assert {name for name in names if name.startswith("gen_ai")} - known <= {
        "gen_ai.usage.cache_write.input_tokens",
        "gen_ai.client.inference.duration",
        "gen_ai.client.inference.time_to_first_chunk",
        "gen_ai.client.inference.operation.input_tokens",
        "gen_ai.client.inference.operation.output_tokens",
    }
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


def test_a_span_in_a_tool_is_its_child_and_a_call_has_its_cost(bus, llm_server):
    exporter, traces = InMemorySpanExporter(), TracerProvider()
    traces.add_span_processor(SimpleSpanProcessor(exporter))
    bus.subscribe(otel.OpenTelemetry(tracer_provider=traces, prices=lambda record: 0.5))
    llm_server.add("{}")
    tracer = traces.get_tracer("application")
    with Run(bus=bus) as run:
        llm_server.client(bus=bus, model="m").chat("Hi", output={"type": "object"})
        with run.tool(ToolCall("c", "f")) as tool:
            tracer.start_span("query").end()
            tool.result("Done")
    tracer.start_span("later").end()
    spans = {span.name: span for span in exporter.get_finished_spans()}
    assert spans["query"].parent.span_id == spans["execute_tool f"].context.span_id
    assert spans["later"].parent is None
    call = spans["chat m"].attributes
    assert (call["llmevents.cost"], call["gen_ai.output.type"]) == (0.5, "json")


def test_no_ended_span_is_a_parent_after_generators_leave_out_of_order(bus, sdk):
    def paused():
        with Run(bus=bus, parent=None):
            yield

    def application():
        first, second = paused(), paused()
        next(first), next(second), list(first), list(second)
        sdk.providers["tracer_provider"].get_tracer("app").start_span("later").end()

    bus.subscribe(otel.OpenTelemetry(**sdk.providers))
    contextvars.copy_context().run(application)
    assert sdk.spans()[-1].parent is None
