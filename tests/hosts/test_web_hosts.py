"""The Streamlit and Gradio examples, run as their users run them, in headless Chromium."""

import contextlib
import os
import re
import subprocess
import sys

import pytest
from helpers import ROOT, WAIT, closed_port_url
from playwright.sync_api import expect

from llmevents import Thinking, ToolCall
from llmevents.testing import Fault, Reply

STREAMLIT = ["-m", "streamlit", "run"]
EXAMPLES = {
    "streamlit": [*STREAMLIT, ROOT / "examples/chat_streamlit.py", "--"],
    "gradio": [ROOT / "examples/chat_gradio.py"],
}
STALLED = Reply("Once upon a time", " there was", fault=Fault.stall(at="a time"))
# The address is relative, so a page that did load it would ask only the example's own server.
MARKUP = '<img src="/leak.png"> <b>café</b> ![a](/leak.png) :red[b] $$c$$ <script>'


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
    page.get_by_placeholder("Message").fill(text)
    page.get_by_placeholder("Message").press("Enter")
    expect(page.get_by_text(f"You: {text}")).to_be_visible()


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

    ask(chat, "A story")
    expect(chat.get_by_text("Once upon a time")).to_be_visible()
    expect(chat.get_by_text("Stopped")).to_have_count(0)
    stop(chat)
    assert llm_server.requests[1].hung_up.wait(WAIT)
    expect(chat.get_by_text("Stopped", exact=True)).to_have_count(1)
    expect(chat.get_by_text("Once upon a time")).to_have_count(1)

    ask(chat, "Say anything")
    silent = llm_server.wait_for_request(3)
    stop(chat)
    assert silent.hung_up.wait(WAIT)
    expect(chat.get_by_text("Stopped", exact=True)).to_have_count(2)

    ask(chat, "Go on")
    expect(chat.get_by_text("Cut off: the token limit")).to_be_visible()
    sent = str(llm_server.requests[3].json["messages"])
    assert sent.count("Once upon a time") == sent.count("A story") == 1

    ask(chat, "Again")
    expect(chat.get_by_text("the answer broke off")).to_be_visible()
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


def test_markdown_thinking_retries_and_a_tool_with_approval(chat, llm_server):
    call = ToolCall("c", "count", {"to": 1})
    llm_server.add(
        Reply.http_error(529), Reply(Thinking("Hm."), call), "## Done\n\n```python\nx = 1 < 2\n```"
    )
    ask(chat, "Count")
    chat.get_by_role("button", name="Allow").click()
    expect(chat.get_by_role("heading", name="Done")).to_be_visible()
    for words in ("Retrying in", "Thinking: Hm.", "✓ count", "x = 1 < 2"):
        expect(chat.get_by_text(words).first).to_be_visible()
    if shots := os.environ.get("SCREENSHOTS"):
        chat.screenshot(path=f"{shots}/{chat.title()}.png")


def test_stop_stays_where_it_is_while_text_streams(chat, llm_server):
    llm_server.add(
        Reply("".join(f"Line {n}.\n\n" for n in range(200)), pace=0.01, fault=Fault.stall())
    )
    ask(chat, "Go")
    button = chat.get_by_role("button", name="Stop", exact=True)
    place = button.bounding_box()
    expect(chat.get_by_text("Line 199.")).to_be_in_viewport()
    assert button.bounding_box() == place


def test_gradios_empty_box_copy_and_clear(llm_server, page):
    llm_server.add(Reply("1 < 2 and", stop_reason="length"), STALLED, "Fresh.")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    with serving(EXAMPLES["gradio"], llm_server, page):
        page.get_by_placeholder("Message").press("Enter")
        ask(page, "Compare")
        expect(page.get_by_text("Cut off: the token limit")).to_be_visible()
        page.get_by_role("button", name="Copy", exact=True).click()
        page.wait_for_function("navigator.clipboard.readText().then(text => text.length)")
        assert (
            page.evaluate("navigator.clipboard.readText()")
            == "1 < 2 and\n\n[Cut off: the token limit was reached]"
        )
        ask(page, "A story")
        page.get_by_role("button", name="Clear").click()
        assert llm_server.wait_for_request(2).hung_up.wait(WAIT)
        ask(page, "Anew")
        expect(page.get_by_text("Fresh.")).to_be_visible()
        expect(
            page.get_by_text("A story").or_(page.get_by_text("Error", exact=True))
        ).to_have_count(0)
        assert len(llm_server.requests[2].json["messages"]) == 1
