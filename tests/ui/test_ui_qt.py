"""What only the Qt view does. `.ci/pyqt` runs these again, and the shared view tests, on PyQt6."""

import os
import sys

import pytest
from helpers import ROOT, WAIT, run_python
from ui_scenes import HOSTILE, coding_turn, tool_that_prints
from ui_toolkits import QtWindow, require

from llmevents import Message
from llmevents.testing import Fault, Reply
from llmevents.ui import palette


@pytest.fixture
def qt():
    return require("llmevents.ui.qt.binding")


@pytest.fixture
def window(qt, llm_server, monkeypatch, tmp_path, caplog, capfd):
    monkeypatch.chdir(tmp_path)  # The example writes its audit log here.
    monkeypatch.setenv("ANTHROPIC_API_KEY", "fake-api-key")
    window = QtWindow(llm_server.url)
    yield window
    window.close()
    assert not caplog.get_records("call")
    assert "Traceback" not in capfd.readouterr().err
    assert {"PySide6", "PyQt6"} & set(sys.modules) == {window.binding}


def answer(window, markdown):
    window.show(*Reply(markdown).stream())
    return window.text()


def cursor_in(window, text):
    cursor = window.view.document().find(text)
    assert not cursor.isNull(), window.text()
    cursor.setPosition(cursor.selectionStart() + 1)
    return cursor


def point_of(window, text):
    return window.view.cursorRect(cursor_in(window, text)).center()


def click(window, qt, point):
    window.user.mouseClick(window.view.viewport(), qt.QtCore.Qt.MouseButton.LeftButton, pos=point)
    window.settle()


def colour_of(window, text):
    return cursor_in(window, text).charFormat().foreground().color().name()


def test_a_sub_agents_cards_are_inside_its_tools_card(window):
    window.show(*coding_turn()[0])
    texts = ("Let me look", "task: Which", "command: grep")
    plain, outer, inner = (point_of(window, text).x() for text in texts)
    assert plain < outer < inner
    assert len({colour_of(window, mark) for mark in ("✓ read_file", "✗ run", "⊘ run")}) == 3


def test_a_click_opens_a_fold_in_place_and_another_closes_it(window, qt):
    links = []
    window.view.anchorClicked.connect(links.append)
    window.show(*tool_that_prints(200))
    folded = window.styled_text()
    assert "line 100" not in folded
    click(window, qt, point_of(window, "more lines"))
    assert "".join(f"line {number}\n" for number in range(200)) in window.text()
    assert window.position() == 0 and not window.at_tail()
    click(window, qt, point_of(window, "Show less"))
    assert window.styled_text() == folded and not links
    answer(window, "More.\n\n" * 60)
    window.until(lambda: window.at_tail() and window.position())


def test_copy_takes_all_of_a_long_listing(window, qt):
    code = "\n".join(f"\tvalue_{number} = '<b>\u00a0😀'" for number in range(100))
    answer(window, f"```sh\nls\n```\n\nThen:\n\n```python\n{code}\n```")
    window.bar.setValue(0)
    for first, expected in (("value_0", code), ("ls", "ls")):
        button = point_of(window, first)
        button.setX(window.view.viewport().width() - 40)
        button.setY(button.y() - 2 * window.view.fontMetrics().height())
        click(window, qt, button)
        assert window.application.clipboard().text() == expected


def test_a_link_shows_its_address_and_is_reported_but_not_followed(window, qt):
    links = []
    window.view.anchorClicked.connect(lambda url: links.append(url.toString()))
    shown = answer(window, "See [the timetable](https://example.com/t) or [this](file:///notes).")
    assert "https://example.com/t" in cursor_in(window, "timetable").charFormat().toolTip()
    click(window, qt, point_of(window, "timetable"))
    click(window, qt, point_of(window, "this"))
    assert links == ["https://example.com/t"] and window.text() == shown


def test_model_text_makes_no_image_or_frame(window):
    shown = answer(window, f"{HOSTILE} \ufffc\ufdd0 &#xfffc;\n\n| a |\n|---|\n| {HOSTILE} |")
    assert shown.count("<b>html</b> <img src='pixel.png'>") == 2
    assert not any(style.isImageFormat() for style in window.view.document().allFormats())
    assert len(window.view.document().rootFrame().childFrames()) == 1


