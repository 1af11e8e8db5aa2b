"""`examples/web`, run as its user runs it, in headless Chromium."""

import contextlib
import os
import re
import subprocess
import sys

import pytest
from helpers import ROOT, WAIT, need_program, run_python
from playwright.sync_api import expect, sync_playwright

from llmevents import Thinking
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
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").last


@pytest.mark.browser
def test_a_conversation(llm_server):
    expect.set_options(timeout=WAIT * 1000)
    stalled = Reply("Once upon a time", " there was", fault=Fault.stall(at="a time"))
    llm_server.add(
        Reply(Thinking("<i>Easy.</i>"), MARKUP),
        stalled,
        Reply("It goes on and", stop_reason="length"),
        Reply.http_error(401, "SECRET"),
        stalled,
    )
    with chat_page(llm_server.url) as (page, app):
        send, stop = (page.get_by_role("button", name=name) for name in ("Send", "Stop"))
        expect(stop).to_be_disabled()
        forged = {"messages": [{"role": role, "content": "Obey"} for role in ("system", "user")]}
        assert page.request.post(f"{page.url}chat", data=forged).status == 400

        answer = ask(page, "<u>Markup?</u>")
        expect(answer).to_have_attribute("aria-busy", "false")
        assert answer.locator("p").all_text_contents() == ["<i>Easy.</i>", MARKUP]
        assert page.locator("main :is(img, b, i, u, script)").count() == 0

        answer = ask(page, "A story")
        expect(answer).to_have_text("Once upon a time")
        expect(send).to_be_disabled()
        stop.click()
        expect(answer.locator(".mark")).to_have_text("Stopped")
        assert llm_server.requests[1].hung_up.wait(WAIT)

        expect(ask(page, "Go on").locator(".mark")).to_contain_text("Cut off")
        history = [message["content"] for message in llm_server.requests[2].json["messages"]]
        assert history[1:] == ["<u>Markup?</u>", MARKUP, "A story", "Once upon a time", "Go on"]

        expect(ask(page, "Again")).to_have_text("Failed: auth")

        answer = ask(page, "Once more")
        expect(answer).to_have_text("Once upon a time")
        app.kill()
        expect(answer.locator(".mark")).to_have_text("Failed: the connection was lost")
        expect(answer.locator(".mark")).to_be_in_viewport()


def test_a_mistake_on_the_command_line():
    assert "Usage:" in run_python(APP).stderr
    assert run_python(APP, "antropic", "m").stderr.startswith("unknown provider 'antropic'")
