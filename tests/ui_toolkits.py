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


def example(name, url):
    chat = runpy.run_path(str(ROOT / f"examples/chat_{name}.py"))["Chat"]
    return chat("anthropic", "fake-model", url)


class Window:
    def until(self, condition):
        deadline = time.monotonic() + WAIT
        self.spin()
        while not condition():
            assert time.monotonic() < deadline, f"the view shows:\n{self.text()[-2000:]}"
            self.spin()

    def until_shown(self, text):
        self.until(lambda: text in self.words())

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
        from llmevents.ui.tk import TkDelivery

        self.app, self.errors = example("tk", url), []
        self.app.report_callback_exception = lambda kind, error, _: self.errors.append(error)
        self.view = self.app.view
        self.delivery = lambda **options: TkDelivery(self.app, **options)
        self.spin()

    def spin(self):
        self.app.update()
        time.sleep(0.002)
        assert not self.errors

    def text(self):
        return self.view.text.get("1.0", "end-1c")

    def say(self, text):
        self.app.entry.insert(0, text)
        self.app.entry.focus_force()
        self.until(lambda: self.app.focus_get() is self.app.entry)
        self.app.entry.event_generate("<Return>")

    def stop(self):
        self.app.stop.invoke()

    def position(self):
        return self.view.text.index("@0,0")

    def at_tail(self):
        return self.view.text.dlineinfo("end-1c") is not None

    def scroll(self, direction):
        self.view.text.yview_scroll(direction * 3, "pages")

    def close(self):
        if self.app.children:
            self.app.destroy()


class QtWindow(Window):
    def __init__(self, url):
        os.environ["QT_QPA_PLATFORM"] = "offscreen"
        widgets = require("llmevents.ui.qt.binding").QtWidgets
        from llmevents.ui.qt import QtDelivery

        self.binding = widgets.__name__.partition(".")[0]
        # PyQt6 deletes the application with its last reference, so the class keeps one.
        QtWindow.application = widgets.QApplication.instance() or widgets.QApplication(["test"])
        source, names = (ROOT / "examples/chat_qt.py").read_text("utf-8"), {"__name__": "chat_qt"}
        exec(source.replace("PySide6", self.binding), names)
        self.app = names["Chat"]("anthropic", "fake-model", url)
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

    def say(self, text):
        from llmevents.ui.qt.binding import QtCore

        self.until(lambda: not self.app.turn.is_alive())
        self.user.keyClicks(self.app.entry, text)
        self.user.keyClick(self.app.entry, QtCore.Qt.Key.Key_Return)

    def stop(self):
        self.app.stop.click()

    def position(self):
        return self.bar.value()

    def at_tail(self):
        return self.bar.value() == self.bar.maximum()

    def scroll(self, direction):
        self.bar.setValue(self.bar.value() + direction * 3 * self.bar.pageStep())

    def close(self):
        with contextlib.suppress(RuntimeError):  # It may have been deleted already.
            self.app.close()
            require("PyQt6.sip" if self.binding == "PyQt6" else "shiboken6").delete(self.app)


class TextualWindow(Window):
    def __init__(self, url=None, app=None):
        require("textual")
        from llmevents.ui.textual import StreamView, TextualDelivery

        self.app = app or example("textual", url)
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

    def say(self, text):
        self.call(setattr, self.app.query_one("Input"), "value", text)
        self.press("enter")

    def stop(self):
        self.press("escape")

    def position(self):
        return self.view.scroll_y

    def at_tail(self):
        return self.view.scroll_y == self.view.max_scroll_y

    def scroll(self, direction):
        lines = direction * 3 * self.view.size.height
        self.call(lambda: self.view.scroll_relative(y=lines, animate=False, immediate=True))

    def close(self):
        if self.stack:
            stack, self.stack = self.stack, None
            with self.runner:
                self.runner.run(stack.aclose())


WINDOWS = {"tk": TkWindow, "qt": QtWindow, "textual": TextualWindow}
