"""RichRenderer and `llmevents tui`, down to a real terminal."""

import io
import os
import re
import shlex
import subprocess
import sys
import threading
import time

import pytest
from helpers import ROOT, WAIT, need_program
from ui_scenes import HOSTILE, coding_turn, tour
from ui_toolkits import TextualWindow, audited_endings, require

from llmevents import Chat, Message, Thinking, ToolCall, Transcript, Usage
from llmevents.testing import Fault, Reply


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path):
    require("textual")
    monkeypatch.chdir(tmp_path)  # For the audit logs.
    monkeypatch.setenv("ANTHROPIC_API_KEY", "fake-api-key")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


class Terminal:
    """Python in a tmux server of its own."""

    def __init__(self, socket):
        self._tmux = [need_program("tmux"), "-u", "-f", os.devnull, "-S", str(socket)]

    def tmux(self, *args):
        done = subprocess.run([*self._tmux, *args], capture_output=True, encoding="utf-8")
        return done.stdout

    def run(self, *args, then=""):
        command = shlex.join([sys.executable, *map(str, args)])
        script = f"trap : INT; PYTHONUTF8=1 {command} {then}; echo exit=$?; read x"
        self.tmux("new-session", "-d", "-x", "100", "-y", "30", "sh", "-c", script)

    def until(self, text):
        deadline = time.monotonic() + WAIT
        while text not in (screen := self.tmux("capture-pane", "-p", "-S", "-")):
            assert time.monotonic() < deadline, screen
            time.sleep(0.03)
        assert "Traceback" not in screen
        return screen


@pytest.fixture
def terminal(tmp_path_factory):
    terminal = Terminal(tmp_path_factory.mktemp("t") / "s")
    yield terminal
    terminal.tmux("kill-session")


def provider(server):
    return "--provider", "anthropic", "--model", "m", "--base-url", server.url


def rendered(events, **options):
    from rich.console import Console

    from llmevents.ui.rich import RichRenderer

    renderer = RichRenderer(Console(file=(file := io.StringIO()), width=100, **options))
    for event in events:
        renderer.on_any(event)
    return file.getvalue()


def test_rich_in_a_pipe(snapshot):
    text = rendered(tour(), force_terminal=False)
    assert re.sub(r"\d+\.\d s|(?<=127.0.0.1:)\d+", "N", text).splitlines() == snapshot


def test_rich_sends_a_terminal_nothing_of_the_models_but_text():
    link = "[words](https://example.com) "
    call = ToolCall("c", HOSTILE, {HOSTILE: HOSTILE})
    events = list(Reply(Thinking(HOSTILE), link + HOSTILE, call).stream())
    sent = rendered(events, force_terminal=True, force_interactive=False, color_system="standard")
    text = re.sub(r"\x1b\[[\d;]*m", "", sent)
    assert text != sent and text.replace("\n", "").isprintable()
    assert text.count("[bold red]markup[/]") == 5


def test_the_rich_example_stops_in_a_stall_and_takes_a_second_turn(terminal, llm_server):
    items = "".join(f"- item {number}.\n" for number in range(60))
    call = ToolCall("c", "draft_note", {"text": "Take a coat too"})
    fault = Fault.stall(at="coat")
    llm_server.add(Reply(items, call, delta_size=3, pace=0.001, fault=fault), "**Second** answer.")
    terminal.run(ROOT / "examples/chat_rich.py", "anthropic", "m", llm_server.url)
    terminal.until(">")
    terminal.tmux("send-keys", "Note", "Enter")
    terminal.until("text: Take a coat")
    terminal.tmux("send-keys", "C-c")
    terminal.until("Stopped (cancelled)")
    assert "Run stopped" not in terminal.until(" s\n\n>")
    terminal.tmux("send-keys", "More", "Enter")
    terminal.until("Second answer.\n\nstop |")
    terminal.tmux("send-keys", "Enter")
    screen = terminal.until("exit=0")
    assert re.findall(r"• +item (\d+)", screen) == [str(number) for number in range(60)]
    assert "item 59.\n\n■ draft_note stopped\n│ text:" in screen
    assert screen.count("Take a coat") == 1 and "[incomplete]\n\nStopped" in screen
    assert "item 59" in str(llm_server.requests[1].json["messages"][1])
    assert audited_endings() == ["cancelled", "stop"]


