"""`examples/web`, run as its user runs it, in headless Chromium."""

import contextlib
import json
import os
import re
import subprocess
import sys

import pytest
from helpers import ROOT, WAIT, need_program, run_python
from playwright.sync_api import expect, sync_playwright

from llmevents import Thinking, ToolCall
from llmevents.testing import Fault, Reply

APP = ROOT / "examples/web/app.py"
MARKUP = '<img src="data:," onerror="document.title=1"> <b>café ☕</b>\n<script>x()</script>'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextlib.contextmanager
def chat_page(model_url):
    chromium = need_program("chromium", "chromium-browser", "google-chrome")
    command = [sys.executable, APP, "openai-compatible", "fake-model", f"{model_url}/v1"]
    env = os.environ | {"PORT": "0", "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as app:
        try:
            url = next(m[0] for line in app.stderr if (m := re.search(r"http://[\d.:]+", line)))
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
                page = browser.new_page(viewport={"width": 760, "height": 560})
                page.goto(url)
                yield page, app
        finally:
            app.kill()
        assert "Traceback" not in app.stderr.read()


def ask(page, text):
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_contain_text(f"You: {text}")
    return page.locator("main > div").last


@pytest.mark.browser
def test_a_conversation(llm_server):
    expect.set_options(timeout=WAIT * 1000)
    llm_server.add(
        Reply(Thinking("<i>Easy.</i>"), f"## Heading\n\n{MARKUP}"),
        Reply("Once upon a time", " there was", fault=Fault.stall(at="a time")),
        Reply("It goes on and", stop_reason="length"),
    )
    with chat_page(llm_server.url) as (page, _):
        send, stop = (page.get_by_role("button", name=name) for name in ("Send", "Stop"))
        expect(page.get_by_label("Message")).to_be_focused()  # Autofocus may come after the load.
        page.keyboard.type("One")
        page.keyboard.press("Shift+Enter")
        page.keyboard.type("<u>two</u>")
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text(MARKUP)
        expect(page.get_by_role("heading", name="Heading")).to_be_visible()
        assert page.locator("main :is(img, b, i, u, script)").count() == 0
        assert llm_server.requests[0].json["messages"][0]["content"] == "One\n<u>two</u>"

        expect(stop).to_be_disabled()
        expect(ask(page, "A story")).to_contain_text("Once upon a time")
        expect(send).to_be_disabled()
        stop.click()
        expect(page.get_by_text("Stopped")).to_be_visible()
        assert llm_server.requests[1].hung_up.wait(WAIT)
        expect(ask(page, "Go on")).to_contain_text("Cut off")


@pytest.mark.browser
def test_a_turn_is_its_own_users_and_outlives_a_reload_and_a_lost_connection(llm_server):
    expect.set_options(timeout=WAIT * 1000)
    llm_server.add(
        Reply(ToolCall("c", "count", {"to": 1})),
        Reply("Once upon a time", " there was", fault=Fault.stall(at="a time")),
    )
    with chat_page(llm_server.url) as (page, _):
        ask(page, "Count")
        allow = page.get_by_role("button", name="Allow")
        decision = {"decision": json.loads(allow.get_attribute("data-decision"))}
        stranger = page.context.browser.new_page()
        assert stranger.request.get(f"{page.url}follow").status == 403
        stranger.goto(page.url)
        expect(stranger.locator("output")).to_have_text("fake-model")
        assert stranger.request.post(f"{page.url}decide", data=decision).json() is False
        assert (
            stranger.request.post(f"{page.url}stop").ok
            and not stranger.locator("main").inner_text()
        )

        page.route("**/follow", lambda route: route.abort(), times=1)
        page.reload()
        allow.click()
        expect(page.get_by_text("Once upon a time")).to_be_visible()
        page.reload()
        llm_server.resume()
        expect(page.get_by_text("Once upon a time there was")).to_have_count(1)
        expect(page.get_by_text("✓ count")).to_be_visible()


def test_a_mistake_on_the_command_line():
    assert "Usage:" in run_python(APP).stderr
    assert run_python(APP, "antropic", "m").stderr.startswith("unknown provider 'antropic'")
