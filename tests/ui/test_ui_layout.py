"""What the views share."""

import io
import re

import attrs
import pytest
from helpers import ROOT, outcome_of
from hypothesis import given, settings
from hypothesis import strategies as st
from ui_scenes import MARKDOWN, coding_turn, tool_that_prints

from llmevents import (
    Message,
    MessageStart,
    Request,
    Run,
    RunStart,
    Stream,
    TextDelta,
    Thinking,
    ToolCall,
    ToolCallStart,
    ToolRunStart,
)
from llmevents.subscribers import ConsoleRenderer, LiveArguments
from llmevents.subscribers.live import MAX_STREAMS
from llmevents.testing import EventRecorder, Reply
from llmevents.ui.layout import Layout
from llmevents.ui.pieces import MAX_CHARACTERS, MAX_LINES


class Screen:
    """The simplest view. It keeps a list of lines, and changes it only as `draw` is told to."""

    def __init__(self, events=(), prompts=True, **options):
        self.layout, self.lines, self.draws = Layout(prompts=prompts, **options), [], 0
        self.show(*events)

    def show(self, *events):
        for event in events:
            self.layout.add(event)
        while self.layout.behind:
            self.layout.paint(self.draw)
        return self.lines

    def draw(self, piece, after):
        lines = ["| " * piece.depth + line for line in piece.text.split("\n") if piece.text]
        end, self.draws = len(self.lines) - after, self.draws + 1
        self.lines[end - piece.size : end] = [re.sub(r" · [\d.]+ s$", "", line) for line in lines]
        return len(lines)

    def toggle(self):
        [button] = [piece for piece in self.layout.pieces if piece.toggle and piece.size]
        button.toggle()
        return self.show()


def pieces_of(events, **options):
    return [piece for piece in Screen(events, **options).layout.pieces if piece.text]


def texts_of(*content, delta_size=7, **options):
    events = Reply(*content, delta_size=delta_size).stream()
    return [piece.text for piece in pieces_of(events, **options)]


def start(*messages, id="s"):
    return MessageStart(id, 0, 0.0, request=Request(model="m", messages=messages))


@settings(max_examples=20)
@given(
    st.lists(
        st.sampled_from(["é", "é " * 700, "é" * 2500, "\n", "\n\n", "\n- é" * 30, "\n  é" * 90]),
        max_size=8,
    ),
    st.sampled_from(["\n```\n", "\n|a|\n|-|\n", ""]),
    st.sampled_from([130, 900, 10**6]),
)
def test_pieces_stay_small_and_lose_nothing(parts, opening, size):
    text = "a" + opening + "".join(parts)
    texts = texts_of(
        Thinking(text), text, ToolCall("c", "f", {"a": text}), delta_size=size, folds=False
    )
    assert "".join(texts).count("é") == 3 * text.count("é")
    assert all(len(t) < 5 * MAX_CHARACTERS and t.count("\n") <= 3 * MAX_LINES for t in texts)


def test_a_delta_redraws_one_small_piece_however_long_the_answer():
    layout, drawn = Layout(prompts=False), []
    for text in (f"{MARKDOWN}\n\n" * 50 + "The end", " is near"):
        drawn.clear()
        layout.add(TextDelta("s", 0, 0.0, 0, text))
        while layout.behind:
            layout.paint(lambda piece, after: drawn.append((piece.text, after)) or 1)
    assert len(drawn) == 1 and drawn[0][0].endswith("The end is near") and drawn[0][1] == 0


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_arguments_read_as_lines(size):
    arguments = {"n": 120, "none": [], "deep": {"a": [True, {"b": "x\nn: 5"}]}, "last": None}
    assert texts_of(ToolCall("c", "f", arguments), delta_size=size) == [
        "○ f waiting",
        "n: 120\nnone: []\ndeep.a[0]: true\ndeep.a[1].b: x\n  n: 5\nlast: null",
    ]


