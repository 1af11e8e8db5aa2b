"""Every Python block in the README and the docs runs, against a `FakeServer`.

A page's blocks run in order, as one program. A comment on the line before a block changes that:

    <!-- from: examples/x.py -->   It must be part of that file, which has a test of its own.
    <!-- pytest -->                It is run by pytest, with the page's other such blocks.
    <!-- window -->                It opens a Tk window, so it runs alone, on a virtual display.
    <!-- framework -->             It needs an agent framework, so `.ci/frameworks` runs it.
    <!-- file: x.py -->            The tutorial has its reader save it, and so does its own test.
"""

import os
import re

import pytest
from helpers import ROOT, run_python
from ui_toolkits import virtual_display

from llmevents import ToolCall
from llmevents.testing import Reply

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- (.*?) -->\n)?```python\n((?s:.*?))^```", re.MULTILINE)

# Points every provider at the fake server, unless the page has started one of its own.
PRELUDE = """
import os, llmevents.client.endpoint
def _loopback(name, row, given):
    return given if str(given).startswith("http://127.0.0.1:") else os.environ["FAKE_URL"]
llmevents.client.endpoint._base_url = _loopback
"""


def answer(request):
    """Calls the first tool if there is one and it has had no result; else says something."""
    body = str(request.json)
    if request.json.get("tools") and not re.search("tool_result|call_id|'tool'|Response", body):
        name = re.search(r"'name': '(\w+)'", str(request.json["tools"]))[1]
        return Reply(ToolCall("call_1", name, {"city": "Oslo"}))
    return Reply("Air scatters blue light more than red.")


@pytest.fixture
def environment(llm_server):
    llm_server.add(answer)
    providers = ("ANTHROPIC", "OPENAI", "GEMINI")
    env = {f"{name}_API_KEY": "fake-api-key" for name in providers}
    env |= {f"{name}_BASE_URL": llm_server.url for name in providers}
    return os.environ | env | {"FAKE_URL": llm_server.url, "PYTHONPATH": str(ROOT)}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda p: p.name
)
def test_page(page, environment, tmp_path):
    blocks = BLOCK.findall(page.read_text("utf-8"))
    assert len(blocks) == page.read_text("utf-8").count("```python")
    programs = {"": PRELUDE, "pytest": ""}
    for note, code in blocks:
        if note == "framework":
            continue
        if note.startswith("from: "):
            assert code in (ROOT / note.removeprefix("from: ")).read_text("utf-8")
        elif note != "window" and not note.startswith("file: "):
            programs[note] += code
    (tmp_path / "page.py").write_text(programs[""], "utf-8")
    runs = [["page.py"]]
    if programs["pytest"]:
        (tmp_path / "test_page.py").write_text(programs["pytest"], "utf-8")
        runs += [["-m", "pytest", "--snapshot-update"], ["-m", "pytest"]]
    for args in runs:
        done = run_python(*args, cwd=tmp_path, env=environment)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr


# Allows what asks, and closes the window when the view shows the answer.
# The window is a `ChatView`, which holds its conversation as `view`, or a bare `StreamView`.
UNTIL_ANSWERED = """
import tkinter
def _mainloop(root, loop=tkinter.Tk.mainloop):
    def check():
        window = root.winfo_children()[0]
        view = getattr(window, "view", window)
        view.approvals.answer(True)
        shown = view.text.get("1.0", "end")
        root.destroy() if "more than red." in shown else root.after(10, check)
    root.after(0, check)
    loop(root)
tkinter.Tk.mainloop = _mainloop
"""


def test_the_readmes_window(environment, tmp_path):
    blocks = [block for page in PAGES for block in BLOCK.findall(page.read_text("utf-8"))]
    [code] = [code for note, code in blocks if note == "window"]
    with virtual_display():
        environment["DISPLAY"] = os.environ.get("DISPLAY", "")
        done = run_python("-c", PRELUDE + UNTIL_ANSWERED + code, env=environment, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_tool_loop_example(llm_server, environment):
    example = ROOT / "examples/tool_loop.py"
    done = run_python(example, "anthropic", "m", llm_server.url, env=environment)
    assert '-> get_weather {"city":"Oslo"}' in done.stdout
    assert "✓ get_weather done" in done.stdout and "[stop |" in done.stdout


def test_the_tests_that_the_guarantees_name_exist():
    named = re.findall(
        r"`(\w+/test_\w+\.py)::(\w+)`", (ROOT / "docs/guarantees.md").read_text("utf-8")
    )
    assert len(named) > 20
    for file, test in named:
        assert f"def {test}(" in (ROOT / "tests" / file).read_text("utf-8")
