"""The latest release's chat examples. `.ci/release` runs this with that release's `ui_toolkits`."""

import contextlib
import subprocess
import sys

import pytest
from helpers import ROOT, WAIT
from ui_toolkits import WINDOWS, audited_endings, virtual_display

from llmevents import ToolCall
from llmevents.testing import Fault, Reply


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up")


@pytest.mark.parametrize("toolkit", WINDOWS)
def test_a_window_streams_and_stops(toolkit, llm_server):
    llm_server.add(Reply("Once upon", fault=Fault.stall()))
    with virtual_display(), contextlib.closing(WINDOWS[toolkit](llm_server.url)) as window:
        window.say("Story")
        window.until_shown("You: Story Once upon")
        window.stop()
        window.until_shown("Once upon Stopped")
    assert audited_endings() == ["cancelled"]


def test_rich_runs_a_tool(llm_server):
    llm_server.add(Reply(ToolCall("c", "count", {"to": 1})), "Fine.")
    command = [sys.executable, ROOT / "examples/chat_rich.py", "anthropic", "m", llm_server.url]
    done = subprocess.run(command, input="Count\ny\n", capture_output=True, text=True, timeout=WAIT)
    assert "count done" in done.stdout and "Fine." in done.stdout, done.stderr
