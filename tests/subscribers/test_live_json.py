"""`LiveJson`, and the rule for finding an answer's JSON that it shares with `json_text`."""

import copy
import gc
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from audit_helpers import events_of
from helpers import outcome_of
from hypothesis import given
from hypothesis import strategies as st

from llmevents import Bus, PartialJson, Text, Thinking, ToolCall
from llmevents.subscribers import LiveJson
from llmevents.testing import Fault, Reply
from llmevents.values.partial_json import JsonFinder, json_text

VALUE = {"code": 'Say "```json\n[1]\n```" \\', "list": [1, None]}
JSON = json.dumps(VALUE, indent=1)
FENCED = f"Here it is:\n```json\n{JSON}\n```\nAnything else?"


class View:
    """It rebuilds each value from the changes alone, and checks it against `value`."""

    def __init__(self):
        self.seen, self._holder = [], [None]

    def __call__(self, update):
        for change in update.changes:
            *parents, key = 0, *change.path
            target = self._holder
            for step in parents:
                target = target[step]
            if change.op == "append":
                target[key] += change.value
            elif isinstance(target, list) and key == len(target):
                target.append(copy.copy(change.value))
            else:
                target[key] = copy.copy(change.value)
        assert self._holder[0] == update.value
        assert update.final or (update.changes and not update.complete)
        self.seen.append((copy.deepcopy(update.value), update.final, update.complete))


def watch(events):
    """Return the values before the end, the last value, and whether that is complete."""
    bus = Bus(on_error="raise")
    bus.subscribe(LiveJson(view := View()))
    for event in events:
        bus.publish(event)
    *early, (value, final, complete) = view.seen
    assert final and not any(final for _, final, _ in early)
    return [value for value, _, _ in early], value, complete


def answer(*content, format="anthropic", **options):
    return events_of(Reply(*content, **options).stream(format))


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
@pytest.mark.parametrize(
    "text",
    [
        f" {JSON}\n",
        FENCED,
        FENCED.replace("\n`", "\r\n`"),
        f"```\n{JSON}\n```",
        f"Sure: ```JSON {JSON}``` Done.",
        f"```` json\n{JSON}\n````",
        f"```{JSON}```",
        f"```json\n{JSON}\n",
        f"{JSON}\n```",
        f'[Note] A 5" nail, `code` and {{braces}}.\n{FENCED}',
        f"2 results. {FENCED}",
        f"```python\n[2]\n```\n```\npip install it\n```\n{FENCED}",
        f"{FENCED}\n```json\n[2]\n```",
    ],
)
def test_where_the_json_is(text, size):
    assert json.loads(json_text(text)) == VALUE
    assert watch(answer(text, delta_size=size))[1:] == (VALUE, True)


def test_the_value_grows():
    early, *_ = watch(answer('```json\n{"a": "bc", "d": [1]}\n```', delta_size=4))
    assert early == [{}, {"a": "b"}, {"a": "bc"}, {"a": "bc", "d": [1]}]


@pytest.mark.parametrize("value", [12, True, None, "text", []])
@pytest.mark.parametrize("shape", ["{}", "```json\n{}\n```"])
def test_any_value_may_be_the_answer(value, shape):
    assert watch(answer(shape.format(json.dumps(value)), delta_size=1))[1:] == (value, True)


@pytest.mark.parametrize("text", ["Hello.", "1. First", "true story", "tru", "", "See {}."])
def test_words_give_no_value(text):
    assert watch(answer(text, delta_size=1)) == ([], None, False)


@pytest.mark.parametrize(
    "text", ['{"a": 1', '{"a": 1} or so', '```json\n{"a": 1\n```', '{"a": 1, b}', '{"a": 1}``']
)
def test_json_that_is_unfinished_or_invalid_is_not_complete(text):
    assert watch(answer(text))[1:] == ({"a": 1}, False)


@pytest.mark.parametrize(
    "options",
    [{"stop_reason": reason} for reason in ("length", "content_filter", "refusal", "pause")]
    + [{"fault": fault()} for fault in (Fault.cut, Fault.drop, Fault.error)],
)
def test_valid_json_in_an_answer_that_is_not_whole_is_not_complete(options):
    assert watch(answer(FENCED, **options))[1:] == (VALUE, False)
    assert watch(answer("12", **options)) == ([], None, False)


def test_a_cancelled_answer_is_not_complete():
    stream = Reply("[1]", fault=Fault.stall()).stream()
    stream.on_text_delta(lambda event: stream.cancel())
    assert watch(events_of(stream))[1:] == ([1], False)


def test_a_refusal_is_not_read():
    assert watch(answer(Text("[1]", refusal=True), format="openai-chat")) == ([], None, False)


def test_the_answer_may_be_in_several_blocks():
    call = ToolCall("a", "f", {"not": "this"})
    events = answer(Thinking("[0]"), FENCED[:13], FENCED[13:30], Thinking("{"), FENCED[30:], call)
    assert watch(events)[1:] == (VALUE, True)


def test_a_late_subscriber_ends_with_the_whole_value():
    events = answer('{"a": [1], "b": ', '{"c": 2}', "}", delta_size=3)
    for start in range(len(events)):
        assert watch(events[start:])[1:] == ({"a": [1], "b": {"c": 2}}, True)


PIECES = ["```", "`", "json", "py", "\n", " ", '"', "\\", "[", "]", "1", "{}", "a" * 19]


@given(st.lists(st.sampled_from(PIECES)).map("".join), st.integers(1, 5))
def test_how_the_text_is_split_makes_no_difference(text, size):
    finder, found = JsonFinder(), {False: "", True: ""}
    for start in range(0, len(text) + size, size):
        piece = finder.feed(text[start : start + size], last=start >= len(text))
        found[finder.fenced] += piece
    assert found[finder.fenced].strip() == json_text(text)
    assert watch(answer(text, delta_size=size))[1:] == watch(answer(text, delta_size=999))[1:]


def test_many_streams_at_once_and_nothing_is_kept():
    def parsers():
        gc.collect()
        return sum(type(item) is PartialJson for item in gc.get_objects())

    def keep_last(update):
        last[update.stream_id] = update.value, update.complete

    def run(number):
        fault = Fault.cut() if number % 2 else None
        reply = Reply(f"```json\n[{number}]\n```", delta_size=1, pace=0.001, fault=fault)
        outcome_of(reply.stream(bus=bus, stream_id=str(number)))

    bus, last, before = Bus(on_error="raise"), {}, parsers()
    bus.subscribe(LiveJson(keep_last))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(24)))
    assert last == {str(number): ([number], not number % 2) for number in range(24)}
    assert parsers() == before


def test_a_callback_that_would_never_run_is_refused():
    async def callback(update): ...

    for wrong in (callback, None):
        with pytest.raises(TypeError, match="plain function"):
            LiveJson(wrong)
