"""The notebook view in a real kernel, and its saved output in Chromium."""

import nbformat
import pytest
from helpers import ROOT, WAIT
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from llmevents import ToolCall
from llmevents.testing import Fault, Reply

SETUP = """
import sys, threading
sys.path.append({tests!r})
import ui_scenes
from llmevents import *
from llmevents.ui.notebook import StreamView
client = Client("openai-compatible", model="m", base_url="{url}/v1")
client.bus.subscribe(view := StreamView())
"""


class Kernel:
    """Runs cells, and keeps the latest text of each output as a front end does."""

    def __init__(self, manager, client):
        self.manager, self.client = manager, client
        self.shown, self.cell_of, self.updates, self.errors = {}, {}, [], []

    @property
    def text(self):
        return "\n".join(self.shown.values())

    def read_until(self, is_reached):
        while not is_reached():
            message = self.client.get_iopub_msg(timeout=3 * WAIT)
            content, cell = message["content"], message["parent_header"].get("msg_id")
            if message["msg_type"].endswith("display_data"):
                id = content["transient"]["display_id"]
                self.cell_of.setdefault(id, cell)
                self.shown[id] = content["data"]["text/plain"]
                self.updates.append(content["data"]["text/html"])
            elif message["msg_type"] == "error" or content.get("name") == "stderr":
                self.errors.append(content.get("ename") or content["text"])
            elif content.get("execution_state") == "idle" and cell == self.cell:
                self.idle = True

    def start(self, code):
        self.cell, self.idle = self.client.execute(code, stop_on_error=False), False

    def finish(self):
        self.read_until(lambda: self.idle)
        return [text for id, text in self.shown.items() if self.cell_of[id] == self.cell]

    def run(self, code):
        self.start(code)
        return self.finish()

    def see(self, text):
        self.read_until(lambda: text in self.text)

    def type(self, text):
        self.client.get_stdin_msg(timeout=WAIT)
        self.client.input(text)


@pytest.fixture
def setup(llm_server, monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    return SETUP.format(tests=str(ROOT / "tests"), url=llm_server.url)


@pytest.fixture
def kernel(setup):
    kernel = Kernel(*start_new_kernel())
    try:
        kernel.run(setup)
        yield kernel
    finally:
        kernel.client.stop_channels()
        kernel.manager.shutdown_kernel(now=True)
    assert kernel.errors == []


@pytest.mark.parametrize(
    "code", ["client.stream('Hi').run();", "await client.stream('Hi');"], ids=["sync", "await"]
)
def test_an_interrupt_disconnects_a_silent_model(code, kernel, llm_server):
    llm_server.add(Reply("Once upon a time", fault=Fault.stall()), "Next")
    kernel.start(code)
    kernel.see("Once upon a time")
    kernel.manager.interrupt_kernel()
    assert kernel.finish() == ["You: Hi\n\nOnce upon a time\n\nStopped"]
    assert llm_server.requests[0].hung_up.wait(WAIT)
    assert kernel.errors.pop() in ("KeyboardInterrupt", "CancelledError")
    assert kernel.run("client.stream('More').run();") == ["You: More\n\nNext"]
    kernel.run("assert 'llmevents-notebook' not in [t.name for t in threading.enumerate()]")


def test_a_stream_in_the_background_stays_in_its_cell(kernel, llm_server):
    llm_server.add(Reply("Late", fault=Fault.stall_before_headers()))
    kernel.run("stream = client.stream('Hi').start()")
    first = kernel.cell
    kernel.see("● ● ●")
    llm_server.wait_for_request()
    kernel.start("stream.result();")
    llm_server.resume()
    assert kernel.finish() == []
    assert kernel.text == "You: Hi\n\nLate" and [*kernel.cell_of.values()] == [first]


def test_a_later_cell_fills_a_card_and_repeats_nothing(kernel, llm_server):
    llm_server.add(Reply(ToolCall("c", "look", {})), "Seen")
    [loaded] = kernel.run("view.load(history := [Message.user('Look')])")
    assert loaded == "You: Look"
    [card] = kernel.run("history.append(reply := client.stream(history).run())")
    assert card == "○ look waiting"
    code = "client.stream([*history, Message.tool_result(reply.tool_calls[0], 'A cat')]).run();"
    assert kernel.run(code) == ["Seen"]
    assert kernel.text == "You: Look\n← look returned\n  A cat\nSeen"


def test_a_tool_that_prints_100_000_lines(kernel):
    [shown] = kernel.run("""
with Run(bus=client.bus) as run, run.tool(ToolCall("c", "build", {})) as tool:
    for number in range(100_000):
        tool.progress(f"line {number}\\n")
""")
    assert "99,992 more lines" in shown and shown.endswith("line 99999")
    assert len(kernel.updates) < 1000 and len(kernel.updates[-1]) < 200_000
    assert all(len(html) < 10_000 for html in kernel.updates if "running" in html)


def test_the_example(kernel, llm_server):
    def count(id, to):
        return Reply(ToolCall(id, "count", {"to": to}))

    llm_server.add(count("a", 1), count("b", 2), count("c", 600), count("d", 3), "The end")
    example = ROOT / "examples/chat_notebook.py"
    kernel.start(f"%run {example} openai-compatible m {llm_server.url}/v1")
    kernel.type("Count")
    kernel.see("◆ count needs approval")
    for answer in "yny":
        kernel.type(answer)
    kernel.see("to: 600\n  1")
    kernel.manager.interrupt_kernel()
    kernel.type("Again")
    kernel.client.get_stdin_msg(timeout=WAIT)
    kernel.manager.interrupt_kernel()  # This one comes while approval is awaited.
    kernel.type("Finish")
    kernel.type("")
    first, second, third = kernel.finish()
    for expected in ("✓ count done", "Counted.", "⊘ count denied", "Run stopped"):
        assert expected in first
    assert "■ count stopped" in first and "■ count stopped" in second
    assert third == "You: Finish\n\nThe end"
    sent = llm_server.requests[-1].json["messages"]
    calls = [call["id"] for message in sent for call in message.get("tool_calls", ())]
    assert calls == [message["tool_call_id"] for message in sent if message["role"] == "tool"]


def test_the_saved_notebook_in_both_themes(setup, page):
    play = "for event in ui_scenes.{}: view.on_any(event)"
    cells = [setup, play.format("coding_turn()[0]"), play.format("tour()")]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    saved = nbformat.reads(nbformat.writes(NotebookClient(notebook).execute()), 4)
    asked, colours = [], set()
    page.route("**", lambda route: (asked.append(route.request.url), route.abort()))
    for theme in ("light", "dark"):
        # The exporter's own page would fetch these scripts.
        scripts = dict.fromkeys(["mathjax_url", "require_js_url", "mermaid_js_url"], "data:,")
        page.set_content(HTMLExporter(theme=theme, **scripts).from_notebook_node(saved)[0])
        view = page.locator(".llmevents")
        expect(view.locator(".le-card .le-card")).to_contain_text("grep -rn")
        expect(view.get_by_text("<b>html</b> <img src='pixel.png'>")).to_be_visible()
        middle = view.get_by_text("test_retry[12]")
        expect(middle).to_be_hidden()
        view.locator("summary").first.click()
        expect(middle).to_be_visible()
        expect(view.get_by_text("test_retry[0]").locator("visible=true")).to_have_count(1)
        colours.add(view.locator(".le-call").first.evaluate("e => getComputedStyle(e).color"))
    assert len(colours) == 2 and asked == []
