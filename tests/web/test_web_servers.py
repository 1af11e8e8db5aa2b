"""`SSEBody` under real WSGI and ASGI servers."""

import asyncio
import logging
import socket
import threading

import pytest
import requests
from helpers import WAIT, parse, rich_reply, run_python
from web_helpers import SyncEvents, events_in, with_fastapi, with_flask, with_wsgiref

from llmevents import Run, ToolCall
from llmevents.testing import Fault, Reply, check_grammar
from llmevents.web import SSEBody


@pytest.fixture(params=[with_flask, with_wsgiref, with_fastapi])
def serve(request, caplog, capfd):
    yield request.param
    assert not [r for r in caplog.get_records("call") if r.levelno >= logging.WARNING]
    assert "Traceback" not in capfd.readouterr().err


def get(url):
    browser = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), WAIT)
    browser.sendall(b"GET /chat HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
    return browser


def read_until(browser, wanted, times=1):
    data = b""
    while data.count(wanted) < times:
        more = browser.recv(65536)
        assert more, data
        data += more
    return data


@pytest.mark.parametrize(
    ("reply", "ending"),
    [
        (rich_reply(), "tool_calls"),
        (rich_reply(fault=Fault.drop(at="Lima")), "error"),
        (Reply.http_error(401), "error"),
    ],
    ids=["whole", "dropped", "refused"],
)
def test_the_body_ends_properly(serve, reply, ending, llm_server):
    llm_server.add(reply)
    client = llm_server.client()
    with serve(lambda path: SSEBody(client.stream("hi"))) as url:
        response = requests.get(f"{url}/chat", timeout=WAIT)
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    events = events_in(response.content)
    check_grammar(events)
    assert events[-1].message.stop_reason == ending


def test_text_arrives_at_once_and_silence_brings_keep_alives(serve, llm_server):
    llm_server.add(Reply("Hello", " there", fault=Fault.stall(at="Hello")))
    client = llm_server.client()
    with serve(lambda path: SSEBody(client.stream("hi"), keep_alive=0.02)) as url, get(url) as tab:
        read_until(tab, b"Hello")
        read_until(tab, b": keep-alive\n\n", times=3)
        llm_server.resume()
        read_until(tab, b'"stop_reason":"stop"')


@pytest.mark.parametrize("unread", [False, True], ids=["closed", "reset"])
@pytest.mark.parametrize("fault", [Fault.stall(), Fault.stall_before_headers()], ids=["mid", "pre"])
def test_leaving_cancels_a_stalled_call(serve, fault, unread, llm_server, bus, event_recorder):
    llm_server.add(Reply("Hello", fault=fault))
    client, ended = llm_server.client(bus=bus), threading.Event()
    bus.on_message_end(lambda event: ended.set())
    # An ASGI server is told, and needs no write to find out.
    keep_alive = 1000 if serve is with_fastapi else 0.02
    with serve(lambda path: SSEBody(client.stream("hi"), keep_alive=keep_alive)) as url:
        with get(url) as tab:
            call = llm_server.wait_for_request()
            assert call.stalled.wait(WAIT)
            tab.recv(1) if unread else read_until(tab, b"message_start")
        assert call.hung_up.wait(WAIT) and ended.wait(WAIT)
    check_grammar(event_recorder.events)
    assert event_recorder.events[-1].message.stop_reason == "cancelled"


@pytest.mark.parametrize("is_async", [False, True], ids=["plain", "async"])
@pytest.mark.parametrize("during", ["text_delta", "tool_run_start"])
def test_leaving_cancels_a_run(serve, during, is_async, llm_server, bus, event_recorder):
    fault = Fault.stall(at="Hello") if during == "text_delta" else None
    llm_server.add(Reply("Hello", ToolCall("call_a", "wait", {}), fault=fault))
    client = llm_server.client(bus=bus)

    def plain(run):
        while calls := client.stream("hi").run().tool_calls:
            with run.tool(calls[0]) as tool:
                tool.on_cancel((stop := threading.Event()).set)
                stop.wait(WAIT)

    async def awaiting(run):
        while calls := (await client.stream("hi")).tool_calls:
            async with run.tool(calls[0]):
                await asyncio.Event().wait()

    def view(path):
        keep_alive = 1000 if serve is with_fastapi else 0.02
        return SSEBody(Run(bus=bus), loop=awaiting if is_async else plain, keep_alive=keep_alive)

    with serve(view) as url:
        with get(url) as tab:
            read_until(tab, during.encode())
        event_recorder.wait_for("run_end")
    check_grammar(event_recorder.events)
    assert {e.outcome for e in event_recorder.events if hasattr(e, "outcome")} == {"cancelled"}
    assert len(llm_server.requests) == 1


def test_leaving_before_the_first_byte_cancels_any_source(serve):
    events = SyncEvents(parse(rich_reply().body())[:3], stall=True)
    asked, gone = threading.Event(), threading.Event()

    def slow_view(path):
        asked.set()
        assert gone.wait(WAIT)
        return SSEBody(events, keep_alive=0.02)

    with serve(slow_view) as url:
        with get(url):
            assert asked.wait(WAIT)
        gone.set()
        assert events.cancelled.wait(WAIT)


DJANGO = """
import asyncio, sys
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.db import connection, models
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path
from llmevents.testing import EventRecorder, Fault, Reply
from llmevents.web import SSEBody

def sync_only(get_response):
    return lambda request: get_response(request)

database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    DATABASES={"default": database},
    MIDDLEWARE=["__main__.sync_only"] * int(sys.argv[1]),
)
application = get_asgi_application()

class Answer(models.Model):
    text = models.TextField()
    class Meta:
        app_label = "chat"

def respond(request):
    stream = Reply("Hello").stream()
    @stream.on_message_end
    async def save(end):
        await Answer.objects.acreate(text=end.message.text)
    body = SSEBody(stream)
    return StreamingHttpResponse(aiter(body), headers=body.headers)

async def respond_async(request):
    return respond(request)

async def start_and_return(request):
    stream = Reply("Hello", fault=Fault.stall()).stream()
    @stream.on_message_end
    async def save(end):
        try:
            await Answer.objects.acreate(text=end.message.text)
        finally:
            saved.set()
    stream.subscribe(heard := EventRecorder())
    started.append(stream.start())
    heard.wait_for("text_delta")
    return HttpResponse()

async def cancel_after_the_view():
    await get("/start")
    started[0].cancel()
    await saved.wait()

started, saved = [], asyncio.Event()
urlpatterns = [path("sync", respond), path("async", respond_async), path("start", start_and_return)]

async def get(path):
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request"})
    scope = {"type": "http", "method": "GET", "path": path, "headers": []}
    await application(scope, incoming.get, asyncio.Queue().put)

with connection.schema_editor() as editor:
    editor.create_model(Answer)
asyncio.run(get("/sync")), asyncio.run(get("/async")), asyncio.run(cancel_after_the_view())
print(*(answer.text for answer in Answer.objects.all()))
"""


@pytest.mark.parametrize("sync_only_middleware", [0, 1])
def test_under_djangos_asgi_an_async_handler_reaches_the_orm(sync_only_middleware, tmp_path):
    done = run_python("-c", DJANGO, sync_only_middleware, cwd=tmp_path)
    assert done.stdout == "Hello Hello Hello\n", done.stderr
