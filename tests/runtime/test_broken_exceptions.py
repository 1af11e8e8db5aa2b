"""An exception whose own `__str__` raises costs no stream or run its end."""

import httpx
import pytest
from helpers import failure_of, rich_reply

from llmevents import Bus, Run, Stream
from llmevents.tap import Tap
from llmevents.testing import check_grammar

BODY = rich_reply().body()


class UnprintableError(Exception):
    def __str__(self):
        return self.never_set


def fail(*_):
    raise UnprintableError


def failing_on(kind):
    return lambda event: event.type == kind and fail()


@pytest.mark.parametrize("kind", ["message_start", "text_delta", "message_end"])
def test_from_a_streams_critical_subscriber(kind, event_recorder):
    bus = Bus()
    bus.subscribe(event_recorder)
    bus.subscribe(failing_on(kind), critical=True)
    error = failure_of(Stream(BODY, bus=bus)).error
    assert error.kind == "subscriber" and "UnprintableError" in error.detail
    check_grammar(event_recorder.events)


@pytest.mark.parametrize("kind", ["custom", "run_end"])
def test_from_a_runs_critical_subscriber(kind, bus, event_recorder):
    bus.subscribe(failing_on(kind), critical=True)
    with pytest.raises(UnprintableError), Run(bus=bus) as run:
        run.emit("note")
    end = event_recorder.events[-1]
    assert (end.type, end.outcome) == ("run_end", "error")


def test_from_a_source(bus, event_recorder):
    failure = failure_of(Stream(map(fail, [BODY]), bus=bus))
    assert (failure.error.kind, failure.error.detail) == ("connection", "UnprintableError")
    assert isinstance(failure.__cause__, UnprintableError)
    check_grammar(event_recorder.events)


def test_from_a_clients_auth(llm_server):
    error = failure_of(llm_server.client(auth=fail).stream("Hi")).error
    assert error.detail.startswith("the request was not sent: UnprintableError")


def test_from_a_tapped_call(llm_server, bus, event_recorder):
    ask = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    client = httpx.Client(transport=httpx.MockTransport(fail))
    with Tap(bus), client, pytest.raises(UnprintableError):
        client.post(f"{llm_server.url}/chat/completions", json=ask)
    assert event_recorder.events[-1].message.error.kind == "connection"
