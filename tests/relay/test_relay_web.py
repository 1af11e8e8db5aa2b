"""A follower behind `SSEBody`: a browser that comes back loses and repeats nothing."""

import socket

import flask
import pytest
import requests
from helpers import ROOT, WAIT, need_program
from playwright.sync_api import sync_playwright
from relay_helpers import send, until, words
from web_helpers import events_in, with_flask

from llmevents import event_from_dict
from llmevents.relay import RedisFollower
from llmevents.web import SSEBody

from relay_helpers import relay_fixture, unstarted_fixture  # noqa: F401  # isort: skip

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
LISTEN = """() => {
    window.seen = [];
    const source = window.source = new EventSource("/calls/s");
    source.onmessage = ({data}) => {
        seen.push(JSON.parse(data));
        if (seen.at(-1).type === "message_end") source.close();
    };
}"""


@pytest.mark.browser
def test_chromium_resumes_and_reloads(relay):
    chromium = need_program("chromium", "chromium-browser", "google-chrome")
    events, publisher = words(), relay.publisher()
    with socket.create_server(("127.0.0.1", 0)) as listener, sync_playwright() as playwright:
        app = ["--app-dir", ROOT / "examples", "relay_web:app", "--log-level", "warning"]
        relay.spawn("-m", "uvicorn", *app, "--fd", listener.fileno(), pass_fds=[listener.fileno()])
        proxy = relay.proxy(listener.getsockname()[1])
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        page.goto(f"http://127.0.0.1:{proxy.port}/openapi.json")
        page.evaluate(LISTEN)
        send(publisher, events[:6])
        page.wait_for_function("seen.length === 6")
        proxy.lose = lambda request, reply: not proxy.lost
        send(publisher, events[6:])
        for _ in ("by Last-Event-ID", "from the start"):
            page.wait_for_function("source.readyState === EventSource.CLOSED")
            assert list(map(event_from_dict, page.evaluate("seen"))) == events
            page.reload()
            page.evaluate(LISTEN)
    assert proxy.lost == 1


def test_under_wsgi_leaving_ends_the_follower_and_the_header_resumes(relay):
    def view(stream_id):
        after = flask.request.headers.get("Last-Event-ID")
        return SSEBody(RedisFollower(relay.url, stream_id, after=after), keep_alive=0.02)

    events, publisher = words(), relay.publisher()
    send(publisher, events[:6])
    with with_flask(view) as url:
        with requests.get(f"{url}/s", stream=True, timeout=WAIT) as response:
            assert b"id: 5" in response.iter_lines(1)
        until(lambda: not relay.followers())
        send(publisher, events[6:])
        for seq in (5, events[-1].seq):
            response = requests.get(f"{url}/s", headers={"Last-Event-ID": str(seq)}, timeout=WAIT)
            assert events_in(response.content) == events[seq + 1 :]
