"""What the views share."""

import pytest
from helpers import ROOT, outcome_of
from hypothesis import given
from hypothesis import strategies as st
from ui_scenes import MARKDOWN

from llmevents import Message, MessageStart, Request, Stream, TextDelta, Thinking, ToolCall
from llmevents.testing import Reply
from llmevents.ui.pieces import MAX_CHARACTERS, MAX_LINES
from llmevents.ui.transcript import Transcript


def pieces_of(events, prompts=True):
    transcript = Transcript(prompts=prompts)
    for event in events:
        transcript.add(event)
    while transcript.behind:
        transcript.paint(lambda piece, after: 1)
    return [piece for piece in transcript.pieces if piece.text]


def texts_of(*content, delta_size=7):
    return [piece.text for piece in pieces_of(Reply(*content, delta_size=delta_size).stream())]


def test_markdown_is_cut_between_blocks():
    assert texts_of(MARKDOWN) == MARKDOWN.split("\n\n")


@pytest.mark.parametrize(
    "block",
    [
        "1. one\n\n1. two\n\n   more of two",
        "```\ncode\n\nmore\n```",
        "````md\n```\n\ninner\n```\n\nstill code\n````",
        "- ```\n  code\n\n  ```",
        "```not a fence``` at all",
    ],
)
def test_a_block_with_blank_lines_stays_whole(block):
    assert texts_of(f"{block}\n\nAfter.") == [block, "After."]


@pytest.mark.parametrize(
    ("opening", "line"), [("```python\n", "x = 1\n"), ("| a |\n|---|\n", "| 1 |\n")]
)
def test_a_long_code_block_or_table_is_opened_again(opening, line):
    texts = texts_of(opening + line * 100)
    assert len(texts) == 3 and all(text.startswith(opening) for text in texts)
    assert sum(text.count(line.strip()) for text in texts) == 100


@given(
    st.lists(
        st.sampled_from(["é", "é " * 700, "é" * 2500, "\n", "\n\n", "\n- é" * 30, "\n  é" * 90])
    ),
    st.sampled_from(["\n```\n", "\n|a|\n|-|\n", ""]),
    st.sampled_from([13, 900, 10**6]),
)
def test_pieces_stay_small_and_lose_nothing(parts, opening, size):
    text = "a" + opening + "".join(parts)
    texts = texts_of(Thinking(text), text, ToolCall("c", "f", {"a": text}), delta_size=size)
    assert "".join(texts).count("é") == 3 * text.count("é")
    assert all(len(t) < 5 * MAX_CHARACTERS and t.count("\n") <= 2 * MAX_LINES for t in texts)


def test_a_delta_redraws_one_small_piece_however_long_the_answer():
    transcript, drawn = Transcript(prompts=False), []
    for text in (f"{MARKDOWN}\n\n" * 200 + "The end", " is near"):
        drawn.clear()
        transcript.add(TextDelta("s", 0, 0.0, 0, text))
        while transcript.behind:
            transcript.paint(lambda piece, after: drawn.append((piece.text, after)) or 1)
    assert len(drawn) == 1 and drawn[0][0].endswith("The end is near") and drawn[0][1] == 0


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_arguments_read_as_lines(size):
    arguments = {"n": 120, "none": [], "deep": {"a": [True, {"b": "x\nn: 5"}]}, "last": None}
    assert texts_of(ToolCall("c", "f", arguments), delta_size=size) == [
        "→ f",
        "n: 120\nnone: []\ndeep.a[0]: true\ndeep.a[1].b: x\n  n: 5\nlast: null",
    ]


@pytest.mark.parametrize(
    ("raw", "shown"),
    [("print(1)", "print(1) [incomplete]"), ('{"a":1,  oops}', "a: 1\n  oops} [incomplete]")],
)
def test_input_that_is_not_json_is_shown_as_it_came(raw, shown):
    _, text, mark = texts_of_failed(ToolCall("c", "f", raw_arguments=raw))
    assert text == shown and mark.startswith("Failed: invalid_tool_call")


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
        assert [piece.text for piece in pieces_of(events[start:])][-2:] == ["→ f", "a: 1"]


def test_streams_that_overlap_keep_their_own_text():
    first, second = (list(Reply(word * 3, delta_size=4).stream()) for word in ("one ", "two "))
    mixed = [event for pair in zip(first, second, strict=True) for event in pair]
    assert [piece.text for piece in pieces_of(mixed)] == ["one one one ", "two two two "]


def test_only_what_a_request_added_is_shown():
    call = ToolCall("c", "f")
    history = [Message.user("old"), Message.assistant(call), Message.tool_result(call, "r" * 999)]
    request = Request(model="m", messages=(*history, Message.system("rule"), Message.user("new")))
    start = MessageStart("s", 0, 0.0, request=request)
    assert [piece.text for piece in pieces_of([start])] == [f"← f: {'r' * 200}…", "You: new"]
    assert pieces_of([start], prompts=False) == []