def test_headings_differ_by_level_and_follow_the_font(window):
    def sizes():
        return [cursor_in(window, f"Level {n}").charFormat().fontPointSize() for n in range(1, 7)]

    answer(window, "".join(f"{'#' * n} Level {n}\n" for n in range(1, 7)))
    before = sizes()
    assert before == sorted(set(before), reverse=True)
    window.view.zoomIn(4)
    window.settle()
    assert all(new > old for new, old in zip(sizes(), before, strict=True))


def test_tables_and_code_wrap(window):
    words = "many words " * 30
    answer(window, f"| a | b |\n|---|---|\n| {words} | {words} |\n\n```\n{'x' * 400}\n```")
    assert window.view.horizontalScrollBar().maximum() == 0


def test_it_follows_the_applications_palette_when_that_changes(window, qt):
    def check(dark):
        window.spin()
        window.settle()
        assert colour_of(window, "return") == palette.token_colour("Keyword", dark=dark)
        padding = point_of(window, "return")
        padding.setX(22)
        pixel = window.view.viewport().grab().toImage().pixelColor(padding)
        assert pixel.name() == palette.SHADE[dark]

    answer(window, "```python\nreturn 1\n```")
    check(dark=False)
    light = window.application.palette()
    window.application.setPalette(qt.QtGui.QPalette(qt.QtGui.QColor("#202020")))
    try:
        check(dark=True)
    finally:
        window.application.setPalette(light)
    check(dark=False)


def test_a_loaded_history_is_shown_once(window, llm_server):
    answer(window, "Replaced.")
    history = coding_turn()[1]
    window.view.load(history)
    llm_server.add("You are welcome.")
    window.say("Thanks")
    window.until_shown("nothing else changes. You: Thanks You are welcome.")
    shown = window.text()
    assert shown.count(history[0].text) == 1 and "Replaced." not in shown
    with pytest.raises(ValueError, match="Message"):
        window.view.load([Message.user("Hi"), "Hi"])
    assert window.text() == shown


def test_it_moves_until_the_first_token(window, llm_server):
    llm_server.add(Reply("Late.", fault=Fault.stall_before_headers()))
    window.say("Hi")
    window.until_shown("●··")
    window.until_shown("·●·")
    llm_server.resume()
    window.until_shown("You: Hi Late.")


FENCED = '''```python
def area(w, h):
    """Use:

    ```python
    area(1, 2)
    ```
    """

if __name__ == "__main__":
    print(2*w*h)
```

That is **all**.'''


@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        (FENCED, 'if __name__ == "__main__":\n    print(2*w*h)\nThat is all.'),
        ("Copy ~/notes to ~/backup first.", "Copy ~/notes to ~/backup first."),
        ("**提示：**请先保存文件。", "提示：请先保存文件。"),
        (r"Open C:\site\_build\index.html now.", r"C:\site\_build\index.html"),
        (r"So \(n = 2\,000\) here.", r"2\,000"),
    ],
    ids=["indented fence", "tildes", "bold before CJK", "Windows path", "LaTeX"],
)
def test_markdown_keeps_its_meaning(window, markdown, expected):
    assert expected in answer(window, markdown)


@pytest.mark.parametrize("how", ["imported", "installed"])
def test_it_uses_the_applications_binding_and_no_other(qt, how):
    ours = qt.QtCore.__name__.partition(".")[0]
    other = "PyQt6" if ours == "PySide6" else "PySide6"
    first = f"import {ours}.QtCore" if how == "imported" else f"sys.modules['{other}'] = None"
    program = f"""
import sys
{first}
from llmevents.ui.qt import StreamView
print(StreamView.__base__.__module__, sys.modules.get("{other}"))
"""
    env = os.environ | {"QT_API": other if how == "imported" else ""}
    done = run_python("-c", program, cwd=ROOT, env=env)
    assert done.stdout.split() == [f"{ours}.QtWidgets", "None"], done.stderr


def test_a_second_qt_application_gets_events_too(qt):
    program = """
from PySide6.QtWidgets import QApplication
from llmevents.testing import Reply
from llmevents.ui.qt import QtDelivery
for text in ("first", "second", "third"):
    app, stream = QApplication(["test", "-platform", "offscreen"]), Reply(text).stream()
    def show(event):
        if event.type == "message_end":
            print(event.message.text), app.quit()
    stream.subscribe(show, via=QtDelivery())
    stream.start(), app.exec(), app.shutdown()
    del app
"""
    done = run_python("-c", program, cwd=ROOT, timeout=WAIT)
    assert (done.returncode, done.stdout.split()) == (0, ["first", "second", "third"]), done.stderr
