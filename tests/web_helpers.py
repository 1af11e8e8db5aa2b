"""Real web servers around a function that makes a body, and ways to read one."""

import asyncio
import contextlib
import json
import socket
import socketserver
import threading
from wsgiref import simple_server

import flask
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from helpers import ROOT, WAIT
from werkzeug.serving import make_server

from llmevents import event_from_dict

QUIRKS = sorted(path for path in ROOT.glob("tests/quirks/*/*") if path.suffix != ".json")


class Events:
    """A source as the relay's follower is one. An exception among the items is raised."""

    def __init__(self, items, *, stall=False):
        self.items = items
        self.stall = stall
        self.cancelled = threading.Event()

    def cancel(self):
        self.cancelled.set()

    def play(self):
        for item in self.items:
            if isinstance(item, Exception):
                raise item
            yield item


class SyncEvents(Events):
    def __iter__(self):
        yield from self.play()
        if self.stall:
            self.cancelled.wait(WAIT)


class AsyncEvents(Events):
    async def __aiter__(self):
        for item in self.play():
            yield item
        if self.stall:
            await asyncio.to_thread(self.cancelled.wait, WAIT)


def read_sync(body):
    return b"".join(body)


def read_async(body):
    async def read():
        return b"".join([chunk async for chunk in body])

    return asyncio.run(read())


def fields(data, name):
    prefix = f"{name}: "
    lines = data.decode().splitlines()
    return [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]


def events_in(data):
    return [event_from_dict(json.loads(line)) for line in fields(data, "data")]


@contextlib.contextmanager
def _running(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


def with_flask(make_body):
    app = flask.Flask(__name__)

    @app.route("/<path:path>", methods=["GET", "POST"])
    def view(path):
        body = make_body(path)
        return flask.Response(body, headers=body.headers)

    return _running(make_server("127.0.0.1", 0, app, threaded=True))


def with_wsgiref(make_body):
    class Server(socketserver.ThreadingMixIn, simple_server.WSGIServer):
        pass

    def app(environ, start_response):
        body = make_body(environ["PATH_INFO"][1:])
        start_response("200 OK", list(body.headers.items()))
        return body

    return _running(simple_server.make_server("127.0.0.1", 0, app, Server))


@contextlib.contextmanager
def with_fastapi(make_body, *, pass_request=False):
    app = FastAPI()

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    async def view(path: str, request: Request):
        body = make_body(path, await request.body()) if pass_request else make_body(path)
        return StreamingResponse(body, headers=body.headers)

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(WAIT)