def test_the_rich_example_runs_denies_and_stops_tools(terminal, llm_server):
    llm_server.add(Reply(*(ToolCall(f"c{to}", "count", {"to": to}) for to in (1, 2, 999))), "Fine.")
    terminal.run(ROOT / "examples/chat_rich.py", "anthropic", "m", llm_server.url)
    terminal.until(">")
    terminal.tmux("send-keys", "Count", "Enter")
    for to, answer in ((1, "y"), (2, "n"), (999, "y")):
        terminal.until(f"{to}}}? y/n")
        terminal.tmux("send-keys", answer, "Enter")
    assert "▶ count running" in terminal.until("│ to: 999\n│ 1\n│ 2")
    terminal.tmux("send-keys", "C-c")
    terminal.until("Run stopped\n\n>")
    terminal.tmux("send-keys", "Well?", "Enter")
    screen = terminal.until("Fine.\n\nstop |")
    assert re.findall(r". count (\w+)", screen) == ["done", "denied", "stopped"]
    sent = str(llm_server.requests[1].json["messages"])
    assert sent.count("'tool_use'") == sent.count("'tool_result'") and "Counted." in sent


def test_rich_prints_a_whole_turn(snapshot):
    text = rendered(coding_turn()[0], force_terminal=False)
    assert [line.rstrip() for line in re.sub(r"\d+\.\d s", "N", text).splitlines()] == snapshot


def test_rich_loads_a_history_unfolded():
    from rich.console import Console

    from llmevents.ui.rich import RichRenderer

    thought = "".join(f"Step {number}.\n" for number in range(99))
    history = [Message.user("Plan."), Message.assistant(Thinking(thought), "Done.")]
    RichRenderer(Console(file=(file := io.StringIO())), fold=False).load(history)
    assert file.getvalue() == f"You: Plan.\n\nThinking: {thought}\nDone.\n"


@pytest.mark.parametrize(("then", "shown"), [("", "\nA bold word."), ("| cat", "A **bold** word.")])
def test_chat_uses_rich_only_on_a_terminal(terminal, llm_server, then, shown):
    llm_server.add(Reply(Thinking("Hm."), "A **bold** word.", delta_size=99))
    terminal.run("-m", "llmevents", "chat", "Hi", *provider(llm_server), then=then)
    assert shown in terminal.until("exit=0")


def test_the_tui_demo_plays_and_quits_mid_stream(terminal):
    terminal.run("-m", "llmevents", "tui", "--demo")
    assert "a recording, not a live model" in terminal.until("Thinking: The")
    terminal.tmux("send-keys", "C-q")
    terminal.until("exit=0")


def test_the_tui_audits_a_stopped_turn_and_one_that_quitting_cut_short(terminal, llm_server):
    llm_server.add(*(Reply(text, fault=Fault.stall()) for text in ("Once upon", "There was")))
    terminal.run("-m", "llmevents", "tui", *provider(llm_server), "--audit", "log.jsonl")
    terminal.until("Quit")
    terminal.tmux("send-keys", "Story", "Enter")
    terminal.until("Once upon")
    terminal.tmux("send-keys", "Escape")
    terminal.until("Stopped")
    terminal.tmux("send-keys", "More", "Enter")
    terminal.until("There was")
    terminal.tmux("send-keys", "C-q")
    terminal.until("exit=0")
    assert audited_endings("log.jsonl") == ["cancelled", "cancelled"]


@pytest.fixture
def tui(llm_server):
    from llmevents.ui.textual.chat_app import ChatApp

    windows = []

    def start(**options):
        chat = Chat(llm_server.client("anthropic", model="[b]model"), system="Be brief.")
        app = ChatApp(chat, **options)
        windows.append(TextualWindow(app=app))
        return windows[0]

    yield start
    windows[0].close()


def test_a_stopped_turn_stays_in_the_tuis_history(tui, llm_server):
    usage = Usage(input_tokens=1200, output_tokens=7)
    llm_server.add(Reply("Once upon", fault=Fault.stall()), Reply("The end.", usage=usage))
    window = tui()
    window.say("Story")
    window.until_shown("Once upon")
    window.type("Too soon")
    window.press("enter")
    assert window.draft() == "Too soon" and len(llm_server.requests) == 1
    window.stop()
    window.until_shown("Stopped")
    window.say("Go on")
    window.until_shown("The end.")
    status = window.app.query_one("#status")
    window.until(lambda: re.match(r"\[b]model · tokens: 1,2\d0 in", str(status.render())))
    sent = llm_server.requests[1].json
    assert "Once upon" in str(sent["messages"][1]) and "Be brief." in str(sent["system"])


