"""The example chats, their views and their deliveries, in the real toolkits."""

import base64
import os
import re
import threading

import pytest
from helpers import ROOT, WAIT, run_python
from ui_scenes import MARKDOWN, coding_turn, tool_that_prints, tour
from ui_toolkits import WINDOWS, audited_endings, require, virtual_display

from llmevents import Bus, Image, Message, Run, TextDelta, Thinking, ToolCall, Transcript
from llmevents.delivery import ThreadDelivery
from llmevents.testing import EventRecorder, Fault, Reply, check_grammar


def only(name):
    return pytest.mark.parametrize("toolkit", [name], indirect=True)


@pytest.fixture(scope="session")
def display():
    with virtual_display():
        yield


@pytest.fixture(params=WINDOWS)
def toolkit(request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # For the examples' audit log.
    monkeypatch.setenv("ANTHROPIC_API_KEY", "fake-api-key")
    if request.param == "tk":
        request.getfixturevalue("display")
    else:
        require({"qt": "llmevents.ui.qt", "textual": "textual"}[request.param])
    return request.param


@pytest.fixture
def window(toolkit, llm_server, caplog, capfd):
    window = WINDOWS[toolkit](llm_server.url)
    yield window
    window.close()
    assert not caplog.get_records("call")
    assert "Traceback" not in capfd.readouterr().err


def delta(text):
    return TextDelta("s", 0, 0.0, 0, text)


def test_a_chat_with_stop_during_a_stall_and_a_second_turn(window, llm_server):
    call = ToolCall("call_1", "draft_note", {"text": "Take a coat and an umbrella"})
    stalling = Reply(Thinking("Hm."), "Drafting.", call, delta_size=1, fault=Fault.stall(at="coat"))
    llm_server.add(stalling, "Second answer.")
    window.say("Note")
    window.until_shown("You: Note Thinking: Hm. Drafting. ○ draft_note waiting text: Take a coat")
    window.stop()
    window.until_shown("Take a coat [incomplete] Stopped")
    assert llm_server.requests[0].hung_up.wait(WAIT)
    window.until(lambda: len(window.chat.transcript.history()) == 2)
    window.say("More")
    window.until_shown("Stopped You: More Second answer.")
    sent = llm_server.requests[1].json["messages"]
    assert [message["role"] for message in sent] == ["user", "assistant", "user"]
    assert "Drafting." in str(sent[1]) and "draft_note" not in str(sent[1])


CLOSE_MID_STREAM = """
import sys
from ui_toolkits import WINDOWS
window = WINDOWS[sys.argv[1]](sys.argv[2])
bus = window.chat.bus
bus.subscribe(lambda event: None, via=window.delivery(coalesce=False, max_pending=1))
bus.on_message_end(lambda event: print(event.message.stop_reason, file=sys.__stdout__))
window.say("Go")
window.until_shown("word word")
window.close()
del window
"""


@pytest.mark.slow
def test_closing_mid_stream_gives_no_traceback_and_no_hung_exit(toolkit, llm_server):
    llm_server.add(Reply("word " * 20_000, pace=0.001, fault=Fault.stall()))
    paths = [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    done = run_python("-c", CLOSE_MID_STREAM, toolkit, llm_server.url, env=env)
    assert (done.returncode, done.stdout) == (0, "cancelled\n")
    assert "Traceback" not in done.stderr and "invalid command" not in done.stderr


def test_all_that_a_view_shows(window):
    window.show(*tour())
    shown = window.words()
    for expected in (
        "You: How do I get there? Retrying in 0.0 s: the provider is overloaded",
        "Thinking: It depends on the weather. Getting to the harbour Take the tram: rain",
        "rain starts at 18:30 [1], so go early. [1] Harbour forecast - https://example.com/rain",
        "Once upon a Stopped",
        "There was a Cut off: the token limit was reached",
        "[bold red]markup[/] [@click=app.quit]act[/] <b>html</b> <img src='pixel.png'>",
        "␛[2J␛]0;title␇",
        "Refused by the model",
        "✗ draft_note failed title: Tonight tags[0]: tram tags[1]: rain text: Leave at",
        "[incomplete] Failed: the connection failed. Check the network",
    ):
        assert expected in shown
    assert not {"\x1b", "\x07", "\u202e", "\ufffc"} & set(shown)  # The last is Qt's image.


def test_no_word_is_lost_to_markdown(window):
    for markdown in (
        "See [this][1].\n\n[1]: https://example.com/a\n[2]: https://example.com/Z",
        "# A footnote\n[^1]: Z",
        "| a | b |\n|---|---|\n| " + "x" * 200 + "Z | wider than the view |",
        "| a | b |\n|---|---|\n| `x | y` | Z |",
        "|a" * 50 + "|\n" + "|-" * 50 + "|\n" + "|a" * 49 + "|Z|",
        "".join("  " * depth + "- a\n" for depth in range(12)) + "  " * 12 + "- Z",
        "> " * 18 + "Z",
    ):
        window.call(window.view.clear)
        window.show(*Reply(markdown).stream())
        assert "Z" in window.text(), markdown


def test_the_models_line_breaks_are_kept(window):
    window.show(*Reply("# Poem\nRoses are **red**\n_Violets_ blue  \nSugar\n- a\n- b").stream())
    lines = [line.strip(" \t•").replace("_", "") for line in window.text().splitlines()]
    assert list(filter(None, lines)) == ["Poem", "Roses are red", "Violets blue", "Sugar", "a", "b"]


def test_redrawing_leaves_what_drawing_once_would(window):
    calls = [ToolCall(id, "save", {"text": f"{id} 😀\n" * 10}) for id in "ab"]
    events = list(Reply(f"{MARKDOWN} 😀\n\n" * 2, *calls, delta_size=23).stream())
    fragments = [event for event in events if event.type == "tool_call_delta"]
    first = events.index(fragments[0])
    starts = [event for event in events[first:] if event.type == "tool_call_start"]
    half = len(fragments) // 2
    by_turns = [e for pair in zip(fragments[:half], fragments[half:], strict=True) for e in pair]
    ends = [event for event in events[first:] if event.type.endswith("_end")]
    window.show(*events)
    at_once = window.styled_text()
    window.call(window.view.clear)
    assert window.text() == ""
    for event in events[:first] + starts + by_turns + ends:
        window.call(window.view.on_any, event)
        window.call(window.view._paint)
    window.settle()
    assert window.styled_text() == at_once
    assert at_once.count("a 😀") == at_once.count("b 😀") == 10


def test_it_follows_the_tail_unless_the_reader_has_scrolled_up(window):
    window.show(delta("A paragraph.\n\n" * 150))
    window.until(window.at_tail)
    tail = window.position()
    window.scroll(-1)
    window.until(lambda: window.position() != tail)
    reading = window.position()
    window.show(delta("More.\n\n" * 10))
    assert window.position() == reading and not window.at_tail()
    window.scroll(1)
    window.scroll(1)
    window.until(window.at_tail)
    tail = window.position()
    window.show(delta("Yet more.\n\n" * 10))
    window.until(lambda: window.at_tail() and window.position() != tail)


@pytest.mark.parametrize("coalesce", [True, False])
def test_handlers_run_on_the_toolkits_thread_in_order(window, coalesce):
    errors, threads, recorder = [], set(), EventRecorder()
    bus = Bus(on_error=lambda error, event, subscriber: errors.append((type(error), event.type)))
    via = window.delivery(coalesce=coalesce, max_pending=5)
    bus.subscribe(recorder, via=via)
    bus.subscribe(lambda event: threads.add(threading.current_thread()), via=via)
    bus.subscribe(lambda event: event.type == "text_end" and 1 / 0, via=via)
    Reply("x" * 60, delta_size=1).stream(bus=bus).start()
    window.until(lambda: "message_end" in recorder.types and errors)
    assert "".join(e.delta for e in recorder.events if e.type == "text_delta") == "x" * 60
    if not coalesce:
        check_grammar(recorder.events)
    assert threads == {threading.current_thread()}
    assert errors == [(ZeroDivisionError, "text_end")]


def test_a_closed_window_lets_a_waiting_stream_go_on(window):
    stream = Reply("x" * 100, delta_size=1).stream()
    subscription = stream.subscribe(
        lambda event: None, via=window.delivery(coalesce=False, max_pending=1)
    )
    stream.start()
    window.close()
    assert stream.result(WAIT).text == "x" * 100
    subscription.close()


@pytest.mark.parametrize("drive", ["start", "run"])
def test_leaving_out_via_is_safe(window, bus, drive):
    for text, subscribe in (
        ("On a stream.", lambda stream: stream.subscribe(window.view)),
        ("As a method.", lambda stream: stream.on_any(window.view.on_any)),
        ("On a bus.", lambda stream: bus.subscribe(window.view)),
    ):
        subscribe(stream := Reply(text).stream(bus=bus))
        window.call(getattr(stream, drive))
        window.until_shown(text)
        assert stream.result(WAIT).text == text


def test_a_view_on_the_wrong_thread_is_reported_and_not_touched(window):
    errors = []
    bus = Bus(on_error=lambda error, event, subscriber: errors.append(str(error)))
    with pytest.raises(ValueError, match="default_via"):
        bus.subscribe(window.view, critical=True)
    with bus.subscribe(window.view, via=ThreadDelivery()):
        Reply("On a worker.").stream(bus=bus).run()
    with bus.subscribe(lambda event: window.view.on_any(event)):
        Reply("Behind a lambda.").stream(bus=bus).start().result(WAIT)
    window.settle()
    assert window.text() == ""
    assert errors and all("called from another thread" in error for error in errors)


@only("textual")
def test_textual_opens_a_fold_by_a_click_and_closes_it_by_a_key(window):
    window.show(*tool_that_prints(100))
    folded = window.text()
    window.runner.run(window.pilot.click(window.view, (6, 5)))
    window.until_shown("line 49 line 50")
    window.settle()
    assert window.position() == 0
    window.press("ctrl+o")
    window.until(lambda: window.text() == folded)


@only("textual")
def test_textual_loads_a_history_and_follows_the_theme(window):
    window.show(delta("Replaced."))
    window.view = type(window.view)()
    window.view.load(coding_turn()[1])
    window.call(window.app.mount, window.view)
    window.until_shown("so nothing else changes.")
    window.settle()
    dark = list(window.view._lines)
    window.call(setattr, window.app, "theme", "textual-light")
    window.until(lambda: window.view._lines != dark)


@only("textual")
def test_textual_moves_while_the_model_is_silent(window, llm_server):
    llm_server.add(Reply("Late.", fault=Fault.stall_before_headers()))
    window.say("Hi")
    window.until_shown("●··")
    window.until_shown("·●·")


@only("textual")
def test_textual_wraps_again_when_resized(window):
    window.show(delta("word " * 60))
    wide = window.text()
    window.runner.run(window.pilot.resize_terminal(40, 24))
    window.until(lambda: window.text().count("\n") > wide.count("\n"))
    assert window.text().split() == wide.split()
    assert window.view.render_line(0).text.startswith("word word")


@only("textual")
@pytest.mark.parametrize(
    ("start", "end", "selected"),
    [((5, 0), (6, 2), ["two", "three"]), ((1, 2), (30, 2), ["three", "four"])],
)
def test_textual_lets_the_reader_select_text(window, start, end, selected):
    window.show(delta("one two\n\nthree four"))
    window.runner.run(window.pilot.mouse_down(window.view, start))
    window.runner.run(window.pilot.hover(window.view, end))
    assert window.call(window.app.screen.get_selected_text).split() == selected
    window.call(window.view.clear)
    assert window.call(window.app.screen.get_selected_text).split() == []


@only("textual")
def test_textual_keeps_what_comes_before_the_view_is_mounted(window):
    window.view = type(window.view)()
    stream = Reply("Early.").stream()
    stream.subscribe(window.view)
    stream.start().result(WAIT)
    window.call(window.app.mount, window.view)
    window.until_shown("Early.")


@only("textual")
def test_textual_runs_async_handlers_in_the_app(window):
    from textual.widgets import Label

    async def label(event):
        await window.app.mount(Label(event.type))

    stream = Reply("Hi").stream()
    stream.subscribe(label, via=window.delivery())
    stream.start()
    window.until(lambda: len(window.app.query(Label)) == 5)


@only("tk")
def test_a_tk_delivery_outlives_a_child_and_the_applications_own_bindings(window):
    via = window.delivery()
    window.app.bind("<Destroy>", lambda event: None)
    window.view.destroy()
    assert window.view.default_via.closed and not via.closed
    window.close()
    assert via.closed


def test_a_missing_toolkit_says_what_to_install():
    program = """
import importlib, sys
import llmevents.cli, llmevents.ui
llmevents.cli.build_parser()
toolkits = {"tk": "tkinter", "qt": "PySide6", "textual": "textual", "rich": "rich"}
assert not set(toolkits.values()) & set(sys.modules)
sys.modules["PyQt6"] = None
for ours, theirs in toolkits.items():
    sys.modules[theirs] = None
    try:
        importlib.import_module(f"llmevents.ui.{ours}")
    except ImportError as error:
        print(str(error).split()[-1])
"""
    done = run_python("-c", program, cwd=ROOT)
    assert done.stdout.split() == ["python3-tk", "PySide6-Essentials", "textual", "rich"]


def test_load_leaves_out_an_answer_that_is_still_queued(window):
    def switch():
        Reply("OLD").stream(bus=bus).run()
        window.view.load([Message.user("other chat")])
        Reply("NEW").stream(bus=bus).run()

    (bus := Bus()).subscribe(window.view)
    window.call(switch)
    window.until_shown("NEW")
    assert "other chat" in window.text() and "OLD" not in window.text()


def test_approval_by_key_and_by_click_and_stop_in_a_tool(window, llm_server):
    llm_server.add(Reply(*(ToolCall(f"c{to}", "count", {"to": to}) for to in (1, 2, 999))))
    window.say("Count")
    window.until(lambda: window.words().count("Allow") == 3)
    window.press("ctrl+y")
    window.until_shown("to: 1 1 Counted. ◆ count needs approval to: 2 Allow Ctrl+Y Deny Ctrl+N")
    window.settle()
    window.click("Deny")
    window.until_shown(
        "denied to: 2 The call was denied. ◆ count needs approval to: 999 Allow Ctrl+Y"
    )
    window.settle()
    window.click("Allow")
    window.until_shown("to: 999 1 2")
    window.stop()
    window.until_shown("Run stopped")
    assert "■ count stopped" in window.text() and "Allow" not in window.text()
    assert {step.approval.by for step in window.chat.transcript.turns[0].steps[1:]} == {"staff-3"}


def test_two_lines_regenerate_and_edit_from_the_keyboard(window, llm_server):
    llm_server.add("First.", "Second.", "Third.")
    window.type("One")
    window.press("shift+enter")
    window.say("two")
    window.until_shown("You: One two First.")
    window.until(lambda: not window.chat.is_busy)
    window.press("ctrl+r")
    window.until(lambda: window.words() == "You: One two Second." and not window.chat.is_busy)
    window.type("A draft")
    for key, draft in (("ctrl+e", "One\ntwo"), ("escape", "A draft"), ("ctrl+e", "One\ntwo")):
        window.press(key)
        assert window.draft() == draft
    window.say(" three")
    window.until(lambda: window.words() == "You: One two three Third.")
    assert window.draft() == "A draft" and len(llm_server.requests[2].json["messages"]) == 1


PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)


def test_cards_show_what_happened(window, bus, event_recorder):
    edit = {"path": "a.py", "old_string": "x = 1\ny", "new_string": "x = 2\ny"}
    with Run(bus=bus) as run:
        for status in ("pending", "completed"):
            run.emit("plan", [{"content": "Fix it", "status": status}])
        run.emit("status", "busy")
        with run.tool(ToolCall("a", "shell")) as tool:
            for character in "\x1b[1;32m3 passed\x1b[0m\r\n10%\r50%\r\x1b[K100%\n\x1b]0;title\x07":
                tool.progress(character)
            tool.result({"name": "x" * 60, "size": 1.50})
        with run.tool(ToolCall("b", "edit", edit)) as tool:
            tool.result([Image(data=PIXEL), Image(url="http://127.0.0.1:9/a.png")])
        with run.tool(ToolCall("c", "weather", {"city": "Oslo"})) as tool:
            tool.result("14")
        Reply().stream().run()
    window.show(*event_recorder.events)
    shown = re.sub(r" · [\d.]+ s", "", window.words())
    assert shown.startswith('☑ Fix it Status: busy ✓ shell done 3 passed 100% { "name": "xxx')
    assert "path: a.py - x = 1 + x = 2 y" in shown
    assert shown.endswith("[image] ✓ weather done 14 °C The reply is empty.")
    assert window.pictures() == 1 if hasattr(window, "pictures") else shown.count("[image]") == 2


def test_names_globs_and_numbers_stay_as_written(window):
    plain = (
        "shop/__init__.py __name__ *.py and *.txt src/**/*.py a/*/b/*/c **/node_modules/** _a_/b"
        " **/node_modules and build/** *foo*.txt"
    )
    window.show(*Reply(f"{plain} **src/*.py** _it_\n\n2. Yes\n5. No").stream())
    assert window.words() == f"{plain} src/*.py it 2. Yes 5. No"


# Each runs an example, sends a message from its own main loop, and leaves when the turn has ended.
ROBOTS = {
    "tk": """
import tkinter
def loop(root):
    (view,) = root.winfo_children()
    view._control._chat.send("Hi").result()
    root.update()
tkinter.Tk.mainloop = loop
""",
    "qt": """
from PySide6.QtWidgets import QApplication
def loop(app):
    (view,) = (each for each in app.topLevelWidgets() if hasattr(each, "composer"))
    view._control._chat.send("Hi").result()
    app.processEvents()
QApplication.exec = loop
""",
    "textual": """
from textual.app import App
async def pilot(pilot):
    await pilot.app.chat.send("Hi")
    pilot.app.exit()
run = App.run
App.run = lambda app: run(app, headless=True, auto_pilot=pilot)
""",
}


def test_the_example_takes_a_turn_and_saves_and_logs_it(toolkit, llm_server):
    if toolkit == "qt":
        pytest.importorskip("PySide6")
    llm_server.add("Hello.")
    path = str(ROOT / f"examples/chat_{toolkit}.py")
    script = f"import runpy; runpy.run_path({path!r}, run_name='__main__')"
    env = os.environ | {"QT_QPA_PLATFORM": "offscreen", "QT_API": "pyside6"}
    done = run_python("-c", ROBOTS[toolkit] + script, "anthropic", "m", llm_server.url, env=env)
    assert (done.returncode, audited_endings()) == (0, ["stop"]), done.stderr
    assert Transcript.load("chat.jsonl").turns[0].reply.text == "Hello."
