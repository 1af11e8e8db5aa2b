"""The Streamlit and Gradio examples, run as their users run them, in headless Chromium."""

import contextlib
import os
import re
import subprocess
import sys

import pytest
from helpers import ROOT, WAIT, closed_port_url
from playwright.sync_api import expect

from llmevents.testing import Fault, Reply

STREAMLIT = ["-m", "streamlit", "run"]
EXAMPLES = {
    "streamlit": [*STREAMLIT, ROOT / "examples/chat_streamlit.py", "--"],
    "gradio": [ROOT / "examples/chat_gradio.py"],
}
STALLED = Reply("Once upon a time", " there was", fault=Fault.stall(at="a time"))
# The address is relative, so a page that did load it would ask only the example's own server.
MARKUP = '<img src="/leak.png"> <b>café</b> ![a](/leak.png) :red[b] $$c$$ &amp; <script>'


@contextlib.contextmanager
def serving(arguments, model, page):
    url = closed_port_url()
    ports = dict.fromkeys(["STREAMLIT_SERVER_PORT", "GRADIO_SERVER_PORT"], url.split(":")[-1])
    command = [sys.executable, "-u", *arguments, "openai-compatible", "m", f"{model.url}/v1"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | ports, **output) as app:
        try:
            assert any(url in line for line in app.stdout)
            page.goto(url)
            yield
        finally:
            app.kill()
            print(log := app.stdout.read())
        assert not re.search("Traceback|Warning", log)


@pytest.fixture(params=EXAMPLES)
def chat(request, llm_server, page):
    with serving(EXAMPLES[request.param], llm_server, page):
        yield page


def ask(page, text):
    expect(page.get_by_role("button", name="Stop", exact=True)).to_have_count(0)
    page.get_by_placeholder("Message").fill(text)
    page.get_by_placeholder("Message").press("Enter")


def stop(page):
    page.get_by_role("button", name="Stop", exact=True).click()


def test_a_conversation(chat, llm_server):
    llm_server.add(
        Reply(MARKUP),
        STALLED,
        Reply("Never sent", fault=Fault.stall_before_headers()),
        Reply("It goes on and", stop_reason="length"),
        Reply("Half\n    of it", fault=Fault.cut()),
        STALLED,
    )
    asked = []
    chat.on("request", lambda request: asked.append(request.url))

    ask(chat, "<u>Markup?</u>")
    expect(chat.get_by_text(MARKUP)).to_be_visible()
    expect(chat.get_by_text("<u>Markup?</u>")).to_be_visible()

    ask(chat, "A story")
    expect(chat.get_by_text("Once upon a time")).to_be_visible()
    expect(chat.get_by_text("Incomplete")).to_have_count(0)
    if chat.title() == "Streamlit":  # Its own Stop appears after a moment, and must stay hidden.
        expect(chat.locator("header button", has_text="Stop")).to_be_attached()
    stop(chat)
    assert llm_server.requests[1].hung_up.wait(WAIT)
    expect(chat.get_by_text("Incomplete: cancelled")).to_have_count(1)
    expect(chat.get_by_text("Once upon a time")).to_have_count(1)

    ask(chat, "Say anything")
    silent = llm_server.wait_for_request(3)
    stop(chat)
    assert silent.hung_up.wait(WAIT)
    expect(chat.get_by_text("Incomplete: cancelled")).to_have_count(2)

    ask(chat, "Go on")
    expect(chat.get_by_text("Incomplete: length")).to_be_visible()
    sent = str(llm_server.requests[3].json["messages"])
    assert sent.count("Once upon a time") == sent.count("A story") == 1

    ask(chat, "Again")
    expect(chat.get_by_text("Incomplete: truncated")).to_be_visible()
    expect(chat.get_by_text("Half of it")).to_be_visible()
    assert not [url for url in asked if "leak" in url]

    ask(chat, "Once more")
    expect(chat.get_by_text("Once upon a time")).to_have_count(2)
    chat.close()
    assert llm_server.requests[5].hung_up.wait(WAIT)


def test_write_stream_takes_text_deltas(llm_server, page, tmp_path):
    llm_server.add(Reply("The **whole** answer"))
    (script := tmp_path / "app.py").write_text("""
import sys, streamlit as st, llmevents
client = llmevents.Client(sys.argv[1], model=sys.argv[2], base_url=sys.argv[3])
st.text(repr(st.write_stream(client.stream("Hi").text_deltas())))
""")
    with serving([*STREAMLIT, script, "--"], llm_server, page):
        expect(page.get_by_text("'The **whole** answer'")).to_be_visible()
        expect(page.locator("strong")).to_have_text("whole")