def test_in_the_tui_a_selection_is_copied_and_typing_goes_on(tui, llm_server):
    llm_server.add("An answer.")
    window = tui(opening="Hi")
    window.until_shown("An answer.")
    window.settle()
    window.runner.run(window.pilot.mouse_down(window.view, (5, 3)))
    window.runner.run(window.pilot.hover(window.view, (30, 3)))
    window.runner.run(window.pilot.mouse_up(window.view, (30, 3)))
    window.press("ctrl+c")
    window.press("x")
    assert window.app.clipboard.strip() == "answer."
    assert window.draft() == "x"


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ([], "give --provider and --model, or --demo"),
        (["--demo", "--model", "m"], "it takes no --provider"),
        (["--demo"], "tui needs a terminal"),
    ],
)
def test_tui_mistakes_are_named(args, reason, capsys):
    from llmevents.cli import main

    assert main(["tui", *args]) == 2
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_rich_prints_what_a_narrow_encoding_can_hold(encoding, bus):
    from rich.console import Console

    from llmevents.ui.rich import RichRenderer

    file = io.TextIOWrapper(io.BytesIO(), encoding)
    bus.subscribe(RichRenderer(Console(file=file, width=60)))
    text = "Tea ☕ or 中文?\n\n- one\n\n> two\n\n| a |\n|---|\n| three |"
    Reply(Thinking("Hm →"), text, ToolCall("c", "four", {"k": "😀"})).stream(bus=bus).run()
    shown = file.buffer.getvalue().decode(encoding)
    assert all(words in shown for words in ("Hm ?", "Tea ? or ???", "one", "two", "three", "four"))


def test_rich_works_inside_a_status(bus, monkeypatch):
    from rich.console import Console

    from llmevents.ui.rich import RichRenderer

    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=io.StringIO(), force_terminal=True, width=60)
    bus.subscribe(RichRenderer(console))

    def wait_for_a_redraw(event):
        for timer in [t for t in threading.enumerate() if isinstance(t, threading.Timer)]:
            timer.join(1)

    bus.on_text_delta(wait_for_a_redraw)
    with console.status("Asking") as status:
        Reply("One.\n\nTwo.").stream(bus=bus).run()
        status.update("Still asking")
    assert all(words in console.file.getvalue() for words in ("One.", "Two.", "Still asking"))


@pytest.mark.slow
def test_the_tui_asks_for_mcp_tools_and_reopens_its_conversation(terminal, llm_server):
    llm_server.add(Reply(ToolCall("a", "count"), ToolCall("b", "pid")), "The end.")
    server = shlex.join([sys.executable, str(ROOT / "tests/chat/mcp_program.py"), "a"])
    model = "--provider", "anthropic", "--model", "m", "--base-url", llm_server.url
    terminal.run(
        "-m", "llmevents", "tui", *model, "--mcp", server, "--allow", "c*", "--save", "chat"
    )
    terminal.until("Quit")
    terminal.tmux("send-keys", "Go", "Enter")
    terminal.until("pid needs approval")
    terminal.tmux("send-keys", "C-n")
    terminal.until("The end.")
    terminal.tmux("send-keys", "C-q")
    terminal.until("exit=0")
    assert [step.state for step in Transcript.load("chat").turns[0].steps[1:3]] == ["ok", "denied"]


@pytest.mark.slow
def test_the_tui_drives_a_coding_agent(terminal):
    agent = shlex.join([sys.executable, str(ROOT / "tests/chat/acp_program.py")])
    terminal.run("-m", "llmevents", "tui", "--agent", agent)
    terminal.until("Quit")
    terminal.tmux("send-keys", "work", "Enter")
    assert "+x = 2" in terminal.until("Allow")
    terminal.tmux("send-keys", "C-y")
    terminal.until("allow_once")
    terminal.until("$0.2500")
    terminal.tmux("send-keys", "C-q")
    terminal.until("exit=0")
