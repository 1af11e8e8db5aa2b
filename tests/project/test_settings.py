"""A bad setting raises `ConfigError` everywhere, and the message names the setting."""

import datetime
from functools import partial

import pytest

from llmevents import (
    AsyncClient,
    Bus,
    Client,
    ConfigError,
    File,
    Run,
    Stream,
    ToolCall,
    from_wire,
    relay,
    to_wire,
)
from llmevents.audit import AuditLog, read, replay
from llmevents.delivery import ThreadDelivery
from llmevents.subscribers import CallRecorder, LiveJson
from llmevents.subscribers.otel import OpenTelemetry
from llmevents.tap import Tap
from llmevents.testing import Reply
from llmevents.transforms import Redact, Smooth
from llmevents.web import SSEBody

# Each setting is refused before a connection is made, so nothing listens at these.
HTTP, REDIS = "http://127.0.0.1:9", "redis://127.0.0.1:9"
BODY = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
CALL = ToolCall("call_1", "f", {})
WRONG_TYPE = object()


def call(**options):
    with Client("openai", model="m", api_key="key", base_url=HTTP) as client:
        client.stream("Hi", **options)


def on_log(method, **options):
    with AuditLog("audit.jsonl") as log:
        getattr(log, method)(**options)


def on_closed_log(function, *args, **options):
    AuditLog("audit.jsonl").close()
    result = function("audit.jsonl", *args, **options)
    return list(result) if function is read else result


def on_run(method, *args, **options):
    with Run() as run:
        getattr(run, method)(*args, **options)


def subscribe(**options):
    Bus().subscribe(print, **options)


def sse_body(**options):
    SSEBody(Reply("Hi").stream(), **options)


# Each row has a function, and for each of its settings the wrong values of the right type.
SETTINGS = {
    "Run": (Run, {"name": [], "bus": [], "metadata": [{"a": {1j}}], "parent": [], "run_id": [""]}),
    "Run.tool": (partial(on_run, "tool", call=CALL), {"call": [], "catch": [int]}),
    "Run.emit": (partial(on_run, "emit", name="n"), {"name": [""], "data": []}),
    "subscribe": (subscribe, {"via": [], "where": ["user=a"], "through": [[Smooth]]}),
    "stream": (call, {"output": [{}], "stop": [""], "headers": [], "parent": []}),
    "Stream": (partial(Stream, b""), {"bus": [], "parent": [], "request": [BODY], "policy": []}),
    "AsyncClient": (
        partial(AsyncClient, "openai", api_key="key", base_url=HTTP),
        {"bus": [], "session": [], "policy": [], "max_retries": [-1], "idle_timeout": [0]},
    ),
    "close": (Client("openai", api_key="key", base_url=HTTP).close, {"timeout": [-1]}),
    "File": (File, {"data": ["text"]}),
    "from_wire": (partial(from_wire, body=BODY, format="openai-chat"), {"format": ["x"]}),
    "to_wire": (partial(to_wire, "Hi", "openai"), {"format": ["x"], "model": []}),
    "Tap": (partial(Tap, bus=Bus()), {"bus": [], "hosts": [HTTP], "policy": []}),
    "Redact": (partial(Redact, patterns=["a"]), {"patterns": ["("], "replacement": []}),
    "Smooth": (Smooth, {"max_lag": [-1]}),
    "ThreadDelivery": (ThreadDelivery, {"max_pending": [0]}),
    "LiveJson": (LiveJson, {"callback": [None]}),
    "CallRecorder": (CallRecorder, {"prices": [{"m": 1}]}),
    "OpenTelemetry": (OpenTelemetry, {"attributes": [{"a": 1}]}),
    "AuditLog": (partial(AuditLog, "audit.jsonl"), {"level": ["all"], "max_bytes": [0]}),
    "erase": (partial(on_log, "erase"), {"where": [{}, None, "user=a"]}),
    "prune": (partial(on_log, "prune"), {"before": ["2026-01-31", datetime.timedelta(1)]}),
    "read": (partial(on_closed_log, read), {"where": ["user=a"]}),
    "replay": (partial(on_closed_log, replay, Bus()), {"where": ["user=a"]}),
    "SSEBody": (sse_body, {"loop": [print], "through": [[Smooth]]}),
    "relay.cancel": (partial(relay.cancel, REDIS, id="a"), {"id": [""], "timeout": [0]}),
}


@pytest.mark.parametrize(
    ("function", "setting", "value"),
    [
        pytest.param(function, setting, value, id=f"{name}-{setting}-{number}")
        for name, (function, settings) in SETTINGS.items()
        for setting, wrong_values in settings.items()
        for number, value in enumerate([WRONG_TYPE, *wrong_values])
    ],
)
def test_a_bad_setting(function, setting, value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=setting.removesuffix("s")):
        function(**{setting: value})


def test_settings_that_cannot_go_together():
    with pytest.raises(ConfigError, match="critical"):
        subscribe(critical=True, through=[Smooth()])


def test_a_wrong_type_is_still_a_type_error():
    with pytest.raises(TypeError):
        subscribe(via="thread")
