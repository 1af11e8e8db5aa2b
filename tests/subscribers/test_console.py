import io
import re

import pytest
from helpers import DONE, chunk, fragment, outcome_of, rich_reply

from llmevents import Run, Stream, Thinking, ToolCall
from llmevents.subscribers import ConsoleRenderer
from llmevents.testing import Fault, Reply


class Terminal(io.StringIO):
    def isatty(self):
        return True


def render(stream, file=None, **options):
    file = io.StringIO() if file is None else file
    stream.subscribe(ConsoleRenderer(file, **options), critical=True)
    outcome_of(stream)
    return re.sub(r"\d+\.\d s", "T", file.getvalue())


def test_a_pipe_gets_plain_text():
    assert render(rich_reply().stream()) == (
        "thinking: Two cities.\n"
        "Looking up both, café ☕.\n"
        '-> get_weather {"city":"Oslo"}\n'
        '-> get_weather {"city":"Lima","days":[1,2]}\n'
        "[tool_calls | tokens: 10 in, 5 out | T]\n"
    )


def test_the_answer_can_go_apart():
    notes = io.StringIO()
    assert render(rich_reply().stream(), notes=notes) == "Looking up both, café ☕.\n"
    assert notes.getvalue().startswith("thinking: Two cities.\n-> get_weather")


def test_a_terminal_gets_dim_thinking_unless_no_color(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[2mthinking: Two citi" in render(rich_reply().stream(), Terminal())
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in render(rich_reply().stream(), Terminal())


@pytest.mark.parametrize("size", [1, 2, 100])
def test_control_sequences_are_disarmed(size):
    evil = "a\x1b[2J\x1b]0;t\x07\x9b1m\r\x08\u202eb"
    call = ToolCall("c", evil, raw_arguments=evil)
    reply = Reply(Thinking(evil), evil, call, delta_size=size, fault=Fault.error(evil))
    shown = render(reply.stream())
    assert all(character.isprintable() or character == "\n" for character in shown)
    assert "\na␛[2J␛]0;t␇\ufffd1m␈\ufffdb\n" in shown


@pytest.mark.parametrize(
    ("reply", "ending"),
    [
        (Reply("Hi", stop_reason="length"), "[Cut off: the token limit was reached (length) |"),
        (Reply("Hi", fault=Fault.cut()), "[Failed: truncated: the stream ended before"),
    ],
)
def test_an_answer_that_is_not_whole_is_marked(reply, ending):
    assert render(reply.stream()).startswith(f"Hi\n{ending}")


def test_interleaved_calls_are_told_apart():
    body = fragment('{"a"', "f", "1") + fragment("{", "g", "2", 1) + fragment(":1}")
    shown = render(Stream(body + chunk("length") + DONE))
    assert shown.startswith('-> f {"a"\n-> g {\n-> f :1}\n-> g  [incomplete]\n')


def test_a_narrow_encoding_does_not_fail():
    file = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    stream = Reply("café").stream()
    stream.subscribe(ConsoleRenderer(file), critical=True)
    stream.run()
    assert file.buffer.getvalue().startswith(b"caf?\n")


def test_each_tools_state_output_and_result():
    file, call = io.StringIO(), ToolCall("c", "shell")
    run = Run()
    run.subscribe(ConsoleRenderer(file), critical=True)
    with run:
        with run.tool(call) as tool:
            tool.progress("one\ntw")
            tool.progress("o\x1b[2J\n")
            tool.result("one\ntwo\x1b[2J\n")
        with run.tool(call) as tool:
            tool.fail("\n".join(map(str, range(12))))
        with run.tool(call) as tool:
            tool.deny("Not allowed")
        with run.tool(call):
            run.cancel()
    assert re.sub(r" \| \d+\.\d s", "", file.getvalue()).split("▶ shell running\n")[1:] == [
        "  | one\n  | two␛[2J\n✓ shell done\n",
        "✗ shell failed\n" + "".join(f"  {n}\n" for n in range(10)) + "  … and 2 more lines\n",
        "⊘ shell denied\n  Not allowed\n",
        "■ shell stopped\n  The tool was stopped before it finished.\n[Run stopped]\n",
    ]