@pytest.mark.parametrize(
    ("raw", "shown"),
    [("print(1)", "print(1) [incomplete]"), ('{"a":1,  oops}', "a: 1\n  oops} [incomplete]")],
)
def test_input_that_is_not_json_is_shown_as_it_came(raw, shown):
    heading, text, mark = texts_of_failed(ToolCall("c", "f", raw_arguments=raw))
    assert heading == "✗ f failed"
    assert text == shown and mark.startswith("Failed: the model wrote a tool call")


def texts_of_failed(call):
    events, stream = [], Reply(call, delta_size=7).stream()
    stream.subscribe(events.append)
    outcome_of(stream)
    return [piece.text for piece in pieces_of(events)]


def test_resent_arguments_are_shown_once():
    events = list(Stream(ROOT / "tests/quirks/openai-chat/args-cumulative.sse"))
    arguments = events[-1].message.tool_calls[0].arguments
    assert pieces_of(events)[1].text == "\n".join(f"{k}: {v}" for k, v in arguments.items())


def test_a_view_may_join_or_be_cleared_at_any_event():
    events = list(Reply(Thinking("Hm, well."), "Some text.", ToolCall("c", "f", {"a": 1})).stream())
    for start in range(len(events) - 1):
        assert [piece.text for piece in pieces_of(events[start:])][-2:] == ["○ f waiting", "a: 1"]


def test_streams_that_overlap_keep_their_own_text():
    first, second = (list(Reply(word * 3, delta_size=4).stream()) for word in ("one ", "two "))
    mixed = [event for pair in zip(first, second, strict=True) for event in pair]
    assert [piece.text for piece in pieces_of(mixed)] == ["one one one", "two two two"]


def test_only_what_a_request_added_is_shown():
    call = ToolCall("c", "f")
    history = [Message.user("old"), Message.assistant(call), Message.tool_result(call, "a\nb")]
    event = start(*history, Message.system("rule"), Message.user("new"))
    assert Screen([event]).lines[:-1] == ["← f returned", "| a", "| b", "You: new"]
    assert [piece.kind for piece in pieces_of([event], prompts=False)] == ["waiting"]


def test_a_whole_turn(snapshot):
    screen = Screen()
    for event in coding_turn()[0]:
        screen.show(event)
    assert screen.lines == snapshot
    assert all(piece.final for piece in screen.layout.pieces) and not screen.layout.moving
    assert not screen.layout._replies and not screen.layout._cards


def test_without_a_run_the_next_request_fills_the_card():
    call = ToolCall("c", "f", {"a": 1})
    screen = Screen(events := list(Reply(call).stream()))
    assert screen.lines == ["○ f waiting", "| a: 1"]
    failure = Message.tool_result(call, "No.\nNever.", is_error=True)
    shown = screen.show(start(events[-1].message, failure))
    assert shown[:-1] == ["✗ f failed", "| a: 1", "| No.", "| Never."]


def test_a_stopped_run_leaves_no_call_waiting(bus):
    bus.subscribe(recorder := EventRecorder())
    with Run(bus=bus) as run:
        Reply(ToolCall("c", "f")).stream(bus=bus).run()
        run.cancel()
    assert Screen(recorder.events).lines == ["? f outcome unknown", "Run stopped"]


def test_a_result_that_repeats_the_output_is_shown_once(bus):
    bus.subscribe(recorder := EventRecorder())
    with Run(bus=bus) as run, run.tool(ToolCall("c", "f")) as tool:
        tool.progress("out\n")
        tool.result("out\n")
    assert Screen(recorder.events).lines == ["✓ f done", "| out"]


def test_a_view_may_join_a_run_at_any_event():
    events = [event for event in coding_turn()[0] if not event.type.endswith("_delta")]
    for first in range(len(events)):
        pieces = Screen(events[first:]).layout.pieces
        assert not {piece.state for piece in pieces if piece.kind == "call"} & {
            "waiting",
            "running",
        }


