"""The longest time that each view's thread is blocked by a burst of deltas.

Run: python benchmarks/ui.py [TOOLKIT...] [--deltas N] [--cpu]. Tk needs a display.

A timer ticks on the toolkit's thread while a stream, on another, delivers as fast as it can. The
figure is the longest gap between ticks. Rich has no such thread, so only its total is given.
"""

import argparse
import asyncio
import io
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter, process_time
from typing import Any

from llmevents import Bus, Run, Stream, ToolCall
from llmevents.testing import Reply

TARGET_MS = 100
TICK_MS = 2
DELTA_SIZE = 4
MARKDOWN = (
    "## A heading\n\nSome **bold** words and `code`, in a sentence of a usual length. Another "
    "follows it.\n\n- one item\n- and another\n\n```python\ndef f(x):\n    return x + 1\n```\n\n"
    "| a | b |\n|---|---|\n| 1 | 2 |\n\n"
)


def repeated(unit: str, size: int) -> str:
    return (unit * (size // len(unit) + 1))[:size]


SHAPES: dict[str, Callable[[int], str | ToolCall]] = {
    "Markdown": lambda size: repeated(MARKDOWN, size),
    "one paragraph": lambda size: repeated("words with no break in them ", size),
    "one code block": lambda size: "```python\n" + repeated("total = add(total, 1)\n", size),
    "one table": lambda size: "| a | b |\n|---|---|\n" + repeated("| some | cells |\n", size),
    "one tool call": lambda size: ToolCall("c", "save", {"text": repeated("a line\n", size)}),
}


TOOL = "a tool's output"
TOOL_LINES = 100_000


class PrintingTool:
    """A run whose tool prints many lines, with the methods of a stream that are used here."""

    def __init__(self) -> None:
        self._run = Run(bus=Bus())
        self.subscribe = self._run.subscribe

    def run(self) -> None:
        with self._run as run, run.tool(ToolCall("c", "build", {})) as tool:
            for number in range(TOOL_LINES):
                tool.progress(f"Compiling src/module_{number}.c\n")

    def start(self) -> None:
        threading.Thread(target=self.run).start()


class Meter:
    def __init__(self, stream: Stream, view: Any) -> None:
        self.longest = 0.0
        self._clock = process_time if "--cpu" in sys.argv else perf_counter
        self._view = view
        self._stream = stream
        self._subscription = stream.subscribe(view)
        self._ended = False
        stream.subscribe(self, via=view.default_via)
        self._last: float | None = None

    def on_message_end(self, event: object) -> None:
        self._ended = True

    on_run_end = on_message_end

    def tick(self) -> bool:
        """True until all has been drawn."""
        now = self._clock()
        if self._last is None:
            self._stream.start()
        self.longest, self._last = max(self.longest, now - (self._last or now)), now
        return not (self._ended and self._subscription.flush()) or self._view._layout.behind


def on_tk(stream: Stream) -> float:
    import tkinter

    from llmevents.ui.tk import StreamView

    root = tkinter.Tk()
    view = StreamView(root)
    view.pack()
    root.update()
    meter = Meter(stream, view)

    def tick() -> None:
        root.after(TICK_MS, tick if meter.tick() else root.destroy)

    tick()
    root.mainloop()
    return meter.longest


def on_qt(stream: Stream) -> float:
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    from PySide6.QtCore import QTimer
    from PySide6.QtWidgets import QApplication

    from llmevents.ui.qt import StreamView

    app = QApplication()
    view = StreamView()
    view.resize(700, 500)
    view.show()
    app.processEvents()
    meter, timer = Meter(stream, view), QTimer()
    timer.timeout.connect(lambda: meter.tick() or app.exit())
    timer.start(TICK_MS)
    app.exec()
    timer.stop()
    view.close()
    return meter.longest


def on_textual(stream: Stream) -> float:
    from textual.app import App

    from llmevents.ui.textual import StreamView

    async def run() -> float:
        async with App[None]().run_test(size=(100, 40)) as pilot:
            await pilot.app.mount(view := StreamView())
            await pilot.pause()
            meter = Meter(stream, view)
            while meter.tick():
                await asyncio.sleep(TICK_MS / 1000)
            return meter.longest

    return asyncio.run(run())


def on_rich(stream: Stream) -> float:
    from rich.console import Console

    from llmevents.ui.rich import RichRenderer

    stream.subscribe(RichRenderer(Console(file=io.StringIO(), force_terminal=True, width=100)))
    stream.run()
    return 0.0


TOOLKITS = {"tk": on_tk, "qt": on_qt, "textual": on_textual, "rich": on_rich}


def measure(toolkit: str, shape: str, deltas: int) -> float:
    stream: Any = PrintingTool()
    if shape != TOOL:
        stream = Reply(SHAPES[shape](deltas * DELTA_SIZE), delta_size=DELTA_SIZE).stream()
    started, cpu = perf_counter(), process_time()
    blocked = TOOLKITS[toolkit](stream) * 1000
    line = f"{toolkit:<8} {shape:<15} all drawn in {perf_counter() - started:5.2f} s"
    line += f" ({process_time() - cpu:.2f} s of CPU)"
    print(f"{line}, blocked {blocked:3.0f} ms (target: {TARGET_MS})" if blocked else line)
    return blocked


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolkits", nargs="*", default=list(TOOLKITS), metavar="TOOLKIT")
    parser.add_argument("--deltas", type=int, default=20_000)
    parser.add_argument("--cpu", action="store_true", help="count only this process's CPU time")
    args = parser.parse_args()
    cases = [
        (toolkit, shape, args.deltas) for toolkit in args.toolkits for shape in [*SHAPES, TOOL]
    ]
    # A process for each case, so that none inherits warm caches or garbage.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        return max([pool.submit(measure, *case).result() for case in cases]) > TARGET_MS


if __name__ == "__main__":
    sys.exit(main())
