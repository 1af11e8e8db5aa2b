"""Each toolkit's example chat, behind one interface, driven from the test's own thread."""

import asyncio
import contextlib
import importlib
import os
import runpy
import subprocess
import sys
import time

import pytest
from helpers import ROOT, WAIT, need_program, unavailable

from llmevents import Chat, Client, CustomStep
from llmevents.audit import read, verify


def require(module):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        unavailable(f"{module} cannot be imported: {error}")


@contextlib.contextmanager
def virtual_display():
    """Xvfb. Windows and macOS have a display of their own."""
    require("tkinter")
    if sys.platform in ("win32", "darwin"):
        yield
        return
    command = [need_program("Xvfb"), "-displayfd", "1", "-nolisten", "tcp", "-noreset"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        number = server.stdout.readline() or unavailable("Xvfb did not start")
        patch.setenv("DISPLAY", f":{int(number)}")
        try:
            yield
        finally:
            server.terminate()


def audited_endings(path="chat-audit.jsonl"):
    assert verify(path).ok
    return [event.message.stop_reason for event in read(path) if event.type == "message_end"]


def chat_for(url, **options):
    """As the examples make it, with their tool."""
    count = runpy.run_path(str(ROOT / "examples/chat_rich.py"))["count"]
    client = Client("anthropic", model="fake-model", base_url=url, api_key="made-up")
    return Chat(client, tools=[count], approve={"count"}, **options)


def draw(step):
    if isinstance(step, CustomStep):
        return f"Status: **{step.data}**" if step.name == "status" else None
    return (
        f"# {step.result.content[0].text} °C"
        if step.call.name == "weather" and step.result
        else None
    )


class Window:
    def until(self, condition):
        deadline = time.monotonic() + WAIT
        self.spin()
        while not condition():
            assert time.monotonic() < deadline, f"the view shows:\n{self.text()[-2000:]}"
            self.spin()

    def until_shown(self, text):
        self.until(lambda: text in self.words())

    def say(self, text):
        self.until(lambda: not self.chat.is_busy)
        self.type(text)
        self.press("enter")

    def stop(self):
        self.press("escape")

    def words(self):
        return " ".join(self.text().replace("│", "").split())

    def settle(self):
        self.until(lambda: not self.view._layout.behind)

    def show(self, *events):
        for event in events:
            self.call(self.view.on_any, event)
        self.settle()

    def call(self, function, *args):
        return function(*args)

    def styled_text(self):
        return self.text()


class TkWindow(Window):
    """It never enters `mainloop`, so tkinter raises if another thread calls it."""

    def __init__(self, url):
        from llmevents.ui.tk import ChatView, TkDelivery

        self.app, self.errors, self.chat = (
            importlib.import_module("tkinter").Tk(),
            [],
            chat_for(url),
        )
        self.chat_view = ChatView(self.chat, self.app, draw=draw, by="staff-3")
        self.chat_view.pack(fill="both", expand=True)
        self.app.report_callback_exception = lambda kind, error, _: self.errors.append(error)
        self.view = self.chat_view.view
        self.delivery = lambda **options: TkDelivery(self.app, **options)
        self.spin()

    def spin(self):
        self.app.update()
        time.sleep(0.002)
        assert not self.errors

    def text(self):
        return self.view.text.get("1.0", "end-1c")

    def type(self, text):
        self.chat_view.composer.insert("end", text)

    def draft(self):
        return self.chat_view.composer.get("1.0", "end-1c")

    def press(self, key):
        self.chat_view.composer.focus_force()
        self.until(lambda: self.app.focus_get() is self.chat_view.composer)
        names = {"enter": "Return", "escape": "Escape", "shift+enter": "Shift-Return"}
        self.chat_view.composer.event_generate(
            f"<{names.get(key, key.replace('ctrl+', 'Control-'))}>"
        )

    def click(self, label):
        text = self.view.text
        text.see(index := text.search(label, "1.0"))
        self.spin()
        x, y, *_ = text.bbox(index)
        for kind in ("<Button-1>", "<ButtonRelease-1>"):
            text.event_generate(kind, x=x + 2, y=y + 2)

    def pictures(self):
        return len(self.view.text.image_names())

    def position(self):
        return self.view.text.index("@0,0")

    def at_tail(self):
        return self.view.text.dlineinfo("end-1c") is not None

    def scroll(self, direction):
        self.view.text.yview_scroll(direction * 3, "pages")

    def close(self):
        self.chat.close()
        if self.app.children:
            self.app.destroy()


class QtWindow(Window):
    def __init__(self, url):
        os.environ["QT_QPA_PLATFORM"] = "offscreen"
        widgets = require("llmevents.ui.qt.binding").QtWidgets
        from llmevents.ui.qt import ChatView, QtDelivery

        self.binding = widgets.__name__.partition(".")[0]
        # PyQt6 deletes the application with its last reference, so the class keeps one.
        QtWindow.application = widgets.QApplication.instance() or widgets.QApplication(["test"])
        self.chat = chat_for(url)
        self.app = ChatView(self.chat, draw=draw, by="staff-3")
        self.app.show()
        self.user = importlib.import_module(f"{self.binding}.QtTest").QTest
        self.view, self.bar = self.app.view, self.app.view.verticalScrollBar()
        self.delivery = lambda **options: QtDelivery(self.app, **options)

    def spin(self):
        self.application.processEvents()
        time.sleep(0.002)

    def text(self):
        return self.view.toPlainText()

    def styled_text(self):
        return self.view.toHtml()

    def type(self, text):
        self.user.keyClicks(self.app.composer, text)

    def draft(self):
        return self.app.composer.toPlainText()

    def press(self, key):
        from llmevents.ui.qt.binding import QtCore

        held, _, name = key.replace("enter", "return").rpartition("+")
        modifier = QtCore.Qt.KeyboardModifier[
            {"": "No", "ctrl": "Control", "shift": "Shift"}[held] + "Modifier"
        ]
        self.user.keyClick(self.app.composer, QtCore.Qt.Key[f"Key_{name.title()}"], modifier)

    def click(self, label):
        from llmevents.ui.qt.binding import QtCore

        cursor = self.view.document().find(label)
        cursor.setPosition(cursor.selectionStart() + 1)
        place = self.view.cursorRect(cursor).center()
        self.user.mouseClick(self.view.viewport(), QtCore.Qt.MouseButton.LeftButton, pos=place)

    def pictures(self):
        return self.view.toHtml().count("<img")

    def position(self):
        return self.bar.value()

    def at_tail(self):
        return self.bar.value() == self.bar.maximum()

    def scroll(self, direction):
        self.bar.setValue(self.bar.value() + direction * 3 * self.bar.pageStep())

    def close(self):
        self.chat.close()
        with contextlib.suppress(RuntimeError):  # It may have been deleted already.
            self.app.close()
            require("PyQt6.sip" if self.binding == "PyQt6" else "shiboken6").delete(self.app)


class TextualWindow(Window):
    def __init__(self, url=None, app=None):
        require("textual")
        from llmevents.ui.textual import ChatView, StreamView, TextualDelivery

        class App(importlib.import_module("textual.app").App):
            def compose(app):  # noqa: N805
                yield ChatView(self.chat, draw=draw, by="staff-3")

        self.chat = app.chat if app else chat_for(url)
        self.app = app or App()
        self.runner, self.stack = asyncio.Runner(), contextlib.AsyncExitStack()
        self.pilot = self.runner.run(self.stack.enter_async_context(self.app.run_test()))
        self.view = self.app.query_one(StreamView)
        self.delivery = lambda **options: TextualDelivery(self.app, **options)

    def call(self, function, *args):
        async def on_loop():
            return function(*args)

        return self.runner.run(on_loop())

    def spin(self):
        self.runner.run(asyncio.sleep(0.003))

    def text(self):
        return "\n".join("".join(text for text, _ in line) for line in self.view._lines)

    def press(self, key):
        self.runner.run(self.pilot.press(key))

    def type(self, text):
        self.call(self.app.query_one("TextArea").insert, text)

    def draft(self):
        return self.app.query_one("TextArea").text

    def click(self, label):
        row, line = next(
            (n, line) for n, line in enumerate(self.text().split("\n")) if label in line
        )
        corner = self.view.content_region.offset
        offset = corner.x + line.index(label), corner.y + row - int(self.view.scroll_y)
        self.runner.run(self.pilot.click(offset=offset))

    def position(self):
        return self.view.scroll_y

    def at_tail(self):
        return self.view.scroll_y == self.view.max_scroll_y

    def scroll(self, direction):
        lines = direction * 3 * self.view.size.height
        self.call(lambda: self.view.scroll_relative(y=lines, animate=False, immediate=True))

    def close(self):
        self.chat.close()
        if self.stack:
            stack, self.stack = self.stack, None
            with self.runner:
                self.runner.run(stack.aclose())


WINDOWS = {"tk": TkWindow, "qt": QtWindow, "textual": TextualWindow}