def test_something_moves_until_the_first_token():
    screen = Screen([start(Message.user("Hi"))])
    assert screen.layout.moving and "●" in screen.lines[1]
    assert screen.show(TextDelta("s", 1, 0.0, 0, "Hello")) == ["You: Hi", "Hello"]
    assert not screen.layout.moving


def test_a_prompt_shows_once_for_a_fallback_and_again_after_an_answer(llm_server):
    llm_server.add(Reply.http_error(400, "No."), "One.", "Two.")
    client, recorder = llm_server.client(), EventRecorder()
    client.bus.subscribe(recorder)
    for _ in range(3):
        outcome_of(client.stream("Hi"))
    lines = Screen(recorder.events).lines
    assert [line[:7] for line in lines] == ["You: Hi", "Failed:", "One.", "You: Hi", "Two."]


@pytest.mark.parametrize("length", [1, 4, 10])
def test_the_call_after_a_load_does_not_repeat_the_history(length):
    history, screen = coding_turn()[1][:length], Screen()
    screen.layout.load(history)
    loaded = list(screen.show())
    assert loaded[0].startswith("You: test_backoff") and ("✗ run failed" in loaded) == (length > 1)
    assert screen.show(start(*history, Message.user("Next")))[:-1] == [*loaded, "You: Next"]


def test_long_output_folds_and_opens_also_while_it_grows():
    events = tool_that_prints(200)
    screen = Screen(events[:102])
    lines = [f"| line {number}" for number in range(200)]
    assert screen.lines[2:] == [*lines[:3], "| ▸ 92 more lines", *lines[95:100]]
    screen.toggle()
    assert screen.show(*events[102:])[2:] == ["| ▾ Show less", *lines, "| Built."]
    assert screen.toggle()[2:] == [*lines[:3], "| ▸ 192 more lines", *lines[-5:], "| Built."]


def test_one_long_paragraph_of_thinking_folds():
    screen = Screen(Reply(Thinking("word " * 999 + "end")).stream())
    head, button, tail = screen.lines
    assert head.endswith("word…") and "more characters" in button and tail.endswith(" end")
    assert " ".join(screen.toggle()).count("word") == 999


@pytest.mark.parametrize("opened_early", [False, True])
def test_a_tool_that_prints_100_000_lines_keeps_its_start_and_its_end(opened_early):
    first, begin, progress, *last = tool_that_prints(1)
    text = "".join(f"{number}\n" for number in range(100_000))
    screen = Screen([first, begin, attrs.evolve(progress, delta=text[:500])])
    if opened_early:
        screen.toggle()
    screen.show(attrs.evolve(progress, delta=text[500:]), *last)
    if not opened_early:
        assert len(screen.lines) == 12 and len(screen.layout.pieces) == 11
        screen.toggle()
    assert screen.lines[3] == "| 0" and screen.lines[-2] == "| 99999"
    assert screen.lines[5003] == "| … 89,960 lines not kept" and len(screen.lines) == 10_045


def test_state_is_bounded_when_ends_never_arrive():
    layout = Layout(prompts=False, printed=True)
    console, arguments = ConsoleRenderer(io.StringIO()), LiveArguments(print)
    for number in range(MAX_STREAMS + 10):
        call = ToolCallStart(f"s{number}", 1, 0.0, 0, "c", "f")
        console.on_any(call)
        arguments.on_tool_call_start(call)
        if number < 1100:
            run = f"r{number}"
            tool = ToolRunStart(run, 1, 0.0, 0, ToolCall("d", "g"))
            for event in (call, RunStart(run, 0, 0.0), tool):
                layout.add(event)
    assert len(console._replies) == len(arguments._streams.states) == MAX_STREAMS
    assert len(layout.take_finished()) >= 2 * 100 * 10
    assert len(layout._replies) == len(layout._cards) == 500
