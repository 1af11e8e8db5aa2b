"""The tutorial works as written: its files are saved, and its commands print what it shows."""

import re
import shlex
from subprocess import PIPE, STDOUT

import pytest
from helpers import ROOT, run_python
from ui_toolkits import virtual_display

PAGE = (ROOT / "docs/tutorial.md").read_text("utf-8")
FILES = re.findall(r"^<!-- file: (\S+) -->\n```python\n((?s:.*?))^```", PAGE, re.MULTILINE)
OUTPUT_OF = dict(re.findall(r"^\$ (.*)\n((?:(?![$`]).*\n)*)", PAGE, re.MULTILINE))

# Runs main.py, asks a question, and does ACTION once the view shows the start of the answer.
READER = """
import contextlib, runpy, tkinter

def mainloop(window, loop=tkinter.Tk.mainloop):
    def when_shown(text, action):
        shown = text in window.view.text.get("1.0", "end")
        action() if shown else window.after(10, when_shown, text, action)

    def stop():
        window.button.invoke()
        when_shown("Stopped", window.destroy)

    def interrupt():
        window.quit()
        errors.append(KeyboardInterrupt)

    errors = []
    window.entry.insert(0, "Do I need a coat in Oslo?")
    window.ask(None)
    when_shown("It is", ACTION)
    loop(window)
    for error in errors:
        raise error

tkinter.Tk.mainloop = mainloop
with contextlib.suppress(KeyboardInterrupt):
    runpy.run_path("main.py", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def _save_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, code in FILES:
        (tmp_path / name).write_text(code, "utf-8")


def assert_as_shown(command, output):
    """Spacing, times and the count of records may differ, and `...` stands for any text."""

    def regular(text):
        return re.sub(r"\d+\.\d+|\d+(?= records)", "N", " ".join(text.split()))

    pattern = ".*".join(map(re.escape, regular(OUTPUT_OF[command]).split("...")))
    assert re.fullmatch(pattern, regular(output)), output


def enter(command):
    program, *args = shlex.split(command)
    module = [] if program == "python" else ["-m", program]
    done = run_python("-u", *module, *args, capture_output=False, stdout=PIPE, stderr=STDOUT)
    assert done.returncode == 0, done.stdout
    assert_as_shown(command, done.stdout)


def test_the_handler():
    enter("python hello.py")


@pytest.mark.slow
def test_the_tool():
    enter("python assistant.py")


@pytest.mark.slow
@pytest.mark.parametrize("action", ["stop", "window.destroy", "interrupt"])
def test_the_window_and_its_audit_log(action, tmp_path):
    with virtual_display():
        done = run_python("-c", READER.replace("ACTION", action))
    assert (done.returncode, done.stderr) == (0, "")
    enter("llmevents audit list audit.jsonl")
    assert "coat" in (tmp_path / "audit.jsonl").read_text("utf-8")
    enter("llmevents audit erase audit.jsonl --where user=u-17")
    assert "coat" not in (tmp_path / "audit.jsonl").read_text("utf-8")
    enter("llmevents audit verify audit.jsonl")


def test_the_snapshot_test(tmp_path):
    enter("pytest -q --snapshot-update")
    assert run_python("-m", "pytest").returncode == 0
    path = "__snapshots__/test_assistant/test_a_whole_turn.txt"
    assert_as_shown(f"cat {path}", (tmp_path / path).read_text("utf-8"))
